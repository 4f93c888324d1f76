//! What a pipeline tells about itself. These are the admin API's replies.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;

use super::blockers::Blocker;
pub use super::causes::{CauseCount, Causes};
pub use super::instances::{InstanceStatus, PipelineStatus, Totals};
use crate::flow::gate::Gate;
use crate::port::{DataType, Offset, Partition};
use crate::rules::spec::RulesSpec;

#[derive(Debug, Clone, Default, Serialize, JsonSchema)]
#[schemars(rename = "OwnStatus")]
pub struct Status {
    pub name: String,
    pub gate: Gate,
    /// Why the gate is in this state.
    pub gate_reason: String,
    pub rules_version: u64,
    pub role: Role,
    /// Records admitted and not yet finished.
    pub in_flight: u64,
    /// Live Key actors.
    pub keys: u64,
    /// A count for each outcome, since this instance started.
    pub records: BTreeMap<&'static str, u64>,
    /// The length of the dead-letter stream.
    pub dead_letters: u64,
    /// From a record's timestamp to its commit, on average over the last second that had a write.
    pub freshness_seconds: Option<f64>,
    /// The age of the oldest change that has not reached Redis: of a pending record anywhere in the pipeline, or of one
    /// that this instance holds or has not read while the gate is closed. 0 if there is none.
    pub staleness_seconds: f64,
    pub pending: PendingStatus,
    /// Whether a key's new record replaces its waiting one, and why. Null until the rules are known.
    pub coalescing: Option<Coalescing>,
    /// Those that this instance owns.
    pub partitions: Vec<PartitionStatus>,
    pub calls: BTreeMap<String, CallStatus>,
    /// Whatever holds progress back.
    pub blocked: Vec<Blocker>,
}

/// The records that wait in Redis, in the whole pipeline.
#[derive(Debug, Clone, Default, PartialEq, Serialize, JsonSchema)]
pub struct PendingStatus {
    pub keys: u64,
    /// What `limits.max_pending` bounds.
    pub bytes: u64,
    /// The keys by what they wait for, largest group first.
    pub groups: Vec<PendingGroup>,
}

#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct PendingGroup {
    /// Empty for the cause `rules`.
    pub call: String,
    /// `limit`, `answer`, `retry`, `outage`, `refusals`, `debounce`, `rules`, or `background` for a renewal or a backfill.
    pub cause: &'static str,
    pub keys: u64,
    /// One of them: the first in line. Null for a record with no key.
    pub first_key: Option<String>,
    /// The partition whose owner schedules that key.
    #[serde(skip)]
    pub first_partition: Option<Partition>,
}

#[derive(Debug, Clone, PartialEq, Serialize, serde::Deserialize, JsonSchema)]
pub struct Coalescing {
    pub is_on: bool,
    pub reason: String,
}

impl std::fmt::Display for Coalescing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, because {}", if self.is_on { "on" } else { "off" }, self.reason)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, serde::Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Has not yet learnt the gate and its partitions.
    #[default]
    Starting,
    Active,
    Standby,
    Stopping,
}

#[derive(Debug, Clone, Serialize, serde::Deserialize, JsonSchema)]
pub struct PartitionStatus {
    pub partition: Partition,
    /// The first offset that is not finished in Redis.
    pub offset: Offset,
    /// From there to the end of the partition, where the source can tell.
    pub lag: Option<u64>,
    /// Ranges skipped while `DISABLED`, each as its first offset and the one after its last.
    pub skipped: Vec<(Offset, Offset)>,
}

