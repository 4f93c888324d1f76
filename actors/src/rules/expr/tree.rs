//! Reading and building CEL syntax trees.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr as Node, ListExpr, LiteralValue};

/// From left to right.
pub(super) fn children(tree: &mut IdedExpr) -> Vec<&mut IdedExpr> {
    match &mut tree.expr {
        Node::Call(call) => call.target.as_deref_mut().into_iter().chain(&mut call.args).collect(),
        Node::Comprehension(each) => {
            vec![&mut each.iter_range, &mut each.accu_init, &mut each.loop_cond, &mut each.loop_step, &mut each.result]
        }
        Node::List(list) => list.elements.iter_mut().collect(),
        Node::Map(map) => (map.entries.iter_mut())
            .flat_map(|entry| match &mut entry.expr {
                EntryExpr::MapEntry(entry) => vec![&mut entry.key, &mut entry.value],
                EntryExpr::StructField(field) => vec![&mut field.value],
            })
            .collect(),
        Node::Select(select) => vec![&mut select.operand],
        _ => Vec::new(),
    }
}

/// A method's target, and then the arguments.
pub(super) fn operands(call: &CallExpr) -> Vec<&IdedExpr> {
    call.target.as_deref().into_iter().chain(&call.args).collect()
}

pub(super) fn text_literal(tree: &IdedExpr) -> Option<&str> {
    if let Node::Literal(LiteralValue::String(text)) = &tree.expr { Some(text.inner()) } else { None }
}

pub(super) fn deeper_than(tree: &mut IdedExpr, depth: usize) -> bool {
    depth == 0 || children(tree).into_iter().any(|child| deeper_than(child, depth - 1))
}

pub(super) fn node(expr: Node) -> IdedExpr {
    IdedExpr { id: 0, expr }
}

pub(super) fn variable(name: &str) -> IdedExpr {
    node(Node::Ident(name.into()))
}

pub(super) fn list(elements: Vec<IdedExpr>) -> IdedExpr {
    node(Node::List(ListExpr::new(elements)))
}

pub(super) fn call(function: &str, args: Vec<IdedExpr>) -> IdedExpr {
    node(Node::Call(CallExpr { func_name: function.into(), target: None, args }))
}

pub(super) fn method(target: IdedExpr, function: &str, args: Vec<IdedExpr>) -> IdedExpr {
    node(Node::Call(CallExpr { func_name: function.into(), target: Some(Box::new(target)), args }))
}

/// Replaces `tree` with `function(tree)`.
pub(super) fn wrap(tree: &mut IdedExpr, function: &str) {
    *tree = call(function, vec![std::mem::take(tree)]);
}

/// The loop variable of a [`bind`], which no expression can spell.
pub(super) const UNUSED: &str = "#unused";

/// `body`, with `name` standing for `value`: a loop over nothing, whose accumulator is that name.
pub(super) fn bind(name: &str, value: IdedExpr, body: IdedExpr) -> IdedExpr {
    fold(list(Vec::new()), UNUSED, (name, value), variable(name), body)
}

/// A loop that sets the accumulator to `step` for each `element` of `range`, and then gives `result`.
pub(super) fn fold(
    range: IdedExpr,
    element: &str,
    (accumulator, initial): (&str, IdedExpr),
    step: IdedExpr,
    result: IdedExpr,
) -> IdedExpr {
    node(Node::Comprehension(Box::new(ComprehensionExpr {
        iter_range: range,
        iter_var: element.into(),
        iter_var2: None,
        accu_var: accumulator.into(),
        accu_init: initial,
        loop_cond: node(Node::Literal(LiteralValue::Boolean(true.into()))),
        loop_step: step,
        result,
    })))
}
