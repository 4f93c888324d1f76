//! Makes a route of a handler. The handler's types say how to read the request, write the reply and describe both.

use std::rc::Rc;
use std::sync::Arc;

use actix_web::http::{Method, StatusCode};
use actix_web::{HttpRequest, HttpResponse, web};
use futures_util::future::LocalBoxFuture;
use percent_encoding::percent_decode_str;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sluicebox_actors::pipeline::{Error, Pipeline};
use sluicebox_actors::rules::spec::RulesSpec;
use sluicebox_actors::view::Queued;

use super::Instance;
use super::failure::Failure;
use super::guard::{Access, admit};
use crate::config::document::{ConfigError, parse_toml, read_text, typed};
use crate::config::parse_rules;

const MAX_BODY_BYTES: usize = 1 << 20;
/// What errors call the text of a request.
const BODY: &str = "body";

type Handler = dyn Fn(Access, Arc<Instance>, HttpRequest, web::Payload) -> LocalBoxFuture<'static, HttpResponse>;

#[derive(Clone)]
pub struct Route {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    pub access: Access,
    pub query: fn(&mut SchemaGenerator) -> Schema,
    /// OpenAPI's `requestBody`, or null.
    pub body: fn(&mut SchemaGenerator) -> Value,
    /// OpenAPI's `responses`, for a success.
    pub replies: fn(&mut SchemaGenerator) -> Value,
    pub handler: Rc<Handler>,
}

/// A request that was admitted and read.
pub struct Call<B = (), Q = NoQuery> {
    pub instance: Arc<Instance>,
    /// The path's `{key}`, decoded.
    pub key: String,
    /// What the caller may do.
    pub granted: Access,
    pub body: B,
    pub query: Q,
}

/// A mistyped parameter must not turn a narrow request into a sweeping one, so none is ignored.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoQuery {}

impl<B, Q> Call<B, Q> {
    pub fn pipeline(&self) -> Result<&Pipeline, Failure> {
        self.instance.pipeline.get().ok_or_else(|| self.instance.not_ready())
    }
}

impl Route {
    /// A route that wants the token, or for a GET the read token.
    pub fn new<B, Q, R, F>(method: Method, path: &'static str, summary: &'static str, handler: F) -> Self
    where
        B: Body + 'static,
        Q: DeserializeOwned + JsonSchema + 'static,
        R: Reply + 'static,
        F: AsyncFn(Call<B, Q>) -> Result<R, Failure> + Copy + 'static,
    {
        let access = if method == Method::GET { Access::Read } else { Access::Write };
        let serve = move |access, instance, request, payload| -> LocalBoxFuture<'static, HttpResponse> {
            Box::pin(async move {
                let reply = async { handler(read(path, access, instance, &request, payload).await?).await };
                reply.await.map_or_else(Failure::into_response, R::into_response)
            })
        };
        let (query, body, replies) = (Q::json_schema, B::describe, R::describe);
        Self { method, path, summary, access, query, body, replies, handler: Rc::new(serve) }
    }

    /// The same route, for anybody.
    pub fn open(self) -> Self {
        Self { access: Access::Open, ..self }
    }
}

async fn read<B: Body, Q: DeserializeOwned>(
    path: &str,
    access: Access,
    instance: Arc<Instance>,
    request: &HttpRequest,
    payload: web::Payload,
) -> Result<Call<B, Q>, Failure> {
    let granted = admit(&instance.admin(), access, request.headers())?;
    let query = if access == Access::Open { "" } else { request.query_string() };
    let query = web::Query::<Q>::from_query(query).map_err(|error| Failure::bad_request(error.to_string()))?;
    // From the path as it was sent: the router's copy is partly decoded already.
    let key = path.split('/').zip(request.uri().path().split('/')).find(|(name, _)| *name == "{key}");
    let key = percent_decode_str(key.map_or("", |(_, sent)| sent)).decode_utf8_lossy();

    let too_large = |_| Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than 1 MiB");
    let bytes = payload.to_bytes_limited(MAX_BODY_BYTES).await.map_err(too_large)?;
    let bytes = bytes.map_err(|error| Failure::bad_request(error.to_string()))?;
    let text = read_text(&bytes[..]).map_err(|error| Failure::bad_request(format!("the body: {error}")))?;
    Ok(Call { instance, key: key.into(), granted, body: B::parse(&text)?, query: query.into_inner() })
}

/// Read whatever the request's content type says, since `curl -d` calls everything a form.
pub trait Body: Sized {
    fn parse(text: &str) -> Result<Self, Failure>;
    fn describe(schemas: &mut SchemaGenerator) -> Value;
}

