//! What all threads share of one endpoint.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::limiter::Limiter;
use super::rate_limiter::RateLimiter;
use crate::port::{Clock, Store};
use crate::rules::expr::{Compiler, Expr, Root};
use crate::rules::spec::Invalid;
use crate::settings::Endpoint;
use crate::status::blockers::Blockers;

pub struct SharedEndpoint {
    pub name: String,
    pub max_in_flight: usize,
    pub limiter: Arc<Limiter>,
    pub rate: RateLimiter,
    pub load: Arc<Load>,
    pub(super) timeout: Duration,
    /// What a reply cost.
    pub(super) cost: Option<Expr>,
}

/// How busy an endpoint is. Keys and the Scheduler decide by it what waits in memory, and what in the store.
#[derive(Debug, Default)]
pub struct Load {
    /// The requests that wait in memory, and those that have ever left the queue to be sent.
    pub queued: AtomicUsize,
    pub sent: AtomicU64,
    /// How many may wait in memory: what the endpoint takes in about half a second. The Scheduler sets it.
    pub target: AtomicUsize,
    /// Records wait in the store for room here, so a new one goes behind them.
    pub has_backlog: AtomicBool,
    /// How many requests a record has lately made at once.
    pub per_record: AtomicUsize,
}

impl Load {
    /// Whether more than this many times the target is queued.
    pub fn exceeds(&self, times: usize) -> bool {
        self.queued.load(Relaxed) > times * self.target.load(Relaxed)
    }

    #[inline]
    pub fn note_record(&self, requests: usize) {
        let before = self.per_record.load(Relaxed);
        if before != requests {
            self.per_record.store((3 * before + requests + 3 * usize::from(requests > before)) / 4, Relaxed);
        }
    }
}

pub fn compile_cost(name: &str, endpoint: &Endpoint) -> Result<Option<Expr>, Invalid> {
    let invalid = |at, message: String| Invalid::new(&["endpoints", name, at], message);
    match &endpoint.cost {
        Some(cost) => {
            Compiler::default().compile(cost, &[Root::Response]).map(Some).map_err(|error| invalid("cost", error))
        }
        None if endpoint.cost_limit.is_empty() => Ok(None),
        None => Err(invalid("cost_limit", "needs `cost`, an expression for what a reply cost".into())),
    }
}

impl SharedEndpoint {
    pub fn new(
        name: &str,
        endpoint: &Endpoint,
        threads: usize,
        store: Arc<dyn Store>,
        blockers: Blockers,
        clock: Clock,
    ) -> Result<Self, Invalid> {
        Ok(Self {
            name: name.into(),
            max_in_flight: endpoint.max_in_flight,
            limiter: Arc::new(Limiter::new(endpoint.max_in_flight, threads)),
            rate: RateLimiter::new(name, endpoint, store, blockers, clock),
            load: Arc::new(Load { target: endpoint.max_in_flight.into(), ..Load::default() }),
            timeout: endpoint.timeout,
            cost: compile_cost(name, endpoint)?,
        })
    }
}
