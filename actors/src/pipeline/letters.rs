//! The handle's work on dead letters: listing, counting, redriving and discarding them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::ControlFlow;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::catalog::{Entry, letter_order, visit_letters};
use super::{Error, Pipeline};
use crate::ingest::repair::{Repair, Task};
use crate::port::{DeadLetter, KeyCommit, KeyName, LetterOp, Transaction};
use crate::status::causes::{Causes, group};
use crate::status::explain::{escape, position};
use crate::status::view::{DeadLetterPage, DeadLetterView, Queued, Redriven};

const STEP: Duration = Duration::from_millis(200);
const LETTERS_PER_WRITE: usize = 1000;
/// How many letters are fetched by their ids at once.
const LOOKUPS: usize = 25;
/// Up to here, a page of all letters is found sooner by reading the stream than by making the catalog.
const NEAR_START: usize = 1000;
/// More than an instance has under way.
const REPAIRS_UNDER_WAY: usize = 2000;

/// Some of the dead letters: those that meet all of its conditions.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Selection {
    /// Each must exist.
    pub ids: Option<Vec<String>>,
    /// Any part of the cause, or with `is_exact` all of it.
    pub cause: Option<String>,
    pub is_exact: bool,
    pub key: Option<String>,
    /// The id of the newest letter that is meant.
    pub until: Option<String>,
}

impl Selection {
    fn of(ids: Option<&[String]>) -> Self {
        Self { ids: ids.map(Vec::from), ..Self::default() }
    }

    fn covers(&self, entry: &Entry) -> bool {
        let has_cause = |cause: &str| if self.is_exact { *entry.cause == *cause } else { entry.cause.contains(cause) };
        self.cause.as_deref().is_none_or(has_cause)
            && self.key.as_deref().is_none_or(|key| entry.key.as_ref().is_some_and(|own| own.as_str() == key))
            && self.until.as_deref().is_none_or(|until| letter_order(&entry.id) <= letter_order(until))
    }
}

/// A page as it fills. It ends early once it holds `limits.max_buffer` of records.
struct Page {
    letters: Vec<DeadLetterView>,
    limit: usize,
    room_bytes: u64,
    has_more: bool,
}

impl Page {
    fn add(&mut self, id: String, letter: DeadLetter) -> ControlFlow<()> {
        self.has_more = self.letters.len() >= self.limit || self.room_bytes == 0;
        if self.has_more {
            return ControlFlow::Break(());
        }
        self.room_bytes = self.room_bytes.saturating_sub(letter.message.size_bytes() as u64);
        let payload = letter.message.payload.as_deref();
        self.letters.push(DeadLetterView {
            id,
            position: position(letter.origin()),
            record: payload.map(|bytes| String::from_utf8_lossy(bytes).into_owned()),
            escaped_record: payload.filter(|bytes| str::from_utf8(bytes).is_err()).map(escape),
            key: letter.key.map(|key| key.to_string()),
            cause: letter.cause,
        });
        ControlFlow::Continue(())
    }
}

impl Pipeline {
    pub async fn dead_letters(&self, after: Option<&str>, limit: usize) -> Result<DeadLetterPage, Error> {
        self.find_dead_letters(&Selection::default(), after, 0, limit).await
    }

    /// Up to `limit` of the selected letters that follow the id `after`, but for the first `skip` of those.
    pub async fn find_dead_letters(
        &self,
        selection: &Selection,
        after: Option<&str>,
        mut skip: usize,
        limit: usize,
    ) -> Result<DeadLetterPage, Error> {
        let (store, room_bytes) = (&*self.services.store, self.services.settings.limits.max_buffer.as_u64());
        let mut page = Page { letters: Vec::new(), limit, room_bytes, has_more: false };
        let (total, newest) = if *selection == Selection::default() && skip <= NEAR_START {
            let take = |id, letter| match skip.checked_sub(1) {
                Some(fewer) => {
                    skip = fewer;
                    ControlFlow::Continue(())
                }
                None => page.add(id, letter),
            };
            visit_letters(store, after.map(String::from), take).await?;
            (store.summary().await?.dead_letters, None)
        } else {
            let selected = self.select(selection).await?;
            let start = selected.partition_point(|entry| letter_order(&entry.id) <= after.and_then(letter_order));
            let wanted = selected.get(start.saturating_add(skip)..).unwrap_or_default();
            for entries in wanted.chunks(LOOKUPS) {
                let letters = try_join_all(entries.iter().map(|entry| store.dead_letter(&entry.id))).await?;
                let mut found = entries.iter().zip(letters).filter_map(|(entry, letter)| Some((entry, letter?)));
                if found.try_for_each(|(entry, letter)| page.add(entry.id.clone(), letter)).is_break() {
                    break;
                }
            }
            (selected.len() as u64, selected.last().map(|entry| entry.id.clone()))
        };
        let next = if page.has_more { page.letters.last().map(|letter| letter.id.clone()) } else { None };
        Ok(DeadLetterPage { dead_letters: page.letters, next, total, newest })
    }

    /// It reads letters for at most `patience`, and the next request goes on from there.
    pub async fn dead_letter_causes(&self, patience: Option<Duration>) -> Result<Causes, Error> {
        let mut catalog = self.shared.catalog.lock().await;
        let deadline = patience.map(|patience| Instant::now() + patience);
        let is_complete = catalog.update_until(&*self.services.store, deadline).await?;
        let mut counts = BTreeMap::<&str, u64>::new();
        for entry in &catalog.entries {
            *counts.entry(&entry.cause).or_default() += 1;
        }
        let without_key = catalog.entries.iter().filter(|entry| entry.key.is_none()).count() as u64;
        Ok(Causes { causes: group(&counts), total: catalog.entries.len() as u64, without_key, is_complete })
    }

