//! What a write goes to in Redis.

use std::fmt;

use compact_str::CompactString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The order of the variants is part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DataType {
    #[serde(alias = "String", alias = "STRING")]
    String,
    #[serde(alias = "Hash", alias = "HASH")]
    Hash,
    #[serde(alias = "Set", alias = "SET")]
    Set,
    /// A sorted set.
    #[serde(alias = "Zset", alias = "ZSET")]
    Zset,
    #[serde(alias = "Geo", alias = "GEO")]
    Geo,
    /// A vector set, from Redis 8 on.
    #[serde(alias = "Vset", alias = "VSET")]
    Vset,
    #[serde(alias = "Stream", alias = "STREAM")]
    Stream,
    /// A Pub/Sub channel of Redis.
    #[serde(alias = "Publish", alias = "PUBLISH")]
    Publish,
}

impl DataType {
    pub const ALL: [Self; 8] =
        [Self::String, Self::Hash, Self::Set, Self::Zset, Self::Geo, Self::Vset, Self::Stream, Self::Publish];

    /// Whether it tells of a change, and holds no value of the key.
    pub fn is_notice(self) -> bool {
        matches!(self, Self::Stream | Self::Publish)
    }

    /// Whether it has members, which Redis cannot expire one by one.
    pub fn has_members(self) -> bool {
        matches!(self, Self::Set | Self::Zset | Self::Geo | Self::Vset)
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["string", "hash", "set", "zset", "geo", "vset", "stream", "publish"][*self as usize])
    }
}

/// A string, a field of a hash, a member, a stream or a channel.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    /// The Redis key, or the channel.
    pub name: CompactString,
    /// The field or the member. Empty for the other types.
    pub part: CompactString,
    pub kind: DataType,
}

impl Target {
    pub fn new(kind: DataType, name: &str, part: &str) -> Self {
        Self { kind, name: name.into(), part: part.into() }
    }
}
