//! What is decided as a record arrives: whether it is new, whether it passes, and what it replaces.

use std::sync::Arc;

use super::Transition;
use crate::flow::health::{History, Judgement};
use crate::rules::input::{Delivery, Kind, Screening};
use crate::rules::spec::Emit;
use crate::state::effects::{Admission, Arrival, Outcome, Receipt, Settled};
use crate::state::job::{Action, Attempt, Job, Status, Trigger};
use crate::state::order::Recency;
use crate::state::stored::index_record;

impl Transition<'_> {
    #[inline]
    pub(super) fn arrive(&mut self, Arrival { mut record, kind, delivery }: Arrival, admission: Admission) {
        let (origin, now_ms) = (record.message.origin, self.context.now_ms);
        let accepted = &self.state.accepted;
        let again = delivery != Delivery::Stream;
        let recency = accepted.marks.recency(&origin, again, now_ms * 1000);
        // A record that was published before an erasure, but read after it, stands.
        let stands = recency == Recency::Latest && accepted.latest.is_some();
        let is_erased = self.state.erasure.as_ref().is_some_and(|erasure| {
            erasure.marks.covers(&origin) || (again && !stands && origin.timestamp_us < erasure.at_ms * 1000)
        });

        index_record(&mut record, self.rules);
        if kind == Kind::Record && record.has_unavailable_fields() {
            Arc::make_mut(&mut record).fill_unavailable(accepted.latest.as_deref(), &self.rules.fields);
        }
        let mut job = Job::new(record, Action::Update, delivery, admission, now_ms);
        if !again && (is_erased || matches!(recency, Recency::Latest | Recency::Seen)) {
            // It was accepted before a crash, which on a sharded store may have come before its key was indexed.
            self.state.unsaved.index |= !self.state.queue.is_empty();
            return self.dismiss(job, None);
        }
        if is_erased {
            return self.dismiss(job, Some(Outcome::Late));
        }
        job.previous = if recency == Recency::Latest { accepted.before.clone() } else { accepted.latest.clone() };
        job.is_late = match recency {
            Recency::Newer | Recency::Tied => false,
            Recency::Latest => accepted.latest.is_none(),
            Recency::Seen | Recency::Older => true,
        };
        match self.choose_action(&mut job, kind, recency) {
            Ok(action) => job.action = action,
            Err(outcome) => return self.dismiss(job, Some(outcome)),
        }
        self.accept(job);
    }

    /// What is to be done with the record, or its outcome if that is nothing.
    #[inline]
    fn choose_action(&mut self, job: &mut Job, kind: Kind, recency: Recency) -> Result<Action, Outcome> {
        match kind {
            Kind::Record => {}
            Kind::Fault(cause) => return Ok(Action::Dead(cause.into())),
            Kind::Tombstone if job.is_late => return Err(Outcome::Late),
            Kind::Tombstone => return if self.is_erased_by(job) { Ok(Action::Erase) } else { Err(Outcome::Filtered) },
        }
        let (rules, scope) = (self.rules, self.scope(&job.record, job.previous.as_deref()));
        let action = match if rules.is_screened_by_fingerprint && self.repeats(job) {
            Screening::Passed
        } else {
            rules.screen(&scope)
        } {
            Screening::Passed => Action::Update,
            Screening::Cleared => Action::Clear,
            Screening::ClearFailed(_) => Action::Rescreen,
            Screening::Filtered => return Err(Outcome::Filtered),
            Screening::FilterFailed(cause) => {
                let history = History { key: self.context.key_hash, ..History::default() };
                return Ok(match self.context.conditions.judge_expression(history, &cause) {
                    Judgement::Refused => Action::Dead(cause),
                    Judgement::Retry { .. } => Action::Screen,
                });
            }
        };
        job.version = match rules.version(&scope) {
            Ok(version) => version,
            Err(cause) => return Ok(Action::Dead(cause)),
        };
        match job.version.zip(self.state.accepted.version) {
            Some((ours, latest)) if ours != latest && recency != Recency::Latest => job.is_late = ours < latest,
            _ => self.effects.is_tied |= recency == Recency::Tied,
        }
        if job.is_late && !self.emits_all(job) {
            return Err(Outcome::Late);
        }
        let latest = self.state.accepted.latest.as_deref();
        // Immediate writes do not wait for the job, so by its turn they can no longer tell whether it changed them.
        let changes_immediates = |latest| {
            let before = self.scope(latest, self.state.accepted.before.as_deref());
            rules.has_immediate_writes() && self.wants(true, &before, 0).wanted != self.wants(true, &scope, 0).wanted
        };
        job.is_news =
            latest.is_none_or(|latest| rules.watch_differs(latest, &job.record) || changes_immediates(latest));
        Ok(action)
    }

    /// A tombstone erases the keys whose newest record had its message key, and a key that it names by itself.
    fn is_erased_by(&self, tombstone: &Job) -> bool {
        let (rule, latest) = (&self.rules.context.key, &self.state.accepted.latest);
        latest.as_ref().is_some_and(|latest| latest.message.key == tombstone.record.message.key)
            || (!rule.reads_record() && rule.key(&tombstone.record).is_ok_and(|key| key == *self.context.key))
    }

    /// Whether the record repeats, to the letter, all that matters of the key's last finished one.
    #[inline]
    pub(super) fn repeats(&self, job: &Job) -> bool {
        self.state.body.settled.is_some_and(|settled| self.rules.fingerprint(&job.record) == Some(settled))
    }

    pub(super) fn emits_all(&self, job: &Job) -> bool {
        let is_wanted = self.rules.emit == Emit::All || job.delivery == Delivery::Redrive;
        self.rules.context.has_sinks && is_wanted && !job.delivery.is_background()
    }

    /// Ends a record that changes nothing.
    pub(super) fn dismiss(&mut self, mut job: Job, outcome: Option<Outcome>) {
        self.forget_redriven_letter(&job);
        self.release(&mut job.admission, outcome, Settled::No, false);
    }

    #[inline]
    pub(super) fn accept(&mut self, mut job: Job) {
        let acts_at_once = self.rules.coalesces && !job.is_late;
        match job.action {
            Action::Dead(_) if acts_at_once && !self.state.queue.is_empty() => return self.finish_dead(job),
            Action::Clear | Action::Erase if acts_at_once => {
                let mut ids = self.discard_queue();
                ids.append(&mut job.admission.ids);
                job.admission.ids = ids;
            }
            _ => {}
        }
        if job.delivery != Delivery::Redrive || self.state.accepted.marks.is_empty() {
            self.state.partition = job.record.message.partition;
        }
        self.state.accepted.advance(&job, self.rules.reads_previous);
        let is_first = self.state.queue.is_empty();
        self.state.queue.number(&mut job);
        if is_first {
            self.state.skips_backlog = false;
            if self.run(job) {
                self.state.wait = None;
            }
            return;
        }
        self.touch(&job);
        self.state.queue.put(job);
        if self.coalesce() { self.advance() } else { self.look_ahead() }
    }

    /// Starts every `ttl` again. A replayed record counts from when it was published, so that it brings back no value
    /// that has expired since.
    #[inline]
    pub(super) fn touch(&mut self, job: &Job) {
        if let Some(touched_ms) = self.touched_by(job).filter(|&touched_ms| touched_ms > self.state.touched_ms) {
            // The stored state may have expired meanwhile, and must not come back as a head alone.
            let silent_ms = touched_ms - self.state.touched_ms;
            self.state.unsaved.body |=
                self.rules.context.state_ttl.is_some_and(|ttl| silent_ms >= ttl.as_millis() as i64 / 2);
            self.state.touched_ms = touched_ms;
            self.state.unsaved.ttl = true;
        }
    }

    pub(super) fn touched_by(&self, job: &Job) -> Option<i64> {
        match job.delivery {
            _ if job.is_late || matches!(job.action, Action::Dead(_) | Action::Screen) => None,
            Delivery::Renewal | Delivery::Backfill => None,
            Delivery::Replay => Some(self.context.now_ms.min(job.record.message.origin.timestamp_us / 1000)),
            Delivery::Stream | Delivery::Redrive | Delivery::Refresh => Some(self.context.now_ms),
        }
    }

    /// Ends every job as `superseded`. Their places in the budget are the caller's to give back.
    pub(super) fn discard_queue(&mut self) -> smallvec::SmallVec<[crate::flow::in_flight::RecordId; 2]> {
        let count = self.state.queue.len();
        let (jobs, mut ids) = (self.state.queue.discard(), smallvec::SmallVec::new());
        let not_in_memory = count as usize - jobs.len();
        self.effects.receipts.extend(std::iter::repeat_n(Receipt::counting(Outcome::Superseded), not_in_memory));
        for mut job in jobs {
            job.calls.stop(&mut self.effects.cancel, |_| true);
            ids.append(&mut job.admission.ids);
            self.end_superseded(&mut job);
        }
        self.state.durable = self.state.accepted.clone();
        (self.state.wait, self.state.ahead) = (None, None);
        ids
    }

    fn end_superseded(&mut self, job: &mut Job) {
        self.forget_redriven_letter(job);
        let outcome = (!job.delivery.is_rerun()).then_some(Outcome::Superseded);
        self.release(&mut job.admission, outcome, Settled::No, false);
    }

    /// Lets newer records replace waiting ones, at both ends of the queue. Tells whether the first job is a new one.
    pub(super) fn coalesce(&mut self) -> bool {
        if self.state.queue.len() < 2 {
            return false;
        }
        if self.rules.coalesces && self.state.queue.len() > 2 {
            self.replace(self.state.queue.numbers().end - 2);
        }
        let mut is_replaced = false;
        while self.state.queue.len() >= 2 && self.replace(self.state.queue.numbers().start) {
            is_replaced = true;
        }
        is_replaced
    }

    /// Replaces job `number` by the one after it, if that is allowed. The job is the first or the last but one.
    fn replace(&mut self, number: u64) -> bool {
        let queue = &mut self.state.queue;
        let is_first = number == queue.numbers().start;
        let is_update = |job: &Job| job.action == Action::Update && !job.is_late;
        // A clear or a tombstone must not wait for a renewal of what it deletes.
        let is_after_rerun = queue.get(number).is_some_and(|old| old.delivery.is_rerun());
        let ends_rerun =
            |job: &Job| is_after_rerun && !job.is_late && matches!(job.action, Action::Clear | Action::Erase);
        if !queue.get(number + 1).is_some_and(|new| (is_update(new) || ends_rerun(new)) && !new.delivery.is_rerun()) {
            return false;
        }
        let is_repeat = queue.get(number + 1).is_some_and(|new| is_update(new) && !new.is_news);
        let Some(old) = queue.get_mut(number) else { return false };
        // A repeat would reuse the old result, and throw away the renewal that is being paid for.
        if is_repeat && old.delivery == Delivery::Renewal && old.calls.running > 0 {
            return false;
        }
        old.calls.have_begun |= is_first && old.calls.running > 0 && self.context.conditions.have_calls_begun();
        // A rerun of the saved record is of no use once there is a newer one, in either mode.
        let may_go =
            old.delivery.is_rerun() || (self.rules.coalesces && (is_update(old) || old.action == Action::Screen));
        if !may_go || old.is_under_way() {
            return false;
        }
        let (Some(mut old), Some(mut new)) = (queue.take(number), queue.take(number + 1)) else { return false };
        let was_parked = queue.is_parked(&old);
        queue.replace(&old, &mut new);
        // A refresh leaves the store's queue of repairs now, so the record that takes it over must be stored with that.
        let takes_repair = old.delivery.is_rerun() && old.admission.repair.is_some();
        if takes_repair {
            self.state.remember(old.to_event(), false, true);
            self.save_now();
        }
        self.inherit(&mut old, &mut new);
        self.end_superseded(&mut old);
        // Each record that is replaced would otherwise keep its place in the budget until the last one is finished.
        new.admission.is_released |= was_parked || takes_repair;
        new.has_replaced = true;
        self.state.queue.put(new);
        self.state.unsaved.head |= was_parked;
        true
    }

    fn inherit(&mut self, old: &mut Job, new: &mut Job) {
        new.admission.ids.insert_many(0, old.admission.ids.drain(..));
        new.rewrites |= old.rewrites;
        new.backfills |= old.backfills;
        new.refreshes |= old.refreshes;
        new.calls.take_over(&mut old.calls, &mut self.effects.cancel);
        // An attempt that goes on must keep its request, since it keeps its `Idempotency-Key`.
        if old.action == Action::Update && new.action == Action::Update {
            new.calls.triggers = self.triggers(old, new);
        }
        if old.delivery.is_rerun() {
            return;
        }
        // The stream's change has yet to reach Redis, so its `ttl` must not count as that of an old record.
        if (old.delivery, new.delivery) == (Delivery::Stream, Delivery::Replay) {
            new.delivery = Delivery::Stream;
        }
        new.is_news |= old.is_news;
        new.queued_ms = old.queued_ms;
        new.since_ms = new.since_ms.min(old.since_ms);
    }

    /// For each call, the latest change of its input up to `new`.
    fn triggers(&self, old: &Job, new: &Job) -> Vec<Trigger> {
        let latest = |job: &Job, call: &crate::rules::call::Call| {
            let input = call.record_input(&self.scope(&job.record, job.previous.as_deref()));
            // One with another input dates from other rules.
            job.calls.trigger(&call.name).filter(|known| known.input == input).cloned().unwrap_or_else(|| Trigger {
                call: call.name.as_str().into(),
                input,
                changed_ms: job.accepted_ms,
                unserved_ms: 0,
                basis: call.has_watch().then(|| (job.record.clone(), job.previous.clone())),
            })
        };
        let (mut triggers, mut changed) = (Vec::with_capacity(self.rules.call_order.len()), 0u64);
        for &index in &self.rules.call_order {
            let call = &*self.rules.calls[index];
            let (before, after) = (latest(old, call), latest(new, call));
            let is_changed = before.input != after.input || crate::rules::any_of(&call.after, changed);
            changed |= u64::from(is_changed) << index;
            let is_open = |attempt: &Attempt| attempt.call == index && !matches!(attempt.status, Status::Answered(..));
            let is_served = old.calls.are_own && !new.calls.attempts.iter().any(is_open);
            let unserved_ms = if is_served { new.queued_ms } else { before.unserved_ms };
            triggers.push(if is_changed { Trigger { unserved_ms, ..after } } else { before });
        }
        triggers
    }
}
