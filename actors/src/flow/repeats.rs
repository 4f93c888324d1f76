//! Telling that a record changes nothing, without its key's actor or its state.
//!
//! Most records only repeat what matters of the one before. Waking an actor for each would cost more than all the rest of
//! their way, and loading one from Redis far more. So Ingest remembers each settled key in about 32 bytes, and keeps the
//! newest repeat of each until the next checkpoint stores it.

use std::collections::HashMap;
use std::hint::black_box;

use smallvec::SmallVec;

use crate::rules::message::Offset;

/// What a record must share with the one before it, and where it lies in its partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Signature {
    /// A hash of the key.
    pub key: u64,
    /// A hash of the key again, of the fields that decide its calls and writes, and of its partition.
    pub fingerprint: u64,
    pub offset: Offset,
}

impl Signature {
    pub fn repeats(&self, earlier: &Self) -> bool {
        self.fingerprint == earlier.fingerprint && self.offset > earlier.offset
    }
}

struct Entry {
    fingerprint: u64,
    offset: Offset,
    /// Where its newest repeat is in [`Repeats::kept`], if that is this key's.
    kept: u32,
    outlives_actor: bool,
}

/// The settled keys, and their newest repeats of type `R`.
pub struct Repeats<R> {
    settled: HashMap<u64, Entry, foldhash::fast::FixedState>,
    max_keys: usize,
    /// Each with the hash of its key, and its size.
    kept: Vec<Option<(u64, usize, R)>>,
    kept_bytes: usize,
}

impl<R> Repeats<R> {
    pub fn new(max_bytes: usize) -> Self {
        // The table has a power of two of slots, each with a byte of its own, and fills seven eighths of them.
        let slots = (max_bytes / (size_of::<(u64, Entry)>() + 1) + 1).next_power_of_two() / 2;
        Self { settled: HashMap::default(), max_keys: slots / 8 * 7, kept: Vec::new(), kept_bytes: 0 }
    }

    pub fn kept_bytes(&self) -> usize {
        self.kept_bytes
    }

    /// Notes that a key has settled on the record with this signature, unless the index is full.
    pub fn settle(&mut self, Signature { key, fingerprint, offset }: Signature, outlives_actor: bool) {
        if self.settled.len() < self.max_keys {
            self.settled.entry(key).or_insert(Entry { fingerprint, offset, kept: u32::MAX, outlives_actor });
        }
    }

    /// Brings these keys' entries into the processor's cache, then their repeats, then what `read` reads behind those.
    /// Within each pass no read depends on another, so they all wait for memory at once.
    #[inline]
    pub fn warm(&self, keys: impl Iterator<Item = u64>, read: impl Fn(&R) -> u8) {
        let places: SmallVec<[u32; 32]> = keys.filter_map(|key| Some(self.settled.get(&key)?.kept)).collect();
        let kept = || places.iter().filter_map(|&place| self.kept.get(place as usize)?.as_ref());
        black_box(kept().fold(0, |sum, (key, bytes, _)| sum ^ key ^ *bytes as u64));
        black_box(kept().fold(0, |sum, (_, _, record)| sum ^ read(record)));
    }

    /// If a record of this size repeats the one that its key has settled on: the place to keep it in, which may hold the
    /// key's repeat before it.
    #[inline]
    pub fn keep(&mut self, signature: Signature, bytes: usize) -> Option<&mut R>
    where
        R: Default,
    {
        let entry = self.settled.get_mut(&signature.key)?;
        if !signature.repeats(&Signature { fingerprint: entry.fingerprint, offset: entry.offset, ..signature }) {
            return None;
        }
        entry.offset = signature.offset;
        if !matches!(self.kept.get(entry.kept as usize), Some(Some(older)) if older.0 == signature.key) {
            entry.kept = self.kept.len() as u32;
            self.kept.push(Some((signature.key, 0, R::default())));
            self.kept_bytes += size_of::<R>();
        }
        let (_, kept_bytes, record) = self.kept[entry.kept as usize].as_mut()?;
        self.kept_bytes = self.kept_bytes + bytes - std::mem::replace(kept_bytes, bytes);
        Some(record)
    }

