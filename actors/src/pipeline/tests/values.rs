//! Which calls a record makes, and what it writes.

use super::*;
use crate::port::{DataType, KeyCommit, Op, Target, Transaction, Write};

/// What an application does to Redis behind the pipeline's back.
async fn meddle(rig: &Rig, target: Target, op: Op) {
    let writes = vec![Write { target, op, claim: None }];
    rig.store.commit(&Transaction::of(KeyCommit { writes, ..KeyCommit::default() })).await.unwrap();
}

#[test]
fn the_colors_table() {
    run(async {
        let rig = Rig::with(COLORS, with_sink);
        rig.red(r#""value":3"#).await.is("changed", "/is_prime 3, /square 3", "red:is_prime=3, red:square=3");
        rig.red(r#""value":7"#).await.is("changed", "/is_prime 7, /square 7", "red:is_prime=7, red:square=7");
        let rows = rig.red("\n\"value\": 7, \"square\": 0").await.is("unchanged", "", "").rows;
        assert_eq!(rows, [r#"{"color":"red","value":7,"is_prime":7,"square":7}"#]);
        let rows = rig.red(r#""value":4"#).await.is("cleared", "", "-red:is_prime, -red:square").rows;
        assert_eq!(rows, [r#"{"color":"red","value":4}"#]);
        rig.red(r#""value":7"#).await.is("changed", "/is_prime 7, /square 7", "red:is_prime=7, red:square=7");
    });
}

#[test]
fn watched_fields_compare_by_meaning() {
    run(async {
        let mut rig = Rig::new("watch = ['a.b']\ncalls.c = { endpoint = 'api', body = '1' }");
        let fields = [
            (r#""a":{}"#, true),
            (r#""z":1"#, false),
            (r#""a":{"b":null}"#, true),
            (r#""a":{"b":7}"#, true),
            (r#""a":{"c":1,"b":7.0}"#, false),
            (r#""a":{"b":{"x":1,"y":2}}"#, true),
            (r#""a":{"b":{"y":2,"x":1}}"#, false),
            (r#""a":{"b":9007199254740992}"#, true),
            (r#""a":{"b":9007199254740993}"#, true),
            (r#""a":{"b":0.12345678901234567}"#, true),
            (r#""a":{"z":0,"b":0.12345678901234567}"#, false),
        ];
        for restarts in [false, true] {
            for (fields, calls) in fields {
                assert_eq!(!rig.red(fields).await.requests.is_empty(), calls, "{fields}");
                if restarts {
                    rig.crash().await;
                }
            }
        }
    });
}

#[test]
fn a_refused_call_deletes_what_depends_on_it() {
    run(async {
        let rig = Rig::with(
            "calls.a = { endpoint = 'api', path = '/a', body = 'record.a' }
             calls.b = { endpoint = 'api', path = '/b', body = 'calls.a + 1' }
             writes = [{ key = '{{key}}', fields = { a = 'calls.a', b = 'calls.b', own = 'record.a' } }]",
            with_sink,
        );
        rig.api.answer(failing(400, |body| body == "13"));
        rig.red(r#""a":1"#).await.is("changed", "/a 1, /b 2", "red.a=1, red.b=2, red.own=1");
        let seen = rig.red(r#""a":13"#).await.is("dead", "/a 13", "-red.a, -red.b, red.own=13");
        assert_eq!((&*seen.cause, seen.rows.len()), ("call `a`: endpoint `api` answered 400: \"no\"", 0));
        rig.red(r#""a":13"#).await.is("dead", "", "");
        // The later call's input is again that of its latest success.
        rig.red(r#""a":1"#).await.is("changed", "/a 1", "red.a=1, red.b=2, red.own=1");
        let seen = rig.red(r#""z":1"#).await.is("dead", "", "-red.a, -red.b, -red.own");
        assert!(seen.cause.starts_with("calls.a: the field `record.a` is missing"), "{}", seen.cause);
    });
}

#[test]
fn on_failure_can_keep_the_old_values() {
    run(async {
        let rig = Rig::new(&ECHO.replace("path =", "on_failure = 'keep', path ="));
        rig.api.answer(failing(400, |body| body == "13"));
        rig.red(r#""value":1"#).await.is("changed", "/c 1", "red=1");
        rig.red(r#""value":13"#).await.is("dead", "/c 13", "");
        rig.red(r#""value":2"#).await.is("changed", "/c 2", "red=2");
    });
}

#[test]
fn when_and_result_spare_calls() {
    run(async {
        let rig = Rig::new(
            "calls.a = { endpoint = 'api', path = '/a', body = 'record.a', when = 'has(record.a)', result = 'response.body / 10' }
             calls.b = { endpoint = 'api', path = '/b', body = 'calls.a' }
             writes = [{ key = '{{key}}', value = 'calls.a' }]",
        );
        rig.red(r#""a":21"#).await.is("changed", "/a 21, /b 2", "red=2");
        rig.red(r#""a":22"#).await.is("changed", "/a 22", "");
        rig.red(r#""z":1"#).await.is("changed", "/b null", "-red");
        rig.red(r#""a":22"#).await.is("changed", "/b 2", "red=2");
    });
}

#[test]
fn only_the_items_that_are_new_are_called() {
    run(async {
        let mut rig = Rig::new(
            "calls.c = { endpoint = 'api', for_each = 'record.parts', body = 'item' }
             writes = [{ key = '{{key}}:{{index}}', for_each = 'calls.c', value = 'item' }]",
        );
        rig.red(r#""parts":[1,2,3]"#).await.is("changed", "1, 2, 3", "red:0=1, red:1=2, red:2=3");
        rig.crash().await;
        rig.red(r#""parts":[9,1,9,3]"#).await.is("changed", "9", "red:0=9, red:1=1, red:2=9, red:3=3");
        rig.red(r#""parts":[3]"#).await.is("changed", "", "red:0=3, -red:1, -red:2, -red:3");
        rig.red(r#""parts":[]"#).await.is("changed", "", "-red:0");
    });
}

#[test]
fn writes_follow_their_names_and_renew_their_ttl() {
    run(async {
        let rig = Rig::new(
            "writes = [{ key = 'by:{{record.mail}}', value = 'key' }, { key = 'h:{{key}}', fields = { v = 'record.v' }, ttl = '5s' }]",
        );
        rig.red(r#""mail":"a","v":[1, 2.50]"#).await.is("changed", "", "by:a=red, h:red.v=[1,2.50]");
        for _ in 0..5 {
            rig.red(r#""mail":"a","v":[1, 2.50]"#).await.is("unchanged", "", "");
        }
        rig.watch(async |_| ()).await.is("", "", "-h:red.v");
        rig.red(r#""mail":"a","v":[1, 2.50]"#).await.is("unchanged", "", "h:red.v=[1,2.50]");
        rig.red(r#""mail":"b","v":null"#).await.is("changed", "", "-by:a, by:b=red, -h:red.v");
        let rig = Rig::new("writes = [{ key = '{{record.name}}', value = '1' }]");
        assert!(rig.red(r#""name":"sluicebox:x""#).await.is("dead", "", "").cause.contains("reserved"));
    });
}

#[test]
fn members_come_go_and_expire_one_by_one() {
    run(async {
        let rig = Rig::new(
            "writes = [{ type = 'zset', key = 'rank', score = 'record.value', when = 'record.value > 0', ttl = '20s' },
                       { type = 'stream', key = 'changes', fields = { key = 'key' } }]",
        );
        rig.red(r#""value":3"#).await.is("changed", "", "rank.red=3");
        rig.red(r#""value":0"#).await.is("changed", "", "-rank.red");
        rig.red(r#""value":5"#).await.is("changed", "", "rank.red=5");
        rig.red(r#""value":5"#).await.is("unchanged", "", "");
        assert_eq!(rig.store.take_notices().len(), 3);
        pass(10_000).await;
        rig.take(&record("blue", 1)).await.is("changed", "", "rank.blue=1");
        rig.watch(async |_| pass(2000).await).await.is("", "", "-rank.red");
    });
}

#[test]
fn a_hash_that_someone_deleted_comes_back_whole() {
    run(async {
        let rig = Rig::new("writes = [{ key = '{{key}}', fields = { a = 'record.a', b = 'record.b' } }]");
        rig.red(r#""a":1,"b":1"#).await;
        for field in ["a", "b"] {
            meddle(&rig, Target::new(DataType::Hash, "red", field), Op::Delete).await;
        }
        rig.red(r#""a":2,"b":1"#).await.is("changed", "", "red.a=2, red.b=1");
    });
}

#[test]
fn a_record_with_a_write_that_the_store_refuses_leaves_no_trace() {
    run(async {
        let rules =
            "writes = [{ key = 'a:{{key}}', value = 'record.value' }, { key = 'b:{{key}}', value = 'record.value' }]";
        let rig = Rig::with(rules, with_sink);
        let theirs = Target::new(DataType::Hash, "b:red", "theirs");
        meddle(&rig, theirs.clone(), Op::Put { arguments: ["1".into()].into_iter().collect(), ttl: None }).await;
        let seen = rig.watch(async |rig| ["red", "blue"].iter().for_each(|key| rig.publish(key, 1))).await;
        let seen = seen.is("changed, dead", "", "a:blue=1, b:blue=1");
        assert!(seen.cause.contains("`b:red`: WRONGTYPE") && seen.rows.len() == 1, "{seen:?}");
        meddle(&rig, theirs, Op::Delete).await;
        rig.red(r#""value":1"#).await.is("changed", "", "a:red=1, b:red=1");
    });
}

#[test]
fn new_rules_repeat_only_the_calls_that_changed() {
    run(async {
        let rig = Rig::new(&format!("coalesce = true\n{COLORS}"));
        rig.red(r#""value":3"#).await;
        let edited = COLORS
            .replace("/square", "/cube")
            .replace(r#", { key = "{{key}}:is_prime", value = "calls.is_prime" }"#, "");
        rig.set_rules(&format!("coalesce = true\n{edited}")).await;
        rig.red(r#""value":3"#).await.is("changed", "/cube 3", "-red:is_prime");
    });
}

#[test]
fn bad_records_are_dead_with_their_cause() {
    run(async {
        let rig = Rig::with(COLORS, |settings| settings.limits.max_record = bytesize::ByteSize(500));
        for (payload, cause) in [
            ("{\"color\": ".to_owned(), "not valid JSON, at byte 10"),
            ("[1]".into(), "a list, not a JSON object"),
            ("{}".into(), "no key: the field `record.color` is missing"),
            (r#"{"color": []}"#.into(), "no key: it is a list"),
            (format!(r#"{{"a":{}1{}}}"#, "[".repeat(200), "]".repeat(200)), "nested deeper than 100"),
            (" ".repeat(501), "limits.max_record is 500"),
        ] {
            let seen = rig.take(&payload).await.is("dead", "", "");
            assert!(seen.cause.contains(cause), "{}", seen.cause);
        }
    });
}

#[test]
fn keys_are_text_and_optional_where_the_rules_need_none() {
    run(async {
        let rig = Rig::new("watch = ['v']");
        rig.take("\u{feff} {\"color\": 1}\r\n").await.is("changed", "", "");
        rig.take(r#"{"color": "1"}"#).await.is("unchanged", "", "");
        let rig = Rig::with("output = \"{'id': record.id}\"", with_sink);
        for _ in 0..2 {
            assert_eq!(rig.take(r#"{"id": 1.0}"#).await.is("changed", "", "").rows, [r#"{"id":1.0}"#]);
        }
    });
}

#[test]
fn a_hole_stays_inside_its_url_segment() {
    run(async {
        let rig = Rig::new(
            "calls.c = { endpoint = 'api', path = '/u/{{record.id}}/x', query = { 'q&' = 'record.id', no = 'null' } }",
        );
        rig.api.answer(|_| reply(1, 200, "1"));
        rig.red(r#""id":"../a?b#é ""#).await.is(
            "changed",
            "/u/..%2Fa%3Fb%23%C3%A9%20/x?q%26=..%2Fa%3Fb%23%C3%A9%20",
            "",
        );
        for id in ["..", ".", ""] {
            assert!(rig.red(&format!(r#""id":"{id}""#)).await.is("dead", "", "").cause.contains("path segment"));
        }
    });
}

#[test]
fn a_request_made_by_walking_a_map_is_sent_once() {
    run(async {
        let rig = Rig::new(&ECHO.replace("'record.value'", "'record.tags.filter(k, record.tags[k]).size()'"));
        let tags: Vec<_> = (0..20).map(|n| format!(r#""t{n}":true"#)).collect();
        rig.red(&format!(r#""tags":{{{}}}"#, tags.join(","))).await.is("changed", "/c 20", "red=20");
    });
}
