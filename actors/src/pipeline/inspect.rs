//! The handle's questions, which change nothing.

use super::repair::key_name;
use super::{Error, Pipeline, Selection};
use crate::control::mode;
use crate::flow::gate::Gate;
use crate::ingest::{InspectKey, LiveKey};
use crate::live::ruleset::LiveCall;
use crate::port::{KeyName, Target};
use crate::rules::spec::RulesSpec;
use crate::state::effects::{Calm, Outcome};
use crate::state::stored::{Damage, decode_job};
use crate::state::{Context, KeyState, transition};
use crate::status::explain::{escape, explain, write_name};
use crate::status::view::{CallStatus, Coalescing, Explanation, RulesView, Status, StoredValue, WriteName};

/// How many of a key's values an explanation shows, and how much of each.
const VALUES_READ: usize = 100;
const VALUE_BYTES: usize = 1000;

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
        CallStatus {
            endpoint: live.call.endpoint.clone(),
            health: live.breaker.health(),
            cost: metrics.cost.get(),
            made: metrics.succeeded.get() + metrics.failed.get(),
            failed: metrics.failed.get(),
            avoided: metrics.avoided().collect(),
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

    /// Whether these rules would coalesce if they were put in force, or why they would be refused.
    pub fn check_rules(&self, rules: &RulesSpec) -> Result<Coalescing, Error> {
        let live = self.services.snapshot.lock().history.first().cloned();
        let (_, mode) = mode::compile(rules, &self.services.context, live.as_ref()).map_err(Error::Invalid)?;
        Ok(mode.coalescing)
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

    /// As [`Pipeline::explain`], with what Redis really holds. A key whose state has expired is found by that, or by its
    /// dead letters.
    pub async fn explain_with_values(&self, key: &str) -> Result<Explanation, Error> {
        let unknown = match self.explain(key).await {
            Ok(mut explanation) => {
                // A key that is in memory is explained while Redis is down too, with its values unread.
                let _ = self.read_values(&mut explanation.writes).await;
                return Ok(explanation);
            }
            Err(unknown @ Error::NotFound(_)) => unknown,
            Err(error) => return Err(error),
        };
        let (name, rules) = (key_name(key)?, &self.ruleset()?.rules);
        let (state, context) =
            (self.stored_state(&name).await?, Context::new(&name, self.services.clock.now_ms(), &Calm));
        let mut explanation = explain(&state, rules, &context);
        explanation.writes = {
            let scope = context.scope(rules, None, None);
            let writes = rules.writes.iter().filter(|write| !write.kind.is_notice());
            writes.flat_map(|write| write.blanks(&scope)).map(|blank| write_name(&blank.target)).collect()
        };
        self.read_values(&mut explanation.writes).await?;
        explanation.writes.retain(|write| write.stored.as_ref().is_some_and(|stored| stored.value.is_some()));
        let letters = Selection { key: Some(key.into()), ..Selection::default() };
        if explanation.writes.is_empty() && self.select(&letters).await?.is_empty() {
            return Err(unknown);
        }
        Ok(explanation)
    }

    async fn read_values(&self, writes: &mut [WriteName]) -> Result<(), Error> {
        let target =
            |write: &WriteName| Target::new(write.kind, &write.key, write.field.as_deref().unwrap_or_default());
        let targets: Vec<_> = writes.iter().take(VALUES_READ).map(target).collect();
        for (write, value) in writes.iter_mut().zip(self.services.store.read(&targets).await?) {
            let size_bytes = value.as_ref().map_or(0, |value| value.len());
            let value = value.map(|value| escape(&value[..size_bytes.min(VALUE_BYTES)]));
            write.stored = Some(StoredValue { value, size_bytes });
        }
        Ok(())
    }
}
