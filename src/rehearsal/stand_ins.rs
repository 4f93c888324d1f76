//! Ports that reach no server.

use std::collections::BTreeMap;
use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use parking_lot::Mutex;
use sluicebox_actors::port::{
    Api, ApiFactory, Assignment, Batch, HttpRequest, HttpResponse, OffsetSpec, Offsets, Partition, PortResult,
    Position, Refusal, Row, Sink, Source, SourceKind, TransportError,
};
use sluicebox_actors::rules::request::Request;
use tokio::sync::mpsc;

/// A finite source of the batches that are sent to it.
pub struct Script {
    batches: Mutex<Option<mpsc::Receiver<Batch>>>,
    assigned: AtomicBool,
}

impl Script {
    pub fn open() -> (Arc<Self>, mpsc::Sender<Batch>) {
        let (sender, receiver) = mpsc::channel(1);
        (Arc::new(Self { batches: Mutex::new(Some(receiver)), assigned: AtomicBool::new(false) }), sender)
    }
}

#[async_trait]
impl Source for Script {
    fn kind(&self) -> SourceKind {
        SourceKind::Finite
    }

    async fn assignment(&self) -> Assignment {
        if self.assigned.swap(true, Ordering::Relaxed) {
            pending::<()>().await;
        }
        Assignment { topic_id: 1, partitions: vec![0], released: None }
    }

    async fn locate(&self, _: OffsetSpec) -> PortResult<Offsets> {
        Ok(Offsets::from([(0, 0)]))
    }

    fn read(&self, _: Offsets) -> mpsc::Receiver<Batch> {
        self.batches.lock().take().unwrap_or_else(|| mpsc::channel(1).1)
    }

    fn commit(&self, _: &BTreeMap<Partition, Position>) {}

    async fn close(&self) {}
}

/// A sink that keeps only its latest row.
#[derive(Clone, Default)]
pub struct Tap(Arc<Mutex<Option<String>>>);

impl Tap {
    pub fn take(&self) -> Option<String> {
        self.0.lock().take()
    }
}

#[async_trait(?Send)]
impl Sink for Tap {
    fn name(&self) -> &str {
        "memory"
    }

    async fn append(&self, rows: &[Row]) -> PortResult<Vec<Refusal>> {
        *self.0.lock() = rows.last().and_then(|row| row.json.clone());
        Ok(Vec::new())
    }
}

/// Answers the named call's request, or says why it cannot, which fails the record at once.
pub type Answerer = Arc<dyn Fn(&str, &Request) -> Result<HttpResponse, String> + Send + Sync>;

pub fn api(answerer: Answerer) -> ApiFactory {
    Arc::new(move |call| Rc::new(StandIn { call: call.into(), answerer: answerer.clone() }))
}

struct StandIn {
    call: String,
    answerer: Answerer,
}

#[async_trait(?Send)]
impl Api for StandIn {
    async fn send(&self, request: HttpRequest<'_>) -> Result<HttpResponse, TransportError> {
        (self.answerer)(&self.call, request.request).map_err(TransportError::Unusable)
    }
}
