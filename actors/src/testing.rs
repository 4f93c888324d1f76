//! What the actors' unit tests share: paused time, probes in place of neighbours, and fake ports.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use async_trait::async_trait;
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::memory::MemoryStore;
use crate::pipeline::{self, Ports};
use crate::port::{self, *};
use crate::rules::spec::Invalid;
use crate::rules::{CompileContext, Rules};
use crate::services::Services;
use crate::settings::{Endpoint, Limits, Settings};

pub const COLORS: &str = r#"
    watch = ["value"]
    clear_when = "record.value == 4"
    calls.square = { endpoint = "api", path = "/square", body = "record.value" }
    calls.is_prime = { endpoint = "api", path = "/is_prime", body = "record.value" }
    writes = [{ key = "{{key}}:square", value = "calls.square" }, { key = "{{key}}:is_prime", value = "calls.is_prime" }]
"#;

/// Runs a test on one thread, where time passes only when nothing else can happen.
pub fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let bounded = async { timeout(Duration::from_secs(200_000), test).await.expect("the test is stuck") };
    tokio::task::LocalSet::new().block_on(&runtime, bounded);
}

pub async fn pass(ms: u64) {
    sleep(Duration::from_millis(ms)).await;
}

pub struct Inbox<M>(mpsc::UnboundedReceiver<M>);

struct Probe<M>(mpsc::UnboundedSender<M>);

impl<M: 'static> Actor for Probe<M> {
    type Context = Context<Self>;
}

impl<M: actix::Message<Result = ()> + 'static> Handler<M> for Probe<M> {
    type Result = ();

    fn handle(&mut self, message: M, _: &mut Context<Self>) {
        let _ = self.0.send(message);
    }
}

pub fn probe<M: actix::Message<Result = ()> + Send + 'static>() -> (Recipient<M>, Inbox<M>) {
    let (sender, inbox) = mpsc::unbounded_channel();
    (Probe(sender).start().recipient(), Inbox(inbox))
}

impl<M> Inbox<M> {
    pub async fn next(&mut self) -> M {
        self.0.recv().await.unwrap()
    }

    /// All that has arrived once every actor has come to rest.
    pub async fn all(&mut self) -> Vec<M> {
        pass(1).await;
        std::iter::from_fn(|| self.0.try_recv().ok()).collect()
    }
}

/// Keyed by `record.color`, with one endpoint called `api`.
pub fn settings(rules: &str) -> Settings {
    Settings {
        name: "test".into(),
        key: Some("record.color".into()),
        rules: toml::from_str(rules).unwrap(),
        endpoints: [("api".into(), Endpoint { timeout: Duration::from_secs(86_400), ..Endpoint::at("http://unused") })]
            .into(),
        limits: Limits { threads: Some(0), ..Limits::default() },
        clock: Clock::starting_at(chrono::DateTime::from_timestamp(1_800_000_000, 0).unwrap()),
        ..Settings::default()
    }
}

pub fn message(offset: i64, payload: &str) -> port::Message {
    let mut message = port::Message::new(Partition(0), Offset(offset), offset, None, Some(payload.into()));
    message.origin.log = 1;
    message
}

