//! What the store must be told, to hold a key's state as it now is.

use std::time::Duration;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::effects::{Changes, Event};
use super::index::{Cause, EntryKind, IndexEntry, Lane};
use super::job::{Job, Status};
use super::results::renewal_due_ms;
use super::stored::{self, QueueOp};
use super::{Context, KeyState, Wait, output};
use crate::rules::Rules;
use crate::rules::message::{KeyName, Message};

/// How long an erased key's place in the stream is remembered.
const MARKER_TTL: Duration = Duration::from_secs(3600);
const SHORTEST_STATE_TTL: Duration = Duration::from_secs(1);

/// See [`StateSwap`](crate::port::StateSwap).
#[derive(Debug)]
pub struct SavedState {
    pub head: Option<Bytes>,
    pub body: Option<Bytes>,
    pub queue: Vec<QueueOp>,
    pub ttl: Option<Duration>,
    pub erasure: Option<Bytes>,
    /// The version before it was stored with an expiry.
    pub may_have_expired: bool,
}

impl KeyState {
    /// The state's next stored version. What goes with it is added to `changes`: renewals of `ttl`, and index entries.
    pub fn save(&mut self, rules: &Rules, context: &Context<'_>, changes: &mut Changes) -> SavedState {
        let (unsaved_events, is_keyless) = (&mut self.unsaved.events, context.key.is_keyless());
        let queue = self.queue.save(rules.reads_previous, |job| {
            unsaved_events.push(job.to_event());
            // Without a key to load, only the position can tell a restart that the record is stored.
            let message = &job.record.message;
            changes.offsets.extend(
                (is_keyless && job.admission.letter_key.is_none()).then_some((message.partition, message.offset)),
            );
        });
        if std::mem::take(&mut self.unsaved.ttl) {
            let latest = self.durable.latest.as_ref().map(|latest| &latest.message);
            let (author, outputs) = (context.author(rules, latest, self.touched_ms), self.body.all_outputs());
            if output::renew(outputs, &author, self.queue.is_empty(), self.stored.rewritten_ms, &mut changes.writes) {
                self.stored.rewritten_ms = context.now_ms;
            }
        }

        let is_pending = !self.queue.parked().is_empty();
        let exists = is_pending || (!is_keyless && !self.durable.marks.is_empty());
        let ttl = self.ttl(rules, context);
        self.update_index(rules, context, ttl, &mut changes.index);
        let may_have_expired = std::mem::replace(&mut self.stored.expires, ttl.is_some());
        // A body loses its expiry only by being written again.
        let has_body = std::mem::take(&mut self.unsaved.body) || (may_have_expired && ttl.is_none());
        (self.stored.exists, self.unsaved.head) = (exists, false);
        SavedState {
            head: exists.then(|| stored::encode_head(self, rules)),
            body: (exists && has_body).then(|| stored::encode_body(&self.body)),
            queue,
            ttl,
            erasure: self
                .erasure
                .as_ref()
                .filter(|_| std::mem::take(&mut self.unsaved.erasure))
                .map(stored::encode_erasure),
            may_have_expired,
        }
    }

    /// What to do again, should the store reject the commit that is being made. If that holds no state, an unchanged
    /// record among them is still unsaved afterwards.
    pub fn take_unsaved_events(&mut self, saves_state: bool) -> Vec<Event> {
        let events = std::mem::take(&mut self.unsaved.events);
        let latest = self.durable.latest.as_ref().filter(|_| !saves_state && self.unsaved.head);
        let repeat = events.iter().rev().find_map(|event| match event {
            Event::Record(arrival, _)
                if latest.is_some_and(|latest| std::sync::Arc::ptr_eq(latest, &arrival.record)) =>
            {
                Some(Event::Record(arrival.clone(), super::effects::Admission::of_repeat()))
            }
            _ => None,
        });
        self.unsaved.ends_in_repeat = repeat.is_some();
        self.unsaved.events.extend(repeat);
        events
    }

    /// Takes the state apart after a rejected commit: what must be done again on top of the stored state, and the jobs.
    pub fn unwind(mut self) -> (Vec<Event>, impl Iterator<Item = Job>) {
        let jobs = self.queue.discard();
        self.unsaved.events.extend(jobs.iter().filter(|job| !job.is_stored).map(Job::to_event));
        (self.unsaved.events, jobs.into_iter())
    }

