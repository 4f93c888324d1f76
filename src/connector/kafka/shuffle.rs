//! Copies a topic into an internal one that is partitioned by the pipeline's key.
//!
//! Offsets are committed only for records that the internal topic has acknowledged, so after a crash some are copied
//! again. Each copy carries its original position, by which the engine knows a second copy from a new record.

use std::sync::Arc;

use rdkafka::admin::{AdminOptions, ConfigResource, NewTopic, TopicReplication};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::{Header, OwnedHeaders};
use sluicebox_actors::port::{
    Assignment, Message, Offset, OffsetSpec, Offsets, Origin, Partition, PortResult, Refusal, TombstoneCopy,
    Unavailable,
};
use sluicebox_actors::rules::key::KeyRule;
use tokio::sync::mpsc;
use xxhash_rust::xxh3::xxh3_64;

use super::SourceOptions;
use super::acceptance::{self, Acceptance};
use super::connection::{BATCH_BYTES, Role};
use super::context::Context;
use super::member::Member;
use super::producer::{Delivery, OrderedProducer, Record};
use super::reader;
use super::topic::{PATIENCE, Topic};
use crate::connector::format::{Session, TOO_LARGE_TO_SHUFFLE};
use crate::connector::thread;

const ORIGIN_HEADER: &str = "sluicebox-origin";
/// Even a topic of one partition can then be shared by this many instances.
const MIN_PARTITIONS: usize = 12;
/// The most that hosted clusters commonly allow.
const TOPIC_LIMIT_BYTES: usize = 8 << 20;
/// A larger record is copied only in part, and so becomes a dead letter.
const MAX_RECORD_BYTES: usize = 7 << 20;
const EXCERPT_BYTES: usize = 1024;

pub struct Shuffle {
    /// The shuffler stops when this is dropped or sent to, and has stopped when it is closed.
    stop: mpsc::Sender<()>,
}

impl Shuffle {
    pub fn start(options: SourceOptions, internal: Arc<Topic>) -> Self {
        let (stop, stopping) = mpsc::channel(1);
        thread::spawn_local("kafka-shuffle", async move || Shuffler::new(options, internal).run(stopping).await);
        Self { stop }
    }

    pub async fn close(&self) {
        let _ = self.stop.try_send(());
        let _ = tokio::time::timeout(PATIENCE, self.stop.closed()).await;
    }
}

struct Shuffler {
    options: SourceOptions,
    source: Arc<Topic>,
    internal: Arc<Topic>,
    member: Member,
    producer: OrderedProducer,
    decoder: Option<Session>,
    subject: String,
    /// The id of the source topic, and how far this instance has copied it.
    copied: Option<(u64, Offsets)>,
}

impl Shuffler {
    fn new(options: SourceOptions, internal: Arc<Topic>) -> Self {
        let (connection, group) = (&options.connection, format!("{}-shuffle", options.name));
        let source = Topic::new(connection, &options.topic, Some(&group), internal.blockers.clone()).watched();
        let mut config = connection.config(Role::Producer);
        // A failed batch must take all later ones with it, or a key's records could arrive out of order.
        config.set("enable.gapless.guarantee", "true").set("message.max.bytes", TOPIC_LIMIT_BYTES.to_string());
        if config.get("compression.type").or(config.get("compression.codec")).is_none() {
            config.set("compression.type", "lz4");
        }
        Self {
            member: Member::start(&source, &group, true),
            producer: OrderedProducer::new(
                config,
                Context::new(connection),
                Acceptance::watch(connection, &internal.name),
            ),
            decoder: options.decoder.as_ref().map(|decoder| decoder.session()),
            subject: format!("shuffle into {}", internal.name),
            copied: None,
            options,
            source,
            internal,
        }
    }

    async fn run(mut self, mut stopping: mpsc::Receiver<()>) {
        let blockers = self.source.blockers.clone();
        let prepared = async {
            let partitions = self.source.reshaped(None).await.partitions.max(MIN_PARTITIONS);
            blockers.persist(&self.subject, || create(&self.internal, &self.source.name, partitions)).await;
            self.member.assignment().await
        };
        let mut current = tokio::select! {
            assignment = prepared => Some(assignment),
            _ = stopping.recv() => None,
        };
        while let Some(assignment) = current {
            current = self.serve(assignment, &mut stopping).await;
        }
        self.member.close().await;
    }

