//! The records that are admitted and not yet finished: the budget, and the holes in each partition's progress.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use slab::Slab;

use super::position::Progress;
use crate::rules::message::{Offset, Partition};

/// Names an unfinished record. It is used again once the record has finished.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecordId(pub usize);

#[derive(Debug, Clone, Copy)]
pub struct Entry {
    /// Grows with each admission.
    pub sequence: u64,
    /// `None` for a repair, a wake-up or a rollback.
    pub source_offset: Option<(Partition, Offset)>,
    bytes: usize,
}

#[derive(Debug, Default)]
pub struct InFlight {
    entries: Slab<Entry>,
    bytes: usize,
    next_sequence: u64,
    /// By partition: the offsets read.
    read: BTreeMap<Partition, Range<Offset>>,
    skipped: BTreeMap<Partition, Vec<Range<Offset>>>,
}

/// A snapshot of the finished sequence numbers. Eviction uses it to tell whether a checkpoint covers a key.
#[derive(Debug)]
pub struct Finished {
    below: u64,
    except: HashSet<u64, foldhash::fast::FixedState>,
}

impl Finished {
    pub fn contains(&self, sequence: u64) -> bool {
        sequence < self.below && !self.except.contains(&sequence)
    }
}

impl InFlight {
    pub fn new(starts: &BTreeMap<Partition, Offset>) -> Self {
        Self { read: starts.iter().map(|(&partition, &start)| (partition, start..start)).collect(), ..Self::default() }
    }

    pub fn records(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn next_sequence(&self) -> u64 {
        self.next_sequence
    }

    /// Notes that everything below `next` has been read, and returns the offsets that this adds.
    #[inline]
    pub fn reach(&mut self, partition: Partition, next: Offset) -> Range<Offset> {
        let read = self.read.entry(partition).or_insert(next..next);
        let added = read.end..read.end.max(next);
        read.end = added.end;
        added
    }

    /// Notes a record as read and skipped. It joins the range before it unless another record lay between them.
    pub fn skip(&mut self, partition: Partition, offset: Offset) {
        let added = self.reach(partition, offset.next());
        let skipped = self.skipped.entry(partition).or_default();
        match skipped.last_mut() {
            Some(last) if last.end == added.start => last.end = offset.next(),
            _ => skipped.push(offset..offset.next()),
        }
    }

    /// Takes the next sequence number without using the budget, and marks any given offset as read.
    #[inline]
    pub fn pass(&mut self, source_offset: Option<(Partition, Offset)>) -> u64 {
        if let Some((partition, offset)) = source_offset {
            self.reach(partition, offset.next());
        }
        self.next_sequence += 1;
        self.next_sequence - 1
    }

    #[inline]
    pub fn admit(&mut self, source_offset: Option<(Partition, Offset)>, bytes: usize) -> RecordId {
        let sequence = self.pass(source_offset);
        self.bytes += bytes;
        RecordId(self.entries.insert(Entry { sequence, source_offset, bytes }))
    }

    #[inline]
    pub fn sequence(&self, id: RecordId) -> u64 {
        self.entries[id.0].sequence
    }

    #[inline]
    pub fn finish(&mut self, id: RecordId) -> Entry {
        let entry = self.entries.remove(id.0);
        self.bytes -= entry.bytes;
        entry
    }

    pub fn oldest(&self) -> Option<(RecordId, Entry)> {
        self.entries.iter().min_by_key(|(_, entry)| entry.sequence).map(|(id, entry)| (RecordId(id), *entry))
    }

    pub fn finished(&self) -> Finished {
        Finished { below: self.next_sequence, except: self.entries.iter().map(|(_, entry)| entry.sequence).collect() }
    }

    /// What has been read and finished, with the ranges skipped since this was last asked.
    pub fn progress(&mut self) -> BTreeMap<Partition, Progress> {
        let mut holes: Vec<_> = self.entries.iter().filter_map(|(_, entry)| entry.source_offset).collect();
        holes.sort_unstable();
        let progress = self.read.iter().map(|(&partition, read)| {
            let (mut finished, mut from) = (Vec::new(), read.start);
            let ours =
                holes[holes.partition_point(|hole| hole.0 < partition)..].iter().take_while(|hole| hole.0 == partition);
            for end in ours.map(|hole| hole.1).chain([read.end]) {
                finished.extend((from < end).then_some(from..end));
                from = end.next();
            }
            (
                partition,
                Progress { finished, skipped: self.skipped.remove(&partition).unwrap_or_default(), leader_epoch: None },
            )
        });
        progress.collect()
    }
}

#[cfg(test)]
#[allow(clippy::single_range_in_vec_init)]
mod tests {
    use super::*;

    #[test]
    fn progress_passes_gaps_and_leaves_holes_for_unfinished_records() {
        let mut in_flight = InFlight::new(&[(Partition(0), Offset(10)), (Partition(1), Offset(0))].into());
        let ids = [10, 11, 15, 16].map(|offset| in_flight.admit(Some((Partition(0), Offset(offset))), 100));
        in_flight.admit(None, 5);
        in_flight.reach(Partition(0), Offset(20));
        in_flight.finish(ids[0]);
        in_flight.finish(ids[2]);
        assert_eq!(in_flight.progress()[&Partition(0)].finished, Offset::ranges(&[10..11, 12..16, 17..20]));
        assert_eq!((in_flight.records(), in_flight.bytes(), in_flight.oldest().unwrap().0), (3, 205, ids[1]));
        let finished = in_flight.finished();
        assert_eq!([0, 1, 2, 5].map(|sequence| finished.contains(sequence)), [true, false, true, false]);
    }

    #[test]
    fn skipped_ranges_join_across_gaps_but_not_across_records() {
        let mut in_flight = InFlight::new(&[(Partition(0), Offset(0))].into());
        in_flight.skip(Partition(0), Offset(0));
        in_flight.skip(Partition(0), Offset(4));
        in_flight.admit(Some((Partition(0), Offset(5))), 1);
        in_flight.skip(Partition(0), Offset(6));
        assert_eq!(in_flight.progress()[&Partition(0)].skipped, Offset::ranges(&[0..5, 6..7]));
        assert!(in_flight.progress()[&Partition(0)].skipped.is_empty());
    }
}
