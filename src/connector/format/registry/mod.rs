//! Confluent's framing: a schema id before the data or in a header, and the schema in a registry.

mod avro;
mod avro_schema;
mod client;
mod proto_files;
mod proto_schema;
mod proto_text;
mod protobuf;
mod transcode;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{Message, PortResult, Unavailable};
use sluicebox_actors::rules::spec::Invalid;

use self::client::{Client, Sources};
use self::transcode::{Input, Output};
use super::connect::{Decimals, parse, valid};
use super::{Fault, Format, FormatSettings, Unframed};

const MAX_SCHEMAS: usize = 1000;
/// A schema never changes, but one that is missing may yet be imported.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);
const ENCRYPTED: &str = "its producers encrypt, and sluicebox cannot decrypt; to take encrypted fields as they are, \
    set `keep_ciphertext = true` in `schema_registry`";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum SchemaId {
    Number(u32),
    Guid([u8; 16]),
}

impl SchemaId {
    /// The id at the start of `bytes`, and what follows it.
    fn split(bytes: &[u8]) -> Option<(Self, &[u8])> {
        match bytes.split_first()? {
            (0, rest) => rest.split_first_chunk().map(|(&id, rest)| (Self::Number(u32::from_be_bytes(id)), rest)),
            (1, rest) => rest.split_first_chunk().map(|(&guid, rest)| (Self::Guid(guid), rest)),
            _ => None,
        }
    }
}

impl std::fmt::Display for SchemaId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(id) => id.fmt(f),
            Self::Guid(guid) => uuid::Uuid::from_bytes(*guid).fmt(f),
        }
    }
}

enum Schema {
    Avro(avro_schema::Plan),
    Protobuf(proto_schema::Plan),
    Json(Option<Decimals>),
}

impl Schema {
    fn compile(sources: &Sources) -> Result<Self, Fault> {
        match sources.kind.as_deref() {
            None | Some("AVRO") => avro_schema::Plan::compile(sources).map(Self::Avro),
            Some("PROTOBUF") => proto_schema::Plan::compile(sources).map(Self::Protobuf),
            Some("JSON") => Ok(Self::Json(Decimals::in_json_schema(&parse(&sources.main)?))),
            Some(other) => Err(format!("its type `{other}` is not supported")),
        }
    }

    /// `path` is what follows an id that came in a header.
    fn decode(&self, path: Option<&[u8]>, data: &[u8]) -> Result<Vec<u8>, Fault> {
        let (mut input, mut output) = (Input(data), Output::for_input(data));
        match self {
            Self::Avro(plan) => plan.transcode(input, &mut output)?,
            Self::Protobuf(plan) => {
                let message = plan.find(path.map(Input).as_mut().unwrap_or(&mut input))?;
                protobuf::transcode(plan, message, input, &mut output)?;
            }
            Self::Json(decimals) => {
                return Ok(Decimals::rewrite(decimals.as_ref(), valid(transcode::text(data)?)?)?.into());
            }
        }
        Ok(output.bytes)
    }
}

type Lookup = Result<Arc<Schema>, (Fault, Instant)>;

pub struct Registry {
    format: Format,
    plain_keys: bool,
    keep_ciphertext: bool,
    /// The Kafka topic, after which subjects are named.
    pub topic: OnceLock<String>,
    client: Client,
    blockers: Blockers,
    /// By `key` or `value` too, since their subjects may lie in different contexts.
    schemas: Mutex<HashMap<(&'static str, SchemaId), Lookup>>,
}

impl Registry {
    pub fn of(settings: &FormatSettings, blockers: Blockers) -> Result<Option<Self>, Invalid> {
        let Some(registry) = &settings.schema_registry else { return Ok(None) };
        Ok(Some(Self {
            format: settings.format,
            plain_keys: registry.plain_keys,
            keep_ciphertext: registry.keep_ciphertext,
            topic: OnceLock::new(),
            client: Client::new(registry)?,
            blockers,
            schemas: Mutex::default(),
        }))
    }

