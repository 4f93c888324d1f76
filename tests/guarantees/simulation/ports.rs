//! What the simulated processes share, and the fake source, API and sink. All are slow, and may be faulty.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use sluicebox_actors::memory::MemoryStore;
use sluicebox_actors::port::*;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

use super::scenario::{PARTITIONS, Scenario};
use super::store::{Sabotage, Values};
use crate::guarantees::history::{History, Symptom};
use crate::guarantees::job::api::{self, Incoming};
use crate::guarantees::job::log::Entry;

/// The Unix time at which every run starts.
pub const START_US: i64 = 1_700_000_000_000_000;

pub struct World {
    pub scenario: Scenario,
    pub history: History,
    pub partitions: Vec<Vec<Message>>,
    /// The consumer group's offsets.
    pub committed: Offsets,
    pub store: MemoryStore,
    pub store_down_until: Instant,
    pub sabotage: Option<Sabotage>,
    /// Whether an instance was seen to name `limits.max_pending` as what holds it back.
    pub was_full: bool,
    /// What the reader found the last time.
    pub last_look: Values,
    appended: watch::Sender<()>,
}

impl World {
    pub fn new(scenario: Scenario, sabotage: Option<Sabotage>) -> Self {
        Self {
            history: History::new(scenario.job, scenario.pace()),
            scenario,
            partitions: vec![Vec::new(); PARTITIONS],
            committed: Offsets::new(),
            store: MemoryStore::default(),
            store_down_until: Instant::now(),
            sabotage,
            was_full: false,
            last_look: Values::new(),
            appended: watch::Sender::default(),
        }
    }

    pub fn send(&mut self, entry: Entry) {
        let sent = self.history.now();
        let (key, log) = (entry.message_key(&self.scenario.job), &mut self.partitions[entry.partition]);
        log.push(Message::new(
            Partition(entry.partition as i32),
            Offset(log.len() as i64),
            // Virtual time moves in whole milliseconds, and no two records may tie.
            START_US + sent.as_millis() as i64 * 1000 + entry.n as i64,
            Some(key.as_bytes()),
            entry.payload(&self.scenario.job).map(String::into_bytes),
        ));
        self.history.log.push(Entry { sent, ..entry });
        self.appended.send_replace(());
    }
}

/// All the ports of one process.
#[derive(Clone)]
pub struct Link {
    pub world: Arc<Mutex<World>>,
    pub process: u64,
    pub assignments: Arc<tokio::sync::Mutex<mpsc::UnboundedReceiver<Assignment>>>,
}

pub async fn latency(longest_ms: u64) {
    // Mostly short, so that answers overtake each other.
    sleep(Duration::from_millis(fastrand::u64(..=longest_ms).min(fastrand::u64(..=longest_ms)))).await;
}

/// One way between a process and a server nearby. Most take no time, since timers are what a run spends its own on.
pub async fn hop() {
    if fastrand::u8(..4) == 0 {
        latency(30).await;
    }
}

pub fn failure() -> Unavailable {
    Unavailable("simulated".into())
}

impl Link {
    /// Whether this request to the store or the sink goes wrong.
    pub fn flakes(&self) -> bool {
        fastrand::f64() < self.world.lock().scenario.store_flakiness
    }

    /// A reply's way back.
    pub async fn reply<T>(&self, reply: PortResult<T>) -> PortResult<T> {
        hop().await;
        if self.flakes() { Err(failure()) } else { reply }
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
        let ends = Partition::all(PARTITIONS)
            .zip(&world.partitions)
            .map(|(partition, log)| (partition, Offset(log.len() as i64)));
        Ok(match spec {
            OffsetSpec::Committed => world.committed.clone(),
            OffsetSpec::Latest => ends.collect(),
            OffsetSpec::Earliest | OffsetSpec::Time(_) => {
                ends.map(|(partition, _)| (partition, Offset::FIRST)).collect()
            }
        })
    }

    fn read(&self, mut next: Offsets) -> mpsc::Receiver<Batch> {
        let ((sender, batches), world) = (mpsc::channel(1), self.world.clone());
        let mut appended = world.lock().appended.subscribe();
        tokio::task::spawn_local(async move {
            while !sender.is_closed() {
                latency(100).await;
                appended.mark_unchanged();
                let (mut messages, mut is_at_end) = (Vec::new(), true);
                for (&partition, next) in &mut next {
                    let log = &world.lock().partitions[partition.0 as usize];
                    let taken = log[next.0 as usize..].iter().take(fastrand::usize(..10));
                    next.0 += taken.len() as i64;
                    messages.extend(taken.cloned());
                    is_at_end &= next.0 as usize == log.len();
                }
                if !messages.is_empty() {
                    let _ = sender.send(Batch { messages, ..Batch::default() }).await;
                } else if is_at_end {
                    let _ = appended.changed().await;
                }
            }
        });
        batches
    }

    fn commit(&self, positions: &BTreeMap<Partition, Position>) {
        let offsets = positions.iter().map(|(&partition, position)| (partition, position.offset()));
        self.world.lock().committed.extend(offsets);
    }

    async fn close(&self) {}
}

#[async_trait(?Send)]
impl Api for Link {
    async fn send(&self, http: HttpRequest<'_>) -> Result<HttpResponse, TransportError> {
        let is_lost = fastrand::f64() < self.world.lock().scenario.api_flakiness;
        let incoming = Incoming {
            process: self.process,
            path: &http.request.target,
            body: &serde_json::from_slice(http.request.body.as_ref().unwrap()).unwrap(),
            idempotency_key: http.idempotency_key.map(|key| key.to_string()),
            mishap: is_lost.then(|| if fastrand::bool() { Symptom::Closed } else { Symptom::Hang }),
        };
        let reply = api::serve(&mut self.world.lock().history, incoming);
        latency(if fastrand::u8(..20) == 0 { 900 } else { 60 }).await;
        let response = HttpResponse::default();
        match reply {
            Ok(body) => Ok(HttpResponse { status: 200, is_json: true, body: body.to_string().into(), ..response }),
            Err(Symptom::Status(status)) => Ok(HttpResponse { status, ..response }),
            Err(Symptom::Throttled(wait)) => Ok(HttpResponse { status: 429, retry_after: Some(wait), ..response }),
            Err(Symptom::Unreachable) => Err(TransportError::Unreachable("connection refused".into())),
            Err(Symptom::Closed) => Err(TransportError::Closed),
            Err(Symptom::Hang) => std::future::pending().await,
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
            let Some(json) = &row.json else { continue };
            let history = &mut self.world.lock().history;
            let now = history.now();
            history.delivered(now, &row.origin.id(), &serde_json::from_str(json).unwrap());
        }
        self.reply(if taken < rows.len() { Err(failure()) } else { Ok(Vec::new()) }).await
    }
}
