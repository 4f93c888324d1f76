//! Real processes on real Kafka and Redis, under load and faults.
//!
//! The defaults make a short run. These variables, each after `SLUICEBOX_CHAOS_`, make others:
//!
//! | name | meaning |
//! |---|---|
//! | `BINARY` | the absolute path of another build |
//! | `RECORDS` | the length of the log |
//! | `EVENTFUL` | the share of records that are more than a repeat |
//! | `FAULTS` | how many |
//! | `KINDS` | the faults to draw from, such as `kill,redis-rewind` |
//! | `SEED` | decides the log, the job's shape and the order of the faults. Timing is the machine's |
//! | `COALESCE` | `true` or `false`. By default, true for an odd seed |
//! | `MAX_KEYS` | how many of the 500 keys an instance may keep live |
//! | `SCALE` | `partitioned`, `single` or `repartition` |
//! | `PROTOCOL` | the group protocol: `classic` or `consumer` |
//! | `OUTAGE_SECONDS` | how long the backlog test watches each outage |

mod backlog;
mod faults;
mod load;
mod rig;
mod witness;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::str::FromStr;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::history::{Fate, NEVER, Pace, Symptom, TroubleKind};
use super::job::log::{Content, Entry, Fields, Traffic};
use super::job::{Call, Emails, Emit, Job, Keying};
use super::model::Model;
use crate::support::broker::Broker;
use crate::support::colors::set;
use crate::support::topic::brokers;
use crate::support::{eventually, eventually_eq};
use rig::{PARTITIONS, Rig};

const KEYS: usize = 500;
/// About how long a fault and the pause after it take.
const FAULT_INTERVAL: Duration = Duration::from_millis(2500);
/// Generous, since the other tests share the cores.
const PACE: Pace =
    Pace { intake: Duration::from_secs(10), calls: Duration::from_secs(6), slack: Duration::from_secs(10) };

fn setting<T: FromStr<Err: Debug>>(name: &str, default: T) -> T {
    let name = format!("SLUICEBOX_CHAOS_{name}");
    std::env::var(&name).map_or(default, |text| text.parse().expect(&name))
}

fn traffic(keys: usize, eventful: f64) -> Traffic {
    Traffic { keys, partitions: PARTITIONS, eventful, ..Traffic::default() }
}

fn wait_until_both_own_partitions(rig: &Rig) {
    eventually_eq(|| Vec::from_iter(rig.instances.iter().map(|it| it.process.partitions("offset").len())), [3, 3]);
}

#[test]
fn three_processes_keep_the_guarantees_under_faults() {
    let (seed, records, count) = (setting("SEED", 1), setting("RECORDS", 15_000), setting("FAULTS", 15));
    let (scale, protocol) = (setting("SCALE", "partitioned".to_owned()), setting("PROTOCOL", "classic".to_owned()));
    let deck = match setting("KINDS", String::new()).as_str() {
        "" => faults::deck(count),
        kinds => kinds.split(',').map(|kind| serde_json::from_value(kind.into()).unwrap()).collect(),
    };
    let mut rng = Rng::with_seed(seed);
    let faults = faults::deal(deck, count, &mut rng);
    let job = Job {
        coalesce: setting("COALESCE", seed % 2 == 1),
        keying: if scale == "partitioned" { Keying::MessageKey } else { Keying::ForeignMessageKey },
        sink: Some(Emit::Changes),
        batch: rng.bool(),
        hash: rng.bool(),
        emails: Some(Emails::Strings),
        ..Job::default()
    };
    let traffic = Traffic { hot: 0.01, ..traffic(KEYS, setting("EVENTFUL", 0.2)) };
    let log = traffic.generate(&job, &mut rng, records);

    let mut broker = Broker::start();
    let mut rig = Rig::new(&broker.address, &scale, job, log, Some(PACE));
    rig.changes_meaning = true;
    set(&mut rig.config, "source.properties", toml::toml! { "group.protocol" = (protocol.clone()) });
    // Few enough that keys are evicted and loaded again.
    set(&mut rig.config, "limits.max_keys", setting("MAX_KEYS", KEYS as i64 / 3));
    // The instances join one by one, and each takes partitions from those before it.
    rig.history().trouble(TroubleKind::Interruption { process: None, partitions: None }, PACE.intake);
    (0..3).for_each(|_| rig.start_instance());
    rig.wait_until_under_way();

    let (began, mut by_kind) = (Instant::now(), BTreeMap::<_, u64>::new());
    for (done, &fault) in faults.iter().enumerate() {
        rig.load.spread_over(FAULT_INTERVAL * (count - done + 1) as u32);
        // Each fault meets a pipeline at work, though the faults before it may not be over.
        let before = rig.checkpoint();
        eventually("the checkpoint moves", || {
            rig.tend();
            rig.checkpoint() != before
        });
        sleep(Duration::from_millis(rng.u64(..800)));
        println!("{} {fault:?}, fault {} of {count}", chrono::Utc::now().format("%T%.3f"), done + 1);
        fault.inject(&mut rig, &mut broker, &mut rng);
        *by_kind.entry(fault).or_default() += 1;
    }
    let done_meanwhile: i64 = rig.checkpoint().iter().sum();
    let verdict = rig.finish();

    let history = rig.history();
    let changes_seen: usize = history.views.values().map(Vec::len).sum();
    let answers = history.requests.iter().filter(|request| request.fate == Fate::Answered).count();
    println!("seed {seed}, {scale}, {protocol}, {job:?}: {records} records in {:.0?}", began.elapsed());
    println!("{count} faults, by the last of which the checkpoint stood at {done_meanwhile}: {by_kind:?}");
    println!("the reader saw {changes_seen} changes, and {} lost tails", history.lost_tails.len());
    println!("{answers} answers, of which {} were repeats", verdict.repeated_calls);
    assert!(changes_seen > KEYS, "the reader hardly saw Redis");
}