pub fn color(offset: i64, color: &str, value: i64) -> port::Message {
    message(offset, &format!(r#"{{"color":"{color}","value":{value}}}"#))
}

/// A log of two partitions, which the test appends to.
pub struct FakeSource {
    pub log: watch::Sender<Vec<port::Message>>,
    pub committed: Arc<parking_lot::Mutex<Offsets>>,
    assign: mpsc::UnboundedSender<Assignment>,
    assignments: Mutex<mpsc::UnboundedReceiver<Assignment>>,
}

impl FakeSource {
    pub fn new() -> Arc<Self> {
        Self::on(Default::default(), Default::default())
    }

    /// The same log and group, for another instance.
    pub fn twin(&self) -> Arc<Self> {
        Self::on(self.log.clone(), self.committed.clone())
    }

    fn on(log: watch::Sender<Vec<port::Message>>, committed: Arc<parking_lot::Mutex<Offsets>>) -> Arc<Self> {
        let (assign, assignments) = mpsc::unbounded_channel();
        assign.send(Assignment { topic_id: 1, partitions: vec![Partition(0), Partition(1)], released: None }).unwrap();
        Arc::new(Self { log, committed, assign, assignments: assignments.into() })
    }

    /// Returns once the instance has let go of what it had.
    pub async fn assign(&self, partitions: &[Partition]) {
        let (released, release) = oneshot::channel();
        self.assign.send(Assignment { topic_id: 1, partitions: partitions.into(), released: Some(released) }).unwrap();
        release.await.unwrap_err();
    }

    pub fn end(&self, partition: Partition) -> Offset {
        self.log
            .borrow()
            .iter()
            .rfind(|message| message.partition == partition)
            .map_or(Offset(0), |last| last.offset.next())
    }
}

#[async_trait]
impl Source for FakeSource {
    /// Each message has a new leader.
    fn leader_epoch(&self, partition: Partition) -> Option<i32> {
        Some(self.end(partition).0 as i32)
    }

    fn kind(&self) -> SourceKind {
        SourceKind::Log
    }

    async fn assignment(&self) -> Assignment {
        self.assignments.lock().await.recv().await.unwrap()
    }

    async fn locate(&self, spec: OffsetSpec) -> PortResult<Offsets> {
        Ok(match spec {
            OffsetSpec::Committed => self.committed.lock().clone(),
            OffsetSpec::Latest => Partition::all(2).map(|partition| (partition, self.end(partition))).collect(),
            OffsetSpec::Earliest | OffsetSpec::Time(_) => {
                Partition::all(2).map(|partition| (partition, Offset::FIRST)).collect()
            }
        })
    }

    fn read(&self, starts: Offsets) -> mpsc::Receiver<Batch> {
        let ((sender, batches), mut log, mut next) = (mpsc::channel(1), self.log.subscribe(), 0);
        let is_wanted =
            move |message: &port::Message| starts.get(&message.partition).is_some_and(|&start| message.offset >= start);
        actix::spawn(async move {
            let take =
                |log: watch::Ref<'_, Vec<port::Message>>, next: usize| log[next..log.len().min(next + 500)].to_vec();
            while let Ok(mut messages) = log.wait_for(|log| log.len() > next).await.map(|log| take(log, next)) {
                next += messages.len();
                messages.retain(&is_wanted);
                if sender.send(Batch { messages, ..Batch::default() }).await.is_err() {
                    return;
                }
            }
        });
        batches
    }

    fn commit(&self, positions: &BTreeMap<Partition, Position>) {
        self.committed.lock().extend(positions.iter().map(|(&partition, position)| (partition, position.offset())));
    }

    async fn close(&self) {}
}

/// For an actor that is tested by itself.
pub fn services(settings: Settings, store: &MemoryStore) -> Arc<Services> {
    let ports = ports(store, FakeSource::new(), &Arc::default());
    Arc::new(pipeline::services(settings, &ports, 1).unwrap())
}

pub fn ports(store: &MemoryStore, source: Arc<FakeSource>, api: &Arc<FakeApi>) -> Ports {
    let (store, blockers, api) = (Arc::new(store.clone()), Default::default(), api.clone());
    let api: ApiFactory = Arc::new(move |_| Rc::new(api.clone()));
    Ports { source, control: None, store, sinks: Vec::new(), api: Some(api), blockers, on_dead: None }
}

/// A request, as the API saw it.
#[derive(Debug, Clone)]
pub struct Asked {
    pub at: Instant,
    pub path: String,
    pub body: String,
    pub idempotency_key: Option<u128>,
    /// How many others were in flight.
    pub in_flight: usize,
}

/// A delay in milliseconds, and what comes after it.
pub type Scripted = (u64, Result<HttpResponse, TransportError>);
type Script = Box<dyn Fn(&Asked) -> Scripted + Send>;

/// Until it is given a script, it echoes each body after 5 ms.
#[derive(Default)]
pub struct FakeApi {
    script: parking_lot::Mutex<Option<Script>>,
    in_flight: Arc<()>,
    pub requests: parking_lot::Mutex<Vec<Asked>>,
}

impl FakeApi {
    pub fn answer(&self, script: impl Fn(&Asked) -> Scripted + Send + 'static) {
        *self.script.lock() = Some(Box::new(script));
    }

    pub fn count(&self) -> usize {
        self.requests.lock().len()
    }

    /// The bodies since this was last asked.
    pub fn take_bodies(&self) -> Vec<String> {
        self.requests.lock().drain(..).map(|asked| asked.body).collect()
    }
}

pub fn reply(delay_ms: u64, status: u16, json: &str) -> Scripted {
    (delay_ms, Ok(HttpResponse { status, is_json: true, retry_after: None, body: json.to_owned().into() }))
}

pub fn echo(asked: &Asked) -> Scripted {
    reply(5, 200, &asked.body)
}

pub fn unreachable(_: &Asked) -> Scripted {
    (1, Err(TransportError::Unreachable("connection refused".into())))
}

#[async_trait(?Send)]
impl Api for Arc<FakeApi> {
    async fn send(
        &self,
        HttpRequest { request, idempotency_key, .. }: HttpRequest<'_>,
    ) -> Result<HttpResponse, TransportError> {
        let (in_flight, _counted) = (Arc::strong_count(&self.in_flight) - 1, self.in_flight.clone());
        let body = String::from_utf8_lossy(request.body.as_deref().unwrap_or_default()).into_owned();
        let asked = Asked { at: Instant::now(), path: request.target.to_string(), body, idempotency_key, in_flight };
        let (delay_ms, reply) = self.script.lock().as_ref().map_or_else(|| echo(&asked), |script| script(&asked));
        self.requests.lock().push(asked);
        if delay_ms > 0 {
            pass(delay_ms).await;
        }
        reply
    }
}

pub fn context(settings: &Settings) -> CompileContext {
    pipeline::context(settings).unwrap()
}

/// Compiles `rules` under [`settings`], once `change` has had its way with them.
pub fn compile_with(rules: &str, change: impl FnOnce(&mut Settings)) -> Result<Rules, Invalid> {
    let mut settings = settings(rules);
    change(&mut settings);
    pipeline::compile(&settings)
}
