//! From CEL text to a [`Plan`], refusing every name that refers to nothing.

use cel::IdedExpr;
use cel::common::ast::{EntryExpr, Expr as Node, LiteralValue, operators};

use super::interpret::ENV;
use super::path::{MESSAGE_FIELDS, RESPONSE_FIELDS, Segment};
use super::{Expr, Path, Plan, Root, meter};
use crate::rules::record::Fields;
use crate::rules::spec::suggest;
use crate::rules::value::{NULL, Value};

const MAX_SOURCE_BYTES: usize = 16 * 1024;
/// Evaluation recurses, so this bounds the stack.
const MAX_TREE_DEPTH: usize = 100;
const TYPE_NAMES: [&str; 10] = ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];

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
        if deeper_than(&mut tree, MAX_TREE_DEPTH) {
            return Err(format!("the expression chains or nests more than {MAX_TREE_DEPTH} operations"));
        }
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
        if let Some(plan) = self.leaf(tree)? {
            return Ok(plan);
        }
        match &tree.expr {
            Node::Call(call) if call.func_name == operators::CONDITIONAL => {
                let [test, then, otherwise] = call.args.as_slice() else { return Err("malformed `?:`".into()) };
                return Ok(Plan::If(Box::new([self.plan(test)?, self.plan(then)?, self.plan(otherwise)?])));
            }
            Node::List(list) if list.optional_indices.is_empty() => {
                return list
                    .elements
                    .iter()
                    .map(|element| self.plan(element))
                    .collect::<Result<_, _>>()
                    .map(Plan::List);
            }
            Node::Map(map) => {
                let members = map.entries.iter().map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) if !entry.optional => Some((text_literal(&entry.key)?, &entry.value)),
                    _ => None,
                });
                if let Some(members) = members.collect::<Option<Vec<_>>>() {
                    let mut planned: Vec<(String, Plan)> = Vec::new();
                    for (name, value) in members {
                        if planned.iter().any(|(earlier, _)| earlier == name) {
                            return Err(format!("the map names `{name}` twice"));
                        }
                        planned.push((name.into(), self.plan(value)?));
                    }
                    return Ok(Plan::Object(planned));
                }
            }
            _ => {}
        }
        let (mut tree, mut variables) = (tree.clone(), Vec::new());
        self.hoist(&mut tree, &mut variables)?;
        meter::install(&mut tree);
        Ok(Plan::Interpreted(Box::new(tree), variables))
    }

    /// A constant, a path, a presence test, or a comparison of two constants or paths.
    fn leaf(&mut self, tree: &IdedExpr) -> Result<Option<Plan>, String> {
        Ok(match &tree.expr {
            Node::Select(select) if select.test => match self.spell(&select.operand) {
                Some((root, mut segments)) => {
                    segments.push(Segment::Field(select.field.clone()));
                    Some(Plan::Has(self.read(root, segments)?))
                }
                None => None,
            },
            Node::Call(call) if [operators::EQUALS, operators::NOT_EQUALS].contains(&call.func_name.as_str()) => {
                match call.args.as_slice() {
                    [a, b] if [a, b].iter().all(|side| constant(side).is_some() || self.spell(side).is_some()) => {
                        let sides = Box::new([self.plan(a)?, self.plan(b)?]);
                        Some(Plan::Equal { sides, expected: call.func_name == operators::EQUALS })
                    }
                    _ => None,
                }
            }
            _ => match self.spell(tree) {
                Some((root, segments)) => Some(Plan::Path(self.read(root, segments)?)),
                None => constant(tree).map(Plan::Constant),
            },
        })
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

    /// Replaces each leaf that reads our variables with a numbered one, and checks all other names.
    fn hoist(&mut self, tree: &mut IdedExpr, variables: &mut Vec<Plan>) -> Result<(), String> {
        if matches!(tree.expr, Node::Literal(_)) {
            return Ok(());
        }
        if let Some(plan) = self.leaf(tree)? {
            tree.expr = Node::Ident(format!("${}", variables.len()));
            variables.push(plan);
            return Ok(());
        }
        match &mut tree.expr {
            Node::Ident(name) if !self.bound.contains(name) && !TYPE_NAMES.contains(&name.as_str()) => {
                let valid = self.roots.iter().map(|root| root.name());
                return Err(format!("`{name}` is not a variable here: {}", suggest(name, valid)));
            }
            Node::Struct(_) => return Err("message literals are not supported".into()),
            Node::Call(call) => {
                if let Some(Node::Ident(namespace)) = call.target.as_ref().map(|target| &target.expr)
                    && ENV.function(&format!("{namespace}.{}", call.func_name)).is_some()
                {
                    return call.args.iter_mut().try_for_each(|argument| self.hoist(argument, variables));
                }
                let is_named = call.func_name.starts_with(char::is_alphabetic) && !call.func_name.contains('@');
                if is_named && ENV.function(&call.func_name).is_none() {
                    return Err(format!("there is no function `{}`", call.func_name));
                }
            }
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
}

/// Doubles and bytes are left to the interpreter, which knows how they compare and print.
fn constant(tree: &IdedExpr) -> Option<Value<'static>> {
    let Node::Literal(literal) = &tree.expr else { return None };
    match literal {
        LiteralValue::Null => Some(NULL),
        LiteralValue::Boolean(value) => Some(Value::bool(*value.inner())),
        LiteralValue::Int(value) => Some(Value::Json(value.inner().to_string().into())),
        LiteralValue::UInt(value) => Some(Value::Json(value.inner().to_string().into())),
        LiteralValue::String(text) => Some(Value::Text(text.inner().to_owned().into())),
        LiteralValue::Double(_) | LiteralValue::Bytes(_) => None,
    }
}

fn text_literal(tree: &IdedExpr) -> Option<&str> {
    if let Node::Literal(LiteralValue::String(text)) = &tree.expr { Some(text.inner()) } else { None }
}

fn deeper_than(tree: &mut IdedExpr, depth: usize) -> bool {
    depth == 0 || children(tree).into_iter().any(|child| deeper_than(child, depth - 1))
}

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
