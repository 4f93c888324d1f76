//! Paths such as `record.address.city`, looked up in JSON text without converting it.

use std::fmt;

use chrono::{DateTime, SecondsFormat};

use super::{EvalError, Scope};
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
    fn of<'a>(&self, value: &Value<'a>) -> Option<Value<'a>> {
        match self {
            Self::Field(name) => value.member(name),
            Self::Index(index) => value.element(*index),
        }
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
        self.find(scope).ok_or_else(|| EvalError::Missing(self.to_string()))
    }

    pub fn find<'a>(&self, scope: &Scope<'a>) -> Option<Value<'a>> {
        let (start, rest) = match self.slot {
            Some(slot) => (self.part(slot, scope)?, &self.segments[1..]),
            None => (self.whole(scope)?, &self.segments[..]),
        };
        rest.iter().try_fold(start, |value, segment| segment.of(&value))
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
        f.write_str(self.root.name())?;
        self.segments.iter().try_for_each(|segment| match segment {
            Segment::Field(name) => write!(f, ".{name}"),
            Segment::Index(index) => write!(f, "[{index}]"),
        })
    }
}
