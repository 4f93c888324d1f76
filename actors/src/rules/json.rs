//! JSON kept as text, so that digits pass through unaltered and unread fields cost only a scan.
//!
//! [`scan`] is the one function that takes arbitrary text. The others take what it has accepted.

use std::borrow::Cow;
use std::ops::Range;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_128_with_seed;

pub const MAX_DEPTH: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum JsonError {
    #[error("not valid JSON, at byte {0}")]
    Syntax(usize),
    #[error("nested deeper than {MAX_DEPTH} levels")]
    TooDeep,
}

/// Validates `text`, and returns it without the space around it. If it is an object, `member` sees each top-level
/// name (quoted) and the place of its value.
pub fn scan<'a>(text: &'a str, mut member: impl FnMut(&'a str, Range<usize>)) -> Result<&'a str, JsonError> {
    let mut cursor = Cursor { bytes: text.as_bytes(), at: 0 };
    cursor.space();
    let start = cursor.at;
    match cursor.peek() {
        b'{' => cursor.object(1, |name, value| member(&text[name], value))?,
        _ => cursor.value(0)?,
    }
    let end = cursor.at;
    cursor.space();
    if cursor.at < text.len() { Err(cursor.error()) } else { Ok(&text[start..end]) }
}

struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl Cursor<'_> {
    /// NUL at the end, which is valid nowhere.
    #[inline]
    fn peek(&self) -> u8 {
        self.bytes.get(self.at).copied().unwrap_or(0)
    }

    #[inline]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == byte;
        self.at += usize::from(found);
        found
    }

    #[inline]
    fn expect(&mut self, byte: u8) -> Result<(), JsonError> {
        if self.eat(byte) { Ok(()) } else { Err(self.error()) }
    }

    fn error(&self) -> JsonError {
        JsonError::Syntax(self.at.min(self.bytes.len()))
    }

    #[inline]
    fn space(&mut self) {
        while is_space(self.peek()) {
            self.at += 1;
        }
    }

    #[inline]
    fn value(&mut self, depth: usize) -> Result<(), JsonError> {
        match self.peek() {
            b'"' => self.string(),
            b'{' | b'[' => self.nested(depth + 1),
            b't' => self.word(b"true"),
            b'f' => self.word(b"false"),
            b'n' => self.word(b"null"),
            _ => self.number(),
        }
    }

    #[inline(never)]
    fn nested(&mut self, depth: usize) -> Result<(), JsonError> {
        if depth > MAX_DEPTH {
            Err(JsonError::TooDeep)
        } else if self.peek() == b'{' {
            self.object(depth, |_, _| ())
        } else {
            self.sequence(b']', |cursor| cursor.value(depth))
        }
    }

    #[inline]
    fn object(&mut self, depth: usize, mut member: impl FnMut(Range<usize>, Range<usize>)) -> Result<(), JsonError> {
        self.sequence(b'}', |cursor| {
            let start = cursor.at;
            cursor.string()?;
            let name = start..cursor.at;
            cursor.space();
            cursor.expect(b':')?;
            cursor.space();
            let start = cursor.at;
            cursor.value(depth)?;
            member(name, start..cursor.at);
            Ok(())
        })
    }

    #[inline]
    fn sequence(
        &mut self,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), JsonError>,
    ) -> Result<(), JsonError> {
        self.at += 1;
        self.space();
        if self.eat(close) {
            return Ok(());
        }
        loop {
            item(self)?;
            self.space();
            if !self.eat(b',') {
                return self.expect(close);
            }
            self.space();
        }
    }

    fn word(&mut self, word: &[u8]) -> Result<(), JsonError> {
        word.iter().try_for_each(|&byte| self.expect(byte))
    }

    #[inline]
    fn digits(&mut self) -> Result<(), JsonError> {
        let start = self.at;
        while self.peek().is_ascii_digit() {
            self.at += 1;
        }
        if self.at > start { Ok(()) } else { Err(self.error()) }
    }

    #[inline]
    fn number(&mut self) -> Result<(), JsonError> {
        self.eat(b'-');
        if !self.eat(b'0') {
            self.digits()?;
        }
        if self.eat(b'.') {
            self.digits()?;
        }
        if self.eat(b'e') || self.eat(b'E') {
            let _ = self.eat(b'+') || self.eat(b'-');
            self.digits()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn string(&mut self) -> Result<(), JsonError> {
        const ONES: u64 = u64::MAX / 255;
        self.expect(b'"')?;
        loop {
            // Eight bytes at a time, to the first quote, backslash or control character.
            while let Some(chunk) = self.bytes[self.at..].first_chunk() {
                let word = u64::from_le_bytes(*chunk);
                let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word;
                let equal = |byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
                let found = (below(word, b' ') | equal(b'"') | equal(b'\\')) & (ONES << 7);
                self.at += found.trailing_zeros() as usize / 8;
                if found != 0 {
                    break;
                }
            }
            match self.peek() {
                b'"' => return self.expect(b'"'),
                b'\\' => self.escape()?,
                ..b' ' => return Err(self.error()),
                _ => self.at += 1,
            }
        }
    }

    #[inline(never)]
    fn escape(&mut self) -> Result<(), JsonError> {
        if matches!(self.bytes.get(self.at + 1), Some(b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't')) {
            self.at += 2;
            return Ok(());
        }
        match self.code_unit()? {
            0xD800..0xDC00 if matches!(self.code_unit()?, 0xDC00..0xE000) => Ok(()),
            0xD800..0xE000 => Err(self.error()),
            _ => Ok(()),
        }
    }

    fn code_unit(&mut self) -> Result<u32, JsonError> {
        self.word(b"\\u")?;
        (0..4).try_fold(0, |unit, _| {
            let digit = char::from(self.peek()).to_digit(16).ok_or(self.error())?;
            self.at += 1;
            Ok(unit * 16 + digit)
        })
    }
}

#[inline]
fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\n' | b'\r' | b'\t')
}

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
    fn skip_nested(&mut self) {
        let mut depth = 0usize;
        loop {
            match self.peek() {
                b'"' if self.string().is_ok() => continue,
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                0 => return,
                _ => {}
            }
            self.at += 1;
            if depth == 0 {
                return;
            }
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
    if inner.bytes().any(|byte| byte == b'\\') {
        Cow::Owned(serde_json::from_str(quoted).unwrap_or_default())
    } else {
        Cow::Borrowed(inner)
    }
}

pub fn push_quoted(out: &mut String, text: &str) {
    if text.bytes().any(|byte| byte < b' ' || byte == b'"' || byte == b'\\') {
        out.push_str(&serde_json::Value::from(text).to_string());
    } else {
        out.extend(["\"", text, "\""]);
    }
}

/// Appends `json` without the space between its tokens.
pub fn push_compact(out: &mut String, json: &str) {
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

/// A fingerprint of a value's meaning: space, escapes, member order and a number's spelling do not count.
/// Fingerprints are stored, so this function is part of the stored format.
pub fn digest(json: &str) -> u128 {
    match json.as_bytes().first() {
        Some(b'"') => digest_text(&unquote(json)),
        Some(b'[') => digest_list(children(json).map(digest)),
        Some(b'{') => digest_object(members(json).map(|(name, value)| (unquote(name), digest(value)))),
        Some(b'-' | b'0'..=b'9') => digest_number(json),
        _ => digest_bytes(json.as_bytes(), b'w'),
    }
}

/// The digest of a list, from those of its elements.
pub fn digest_list(elements: impl Iterator<Item = u128>) -> u128 {
    elements.fold(1, combine)
}

/// The digest of an object, from its names and the digests of their values.
pub fn digest_object<'a>(members: impl Iterator<Item = (Cow<'a, str>, u128)>) -> u128 {
    let members: std::collections::BTreeMap<_, _> = members.collect();
    members.iter().fold(2, |sum, (name, value)| combine(combine(sum, digest_text(name)), *value))
}

