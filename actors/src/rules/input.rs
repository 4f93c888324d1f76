//! From a message to what a key works on.

use super::Rules;
use super::expr::{EvalError, Scope};
use super::key::NoKey;
use super::message::{KeyName, Message, Origin};
use super::record::{Record, Spans};
use super::spec::Emit;

/// Starts the name under which a record without a key is handled, and stored while it is pending.
const KEYLESS: &str = "\0keyless:";

#[derive(Debug, Clone)]
pub struct Input {
    pub record: Record,
    pub kind: Kind,
    pub delivery: Delivery,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Kind {
    Record,
    Tombstone,
    /// Dead on arrival, with the cause.
    Fault(Box<str>),
}

/// The order of the variants is part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// From the source, in the ordinary way. After a crash it may have been finished already.
    Stream,
    Replay,
    Redrive,
    /// Not from the source: the key's saved record, for an operator's refresh.
    Refresh,
    /// The same, for results that near their `max_age`.
    Renewal,
    /// The same, for a backfill.
    Backfill,
}

impl Delivery {
    pub const ALL: [Self; 6] =
        [Self::Stream, Self::Replay, Self::Redrive, Self::Refresh, Self::Renewal, Self::Backfill];

    /// Whether it runs the key's saved record again, and so has no outcome of its own.
    pub fn is_rerun(self) -> bool {
        self == Self::Refresh || self.is_background()
    }

    /// Whether it yields to live changes, and extends no `ttl`.
    pub fn is_background(self) -> bool {
        matches!(self, Self::Renewal | Self::Backfill)
    }
}

impl KeyName {
    /// The name of a record that has no key, and so is a key of its own.
    pub fn keyless(origin: &Origin) -> Self {
        [KEYLESS, &origin.id()].concat().as_str().into()
    }

    pub fn is_keyless(&self) -> bool {
        self.as_str().starts_with(KEYLESS)
    }

    /// The key as users know it.
    pub fn public(&self) -> Option<&Self> {
        (!self.is_keyless()).then_some(self)
    }
}

/// What `filter` and `clear_when` make of a record.
#[derive(Debug, Clone, PartialEq)]
pub enum Screening {
    Passed,
    Filtered,
    Cleared,
    /// The filter failed, so the record changes nothing.
    FilterFailed(String),
    /// It cannot be told whether the key is cleared, so no old value may stay beside the record.
    ClearFailed(String),
}

impl Rules {
    /// Parses a message and finds its key, if it has one.
    #[inline]
    pub fn admit(&self, mut message: Message, delivery: Delivery) -> (Option<KeyName>, Input) {
        // A flattened Debezium event is plain JSON, which no decoder has seen.
        if !self.context.is_text
            && message.extra.as_ref().is_none_or(|extra| extra.op.is_none() && extra.fault.is_none())
        {
            super::placeholder::mark(&mut message);
        }
        let mut input = Input { record: Record::bare(message), kind: Kind::Record, delivery };
        let (record, key_rule) = (&mut input.record, &self.context.key);
        let (size, limit) = (record.message.size_bytes(), self.context.max_record_bytes);
        let parsed = match record.message.extra.as_ref().and_then(|extra| extra.fault.clone()) {
            Some(fault) => Err(fault),
            None if size > limit => Err(format!("the record has {size} bytes, and limits.max_record is {limit}")),
            None if record.message.payload.is_none() => {
                input.kind = Kind::Tombstone;
                Ok(())
            }
            None => record.parse(&self.fields),
        };
        let (key, fault) = match (parsed, key_rule.key(record)) {
            (Ok(()), Ok(key)) if !key.is_keyless() => return (Some(key), input),
            (Ok(()), Ok(_)) => (None, "the record's key is reserved".into()),
            (Ok(()), Err(NoKey::Absent(_))) if !self.needs_key && input.kind == Kind::Record => return (None, input),
            // The keys that it erases are found through its message key.
            (Ok(()), Err(_)) if input.kind == Kind::Tombstone && self.looks_up(&record.message) => {
                return (None, input);
            }
            (Ok(()), Err(NoKey::Absent(why) | NoKey::Unusable(why))) => (None, format!("the record has no key: {why}")),
            // Filed under its key where that is known, so that erasing the key erases the dead letter too.
            (Err(fault), Ok(key)) if !key_rule.reads_record() => (Some(key), fault),
            (Err(fault), _) => (None, fault),
        };
        input.kind = Kind::Fault(fault.into());
        (key, input)
    }

    /// Whether `message` is a tombstone that may concern other keys than the one that it names.
    pub fn looks_up(&self, message: &Message) -> bool {
        self.indexes_message_keys && message.payload.is_none() && message.key.is_some()
    }

