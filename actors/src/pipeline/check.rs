//! What can be told about settings with no server.

use std::time::Duration;

use crate::control::mode;
use crate::enrich::endpoint::compile_cost;
use crate::enrich::http;
use crate::rules::EndpointFacts;
use crate::rules::key::KeyRule;
use crate::rules::spec::Invalid;
use crate::rules::write::MAX_TTL;
use crate::rules::{CompileContext, Rules};
use crate::settings::Settings;
use crate::status::view::Coalescing;

/// What Redis takes as one value, which a key's state must fit in twice over.
const LARGEST_RECORD_BYTES: u64 = 128 << 20;
/// The defaults of `retry_for`. Nobody watches a file run, and it should end soon.
const RETRY_FOR: Duration = Duration::from_secs(15 * 60);
const FILE_RETRY_FOR: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq)]
pub struct Checked {
    pub needs_key: bool,
    /// The key depends on the message's key alone.
    pub key_from_message: bool,
    /// For a pipeline that starts anew.
    pub coalescing: Coalescing,
}

pub fn check(settings: &Settings) -> Result<Checked, Invalid> {
    let context = context(settings)?;
    let (rules, mode) = mode::compile(&settings.rules, &context, None)?;
    http::factory(&settings.endpoints)?;
    Ok(Checked {
        needs_key: rules.needs_key,
        key_from_message: context.key.is_from_message_key(),
        coalescing: mode.coalescing,
    })
}

/// The file's rules.
pub fn compile(settings: &Settings) -> Result<Rules, Invalid> {
    Rules::compile(&settings.rules, &context(settings)?)
}

pub(crate) fn context(settings: &Settings) -> Result<CompileContext, Invalid> {
    let limits = &settings.limits;
    let mut amounts = vec![
        (vec!["limits", "max_keys"], limits.max_keys as u64),
        (vec!["limits", "max_records"], limits.max_records as u64),
        (vec!["limits", "max_buffer"], limits.max_buffer.as_u64()),
        (vec!["limits", "max_record"], limits.max_record.as_u64()),
        (vec!["limits", "max_dead_letters"], limits.max_dead_letters),
    ];
    for (name, endpoint) in &settings.endpoints {
        let at = |setting| vec!["endpoints", name, setting];
        amounts.extend([
            (at("timeout"), endpoint.timeout.as_millis() as u64),
            (at("attempts"), endpoint.attempts.into()),
            (at("max_in_flight"), endpoint.max_in_flight as u64),
            (at("max_response"), endpoint.max_response.as_u64()),
        ]);
        for (setting, limits) in [("rate_limit", &endpoint.rate_limit), ("cost_limit", &endpoint.cost_limit)] {
            let units: std::collections::BTreeSet<_> = limits.iter().map(|limit| limit.unit()).collect();
            if units.len() < limits.len() {
                return Err(Invalid::new(&at(setting), "has two limits for one period"));
            }
        }
        if endpoint.retry_for.is_some_and(|retry_for| retry_for > MAX_TTL) {
            return Err(Invalid::new(&at("retry_for"), "must be at most 100 years"));
        }
        compile_cost(name, endpoint)?;
    }
    if let Some((path, _)) = amounts.iter().find(|(_, amount)| *amount == 0) {
        return Err(Invalid::new(path, "must be above 0"));
    }
    if limits.max_record.as_u64() > LARGEST_RECORD_BYTES {
        return Err(Invalid::new(&["limits", "max_record"], "must be at most 128 MiB"));
    }
    if limits.shutdown.as_secs() > 86_400 {
        return Err(Invalid::new(&["limits", "shutdown"], "must be at most a day"));
    }
    if limits.threads.is_some_and(|threads| threads > 1024) {
        return Err(Invalid::new(&["limits", "threads"], "must be at most 1024"));
    }
    if settings.state_ttl.is_some_and(|ttl| ttl.as_secs() == 0 || ttl > MAX_TTL) {
        return Err(Invalid::new(&["redis", "state_ttl"], "must be between 1 s and 100 years"));
    }
    let facts = settings.endpoints.iter().map(|(name, endpoint)| {
        let retry_for = endpoint.retry_for.unwrap_or(if settings.is_finite { FILE_RETRY_FOR } else { RETRY_FOR });
        (name.clone(), EndpointFacts { headers: endpoint.header_names(), attempts: endpoint.attempts, retry_for })
    });
    Ok(CompileContext {
        pipeline: xxhash_rust::xxh3::xxh3_64(settings.name.as_bytes()),
        key: KeyRule::compile(settings.key.as_deref())?,
        version: settings.version.clone(),
        endpoints: facts.collect(),
        hash_tags: settings.hash_tags,
        missing_types: settings.missing_types.clone(),
        keyless_only: settings.keyless_only,
        has_sinks: settings.has_sinks,
        is_finite: settings.is_finite,
        is_text: settings.is_text,
        max_record_bytes: limits.max_record.as_u64() as usize,
        state_ttl: settings.state_ttl,
    })
}
