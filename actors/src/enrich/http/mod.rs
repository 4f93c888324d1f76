//! The [`Api`] port on awc.

mod connect;
mod endpoint;
mod oauth;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::error::Error;
use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use awc::FrozenClientRequest;
use awc::error::{ConnectError, PayloadError, SendRequestError};
use awc::http::Method;
use awc::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use bytes::Bytes;
use compact_str::CompactString;

use crate::port::{Api, ApiFactory, HttpRequest, HttpResponse, TransportError};
use crate::rules::request::Request;
use crate::rules::spec::Invalid;
use crate::settings::Endpoint;
pub use connect::{client, tls_config};
use endpoint::Prepared;

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const KEPT_HEADS: usize = 16;

pub fn factory(endpoints: &BTreeMap<String, Endpoint>) -> Result<ApiFactory, Invalid> {
    let prepare = |(name, endpoint): (&String, _)| Ok((name.clone(), Arc::new(Prepared::new(name, endpoint)?)));
    let prepared = endpoints.iter().map(prepare).collect::<Result<BTreeMap<_, _>, Invalid>>()?;
    Ok(Arc::new(move |name| {
        let endpoint = prepared[name].clone();
        Rc::new(Http::new(endpoint))
    }))
}

struct Http {
    client: awc::Client,
    endpoint: Arc<Prepared>,
    /// The first few heads that were sent, by method, target and content type. Most calls have only one.
    heads: RefCell<Vec<(Shape, FrozenClientRequest)>>,
}

type Shape = (&'static str, CompactString, Option<&'static str>);

#[async_trait(?Send)]
impl Api for Http {
    async fn send(&self, request: HttpRequest<'_>) -> Result<HttpResponse, TransportError> {
        let Some(source) = &self.endpoint.token else { return self.exchange(&request, None).await };
        Box::pin(async {
            let token = source.get(&self.client, None).await?;
            let response = self.exchange(&request, Some(&token)).await?;
            if response.status != 401 {
                return Ok(response);
            }
            match source.get(&self.client, Some(&token)).await? {
                same if same == token => Ok(response),
                renewed => self.exchange(&request, Some(&renewed)).await,
            }
        })
        .await
    }
}

impl Http {
    fn new(endpoint: Arc<Prepared>) -> Self {
        Self { client: client(endpoint.tls.clone()), endpoint, heads: RefCell::default() }
    }

    fn head(&self, wanted: &Request) -> Result<FrozenClientRequest, TransportError> {
        let kind = wanted.body.as_ref().map(|_| wanted.encoding.content_type());
        let mut heads = self.heads.borrow_mut();
        let is_same =
            |(method, target, known): &Shape| (*method, target, *known) == (wanted.method, &wanted.target, kind);
        if let Some((_, head)) = heads.iter().find(|(shape, _)| is_same(shape)) {
            return Ok(head.clone());
        }
        let method = Method::from_bytes(wanted.method.as_bytes()).unwrap_or_default();
        let mut request = self.client.request(method, self.endpoint.url(&wanted.target));
        let headers = request.headers_mut();
        if let Some(kind) = kind {
            headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
        }
        for (name, value) in &self.endpoint.headers {
            headers.insert(name.clone(), value.clone());
        }
        let head = request
            .freeze()
            .map_err(|error| TransportError::Unusable(format!("the request cannot be sent: {error}")))?;
        if heads.len() < KEPT_HEADS {
            heads.push(((wanted.method, wanted.target.clone(), kind), head.clone()));
        }
        Ok(head)
    }

    async fn exchange(
        &self,
        call: &HttpRequest<'_>,
        bearer: Option<&HeaderValue>,
    ) -> Result<HttpResponse, TransportError> {
        let (endpoint, HttpRequest { request: wanted, accept, idempotency_key }) = (&*self.endpoint, call);
        let mut extra = HeaderMap::new();
        if let Some(bearer) = bearer {
            extra.insert(header::AUTHORIZATION, bearer.clone());
        }
        if let Some(Ok(key)) =
            idempotency_key.map(|key| HeaderValue::from_maybe_shared(Bytes::from(format!("{key:032x}"))))
        {
            extra.insert(IDEMPOTENCY_KEY, key);
        }
        for (name, value) in &wanted.headers {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, value) =
                header.ok_or_else(|| TransportError::Unusable(format!("the header {name:?} cannot be sent")))?;
            if !endpoint.reserved.iter().any(|reserved| reserved == name.as_str()) {
                extra.insert(name, value);
            }
        }
        let request = self.head(wanted)?.extra_headers(extra);
        let sent = match &wanted.body {
            Some(body) => request.send_body(body.clone()),
            None => request.send(),
        };
        let mut response = sent.await.map_err(|error| transport_error(&endpoint.address, error))?;
        let body = response.body().limit(endpoint.max_response).await.map_err(|error| match error {
            PayloadError::Overflow => TransportError::Unusable(format!(
                "the reply is larger than max_response, {} bytes",
                endpoint.max_response
            )),
            other => TransportError::Broken(format!("the reply broke off: {other}")),
        })?;
        let (status, text) = (response.status().as_u16(), |name| response.headers().get(name)?.to_str().ok());
        Ok(HttpResponse {
            status,
            is_json: text(header::CONTENT_TYPE).is_some_and(is_json),
            retry_after: (status >= 400).then(|| retry_after(text(header::RETRY_AFTER)?, SystemTime::now())).flatten(),
            body: if status >= 300 && !accept.contains(&status) { endpoint.redact(body, bearer) } else { body },
        })
    }
}

fn is_json(content_type: &str) -> bool {
    let essence = content_type.split(';').next().unwrap_or_default().trim();
    essence.rsplit(['/', '+']).next().is_some_and(|subtype| subtype.eq_ignore_ascii_case("json"))
}

fn retry_after(text: &str, now: SystemTime) -> Option<Duration> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| httpdate::parse_http_date(text).ok()?.duration_since(now).ok())
}

fn transport_error(address: &str, error: SendRequestError) -> TransportError {
    let is_reset = |error: &std::io::Error| {
        matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof)
    };
    match error {
        SendRequestError::Connect(ConnectError::Disconnected) => TransportError::Closed,
        SendRequestError::Send(error) if is_reset(&error) => TransportError::Closed,
        SendRequestError::Response(error) if error.source().and_then(|io| io.downcast_ref()).is_some_and(is_reset) => {
            TransportError::Closed
        }
        SendRequestError::H2(error) if error.is_go_away() || error.is_io() => TransportError::Closed,
        SendRequestError::Url(_) | SendRequestError::Http(_) => {
            TransportError::Unusable(format!("the request cannot be sent: {error}"))
        }
        SendRequestError::Connect(_) => TransportError::Unreachable(format!(
            "cannot reach {address} ({error}); check `url`, and that the API is up"
        )),
        other => TransportError::Broken(format!("no whole reply came from {address}: {other}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_read_as_servers_write_them() {
        assert!(is_json("application/problem+JSON; charset=utf-8") && !is_json("text/html; x=json"));
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:37 GMT").unwrap();
        assert_eq!(retry_after("2", now), Some(Duration::from_secs(2)));
        assert_eq!(retry_after("Sun, 06 Nov 1994 08:49:40 GMT", now), Some(Duration::from_secs(3)));
        assert_eq!([retry_after("-1", now), retry_after("soon", now)], [None, None]);
    }
}
