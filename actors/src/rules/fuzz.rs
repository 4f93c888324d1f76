//! The record scanner against serde_json, templates, `watch` paths, and positions.

use serde_json::Value as Tree;

use super::expr::{Compiler, Root, Scope};
use super::input::Delivery;
use super::json::{self, JsonError};
use super::message::Message;
use super::record::{Record, Spans};
use super::template::Template;
use super::value::Value;
use crate::fuzz::{self, NAMES, Rng, meaning, pick};
use crate::rules::message::{Offset, Partition};
use crate::testing::compile_with;

fn tree(json: &str) -> Tree {
    serde_json::from_str(json).unwrap()
}

/// The tree that `children`, `members` and `unquote` find.
fn walk(json: &str) -> Tree {
    match json.as_bytes()[0] {
        b'[' => json::children(json).map(walk).collect(),
        b'{' => json::members(json).map(|(name, value)| (json::unquote(name), walk(value))).collect(),
        b'"' => json::unquote(json).into(),
        _ => tree(json),
    }
}

fn record(text: &str, compiler: &Compiler) -> Record {
    let mut record = Record::bare(Message::new(Partition(1), Offset(2), 3, Some(b"key"), Some(text.into())));
    record.parse(&compiler.fields).unwrap();
    record
}

#[test]
fn the_scanner_agrees_with_serde_json() {
    let make = |rng: &mut Rng| {
        let valid = fuzz::json(rng, 3);
        fuzz::mutate_text(rng, &valid)
    };
    fuzz::run(10_000, make, |text| {
        let mut members = serde_json::Map::new();
        let mut places = Vec::new();
        let (json, expected) = match (json::scan(text, |name, at| places.push((name, at))), serde_json::from_str(text))
        {
            (Ok(json), Ok::<Tree, _>(expected)) => (json, expected),
            (Err(JsonError::Syntax(at)), Err(_)) if at <= text.len() => return false,
            // The scanner keeps digits as text, so no number is too large for it.
            (Ok(_), Err(error)) if error.to_string().contains("out of range") => return false,
            disagreement => panic!("{disagreement:?}"),
        };
        assert_eq!((json, &walk(json)), (text.trim_ascii(), &expected));
        members.extend(places.into_iter().map(|(name, at)| (json::unquote(name).into(), tree(&text[at]))));
        assert_eq!(members, expected.as_object().cloned().unwrap_or_default());
        let compact = Value::json(json).to_json();
        assert_eq!((tree(&compact), json::digest(&compact)), (expected, json::digest(json)));
        assert!(!compact.contains('\n'));
        assert_eq!(tree(&Value::Text(text.into()).to_json()), **text);
        true
    });
}

#[test]
fn the_scanner_agrees_with_serde_json_on_long_lists_of_numbers() {
    let list = |rng: &mut fastrand::Rng| {
        let gap = fuzz::pick(rng, &[",", ", ", ",\n    "]);
        let numbers = Vec::from_iter((0..60).map(|_| format!("{:.*}", rng.usize(1..12), rng.f64() * 4.0 - 2.0)));
        let mut list = format!("[{}]", numbers.join(gap));
        for _ in 0..rng.usize(..3) {
            let at = rng.usize(..list.len());
            list.replace_range(
                at..at + rng.usize(..2),
                fuzz::pick(rng, &["", ",", ".", "-", " ", "0", "7", "]", "e-"]),
            );
        }
        list
    };
    fuzz::run(5000, list, |list| {
        let is_valid = serde_json::from_str::<serde::de::IgnoredAny>(list).is_ok();
        assert_eq!(json::scan(list, |_, _| ()).is_ok(), is_valid);
        is_valid
    });
}

#[test]
fn a_skim_finds_the_key_and_fingerprint_that_admission_does() {
    let rules = [None, Some("record.a"), Some("record.a.b")].map(|key| {
        let rules = "watch = ['b']\nwrites = [{ key = 'at:{{key}}', value = 'record.c' }]";
        compile_with(rules, |settings| settings.key = key.map(Into::into)).unwrap()
    });
    let make = |rng: &mut Rng| {
        let valid = fuzz::object(rng, 2).trim().as_bytes().to_vec();
        let payload = if rng.u8(..4) == 0 { fuzz::mutate(rng, &valid) } else { valid };
        let key = pick(rng, &[None, Some(&b"key"[..]), Some(b"\xff"), Some(b"\0keyless:1")]);
        (rng.usize(..rules.len()), key, payload)
    };
    fuzz::run(10_000, make, |(which, key, payload)| {
        let (rules, message) = (&rules[*which], Message::new(Partition(1), Offset(2), 3, *key, Some(payload.clone())));
        assert!(rules.can_skim());
        let Some(skimmed) = rules.skim(&message, payload, &mut Spans::default()) else { return false };
        let (key, input) = rules.admit(message, Delivery::Stream);
        assert_eq!(key.and_then(|key| Some((key.clone(), rules.repeat_fingerprint(&key, &input)?))), Some(skimmed));
        true
    });
}

