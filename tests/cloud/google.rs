//! The built binary on Google's Pub/Sub emulator and on local-bigquery, which `tests/run --google` starts.

use std::{env, fs};

use awc::http::Method;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use sluicebox_actors::enrich::http;

use crate::support::colors::{Colors, record};
use crate::support::redis::Redis;
use crate::support::sluicebox::{Launch, Sluicebox, example};
use crate::support::{eventually, eventually_eq, unique};

/// A project of its own on both emulators, with the topics and subscriptions `rows` and `rows-control`.
struct Project {
    id: String,
    pubsub: String,
    bigquery: String,
}

fn send(method: Method, url: &str, body: Value) -> Value {
    actix::System::new().block_on(async {
        let client = http::client(http::tls_config(None, None).unwrap());
        let mut response = client.request(method, url).send_json(&body).await.unwrap();
        let reply = response.json().await.unwrap();
        assert!(response.status().is_success(), "{url}: {reply}");
        reply
    })
}

impl Project {
    fn create() -> Self {
        let endpoint = |name| env::var(name).expect("these tests need the emulators: run them with tests/run --google");
        let (pubsub, bigquery) = (endpoint("SLUICEBOX_TEST_PUBSUB"), endpoint("SLUICEBOX_TEST_BIGQUERY"));
        let id = unique("project");
        for name in ["rows", "rows-control"] {
            let topic = format!("projects/{id}/topics/{name}");
            send(Method::PUT, &format!("{pubsub}/v1/{topic}"), json!({}));
            send(Method::PUT, &format!("{pubsub}/v1/projects/{id}/subscriptions/{name}"), json!({"topic": topic}));
        }
        Self { id, pubsub, bigquery }
    }

    fn publish(&self, topic: &str, data: &str) {
        let messages = json!({"messages": [{"data": BASE64_STANDARD.encode(data)}]});
        send(Method::POST, &format!("{}/v1/projects/{}/topics/{topic}:publish", self.pubsub, self.id), messages);
    }

    /// Each row's values, joined by spaces.
    fn query(&self, sql: &str) -> Vec<String> {
        let url = format!("{}/bigquery/v2/projects/{}/queries", self.bigquery, self.id);
        let reply = send(Method::POST, &url, json!({"useLegacySql": false, "query": sql}));
        let text = |row: &Value| {
            let cells = row["f"].as_array().unwrap().iter().map(|cell| cell["v"].as_str().unwrap_or("NULL"));
            cells.collect::<Vec<_>>().join(" ")
        };
        reply["rows"].as_array().into_iter().flatten().map(text).collect()
    }

    fn create_table(&self, columns: &str) {
        self.query(&format!("CREATE SCHEMA sluicebox; CREATE TABLE sluicebox.`rows` ({columns})"));
    }

    fn section(&self, subscription: &str) -> toml::Table {
        let Self { id, pubsub, .. } = self;
        format!("type = 'pubsub'\nproject = '{id}'\nsubscription = '{subscription}'\nendpoint = '{pubsub}'")
            .parse()
            .unwrap()
    }

    /// `config/rows.toml` with these servers in it.
    fn rows_job(&self, redis: &Redis) -> toml::Table {
        let text = fs::read_to_string(example("rows.toml")).unwrap();
        let text = text.replace("${GOOGLE_CLOUD_PROJECT:-example}", &self.id).replace("# endpoint", "endpoint");
        let mut config: toml::Table = text.parse().unwrap();
        config["source"]["endpoint"] = self.pubsub.clone().into();
        config["sinks"][0]["endpoint"] = self.bigquery.clone().into();
        config["redis"]["url"] = redis.url().into();
        config["admin"]["listen"] = "127.0.0.1:0".into();
        config
    }
}

#[track_caller]
fn wait_for_gate(sluicebox: &Sluicebox, gate: &str) {
    eventually_eq(|| sluicebox.status()["gate"].clone(), gate);
}

#[test]
fn the_rows_job_plays_its_story_with_a_restart_in_the_middle() {
    let (project, redis) = (Project::create(), Redis::start());
    project.create_table("id INT64, data STRING");
    let config = project.rows_job(&redis).to_string();
    let publish = |id: u32| project.publish("rows", &json!({"id": id, "text": format!("row{id}")}).to_string());
    let table = || project.query("SELECT id, data FROM sluicebox.`rows` ORDER BY id");

    let mut sluicebox = Sluicebox::run(&config);
    (1..=3).for_each(publish);
    assert_eq!((sluicebox.status()["gate"].clone(), table()), ("WAITING".into(), vec![]));
    project.publish("rows-control", "ENABLED");
    eventually_eq(table, ["1 row1", "2 row2", "3 row3"]);
    sluicebox.stop();

    let sluicebox = Sluicebox::run(&config);
    publish(4);
    eventually_eq(table, ["1 row1", "2 row2", "3 row3", "4 row4"]);
    project.publish("rows-control", "DISABLED");
    wait_for_gate(&sluicebox, "DISABLED");
    publish(5);
    sluicebox.wait_for_log("skipped");
    eventually_eq(|| (sluicebox.count("changed"), sluicebox.count("skipped")), (1, 1));
    assert_eq!(table().len(), 4);
}

