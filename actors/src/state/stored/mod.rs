//! A key's state as the store holds it, in three parts: the **head** with the latest record, the **body** with results
//! and outputs, and the **queue** with an entry for each pending record. The head starts with the format's number.

mod decode;
mod encode;
mod format1;
mod format2;

use std::sync::Arc;

use bytes::Bytes;
pub use decode::decode_job;
pub(super) use encode::{encode_body, encode_erasure, encode_head, encode_job, encode_repeat};

use super::index::IndexEntry;
use super::write::{Op, Write};
use super::{Context, KeyState};
use crate::rules::Rules;
use crate::rules::message::{KeyName, Message};
use crate::rules::record::Record;
use crate::rules::value::Value;

pub const FORMAT: u8 = 2;

/// A change to a key's stored queue, whose entries have numbers.
#[derive(Debug, Clone, PartialEq)]
pub enum QueueOp {
    Put(u64, Bytes),
    Remove(u64),
    Clear,
}

impl QueueOp {
    pub fn size_bytes(&self) -> usize {
        if let Self::Put(_, entry) = self { entry.len() + 8 } else { 8 }
    }
}

/// Why a state cannot be read. It continues "the key's state".
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Damage(String);

impl Damage {
    pub fn new(cause: impl std::fmt::Display) -> Self {
        Self(format!("is damaged: {cause}"))
    }
}

impl From<prost::DecodeError> for Damage {
    fn from(error: prost::DecodeError) -> Self {
        Self::new(error)
    }
}

impl KeyState {
    /// Its queue is then still to be [loaded](super::queue::Queue::wanted_page).
    pub fn decode(
        key: &KeyName,
        head: Option<Bytes>,
        body: Option<Bytes>,
        erasure: Option<Bytes>,
        rules: &Rules,
    ) -> Result<Self, Damage> {
        let mut state = match head.as_deref().map(<[u8]>::split_first) {
            None => Self::default(),
            Some(Some((&FORMAT, _))) => decode::state(head.unwrap_or_default().slice(1..), body, rules)?,
            Some(Some((1, rest))) => format1::state(rest, key, rules)?,
            Some(Some((format, _))) => {
                return Err(Damage(format!("has format {format}, and this release reads 1 and {FORMAT}")));
            }
            Some(None) => return Err(Damage("is empty".into())),
        };
        state.stored.has_failed = state.body.refresh_error.is_some();
        Ok(Self { erasure: erasure.map(decode::erasure).transpose()?, ..state })
    }

    /// What a state of format 1 lacks in the store: the claims to its shared names, and the entry for its message key.
    pub fn missing_entries(&self, rules: &Rules, context: &Context<'_>) -> (Vec<Write>, Option<IndexEntry>) {
        let Some(latest) = &self.accepted.latest else { return (Vec::new(), None) };
        let author = context.author(rules, Some(&latest.message), self.touched_ms);
        let claims =
            self.body.all_outputs().filter(|output| output.is_present()).map(|output| author.write(output, Op::Claim));
        let until_ms = rules.context.state_ttl.map(|ttl| context.now_ms + ttl.as_millis() as i64);
        let entry = |message_key| IndexEntry::message_key(context.key, message_key, self.partition, until_ms);
        (
            claims.filter(|write| write.claim.is_some()).collect(),
            rules.indexed_message_key(context.key, &latest.message).map(entry),
        )
    }

    /// Readies its records for `rules`, which look their fields up in another order.
    pub fn adopt(&mut self, rules: &Rules) {
        for cursor in [&mut self.accepted, &mut self.durable] {
            cursor.latest.iter_mut().chain(&mut cursor.before).for_each(|record| index_record(record, rules));
        }
        for job in self.queue.in_memory() {
            let bases = job.calls.triggers.iter_mut().flat_map(|trigger| &mut trigger.basis);
            let bases = bases.flat_map(|(basis, previous)| [Some(basis), previous.as_mut()]).flatten();
            bases.chain([&mut job.record]).chain(&mut job.previous).for_each(|record| index_record(record, rules));
            job.calls.rounds = 0;
            job.calls.are_own = false;
        }
        (self.ahead, self.followed) = (None, None);
    }
}

#[inline]
pub(super) fn index_record(record: &mut Arc<Record>, rules: &Rules) {
    if record.json().is_some() && record.fingerprint(&rules.fields).is_none() {
        Arc::make_mut(record).index(&rules.fields);
    }
}

fn parse_record(message: Message, rules: &Rules) -> Result<Arc<Record>, Damage> {
    let mut record = Record::bare(message);
    record.parse(&rules.fields).map_err(Damage::new)?;
    Ok(Arc::new(record))
}

/// Everything downstream trusts JSON text to be valid.
fn checked_json(text: String) -> Result<Value<'static>, Damage> {
    let value = Value::Json(text.into()).into_owned();
    if value.is_well_formed() { Ok(value) } else { Err(Damage::new("it holds invalid JSON")) }
}

/// Keeps a stored time where sums with it cannot overflow.
fn time(unix_ms: i64) -> i64 {
    unix_ms.clamp(0, 1 << 45)
}
