//! Ports that reach no server.

use std::collections::BTreeMap;
use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use parking_lot::Mutex;
use sluicebox_actors::port::{
    Api, ApiFactory, Assignment, Batch, HttpRequest, HttpResponse, Message, Offset, OffsetSpec, Offsets, Partition,
    PortResult, Position, Refusal, Row, Sink, Source, SourceKind, TransportError,
};
use sluicebox_actors::rules::request::Request;
use tokio::sync::mpsc;

/// A source of the batches that are sent to it, in one partition.
pub struct Script {
    kind: SourceKind,
    batches: Mutex<Option<mpsc::Receiver<Batch>>>,
    assigned: AtomicBool,
}

impl Script {
    /// Unless it is finite, the engine takes it for a topic: records can be pending, and time counts.
    pub fn open(is_finite: bool) -> (Arc<Self>, mpsc::Sender<Batch>) {
        let (sender, receiver) = mpsc::channel(1);
        let kind = if is_finite { SourceKind::Finite } else { SourceKind::Log };
        (Arc::new(Self { kind, batches: Mutex::new(Some(receiver)), assigned: AtomicBool::new(false) }), sender)
    }

    /// A finite source of these messages.
    pub fn of(messages: Vec<Message>) -> Arc<Self> {
        let (script, batches) = Self::open(true);
        batches.try_send(Batch { messages, end: Some(Ok(())), ..Batch::default() }).expect("the channel is new");
        script
    }
}

/// All the messages of a finite source.
pub async fn read_all(source: &dyn Source) -> PortResult<Vec<Message>> {
    let (mut batches, mut messages) = (source.read(Offsets::from([(Partition(0), Offset::FIRST)])), Vec::new());
    while let Some(batch) = batches.recv().await {
        messages.extend(batch.messages);
        if let Some(end) = batch.end {
            end?;
            break;
        }
    }
    Ok(messages)
}

#[async_trait]
impl Source for Script {
    fn kind(&self) -> SourceKind {
        self.kind
    }

    async fn assignment(&self) -> Assignment {
        if self.assigned.swap(true, Ordering::Relaxed) {
            pending::<()>().await;
        }
        Assignment { topic_id: 1, partitions: vec![Partition(0)], released: None }
    }

    async fn locate(&self, spec: OffsetSpec) -> PortResult<Offsets> {
        Ok(if spec == OffsetSpec::Committed { Offsets::new() } else { Offsets::from([(Partition(0), Offset::FIRST)]) })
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
