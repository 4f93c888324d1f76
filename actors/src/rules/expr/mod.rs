//! CEL expressions.
//!
//! An expression becomes a [`Plan`]. The parts that pick, arrange and compare JSON work on its text, which is exact
//! and cheap. The rest goes to the CEL interpreter, which sees only the values that it names.
//!
//! Evaluation is repeatable: nothing here reads a clock or depends on the order of a hash map.

mod chunks;
mod compile;
mod conform;
mod convert;
mod explain;
mod functions;
#[cfg(test)]
mod fuzz;
mod interpret;
mod library;
mod macros;
mod meter;
mod operators;
pub mod path;
mod pattern;
mod plan;
#[cfg(test)]
mod tests;
mod tree;
mod vector;

pub use compile::Compiler;
pub use path::{Path, Root};
use plan::Plan;

use super::record::Record;
use super::request::Response;
use super::value::Value;

/// What an expression can see.
#[derive(Clone, Copy, Default)]
pub struct Scope<'a> {
    pub record: Option<&'a Record>,
    pub previous: Option<&'a Record>,
    pub key: Option<&'a str>,
    pub call_names: &'a [String],
    /// In the order of `call_names`.
    pub results: &'a [Value<'a>],
    pub response: Option<&'a Response>,
    /// A JSON array.
    pub items: Option<&'a str>,
    /// Under `for_each`: `index` and `item`.
    pub item: Option<(usize, &'a Value<'a>)>,
}

/// Each variant holds the whole message.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum EvalError {
    /// A field that the expression reads is absent.
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Other(String),
}

#[derive(Debug, Clone)]
pub struct Expr {
    plan: Plan,
    /// Every path that it may read, from left to right. Stored digests depend on this order.
    pub reads: Vec<Path>,
}

impl Expr {
    #[inline]
    pub fn eval<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>, EvalError> {
        meter::reset();
        self.plan.eval(scope)
    }

    #[inline]
    pub fn test(&self, scope: &Scope<'_>) -> Result<bool, EvalError> {
        meter::reset();
        self.plan.test(scope)
    }

    pub fn as_path(&self) -> Option<&Path> {
        if let Plan::Path(path) = &self.plan { Some(path) } else { None }
    }
}
