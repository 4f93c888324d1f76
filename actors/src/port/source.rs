use std::collections::BTreeMap;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use tokio::sync::{mpsc, oneshot};

use super::{Message, Offset, Partition, Payloads, PortResult, Position};

pub type Offsets = BTreeMap<Partition, Offset>;
/// Counts the leaders that a Kafka partition has had. Each message is marked with that of the leader that took it.
pub type LeaderEpoch = i32;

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
    /// Only from [`Source::read_packed`]: payloads that stand in for the empty ones in `messages`.
    pub payloads: Payloads,
    /// Partitions that hold no further message below these offsets: how gaps at the end of a log are passed.
    pub reached: Vec<(Partition, Offset)>,
    /// How many messages were left out since they hold no record, such as heartbeats. `reached` covers them.
    pub filtered: u64,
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

/// What the source keeps of operators' work, so that a new process can tell when the store has lost some of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CommandMark {
    /// How many changes were made through the admin API.
    pub count: u64,
    /// The gate was `ENABLED`.
    pub is_open: bool,
}

#[async_trait]
pub trait Source: Send + Sync {
    fn kind(&self) -> SourceKind;

    /// Waits for the first, or the next, assignment. Cancel-safe.
    async fn assignment(&self) -> Assignment;

    /// Where `spec` lies in every partition of the topic, assigned or not. Asked only of a [`SourceKind::Log`].
    async fn locate(&self, spec: OffsetSpec) -> PortResult<Offsets>;

    /// Where the partitions end, for measuring lag. Unlike [`OffsetSpec::Latest`], it counts the messages that an open
    /// transaction holds back in the partitions being read.
    async fn ends(&self) -> PortResult<Offsets> {
        self.locate(OffsetSpec::Latest).await
    }

    /// The epoch of the last message that the latest read has delivered from `partition`, if it has delivered any.
    fn leader_epoch(&self, _partition: Partition) -> Option<LeaderEpoch> {
        None
    }

    /// Takes for each partition the offset after the last message that was used, and the [`Source::leader_epoch`] of that
    /// time. Returns those whose log has since been cut below that offset, each with the first offset that was reused.
    async fn truncations(&self, _read: BTreeMap<Partition, (Offset, LeaderEpoch)>) -> PortResult<Offsets> {
        Ok(Offsets::new())
    }

    /// Reads from `starts` until the receiver is dropped. The channel is short, and a full one is the only
    /// backpressure: it may stay full for days. If the source closes it, the engine starts again from its position.
    fn read(&self, starts: Offsets) -> mpsc::Receiver<Batch>;

    /// The same, for a reader that looks at [`Batch::payloads`].
    fn read_packed(&self, starts: Offsets) -> mpsc::Receiver<Batch> {
        self.read(starts)
    }

    /// Prepares a dead letter's message for a redrive: what could not be decoded is decoded under the present
    /// settings. Waits for as long as a schema registry that it needs is down. Cancel-safe.
    async fn decode_again(&self, message: Message) -> Message {
        message
    }

    /// Tells what of the latest read is now durable, for the source to mirror or acknowledge. Must not block.
    fn commit(&self, positions: &BTreeMap<Partition, Position>);

    /// Has later commits carry this mark. Must not block.
    fn set_command_mark(&self, _: CommandMark) {}

    /// The highest mark that any instance has committed.
    async fn command_mark(&self) -> PortResult<Option<CommandMark>> {
        Ok(None)
    }

    /// Sends what `commit` still holds and leaves the group, at shutdown.
    async fn close(&self);
}
