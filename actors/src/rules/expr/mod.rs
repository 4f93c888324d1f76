//! CEL expressions.
//!
//! An expression becomes a [`Plan`]. The parts that only pick, arrange and compare JSON work on its text, which is
//! exact and cheap. The rest goes to the CEL interpreter, which sees only the values that it names.

mod compile;
#[cfg(test)]
mod fuzz;
mod interpret;
mod meter;
pub mod path;
#[cfg(test)]
mod tests;

pub use compile::Compiler;
pub use path::{Path, Root};
use smallvec::SmallVec;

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

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum EvalError {
    #[error("the field `{0}` is missing")]
    Missing(String),
    #[error("{0}")]
    Other(String),
}

#[derive(Debug, Clone)]
pub struct Expr {
    plan: Plan,
    /// Every path that it may read.
    pub reads: Vec<Path>,
}

impl Expr {
    #[inline]
    pub fn eval<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>, EvalError> {
        self.plan.eval(scope)
    }

    #[inline]
    pub fn test(&self, scope: &Scope<'_>) -> Result<bool, EvalError> {
        self.plan.test(scope)
    }

    pub fn as_path(&self) -> Option<&Path> {
        if let Plan::Path(path) = &self.plan { Some(path) } else { None }
    }
}

#[derive(Debug, Clone)]
enum Plan {
    Constant(Value<'static>),
    Path(Path),
    Has(Path),
    Equal {
        sides: Box<[Plan; 2]>,
        expected: bool,
    },
    If(Box<[Plan; 3]>),
    List(Vec<Plan>),
    Object(Vec<(String, Plan)>),
    /// A CEL tree whose variables `$0`, `$1`, ... are these plans.
    Interpreted(Box<cel::IdedExpr>, Vec<Plan>),
}

impl Plan {
    fn eval<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>, EvalError> {
        match self {
            Self::Constant(value) => Ok(value.borrowed()),
            Self::Path(path) => path.get(scope),
            Self::Has(_) | Self::Equal { .. } => self.test(scope).map(Value::bool),
            Self::If(parts) => parts[if parts[0].test(scope)? { 1 } else { 2 }].eval(scope),
            Self::List(elements) => {
                let values = elements.iter().map(|element| element.eval(scope));
                Ok(Value::packed_list(&values.collect::<Result<SmallVec<[_; 8]>, _>>()?))
            }
            Self::Object(members) => {
                let values = members.iter().map(|(name, value)| Ok((name, value.eval(scope)?)));
                Ok(Value::object(&values.collect::<Result<SmallVec<[_; 8]>, _>>()?))
            }
            Self::Interpreted(tree, variables) => interpret::eval(tree, variables, scope),
        }
    }

    fn test(&self, scope: &Scope<'_>) -> Result<bool, EvalError> {
        match self {
            Self::Has(path) => Ok(path.find(scope).is_some()),
            Self::Equal { sides, expected } => Ok(sides[0].eval(scope)?.equals(&sides[1].eval(scope)?) == *expected),
            _ => match self.eval(scope)? {
                Value::Json(json) if json == "true" || json == "false" => Ok(json == "true"),
                other => Err(EvalError::Other(format!("expected true or false, and got {}", other.kind()))),
            },
        }
    }
}
