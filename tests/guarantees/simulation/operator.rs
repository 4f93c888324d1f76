//! What an operator does to a running pipeline, through whichever instance answers.

use std::time::Duration;

use sluicebox_actors::flow::gate::Gate;
use sluicebox_actors::pipeline::{Error, Replay};
use sluicebox_actors::port::OffsetSpec;
use sluicebox_actors::view::{BackfillState, Queued};
use tokio::time::{sleep, timeout};

use super::faults::TAKEOVER;
use super::rig::Rig;
use crate::guarantees::history::{NEVER, OperationKind, TroubleKind};
use crate::guarantees::job::key_name;

/// An instance that is frozen or has died never answers.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Operator<'a> {
    rig: &'a Rig,
    /// Of the newest rules that were sent.
    meaning: u32,
}

impl<'a> Operator<'a> {
    pub fn new(rig: &'a Rig) -> Self {
        Self { rig, meaning: 0 }
    }

    pub async fn act(&mut self) {
        let scenario = &self.rig.scenario;
        let key = fastrand::usize(..scenario.traffic.keys);
        match fastrand::u8(..if scenario.has_repairs { 13 } else { 3 }) {
            0 => self.pause().await,
            1 | 2 => {
                self.meaning += u32::from(scenario.changes_meaning);
                self.set_rules().await;
            }
            3..6 => self.repair(OperationKind::Erase(key), self.rig.any_pipeline().erase(&key_name(key))).await,
            6..9 => self.repair(OperationKind::Refresh(key), self.rig.any_pipeline().refresh(&key_name(key))).await,
            9 => self.redrive().await,
            10 => self.backfill().await,
            _ => self.replay().await,
        }
    }

    /// Leaves the gate open and the newest rules in force, whatever became of the requests before.
    pub async fn tidy_up(&self) {
        while !self.set_gate(Gate::Enabled).await || !self.set_rules().await {
            sleep(Duration::from_secs(1)).await;
        }
        self.rig.world.lock().history.end_troubles(|trouble| trouble.kind == TroubleKind::Hold);
    }

    async fn set_gate(&self, gate: Gate) -> bool {
        matches!(timeout(PATIENCE, self.rig.any_pipeline().set_gate(gate)).await, Ok(Ok(())))
    }

    async fn pause(&self) {
        let paused = self.rig.world.lock().history.trouble(TroubleKind::Hold, NEVER);
        let is_paused = self.set_gate(Gate::Paused).await;
        sleep(Duration::from_millis(fastrand::u64(..6000))).await;
        // A request that got no answer may still land, and a lost tail may bring the pause back.
        if self.set_gate(Gate::Enabled).await && is_paused && !self.rig.scenario.loses_tails {
            let history = &mut self.rig.world.lock().history;
            history.troubles[paused].during.end = history.now() + Duration::from_secs(2);
        }
    }

    async fn set_rules(&self) -> bool {
        let (scenario, meaning) = (&self.rig.scenario, self.meaning);
        let operation =
            scenario.changes_meaning.then(|| self.rig.world.lock().history.ask(OperationKind::NewRules { meaning }));
        let rules = self.rig.world.lock().rules(meaning);
        let is_stored = matches!(timeout(PATIENCE, self.rig.any_pipeline().set_rules(rules)).await, Ok(Ok(_)));
        sleep(Duration::from_millis(1500)).await;
        if let Some(operation) = operation
            && self.rig.oldest_meaning() == meaning
        {
            self.rig.world.lock().history.confirm(operation);
        }
        is_stored
    }

    async fn repair(&self, kind: OperationKind, request: impl Future<Output = Result<Queued, Error>>) {
        let operation = self.rig.world.lock().history.ask(kind);
        match timeout(PATIENCE, request).await {
            Ok(Ok(Queued { done: true, .. })) => self.rig.world.lock().history.confirm(operation),
            // Nothing was queued.
            Ok(Err(Error::NotFound(_))) => _ = self.rig.world.lock().history.operations.remove(operation),
            _ => {}
        }
    }

    /// It stays unconfirmed, like a replay: its records may be pending once it is reported done.
    pub async fn redrive(&self) {
        self.rig.world.lock().history.ask(OperationKind::Redrive);
        let _ = timeout(PATIENCE, self.rig.any_pipeline().redrive(None)).await;
    }

    /// It stays unconfirmed, like a replay.
    pub async fn backfill(&self) {
        let meaning = self.rig.oldest_meaning();
        self.rig.world.lock().history.ask(OperationKind::Backfill { meaning });
        let _ = timeout(PATIENCE, self.rig.any_pipeline().start_backfill()).await;
    }

    pub async fn is_backfilling(&self) -> bool {
        let backfill = self.rig.any_pipeline().backfill().await;
        backfill.is_ok_and(|backfill| matches!(backfill.state, BackfillState::Counting | BackfillState::Running))
    }

    /// Nothing tells when a replay is over, so it stays unconfirmed until the pipeline has finished its log.
    pub async fn replay(&self) {
        {
            let meaning = self.rig.oldest_meaning();
            let history = &mut self.rig.world.lock().history;
            history.ask(OperationKind::Replay { meaning });
            history.trouble(TroubleKind::Interruption { process: None, partitions: None }, TAKEOVER);
        }
        let _ = timeout(PATIENCE, self.rig.any_pipeline().replay(Replay::From(OffsetSpec::Earliest))).await;
    }
}

impl Rig {
    /// The meaning of the oldest rules that a record may yet be decided under.
    pub fn oldest_meaning(&self) -> u32 {
        if !self.scenario.changes_meaning || self.world.lock().scenario.loses_tails {
            return 0;
        }
        let meaning = |rules: serde_json::Value| {
            let writes = rules["writes"].to_string();
            let (_, rest) = writes.split_once("record.x * 1000 + ")?;
            rest.split('"').next()?.parse().ok()
        };
        self.pipelines().iter().map(|it| meaning(serde_json::json!(it.rules().rules)).unwrap_or(0)).min().unwrap()
    }
}
