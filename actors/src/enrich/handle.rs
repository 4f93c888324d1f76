//! A key's hold on a request that it has started, and what becomes of the request when the key must let go.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::endpoint::Load;
use crate::flow::health::Judgement;
use crate::state::effects::{AttemptError, Reply};
use crate::state::job::{Attempt, Status};
use crate::state::results::{CallFailure, FailureKind};

const QUEUED: u8 = 0;
const SENT: u8 = 1;
const CANCELLED: u8 = 2;
/// How long an answer is kept for a record that may be worked on again.
const HANDOVER_TTL: Duration = Duration::from_secs(60);

/// Shared by a key and Enrich, which run on one thread.
pub struct Progress {
    stage: AtomicU8,
    load: Arc<Load>,
    /// Where the reply goes if the key has handed the request over.
    heir: Mutex<Option<oneshot::Sender<Reply>>>,
}

impl Progress {
    fn leave_queue(&self, next: u8) {
        if self.stage.swap(next, Relaxed) == QUEUED {
            self.load.queued.fetch_sub(1, Relaxed);
        }
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.stage.load(Relaxed) == CANCELLED
    }

    pub(super) fn mark_sent(&self) {
        if self.stage.load(Relaxed) == QUEUED {
            self.leave_queue(SENT);
            self.load.sent.fetch_add(1, Relaxed);
        }
    }

    /// Gives `reply` back if the key still wants it.
    pub(super) fn deliver(&self, reply: Reply) -> Option<Reply> {
        if !self.is_cancelled() {
            return Some(reply);
        }
        // A failure that may pass is not handed over: the key may come back for it when the API has long recovered.
        let is_final = !matches!(&reply, Reply::Failure(error) if error.judgement != Judgement::Refused);
        self.heir.lock().take().map(|heir| heir.send(if is_final { reply } else { Reply::NotSent }));
        None
    }
}

/// Dropping it takes the request out of its queue. One that is on the wire goes on, and its reply is dropped.
pub struct CallHandle(pub(super) Arc<Progress>);

impl CallHandle {
    pub(super) fn new(load: &Arc<Load>) -> Self {
        load.queued.fetch_add(1, Relaxed);
        Self(Arc::new(Progress { stage: QUEUED.into(), load: load.clone(), heir: None.into() }))
    }

    pub fn is_sent(&self) -> bool {
        self.0.stage.load(Relaxed) == SENT
    }
}

impl Drop for CallHandle {
    fn drop(&mut self) {
        self.0.leave_queue(CANCELLED);
    }
}

/// Replies that were paid for by a key which has since been reloaded, in a rollback or a rebalance. When the key asks
/// again, with the same idempotency key, it gets the reply in place of a new request.
#[derive(Default)]
pub struct Handover {
    replies: Mutex<HashMap<u128, (Instant, oneshot::Receiver<Reply>)>>,
    has_any: AtomicBool,
}

impl Handover {
    fn expect(&self, idempotency_key: u128) -> oneshot::Sender<Reply> {
        let (sender, receiver) = oneshot::channel();
        self.replies.lock().insert(idempotency_key, (Instant::now(), receiver));
        self.has_any.store(true, Relaxed);
        sender
    }

    pub fn keep_request(&self, idempotency_key: u128, handle: CallHandle) {
        if handle.is_sent() {
            *handle.0.heir.lock() = Some(self.expect(idempotency_key));
        }
    }

    pub fn keep_answers(&self, attempts: impl IntoIterator<Item = Attempt>) {
        for attempt in attempts {
            let reply = match attempt.status {
                Status::Answered(response, _) => Reply::Answer(response),
                Status::Failed(CallFailure { cause, kind: FailureKind::Refused }) => {
                    Reply::Failure(Box::new(AttemptError { cause, judgement: Judgement::Refused, retry_after: None }))
                }
                _ => continue,
            };
            let _ = self.expect(attempt.idempotency_key).send(reply);
        }
    }

    #[inline]
    pub(super) fn take(&self, idempotency_key: u128) -> Option<oneshot::Receiver<Reply>> {
        if self.has_any.load(Relaxed) {
            self.replies.lock().remove(&idempotency_key).map(|(_, reply)| reply)
        } else {
            None
        }
    }

    /// Drops what nobody has come back for.
    pub fn prune(&self) {
        let mut replies = self.replies.lock();
        replies.retain(|_, (since, _)| since.elapsed() < HANDOVER_TTL);
        self.has_any.store(!replies.is_empty(), Relaxed);
    }
}
