//! One HTTP request, and what its reply means for each call in it.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use smallvec::{SmallVec, smallvec};
use tokio::time::timeout;

use super::client::{Client, Outgoing};
use super::queue::Items;
use super::rate_limiter::LONGEST_RETRY_AFTER;
use super::{SharedEndpoint, StartCall};
use crate::flow::health::{Condition, Fault};
use crate::live::ruleset::LiveCall;
use crate::port::{HttpRequest, HttpResponse, TransportError};
use crate::rules::expr::Scope;
use crate::rules::request::{Request, Response};
use crate::state::effects::{AttemptError, Reply};

/// After a connection was closed without an answer. They count as one attempt.
const IMMEDIATE_RETRIES: u32 = 3;
const QUOTED_REPLY_CHARS: usize = 200;

#[derive(Clone)]
struct Failure {
    fault: Fault,
    cause: String,
    /// The API has more than it can take.
    is_overload: bool,
    /// One item of a batch may be to blame, or its size.
    may_split: bool,
    is_too_large: bool,
    retry_after: Option<Duration>,
}

impl Failure {
    fn new(fault: Fault, cause: String) -> Self {
        Self {
            fault,
            cause,
            is_overload: false,
            may_split: fault != Fault::Throttled,
            is_too_large: false,
            retry_after: None,
        }
    }

    /// For what fails every item of a batch alike.
    fn of_all(fault: Fault, cause: String) -> Self {
        Self { may_split: false, ..Self::new(fault, cause) }
    }
}

type Answers = SmallVec<[Result<Response, Failure>; 1]>;

impl Client {
    /// Sends a request and replies to its calls. Tells whether the API coped with the load, if the reply shows that.
    pub(super) async fn attempt(self: &Rc<Self>, outgoing: Outgoing) -> Option<bool> {
        let (live, clock) = (outgoing.items[0].live.clone(), self.session.clock);
        let sent_us = clock.now_us();
        let answers = self.answers(&live, &outgoing).await;
        self.endpoint.rate.release(outgoing.charged);
        let now_us = clock.now_us();
        live.metrics.duration.observe((now_us - sent_us) as f64 / 1e6);
        let answers = match answers {
            Ok(answers) => answers,
            Err(failure) => {
                live.metrics.failed.inc();
                // A record that always times out says nothing about the load.
                let is_first_try =
                    outgoing.items[0].request.failures == 0 && !outgoing.items[0].request.history.is_suspect;
                let is_overload = failure.is_overload && (is_first_try || failure.fault == Fault::Throttled);
                self.fail(&live, outgoing.items, failure, now_us);
                return is_overload.then_some(false);
            }
        };
        let has_succeeded = answers.iter().any(Result::is_ok);
        if has_succeeded {
            live.metrics.succeeded.inc();
            live.metrics.batched.inc_by(answers.len() as u64 - 1);
            live.breaker.succeeded(sent_us, now_us);
        } else {
            live.metrics.failed.inc();
        }
        for (mut item, answer) in outgoing.items.into_iter().zip(answers) {
            // The others in its batch have shown that the call works.
            item.request.history.is_suspect |= has_succeeded;
            let reply = answer.map_or_else(|failure| judge(&item, failure, now_us), Reply::Answer);
            self.reply(*item, reply);
        }
        has_succeeded.then_some(true)
    }

    /// A batch that fails is halved, until only the items at fault are left or the call is seen to be down.
    fn fail(self: &Rc<Self>, live: &LiveCall, items: Items, failure: Failure, now_us: i64) {
        if items.len() > 1 && failure.may_split {
            if failure.is_too_large {
                live.too_large_bytes.fetch_min(items.iter().map(|item| item.body_bytes()).sum(), Relaxed);
            } else if failure.fault == Fault::Transient {
                judge(&items[0], failure.clone(), now_us);
            }
            // A refusal is fatal, so it is never shared. In an outage the halves go back to their keys unsent.
            if failure.fault == Fault::Permanent || live.breaker.condition() == Condition::Up {
                let half = items.len().div_ceil(2);
                return items.into_iter().for_each(|item| self.enqueue_within(item, half));
            }
        }
        // One failed request counts once towards an outage, however many items it has.
        let shared = (failure.fault != Fault::Permanent).then(|| judge(&items[0], failure.clone(), now_us));
        for item in items {
            let reply = shared.clone().unwrap_or_else(|| judge(&item, failure.clone(), now_us));
            self.reply(*item, reply);
        }
    }

    /// One answer for each item.
    async fn answers(&self, live: &LiveCall, outgoing: &Outgoing) -> Result<Answers, Failure> {
        let (call, items) = (&*live.call, &outgoing.items);
        let keep = |response: Response| match call.must_retry(&response) {
            Ok(true) => Err(self.retry_asked(&response)),
            Ok(false) => call.keep(response).map_err(|cause| Failure::of_all(Fault::Permanent, cause)),
            Err(cause) => Err(Failure::of_all(Fault::Permanent, cause)),
        };
        let Some(batch) = &call.batch else {
            let asked = &items[0].request;
            return Ok(smallvec![keep(
                self.exchange(live, outgoing, &asked.request, Some(asked.idempotency_key)).await?
            )]);
        };
        let request = batch.wrap(items.iter().map(|item| &item.request.request)).map_err(|cause| {
            self.endpoint.rate.refund(outgoing.charged);
            Failure::new(Fault::Permanent, cause)
        })?;
        let response = self.exchange(live, outgoing, &request, None).await?;
        match batch.split(&response, items.len()) {
            Ok(answers) => Ok(answers.into_iter().map(keep).collect()),
            Err(_) if call.must_retry(&response) == Ok(true) => Err(self.retry_asked(&response)),
            Err(cause) => Err(Failure::of_all(Fault::Permanent, cause)),
        }
    }

