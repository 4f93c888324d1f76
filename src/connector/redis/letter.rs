//! Dead letters as stream entries, and their index.

use std::collections::HashMap;

use sluicebox_actors::port::{DeadLetter, KeyName, LetterOp, Message, Origin};

use super::pack::List;

pub type Entry = (String, HashMap<String, Vec<u8>>);

/// Adds an operation as `lua/commit/letters.lua` reads it.
pub fn push(list: &mut List, op: &LetterOp) {
    list.push_list(|operation| {
        let replaced = match op {
            LetterOp::Replace { key, letter } => Some(index_prefix(key.as_ref(), Some(&letter.origin()))),
            _ => None,
        };
        operation.push(replaced.as_deref());
        match op {
            LetterOp::Put(letter) | LetterOp::Replace { letter, .. } => push_letter(operation, letter),
            LetterOp::Remove { key, origin } => _ = operation.push(&*index_prefix(key.as_ref(), Some(origin))),
            LetterOp::RemoveKey(key) => _ = operation.push(&*index_prefix(Some(key), None)),
        }
    });
}

fn push_letter(operation: &mut List, letter: &DeadLetter) {
    let Message { partition, offset, origin, ref key, ref payload, ref extra } = letter.message;
    let envelope = Message { partition, offset, origin, key: key.clone(), payload: None, extra: extra.clone() };
    let envelope = serde_json::to_vec(&envelope).expect("a message has only string keys");
    let position = format!("{}:{}", origin.partition, origin.offset);
    let fields = [
        letter.key.as_ref().map(|key| ("key", key.as_str().as_bytes())),
        Some(("cause", letter.cause.as_bytes())),
        Some(("position", position.as_bytes())),
        payload.as_deref().map(|payload| ("record", payload)),
        Some(("message", &envelope)),
    ];
    operation.push(&*index_prefix(letter.key.as_ref(), Some(&origin)));
    for (name, value) in fields.into_iter().flatten() {
        operation.push(name).push(value);
    }
}

/// A member of the index is `KEY ORIGIN ENTRY`. The key is JSON, so that no key's text starts with another's.
fn index_prefix(key: Option<&KeyName>, origin: Option<&Origin>) -> String {
    let key = serde_json::Value::from(key.map(KeyName::as_str));
    origin.map_or_else(|| format!("{key} "), |origin| format!("{key} {} ", origin.id()))
}

pub fn parse((id, mut fields): Entry) -> Result<(String, DeadLetter), String> {
    let message = fields.get("message").and_then(|json| serde_json::from_slice::<Message>(json).ok());
    let message = message.ok_or_else(|| format!("dead letter {id} was not written by sluicebox; XDEL it"))?;
    let payload = fields.remove("record");
    let text = |name: &str| fields.get(name).map(|bytes| String::from_utf8_lossy(bytes));
    let letter = DeadLetter {
        key: text("key").as_deref().map(KeyName::from),
        cause: text("cause").unwrap_or_default().into(),
        message: Message { payload, ..message },
    };
    Ok((id, letter))
}

pub fn is_entry_id(text: &str) -> bool {
    text.split_once('-').is_some_and(|(time, sequence)| time.parse::<u64>().is_ok() && sequence.parse::<u64>().is_ok())
}
