//! Many items in one request, and their answers in one reply.

use std::time::Duration;

use crate::rules::expr::{Compiler, Expr, Root, Scope};
use crate::rules::request::{Request, Response};
use crate::rules::spec::{BatchSpec, Invalid};
use crate::rules::value::Value;

#[derive(Debug, Clone)]
pub struct Batch {
    pub max_items: usize,
    pub max_bytes: usize,
    pub wait: Duration,
    body: Expr,
    split: Expr,
    index: Option<String>,
}

impl Batch {
    /// An error's path starts at the batch's settings.
    pub(super) fn compile(spec: &BatchSpec, compiler: &mut Compiler) -> Result<Self, Invalid> {
        if spec.max_items == 0 {
            return Err(Invalid::new(&["max_items"], "must be at least 1"));
        }
        let mut expr = |at, source, root| compiler.compile(source, &[root]).map_err(|error| Invalid::new(&[at], error));
        Ok(Self {
            max_items: spec.max_items,
            max_bytes: spec.max_bytes.as_u64() as usize,
            wait: spec.wait,
            body: expr("body", &spec.body, Root::Items)?,
            split: expr("split", &spec.split, Root::Response)?,
            index: spec.index.clone(),
        })
    }

    /// The one request for these items' own.
    pub fn wrap<'a>(&self, items: impl Iterator<Item = &'a Request>) -> Result<Request, String> {
        let (mut list, mut last) = (String::from("["), None);
        for item in items {
            list.extend(last.replace(item).map(|_| ','));
            list.push_str(&String::from_utf8_lossy(item.body.as_deref().unwrap_or_default()));
        }
        list.push(']');
        let last = last.ok_or("the batch is empty")?;
        let body = self.body.eval(&Scope { items: Some(&list), ..Scope::default() });
        let body = body.map_err(|error| format!("batch.body: {error}"))?;
        Ok(Request { headers: last.headers.clone(), ..Request::new(last.method, &last.target, Some(body)) })
    }

    /// One response for each of `count` items, in the items' order.
    pub fn split(&self, response: &Response, count: usize) -> Result<Vec<Response>, String> {
        let list = self.split.eval(&Scope { response: Some(response), ..Scope::default() });
        let list = list.map_err(|error| format!("batch.split: {error}"))?;
        let answers = list.elements().ok_or_else(|| format!("batch.split gave {}, not a list", list.kind()))?;
        let answers: Vec<Value<'_>> = answers.collect();
        if answers.len() != count {
            return Err(format!("batch.split gave {} answers for {count} items", answers.len()));
        }
        let answers = match &self.index {
            Some(field) => in_order_of(field, answers)?,
            None if contradicts_its_order(&answers) => {
                return Err("the answers' `index` fields contradict their order: set `batch.index = \"index\"`".into());
            }
            None => answers,
        };
        Ok(answers.into_iter().map(|body| Response { status: response.status, body: body.into_owned() }).collect())
    }
}

fn position(answer: &Value<'_>, field: &str) -> Option<usize> {
    answer.member(field)?.into_text().parse().ok()
}

fn in_order_of<'a>(field: &str, answers: Vec<Value<'a>>) -> Result<Vec<Value<'a>>, String> {
    let count = answers.len();
    let mut ordered = vec![None; count];
    for answer in answers {
        let missing = || format!("batch.index: an answer has no `{field}` from 0 to {}", count - 1);
        let at = position(&answer, field).filter(|&at| at < count).ok_or_else(missing)?;
        if ordered[at].replace(answer).is_some() {
            return Err(format!("batch.index: two answers have `{field}` {at}"));
        }
    }
    Ok(ordered.into_iter().flatten().collect())
}

/// Whether the answers number themselves, from 0 or from 1, in another order than the one they came in. An `index`
/// that is no such numbering means something else, such as an air quality index.
fn contradicts_its_order(answers: &[Value<'_>]) -> bool {
    let Some(mut numbers) = answers.iter().map(|answer| position(answer, "index")).collect::<Option<Vec<_>>>() else {
        return false;
    };
    let was_sorted = numbers.is_sorted();
    numbers.sort_unstable();
    !was_sorted && (0..=1).any(|first| numbers.iter().copied().eq(first..first + answers.len()))
}
