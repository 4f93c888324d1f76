//! Reads an HTTP/1.1 reply with awc's codec, and decides whether its connection can be used again. It does no I/O.
//!
//! A mistake here would give the rest of one reply to the next request. So whatever is ambiguous is an error, or
//! ends the connection.

use std::mem;

use actix_codec::Decoder;
use actix_http::h1::{ClientCodec, ClientPayloadCodec, MessageType};
use actix_http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use actix_http::{ConnectionType, ResponseHead, ServiceConfig, Version};
use bytes::{Bytes, BytesMut};
use httparse::Status;

use super::message::{Head, Reply};
use super::untidy;

/// For a head or a chunk's size line.
const MAX_HEAD_BYTES: usize = 128 << 10;

thread_local! {
    /// Each one starts a task, so a thread's codecs share it. The thread must run an actix system.
    static CONFIG: ServiceConfig = ServiceConfig::default();
}

/// Why the bytes are not a reply. It completes the sentence "the reply ...".
pub(super) type Malformed = &'static str;

pub(super) struct Finished {
    pub reply: Reply,
    /// The connection may carry another request.
    pub keep_alive: bool,
}

/// Reads one reply from a buffer that grows.
pub(super) struct ReplyParser {
    is_for_head_request: bool,
    max_body_bytes: usize,
    state: State,
    head: Head,
    keep_alive: bool,
    /// `None` unless a body follows the head.
    codec: Option<ClientPayloadCodec>,
    /// What has come of a body that states no length.
    pieces: BytesMut,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Head,
    NoBody,
    Length(usize),
    UntilClose,
    /// With the length that the body will have when the next chunk's size is due, if one is.
    Chunks(Option<usize>),
}

impl ReplyParser {
    pub fn new(method: &str, max_body_bytes: usize) -> Self {
        Self {
            is_for_head_request: method == "HEAD",
            max_body_bytes,
            state: State::Head,
            head: Head::default(),
            keep_alive: false,
            codec: None,
            pieces: BytesMut::new(),
        }
    }

    /// Takes what it can from `buffer`. `None` means that more must be read.
    pub fn advance(&mut self, buffer: &mut BytesMut) -> Result<Option<Finished>, Malformed> {
        loop {
            match self.state {
                State::Head => match decode_head(buffer)? {
                    Some((head, _)) if head.status == 101 => return Err("switches to another protocol"),
                    Some((head, _)) if head.status.is_informational() => {}
                    Some((head, codec)) => self.begin_body(&head, codec),
                    None => return wait_for_more(buffer),
                },
                State::NoBody => return Ok(Some(self.finish(Some(Bytes::new()), buffer))),
                State::Length(length) if length > self.max_body_bytes => return Ok(Some(self.finish(None, buffer))),
                State::Length(length) if length > buffer.len() => {
                    // The body is read straight into its final place. The room to spare shows if more follows it.
                    buffer.reserve(length - buffer.len() + 16);
                    return Ok(None);
                }
                State::Length(_) => {
                    let body = self.decode_piece(buffer)?.flatten().unwrap_or_default();
                    // JSON that was cut short fails to parse, but other text would pass for the answer.
                    if !self.head.is_json && !buffer.trim_ascii().is_empty() && !buffer.starts_with(b"HTTP/") {
                        return Err("is longer than its Content-Length");
                    }
                    return Ok(Some(self.finish(Some(body), buffer)));
                }
                // The codec keeps a chunk's size to itself, so this looks ahead, to refuse one that is too large.
                State::Chunks(Some(read)) if read == self.pieces.len() => {
                    let line = buffer.get(if read == 0 { 0 } else { "\r\n".len() }..).unwrap_or_default();
                    self.state = match httparse::parse_chunk_size(line) {
                        Ok(Status::Partial) => return wait_for_more(buffer),
                        Ok(Status::Complete((_, size))) if size > (self.max_body_bytes - read) as u64 => {
                            return Ok(Some(self.finish(None, buffer)));
                        }
                        Ok(Status::Complete((_, size @ 1..))) => State::Chunks(Some(read + size as usize)),
                        _ => State::Chunks(None),
                    };
                }
                State::Chunks(_) | State::UntilClose => match self.decode_piece(buffer)? {
                    Some(Some(piece)) if piece.len() > self.max_body_bytes - self.pieces.len() => {
                        return Ok(Some(self.finish(None, buffer)));
                    }
                    Some(Some(piece)) => self.pieces.extend_from_slice(&piece),
                    Some(None) => {
                        let body = mem::take(&mut self.pieces).freeze();
                        return Ok(Some(self.finish(Some(body), buffer)));
                    }
                    None => return Ok(None),
                },
            }
        }
    }

