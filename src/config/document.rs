//! A TOML or JSON text as plain values, and errors that point back into it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::thread;

use encoding_rs_io::DecodeReaderBytes;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;
use sluicebox_actors::rules::spec::{Invalid, suggest};
use toml::de::{DeTable, DeValue};

const MAX_DEPTH: usize = 64;
/// The parser allows 80 brackets with a name of 80 parts in each, and dropping such a table recurses through them all.
const PARSER_STACK_BYTES: usize = 64 << 20;
/// Settings under `rules` that look as if they took a table or a list, and hold an expression that makes one.
const EXPRESSIONS: [&str; 4] = ["body", "output", "result", "value"];

/// A mistake in a file or an argument that the user wrote. It never quotes the line, which may hold a secret.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

/// Finds where in its file a value was written.
#[derive(Clone)]
pub struct Lines {
    file: String,
    toml: String,
}

impl Lines {
    pub fn none(file: &str) -> Self {
        Self { file: file.into(), toml: String::new() }
    }

    /// The `file:line` of a value, or for a missing one of the nearest table around it.
    pub fn place(&self, path: &[String]) -> String {
        let root = DeValue::Table(DeTable::parse_recoverable(&self.toml).0.into_inner());
        let offsets = path.iter().scan(&root, |value, name| {
            let (offset, child) = match *value {
                DeValue::Table(table) => table.get_key_value(name.as_str()).map(|(key, it)| (key.span().start, it))?,
                DeValue::Array(items) => items.get(name.parse::<usize>().ok()?).map(|it| (it.span().start, it))?,
                _ => return None,
            };
            *value = child.get_ref();
            Some(offset)
        });
        offsets.last().map_or_else(|| self.file.clone(), |offset| self.at(offset))
    }

    fn at(&self, offset: usize) -> String {
        format!("{}:{}", self.file, self.toml.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1)
    }

    pub fn locate(&self, invalid: &Invalid) -> ConfigError {
        ConfigError(format!("{}: {}", self.place(&invalid.path), describe(invalid)))
    }
}

/// The mistake with its path, if it has one.
pub fn describe(invalid: &Invalid) -> String {
    if invalid.path.is_empty() { invalid.message.clone() } else { invalid.to_string() }
}

/// Places a mistake that was found inside the table at `parent`.
pub fn within(parent: &[&str], invalid: Invalid) -> Invalid {
    Invalid { path: parent.iter().map(|&part| part.into()).chain(invalid.path).collect(), ..invalid }
}

pub fn read_text(input: impl Read) -> io::Result<String> {
    io::read_to_string(DecodeReaderBytes::new(input))
}

pub fn read_file(path: &Path) -> Result<String, ConfigError> {
    File::open(path).and_then(read_text).map_err(|error| ConfigError(format!("{}: {error}", path.display())))
}

pub fn parse_toml(file: &str, text: &str) -> Result<(Value, Lines), ConfigError> {
    thread::scope(|scope| {
        let parser = thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, || parse(file, text));
        parser.map_err(|error| ConfigError(format!("{file}: {error}")))?.join().expect("a panic ends the process")
    })
}

fn parse(file: &str, text: &str) -> Result<(Value, Lines), ConfigError> {
    // Otherwise a checkout on Windows would change every multi-line expression, and with it the calls' definitions.
    let lines = Lines { file: file.into(), toml: text.replace("\r\n", "\n") };
    let table = DeTable::parse(&lines.toml).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let hint = lookalike(&lines.toml, offset).unwrap_or_default();
        ConfigError(format!("{}: not valid TOML: {}{hint}", lines.at(offset), error.message()))
    })?;
    let value = plain(&DeValue::Table(table.into_inner()), 0).map_err(|invalid| lines.locate(&invalid))?;
    Ok((value, lines))
}

