//! The one path that every request takes: the queue, a permit, the rate limits, and one attempt.
//!
//! Each permit has a worker, which goes from one request straight to the next while its memory and its connection are
//! still in the processor's cache.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout_at};

use super::limiter::Permit;
use super::queue::{Items, RequestQueue};
use super::{OnTheWire, ReplyCallback, ReplyTo, Session, SharedEndpoint, StartCall};
use crate::flow::health::Condition;
use crate::live::gauges::ExpectedReply;
use crate::port::Api;
use crate::state::effects::{CallResult, Reply};

pub(super) struct Client {
    pub api: Rc<dyn Api>,
    pub endpoint: Arc<SharedEndpoint>,
    pub session: Arc<Session>,
    pub thread: usize,
    pub reply_to_key: ReplyCallback,
    pub queue: RefCell<RequestQueue>,
    /// A task is fetching permits for what is queued.
    pub is_dispatching: Cell<bool>,
    /// Its actor has stopped, so nothing more will leave the queue.
    pub is_stopped: Cell<bool>,
    /// Tells that task of a new call, while it waits for a batch to fill.
    pub pushed: Notify,
}

impl Client {
    /// A call that has failed before goes in a smaller batch each time, so that it takes ever fewer others with it.
    pub fn enqueue(self: &Rc<Self>, call: Box<StartCall>) {
        let max_items = call.live.call.batch.as_ref().map_or(1, |batch| batch.max_items);
        let history = call.request.history;
        let is_alone = history.is_suspect
            || call.request.is_probe
            || history
                .first_failed_us
                .is_some_and(|first| call.request.failures > 1 && call.live.breaker.has_served_since(first));
        let halvings = call.request.failures.saturating_sub(2).min(usize::BITS - 1);
        self.enqueue_within(call, if is_alone { 1 } else { (max_items >> halvings).max(1) });
    }

    pub fn enqueue_within(self: &Rc<Self>, call: Box<StartCall>, max_items: usize) {
        // The halves of a batch may come back after the end. The next assignment may be waiting for their reply.
        if self.is_stopped.get() {
            return self.reply(*call, Reply::NotSent);
        }
        let is_batched = call.live.call.batch.is_some();
        self.queue.borrow_mut().push(call, max_items);
        if !self.is_dispatching.replace(true) {
            actix::spawn(self.clone().dispatch());
        } else if is_batched || self.queue.borrow().next_deadline().is_some() {
            self.pushed.notify_one();
        }
    }

    async fn dispatch(self: Rc<Self>) {
        while self.session.traffic.is_open() {
            if !self.queue.borrow().is_ready() {
                let Some(deadline) = self.queue.borrow().next_deadline() else { break };
                let _ = timeout_at(deadline, self.pushed.notified()).await;
                continue;
            }
            // One request finds out what requests cost, before many overdraw a limit on that.
            if self.endpoint.rate.is_blind() && self.endpoint.limiter.load().0 > 0 {
                sleep(Duration::from_millis(5)).await;
                continue;
            }
            let permit = self.endpoint.limiter.acquire(self.thread).await;
            self.session.memory.wait_for_room().await;
            if self.endpoint.rate.wait().await.is_err() {
                let queued = self.queue.borrow_mut().take_all();
                queued.for_each(|call| self.reply(*call, Reply::NotSent));
            } else if let Some(request) = self.next() {
                actix::spawn(self.clone().work(request, permit));
            }
        }
        self.is_dispatching.set(false);
    }

    /// Takes the next request out of the queue, and charges it to the limits. While a call is down only probes go out.
    fn next(&self) -> Option<Outgoing> {
        let on_the_wire = self.session.traffic.enter()?;
        let items = self.queue.borrow_mut().pop(|call| {
            if call.request.is_probe || call.live.breaker.condition() == Condition::Up {
                call.progress.mark_sent();
                return Some(call);
            }
            self.reply(*call, Reply::NotSent);
            None
        })?;
        let bytes = items.iter().map(|item| item.body_bytes() + item.request.request.target.len()).sum();
        let reply = self.session.memory.expect_reply(items[0].live.wire_bytes());
        Some(Outgoing {
            charged: self.endpoint.rate.charge(bytes),
            items,
            bytes,
            _on_the_wire: on_the_wire,
            _reply: reply,
        })
    }

    async fn work(self: Rc<Self>, mut request: Outgoing, mut permit: Permit) {
        loop {
            permit.coped = self.attempt(request).await;
            let is_free = self.endpoint.rate.is_free() && !self.session.memory.is_full();
            let renewed = if is_free && self.queue.borrow().is_ready() { permit.renew() } else { None };
            let Some(next) = renewed.and_then(|permit| Some((self.next()?, permit))) else { return };
            (request, permit) = next;
        }
    }

    pub fn reply(&self, call: StartCall, reply: Reply) {
        let StartCall { live, request, progress, reply_to } = call;
        match reply_to {
            ReplyTo::Task(task) => drop(task.send(reply)),
            ReplyTo::Key(slot) => {
                if let Reply::Answer(response) = &reply {
                    live.note_reply(response.body.size());
                }
                if let Some(reply) = progress.deliver(reply) {
                    (self.reply_to_key)(slot, CallResult { id: request.id, input: request.input, reply });
                }
            }
        }
    }
}

/// One HTTP request that is about to be sent.
pub(super) struct Outgoing {
    pub items: Items,
    pub bytes: usize,
    /// The cost that the rate limiter has assumed.
    pub charged: f64,
    _on_the_wire: OnTheWire,
    _reply: Option<ExpectedReply>,
}
