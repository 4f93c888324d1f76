//! The engine's in-memory store behind a slow and faulty network, with a reader that looks at it after every change.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use sluicebox_actors::memory::MemoryStore;
use sluicebox_actors::port::*;
use sluicebox_actors::state::index::UNLISTED;
use tokio::time::Instant;

use super::faults::TAKEOVER;
use super::ports::{Link, World, failure, hop, latency};
use super::scenario::PARTITIONS;
use crate::guarantees::history::TroubleKind;
use crate::guarantees::job::log::number_in;
use crate::guarantees::job::view::{Place, View};

/// Takes one of the engine's safeguards away from outside, so that the checkers can be seen to miss it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sabotage {
    /// The store takes a former owner's transactions.
    IgnoresFences,
    /// It keeps no index of message keys, so a tombstone finds only the keys that are in memory.
    ForgetsMessageKeys,
    /// It keeps no owners of names.
    ForgetsOwners,
    /// It says that it is full, so every waiting record keeps its place in the budget.
    AlwaysFull,
    /// The pipeline gets `coalesce = false`, whatever the job says.
    NoCoalescing,
}

/// All that the rules have written.
pub type Values = BTreeMap<Target, Bytes>;

fn at_once<T>(reply: impl Future<Output = PortResult<T>>) -> T {
    reply.now_or_never().unwrap().unwrap()
}

impl World {
    /// Notes what a reader finds in the store at this moment.
    pub fn look(&mut self) {
        let values = self.store.values();
        if values != self.last_look {
            self.read(&values);
            self.last_look = values;
        }
        self.history.ended = self.history.now();
        let letters = at_once(self.store.dead_letters(None, usize::MAX));
        let number = |letter: &DeadLetter| number_in(str::from_utf8(letter.message.payload.as_ref().unwrap()).unwrap());
        self.history.saw_letters(letters.iter().map(|(_, letter)| number(letter)).collect());
    }

    fn read(&mut self, values: &Values) {
        let read = |place| {
            let target = match place {
                Place::String(name) => Target::new(DataType::String, &name, ""),
                Place::Field(name, field) => Target::new(DataType::Hash, &name, &field),
                Place::Member(name, member) => Target::new(DataType::Set, &name, &member),
                Place::Score(name, member) => Target::new(DataType::Zset, &name, &member),
            };
            values.get(&target).map(|value| String::from_utf8(value.to_vec()).unwrap())
        };
        let (job, traffic) = (self.scenario.job, self.scenario.traffic);
        // The script may add a key for each partition, with an address of its own.
        for key in 0..traffic.keys + PARTITIONS {
            self.history.saw(key, View::parse(&Vec::from_iter(job.places(key).into_iter().map(read))));
        }
        for email in (0..traffic.addresses() + PARTITIONS).filter(|_| job.emails.is_some()) {
            self.history.saw_address(email, read(job.place_of_address(email)).as_deref());
        }
    }

    pub fn pending_bytes(&self) -> u64 {
        at_once(self.store.summary()).pending_bytes
    }

    /// Whether the store says that every record and repair is finished.
    pub fn is_finished(&self) -> bool {
        let positions = at_once(self.store.positions());
        let offset = |partition| Some(positions.get(&partition)?.1.as_ref()?.offset());
        (0..)
            .zip(&self.partitions)
            .all(|(partition, log)| offset(Partition(partition)) == Some(Offset(log.len() as i64)))
            && at_once(self.store.repairs(&Vec::from_iter(positions.keys().copied()), 1)).is_empty()
            && self.pending_bytes() == 0
    }
}

impl Link {
    /// A request's way to the store.
    async fn reach(&self) -> PortResult<MemoryStore> {
        hop().await;
        let is_down = self.world.lock().store_down_until > Instant::now();
        if is_down || self.flakes() { Err(failure()) } else { Ok(self.world.lock().store.clone()) }
    }

    async fn sabotaged(&self, store: &MemoryStore, transaction: &Transaction) -> Transaction {
        let (sabotage, mut transaction) = (self.world.lock().sabotage, transaction.clone());
        let keys = transaction.keys.iter_mut();
        match sabotage {
            Some(Sabotage::IgnoresFences) => {
                transaction.fences.iter_mut().for_each(|fence| fence.expected = None);
                for state in keys.filter_map(|key| key.state.as_mut()) {
                    let stored = at_once(store.load(std::slice::from_ref(&state.key), usize::MAX));
                    state.expected = Expected::Version(stored[0].version);
                }
            }
            Some(Sabotage::ForgetsMessageKeys) => {
                let entries = keys.flat_map(|key| &mut key.index);
                entries.for_each(|entry| entry.members.retain(|member| !member.starts_with(UNLISTED)));
            }
            Some(Sabotage::ForgetsOwners) => keys.flat_map(|key| &mut key.writes).for_each(|write| write.claim = None),
            Some(Sabotage::AlwaysFull | Sabotage::NoCoalescing) | None => {}
        }
        transaction
    }

    async fn apply(&self, store: &MemoryStore, transaction: &Transaction) -> PortResult<Committed> {
        let committed = store.commit(&self.sabotaged(store, transaction).await).await;
        if !transaction.keys.is_empty() {
            self.world.lock().look();
        }
        committed
    }