pub fn digest_text(text: &str) -> u128 {
    digest_bytes(text.as_bytes(), b's')
}

/// `kind` keeps apart equal bytes that mean different things.
pub fn digest_bytes(bytes: &[u8], kind: u8) -> u128 {
    xxh3_128_with_seed(bytes, kind.into())
}

pub fn combine(first: u128, second: u128) -> u128 {
    digest_bytes([first.to_le_bytes(), second.to_le_bytes()].as_flattened(), b'c')
}

/// Exact for any length: the significant digits, and the place of the decimal point.
fn digest_number(number: &str) -> u128 {
    let unsigned = number.trim_start_matches('-');
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let Ok(exponent) = exponent.parse::<i32>() else { return digest_bytes(number.as_bytes(), b'x') };
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mut digits: SmallVec<[u8; 40]> = whole.bytes().chain(fraction.bytes()).skip_while(|&d| d == b'0').collect();
    let point = i64::from(exponent) + digits.len() as i64 - fraction.len() as i64;
    digits.truncate(digits.iter().rposition(|&digit| digit != b'0').map_or(0, |last| last + 1));
    if !digits.is_empty() {
        digits.push(u8::from(number.starts_with('-')));
        digits.extend_from_slice(&point.to_le_bytes());
    }
    digest_bytes(&digits, b'n')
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
