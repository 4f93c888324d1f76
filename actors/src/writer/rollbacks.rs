//! The keys whose commits the store has rejected, until they have made them good.
//!
//! A rejected commit may hold records that Ingest already counts as finished. So a checkpoint waits for these keys.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;

use super::{Commit, Commits};
use crate::flow::position::Progress;
use crate::port::{Expected, KeyCommit, KeyName, Partition, Rejection, Write};

/// What a key gets back.
#[derive(Debug, Default)]
pub struct SetAside {
    /// Oldest first. What they meant for the store is gone.
    pub commits: Commits,
    /// The write that the store refused, with its reason. `None` if the key's version was not the expected one.
    pub refused: Option<(Write, String)>,
    /// The head of an unchanged record that Ingest meant to store without the key's actor.
    pub repeat: Option<Bytes>,
}

#[derive(Default)]
pub struct Rollbacks {
    /// With what is set aside, until the key has asked for it.
    keys: HashMap<KeyName, Option<SetAside>>,
    /// A checkpoint that is not stored yet, with the keys that it waits for.
    checkpoint: Option<(BTreeMap<Partition, Progress>, HashSet<KeyName>)>,
    /// The commits being written came before that checkpoint.
    is_before_checkpoint: bool,
}

/// The head in `commit`, if it is only that of an unchanged record.
pub(super) fn repeat_of(commit: &KeyCommit) -> Option<Bytes> {
    commit.state.as_ref().filter(|state| matches!(state.expected, Expected::Since(_)))?.head.clone()
}

impl Rollbacks {
    pub fn is_rejected(&self, key: &KeyName) -> bool {
        matches!(self.keys.get(key), Some(Some(_)))
    }

    /// Sets `commit` aside if it builds on a rejected one.
    #[inline]
    pub fn let_through(&mut self, commit: Box<Commit>) -> Option<Box<Commit>> {
        let set_aside = if self.keys.is_empty() { None } else { self.keys.get_mut(&commit.key) };
        let Some(Some(set_aside)) = set_aside else { return Some(commit) };
        set_aside.repeat = repeat_of(&commit.store).or(set_aside.repeat.take());
        set_aside.commits.push(commit);
        None
    }

    pub(super) fn reject(&mut self, key: KeyName, rejected: &KeyCommit, rejection: Rejection, repeat: Option<Bytes>) {
        let refused = match rejection {
            Rejection::Conflict => None,
            Rejection::Refused { write, reason } => rejected.writes.get(write).cloned().zip(Some(reason)),
        };
        if let Some((_, waits_for)) = self.checkpoint.as_mut().filter(|_| self.is_before_checkpoint) {
            waits_for.insert(key.clone());
        }
        self.keys.insert(key, Some(SetAside { commits: Vec::new(), refused, repeat }));
    }

    pub fn hand_back(&mut self, key: KeyName) -> SetAside {
        self.keys.insert(key, None).flatten().unwrap_or_default()
    }

    /// After a transaction: notes the keys that have recovered with it.
    pub(super) fn stored(&mut self, commits: &[Box<Commit>]) {
        self.is_before_checkpoint = false;
        for commit in commits.iter().filter(|commit| commit.ends_rollback) {
            self.keys.remove(&commit.key);
            self.checkpoint.iter_mut().for_each(|(_, waits_for)| _ = waits_for.remove(&commit.key));
        }
    }

    pub fn begin_checkpoint(&mut self, progress: BTreeMap<Partition, Progress>) {
        self.checkpoint = Some((progress, self.keys.keys().cloned().collect()));
        self.is_before_checkpoint = true;
    }

    pub fn is_checkpoint_due(&self) -> bool {
        self.due_checkpoint().is_some()
    }

    pub(super) fn due_checkpoint(&self) -> Option<&BTreeMap<Partition, Progress>> {
        self.checkpoint.as_ref().filter(|(_, waits_for)| waits_for.is_empty()).map(|(progress, _)| progress)
    }

    pub(super) fn end_checkpoint(&mut self) {
        self.checkpoint = None;
    }
}
