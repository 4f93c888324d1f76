//! Writes to Redis: the rules for them, what a key has written, and the difference.

use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::RECORD_ROOTS;
use super::expr::{Compiler, EvalError, Expr, Path, Root, Scope};
use super::spec::{Invalid, WriteSpec};
use super::template::Template;

const RESERVED: &str = "sluicebox:";
/// Redis refuses an expiry that overflows its clock.
pub const MAX_TTL: Duration = Duration::from_secs(100 * 366 * 86_400);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Write {
    /// Replaces the key, and its expiry.
    Set {
        key: CompactString,
        value: Bytes,
        ttl: Option<Duration>,
    },
    Delete {
        key: CompactString,
    },
    SetField {
        key: CompactString,
        field: CompactString,
        value: Bytes,
    },
    /// Does nothing to a key that is not a hash.
    DeleteField {
        key: CompactString,
        field: CompactString,
    },
    /// Sets a hash's expiry, or removes it.
    Expire {
        key: CompactString,
        ttl: Option<Duration>,
    },
}

impl Write {
    pub fn key(&self) -> &str {
        let (Self::Set { key, .. }
        | Self::Delete { key }
        | Self::SetField { key, .. }
        | Self::DeleteField { key, .. }
        | Self::Expire { key, .. }) = self;
        key
    }
}

/// A Redis string or hash field that a key's rules name, and what was last written there.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OutputState {
    pub key: CompactString,
    pub field: Option<CompactString>,
    pub content: Content,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Absent,
    /// The store refused a write, so the next record makes it again.
    Unknown,
    Digest(u64),
    /// Kept whole, since it may have expired by the time that it is renewed.
    Expiring(Bytes, Duration),
}

impl OutputState {
    fn is_same_name(&self, other: &Self) -> bool {
        self.key == other.key && self.field == other.field
    }

    fn set(&self, value: Bytes, ttl: Option<Duration>) -> Write {
        match self.field.clone() {
            None => Write::Set { key: self.key.clone(), value, ttl },
            Some(field) => Write::SetField { key: self.key.clone(), field, value },
        }
    }

    fn delete(&self) -> Write {
        match self.field.clone() {
            None => Write::Delete { key: self.key.clone() },
            Some(field) => Write::DeleteField { key: self.key.clone(), field },
        }
    }
}

/// One string, or one field of a hash.
#[derive(Debug, Clone)]
pub struct WriteRule {
    /// For errors, such as `writes[1].fields.city`.
    pub label: String,
    key: Template,
    field: Option<Template>,
    value: Expr,
    ttl: Option<Duration>,
    /// The calls whose results it reads.
    pub after: Vec<usize>,
}

impl WriteRule {
    pub(super) fn compile(
        index: usize,
        spec: &WriteSpec,
        hash_tags: bool,
        compiler: &mut Compiler,
    ) -> Result<Vec<Self>, Invalid> {
        let number = index.to_string();
        let invalid =
            |at: &[&str], message: String| Invalid::new(&[&["rules", "writes", &number], at].concat(), message);
        let key =
            Template::compile(&spec.key, compiler, &RECORD_ROOTS).map_err(|message| invalid(&["key"], message))?;
        if spec.key.starts_with(RESERVED) {
            return Err(invalid(&["key"], format!("names under `{RESERVED}` are reserved")));
        }
        if hash_tags && !key.is_tagged_by_key() {
            let message = "on Redis Cluster a name must carry the key as its hash tag, as in `color:{{{key}}}:square`";
            return Err(invalid(&["key"], message.into()));
        }
        if spec.ttl.is_some_and(|ttl| !(1..=MAX_TTL.as_millis()).contains(&ttl.as_millis())) {
            return Err(invalid(&["ttl"], "must be between 1 ms and 100 years".into()));
        }
        let targets: Vec<(Option<&str>, &str)> = match (&spec.value, spec.fields.is_empty()) {
            (Some(value), true) => vec![(None, value)],
            (None, false) => spec.fields.iter().map(|(field, value)| (Some(field.as_str()), value.as_str())).collect(),
            _ => return Err(invalid(&[], "needs either `value`, for a string, or `fields`, for a hash".into())),
        };
        let compile = |(field, value): (Option<&str>, &str)| {
            let at = field.map_or(vec!["value"], |field| vec!["fields", field]);
            let field = field.map(|field| Template::compile(field, compiler, &RECORD_ROOTS)).transpose();
            let mut rule = Self {
                label: format!("writes[{index}].{}", at.join(".")),
                key: key.clone(),
                field: field.map_err(|message| invalid(&at, message))?,
                value: compiler.compile(value, &RECORD_ROOTS).map_err(|message| invalid(&at, message))?,
                ttl: spec.ttl,
                after: Vec::new(),
            };
            if !key.has_holes() && !rule.field.as_ref().is_some_and(Template::has_holes) {
                return Err(invalid(
                    &["key"],
                    "needs a hole such as `{{key}}`, or every key would write the same name".into(),
                ));
            }
            rule.after = super::calls_read(rule.reads(), compiler.call_names.len());
            Ok(rule)
        };
        targets.into_iter().map(compile).collect()
    }

