//! The HTTP request of a call, and its response.

use bytes::Bytes;
use compact_str::CompactString;
use url::form_urlencoded;

use super::json;
use super::value::{NULL, Value};

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub method: &'static str,
    /// Path and query, percent-encoded, to be added to the endpoint's URL.
    pub target: CompactString,
    /// The call's own headers. Those among [`Endpoint::header_names`](crate::endpoint::Endpoint::header_names) are not
    /// sent.
    pub headers: Vec<(String, String)>,
    pub body: Option<Bytes>,
    pub encoding: Encoding,
}

/// How a request's body was made from a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    /// Bytes as they were, or no body.
    Raw,
    Json,
    Form,
}

impl Encoding {
    /// What a body is sent as, unless the endpoint or the call has a `Content-Type` header.
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Raw => "application/octet-stream",
            Self::Json => "application/json",
            Self::Form => "application/x-www-form-urlencoded",
        }
    }
}

impl Request {
    /// Bytes are sent as they are, and anything else as JSON.
    pub fn new(method: &'static str, target: &str, body: Option<Value<'_>>) -> Self {
        let (body, encoding) = match body {
            None => (None, Encoding::Raw),
            Some(Value::Bytes(bytes)) => (Some(bytes), Encoding::Raw),
            Some(value) => (Some(value.to_json().into()), Encoding::Json),
        };
        Self { method, target: target.into(), headers: Vec::new(), body, encoding }
    }

    /// A request whose body is a form with these names and values, in this order.
    pub fn form<N: AsRef<str>, V: AsRef<str>>(
        method: &'static str,
        target: &str,
        pairs: impl IntoIterator<Item = (N, V)>,
    ) -> Self {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        Self { body: Some(body.into()), encoding: Encoding::Form, ..Self::new(method, target, None) }
    }

    /// A fingerprint of the target, the body and the headers. It is stored with each result, so changing it would
    /// repeat every call.
    pub fn digest(&self) -> u128 {
        let body = self.body.as_deref().unwrap_or_default();
        let body = match (self.encoding, str::from_utf8(body)) {
            (Encoding::Json, Ok(text)) => json::digest(text),
            (Encoding::Form, _) => json::digest_bytes(body, b'F'),
            _ => json::digest_bytes(body, b'b'),
        };
        self.headers.iter().fold(json::combine(json::digest_text(&self.target), body), |digest, (name, value)| {
            let header = json::combine(json::digest_text(&name.to_ascii_lowercase()), json::digest_text(value));
            json::combine(digest, header)
        })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Response {
    pub status: u16,
    pub body: Value<'static>,
}

impl Response {
    /// The body is JSON when the response says so, otherwise text, or bytes if it is not UTF-8.
    pub fn parse(status: u16, is_json: bool, body: &[u8]) -> Result<Self, String> {
        let body = match (str::from_utf8(body), is_json) {
            (Ok(text), false) => Value::Text(text.into()).into_owned(),
            (Err(_), false) => Value::Bytes(Bytes::copy_from_slice(body)),
            (Ok(""), true) => NULL,
            (Ok(text), true) => {
                let json = json::scan(text.trim_start_matches('\u{feff}'), |_, _| ());
                Value::json(json.map_err(|error| format!("the reply says that it is JSON, but is {error}"))?)
                    .into_owned()
            }
            (Err(_), true) => return Err("the reply says that it is JSON, but is not UTF-8".into()),
        };
        Ok(Self { status, body })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_form_is_encoded() {
        let request = Request::form("POST", "/send", [("text", "salt & pepper"), ("to", "+1=é")]);
        assert_eq!(request.body.unwrap(), "text=salt+%26+pepper&to=%2B1%3D%C3%A9");
    }

    #[test]
    fn headers_and_forms_count_in_the_digest() {
        let with = |name: &str, value: &str| Request {
            headers: vec![(name.into(), value.into())],
            ..Request::new("GET", "/", None)
        };
        let requests = [
            Request::new("GET", "/", None),
            with("a", "b"),
            with("b", "a"),
            with("ab", ""),
            Request::form("POST", "/", [("a", "b")]),
            Request::form("POST", "/", [("a", "c")]),
            Request::new("POST", "/", Some(Value::Bytes("a=b".into()))),
        ];
        assert_eq!(requests.iter().map(Request::digest).collect::<BTreeSet<_>>().len(), requests.len());
        assert_eq!(with("X-Tenant", "t").digest(), with("x-tenant", "t").digest());
    }
}
