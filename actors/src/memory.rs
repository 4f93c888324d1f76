//! The [`Store`] port in memory, for file runs, the demo and tests.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::port::{
    Committed, DeadLetter, Grant, KeyCommit, KeyName, LetterOp, Partition, PortResult, Position, StateSwap, Store,
    Token, Transaction, Write,
};

/// Clones share one store.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Contents>>);

/// Everything in a store at one moment.
#[derive(Clone, Default)]
pub struct Contents {
    states: HashMap<KeyName, Expiring<(Token, Vec<u8>)>>,
    values: HashMap<String, Expiring<Stored>>,
    positions: BTreeMap<Partition, (Token, Option<Position>)>,
    lease: Option<Expiring<Token>>,
    control: (Token, Option<String>),
    letters: BTreeMap<u64, DeadLetter>,
    /// From a letter's key and origin to its entry.
    letter_index: BTreeMap<(Option<KeyName>, String), u64>,
    last_entry: u64,
    repairs: BTreeMap<String, Partition>,
    /// The window, and the calls taken in it.
    counters: HashMap<String, (u128, u64)>,
    /// A moment on the runtime's clock, and its time since the Unix epoch.
    clock: Option<(Instant, Duration)>,
}

#[derive(Clone)]
enum Stored {
    String(Bytes),
    Hash(BTreeMap<String, Bytes>),
}

#[derive(Clone)]
struct Expiring<T>(T, Option<Instant>);

impl<T> Expiring<T> {
    fn new(value: T, ttl: Option<Duration>) -> Self {
        Self(value, ttl.map(|ttl| Instant::now() + ttl))
    }

    fn get(&self) -> Option<&T> {
        self.1.is_none_or(|at| at > Instant::now()).then_some(&self.0)
    }
}

impl MemoryStore {
    pub fn get(&self, key: &str) -> Option<Bytes> {
        if let Stored::String(value) = self.0.lock().value(key)? { Some(value.clone()) } else { None }
    }

    pub fn hash(&self, key: &str) -> BTreeMap<String, Bytes> {
        if let Some(Stored::Hash(fields)) = self.0.lock().value(key) { fields.clone() } else { BTreeMap::new() }
    }

    /// Every string and hash field that the rules wrote.
    pub fn values(&self) -> BTreeMap<(String, Option<String>), Bytes> {
        let mut all = BTreeMap::new();
        for (key, stored) in &self.0.lock().values {
            match stored.get() {
                Some(Stored::String(value)) => all.extend([((key.clone(), None), value.clone())]),
                Some(Stored::Hash(fields)) => {
                    all.extend(fields.iter().map(|(field, value)| ((key.clone(), Some(field.clone())), value.clone())))
                }
                None => {}
            }
        }
        all
    }

    pub fn snapshot(&self) -> Contents {
        self.0.lock().clone()
    }

    /// Goes back to a snapshot, as a Redis does that lost its tail.
    pub fn restore(&self, snapshot: Contents) {
        *self.0.lock() = snapshot;
    }
}

impl Contents {
    fn value(&self, key: &str) -> Option<&Stored> {
        self.values.get(key)?.get()
    }

    fn version(&self, key: &KeyName) -> Token {
        self.states.get(key).and_then(Expiring::get).map_or(Token::ABSENT, |(version, _)| *version)
    }

    fn expects(&self, swap: &StateSwap) -> bool {
        let held = self.version(&swap.key);
        held == swap.expected || (held == Token::ABSENT && swap.may_have_expired)
    }

    fn refusals(&self, keys: &[(usize, &KeyCommit)]) -> Vec<(usize, usize, String)> {
        // Whether each key that the step has touched so far is then a string.
        let (mut strings, mut refused) = (HashMap::new(), Vec::new());
        for (key_index, commit) in keys {
            for (index, write) in commit.writes.iter().enumerate() {
                let is_string = strings
                    .entry(write.key())
                    .or_insert_with(|| matches!(self.value(write.key()), Some(Stored::String(_))));
                match write {
                    Write::Set { .. } | Write::Delete { .. } => *is_string = matches!(write, Write::Set { .. }),
                    Write::SetField { .. } if *is_string => {
                        refused.push((*key_index, index, "WRONGTYPE the key holds a string".into()))
                    }
                    _ => {}
                }
            }
        }
        refused
    }

