//! CEL's common operators, on [`Value`]s. Each gives what the interpreter would, which the fuzz tests check.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use cel::common::ast::operators as names;

use super::functions::{Fault, Function, Outcome};
use super::meter;
use crate::rules::value::Value;

const COMPARABLE: &str = "two numbers, two strings or two booleans";
const SIZED: &str = "a string, bytes, a list or an object";

pub(super) static GLOBAL: [Function; 10] = [
    Function::new(names::LESS, 2..=2, COMPARABLE, |values| compare(values, Ordering::is_lt)),
    Function::new(names::LESS_EQUALS, 2..=2, COMPARABLE, |values| compare(values, Ordering::is_le)),
    Function::new(names::GREATER, 2..=2, COMPARABLE, |values| compare(values, Ordering::is_gt)),
    Function::new(names::GREATER_EQUALS, 2..=2, COMPARABLE, |values| compare(values, Ordering::is_ge)),
    Function::new(names::EQUALS, 2..=2, "two values", |values| Ok(Value::bool(equal(&values[0], &values[1])))),
    Function::new(names::NOT_EQUALS, 2..=2, "two values", |values| Ok(Value::bool(!equal(&values[0], &values[1])))),
    Function::new(names::IN, 2..=2, "a list or an object on its right", is_in),
    Function::new(names::INDEX, 2..=2, "a list and a whole number, or an object and a string", index),
    // The compiler picks this only where one side is known to be a string.
    Function::new(names::ADD, 2..=2, "a string only with another string", concatenate),
    Function::new("size", 1..=1, SIZED, size),
];

pub(super) static METHODS: [Function; 4] = [
    Function::new("size", 1..=1, SIZED, size),
    Function::new("contains", 2..=2, "strings", |values| search(values, |text, part| text.contains(part))),
    Function::new("startsWith", 2..=2, "strings", |values| search(values, |text, part| text.starts_with(part))),
    Function::new("endsWith", 2..=2, "strings", |values| search(values, |text, part| text.ends_with(part))),
];

/// A JSON number as CEL sees it.
#[derive(Clone, Copy)]
pub(super) enum Number {
    /// An `int` or a `uint`.
    Integer(i128),
    Double(f64),
}

impl Number {
    #[inline]
    pub fn of(value: &Value<'_>) -> Option<Self> {
        match value {
            Value::Json(json) if matches!(json.as_bytes().first(), Some(b'-' | b'0'..=b'9')) => Self::parse(json),
            _ => None,
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let integer = text.parse::<i64>().map(i128::from).or_else(|_| text.parse::<u64>().map(i128::from));
        integer.map(Self::Integer).ok().or_else(|| text.parse().ok().map(Self::Double))
    }

    fn double(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Double(double) => double,
        }
    }

    fn compare(self, other: Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Some(a.cmp(&b)),
            _ => self.double().partial_cmp(&other.double()),
        }
    }
}

#[inline]
fn compare<'a>(values: &[Value<'a>], holds: fn(Ordering) -> bool) -> Outcome<'a> {
    let (a, b) = (&values[0], &values[1]);
    let order = if let (Some(a), Some(b)) = (Number::of(a), Number::of(b)) {
        a.compare(b)
    } else if let (Some(a), Some(b)) = (a.as_str(), b.as_str()) {
        Some(a.cmp(&b))
    } else {
        match (a, b) {
            (Value::Bytes(a), Value::Bytes(b)) => Some(a.cmp(b)),
            // `false` sorts before `true` as text too.
            (Value::Json(left), Value::Json(right)) if a.kind() == "a boolean" && b.kind() == "a boolean" => {
                Some(str::cmp(left, right))
            }
            _ => None,
        }
    };
    order.map(|order| Value::bool(holds(order))).ok_or(Fault::Types)
}

/// Unlike [`Value::equals`], this compares numbers in 64 bits.
fn equal(a: &Value<'_>, b: &Value<'_>) -> bool {
    if let (Some(a), Some(b)) = (a.as_str(), b.as_str()) {
        a == b
    } else if let (Some(a), Some(b)) = (Number::of(a), Number::of(b)) {
        a.compare(b) == Some(Ordering::Equal)
    } else if let (Some(mut a), Some(mut b)) = (a.elements(), b.elements()) {
        a.all(|a| b.next().is_some_and(|b| equal(&a, &b))) && b.next().is_none()
    } else if let (Some(a), Some(b)) = (a.members(), b.members()) {
        let (a, b): (BTreeMap<_, _>, BTreeMap<_, _>) = (a.collect(), b.collect());
        a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| equal(a, b))
    } else {
        a == b
    }
}

fn is_in<'a>(values: &[Value<'a>]) -> Outcome<'a> {
    let (wanted, container) = (&values[0], &values[1]);
    let text = wanted.as_str();
    if let Some(mut elements) = container.elements() {
        if text.is_some() {
            return Ok(Value::bool(elements.any(|element| element.as_str() == text)));
        }
        for element in elements {
            meter::spend(wanted.size())?;
            if equal(wanted, &element) {
                return Ok(Value::bool(true));
            }
        }
        return Ok(Value::bool(false));
    }
    let mut members = container.members().ok_or(Fault::Types)?;
    Ok(Value::bool(text.is_some_and(|text| members.any(|(name, _)| name == text))))
}

fn index<'a>(values: &[Value<'a>]) -> Outcome<'a> {
    let (container, index) = (&values[0], &values[1]);
    match (container.kind(), index.kind(), Number::of(index)) {
        ("a list", _, Some(number)) if number.double().fract() == 0.0 => {
            let place = number.double();
            let element = if place < 0.0 { None } else { container.element(place as usize) };
            element.ok_or_else(|| Fault::Invalid(format!("the list has no element {place}")))
        }
        ("an object", "a string" | "a number" | "a boolean", _) => {
            let member = index.as_str().and_then(|name| container.member(&name));
            member.ok_or_else(|| Fault::NoSuchKey(index.borrowed().into_text().into_owned()))
        }
        _ => Err(Fault::Types),
    }
}

fn concatenate<'a>(values: &[Value<'a>]) -> Outcome<'a> {
    let (a, b) = values[0].as_str().zip(values[1].as_str()).ok_or(Fault::Types)?;
    // In a chain, the left side has been paid for.
    meter::spend(b.len())?;
    Ok(Value::Text([a, b].concat().into()))
}

fn size<'a>(values: &[Value<'a>]) -> Outcome<'a> {
    let size = match &values[0] {
        Value::Bytes(bytes) => Some(bytes.len()),
        Value::List(items) => Some(items.len()),
        value => (value.as_str().map(|text| text.chars().count()))
            .or_else(|| value.elements().map(Iterator::count))
            .or_else(|| value.members().map(|members| members.map(|(name, _)| name).collect::<BTreeSet<_>>().len())),
    };
    Ok(Value::Json(size.ok_or(Fault::Types)?.to_string().into()))
}

fn search<'a>(values: &[Value<'a>], finds: fn(&str, &str) -> bool) -> Outcome<'a> {
    let (text, part) = values[0].as_str().zip(values[1].as_str()).ok_or(Fault::Types)?;
    Ok(Value::bool(finds(&text, &part)))
}
