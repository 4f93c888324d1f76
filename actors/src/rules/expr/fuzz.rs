//! Plans, with their fast paths and their meter, against the interpreter alone.

use std::collections::HashMap;

use serde_json::Value as Tree;

use super::{Compiler, Root, Scope, library};
use crate::fuzz::{self, Rng, meaning, pick};
use crate::rules::json;
use crate::rules::message::{Message, Offset, Partition};
use crate::rules::record::Record;

fn path(rng: &mut Rng) -> String {
    let first = pick(rng, &["record.a", "record.b", "record.c", "record['é']", "record"]);
    first.to_owned()
        + pick(rng, &["", "", "", "", "", ".a", "['b']", "[0]", "[1]", "[1u]", "[-1]", ".a.b", ".?a.orValue(0)"])
}

/// In a form, `E` stands for an expression and `P` for a path.
fn expression(rng: &mut Rng, depth: usize, extra: &[&str]) -> String {
    const LEAVES: [&str; 16] = [
        "P",
        "P",
        "P",
        "P",
        "P",
        "key",
        "null",
        "true",
        "1",
        "1u",
        "-2",
        "2.5",
        "'a'",
        "'é'",
        "has(record.a)",
        "has(P.a)",
    ];
    const FORMS: &[&str] = &[
        "(E) <= (E)",
        "P > (E)",
        "P >= P",
        "(E) in P",
        "P in ['a', 1, null, 2.5]",
        "(E)[E]",
        "P[P]",
        "(E).a",
        "(E).size()",
        "P + 'a'",
        "key + (E) + (E)",
        "P.startsWith(E)",
        "(E).contains('a')",
        "(E).endsWith(P)",
        "P.matches('^a|1')",
        "!(E)",
        "(E) && (E)",
        "(E) || (E)",
        "P < 2 || P > 'a'",
        "P < 2 && P != 1.0",
        "json.decode(json.encode(E))",
        "json.valid(E)",
        "json.decode(json.encode(P)).a",
        "chunks(P, 3)",
        "sha256(P)",
        "base64.encode(float32le(E))",
        "float32le([E, 1]) == float32le([1.0, 1])",
        "math.least(P, 1, P)",
        "math.greatest(P)",
        "record.?a.optMap(x, [x, E]).orValue(0)",
        "[P, P].sortBy(x, x)",
        "[E, E, E].distinct()",
        "P == P",
        "(E) == (E)",
        "(E) != (E)",
        "(E) < (E)",
        "(E) + (E)",
        "(E) in [E, E]",
        "(E) || (E) == (E)",
        "(E) != (E) && (E)",
        "!((E) == (E))",
        "(E) ? (E) : (E)",
        "(E) == (E) ? (E) : (E)",
        "[E, E]",
        "[E, E][1]",
        "[?record.?a, E]",
        "{'a': E, 'b': E}",
        "{key: E}",
        "size(E)",
        "type(E) == type(E)",
        "[E, E].map(key, [key, E])",
        "[E, E].filter(record, record != (E))",
        "[E].exists(x, x == (E))",
        "string(E).replace('a', key)",
    ];
    let form = match rng.u8(..4) {
        choice if choice == 0 || depth == 0 => pick(rng, &LEAVES),
        1 | 2 if !extra.is_empty() => pick(rng, extra),
        _ => pick(rng, FORMS),
    };
    let expand = |letter| match letter {
        'E' => expression(rng, depth - 1, extra),
        'P' => path(rng),
        other => other.into(),
    };
    form.chars().map(expand).collect()
}

fn to_cel(tree: &Tree) -> cel::Value {
    match tree {
        Tree::Null => cel::Value::Null,
        Tree::Bool(value) => (*value).into(),
        Tree::Number(number) => number.as_i64().map_or_else(|| number.as_f64().unwrap().into(), Into::into),
        Tree::String(text) => text.as_str().into(),
        Tree::Array(items) => items.iter().map(to_cel).collect::<Vec<_>>().into(),
        Tree::Object(members) => {
            members.iter().map(|(name, value)| (name.clone(), to_cel(value))).collect::<HashMap<_, _>>().into()
        }
    }
}

