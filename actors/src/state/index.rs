//! The store's index: sorted texts that point to keys. Their spelling is part of the stored format.
//!
//! A member is `GROUP|ORDER|KEY`, and a group is read in the order of its members' text:
//!
//! | group | order | points to |
//! |---|---|---|
//! | `due:PARTITION:CAUSE:CALL` | when the key is due, in Unix milliseconds | a key that waits, for the Scheduler |
//! | `since:PARTITION` | the time of its oldest pending change | a key that is stale |
//! | `size` | its pending bytes, largest first | the same |
//! | `failed` | the time of the failure | a key whose latest refresh, renewal or backfill failed |
//! | `~HASH` | the partition of its newest record | a key whose newest record has the message key with this hash |
//!
//! The index only points: a key's state is the truth, and a key that is woken for nothing mends its entry.

use std::fmt;

use compact_str::CompactString;
use xxhash_rust::xxh3::xxh3_128;

use crate::rules::message::{KeyName, Partition};

/// The largest number that an order's 13 digits hold.
const MAX_ORDER: u64 = 9_999_999_999_999;
pub const SIZE_GROUP: &str = "size";
pub const FAILED_GROUP: &str = "failed";
/// Groups that start with this are too many to list.
pub const UNLISTED: char = '~';

/// Replaces the members that the entry `id` has in the index. With none, the entry is removed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct IndexEntry {
    pub id: String,
    pub members: Vec<String>,
    /// The index keeps the sum of these.
    pub size_bytes: u64,
    /// The Unix millisecond from which the store may prune the entry.
    pub until_ms: Option<i64>,
}

/// A key has at most one entry of each kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EntryKind {
    Pending,
    Renewal,
    Expiry,
    Backfill,
    MessageKey,
    Failed,
}

impl IndexEntry {
    pub fn new(kind: EntryKind, key: &KeyName, members: Vec<String>) -> Self {
        let letter = ['p', 'r', 'x', 'b', 'm', 'f'][kind as usize];
        Self { id: format!("{letter}{key}"), members, ..Self::default() }
    }

    /// An entry that makes `key` due in `lane` at a Unix millisecond.
    pub fn due(key: &KeyName, partition: Partition, lane: &Lane, due_ms: i64) -> Self {
        Self::new(lane.cause.entry_kind(), key, vec![member(&Group::Due(partition, lane.clone()), due_ms, key)])
    }

    /// The entry through which a tombstone finds `key`.
    pub fn message_key(key: &KeyName, message_key: &[u8], partition: Partition, until_ms: Option<i64>) -> Self {
        let members = vec![member(&message_key_group(message_key), partition.0.into(), key)];
        Self { until_ms, ..Self::new(EntryKind::MessageKey, key, members) }
    }

    /// The entry of a key whose latest refresh, renewal or backfill failed. Without a time, its removal.
    pub fn failed(key: &KeyName, at_ms: Option<i64>, until_ms: Option<i64>) -> Self {
        let members = Vec::from_iter(at_ms.map(|at_ms| member(&FAILED_GROUP, at_ms, key)));
        Self { until_ms: at_ms.and(until_ms), ..Self::new(EntryKind::Failed, key, members) }
    }

    /// Adds what makes a pending key count as stale, and towards `limits.max_pending`.
    pub fn with_backlog(mut self, key: &KeyName, partition: Partition, since_ms: Option<i64>, bytes: u64) -> Self {
        self.members.extend(since_ms.map(|since_ms| member(&Group::Since(partition), since_ms, key)));
        self.members.push(member(&SIZE_GROUP, MAX_ORDER.saturating_sub(bytes) as i64, key));
        Self { size_bytes: bytes, ..self }
    }
}

