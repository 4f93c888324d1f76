//! The admin API's replies, for people.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::command::preview;
use crate::command::table::{counts, paragraphs, printable, table};

pub fn verbatim(reply: &str) -> Result<String> {
    Ok(reply.trim_end().into())
}

pub fn gate(reply: &str) -> Result<String> {
    let gate: Value = serde_json::from_str(reply)?;
    Ok(printable(&format!("{}: {}", cell(&gate["state"]), cell(&gate["reason"]))))
}

/// In a form that `rules set` reads.
pub fn rules(reply: &str) -> Result<String> {
    let view: Value = serde_json::from_str(reply)?;
    Ok(format!("# version {}\n{}", view["version"], view["toml"].as_str().context("no rules")?.trim_end()))
}

pub fn diff(reply: &str) -> Result<String> {
    let reply: Value = serde_json::from_str(reply)?;
    let lines: Vec<_> = reply["diff"].as_str().context("no diff")?.lines().map(printable).collect();
    Ok(if lines.is_empty() { "they are the same".into() } else { lines.join("\n") })
}

pub fn history(reply: &str) -> Result<String> {
    Ok(columns(&serde_json::from_str::<Value>(reply)?["history"], &["version", "at", "from"]))
}

pub fn version(reply: &str) -> Result<String> {
    let view: Value = serde_json::from_str(reply)?;
    let (version, since) = (&view["version"], view["history"][0]["at"].as_str().unwrap_or_default());
    let line =
        format!("version {version} is in force, since {since}. Settings outside [rules] change only with a restart");
    Ok(paragraphs([line, printable(view["advice"].as_str().unwrap_or_default())]))
}

pub fn dry_run(reply: &str) -> Result<String> {
    Ok(preview::render_dry_run(&serde_json::from_str(reply)?))
}

pub fn explanation(reply: &str) -> Result<String> {
    /// The parts whose digits a `Value` would round.
    #[derive(Deserialize)]
    struct Exact<'a> {
        #[serde(borrow)]
        previous: &'a RawValue,
        calls: BTreeMap<String, BTreeMap<String, &'a RawValue>>,
        pending: Option<BTreeMap<String, &'a RawValue>>,
    }
    let exact: Exact = serde_json::from_str(reply)?;
    let mut view: Value = serde_json::from_str(reply)?;
    for (name, call) in exact.calls {
        view["calls"][name]["result"] = call.get("result").map(|result| result.get()).into();
    }
    for write in view["writes"].as_array_mut().into_iter().flatten() {
        write["in_redis"] = match &write["stored"] {
            Value::Null => Value::Null,
            stored => stored["value"].as_str().unwrap_or("(absent)").into(),
        };
    }
    let position = |position: &Value| {
        let [partition, offset, time] = ["partition", "offset", "timestamp"].map(|name| cell(&position[name]));
        format!("partition {partition}, offset {offset}, {time}")
    };
    let mut summary = vec![
        ["key".into(), cell(&view["key"])],
        ["latest record".into(), exact.previous.get().into()],
        ["position".into(), position(&view["position"])],
        ["unfinished".into(), cell(&view["unfinished"])],
        ["waiting for".into(), cell(&view["waiting_for"])],
    ];
    if let Some(fields) = exact.pending {
        let pending = &view["pending"];
        summary.extend([
            ["pending record".into(), fields.get("record").map_or("-", |record| record.get()).into()],
            ["its position".into(), position(&pending["position"])],
            ["its age in seconds".into(), cell(&pending["age_seconds"])],
            ["due in seconds".into(), cell(&pending["due_in_seconds"])],
        ]);
    }
    if let Some(error) = view["refresh_error"].as_str() {
        summary.push(["refresh failed".into(), format!("{error}; the values are those from before it")]);
    }
    Ok(paragraphs([
        table(summary),
        columns(&view["calls"], &["call", "age_seconds", "reason", "error", "result"]),
        columns(&view["writes"], &["key", "field", "in_redis"]),
    ]))
}

pub fn dead_letters(reply: &str) -> Result<String> {
    page(reply, "dead_letters", &["id", "key", "partition", "offset", "cause", "record"])
}

pub fn causes(reply: &str) -> Result<String> {
    let causes = columns(&serde_json::from_str::<Value>(reply)?["causes"], &["count", "cause"]);
    Ok(if causes.is_empty() { "no dead letters".into() } else { causes })
}

pub fn keys(reply: &str) -> Result<String> {
    page(reply, "keys", &["key", "pending", "call", "cause"])
}

fn page(reply: &str, field: &str, names: &[&str]) -> Result<String> {
    let page: Value = serde_json::from_str(reply)?;
    let more = page["next"].as_str().map(|next| format!("more: --after {}", shell_word(&printable(next))));
    let text = paragraphs([columns(&page[field], names), more.unwrap_or_default()]);
    Ok(if text.is_empty() { format!("no {}", field.replace('_', " ")) } else { text })
}

/// A cursor may hold a key, and is meant to be pasted into a shell.
fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub fn receipt(reply: &str) -> Result<String> {
    let receipt: Value = serde_json::from_str(reply)?;
    Ok(match (receipt["count"].as_u64(), receipt["done"].as_bool()) {
        (Some(count), Some(false)) => format!("queued: {count}"),
        (Some(count), _) => format!("done: {count}"),
        (None, _) => "ok".into(),
    })
}

pub fn redriven(reply: &str) -> Result<String> {
    let redriven: Value = serde_json::from_str(reply)?;
    let each = ["succeeded", "waiting", "died_again"];
    let each = counts(each.map(|name| (name.replace('_', " "), redriven[name].as_u64().unwrap_or(0))));
    let cause = redriven["cause"].as_str().map(|cause| format!(". The first cause: {}", printable(cause)));
    Ok(format!("{} ({each}){}", receipt(reply)?, cause.unwrap_or_default()))
}

pub fn abandoned(reply: &str) -> Result<String> {
    let abandoned: Value = serde_json::from_str(reply)?;
    Ok(match (abandoned["records"].as_u64(), abandoned["done"].as_bool()) {
        (_, Some(false)) => "ok: queued for the key's owner".into(),
        (Some(records @ 1..), _) => format!("ok: {records} abandoned"),
        _ => "ok: the key had no pending record".into(),
    })
}

/// A table of a list of objects, or of a map of them, whose names then fill the first column.
pub fn columns(items: &Value, names: &[&str]) -> String {
    let cells = |item: &Value, names: &[&str]| names.iter().map(|name| cell(&item[name])).collect::<Vec<_>>();
    let rows: Vec<Vec<String>> = match items {
        Value::Array(items) => items.iter().map(|item| cells(item, names)).collect(),
        Value::Object(items) => {
            items.iter().map(|(name, item)| [vec![name.clone()], cells(item, &names[1..])].concat()).collect()
        }
        _ => Vec::new(),
    };
    let heading = names.iter().map(|name| name.replace('_', " ").to_uppercase()).collect();
    if rows.is_empty() { String::new() } else { table([heading].into_iter().chain(rows)) }
}

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) if items.iter().all(Value::is_string) => {
            items.iter().map(cell).collect::<Vec<_>>().join(", ")
        }
        Value::String(text) => text.clone(),
        Value::Object(each) => counts(each.iter().map(|(name, count)| (name, count.as_u64().unwrap_or(0)))),
        Value::Number(number) if number.is_f64() => format!("{:.3}", number.as_f64().unwrap_or_default()),
        _ => value.to_string(),
    }
}
