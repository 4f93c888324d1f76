//! All the actors together, on paused time, between a fake source, a fake API and the store in memory.

mod backfill;
mod batches;
mod failures;
mod intake;
mod limits;
mod order;
mod stored;
mod values;
mod waiting;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use async_trait::async_trait;
use tokio::time::Instant;

use super::*;
use crate::memory::MemoryStore;
use crate::port::{self, OffsetSpec, Partition, PortResult, Refusal, Row};
use crate::testing::*;

/// Writes the API's answer to `record.value` under the key's own name.
const ECHO: &str = "calls.c = { endpoint = 'api', path = '/c', body = 'record.value' }
    writes = [{ key = '{{key}}', value = 'calls.c' }]";

/// Long enough for a record to be committed, or parked, and for the checkpoint after that.
const SETTLE_MS: u64 = 3500;

#[derive(Clone, Default)]
struct Rows(Rc<RefCell<Vec<String>>>);

#[async_trait(?Send)]
impl Sink for Rows {
    fn name(&self) -> &str {
        "the sink"
    }

    async fn append(&self, rows: &[Row]) -> PortResult<Vec<Refusal>> {
        self.0.borrow_mut().extend(rows.iter().map(|row| row.json.clone().unwrap_or("null".into())));
        Ok(Vec::new())
    }
}

struct Rig {
    pipeline: Pipeline,
    source: Arc<FakeSource>,
    store: MemoryStore,
    api: Arc<FakeApi>,
    rows: Rows,
}

/// What one action led to.
#[derive(Debug)]
struct Seen {
    outcomes: String,
    requests: String,
    /// `NAME=VALUE` and `-NAME`, by name.
    changes: String,
    rows: Vec<String>,
    /// That of the newest dead letter.
    cause: String,
}

impl Seen {
    #[track_caller]
    fn is(self, outcomes: &str, requests: &str, changes: &str) -> Self {
        assert_eq!((&*self.outcomes, &*self.requests, &*self.changes), (outcomes, requests, changes), "{}", self.cause);
        self
    }
}

/// Gives the endpoint `api` these settings.
fn endpoint(toml: &str) -> impl FnOnce(&mut Settings) {
    let endpoint = toml::from_str(&format!("url = 'http://unused'\n{toml}")).unwrap();
    move |settings| drop(settings.endpoints.insert("api".into(), endpoint))
}

fn with_sink(settings: &mut Settings) {
    settings.has_sinks = true;
}

impl Rig {
    fn new(rules: &str) -> Self {
        Self::with(rules, |_| ())
    }

    fn with(rules: &str, adjust: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = settings(rules);
        adjust(&mut settings);
        Self::start(settings, MemoryStore::default(), FakeSource::new(), Arc::default(), Rows::default())
    }

    fn start(settings: Settings, store: MemoryStore, source: Arc<FakeSource>, api: Arc<FakeApi>, rows: Rows) -> Self {
        let mut ports = ports(&store, source.clone(), &api);
        ports.sinks.extend(settings.has_sinks.then(|| Box::new(rows.clone()) as Box<dyn Sink>));
        Self { pipeline: Pipeline::start(settings, ports).unwrap(), source, store, api, rows }
    }

    /// Another instance of the same pipeline.
    fn twin(&self) -> Self {
        let Self { pipeline, source, store, api, rows } = self;
        Self::start(pipeline.settings().clone(), store.clone(), source.twin(), api.clone(), rows.clone())
    }

    async fn restart(&mut self) {
        self.pipeline.stop().await;
        *self = self.twin();
        pass(10).await;
    }

    /// A restart that keeps nothing of what a shutdown would have done.
    async fn crash(&mut self) {
        let (snapshot, committed, asked) =
            (self.store.snapshot(), self.source.committed.lock().clone(), self.api.count());
        self.pipeline.stop().await;
        self.store.restore(snapshot);
        *self.source.committed.lock() = committed;
        self.api.requests.lock().truncate(asked);
        *self = self.twin();
        pass(10).await;
    }

    fn now_us(&self) -> i64 {
        self.pipeline.settings().clock.now_us()
    }

    fn append(&self, partition: Partition, timestamp_us: i64, key: Option<&str>, payload: Option<&str>) {
        let (key, payload) = (key.map(str::as_bytes), payload.map(Into::into));
        let message = port::Message::new(partition, self.source.end(partition), timestamp_us, key, payload);
        self.source.log.send_modify(|log| log.push(message));
    }

    fn send(&self, payload: &str) {
        self.append(Partition(0), self.now_us(), None, Some(payload));
    }

    fn publish(&self, key: &str, value: impl std::fmt::Display) {
        self.send(&record(key, value));
    }

