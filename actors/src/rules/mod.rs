//! The rules, compiled: expressions, calls and writes. No actix, I/O, clock or randomness.

pub mod call;
mod coalesce;
pub mod expr;
#[cfg(test)]
mod fuzz;
pub mod input;
pub mod json;
pub mod key;
pub mod message;
pub mod placeholder;
pub mod record;
pub mod request;
mod row;
pub mod spec;
mod template;
#[cfg(test)]
mod tests;
pub mod value;
pub mod write;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use call::Call;
use expr::{Compiler, EvalError, Expr, Path, Root, Scope};
use key::KeyRule;
use record::{Fields, Record};
use spec::{Emit, Invalid, RulesSpec};
use value::Value;
use write::{DataType, WriteRule};

pub const MAX_RULES_BYTES: usize = 64 * 1024;
pub const MAX_CALLS: usize = 64;
pub const MAX_WRITES: usize = 256;
/// Of one `for_each`.
pub const MAX_ITEMS: usize = 20_000;

const RECORD_ROOTS: [Root; 5] = [Root::Record, Root::Previous, Root::Key, Root::Message, Root::Calls];
const ITEM_ROOTS: [Root; 7] =
    [Root::Record, Root::Previous, Root::Key, Root::Message, Root::Calls, Root::Item, Root::Index];
/// `filter` and `clear_when` run before any call.
const EARLY_ROOTS: [Root; 4] = [Root::Record, Root::Previous, Root::Key, Root::Message];

/// What rules are compiled against: the part of the configuration that they cannot change.
#[derive(Debug, Clone)]
pub struct CompileContext {
    /// A hash of the pipeline's name.
    pub pipeline: u64,
    pub key: KeyRule,
    /// The expression of `[source] version`.
    pub version: Option<String>,
    pub endpoints: BTreeMap<String, EndpointFacts>,
    pub hash_tags: bool,
    /// The types that the store lacks.
    pub missing_types: Vec<DataType>,
    pub keyless_only: bool,
    pub has_sinks: bool,
    /// The source is read once and ends, so nothing is pending and no time passes.
    pub is_finite: bool,
    pub is_text: bool,
    pub max_record_bytes: usize,
    pub state_ttl: Option<Duration>,
}

/// What the rules need to know of an endpoint.
#[derive(Debug, Clone)]
pub struct EndpointFacts {
    /// The headers that a call cannot set, in lower case.
    pub headers: Vec<String>,
    pub attempts: u32,
    pub retry_for: Duration,
}

#[derive(Debug)]
pub struct Rules {
    /// Never 0.
    pub digest: u64,
    /// By name.
    pub calls: Vec<Arc<Call>>,
    /// Whether a record without a key is dead.
    pub needs_key: bool,
    /// Whether a key's new record replaces its waiting one.
    pub coalesces: bool,
    pub reads_previous: bool,
    pub(crate) reads_message: bool,
    /// A tombstone cannot name the keys that had its message key, so the store keeps an index of them.
    pub(crate) indexes_message_keys: bool,
    pub(crate) context: CompileContext,
    pub(crate) fields: Fields,
    pub(crate) call_names: Vec<String>,
    /// Indexes into `calls`, each after those that it reads. Fallbacks are left out.
    pub(crate) call_order: Vec<usize>,
    pub(crate) emit: Emit,
    pub(crate) writes: Vec<WriteRule>,
    watch: Option<Watch>,
    version: Option<Expr>,
    filter: Option<Expr>,
    clear_when: Option<Expr>,
    output: Option<Expr>,
    /// Some fields alone decide every call and write, and make up a record's fingerprint. A record that repeats them to
    /// the letter is unchanged without any evaluation.
    is_fingerprinted: bool,
    /// Those fields decide `filter` and `clear_when` too.
    pub(crate) is_screened_by_fingerprint: bool,
}

#[derive(Debug, Clone)]
struct Watch(Vec<Path>);

