//! The handle's repairs. They go through the store, so they work from any instance.

use std::collections::{BTreeSet, HashSet};
use std::ops::ControlFlow;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Error, Pipeline, Replay};
use crate::ingest::ownership;
use crate::ingest::repair::{Repair, Task};
use crate::port::{DeadLetter, KeyCommit, KeyName, LetterOp, Partition, SourceKind, Token, Transaction};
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
        self.queue(vec![(partition, Task::Erase(key))]).await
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
            None => (0..self.partition_count().await?)
                .map(|partition| (partition, Task::AbandonIfLive(key.clone())))
                .collect(),
        };
        self.queue(tasks).await.map(|queued| Queued { count: 1, ..queued })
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

    async fn partition_count(&self) -> Result<Partition, Error> {
        Ok(match self.services.source.kind() {
            SourceKind::Log => {
                self.services.source.locate(crate::port::OffsetSpec::Latest).await?.len().max(1) as Partition
            }
            SourceKind::Queue | SourceKind::Finite => 1,
        })
    }

    /// Tries these dead letters again, or all. Each stays in the stream until its record has finished.
    pub async fn redrive(&self, ids: Option<&[String]>) -> Result<Queued, Error> {
        let tasks = self.select(ids, |id, letter| (letter.message.partition, Task::Redrive(id))).await?;
        self.queue(tasks).await
    }

    /// Removes these dead letters, or all, and tells how many that was.
    pub async fn discard(&self, ids: Option<&[String]>) -> Result<u64, Error> {
        let removals =
            self.select(ids, |_, letter| LetterOp::Remove { origin: letter.origin(), key: letter.key }).await?;
        for letters in removals.chunks(REPAIRS_PER_WRITE) {
            self.services
                .store
                .commit(&Transaction::of(KeyCommit { letters: letters.to_vec(), ..KeyCommit::default() }))
                .await?;
        }
        Ok(removals.len() as u64)
    }

    async fn select<T>(&self, ids: Option<&[String]>, keep: impl Fn(String, DeadLetter) -> T) -> Result<Vec<T>, Error> {
        let (store, mut selected) = (&self.services.store, Vec::new());
        if let Some(ids) = ids {
            let mut seen = HashSet::new();
            for id in ids.iter().filter(|id| seen.insert(*id)) {
                let letter = store
                    .dead_letter(id)
                    .await?
                    .ok_or_else(|| Error::NotFound(format!("there is no dead letter `{id}`")))?;
                selected.push(keep(id.clone(), letter));
            }
            return Ok(selected);
        }
        let take = |id, letter| {
            selected.push(keep(id, letter));
            ControlFlow::Continue(())
        };
        self.visit_letters(None, take).await?;
        Ok(selected)
    }

    async fn queue(&self, tasks: Vec<(Partition, Task)>) -> Result<Queued, Error> {
        let store = &self.services.store;
        // The partition that a record came from may be gone, with its topic or its scale mode.
        let partition_count = self.partition_count().await?;
        let request = format!("{:016}-{:016x}", self.services.clock.now_us(), Token::fresh().0);
        let entry = |(number, (partition, task)): (usize, (Partition, Task))| {
            let repair =
                Repair { id: format!("{}-{request}-{number:010}", u8::from(matches!(task, Task::Redrive(_)))), task };
            (partition.rem_euclid(partition_count), serde_json::json!(repair).to_string())
        };
        let repairs: Vec<_> = tasks.into_iter().enumerate().map(entry).collect();
        for repairs in repairs.chunks(REPAIRS_PER_WRITE) {
            store.request_repairs(repairs).await?;
        }

        let partitions: Vec<_> =
            repairs.iter().map(|(partition, _)| *partition).collect::<BTreeSet<_>>().into_iter().collect();
        let (count, deadline) = (repairs.len() as u64, Instant::now() + PATIENCE);
        loop {
            let queued = store.repairs(&partitions, REPAIRS_PER_WRITE).await?;
            let done = queued.len() < REPAIRS_PER_WRITE && !queued.iter().any(|text| text.contains(&request));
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
