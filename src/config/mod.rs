//! The one TOML file: read, filled in from the environment, and checked as far as can be done offline.

pub mod document;
mod normalize;
mod sections;
mod substitute;
#[cfg(test)]
mod tests;
mod validate;

use std::path::Path;

use serde_json::Value;
use sluicebox_actors::pipeline;
use sluicebox_actors::rules::spec::{Invalid, RulesSpec};
use sluicebox_actors::secret::Redactor;
use sluicebox_actors::settings::{Endpoint, Settings};

pub use self::document::ConfigError;
use self::document::{Lines, parse_toml, read_file, typed, within};
pub use self::sections::*;
use self::substitute::{Environment, Substitutions};
use crate::connector::kafka::Scale;

#[derive(Clone)]
pub struct Config {
    pub sections: Sections,
    pub scale: Scale,
    lines: Lines,
    substitutions: Substitutions,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(path, &read_file(path)?, &variable)
    }

    /// Only what decides a record's fate, with stand-ins for the servers. It needs no secret and no certificate.
    pub fn load_without_servers(path: &Path) -> Result<Self, ConfigError> {
        let (mut root, lines) = parse_toml(&path.display().to_string(), &read_file(path)?)?;
        normalize::drop_servers(&mut root);
        Self::build(path, root, lines, &variable)
    }

    /// `path` names the text in errors, and is where relative paths start from.
    pub fn parse(path: &Path, text: &str, environment: Environment) -> Result<Self, ConfigError> {
        let (root, lines) = parse_toml(&path.display().to_string(), text)?;
        Self::build(path, root, lines, environment)
    }

    fn build(path: &Path, mut root: Value, lines: Lines, environment: Environment) -> Result<Self, ConfigError> {
        let directory = path.parent().unwrap_or(Path::new(""));
        let substitutions = Substitutions::apply(&mut root, directory, environment);
        let substitutions = substitutions.map_err(|invalid| lines.locate(&invalid))?;
        let mut check = || {
            normalize::normalize(&mut root, directory)?;
            let sections = typed(&root)?;
            validate::validate(&sections)?;
            let scale = validate::choose_scale(&sections.source, &pipeline::check(&settings(&sections))?)?;
            Ok((sections, scale))
        };
        let (sections, scale) = check().map_err(|invalid| lines.locate(&substitutions.redact(invalid)))?;
        Ok(Self { sections, scale, lines, substitutions })
    }

    /// Points into the file for a mistake that showed only later.
    pub fn locate(&self, invalid: Invalid) -> ConfigError {
        self.lines.locate(&self.substitutions.redact(invalid))
    }

    /// Knows what references put into the endpoints, for text that may quote a successful reply.
    pub fn redactor(&self) -> Redactor {
        let (mut redactor, mut endpoints) = (Redactor::default(), self.sections.endpoints.clone());
        for secret in endpoints.values_mut().flat_map(Endpoint::secrets_mut) {
            redactor.add_references(secret);
            redactor.add_references(&secret.current());
        }
        redactor
    }

    pub fn settings(&self) -> Settings {
        let single = self.scale == Scale::Single;
        let keyless_only = !single && self.sections.source.topic().is_none();
        let instance_name = format!("{}:{}", gethostname::gethostname().to_string_lossy(), std::process::id());
        Settings { single, keyless_only, instance_name, ..settings(&self.sections) }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn settings(sections: &Sections) -> Settings {
    Settings {
        name: sections.name.clone(),
        key: sections.source.key().map(Into::into),
        version: sections.source.version().map(Into::into),
        has_sinks: !sections.sinks.is_empty(),
        is_finite: sections.source.is_file(),
        is_text: sections.source.format().format == crate::connector::format::Format::Text,
        rules: sections.rules.clone(),
        endpoints: sections.endpoints.clone(),
        limits: sections.limits.clone(),
        start: if let SourceSection::Kafka { start, .. } = sections.source { start.0 } else { Default::default() },
        state_ttl: sections.redis.as_ref().and_then(|redis| redis.state_ttl),
        ..Settings::default()
    }
}

/// Reads rules from JSON or TOML: the table itself, or anything that has it under `rules`, such as a whole file.
pub fn parse_rules(name: &str, text: &str) -> Result<RulesSpec, ConfigError> {
    let (root, lines) = if text.trim_start().starts_with('{') {
        let root =
            serde_json::from_str(text).map_err(|error| ConfigError(format!("{name}: not valid JSON: {error}")))?;
        (root, Lines::none(name))
    } else {
        match parse_toml(name, text)? {
            // More likely a slip than a wish to delete every value.
            (Value::Object(table), _) if table.is_empty() => {
                return Err(ConfigError(format!("{name}: holds no rules")));
            }
            parsed => parsed,
        }
    };
    match root.get("rules") {
        Some(rules) => typed(rules).map_err(|invalid| within(&["rules"], invalid)),
        None => typed(&root),
    }
    .map_err(|invalid| lines.locate(&invalid))
}
