//! The HTTP client against servers that misbehave. Each answer names its request, so a mix-up shows.

mod http1;
mod http2;
mod one_off;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use sluicebox_actors::enrich::http::factory;
use sluicebox_actors::port::{Api, HttpRequest, HttpResponse, TransportError};
use sluicebox_actors::rules::request::Request;
use sluicebox_actors::rules::value::Value;
use sluicebox_actors::settings::Endpoint;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::support::certificates::Certificates;

const SEED: u64 = 11;
const REQUESTS: u64 = 3000;
const WORKERS: usize = 32;
/// A stalled reply comes after twice this long, when its connection could be in another request's hands.
const IMPATIENCE: Duration = Duration::from_millis(150);
const PATIENCE: Duration = Duration::from_secs(120);

trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

/// What a server has seen.
#[derive(Default)]
struct Seen {
    connections: Cell<usize>,
    /// How often each request has arrived.
    arrivals: RefCell<BTreeMap<u64, u64>>,
}

impl Seen {
    /// Counts the request to `/ID`, and gives its id with the random choices for this arrival of it.
    fn arrival(&self, path: &str) -> (u64, fastrand::Rng) {
        let id = path[1..].parse().unwrap();
        let mut arrivals = self.arrivals.borrow_mut();
        let count = arrivals.entry(id).or_default();
        *count += 1;
        (id, fastrand::Rng::with_seed(SEED << 48 | *count << 32 | id))
    }

    fn requests(&self) -> u64 {
        self.arrivals.borrow().values().sum()
    }
}

/// A server on this thread.
struct Server {
    endpoint: Endpoint,
    seen: Rc<Seen>,
    _certificates: Option<Certificates>,
}

impl Server {
    /// With a `protocol` it speaks TLS, and offers only that one.
    async fn start(protocol: Option<&str>, serve: impl AsyncFn(Box<dyn Io>, Rc<Seen>) + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let scheme = if protocol.is_some() { "https" } else { "http" };
        let mut endpoint = Endpoint::at(&format!("{scheme}://{}", listener.local_addr().unwrap()));
        endpoint.timeout = PATIENCE;
        let certificates = protocol.map(|_| Certificates::new());
        let acceptor = certificates.as_ref().zip(protocol).map(|(certificates, protocol)| {
            endpoint.ca = Some(certificates.file("ca.pem"));
            let mut config = certificates.for_server(false);
            config.alpn_protocols = vec![protocol.into()];
            TlsAcceptor::from(Arc::new(config))
        });
        let (seen, serve) = (Rc::new(Seen::default()), Rc::new(serve));
        let server = Self { endpoint, seen: seen.clone(), _certificates: certificates };
        actix::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                seen.connections.update(|count| count + 1);
                let (acceptor, serve, seen) = (acceptor.clone(), serve.clone(), seen.clone());
                actix::spawn(async move {
                    match acceptor {
                        None => serve(Box::new(socket), seen).await,
                        Some(acceptor) => {
                            if let Ok(socket) = acceptor.accept(socket).await {
                                serve(Box::new(socket), seen).await;
                            }
                        }
                    }
                });
            }
        });
        server
    }

    fn client(&self) -> Rc<dyn Api> {
        factory(&[("api".into(), self.endpoint.clone())].into()).unwrap()("api")
    }
}

fn run(test: impl Future<Output = ()>) {
    actix::System::new().block_on(async { timeout(PATIENCE, test).await.expect("the test hangs") });
}

/// Most are short, and some are longer than any of the client's buffers.
fn answer(id: u64) -> Bytes {
    format!("answer to {id};").repeat(if id.is_multiple_of(97) { 6000 } else { 1 + id as usize % 20 }).into()
}

async fn send(api: &dyn Api, request: &Request) -> Result<HttpResponse, TransportError> {
    api.send(HttpRequest { request, accept: &[], idempotency_key: None }).await
}

async fn ask(api: &dyn Api, id: u64) -> Result<HttpResponse, TransportError> {
    send(api, &Request::new("POST", &format!("/{id}"), Some(Value::Bytes(answer(id + 1))))).await
}

/// Sends each request until it has its own answer, and gives the number of attempts that failed.
async fn ask_all(api: &dyn Api, patience: Duration) -> u64 {
    let (next, failures) = (Cell::new(0), Cell::new(0));
    let work = async || {
        while let id @ ..REQUESTS = next.replace(next.get() + 1) {
            // The patience grows, so that a machine which is short of CPU gets there too.
            for attempt in 1.. {
                match timeout(patience * attempt, ask(api, id)).await {
                    Ok(Ok(response)) => {
                        assert_eq!((response.status, response.body), (200, answer(id)));
                        break;
                    }
                    Ok(Err(TransportError::Unusable(cause))) => panic!("request {id} was given up: {cause}"),
                    Ok(Err(_)) | Err(_) => failures.update(|count| count + 1),
                }
            }
        }
    };
    join_all((0..WORKERS).map(|_| work())).await;
    failures.get()
}