#[test]
fn values_are_equal_when_their_meanings_are() {
    let make = |rng: &mut Rng| [fuzz::json(rng, 1), fuzz::json(rng, 1)];
    fuzz::run(10_000, make, |[a, b]| {
        let (ours, respelled) = (Value::json(a), meaning(&tree(a)).to_string());
        assert!(ours.equals(&Value::json(&respelled)));
        let same = meaning(&tree(a)) == meaning(&tree(b));
        assert_eq!((ours.equals(&Value::json(b)), ours.digest() == json::digest(b)), (same, same));
        true
    });
}

#[test]
fn a_watched_path_finds_what_a_json_pointer_finds() {
    let make = |rng: &mut Rng| {
        let names: Vec<_> = (0..rng.usize(1..4)).map(|_| pick(rng, &NAMES)).collect();
        (
            fuzz::mutate_text(rng, &names.join(".")),
            format!("{}{}", pick(rng, &["", " ", "\u{feff}"]), fuzz::object(rng, 2)),
        )
    };
    fuzz::run(10_000, make, |(dotted, text)| {
        let mut compiler = Compiler::default();
        let Ok(path) = compiler.watched(dotted) else { return false };
        let (record, whole) = (record(text, &compiler), tree(text.trim_start_matches('\u{feff}')));
        let found = path.find(&Scope { record: Some(&record), ..Scope::default() });
        let expected = dotted.split('.').try_fold(&whole, |value, name| value.get(name));
        assert_eq!(found.map(|value| tree(&value.to_json())).as_ref(), expected);
        expected.is_some()
    });
}

#[test]
fn a_template_is_its_text_with_each_hole_filled() {
    const TEXTS: [&str; 8] = ["", "a:", "é", "}", "}}", "'", "{ ", "\\"];
    const HOLES: [(&str, &str); 11] = [
        ("key", "red"),
        (" 1 + 1 ", "2"),
        ("'}}'", "}}"),
        (r#""'{{""#, "'{{"),
        (r"'\'}}'", "'}}"),
        (r"r'\'", r"\"),
        (r"string(bR'\')", r"\"),
        ("'''it's }}'''", "it's }}"),
        ("'' + key", "red"),
        (" {'a': {'b': key}}", r#"{"a":{"b":"red"}}"#),
        (" {'a-b': 1}.`a-b`", "1"),
    ];
    let render = |source: &str| {
        let template = Template::compile(source, &mut Compiler::default(), &[Root::Key]).ok()?;
        template.render(&Scope { key: Some("red"), ..Scope::default() }).ok()
    };
    let make = |rng: &mut Rng| {
        let (mut source, mut expected) = (String::new(), String::new());
        for _ in 0..rng.usize(1..4) {
            let (before, (hole, filled), after) = (pick(rng, &TEXTS), pick(rng, &HOLES), pick(rng, &TEXTS));
            let brace = pick(rng, &["", "{"]);
            source += &format!("{before}{brace}{{{{{hole}}}}}{after}");
            expected += &format!("{before}{brace}{filled}{after}");
        }
        (fuzz::mutate_text(rng, &source), source, expected)
    };
    fuzz::run(5000, make, |(damaged, source, expected)| {
        assert_eq!(render(source).as_deref(), Some(expected.as_str()));
        render(damaged).is_some()
    });
}

#[test]
fn a_damaged_position_is_refused_or_reads_back() {
    use crate::flow::position::Position;
    let stored = r#"{"topic_id":7,"truncations":0,"finished":[[0,10],[12,14]],"skipped":[[3,5]],"replay_end":0}"#;
    fuzz::run(
        10_000,
        |rng| fuzz::mutate_text(rng, stored),
        |text| {
            let Ok(mut position) = serde_json::from_str::<Position>(text) else { return false };
            assert_eq!(serde_json::from_str::<Position>(&serde_json::to_string(&position).unwrap()).unwrap(), position);
            position.reconcile(7, Offset(2)..Offset(13));
            assert!(position.offset() >= Offset(2) && position.end() <= Offset(13));
            true
        },
    );
}
