//! Bounds what one evaluation may copy and scan.
//!
//! The interpreter counts iterations but not sizes, and a few `map(x, x + x)` or `replace` steps can outgrow any
//! memory. So in an expression with a loop every operand is charged by its size first, and a function that can multiply
//! its input is charged for its result.

use std::cell::Cell;

use cel::common::ast::{Expr as Node, operators};
use cel::common::types::{CelBytes, CelInt, CelList, CelMap, CelOptional, CelString};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError, IdedExpr};

use super::EvalError;
use super::library::{Arguments, ENV, Returned, declare_untyped, wrong_types};
use super::tree::{UNUSED, children, wrap};

const BUDGET_BYTES: usize = 64 << 20;
/// What an element of a list or a map costs besides its content.
pub(super) const ELEMENT_BYTES: usize = 32;
/// Operations that neither copy nor scan their operands, or that charge for it themselves.
const FREE: [&str; 9] = [
    operators::INDEX,
    operators::OPT_INDEX,
    operators::OPT_SELECT,
    operators::CONDITIONAL,
    "size",
    "@has",
    "@ordered",
    "@operand",
    "@range",
];

thread_local! {
    // The interpreter gives its functions no state of their own.
    static SPENT_BYTES: Cell<usize> = const { Cell::new(0) };
}

pub(super) struct TooMuch;

impl From<TooMuch> for EvalError {
    fn from(_: TooMuch) -> Self {
        Self::Other("the expression builds or scans too much data".into())
    }
}

impl From<TooMuch> for ExecutionError {
    /// The one error that `||` and `exists` do not absorb and go on from.
    fn from(_: TooMuch) -> Self {
        Self::Interrupted
    }
}

#[inline]
pub(super) fn reset() {
    SPENT_BYTES.set(0);
}

#[inline]
pub(super) fn spend(bytes: usize) -> Result<(), TooMuch> {
    SPENT_BYTES.set(SPENT_BYTES.get().saturating_add(bytes));
    if SPENT_BYTES.get() > BUDGET_BYTES { Err(TooMuch) } else { Ok(()) }
}

pub(super) fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    declare_untyped(env, "@operand", 1..=1, |mut arguments| {
        spend(size(arguments[0].as_ref()))?;
        Ok(arguments.swap_remove(0))
    })?;
    declare_untyped(env, "@range", 1..=1, |mut arguments| {
        spend(count(&arguments[0]).unwrap_or(0).saturating_mul(ELEMENT_BYTES))?;
        Ok(arguments.swap_remove(0))
    })?;
    declare_untyped(env, "@replace", 3..=4, |arguments| {
        if let (Some(target), Some(old)) = (text(&arguments[0]), text(&arguments[1])) {
            let times = target.matches(old).take(arguments.get(3).and_then(count).unwrap_or(usize::MAX)).count();
            spend(times.saturating_mul(size(arguments[2].as_ref())))?;
        }
        call_method("replace", arguments)
    })?;
    declare_untyped(env, "@join", 2..=2, |arguments| {
        let times = arguments[0].downcast_ref::<CelList>().map_or(0, |list| list.inner().len());
        spend(times.saturating_mul(size(arguments[1].as_ref())))?;
        call_method("join", arguments)
    })
}

fn text<'a>(value: &'a CowVal<'_, '_>) -> Option<&'a str> {
    value.downcast_ref::<CelString>().map(CelString::inner)
}

/// `None` for a negative number.
fn count(value: &CowVal<'_, '_>) -> Option<usize> {
    usize::try_from(*value.downcast_ref::<CelInt>()?.inner()).ok()
}

fn call_method<'b, 'v>(name: &str, arguments: Arguments<'b, 'v>) -> Returned<'b, 'v> {
    let method = ENV.function(name).and_then(|function| function.find_overload(true, &arguments));
    method.ok_or_else(|| wrong_types(name, &arguments))?(arguments)
}

pub(super) fn size(value: &dyn Val) -> usize {
    if let Some(text) = value.downcast_ref::<CelString>() {
        text.inner().len()
    } else if let Some(bytes) = value.downcast_ref::<CelBytes>() {
        bytes.inner().len()
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().map(|element| ELEMENT_BYTES + size(element.as_ref())).sum()
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        map.inner().iter().map(|(name, value)| ELEMENT_BYTES + size(name.inner()) + size(value.as_ref())).sum()
    } else {
        value.downcast_ref::<CelOptional>().and_then(CelOptional::inner).map_or(0, size)
    }
}

/// Adds the charges to `tree`.
pub(super) fn install(tree: &mut IdedExpr) {
    let has_loop = has_loop(tree);
    add_charges(tree, has_loop);
}

fn has_loop(tree: &mut IdedExpr) -> bool {
    matches!(tree.expr, Node::Comprehension(_)) || children(tree).into_iter().any(has_loop)
}

fn add_charges(tree: &mut IdedExpr, has_loop: bool) {
    children(tree).into_iter().for_each(|child| add_charges(child, has_loop));
    if let Node::Call(call) = &mut tree.expr {
        match (call.func_name.as_str(), call.args.as_mut_slice()) {
            ("lists.range", [count]) => wrap(count, "@range"),
            ("replace", [_, _] | [_, _, _]) | ("join", [_]) if call.target.is_some() => {
                call.func_name.insert(0, '@');
                call.args.splice(..0, call.target.take().map(|target| *target));
            }
            // Each level of it doubles the backslashes.
            ("strings.quote", [text]) if !has_loop => charge(text),
            _ => {}
        }
    }
    match &mut tree.expr {
        Node::Call(call) if FREE.contains(&call.func_name.as_str()) => {}
        Node::Call(_) | Node::List(_) | Node::Map(_) if has_loop => children(tree).into_iter().for_each(charge),
        Node::Comprehension(bind) if bind.iter_var == UNUSED => {
            charge(&mut bind.accu_init);
            charge(&mut bind.result);
        }
        _ => {}
    }
}

fn charge(operand: &mut IdedExpr) {
    match &operand.expr {
        // Accumulators grow in place, and a list's elements are charged already.
        Node::Ident(name) if name.starts_with(['@', '#']) => {}
        Node::Literal(_) | Node::List(_) => {}
        _ => wrap(operand, "@operand"),
    }
}
