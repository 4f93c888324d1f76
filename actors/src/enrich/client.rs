//! The one path that every request takes: its turn, a place, the pace, an attempt, and the judgement of a failure.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::batch::Batcher;
use super::limiter::Permit;
use super::line::RequestQueue;
use super::{ReplyCallback, SharedEndpoint, Traffic};
use crate::blockers::backoff;
use crate::flow::health::{Condition, Fault, RetryState};
use crate::port::{Api, HttpRequest, HttpResponse, TransportError};
use crate::rules::request::{Request, Response};
use crate::rules::state::CallFailure;
use crate::ruleset::LiveCall;

const LONGEST_RETRY_GAP: Duration = Duration::from_secs(2);
/// After a connection was closed without an answer. They use up no attempt.
const IMMEDIATE_RETRIES: u32 = 3;
const QUOTED_REPLY_CHARS: usize = 200;

pub(super) struct Client {
    pub api: Rc<dyn Api>,
    pub endpoint: Arc<SharedEndpoint>,
    pub thread: usize,
    pub traffic: Arc<Traffic>,
    pub reply_to: ReplyCallback,
    pub line: RequestQueue,
    pub batcher: Batcher,
}

#[derive(Clone, Copy)]
pub(super) struct Outgoing<'a> {
    pub call: &'a Arc<LiveCall>,
    /// An error if a batch's items could not be wrapped.
    pub request: Result<&'a Request, &'a str>,
    /// Of the first record.
    pub key: u64,
    pub records: usize,
    pub poison: bool,
    pub idempotency_key: Option<u128>,
}

pub(super) struct AttemptError {
    pub fault: Fault,
    cause: String,
    is_overload: bool,
    was_closed: bool,
}

impl AttemptError {
    fn new(fault: Fault, cause: String) -> Self {
        Self { fault, cause, is_overload: false, was_closed: false }
    }
}

impl From<AttemptError> for CallFailure {
    fn from(setback: AttemptError) -> Self {
        Self { poison: setback.fault == Fault::Transient, cause: setback.cause }
    }
}

/// Makes what is wanted of a successful reply, or says why it cannot.
type Digest<'a, T> = &'a dyn Fn(Response) -> Result<T, String>;

impl Client {
    /// Returns only with a success, or a failure that is the request's own fault. The first attempt uses `place`, if
    /// there is one, and a success leaves its own there.
    pub async fn send<T>(
        self: &Rc<Self>,
        outgoing: Outgoing<'_>,
        digest: Digest<'_, T>,
        place: &mut Option<Permit>,
    ) -> Result<T, AttemptError> {
        let (breaker, metrics) = (&outgoing.call.breaker, &outgoing.call.metrics);
        let mut retry = RetryState::new(outgoing.key, outgoing.records, self.endpoint.attempts, outgoing.poison);
        let (mut gaps, mut closings) = (None, 0);
        loop {
            let (is_probe, mut permit) = match place.take() {
                Some(permit) => (false, permit),
                None => Box::pin(async { (breaker.turn(&retry).await, self.place().await) }).await,
            };
            if !is_probe && breaker.condition() != Condition::Up {
                continue;
            }
            if !self.endpoint.pace.is_free() && self.traffic.is_open() {
                // Boxed, like the other rare waits, to keep a worker small.
                Box::pin(self.endpoint.pace.wait()).await;
            }
            let Some(on_the_wire) = self.traffic.enter() else {
                drop(permit);
                return std::future::pending().await;
            };
            let (sent_at, started) = (breaker.send(), Instant::now());
            let result = self.attempt(outgoing).await;
            metrics.duration.observe(started.elapsed().as_secs_f64());
            let setback = match result
                .and_then(|response| digest(response).map_err(|cause| AttemptError::new(Fault::Unusable, cause)))
            {
                Ok(response) => {
                    metrics.succeeded.inc();
                    breaker.succeeded(sent_at);
                    permit.coped = Some(true);
                    *place = Some(permit);
                    return Ok(response);
                }
                Err(setback) => setback,
            };
            metrics.failed.inc();
            // A record that always times out says nothing about the load.
            if setback.is_overload && (retry.is_untried() || setback.fault == Fault::Throttled) {
                permit.coped = Some(false);
            }
            drop((permit, on_the_wire));
            closings += u32::from(setback.was_closed);
            if setback.was_closed && closings <= IMMEDIATE_RETRIES {
                continue;
            }
            if breaker.failed(&mut retry, setback.fault, &setback.cause) {
                return Err(setback);
            }
            if breaker.condition() == Condition::Up {
                let gap = gaps.get_or_insert_with(|| Box::new(backoff(LONGEST_RETRY_GAP))).next();
                Box::pin(sleep(gap.unwrap_or_default())).await;
            }
        }
    }

    async fn attempt(&self, outgoing: Outgoing<'_>) -> Result<Response, AttemptError> {
        let SharedEndpoint { timeout: limit, name, pace, .. } = &*self.endpoint;
        let request = outgoing.request.map_err(|cause| AttemptError::new(Fault::Permanent, cause.into()))?;
        let request =
            HttpRequest { request, accept: &outgoing.call.call.accept, idempotency_key: outgoing.idempotency_key };
        let response = match timeout(*limit, self.api.send(request)).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => {
                let fault =
                    if matches!(error, TransportError::Unusable(_)) { Fault::Permanent } else { Fault::Transient };
                let was_closed = matches!(error, TransportError::Closed);
                return Err(AttemptError {
                    was_closed,
                    ..AttemptError::new(fault, format!("endpoint `{name}`: {error}"))
                });
            }
            Err(_) => {
                let cause = format!("endpoint `{name}` did not answer within {limit:?}");
                return Err(AttemptError { is_overload: true, ..AttemptError::new(Fault::Transient, cause) });
            }
        };
        let HttpResponse { status, is_json, retry_after, body } = response;
        if (200..300).contains(&status) || outgoing.call.call.accept.contains(&status) {
            return Response::parse(status, is_json, &body).map_err(|cause| AttemptError::new(Fault::Unusable, cause));
        }
        let fault = Fault::of_status(status);
        if let Some(delay) = retry_after.filter(|_| fault != Fault::Permanent) {
            pace.retry_after(delay);
        }
        let detail = match status {
            300..=399 => ", a redirect, which is not followed".into(),
            // These replies tend to quote the credentials, in part.
            401 | 403 => ": check its credentials".into(),
            _ if body.is_empty() => String::new(),
            _ => format!(
                ": {}",
                String::from_utf8_lossy(&body).trim().chars().take(QUOTED_REPLY_CHARS).collect::<String>()
            ),
        };
        let cause = format!("endpoint `{name}` answered {status}{detail}");
        Err(AttemptError { is_overload: matches!(status, 429 | 503), ..AttemptError::new(fault, cause) })
    }
}
