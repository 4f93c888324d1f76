//! What a seed picks: the job's shape, the traffic, the limits, and which kinds of trouble there are.

use std::time::Duration;

use bytesize::ByteSize;
use chrono::DateTime;
use sluicebox_actors::endpoint::Endpoint;
use sluicebox_actors::port::Clock;
use sluicebox_actors::rules::spec::RulesSpec;
use sluicebox_actors::settings::{Limits, Settings};

use super::ports::START_US;
use crate::guarantees::history::Pace;
use crate::guarantees::job::log::Traffic;
use crate::guarantees::job::{ENDPOINTS, Emails, Emit, Job, Keying, Revision};

pub const PARTITIONS: usize = 3;
pub const RECORDS: usize = 120;

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Faults {
    /// Only answers out of order, and eviction.
    None,
    /// The APIs fail or run out of quota, for all keys or for some. The pipeline itself is left alone.
    Apis,
    /// Also rebalances, clean restarts, the gate, new rules and repairs.
    Operations,
    /// Also crashes, freezes, and a store that is down, flaky or loses its tail.
    All,
}

#[derive(Debug, Clone)]
pub struct Scenario {
    pub faults: Faults,
    pub job: Job,
    pub traffic: Traffic,
    /// The longest pause between two bursts of records.
    pub pause: Duration,
    pub single: bool,
    /// The limits are so low that they hold the stream back, so no deadline applies.
    pub is_cramped: bool,
    /// Set if it is low enough to be reached.
    pub max_pending: Option<ByteSize>,
    pub has_rate_limit: bool,
    /// Operators erase, refresh, redrive, replay and backfill.
    pub has_repairs: bool,
    pub changes_meaning: bool,
    pub loses_tails: bool,
    /// The chance that any one request to the store or the sink goes wrong.
    pub store_flakiness: f64,
    pub api_flakiness: f64,
}

fn one_in(n: u8) -> bool {
    fastrand::u8(..n) == 0
}

fn pick<T: Copy>(choices: &[T]) -> T {
    *fastrand::choice(choices).unwrap()
}

impl Scenario {
    pub fn pick(faults: Faults) -> Self {
        let job = pick_job();
        let traffic = Traffic {
            keys: fastrand::usize(1..13),
            partitions: PARTITIONS,
            eventful: pick(&[0.3, 0.8]),
            hot: pick(&[0.0, 0.0, 0.5]),
            // Where the key comes from the record, a tombstone that overtakes the record finds no key to erase.
            moves: job.keying == Keying::MessageKey && one_in(4),
        };
        let flakiness = |from| if faults >= from && one_in(2) { fastrand::f64() * 0.05 } else { 0.0 };
        let is_cramped = one_in(3);
        Self {
            faults,
            job,
            traffic,
            pause: Duration::from_millis(pick(&[400, 4000, 8000])),
            single: job.keying != Keying::MessageKey || one_in(4),
            is_cramped,
            // A failing record needs evidence from later ones, which a full pipeline does not read.
            max_pending: (is_cramped && job.retry_for.is_none() && one_in(2)).then(|| ByteSize(fastrand::u64(1..4000))),
            has_rate_limit: one_in(2),
            has_repairs: faults >= Faults::Operations && one_in(2),
            changes_meaning: faults >= Faults::Operations && one_in(2),
            loses_tails: faults == Faults::All && one_in(4),
            store_flakiness: flakiness(Faults::All),
            api_flakiness: if job.retry_for.is_some() { 0.0 } else { flakiness(Faults::Apis) },
        }
    }

    pub fn pace(&self) -> Option<Pace> {
        let seconds = Duration::from_secs;
        let pace = Pace { intake: seconds(3), calls: seconds(3), slack: seconds(8) };
        (!self.is_cramped && self.store_flakiness == 0.0).then_some(pace)
    }

    /// Rules of this meaning, with any of the options that change no result.
    pub fn revision(&self, meaning: u32) -> Revision {
        Revision { meaning, overlap: !self.job.coalesce && one_in(2), cache: one_in(2) }
    }

    pub fn settings(&self, rules: RulesSpec) -> Settings {
        let endpoint = |name: &str| {
            let endpoint = Endpoint {
                timeout: Duration::from_secs(1),
                max_in_flight: if self.is_cramped { fastrand::usize(1..8) } else { 64 },
                attempts: if self.job.retry_for.is_some() { 3 } else { 5 },
                retry_for: Some(self.job.retry_for.unwrap_or(Duration::from_secs(3600))),
                rate_limit: self.has_rate_limit.then(|| "100/s".to_owned().try_into().unwrap()).into_iter().collect(),
                ..Endpoint::at("http://unused")
            };
            (name.to_owned(), endpoint)
        };
        let limits = match self.is_cramped {
            true => {
                Limits { max_keys: fastrand::usize(1..8), max_records: fastrand::usize(1..30), ..Limits::default() }
            }
            false => Limits { max_keys: fastrand::usize(10..20), max_records: 40, ..Limits::default() },
        };
        Settings {
            name: "job".into(),
            key: self.job.key(),
            rules,
            endpoints: ENDPOINTS.map(endpoint).into(),
            limits: Limits { threads: Some(0), max_pending: self.max_pending.unwrap_or(limits.max_pending), ..limits },
            single: self.single,
            shards: fastrand::usize(1..=3),
            clock: Clock::starting_at(DateTime::from_timestamp_micros(START_US).unwrap()),
            ..Settings::default()
        }
    }
}

fn pick_job() -> Job {
    let coalesce = one_in(2);
    let seconds = |choices: &[u64]| Duration::from_secs(pick(choices));
    Job {
        coalesce,
        keying: pick(&[
            Keying::MessageKey,
            Keying::MessageKey,
            Keying::MessageKey,
            Keying::Record,
            Keying::ForeignMessageKey,
            Keying::SharedMessageKey,
        ]),
        sink: pick(&[None, Some(Emit::All), Some(Emit::Changes)]),
        batch: one_in(3),
        shares_answers: one_in(5),
        hash: one_in(3),
        previous: one_in(4),
        immediate: one_in(4),
        ttl: one_in(5).then(|| seconds(&[8, 20])),
        emails: one_in(3).then(|| pick(&[Emails::Strings, Emails::FieldsOfOneHash])),
        debounce: (coalesce && one_in(4)).then(|| seconds(&[1, 2])),
        members: one_in(4),
        retry_for: one_in(8).then(|| seconds(&[10])),
        padding: 0,
        max_age: one_in(6).then(|| seconds(&[20])),
    }
}
