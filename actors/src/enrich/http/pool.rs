//! One thread's connections to one server.
//!
//! An HTTP/1.1 connection leaves the pool for a request, and comes back only after a whole, well-framed reply. An
//! HTTP/2 connection stays, and another is opened only when it has as many requests as the server allows.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use super::dial::{MAX_CONNECT_TIME, Route, Socket};
use super::message::{Outgoing, Reply};
use super::{http1, http2};
use crate::port::TransportError;

/// Servers and firewalls drop idle connections, some of them without a word.
const MAX_IDLE: Duration = Duration::from_secs(15);
/// So that a busy pool, too, follows a change in DNS.
const MAX_AGE: Duration = Duration::from_secs(75);
/// How often a request that HTTP/2 refused unseen is sent again.
const MAX_REFUSALS: usize = 5;

pub(super) struct Pool {
    route: Route,
    ping_patience: Duration,
    /// The most recently used is last.
    idle: RefCell<VecDeque<Pooled<Box<http1::Connection>>>>,
    shared: RefCell<Vec<Pooled<Rc<http2::Connection>>>>,
    /// False once the server has chosen HTTP/1.1.
    may_share: Cell<bool>,
    /// False once the server has answered a request twice. A second answer that comes late cannot be told from the
    /// next request's, so each request then gets a new connection.
    may_reuse: Cell<bool>,
    /// Held while opening a connection that others may share. It keeps the latest failure, for those who waited.
    opening: Mutex<Option<(Instant, String)>>,
}

struct Pooled<C> {
    connection: C,
    opened: Instant,
    used: Instant,
}

impl<C> Pooled<C> {
    fn new(connection: C) -> Self {
        let now = Instant::now();
        Self { connection, opened: now, used: now }
    }

    fn is_fresh(&self, now: Instant) -> bool {
        now < self.used + MAX_IDLE && now < self.opened + MAX_AGE
    }
}

enum Lease {
    Http1(Pooled<Box<http1::Connection>>),
    Http2(Rc<http2::Connection>),
}

impl Pool {
    /// `timeout` is what the caller allows for one request.
    pub fn new(route: Route, timeout: Duration) -> Self {
        Self {
            may_share: Cell::new(route.tls.is_some()),
            may_reuse: Cell::new(true),
            route,
            // A silent connection is then retired before its first request is tried again.
            ping_patience: (timeout / 4).clamp(Duration::from_millis(100), Duration::from_secs(5)),
            idle: RefCell::default(),
            shared: RefCell::default(),
            opening: Mutex::default(),
        }
    }

    /// Without a connection by `connect_by`, the server is unreachable. The deadline for the reply is the caller's.
    pub async fn exchange(&self, request: &Outgoing<'_>, connect_by: Instant) -> Result<Reply, TransportError> {
        for _ in 0..=MAX_REFUSALS {
            let lease = match self.take() {
                Some(lease) => lease,
                // Boxed, like all that is rare or large, to keep the future of an ordinary request small.
                None => Box::pin(self.open_by(connect_by)).await.map_err(TransportError::Unreachable)?,
            };
            match lease {
                Lease::Http1(pooled) => return self.exchange_alone(pooled, request).await,
                Lease::Http2(connection) => match Box::pin(connection.exchange(request)).await {
                    Ok(reply) => return Ok(reply),
                    Err(http2::Failure::Broken(why)) => {
                        return Err(TransportError::Broken(format!("no whole reply came: {}", self.route.show(why))));
                    }
                    Err(http2::Failure::Other(error)) => return Err(error),
                    Err(http2::Failure::Refused) => {}
                },
            }
        }
        Err(TransportError::Unreachable(self.route.unreachable("it refuses new requests")))
    }

    async fn exchange_alone(
        &self,
        mut pooled: Pooled<Box<http1::Connection>>,
        request: &Outgoing<'_>,
    ) -> Result<Reply, TransportError> {
        let finished = pooled.connection.exchange(&self.route, request).await;
        self.check_for_spare_answer(&pooled.connection);
        let finished = finished.inspect_err(|error| {
            if matches!(error, TransportError::Closed) {
                // These have been idle for longer, and the request must not meet one of them next.
                self.idle.borrow_mut().retain(|other| other.used > pooled.used);
            }
        })?;
        self.route.check_proxy_login(finished.reply.head.status).map_err(TransportError::Unreachable)?;
        if finished.keep_alive && self.may_reuse.get() {
            pooled.used = Instant::now();
            let mut idle = self.idle.borrow_mut();
            idle.pop_front_if(|oldest| !oldest.is_fresh(pooled.used));
            idle.push_back(pooled);
        }
        Ok(finished.reply)
    }

    fn check_for_spare_answer(&self, connection: &http1::Connection) {
        if connection.has_spare_answer() && self.may_reuse.replace(false) {
            let address = self.route.show(&self.route.address);
            tracing::warn!("{address} has answered a request twice, so its connections are no longer reused");
        }
    }

    fn take(&self) -> Option<Lease> {
        let now = Instant::now();
        while let Some(mut pooled) = self.idle.borrow_mut().pop_back() {
            if self.may_reuse.get() && pooled.is_fresh(now) && pooled.connection.is_quiet() {
                return Some(Lease::Http1(pooled));
            }
            self.check_for_spare_answer(&pooled.connection);
        }
        let mut shared = self.shared.borrow_mut();
        shared.retain(|pooled| pooled.is_fresh(now) && !pooled.connection.is_retired());
        let pooled = shared.iter_mut().find(|pooled| pooled.connection.has_room())?;
        pooled.used = now;
        Some(Lease::Http2(pooled.connection.clone()))
    }

    async fn open_by(&self, deadline: Instant) -> Result<Lease, String> {
        let opened = timeout_at(deadline.min(Instant::now() + MAX_CONNECT_TIME), self.share_or_open()).await;
        opened.unwrap_or_else(|_| Err(self.route.too_slow()))
    }

    async fn share_or_open(&self) -> Result<Lease, String> {
        if self.may_share.get() {
            let asked = Instant::now();
            let mut failure = self.opening.lock().await;
            match (self.take(), &*failure) {
                (Some(lease), _) => return Ok(lease),
                (None, Some((at, cause))) if *at > asked => return Err(cause.clone()),
                (None, _) if self.may_share.get() => {
                    return self.open().await.inspect_err(|cause| *failure = Some((Instant::now(), cause.clone())));
                }
                (None, _) => {}
            }
        }
        self.open().await
    }

    async fn open(&self) -> Result<Lease, String> {
        let socket = self.route.connect().await?;
        self.may_share.set(matches!(socket, Socket::Http2(_)));
        match socket {
            Socket::Http1(socket) => Ok(Lease::Http1(Pooled::new(Box::new(http1::Connection::new(socket))))),
            Socket::Http2(socket) => {
                let connection = http2::Connection::open(socket, self.ping_patience).await;
                let connection = connection.map_err(|error| self.route.tls_failed(error))?;
                self.shared.borrow_mut().push(Pooled::new(connection.clone()));
                Ok(Lease::Http2(connection))
            }
        }
    }
}
