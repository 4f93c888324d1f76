//! What each instance says of itself in its heartbeat, and what they add up to.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::blockers::Blocker;
use super::view::{CallStatus, PartitionStatus, Role, Status};

/// An instance that has missed this many seconds of heartbeats is left out of the totals that describe the present.
pub const SILENT_AFTER_SECONDS: u64 = 3;
/// A call's healths, from best to worst.
const HEALTHS: [&str; 4] = ["up", "failing", "down", "broken"];

/// The status of the instance that was asked, with that of the whole pipeline.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct PipelineStatus {
    #[serde(flatten)]
    pub status: Status,
    /// The `id` of the instance that answers, and the time on its clock.
    pub instance: String,
    pub now: DateTime<Utc>,
    /// One entry for each process, by name.
    pub instances: Vec<InstanceStatus>,
    /// Null while this instance cannot read Redis. `instances` then has only itself, and `gate`, `rules_version`,
    /// `dead_letters` and `pending` are what it saw last, if anything.
    pub totals: Option<Totals>,
}

/// Its JSON is the heartbeat, which instances of other releases read too.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct InstanceStatus {
    /// Another at each start.
    pub id: String,
    /// Its host and process id.
    pub name: String,
    /// Its release.
    pub version: String,
    pub role: Role,
    pub started_at: DateTime<Utc>,
    /// When it made this report, by its own clock.
    pub reported_at: DateTime<Utc>,
    /// For how long it has left no heartbeat, or 0. After ten seconds it is no longer listed.
    pub silent_seconds: u64,
    pub rules_version: u64,
    pub in_flight: u64,
    pub keys: u64,
    /// A count for each outcome, since it started.
    pub records: BTreeMap<String, u64>,
    /// Null until it has run for a second.
    pub rates: Option<Rates>,
    /// Null if it wrote nothing in the last second.
    pub freshness_seconds: Option<f64>,
    pub staleness_seconds: f64,
    /// Those that it owns, and how many the source has in all.
    pub partitions: Vec<PartitionStatus>,
    pub partition_count: Option<usize>,
    pub calls: BTreeMap<String, CallCounts>,
    pub blocked: Vec<Blocker>,
    /// Redis was emptied, and it reads nothing until a replay says where to go on.
    pub needs_replay: bool,
}

/// Counts a second, over about the last second.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rates {
    pub records: f64,
    pub requests: f64,
    pub avoided: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CallCounts {
    pub endpoint: String,
    /// `up`, `failing`, `down` or `broken`. In the totals, the worst of any instance.
    pub health: String,
    pub made: u64,
    pub failed: u64,
    pub avoided: u64,
    pub in_flight: u64,
    /// Null while it is `up`.
    pub error: Option<String>,
}

