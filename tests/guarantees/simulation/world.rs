//! The fake ports of the simulation: a log with a group coordinator, a store, an API and a sink, all slow and faulty.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use sluicebox_actors::memory::MemoryStore;
use sluicebox_actors::port::*;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use crate::guarantees::audit::Audit;
use crate::guarantees::job::{self, Values};

/// A store that breaks its contract, for the checkers to catch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sabotage {
    NoFence,
    /// State and position are stored at once, and the writes only with the process's next step.
    StateBeforeWrites,
}

pub struct World {
    pub audit: Audit,
    pub partitions: Vec<Vec<Message>>,
    pub committed: Offsets,
    pub store: MemoryStore,
    /// The chance that any one operation goes wrong.
    pub flakiness: f64,
    pub store_down_until: Instant,
    pub api_down_until: Instant,
    pub sabotage: Option<Sabotage>,
    /// What happened, with the time, to show that a seed repeats itself.
    pub trace: Vec<(Instant, String)>,
}

impl World {
    pub fn values(store: &MemoryStore, key: &str) -> Values {
        job::names(key).map(|name| store.get(&name).map(|bytes| String::from_utf8(bytes.into()).unwrap()))
    }
}

/// All the ports of one process.
#[derive(Clone)]
pub struct Link {
    pub world: Arc<Mutex<World>>,
    pub process: u64,
    pub assignments: Arc<tokio::sync::Mutex<mpsc::UnboundedReceiver<Assignment>>>,
    pub withheld: Arc<Mutex<Vec<KeyCommit>>>,
}

async fn latency(longest_ms: u64) {
    // Mostly short, so that answers overtake each other.
    sleep(Duration::from_millis(fastrand::u64(..=longest_ms).min(fastrand::u64(..=longest_ms)))).await;
}

fn failure() -> Unavailable {
    Unavailable("simulated".into())
}

impl Link {
    fn flakes(&self) -> bool {
        fastrand::f64() < self.world.lock().flakiness
    }

    /// The request's way to the store.
    async fn reach(&self) -> PortResult<MemoryStore> {
        latency(10).await;
        let is_down = self.world.lock().store_down_until > Instant::now();
        if is_down || self.flakes() { Err(failure()) } else { Ok(self.world.lock().store.clone()) }
    }

    /// The reply's way back.
    async fn reply<T>(&self, reply: PortResult<T>) -> PortResult<T> {
        latency(10).await;
        if self.flakes() { Err(failure()) } else { reply }
    }

    async fn apply(&self, store: &MemoryStore, mut step: Transaction) -> PortResult<Committed> {
        let sabotage = self.world.lock().sabotage;
        match sabotage {
            Some(Sabotage::NoFence) => {
                step.fences.iter_mut().for_each(|fence| fence.expected = None);
                for state in step.keys.iter_mut().filter_map(|key| key.state.as_mut()) {
                    state.expected =
                        store.load(std::slice::from_ref(&state.key)).await?.remove(0).unwrap_or_default().0;
                }
            }
            Some(Sabotage::StateBeforeWrites) => {
                let writes =
                    step.keys.iter_mut().map(|key| KeyCommit { state: None, writes: std::mem::take(&mut key.writes) });
                let earlier = std::mem::replace(&mut *self.withheld.lock(), writes.collect());
                store.commit(&Transaction { keys: earlier, ..Transaction::default() }).await?;
            }
            None => {}
        }
        let committed = store.commit(&step).await?;
        let mut world = self.world.lock();
        world.trace.push((Instant::now(), format!("{} {:?} {committed:?}", self.process, step.token)));
        for state in step.keys.iter().flat_map(|key| &key.state) {
            world.audit.saw(state.key.as_str(), &World::values(store, state.key.as_str()));
        }
        Ok(committed)
    }
}

#[async_trait]
impl Store for Link {
    async fn commit(&self, step: &Transaction) -> PortResult<Committed> {
        let store = self.reach().await?;
        if self.flakes() {
            // It times out, and lands after its retry, or after the process has died.
            let (link, step) = (self.clone(), step.clone());
            tokio::spawn(async move {
                latency(4000).await;
                link.apply(&store, step).await
            });
            return Err(failure());
        }
        self.reply(self.apply(&store, step.clone()).await).await
    }

    async fn load(&self, keys: &[KeyName]) -> PortResult<Vec<Option<(Token, Vec<u8>)>>> {
        self.reply(self.reach().await?.load(keys).await).await
    }

    async fn positions(&self) -> PortResult<BTreeMap<Partition, (Token, Option<Position>)>> {
        self.reply(self.reach().await?.positions().await).await
    }

    async fn lease(&self, holder: Token, ttl: Duration) -> PortResult<bool> {
        self.reply(self.reach().await?.lease(holder, ttl).await).await
    }

