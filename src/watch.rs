//! Following a pipeline through its status, for the commands that have nobody else to do so.

use std::time::Duration;

use sluicebox_actors::blockers::Blocker;
use sluicebox_actors::pipeline::Pipeline;
use sluicebox_actors::view::Status;
use tokio::time::sleep;

const POLL: Duration = Duration::from_millis(2);
const STALL_POLL: Duration = Duration::from_millis(500);

/// The records that have had an outcome.
pub fn finished(status: &Status) -> u64 {
    status.records.values().sum()
}

/// The outcome of each record that finished between two statuses.
pub fn outcomes_since(before: &Status, after: &Status) -> Vec<&'static str> {
    let new = |outcome, count: u64| count.saturating_sub(before.records.get(outcome).copied().unwrap_or(0)) as usize;
    after.records.iter().flat_map(|(outcome, count)| std::iter::repeat_n(*outcome, new(outcome, *count))).collect()
}

pub fn list_blockers(blocked: &[Blocker]) -> String {
    blocked.iter().map(|blocker| format!("{}: {}", blocker.subject, blocker.cause)).collect::<Vec<_>>().join("; ")
}

pub async fn until(pipeline: &Pipeline, holds: impl Fn(&Status) -> bool) -> Status {
    loop {
        let status = pipeline.status();
        if holds(&status) {
            return status;
        }
        sleep(POLL).await;
    }
}

/// Ends, with the causes, once something has blocked for `patience` while no record finished.
pub async fn stalled(patience: Duration, status: impl Fn() -> Status) -> String {
    // Polls are counted, not the clock: a process that got no CPU meanwhile has not waited for anything.
    let (mut count, mut waited) = (0, Duration::ZERO);
    loop {
        sleep(STALL_POLL).await;
        let status = status();
        waited += STALL_POLL;
        if finished(&status) != count || status.blocked.is_empty() {
            (count, waited) = (finished(&status), Duration::ZERO);
        } else if waited >= patience {
            return list_blockers(&status.blocked);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, timeout};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn status(finished: u64, is_blocked: bool) -> Status {
        let blocker = Blocker { subject: "call square".into(), cause: "refused".into(), for_seconds: 0 };
        let blocked = Vec::from_iter(is_blocked.then_some(blocker));
        Status { records: [("changed", finished)].into(), blocked, ..Status::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn patience_counts_from_the_last_progress() {
        let started = Instant::now();
        let cause = stalled(MINUTE, || status(started.elapsed().as_secs().min(100), true)).await;
        assert_eq!((cause.as_str(), started.elapsed().as_secs()), ("call square: refused", 160));
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_input_is_no_stall() {
        assert!(timeout(10 * MINUTE, stalled(MINUTE, || status(5, false))).await.is_err());
    }
}
