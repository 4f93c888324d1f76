//! **Enrich** makes the requests to one endpoint from one thread, for one assignment.
//!
//! It owns that thread's HTTP client and its queue of requests. The endpoint's concurrency and rate limits, the cache and
//! each call's circuit breaker are shared with its twins on the other threads. The queue is bounded by Ingest's budget
//! and by the room that the Scheduler gives pending keys. It tries each request once: a failure goes back to the key,
//! with the circuit breaker's judgement, and the key decides when to try again.

mod attempt;
pub(crate) mod cache;
mod client;
pub(crate) mod endpoint;
pub(crate) mod handle;
pub mod http;
mod limiter;
mod queue;
mod rate_limiter;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use actix::prelude::*;
use cache::{Cache, Lookup};
use client::Client;
pub(crate) use endpoint::SharedEndpoint;
use handle::{CallHandle, Handover, Progress};
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::live::gauges::Memory;
use crate::live::ruleset::LiveCall;
use crate::port::{Api, Clock};
use crate::state::effects::{CallRequest, CallResult, Reply};
use crate::status::blockers::Blockers;

/// What the Enrich actors of one assignment share.
pub(crate) struct Session {
    pub traffic: Arc<Traffic>,
    pub memory: Arc<Memory>,
    pub cache: Arc<Cache>,
    pub handover: Arc<Handover>,
    pub blockers: Blockers,
    pub clock: Clock,
}

/// The requests of one assignment. Before it is handed over, those on the wire finish and no others start.
#[derive(Default)]
pub(crate) struct Traffic {
    is_closed: AtomicBool,
    on_the_wire: AtomicU64,
}

struct OnTheWire(Arc<Traffic>);

impl Drop for OnTheWire {
    fn drop(&mut self) {
        self.0.on_the_wire.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Traffic {
    fn is_open(&self) -> bool {
        !self.is_closed.load(Ordering::SeqCst)
    }

    fn enter(self: &Arc<Self>) -> Option<OnTheWire> {
        self.on_the_wire.fetch_add(1, Ordering::SeqCst);
        let counted = OnTheWire(self.clone());
        self.is_open().then_some(counted)
    }

    /// Lets no further request start, and tells whether all have ended.
    pub fn close(&self) -> bool {
        self.is_closed.store(true, Ordering::SeqCst);
        self.on_the_wire.load(Ordering::SeqCst) == 0
    }
}

/// The requests that one key starts together.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct StartCalls(pub SmallVec<[Box<StartCall>; 2]>);

pub(crate) struct StartCall {
    live: Arc<LiveCall>,
    request: CallRequest,
    progress: Arc<Progress>,
    reply_to: ReplyTo,
}

enum ReplyTo {
    /// The key's slot in its shard.
    Key(usize),
    /// A call that goes through the cache.
    Task(oneshot::Sender<Reply>),
}

impl StartCall {
    /// From now on it counts as queued at `endpoint`, until it is sent or its handle is dropped.
    pub fn new(
        live: Arc<LiveCall>,
        request: CallRequest,
        slot: usize,
        endpoint: &SharedEndpoint,
    ) -> (Box<Self>, CallHandle) {
        let handle = CallHandle::new(&endpoint.load);
        (Box::new(Self { live, request, progress: handle.0.clone(), reply_to: ReplyTo::Key(slot) }), handle)
    }

    fn body_bytes(&self) -> usize {
        self.request.request.body.as_ref().map_or(0, bytes::Bytes::len)
    }
}

/// Takes a result to the key in a slot.
type ReplyCallback = Box<dyn Fn(usize, CallResult)>;

pub(crate) struct Enrich(Rc<Client>);

impl Enrich {
    pub fn new(
        api: Rc<dyn Api>,
        endpoint: Arc<SharedEndpoint>,
        session: Arc<Session>,
        thread: usize,
        reply_to_key: ReplyCallback,
    ) -> Self {
        let (queue, is_dispatching, is_stopped, pushed) = Default::default();
        Self(Rc::new(Client {
            api,
            endpoint,
            session,
            thread,
            reply_to_key,
            queue,
            is_dispatching,
            is_stopped,
            pushed,
        }))
    }
}

impl Actor for Enrich {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.0.is_stopped.set(true);
        self.0.queue.take();
    }
}

impl Handler<StartCalls> for Enrich {
    type Result = ();

    fn handle(&mut self, StartCalls(calls): StartCalls, _: &mut Context<Self>) {
        for call in calls {
            let client = &self.0;
            if let Some(reply) = client.session.handover.take(call.request.idempotency_key) {
                call.progress.mark_sent();
                let client = client.clone();
                actix::spawn(async move {
                    // A redrive asks whether the API still refuses, which an earlier refusal cannot tell.
                    let stands = |reply: &Reply| matches!(reply, Reply::Answer(_)) || !call.request.skips_cache;
                    let reply = reply.await.ok().filter(stands).unwrap_or(Reply::NotSent);
                    client.reply(*call, reply)
                });
            } else if call.live.call.cache.is_some() {
                actix::spawn(client.clone().through_cache(call));
            } else {
                client.enqueue(call);
            }
        }
    }
}

impl Client {
    async fn through_cache(self: Rc<Self>, call: Box<StartCall>) {
        let StartCall { live, request, progress, .. } = &*call;
        let fetch = async {
            let (task, reply) = oneshot::channel();
            let (live, request, progress) = (live.clone(), request.clone(), progress.clone());
            self.enqueue(Box::new(StartCall { live, request, progress, reply_to: ReplyTo::Task(task) }));
            reply.await.unwrap_or(Reply::NotSent)
        };
        let lookup = Lookup::new(&live.call, &request.request, request.history.key, request.skips_cache);
        let (reply, is_shared) = self.session.cache.get_or(lookup, fetch).await;
        live.metrics.cached.inc_by(is_shared.into());
        // Its key may have been erased while the answer was on its way.
        if progress.is_cancelled() && !is_shared {
            self.session.cache.remove(&lookup);
        }
        self.reply(*call, reply);
    }
}
