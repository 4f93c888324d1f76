//! From the values of a write's expressions to its arguments for Redis. What Redis would refuse is an error here.

use bytes::Bytes;
use smallvec::{SmallVec, smallvec};

use super::DataType;
use crate::rules::value::Value;

/// What a write stores, by the type of its target:
///
/// | type | arguments |
/// |---|---|
/// | string, hash, publish | the value |
/// | set | none |
/// | zset | the score, as text |
/// | geo | the longitude and the latitude, as text |
/// | vset | the vector as little-endian 32-bit floats; the attributes as JSON, or empty for none |
/// | stream | `max_length` as text, or empty for none; then each field's name and value |
pub type Arguments = SmallVec<[Bytes; 1]>;

/// Redis's GEO sets end here, as Web Mercator maps do.
const MAX_LATITUDE: f64 = 85.051_128_78;
const MAX_DIMENSION: usize = 65_536;

/// `values` are those of the type's settings, in the order of the table above. `None` if there is nothing to write.
pub(super) fn arguments(kind: DataType, values: SmallVec<[Value<'_>; 2]>) -> Result<Option<Arguments>, String> {
    Ok(Some(match (kind, values.as_slice()) {
        (_, [first, ..]) if first.is_null() => return Ok(None),
        (DataType::Geo, [_, latitude]) if latitude.is_null() => return Ok(None),
        (DataType::Geo, [longitude, latitude]) => {
            smallvec![degrees("longitude", longitude, 180.0)?, degrees("latitude", latitude, MAX_LATITUDE)?]
        }
        (DataType::Zset, [value]) => smallvec![score(value)?.to_string().into()],
        (DataType::Vset, [value, rest @ ..]) => smallvec![vector(value)?, attributes(rest.first())?],
        _ => values.into_iter().map(Value::into_bytes).collect(),
    }))
}

fn number(value: &Value<'_>) -> Option<f64> {
    value.borrowed().into_text().parse().ok().filter(|number: &f64| number.is_finite())
}

/// A time counts in seconds since the Unix epoch.
fn score(value: &Value<'_>) -> Result<f64, String> {
    let time = || Some(chrono::DateTime::parse_from_rfc3339(&value.as_str()?).ok()?.timestamp_millis() as f64 / 1e3);
    number(value).or_else(time).ok_or_else(|| format!("the score is {}, not a number or a time", value.kind()))
}

fn degrees(what: &str, value: &Value<'_>, limit: f64) -> Result<Bytes, String> {
    match number(value) {
        Some(degrees) if degrees.abs() <= limit => Ok(degrees.to_string().into()),
        Some(degrees) => Err(format!("the {what} is {degrees}, and Redis takes -{limit} to {limit}")),
        None => Err(format!("the {what} is {}, not a number", value.kind())),
    }
}

fn vector(value: &Value<'_>) -> Result<Bytes, String> {
    let bytes = match (value, value.elements()) {
        (Value::Bytes(bytes), _) => bytes.clone(),
        (_, Some(elements)) => elements
            .flat_map(|element| number(&element).map_or(f32::NAN, |number| number as f32).to_le_bytes())
            .collect(),
        _ => return Err(format!("the vector is {}, not a list of numbers or the bytes of float32le", value.kind())),
    };
    let (floats, rest) = bytes.as_chunks::<4>();
    if !rest.is_empty() || !(1..=MAX_DIMENSION).contains(&floats.len()) {
        return Err(format!("the vector has {} bytes, not 1 to {MAX_DIMENSION} numbers of 4 bytes", bytes.len()));
    }
    if !floats.iter().all(|float| f32::from_le_bytes(*float).is_finite()) {
        return Err("the vector holds something that is not a finite 32-bit number".into());
    }
    Ok(bytes)
}

fn attributes(value: Option<&Value<'_>>) -> Result<Bytes, String> {
    match value.filter(|value| !value.is_null()) {
        None => Ok(Bytes::new()),
        Some(object) if object.members().is_some() => Ok(object.to_json().into()),
        Some(other) => Err(format!("the attributes are {}, not an object", other.kind())),
    }
}