#[test]
fn a_hot_key_that_hangs_delays_no_other() {
    for coalesce in [false, true] {
        let job = Job { coalesce, sink: Some(Emit::Changes), ..Job::default() };
        let traffic = Traffic { hot: 0.5, ..traffic(50, 0.02) };
        let log = traffic.generate(&job, &mut Rng::with_seed(setting("SEED", 1)), 4000);
        let mut rig = Rig::new(&brokers(), "partitioned", job, log, Some(PACE));
        // The hot key alone has ten times as many.
        set(&mut rig.config, "limits.max_records", 200);
        let hangs = TroubleKind::Outage { endpoint: Call::A.endpoint(), keys: Some(vec![0]), symptom: Symptom::Hang };
        rig.history().trouble(hangs, NEVER);
        rig.set_on_endpoints("timeout", "2s");
        rig.start_instance();
        assert_eq!(rig.finish().repeated_calls, 0);
    }
}

#[test]
fn a_rebalance_repeats_no_call_of_the_partitions_that_stay() {
    let record =
        |key| Entry { partition: key % PARTITIONS, ..Entry::new(key + 1, key, Content::Record(Fields::FIRST)) };
    let mut rig = Rig::new(&brokers(), "partitioned", Job::default(), (0..30).map(record).collect(), None);
    rig.set_on_endpoints("timeout", "5m");
    rig.witness.api.hold(|call| call.path == "/a");
    rig.start_instance();
    rig.send_all();
    let first_calls = |rig: &Rig| Vec::from_iter(rig.witness.api.calls().into_iter().filter(|call| call.path == "/a"));
    eventually_eq(|| first_calls(&rig).len(), 30);

    let joined = rig.history().now();
    rig.start_instance();
    wait_until_both_own_partitions(&rig);
    let kept: BTreeSet<_> = rig.instances[0].process.partitions("partition").into_iter().flatten().collect();
    let moved = (0..PARTITIONS).filter(|&partition| !kept.contains(&(partition as i64))).collect();
    let mut history = rig.history();
    let trouble = history.trouble(TroubleKind::Interruption { process: Some(0), partitions: Some(moved) }, NEVER);
    history.troubles[trouble].during = joined..NEVER / 2;
    drop(history);
    eventually("the new owner has called", || first_calls(&rig).len() >= 45);
    rig.witness.api.release();
    rig.finish();
    assert_eq!(first_calls(&rig).len(), 45);
}

#[test]
fn rules_are_swapped_a_hundred_times_under_load() {
    const SWAPS: usize = 100;
    let mut rng = Rng::with_seed(setting("SEED", 1));
    let job = Job { sink: Some(Emit::Changes), ..Job::default() };
    let log = traffic(100, 0.2).generate(&job, &mut rng, 12_000);
    let calls: usize = Model::run(&job, &log).keys.values().map(|key| key.runs(Call::A).len()).sum();
    let mut rig = Rig::new(&brokers(), "partitioned", job, log, None);
    rig.set_on_endpoints("timeout", "5m");
    (0..2).for_each(|_| rig.start_instance());
    wait_until_both_own_partitions(&rig);

    // The whole log is there at once, and the API answers only a share of the calls for each swap. So on any machine
    // every swap meets a backlog and calls in flight.
    let answers = Arc::new(Semaphore::new(0));
    let allowed = answers.clone();
    rig.witness.api.hold(move |_| allowed.try_acquire().map(SemaphorePermit::forget).is_err());
    rig.send_all();
    let first = rig.instances[0].process.status()["rules_version"].as_u64().unwrap();
    for version in (first + 1..).take(SWAPS) {
        answers.add_permits(calls / SWAPS);
        assert_eq!(rig.swap_rules(rng.usize(..2), &mut rng), version);
        eventually("the calls go on", || answers.available_permits() == 0);
    }
    for instance in &rig.instances {
        eventually_eq(|| instance.process.status()["rules_version"].clone(), first + SWAPS as u64);
    }
    rig.witness.api.release();
    assert_eq!(rig.finish().repeated_calls, 0);
}