pub trait Reply {
    fn into_response(self) -> HttpResponse;
    fn describe(schemas: &mut SchemaGenerator) -> Value;
}

pub struct Json<T>(pub T);

/// A request that is stored, and that every instance carries out shortly.
pub struct Accepted<T>(pub T);

/// A reply that is [`Accepted`] until its request is done.
pub struct Progress<T> {
    pub is_done: bool,
    pub reply: T,
}

/// Rules in JSON or TOML, with the text that they came in.
pub struct RulesText {
    pub rules: RulesSpec,
    text: String,
}

/// A reply that is not JSON: its content type, and its text.
pub struct Text(pub &'static str, pub String);

pub fn json_content<T: JsonSchema>(schemas: &mut SchemaGenerator) -> Value {
    json!({"application/json": {"schema": schemas.subschema_for::<T>()}})
}

impl Body for () {
    fn parse(text: &str) -> Result<Self, Failure> {
        matches!(text.trim(), "" | "{}").then_some(()).ok_or_else(|| Failure::bad_request("this route takes no body"))
    }

    fn describe(_: &mut SchemaGenerator) -> Value {
        Value::Null
    }
}

impl<T: DeserializeOwned + JsonSchema> Body for Json<T> {
    fn parse(text: &str) -> Result<Self, Failure> {
        let object = serde_json::from_str(text).map(Value::Object);
        let object = object.map_err(|error| Failure::bad_request(format!("the body is not a JSON object: {error}")))?;
        Ok(Self(typed(&object)?))
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        json!({"required": true, "content": json_content::<T>(schemas)})
    }
}

impl<B: Body> Body for Option<B> {
    fn parse(text: &str) -> Result<Self, Failure> {
        (!text.trim().is_empty()).then(|| B::parse(text)).transpose()
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        json!({"required": false, "content": B::describe(schemas)["content"]})
    }
}

impl Body for RulesText {
    fn parse(text: &str) -> Result<Self, Failure> {
        let failure = |error: ConfigError| Failure { line: line_of(&error.0), ..Failure::invalid(error.0) };
        Ok(Self { rules: parse_rules(BODY, text).map_err(failure)?, text: text.into() })
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        let mut body = <Json<RulesSpec> as Body>::describe(schemas);
        body["content"]["application/toml"] = json!({"schema": {"type": "string"}});
        body
    }
}

impl RulesText {
    /// Adds the line to a mistake that showed only when the rules were compiled.
    pub fn locate(&self, error: Error) -> Failure {
        let (Error::Invalid(invalid), Ok((root, lines))) = (&error, parse_toml(BODY, &self.text)) else {
            return error.into();
        };
        // The text may or may not have its rules under `rules`.
        let section = ["rules".to_string()];
        let inner = invalid.path.strip_prefix(&section).unwrap_or(&invalid.path);
        let path = if root.get("rules").is_some() { [&section, inner].concat() } else { inner.into() };
        Failure { line: line_of(&lines.place(&path)), ..error.into() }
    }
}

/// From a text that starts with `body:LINE`.
fn line_of(place: &str) -> Option<usize> {
    place.strip_prefix(BODY)?.split(':').nth(1)?.parse().ok()
}

impl<T: Serialize + JsonSchema> Reply for Json<T> {
    fn into_response(self) -> HttpResponse {
        HttpResponse::Ok().json(self.0)
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        json!({"200": {"description": "Done", "content": json_content::<T>(schemas)}})
    }
}

impl<T: Serialize + JsonSchema> Reply for Accepted<T> {
    fn into_response(self) -> HttpResponse {
        HttpResponse::Accepted().json(self.0)
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        json!({"202": {"description": "Stored, and not finished yet", "content": json_content::<T>(schemas)}})
    }
}

impl<T: Serialize + JsonSchema> Reply for Progress<T> {
    fn into_response(self) -> HttpResponse {
        if self.is_done { Json(self.reply).into_response() } else { Accepted(self.reply).into_response() }
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        json!({"200": <Json<T> as Reply>::describe(schemas)["200"], "202": Accepted::<T>::describe(schemas)["202"]})
    }
}

impl Reply for Queued {
    fn into_response(self) -> HttpResponse {
        Progress { is_done: self.done, reply: self }.into_response()
    }

    fn describe(schemas: &mut SchemaGenerator) -> Value {
        Progress::<Self>::describe(schemas)
    }
}

impl Reply for Text {
    fn into_response(self) -> HttpResponse {
        HttpResponse::Ok().content_type(self.0).body(self.1)
    }

    fn describe(_: &mut SchemaGenerator) -> Value {
        json!({"200": {"description": "Text", "content": {"*/*": {"schema": {"type": "string"}}}}})
    }
}
