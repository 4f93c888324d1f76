//! From CEL text to a [`Plan`], refusing every name that refers to nothing.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, EntryExpr, Expr as Node, LiteralValue, MapExpr, operators};

use super::functions::{self, Function};
use super::interpret::Program;
use super::library::ENV;
use super::path::{MESSAGE_FIELDS, RESPONSE_FIELDS, Segment};
use super::pattern::Pattern;
use super::tree::{children, deeper_than, operands, text_literal};
use super::{Expr, Path, Plan, Root, macros};
use crate::rules::record::Fields;
use crate::rules::spec::suggest;
use crate::rules::value::{NULL, Value};

const MAX_SOURCE_BYTES: usize = 16 * 1024;
/// Evaluation recurses, so this bounds the stack.
const MAX_TREE_DEPTH: usize = 100;
const TYPE_NAMES: [&str; 11] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "optional_type", "string", "type", "uint"];
const NAMESPACES: [&str; 8] = ["base64", "cel", "json", "lists", "math", "optional", "regex", "strings"];

/// Compiles the expressions of one set of rules, and gathers the fields that they read.
#[derive(Default)]
pub struct Compiler {
    pub fields: Fields,
    pub call_names: Vec<String>,
}

impl Compiler {
    /// `roots` are the variables that the expression may use.
    pub fn compile(&mut self, source: &str, roots: &[Root]) -> Result<Expr, String> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("the expression is longer than {MAX_SOURCE_BYTES} bytes"));
        }
        let parser = cel::parser::PrattParser::new().enable_optional_syntax(true).enable_ident_escape_syntax(true);
        let mut tree = parser.max_recursion_depth(32).parse(source).map_err(|errors| match errors.errors.first() {
            _ if source.contains("{{") => "not a CEL expression: `{{...}}` is for templates, so leave it out".into(),
            Some(error) => format!("not a CEL expression: {} (column {})", error.msg, error.pos.1),
            None => "not a CEL expression".into(),
        })?;
        check_depth(&mut tree)?;
        macros::expand(&mut tree)?;
        check_depth(&mut tree)?;
        let mut walk = Walk { compiler: self, roots, reads: Vec::new(), bound: Vec::new() };
        let plan = walk.plan(&tree)?;
        Ok(Expr { plan, reads: walk.reads })
    }

    /// A `watch` entry: field names joined by dots.
    pub fn watched(&mut self, dotted: &str) -> Result<Path, String> {
        if dotted.split('.').any(str::is_empty) {
            return Err(format!("`{dotted}` is not a path: write field names joined by dots"));
        }
        if let Some(rest) = dotted.strip_prefix("record.") {
            return Err(format!("`watch` lists the record's fields, not expressions: write `{rest}`"));
        }
        self.path(Root::Record, dotted.split('.').map(|name| Segment::Field(name.into())).collect())
    }

    fn path(&mut self, root: Root, segments: Vec<Segment>) -> Result<Path, String> {
        let mut path = Path { root, segments, slot: None };
        let Some(name) = path.first_field() else { return Ok(path) };
        let among = |valid: &[&str]| {
            let unknown = || format!("`{}` has no `{name}`: {}", root.name(), suggest(name, valid.iter().copied()));
            valid.iter().position(|known| *known == name).ok_or_else(unknown)
        };
        path.slot = Some(match root {
            Root::Record | Root::Previous => self.fields.add(name),
            Root::Message => among(&MESSAGE_FIELDS)?,
            Root::Response => among(&RESPONSE_FIELDS)?,
            Root::Calls => among(&self.call_names.iter().map(String::as_str).collect::<Vec<_>>())?,
            Root::Item => return Ok(path),
            Root::Key | Root::Items | Root::Index => return Err(format!("`{}` has no fields", root.name())),
        });
        Ok(path)
    }
}

struct Walk<'a> {
    compiler: &'a mut Compiler,
    roots: &'a [Root],
    reads: Vec<Path>,
    /// The variables of the comprehensions around the node in hand.
    bound: Vec<String>,
}

