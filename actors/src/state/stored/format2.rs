//! Stored format 2, as Protobuf messages. A reader passes over the tags that it does not know, so a later field needs no
//! new format. Never change the meaning or the type of a tag.

use bytes::Bytes;
use prost::Message;

/// The small part of a key's state, which every save writes. It follows the format's byte.
#[derive(Message)]
pub struct Head {
    /// Left out if the latest record's origin is the only one.
    #[prost(message, repeated, tag = "1")]
    pub marks: Vec<Origin>,
    #[prost(message, optional, tag = "2")]
    pub latest: Option<Record>,
    #[prost(message, optional, tag = "3")]
    pub before: Option<Record>,
    /// `[source] version` in billionths, as 16 little-endian bytes.
    #[prost(bytes = "bytes", optional, tag = "4")]
    pub version: Option<Bytes>,
    #[prost(bool, tag = "5")]
    pub is_cleared: bool,
    #[prost(int32, tag = "6")]
    pub partition: i32,
    #[prost(int64, tag = "7")]
    pub touched_ms: i64,
    #[prost(bool, tag = "8")]
    pub expires: bool,
    #[prost(int64, tag = "9")]
    pub rewritten_ms: i64,
    #[prost(message, optional, tag = "10")]
    pub queue: Option<Queue>,
    /// This and the next two say what the index holds of the key.
    #[prost(message, optional, tag = "11")]
    pub renewal: Option<Wait>,
    #[prost(message, optional, tag = "12")]
    pub expiry: Option<Wait>,
    #[prost(fixed64, optional, tag = "13")]
    pub message_key: Option<u64>,
}

#[derive(Message)]
pub struct Queue {
    /// The numbers of its entries, without `end`.
    #[prost(uint64, tag = "1")]
    pub start: u64,
    #[prost(uint64, tag = "2")]
    pub end: u64,
    #[prost(uint64, tag = "3")]
    pub bytes: u64,
    #[prost(uint64, tag = "4")]
    pub abandoned_below: u64,
    #[prost(message, optional, tag = "5")]
    pub wait: Option<Wait>,
    #[prost(int64, tag = "6")]
    pub since_ms: i64,
}

#[derive(Message)]
pub struct Wait {
    #[prost(string, tag = "1")]
    pub cause: String,
    #[prost(string, tag = "2")]
    pub call: String,
    #[prost(int64, tag = "3")]
    pub due_ms: i64,
}

#[derive(Clone, Copy, Message)]
pub struct Origin {
    #[prost(fixed64, tag = "1")]
    pub log: u64,
    #[prost(int32, tag = "2")]
    pub partition: i32,
    #[prost(int64, tag = "3")]
    pub offset: i64,
    #[prost(int64, tag = "4")]
    pub timestamp_us: i64,
}

#[derive(Message)]
pub struct Record {
    #[prost(message, required, tag = "1")]
    pub origin: Origin,
    /// This and the next are where it was read, if that is not its origin.
    #[prost(int32, optional, tag = "2")]
    pub partition: Option<i32>,
    #[prost(int64, optional, tag = "3")]
    pub offset: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "4")]
    pub key: Option<Vec<u8>>,
    #[prost(bytes = "vec", optional, tag = "5")]
    pub payload: Option<Vec<u8>>,
    /// Names and values in turn.
    #[prost(string, repeated, tag = "6")]
    pub headers: Vec<String>,
    #[prost(bool, tag = "7")]
    pub key_is_json: bool,
    #[prost(string, optional, tag = "8")]
    pub op: Option<String>,
    #[prost(string, optional, tag = "9")]
    pub deleted: Option<String>,
    #[prost(string, optional, tag = "10")]
    pub fault: Option<String>,
}

#[derive(Message)]
pub struct Body {
    #[prost(fixed64, tag = "1")]
    pub rules: u64,
    #[prost(fixed64, optional, tag = "2")]
    pub settled: Option<u64>,
    #[prost(message, repeated, tag = "3")]
    pub results: Vec<CallResult>,
    #[prost(message, repeated, tag = "4")]
    pub outputs: Vec<Output>,
    #[prost(message, repeated, tag = "5")]
    pub immediate_outputs: Vec<Output>,
    #[prost(message, repeated, tag = "6")]
    pub late_results: Vec<CallResult>,
    #[prost(message, optional, tag = "7")]
    pub letter: Option<Origin>,
    #[prost(string, optional, tag = "8")]
    pub refresh_error: Option<String>,
    #[prost(int64, tag = "9")]
    pub refresh_failed_ms: i64,
    #[prost(fixed64, optional, tag = "10")]
    pub failed_under: Option<u64>,
}

#[derive(Message)]
pub struct CallResult {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(fixed64, tag = "2")]
    pub definition: u64,
    #[prost(message, required, tag = "3")]
    pub input: Digest,
    /// Left out after a failure, and if it is the list of the items' results.
    #[prost(message, optional, tag = "4")]
    pub value: Option<Value>,
    #[prost(message, optional, tag = "5")]
    pub failure: Option<Failure>,
    #[prost(bool, tag = "6")]
    pub is_itemised: bool,
    #[prost(message, repeated, tag = "7")]
    pub items: Vec<Item>,
    #[prost(bool, tag = "8")]
    pub is_set_aside: bool,
    #[prost(bool, tag = "9")]
    pub is_fallback: bool,
    #[prost(int64, tag = "10")]
    pub at_ms: i64,
    #[prost(uint32, tag = "11")]
    pub reason: u32,
}

