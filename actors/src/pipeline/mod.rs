//! Starts and wires the actors, and is the handle through which the server talks to them.

mod backfill;
mod catalog;
mod check;
mod heartbeat;
mod inspect;
mod keys;
mod letters;
mod repair;
mod spend;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
pub use backfill::upgrade;
pub use catalog::letter_order;
#[cfg(test)]
pub(crate) use check::context;
pub use check::{Checked, check, compile};
use chrono::{DateTime, Utc};
use futures_util::future::join3;
pub use keys::{KeyPage, PendingFilter};
pub use letters::Selection;
pub use spend::{MAX_SPEND_DAYS, Spend};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::control::{CloseFeed, Control, Request, RulesInForce};
use crate::enrich::cache::Cache;
use crate::enrich::{self, SharedEndpoint};
use crate::flow::gate::Gate;
pub use crate::ingest::ownership::Replay;
use crate::ingest::{Ingest, Peers, Stop, Thread};
use crate::key::directory::Directory;
use crate::live::gauges::PendingBytes;
use crate::live::ruleset::Ruleset;
use crate::port::{ApiFactory, ControlFeed, InstanceId, Sink, Source, SourceKind, Store};
use crate::rules::spec::{Invalid, RulesSpec};
use crate::scheduler::Scheduler;
use crate::services::Services;
use crate::settings::Settings;
use crate::status::StatusSnapshot;
use crate::status::blockers::Blockers;
pub use crate::status::error::Error;
use crate::status::metrics::Metrics;
use crate::status::view::{RulesView, Status};
pub use crate::writer::OnDead;
use crate::writer::Outputs;

/// How long shutdown waits for each of the store and the source to take note.
const FAREWELL: Duration = Duration::from_millis(1500);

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

pub(crate) fn services(mut settings: Settings, ports: &Ports, shards: usize) -> Result<Services, Invalid> {
    settings.has_sinks = !ports.sinks.is_empty();
    settings.is_finite = ports.source.kind() == SourceKind::Finite;
    let share = |(name, endpoint): (&String, _)| {
        SharedEndpoint::new(name, endpoint, shards, ports.store.clone(), ports.blockers.clone(), settings.clock)
            .map(Arc::new)
    };
    let status = Status { name: settings.name.clone(), gate_reason: "still starting".into(), ..Status::default() };
    Ok(Services {
        context: check::context(&settings)?,
        instance: InstanceId::fresh(),
        clock: settings.clock,
        source: ports.source.clone(),
        store: ports.store.clone(),
        api: ports.api.clone().map_or_else(|| enrich::http::factory(&settings.endpoints), Ok)?,
        endpoints: settings.endpoints.iter().map(share).collect::<Result<_, _>>()?,
        cache: Arc::new(Cache::new(settings.limits.max_cache.as_u64() as usize)),
        handover: Arc::default(),
        pending: PendingBytes { limit: settings.limits.max_pending.as_u64() as usize, ..PendingBytes::default() },
        waking: Default::default(),
        blockers: ports.blockers.clone(),
        metrics: Arc::default(),
        snapshot: StatusSnapshot { status, ..StatusSnapshot::default() }.into(),
        ended: watch::Sender::default(),
        settings,
    })
}

/// The metrics of an instance that has a status, and no pipeline yet.
pub fn metrics_before_start(status: &Status) -> String {
    Metrics::default().encode(status)
}

#[derive(Clone)]
pub struct Pipeline {
    services: Arc<Services>,
    rules_in_force: RulesInForce,
    ingest: Addr<Ingest>,
    control: Addr<Control>,
    scheduler: Addr<Scheduler>,
    shared: Arc<Shared>,
}

/// What the handle's clones share, and the actors know nothing of.
#[derive(Default)]
struct Shared {
    started_at: DateTime<Utc>,
    heartbeats: parking_lot::Mutex<heartbeat::Heartbeats>,
    spend: tokio::sync::Mutex<spend::StoredSpend>,
    catalog: tokio::sync::Mutex<catalog::Catalog>,
}

