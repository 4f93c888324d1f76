//! A backlog that cannot be worked off stays in Redis and Kafka, and the instance stays responsive.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use serde_json::Value;

use super::rig::Rig;
use super::{setting, traffic};
use crate::guarantees::history::{NEVER, Symptom, TroubleKind};
use crate::guarantees::job::log::{Content, Entry, Fields};
use crate::guarantees::job::{Call, Job};
use crate::support::colors::set;
use crate::support::eventually;
use crate::support::sluicebox::Sluicebox;
use crate::support::topic::brokers;

/// Generous, since the other tests share the cores.
const SLOWEST_ANSWER: Duration = Duration::from_secs(3);
/// What an instance may need beyond its size when idle: its limits of a few MiB, what Kafka's client fetches ahead, and
/// what the allocator keeps.
const ALLOWANCE: ByteSize = ByteSize::mib(60);

fn resident(process: &Sluicebox) -> ByteSize {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    ByteSize::kib(line.trim_end_matches("kB").trim().parse().unwrap())
}

fn blames(status: &Value, subject: &str) -> bool {
    status["blocked"].to_string().to_lowercase().contains(subject)
}

/// Watches an instance that is held up, from when it names `subject` as the cause.
fn assert_bounded(process: &Sluicebox, subject: &str, ceiling: ByteSize, length: Duration) {
    eventually(&format!("the status names {subject}"), || blames(&process.status(), subject));
    let (began, mut slowest, mut largest) = (Instant::now(), Duration::ZERO, ByteSize(0));
    while began.elapsed() < length {
        let asked = Instant::now();
        process.status();
        assert_eq!(process.call("GET", "/metrics", "").status, 200);
        slowest = slowest.max(asked.elapsed());
        largest = largest.max(resident(process));
        sleep(Duration::from_millis(100));
    }
    println!("held up by {subject}: RSS at most {largest} of {ceiling} allowed; slowest answer {slowest:?}");
    assert!(largest <= ceiling, "{largest} is more than {ceiling}");
    assert!(slowest < SLOWEST_ANSWER, "{slowest:?}");
}

#[test]
fn memory_follows_the_limits_while_the_api_and_then_redis_is_down() {
    let (records, length) = (setting("RECORDS", 12_000), Duration::from_secs(setting("OUTAGE_SECONDS", 3)));
    let job = Job { padding: 16_000, ..Job::default() };
    // An instance that took in even a third of the backlog would pass the allowance.
    assert!((records * job.padding) as u64 > 3 * ALLOWANCE.as_u64());
    let log = traffic(500, 0.002).generate(&job, &mut fastrand::Rng::with_seed(1), records);
    let mut rig = Rig::new(&brokers(), "partitioned", job, log, None);
    set(&mut rig.config, "limits.max_buffer", "4 MiB");
    set(&mut rig.config, "limits.max_pending", "8 MiB");
    let down = TroubleKind::Outage { endpoint: Call::A.endpoint(), keys: None, symptom: Symptom::Status(503) };
    rig.history().trouble(down, NEVER);
    rig.start_instance();
    rig.wait_until_under_way();
    let ceiling = resident(&rig.instances[0].process) + ALLOWANCE;
    rig.send_all();
    let process = &rig.instances[0].process;
    assert_bounded(process, "max_pending", ceiling, length);

    rig.history().trouble(TroubleKind::Interruption { process: None, partitions: None }, NEVER);
    // The replica goes first, so that Sentinel has none to promote.
    let at = rig.redis.primary_index();
    rig.redis.servers[1 - at].kill();
    let primary = &mut rig.redis.servers[at];
    primary.save();
    primary.kill();
    rig.witness.history.lock().end_troubles(|trouble| !trouble.loses_work());
    assert_bounded(process, "redis", ceiling, length);

    primary.restart();
    rig.finish();
}

#[test]
fn a_backlog_on_one_slow_key_stays_within_the_budget() {
    const BUDGET: u64 = 1000;
    let changes =
        (0..20_000).map(|n| Entry::new(n + 1, 0, Content::Record(Fields { a: 1 + n as i32 % 2, ..Fields::FIRST })));
    let mut rig = Rig::new(&brokers(), "partitioned", Job::default(), changes.collect(), None);
    set(&mut rig.config, "limits.max_records", BUDGET as i64);
    rig.send_all();
    rig.start_instance();
    let process = &rig.instances[0].process;

    // Each of its records makes a call, and the calls go one at a time.
    for done in [30, 60, 90] {
        eventually("it works on", || {
            let status = process.status();
            assert!(status["in_flight"].as_u64().unwrap() <= BUDGET, "{status}");
            status["records"]["changed"].as_u64() >= Some(done)
        });
        let asked = Instant::now();
        for gate in ["PAUSED", "ENABLED"] {
            process.set_gate(gate);
            assert_eq!(process.get("/control")["state"], gate);
        }
        assert!(process.get("/keys/k0")["unfinished"].as_u64() > Some(0));
        assert!(asked.elapsed() < SLOWEST_ANSWER, "{:?}", asked.elapsed());
    }
}
