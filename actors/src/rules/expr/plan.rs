//! A compiled expression, and its evaluation.

use smallvec::SmallVec;

use super::functions::{Fault, Function};
use super::interpret::Program;
use super::path::Segment;
use super::pattern::Pattern;
use super::{EvalError, Path, Scope, explain, meter};
use crate::rules::value::Value;

#[derive(Debug, Clone)]
pub(super) enum Plan {
    Constant(Value<'static>),
    Path(Path),
    /// A field or element of a computed value.
    Select(Box<Plan>, Vec<Segment>),
    /// Whether a path or a selection finds anything.
    Has(Box<Plan>),
    /// Compares numbers of any length exactly.
    Equal {
        sides: Box<[Plan; 2]>,
        expected: bool,
    },
    Not(Box<Plan>),
    /// `||` if `decisive` is true, and `&&` if it is false.
    Logic {
        sides: Box<[Plan; 2]>,
        decisive: bool,
    },
    If(Box<[Plan; 3]>),
    List(Vec<Plan>),
    Object(Vec<(String, Plan)>),
    Matches(Box<Plan>, Pattern),
    Call(&'static Function, Vec<Plan>),
    Interpreted(Box<Program>),
}

impl Plan {
    #[inline(always)]
    pub fn eval<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>, EvalError> {
        match self {
            Self::Constant(value) => Ok(value.borrowed()),
            Self::Path(path) => path.get(scope),
            _ => self.compute(scope),
        }
    }

    #[inline(never)]
    fn compute<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>, EvalError> {
        match self {
            Self::Constant(_) | Self::Path(_) => self.eval(scope),
            Self::Select(base, segments) => {
                let value = base.eval(scope)?;
                Segment::follow(&value, segments).ok_or_else(|| explain::missing(&base.name(), Some(value), segments))
            }
            Self::Has(_) | Self::Equal { .. } | Self::Not(_) | Self::Logic { .. } | Self::Matches(..) => {
                self.test(scope).map(Value::bool)
            }
            Self::If(parts) => parts[if parts[0].test(scope)? { 1 } else { 2 }].eval(scope),
            Self::List(elements) => {
                let values = elements.iter().map(|element| element.part(scope));
                Ok(Value::packed_list(&values.collect::<Result<SmallVec<[_; 8]>, _>>()?))
            }
            Self::Object(members) => {
                let mut values = SmallVec::<[_; 8]>::new();
                for (name, value) in members {
                    values.push((name, value.part(scope)?));
                }
                Ok(Value::object(&values))
            }
            Self::Call(function, plans) => match plans.as_slice() {
                [a] => call(function, plans, &[a.eval(scope)?]),
                [a, b] => call(function, plans, &[a.eval(scope)?, b.eval(scope)?]),
                _ => call(function, plans, &plans.iter().map(|plan| plan.eval(scope)).collect::<Result<Vec<_>, _>>()?),
            },
            Self::Interpreted(program) => program.eval(scope),
        }
    }

    /// Evaluates a value that will be copied into a list or an object.
    #[inline(always)]
    fn part<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>, EvalError> {
        let value = self.eval(scope)?;
        meter::spend(value.size())?;
        Ok(value)
    }

    pub fn test(&self, scope: &Scope<'_>) -> Result<bool, EvalError> {
        match self {
            Self::Has(selection) => match &**selection {
                Self::Path(path) => Ok(path.find(scope).is_some()),
                other => match other.eval(scope) {
                    Err(EvalError::Missing(_)) => Ok(false),
                    found => found.map(|_| true),
                },
            },
            Self::Equal { sides, expected } => Ok(sides[0].eval(scope)?.equals(&sides[1].eval(scope)?) == *expected),
            Self::Not(operand) => operand.test(scope).map(|value| !value),
            // Either side decides alone, even if the other fails.
            Self::Logic { sides, decisive } => match sides[0].test(scope) {
                Ok(left) if left == *decisive => Ok(left),
                Ok(_) => sides[1].test(scope),
                Err(_) if sides[1].eval(scope)? == Value::bool(*decisive) => Ok(*decisive),
                failed => failed,
            },
            Self::Matches(operand, pattern) => {
                let value = operand.eval(scope)?;
                let found = value.as_str().map(|text| pattern.is_match(&text));
                found.ok_or_else(|| explain::wrong_types("`matches` takes a string", [(&**operand, value)]))
            }
            _ => match self.eval(scope)? {
                Value::Json(json) if json == "true" || json == "false" => Ok(json == "true"),
                other => {
                    let problem = format!("expected true or false, and got {}", other.kind());
                    Err(explain::wrong_types(&problem, [(self, other)]))
                }
            },
        }
    }

    /// How an error message refers to its value.
    pub fn name(&self) -> String {
        match self {
            Self::Path(path) => path.to_string(),
            Self::Constant(value) => value.to_json(),
            Self::Select(base, segments) => Segment::spell(&base.name(), segments),
            Self::Call(function, plans) => function.spell(&plans.iter().map(Self::name).collect::<Vec<_>>()),
            _ => "(...)".into(),
        }
    }

    /// Whether it stands for a part of the input, which an error message should name.
    pub fn is_field(&self) -> bool {
        match self {
            Self::Path(_) | Self::Select(..) => true,
            Self::Call(function, _) => function.picks(),
            _ => false,
        }
    }
}

#[inline]
fn call<'a>(function: &Function, plans: &[Plan], values: &[Value<'a>]) -> Result<Value<'a>, EvalError> {
    (function.apply)(values).map_err(|fault| failed(function, plans, values, fault))
}

#[cold]
fn failed(function: &Function, plans: &[Plan], values: &[Value<'_>], fault: Fault) -> EvalError {
    let call = || function.spell(&plans.iter().map(Plan::name).collect::<Vec<_>>());
    match fault {
        Fault::Types => explain::wrong_types(&function.usage(), plans.iter().zip(values.iter().cloned())),
        Fault::NoSuchKey(name) => explain::missing(&plans[0].name(), None, &[Segment::Field(name)]),
        Fault::Invalid(cause) => EvalError::Other(format!("`{}`: {cause}", call())),
        Fault::TooMuch => meter::TooMuch.into(),
    }
}