impl Watch {
    fn compile(paths: &[String], compiler: &mut Compiler) -> Result<Self, String> {
        paths.iter().map(|path| compiler.watched(path)).collect::<Result<_, _>>().map(Self)
    }

    fn digest(&self, scope: &Scope<'_>) -> u128 {
        digest_paths(0, &self.0, scope)
    }
}

/// An absent field differs from every value.
fn digest_paths<'a>(start: u128, paths: impl IntoIterator<Item = &'a Path>, scope: &Scope<'_>) -> u128 {
    paths.into_iter().fold(start, |sum, path| json::combine(sum, path.find(scope).map_or(0, |value| value.digest())))
}

/// Which of `count` calls the paths read.
fn calls_read<'a>(reads: impl Iterator<Item = &'a Path>, count: usize) -> Vec<usize> {
    let slots: Vec<_> = reads.filter(|path| path.root == Root::Calls).map(|path| path.slot).collect();
    (0..count).filter(|&call| slots.contains(&Some(call)) || slots.contains(&None)).collect()
}

/// Whether `bits` has the bit of any of these calls.
pub(crate) fn any_of(calls: &[usize], bits: u64) -> bool {
    calls.iter().any(|call| bits & (1 << call) != 0)
}

/// The items of what a `for_each` gave. Null has none.
pub(crate) fn items<'a>(list: &'a Value<'_>) -> Result<Vec<Value<'a>>, EvalError> {
    let items: Vec<_> = match list.elements() {
        Some(elements) => elements.take(MAX_ITEMS + 1).collect(),
        None if list.is_null() => Vec::new(),
        None => return Err(EvalError::Other(format!("it gave {}, not a list", list.kind()))),
    };
    if items.len() > MAX_ITEMS {
        return Err(EvalError::Other(format!("it gave more than {MAX_ITEMS} items, which is the limit")));
    }
    Ok(items)
}

impl Rules {
    /// Unless `spec` says, they coalesce as their default is. A pipeline that has run keeps its own mode instead.
    pub fn compile(spec: &RulesSpec, context: &CompileContext) -> Result<Self, Invalid> {
        let text = serde_json::json!(spec).to_string();
        check_sizes(spec, text.len())?;

        let mut compiler =
            Compiler { fields: context.key.fields.clone(), call_names: spec.calls.keys().cloned().collect() };
        let mut expr = |at: &[&str], source: &Option<String>, roots: &[Root]| {
            let compiled = source.as_deref().map(|source| compiler.compile(source, roots)).transpose();
            compiled.map_err(|message| Invalid::new(at, message))
        };
        let version = expr(&["source", "version"], &context.version, &[Root::Record, Root::Message])?;
        let filter = expr(&["rules", "filter"], &spec.filter, &EARLY_ROOTS)?;
        let clear_when = expr(&["rules", "clear_when"], &spec.clear_when, &EARLY_ROOTS)?;
        let output = expr(&["rules", "output"], &spec.output, &RECORD_ROOTS)?;
        let watch = spec.watch.as_ref().map(|paths| Watch::compile(paths, &mut compiler)).transpose();
        let watch = watch.map_err(|message| Invalid::new(&["rules", "watch"], message))?;
        let calls = compile_calls(spec, context, &mut compiler)?;
        let writes = compile_writes(spec, context, &mut compiler)?;

        let reads = || {
            let own = [&filter, &clear_when, &output].into_iter().flatten().flat_map(|expr| &expr.reads);
            own.chain(calls.iter().flat_map(|call| call.reads())).chain(writes.iter().flat_map(WriteRule::reads))
        };
        let named = reads().filter(|path| path.root == Root::Calls).filter_map(|path| path.slot);
        if let Some(call) = named.map(|slot| &calls[slot]).find(|call| call.is_fallback) {
            let message = "a fallback has no result of its own: read that of the call which it stands in for";
            return Err(Invalid::new(&["rules", "calls", &call.name], message));
        }
        let uses = |root: Root| reads().any(|path| path.root == root);
        let watches = watch.is_some() || calls.iter().any(|call| call.watch.is_some());
        let needs_key = watches || uses(Root::Key) || uses(Root::Previous);
        if needs_key && context.keyless_only {
            let message = "they need a key, but instances share the subscription: restart with `scale = \"single\"`";
            return Err(Invalid::new(&["rules"], message));
        }

        // A notice only follows a change of the values, unless there are none.
        let has_values = writes.iter().any(|write| !write.kind.is_notice());
        let deciding_writes = writes.iter().filter(|write| !has_values || !write.kind.is_notice());
        let deciding = (watch.iter().flat_map(|watch| &watch.0))
            .chain(calls.iter().filter(|call| !call.is_fallback).flat_map(|call| call.deciding_reads()))
            .chain(deciding_writes.flat_map(WriteRule::reads));
        let (digest, deciding) = (json::digest(&text) as u64 | 1, record_fields(deciding));
        let screening = record_fields([&filter, &clear_when].into_iter().flatten().flat_map(|expr| &expr.reads));
        compiler.fields.fingerprint_by(deciding.as_deref().unwrap_or_default(), digest);

        let mut rules = Self {
            digest,
            needs_key,
            coalesces: false,
            reads_previous: uses(Root::Previous),
            reads_message: uses(Root::Message) || version.is_some(),
            indexes_message_keys: !context.key.is_from_message_key(),
            is_fingerprinted: deciding.is_some(),
            is_screened_by_fingerprint: (deciding.zip(screening))
                .is_some_and(|(all, some)| some.iter().all(|slot| all.contains(slot))),
            call_order: order_calls(&calls)?,
            context: context.clone(),
            fields: compiler.fields,
            call_names: compiler.call_names,
            calls,
            watch,
            version,
            filter,
            clear_when,
            output,
            emit: spec.emit,
            writes,
        };
        let why_not = rules.why_each_change_matters();
        rules
            .set_coalescing(spec.coalesce.unwrap_or(why_not.is_none()), why_not.filter(|_| spec.coalesce.is_none()))?;
        Ok(rules)
    }

