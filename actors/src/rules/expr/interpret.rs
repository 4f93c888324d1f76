//! Runs the part of an expression that needs the CEL interpreter.

use std::sync::OnceLock;

use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use cel::{Context, ExecutionError, IdedExpr};
use smallvec::SmallVec;

use super::library::ENV;
use super::pattern::{self, Pattern};
use super::{EvalError, Plan, Scope, conform, convert, explain, meter};
use crate::rules::value::Value;

#[derive(Debug, Clone)]
pub(super) struct Program {
    tree: IdedExpr,
    /// The tree's variables `$0`, `$1`, ... None of them is interpreted itself.
    plans: Vec<Plan>,
    /// Its variables `#0`, `#1`, ...
    patterns: Vec<Pattern>,
}

impl Program {
    pub fn new(mut tree: IdedExpr, plans: Vec<Plan>) -> Result<Self, String> {
        let mut patterns = Vec::new();
        pattern::hoist(&mut tree, &mut patterns)?;
        conform::rewrite(&mut tree);
        meter::install(&mut tree);
        Ok(Self { tree, plans, patterns })
    }

    pub fn eval(&self, scope: &Scope<'_>) -> Result<Value<'static>, EvalError> {
        let variables =
            Variables { program: self, scope, converted: self.plans.iter().map(|_| OnceLock::new()).collect() };
        let mut context = Context::with_env(ENV.clone());
        context.set_variable_resolver(&variables);
        let outcome = match context.resolve(&self.tree) {
            Ok(value) => convert::from_cel(&value).map_err(EvalError::Other),
            Err(error) => Err(variables.explain(error)),
        };
        convert::forget_spellings();
        outcome
    }
}

type Converted = OnceLock<Result<Box<dyn Val>, EvalError>>;

/// Converts each variable when the interpreter first asks for it.
struct Variables<'a> {
    program: &'a Program,
    scope: &'a Scope<'a>,
    converted: SmallVec<[Converted; 4]>,
}

fn number_of(variable: &str, sign: char) -> Option<usize> {
    variable.strip_prefix(sign)?.parse().ok()
}

impl VariableResolver for Variables<'_> {
    fn resolve<'b>(&'b self, variable: &str) -> Option<CowVal<'b, 'b>> {
        if let Some(number) = number_of(variable, '#') {
            return Some(CowVal::Borrowed(self.program.patterns.get(number)?));
        }
        let number = number_of(variable, '$')?;
        let convert = || self.program.plans[number].eval(self.scope).map(convert::to_cel);
        self.converted.get(number)?.get_or_init(convert).as_ref().ok().map(|value| CowVal::Borrowed(value.as_ref()))
    }
}

impl Variables<'_> {
    fn explain(&self, error: ExecutionError) -> EvalError {
        // To the interpreter, a variable whose plan failed is undeclared. It may add the fields that follow.
        if let ExecutionError::UndeclaredReference(name) = &error
            && let Some(number) = name.split('.').next().and_then(|name| number_of(name, '$'))
            && let Some(Err(cause)) = self.converted.get(number).and_then(OnceLock::get)
        {
            return cause.clone();
        }
        let read = self.program.plans.iter().zip(&self.converted).filter_map(|(plan, converted)| {
            let type_name = converted.get()?.as_ref().ok()?.get_type().name();
            Some((plan, plan.eval(self.scope).ok()?, type_name))
        });
        explain::interpreter_error(error, read.collect())
    }
}
