//! The [`Api`] port over HTTP.
//!
//! This file turns a call into a request and its reply into a response. Below it, `pool` picks a connection, `http1`
//! and `http2` speak the protocols, and `dial` opens sockets. Requests that are not calls go through awc, by way of
//! `one_off` or `awc_client`.
//!
//! HTTP/1.1 calls read their replies with awc's codec but without its pool, because awc takes an interim reply for the
//! final one. They write their own requests, because the codec would reorder the headers and change their case.
//!
//! HTTP/2 calls use h2 directly, because awc cuts off the calls in flight after a GOAWAY, and cannot ping a silent
//! connection. Calls open their own TLS too, because awc's connector does not hand over a socket that speaks HTTP/2.

mod awc_client;
mod dial;
mod endpoint;
mod form;
mod framing;
mod http1;
mod http2;
mod message;
mod oauth;
mod one_off;
mod pool;
mod proxy;
mod remote;
mod tls;
mod untidy;

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::endpoint::Endpoint;
use crate::port::{Api, ApiFactory, HttpRequest, HttpResponse, TransportError};
use crate::rules::request::Encoding;
use crate::rules::spec::Invalid;
pub use awc_client::client;
use endpoint::{Prepared, check_header};
use message::{Outgoing, Reply};
pub use oauth::{Token, TokenSource};
use pool::Pool;
pub use remote::Remote;
pub use tls::tls_config;

const USER_AGENT: &str = concat!("sluicebox/", env!("CARGO_PKG_VERSION"));
/// How often a thread looks whether a secret's file has changed.
const RELOAD_EVERY: Duration = Duration::from_secs(1);
/// How much of an error's body is kept for quoting.
const ERROR_BODY_BYTES: usize = 4096;
const MAX_TARGET_BYTES: usize = 65_000;

type Headers<'a> = SmallVec<[(&'a str, &'a str); 8]>;

pub fn factory(endpoints: &BTreeMap<String, Endpoint>) -> Result<ApiFactory, Invalid> {
    let mut remotes = BTreeMap::new();
    for (name, endpoint) in endpoints {
        remotes.insert(name.clone(), Remote::new(&["endpoints", name], endpoint)?);
    }
    Ok(Arc::new(move |name| remotes[name].client()))
}

/// How requests travel.
#[derive(Clone, Copy)]
enum Transport {
    Pool,
    OneOff,
}

/// One thread's client for one endpoint.
struct Client {
    remote: Arc<Remote>,
    session: RefCell<Rc<Session>>,
    /// `None` if no setting comes from a file.
    reload_at: Cell<Option<Instant>>,
}

/// The settings as they were at one time, and the connections that were opened with them.
struct Session {
    endpoint: Arc<Prepared>,
    transport: Transport,
    pool: Pool,
}

#[async_trait(?Send)]
impl Api for Client {
    async fn send(&self, request: HttpRequest<'_>) -> Result<HttpResponse, TransportError> {
        let started = Instant::now();
        if self.reload_at.get().is_some_and(|at| at <= started) {
            self.reload();
        }
        let session = self.session.borrow().clone();
        // Just ahead of the caller's deadline, so that the caller learns that the request was never sent.
        let connect_by = started + session.endpoint.settings.timeout.min(Duration::from_secs(3600)) / 10 * 9;
        let response = session.send(&request, connect_by).await?;
        if matches!(response.status, 401 | 403) && !request.accept.contains(&response.status) {
            // The key may have been replaced a moment ago.
            let latest = self.reload();
            if !Rc::ptr_eq(&latest, &session) {
                return Box::pin(latest.send(&request, connect_by)).await.map_err(after_first_try);
            }
        }
        Ok(response)
    }
}

impl Client {
    fn new(remote: Arc<Remote>, transport: Transport) -> Self {
        let endpoint = remote.current();
        let reload_at = Cell::new(remote.has_files().then(|| Instant::now() + RELOAD_EVERY));
        Self { remote, session: RefCell::new(Session::new(endpoint, transport)), reload_at }
    }

    fn reload(&self) -> Rc<Session> {
        let (endpoint, mut session) = (self.remote.current(), self.session.borrow_mut());
        if !Arc::ptr_eq(&endpoint, &session.endpoint) {
            *session = Session::new(endpoint, session.transport);
        }
        self.reload_at.update(|at| at.map(|_| Instant::now() + RELOAD_EVERY));
        session.clone()
    }
}

impl Session {
    fn new(endpoint: Arc<Prepared>, transport: Transport) -> Rc<Self> {
        Rc::new(Self { pool: Pool::new(endpoint.route.clone(), endpoint.settings.timeout), endpoint, transport })
    }

