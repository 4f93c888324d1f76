//! Virtual time, in which an hour of waiting takes a moment.

use std::time::Duration;

use tokio::time::{advance, pause, resume, sleep};

/// A long wait is taken in this many jumps, so a timer fires late by at most this share of it.
const JUMPS: u32 = 200;
/// After a jump, the engine gets this long for what has become due.
const CATCH_UP: Duration = Duration::from_secs(2);

/// While this lives, the thread's clock stands still until every task waits, and then moves to the next timer. So
/// nothing may wait for another thread meanwhile.
pub struct VirtualTime(());

impl VirtualTime {
    pub fn begin() -> Self {
        pause();
        Self(())
    }

    /// The work is the same for a year as for an hour.
    pub async fn pass(&self, wait: Duration) {
        let Some(jump) = (wait / JUMPS).checked_sub(CATCH_UP) else { return sleep(wait).await };
        for _ in 0..JUMPS {
            advance(jump).await;
            sleep(CATCH_UP).await;
        }
    }
}

impl Drop for VirtualTime {
    fn drop(&mut self) {
        resume();
    }
}
