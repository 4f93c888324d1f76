//! Operators' repairs. Any instance queues them in the store; the partition's owner runs them like records, and
//! the commit that stores the result takes them off the queue.

use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::Ingest;
use crate::port::{DeadLetter, KeyCommit, KeyName, Offset, Partition, PortResult, Transaction};
use crate::rules::input::Delivery;
use crate::services::Services;
use crate::state::effects::{Admission, Event};

const POLL: Duration = Duration::from_millis(250);
/// While repairs are under way, more may be queued behind them.
const BUSY_POLL: Duration = Duration::from_millis(50);
/// How long a redrive waits for its schema.
const DECODING: Duration = Duration::from_secs(2);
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
    Abandon(KeyName),
    /// For a key that has no stored state yet. Every partition gets one, and only an owner that holds the key acts.
    AbandonIfLive(KeyName),
    /// Only if the key's latest record is still the one at this place.
    AbandonUpTo(KeyName, Partition, Offset),
    /// The id of an entry of the dead-letter stream.
    Redrive(String),
}

impl Repair {
    pub fn to_text(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

enum Fetched {
    Erase(KeyName),
    Refresh(KeyName),
    Abandon(KeyName),
    AbandonIfLive(KeyName),
    AbandonUpTo(KeyName, Partition, Offset),
    Redrive(Box<DeadLetter>),
}

async fn fetch(
    services: &Services,
    partitions: &[Partition],
    under_way: &[Arc<str>],
    mut room: u64,
) -> PortResult<Vec<(String, Fetched)>> {
    let queued = services.store.repairs(partitions, 2 * MAX_REPAIRS).await?;
    let under_way: std::collections::HashSet<&str> = under_way.iter().map(AsRef::as_ref).collect();
    let (mut fetched, mut void) = (Vec::new(), Vec::new());
    for text in queued.into_iter().filter(|text| !under_way.contains(text.as_str())) {
        match serde_json::from_str(&text).map(|repair: Repair| repair.task) {
            Ok(Task::Erase(key)) => fetched.push((text, Fetched::Erase(key))),
            Ok(Task::Refresh(key)) => fetched.push((text, Fetched::Refresh(key))),
            Ok(Task::Abandon(key)) => fetched.push((text, Fetched::Abandon(key))),
            Ok(Task::AbandonIfLive(key)) => fetched.push((text, Fetched::AbandonIfLive(key))),
            Ok(Task::AbandonUpTo(key, partition, offset)) => {
                fetched.push((text, Fetched::AbandonUpTo(key, partition, offset)))
            }
            Ok(Task::Redrive(_)) if room == 0 || under_way.len() + fetched.len() >= MAX_REPAIRS => {}
            Ok(Task::Redrive(entry)) => match services.store.dead_letter(&entry).await? {
                Some(mut letter) => {
                    // While a schema registry is down the redrives stay queued, and the other repairs go on.
                    let Ok(message) = timeout(DECODING, services.source.decode_again(letter.message)).await else {
                        room = 0;
                        continue;
                    };
                    letter.message = message;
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
        services.store.commit(&Transaction::of(KeyCommit { repaired: void, ..KeyCommit::default() })).await?;
    }
    Ok(fetched)
}

impl Ingest {
    /// Runs for as long as the session does.
    pub(super) fn poll_repairs(&mut self, delay: Duration, ctx: &mut Context<Self>) {
        let Some(session) = &self.session else { return };
        let (services, id): (Arc<Services>, _) = (self.services.clone(), session.id);
        let partitions: Vec<_> = session.positions.keys().copied().collect();
        // Noted before the queue is read: one that finishes meanwhile must not be taken for a new one.
        let under_way: Vec<_> = session.repairs.clone();
        let room = services.settings.limits.max_buffer.as_u64().saturating_sub(session.in_flight.bytes() as u64);
        let fetch = async move {
            sleep(delay).await;
            // A store that is away is named by whoever else needs it.
            fetch(&services, &partitions, &under_way, room).await.unwrap_or_default()
        };
        ctx.spawn(fetch.into_actor(self).map(move |fetched, ingest, ctx| {
            let can_work = ingest.drain.is_none() && ingest.ruleset.is_some();
            let Some(session) = ingest.session.as_mut().filter(|session| session.id == id) else { return };
            for (entry, fetched) in fetched.into_iter().filter(|_| can_work) {
                let entry = Arc::from(entry);
                match fetched {
                    Fetched::Erase(key) => session.route_repair(key, entry, 0, Event::Erase),
                    Fetched::Refresh(key) => {
                        session.route_repair(key, entry, 0, |admission| Event::Rerun(Delivery::Refresh, admission))
                    }
                    Fetched::AbandonIfLive(key) if !session.routes.is_live(&key) => {
                        // A key with no state and no records, which only takes the entry off the queue.
                        session.route_repair(KeyName::keyless(&Default::default()), entry, 0, Event::Abandon);
                    }
                    Fetched::Abandon(key) | Fetched::AbandonIfLive(key) => {
                        session.route_repair(key, entry, 0, Event::Abandon)
                    }
                    Fetched::AbandonUpTo(key, partition, offset) => session
                        .route_repair(key, entry, 0, |admission| Event::AbandonUpTo(partition, offset, admission)),
                    Fetched::Redrive(letter) => {
                        let (origin, letter_key) = (letter.origin(), letter.key.map(Box::new));
                        let (key, input) = session.ruleset.rules.admit(letter.message, Delivery::Redrive);
                        let key = key.unwrap_or_else(|| KeyName::keyless(&origin));
                        let bytes = input.record.size_bytes();
                        session.route_repair(key, entry, bytes, |admission| {
                            Event::Record(input.into(), Admission { letter_key, ..admission })
                        });
                    }
                }
            }
            session.routes.send();
            let delay = if session.repairs.is_empty() { POLL } else { BUSY_POLL };
            ingest.publish();
            ingest.poll_repairs(delay, ctx);
        }));
    }
}
