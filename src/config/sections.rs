//! The file's sections. Their doc comments become the JSON Schema that editors show.
//!
//! Serde loses a mistake's path inside an internally tagged enum. So these enums are read as externally tagged, after
//! `normalize` has moved each `type` out, and only their schema shows the tag where the user writes it.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;

use chrono::DateTime;
use schemars::JsonSchema;
use serde::Deserialize;
use sluicebox_actors::port::OffsetSpec;
use sluicebox_actors::rules::spec::RulesSpec;
use sluicebox_actors::settings::{Endpoint, Limits, OAuth2, Secret};

use crate::connector::format::{Envelope, Format, FormatSettings, RegistrySettings};
#[cfg(feature = "google")]
use crate::connector::google::{BigQuerySettings, PubSubSettings};
use crate::connector::kafka::{Connection, Scale};
use crate::connector::redis::RedisSettings;

/// A sluicebox pipeline. Outside `rules`, text may hold `${NAME}`, `${NAME:-default}` and `${file:PATH}`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "sluicebox")]
pub struct Sections {
    /// Names the consumer group and the Redis prefix, `sluicebox:NAME:`.
    pub name: String,
    pub source: SourceSection,
    /// Where commands for the gate and the rules arrive. Without it the gate starts ENABLED.
    pub control: Option<ControlSection>,
    /// Only a file source may omit it; state and writes then live in memory.
    pub redis: Option<RedisSettings>,
    /// A file source opens no port unless this is given.
    pub admin: Option<AdminSection>,
    #[serde(default)]
    pub endpoints: BTreeMap<String, Endpoint>,
    #[serde(default)]
    pub rules: RulesSpec,
    #[serde(default)]
    pub sinks: Vec<SinkSection>,
    #[serde(default)]
    pub limits: Limits,
}

/// Where records come from.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "lowercase")]
#[schemars(tag = "type")]
#[allow(clippy::large_enum_variant, reason = "there is one in a process")]
pub enum SourceSection {
    Kafka {
        /// `host:port`, separated by commas.
        brokers: Secret,
        topic: String,
        /// librdkafka settings, such as `security.protocol`. Those that would break a guarantee are refused.
        #[serde(default)]
        #[schemars(with = "Properties")]
        properties: BTreeMap<String, Secret>,
        /// Logs in with SASL OAUTHBEARER, with tokens from this server.
        oauth2: Option<OAuth2>,
        /// An expression. Default: the message's own key.
        key: Option<String>,
        /// An expression: a number or a time that orders a key's records. Default: offsets and timestamps.
        version: Option<String>,
        /// Where a new pipeline begins: `earliest` (the default), `latest` or an RFC 3339 time.
        #[serde(default)]
        #[schemars(with = "String")]
        start: Start,
        /// Default: `single` if the key comes from the record, else `partitioned`.
        scale: Option<Scale>,
        #[serde(default)]
        format: Format,
        envelope: Option<Envelope>,
        schema_registry: Option<RegistrySettings>,
    },
    #[cfg(feature = "google")]
    PubSub {
        project: String,
        subscription: String,
        /// An emulator's `http://HOST:PORT`. No credentials are then looked for.
        endpoint: Option<String>,
        /// An expression. Default: the message's ordering key.
        key: Option<String>,
        /// An expression: a number or a time that orders a key's records. Default: offsets and timestamps.
        version: Option<String>,
        /// Default: `partitioned` if there is no `key` and the rules need none, else `single`.
        scale: Option<Scale>,
        #[serde(default)]
        format: Format,
        envelope: Option<Envelope>,
        schema_registry: Option<RegistrySettings>,
    },
    File {
        /// JSON Lines. `-` is standard input.
        path: PathBuf,
        /// An expression.
        key: Option<String>,
        /// An expression: a number or a time that orders a key's records. Default: offsets and timestamps.
        version: Option<String>,
        #[serde(default)]
        format: Format,
        envelope: Option<Envelope>,
    },
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "lowercase")]
#[schemars(tag = "type")]
#[allow(clippy::large_enum_variant, reason = "there are a few in a process")]
pub enum ControlSection {
    Kafka(TopicSection),
    #[cfg(feature = "google")]
    PubSub(SubscriptionSection),
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "lowercase")]
#[schemars(tag = "type")]
#[allow(clippy::large_enum_variant, reason = "there are a few in a process")]
pub enum SinkSection {
    /// One JSON object a line.
    Stdout {},
    Kafka(TopicSection),
    #[cfg(feature = "google")]
    BigQuery(BigQuerySettings),
}

