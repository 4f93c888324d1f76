//! The functions and operators that work on [`Value`]s, without the interpreter.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use sha2::{Digest, Sha256};

use super::meter::{self, TooMuch};
use super::{chunks, explain, operators, vector};
use crate::rules::json;
use crate::rules::value::Value;

/// Why a function gave no value. The caller knows the arguments' names, and words the error.
pub(super) enum Fault {
    Types,
    NoSuchKey(String),
    Invalid(String),
    TooMuch,
}

impl From<TooMuch> for Fault {
    fn from(_: TooMuch) -> Self {
        Self::TooMuch
    }
}

pub(super) type Outcome<'a> = Result<Value<'a>, Fault>;

#[derive(Debug)]
pub(super) struct Function {
    /// As the parser gives it.
    pub name: &'static str,
    /// A method's target counts as its first argument.
    pub arity: RangeInclusive<usize>,
    takes: &'static str,
    pub apply: for<'a> fn(&[Value<'a>]) -> Outcome<'a>,
}

impl Function {
    pub const fn new(
        name: &'static str,
        arity: RangeInclusive<usize>,
        takes: &'static str,
        apply: for<'a> fn(&[Value<'a>]) -> Outcome<'a>,
    ) -> Self {
        Self { name, arity, takes, apply }
    }

    pub fn find(name: &str, is_method: bool, arity: usize) -> Option<&'static Self> {
        let tables: [&'static [Self]; 2] =
            if is_method { [&operators::METHODS, &[]] } else { [&OWN, &operators::GLOBAL] };
        tables.into_iter().flatten().find(|function| function.name == name && function.arity.contains(&arity))
    }

    pub fn usage(&self) -> String {
        format!("{} takes {}", explain::plain_operation(self.name), self.takes)
    }

    /// A call as an expression would spell it.
    pub fn spell(&self, arguments: &[String]) -> String {
        match (self.name, arguments) {
            ("_[_]", [container, index]) => format!("{container}[{index}]"),
            (name, [a, b]) if name.starts_with(['_', '@']) => format!("{a} {} {b}", name.trim_matches(['_', '@'])),
            (name, _) => format!("{name}({})", arguments.join(", ")),
        }
    }

    /// Whether its result is a part of its argument, and so of any type.
    pub fn picks(&self) -> bool {
        matches!(self.name, "_[_]" | "json.decode")
    }
}

/// What sluicebox adds to CEL. The interpreter calls these too.
pub(super) static OWN: [Function; 6] = [
    Function::new("chunks", 2..=3, "a string, a size and an optional overlap", chunks),
    Function::new("float32le", 1..=1, "a list of numbers", vector::float32le),
    Function::new("json.decode", 1..=1, "a string or bytes", json_decode),
    Function::new("json.encode", 1..=1, "one value", json_encode),
    Function::new("json.valid", 1..=1, "one value", |values| Ok(Value::bool(json_decode(values).is_ok()))),
    Function::new("sha256", 1..=1, "a string or bytes", sha256),
];

fn chunks<'a>(values: &[Value<'a>]) -> Outcome<'a> {
    let count = |value: &Value<'_>| match operators::Number::of(value) {
        Some(operators::Number::Integer(count)) => Ok(usize::try_from(count).ok()),
        _ => Err(Fault::Types),
    };
    let text = values[0].as_str().ok_or(Fault::Types)?;
    let (size, overlap) = match (count(&values[1])?, values.get(2).map_or(Ok(Some(0)), count)?) {
        (Some(size), Some(overlap)) if overlap < size => (size, overlap),
        _ => {
            return Err(Fault::Invalid("the size must be at least 1, and the overlap from 0 to below the size".into()));
        }
    };
    let mut pieces = Vec::new();
    for piece in chunks::split(&text, size, overlap) {
        meter::spend(meter::ELEMENT_BYTES + piece.len())?;
        pieces.push(Value::Text(piece.to_owned().into()));
    }
    Ok(Value::list(pieces))
}

fn json_decode<'a>(values: &[Value<'a>]) -> Outcome<'a> {
    let text = match &values[0] {
        Value::Bytes(bytes) => str::from_utf8(bytes).map_err(|_| Fault::Invalid("it is not UTF-8".into()))?.into(),
        other => other.as_str().ok_or(Fault::Types)?,
    };
    let json = json::scan(&text, |_, _| ()).map_err(|error| Fault::Invalid(format!("the text is {error}")))?;
    Ok(Value::Json(if json.len() == text.len() { text.into_owned() } else { json.to_owned() }.into()))
}

fn json_encode<'a>(values: &[Value<'a>]) -> Outcome<'a> {
    let mut out = String::with_capacity(values[0].size());
    push_sorted(&mut out, &values[0]);
    meter::spend(out.len())?;
    Ok(Value::Text(out.into()))
}

/// Sorts members and escapes strings anew, so that the text does not depend on how the producer wrote them.
fn push_sorted(out: &mut String, value: &Value<'_>) {
    if let Some(members) = value.members() {
        out.push('{');
        for (name, value) in members.collect::<BTreeMap<_, _>>() {
            json::push_name(out, &name);
            push_sorted(out, &value);
        }
        out.push('}');
    } else if let Some(elements) = value.elements() {
        out.push('[');
        for (index, element) in elements.enumerate() {
            out.extend((index > 0).then_some(','));
            push_sorted(out, &element);
        }
        out.push(']');
    } else if let Some(text) = value.as_str() {
        json::push_quoted(out, &text);
    } else {
        value.push_json(out);
    }
}

fn sha256<'a>(values: &[Value<'a>]) -> Outcome<'a> {
    let digest = match &values[0] {
        Value::Bytes(bytes) => Sha256::digest(bytes),
        other => Sha256::digest(other.as_str().ok_or(Fault::Types)?.as_bytes()),
    };
    let digits = digest.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    Ok(Value::Text(digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect::<String>().into()))
}
