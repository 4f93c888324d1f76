use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use crate::rules::request::Request;

pub struct HttpRequest<'a> {
    pub request: &'a Request,
    /// Statuses besides 2xx whose body is an answer. That of any other is quoted in errors, so secrets are taken out.
    pub accept: &'a [u16],
    pub idempotency_key: Option<u128>,
}

#[derive(Debug, Clone, Default)]
pub struct HttpResponse {
    pub status: u16,
    pub is_json: bool,
    pub retry_after: Option<Duration>,
    pub body: Bytes,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum TransportError {
    /// The server closed the connection without an answer, as it does to one that sat idle. The request may have
    /// arrived. Sending it again at once is worth a try, and uses no connection that is just as stale.
    #[error("the connection was closed before an answer came")]
    Closed,
    /// The request never reached the server: there was no connection, or TLS, the proxy or the token server failed.
    #[error("{0}")]
    Unreachable(String),
    /// The request may have arrived, but no whole reply came.
    #[error("{0}")]
    Broken(String),
    /// Trying again cannot help: the reply is too large, or the request cannot be sent.
    #[error("{0}")]
    Unusable(String),
}

/// One attempt at one endpoint, on one thread. Deadlines and retries are the caller's.
#[async_trait(?Send)]
pub trait Api {
    async fn send(&self, request: HttpRequest<'_>) -> Result<HttpResponse, TransportError>;
}

/// Builds the client of the named endpoint, for one thread and one assignment.
pub type ApiFactory = Arc<dyn Fn(&str) -> Rc<dyn Api> + Send + Sync>;