impl Walk<'_> {
    fn plan(&mut self, tree: &IdedExpr) -> Result<Plan, String> {
        if let Some((root, segments)) = self.spell(tree) {
            return self.read(root, segments).map(Plan::Path);
        }
        if let Some(value) = constant(tree) {
            return Ok(Plan::Constant(value));
        }
        match &tree.expr {
            // These three pass their parts on as they are, so any expression can be a part.
            Node::Call(call) if call.func_name == operators::CONDITIONAL => Ok(Plan::If(self.plan_operands(call)?)),
            Node::List(list) if list.optional_indices.is_empty() => self.plan_each(&list.elements).map(Plan::List),
            Node::Map(map) if named_members(map).is_some() => {
                let mut planned: Vec<(String, Plan)> = Vec::new();
                for (name, value) in named_members(map).into_iter().flatten() {
                    if planned.iter().any(|(earlier, _)| earlier == name) {
                        return Err(format!("the map names `{name}` twice"));
                    }
                    planned.push((name.into(), self.plan(value)?));
                }
                Ok(Plan::Object(planned))
            }
            Node::Select(select) if self.is_direct(tree) => {
                let segment = Segment::Field(select.field.clone());
                let selection = match self.spell(&select.operand) {
                    Some((root, segments)) => Plan::Path(self.read(root, [segments, vec![segment]].concat())?),
                    None => match self.plan(&select.operand)? {
                        Plan::Select(base, segments) => Plan::Select(base, [segments, vec![segment]].concat()),
                        base => Plan::Select(Box::new(base), vec![segment]),
                    },
                };
                Ok(if select.test { Plan::Has(Box::new(selection)) } else { selection })
            }
            Node::Call(call) if self.is_direct(tree) => self.plan_call(call),
            _ => {
                let (mut tree, mut variables) = (tree.clone(), Vec::new());
                self.hoist(&mut tree, &mut variables)?;
                Ok(Plan::Interpreted(Box::new(Program::new(tree, variables)?)))
            }
        }
    }

    fn plan_each<'t>(&mut self, trees: impl IntoIterator<Item = &'t IdedExpr>) -> Result<Vec<Plan>, String> {
        trees.into_iter().map(|tree| self.plan(tree)).collect()
    }

    fn plan_operands<const N: usize>(&mut self, call: &CallExpr) -> Result<Box<[Plan; N]>, String> {
        self.plan_each(operands(call))?.try_into().map_err(|_| format!("malformed `{}`", call.func_name))
    }

    fn plan_call(&mut self, call: &CallExpr) -> Result<Plan, String> {
        let (name, operands) = (call.func_name.as_str(), operands(call));
        Ok(match name {
            operators::LOGICAL_NOT => Plan::Not(Box::new(self.plan(operands[0])?)),
            operators::LOGICAL_AND | operators::LOGICAL_OR => {
                Plan::Logic { sides: self.plan_operands(call)?, decisive: name == operators::LOGICAL_OR }
            }
            _ if self.is_exact_comparison(call) => {
                Plan::Equal { sides: self.plan_operands(call)?, expected: name == operators::EQUALS }
            }
            "matches" => {
                let pattern = Pattern::compile(text_literal(operands[1]).unwrap_or_default())?;
                Plan::Matches(Box::new(self.plan(operands[0])?), pattern)
            }
            _ => {
                let function = direct_function(call).ok_or_else(|| format!("malformed `{name}`"))?;
                let mut plans = self.plan_each(operands.iter().copied())?;
                // The list in `x in ['a', 'b']` is built once.
                if let (operators::IN, Some(Node::List(list))) = (name, operands.get(1).map(|list| &list.expr))
                    && let Some(constants) = list.elements.iter().map(constant).collect()
                {
                    plans[1] = Plan::Constant(Value::list(constants));
                }
                Plan::Call(function, plans)
            }
        })
    }

    /// Whether `tree` needs no interpreter. Its value then has the same type as a [`Value`] as it has in CEL, which
    /// is not so for a `uint`, a time or an optional.
    fn is_direct(&self, tree: &IdedExpr) -> bool {
        match &tree.expr {
            Node::Literal(literal) => !matches!(literal, LiteralValue::UInt(_)) && constant(tree).is_some(),
            Node::Ident(_) => self.spell(tree).is_some(),
            Node::Select(select) => self.is_direct(&select.operand),
            Node::List(list) => {
                list.optional_indices.is_empty() && list.elements.iter().all(|part| self.is_direct(part))
            }
            Node::Map(map) => named_members(map).is_some_and(|members| members.iter().all(|(_, v)| self.is_direct(v))),
            Node::Call(call) if self.is_exact_comparison(call) => true,
            Node::Call(call) => {
                let has_form = match (call.func_name.as_str(), operands(call).as_slice()) {
                    (operators::CONDITIONAL | operators::LOGICAL_NOT, _) => true,
                    (operators::LOGICAL_AND | operators::LOGICAL_OR, _) => true,
                    (operators::ADD, _) => self.is_string(tree),
                    ("matches", [_, pattern]) => text_literal(pattern).is_some(),
                    _ => direct_function(call).is_some(),
                };
                has_form && operands(call).into_iter().all(|operand| self.is_direct(operand))
            }
            _ => false,
        }
    }

    /// `==` or `!=` between paths and constants, other than doubles.
    fn is_exact_comparison(&self, call: &CallExpr) -> bool {
        let is_exact = |side: &IdedExpr| match &side.expr {
            Node::Literal(literal) => !matches!(literal, LiteralValue::Double(_) | LiteralValue::Bytes(_)),
            _ => self.spell(side).is_some(),
        };
        [operators::EQUALS, operators::NOT_EQUALS].contains(&call.func_name.as_str()) && call.args.iter().all(is_exact)
    }

    /// Whether `tree` gives a string, if it gives anything.
    fn is_string(&self, tree: &IdedExpr) -> bool {
        match &tree.expr {
            Node::Call(call) if call.func_name == operators::ADD => call.args.iter().any(|side| self.is_string(side)),
            _ => text_literal(tree).is_some() || matches!(self.spell(tree), Some((Root::Key, _))),
        }
    }

    /// The path that `tree` spells from one of our variables, if it is one.
    fn spell(&self, tree: &IdedExpr) -> Option<(Root, Vec<Segment>)> {
        let (operand, segment) = match &tree.expr {
            Node::Ident(name) if !self.bound.contains(name) => {
                return self.roots.iter().find(|root| root.name() == name).map(|&root| (root, Vec::new()));
            }
            Node::Select(select) if !select.test => (&*select.operand, Segment::Field(select.field.clone())),
            Node::Call(call) if call.func_name == operators::INDEX => match &call.args.get(1)?.expr {
                Node::Literal(LiteralValue::Int(index)) => {
                    (&call.args[0], Segment::Index((*index.inner()).try_into().ok()?))
                }
                _ => (&call.args[0], Segment::Field(text_literal(&call.args[1])?.into())),
            },
            _ => return None,
        };
        let (root, mut segments) = self.spell(operand)?;
        segments.push(segment);
        Some((root, segments))
    }

    fn read(&mut self, root: Root, segments: Vec<Segment>) -> Result<Path, String> {
        let path = self.compiler.path(root, segments)?;
        self.reads.push(path.clone());
        Ok(path)
    }

    /// Replaces each part that needs no interpreter with a numbered variable, and checks all other names.
    fn hoist(&mut self, tree: &mut IdedExpr, variables: &mut Vec<Plan>) -> Result<(), String> {
        if matches!(tree.expr, Node::Literal(_)) || is_time_type(tree) {
            return Ok(());
        }
        // The interpreter builds a list or a map faster than it would convert ours.
        if !matches!(tree.expr, Node::List(_) | Node::Map(_)) && self.is_direct(tree) {
            variables.push(self.plan(tree)?);
            tree.expr = Node::Ident(format!("${}", variables.len() - 1));
            return Ok(());
        }
        match &mut tree.expr {
            Node::Ident(name) if !self.bound.contains(name) && !TYPE_NAMES.contains(&name.as_str()) => {
                let valid = self.roots.iter().map(|root| root.name());
                return Err(format!("`{name}` is not a variable here: {}", suggest(name, valid)));
            }
            Node::Struct(_) => return Err("message literals are not supported".into()),
            Node::Call(call) => self.check_function(call)?,
            Node::Comprehension(each) => {
                self.hoist(&mut each.iter_range, variables)?;
                self.hoist(&mut each.accu_init, variables)?;
                let outer = self.bound.len();
                self.bound
                    .extend([each.iter_var.clone(), each.accu_var.clone()].into_iter().chain(each.iter_var2.clone()));
                for part in [&mut each.loop_cond, &mut each.loop_step, &mut each.result] {
                    self.hoist(part, variables)?;
                }
                self.bound.truncate(outer);
                return Ok(());
            }
            _ => {}
        }
        children(tree).into_iter().try_for_each(|child| self.hoist(child, variables))
    }

    fn check_function(&self, call: &CallExpr) -> Result<(), String> {
        let name = call.func_name.as_str();
        if let Some(Node::Ident(namespace)) = call.target.as_ref().map(|target| &target.expr)
            && NAMESPACES.contains(&namespace.as_str())
            && !self.bound.contains(namespace)
        {
            return Err(format!("there is no function `{namespace}.{name}`"));
        }
        if name.starts_with(char::is_alphabetic) && ENV.function(name).is_none() {
            return Err(format!("there is no function `{name}`"));
        }
        match functions::OWN.iter().find(|own| own.name == name) {
            Some(own) if direct_function(call).is_none() => Err(format!("{}, all in its brackets", own.usage())),
            _ => Ok(()),
        }
    }
}

