//! What the actors' unit tests share: paused time, probes in place of neighbours, and fake ports.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use async_trait::async_trait;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use crate::live::ruleset::Ruleset;
use crate::memory::MemoryStore;
use crate::pipeline::{self, Ports};
use crate::port::{self, *};
use crate::rules::spec::{Invalid, RulesSpec};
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
    let bounded = async { timeout(Duration::from_secs(7200), test).await.expect("the test is stuck") };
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

pub fn message(offset: Offset, payload: &str) -> port::Message {
    let mut message = port::Message::new(0, offset, offset, None, Some(payload.into()));
    message.origin.log = 1;
    message
}

pub fn color(offset: Offset, color: &str, value: i64) -> port::Message {
    message(offset, &format!(r#"{{"color":"{color}","value":{value}}}"#))
}

/// A log of one partition, which the test appends to.
pub struct FakeSource {
    pub log: tokio::sync::watch::Sender<Vec<port::Message>>,
    pub committed: parking_lot::Mutex<Offsets>,
    pub assign: mpsc::UnboundedSender<Assignment>,
    assignments: Mutex<mpsc::UnboundedReceiver<Assignment>>,
}

impl FakeSource {
    pub fn new() -> Arc<Self> {
        let (assign, assignments) = mpsc::unbounded_channel();
        assign.send(Assignment { topic_id: 1, partitions: vec![0], released: None }).unwrap();
        Arc::new(Self {
            log: Default::default(),
            committed: Default::default(),
            assign,
            assignments: assignments.into(),
        })
    }

    pub fn publish(&self, name: &str, value: i64) {
        self.log.send_modify(|log| log.push(color(log.len() as Offset, name, value)));
    }
}

#[async_trait]
impl Source for FakeSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Log
    }

    async fn assignment(&self) -> Assignment {
        self.assignments.lock().await.recv().await.unwrap()
    }

    async fn locate(&self, spec: OffsetSpec) -> PortResult<Offsets> {
        Ok(match spec {
            OffsetSpec::Committed => self.committed.lock().clone(),
            OffsetSpec::Latest => [(0, self.log.borrow().len() as Offset)].into(),
            OffsetSpec::Earliest | OffsetSpec::Time(_) => [(0, 0)].into(),
        })
    }

    fn read(&self, starts: Offsets) -> mpsc::Receiver<Batch> {
        let ((sender, batches), mut log, mut next) = (mpsc::channel(1), self.log.subscribe(), starts[&0] as usize);
        actix::spawn(async move {
            while let Ok(messages) = log.wait_for(|log| log.len() > next).await.map(|log| log[next..].to_vec()) {
                next += messages.len();
                if sender.send(Batch { messages, ..Batch::default() }).await.is_err() {
                    return;
                }
            }
        });
        batches
    }

    fn commit(&self, positions: &BTreeMap<Partition, Position>) {
        self.committed.lock().insert(0, positions[&0].offset());
    }

    async fn close(&self) {}
}

pub fn services(settings: Settings, store: &MemoryStore, source: Arc<FakeSource>) -> Arc<Services> {
    services_with_calls(settings, store, source).0
}

/// Its API's calls come to the test, which answers them or not.
pub fn services_with_calls(
    settings: Settings,
    store: &MemoryStore,
    source: Arc<FakeSource>,
) -> (Arc<Services>, Inbox<Call>) {
    let (store, blockers, (sender, calls)) = (Arc::new(store.clone()), Default::default(), mpsc::unbounded_channel());
    let api: ApiFactory = Arc::new(move |_| Rc::new(Probe(sender.clone())));
    let ports = Ports { source, control: None, store, sinks: Vec::new(), api: Some(api), blockers, on_dead: None };
    (Arc::new(pipeline::services(settings, &ports, 1).unwrap()), Inbox(calls))
}

type Script = Box<dyn Fn(&str, usize) -> (u64, Result<HttpResponse, TransportError>)>;

/// Its script gets a request's body and the count of requests in flight, and gives a delay in ms and a reply.
pub struct FakeApi {
    script: Script,
    in_flight: std::cell::Cell<usize>,
    pub requests: RefCell<Vec<(Instant, String)>>,
}

impl FakeApi {
    pub fn new(script: impl Fn(&str, usize) -> (u64, Result<HttpResponse, TransportError>) + 'static) -> Rc<Self> {
        Rc::new(Self { script: Box::new(script), in_flight: 0.into(), requests: RefCell::default() })
    }

    pub fn count(&self) -> usize {
        self.requests.borrow().len()
    }
}

pub fn reply(status: u16, json: &str) -> Result<HttpResponse, TransportError> {
    Ok(HttpResponse { status, is_json: true, retry_after: None, body: json.to_owned().into() })
}

#[async_trait(?Send)]
impl Api for FakeApi {
    async fn send(&self, request: HttpRequest<'_>) -> Result<HttpResponse, TransportError> {
        let body = String::from_utf8(request.request.body.clone().unwrap().into()).unwrap();
        let (delay, reply) = (self.script)(&body, self.in_flight.replace(self.in_flight.get() + 1));
        self.requests.borrow_mut().push((Instant::now(), body));
        if delay > 0 {
            pass(delay).await;
        }
        self.in_flight.set(self.in_flight.get() - 1);
        reply
    }
}

pub struct Call {
    pub body: String,
    pub reply: oneshot::Sender<String>,
}

#[async_trait(?Send)]
impl Api for Probe<Call> {
    async fn send(&self, request: HttpRequest<'_>) -> Result<HttpResponse, TransportError> {
        let (sender, answer) = oneshot::channel();
        let body = String::from_utf8(request.request.body.clone().unwrap().into()).unwrap();
        let _ = self.0.send(Call { body, reply: sender });
        match answer.await {
            Ok(json) => reply(200, &json),
            Err(_) => std::future::pending().await,
        }
    }
}

/// Answers a call with its own body.
pub fn echo(call: Call) {
    let _ = call.reply.send(call.body);
}

/// Compiles `rules` as Control would.
pub fn ruleset(services: &Services, rules: &RulesSpec) -> Arc<Ruleset> {
    Arc::new(Ruleset::new(Rules::compile(rules, &services.context).unwrap(), None, &services.metrics, 0))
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
