//! One call of the rules: its request, and the input that decides whether it is made.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::expr::{Compiler, EvalError, Expr, Path, Root, Scope};
use super::json;
use super::request::{Request, Response};
use super::spec::{BatchSpec, CallSpec, Invalid, suggest};
use super::template::Template;
use super::value::Value;
use super::{RECORD_ROOTS, Watch};

const METHODS: [&str; 6] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD"];
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Debug, Clone)]
pub struct Call {
    pub name: String,
    pub endpoint: String,
    /// A fingerprint of what shapes its result. How it travels (cache, overlap, batch sizes) is left out.
    pub definition: u128,
    pub accept: Vec<u16>,
    pub cache: Option<Duration>,
    pub overlap: bool,
    pub batch: Option<Batch>,
    pub when: Option<Expr>,
    /// The calls whose results it reads.
    pub after: Vec<usize>,
    pub(super) watch: Option<Watch>,
    method: &'static str,
    path: Template,
    query: Vec<(String, Expr)>,
    body: Option<Expr>,
    result: Option<Expr>,
    /// What its input holds besides the watched fields or the request.
    also_reads: Vec<Path>,
}

#[derive(Debug, Clone)]
pub struct Batch {
    pub max_items: usize,
    pub max_bytes: usize,
    pub wait: Duration,
    body: Expr,
    split: Expr,
}

impl Call {
    pub(super) fn compile(
        name: &str,
        spec: &CallSpec,
        watch: Option<&Vec<String>>,
        compiler: &mut Compiler,
    ) -> Result<Self, Invalid> {
        let invalid = |at: &[&str], message: String| Invalid::new(&[&["rules", "calls", name], at].concat(), message);
        let mut expr =
            |at: &[&str], source: &str, roots: &[Root]| compiler.compile(source, roots).map_err(|m| invalid(at, m));
        let with_response = [&RECORD_ROOTS[..], &[Root::Response]].concat();

        let when = spec.when.as_deref().map(|source| expr(&["when"], source, &RECORD_ROOTS)).transpose()?;
        let body = spec.body.as_deref().map(|source| expr(&["body"], source, &RECORD_ROOTS)).transpose()?;
        let result = spec.result.as_deref().map(|source| expr(&["result"], source, &with_response)).transpose()?;
        let query = (spec.query.iter())
            .map(|(name, source)| Ok((encode(name), expr(&["query", name], source, &RECORD_ROOTS)?)))
            .collect::<Result<Vec<_>, Invalid>>()?;
        let batch = match &spec.batch {
            None => None,
            Some(BatchSpec { max_items: 0, .. }) => {
                return Err(invalid(&["batch", "max_items"], "must be at least 1".into()));
            }
            Some(batch) => Some(Batch {
                max_items: batch.max_items,
                max_bytes: batch.max_bytes.as_u64() as usize,
                wait: batch.wait,
                body: expr(&["batch", "body"], &batch.body, &[Root::Items])?,
                split: expr(&["batch", "split"], &batch.split, &[Root::Response])?,
            }),
        };
        let path = compile_path(&spec.path, compiler).map_err(|message| invalid(&["path"], message))?;
        let method = spec.method.as_deref().unwrap_or(if body.is_some() { "POST" } else { "GET" });
        let method = (METHODS.into_iter().find(|known| known.eq_ignore_ascii_case(method)))
            .ok_or_else(|| invalid(&["method"], format!("`{method}` is not a method: {}", suggest(method, METHODS))))?;
        if let Some(status) = spec.accept.iter().find(|status| !(200..600).contains(*status)) {
            return Err(invalid(&["accept"], format!("{status} is not the status of an HTTP reply")));
        }
        if batch.is_some()
            && (body.is_none() || path.reads().chain(query.iter().flat_map(|(_, e)| &e.reads)).next().is_some())
        {
            let message = "a batch shares one URL: the call needs a `body`, and a `path` and `query` that read nothing";
            return Err(invalid(&["batch"], message.into()));
        }
        let watched = spec.watch.as_ref().or(watch);
        let watch =
            watched.map(|paths| Watch::compile(paths, compiler)).transpose().map_err(|m| invalid(&["watch"], m))?;

        let shape = (
            (&spec.endpoint, method, &spec.path, &spec.query, &spec.body),
            (&spec.accept, &spec.result, watched, spec.batch.as_ref().map(|batch| (&batch.body, &batch.split))),
        );
        let mut call = Self {
            name: name.into(),
            endpoint: spec.endpoint.clone(),
            definition: json::digest(&serde_json::json!(shape).to_string()),
            accept: spec.accept.clone(),
            cache: spec.cache,
            overlap: spec.overlap,
            batch,
            when,
            after: Vec::new(),
            watch,
            method,
            path,
            query,
            body,
            result,
            also_reads: Vec::new(),
        };
        let in_result = call.result.iter().flat_map(|result| &result.reads).filter(|path| path.root != Root::Response);
        let in_request = call.request_reads().filter(|path| path.root == Root::Calls);
        call.also_reads =
            in_request.chain(in_result.filter(|p| p.root == Root::Calls || call.watch.is_none())).cloned().collect();
        call.after = super::calls_read(call.reads(), compiler.call_names.len());
        if call.overlap && !call.after.is_empty() {
            return Err(invalid(&["overlap"], "a call that reads another's result cannot overlap".into()));
        }
        Ok(call)
    }

    fn request_reads(&self) -> impl Iterator<Item = &Path> {
        let expressions = self.query.iter().map(|(_, expr)| expr).chain(&self.body);
        self.path.reads().chain(expressions.flat_map(|expr| &expr.reads))
    }

