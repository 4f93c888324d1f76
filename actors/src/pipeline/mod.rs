//! Starts and wires the actors, and is the handle through which the server talks to them.

mod check;
mod inspect;
mod repair;

use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use futures_util::future::join;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use crate::blockers::Blockers;
use crate::control::{CloseFeed, Control, Request};
use crate::enrich::cache::Cache;
use crate::enrich::{self, SharedEndpoint};
use crate::flow::gate::Gate;
use crate::ingest::routes::Directory;
use crate::ingest::{Ingest, InspectKey, Stop};
use crate::key::{Inspect, Inspection};
use crate::metrics::Metrics;
use crate::port::{
    ApiFactory, ControlFeed, DeadLetter, KeyName, OffsetSpec, Sink, Source, SourceKind, Store, Token, Unavailable,
};
use crate::rules::CompileContext;
use crate::rules::spec::{Invalid, RulesSpec};
use crate::ruleset::Ruleset;
use crate::settings::Settings;
use crate::view::{RulesVersion, RulesView, Status};
use crate::writer::Outputs;
pub use check::{Checked, check, compile};

/// How long shutdown waits for each of the store and the source to take note.
const FAREWELL: Duration = Duration::from_millis(1500);

pub type OnDead = Box<dyn Fn(&DeadLetter)>;

pub struct Ports {
    pub source: Arc<dyn Source>,
    /// Without it, the gate starts `ENABLED`.
    pub control: Option<Box<dyn ControlFeed>>,
    pub store: Arc<dyn Store>,
    pub sinks: Vec<Box<dyn Sink>>,
    /// `None` for real HTTP.
    pub api: Option<ApiFactory>,
    pub blockers: Blockers,
    /// Sees each dead letter once it is stored, in place of the log.
    pub on_dead: Option<OnDead>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unavailable(String),
}

