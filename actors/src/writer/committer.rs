//! One write of the Writer: rows to the sinks, then everything else in one transaction.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::rollbacks::{Rollbacks, repeat_of};
use super::{Commit, CommitAck, Commits, ReadFence};
use crate::flow::position::Position;
use crate::port::{Committed, DeadLetter, Epoch, Fence, KeyName, LetterOp, Partition, Rejection, Sink, Transaction};
use crate::services::Services;
use crate::state::effects::Outcome;
use crate::status::blockers::one_line;

/// Dead records and conflicts come in floods, so each kind is logged at most this often.
const LOG_GAP: Duration = Duration::from_secs(10);

pub type OnDead = Box<dyn Fn(&DeadLetter)>;

/// Where writes go. It outlasts assignments.
pub struct Outputs {
    services: Arc<Services>,
    sinks: Vec<Box<dyn Sink>>,
    /// Sees each stored dead letter, in place of the log.
    on_dead: Option<OnDead>,
    dead_logged: Cell<Option<Instant>>,
    conflict_logged: Cell<Option<Instant>>,
}

impl Outputs {
    pub fn new(services: Arc<Services>, sinks: Vec<Box<dyn Sink>>, on_dead: Option<OnDead>) -> Self {
        Self { services, sinks, on_dead, dead_logged: None.into(), conflict_logged: None.into() }
    }
}

fn may_log(logged: &Cell<Option<Instant>>) -> bool {
    let is_due = logged.get().is_none_or(|at| at.elapsed() >= LOG_GAP);
    if is_due {
        logged.set(Some(Instant::now()));
    }
    is_due
}

/// The partitions of an assignment, as this instance took them in the store.
#[derive(Debug, Clone, Default)]
pub struct PartitionOwnership {
    /// What every fence holds. `None` if the source has no owner to fence.
    pub fence: Option<Epoch>,
    pub positions: BTreeMap<Partition, Position>,
    /// False for a source that cannot be read again from a position.
    pub stores_positions: bool,
}

pub struct Committer {
    pub outputs: Rc<Outputs>,
    pub ownership: PartitionOwnership,
    pub read_fence: Arc<ReadFence>,
    pub rollbacks: Rollbacks,
}

/// The commits of one write, and the transaction that they make.
struct Batch {
    commits: Commits,
    transaction: Transaction,
    /// For each of the transaction's keys: its name, and the head of a repeat that Ingest stores for it.
    keys: Vec<(KeyName, Option<Bytes>)>,
    ack: CommitAck,
}

impl Committer {
    pub fn new(outputs: Rc<Outputs>, ownership: PartitionOwnership, read_fence: Arc<ReadFence>) -> Self {
        Self { outputs, ownership, read_fence, rollbacks: Rollbacks::default() }
    }

    pub async fn write(&mut self, commits: Commits) -> CommitAck {
        let mut batch = Batch::of(commits);
        batch.transaction.owns_every_key = self.outputs.services.needs_lease();
        // A row cannot be taken back, so the sinks get none of a record that the store would reject.
        if batch.commits.iter().any(|commit| !commit.rows.is_empty()) {
            let may_be_rejected =
                batch.transaction.keys.iter().any(|key| key.state.is_some() || !key.writes.is_empty());
            if may_be_rejected && self.send(&mut batch, false).await.is_none() {
                return CommitAck { is_fenced: true, ..CommitAck::default() };
            }
            self.append(&mut batch).await;
        }
        let Some(moved) = self.send(&mut batch, true).await else {
            return CommitAck { is_fenced: true, ..CommitAck::default() };
        };

        let Batch { commits, transaction, mut ack, .. } = batch;
        self.ownership.positions.extend(moved);
        if !transaction.fences.is_empty() {
            self.ownership.fence = Some(transaction.epoch);
            self.read_fence.advance(transaction.epoch);
        }
        if self.rollbacks.is_checkpoint_due() {
            self.rollbacks.end_checkpoint();
            ack.positions = Some(self.ownership.positions.clone());
        }
        self.rollbacks.stored(&commits);
        transaction
            .keys
            .iter()
            .flat_map(|key| &key.letters)
            .filter_map(LetterOp::letter)
            .for_each(|letter| self.announce(letter));
        ack.has_indexed = transaction.keys.iter().any(|key| !key.index.is_empty());

        let (services, now_us) = (&self.outputs.services, self.outputs.services.clock.now_us());
        for published_us in commits.iter().flat_map(|commit| &commit.published_us) {
            let age = now_us.saturating_sub(*published_us).max(0) as f64 / 1e6;
            services.metrics.freshness.observe(age);
            ack.freshness = (ack.freshness.0 + age, ack.freshness.1 + 1);
        }
        ack.receipts = commits.iter().flat_map(|commit| &commit.receipts).copied().collect();
        ack
    }

