//! Kafka Connect writes decimals into JSON as base64. Its schemas say where they are.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;
use sluicebox_actors::rules::json;

use super::{Fault, decimal};

pub const DECIMAL: &str = "org.apache.kafka.connect.data.Decimal";
pub const VARIABLE_DECIMAL: &str = "io.debezium.data.VariableScaleDecimal";

/// The parts of a schema that lead to decimals.
#[derive(Debug)]
pub enum Decimals {
    Scaled(i64),
    /// An object of `scale` and `value`.
    Variable,
    Members(Vec<(String, Decimals)>),
    Items(Box<Decimals>),
}

impl Decimals {
    /// From the `schema` that Connect's JSON converter puts beside a `payload`.
    pub fn in_connect_schema(schema: &Value) -> Option<Self> {
        let fields = schema["fields"].as_array().into_iter().flatten();
        let members = fields.filter_map(|field| Some((field["field"].as_str()?, field)));
        Self::find(&schema["name"], &schema["parameters"], members, &schema["items"], Self::in_connect_schema)
    }

    /// From a JSON Schema that Confluent's converter registered.
    #[cfg(feature = "registry")]
    pub fn in_json_schema(schema: &Value) -> Option<Self> {
        if let Some(choices) = schema["oneOf"].as_array() {
            // Only an optional value is sure to be of one type.
            let mut choices = choices.iter().filter(|choice| choice["type"] != "null");
            return choices.next().filter(|_| choices.next().is_none()).and_then(Self::in_json_schema);
        }
        let members = schema["properties"].as_object().into_iter().flatten().map(|(name, member)| (&name[..], member));
        Self::find(&schema["title"], &schema["connect.parameters"], members, &schema["items"], Self::in_json_schema)
    }

    fn find<'a>(
        name: &Value,
        parameters: &Value,
        members: impl Iterator<Item = (&'a str, &'a Value)>,
        items: &Value,
        within: fn(&Value) -> Option<Self>,
    ) -> Option<Self> {
        match name.as_str() {
            Some(DECIMAL) => parameters["scale"].as_str()?.parse().ok().map(Self::Scaled),
            Some(VARIABLE_DECIMAL) => Some(Self::Variable),
            _ if items.is_object() => within(items).map(Box::new).map(Self::Items),
            _ => {
                let found: Vec<_> = members.filter_map(|(name, member)| Some((name.into(), within(member)?))).collect();
                (!found.is_empty()).then_some(Self::Members(found))
            }
        }
    }

    pub fn member(&self, name: &str) -> Option<&Self> {
        let Self::Members(members) = self else { return None };
        members.iter().find(|(member, _)| member == name).map(|(_, decimals)| decimals)
    }

    /// `text`, which is valid JSON, with its decimals as numbers. Everything else is copied as it is.
    pub fn rewrite(decimals: Option<&Self>, text: &str) -> Result<String, Fault> {
        let Some(decimals) = decimals else { return Ok(text.into()) };
        let mut out = Vec::with_capacity(text.len());
        decimals.write(text, &mut out)?;
        Ok(String::from_utf8(out).expect("it is text and digits"))
    }

    fn write(&self, text: &str, out: &mut Vec<u8>) -> Result<(), Fault> {
        let mut copied = 0;
        let mut replace = |decimals: &Self, part: &str| {
            let start = offset_in(text, part);
            out.extend_from_slice(&text.as_bytes()[copied..start]);
            copied = start + part.len();
            decimals.write(part, out)
        };
        match (self, text.as_bytes().first()) {
            (&Self::Scaled(scale), Some(b'"')) => return write_base64(&json::unquote(text), scale, out),
            (Self::Variable, Some(b'{')) => {
                #[derive(Deserialize)]
                struct Variable {
                    scale: i64,
                    value: String,
                }
                let Variable { scale, value } = parse(text)?;
                return write_base64(&value, scale, out);
            }
            (Self::Members(_), Some(b'{')) => json::members(text)
                .filter_map(|(name, value)| Some((self.member(&json::unquote(name))?, value)))
                .try_for_each(|(member, value)| replace(member, value))?,
            (Self::Items(item), Some(b'[')) => json::children(text).try_for_each(|value| replace(item, value))?,
            _ => {}
        }
        out.extend_from_slice(&text.as_bytes()[copied..]);
        Ok(())
    }
}

fn write_base64(text: &str, scale: i64, out: &mut Vec<u8>) -> Result<(), Fault> {
    let unscaled = BASE64_STANDARD.decode(text).map_err(|error| format!("a decimal is not base64: {error}"))?;
    decimal::write(out, &unscaled, scale)
}

/// Where `part`, which was borrowed from `whole`, begins in it.
fn offset_in(whole: &str, part: &str) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}

pub fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, Fault> {
    serde_json::from_str(json).map_err(|error| error.to_string())
}

/// `text` without the space around it, if it is JSON.
pub fn valid(text: &str) -> Result<&str, Fault> {
    json::scan(text, |_, _| ()).map_err(|error| format!("it is {error}"))
}
