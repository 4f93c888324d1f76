//! What a pipeline is started with, apart from its ports.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::flow::rate::RateLimit;
use crate::port::OffsetSpec;
use crate::rules::spec::RulesSpec;

#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub name: String,
    /// An expression. Without it, the key is the message's own.
    pub key: Option<String>,
    /// The file's rules.
    pub rules: RulesSpec,
    pub endpoints: BTreeMap<String, Endpoint>,
    pub limits: Limits,
    /// Where a new pipeline begins.
    pub start: OffsetSpec,
    /// Only the instance that holds the store's lease reads; the others stand by.
    pub single: bool,
    pub state_ttl: Option<Duration>,
    /// The store is sharded, so every write's name must carry the key as its hash tag.
    pub hash_tags: bool,
    /// Any instance may get any record, so rules that need a key are refused.
    pub keyless_only: bool,
}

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
            max_in_flight: default_max_in_flight(),
            max_response: default_max_response(),
            rate_limit: Vec::new(),
            oauth2: None,
            ca: None,
            client_cert: None,
            client_key: None,
        }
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

/// What bounds one instance.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// Live Key actors. Others reload from Redis on their next record.
    pub max_keys: usize,
    /// Records admitted and not yet finished.
    pub max_records: usize,
    /// The bytes of those records, with the replies expected for them. Idle keys are evicted when what they remember
    /// exceeds it too.
    #[schemars(with = "String")]
    pub max_buffer: ByteSize,
    /// A larger record is dead.
    #[schemars(with = "String")]
    pub max_record: ByteSize,
    /// Cached answers, for all calls together.
    #[schemars(with = "String")]
    pub max_cache: ByteSize,
    /// Intake pauses when the dead-letter stream is this long.
    pub max_dead_letters: u64,
    /// Threads for Key and Enrich actors. Default: one fewer than the cores, and at least one. With 0 they share Ingest's thread.
    pub threads: Option<usize>,
    /// How long SIGTERM waits for admitted records to finish.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    pub shutdown: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_keys: 50_000,
            max_records: 5000,
            max_buffer: ByteSize::mib(64),
            max_record: ByteSize::mib(4),
            max_cache: ByteSize::mib(64),
            max_dead_letters: 100_000,
            threads: None,
            shutdown: Duration::from_secs(10),
        }
    }
}
