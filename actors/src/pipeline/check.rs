//! What can be told about settings with no server.

use crate::enrich::http;
use crate::rules::key::KeyRule;
use crate::rules::spec::Invalid;
use crate::rules::write::MAX_TTL;
use crate::rules::{CompileContext, Rules};
use crate::settings::Settings;

/// What Redis takes as one value, which a key's state must fit in twice over.
const LARGEST_RECORD_BYTES: u64 = 128 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Checked {
    pub needs_key: bool,
    /// The key depends on the message's key alone.
    pub key_from_message: bool,
}

pub fn check(settings: &Settings) -> Result<Checked, Invalid> {
    let rules = compile(settings)?;
    http::factory(&settings.endpoints)?;
    Ok(Checked { needs_key: rules.needs_key, key_from_message: setting(settings)?.key.is_from_message_key() })
}

/// The file's rules, as for a pipeline that has sinks.
pub fn compile(settings: &Settings) -> Result<Rules, Invalid> {
    Rules::compile(&settings.rules, &setting(settings)?)
}

pub(super) fn setting(settings: &Settings) -> Result<CompileContext, Invalid> {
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
        let units: std::collections::BTreeSet<_> = endpoint.rate_limit.iter().map(|limit| limit.unit()).collect();
        if units.len() < endpoint.rate_limit.len() {
            return Err(Invalid::new(&at("rate_limit"), "has two limits for one period"));
        }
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
    Ok(CompileContext {
        key: KeyRule::compile(settings.key.as_deref())?,
        endpoints: settings.endpoints.keys().cloned().collect(),
        hash_tags: settings.hash_tags,
        keyless_only: settings.keyless_only,
        has_sinks: true,
        max_record_bytes: limits.max_record.as_u64() as usize,
    })
}
