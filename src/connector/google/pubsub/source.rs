//! A subscription as the data source. A message is acknowledged only after its commit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use futures_util::StreamExt;
use google_cloud_pubsub::subscriber::handler::Handler;
use parking_lot::Mutex;
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{
    Assignment, Batch, Message, Offset, OffsetSpec, Offsets, Partition, PortResult, Position, Source, SourceKind,
};
use sluicebox_actors::settings::Limits;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinHandle;

use super::PubSubSettings;
use super::pull::{Pull, Window, origin};
use super::subscription::Subscription;
use crate::connector::format::without_decoding_fault;

const LARGEST_CHUNK: usize = 1000;

pub struct PubSubSource {
    settings: Arc<PubSubSettings>,
    window: Window,
    blockers: Blockers,
    is_assigned: AtomicBool,
    latest: Mutex<Option<Read>>,
}

struct Read {
    held: Arc<Held>,
    task: JoinHandle<()>,
}

/// The messages of one read that are not yet acknowledged. Their leases are extended while they are here.
#[derive(Default)]
struct Held {
    messages: Mutex<Unacknowledged>,
    shrank: Notify,
    is_closing: Notify,
}

#[derive(Default)]
struct Unacknowledged {
    /// With each message's size.
    handlers: BTreeMap<Offset, (Handler, usize)>,
    bytes: usize,
}

impl PubSubSource {
    pub fn new(settings: &PubSubSettings, limits: &Limits, blockers: Blockers) -> Self {
        let bytes = usize::try_from(limits.max_buffer.as_u64()).unwrap_or(usize::MAX);
        Self {
            settings: Arc::new(settings.clone()),
            window: Window { messages: limits.max_records, bytes },
            blockers,
            is_assigned: AtomicBool::new(false),
            latest: Mutex::default(),
        }
    }
}

#[async_trait]
impl Source for PubSubSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Queue
    }

    async fn assignment(&self) -> Assignment {
        if self.is_assigned.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
        // Names a wrong subscription now, since the gate may not open for days.
        let exists = || async { Ok(Subscription::open(&self.settings).await.map(drop)?) };
        self.blockers.persist(&self.settings.subject(), exists).await;
        self.is_assigned.store(true, Ordering::Relaxed);
        Assignment { topic_id: 0, partitions: vec![Partition(0)], released: None }
    }

    async fn locate(&self, _: OffsetSpec) -> PortResult<Offsets> {
        Ok(Offsets::new())
    }

    fn read(&self, _: Offsets) -> mpsc::Receiver<Batch> {
        let (sender, receiver) = mpsc::channel(1);
        let pull = Pull::new(self.settings.clone(), self.window, self.blockers.clone());
        let held = Arc::<Held>::default();
        let task = tokio::spawn(forward(pull, held.clone(), self.window, sender));
        *self.latest.lock() = Some(Read { held, task });
        receiver
    }

    async fn decode_again(&self, message: Message) -> Message {
        without_decoding_fault(message)
    }

    fn commit(&self, positions: &BTreeMap<Partition, Position>) {
        if let (Some(read), Some(position)) = (&*self.latest.lock(), positions.get(&Partition(0))) {
            read.held.acknowledge(position);
        }
    }

    async fn close(&self) {
        let Some(Read { held, task }) = self.latest.lock().take() else { return };
        held.is_closing.notify_one();
        let _ = task.await;
    }
}

impl Held {
    /// The server keeps to the window, or overshoots it a little, and all it sends must be received to be leased. This
    /// wider bound is for one that ignores the window, as the emulator does.
    fn has_room(&self, window: Window) -> bool {
        let held = self.messages.lock();
        held.handlers.len() / 2 <= window.messages && held.bytes / 2 <= window.bytes
    }

    fn acknowledge(&self, position: &Position) {
        let Unacknowledged { handlers, bytes } = &mut *self.messages.lock();
        for range in position.finished.iter() {
            for (_, (handler, size)) in handlers.extract_if(range.clone(), |_, _| true) {
                handler.ack();
                *bytes -= size;
            }
        }
        self.shrank.notify_one();
    }
}

/// Goes on receiving while the engine does not, since a message that is left in the stream loses its lease.
async fn forward(mut pull: Pull, held: Arc<Held>, window: Window, engine: mpsc::Sender<Batch>) {
    let mut chunks = pull.deliveries.by_ref().ready_chunks(window.messages.clamp(1, LARGEST_CHUNK));
    let mut waiting = Vec::new();
    let mut offsets = 0..;
    loop {
        tokio::select! {
            biased;
            () = engine.closed() => break,
            () = held.is_closing.notified() => break,
            Ok(permit) = engine.reserve(), if !waiting.is_empty() => {
                permit.send(Batch { messages: std::mem::take(&mut waiting), ..Batch::default() });
            }
            Some(chunk) = chunks.next(), if held.has_room(window) => {
                let mut held = held.messages.lock();
                for ((received, handler), offset) in chunk.into_iter().zip(&mut offsets) {
                    let message = convert(received, Offset(offset));
                    held.bytes += message.size_bytes();
                    held.handlers.insert(Offset(offset), (handler, message.size_bytes()));
                    waiting.push(message);
                }
            }
            () = held.shrank.notified() => {}
        }
    }
    drop(chunks);
    pull.close(|| *held.messages.lock() = Unacknowledged::default()).await;
}

/// Pub/Sub cannot tell empty data from none, so no message is a tombstone.
fn convert(received: google_cloud_pubsub::model::Message, offset: Offset) -> Message {
    let origin = origin(&received);
    let key = Some(received.ordering_key.as_bytes()).filter(|key| !key.is_empty());
    let mut message = Message { origin, ..Message::new(Partition(0), offset, 0, key, Some(received.data.into())) };
    if !received.attributes.is_empty() {
        let headers = &mut message.extra_mut().headers;
        headers.extend(received.attributes);
        // The same order in every delivery.
        headers.sort();
    }
    message
}
