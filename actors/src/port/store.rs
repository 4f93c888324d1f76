use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::{
    Committed, DeadLetter, Epoch, IndexRange, InstanceId, KeyName, Partition, PortResult, Position, Target,
    Transaction, Version,
};

/// A key as the store holds it. See [`StateSwap`](super::StateSwap) for its parts.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct StoredKey {
    pub version: Version,
    pub head: Option<Bytes>,
    pub body: Option<Bytes>,
    pub erasure: Option<Bytes>,
}

/// A JSON text that all instances share, and change by compare-and-swap.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DocumentName {
    /// The gate and the rules.
    Control,
    /// The backfill's progress.
    Backfill,
}

/// The store's figures that every instance follows.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Summary {
    /// The index's groups in the order of their names, but for the [unlisted](crate::state::index::UNLISTED) ones.
    pub groups: Vec<IndexGroup>,
    /// The sum of the index entries' sizes.
    pub pending_bytes: u64,
    pub dead_letters: u64,
    /// The share of its memory limit that the fullest server uses, from 0 to 1. It may be a second old, and is 0 if
    /// there is no limit or the server does not tell.
    pub memory_used: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct IndexGroup {
    /// Its members' text up to the first `|`.
    pub name: String,
    pub count: u64,
    pub first: String,
}

/// A share of a rate limit's current window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grant {
    pub calls: u64,
    pub window_left: Duration,
}

/// Every operation ends within a few seconds, with its result or an error. Usable from any thread.
#[async_trait]
pub trait Store: Send + Sync {
    /// The keys in the order asked, each with its head and body of one moment. It stops early, but not before the
    /// first key, rather than return more than about `max_bytes`.
    async fn load(&self, keys: &[KeyName], max_bytes: usize) -> PortResult<Vec<StoredKey>>;

    /// For each key, the entries of its queue with these numbers, up to the first one that is missing. It stops early
    /// as [`Store::load`] does, also within a key's entries, but not before the first entry of the first key.
    async fn load_queues(&self, pages: &[(KeyName, Range<u64>)], max_bytes: usize) -> PortResult<Vec<Vec<Bytes>>>;

    /// Applies all of the transaction or none of it:
    ///
    /// 1. If it has fences and they all hold `epoch` already, it was applied before, and nothing more is done.
    /// 2. If a fence holds neither `epoch` nor the expected value, it is `Fenced`.
    /// 3. A key whose version is already the new one is passed over, with its writes. Its letters, index entries and
    ///    repairs may be applied again.
    /// 4. It is `Rejected` if a key's version is not the expected one, or a [required](super::Write::is_required)
    ///    write cannot succeed once the writes before it are made. All such keys are named, each once.
    /// 5. A write with a claim is made as [`Claim::over`](super::Claim::over) says.
    ///
    /// A sharded store may apply it in three atomic stages. The first checks the fences, applies the letters and the
    /// erasures, and adds the index's new members while it keeps the old ones. Then each key's state lands with its
    /// writes. The last checks and moves the fences, stores the positions, takes the old members out of the index and
    /// the repairs off the queue. It need not keep claims, since no name can pass between keys there.
    async fn commit(&self, transaction: &Transaction) -> PortResult<Committed>;

    /// What [`Store::commit`] would answer now. It changes nothing, and need not send the values.
    async fn check(&self, transaction: &Transaction) -> PortResult<Committed>;

    /// The fence and position of every partition that has either.
    async fn positions(&self) -> PortResult<BTreeMap<Partition, (Epoch, Option<Position>)>>;

    /// One partition's fence.
    async fn fence(&self, partition: Partition) -> PortResult<Epoch> {
        Ok(self.positions().await?.get(&partition).map_or(Epoch::ABSENT, |(fence, _)| *fence))
    }

    async fn summary(&self) -> PortResult<Summary>;

    /// The members of the index in each range, in the order of their bytes.
    async fn index(&self, ranges: &[IndexRange]) -> PortResult<Vec<Vec<String>>>;

    /// Removes up to `limit` claims and index entries whose `until_ms` is before this time, and tells how many.
    async fn prune(&self, before_ms: i64, limit: usize) -> PortResult<usize>;

    /// About `count` of the keys that have a state and start with `prefix`, perhaps none, and the cursor of the next
    /// page. A scan starts from an empty cursor, and ends with one. It finds every key that is there throughout, and
    /// may find one twice. Any instance can go on from a cursor.
    async fn scan(&self, cursor: &str, prefix: &str, count: usize) -> PortResult<(Vec<KeyName>, String)>;

    /// What each target holds: a string's or field's value, a member's score, `LONGITUDE,LATITUDE`, or empty bytes
    /// for a member of a set or a vector set. `None` if it is not there.
    async fn read(&self, targets: &[Target]) -> PortResult<Vec<Option<Bytes>>>;

    /// Takes or renews the one lease, unless another holder has it. A `ttl` of zero gives it up.
    async fn lease(&self, holder: InstanceId, ttl: Duration) -> PortResult<bool>;

    /// A document's version, with its text unless it is absent or its version is `known`.
    async fn document(&self, name: DocumentName, known: Version) -> PortResult<(Version, Option<String>)>;

    /// Replaces a document if its version is `expected`. Also true if it is `version` already.
    async fn swap_document(
        &self,
        name: DocumentName,
        expected: Version,
        version: Version,
        text: &str,
    ) -> PortResult<bool>;

    /// Up to `limit` letters with their entry ids, oldest first, from the first one after entry `after`. An entry id
    /// is two integers joined by `-`, and later entries have greater ids.
    async fn dead_letters(&self, after: Option<&str>, limit: usize) -> PortResult<Vec<(String, DeadLetter)>>;

    async fn dead_letter(&self, entry: &str) -> PortResult<Option<DeadLetter>>;

    /// Queues repairs for the owners of these partitions. The queue is a set.
    async fn request_repairs(&self, repairs: &[(Partition, String)]) -> PortResult<()>;

    /// Up to `limit` queued repairs of these partitions, those of one partition in the order of their text.
    async fn repairs(&self, partitions: &[Partition], limit: usize) -> PortResult<Vec<String>>;

    /// Takes up to `want` of the `limit` calls that `counter` allows in each window. Windows follow the store's
    /// clock, and start at multiples of `window` (whole milliseconds) since the Unix epoch.
    async fn take(&self, counter: &str, limit: u64, window: Duration, want: u64) -> PortResult<Grant>;

    /// Leaves an instance's report for the others, for `ttl`. A `ttl` of zero removes it.
    async fn heartbeat(&self, instance: InstanceId, report: &str, ttl: Duration) -> PortResult<()>;

    /// The reports that have not expired.
    async fn heartbeats(&self) -> PortResult<Vec<String>>;

    /// Adds to the named counters of a day, such as `2027-01-31`. They are kept for 400 days.
    async fn add_spend(&self, day: &str, amounts: &[(String, f64)]) -> PortResult<()>;

    /// The counters of each day.
    async fn spend(&self, days: &[String]) -> PortResult<Vec<BTreeMap<String, f64>>>;
}
