//! Isolation: a key whose calls work is right in Redis within a bounded time, whatever other keys do.

use std::ops::Range;
use std::time::Duration;

use super::values::Trail;
use super::{Checked, Guarantee, Subject};
use crate::guarantees::history::{Fate, NEVER, Pace, end_of_work};
use crate::guarantees::job::Call;

const LONGEST_GAP: Duration = Duration::from_secs(60);
/// A debounce waits at most this many times its length.
pub const DEBOUNCE_LIMIT: u32 = 10;

pub fn check(subject: &Subject, trail: &Trail) -> Checked {
    let Some(pace) = subject.history.pace else { return Ok(()) };
    let obstacles = Call::ALL.map(|call| obstacles(subject, call, pace));
    let debounce = subject.job.debounce.unwrap_or_default() * DEBOUNCE_LIMIT;
    let mut due = Duration::ZERO;
    for (at, step) in subject.key.steps.iter().enumerate().skip(1) {
        let accepted = subject.history.accepted_by(step.sent);
        let is_uncertain = subject.has_uncertain_past(at) || subject.may_be_renewed(due.max(accepted));
        let is_needed = |call: &Call| step.fields().is_some() && (is_uncertain || step.input_changed(*call) == at);
        let needed: Vec<_> = Call::ALL.into_iter().filter(is_needed).collect();
        let in_the_way = needed.iter().flat_map(|call| obstacles[*call as usize].iter().cloned());
        due = match (subject.job.coalesce, step.fields()) {
            // A later record from another partition may get there first, and make it late.
            (true, None) if at < subject.key.last_move => continue,
            // A clear or a tombstone acts at once.
            (true, None) => accepted,
            // It waits for one record whose calls have begun, however many came in between.
            (true, Some(_)) => {
                let in_the_way = obstacles.iter().flatten().cloned();
                let own = end_of_work(accepted, 2 * pace.calls + debounce, in_the_way);
                if needed.is_empty() { due.max(accepted) } else { own.max(due) }
            }
            (false, _) if needed.is_empty() => end_of_work(due.max(accepted), Duration::ZERO, holds(subject)),
            (false, _) => end_of_work(due.max(accepted), pace.calls, in_the_way),
        };
        require_by(subject, trail, at, end_of_work(due, pace.slack, holds(subject)))?;
    }
    check_age(subject, trail, pace)
}

/// Writes with `immediate` wait for no call.
pub fn check_immediate(subject: &Subject, trail: &Trail) -> Checked {
    let Some(pace) = subject.history.pace else { return Ok(()) };
    for (at, step) in subject.key.steps.iter().enumerate().skip(1) {
        require_by(
            subject,
            trail,
            at,
            end_of_work(subject.history.accepted_by(step.sent), pace.slack, holds(subject)),
        )?;
    }
    Ok(())
}

fn require_by(subject: &Subject, trail: &Trail, step: usize, deadline: Duration) -> Checked {
    Guarantee::Progress.require(deadline > subject.history.ended || trail.at(deadline).latest.step >= step, || {
        let step = &subject.key.steps[step];
        format!("record {}, sent at {:.3?}, is not in Redis by {deadline:.3?}", step.n, step.sent)
    })
}

fn holds<'a>(subject: &'a Subject) -> impl Iterator<Item = Range<Duration>> + Clone + 'a {
    subject.history.troubles.iter().filter(|trouble| trouble.holds_the_stream()).map(|trouble| trouble.during.clone())
}

/// The times during which this key cannot be expected to get an answer to this call.
fn obstacles(subject: &Subject, call: Call, pace: Pace) -> Vec<Range<Duration>> {
    let outages = subject.history.troubles.iter().filter(|trouble| trouble.blocks(call, Some(subject.number)));
    let mut obstacles: Vec<_> = holds(subject).chain(outages.map(|trouble| trouble.during.clone())).collect();
    let shared = subject.history.requests.iter().filter(|request| subject.job.shares_answers && request.key.is_none());
    let mut failing_since = NEVER;
    for request in subject.requests.iter().copied().chain(shared).filter(|request| request.call == call) {
        if request.fate == Fate::Failed {
            // The gaps double, so the next is about as long as all those before it together.
            failing_since = failing_since.min(request.at);
            let gap = (2 * (request.at - failing_since)).min(LONGEST_GAP);
            obstacles.push(request.at..request.at + pace.calls + gap);
        } else if request.key.is_some() {
            failing_since = NEVER;
        }
    }
    obstacles
}

/// A result is renewed before it is `max_age` old. The rigs wait for longer than that at the end.
fn check_age(subject: &Subject, trail: &Trail, pace: Pace) -> Checked {
    let (Some(max_age), Some(stamp)) = (subject.job.max_age, trail.last().view.a) else { return Ok(()) };
    let age = subject.history.ended - stamp.answered;
    // A key whose values have expired is left alone.
    Guarantee::Progress.require(subject.job.ttl.is_some() || age <= max_age + pace.calls, || {
        format!("its result is {age:.3?} old at the end")
    })
}
