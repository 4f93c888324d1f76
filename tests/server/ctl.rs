//! `sluicebox ctl`, and the other commands that only print.

use serde_json::Value;

use crate::support::api::{Answer, Api};
use crate::support::colors::{Colors, math, piped, set};
use crate::support::sluicebox::{Launch, Sluicebox};
use crate::support::{ClosedPort, eventually_eq};

fn ctl(instance: &Sluicebox, arguments: &[&str]) -> Launch {
    Launch::new(&[&["ctl"], arguments].concat()).env("SLUICEBOX_URL", &format!("http://{}", instance.admin()))
}

/// What it prints, with each run of spaces as one.
#[track_caller]
fn says(launch: Launch, expected: &[&str]) -> String {
    let printed = launch.exits(0).stdout();
    let squeezed = printed.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    assert!(expected.iter().all(|text| squeezed.contains(text)), "{expected:?} are not all in:\n{printed}");
    printed
}

#[test]
fn every_route_has_its_command() {
    let colors = Colors::waiting(1);
    let instance = colors.start();
    let ctl = |arguments: &[&str]| ctl(&instance, arguments);
    says(ctl(&["gate"]), &["WAITING"]);
    says(ctl(&["gate", "Enabled"]), &["ENABLED"]);
    colors.topic.send(r#"{"color":"a/b","value":3,"id":123456789012345678901234567890}"#);
    colors.topic.send("\u{1b}[2Jnot json");
    eventually_eq(|| instance.dead_letters().len(), 1);
    colors.topic.send("nor this");
    eventually_eq(|| ["changed", "dead"].map(|outcome| instance.count(outcome)), [1, 2]);

    eventually_eq(|| instance.status()["totals"].is_object(), true);
    says(ctl(&["status"]), &["gate ENABLED", "1 changed, 2 dead", "square math up 1", "PARTITION OFFSET LAG"]);
    says(ctl(&["status"]), &["coalescing off, because", "staleness seconds", "pending keys 0", "INSTANCE ROLE"]);
    says(ctl(&["spend"]), &["DAY CALL REQUESTS", "square 1 0"]);
    says(ctl(&["keys", "a/"]), &["a/b 0"]);
    says(ctl(&["keys", "--pending"]), &["no keys"]);
    says(ctl(&["causes"]), &["COUNT CAUSE"]);
    says(ctl(&["backfill", "--dry-run"]), &["keys 1", "requests none"]);
    says(ctl(&["backfill"]), &["counting"]);
    eventually_eq(|| instance.get("/backfill")["state"].clone(), "done");
    says(ctl(&["backfill", "status"]), &["done: 1 of 1 keys"]);
    assert!(ctl(&["backfill", "cancel"]).exits(1).stderr().contains("no backfill is under way"));
    let status: Value = serde_json::from_str(&says(ctl(&["status", "--json"]), &[])).unwrap();
    assert_eq!(status["records"]["dead"], 2);
    says(ctl(&["explain", "a/b"]), &["123456789012345678901234567890", "\"9\"", "color:a/b:square"]);
    // A repair is `done` or only `queued`, as the machine's speed has it.
    says(ctl(&["refresh", "a/b"]), &[": 1"]);
    eventually_eq(|| colors.api.count(), 4);
    says(ctl(&["erase", "a/b"]), &[": 1"]);
    eventually_eq(|| colors.stored("a/b"), "- -");
    says(ctl(&["abandon", "a/b"]), &["ok"]);

    let page = says(ctl(&["dead-letters", "--limit", "1"]), &["\\u{1b}[2Jnot json", "more: --after"]);
    let first = page.split_whitespace().last().unwrap();
    says(ctl(&["dead-letters", "--after", first]), &["nor this"]);
    says(ctl(&["discard", first]), &["done: 1"]);
    says(ctl(&["redrive", "--all"]), &[": 1"]);
    eventually_eq(|| instance.count("dead"), 3);
    ctl(&["discard"]).exits(2);
    ctl(&["discard", "--all", "--cause", "JSON"]).exits(2);
    says(ctl(&["discard", "--cause", "no such cause"]), &["done: 0"]);
    says(ctl(&["discard", "--all"]), &["done: 1"]);
    says(ctl(&["dead-letters"]), &["no dead letters"]);

    let rules = says(ctl(&["rules"]), &["# version 1", "[rules.calls.square]"]).replace("/square", "/cube");
    says(
        ctl(&["rules", "set", "new.toml", "--dry-run"]).file("new.toml", &rules),
        &["would call: square.", "POST /cube"],
    );
    says(ctl(&["rules", "set", "new.toml"]).file("new.toml", &rules), &["version 2"]);
    says(ctl(&["rules", "diff", "1"]), &["-path = \"/square\"", "+path = \"/cube\""]);
    assert!(ctl(&["rules", "rollback", "--if-version", "1"]).exits(1).stderr().contains("409"));
    says(ctl(&["rules", "rollback", "1", "--if-version", "2"]), &["version 3", "No key remains"]);
    says(ctl(&["rules", "history"]), &["rollback"]);
    says(ctl(&["replay", "earliest"]), &["ok"]);
    for (command, text) in [("health", "ok"), ("ready", "ok"), ("metrics", "sluicebox_keys "), ("openapi", "3.1.0")] {
        says(ctl(&[command]), &[text]);
    }
}

#[test]
fn a_pending_record_and_a_failed_refresh_are_shown() {
    let colors = Colors::enabled(1);
    let instance = colors.start();
    let ctl = |arguments: &[&str]| ctl(&instance, arguments);
    colors.send("red", 3);
    eventually_eq(|| colors.stored("red"), "9 True");
    colors.api.answer(|_| Answer::status(404));
    // It fails, or on a slow machine is only queued.
    ctl(&["refresh", "red"]).start().wait();
    eventually_eq(|| instance.get("/keys/red")["refresh_error"].is_string(), true);
    says(ctl(&["explain", "red"]), &["refresh failed", "404", "color:red:square - 9"]);

    colors.api.answer(|_| Answer { body: "out of ink".into(), ..Answer::status(500) });
    (5..8).for_each(|value| colors.send("red", value));
    eventually_eq(|| instance.get("/keys/red")["unfinished"].clone(), 3);
    eventually_eq(|| instance.get("/keys/red")["pending"]["last_error"].is_string(), true);
    eventually_eq(|| instance.status()["pending"]["keys"].clone(), 1);
    says(ctl(&["explain", "red"]), &[r#"pending record {"color":"red","value":5}"#, "out of ink"]);
    says(ctl(&["status"]), &["pending keys 1", "WAITS CALL KEYS"]);
    says(ctl(&["keys", "--pending"]), &["red "]);

    says(ctl(&["abandon", "red"]), &["ok"]);
    eventually_eq(|| (instance.dead_letters().len(), instance.status()["pending"]["keys"].clone()), (3, 0.into()));
    says(ctl(&["dead-letters", "--key", "red", "--cause", "out of ink"]), &["abandoned by an operator"]);
}

#[test]
fn a_refusal_or_a_wrong_address_exits_1_with_what_to_do() {
    let mut config = piped(&Api::start(math).url);
    set(&mut config, "admin.token", "hunter2");
    let instance = Sluicebox::run(&config.to_string());
    assert!(ctl(&instance, &["status"]).exits(1).stderr().contains("SLUICEBOX_TOKEN"));
    says(ctl(&instance, &["status"]).env("SLUICEBOX_TOKEN", "hunter2"), &["ENABLED"]);
    assert!(!ctl(&instance, &["--help"]).env("SLUICEBOX_TOKEN", "hunter2").exits(0).stdout().contains("hunter2"));

    let stranger = Api::start(|_| Answer::text("<html>"));
    assert!(ctl(&instance, &["status", "--url", &stranger.url]).exits(1).stderr().contains("as sluicebox does"));
    let closed = ClosedPort::new();
    let nobody = format!("http://{}", closed.address());
    assert!(ctl(&instance, &["status", "--url", &nobody]).exits(1).stderr().contains("Is sluicebox running"));
}

#[test]
fn completions_know_the_subcommands() {
    for shell in ["bash", "zsh", "fish"] {
        says(Launch::new(&["completions", shell]), &["dead-letters", "connect"]);
    }
}
