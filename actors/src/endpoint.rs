//! The settings of an HTTP API.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use crate::flow::rate::RateLimit;
pub use crate::secret::Secret;

/// Headers that say where a request goes and where it ends. The HTTP client sets them, and a call cannot.
pub const TRANSPORT_HEADERS: [&str; 11] = [
    "host",
    "connection",
    "content-length",
    "expect",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// An HTTP API. Hosts and credentials live here, out of reach of live rules.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    /// `http://` or `https://`. Its path comes before each call's path, and its query is sent with every call.
    pub url: Secret,
    #[serde(default)]
    pub headers: BTreeMap<String, Secret>,
    /// For one attempt, body included.
    #[serde(default = "default_timeout", with = "humantime_serde")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    /// Failures before a record is dead, given evidence that the fault is its own.
    #[serde(default = "default_attempts")]
    pub attempts: u32,
    /// How long a record's failing call is retried before the record may be dead. Default: `15m`, and `30s` for a
    /// file source.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<String>")]
    pub retry_for: Option<Duration>,
    /// For each instance. Concurrency backs off from this by itself when the API is overloaded.
    #[serde(default = "default_max_in_flight")]
    pub max_in_flight: usize,
    /// A larger reply fails its record.
    #[serde(default = "default_max_response")]
    #[schemars(with = "String")]
    pub max_response: ByteSize,
    /// For all instances together, such as `["50/s", "100000/d"]`.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub rate_limit: Vec<RateLimit>,
    /// An expression over `response` that gives what a reply cost, such as `response.body.usage.total_tokens`.
    pub cost: Option<String>,
    /// Limits the sum of `cost`, for all instances together, such as `["150000/m"]`.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub cost_limit: Vec<RateLimit>,
    pub oauth2: Option<OAuth2>,
    /// `http://[USER:PASSWORD@]HOST:PORT`, or `false` for none. Default: as `HTTPS_PROXY`, `HTTP_PROXY` and
    /// `NO_PROXY` say.
    #[serde(default)]
    pub proxy: ProxySetting,
    /// A PEM file of certificates to trust besides the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file with the client's certificate chain.
    pub client_cert: Option<PathBuf>,
    /// A PEM file with the client's private key.
    pub client_key: Option<PathBuf>,
    /// A user and password for basic authentication, where a section has settings for them.
    #[serde(skip)]
    pub login: Option<(Secret, Secret)>,
}

impl Endpoint {
    /// An endpoint with every default.
    pub fn at(url: &str) -> Self {
        Self {
            url: url.into(),
            headers: BTreeMap::new(),
            timeout: default_timeout(),
            attempts: default_attempts(),
            retry_for: None,
            max_in_flight: default_max_in_flight(),
            max_response: default_max_response(),
            rate_limit: Vec::new(),
            cost: None,
            cost_limit: Vec::new(),
            oauth2: None,
            proxy: ProxySetting::default(),
            ca: None,
            client_cert: None,
            client_key: None,
            login: None,
        }
    }

    /// Every setting that may hold a secret.
    pub fn secrets_mut(&mut self) -> impl Iterator<Item = &mut Secret> {
        let proxy = if let ProxySetting::Url(url) = &mut self.proxy { Some(url) } else { None };
        let login = self.login.iter_mut().flat_map(|(user, password)| [user, password]);
        let oauth2 = self.oauth2.iter_mut().flat_map(OAuth2::secrets_mut);
        [&mut self.url].into_iter().chain(self.headers.values_mut()).chain(proxy).chain(login).chain(oauth2)
    }

    /// The headers that a call to this endpoint cannot set, in lower case: the endpoint's own, those that carry its
    /// credentials, and [`TRANSPORT_HEADERS`].
    pub fn header_names(&self) -> Vec<String> {
        let has_login = Url::parse(self.url.expose()).is_ok_and(|url| !url.username().is_empty());
        let mut names: Vec<String> = self.headers.keys().map(|name| name.to_ascii_lowercase()).collect();
        if has_login || self.login.is_some() || self.oauth2.is_some() {
            names.push("authorization".into());
        }
        names.extend(TRANSPORT_HEADERS.map(String::from));
        names
    }
}

fn default_timeout() -> Duration {
    Duration::from_secs(10)
}

fn default_attempts() -> u32 {
    5
}

fn default_max_in_flight() -> usize {
    64
}

fn default_max_response() -> ByteSize {
    ByteSize::mib(8)
}

/// Which proxy a server's requests go through.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub enum ProxySetting {
    /// The one in `HTTPS_PROXY` or `HTTP_PROXY`, unless the server is in `NO_PROXY` or on a loopback address.
    #[default]
    Environment,
    Off,
    Url(Secret),
}

impl TryFrom<Value> for ProxySetting {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::Bool(false) => Ok(Self::Off),
            other => {
                Secret::deserialize(other).map(Self::Url).map_err(|_| "expected a proxy's URL in quotes, or false")
            }
        }
    }
}

impl JsonSchema for ProxySetting {
    fn schema_name() -> Cow<'static, str> {
        "Proxy".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"oneOf": [{"type": "string"}, {"const": false}]})
    }
}

/// The client-credentials grant.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OAuth2 {
    pub token_url: Secret,
    pub client_id: Secret,
    pub client_secret: Secret,
    #[serde(default)]
    pub scopes: Vec<Secret>,
    /// More fields for the token request's form, such as `audience` or `resource`.
    #[serde(default)]
    pub parameters: BTreeMap<String, Secret>,
    #[serde(default)]
    pub client_auth: ClientAuth,
}

impl OAuth2 {
    /// Every setting that may hold a secret.
    pub fn secrets_mut(&mut self) -> impl Iterator<Item = &mut Secret> {
        let Self { token_url, client_id, client_secret, scopes, parameters, .. } = self;
        [token_url, client_id, client_secret].into_iter().chain(scopes).chain(parameters.values_mut())
    }
}

/// How the client's id and secret reach the token server.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ClientAuth {
    /// In the `Authorization` header.
    #[default]
    Basic,
    /// In the form.
    Post,
}
