//! Corrects the cel crate where it is not repeatable, or departs from CEL's specification or from our docs.
//!
//! Its functions cannot be replaced, so [`rewrite`] routes the calls concerned through functions of ours. Their names
//! begin with `@`, which no expression can spell.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::mem::take;
use std::sync::LazyLock;

use cel::common::ast::{Expr as Node, LiteralValue, operators};
use cel::common::types::{CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelOptional, CelString};
use cel::common::types::{CelTimestamp, CelUInt};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError, IdedExpr};
use regex::Regex;

use super::library::{Arguments, Returned, declare_untyped, wrong_types};
use super::macros::{OPTIONAL, if_present, optional_value};
use super::meter;
use super::tree::{self, UNUSED, children, wrap};

pub(super) fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    declare_untyped(env, "@ordered", 1..=1, ordered)?;
    declare_untyped(env, "@utc", 1..=1, utc)?;
    declare_untyped(env, "@durationText", 1..=1, duration_text)?;
    declare_untyped(env, "@has", 2..=2, has)?;
    declare_untyped(env, "@distinct", 1..=1, distinct)
}

pub(super) fn rewrite(tree: &mut IdedExpr) {
    match &mut tree.expr {
        Node::Comprehension(each) if each.iter_var != UNUSED => wrap(&mut each.iter_range, "@ordered"),
        Node::Select(select) if select.test => {
            let mut keys = Vec::new();
            let base = unwind(take(tree), &mut keys);
            *tree = tree::call("@has", vec![base, tree::list(keys)]);
        }
        Node::Call(call) => match (call.target.as_deref_mut(), call.func_name.as_str(), call.args.as_mut_slice()) {
            (Some(time), name, []) if name.starts_with("get") => wrap(time, "@utc"),
            (None, "duration", [text]) => wrap(text, "@durationText"),
            (Some(list), "distinct", []) => *tree = tree::call("@distinct", vec![take(list)]),
            // The alternative is evaluated only if it is needed.
            (Some(optional), name @ ("or" | "orValue"), [other]) if !matches!(other.expr, Node::Literal(_)) => {
                let present = if name == "or" { tree::variable(OPTIONAL) } else { optional_value() };
                *tree = if_present(take(optional), present, take(other));
            }
            _ => {}
        },
        _ => {}
    }
    children(tree).into_iter().for_each(rewrite);
}

/// Takes `x.a[0].b` apart into `x`, which it returns, and the keys that follow.
fn unwind(tree: IdedExpr, keys: &mut Vec<IdedExpr>) -> IdedExpr {
    let (operand, key) = match tree.expr {
        Node::Select(select) => (*select.operand, tree::node(Node::Literal(LiteralValue::String(select.field.into())))),
        Node::Call(mut call) if call.func_name == operators::INDEX => {
            (take(&mut call.args[0]), take(&mut call.args[1]))
        }
        other => return tree::node(other),
    };
    let is_test = matches!(&operand.expr, Node::Select(select) if select.test);
    let base = if is_test { operand } else { unwind(operand, keys) };
    keys.push(key);
    base
}

/// A loop over a map visits its keys in sorted order, and not in that of a hash table.
fn ordered<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Returned<'b, 'v> {
    let Some(map) = arguments[0].downcast_ref::<CelMap>() else { return Ok(arguments.swap_remove(0)) };
    let mut keys: Vec<_> = map.inner().keys().collect();
    meter::spend(keys.iter().map(|key| meter::ELEMENT_BYTES + meter::size(key.inner())).sum())?;
    keys.sort_unstable();
    Ok(CowVal::owned(CelList::from(keys.iter().map(|key| key.inner().clone_as_boxed()).collect::<Vec<_>>())))
}

/// Without a time zone, `getHours` and its like work in UTC, and not at the offset that the text happened to have.
fn utc<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Returned<'b, 'v> {
    Ok(match arguments[0].downcast_ref::<CelTimestamp>() {
        Some(time) => CowVal::owned(CelTimestamp::from(time.inner().to_utc().fixed_offset())),
        None => arguments.swap_remove(0),
    })
}