/// Names a character in the line at `offset` that passes for a space or a quote. Text that was copied from a web page
/// or a chat often has one.
fn lookalike(text: &str, offset: usize) -> Option<String> {
    let line_start = text.get(..offset)?.rfind('\n').map_or(0, |end| end + 1);
    text[line_start..].lines().next()?.chars().zip(1..).find_map(|(character, column)| {
        let (name, advice) = match character {
            '\u{a0}' | '\u{202f}' => ("a no-break space", "type a plain space"),
            '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => ("an invisible character", "delete it"),
            '\u{2018}'..='\u{201f}' => ("a curly quote", "type a straight one"),
            other if other.is_whitespace() && !other.is_ascii() => ("an unusual space", "type a plain space"),
            _ => return None,
        };
        Some(format!("; column {column} holds {name} (U+{:04X}): {advice}", u32::from(character)))
    })
}

fn plain(value: &DeValue, depth: usize) -> Result<Value, Invalid> {
    if depth > MAX_DEPTH {
        return Err(Invalid::new(&[], format!("nested more than {MAX_DEPTH} deep")));
    }
    let child = |name: &str, value| plain(value, depth + 1).map_err(|invalid| within(&[name], invalid));
    let number = match value {
        DeValue::String(text) => return Ok(text.as_ref().into()),
        DeValue::Boolean(flag) => return Ok((*flag).into()),
        DeValue::Datetime(time) => return Ok(time.to_string().into()),
        DeValue::Array(items) => {
            let items = items.iter().enumerate();
            return items.map(|(index, item)| child(&index.to_string(), item.get_ref())).collect();
        }
        DeValue::Table(table) => {
            let mut entries: Vec<_> = table.iter().collect();
            entries.sort_by_key(|(name, _)| name.span().start);
            let mut fields = serde_json::Map::new();
            for (name, value) in entries {
                let value = child(name.get_ref(), value.get_ref())?;
                fields.insert(name.get_ref().to_string(), value);
            }
            return Ok(fields.into());
        }
        DeValue::Integer(integer) => i64::from_str_radix(integer.as_str(), integer.radix()).ok().map(Into::into),
        DeValue::Float(float) => float.as_str().parse().ok().and_then(serde_json::Number::from_f64),
    };
    number.map(Value::Number).ok_or_else(|| Invalid::new(&[], "the number is out of range"))
}

/// Reads `value` as a `T`. A mistake comes with its path and the nearest valid name.
pub fn typed<T: DeserializeOwned>(value: &Value) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let name = |segment: &Segment| match segment {
            Segment::Seq { index } => Some(index.to_string()),
            Segment::Map { key } => Some(key.clone()),
            Segment::Enum { .. } | Segment::Unknown => None,
        };
        let path: Vec<String> = error.path().iter().filter_map(name).collect();
        let is_expression = path.last().is_some_and(|name| EXPRESSIONS.contains(&name.as_str()));
        Invalid { path, message: reword(&error.inner().to_string(), is_expression) }
    })
}

/// Turns serde's wording into a user's, and leaves out the offending text where it may be a secret.
fn reword(message: &str, is_expression: bool) -> String {
    for (prefix, noun) in [("unknown field `", "name"), ("unknown variant `", "value")] {
        if let Some((unknown, valid)) = message.strip_prefix(prefix).and_then(|rest| rest.rsplit_once("`, expected")) {
            return format!("unknown {noun} `{unknown}`: {}", suggest(unknown, valid.split('`').skip(1).step_by(2)));
        }
    }
    if let Some(name) = message.strip_prefix("missing field ") {
        return format!("{name} is missing");
    }
    let mismatch = message.strip_prefix("invalid type: ").or(message.strip_prefix("invalid value: "));
    match mismatch.and_then(|rest| rest.rsplit_once(", expected ")).map(|(_, expected)| expected) {
        Some("usize" | "u16" | "u32" | "u64") => "expected a whole number without quotes, not negative or huge".into(),
        Some("a string") if is_expression => {
            "expected an expression, all of it in quotes, such as \"{'id': record.id}\"".into()
        }
        Some("a string" | "path string" | "string or map") => "expected text in quotes".into(),
        Some("a sequence") => "expected a list in [brackets], or a [[section]] with double ones".into(),
        Some("a duration") => "expected a duration with its unit, such as \"500ms\", \"10s\" or \"30d\"".into(),
        Some(expected) if expected == "a map" || expected.starts_with("struct ") => "expected a table".into(),
        Some(expected) => format!("expected {expected}"),
        None => message.into(),
    }
}
