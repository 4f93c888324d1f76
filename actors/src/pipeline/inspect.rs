//! The handle's questions, which change nothing.

use std::ops::ControlFlow;

use super::repair::key_name;
use super::{Error, Pipeline};
use crate::flow::gate::Gate;
use crate::ingest::{InspectKey, LiveKey};
use crate::live::ruleset::LiveCall;
use crate::port::{DeadLetter, KeyName};
use crate::state::effects::{Calm, Outcome};
use crate::state::stored::{Damage, decode_job};
use crate::state::{Context, KeyState, transition};
use crate::status::explain::{explain, position};
use crate::status::view::{CallStatus, DeadLetterPage, DeadLetterView, Explanation, RulesView, Status};

/// Letters are read whole, and each may be as large as a record.
const LETTERS_PER_READ: usize = 50;

impl Pipeline {
    pub fn status(&self) -> Status {
        // Read first, so that a record which is counted as finished is no longer counted as in flight.
        let records =
            Outcome::NAMES.into_iter().zip(self.services.metrics.records.iter().map(|counter| counter.get())).collect();
        let (snapshot, ruleset) = (self.services.snapshot.lock(), self.ruleset().ok());
        let (mut status, halted) = (snapshot.status.clone(), snapshot.halted);
        let stale_since_ms = snapshot.pending_since_ms.into_iter().chain(snapshot.unfinished_since_ms).min();
        drop(snapshot);
        status.staleness_seconds =
            stale_since_ms.map_or(0, |since_ms| (self.services.clock.now_ms() - since_ms).max(0)) as f64 / 1e3;
        if let Some(why) = halted {
            (status.gate, status.gate_reason) = (Gate::Paused, why.into());
        }
        let calls = ruleset
            .iter()
            .flat_map(|ruleset| &ruleset.calls)
            .map(|live| (live.call.name.clone(), self.call_status(live)));
        Status { records, calls: calls.collect(), blocked: self.services.blockers.list(), ..status }
    }

    fn call_status(&self, live: &LiveCall) -> CallStatus {
        let (metrics, (in_flight, concurrency)) =
            (&live.metrics, self.services.endpoints[live.endpoint].limiter.load());
        let avoided = [
            ("unchanged", &metrics.unchanged),
            ("when", &metrics.ruled_out),
            ("cache", &metrics.cached),
            ("batch", &metrics.batched),
        ];
        CallStatus {
            endpoint: live.call.endpoint.clone(),
            health: live.breaker.health(),
            cost: metrics.cost.get(),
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
        self.services.metrics.encode(&self.status())
    }

    /// The file's rules, as version 0, until the store has been read.
    pub fn rules(&self) -> RulesView {
        let history = self.services.snapshot.lock().history.clone();
        let (version, rules) =
            history.first().map_or((0, &self.services.settings.rules), |live| (live.version, &live.rules));
        RulesView { version, rules: rules.clone(), history }
    }

    /// The key as the store has it, with its first pending record.
    pub(super) async fn stored_state(&self, key: &KeyName) -> Result<KeyState, Error> {
        let (store, rules) = (&self.services.store, &self.ruleset()?.rules);
        let unreadable = |damage: Damage| Error::Conflict(format!("the key's state {damage}"));
        let stored = store.load(std::slice::from_ref(key), 1).await?.pop().unwrap_or_default();
        let mut state = KeyState::decode(key, stored.head, stored.body, stored.erasure, rules).map_err(unreadable)?;
        if let Some(first) = state.queue.wanted_page().map(|page| page.start) {
            let entries = store.load_queues(&[(key.clone(), first..first + 1)], 1).await?.concat();
            let jobs = entries.into_iter().map(|entry| decode_job(first, entry, rules));
            state.queue.load(jobs.collect::<Result<_, _>>().map_err(unreadable)?);
        }
        Ok(state)
    }

    /// The key as its actor on this instance knows it, or else as it is stored.
    pub async fn explain(&self, key: &str) -> Result<Explanation, Error> {
        let key = key_name(key)?;
        let (live, repeat) = match self.ingest.send(InspectKey(key.clone())).await {
            Ok(LiveKey::Actor(explanation)) => (explanation.await.ok(), None),
            Ok(LiveKey::Repeat(repeat)) => (None, Some(repeat)),
            Ok(LiveKey::Unknown) | Err(_) => (None, None),
        };
        let explanation = match live {
            Some(explanation) => explanation,
            None => {
                let (mut state, rules) = (self.stored_state(&key).await?, &self.ruleset()?.rules);
                let context = Context::new(&key, self.services.clock.now_ms(), &Calm);
                if let Some(repeat) = repeat {
                    transition(rules, &mut state, *repeat, &context);
                }
                explain(&state, rules, &context)
            }
        };
        if explanation.position.is_none() && explanation.unfinished == 0 {
            return Err(Error::NotFound("there is no such key; give the record's key, not a name in Redis".into()));
        }
        Ok(explanation)
    }

    /// A page ends early once it holds `limits.max_buffer` of records.
    pub async fn dead_letters(&self, after: Option<&str>, limit: usize) -> Result<DeadLetterPage, Error> {
        let (mut letters, mut room, mut has_more) =
            (Vec::new(), self.services.settings.limits.max_buffer.as_u64(), false);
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
            let page = self.services.store.dead_letters(after.as_deref(), LETTERS_PER_READ).await?;
            let is_last = page.len() < LETTERS_PER_READ;
            after = page.last().map(|(id, _)| id.clone());
            if page.into_iter().try_for_each(|(id, letter)| visit(id, letter)).is_break() || is_last {
                return Ok(());
            }
        }
    }
}
