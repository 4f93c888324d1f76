//! One write of the Writer: rows to the sinks, then everything else in one step.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::{Commit, CommitAck, ReadFence};
use crate::blockers::Blockers;
use crate::flow::position::{Position, Progress};
use crate::metrics::Metrics;
use crate::pipeline::{Core, OnDead};
use crate::port::{
    Committed, DeadLetter, Fence, KeyName, LetterOp, Partition, Sink, StateSwap, Store, Token, Transaction,
};
use crate::rules::decide::Outcome;

const DEAD_LOG_GAP: Duration = Duration::from_secs(10);

/// Where writes go. It outlasts assignments.
pub struct Outputs {
    pub store: Arc<dyn Store>,
    pub sinks: Vec<Box<dyn Sink>>,
    pub blockers: Blockers,
    pub metrics: Arc<Metrics>,
    /// Sees each stored dead letter, in place of the log.
    pub on_dead: Option<OnDead>,
    dead_logged: Cell<Option<Instant>>,
}

impl Outputs {
    pub fn new(core: &Core, sinks: Vec<Box<dyn Sink>>, on_dead: Option<OnDead>) -> Self {
        let (store, blockers, metrics) = (core.store.clone(), core.blockers.clone(), core.metrics.clone());
        Self { store, sinks, blockers, metrics, on_dead, dead_logged: None.into() }
    }
}

/// The partitions of an assignment, as this instance took them in the store.
#[derive(Debug, Clone, Default)]
pub struct PartitionOwnership {
    /// What every fence holds. `None` if the source has no owner to fence.
    pub fence: Option<Token>,
    pub positions: BTreeMap<Partition, Position>,
    /// False for a source that cannot be read again from a position.
    pub stores_positions: bool,
}

pub struct Committer {
    pub outputs: Rc<Outputs>,
    pub claim: PartitionOwnership,
    pub read_fence: Arc<ReadFence>,
}

impl Commit {
    /// Makes the record dead after all, unless it is already.
    fn refuse(&mut self, cause: String) -> Option<LetterOp> {
        let message = *self.message.take()?;
        self.receipt.as_mut()?.outcome = Some(Outcome::Dead);
        Some(LetterOp::Put(Box::new(DeadLetter { key: self.key.clone(), cause, message })))
    }
}

impl Committer {
    pub async fn write(
        &mut self,
        mut commits: Vec<Commit>,
        progress: Option<BTreeMap<Partition, Progress>>,
    ) -> CommitAck {
        self.append(&mut commits).await;

        let mut moved = BTreeSet::new();
        for (partition, offset) in commits.iter().filter_map(|commit| commit.place) {
            self.claim.positions.entry(partition).or_default().finish(offset..offset + 1);
            moved.insert(partition);
        }
        for (&partition, progress) in progress.iter().flatten() {
            if self.claim.positions.entry(partition).or_default().absorb(progress) {
                moved.insert(partition);
            }
        }
        moved.retain(|_| self.claim.stores_positions);

        let (mut step, mut authors) = merge(&mut commits);
        let is_empty = step.keys.is_empty() && step.letters.is_empty() && step.repaired.is_empty() && moved.is_empty();
        let mut written = CommitAck::default();
        // An empty checkpoint still checks the fences, which is how an idle pipeline learns that Redis lost its tail.
        if !is_empty || progress.is_some() {
            if let Some(held) = self.claim.fence {
                step.token = if is_empty { held } else { held.next() };
                let fence = |(partition, position): (&Partition, &Position)| Fence {
                    partition: *partition,
                    expected: Some(held),
                    position: moved.contains(partition).then(|| position.clone()),
                };
                step.fences = self.claim.positions.iter().map(fence).collect();
            }
            written.dead_letters = self.commit(&mut step, &mut authors, &mut commits, &mut written.doubtful).await;
            if written.dead_letters.is_none() {
                return CommitAck { is_fenced: true, ..CommitAck::default() };
            }
            self.claim.fence = self.claim.fence.and(Some(step.token));
            self.read_fence.advance(step.token);
            self.announce(&step.letters);
        }

        let now_us = chrono::Utc::now().timestamp_micros();
        for since_us in commits.iter().filter_map(|commit| commit.fresh_since_us) {
            let age = now_us.saturating_sub(since_us).max(0) as f64 / 1e6;
            self.outputs.metrics.freshness.observe(age);
            written.freshness = (written.freshness.0 + age, written.freshness.1 + 1);
        }
        written.finished = commits.iter().filter_map(|commit| commit.receipt).collect();
        written.positions = progress.map(|_| self.claim.positions.clone());
        written
    }

