//! One endpoint's permits for requests in flight, shared by all threads.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::flow::concurrency::Concurrency;

pub struct Limiter(Mutex<State>);

struct State {
    concurrency: Concurrency,
    threads: Vec<Share>,
}

#[derive(Default)]
struct Share {
    in_flight: usize,
    waiting: VecDeque<oneshot::Sender<()>>,
}

/// The right to one request in flight, or a claim to the next such right. Dropping it gives either back.
pub struct Permit {
    limiter: Arc<Limiter>,
    thread: usize,
    claim: Option<oneshot::Receiver<()>>,
    /// What the request showed: true for a success, false for overload.
    pub coped: Option<bool>,
}

impl Limiter {
    pub fn new(max: usize, threads: usize) -> Self {
        Self(Mutex::new(State {
            concurrency: Concurrency::new(max),
            threads: (0..threads).map(|_| Share::default()).collect(),
        }))
    }

    /// Requests in flight, and the limit.
    pub fn load(&self) -> (usize, usize) {
        let state = self.0.lock();
        (state.in_flight(), state.concurrency.limit())
    }

    pub async fn acquire(self: &Arc<Self>, thread: usize) -> Permit {
        let mut permit = Permit { limiter: self.clone(), thread, claim: None, coped: None };
        {
            let mut state = self.0.lock();
            if state.has_room() {
                state.threads[thread].in_flight += 1;
            } else {
                let (grant, claim) = oneshot::channel();
                state.threads[thread].waiting.push_back(grant);
                permit.claim = Some(claim);
            }
        }
        if let Some(claim) = &mut permit.claim {
            let _ = claim.await;
            permit.claim = None;
        }
        permit
    }
}

impl State {
    fn in_flight(&self) -> usize {
        self.threads.iter().map(|share| share.in_flight).sum()
    }

    fn has_room(&self) -> bool {
        self.in_flight() < self.concurrency.limit()
    }

    fn learn(&mut self, coped: Option<bool>) {
        match coped {
            Some(true) => self.concurrency.succeeded(!self.has_room()),
            Some(false) => self.concurrency.overloaded(),
            None => {}
        }
    }

    /// Free permits go to the waiting thread that has fewest, and on a tie to the first one after `giver`.
    fn hand_out(&mut self, giver: usize) {
        while self.has_room() {
            let waiting = self.threads.iter_mut().enumerate().filter(|(_, share)| !share.waiting.is_empty());
            let Some((_, share)) = waiting.min_by_key(|(thread, share)| (share.in_flight, *thread <= giver)) else {
                return;
            };
            if share.waiting.pop_front().is_some_and(|grant| grant.send(()).is_ok()) {
                share.in_flight += 1;
            }
        }
    }
}

impl Permit {
    /// Keeps the permit for another request, unless the limit has fallen or a waiting thread has less than its share.
    pub fn renew(mut self) -> Option<Self> {
        let mut state = self.limiter.0.lock();
        state.learn(self.coped.take());
        state.hand_out(self.thread);
        let own = state.threads[self.thread].in_flight;
        let is_owed = |share: &Share| !share.waiting.is_empty() && share.in_flight + 1 < own.max(2);
        let keeps = state.in_flight() <= state.concurrency.limit() && !state.threads.iter().any(is_owed);
        drop(state);
        keeps.then_some(self)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.limiter.0.lock();
        if self.claim.take().is_some_and(|mut claim| claim.try_recv().is_err()) {
            return;
        }
        state.learn(self.coped);
        state.threads[self.thread].in_flight -= 1;
        state.hand_out(self.thread);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn threads_take_turns_at_a_single_place() {
        let limiter = Arc::new(Limiter::new(1, 3));
        let first = limiter.acquire(1).now_or_never().unwrap().renew().expect("nobody else waits");
        let mut claims = [0, 1, 2].map(|thread| Box::pin(limiter.acquire(thread)));
        assert!(claims.iter_mut().all(|claim| claim.now_or_never().is_none()));
        assert!(first.renew().is_none());
        for thread in [2, 0, 1] {
            assert_eq!(claims[thread].as_mut().now_or_never().unwrap().thread, thread);
        }
        assert_eq!(limiter.load(), (0, 1));
    }
}