    async fn send(&self, call: &HttpRequest<'_>, connect_by: Instant) -> Result<HttpResponse, TransportError> {
        let token = match &self.endpoint.tokens {
            Some(tokens) => Some(tokens.get(connect_by).await.map_err(TransportError::Unreachable)?),
            None => None,
        };
        let response = self.exchange(call, token.as_deref(), connect_by).await?;
        // Some APIs answer an expired token with 403, which is worth a new one only if its lifetime is unknown.
        if let Some((tokens, token)) = self.endpoint.tokens.as_ref().zip(token)
            && (response.status == 401 || (response.status == 403 && !token.has_stated_lifetime))
            && let Some(renewed) = Box::pin(tokens.replace(&token, connect_by)).await
        {
            return Box::pin(self.exchange(call, Some(&renewed), connect_by)).await.map_err(after_first_try);
        }
        Ok(response)
    }

    async fn exchange(
        &self,
        call: &HttpRequest<'_>,
        token: Option<&Token>,
        connect_by: Instant,
    ) -> Result<HttpResponse, TransportError> {
        let (endpoint, request) = (&*self.endpoint, call.request);
        let unsendable = |why: &str| TransportError::Unusable(format!("the request cannot be sent: {why}"));
        if request.target.len() > MAX_TARGET_BYTES || !request.target.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(unsendable("its URL is too long, or is not percent-encoded"));
        }
        let idempotency_key = call.idempotency_key.map(hexadecimal);
        let idempotency_key = idempotency_key.as_ref().and_then(|digits| str::from_utf8(digits).ok());
        let mut headers = self.headers(call, token, idempotency_key).map_err(|why| unsendable(&why))?;
        let mut recoded = None;
        if let Some(body) = &request.body {
            match (headers.iter_mut().find(|(name, _)| name.eq_ignore_ascii_case("content-type")), request.encoding) {
                (None, encoding) => headers.push(("content-type", encoding.content_type())),
                (Some((_, declared)), Encoding::Json) => {
                    recoded = form::recode(body, declared).map_err(|why| unsendable(&why))?;
                }
                // The endpoint's type is meant for its other calls.
                (Some((_, declared)), Encoding::Form) if !form::is_form(declared) => {
                    *declared = Encoding::Form.content_type();
                }
                (Some(_), _) => {}
            }
        }
        let outgoing = Outgoing {
            method: request.method,
            host: &endpoint.host,
            target: &endpoint.target(&request.target),
            headers: &headers,
            body: recoded.as_ref().or(request.body.as_ref()),
            max_reply_bytes: endpoint.settings.max_response.as_u64() as usize,
        };
        let reply = match self.transport {
            Transport::Pool => self.pool.exchange(&outgoing, connect_by).await?,
            Transport::OneOff => Box::pin(one_off::exchange(&endpoint.route, &outgoing, connect_by)).await?,
        };
        let status = reply.head.status;
        let body = match status < 300 || call.accept.contains(&status) {
            true => reply.decode(outgoing.max_reply_bytes)?,
            false => self.error_text(&reply, token).into(),
        };
        Ok(HttpResponse { status, is_json: reply.head.is_json, retry_after: reply.head.retry_after, body })
    }

    /// The endpoint's headers, then the call's, then the defaults that neither has.
    fn headers<'a>(
        &'a self,
        call: &HttpRequest<'a>,
        token: Option<&'a Token>,
        idempotency_key: Option<&'a str>,
    ) -> Result<Headers<'a>, String> {
        let own = self.endpoint.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut headers: Headers = own.chain(token.map(|token| ("authorization", token.header.as_str()))).collect();
        for (name, value) in &call.request.headers {
            check_header(name, value).map_err(|why| format!("the header {name:?}: {why}"))?;
            if !self.endpoint.reserved.iter().any(|reserved| reserved.eq_ignore_ascii_case(name)) {
                headers.push((name.as_str(), value.trim_ascii()));
            }
        }
        let defaults = [("user-agent", USER_AGENT), ("accept-encoding", "gzip")];
        let given = headers.len();
        for (name, value) in defaults.into_iter().chain(idempotency_key.map(|key| ("idempotency-key", key))) {
            if !headers[..given].iter().any(|(set, _)| set.eq_ignore_ascii_case(name)) {
                headers.push((name, value));
            }
        }
        Ok(headers)
    }

    /// Error pages like to quote the request, and their text goes into logs and dead letters. A page that cannot be
    /// read is left out, since the status says enough.
    fn error_text(&self, reply: &Reply, token: Option<&Token>) -> String {
        let body = reply.decode(self.endpoint.settings.max_response.as_u64() as usize).unwrap_or_default();
        let text = self.endpoint.route.show(quotable(&body));
        match token {
            Some(token) => token.redactor.redact(&text),
            None => text,
        }
    }
}

/// The first try did reach the server, whatever became of the second.
fn after_first_try(error: TransportError) -> TransportError {
    match error {
        TransportError::Unreachable(cause) => TransportError::Broken(cause),
        other => other,
    }
}

/// The start of a body, as text.
fn quotable(body: &[u8]) -> Cow<'_, str> {
    let body = body.trim_ascii();
    String::from_utf8_lossy(&body[..body.len().min(ERROR_BODY_BYTES)])
}

fn hexadecimal(number: u128) -> [u8; 32] {
    std::array::from_fn(|place| b"0123456789abcdef"[(number >> (124 - 4 * place)) as usize & 0xf])
}