    async fn append(&self, commits: &mut [Commit]) {
        let rows = commits.iter_mut().enumerate().filter_map(|(author, commit)| Some((author, commit.row.take()?)));
        let (authors, rows): (Vec<_>, Vec<_>) = rows.unzip();
        if rows.is_empty() {
            return;
        }
        let Outputs { sinks, blockers, .. } = &*self.outputs;
        let refusals = join_all(sinks.iter().map(|sink| blockers.persist(sink.name(), || sink.append(&rows)))).await;
        for (sink, refusals) in sinks.iter().zip(refusals) {
            for refusal in refusals {
                let commit = &mut commits[authors[refusal.index]];
                let letter = commit.refuse(format!("{} refused it: {}", sink.name(), refusal.reason));
                commit.letters.extend(letter);
            }
        }
    }

    /// Stores `step`, less the writes that the store refuses. Returns the count of dead letters, or `None` if fenced.
    async fn commit(
        &self,
        step: &mut Transaction,
        authors: &mut Authors,
        commits: &mut [Commit],
        doubtful: &mut Vec<KeyName>,
    ) -> Option<u64> {
        let Outputs { store, blockers, metrics, .. } = &*self.outputs;
        loop {
            let started = Instant::now();
            let committed = blockers.persist("redis commit", || store.commit(step)).await;
            metrics.commit_duration.observe(started.elapsed().as_secs_f64());
            let mut refused = match committed {
                Committed::Applied { dead_letters } => return Some(dead_letters),
                Committed::Fenced => return None,
                Committed::Refused(refused) => refused,
            };
            // From the back, so that the indexes still to come stay true.
            refused.sort_by(|a, b| b.cmp(a));
            refused.dedup_by_key(|(key, write, _)| (*key, *write));
            for (key, write, reason) in refused {
                let name = step.keys[key].writes.remove(write);
                let author = authors.iter().rposition(|author| author.key == key && author.first_write <= write);
                let commit = &mut commits[authors[author.expect("every write has an author")].commit];
                step.letters.extend(commit.refuse(format!("Redis refused the write to `{}`: {reason}", name.key())));
                doubtful.extend(commit.key.clone());
                authors
                    .iter_mut()
                    .filter(|author| author.key == key && author.first_write > write)
                    .for_each(|later| later.first_write -= 1);
            }
        }
    }

    fn announce(&self, letters: &[LetterOp]) {
        for op in letters {
            let LetterOp::Put(letter) = op else { continue };
            if let Some(on_dead) = &self.outputs.on_dead {
                on_dead(letter);
            } else if self.outputs.dead_logged.get().is_none_or(|at| at.elapsed() >= DEAD_LOG_GAP) {
                self.outputs.dead_logged.set(Some(Instant::now()));
                let (origin, cause) = (letter.origin(), crate::blockers::one_line(&letter.cause));
                let (partition, offset) = (origin.partition, origin.offset);
                tracing::warn!(
                    "dead record at partition {partition}, offset {offset}: {cause} (/dead-letters lists all)"
                );
            }
        }
    }
}

/// Says that a step's key has the writes of `commit` from `first_write` on.
struct Author {
    key: usize,
    first_write: usize,
    commit: usize,
}

type Authors = Vec<Author>;

/// One step for all the commits, in which each key goes straight from its first version to its last.
fn merge(commits: &mut [Commit]) -> (Transaction, Authors) {
    let (mut step, mut authors) = (Transaction::default(), Vec::with_capacity(commits.len()));
    let mut indexes: HashMap<KeyName, usize, foldhash::fast::RandomState> =
        HashMap::with_capacity_and_hasher(commits.len(), Default::default());
    for (number, commit) in commits.iter_mut().enumerate() {
        step.letters.append(&mut commit.letters);
        step.repaired.extend(commit.repair.take());
        let Some(mut store) = commit.store.take() else { continue };
        let key = store
            .state
            .as_ref()
            .map_or(step.keys.len(), |state| *indexes.entry(state.key.clone()).or_insert(step.keys.len()));
        authors.push(Author {
            key,
            first_write: step.keys.get(key).map_or(0, |earlier| earlier.writes.len()),
            commit: number,
        });
        match step.keys.get_mut(key) {
            None => step.keys.push(store),
            Some(earlier) => {
                earlier.writes.append(&mut store.writes);
                if let (Some(first), Some(last)) = (&mut earlier.state, store.state) {
                    *first = StateSwap { expected: first.expected, may_have_expired: first.may_have_expired, ..last };
                }
            }
        }
    }
    (step, authors)
}