    /// Has the store check or apply the batch, less the keys that it rejects. Returns the positions that this moves, or
    /// `None` if it is fenced.
    async fn send(&mut self, batch: &mut Batch, applies: bool) -> Option<BTreeMap<Partition, Position>> {
        let services = self.outputs.services.clone();
        loop {
            let moved = self.moved(&batch.commits);
            let is_empty = batch.transaction.keys.is_empty() && (moved.is_empty() || !self.ownership.stores_positions);
            // An empty checkpoint still checks the fences, which is how an idle pipeline learns that Redis lost its tail.
            if is_empty && !self.rollbacks.is_checkpoint_due() {
                batch.transaction.fences.clear();
                return Some(moved);
            }
            self.set_fences(&mut batch.transaction, &moved, is_empty);
            let (store, transaction, started) = (&services.store, &batch.transaction, Instant::now());
            let send = || if applies { store.commit(transaction) } else { store.check(transaction) };
            let committed = services.blockers.persist("redis commit", send).await;
            services.metrics.commit_duration.observe(started.elapsed().as_secs_f64());
            match committed {
                Committed::Applied { dead_letters } => {
                    batch.ack.dead_letters = dead_letters;
                    return Some(moved);
                }
                Committed::Fenced => return None,
                Committed::Rejected(rejected) => self.set_aside(batch, rejected),
            }
        }
    }

    /// The positions that differ once these commits, and a checkpoint that is due, are stored.
    fn moved(&self, commits: &[Box<Commit>]) -> BTreeMap<Partition, Position> {
        let (positions, mut moved) = (&self.ownership.positions, BTreeMap::new());
        for (&partition, progress) in self.rollbacks.due_checkpoint().into_iter().flatten() {
            let mut position = positions.get(&partition).cloned().unwrap_or_default();
            if position.absorb(progress) {
                moved.insert(partition, position);
            }
        }
        for &(partition, offset) in commits.iter().flat_map(|commit| &commit.offsets) {
            if let Some(position) = positions.get(&partition) {
                let position = moved.entry(partition).or_insert_with(|| position.clone());
                position.finish(offset..offset.next());
                // With an earlier epoch, the next owner would take the record for part of a tail that was lost.
                position.leader_epoch = position.leader_epoch.max(self.outputs.services.source.leader_epoch(partition));
            }
        }
        moved
    }

    fn set_fences(&self, transaction: &mut Transaction, moved: &BTreeMap<Partition, Position>, is_empty: bool) {
        let Some(held) = self.ownership.fence else { return };
        let fence = |&partition: &Partition| {
            let position = moved.get(&partition).filter(|_| self.ownership.stores_positions).cloned();
            Fence { partition, expected: Some(held), position }
        };
        transaction.epoch = if is_empty { held } else { held.next() };
        transaction.fences = self.ownership.positions.keys().map(fence).collect();
    }