    /// Oldest first.
    pub(super) async fn select(&self, selection: &Selection) -> Result<Vec<Entry>, Error> {
        let store = &*self.services.store;
        let Some(ids) = &selection.ids else {
            // A long first reading gives up the lock between its steps, so that counts can be shown meanwhile.
            while !self.shared.catalog.lock().await.update_until(store, Some(Instant::now() + STEP)).await? {}
            let mut catalog = self.shared.catalog.lock().await;
            catalog.update(store).await?;
            return Ok(catalog.entries.iter().filter(|entry| selection.covers(entry)).cloned().collect());
        };
        let mut selected = BTreeMap::new();
        for id in ids {
            let missing = || Error::NotFound(format!("there is no dead letter `{id}`"));
            let letter = store.dead_letter(id).await?.ok_or_else(missing)?;
            let cause = letter.cause.as_str().into();
            selected.insert(letter_order(id), Entry::new(id.clone(), letter, cause));
        }
        Ok(selected.into_values().filter(|entry| selection.covers(entry)).collect())
    }

    /// Tries these dead letters again, or all. Each stays in the stream until its record has finished.
    pub async fn redrive(&self, ids: Option<&[String]>) -> Result<Queued, Error> {
        Ok(self.redrive_selected(&Selection::of(ids)).await?.queued)
    }

    /// Tells what has come of it within a few seconds.
    pub async fn redrive_selected(&self, selection: &Selection) -> Result<Redriven, Error> {
        let selected = self.select(selection).await?;
        let repairs = selected.iter().map(|entry| (entry.partition, redrive_of(entry))).collect();
        let queued = self.queue_repairs(repairs).await?;

        // A letter that waits still has its id, and one that died again has a new id for the same record.
        let ids: HashSet<_> = selected.iter().map(|entry| &entry.id).collect();
        let records: HashSet<_> = selected.iter().map(|entry| entry.origin.id()).collect();
        let mut redriven = Redriven { queued, succeeded: 0, waiting: 0, died_again: 0, cause: None };
        let mut catalog = self.shared.catalog.lock().await;
        catalog.update(&*self.services.store).await?;
        for entry in &catalog.entries {
            if ids.contains(&entry.id) {
                redriven.waiting += 1;
            } else if records.contains(&entry.origin.id()) {
                redriven.died_again += 1;
                redriven.cause.get_or_insert_with(|| entry.cause.to_string());
            }
        }
        redriven.succeeded = queued.count.saturating_sub(redriven.waiting + redriven.died_again);
        redriven.queued.done = redriven.waiting == 0;
        Ok(redriven)
    }

    /// Removes these dead letters, or all, and tells how many that was.
    pub async fn discard(&self, ids: Option<&[String]>) -> Result<u64, Error> {
        self.discard_selected(&Selection::of(ids)).await
    }

    /// It also cancels their redrives.
    pub async fn discard_selected(&self, selection: &Selection) -> Result<u64, Error> {
        let selected = self.select(selection).await?;
        for entries in selected.chunks(LETTERS_PER_WRITE) {
            let remove = |entry: &Entry| LetterOp::Remove { origin: entry.origin, key: entry.key.clone() };
            let letters = entries.iter().map(remove).collect();
            self.services.store.commit(&Transaction::of(KeyCommit { letters, ..KeyCommit::default() })).await?;
        }
        let ids: HashSet<_> = selected.iter().map(|entry| &entry.id).collect();
        self.shared.catalog.lock().await.entries.retain(|entry| !ids.contains(&entry.id));
        self.cancel_redrives(&selected).await?;
        Ok(selected.len() as u64)
    }

    /// A redrive that has not begun ends by itself, since its letter is gone. One that has is at the head of the queue
    /// of repairs, and from there may become pending: so that is the order in which they are looked for.
    async fn cancel_redrives(&self, discarded: &[Entry]) -> Result<(), Error> {
        let store = &self.services.store;
        let mut queued = HashSet::new();
        for partition in discarded.iter().map(|entry| entry.partition).collect::<BTreeSet<_>>() {
            queued.extend(store.repairs(&[partition], REPAIRS_UNDER_WAY).await?);
        }
        let is_queued = |entry: &Entry| !queued.is_empty() && queued.contains(&redrive_of(entry).to_text());
        let keyed: Vec<(&KeyName, &Entry)> =
            discarded.iter().filter_map(|entry| Some((entry.key.as_ref()?, entry))).collect();
        let mut pending = HashSet::new();
        if store.summary().await?.pending_bytes > 0 {
            let keys: Vec<_> = keyed.iter().map(|(key, _)| (*key).clone()).collect();
            let states = self.summarize_keys(&keys).await?;
            pending.extend(states.into_iter().filter(|listed| listed.pending > 0).map(|listed| listed.key));
        }
        let begun = keyed.into_iter().filter(|(key, entry)| is_queued(entry) || pending.contains(key.as_str()));
        let cancel = |(key, entry): (&KeyName, &Entry)| {
            (entry.partition, Task::AbandonUpTo(key.clone(), entry.origin.partition, entry.origin.offset))
        };
        let tasks: Vec<_> = begun.map(cancel).collect();
        if !tasks.is_empty() {
            self.queue(tasks).await?;
        }
        Ok(())
    }
}

/// It is the same for each request, and the queue is a set: so a letter is queued once, however often it is asked for.
fn redrive_of(entry: &Entry) -> Repair {
    let (time, sequence) = letter_order(&entry.id).unwrap_or_default();
    Repair { id: format!("1-{time:016}-{sequence:010}"), task: Task::Redrive(entry.id.clone()) }
}
