//! Opens a connection to a server: TCP, then a proxy's tunnel if there is one, then TLS.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::sleep;
use tokio_rustls::TlsConnector;
use url::Url;

use super::proxy::Proxy;
use crate::secret::Redactor;

/// How long one of a host's addresses is tried alone before the next joins it, as RFC 8305 advises.
const HEAD_START: Duration = Duration::from_millis(250);
pub(super) const MAX_CONNECT_TIME: Duration = Duration::from_secs(10);
const PROXY_ADVICE: &str = "check `proxy`, or HTTPS_PROXY and HTTP_PROXY";
const MAX_TUNNEL_REPLY_BYTES: usize = 16 << 10;

pub(super) trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

/// A connection, and the version of HTTP that was agreed for it.
pub(super) enum Socket {
    Http1(Box<dyn Io>),
    Http2(Box<dyn Io>),
}

#[derive(Clone)]
pub(super) struct Address {
    /// As in a URL: an IPv6 address has its brackets.
    host: String,
    port: u16,
}

impl Address {
    pub fn of(url: &Url) -> Self {
        Self { host: url.host_str().unwrap_or_default().into(), port: url.port_or_known_default().unwrap_or(80) }
    }

    pub fn is_ipv6(&self) -> bool {
        self.host.starts_with('[')
    }

    fn bare_host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        let addresses = lookup_host((self.bare_host(), self.port)).await?;
        let stream = first_to_answer(alternate_families(addresses.collect()), TcpStream::connect).await?;
        // A socket that refuses this is only slower.
        let _ = stream.set_nodelay(true);
        Ok(stream)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// The way to one server.
#[derive(Clone)]
pub(super) struct Route {
    pub address: Address,
    /// `None` for plain HTTP.
    pub tls: Option<Arc<ClientConfig>>,
    pub proxy: Option<Proxy>,
    /// Knows the secrets of the settings that the route was made from.
    pub redactor: Arc<Redactor>,
}

impl Route {
    pub fn new(url: &Url, tls: &Arc<ClientConfig>, proxy: Option<Proxy>, redactor: Redactor) -> Self {
        Self {
            address: Address::of(url),
            tls: (url.scheme() == "https").then(|| tls.clone()),
            proxy,
            redactor: Arc::new(redactor),
        }
    }

    /// The proxy that reads the requests and passes them on. Under TLS a proxy only lends a tunnel.
    pub fn forwarder(&self) -> Option<&Proxy> {
        if self.tls.is_none() { self.proxy.as_ref() } else { None }
    }

    pub async fn connect(&self) -> Result<Socket, String> {
        let stream = self.connect_tcp().await?;
        let Some(tls) = &self.tls else { return Ok(Socket::Http1(Box::new(stream))) };
        let name = ServerName::try_from(self.address.bare_host().to_owned()).map_err(|error| self.tls_failed(error))?;
        let stream = TlsConnector::from(tls.clone()).connect(name, stream).await;
        let stream = Box::new(stream.map_err(|error| self.tls_failed(error))?);
        Ok(if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
            Socket::Http2(stream)
        } else {
            Socket::Http1(stream)
        })
    }

    /// A connection that is ready for the TLS handshake, or for plain requests.
    pub async fn connect_tcp(&self) -> Result<TcpStream, String> {
        let Some(proxy) = &self.proxy else {
            return self.address.connect().await.map_err(|error| self.unreachable(error));
        };
        let mut stream = proxy.address.connect().await.map_err(|error| self.proxy_failed(proxy, error))?;
        if self.tls.is_none() {
            return Ok(stream);
        }
        match open_tunnel(&mut stream, &self.address, proxy).await.map_err(|error| self.proxy_failed(proxy, error))? {
            200..300 => Ok(stream),
            401 | 407 => Err(self.proxy_refuses_login(proxy)),
            status => Err(self.unreachable(format!("CONNECT got {status}"))),
        }
    }

    /// An address or a foreign error, fit for a message. Our own words are never redacted, since a gap in them would
    /// give away a part of the secret.
    pub fn show(&self, text: impl fmt::Display) -> String {
        self.redactor.redact(&text.to_string())
    }

    pub fn unreachable(&self, why: impl fmt::Display) -> String {
        let (address, why) = (self.show(&self.address), self.show(why));
        let through = self.proxy.as_ref().map(|proxy| format!(" through the proxy {}", self.show(&proxy.address)));
        format!("cannot reach {address}{} ({why}); check the URL, and that it is up", through.unwrap_or_default())
    }

