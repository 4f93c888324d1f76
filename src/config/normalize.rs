//! From the file as it was written to the shape that `sections` reads.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use sluicebox_actors::rules::spec::{Invalid, suggest};
use sluicebox_actors::secret::Secret;

type Table = Map<String, Value>;

const GOOGLE_TYPES: [&str; 2] = ["pubsub", "bigquery"];

pub fn normalize(root: &mut Value, directory: &Path) -> Result<(), Invalid> {
    let endpoints = root.get_mut("endpoints").and_then(Value::as_object_mut);
    for endpoint in endpoints.into_iter().flat_map(Table::values_mut) {
        anchor_certificates(endpoint, directory);
        to_lowercase(endpoint.pointer_mut("/oauth2/client_auth"));
    }
    for section in ["/redis", "/source/schema_registry"] {
        root.pointer_mut(section).into_iter().for_each(|section| anchor_certificates(section, directory));
    }
    root.pointer_mut("/source/path").filter(|path| *path != "-").into_iter().for_each(|path| anchor(path, directory));

    let Some(source) = root.get_mut("source") else { return Ok(()) };
    retag(source, &["source"], &["kafka", "pubsub", "file"], &Value::Null, directory)?;
    let source = source.clone();
    if let Some(control) = root.get_mut("control") {
        retag(control, &["control"], &["kafka", "pubsub"], &source, directory)?;
    }
    let Some(sinks) = root.get_mut("sinks") else { return Ok(()) };
    let sinks = sinks.as_array_mut().ok_or_else(|| Invalid::new(&["sinks"], "write each sink as `[[sinks]]`"))?;
    for (index, sink) in sinks.iter_mut().enumerate() {
        retag(sink, &["sinks", &index.to_string()], &["stdout", "kafka", "bigquery"], &source, directory)?;
    }
    Ok(())
}

/// Replaces every host, credential and file with a stand-in, and keeps what decides a record's fate.
pub fn drop_servers(root: &mut Value) {
    let Value::Object(root) = root else { return };
    let is = |value: &Value, name: &str| value.as_str().is_some_and(|text| text.eq_ignore_ascii_case(name));
    root.retain(|name, _| !["control", "admin"].contains(&name.as_str()));
    if let Some(source) = root.get_mut("source") {
        let mut stand_in = match is(&source["type"], "file") {
            true => json!({"type": "file", "path": "-"}),
            false => json!({"type": "kafka", "brokers": "stand-in.invalid:9092", "topic": "stand-in"}),
        };
        for name in ["key", "version", "envelope"] {
            stand_in[name] = source[name].clone();
        }
        if is(&source["format"], "text") {
            stand_in["format"] = "text".into();
        }
        *source = stand_in;
    }
    let redis = root.entry("redis").or_insert(Value::Null);
    *redis = with_literals(json!({"url": "redis://stand-in.invalid"}), redis, &["state_ttl"]);
    for sink in root.get_mut("sinks").and_then(Value::as_array_mut).into_iter().flatten() {
        *sink = json!({"type": "stdout"});
    }
    for endpoint in root.get_mut("endpoints").and_then(Value::as_object_mut).into_iter().flat_map(Table::values_mut) {
        let stand_in = json!({"url": "http://stand-in.invalid", "proxy": false});
        *endpoint = with_literals(stand_in, endpoint, &["attempts", "retry_for"]);
    }
}

/// Copies the named settings of `section`, except those that refer to a variable or a file, which may be absent.
fn with_literals(mut stand_in: Value, section: &Value, names: &[&str]) -> Value {
    for name in names {
        if let Some(value) = section.get(name).filter(|value| !value.to_string().contains("${")) {
            stand_in[name] = value.clone();
        }
    }
    stand_in
}

/// Turns `{type = "kafka", ...}` into `{kafka = {...}}`, with the defaults that it takes from the source.
fn retag(section: &mut Value, path: &[&str], types: &[&str], source: &Value, directory: &Path) -> Result<(), Invalid> {
    let Value::Object(mut table) = section.take() else { return Err(Invalid::new(path, "expected a table")) };
    let invalid = |message: String| Invalid::new(&[path, &["type"]].concat(), message);
    let Some(Value::String(written)) = table.shift_remove("type") else {
        return Err(invalid(format!("set it to one of \"{}\"", types.join("\", \""))));
    };
    let kind = written.to_lowercase();
    if !types.contains(&kind.as_str()) {
        return Err(invalid(format!("unknown type `{written}`: {}", suggest(&kind, types.iter().copied()))));
    }
    if !cfg!(feature = "google") && GOOGLE_TYPES.contains(&kind.as_str()) {
        return Err(invalid(format!("`{kind}` needs the cargo feature `google`, which this build was made without")));
    }

    for name in ["scale", "format", "envelope"] {
        to_lowercase(table.get_mut(name));
    }
    to_lowercase(table.get_mut("oauth2").and_then(|oauth2| oauth2.get_mut("client_auth")));
    if let Some(Value::Object(properties)) = table.get_mut("properties") {
        *properties = flatten(std::mem::take(properties), "");
        let files = properties.iter_mut().filter(|(name, path)| name.ends_with(".location") && *path != "probe");
        files.for_each(|(_, path)| anchor(path, directory));
    }
    if let Some(source) = source[&kind].as_object() {
        inherit(&mut table, source);
    }
    *section = json!({kind: table});
    Ok(())
}

fn to_lowercase(setting: Option<&mut Value>) {
    if let Some(Value::String(word)) = setting {
        *word = word.to_lowercase();
    }
}

fn inherit(table: &mut Table, source: &Table) {
    for name in ["brokers", "project", "endpoint"] {
        if let Some(value) = source.get(name) {
            table.entry(name).or_insert_with(|| value.clone());
        }
    }
    // The source's credentials must not be offered to another cluster.
    let brokers = |table: &Table| Secret::deserialize(table.get("brokers")?).ok().map(|it| it.expose().to_owned());
    if brokers(table) != brokers(source) {
        return;
    }
    if let Some(oauth2) = source.get("oauth2") {
        table.entry("oauth2").or_insert_with(|| oauth2.clone());
    }
    if let Some(Value::Object(inherited)) = source.get("properties")
        && let Value::Object(own) = table.entry("properties").or_insert(json!({}))
    {
        *own = inherited.clone().into_iter().chain(std::mem::take(own)).collect();
    }
}

/// librdkafka's names have dots and its values are text, whether or not the user put quotes around them.
fn flatten(table: Table, prefix: &str) -> Table {
    let entries = table.into_iter().flat_map(|(name, value)| match value {
        Value::Object(inner) => flatten(inner, &format!("{prefix}{name}.")),
        Value::Bool(_) | Value::Number(_) => Table::from_iter([(format!("{prefix}{name}"), value.to_string().into())]),
        _ => Table::from_iter([(format!("{prefix}{name}"), value)]),
    });
    entries.collect()
}

fn anchor_certificates(section: &mut Value, directory: &Path) {
    for name in ["ca", "client_cert", "client_key"] {
        section.get_mut(name).into_iter().for_each(|path| anchor(path, directory));
    }
}

/// Makes a relative path start at the configuration's directory.
fn anchor(path: &mut Value, directory: &Path) {
    if let Value::String(path) = path {
        *path = directory.join(&*path).to_string_lossy().into();
    }
}
