//! Stored format 1: a key's whole state as one value, in postcard. Only the order and the types of the fields count.

use std::time::Duration;

use serde::Deserialize;

use super::{Damage, checked_json, parse_record, time};
use crate::rules::message::{Extra, KeyName, Message, Offset, Origin, Partition};
use crate::rules::value::Value;
use crate::rules::write::{DataType, MAX_TTL, Target, WriteRule};
use crate::rules::{Rules, expr::Scope};
use crate::state::order::HighWaterMarks;
use crate::state::output::{Output, digest};
use crate::state::results::{CallFailure, FailureKind, Reason, SavedResult};
use crate::state::{Body, Cursor, KeyState, StoredFacts, Unsaved};

#[derive(Deserialize)]
struct State {
    marks: Vec<StoredOrigin>,
    latest: Option<StoredRecord>,
    before: Option<StoredRecord>,
    settled_under: u64,
    results: Vec<StoredResult>,
    outputs: Vec<StoredOutput>,
}

#[derive(Deserialize)]
struct StoredOrigin(u64, i32, i64, i64);

#[derive(Deserialize)]
struct StoredRecord {
    partition: i32,
    offset: i64,
    origin: StoredOrigin,
    key: Option<Vec<u8>>,
    _payload: Option<Vec<u8>>,
    extra: Option<StoredExtra>,
    text: String,
}

#[derive(Deserialize)]
struct StoredExtra {
    headers: Vec<(String, String)>,
    key_is_json: bool,
    op: Option<String>,
    _unavailable: Vec<String>,
    _deleted: Option<String>,
    _fault: Option<String>,
}

#[derive(Deserialize)]
struct StoredResult {
    name: String,
    definition: u64,
    input: [u8; 16],
    /// A failure is its cause, and whether the key was proven poison.
    outcome: Result<StoredValue, (String, bool)>,
    in_use: bool,
    at_ms: i64,
    reason: u32,
}

#[derive(Deserialize)]
enum StoredValue {
    Json(String),
    Text(String),
    Bytes(bytes::Bytes),
}

#[derive(Deserialize)]
struct StoredOutput {
    name: String,
    field: Option<String>,
    content: Content,
}

#[derive(Deserialize)]
enum Content {
    Absent,
    /// The store had refused a write.
    Unknown,
    Digest(u64),
    Expiring(bytes::Bytes, Duration),
}

/// `bytes` come without the format's byte. The state is written in format 2 with its next save.
pub(super) fn state(bytes: &[u8], key: &KeyName, rules: &Rules) -> Result<KeyState, Damage> {
    let state: State = postcard::from_bytes(bytes).map_err(Damage::new)?;
    let record = |record: Option<StoredRecord>| record.map(|record| parse_record(message(record), rules)).transpose();
    let marks = HighWaterMarks { marks: state.marks.into_iter().map(origin).collect() };
    let cursor = Cursor { marks, latest: record(state.latest)?, before: record(state.before)?, ..Cursor::default() };
    let latest = cursor.latest.as_ref().map(|latest| &latest.message);
    let results = state.results.into_iter().map(result).collect::<Result<Vec<_>, _>>()?;

    // Format 1 did not note which names can pass between keys. They are among those that the key alone does not give.
    let scope = Scope { key: Some(key.as_str()), ..Scope::default() };
    let own: Vec<Target> =
        rules.writes.iter().flat_map(|write| write.blanks(&scope)).map(|blank| blank.target).collect();
    let shared_by = latest.filter(|_| rules.writes.iter().any(WriteRule::is_shared)).map(|latest| latest.origin);
    let outputs = state
        .outputs
        .into_iter()
        .map(output)
        .map(|output| Output { origin: shared_by.filter(|_| !own.contains(&output.target)), ..output });

    // Nor did it note when the latest record came, which was no sooner than its timestamp or any of its answers.
    let times = results.iter().map(|saved| saved.at_ms).chain(latest.map(|latest| latest.origin.timestamp_us / 1000));
    let partition = latest.map_or(Partition(0), |latest| latest.partition);
    Ok(KeyState {
        partition: Partition(partition.0),
        touched_ms: time(times.max().unwrap_or_default()),
        stored: StoredFacts {
            exists: true,
            expires: true,
            partition: Partition(partition.0),
            ..StoredFacts::default()
        },
        body: Body { rules: state.settled_under, results, outputs: outputs.collect(), ..Body::default() },
        accepted: cursor.clone(),
        durable: cursor,
        unsaved: Unsaved { body: true, ..Unsaved::default() },
        ..KeyState::default()
    })
}

fn origin(StoredOrigin(log, partition, offset, timestamp_us): StoredOrigin) -> Origin {
    Origin { log, partition: Partition(partition), offset: Offset(offset), timestamp_us }
}

fn message(record: StoredRecord) -> Message {
    let extra =
        |StoredExtra { headers, key_is_json, op, .. }| Box::new(Extra { headers, key_is_json, op, ..Extra::default() });
    Message {
        partition: Partition(record.partition),
        offset: Offset(record.offset),
        origin: origin(record.origin),
        key: record.key.map(Into::into),
        payload: Some(record.text.into()),
        extra: record.extra.map(extra),
    }
}

fn result(saved: StoredResult) -> Result<SavedResult, Damage> {
    let outcome = match saved.outcome {
        Ok(StoredValue::Json(json)) => Ok(checked_json(json)?),
        Ok(StoredValue::Text(text)) => Ok(Value::Text(text.into()).into_owned()),
        Ok(StoredValue::Bytes(bytes)) => Ok(Value::Bytes(bytes)),
        Err((cause, true)) => Err(CallFailure { cause, kind: FailureKind::Poison }),
        Err((cause, false)) => Err(CallFailure { cause, kind: FailureKind::Abandoned }),
    };
    Ok(SavedResult {
        name: saved.name.into(),
        definition: saved.definition,
        input: u128::from_le_bytes(saved.input),
        outcome,
        items: None,
        in_use: saved.in_use,
        is_fallback: false,
        at_ms: time(saved.at_ms),
        reason: Reason::ALL.get(saved.reason as usize).copied().unwrap_or(Reason::InputChanged),
    })
}

fn output(StoredOutput { name, field, content }: StoredOutput) -> Output {
    let kind = if field.is_some() { DataType::Hash } else { DataType::String };
    let (digest, value, ttl) = match content {
        Content::Absent => (None, None, None),
        Content::Unknown => (Some(0), None, None),
        Content::Digest(digest) => (Some(digest), None, None),
        Content::Expiring(value, ttl) => {
            (Some(digest(std::slice::from_ref(&value))), Some(value), Some(ttl.min(MAX_TTL)))
        }
    };
    Output { target: Target::new(kind, &name, &field.unwrap_or_default()), digest, value, ttl, origin: None }
}
