//! `sluicebox preview`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::pipeline;

use super::process::say;
use super::table::{counts, paragraphs, printable, table};
use crate::config::{Config, ConfigError, SourceSection};
use crate::connector::format::Format;
use crate::connector::wire;
use crate::rehearsal::dry_run::DryRun;
use crate::rehearsal::preview::{CallReport, DEFAULT_RECORDS, Records, Report, Requests, preview};
use crate::rehearsal::recent;

#[derive(clap::Args)]
pub struct Options {
    config: PathBuf,
    /// How many of the topic's latest records to read
    #[arg(long, default_value_t = DEFAULT_RECORDS, value_parser = clap::value_parser!(u32).range(1..))]
    records: u32,
    /// Read this JSON Lines file in place of the source. `-` is standard input
    #[arg(long, conflicts_with = "records")]
    file: Option<PathBuf>,
    /// An expression in place of `source.key`, since a file's records have no message key
    #[arg(long, requires = "file")]
    key: Option<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(options: Options) -> Result<()> {
    let load = if options.file.is_some() { Config::load_without_servers } else { Config::load };
    let mut config = load(&options.config)?;
    let mut settings = config.settings();
    let coalescing = pipeline::check(&settings).map_err(|invalid| config.locate(invalid))?.coalescing;
    if let Some(path) = options.file {
        let source = &config.sections.source;
        let key = options.key.or(source.key().map(Into::into));
        config.sections.source = SourceSection::File {
            path,
            key,
            version: source.version().map(Into::into),
            // A sample of an Avro or Protobuf topic is given as JSON.
            format: if source.format().format == Format::Text { Format::Text } else { Format::Json },
            envelope: source.format().envelope,
        };
        settings.key = config.settings().key;
        let checked =
            pipeline::check(&settings).map_err(|invalid| ConfigError(format!("--key: {}", invalid.message)))?;
        if checked.needs_key && checked.key_from_message {
            Err(ConfigError("a file's records have no message key: add, say, --key record.id".into()))?;
        }
    }
    let records = if config.sections.source.is_file() {
        Records::Of(wire::source(&config.sections, config.scale, &Blockers::default())?)
    } else {
        let no_peeking = || ConfigError("a subscription cannot be read without taking its messages: use --file".into());
        Records::Recent(recent(&config.sections, options.records).await?.ok_or_else(no_peeking)?)
    };
    let report = preview(&settings, coalescing, records).await?;
    say(if options.json { serde_json::to_string_pretty(&report)? } else { render(&report) })?;

    // A few dead records are the data's fault, and any large sample has some.
    let count = |outcome| report.records.get(outcome).copied().unwrap_or(0);
    let passed = report.records.values().sum::<u64>() - count("dead") - count("filtered");
    ensure!(report.blocked.is_none(), "these rules would hold the records back");
    ensure!(passed > 0 || count("dead") == 0, "no record would get through these rules");
    Ok(())
}

fn render(report: &Report) -> String {
    let total: u64 = report.records.values().sum();
    let mut summary = vec![["records".into(), format!("{total}: {}", counts(report.records.clone()))]];
    summary.extend(
        (report.may_be_late > 0)
            .then(|| ["may be late".into(), format!("{}: their keys lie in several partitions", report.may_be_late)]),
    );
    summary.extend(report.period.map(|(first, last)| {
        ["published".into(), format!("{} to {} UTC", first.format("%F %T"), last.format("%F %T"))]
    }));
    summary.push(["coalescing".into(), report.coalescing.to_string()]);
    summary.extend(report.endpoints.keys().map(|name| [format!("requests to {name}"), bill(report, name)]));
    summary.extend(report.calls.iter().filter_map(|(name, call)| {
        Some([format!("renewals of {name}"), format!("{} a day for these keys, by max_age", call.renewals_a_day?)])
    }));
    summary.extend(report.causes.iter().map(|(cause, count)| ["dead".into(), format!("{count}: {cause}")]));
    summary.extend(report.blocked.iter().map(|cause| ["the rest would wait".into(), cause.clone()]));

    let heading = ["CALL", "ENDPOINT", "MADE", "REQUESTS", "AVOIDED"].map(String::from);
    let calls = report.calls.iter().map(|(name, call)| {
        let made = match call {
            CallReport { is_fallback: true, .. } => "only as a fallback".into(),
            CallReport { has_unknown_items: true, made, .. } => format!("for each item of at most {made} records"),
            CallReport { at_most: true, made, .. } => format!("at most {made}"),
            CallReport { made, .. } => made.to_string(),
        };
        [name.clone(), call.endpoint.clone(), made, call.requests.to_string(), counts(call.avoided.clone())]
    });
    let calls = (!report.calls.is_empty()).then(|| table([heading].into_iter().chain(calls)));
    let samples = report.calls.iter().flat_map(|(name, call)| call.samples.iter().map(move |sample| [name, sample]));
    paragraphs([table(summary), calls.unwrap_or_default(), table(samples)])
}

/// One endpoint's requests, both ways.
fn bill(report: &Report, endpoint: &str) -> String {
    let count = |requests: &Requests| requests.get(endpoint).copied().unwrap_or(0);
    let Some(coalesced) = &report.coalesced else { return count(&report.endpoints).to_string() };
    let as_published = coalesced.as_published.as_ref().map(|requests| format!("{} as published, ", count(requests)));
    format!(
        "{} without coalescing; with it, {}{} as a backlog",
        count(&report.endpoints),
        as_published.unwrap_or_default(),
        count(&coalesced.as_backlog)
    )
}

pub fn render_dry_run(dry_run: &DryRun) -> String {
    let mut verdict = String::from("The rules are valid. Nothing was changed.");
    if !dry_run.redefined.is_empty() {
        verdict += &format!(" At its next record, every key would call: {}.", dry_run.redefined.join(", "));
    }
    let no_preview = || format!("Coalescing is {}. Only a topic's records can be previewed.", dry_run.coalescing);
    let proposed = dry_run.proposed.as_ref().map_or_else(|| printable(&no_preview()), render);
    let current = dry_run.current.as_ref().map(|report| {
        let bills = report.endpoints.keys().map(|name| [format!("requests to {name}"), bill(report, name)]);
        let coalescing = ["coalescing".into(), report.coalescing.to_string()];
        format!("Under the rules in force:\n{}", table([coalescing].into_iter().chain(bills)))
    });
    paragraphs([printable(&verdict), proposed, current.unwrap_or_default()])
}
