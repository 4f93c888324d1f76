//! Values into the interpreter and out of it.
//!
//! The interpreter holds a fraction or a very long number as a double. So that one which only passes through keeps its
//! digits, the JSON that goes in is remembered, and a double that comes out is spelled as it was spelled there.

use std::cell::RefCell;
use std::collections::HashMap;

use cel::common::types::{
    CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt,
};
use cel::common::value::Val;
use cel::objects::OptionalValue;
use chrono::SecondsFormat;

use super::operators::Number;
use crate::rules::json;
use crate::rules::value::{NULL, Str, Value};

#[derive(Default)]
struct Spellings {
    /// JSON that has gone in. It is searched only once a double comes out.
    unsearched: Vec<Str<'static>>,
    /// By a double's bits. `None` where different numbers became the same double.
    found: Option<HashMap<u64, Option<String>>>,
}

thread_local! {
    // The interpreter gives its functions no state of their own.
    static SPELLINGS: RefCell<Spellings> = RefCell::default();
}

/// Ends one run of the interpreter.
pub(super) fn forget_spellings() {
    SPELLINGS.take();
}

pub(super) fn to_cel(value: Value<'_>) -> Box<dyn Val> {
    match value {
        Value::Json(json) => {
            let converted = from_json(&json);
            if json.starts_with(['{', '[']) || may_lose_digits(&json) {
                SPELLINGS.with_borrow_mut(|spellings| spellings.unsearched.push(json.into_static()));
            }
            converted
        }
        Value::Text(text) => Box::new(CelString::from(text.into_cow().into_owned())),
        Value::Bytes(bytes) => Box::new(CelBytes::from(bytes.to_vec())),
        Value::List(items) => Box::new(CelList::from(items.iter().cloned().map(to_cel).collect::<Vec<_>>())),
        Value::Object(members) => {
            let members = members.iter().cloned().map(|(name, value)| (CelMapKey::from(name), to_cel(value)));
            Box::new(CelMap::from(members.collect::<HashMap<_, _>>()))
        }
    }
}

fn may_lose_digits(json: &str) -> bool {
    matches!(json.as_bytes().first(), Some(b'-' | b'0'..=b'9')) && json.parse::<i64>().is_err()
}

fn from_json(text: &str) -> Box<dyn Val> {
    match text.as_bytes().first() {
        Some(b'"') => Box::new(CelString::from(json::unquote(text).into_owned())),
        Some(b'[') => Box::new(CelList::from(json::children(text).map(from_json).collect::<Vec<_>>())),
        Some(b'{') => {
            let member = |(name, value)| (CelMapKey::from(json::unquote(name).into_owned()), from_json(value));
            Box::new(CelMap::from(json::members(text).map(member).collect::<HashMap<_, _>>()))
        }
        Some(b't' | b'f') => Box::new(CelBool::from(text == "true")),
        _ => match Number::parse(text) {
            Some(Number::Integer(integer)) => match i64::try_from(integer) {
                Ok(int) => Box::new(CelInt::from(int)),
                Err(_) => Box::new(CelUInt::from(integer as u64)),
            },
            Some(Number::Double(double)) => Box::new(CelDouble::from(double)),
            None => Box::new(CelNull),
        },
    }
}

pub(super) fn from_cel(value: &cel::Value) -> Result<Value<'static>, String> {
    use cel::Value as Cel;
    Ok(match value {
        Cel::Null => NULL,
        Cel::Bool(value) => Value::bool(*value),
        Cel::String(text) => Value::Text(Str::Shared(text.clone())),
        Cel::Bytes(bytes) => Value::Bytes(bytes.to_vec().into()),
        Cel::Timestamp(time) => Value::Text(time.to_rfc3339_opts(SecondsFormat::AutoSi, true).into()),
        Cel::Duration(span) => Value::Text(format!("{}s", span.as_seconds_f64()).into()),
        Cel::Int(int) => Value::Json(int.to_string().into()),
        Cel::UInt(uint) => Value::Json(uint.to_string().into()),
        Cel::Float(double) => Value::Json(SPELLINGS.with_borrow_mut(|spellings| spellings.spell(*double))?.into()),
        Cel::List(elements) => Value::packed_list(&elements.iter().map(from_cel).collect::<Result<Vec<_>, _>>()?),
        Cel::Map(map) => {
            // Sorted, since the interpreter's maps have no order and equal values must be equal text.
            let mut members: Vec<_> = map.map.iter().map(|(name, value)| (name.to_string(), value)).collect();
            members.sort_by(|a, b| a.0.cmp(&b.0));
            if let Some(pair) = members.windows(2).find(|pair| pair[0].0 == pair[1].0) {
                return Err(format!("two keys of a map are both `{}` in JSON", pair[0].0));
            }
            let members = members.into_iter().map(|(name, value)| Ok((name, from_cel(value)?)));
            Value::object(&members.collect::<Result<Vec<_>, String>>()?)
        }
        other => {
            let optional = <&OptionalValue>::try_from(other);
            let optional = optional.map_err(|_| format!("a {} has no JSON form", other.type_of()))?;
            optional.value().map_or(Ok(NULL), from_cel)?
        }
    })
}

impl Spellings {
    fn spell(&mut self, double: f64) -> Result<String, String> {
        let found = self.found.get_or_insert_default();
        self.unsearched.drain(..).for_each(|json| search(&json, found));
        match found.get(&double.to_bits()) {
            Some(Some(spelling)) => Ok(spelling.clone()),
            Some(None) => Err(format!("two numbers near {double} are too long for CEL to tell apart")),
            None => (serde_json::Number::from_f64(double).map(|number| number.to_string()))
                .ok_or_else(|| format!("{double} has no JSON form")),
        }
    }
}

fn search(text: &str, found: &mut HashMap<u64, Option<String>>) {
    if text.starts_with(['{', '[']) {
        json::children(text).for_each(|child| search(child, found));
    } else if may_lose_digits(text)
        && let Ok(double) = text.parse::<f64>()
    {
        let entry = found.entry(double.to_bits()).or_insert_with(|| Some(text.into()));
        match entry {
            Some(known) if known != text && json::digest(known) != json::digest(text) => *entry = None,
            // Of two spellings of one number the shorter wins, so that the order of members does not count.
            Some(known) if (text.len(), text) < (known.len(), known.as_str()) => *known = text.into(),
            _ => {}
        }
    }
}
