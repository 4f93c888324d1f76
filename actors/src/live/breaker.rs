//! The circuit breaker of one call, or of the rules' expressions: their [`Health`], and the pace of probes while it is bad.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use parking_lot::Mutex;

use crate::flow::health::{BROKEN_AFTER_KEYS, Condition, Fault, Health, History, Judgement};

const FIRST_PROBE_GAP_MS: i64 = 50;
const LONGEST_PROBE_GAP_MS: i64 = 1000;

#[derive(Default)]
pub struct CircuitBreaker {
    state: Mutex<State>,
    /// These two follow the state, so that a healthy circuit is known for one without the lock.
    is_open: AtomicBool,
    has_failed: AtomicBool,
    recovered_ms: AtomicI64,
}

#[derive(Default)]
struct State {
    health: Health,
    last_error: Option<String>,
    /// For requests that have not failed before, and for those that have. Neither kind can starve the other.
    probes: [Probes; 2],
}

#[derive(Default, Clone, Copy)]
struct Probes {
    next_ms: i64,
    gap_ms: i64,
}

impl CircuitBreaker {
    #[inline]
    pub fn condition(&self) -> Condition {
        if self.is_open.load(Ordering::SeqCst) { self.state.lock().health.condition() } else { Condition::Up }
    }

    /// `up`, `failing` (too few failures for an outage, and no success since), `down` or `broken`.
    pub fn health(&self) -> &'static str {
        let health = &self.state.lock().health;
        match health.condition() {
            Condition::Up if health.is_failing() => "failing",
            Condition::Up => "up",
            Condition::Down => "down",
            Condition::Broken => "broken",
        }
    }

    pub fn last_error(&self) -> Option<String> {
        self.state.lock().last_error.clone()
    }

    /// Why records wait, if the circuit is open.
    pub fn error(&self) -> Option<String> {
        let error = self.last_error()?;
        match self.condition() {
            Condition::Up => None,
            Condition::Down => Some(format!("an outage, so records wait and only probes go out: {error}")),
            Condition::Broken => Some(format!(
                "{BROKEN_AFTER_KEYS} keys in a row failed, so records wait until one gets through or the rules change: {error}"
            )),
        }
    }

    /// When it last closed, in Unix milliseconds.
    pub fn recovered_ms(&self) -> i64 {
        self.recovered_ms.load(Ordering::Relaxed)
    }

    pub fn has_served_since(&self, us: i64) -> bool {
        self.state.lock().health.has_served_since(us)
    }

    pub fn is_probe_due(&self, has_failed: bool, now_ms: i64) -> bool {
        self.is_open.load(Ordering::SeqCst) && self.state.lock().probes[usize::from(has_failed)].next_ms <= now_ms
    }

    /// Takes the next probe's turn, if that has come.
    pub fn take_probe(&self, has_failed: bool, now_ms: i64) -> bool {
        let mut state = self.state.lock();
        let probes = &mut state.probes[usize::from(has_failed)];
        let is_due = self.is_open.load(Ordering::SeqCst) && probes.next_ms <= now_ms;
        if is_due {
            probes.gap_ms = (2 * probes.gap_ms).clamp(FIRST_PROBE_GAP_MS, LONGEST_PROBE_GAP_MS);
            probes.next_ms = now_ms + probes.gap_ms;
        }
        is_due
    }

    /// Notes the success of something that was sent at `sent_us`.
    #[inline]
    pub fn succeeded(&self, sent_us: i64, now_us: i64) {
        let mut state = self.state.lock();
        state.health.succeeded(sent_us);
        self.has_failed.store(false, Ordering::Relaxed);
        if self.is_open.swap(false, Ordering::SeqCst) {
            state.probes = Default::default();
            self.recovered_ms.store(now_us / 1000 + 1, Ordering::Relaxed);
        }
    }

    /// Whether anything has failed since the last success.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    pub fn failed(&self, history: History, fault: Fault, cause: &str, now_us: i64) -> Judgement {
        let mut state = self.state.lock();
        // One record's refusal does not explain an outage.
        if fault != Fault::Permanent || state.health.condition() != Condition::Down {
            state.last_error = Some(cause.into());
        }
        let judgement = state.health.failed(history, fault, now_us);
        self.has_failed.store(true, Ordering::Relaxed);
        self.is_open.store(state.health.condition() != Condition::Up, Ordering::SeqCst);
        judgement
    }
}