/// All instances together. Counts are since each of them started.
#[derive(Debug, Clone, Default, Serialize, JsonSchema)]
pub struct Totals {
    pub records: BTreeMap<String, u64>,
    pub in_flight: u64,
    /// Null while an instance is silent or has only just started.
    pub rates: Option<Rates>,
    /// That of the slowest instance. Null if nothing was written in the last second.
    pub freshness_seconds: Option<f64>,
    pub staleness_seconds: f64,
    /// Records that are in the source and not finished. Null unless it is known for every partition.
    pub lag: Option<u64>,
    /// Records skipped while `DISABLED`, which a replay can read again.
    pub skipped: u64,
    pub calls: BTreeMap<String, CallCounts>,
    /// Each cause once, the longest-lasting first.
    pub blocked: Vec<SharedBlocker>,
    pub needs_replay: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct SharedBlocker {
    #[serde(flatten)]
    pub blocker: Blocker,
    /// The names of the instances that it holds back.
    pub instances: Vec<String>,
}

impl PipelineStatus {
    /// For an instance that has no pipeline yet.
    pub fn before_start(status: Status, name: &str, now: DateTime<Utc>) -> Self {
        let own = InstanceStatus { name: name.into(), started_at: now, ..InstanceStatus::of(&status, now) };
        Self { status, instance: own.id.clone(), now, instances: vec![own], totals: None }
    }
}

impl InstanceStatus {
    /// The parts that a status has.
    pub(crate) fn of(status: &Status, now: DateTime<Utc>) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            role: status.role,
            reported_at: now,
            rules_version: status.rules_version,
            in_flight: status.in_flight,
            keys: status.keys,
            records: status.records.iter().map(|(outcome, count)| (outcome.to_string(), *count)).collect(),
            staleness_seconds: status.staleness_seconds,
            partitions: status.partitions.clone(),
            calls: status.calls.iter().map(|(name, call)| (name.clone(), call.into())).collect(),
            blocked: status.blocked.clone(),
            ..Self::default()
        }
    }

    /// Against an earlier report of the same process, which was made `seconds` before.
    pub(crate) fn rates_since(&self, earlier: &Self, seconds: f64) -> Rates {
        let rate = |count: fn(&Self) -> u64| count(self).saturating_sub(count(earlier)) as f64 / seconds;
        Rates {
            records: rate(|report| report.records.values().sum()),
            requests: rate(|report| report.calls.values().map(|call| call.made).sum()),
            avoided: rate(|report| report.calls.values().map(|call| call.avoided).sum()),
        }
    }
}

impl From<&CallStatus> for CallCounts {
    fn from(call: &CallStatus) -> Self {
        Self {
            endpoint: call.endpoint.clone(),
            health: call.health.into(),
            made: call.made,
            failed: call.failed,
            avoided: call.avoided.values().sum(),
            in_flight: call.in_flight as u64,
            error: if call.health == "up" { None } else { call.last_error.clone() },
        }
    }
}

impl CallCounts {
    fn add(&mut self, other: &Self) {
        let rank = |call: &Self| HEALTHS.iter().position(|health| *health == call.health);
        if rank(other) > rank(self) {
            self.endpoint.clone_from(&other.endpoint);
            self.health.clone_from(&other.health);
            self.error.clone_from(&other.error);
        }
        self.made += other.made;
        self.failed += other.failed;
        self.avoided += other.avoided;
        self.in_flight += other.in_flight;
    }
}

impl Totals {
    pub(crate) fn of(instances: &[InstanceStatus]) -> Self {
        let mut totals = Self::default();
        for (outcome, count) in instances.iter().flat_map(|instance| &instance.records) {
            *totals.records.entry(outcome.clone()).or_default() += count;
        }
        let heard: Vec<_> = instances.iter().filter(|instance| instance.silent_seconds == 0).collect();
        for instance in &heard {
            totals.in_flight += instance.in_flight;
            totals.staleness_seconds = totals.staleness_seconds.max(instance.staleness_seconds);
            totals.needs_replay |= instance.needs_replay;
            for (name, call) in &instance.calls {
                totals.calls.entry(name.clone()).or_default().add(call);
            }
        }
        totals.freshness_seconds = heard.iter().filter_map(|instance| instance.freshness_seconds).reduce(f64::max);
        if heard.len() == instances.len() {
            totals.rates = heard.iter().try_fold(Rates::default(), |sum, instance| {
                let Rates { records, requests, avoided } = instance.rates?;
                Some(Rates {
                    records: sum.records + records,
                    requests: sum.requests + requests,
                    avoided: sum.avoided + avoided,
                })
            });
        }

        // During a hand-over, two instances may report one partition.
        let partitions = heard.iter().flat_map(|instance| &instance.partitions);
        let partitions: BTreeMap<_, _> = partitions.map(|owned| (owned.partition, owned)).collect();
        if heard.iter().filter_map(|instance| instance.partition_count).max() == Some(partitions.len()) {
            totals.lag = partitions.values().map(|owned| owned.lag).sum();
        }
        let skipped = partitions.values().flat_map(|owned| &owned.skipped);
        totals.skipped = skipped.map(|(first, end)| end.since(*first)).sum();
        totals.blocked = merge_blockers(&heard);
        totals
    }
}

