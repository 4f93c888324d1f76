//! The admin API's replies about the whole pipeline, for people: its status, the backfill and the spend.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::render::{cell, columns};
use crate::command::table::{paragraphs, table};

pub fn status(reply: &str) -> Result<String> {
    let status: Value = serde_json::from_str(reply)?;
    let (totals, instances) = (&status["totals"], status["instances"].as_array().map_or(&[][..], Vec::as_slice));
    // Without Redis an instance knows only itself.
    let whole = if totals.is_null() { &status } else { totals };
    let shared = |value: &Value| if totals.is_null() { "unknown".into() } else { cell(value) };
    let coalescing = status["coalescing"]
        .as_object()
        .map(|mode| format!("{}, because {}", if mode["is_on"] == true { "on" } else { "off" }, cell(&mode["reason"])));
    let summary = [
        ("name", cell(&status["name"])),
        ("role", cell(&status["role"])),
        ("gate", cell(&status["gate"])),
        ("gate reason", cell(&status["gate_reason"])),
        ("rules version", cell(&status["rules_version"])),
        ("coalescing", coalescing.unwrap_or("-".into())),
        ("staleness seconds", shared(&whole["staleness_seconds"])),
        ("pending keys", shared(&status["pending"]["keys"])),
        ("lag", cell(&totals["lag"])),
        ("in flight", cell(&whole["in_flight"])),
        ("keys", cell(&status["keys"])),
        ("records", cell(&whole["records"])),
        ("dead letters", shared(&status["dead_letters"])),
        ("freshness seconds", cell(&status["freshness_seconds"])),
    ];
    let (mut rows, mut partitions) = (Vec::new(), Vec::new());
    for instance in instances {
        let owned = instance["partitions"].as_array().into_iter().flatten();
        partitions.extend(owned.clone().map(|owned| with(owned, "instance", instance["name"].clone())));
        let row = with(instance, "partitions", json!(owned.count()));
        rows.push(with(&row, "instance", instance["name"].clone()));
    }
    partitions.sort_by_key(|owned| owned["partition"].as_i64());
    let calls = ["call", "endpoint", "health", "made", "failed", "avoided", "in_flight", "error"];
    let each = ["instance", "role", "partitions", "in_flight", "staleness_seconds", "silent_seconds", "records"];
    Ok(paragraphs([
        table(summary.map(|(name, value)| [name.into(), value])),
        columns(&whole["blocked"], &["subject", "for_seconds", "instances", "cause"]).replacen("SUBJECT", "BLOCKED", 1),
        columns(&status["pending"]["groups"], &["cause", "call", "keys"]).replacen("CAUSE", "WAITS", 1),
        columns(&whole["calls"], &calls),
        columns(&rows.into(), &each),
        columns(&partitions.into(), &["partition", "offset", "lag", "skipped", "instance"]),
    ]))
}

/// A copy of an object, with one more field.
fn with(object: &Value, name: &str, value: Value) -> Value {
    let mut fields = object.as_object().cloned().unwrap_or_default();
    fields.insert(name.into(), value);
    fields.into()
}

pub fn backfill(reply: &str) -> Result<String> {
    let view: Value = serde_json::from_str(reply)?;
    let [done, keys, version] = ["done", "keys", "rules_version"].map(|name| cell(&view[name]));
    let watch = "`sluicebox ctl backfill status` shows its progress";
    let failures = match view["failed"].as_u64().unwrap_or(0) {
        0 => String::new(),
        failed => format!(". It failed for {failed}, which keep their old values: see `sluicebox ctl keys --failed`"),
    };
    Ok(match view["state"].as_str().context("no state")? {
        "counting" => format!("counting: {keys} keys so far, for version {version} of the rules. {watch}"),
        state => format!("{state}: {done} of {keys} keys, for version {version} of the rules{failures}"),
    })
}

pub fn estimate(reply: &str) -> Result<String> {
    let estimate: Value = serde_json::from_str(reply)?;
    let at_least = if estimate["is_complete"] == true { "" } else { "at least " };
    let rows = ["keys", "keys_on_old_rules", "calls", "requests"]
        .map(|name| [name.replace('_', " "), format!("{at_least}{}", cell(&estimate[name]))]);
    Ok(paragraphs(["Nothing was started. A backfill would now come to:".into(), table(rows)]))
}

pub fn spend(reply: &str) -> Result<String> {
    let spend: Value = serde_json::from_str(reply)?;
    let days = spend["days"].as_array().context("no days")?;
    let total = (days.len() > 1).then(|| (json!("total"), &spend["total"]));
    let mut rows = Vec::new();
    for (day, calls) in days.iter().map(|day| (day["day"].clone(), &day["calls"])).chain(total) {
        let calls = calls.as_object().into_iter().flatten();
        rows.extend(calls.map(|(name, call)| with(&with(call, "call", json!(name)), "day", day.clone())));
    }
    let rows = columns(&rows.into(), &["day", "call", "requests", "failed", "cost", "avoided", "avoided_by"]);
    Ok(if rows.is_empty() { "no calls in these days".into() } else { rows })
}