impl From<Unavailable> for Error {
    fn from(error: Unavailable) -> Self {
        Self::Unavailable(error.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replay {
    From(OffsetSpec),
    /// The ranges that were skipped while the gate was `DISABLED`.
    Skipped,
}

/// What the actors and the handle share, for the life of the process.
pub(crate) struct Core {
    pub settings: Settings,
    pub setting: CompileContext,
    /// Names this process as the holder of the lease.
    pub instance: Token,
    pub source: Arc<dyn Source>,
    pub store: Arc<dyn Store>,
    pub api: ApiFactory,
    pub endpoints: Vec<Arc<SharedEndpoint>>,
    pub cache: Arc<Cache>,
    pub directory: Arc<Directory>,
    pub blockers: Blockers,
    pub metrics: Arc<Metrics>,
    pub snapshot: Mutex<StatusSnapshot>,
    pub ended: watch::Sender<Option<Result<(), String>>>,
}

/// Where the actors post what they know, so that asking for it never waits for one of them.
#[derive(Default)]
pub(crate) struct StatusSnapshot {
    pub status: Status,
    /// Why nothing is read, whatever the gate says.
    pub halted: Option<&'static str>,
    pub topic_id: Option<u64>,
    pub history: Vec<RulesVersion>,
    pub ruleset: Option<Arc<Ruleset>>,
}

impl Core {
    pub fn new(settings: Settings, ports: &Ports, threads: usize) -> Result<Self, Invalid> {
        let setting = CompileContext { has_sinks: !ports.sinks.is_empty(), ..check::setting(&settings)? };
        let cache = Arc::new(Cache::new(settings.limits.max_cache.as_u64() as usize));
        let share = |(name, endpoint): (&String, _)| {
            Arc::new(SharedEndpoint::new(
                name,
                endpoint,
                threads,
                cache.clone(),
                ports.store.clone(),
                ports.blockers.clone(),
            ))
        };
        let status = Status { name: settings.name.clone(), gate_reason: "still starting".into(), ..Status::default() };
        Ok(Self {
            setting,
            instance: Token::fresh(),
            source: ports.source.clone(),
            store: ports.store.clone(),
            api: ports.api.clone().map_or_else(|| enrich::http::factory(&settings.endpoints), Ok)?,
            endpoints: settings.endpoints.iter().map(share).collect(),
            directory: Arc::default(),
            blockers: ports.blockers.clone(),
            metrics: Arc::default(),
            snapshot: Mutex::new(StatusSnapshot { status, ..StatusSnapshot::default() }),
            ended: watch::Sender::default(),
            cache,
            settings,
        })
    }

    pub fn needs_lease(&self) -> bool {
        self.settings.single && self.source.kind() != SourceKind::Finite
    }
}

/// A thread for Key and Enrich actors. `None` is the thread that started the pipeline.
pub(crate) struct Thread(pub Option<ArbiterHandle>);

impl Thread {
    pub fn start<A: Actor<Context = Context<A>>>(
        &self,
        create: impl FnOnce(&mut Context<A>) -> A + Send + 'static,
    ) -> Addr<A> {
        match &self.0 {
            Some(arbiter) => A::start_in_arbiter(arbiter, create),
            None => A::create(create),
        }
    }
}

/// The metrics of an instance that has a status, and no pipeline yet.
pub fn metrics_before_start(status: &Status) -> String {
    Metrics::default().encode(status)
}

#[derive(Clone)]
pub struct Pipeline {
    core: Arc<Core>,
    ingest: Addr<Ingest>,
    control: Addr<Control>,
}

impl Pipeline {
    /// Ingest, Writer and Control run on the calling thread, which must belong to an actix system.
    pub fn start(settings: Settings, ports: Ports) -> Result<Self, Invalid> {
        compile(&settings)?;
        // The calling thread and the source have the last core.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = settings.limits.threads.unwrap_or(cores.max(2) - 1);
        let core = Arc::new(Core::new(settings, &ports, threads.max(1))?);
        let threads = (0..threads.max(1)).map(|_| Thread((threads > 0).then(|| Arbiter::new().handle()))).collect();
        let Ports { control: feed, sinks, on_dead, .. } = ports;
        let outputs = Outputs::new(&core, sinks, on_dead);
        let ingest = Context::new();
        let control = Control::start(core.clone(), feed, ingest.address().recipient());
        let ingest = ingest.run(Ingest::new(core.clone(), threads, outputs, control.clone().recipient()));
        Ok(Self { core, ingest, control })
    }

    pub fn settings(&self) -> &Settings {
        &self.core.settings
    }

    async fn inspect_live(&self, key: &KeyName) -> Option<Inspection> {
        self.core.directory.contains_key(key).then_some(())?;
        let (reply, inspection) = oneshot::channel();
        self.ingest.do_send(InspectKey(key.clone(), Inspect(reply)));
        inspection.await.ok()
    }

    async fn command(&self, request: Request) -> Result<(), Error> {
        self.control.send(request).await.map_err(|closed| Error::Unavailable(closed.to_string()))?
    }

    pub async fn set_gate(&self, gate: Gate) -> Result<(), Error> {
        match self.core.snapshot.lock().halted {
            Some(why) if gate != Gate::Paused => return Err(Error::Conflict(why.into())),
            _ => {}
        }
        self.command(Request::SetGate(gate)).await
    }

    pub async fn set_rules(&self, rules: RulesSpec) -> Result<RulesView, Error> {
        self.command(Request::SetRules(Box::new(rules))).await.map(|()| self.rules())
    }

    pub async fn rollback(&self) -> Result<RulesView, Error> {
        self.command(Request::Rollback).await.map(|()| self.rules())
    }

    /// Makes the record that the key waits on dead, on whichever instance holds it.
    pub async fn abandon(&self, key: &str) -> Result<(), Error> {
        self.command(Request::Abandon(repair::key_name(key)?)).await
    }

    /// Returns when a finite source has been read and committed, or with the reason why it cannot be.
    pub async fn ended(&self) -> Result<(), String> {
        let mut ended = self.core.ended.subscribe();
        let result = ended.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or(Ok(()))
    }

    /// Finishes what it can within `limits.shutdown`, commits, and hands over to the other instances.
    pub async fn stop(&self) {
        let _ = self.ingest.send(Stop).await;
        // The source goes first: a standby's commits to the consumer group must come after ours.
        let _ = timeout(FAREWELL, join(self.core.source.close(), self.control.send(CloseFeed))).await;
        if self.core.needs_lease() {
            let _ = timeout(FAREWELL, self.core.store.lease(self.core.instance, Duration::ZERO)).await;
        }
    }
}
