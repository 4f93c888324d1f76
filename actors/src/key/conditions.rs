//! The [`Conditions`] of a running pipeline.

use std::sync::atomic::Ordering::Relaxed;

use super::RunningCall;
use super::context::Shared;
use crate::enrich::SharedEndpoint;
use crate::enrich::cache::Lookup;
use crate::flow::health::{Condition, Fault, History, Judgement};
use crate::live::ruleset::Ruleset;
use crate::rules::request::Request;
use crate::state::effects::{Circuit, Conditions, Parking, Standing};
use crate::state::index::Cause;

pub(super) struct LiveConditions<'a> {
    pub shared: &'a Shared,
    pub ruleset: &'a Ruleset,
    pub calls: &'a [RunningCall],
}

impl LiveConditions<'_> {
    fn endpoint(&self, call: usize) -> &SharedEndpoint {
        &self.shared.services.endpoints[self.ruleset.calls[call].endpoint]
    }
}

impl Conditions for LiveConditions<'_> {
    fn obstacle(&self, call: usize, standing: Standing) -> Option<Cause> {
        let SharedEndpoint { load, rate, .. } = self.endpoint(call);
        let is_parked = matches!(standing, Standing::Parked | Standing::Admitted);
        if rate.is_held() || (is_parked && self.shared.holds_pending.load(Relaxed)) {
            return Some(Cause::Limit);
        }
        let must_queue = || match standing {
            Standing::New | Standing::Parked => true,
            Standing::Admitted => load.exceeds(2),
            Standing::UnderWay => false,
        };
        match self.ruleset.calls[call].breaker.condition() {
            Condition::Down => Some(Cause::Outage),
            Condition::Broken => Some(Cause::Refusals),
            Condition::Up => (load.has_backlog.load(Relaxed) && must_queue()).then_some(Cause::Limit),
        }
    }

    fn is_cached(&self, call: usize, request: &Request) -> bool {
        let call = &self.ruleset.calls[call].call;
        call.cache.is_some() && self.shared.services.cache.has(&Lookup::new(call, request, 0, false))
    }

    fn is_probe_due(&self, circuit: Circuit, has_failed: bool) -> bool {
        self.ruleset.breaker(circuit).is_probe_due(has_failed, self.shared.services.clock.now_ms())
    }

    fn take_probe(&self, circuit: Circuit, has_failed: bool) -> bool {
        self.ruleset.breaker(circuit).take_probe(has_failed, self.shared.services.clock.now_ms())
    }

    fn recovered_ms(&self, circuit: Circuit) -> i64 {
        self.ruleset.recovered_ms(circuit).max(self.shared.opened_ms)
    }

    fn judge_expression(&self, history: History, cause: &str) -> Judgement {
        self.ruleset.expressions.failed(history, Fault::Permanent, cause, self.shared.services.clock.now_us())
    }

    fn have_expressions_worked_since(&self, us: i64) -> bool {
        self.ruleset.expressions.has_served_since(us)
    }

    fn have_calls_begun(&self) -> bool {
        self.calls.iter().any(|call| call.handle.is_sent())
    }

    fn must_withdraw(&self, call: usize) -> bool {
        let is_crowded = call < self.ruleset.calls.len() && self.endpoint(call).load.exceeds(1);
        if is_crowded {
            self.endpoint(call).load.has_backlog.store(true, Relaxed);
        }
        is_crowded
    }

    fn overlap_window(&self) -> usize {
        let overlapping = (0..self.ruleset.calls.len()).filter(|&call| self.ruleset.calls[call].call.overlap);
        overlapping.map(|call| self.endpoint(call).max_in_flight).sum()
    }

    fn parking(&self) -> Parking {
        if self.ruleset.rules.context.is_finite {
            Parking::Never
        } else if self.shared.services.pending.is_full() {
            Parking::Full
        } else {
            Parking::Allowed
        }
    }
}
