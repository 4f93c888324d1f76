//! The functions that the interpreter knows: the cel crate's, and ours.

use std::ops::RangeInclusive;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, LazyLock};

use cel::common::types::{self, CelBytes, CelDouble, CelInt, CelList, CelOptional, CelUInt};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError, RuntimeOptions, extensions};

use super::functions::{self, Fault, Function};
use super::{conform, convert, meter, pattern};

const MAX_ITERATIONS: u64 = 100_000;

pub(super) type Arguments<'b, 'v> = Vec<CowVal<'b, 'v>>;
pub(super) type Returned<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

pub(super) static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    let parts = [
        extensions::strings,
        extensions::math,
        extensions::encoders,
        extensions::lists,
        conform::declare,
        meter::declare,
        pattern::declare,
        declare,
    ];
    parts.into_iter().try_for_each(|part| env.add_extension(part)).expect("the functions have distinct names");
    Arc::new(env)
});

fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    for function in &functions::OWN {
        match function.name {
            "float32le" => declare_untyped(env, function.name, 1..=1, float32le)?,
            name => declare_untyped(env, name, function.arity.clone(), |arguments| call_own(function, arguments))?,
        }
    }
    env.add_member_overload("first", "first", types::LIST_TYPE, vec![], |list| end_of(&list, false))?;
    env.add_member_overload("last", "last", types::LIST_TYPE, vec![], |list| end_of(&list, true))
}

/// Declares a function that checks its arguments' types itself.
pub(super) fn declare_untyped<F>(
    env: &mut Env,
    name: &str,
    mut arity: RangeInclusive<usize>,
    function: F,
) -> Result<(), DeclarationError>
where
    F: for<'b, 'v> Fn(Arguments<'b, 'v>) -> Returned<'b, 'v>
        + Copy
        + Send
        + Sync
        + UnwindSafe
        + RefUnwindSafe
        + 'static,
{
    arity.try_for_each(|count| {
        let any: Vec<_> = (0..count).map(|_| types::DYN_TYPE).collect();
        env.add_overload_with(name, &format!("{name}/{count}"), any, function)
    })
}

pub(super) fn wrong_types(function: &str, arguments: &[CowVal<'_, '_>]) -> ExecutionError {
    ExecutionError::no_such_overload(function, arguments.iter().map(|value| value.get_type().name().into()).collect())
}

fn call_own<'b, 'v>(function: &Function, arguments: Arguments<'b, 'v>) -> Returned<'b, 'v> {
    let invalid = |cause| ExecutionError::function_error(function.name, cause);
    let values = arguments.iter().map(|value| convert::from_cel(&value.as_ref().try_into()?).map_err(invalid));
    match (function.apply)(&values.collect::<Result<Vec<_>, _>>()?) {
        Ok(value) => Ok(CowVal::Owned(convert::to_cel(value))),
        Err(Fault::Types) => Err(wrong_types(function.name, &arguments)),
        Err(Fault::NoSuchKey(name)) => Err(ExecutionError::no_such_key(&name)),
        Err(Fault::Invalid(cause)) => Err(invalid(cause)),
        Err(Fault::TooMuch) => Err(meter::TooMuch.into()),
    }
}

/// The interpreter has parsed the numbers already, so they are not printed for [`super::vector`] to parse again.
fn float32le<'b, 'v>(arguments: Arguments<'b, 'v>) -> Returned<'b, 'v> {
    let list = arguments[0].downcast_ref::<CelList>().ok_or_else(|| wrong_types("float32le", &arguments))?;
    let mut bytes = Vec::with_capacity(list.inner().len() * 4);
    for element in list.inner() {
        let float = (element.downcast_ref::<CelDouble>().map(|double| *double.inner() as f32))
            .or_else(|| element.downcast_ref::<CelInt>().map(|int| *int.inner() as f32))
            .or_else(|| element.downcast_ref::<CelUInt>().map(|uint| *uint.inner() as f32))
            .ok_or_else(|| ExecutionError::function_error("float32le", "expected a list of numbers"))?;
        bytes.extend(float.to_le_bytes());
    }
    Ok(CowVal::owned(CelBytes::from(bytes)))
}

fn end_of<'b, 'v>(arguments: &[CowVal<'b, 'v>], is_last: bool) -> Returned<'b, 'v> {
    let list: &[Box<dyn Val + 'v>] = arguments[0].downcast_ref::<CelList>().map_or(&[], |list| list.inner());
    let element = if is_last { list.last() } else { list.first() };
    Ok(CowVal::owned(element.map_or_else(CelOptional::none, |element| CelOptional::of(element.clone_as_boxed()))))
}
