//! One call of the rules: the input that decides whether it is made, and what is kept of its reply.

mod batch;
mod request;

use std::time::Duration;

pub use batch::Batch;
use request::RequestRule;

use super::expr::{Compiler, EvalError, Expr, Path, Root, Scope};
use super::request::{Request, Response};
use super::spec::{CallSpec, Invalid, OnFailure, suggest};
use super::value::Value;
use super::write::MAX_TTL;
use super::{CompileContext, ITEM_ROOTS, RECORD_ROOTS, Watch, json};

#[derive(Debug, Clone)]
pub struct Call {
    pub name: String,
    pub endpoint: String,
    /// A fingerprint of what shapes its result. When and how it travels is left out.
    pub definition: u128,
    pub accept: Vec<u16>,
    pub cache: Option<Duration>,
    pub overlap: bool,
    pub batch: Option<Batch>,
    pub when: Option<Expr>,
    pub for_each: Option<Expr>,
    /// The call that stands in for it, as an index into the rules' calls.
    pub fallback: Option<usize>,
    /// It is made only as another call's fallback.
    pub is_fallback: bool,
    pub on_failure: OnFailure,
    pub debounce: Option<Duration>,
    pub max_age: Option<Duration>,
    /// The endpoint's `attempts` and `retry_for`.
    pub attempts: u32,
    pub retry_for: Duration,
    /// The calls whose results it reads, or its fallback does.
    pub after: Vec<usize>,
    pub(super) watch: Option<Watch>,
    request: RequestRule,
    result: Option<Expr>,
    retry_when: Option<Expr>,
    /// What its input holds besides the watched fields or the request.
    also_reads: Vec<Path>,
}

impl Call {
    /// An error's path starts at the call's settings. `watch` is that of the rules.
    pub(super) fn compile(
        name: &str,
        spec: &CallSpec,
        watch: Option<&Vec<String>>,
        context: &CompileContext,
        compiler: &mut Compiler,
    ) -> Result<Self, Invalid> {
        let Some(endpoint) = context.endpoints.get(&spec.endpoint) else {
            let hint = suggest(&spec.endpoint, context.endpoints.keys().map(String::as_str));
            return Err(Invalid::new(&["endpoint"], format!("there is no endpoint `{}`: {hint}", spec.endpoint)));
        };
        let roots: &[Root] = if spec.for_each.is_some() { &ITEM_ROOTS } else { &RECORD_ROOTS };
        let mut expr = |at: &str, source: &Option<String>, roots: &[Root]| {
            let compiled = source.as_deref().map(|source| compiler.compile(source, roots)).transpose();
            compiled.map_err(|error| Invalid::new(&[at], error))
        };
        let when = expr("when", &spec.when, &RECORD_ROOTS)?;
        let for_each = expr("for_each", &spec.for_each, &RECORD_ROOTS)?;
        let result = expr("result", &spec.result, &[roots, &[Root::Response]].concat())?;
        let retry_when = expr("retry_when", &spec.retry_when, &[Root::Response])?;
        let batch = spec.batch.as_ref().map(|batch| Batch::compile(batch, compiler)).transpose();
        let batch = batch.map_err(|invalid| invalid.within(&["batch"]))?;
        let request = RequestRule::compile(spec, &endpoint.headers, roots, compiler)?;
        let watched = spec.watch.as_ref().or(watch);
        let watch = watched.map(|paths| Watch::compile(paths, compiler)).transpose();
        let watch = watch.map_err(|error| Invalid::new(&["watch"], error))?;
        check_numbers(spec)?;

        let mut call = Self {
            name: name.into(),
            endpoint: spec.endpoint.clone(),
            definition: definition(spec, request.method, watched),
            accept: spec.accept.clone(),
            cache: spec.cache,
            overlap: spec.overlap,
            batch,
            when,
            for_each,
            fallback: spec.fallback.as_ref().map(|name| find_fallback(name, &compiler.call_names)).transpose()?,
            is_fallback: false,
            on_failure: spec.on_failure,
            debounce: spec.debounce.filter(|_| !context.is_finite),
            max_age: spec.max_age.filter(|_| !context.is_finite),
            attempts: endpoint.attempts,
            retry_for: endpoint.retry_for,
            after: Vec::new(),
            watch,
            request,
            result,
            retry_when,
            also_reads: Vec::new(),
        };
        let counts = |path: &&Path| match path.root {
            Root::Response | Root::Index => false,
            Root::Calls | Root::Item => true,
            _ => call.watch.is_none(),
        };
        let in_request = call.request_reads().filter(|path| path.root == Root::Calls);
        call.also_reads = in_request.chain(call.result_reads().filter(counts)).cloned().collect();
        call.after = super::calls_read(call.reads(), compiler.call_names.len());
        if call.overlap && (!call.after.is_empty() || call.for_each.is_some()) {
            return Err(Invalid::new(
                &["overlap"],
                "a call that reads another's result, or has `for_each`, cannot overlap",
            ));
        }
        Ok(call)
    }

