//! The dead letters without their records, kept in memory once an operator has asked, so that counting and searching
//! them does not read the whole stream each time. `limits.max_dead_letters` bounds it.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use tokio::time::Instant;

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
    /// Whether an update compares its length with the stream's. The first reading is taken as it comes, or it would never
    /// end while letters keep going.
    is_checked: bool,
}

impl Entry {
    pub fn new(id: String, letter: DeadLetter, cause: Arc<str>) -> Self {
        Self { id, origin: letter.origin(), partition: letter.message.partition, key: letter.key, cause }
    }
}

impl Catalog {
    /// Reads the letters that are new. It reads them all again only if some have gone, which their number tells.
    pub async fn update(&mut self, store: &dyn Store) -> PortResult<()> {
        // A reading that an earlier request began may be out of date by its end.
        self.is_checked |= !self.entries.is_empty();
        self.update_until(store, None).await.map(drop)
    }

    /// Tells whether it got to the end. If not, the next update goes on from there.
    pub async fn update_until(&mut self, store: &dyn Store, deadline: Option<Instant>) -> PortResult<bool> {
        while self.append(store, deadline).await? {
            if !self.is_checked || store.summary().await?.dead_letters >= self.entries.len() as u64 {
                self.is_checked = true;
                return Ok(true);
            }
            *self = Self::default();
        }
        Ok(false)
    }

    async fn append(&mut self, store: &dyn Store, deadline: Option<Instant>) -> PortResult<bool> {
        let (last, mut is_late) = (self.entries.last().map(|entry| entry.id.clone()), false);
        let add = |id, letter: DeadLetter| {
            let cause = self.causes.get(letter.cause.as_str()).cloned().unwrap_or_else(|| letter.cause.as_str().into());
            self.causes.insert(cause.clone());
            self.entries.push(Entry::new(id, letter, cause));
            is_late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if is_late { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        visit_letters(store, last, add).await?;
        Ok(!is_late)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::MemoryStore;
    use crate::port::{KeyCommit, LetterOp, Message, Offset, Transaction};

    async fn apply(store: &MemoryStore, letters: Vec<LetterOp>) {
        store.commit(&Transaction::of(KeyCommit { letters, ..KeyCommit::default() })).await.unwrap();
    }

    #[tokio::test]
    async fn a_reading_goes_on_after_its_deadline_and_notices_what_has_gone() {
        let origin = |offset| Origin { offset: Offset(offset), ..Origin::default() };
        let put = |offset| {
            let message = Message { origin: origin(offset), ..Message::default() };
            LetterOp::Put(Box::new(DeadLetter { key: None, cause: "bad".into(), message }))
        };
        let offsets = |catalog: &Catalog| Vec::from_iter(catalog.entries.iter().map(|entry| entry.origin.offset.0));
        let (store, mut catalog) = (MemoryStore::default(), Catalog::default());
        apply(&store, (0..3).map(put).collect()).await;

        assert!(!catalog.update_until(&store, Some(Instant::now())).await.unwrap());
        assert_eq!(offsets(&catalog), [0]);
        assert!(catalog.update_until(&store, None).await.unwrap());
        assert_eq!(offsets(&catalog), [0, 1, 2]);

        apply(&store, vec![LetterOp::Remove { key: None, origin: origin(1) }, put(3)]).await;
        catalog.update(&store).await.unwrap();
        assert_eq!(offsets(&catalog), [0, 2, 3]);
    }
}