    /// Whether [`Self::advance`] has made room in the buffer for all that is still to come.
    pub fn has_reserved(&self) -> bool {
        matches!(self.state, State::Length(_))
    }

    /// The server has closed the connection, which ends only a reply that stated no length.
    pub fn end_of_input(&mut self, buffer: &mut BytesMut) -> Option<Reply> {
        let body = mem::take(&mut self.pieces).freeze();
        (self.state == State::UntilClose).then(|| self.finish(Some(body), buffer).reply)
    }

    fn finish(&mut self, body: Option<Bytes>, rest: &BytesMut) -> Finished {
        let keep_alive = self.keep_alive && body.is_some() && rest.is_empty();
        Finished { reply: Reply { head: mem::take(&mut self.head), body }, keep_alive }
    }

    fn begin_body(&mut self, head: &ResponseHead, codec: ClientCodec) {
        self.head = Head::new(head.status.as_u16());
        head.headers.iter().for_each(|(name, value)| self.head.note_header(name.as_str(), value.as_bytes()));
        // The codec has checked both headers.
        let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).map(str::trim);
        let length = text(CONTENT_LENGTH).map(|digits| digits.parse().unwrap_or(usize::MAX));
        let is_chunked = text(TRANSFER_ENCODING).is_some_and(|coding| coding.eq_ignore_ascii_case("chunked"));

        self.keep_alive = head.connection_type() != ConnectionType::Close;
        self.state = if self.is_for_head_request || matches!(self.head.status, 204 | 304) {
            // A server that announces a body here may well send it.
            self.keep_alive &= !is_chunked && length.unwrap_or(0) == 0;
            State::NoBody
        } else if is_chunked {
            self.keep_alive &= length.is_none();
            State::Chunks(Some(0))
        } else {
            self.keep_alive &= length.is_some();
            length.map_or(State::UntilClose, State::Length)
        };
        self.codec = (codec.message_type() != MessageType::None).then(|| codec.into_payload_codec());
    }

    /// `None` means that more must be read, and `Some(None)` that the body has ended.
    fn decode_piece(&mut self, buffer: &mut BytesMut) -> Result<Option<Option<Bytes>>, Malformed> {
        let Some(codec) = &mut self.codec else { return Ok(Some(None)) };
        codec.decode(buffer).map_err(|error| match error.to_string() {
            text if text.contains("chunk body") => "has a chunk of another size than it states",
            text if text.contains("chunk size") => "has a chunk without a size",
            _ => "has a malformed chunk or trailer",
        })
    }
}

/// Takes one head from `buffer`, if it holds a whole one. The codec that read it knows how to read the body.
fn decode_head(buffer: &mut BytesMut) -> Result<Option<(ResponseHead, ClientCodec)>, Malformed> {
    let decode = |buffer: &mut BytesMut| {
        let mut codec = ClientCodec::new(CONFIG.with(Clone::clone));
        codec.decode(buffer).map(|head| head.map(|head| (head, codec)))
    };
    // The codec uses up a head even as it refuses it.
    let received = buffer.clone();
    match decode(buffer) {
        // It would pass the chunks' sizes on as a part of the body.
        Ok(Some((head, _))) if head.version == Version::HTTP_10 && head.headers.contains_key(TRANSFER_ENCODING) => {}
        Ok(decoded) => return Ok(decoded),
        Err(_) => {}
    }
    *buffer = received;
    if untidy::rewrite_head(buffer)? { decode(buffer).map_err(|_| "is not HTTP/1.1") } else { Ok(None) }
}

