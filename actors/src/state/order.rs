//! Whether a record is newer than its key's latest.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::rules::message::Origin;

/// A Pub/Sub request publishes at most this many messages, which then share one timestamp.
const MAX_TIES: usize = 1000;
/// A timestamp that is further ahead of our clock than this comes from a wrong clock.
const MAX_SKEW_US: i64 = 2_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recency {
    Newer,
    /// It has the latest record's timestamp, in another partition. It counts as newer, since it arrived later.
    Tied,
    /// It is the latest record itself.
    Latest,
    /// It, or a later record of its partition, was accepted before.
    Seen,
    /// It is new here, and older than the latest.
    Older,
}

/// The last record that a key accepted from each partition, or without offsets all those of the latest timestamp. The
/// latest comes last.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HighWaterMarks {
    /// The control document stores it under this name.
    pub(super) marks: SmallVec<[Origin; 1]>,
}

/// The time that orders a record which arrives at `now_us`. One from the future counts as of its arrival, or it would
/// make its key's next records late until that time had come.
fn ordering_time(origin: &Origin, now_us: i64) -> i64 {
    let is_from_future = origin.log != Origin::UNORDERED && origin.timestamp_us > now_us.saturating_add(MAX_SKEW_US);
    if is_from_future { now_us } else { origin.timestamp_us }
}

impl HighWaterMarks {
    pub fn len(&self) -> usize {
        self.marks.len()
    }

    pub fn is_empty(&self) -> bool {
        self.marks.is_empty()
    }

    pub fn is_latest(&self, origin: &Origin) -> bool {
        self.marks.last().is_some_and(|latest| same_partition(latest, origin) && latest.offset == origin.offset)
    }

    /// Whether the record, or a later one of its partition, was accepted.
    pub fn covers(&self, origin: &Origin) -> bool {
        let is_ordered = origin.log != Origin::UNORDERED;
        let covers = |mark: &Origin| mark.offset == origin.offset || (is_ordered && mark.offset > origin.offset);
        self.marks.iter().any(|mark| same_partition(mark, origin) && covers(mark))
    }

    /// `again` says that the record comes back on purpose, and so arrived before the latest.
    #[inline]
    pub fn recency(&self, origin: &Origin, again: bool, now_us: i64) -> Recency {
        let Some(latest) = self.marks.last() else { return Recency::Newer };
        if self.is_latest(origin) {
            return Recency::Latest;
        }
        if self.covers(origin) {
            return Recency::Seen;
        }
        // Offsets say nothing across logs: a topic that was made again may hold the same history.
        if origin.log != Origin::UNORDERED && same_partition(latest, origin) {
            return Recency::Newer;
        }
        // Format 1 stored timestamps from the future as they were.
        if ordering_time(latest, now_us) != latest.timestamp_us && !again {
            return Recency::Newer;
        }
        match ordering_time(origin, now_us).cmp(&latest.timestamp_us) {
            std::cmp::Ordering::Greater => Recency::Newer,
            std::cmp::Ordering::Equal if !again && origin.partition != latest.partition => Recency::Tied,
            std::cmp::Ordering::Equal if !again => Recency::Newer,
            _ => Recency::Older,
        }
    }

    /// Makes the record that arrived at `arrived_us` the latest.
    #[inline]
    pub fn advance(&mut self, origin: Origin, arrived_us: i64) {
        let origin = Origin { timestamp_us: ordering_time(&origin, arrived_us), ..origin };
        let is_ordered = origin.log != Origin::UNORDERED;
        if let [only] = self.marks.as_mut_slice()
            && is_ordered
            && only.partition == origin.partition
        {
            *only = origin;
            return;
        }
        self.marks.retain(|mark| match is_ordered {
            true => mark.partition != origin.partition && mark.log != Origin::UNORDERED,
            false => mark.timestamp_us == origin.timestamp_us && mark.offset != origin.offset,
        });
        if !is_ordered && self.marks.len() >= MAX_TIES {
            self.marks.remove(0);
        }
        self.marks.push(origin);
    }
}

fn same_partition(one: &Origin, other: &Origin) -> bool {
    (one.log, one.partition) == (other.log, other.partition)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::message::{Offset, Partition};

    const NOW: i64 = 1000;

    fn at(log: u64, partition: i32, offset: i64, timestamp_us: i64) -> Origin {
        Origin { log, partition: Partition(partition), offset: Offset(offset), timestamp_us }
    }

    fn after(origins: &[Origin]) -> HighWaterMarks {
        let mut marks = HighWaterMarks::default();
        origins.iter().for_each(|&origin| marks.advance(origin, NOW));
        marks
    }

    #[test]
    fn offsets_decide_within_a_partition_and_time_across_them() {
        let marks = after(&[at(1, 0, 5, 100), at(1, 1, 9, 200)]);
        assert_eq!(marks.recency(&at(1, 1, 10, 50), false, NOW), Recency::Newer);
        assert_eq!(marks.recency(&at(1, 1, 9, 200), false, NOW), Recency::Latest);
        assert_eq!(marks.recency(&at(1, 0, 5, 900), false, NOW), Recency::Seen);
        assert_eq!(marks.recency(&at(1, 0, 6, 199), false, NOW), Recency::Older);
        assert_eq!(marks.recency(&at(1, 0, 6, 200), false, NOW), Recency::Tied);
    }

    #[test]
    fn time_decides_across_logs() {
        let marks = after(&[at(1, 0, 5, 100)]);
        assert_eq!(marks.recency(&at(2, 0, 0, 50), false, NOW), Recency::Older);
        assert_eq!(marks.recency(&at(2, 0, 0, 150), false, NOW), Recency::Newer);
        assert_eq!(after(&[at(2, 0, 0, 200)]).recency(&at(1, 0, 5, 100), true, NOW), Recency::Older);
    }

    #[test]
    fn a_timestamp_from_the_future_freezes_nothing() {
        let future = at(1, 0, 5, 3_000_000_000);
        for marks in [after(&[future]), HighWaterMarks { marks: [future].into() }] {
            assert_eq!(marks.recency(&at(1, 1, 0, NOW + 1), false, NOW + 1), Recency::Newer);
        }
    }

    #[test]
    fn a_redelivery_with_an_equal_timestamp_is_recognised() {
        let marks = after(&[at(0, 0, 77, 99), at(0, 0, 31, 100), at(0, 0, 12, 100)]);
        assert_eq!(marks.recency(&at(0, 0, 31, 100), false, NOW), Recency::Seen);
        assert_eq!(marks.recency(&at(0, 0, 12, 100), false, NOW), Recency::Latest);
        assert_eq!(marks.recency(&at(0, 0, 77, 99), false, NOW), Recency::Older);
        assert_eq!(marks.recency(&at(0, 0, 5, 100), false, NOW), Recency::Newer);
    }
}
