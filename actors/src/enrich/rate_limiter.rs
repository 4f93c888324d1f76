//! When an endpoint may next be called: its limits on requests and on cost, and `Retry-After`.
//!
//! All instances draw on counters in the store, a share at a time. What a request costs is known only from its reply, so
//! it is charged an estimate when it is sent, and the difference afterwards. A debt is paid from the next windows.
//! A budget has no next window to pay from, so a request in flight also holds a deposit against a low estimate.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::flow::rate::{RateLimit, Window};
use crate::port::{Clock, Store};
use crate::settings::Endpoint;
use crate::status::blockers::Blockers;

/// A mistaken header must not stop the pipeline for days.
pub(super) const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// Requests wait in memory for at most this long. For a longer wait they go back to their keys.
const LONGEST_WAIT: Duration = Duration::from_secs(4);
/// The share of a limit on cost by the second or minute that is used. The API counts true costs, in windows of its own,
/// and the rest is room for both to differ from ours.
const PACED_COST_PERCENT: u64 = 93;

pub struct RateLimiter {
    /// Names the endpoint.
    name: String,
    /// Longest period first: a short window's share is used as soon as it is taken.
    meters: Vec<Meter>,
    /// Until when the API has asked to be left alone.
    retry_after: Mutex<Option<Instant>>,
    /// `None` until a reply has told its cost.
    estimate: Mutex<Option<Estimate>>,
    store: Arc<dyn Store>,
    blockers: Blockers,
    clock: Clock,
}

struct Meter {
    limit: RateLimit,
    counts_cost: bool,
    share: Mutex<Share>,
    /// Held while more is fetched from the store.
    refill: tokio::sync::Mutex<()>,
}

impl Meter {
    fn is_budget(&self) -> bool {
        self.counts_cost && self.limit.is_quota()
    }

    fn window(&self) -> Window {
        let mut window = self.limit.window();
        if self.counts_cost && !self.limit.is_quota() {
            window.length = Duration::from_millis(window.length.as_millis() as u64 * 100 / PACED_COST_PERCENT);
        }
        window
    }
}

/// What this instance has taken of a limit's current window, and not used.
struct Share {
    /// Negative for a debt.
    balance: f64,
    until: Instant,
    /// The store has no more to give before `until`.
    is_last: bool,
}

/// Recent averages over requests.
#[derive(Clone, Copy)]
struct Estimate {
    cost: f64,
    bytes: f64,
}

/// The endpoint takes no request for a while.
pub(super) struct Held;

impl RateLimiter {
    pub(super) fn new(
        name: &str,
        endpoint: &Endpoint,
        store: Arc<dyn Store>,
        blockers: Blockers,
        clock: Clock,
    ) -> Self {
        let meter = |limit: &RateLimit, counts_cost| {
            let share = Share { balance: 0.0, until: Instant::now(), is_last: false }.into();
            Meter { limit: *limit, counts_cost, share, refill: Default::default() }
        };
        let requests = endpoint.rate_limit.iter().map(|limit| meter(limit, false));
        let mut meters: Vec<_> = requests.chain(endpoint.cost_limit.iter().map(|limit| meter(limit, true))).collect();
        meters.sort_by_key(|meter| std::cmp::Reverse(meter.limit.window().length));
        Self { name: name.into(), meters, retry_after: None.into(), estimate: None.into(), store, blockers, clock }
    }

    pub(super) fn retry_after(&self, delay: Duration) {
        let mut until = self.retry_after.lock();
        *until = until.max(Some(Instant::now() + delay.min(LONGEST_RETRY_AFTER)));
    }

    /// Until when no request may go, and the limit that is spent unless the cause is `Retry-After`. A spent limit is
    /// looked at anew each time, since a reply may give back what its request was charged.
    fn hold(&self) -> Option<(Instant, Option<&Meter>)> {
        let asked = self.retry_after.lock().filter(|until| *until > Instant::now());
        if self.meters.is_empty() {
            return asked.map(|until| (until, None));
        }
        let spent = self.meters.iter().filter(|meter| self.lacks(meter) > 0.0).filter_map(|meter| {
            let share = meter.share.lock();
            share.is_last.then_some((share.until, Some(meter)))
        });
        spent.chain(asked.map(|until| (until, None))).max_by_key(|(until, _)| *until)
    }

    /// Whether a request would wait too long to do so in memory.
    pub fn is_held(&self) -> bool {
        self.hold().is_some_and(|(until, _)| until > Instant::now() + LONGEST_WAIT)
    }

