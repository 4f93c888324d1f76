//! `${NAME}`, `${NAME:-default}` and `${file:PATH}`.
//!
//! They are replaced inside strings that are already parsed, and only once, so a value can add neither TOML nor
//! another reference. A setting that may hold a secret becomes a list of parts, from which a `Secret` learns what to
//! redact and which files to read again.

use std::path::Path;

use serde_json::{Value, json};
use sluicebox_actors::rules::spec::Invalid;
use sluicebox_actors::secret::{Part, read_file};

/// A shorter value of a setting that a message is not about would be there by chance.
const SHORTEST_OF_ANOTHER_SETTING: usize = 6;

pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

type Resolve<'a> = &'a dyn Fn(&str) -> Result<Part, String>;

/// The strings that were replaced, so that an error can show each as it was written.
#[derive(Clone, Default)]
pub struct Substitutions(Vec<Substitution>);

#[derive(Clone)]
struct Substitution {
    path: Vec<String>,
    reference: String,
    value: String,
}

impl Substitutions {
    /// Replaces the references everywhere but under `rules`. Files are looked for from `directory`.
    pub fn apply(root: &mut Value, directory: &Path, environment: Environment) -> Result<Self, Invalid> {
        let mut done = Self::default();
        for (name, value) in root.as_object_mut().into_iter().flatten().filter(|(name, _)| *name != "rules") {
            done.visit(value, vec![name.clone()], &|inside| resolve(inside, directory, environment))?;
        }
        Ok(done)
    }

    /// Takes what was read for the faulty setting, or for one inside the faulty table, out of the message.
    pub fn redact(&self, mut invalid: Invalid) -> Invalid {
        for done in self.0.iter().filter(|done| done.path.starts_with(&invalid.path)) {
            if done.value.len() < if done.path == invalid.path { 1 } else { SHORTEST_OF_ANOTHER_SETTING } {
                continue;
            }
            // `normalize` puts some values in lower case.
            let value = if invalid.message.contains(&done.value) { &done.value } else { &done.value.to_lowercase() };
            invalid.message = invalid.message.replace(value, &done.reference);
        }
        invalid
    }

    fn visit(&mut self, value: &mut Value, path: Vec<String>, resolve: Resolve) -> Result<(), Invalid> {
        let below = |name: String| path.iter().cloned().chain([name]).collect();
        match value {
            Value::Object(fields) => {
                fields.iter_mut().try_for_each(|(name, field)| self.visit(field, below(name.clone()), resolve))
            }
            Value::Array(items) => {
                items.iter_mut().enumerate().try_for_each(|(at, item)| self.visit(item, below(at.to_string()), resolve))
            }
            Value::String(text) => {
                let parts = split(text, resolve).map_err(|message| Invalid { path: path.clone(), message })?;
                let known = self.0.len();
                self.0.extend(parts.iter().filter_map(|part| {
                    Some(Substitution {
                        path: path.clone(),
                        reference: part.reference.clone()?,
                        value: part.text.clone(),
                    })
                }));
                *value = match self.0.len() > known && is_secret(&path) {
                    true => json!(parts),
                    false => parts.into_iter().map(|part| part.text).collect::<String>().into(),
                };
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

/// Whether the setting at this path is read as a `Secret`.
fn is_secret(path: &[String]) -> bool {
    match &path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["endpoints", _, inner @ ..] | ["source", "schema_registry", inner @ ..] => is_secret_of_server(inner),
        ["source" | "control", inner @ ..] | ["sinks", _, inner @ ..] => match inner {
            // `normalize` must see the paths of files as text.
            ["properties", .., name] => !name.ends_with("location"),
            ["brokers"] => true,
            _ => is_secret_of_server(inner),
        },
        ["redis", "url"] | ["redis", "sentinel", "password"] | ["admin", "token" | "read_token"] => true,
        _ => false,
    }
}

fn is_secret_of_server(path: &[&str]) -> bool {
    matches!(
        path,
        ["url" | "proxy" | "username" | "password"]
            | ["headers", _]
            | ["oauth2", "token_url" | "client_id" | "client_secret"]
            | ["oauth2", "scopes" | "parameters", _]
    )
}

/// Cuts a string into its own text and the values of its references.
fn split(mut rest: &str, resolve: Resolve) -> Result<Vec<Part>, String> {
    let mut parts = Vec::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            parts.extend([before, "${"].map(Part::literal));
            rest = after;
            continue;
        }
        let (inside, after) = after.split_once('}').ok_or("`${` has no `}`; write `$${` for the text itself")?;
        parts.extend([Part::literal(before), resolve(inside)?]);
        rest = after;
    }
    parts.push(Part::literal(rest));
    Ok(parts)
}

fn resolve(inside: &str, directory: &Path, environment: Environment) -> Result<Part, String> {
    let from = |source: &str, text, file| Part { text, reference: Some(format!("${{{source}}}")), file };
    if let Some(path) = inside.strip_prefix("file:") {
        let path = directory.join(path);
        let text = read_file(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let path = path.to_str().ok_or("the configuration's directory must have a name in UTF-8")?;
        return Ok(from(inside, text, Some(path.into())));
    }
    let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') || inside.contains("${") {
        return Err("expected `${NAME}`, `${NAME:-default}` or `${file:PATH}`; write `$${` for the text itself".into());
    }
    match (environment(name), default) {
        (Some(value), _) if !value.is_empty() || default.is_none() => Ok(from(name, value, None)),
        (_, Some(default)) => Ok(Part::literal(default)),
        (_, None) => Err(format!("the environment variable {name} is not set")),
    }
}
