//! When an endpoint may next be called: its rate limits, and `Retry-After`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::blockers::Blockers;
use crate::flow::rate::RateLimit;
use crate::port::Store;

/// A mistaken header must not stop the pipeline for days.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

pub struct RateLimiter {
    /// Names the endpoint.
    name: String,
    /// Longest period first: a short window's share is used as soon as it is taken.
    allowances: Vec<(RateLimit, Mutex<Allowance>)>,
    waiting: AtomicU64,
    hold: parking_lot::Mutex<Option<(Instant, String)>>,
    store: Arc<dyn Store>,
    blockers: Blockers,
}

/// What this instance has taken of a limit's current window.
struct Allowance {
    calls: u64,
    until: Instant,
    /// The store has no more to give before `until`.
    is_last: bool,
}

impl RateLimiter {
    pub fn new(name: &str, limits: &[RateLimit], store: Arc<dyn Store>, blockers: Blockers) -> Self {
        let mut limits = limits.to_vec();
        limits.sort_by_key(|limit| std::cmp::Reverse(limit.window().length));
        let empty = |limit| (limit, Mutex::new(Allowance { calls: 0, until: Instant::now(), is_last: false }));
        let allowances = limits.into_iter().map(empty).collect();
        Self { name: name.into(), allowances, waiting: AtomicU64::new(0), hold: None.into(), store, blockers }
    }

    pub fn retry_after(&self, delay: Duration) {
        self.hold_until(Instant::now() + delay.min(LONGEST_RETRY_AFTER), "the API sent Retry-After".into());
    }

    fn hold_until(&self, until: Instant, cause: String) {
        let mut hold = self.hold.lock();
        if hold.as_ref().is_none_or(|(held, _)| *held < until) {
            *hold = Some((until, cause));
        }
    }

    /// Why calls wait, if it is for longer than a second.
    pub fn complaint(&self) -> Option<String> {
        let (until, cause) = self.hold.lock().clone()?;
        let left = until.saturating_duration_since(Instant::now()).as_secs();
        (left > 0).then(|| format!("{cause}; calls go on in {left} s"))
    }

    pub fn is_free(&self) -> bool {
        self.allowances.is_empty() && self.hold.lock().is_none()
    }

    /// Waits until one request may go, and counts it.
    pub async fn wait(&self) {
        let _waiting = Counted::new(&self.waiting);
        loop {
            while let Some(until) = self.held_until() {
                sleep_until(until).await;
            }
            for (limit, allowance) in &self.allowances {
                self.take(*limit, &mut *allowance.lock().await).await;
            }
            if self.held_until().is_none() {
                return;
            }
        }
    }

    fn held_until(&self) -> Option<Instant> {
        let mut hold = self.hold.lock();
        hold.take_if(|(until, _)| *until <= Instant::now());
        hold.as_ref().map(|(until, _)| *until)
    }

    async fn take(&self, limit: RateLimit, allowance: &mut Allowance) {
        while allowance.calls == 0 || allowance.until <= Instant::now() {
            if allowance.is_last {
                if allowance.until > Instant::now() + Duration::from_secs(1) {
                    self.hold_until(allowance.until, format!("its rate limit of {limit} is spent"));
                }
                sleep_until(allowance.until).await;
            }
            let window = limit.window();
            let want = self.waiting.load(Ordering::Relaxed).max(window.chunk);
            let counter = format!("{}:{}", self.name, limit.unit());
            let take = || self.store.take(&counter, window.calls, window.length, want);
            let grant = self.blockers.persist("redis rate limit", take).await;
            *allowance = Allowance {
                calls: grant.calls,
                until: Instant::now() + grant.window_left,
                is_last: grant.calls < want,
            };
        }
        allowance.calls -= 1;
    }
}

/// Counts itself while it lives.
pub(super) struct Counted<'a>(&'a AtomicU64);

impl<'a> Counted<'a> {
    pub fn new(count: &'a AtomicU64) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}
