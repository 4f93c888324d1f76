//! What a source's section says about its format.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use sluicebox_actors::endpoint::ProxySetting;
use sluicebox_actors::port::PortResult;
use sluicebox_actors::rules::spec::Invalid;
use sluicebox_actors::settings::Secret;

/// How a message's bytes are encoded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// JSON text. With a `schema_registry`, it may carry JSON Schema framing.
    #[default]
    Json,
    /// UTF-8 text, which the rules read as `record.text`.
    Text,
    Avro,
    Protobuf,
}

/// What surrounds the record in a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Envelope {
    /// A change event: the record is `after`, and a delete erases the key.
    Debezium,
    /// Kafka Connect's `{"schema", "payload"}`: the record is `payload`. Also for flattened Debezium events.
    Connect,
}

/// A Confluent-compatible Schema Registry.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RegistrySettings {
    /// `http://` or `https://`.
    pub url: Secret,
    /// For basic authentication, such as an API key.
    pub username: Option<Secret>,
    pub password: Option<Secret>,
    /// Sent with every request.
    #[serde(default)]
    pub headers: BTreeMap<String, Secret>,
    /// `http://[USER:PASSWORD@]HOST:PORT`, or `false` for none. Default: as `HTTPS_PROXY`, `HTTP_PROXY` and
    /// `NO_PROXY` say.
    #[serde(default)]
    pub proxy: ProxySetting,
    /// Never look for a schema id in a message's key. For binary keys, which can look as if they had one.
    #[serde(default)]
    pub plain_keys: bool,
    /// Pass on the fields that a schema's rule encrypts, still encrypted. Without it their records are dead.
    #[serde(default)]
    pub keep_ciphertext: bool,
    /// A PEM file of certificates to trust besides the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file with the client's certificate chain.
    pub client_cert: Option<PathBuf>,
    /// A PEM file with the client's private key.
    pub client_key: Option<PathBuf>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct FormatSettings {
    pub format: Format,
    pub envelope: Option<Envelope>,
    pub schema_registry: Option<RegistrySettings>,
}

impl FormatSettings {
    pub fn validate(&self) -> Result<(), Invalid> {
        if self.format == Format::Text && self.schema_registry.is_some() {
            return Err(Invalid::new(&["schema_registry"], "text has no schema; leave this out, or change `format`"));
        }
        if self.format == Format::Text && self.envelope == Some(Envelope::Debezium) {
            return Err(Invalid::new(&["envelope"], "Debezium's events are not text; leave out `format`"));
        }
        if matches!(self.format, Format::Avro | Format::Protobuf) && self.schema_registry.is_none() {
            return Err(Invalid::new(&["format"], "this format needs `schema_registry = { url = \"...\" }`"));
        }
        if self.schema_registry.is_some() && cfg!(not(feature = "registry")) {
            return Err(Invalid::new(&["schema_registry"], "this build lacks the cargo feature `registry`"));
        }
        #[cfg(feature = "registry")]
        super::registry::Registry::of(self, Default::default())?;
        Ok(())
    }

    /// Tries the registry, if there is one, and its credentials.
    pub async fn probe(&self) -> PortResult<()> {
        #[cfg(feature = "registry")]
        super::registry::probe(self).await?;
        Ok(())
    }
}
