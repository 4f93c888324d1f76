//! A job whose values show which record, rules and answer they came from.
//!
//! It makes three calls. `a` watches one field, `b` sends another, and `c` sends the result of `b`. The fields of
//! [`Job`] give it its other shapes.

pub mod api;
pub mod log;
pub mod view;

use std::time::Duration;

use serde_json::{Value, json};

use log::{CLEARS, FILTERED};

#[derive(Debug, Clone, Copy, Default)]
pub struct Job {
    pub coalesce: bool,
    pub keying: Keying,
    /// Which records the sink gets, if there is one.
    pub sink: Option<Emit>,
    pub batch: bool,
    /// Call `c` leaves the key out of its request, so that keys can share a cached answer.
    pub shares_answers: bool,
    /// A key's values are the fields of one hash, rather than strings.
    pub hash: bool,
    /// One more value shows the previous record.
    pub previous: bool,
    /// One more value is written with `immediate`.
    pub immediate: bool,
    /// One more value is written with this `ttl`.
    pub ttl: Option<Duration>,
    /// The key is a member of two shared sets, by `for_each`. The value with the `ttl` is a score in a sorted set.
    pub members: bool,
    /// Each key holds an email address, which other keys may take over.
    pub emails: Option<Emails>,
    /// Of call `a`.
    pub debounce: Option<Duration>,
    /// Of call `a`.
    pub max_age: Option<Duration>,
    /// Of both endpoints. Without it, no run lasts long enough for a failing record to die.
    pub retry_for: Option<Duration>,
    /// The length of a field that no rule reads.
    pub padding: usize,
}

/// Where a record's key comes from, and what its message key is.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Keying {
    #[default]
    MessageKey,
    /// From the record, and the message key is the same text.
    Record,
    /// From the record, and the message key is other text.
    ForeignMessageKey,
    /// From the record. Keys share message keys, and change them.
    SharedMessageKey,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Emit {
    All,
    Changes,
}

/// How email addresses are stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Emails {
    Strings,
    FieldsOfOneHash,
}

/// What a change of the live rules can alter.
#[derive(Debug, Clone, Copy, Default)]
pub struct Revision {
    /// Each new meaning changes the name and the value of one write, and every second one the definition of call `a`.
    pub meaning: u32,
    /// This and `cache` may save time or calls, and must change no result.
    pub overlap: bool,
    pub cache: bool,
}

/// The definition of call `a` under rules of this meaning.
pub fn definition(meaning: u32) -> u32 {
    meaning / 2
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    A,
    B,
    C,
}

impl Call {
    pub const ALL: [Self; 3] = [Self::A, Self::B, Self::C];

    pub fn endpoint(self) -> &'static str {
        if self == Self::A { ENDPOINTS[0] } else { ENDPOINTS[1] }
    }
}

pub const ENDPOINTS: [&str; 2] = ["first", "second"];

impl Job {
    /// The source's `key` setting.
    pub fn key(&self) -> Option<String> {
        (self.keying != Keying::MessageKey).then(|| "record.key".into())
    }

    /// Whether a record that repeats the one before may still be a change: it puts back a member that has expired.
    pub fn repeats_may_change(&self) -> bool {
        self.members && self.ttl.is_some()
    }

    /// The `rules` table.
    pub fn rules(&self, revision: Revision) -> Value {
        json!({
            "coalesce": self.coalesce,
            "filter": format!("record.a != {FILTERED}"),
            "clear_when": format!("record.a == {CLEARS}"),
            "output": "{'key': key, 'n': record.n, 'a': calls.a, 'c': calls.c}",
            "emit": if self.sink == Some(Emit::All) { "all" } else { "changes" },
            "calls": self.calls(revision),
            "writes": self.writes(revision.meaning),
        })
    }

    fn calls(&self, revision: Revision) -> Value {
        let a =
            format!("{{'key': key, 'input': record.a, 'n': record.n, 'definition': {}}}", definition(revision.meaning));
        let c = if self.shares_answers { "{'input': calls.b}" } else { "{'key': key, 'input': calls.b}" };
        let mut calls = json!({
            "a": {"endpoint": Call::A.endpoint(), "path": "/a", "body": a, "watch": ["a"]},
            "b": {"endpoint": Call::B.endpoint(), "path": "/b", "body": "{'key': key, 'input': record.b}"},
            "c": {"endpoint": Call::C.endpoint(), "path": "/c", "body": c},
        });
        for call in ["a", "b"] {
            calls[call]["overlap"] = revision.overlap.into();
            if self.batch {
                calls[call]["batch"] = json!({"max_items": 8, "wait": "5ms"});
            }
        }
        if revision.cache {
            for call in ["a", "b", "c"] {
                calls[call]["cache"] = "1h".into();
            }
        }
        if let Some(debounce) = self.debounce {
            calls["a"]["debounce"] = text(debounce);
        }
        if let Some(max_age) = self.max_age {
            calls["a"]["max_age"] = text(max_age);
        }
        calls
    }

    fn writes(&self, meaning: u32) -> Vec<Value> {
        let string = |name: &str, value: &str| json!({"key": format!("job:{{{{{{key}}}}}}:{name}"), "value": value});
        let value = |name: &str, value: &str| match self.hash {
            true => json!({"key": "job:{{{key}}}", "fields": {name: value}}),
            false => string(name, value),
        };
        let mut writes = vec![
            value("a", "calls.a"),
            value("c", "calls.c"),
            value(&format!("x{}", meaning % 2), &format!("record.x * {} + {meaning}", view::MEANINGS)),
        ];
        if self.previous {
            writes.push(value("previous", &format!("previous == null ? {} : previous.x", view::NO_PREVIOUS)));
        }
        if self.immediate {
            let mut write = string("immediate", "record.x");
            write["immediate"] = true.into();
            writes.push(write);
        }
        if let Some(ttl) = self.ttl {
            let score = json!({"type": "zset", "key": "expiring", "score": "record.x"});
            let mut write = if self.members { score } else { string("expiring", "record.x") };
            write["ttl"] = text(ttl);
            writes.push(write);
        }
        if self.members {
            writes
                .push(json!({"type": "set", "key": "group:{{item}}", "for_each": "[record.b % 3, 3 + record.x % 2]"}));
        }
        writes.extend(self.emails.map(|emails| match emails {
            Emails::Strings => json!({"key": "email:{{record.email}}", "value": "record.claim"}),
            Emails::FieldsOfOneHash => json!({"key": "emails", "fields": {"{{record.email}}": "record.claim"}}),
        }));
        writes
    }
}

pub fn text(duration: Duration) -> Value {
    format!("{}ms", duration.as_millis()).into()
}

pub fn key_name(key: usize) -> String {
    format!("k{key}")
}

pub fn key_number(name: &str) -> usize {
    name[1..].parse().unwrap()
}
