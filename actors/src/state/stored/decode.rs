//! From the types of format 2 to the engine's. Whatever the bytes are, the result is an error or safe to work on.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message as _;

use super::{Damage, format2 as stored, parse_record, time};
use crate::rules::Rules;
use crate::rules::input::Delivery;
use crate::rules::message::{Extra, Message, Offset, Origin, Partition};
use crate::rules::record::Record;
use crate::rules::request::Response;
use crate::rules::value::Value;
use crate::rules::write::{DataType, MAX_TTL, Target};
use crate::state::effects::Admission;
use crate::state::index::{Cause, Lane};
use crate::state::job::{Action, Attempt, Calls, Job, Retries, Status, Trigger};
use crate::state::order::HighWaterMarks;
use crate::state::output::Output;
use crate::state::queue::Queue;
use crate::state::results::{CallFailure, FailureKind, Reason, SavedItem, SavedResult};
use crate::state::{Body, Cursor, Erasure, KeyState, StoredFacts, Wait};

/// `head` comes without the format's byte.
pub(super) fn state(head: Bytes, body: Option<Bytes>, rules: &Rules) -> Result<KeyState, Damage> {
    let head = stored::Head::decode(head)?;
    let latest = head.latest.map(|latest| record(latest, rules)).transpose()?;
    let mut marks = marks(head.marks);
    marks.marks.extend(latest.as_ref().filter(|_| marks.is_empty()).map(|latest| latest.message.origin));
    let cursor = Cursor {
        marks,
        latest,
        before: head.before.map(|before| record(before, rules)).transpose()?,
        version: head.version.and_then(|version| Some(i128::from_le_bytes(*version.first_chunk()?))),
        is_cleared: head.is_cleared,
    };
    let queue = head.queue.unwrap_or_default();
    if queue.start > queue.end || queue.end > 1 << 60 {
        return Err(Damage::new("its queue has impossible numbers"));
    }
    let pending = queue.wait.map(wait);
    Ok(KeyState {
        accepted: cursor.clone(),
        durable: cursor,
        partition: Partition(head.partition),
        touched_ms: time(head.touched_ms),
        queue: Queue::stored(queue.start..queue.end, queue.bytes.min(1 << 60), queue.abandoned_below),
        wait: pending.clone(),
        body: body.map(self::body).transpose()?.unwrap_or_default(),
        stored: StoredFacts {
            exists: true,
            expires: head.expires,
            rewritten_ms: time(head.rewritten_ms),
            partition: Partition(head.partition),
            pending,
            since_ms: time(queue.since_ms),
            renewal: head.renewal.map(wait),
            expiry: head.expiry.map(wait),
            message_key: head.message_key,
            ..StoredFacts::default()
        },
        ..KeyState::default()
    })
}

fn body(bytes: Bytes) -> Result<Body, Damage> {
    let body = stored::Body::decode(bytes)?;
    Ok(Body {
        rules: body.rules,
        settled: body.settled,
        failed_under: body.failed_under,
        results: all(body.results, result)?,
        late_results: all(body.late_results, result)?,
        outputs: all(body.outputs, output)?,
        immediate_outputs: all(body.immediate_outputs, output)?,
        letter: body.letter.map(origin),
        refresh_error: body.refresh_error.map(|error| (error, time(body.refresh_failed_ms))),
    })
}

pub(super) fn erasure(bytes: Bytes) -> Result<Erasure, Damage> {
    let erasure = stored::Erasure::decode(bytes)?;
    Ok(Erasure { marks: marks(erasure.marks), at_ms: time(erasure.at_ms) })
}

/// The entry with this number of a key's queue.
pub fn decode_job(number: u64, entry: Bytes, rules: &Rules) -> Result<Job, Damage> {
    let stored_bytes = entry.len() as u64;
    let job = stored::Job::decode(entry)?;
    let flag = |bit: u32| job.flags & (1 << bit) != 0;
    let actions =
        [Action::Update, Action::Clear, Action::Erase, Action::Dead(job.cause), Action::Screen, Action::Rescreen];
    let action = variant(&actions, job.action)?;
    let own = match action {
        Action::Erase | Action::Dead(_) => Arc::new(Record::bare(message(job.record))),
        _ => record(job.record, rules)?,
    };
    let letter_key = job.letter_key.map(|key| Box::new(key.as_str().into()));
    let admission = Admission { letter_key, is_released: true, is_counted: flag(5), ..Admission::default() };
    let trigger = |trigger: stored::Trigger| {
        let previous = trigger.previous.map(|previous| record(previous, rules)).transpose()?;
        let basis = trigger.basis.map(|basis| record(basis, rules)).transpose()?.map(|basis| (basis, previous));
        Ok(Trigger {
            call: trigger.call.into(),
            input: digest(trigger.input),
            changed_ms: time(trigger.changed_ms),
            unserved_ms: time(trigger.unserved_ms),
            basis,
        })
    };
    let mut attempts = all(job.attempts, attempt)?;
    attempts.sort_by_key(|attempt| attempt.input);
    let accepted_ms = time(job.accepted_ms);
    Ok(Job {
        number,
        previous: job.previous.map(|previous| record(previous, rules)).transpose()?,
        is_late: flag(0),
        is_news: flag(1),
        rewrites: flag(2),
        refreshes: flag(3),
        backfills: flag(4),
        queued_ms: time(accepted_ms.saturating_sub(job.queued_before_ms)),
        since_ms: time(accepted_ms.saturating_sub(job.since_before_ms)),
        salt: job.salt,
        calls: Calls { attempts, have_begun: flag(6), triggers: all(job.triggers, trigger)?, ..Calls::default() },
        hold: job.hold.map(retries),
        stored_bytes,
        is_stored: true,
        ..Job::new(own, action, variant(&Delivery::ALL, job.delivery)?, admission, accepted_ms)
    })
}

