//! The examples in `config/`: their cases, and a run of each against local APIs. `search` has the search example.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use crate::support::api::{Answer, Api};
use crate::support::colors::{example_config, set};
use crate::support::eventually_eq;
use crate::support::redis::Redis;
use crate::support::sluicebox::{Launch, Sluicebox, example};
use crate::support::topic::{Topic, brokers};

#[test]
fn every_example_has_cases_and_passes_them() {
    let names = fs::read_dir(example("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names: Vec<String> = names.filter(|name| name.ends_with(".toml") && !name.ends_with(".cases.toml")).collect();
    assert!(names.len() >= 7);
    for name in &names {
        let mut test = Launch::new(&["test", &example(name)]).start();
        assert_eq!(test.wait(), Some(0), "{name}: {}", test.stdout());
    }
}

/// An example on servers of its own, with every endpoint at one API.
pub struct Example {
    pub topic: Topic,
    pub redis: Redis,
    pub api: Api,
    pub config: toml::Table,
}

impl Example {
    pub fn on(name: &str, redis: Redis, api: Api) -> Self {
        let (topic, mut config) = (Topic::create(name, 1), example_config(&format!("{name}.toml")));
        set(&mut config, "name", topic.name.as_str());
        set(&mut config, "source.brokers", brokers());
        set(&mut config, "source.topic", topic.name.as_str());
        set(&mut config, "redis.url", redis.url());
        for (_, endpoint) in config.get_mut("endpoints").and_then(toml::Value::as_table_mut).into_iter().flatten() {
            endpoint["url"] = api.url.as_str().into();
        }
        Self { topic, redis, api, config }
    }

    pub fn start(&self) -> Sluicebox {
        Launch::run(&self.config.to_string()).env("EMBEDDINGS_TOKEN", "opensesame").start().ready()
    }
}

fn start(name: &str, api: Api, settings: &[(&str, toml::Value)]) -> (Sluicebox, Example) {
    let mut example = Example::on(name, Redis::start(), api);
    settings.iter().for_each(|(path, value)| set(&mut example.config, path, value.clone()));
    (example.start(), example)
}

#[test]
fn customers_go_from_address_to_place_to_tax_zone() {
    let api = Api::start(|call| match call.query.get("address").map(|address| address.split_once(", ")) {
        Some(Some((_, city))) => Answer::json(json!({"results": [{"location": {"city": city}}]})),
        Some(None) => Answer::status(404),
        None => Answer::json(json!({"zone": format!("zone of {}", call.body["at"]["city"].as_str().unwrap())})),
    });
    let (sluicebox, Example { topic, redis, api, .. }) = start("customers", api, &[]);

    let living = |name: &str, city: &str| json!({"name": name, "place": json!({"city": city}).to_string(), "tax_zone": format!("zone of {city}")});
    for (id, name, address, calls, hash) in [
        (1, "Ada", json!("1 Mill & Co Lane, Leeds"), &["/geocode", "/zone"][..], living("Ada", "leeds")),
        (1, "Ada L.", json!("1 MILL & CO LANE, LEEDS "), &[], living("Ada L.", "leeds")),
        (1, "Ada", json!("2 High St, Leeds"), &["/geocode"], living("Ada", "leeds")),
        (2, "Bo", json!("2 High St, Leeds"), &["/zone"], living("Bo", "leeds")),
        (1, "Ada", json!("3 Quay, Hull"), &["/geocode", "/zone"], living("Ada", "hull")),
        (1, "Ada", json!("Nowhere"), &["/geocode"], json!({"name": "Ada"})),
        (2, "Bo", Value::Null, &[], json!({"name": "Bo"})),
    ] {
        let (before, changed) = (api.count(), sluicebox.count("changed"));
        topic.send(&json!({"id": id, "name": name, "address": address}).to_string());
        eventually_eq(|| sluicebox.count("changed"), changed + 1);
        let stored = || json!(redis.query::<BTreeMap<String, String>>(&["HGETALL", &format!("customer:{id}")]));
        eventually_eq(stored, hash);
        assert_eq!(Vec::from_iter(api.calls()[before..].iter().map(|call| &call.path)), calls, "{address}");
    }
}

#[test]
fn the_catalogue_is_embedded_in_batches_and_a_price_change_makes_no_call() {
    const PRODUCTS: u64 = 3 * 96;
    let api = Api::start(|call| {
        let embed = |text: &Value| {
            let number: f32 = text.as_str().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
            json!({"object": "embedding", "embedding": [number, 0.25]})
        };
        Answer::json(json!({"data": Vec::from_iter(call.body["input"].as_array().unwrap().iter().map(embed))}))
    });
    // So that only a full batch goes out, however slowly the records come.
    let settings = [("limits.threads", 0.into()), ("rules.calls.embed.batch.wait", "1m".into())];
    let (sluicebox, Example { topic, redis, api, .. }) = start("catalogue", api, &settings);

    for (round, price) in [(1, "20.50"), (2, "18.00")] {
        let product = |sku| format!(r#"{{"sku":{sku},"title":"Pot","description":"Size {sku}","price":{price}}}"#);
        let products: Vec<String> = (0..PRODUCTS).map(product).collect();
        topic.send_all(products.iter().map(|product| topic.record().payload(product.as_str())));
        eventually_eq(|| sluicebox.count("changed"), round * PRODUCTS);
        for sku in 0..PRODUCTS {
            let stored =
                || redis.query::<(String, Vec<u8>)>(&["HMGET", &format!("product:{sku}"), "price", "embedding"]);
            eventually_eq(stored, (price.into(), [sku as f32, 0.25].map(f32::to_le_bytes).concat()));
        }
        let batches: Vec<usize> = api.calls().iter().map(|call| call.body["input"].as_array().unwrap().len()).collect();
        assert_eq!(batches, [96; 3]);
    }
    assert_eq!(api.calls()[0].headers["authorization"], "Bearer opensesame");
}

#[test]
fn a_ticket_is_labelled_once_by_whichever_model_answers_and_its_status_never_waits() {
    let api = Api::start(|call| {
        let text = call.body["messages"][1]["content"].as_str().unwrap();
        let content = match (call.body["model"].as_str().unwrap(), text.contains("down")) {
            ("gpt-4o", true) => "I think that this is urgent".into(),
            (_, is_down) => {
                json!({"team": if is_down { "technical" } else { "billing" }, "urgent": is_down}).to_string()
            }
        };
        Answer::json(json!({"choices": [{"message": {"content": content}}], "usage": {"total_tokens": 50}}))
    });
    api.hold(|_| true);
    let (sluicebox, Example { topic, redis, api, .. }) =
        start("tickets", api, &[("rules.calls.label.debounce", "2s".into())]);
    let stored = |id: u32| json!(redis.query::<BTreeMap<String, String>>(&["HGETALL", &format!("ticket:{id}")]));

    let edits =
        ["I", "I was", "I was charged twice"].map(|text| json!({"id": 1, "status": "new", "text": text}).to_string());
    topic.send_all(edits.iter().map(|edit| topic.record().payload(edit.as_str())));
    eventually_eq(|| (stored(1), api.count()), (json!({"status": "new"}), 1));
    api.release();
    eventually_eq(|| stored(1), json!({"status": "new", "team": "billing", "urgent": "false"}));
    assert_eq!(api.calls()[0].body["messages"][1]["content"], "I was charged twice");
    eventually_eq(|| sluicebox.count("superseded"), 2);

    topic.send(&json!({"id": 2, "status": "new", "text": "The site is down"}).to_string());
    eventually_eq(|| stored(2), json!({"status": "new", "team": "technical", "urgent": "true"}));
    let models: Value = api.calls().iter().map(|call| call.body["model"].clone()).collect();
    assert_eq!(models, json!(["gpt-4o", "gpt-4o", "gpt-4o", "gpt-4o-mini"]));
    assert_eq!(sluicebox.status()["calls"]["label"]["cost"], 150.0);
}

#[test]
fn a_silent_driver_leaves_every_index_also_across_a_restart() {
    let mut example = Example::on("drivers", Redis::start(), Api::start(|_| Answer::status(404)));
    example.config = example.config.to_string().replace("\"2m\"", "\"8s\"").parse().unwrap();
    let (Example { topic, redis, .. }, mut sluicebox) = (&example, example.start());
    let report = |driver: &str, city: &str, longitude: f64, at: u64| {
        let record = json!({"driver": driver, "status": "free", "city": city, "longitude": longitude, "latitude": 53.8, "at": at});
        topic.send(&record.to_string());
    };
    let indexes = || {
        let near = ["GEOSEARCH", "drivers:positions", "FROMLONLAT", "-1.5", "53.8", "BYRADIUS", "50", "km", "ASC"];
        let by_time = ["ZRANGE", "drivers:last_seen", "0", "-1"];
        let queries: [&[&str]; 4] =
            [&near, &["SMEMBERS", "drivers:city:leeds"], &["SMEMBERS", "drivers:city:york"], &by_time];
        json!(queries.map(|query| redis.query::<Vec<String>>(query)))
    };
    report("d2", "leeds", -1.55, 1);
    report("d1", "leeds", -1.5, 2);
    report("d2", "york", -1.08, 3);
    eventually_eq(indexes, json!([["d1", "d2"], ["d1"], ["d2"], ["d1", "d2"]]));
    assert_eq!(redis.query::<u64>(&["XLEN", "drivers:changes"]), 3);
    sluicebox.stop();

    let _sluicebox = example.start();
    let while_d2_repeats_itself = || {
        report("d2", "york", -1.08, 3);
        indexes()
    };
    eventually_eq(while_d2_repeats_itself, json!([["d2"], [], ["d2"], ["d2"]]));
    eventually_eq(indexes, json!([[], [], [], []]));
}
