//! A key's state, in words for an operator.

use chrono::DateTime;
use serde_json::value::RawValue;

use super::view::{CallExplanation, Explanation, PendingRecord, RecordPosition, WriteName};
use crate::port::{DataType, Origin, Target};
use crate::rules::Rules;
use crate::rules::record::Record;
use crate::rules::value::Value;
use crate::state::index::Cause;
use crate::state::job::{Job, Status};
use crate::state::results::SavedResult;
use crate::state::{Context, KeyState, Wait};

pub fn explain(state: &KeyState, rules: &Rules, context: &Context<'_>) -> Explanation {
    let (latest, front) = (state.accepted.latest.as_deref(), state.queue.front());
    let seconds_since = |at_ms: i64| (context.now_ms - at_ms).max(0).unsigned_abs() / 1000;
    let call = |saved: &SavedResult| CallExplanation {
        result: saved.outcome.as_ref().ok().filter(|_| saved.in_use).and_then(raw),
        error: saved.outcome.as_ref().err().map(|failure| failure.cause.clone()),
        age_seconds: seconds_since(saved.at_ms),
        reason: saved.reason.as_str(),
        is_fallback: saved.is_fallback,
    };
    let present = state.body.all_outputs().filter(|output| output.is_present()).map(|output| &output.target);
    let due_in_ms = state.wait.as_ref().map(|wait| wait.due_ms - context.now_ms).filter(|ms| *ms > 0);
    let pending = front.map(|front| PendingRecord {
        record: json_of(&front.record),
        position: position(front.record.message.origin),
        age_seconds: seconds_since(front.since_ms),
        due_in_seconds: due_in_ms.map(|ms| ms.unsigned_abs().div_ceil(1000)),
        last_error: front.last_error().map(Into::into),
    });
    Explanation {
        key: context.key.to_string(),
        previous: latest.and_then(json_of),
        position: latest.map(|latest| position(latest.message.origin)),
        calls: state.body.results.iter().map(|saved| (saved.name.to_string(), call(saved))).collect(),
        writes: present.map(write_name).collect(),
        unfinished: state.queue.len() as usize,
        waiting_for: (!state.queue.is_empty()).then(|| waiting_for(front, state.wait.as_ref(), rules)),
        pending,
        refresh_error: state.body.refresh_error.as_ref().map(|(error, _)| error.clone()),
    }
}

pub fn write_name(target: &Target) -> WriteName {
    let field = (target.kind != DataType::String).then(|| target.part.to_string());
    WriteName { key: target.name.to_string(), kind: target.kind, field, stored: None }
}

/// Bytes as text, with those that are not UTF-8 as `\xNN`.
pub fn escape(bytes: &[u8]) -> String {
    bytes.utf8_chunks().map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

fn waiting_for(job: Option<&Job>, wait: Option<&Wait>, rules: &Rules) -> String {
    let attempts = job.iter().flat_map(|job| &job.calls.attempts);
    let mut running: Vec<usize> =
        attempts.filter(|attempt| matches!(attempt.status, Status::Running(_))).map(|attempt| attempt.call).collect();
    running.sort_unstable();
    running.dedup();
    let running = running.iter().filter_map(|&call| rules.calls.get(call)).map(|call| format!("call `{}`", call.name));
    let waiting = wait.map(|Wait { lane, .. }| match (lane.cause, &lane.call) {
        (Cause::Rules, _) => "rules that work, or a record that gets through".into(),
        (Cause::Retry, call) => format!("the next attempt at call `{call}`"),
        (Cause::Outage, call) => format!("call `{call}`, which is down"),
        (Cause::Refusals, call) => format!("call `{call}`, which refuses every key"),
        (Cause::Debounce, call) => format!("the input of call `{call}` to rest"),
        (Cause::Limit, call) => format!("its turn at call `{call}`"),
        (_, call) => format!("call `{call}`"),
    });
    let what = running.chain(waiting).collect::<Vec<_>>().join(" and ");
    match job.and_then(Job::last_error) {
        Some(error) => format!("{what} (its last error: {error})"),
        None if what.is_empty() => "its pending records, from Redis".into(),
        None => what,
    }
}

fn json_of(record: &Record) -> Option<Box<RawValue>> {
    raw(&Value::json(record.json()?))
}

fn raw(value: &Value<'_>) -> Option<Box<RawValue>> {
    RawValue::from_string(value.to_json()).ok()
}

pub fn position(origin: Origin) -> RecordPosition {
    let timestamp = DateTime::from_timestamp_micros(origin.timestamp_us).unwrap_or_default();
    RecordPosition { partition: origin.partition, offset: origin.offset, timestamp }
}
