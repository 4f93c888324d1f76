//! The rules, and the decision for a record. No actix, I/O, clock or randomness.

pub mod call;
pub mod decide;
mod derive;
pub mod expr;
#[cfg(test)]
mod fuzz;
pub mod input;
pub mod json;
pub mod key;
pub mod message;
pub mod order;
pub mod record;
pub mod request;
pub mod spec;
pub mod state;
mod template;
#[cfg(test)]
mod tests;
pub mod value;
pub mod write;

use std::sync::Arc;

use call::Call;
use expr::{Compiler, Expr, Path, Root, Scope};
use key::KeyRule;
use record::Fields;
use spec::{Emit, Invalid, RulesSpec, suggest};
use write::WriteRule;

pub const MAX_RULES_BYTES: usize = 64 * 1024;
pub const MAX_CALLS: usize = 64;
pub const MAX_WRITES: usize = 256;

const RECORD_ROOTS: [Root; 5] = [Root::Record, Root::Previous, Root::Key, Root::Message, Root::Calls];
/// `filter` and `clear_when` run before any call.
const EARLY_ROOTS: [Root; 4] = [Root::Record, Root::Previous, Root::Key, Root::Message];

/// What rules are compiled against: the part of the configuration that they cannot change.
#[derive(Debug, Clone)]
pub struct CompileContext {
    pub key: KeyRule,
    pub endpoints: Vec<String>,
    pub hash_tags: bool,
    pub keyless_only: bool,
    pub has_sinks: bool,
    pub max_record_bytes: usize,
}

#[derive(Debug)]
pub struct Rules {
    /// Never 0.
    pub digest: u64,
    /// By name.
    pub calls: Vec<Arc<Call>>,
    /// Whether a record without a key is dead.
    pub needs_key: bool,
    pub reads_previous: bool,
    setting: CompileContext,
    fields: Fields,
    call_names: Vec<String>,
    /// Indexes into `calls`, each after those that it reads.
    call_order: Vec<usize>,
    watch: Option<Watch>,
    filter: Option<Expr>,
    clear_when: Option<Expr>,
    output: Option<Expr>,
    emit: Emit,
    writes: Vec<WriteRule>,
    reads_message: bool,
    /// Some fields alone decide every call and write, and make up a record's fingerprint. A record that repeats them to
    /// the letter is unchanged without any evaluation.
    is_fingerprinted: bool,
    /// Those fields decide `filter` and `clear_when` too.
    is_screened_by_fingerprint: bool,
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
fn digest_paths(start: u128, paths: &[Path], scope: &Scope<'_>) -> u128 {
    paths.iter().fold(start, |sum, path| json::combine(sum, path.find(scope).map_or(0, |value| value.digest())))
}

/// Which of `count` calls the paths read.
fn calls_read<'a>(reads: impl Iterator<Item = &'a Path>, count: usize) -> Vec<usize> {
    let slots: Vec<_> = reads.filter(|path| path.root == Root::Calls).map(|path| path.slot).collect();
    (0..count).filter(|&call| slots.contains(&Some(call)) || slots.contains(&None)).collect()
}

