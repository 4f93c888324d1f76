//! `cost_limit` against an API that counts tokens, with whole pipelines on virtual time.

use std::collections::BTreeMap;
use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::json;
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::memory::MemoryStore;
use sluicebox_actors::pipeline::{Pipeline, Ports};
use sluicebox_actors::port::{
    Api, Assignment, Batch, Clock, HttpRequest, HttpResponse, Message, Offset, OffsetSpec, Offsets, Partition,
    PortResult, Position, Source, SourceKind, TransportError,
};
use sluicebox_actors::settings::Settings;
use tokio::sync::mpsc;
use tokio::time::{Instant, advance, pause, sleep};

const MINUTE: Duration = Duration::from_secs(60);
const PARTITIONS: usize = 3;

/// One partition of a topic that holds `count` tickets in each, of 200 to 1,800 characters.
struct Tickets {
    partition: Partition,
    count: i64,
    is_assigned: Mutex<bool>,
    /// Keeps the channel open.
    sender: Mutex<Option<mpsc::Sender<Batch>>>,
}

#[async_trait]
impl Source for Tickets {
    fn kind(&self) -> SourceKind {
        SourceKind::Log
    }

    async fn assignment(&self) -> Assignment {
        if std::mem::replace(&mut *self.is_assigned.lock(), true) {
            pending::<()>().await;
        }
        Assignment { topic_id: 1, partitions: vec![self.partition], released: None }
    }

    async fn locate(&self, spec: OffsetSpec) -> PortResult<Offsets> {
        let partitions = Partition::all(if spec == OffsetSpec::Committed { 0 } else { PARTITIONS });
        Ok(partitions
            .map(|partition| (partition, Offset(if spec == OffsetSpec::Latest { self.count } else { 0 })))
            .collect())
    }

    fn read(&self, starts: Offsets) -> mpsc::Receiver<Batch> {
        let message = |offset: i64| {
            let key = format!("{}-{offset}", self.partition);
            let text = "x".repeat(fastrand::Rng::with_seed(offset as u64).usize(200..1800));
            Message::new(
                self.partition,
                Offset(offset),
                0,
                Some(key.as_bytes()),
                Some(json!({"text": text}).to_string().into()),
            )
        };
        let (sender, receiver) = mpsc::channel(1);
        let messages = (starts[&self.partition].0..self.count).map(message).collect();
        sender.try_send(Batch { messages, ..Batch::default() }).unwrap();
        *self.sender.lock() = Some(sender);
        receiver
    }

    fn commit(&self, _: &BTreeMap<Partition, Position>) {}

    async fn close(&self) {}
}

/// When a request came, and its tokens unless it was refused.
type Arrival = (Instant, Option<u64>);

/// Takes a request only if its tokens and those of the last minute stay within the limit.
#[derive(Clone)]
struct Model {
    tokens_a_minute: u64,
    requests: Arc<Mutex<Vec<Arrival>>>,
}

impl Model {
    fn spent(&self) -> u64 {
        self.requests.lock().iter().filter_map(|(_, tokens)| *tokens).sum()
    }
}

#[async_trait(?Send)]
impl Api for Model {
    async fn send(&self, request: HttpRequest<'_>) -> Result<HttpResponse, TransportError> {
        // The answer's tokens cannot be told from the request.
        let length = request.request.body.as_ref().unwrap().len() as u64;
        let tokens = length / 4 + fastrand::Rng::with_seed(length).u64(20..200);
        let is_taken = {
            let mut requests = self.requests.lock();
            let recent = requests.iter().rev().take_while(|(at, _)| at.elapsed() < MINUTE);
            let is_taken = recent.filter_map(|(_, tokens)| *tokens).sum::<u64>() + tokens <= self.tokens_a_minute;
            requests.push((Instant::now(), is_taken.then_some(tokens)));
            is_taken
        };
        if !is_taken {
            return Ok(HttpResponse { status: 429, retry_after: Some(Duration::from_secs(1)), ..Default::default() });
        }
        sleep(Duration::from_millis(500 + 5 * tokens)).await;
        let body = json!({"label": "billing", "usage": {"total_tokens": tokens}}).to_string().into();
        Ok(HttpResponse { status: 200, is_json: true, retry_after: None, body })
    }
}

