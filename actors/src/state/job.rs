//! A **job** is an accepted record that is not finished, with the calls that it has made.

use std::sync::Arc;

use compact_str::CompactString;

use super::effects::{Admission, Arrival, CallId, Event};
use super::results::{CallFailure, spread};
use crate::rules::input::{Delivery, Kind};
use crate::rules::record::Record;
use crate::rules::request::Response;

const FIRST_GAP_MS: f64 = 100.0;
pub const LONGEST_GAP_MS: i64 = 60_000;

#[derive(Debug)]
pub struct Job {
    /// Its place in its key's queue.
    pub number: u64,
    pub record: Arc<Record>,
    pub previous: Option<Arc<Record>>,
    pub action: Action,
    pub delivery: Delivery,
    pub admission: Admission,
    /// It is older than its key's latest record, and is only enriched for the sinks.
    pub is_late: bool,
    pub version: Option<i128>,
    pub accepted_ms: i64,
    /// When the first of the records that it replaced was accepted. It waits for an endpoint in this order.
    pub queued_ms: i64,
    /// When the oldest change that it stands for was published.
    pub since_ms: i64,
    /// It is `changed` whatever its calls and writes say: it is its key's first, or a watched field or an
    /// immediate write differs.
    pub is_news: bool,
    /// It writes every value, also those that seem to be in place.
    pub rewrites: bool,
    /// It makes every call, whatever is saved or cached.
    pub refreshes: bool,
    /// It does the backfill's work for its key.
    pub backfills: bool,
    /// Sets its requests and its row apart from those of an earlier run of the same record.
    pub salt: u64,
    /// It has replaced another record, whose place in the budget it may hold.
    pub has_replaced: bool,
    pub calls: Calls,
    /// Set while it is held back because its expressions fail as those of many other keys do.
    pub hold: Option<Box<Retries>>,
    /// The size of its entry in the stored queue, or 0 if it has none.
    pub(super) stored_bytes: u64,
    /// That entry holds this record, and not one that it replaced.
    pub(super) is_stored: bool,
    pub(super) is_dirty: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// Make the calls and the writes.
    Update,
    Clear,
    /// It is a tombstone.
    Erase,
    /// It is dead with this cause, and changes nothing.
    Dead(String),
    /// Its filter failed while the rules were presumed broken, so it is not accepted yet.
    Screen,
    /// It is accepted, and `clear_when` has yet to be told.
    Rescreen,
}

/// The calls of one job.
#[derive(Debug, Default)]
pub struct Calls {
    /// Sorted by input.
    pub attempts: Vec<Attempt>,
    pub running: usize,
    /// A request has gone out, so the job is no longer replaced unless one fails.
    pub have_begun: bool,
    /// How often it has asked for requests that it had not asked for before, under the present rules.
    pub rounds: usize,
    /// The attempts were made from this record under the present rules, so their inputs need not be worked out again.
    pub are_own: bool,
    /// Empty unless it replaced another record.
    pub triggers: Vec<Trigger>,
}

/// One request, over all its tries.
#[derive(Debug)]
pub struct Attempt {
    /// Stands for the call's definition too, so an answer outlives a change of rules that leaves the call alone.
    pub input: u128,
    pub idempotency_key: u128,
    /// An index into the rules' calls, as of the last time that it was needed.
    pub call: usize,
    /// The key is known to fail this call, so one more failure is enough.
    pub is_poison: bool,
    pub status: Status,
    pub retries: Option<Box<Retries>>,
}

#[derive(Debug, PartialEq)]
pub enum Status {
    Idle,
    Running(CallId),
    /// With the Unix millisecond of the answer.
    Answered(Response, i64),
    Failed(CallFailure),
}

/// The failures so far of one request, or of one job's expressions.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Retries {
    pub failures: u32,
    /// Those that count towards the endpoint's `attempts`.
    pub strikes: u32,
    /// By the circuit breaker's clock. A 429 does not count.
    pub first_failed_us: Option<i64>,
    pub failed_ms: i64,
    pub due_ms: i64,
    /// From `Retry-After`. Unlike the gap, it holds after a recovery too.
    pub held_until_ms: i64,
    pub error: String,
}

impl Retries {
    /// Notes a failure, and doubles the gap. `seed` spreads the gaps of different requests.
    pub fn fail(&mut self, error: String, now_ms: i64, seed: u64) {
        let gap_ms = (FIRST_GAP_MS * 2f64.powi(self.failures.min(20) as i32)).min(LONGEST_GAP_MS as f64);
        // Probes fail once a second, and must not earn a request the gap of one that has failed for minutes.
        let failing_ms = self.first_failed_us.map_or(LONGEST_GAP_MS, |first_us| (now_ms - first_us / 1000).max(0));
        let gap_ms = gap_ms.min(FIRST_GAP_MS + 2.0 * failing_ms as f64);
        self.failures += 1;
        self.error = error;
        self.failed_ms = now_ms;
        self.due_ms = now_ms + (gap_ms * (1.0 - 0.25 * spread(seed, self.failures.into()))) as i64;
    }

    /// When to try again. What failed before `recovered_ms` need not wait for its gap.
    pub fn next_try_ms(&self, recovered_ms: i64) -> i64 {
        if self.failed_ms < recovered_ms { self.held_until_ms } else { self.due_ms.max(self.held_until_ms) }
    }
}

