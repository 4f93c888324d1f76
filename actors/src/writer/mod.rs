//! **Writer** makes finished work durable: sinks first, then one fenced transaction in the store.
//!
//! It owns the fence and the positions of one assignment. It writes at once when idle, and under load gathers what
//! arrives during the write in flight. Its queue is bounded by Ingest's budget, plus one state for each live key. An
//! outage holds it. A commit that the store rejects goes back to its key, and the others go on. A refusal by the fence
//! ends it, and Ingest starts over from the stored position.

mod committer;
mod read_fence;
mod rollbacks;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use actix::prelude::*;
pub use committer::{Committer, OnDead, Outputs, PartitionOwnership};
pub use read_fence::ReadFence;
pub use rollbacks::SetAside;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::flow::position::{Position, Progress};
use crate::live::gauges::Memory;
use crate::port::{KeyCommit, KeyName, Offset, Partition, Row};
use crate::rules::record::Record;
use crate::state::effects::{Event, Receipt};
use crate::state::job::Attempt;

/// Bounds how long one transaction keeps Redis from its readers.
const MAX_COMMITS: usize = 1000;
const MAX_BYTES: usize = 4 << 20;

/// What one key needs done. See [`Changes`](crate::state::effects::Changes) for most of it.
#[derive(Debug)]
pub struct Commit {
    pub key: KeyName,
    pub store: KeyCommit,
    pub rows: Vec<(Row, Option<Arc<Record>>)>,
    pub offsets: Vec<(Partition, Offset)>,
    pub receipts: SmallVec<[Receipt; 1]>,
    pub published_us: SmallVec<[i64; 1]>,
    /// What the key must handle again if the commit is rejected.
    pub events: Vec<Event>,
    pub attempts: Vec<Attempt>,
    /// With it the key has made good all that was rejected.
    pub ends_rollback: bool,
}

impl Commit {
    pub fn new(key: KeyName, store: KeyCommit) -> Self {
        let (rows, offsets, receipts, published_us, events, attempts) = Default::default();
        Self { key, store, rows, offsets, receipts, published_us, events, attempts, ends_rollback: false }
    }
}

/// Boxed, since a commit is large and is moved several times.
pub type Commits = Vec<Box<Commit>>;

/// Handled in order.
pub enum Entry {
    /// With its size, which counts in [`Memory::commits`].
    Commit(Box<Commit>, usize),
    /// A key makes no more commits on top of a rejected one, and wants those back that were set aside.
    Rollback(KeyName, oneshot::Sender<SetAside>),
    /// Answered once all that came before it is stored.
    Barrier(oneshot::Sender<()>),
    Checkpoint(BTreeMap<Partition, Progress>),
}

impl Entry {
    pub fn commit(commit: Commit, memory: &Memory) -> Self {
        let rows = commit.rows.iter().filter_map(|(row, _)| row.json.as_ref()).map(String::len);
        let bytes = commit.store.size_bytes() + rows.sum::<usize>() + size_of::<Commit>();
        memory.commits.add(bytes);
        Self::Commit(Box::new(commit), bytes)
    }
}

/// What one shard's keys have done.
#[derive(Message, Default)]
#[rtype(result = "()")]
pub struct Report {
    /// These need nothing before the next checkpoint.
    pub receipts: Vec<Receipt>,
    /// Keys that have begun or ended work which holds no place in the budget.
    pub activity: Vec<(KeyName, bool)>,
    pub entries: Vec<Entry>,
    /// All the shard's dirty keys have handed over their state.
    pub is_saved: bool,
}

/// Stores this progress, once each of `shards` has reported that it is saved.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Checkpoint {
    pub progress: BTreeMap<Partition, Progress>,
    pub shards: usize,
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct Close;

