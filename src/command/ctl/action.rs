//! The commands of `ctl`, and the request that each makes.

use std::io;
use std::path::{Path, PathBuf};

use actix_web::http::Method;
use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use super::{render, reports};
use crate::config::document::{read_file, read_text};

#[derive(Subcommand)]
pub enum Action {
    /// The gate, what is pending, whatever blocks, the calls and each instance
    Status,
    /// Show the gate, or set it on every instance
    #[command(visible_alias = "control")]
    Gate {
        #[arg(value_parser = ["enabled", "paused", "disabled"], ignore_case = true)]
        state: Option<String>,
    },
    /// Show the rules as TOML, or change them
    Rules {
        #[command(subcommand)]
        action: Option<RulesAction>,
    },
    /// Bring every stored key under the rules in force
    Backfill {
        #[command(subcommand)]
        action: Option<BackfillAction>,
        /// Start nothing, and count the keys and requests
        #[arg(long)]
        dry_run: bool,
    },
    /// Requests, cost and avoided calls, by call and day
    Spend {
        /// How many days, today included [default: 31]
        #[arg(long)]
        days: Option<u32>,
    },
    /// List the stored keys
    Keys {
        /// Only those that start with this
        prefix: Option<String>,
        /// Only those that have a pending record
        #[arg(long)]
        pending: bool,
        /// Only those whose latest backfill, refresh or renewal failed
        #[arg(long, conflicts_with = "pending")]
        failed: bool,
        /// Go on from where the page before ended
        #[arg(long)]
        after: Option<String>,
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Why a key's values are what they are
    Explain { key: String },
    /// Make a key's calls again, from its saved record
    Refresh { key: String },
    /// Make all of a key's pending records dead
    Abandon { key: String },
    /// Erase a key's values, state and dead letters
    Erase { key: String },
    /// Count the dead letters by cause
    Causes,
    /// List dead letters, oldest first
    DeadLetters {
        /// Only those whose cause contains this text
        #[arg(long)]
        cause: Option<String>,
        /// Only those of this key
        #[arg(long)]
        key: Option<String>,
        /// Start after the letter with this id
        #[arg(long)]
        after: Option<String>,
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Try dead letters again
    Redrive(Selection),
    /// Delete dead letters
    Discard(Selection),
    /// Read the source again
    Replay {
        /// earliest, committed, an RFC 3339 time, or skipped
        from: String,
    },
    /// Exit 0 if the process is alive
    Health,
    /// Exit 0 if the instance is ready
    Ready,
    /// Metrics, as Prometheus reads them
    Metrics,
    /// The API's OpenAPI description
    Openapi,
}

#[derive(Subcommand)]
pub enum RulesAction {
    /// Replace the rules on every instance
    Set {
        /// JSON or TOML: the rules, or a whole configuration. `-` is standard input
        file: PathBuf,
        /// Change nothing, and count the calls that they would make on recent records
        #[arg(long)]
        dry_run: bool,
        /// Refuse unless this version is in force
        #[arg(long, value_name = "VERSION")]
        if_version: Option<u64>,
    },
    /// Return to earlier rules
    Rollback {
        /// The version to return to [default: the one before the latest change]
        to: Option<u64>,
        /// Refuse unless this version is in force
        #[arg(long, value_name = "VERSION")]
        if_version: Option<u64>,
    },
    /// Compare two versions
    Diff {
        from: u64,
        /// [default: the version in force]
        to: Option<u64>,
    },
    /// List the latest versions
    History,
}

#[derive(Subcommand)]
pub enum BackfillAction {
    /// Show the latest backfill's progress
    Status,
    /// Stop the backfill. The keys that it has reached keep their new values
    Cancel,
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct Selection {
    /// Ids from `dead-letters`
    ids: Vec<String>,
    /// The letters whose cause contains this text
    #[arg(long)]
    cause: Option<String>,
    /// The letters of this key
    #[arg(long)]
    key: Option<String>,
    /// Every dead letter
    #[arg(long, conflicts_with_all = ["ids", "cause", "key"])]
    all: bool,
}

pub struct Request {
    pub method: Method,
    pub path: String,
    pub body: String,
    pub render: fn(&str) -> Result<String>,
}

impl Request {
    fn new(method: Method, path: impl Into<String>, render: fn(&str) -> Result<String>) -> Self {
        Self { method, path: path.into(), body: String::new(), render }
    }

    fn with(self, body: impl ToString) -> Self {
        Self { body: body.to_string(), ..self }
    }

    /// Adds a parameter, if it has a value.
    fn query(mut self, name: &str, value: Option<impl ToString>) -> Self {
        if let Some(value) = value {
            let separator = if self.path.contains('?') { '&' } else { '?' };
            self.path += &format!("{separator}{name}={}", escape(&value.to_string()));
        }
        self
    }

    fn of(self, Selection { ids, cause, key, .. }: Selection) -> Self {
        let request = self.query("cause", cause).query("key", key);
        if ids.is_empty() { request } else { request.with(json!({"ids": ids})) }
    }
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub fn request(action: Action) -> Result<Request> {
    use Method as M;
    let of_key = |key: &str, suffix: &str| format!("/keys/{}{suffix}", escape(key));
    Ok(match action {
        Action::Status => Request::new(M::GET, "/status", reports::status),
        Action::Gate { state: None } => Request::new(M::GET, "/control", render::gate),
        Action::Gate { state } => Request::new(M::PUT, "/control", render::gate).with(json!({"state": state})),
        Action::Rules { action: None } => Request::new(M::GET, "/rules", render::rules),
        Action::Rules { action: Some(RulesAction::History) } => Request::new(M::GET, "/rules", render::history),
        Action::Rules { action: Some(RulesAction::Rollback { to, if_version }) } => {
            Request::new(M::POST, "/rules/rollback", render::version).query("to", to).query("version", if_version)
        }
        Action::Rules { action: Some(RulesAction::Diff { from, to }) } => {
            Request::new(M::GET, "/rules/diff", render::diff).query("from", Some(from)).query("to", to)
        }
        Action::Rules { action: Some(RulesAction::Set { file, dry_run, if_version }) } => {
            let text = if file == Path::new("-") { read_text(io::stdin())? } else { read_file(&file)? };
            // Only the rules are sent: the rest of a configuration may hold secrets.
            let rules = serde_json::to_string(&crate::config::parse_rules(&file.display().to_string(), &text)?)?;
            match dry_run {
                true => Request::new(M::PUT, "/rules?dry_run", render::dry_run).with(rules),
                false => Request::new(M::PUT, "/rules", render::version).query("version", if_version).with(rules),
            }
        }
        Action::Explain { key } => Request::new(M::GET, of_key(&key, ""), render::explanation),
        Action::Refresh { key } => Request::new(M::POST, of_key(&key, "/refresh"), render::receipt),
        Action::Abandon { key } => Request::new(M::POST, of_key(&key, "/abandon"), render::abandoned),
        Action::Erase { key } => Request::new(M::DELETE, of_key(&key, ""), render::receipt),
        Action::Keys { prefix, pending, failed, after, limit } => Request::new(M::GET, "/keys", render::keys)
            .query("prefix", prefix)
            .query("pending", Some(pending))
            .query("cause", failed.then_some("failed"))
            .query("after", after)
            .query("limit", Some(limit)),
        Action::Backfill { action: None, dry_run: true } => {
            Request::new(M::POST, "/backfill?dry_run", reports::estimate)
        }
        Action::Backfill { dry_run: true, .. } => bail!("--dry-run only goes with starting a backfill"),
        Action::Backfill { action, .. } => {
            let method = match action {
                None => M::POST,
                Some(BackfillAction::Status) => M::GET,
                Some(BackfillAction::Cancel) => M::DELETE,
            };
            Request::new(method, "/backfill", reports::backfill)
        }
        Action::Spend { days } => Request::new(M::GET, "/spend", reports::spend).query("days", days),
        Action::Causes => Request::new(M::GET, "/dead-letters/causes", render::causes),
        Action::DeadLetters { cause, key, after, limit } => Request::new(M::GET, "/dead-letters", render::dead_letters)
            .query("cause", cause)
            .query("key", key)
            .query("after", after)
            .query("limit", Some(limit)),
        Action::Redrive(selection) => Request::new(M::POST, "/dead-letters/redrive", render::redriven).of(selection),
        Action::Discard(selection) => Request::new(M::DELETE, "/dead-letters", render::receipt).of(selection),
        Action::Replay { from } => Request::new(M::POST, "/replay", render::receipt).with(json!({"from": from})),
        Action::Health => Request::new(M::GET, "/healthz", render::receipt),
        Action::Ready => Request::new(M::GET, "/readyz", render::receipt),
        Action::Metrics => Request::new(M::GET, "/metrics", render::verbatim),
        Action::Openapi => Request::new(M::GET, "/openapi.json", render::verbatim),
    })
}
