//! The rules for writes to Redis: what a record wants there.

mod arguments;
mod compile;
mod target;

use std::time::Duration;

pub use arguments::Arguments;
use bytes::Bytes;
use compact_str::CompactString;
pub use target::{DataType, Target};

use super::expr::{EvalError, Expr, Path, Scope};
use super::template::Template;

const RESERVED: &str = "sluicebox:";
/// Redis refuses an expiry that overflows its clock.
pub const MAX_TTL: Duration = Duration::from_secs(100 * 366 * 86_400);

/// One `[[rules.writes]]`.
#[derive(Debug, Clone)]
pub struct WriteRule {
    /// For errors, such as `writes[1]`.
    label: String,
    pub kind: DataType,
    name: Template,
    when: Option<Expr>,
    for_each: Option<Expr>,
    parts: Vec<Part>,
    pub ttl: Option<Duration>,
    max_length: Option<u64>,
    pub is_immediate: bool,
}

/// A write's one string, member or message, or one of its fields.
#[derive(Debug, Clone)]
struct Part {
    /// Continues the write's label.
    label: String,
    member: Member,
    values: Vec<Expr>,
    /// The calls whose results it depends on.
    after: Vec<usize>,
    /// Its target does not hold the whole key, and so can pass from one key to another.
    is_shared: bool,
    /// Its target is known without any record.
    is_named_by_key: bool,
}

/// What names a field or a member.
#[derive(Debug, Clone)]
enum Member {
    None,
    Template(Template),
    Expression(Expr),
}

impl Member {
    fn expressions(&self) -> Vec<&Expr> {
        match self {
            Self::None => Vec::new(),
            Self::Template(template) => template.holes().collect(),
            Self::Expression(expr) => vec![expr],
        }
    }

    /// `None` if the member is null.
    fn eval(&self, scope: &Scope<'_>) -> Result<Option<CompactString>, EvalError> {
        Ok(match self {
            Self::None => Some(CompactString::default()),
            Self::Template(template) => Some(template.render(scope)?),
            Self::Expression(expr) => {
                Some(expr.eval(scope)?).filter(|member| !member.is_null()).map(|member| member.into_text().into())
            }
        })
    }
}

/// What one target should hold.
#[derive(Debug, Clone, PartialEq)]
pub struct Wanted {
    pub target: Target,
    /// `None` for nothing.
    pub arguments: Option<Arguments>,
    pub ttl: Option<Duration>,
    pub is_shared: bool,
}

/// What some writes want, and the first expression that failed.
#[derive(Debug, Default)]
pub struct Wants {
    pub wanted: Vec<Wanted>,
    pub error: Option<String>,
}

impl WriteRule {
    pub(super) fn reads(&self) -> impl Iterator<Item = &Path> {
        let of_parts = self.parts.iter().flat_map(|part| part.member.expressions().into_iter().chain(&part.values));
        self.name.reads().chain(of_parts.chain(&self.when).chain(&self.for_each).flat_map(|expr| &expr.reads))
    }

    pub fn is_shared(&self) -> bool {
        !self.kind.is_notice() && self.parts.iter().any(|part| part.is_shared)
    }

    /// Adds what the record in `scope` wants. `failed` has a bit for each call that has no result. A part that fails,
    /// or depends on such a call, wants nothing: Redis never pairs a new record with an old answer.
    pub fn eval(&self, scope: &Scope<'_>, failed: u64, wants: &mut Wants) {
        let Some(list) = &self.for_each else { return self.eval_item(scope, failed, wants) };
        if self.parts.iter().all(|part| part.depends_on(failed)) {
            return;
        }
        let each = list.eval(scope).and_then(|list| {
            for (index, item) in super::items(&list)?.iter().enumerate() {
                self.eval_item(&Scope { item: Some((index, item)), ..*scope }, failed, wants);
            }
            Ok(())
        });
        if let Err(error) = each {
            wants.error.get_or_insert_with(|| format!("{}.for_each: {error}", self.label));
        }
    }

    fn eval_item(&self, scope: &Scope<'_>, failed: u64, wants: &mut Wants) {
        let is_wanted = match &self.when {
            Some(_) if self.parts.iter().all(|part| part.depends_on(failed)) => Ok(false),
            Some(when) => when.test(scope),
            None => Ok(true),
        };
        if let Err(error) = &is_wanted {
            wants.error.get_or_insert_with(|| format!("{}.when: {error}", self.label));
        }
        let first = wants.wanted.len();
        for part in &self.parts {
            let wanted = if is_wanted == Ok(true) && !part.depends_on(failed) {
                self.eval_part(part, scope).unwrap_or_else(|error| {
                    wants.error.get_or_insert_with(|| format!("{}{}: {error}", self.label, part.label));
                    self.blank(part, scope)
                })
            } else {
                self.blank(part, scope)
            };
            wants.wanted.extend(wanted);
        }
        if self.kind == DataType::Stream {
            let fields = wants.wanted.split_off(first);
            wants.wanted.extend(self.stream_entry(fields));
        }
    }

    fn eval_part(&self, part: &Part, scope: &Scope<'_>) -> Result<Option<Wanted>, EvalError> {
        let values = part.values.iter().map(|value| value.eval(scope)).collect::<Result<_, _>>()?;
        match arguments::arguments(self.kind, values).map_err(EvalError::Other)? {
            // With nothing to write, a name that cannot be made is no fault.
            None => Ok(self.absent(part, scope).ok().flatten()),
            arguments => Ok(self.absent(part, scope)?.map(|absent| Wanted { arguments, ..absent })),
        }
    }

    fn absent(&self, part: &Part, scope: &Scope<'_>) -> Result<Option<Wanted>, EvalError> {
        let Some(member) = part.member.eval(scope)? else { return Ok(None) };
        let name = self.name.render(scope)?;
        if name.starts_with(RESERVED) {
            return Err(EvalError::Other(format!("names under `{RESERVED}` are reserved")));
        }
        let target = Target { kind: self.kind, name, part: member };
        Ok(Some(Wanted { target, arguments: None, ttl: self.ttl, is_shared: part.is_shared }))
    }

    /// The part's target as empty, if the key alone names it. It is then deleted even when the key's state has expired.
    fn blank(&self, part: &Part, scope: &Scope<'_>) -> Option<Wanted> {
        if part.is_named_by_key { self.absent(part, scope).ok()? } else { None }
    }

    /// What a key that has no values wants.
    pub fn blanks(&self, scope: &Scope<'_>) -> impl Iterator<Item = Wanted> {
        self.parts.iter().filter_map(|part| self.blank(part, scope))
    }

    /// Joins a stream's fields into one entry, unless all are null.
    fn stream_entry(&self, fields: Vec<Wanted>) -> Option<Wanted> {
        let target = Target::new(self.kind, &fields.first()?.target.name, "");
        let mut arguments =
            Arguments::from_buf([self.max_length.map(|length| length.to_string().into()).unwrap_or_default()]);
        for Wanted { target, arguments: value, .. } in fields {
            if let Some(value) = value {
                arguments.push(Bytes::copy_from_slice(target.part.as_bytes()));
                arguments.extend(value);
            }
        }
        (arguments.len() > 1).then_some(Wanted { target, arguments: Some(arguments), ttl: None, is_shared: false })
    }
}

impl Part {
    fn depends_on(&self, calls: u64) -> bool {
        super::any_of(&self.after, calls)
    }
}