    /// The message key under which `key` must be indexed after `message`, for a tombstone to find it.
    #[inline]
    pub fn indexed_message_key<'a>(&self, key: &KeyName, message: &'a Message) -> Option<&'a [u8]> {
        let names_key = |message_key: &[u8]| self.context.key.reads_record() && message_key == key.as_str().as_bytes();
        message.key.as_deref().filter(|message_key| self.indexes_message_keys && !names_key(message_key))
    }

    #[inline]
    pub fn screen(&self, scope: &Scope<'_>) -> Screening {
        match self.filter.as_ref().map(|filter| filter.test(scope)) {
            Some(Ok(false)) => return Screening::Filtered,
            Some(Err(error)) => return Screening::FilterFailed(format!("filter: {error}")),
            Some(Ok(true)) | None => {}
        }
        match self.clear_when.as_ref().map(|clear_when| clear_when.test(scope)) {
            None | Some(Ok(false) | Err(EvalError::Missing(_))) => Screening::Passed,
            Some(Ok(true)) => Screening::Cleared,
            Some(Err(error)) => Screening::ClearFailed(format!("clear_when: {error}")),
        }
    }

    /// What a record must share with the one that its key has settled on, to be `unchanged` with no evaluation.
    #[inline]
    pub fn fingerprint(&self, record: &Record) -> Option<u64> {
        if self.is_fingerprinted { record.fingerprint(&self.fields) } else { None }
    }

    /// The same, but `None` unless the fingerprint is all there is to know: no state is needed to screen or order the
    /// record, and no sink wants it.
    #[inline]
    pub fn repeat_fingerprint(&self, key: &KeyName, input: &Input) -> Option<u64> {
        let is_plain = matches!((&input.kind, input.delivery), (Kind::Record, Delivery::Stream))
            && !input.record.has_unavailable_fields()
            && self.may_repeat();
        let scope = || Scope { record: Some(&input.record), key: Some(key.as_str()), ..Scope::default() };
        let passes = || self.is_screened_by_fingerprint || self.screen(&scope()) == Screening::Passed;
        if is_plain && passes() { self.fingerprint(&input.record) } else { None }
    }

    #[inline]
    fn may_repeat(&self) -> bool {
        self.is_fingerprinted
            && !self.reads_previous
            && self.version.is_none()
            && !(self.context.has_sinks && self.emit == Emit::All)
    }

    /// Whether [`Rules::skim`] is of any use under these rules.
    pub fn can_skim(&self) -> bool {
        self.may_repeat() && self.is_screened_by_fingerprint && self.context.key.is_plain()
    }

    /// The key and the [`Rules::repeat_fingerprint`] of a message from the stream, in one scan of borrowed bytes. `None`
    /// for whatever is unusual, which is left to [`Rules::admit`]. `spans` is only room to work in.
    #[inline]
    pub fn skim(&self, message: &Message, payload: &[u8], spans: &mut Spans) -> Option<(KeyName, u64)> {
        let is_usual = message.extra.as_ref().is_none_or(|extra| extra.fault.is_none() && extra.unavailable.is_empty())
            && payload.starts_with(b"{")
            && message.size_bytes() + payload.len() <= self.context.max_record_bytes;
        let text = str::from_utf8(payload).ok().filter(|_| is_usual)?;
        self.fields.scan(text, spans).ok()?;
        let key = self.context.key.key_among(message, |slot| spans.field(text, slot))?;
        (!key.is_keyless()).then(|| (key, self.fields.fingerprint(text, spans)))
    }

    /// The record's `[source] version`, in billionths.
    pub fn version(&self, scope: &Scope<'_>) -> Result<Option<i128>, String> {
        let Some(version) = &self.version else { return Ok(None) };
        let value = version.eval(scope).map_err(|error| format!("source.version: {error}"))?;
        let (kind, text) = (value.kind(), value.into_text());
        let whole = || text.parse::<i128>().ok()?.checked_mul(1_000_000_000);
        let decimal =
            || text.parse::<f64>().ok().filter(|number| number.is_finite()).map(|number| (number * 1e9) as i128);
        let time = || {
            let time = chrono::DateTime::parse_from_rfc3339(&text).map(|time| time.naive_utc());
            Some(time.or_else(|_| text.replace(' ', "T").parse()).ok()?.and_utc().timestamp_nanos_opt()?.into())
        };
        let version = whole().or_else(decimal).or_else(time);
        version.map(Some).ok_or_else(|| format!("source.version: it is {kind}, not a number or an RFC 3339 time"))
    }
}
