//! `check`, `test`, `preview` and a dry run.

use std::fs;

use serde_json::{Value, json};

use crate::support::api::Answer;
use crate::support::colors::{Colors, piped, record, set};
use crate::support::sluicebox::{Launch, example};
use crate::support::{ClosedPort, eventually_eq};

fn command(arguments: &[&str], config: &toml::Table) -> Launch {
    Launch::new(&[arguments, &["job.toml"]].concat()).file("job.toml", config.to_string())
}

fn failures(report: &str) -> Vec<&str> {
    report.lines().filter_map(|line| line.strip_prefix("FAILED")?.split_whitespace().next()).collect()
}

#[test]
fn check_stays_offline_unless_told_to_connect_and_then_changes_nothing() {
    let colors = Colors::enabled(2);
    assert!(command(&["check"], &colors.config).exits(0).stdout().contains("is valid"));
    assert_eq!(colors.api.count(), 0);

    let report = command(&["check", "--connect"], &colors.config).exits(0).stdout();
    assert!(report.contains("has 2 partitions") && report.lines().filter(|line| line.starts_with("ok")).count() == 4);
    assert_eq!(Vec::from_iter(colors.api.calls().into_iter().map(|call| call.method)), ["HEAD"]);
    assert_eq!(colors.redis.query::<u64>(&["DBSIZE"]), 0);
}

#[test]
fn check_reports_every_fault_at_once_and_no_secret() {
    let mut colors = Colors::enabled(1);
    colors.api.answer(|_| Answer::status(401));
    colors.set("control.topic", "no-such-topic");
    colors.set("redis.url", colors.redis.url().replace("//", "//nobody:hunter2@"));
    colors.set("endpoints.math.headers.Authorization", "Bearer hunter2");
    let closed = ClosedPort::new();
    colors.set("endpoints.gone.url", format!("http://{}/?key=hunter2", closed.address()));
    colors.set("endpoints.tokens.url", colors.api.url.clone());
    let oauth2 = format!("token_url = '{}'\nclient_id = 'me'\nclient_secret = 'hunter2'", colors.api.url);
    colors.set("endpoints.tokens.oauth2", oauth2.parse::<toml::Table>().unwrap());

    let report = command(&["check", "--connect"], &colors.config).exits(1).stdout();
    assert_eq!(failures(&report), ["control", "redis", "endpoints.gone", "endpoints.math", "endpoints.tokens"]);
    assert!(report.contains("no-such-topic") && !report.contains("hunter2"), "{report}");
}

/// The colors example's own cases, with one edit.
fn test_with(from: &str, to: &str) -> Launch {
    let cases = fs::read_to_string(example("colors.cases.toml")).unwrap();
    assert!(cases.contains(from));
    Launch::new(&["test", &example("colors.toml"), "--cases", "my.toml"]).file("my.toml", cases.replacen(from, to, 1))
}

#[test]
fn a_failed_case_shows_its_line_and_a_diff() {
    let report = test_with("\"color:red:square\" = \"49\"", "\"color:red:square\" = 48").exits(1).stdout();
    let changed: Vec<&str> = report.lines().map(str::trim).filter(|line| line.starts_with(['-', '+'])).collect();
    assert_eq!(changed, ["-     \"color:red:square\": \"48\"", "+     \"color:red:square\": \"49\""]);
    assert!(report.contains("my.toml:14: step 2") && report.contains("ok      a refused call"), "{report}");
}

#[test]
fn every_kind_of_expectation_can_fail() {
    for (from, to, shows) in [
        ("\"unchanged\"", "\"Changed\"", "\"outcome\": \"unchanged\""),
        ("calls = []", "calls = ['square']", "\"square\""),
        ("body = { value = 3 }", "body = { value = 4 }", "\"value\": 3"),
        ("output = false", "output = { color = 'blue' }", "\"output\": false"),
        ("cause = \"400\"", "cause = '404'", "400"),
        ("square = \"4\", ", "", "no answer for it"),
        ("is_prime = 400", "is_prime = 503", "an outage"),
        ("color = \"blue\", value = 2", "value = 2", "record.color"),
    ] {
        let report = test_with(from, to).exits(1).stdout();
        assert!(failures(&report).len() == 1 && report.contains(shows), "{to}: {report}");
    }
}

