//! Validates JSON text.

use std::ops::Range;

pub const MAX_DEPTH: usize = 100;
/// A word with 1 in each byte, for testing eight bytes at once.
const ONES: u64 = u64::MAX / 255;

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

pub(super) struct Cursor<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
}

impl Cursor<'_> {
    /// NUL at the end, which is valid nowhere.
    #[inline]
    pub fn peek(&self) -> u8 {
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
    pub fn space(&mut self) {
        while is_space(self.peek()) {
            self.at += 1;
        }
    }

    #[inline]
    pub fn value(&mut self, depth: usize) -> Result<(), JsonError> {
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
        while let Some(&word) = self.bytes[self.at..].first_chunk() {
            let count = leading_digits(word);
            self.at += count;
            if count < 8 {
                break;
            }
        }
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
    pub fn string(&mut self) -> Result<(), JsonError> {
        self.expect(b'"')?;
        loop {
            self.at = next_special(self.bytes, self.at);
            match self.peek() {
                b'"' => return self.expect(b'"'),
                b'\\' => self.escape()?,
                _ => return Err(self.error()),
            }
        }
    }

    #[inline(never)]
    pub fn escape(&mut self) -> Result<(), JsonError> {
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
pub(super) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\n' | b'\r' | b'\t')
}

/// How many of these bytes are digits before one is not.
#[inline(always)]
pub fn leading_digits(word: [u8; 8]) -> usize {
    // A digit becomes 0 to 9. Anything above has its high bit set already, or gets it from the sum.
    let values = u64::from_le_bytes(word) ^ (ONES * u64::from(b'0'));
    let others = (values | values.wrapping_add(ONES * (0x80 - 10))) & (ONES << 7);
    others.trailing_zeros() as usize / 8
}

/// A byte that cannot stand for itself in a string.
#[inline(always)]
fn is_special(byte: u8) -> bool {
    (byte < b' ') | (byte == b'"') | (byte == b'\\')
}

/// Where the first special byte among these eight is.
#[inline(always)]
fn first_special(word: &[u8; 8]) -> Option<usize> {
    let word = u64::from_le_bytes(*word);
    // Flipping one bit moves the quote next to the control characters, so that one subtraction finds them all.
    let low = (word ^ (ONES * 2)).wrapping_sub(ONES * u64::from(b' ' + 1));
    let backslash = (word ^ (ONES * u64::from(b'\\'))).wrapping_sub(ONES);
    let found = (low | backslash) & !word & (ONES << 7);
    (found != 0).then(|| found.trailing_zeros() as usize / 8)
}

/// The place of the first quote, backslash or control character from `at` on, or else the end.
#[inline(always)]
pub(super) fn next_special(bytes: &[u8], at: usize) -> usize {
    let Some(words) = bytes.get(at..at + 16) else { return next_special_far(bytes, at) };
    let (words, _) = words.as_chunks();
    match first_special(&words[0]).or_else(|| Some(8 + first_special(&words[1])?)) {
        Some(offset) => at + offset,
        None => next_special_far(bytes, at + 16),
    }
}

#[inline(never)]
fn next_special_far(bytes: &[u8], mut at: usize) -> usize {
    // With no early exit, the test of a block compiles to a few vector instructions.
    let is_plain = |block: &&[u8; 32]| !block.iter().fold(false, |found, &byte| found | is_special(byte));
    at += 32 * bytes[at..].as_chunks().0.iter().take_while(is_plain).count();
    for word in bytes[at..].as_chunks().0 {
        match first_special(word) {
            Some(offset) => return at + offset,
            None => at += 8,
        }
    }
    at + bytes[at..].iter().take_while(|&&byte| !is_special(byte)).count()
}