/// The crate reads a duration as far as it understands it, and drops the rest.
fn duration_text<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Returned<'b, 'v> {
    static GRAMMAR: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[-+]?(0|(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$").expect("the pattern is valid")
    });
    let Some(text) = arguments[0].downcast_ref::<CelString>() else { return Ok(arguments.swap_remove(0)) };
    if !GRAMMAR.is_match(text.inner()) {
        let message =
            format!("`{:.40}` is not a duration: write it like `1h30m`, in h, m, s, ms, us or ns", text.inner());
        return Err(ExecutionError::function_error("duration", message));
    }
    Ok(CowVal::owned(CelString::from(text.inner().trim_start_matches('+').replace(['µ', 'μ'], "u"))))
}

/// `has` is false where a parent is missing, on a loop's variable as on `record`.
fn has<'b, 'v>(arguments: Arguments<'b, 'v>) -> Returned<'b, 'v> {
    fn reaches<'v>(value: &(dyn Val + 'v), keys: &[Box<dyn Val + 'v>]) -> bool {
        let Some((key, rest)) = keys.split_first() else { return true };
        match value.downcast_ref::<CelOptional>() {
            Some(optional) => optional.inner().is_some_and(|value| reaches(value, keys)),
            None => {
                let child = value.as_indexer().and_then(|container| container.get(key.as_ref()).ok());
                child.is_some_and(|child| reaches(child.as_ref(), rest))
            }
        }
    }
    let keys = arguments[1].downcast_ref::<CelList>().ok_or_else(|| wrong_types("has", &arguments))?;
    Ok(CowVal::owned(CelBool::from(reaches(arguments[0].as_ref(), keys.inner()))))
}

/// The crate compares every element with every other.
fn distinct<'b, 'v>(arguments: Arguments<'b, 'v>) -> Returned<'b, 'v> {
    let list = arguments[0].downcast_ref::<CelList>().ok_or_else(|| wrong_types("distinct", &arguments))?;
    let (mut seen, mut kept) = (HashMap::<u64, Vec<&dyn Val>>::new(), Vec::new());
    for element in list.inner() {
        let similar = seen.entry(hash(element.as_ref())).or_default();
        meter::spend(similar.len() * (1 + meter::size(element.as_ref())))?;
        if !similar.iter().any(|earlier| element.equals(*earlier)) {
            similar.push(element.as_ref());
            kept.push(element.clone_as_boxed());
        }
    }
    Ok(CowVal::owned(CelList::from(kept)))
}

/// The same for values that CEL calls equal.
fn hash(value: &dyn Val) -> u64 {
    let hasher = foldhash::quality::FixedState::default();
    let number = (value.downcast_ref::<CelDouble>().map(|double| *double.inner()))
        .or_else(|| value.downcast_ref::<CelInt>().map(|int| *int.inner() as f64))
        .or_else(|| value.downcast_ref::<CelUInt>().map(|uint| *uint.inner() as f64));
    if let Some(number) = number {
        // Adding zero turns -0.0 into 0.0.
        hasher.hash_one((number + 0.0).to_bits())
    } else if let Some(text) = value.downcast_ref::<CelString>() {
        hasher.hash_one(text.inner())
    } else if let Some(bytes) = value.downcast_ref::<CelBytes>() {
        hasher.hash_one(bytes.inner())
    } else if let Some(time) = value.downcast_ref::<CelTimestamp>() {
        hasher.hash_one(time.inner())
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().fold(1, |sum, element| hasher.hash_one((sum, hash(element.as_ref()))))
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        let members = map.inner().iter().map(|(key, value)| hasher.hash_one((hash(key.inner()), hash(value.as_ref()))));
        members.fold(2, u64::wrapping_add)
    } else {
        0
    }
}
