//! From the engine's types to those of format 2.

use bytes::Bytes;
use prost::Message as _;

use super::{FORMAT, format2 as stored};
use crate::rules::Rules;
use crate::rules::message::{Message, Origin};
use crate::rules::record::Record;
use crate::rules::request::Response;
use crate::rules::value::Value;
use crate::state::job::{Action, Attempt, Job, Retries, Status};
use crate::state::order::HighWaterMarks;
use crate::state::output::Output;
use crate::state::results::{CallFailure, SavedResult};
use crate::state::{Body, Erasure, KeyState, Wait};

fn with_format(head: &stored::Head) -> Bytes {
    let mut bytes = Vec::with_capacity(head.encoded_len() + 1);
    bytes.push(FORMAT);
    head.encode_raw(&mut bytes);
    bytes.into()
}

pub(in crate::state) fn encode_head(state: &KeyState, rules: &Rules) -> Bytes {
    let KeyState { durable: cursor, stored: facts, queue, .. } = state;
    let saved = |saved: &Record| message(saved.to_message(), rules.reads_message);
    let latest = cursor.latest.as_deref();
    let parked = queue.parked();
    with_format(&stored::Head {
        marks: marks(&cursor.marks, latest.map(|latest| latest.message.origin)),
        latest: latest.map(saved),
        before: cursor.before.as_deref().map(saved),
        version: cursor.version.map(|version| Bytes::copy_from_slice(&version.to_le_bytes())),
        is_cleared: cursor.is_cleared,
        partition: state.partition.0,
        touched_ms: state.touched_ms,
        expires: facts.expires,
        rewritten_ms: facts.rewritten_ms,
        queue: (!parked.is_empty()).then(|| stored::Queue {
            start: parked.start,
            end: parked.end,
            bytes: queue.stored_bytes,
            abandoned_below: queue.abandoned_below.min(parked.end),
            wait: facts.pending.as_ref().map(wait),
            since_ms: facts.since_ms,
        }),
        renewal: facts.renewal.as_ref().map(wait),
        expiry: facts.expiry.as_ref().map(wait),
        message_key: facts.message_key,
    })
}

/// The head of a key that has nothing pending, and whose records all come from the partition of `latest`.
pub(in crate::state) fn encode_repeat(rules: &Rules, latest: Message, message_key: Option<u64>, now_ms: i64) -> Bytes {
    let mut high_water = HighWaterMarks::default();
    high_water.advance(latest.origin, now_ms * 1000);
    with_format(&stored::Head {
        marks: marks(&high_water, Some(latest.origin)),
        partition: latest.partition.0,
        latest: Some(message(latest, rules.reads_message)),
        touched_ms: now_ms,
        expires: rules.context.state_ttl.is_some(),
        message_key,
        ..stored::Head::default()
    })
}

pub(in crate::state) fn encode_body(body: &Body) -> Bytes {
    let body = stored::Body {
        rules: body.rules,
        settled: body.settled,
        failed_under: body.failed_under,
        results: body.results.iter().map(result).collect(),
        late_results: body.late_results.iter().map(result).collect(),
        outputs: body.outputs.iter().map(output).collect(),
        immediate_outputs: body.immediate_outputs.iter().map(output).collect(),
        letter: body.letter.map(origin),
        refresh_error: body.refresh_error.as_ref().map(|(error, _)| error.clone()),
        refresh_failed_ms: body.refresh_error.as_ref().map_or(0, |(_, at_ms)| *at_ms),
    };
    body.encode_to_vec().into()
}

pub(in crate::state) fn encode_erasure(erasure: &Erasure) -> Bytes {
    stored::Erasure { marks: marks(&erasure.marks, None), at_ms: erasure.at_ms }.encode_to_vec().into()
}

pub(in crate::state) fn encode_job(job: &Job, keeps_previous: bool) -> Bytes {
    let record = |record: &Record| message(record.to_message(), true);
    let previous =
        |previous: &Option<std::sync::Arc<Record>>| previous.as_deref().filter(|_| keeps_previous).map(record);
    let flags = [
        job.is_late,
        job.is_news,
        job.rewrites,
        job.refreshes,
        job.backfills,
        job.admission.is_counted,
        job.calls.have_begun,
    ];
    // What the job's own record gives need not be stored.
    let is_own = |basis: &Record| std::ptr::eq(basis, &*job.record);
    let triggers = job.calls.triggers.iter().filter(|trigger| {
        trigger.changed_ms != job.accepted_ms
            || trigger.unserved_ms > job.queued_ms
            || trigger.basis.as_ref().is_some_and(|(basis, _)| !is_own(basis))
    });
    let (action, cause) = match &job.action {
        Action::Update => (0, ""),
        Action::Clear => (1, ""),
        Action::Erase => (2, ""),
        Action::Dead(cause) => (3, cause.as_str()),
        Action::Screen => (4, ""),
        Action::Rescreen => (5, ""),
    };
    let is_worth_keeping = |attempt: &&Attempt| attempt.status != Status::Idle || attempt.retries.is_some();
    let job = stored::Job {
        record: record(&job.record),
        previous: previous(&job.previous),
        action,
        cause: cause.into(),
        delivery: job.delivery as u32,
        flags: flags.iter().rev().fold(0, |bits, &flag| bits << 1 | u32::from(flag)),
        accepted_ms: job.accepted_ms,
        queued_before_ms: job.accepted_ms - job.queued_ms,
        since_before_ms: job.accepted_ms - job.since_ms,
        attempts: job.calls.attempts.iter().filter(is_worth_keeping).map(attempt).collect(),
        triggers: triggers
            .map(|trigger| stored::Trigger {
                call: trigger.call.to_string(),
                input: digest(trigger.input),
                changed_ms: trigger.changed_ms,
                unserved_ms: trigger.unserved_ms,
                basis: trigger.basis.as_ref().map(|(basis, _)| record(basis)),
                previous: trigger.basis.as_ref().and_then(|(_, before)| previous(before)),
            })
            .collect(),
        hold: job.hold.as_deref().map(retries),
        salt: job.salt,
        letter_key: job.admission.letter_key.as_ref().map(|key| key.to_string()),
    };
    job.encode_to_vec().into()
}

