//! One HTTP/1.1 connection, which carries one request at a time and keeps its buffers from one to the next.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Write};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::task::unconstrained;

use super::dial::{Io, Route};
use super::framing::{Finished, ReplyParser};
use super::message::Outgoing;
use crate::port::TransportError;

/// A body up to this size is copied behind its head, so that both take one system call. Buffers that grow past it
/// are not kept.
const SMALL_BYTES: usize = 16 << 10;
/// The codec grows a buffer to 32 KiB once less than 2 KiB of it is left. With this much room, small replies never do.
const MIN_READ_BYTES: usize = 3 << 10;

pub(super) struct Connection {
    socket: Box<dyn Io>,
    outgoing: Vec<u8>,
    incoming: BytesMut,
    is_new: bool,
    /// What `incoming` holds belongs to a reply that has not ended.
    is_reading: bool,
}

/// What is left to write of a request.
struct Upload<'a> {
    pieces: [&'a [u8]; 2],
    /// `None` while it goes on.
    succeeded: Option<bool>,
}

impl Connection {
    pub fn new(socket: Box<dyn Io>) -> Self {
        Self { socket, outgoing: Vec::new(), incoming: BytesMut::new(), is_new: true, is_reading: false }
    }

    /// False if the server has closed the connection, or sent something that no request asked for.
    pub fn is_quiet(&mut self) -> bool {
        self.incoming.reserve(MIN_READ_BYTES);
        unconstrained(self.socket.read_buf(&mut self.incoming)).now_or_never().is_none()
    }

    /// Whether a successful reply has come that no request asked for. An idle connection's 408 does not count.
    pub fn has_spare_answer(&self) -> bool {
        !self.is_reading && self.incoming.starts_with(b"HTTP/1.") && self.incoming.get(9) == Some(&b'2')
    }

    /// After an error, or if this is cancelled, the connection must be dropped.
    pub async fn exchange(&mut self, route: &Route, request: &Outgoing<'_>) -> Result<Finished, TransportError> {
        let Self { socket, outgoing, incoming, is_new, is_reading } = self;
        *is_reading = true;
        let large_body = write_request(outgoing, route, request);
        let mut upload = Upload { pieces: [outgoing, large_body], succeeded: None };
        let mut parser = ReplyParser::new(request.method, request.max_reply_bytes);
        let mut received_bytes = 0;
        let mut finished = loop {
            if incoming.capacity() - incoming.len() < MIN_READ_BYTES && !parser.has_reserved() {
                incoming.reserve(received_bytes.clamp(2 * MIN_READ_BYTES, 4 * SMALL_BYTES));
            }
            // A server may answer before it has read the whole request, as with a 413, so both go on at once.
            let read = poll_fn(|context| {
                upload.advance(socket, context);
                pin!(socket.read_buf(incoming)).poll(context)
            });
            let count = match read.await {
                Ok(count) => count,
                // Many servers end TLS without its closing message.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => 0,
                Err(error) if received_bytes > 0 => return Err(broken(format!("broke off: {error}"))),
                // Under TLS 1.3, a server's refusal of our certificate comes only after the handshake.
                Err(error) if *is_new && is_tls_alert(&error) => {
                    return Err(TransportError::Unreachable(route.tls_failed(error)));
                }
                Err(_) => return Err(TransportError::Closed),
            };
            if count == 0 {
                match parser.end_of_input(incoming) {
                    Some(reply) => break Finished { reply, keep_alive: false },
                    None if received_bytes == 0 => return Err(TransportError::Closed),
                    None => return Err(broken("broke off")),
                }
            }
            received_bytes += count;
            if let Some(finished) = parser.advance(incoming).map_err(broken)? {
                break finished;
            }
        };
        *is_reading = false;
        if !*is_new && incoming.starts_with(b"HTTP/") {
            // The first may be a late one to an earlier request.
            return Err(broken("came with a second one"));
        }
        finished.keep_alive &= upload.succeeded == Some(true);
        *is_new = false;
        if received_bytes > SMALL_BYTES && incoming.is_empty() {
            *incoming = BytesMut::new();
        }
        Ok(finished)
    }
}

impl Upload<'_> {
    /// Writes as much as the socket takes. A failure shows again on reading, unless a reply came first.
    fn advance(&mut self, socket: &mut Box<dyn Io>, context: &mut Context<'_>) {
        if self.succeeded.is_none()
            && let Poll::Ready(result) = self.poll_write(socket, context)
        {
            self.succeeded = Some(result.is_ok());
        }
    }

    fn poll_write(&mut self, socket: &mut Box<dyn Io>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        for piece in &mut self.pieces {
            while !piece.is_empty() {
                match ready!(Pin::new(&mut *socket).poll_write(context, piece))? {
                    0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                    written => *piece = &piece[written..],
                }
            }
        }
        Pin::new(socket).poll_flush(context)
    }
}

/// Fills `buffer` with the request, and returns its body if that is too large to copy.
fn write_request<'a>(buffer: &mut Vec<u8>, route: &Route, request: &Outgoing<'a>) -> &'a [u8] {
    fn append(buffer: &mut Vec<u8>, pieces: &[&str]) {
        pieces.iter().for_each(|piece| buffer.extend_from_slice(piece.as_bytes()));
    }
    buffer.clear();
    append(buffer, &[request.method, " "]);
    if route.forwarder().is_some() {
        write!(buffer, "http://{}", route.address).expect("a Vec takes any write");
    }
    append(buffer, request.target);
    append(buffer, &[" HTTP/1.1\r\nhost: ", request.host, "\r\n"]);
    if let Some(login) = route.forwarder().and_then(|proxy| proxy.authorization.as_ref()) {
        append(buffer, &["proxy-authorization: ", login, "\r\n"]);
    }
    for (name, value) in request.headers {
        append(buffer, &[name, ": ", value, "\r\n"]);
    }
    if let Some(length) = request.content_length() {
        append(buffer, &["content-length: ", itoa::Buffer::new().format(length), "\r\n"]);
    }
    append(buffer, &["\r\n"]);
    let body = request.body.map_or(&[][..], |body| body);
    if body.len() > SMALL_BYTES {
        return body;
    }
    buffer.extend_from_slice(body);
    &[]
}

fn broken(what: impl std::fmt::Display) -> TransportError {
    TransportError::Broken(format!("the reply {what}"))
}

fn is_tls_alert(error: &io::Error) -> bool {
    matches!(error.get_ref().and_then(|inner| inner.downcast_ref()), Some(rustls::Error::AlertReceived(_)))
}
