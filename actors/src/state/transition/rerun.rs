//! What happens to a key without a new record: operators' repairs, and what the Scheduler wakes it for.

use super::Transition;
use crate::rules::expr::Scope;
use crate::rules::input::Delivery;
use crate::rules::message::{Offset, Partition};
use crate::state::derive::Derived;
use crate::state::effects::{Admission, Event, Row, Settled};
use crate::state::index::{Cause, EntryKind, IndexEntry};
use crate::state::job::{Action, Job};
use crate::state::letter::LetterOp;
use crate::state::write::Op;
use crate::state::{Body, Cursor, Erasure, Wait};

impl Transition<'_> {
    /// Runs the key's saved record again. If that record is still pending, its own job does the work.
    pub(super) fn rerun(&mut self, delivery: Delivery, mut admission: Admission) {
        let (state, now_ms) = (&mut *self.state, self.context.now_ms);
        let is_backfill = delivery == Delivery::Backfill;
        let mut is_due = state.queue.is_empty() || delivery != Delivery::Renewal;
        // A late record, and one that is dead on arrival, change nothing of the key.
        let is_accepted = |job: &&mut Job| !job.is_late && !matches!(job.action, Action::Dead(_));
        if is_due && let Some(newest) = state.queue.back_mut().filter(is_accepted) {
            is_due = false;
            // It is parked even at `max_pending`, since nothing else will remember the request.
            newest.admission.is_released = true;
            newest.rewrites = true;
            newest.refreshes |= !is_backfill;
            newest.backfills |= is_backfill;
            newest.salt ^= admission.repair.as_ref().map_or(0, |repair| xxhash_rust::xxh3::xxh3_64(repair.as_bytes()));
            newest.is_dirty = true;
            if !is_backfill {
                newest
                    .calls
                    .attempts
                    .iter_mut()
                    .flat_map(|attempt| &mut attempt.retries)
                    .for_each(|retries| retries.due_ms = now_ms);
            }
        }
        is_due &= !self.context.key.is_keyless();
        let latest = state
            .accepted
            .latest
            .clone()
            .filter(|_| is_due && !(delivery.is_background() && state.has_expired_by(now_ms)));
        let Some(record) = latest else {
            self.state.remember(Event::Rerun(delivery, admission.clone().without_ids()), false, true);
            self.end_backfill(is_backfill);
            self.state.unsaved.index = true;
            self.save_now();
            self.release(&mut admission, None, Settled::No, true);
            self.park();
            return self.advance();
        };
        let mut job = Job::new(record, Action::Rescreen, delivery, admission, now_ms);
        job.previous = self.state.accepted.before.clone();
        // The same after a crash, and another once a result is newer.
        let newest_ms = self.state.body.results.iter().map(|saved| saved.at_ms).max().unwrap_or_default();
        job.salt ^= if delivery.is_background() { self.rules.digest ^ newest_ms as u64 } else { 0 };
        if self.state.queue.is_empty() {
            self.state.skips_backlog = delivery.is_background();
        }
        self.state.queue.number(&mut job);
        self.state.queue.put(job);
        self.advance();
    }

    /// Takes the key off the backfill's list, if a job that `backfills` is finished or stored.
    pub(super) fn end_backfill(&mut self, backfills: bool) {
        if backfills {
            let entry = IndexEntry::new(EntryKind::Backfill, self.context.key, Vec::new());
            self.commit().index.push(entry);
        }
    }

    /// Unlike a tombstone it acts at once in both modes, and is remembered for good, so that no replay undoes it.
    pub(super) fn erase_by_operator(&mut self, mut admission: Admission) {
        self.state.remember(Event::Erase(admission.clone().without_ids()), false, true);
        admission.ids.insert_many(0, self.discard_queue());
        let scope = self.context.scope(self.rules, None, None);
        let diff = self.diff(None, self.blanks(false, &scope), true);
        let (mut writes, mut notices) = (diff.writes, self.notices(&scope, diff.changes_values, true).0);
        notices.retain(|notice| self.refusal(notice).is_none());

        let marks = self.state.accepted.marks.clone();
        self.state.accepted = Cursor { marks: marks.clone(), ..Cursor::default() };
        self.state.durable = self.state.accepted.clone();
        self.follow_immediates(true, notices.is_empty(), &mut writes);
        self.state.body = Body::default();
        self.state.erasure = Some(Erasure { marks, at_ms: self.context.now_ms });
        (self.state.unsaved.body, self.state.unsaved.erasure) = (true, true);
        self.effects.forgets_cache = true;

        let key = self.context.key.clone();
        let row = self.rules.context.has_sinks.then(|| Row {
            origin: Default::default(),
            key: Some(key.clone()),
            json: None,
        });
        let commit = self.commit();
        commit.writes.extend(writes.into_iter().chain(notices));
        commit.letters.push(LetterOp::RemoveKey(key));
        commit.rows.extend(row.map(|row| (row, None)));
        self.save_now();
        self.release(&mut admission, None, Settled::No, true);
    }

    pub(super) fn abandon(&mut self, mut admission: Admission) {
        if !self.state.queue.is_empty() {
            self.state.remember(Event::Abandon(admission.clone().without_ids()), false, true);
            self.state.queue.abandoned_below = self.state.queue.numbers().end;
            self.save_now();
        }
        self.release(&mut admission, None, Settled::No, true);
        self.advance();
    }

    pub(super) fn abandon_up_to(&mut self, partition: Partition, offset: Offset, mut admission: Admission) {
        let latest = self.state.accepted.latest.as_ref().map(|latest| latest.message.origin);
        if latest.is_some_and(|origin| (origin.partition, origin.offset) == (partition, offset)) {
            return self.abandon(admission);
        }
        self.release(&mut admission, None, Settled::No, true);
        self.advance();
    }

    /// The index only points, so a key that is not where it was found says where it is.
    pub(super) fn wake(&mut self, partition: Partition, found: Wait) {
        let stored = &self.state.stored;
        let known = match found.lane.cause {
            Cause::Backfill => return self.rerun(Delivery::Backfill, Admission::default()),
            Cause::Renewal => &stored.renewal,
            Cause::Expiry => &stored.expiry,
            _ => &stored.pending,
        };
        let is_misplaced = known.as_ref() != Some(&found) || partition != stored.partition;
        if partition == self.state.partition || partition == stored.partition {
            match found.lane.cause {
                Cause::Renewal
                    if !is_misplaced
                        || self
                            .state
                            .renewal(self.rules, self.context)
                            .is_some_and(|due| due.due_ms <= self.context.now_ms) =>
                {
                    self.rerun(Delivery::Renewal, Admission::default());
                }
                Cause::Renewal => {}
                Cause::Expiry => self.expire(partition, found.clone()),
                _ => {
                    self.state.skips_backlog = true;
                    self.advance();
                }
            }
        }
        let is_running = self.state.queue.front().is_some_and(|front| front.calls.running > 0);
        if is_misplaced && !(is_running && found.lane.cause.entry_kind() == EntryKind::Pending) {
            self.state.unsaved.index = true;
            self.save_now();
        }
    }

    /// Keeps the values of a key alive while it has a pending record, and otherwise removes members whose `ttl` has passed.
    fn expire(&mut self, partition: Partition, found: Wait) {
        self.state.remember(Event::Due(partition, found), false, true);
        self.state.unsaved.index = true;
        self.save_now();
        if self.state.has_pending_change() {
            self.state.touched_ms = self.context.now_ms;
            self.state.unsaved.ttl = true;
            return;
        }
        let author = self.context.author(self.rules, None, self.state.touched_ms);
        let (body, mut writes) = (&mut self.state.body, Vec::new());
        for output in body.outputs.iter_mut().chain(&mut body.immediate_outputs) {
            if output.target.kind.has_members() && author.has_expired(output.ttl) && output.digest.take().is_some() {
                writes.push(author.write(output, Op::Delete));
            }
        }
        if writes.is_empty() {
            return;
        }
        // The key's next record writes them again, even if it is unchanged.
        (body.settled, self.state.followed, self.state.unsaved.body) = (None, None, true);
        let (results, cursor) = (Derived::saved(self.rules, &self.state.body).values, &self.state.accepted);
        let scope = Scope {
            results: &results,
            ..self.context.scope(self.rules, cursor.latest.as_deref(), cursor.before.as_deref())
        };
        writes.extend(self.notices(&scope, true, true).0.into_iter().filter(|notice| self.refusal(notice).is_none()));
        self.commit().writes.append(&mut writes);
    }
}

impl Admission {
    fn without_ids(self) -> Self {
        Self { ids: Default::default(), ..self }
    }
}
