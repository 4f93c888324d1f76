//! One HTTP/2 connection, which many requests share.
//!
//! A connection that the server is closing, or that has gone silent, is retired: it gets no new request, and those
//! that it has may still finish. It closes when the last of them lets go of it.

use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use h2::client::{Builder, SendRequest};
use h2::{Ping, PingPong, Reason, RecvStream};
use http::header::CONTENT_LENGTH;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::dial::Io;
use super::message::{Head, Outgoing, Reply};
use crate::port::TransportError;

const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;
const MAX_HEAD_BYTES: u32 = 128 << 10;

pub(super) struct Connection {
    sender: SendRequest<Bytes>,
    in_flight: Cell<usize>,
    is_retired: Cell<bool>,
    /// A reply has begun since the watchdog last looked.
    has_answered: Cell<bool>,
    /// Dropping it ends the connection's task, which closes the socket.
    _open: oneshot::Sender<()>,
}

pub(super) enum Failure {
    /// The server has promised that it did not act on the request, so it can be sent again.
    Refused,
    Broken(h2::Error),
    Other(TransportError),
}

/// Counts a request as in flight until it is dropped.
struct InFlight<'a>(&'a Cell<usize>);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

impl Connection {
    /// While requests wait, the server is pinged after each `patience` without an answer.
    pub async fn open(socket: Box<dyn Io>, patience: Duration) -> Result<Rc<Self>, h2::Error> {
        let (sender, mut driver) = Builder::new()
            .enable_push(false)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_header_list_size(MAX_HEAD_BYTES)
            .handshake(socket)
            .await?;
        let mut pings = driver.ping_pong().expect("it is taken only here");
        // The server's settings come ahead of its pong, and say how many requests it takes at once.
        tokio::select! {
            biased;
            ended = &mut driver => return Err(ended.err().unwrap_or(Reason::CONNECT_ERROR.into())),
            pong = pings.ping(Ping::opaque()) => pong?,
        };
        let (_open, dropped) = oneshot::channel();
        let (in_flight, is_retired, has_answered) = Default::default();
        let connection = Rc::new(Self { sender, in_flight, is_retired, has_answered, _open });
        let weak = Rc::downgrade(&connection);
        actix::spawn(async move {
            tokio::select! {
                _ = driver => {}
                _ = dropped => {}
                () = watch(&weak, pings, patience) => {}
            }
            retire(&weak);
        });
        Ok(connection)
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.get()
    }

    pub fn has_room(&self) -> bool {
        self.in_flight.get() < self.sender.current_max_send_streams().max(1)
    }

    pub async fn exchange(&self, request: &Outgoing<'_>) -> Result<Reply, Failure> {
        let unsendable =
            |error| Failure::Other(TransportError::Unusable(format!("the request cannot be sent: {error}")));
        let head = build_head(request).map_err(unsendable)?;
        let body = request.body.filter(|body| !body.is_empty());
        let Ok((response, mut upload)) = self.sender.clone().send_request(head, body.is_none()) else {
            self.is_retired.set(true);
            return Err(Failure::Refused);
        };
        self.in_flight.update(|count| count + 1);
        let _in_flight = InFlight(&self.in_flight);
        if let Some(body) = body {
            // If the stream has failed, its response says why.
            let _ = upload.send_data(body.clone(), true);
        }
        let (parts, stream) = response.await.map_err(|error| self.explain(error))?.into_parts();
        self.has_answered.set(true);
        let mut head = Head::new(parts.status.as_u16());
        parts.headers.iter().for_each(|(name, value)| head.note_header(name.as_str(), value.as_bytes()));
        let length = parts.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        Ok(Reply { head, body: read_body(stream, length, request.max_reply_bytes).await.map_err(Failure::Broken)? })
    }

    /// Why a request got no head of a reply.
    fn explain(&self, error: h2::Error) -> Failure {
        if error.is_go_away() || error.is_io() {
            self.is_retired.set(true);
        }
        // Only the requests that the server has not taken on fail with its GOAWAY.
        if error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM)) {
            Failure::Refused
        } else if error.is_io() {
            Failure::Other(TransportError::Closed)
        } else {
            Failure::Broken(error)
        }
    }
}

fn retire(connection: &Weak<Connection>) {
    if let Some(connection) = connection.upgrade() {
        connection.is_retired.set(true);
    }
}

/// Tells a slow server from a silent connection, such as one that a load balancer has forgotten. It never returns.
async fn watch(connection: &Weak<Connection>, mut pings: PingPong, patience: Duration) {
    loop {
        sleep(patience).await;
        let is_waiting = connection.upgrade().is_some_and(|it| !it.has_answered.take() && it.in_flight.get() > 0);
        if is_waiting && !matches!(timeout(patience, pings.ping(Ping::opaque())).await, Ok(Ok(_))) {
            retire(connection);
            return std::future::pending().await;
        }
    }
}

fn build_head(request: &Outgoing<'_>) -> http::Result<http::Request<()>> {
    let uri = http::Uri::builder().scheme("https").authority(request.host).path_and_query(request.target.concat());
    let mut head = http::Request::builder().method(request.method).uri(uri.build()?);
    for (name, value) in request.headers.iter().filter(|(name, _)| *name != "connection") {
        head = head.header(*name, value.as_bytes());
    }
    if let Some(length) = request.content_length() {
        head = head.header(CONTENT_LENGTH, length);
    }
    head.body(())
}

/// `None` if the body is longer than `max_bytes`. One that comes in a single frame is not copied.
async fn read_body(
    mut stream: RecvStream,
    length: Option<usize>,
    max_bytes: usize,
) -> Result<Option<Bytes>, h2::Error> {
    let mut body = BytesMut::new();
    while let Some(frame) = stream.data().await.transpose()? {
        if length.unwrap_or(0).max(body.len() + frame.len()) > max_bytes {
            return Ok(None);
        }
        stream.flow_control().release_capacity(frame.len())?;
        if body.is_empty() {
            if length == Some(frame.len()) && stream.is_end_stream() {
                return Ok(Some(frame));
            }
            body.reserve(length.unwrap_or(0));
        }
        body.extend_from_slice(&frame);
    }
    Ok(Some(body.freeze()))
}
