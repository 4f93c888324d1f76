//! The bridge to the CEL interpreter: values in, values out, and errors that a user can act on.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, OnceLock};

use cel::common::types::{
    self, CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt,
};
use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use cel::objects::OptionalValue;
use cel::{Context, Env, ExecutionError, IdedExpr, RuntimeOptions, extensions};
use chrono::SecondsFormat;

use super::{EvalError, Plan, Scope, meter};
use crate::rules::json;
use crate::rules::value::{NULL, Value};

const MAX_ITERATIONS: u64 = 100_000;

pub(super) static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    let declared = [
        env.add_extension(extensions::strings),
        env.add_extension(extensions::math),
        env.add_extension(extensions::encoders),
        env.add_extension(meter::declare),
        env.add_overload("float32le", "float32le", vec![types::LIST_TYPE], float32le),
    ];
    declared.into_iter().collect::<Result<(), _>>().expect("the functions have distinct names");
    Arc::new(env)
});

pub(super) fn eval(tree: &IdedExpr, plans: &[Plan], scope: &Scope<'_>) -> Result<Value<'static>, EvalError> {
    let variables = Variables { plans, scope, converted: plans.iter().map(|_| OnceLock::new()).collect() };
    let mut context = Context::with_env(ENV.clone());
    context.set_variable_resolver(&variables);
    meter::reset();
    let value = context.resolve(tree).map_err(|error| variables.explain(error))?;
    Output { variables: &variables, spellings: None }.convert(&value)
}

/// `None` if the variable's plan failed.
type Converted = OnceLock<Option<Box<dyn Val>>>;

/// Converts each variable when the interpreter first asks for it.
struct Variables<'a> {
    plans: &'a [Plan],
    scope: &'a Scope<'a>,
    converted: smallvec::SmallVec<[Converted; 4]>,
}

fn number_of(variable: &str) -> Option<usize> {
    variable.strip_prefix('$')?.parse().ok()
}

impl VariableResolver for Variables<'_> {
    fn resolve<'b>(&'b self, variable: &str) -> Option<CowVal<'b, 'b>> {
        let number = number_of(variable)?;
        let convert = || Some(to_cel(&self.plans[number].eval(self.scope).ok()?));
        self.converted.get(number)?.get_or_init(convert).as_ref().map(|value| CowVal::Borrowed(value.as_ref()))
    }
}

impl Variables<'_> {
    fn explain(&self, error: ExecutionError) -> EvalError {
        let mixes = |types: &[String]| ["int", "double"].iter().all(|name| types.iter().any(|found| found == name));
        let hint = match &error {
            // To the interpreter, a variable whose plan failed is undeclared.
            ExecutionError::UndeclaredReference(name) => {
                match number_of(name).and_then(|number| self.plans.get(number)?.eval(self.scope).err()) {
                    Some(cause) => return cause,
                    None => false,
                }
            }
            ExecutionError::Interrupted => {
                return EvalError::Other("the expression builds or scans too much data".into());
            }
            ExecutionError::NoSuchKey(name) => return EvalError::Missing(name.to_string()),
            ExecutionError::NoSuchOverload(overload) => mixes(overload.argument_types()),
            ExecutionError::UnsupportedBinaryOperator(_, a, b) => {
                use cel::Value::{Float, Int};
                matches!((a, b), (Int(_), Float(_)) | (Float(_), Int(_)))
            }
            _ => false,
        };
        let mut text: String = error.to_string().chars().take(300).collect();
        if hint {
            text.push_str("; CEL does not mix int and double: write `double(...)` around the int");
        }
        EvalError::Other(text)
    }
}

fn to_cel(value: &Value<'_>) -> Box<dyn Val> {
    match value {
        Value::Json(json) => from_json(json),
        Value::Text(text) => Box::new(CelString::from(String::from(&**text))),
        Value::Bytes(bytes) => Box::new(CelBytes::from(bytes.to_vec())),
        Value::List(items) => Box::new(CelList::from(items.iter().map(to_cel).collect::<Vec<_>>())),
        Value::Object(members) => {
            let members = members.iter().map(|(name, value)| (CelMapKey::from(name.clone()), to_cel(value)));
            Box::new(CelMap::from(members.collect::<HashMap<_, _>>()))
        }
    }
}

fn from_json(text: &str) -> Box<dyn Val> {
    match text.as_bytes().first() {
        Some(b'"') => Box::new(CelString::from(json::unquote(text).into_owned())),
        Some(b'[') => Box::new(CelList::from(json::children(text).map(from_json).collect::<Vec<_>>())),
        Some(b'{') => {
            let member = |(name, value)| (CelMapKey::from(json::unquote(name).into_owned()), from_json(value));
            Box::new(CelMap::from(json::members(text).map(member).collect::<HashMap<_, _>>()))
        }
        Some(b't' | b'f') => Box::new(CelBool::from(text == "true")),
        Some(b'n') => Box::new(CelNull),
        _ => match (text.parse::<i64>(), text.parse::<u64>()) {
            (Ok(int), _) => Box::new(CelInt::from(int)),
            (_, Ok(uint)) => Box::new(CelUInt::from(uint)),
            _ => Box::new(CelDouble::from(text.parse().unwrap_or(f64::NAN))),
        },
    }
}