/// For Ingest.
#[derive(Message, Debug, Default)]
#[rtype(result = "()")]
pub struct CommitAck {
    /// Tells this Writer from those of earlier assignments.
    pub session: u64,
    pub activity: Vec<(KeyName, bool)>,
    pub receipts: Vec<Receipt>,
    /// Keys that must roll back.
    pub rejected: Vec<KeyName>,
    /// The length of the dead-letter stream, if that has changed.
    pub dead_letters: Option<u64>,
    /// The sum of the writes' ages in seconds, and their count.
    pub freshness: (f64, u64),
    /// What is durable, after a checkpoint.
    pub positions: Option<BTreeMap<Partition, Position>>,
    /// The index has new entries, which may be of interest to the Scheduler.
    pub has_indexed: bool,
    pub is_fenced: bool,
}

pub struct Writer {
    session: u64,
    ingest: Recipient<CommitAck>,
    memory: Arc<Memory>,
    /// Away while a write is in flight.
    committer: Option<Committer>,
    queue: VecDeque<Entry>,
    checkpoint: Option<Checkpoint>,
}

impl Actor for Writer {
    type Context = Context<Self>;
}

impl Writer {
    pub fn new(session: u64, committer: Committer, memory: Arc<Memory>, ingest: Recipient<CommitAck>) -> Self {
        Self { session, ingest, memory, committer: Some(committer), queue: VecDeque::new(), checkpoint: None }
    }

    fn write(&mut self, ctx: &mut Context<Self>) {
        let has_work = |committer: &mut Committer| !self.queue.is_empty() || committer.rollbacks.is_checkpoint_due();
        let Some(mut committer) = self.committer.take_if(has_work) else { return };
        let (mut commits, mut bytes) = (Vec::with_capacity(self.queue.len().min(MAX_COMMITS)), 0);
        while commits.len() < MAX_COMMITS && bytes < MAX_BYTES {
            // A rollback must find every earlier commit of its key either stored or set aside.
            let must_wait = |entry: &Entry| match entry {
                Entry::Rollback(key, _) => !committer.rollbacks.is_rejected(key),
                Entry::Barrier(_) => true,
                Entry::Commit(..) | Entry::Checkpoint(_) => false,
            };
            match self.queue.pop_front_if(|entry| commits.is_empty() || !must_wait(entry)) {
                Some(Entry::Commit(commit, size_bytes)) => {
                    bytes += size_bytes;
                    commits.extend(committer.rollbacks.let_through(commit));
                }
                Some(Entry::Rollback(key, reply)) => drop(reply.send(committer.rollbacks.hand_back(key))),
                Some(Entry::Barrier(passed)) => drop(passed.send(())),
                Some(Entry::Checkpoint(progress)) => {
                    committer.rollbacks.begin_checkpoint(progress);
                    break;
                }
                None => break,
            }
        }
        let write = async move { (committer.write(commits).await, committer) };
        ctx.spawn(write.into_actor(self).map(move |(ack, committer), writer, ctx| {
            writer.memory.commits.subtract(bytes);
            writer.committer = (!ack.is_fenced).then_some(committer);
            writer.ingest.do_send(CommitAck { session: writer.session, ..ack });
            writer.write(ctx);
        }));
    }
}

impl Handler<Report> for Writer {
    type Result = ();

    fn handle(&mut self, Report { receipts, activity, entries, is_saved }: Report, ctx: &mut Context<Self>) {
        if !receipts.is_empty() || !activity.is_empty() {
            self.ingest.do_send(CommitAck { session: self.session, receipts, activity, ..CommitAck::default() });
        }
        self.queue.extend(entries);
        if let Some(checkpoint) = &mut self.checkpoint {
            checkpoint.shards -= usize::from(is_saved);
        }
        let due = self.checkpoint.take_if(|checkpoint| checkpoint.shards == 0);
        self.queue.extend(due.map(|due| Entry::Checkpoint(due.progress)));
        self.write(ctx);
    }
}

impl Handler<Checkpoint> for Writer {
    type Result = ();

    fn handle(&mut self, checkpoint: Checkpoint, _: &mut Context<Self>) {
        self.checkpoint = Some(checkpoint);
    }
}

impl Handler<Close> for Writer {
    type Result = ();

    fn handle(&mut self, _: Close, ctx: &mut Context<Self>) {
        ctx.terminate();
    }
}
