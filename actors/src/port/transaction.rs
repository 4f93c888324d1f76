//! One atomic change of the store, and what can come of it.

use std::time::Duration;

use bytes::Bytes;

use super::{Epoch, IndexEntry, KeyName, LetterOp, Partition, Position, QueueOp, Version, Write};

/// See [`Store::commit`](super::Store::commit).
#[derive(Debug, Clone, Default)]
pub struct Transaction {
    /// The value that every fence takes.
    pub epoch: Epoch,
    pub fences: Vec<Fence>,
    /// No key's state appears twice.
    pub keys: Vec<KeyCommit>,
    /// No other instance can have stored any key while these fences held. So the store need not check
    /// [`Expected::Since`] for a state that does not expire.
    pub owns_every_key: bool,
}

impl Transaction {
    /// One commit, which needs no fence.
    pub fn of(commit: KeyCommit) -> Self {
        Self { keys: vec![commit], ..Self::default() }
    }
}

#[derive(Debug, Clone)]
pub struct Fence {
    pub partition: Partition,
    /// `None` takes the partition from whoever holds it.
    pub expected: Option<Epoch>,
    /// `None` leaves the stored position as it is.
    pub position: Option<Position>,
}

/// Changes that land together or not at all. Each list is applied in order.
#[derive(Debug, Clone, Default)]
pub struct KeyCommit {
    /// `None` for what belongs to no state, such as the writes of a keyless record.
    pub state: Option<StateSwap>,
    pub writes: Vec<Write>,
    pub index: Vec<IndexEntry>,
    pub letters: Vec<LetterOp>,
    /// Repairs to take off the queue.
    pub repaired: Vec<String>,
}

/// The next version of a key's state. The store never looks inside its parts.
#[derive(Debug, Clone)]
pub struct StateSwap {
    pub key: KeyName,
    pub expected: Expected,
    pub version: Version,
    /// The small part, with the latest record. `None` deletes the head, the body and the queue.
    pub head: Option<Bytes>,
    /// The results and outputs. `None` leaves them as they are, and empty bytes delete them.
    pub body: Option<Bytes>,
    pub queue: Vec<QueueOp>,
    /// For the head and the body, also one that is left as it is. With `None`, what is written does not expire.
    pub ttl: Option<Duration>,
    /// Notes an operator's erasure. It is kept for good, under a hash of the key and never under its name.
    pub erasure: Option<Bytes>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expected {
    Version(Version),
    /// That version was stored with a `ttl`, so no state at all is as good.
    VersionOrExpired(Version),
    /// Any version that was counted on from this one, and is before the new one: one of this owner's own.
    Since(Version),
}

impl Expected {
    /// Whether a key that holds `held` may move on to `version`.
    pub fn allows(self, held: Version, version: Version) -> bool {
        match self {
            Self::Version(expected) => held == expected,
            Self::VersionOrExpired(expected) => held == expected || held == Version::ABSENT,
            Self::Since(first) => {
                held != Version::ABSENT && held.0.wrapping_sub(first.0) < version.0.wrapping_sub(first.0)
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Committed {
    /// Stored, now or by an earlier attempt. If it has letter operations, `dead_letters` is how many letters the
    /// store now holds.
    Applied { dead_letters: Option<u64> },
    /// A fence was not the expected one: another owner wrote, or the store lost its tail.
    Fenced,
    /// These commits cannot be applied, by their index in `keys`. The transaction may be sent again without them.
    Rejected(Vec<(usize, Rejection)>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Rejection {
    /// The key's version was not the expected one.
    Conflict,
    /// The write with this index can never succeed: its name holds another type, is forbidden, or lies in another
    /// shard, or its vector has the wrong dimension.
    Refused { write: usize, reason: String },
}

impl KeyCommit {
    pub fn size_bytes(&self) -> usize {
        let state = self.state.iter().map(|state| {
            let parts = state.head.iter().chain(&state.body).map(Bytes::len);
            parts.chain(state.queue.iter().map(QueueOp::size_bytes)).sum()
        });
        let letters = self.letters.iter().filter_map(LetterOp::letter).map(|letter| letter.message.size_bytes());
        state.chain(letters).chain(self.writes.iter().map(Write::size_bytes)).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.state.is_none()
            && self.writes.is_empty()
            && self.index.is_empty()
            && self.letters.is_empty()
            && self.repaired.is_empty()
    }

    /// Adds the next commit of the same key, so that its state goes straight from its first version to its last.
    pub fn append(&mut self, mut next: Self) {
        self.writes.append(&mut next.writes);
        self.index.retain(|entry| next.index.iter().all(|later| later.id != entry.id));
        self.index.append(&mut next.index);
        self.letters.append(&mut next.letters);
        self.repaired.append(&mut next.repaired);
        match (&mut self.state, next.state) {
            (Some(first), Some(mut last)) => {
                first.queue.append(&mut last.queue);
                (first.version, first.head, first.ttl) = (last.version, last.head, last.ttl);
                first.body = last.body.or(first.body.take());
                first.erasure = last.erasure.or(first.erasure.take());
            }
            (first @ None, last) => *first = last,
            (Some(_), None) => {}
        }
    }
}