    fn set_aside(&mut self, batch: &mut Batch, mut rejected: Vec<(usize, Rejection)>) {
        // From the back, so that the indexes still to come stay true.
        rejected.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
        rejected.dedup_by_key(|(at, _)| *at);
        for (at, rejection) in rejected {
            let ((key, repeat), commit) = (batch.keys.remove(at), batch.transaction.keys.remove(at));
            if rejection == Rejection::Conflict {
                self.outputs.services.metrics.conflicts.inc();
                if may_log(&self.outputs.conflict_logged) {
                    tracing::info!(
                        "the state of key `{}` has changed in Redis, and is loaded again",
                        one_line(key.as_str())
                    );
                }
            }
            self.rollbacks.reject(key.clone(), &commit, rejection, repeat);
            batch.ack.rejected.push(key);
        }
        batch.commits = std::mem::take(&mut batch.commits)
            .into_iter()
            .filter_map(|commit| self.rollbacks.let_through(commit))
            .collect();
    }

    /// A record whose row a sink refuses is dead after all, though its values are written.
    async fn append(&self, batch: &mut Batch) {
        let rows = batch
            .commits
            .iter_mut()
            .enumerate()
            .flat_map(|(author, commit)| commit.rows.drain(..).map(move |(row, record)| (row, (author, record))));
        let (rows, mut authors): (Vec<_>, Vec<_>) = rows.unzip();
        if rows.is_empty() {
            return;
        }
        let Outputs { sinks, services, .. } = &*self.outputs;
        let refusals =
            join_all(sinks.iter().map(|sink| services.blockers.persist(sink.name(), || sink.append(&rows)))).await;
        for (sink, refusal) in sinks
            .iter()
            .zip(refusals)
            .flat_map(|(sink, refusals)| refusals.into_iter().map(move |refusal| (sink, refusal)))
        {
            let (author, record) = &mut authors[refusal.index];
            let Some(record) = record.take() else { continue };
            let commit = &mut batch.commits[*author];
            let mut outcomes = commit.receipts.iter_mut().flat_map(|receipt| &mut receipt.outcome);
            if let Some(outcome) = outcomes.find(|outcome| **outcome != Outcome::Dead) {
                *outcome = Outcome::Dead;
            }
            let cause = format!("{} refused it: {}", sink.name(), refusal.reason);
            let letter = DeadLetter { key: commit.key.public().cloned(), cause, message: record.to_message() };
            let key = commit.key.clone();
            let at = batch.keys.iter().position(|(known, _)| *known == key).unwrap_or_else(|| batch.add_key(key));
            batch.transaction.keys[at].letters.push(LetterOp::Put(Box::new(letter)));
        }
    }

    fn announce(&self, letter: &DeadLetter) {
        if let Some(on_dead) = &self.outputs.on_dead {
            on_dead(letter);
        } else if may_log(&self.outputs.dead_logged) {
            let (origin, cause) = (letter.origin(), one_line(&letter.cause));
            let (partition, offset) = (origin.partition, origin.offset);
            tracing::warn!("dead record at partition {partition}, offset {offset}: {cause} (/dead-letters lists all)");
        }
    }
}

impl Batch {
    /// Each key goes straight from its first version to its last.
    fn of(commits: Commits) -> Self {
        let mut batch = Self {
            commits: Vec::new(),
            transaction: Transaction::default(),
            keys: Vec::new(),
            ack: CommitAck::default(),
        };
        let mut indexes = HashMap::with_capacity_and_hasher(commits.len(), foldhash::fast::RandomState::default());
        batch.transaction.keys.reserve(commits.len());
        batch.keys.reserve(commits.len());
        batch.commits = commits;
        for at in 0..batch.commits.len() {
            let store = std::mem::take(&mut batch.commits[at].store);
            if store.is_empty() {
                continue;
            }
            let key = batch.commits[at].key.clone();
            let (index, repeat) = (*indexes.entry(key.clone()).or_insert(batch.keys.len()), repeat_of(&store));
            if let Some((_, earlier)) = batch.keys.get_mut(index) {
                *earlier = repeat.or(earlier.take());
                batch.transaction.keys[index].append(store);
            } else {
                batch.keys.push((key, repeat));
                batch.transaction.keys.push(store);
            }
        }
        batch
    }

    fn add_key(&mut self, key: KeyName) -> usize {
        self.keys.push((key, None));
        self.transaction.keys.push(Default::default());
        self.keys.len() - 1
    }
}