    pub(super) fn is_field(&self) -> bool {
        self.field.is_some()
    }

    fn name_reads(&self) -> impl Iterator<Item = &Path> {
        self.key.reads().chain(self.field.iter().flat_map(Template::reads))
    }

    pub(super) fn reads(&self) -> impl Iterator<Item = &Path> {
        self.name_reads().chain(&self.value.reads)
    }

    pub(super) fn name(&self, scope: &Scope<'_>) -> Result<OutputState, EvalError> {
        let key = self.key.render(scope)?;
        if key.starts_with(RESERVED) {
            return Err(EvalError::Other(format!("names under `{RESERVED}` are reserved")));
        }
        Ok(OutputState {
            key: key.as_str().into(),
            field: self.field.as_ref().map(|field| field.render(scope)).transpose()?.as_deref().map(Into::into),
            content: Content::Absent,
        })
    }

    /// What should be written. The value comes beside it when the [`OutputState`] keeps only its digest.
    pub(super) fn eval(&self, scope: &Scope<'_>) -> Result<Option<Wanted>, EvalError> {
        let value = self.value.eval(scope)?;
        if value.is_null() {
            // With nothing to write, a name that cannot be made is no fault.
            return Ok(self.name(scope).ok().map(|absent| (absent, None)));
        }
        let (name, value) = (self.name(scope)?, value.into_bytes());
        Ok(Some(match self.ttl {
            Some(ttl) => (OutputState { content: Content::Expiring(value, ttl), ..name }, None),
            None => (OutputState { content: Content::Digest(xxh3_64(&value)), ..name }, Some(value)),
        }))
    }

    /// Its name as absent, if the key alone gives that name. It is then deleted even when the key's state has
    /// expired, and cannot belong to another key.
    pub(super) fn blank(&self, scope: &Scope<'_>) -> Option<Wanted> {
        let own = self.name_reads().all(|path| path.root == Root::Key);
        own.then(|| self.name(scope).ok())?.map(|absent| (absent, None))
    }
}

pub(super) type Wanted = (OutputState, Option<Bytes>);

#[derive(Debug, Default)]
pub(super) struct Diff {
    pub written: Vec<OutputState>,
    /// Leaves out expiring values: [`renew`] adds those to every commit.
    pub writes: Vec<Write>,
    pub changed: bool,
}

/// The writes that turn `old` into `wanted`. With `force`, also those that seem to be in place.
pub(super) fn diff(old: &[OutputState], mut wanted: Vec<Wanted>, force: bool) -> Diff {
    // Where two rules give one name, the later wins.
    for at in (1..wanted.len()).rev() {
        if let Some(earlier) = wanted[..at].iter().position(|(earlier, _)| earlier.is_same_name(&wanted[at].0)) {
            wanted.remove(earlier);
        }
    }
    let mut diff = Diff { written: Vec::with_capacity(wanted.len()), ..Diff::default() };
    for gone in old.iter().filter(|old| old.content != Content::Absent) {
        if !wanted.iter().any(|(new, _)| new.is_same_name(gone)) {
            diff.writes.push(gone.delete());
            diff.changed = true;
        }
    }
    for (new, value) in wanted {
        let before = old.iter().find(|old| old.is_same_name(&new)).map(|old| &old.content);
        let differs = before != Some(&new.content);
        diff.changed |= differs;
        if differs || force {
            diff.writes.extend((new.content == Content::Absent).then(|| new.delete()));
            if let Some(value) = value {
                diff.writes.push(new.set(value, None));
                if new.field.is_some() && matches!(before, Some(Content::Expiring(..))) {
                    diff.writes.push(Write::Expire { key: new.key.clone(), ttl: None });
                }
            }
        }
        diff.written.push(new);
    }
    diff
}

/// Writes every expiring value again.
pub fn renew(written: &[OutputState], writes: &mut Vec<Write>) {
    let mut expiring = (written.iter())
        .filter_map(
            |name| if let Content::Expiring(value, ttl) = &name.content { Some((name, value, *ttl)) } else { None },
        )
        .peekable();
    while let Some((name, value, ttl)) = expiring.next() {
        writes.push(name.set(value.clone(), Some(ttl)));
        if name.field.is_some() && expiring.peek().is_none_or(|(next, ..)| next.key != name.key) {
            writes.push(Write::Expire { key: name.key.clone(), ttl: Some(ttl) });
        }
    }
}