    /// Copies until there is a next assignment, which is the same one if the reader gave up.
    async fn serve(&mut self, mut assignment: Assignment, stopping: &mut mpsc::Receiver<()>) -> Option<Assignment> {
        assignment.released = None;
        let (blockers, topic_id) = (self.source.blockers.clone(), assignment.topic_id);
        let mut next = tokio::select! {
            starts = blockers.persist(&self.subject, || self.starts(&assignment)) => starts,
            next = self.member.assignment() => return Some(next),
            _ = stopping.recv() => return None,
        };
        self.note_copied(topic_id, &next);
        next.retain(|partition, _| assignment.partitions.contains(partition));
        let mut batches = reader::read(&self.source, topic_id, next.clone(), reader::header_as_text);
        loop {
            let batch = tokio::select! {
                biased;
                _ = stopping.recv() => return None,
                next = self.member.assignment() => return Some(next),
                batch = batches.recv() => batch,
            };
            let Some(batch) = batch else { return Some(assignment) };
            // Nothing may overtake a record that the internal topic refuses: the engine would take it for a repeat.
            for messages in batch.messages.split_inclusive(|message| message.size_bytes() > BATCH_BYTES) {
                self.copy(topic_id, messages).await;
            }
            reader::advance(&mut next, &batch);
            self.note_copied(topic_id, &next);
        }
    }

    fn note_copied(&mut self, topic_id: u64, next: &Offsets) {
        self.member.commit(next.iter().map(|(&partition, &offset)| (partition, (topic_id, offset))));
        self.copied = Some((topic_id, next.clone()));
    }

    /// Where the assigned partitions go on. A new shuffle gets every partition, so that its start is committed whole.
    async fn starts(&self, assignment: &Assignment) -> PortResult<Offsets> {
        let mut known = self.source.locate(OffsetSpec::Committed).await?;
        let is_new = known.is_empty() && self.copied.is_none();
        if is_new {
            // A pipeline that ran in another mode goes on from where it was.
            let SourceOptions { connection, topic, name, start, .. } = &self.options;
            known = Topic::new(connection, topic, Some(name), Default::default()).locate(OffsetSpec::Committed).await?;
            if known.is_empty() {
                known = self.source.locate(*start).await?;
            }
        }
        match &self.copied {
            // The last commit for the topic's predecessor may have landed on it.
            Some((id, _)) if *id != assignment.topic_id => known.clear(),
            Some((_, copied)) => reader::raise(&mut known, copied.clone()),
            None => {}
        }
        let mut starts = self.source.locate(OffsetSpec::Earliest).await?;
        let ends = self.source.locate(OffsetSpec::Latest).await?;
        starts.retain(|partition, _| is_new || assignment.partitions.contains(partition));
        for (partition, start) in &mut starts {
            let (Some(&known), Some(&end)) = (known.get(partition), ends.get(partition)) else { continue };
            if !(*start..=end).contains(&known) {
                let topic = &self.source.name;
                tracing::warn!("{topic} [{partition}] holds offsets {start}..{end}, and the shuffle was at {known}");
            }
            *start = known.min(end).max(*start);
        }
        Ok(starts)
    }

    /// Returns once the internal topic has acknowledged every message, however long that takes.
    async fn copy(&mut self, topic_id: u64, messages: &[Message]) {
        let partitions = self.internal.reshaped(None).await.partitions;
        let mut copies = Vec::with_capacity(messages.len());
        for message in messages {
            let (hash, is_for_all) = destination(&self.options.key, self.decoder.as_mut(), message).await;
            let own = Partition((hash % partitions as u64) as i32);
            if is_for_all {
                let copy = |target| (message, target, Some(TombstoneCopy { partitions, is_original: target == own }));
                copies.extend(Partition::all(partitions).map(copy));
            } else {
                copies.push((message, own, None));
            }
        }
        let record = |index: usize| {
            let (message, target, tombstone) = copies[index];
            copy_of(&self.internal.name, topic_id, message, tombstone).partition(target.0)
        };
        let state = tokio::sync::Mutex::new((&mut self.producer, Delivery::of(copies.len())));
        let attempt = async || {
            let (producer, delivery) = &mut *state.lock().await;
            let refusals = producer.deliver(delivery, record).await?;
            refusals.iter().for_each(|refusal| delivery.insist_on(refusal));
            let Some(Refusal { index, reason }) = refusals.first() else { return Ok(()) };
            let Message { partition, offset, .. } = copies[*index].0;
            Err(Unavailable(format!("offset {offset} of partition {partition}: {reason}")))
        };
        self.source.blockers.persist(&self.subject, &attempt).await;
    }
}

/// The hash of a message's key, on which every instance of every version must agree. Records with no key are spread
/// evenly. The flag is for a tombstone that every partition needs, since any key may have had its message key.
async fn destination(rule: &KeyRule, decoder: Option<&mut Session>, message: &Message) -> (u64, bool) {
    let mut decoded = None;
    if let Some(decoder) = decoder {
        decoder.decode(decoded.insert(message.clone())).await;
    }
    let message = decoded.as_ref().unwrap_or(message);
    let hash = rule.key_of(message).map_or(message.offset.0.unsigned_abs(), |key| xxh3_64(key.as_str().as_bytes()));
    (hash, message.payload.is_none() && message.key.is_some() && !rule.is_from_message_key())
}