    async fn control(&self, known: Token) -> PortResult<(Token, Option<String>)> {
        self.reply(self.reach().await?.control(known).await).await
    }

    async fn swap_control(&self, expected: Token, version: Token, document: &str) -> PortResult<bool> {
        self.reply(self.reach().await?.swap_control(expected, version, document).await).await
    }

    async fn dead_letters(&self, after: Option<&str>, limit: usize) -> PortResult<Vec<(String, DeadLetter)>> {
        self.reach().await?.dead_letters(after, limit).await
    }

    async fn dead_letter(&self, entry: &str) -> PortResult<Option<DeadLetter>> {
        self.reach().await?.dead_letter(entry).await
    }

    async fn request_repairs(&self, repairs: &[(Partition, String)]) -> PortResult<()> {
        self.reach().await?.request_repairs(repairs).await
    }

    async fn repairs(&self, partitions: &[Partition], limit: usize) -> PortResult<Vec<String>> {
        self.reach().await?.repairs(partitions, limit).await
    }

    async fn take(&self, counter: &str, limit: u64, window: Duration, want: u64) -> PortResult<Grant> {
        self.reply(self.reach().await?.take(counter, limit, window, want).await).await
    }
}

#[async_trait]
impl Source for Link {
    fn kind(&self) -> SourceKind {
        SourceKind::Log
    }

    async fn assignment(&self) -> Assignment {
        match self.assignments.lock().await.recv().await {
            Some(assignment) => assignment,
            None => std::future::pending().await,
        }
    }

    async fn locate(&self, spec: OffsetSpec) -> PortResult<Offsets> {
        latency(10).await;
        let world = self.world.lock();
        let ends = (0..).zip(&world.partitions).map(|(partition, log)| (partition, log.len() as Offset));
        Ok(match spec {
            OffsetSpec::Committed => world.committed.clone(),
            OffsetSpec::Latest => ends.collect(),
            OffsetSpec::Earliest | OffsetSpec::Time(_) => ends.map(|(partition, _)| (partition, 0)).collect(),
        })
    }

    fn read(&self, mut next: Offsets) -> mpsc::Receiver<Batch> {
        let ((sender, batches), world) = (mpsc::channel(1), self.world.clone());
        tokio::task::spawn_local(async move {
            while !sender.is_closed() {
                latency(100).await;
                let mut messages = Vec::new();
                for (&partition, next) in &mut next {
                    let log = &world.lock().partitions[partition as usize];
                    let taken = log[*next as usize..].iter().take(fastrand::usize(..10));
                    *next += taken.len() as Offset;
                    messages.extend(taken.cloned());
                }
                if !messages.is_empty() {
                    let _ = sender.send(Batch { messages, ..Batch::default() }).await;
                }
            }
        });
        batches
    }

    fn commit(&self, positions: &BTreeMap<Partition, Position>) {
        self.world
            .lock()
            .committed
            .extend(positions.iter().map(|(&partition, position)| (partition, position.offset())));
    }

    async fn close(&self) {}
}

#[async_trait(?Send)]
impl Api for Link {
    async fn send(
        &self,
        HttpRequest { request, idempotency_key, .. }: HttpRequest<'_>,
    ) -> Result<HttpResponse, TransportError> {
        let body = serde_json::from_slice(request.body.as_ref().unwrap()).unwrap();
        let (status, reply) = job::answer(&request.target, &body);
        let is_lost = self.flakes();
        let is_down = self.world.lock().api_down_until > Instant::now();
        let idempotency_key = idempotency_key.map(|key| key.to_string());
        let answered = !is_down && !is_lost && status == 200;
        self.world.lock().audit.called(self.process, &request.target, &body, idempotency_key.as_deref(), answered);
        latency(if fastrand::u8(..20) == 0 { 900 } else { 60 }).await;
        match (is_down, is_lost) {
            (true, _) => Ok(HttpResponse { status: 503, ..HttpResponse::default() }),
            (_, true) if fastrand::bool() => Err(TransportError::Closed),
            (_, true) => std::future::pending().await,
            _ => Ok(HttpResponse { status, is_json: true, retry_after: None, body: reply.to_string().into() }),
        }
    }
}

#[async_trait(?Send)]
impl Sink for Link {
    fn name(&self) -> &str {
        "sink"
    }

    async fn append(&self, rows: &[Row]) -> PortResult<Vec<Refusal>> {
        latency(10).await;
        let taken = if self.flakes() { fastrand::usize(..=rows.len()) } else { rows.len() };
        for row in &rows[..taken] {
            row.json.as_ref().inspect(|json| {
                self.world.lock().audit.delivered(&row.origin.id(), &serde_json::from_str(json).unwrap())
            });
        }
        self.reply(if taken < rows.len() { Err(failure()) } else { Ok(Vec::new()) }).await
    }
}