    pub fn method(&self) -> &'static str {
        self.request.method
    }

    fn request_reads(&self) -> impl Iterator<Item = &Path> {
        self.request.reads().chain(self.for_each.iter().flat_map(|list| &list.reads))
    }

    fn result_reads(&self) -> impl Iterator<Item = &Path> {
        self.result.iter().flat_map(|result| &result.reads)
    }

    pub(super) fn reads(&self) -> impl Iterator<Item = &Path> {
        self.request_reads().chain(self.when.iter().flat_map(|when| &when.reads)).chain(self.result_reads())
    }

    /// What makes up its input.
    fn input_reads(&self) -> impl Iterator<Item = &Path> {
        let watched = self.watch.iter().flat_map(|watch| &watch.0);
        watched.chain(self.request_reads().filter(|_| self.watch.is_none())).chain(&self.also_reads)
    }

    /// What decides whether the call is made.
    pub(super) fn deciding_reads(&self) -> impl Iterator<Item = &Path> {
        self.input_reads().chain(self.when.iter().flat_map(|when| &when.reads))
    }

    pub fn has_watch(&self) -> bool {
        self.watch.is_some()
    }

    /// A fingerprint of the part of its input that the record alone gives. It tells, before any answer, whether one
    /// record changes the input of another.
    pub fn record_input(&self, scope: &Scope<'_>) -> u128 {
        let is_ruled_out =
            self.after.is_empty() && self.when.as_ref().is_some_and(|when| when.test(scope) == Ok(false));
        let reads = self.input_reads().filter(|path| path.root != Root::Calls);
        if is_ruled_out { 0 } else { super::digest_paths(self.definition, reads, scope) }
    }

    /// The fingerprint of its input under `watch`, which needs no request.
    pub fn watched_input(&self, scope: &Scope<'_>) -> Option<u128> {
        Some(self.input_from(self.watch.as_ref()?.digest(scope), scope))
    }

    /// The fingerprint of its input without `watch`, and always that of one item.
    pub fn request_input(&self, request: &Request, scope: &Scope<'_>) -> u128 {
        match scope.item {
            // An item must not depend on the whole of a result that the list was made from.
            Some(_) => {
                let in_result = self.also_reads.iter().filter(|path| self.result_reads().any(|read| read == *path));
                super::digest_paths(json::combine(self.definition, request.digest()), in_result, scope)
            }
            None => self.input_from(request.digest(), scope),
        }
    }

    fn input_from(&self, own: u128, scope: &Scope<'_>) -> u128 {
        super::digest_paths(json::combine(self.definition, own), &self.also_reads, scope)
    }

    pub fn request(&self, scope: &Scope<'_>) -> Result<Request, EvalError> {
        self.request.eval(scope)
    }

    /// Whether `retry_when` holds for a reply, or for one item's part of it.
    pub fn must_retry(&self, response: &Response) -> Result<bool, String> {
        let scope = Scope { response: Some(response), ..Scope::default() };
        self.retry_when
            .as_ref()
            .map_or(Ok(false), |test| test.test(&scope).map_err(|error| format!("retry_when: {error}")))
    }

    pub fn has_retry_when(&self) -> bool {
        self.retry_when.is_some()
    }

    /// Whether an item's result changes when the item moves, so that its reply must be kept to make it again.
    pub fn result_reads_index(&self) -> bool {
        self.result_reads().any(|path| path.root == Root::Index)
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
        match &self.result {
            Some(result) if self.early_result().is_none() => {
                result.eval(&Scope { response: Some(response), ..*scope }).map(Value::into_owned)
            }
            _ => Ok(response.body.clone()),
        }
    }
}

/// It is stored with each result, so a call that uses none of the later settings must keep its fingerprint.
fn definition(spec: &CallSpec, method: &str, watched: Option<&Vec<String>>) -> u128 {
    let shape = (
        (&spec.endpoint, method, &spec.path, &spec.query, &spec.body),
        (&spec.accept, &spec.result, watched, spec.batch.as_ref().map(|batch| (&batch.body, &batch.split))),
    );
    let index = spec.batch.as_ref().and_then(|batch| batch.index.as_ref());
    let shape = match (&spec.headers, &spec.form, &spec.for_each, index) {
        (headers, form, None, None) if headers.is_empty() && form.is_empty() => serde_json::json!(shape),
        later => serde_json::json!((shape, later)),
    };
    json::digest(&shape.to_string())
}

fn check_numbers(spec: &CallSpec) -> Result<(), Invalid> {
    if let Some(status) = spec.accept.iter().find(|status| !(200..600).contains(*status)) {
        return Err(Invalid::new(&["accept"], format!("{status} is not the status of an HTTP reply")));
    }
    if spec.debounce.is_some_and(|debounce| debounce > MAX_TTL) {
        return Err(Invalid::new(&["debounce"], "must be at most 100 years"));
    }
    if spec.max_age.is_some_and(|max_age| max_age.as_secs() == 0 || max_age > MAX_TTL) {
        return Err(Invalid::new(&["max_age"], "must be between 1 s and 100 years"));
    }
    Ok(())
}

fn find_fallback(name: &str, calls: &[String]) -> Result<usize, Invalid> {
    calls.iter().position(|known| known == name).ok_or_else(|| {
        let hint = suggest(name, calls.iter().map(String::as_str));
        Invalid::new(&["fallback"], format!("there is no call `{name}`: {hint}"))
    })
}