/// The copy gets a timestamp of its own: with the original's, retention could delete a backlog before it is read.
fn copy_of<'a>(topic: &'a str, topic_id: u64, message: &'a Message, tombstone: Option<TombstoneCopy>) -> Record<'a> {
    let whole = message.size_bytes() <= MAX_RECORD_BYTES;
    let cut = |bytes: &'a [u8]| if whole { bytes } else { &bytes[..bytes.len().min(EXCERPT_BYTES)] };
    let Origin { partition, offset, timestamp_us, .. } = message.origin;
    let tombstone = tombstone.map_or(String::new(), |copy| format!(" {} {}", copy.partitions, copy.is_original));
    let origin = format!("{topic_id} {partition} {offset} {timestamp_us} {whole}{tombstone}");
    let original = message.extra.iter().filter(|_| whole).flat_map(|extra| &extra.headers);
    // A producer must not be able to forge ours.
    let original = original.filter(|(name, _)| name != ORIGIN_HEADER);
    let headers = original.map(|(name, value)| (name.as_str(), value)).chain([(ORIGIN_HEADER, &origin)]);
    let headers = headers.fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: Some(value) }));
    Record {
        key: message.key.as_deref().map(cut),
        payload: message.payload.as_deref().map(cut),
        ..Record::to(topic).headers(headers)
    }
}

/// The header rule of the internal topic.
pub fn header_of_copy(message: &mut Message, name: String, value: &[u8]) {
    fn parse(text: &str) -> Option<(Origin, bool, Option<TombstoneCopy>)> {
        let mut words = text.split(' ');
        let (log, partition) = (words.next()?.parse().ok()?, Partition(words.next()?.parse().ok()?));
        let (offset, timestamp_us) = (Offset(words.next()?.parse().ok()?), words.next()?.parse().ok()?);
        let whole = words.next()?.parse().ok()?;
        let mut tombstone =
            || Some(TombstoneCopy { partitions: words.next()?.parse().ok()?, is_original: words.next()? == "true" });
        Some((Origin { log, partition, offset, timestamp_us }, whole, tombstone()))
    }
    let text = reader::text_or_hex(value);
    match (name == ORIGIN_HEADER).then(|| parse(&text)).flatten() {
        Some((origin, whole, tombstone)) => {
            message.origin = origin;
            if tombstone.is_some() {
                message.extra_mut().copy = tombstone;
            }
            if !whole {
                message.extra_mut().fault =
                    Some(format!("{TOO_LARGE_TO_SHUFFLE}: over {} MiB", MAX_RECORD_BYTES >> 20));
            }
        }
        None => message.extra_mut().headers.push((name, text)),
    }
}

/// Needs no right to create topics if the topic is there already.
async fn create(topic: &Arc<Topic>, source: &str, partitions: usize) -> PortResult<()> {
    if topic.ask(Topic::look).await.is_ok() {
        return Ok(());
    }
    let (admin, context) = acceptance::admin(&topic.connection)?;
    let source = acceptance::settings_of(&admin, &context, source).await?;
    let options = AdminOptions::new().request_timeout(Some(PATIENCE));
    let limit = TOPIC_LIMIT_BYTES.to_string();
    let new = NewTopic::new(&topic.name, partitions as i32, TopicReplication::Fixed(-1))
        .set("cleanup.policy", "delete")
        .set("retention.ms", retention(source.as_ref(), "retention.ms"))
        .set("retention.bytes", retention(source.as_ref(), "retention.bytes"))
        .set("max.message.bytes", &limit);
    let results = admin.create_topics([&new], &options).await;
    match results.map_err(|error| context.explain(&error))?.pop() {
        Some(Err((_, code))) if code != Code::TopicAlreadyExists => {
            Err(Unavailable(format!("cannot create the topic, so create it by hand: {}", context.explain_code(code))))
        }
        _ => Ok(()),
    }
}

/// A copy must last as long as its original, or a long pause would lose what the source still holds. So there is no
/// limit where the source is only compacted, or where its settings may not be read.
fn retention<'a>(source: Option<&'a ConfigResource>, name: &str) -> &'a str {
    let setting = |name| source?.get(name)?.value.as_deref();
    let expires = setting("cleanup.policy").is_some_and(|policy| policy.contains("delete"));
    setting(name).filter(|_| expires).unwrap_or("-1")
}
