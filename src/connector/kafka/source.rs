//! A topic as the pipeline's source.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{
    Assignment, Batch, CommandMark, LeaderEpoch, Message, Offset, OffsetSpec, Offsets, Partition, PortResult, Position,
    Source, SourceKind,
};
use sluicebox_actors::rules::key::KeyRule;
use tokio::sync::mpsc;

use super::member::Member;
use super::shuffle::{self, Shuffle};
use super::topic::Topic;
use super::{Connection, epochs, reader};
use crate::connector::format::{Decoder, without_decoding_fault};

/// How instances share the work, so that one key has one owner at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scale {
    /// They share the partitions. Each key must keep to one partition.
    Partitioned,
    /// One reads everything, and the others stand by.
    Single,
    /// They shuffle records by key through an internal topic, and share its partitions.
    Repartition,
}

pub struct SourceOptions {
    /// The pipeline's name, which names the consumer group.
    pub name: String,
    pub connection: Connection,
    pub topic: String,
    pub scale: Scale,
    /// Where a new shuffle begins.
    pub start: OffsetSpec,
    /// What a shuffle partitions by.
    pub key: KeyRule,
    /// What a shuffle needs to find the key. The source's own messages are not decoded.
    pub decoder: Option<Decoder>,
}

pub struct KafkaSource {
    topic: Arc<Topic>,
    member: Member,
    shuffle: Option<Shuffle>,
    /// Of the latest assignment, which is what the offsets given to `read` refer to.
    topic_id: AtomicU64,
}

impl KafkaSource {
    pub fn new(options: SourceOptions, blockers: Blockers) -> Self {
        if let Some(decoder) = &options.decoder {
            decoder.set_topic(&options.topic);
        }
        let shuffles = options.scale == Scale::Repartition;
        let name = if shuffles { format!("{}-repartition", options.name) } else { options.topic.clone() };
        let topic = Topic::new(&options.connection, &name, Some(&options.name), blockers).watched();
        let member = Member::start(&topic, &options.name, options.scale != Scale::Single);
        let shuffle = shuffles.then(|| Shuffle::start(options, topic.clone()));
        Self { topic, member, shuffle, topic_id: AtomicU64::new(0) }
    }

    fn header_rule(&self) -> reader::HeaderRule {
        if self.shuffle.is_some() { shuffle::header_of_copy } else { reader::header_as_text }
    }
}

#[async_trait]
impl Source for KafkaSource {
    fn kind(&self) -> SourceKind {
        SourceKind::Log
    }

    async fn assignment(&self) -> Assignment {
        let assignment = self.member.assignment().await;
        self.topic_id.store(assignment.topic_id, Ordering::Relaxed);
        assignment
    }

    async fn locate(&self, spec: OffsetSpec) -> PortResult<Offsets> {
        self.topic.locate(spec).await
    }

    async fn ends(&self) -> PortResult<Offsets> {
        let mut ends = self.topic.locate(OffsetSpec::Latest).await?;
        let progress = self.topic.progress.lock().clone();
        for (partition, &fetched) in &progress.lock().ends {
            ends.entry(*partition).and_modify(|end| *end = fetched.max(*end));
        }
        Ok(ends)
    }

    fn leader_epoch(&self, partition: Partition) -> Option<LeaderEpoch> {
        self.topic.progress.lock().lock().leader_epochs.get(&partition).copied()
    }

    async fn truncations(&self, mut read: BTreeMap<Partition, (Offset, LeaderEpoch)>) -> PortResult<Offsets> {
        read.retain(|_, (offset, _)| *offset > Offset::FIRST);
        if read.is_empty() {
            return Ok(Offsets::new());
        }
        self.topic.ask(move |topic| epochs::truncations(topic, &read)).await
    }

    fn read(&self, starts: Offsets) -> mpsc::Receiver<Batch> {
        reader::read(&self.topic, self.topic_id.load(Ordering::Relaxed), starts, self.header_rule())
    }

    fn read_packed(&self, starts: Offsets) -> mpsc::Receiver<Batch> {
        reader::read_packed(&self.topic, self.topic_id.load(Ordering::Relaxed), starts, self.header_rule())
    }

    async fn decode_again(&self, message: Message) -> Message {
        without_decoding_fault(message)
    }

    fn commit(&self, positions: &BTreeMap<Partition, Position>) {
        self.member.commit(positions.iter().map(|(&partition, at)| (partition, (at.topic_id, at.offset()))));
    }

    fn set_command_mark(&self, mark: CommandMark) {
        self.member.set_metadata(format!("{} {}", mark.count, mark.is_open));
    }

    async fn command_mark(&self) -> PortResult<Option<CommandMark>> {
        let parse = |text: &String| {
            let (count, is_open) = text.split_once(' ')?;
            Some(CommandMark { count: count.parse().ok()?, is_open: is_open.parse().ok()? })
        };
        let metadata = self.topic.ask(Topic::committed_metadata).await?;
        Ok(metadata.iter().filter_map(parse).max_by_key(|mark| mark.count))
    }

    async fn close(&self) {
        tokio::join!(self.member.close(), OptionFuture::from(self.shuffle.as_ref().map(Shuffle::close)));
    }
}