    /// At a checkpoint: lets go of what can be loaded again. Tells whether the next checkpoint may free more.
    pub fn shed(&mut self) -> bool {
        self.queue.shed()
    }

    /// Whether a record of the stream waits, rather than only a renewal or a backfill.
    pub(super) fn has_pending_change(&self) -> bool {
        self.queue.len() > 1
            || (!self.queue.is_empty() && self.queue.front().is_none_or(|front| !front.delivery.is_rerun()))
    }

    /// A state that still has work to do never expires.
    fn ttl(&self, rules: &Rules, context: &Context<'_>) -> Option<Duration> {
        let has_timed_members = || self.timed_members().next().is_some();
        if !self.queue.parked().is_empty() || has_timed_members() {
            return None;
        }
        let left = |ttl| context.author(rules, None, self.touched_ms).ttl_left(ttl).max(SHORTEST_STATE_TTL);
        rules.context.state_ttl.map(left).into_iter().chain(self.durable.latest.is_none().then_some(MARKER_TTL)).min()
    }

    fn timed_members(&self) -> impl Iterator<Item = Duration> {
        let members = self.body.all_outputs().filter(|output| output.target.kind.has_members() && output.is_present());
        members.filter_map(|output| output.ttl)
    }

    /// Adds the index entries that differ from those in the store.
    fn update_index(
        &mut self,
        rules: &Rules,
        context: &Context<'_>,
        ttl: Option<Duration>,
        index: &mut Vec<IndexEntry>,
    ) {
        let (key, partition) = (context.key, self.partition);
        let is_in_doubt = std::mem::take(&mut self.unsaved.index);
        let has_moved = std::mem::replace(&mut self.stored.partition, partition) != partition;
        let entry = |kind, wait: &Option<Wait>| match wait {
            Some(wait) => IndexEntry::due(key, partition, &wait.lane, wait.due_ms),
            None => IndexEntry::new(kind, key, Vec::new()),
        };

        let pending = self.pending(rules);
        if pending.is_some() {
            let since_ms = self.queue.front().map_or(self.stored.since_ms, |front| front.since_ms);
            let since = self.has_pending_change().then_some(since_ms);
            index.push(entry(EntryKind::Pending, &pending).with_backlog(
                key,
                partition,
                since,
                self.queue.stored_bytes,
            ));
            self.stored.since_ms = since_ms;
        } else if is_in_doubt || self.stored.pending.is_some() {
            index.push(entry(EntryKind::Pending, &None));
        }
        self.stored.pending = pending;

        // An entry that is due too early is harmless, and is moved when its key is woken.
        let is_early = |known: &Wait, due: &Wait| known.due_ms > context.now_ms && known.due_ms <= due.due_ms;
        let expiry = match (&self.stored.expiry, self.expiry(context)) {
            (Some(known), Some(due)) if is_early(known, &due) => Some(known.clone()),
            (_, expiry) => expiry,
        };
        let renewal = self.renewal(rules, context);
        let timers = [
            (EntryKind::Expiry, expiry, &mut self.stored.expiry),
            (EntryKind::Renewal, renewal, &mut self.stored.renewal),
        ];
        for (kind, wanted, known) in timers {
            if is_in_doubt || wanted != *known || (has_moved && wanted.is_some()) {
                index.push(entry(kind, &wanted));
            }
            *known = wanted;
        }

        let failed_ms = self.body.refresh_error.as_ref().map(|(_, at_ms)| *at_ms);
        let had_failed = std::mem::replace(&mut self.stored.has_failed, failed_ms.is_some());
        if had_failed || failed_ms.is_some() {
            index.push(IndexEntry::failed(key, failed_ms, ttl.map(|ttl| context.now_ms + ttl.as_millis() as i64)));
        }

        let latest = self.durable.latest.as_ref().filter(|_| !key.is_keyless());
        let message_key = latest.and_then(|latest| rules.indexed_message_key(key, &latest.message));
        let wanted = message_key.map(xxh3_64);
        let may_expire = ttl.is_some() || self.stored.expires;
        if std::mem::replace(&mut self.stored.message_key, wanted) != wanted
            || (wanted.is_some() && (has_moved || may_expire))
        {
            let until_ms = ttl.map(|ttl| context.now_ms + ttl.as_millis() as i64);
            index.push(match message_key {
                Some(message_key) => IndexEntry::message_key(key, message_key, partition, until_ms),
                None => IndexEntry::new(EntryKind::MessageKey, key, Vec::new()),
            });
        }
    }

