//! One request through awc, on a connection that is closed afterwards. It is for token servers and schema registries,
//! which are asked too seldom to keep a connection for.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::rc::Rc;

use actix_service::fn_service;
use actix_tls::connect::{ConnectInfo, Connection};
use awc::error::{ConnectError, HttpError, PayloadError, SendRequestError};
use awc::http::header::{CONTENT_LENGTH, HOST, PROXY_AUTHORIZATION, TRANSFER_ENCODING};
use awc::http::{Method, Uri, Version};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::dial::{MAX_CONNECT_TIME, Route};
use super::message::{Head, Outgoing, Reply};
use super::pool::Pool;
use crate::port::TransportError;

/// Without a connection by `connect_by`, the server is unreachable. The deadline for the reply is the caller's.
///
/// The request must be safe to repeat. awc cannot read past an interim reply, nor check a certificate against an IPv6
/// address, so in those two cases the request is sent the way that calls are.
pub(super) async fn exchange(
    route: &Route,
    request: &Outgoing<'_>,
    connect_by: Instant,
) -> Result<Reply, TransportError> {
    if route.tls.is_none() || !route.address.is_ipv6() {
        let reply = through_awc(route, request, connect_by.min(Instant::now() + MAX_CONNECT_TIME)).await?;
        route.check_proxy_login(reply.head.status).map_err(TransportError::Unreachable)?;
        if reply.head.status >= 200 {
            return Ok(reply);
        }
    }
    Pool::new(route.clone(), MAX_CONNECT_TIME).exchange(request, connect_by).await
}

async fn through_awc(route: &Route, request: &Outgoing<'_>, connect_by: Instant) -> Result<Reply, TransportError> {
    let stream = timeout_at(connect_by, route.connect_tcp()).await.unwrap_or_else(|_| Err(route.too_slow()));
    let (stream, _hang_up) = HangUp::of(stream.map_err(TransportError::Unreachable)?)
        .map_err(|error| TransportError::Unreachable(route.unreachable(error)))?;
    let unsendable = |error| TransportError::Unusable(format!("the request cannot be sent: {error}"));
    let client = client_on(stream, route, connect_by).map_err(unsendable)?;
    let head = build_head(&client, route, request).map_err(unsendable)?;
    let sent = match request.body {
        Some(body) => head.send_body(body.clone()),
        None => head.send_body(actix_http::body::None::new()),
    };
    let response = sent.await.map_err(|error| explain(route, error))?;

    let mut head = Head::new(response.status().as_u16());
    if response.status().is_informational() {
        return Ok(Reply { head, body: None });
    }
    response.headers().iter().for_each(|(name, value)| head.note_header(name.as_str(), value.as_bytes()));
    let ends_by_close = response.version() < Version::HTTP_2
        && ![CONTENT_LENGTH, TRANSFER_ENCODING].iter().any(|name| response.headers().contains_key(name));
    let body = read_body(response, ends_by_close, request.max_reply_bytes).await;
    let broken = |error| TransportError::Broken(format!("the reply broke off: {}", route.show(error)));
    Ok(Reply { head, body: body.map_err(broken)? })
}

/// Closes a socket when it is dropped. Left to itself, awc sends a stray `GET /` as it lets go of an HTTP/2 connection.
struct HangUp(std::net::TcpStream);

impl HangUp {
    fn of(stream: TcpStream) -> io::Result<(TcpStream, Self)> {
        let stream = stream.into_std()?;
        Ok((TcpStream::from_std(stream.try_clone()?)?, Self(stream)))
    }
}

impl Drop for HangUp {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// A client whose only connection is `stream`. It follows no redirect: one would carry secret headers along.
fn client_on(stream: TcpStream, route: &Route, connect_by: Instant) -> Result<awc::Client, HttpError> {
    // The certificate is checked against this name, whatever the request has as its `Host`.
    let server = Uri::try_from(route.address.to_string())?;
    let connection = Rc::new(Cell::new(Some(Connection::new(server, stream))));
    let tcp = fn_service(move |_: ConnectInfo<Uri>| {
        std::future::ready(connection.take().ok_or(actix_tls::connect::ConnectError::Unresolved))
    });
    let mut connector = awc::Connector::new().connector(tcp).handshake_timeout(connect_by - Instant::now());
    if let Some(tls) = &route.tls {
        connector = connector.rustls_0_23(tls.clone());
    }
    Ok(awc::Client::builder().connector(connector).no_default_headers().disable_redirects().disable_timeout().finish())
}

fn build_head(client: &awc::Client, route: &Route, request: &Outgoing<'_>) -> Result<awc::ClientRequest, HttpError> {
    // awc writes whatever the URI has as its path, and a proxy needs the whole URL there.
    let origin = route.forwarder().map(|_| format!("http://{}", route.address)).unwrap_or_default();
    let uri = Uri::builder()
        .scheme(if route.tls.is_some() { "https" } else { "http" })
        .authority(request.host)
        .path_and_query(origin + &request.target.concat());
    let mut head = client.request(Method::try_from(request.method)?, uri.build()?).insert_header((HOST, request.host));
    if let Some(login) = route.forwarder().and_then(|proxy| proxy.authorization.as_deref()) {
        head = head.insert_header((PROXY_AUTHORIZATION, login));
    }
    for (name, value) in request.headers {
        head = head.append_header((*name, value.as_bytes()));
    }
    Ok(head.force_close().no_decompress())
}

/// `None` if the body is longer than `max_bytes`.
async fn read_body(
    mut pieces: impl Stream<Item = Result<Bytes, PayloadError>> + Unpin,
    ends_by_close: bool,
    max_bytes: usize,
) -> Result<Option<Bytes>, PayloadError> {
    let mut body = BytesMut::new();
    while let Some(piece) = pieces.next().await {
        match piece {
            Ok(piece) if body.len() + piece.len() > max_bytes => return Ok(None),
            Ok(piece) => body.extend_from_slice(&piece),
            // Many servers end TLS without its closing message.
            Err(PayloadError::Incomplete(Some(error)) | PayloadError::Io(error))
                if ends_by_close && error.kind() == ErrorKind::UnexpectedEof =>
            {
                break;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(Some(body.freeze()))
}

/// Why a request got no head of a reply.
fn explain(route: &Route, error: SendRequestError) -> TransportError {
    let of_socket = |error: &io::Error| match error.kind() {
        // Under TLS 1.3, a server's refusal of our certificate comes only after the handshake.
        ErrorKind::InvalidData => TransportError::Unreachable(route.tls_failed(error)),
        _ => TransportError::Closed,
    };
    match &error {
        SendRequestError::Connect(ConnectError::Disconnected) => TransportError::Closed,
        SendRequestError::Connect(ConnectError::Timeout) => TransportError::Unreachable(route.too_slow()),
        SendRequestError::Connect(error) => TransportError::Unreachable(route.tls_failed(error)),
        SendRequestError::Send(error) | SendRequestError::Response(actix_http::error::ParseError::Io(error)) => {
            of_socket(error)
        }
        SendRequestError::Response(actix_http::error::ParseError::Incomplete) => {
            TransportError::Broken("the reply broke off".into())
        }
        SendRequestError::Response(_) => TransportError::Broken("the reply is not HTTP/1.1".into()),
        SendRequestError::H2(cause) if cause.is_io() => cause.get_io().map_or(TransportError::Closed, of_socket),
        _ => TransportError::Broken(format!("no whole reply came: {}", route.show(&error))),
    }
}