struct Output<'a> {
    variables: &'a Variables<'a>,
    /// How the variables spell each double, so that one which passes through keeps its digits. `None` where
    /// different numbers became the same double.
    spellings: Option<HashMap<u64, Option<String>>>,
}

impl Output<'_> {
    fn convert(&mut self, value: &cel::Value) -> Result<Value<'static>, EvalError> {
        use cel::Value as Cel;
        let json = match value {
            Cel::Null => return Ok(NULL),
            Cel::Bool(value) => return Ok(Value::bool(*value)),
            Cel::String(text) => return Ok(Value::Text(text.to_string().into())),
            Cel::Bytes(bytes) => return Ok(Value::Bytes(bytes.to_vec().into())),
            Cel::Timestamp(time) => return Ok(Value::Text(time.to_rfc3339_opts(SecondsFormat::AutoSi, true).into())),
            Cel::Duration(span) => return Ok(Value::Text(format!("{}s", span.as_seconds_f64()).into())),
            Cel::Int(int) => int.to_string(),
            Cel::UInt(uint) => uint.to_string(),
            Cel::Float(double) => self.spell(*double)?,
            Cel::List(elements) => {
                let elements = elements.iter().map(|element| self.convert(element));
                return Ok(Value::packed_list(&elements.collect::<Result<Vec<_>, _>>()?));
            }
            Cel::Map(map) => {
                // Sorted, since the interpreter's maps have no order and equal values must be equal text.
                let mut members: Vec<_> = map.map.iter().map(|(name, value)| (name.to_string(), value)).collect();
                members.sort_by(|a, b| a.0.cmp(&b.0));
                let members = members.into_iter().map(|(name, value)| Ok((name, self.convert(value)?)));
                return Ok(Value::object(&members.collect::<Result<Vec<_>, EvalError>>()?));
            }
            other => {
                let optional = <&OptionalValue>::try_from(other);
                let optional =
                    optional.map_err(|_| EvalError::Other(format!("a {} has no JSON form", other.type_of())))?;
                return optional.value().map_or(Ok(NULL), |value| self.convert(value));
            }
        };
        Ok(Value::Json(json.into()))
    }

    fn spell(&mut self, double: f64) -> Result<String, EvalError> {
        let Variables { plans, scope, .. } = self.variables;
        let spellings = self.spellings.get_or_insert_with(|| {
            let mut spellings = HashMap::new();
            for plan in *plans {
                if let Ok(value) = plan.eval(scope) {
                    gather_spellings(&value.to_json(), &mut spellings);
                }
            }
            spellings
        });
        match spellings.get(&double.to_bits()) {
            Some(Some(spelling)) => Ok(spelling.clone()),
            Some(None) => {
                Err(EvalError::Other(format!("two numbers near {double} are too long for CEL to tell apart")))
            }
            None => (serde_json::Number::from_f64(double).map(|number| number.to_string()))
                .ok_or_else(|| EvalError::Other(format!("{double} has no JSON form"))),
        }
    }
}

fn gather_spellings(text: &str, spellings: &mut HashMap<u64, Option<String>>) {
    if text.starts_with(['{', '[']) {
        json::children(text).for_each(|child| gather_spellings(child, spellings));
    } else if let (Err(_), Ok(double)) = (text.parse::<i64>(), text.parse::<f64>()) {
        let known = spellings.entry(double.to_bits()).or_insert_with(|| Some(text.into()));
        known.take_if(|known| known != text && json::digest(known) != json::digest(text));
    }
}

/// A list of numbers as little-endian 32-bit floats, which is what a Redis vector field holds.
fn float32le<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
    let wrong = || ExecutionError::function_error("float32le", "expected a list of numbers");
    let list = arguments.first().and_then(|list| list.downcast_ref::<CelList>()).ok_or_else(wrong)?;
    let mut bytes = Vec::with_capacity(list.inner().len() * 4);
    for element in list.inner() {
        let double = element.downcast_ref::<CelDouble>().map(|double| *double.inner() as f32);
        let number = double.or_else(|| element.downcast_ref::<CelInt>().map(|int| *int.inner() as f32));
        bytes.extend(number.ok_or_else(wrong)?.to_le_bytes());
    }
    Ok(CowVal::owned(CelBytes::from(bytes)))
}
