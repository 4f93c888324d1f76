//! The [`Store`] port in memory, for file runs, rehearsals and tests.

mod contents;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
pub use contents::Contents;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Committed, DataType, DeadLetter, DocumentName, Epoch, Grant, IndexEntry, IndexGroup, IndexRange, InstanceId,
    KeyName, Partition, PortResult, Position, Store, StoredKey, Summary, Target, Transaction, Version, Write,
};
use crate::state::index::UNLISTED;

/// Clones share one store.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Contents>>);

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
    /// The value of a string.
    pub fn get(&self, name: &str) -> Option<Bytes> {
        self.0.lock().values.read(&Target::new(DataType::String, name, ""))
    }

    /// Every string, field and member that the rules wrote. A member has its score, `LONGITUDE,LATITUDE` or its vector.
    pub fn values(&self) -> BTreeMap<Target, Bytes> {
        self.0.lock().values.all().collect()
    }

    /// The attributes of a vector set's member, as JSON.
    pub fn attributes(&self, target: &Target) -> Option<Bytes> {
        self.0.lock().values.attributes(target)
    }

    /// What was appended to streams or published since this was last asked.
    pub fn take_notices(&self) -> Vec<Write> {
        std::mem::take(&mut self.0.lock().values.notices)
    }

    pub fn snapshot(&self) -> Contents {
        self.0.lock().clone()
    }

    /// Goes back to a snapshot, as a Redis does that lost its tail.
    pub fn restore(&self, snapshot: Contents) {
        *self.0.lock() = snapshot;
    }
}

fn entry_number(id: &str) -> Option<u64> {
    id.strip_suffix("-0")?.parse().ok()
}

/// Takes `bytes` out of `room`, and tells whether there was any room before.
fn spend_room(room: &mut usize, bytes: usize) -> bool {
    std::mem::replace(room, room.saturating_sub(bytes)) > 0
}

#[async_trait]
impl Store for MemoryStore {
    async fn load(&self, keys: &[KeyName], max_bytes: usize) -> PortResult<Vec<StoredKey>> {
        let (contents, mut room) = (self.0.lock(), max_bytes.max(1));
        let stored = keys.iter().map(|key| StoredKey {
            erasure: contents.erasures.get(key).cloned(),
            ..contents.states.get(key).and_then(Expiring::get).cloned().unwrap_or_default()
        });
        Ok(stored
            .take_while(|key| spend_room(&mut room, key.head.iter().chain(&key.body).map(Bytes::len).sum()))
            .collect())
    }

    async fn load_queues(&self, pages: &[(KeyName, Range<u64>)], max_bytes: usize) -> PortResult<Vec<Vec<Bytes>>> {
        let (contents, mut room, mut found) = (self.0.lock(), max_bytes.max(1), Vec::new());
        for (key, numbers) in pages {
            if room == 0 {
                break;
            }
            let entries = numbers.clone().map_while(|number| contents.queues.get(key)?.get(&number).cloned());
            found.push(entries.take_while(|entry| spend_room(&mut room, entry.len())).collect());
        }
        Ok(found)
    }

    async fn commit(&self, transaction: &Transaction) -> PortResult<Committed> {
        Ok(self.0.lock().commit(transaction, true))
    }

    async fn check(&self, transaction: &Transaction) -> PortResult<Committed> {
        Ok(self.0.lock().commit(transaction, false))
    }

    async fn positions(&self) -> PortResult<BTreeMap<Partition, (Epoch, Option<Position>)>> {
        Ok(self.0.lock().positions.clone())
    }

    async fn summary(&self) -> PortResult<Summary> {
        let (contents, mut groups) = (self.0.lock(), Vec::<IndexGroup>::new());
        for member in contents.members.iter().take_while(|member| !member.starts_with(UNLISTED)) {
            let name = member.split('|').next().unwrap_or_default();
            match groups.last_mut() {
                Some(group) if group.name == name => group.count += 1,
                _ => groups.push(IndexGroup { name: name.into(), count: 1, first: member.clone() }),
            }
        }
        let pending_bytes = contents.entries.values().map(|entry| entry.size_bytes).sum();
        Ok(Summary { groups, pending_bytes, dead_letters: contents.letters.len() as u64, memory_used: 0.0 })
    }

    async fn index(&self, ranges: &[IndexRange]) -> PortResult<Vec<Vec<String>>> {
        let contents = self.0.lock();
        let read = |IndexRange { after, before, limit }: &IndexRange| {
            let members = contents.members.range::<String, _>((Excluded(after), Unbounded));
            members.take_while(|member| *member < before).take(*limit).cloned().collect()
        };
        Ok(ranges.iter().map(read).collect())
    }

