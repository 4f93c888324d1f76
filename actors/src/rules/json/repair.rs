//! Accepts what Python's and JavaScript's own libraries write, although it is not JSON.

use super::scan::{Cursor, JsonError, is_space, next_special, scan};

const NON_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// `text` as valid JSON, for use once [`scan`] has refused it. `NaN` and the infinities become strings, and half of a
/// surrogate pair becomes U+FFFD. An error gives its place in `text`.
pub fn repair(text: &str) -> Result<String, JsonError> {
    let bytes = text.as_bytes();
    let (mut out, mut copied, mut added_quotes) = (String::with_capacity(text.len()), 0, Vec::new());
    let (mut at, mut in_string) = (0, false);
    while let Some(&byte) = bytes.get(at) {
        let mut length = 1;
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => {
                if let Ok(end) = (Cursor { bytes, at }).escape() {
                    length = end - at;
                } else if is_code_unit(&bytes[at..]) {
                    length = 6;
                    out.extend([&text[copied..at], r"\ufffd"]);
                    copied = at + length;
                }
            }
            (_, true) => length = next_special(bytes, at + 1) - at,
            (b'N' | b'I' | b'-', false) => {
                if let Some(word) = non_finite(&text[at..]) {
                    length = word.len();
                    out.extend([&text[copied..at], "\"", word, "\""]);
                    added_quotes.extend([out.len() - length - 2, out.len() - 1]);
                    copied = at + length;
                }
            }
            _ => {}
        }
        at += length;
    }
    out.push_str(&text[copied..]);
    match scan(&out, |_, _| ()) {
        Ok(json) => Ok(json.into()),
        Err(JsonError::Syntax(at)) => Err(JsonError::Syntax(at - added_quotes.partition_point(|&quote| quote < at))),
        Err(other) => Err(other),
    }
}

fn is_code_unit(escape: &[u8]) -> bool {
    matches!(escape.first_chunk::<6>(), Some([_, b'u', digits @ ..]) if digits.iter().all(u8::is_ascii_hexdigit))
}

/// The word that `text` begins with, unless it stands where a member's name would.
fn non_finite(text: &str) -> Option<&'static str> {
    let word = NON_FINITE.into_iter().find(|word| text.starts_with(word))?;
    (text.bytes().skip(word.len()).find(|&byte| !is_space(byte)) != Some(b':')).then_some(word)
}
