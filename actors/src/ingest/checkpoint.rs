//! A session's checkpoints: its keys' states, then its position, and only then the eviction of keys.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::session::Session;
use super::skim::{hash, repeat};
use crate::flow::position::Position;
use crate::key::KeyCommand;
use crate::key::shard::ShardCommand;
use crate::live::ruleset::Ruleset;
use crate::port::{Expected, KeyCommit, KeyName, Message, Partition, StateSwap};
use crate::state::save::save_repeat;
use crate::writer::{self, Commit, Entry, Report};

/// A key that has been silent for between one and two of these is evicted.
const IDLE: Duration = Duration::from_secs(300);

impl Session {
    pub fn is_checkpointing(&self) -> bool {
        self.checkpoint.is_some()
    }

    /// Whether only an eviction can make room for more work.
    pub fn is_short_of_room(&self) -> bool {
        self.stalled.is_some() || self.wants_room || self.shared.memory.wants_eviction()
    }

    /// Has the newest repeat of each key stored: by its actor if it has one, and otherwise without loading its state.
    pub fn save_repeats(&mut self) {
        let (now_ms, mut entries) = (self.services.clock.now_ms(), Vec::new());
        for (key, message) in self.repeats.take_all() {
            if self.routes.is_live(&key) {
                let event = repeat(&self.ruleset.rules, message);
                self.routes.tell(&key, Some(self.in_flight.pass(None)), KeyCommand::Event(event, None));
            } else {
                entries.push(Entry::commit(self.commit_of_repeat(key, message, now_ms), &self.shared.memory));
            }
        }
        if !entries.is_empty() {
            self.writer.do_send(Report { entries, ..Report::default() });
            self.shared.repeats_sent.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Only this session can have written the key since it settled, so any of the session's versions will do.
    fn commit_of_repeat(&self, key: KeyName, message: Message, now_ms: i64) -> Commit {
        let (rules, versions) = (&self.ruleset.rules, &self.shared.versions);
        let (head, entry) = save_repeat(rules, &key, message, now_ms);
        let state = StateSwap {
            key: key.clone(),
            expected: Expected::Since(versions.first),
            version: versions.next(),
            head: Some(head),
            body: None,
            queue: Vec::new(),
            ttl: rules.context.state_ttl,
            erasure: None,
        };
        Commit::new(key, KeyCommit { state: Some(state), index: entry.into_iter().collect(), ..KeyCommit::default() })
    }

    /// What repeats a record under the old rules may be a change under the new.
    pub fn adopt(&mut self, ruleset: &Arc<Ruleset>) {
        if !Arc::ptr_eq(&self.ruleset, ruleset) {
            self.send_all_followers();
            self.save_repeats();
            self.repeats.clear();
            self.routes.end_runs();
            self.batch.iter_mut().for_each(|batch| batch.skimmed.clear());
            self.ruleset = ruleset.clone();
            self.routes.broadcast(|| ShardCommand::Adopt(ruleset.clone()));
        }
    }

    /// The progress is noted before the keys save, so the stored position never runs ahead of the stored state.
    pub fn begin_checkpoint(&mut self) {
        self.send_all_followers();
        self.save_repeats();
        let mut progress = self.in_flight.progress();
        for (&partition, progress) in &mut progress {
            progress.leader_epoch = self.services.source.leader_epoch(partition);
        }
        for (partition, progress) in progress.iter().filter(|(_, progress)| !progress.skipped.is_empty()) {
            let ranges: Vec<String> =
                progress.skipped.iter().map(|range| format!("{} to {}", range.start, range.end.0 - 1)).collect();
            tracing::info!("skipped offsets {} of partition {partition}: the gate was DISABLED", ranges.join(", "));
        }
        self.writer.do_send(writer::Checkpoint { progress, shards: self.routes.shards() });
        self.checkpoint = Some((self.in_flight.finished(), self.services.pending.unsaved.get()));
        self.has_news = false;
        self.routes.broadcast(|| ShardCommand::Save);
    }

    /// Only now may keys be evicted: a reload finds all that they knew.
    pub fn end_checkpoint(&mut self, positions: BTreeMap<Partition, Position>) {
        self.services.source.commit(&positions);
        self.positions = positions;
        let Some((durable, parked_bytes)) = self.checkpoint.take() else { return };
        self.tombstones.forget(&durable);
        // An estimate, until the Scheduler reads the pending bytes from Redis.
        let pending = &self.services.pending;
        pending.stored.add(parked_bytes);
        pending.unsaved.subtract(parked_bytes.min(pending.unsaved.get()));

        // A key must leave memory before its state expires in the store.
        let idle = self.services.settings.state_ttl.map_or(IDLE, |ttl| IDLE.min(ttl / 4));
        let sweep = (self.swept.1.elapsed() >= idle)
            .then(|| std::mem::replace(&mut self.swept, (self.in_flight.next_sequence(), Instant::now())));
        let at_least = if self.is_short_of_room() { self.routes.keys().div_ceil(4) } else { 0 };
        self.wants_room = false;
        if sweep.is_none() && at_least == 0 {
            return;
        }
        let repeats = &mut self.repeats;
        let may_go = |key: &KeyName| {
            let key = hash(key);
            // A key whose repeats need its actor stays while one is kept. Otherwise it is forgotten as settled, and may go.
            !repeats.needs_actor(key) || (repeats.newest(key).is_none() && repeats.unsettle(key).is_none())
        };
        // If that does not make room, another checkpoint may.
        self.has_news |= self.routes.evict(&durable, sweep.map_or(0, |(sequence, _)| sequence), at_least, may_go) > 0;
    }
}
