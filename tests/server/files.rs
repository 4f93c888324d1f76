//! Runs on a file or standard input.

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::colors::{math, piped, record, set};
use crate::support::eventually_eq;
use crate::support::redis::Redis;
use crate::support::sluicebox::Launch;

/// The configuration and its input lie in another directory than the one that it is run from.
fn launch(mut config: toml::Table, input: &str) -> Launch {
    config.remove("admin");
    config["source"]["path"] = "in.jsonl".into();
    Launch::new(&["run", "job/colors.toml"]).file("job/colors.toml", config.to_string()).file("job/in.jsonl", input)
}

fn lines(values: &[i64]) -> String {
    values.iter().map(|&value| record("red", value) + "\n").collect()
}

#[test]
fn a_file_needs_no_redis_opens_no_port_and_exits_at_its_end() {
    let api = Api::start(math);
    let run = launch(piped(&api.url), &lines(&[3, 7, 7, 4])).exits(0);
    let squares: Vec<Value> = run.printed().iter().map(|row| row["square"].clone()).collect();
    assert_eq!(json!(squares), json!(["9", "49", "49", null]));
    assert_eq!(api.count(), 4);
    assert!(run.stderr().contains("2 changed, 1 cleared, 1 unchanged") && !run.stderr().contains("admin API"));
    assert!(launch(piped(&api.url), "").exits(0).printed().is_empty());
}

#[test]
fn with_redis_a_second_run_calls_only_for_what_changed() {
    let (api, redis) = (Api::start(math), Redis::start());
    let mut config = piped(&api.url);
    set(&mut config, "redis.url", redis.url());
    launch(config.clone(), &(record("blue", 5) + "\n" + &lines(&[3]))).exits(0);
    launch(config, &(record("blue", 5) + "\n" + &lines(&[7]))).exits(0);
    assert_eq!((redis.get("color:red:square").unwrap().as_str(), api.count()), ("49", 6));
}

#[test]
fn dead_records_are_printed_and_fail_the_run_but_never_pause_it() {
    let api = Api::start(math);
    let mut config = piped(&api.url);
    set(&mut config, "limits.max_dead_letters", 1);
    set(&mut config, "limits.max_records", 2);
    let run = launch(config, &("not json\n".repeat(30) + &lines(&[3]))).exits(1);
    let mut dead: Vec<Value> = run.stderr().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    // They are spread over the threads.
    dead.sort_by_key(|letter| letter["line"].as_u64());
    assert_eq!((dead.len(), &dead[29]["line"], &dead[29]["record"]), (30, &json!(30), &json!("not json")));
    assert_eq!(run.printed().len(), 1);
}

#[test]
fn a_missing_file_is_named() {
    let mut config = piped("http://127.0.0.1:1");
    config["source"]["path"] = "absent.jsonl".into();
    assert!(Launch::run(&config.to_string()).exits(1).stderr().contains("absent.jsonl"));
}

#[test]
fn standard_input_is_processed_as_it_comes_until_ctrl_c() {
    let api = Api::start(math);
    let mut run = Launch::run(&piped(&api.url).to_string()).env("SLUICEBOX_LOG_FORMAT", "json").start();
    run.feed(&record("red", 3));
    eventually_eq(|| run.printed().len(), 1);
    run.signal("INT");
    assert_eq!(run.exit_status(), Some(0));
    let logs: Vec<Value> = run.stderr().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(logs.last().unwrap()["message"], "records: 1 changed");
}

#[test]
fn a_file_that_is_not_made_of_lines_gets_one_error_with_the_way_out() {
    let run = |input: &[u8]| {
        let config = "name = 'lines'\n[source]\ntype = 'file'\npath = 'in.jsonl'\n[[sinks]]\ntype = 'stdout'";
        Launch::run(config).file("in.jsonl", input).exits(1)
    };
    for (input, advice) in [
        (&b"[\n  {\"id\": 1},\n  {\"id\": 2}\n]\n"[..], "JSON array, not JSON Lines"),
        (b"\xef\xbb\xbf\r\n[{\"id\":1},\r\n{\"id\":2}]", "JSON array, not JSON Lines"),
        (b"[{\"id\":1},{\"id\":2}]\n", "JSON array, not JSON Lines"),
        (b"{\n  \"id\": 1\n}\n", "jq -c ."),
        (b"{\"id\":1}\r{\"id\":2}\r", "CR alone"),
        (b"\x1f\x8b\x08\0\n{}\n", "gzip"),
    ] {
        let run = run(input);
        assert!(run.stderr().contains(advice) && !run.stderr().contains("dead"), "{}", run.stderr());
        assert!(run.printed().is_empty());
    }
    for bad in ["{", "[{\"id\":1}]", "[1]"] {
        assert_eq!(run(format!("{bad}\n{{\"id\":2}}\n").as_bytes()).printed(), [json!({"id": 2})]);
    }
}

#[test]
fn a_file_of_plain_text_gives_a_record_for_each_line() {
    let config = "name = 't'\nsource = { type = 'file', path = 'log', format = 'text' }\nsinks = [{ type = 'stdout' }]";
    let printed = Launch::run(config).file("log", "\u{feff}[started] \r\n").exits(0).printed();
    assert_eq!(printed, [serde_json::json!({"text": "[started] "})]);
}