    fn retry_asked(&self, response: &Response) -> Failure {
        let cause = format!("endpoint `{}` answered {}, and `retry_when` holds", self.endpoint.name, response.status);
        Failure::of_all(Fault::Transient, cause)
    }

    async fn exchange(
        &self,
        live: &LiveCall,
        outgoing: &Outgoing,
        request: &Request,
        idempotency_key: Option<u128>,
    ) -> Result<Response, Failure> {
        let SharedEndpoint { timeout: limit, name, rate, .. } = &*self.endpoint;
        let mut closings = 0;
        let response = loop {
            let error = match timeout(
                *limit,
                self.api.send(HttpRequest { request, accept: &live.call.accept, idempotency_key }),
            )
            .await
            {
                Ok(Ok(response)) => break response,
                Ok(Err(TransportError::Closed)) if closings < IMMEDIATE_RETRIES => {
                    closings += 1;
                    live.metrics.failed.inc();
                    continue;
                }
                Ok(Err(error)) => error,
                Err(_) => {
                    let cause = format!("endpoint `{name}` did not answer within {limit:?}");
                    return Err(Failure { is_overload: true, ..Failure::new(Fault::Transient, cause) });
                }
            };
            let cause = format!("endpoint `{name}`: {error}");
            return Err(match error {
                TransportError::Unreachable(_) => {
                    rate.refund(outgoing.charged);
                    Failure::of_all(Fault::Transient, cause)
                }
                TransportError::Unusable(_) => Failure::new(Fault::Permanent, cause),
                TransportError::Closed | TransportError::Broken(_) => Failure::new(Fault::Transient, cause),
            });
        };
        live.note_wire_bytes(response.body.len());
        if !(200..300).contains(&response.status) && !live.call.accept.contains(&response.status) {
            rate.settle(outgoing.charged, outgoing.bytes, None);
            return Err(self.refusal(live, response));
        }
        let response = Response::parse(response.status, response.is_json, &response.body);
        let response = response.map_err(|cause| Failure::of_all(Fault::Permanent, cause))?;
        self.note_cost(live, outgoing, &response);
        Ok(response)
    }

    /// A reply that does not tell its cost stays charged with the estimate.
    fn note_cost(&self, live: &LiveCall, outgoing: &Outgoing, response: &Response) {
        let Some(cost) = &self.endpoint.cost else { return };
        let cost =
            cost.eval(&Scope { response: Some(response), ..Scope::default() }).map_err(|error| error.to_string());
        let cost = cost.and_then(|value| {
            let number =
                value.borrowed().into_text().parse().ok().filter(|cost: &f64| cost.is_finite() && *cost >= 0.0);
            number.ok_or_else(|| format!("it is {}, not a number from 0 up", value.kind()))
        });
        if let Ok(cost) = cost {
            self.endpoint.rate.settle(outgoing.charged, outgoing.bytes, Some(cost));
        }
        live.metrics.cost.inc_by(*cost.as_ref().unwrap_or(&outgoing.charged));
        let error =
            cost.err().map(|error| format!("`cost` fails on its replies, so their cost is only estimated: {error}"));
        self.session.blockers.update(&format!("endpoint {} cost", self.endpoint.name), error);
    }

    fn refusal(&self, live: &LiveCall, HttpResponse { status, is_json, retry_after, body }: HttpResponse) -> Failure {
        let is_asked = || {
            Response::parse(status, is_json, &body).is_ok_and(|response| live.call.must_retry(&response) == Ok(true))
        };
        let fault = match Fault::of_status(status) {
            Fault::Permanent if live.call.has_retry_when() && is_asked() => Fault::Transient,
            fault => fault,
        };
        let quoted: String =
            String::from_utf8_lossy(&body[..body.len().min(4096)]).trim().chars().take(QUOTED_REPLY_CHARS).collect();
        let advice = match status {
            300..=399 => ", a redirect, which is not followed",
            401 => ", so check its credentials",
            _ => "",
        };
        let separator = if quoted.is_empty() { "" } else { ": " };
        let cause = format!("endpoint `{}` answered {status}{advice}{separator}{quoted}", self.endpoint.name);
        // Some APIs say with a 429 that one request exceeds their limit on tokens, which no wait will mend.
        if status == 413 || (status == 429 && quoted.to_lowercase().contains("too large")) {
            return Failure { is_too_large: true, ..Failure::new(Fault::Permanent, cause) };
        }
        let is_overload = matches!(status, 429 | 503);
        let retry_after = retry_after.filter(|_| fault != Fault::Permanent).map(|delay| delay.min(LONGEST_RETRY_AFTER));
        if let Some(delay) = retry_after.filter(|_| is_overload) {
            self.endpoint.rate.retry_after(delay);
        }
        Failure { is_overload, retry_after: retry_after.filter(|_| !is_overload), ..Failure::new(fault, cause) }
    }
}

fn judge(call: &StartCall, Failure { fault, cause, retry_after, .. }: Failure, now_us: i64) -> Reply {
    let judgement = call.live.breaker.failed(call.request.history, fault, &cause, now_us);
    Reply::Failure(Box::new(AttemptError { cause, judgement, retry_after }))
}