    fn write(&mut self, write: &Write) {
        let key = write.key();
        let mut entry = self.values.remove(key).filter(|entry| entry.get().is_some());
        match (write, &mut entry) {
            (Write::Set { value, ttl, .. }, _) => entry = Some(Expiring::new(Stored::String(value.clone()), *ttl)),
            (Write::Delete { .. }, _) => entry = None,
            (Write::SetField { field, value, .. }, Some(Expiring(Stored::Hash(fields), _))) => {
                drop(fields.insert(field.to_string(), value.clone()))
            }
            (Write::SetField { field, value, .. }, _) => {
                entry = Some(Expiring(Stored::Hash([(field.to_string(), value.clone())].into()), None))
            }
            (Write::DeleteField { field, .. }, Some(Expiring(Stored::Hash(fields), _))) => {
                drop(fields.remove(field.as_str()))
            }
            (Write::Expire { ttl, .. }, Some(Expiring(Stored::Hash(_), at))) => {
                *at = ttl.map(|ttl| Instant::now() + ttl)
            }
            (Write::DeleteField { .. } | Write::Expire { .. }, _) => {}
        }
        let entry = entry.filter(|entry| !matches!(&entry.0, Stored::Hash(fields) if fields.is_empty()));
        self.values.extend(entry.map(|entry| (key.to_owned(), entry)));
    }

    fn file(&mut self, op: &LetterOp) {
        let identities = match op {
            LetterOp::Put(letter) => vec![(letter.key.clone(), letter.origin().id())],
            LetterOp::Remove { key, origin } => vec![(key.clone(), origin.id())],
            LetterOp::RemoveKey(key) => {
                let from =
                    self.letter_index.range((Some(key.clone()), String::new())..).map(|(identity, _)| identity.clone());
                from.take_while(|(owner, _)| owner.as_ref() == Some(key)).collect()
            }
        };
        for entry in identities.iter().filter_map(|identity| self.letter_index.remove(identity)) {
            self.letters.remove(&entry);
        }
        if let LetterOp::Put(letter) = op {
            self.last_entry += 1;
            self.letter_index.extend(identities.into_iter().map(|identity| (identity, self.last_entry)));
            self.letters.insert(self.last_entry, DeadLetter::clone(letter));
        }
    }
}

fn entry_number(id: &str) -> Option<u64> {
    id.strip_suffix("-0")?.parse().ok()
}

#[async_trait]
impl Store for MemoryStore {
    async fn load(&self, keys: &[KeyName]) -> PortResult<Vec<Option<(Token, Vec<u8>)>>> {
        let contents = self.0.lock();
        Ok(keys.iter().map(|key| contents.states.get(key)?.get().cloned()).collect())
    }

    async fn commit(&self, step: &Transaction) -> PortResult<Committed> {
        let mut contents = self.0.lock();
        let held = |partition| contents.positions.get(&partition).map_or(Token::ABSENT, |(fence, _)| *fence);
        let open: Vec<_> = step.fences.iter().filter(|fence| held(fence.partition) != step.token).collect();
        if open.is_empty() && !step.fences.is_empty() {
            return Ok(Committed::Applied { dead_letters: contents.letters.len() as u64 });
        }
        let is_new = |commit: &KeyCommit| {
            commit.state.as_ref().is_none_or(|state| contents.version(&state.key) != state.version)
        };
        let keys: Vec<_> = step.keys.iter().enumerate().filter(|(_, commit)| is_new(commit)).collect();
        if open.iter().any(|fence| fence.expected.is_some_and(|expected| expected != held(fence.partition)))
            || keys.iter().flat_map(|(_, commit)| &commit.state).any(|state| !contents.expects(state))
        {
            return Ok(Committed::Fenced);
        }
        let refused = contents.refusals(&keys);
        if !refused.is_empty() {
            return Ok(Committed::Refused(refused));
        }

        for (_, commit) in keys {
            commit.writes.iter().for_each(|write| contents.write(write));
            if let Some(state) = &commit.state {
                contents
                    .states
                    .insert(state.key.clone(), Expiring::new((state.version, state.bytes.clone()), state.ttl));
            }
        }
        step.letters.iter().for_each(|op| contents.file(op));
        step.repaired.iter().for_each(|repair| _ = contents.repairs.remove(repair));
        for fence in &step.fences {
            let (token, position) = contents.positions.entry(fence.partition).or_default();
            (*token, *position) = (step.token, fence.position.clone().or(position.take()));
        }
        Ok(Committed::Applied { dead_letters: contents.letters.len() as u64 })
    }

