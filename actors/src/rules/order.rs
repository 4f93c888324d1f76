//! Whether a record is newer than its key's latest.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::message::Origin;

/// A Pub/Sub request publishes at most this many messages, which then share one timestamp.
const MAX_TIES: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recency {
    Newer,
    /// It is the latest record itself.
    Latest,
    /// It, or a later record of its partition, was applied before.
    Seen,
    /// It is new here, and older than the latest.
    Older,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HighWaterMarks {
    /// The last record applied from each partition, or without offsets all those of the latest timestamp.
    /// The latest comes last.
    marks: SmallVec<[Origin; 1]>,
}

impl HighWaterMarks {
    /// `again` says that the record comes back on purpose, and so may be from a log that has since been replaced.
    #[inline]
    pub fn place(&self, origin: &Origin, again: bool) -> Recency {
        let Some(latest) = self.marks.last() else { return Recency::Newer };
        let ordered = origin.log != Origin::UNORDERED;
        let same_log = |mark: &Origin| (mark.log, mark.partition) == (origin.log, origin.partition);
        if same_log(latest) && latest.offset == origin.offset {
            return Recency::Latest;
        }
        let covers = |mark: &Origin| if ordered { mark.offset >= origin.offset } else { mark.offset == origin.offset };
        if self.marks.iter().any(|mark| same_log(mark) && covers(mark)) {
            return Recency::Seen;
        }
        let follows = ordered && latest.partition == origin.partition && (same_log(latest) || !again);
        // On a tie the later arrival wins, and what comes again arrived before.
        let later = origin.timestamp_us > latest.timestamp_us || (origin.timestamp_us == latest.timestamp_us && !again);
        if follows || later { Recency::Newer } else { Recency::Older }
    }

    #[inline]
    pub fn advance(&mut self, origin: Origin) {
        let ordered = origin.log != Origin::UNORDERED;
        if let [only] = self.marks.as_mut_slice()
            && ordered
            && only.partition == origin.partition
        {
            *only = origin;
            return;
        }
        self.marks.retain(|mark| match ordered {
            true => mark.partition != origin.partition && mark.log != Origin::UNORDERED,
            false => mark.timestamp_us == origin.timestamp_us && mark.offset != origin.offset,
        });
        if !ordered && self.marks.len() >= MAX_TIES {
            self.marks.remove(0);
        }
        self.marks.push(origin);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(log: u64, partition: i32, offset: i64, timestamp_us: i64) -> Origin {
        Origin { log, partition, offset, timestamp_us }
    }

    fn after(origins: &[Origin]) -> HighWaterMarks {
        let mut order = HighWaterMarks::default();
        origins.iter().for_each(|&origin| order.advance(origin));
        order
    }

    #[test]
    fn offsets_decide_within_a_partition_and_time_across_them() {
        let order = after(&[at(1, 0, 5, 100), at(1, 1, 9, 200)]);
        assert_eq!(order.place(&at(1, 1, 10, 50), false), Recency::Newer);
        assert_eq!(order.place(&at(1, 1, 9, 200), false), Recency::Latest);
        assert_eq!(order.place(&at(1, 0, 5, 900), false), Recency::Seen);
        assert_eq!(order.place(&at(1, 0, 6, 199), false), Recency::Older);
        assert_eq!(order.place(&at(1, 0, 6, 200), false), Recency::Newer);
    }

    #[test]
    fn a_new_log_starts_over_but_its_predecessor_cannot_come_back() {
        assert_eq!(after(&[at(1, 0, 5, 100)]).place(&at(2, 0, 0, 50), false), Recency::Newer);
        assert_eq!(after(&[at(2, 0, 0, 200)]).place(&at(1, 0, 5, 100), true), Recency::Older);
    }

    #[test]
    fn a_redelivery_with_an_equal_timestamp_is_recognised() {
        let order = after(&[at(0, 0, 77, 99), at(0, 0, 31, 100), at(0, 0, 12, 100)]);
        assert_eq!(order.place(&at(0, 0, 31, 100), false), Recency::Seen);
        assert_eq!(order.place(&at(0, 0, 12, 100), false), Recency::Latest);
        assert_eq!(order.place(&at(0, 0, 77, 99), false), Recency::Older);
        assert_eq!(order.place(&at(0, 0, 5, 100), false), Recency::Newer);
    }
}
