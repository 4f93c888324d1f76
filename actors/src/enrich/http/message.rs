//! A request and its reply as both versions of HTTP see them, and the decoding of a reply's body.

use std::io::Read;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use encoding_rs::Encoding;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use crate::port::TransportError;

pub(super) struct Outgoing<'a> {
    pub method: &'static str,
    /// The value of `Host`.
    pub host: &'a str,
    /// The path and query, in pieces.
    pub target: &'a [&'a str],
    /// Valid names and values, without `Host` and `Content-Length`.
    pub headers: &'a [(&'a str, &'a str)],
    pub body: Option<&'a Bytes>,
    /// Reading stops when the reply's body is found to be longer than this.
    pub max_reply_bytes: usize,
}

impl Outgoing<'_> {
    /// Some servers refuse a POST that does not state its length, even if it has no body.
    pub fn content_length(&self) -> Option<usize> {
        self.body.map(Bytes::len).or(matches!(self.method, "POST" | "PUT" | "PATCH").then_some(0))
    }
}

pub(super) struct Reply {
    pub head: Head,
    /// As it was sent. `None` if it is longer than the request allows.
    pub body: Option<Bytes>,
}

/// What matters of a reply's status line and headers.
#[derive(Default)]
pub(super) struct Head {
    pub status: u16,
    pub is_json: bool,
    pub retry_after: Option<Duration>,
    charset: Option<&'static Encoding>,
    compression: Option<Compression>,
}

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Deflate,
    Unsupported,
}

impl Head {
    /// All that [`Self::note_header`] looks at.
    pub const HEADERS: [&str; 3] = ["content-type", "content-encoding", "retry-after"];

    pub fn new(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub fn note_header(&mut self, name: &str, value: &[u8]) {
        let text = || str::from_utf8(value).unwrap_or_default().trim_ascii();
        if name.eq_ignore_ascii_case("content-type") {
            (self.is_json, self.charset) = read_content_type(text());
        } else if name.eq_ignore_ascii_case("content-encoding") {
            self.compression = match text().to_ascii_lowercase().as_str() {
                "gzip" | "x-gzip" => Some(Compression::Gzip),
                "deflate" => Some(Compression::Deflate),
                "br" | "zstd" | "compress" => Some(Compression::Unsupported),
                // Some servers put `identity`, `none` or a charset here.
                _ => None,
            };
        } else if self.status >= 400 && name.eq_ignore_ascii_case("retry-after") {
            self.retry_after = retry_after(text(), SystemTime::now());
        }
    }
}

impl Reply {
    /// The body without its compression, and in UTF-8 if it is text.
    pub fn decode(&self, max_bytes: usize) -> Result<Bytes, TransportError> {
        let body = self.body.as_ref().ok_or_else(|| too_large(max_bytes))?;
        let body = match self.head.compression {
            // A reply to HEAD, or a 204, may name the compression that its body would have had.
            _ if body.is_empty() => Bytes::new(),
            None => body.clone(),
            Some(Compression::Gzip) => inflate(MultiGzDecoder::new(&body[..]), max_bytes)?,
            Some(Compression::Deflate) => inflate(ZlibDecoder::new(&body[..]), max_bytes)?,
            Some(Compression::Unsupported) => {
                let message = "the reply is compressed with neither gzip nor deflate; check `Accept-Encoding`";
                return Err(TransportError::Unusable(message.into()));
            }
        };
        match self.head.charset {
            // Java's servers label UTF-8 as ISO-8859-1 by default, and real Latin-1 is all but never valid UTF-8.
            Some(charset) if !charset.is_ascii_compatible() || str::from_utf8(&body).is_err() => {
                match charset.decode(&body) {
                    (text, _, false) => Ok(text.into_owned().into()),
                    _ => Err(TransportError::Unusable(format!(
                        "the reply says that it is {}, but is not",
                        charset.name()
                    ))),
                }
            }
            _ => Ok(body),
        }
    }
}

fn too_large(max_bytes: usize) -> TransportError {
    TransportError::Unusable(format!("the reply is larger than max_response, {max_bytes} bytes"))
}

fn inflate(decoder: impl Read, max_bytes: usize) -> Result<Bytes, TransportError> {
    let mut plain = Vec::new();
    match decoder.take((max_bytes as u64).saturating_add(1)).read_to_end(&mut plain) {
        Ok(length) if length > max_bytes => Err(too_large(max_bytes)),
        Ok(_) => Ok(plain.into()),
        Err(error) => Err(TransportError::Broken(format!("the reply cannot be decompressed: {error}"))),
    }
}

/// Whether the type is JSON, and its charset if it is text in another than UTF-8.
fn read_content_type(content_type: &str) -> (bool, Option<&'static Encoding>) {
    match content_type {
        "application/json" | "application/json; charset=utf-8" => return (true, None),
        "text/plain" | "text/plain; charset=utf-8" => return (false, None),
        _ => {}
    }
    let (essence, parameters) = content_type.split_once(';').unwrap_or((content_type, ""));
    // A version may follow the name, as in `application/x-amz-json-1.1`.
    let is_version = |word: &&str| word.trim_start_matches('v').bytes().all(|byte| byte.is_ascii_digit());
    let name = essence.trim().rsplit(['/', '+', '-', '.']).find(|word| !is_version(word)).unwrap_or_default();
    let is_json = name.eq_ignore_ascii_case("json");

    let is_text = || {
        essence.get(..5).is_some_and(|kind| kind.eq_ignore_ascii_case("text/"))
            || ["json", "ndjson", "xml", "javascript", "urlencoded"].iter().any(|text| name.eq_ignore_ascii_case(text))
    };
    let mut parameters = parameters.split(';').filter_map(|parameter| parameter.split_once('='));
    let label = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("charset")).map(|(_, label)| label);
    let charset = label.and_then(|label| Encoding::for_label_no_replacement(label.trim_matches(['"', ' ']).as_bytes()));
    (is_json, charset.filter(|&charset| charset != encoding_rs::UTF_8 && is_text()))
}

