//! Fingerprints of JSON values.

use std::borrow::Cow;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{children, members, unquote};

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
