//! What a pipeline is started with, apart from its ports.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::Deserialize;

pub use crate::endpoint::{Endpoint, OAuth2, Secret};
use crate::port::{Clock, DataType, OffsetSpec};
use crate::rules::spec::RulesSpec;

#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub name: String,
    /// What this process is called among the pipeline's instances.
    pub instance_name: String,
    /// An expression. Without it, the key is the message's own.
    pub key: Option<String>,
    /// An expression: a number or a time that orders a key's records, in place of offsets and timestamps.
    pub version: Option<String>,
    /// The file's rules.
    pub rules: RulesSpec,
    pub endpoints: BTreeMap<String, Endpoint>,
    pub limits: Limits,
    /// Where a new pipeline begins.
    pub start: OffsetSpec,
    /// Only the instance that holds the store's lease reads; the others stand by.
    pub single: bool,
    pub state_ttl: Option<Duration>,
    /// The store is sharded, so every write's name must carry the key as its hash tag.
    pub hash_tags: bool,
    /// Any instance may get any record, so rules that need a key are refused.
    pub keyless_only: bool,
    /// The types that the store lacks.
    pub missing_types: Vec<DataType>,
    /// What rules are checked against before there are ports. A pipeline that starts takes both from its ports.
    pub has_sinks: bool,
    pub is_finite: bool,
    /// Records are made from plain text, in which no word has a special meaning.
    pub is_text: bool,
    /// How many shards of keys share the one thread, if `limits.threads` is 0. Default: one.
    pub shards: usize,
    pub clock: Clock,
}

/// What bounds one instance.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// Live Key actors. Others reload from Redis on their next record.
    pub max_keys: usize,
    /// Records admitted and not yet finished.
    pub max_records: usize,
    /// The bytes of those records, with the replies expected for them. Idle keys are evicted when what they remember
    /// exceeds it too.
    #[schemars(with = "String")]
    pub max_buffer: ByteSize,
    /// The records that are pending in Redis, with their answers, for all instances together. Past it, records that wait
    /// stay in memory, and intake stops once they fill `max_records` or `max_buffer`.
    #[schemars(with = "String")]
    pub max_pending: ByteSize,
    /// The index by which unchanged records are told without loading their keys, at about 40 to 80 bytes a key.
    #[schemars(with = "String")]
    pub max_index: ByteSize,
    /// A larger record is dead.
    #[schemars(with = "String")]
    pub max_record: ByteSize,
    /// Cached answers, for all calls together.
    #[schemars(with = "String")]
    pub max_cache: ByteSize,
    /// Intake pauses when the dead-letter stream is this long.
    pub max_dead_letters: u64,
    /// Threads for Key and Enrich actors. Default: one fewer than the cores, and at least one. With 0 they share Ingest's thread.
    pub threads: Option<usize>,
    /// How long SIGTERM waits for admitted records to finish.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub shutdown: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_keys: 50_000,
            max_records: 5000,
            max_buffer: ByteSize::mib(64),
            max_pending: ByteSize::mib(256),
            max_index: ByteSize::mib(160),
            max_record: ByteSize::mib(4),
            max_cache: ByteSize::mib(64),
            max_dead_letters: 100_000,
            threads: None,
            shutdown: Duration::from_secs(10),
        }
    }
}
