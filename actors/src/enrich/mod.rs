//! **Enrich** makes the calls to one endpoint from one thread, for one assignment.
//!
//! It owns that thread's HTTP client. The endpoint's concurrency and pace, the cache and each call's health are
//! shared with its twins on the other threads. It is bounded by Ingest's budget: every call belongs to an admitted
//! record. A call ends only with an answer, a failure that is the record's own fault, or its Key's loss of interest.

mod batch;
pub(crate) mod breaker;
pub(crate) mod cache;
mod client;
pub mod http;
mod limiter;
mod line;
mod pace;
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use actix::prelude::*;
use futures_util::future::{AbortRegistration, Abortable};

use crate::blockers::Blockers;
use crate::flow::health::Condition;
use crate::port::{Api, Store};
use crate::rules::decide::{CallRequest, CallResult};
use crate::rules::json;
use crate::rules::request::Response;
use crate::rules::state::CallFailure;
use crate::ruleset::LiveCall;
use crate::settings::Endpoint;
use cache::{Cache, Lookup};
use client::{Client, Outgoing};
use limiter::{Limiter, Permit};
use line::Waiter;
use pace::{Counted, RateLimiter};

type Reply = Result<Response, CallFailure>;

/// What all threads share of an endpoint.
pub(crate) struct SharedEndpoint {
    pub name: String,
    pub max_in_flight: usize,
    pub limiter: Arc<Limiter>,
    pub pace: RateLimiter,
    timeout: Duration,
    attempts: u32,
    cache: Arc<Cache>,
}

impl SharedEndpoint {
    pub fn new(
        name: &str,
        endpoint: &Endpoint,
        threads: usize,
        cache: Arc<Cache>,
        store: Arc<dyn Store>,
        blockers: Blockers,
    ) -> Self {
        Self {
            name: name.into(),
            max_in_flight: endpoint.max_in_flight,
            limiter: Arc::new(Limiter::new(endpoint.max_in_flight, threads)),
            pace: RateLimiter::new(name, &endpoint.rate_limit, store, blockers),
            timeout: endpoint.timeout,
            attempts: endpoint.attempts,
            cache,
        }
    }
}

/// The requests of one assignment. Before it is handed over, those on the wire finish and no others start.
#[derive(Default)]
pub(crate) struct Traffic {
    is_closed: AtomicBool,
    on_the_wire: AtomicU64,
}

impl Traffic {
    fn is_open(&self) -> bool {
        !self.is_closed.load(Ordering::SeqCst)
    }

    fn enter(&self) -> Option<Counted<'_>> {
        Some(Counted::new(&self.on_the_wire)).filter(|_| self.is_open())
    }

    /// Lets no further request start, and tells whether all have ended.
    pub fn close(&self) -> bool {
        self.is_closed.store(true, Ordering::SeqCst);
        self.on_the_wire.load(Ordering::SeqCst) == 0
    }
}

#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct StartCall {
    pub call: Arc<LiveCall>,
    pub ask: CallRequest,
    /// A hash of the record's key.
    pub key: u64,
    pub idempotency_key: u128,
    /// Passes the cache by.
    pub refresh: bool,
    pub cancelled: AbortRegistration,
    pub asker: Asker,
}

/// Who waits for an answer.
#[derive(Clone, Copy)]
pub(crate) struct Asker {
    /// The Key's slot in its lane.
    pub slot: usize,
    /// Comes back in [`Answered`].
    pub work: u64,
}

#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct Answered {
    pub work: u64,
    pub answer: CallResult,
}

/// Takes an answer to the Key in a slot.
type ReplyCallback = Box<dyn Fn(usize, Answered)>;

pub(crate) struct Enrich(Rc<Client>);

impl Enrich {
    pub fn new(
        api: Rc<dyn Api>,
        endpoint: Arc<SharedEndpoint>,
        thread: usize,
        traffic: Arc<Traffic>,
        reply_to: ReplyCallback,
    ) -> Self {
        let (line, batcher) = Default::default();
        Self(Rc::new(Client { api, endpoint, thread, traffic, reply_to, line, batcher }))
    }
}

impl Actor for Enrich {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.0.line.clear();
    }
}

impl Handler<StartCall> for Enrich {
    type Result = ();

    fn handle(&mut self, perform: StartCall, _: &mut Context<Self>) {
        let LiveCall { call, breaker, .. } = &*perform.call;
        if call.cache.is_some() || (call.batch.is_none() && breaker.condition() != Condition::Up) {
            // It waits for no place yet: the cache may answer it, or it needs a turn to probe first.
            let client = self.0.clone();
            actix::spawn(async move { drop(client.perform(perform, None).await) });
        } else if call.batch.is_some() {
            self.0.gather_for_key(perform);
        } else {
            self.0.join_line(Waiter::Call(perform));
        }
    }
}

impl Client {
    /// Makes a call and answers its Key, unless that loses interest. Returns the place if it still has it.
    async fn perform(self: &Rc<Self>, perform: StartCall, mut place: Option<Permit>) -> Option<Permit> {
        let StartCall { call, ask, key, idempotency_key, refresh, cancelled, asker } = perform;
        let outgoing = Outgoing {
            call: &call,
            request: Ok(&ask.request),
            key,
            records: 1,
            poison: ask.poison,
            idempotency_key: Some(idempotency_key),
        };
        let fetch = async {
            match call.call.batch {
                None => Ok(self.send(outgoing, &|response| call.call.keep(response), &mut place).await?),
                Some(_) => self.gather_for_task(&call, &ask, key).await,
            }
        };
        let reply = async {
            let Some(max_age) = call.call.cache else { return fetch.await };
            let request = json::combine(call.call.definition, ask.request.digest());
            let lookup = Lookup { request, asker: key, max_age, refresh };
            let (reply, shared) = Box::pin(self.endpoint.cache.get_or(lookup, fetch)).await;
            call.metrics.cached.inc_by(shared.into());
            reply
        };
        if let Ok(reply) = Abortable::new(reply, cancelled).await {
            self.answer(&call, asker, ask.input, reply);
        }
        place
    }

    fn answer(&self, call: &LiveCall, Asker { slot, work }: Asker, input: u128, reply: Reply) {
        if let Ok(response) = &reply {
            call.note_reply(response.body.size());
        }
        let answer = CallResult { input, reply, at_ms: chrono::Utc::now().timestamp_millis() };
        (self.reply_to)(slot, Answered { work, answer });
    }
}
