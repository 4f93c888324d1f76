//! Paths such as `record.address.city`, looked up in JSON text without converting it.

use std::fmt;

use chrono::{DateTime, SecondsFormat};

use super::{EvalError, Scope, explain};
use crate::rules::json;
use crate::rules::message::Message;
use crate::rules::record::Record;
use crate::rules::value::{NULL, Value};

pub const MESSAGE_FIELDS: [&str; 6] = ["key", "headers", "timestamp", "position", "id", "op"];
pub const RESPONSE_FIELDS: [&str; 2] = ["status", "body"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Root {
    Record,
    Previous,
    Key,
    Message,
    Calls,
    Response,
    Items,
    Item,
    Index,
}

impl Root {
    pub fn name(self) -> &'static str {
        ["record", "previous", "key", "message", "calls", "response", "items", "item", "index"][self as usize]
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Segment {
    Field(String),
    Index(usize),
}

impl Segment {
    /// The part of `value` that `segments` lead to.
    pub(super) fn follow<'a>(value: &Value<'a>, segments: &[Self]) -> Option<Value<'a>> {
        let Some((first, rest)) = segments.split_first() else { return Some(value.clone()) };
        match (value, first) {
            (Value::Json(_), _) => value.within_json(|json| {
                segments.iter().try_fold(json, |json, segment| match segment {
                    Self::Field(name) => json::member(json, name),
                    Self::Index(index) => json::element(json, *index),
                })
            }),
            (_, Self::Field(name)) => Self::follow(&value.member(name)?, rest),
            (_, Self::Index(index)) => Self::follow(&value.element(*index)?, rest),
        }
    }

    /// `base` and then `segments`, as an expression would spell them.
    pub(super) fn spell(base: &str, segments: &[Self]) -> String {
        let is_simple = |name: &str| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        segments.iter().fold(base.into(), |text, segment| match segment {
            Self::Field(name) if is_simple(name) => text + "." + name,
            Self::Field(name) => format!("{text}['{}']", name.escape_debug()),
            Self::Index(index) => format!("{text}[{index}]"),
        })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Path {
    pub root: Root,
    pub segments: Vec<Segment>,
    /// The first segment's number among the root's fields or calls.
    pub slot: Option<usize>,
}

impl Path {
    pub fn first_field(&self) -> Option<&str> {
        match self.segments.first()? {
            Segment::Field(name) => Some(name),
            Segment::Index(_) => None,
        }
    }

    #[inline]
    pub fn get<'a>(&self, scope: &Scope<'a>) -> Result<Value<'a>, EvalError> {
        self.find(scope).ok_or_else(|| self.missing(scope))
    }

    #[cold]
    fn missing(&self, scope: &Scope<'_>) -> EvalError {
        let (start, rest) = self.segments.split_at(usize::from(self.slot.is_some()));
        let value = self.slot.map_or_else(|| self.whole(scope), |slot| self.part(slot, scope));
        explain::missing(&Segment::spell(self.root.name(), start), value, rest)
    }

    #[inline]
    pub fn find<'a>(&self, scope: &Scope<'a>) -> Option<Value<'a>> {
        match (self.root, self.slot, self.segments.len()) {
            (Root::Record, Some(slot), 1) => scope.record?.field(slot).map(Value::json),
            _ => self.descend(scope),
        }
    }

    /// The same for a path into a record of which there are only the top-level fields, by slot.
    #[inline]
    pub fn find_among<'a>(&self, fields: impl FnOnce(usize) -> Option<&'a str>) -> Option<Value<'a>> {
        let field = Value::json(fields(self.slot.filter(|_| self.root == Root::Record)?)?);
        if self.segments.len() == 1 { Some(field) } else { Segment::follow(&field, &self.segments[1..]) }
    }

    fn descend<'a>(&self, scope: &Scope<'a>) -> Option<Value<'a>> {
        let (start, rest) = match self.slot {
            Some(slot) => (self.part(slot, scope)?, &self.segments[1..]),
            None => (self.whole(scope)?, &self.segments[..]),
        };
        if rest.is_empty() { Some(start) } else { Segment::follow(&start, rest) }
    }

    fn part<'a>(&self, slot: usize, scope: &Scope<'a>) -> Option<Value<'a>> {
        match self.root {
            Root::Record => scope.record?.field(slot).map(Value::json),
            Root::Previous => scope.previous?.field(slot).map(Value::json),
            Root::Message => message_field(&scope.record?.message, MESSAGE_FIELDS[slot]),
            Root::Calls => Some(scope.results.get(slot).map_or(NULL, Value::borrowed)),
            Root::Response => scope.response.map(|response| match RESPONSE_FIELDS[slot] {
                "status" => Value::Json(response.status.to_string().into()),
                _ => response.body.borrowed(),
            }),
            Root::Key | Root::Items | Root::Item | Root::Index => None,
        }
    }

    fn whole<'a>(&self, scope: &Scope<'a>) -> Option<Value<'a>> {
        let object = |names: &mut dyn Iterator<Item = &str>| {
            let members = names.enumerate().filter_map(|(slot, name)| Some((name, self.part(slot, scope)?)));
            Some(Value::object(&members.collect::<Vec<_>>()))
        };
        match self.root {
            Root::Record => scope.record?.json().map(Value::json),
            Root::Previous => Some(scope.previous.and_then(Record::json).map_or(NULL, Value::json)),
            Root::Key => scope.key.map(|key| Value::Text(key.into())),
            Root::Items => scope.items.map(Value::json),
            Root::Item => scope.item.map(|(_, item)| item.borrowed()),
            Root::Index => scope.item.map(|(index, _)| Value::Json(index.to_string().into())),
            Root::Message => object(&mut MESSAGE_FIELDS.into_iter()),
            Root::Response => object(&mut RESPONSE_FIELDS.into_iter()),
            Root::Calls => object(&mut scope.call_names.iter().map(String::as_str)),
        }
    }
}

fn message_field<'a>(message: &'a Message, name: &str) -> Option<Value<'a>> {
    let (origin, extra) = (&message.origin, message.extra.as_deref());
    Some(match name {
        "key" => message_key(message),
        "headers" => {
            let mut out = String::from("{");
            for (name, value) in extra.iter().flat_map(|extra| &extra.headers) {
                json::push_name(&mut out, name);
                json::push_quoted(&mut out, value);
            }
            Value::Json((out + "}").into())
        }
        "timestamp" => {
            let time = DateTime::from_timestamp_micros(origin.timestamp_us)?;
            Value::Text(time.to_rfc3339_opts(SecondsFormat::AutoSi, true).into())
        }
        "position" => Value::Json(format!(r#"{{"partition":{},"offset":{}}}"#, origin.partition, origin.offset).into()),
        "id" => Value::Text(origin.id().into()),
        _ => Value::Text(extra?.op.as_deref()?.into()),
    })
}

pub fn message_key(message: &Message) -> Value<'_> {
    let Some(key) = &message.key else { return NULL };
    let Ok(text) = str::from_utf8(key) else { return Value::Bytes(key.to_vec().into()) };
    let decoded =
        message.extra.as_ref().filter(|extra| extra.key_is_json).and_then(|_| json::scan(text, |_, _| ()).ok());
    decoded.map_or(Value::Text(text.into()), Value::json)
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Segment::spell(self.root.name(), &self.segments))
    }
}
