//! What an expression yields.

#[cfg(test)]
mod tests;
mod text;

use std::borrow::Cow;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
pub use text::Str;

use super::json::{self, JsonError};

/// Values are stored, so the variants keep their order and shape. `==` compares how two values are held, and
/// [`Value::equals`] what they mean.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Value<'a> {
    /// Valid JSON, with no space around it.
    Json(Str<'a>),
    /// A string that has no JSON spelling yet.
    Text(Str<'a>),
    Bytes(Bytes),
    /// A list held element by element, which JSON text cannot do for bytes.
    List(Arc<[Value<'static>]>),
    /// An object that has bytes somewhere inside.
    Object(Arc<[(String, Value<'static>)]>),
}

pub const NULL: Value<'static> = Value::json("null");

impl<'a> Value<'a> {
    pub const fn json(json: &'a str) -> Self {
        Self::Json(Str::Borrowed(json))
    }

    pub const fn bool(value: bool) -> Self {
        Self::json(if value { "true" } else { "false" })
    }

    /// A list whose elements are reached by index without a scan.
    pub fn list(items: Vec<Value<'a>>) -> Self {
        Self::List(items.into_iter().map(Value::into_owned).collect())
    }

    /// A list as one JSON text, unless that would lose bytes.
    pub fn packed_list(items: &[Value<'_>]) -> Self {
        if !items.iter().all(Value::fits_json) {
            return Self::List(items.iter().cloned().map(Value::into_owned).collect());
        }
        let mut out = String::with_capacity(items.iter().map(|item| item.size() + 3).sum::<usize>() + 2);
        push_list(&mut out, items);
        Self::Json(out.into())
    }

    /// An object as one JSON text, unless that would lose bytes.
    pub fn object<N: AsRef<str>>(members: &[(N, Value<'_>)]) -> Self {
        if !members.iter().all(|(_, value)| value.fits_json()) {
            let owned = members.iter().map(|(name, value)| (name.as_ref().into(), value.clone().into_owned()));
            return Self::Object(owned.collect());
        }
        let size: usize = members.iter().map(|(name, value)| name.as_ref().len() + value.size() + 6).sum();
        let mut out = String::with_capacity(size + 2);
        push_object(&mut out, members);
        Self::Json(out.into())
    }

    fn fits_json(&self) -> bool {
        matches!(self, Self::Json(_) | Self::Text(_))
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Json(json) if json == "null")
    }

    /// The elements of a list, and `None` for anything else.
    pub fn elements(&self) -> Option<impl Iterator<Item = Value<'_>>> {
        let (text, items): (&str, &[Value<'_>]) = match self {
            Self::Json(json) if json.starts_with('[') => (json, &[]),
            Self::List(items) => ("", items),
            _ => return None,
        };
        Some(json::children(text).map(Value::json).chain(items.iter().map(Value::borrowed)))
    }

    /// The names and values of an object, and `None` for anything else. Where a name repeats, the last one counts.
    pub fn members(&self) -> Option<impl Iterator<Item = (Cow<'_, str>, Value<'_>)>> {
        let (text, members): (&str, &[(String, Value<'_>)]) = match self {
            Self::Json(json) if json.starts_with('{') => (json, &[]),
            Self::Object(members) => ("", members),
            _ => return None,
        };
        let in_text = json::members(text).map(|(name, value)| (json::unquote(name), Value::json(value)));
        Some(in_text.chain(members.iter().map(|(name, value)| (name.into(), value.borrowed()))))
    }

    /// `None` unless it is an object with this member.
    pub fn member(&self, name: &str) -> Option<Value<'a>> {
        match self {
            Self::Object(members) => members.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.clone()),
            _ => self.within_json(|json| json::member(json, name)),
        }
    }

    /// `None` unless it is a list with this element.
    pub fn element(&self, index: usize) -> Option<Value<'a>> {
        match self {
            Self::List(items) => items.get(index).cloned(),
            _ => self.within_json(|json| json::element(json, index)),
        }
    }

    /// The part of its JSON text that `find` picks.
    #[inline]
    pub fn within_json(&self, find: impl FnOnce(&str) -> Option<&str>) -> Option<Value<'a>> {
        match self {
            Self::Json(Str::Borrowed(json)) => find(json).map(Value::json),
            Self::Json(json) => find(json).map(|found| Value::json(found).into_owned()),
            _ => None,
        }
    }

    /// The characters of a string, and `None` for anything else.
    #[inline]
    pub fn as_str(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Text(text) => Some(Cow::Borrowed(text)),
            Self::Json(json) if json.starts_with('"') => Some(json::unquote(json)),
            _ => None,
        }
    }

    #[inline]
    pub fn borrowed(&self) -> Value<'_> {
        match self {
            Self::Json(json) => Value::json(json),
            Self::Text(text) => Value::Text(Str::Borrowed(text)),
            shared => shared.clone(),
        }
    }

    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Json(json) => Value::Json(json.into_static()),
            Self::Text(text) => Value::Text(text.into_static()),
            Self::Bytes(bytes) => Value::Bytes(bytes),
            Self::List(items) => Value::List(items),
            Self::Object(members) => Value::Object(members),
        }
    }

    /// Whether all its JSON text is valid, which every other method assumes. For values that come from storage.
    pub fn is_well_formed(&self) -> bool {
        match self {
            // Rules can wrap an accepted value in further levels.
            Self::Json(text) => {
                json::scan(text, |_, _| ()).map_or_else(|error| error == JsonError::TooDeep, |json| text == json)
            }
            Self::Text(_) | Self::Bytes(_) => true,
            Self::List(items) => items.iter().all(Value::is_well_formed),
            Self::Object(members) => members.iter().all(|(_, value)| value.is_well_formed()),
        }
    }

    /// For error messages.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Text(_) => "a string",
            Self::Bytes(_) => "bytes",
            Self::List(_) => "a list",
            Self::Object(_) => "an object",
            Self::Json(json) => match json.as_bytes().first() {
                Some(b'"') => "a string",
                Some(b'{') => "an object",
                Some(b'[') => "a list",
                Some(b't' | b'f') => "a boolean",
                Some(b'n') => "null",
                _ => "a number",
            },
        }
    }

    /// About how many bytes it holds.
    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Json(text) | Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::List(items) => size_of_val(&**items) + items.iter().map(Value::size).sum::<usize>(),
            Self::Object(members) => {
                size_of_val(&**members) + members.iter().map(|(name, value)| name.len() + value.size()).sum::<usize>()
            }
        }
    }

    /// Appends it as compact JSON, with bytes in base64.
    pub fn push_json(&self, out: &mut String) {
        match self {
            Self::Json(text) => json::push_compact(out, text),
            Self::Text(text) => json::push_quoted(out, text),
            Self::Bytes(bytes) => out.extend(["\"", &BASE64_STANDARD.encode(bytes), "\""]),
            Self::List(items) => push_list(out, items),
            Self::Object(members) => push_object(out, members),
        }
    }

    pub fn to_json(&self) -> String {
        let mut out = String::with_capacity(self.size() + 2);
        self.push_json(&mut out);
        out
    }

    /// A string as it is, bytes in base64, and anything else as compact JSON.
    pub fn into_text(self) -> Cow<'a, str> {
        match self {
            Self::Text(text) => text.into_cow(),
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes).into(),
            Self::Json(Str::Borrowed(text)) if text.starts_with('"') => json::unquote(text),
            Self::Json(text) if text.starts_with('"') => json::unquote(&text).into_owned().into(),
            Self::Json(text) if !text.starts_with(['{', '[']) => text.into_cow(),
            nested => nested.to_json().into(),
        }
    }

    /// As Redis gets it.
    pub fn into_bytes(self) -> Bytes {
        match self {
            Self::Bytes(bytes) => bytes,
            other => other.into_text().into_owned().into(),
        }
    }

    /// A list or an object has the digest of its JSON text, however it is held.
    pub fn digest(&self) -> u128 {
        let inner = |value: &Value<'_>| match value {
            Value::Bytes(bytes) => json::digest_text(&BASE64_STANDARD.encode(bytes)),
            other => other.digest(),
        };
        match self {
            Self::Json(text) => json::digest(text),
            Self::Text(text) => json::digest_text(text),
            Self::Bytes(bytes) => json::digest_bytes(bytes, b'b'),
            Self::List(items) => json::digest_list(items.iter().map(inner)),
            Self::Object(members) => {
                json::digest_object(members.iter().map(|(name, value)| (name.into(), inner(value))))
            }
        }
    }

    /// Equality by meaning, exact for numbers of any length.
    #[inline]
    pub fn equals(&self, other: &Value<'_>) -> bool {
        if let (Self::Json(ours), Value::Json(theirs)) = (self, other) {
            // Plain digits have one spelling.
            let plain = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
            if **ours == **theirs || (plain(ours) && plain(theirs)) {
                return **ours == **theirs;
            }
        }
        // Part by part, since the digest of a list of vectors would turn each into base64.
        match (self, other) {
            (Self::Bytes(ours), Value::Bytes(theirs)) => return ours == theirs,
            (Self::List(ours), Value::List(theirs)) => {
                return ours.len() == theirs.len() && ours.iter().zip(theirs.iter()).all(|(a, b)| a.equals_as_part(b));
            }
            (Self::Object(ours), Value::Object(theirs))
                if ours.iter().map(|it| &it.0).eq(theirs.iter().map(|it| &it.0)) =>
            {
                return ours.iter().zip(theirs.iter()).all(|(a, b)| a.1.equals_as_part(&b.1));
            }
            _ => {}
        }
        match (self.as_str(), other.as_str()) {
            (None, None) => self.kind() == other.kind() && self.digest() == other.digest(),
            (ours, theirs) => ours == theirs,
        }
    }

    /// Within a list or an object, bytes also equal their base64.
    fn equals_as_part(&self, other: &Value<'_>) -> bool {
        match (self, other.as_str(), other, self.as_str()) {
            (Value::Bytes(bytes), Some(text), ..) | (.., Value::Bytes(bytes), Some(text)) => {
                BASE64_STANDARD.encode(bytes) == *text
            }
            _ => self.equals(other),
        }
    }
}

fn push_list(out: &mut String, items: &[Value<'_>]) {
    out.push('[');
    for (index, item) in items.iter().enumerate() {
        out.extend((index > 0).then_some(','));
        item.push_json(out);
    }
    out.push(']');
}

fn push_object<N: AsRef<str>>(out: &mut String, members: &[(N, Value<'_>)]) {
    out.push('{');
    for (name, value) in members {
        json::push_name(out, name.as_ref());
        value.push_json(out);
    }
    out.push('}');
}
