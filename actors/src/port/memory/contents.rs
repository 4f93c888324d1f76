//! All that a [`MemoryStore`](super::MemoryStore) holds, and how a transaction changes it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::Expiring;
use super::values::{Trial, Values};
use crate::port::{
    Committed, DeadLetter, DocumentName, Epoch, IndexEntry, InstanceId, KeyCommit, KeyName, LetterOp, Origin,
    Partition, Position, QueueOp, Rejection, StateSwap, StoredKey, Transaction, Version,
};

/// Everything in a store at one moment.
#[derive(Clone, Default)]
pub struct Contents {
    pub(super) states: BTreeMap<KeyName, Expiring<StoredKey>>,
    pub(super) queues: HashMap<KeyName, BTreeMap<u64, Bytes>>,
    pub(super) erasures: HashMap<KeyName, Bytes>,
    pub(super) values: Values,
    pub(super) entries: BTreeMap<String, IndexEntry>,
    pub(super) members: BTreeSet<String>,
    pub(super) positions: BTreeMap<Partition, (Epoch, Option<Position>)>,
    pub(super) lease: Option<Expiring<InstanceId>>,
    pub(super) documents: BTreeMap<DocumentName, (Version, Option<String>)>,
    pub(super) letters: BTreeMap<u64, DeadLetter>,
    /// From a letter's key and origin to its entry.
    letter_index: BTreeMap<(Option<KeyName>, String), u64>,
    last_entry: u64,
    pub(super) repairs: BTreeMap<String, Partition>,
    /// The window, and the calls taken in it.
    pub(super) counters: HashMap<String, (u128, u64)>,
    /// A moment on the runtime's clock, and its time since the Unix epoch.
    pub(super) clock: Option<(Instant, Duration)>,
    pub(super) heartbeats: BTreeMap<u64, Expiring<String>>,
    pub(super) spend: HashMap<String, BTreeMap<String, f64>>,
}

impl Contents {
    fn version(&self, key: &KeyName) -> Version {
        self.states.get(key).and_then(Expiring::get).map_or(Version::ABSENT, |stored| stored.version)
    }

    fn is_new(&self, commit: &KeyCommit) -> bool {
        commit.state.as_ref().is_none_or(|state| self.version(&state.key) != state.version)
    }

    fn applied(&self, transaction: &Transaction) -> Committed {
        let has_letters = transaction.keys.iter().any(|commit| !commit.letters.is_empty());
        Committed::Applied { dead_letters: has_letters.then_some(self.letters.len() as u64) }
    }

    /// Tells what comes of `transaction`, and applies it if that is asked for and possible.
    pub(super) fn commit(&mut self, transaction: &Transaction, applies: bool) -> Committed {
        let Transaction { epoch, fences, keys, .. } = transaction;
        let held = |partition| self.positions.get(&partition).map_or(Epoch::ABSENT, |(fence, _)| *fence);
        let open: Vec<_> = fences.iter().filter(|fence| held(fence.partition) != *epoch).collect();
        if open.is_empty() && !fences.is_empty() {
            return self.applied(transaction);
        }
        if open.iter().any(|fence| fence.expected.is_some_and(|expected| expected != held(fence.partition))) {
            return Committed::Fenced;
        }
        let mut trial = Trial::new(&self.values, keys.iter().flat_map(|commit| &commit.writes));
        let new = keys.iter().enumerate().filter(|(_, commit)| self.is_new(commit));
        let rejected: Vec<_> = new.filter_map(|(at, commit)| Some((at, self.rejection(commit, &mut trial)?))).collect();
        if !rejected.is_empty() {
            return Committed::Rejected(rejected);
        }
        if applies {
            keys.iter().for_each(|commit| self.apply(commit));
            for fence in fences {
                let (held, position) = self.positions.entry(fence.partition).or_default();
                *held = *epoch;
                *position = fence.position.clone().or(position.take());
            }
        }
        self.applied(transaction)
    }

    fn rejection(&self, commit: &KeyCommit, trial: &mut Trial) -> Option<Rejection> {
        if commit.state.as_ref().is_some_and(|state| !state.expected.allows(self.version(&state.key), state.version)) {
            return Some(Rejection::Conflict);
        }
        trial.refusal(&commit.writes).map(|(write, reason)| Rejection::Refused { write, reason })
    }

    fn apply(&mut self, commit: &KeyCommit) {
        if !self.is_new(commit) {
            return;
        }
        commit.writes.iter().for_each(|write| self.values.write(write));
        commit.state.iter().for_each(|state| self.swap(state));
        commit.index.iter().for_each(|entry| self.set_entry(entry));
        commit.letters.iter().for_each(|op| self.file(op));
        commit.repaired.iter().for_each(|repair| _ = self.repairs.remove(repair));
    }

    fn swap(&mut self, state: &StateSwap) {
        let old_body = self.states.remove(&state.key).and_then(|stored| stored.get()?.body.clone());
        let mut queue = self.queues.remove(&state.key).unwrap_or_default();
        self.erasures.extend(state.erasure.clone().map(|erasure| (state.key.clone(), erasure)));
        if state.head.is_none() {
            return;
        }
        for op in &state.queue {
            match op {
                QueueOp::Put(number, bytes) => drop(queue.insert(*number, bytes.clone())),
                QueueOp::Remove(number) => drop(queue.remove(number)),
                QueueOp::Clear => queue.clear(),
            }
        }
        if !queue.is_empty() {
            self.queues.insert(state.key.clone(), queue);
        }
        let body = state.body.clone().or(old_body).filter(|body| !body.is_empty());
        let stored = StoredKey { version: state.version, head: state.head.clone(), body, erasure: None };
        self.states.insert(state.key.clone(), Expiring::new(stored, state.ttl));
    }

    pub(super) fn set_entry(&mut self, entry: &IndexEntry) {
        for member in self.entries.remove(&entry.id).into_iter().flat_map(|old| old.members) {
            self.members.remove(&member);
        }
        if !entry.members.is_empty() {
            self.members.extend(entry.members.iter().cloned());
            self.entries.insert(entry.id.clone(), entry.clone());
        }
    }

    /// Tells whether there was such a letter.
    fn remove_letter(&mut self, key: &Option<KeyName>, origin: Origin) -> bool {
        self.letter_index.remove(&(key.clone(), origin.id())).and_then(|entry| self.letters.remove(&entry)).is_some()
    }

    fn file(&mut self, op: &LetterOp) {
        match op {
            LetterOp::Replace { key, letter } if !self.remove_letter(key, letter.origin()) => {}
            LetterOp::Put(letter) | LetterOp::Replace { letter, .. } => {
                self.remove_letter(&letter.key, letter.origin());
                self.last_entry += 1;
                self.letter_index.insert((letter.key.clone(), letter.origin().id()), self.last_entry);
                self.letters.insert(self.last_entry, DeadLetter::clone(letter));
            }
            LetterOp::Remove { key, origin } => drop(self.remove_letter(key, *origin)),
            LetterOp::RemoveKey(key) => {
                let of_key = (Some(key.clone()), String::new())..(Some(key.clone()), "~".into());
                for (_, entry) in self.letter_index.extract_if(of_key, |_, _| true) {
                    self.letters.remove(&entry);
                }
            }
        }
    }
}