fn marks(marks: &HighWaterMarks, latest: Option<Origin>) -> Vec<stored::Origin> {
    if marks.marks.as_slice() == latest.as_slice() {
        Vec::new()
    } else {
        marks.marks.iter().copied().map(origin).collect()
    }
}

fn origin(Origin { log, partition, offset, timestamp_us }: Origin) -> stored::Origin {
    stored::Origin { log, partition: partition.0, offset: offset.0, timestamp_us }
}

fn message(message: Message, keeps_headers: bool) -> stored::Record {
    let extra = message.extra.map(|extra| *extra).unwrap_or_default();
    let headers = extra.headers.into_iter().filter(|_| keeps_headers);
    stored::Record {
        origin: origin(message.origin),
        partition: (message.partition != message.origin.partition).then_some(message.partition.0),
        offset: (message.offset != message.origin.offset).then_some(message.offset.0),
        key: message.key.map(|key| key.into_vec()),
        payload: message.payload,
        headers: headers.flat_map(|(name, value)| [name, value]).collect(),
        key_is_json: extra.key_is_json,
        op: extra.op,
        deleted: extra.deleted,
        fault: extra.fault,
    }
}

fn wait(wait: &Wait) -> stored::Wait {
    stored::Wait { cause: wait.lane.cause.as_str().into(), call: wait.lane.call.to_string(), due_ms: wait.due_ms }
}

fn digest(digest: u128) -> stored::Digest {
    stored::Digest { low: digest as u64, high: (digest >> 64) as u64 }
}

fn value(held: &Value<'_>) -> stored::Value {
    let named = |(name, part): &(String, Value<'_>)| stored::Value { name: name.clone(), ..value(part) };
    let (kind, content, parts) = match held {
        Value::Json(text) => (0, Bytes::copy_from_slice(text.as_bytes()), Vec::new()),
        Value::Text(text) => (1, Bytes::copy_from_slice(text.as_bytes()), Vec::new()),
        Value::Bytes(bytes) => (2, bytes.clone(), Vec::new()),
        Value::List(items) => (3, Bytes::new(), items.iter().map(value).collect()),
        Value::Object(members) => (4, Bytes::new(), members.iter().map(named).collect()),
    };
    stored::Value { kind, content, parts, name: String::new() }
}

fn reply(response: &Response) -> stored::Reply {
    stored::Reply { status: response.status.into(), body: value(&response.body) }
}

fn failure(failure: &CallFailure) -> stored::Failure {
    stored::Failure { cause: failure.cause.clone(), kind: failure.kind as u32 }
}

fn result(saved: &SavedResult) -> stored::CallResult {
    let items = saved.items.iter().flat_map(|items| items.iter()).map(|item| stored::Item {
        input: digest(item.input),
        result: value(&item.result),
        reply: item.reply.as_ref().map(reply),
        at_ms: item.at_ms,
    });
    stored::CallResult {
        name: saved.name.to_string(),
        definition: saved.definition,
        input: digest(saved.input),
        value: saved.outcome.as_ref().ok().filter(|_| saved.items.is_none()).map(value),
        failure: saved.outcome.as_ref().err().map(failure),
        is_itemised: saved.items.is_some(),
        items: items.collect(),
        is_set_aside: !saved.in_use,
        is_fallback: saved.is_fallback,
        at_ms: saved.at_ms,
        reason: saved.reason as u32,
    }
}

fn output(output: &Output) -> stored::Output {
    stored::Output {
        kind: output.target.kind as u32,
        name: output.target.name.to_string(),
        part: output.target.part.to_string(),
        digest: output.digest,
        value: output.value.clone(),
        ttl_ms: output.ttl.map(|ttl| ttl.as_millis() as u64),
        origin: output.origin.map(origin),
    }
}

fn attempt(attempt: &Attempt) -> stored::Attempt {
    let (answer, answered_ms, failed) = match &attempt.status {
        Status::Answered(response, at_ms) => (Some(reply(response)), *at_ms, None),
        Status::Failed(failed) => (None, 0, Some(failure(failed))),
        Status::Idle | Status::Running(_) => (None, 0, None),
    };
    stored::Attempt {
        input: digest(attempt.input),
        idempotency_key: digest(attempt.idempotency_key),
        answer,
        answered_ms,
        failure: failed,
        retries: attempt.retries.as_deref().map(retries),
        is_poison: attempt.is_poison,
        call: attempt.call as u32,
    }
}

fn retries(retries: &Retries) -> stored::Retries {
    let Retries { failures, strikes, first_failed_us, failed_ms, due_ms, held_until_ms, error } = retries.clone();
    stored::Retries { failures, strikes, first_failed_us, failed_ms, due_ms, held_until_ms, error }
}