    /// `why_not` says why they do not coalesce, where the rules themselves do not say so.
    pub(crate) fn set_coalescing(&mut self, coalesces: bool, why_not: Option<String>) -> Result<(), Invalid> {
        self.coalesces = coalesces;
        let Some(call) = self.calls.iter().find(|call| call.debounce.is_some() && !coalesces) else { return Ok(()) };
        let because = why_not.map(|why| format!(", which is off because {why}")).unwrap_or_default();
        let message = format!("needs coalescing{because}: set `coalesce = true`");
        Err(Invalid::new(&["rules", "calls", &call.name, "debounce"], message))
    }

    pub fn is_chained(&self) -> bool {
        self.calls.iter().any(|call| !call.after.is_empty())
    }

    /// The types of its writes.
    pub fn data_types(&self) -> impl Iterator<Item = DataType> {
        self.writes.iter().map(|write| write.kind)
    }

    pub(crate) fn has_ttl(&self) -> bool {
        self.writes.iter().any(|write| write.ttl.is_some())
    }

    pub(crate) fn has_immediate_writes(&self) -> bool {
        self.writes.iter().any(|write| write.is_immediate)
    }

    /// Whether a field of the rules' `watch` differs between two records.
    pub(crate) fn watch_differs(&self, one: &Record, other: &Record) -> bool {
        let scope = |record| Scope { record: Some(record), ..Scope::default() };
        let (one, other) = (scope(one), scope(other));
        self.watch.iter().flat_map(|watch| &watch.0).any(|path| match (path.find(&one), path.find(&other)) {
            (Some(one), Some(other)) => !one.equals(&other),
            (one, other) => one.is_some() != other.is_some(),
        })
    }
}