#[derive(Message)]
pub struct Item {
    #[prost(message, required, tag = "1")]
    pub input: Digest,
    #[prost(message, required, tag = "2")]
    pub result: Value,
    #[prost(message, optional, tag = "3")]
    pub reply: Option<Reply>,
    #[prost(int64, tag = "4")]
    pub at_ms: i64,
}

#[derive(Clone, Copy, Message)]
pub struct Digest {
    #[prost(fixed64, tag = "1")]
    pub low: u64,
    #[prost(fixed64, tag = "2")]
    pub high: u64,
}

#[derive(Message)]
pub struct Value {
    /// 0 for JSON text, 1 for a string, 2 for bytes, 3 for a list and 4 for an object.
    #[prost(uint32, tag = "1")]
    pub kind: u32,
    #[prost(bytes = "bytes", tag = "2")]
    pub content: Bytes,
    #[prost(message, repeated, tag = "3")]
    pub parts: Vec<Value>,
    /// Within an object.
    #[prost(string, tag = "4")]
    pub name: String,
}

#[derive(Message)]
pub struct Reply {
    #[prost(uint32, tag = "1")]
    pub status: u32,
    #[prost(message, required, tag = "2")]
    pub body: Value,
}

#[derive(Message)]
pub struct Failure {
    #[prost(string, tag = "1")]
    pub cause: String,
    #[prost(uint32, tag = "2")]
    pub kind: u32,
}

#[derive(Message)]
pub struct Output {
    #[prost(uint32, tag = "1")]
    pub kind: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub part: String,
    #[prost(fixed64, optional, tag = "4")]
    pub digest: Option<u64>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    pub value: Option<Bytes>,
    #[prost(uint64, optional, tag = "6")]
    pub ttl_ms: Option<u64>,
    #[prost(message, optional, tag = "7")]
    pub origin: Option<Origin>,
}

/// An entry of a key's queue: a pending record.
#[derive(Message)]
pub struct Job {
    #[prost(message, required, tag = "1")]
    pub record: Record,
    #[prost(message, optional, tag = "2")]
    pub previous: Option<Record>,
    /// 0 to update, 1 to clear, 2 to erase, 3 for dead, 4 to screen and 5 to screen again.
    #[prost(uint32, tag = "3")]
    pub action: u32,
    #[prost(uint32, tag = "4")]
    pub delivery: u32,
    /// From the lowest bit: late, news, rewrites, refreshes, backfills, counted, calls have begun.
    #[prost(uint32, tag = "5")]
    pub flags: u32,
    #[prost(int64, tag = "6")]
    pub accepted_ms: i64,
    /// This and the next count back from `accepted_ms`.
    #[prost(sint64, tag = "7")]
    pub queued_before_ms: i64,
    #[prost(sint64, tag = "8")]
    pub since_before_ms: i64,
    #[prost(message, repeated, tag = "9")]
    pub attempts: Vec<Attempt>,
    #[prost(message, repeated, tag = "10")]
    pub triggers: Vec<Trigger>,
    #[prost(message, optional, tag = "11")]
    pub hold: Option<Retries>,
    #[prost(uint64, tag = "12")]
    pub salt: u64,
    #[prost(string, tag = "13")]
    pub cause: String,
    #[prost(string, optional, tag = "14")]
    pub letter_key: Option<String>,
}

#[derive(Message)]
pub struct Attempt {
    #[prost(message, required, tag = "1")]
    pub input: Digest,
    #[prost(message, required, tag = "2")]
    pub idempotency_key: Digest,
    #[prost(message, optional, tag = "3")]
    pub answer: Option<Reply>,
    #[prost(int64, tag = "4")]
    pub answered_ms: i64,
    #[prost(message, optional, tag = "5")]
    pub failure: Option<Failure>,
    #[prost(message, optional, tag = "6")]
    pub retries: Option<Retries>,
    #[prost(bool, tag = "7")]
    pub is_poison: bool,
    #[prost(uint32, tag = "8")]
    pub call: u32,
}

#[derive(Message)]
pub struct Retries {
    #[prost(uint32, tag = "1")]
    pub failures: u32,
    #[prost(uint32, tag = "2")]
    pub strikes: u32,
    #[prost(int64, optional, tag = "3")]
    pub first_failed_us: Option<i64>,
    #[prost(int64, tag = "4")]
    pub failed_ms: i64,
    #[prost(int64, tag = "5")]
    pub due_ms: i64,
    #[prost(int64, tag = "6")]
    pub held_until_ms: i64,
    #[prost(string, tag = "7")]
    pub error: String,
}

#[derive(Message)]
pub struct Trigger {
    #[prost(string, tag = "1")]
    pub call: String,
    #[prost(message, required, tag = "2")]
    pub input: Digest,
    #[prost(int64, tag = "3")]
    pub changed_ms: i64,
    #[prost(message, optional, tag = "4")]
    pub basis: Option<Record>,
    #[prost(message, optional, tag = "5")]
    pub previous: Option<Record>,
    #[prost(int64, tag = "6")]
    pub unserved_ms: i64,
}

#[derive(Message)]
pub struct Erasure {
    #[prost(message, repeated, tag = "1")]
    pub marks: Vec<Origin>,
    #[prost(int64, tag = "2")]
    pub at_ms: i64,
}
