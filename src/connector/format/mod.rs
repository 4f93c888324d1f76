//! Turns other formats into JSON before the engine sees them. See `docs/formats.md`.

mod connect;
mod debezium;
mod decimal;
#[cfg(feature = "registry")]
mod registry;
mod settings;
mod source;
mod wrapper;

#[cfg(feature = "registry")]
use std::sync::Arc;

pub use settings::{Envelope, Format, FormatSettings, RegistrySettings};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::Message;
use sluicebox_actors::rules::spec::Invalid;
use sluicebox_actors::rules::{json, placeholder};
pub use source::decoded;

use self::debezium::Event;
use self::wrapper::Wrappers;

/// Why a message cannot become JSON. It is the cause of its dead letter.
type Fault = String;

/// How the faults begin with which a source delivers only the start of a message. No decoder can mend those.
pub(super) const LONG_LINE: &str = "line ";
pub(super) const TOO_LARGE_TO_SHUFFLE: &str = "too large to shuffle";

/// Takes a decoder's fault off a dead letter's message, so that it is read under the present settings.
pub(super) fn without_decoding_fault(mut message: Message) -> Message {
    if let Some(extra) = &mut message.extra {
        extra.fault.take_if(|fault| !fault.starts_with(LONG_LINE) && !fault.starts_with(TOO_LARGE_TO_SHUFFLE));
    }
    message
}

fn has_fault(message: &Message) -> bool {
    message.extra.as_ref().is_some_and(|extra| extra.fault.is_some())
}

/// JSON text for the parts of a message that needed decoding.
#[derive(Default)]
struct Unframed {
    key: Option<Vec<u8>>,
    payload: Option<Vec<u8>>,
}

/// What a message turned out to be.
#[derive(Debug, PartialEq)]
pub enum Content {
    /// A record, a tombstone or a fault: the engine's to handle.
    Data,
    /// A producer's note to itself, such as "a Debezium heartbeat". The message is left as it was.
    Housekeeping(&'static str),
}

/// Clones share the schemas that they have fetched.
#[derive(Clone)]
pub struct Decoder {
    format: Format,
    envelope: Option<Envelope>,
    #[cfg(feature = "registry")]
    registry: Option<Arc<registry::Registry>>,
}

impl Decoder {
    /// `None` for plain JSON, which needs no decoder.
    #[cfg_attr(not(feature = "registry"), allow(unused_variables))]
    pub fn new(settings: &FormatSettings, blockers: Blockers) -> Result<Option<Self>, Invalid> {
        settings.validate()?;
        let FormatSettings { format, envelope, ref schema_registry } = *settings;
        let decoder = Self {
            format,
            envelope,
            #[cfg(feature = "registry")]
            registry: registry::Registry::of(settings, blockers)?.map(Arc::new),
        };
        Ok((format != Format::Json || envelope.is_some() || schema_registry.is_some()).then_some(decoder))
    }

    /// Tells it and its clones which topic the messages were produced to, by which a registry finds their context.
    #[cfg_attr(not(feature = "registry"), allow(unused_variables))]
    pub fn set_topic(&self, topic: &str) {
        #[cfg(feature = "registry")]
        if let Some(registry) = &self.registry {
            registry.topic.get_or_init(|| topic.into());
        }
    }

    /// For use on one thread, inside an actix system.
    pub fn session(&self) -> Session {
        Session {
            format: self.format,
            envelope: self.envelope,
            wrappers: Wrappers::default(),
            #[cfg(feature = "registry")]
            registry: self.registry.clone().map(registry::Session::new),
        }
    }
}

pub struct Session {
    format: Format,
    envelope: Option<Envelope>,
    wrappers: Wrappers,
    #[cfg(feature = "registry")]
    registry: Option<registry::Session>,
}

impl Session {
    /// A message that cannot be decoded keeps its bytes and gets a fault. A registry's outage is waited out.
    pub async fn decode(&mut self, message: &mut Message) -> Content {
        if has_fault(message) {
            return Content::Data;
        }
        let parts = self.unframe(message).await;
        self.finish(message, parts)
    }