fn all<S, T>(stored: Vec<S>, convert: impl FnMut(S) -> Result<T, Damage>) -> Result<Vec<T>, Damage> {
    stored.into_iter().map(convert).collect()
}

fn variant<T: Clone>(variants: &[T], number: u32) -> Result<T, Damage> {
    variants
        .get(number as usize)
        .cloned()
        .ok_or_else(|| Damage("uses something that only a later release knows".into()))
}

fn marks(marks: Vec<stored::Origin>) -> HighWaterMarks {
    HighWaterMarks { marks: marks.into_iter().map(origin).collect() }
}

fn origin(stored::Origin { log, partition, offset, timestamp_us }: stored::Origin) -> Origin {
    Origin { log, partition: Partition(partition), offset: Offset(offset), timestamp_us }
}

fn message(record: stored::Record) -> Message {
    let headers = record.headers.as_chunks().0.iter().map(|[name, value]| (name.clone(), value.clone())).collect();
    let (key_is_json, op, deleted, fault) = (record.key_is_json, record.op, record.deleted, record.fault);
    let extra = Extra { headers, key_is_json, op, deleted, fault, ..Extra::default() };
    Message {
        partition: Partition(record.partition.unwrap_or(record.origin.partition)),
        offset: Offset(record.offset.unwrap_or(record.origin.offset)),
        origin: origin(record.origin),
        key: record.key.map(Into::into),
        payload: record.payload,
        extra: (extra != Extra::default()).then(|| Box::new(extra)),
    }
}

fn record(record: stored::Record, rules: &Rules) -> Result<Arc<Record>, Damage> {
    parse_record(message(record), rules)
}

/// A cause of a later release counts as a wait for room, which ends by itself.
fn wait(wait: stored::Wait) -> Wait {
    Wait { lane: Lane::new(Cause::parse(&wait.cause).unwrap_or_default(), &wait.call), due_ms: time(wait.due_ms) }
}

fn digest(digest: stored::Digest) -> u128 {
    u128::from(digest.high) << 64 | u128::from(digest.low)
}

fn value(held: stored::Value) -> Result<Value<'static>, Damage> {
    let text =
        |content: &[u8]| String::from_utf8(content.into()).map_err(|_| Damage::new("it holds text that is not UTF-8"));
    let member = |mut part: stored::Value| Ok((std::mem::take(&mut part.name), value(part)?));
    match variant(&[0, 1, 2, 3, 4], held.kind)? {
        0 => super::checked_json(text(&held.content)?),
        1 => Ok(Value::Text(text(&held.content)?.into()).into_owned()),
        2 => Ok(Value::Bytes(held.content)),
        3 => Ok(Value::List(all(held.parts, value)?.into())),
        _ => Ok(Value::Object(all(held.parts, member)?.into())),
    }
}

fn reply(reply: stored::Reply) -> Result<Response, Damage> {
    Ok(Response { status: reply.status as u16, body: value(reply.body)? })
}

fn failure(failure: stored::Failure) -> Result<CallFailure, Damage> {
    Ok(CallFailure { cause: failure.cause, kind: variant(&FailureKind::ALL, failure.kind)? })
}

fn result(saved: stored::CallResult) -> Result<SavedResult, Damage> {
    let items = all(saved.items, |item| {
        let reply = item.reply.map(reply).transpose()?;
        Ok(SavedItem { input: digest(item.input), result: value(item.result)?, reply, at_ms: time(item.at_ms) })
    })?;
    let outcome = match (saved.failure, saved.value) {
        (Some(failed), _) => Err(failure(failed)?),
        (None, Some(held)) => Ok(value(held)?),
        (None, None) => Ok(Value::list(items.iter().map(|item| item.result.clone()).collect())),
    };
    Ok(SavedResult {
        name: saved.name.into(),
        definition: saved.definition,
        input: digest(saved.input),
        outcome,
        items: saved.is_itemised.then(|| items.into()),
        in_use: !saved.is_set_aside,
        is_fallback: saved.is_fallback,
        at_ms: time(saved.at_ms),
        reason: variant(&Reason::ALL, saved.reason).unwrap_or(Reason::InputChanged),
    })
}

fn output(output: stored::Output) -> Result<Output, Damage> {
    Ok(Output {
        target: Target::new(variant(&DataType::ALL, output.kind)?, &output.name, &output.part),
        digest: output.digest,
        value: output.value,
        ttl: output.ttl_ms.map(|ttl_ms| Duration::from_millis(ttl_ms).min(MAX_TTL)),
        origin: output.origin.map(origin),
    })
}

fn attempt(attempt: stored::Attempt) -> Result<Attempt, Damage> {
    let status = match (attempt.answer, attempt.failure) {
        (Some(answer), _) => Status::Answered(reply(answer)?, time(attempt.answered_ms)),
        (None, Some(failed)) => Status::Failed(failure(failed)?),
        (None, None) => Status::Idle,
    };
    Ok(Attempt {
        input: digest(attempt.input),
        idempotency_key: digest(attempt.idempotency_key),
        call: attempt.call as usize,
        is_poison: attempt.is_poison,
        status,
        retries: attempt.retries.map(retries),
    })
}

fn retries(retries: stored::Retries) -> Box<Retries> {
    Box::new(Retries {
        failures: retries.failures.min(1 << 30),
        strikes: retries.strikes.min(1 << 30),
        first_failed_us: retries.first_failed_us,
        failed_ms: time(retries.failed_ms),
        due_ms: time(retries.due_ms),
        held_until_ms: time(retries.held_until_ms),
        error: retries.error,
    })
}