/// A topic other than the source's.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct TopicSection {
    pub topic: String,
    /// Default: the source's.
    #[serde(default)]
    pub brokers: Secret,
    /// On the source's brokers, these are added to the source's own.
    #[serde(default)]
    #[schemars(with = "Properties")]
    pub properties: BTreeMap<String, Secret>,
    /// Logs in with SASL OAUTHBEARER. Default: on the source's brokers, the source's.
    pub oauth2: Option<OAuth2>,
}

/// A subscription other than the source's.
#[cfg(feature = "google")]
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct SubscriptionSection {
    pub subscription: String,
    /// Default: the source's.
    #[serde(default)]
    pub project: String,
    /// Default: the source's.
    pub endpoint: Option<String>,
}

type Properties = BTreeMap<String, serde_json::Value>;

/// The admin API and the dashboard.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct AdminSection {
    /// Default: `127.0.0.1:7171`. Any other than a loopback address needs `token`.
    #[schemars(with = "String")]
    pub listen: Listen,
    /// Wanted as `Authorization: Bearer` by every route but the probes and the dashboard's files.
    pub token: Option<Secret>,
    /// Serves for GET requests alone.
    pub read_token: Option<Secret>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub SocketAddr);

impl Default for Listen {
    fn default() -> Self {
        Self((Ipv4Addr::LOCALHOST, 7171).into())
    }
}

impl TryFrom<String> for Listen {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let address = text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        address.map(Self).ok_or("expected an address and a port, such as `127.0.0.1:7171`")
    }
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Start(pub OffsetSpec);

impl FromStr for Start {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_lowercase().as_str() {
            "earliest" => Ok(Self(OffsetSpec::Earliest)),
            "latest" => Ok(Self(OffsetSpec::Latest)),
            time => DateTime::parse_from_rfc3339(time)
                .map(|time| Self(OffsetSpec::Time(time.to_utc())))
                .map_err(|_| "expected `earliest`, `latest` or a time with its zone, such as 2026-01-31T09:00:00Z"),
        }
    }
}

impl TryFrom<String> for Start {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl SourceSection {
    pub fn key(&self) -> Option<&str> {
        match self {
            Self::Kafka { key, .. } | Self::File { key, .. } => key.as_deref(),
            #[cfg(feature = "google")]
            Self::PubSub { key, .. } => key.as_deref(),
        }
    }

    pub fn version(&self) -> Option<&str> {
        match self {
            Self::Kafka { version, .. } | Self::File { version, .. } => version.as_deref(),
            #[cfg(feature = "google")]
            Self::PubSub { version, .. } => version.as_deref(),
        }
    }

    pub fn format(&self) -> FormatSettings {
        match self.clone() {
            Self::Kafka { format, envelope, schema_registry, .. } => {
                FormatSettings { format, envelope, schema_registry }
            }
            #[cfg(feature = "google")]
            Self::PubSub { format, envelope, schema_registry, .. } => {
                FormatSettings { format, envelope, schema_registry }
            }
            Self::File { format, envelope, .. } => FormatSettings { format, envelope, schema_registry: None },
        }
    }

    pub fn is_file(&self) -> bool {
        matches!(self, Self::File { .. })
    }

    pub fn topic(&self) -> Option<TopicSection> {
        let Self::Kafka { brokers, topic, properties, oauth2, .. } = self.clone() else { return None };
        Some(TopicSection { topic, brokers, properties, oauth2 })
    }

    #[cfg(feature = "google")]
    pub fn subscription(&self) -> Option<SubscriptionSection> {
        let Self::PubSub { project, subscription, endpoint, .. } = self.clone() else { return None };
        Some(SubscriptionSection { subscription, project, endpoint })
    }
}

impl TopicSection {
    pub fn connection(&self) -> Connection {
        Connection::new(self.brokers.clone(), self.properties.clone(), self.oauth2.clone())
    }
}

#[cfg(feature = "google")]
impl SubscriptionSection {
    pub fn settings(&self) -> PubSubSettings {
        let Self { subscription, project, endpoint } = self.clone();
        PubSubSettings { project, subscription, endpoint }
    }
}
