//! Where each live key's actor is.

use dashmap::DashMap;

use crate::flow::in_flight::RecordId;
use crate::flow::repeats::Signature;
use crate::port::{KeyName, Message};

/// Only Ingest changes it. The Scheduler reads it, and holds no guard across an await.
pub type Directory = DashMap<KeyName, Route, foldhash::fast::RandomState>;

/// Cloning an `Addr` for each record would cost more than handling it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub shard: u32,
    pub slot: u32,
}

pub struct Route {
    pub address: Address,
    /// The sequence number that a checkpoint must cover before the key may be evicted.
    pub last: u64,
    /// How many places in the budget it holds.
    pub held: u32,
    /// It has work under way that holds no place in the budget.
    pub is_busy: bool,
    /// The last of its latest records, while they all have one fingerprint, and the sequence number of the first. Once
    /// the key has settled on one of them, the later ones can only be unchanged.
    pub streak: Option<(Signature, u64)>,
    /// Oldest first.
    pub followers: Vec<Follower>,
}

/// A record that Ingest holds back, since it repeats the one that its key is working on.
pub struct Follower {
    pub id: RecordId,
    pub signature: Signature,
    pub message: Message,
}

impl Route {
    /// Whether the key is at work, so that there is no need to wake it.
    pub fn is_active(&self) -> bool {
        self.is_busy || self.held > 0
    }
}
