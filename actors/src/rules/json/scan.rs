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

/// Its methods are inlined, or else work on a copy, so that `at` can stay in a register.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
}

impl Cursor<'_> {
    /// NUL at the end, which is valid nowhere.
    #[inline(always)]
    pub fn peek(&self) -> u8 {
        self.bytes.get(self.at).copied().unwrap_or(0)
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == byte;
        self.at += usize::from(found);
        found
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Result<(), JsonError> {
        if self.eat(byte) { Ok(()) } else { Err(self.error()) }
    }

    #[inline(always)]
    fn error(&self) -> JsonError {
        JsonError::Syntax(self.at.min(self.bytes.len()))
    }

    #[inline(always)]
    pub fn space(&mut self) {
        if self.peek() <= b' ' {
            self.at = skip_space(self.bytes, self.at);
        }
    }

    #[inline(always)]
    pub fn value(&mut self, depth: usize) -> Result<(), JsonError> {
        match self.peek() {
            b'"' => self.string(),
            b'{' | b'[' => self.nested(depth + 1).map(|end| self.at = end),
            b't' => self.word(b"true"),
            b'f' => self.word(b"false"),
            b'n' => self.word(b"null"),
            _ => self.number(),
        }
    }

    /// Where the object or array ends.
    #[inline(never)]
    fn nested(mut self, depth: usize) -> Result<usize, JsonError> {
        if depth > MAX_DEPTH {
            return Err(JsonError::TooDeep);
        } else if self.peek() == b'{' {
            self.object(depth, |_, _| ())?;
        } else {
            let mut count = 0u32;
            self.sequence(
                b']',
                #[inline(always)]
                |cursor| {
                    count = count.wrapping_add(1);
                    if count % 16 == 2 {
                        cursor.at = skip_decimals(cursor.bytes, cursor.at);
                    }
                    cursor.value(depth)
                },
            )?;
        }
        Ok(self.at)
    }

    #[inline(always)]
    fn object(&mut self, depth: usize, mut member: impl FnMut(Range<usize>, Range<usize>)) -> Result<(), JsonError> {
        self.sequence(
            b'}',
            #[inline(always)]
            |cursor| {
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
            },
        )
    }

    #[inline(always)]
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

    #[inline(always)]
    fn word(&mut self, word: &[u8]) -> Result<(), JsonError> {
        let rest = &self.bytes[self.at..];
        if !rest.starts_with(word) {
            return Err(JsonError::Syntax(self.at + rest.iter().zip(word).take_while(|(a, b)| a == b).count()));
        }
        self.at += word.len();
        Ok(())
    }

    #[inline(always)]
    fn digits(&mut self) -> Result<(), JsonError> {
        let start = self.at;
        loop {
            let count = leading_digits(word_at(self.bytes, self.at));
            self.at += count;
            if count < 8 {
                break;
            }
        }
        if self.at > start { Ok(()) } else { Err(self.error()) }
    }

    #[inline(always)]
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
                b'\\' => self.at = self.escape()?,
                _ => return Err(self.error()),
            }
        }
    }

    /// Where the escape ends.
    #[inline(never)]
    pub fn escape(mut self) -> Result<usize, JsonError> {
        if matches!(self.bytes.get(self.at + 1), Some(b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't')) {
            return Ok(self.at + 2);
        }
        match self.code_unit()? {
            0xD800..0xDC00 if matches!(self.code_unit()?, 0xDC00..0xE000) => Ok(self.at),
            0xD800..0xE000 => Err(self.error()),
            _ => Ok(self.at),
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

/// From the start of an element after a comma, passes over those like `-0.0123` that an embedding consists of. Returns
/// the start of another element.
#[inline(never)]
fn skip_decimals(bytes: &[u8], start: usize) -> usize {
    const BLOCK: usize = 64;
    let is_digit = |byte: u8| byte.wrapping_sub(b'0') < 10;
    let is_gap = |byte: u8| (byte == b' ') | (byte == b'\n');
    let is_between = |byte: u8| (byte == b',') | is_gap(byte);
    // In such a list, the two bytes before a byte tell whether it may follow.
    let may_follow = |two_back: u8, one_back: u8, byte: u8| {
        let follows_whole = is_digit(one_back) & (is_between(two_back) | (two_back == b'-'));
        let follows_fraction = is_digit(one_back) & !follows_whole;
        (is_digit(byte) & !follows_whole)
            | ((byte == b'.') & follows_whole)
            | ((byte == b',') & follows_fraction)
            | ((is_gap(byte) | (byte == b'-')) & is_between(one_back))
    };
    // With no early exit, the test of a block compiles to vector instructions.
    let is_valid = |block: &&[u8; BLOCK + 2]| {
        (0..BLOCK).fold(true, |is_valid, at| is_valid & may_follow(block[at], block[at + 1], block[at + 2]))
    };
    let mut end = start;
    while is_between(bytes[start - 1]) && bytes[end - 2..].first_chunk().filter(is_valid).is_some() {
        end += BLOCK;
    }
    memchr::memrchr(b',', &bytes[start..end]).map_or(start, |comma| skip_space(bytes, start + comma + 1))
}

#[inline(always)]
pub(super) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\n' | b'\r' | b'\t')
}

/// The place of the first byte from `at` on that is not space. Indentation is passed eight bytes at a time.
#[inline(always)]
pub fn skip_space(bytes: &[u8], mut at: usize) -> usize {
    while bytes.get(at).copied().is_some_and(is_space) {
        at += 1;
        at += (u64::from_le_bytes(word_at(bytes, at)) ^ (ONES * u64::from(b' '))).trailing_zeros() as usize / 8;
    }
    at
}

/// The eight bytes from `at` on, with NUL for those past the end.
#[inline(always)]
fn word_at(bytes: &[u8], at: usize) -> [u8; 8] {
    #[cold]
    fn padded(rest: &[u8]) -> [u8; 8] {
        std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0))
    }
    let rest = &bytes[at..];
    rest.first_chunk().copied().unwrap_or_else(|| padded(rest))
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
    // Flipping one bit moves the quote next to the control characters, so that one comparison finds them all.
    ((byte ^ 2) <= b' ') | (byte == b'\\')
}

/// Where the first special byte among these eight is.
#[inline(always)]
fn first_special(word: &[u8; 8]) -> Option<usize> {
    let word = u64::from_le_bytes(*word);
    // The test of `is_special`, on each byte: a subtraction that borrows sets the byte's high bit.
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
