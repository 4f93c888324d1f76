//! An Avro schema, laid out for decoding.
//!
//! The registry has accepted the schema and a producer has written with it, so only what decoding needs is checked.
//! Avro's own library for Rust refuses schemas that are in wide use, such as those with a hyphen in a name.

use std::collections::HashMap;

use serde_json::Value;

use super::super::connect::{DECIMAL, VARIABLE_DECIMAL, parse};
use super::Fault;
use super::client::Sources;
use super::transcode::{NANOS_PER_SECOND, label};

const MILLIS: i64 = 1000;
const MICROS: i64 = 1_000_000;

/// A schema with its names resolved and its labels written.
pub struct Plan {
    pub root: Node,
    pub named: Vec<Node>,
}

pub enum Node {
    Null,
    Boolean,
    Integer,
    Float,
    Double,
    Text,
    /// Of a fixed size, or preceded by their length.
    Bytes(Option<usize>),
    Uuid(Option<usize>),
    Decimal {
        size: Option<usize>,
        scale: i64,
    },
    BigDecimal,
    /// Debezium's record of a scale and an unscaled value.
    VariableDecimal,
    Date,
    Time {
        per_second: i64,
    },
    Instant {
        per_second: i64,
        zoned: bool,
    },
    Duration,
    Enum(Vec<String>),
    Array(Box<Node>),
    Map(Box<Node>),
    Union(Vec<Node>),
    Record(Vec<(Box<[u8]>, Node)>),
    Named(usize),
}

impl Plan {
    pub fn compile(sources: &Sources) -> Result<Self, Fault> {
        let mut names = Names::default();
        let root = names.node(&parse(&sources.main)?, "")?;
        for (_, text) in &sources.references {
            names.node(&parse(text)?, "")?;
        }
        Ok(Self { root, named: names.resolve()? })
    }
}

/// Named types, which may be used before and within their definitions.
#[derive(Default)]
struct Names {
    indexes: HashMap<String, usize>,
    /// Each full name, with its definition once that has been met.
    nodes: Vec<(String, Option<Node>)>,
}

impl Names {
    fn node(&mut self, schema: &Value, namespace: &str) -> Result<Node, Fault> {
        let kind = match schema {
            Value::Array(branches) => {
                return branches.iter().map(|it| self.node(it, namespace)).collect::<Result<_, _>>().map(Node::Union);
            }
            Value::String(kind) => kind,
            Value::Object(members) => match members.get("type").ok_or("a schema has no `type`")? {
                Value::String(kind) => kind,
                nested => return self.node(nested, namespace),
            },
            _ => return Err("a type is missing, or is neither a name, a union nor an object".into()),
        };
        Ok(match kind.as_str() {
            "null" => Node::Null,
            "boolean" => Node::Boolean,
            "int" | "long" => integer(schema, kind),
            "float" => Node::Float,
            "double" => Node::Double,
            "string" => Node::Text,
            "bytes" => bytes(schema, None),
            "array" if schema.is_object() => Node::Array(Box::new(self.node(&schema["items"], namespace)?)),
            "map" if schema.is_object() => Node::Map(Box::new(self.node(&schema["values"], namespace)?)),
            "record" | "error" | "enum" | "fixed" if schema.is_object() => self.define(schema, kind, namespace)?,
            name => Node::Named(self.index(full_name(name, namespace))),
        })
    }

    fn define(&mut self, schema: &Value, kind: &str, enclosing: &str) -> Result<Node, Fault> {
        let name = full_name(name_of(schema)?, schema["namespace"].as_str().unwrap_or(enclosing));
        let lacks = |member: &str| format!("`{name}` has no valid `{member}`");
        let list = |member: &str| schema[member].as_array().ok_or_else(|| lacks(member));
        let definition = match kind {
            "enum" => {
                let symbols = list("symbols")?.iter().map(|symbol| symbol.as_str().map(String::from));
                Node::Enum(symbols.collect::<Option<_>>().ok_or_else(|| lacks("symbols"))?)
            }
            "fixed" => {
                let size = number(&schema["size"]).and_then(|size| size.try_into().ok());
                bytes(schema, Some(size.ok_or_else(|| lacks("size"))?))
            }
            _ if name == VARIABLE_DECIMAL => Node::VariableDecimal,
            _ => {
                let namespace = name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
                let field = |field: &Value| Ok((label(name_of(field)?), self.node(&field["type"], namespace)?));
                Node::Record(list("fields")?.iter().map(field).collect::<Result<_, Fault>>()?)
            }
        };
        let index = self.index(name);
        self.nodes[index].1.get_or_insert(definition);
        Ok(Node::Named(index))
    }

    fn index(&mut self, full_name: String) -> usize {
        *self.indexes.entry(full_name).or_insert_with_key(|name| {
            self.nodes.push((name.clone(), None));
            self.nodes.len() - 1
        })
    }

    /// A name that its own namespace does not define may mean a type that has no namespace.
    fn resolve(self) -> Result<Vec<Node>, Fault> {
        let is_defined: Vec<_> = self.nodes.iter().map(|(_, node)| node.is_some()).collect();
        let resolve = |(name, node): (String, Option<Node>)| {
            let bare = name.rsplit('.').next().and_then(|bare| self.indexes.get(bare));
            let alias = bare.filter(|&&index| is_defined[index]).map(|&index| Node::Named(index));
            node.or(alias).ok_or_else(|| format!("it uses the type `{name}`, and does not define it"))
        };
        self.nodes.into_iter().map(resolve).collect()
    }
}

fn name_of(schema: &Value) -> Result<&str, Fault> {
    schema["name"].as_str().ok_or_else(|| "a type or a field has no `name`".into())
}

fn full_name(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() {
        name.trim_start_matches('.').into()
    } else {
        format!("{namespace}.{name}")
    }
}

/// Kafka Connect writes its parameters as strings.
fn number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

/// A logical type that is unknown, or on the wrong type, is ignored, as the specification says.
fn integer(schema: &Value, kind: &str) -> Node {
    let instant = |per_second, zoned| Node::Instant { per_second, zoned };
    match (kind, schema["logicalType"].as_str().unwrap_or_default()) {
        ("int", "date") => Node::Date,
        ("int", "time-millis") => Node::Time { per_second: MILLIS },
        ("long", "time-micros") => Node::Time { per_second: MICROS },
        ("long", "timestamp-millis") => instant(MILLIS, true),
        ("long", "timestamp-micros") => instant(MICROS, true),
        ("long", "timestamp-nanos") => instant(NANOS_PER_SECOND, true),
        ("long", "local-timestamp-millis") => instant(MILLIS, false),
        ("long", "local-timestamp-micros") => instant(MICROS, false),
        ("long", "local-timestamp-nanos") => instant(NANOS_PER_SECOND, false),
        _ => Node::Integer,
    }
}

fn bytes(schema: &Value, size: Option<usize>) -> Node {
    let logical = if schema["connect.name"] == DECIMAL { Some("decimal") } else { schema["logicalType"].as_str() };
    match (logical, size) {
        // Databases have scales that are negative or exceed the precision, and the bytes mean the same there.
        (Some("decimal"), _) => {
            let scale = number(&schema["scale"]).or_else(|| number(&schema["connect.parameters"]["scale"]));
            Node::Decimal { size, scale: scale.unwrap_or(0) }
        }
        (Some("big-decimal"), None) => Node::BigDecimal,
        (Some("uuid"), None | Some(16)) => Node::Uuid(size),
        (Some("duration"), Some(12)) => Node::Duration,
        _ => Node::Bytes(size),
    }
}
