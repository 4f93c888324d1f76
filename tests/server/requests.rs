//! What a call can send and how its replies are read: items, batches, headers, forms and `retry_when`.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::support::api::{Answer, Api, Call};
use crate::support::colors::set;
use crate::support::redis::Redis;
use crate::support::sluicebox::{ADMIN, Launch, Sluicebox};
use crate::support::topic::{Topic, brokers};
use crate::support::{eventually, eventually_eq};

/// Runs one call, `r`, over a file of these records.
fn run(api: &Api, call: toml::Table, records: &[Value]) -> Sluicebox {
    let mut config = toml::toml! {
        name = "job"
        source = { type = "file", path = "in.jsonl", key = "record.id" }
        sinks = [{ type = "stdout" }]
    };
    set(&mut config, "endpoints.api.url", api.url.as_str());
    set(&mut config, "rules.calls.r", call);
    set(&mut config, "rules.calls.r.endpoint", "api");
    let lines: String = records.iter().map(|record| format!("{record}\n")).collect();
    let mut sluicebox = Launch::run(&config.to_string()).file("in.jsonl", lines).start();
    sluicebox.wait();
    sluicebox
}

fn results(sluicebox: &Sluicebox) -> Value {
    let mut rows = sluicebox.printed();
    rows.sort_by_key(|row| row["id"].as_u64());
    rows.iter().map(|row| row["r"].clone()).collect()
}

/// Gives each text's length, last first.
fn lengths_in_reverse(call: &Call) -> Answer {
    let length = |(index, text): (usize, &Value)| json!({"index": index, "length": text.as_str().unwrap().len()});
    Answer::json(call.body.as_array().unwrap().iter().enumerate().rev().map(length).collect())
}

#[test]
fn answers_out_of_order_are_placed_by_their_index_and_never_mixed_up() {
    let api = Api::start(lengths_in_reverse);
    let records = [(1, "a"), (2, "bb"), (3, "ccc")].map(|(id, text)| json!({"id": id, "text": text}));
    let mut call = toml::toml! {
        for_each = "[record.text, record.text + 'x', record.text + 'xx']"
        body = "item"
        result = "response.body.length"
        batch = { max_items = 3, wait = "1m" }
    };
    let refused = run(&api, call.clone(), &records[..1]);
    assert_eq!(results(&refused), json!([]));
    assert!(refused.stderr().contains("batch.index"), "{}", refused.stderr());

    set(&mut call, "batch.index", "index");
    assert_eq!(results(&run(&api, call, &records)), json!([[1, 2, 3], [2, 3, 4], [3, 4, 5]]));
}

#[test]
fn a_refusal_that_comes_as_200_is_retried_and_not_kept() {
    let is_first = AtomicBool::new(true);
    let api = Api::start(move |_| {
        Answer::json(json!({"status": if is_first.swap(false, Ordering::Relaxed) { "OVER_QUERY_LIMIT" } else { "OK" }}))
    });
    let call = toml::toml! { retry_when = "response.body.status != 'OK'" result = "response.body.status" };
    assert_eq!(results(&run(&api, call, &[json!({"id": 1}), json!({"id": 1})])), json!(["OK", "OK"]));
    assert_eq!(api.count(), 2);
}

#[test]
fn a_form_and_headers_come_from_the_record_and_count_as_its_input() {
    let api = Api::start(|_| Answer::text("sent"));
    let call = toml::toml! { form = { text = "record.text" } headers = { X-Tenant = "record.tenant" } };
    let records = ["t1", "t1", "t2", "t3\r\nX-Admin: yes"];
    let sluicebox = run(&api, call, &records.map(|tenant| json!({"id": 1, "text": "salt & pepper", "tenant": tenant})));
    let sent = |call: &Call| json!([call.headers["x-tenant"], call.headers["content-type"], call.text]);
    let expected =
        ["t1", "t2"].map(|tenant| json!([tenant, "application/x-www-form-urlencoded", "text=salt+%26+pepper"]));
    assert_eq!(Vec::from_iter(api.calls().iter().map(sent)), expected);
    assert!(sluicebox.stderr().contains("line break"), "{}", sluicebox.stderr());
}

/// In the kernel's ticks. Unlike the time of day, it does not count what other processes do meanwhile.
fn cpu_time(sluicebox: &Sluicebox) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", sluicebox.pid())).unwrap();
    stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[test]
fn the_work_for_a_record_grows_in_line_with_its_items_up_to_their_limit() {
    let (topic, redis, api) =
        (Topic::create("items", 1), Redis::start(), Api::start(|call| Answer::json(call.body.clone())));
    let mut config = toml::toml! {
        source = { type = "kafka", key = "record.id" }
        [rules.calls.echo]
        endpoint = "api"
        for_each = "record.items"
        body = "item"
        batch = { max_items = 100 }
        [[rules.writes]]
        type = "zset"
        key = "items:{{key}}"
        for_each = "calls.echo"
        member = "item"
        score = "index"
    };
    set(&mut config, "name", topic.name.as_str());
    set(&mut config, "source.brokers", brokers());
    set(&mut config, "source.topic", topic.name.as_str());
    set(&mut config, "redis.url", redis.url());
    set(&mut config, "endpoints.api.url", api.url.as_str());
    let sluicebox = Sluicebox::run(&format!("{config}\n{ADMIN}"));
    let send = |id: u32, count: u64| topic.send(&json!({"id": id, "items": Vec::from_iter(0..count)}).to_string());
    let cost = |id: u32, count: u64| {
        let before = cpu_time(&sluicebox);
        send(id, count);
        eventually_eq(|| redis.query::<u64>(&["ZCARD", &format!("items:{id}")]), count);
        cpu_time(&sluicebox) - before
    };
    let (small, large) = (cost(1, 2000), cost(2, 10_000));
    assert!(large <= 12 * small.max(5), "2,000 items took {small} ticks, and 10,000 took {large}");
    assert_eq!(redis.query::<u64>(&["ZSCORE", "items:2", "9999"]), 9999);
    assert!(api.count() <= 125, "{} requests", api.count());

    let requests = api.count();
    send(3, 20_001);
    eventually("the record is dead", || !sluicebox.dead_letters().is_empty());
    assert!(sluicebox.dead_letters()[0]["cause"].as_str().unwrap().contains("more than 20000 items"));
    assert_eq!((api.count(), redis.query(&["EXISTS", "items:3"])), (requests, 0));
}
