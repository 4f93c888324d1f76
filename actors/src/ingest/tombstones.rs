//! Finding the keys that a tombstone erases, where its message key does not name them.
//!
//! The store's index has every key whose newest record is saved, and Ingest remembers the message keys of the records
//! since. A batch with such tombstones is looked up before any of it is admitted, so that each reaches its keys in order.

use std::collections::HashMap;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use crate::flow::in_flight::Finished;
use crate::port::{IndexRange, KeyName, Partition, PortResult, Store};
use crate::state::effects::Outcome;
use crate::state::index::{message_key_group, parse_member};

const PAGE: usize = 1000;

/// A key, and the partition of its newest record.
pub type Candidate = (KeyName, Partition);
type ByHash<T> = HashMap<u64, T, foldhash::fast::FixedState>;

#[derive(Default)]
pub struct Tombstones {
    /// By message key: the keys that have had it in a record which may not be saved, each with that record's sequence.
    recent: ByHash<SmallVec<[(Candidate, u64); 1]>>,
    /// By message key, for the tombstones of the batch in hand.
    found: ByHash<Vec<Candidate>>,
    /// By the sequence of its first part: a tombstone that went to several keys, how many have not answered, and its
    /// outcome so far.
    open: ByHash<(usize, Option<Outcome>)>,
}

impl Tombstones {
    #[inline]
    pub fn note(&mut self, message_key: &[u8], key: &KeyName, partition: Partition, sequence: u64) {
        let keys = self.recent.entry(xxh3_64(message_key)).or_default();
        // A key that is listed twice does no harm, so a long list is not searched.
        match keys.last_mut() {
            Some(last) if last.0.0 == *key => (last.0.1, last.1) = (partition, sequence),
            _ => keys.push(((key.clone(), partition), sequence)),
        }
    }

    /// Forgets what a checkpoint has put into the index, unless the lookup in hand may have come too soon for it.
    pub fn forget(&mut self, durable: &Finished) {
        self.recent.retain(|hash, keys| {
            if let Some(found) = self.found.get_mut(hash) {
                found.extend(keys.iter().map(|(candidate, _)| candidate.clone()));
            }
            keys.retain(|(_, sequence)| !durable.contains(*sequence));
            !keys.is_empty()
        });
    }

    pub fn begin_lookup(&mut self, message_keys: &[Vec<u8>]) {
        self.found = message_keys.iter().map(|message_key| (xxh3_64(message_key), Vec::new())).collect();
    }

    pub fn end_lookup(&mut self, message_keys: &[Vec<u8>], found: Vec<Vec<Candidate>>) {
        for (message_key, candidates) in message_keys.iter().zip(found) {
            self.found.entry(xxh3_64(message_key)).or_default().extend(candidates);
        }
    }

    /// The keys whose newest record may have had this message key, each once. Only the keys themselves know for sure.
    pub fn candidates(&self, message_key: &[u8]) -> Vec<Candidate> {
        let hash = xxh3_64(message_key);
        let recent = self.recent.get(&hash).into_iter().flatten().rev().map(|(candidate, _)| candidate);
        let mut candidates: Vec<_> = recent.chain(self.found.get(&hash).into_iter().flatten()).cloned().collect();
        candidates.sort_by(|one, other| one.0.cmp(&other.0));
        candidates.dedup_by(|one, other| one.0 == other.0);
        candidates
    }

    /// Notes a tombstone that goes to `parts` keys. `outcome` is what is known of it already.
    pub fn open(&mut self, sequence: u64, parts: usize, outcome: Option<Outcome>) {
        self.open.insert(sequence, (parts, outcome));
    }

    /// Takes one key's outcome, and gives the tombstone's own with the last: `cleared` if it erased any.
    pub fn close(&mut self, sequence: u64, outcome: Option<Outcome>) -> Option<Outcome> {
        let (parts, so_far) = self.open.get_mut(&sequence)?;
        *parts -= 1;
        *so_far = if outcome == Some(Outcome::Cleared) { outcome } else { so_far.or(outcome) };
        if *parts == 0 { self.open.remove(&sequence)?.1 } else { None }
    }
}

/// What the store's index has for each message key.
pub async fn look_up(store: &dyn Store, message_keys: &[Vec<u8>]) -> PortResult<Vec<Vec<Candidate>>> {
    let ranges: Vec<_> =
        message_keys.iter().map(|message_key| IndexRange::group(&message_key_group(message_key), PAGE)).collect();
    let mut found = store.index(&ranges).await?;
    for (range, members) in ranges.into_iter().zip(&mut found) {
        let mut page = members.len();
        while page == PAGE {
            let after = members[members.len() - 1].clone();
            let more = store.index(&[IndexRange { after, ..range.clone() }]).await?.concat();
            page = more.len();
            members.extend(more);
        }
    }
    let parse = |member: &String| parse_member(member).map(|(partition, key)| (key, Partition(partition as i32)));
    Ok(found.iter().map(|members| members.iter().filter_map(parse).collect()).collect())
}
