//! Fetches partitions from explicit offsets, on a thread of its own, and sends them on in batches.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode as Code;
use sluicebox_actors::port::{Batch, LeaderEpoch, Message, Offset, Offsets, Partition, Payloads};
use tokio::sync::mpsc;

use super::connection::Role;
use super::context::{Context, serve_events};
use super::fetch_size::Statistics;
use super::ffi::{Fetch, Fetched};
use super::topic::Topic;
use super::transactions::OpenTransactions;
use crate::connector::thread;

const BATCH_MESSAGES: usize = 1000;
const BATCH_BYTES: usize = 1 << 20;
/// How long any wait lasts before the reader looks around.
const TICK: Duration = Duration::from_millis(250);
/// How long a reader must run before the fault that ended the one before it counts as gone.
const RECOVERED_AFTER: Duration = Duration::from_secs(2);

/// What a reader learns besides its messages.
#[derive(Default)]
pub struct Progress {
    /// That of each partition's latest message that was sent on.
    pub leader_epochs: BTreeMap<Partition, LeaderEpoch>,
    /// Where the partitions end, with the records that an open transaction holds back.
    pub ends: Offsets,
}

/// Adds one header to a message.
pub type HeaderRule = fn(&mut Message, String, &[u8]);

/// Headers are text. The two in which a Schema Registry's serializers put binary ids become base64.
pub fn header_as_text(message: &mut Message, name: String, value: &[u8]) {
    let text = match name.as_str() {
        "__key_schema_id" | "__value_schema_id" => BASE64_STANDARD.encode(value),
        _ => text_or_hex(value),
    };
    message.extra_mut().headers.push((name, text));
}

/// Bytes that are not UTF-8 become `0x` and their hex digits, as a binary key does.
pub fn text_or_hex(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold(String::from("0x"), |hex, byte| hex + &format!("{byte:02x}")),
    }
}

/// The channel closes when the offsets no longer fit the topic with this id, or on a fault.
pub fn read(topic: &Arc<Topic>, topic_id: u64, starts: Offsets, headers: HeaderRule) -> mpsc::Receiver<Batch> {
    start(topic, topic_id, starts, headers, false)
}

/// The same, with small payloads in [`Batch::payloads`].
pub fn read_packed(topic: &Arc<Topic>, topic_id: u64, starts: Offsets, headers: HeaderRule) -> mpsc::Receiver<Batch> {
    start(topic, topic_id, starts, headers, true)
}

fn start(
    topic: &Arc<Topic>,
    topic_id: u64,
    starts: Offsets,
    headers: HeaderRule,
    packs: bool,
) -> mpsc::Receiver<Batch> {
    let (batches, receiver) = mpsc::channel(2);
    let subject = format!("reading kafka topic {}", topic.name);
    let progress = Arc::<Mutex<Progress>>::default();
    *topic.progress.lock() = progress.clone();
    let reader = Reader { topic: topic.clone(), topic_id, next: starts, headers, packs, batches, subject, progress };
    thread::spawn("kafka-read", move || reader.run());
    receiver
}

/// Why a client is given up.
enum Stop {
    Unwanted,
    Resize(u64),
    /// The offsets have expired, or the topic was truncated, deleted or made again.
    Misplaced,
    Fault(String),
}

struct Reader {
    topic: Arc<Topic>,
    topic_id: u64,
    next: Offsets,
    headers: HeaderRule,
    packs: bool,
    batches: mpsc::Sender<Batch>,
    subject: String,
    progress: Arc<Mutex<Progress>>,
}

/// One client's life.
struct Session<'a> {
    client: &'a BaseConsumer<Context>,
    fetch: &'a Fetch<'a>,
    fetch_bytes: u64,
    started: Instant,
    tended: Instant,
    statistics: Statistics,
    transactions: OpenTransactions,
    resize: Option<u64>,
}

impl Reader {
    fn run(mut self) {
        let pause = loop {
            match self.fetch() {
                Stop::Resize(bytes) => self.topic.fetch_bytes.store(bytes, Ordering::Relaxed),
                Stop::Unwanted => break None,
                Stop::Misplaced => break Some(TICK),
                Stop::Fault(cause) => {
                    self.topic.blockers.set(&self.subject, cause);
                    break Some(RECOVERED_AFTER);
                }
            }
        };
        // They may be those of a topic that is gone.
        self.progress.lock().ends.clear();
        // The next read begins as soon as the channel closes, and may well end as this one did.
        if pause.is_none_or(|pause| thread::wait(pause, self.batches.closed()).is_some()) {
            self.topic.blockers.clear(&self.subject);
        }
    }

    fn fetch(&mut self) -> Stop {
        let context = Context::new(&self.topic.connection);
        let fetch_bytes = self.topic.fetch_bytes.load(Ordering::Relaxed);
        let client =
            match self.topic.connection.config(Role::Reader { fetch_bytes }).create_with_context(context.clone()) {
                Ok(client) => client,
                Err(error) => return Stop::Fault(context.explain(&error).0),
            };
        let fetch = match Fetch::start(&client, &self.topic.name, &self.next) {
            Ok(fetch) => fetch,
            Err(code) => return Stop::Fault(context.explain_code(code).0),
        };
        let mut session = Session {
            client: &client,
            fetch: &fetch,
            fetch_bytes,
            started: Instant::now(),
            tended: Instant::now(),
            statistics: Statistics::default(),
            transactions: OpenTransactions::default(),
            resize: None,
        };
        loop {
            let (batch, stop) = self.gather(&fetch);
            if let Err(stop) = self.send(batch, &mut session).and(stop.map_or(Ok(()), Err)) {
                return stop;
            }
            if let Some(bytes) = session.resize {
                return Stop::Resize(bytes);
            }
        }
    }

