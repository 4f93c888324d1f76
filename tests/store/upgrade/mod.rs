//! The upgrade from stored format 1, on data that a binary of that format really wrote.
//!
//! Two ignored tests need that binary, built from commit 9b3e4c1. One writes the fixtures again, and the other tries
//! a rolling deploy:
//!
//! ```text
//! SLUICEBOX_FORMAT_1=PATH tests/run -- --ignored store::upgrade
//! ```

mod fixture;
mod rolling;

use std::process::Command;

use redis::{Cmd, FromRedisValue};
use serde_json::json;

use crate::support::api::{Answer, Api, Call};
use crate::support::colors::set;
use crate::support::redis::{Redis, RedisCluster};
use crate::support::sluicebox::{Launch, Sluicebox};
use crate::support::topic::{Topic, brokers};
use crate::support::{eventually, eventually_eq, unique};

enum Servers {
    One(Redis),
    Cluster(RedisCluster),
}

impl Servers {
    fn nodes(&self) -> &[Redis] {
        match self {
            Self::One(redis) => std::slice::from_ref(redis),
            Self::Cluster(cluster) => &cluster.nodes,
        }
    }

    /// Sends it to the node that has its key.
    fn send<T: FromRedisValue>(&self, command: &Cmd) -> T {
        let replies = self.nodes().iter().map(|node| command.query(&mut node.connection()));
        replies
            .into_iter()
            .find(|reply| !reply.as_ref().is_err_and(|error| error.code() == Some("MOVED")))
            .unwrap()
            .unwrap()
    }

    fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.send(Cmd::new().arg(words))
    }
}

struct Shop {
    name: String,
    topic: Topic,
    servers: Servers,
    api: Api,
    config: toml::Table,
}

fn answer(call: &Call) -> Answer {
    let text = call.body["text"].as_str().unwrap();
    if call.path == "/label" { Answer::text(text.to_uppercase()) } else { Answer::text(text.len()) }
}

/// The binary of format 1.
fn start_old(config: &toml::Table) -> Sluicebox {
    let mut command = Command::new(std::env::var("SLUICEBOX_FORMAT_1").expect("SLUICEBOX_FORMAT_1 names no binary"));
    command.args(["run", "pipeline.toml"]);
    Launch::of(command).file("pipeline.toml", config.to_string()).start().ready()
}

impl Shop {
    fn new(servers: Servers) -> Self {
        let (name, topic, api) = (unique("shop"), Topic::create("shop", 2), Api::start(answer));
        let mut config: toml::Table = include_str!("pipeline.toml").parse().unwrap();
        set(&mut config, "name", name.clone());
        set(&mut config, "source.brokers", brokers());
        set(&mut config, "source.topic", topic.name.clone());
        set(&mut config, "redis.url", servers.nodes()[0].url());
        set(&mut config, "endpoints.api.url", api.url.clone());
        if matches!(servers, Servers::Cluster(_)) {
            config["rules"]["writes"].as_array_mut().unwrap().truncate(2);
        }
        Self { name, topic, servers, api, config }
    }

    /// Its message key is not its key.
    fn send(&self, id: &str, text: &str, price: u32, email: &str) {
        let record = json!({"id": id, "text": text, "price": price, "email": email, "gone": text.is_empty()});
        self.topic.send_keyed(&format!("row-{id}"), Some(&record.to_string()));
    }

    /// The records that the fixtures have processed.
    fn send_history(&self) {
        self.send("kept", "one", 1, "first");
        self.send("kept", "one", 2, "first");
        self.send("cleared", "two", 1, "cleared");
        self.send("cleared", "", 1, "cleared");
        for id in ["same", "deleted", "refreshed", "erased", "redriven", "failed"] {
            self.send(id, id, 1, id);
        }
        self.topic.send("not JSON");
    }

    /// A key's label, length, price and former price.
    fn stored(&self, id: &str) -> String {
        let mut values: Vec<Option<String>> =
            self.servers.query(&["HMGET", &format!("item:{{{id}}}"), "length", "price", "was"]);
        values.insert(0, self.servers.query(&["GET", &format!("item:{{{id}}}:label")]));
        values.into_iter().map(|value| value.unwrap_or("-".into())).collect::<Vec<_>>().join(" ")
    }

    fn checkpoint(&self) -> String {
        format!("sluicebox:{0}:checkpoint:{{sluicebox:{0}:dead}}", self.name)
    }

