//! JSON kept as text, so that digits pass through unaltered and unread fields cost only a scan.
//!
//! [`scan`] and [`repair`] take arbitrary text. The other functions take what those have accepted.

mod digest;
mod repair;
mod scan;

use std::borrow::Cow;

pub use digest::{combine, digest, digest_bytes, digest_list, digest_object, digest_text};
pub use repair::repair;
use scan::{Cursor, is_space, next_special};
pub use scan::{JsonError, MAX_DEPTH, leading_digits, scan, skip_space};

/// The values directly inside an array, or the names and values of an object in turn.
pub fn children(json: &str) -> impl Iterator<Item = &str> {
    let mut cursor = Cursor { bytes: json.as_bytes(), at: 0 };
    std::iter::from_fn(move || {
        matches!(cursor.peek(), b'{' | b'[' | b',' | b':').then_some(())?;
        cursor.at += 1;
        cursor.space();
        let start = cursor.at;
        // Rules can wrap an accepted value in further levels, so depth is not counted against it here.
        match cursor.peek() {
            b'{' | b'[' => cursor.skip_nested(),
            _ => cursor.value(0).ok()?,
        }
        let child = &json[start..cursor.at];
        cursor.space();
        Some(child)
    })
}

impl Cursor<'_> {
    /// Brackets of the other kind are balanced inside, so only this kind and strings need finding.
    fn skip_nested(&mut self) {
        let (open, close) = if self.peek() == b'{' { (b'{', b'}') } else { (b'[', b']') };
        let mut depth = 1usize;
        self.at += 1;
        while depth > 0 {
            let Some(offset) = memchr::memchr3(b'"', open, close, &self.bytes[self.at..]) else { return };
            self.at += offset;
            match self.peek() {
                b'"' if self.string().is_ok() => continue,
                byte if byte == open => depth += 1,
                byte if byte == close => depth -= 1,
                _ => return,
            }
            self.at += 1;
        }
    }
}

/// The quoted names and the values of an object. Anything else has none.
pub fn members(json: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut children = children(if json.starts_with('{') { json } else { "" });
    std::iter::from_fn(move || Some((children.next()?, children.next()?)))
}

/// The value of the last member called `name`.
pub fn member<'a>(json: &'a str, name: &str) -> Option<&'a str> {
    members(json).filter(|(quoted, _)| unquote(quoted) == name).last().map(|(_, value)| value)
}

/// The element at `index` of an array. Anything else has none.
pub fn element(json: &str, index: usize) -> Option<&str> {
    if json.starts_with('[') { children(json).nth(index) } else { None }
}

#[inline]
pub fn unquote(quoted: &str) -> Cow<'_, str> {
    let inner = &quoted[1..quoted.len() - 1];
    if next_special(quoted.as_bytes(), 1) <= inner.len() {
        Cow::Owned(serde_json::from_str(quoted).unwrap_or_default())
    } else {
        Cow::Borrowed(inner)
    }
}

pub fn push_quoted(out: &mut String, text: &str) {
    if next_special(text.as_bytes(), 0) < text.len() {
        out.push_str(&serde_json::to_string(text).unwrap_or_default());
    } else {
        out.extend(["\"", text, "\""]);
    }
}

/// Appends `json` without the space between its tokens.
pub fn push_compact(out: &mut String, json: &str) {
    if !json.starts_with(['{', '[']) {
        return out.push_str(json.trim_ascii());
    }
    let mut cursor = Cursor { bytes: json.as_bytes(), at: 0 };
    let mut start = 0;
    while cursor.at < json.len() {
        match cursor.peek() {
            b'"' if cursor.string().is_ok() => {}
            byte if is_space(byte) => {
                out.push_str(&json[start..cursor.at]);
                cursor.space();
                start = cursor.at;
            }
            _ => cursor.at += 1,
        }
    }
    out.push_str(&json[start..]);
}

/// Appends a member's name to the object that `out` is building, ready for its value.
pub fn push_name(out: &mut String, name: &str) {
    if !out.ends_with('{') {
        out.push(',');
    }
    push_quoted(out, name);
    out.push(':');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nesting_is_limited() {
        let nested = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
        assert!(scan(&nested(MAX_DEPTH), |_, _| ()).is_ok());
        assert_eq!(scan(&nested(1_000_000), |_, _| ()), Err(JsonError::TooDeep));
    }

    #[test]
    fn every_byte_is_judged_at_every_place() {
        for (length, byte) in (0..90).flat_map(|length| (0..128).map(move |byte| (length, char::from(byte)))) {
            let string = format!("\"{}{byte}é{}\"", "a".repeat(length), "#".repeat(40));
            let number = format!("[0.1{}{byte}1,          1]", "9".repeat(length % 20));
            for text in [string, number] {
                assert_eq!(
                    scan(&text, |_, _| ()).is_ok(),
                    serde_json::from_str::<serde_json::Value>(&text).is_ok(),
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn digests_follow_meaning() {
        for (a, b) in [("7", "7.0"), ("700", "0.7e3"), ("0", "-0.00"), ("0.05", "5E-2"), (r#""é""#, r#""\u00e9""#)] {
            assert_eq!(digest(a), digest(b), "{a} {b}");
        }
        assert_eq!(digest(r#"{"a":1,"b":[2]}"#), digest(r#"{ "b": [2.0], "a": 0, "a": 1 }"#));
        let distinct = [
            "9007199254740992",
            "9007199254740993",
            "123456789012345678901234567890",
            "123456789012345678901234567891",
            "7",
            "70",
            "-7",
            "0.7",
            r#""7""#,
            "null",
            r#""null""#,
            "[]",
            "{}",
            "[[]]",
            "[1,2]",
            "[2,1]",
            r#"{"a":null}"#,
        ];
        let digests: std::collections::HashSet<_> = distinct.iter().map(|json| digest(json)).collect();
        assert_eq!(digests.len(), distinct.len());
    }
}
