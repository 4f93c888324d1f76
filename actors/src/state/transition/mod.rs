//! The one function for all that happens to a key.
//!
//! A record becomes a job as it arrives (`arrive`). The first job of the queue makes its calls (`calls`) and is then
//! finished (`finish`), which gives `writes` and perhaps `letters`. One that has to wait is parked (`park`). Operators and the Scheduler start jobs from
//! the saved record (`rerun`).

mod arrive;
mod calls;
mod finish;
mod letters;
mod park;
mod rerun;
mod writes;

use xxhash_rust::xxh3::xxh3_64;

use super::KeyState;
use super::effects::{Admission, Changes, Conditions, Effects, Event, Outcome, Receipt, Settled};
use super::output::Author;
use super::write::Claim;
use crate::rules::Rules;
use crate::rules::expr::Scope;
use crate::rules::message::{KeyName, Message, Origin};
use crate::rules::record::Record;

/// What a transition knows besides the rules and the state.
pub struct Context<'a> {
    pub key: &'a KeyName,
    /// Stands for the key where only sameness matters. Never 0.
    pub key_hash: u64,
    pub now_ms: i64,
    pub conditions: &'a dyn Conditions,
}

impl<'a> Context<'a> {
    pub fn new(key: &'a KeyName, now_ms: i64, conditions: &'a dyn Conditions) -> Self {
        Self { key, key_hash: xxh3_64(key.as_str().as_bytes()).max(1), now_ms, conditions }
    }

    pub(crate) fn scope<'s>(
        &self,
        rules: &'s Rules,
        record: Option<&'s Record>,
        previous: Option<&'s Record>,
    ) -> Scope<'s>
    where
        'a: 's,
    {
        let key = self.key.public().map(KeyName::as_str);
        Scope { record, previous, key, call_names: &rules.call_names, ..Scope::default() }
    }

    /// The author of the writes that `message` causes.
    pub(super) fn author(&self, rules: &Rules, message: Option<&Message>, touched_ms: i64) -> Author {
        let key = match self.key.is_keyless() {
            // A name that carries the key as its hash tag is that key's alone.
            _ if rules.context.hash_tags => None,
            // With no call to wait for, keyless records are written in the order in which they are read.
            true => (!rules.calls.is_empty()).then_some(Claim::KEYLESS),
            false => Some(self.key_hash),
        };
        let origin = message.map_or_else(Origin::default, |message| match message.origin {
            origin if origin.log == Origin::UNORDERED => Origin { offset: message.offset, ..origin },
            origin => Origin { timestamp_us: origin.timestamp_us.min(self.now_ms * 1000 + 999), ..origin },
        });
        Author { key, origin, touched_ms, now_ms: self.now_ms }
    }
}

/// Moves `state` on by one event, and tells what must be done about it.
pub fn transition(rules: &Rules, state: &mut KeyState, event: Event, context: &Context<'_>) -> Effects {
    let mut transition = Transition { rules, state, context, effects: Effects::default() };
    transition.apply(event);
    transition.park_if_due();
    transition.set_timer();
    transition.effects
}

struct Transition<'a> {
    rules: &'a Rules,
    state: &'a mut KeyState,
    context: &'a Context<'a>,
    effects: Effects,
}

impl<'a> Transition<'a> {
    fn apply(&mut self, event: Event) {
        match event {
            Event::Record(arrival, admission) => self.arrive(arrival, admission),
            Event::Rerun(delivery, admission) => self.rerun(delivery, admission),
            Event::Erase(admission) => self.erase_by_operator(admission),
            Event::Abandon(admission) => self.abandon(admission),
            Event::AbandonUpTo(partition, offset, admission) => self.abandon_up_to(partition, offset, admission),
            Event::Due(partition, wait) => self.wake(partition, wait),
            Event::CallFinished(result) => self.take_result(result),
            Event::Timer => self.on_timer(),
            Event::RulesChanged => {
                self.state.adopt(self.rules);
                self.advance();
            }
            Event::Page(page) => {
                self.state.queue.load(page);
                self.advance();
            }
            Event::Drain => self.park(),
        }
    }

    /// Finishes what can be finished, in order, and starts the calls of what is left.
    fn advance(&mut self) {
        self.coalesce();
        while let Some(job) = self.state.queue.take(self.state.queue.numbers().start) {
            if !self.run(job) {
                return self.look_ahead();
            }
            self.coalesce();
        }
        if self.state.queue.is_empty() {
            (self.state.wait, self.state.ahead, self.state.withdraw_at_ms) = (None, None, None);
            self.state.skips_backlog = false;
        }
    }

    /// What this transition must make durable at once.
    fn commit(&mut self) -> &mut Changes {
        self.effects.commit.get_or_insert_default()
    }

    /// Has the state saved with this transition's commit, rather than with the next checkpoint.
    fn save_now(&mut self) {
        self.state.unsaved.head = true;
        self.commit().saves_state = true;
    }

    /// Gives back all that `admission` holds, with `outcome` if that has not been counted. If `waits`, or there is a
    /// repair to take off the queue, that happens once this transition's commit is stored.
    fn release(&mut self, admission: &mut Admission, outcome: Option<Outcome>, settled: Settled, waits: bool) {
        let outcome = outcome.filter(|_| !admission.is_counted);
        let own = Receipt { id: admission.ids.pop(), outcome, settled };
        let is_needed = own.id.is_some() || outcome.is_some();
        let receipts = admission.ids.drain(..).map(Receipt::of).chain(is_needed.then_some(own));
        admission.is_counted |= outcome.is_some();
        admission.is_released = true;
        match admission.repair.take() {
            None if !waits => self.effects.receipts.extend(receipts),
            repair => {
                let commit = self.commit();
                commit.repaired.extend(repair.as_deref().map(Into::into));
                commit.receipts.extend(receipts);
            }
        }
    }

    fn scope<'s>(&self, record: &'s Record, previous: Option<&'s Record>) -> Scope<'s>
    where
        'a: 's,
    {
        self.context.scope(self.rules, Some(record), previous)
    }
}