    /// The texts that the API was asked to label, sorted.
    fn labelled(&self) -> Vec<String> {
        let calls = self.api.calls().into_iter().filter(|call| call.path == "/label");
        let mut texts: Vec<_> = calls.map(|call| call.body["text"].as_str().unwrap().to_owned()).collect();
        texts.sort();
        texts
    }
}

#[test]
fn format_1_opens_whole_on_one_server() {
    let shop = Shop::new(Servers::One(Redis::start()));
    let _sluicebox = opens_whole(&shop);

    // The upgrade has noted whose name it is, so an older record of another key does not take it.
    let late = json!({"id": "late", "text": "one", "price": 1, "email": "refreshed", "gone": false}).to_string();
    shop.topic.send_all([shop.topic.record().partition(0).key("row-late").payload(&late).timestamp(1_000)]);
    eventually_eq(|| shop.stored("late"), "ONE 3 1 -");
    assert_eq!(shop.servers.query::<String>(&["GET", "email:refreshed"]), "refreshed");

    // A name passes to another key, and its former owner then leaves it alone.
    shop.send("heir", "one", 1, "first");
    eventually_eq(|| shop.servers.query::<String>(&["GET", "email:first"]), "heir");
    shop.send("kept", "one", 4, "second");
    eventually_eq(|| shop.stored("kept"), "ONE 3 4 3");
    let emails: Vec<Option<String>> = shop.servers.query(&["MGET", "email:first", "email:second", "email:deleted"]);
    assert_eq!(emails, [Some("heir".into()), Some("kept".into()), None]);
    let prices: Vec<Option<u32>> = shop.servers.query(&["HMGET", "prices", "kept", "same", "deleted", "erased"]);
    assert_eq!(prices, [Some(4), Some(1), None, None]);
}

#[test]
fn format_1_opens_whole_on_a_cluster() {
    opens_whole(&Shop::new(Servers::Cluster(RedisCluster::start())));
}

fn opens_whole(shop: &Shop) -> Sluicebox {
    fixture::restore(shop);
    shop.send("unread", "unread", 1, "unread");
    let sluicebox = Sluicebox::run(&shop.config.to_string());
    eventually_eq(|| sluicebox.status()["gate"].clone(), "PAUSED");
    assert_eq!(
        shop.servers.query::<(String, Option<String>)>(&["HMGET", &shop.checkpoint(), "format", "upgrade"]),
        ("2".into(), None)
    );
    assert_eq!(sluicebox.status()["rules_version"], 2);
    assert_eq!((shop.stored("kept"), shop.stored("unread")), ("ONE 3 2 1".into(), "- - - -".into()));
    assert!(shop.servers.query::<i64>(&["TTL", "item:{kept}:label"]) > 0);

    // The queued repairs are made, and the topic is read from the positions on.
    sluicebox.set_gate("ENABLED");
    eventually_eq(
        || ["erased", "redriven", "unread"].map(|id| shop.stored(id)),
        ["- - - -", "REDRIVEN 8 1 -", "UNREAD 6 1 -"],
    );
    eventually_eq(|| shop.labelled(), ["redriven", "refreshed", "unread"]);
    let letters = || {
        sluicebox
            .dead_letters()
            .iter()
            .map(|letter| letter["key"].to_string())
            .collect::<std::collections::BTreeSet<_>>()
    };
    eventually_eq(|| Vec::from_iter(letters()), ["\"failed\"", "null"]);

    // Only the call that failed, and those that a clear forgot, are made again.
    shop.send("kept", "one", 3, "first");
    shop.send("same", "same", 1, "same");
    shop.send("failed", "failed", 1, "failed");
    shop.send("cleared", "two", 5, "cleared");
    shop.topic.send_keyed("row-deleted", None);
    let expected = ["ONE 3 3 2", "SAME 4 1 1", "FAILED 6 1 1", "TWO 3 5 1", "- - - -"];
    eventually_eq(|| ["kept", "same", "failed", "cleared", "deleted"].map(|id| shop.stored(id)), expected);
    assert_eq!(shop.labelled(), ["failed", "redriven", "refreshed", "two", "unread"]);
    assert_eq!(shop.api.count(), 10);
    assert_eq!(shop.servers.query::<String>(&["GET", "item:{unread}:live"]), "unread", "the live rules are in force");
    eventually("nothing blocks", || sluicebox.status()["blocked"] == json!([]));
    sluicebox
}
