//! The way of a record that repeats its key's last one: a scan, a look-up among the settled keys in memory, and a copy
//! until the checkpoint.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::open_batch::OpenBatch;
use super::session::Session;
use crate::flow::repeats::Signature;
use crate::port::{KeyName, Message, Origin};
use crate::rules::Rules;
use crate::rules::input::Delivery;
use crate::rules::record::Spans;
use crate::state::effects::{Admission, Event};

/// Messages whose keys are looked up together. Those reads then wait for memory at once, not in turn.
const SKIMMED: usize = 32;
const CACHE_LINE_BYTES: usize = 64;

/// A message's key, and its signature if it is delivered in the ordinary way.
pub(super) type Skimmed = (KeyName, Signature);

#[inline]
pub(super) fn hash(key: &KeyName) -> u64 {
    xxh3_64(key.as_str().as_bytes())
}

/// What brings a key the newest of the records that Ingest has counted as unchanged.
pub(super) fn repeat(rules: &Rules, message: Message) -> Event {
    Event::Record(rules.admit(message, Delivery::Stream).1.into(), Admission::of_repeat())
}

impl Session {
    /// `fingerprint` is that of the message's record. `None` where offsets do not order a key's records.
    #[inline]
    pub(super) fn signature(&self, key: &KeyName, message: &Message, fingerprint: u64) -> Option<Signature> {
        let Origin { mut log, partition, offset, .. } = message.origin;
        if log == Origin::HERE {
            log = self.inherited.get(&message.partition)?.0.log();
        }
        if log == Origin::UNORDERED || key.is_keyless() {
            return None;
        }
        let is_indexed = self.ruleset.rules.indexed_message_key(key, message).is_some();
        let place = [log, partition.0 as u64, message.partition.0 as u64, is_indexed.into()];
        let seed = place.into_iter().fold(fingerprint, |sum, part| sum.rotate_left(17) ^ part);
        Some(Signature { key: hash(key), fingerprint: xxh3_64_with_seed(key.as_str().as_bytes(), seed), offset })
    }

    /// Fills `skimmed` for the next messages of `batch`, with the first of them last.
    pub(super) fn skim(&self, batch: &OpenBatch, skimmed: &mut Vec<Option<Skimmed>>) {
        let (rules, mut spans) = (&self.ruleset.rules, Spans::default());
        skimmed.extend(batch.peek().take(SKIMMED).map(|(message, payload)| {
            let (key, fingerprint) = rules.skim(message, payload, &mut spans)?;
            self.signature(&key, message, fingerprint).map(|signature| (key, signature))
        }));
        self.repeats.warm(skimmed.iter().flatten().map(|(_, signature)| signature.key), |(key, kept)| {
            let payload = kept.payload.as_deref().unwrap_or_default();
            let lines = payload.iter().step_by(CACHE_LINE_BYTES).take(4).chain(payload.last());
            lines.fold(key.as_str().len() as u8 ^ kept.origin.offset.0 as u8, |sum, byte| sum ^ byte)
        });
        skimmed.reverse();
    }

    /// If `signature` repeats the one that its key has settled on, counts its message and gives the place to keep it in.
    #[inline]
    pub(super) fn keep(&mut self, key: &KeyName, signature: Signature, size_bytes: usize) -> Option<&mut Message> {
        let (kept_key, kept) = self.repeats.keep(signature, size_bytes)?;
        kept_key.clone_from(key);
        self.uncounted += 1;
        Some(kept)
    }
}

/// Puts `message` in the place of an older repeat. A packed payload goes into that one's buffer.
#[inline]
pub(super) fn overwrite(kept: &mut Message, message: Message, packed: Option<&[u8]>) {
    let older = std::mem::replace(kept, message);
    if let Some(packed) = packed {
        let mut buffer = older.payload.filter(|buffer| buffer.capacity() <= 2 * packed.len()).unwrap_or_default();
        buffer.clear();
        buffer.extend_from_slice(packed);
        kept.payload = Some(buffer);
    }
}
