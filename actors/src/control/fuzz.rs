//! Control messages, and the stored document that they change.

use chrono::DateTime;

use super::command::Command;
use super::document::Document;
use crate::flow::gate::Gate;
use crate::fuzz::{self, Rng, pick};
use crate::port::Origin;
use crate::rules::Rules;

const RULES: &str = r#"{"state": "PAUSED", "rules": {"watch": ["a.b"], "filter": "record.a != 1",
    "calls": {"c": {"endpoint": "api", "path": "/{{key}}", "cache": "1h", "query": {"q": "record.b"}},
              "d": {"endpoint": "api", "body": "calls.c", "batch": {"max_bytes": "1 MB", "wait": "5ms"}}},
    "writes": [{"key": "k:{{key}}", "fields": {"f": "calls.d"}, "ttl": "1h"}]}}"#;

#[test]
fn a_damaged_message_opens_no_gate_and_what_it_sets_can_be_stored() {
    let context = crate::testing::context(&crate::testing::settings(""));
    let make = |rng: &mut Rng| {
        let message = pick(rng, &["PAUSED", "\"paused\"", r#"{"state": "PAUSED"}"#, RULES, RULES, RULES]);
        fuzz::mutate_text(rng, message)
    };
    fuzz::run(3000, make, |message| {
        let command = Command::parse(message.as_bytes());
        assert!(matches!(command.gate, None | Some(Gate::Paused)));
        assert!(command.gate.is_some() || command.rules.is_some() || command.error.is_some());
        let (mut document, origin) = (Document::default(), Origin { log: 1, ..Origin::default() });
        document.hear(origin, command.clone(), &context, DateTime::UNIX_EPOCH);
        assert!(document.has_heard(&origin));
        // Every instance must read back the rules that this one checked.
        assert_eq!(serde_json::from_str::<Document>(&serde_json::to_string(&document).unwrap()).unwrap(), document);
        command.rules.is_some_and(|rules| Rules::compile(&rules, &context).is_ok())
    });
}