#[test]
fn cases_need_no_secret_and_go_through_the_envelope() {
    let config = r#"
        name = "job"
        source = { type = "kafka", brokers = "${UNSET}", topic = "t", key = "message.key.id", envelope = "debezium" }
        redis.url = "${file:absent}"
        rules.writes = [{ key = "name:{{key}}", value = "record.name" }]"#;
    let cases = r#"
        [[cases]]
        name = "a delete erases"
        steps = [
            { key = '{"id": 7}', record = { op = "c", after = { id = 7, name = "Ada" } }, redis = { "name:7" = "Ada" } },
            { key = '{"id": 7}', record = '{"op": "d", "before": {"id": 7}, "after": null}', redis = {} },
        ]"#;
    let test = Launch::new(&["test", "job.toml"]).file("job.toml", config).file("job.cases.toml", cases);
    assert_eq!(test.exits(0).stdout(), "ok      a delete erases\n");
}

#[test]
fn a_mistake_in_the_cases_exits_2() {
    for (from, to, says) in [
        ("outcome = \"changed\"", "outcom = 'changed'", "my.toml:9: cases.0.steps.0.outcom"),
        ("square = \"9\", is", "sqare = '9', is", "did you mean `square`?"),
        ("[[cases]]", "[[cases]]\nname = 'idle'\nsteps = []\n[[cases]]", "no step expects anything"),
    ] {
        let error = test_with(from, to).exits(2).stderr();
        assert!(error.contains(says), "{error}");
    }
}