    /// Decodes what is still undecoded of a dead letter's message, which may have died under other settings.
    pub async fn decode_again(&mut self, message: Message) -> Message {
        let had_fault = has_fault(&message);
        let mut message = without_decoding_fault(message);
        let is_change = message.extra.as_ref().is_some_and(|extra| extra.op.is_some());
        if has_fault(&message) || is_change {
            return message;
        }
        let content = if had_fault || !self.looks_decoded(&message) {
            #[cfg(feature = "registry")]
            self.registry.iter().for_each(registry::Session::forget_failures);
            self.decode(&mut message).await
        } else if self.format == Format::Text {
            Content::Data
        } else {
            // An envelope may have been set since. Connect's is not found twice, and Debezium's leaves an `op`.
            self.finish(&mut message, Ok(Unframed::default()))
        };
        if let Content::Housekeeping(what) = content {
            message.extra_mut().fault = Some(format!("{what} holds no record; discard this dead letter"));
        }
        message
    }

    /// Whether a decoder of this format could have produced `message`.
    fn looks_decoded(&self, message: &Message) -> bool {
        let Some(payload) = &message.payload else {
            return message.extra.as_ref().is_some_and(|extra| extra.key_is_json);
        };
        let Some(json) = str::from_utf8(payload).ok().and_then(|text| connect::valid(text).ok()) else { return false };
        self.format != Format::Text || json::members(json).map(|(name, _)| name).eq(["\"text\""])
    }

    #[cfg_attr(not(feature = "registry"), allow(unused_variables))]
    async fn unframe(&mut self, message: &Message) -> Result<Unframed, Fault> {
        #[cfg(feature = "registry")]
        if let Some(registry) = &mut self.registry {
            return registry.unframe(message).await;
        }
        Ok(Unframed::default())
    }

    fn finish(&mut self, message: &mut Message, parts: Result<Unframed, Fault>) -> Content {
        parts.and_then(|parts| self.open(message, parts)).unwrap_or_else(|fault| {
            message.extra_mut().fault = Some(fault);
            Content::Data
        })
    }

    /// Takes the record out of its envelope. `message` changes only if that succeeds.
    fn open(&mut self, message: &mut Message, Unframed { mut key, payload }: Unframed) -> Result<Content, Fault> {
        if let Some(bytes) = payload.as_deref().or(message.payload.as_deref()) {
            message.payload = match (self.envelope, self.format) {
                (None, Format::Text) => Some(text_record(bytes)?),
                (None, _) => payload.or(message.payload.take()),
                (Some(Envelope::Connect), format) => match (self.wrappers.value(bytes)?, format) {
                    (Some(value), Format::Text) if value.starts_with('"') => {
                        Some(text_record(json::unquote(&value).as_bytes())?)
                    }
                    (Some(value), Format::Text) => Some(text_record(value.as_bytes())?),
                    (value, _) => value.map(Into::into),
                },
                (Some(Envelope::Debezium), _) => match debezium::event(&mut self.wrappers, bytes)? {
                    Event::Housekeeping(what) => return Ok(Content::Housekeeping(what)),
                    Event::Tombstone => None,
                    Event::Row { op, after } => {
                        message.extra_mut().op = Some(op);
                        Some(after.into())
                    }
                    Event::Delete { before } => {
                        message.extra_mut().op = Some("d".into());
                        message.extra_mut().deleted = before;
                        None
                    }
                },
            };
        }
        if self.format != Format::Text {
            placeholder::mark(message);
        }
        if let (Some(envelope), Some(bytes)) = (self.envelope, key.as_deref().or(message.key.as_deref())) {
            // Connect's string converter writes bare keys, which are text even where they look like numbers.
            let is_text = envelope == Envelope::Connect && !matches!(bytes.first(), Some(b'{' | b'"'));
            if !is_text {
                key = self.wrappers.key(bytes).or(key);
            }
        }
        if let Some(key) = key {
            message.key = Some(key[..].into());
            message.extra_mut().key_is_json = true;
        }
        Ok(Content::Data)
    }
}

/// `{"text": ...}`.
fn text_record(bytes: &[u8]) -> Result<Vec<u8>, Fault> {
    let text = str::from_utf8(bytes).map_err(|it| format!("the text is not UTF-8, at byte {}", it.valid_up_to()))?;
    let mut record = String::from("{\"text\":");
    json::push_quoted(&mut record, text.strip_prefix('\u{feff}').unwrap_or(text));
    Ok((record + "}").into())
}
