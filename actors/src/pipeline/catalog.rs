//! The dead letters without their records, kept in memory once an operator has asked, so that counting and searching
//! them does not read the whole stream each time. `limits.max_dead_letters` bounds it.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::port::{DeadLetter, KeyName, Origin, Partition, PortResult, Store};

/// Letters are read whole, and each may be as large as a record. So more are read at once only while they are small.
const LETTERS_PER_READ: usize = 50;
const SMALL_LETTERS_PER_READ: usize = 250;
const SMALL_BYTES: usize = 4096;

#[derive(Clone)]
pub(super) struct Entry {
    pub id: String,
    pub key: Option<KeyName>,
    pub cause: Arc<str>,
    pub origin: Origin,
    /// Where its record was read.
    pub partition: Partition,
}

#[derive(Default)]
pub(super) struct Catalog {
    /// Oldest first.
    pub entries: Vec<Entry>,
    causes: HashSet<Arc<str>>,
}

impl Entry {
    pub fn new(id: String, letter: DeadLetter, cause: Arc<str>) -> Self {
        Self { id, origin: letter.origin(), partition: letter.message.partition, key: letter.key, cause }
    }
}

impl Catalog {
    /// Reads the letters that are new. It reads them all again only if some have gone, which their number tells.
    pub async fn update(&mut self, store: &dyn Store) -> PortResult<()> {
        let was_empty = self.entries.is_empty();
        self.append(store).await?;
        if !was_empty && store.summary().await?.dead_letters < self.entries.len() as u64 {
            *self = Self::default();
            self.append(store).await?;
        }
        Ok(())
    }

    async fn append(&mut self, store: &dyn Store) -> PortResult<()> {
        let last = self.entries.last().map(|entry| entry.id.clone());
        let add = |id, letter: DeadLetter| {
            let cause = self.causes.get(letter.cause.as_str()).cloned().unwrap_or_else(|| letter.cause.as_str().into());
            self.causes.insert(cause.clone());
            self.entries.push(Entry::new(id, letter, cause));
            ControlFlow::Continue(())
        };
        visit_letters(store, last, add).await
    }
}

/// Oldest first, until `visit` breaks off.
pub(super) async fn visit_letters(
    store: &dyn Store,
    mut after: Option<String>,
    mut visit: impl FnMut(String, DeadLetter) -> ControlFlow<()>,
) -> PortResult<()> {
    let mut limit = LETTERS_PER_READ;
    loop {
        let page = store.dead_letters(after.as_deref(), limit).await?;
        let is_last = page.len() < limit;
        let are_small = page.iter().all(|(_, letter)| letter.message.size_bytes() <= SMALL_BYTES);
        limit = if are_small { SMALL_LETTERS_PER_READ } else { LETTERS_PER_READ };
        after = page.last().map(|(id, _)| id.clone());
        if page.into_iter().try_for_each(|(id, letter)| visit(id, letter)).is_break() || is_last {
            return Ok(());
        }
    }
}

/// What letters' ids are ordered by. `None` for what is no id.
pub fn letter_order(id: &str) -> Option<(u64, u64)> {
    let (time, sequence) = id.split_once('-')?;
    Some((time.parse().ok()?, sequence.parse().ok()?))
}
