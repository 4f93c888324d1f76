//! Debezium's change events, with or without Kafka Connect's `{"schema", "payload"}` wrapper.

use sluicebox_actors::rules::json;

use super::Fault;
use super::connect::{Decimals, valid};
use super::wrapper::Wrappers;

#[derive(Debug, PartialEq)]
pub enum Event {
    /// A row that was created, updated or read by a snapshot.
    Row {
        op: String,
        after: String,
    },
    /// With the row as far as the database kept it.
    Delete {
        before: Option<String>,
    },
    Tombstone,
    /// What it is, in words.
    Housekeeping(&'static str),
}

pub fn event(wrappers: &mut Wrappers, event: &[u8]) -> Result<Event, Fault> {
    let not_an_event = |cause: &dyn std::fmt::Display| format!("not a Debezium change event: {cause}");
    let (text, decimals) = wrappers.unwrap(event).map_err(|error| not_an_event(&error))?;
    let (mut op, mut before, mut after) = (None, None, None);
    let note = |name, place| {
        let part = match &*json::unquote(name) {
            "op" => &mut op,
            "before" => &mut before,
            "after" => &mut after,
            _ => return,
        };
        *part = Some(&text[place]).filter(|value: &&str| *value != "null");
    };
    let whole = json::scan(text, note).map_err(|error| not_an_event(&error))?;
    // Some converters write a tombstone as `null`.
    if whole == "null" {
        return Ok(Event::Tombstone);
    }
    let row = |name, row: &str| match row.starts_with('"') {
        // MongoDB's connector writes the document as a string.
        true => valid(&json::unquote(row)).map(String::from).map_err(|fault| format!("`{name}`: {fault}")),
        false => Decimals::rewrite(decimals.as_deref().and_then(|event| event.member(name)), row),
    };
    let op = op.filter(|op| op.starts_with('"')).map(json::unquote);
    match (op.as_deref(), after) {
        (Some("d"), _) => Ok(Event::Delete { before: before.map(|before| row("before", before)).transpose()? }),
        (Some(op @ ("c" | "u" | "r")), Some(after)) => Ok(Event::Row { op: op.into(), after: row("after", after)? }),
        (Some("m"), _) => Ok(Event::Housekeeping("a Debezium logical message")),
        (Some("t"), _) => Err("a Debezium truncate names no row, so no key was erased".into()),
        (Some(op), _) => Err(format!("a Debezium event with op `{op:.8}` and no row to apply")),
        (None, _) => housekeeping(whole).map(Event::Housekeeping).ok_or_else(|| {
            not_an_event(&"it has no `op`; for flattened events and other connectors, set `envelope = \"connect\"`")
        }),
    }
}

/// Recognises what Debezium writes besides changes. A flattened row must not pass for one of these.
fn housekeeping(event: &str) -> Option<&'static str> {
    let names: Vec<_> = json::members(event).map(|(name, _)| json::unquote(name)).collect();
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let has_source = || json::member(event, "source").is_some_and(|source| source.starts_with('{'));
    if has("ts_ms") && names.iter().all(|name| matches!(&**name, "ts_ms" | "ts_us" | "ts_ns")) {
        Some("a Debezium heartbeat")
    } else if (has("ddl") || has("tableChanges")) && has_source() {
        Some("a Debezium schema change")
    } else if has("id") && matches!(json::member(event, "status"), Some("\"BEGIN\"" | "\"END\"")) {
        has("data_collections").then_some("a Debezium transaction boundary")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn after(wrappers: &mut Wrappers, text: &str) -> String {
        let Ok(Event::Row { after, .. }) = event(wrappers, text.as_bytes()) else { panic!("no row in {text}") };
        after
    }

    #[test]
    fn the_row_is_passed_on_digit_for_digit() {
        let row = r#"{"id":9007199254740993,"x":0.10000000000000000001,"payload":1,"schema":2}"#;
        let event = format!(r#"{{"before":null,"after":{row},"source":{{"lsn":1}},"op":"c"}}"#);
        assert_eq!(after(&mut Wrappers::default(), &event), row);
        assert_eq!(after(&mut Wrappers::default(), &json!({"op": "c", "after": row}).to_string()), row);
        assert_eq!(after(&mut Wrappers::default(), &format!(r#"{{"payload": {event}, "schema": null}}"#)), row);
    }

    #[test]
    fn decimals_are_decoded_where_the_schema_says_how() {
        let decimal = |field| json!({"field": field, "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "4"}});
        let fields = json!([
            decimal("price"), decimal("none"), decimal("numeric"),
            {"field": "any", "name": "io.debezium.data.VariableScaleDecimal"},
            {"field": "list", "items": decimal("")},
        ]);
        let schema = json!({"fields": [{"field": "after", "fields": fields}]});
        let mut wrappers = Wrappers::default();
        for id in [1, 2] {
            let row = json!({"id": id, "price": "AY/J", "none": null, "numeric": 1.5, "any": {"scale": 1, "value": "/w=="}, "list": ["AQ==", null], "blob": "AY/J"});
            assert_eq!(
                after(&mut wrappers, &json!({"schema": schema, "payload": {"op": "u", "after": row}}).to_string()),
                format!(
                    r#"{{"id":{id},"price":10.2345,"none":null,"numeric":1.5,"any":-0.1,"list":[0.0001,null],"blob":"AY/J"}}"#
                )
            );
        }
        let key = json!({"schema": {"fields": [decimal("id")]}, "payload": {"id": "AQ=="}}).to_string();
        assert_eq!(wrappers.key(key.as_bytes()).unwrap(), br#"{"id":0.0001}"#);
        assert_eq!(wrappers.key(b"plain text"), None);
    }

    #[test]
    fn events_without_a_row_erase_or_say_why_not() {
        let read = |text: &str| event(&mut Wrappers::default(), text.as_bytes());
        assert_eq!(read(r#"{"op":"d","after":null}"#), Ok(Event::Delete { before: None }));
        assert_eq!(read(r#"{"schema":null,"payload":null}"#), Ok(Event::Tombstone));
        assert!(read(r#"{"op":"t"}"#).unwrap_err().contains("truncate"));
        assert!(read("{").unwrap_err().starts_with("not a Debezium change event"));
        for row in [r#"{"id":1,"ts_ms":1}"#, r#"{"ddl":"x","source":"web"}"#, r#"{"id":1,"status":"END"}"#, "{}"] {
            assert!(read(row).unwrap_err().contains("no `op`"), "{row}");
        }
    }
}
