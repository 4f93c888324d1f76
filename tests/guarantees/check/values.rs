//! Serial result and forward only: whatever a reader sees of a key is what some prefix of its records leaves, and that
//! prefix never gets shorter.

use std::time::Duration;

use super::{Checked, Guarantee, Subject};
use crate::guarantees::history::{NEVER, OperationKind};
use crate::guarantees::job::view::{NO_PREVIOUS, Stamp, View, groups_of};
use crate::guarantees::job::{Call, definition};

/// Values that change together.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Group {
    Committed,
    Immediate,
}

/// How far a key has come: to a step, and then perhaps to an operator's erasure.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    pub step: usize,
    pub is_erased: bool,
}

/// Several points may look alike, so a view only tells between which two its key was.
#[derive(Debug, Clone, Copy)]
pub struct Sighting {
    pub at: Duration,
    pub view: View,
    pub earliest: Point,
    pub latest: Point,
}

/// A key's sightings in order of time. The first is that of the empty Redis.
pub struct Trail(pub Vec<Sighting>);

impl Trail {
    /// What readers saw at that time.
    pub fn at(&self, at: Duration) -> &Sighting {
        &self.0[self.0.partition_point(|sighting| sighting.at <= at) - 1]
    }

    pub fn last(&self) -> &Sighting {
        self.0.last().unwrap()
    }
}

/// Finds the point of each view, and fails if a view has none or the key goes back.
pub fn follow(subject: &Subject, group: Group) -> Checked<Trail> {
    let mut views = vec![(Duration::ZERO, View::default())];
    views.extend(subject.history.views.get(&subject.number).into_iter().flatten());
    // A key's values must be right when an erasure is reported done, and at the end, whether they change then or not.
    let moments =
        subject.erasures().map(|erasure| erasure.done).filter(|done| *done < NEVER).chain([subject.history.ended]);
    for at in moments {
        let index = views.partition_point(|(seen, _)| *seen <= at);
        views.insert(index, (at, views[index - 1].1));
    }

    let mut trail = Trail(Vec::new());
    for (index, &(at, view)) in views.iter().enumerate() {
        let has_lost_tail = |since| subject.history.lost_tails.iter().any(|lost| (since..=at).contains(lost));
        let before = trail.0.last().filter(|before| !has_lost_tail(before.at));
        let erased = erased_by(subject, &trail, at);
        let reached = before.map(|before| before.earliest).max(erased).unwrap_or_default();
        let forgotten = erased.map_or(0, |erased| erased.step);
        let fits = |point: &Point| shows(subject, group, &view, *point, forgotten, at);

        let Some(earliest) = points(reached, subject.key.sent_by(at)).find(fits) else {
            let is_old = points(Point::default(), reached.step).any(|point| shows(subject, group, &view, point, 0, at));
            let guarantee = if is_old { Guarantee::ForwardOnly } else { Guarantee::SerialResult };
            let n = subject.key.steps[reached.step].n;
            return Err(guarantee.broken(format!("at {at:.3?}, {group:?} values {view:?} fit no record from {n} on")));
        };
        let until = views.get(index + 1).map_or(NEVER, |(next, _)| *next);
        let latest = points(earliest, subject.key.sent_by(until)).rev().find(fits).unwrap_or(earliest);
        trail.0.push(Sighting { at, view, earliest, latest });
    }
    let last = subject.key.steps.len() - 1;
    Guarantee::SerialResult.require(trail.last().latest.step == last, || {
        format!("{group:?} values end as {:?}, which is not what {:?} leaves", trail.last().view, subject.key.last())
    })?;
    Ok(trail)
}

fn points(from: Point, last_step: usize) -> impl DoubleEndedIterator<Item = Point> {
    let both = |step| [false, true].map(|is_erased| Point { step, is_erased });
    (from.step..=last_step).flat_map(both).filter(move |point| *point >= from)
}

