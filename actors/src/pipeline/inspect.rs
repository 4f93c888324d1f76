//! The handle's questions, which change nothing.

use std::ops::ControlFlow;

use chrono::{DateTime, Utc};
use serde_json::value::RawValue;

use super::repair::key_name;
use super::{Error, Pipeline};
use crate::flow::gate::Gate;
use crate::flow::health::Condition;
use crate::key::Inspection;
use crate::port::{DeadLetter, KeyName, Origin};
use crate::rules::decide::Outcome;
use crate::rules::state::{SavedResult, State};
use crate::rules::value::Value;
use crate::rules::write::Content;
use crate::ruleset::LiveCall;
use crate::view::{
    CallExplanation, CallStatus, DeadLetterPage, DeadLetterView, Explanation, RecordPosition, RulesView, Status,
    WriteName,
};

/// Letters are read whole, and each may be as large as a record.
const LETTERS_PER_READ: usize = 50;

impl Pipeline {
    pub fn status(&self) -> Status {
        // Read first, so that a record which is counted as finished is no longer counted as in flight.
        let records =
            Outcome::NAMES.into_iter().zip(self.core.metrics.records.iter().map(|counter| counter.get())).collect();
        let snapshot = self.core.snapshot.lock();
        let (mut status, halted, ruleset) = (snapshot.status.clone(), snapshot.halted, snapshot.ruleset.clone());
        drop(snapshot);
        if let Some(why) = halted {
            (status.gate, status.gate_reason) = (Gate::Paused, why.into());
        }
        let calls = ruleset
            .iter()
            .flat_map(|ruleset| &ruleset.calls)
            .map(|live| (live.call.name.clone(), self.call_status(live)));
        Status { records, calls: calls.collect(), blocked: self.core.blockers.list(), ..status }
    }

    fn call_status(&self, live: &LiveCall) -> CallStatus {
        let (metrics, (in_flight, concurrency)) = (&live.metrics, self.core.endpoints[live.endpoint].limiter.load());
        let avoided = [
            ("unchanged", &metrics.unchanged),
            ("when", &metrics.ruled_out),
            ("cache", &metrics.cached),
            ("batch", &metrics.batched),
        ];
        CallStatus {
            endpoint: live.call.endpoint.clone(),
            health: match live.breaker.condition() {
                Condition::Up => "up",
                Condition::Down => "down",
                Condition::Broken => "broken",
            },
            made: metrics.succeeded.get() + metrics.failed.get(),
            failed: metrics.failed.get(),
            avoided: avoided.into_iter().map(|(reason, counter)| (reason, counter.get())).collect(),
            in_flight,
            concurrency,
            last_error: live.breaker.last_error(),
        }
    }

    /// Prometheus's text format.
    pub fn metrics(&self) -> String {
        self.core.metrics.encode(&self.status())
    }

    /// The file's rules, as version 0, until the store has been read.
    pub fn rules(&self) -> RulesView {
        let history = self.core.snapshot.lock().history.clone();
        let (version, rules) =
            history.first().map_or((0, &self.core.settings.rules), |live| (live.version, &live.rules));
        RulesView { version, rules: rules.clone(), history }
    }

    /// The key as its live actor knows it, or else as it is stored.
    pub(super) async fn inspect(&self, key: &KeyName) -> Result<Inspection, Error> {
        let mut inspection = self.inspect_live(key).await.unwrap_or_default();
        if inspection.state.is_none() {
            let stored = self.core.store.load(std::slice::from_ref(key)).await?.pop().flatten();
            let state = stored.map(|(_, bytes)| State::decode(&bytes)).transpose();
            inspection.state = state.map_err(|problem| Error::Conflict(format!("the key's state {problem}")))?;
        }
        Ok(inspection)
    }

    pub async fn explain(&self, key: &str) -> Result<Explanation, Error> {
        let Inspection { state, unfinished, waiting_for } = self.inspect(&key_name(key)?).await?;
        let state = state.unwrap_or_default();
        if state.latest.is_none() && unfinished == 0 {
            return Err(Error::NotFound("there is no such key; give the record's key, not a name in Redis".into()));
        }
        let present = state.written.iter().filter(|name| name.content != Content::Absent);
        Ok(Explanation {
            key: key.into(),
            previous: state.latest.as_ref().and_then(|latest| raw(&Value::json(latest.json()?))),
            position: state.latest.as_ref().map(|latest| position(latest.message.origin)),
            calls: state.calls.iter().map(|memo| (memo.name.to_string(), explain_call(memo))).collect(),
            writes: present
                .map(|name| WriteName { key: name.key.to_string(), field: name.field.as_deref().map(Into::into) })
                .collect(),
            unfinished,
            waiting_for,
        })
    }

    /// A page ends early once it holds `limits.max_buffer` of records.
    pub async fn dead_letters(&self, after: Option<&str>, limit: usize) -> Result<DeadLetterPage, Error> {
        let (mut letters, mut room, mut has_more) = (Vec::new(), self.core.settings.limits.max_buffer.as_u64(), false);
        let take = |id, letter: DeadLetter| {
            has_more = letters.len() >= limit || room == 0;
            if has_more {
                return ControlFlow::Break(());
            }
            room = room.saturating_sub(letter.message.size_bytes() as u64);
            letters.push((id, letter));
            ControlFlow::Continue(())
        };
        self.visit_letters(after, take).await?;
        let next = letters.last().filter(|_| has_more).map(|(id, _)| id.clone());
        let view = |(id, letter): (String, DeadLetter)| DeadLetterView {
            id,
            position: position(letter.origin()),
            key: letter.key.map(|key| key.to_string()),
            cause: letter.cause,
            record: letter.message.payload.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()),
        };
        Ok(DeadLetterPage { dead_letters: letters.into_iter().map(view).collect(), next })
    }

    /// Oldest first, until `visit` breaks off.
    pub(super) async fn visit_letters(
        &self,
        after: Option<&str>,
        mut visit: impl FnMut(String, DeadLetter) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut after = after.map(String::from);
        loop {
            let page = self.core.store.dead_letters(after.as_deref(), LETTERS_PER_READ).await?;
            let is_last = page.len() < LETTERS_PER_READ;
            after = page.last().map(|(id, _)| id.clone());
            if page.into_iter().try_for_each(|(id, letter)| visit(id, letter)).is_break() || is_last {
                return Ok(());
            }
        }
    }
}

fn raw(value: &Value<'_>) -> Option<Box<RawValue>> {
    RawValue::from_string(value.to_json()).ok()
}

fn position(origin: Origin) -> RecordPosition {
    let timestamp = DateTime::from_timestamp_micros(origin.timestamp_us).unwrap_or_default();
    RecordPosition { partition: origin.partition, offset: origin.offset, timestamp }
}

fn explain_call(memo: &SavedResult) -> CallExplanation {
    CallExplanation {
        result: memo.outcome.as_ref().ok().filter(|_| memo.in_use).and_then(raw),
        error: memo.outcome.as_ref().err().map(|failure| failure.cause.clone()),
        age_seconds: (Utc::now().timestamp_millis() - memo.at_ms).max(0).unsigned_abs() / 1000,
        reason: memo.reason.as_str(),
    }
}