#[test]
fn a_stopped_instance_leaves_no_stream_behind_to_take_messages() {
    let (project, redis) = (Project::create(), Redis::start());
    let mut config = project.rows_job(&redis);
    config.remove("sinks");
    for _ in 0..3 {
        let mut sluicebox = Sluicebox::run(&config.to_string());
        for count in 1..=3 {
            project.publish("rows-control", "PAUSED");
            wait_for_gate(&sluicebox, "PAUSED");
            project.publish("rows-control", "ENABLED");
            project.publish("rows", r#"{"id": 1, "text": "a"}"#);
            eventually_eq(|| sluicebox.count("changed"), count);
        }
        sluicebox.stop();
    }
}

#[test]
fn a_row_published_right_after_enabled_is_not_skipped() {
    let (project, redis) = (Project::create(), Redis::start());
    let mut config = project.rows_job(&redis);
    config.remove("sinks");
    let sluicebox = Sluicebox::run(&config.to_string());
    for round in 1..=5 {
        project.publish("rows-control", "DISABLED");
        wait_for_gate(&sluicebox, "DISABLED");
        project.publish("rows-control", "ENABLED");
        project.publish("rows", r#"{"id": 1, "text": "a"}"#);
        eventually_eq(|| sluicebox.count("changed") + sluicebox.count("skipped"), round);
    }
    assert_eq!(sluicebox.count("skipped"), 0);
}

#[test]
fn values_arrive_exact_and_a_rejected_row_is_a_dead_letter() {
    let (project, redis) = (Project::create(), Redis::start());
    project.create_table("id INT64, total NUMERIC, doc JSON, seen TIMESTAMP, parts ARRAY<STRUCT<n INT64>>");
    let mut config = project.rows_job(&redis);
    config.remove("control");
    config["rules"]["output"] = "record".into();
    project.publish("rows", r#"{"id":"not a number"}"#);
    project.publish(
        "rows",
        r#"{"id":9223372036854775807,"total":12345678901234567890.123456789,"doc":{"n":9007199254740993},
            "seen":"2026-01-02T03:04:05.123456789Z","parts":[{"n":-9007199254740993}]}"#,
    );
    let sluicebox = Sluicebox::run(&config.to_string());
    eventually_eq(
        || project.query("SELECT id, total, doc, UNIX_MICROS(seen), parts[OFFSET(0)].n FROM sluicebox.`rows`"),
        [
            r#"9223372036854775807 12345678901234567890.123456789 {"n":9007199254740993} 1767323045123456 -9007199254740993"#,
        ],
    );
    eventually_eq(|| sluicebox.dead_letters().len(), 1);
    let letter = sluicebox.dead_letters().remove(0);
    assert!(letter["cause"].as_str().unwrap().contains("invalid"), "{letter}");
}

#[test]
fn a_missing_table_fails_the_start_and_a_missing_subscription_is_named() {
    let (project, redis) = (Project::create(), Redis::start());
    let mut config = project.rows_job(&redis);
    let log = Launch::run(&config.to_string()).exits(1).stderr();
    assert!(log.contains("sluicebox.rows") && log.contains("does not exist"), "{log}");

    project.create_table("id INT64, data STRING");
    config["control"]["subscription"] = "absent".into();
    config["source"]["subscription"] = "missing".into();
    let sluicebox = Launch::run(&config.to_string()).start();
    sluicebox.wait_for_log("subscriptions/absent does not exist");
    sluicebox.wait_for_log("subscriptions/missing does not exist");
}

#[test]
fn two_instances_on_kafka_obey_one_pubsub_control_message() {
    let (project, mut colors) = (Project::create(), Colors::waiting(2));
    colors.config["control"] = project.section("rows-control").into();
    let instances = [colors.start(), colors.start()];
    colors.send("red", 3);
    for gate in ["ENABLED", "PAUSED"] {
        project.publish("rows-control", gate);
        instances.iter().for_each(|sluicebox| wait_for_gate(sluicebox, gate));
        eventually_eq(|| colors.stored("red"), "9 True");
    }
}

#[test]
fn a_pubsub_source_under_kafka_control_holds_its_messages_while_paused() {
    let (project, mut colors) = (Project::create(), Colors::enabled(1));
    let brokers = colors.config["source"]["brokers"].clone();
    colors.set("control.brokers", brokers);
    colors.config["source"] = project.section("rows").into();
    colors.set("source.key", "record.color");
    let sluicebox = colors.start();
    project.publish("rows", &record("red", 3));
    eventually_eq(|| colors.stored("red"), "9 True");

    colors.control.send("PAUSED");
    wait_for_gate(&sluicebox, "PAUSED");
    project.publish("rows", &record("red", 7));
    assert_eq!(colors.stored("red"), "9 True");
    colors.control.send("ENABLED");
    eventually("it is applied once", || colors.stored("red") == "49 True" && sluicebox.count("changed") == 2);
    assert_eq!(colors.api.count(), 4);
}

/// The emulator gives no column its default, so this shows only that the nulls which are sent are taken.
#[test]
fn null_is_taken_in_any_column() {
    let project = Project::create();
    project.create_table("id INT64, data STRING, doc JSON, tags ARRAY<STRING>");
    let config = format!(
        "name = 'nulls'\n[source]\ntype = 'file'\npath = 'in.jsonl'\n\
         [[sinks]]\ntype = 'bigquery'\ntable = '{}.sluicebox.rows'\nendpoint = '{}'",
        project.id, project.bigquery
    );
    let input = "{\"id\":1,\"data\":null,\"doc\":null,\"tags\":null,\"unknown\":null}";
    Launch::run(&config).file("in.jsonl", input).exits(0);
    assert_eq!(project.query("SELECT id, data, doc IS NULL FROM sluicebox.`rows`"), ["1 NULL true"]);
}
