//! Operators' repairs. Any instance queues them in the store; the partition's owner runs them like records, and
//! the step that stores the result takes them off the queue.

use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use serde::{Deserialize, Serialize};

use super::Ingest;
use crate::key::RepairTask;
use crate::pipeline::Core;
use crate::port::{DeadLetter, KeyName, LetterOp, Partition, PortResult, Transaction};
use crate::rules::input::{Delivery, Input, Owner};

const POLL: Duration = Duration::from_millis(250);
/// While repairs are under way, more may be queued behind them.
const BUSY_POLL: Duration = Duration::from_millis(50);
/// Redrives under way at once. As many other repairs may pass them.
const MAX_REPAIRS: usize = 1000;

/// Its JSON is part of the stored format.
#[derive(Debug, Serialize, Deserialize)]
pub struct Repair {
    /// First, and of one width, since the queue is ordered by text. Redrives, which come in bulk, sort last.
    pub id: String,
    pub task: Task,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    Erase(KeyName),
    Refresh(KeyName),
    /// The id of an entry of the dead-letter stream.
    Redrive(String),
}

enum Fetched {
    Erase(KeyName),
    Refresh(KeyName),
    Redrive(Box<DeadLetter>),
}

async fn fetch(
    core: &Core,
    partitions: &[Partition],
    under_way: &[String],
    mut room: u64,
) -> PortResult<Vec<(String, Fetched)>> {
    let queued = core.store.repairs(partitions, 2 * MAX_REPAIRS).await?;
    let under_way: std::collections::HashSet<&str> = under_way.iter().map(AsRef::as_ref).collect();
    let (mut fetched, mut void) = (Vec::new(), Vec::new());
    for text in queued.into_iter().filter(|text| !under_way.contains(text.as_str())) {
        match serde_json::from_str(&text).map(|repair: Repair| repair.task) {
            Ok(Task::Erase(key)) => fetched.push((text, Fetched::Erase(key))),
            Ok(Task::Refresh(key)) => fetched.push((text, Fetched::Refresh(key))),
            Ok(Task::Redrive(_)) if room == 0 || under_way.len() + fetched.len() >= MAX_REPAIRS => {}
            Ok(Task::Redrive(entry)) => match core.store.dead_letter(&entry).await? {
                Some(letter) => {
                    room = room.saturating_sub(letter.message.size_bytes() as u64);
                    fetched.push((text, Fetched::Redrive(Box::new(letter))));
                }
                None => void.push(text),
            },
            // It comes from a later release, and is left for that.
            Err(_) => {}
        }
    }
    if !void.is_empty() {
        core.store.commit(&Transaction { repaired: void, ..Transaction::default() }).await?;
    }
    Ok(fetched)
}

impl Ingest {
    /// Runs for as long as the session does.
    pub(super) fn poll_repairs(&mut self, delay: Duration, ctx: &mut Context<Self>) {
        let Some(session) = &self.session else { return };
        let (core, id): (Arc<Core>, _) = (self.core.clone(), session.id);
        let partitions: Vec<_> = session.positions.keys().copied().collect();
        // Noted before the queue is read: one that finishes meanwhile must not be taken for a new one.
        let under_way: Vec<_> = session.repairs.values().cloned().collect();
        let room = core.settings.limits.max_buffer.as_u64().saturating_sub(session.in_flight.bytes() as u64);
        let fetch = async move {
            tokio::time::sleep(delay).await;
            // A store that is away is named by whoever else needs it.
            fetch(&core, &partitions, &under_way, room).await.unwrap_or_default()
        };
        ctx.spawn(fetch.into_actor(self).map(move |fetched, ingest, ctx| {
            let can_work = ingest.drain.is_none() && ingest.ruleset.is_some();
            let Some(session) = ingest.session.as_mut().filter(|session| session.id == id) else { return };
            for (entry, fetched) in fetched.into_iter().filter(|_| can_work) {
                let mut task = Box::new(RepairTask { entry, letter: None });
                let (owner, input) = match fetched {
                    Fetched::Erase(key) => (Owner::Key(key), Input::erase()),
                    Fetched::Refresh(key) => (Owner::Key(key), Input::refresh()),
                    Fetched::Redrive(letter) => {
                        task.letter = Some(LetterOp::Remove { origin: letter.origin(), key: letter.key });
                        session.ruleset.rules.admit(letter.message, Delivery::Redrive)
                    }
                };
                session.route(owner, input, Some(task));
            }
            session.routes.send();
            let delay = if session.repairs.is_empty() { POLL } else { BUSY_POLL };
            ingest.publish();
            ingest.poll_repairs(delay, ctx);
        }));
    }
}
