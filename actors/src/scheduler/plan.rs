//! Which keys of a lane may be woken now, and whose room they take.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use crate::enrich::SharedEndpoint;
use crate::flow::health::Condition;
use crate::live::ruleset::Ruleset;
use crate::services::Services;
use crate::state::effects::Circuit;
use crate::state::index::{Cause, Lane};

/// An endpoint's queue in memory holds about this much of its work.
const QUEUED_FOR: Duration = Duration::from_millis(500);

/// What woken keys share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Pool {
    /// They need no endpoint, or none that is known.
    Free,
    /// The room in the queue of the endpoint with this index.
    Live(usize),
    /// What live changes leave of that.
    Background(usize),
    /// What is left of every endpoint's.
    Backfill,
    /// The next probe of the call with this index, or of the expressions, by a request that has or has not failed.
    Probe(Option<usize>, bool),
}

pub(super) struct Route {
    pub pool: Pool,
    /// The lane's keys need not wait until they are due.
    pub ignores_time: bool,
    /// Whatever failed before this Unix millisecond is due at once.
    pub recovered_ms: i64,
}

/// `None` if nothing of the lane can be tried now.
pub(super) fn route(lane: &Lane, ruleset: &Ruleset, services: &Services, now_ms: i64) -> Option<Route> {
    let call = ruleset.calls.iter().position(|live| live.call.name == lane.call);
    let circuit = if lane.cause == Cause::Rules { Some(Circuit::Expressions) } else { call.map(Circuit::Call) };
    let recovered_ms = circuit.map_or(ruleset.since_ms, |circuit| ruleset.recovered_ms(circuit));
    let on_time = |pool| Some(Route { pool, ignores_time: false, recovered_ms });
    let Some(circuit) = circuit else {
        return on_time(if lane.cause == Cause::Backfill { Pool::Backfill } else { Pool::Free });
    };

    let is_up = |circuit| ruleset.breaker(circuit).condition() == Condition::Up;
    let usable =
        std::iter::successors(call, |&call| ruleset.calls[call].call.fallback).find(|&call| is_up(Circuit::Call(call)));
    match usable.or(call).map(|call| ruleset.calls[call].endpoint) {
        None if is_up(circuit) => return on_time(Pool::Free),
        Some(endpoint) if services.endpoints[endpoint].rate.is_held() => return None,
        Some(endpoint) if usable.is_some() && lane.cause.is_background() => return on_time(Pool::Background(endpoint)),
        Some(endpoint) if usable.is_some() => return on_time(Pool::Live(endpoint)),
        _ => {}
    }
    let (breaker, has_failed) =
        (ruleset.breaker(circuit), matches!(lane.cause, Cause::Retry | Cause::Rules | Cause::Background));
    let ignores_time = has_failed && breaker.condition() == Condition::Down;
    breaker.is_probe_due(has_failed, now_ms).then_some(Route {
        pool: Pool::Probe(call, has_failed),
        ignores_time,
        recovered_ms,
    })
}

/// Follows how fast one endpoint takes requests.
pub(super) struct Throughput {
    per_second: f64,
    sent: u64,
    at: Instant,
}

impl Throughput {
    pub fn new() -> Self {
        Self { per_second: 0.0, sent: 0, at: Instant::now() }
    }

    /// Sets how many requests may wait in memory for the endpoint with this index, and returns how many more keys that
    /// leaves room for.
    pub fn update(&mut self, index: usize, ruleset: &Ruleset, services: &Services) -> usize {
        let SharedEndpoint { load, limiter, .. } = &*services.endpoints[index];
        let (sent, elapsed) = (load.sent.load(Relaxed), self.at.elapsed().as_secs_f64());
        if elapsed > 0.0 {
            let weight = (elapsed / QUEUED_FOR.as_secs_f64()).min(1.0);
            self.per_second += weight * ((sent - self.sent) as f64 / elapsed - self.per_second);
            (self.sent, self.at) = (sent, Instant::now());
        }
        let calls = ruleset.calls.iter().filter(|live| live.endpoint == index);
        let batch = calls.filter_map(|live| Some(live.call.batch.as_ref()?.max_items)).max().unwrap_or(1);
        let (in_flight, concurrency) = limiter.load();
        let paced = (self.per_second * QUEUED_FOR.as_secs_f64()) as usize;
        let target = paced.max(concurrency.saturating_mul(batch)).min(2 * services.settings.limits.max_records);
        load.target.store(target, Relaxed);
        let room = (target + concurrency.saturating_sub(in_flight)).saturating_sub(load.queued.load(Relaxed));
        room.div_ceil(load.per_record.load(Relaxed).max(1)).saturating_sub(services.waking.get())
    }
}
