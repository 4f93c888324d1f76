//! A message as a source delivers it.

use std::borrow::Borrow;
use std::fmt;

use compact_str::CompactString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Partition(pub i32);

impl Partition {
    /// Those of a topic that has `count`.
    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..).take(count).map(Self)
    }

    /// The partition that stands in for this one in a topic that has `count`.
    pub fn within(self, count: usize) -> Self {
        Self(self.0.rem_euclid(count.max(1) as i32))
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A message's place in its partition.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Offset(pub i64);

impl Offset {
    pub const FIRST: Self = Self(0);
    pub const MAX: Self = Self(i64::MAX);

    #[inline]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// How many offsets it lies after `earlier`, or 0.
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0).max(0).unsigned_abs()
    }

    #[cfg(test)]
    pub fn ranges(ranges: &[std::ops::Range<i64>]) -> Vec<std::ops::Range<Self>> {
        ranges.iter().map(|range| Self(range.start)..Self(range.end)).collect()
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyName(CompactString);

impl KeyName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for KeyName {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Borrow<str> for KeyName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for KeyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Where and when a record was first published: its identity, and its place in its key's order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// Tells apart logs that use the same offsets, such as a topic and its re-creation.
    pub log: u64,
    pub partition: Partition,
    /// In [`Origin::UNORDERED`], any number that identifies the message.
    pub offset: Offset,
    pub timestamp_us: i64,
}

impl Origin {
    /// The `log` of a source that has no offsets, whose records are ordered by time alone.
    pub const UNORDERED: u64 = 0;
    /// The `log` of a message that is read where it was published. Ingest replaces it with the partition's own.
    pub const HERE: u64 = u64::MAX;

    /// The same for every delivery of one record.
    pub fn id(&self) -> String {
        format!("{:x}-{}-{}", self.log, self.partition, self.offset)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// Where it was read, which differs from `origin` after a shuffle and on a queue.
    pub partition: Partition,
    pub offset: Offset,
    pub origin: Origin,
    pub key: Option<SmallVec<[u8; 24]>>,
    /// JSON text, or `None` for a tombstone.
    pub payload: Option<Vec<u8>>,
    pub extra: Option<Box<Extra>>,
}

/// What few messages have.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Extra {
    pub headers: Vec<(String, String)>,
    /// `key` is JSON text that a decoder made, and `message.key` is its value.
    pub key_is_json: bool,
    /// `message.op`, from a change-data envelope.
    pub op: Option<String>,
    /// Top-level fields whose values the producer left out. They keep those of the previous record.
    pub unavailable: Vec<String>,
    /// On a tombstone, what is known of the deleted record, as JSON: a key taken from the record is found in it.
    pub deleted: Option<String>,
    /// Why the source could not deliver it as JSON. Such a message is dead, with `payload` as its bytes.
    pub fault: Option<String>,
    /// Set on a tombstone that a shuffle has sent to every partition, since it cannot tell which keys that erases.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy: Option<TombstoneCopy>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TombstoneCopy {
    pub partitions: usize,
    /// This is the one copy that has an outcome, and that goes to the key which the tombstone names.
    pub is_original: bool,
}

impl Message {
    /// A message read where it was published.
    pub fn new(
        partition: Partition,
        offset: Offset,
        timestamp_us: i64,
        key: Option<&[u8]>,
        payload: Option<Vec<u8>>,
    ) -> Self {
        let origin = Origin { log: Origin::HERE, partition, offset, timestamp_us };
        Self { partition, offset, origin, key: key.map(SmallVec::from_slice), payload, extra: None }
    }

    /// False for the copies of a tombstone that only help to find its keys.
    pub fn is_original(&self) -> bool {
        self.extra.as_ref().and_then(|extra| extra.copy).is_none_or(|copy| copy.is_original)
    }

    pub fn extra_mut(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    /// The bytes that it holds beyond its own size.
    pub fn size_bytes(&self) -> usize {
        let headers = self.extra.iter().flat_map(|extra| &extra.headers);
        self.payload.as_ref().map_or(0, Vec::len)
            + self.key.as_ref().map_or(0, SmallVec::len)
            + self.extra.as_ref().and_then(|extra| extra.deleted.as_ref()).map_or(0, String::len)
            + headers.map(|(name, value)| name.len() + value.len()).sum::<usize>()
    }
}