    pub fn too_slow(&self) -> String {
        self.unreachable("no connection in time")
    }

    pub fn tls_failed(&self, why: impl fmt::Display) -> String {
        let (address, why) = (self.show(&self.address), self.show(why));
        format!("no TLS connection to {address} ({why}); check the URL, `ca` and `client_cert`")
    }

    /// Whether a reply with this status is the proxy's refusal to pass the request on.
    pub fn check_proxy_login(&self, status: u16) -> Result<(), String> {
        self.forwarder().filter(|_| status == 407).map_or(Ok(()), |proxy| Err(self.proxy_refuses_login(proxy)))
    }

    fn proxy_refuses_login(&self, proxy: &Proxy) -> String {
        let what = if proxy.authorization.is_some() { "refuses the" } else { "wants a" };
        format!("the proxy {} {what} user and password; {PROXY_ADVICE}", self.show(&proxy.address))
    }

    fn proxy_failed(&self, proxy: &Proxy, why: io::Error) -> String {
        format!("cannot reach the proxy {} ({}); {PROXY_ADVICE}", self.show(&proxy.address), self.show(why))
    }
}

/// Sends CONNECT, and gives the status of the proxy's answer.
async fn open_tunnel(stream: &mut TcpStream, target: &Address, proxy: &Proxy) -> io::Result<u16> {
    let login = proxy.authorization.as_ref().map(|login| format!("Proxy-Authorization: {login}\r\n"));
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", login.unwrap_or_default());
    stream.write_all(request.as_bytes()).await?;
    // Nothing of the tunnel's own is read here, since in TLS the client speaks first.
    let mut reply = Vec::with_capacity(1024);
    while reply.len() < MAX_TUNNEL_REPLY_BYTES && stream.read_buf(&mut reply).await? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut head = httparse::Response::new(&mut headers);
        if head.parse(&reply).map_err(io::Error::other)?.is_complete() {
            return Ok(head.code.unwrap_or_default());
        }
    }
    Err(io::Error::other("it does not answer CONNECT"))
}

/// IPv4 and IPv6 in turn, so that a family which does not work here costs only one head start.
fn alternate_families(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let prefers_ipv4 = addresses.first().is_some_and(SocketAddr::is_ipv4);
    let (preferred, mut others): (VecDeque<_>, VecDeque<_>) =
        addresses.into_iter().partition(|address| address.is_ipv4() == prefers_ipv4);
    let mut ordered: Vec<_> = preferred.into_iter().flat_map(|it| [Some(it), others.pop_front()]).flatten().collect();
    ordered.extend(others);
    ordered
}

/// Tries each address when the one before it has failed or used up its head start.
async fn first_to_answer<T, F: Future<Output = io::Result<T>>>(
    addresses: Vec<SocketAddr>,
    connect: impl Fn(SocketAddr) -> F,
) -> io::Result<T> {
    let (mut untried, mut attempts) = (addresses.into_iter(), FuturesUnordered::new());
    let mut last_error = io::Error::other("the name has no address");
    loop {
        attempts.extend(untried.next().map(&connect));
        tokio::select! {
            ended = attempts.next() => match ended {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => last_error = error,
                None => return Err(last_error),
            },
            () = sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    fn addresses(texts: &[&str]) -> Vec<SocketAddr> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn families_take_turns() {
        let found = addresses(&["[::1]:1", "[::1]:2", "[::1]:3", "127.0.0.1:4"]);
        assert_eq!(alternate_families(found).iter().map(SocketAddr::port).collect::<Vec<_>>(), [1, 4, 2, 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_address_that_drops_packets_costs_only_its_head_start() {
        let connect = |address: SocketAddr| async move {
            match address.port() {
                1 => std::future::pending().await,
                2 => Err(io::Error::other("refused")),
                port => Ok(port),
            }
        };
        let started = Instant::now();
        let all = addresses(&["127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3"]);
        assert_eq!((first_to_answer(all, connect).await.unwrap(), started.elapsed()), (3, HEAD_START));
        assert_eq!(first_to_answer(addresses(&["127.0.0.1:2"]), connect).await.unwrap_err().to_string(), "refused");
    }
}