impl Pipeline {
    /// Ingest, Writer, Control and the Scheduler run on the calling thread, which must belong to an actix system.
    pub fn start(settings: Settings, ports: Ports) -> Result<Self, Invalid> {
        // The calling thread and the source have the last core.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = settings.limits.threads.unwrap_or(cores.max(2) - 1);
        let shards = if threads == 0 { settings.shards.max(1) } else { threads };
        let services = Arc::new(services(settings, &ports, shards)?);
        compile(&services.settings)?;
        let threads = (0..shards).map(|_| Thread((threads > 0).then(|| Arbiter::new().handle()))).collect();
        let outputs = Outputs::new(services.clone(), ports.sinks, ports.on_dead);

        let (ingest, directory) = (Context::new(), Arc::<Directory>::default());
        let (control, rules_in_force) = Control::start(services.clone(), ports.control, ingest.address().recipient());
        let scheduler = Scheduler::new(services.clone(), directory.clone(), ingest.address().recipient()).start();
        let peers = Peers { control: control.clone(), scheduler: scheduler.clone().recipient() };
        let ingest = ingest.run(Ingest::new(services.clone(), threads, outputs, directory, peers));
        let shared = Arc::new(Shared { started_at: services.clock.now(), ..Shared::default() });
        let pipeline = Self { services, rules_in_force, ingest, control, scheduler, shared };
        actix::spawn(pipeline.clone().keep_beating());
        Ok(pipeline)
    }

    pub fn settings(&self) -> &Settings {
        &self.services.settings
    }

    fn ruleset(&self) -> Result<Arc<Ruleset>, Error> {
        self.rules_in_force.borrow().clone().ok_or_else(Error::still_starting)
    }

    async fn command(&self, request: Request) -> Result<(), Error> {
        self.control.send(request).await.map_err(|closed| Error::Unavailable(closed.to_string()))?
    }

    pub async fn set_gate(&self, gate: Gate) -> Result<(), Error> {
        match self.services.snapshot.lock().halted {
            Some(why) if gate != Gate::Paused => return Err(Error::Conflict(why.into())),
            _ => {}
        }
        self.command(Request::SetGate(gate)).await
    }

    pub async fn set_rules(&self, rules: RulesSpec) -> Result<RulesView, Error> {
        self.set_rules_if(None, rules).await
    }

    /// Refused if a version is `expected`, and another is in force.
    pub async fn set_rules_if(&self, expected: Option<u64>, rules: RulesSpec) -> Result<RulesView, Error> {
        self.command(Request::SetRules { rules: Box::new(rules), expected }).await.map(|()| self.rules())
    }

    /// Returns to version `to`, or else undoes the latest change. `expected` is as for [`Pipeline::set_rules_if`].
    pub async fn rollback(&self, to: Option<u64>, expected: Option<u64>) -> Result<RulesView, Error> {
        self.command(Request::Rollback { to, expected }).await.map(|()| self.rules())
    }

    /// Returns when a finite source has been read and committed, or with the reason why the pipeline cannot go on.
    pub async fn ended(&self) -> Result<(), String> {
        let mut ended = self.services.ended.subscribe();
        let result = ended.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or(Ok(()))
    }

    /// Finishes what it can within `limits.shutdown`, commits, and hands over to the other instances.
    pub async fn stop(&self) {
        let _ = self.ingest.send(Stop).await;
        // The source goes first: a standby's commits to the consumer group must come after ours.
        let _ =
            timeout(FAREWELL, join3(self.services.source.close(), self.control.send(CloseFeed), self.leave())).await;
        if self.services.needs_lease() {
            let _ = timeout(FAREWELL, self.services.store.lease(self.services.instance, Duration::ZERO)).await;
        }
    }
}