    pub fn newest(&self, key: u64) -> Option<&R> {
        let kept = self.kept.get(self.settled.get(&key)?.kept as usize)?.as_ref()?;
        (kept.0 == key).then_some(&kept.2)
    }

    /// Takes a key's newest repeat. The key stays settled.
    pub fn take(&mut self, key: u64) -> Option<R> {
        let kept = self.kept.get_mut(self.settled.get(&key)?.kept as usize)?;
        let (_, bytes, record) = kept.take_if(|kept| kept.0 == key)?;
        self.kept_bytes -= bytes + size_of::<R>();
        Some(record)
    }

    /// For a key that has other work: forgets it, and gives its newest repeat, which must reach it first.
    #[inline]
    pub fn unsettle(&mut self, key: u64) -> Option<R> {
        let newest = self.take(key);
        self.settled.remove(&key);
        newest
    }

    /// Whether a key's repeats can be stored only by its actor.
    pub fn needs_actor(&self, key: u64) -> bool {
        self.settled.get(&key).is_some_and(|entry| !entry.outlives_actor)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = R> + use<R> {
        self.kept_bytes = 0;
        let room = Vec::with_capacity(self.kept.len());
        std::mem::replace(&mut self.kept, room).into_iter().flatten().map(|(_, _, record)| record)
    }

    /// Forgets every key. Their repeats must have been taken.
    pub fn clear(&mut self) {
        self.settled = HashMap::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(key: u64, fingerprint: u64, offset: i64) -> Signature {
        Signature { key, fingerprint, offset: Offset(offset) }
    }

    fn keep<R: Default>(repeats: &mut Repeats<R>, signature: Signature, bytes: usize, record: R) -> bool {
        repeats.keep(signature, bytes).map(|kept| *kept = record).is_some()
    }

    #[test]
    fn only_a_later_record_with_the_settled_fingerprint_is_kept() {
        let mut repeats = Repeats::new(1 << 20);
        repeats.settle(at(1, 7, 10), true);
        let offered = [at(2, 7, 11), at(1, 8, 11), at(1, 7, 10), at(1, 7, 11), at(1, 7, 13), at(1, 7, 12)];
        let kept = offered.map(|signature| keep(&mut repeats, signature, 100, signature.offset));
        assert_eq!(kept, [false, false, false, true, true, false]);
        assert_eq!((repeats.kept_bytes(), repeats.unsettle(1), repeats.kept_bytes()), (108, Some(Offset(13)), 0));
        assert!(!keep(&mut repeats, at(1, 7, 14), 100, Offset(14)));
    }

    #[test]
    fn a_key_never_takes_the_place_of_another_after_a_checkpoint() {
        let mut repeats = Repeats::new(1 << 20);
        (1..=2).for_each(|key| repeats.settle(at(key, 7, 0), true));
        keep(&mut repeats, at(1, 7, 1), 0, "first of 1");
        assert_eq!(repeats.take_all().count(), 1);
        keep(&mut repeats, at(2, 7, 2), 0, "first of 2");
        assert_eq!(repeats.newest(1), None);
        keep(&mut repeats, at(1, 7, 3), 0, "second of 1");
        assert_eq!(repeats.take_all().collect::<Vec<_>>(), ["first of 2", "second of 1"]);
    }

    #[test]
    fn the_index_stays_within_its_limit() {
        let mut repeats = Repeats::<()>::new(100_000);
        (0..10_000).for_each(|key| repeats.settle(at(key, 7, 0), true));
        assert!((1000..=100_000 * 7 / 8 / 33).contains(&repeats.settled.capacity()));
    }
}
