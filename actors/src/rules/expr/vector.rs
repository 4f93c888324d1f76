//! `float32le`: a list of numbers as little-endian 32-bit floats, which is what a Redis vector holds.
//!
//! A number with a fraction is rounded to a double and then to a float, as the interpreter does it.

use super::functions::{Fault, Outcome};
use super::operators::Number;
use crate::rules::json;
use crate::rules::value::Value;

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

/// Reads the usual number of an embedding, such as `-0.0123`, eight digits at a time. `None` for any other.
#[inline]
fn small_decimal(text: &[u8]) -> Option<([u8; 4], usize)> {
    // A sign, a digit, a point and three words. The last numbers of a list have less behind them, and go the slow way.
    let text: &[u8; 27] = text.first_chunk()?;
    let is_negative = text[0] == b'-';
    let [whole, b'.', fraction @ ..] = text[usize::from(is_negative)..].first_chunk::<26>()? else { return None };
    let (mut double, mut length) = (f64::from(whole & 15), 2 + usize::from(is_negative));
    for (word, scale) in fraction.as_chunks().0.iter().zip([1e-8, 1e-16, 1e-24]) {
        let count = json::leading_digits(*word);
        if count == 8 {
            double += f64::from(eight_digits(u64::from_le_bytes(*word))) * scale;
            length += 8;
            continue;
        }
        // What follows the digits counts as zeros.
        double += f64::from(eight_digits(u64::from_le_bytes(*word) & ((1 << (8 * count)) - 1))) * scale;
        // This is within six steps of the nearest double, and so rounds to the same float unless it lies about halfway
        // between two floats. A double has 29 more bits than a float.
        let is_sure = word[count] | 0x20 != b'e' && (double.to_bits() % (1 << 29)).abs_diff(1 << 28) > 16;
        let float = (double as f32).to_bits() | (u32::from(is_negative) << 31);
        return is_sure.then_some((float.to_le_bytes(), length + count));
    }
    None
}

/// The value of eight ASCII digits: they are joined into pairs, then fours, then one number.
#[inline]
fn eight_digits(word: u64) -> u32 {
    let ones = word & 0x0f0f_0f0f_0f0f_0f0f;
    let pairs = (ones * 10 + (ones >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    fours as u32 * 10_000 + (fours >> 32) as u32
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
