//! What Redis holds, and what a step expects it to hold, each in the one form in which they are compared.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};
use sluicebox_actors::memory::MemoryStore;
use sluicebox_actors::port::DataType;

use super::{json_or_text, text_of};

pub fn types(store: &MemoryStore) -> BTreeMap<String, DataType> {
    store.values().into_keys().map(|target| (target.name.into(), target.kind)).collect()
}

/// A vector comes with its attributes only where `expected` has a table for it.
pub fn values(store: &MemoryStore, expected: Option<&Map<String, Value>>) -> Value {
    let mut sets = BTreeMap::<String, Vec<String>>::new();
    let mut all = Map::new();
    for (target, bytes) in store.values() {
        let (name, part) = (target.name.to_string(), target.part.as_str());
        let value = match target.kind {
            DataType::Set => {
                sets.entry(name).or_default().push(part.into());
                continue;
            }
            DataType::Zset => numbers(&json_or_text(&text(&bytes)), false),
            DataType::Geo => numbers(&json_or_text(&format!("[{}]", text(&bytes))), false),
            DataType::Vset => {
                let floats = bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
                let vector = numbers(&floats.collect(), true);
                match expected.and_then(|expected| expected.get(&name)?.get(part)) {
                    Some(Value::Object(asked)) => {
                        let attributes = store.attributes(&target).map(|json| json_or_text(&text(&json)));
                        let both = json!({"vector": vector, "attributes": attributes});
                        asked.keys().map(|name| (name, both[name].clone())).collect()
                    }
                    _ => vector,
                }
            }
            _ => text(&bytes).into(),
        };
        let entry = all.entry(name).or_insert(Value::Null);
        *(if target.kind == DataType::String { entry } else { &mut entry[part] }) = value;
    }
    all.extend(sets.into_iter().map(|(name, members)| (name, members.into())));
    all.into()
}

/// The expected value of a name, which Redis holds as `kind` or not at all.
pub fn expected(value: &Value, kind: Option<&DataType>) -> Value {
    match (kind, value) {
        (Some(DataType::Set), Value::Array(members)) => {
            let mut members: Vec<String> = members.iter().map(text_of).collect();
            members.sort();
            members.into()
        }
        (Some(DataType::Zset | DataType::Geo), _) => numbers(value, false),
        (Some(DataType::Vset), Value::Object(members)) => {
            let member = |(name, value): (&String, &Value)| {
                let mut value = value.clone();
                let vector = if value.get("vector").is_some() { &mut value["vector"] } else { &mut value };
                if vector.is_array() {
                    *vector = numbers(vector, true);
                }
                (name.clone(), value)
            };
            members.iter().map(member).collect()
        }
        (_, Value::Object(fields)) => fields.iter().map(|(name, value)| (name, text_of(value))).collect(),
        _ => text_of(value).into(),
    }
}

/// What was appended or published since this was last asked, by stream or channel.
pub fn notices(store: &MemoryStore) -> Value {
    let mut all = BTreeMap::<String, Vec<Value>>::new();
    for write in store.take_notices() {
        let value = match (write.target.kind, write.arguments()) {
            (DataType::Stream, [_max_length, fields @ ..]) => {
                fields.as_chunks().0.iter().map(|[name, value]| (text(name), text(value))).collect()
            }
            (_, arguments) => json_or_text(&text(&arguments.concat())),
        };
        all.entry(write.target.name.into()).or_default().push(notice(value));
    }
    json!(all)
}

/// A stream's fields are text, so a table's are compared as text.
pub fn notice(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields.iter().map(|(name, value)| (name, json_or_text(&text_of(value)))).collect(),
        other => other,
    }
}

/// Spells every number in one way, so that `1` equals `1.0`. A vector's numbers have only 32 bits.
fn numbers(value: &Value, is_narrow: bool) -> Value {
    match (value, value.as_f64()) {
        (Value::Array(all), _) => all.iter().map(|value| numbers(value, is_narrow)).collect(),
        (Value::Object(all), _) => all.iter().map(|(name, value)| (name, numbers(value, is_narrow))).collect(),
        (_, Some(number)) if is_narrow => json_or_text(&(number as f32).to_string()),
        (_, Some(number)) => json_or_text(&number.to_string()),
        _ => value.clone(),
    }
}

fn text(bytes: &[u8]) -> String {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.map_or_else(|| format!("base64:{}", STANDARD.encode(bytes)), Into::into)
}