#[test]
fn a_preview_of_a_topic_counts_what_a_run_then_spends_and_leaves_no_trace() {
    let colors = Colors::enabled(3);
    for value in [3, 3, 7, 4, 7] {
        ["red", "green", "blue"].iter().for_each(|color| colors.send(color, value));
    }
    colors.topic.send("not json");
    let preview = |more: &[&str]| command(&[&["preview"], more].concat(), &colors.config).exits(0).stdout();
    let report: Value = serde_json::from_str(&preview(&["--json"])).unwrap();
    assert_eq!((&report["endpoints"], &report["causes"][0][1]), (&json!({"math": 18}), &json!(1)));
    assert_eq!(report["may_be_late"], 0);
    assert_eq!(report["calls"]["square"]["samples"][0], r#"POST /square {"value":3}"#);
    let few: Value = serde_json::from_str(&preview(&["--json", "--records", "6"])).unwrap();
    assert!((2..=6).contains(&few["records"].as_object().unwrap().values().flat_map(Value::as_u64).sum::<u64>()));
    let group = colors.name();
    assert_eq!((colors.api.count(), colors.redis.query(&["DBSIZE"]), colors.topic.committed(group)), (0, 0, 0));

    let sluicebox = colors.start();
    eventually_eq(|| sluicebox.status()["records"].clone(), report["records"].clone());
    assert_eq!(colors.api.count(), 18);

    let mut view = sluicebox.get("/rules");
    view["rules"].as_object_mut().unwrap().remove("clear_when");
    view["rules"]["calls"]["square"]["path"] = "/cube".into();
    let dry_run = sluicebox.call("PUT", "/rules?dry_run", &view.to_string()).ok();
    let requests = ["current", "proposed"].map(|which| &dry_run[which]["endpoints"]["math"]);
    assert_eq!(json!([dry_run["redefined"], requests]), json!([["square"], [18, 24]]));
    assert_eq!(sluicebox.call("PUT", "/rules?dry_run=true", r#"{"filter": "1 +"}"#).status, 422);
    let status = sluicebox.status();
    assert_eq!((&status["rules_version"], &status["records"], colors.api.count()), (&json!(1), &report["records"], 18));
}

#[test]
fn a_preview_of_a_file_copes_with_rules_that_look_inside_answers() {
    let mut config = piped("http://127.0.0.1:1");
    let rules = toml::toml! {
        output = "calls.tax.rate"
        calls.place = { endpoint = "math", body = "record.value", result = "response.body.results[0]" }
        calls.tax = { endpoint = "math", path = "/{{calls.place.zone}}", when = "calls.place.taxed" }
        calls.embed = { endpoint = "math", body = "record.color", batch = { max_items = 2 } }
        writes = [{ key = "tax:{{key}}", fields = { rate = "calls.tax.rate * 100.0" } }]
    };
    set(&mut config, "rules", rules);
    let records = [("red", 1), ("red", 1), ("red", 2), ("blue", 2), ("teal", 2)].map(|(color, n)| record(color, n));
    let preview = command(&["preview", "--json", "--file", "in.jsonl"], &config).file("in.jsonl", records.join("\n"));
    let report: Value = serde_json::from_str(&preview.exits(0).stdout()).unwrap();
    let calls =
        ["place", "tax", "embed"].map(|name| ["made", "requests", "at_most"].map(|it| &report["calls"][name][it]));
    assert_eq!(json!(calls), json!([[4, 4, false], [4, 4, true], [3, 2, false]]));
    assert_eq!((&report["records"]["unchanged"], &report["records"]["dead"]), (&json!(1), &json!(0)));
}

#[test]
fn a_preview_counts_the_records_that_a_run_may_find_late() {
    let colors = Colors::enabled(2);
    let now = chrono::Utc::now().timestamp_millis();
    let records = [(0, "red"), (1, "red"), (1, "blue"), (0, "red"), (1, "blue"), (0, "red")];
    let records = records.map(|(partition, color)| (partition, record(color, 3)));
    colors.topic.send_all(
        records.iter().zip(now..).map(|((partition, text), time)| {
            colors.topic.record().partition(*partition).timestamp(time).payload(&**text)
        }),
    );
    let report = command(&["preview"], &colors.config).exits(0).stdout();
    assert!(report.contains("6: 2 changed, 4 unchanged") && report.contains("2: their keys lie in"), "{report}");
}

#[test]
fn a_preview_fails_when_the_rules_would_kill_or_hold_every_record() {
    for (count, says) in [(3, "3: 3 dead"), (200, "the rest would wait")] {
        let records: String = (0..count).map(|n| format!("{}\n", json!({"color": n, "amount": n}))).collect();
        let preview = command(&["preview", "--file", "in.jsonl"], &piped("http://127.0.0.1:1"));
        let report = preview.file("in.jsonl", records).exits(1).stdout();
        assert!(report.contains("record.value") && report.contains(says), "{report}");
    }
}

/// A pipeline on a topic that is never read, with these rules.
fn on_a_topic(rules: &str) -> String {
    let head = "
        name = 'job'
        source = { type = 'kafka', brokers = '127.0.0.1:1', topic = 't', key = 'record.id' }
        redis.url = 'redis://127.0.0.1:1'
        endpoints.api = { url = 'http://127.0.0.1:1', attempts = 2, retry_for = '1m' }";
    format!("{head}\n{rules}")
}

fn play(rules: &str, steps: &str) -> Launch {
    let cases = format!("[[cases]]\nname = 'case'\nsteps = [{steps}]");
    Launch::new(&["test", "job.toml"]).file("job.toml", on_a_topic(rules)).file("job.cases.toml", cases)
}

#[track_caller]
fn passes(test: Launch) {
    let mut test = test.start();
    assert_eq!(test.wait(), Some(0), "{}", test.stdout());
}

const CACHE: &str = "
    rules.calls.r = { endpoint = 'api', body = 'record.n' }
    rules.writes = [{ key = 'r:{{key}}', value = 'calls.r' }]";

#[test]
fn cases_run_under_the_real_mode_of_coalescing() {
    let steps = |last: &str| {
        format!(
            "{{ record = {{ id = 1, n = 1 }}, statuses.r = 503, wait = '10s', outcome = 'pending' }},
             {{ record = {{ id = 1, n = 2 }}, answers.r = 'ok', wait = '1m', pending = 0, {last} }}"
        )
    };
    let coalesced = steps("outcome = ['superseded', 'changed'], requests.r = [{ body = 2 }]");
    let in_order = steps("outcome = ['changed', 'changed'], requests.r = [{ body = 1 }, { body = 2 }]");
    let with_sink = format!("{CACHE}\nsinks = [{{ type = 'kafka', topic = '${{UNSET}}' }}]");
    passes(play(CACHE, &coalesced));
    passes(play(&with_sink, &in_order));
    play(CACHE, &in_order).exits(1);
}

#[test]
fn cases_let_time_pass_for_renewals_expiry_and_retries() {
    let rules =
        CACHE.replace("'record.n'", "'record.n', max_age = '10d'").replace("'calls.r'", "'calls.r', ttl = '12d'");
    passes(play(
        &rules,
        "{ record = { id = 1, n = 1 }, answers.r = 'old', wait = '6d', requests.r = [{ body = 1 }] },
         { wait = '4d', answers.r = 'new', outcome = [], redis = { 'r:1' = 'new' } },
         { wait = '300d', calls = [], redis = {} }",
    ));
    passes(play(
        CACHE,
        "{ record = { id = 1, n = 1 }, statuses.r = 500, wait = '1h', outcome = 'pending' },
         { record = { id = 2, n = 2 }, replies.r = [{ body = 'ok' }], outcome = 'changed', pending = 1 },
         { wait = '2m', statuses.r = 500, outcome = 'dead', cause = '500' }",
    ));
}

const ITEMS: &str = "
    [rules.calls.tag]
    endpoint = 'api'
    for_each = 'record.words'
    headers = { X-Tenant = 'record.tenant' }
    form = { word = 'item' }
    max_age = '1d'
    fallback = 'spare'
    [rules.calls.spare]
    endpoint = 'api'
    for_each = 'record.words'
    body = 'item'
    [rules.calls.rank]
    endpoint = 'api'
    for_each = 'calls.tag'
    body = 'item'
    result = 'response.body.rank'
    batch = { max_items = 2, index = 'at' }
    [[rules.writes]]
    type = 'set'
    key = 'tag:{{item}}'
    for_each = 'calls.tag'
    [[rules.writes]]
    type = 'zset'
    key = 'ranks'
    score = 'calls.rank[0]'
    [[rules.writes]]
    type = 'publish'
    key = 'changes'
    value = 'key'";

#[test]
fn cases_see_items_headers_forms_members_and_notices() {
    let step = "{ record = { id = 1, tenant = 't', words = ['a b', 'c'] }, \
        replies.tag = [{ body = 'x' }, { body = 'y' }], answers.rank = [{ at = 1, rank = 7 }, { at = 0, rank = 2.0 }], \
        requests.tag = [{ form.word = 'a b', headers.X-Tenant = 't' }, { body = 'word=c' }], \
        redis = { 'tag:x' = [1], 'tag:y' = ['1'], ranks = { 1 = 2 } }, notices.changes = ['1'] }";
    passes(play(ITEMS, step));
    for (from, to) in [
        ("X-Tenant = 't'", "X-Tenant = 'u'"),
        (", { body = 'word=c' }", ""),
        (", { body = 'y' }", ""),
        ("'tag:x' = [1]", "'tag:x' = [1, 2]"),
        ("{ 1 = 2 }", "{ 1 = 7 }"),
        ("changes = ['1']", "changes = ['1', '1']"),
    ] {
        play(ITEMS, &step.replace(from, to)).exits(1);
    }
}

#[test]
fn a_preview_counts_items_and_renewals() {
    let words: [&[&str]; 3] = [&["a", "b", "c"], &["c", "a", "b", "d"], &["e"]];
    let records = [(1, words[0]), (1, words[1]), (2, words[2])];
    let records = records.map(|(id, words)| json!({"id": id, "tenant": "t", "words": words}).to_string());
    let preview =
        Launch::new(&["preview", "job.toml", "--json", "--file", "in.jsonl"]).file("in.jsonl", records.join("\n"));
    let report: Value = serde_json::from_str(&preview.file("job.toml", on_a_topic(ITEMS)).exits(0).stdout()).unwrap();
    let calls = &report["calls"];
    assert_eq!(json!([calls["tag"]["made"], calls["rank"]["made"], calls["rank"]["requests"]]), json!([5, 5, 3]));
    assert_eq!((&calls["spare"]["is_fallback"], &calls["spare"]["made"]), (&json!(true), &json!(0)));
    assert_eq!(calls["tag"]["samples"][0], "POST  [X-Tenant: t] word=a");
    // Five results, each renewed after 70% to 95% of a day.
    assert!((5..=7).contains(&calls["tag"]["renewals_a_day"].as_u64().unwrap()), "{report}");
    assert!(report["coalescing"]["is_on"] == false && report["coalescing"]["reason"].to_string().contains("publish"));
}

#[test]
fn a_preview_shows_the_bill_with_and_without_coalescing() {
    let mut colors = Colors::enabled(1);
    colors.set("rules.coalesce", true);
    colors.set("rules.calls.square.debounce", "10m");
    // Three bursts of five edits a minute apart, on three days.
    let start = chrono::Utc::now().timestamp_millis() - 5 * 86_400_000;
    let edits: Vec<_> = (0..15).map(|n| (start + n / 5 * 86_400_000 + n % 5 * 60_000, record("red", 10 + n))).collect();
    colors.topic.send_all(edits.iter().map(|(time, text)| colors.topic.record().timestamp(*time).payload(&**text)));
    let report = command(&["preview"], &colors.config).exits(0).stdout();
    assert!(report.contains("on, because the rules say so"), "{report}");
    assert!(report.contains("30 without coalescing; with it, 6 as published, 2 as a backlog"), "{report}");

    colors.set("rules.calls.square.debounce", "0s");
    let sluicebox = colors.start();
    let mut rules = sluicebox.get("/rules")["rules"].clone();
    rules["calls"]["square"]["debounce"] = "10m".into();
    let dry_run = sluicebox.call("PUT", "/rules?dry_run", &rules.to_string()).ok();
    let bills = ["current", "proposed"].map(|which| &dry_run[which]["coalesced"]["as_published"]["math"]);
    assert_eq!(json!(bills), json!([30, 6]));
    // Its sink would turn coalescing off, which the rules must say themselves.
    rules.as_object_mut().unwrap().remove("coalesce");
    rules["calls"]["square"].as_object_mut().unwrap().remove("debounce");
    assert_eq!(sluicebox.call("PUT", "/rules?dry_run", &rules.to_string()).status, 422);
}
