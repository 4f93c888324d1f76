//! Says what a payload probably is when it is not a JSON object, and what to do about it.
//!
//! Each function gives the words that follow "the record is".

use crate::rules::json::{self, JsonError};
use crate::rules::value::Value;

const AS_TEXT: &str = "set `format = \"text\"` under [source]";
const TOMBSTONE: &str = "to delete a key, send a tombstone: a message whose value is null, with no bytes at all";
const COMPRESSED: [(&[u8], &str); 5] = [
    (b"\x1f\x8b", "gzip"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"\x04\x22\x4d\x18", "LZ4"),
    (b"\x78\x9c", "zlib"),
    (b"\x82SNAPPY", "Snappy"),
];

pub(super) fn other_json(json: &str) -> String {
    let value = Value::json(json);
    let advice = match value.as_str() {
        Some(inner) if json::scan(&inner, |_, _| ()).is_ok_and(|inner| inner.starts_with('{')) => {
            "it holds an object that was encoded twice, so have the producer encode it once".into()
        }
        _ if value.is_null() => TOMBSTONE.into(),
        _ if json.starts_with('[') => {
            format!("send each element as a message of its own, or {AS_TEXT} and read `json.decode(record.text)`")
        }
        _ => format!("to read it as `record.text`, {AS_TEXT}"),
    };
    format!("{}, not a JSON object: {advice}", value.kind())
}

pub(super) fn other_text(text: &str, error: JsonError) -> String {
    let JsonError::Syntax(at) = error else { return error.to_string() };
    if text.trim_ascii().is_empty() {
        return format!("empty: {TOMBSTONE}");
    }
    let has_second_value = text
        .split_at_checked(at)
        .is_some_and(|(first, rest)| rest.starts_with(['{', '[']) && json::repair(first).is_ok());
    let advice = match binary_format(text.as_bytes()) {
        Some(advice) => advice,
        None if has_second_value => "it holds several JSON values, so send each as a message of its own".into(),
        None if text.starts_with("{'") => "it looks like Python's `str` of a dict, so use `json.dumps`".into(),
        None if text.trim_ascii_start().starts_with(['{', '[']) => return error.to_string(),
        None => format!("to read plain text as `record.text`, {AS_TEXT}"),
    };
    format!("{error}: {advice}")
}

/// `at` is the first byte that is not UTF-8.
pub(super) fn binary(bytes: &[u8], at: usize) -> String {
    let advice = binary_format(bytes).unwrap_or_else(|| match bytes.trim_ascii_start() {
        [b'{', b'"' | ..=b' ', ..] => "it looks like JSON in another encoding, so have the producer send UTF-8".into(),
        _ => "send JSON, or else Avro or Protobuf through a `schema_registry`".into(),
    });
    format!("not UTF-8, at byte {at}: {advice}")
}

fn binary_format(bytes: &[u8]) -> Option<String> {
    if let Some((_, name)) = COMPRESSED.iter().find(|(magic, _)| bytes.starts_with(magic)) {
        return Some(format!(
            "it looks compressed with {name}, so send plain JSON and let the producer's client compress its batches"
        ));
    }
    Some(match *bytes {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', 0, ..] => {
            "it looks like UTF-16, so have the producer send UTF-8".into()
        }
        [0, a, b, c, d, ..] => {
            let id = u32::from_be_bytes([a, b, c, d]);
            format!("it seems to begin with the schema id {id}, so set `schema_registry` under [source]")
        }
        [b'O', b'b', b'j', 1, ..] => {
            "it is an Avro container file, so send its rows through a `schema_registry`".into()
        }
        _ => return None,
    })
}
