//! Once a second, an instance leaves its report in the store, reads the others', and stores what it has spent.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Pipeline;
use crate::port::PortResult;
use crate::status::instances::{InstanceStatus, PipelineStatus, SILENT_AFTER_SECONDS, Totals};

const GAP: Duration = Duration::from_secs(1);
const TTL: Duration = Duration::from_secs(10);
/// An instance that has not read the others' reports for this long no longer speaks for them.
const TRUSTED_FOR: Duration = Duration::from_secs(SILENT_AFTER_SECONDS + 1);

#[derive(Default)]
pub(super) struct Heartbeats {
    /// This instance's latest report, and when it was made.
    own: Option<(InstanceStatus, Instant)>,
    /// The others' by id, each with when it was first read. Their clocks may differ from this one.
    others: BTreeMap<String, (InstanceStatus, Instant)>,
    read_at: Option<Instant>,
    has_left: bool,
}

impl Pipeline {
    /// It never waits for the store: the other instances are as their last heartbeats had them.
    pub fn whole_status(&self) -> PipelineStatus {
        let (status, now) = (self.status(), self.services.clock.now());
        let mut own = self.identify(InstanceStatus::of(&status, now));
        let heartbeats = self.shared.heartbeats.lock();
        if let Some((latest, _)) = heartbeats.own.as_ref().filter(|(_, at)| at.elapsed() < TRUSTED_FOR) {
            (own.rates, own.freshness_seconds) = (latest.rates, latest.freshness_seconds);
        }
        let (instance, mut instances) = (own.id.clone(), vec![own]);
        let Some(read_at) = heartbeats.read_at.filter(|at| at.elapsed() < TRUSTED_FOR) else {
            return PipelineStatus { status, instance, now, instances, totals: None };
        };
        instances.extend(heartbeats.others.values().map(|(report, since)| {
            let seconds = read_at.saturating_duration_since(*since).as_secs();
            let silent_seconds = if seconds >= SILENT_AFTER_SECONDS { seconds } else { 0 };
            InstanceStatus { silent_seconds, ..report.clone() }
        }));
        drop(heartbeats);
        instances.sort_by(|a, b| (&a.name, &a.id).cmp(&(&b.name, &b.id)));
        PipelineStatus { status, instance, now, totals: Some(Totals::of(&instances)), instances }
    }

    fn identify(&self, report: InstanceStatus) -> InstanceStatus {
        let snapshot = self.services.snapshot.lock();
        InstanceStatus {
            id: format!("{:016x}", self.services.instance.0),
            name: self.services.settings.instance_name.clone(),
            started_at: self.shared.started_at,
            needs_replay: snapshot.halted.is_some(),
            partition_count: snapshot.partition_count,
            ..report
        }
    }

    /// Runs until [`Pipeline::leave`].
    pub(super) async fn keep_beating(self) {
        while !self.shared.heartbeats.lock().has_left {
            // An addition that times out may still be made, so none is sent to a store that is not answering. A store
            // that is away is named by the Scheduler.
            if self.beat().await.is_ok() {
                let _ = self.store_spend().await;
            }
            sleep(GAP).await;
        }
    }

    async fn beat(&self) -> PortResult<()> {
        let (store, status) = (&self.services.store, self.status());
        let mut report = self.identify(InstanceStatus::of(&status, self.services.clock.now()));
        let text = {
            let mut heartbeats = self.shared.heartbeats.lock();
            if let Some((earlier, at)) = &heartbeats.own {
                report.rates = Some(report.rates_since(earlier, at.elapsed().max(GAP).as_secs_f64()));
                let has_written =
                    ["changed", "cleared"].iter().any(|it| report.records.get(*it) > earlier.records.get(*it));
                report.freshness_seconds = if has_written { status.freshness_seconds } else { None };
            }
            heartbeats.own = Some((report.clone(), Instant::now()));
            serde_json::json!(report).to_string()
        };
        store.heartbeat(self.services.instance, &text, TTL).await?;

        let texts = store.heartbeats().await?;
        let others = texts.iter().filter_map(|text| serde_json::from_str::<InstanceStatus>(text).ok());
        let (mut heartbeats, now) = (self.shared.heartbeats.lock(), Instant::now());
        let known = std::mem::take(&mut heartbeats.others);
        for other in others.filter(|other| other.id != report.id) {
            let same = known.get(&other.id).filter(|(known, _)| known.reported_at == other.reported_at);
            let since = same.map_or(now, |(_, since)| *since);
            heartbeats.others.insert(other.id.clone(), (other, since));
        }
        heartbeats.read_at = Some(now);
        Ok(())
    }

    /// Stores the last of what it has spent, and takes the instance off the list.
    pub(super) async fn leave(&self) -> PortResult<()> {
        self.shared.heartbeats.lock().has_left = true;
        self.store_spend().await?;
        self.services.store.heartbeat(self.services.instance, "", Duration::ZERO).await
    }
}
