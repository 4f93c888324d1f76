//! The API that the benchmark's contenders call. It shares their cores, so it does as little as it can, on one thread.
//!
//! The only argument is [`Settings`] as JSON.

mod answers;
mod embedding;
mod stats;

use std::cell::RefCell;
use std::error::Error;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{LocalSet, spawn_local};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use stats::{InFlight, Stats};

type Fallible<T> = Result<T, Box<dyn Error>>;

const TEXT: &str = "text/plain";
const JSON: &str = "application/json";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    port: u16,
    /// Serves `GET /stats`, always without TLS.
    stats_port: u16,
    #[serde(default)]
    delay_ms: u64,
    /// Each call waits up to this much longer, so that answers overtake each other.
    #[serde(default)]
    jitter_ms: u64,
    /// Calls beyond this many at once are answered 429.
    capacity: Option<u64>,
    tls: Option<Tls>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tls {
    certificate: PathBuf,
    key: PathBuf,
    http2: bool,
}

impl Tls {
    fn acceptor(&self) -> Fallible<TlsAcceptor> {
        let chain = CertificateDer::pem_file_iter(&self.certificate)?.collect::<Result<_, _>>()?;
        #[expect(deprecated, reason = "ring has no post-quantum handshake, but builds in seconds")]
        let mut config = ServerConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(&self.key)?)?;
        config.alpn_protocols = vec![if self.http2 { "h2" } else { "http/1.1" }.into()];
        Ok(Arc::new(config).into())
    }
}

struct Api {
    settings: Settings,
    stats: RefCell<Stats>,
}

impl Api {
    async fn respond(&self, request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        if head.uri.path() == "/stats" {
            let stats = serde_json::to_string(&self.stats).expect("counters are valid JSON");
            return Ok(reply(StatusCode::OK, JSON, stats));
        }
        let body = body.collect().await?.to_bytes();
        let Some(_call) = InFlight::admit(&self.stats, head.uri.path(), self.settings.capacity) else {
            return Ok(reply(StatusCode::TOO_MANY_REQUESTS, TEXT, String::new()));
        };
        if answers::hangs(&body) {
            std::future::pending::<()>().await;
        }
        let delay_ms = self.settings.delay_ms + fastrand::u64(..=self.settings.jitter_ms);
        if delay_ms > 0 {
            // The timer rounds up to a whole millisecond; this centres its error on the delay asked for.
            tokio::time::sleep(Duration::from_micros(delay_ms * 1000 - 500)).await;
        }
        Ok(match answers::answer(head.uri.path(), &body) {
            Ok((content_type, text)) => reply(StatusCode::OK, content_type, text),
            Err(status) => reply(status, TEXT, String::new()),
        })
    }

    /// Serves one connection to its end. Errors are dropped: a contender that is stopped simply hangs up.
    async fn serve(&'static self, io: impl AsyncRead + AsyncWrite + Unpin + 'static, http2: bool) {
        let service = service_fn(move |request| self.respond(request));
        let _ = if http2 {
            http2::Builder::new(OnThisThread)
                .max_concurrent_streams(None)
                .serve_connection(TokioIo::new(io), service)
                .await
        } else {
            http1::Builder::new()
                .auto_date_header(false)
                .writev(false)
                .serve_connection(TokioIo::new(io), service)
                .await
        };
    }

    async fn serve_tls(&'static self, stream: TcpStream, acceptor: TlsAcceptor) {
        if let Ok(stream) = acceptor.accept(stream).await {
            // Not what the client negotiated: one that cannot speak HTTP/2 must fail, not be timed on HTTP/1.1.
            let http2 = self.settings.tls.as_ref().is_some_and(|tls| tls.http2);
            self.serve(stream, http2).await;
        }
    }

    async fn accept(&'static self, listener: TcpListener, tls: Option<TlsAcceptor>) -> Fallible<()> {
        loop {
            let (stream, _) = listener.accept().await?;
            stream.set_nodelay(true)?;
            match &tls {
                Some(acceptor) => spawn_local(self.serve_tls(stream, acceptor.clone())),
                None => spawn_local(self.serve(stream, false)),
            };
        }
    }
}

#[derive(Clone)]
struct OnThisThread;

impl<F: Future + 'static> hyper::rt::Executor<F> for OnThisThread {
    fn execute(&self, future: F) {
        spawn_local(future);
    }
}

fn reply(status: StatusCode, content_type: &'static str, body: String) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn listen(port: u16) -> std::io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    // A contender may open a thousand connections at once.
    socket.listen(4096)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Fallible<()> {
    let argument = std::env::args().nth(1).ok_or("usage: bench-api SETTINGS_AS_JSON")?;
    let settings: Settings = serde_json::from_str(&argument)?;
    let tls = settings.tls.as_ref().map(Tls::acceptor).transpose()?;
    let (calls, stats) = (listen(settings.port)?, listen(settings.stats_port)?);
    let api: &'static Api = Box::leak(Box::new(Api { settings, stats: RefCell::default() }));
    let serving = async { tokio::try_join!(api.accept(calls, tls), api.accept(stats, None)) };
    LocalSet::new().run_until(serving).await.map(drop)
}
