//! The decision, record by record.

use std::collections::BTreeMap;

use super::decide::{CallResult, Change, Decision, Outcome};
use super::input::{Delivery, Input, Owner};
use super::message::Message;
use super::request::Response;
use super::state::{CallFailure, State};
use super::write::{self, Write};
use super::*;
use crate::testing::{COLORS, color, message};

fn compile(rules: &str, key: Option<&str>, hash_tags: bool) -> Result<Rules, Invalid> {
    let setting = CompileContext {
        key: KeyRule::compile(key)?,
        endpoints: vec!["api".into()],
        hash_tags,
        has_sinks: true,
        keyless_only: false,
        max_record_bytes: 500,
    };
    Rules::compile(&toml::from_str(rules).unwrap(), &setting)
}

/// Runs records one at a time. Its API echoes each request, and refuses those that hold `13`.
struct Bench {
    rules: Rules,
    states: BTreeMap<String, Vec<u8>>,
    offset: i64,
}

#[derive(Debug, Default)]
struct Seen {
    outcome: &'static str,
    requests: Vec<String>,
    writes: Vec<String>,
    row: Option<String>,
    cause: String,
}

impl Bench {
    fn new(rules: &str) -> Self {
        Self { rules: compile(rules, Some("record.color"), false).unwrap(), states: BTreeMap::new(), offset: 0 }
    }

