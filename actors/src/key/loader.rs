//! Reads the states of one shard's keys, many in one request and no more than memory has room for.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::context::ShardContext;
use crate::port::{KeyName, StoredKey};
use crate::writer::Entry;

const KEYS_PER_LOAD: usize = 1000;
const BYTES_PER_LOAD: usize = 4 << 20;
/// The blocker's subject for a state that cannot be read.
pub(super) const UNREADABLE: &str = "stored state";

pub(super) struct Load {
    pub slot: usize,
    pub generation: u64,
    pub key: KeyName,
    /// The entries of its queue. `None` for its head and body.
    pub page: Option<Range<u64>>,
}

/// Each starts with the generation that asked for it.
#[derive(actix::Message)]
#[rtype(result = "()")]
pub(super) enum Loaded {
    State(u64, StoredKey),
    /// With the number of the first entry.
    Page(u64, u64, Vec<Bytes>),
}

#[derive(Default)]
pub(super) struct Loads {
    pub states: VecDeque<Load>,
    pub pages: VecDeque<Load>,
    pub is_served: bool,
    /// [`Shared::repeats_sent`](super::context::Shared::repeats_sent), as far as those are known to be stored.
    repeats_stored: u64,
}

/// A key that was loaded ahead of its newest repeat would lack that record, and its first commit would be rejected.
async fn wait_for_repeats(context: &ShardContext) {
    let sent = context.shared.repeats_sent.load(Ordering::Relaxed);
    if std::mem::replace(&mut context.loads.borrow_mut().repeats_stored, sent) != sent {
        let (barrier, passed) = oneshot::channel();
        context.report(|report| report.entries.push(Entry::Barrier(barrier)));
        let _ = passed.await;
    }
}

/// Runs until nothing is left to load.
pub(super) async fn serve(context: Rc<ShardContext>) {
    let shared = &context.shared;
    let (store, blockers) = (&*shared.services.store, &shared.services.blockers);
    loop {
        let max_bytes = if shared.memory.wait_for_room().await { BYTES_PER_LOAD } else { 1 };
        let pages: Vec<_> = (context.loads.borrow().pages.iter().take(KEYS_PER_LOAD))
            .map(|load| (load.key.clone(), load.page.clone().unwrap_or_default()))
            .collect();
        if !pages.is_empty() {
            let found = blockers
                .persist("redis load", || shared.read_fence.read(store, store.load_queues(&pages, max_bytes)))
                .await;
            let asked: Vec<_> = context.loads.borrow_mut().pages.drain(..found.len()).collect();
            for (Load { slot, generation, page, .. }, entries) in asked.into_iter().zip(found) {
                context.table.send(slot, Loaded::Page(generation, page.unwrap_or_default().start, entries));
            }
        }
        let keys: Vec<_> =
            context.loads.borrow().states.iter().take(KEYS_PER_LOAD).map(|load| load.key.clone()).collect();
        if !keys.is_empty() {
            wait_for_repeats(&context).await;
            let found =
                blockers.persist("redis load", || shared.read_fence.read(store, store.load(&keys, max_bytes))).await;
            let asked: Vec<_> = context.loads.borrow_mut().states.drain(..found.len()).collect();
            for (Load { slot, generation, .. }, stored) in asked.into_iter().zip(found) {
                context.table.send(slot, Loaded::State(generation, stored));
            }
        }
        if pages.is_empty() && keys.is_empty() {
            context.loads.borrow_mut().is_served = false;
            return;
        }
        // Lets the keys count their new states in `Memory` before the next load looks for room.
        tokio::task::yield_now().await;
    }
}
