//! `float32le`: a list of numbers as little-endian 32-bit floats, which is what a Redis vector holds.
//!
//! A number with a fraction is rounded to a double and then to a float, as the interpreter does it.

use super::functions::{Fault, Outcome};
use super::operators::Number;
use crate::rules::json;
use crate::rules::value::Value;

/// The powers of ten that a double holds exactly.
const POWERS: [f64; 23] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20,
    1e21, 1e22,
];

pub(super) fn float32le<'a>(values: &[Value<'a>]) -> Outcome<'a> {
    let floats = match &values[0] {
        Value::Json(json) if json.starts_with('[') => from_text(json),
        Value::List(items) => items.iter().map(|item| Number::of(item).map(to_bytes)).collect(),
        _ => return Err(Fault::Types),
    };
    let floats = floats.ok_or_else(|| Fault::Invalid("the list holds something that is not a number".into()))?;
    Ok(Value::Bytes(floats.into_flattened().into()))
}

fn to_bytes(number: Number) -> [u8; 4] {
    match number {
        Number::Integer(integer) => (integer as f32).to_le_bytes(),
        Number::Double(double) => (double as f32).to_le_bytes(),
    }
}

fn from_text(list: &str) -> Option<Vec<[u8; 4]>> {
    let bytes = list.as_bytes();
    let mut floats = Vec::with_capacity(memchr::memchr_iter(b',', bytes).count() + 1);
    let mut at = 1;
    loop {
        match bytes.get(at)? {
            b'-' | b'0'..=b'9' => {
                let (float, length) = small_decimal(&bytes[at..]).or_else(|| any_number(&list[at..]))?;
                floats.push(float);
                at += length;
                at += usize::from(bytes.get(at) == Some(&b','));
            }
            b']' => return Some(floats),
            b',' => at += 1,
            b' ' | b'\n' | b'\r' | b'\t' => at = json::skip_space(bytes, at),
            _ => return None,
        }
    }
}

/// The number at the start of `text`, and its length.
#[cold]
fn any_number(text: &str) -> Option<([u8; 4], usize)> {
    let length = text.bytes().position(|byte| matches!(byte, b',' | b']' | ..=b' '))?;
    Some((to_bytes(Number::parse(&text[..length])?), length))
}

/// Reads the usual number of an embedding, such as `-0.0123`, with one division. `None` for any other.
#[inline]
fn small_decimal(text: &[u8]) -> Option<([u8; 4], usize)> {
    const SCALES: [u64; 9] = [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];
    let start = usize::from(text[0] == b'-');
    let [whole, b'.'] = *text[start..].first_chunk()? else { return None };
    let (mut digits, mut at) = (u64::from(whole & 15), start + 2);
    loop {
        let word = json::word_at(text, at);
        let count = json::leading_digits(word);
        if count > 0 {
            // The shift drops what follows the digits, and puts zeros before them.
            let value = eight_digits(u64::from_le_bytes(word) << (64 - 8 * count));
            digits = digits.checked_mul(SCALES[count])?.checked_add(value)?;
            at += count;
        }
        if count < 8 {
            break;
        }
    }
    if matches!(text.get(at)?, b'e' | b'E') {
        return None;
    }
    // This is within two steps of the nearest double, and so rounds to the same float unless it lies about halfway
    // between two floats. A double has 29 more bits than a float.
    let double = digits as f64 / POWERS.get(at - start - 2)?;
    if (double.to_bits() % (1 << 29)).abs_diff(1 << 28) <= 4 {
        return None;
    }
    Some(((if start == 1 { -double } else { double } as f32).to_le_bytes(), at))
}

/// The value of eight ASCII digits: they are joined into pairs, then fours, then one number.
#[inline]
fn eight_digits(word: u64) -> u64 {
    let ones = word & 0x0f0f_0f0f_0f0f_0f0f;
    let pairs = (ones * 10 + (ones >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    (fours.wrapping_mul(10_000) + (fours >> 32)) & 0xffff_ffff
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::{self, Rng, pick};

    fn number(rng: &mut Rng) -> String {
        let float = (rng.f32() - 0.5) * pick(rng, &[1e-9, 1e-3, 0.1, 1.0, 30.0]);
        let halfway = (f64::from(float) + f64::from(float.next_up())) / 2.0;
        match rng.u8(..6) {
            0 => format!("{float:?}"),
            1 => format!("{:?}", f64::from(float)),
            2 => format!("{halfway:.*}", rng.usize(1..30)),
            3 => format!("{halfway:?}"),
            4 => format!("{float:E}"),
            _ => pick(rng, &["0", "-0", "-0.0", "7", "9007199791611905", "1e999", "9.9999999999999999999"]).into(),
        }
    }

    #[test]
    fn text_gives_the_floats_that_the_standard_parser_gives() {
        let make = |rng: &mut Rng| {
            let numbers: Vec<_> = (0..rng.usize(..20)).map(|_| number(rng)).collect();
            (format!("[{}]", numbers.join(pick(rng, &[",", ", ", " ,\r\n\t"]))), numbers)
        };
        fuzz::run(5000, make, |(list, numbers)| {
            let float = |text: &String| text.parse::<i64>().map_or(text.parse::<f64>().unwrap() as f32, |n| n as f32);
            assert_eq!(from_text(list), Some(numbers.iter().map(|text| float(text).to_le_bytes()).collect()));
            true
        });
        for list in ["[1,null]", "[[1]]", r#"["1"]"#] {
            assert_eq!(from_text(list), None);
        }
    }
}
