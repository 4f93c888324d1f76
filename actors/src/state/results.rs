//! What a key keeps of its calls.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;

use crate::rules::request::Response;
use crate::rules::value::Value;

/// A call's latest run.
#[derive(Debug, Clone, PartialEq)]
pub struct SavedResult {
    pub name: CompactString,
    pub definition: u64,
    pub input: u128,
    pub outcome: Result<Value<'static>, CallFailure>,
    /// Under `for_each`, the items that succeeded. If all did, `outcome` is the list of their results.
    pub items: Option<Arc<[SavedItem]>>,
    /// False while the call's `when` is, or while a call that it reads has failed.
    pub in_use: bool,
    /// The call's fallback gave it.
    pub is_fallback: bool,
    /// When its oldest part was answered.
    pub at_ms: i64,
    pub reason: Reason,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SavedItem {
    pub input: u128,
    pub result: Value<'static>,
    /// Kept if `result` reads `index`, and so must be made again when the item moves.
    pub reply: Option<Response>,
    pub at_ms: i64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct CallFailure {
    pub cause: String,
    pub kind: FailureKind,
}

/// The order of the variants is part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    /// The API refused the request, or its reply was of no use. The same input is not sent again within `retry_for`.
    Refused,
    /// The call kept failing for this key while it served others. The key's next records get one attempt each.
    Poison,
    /// It says nothing about the next record.
    Abandoned,
}

impl FailureKind {
    pub const ALL: [Self; 3] = [Self::Refused, Self::Poison, Self::Abandoned];
}

/// Why a call ran. The order of the variants is part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    NoResult,
    InputChanged,
    DefinitionChanged,
    FailedBefore,
    Refresh,
    MaxAge,
    Backfill,
}

impl Reason {
    pub const ALL: [Self; 7] = [
        Self::NoResult,
        Self::InputChanged,
        Self::DefinitionChanged,
        Self::FailedBefore,
        Self::Refresh,
        Self::MaxAge,
        Self::Backfill,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoResult => "the key had no result",
            Self::InputChanged => "its input changed",
            Self::DefinitionChanged => "its definition changed",
            Self::FailedBefore => "it had failed",
            Self::Refresh => "a refresh was asked for",
            Self::MaxAge => "its result neared max_age",
            Self::Backfill => "a backfill replaced its fallback's result",
        }
    }
}

impl SavedResult {
    pub fn size_bytes(&self) -> usize {
        match &self.items {
            Some(items) => items
                .iter()
                .map(|item| 64 + item.result.size() + item.reply.as_ref().map_or(0, |reply| reply.body.size()))
                .sum(),
            None => self.outcome.as_ref().map_or(0, Value::size),
        }
    }
}

/// When a result from `at_ms` is renewed: after 70% to 95% of `max_age`, so that keys which were called together
/// spread out. `key` is a hash of the key.
pub fn renewal_due_ms(at_ms: i64, max_age: Duration, key: u64) -> i64 {
    let share = 0.70 + 0.25 * spread(key, 0);
    at_ms.saturating_add((max_age.as_millis() as f64 * share) as i64)
}

/// A number from 0 to 1 that looks random, and is the same for the same arguments.
pub(super) fn spread(one: u64, other: u64) -> f64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&one.to_le_bytes(), other) as f64 / u64::MAX as f64
}
