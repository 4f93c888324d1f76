//! The `rules` table as users write it.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::write::DataType;

/// What happens to a record. All of it can be replaced while the pipeline runs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Rules")]
pub struct RulesSpec {
    /// Dotted paths of the fields whose change makes the calls run again. Default: whatever changes the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub watch: Option<Vec<String>>,
    /// An expression. A record for which it is false changes nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// An expression. Where it holds, everything written for the key is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clear_when: Option<String>,
    /// An expression: what sinks get. Default: the record plus one field per result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// Which records reach the sinks.
    #[serde(skip_serializing_if = "is_default")]
    pub emit: Emit,
    /// Whether a key's new record replaces its waiting one. Default: true for a plain cache, and false where each
    /// change may matter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coalesce: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub calls: BTreeMap<String, CallSpec>,
    #[serde(skip_serializing_if = "is_default")]
    pub writes: Vec<WriteSpec>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Emit {
    #[default]
    #[serde(alias = "All", alias = "ALL")]
    All,
    /// Only changed and cleared records.
    #[serde(alias = "Changes", alias = "CHANGES")]
    Changes,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Call")]
pub struct CallSpec {
    /// A name under `endpoints`.
    pub endpoint: String,
    /// A template, added to the endpoint's URL.
    #[serde(default, skip_serializing_if = "is_default")]
    pub path: String,
    /// Default: POST with a body, else GET.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// An expression for each query parameter. Null leaves the parameter out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub query: BTreeMap<String, String>,
    /// An expression, sent as JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    /// In place of `body`: an expression for each field of a form. Null leaves the field out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub form: BTreeMap<String, String>,
    /// An expression for each header. Null leaves the header out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers: BTreeMap<String, String>,
    /// An expression that gives a list. The call is made for each `item`, and its result is the list of results.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub for_each: Option<String>,
    /// Replaces the rules' `watch` for this call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watch: Option<Vec<String>>,
    /// An expression. Where it is false no call is made, and the result is null.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when: Option<String>,
    /// Statuses that count as success besides 2xx.
    #[serde(default, skip_serializing_if = "is_default")]
    pub accept: Vec<u16>,
    /// An expression over `response`: what to keep. Default: `response.body`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<String>,
    /// For how long equal requests share one answer, across keys.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cache: Option<Duration>,
    /// Lets the calls of one key be in flight together. Results still apply in order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub overlap: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch: Option<BatchSpec>,
    /// An expression over `response`. Where it holds, the call is tried again as after a 5xx.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_when: Option<String>,
    /// Another call, which stands in when this one is down or has failed twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<String>,
    /// What becomes of the key's old values when a record dies of this call.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_failure: OnFailure,
    /// The call waits until its input has rested this long, and at most ten times as long. Needs coalescing.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub debounce: Option<Duration>,
    /// The call is made again, with no new record, before its result is this old.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub max_age: Option<Duration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    /// The values that depend on the call are deleted.
    #[default]
    #[serde(alias = "Delete", alias = "DELETE")]
    Delete,
    /// All the key's values stay as they were.
    #[serde(alias = "Keep", alias = "KEEP")]
    Keep,
}

/// Puts the bodies of many records into one request.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Batch")]
pub struct BatchSpec {
    pub max_items: usize,
    /// Bounds the sum of the items' sizes.
    #[serde(serialize_with = "exact")]
    #[schemars(with = "String")]
    pub max_bytes: ByteSize,
    /// How long the first item waits for others.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub wait: Duration,
    /// An expression over `items`: the request's body.
    pub body: String,
    /// An expression over `response`: a list with one answer for each item, in order.
    pub split: String,
    /// The field of each answer that holds its item's position, from 0. Without it, answers are taken in order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<String>,
}

impl Default for BatchSpec {
    fn default() -> Self {
        Self {
            max_items: 100,
            max_bytes: ByteSize::mib(1),
            wait: Duration::from_millis(50),
            body: "items".into(),
            split: "response.body".into(),
            index: None,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Write")]
pub struct WriteSpec {
    /// Default: `string` with a `value`, and `hash` with `fields`.
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<DataType>,
    /// A template: the Redis key.
    pub key: String,
    /// An expression: the value of a string, or the message to publish. Null deletes a string.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// For a hash or a stream: a template for each field's name, and an expression for its value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fields: BTreeMap<String, String>,
    /// For a set, zset, geo or vset: an expression, or a template. Default: the key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub member: Option<String>,
    /// For a zset: an expression that gives a number or a time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score: Option<String>,
    /// For a geo: an expression, in degrees.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub longitude: Option<String>,
    /// For a geo: an expression, in degrees.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latitude: Option<String>,
    /// For a vset: an expression that gives a list of numbers, or the bytes of `float32le`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vector: Option<String>,
    /// For a vset: an expression that gives an object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attributes: Option<String>,
    /// For a stream: about how many entries it keeps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_length: Option<u64>,
    /// An expression. Where it is false nothing is written, and what was is deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when: Option<String>,
    /// An expression that gives a list. The write is made for each `item`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub for_each: Option<String>,
    /// Follows the key's newest record at once, even while that is pending. It may read no result.
    #[serde(default, skip_serializing_if = "is_default")]
    pub immediate: bool,
    /// How long the string, hash or member outlives the latest record.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub ttl: Option<Duration>,
}

/// A size's own text is rounded, and rules that are stored must read back equal to the file's.
fn exact<S: serde::Serializer>(size: &ByteSize, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&format_args!("{} B", size.as_u64()))
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A mistake in the rules or settings.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{}: {message}", path.join("."))]
pub struct Invalid {
    /// Where it is in the configuration, such as `["rules", "writes", "0", "key"]`.
    pub path: Vec<String>,
    pub message: String,
}

impl Invalid {
    pub fn new(path: &[&str], message: impl Into<String>) -> Self {
        Self { path: path.iter().map(|&part| part.into()).collect(), message: message.into() }
    }

    /// The same mistake, with its path continued from `outer`.
    pub fn within(mut self, outer: &[&str]) -> Self {
        self.path.splice(..0, outer.iter().map(|&part| part.into()));
        self
    }
}

/// Ends a message about an unknown name: the nearest valid one, or else all of them.
pub fn suggest<'a>(unknown: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let valid: Vec<&str> = valid.into_iter().collect();
    // The comparison takes time and memory for each pair of letters.
    let unknown: String = unknown.chars().take(200).flat_map(char::to_lowercase).collect();
    let distance = |name: &str| strsim::damerau_levenshtein(&unknown, &name.to_lowercase());
    match valid.iter().min_by_key(|name| distance(name)) {
        None => "there are none".into(),
        Some(name) if distance(name) <= name.len().div_ceil(2) => format!("did you mean `{name}`?"),
        Some(_) => format!("expected one of `{}`", valid.join("`, `")),
    }
}