    /// One record each for the keys `k0`, `k1` and so on.
    fn publish_keys(&self, keys: std::ops::Range<i64>, value: impl Fn(i64) -> i64) {
        keys.for_each(|n| self.publish(&format!("k{n}"), value(n)));
    }

    fn get(&self, name: &str) -> Option<String> {
        self.store.get(name).map(|value| String::from_utf8_lossy(&value).into_owned())
    }

    /// How many of the keys `k0`, `k1` and so on hold their `value`.
    fn right(&self, keys: std::ops::Range<i64>, value: impl Fn(i64) -> i64) -> usize {
        keys.filter(|&n| self.get(&format!("k{n}")) == Some(value(n).to_string())).count()
    }

    fn values(&self) -> BTreeMap<String, String> {
        let name = |target: port::Target| format!("{}.{}", target.name, target.part).trim_end_matches('.').to_owned();
        self.store
            .values()
            .into_iter()
            .map(|(target, value)| (name(target), String::from_utf8_lossy(&value).into()))
            .collect()
    }

    fn count(&self, outcome: &str) -> u64 {
        self.pipeline.status().records[outcome]
    }

    fn pending(&self) -> u64 {
        self.pipeline.status().pending.keys
    }

    fn blocker(&self, subject: &str) -> String {
        let blocked = self.pipeline.status().blocked;
        let found = blocked.iter().find(|blocker| blocker.subject == subject);
        found.unwrap_or_else(|| panic!("no blocker `{subject}` in {blocked:?}")).cause.clone()
    }

    async fn causes(&self) -> Vec<String> {
        self.store.dead_letters(None, 100_000).await.unwrap().into_iter().map(|(_, letter)| letter.cause).collect()
    }

    async fn set_rules(&self, rules: &str) {
        self.pipeline.set_rules(toml::from_str(rules).unwrap()).await.unwrap();
    }

    /// Waits until `holds`, which must not take longer than `seconds`.
    async fn within(&self, seconds: f64, holds: impl Fn(&Self) -> bool) {
        let began = Instant::now();
        while !holds(self) {
            assert!(began.elapsed().as_secs_f64() < seconds, "not within {seconds} s: {:#?}", self.pipeline.status());
            pass((seconds * 5.0).max(1.0) as u64).await;
        }
    }

    async fn watch(&self, action: impl AsyncFnOnce(&Self)) -> Seen {
        let (records, asked, before) = (self.pipeline.status().records, self.api.count(), self.values());
        self.rows.0.take();
        action(self).await;
        pass(SETTLE_MS).await;
        let (after, now) = (self.values(), self.pipeline.status().records);
        let outcomes =
            now.iter().flat_map(|(name, count)| std::iter::repeat_n(*name, (count - records[name]) as usize));
        let describe = |asked: &Asked| format!("{} {}", asked.path, asked.body).trim().to_owned();
        let requests: Vec<_> = self.api.requests.lock()[asked..].iter().map(describe).collect();
        let gone = before.keys().filter(|name| !after.contains_key(*name)).map(|name| (name, format!("-{name}")));
        let new = after.iter().filter(|(name, value)| before.get(*name) != Some(value));
        let changes: BTreeMap<_, _> = gone.chain(new.map(|(name, value)| (name, format!("{name}={value}")))).collect();
        Seen {
            outcomes: outcomes.collect::<Vec<_>>().join(", "),
            requests: requests.join(", "),
            changes: changes.into_values().collect::<Vec<_>>().join(", "),
            rows: self.rows.0.take(),
            cause: self.causes().await.pop().unwrap_or_default(),
        }
    }

    async fn take(&self, payload: &str) -> Seen {
        self.watch(async |rig| rig.send(payload)).await
    }

    /// A record of the key `red`, with these fields besides.
    async fn red(&self, fields: &str) -> Seen {
        self.take(&format!(r#"{{"color":"red",{fields}}}"#)).await
    }

    async fn replay(&self) -> Seen {
        self.watch(async |rig| rig.pipeline.replay(Replay::From(OffsetSpec::Earliest)).await.unwrap()).await
    }
}

fn record(key: &str, value: impl std::fmt::Display) -> String {
    format!(r#"{{"color":"{key}","value":{value}}}"#)
}

/// Echoes, but answers `status` to the bodies for which `is_bad` holds.
fn failing(status: u16, is_bad: impl Fn(&str) -> bool + Send) -> impl Fn(&Asked) -> Scripted + Send {
    move |asked| if is_bad(&asked.body) { reply(5, status, "\"no\"") } else { echo(asked) }
}

/// Echoes, but never answers the bodies for which `is_bad` holds.
fn hanging(is_bad: impl Fn(&str) -> bool + Send) -> impl Fn(&Asked) -> Scripted + Send {
    move |asked| if is_bad(&asked.body) { reply(1 << 32, 200, "0") } else { echo(asked) }
}
