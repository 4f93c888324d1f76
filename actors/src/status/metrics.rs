//! Counters and histograms that the actors update, and gauges that are filled from the status at each scrape.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

use super::view::{Role, Status};
use crate::flow::gate::Gate;
use crate::state::effects::Outcome;

type Labels = Vec<(&'static str, String)>;

const SECONDS: [f64; 14] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0];

pub struct Metrics {
    /// Indexed by [`Outcome`].
    pub records: [Counter; Outcome::NAMES.len()],
    pub freshness: Histogram,
    pub commit_duration: Histogram,
    pub control_applied: Counter,
    pub control_invalid: Counter,
    pub expired_offsets: Counter,
    pub fenced: Counter,
    pub conflicts: Counter,
    pub ties: Counter,
    requests: Family<Labels, Counter>,
    avoided: Family<Labels, Counter>,
    cost: Family<Labels, Counter<f64, AtomicU64>>,
    request_duration: Family<Labels, Histogram, fn() -> Histogram>,
    /// The name of every call that any version of the rules has had.
    calls: Mutex<BTreeSet<String>>,
    registry: Mutex<Registry>,
}

/// One call's share of the metrics, which lasts across versions of the rules.
#[derive(Clone)]
pub struct CallMetrics {
    pub succeeded: Counter,
    pub failed: Counter,
    pub duration: Histogram,
    pub unchanged: Counter,
    pub ruled_out: Counter,
    pub superseded: Counter,
    pub cached: Counter,
    pub batched: Counter,
    pub cost: Counter<f64, AtomicU64>,
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn labels(pairs: &[(&'static str, &str)]) -> Labels {
    // The encoder writes values as they are.
    pairs.iter().map(|(name, value)| (*name, value.replace(['"', '\\', '\n'], "_"))).collect()
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("sluicebox");
        let into = &mut registry;
        let seconds: fn() -> Histogram = || Histogram::new(SECONDS);
        let mut counters = |name, help| register(into, name, help, Family::<Labels, Counter>::default());
        let records = counters("records", "Records finished, by outcome");
        let control = counters("control_messages", "Control messages, by result");
        Self {
            records: Outcome::NAMES.map(|name| records.get_or_create(&labels(&[("outcome", name)])).clone()),
            control_applied: control.get_or_create_owned(&labels(&[("result", "applied")])),
            control_invalid: control.get_or_create_owned(&labels(&[("result", "invalid")])),
            requests: counters("requests", "HTTP requests sent, retries included"),
            avoided: counters("calls_avoided", "Calls that needed no request of their own, by reason"),
            cost: register(into, "cost", "What replies cost, by their endpoint's `cost`", Family::default()),
            conflicts: register(
                into,
                "key_conflicts",
                "Times that a key's state was loaded again, since it had changed in Redis",
                Counter::default(),
            ),
            ties: register(
                into,
                "timestamp_ties",
                "Records with the timestamp of their key's latest, in another partition",
                Counter::default(),
            ),
            expired_offsets: register(
                into,
                "expired_offsets",
                "Offsets that retention removed unread",
                Counter::default(),
            ),
            fenced: register(
                into,
                "fenced",
                "Times that Redis refused this instance as a former owner",
                Counter::default(),
            ),
            freshness: register(
                into,
                "freshness_seconds",
                "From a record's timestamp to its writes in Redis",
                seconds(),
            ),
            commit_duration: register(into, "commit_duration_seconds", "One transaction in Redis", seconds()),
            request_duration: register(
                into,
                "request_duration_seconds",
                "One HTTP request",
                Family::new_with_constructor(seconds),
            ),
            calls: Mutex::default(),
            registry: Mutex::new(registry),
        }
    }
}

impl CallMetrics {
    /// The calls that needed no request of their own, by reason.
    pub fn avoided(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let counts =
            [&self.unchanged, &self.ruled_out, &self.superseded, &self.cached, &self.batched].map(Counter::get);
        ["unchanged", "when", "superseded", "cache", "batch"].into_iter().zip(counts)
    }
}

impl Metrics {
    /// Also those that the rules no longer have.
    pub fn calls(&self) -> Vec<(String, CallMetrics)> {
        let names = self.calls.lock().clone();
        names.into_iter().map(|name| (name.clone(), self.of_call(&name))).collect()
    }

    pub fn of_call(&self, name: &str) -> CallMetrics {
        self.calls.lock().insert(name.into());
        let requests = |result| self.requests.get_or_create_owned(&labels(&[("call", name), ("result", result)]));
        let avoided = |reason| self.avoided.get_or_create_owned(&labels(&[("call", name), ("reason", reason)]));
        CallMetrics {
            succeeded: requests("success"),
            failed: requests("failure"),
            duration: self.request_duration.get_or_create_owned(&labels(&[("call", name)])),
            unchanged: avoided("unchanged"),
            ruled_out: avoided("when"),
            superseded: avoided("superseded"),
            cached: avoided("cache"),
            batched: avoided("batch"),
            cost: self.cost.get_or_create_owned(&labels(&[("call", name)])),
        }
    }

    /// Prometheus's text format.
    pub fn encode(&self, status: &Status) -> String {
        let mut gauges = Registry::with_prefix("sluicebox");
        let mut gauge = |name, help, samples: &mut dyn Iterator<Item = (Labels, u64)>| {
            let family = register(&mut gauges, name, help, Family::<Labels, Gauge<u64, AtomicU64>>::default());
            for (labels, value) in samples {
                family.get_or_create(&labels).set(value);
            }
        };
        for (name, help, value) in [
            ("in_flight_records", "Records admitted and not yet finished", status.in_flight),
            ("pending_bytes", "The records that are pending in Redis, with their answers", status.pending.bytes),
            ("keys", "Live Key actors", status.keys),
            ("dead_letters", "The length of the dead-letter stream", status.dead_letters),
            ("rules_version", "The version of the rules in force", status.rules_version),
            ("active", "1 while this instance owns partitions", u64::from(status.role == Role::Active)),
        ] {
            gauge(name, help, &mut [(Vec::new(), value)].into_iter());
        }
        let mut pending = status
            .pending
            .groups
            .iter()
            .map(|group| (labels(&[("call", &group.call), ("cause", group.cause)]), group.keys));
        gauge("pending_keys", "Keys with a pending record, in the whole pipeline", &mut pending);
        let gates = Gate::ALL.map(|gate| (labels(&[("state", gate.as_str())]), u64::from(gate == status.gate)));
        gauge("gate", "1 for the state that the gate is in", &mut gates.into_iter());
        let mut lags = (status.partitions.iter())
            .filter_map(|owned| Some((labels(&[("partition", &owned.partition.to_string())]), owned.lag?)));
        gauge("lag_records", "Offsets from the first unfinished record to the end of the partition", &mut lags);
        let mut blocked =
            status.blocked.iter().map(|blocker| (labels(&[("subject", &blocker.subject)]), blocker.for_seconds));
        gauge("blocked_seconds", "For how long something has held progress back", &mut blocked);
        let calls = || status.calls.iter().map(|(name, call)| (labels(&[("call", name)]), call));
        gauge(
            "call_up",
            "0 while a call is down or broken",
            &mut calls().map(|(at, call)| (at, u64::from(matches!(call.health, "up" | "failing")))),
        );
        gauge(
            "concurrency_limit",
            "Requests allowed at once",
            &mut calls().map(|(at, call)| (at, call.concurrency as u64)),
        );

        let help = "The age of the oldest change that has not reached Redis";
        register(&mut gauges, "staleness_seconds", help, Gauge::<f64, AtomicU64>::default())
            .set(status.staleness_seconds);
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_text::encode(&mut text, &self.registry.lock());
        let _ = prometheus_text::encode(&mut text, &gauges);
        text
    }
}
