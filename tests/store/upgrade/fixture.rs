//! A fixture is the commands that make all of a Redis's keys again, one a line, as JSON. Each character stands for a
//! byte, and `NAME` for the pipeline's name in a key's.

use std::{fs, thread};

use super::*;
use crate::support::wait_for;

fn path(shop: &Shop) -> String {
    let name = if matches!(shop.servers, Servers::One(_)) { "server" } else { "cluster" };
    format!("{}/tests/store/upgrade/{name}.jsonl", env!("CARGO_MANIFEST_DIR"))
}

/// Gives the shop the fixture's Redis, and a topic with the records that the fixture has processed.
pub fn restore(shop: &Shop) {
    // Kafka chooses a topic's id, so a pipeline of another name finds it out.
    let (scratch, mut config) = (Redis::start(), shop.config.clone());
    let name = unique("scout");
    set(&mut config, "name", name.clone());
    set(&mut config, "redis.url", scratch.url());
    let scout = Sluicebox::run(&config.to_string());
    let checkpoint = shop.checkpoint().replace(&shop.name, &name);
    let position: String = wait_for("it has a position", || scratch.query(&["HGET", &checkpoint, "position:0"]));
    let topic_id = serde_json::from_str::<serde_json::Value>(&position).unwrap()["topic_id"].clone();
    drop(scout);
    shop.send_history();

    for line in fs::read_to_string(path(shop)).unwrap().lines() {
        let mut words: Vec<String> = serde_json::from_str(line).unwrap();
        words[1] = words[1].replace("NAME", &shop.name);
        if words[2].starts_with("position:") {
            let mut position: serde_json::Value = serde_json::from_str(&words[3]).unwrap();
            position["topic_id"] = topic_id.clone();
            words[3] = position.to_string();
        }
        let bytes: Vec<Vec<u8>> = words.iter().map(|word| word.chars().map(|letter| letter as u8).collect()).collect();
        shop.servers.send::<()>(Cmd::new().arg(bytes));
    }
}

#[test]
#[ignore = "needs the binary of format 1, and rewrites the fixtures"]
fn record() {
    for servers in [Servers::One(Redis::start()), Servers::Cluster(RedisCluster::start())] {
        let shop = Shop::new(servers);
        run_old_binary(&shop);
        let mut lines: Vec<_> = shop.servers.nodes().iter().flat_map(|node| dump(node, &shop.name)).collect();
        lines.sort_by_key(|words| words[1].clone());
        fs::write(path(&shop), lines.iter().map(|words| format!("{}\n", json!(words))).collect::<String>()).unwrap();
    }
}

fn run_old_binary(shop: &Shop) {
    let is_refused = |call: &Call| ["redriven", "failed"].map(Some).contains(&call.body["text"].as_str());
    shop.api.answer(move |call| if is_refused(call) { Answer::status(400) } else { answer(call) });
    let mut old = start_old(&shop.config);
    let mut rules = json!(shop.config["rules"]);
    rules["writes"].as_array_mut().unwrap().push(json!({"key": "item:{{{key}}}:live", "value": "key"}));
    old.call("PUT", "/rules", &rules.to_string()).ok();
    shop.send_history();
    eventually_eq(|| shop.topic.lag(&shop.name), 0);
    old.set_gate("PAUSED");
    old.stop();

    // A standby queues repairs, and makes none.
    let lease = format!("sluicebox:{}:lease", shop.name);
    shop.servers.query::<()>(&["SET", &lease, "0000000000000001"]);
    let mut standby = start_old(&shop.config);
    let letter = standby.dead_letters().into_iter().find(|letter| letter["key"] == "redriven").unwrap();
    let redrive = json!({"ids": [letter["id"]]}).to_string();
    let requests = [
        ("POST", "/keys/refreshed/refresh", ""),
        ("DELETE", "/keys/erased", ""),
        ("POST", "/dead-letters/redrive", &redrive),
    ];
    thread::scope(|scope| {
        for (method, path, body) in requests {
            let standby = &standby;
            scope.spawn(move || assert_eq!(standby.call(method, path, body).ok()["done"], false));
        }
    });
    standby.stop();
    shop.servers.query::<()>(&["DEL", &lease]);
}

fn dump(node: &Redis, pipeline: &str) -> Vec<Vec<String>> {
    let mut commands: Vec<(&str, String, Vec<Vec<u8>>)> = Vec::new();
    for name in node.query::<Vec<String>>(&["KEYS", "*"]) {
        let mut add = |command, arguments| commands.push((command, name.replace(pipeline, "NAME"), arguments));
        let pairs = |words: &[&str]| node.query::<Vec<(Vec<u8>, Vec<u8>)>>(words);
        match node.query::<String>(&["TYPE", &name]).as_str() {
            "string" => add("SET", vec![node.query(&["GET", &name])]),
            "hash" => pairs(&["HGETALL", &name]).into_iter().for_each(|(field, value)| add("HSET", vec![field, value])),
            "zset" => {
                let members = pairs(&["ZRANGE", &name, "0", "-1", "WITHSCORES"]);
                members.into_iter().for_each(|(member, score)| add("ZADD", vec![score, member]));
            }
            _ => {
                for entry in node.query::<Vec<redis::Value>>(&["XRANGE", &name, "-", "+"]) {
                    let (id, fields): (Vec<u8>, Vec<Vec<u8>>) = redis::from_redis_value(entry).unwrap();
                    add("XADD", [vec![id], fields].concat());
                }
            }
        }
        if let left @ 0.. = node.query::<i64>(&["TTL", &name]) {
            add("EXPIRE", vec![left.to_string().into()]);
        }
    }
    let text = |bytes: Vec<u8>| bytes.into_iter().map(char::from).collect();
    let words = |(command, name, arguments): (&str, String, Vec<_>)| {
        [command.into(), name].into_iter().chain(arguments.into_iter().map(text)).collect()
    };
    commands.into_iter().map(words).collect()
}