    async fn prune(&self, before_ms: i64, limit: usize) -> PortResult<usize> {
        let mut contents = self.0.lock();
        let is_over = |until_ms: Option<i64>| until_ms.is_some_and(|until_ms| until_ms < before_ms);
        let claims = contents.values.claims.extract_if(|_, claim| is_over(claim.until_ms)).take(limit).count();
        let over = contents.entries.values().filter(|entry| is_over(entry.until_ms)).take(limit - claims);
        let removals: Vec<_> = over.map(|entry| IndexEntry { id: entry.id.clone(), ..IndexEntry::default() }).collect();
        removals.iter().for_each(|removal| contents.set_entry(removal));
        Ok(claims + removals.len())
    }

    async fn scan(&self, cursor: &str, prefix: &str, count: usize) -> PortResult<(Vec<KeyName>, String)> {
        let contents = self.0.lock();
        let from = cursor.strip_prefix('>').map_or(Unbounded, Excluded);
        let present = contents.states.range::<str, _>((from, Unbounded)).filter(|(_, stored)| stored.get().is_some());
        let keys = present.map(|(key, _)| key).filter(|key| key.as_str().starts_with(prefix));
        let keys: Vec<_> = keys.take(count).cloned().collect();
        let next = keys.last().filter(|_| keys.len() == count).map(|last| format!(">{last}"));
        Ok((keys, next.unwrap_or_default()))
    }

    async fn read(&self, targets: &[Target]) -> PortResult<Vec<Option<Bytes>>> {
        let contents = self.0.lock();
        let read = |target: &Target| {
            contents.values.read(target).map(|value| if target.kind == DataType::Vset { Bytes::new() } else { value })
        };
        Ok(targets.iter().map(read).collect())
    }

    async fn lease(&self, holder: InstanceId, ttl: Duration) -> PortResult<bool> {
        let lease = &mut self.0.lock().lease;
        let is_free = lease.as_ref().and_then(Expiring::get).is_none_or(|current| *current == holder);
        if is_free {
            *lease = Some(Expiring::new(holder, Some(ttl)));
        }
        Ok(is_free)
    }

    async fn document(&self, name: DocumentName, known: Version) -> PortResult<(Version, Option<String>)> {
        Ok(match self.0.lock().documents.get(&name) {
            Some((version, _)) if *version == known => (known, None),
            stored => stored.cloned().unwrap_or_default(),
        })
    }

    async fn swap_document(
        &self,
        name: DocumentName,
        expected: Version,
        version: Version,
        text: &str,
    ) -> PortResult<bool> {
        let mut contents = self.0.lock();
        let document = contents.documents.entry(name).or_default();
        if document.0 == expected {
            *document = (version, Some(text.into()));
        }
        Ok(document.0 == version)
    }

    async fn dead_letters(&self, after: Option<&str>, limit: usize) -> PortResult<Vec<(String, DeadLetter)>> {
        let (contents, first) = (self.0.lock(), after.and_then(entry_number).unwrap_or_default().saturating_add(1));
        let letters = contents.letters.range(first..).take(limit);
        Ok(letters.map(|(entry, letter)| (format!("{entry}-0"), letter.clone())).collect())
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
        let ours = contents.repairs.iter().filter(|(_, partition)| partitions.contains(partition));
        Ok(ours.take(limit).map(|(text, _)| text.clone()).collect())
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

    async fn heartbeat(&self, instance: InstanceId, report: &str, ttl: Duration) -> PortResult<()> {
        self.0.lock().heartbeats.insert(instance.0, Expiring::new(report.into(), Some(ttl)));
        Ok(())
    }

    async fn heartbeats(&self) -> PortResult<Vec<String>> {
        Ok(self.0.lock().heartbeats.values().filter_map(Expiring::get).cloned().collect())
    }

    async fn add_spend(&self, day: &str, amounts: &[(String, f64)]) -> PortResult<()> {
        let mut contents = self.0.lock();
        let counters = contents.spend.entry(day.into()).or_default();
        amounts.iter().for_each(|(name, amount)| *counters.entry(name.clone()).or_default() += amount);
        Ok(())
    }

    async fn spend(&self, days: &[String]) -> PortResult<Vec<BTreeMap<String, f64>>> {
        let contents = self.0.lock();
        Ok(days.iter().map(|day| contents.spend.get(day).cloned().unwrap_or_default()).collect())
    }
}