    /// Waits a tick for one message, then adds those that are there already.
    fn gather(&mut self, fetch: &Fetch<'_>) -> (Batch, Option<Stop>) {
        let (mut batch, mut bytes, mut taken) = (Batch::default(), 0, Vec::new());
        fetch.take(1, TICK, &mut taken);
        while !taken.is_empty() {
            batch.messages.reserve(taken.len());
            if self.packs {
                batch.payloads.reserve(taken.iter().map(|fetched| fetched.payload().map_or(0, <[u8]>::len)));
            }
            for fetched in taken.drain(..) {
                match fetched.error() {
                    None => {
                        let message = self.convert(&fetched, &mut batch.payloads);
                        bytes += message.size_bytes();
                        batch.messages.push(message);
                    }
                    Some(Code::PartitionEOF) => batch.reached.push((fetched.partition(), fetched.offset())),
                    Some(Code::AutoOffsetReset | Code::UnknownTopic | Code::UnknownPartition) => {
                        return (batch, Some(Stop::Misplaced));
                    }
                    // librdkafka goes on past a batch that it cannot unpack, so nothing after an error is used.
                    Some(code) => {
                        let reason = String::from_utf8_lossy(fetched.payload().unwrap_or_default());
                        let cause = format!("partition {}: {code}: {reason}", fetched.partition());
                        return (batch, Some(Stop::Fault(cause)));
                    }
                }
            }
            let count = batch.messages.len();
            let bytes = bytes + batch.payloads.as_bytes().len();
            let room = BATCH_BYTES.saturating_sub(bytes) / (bytes / count.max(1) + 1);
            // Growing by steps keeps one small message from vouching for a thousand large ones.
            fetch.take(room.min(BATCH_MESSAGES - count).min(count * 8 + 1), Duration::ZERO, &mut taken);
        }
        (batch, None)
    }

    fn convert(&self, fetched: &Fetched<'_>, payloads: &mut Payloads) -> Message {
        let timestamp_us = fetched.timestamp_ms().max(0).saturating_mul(1000);
        let payload = if self.packs { payloads.push(fetched.payload()) } else { fetched.payload().map(<[u8]>::to_vec) };
        let mut message = Message::new(fetched.partition(), fetched.offset(), timestamp_us, fetched.key(), payload);
        for (name, value) in fetched.headers() {
            (self.headers)(&mut message, text_or_hex(name), value);
        }
        message
    }

    fn send(&mut self, batch: Batch, session: &mut Session<'_>) -> Result<(), Stop> {
        let gathered = Instant::now();
        if batch.messages.is_empty() && batch.reached.is_empty() {
            return self.tend(session);
        }
        advance(&mut self.next, &batch);
        loop {
            self.tend(session)?;
            match thread::wait(TICK, async { (self.topic.id_at(gathered).await, self.batches.reserve().await) }) {
                None => {}
                Some((_, Err(_))) => return Err(Stop::Unwanted),
                Some((id, _)) if id != self.topic_id => return Err(Stop::Misplaced),
                Some((_, Ok(place))) => {
                    // Not before the batch is sure to be delivered, and not after, when it may be committed already.
                    self.note_epochs(&batch, session.fetch);
                    place.send(batch);
                    return Ok(());
                }
            }
        }
    }

    fn note_epochs(&self, batch: &Batch, fetch: &Fetch<'_>) {
        let runs = batch.messages.chunk_by(|one, other| one.partition == other.partition);
        let epochs = fetch.leader_epochs(runs.map(|run| run[0].partition).collect());
        self.progress.lock().leader_epochs.extend(epochs);
    }

    /// What must go on while messages flow, while none come, and while nobody takes them.
    fn tend(&self, session: &mut Session<'_>) -> Result<(), Stop> {
        if self.batches.is_closed() {
            return Err(Stop::Unwanted);
        }
        if session.tended.elapsed() < TICK {
            return Ok(());
        }
        serve_events(session.client);
        session.tended = Instant::now();
        let context = session.client.context();
        let Some(statistics) = context.take_statistics() else { return Ok(()) };
        let bounds = statistics.bounds(&self.topic.name);
        self.progress.lock().ends = bounds.into_iter().flatten().map(|(&partition, it)| (partition, it.end)).collect();
        let held = bounds.and_then(|bounds| session.transactions.update(bounds, &self.next, Instant::now()));
        match statistics.missing_broker() {
            Some(broker) if session.statistics.missing_broker().is_some() => {
                let cause = context.explain_code(Code::BrokerTransportFailure);
                self.topic.blockers.set(&self.subject, format!("no connection to the leader {broker}: {cause}"));
            }
            _ if session.started.elapsed() >= RECOVERED_AFTER => self.topic.blockers.update(&self.subject, held),
            _ => {}
        }
        if !self.topic.connection.fixes_fetch_size() {
            session.resize = statistics.better_size(&session.statistics, session.fetch_bytes).or(session.resize);
        }
        session.statistics = statistics;
        Ok(())
    }
}

/// Moves each partition's next offset past `batch`.
pub fn advance(next: &mut Offsets, batch: &Batch) {
    let runs = batch.messages.chunk_by(|one, other| one.partition == other.partition);
    let ends = runs.filter_map(<[_]>::last).map(|last| (last.partition, last.offset.next()));
    raise(next, ends.chain(batch.reached.iter().copied()));
}

pub fn raise(next: &mut Offsets, to: impl IntoIterator<Item = (Partition, Offset)>) {
    for (partition, offset) in to {
        let next = next.entry(partition).or_default();
        *next = offset.max(*next);
    }
}
