//! A message whose payload is known to be a JSON object.

mod not_a_record;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::json::{self, JsonError};
use super::message::Message;

/// The top-level fields that some rules read. One scan of a record finds them all.
#[derive(Debug, Clone, Default)]
pub struct Fields {
    names: Vec<String>,
    slots: HashMap<String, usize, foldhash::fast::FixedState>,
    /// The slots that make up a record's fingerprint.
    fingerprinted: Vec<usize>,
    /// Tells this list from any other, and is never 0 once it has a name.
    layout: u64,
}

impl Fields {
    pub fn add(&mut self, name: &str) -> usize {
        self.slot(name).unwrap_or_else(|| {
            self.slots.insert(name.into(), self.names.len());
            self.names.push(name.into());
            self.layout = json::combine(self.layout.into(), json::digest_text(name)) as u64 | 1;
            self.names.len() - 1
        })
    }

    /// Gives records a fingerprint of these fields, which differs under another `salt`.
    pub fn fingerprint_by(&mut self, slots: &[usize], salt: u64) {
        (self.fingerprinted, self.layout) = (slots.to_vec(), json::combine(self.layout.into(), salt.into()) as u64 | 1);
    }

    #[inline(always)]
    fn slot(&self, name: &str) -> Option<usize> {
        if self.names.len() <= 8 {
            // Most names differ in their first byte, which is cheaper to see than to call `memcmp` for.
            self.names.iter().position(|known| known.as_bytes().first() == name.as_bytes().first() && known == name)
        } else {
            self.slots.get(name).copied()
        }
    }

    /// Validates `text`, notes where the fields lie in it, and returns it without the space around it.
    #[inline]
    pub(super) fn scan<'a>(&self, text: &'a str, spans: &mut Spans) -> Result<&'a str, JsonError> {
        spans.0.clear();
        spans.0.resize(self.names.len(), (0, 0));
        let (spans, has_escapes) = (&mut spans.0[..], memchr::memchr(b'\\', text.as_bytes()).is_some());
        json::scan(text, |name, value| {
            let slot = if has_escapes { self.slot(&json::unquote(name)) } else { self.slot(&name[1..name.len() - 1]) };
            if let Some(slot) = slot {
                spans[slot] = (value.start as u32, value.end as u32);
            }
        })
    }

    #[inline]
    pub(super) fn fingerprint(&self, text: &str, spans: &Spans) -> u64 {
        let fields = self.fingerprinted.iter().map(|&slot| spans.field(text, slot).unwrap_or_default().as_bytes());
        fields.fold(self.layout, |fingerprint, field| xxh3_64_with_seed(field, fingerprint))
    }
}

/// Where each of the [`Fields`] lies in a record's text: empty if it is absent.
#[derive(Debug, Clone, Default)]
pub struct Spans(SmallVec<[(u32, u32); 4]>);

impl Spans {
    #[inline]
    pub(super) fn field<'a>(&self, text: &'a str, slot: usize) -> Option<&'a str> {
        let &(start, end) = self.0.get(slot).filter(|span| span.1 > 0)?;
        text.get(start as usize..end as usize)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Record {
    /// Its payload is in `text`.
    pub message: Message,
    text: String,
    #[serde(skip)]
    spans: Spans,
    #[serde(skip)]
    layout: u64,
    /// A hash of the fingerprinted fields, to the letter. Comparing it reads no text that has gone cold.
    #[serde(skip)]
    fingerprint: u64,
}

impl Record {
    /// A record with no fields, which leaves the payload in `message`: for tombstones and faults.
    pub fn bare(message: Message) -> Self {
        Self { message, ..Self::default() }
    }

    /// Takes the payload as this record's text. After an error, which names the cause, the record is still bare.
    pub fn parse(&mut self, fields: &Fields) -> Result<(), String> {
        let payload = self.message.payload.take().unwrap_or_default();
        let (payload, problem) = match String::from_utf8(payload) {
            Ok(text) => {
                self.text = text;
                if self.scan(fields) == Ok(true) {
                    return Ok(());
                }
                let original = std::mem::take(&mut self.text);
                let body = original.strip_prefix('\u{feff}').unwrap_or(&original);
                let problem = match json::repair(body) {
                    Ok(json) if json.starts_with('{') => {
                        self.text = json;
                        return self.scan(fields).map(drop).map_err(|error| format!("the record is {error}"));
                    }
                    Ok(json) => not_a_record::other_json(&json),
                    Err(error) => not_a_record::other_text(body, error),
                };
                self.spans.0.clear();
                (original.into_bytes(), problem)
            }
            Err(error) => {
                let problem = not_a_record::binary(error.as_bytes(), error.utf8_error().valid_up_to());
                (error.into_bytes(), problem)
            }
        };
        self.message.payload = Some(payload);
        Err(format!("the record is {problem}"))
    }

    /// Finds the fields, and tells whether the text is an object.
    fn scan(&mut self, fields: &Fields) -> Result<bool, JsonError> {
        let Self { text, spans, layout, .. } = self;
        *layout = fields.layout;
        let json = fields.scan(text.strip_prefix('\u{feff}').unwrap_or(text), spans)?;
        if !json.starts_with('{') {
            return Ok(false);
        }
        if !text.starts_with('{') {
            *text = json.to_owned();
            return self.scan(fields);
        }
        text.truncate(json.len());
        self.fingerprint = fields.fingerprint(text, spans);
        Ok(true)
    }

    /// Makes [`Record::field`] follow `fields`, after a load or a change of rules.
    #[inline]
    pub fn index(&mut self, fields: &Fields) {
        if self.layout != fields.layout && !self.text.is_empty() {
            // The text was accepted before, so this cannot fail.
            let _ = self.scan(fields);
        }
    }

    #[inline]
    pub fn field(&self, slot: usize) -> Option<&str> {
        self.spans.field(&self.text, slot)
    }

    /// Equal for records whose fingerprinted fields are equal to the letter. `None` unless it was scanned for `fields`.
    #[inline]
    pub fn fingerprint(&self, fields: &Fields) -> Option<u64> {
        (self.layout == fields.layout).then_some(self.fingerprint)
    }

    /// `None` for a bare record.
    pub fn json(&self) -> Option<&str> {
        Some(self.text.as_str()).filter(|text| !text.is_empty())
    }

    pub fn has_unavailable_fields(&self) -> bool {
        self.message.extra.as_ref().is_some_and(|extra| !extra.unavailable.is_empty())
    }

    /// Gives the fields that the producer left out their values in `previous`, or drops them if it has none.
    pub fn fill_unavailable(&mut self, previous: Option<&Record>, fields: &Fields) {
        let unavailable = std::mem::take(&mut self.message.extra_mut().unavailable);
        let mut text = String::from("{");
        for (name, value) in json::members(&self.text) {
            let name = json::unquote(name);
            let value = match unavailable.iter().any(|left_out| *left_out == name) {
                true => previous.and_then(|previous| json::member(&previous.text, &name)),
                false => Some(value),
            };
            if let Some(value) = value {
                json::push_name(&mut text, &name);
                text.push_str(value);
            }
        }
        self.text = text + "}";
        let _ = self.scan(fields);
    }

    pub fn to_message(&self) -> Message {
        let mut message = self.message.clone();
        message.payload = message.payload.or_else(|| self.json().map(Into::into));
        message
    }

    pub fn into_message(self) -> Message {
        let text = Some(self.text).filter(|text| !text.is_empty());
        Message { payload: self.message.payload.or(text.map(String::into_bytes)), ..self.message }
    }

    pub fn size_bytes(&self) -> usize {
        self.text.len() + self.message.size_bytes()
    }
}
