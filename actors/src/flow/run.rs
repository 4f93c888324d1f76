//! Telling, without a key's state, that a record only repeats the one before it.

use crate::rules::message::Origin;

/// A key's latest records, while they follow each other in one partition and have one fingerprint.
///
/// Once the key has settled on one of them, each later one can only be `unchanged`.
#[derive(Debug, Clone, Copy)]
pub struct Run {
    fingerprint: u64,
    last: Origin,
    /// The serial of its first record.
    since: u64,
    is_settled: bool,
}

impl Run {
    pub fn begin(fingerprint: u64, origin: Origin, sequence: u64) -> Self {
        Self { fingerprint, last: origin, since: sequence, is_settled: false }
    }

    /// Takes a record in, if it belongs. A run that began before serial `rules_since` ran under other rules.
    #[inline]
    pub fn extend(&mut self, fingerprint: u64, origin: Origin, rules_since: u64) -> bool {
        let follows = origin.log != Origin::UNORDERED
            && (origin.log, origin.partition) == (self.last.log, self.last.partition)
            && origin.offset > self.last.offset;
        let belongs = follows && fingerprint == self.fingerprint && self.since >= rules_since;
        if belongs {
            self.last = origin;
        }
        belongs
    }

    /// Notes that the key has settled on record `sequence`.
    pub fn settle(&mut self, sequence: u64) {
        self.is_settled |= sequence >= self.since;
    }

    pub fn is_settled(&self) -> bool {
        self.is_settled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_takes_only_later_records_of_its_fingerprint_partition_and_rules() {
        let at = |log, partition, offset| Origin { log, partition, offset, timestamp_us: 0 };
        let mut run = Run::begin(7, at(1, 0, 10), 100);
        assert!(run.extend(7, at(1, 0, 12), 100));
        for (fingerprint, origin, rules_since) in [
            (8, at(1, 0, 13), 0),
            (7, at(1, 0, 12), 0),
            (7, at(1, 1, 13), 0),
            (7, at(2, 0, 13), 0),
            (7, at(1, 0, 13), 101),
        ] {
            assert!(!run.extend(fingerprint, origin, rules_since), "{fingerprint} {origin:?} {rules_since}");
        }
        assert!(!Run::begin(7, at(Origin::UNORDERED, 0, 1), 0).extend(7, at(Origin::UNORDERED, 0, 2), 0));

        run.settle(99);
        assert!(!run.is_settled(), "that record came before the run");
        run.settle(101);
        assert!(run.is_settled());
    }
}
