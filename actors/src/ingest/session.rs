//! Everything that lives for one assignment: the claim, the lanes and their keys, the Writer and the ledger.
//!
//! Nothing of it survives a rebalance or a refusal by the fence, so work from before never meets work from after.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::routes::{Address, Routes, Way};
use crate::flow::in_flight::{Entry, Finished, InFlight, RecordId};
use crate::flow::position::Position;
use crate::key::context::Shared;
use crate::key::shard::{Shard, ShardCommand};
use crate::key::{Process, RepairTask};
use crate::pipeline::{Core, Thread};
use crate::port::{Batch, KeyName, Message, Offset, Origin, Partition, PortResult};
use crate::rules::decide::Outcome;
use crate::rules::input::{Delivery, Input, Owner};
use crate::ruleset::Ruleset;
use crate::writer::{self, CommitAck, Committer, Outputs, PartitionOwnership, ReadFence, Receipt, Writer};

/// A key that has been silent for between one and two of these is evicted.
const IDLE: Duration = Duration::from_secs(300);
/// Messages whose payloads are read ahead together.
const WARMED: usize = 32;

pub(super) struct Session {
    pub id: u64,
    core: Arc<Core>,
    pub shared: Arc<Shared>,
    pub ruleset: Arc<Ruleset>,
    writer: Addr<Writer>,
    pub in_flight: InFlight,
    pub routes: Routes,
    /// Who has each unfinished record, by ticket.
    holders: Vec<Holder>,
    /// Records that routes have kept, and that the metrics do not count yet.
    repeats: u64,
    /// Durable as of the last checkpoint.
    pub positions: BTreeMap<Partition, Position>,
    /// As claimed, with the offset from which none of it matters any more.
    inherited: BTreeMap<Partition, (Position, Offset)>,
    pub reading: Reading,
    pub batch: Option<Pending>,
    /// A record that needs a new Key actor while there is no room for one.
    stalled: Option<(Owner, Input)>,
    /// The repairs that are under way.
    pub repairs: HashMap<RecordId, String>,
    /// What the checkpoint in flight will make durable.
    checkpoint: Option<Finished>,
    /// Something has finished since the last checkpoint began.
    pub has_news: bool,
    /// The next serial at the last sweep for idle keys, and when that was.
    swept: (u64, Instant),
    /// The next serial at some past moments, oldest first: it dates the unfinished records.
    admitted: VecDeque<(u64, Instant)>,
    /// The futures that end with it.
    pub tasks: Vec<SpawnHandle>,
}

#[derive(Clone)]
enum Holder {
    Key(KeyName),
    Queue,
    Borrowed(Address),
}

pub(super) enum Reading {
    /// Begins when the gate first opens: a queue's messages should not be leased before they are wanted.
    NotYet,
    Ready(mpsc::Receiver<Batch>),
    Receiving(SpawnHandle),
    /// The source closed the read, and a new session will follow.
    Interrupted,
    Ended(PortResult<()>),
}

/// The part of a batch that has not been admitted.
pub(super) struct Pending {
    pub messages: std::vec::IntoIter<Message>,
    pub reached: Vec<(Partition, Offset)>,
    /// Control has confirmed, since it was read, that the gate is still `DISABLED`.
    pub may_skip: bool,
}

/// Reads the start of the next payloads, which another core has written. These reads wait for memory together, where
/// the scans would wait for each in turn.
fn warm(messages: &[Message]) {
    let payloads = messages.iter().take(WARMED).flat_map(|message| &message.payload);
    std::hint::black_box(
        payloads.flat_map(|payload| payload.iter().step_by(64).take(4)).fold(0, |sum, byte| sum ^ byte),
    );
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shared.traffic.close();
        self.writer.do_send(writer::Close);
    }
}

impl Session {
    pub fn open(
        id: u64,
        core: &Arc<Core>,
        threads: &[Thread],
        committer: (Rc<Outputs>, PartitionOwnership),
        ruleset: Arc<Ruleset>,
        ingest: Recipient<CommitAck>,
    ) -> Self {
        let (outputs, claim) = committer;
        let positions = claim.positions.clone();
        let read_fence = Arc::new(ReadFence::of(&claim));
        let writer = Writer::new(id, Committer { outputs, claim, read_fence: read_fence.clone() }, ingest).start();
        let shared = Arc::new(Shared::new(core, writer.clone().recipient(), read_fence));
        let shard = |(number, thread): (usize, &Thread)| {
            let (shared, ruleset) = (shared.clone(), ruleset.clone());
            thread.start(move |ctx| Shard::new(shared, number, ruleset, ctx))
        };
        let inherit = |(&partition, position): (&Partition, &Position)| {
            (partition, (position.clone(), position.end().max(position.replay_end)))
        };
        Self {
            id,
            core: core.clone(),
            in_flight: InFlight::new(
                &positions.iter().map(|(&partition, position)| (partition, position.offset())).collect(),
            ),
            routes: Routes::new(core.directory.clone(), threads.iter().enumerate().map(shard)),
            holders: Vec::new(),
            repeats: 0,
            inherited: positions.iter().map(inherit).collect(),
            positions,
            shared,
            ruleset,
            writer,
            reading: Reading::NotYet,
            batch: None,
            stalled: None,
            repairs: HashMap::new(),
            checkpoint: None,
            has_news: false,
            swept: (0, Instant::now()),
            admitted: VecDeque::new(),
            tasks: Vec::new(),
        }
    }

