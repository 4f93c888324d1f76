//! One version of the rules in force, with what is learnt while it runs. Control makes it, and the others hold it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::breaker::CircuitBreaker;
use crate::rules::Rules;
use crate::rules::call::Call;
use crate::state::effects::Circuit;
use crate::status::metrics::{CallMetrics, Metrics};

const SMALL_REPLY_BYTES: usize = 1024;

pub struct Ruleset {
    pub rules: Rules,
    /// In the order of `rules.calls`.
    pub calls: Vec<Arc<LiveCall>>,
    /// Holds records back instead of killing them, once expressions have failed for many keys in a row.
    pub expressions: CircuitBreaker,
    /// When this instance took it up, in Unix milliseconds.
    pub since_ms: i64,
}

pub struct LiveCall {
    pub call: Arc<Call>,
    /// An index into the endpoints, by name.
    pub endpoint: usize,
    pub breaker: Arc<CircuitBreaker>,
    pub metrics: CallMetrics,
    /// The size of the smallest batch that the API has found too large.
    pub too_large_bytes: AtomicUsize,
    /// Follows the size of what is kept of its replies, slowly, so that one large reply does not close the budget.
    reply_bytes: AtomicUsize,
    /// Follows the size of its whole replies, and rises fast: it holds further requests back. 0 while they are small.
    wire_bytes: AtomicUsize,
}

impl LiveCall {
    #[inline]
    pub fn wire_bytes(&self) -> usize {
        self.wire_bytes.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn note_wire_bytes(&self, bytes: usize) {
        let (typical, bytes) = (self.wire_bytes(), if bytes < SMALL_REPLY_BYTES { 0 } else { bytes });
        if bytes != typical {
            let next = if bytes > typical { typical.midpoint(bytes) } else { typical - (typical - bytes).div_ceil(16) };
            self.wire_bytes.store(next, Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn note_reply(&self, bytes: usize) {
        // Small replies, and steady ones, leave a line that all threads share unwritten.
        let typical = self.reply_bytes.load(Ordering::Relaxed);
        if bytes.abs_diff(typical) >= SMALL_REPLY_BYTES {
            self.reply_bytes.store(typical - typical / 32 + bytes / 32, Ordering::Relaxed);
        }
    }
}

impl Ruleset {
    /// A call that `before` has too keeps its health.
    pub fn new(rules: Rules, before: Option<&Self>, metrics: &Metrics, now_ms: i64) -> Self {
        let live = |call: &Arc<Call>| {
            let is_same = |old: &&Arc<LiveCall>| old.call.name == call.name && old.call.definition == call.definition;
            let kept = before.and_then(|before| before.calls.iter().find(is_same));
            Arc::new(LiveCall {
                call: call.clone(),
                endpoint: rules.context.endpoints.keys().take_while(|name| **name != call.endpoint).count(),
                breaker: kept.map(|kept| kept.breaker.clone()).unwrap_or_default(),
                metrics: metrics.of_call(&call.name),
                too_large_bytes: usize::MAX.into(),
                reply_bytes: kept.map_or(0, |kept| kept.reply_bytes.load(Ordering::Relaxed)).into(),
                wire_bytes: kept.map_or(0, |kept| kept.wire_bytes()).into(),
            })
        };
        let calls = rules.calls.iter().map(live).collect();
        Self { calls, rules, expressions: CircuitBreaker::default(), since_ms: now_ms }
    }

    pub fn breaker(&self, circuit: Circuit) -> &CircuitBreaker {
        match circuit {
            Circuit::Call(index) => &self.calls[index].breaker,
            Circuit::Expressions => &self.expressions,
        }
    }

    /// Whatever failed before this Unix millisecond is due at once: the circuit has closed, or the rules are new.
    pub fn recovered_ms(&self, circuit: Circuit) -> i64 {
        self.breaker(circuit).recovered_ms().max(self.since_ms)
    }

    /// The bytes that one record's results are expected to take.
    pub fn reply_bytes(&self) -> usize {
        self.calls.iter().map(|live| live.reply_bytes.load(Ordering::Relaxed)).sum()
    }

    pub fn count_superseded(&self, records: u64) {
        for live in self.calls.iter().filter(|live| records > 0 && !live.call.is_fallback) {
            live.metrics.superseded.inc_by(records);
        }
    }

    /// Counts the calls that `records` did not make, with a bit for each call.
    #[inline]
    pub fn count_avoided(&self, records: u64, reused: u64, ruled_out: u64) {
        for (index, live) in self.calls.iter().enumerate().filter(|(_, live)| records > 0 && !live.call.is_fallback) {
            for (bits, counter) in [(reused, &live.metrics.unchanged), (ruled_out, &live.metrics.ruled_out)] {
                if bits & (1 << index) != 0 {
                    counter.inc_by(records);
                }
            }
        }
    }
}
