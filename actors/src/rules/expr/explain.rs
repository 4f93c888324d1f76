//! Error messages that name the field, its type and the way out.

use cel::ExecutionError;

use super::path::Segment;
use super::{EvalError, Plan, meter};
use crate::rules::value::Value;

const MAX_NAMED_FIELDS: usize = 3;
const MAX_MESSAGE_CHARS: usize = 300;

/// `segments` lead to nothing from `value`, which is called `base`.
#[cold]
pub(super) fn missing(base: &str, value: Option<Value<'_>>, segments: &[Segment]) -> EvalError {
    let field = Segment::spell(base, segments);
    let mut message = format!("the field `{field}` is missing");
    // The deepest parent that exists.
    let parent = value.and_then(|value| {
        (0..segments.len()).rev().find_map(|depth| Some((depth, Segment::follow(&value, &segments[..depth])?)))
    });
    if let Some((depth, parent)) = parent {
        let (name, rest) = (Segment::spell(base, &segments[..depth]), &segments[depth..]);
        let kind = parent.kind();
        match (kind, &rest[0]) {
            ("an object", Segment::Field(_)) => {}
            ("a list", Segment::Index(_)) => message += &format!(": `{name}` is too short"),
            ("null", _) => message += &format!(": `{name}` is null; guard it with `{name} != null`"),
            ("a string" | "bytes", _) => {
                let decoded = Segment::spell(&format!("json.decode({name})"), rest);
                message += &format!(": `{name}` is {kind}; if it holds JSON, write `{decoded}`");
            }
            _ => message += &format!(": `{name}` is {kind}"),
        }
    }
    EvalError::Missing(message)
}

/// Adds to `problem` the types of the operands that are fields, and the likely remedy.
#[cold]
pub(super) fn wrong_types<'a>(problem: &str, operands: impl IntoIterator<Item = (&'a Plan, Value<'a>)>) -> EvalError {
    let operands: Vec<_> = operands.into_iter().collect();
    let mut fields: Vec<(String, &Value<'_>)> = Vec::new();
    for (plan, value) in operands.iter().filter(|(plan, _)| plan.is_field()) {
        if !fields.iter().any(|(name, _)| *name == plan.name()) {
            fields.push((plan.name(), value));
        }
    }
    fields.sort_by_key(|(_, value)| !value.is_null());
    fields.truncate(MAX_NAMED_FIELDS);
    let named: Vec<_> = fields.iter().map(|(name, value)| format!("`{name}` is {}", value.kind())).collect();
    let mut message = if named.is_empty() { problem.into() } else { format!("{problem}: {}", named.join(" and ")) };
    let holds_number = |value: &Value<'_>| value.as_str().is_some_and(|text| text.parse::<f64>().is_ok());
    let holds_json = |value: &Value<'_>| value.as_str().is_some_and(|text| text.trim_start().starts_with(['{', '[']));
    let first = |test: &dyn Fn(&Value<'_>) -> bool| fields.iter().find(|(_, value)| test(value)).map(|(name, _)| name);
    if let Some(name) = first(&|value| value.is_null()) {
        message += &format!("; guard it with `{name} != null`");
    } else if let Some(name) = first(&holds_json) {
        message += &format!("; to read the JSON in it, write `json.decode({name})`");
    } else if let Some(name) = first(&holds_number) {
        message += &format!("; for the number in it, write `double({name})` or `int({name})`");
    } else if let Some(name) = first(&|value| value.kind() == "a number")
        && problem.contains("string")
    {
        message += &format!("; for its text, write `string({name})`");
    }
    EvalError::Other(message)
}

/// `variables` are those that the interpreter has read, each with its CEL type. The interpreter's own messages print
/// whole values, in an order that varies, so those that could hold a map are replaced.
pub(super) fn interpreter_error(error: ExecutionError, variables: Vec<(&Plan, Value<'_>, &str)>) -> EvalError {
    let name_of = |value: &cel::Value| value.type_of().to_string();
    let (operation, types) = match &error {
        ExecutionError::Interrupted => return meter::TooMuch.into(),
        ExecutionError::NoSuchKey(name) => return EvalError::Missing(format!("the field `{name}` is missing")),
        ExecutionError::NoSuchOverload(overload) => (overload.function(), overload.argument_types().to_vec()),
        ExecutionError::UnsupportedBinaryOperator(operator, a, b) => (*operator, vec![name_of(a), name_of(b)]),
        ExecutionError::ValuesNotComparable(a, b) => ("a comparison", vec![name_of(a), name_of(b)]),
        ExecutionError::UnsupportedIndex(index, list) => ("_[_]", vec![name_of(list), name_of(index)]),
        ExecutionError::UnsupportedKeyType(key) => ("a map's key", vec![name_of(key)]),
        ExecutionError::UnexpectedType { got, want } => match want.as_str() {
            "iterable" => ("a loop", vec![got.clone()]),
            "bool" => ("a condition", vec![got.clone()]),
            _ => return EvalError::Other(format!("expected {want}, and got {}", plain_type(got))),
        },
        other => return EvalError::Other(other.to_string().chars().take(MAX_MESSAGE_CHARS).collect()),
    };
    let mut types: Vec<&str> = types.iter().map(|name| plain_type(name)).collect();
    let mut problem = if matches!(operation, "_._" | "_?._") {
        types.truncate(1);
        format!("{} has no fields", types.concat())
    } else {
        format!("{} does not take {}", plain_operation(operation), types.join(" and "))
    };
    if types.contains(&"int") && types.contains(&"double") {
        problem += " (CEL does not mix them: write `double(...)` around the int)";
    }
    let involved = variables.into_iter().filter(|(_, _, name)| types.contains(&plain_type(name)));
    wrong_types(&problem, involved.map(|(plan, value, _)| (plan, value)))
}

fn plain_type(name: &str) -> &str {
    match name {
        "null_type" => "null",
        "float" => "double",
        other => other.strip_prefix("google.protobuf.").unwrap_or(other),
    }
}

/// An operator or a function as an expression spells it.
pub(super) fn plain_operation(name: &str) -> String {
    let spelled = match name {
        "add" => "+",
        "sub" => "-",
        "mul" => "*",
        "div" => "/",
        "rem" => "%",
        "_[_]" | "_[?_]" => "[...]",
        "math.@max" => "math.greatest",
        "math.@min" => "math.least",
        "@sortByAssociatedKeys" => "sortBy",
        phrase if phrase.contains(' ') => return phrase.into(),
        other => other.trim_matches(['_', '@']),
    };
    format!("`{spelled}`")
}