#[derive(Debug, Clone, Default, Serialize, JsonSchema)]
pub struct CallStatus {
    pub endpoint: String,
    /// `up`, `failing` (since its last success, but too few for an outage), `down` (an outage) or `broken` (it refuses every key).
    pub health: &'static str,
    /// HTTP requests sent, retries included.
    pub made: u64,
    pub failed: u64,
    /// What its replies cost, by the endpoint's `cost`.
    pub cost: f64,
    /// Calls that needed no request of their own, by reason: `unchanged`, `when`, `cache`, `batch`.
    pub avoided: BTreeMap<&'static str, u64>,
    /// Requests in flight at the endpoint, and how many it allows just now.
    pub in_flight: usize,
    pub concurrency: usize,
    pub last_error: Option<String>,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct RulesView {
    pub version: u64,
    pub rules: RulesSpec,
    /// The latest versions, newest first. The first is in force.
    pub history: Vec<RulesVersion>,
}

#[derive(Debug, Clone, PartialEq, Serialize, serde::Deserialize, JsonSchema)]
pub struct RulesVersion {
    pub version: u64,
    pub at: DateTime<Utc>,
    /// `file`, `topic`, `api` or `rollback to version N`.
    pub from: String,
    pub rules: RulesSpec,
    /// Whether a key's new record replaces its waiting one under these rules.
    #[serde(default)]
    pub coalesces: bool,
    /// The pipeline began before there was coalescing, and stays without until its rules set `coalesce`.
    #[serde(default = "is_from_format_1")]
    pub predates_coalescing: bool,
}

fn is_from_format_1() -> bool {
    true
}

/// Why a key's values are what they are.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct Explanation {
    pub key: String,
    /// The key's latest record.
    pub previous: Option<Box<RawValue>>,
    pub position: Option<RecordPosition>,
    pub calls: BTreeMap<String, CallExplanation>,
    /// What the key has in Redis.
    pub writes: Vec<WriteName>,
    /// The key's records that are pending, or that this instance holds and has not finished.
    pub unfinished: usize,
    /// What the first of those waits for.
    pub waiting_for: Option<String>,
    /// That first record.
    pub pending: Option<PendingRecord>,
    /// Why the latest refresh, renewal or backfill failed. The values are those from before it.
    pub refresh_error: Option<String>,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct PendingRecord {
    /// Null for a tombstone, and for what is not JSON.
    pub record: Option<Box<RawValue>>,
    pub position: RecordPosition,
    /// The age of the oldest change that it stands for.
    pub age_seconds: u64,
    /// When it is next tried, if it waits for a time.
    pub due_in_seconds: Option<u64>,
    /// The last error of this very record.
    pub last_error: Option<String>,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct RecordPosition {
    pub partition: Partition,
    pub offset: Offset,
    pub timestamp: DateTime<Utc>,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct CallExplanation {
    /// Null after a failure, and while the call's `when` is false. Bytes are shown in base64.
    pub result: Option<Box<RawValue>>,
    pub error: Option<String>,
    pub age_seconds: u64,
    /// Why the call last ran.
    pub reason: &'static str,
    /// The call's fallback gave the result.
    pub is_fallback: bool,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct WriteName {
    pub key: String,
    #[serde(rename = "type")]
    pub kind: DataType,
    /// The field of a hash, or the member.
    pub field: Option<String>,
    /// What Redis holds there now. Only the first 100 writes are read, and none while Redis is down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored: Option<StoredValue>,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct StoredValue {
    /// The first 1,000 bytes of a value, with what is not UTF-8 as `\xNN`; a score; a place; or nothing for a member of a
    /// set. Null if it is not in Redis.
    pub value: Option<String>,
    pub size_bytes: usize,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct DeadLetterView {
    /// The entry's id in the Redis stream.
    pub id: String,
    pub key: Option<String>,
    pub cause: String,
    #[serde(flatten)]
    pub position: RecordPosition,
    /// The record's bytes as text, with what is not UTF-8 replaced. Null for a tombstone.
    pub record: Option<String>,
    /// Only for a record that is not UTF-8: its text with those bytes as `\xNN`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub escaped_record: Option<String>,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct DeadLetterPage {
    pub dead_letters: Vec<DeadLetterView>,
    /// Pass this as `after` for the next page. Null on the last one.
    pub next: Option<String>,
    /// How many letters match, on all pages.
    pub total: u64,
    /// The id of the last of those, if `cause`, `key` or `until` was given. As `until`, it keeps an action to these letters.
    pub newest: Option<String>,
}

/// What has come of a redrive so far.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct Redriven {
    #[serde(flatten)]
    pub queued: Queued,
    /// Their letters are gone.
    pub succeeded: u64,
    /// They are queued or pending, and keep their letters until they finish.
    pub waiting: u64,
    /// Each has a new letter.
    pub died_again: u64,
    /// Why the first of those died.
    pub cause: Option<String>,
}

/// The fate of a request that the key's owner carries out.
#[derive(Debug, Clone, Copy, Serialize, JsonSchema)]
pub struct Queued {
    pub count: u64,
    /// False if some are still queued or running. They survive restarts.
    pub done: bool,
}

/// A backfill, which brings every stored key under the rules in force.
#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct BackfillView {
    pub state: BackfillState,
    pub started_at: DateTime<Utc>,
    pub ended_at: Option<DateTime<Utc>>,
    /// The version of the rules that was in force at its start.
    pub rules_version: u64,
    /// The keys that it has found. It counts them all before it begins.
    pub keys: u64,
    pub done: u64,
    /// The keys that keep their old values, since their latest backfill, refresh or renewal failed.
    pub failed: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, serde::Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BackfillState {
    Counting,
    Running,
    Done,
    Cancelled,
}

/// What a backfill would do now.
#[derive(Debug, Clone, Default, PartialEq, Serialize, JsonSchema)]
pub struct BackfillEstimate {
    /// The keys whose values it would write again.
    pub keys: u64,
    /// Those of them that last ran under other rules.
    pub keys_on_old_rules: u64,
    /// The calls that it would make, by name, with one for each item. A call that reads another's new result is counted
    /// as if that result differed.
    pub calls: BTreeMap<String, u64>,
    /// The requests for those, by endpoint, with every batch full.
    pub requests: BTreeMap<String, u64>,
    /// False if the time ran out, and only some of the keys were looked at.
    pub is_complete: bool,
}
