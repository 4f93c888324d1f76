//! One call's [`Health`], shared by all threads, and the probes that go out while it is bad.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::blockers::backoff;
use crate::flow::health::{BROKEN_AFTER_KEYS, Condition, Fault, Health, RetryState};

const LONGEST_PROBE_GAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct CircuitBreaker {
    state: Mutex<State>,
    /// Follows the state, so that a healthy call is known for one without the lock.
    is_ailing: AtomicBool,
    /// Requests that wait for a turn. Those never tried go newest first, so that a run of poison records is passed.
    untried: Notify,
    tried: Notify,
}

#[derive(Default)]
struct State {
    health: Health,
    last_error: Option<String>,
    is_probing: bool,
}

impl CircuitBreaker {
    pub fn condition(&self) -> Condition {
        if self.is_ailing.load(Ordering::SeqCst) { self.state.lock().health.condition() } else { Condition::Up }
    }

    pub fn last_error(&self) -> Option<String> {
        self.state.lock().last_error.clone()
    }

    /// Why records wait, if they do.
    pub fn complaint(&self) -> Option<String> {
        let error = self.last_error()?;
        match self.condition() {
            Condition::Up => None,
            Condition::Down => Some(format!("an outage, so records wait and only probes go out: {error}")),
            Condition::Broken => Some(format!(
                "{BROKEN_AFTER_KEYS} keys in a row were refused, so records wait until one gets through or the rules change: {error}"
            )),
        }
    }

    /// Returns at once while the call is up. Otherwise it waits for a turn to probe, and then returns true.
    pub async fn turn(&self, retry: &RetryState) -> bool {
        if self.condition() == Condition::Up {
            return false;
        }
        // Made before the second look, so that a recovery in between is not missed.
        let notified = if retry.is_untried() { self.untried.notified() } else { self.tried.notified() };
        if self.condition() != Condition::Up {
            notified.await;
        }
        self.condition() != Condition::Up
    }

    pub fn send(&self) -> u64 {
        self.state.lock().health.send()
    }

    pub fn succeeded(&self, sent_at: u64) {
        let mut state = self.state.lock();
        let was = state.health.condition();
        state.health.succeeded(sent_at);
        if was != Condition::Up {
            self.is_ailing.store(false, Ordering::SeqCst);
            self.untried.notify_waiters();
            self.tried.notify_waiters();
        }
    }

    /// Tells whether the request dies of it.
    pub fn failed(self: &Arc<Self>, retry: &mut RetryState, fault: Fault, cause: &str) -> bool {
        let mut state = self.state.lock();
        state.last_error = Some(cause.into());
        let dies = state.health.failed(retry, fault);
        let is_ailing = state.health.condition() != Condition::Up;
        self.is_ailing.store(is_ailing, Ordering::SeqCst);
        if is_ailing && !std::mem::replace(&mut state.is_probing, true) {
            actix::spawn(Self::pace_probes(Arc::downgrade(self)));
        }
        dies
    }

    async fn pace_probes(breaker: std::sync::Weak<Self>) {
        for gap in backoff(LONGEST_PROBE_GAP) {
            tokio::time::sleep(gap).await;
            let Some(breaker) = breaker.upgrade() else { return };
            let mut state = breaker.state.lock();
            if state.health.condition() == Condition::Up {
                state.is_probing = false;
                return;
            }
            breaker.untried.notify_last();
            breaker.tried.notify_one();
        }
    }
}