/// The point to which finished erasures have brought the key at least. An erasure covers the records that were accepted
/// when it was asked for, pending or not.
fn erased_by(subject: &Subject, trail: &Trail, at: Duration) -> Option<Point> {
    let done = subject.erasures().filter(|erasure| erasure.done <= at);
    let step =
        done.map(|erasure| trail.at(erasure.asked).earliest.step.max(subject.accepted_by(erasure.asked))).max()?;
    Some(Point { step, is_erased: true })
}

/// Whether a key at `point` may look like this. The answers for steps up to `forgotten` were erased.
fn shows(subject: &Subject, group: Group, view: &View, point: Point, forgotten: usize, at: Duration) -> bool {
    let step = &subject.key.steps[point.step];
    if point.is_erased && !subject.erasures().any(|erasure| erasure.asked <= at && step.sent <= erasure.done) {
        return false;
    }
    let fields = step.fields().filter(|_| !point.is_erased);
    if group == Group::Immediate {
        return view.immediate == fields.map(|fields| fields.x.into());
    }
    let Some(fields) = fields else { return view.is_empty() };
    let Some((x, meaning)) = view.x_and_meaning() else { return false };
    let has_answer = match view.a {
        Some(stamp) => stamp.definition == definition(meaning) && answers(subject, stamp, point.step, forgotten),
        None => step.dies(),
    };
    x == fields.x
        && meaning >= step.meaning
        && has_answer
        && view.c == step.input(Call::C).map(i64::from)
        && view.expiring.is_none_or(|expiring| expiring == i64::from(x))
        && (view.groups == groups_of(fields) || !subject.job.members)
        && shows_previous(subject, view, point.step)
}

/// Whether this answer to call `a` may stand for that step.
pub fn answers(subject: &Subject, stamp: Stamp, at: usize, forgotten: usize) -> bool {
    let (key, step) = (subject.key, &subject.key.steps[at]);
    let oldest = if step.input_changed(Call::A) <= key.last_move {
        // The records that changed the input in between may have been late.
        0
    } else if subject.job.coalesce {
        // They may have been superseded, and an input that returns to the stored one makes no call.
        if step.last_reset < key.last_move { 0 } else { step.last_reset }
    } else {
        step.input_changed(Call::A)
    };
    key.step_of(stamp.n).is_some_and(|origin| {
        (oldest.max(forgotten + 1)..=at).contains(&origin) && key.steps[origin].input(Call::A) == step.input(Call::A)
    })
}

fn shows_previous(subject: &Subject, view: &View, at: usize) -> bool {
    let Some(shown) = view.previous else { return !subject.job.previous };
    shown == subject.key.steps[at].previous.map_or(NO_PREVIOUS, i64::from)
        || (shown == NO_PREVIOUS && subject.may_be_erased(at - 1))
        || at <= subject.key.last_move
}

/// What operators were told is done shows in the key's last values.
pub fn check_end(subject: &Subject, trail: &Trail) -> Checked {
    let view = trail.last().view;
    let Some((_, meaning)) = view.x_and_meaning() else { return Ok(()) };
    for operation in subject.history.operations.iter().filter(|operation| operation.done < NEVER) {
        let shows = match operation.kind {
            OperationKind::Refresh(key) if key == subject.number => {
                // A refresh concerns the stored record. It has nothing to do if there is none.
                // A newer record that was pending keeps the answer that it had.
                let stamps = trail.at(operation.asked).view.a.zip(view.a);
                stamps.is_none_or(|(old, last)| last.answered > operation.asked || last.n > old.n)
            }
            OperationKind::Redrive => view.a.is_some() || subject.history.mended.is_none_or(|at| at > operation.asked),
            // A backfill leaves a key alone whose values have expired, and only one of this job's has a `ttl`.
            OperationKind::Backfill { .. } if subject.job.ttl.is_some() => true,
            // For a key whose record is dead it fails, which keeps the old values. Such a key needs a redrive.
            OperationKind::Backfill { .. } if view.a.is_none() => true,
            OperationKind::Replay { meaning: due } | OperationKind::Backfill { meaning: due } => meaning >= due,
            _ => true,
        };
        Guarantee::SerialResult.require(shows, || format!("it ends as {view:?} in spite of {operation:?}"))?;
    }
    Ok(())
}
