//! What the actors and the pipeline's handle share, for the life of the process.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::enrich::SharedEndpoint;
use crate::enrich::cache::Cache;
use crate::enrich::handle::Handover;
use crate::live::gauges::{Gauge, PendingBytes};
use crate::port::{ApiFactory, Clock, InstanceId, Source, SourceKind, Store};
use crate::rules::CompileContext;
use crate::settings::Settings;
use crate::status::StatusSnapshot;
use crate::status::blockers::Blockers;
use crate::status::metrics::Metrics;

pub struct Services {
    pub settings: Settings,
    pub context: CompileContext,
    /// Names this process as the holder of the lease.
    pub instance: InstanceId,
    pub clock: Clock,
    pub source: Arc<dyn Source>,
    pub store: Arc<dyn Store>,
    pub api: ApiFactory,
    /// By name.
    pub endpoints: Vec<Arc<SharedEndpoint>>,
    pub cache: Arc<Cache>,
    pub handover: Arc<Handover>,
    pub pending: PendingBytes,
    /// How many keys the Scheduler has woken that have not yet been loaded.
    pub waking: Gauge,
    pub blockers: Blockers,
    pub metrics: Arc<Metrics>,
    pub snapshot: Mutex<StatusSnapshot>,
    /// Set when a finite source has been read, or the pipeline cannot go on.
    pub ended: watch::Sender<Option<Result<(), String>>>,
}

impl Services {
    pub fn needs_lease(&self) -> bool {
        self.settings.single && self.source.kind() != SourceKind::Finite
    }
}
