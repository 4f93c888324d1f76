//! Debezium's placeholder for a large column that the database left out of an update, since it did not change.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::json;
use super::message::Message;

/// As text, as bytes, and as a UUID.
const UNAVAILABLE: [&str; 3] = [
    "__debezium_unavailable_value",
    "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==",
    "b68a35a7-17ad-35b3-af2a-ae46edb4545a",
];

/// One of these occurs in every form of the placeholder. The last is for a list of its bytes.
static HINTS: LazyLock<[Finder<'static>; 4]> =
    LazyLock::new(|| [UNAVAILABLE[0], UNAVAILABLE[1], UNAVAILABLE[2], "[95"].map(Finder::new));

/// False only if there is certainly none in `bytes`, which may be many payloads at once.
#[inline]
pub fn may_occur_in(bytes: &[u8]) -> bool {
    HINTS.iter().any(|hint| hint.find(bytes).is_some())
}

/// Notes which fields of the payload hold the placeholder, so that they keep their values of the previous record.
#[inline]
pub fn mark(message: &mut Message) {
    let Some(payload) = &message.payload else { return };
    if may_occur_in(payload) {
        let fields = fields_in(payload);
        if !fields.is_empty() {
            message.extra_mut().unavailable = fields;
        }
    }
}

fn fields_in(payload: &[u8]) -> Vec<String> {
    let row = str::from_utf8(payload).ok().and_then(|text| json::scan(text, |_, _| ()).ok()).unwrap_or_default();
    let left_out = json::members(row).filter(|(_, value)| is_placeholder(value));
    left_out.map(|(name, _)| json::unquote(name).into()).collect()
}

fn is_placeholder(value: &str) -> bool {
    let is_mark = |text: &str| text.starts_with('"') && UNAVAILABLE.contains(&&*json::unquote(text));
    // An hstore holds it as both name and value, as a map or as JSON in a string.
    let hstore = || format!(r#"{{"{0}":"{0}"}}"#, UNAVAILABLE[0]);
    match value.as_bytes().first() {
        Some(b'"') => is_mark(value) || json::unquote(value) == hstore(),
        Some(b'{') => value == hstore(),
        // An array holds it as its one item, or if it is of numbers as one for each byte.
        Some(b'[') => {
            json::children(value).map(is_mark).eq([true])
                || json::children(value)
                    .map(|item| item.parse().ok())
                    .eq(UNAVAILABLE[0].bytes().map(|byte| Some(f64::from(byte))))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rules::message::{Offset, Partition};

    #[test]
    fn only_a_whole_placeholder_marks_a_column_unavailable() {
        let mark = "__debezium_unavailable_value";
        let row = json!({
            "text": mark, "tags": [mark], "ints": mark.as_bytes(), "blob": "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==",
            "doubles": Vec::from_iter(mark.bytes().map(f64::from)), "uuids": ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"],
            "map": {mark: mark}, "hstore": json!({mark: mark}).to_string(),
            "note": format!("about {mark}"), "two": [mark, mark], "short": [95, 95], "empty": [],
        });
        let marked = |payload: String| {
            let mut message = Message::new(Partition(0), Offset(0), 0, None, Some(payload.into()));
            super::mark(&mut message);
            message.extra.map(|extra| extra.unavailable).unwrap_or_default()
        };
        let fields = ["text", "tags", "ints", "blob", "doubles", "uuids", "map", "hstore"];
        assert_eq!(marked(row.to_string()), fields);
        for field in fields {
            assert_eq!(marked(json!({field: row[field]}).to_string()), [field]);
        }
        assert!(marked(format!("{{\"cut\":\"{mark}")).is_empty());
    }
}
