//! Processes of the binary on Kafka and on Redis behind Sentinel, with a log to work through.

use std::collections::BTreeMap;
use std::process::Command;
use std::thread::{panicking, sleep};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use rdkafka::Message;
use rdkafka::message::Headers;
use redis::streams::StreamRangeReply;
use serde_json::json;
use sluicebox_actors::flow::position::Position;

use super::load::Load;
use super::setting;
use super::witness::{PROCESS_HEADER, Witness};
use crate::guarantees::check::{self, Verdict};
use crate::guarantees::history::{History, OperationKind, Pace};
use crate::guarantees::job::log::{Entry, Traffic, number_in};
use crate::guarantees::job::{ENDPOINTS, Job, Revision};
use crate::support::colors::set;
use crate::support::redis::RedisSentinel;
use crate::support::sluicebox::{Launch, Sluicebox};
use crate::support::topic::Topic;
use crate::support::{eventually, unique, wait_for};

pub const PARTITIONS: usize = 6;
/// A pipeline whose checkpoint stands still for this long is stuck. Retries may be a minute apart.
const STALL: Duration = Duration::from_secs(100);

pub struct Instance {
    pub number: u64,
    pub process: Sluicebox,
    pub frozen_until: Option<Instant>,
}

pub struct Rig {
    pub instances: Vec<Instance>,
    /// What the next instance starts with.
    pub config: toml::Table,
    pub load: Load,
    pub witness: Witness,
    pub redis: RedisSentinel,
    name: String,
    records: i64,
    source: Topic,
    sink: Topic,
    /// Under `repartition`, the topic that the checkpoint counts in.
    shuffled: Option<Topic>,
    job: Job,
    revision: Revision,
    /// Whether new rules may have another meaning.
    pub changes_meaning: bool,
    /// One for each instance that was started. It is filled in when the instance goes.
    logs: Vec<String>,
}

impl Rig {
    /// `pace` is `None` if the test itself holds the pipeline back.
    pub fn new(brokers: &str, scale: &str, job: Job, log: Vec<Entry>, pace: Option<Pace>) -> Self {
        let (name, redis) = (unique("chaos"), RedisSentinel::start());
        let topic = |suffix| Topic::create_at(brokers, &format!("{name}-{suffix}"), PARTITIONS as i32, &[]);
        let (source, sink) = (topic("source"), topic("sink"));
        let shuffled = (scale == "repartition").then(|| topic("repartition"));
        let keys = log.iter().map(|entry| entry.key + 1).max().unwrap();
        let witness = Witness::start(History::new(job, pace), Traffic { keys, ..Traffic::default() }, &redis);
        let endpoint = json!({"url": witness.api.url, "timeout": "5s", "retry_for": "1h"});
        let mut config = json!({
            "name": name,
            "source": {"type": "kafka", "brokers": brokers, "topic": source.name, "scale": scale},
            "redis": redis.settings().parse::<toml::Table>().unwrap(),
            "admin": {"listen": "127.0.0.1:0"},
            "endpoints": BTreeMap::from(ENDPOINTS.map(|name| (name, &endpoint))),
            "rules": job.rules(Revision::default()),
            "sinks": Vec::from_iter(job.sink.map(|_| json!({"type": "kafka", "topic": sink.name}))),
        });
        if let Some(key) = job.key() {
            config["source"]["key"] = key.into();
        }
        Self {
            instances: Vec::new(),
            config: toml::Table::try_from(config).unwrap(),
            records: log.len() as i64,
            load: Load::start(brokers, &source.name, log, witness.history.clone()),
            witness,
            redis,
            name,
            source,
            sink,
            shuffled,
            job,
            revision: Revision::default(),
            changes_meaning: false,
            logs: Vec::new(),
        }
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.witness.history.lock()
    }

    pub fn set_on_endpoints(&mut self, setting: &str, value: &str) {
        for endpoint in ENDPOINTS {
            set(&mut self.config, &format!("endpoints.{endpoint}.{setting}"), value);
        }
    }

    /// Returns once its admin API listens.
    pub fn start_instance(&mut self) {
        let number = self.logs.len() as u64;
        self.logs.push(String::new());
        self.set_on_endpoints(&format!("headers.{PROCESS_HEADER}"), &number.to_string());
        let mut command = Command::new(setting("BINARY", env!("CARGO_BIN_EXE_sluicebox").to_owned()));
        command.args(["run", "pipeline.toml"]);
        let process = Launch::of(command).file("pipeline.toml", self.config.to_string()).start();
        process.admin();
        self.instances.push(Instance { number, process, frozen_until: None });
    }

    /// Ends an instance by SIGTERM, after which it must exit 0.
    pub fn terminate(&mut self, at: usize) {
        self.instances[at].process.stop();
        self.retire(at);
    }

    pub fn kill(&mut self, at: usize) {
        self.instances[at].process.kill();
        self.retire(at);
    }

    fn retire(&mut self, at: usize) {
        let instance = self.instances.remove(at);
        self.logs[instance.number as usize] = instance.process.stderr();
    }