fn retry_after(text: &str, now: SystemTime) -> Option<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| httpdate::parse_http_date(text).ok()?.duration_since(now).ok())
}

#[cfg(test)]
mod tests {
    use flate2::bufread::{GzEncoder, ZlibEncoder};

    use super::*;

    fn decode(header: &str, value: &str, body: &[u8]) -> Result<Bytes, String> {
        let mut head = Head::new(200);
        head.note_header(header, value.as_bytes());
        Reply { head, body: Some(Bytes::copy_from_slice(body)) }.decode(1000).map_err(|error| error.to_string())
    }

    fn read_all(mut from: impl Read) -> Vec<u8> {
        let mut all = Vec::new();
        from.read_to_end(&mut all).unwrap();
        all
    }

    #[test]
    fn json_is_known_under_each_of_its_types() {
        for json in ["application/problem+JSON; charset=utf-8", "text/json", "application/x-amz-json-1.1", "a/json.v2"]
        {
            assert!(read_content_type(json).0, "{json}");
        }
        for other in ["text/html; x=json", "application/x-ndjson", "application/json-seq", ""] {
            assert!(!read_content_type(other).0, "{other}");
        }
    }

    #[test]
    fn text_is_read_in_its_charset_and_bytes_are_left_alone() {
        let typed = |content_type, body| decode("Content-Type", content_type, body);
        assert_eq!(typed("application/json; charset=ISO-8859-1", b"\"M\xe1laga\"").unwrap(), "\"Málaga\"");
        assert_eq!(typed("text/plain;Charset=\"utf-16\"", b"\xfe\xff\0M\0\xe1").unwrap(), "Má");
        assert_eq!(typed("text/plain; charset=Shift_JIS", b"\x93\x8c\x8b\x9e").unwrap(), "東京");
        assert_eq!(typed("application/json; charset=ISO-8859-1", "\"Málaga\"".as_bytes()).unwrap(), "\"Málaga\"");
        assert_eq!(typed("image/png; charset=ISO-8859-1", b"\x89PNG").unwrap(), &b"\x89PNG"[..]);
        assert!(typed("text/plain; charset=Shift_JIS", b"\x93").unwrap_err().contains("Shift_JIS"));
    }

    #[test]
    fn a_compressed_body_is_held_to_the_limit() {
        let gzip = |length| read_all(GzEncoder::new(&vec![b'a'; length][..], Default::default()));
        let compressed = |coding, body: &[u8]| decode("content-encoding", coding, body);
        assert_eq!(compressed("GZIP", &gzip(1000)).unwrap().len(), 1000);
        assert!(compressed("gzip", &gzip(1001)).unwrap_err().contains("max_response"));
        assert!(compressed("gzip", &gzip(1000)[..20]).unwrap_err().contains("decompressed"));
        assert_eq!(compressed("gzip", b"").unwrap(), "");
        assert_eq!(compressed("deflate", &read_all(ZlibEncoder::new(&b"a"[..], Default::default()))).unwrap(), "a");
        assert!(compressed("br", b"a").unwrap_err().contains("Accept-Encoding"));
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:37 GMT").unwrap();
        assert_eq!(retry_after("2", now), Some(Duration::from_secs(2)));
        assert_eq!(retry_after("Sun, 06 Nov 1994 08:49:40 GMT", now), Some(Duration::from_secs(3)));
        assert_eq!([retry_after("-1", now), retry_after("soon", now)], [None, None]);
    }
}