fn wait_for_more(buffer: &BytesMut) -> Result<Option<Finished>, Malformed> {
    if buffer.len() > MAX_HEAD_BYTES { Err("has more than 128 KiB of headers") } else { Ok(None) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The body and whether the connection is kept, with the reply arriving `step` bytes at a time.
    fn parse(method: &str, reply: &str, step: usize) -> Result<(Option<Bytes>, bool), Malformed> {
        let (mut parser, mut buffer) = (ReplyParser::new(method, 10), BytesMut::new());
        for piece in reply.replace('|', "\r\n").as_bytes().chunks(step) {
            buffer.extend_from_slice(piece);
            if let Some(Finished { reply, keep_alive }) = parser.advance(&mut buffer)? {
                return Ok((reply.body, keep_alive));
            }
        }
        parser.end_of_input(&mut buffer).map(|reply| (reply.body, false)).ok_or("is cut short")
    }

    #[actix::test]
    async fn every_framing_is_read_however_it_is_split() {
        for (method, reply, body, keep_alive) in [
            ("GET", "HTTP/1.1 200 OK|Content-Length: 2||ok", Some("ok"), true),
            (
                "GET",
                "HTTP/1.1 100 Continue||HTTP/1.1 103 H|Link: a||HTTP/1.1 200|content-length:2, 2||ok",
                Some("ok"),
                true,
            ),
            ("GET", "HTTP/1.1 200 OK|Transfer-Encoding: Chunked||1;x=y|o|01|k|0|Sum: 1||", Some("ok"), true),
            ("GET", "HTTP/1.1 200 OK|Transfer-Encoding: chunked|Content-Length: 1||2|ok|0||", Some("ok"), false),
            ("GET", "HTTP/1.1 200 OK||ok", Some("ok"), false),
            ("GET", "HTTP/1.0 200 OK|Transfer-Encoding: chunked||2|ok|0||", Some("ok"), false),
            ("GET", "HTTP/1.1 200 OK|Content-Length: 2|X: a| b|Content-Length: 2||ok", Some("ok"), true),
            ("GET", &format!("HTTP/1.1 200 OK|{}Content-Length: 2||ok", "X:|".repeat(100)), Some("ok"), true),
            ("GET", "HTTP/1.1 200 OK|Connection: Upgrade|Content-Length: 0||", Some(""), true),
            ("GET", "HTTP/1.0 200 OK|Content-Length: 2||ok", Some("ok"), false),
            ("GET", "HTTP/1.0 200 OK|Connection: Keep-Alive|Content-Length: 2||ok", Some("ok"), true),
            ("GET", "HTTP/1.1 200 OK|Connection: a, close|Content-Length: 2||ok", Some("ok"), false),
            ("GET", "HTTP/1.1 204 None||", Some(""), true),
            ("GET", "HTTP/1.1 204 None|Content-Length: 4||null", Some(""), false),
            ("HEAD", "HTTP/1.1 200 OK|Content-Length: 99||", Some(""), false),
            ("GET", "HTTP/1.1 200 OK|Content-Length: 11||", None, false),
            ("GET", "HTTP/1.1 200 OK|Transfer-Encoding: chunked||6|123456|5|", None, false),
            ("GET", "HTTP/1.1 200 OK||12345678901", None, false),
        ] {
            for step in 1..=reply.len() * 2 {
                assert_eq!(parse(method, reply, step), Ok((body.map(Bytes::from), keep_alive)), "{reply}");
            }
        }
    }

    #[actix::test]
    async fn an_ambiguous_reply_is_an_error() {
        for (reply, says) in [
            ("HTTP/1.1 101 Switching||", "another protocol"),
            ("SSH-2.0|", "not HTTP"),
            ("HTTP/1.1 200 OK|Content-Length: 1|Content-Length: 2||ok", "two lengths"),
            ("HTTP/1.1 200 OK|Content-Length: +2||ok", "no number"),
            ("HTTP/1.1 200 OK|Content-Length: 1||12", "longer than"),
            ("HTTP/1.1 200 OK|Content-Length: 3||12", "cut short"),
            ("HTTP/1.1 200 OK|Transfer-Encoding: chunked||1|ok|0||", "another size"),
            ("HTTP/1.1 200 OK|Transfer-Encoding: chunked||2|ok||", "without a size"),
            ("HTTP/1.1 200 OK|Transfer-Encoding: chunked||2|ok|", "cut short"),
            (&format!("HTTP/1.1 200 OK|X: {}", "a".repeat(MAX_HEAD_BYTES)), "128 KiB"),
        ] {
            assert!(parse("GET", reply, 4096).unwrap_err().contains(says), "{says}");
        }
    }
}
