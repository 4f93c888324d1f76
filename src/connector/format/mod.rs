//! Turns other formats into JSON before the engine sees them. See `docs/formats.md`.

mod connect;
mod debezium;
mod decimal;
#[cfg(feature = "registry")]
mod registry;
mod settings;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
pub use settings::{Envelope, Format, FormatSettings, RegistrySettings};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{
    Assignment, Batch, Message, OffsetSpec, Offsets, Partition, PortResult, Position, Source, SourceKind,
};
use sluicebox_actors::rules::spec::Invalid;
use tokio::sync::mpsc;

use self::debezium::Debezium;
use super::thread;

/// Why a message cannot become JSON. It is the cause of its dead letter.
type Fault = String;

/// JSON text for the parts of a message that needed decoding.
#[derive(Default)]
struct Unframed {
    key: Option<Vec<u8>>,
    payload: Option<Vec<u8>>,
}

/// Clones share the schemas that they have fetched.
#[derive(Clone)]
pub struct Decoder {
    envelope: Option<Envelope>,
    #[cfg(feature = "registry")]
    registry: Option<Arc<registry::Registry>>,
}

impl Decoder {
    /// `None` for plain JSON, which needs no decoder.
    #[cfg_attr(not(feature = "registry"), allow(unused_variables))]
    pub fn new(settings: &FormatSettings, blockers: Blockers) -> Result<Option<Self>, Invalid> {
        settings.validate()?;
        let decoder = Self {
            envelope: settings.envelope,
            #[cfg(feature = "registry")]
            registry: registry::Registry::of(settings, blockers)?.map(Arc::new),
        };
        Ok((settings.envelope.is_some() || settings.schema_registry.is_some()).then_some(decoder))
    }

    /// For use on one thread, inside an actix system.
    pub fn session(&self) -> Session {
        Session {
            debezium: self.envelope.map(|Envelope::Debezium| Debezium::default()),
            #[cfg(feature = "registry")]
            registry: self.registry.clone().map(registry::Session::new),
        }
    }
}

pub struct Session {
    debezium: Option<Debezium>,
    #[cfg(feature = "registry")]
    registry: Option<registry::Session>,
}

impl Session {
    /// A message that cannot be decoded keeps its bytes and gets a fault. A registry's outage is waited out.
    pub async fn decode(&mut self, message: &mut Message) {
        if message.extra.as_ref().is_some_and(|extra| extra.fault.is_some()) {
            return;
        }
        if let Err(fault) = self.try_decode(message).await {
            message.extra_mut().fault = Some(fault);
        }
    }

    async fn try_decode(&mut self, message: &mut Message) -> Result<(), Fault> {
        let mut parts = Unframed::default();
        #[cfg(feature = "registry")]
        if let Some(registry) = &mut self.registry {
            parts = registry.unframe(message).await?;
        }
        if let Some(debezium) = &mut self.debezium {
            if let Some(key) = parts.key.as_deref().or(message.key.as_deref()) {
                parts.key = debezium.key(key).or(parts.key);
            }
            if let Some(event) = parts.payload.as_deref().or(message.payload.as_deref()) {
                let change = debezium.change(event)?;
                if let Some(op) = change.op {
                    let extra = message.extra_mut();
                    (extra.op, extra.unavailable, extra.deleted) = (Some(op), change.unavailable, change.deleted);
                }
                (message.payload, parts.payload) = (None, change.after);
            }
        }
        if let Some(key) = parts.key {
            message.key = Some(key[..].into());
            message.extra_mut().key_is_json = true;
        }
        if parts.payload.is_some() {
            message.payload = parts.payload;
        }
        Ok(())
    }
}

/// `source`, with its messages decoded on a thread of their own.
pub fn decoded(source: Arc<dyn Source>, decoder: Decoder) -> Arc<dyn Source> {
    Arc::new(Decoded { source, decoder })
}

struct Decoded {
    source: Arc<dyn Source>,
    decoder: Decoder,
}

#[async_trait]
impl Source for Decoded {
    fn kind(&self) -> SourceKind {
        self.source.kind()
    }

    async fn assignment(&self) -> Assignment {
        self.source.assignment().await
    }

    async fn locate(&self, spec: OffsetSpec) -> PortResult<Offsets> {
        self.source.locate(spec).await
    }

    fn read(&self, starts: Offsets) -> mpsc::Receiver<Batch> {
        let (mut input, decoder) = (self.source.read(starts), self.decoder.clone());
        let (output, receiver) = mpsc::channel(1);
        thread::spawn_local("decode", async move || {
            let mut session = decoder.session();
            let forward = async {
                while let Some(mut batch) = input.recv().await {
                    for message in &mut batch.messages {
                        session.decode(message).await;
                    }
                    output.send(batch).await.ok()?;
                }
                Some(())
            };
            tokio::select! {
                _ = forward => {}
                () = output.closed() => {}
            }
        });
        receiver
    }

    fn commit(&self, positions: &BTreeMap<Partition, Position>) {
        self.source.commit(positions);
    }

    async fn close(&self) {
        self.source.close().await;
    }
}