/// One outage shows on every instance, and under several subjects on each. It is listed once.
fn merge_blockers(instances: &[&InstanceStatus]) -> Vec<SharedBlocker> {
    let each = instances.iter().flat_map(|instance| instance.blocked.iter().map(|blocker| (blocker, &instance.name)));
    let mut each: Vec<_> = each.collect();
    // The plainest subject comes first, and so stands for the others.
    each.sort_by_key(|(blocker, _)| blocker.subject.len());
    let mut merged: Vec<SharedBlocker> = Vec::new();
    for (blocker, name) in each {
        let is_same = |known: &&mut SharedBlocker| {
            let known = &known.blocker;
            blocker.subject == known.subject
                || blocker.cause == known.cause
                || blocker.subject.strip_prefix(&known.subject).is_some_and(|rest| rest.starts_with(' '))
        };
        match merged.iter_mut().find(is_same) {
            Some(known) => {
                known.blocker.for_seconds = known.blocker.for_seconds.max(blocker.for_seconds);
                if !known.instances.contains(name) {
                    known.instances.push(name.clone());
                }
            }
            None => merged.push(SharedBlocker { blocker: blocker.clone(), instances: vec![name.clone()] }),
        }
    }
    merged.sort_by_key(|shared| std::cmp::Reverse(shared.blocker.for_seconds));
    merged
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::port::{Offset, Partition};

    fn instance(name: &str, partition: i32, health: &str) -> InstanceStatus {
        let call = CallCounts { health: health.into(), made: 5, ..CallCounts::default() };
        InstanceStatus {
            name: name.into(),
            records: [("changed".into(), 10)].into(),
            rates: Some(Rates { records: 2.0, ..Rates::default() }),
            partitions: vec![PartitionStatus {
                partition: Partition(partition),
                offset: Offset(0),
                lag: Some(7),
                skipped: vec![(Offset(3), Offset(5))],
            }],
            partition_count: Some(3),
            calls: [("label".into(), call)].into(),
            ..InstanceStatus::default()
        }
    }

    #[test]
    fn counts_add_up_and_the_worst_health_shows() {
        let totals = Totals::of(&[instance("a", 0, "up"), instance("b", 1, "down"), instance("c", 2, "failing")]);
        assert_eq!((totals.records["changed"], totals.lag, totals.skipped), (30, Some(21), 6));
        assert_eq!((totals.calls["label"].health.as_str(), totals.calls["label"].made), ("down", 15));
        assert_eq!(totals.rates.unwrap().records, 6.0);
    }

    #[test]
    fn what_a_silent_or_missing_instance_would_add_is_unknown() {
        let silent = InstanceStatus { silent_seconds: 4, ..instance("b", 1, "up") };
        let totals = Totals::of(&[instance("a", 0, "up"), silent, instance("c", 2, "up")]);
        assert_eq!((totals.lag, totals.rates), (None, None));
        assert_eq!(Totals::of(&[instance("a", 0, "up"), instance("b", 1, "up")]).lag, None);
    }

    #[test]
    fn one_outage_is_one_blocker() {
        let blocked = |name: &str, blocked: &[(&str, &str, u64)]| {
            let blocked = blocked.iter().map(|&(subject, cause, for_seconds)| Blocker {
                subject: subject.into(),
                cause: cause.into(),
                for_seconds,
            });
            InstanceStatus { name: name.into(), blocked: blocked.collect(), ..InstanceStatus::default() }
        };
        let first = blocked("a", &[("control", "refused", 9), ("redis", "refused", 3), ("redis index", "reset", 2)]);
        let second = blocked("b", &[("redis", "timed out", 4), ("call label", "503", 1)]);
        let merged = Totals::of(&[first, second]).blocked;
        let merged: Vec<_> =
            merged.iter().map(|it| (&*it.blocker.subject, it.blocker.for_seconds, it.instances.join(" "))).collect();
        assert_eq!(merged, [("redis", 9, "a b".into()), ("call label", 1, "b".into())]);
    }
}