/// The latest change of one call's input, among the records that a job has replaced.
#[derive(Debug, Clone)]
pub struct Trigger {
    pub call: CompactString,
    /// See [`Call::record_input`](crate::rules::call::Call::record_input).
    pub input: u128,
    pub changed_ms: i64,
    /// When the call came to need an answer, if that was after the job was queued.
    pub unserved_ms: i64,
    /// The record that made the change, with its `previous`, if the request must be made from that one.
    pub basis: Option<(Arc<Record>, Option<Arc<Record>>)>,
}

impl Calls {
    pub fn find(&self, input: u128) -> Option<&Attempt> {
        self.attempts.binary_search_by_key(&input, |attempt| attempt.input).ok().map(|at| &self.attempts[at])
    }

    pub fn find_mut(&mut self, input: u128) -> Option<&mut Attempt> {
        self.attempts.binary_search_by_key(&input, |attempt| attempt.input).ok().map(|at| &mut self.attempts[at])
    }

    pub fn trigger(&self, call: &str) -> Option<&Trigger> {
        self.triggers.iter().find(|trigger| trigger.call == call)
    }

    /// Stops the requests under way for which `stops` holds, and adds them to `cancelled`.
    pub fn stop(&mut self, cancelled: &mut Vec<CallId>, stops: impl Fn(&Attempt) -> bool) {
        if self.running == 0 {
            return;
        }
        for attempt in &mut self.attempts {
            if let Status::Running(id) = attempt.status
                && stops(attempt)
            {
                cancelled.push(id);
                attempt.status = Status::Idle;
                self.running -= 1;
            }
        }
    }

    /// Adds the attempts of a job that is replaced to those that this one has made ahead of its turn.
    pub fn take_over(&mut self, old: &mut Self, cancelled: &mut Vec<CallId>) {
        self.stop(cancelled, |own| old.find(own.input).is_some());
        self.attempts.retain(|own| old.find(own.input).is_none());
        self.attempts.append(&mut old.attempts);
        self.attempts.sort_unstable_by_key(|attempt| attempt.input);
        self.running += old.running;
        self.are_own = false;
    }

    fn has_failed(&self) -> bool {
        self.attempts.iter().any(|attempt| match attempt.status {
            Status::Answered(..) => false,
            Status::Failed(_) => true,
            Status::Idle | Status::Running(_) => attempt.retries.is_some(),
        })
    }
}

impl Job {
    pub fn new(record: Arc<Record>, action: Action, delivery: Delivery, admission: Admission, now_ms: i64) -> Self {
        let published_ms = record.message.origin.timestamp_us / 1000;
        Self {
            number: 0,
            since_ms: if delivery == Delivery::Stream && published_ms > 0 { published_ms.min(now_ms) } else { now_ms },
            salt: admission.repair.as_ref().map_or(0, |repair| xxhash_rust::xxh3::xxh3_64(repair.as_bytes())),
            record,
            previous: None,
            action,
            delivery,
            admission,
            is_late: false,
            version: None,
            accepted_ms: now_ms,
            queued_ms: now_ms,
            is_news: false,
            rewrites: !matches!(delivery, Delivery::Stream | Delivery::Renewal),
            refreshes: delivery == Delivery::Refresh,
            backfills: delivery == Delivery::Backfill,
            has_replaced: false,
            calls: Calls::default(),
            hold: None,
            stored_bytes: 0,
            is_stored: false,
            is_dirty: false,
        }
    }

    /// The last error of the record itself.
    pub fn last_error(&self) -> Option<&str> {
        let open = self.calls.attempts.iter().filter(|attempt| !matches!(attempt.status, Status::Answered(..)));
        let retries = open.filter_map(|attempt| attempt.retries.as_deref()).chain(self.hold.as_deref());
        retries.max_by_key(|retries| retries.failed_ms).map(|retries| retries.error.as_str())
    }

    /// Whether it must run to its end. A key that never rests is written only because such a job is not replaced.
    pub(super) fn is_under_way(&self) -> bool {
        self.calls.have_begun && !self.calls.has_failed() && self.hold.is_none()
    }

    /// The event that makes the job again, should its key's state be rolled back. It holds no place in the budget.
    pub(super) fn to_event(&self) -> Event {
        let admission = Admission { ids: Default::default(), ..self.admission.clone() };
        let kind = match &self.action {
            _ if self.delivery.is_rerun() => return Event::Rerun(self.delivery, admission),
            Action::Erase => Kind::Tombstone,
            Action::Dead(cause) => Kind::Fault(cause.as_str().into()),
            Action::Update | Action::Clear | Action::Screen | Action::Rescreen => Kind::Record,
        };
        Event::Record(Arrival { record: self.record.clone(), kind, delivery: self.delivery }, admission)
    }

    pub fn size_bytes(&self) -> usize {
        let answers = self.calls.attempts.iter().map(|attempt| match &attempt.status {
            Status::Answered(response, _) => size_of::<Attempt>() + response.body.size(),
            _ => size_of::<Attempt>(),
        });
        size_of::<Self>() + self.record.size_bytes() + answers.sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_follows_how_long_a_request_has_failed_however_often_it_was_a_probe() {
        let mut retries = Retries { first_failed_us: Some(0), ..Retries::default() };
        (0..=10).for_each(|second| retries.fail("down".into(), second * 1000, 7));
        assert!((15_000..=20_100).contains(&(retries.due_ms - retries.failed_ms)), "{retries:?}");
    }
}