struct World {
    model: Model,
    store: MemoryStore,
    clock: Clock,
    /// In each partition.
    tickets: i64,
}

impl World {
    fn new(tokens_a_minute: u64, tickets: i64) -> Self {
        pause();
        let clock = Clock::starting_at("2030-01-20T12:00:00Z".parse().unwrap());
        Self {
            model: Model { tokens_a_minute, requests: Arc::default() },
            store: MemoryStore::default(),
            clock,
            tickets,
        }
    }

    /// An instance for each partition.
    fn start(&self, cost_limit: &str) -> Vec<Pipeline> {
        let endpoint = json!({"url": "http://model.invalid", "cost": "response.body.usage.total_tokens", "cost_limit": [cost_limit], "max_in_flight": 8});
        let rules = json!({
            "calls": {"label": {"endpoint": "model", "body": "record.text", "result": "response.body.label"}},
            "writes": [{"key": "label:{{key}}", "value": "calls.label"}],
        });
        let mut settings = Settings {
            name: "tickets".into(),
            rules: serde_json::from_value(rules).unwrap(),
            endpoints: [("model".into(), serde_json::from_value(endpoint).unwrap())].into(),
            clock: self.clock,
            ..Settings::default()
        };
        settings.limits.threads = Some(0);
        let start = |partition| {
            let model = self.model.clone();
            let ports = Ports {
                source: Arc::new(Tickets {
                    partition,
                    count: self.tickets,
                    is_assigned: false.into(),
                    sender: None.into(),
                }),
                control: None,
                store: Arc::new(self.store.clone()),
                sinks: Vec::new(),
                api: Some(Arc::new(move |_| Rc::new(model.clone()))),
                blockers: Blockers::default(),
                on_dead: None,
            };
            Pipeline::start(settings.clone(), ports).unwrap()
        };
        Partition::all(PARTITIONS).map(start).collect()
    }
}

#[actix::test]
async fn three_instances_use_nine_tenths_of_a_limit_on_tokens_and_are_seldom_refused() {
    for (limit, minutes, tickets) in [(60_000, 2, 130), (30_000, 3, 100), (15_000, 4, 70)] {
        let world = World::new(limit, tickets);
        let instances = world.start(&format!("{limit}/m"));
        sleep(minutes * MINUTE).await;
        let requests = world.model.requests.lock().clone();
        let refused = requests.iter().filter(|(_, tokens)| tokens.is_none()).count() as f64 / requests.len() as f64;
        let used = world.model.spent() as f64 / (limit * u64::from(minutes)) as f64;
        println!("{limit} tokens a minute: {:.1}% used, {:.2}% refused", 100.0 * used, 100.0 * refused);
        assert!(used >= 0.9 && refused < 0.02);
        for instance in instances {
            assert_eq!(instance.status().records["dead"], 0);
            instance.stop().await;
        }
        tokio::time::resume();
    }
}

#[actix::test]
async fn a_monthly_budget_holds_across_restarts_and_the_next_month_finishes_the_work() {
    const BUDGET: u64 = 100_000;
    let world = World::new(u64::MAX, 130);
    for seconds in [8, 40, 5, 5, 5] {
        let instances = world.start(&format!("{BUDGET}/mo"));
        sleep(Duration::from_secs(seconds)).await;
        for instance in instances {
            instance.stop().await;
        }
    }
    let spent = world.model.spent();
    println!("{spent} of {BUDGET} tokens were spent");
    assert!((BUDGET * 85 / 100..=BUDGET).contains(&spent));

    let instances = world.start(&format!("{BUDGET}/mo"));
    sleep(Duration::from_secs(5)).await;
    assert!(instances[0].status().blocked.iter().any(|blocker| blocker.cause.contains("cost limit")));
    advance(11 * 24 * 60 * MINUTE).await;
    sleep(Duration::from_secs(5)).await;
    assert_eq!(world.model.spent(), spent);
    advance(24 * 60 * MINUTE).await;
    sleep(MINUTE).await;
    assert_eq!(world.store.values().len() as i64, PARTITIONS as i64 * world.tickets);
}