    async fn positions(&self) -> PortResult<BTreeMap<Partition, (Token, Option<Position>)>> {
        Ok(self.0.lock().positions.clone())
    }

    async fn lease(&self, holder: Token, ttl: Duration) -> PortResult<bool> {
        let lease = &mut self.0.lock().lease;
        let is_free = lease.as_ref().and_then(Expiring::get).is_none_or(|current| *current == holder);
        if is_free {
            *lease = Some(Expiring::new(holder, Some(ttl)));
        }
        Ok(is_free)
    }

    async fn control(&self, known: Token) -> PortResult<(Token, Option<String>)> {
        let (version, document) = &self.0.lock().control;
        Ok((*version, document.as_ref().filter(|_| *version != known).cloned()))
    }

    async fn swap_control(&self, expected: Token, version: Token, document: &str) -> PortResult<bool> {
        let control = &mut self.0.lock().control;
        if control.0 == expected {
            *control = (version, Some(document.into()));
        }
        Ok(control.0 == version)
    }

    async fn dead_letters(&self, after: Option<&str>, limit: usize) -> PortResult<Vec<(String, DeadLetter)>> {
        let first = after.and_then(entry_number).unwrap_or_default().saturating_add(1);
        Ok(self
            .0
            .lock()
            .letters
            .range(first..)
            .take(limit)
            .map(|(entry, letter)| (format!("{entry}-0"), letter.clone()))
            .collect())
    }

    async fn dead_letter(&self, entry: &str) -> PortResult<Option<DeadLetter>> {
        Ok(entry_number(entry).and_then(|entry| self.0.lock().letters.get(&entry).cloned()))
    }

    async fn request_repairs(&self, repairs: &[(Partition, String)]) -> PortResult<()> {
        self.0.lock().repairs.extend(repairs.iter().map(|(partition, text)| (text.clone(), *partition)));
        Ok(())
    }

    async fn repairs(&self, partitions: &[Partition], limit: usize) -> PortResult<Vec<String>> {
        let (contents, partitions) = (self.0.lock(), BTreeSet::from_iter(partitions));
        Ok(contents
            .repairs
            .iter()
            .filter(|(_, partition)| partitions.contains(partition))
            .take(limit)
            .map(|(text, _)| text.clone())
            .collect())
    }

    async fn take(&self, counter: &str, limit: u64, window: Duration, want: u64) -> PortResult<Grant> {
        let mut contents = self.0.lock();
        // Days start where the calendar's do, to the second, and time passes as the runtime says.
        let (then, since_epoch) = *contents.clock.get_or_insert_with(|| {
            (Instant::now(), Duration::from_secs(chrono::Utc::now().timestamp().unsigned_abs()))
        });
        let (now_ms, window_ms) = ((since_epoch + then.elapsed()).as_millis(), window.as_millis().max(1));
        let (current, taken) = contents.counters.entry(counter.into()).or_default();
        if std::mem::replace(current, now_ms / window_ms) != *current {
            *taken = 0;
        }
        let calls = want.min(limit.saturating_sub(*taken));
        *taken += calls;
        Ok(Grant { calls, window_left: Duration::from_millis((window_ms - now_ms % window_ms) as u64) })
    }
}
