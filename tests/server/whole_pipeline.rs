//! What any instance tells of all: the instances, the spend, the keys and the rules.

use std::collections::BTreeSet;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::support::api::Answer;
use crate::support::colors::{Colors, math};
use crate::support::sluicebox::Sluicebox;
use crate::support::{eventually, eventually_eq};

fn roles(instance: &Sluicebox) -> BTreeSet<String> {
    let status = instance.status();
    status["instances"].as_array().unwrap().iter().map(|it| it["role"].as_str().unwrap().into()).collect()
}

#[test]
fn a_standby_shows_the_owner_with_its_counts_and_blockers_until_it_is_gone() {
    let colors = Colors::enabled(1);
    let (mut owner, standby) = (colors.start(), colors.start());
    eventually_eq(|| roles(&standby), BTreeSet::from(["active".to_string(), "standby".into()]));
    colors.send("red", 3);
    colors.topic.send("not json");
    let counts = || {
        let status = standby.status();
        json!([status["totals"]["records"]["changed"], status["dead_letters"], status["totals"]["lag"]])
    };
    eventually_eq(counts, json!([1, 1, 0]));

    colors.api.answer(|_| Answer::status(503));
    (5..15).for_each(|value| colors.send(&format!("shade-{value}"), value));
    eventually("the standby names the outage", || {
        let status = standby.status();
        let blocked = status["totals"]["blocked"].to_string();
        blocked.contains("503") && blocked.contains(&format!(":{}", owner.pid())) && status["pending"]["keys"] == 10
    });
    assert!(standby.status()["totals"]["staleness_seconds"].as_f64().unwrap() > 0.0);

    owner.kill();
    eventually_eq(|| standby.status()["instances"].as_array().unwrap().len(), 1);
}

#[test]
fn without_redis_the_totals_are_unknown() {
    let mut colors = Colors::enabled(1);
    let instance = colors.start();
    eventually("it has totals", || instance.status()["totals"].is_object());
    colors.redis.kill();
    eventually("it has none", || instance.status()["totals"].is_null());
    let starting = colors.launch().status();
    assert_eq!(json!([starting["totals"], starting["instances"][0]["role"]]), json!([null, "starting"]));
}

#[test]
fn the_spend_adds_up_across_restarts_and_instances() {
    let mut colors = Colors::enabled(1);
    colors.set("endpoints.math.cost", "2.5");
    let mut first = colors.start();
    [3, 3, 5].into_iter().for_each(|value| colors.send("red", value));
    eventually_eq(|| ["changed", "unchanged"].map(|outcome| first.count(outcome)), [2, 1]);
    first.stop();

    let (_second, standby) = (colors.start(), colors.start());
    colors.send("blue", 7);
    let square = || {
        let call = standby.get("/spend")["total"]["square"].clone();
        json!([call["requests"], call["cost"], call["avoided_by"]])
    };
    eventually_eq(square, json!([3, 7.5, {"unchanged": 1}]));
    assert!(standby.get("/spend?days=1")["days"][0]["day"].is_string());
}

#[test]
fn a_repeat_that_never_woke_its_key_is_counted_as_avoided_once() {
    let mut colors = Colors::enabled(1);
    colors.config.remove("sinks");
    let instance = colors.start();
    colors.send("red", 3);
    eventually_eq(|| instance.count("changed"), 1);
    for repeats in 1..=3 {
        colors.send("red", 3);
        eventually_eq(|| instance.count("unchanged"), repeats);
    }
    colors.send("red", 5);
    eventually_eq(|| colors.stored("red"), "25 True");
    assert_eq!(instance.get("/spend")["total"]["square"]["avoided"], 3);
}

fn all_keys(instance: &Sluicebox, query: &str) -> Vec<String> {
    let (mut keys, mut after) = (Vec::new(), Some(String::new()));
    while let Some(from) = after {
        let page =
            instance.get(&format!("/keys?limit=2&{query}&after={}", utf8_percent_encode(&from, NON_ALPHANUMERIC)));
        let listed = page["keys"].as_array().unwrap();
        assert!(listed.len() <= 2);
        keys.extend(listed.iter().map(|it| it["key"].as_str().unwrap().to_string()));
        after = page["next"].as_str().map(Into::into);
    }
    keys.sort();
    keys
}