    fn red(&mut self, fields: &str) -> Seen {
        self.offset += 1;
        self.take(message(self.offset, &format!(r#"{{"color":"red",{fields}}}"#)), Delivery::Stream)
    }

    fn take(&mut self, message: Message, delivery: Delivery) -> Seen {
        let (owner, input) = self.rules.admit(message, delivery);
        self.work(if let Owner::Key(key) = owner { Some(key.to_string()) } else { None }, input)
    }

    fn work(&mut self, key: Option<String>, mut input: Input) -> Seen {
        // Through the stored form each time, as after an eviction.
        let mut state = key
            .as_ref()
            .and_then(|key| self.states.get(key))
            .map(|bytes| State::decode(bytes).unwrap())
            .unwrap_or_default();
        let (mut seen, mut answers) = (Seen::default(), Vec::new());
        self.rules.prepare(&mut state, &mut input);
        let (change, mut writes) = loop {
            match self.rules.decide(key.as_deref(), &state, &input, &answers) {
                Decision::Duplicate => return Seen { outcome: "duplicate", ..seen },
                Decision::Unchanged => break ((seen.outcome = "unchanged", Change::Advance).1, Vec::new()),
                Decision::CallRequest(asks) => answers.extend(asks.into_iter().map(|ask| {
                    let body = ask.request.body.unwrap_or_default();
                    seen.requests
                        .push(format!("{} {}", ask.request.target, String::from_utf8_lossy(&body)).trim().into());
                    let reply = match &*body {
                        b"13" => Err(CallFailure { cause: "refused".into(), poison: false }),
                        body => Ok(self.rules.calls[ask.call].keep(Response::parse(200, true, body).unwrap()).unwrap()),
                    };
                    CallResult { input: ask.input, reply, at_ms: 0 }
                })),
                Decision::Verdict(verdict) => {
                    (seen.outcome, seen.row) = (Outcome::NAMES[verdict.outcome as usize], verdict.row.flatten());
                    seen.cause = verdict.death.map(|death| death.cause).unwrap_or_default();
                    break (verdict.change, verdict.writes);
                }
            }
        };
        self.rules.apply(&mut state, input, change);
        write::renew(&state.written, &mut writes);
        self.states.extend(key.map(|key| (key, state.encode())));
        let describe = |write| match write {
            Write::Set { key, value, ttl } => {
                format!("{key}={}{}", String::from_utf8_lossy(&value), ttl.map_or("", |_| " ttl"))
            }
            Write::SetField { key, field, value } => format!("{key}.{field}={}", String::from_utf8_lossy(&value)),
            Write::Delete { key } => format!("-{key}"),
            Write::DeleteField { key, field } => format!("-{key}.{field}"),
            Write::Expire { key, ttl } => format!("{key} expires {ttl:?}"),
        };
        Seen { writes: writes.into_iter().map(describe).collect(), ..seen }
    }
}

impl Seen {
    #[track_caller]
    fn is(self, outcome: &str, requests: &[&str], writes: &[&str]) -> Self {
        assert_eq!(
            (self.outcome, self.requests.join(", "), self.writes.join(", ")),
            (outcome, requests.join(", "), writes.join(", ")),
            "{}",
            self.cause
        );
        self
    }
}

#[test]
fn the_colors_table() {
    let mut bench = Bench::new(COLORS);
    bench.red(r#""value":3"#).is("changed", &["/is_prime 3", "/square 3"], &["red:square=3", "red:is_prime=3"]);
    bench.red(r#""value":7"#).is("changed", &["/is_prime 7", "/square 7"], &["red:square=7", "red:is_prime=7"]);
    let row = bench.red("\n\"value\": 7, \"square\": 0").is("unchanged", &[], &[]).row;
    assert_eq!(row.unwrap(), r#"{"color":"red","value":7,"is_prime":7,"square":7}"#);
    let row = bench.red(r#""value":4"#).is("cleared", &[], &["-red:square", "-red:is_prime"]).row;
    assert_eq!(row.unwrap(), r#"{"color":"red","value":4}"#);
    assert_eq!(bench.red(r#""value":7"#).requests.len(), 2);
}

#[test]
fn watched_fields_compare_by_meaning() {
    let mut bench = Bench::new("watch = ['a.b']\ncalls.c = { endpoint = 'api' }");
    let fields = [
        (r#""a":{}"#, 1),
        (r#""z":1"#, 0),
        (r#""a":{"b":null}"#, 1),
        (r#""a":{"b":7}"#, 1),
        (r#""a":{"c":1,"b":7.0}"#, 0),
        (r#""a":{"b":{"x":1,"y":2}}"#, 1),
        (r#""a":{"b":{"y":2,"x":1}}"#, 0),
        (r#""a":{"b":9007199254740992}"#, 1),
        (r#""a":{"b":9007199254740993}"#, 1),
        (r#""a":{"b":0.12345678901234567}"#, 1),
        (r#""a":{"z":0,"b":0.12345678901234567}"#, 0),
    ];
    for (fields, calls) in fields {
        assert_eq!(bench.red(fields).requests.len(), calls, "{fields}");
    }
}

#[test]
fn a_failed_call_deletes_what_depends_on_it_and_is_made_again() {
    let mut bench = Bench::new(
        "calls.a = { endpoint = 'api', path = '/a', body = 'record.a' }
         calls.b = { endpoint = 'api', path = '/b', body = 'calls.a + 1' }
         writes = [{ key = '{{key}}', fields = { a = 'calls.a', b = 'calls.b', own = 'record.a' } }]",
    );
    bench.red(r#""a":1"#).is("changed", &["/a 1", "/b 2"], &["red.a=1", "red.b=2", "red.own=1"]);
    let seen = bench.red(r#""a":13"#).is("dead", &["/a 13"], &["-red.a", "-red.b", "red.own=13"]);
    assert_eq!((seen.cause.as_str(), seen.row), ("call `a`: refused", None));
    bench.red(r#""a":13"#).is("dead", &["/a 13"], &[]);
    // The later call's input is again that of its latest success.
    bench.red(r#""a":1"#).is("changed", &["/a 1"], &["red.a=1", "red.b=2", "red.own=1"]);
    let seen = bench.red(r#""z":1"#).is("dead", &[], &["-red.a", "-red.b", "-red.own"]);
    assert_eq!(seen.cause, "calls.a: the field `record.a` is missing");
}

#[test]
fn when_and_result_spare_calls() {
    let mut bench = Bench::new(
        "calls.a = { endpoint = 'api', path = '/a', body = 'record.a', when = 'has(record.a)', result = 'response.body / 10' }
         calls.b = { endpoint = 'api', path = '/b', body = 'calls.a' }
         writes = [{ key = '{{key}}', value = 'calls.a' }]",
    );
    bench.red(r#""a":21"#).is("changed", &["/a 21", "/b 2"], &["red=2"]);
    bench.red(r#""a":22"#).is("changed", &["/a 22"], &[]);
    bench.red(r#""z":1"#).is("changed", &["/b null"], &["-red"]);
    bench.red(r#""a":22"#).is("changed", &["/b 2"], &["red=2"]);
}

#[test]
fn writes_follow_their_names_and_renew_their_ttl() {
    let mut bench = Bench::new(
        "writes = [{ key = 'by:{{record.mail}}', value = 'key' }, { key = 'h:{{key}}', fields = { v = 'record.v' }, ttl = '1s' }]",
    );
    bench.red(r#""mail":"a","v":[1, 2.50]"#).is(
        "changed",
        &[],
        &["by:a=red", "h:red.v=[1,2.50]", "h:red expires Some(1s)"],
    );
    bench.red(r#""mail":"a","v":[1, 2.50]"#).is("unchanged", &[], &["h:red.v=[1,2.50]", "h:red expires Some(1s)"]);
    bench.red(r#""mail":"b","v":null"#).is("changed", &[], &["-by:a", "by:b=red", "-h:red.v"]);
    let mut bench = Bench::new("writes = [{ key = '{{record.name}}', value = '1' }]");
    assert!(bench.red(r#""name":"sluicebox:x""#).is("dead", &[], &[]).cause.contains("reserved"));
}

#[test]
fn new_rules_repeat_only_the_calls_that_changed() {
    let mut bench = Bench::new(COLORS);
    bench.red(r#""value":3"#);
    let edited =
        COLORS.replace("/square", "/cube").replace(r#", { key = "{{key}}:is_prime", value = "calls.is_prime" }"#, "");
    bench.rules = Bench::new(&edited).rules;
    bench.red(r#""value":3"#).is("changed", &["/cube 3"], &["-red:is_prime"]);
}

#[test]
fn order_replays_and_repairs() {
    let mut bench = Bench::new(
        "filter = 'record.value > 0'
         calls.c = { endpoint = 'api', path = '/c', body = 'record.value' }
         writes = [{ key = '{{key}}', value = 'calls.c - (previous == null ? 0 : previous.value)' }]",
    );
    bench.take(color(1, "red", 2), Delivery::Stream);
    bench.take(color(2, "red", 0), Delivery::Stream).is("filtered", &[], &[]);
    bench.take(color(3, "red", 9), Delivery::Stream).is("changed", &["/c 9"], &["red=7"]);
    bench.take(color(1, "red", 2), Delivery::Stream).is("duplicate", &[], &[]);
    let row = bench.take(color(1, "red", 2), Delivery::Replay).is("late", &["/c 2"], &[]).row;
    assert_eq!(row.unwrap(), r#"{"color":"red","value":2,"c":2}"#);
    bench.take(color(3, "red", 9), Delivery::Replay).is("unchanged", &[], &["red=7"]);
    bench.work(Some("red".into()), Input::refresh()).is("changed", &["/c 9"], &["red=7"]);
    bench.work(Some("red".into()), Input::erase()).is("cleared", &[], &["-red"]);
    bench.take(color(3, "red", 9), Delivery::Replay).is("late", &["/c 9"], &[]);
}

#[test]
fn a_tombstone_erases_only_a_key_whose_last_record_had_its_message_key() {
    let mut bench = Bench::new("writes = [{ key = '{{key}}', value = '1' }]");
    let keyed = |message: Message, key: &str| Message { key: Some(key.as_bytes().into()), ..message };
    let tombstone = |offset| keyed(Message { payload: None, ..message(offset, "") }, "red");
    bench.take(keyed(color(1, "red", 1), "other"), Delivery::Stream);
    bench.take(tombstone(2), Delivery::Stream).is("filtered", &[], &[]);
    bench.take(keyed(color(3, "red", 1), "red"), Delivery::Stream);
    bench.take(tombstone(4), Delivery::Stream).is("cleared", &[], &["-red"]);
    assert!(State::decode(&bench.states["red"]).unwrap().latest.is_none());
    bench.take(color(3, "red", 1), Delivery::Replay).is("late", &[], &[]);
}

#[test]
fn bad_records_are_dead_with_their_cause() {
    let mut bench = Bench::new(COLORS);
    for (payload, cause) in [
        ("{\"color\": ".to_owned(), "not valid JSON, at byte 10"),
        ("[1]".into(), "a list, not a JSON object"),
        ("{}".into(), "no key: the field `record.color` is missing"),
        (r#"{"color": []}"#.into(), "no key: it is a list"),
        (format!(r#"{{"a":{}1{}}}"#, "[".repeat(200), "]".repeat(200)), "nested deeper than 100"),
        (" ".repeat(501), "limits.max_record is 500"),
    ] {
        let seen = bench.take(message(1, &payload), Delivery::Stream).is("dead", &[], &[]);
        assert!(seen.cause.contains(cause), "{}", seen.cause);
    }
}

#[test]
fn keys_are_text_and_optional_where_the_rules_need_none() {
    let mut bench = Bench::new("watch = ['v']");
    bench.take(message(1, "\u{feff} {\"color\": 1}\r\n"), Delivery::Stream).is("changed", &[], &[]);
    bench.take(message(2, r#"{"color": "1"}"#), Delivery::Stream).is("unchanged", &[], &[]);
    let mut bench = Bench::new("output = \"{'id': record.id}\"");
    for offset in 1..3 {
        let row = bench.take(message(offset, r#"{"id": 1.0}"#), Delivery::Stream).is("changed", &[], &[]).row;
        assert_eq!(row.unwrap(), r#"{"id":1.0}"#);
    }
}

#[test]
fn a_hole_stays_inside_its_url_segment() {
    let mut bench = Bench::new(
        "calls.c = { endpoint = 'api', path = '/u/{{record.id}}/x', query = { 'q&' = 'record.id', no = 'null' } }",
    );
    bench.red(r#""id":"../a?b#é ""#).is("changed", &["/u/..%2Fa%3Fb%23%C3%A9%20/x?q%26=..%2Fa%3Fb%23%C3%A9%20"], &[]);
    for id in ["..", ".", ""] {
        assert!(bench.red(&format!(r#""id":"{id}""#)).is("dead", &[], &[]).cause.contains("path segment"));
    }
}

const STORED_RULES: &str = "watch = ['value']
    calls.c = { endpoint = 'api', path = '/c', body = 'record.value' }
    writes = [{ key = '{{key}}', value = 'calls.c' }, { key = 'h:{{key}}', fields = { f = 'previous.value' }, ttl = '1s' }]";

/// What format 1 stores after `red` was 3 and then 7. It must open, and repeat no call, in every later release.
const STORED: &str = "AQEBAAQEAQAEAQAEBAAAABl7ImNvbG9yIjoicmVkIiwidmFsdWUiOjd9AQACAQACAgAAABl7ImNvbG9yIjoicmVkIiwidmFsdWUiOjN9x565/JTFzNH3AQEBY+u357aLmou7Qqdc1bfB/wnRrN6aNm9geBkAAAE3AQABAgNyZWQAAvqLisHboLT3BgVoOnJlZAEBZgMBMwEA";

fn stored() -> Vec<u8> {
    base64::Engine::decode(&base64::prelude::BASE64_STANDARD, STORED).unwrap()
}

#[test]
fn state_of_format_1_opens_and_repeats_no_call() {
    let mut bench = Bench::new(STORED_RULES);
    bench.red(r#""value":3"#);
    bench.red(r#""value":7"#);
    assert_eq!(base64::Engine::encode(&base64::prelude::BASE64_STANDARD, &bench.states["red"]), STORED);
    let mut bench = Bench { offset: 2, states: [("red".into(), stored())].into(), ..Bench::new(STORED_RULES) };
    bench.red(r#""value":7.0"#).is("changed", &[], &["h:red.f=7", "h:red expires Some(1s)"]);
}

#[test]
fn damaged_state_is_refused_or_harmless() {
    assert!(State::decode(&[2]).unwrap_err().contains("has format 2"));
    let (mut rng, mut bench, mut opened) = (fastrand::Rng::with_seed(4), Bench::new(STORED_RULES), 0);
    for _ in 0..5000 {
        let mut bytes = stored();
        let at = rng.usize(..bytes.len());
        if rng.bool() {
            bytes[at] = rng.u8(..)
        } else {
            bytes.truncate(at)
        }
        if State::decode(&bytes).is_ok() {
            bench.states.insert("red".into(), bytes);
            assert!(!bench.red(r#""value":7"#).outcome.is_empty());
            opened += 1;
        }
    }
    assert!((100..4000).contains(&opened), "{opened}");
}
