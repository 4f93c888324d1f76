//! Heads that real servers send and awc's codec refuses, though their meaning is clear: those with a repeated length,
//! a folded line, more than 96 headers, or chunks under HTTP/1.0.

use bytes::BytesMut;
use httparse::{ParserConfig, Status};

use super::framing::Malformed;
use super::message::Head;

const MAX_HEADERS: usize = 256;

/// Replaces the head at the start of `buffer` with a plain one that means the same. False if it is not yet whole.
pub(super) fn rewrite_head(buffer: &mut BytesMut) -> Result<bool, Malformed> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Response::new(&mut headers);
    let status = ParserConfig::default()
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .parse_response(&mut parsed, buffer);
    let Status::Complete(used) = status.map_err(|_| "is not HTTP/1.1")? else { return Ok(false) };
    let values = |name: &'static str| {
        let named = parsed.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
        named.map(|header| String::from_utf8_lossy(header.value).replace(['\r', '\n'], ""))
    };
    let items = |name| {
        let list = values(name).collect::<Vec<_>>().join(",").to_ascii_lowercase();
        let mut items: Vec<_> = list.split(',').map(|item| item.trim().to_owned()).collect();
        items.dedup();
        if values(name).next().is_some() { items } else { Vec::new() }
    };

    let mut lines = vec![format!("HTTP/1.1 {}", parsed.code.unwrap_or_default())];
    match &items("content-length")[..] {
        [] => {}
        [length] if length.starts_with('+') || length.parse::<u64>().is_err() => {
            return Err("has a Content-Length that is no number");
        }
        [length] => lines.push(format!("content-length: {length}")),
        _ => return Err("states two lengths"),
    }
    let codings = items("transfer-encoding");
    if codings.iter().any(|coding| coding != "chunked" && coding != "identity") {
        return Err("has a Transfer-Encoding other than chunked");
    }
    lines.extend(codings.iter().find(|coding| *coding == "chunked").map(|_| "transfer-encoding: chunked".into()));
    if parsed.version == Some(0) {
        lines.push("connection: close".into());
    }
    for name in Head::HEADERS.into_iter().chain(["connection"]) {
        lines.extend(values(name).map(|value| format!("{name}: {value}")));
    }
    let mut rewritten = BytesMut::from((lines.join("\r\n") + "\r\n\r\n").as_str());
    rewritten.extend_from_slice(&buffer[used..]);
    *buffer = rewritten;
    Ok(true)
}