#[test]
fn keys_are_paged_by_prefix_or_as_pending() {
    let colors = Colors::enabled(3);
    let instance = colors.start();
    colors.api.hold(|call| call.body["value"] == 7);
    let keys = [("a*", 3), ("ab", 7), ("ac", 3), ("a~1", 3), ("b|", 7), ("c", 7), ("d", 3)];
    keys.iter().for_each(|(key, value)| colors.send(key, *value));
    eventually_eq(|| all_keys(&instance, "pending"), ["ab", "b|", "c"]);
    eventually_eq(|| all_keys(&instance, "prefix="), keys.map(|(key, _)| key));
    assert_eq!(all_keys(&instance, "prefix=a"), ["a*", "ab", "ac", "a~1"]);
    assert_eq!(all_keys(&instance, "prefix=a*"), ["a*"]);
    assert_eq!(all_keys(&instance, "pending&prefix=b"), ["b|"]);
    assert_eq!(all_keys(&instance, "cause=debounce"), [""; 0]);
}

#[test]
fn a_key_shows_what_redis_holds_also_once_its_state_is_gone() {
    let colors = Colors::enabled(1);
    let values = |instance: &Sluicebox| -> Vec<Value> {
        let explanation = instance.get("/keys/red");
        explanation["writes"].as_array().unwrap().iter().map(|write| write["stored"]["value"].clone()).collect()
    };
    let mut first = colors.start();
    colors.send("red", 3);
    eventually_eq(|| colors.stored("red"), "9 True");
    colors.redis.run(&["DEL", "color:red:is_prime"]);
    assert!(values(&first).contains(&json!("9")) && values(&first).contains(&Value::Null));
    first.stop();

    let states: Vec<String> = colors.redis.query(&["KEYS", "sluicebox:*{red}*"]);
    states.iter().for_each(|name| colors.redis.run(&["DEL", name]));
    let second = colors.start();
    assert_eq!(values(&second), [json!("9")]);
    second.call("DELETE", "/keys/red", "").ok();
    eventually_eq(|| (colors.stored("red"), second.call("GET", "/keys/red", "").status), ("- -".into(), 404));
}

#[test]
fn abandoning_a_named_record_spares_a_later_one() {
    let colors = Colors::enabled(1);
    let instance = colors.start();
    colors.api.hold(|_| true);
    colors.send("red", 3);
    colors.send("red", 5);
    eventually_eq(|| instance.call("GET", "/keys/red", "").json()["unfinished"].clone(), 2);
    assert_eq!(instance.call("POST", "/keys/red/abandon?partition=0&offset=0", "").status, 409);
    assert_eq!(instance.call("POST", "/keys/red/abandon?partition=0&offset=1", "").ok()["records"], 2);
    eventually_eq(|| instance.dead_letters().len(), 2);

    colors.api.answer(math);
    colors.api.release();
    colors.send("red", 7);
    eventually_eq(|| colors.stored("red"), "49 True");
}

#[test]
fn of_two_changes_to_the_version_that_both_saw_one_is_refused() {
    let colors = Colors::enabled(1);
    let (first, second) = (colors.start(), colors.start());
    let rules = first.get("/rules")["toml"].as_str().unwrap().to_string();
    first.call("PUT", "/rules?version=1", &rules.replace("== 4", "== 5")).ok();
    assert_eq!(second.call("PUT", "/rules?version=1", &rules.replace("== 4", "== 6")).status, 409);
    first.call("PUT", "/rules?version=2", &rules.replace("== 4", "== 6")).ok();
    let statuses = [&first, &second].map(|it| it.call("POST", "/rules/rollback?to=2&version=3", "").status);
    assert_eq!(statuses, [200, 409]);
    assert_eq!(first.get("/rules")["rules"]["clear_when"], "record.value == 5");

    for (text, line) in
        [("[rules]\n\nfilter = '1 +'", 3), ("\nfilter = '1 +'", 2), ("[rules]\nfiltre = '1'", 2), ("\n\n[", 3)]
    {
        let reply = first.call("POST", "/rules/check", text);
        assert_eq!((reply.status, reply.json()["line"].clone()), (422, json!(line)), "{reply:?}");
    }
}
