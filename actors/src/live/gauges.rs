//! Bytes that many threads add to, and the limits that they are held against.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::sleep;

/// How long new work waits for memory before one piece goes all the same: it may be what frees the rest.
const LONGEST_WAIT: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(5);

#[derive(Debug, Default)]
pub struct Gauge(AtomicUsize);

impl Gauge {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn set(&self, bytes: usize) {
        self.0.store(bytes, Relaxed);
    }

    #[inline]
    pub fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes, Relaxed);
    }

    #[inline]
    pub fn subtract(&self, bytes: usize) {
        self.0.fetch_sub(bytes, Relaxed);
    }
}

/// What one assignment holds in memory, besides the records in the budget.
#[derive(Debug, Default)]
pub struct Memory {
    /// The states of live keys, with their pending records and answers.
    pub keys: Gauge,
    /// What waits for the Writer.
    pub commits: Gauge,
    /// What the replies to the requests on the wire are expected to take.
    pub replies: Gauge,
    /// `limits.max_buffer`. Past it, keys are evicted.
    pub limit: usize,
}

/// Counts in [`Memory::replies`] until it is dropped.
pub struct ExpectedReply(Arc<Memory>, usize);

impl Drop for ExpectedReply {
    fn drop(&mut self) {
        self.0.replies.subtract(self.1);
    }
}

impl Memory {
    #[inline]
    pub fn expect_reply(self: &Arc<Self>, bytes: usize) -> Option<ExpectedReply> {
        (bytes > 0).then(|| {
            self.replies.add(bytes);
            ExpectedReply(self.clone(), bytes)
        })
    }

    pub fn wants_eviction(&self) -> bool {
        self.keys.get() > self.limit
    }

    /// Whether loads and requests should wait for memory.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.keys.get() + self.commits.get() + self.replies.get() > self.limit.saturating_add(self.limit / 2)
    }

    /// Tells whether there is room, or else the longest wait has passed.
    pub async fn wait_for_room(&self) -> bool {
        for _ in 0..LONGEST_WAIT.as_millis() / POLL.as_millis() {
            if !self.is_full() {
                return true;
            }
            sleep(POLL).await;
        }
        false
    }
}

/// What the whole pipeline has pending, as far as this instance knows.
#[derive(Debug, Default)]
pub struct PendingBytes {
    pub stored: Gauge,
    /// Parked here since the last checkpoint.
    pub unsaved: Gauge,
    /// Redis uses so much of its `maxmemory` that nothing more should become pending.
    pub is_store_full: AtomicBool,
    /// `limits.max_pending`.
    pub limit: usize,
}

impl PendingBytes {
    pub fn is_full(&self) -> bool {
        self.stored.get() + self.unsaved.get() >= self.limit || self.is_store_full.load(Relaxed)
    }
}
