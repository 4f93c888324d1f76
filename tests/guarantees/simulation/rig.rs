//! Up to three processes of the real actors on one thread, and a group coordinator for them.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::pipeline::{Pipeline, Ports};
use sluicebox_actors::port::{Assignment, Partition, Sink};
use sluicebox_actors::rules::spec::RulesSpec;
use sluicebox_actors::settings::Settings;
use tokio::sync::{mpsc, oneshot};
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep, timeout};

use super::ports::{Link, World};
use super::scenario::{PARTITIONS, Scenario};
use super::store::Sabotage;
use crate::guarantees::history::TroubleKind;

/// How long a coordinator waits for a member to give up its partitions.
pub const REBALANCE: Duration = Duration::from_secs(6);

pub struct Process {
    pub number: u64,
    pub pipeline: Pipeline,
    pub frozen_until: Instant,
    /// Runs only while it is polled, and dies when it is dropped.
    tasks: LocalSet,
    assign: mpsc::UnboundedSender<Assignment>,
    /// `None` until its first assignment.
    partitions: Option<Vec<usize>>,
}

pub struct Rig {
    pub scenario: Scenario,
    pub world: Arc<Mutex<World>>,
    pub processes: RefCell<Vec<Process>>,
    settings: Settings,
    started: Cell<u64>,
}

impl World {
    /// Rules of this meaning, as the pipeline gets them.
    pub fn rules(&self, meaning: u32) -> RulesSpec {
        let mut job = self.scenario.job;
        job.coalesce &= self.sabotage != Some(Sabotage::NoCoalescing);
        serde_json::from_value(job.rules(self.scenario.revision(meaning))).unwrap()
    }
}

impl Rig {
    pub fn new(world: World) -> Self {
        Self {
            scenario: world.scenario.clone(),
            settings: world.scenario.settings(world.rules(0)),
            world: Arc::new(Mutex::new(world)),
            processes: RefCell::default(),
            started: Cell::new(0),
        }
    }

    pub fn start_process(&self) {
        let (assign, assignments) = mpsc::unbounded_channel();
        let number = self.started.replace(self.started.get() + 1);
        let link = Link { world: self.world.clone(), process: number, assignments: Arc::new(assignments.into()) };
        let ports = Ports {
            source: Arc::new(link.clone()),
            control: None,
            store: Arc::new(link.clone()),
            sinks: self.scenario.job.sink.iter().map(|_| Box::new(link.clone()) as Box<dyn Sink>).collect(),
            api: Some(Arc::new(move |_| Rc::new(link.clone()))),
            blockers: Blockers::default(),
            on_dead: None,
        };
        let tasks = LocalSet::new();
        let pipeline = {
            let _inside = tasks.enter();
            Pipeline::start(self.settings.clone(), ports).unwrap()
        };
        let process = Process { number, pipeline, frozen_until: Instant::now(), tasks, assign, partitions: None };
        self.processes.borrow_mut().push(process);
    }

    pub fn pipelines(&self) -> Vec<Pipeline> {
        self.processes.borrow().iter().map(|process| process.pipeline.clone()).collect()
    }

    /// One that is not frozen, if there is one.
    pub fn any_pipeline(&self) -> Pipeline {
        let at = fastrand::choice(self.awake()).unwrap_or(0);
        self.processes.borrow()[at].pipeline.clone()
    }

    fn awake(&self) -> Vec<usize> {
        let processes = self.processes.borrow();
        (0..processes.len()).filter(|&at| processes[at].frozen_until <= Instant::now()).collect()
    }

    /// Whether a partition has no owner, or a process no assignment, though a process is awake.
    pub fn needs_rebalance(&self) -> bool {
        let processes = self.processes.borrow();
        let owned: usize = processes.iter().flat_map(|process| &process.partitions).map(Vec::len).sum();
        !self.awake().is_empty() && (owned < PARTITIONS || processes.iter().any(|process| process.partitions.is_none()))
    }

    /// As a group coordinator does: revokes, waits for those who answer, and then assigns.
    pub async fn rebalance(&self) {
        let awake = self.awake();
        let owners = [(); PARTITIONS].map(|()| fastrand::choice(&awake).copied());
        let due = |at| (0..PARTITIONS).filter(move |&partition| self.settings.single || owners[partition] == Some(at));
        let mut releases = Vec::new();
        for (at, process) in self.processes.borrow_mut().iter_mut().enumerate() {
            let held = process.partitions.iter().flatten();
            let (kept, revoked): (Vec<_>, Vec<_>) = held.partition(|held| due(at).any(|partition| partition == **held));
            if !revoked.is_empty() {
                let loss = TroubleKind::Interruption { process: Some(process.number), partitions: Some(revoked) };
                self.world.lock().history.trouble(loss, REBALANCE);
                let release = process.assign(kept);
                releases.extend(awake.contains(&at).then_some(release));
            }
        }
        let _ = timeout(REBALANCE, join_all(releases)).await;
        for (at, process) in self.processes.borrow_mut().iter_mut().enumerate() {
            if process.partitions != Some(due(at).collect()) {
                self.world.lock().history.trouble(TroubleKind::Hold, REBALANCE);
                process.assign(due(at).collect());
            }
        }
    }

    /// Runs every process that is not frozen.
    pub async fn run_processes(&self) {
        let mut thaw = Box::pin(sleep(Duration::ZERO));
        std::future::poll_fn(|cx| {
            let mut next_thaw = Instant::now() + Duration::from_secs(3600);
            for process in self.processes.borrow_mut().iter_mut() {
                if process.frozen_until <= Instant::now() {
                    let _ = Pin::new(&mut process.tasks).poll(cx);
                } else {
                    next_thaw = next_thaw.min(process.frozen_until);
                }
            }
            thaw.as_mut().reset(next_thaw);
            let _ = thaw.as_mut().poll(cx);
            Poll::Pending
        })
        .await
    }
}

impl Process {
    /// Returns what tells that the assignment before is given up.
    fn assign(&mut self, partitions: Vec<usize>) -> oneshot::Receiver<()> {
        let (released, release) = oneshot::channel();
        let numbers = partitions.iter().map(|&partition| Partition(partition as i32)).collect();
        let _ = self.assign.send(Assignment { topic_id: 7, partitions: numbers, released: Some(released) });
        self.partitions = Some(partitions);
        release
    }
}