fn from_cel(value: &cel::Value) -> Option<Tree> {
    Some(match value {
        cel::Value::Null => Tree::Null,
        cel::Value::Bool(value) => (*value).into(),
        cel::Value::Int(int) => (*int).into(),
        cel::Value::UInt(uint) => (*uint).into(),
        cel::Value::Float(double) => serde_json::Number::from_f64(*double)?.into(),
        cel::Value::String(text) => text.as_str().into(),
        cel::Value::List(items) => items.iter().map(from_cel).collect::<Option<_>>()?,
        cel::Value::Map(map) => {
            map.map.iter().map(|(name, value)| Some((name.to_string(), from_cel(value)?))).collect::<Option<_>>()?
        }
        _ => return None,
    })
}

fn interpreted(source: &str, record: &str) -> Option<Tree> {
    let mut context = cel::Context::with_env(library::ENV.clone());
    context.add_variable_from_value("record", to_cel(&serde_json::from_str(record).unwrap()));
    context.add_variable_from_value("key", "a");
    let tree = library::ENV.parser().parse(source).unwrap();
    from_cel(&context.resolve(&tree).ok()?)
}

fn planned(source: &str, text: &str) -> Result<String, String> {
    let mut compiler = Compiler::default();
    let expr = compiler.compile(source, &[Root::Record, Root::Key])?;
    let mut record = Record::bare(Message::new(Partition(0), Offset(0), 0, None, Some(text.into())));
    record.parse(&compiler.fields).unwrap();
    let value = expr.eval(&Scope { record: Some(&record), key: Some("a"), ..Scope::default() });
    value.map(|value| value.to_json()).map_err(|error| error.to_string())
}

#[test]
fn plans_agree_with_the_interpreter() {
    let make = |rng: &mut Rng| (expression(rng, 2, &[]), fuzz::object(rng, 1));
    fuzz::run(5000, make, |(source, record)| {
        let ours = planned(source, record).ok().map(|json| meaning(&serde_json::from_str(&json).unwrap()));
        let expected = interpreted(source, record).as_ref().map(meaning);
        // Our `has` is false where a parent is missing, and the interpreter's fails.
        if expected.is_some() || !source.contains("has(") {
            assert_eq!(ours, expected);
        }
        expected.is_some()
    });
}

/// `tree` with the members of each object in a random order.
fn shuffled(rng: &mut Rng, tree: &Tree) -> Tree {
    match tree {
        Tree::Array(items) => items.iter().map(|item| shuffled(rng, item)).collect(),
        Tree::Object(members) => {
            let mut members: Vec<_> = members.iter().map(|(name, value)| (name, shuffled(rng, value))).collect();
            rng.shuffle(&mut members);
            members.into_iter().collect()
        }
        other => other.clone(),
    }
}

#[test]
fn evaluation_is_repeatable_whatever_the_order_of_members() {
    const OVER_MAPS: [&str; 9] = [
        "record.map(k, [k, E])",
        "record.filter(k, record[k] != (E))",
        "(E).map(k, k)",
        "record.all(k, record[k] > 0)",
        "{'c': E, 'a': 1, key + 'b': 2, 1: 3, true: 4}.map(k, k)",
        "cel.bind(m, {'b': E, 'a': record}, m.map(k, m[k]))",
        "json.encode(E)",
        "'%s'.format([E])",
        "record + (E)",
    ];
    let make = |rng: &mut Rng| {
        let record = serde_json::from_str(&fuzz::object(rng, 2)).unwrap();
        (expression(rng, 2, &OVER_MAPS), shuffled(rng, &record).to_string(), shuffled(rng, &record).to_string())
    };
    fuzz::run(3000, make, |(source, record, reordered)| {
        let first = planned(source, record);
        assert_eq!(first, planned(source, record));
        assert_eq!(first.as_deref().map(json::digest), planned(source, reordered).as_deref().map(json::digest));
        first.is_ok()
    });
}

#[test]
fn a_damaged_expression_fails_or_gives_json() {
    let make = |rng: &mut Rng| {
        let source = expression(rng, 2, &[]);
        (fuzz::mutate_text(rng, &source), fuzz::object(rng, 1))
    };
    fuzz::run(5000, make, |(source, record)| {
        planned(source, record).inspect(|json| assert_eq!(json::scan(json, |_, _| ()), Ok(&**json))).is_ok()
    });
}