/// Why a key waits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    /// For room at the endpoint: its concurrency, a rate limit or a quota.
    #[default]
    Limit,
    /// For an answer. The key is only woken if its owner changes.
    Answer,
    /// For the next attempt after a failure.
    Retry,
    /// For the end of an outage. The record has not been tried.
    Outage,
    /// For a call that refuses every key. The record has not been tried.
    Refusals,
    Debounce,
    /// For rules that work: an expression fails for every key.
    Rules,
    /// A renewal or a backfill that has begun, and yields to live changes.
    Background,
    /// Not pending: a result will reach its `max_age`.
    Renewal,
    /// Not pending: a member's `ttl` will end, or values must be kept alive while a record is pending.
    Expiry,
    /// Not pending: the backfill has listed the key.
    Backfill,
}

impl Cause {
    const ALL: [(Self, &str); 11] = [
        (Self::Limit, "limit"),
        (Self::Answer, "answer"),
        (Self::Retry, "retry"),
        (Self::Outage, "outage"),
        (Self::Refusals, "refusals"),
        (Self::Debounce, "debounce"),
        (Self::Rules, "rules"),
        (Self::Background, "background"),
        (Self::Renewal, "renewal"),
        (Self::Expiry, "expiry"),
        (Self::Backfill, "backfill"),
    ];

    pub fn as_str(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|(_, known)| *known == name).map(|(cause, _)| *cause)
    }

    pub fn entry_kind(self) -> EntryKind {
        match self {
            Self::Renewal => EntryKind::Renewal,
            Self::Expiry => EntryKind::Expiry,
            Self::Backfill => EntryKind::Backfill,
            _ => EntryKind::Pending,
        }
    }

    /// Whether it is work that yields to live changes.
    pub fn is_background(self) -> bool {
        matches!(self, Self::Background | Self::Renewal | Self::Backfill)
    }
}

/// The keys that wait for one call, for one cause.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane {
    pub cause: Cause,
    /// Empty where the cause concerns no call.
    pub call: CompactString,
}

impl Lane {
    pub fn new(cause: Cause, call: &str) -> Self {
        Self { cause, call: call.into() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Group {
    Due(Partition, Lane),
    Since(Partition),
}

impl Group {
    /// `None` for any other group, such as one of a later release.
    pub fn parse(name: &str) -> Option<Self> {
        match *name.split(':').collect::<Vec<_>>() {
            ["due", partition, cause, call] => {
                Some(Self::Due(Partition(partition.parse().ok()?), Lane::new(Cause::parse(cause)?, call)))
            }
            ["since", partition] => partition.parse().ok().map(Partition).map(Self::Since),
            _ => None,
        }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Due(partition, lane) => write!(f, "due:{partition}:{}:{}", lane.cause.as_str(), lane.call),
            Self::Since(partition) => write!(f, "since:{partition}"),
        }
    }
}

pub fn message_key_group(message_key: &[u8]) -> String {
    format!("{UNLISTED}{:032x}", xxh3_128(message_key))
}

fn member(group: &dyn fmt::Display, order: i64, key: &KeyName) -> String {
    format!("{group}|{:013}|{key}", order.clamp(0, MAX_ORDER as i64))
}

/// A member's order and key.
pub fn parse_member(member: &str) -> Option<(i64, KeyName)> {
    let (order, key) = member.split_once('|')?.1.split_once('|')?;
    Some((order.parse().ok()?, key.into()))
}

/// The bytes that an order in [`SIZE_GROUP`] stands for.
pub fn size_of(order: i64) -> u64 {
    MAX_ORDER.saturating_sub(order.unsigned_abs())
}

/// The members that sort after `after` and before `before`, at most `limit` of them.
#[derive(Debug, Clone, PartialEq)]
pub struct IndexRange {
    pub after: String,
    pub before: String,
    pub limit: usize,
}

impl IndexRange {
    pub fn group(group: &str, limit: usize) -> Self {
        // `}` is the character after `|`.
        Self { after: format!("{group}|"), before: format!("{group}}}"), limit }
    }

    /// The members of `group` whose order is at most `order`.
    pub fn up_to(group: &str, order: i64, limit: usize) -> Self {
        Self { before: format!("{group}|{:013}}}", order.clamp(0, MAX_ORDER as i64)), ..Self::group(group, limit) }
    }
}
