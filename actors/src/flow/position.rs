//! How far a partition has been processed.

use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use crate::rules::message::Offset;

/// Stored as JSON, one for each partition.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The topic that the offsets belong to.
    pub topic_id: u64,
    /// How often the partition was found shorter than its position, and so reused offsets.
    pub truncations: u64,
    /// Offsets that need no more work. One slow record leaves a hole, and holds back nothing above it.
    pub finished: RangeSet<Offset>,
    /// Offsets that were read while the gate was `DISABLED`.
    pub skipped: RangeSet<Offset>,
    /// Below this offset, records are read again on purpose.
    pub replay_end: Offset,
    /// The latest leader epoch that was read. It shows a log that was cut and has grown again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leader_epoch: Option<i32>,
}

impl Position {
    pub fn starting_at(topic_id: u64, offset: Offset) -> Self {
        let mut position = Self { topic_id, ..Self::default() };
        position.finish(Offset::FIRST..offset);
        position
    }

    /// The first offset that is not finished.
    pub fn offset(&self) -> Offset {
        self.finished.get(&Offset::FIRST).map_or(Offset::FIRST, |range| range.end)
    }

    /// The offset after the last finished one.
    pub fn end(&self) -> Offset {
        self.finished.last().map_or(Offset::FIRST, |range| range.end)
    }

    /// The [`Origin::log`](crate::rules::message::Origin) of this partition's records.
    pub fn log(&self) -> u64 {
        self.topic_id.wrapping_add(self.truncations).clamp(1, u64::MAX - 1)
    }

    pub fn finish(&mut self, offsets: Range<Offset>) {
        if !offsets.is_empty() {
            self.finished.insert(offsets);
        }
    }

    /// Adds what `progress` has finished and skipped, and tells whether any of it was new.
    pub fn absorb(&mut self, progress: &Progress) -> bool {
        let mut grew = false;
        for (ours, theirs) in [(&mut self.finished, &progress.finished), (&mut self.skipped, &progress.skipped)] {
            for range in theirs.iter().filter(|range| !range.is_empty()) {
                if ours.gaps(range).next().is_some() {
                    ours.insert(range.clone());
                    grew = true;
                }
            }
        }
        if grew {
            self.leader_epoch = self.leader_epoch.max(progress.leader_epoch);
        }
        grew
    }

    /// Makes everything from `offset` on unfinished. Nothing unfinished below it is given up.
    pub fn replay_from(&mut self, offset: Offset) {
        self.replay_end = self.replay_end.max(self.end());
        self.finished.remove(offset..Offset::MAX);
        self.skipped.remove(offset..Offset::MAX);
    }

    pub fn replay_skipped(&mut self) {
        for range in std::mem::take(&mut self.skipped) {
            self.replay_end = self.replay_end.max(range.end);
            self.finished.remove(range);
        }
    }

    /// Fits the position to a log that now holds `held`, and tells what had to give.
    pub fn reconcile(&mut self, topic_id: u64, held: Range<Offset>) -> Option<OffsetReset> {
        if self.topic_id != topic_id {
            *self = Self::starting_at(topic_id, held.start);
            return Some(OffsetReset::Recreated);
        }
        if self.end() > held.end {
            let was = self.end();
            self.replay_from(held.end);
            self.replay_end = Offset::FIRST;
            self.leader_epoch = None;
            self.truncations += 1;
            self.finish(Offset::FIRST..held.start);
            return Some(OffsetReset::Truncated { from: was, to: held.end });
        }
        let lost: u64 = self.finished.gaps(&(Offset::FIRST..held.start)).map(|gap| gap.end.since(gap.start)).sum();
        let from = self.offset();
        self.finish(Offset::FIRST..held.start);
        (lost > 0).then_some(OffsetReset::Expired { offsets: from..held.start, lost })
    }
}

/// What one partition has finished in memory.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Progress {
    pub finished: Vec<Range<Offset>>,
    pub skipped: Vec<Range<Offset>>,
    pub leader_epoch: Option<i32>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum OffsetReset {
    Recreated,
    Truncated { from: Offset, to: Offset },
    Expired { offsets: Range<Offset>, lost: u64 },
}

#[cfg(test)]
#[allow(clippy::single_range_in_vec_init)]
mod tests {
    use super::*;

    fn position(finished: &[Range<i64>], skipped: &[Range<i64>]) -> Position {
        let mut position = Position::starting_at(7, Offset(0));
        position.absorb(&Progress {
            finished: Offset::ranges(finished),
            skipped: Offset::ranges(skipped),
            leader_epoch: None,
        });
        position
    }

    #[test]
    fn a_hole_holds_the_offset_but_not_what_is_finished_above_it() {
        let mut position = position(&[0..10, 11..14], &[]);
        assert_eq!((position.offset(), position.end()), (Offset(10), Offset(14)));
        assert!(!position.absorb(&Progress { finished: vec![Offset(12)..Offset(14)], ..Progress::default() }));
        position.finish(Offset(10)..Offset(11));
        assert_eq!(position.offset(), Offset(14));
    }

    #[test]
    fn replaying_skipped_ranges_reopens_only_those() {
        let mut position = position(&[0..20], &[5..8]);
        position.replay_skipped();
        assert_eq!((position.offset(), position.end(), position.replay_end), (Offset(5), Offset(20), Offset(8)));
        assert!(position.finished.contains(&Offset(8)) && position.skipped.is_empty());
    }

    #[test]
    fn retention_counts_only_the_unfinished_offsets_as_lost() {
        let mut position = position(&[0..10, 12..14], &[]);
        assert_eq!(
            position.reconcile(7, Offset(20)..Offset(30)),
            Some(OffsetReset::Expired { offsets: Offset(10)..Offset(20), lost: 8 })
        );
        assert_eq!(position.offset(), Offset(20));
        assert_eq!(position.reconcile(7, Offset(20)..Offset(30)), None);
    }

    #[test]
    fn reused_offsets_belong_to_another_log() {
        let before = position(&[0..10], &[]);
        let (mut recreated, mut truncated) = (before.clone(), before.clone());
        assert_eq!(recreated.reconcile(99, Offset(0)..Offset(50)), Some(OffsetReset::Recreated));
        assert_eq!(
            truncated.reconcile(7, Offset(0)..Offset(4)),
            Some(OffsetReset::Truncated { from: Offset(10), to: Offset(4) })
        );
        assert_eq!((recreated.offset(), truncated.offset()), (Offset(0), Offset(4)));
        assert!(recreated.log() != before.log() && truncated.log() != before.log());
    }
}
