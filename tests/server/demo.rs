//! `sluicebox demo`, in an empty directory and with no server.

use crate::support::eventually;
use crate::support::sluicebox::Launch;

#[test]
fn it_shows_each_record_the_gate_a_burst_and_an_outage() {
    let shown = Launch::new(&["demo"]).exits(0).stdout();
    let column = |label: &str| {
        shown.lines().filter_map(|line| Some(line.trim().strip_prefix(label)?.trim())).collect::<Vec<_>>()
    };
    assert_eq!(column("outcome"), ["changed", "changed", "unchanged", "cleared", "skipped", "changed"]);
    let calls: Vec<usize> = column("calls").iter().map(|calls| calls.matches('(').count()).collect();
    assert_eq!(calls, [2, 2, 0, 0, 0, 2]);
    assert_eq!(column("stored")[2..4], ["color:red:is_prime = True, color:red:square = 49", "nothing"]);
    for said in ["is WAITING", "Records processed: 0", "is ENABLED", "is DISABLED", "6 records needed 6 calls"] {
        assert!(shown.contains(said), "{shown}");
    }

    // The burst, then what readers see during the outage and after it.
    let stored = [("False", 60), ("False", 60), ("True", 97)];
    assert_eq!(
        column("stored")[6..],
        stored.map(|(is_prime, n)| format!("color:red:is_prime = {is_prime}, color:red:square = {}", n * n))
    );
    assert!(column("records").iter().all(|ended| ended.contains("superseded") && !ended.contains("dead")), "{shown}");
    let answers = column("answers").into_iter().map(|line| line.split(',').next().unwrap().parse().unwrap());
    assert!(matches!(answers.collect::<Vec<u32>>()[..], [2..=20, 2..=6]), "{shown}");
}

#[test]
fn it_serves_generated_traffic_until_it_is_stopped() {
    let mut demo = Launch::new(&["demo", "--serve", "--port", "0"]).env("RUST_LOG", "info").start().ready();
    eventually("traffic flows", || demo.count("changed") > 20 && demo.count("unchanged") > 20);
    assert!(demo.stdout().contains(demo.admin()));
    demo.stop();
}
