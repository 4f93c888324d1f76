use std::collections::BTreeMap;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use tokio::sync::{mpsc, oneshot};

use super::{Message, Offset, Partition, PortResult, Position};

pub type Offsets = BTreeMap<Partition, Offset>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    /// Can be read again from any offset, so its position lives in the store (Kafka).
    Log,
    /// Redelivers what was not acknowledged (Pub/Sub). Each read numbers its messages from 0, in partition 0.
    Queue,
    /// Is read once, in partition 0, and ends (a file).
    Finite,
}

/// The partitions that this instance may read from now on: none for a standby.
#[derive(Debug)]
pub struct Assignment {
    /// Tells a topic from an earlier one of the same name.
    pub topic_id: u64,
    pub partitions: Vec<Partition>,
    /// Dropped once the work under the assignment before is committed or given up, which takes at most five seconds.
    pub released: Option<oneshot::Sender<()>>,
}

/// Messages in the order in which they were read. A source sends what it has, and never waits to fill a batch.
#[derive(Debug, Default)]
pub struct Batch {
    pub messages: Vec<Message>,
    /// Partitions that hold no further message below these offsets: how gaps at the end of a log are passed.
    pub reached: Vec<(Partition, Offset)>,
    /// Set on the last batch of a finite source: `Err` if the input broke off.
    pub end: Option<PortResult<()>>,
}

/// A place in a log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum OffsetSpec {
    #[default]
    Earliest,
    Latest,
    /// The first message at or after this time, or the end.
    Time(DateTime<Utc>),
    /// What [`Source::commit`] last mirrored. Partitions with no such offset are left out.
    Committed,
}

#[async_trait]
pub trait Source: Send + Sync {
    fn kind(&self) -> SourceKind;

    /// Waits for the first, or the next, assignment. Cancel-safe.
    async fn assignment(&self) -> Assignment;

    /// Where `spec` lies in every partition of the topic, assigned or not. Asked only of a [`SourceKind::Log`].
    async fn locate(&self, spec: OffsetSpec) -> PortResult<Offsets>;

    /// Reads from `starts` until the receiver is dropped. The channel is short, and a full one is the only
    /// backpressure: it may stay full for days. If the source closes it, the engine starts again from its position.
    fn read(&self, starts: Offsets) -> mpsc::Receiver<Batch>;

    /// Tells what of the latest read is now durable, for the source to mirror or acknowledge. Must not block.
    fn commit(&self, positions: &BTreeMap<Partition, Position>);

    /// Sends what `commit` still holds and leaves the group, at shutdown.
    async fn close(&self);
}
