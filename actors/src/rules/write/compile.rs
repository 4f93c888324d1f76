//! From a write's settings to its rule.

use super::{DataType, MAX_TTL, Member, Part, RESERVED, WriteRule};
use crate::rules::expr::{Compiler, Expr, Root};
use crate::rules::spec::{Invalid, WriteSpec};
use crate::rules::template::Template;
use crate::rules::{CompileContext, ITEM_ROOTS, RECORD_ROOTS, calls_read};

/// The settings that a type needs, and those that it may have besides.
fn settings_of(kind: DataType) -> (&'static [&'static str], &'static [&'static str]) {
    match kind {
        DataType::String => (&["value"], &["ttl", "immediate"]),
        DataType::Hash => (&["fields"], &["ttl", "immediate"]),
        DataType::Set => (&[], &["member", "ttl", "immediate"]),
        DataType::Zset => (&["score"], &["member", "ttl", "immediate"]),
        DataType::Geo => (&["longitude", "latitude"], &["member", "ttl", "immediate"]),
        DataType::Vset => (&["vector"], &["attributes", "member", "ttl", "immediate"]),
        DataType::Stream => (&["fields"], &["max_length"]),
        DataType::Publish => (&["value"], &[]),
    }
}

/// The settings that are expressions for a write's arguments, in the arguments' order.
fn value_settings(spec: &WriteSpec) -> [(&'static str, &Option<String>); 6] {
    [
        ("value", &spec.value),
        ("score", &spec.score),
        ("longitude", &spec.longitude),
        ("latitude", &spec.latitude),
        ("vector", &spec.vector),
        ("attributes", &spec.attributes),
    ]
}

/// The write's type, once its settings are seen to fit it.
fn kind_of(spec: &WriteSpec) -> Result<DataType, Invalid> {
    let kind = match (spec.kind, spec.value.is_some(), spec.fields.is_empty()) {
        (Some(kind), ..) => kind,
        (None, true, true) => DataType::String,
        (None, false, false) => DataType::Hash,
        _ => return Err(Invalid::new(&[], "needs either `value`, for a string, or `fields`, for a hash, or a `type`")),
    };
    let others = [
        ("fields", !spec.fields.is_empty()),
        ("member", spec.member.is_some()),
        ("max_length", spec.max_length.is_some()),
        ("ttl", spec.ttl.is_some()),
        ("immediate", spec.immediate),
    ];
    let (needed, optional) = settings_of(kind);
    for (name, is_given) in
        value_settings(spec).map(|(name, source)| (name, source.is_some())).into_iter().chain(others)
    {
        if needed.contains(&name) && !is_given {
            return Err(Invalid::new(&[], format!("a write of type `{kind}` needs `{name}`")));
        }
        if is_given && !needed.contains(&name) && !optional.contains(&name) {
            return Err(Invalid::new(&[name], format!("a write of type `{kind}` has no `{name}`")));
        }
    }
    if spec.ttl.is_some_and(|ttl| !(1..=MAX_TTL.as_millis()).contains(&ttl.as_millis())) {
        return Err(Invalid::new(&["ttl"], "must be between 1 ms and 100 years"));
    }
    if spec.max_length.is_some_and(|length| !(1..=u32::MAX.into()).contains(&length)) {
        return Err(Invalid::new(&["max_length"], format!("must be between 1 and {}", u32::MAX)));
    }
    Ok(kind)
}

impl WriteRule {
    /// An error's path starts at the write's settings.
    pub(in crate::rules) fn compile(
        index: usize,
        spec: &WriteSpec,
        context: &CompileContext,
        compiler: &mut Compiler,
    ) -> Result<Self, Invalid> {
        let kind = kind_of(spec)?;
        if context.missing_types.contains(&kind) {
            return Err(Invalid::new(&["type"], format!("this Redis has no type `{kind}`, which came with Redis 8")));
        }
        let roots: &[Root] = if spec.for_each.is_some() { &ITEM_ROOTS } else { &RECORD_ROOTS };
        let name = Template::compile(&spec.key, compiler, roots).map_err(|error| Invalid::new(&["key"], error))?;
        if spec.key.starts_with(RESERVED) {
            return Err(Invalid::new(&["key"], format!("names under `{RESERVED}` are reserved")));
        }
        if context.hash_tags && kind != DataType::Publish && !name.is_tagged_by_key() {
            let message = "on Redis Cluster a name must carry the key as its hash tag, as in `color:{{{key}}}:square`: \
                any other lies in another slot than the key's state, and cannot be written together with it";
            return Err(Invalid::new(&["key"], message));
        }
        let mut rule = Self {
            label: format!("writes[{index}]"),
            kind,
            name,
            when: spec.when.as_deref().map(|source| expr(compiler, &["when"], source, roots)).transpose()?,
            for_each: spec
                .for_each
                .as_deref()
                .map(|list| expr(compiler, &["for_each"], list, &RECORD_ROOTS))
                .transpose()?,
            parts: parts(kind, spec, roots, compiler)?,
            ttl: spec.ttl,
            max_length: spec.max_length,
            is_immediate: spec.immediate,
        };
        let mut parts = std::mem::take(&mut rule.parts);
        for part in &mut parts {
            let holes: Vec<&Expr> = rule.name.holes().chain(part.member.expressions()).collect();
            if holes.is_empty() && !kind.is_notice() {
                return Err(Invalid::new(
                    &["key"],
                    "needs a hole such as `{{key}}`, or every key would write the same name",
                ));
            }
            let is_shared = !holes.iter().any(|hole| context.key.is_given_by(hole));
            let is_named_by_key = holes.iter().flat_map(|hole| &hole.reads).all(|path| path.root == Root::Key);
            let reads = holes.into_iter().chain(&part.values).chain(&rule.when).chain(&rule.for_each);
            part.after = calls_read(reads.flat_map(|expr| &expr.reads), compiler.call_names.len());
            (part.is_shared, part.is_named_by_key) = (is_shared, is_named_by_key);
            if spec.immediate && !part.after.is_empty() {
                return Err(Invalid::new(&["immediate"], "an immediate write cannot read a call's result"));
            }
        }
        rule.parts = parts;
        Ok(rule)
    }
}

fn expr(compiler: &mut Compiler, at: &[&str], source: &str, roots: &[Root]) -> Result<Expr, Invalid> {
    compiler.compile(source, roots).map_err(|error| Invalid::new(at, error))
}

fn parts(kind: DataType, spec: &WriteSpec, roots: &[Root], compiler: &mut Compiler) -> Result<Vec<Part>, Invalid> {
    let part = |label: String, member, values| Part {
        label,
        member,
        values,
        after: Vec::new(),
        is_shared: false,
        is_named_by_key: false,
    };
    let template = |compiler: &mut Compiler, at: &[&str], source: &str| {
        Template::compile(source, compiler, roots).map(Member::Template).map_err(|error| Invalid::new(at, error))
    };
    if !spec.fields.is_empty() {
        let field = |(name, value): (&String, &String)| {
            let at = ["fields", name.as_str()];
            Ok(part(
                format!(".fields.{name}"),
                template(compiler, &at, name)?,
                vec![expr(compiler, &at, value, roots)?],
            ))
        };
        return spec.fields.iter().map(field).collect();
    }
    let member = match spec.member.as_deref().unwrap_or("key") {
        _ if !kind.has_members() => Member::None,
        source if source.contains("{{") => template(compiler, &["member"], source)?,
        source => Member::Expression(expr(compiler, &["member"], source, roots)?),
    };
    let given = value_settings(spec).into_iter().filter_map(|(name, source)| Some((name, source.as_deref()?)));
    let values = given.map(|(name, source)| expr(compiler, &[name], source, roots)).collect::<Result<_, _>>()?;
    Ok(vec![part(if spec.value.is_some() { ".value".into() } else { String::new() }, member, values)])
}
