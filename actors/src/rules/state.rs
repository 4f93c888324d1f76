//! What a key remembers. These types, and those that they hold, are the stored format: a change needs a new
//! [`FORMAT`] and a migration.

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::order::HighWaterMarks;
use super::record::Record;
use super::value::Value;
use super::write::{Content, OutputState};

pub const FORMAT: u8 = 1;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub order: HighWaterMarks,
    /// `None` for a new key, and after an erasure.
    pub latest: Option<Record>,
    /// What `previous` was for the latest record, if the rules read it: that record may be run again.
    pub before: Option<Box<Record>>,
    /// The rules under which the latest record's calls and writes all succeeded, or 0.
    pub settled_under: u64,
    pub calls: Vec<SavedResult>,
    pub written: Vec<OutputState>,
}

/// A call's latest run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedResult {
    pub name: CompactString,
    pub definition: u64,
    /// As bytes, which are shorter than a varint of the same number.
    pub input: [u8; 16],
    pub outcome: Result<Value<'static>, CallFailure>,
    /// False while the call's `when` is, or while a call that it reads has failed.
    pub in_use: bool,
    pub at_ms: i64,
    pub reason: Reason,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CallFailure {
    pub cause: String,
    /// The call kept failing for this key while it served others.
    pub poison: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    NoResult,
    InputChanged,
    DefinitionChanged,
    FailedBefore,
    Refresh,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoResult => "the key had no result",
            Self::InputChanged => "its input changed",
            Self::DefinitionChanged => "its definition changed",
            Self::FailedBefore => "it had failed",
            Self::Refresh => "a refresh was asked for",
        }
    }
}

impl State {
    pub fn memo(&self, call: &str) -> Option<&SavedResult> {
        self.calls.iter().find(|memo| memo.name == call)
    }

    /// Stops trusting that the key's writes are in place.
    pub fn doubt_writes(&mut self) {
        self.settled_under = 0;
        self.written.iter_mut().for_each(|name| name.content = Content::Unknown);
    }

    /// Roughly the bytes that it holds.
    pub fn size_bytes(&self) -> usize {
        let records = self.latest.iter().chain(self.before.as_deref()).map(Record::size_bytes);
        let results = self.calls.iter().map(|memo| memo.outcome.as_ref().map_or(0, Value::size));
        let expiring = self.written.iter().map(|name| match &name.content {
            Content::Expiring(value, _) => name.key.len() + value.len(),
            _ => name.key.len(),
        });
        records.chain(results).chain(expiring).sum()
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.size_bytes() + 192);
        bytes.push(FORMAT);
        postcard::to_io(self, &mut bytes).expect("a vector takes any bytes");
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let state: Self = match bytes.split_first() {
            Some((&FORMAT, rest)) => postcard::from_bytes(rest).map_err(|error| format!("is damaged: {error}"))?,
            Some((format, _)) => return Err(format!("has format {format}, and this release reads format {FORMAT}")),
            None => return Err("is empty".into()),
        };
        // Everything downstream trusts JSON text to be valid.
        let records = state.latest.iter().chain(state.before.as_deref()).filter_map(Record::json);
        let results = state.calls.iter().filter_map(|memo| match &memo.outcome {
            Ok(Value::Json(json)) => Some(&**json),
            _ => None,
        });
        let damaged = records.chain(results).any(|text| {
            super::json::scan(text, |_, _| ())
                .map_or_else(|error| error != super::json::JsonError::TooDeep, |json| json != text)
        });
        if damaged { Err("is damaged: it holds invalid JSON".into()) } else { Ok(state) }
    }
}