    /// Replaces the live rules and returns their version.
    pub fn swap_rules(&mut self, at: usize, rng: &mut fastrand::Rng) -> u64 {
        let Revision { meaning, overlap, cache } = &mut self.revision;
        *(if rng.bool() && !self.job.coalesce { overlap } else { cache }) ^= true;
        if self.changes_meaning {
            *meaning += 1;
            self.witness.history.lock().ask(OperationKind::NewRules { meaning: *meaning });
        }
        let (process, rules) = (&self.instances[at].process, self.job.rules(self.revision).to_string());
        let reply = wait_for("Redis takes the rules", || {
            Some(process.call("PUT", "/rules", &rules)).filter(|reply| reply.status != 503)
        });
        reply.ok()["version"].as_u64().unwrap()
    }

    /// Wakes the instances whose time has come, and fails if one has ended by itself.
    pub fn tend(&mut self) {
        for instance in &mut self.instances {
            if let Some(status) = instance.process.ended() {
                panic!("instance {} ended by itself: {status}", instance.number);
            }
            if instance.frozen_until.take_if(|until| *until <= Instant::now()).is_some() {
                instance.process.signal("CONT");
            }
        }
    }

    /// The offset that each partition has in Redis.
    pub fn checkpoint(&self) -> Vec<i64> {
        let key = format!("sluicebox:{0}:checkpoint:{{sluicebox:{0}:dead}}", self.name);
        let fields: BTreeMap<String, String> = self.redis.primary().try_query(&["HGETALL", &key]).unwrap_or_default();
        let positions = fields.iter().filter(|(field, _)| field.starts_with("position:"));
        positions.map(|(_, text)| serde_json::from_str::<Position>(text).unwrap().offset().0).collect()
    }

    /// A Redis that goes back to before this point counts as emptied, which pauses the pipeline.
    pub fn wait_until_under_way(&self) {
        eventually("every partition has a position", || self.checkpoint().len() == PARTITIONS);
    }

    /// Sends the rest of the log, and waits until the broker has it.
    pub fn send_all(&mut self) {
        self.load.spread_over(Duration::ZERO);
        self.follow("the log is sent", |rig| (rig.source.end(), rig.records));
    }

    /// Waits until `measure` reaches its goal, for as long as it moves.
    fn follow(&mut self, what: &str, measure: impl Fn(&Self) -> (i64, i64)) {
        let (mut last, mut moved) = (None, Instant::now());
        loop {
            self.tend();
            let (reached, goal) = measure(self);
            if reached == goal {
                return;
            }
            if last.replace(reached) != Some(reached) {
                moved = Instant::now();
            }
            assert!(moved.elapsed() < STALL, "stuck at {reached} of {goal} before {what}");
            sleep(Duration::from_millis(100));
        }
    }

    /// Mends what is still broken, lets the pipeline finish the log, and fails if it broke a guarantee.
    pub fn finish(&mut self) -> Verdict {
        self.send_all();
        if self.shuffled.is_some() {
            self.follow("the log is shuffled", |rig| {
                (rig.source.committed(&format!("{}-shuffle", rig.name)), rig.records)
            });
        }
        // What a frozen instance does when it wakes is part of the run.
        self.follow("all are awake", |rig| (rig.instances.iter().flat_map(|it| it.frozen_until).count() as i64, 0));
        // Keys that are still broken hold no position back.
        self.follow("the log is read", |rig| {
            (rig.checkpoint().iter().sum(), rig.shuffled.as_ref().unwrap_or(&rig.source).end())
        });
        self.history().end_troubles(|_| true);
        self.follow("nothing is pending", |rig| (rig.pending(), 0));
        self.witness.stop();
        while !self.instances.is_empty() {
            self.terminate(0);
        }

        let mut history = self.history();
        for message in self.sink.read(self.sink.end() as usize) {
            let id = message.headers().unwrap().get_as::<str>(0).unwrap().value.unwrap();
            let at = Duration::from_millis(message.timestamp().to_millis().unwrap() as u64)
                .saturating_sub(self.witness.began);
            message.payload().inspect(|row| history.delivered(at, id, &serde_json::from_slice(row).unwrap()));
        }
        let stream = format!("sluicebox:{}:dead", self.name);
        let letters: StreamRangeReply = self.redis.primary().query(&["XRANGE", &stream, "-", "+"]);
        history.saw_letters(letters.ids.iter().map(|it| number_in(&it.get::<String>("record").unwrap())).collect());
        let verdict = check::judge(&history);
        assert!(verdict.violations.is_empty(), "{verdict}{}", verdict.story(&history));
        verdict
    }

    /// The bytes of the pending records, which are the same whichever instance is asked.
    fn pending(&self) -> i64 {
        // An instance reads them from Redis once a second.
        sleep(Duration::from_millis(1500));
        self.instances[0].process.status()["pending"]["bytes"].as_i64().unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        for (number, log) in self.logs.iter().enumerate().filter(|(_, log)| panicking() && !log.is_empty()) {
            eprintln!("---- the log of instance {number}\n{log}");
        }
    }
}