    /// Whether all that was received from the source has been admitted.
    pub fn is_caught_up(&self) -> bool {
        self.batch.is_none() && self.stalled.is_none()
    }

    /// A record's results count from its admission, since nothing can hold them back later.
    #[inline]
    pub fn has_budget(&self) -> bool {
        let (limits, records) = (&self.core.settings.limits, self.in_flight.records());
        let bytes = self.in_flight.bytes() + records * self.ruleset.reply_bytes();
        records < limits.max_records && (bytes as u64) < limits.max_buffer.as_u64()
    }

    pub fn is_short_of_keys(&self) -> bool {
        self.stalled.is_some()
    }

    fn is_crowded(&self) -> bool {
        let (limits, keys) = (&self.core.settings.limits, self.routes.keys());
        keys >= limits.max_keys
            || (keys > 0 && self.shared.remembered.load(Ordering::Relaxed) as u64 > limits.max_buffer.as_u64())
    }

    /// Admits what the budget allows of the pending batch.
    pub fn admit(&mut self) {
        let Some(mut batch) = self.batch.take() else { return };
        let ruleset = self.ruleset.clone();
        if let Some((owner, input)) = self.stalled.take() {
            self.route(owner, input, None);
        }
        let was_stalled = self.stalled.is_some();
        while self.stalled.is_none() && self.has_budget() {
            if batch.messages.len() % WARMED == 0 {
                warm(batch.messages.as_slice());
            }
            let Some(mut message) = batch.messages.next() else { break };
            if let Some(delivery) = self.receive(&mut message) {
                let (owner, input) = ruleset.rules.admit(message, delivery);
                self.route(owner, input, None);
            }
        }
        // Only a checkpoint makes room, and a new key should not wait for the next heartbeat.
        self.has_news |= !was_stalled && self.stalled.is_some();
        self.put_back(batch);
        self.routes.send();
        let repeats = std::mem::take(&mut self.repeats);
        self.core.metrics.records[Outcome::Unchanged as usize].inc_by(repeats);
        self.ruleset.count_reused(repeats);
        self.has_news |= repeats > 0;
    }

    pub fn skip(&mut self) {
        let Some(mut batch) = self.batch.take() else { return };
        let mut count = 0;
        for mut message in
            self.stalled.take().map(|(_, input)| input.record.message).into_iter().chain(&mut batch.messages)
        {
            if self.receive(&mut message).is_some() {
                self.in_flight.skip(message.partition, message.offset);
                count += 1;
            }
        }
        self.core.metrics.records[Outcome::Skipped as usize].inc_by(count);
        self.put_back(batch);
    }

    /// Keeps what is left of `batch`, or notes how far it has reached.
    fn put_back(&mut self, batch: Pending) {
        if self.stalled.is_some() || batch.messages.len() > 0 {
            self.batch = Some(batch);
        } else {
            for (partition, next) in batch.reached {
                self.in_flight.reach(partition, next);
            }
            self.has_news = true;
        }
    }

    /// Stamps a message with its log. `None` if an earlier owner has finished it.
    #[inline]
    fn receive(&mut self, message: &mut Message) -> Option<Delivery> {
        let (position, matters_below) = self.inherited.get(&message.partition)?;
        if message.origin.log == Origin::HERE {
            message.origin.log = position.log();
        }
        if message.offset >= *matters_below {
            Some(Delivery::Stream)
        } else if position.finished.contains(&message.offset) {
            self.in_flight.reach(message.partition, message.offset + 1);
            None
        } else {
            Some(if message.offset < position.replay_end { Delivery::Replay } else { Delivery::Stream })
        }
    }

    /// Repairs are few, and pass every limit: they may be what frees it.
    #[inline]
    pub fn route(&mut self, owner: Owner, mut input: Input, repair: Option<Box<RepairTask>>) {
        let (sequence, message) = (self.in_flight.next_sequence(), &input.record.message);
        let place = repair.is_none().then_some((message.partition, message.offset));
        let address = match &owner {
            // With no call to wait for, one lane keeps keyless records in their order, but for a change of rules.
            Owner::Nobody if self.ruleset.calls.is_empty() => self.routes.borrow(0),
            Owner::Nobody => self.routes.borrow(sequence as usize % self.routes.shards()),
            Owner::Key(name) | Owner::Queue(name) => {
                match self.routes.engage(name, sequence, &mut input, &self.ruleset.rules) {
                    Some(Way::Kept) => {
                        self.in_flight.pass(place);
                        self.repeats += 1;
                        return;
                    }
                    Some(Way::To(address)) => address,
                    None if repair.is_none() && self.is_crowded() => {
                        self.stalled = Some((owner, input));
                        return;
                    }
                    None => self.routes.start(name, matches!(owner, Owner::Key(_)), sequence),
                }
            }
        };
        let id = self.in_flight.admit(place, input.record.size_bytes());
        if self.holders.len() <= id.0 {
            self.holders.resize(id.0 + 1, Holder::Queue);
        }
        self.holders[id.0] = match owner {
            Owner::Key(name) => Holder::Key(name),
            Owner::Queue(_) => Holder::Queue,
            Owner::Nobody => Holder::Borrowed(address),
        };
        if let Some(repair) = &repair {
            self.repairs.insert(id, repair.entry.clone());
        }
        self.routes.push(address, |slot| ShardCommand::Deliver { slot, job: Process { id, input, repair } });
    }