    /// Where the key belongs among the pending ones. One whose calls are under way is only of interest to a new owner.
    fn pending(&self, rules: &Rules) -> Option<Wait> {
        if self.queue.parked().is_empty() {
            return None;
        }
        let front = self.queue.front();
        let attempts = front.iter().flat_map(|front| &front.calls.attempts);
        let running = attempts.into_iter().find(|attempt| matches!(attempt.status, Status::Running(_)));
        let call = running.and_then(|attempt| rules.call_names.get(attempt.call)).map_or("", String::as_str);
        let cause =
            if front.is_some_and(|front| front.delivery.is_background()) { Cause::Background } else { Cause::Answer };
        let under_way = || Wait { lane: Lane::new(cause, call), due_ms: front.map_or(0, |front| front.queued_ms) };
        Some(self.wait.clone().filter(|_| running.is_none()).unwrap_or_else(under_way))
    }

    fn expiry(&self, context: &Context<'_>) -> Option<Wait> {
        let after = if self.has_pending_change() && !self.queue.parked().is_empty() {
            self.body.all_outputs().filter(|output| output.is_present()).filter_map(|output| output.ttl).min()? / 2
        } else {
            self.timed_members().min()?
        };
        let due_ms = self.touched_ms + after.as_millis().max(100) as i64;
        (!context.key.is_keyless()).then(|| Wait { lane: Lane::new(Cause::Expiry, ""), due_ms })
    }

    /// When the first of its results is to be renewed. A key with pending records, or whose values have expired by
    /// then, has no renewal.
    pub(super) fn renewal(&self, rules: &Rules, context: &Context<'_>) -> Option<Wait> {
        let renewals = rules.calls.iter().filter_map(|call| {
            let max_age = call.max_age?;
            let saved = self.body.result(&call.name).filter(|saved| saved.in_use && saved.outcome.is_ok())?;
            let due_ms = renewal_due_ms(saved.at_ms, max_age, context.key_hash);
            let failed_ms = self.body.refresh_error.as_ref().map(|(_, at_ms)| *at_ms).filter(|&at_ms| at_ms >= due_ms);
            let again_ms = failed_ms.map(|at_ms| at_ms + call.retry_for.min(max_age / 2).as_millis().max(500) as i64);
            Some((again_ms.unwrap_or(due_ms), call))
        });
        let (due_ms, call) = renewals.min_by_key(|(due_ms, _)| *due_ms)?;
        let is_wanted = self.queue.parked().is_empty() && self.durable.latest.is_some() && !context.key.is_keyless();
        let is_wanted = is_wanted && !self.has_expired_by(due_ms.max(context.now_ms));
        is_wanted.then(|| Wait { lane: Lane::new(Cause::Renewal, &call.name), due_ms })
    }

    /// Whether the key had values with a `ttl`, and has no values left at this time.
    pub fn has_expired_by(&self, at_ms: i64) -> bool {
        let is_over =
            |output: &output::Output| output.ttl.is_some_and(|ttl| self.touched_ms + ttl.as_millis() as i64 <= at_ms);
        self.body.all_outputs().any(is_over)
            && self.body.all_outputs().all(|output| is_over(output) || !output.is_present())
    }
}

/// What stores an unchanged record of a key that is [settled](super::effects::Settled::WithoutActor), without its
/// state: the head, and the index entry of its message key if it needs one.
pub fn save_repeat(rules: &Rules, key: &KeyName, message: Message, now_ms: i64) -> (Bytes, Option<IndexEntry>) {
    let until_ms = rules.context.state_ttl.map(|ttl| now_ms + ttl.as_millis() as i64);
    let message_key = rules.indexed_message_key(key, &message);
    let entry = message_key.map(|message_key| IndexEntry::message_key(key, message_key, message.partition, until_ms));
    let message_key = message_key.map(xxh3_64);
    (stored::encode_repeat(rules, message, message_key, now_ms), entry)
}
