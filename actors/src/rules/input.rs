//! From a message to what a key works on.

use super::Rules;
use super::expr::Scope;
use super::key::NoKey;
use super::message::{KeyName, Message};
use super::record::Record;
use super::state::State;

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
    /// An operator's erasure, which has no place in the stream.
    Erase,
    /// Dead on arrival, with the cause.
    Fault(Box<str>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// From the source, in the ordinary way. After a crash it may have been finished already.
    Stream,
    Replay,
    Redrive,
    /// The key's latest record, with every call made again.
    Refresh,
}

/// Who handles an input.
#[derive(Debug, Clone, PartialEq)]
pub enum Owner {
    Key(KeyName),
    /// Keyless records that write the same name take turns, so that the last one wins. They share no state.
    Queue(KeyName),
    Nobody,
}

impl Input {
    pub fn erase() -> Self {
        Self { record: Record::default(), kind: Kind::Erase, delivery: Delivery::Redrive }
    }

    /// [`Rules::prepare`] gives it the record.
    pub fn refresh() -> Self {
        Self { record: Record::default(), kind: Kind::Record, delivery: Delivery::Refresh }
    }
}

impl Rules {
    /// Parses a message and finds its key.
    #[inline]
    pub fn admit(&self, message: Message, delivery: Delivery) -> (Owner, Input) {
        let mut input = Input { record: Record::bare(message), kind: Kind::Record, delivery };
        let (record, key_rule) = (&mut input.record, &self.setting.key);
        let (size, limit) = (record.message.size_bytes(), self.setting.max_record_bytes);
        let parsed = match record.message.extra.as_ref().and_then(|extra| extra.fault.clone()) {
            Some(fault) => Err(fault),
            None if size > limit => Err(format!("the record has {size} bytes, and limits.max_record is {limit}")),
            None if record.message.payload.is_none() => {
                input.kind = Kind::Tombstone;
                Ok(())
            }
            None => record.parse(&self.fields),
        };
        let (owner, fault) = match (parsed, key_rule.key(record)) {
            (Ok(()), Ok(key)) => return (Owner::Key(key), input),
            (Ok(()), Err(NoKey::Absent(_))) if !self.needs_key && input.kind == Kind::Record => {
                return (self.queue_for(record), input);
            }
            (Ok(()), Err(NoKey::Absent(why) | NoKey::Unusable(why))) => {
                (Owner::Nobody, format!("the record has no key: {why}"))
            }
            // Filed under its key where that is known, so that erasing the key erases the dead letter too.
            (Err(fault), Ok(key)) if !key_rule.reads_record() => (Owner::Key(key), fault),
            (Err(fault), _) => (Owner::Nobody, fault),
        };
        input.kind = Kind::Fault(fault.into());
        (owner, input)
    }

    fn queue_for(&self, record: &Record) -> Owner {
        let scope = Scope { record: Some(record), ..Scope::default() };
        match self.writes.iter().find_map(|write| write.name(&scope).ok()) {
            // The prefix keeps it apart from the keys of records that have one.
            Some(name) => Owner::Queue(format!("\0{}\0{}", name.key, name.field.unwrap_or_default()).as_str().into()),
            None => Owner::Nobody,
        }
    }

    /// Readies the input at the head of a key's queue, and the key's state, for [`Rules::decide`].
    #[inline]
    pub fn prepare(&self, state: &mut State, input: &mut Input) {
        if let Some(latest) = &mut state.latest {
            latest.index(&self.fields);
            if input.delivery == Delivery::Refresh {
                input.record = latest.clone();
            }
        }
        if let Some(before) = &mut state.before {
            before.index(&self.fields);
        }
        if input.record.has_unavailable_fields() && input.kind == Kind::Record {
            input.record.fill_unavailable(state.latest.as_ref(), &self.fields);
        }
        input.record.index(&self.fields);
    }
}