impl Rules {
    pub fn compile(spec: &RulesSpec, setting: &CompileContext) -> Result<Self, Invalid> {
        let text = serde_json::json!(spec).to_string();
        let write_count: usize = spec.writes.iter().map(|write| write.fields.len().max(1)).sum();
        for (count, limit, what) in [
            (text.len(), MAX_RULES_BYTES, "bytes as JSON"),
            (spec.calls.len(), MAX_CALLS, "calls"),
            (write_count, MAX_WRITES, "strings and hash fields to write"),
        ] {
            if count > limit {
                return Err(Invalid::new(&["rules"], format!("there are {count} {what}, and the limit is {limit}")));
            }
        }

        let mut compiler =
            Compiler { fields: setting.key.fields.clone(), call_names: spec.calls.keys().cloned().collect() };
        let mut expr = |name: &str, source: &Option<String>, roots: &[Root]| {
            let compiled = source.as_deref().map(|source| compiler.compile(source, roots)).transpose();
            compiled.map_err(|message| Invalid::new(&["rules", name], message))
        };
        let filter = expr("filter", &spec.filter, &EARLY_ROOTS)?;
        let clear_when = expr("clear_when", &spec.clear_when, &EARLY_ROOTS)?;
        let output = expr("output", &spec.output, &RECORD_ROOTS)?;
        let watch = spec.watch.as_ref().map(|paths| Watch::compile(paths, &mut compiler)).transpose();
        let watch = watch.map_err(|message| Invalid::new(&["rules", "watch"], message))?;
        let mut calls = Vec::new();
        for (name, call) in &spec.calls {
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
                return Err(Invalid::new(&["rules", "calls", name], "a call's name is letters, digits, `_` and `-`"));
            }
            if !setting.endpoints.contains(&call.endpoint) {
                let hint = suggest(&call.endpoint, setting.endpoints.iter().map(String::as_str));
                let message = format!("there is no endpoint `{}`: {hint}", call.endpoint);
                return Err(Invalid::new(&["rules", "calls", name, "endpoint"], message));
            }
            calls.push(Arc::new(Call::compile(name, call, spec.watch.as_ref(), &mut compiler)?));
        }
        let mut writes = Vec::new();
        for (index, write) in spec.writes.iter().enumerate() {
            if spec.writes[..index].iter().any(|earlier| earlier.key == write.key && earlier.ttl != write.ttl) {
                let message = "a hash expires whole, so all writes to one `key` need the same `ttl`";
                return Err(Invalid::new(&["rules", "writes", &index.to_string(), "ttl"], message));
            }
            writes.extend(WriteRule::compile(index, write, setting.hash_tags, &mut compiler)?);
        }

        let uses = |root: Root| {
            let own = [&filter, &clear_when, &output].into_iter().flatten().flat_map(|expr| &expr.reads);
            let mut reads =
                own.chain(calls.iter().flat_map(|call| call.reads())).chain(writes.iter().flat_map(WriteRule::reads));
            reads.any(|path| path.root == root)
        };
        let watches = watch.is_some() || calls.iter().any(|call| call.watch.is_some());
        let needs_key = watches || uses(Root::Key) || uses(Root::Previous);
        if needs_key && setting.keyless_only {
            let message = "they need a key, but instances share the subscription: restart with `scale = \"single\"`";
            return Err(Invalid::new(&["rules"], message));
        }
        let deciding = (watch.iter().flat_map(|watch| &watch.0))
            .chain(calls.iter().flat_map(|call| call.deciding_reads()))
            .chain(writes.iter().flat_map(WriteRule::reads));
        let (digest, deciding) = (json::digest(&text) as u64 | 1, record_fields(deciding));
        let screening = record_fields([&filter, &clear_when].into_iter().flatten().flat_map(|expr| &expr.reads));
        compiler.fields.fingerprint_by(deciding.as_deref().unwrap_or_default(), digest);
        Ok(Self {
            digest,
            needs_key,
            reads_previous: uses(Root::Previous),
            reads_message: uses(Root::Message),
            is_fingerprinted: deciding.is_some(),
            is_screened_by_fingerprint: (deciding.zip(screening))
                .is_some_and(|(all, some)| some.iter().all(|slot| all.contains(slot))),
            call_order: order_calls(&calls)?,
            setting: setting.clone(),
            fields: compiler.fields,
            call_names: compiler.call_names,
            calls,
            watch,
            filter,
            clear_when,
            output,
            emit: spec.emit,
            writes,
        })
    }

    /// Whether a store may refuse one of the writes: see [`Committed::Refused`](crate::port::Committed).
    pub fn has_refusable_writes(&self) -> bool {
        self.setting.hash_tags || self.writes.iter().any(WriteRule::is_field)
    }

    pub fn is_chained(&self) -> bool {
        self.calls.iter().any(|call| !call.after.is_empty())
    }
}

/// The top-level fields under which `reads` lie, unless they read something else that varies within a key.
fn record_fields<'a>(reads: impl Iterator<Item = &'a Path>) -> Option<Vec<usize>> {
    let varying = reads.filter(|path| !matches!(path.root, Root::Key | Root::Calls));
    let mut slots = varying.map(|path| path.slot.filter(|_| path.root == Root::Record)).collect::<Option<Vec<_>>>()?;
    slots.sort_unstable();
    slots.dedup();
    Some(slots)
}

fn order_calls(calls: &[Arc<Call>]) -> Result<Vec<usize>, Invalid> {
    let mut order = Vec::new();
    loop {
        let (ready, stuck): (Vec<usize>, Vec<usize>) = (0..calls.len())
            .filter(|index| !order.contains(index))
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
