//! **Writer** makes finished work durable: sinks first, then one fenced step in the store.
//!
//! It owns the fence and the positions of one assignment. It writes at once when idle, and under load gathers what
//! arrives during the write in flight. Its queue is bounded by Ingest's budget, plus one state for each live key. An
//! outage holds it; a refusal by the fence ends it, and Ingest starts over from the stored position.

mod committer;
mod read_fence;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use actix::prelude::*;

use crate::flow::in_flight::RecordId;
use crate::flow::position::{Position, Progress};
use crate::port::{KeyCommit, KeyName, LetterOp, Message as SourceMessage, Offset, Partition, Row};
use crate::rules::decide::Outcome;
pub use committer::{Committer, Outputs, PartitionOwnership};
pub use read_fence::ReadFence;

/// Bounds how long one step keeps Redis from its readers.
const MAX_STEP_COMMITS: usize = 1000;
const MAX_STEP_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Receipt {
    pub id: RecordId,
    /// `None` for what is no record of its own: a duplicate, an erasure, a refresh.
    pub outcome: Option<Outcome>,
    /// It is its key's latest record, its calls succeeded, and its writes are stored or on their way.
    pub is_settled: bool,
}

/// What one record, or one key at a checkpoint, needs done.
#[derive(Debug, Default)]
pub struct Commit {
    pub receipt: Option<Receipt>,
    pub key: Option<KeyName>,
    pub row: Option<Row>,
    pub store: Option<KeyCommit>,
    pub letters: Vec<LetterOp>,
    /// To be marked as finished in the same step.
    pub place: Option<(Partition, Offset)>,
    pub repair: Option<String>,
    /// For the dead letter, should a sink or the store refuse it.
    pub message: Option<Box<SourceMessage>>,
    pub fresh_since_us: Option<i64>,
}

impl Commit {
    pub fn is_empty(&self) -> bool {
        self.row.is_none()
            && self.store.is_none()
            && self.letters.is_empty()
            && self.place.is_none()
            && self.repair.is_none()
    }

    fn size_bytes(&self) -> usize {
        let state = self.store.iter().flat_map(|store| &store.state).map(|state| state.bytes.len());
        let letters =
            self.letters.iter().map(|op| if let LetterOp::Put(letter) = op { letter.message.size_bytes() } else { 0 });
        state.chain(letters).chain(self.row.iter().flat_map(|row| &row.json).map(String::len)).sum()
    }
}

/// What one lane's keys have done, in order.
#[derive(Message, Default)]
#[rtype(result = "()")]
pub struct Report {
    /// These need nothing before the next checkpoint.
    pub finished: Vec<Receipt>,
    pub commits: Vec<Commit>,
    /// All the lane's dirty keys have handed over their state.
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
    pub finished: Vec<Receipt>,
    /// Keys some of whose writes the store refused.
    pub doubtful: Vec<KeyName>,
    /// The length of the dead-letter stream, after a step.
    pub dead_letters: Option<u64>,
    /// The sum of the writes' ages in seconds, and their count.
    pub freshness: (f64, u64),
    /// What is durable, after a checkpoint.
    pub positions: Option<BTreeMap<Partition, Position>>,
    pub is_fenced: bool,
}

#[allow(clippy::large_enum_variant)] // Nearly all are the large one.
enum Entry {
    Commit(Commit),
    Checkpoint(BTreeMap<Partition, Progress>),
}

pub struct Writer {
    session: u64,
    ingest: Recipient<CommitAck>,
    /// Away while a write is in flight.
    committer: Option<Committer>,
    queue: VecDeque<Entry>,
    checkpoint: Option<Checkpoint>,
}

impl Actor for Writer {
    type Context = Context<Self>;
}

impl Writer {
    pub fn new(session: u64, committer: Committer, ingest: Recipient<CommitAck>) -> Self {
        Self { session, ingest, committer: Some(committer), queue: VecDeque::new(), checkpoint: None }
    }

    fn write(&mut self, ctx: &mut Context<Self>) {
        let Some(mut committer) = self.committer.take_if(|_| !self.queue.is_empty()) else { return };
        let (mut commits, mut progress, mut bytes) =
            (Vec::with_capacity(self.queue.len().min(MAX_STEP_COMMITS)), None, 0);
        while commits.len() < MAX_STEP_COMMITS && bytes < MAX_STEP_BYTES && progress.is_none() {
            match self.queue.pop_front() {
                Some(Entry::Commit(commit)) => {
                    bytes += commit.size_bytes();
                    commits.push(commit);
                }
                Some(Entry::Checkpoint(reached)) => progress = Some(reached),
                None => break,
            }
        }
        let write = async move { (committer.write(commits, progress).await, committer) };
        ctx.spawn(write.into_actor(self).map(|(written, committer), writer, ctx| {
            writer.committer = (!written.is_fenced).then_some(committer);
            writer.ingest.do_send(CommitAck { session: writer.session, ..written });
            writer.write(ctx);
        }));
    }
}

impl Handler<Report> for Writer {
    type Result = ();

    fn handle(&mut self, report: Report, ctx: &mut Context<Self>) {
        if !report.finished.is_empty() {
            self.ingest.do_send(CommitAck { session: self.session, finished: report.finished, ..CommitAck::default() });
        }
        self.queue.extend(report.commits.into_iter().map(Entry::Commit));
        if let Some(checkpoint) = &mut self.checkpoint {
            checkpoint.shards -= usize::from(report.is_saved);
        }
        self.queue.extend(
            self.checkpoint.take_if(|checkpoint| checkpoint.shards == 0).map(|due| Entry::Checkpoint(due.progress)),
        );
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
