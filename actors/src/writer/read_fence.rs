//! Fences reads, as the store fences writes.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::PartitionOwnership;
use crate::port::{Epoch, Partition, PortResult, Store, Unavailable};

/// The latest transaction of an assignment that the store has applied.
///
/// A store that lost its tail refuses the next transaction, but until then it hands out old states. A key that went on from one
/// would make calls and send rows that a serial run does not, and no fence takes those back.
#[derive(Debug, Default)]
pub struct ReadFence {
    /// Every transaction moves all the fences, so any one will do. `None` if there are none.
    partition: Option<Partition>,
    epoch: AtomicU64,
    has_refused: AtomicBool,
}

impl ReadFence {
    pub fn of(claim: &PartitionOwnership) -> Self {
        let partition = claim.fence.and(claim.positions.keys().next().copied());
        Self { partition, epoch: claim.fence.unwrap_or_default().0.into(), has_refused: false.into() }
    }

    pub fn advance(&self, applied: Epoch) {
        self.epoch.store(applied.0, Ordering::Release);
    }

    /// Whether a read has found that this assignment cannot go on.
    pub fn has_refused(&self) -> bool {
        self.has_refused.load(Ordering::Relaxed)
    }

    /// The result of `read`, if the store still has every transaction of this assignment.
    pub async fn read<T>(&self, store: &dyn Store, read: impl Future<Output = PortResult<T>>) -> PortResult<T> {
        let applied = Epoch(self.epoch.load(Ordering::Acquire));
        let states = read.await?;
        // Read after the states, so that it cannot come from before a loss that they come from after.
        match self.partition {
            Some(partition) if !store.fence(partition).await?.is_at_or_after(applied) => {
                self.has_refused.store(true, Ordering::Relaxed);
                Err(Unavailable(format!("Redis lost its tail, or partition {partition} has another owner")))
            }
            _ => Ok(states),
        }
    }
}
