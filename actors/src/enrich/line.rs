//! One thread's line for an endpoint's places.
//!
//! A call that waits for one is only an entry here. Each place has a worker, which goes from one call straight to the next
//! while its memory and its connection are still in the processor's cache.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use tokio::sync::oneshot;

use super::StartCall;
use super::client::Client;
use super::limiter::Permit;

#[derive(Default)]
pub(super) struct RequestQueue {
    waiting: RefCell<VecDeque<Waiter>>,
    /// A task is fetching places for those who wait.
    is_served: Cell<bool>,
}

#[allow(clippy::large_enum_variant)] // Nearly all are the large one.
pub(super) enum Waiter {
    Call(StartCall),
    /// What already has a task of its own: a retry, a batch, or a call that the cache could not answer.
    Task(oneshot::Sender<Permit>),
}

impl Waiter {
    fn is_wanted(&self) -> bool {
        match self {
            Self::Call(perform) => !perform.cancelled.handle().is_aborted(),
            Self::Task(grant) => !grant.is_closed(),
        }
    }
}

impl RequestQueue {
    pub fn clear(&self) {
        self.waiting.take();
    }

    fn next(&self) -> Option<Waiter> {
        self.waiting.borrow_mut().pop_front()
    }

    fn is_empty(&self) -> bool {
        self.waiting.borrow().is_empty()
    }
}

impl Client {
    pub(super) fn join_line(self: &Rc<Self>, waiter: Waiter) {
        let mut waiting = self.line.waiting.borrow_mut();
        // A line that stands still must not fill with cancelled calls.
        if waiting.len() == waiting.capacity() {
            waiting.retain(Waiter::is_wanted);
            let half = waiting.len() / 2;
            waiting.reserve_exact(half + 16);
        }
        waiting.push_back(waiter);
        if !self.line.is_served.replace(true) {
            actix::spawn(self.clone().serve_line());
        }
    }

    pub(super) async fn place(self: &Rc<Self>) -> Permit {
        let (grant, granted) = oneshot::channel();
        self.join_line(Waiter::Task(grant));
        match granted.await {
            Ok(permit) => permit,
            // The assignment has ended, and this task is about to be cancelled.
            Err(_) => std::future::pending().await,
        }
    }

    async fn serve_line(self: Rc<Self>) {
        while !self.line.is_empty() {
            let permit = self.endpoint.limiter.acquire(self.thread).await;
            if let Some(first) = self.line.next() {
                actix::spawn(self.clone().work(first, permit));
            }
        }
        self.line.is_served.set(false);
    }

    async fn work(self: Rc<Self>, mut waiter: Waiter, mut permit: Permit) {
        loop {
            let place = match waiter {
                Waiter::Task(grant) => grant.send(permit).err(),
                Waiter::Call(perform) => self.perform(perform, Some(permit)).await,
            };
            let next = place.and_then(Permit::renew).and_then(|permit| Some((self.line.next()?, permit)));
            let Some(next) = next else { return };
            (waiter, permit) = next;
        }
    }
}
