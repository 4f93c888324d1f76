//! A change of rules, and the backfill that brings the stored keys under it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::api::{Answer, Call};
use crate::support::colors::{Colors, math, record};
use crate::support::sluicebox::Sluicebox;
use crate::support::{eventually, eventually_eq};

const KEYS: i64 = 40;
/// The first key's value. Each later key has the next.
const FIRST: i64 = 10;
const IN_FLIGHT: usize = 4;

fn value(call: &Call) -> i64 {
    call.body["value"].as_i64().unwrap()
}

/// The values for which the new call was made.
fn cubed(colors: &Colors) -> Vec<i64> {
    colors.api.calls().iter().filter(|call| call.path == "/cube").map(value).collect()
}

fn count_cubes(colors: &Colors) -> usize {
    let is_cube = |n: &i64| colors.redis.get(&format!("color:{n}:square")) == Some(n.pow(3).to_string());
    (FIRST..FIRST + KEYS).filter(is_cube).count()
}

fn filled() -> (Colors, Sluicebox) {
    filled_with(KEYS)
}

fn filled_with(keys: i64) -> (Colors, Sluicebox) {
    let mut colors = Colors::enabled(2);
    colors.set("endpoints.math.max_in_flight", IN_FLIGHT as i64);
    colors.api.answer(|call| if call.path == "/cube" { Answer::text(value(call).pow(3)) } else { math(call) });
    let instance = colors.start();
    let records: Vec<_> = (FIRST..FIRST + keys).map(|n| (n.to_string(), record(&n.to_string(), n))).collect();
    colors.topic.send_all(records.iter().map(|(key, record)| colors.topic.record().key(&**key).payload(&**record)));
    eventually_eq(|| instance.count("changed"), keys as u64);
    (colors, instance)
}

fn change_to_cubes(instance: &Sluicebox) -> Value {
    let rules = instance.get("/rules")["toml"].as_str().unwrap().replace("/square", "/cube");
    instance.call("PUT", "/rules", &rules).ok()
}

fn wait_until_done(instance: &Sluicebox) {
    let progress = || ["state", "keys", "done"].map(|name| instance.get("/backfill")[name].clone());
    eventually_eq(progress, [json!("done"), json!(KEYS), json!(KEYS)]);
}

#[test]
fn it_is_estimated_first_and_makes_only_the_changed_call() {
    let (colors, instance) = filled();
    let advice = change_to_cubes(&instance)["advice"].to_string();
    assert!(advice.contains("40 keys remain on the old rules") && advice.contains("ctl backfill"), "{advice}");
    let estimate = instance.call("POST", "/backfill?dry_run", "").ok();
    assert_eq!(
        json!([estimate["keys"], estimate["calls"], estimate["requests"]]),
        json!([40, {"square": 40}, {"math": 40}])
    );
    assert_eq!((colors.api.count(), instance.call("GET", "/backfill", "").status), (80, 404));

    instance.call("POST", "/backfill", "").ok();
    wait_until_done(&instance);
    assert_eq!((count_cubes(&colors), colors.api.count()), (40, 120));
    assert_eq!(instance.call("POST", "/backfill?dry_run", "").ok()["keys_on_old_rules"], 0);
}

#[test]
fn it_mends_deleted_outputs_without_a_call() {
    let (colors, instance) = filled();
    colors.redis.run(&["DEL", "color:11:square", "color:11:is_prime", "color:12:square"]);
    instance.call("POST", "/backfill", "").ok();
    wait_until_done(&instance);
    assert_eq!([colors.stored("11"), colors.stored("12")], ["121 True", "144 False"]);
    assert_eq!(colors.api.count(), 80);
}

#[test]
fn a_sigkill_repeats_only_the_calls_that_were_on_the_wire() {
    let (colors, mut first) = filled();
    change_to_cubes(&first);
    // Fewer are held than may be in flight, so all the others get through.
    let held = FIRST..FIRST + 1;
    colors.api.hold(move |call| held.contains(&value(call)));
    first.call("POST", "/backfill", "").ok();
    eventually_eq(|| count_cubes(&colors), 39);
    eventually_eq(|| first.get("/backfill")["done"].clone(), 39);
    assert_eq!(first.call("POST", "/backfill", "").status, 409);
    first.kill();
    colors.expire_lease();

    colors.api.release();
    wait_until_done(&colors.start());
    let calls = cubed(&colors);
    assert_eq!((count_cubes(&colors), BTreeSet::from_iter(&calls).len()), (40, 40));
    assert_eq!(calls.iter().filter(|value| **value != FIRST).count(), 39);
}

#[test]
fn a_cancelled_one_leaves_the_other_keys_alone() {
    // More than the Scheduler wakes at once: a key that is awake runs to its end.
    let (colors, instance) = filled_with(600);
    change_to_cubes(&instance);
    colors.api.hold(|call| call.path == "/cube");
    instance.call("POST", "/backfill", "").ok();
    eventually("it has begun", || !cubed(&colors).is_empty());
    assert_eq!(instance.call("DELETE", "/backfill", "").ok()["state"], "cancelled");
    assert_eq!(instance.call("DELETE", "/backfill", "").status, 409);

    let index = format!("sluicebox:{0}:index:{{sluicebox:{0}:dead}}", colors.name());
    let listed = || {
        let members: Vec<String> = colors.redis.query(&["ZRANGE", &index, "0", "-1"]);
        members.iter().filter(|member| member.contains(":backfill:")).count()
    };
    eventually_eq(listed, 0);
    colors.api.release();
    eventually_eq(|| instance.status()["pending"]["keys"].clone(), 0);
    colors.send("live", 5);
    eventually_eq(|| colors.stored("live"), "125 True");
    let left = instance.call("POST", "/backfill?dry_run", "").ok()["keys_on_old_rules"].as_u64().unwrap();
    assert!(left > 0, "all keys were called: {:?}", cubed(&colors));
}
