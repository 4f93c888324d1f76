//! The registry's HTTP API.

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;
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
    /// A rule of the schema has its producers encrypt fields, or whole messages.
    pub is_encrypted: bool,
}

#[derive(Deserialize)]
struct Registered {
    schema: String,
    #[serde(rename = "schemaType")]
    kind: Option<String>,
    references: Option<Vec<Reference>>,
    subject: Option<String>,
    #[serde(default, rename = "ruleSet")]
    rules: Value,
}

impl Registered {
    fn is_encrypted(&self) -> bool {
        let mut rules = ["domainRules", "encodingRules"].iter().flat_map(|kind| self.rules[kind].as_array()).flatten();
        rules.any(|rule| {
            rule["disabled"] != true && matches!(rule["type"].as_str(), Some("ENCRYPT" | "ENCRYPT_PAYLOAD"))
        })
    }

    /// Those that name no context lie in this schema's own. A subject names one as `:.context:subject`.
    fn take_references(&mut self) -> Vec<Reference> {
        let mut references = self.references.take().unwrap_or_default();
        if let Some((context, _)) = self.subject.as_deref().and_then(|it| it.strip_prefix(":.")?.split_once(':')) {
            for reference in references.iter_mut().filter(|reference| !reference.subject.starts_with(":.")) {
                reference.subject = format!(":.{context}:{}", reference.subject);
            }
        }
        references
    }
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
    ///
    /// Each context of a registry numbers its own schemas. Given a `subject`, the registry prefers the context in which
    /// the id belongs to that subject.
    pub async fn sources(&self, id: SchemaId, subject: Option<&str>) -> PortResult<Result<Sources, Fault>> {
        let by = match id {
            SchemaId::Guid(_) => "guids",
            SchemaId::Number(number) if i32::try_from(number).is_ok() => "ids",
            // A registry cannot parse such a path, and its answer would look like an outage that never ends.
            SchemaId::Number(_) => return Ok(Err("no registry has an id that large".into())),
        };
        let (path, mut main) = (format!("/schemas/{by}/{id}"), None);
        if let (Some(subject), SchemaId::Number(_)) = (subject, id) {
            let answer = self.answer(&format!("{path}?subject={}", utf8_percent_encode(subject, ENCODED))).await?;
            // Producers may name their subjects otherwise, and a registry may then deny or refuse this one.
            if !matches!(answer.status, 400 | 403 | 404 | 422) {
                main = self.read(answer)?;
            }
        }
        if main.is_none() {
            main = self.registered(&path).await?;
        }
        let Some(mut main) = main else {
            return Ok(Err("the registry does not have it".into()));
        };
        let (mut wanted, is_encrypted) = (main.take_references(), main.is_encrypted());
        let mut sources = Sources { kind: main.kind, main: main.schema, references: Vec::new(), is_encrypted };
        while let Some(Reference { name, subject, version }) = wanted.pop() {
            if sources.references.iter().any(|(known, _)| *known == name) {
                continue;
            }
            if sources.references.len() == MAX_REFERENCES {
                return Ok(Err(format!("it refers to more than {MAX_REFERENCES} schemas")));
            }
            // Records outlive the subjects of their schemas.
            let path = format!("/subjects/{}/versions/{version}?deleted=true", utf8_percent_encode(&subject, ENCODED));
            let Some(mut found) = self.registered(&path).await? else {
                return Ok(Err(format!("the registry lacks version {version} of `{subject}`, which it refers to")));
            };
            wanted.extend(found.take_references());
            sources.references.push((name, found.schema));
        }
        Ok(Ok(sources))
    }

    /// Whether schema 1 exists or not, the answer shows a registry that accepts the credentials.
    pub async fn probe(&self) -> PortResult<()> {
        self.registered("/schemas/ids/1").await.map(drop)
    }

    async fn registered(&self, path: &str) -> PortResult<Option<Registered>> {
        self.read(self.answer(path).await?)
    }

    async fn answer(&self, path: &str) -> PortResult<HttpResponse> {
        let answer = tokio::time::timeout(PATIENCE, self.get(path)).await;
        let answer = answer.unwrap_or_else(|_| Err("no answer; check `url`".into()));
        answer.map_err(|error| Unavailable(format!("{} fails: {error}", self.origin)))
    }

    fn read(&self, HttpResponse { status, body, .. }: HttpResponse) -> PortResult<Option<Registered>> {
        let trouble = |what: String| Unavailable(format!("{} {what}", self.origin));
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
        self.remote.one_off_client().send(request).await.map_err(|error| error.to_string())
    }
}
