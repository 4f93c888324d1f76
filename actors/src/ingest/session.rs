//! Everything that lives for one assignment: the partitions, the shards and their keys, the Writer and the records in
//! flight. `admit` has the way of records into it, and `checkpoint` the way of their progress out.
//!
//! Nothing of it survives a rebalance or a refusal by the fence, so work from before never meets work from after.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use actix::prelude::*;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Thread;
use super::open_batch::OpenBatch;
use super::routes::Routes;
use super::tombstones::Tombstones;
use crate::enrich;
use crate::flow::in_flight::{Entry, Finished, InFlight};
use crate::flow::position::Position;
use crate::flow::repeats::Repeats;
use crate::key::context::{Shared, Versions};
use crate::key::directory::Directory;
use crate::key::shard::Shard;
use crate::live::gauges::Memory;
use crate::live::ruleset::Ruleset;
use crate::port::{Batch, KeyName, Message, Offset, Partition, PortResult};
use crate::rules::input::Input;
use crate::services::Services;
use crate::writer::{self, CommitAck, Committer, Outputs, PartitionOwnership, ReadFence, Writer};

pub(super) struct Session {
    pub id: u64,
    pub services: Arc<Services>,
    pub shared: Arc<Shared>,
    pub ruleset: Arc<Ruleset>,
    pub writer: Addr<Writer>,
    pub in_flight: InFlight,
    /// Who has each unfinished record, and what it is, by its id.
    pub holders: Vec<(KeyName, Work)>,
    pub routes: Routes,
    pub repeats: Repeats<(KeyName, Message)>,
    /// Repeats that the metrics do not count yet.
    pub uncounted: u64,
    pub tombstones: Tombstones,
    pub lookup: Option<SpawnHandle>,
    /// As the Writer last stored them.
    pub positions: BTreeMap<Partition, Position>,
    /// As they were taken over, each with the offset from which none of it matters any more.
    pub inherited: BTreeMap<Partition, (Position, Offset)>,
    pub reading: Reading,
    pub batch: Option<OpenBatch>,
    /// A record that needs a new Key actor while there is no room for one.
    pub stalled: Option<(KeyName, Input)>,
    /// The Scheduler has found no room for a key either.
    pub wants_room: bool,
    /// The entries of the repairs that are under way.
    pub repairs: Vec<Arc<str>>,
    /// What the checkpoint in flight will make durable, and the bytes that it adds to those pending.
    pub checkpoint: Option<(Finished, usize)>,
    /// Something has finished since the last checkpoint began.
    pub has_news: bool,
    /// The next sequence number at the last sweep for idle keys, and when that was.
    pub swept: (u64, Instant),
    /// The next sequence number at some past moments, oldest first: it dates the unfinished records.
    admitted: VecDeque<(u64, Instant)>,
    /// The futures that end with it.
    pub tasks: Vec<SpawnHandle>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Work {
    Record,
    /// One key's part of the tombstone that began at this sequence number. The flag says whether its outcome counts.
    Tombstone(u64, bool),
    Repair(Arc<str>),
    /// The Scheduler has woken the key.
    Wake,
    Rollback,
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

/// What every session of one Ingest is made from.
pub(super) struct Site {
    pub services: Arc<Services>,
    pub threads: Vec<Thread>,
    pub outputs: Rc<Outputs>,
    pub directory: Arc<Directory>,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shared.enrich.traffic.close();
        self.writer.do_send(writer::Close);
        self.services.waking.set(0);
        self.services.pending.unsaved.set(0);
    }
}

impl Session {
    pub fn open(
        id: u64,
        site: &Site,
        ownership: PartitionOwnership,
        ruleset: Arc<Ruleset>,
        ingest: Recipient<CommitAck>,
    ) -> Self {
        let (services, positions) = (site.services.clone(), ownership.positions.clone());
        let limits = &services.settings.limits;
        let memory = Arc::new(Memory { limit: limits.max_buffer.as_u64() as usize, ..Memory::default() });
        let read_fence = Arc::new(ReadFence::of(&ownership));
        let committer = Committer::new(site.outputs.clone(), ownership, read_fence.clone());
        let writer = Writer::new(id, committer, memory.clone(), ingest).start();
        let enrich = Arc::new(enrich::Session {
            traffic: Arc::default(),
            memory: memory.clone(),
            cache: services.cache.clone(),
            handover: services.handover.clone(),
            blockers: services.blockers.clone(),
            clock: services.clock,
        });
        let shared = Arc::new(Shared {
            services: services.clone(),
            enrich,
            memory,
            read_fence,
            writer: writer.clone().recipient(),
            versions: Versions::default(),
            opened_ms: services.clock.now_ms(),
            holds_pending: true.into(),
            repeats_sent: 0.into(),
        });
        let shard = |(number, thread): (usize, &Thread)| {
            let (shared, ruleset) = (shared.clone(), ruleset.clone());
            thread.start(move |ctx| Shard::new(shared, number, ruleset, ctx))
        };
        let inherit = |(&partition, position): (&Partition, &Position)| {
            (partition, (position.clone(), position.end().max(position.replay_end)))
        };
        Self {
            id,
            in_flight: InFlight::new(
                &positions.iter().map(|(&partition, position)| (partition, position.offset())).collect(),
            ),
            holders: Vec::new(),
            routes: Routes::new(site.directory.clone(), site.threads.iter().enumerate().map(shard)),
            repeats: Repeats::new(limits.max_index.as_u64() as usize),
            uncounted: 0,
            tombstones: Tombstones::default(),
            lookup: None,
            inherited: positions.iter().map(inherit).collect(),
            positions,
            services,
            shared,
            ruleset,
            writer,
            reading: Reading::NotYet,
            batch: None,
            stalled: None,
            wants_room: false,
            repairs: Vec::new(),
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

    /// Whether no key has anything under way.
    pub fn is_idle(&self) -> bool {
        self.in_flight.records() == 0 && self.routes.busy() == 0
    }

    /// The oldest unfinished record, with its key and time of admission, to within the interval of calls to this.
    pub fn oldest(&mut self) -> Option<(Entry, KeyName, Instant)> {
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
        Some((entry, self.holders[id.0].0.clone(), self.admitted.front()?.1))
    }
}
