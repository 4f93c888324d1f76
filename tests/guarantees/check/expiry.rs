//! A `ttl` counts from the key's latest record, pending or not, and nothing else extends it.

use std::time::Duration;

use super::{Checked, Guarantee, Subject};

/// A `ttl` is kept to within a second, and a reader looks a few times a second.
const TOLERANCE: Duration = Duration::from_secs(2);

pub fn check(subject: &Subject) -> Checked {
    let (Some(ttl), Some(views)) = (subject.job.ttl, subject.history.views.get(&subject.number)) else { return Ok(()) };
    for pair in views.windows(2) {
        let [(since, before), (at, after)] = *pair else { unreachable!() };
        let has_expired = before.expiring.is_some() && after.expiring.is_none() && !after.is_empty();
        if has_expired && !subject.history.lost_tails.iter().any(|lost| (since..=at).contains(lost)) {
            let step = &subject.key.steps[subject.accepted_by(at.saturating_sub(TOLERANCE))];
            Guarantee::SerialResult
                .require(step.n == 0 || step.fields().is_none() || step.sent + ttl <= at + TOLERANCE, || {
                    format!("a value expires at {at:.3?}, though record {} came at {:.3?}", step.n, step.sent)
                })?;
        }
    }
    // The rigs wait for longer than the `ttl` at the end.
    let has_expired = views.last().is_none_or(|(_, last)| last.expiring.is_none());
    Guarantee::SerialResult.require(has_expired, || "a value with a `ttl` never expires".into())?;
    Guarantee::SerialResult.require(
        views.iter().any(|(_, view)| view.expiring.is_some()) || views.iter().all(|(_, view)| view.is_empty()),
        || "the value with a `ttl` is never written".into(),
    )
}
