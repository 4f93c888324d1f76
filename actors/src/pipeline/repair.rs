//! The handle's repairs. They go through the store, so they work from any instance.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Error, Pipeline, Replay};
use crate::control::Request;
use crate::ingest::ownership;
use crate::ingest::repair::{Repair, Task};
use crate::port::{KeyName, Offset, Partition, SourceKind};
use crate::rules::key::MAX_KEY_BYTES;
use crate::rules::spec::Invalid;
use crate::status::view::Queued;

const REPAIRS_PER_WRITE: usize = 1000;
/// How long a request waits to see its repairs done.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) fn key_name(key: &str) -> Result<KeyName, Invalid> {
    let too_long = || Invalid::new(&["key"], format!("is longer than {MAX_KEY_BYTES} bytes"));
    (key.len() <= MAX_KEY_BYTES).then(|| key.into()).ok_or_else(too_long)
}

impl Pipeline {
    /// Erases a key as a tombstone does.
    pub async fn erase(&self, key: &str) -> Result<Queued, Error> {
        let key = key_name(key)?;
        // With no state it may still have dead letters, which any owner can remove.
        let partition = self.partition_of(&key).await?.unwrap_or_default();
        let queued = self.queue(vec![(partition, Task::Erase(key))]).await?;
        self.command(Request::Erasure).await.map(|()| queued)
    }

    /// Makes every call again, for the key's latest record. If that fails the old values stay, and the error says why.
    pub async fn refresh(&self, key: &str) -> Result<Queued, Error> {
        let (name, asked_ms) = (key_name(key)?, self.services.clock.now_ms());
        let partition =
            self.partition_of(&name).await?.ok_or_else(|| Error::NotFound("there is no such key".into()))?;
        let queued = self.queue(vec![(partition, Task::Refresh(name.clone()))]).await?;
        let state = self.stored_state(&name).await?;
        let pending = state.queue.front().filter(|_| queued.done);
        let failed = state.body.refresh_error.as_ref().filter(|(_, at_ms)| *at_ms >= asked_ms && pending.is_none());
        match (failed, pending.and_then(|pending| pending.last_error())) {
            (Some((error, _)), _) => {
                Err(Error::Conflict(format!("the refresh failed, and the old values stay: {error}")))
            }
            (None, Some(error)) => Err(Error::Conflict(format!(
                "the refresh has failed so far and will be tried again, and the old values stay: {error}"
            ))),
            (None, None) => Ok(Queued { done: queued.done && pending.is_none(), ..queued }),
        }
    }

    /// Gives up on the calls of all the records that the key waits on, on whichever instance holds them.
    pub async fn abandon(&self, key: &str) -> Result<Queued, Error> {
        let key = key_name(key)?;
        let tasks = match self.partition_of(&key).await? {
            Some(partition) => vec![(partition, Task::Abandon(key))],
            None => Partition::all(self.partition_count().await?)
                .map(|partition| (partition, Task::AbandonIfLive(key.clone())))
                .collect(),
        };
        self.queue(tasks).await.map(|queued| Queued { count: 1, ..queued })
    }

    /// As [`Pipeline::abandon`], but refused unless the record at this place is the key's latest, and still waits.
    pub async fn abandon_up_to(&self, key: &str, partition: Partition, offset: Offset) -> Result<Queued, Error> {
        let (explanation, key) = (self.explain(key).await?, key_name(key)?);
        if explanation.position.is_none_or(|latest| (latest.partition, latest.offset) != (partition, offset)) {
            return Err(Error::Conflict("nothing was abandoned: the key's latest record is another by now".into()));
        }
        if explanation.unfinished == 0 {
            return Err(Error::Conflict("nothing was abandoned: that record has finished".into()));
        }
        let owned = self.partition_of(&key).await?.unwrap_or(partition);
        self.queue(vec![(owned, Task::AbandonUpTo(key, partition, offset))]).await
    }

    /// The partition whose owner has the key, as far as this instance and the store know.
    async fn partition_of(&self, key: &KeyName) -> Result<Option<Partition>, Error> {
        let state = self.stored_state(key).await?;
        if state.accepted.latest.is_some() || !state.queue.is_empty() {
            return Ok(Some(state.partition));
        }
        let is_live_here = self.explain(key.as_str()).await.is_ok();
        Ok(self.status().partitions.first().filter(|_| is_live_here).map(|owned| owned.partition))
    }

    async fn partition_count(&self) -> Result<usize, Error> {
        Ok(match self.services.source.kind() {
            SourceKind::Log => self.services.source.locate(crate::port::OffsetSpec::Latest).await?.len().max(1),
            SourceKind::Queue | SourceKind::Finite => 1,
        })
    }

    /// Queues tasks that go ahead of redrives, in this order.
    pub(super) async fn queue(&self, tasks: Vec<(Partition, Task)>) -> Result<Queued, Error> {
        let request = format!("0-{:016}-{:016x}", self.services.clock.now_us(), fastrand::u64(..));
        let repair = |(number, (partition, task))| (partition, Repair { id: format!("{request}-{number:010}"), task });
        self.queue_repairs(tasks.into_iter().enumerate().map(repair).collect()).await
    }

    /// Waits a little to see them done.
    pub(super) async fn queue_repairs(&self, repairs: Vec<(Partition, Repair)>) -> Result<Queued, Error> {
        let store = &self.services.store;
        // The partition that a record came from may be gone, with its topic or its scale mode.
        let partition_count = self.partition_count().await?;
        let entry = |(partition, repair): (Partition, Repair)| (partition.within(partition_count), repair.to_text());
        let repairs: Vec<_> = repairs.into_iter().map(entry).collect();
        for repairs in repairs.chunks(REPAIRS_PER_WRITE) {
            store.request_repairs(repairs).await?;
        }

        let partitions = Vec::from_iter(repairs.iter().map(|(partition, _)| *partition).collect::<BTreeSet<_>>());
        let texts: HashSet<_> = repairs.iter().map(|(_, text)| text).collect();
        let (count, deadline) = (repairs.len() as u64, Instant::now() + PATIENCE);
        loop {
            let queued = store.repairs(&partitions, REPAIRS_PER_WRITE).await?;
            let done = queued.len() < REPAIRS_PER_WRITE && !queued.iter().any(|text| texts.contains(text));
            if done || Instant::now() >= deadline {
                return Ok(Queued { count, done });
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    pub async fn replay(&self, from: Replay) -> Result<(), Error> {
        if self.services.source.kind() != SourceKind::Log {
            return Err(Error::Conflict("only a Kafka source can be replayed".into()));
        }
        let topic_id = self.services.snapshot.lock().topic_id;
        let topic_id = topic_id.ok_or_else(Error::still_starting)?;
        ownership::replay(&self.services, topic_id, from).await?;
        tracing::info!("replaying from {from:?}");
        Ok(())
    }
}
