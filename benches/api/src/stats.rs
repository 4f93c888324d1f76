//! What the API saw of its callers.

use std::cell::RefCell;
use std::time::Instant;

use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Stats {
    /// Calls that were served; a batch is one.
    calls: u64,
    /// Those of them that went to `/is_prime`.
    prime_calls: u64,
    /// Calls that were answered 429.
    refused: u64,
    in_flight: u64,
    peak_in_flight: u64,
    /// Calls served in each second, counted from the first call.
    per_second: Vec<u64>,
    #[serde(skip)]
    first_call: Option<Instant>,
}

/// Counts a call as in flight until it is answered or its caller hangs up.
pub struct InFlight<'a>(&'a RefCell<Stats>);

impl<'a> InFlight<'a> {
    pub fn admit(cell: &'a RefCell<Stats>, path: &str, capacity: Option<u64>) -> Option<Self> {
        let mut stats = cell.borrow_mut();
        if capacity.is_some_and(|capacity| stats.in_flight >= capacity) {
            stats.refused += 1;
            return None;
        }
        stats.calls += 1;
        stats.prime_calls += u64::from(path == "/is_prime");
        stats.in_flight += 1;
        stats.peak_in_flight = stats.peak_in_flight.max(stats.in_flight);
        let second = stats.first_call.get_or_insert_with(Instant::now).elapsed().as_secs() as usize;
        stats.per_second.resize(second + 1, 0);
        stats.per_second[second] += 1;
        Some(Self(cell))
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.borrow_mut().in_flight -= 1;
    }
}