fn check_sizes(spec: &RulesSpec, bytes: usize) -> Result<(), Invalid> {
    let write_count: usize = spec.writes.iter().map(|write| write.fields.len().max(1)).sum();
    let sizes = [
        (bytes, MAX_RULES_BYTES, "bytes as JSON"),
        (spec.calls.len(), MAX_CALLS, "calls"),
        (write_count, MAX_WRITES, "strings and hash fields to write"),
    ];
    match sizes.into_iter().find(|(count, limit, _)| count > limit) {
        Some((count, limit, what)) => {
            Err(Invalid::new(&["rules"], format!("there are {count} {what}, and the limit is {limit}")))
        }
        None => Ok(()),
    }
}

fn compile_calls(
    spec: &RulesSpec,
    context: &CompileContext,
    compiler: &mut Compiler,
) -> Result<Vec<Arc<Call>>, Invalid> {
    let mut calls = Vec::new();
    for (name, call) in &spec.calls {
        let at = ["rules", "calls", name];
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
            return Err(Invalid::new(&at, "a call's name is letters, digits, `_` and `-`"));
        }
        calls.push(
            Call::compile(name, call, spec.watch.as_ref(), context, compiler).map_err(|error| error.within(&at))?,
        );
    }
    for index in 0..calls.len() {
        let chain = std::iter::successors(calls[index].fallback, |&fallback| calls[fallback].fallback);
        let chain: Vec<usize> = chain.take(calls.len()).collect();
        if chain.len() == calls.len() {
            return Err(Invalid::new(
                &["rules", "calls", &calls[index].name, "fallback"],
                "the fallbacks form a cycle",
            ));
        }
        for fallback in chain {
            calls[fallback].is_fallback = true;
            let after = calls[fallback].after.clone();
            calls[index].after.extend(after);
        }
    }
    Ok(calls.into_iter().map(Arc::new).collect())
}

fn compile_writes(
    spec: &RulesSpec,
    context: &CompileContext,
    compiler: &mut Compiler,
) -> Result<Vec<WriteRule>, Invalid> {
    let mut writes: Vec<WriteRule> = Vec::new();
    for (index, write) in spec.writes.iter().enumerate() {
        let at = ["rules", "writes", &index.to_string()];
        let rule = WriteRule::compile(index, write, context, compiler).map_err(|error| error.within(&at))?;
        let mut same_name = spec.writes.iter().zip(&writes).filter(|(earlier, _)| earlier.key == write.key);
        if rule.kind == DataType::Hash
            && same_name.any(|(_, earlier)| earlier.kind == rule.kind && earlier.ttl != rule.ttl)
        {
            let message = "a hash expires whole, so all writes to one `key` need the same `ttl`";
            return Err(Invalid::new(&["ttl"], message).within(&at));
        }
        writes.push(rule);
    }
    Ok(writes)
}

/// The top-level fields under which `reads` lie, unless they read something else that varies within a key.
fn record_fields<'a>(reads: impl Iterator<Item = &'a Path>) -> Option<Vec<usize>> {
    let varying = reads.filter(|path| !matches!(path.root, Root::Key | Root::Calls | Root::Item | Root::Index));
    let mut slots = varying.map(|path| path.slot.filter(|_| path.root == Root::Record)).collect::<Option<Vec<_>>>()?;
    slots.sort_unstable();
    slots.dedup();
    Some(slots)
}

fn order_calls(calls: &[Arc<Call>]) -> Result<Vec<usize>, Invalid> {
    let mut order = Vec::new();
    loop {
        let (ready, stuck): (Vec<usize>, Vec<usize>) = (0..calls.len())
            .filter(|&index| !order.contains(&index) && !calls[index].is_fallback)
            .partition(|&index| calls[index].after.iter().all(|read| order.contains(read)));
        match (ready.is_empty(), stuck.first()) {
            (false, _) => order.extend(ready),
            (true, None) => return Ok(order),
            (true, Some(&first)) => {
                let names: Vec<&str> = stuck.iter().map(|&index| calls[index].name.as_str()).collect();
                let message = format!("a cycle: `{}` wait for results that never come", names.join("`, `"));
                return Err(Invalid::new(&["rules", "calls", &calls[first].name], message));
            }
        }
    }
}