    async fn schema(&self, part: &'static str, id: SchemaId) -> Result<Arc<Schema>, Fault> {
        let known = self.schemas.lock().get(&(part, id)).cloned();
        let lookup = match known {
            Some(Err((_, asked))) if asked.elapsed() >= ASK_AGAIN_AFTER => Box::pin(self.fetch(part, id)).await,
            None => Box::pin(self.fetch(part, id)).await,
            Some(known) => known,
        };
        lookup.map_err(|(fault, _)| fault)
    }

    async fn fetch(&self, part: &'static str, id: SchemaId) -> Lookup {
        let subject = self.topic.get().map(|topic| format!("{topic}-{part}"));
        let sources = self.blockers.persist("schema registry", || self.client.sources(id, subject.as_deref())).await;
        let schema = sources.and_then(|sources| {
            if sources.is_encrypted && !self.keep_ciphertext {
                return Err(ENCRYPTED.into());
            }
            Schema::compile(&sources)
        });
        let lookup = schema.map(Arc::new).map_err(|fault| (fault, Instant::now()));
        let mut schemas = self.schemas.lock();
        if schemas.len() >= MAX_SCHEMAS {
            schemas.clear();
        }
        schemas.insert((part, id), lookup.clone());
        lookup
    }
}

pub async fn probe(settings: &FormatSettings) -> PortResult<()> {
    match Registry::of(settings, Blockers::default()).map_err(|invalid| Unavailable(invalid.to_string()))? {
        Some(registry) => registry.client.probe().await,
        None => Ok(()),
    }
}

pub struct Session {
    registry: Arc<Registry>,
    keys: Part,
    values: Part,
}

impl Session {
    pub fn new(registry: Arc<Registry>) -> Self {
        let part = |name, header| Part { name, header, latest: None };
        Self { registry, keys: part("key", "__key_schema_id"), values: part("value", "__value_schema_id") }
    }

    /// Lets a schema that was missing be asked for at once.
    pub fn forget_failures(&self) {
        self.registry.schemas.lock().retain(|_, lookup| lookup.is_ok());
    }

    pub async fn unframe(&mut self, message: &Message) -> Result<Unframed, Fault> {
        let mut parts = Unframed::default();
        if let Some(key) = message.key.as_deref().filter(|_| !self.registry.plain_keys) {
            let decoded = self.keys.decode(&self.registry, message, key).await;
            parts.key = decoded.map_err(|fault| fault + "; if keys have no schema id, set `plain_keys = true`")?;
        }
        if let Some(payload) = &message.payload {
            parts.payload = self.values.decode(&self.registry, message, payload).await?;
            if parts.payload.is_none() && self.registry.format != Format::Json {
                return Err("the value has no schema id: it was not written by a Schema Registry's serializer".into());
            }
        }
        Ok(parts)
    }
}

/// The keys or the values of a topic.
struct Part {
    name: &'static str,
    header: &'static str,
    /// Most messages have the schema of the one before.
    latest: Option<(SchemaId, Arc<Schema>)>,
}

impl Part {
    /// `None` if there is no schema id.
    async fn decode(&mut self, registry: &Registry, message: &Message, bytes: &[u8]) -> Result<Option<Vec<u8>>, Fault> {
        let header = message.extra.iter().flat_map(|extra| &extra.headers).rfind(|(name, _)| name == self.header);
        let header = header.map(|(_, value)| BASE64_STANDARD.decode(value).unwrap_or_default());
        let (id, path, data) = match (header.as_deref().map(SchemaId::split), SchemaId::split(bytes)) {
            (Some(Some((id, path))), _) => (id, Some(path), bytes),
            (Some(None), _) => return Err(format!("the header {} holds no schema id", self.header)),
            (None, Some((id @ SchemaId::Number(_), data))) => (id, None, data),
            (None, _) => return Ok(None),
        };
        let name = self.name;
        let explain = |fault| format!("cannot decode the {name} with schema {id}: {fault}");
        let (_, schema) = match &mut self.latest {
            Some(latest) if latest.0 == id => latest,
            other => other.insert((id, registry.schema(name, id).await.map_err(explain)?)),
        };
        schema.decode(path, data).map(Some).map_err(explain)
    }
}