    pub(super) fn reads(&self) -> impl Iterator<Item = &Path> {
        self.request_reads().chain(self.when.iter().chain(&self.result).flat_map(|expr| &expr.reads))
    }

    /// What decides whether the call is made.
    pub(super) fn deciding_reads(&self) -> impl Iterator<Item = &Path> {
        let watched = self.watch.iter().flat_map(|watch| &watch.0);
        let request = self.request_reads().filter(|_| self.watch.is_none());
        watched.chain(request).chain(&self.also_reads).chain(self.when.iter().flat_map(|when| &when.reads))
    }

    /// The fingerprint of its input, with the request if that had to be built for it.
    pub fn input(&self, scope: &Scope<'_>) -> Result<(u128, Option<Request>), EvalError> {
        let (own, request) = match &self.watch {
            Some(watch) => (watch.digest(scope), None),
            None => self.request(scope).map(|request| (request.digest(), Some(request)))?,
        };
        Ok((super::digest_paths(json::combine(self.definition, own), &self.also_reads, scope), request))
    }

    /// For a batched call, the body is the record's item.
    pub fn request(&self, scope: &Scope<'_>) -> Result<Request, EvalError> {
        let mut target = self.path.render_with(scope, |out, text| out.extend(utf8_percent_encode(&text, ENCODED)))?;
        if self.path.has_holes() {
            self.check_segments(&target)?;
        }
        for (name, expr) in &self.query {
            let value = expr.eval(scope)?;
            if !value.is_null() {
                let separator = if target.contains('?') { "&" } else { "?" };
                target.extend([separator, name, "=", &encode(&value.into_text())]);
            }
        }
        let body = self.body.as_ref().map(|body| body.eval(scope)).transpose()?;
        let body = if self.batch.is_some() { body.map(|item| Value::Json(item.to_json().into())) } else { body };
        Ok(Request::new(self.method, &target, body))
    }

    /// A server drops an empty or `.` segment and climbs out of a `..`, which would reach another resource.
    fn check_segments(&self, target: &str) -> Result<(), EvalError> {
        let shape = self.path.literals().collect::<Vec<_>>().join("*");
        let mut pairs = segments(target).zip(segments(&shape));
        match pairs.find(|(segment, shape)| segment != shape && matches!(*segment, "" | "." | "..")) {
            Some((segment, _)) => Err(EvalError::Other(format!("a hole makes the path segment `{segment}`"))),
            None => Ok(()),
        }
    }

    /// A `result` that reads nothing else is applied as soon as the reply arrives. A reply that it fails on then
    /// counts against the call's health and is not cached, and the rest of a good one is not held.
    fn early_result(&self) -> Option<&Expr> {
        self.result.as_ref().filter(|result| result.reads.iter().all(|path| path.root == Root::Response))
    }

    /// What to keep of a reply until [`Call::result`] is asked.
    pub fn keep(&self, response: Response) -> Result<Response, String> {
        let Some(result) = self.early_result() else { return Ok(response) };
        let kept = result.eval(&Scope { response: Some(&response), ..Scope::default() });
        Ok(Response { body: kept.map_err(|error| format!("result: {error}"))?.into_owned(), status: response.status })
    }

    /// `response` has been through [`Call::keep`].
    pub fn result(&self, scope: &Scope<'_>, response: &Response) -> Result<Value<'static>, EvalError> {
        match self.result.as_ref().filter(|_| self.early_result().is_none()) {
            None => Ok(response.body.clone()),
            Some(result) => result.eval(&Scope { response: Some(response), ..*scope }).map(Value::into_owned),
        }
    }
}

impl Batch {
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
        Ok(Request::new(last.method, &last.target, Some(body.map_err(|error| format!("batch.body: {error}"))?)))
    }

    /// One response for each of `count` items.
    pub fn split(&self, response: &Response, count: usize) -> Result<Vec<Response>, String> {
        let list = self.split.eval(&Scope { response: Some(response), ..Scope::default() });
        let answers: Vec<Response> = match list.map_err(|error| format!("batch.split: {error}"))? {
            Value::Json(list) if list.starts_with('[') => (json::children(&list))
                .map(|answer| Response { status: response.status, body: Value::json(answer).into_owned() })
                .collect(),
            Value::List(list) => {
                list.iter().map(|body| Response { status: response.status, body: body.clone() }).collect()
            }
            other => return Err(format!("batch.split gave {}, not a list", other.kind())),
        };
        if answers.len() != count {
            return Err(format!("batch.split gave {} answers for {count} items", answers.len()));
        }
        Ok(answers)
    }
}

fn encode(text: &str) -> String {
    utf8_percent_encode(text, ENCODED).to_string()
}

fn segments(target: &str) -> impl Iterator<Item = &str> {
    target.split('?').next().unwrap_or_default().split('/')
}

/// The path stays under the endpoint's URL, whatever the rules say.
fn compile_path(source: &str, compiler: &mut Compiler) -> Result<Template, String> {
    let path = Template::compile(source, compiler, &RECORD_ROOTS)?;
    let shape = path.literals().collect::<Vec<_>>().join("*");
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-._~!$&'()*+,;=:@/?%[]".contains(c);
    let decoded = percent_encoding::percent_decode_str(&shape).decode_utf8_lossy().replace('\\', "/");
    if !source.is_empty() && !source.starts_with('/') {
        Err("must start with `/`: the host belongs to the endpoint".into())
    } else if let Some(bad) = shape.chars().find(|&c| !allowed(c)) {
        Err(format!("{bad:?} must be percent-encoded in a URL"))
    } else if segments(&decoded).any(|segment| segment.split(';').next() == Some("..")) {
        Err("`..` would leave the endpoint's URL".into())
    } else {
        Ok(path)
    }
}
