//! The handle's work on every stored key: a backfill, and the scan after an upgrade.

use std::time::Duration;

use tokio::time::Instant;

use super::{Error, Pipeline};
use crate::port::{KeyCommit, KeyName, PortResult, Store, Transaction, Unavailable};
use crate::rules::Rules;
use crate::rules::input::Delivery;
use crate::rules::spec::RulesSpec;
use crate::scheduler::Steer;
use crate::scheduler::backfill::{Backfill, scan_states};
use crate::settings::Settings;
use crate::state::effects::{Admission, Calm, Event};
use crate::state::{Context, KeyState, transition};
use crate::status::view::{BackfillEstimate, BackfillState, BackfillView};

impl Pipeline {
    /// The latest backfill.
    pub async fn backfill(&self) -> Result<BackfillView, Error> {
        let store = &*self.services.store;
        let backfill =
            Backfill::read(store).await?.1.ok_or_else(|| Error::NotFound("no backfill was ever started".into()))?;
        Ok(backfill.view(&store.summary().await?))
    }

    pub async fn start_backfill(&self) -> Result<BackfillView, Error> {
        if self.services.context.is_finite {
            return Err(Error::Conflict("a file run has no backfill".into()));
        }
        self.ruleset()?;
        self.change_backfill(|latest, _| match latest {
            Some(latest) if latest.is_under_way() => {
                Err(Error::Conflict("a backfill is under way: wait for it, or cancel it".into()))
            }
            _ => Ok(Backfill::new(self.rules().version, self.services.clock.now())),
        })
        .await
    }

    /// The keys that it has reached keep their new values.
    pub async fn cancel_backfill(&self) -> Result<BackfillView, Error> {
        self.change_backfill(|latest, summary| {
            let mut latest = latest
                .filter(Backfill::is_under_way)
                .ok_or_else(|| Error::Conflict("no backfill is under way".into()))?;
            latest.end(BackfillState::Cancelled, summary, self.services.clock.now());
            Ok(latest)
        })
        .await
    }

    async fn change_backfill(
        &self,
        change: impl Fn(Option<Backfill>, &crate::port::Summary) -> Result<Backfill, Error>,
    ) -> Result<BackfillView, Error> {
        let store = &*self.services.store;
        loop {
            let (summary, (version, latest)) = (store.summary().await?, Backfill::read(store).await?);
            let backfill = change(latest, &summary)?;
            if backfill.write(store, version).await? {
                self.scheduler.do_send(Steer::IndexChanged);
                return Ok(backfill.view(&summary));
            }
        }
    }

    /// What a backfill would do under `rules`, or under those in force. It looks at keys for at most `patience`.
    pub async fn estimate_backfill(
        &self,
        rules: Option<&RulesSpec>,
        patience: Option<Duration>,
    ) -> Result<BackfillEstimate, Error> {
        let (in_force, began) = (self.ruleset()?, Instant::now());
        let other = rules.map(|rules| Rules::compile(rules, &self.services.context)).transpose()?;
        let (rules, mut estimate, mut cursor) =
            (other.as_ref().unwrap_or(&in_force.rules), BackfillEstimate::default(), String::new());
        while !estimate.is_complete && patience.is_none_or(|patience| began.elapsed() < patience) {
            let now_ms = self.services.clock.now_ms();
            cursor = scan_states(&*self.services.store, &cursor, rules, |key, state| {
                count(&key, state, rules, now_ms, &mut estimate)
            })
            .await?;
            estimate.is_complete = cursor.is_empty();
        }
        for call in &rules.calls {
            let items = call.batch.as_ref().map_or(1, |batch| batch.max_items as u64);
            let requests = estimate.calls.get(&call.name).map_or(0, |calls| calls.div_ceil(items));
            *estimate.requests.entry(call.endpoint.clone()).or_default() += requests;
        }
        Ok(estimate)
    }
}

/// Adds what a backfill would do for one key. One with a pending record comes under the rules by that record.
fn count(key: &KeyName, mut state: KeyState, rules: &Rules, now_ms: i64, estimate: &mut BackfillEstimate) {
    if state.has_expired_by(now_ms) {
        return;
    }
    estimate.keys += 1;
    if !state.queue.is_empty() {
        return;
    }
    estimate.keys_on_old_rules += u64::from(state.body.rules != rules.digest);
    let event = Event::Rerun(Delivery::Backfill, Admission::default());
    let mut called = 0u64;
    for request in transition(rules, &mut state, event, &Context::new(key, now_ms, &Calm)).start {
        called |= 1 << request.call;
        *estimate.calls.entry(rules.calls[request.call].name.clone()).or_default() += 1;
    }
    for &index in &rules.call_order {
        if crate::rules::any_of(&rules.calls[index].after, called) {
            called |= 1 << index;
            *estimate.calls.entry(rules.calls[index].name.clone()).or_default() += 1;
        }
    }
}

/// Gives the keys that format 1 stored what format 2 keeps beside them: the claims to their shared names, and the entries
/// of their message keys. It makes no calls, and may be repeated. No instance may be at work meanwhile.
pub async fn upgrade(settings: &Settings, store: &dyn Store) -> PortResult<()> {
    let context = super::check::context(settings).map_err(|invalid| Unavailable(invalid.to_string()))?;
    let live = crate::control::stored_rules(store).await?.and_then(|live| Rules::compile(&live, &context).ok());
    let rules = live
        .map_or_else(|| Rules::compile(&settings.rules, &context), Ok)
        .map_err(|invalid| Unavailable(invalid.to_string()))?;
    if !rules.indexes_message_keys && !rules.writes.iter().any(|write| write.is_shared()) {
        return Ok(());
    }
    let mut cursor = String::new();
    loop {
        let (mut commit, now_ms) = (KeyCommit::default(), settings.clock.now_ms());
        let add = |key: KeyName, state: KeyState| {
            let (claims, entry) = state.missing_entries(&rules, &Context::new(&key, now_ms, &Calm));
            commit.writes.extend(claims);
            commit.index.extend(entry);
        };
        cursor = scan_states(store, &cursor, &rules, add).await?;
        if !commit.is_empty() {
            store.commit(&Transaction::of(commit)).await?;
        }
        if cursor.is_empty() {
            return Ok(());
        }
    }
}
