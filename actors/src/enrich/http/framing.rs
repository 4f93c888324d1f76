//! Finds where an HTTP/1.1 reply ends, by the rules of RFC 9112, section 6. It does no I/O.
//!
//! A mistake here would give the rest of one reply to the next request. So whatever is ambiguous is an error, or
//! ends the connection.

use std::mem::{self, MaybeUninit};

use bytes::{Buf, Bytes, BytesMut};
use httparse::{Header, ParserConfig, Status};

use super::message::{Head, Reply};

/// For a head, a chunk's size line or a trailer.
const MAX_HEAD_BYTES: usize = 128 << 10;
const MAX_HEADERS: usize = 256;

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
    chunks: BytesMut,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Head,
    NoBody,
    Length(usize),
    UntilClose,
    ChunkSize,
    /// With the bytes of the chunk that are still to come.
    Chunk(usize),
    ChunkEnd,
    Trailers,
}

impl ReplyParser {
    pub fn new(method: &str, max_body_bytes: usize) -> Self {
        Self {
            is_for_head_request: method == "HEAD",
            max_body_bytes,
            state: State::Head,
            head: Head::default(),
            keep_alive: false,
            chunks: BytesMut::new(),
        }
    }

    /// Takes what it can from `buffer`. `None` means that more must be read.
    pub fn advance(&mut self, buffer: &mut BytesMut) -> Result<Option<Finished>, Malformed> {
        loop {
            match self.state {
                State::Head => {
                    if !self.read_head(buffer)? {
                        return wait_for_more(buffer);
                    }
                }
                State::NoBody => return Ok(Some(self.finish(Some(Bytes::new()), buffer))),
                State::Length(length) if length > self.max_body_bytes => return Ok(Some(self.finish(None, buffer))),
                State::Length(length) if length > buffer.len() => {
                    // The body is read straight into its final place. The room to spare shows if more follows it.
                    buffer.reserve(length - buffer.len() + 16);
                    return Ok(None);
                }
                State::Length(length) => {
                    let body = buffer.split_to(length).freeze();
                    // JSON that was cut short fails to parse, but other text would pass for the answer.
                    if !self.head.is_json && !buffer.trim_ascii().is_empty() && !buffer.starts_with(b"HTTP/") {
                        return Err("is longer than its Content-Length");
                    }
                    return Ok(Some(self.finish(Some(body), buffer)));
                }
                State::UntilClose if buffer.len() > self.max_body_bytes => return Ok(Some(self.finish(None, buffer))),
                State::UntilClose => return Ok(None),
                State::ChunkSize => match httparse::parse_chunk_size(buffer) {
                    Ok(Status::Complete((used, size))) if buffer[0].is_ascii_hexdigit() => {
                        if size > (self.max_body_bytes - self.chunks.len()) as u64 {
                            return Ok(Some(self.finish(None, buffer)));
                        }
                        buffer.advance(used);
                        self.state = if size == 0 { State::Trailers } else { State::Chunk(size as usize) };
                    }
                    Ok(Status::Partial) => return wait_for_more(buffer),
                    _ => return Err("has a chunk without a size"),
                },
                State::Chunk(_) if buffer.is_empty() => return Ok(None),
                State::Chunk(left) => {
                    let arrived = left.min(buffer.len());
                    self.chunks.extend_from_slice(&buffer[..arrived]);
                    buffer.advance(arrived);
                    self.state = if arrived == left { State::ChunkEnd } else { State::Chunk(left - arrived) };
                }
                State::ChunkEnd => match take_line(buffer) {
                    Some(Line::Empty) => self.state = State::ChunkSize,
                    Some(Line::Text) => return Err("has a chunk of another size than it states"),
                    None => return wait_for_more(buffer),
                },
                State::Trailers => match take_line(buffer) {
                    Some(Line::Empty) => {
                        let body = mem::take(&mut self.chunks).freeze();
                        return Ok(Some(self.finish(Some(body), buffer)));
                    }
                    Some(Line::Text) => {}
                    None => return wait_for_more(buffer),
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
        (self.state == State::UntilClose).then(|| self.finish(Some(buffer.split().freeze()), buffer).reply)
    }

    fn finish(&mut self, body: Option<Bytes>, rest: &BytesMut) -> Finished {
        let keep_alive = self.keep_alive && body.is_some() && rest.is_empty();
        Finished { reply: Reply { head: mem::take(&mut self.head), body }, keep_alive }
    }

    /// Takes one head from `buffer`, if it holds a whole one. After an interim reply's, the state stays as it is.
    fn read_head(&mut self, buffer: &mut BytesMut) -> Result<bool, Malformed> {
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut []);
        let status = ParserConfig::default()
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .parse_response_with_uninit_headers(&mut parsed, buffer, &mut headers);
        let Status::Complete(used) = status.map_err(|_| "is not HTTP/1.1")? else { return Ok(false) };
        match parsed.code.unwrap_or_default() {
            101 => return Err("switches to another protocol"),
            100..200 => {}
            status => self.begin_body(status, parsed.version == Some(1), parsed.headers)?,
        }
        buffer.advance(used);
        Ok(true)
    }

    fn begin_body(&mut self, status: u16, is_version_1_1: bool, headers: &[Header<'_>]) -> Result<(), Malformed> {
        self.head = Head::new(status);
        let (mut length, mut is_chunked, mut asks_to_keep, mut asks_to_close) = (None, false, false, false);
        for Header { name, value } in headers {
            let items = value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
            if name.eq_ignore_ascii_case("content-length") {
                for item in items {
                    let stated = parse_length(item).ok_or("has a Content-Length that is no number")?;
                    if length.replace(stated).is_some_and(|earlier| earlier != stated) {
                        return Err("states two lengths");
                    }
                }
            } else if name.eq_ignore_ascii_case("transfer-encoding") {
                for item in items.filter(|item| !item.eq_ignore_ascii_case(b"identity")) {
                    if !item.eq_ignore_ascii_case(b"chunked") {
                        return Err("has a Transfer-Encoding other than chunked");
                    }
                    is_chunked = true;
                }
            } else if name.eq_ignore_ascii_case("connection") {
                for item in items {
                    asks_to_keep |= item.eq_ignore_ascii_case(b"keep-alive");
                    asks_to_close |= item.eq_ignore_ascii_case(b"close");
                }
            } else {
                self.head.note_header(name, value);
            }
        }
        self.keep_alive = (is_version_1_1 || asks_to_keep) && !asks_to_close;
        self.state = if self.is_for_head_request || matches!(status, 204 | 304) {
            // A server that announces a body here may well send it.
            self.keep_alive &= !is_chunked && length.unwrap_or(0) == 0;
            State::NoBody
        } else if is_chunked {
            self.keep_alive &= length.is_none();
            State::ChunkSize
        } else {
            self.keep_alive &= length.is_some();
            length.map_or(State::UntilClose, State::Length)
        };
        Ok(())
    }
}

fn parse_length(digits: &[u8]) -> Option<usize> {
    if digits.first()?.is_ascii_digit() { str::from_utf8(digits).ok()?.parse().ok() } else { None }
}

fn wait_for_more(buffer: &BytesMut) -> Result<Option<Finished>, Malformed> {
    if buffer.len() > MAX_HEAD_BYTES { Err("has more than 128 KiB of headers") } else { Ok(None) }
}

enum Line {
    Empty,
    Text,
}

fn take_line(buffer: &mut BytesMut) -> Option<Line> {
    let end = memchr::memchr(b'\n', buffer)?;
    let line = if matches!(&buffer[..end], b"" | b"\r") { Line::Empty } else { Line::Text };
    buffer.advance(end + 1);
    Some(line)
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

    #[test]
    fn every_framing_is_read_however_it_is_split() {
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

    #[test]
    fn an_ambiguous_reply_is_an_error() {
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