    pub fn adopt(&mut self, ruleset: &Arc<Ruleset>) {
        if !Arc::ptr_eq(&self.ruleset, ruleset) {
            self.ruleset = ruleset.clone();
            self.routes.adopt(ruleset, self.in_flight.next_sequence());
        }
    }

    pub fn finish(&mut self, receipts: &[Receipt]) {
        let mut counts = [0; Outcome::NAMES.len()];
        for receipt in receipts {
            let entry = self.in_flight.finish(receipt.id);
            if entry.place.is_none() {
                self.repairs.remove(&receipt.id);
            }
            match &self.holders[receipt.id.0] {
                Holder::Key(name) if receipt.is_settled && self.ruleset.rules.has_plain_repeats() => {
                    self.routes.settle(name, entry.sequence);
                }
                Holder::Key(_) | Holder::Queue => {}
                &Holder::Borrowed(address) => self.routes.give_back(address),
            }
            if let Some(outcome) = receipt.outcome {
                counts[outcome as usize] += 1;
            }
        }
        for (counter, count) in self.core.metrics.records.iter().zip(counts).filter(|(_, count)| *count > 0) {
            counter.inc_by(count);
        }
        self.has_news |= !receipts.is_empty();
    }

    pub fn is_checkpointing(&self) -> bool {
        self.checkpoint.is_some()
    }

    /// The progress is noted before the keys save, so the stored position never runs ahead of the stored state.
    pub fn begin_checkpoint(&mut self) {
        let progress = self.in_flight.progress();
        for (partition, progress) in progress.iter().filter(|(_, progress)| !progress.skipped.is_empty()) {
            let ranges: Vec<String> =
                progress.skipped.iter().map(|range| format!("{} to {}", range.start, range.end - 1)).collect();
            tracing::info!("skipped offsets {} of partition {partition}: the gate was DISABLED", ranges.join(", "));
        }
        self.writer.do_send(writer::Checkpoint { progress, shards: self.routes.shards() });
        (self.checkpoint, self.has_news) = (Some(self.in_flight.finished()), false);
        self.routes.save();
    }

    /// Only now may keys be evicted: a reload finds all that they knew.
    pub fn end_checkpoint(&mut self, positions: BTreeMap<Partition, Position>) {
        self.core.source.commit(&positions);
        self.positions = positions;
        let Some(durable) = self.checkpoint.take() else { return };
        // A key must leave memory before its state expires in the store.
        let idle = self.core.settings.state_ttl.map_or(IDLE, |ttl| IDLE.min(ttl / 4));
        let sweep = (self.swept.1.elapsed() >= idle)
            .then(|| std::mem::replace(&mut self.swept, (self.in_flight.next_sequence(), Instant::now())));
        let is_overweight =
            self.shared.remembered.load(Ordering::Relaxed) as u64 > self.core.settings.limits.max_buffer.as_u64();
        let at_least = if self.stalled.is_some() || is_overweight { self.routes.keys().div_ceil(4) } else { 0 };
        if sweep.is_some() || at_least > 0 {
            let evicted = self.routes.evict(&durable, sweep.map_or(0, |(sequence, _)| sequence), at_least);
            // If that does not make room, another checkpoint may.
            self.has_news |= evicted > 0;
        }
    }

    /// The oldest unfinished record, with its key and time of admission, to within the interval of calls to this.
    pub fn oldest(&mut self) -> Option<(Entry, Option<KeyName>, Instant)> {
        let next = self.in_flight.next_sequence();
        // Thinned out, since one record can stay for days.
        if self.admitted.len() >= 1024 {
            let mut keep = [true, false].into_iter().cycle();
            self.admitted.retain(|_| keep.next() == Some(true));
        }
        self.admitted.push_back((next, Instant::now()));
        let oldest = self.in_flight.oldest();
        self.admitted.retain(|(sequence, _)| *sequence > oldest.map_or(next, |(_, entry)| entry.sequence));
        let (id, entry) = oldest?;
        let key = if let Holder::Key(name) = &self.holders[id.0] { Some(name.clone()) } else { None };
        Some((entry, key, self.admitted.front()?.1))
    }
}
