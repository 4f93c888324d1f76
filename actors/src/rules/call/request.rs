//! How a call's request is made from a record.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::rules::expr::{Compiler, EvalError, Expr, Path, Root, Scope};
use crate::rules::request::Request;
use crate::rules::spec::{CallSpec, Invalid, suggest};
use crate::rules::template::Template;
use crate::rules::value::Value;

const METHODS: [&str; 6] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD"];
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Names, each with the expression for its value.
type Pairs = Vec<(String, Expr)>;

#[derive(Debug, Clone)]
pub(super) struct RequestRule {
    pub method: &'static str,
    path: Template,
    query: Pairs,
    headers: Pairs,
    form: Pairs,
    body: Option<Expr>,
    is_batched: bool,
}

impl RequestRule {
    /// An error's path starts at the call's settings. `fixed_headers` are those that the endpoint sets, in lower case.
    pub fn compile(
        spec: &CallSpec,
        fixed_headers: &[String],
        roots: &[Root],
        compiler: &mut Compiler,
    ) -> Result<Self, Invalid> {
        let mut pairs = |table: &str, sources: &std::collections::BTreeMap<String, String>| {
            let compile = |(name, source): (&String, &String)| {
                let expr = compiler.compile(source, roots).map_err(|error| Invalid::new(&[table, name], error))?;
                Ok((name.clone(), expr))
            };
            sources.iter().map(compile).collect::<Result<Pairs, Invalid>>()
        };
        let (query, headers) = (pairs("query", &spec.query)?, pairs("headers", &spec.headers)?);
        let form = pairs("form", &spec.form)?;
        let body = spec.body.as_deref().map(|source| compiler.compile(source, roots)).transpose();
        let body = body.map_err(|error| Invalid::new(&["body"], error))?;
        let path = compile_path(&spec.path, roots, compiler).map_err(|error| Invalid::new(&["path"], error))?;

        let has_body = body.is_some() || !form.is_empty();
        let method = spec.method.as_deref().unwrap_or(if has_body { "POST" } else { "GET" });
        let unknown = || Invalid::new(&["method"], format!("`{method}` is not a method: {}", suggest(method, METHODS)));
        let method = METHODS.into_iter().find(|known| known.eq_ignore_ascii_case(method)).ok_or_else(unknown)?;
        if body.is_some() && !form.is_empty() {
            return Err(Invalid::new(&["form"], "a call has either `body` or `form`"));
        }
        for (name, _) in &headers {
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c)) {
                return Err(Invalid::new(&["headers", name], "not a header's name"));
            }
            if fixed_headers.contains(&name.to_ascii_lowercase()) {
                return Err(Invalid::new(&["headers", name], "this header belongs to the endpoint"));
            }
        }
        let rule = Self { method, path, query, headers, form, body, is_batched: spec.batch.is_some() };
        if rule.is_batched && (rule.body.is_none() || rule.head_reads().next().is_some()) {
            let message = "a batch shares one URL: the call needs a `body`, and a `path`, `query` and `headers` that read nothing";
            return Err(Invalid::new(&["batch"], message));
        }
        Ok(rule)
    }

    fn head_reads(&self) -> impl Iterator<Item = &Path> {
        self.path.reads().chain(self.query.iter().chain(&self.headers).flat_map(|(_, expr)| &expr.reads))
    }

    pub fn reads(&self) -> impl Iterator<Item = &Path> {
        let payload = self.form.iter().map(|(_, expr)| expr).chain(&self.body);
        self.head_reads().chain(payload.flat_map(|expr| &expr.reads))
    }

    /// For a batched call, the body is the record's item.
    pub fn eval(&self, scope: &Scope<'_>) -> Result<Request, EvalError> {
        let mut target = self.path.render_with(scope, |out, text| out.extend(utf8_percent_encode(&text, ENCODED)))?;
        if self.path.has_holes() {
            self.check_segments(&target)?;
        }
        for (name, value) in texts(&self.query, scope)? {
            target.push(if target.contains('?') { '&' } else { '?' });
            target.extend(utf8_percent_encode(&name, ENCODED).chain(["="]).chain(utf8_percent_encode(&value, ENCODED)));
        }
        let headers = texts(&self.headers, scope)?;
        if let Some((name, _)) = headers.iter().find(|(_, value)| value.contains(|c: char| c.is_control() && c != '\t'))
        {
            return Err(EvalError::Other(format!("the header `{name}` holds a line break or control character")));
        }
        let request = match self.body.as_ref().map(|body| body.eval(scope)).transpose()? {
            None if !self.form.is_empty() => Request::form(self.method, &target, texts(&self.form, scope)?),
            Some(item) if self.is_batched => {
                Request::new(self.method, &target, Some(Value::Json(item.to_json().into())))
            }
            body => Request::new(self.method, &target, body),
        };
        Ok(Request { headers, ..request })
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
}

/// Each name with its value as text, but for those that are null.
fn texts(pairs: &Pairs, scope: &Scope<'_>) -> Result<Vec<(String, String)>, EvalError> {
    let mut texts = Vec::new();
    for (name, expr) in pairs {
        let value = expr.eval(scope)?;
        if !value.is_null() {
            texts.push((name.clone(), value.into_text().into_owned()));
        }
    }
    Ok(texts)
}

fn segments(target: &str) -> impl Iterator<Item = &str> {
    target.split('?').next().unwrap_or_default().split('/')
}

/// The path stays under the endpoint's URL, whatever the rules say.
fn compile_path(source: &str, roots: &[Root], compiler: &mut Compiler) -> Result<Template, String> {
    let path = Template::compile(source, compiler, roots)?;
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