    /// Why calls wait, unless they are only being paced, or go on within a second.
    pub fn error(&self) -> Option<String> {
        let (until, meter) = self.hold()?;
        let left = until.saturating_duration_since(Instant::now());
        let cause = match meter {
            None => "the API sent Retry-After".into(),
            Some(meter) if !meter.limit.is_quota() && left <= LONGEST_WAIT => return None,
            Some(Meter { limit, counts_cost: true, .. }) => format!("its cost limit of {limit} is spent"),
            Some(Meter { limit, .. }) => format!("its rate limit of {limit} is spent"),
        };
        (left.as_secs() > 0).then(|| format!("{cause}; calls go on in {} s", left.as_secs()))
    }

    pub(super) fn is_free(&self) -> bool {
        self.meters.is_empty() && self.hold().is_none()
    }

    /// Whether there is a limit on cost, and no reply has shown yet what a request costs.
    pub(super) fn is_blind(&self) -> bool {
        self.meters.iter().any(|meter| meter.counts_cost) && self.estimate.lock().is_none()
    }

    /// Waits until one request may go. The caller must then [charge](RateLimiter::charge) it.
    pub(super) async fn wait(&self) -> Result<(), Held> {
        loop {
            if self.is_held() {
                return Err(Held);
            }
            if let Some((until, _)) = self.hold() {
                sleep_until(until).await;
                continue;
            }
            let Some(short) = self.meters.iter().find(|meter| self.lacks(meter) > 0.0) else { return Ok(()) };
            self.refill(short).await;
        }
    }

    /// How much more the meter needs for one request. A paced cost may run into debt, since one request can cost more
    /// than a whole window. A budget may not.
    fn lacks(&self, meter: &Meter) -> f64 {
        let needed = match *self.estimate.lock() {
            _ if !meter.counts_cost => 1.0,
            Some(estimate) if meter.is_budget() => estimate.cost.max(f64::MIN_POSITIVE),
            _ => f64::MIN_POSITIVE,
        };
        let mut share = meter.share.lock();
        if share.until <= Instant::now() {
            (share.balance, share.is_last) = (share.balance.min(0.0), false);
        }
        needed - share.balance
    }

    async fn refill(&self, meter: &Meter) {
        let _only_one = meter.refill.lock().await;
        let lacking = self.lacks(meter);
        if lacking <= 0.0 || meter.share.lock().is_last {
            return;
        }
        let (limit, window, month) = (meter.limit, meter.window(), meter.limit.month(self.clock.now()));
        let want = window.chunk.max(lacking.ceil() as u64);
        let (kind, period) =
            (if meter.counts_cost { "cost:" } else { "" }, month.as_ref().map_or(limit.unit(), |month| &month.0));
        let counter = format!("{}:{kind}{period}", self.name);
        let take = || self.store.take(&counter, window.calls, window.length, want);
        let grant = self.blockers.persist("redis rate limit", take).await;
        let mut share = meter.share.lock();
        share.balance += grant.calls as f64;
        share.until = Instant::now() + month.map_or(grant.window_left, |(_, left)| left);
        share.is_last = grant.calls < want;
    }

    /// Counts a request of this size, and returns the cost that it is charged for now.
    #[inline]
    pub(super) fn charge(&self, bytes: usize) -> f64 {
        if self.meters.is_empty() {
            return 0.0;
        }
        let cost = self.estimate.lock().map_or(0.0, |estimate| estimate.cost * (bytes + 1) as f64 / estimate.bytes);
        self.add(-1.0, -cost);
        self.add_to_budgets(-cost);
        cost
    }

    /// Gives back the deposit of a request that has ended, in whatever way.
    #[inline]
    pub(super) fn release(&self, charged: f64) {
        self.add_to_budgets(charged);
    }

    fn add_to_budgets(&self, cost: f64) {
        self.meters.iter().filter(|meter| meter.is_budget()).for_each(|meter| meter.share.lock().balance += cost);
    }

    /// For a request that never reached the server.
    pub(super) fn refund(&self, charged: f64) {
        self.add(1.0, charged);
    }

    /// Replaces what a request was `charged` with what it cost. A refusal costs nothing, and says nothing of the next.
    pub(super) fn settle(&self, charged: f64, bytes: usize, cost: Option<f64>) {
        self.add(0.0, charged - cost.unwrap_or_default());
        if let Some(cost) = cost {
            let (mut estimate, bytes) = (self.estimate.lock(), (bytes + 1) as f64);
            let blend = |old: f64, new: f64| 0.9 * old + 0.1 * new;
            let blended = estimate.map(|old| Estimate { cost: blend(old.cost, cost), bytes: blend(old.bytes, bytes) });
            *estimate = blended.or(Some(Estimate { cost, bytes }));
        }
    }

    fn add(&self, requests: f64, cost: f64) {
        for meter in &self.meters {
            meter.share.lock().balance += if meter.counts_cost { cost } else { requests };
        }
    }
}
