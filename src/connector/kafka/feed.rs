//! The control topic: every partition, from its start, with no consumer group.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{
    Batch, ControlFeed, ControlMessage, OffsetSpec, Offsets, Origin, PortResult, Unavailable,
};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::topic::{PATIENCE, Shape, Topic};
use super::{Connection, reader};

const RETRY_AFTER: Duration = Duration::from_millis(250);

pub struct KafkaFeed {
    topic: Arc<Topic>,
    /// What `next` refers to.
    shape: Option<Shape>,
    next: Offsets,
    batches: Option<mpsc::Receiver<Batch>>,
    /// Read, and not yet returned.
    held: Vec<ControlMessage>,
}

impl KafkaFeed {
    pub fn new(connection: &Connection, topic: &str, blockers: Blockers) -> Self {
        let topic = Topic::new(connection, topic, None, blockers).watched();
        Self { topic, shape: None, next: Offsets::new(), batches: None, held: Vec::new() }
    }

    /// Makes sure that a reader runs, on the topic as it was last seen.
    async fn open(&mut self) -> PortResult<Shape> {
        if let Some(shape) = self.shape.filter(|&shape| self.batches.is_some() && self.topic.shape() == Some(shape)) {
            return Ok(shape);
        }
        let bounds = |topic: &Topic| {
            let (shape, _) = topic.look()?;
            Ok((shape, topic.offsets(shape, OffsetSpec::Earliest)?, topic.offsets(shape, OffsetSpec::Latest)?))
        };
        let (shape, mut starts, ends) = self.topic.ask(bounds).await?;
        if self.shape.is_some_and(|before| before.id == shape.id) {
            for ((partition, start), &end) in starts.iter_mut().zip(ends.values()) {
                *start = self.next.get(partition).map_or(*start, |&next| next.min(end).max(*start));
            }
        }
        self.batches = Some(reader::read(&self.topic, shape.id, starts.clone(), |_, _, _| {}));
        (self.shape, self.next) = (Some(shape), starts);
        Ok(shape)
    }

    /// Waits for one batch, or until the reader must be opened again.
    async fn receive(&mut self, shape: Shape) {
        let Some(batches) = &mut self.batches else { return };
        let batch = tokio::select! {
            batch = batches.recv() => batch,
            _ = self.topic.reshaped(Some(shape)) => None,
        };
        let Some(batch) = batch else {
            self.batches = None;
            return;
        };
        reader::advance(&mut self.next, &batch);
        self.held.extend(batch.messages.into_iter().map(|message| ControlMessage {
            payload: message.payload.unwrap_or_default(),
            origin: Origin { log: shape.id, ..message.origin },
            ack: None,
        }));
    }
}

#[async_trait]
impl ControlFeed for KafkaFeed {
    async fn next(&mut self) -> Vec<ControlMessage> {
        while self.held.is_empty() {
            match self.open().await {
                Ok(shape) => self.receive(shape).await,
                // The topic's watcher names the cause.
                Err(_) => sleep(RETRY_AFTER).await,
            }
        }
        std::mem::take(&mut self.held)
    }

    async fn catch_up(&mut self) -> PortResult<Vec<ControlMessage>> {
        loop {
            let shape = self.open().await?;
            let ends = self.topic.ask(move |topic| topic.offsets(shape, OffsetSpec::Latest)).await?;
            if ends.iter().any(|(partition, end)| self.next.get(partition) > Some(end)) {
                // Truncated, or made again since the watcher last looked.
                self.batches = None;
            }
            while self.batches.is_some() {
                if ends.iter().all(|(partition, end)| self.next.get(partition) >= Some(end)) {
                    return Ok(std::mem::take(&mut self.held));
                }
                timeout(PATIENCE, self.receive(shape)).await.map_err(|_| {
                    Unavailable(format!("the end of topic {} has not arrived; check its brokers", self.topic.name))
                })?;
            }
        }
    }
}
