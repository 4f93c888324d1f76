//! Regular expressions: `matches`, and the `regex` extension as cel-go defines it.

mod syntax;

use std::any::Any;
use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use cel::common::ast::Expr as Node;
use cel::common::types::{CelBool, CelInt, CelList, CelOptional, CelString, Type};
use cel::common::value::{CowVal, StaticVal, Val};
use cel::{DeclarationError, Env, ExecutionError, IdedExpr};
use lru::LruCache;
use regex::{Captures, Regex, RegexBuilder};

use super::library::{Arguments, Returned, declare_untyped, wrong_types};
use super::meter;
use super::tree::{self, children, text_literal};

const RECENT_PATTERNS: NonZeroUsize = NonZeroUsize::new(16).unwrap();
/// What each byte of a computed pattern is charged. It is the same when the pattern is among the recent ones, so that
/// an outcome never depends on earlier records.
const COMPUTED_COST_BYTES: usize = 32;

thread_local! {
    static RECENT: RefCell<LruCache<String, Pattern>> = RefCell::new(LruCache::new(RECENT_PATTERNS));
}

/// A compiled pattern, which the interpreter can pass around as a value.
#[derive(Debug, Clone)]
pub(super) struct Pattern(Arc<Regex>);

impl Pattern {
    pub fn compile(source: &str) -> Result<Self, String> {
        let compiled = RegexBuilder::new(&syntax::from_re2(source)).octal(true).build();
        compiled.map(|regex| Self(Arc::new(regex))).map_err(|error| {
            // The lines before the last one quote the translated pattern.
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!("`{source:.100}` is not a regular expression: {cause}")
        })
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.0.is_match(text)
    }
}

impl Val for Pattern {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        static TYPE: LazyLock<Type> = LazyLock::new(|| Type::new_opaque_type("a pattern"));
        &TYPE
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl StaticVal for Pattern {}

/// Compiles each constant pattern of `tree`, and leaves a variable `#0`, `#1`, ... in its place.
pub(super) fn hoist(tree: &mut IdedExpr, patterns: &mut Vec<Pattern>) -> Result<(), String> {
    if let Node::Call(call) = &mut tree.expr {
        if call.func_name == "matches" {
            call.func_name.insert(0, '@');
            call.args.splice(..0, call.target.take().map(|target| *target));
        }
        if (call.func_name == "@matches" || call.func_name.starts_with("regex."))
            && let Some(source) = call.args.get(1).and_then(text_literal)
        {
            patterns.push(Pattern::compile(source)?);
            call.args[1] = tree::variable(&format!("#{}", patterns.len() - 1));
        }
    }
    children(tree).into_iter().try_for_each(|child| hoist(child, patterns))
}

pub(super) fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    declare_untyped(env, "@matches", 2..=2, |arguments| {
        let (text, pattern) = text_and_pattern("matches", &arguments)?;
        Ok(CowVal::owned(CelBool::from(pattern.is_match(text))))
    })?;
    declare_untyped(env, "regex.extract", 2..=2, |arguments| {
        let (text, pattern) = text_and_pattern("regex.extract", &arguments)?;
        let found = extractions("regex.extract", text, &pattern)?.next().flatten();
        Ok(CowVal::owned(found.map_or_else(CelOptional::none, |found| CelOptional::of(string(found)))))
    })?;
    declare_untyped(env, "regex.extractAll", 2..=2, |arguments| {
        let (text, pattern) = text_and_pattern("regex.extractAll", &arguments)?;
        let mut all = Vec::new();
        for found in extractions("regex.extractAll", text, &pattern)?.flatten() {
            meter::spend(meter::ELEMENT_BYTES + found.len())?;
            all.push(string(found));
        }
        Ok(CowVal::owned(CelList::from(all)))
    })?;
    declare_untyped(env, "regex.replace", 3..=4, replace)
}

fn string<'v>(text: &str) -> Box<dyn Val + 'v> {
    Box::new(CelString::from(text.to_owned()))
}

fn text_and_pattern<'a>(function: &str, arguments: &'a [CowVal<'_, '_>]) -> Result<(&'a str, Pattern), ExecutionError> {
    let text = |index: usize| {
        arguments[index]
            .downcast_ref::<CelString>()
            .map(CelString::inner)
            .ok_or_else(|| wrong_types(function, arguments))
    };
    if let Some(constant) = arguments[1].downcast_ref::<Pattern>() {
        return Ok((text(0)?, constant.clone()));
    }
    let source = text(1)?;
    meter::spend(source.len() * COMPUTED_COST_BYTES)?;
    let pattern =
        RECENT.with_borrow_mut(|recent| recent.try_get_or_insert_ref(source, || Pattern::compile(source)).cloned());
    Ok((text(0)?, pattern.map_err(|cause| ExecutionError::function_error(function, cause))?))
}

/// For each match, its text; or if the pattern has a group, that group's text unless it is empty.
fn extractions<'a>(
    function: &str,
    text: &'a str,
    Pattern(regex): &'a Pattern,
) -> Result<impl Iterator<Item = Option<&'a str>>, ExecutionError> {
    let group = regex.captures_len() - 1;
    if group > 1 {
        return Err(ExecutionError::function_error(
            function,
            "the pattern has several groups: write `(?:...)` for the others",
        ));
    }
    let found = regex.captures_iter(text).map(move |captures| captures.get(group).map(|found| found.as_str()));
    Ok(found.map(move |found| found.filter(|found| group == 0 || !found.is_empty())))
}

fn replace<'b, 'v>(arguments: Arguments<'b, 'v>) -> Returned<'b, 'v> {
    let wrong = || wrong_types("regex.replace", &arguments);
    let (text, Pattern(regex)) = text_and_pattern("regex.replace", &arguments)?;
    let replacement = arguments[2].downcast_ref::<CelString>().ok_or_else(wrong)?.inner();
    let limit = match arguments.get(3) {
        Some(count) => usize::try_from(*count.downcast_ref::<CelInt>().ok_or_else(wrong)?.inner()).ok(),
        None => None,
    };
    let (mut out, mut copied) = (String::with_capacity(text.len()), 0);
    for captures in regex.captures_iter(text).take(limit.unwrap_or(usize::MAX)) {
        let whole = captures.get_match();
        out.push_str(&text[copied..whole.start()]);
        push_replacement(&mut out, replacement, &captures)?;
        copied = whole.end();
    }
    Ok(CowVal::owned(CelString::from(out + &text[copied..])))
}

/// In a replacement, `\0` to `\9` stand for groups and `\\` for a backslash.
fn push_replacement(out: &mut String, mut rest: &str, captures: &Captures<'_>) -> Result<(), ExecutionError> {
    meter::spend(rest.len())?;
    while let Some((literal, escape)) = rest.split_once('\\') {
        let inserted = match escape.as_bytes().first() {
            Some(b'\\') => "\\",
            Some(digit @ b'0'..=b'9') if usize::from(digit - b'0') < captures.len() => {
                captures.get(usize::from(digit - b'0')).map_or("", |group| group.as_str())
            }
            _ => {
                let message = "in the replacement, a backslash needs a group's number or another backslash after it";
                return Err(ExecutionError::function_error("regex.replace", message));
            }
        };
        meter::spend(inserted.len())?;
        out.extend([literal, inserted]);
        rest = &escape[1..];
    }
    out.push_str(rest);
    Ok(())
}
