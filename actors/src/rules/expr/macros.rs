//! Expands the macros of CEL's extensions. The cel crate's fast parser expands only the standard ones.

use std::mem::take;

use cel::IdedExpr;
use cel::common::ast::{Expr as Node, operators};

use super::library::ENV;
use super::tree::{self, bind, call, children, list, method, variable};

/// Also turns `math.abs(x)`, which parses as a method of `math`, into a call of the function `math.abs`.
pub(super) fn expand(tree: &mut IdedExpr) -> Result<(), String> {
    children(tree).into_iter().try_for_each(expand)?;
    let Node::Call(found) = &mut tree.expr else { return Ok(()) };
    let Some(target) = found.target.as_deref_mut() else { return Ok(()) };
    let namespace = if let Node::Ident(name) = &target.expr { name.as_str() } else { "" };
    let (name, qualified) = (found.func_name.as_str(), format!("{namespace}.{}", found.func_name));
    *tree = match (namespace, name, found.args.as_mut_slice()) {
        ("cel", "bind", [first, value, body]) => bind(simple_name(first, &qualified)?, take(value), take(body)),
        ("cel", "bind", _) => return Err("`cel.bind` takes a name, its value and an expression".into()),
        ("math", "least" | "greatest", []) => return Err(format!("`{qualified}` takes numbers, or a list of them")),
        ("math", "least" | "greatest", numbers) => {
            let numbers: Vec<_> = numbers.iter_mut().map(take).collect();
            let function = if name == "least" { "math.@min" } else { "math.@max" };
            call(function, if numbers.len() > 2 { vec![list(numbers)] } else { numbers })
        }
        (_, "optMap" | "optFlatMap", [first, body]) => {
            let mapped = bind(simple_name(first, name)?, optional_value(), take(body));
            let present = if name == "optMap" { call("optional.of", vec![mapped]) } else { mapped };
            if_present(take(target), present, call("optional.none", Vec::new()))
        }
        (_, "sortBy", [first, key]) => {
            let (element, input, keys) = (simple_name(first, name)?, "@input", "@result");
            let step = call(operators::ADD, vec![variable(keys), list(vec![take(key)])]);
            let keys = tree::fold(variable(input), element, (keys, list(Vec::new())), step, variable(keys));
            bind(input, take(target), method(variable(input), "@sortByAssociatedKeys", vec![keys]))
        }
        (_, _, arguments) if ENV.function(&qualified).is_some() => {
            call(&qualified, arguments.iter_mut().map(take).collect())
        }
        _ => return Ok(()),
    };
    Ok(())
}

fn simple_name<'a>(tree: &'a IdedExpr, function: &str) -> Result<&'a str, String> {
    match &tree.expr {
        Node::Ident(name) => Ok(name),
        _ => Err(format!("the first argument of `{function}` must be a simple name")),
    }
}

/// What [`if_present`] calls the optional that it tests.
pub(super) const OPTIONAL: &str = "@optional";

pub(super) fn optional_value() -> IdedExpr {
    method(variable(OPTIONAL), "value", Vec::new())
}

pub(super) fn if_present(optional: IdedExpr, present: IdedExpr, absent: IdedExpr) -> IdedExpr {
    let test = method(variable(OPTIONAL), "hasValue", Vec::new());
    bind(OPTIONAL, optional, call(operators::CONDITIONAL, vec![test, present, absent]))
}
