//! Parking the jobs that wait, so that they give their places in the budget back.

use super::Transition;
use crate::state::Wait;
use crate::state::effects::{Outcome, Parking, Settled};
use crate::state::index::{Cause, Lane};
use crate::state::job::{Action, Status};

/// How long a record may wait before it is parked.
pub(super) const PATIENCE_MS: i64 = 1000;
/// How often a job that cannot be parked looks whether its obstacle has gone.
const POLL_MS: i64 = 200;
/// About what a stored job holds besides its record. Until it is saved, that counts towards `max_pending`.
const ENTRY_BYTES: usize = 64;

impl Transition<'_> {
    /// Parks the queue if a job has waited for a second, or is known to face such a wait.
    #[inline]
    pub(super) fn park_if_due(&mut self) {
        let queue = &self.state.queue;
        if queue.is_empty() {
            return;
        }
        let ends = [queue.parked().end, queue.numbers().end - 1]
            .map(|number| queue.get(number).filter(|job| !queue.is_parked(job)));
        if let [Some(first), Some(last)] = ends {
            let faces_wait = self.state.wait.as_ref().is_some_and(|wait| match wait.lane.cause {
                Cause::Retry | Cause::Debounce | Cause::Rules => wait.due_ms >= first.queued_ms + PATIENCE_MS,
                _ => true,
            });
            let is_due = faces_wait
                || self.context.now_ms >= first.queued_ms + PATIENCE_MS
                || !queue.parked().is_empty()
                || last.has_replaced
                || self.rules.has_immediate_writes();
            if is_due || queue.must_be_parked() {
                self.park();
            }
        }
        self.save_if_it_waits_anew();
    }

    pub(super) fn park(&mut self) {
        let queue = &self.state.queue;
        let may_park = match self.context.conditions.parking() {
            Parking::Allowed => true,
            Parking::Full => queue.must_be_parked(),
            Parking::Never => false,
        };
        if !may_park || !queue.has_unparked() {
            return;
        }
        let numbers: Vec<u64> = self.state.queue.park().map(|job| job.number).collect();
        for number in numbers {
            let Some(mut job) = self.state.queue.take(number) else { continue };
            job.is_dirty = true;
            self.effects.parked_bytes +=
                if job.admission.is_released { 0 } else { job.record.size_bytes() + ENTRY_BYTES };
            // The repair must leave the store's queue together with the job's arrival there.
            let is_urgent = job.admission.repair.is_some() || job.backfills;
            if is_urgent {
                self.state.remember(job.to_event(), false, true);
                self.save_now();
                self.end_backfill(job.backfills);
                job.is_stored = true;
            }
            // A tombstone may erase several keys, and Ingest makes one outcome of theirs.
            let outcome = (job.action == Action::Erase).then_some(Outcome::Cleared);
            self.release(&mut job.admission, outcome, Settled::No, is_urgent);
            self.state.queue.put(job);
        }
        self.state.durable = self.state.accepted.clone();
        self.state.unsaved.head = true;
        let mut writes = Vec::new();
        self.follow_immediates(false, true, &mut writes);
        if !writes.is_empty() {
            self.commit().writes.append(&mut writes);
            self.save_now();
        }
    }

    /// The Scheduler only knows what the index says. So a key that rests, and is now due sooner or in another lane, must
    /// not wait for a checkpoint to say so.
    fn save_if_it_waits_anew(&mut self) {
        let state = &*self.state;
        let Some(front) = state.queue.front().filter(|front| state.queue.is_parked(front)) else { return };
        let Some(wait) = state.wait.as_ref().filter(|_| front.calls.running == 0) else { return };
        match &state.stored.pending {
            Some(known) if known == wait => {}
            Some(known)
                if known.lane == wait.lane && known.due_ms > self.context.now_ms && known.due_ms < wait.due_ms =>
            {
                self.state.unsaved.head = true;
            }
            _ => self.save_now(),
        }
    }

    pub(super) fn on_timer(&mut self) {
        if self.state.withdraw_at_ms.take_if(|at_ms| *at_ms <= self.context.now_ms).is_some() {
            self.park();
            self.withdraw();
        }
        let is_idle = self.state.queue.front().is_some_and(|front| front.calls.running == 0);
        if (self.state.wait.is_some() || is_idle) && !self.is_left_to_scheduler() {
            self.advance();
        }
    }

    /// Takes requests that are still queued after a second out of memory. They come back in their turn.
    fn withdraw(&mut self) {
        let (conditions, first) = (self.context.conditions, self.state.queue.numbers().start);
        let is_parked = !self.state.queue.parked().is_empty();
        let Some(job) = self.state.queue.get_mut(first).filter(|job| is_parked && !job.calls.have_begun) else {
            return;
        };
        let mut queued = job.calls.attempts.iter().filter(|attempt| matches!(attempt.status, Status::Running(_)));
        let crowded = |call: &usize| !conditions.have_calls_begun() && conditions.must_withdraw(*call);
        let Some(call) = queued.find_map(|attempt| Some(attempt.call).filter(crowded)) else { return };
        let cause = if job.delivery.is_background() { Cause::Background } else { Cause::Limit };
        let name = self.rules.call_names.get(call).map_or("", String::as_str);
        self.state.wait = Some(Wait { lane: Lane::new(cause, name), due_ms: job.queued_ms });
        self.state.queue.in_memory().for_each(|job| job.calls.stop(&mut self.effects.cancel, |_| true));
        (self.state.skips_backlog, self.state.ahead) = (false, None);
    }

    /// Whether all jobs are parked and nothing is under way, so that the key may leave memory. The Scheduler passes over
    /// a key that holds a place in the budget, as one does at `max_pending`, so that one keeps its own time.
    fn is_left_to_scheduler(&self) -> bool {
        let queue = &self.state.queue;
        queue.front().is_some_and(|front| front.calls.running == 0)
            && !queue.has_unparked()
            && !(self.state.has_looked_ahead && queue.has_running_calls())
            && self.context.conditions.parking() != Parking::Never
    }

    #[inline]
    pub(super) fn set_timer(&mut self) {
        let (queue, now_ms) = (&self.state.queue, self.context.now_ms);
        if queue.is_empty() {
            return;
        }
        let may_park = self.context.conditions.parking() != Parking::Never;
        let parking = queue.get(queue.parked().end).filter(|_| may_park).map(|first| first.queued_ms + PATIENCE_MS);
        let parking = parking.map(|at_ms| if at_ms > now_ms { at_ms } else { now_ms + POLL_MS });
        let is_resting = self.is_left_to_scheduler();
        // A recovery may end a gap early, and the key is not told of it.
        let waiting = self.state.wait.as_ref().filter(|_| !is_resting).map(|wait| match wait.due_ms {
            due_ms if due_ms > now_ms => due_ms.min(now_ms + PATIENCE_MS),
            _ => now_ms + POLL_MS,
        });
        self.effects.timer_ms =
            [parking, waiting, self.state.withdraw_at_ms.filter(|_| may_park)].into_iter().flatten().min();
        self.effects.is_busy = !is_resting;
    }
}
