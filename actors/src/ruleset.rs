//! One version of the rules in force, with what is learnt while it runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::enrich::breaker::CircuitBreaker;
use crate::flow::health::{BROKEN_AFTER_KEYS, Streak};
use crate::metrics::{CallMetrics, Metrics};
use crate::rules::Rules;
use crate::rules::call::Call;

pub struct Ruleset {
    pub rules: Rules,
    /// In the order of `rules.calls`.
    pub calls: Vec<Arc<LiveCall>>,
    pub breaker: Breaker,
}

pub struct LiveCall {
    pub call: Arc<Call>,
    /// An index into the endpoints, by name.
    pub endpoint: usize,
    pub breaker: Arc<CircuitBreaker>,
    pub metrics: CallMetrics,
    /// Follows the size of what is kept of its replies, slowly, so that one large reply does not close the budget.
    reply_bytes: AtomicUsize,
}

impl LiveCall {
    #[inline]
    pub fn note_reply(&self, bytes: usize) {
        // Small replies, and steady ones, leave a line that all threads share unwritten.
        let typical = self.reply_bytes.load(Ordering::Relaxed);
        if bytes.abs_diff(typical) >= 1024 {
            self.reply_bytes.store(typical - typical / 32 + bytes / 32, Ordering::Relaxed);
        }
    }
}

impl Ruleset {
    /// A call that `before` has too keeps its health.
    pub fn new(rules: Rules, endpoints: &[String], before: Option<&Self>, metrics: &Metrics) -> Self {
        let live = |call: &Arc<Call>| {
            let is_same = |old: &&Arc<LiveCall>| old.call.name == call.name && old.call.definition == call.definition;
            let kept = before.and_then(|before| before.calls.iter().find(is_same));
            Arc::new(LiveCall {
                call: call.clone(),
                endpoint: endpoints
                    .iter()
                    .position(|name| *name == call.endpoint)
                    .expect("the rules were compiled against these"),
                breaker: kept.map(|kept| kept.breaker.clone()).unwrap_or_default(),
                metrics: metrics.of_call(&call.name),
                reply_bytes: kept.map_or(0, |kept| kept.reply_bytes.load(Ordering::Relaxed)).into(),
            })
        };
        Self { calls: rules.calls.iter().map(live).collect(), rules, breaker: Breaker::default() }
    }

    /// The bytes that one record's results are expected to take.
    pub fn reply_bytes(&self) -> usize {
        self.calls.iter().map(|live| live.reply_bytes.load(Ordering::Relaxed)).sum()
    }

    /// Counts records that reused every result.
    pub fn count_reused(&self, records: u64) {
        self.calls.iter().filter(|_| records > 0).for_each(|live| _ = live.metrics.unchanged.inc_by(records));
    }

    /// Counts one record's calls that were not made, with a bit for each call.
    #[inline]
    pub fn count_avoided(&self, reused: u64, ruled_out: u64) {
        for (index, live) in self.calls.iter().enumerate() {
            for (bits, counter) in [(reused, &live.metrics.unchanged), (ruled_out, &live.metrics.ruled_out)] {
                if bits & (1 << index) != 0 {
                    counter.inc();
                }
            }
        }
    }
}

/// Holds records back instead of killing them, once expressions have failed for many keys in a row.
#[derive(Default)]
pub struct Breaker {
    /// Lets a record that succeeds pass without the lock.
    has_failures: AtomicBool,
    /// With the cause of the latest failure.
    streak: Mutex<(Streak, String)>,
    released: watch::Sender<()>,
    probed: Mutex<Option<Instant>>,
}

impl Breaker {
    /// `None` if the record may die of `cause`. Otherwise it must wait, until the receiver sees a change.
    pub fn hold(&self, key: u64, cause: &str) -> Option<watch::Receiver<()>> {
        let mut streak = self.streak.lock();
        self.has_failures.store(true, Ordering::Relaxed);
        cause.clone_into(&mut streak.1);
        (!streak.0.admits(key)).then(|| self.released.subscribe())
    }

    #[inline]
    pub fn got_through(&self) {
        if self.has_failures.load(Ordering::Relaxed) {
            let mut streak = self.streak.lock();
            self.has_failures.store(false, Ordering::Relaxed);
            streak.0.reset();
            self.released.send_replace(());
        }
    }

    /// True at most once a second.
    pub fn may_probe(&self) -> bool {
        let mut probed = self.probed.lock();
        probed.take_if(|at| at.elapsed().as_secs() > 0);
        probed.is_none().then(|| *probed = Some(Instant::now())).is_some()
    }

    /// Why records wait, if any do.
    pub fn complaint(&self) -> Option<String> {
        let streak = self.streak.lock();
        (streak.0.is_broken() && self.released.receiver_count() > 0).then(|| {
            format!("{BROKEN_AFTER_KEYS} keys in a row failed, so records wait until one gets through or the rules change: {}", streak.1)
        })
    }
}
