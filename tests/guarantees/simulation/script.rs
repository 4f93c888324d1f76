//! One run: the log is sent while faults and operators act, then all is mended and the pipeline must finish by itself.

use std::cell::Cell;
use std::time::Duration;

use serde_json::json;
use sluicebox_actors::pipeline::Pipeline;
use tokio::time::{Instant, sleep};

use super::faults::Injector;
use super::operator::Operator;
use super::ports::World;
use super::rig::Rig;
use super::scenario::{Faults, PARTITIONS, RECORDS};
use crate::guarantees::history::TroubleKind;
use crate::guarantees::job::log::{Content, Entry, Fields};

const TICK: Duration = Duration::from_millis(500);
/// A pipeline with no cause to wait is stuck if it takes longer than this to finish.
const PATIENCE: Duration = Duration::from_secs(400);

pub async fn run(rig: &Rig) {
    let scenario = &rig.scenario;
    let log = scenario.traffic.generate(&scenario.job, &mut fastrand::Rng::new(), RECORDS);
    let (mut operator, is_sent) = (Operator::new(rig), Cell::new(false));
    rig.start_process();
    rig.rebalance().await;
    tokio::join!(biased; send(rig, log, &is_sent), inject_faults(rig, &is_sent), operate(rig, &mut operator, &is_sent));

    if scenario.faults > Faults::None {
        // What is broken until further notice must not keep the other keys from finishing meanwhile.
        sleep(Duration::from_secs(if scenario.pace().is_some() { 20 } else { 9 })).await;
        let names_limit = |pipeline: &Pipeline| json!(pipeline.status().blocked).to_string().contains("max_pending");
        rig.world.lock().was_full = rig.pipelines().iter().any(names_limit);
        mend(rig);
    }
    if scenario.faults >= Faults::Operations {
        if rig.needs_rebalance() {
            rig.rebalance().await;
        }
        operator.tidy_up().await;
    }
    finish(rig, &operator).await;
    if scenario.has_repairs {
        repair_at_rest(rig, &operator).await;
    }

    // Values expire and results are renewed with no new record, and nothing else may happen any more.
    let job = scenario.job;
    sleep(job.ttl.max(job.max_age).unwrap_or_default() + Duration::from_secs(4)).await;
    let mut world = rig.world.lock();
    world.look();
    if scenario.faults <= Faults::Apis {
        let counts = rig.any_pipeline().status().records;
        world.history.outcomes = Some(counts.into_iter().map(|(outcome, count)| (outcome.into(), count)).collect());
    }
}

/// Values that expire do so with no transaction after which to look.
pub async fn watch_expiry(rig: &Rig) {
    while rig.scenario.job.ttl.is_some() {
        sleep(TICK).await;
        rig.world.lock().look();
    }
    std::future::pending().await
}

async fn pause(longest: Duration) {
    sleep(longest.mul_f64(fastrand::f64())).await;
}

async fn send(rig: &Rig, log: Vec<Entry>, is_sent: &Cell<bool>) {
    let mut meaning = 0;
    for entry in log {
        rig.world.lock().send(Entry { meaning, ..entry });
        if fastrand::u8(..8) == 0 {
            pause(rig.scenario.pause).await;
            meaning = rig.oldest_meaning();
        }
    }
    is_sent.set(true);
}

async fn inject_faults(rig: &Rig, is_sent: &Cell<bool>) {
    let mut injector = Injector::default();
    // Rare faults leave quiet times in which deadlines apply, and frequent ones meet each other.
    let gap = rig.scenario.pause * fastrand::choice([1, 2, 6]).unwrap();
    let mut next = Instant::now();
    while !is_sent.get() {
        sleep(TICK.min(gap / 4)).await;
        if next <= Instant::now() {
            injector.inject(rig).await;
            next = Instant::now() + gap.mul_f64(fastrand::f64());
        }
        if rig.needs_rebalance() {
            rig.rebalance().await;
        }
    }
    while rig.processes.borrow().iter().any(|process| process.frozen_until > Instant::now()) {
        sleep(TICK).await;
    }
    if rig.needs_rebalance() {
        rig.rebalance().await;
    }
}

async fn operate(rig: &Rig, operator: &mut Operator<'_>, is_sent: &Cell<bool>) {
    while rig.scenario.faults >= Faults::Operations && !is_sent.get() {
        pause(rig.scenario.pause * 2).await;
        operator.act().await;
    }
}

fn mend(rig: &Rig) {
    let mut world = rig.world.lock();
    world.scenario.store_flakiness = 0.0;
    world.scenario.api_flakiness = 0.0;
    world.scenario.loses_tails = false;
    world.history.end_troubles(|trouble| matches!(trouble.kind, TroubleKind::Outage { .. }));
}

async fn finish(rig: &Rig, operator: &Operator<'_>) {
    let deadline = Instant::now() + PATIENCE;
    for tick in 1.. {
        sleep(TICK).await;
        let is_backfilling = rig.scenario.has_repairs && operator.is_backfilling().await;
        let mut world = rig.world.lock();
        if (world.is_finished() && !is_backfilling) || world.history.stuck.is_some() {
            return;
        }
        if rig.scenario.job.retry_for.is_some() && tick % 10 == 0 {
            send_evidence(&mut world);
        }
        if Instant::now() > deadline {
            let statuses: Vec<_> = rig.pipelines().iter().map(|pipeline| pipeline.status()).collect();
            world.history.stuck = Some(serde_json::to_string(&statuses).unwrap());
        }
    }
}

/// A failing record dies only once its instance sees the API work for others. So each partition gets a key that calls it.
fn send_evidence(world: &mut World) {
    let traffic = world.scenario.traffic;
    for partition in 0..PARTITIONS {
        let (n, email) = (world.history.log.len() + 1, (traffic.addresses() + partition) as u32);
        let record = Content::Record(Fields { a: 1 + n as i32 % 2, email, claim: 1, ..Fields::FIRST });
        world.send(Entry { partition, ..Entry::new(n, traffic.keys + partition, record) });
    }
}

/// With no record and no fault to hide behind, each repair must have its whole effect.
async fn repair_at_rest(rig: &Rig, operator: &Operator<'_>) {
    if fastrand::bool() {
        if fastrand::bool() {
            operator.replay().await
        } else {
            operator.backfill().await
        }
        finish(rig, operator).await;
        rig.world.lock().history.confirm_last();
    }
    if fastrand::bool() {
        rig.world.lock().history.mend_api();
        operator.redrive().await;
        finish(rig, operator).await;
        rig.world.lock().history.confirm_last();
    }
}
