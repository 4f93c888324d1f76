//! The settings of an HTTP API.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use crate::flow::rate::RateLimit;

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

/// Text that must appear in no log, error or reply.
#[derive(Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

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
    /// A PEM file of certificates to trust besides the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file with the client's certificate chain.
    pub client_cert: Option<PathBuf>,
    /// A PEM file with the client's private key.
    pub client_key: Option<PathBuf>,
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
            ca: None,
            client_cert: None,
            client_key: None,
        }
    }

    /// The headers that a call to this endpoint cannot set, in lower case: the endpoint's own, those that carry its
    /// credentials, and [`TRANSPORT_HEADERS`].
    pub fn header_names(&self) -> Vec<String> {
        let has_login = Url::parse(self.url.expose()).is_ok_and(|url| !url.username().is_empty());
        let mut names: Vec<String> = self.headers.keys().map(|name| name.to_ascii_lowercase()).collect();
        if has_login || self.oauth2.is_some() {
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

/// The client-credentials grant.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OAuth2 {
    pub token_url: Secret,
    pub client_id: String,
    pub client_secret: Secret,
    #[serde(default)]
    pub scopes: Vec<String>,
}
