//! What a topic accepts from a producer, and so which records may be on their way together.
//!
//! A broker refuses a batch as a whole and takes the next, whose records have then overtaken. So records are sent in
//! rounds, each awaited before the next, and cut so that a refusal reorders no key.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, ConfigResource, ResourceSpecifier};
use rdkafka::message::Headers;
use sluicebox_actors::port::PortResult;

use super::connection::{Connection, Role};
use super::context::Context;
use super::producer::Record;
use super::topic::PATIENCE;
use crate::connector::thread;

/// More than a batch's header and a record's framing take together.
const OVERHEAD_BYTES: usize = 128;
const TICK: Duration = Duration::from_secs(1);
const ASK_EVERY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limits {
    /// `max.message.bytes`, which applies to a batch.
    pub max_bytes: usize,
    /// The topic is compacted.
    pub needs_key: bool,
}

/// Kafka's own.
const DEFAULT_LIMITS: Limits = Limits { max_bytes: 1_048_588, needs_key: false };

#[derive(Clone, Copy, PartialEq)]
enum Knowledge {
    NotYet,
    /// The defaults stand in if the topic's settings may not be read.
    Known(Limits),
    /// The topic has refused a batch that was within the known limits.
    Refuted,
}

/// Keeps a topic's limits up to date, on a thread of its own, until it is dropped.
pub struct Acceptance(Arc<Mutex<Knowledge>>);

impl Acceptance {
    pub fn watch(connection: &Connection, topic: &str) -> Self {
        let knowledge = Arc::new(Mutex::new(Knowledge::NotYet));
        let (watched, connection, topic) = (Arc::downgrade(&knowledge), connection.clone(), topic.to_owned());
        thread::spawn_local("kafka-limits", async move || {
            while watched.strong_count() > 0 {
                let (asked, answer) = (Instant::now(), ask(&connection, &topic).await);
                let Some(knowledge) = watched.upgrade() else { return };
                let before = *knowledge.lock();
                let after = match (answer, before) {
                    (Some(Some(limits)), _) => Knowledge::Known(limits),
                    (Some(None), Knowledge::NotYet) => Knowledge::Known(DEFAULT_LIMITS),
                    _ => before,
                };
                *knowledge.lock() = after;
                drop(knowledge);
                let is_current = || watched.upgrade().is_some_and(|now| *now.lock() == after);
                tokio::time::sleep(TICK).await;
                while after != Knowledge::NotYet && is_current() && asked.elapsed() < ASK_EVERY {
                    tokio::time::sleep(TICK).await;
                }
            }
        });
        Self(knowledge)
    }

    pub fn limits(&self) -> Option<Limits> {
        if let Knowledge::Known(limits) = *self.0.lock() { Some(limits) } else { None }
    }

    pub fn note_refused_batch(&self) {
        *self.0.lock() = Knowledge::Refuted;
    }
}

/// `None` if the topic is out of reach, and `Some(None)` if its settings are.
async fn ask(connection: &Connection, topic: &str) -> Option<Option<Limits>> {
    let (admin, context) = admin(connection).ok()?;
    let metadata = admin.inner().fetch_metadata(Some(topic), PATIENCE).ok()?;
    metadata.topics().iter().find(|found| found.error().is_none())?;
    let settings = settings_of(&admin, &context, topic).await.ok().flatten();
    let setting = |name| settings.as_ref()?.get(name)?.value.as_deref();
    let needs_key = setting("cleanup.policy").is_some_and(|policy| policy.contains("compact"));
    Some(setting("max.message.bytes").and_then(|it| it.parse().ok()).map(|max_bytes| Limits { max_bytes, needs_key }))
}

pub fn admin(connection: &Connection) -> PortResult<(AdminClient<Context>, Context)> {
    let context = Context::new(connection);
    let admin = connection.config(Role::Producer).create_with_context(context.clone());
    let admin: AdminClient<_> = admin.map_err(|error| context.explain(&error))?;
    context.give_token(admin.inner())?;
    Ok((admin, context))
}

/// `None`, or no entries, if they may not be read.
pub async fn settings_of(
    admin: &AdminClient<Context>,
    context: &Context,
    topic: &str,
) -> PortResult<Option<ConfigResource>> {
    let options = AdminOptions::new().request_timeout(Some(PATIENCE));
    let described = admin.describe_configs([&ResourceSpecifier::Topic(topic)], &options).await;
    Ok(described.map_err(|error| context.explain(&error))?.pop().and_then(Result::ok))
}

/// The records that are on their way together.
pub struct Round<'a> {
    limits: Option<Limits>,
    /// The producer's `batch.size`.
    batch_bytes: usize,
    bytes: usize,
    /// Kept only while the limits are unknown.
    keys: HashSet<&'a [u8]>,
}

#[derive(Debug, PartialEq)]
pub enum Fit {
    Joins,
    /// The topic may well refuse it, so it needs a round of its own.
    Alone,
    NextRound,
}

impl<'a> Round<'a> {
    pub fn new(limits: Option<Limits>, batch_bytes: usize) -> Self {
        Self { limits, batch_bytes, bytes: 0, keys: HashSet::new() }
    }

    /// The first record never has to wait for the next round.
    pub fn add(&mut self, record: &Record<'a>) -> Fit {
        let Some(Limits { max_bytes, needs_key }) = self.limits else {
            // Any batch may be refused, so no key is on its way twice.
            return if record.key.is_none_or(|key| self.keys.insert(key)) { Fit::Joins } else { Fit::NextRound };
        };
        let length = |part: Option<&[u8]>| part.map_or(0, <[u8]>::len);
        let headers = record.headers.iter().flat_map(Headers::iter);
        let headers: usize = headers.map(|header| header.key.len() + length(header.value) + 10).sum();
        let size = length(record.key) + length(record.payload) + headers + OVERHEAD_BYTES;
        self.bytes += size;
        if size > max_bytes || (needs_key && record.key.is_none()) {
            Fit::Alone
        } else if self.bytes > max_bytes && self.batch_bytes > max_bytes {
            Fit::NextRound
        } else {
            Fit::Joins
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fits(limits: Option<Limits>, records: &[(Option<&'static str>, usize)]) -> Vec<Fit> {
        let payload = vec![0; 2 << 20];
        let mut round = Round::new(limits, 256 << 10);
        let add = |&(key, size): &(Option<&'static str>, usize)| {
            round.add(&Record { key: key.map(str::as_bytes), ..Record::to("t").payload(&payload[..size]) })
        };
        records.iter().map(add).collect()
    }

    #[test]
    fn a_round_ends_only_where_a_batch_could_be_refused() {
        use Fit::*;
        let (a, b) = (Some("a"), Some("b"));
        assert_eq!(fits(Some(DEFAULT_LIMITS), &[(a, 900_000), (a, 900_000), (a, 2 << 20)]), [Joins, Joins, Alone]);
        let small = Limits { max_bytes: 2000, needs_key: false };
        assert_eq!(fits(Some(small), &[(a, 800), (None, 800), (b, 800)]), [Joins, Joins, NextRound]);
        assert_eq!(fits(Some(Limits { needs_key: true, ..small }), &[(a, 1), (None, 1)]), [Joins, Alone]);
        assert_eq!(fits(None, &[(a, 1), (b, 1), (a, 1)]), [Joins, Joins, NextRound]);
    }
}
