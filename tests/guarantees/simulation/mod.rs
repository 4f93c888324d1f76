//! The real actors on fake ports and virtual time. Everything follows from a seed.
//!
//! `SLUICEBOX_SEEDS=0..10000` picks the seeds. `SLUICEBOX_SEEDS=417..418` replays one, and a failure then tells the
//! whole story of the key concerned.

mod faults;
mod operator;
mod ports;
mod rig;
mod scenario;
mod script;
mod store;

use std::ops::Range;

use bytesize::ByteSize;

use super::check::{self, Guarantee, Verdict};
use super::history::History;
use super::job::{Emails, Keying};
use ports::World;
use rig::Rig;
use scenario::{Faults, Scenario};
use store::Sabotage;

/// Each seed stands for one scenario, so a seed's number is enough to replay it.
fn faults_of(seed: u64) -> Faults {
    match seed % 10 {
        0 => Faults::None,
        1 | 2 => Faults::Apis,
        3..6 => Faults::Operations,
        _ => Faults::All,
    }
}

struct Run {
    scenario: Scenario,
    history: History,
    verdict: Verdict,
    was_full: bool,
}

/// `adapt` may change the scenario that the seed picks.
fn simulate(seed: u64, sabotage: Option<Sabotage>, adapt: impl Fn(&mut Scenario)) -> Run {
    fastrand::seed(seed);
    let mut scenario = Scenario::pick(faults_of(seed));
    adapt(&mut scenario);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let World { history, was_full, .. } = runtime.block_on(async {
        let rig = Rig::new(World::new(scenario.clone(), sabotage));
        tokio::select! {
            biased;
            () = script::run(&rig) => {}
            () = script::watch_expiry(&rig) => {}
            () = rig.run_processes() => {}
        }
        std::mem::replace(&mut *rig.world.lock(), World::new(scenario.clone(), None))
    });
    Run { scenario, verdict: check::judge(&history), history, was_full }
}

fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("SLUICEBOX_SEEDS") else { return default };
    let (from, to) = text.split_once("..").expect("SLUICEBOX_SEEDS is FROM..TO");
    from.parse().unwrap()..to.parse().unwrap()
}

/// Runs the seeds that have these faults, and names all that fail.
fn check_seeds(faults: Faults) {
    let (seeds, mut failed) = (seeds(0..200), Vec::new());
    for seed in seeds.clone().filter(|&seed| faults_of(seed) == faults) {
        let Run { scenario, history, verdict, .. } = simulate(seed, None, |_| {});
        if !verdict.violations.is_empty() {
            print!("seed {seed}: {verdict}");
            failed.push(seed);
        }
        if seeds.end - seeds.start == 1 {
            println!("{scenario:?}\n{}", verdict.story(&history));
        }
    }
    assert!(failed.is_empty(), "{} seeds fail: {failed:?}", failed.len());
}

#[test]
fn keeps_its_guarantees_with_answers_out_of_order_and_eviction() {
    check_seeds(Faults::None);
}

#[test]
fn keeps_its_guarantees_while_apis_fail() {
    check_seeds(Faults::Apis);
}

#[test]
fn keeps_its_guarantees_through_rebalances_and_repairs() {
    check_seeds(Faults::Operations);
}

#[test]
fn keeps_its_guarantees_under_all_faults() {
    check_seeds(Faults::All);
}

#[test]
fn recovers_from_reaching_max_pending() {
    let cramp = |scenario: &mut Scenario| {
        (scenario.is_cramped, scenario.max_pending, scenario.job.retry_for) = (true, Some(ByteSize(300)), None);
    };
    let runs = (0..200).filter(|&seed| faults_of(seed) == Faults::Apis).map(|seed| (seed, simulate(seed, None, cramp)));
    let full: Vec<_> = runs.filter(|(_, run)| run.was_full).take(3).collect();
    assert_eq!(full.len(), 3, "too few runs reach the limit");
    for (seed, run) in full {
        assert!(run.verdict.violations.is_empty(), "seed {seed}: {}", run.verdict);
    }
}

#[test]
fn a_seed_repeats_itself() {
    for seed in 5..10 {
        let [first, second] = [(); 2].map(|()| simulate(seed, None, |_| {}).history);
        assert!(first.requests.len() > 10, "seed {seed}");
        assert!(first.requests == second.requests && first.views == second.views, "seed {seed}");
    }
}

/// Asserts that some seed with these faults breaks `guarantee` under `sabotage`, and none without it.
fn assert_caught(sabotage: Sabotage, guarantee: Guarantee, faults: Faults, adapt: fn(&mut Scenario)) {
    let violation = |seed, sabotage| simulate(seed, sabotage, adapt).verdict.violations.remove(&guarantee);
    let mut seeds = (0..300).filter(|&seed| faults_of(seed) == faults);
    let (seed, caught) = seeds.find_map(|seed| Some((seed, violation(seed, Some(sabotage))?))).expect("never caught");
    println!("{sabotage:?} is caught at seed {seed}: {}", caught.message);
    assert!(violation(seed, None).is_none(), "seed {seed} fails by itself");
}

#[test]
fn the_checkers_catch_a_former_owner_that_writes() {
    assert_caught(Sabotage::IgnoresFences, Guarantee::ForwardOnly, Faults::All, |it| it.store_flakiness = 0.05);
}

#[test]
fn the_checkers_catch_a_tombstone_that_misses_its_key() {
    assert_caught(Sabotage::ForgetsMessageKeys, Guarantee::SerialResult, Faults::None, |it| {
        (it.job.keying, it.single, it.traffic.moves) = (Keying::ForeignMessageKey, true, false);
    });
}

#[test]
fn the_checkers_catch_a_name_that_is_lost_between_keys() {
    assert_caught(Sabotage::ForgetsOwners, Guarantee::SerialResult, Faults::None, |it| {
        it.job.emails = Some(Emails::Strings)
    });
}

#[test]
fn the_checkers_catch_a_stream_that_waits_for_a_failing_key() {
    assert_caught(Sabotage::AlwaysFull, Guarantee::Progress, Faults::Apis, |it| {
        (it.is_cramped, it.max_pending, it.traffic.hot) = (false, None, 0.5);
        (it.job.coalesce, it.job.debounce, it.job.immediate, it.job.ttl) = (false, None, false, None);
    });
}

#[test]
fn the_checkers_catch_a_backlog_that_is_paid_for_change_by_change() {
    assert_caught(Sabotage::NoCoalescing, Guarantee::Bill, Faults::Apis, |it| {
        (it.is_cramped, it.max_pending, it.job.coalesce, it.job.debounce) = (false, None, true, None);
    });
}
