//! The awc client for requests that are not an endpoint's, such as BigQuery's and those of `ctl`.

use std::io;
use std::sync::Arc;

use actix_http::RequestHeadType;
use actix_service::{Service, fn_service};
use actix_tls::connect::{ConnectError, ConnectInfo, Connection};
use awc::ConnectRequest;
use awc::http::Uri;
use awc::http::header::{HeaderValue, PROXY_AUTHORIZATION};
use awc::middleware::Transform;
use rustls::ClientConfig;
use url::{Position, Url};

use super::dial::Route;
use super::proxy::Proxy;
use crate::endpoint::ProxySetting;
use crate::secret::Redactor;

/// A client that uses the environment's proxies, and has no limit or deadline of its own. It follows no redirect: one
/// would carry secret headers along.
pub fn client(tls: Arc<ClientConfig>) -> awc::Client {
    let config = tls.clone();
    let tcp = fn_service(move |target: ConnectInfo<Uri>| {
        let tls = config.clone();
        async move {
            let failed = |cause: String| ConnectError::Io(io::Error::other(cause));
            let (url, proxy) = locate(target.request()).map_err(failed)?;
            let stream = Route::new(&url, &tls, proxy, Redactor::default()).connect_tcp().await.map_err(failed)?;
            Ok(Connection::new(target.request().clone(), stream))
        }
    });
    let connector = awc::Connector::new().connector(tcp).rustls_0_23(tls).limit(0);
    awc::Client::builder().connector(connector).wrap(AbsoluteForm(())).disable_redirects().disable_timeout().finish()
}

/// The server's URL, and the proxy that leads there.
fn locate(uri: &Uri) -> Result<(Url, Option<Proxy>), String> {
    let origin = format!("{}://{}", uri.scheme_str().unwrap_or_default(), uri.authority().map_or("", |it| it.as_str()));
    let url = Url::parse(&origin).map_err(|error| error.to_string())?;
    let proxy = Proxy::choose(&ProxySetting::Environment, &url)?;
    Ok((url, proxy))
}

/// Middleware that puts the whole URL in the request line of a plain request, as a proxy needs it.
struct AbsoluteForm<S>(S);

impl<S: Service<ConnectRequest>> Transform<S, ConnectRequest> for AbsoluteForm<()> {
    type Transform = AbsoluteForm<S>;

    fn new_transform(self, service: S) -> Self::Transform {
        AbsoluteForm(service)
    }
}

impl<S: Service<ConnectRequest>> Service<ConnectRequest> for AbsoluteForm<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&self, context: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&self, mut request: ConnectRequest) -> S::Future {
        if let ConnectRequest::Client(RequestHeadType::Owned(head), ..) = &mut request
            && let Ok((url, Some(proxy))) = locate(&head.uri)
            && url.scheme() == "http"
        {
            // awc writes whatever the URI has as its path.
            let host = &url[Position::BeforeHost..Position::AfterPort];
            if let Ok(uri) = Uri::builder().scheme("http").authority(host).path_and_query(head.uri.to_string()).build()
            {
                head.uri = uri;
            }
            if let Some(Ok(login)) = proxy.authorization.map(HeaderValue::try_from) {
                head.headers.insert(PROXY_AUTHORIZATION, login);
            }
        }
        self.0.call(request)
    }
}
