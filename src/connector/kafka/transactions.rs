//! Notices a producer's open transaction, past which a reader gets nothing, not even other producers' records.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sluicebox_actors::port::{Offset, Offsets, Partition};

use super::fetch_size::Bounds;

/// Producers that are well commit sooner.
const NAMED_AFTER: Duration = Duration::from_secs(3);

/// For each partition that is held: at which offset, and since when.
#[derive(Default)]
pub struct OpenTransactions(BTreeMap<Partition, (Offset, Instant)>);

impl OpenTransactions {
    /// The cause for a blocker, if there is one. `next` is how far each partition has been read.
    pub fn update(&mut self, bounds: &BTreeMap<Partition, Bounds>, next: &Offsets, now: Instant) -> Option<String> {
        let is_held = |(partition, bounds): &(&Partition, &Bounds)| {
            (Offset::FIRST..bounds.end).contains(&bounds.stable)
                && next.get(partition).is_some_and(|&next| next >= bounds.stable)
        };
        let since = |(&partition, bounds): (&Partition, &Bounds)| {
            let known = self.0.get(&partition).filter(|(offset, _)| *offset == bounds.stable);
            (partition, known.copied().unwrap_or((bounds.stable, now)))
        };
        self.0 = bounds.iter().filter(is_held).map(since).collect();
        let (partition, &(offset, since)) = self.0.iter().min_by_key(|(_, (_, since))| *since)?;
        (now - since >= NAMED_AFTER).then(|| {
            format!(
                "a producer's open transaction holds partition {partition} at offset {offset}, with {} offsets behind \
                 it; reading goes on when it commits, aborts or reaches its `transaction.timeout.ms`",
                bounds[partition].end.since(offset)
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_transaction_that_lasts_and_that_the_reader_has_reached_is_named() {
        let (mut open, start) = (OpenTransactions::default(), Instant::now());
        let mut is_named = |second, stable, next| {
            let bounds = BTreeMap::from([(Partition(0), Bounds { stable: Offset(stable), end: Offset(10) })]);
            open.update(&bounds, &Offsets::from([(Partition(0), Offset(next))]), start + Duration::from_secs(second))
                .is_some()
        };
        assert_eq!([is_named(0, 5, 1), is_named(9, 5, 1), is_named(10, 5, 5), is_named(14, 7, 7)], [false; 4]);
        assert_eq!([is_named(17, 7, 7), is_named(18, 10, 10)], [true, false]);
    }
}