    fn is_quota_spent(&self, counter: &str) -> bool {
        let history = &mut self.world.lock().history;
        let now = history.now();
        history.troubles.iter().any(|trouble| {
            trouble.during.contains(&now)
                && matches!(trouble.kind, TroubleKind::SpentQuota { endpoint } if counter.contains(endpoint))
        })
    }
}

#[async_trait]
impl Store for Link {
    async fn commit(&self, transaction: &Transaction) -> PortResult<Committed> {
        let store = self.reach().await?;
        if !self.flakes() {
            return self.reply(self.apply(&store, transaction).await).await;
        }
        // It times out, and lands after its retry, or after the process has died.
        let (link, transaction) = (self.clone(), transaction.clone());
        tokio::spawn(async move {
            latency(4000).await;
            if transaction.fences.iter().any(|fence| fence.expected.is_none()) {
                // It takes the partitions from their present owner.
                let everyone = TroubleKind::Interruption { process: None, partitions: None };
                link.world.lock().history.trouble(everyone, TAKEOVER);
            }
            link.apply(&store, &transaction).await
        });
        Err(failure())
    }

    async fn check(&self, transaction: &Transaction) -> PortResult<Committed> {
        let store = self.reach().await?;
        self.reply(store.check(&self.sabotaged(&store, transaction).await).await).await
    }

    async fn summary(&self) -> PortResult<Summary> {
        let mut summary = self.reach().await?.summary().await?;
        if self.world.lock().sabotage == Some(Sabotage::AlwaysFull) {
            summary.memory_used = 1.0;
        }
        self.reply(Ok(summary)).await
    }

    /// While a quota is spent, it is as if other instances had taken each window.
    async fn take(&self, counter: &str, limit: u64, window: Duration, want: u64) -> PortResult<Grant> {
        let grant = self.reach().await?.take(counter, limit, window, want).await?;
        self.reply(Ok(Grant { calls: if self.is_quota_spent(counter) { 0 } else { grant.calls }, ..grant })).await
    }

    async fn load(&self, keys: &[KeyName], max_bytes: usize) -> PortResult<Vec<StoredKey>> {
        self.reply(self.reach().await?.load(keys, max_bytes).await).await
    }

    async fn load_queues(&self, pages: &[(KeyName, Range<u64>)], max_bytes: usize) -> PortResult<Vec<Vec<Bytes>>> {
        self.reply(self.reach().await?.load_queues(pages, max_bytes).await).await
    }

    async fn positions(&self) -> PortResult<BTreeMap<Partition, (Epoch, Option<Position>)>> {
        self.reply(self.reach().await?.positions().await).await
    }

    async fn index(&self, ranges: &[IndexRange]) -> PortResult<Vec<Vec<String>>> {
        self.reply(self.reach().await?.index(ranges).await).await
    }

    async fn prune(&self, before_ms: i64, limit: usize) -> PortResult<usize> {
        self.reply(self.reach().await?.prune(before_ms, limit).await).await
    }

    async fn scan(&self, cursor: &str, prefix: &str, count: usize) -> PortResult<(Vec<KeyName>, String)> {
        self.reply(self.reach().await?.scan(cursor, prefix, count).await).await
    }

    async fn read(&self, targets: &[Target]) -> PortResult<Vec<Option<Bytes>>> {
        self.reply(self.reach().await?.read(targets).await).await
    }

    async fn lease(&self, holder: InstanceId, ttl: Duration) -> PortResult<bool> {
        self.reply(self.reach().await?.lease(holder, ttl).await).await
    }

    async fn document(&self, name: DocumentName, known: Version) -> PortResult<(Version, Option<String>)> {
        self.reply(self.reach().await?.document(name, known).await).await
    }

    async fn swap_document(
        &self,
        name: DocumentName,
        expected: Version,
        version: Version,
        text: &str,
    ) -> PortResult<bool> {
        self.reply(self.reach().await?.swap_document(name, expected, version, text).await).await
    }

    async fn dead_letters(&self, after: Option<&str>, limit: usize) -> PortResult<Vec<(String, DeadLetter)>> {
        self.reply(self.reach().await?.dead_letters(after, limit).await).await
    }

    async fn dead_letter(&self, entry: &str) -> PortResult<Option<DeadLetter>> {
        self.reply(self.reach().await?.dead_letter(entry).await).await
    }

    async fn request_repairs(&self, repairs: &[(Partition, String)]) -> PortResult<()> {
        self.reply(self.reach().await?.request_repairs(repairs).await).await
    }

    async fn repairs(&self, partitions: &[Partition], limit: usize) -> PortResult<Vec<String>> {
        self.reply(self.reach().await?.repairs(partitions, limit).await).await
    }

    async fn heartbeat(&self, instance: InstanceId, report: &str, ttl: Duration) -> PortResult<()> {
        self.reply(self.reach().await?.heartbeat(instance, report, ttl).await).await
    }

    async fn heartbeats(&self) -> PortResult<Vec<String>> {
        self.reply(self.reach().await?.heartbeats().await).await
    }

    async fn add_spend(&self, day: &str, amounts: &[(String, f64)]) -> PortResult<()> {
        self.reply(self.reach().await?.add_spend(day, amounts).await).await
    }

    async fn spend(&self, days: &[String]) -> PortResult<Vec<BTreeMap<String, f64>>> {
        self.reply(self.reach().await?.spend(days).await).await
    }
}
