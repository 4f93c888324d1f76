//! The registry's HTTP API.

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use sluicebox_actors::endpoint::Endpoint;
use sluicebox_actors::enrich::http::Remote;
use sluicebox_actors::port::{HttpRequest, HttpResponse, PortResult, Unavailable};
use sluicebox_actors::rules::request::Request;
use sluicebox_actors::rules::spec::Invalid;
use url::Url;

use super::super::RegistrySettings;
use super::{Fault, SchemaId};

const PATIENCE: Duration = Duration::from_secs(10);
const ACCEPTED_TYPES: &str = "application/vnd.schemaregistry.v1+json, application/json";
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const MAX_REFERENCES: usize = 200;
/// The registry's own codes for a subject, a version and a schema that it does not have.
const NOT_FOUND_CODES: [u32; 3] = [40401, 40402, 40403];

/// A schema's text, with that of every schema that it refers to.
pub struct Sources {
    pub kind: Option<String>,
    pub main: String,
    /// By the name under which they are referred to.
    pub references: Vec<(String, String)>,
}

#[derive(Deserialize)]
struct Registered {
    schema: String,
    #[serde(rename = "schemaType")]
    kind: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i32,
}

#[derive(Deserialize)]
struct Refusal {
    error_code: u32,
}

pub struct Client {
    remote: Arc<Remote>,
    /// How messages name the registry.
    origin: String,
}

impl Client {
    pub fn new(settings: &RegistrySettings) -> Result<Self, Invalid> {
        let invalid = |field: &str, message: &str| Invalid::new(&["schema_registry", field], message);
        let RegistrySettings { url, username, password, mut headers, proxy, ca, client_cert, client_key, .. } =
            settings.clone();
        let parsed = Url::parse(url.expose()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let parsed = parsed.ok_or_else(|| invalid("url", "expected a URL that starts with http:// or https://"))?;
        if !parsed.username().is_empty() || parsed.password().is_some() {
            return Err(invalid("url", "give the credentials as `username` and `password`"));
        }
        if username.is_none() && password.is_some() {
            return Err(invalid("password", "a password needs a `username`"));
        }
        let login = username.map(|username| (username, password.unwrap_or_default()));
        if !headers.keys().any(|name| name.eq_ignore_ascii_case("accept")) {
            headers.insert("accept".into(), ACCEPTED_TYPES.into());
        }
        let endpoint =
            Endpoint { url, login, headers, proxy, ca, client_cert, client_key, timeout: PATIENCE, ..Endpoint::at("") };
        let remote = Remote::new(&["schema_registry"], &endpoint)?;
        Ok(Self { origin: remote.redact(&parsed.origin().ascii_serialization()), remote })
    }

    /// The inner error is the registry's word that a schema does not exist. Anything else may pass.
    pub async fn sources(&self, id: SchemaId) -> PortResult<Result<Sources, Fault>> {
        let by = match id {
            SchemaId::Guid(_) => "guids",
            SchemaId::Number(number) if i32::try_from(number).is_ok() => "ids",
            // A registry cannot parse such a path, and its answer would look like an outage that never ends.
            SchemaId::Number(_) => return Ok(Err("no registry has an id that large".into())),
        };
        let Some(main) = self.registered(&format!("/schemas/{by}/{id}")).await? else {
            return Ok(Err("the registry does not have it".into()));
        };
        let mut sources = Sources { kind: main.kind, main: main.schema, references: Vec::new() };
        let mut wanted = main.references.unwrap_or_default();
        while let Some(Reference { name, subject, version }) = wanted.pop() {
            if sources.references.iter().any(|(known, _)| *known == name) {
                continue;
            }
            if sources.references.len() == MAX_REFERENCES {
                return Ok(Err(format!("it refers to more than {MAX_REFERENCES} schemas")));
            }
            // Records outlive the subjects of their schemas.
            let path = format!("/subjects/{}/versions/{version}?deleted=true", utf8_percent_encode(&subject, ENCODED));
            let Some(found) = self.registered(&path).await? else {
                return Ok(Err(format!("the registry lacks version {version} of `{subject}`, which it refers to")));
            };
            wanted.extend(found.references.into_iter().flatten());
            sources.references.push((name, found.schema));
        }
        Ok(Ok(sources))
    }

    /// Whether schema 1 exists or not, the answer shows a registry that accepts the credentials.
    pub async fn probe(&self) -> PortResult<()> {
        self.registered("/schemas/ids/1").await.map(drop)
    }

    async fn registered(&self, path: &str) -> PortResult<Option<Registered>> {
        let trouble = |what: String| Unavailable(format!("{} {what}", self.origin));
        let answer = tokio::time::timeout(PATIENCE, self.get(path)).await;
        let answer = answer.unwrap_or_else(|_| Err("no answer; check `url`".into()));
        let HttpResponse { status, body, .. } = answer.map_err(|error| trouble(format!("fails: {error}")))?;
        let is_missing =
            || serde_json::from_slice(&body).is_ok_and(|no: Refusal| NOT_FOUND_CODES.contains(&no.error_code));
        match (status, serde_json::from_slice(&body)) {
            (200, Ok(registered)) => Ok(Some(registered)),
            (404, _) if is_missing() => Ok(None),
            (401 | 403, _) => Err(trouble(format!("answers {status}; check `username`, `password` and `headers`"))),
            _ => Err(trouble(format!("answers {status}, with no schema; check `url` and the registry's health"))),
        }
    }

    /// Schemas are fetched too seldom to keep a connection for.
    async fn get(&self, path: &str) -> Result<HttpResponse, String> {
        let request = HttpRequest { request: &Request::new("GET", path, None), accept: &[404], idempotency_key: None };
        self.remote.client().send(request).await.map_err(|error| error.to_string())
    }
}
