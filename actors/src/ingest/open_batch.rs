//! The part of a batch that has not been admitted.

use super::skim::Skimmed;
use crate::port::{Message, Offset, Partition, Payloads};
use crate::rules::placeholder;

pub(super) struct OpenBatch {
    /// A payload that is packed is empty here.
    pub messages: std::vec::IntoIter<Message>,
    payloads: Payloads,
    /// How many messages it had at first.
    length: usize,
    pub reached: Vec<(Partition, Offset)>,
    /// Control has confirmed, since it was read, that the gate is still `DISABLED`.
    pub may_skip: bool,
    /// The keys of its tombstones are being looked up.
    pub is_looking_up: bool,
    may_have_placeholder: Option<bool>,
    /// For its next messages under the present rules, with the first of them last.
    pub skimmed: Vec<Option<Skimmed>>,
}

impl OpenBatch {
    pub fn new(messages: Vec<Message>, payloads: Payloads, reached: Vec<(Partition, Offset)>) -> Self {
        let length = messages.len();
        let messages = messages.into_iter();
        Self {
            messages,
            payloads,
            length,
            reached,
            may_skip: false,
            is_looking_up: false,
            may_have_placeholder: None,
            skimmed: Vec::new(),
        }
    }

    /// Whether one of its records may have Debezium's placeholder, which only a full look at each can tell.
    pub fn may_have_placeholder(&mut self) -> bool {
        let unpacked = self.messages.as_slice().iter().filter_map(|message| message.payload.as_deref());
        let mut payloads = unpacked.filter(|own| !own.is_empty()).chain([self.payloads.as_bytes()]);
        *self.may_have_placeholder.get_or_insert_with(|| payloads.any(placeholder::may_occur_in))
    }

    /// The messages that are left, each with its payload, which is empty for a tombstone.
    #[inline]
    pub fn peek(&self) -> impl Iterator<Item = (&Message, &[u8])> {
        (self.length - self.messages.len()..).zip(self.messages.as_slice()).map(|(index, message)| {
            (message, self.payloads.get(index).or(message.payload.as_deref()).unwrap_or_default())
        })
    }

    /// The next message, with its payload if that is packed.
    #[inline]
    pub fn pop(&mut self) -> Option<(Message, Option<&[u8]>)> {
        let index = self.length - self.messages.len();
        Some((self.messages.next()?, self.payloads.get(index)))
    }
}