fn check_depth(tree: &mut IdedExpr) -> Result<(), String> {
    if deeper_than(tree, MAX_TREE_DEPTH) {
        return Err(format!("the expression chains or nests more than {MAX_TREE_DEPTH} operations"));
    }
    Ok(())
}

fn direct_function(call: &CallExpr) -> Option<&'static Function> {
    Function::find(&call.func_name, call.target.is_some(), operands(call).len())
}

/// The members of a map whose keys are all constant strings.
fn named_members(map: &MapExpr) -> Option<Vec<(&str, &IdedExpr)>> {
    let members = map.entries.iter().map(|entry| match &entry.expr {
        EntryExpr::MapEntry(entry) if !entry.optional => Some((text_literal(&entry.key)?, &entry.value)),
        _ => None,
    });
    members.collect()
}

/// `google.protobuf.Timestamp` or `google.protobuf.Duration`, which is what `type` gives for a time.
fn is_time_type(tree: &IdedExpr) -> bool {
    let Node::Select(name) = &tree.expr else { return false };
    let Node::Select(package) = &name.operand.expr else { return false };
    let Node::Ident(first) = &package.operand.expr else { return false };
    matches!((&**first, &*package.field, &*name.field), ("google", "protobuf", "Timestamp" | "Duration"))
}

fn constant(tree: &IdedExpr) -> Option<Value<'static>> {
    let Node::Literal(literal) = &tree.expr else { return None };
    Some(match literal {
        LiteralValue::Null => NULL,
        LiteralValue::Boolean(value) => Value::bool(*value.inner()),
        LiteralValue::Int(value) => Value::Json(value.inner().to_string().into()),
        LiteralValue::UInt(value) => Value::Json(value.inner().to_string().into()),
        LiteralValue::Double(value) => Value::Json(serde_json::Number::from_f64(*value.inner())?.to_string().into()),
        LiteralValue::String(text) => Value::Text(text.inner().to_owned().into()),
        LiteralValue::Bytes(bytes) => Value::Bytes(bytes.inner().to_vec().into()),
    })
}
