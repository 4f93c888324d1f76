//! Sinks get each committed record at least once, first deliveries in key order, with a stable id.

use std::collections::BTreeMap;

use super::values::{self, Trail};
use super::{Checked, Guarantee, Subject};
use crate::guarantees::history::{OperationKind, Row};
use crate::guarantees::job::{Call, Emit};
use crate::guarantees::model::Effect;

pub fn check(subject: &Subject, trail: &Trail) -> Checked {
    let Some(emit) = subject.job.sink else { return Ok(()) };
    let mut firsts: BTreeMap<usize, &Row> = BTreeMap::new();
    let mut records_by_id = BTreeMap::new();
    for &row in &subject.rows {
        let step = check_row(subject, emit, row)?;
        let n = *records_by_id.entry(&row.id).or_insert(row.n);
        Guarantee::Sinks.require(n == row.n, || format!("records {n} and {} share the id {}", row.n, row.id))?;
        if let Some(first) = firsts.get(&step) {
            // A result that is renewed comes under a new id.
            let is_renewal = first.a != row.a && subject.may_be_renewed(row.at);
            // A record that only a renewal had sent comes under its own id when it is replayed.
            let is_replayed = subject.job.max_age.is_some()
                && subject.history.operations.iter().any(|operation| {
                    matches!(operation.kind, OperationKind::Replay { .. })
                        && (first.at..row.at).contains(&operation.asked)
                });
            Guarantee::Sinks.require(first.id == row.id || is_renewal || is_replayed, || {
                format!("{first:?} came again as {row:?}")
            })?;
            continue;
        }
        if let Some((_, newer)) = firsts.range(step..).next_back() {
            Guarantee::Sinks
                .require(may_follow(subject, step, row, newer), || format!("{row:?} came after {newer:?}"))?;
        }
        firsts.insert(step, row);
    }

    let steps = &subject.key.steps;
    if subject.job.coalesce {
        // Which records are committed is up to timing, but readers see them.
        for sighting in trail.0.iter().filter(|sighting| sighting.view.a.is_some() && !subject.key.has_moved()) {
            let fits = |row: &&Row| row.c == sighting.view.c && row.a.map(|a| a.n) == sighting.view.a.map(|a| a.n);
            Guarantee::Sinks.require(subject.rows.iter().any(fits), || format!("no row has {sighting:?}"))?;
        }
    }
    for (at, step) in steps.iter().enumerate() {
        let is_committed = !subject.job.coalesce || at == steps.len() - 1;
        let is_emitted = match step.effect {
            Effect::Erase => false,
            Effect::Clear { .. } => true,
            // Under coalescing, the change may be undone before it is committed.
            Effect::Write(_) => !step.dies() && (emit == Emit::All || (step.is_change && !subject.job.coalesce)),
        };
        if is_committed && is_emitted && !subject.may_be_erased(at) && !subject.has_uncertain_past(at) {
            Guarantee::Sinks.require(firsts.contains_key(&at), || format!("the sink never got record {}", step.n))?;
        }
    }
    Ok(())
}

/// Checks what a row holds, and returns its step.
fn check_row(subject: &Subject, emit: Emit, row: &Row) -> Checked<usize> {
    let Some(at) = subject.key.step_of(row.n) else {
        return Err(Guarantee::Sinks.broken(format!("{row:?} is of a record that the key did not accept")));
    };
    let step = &subject.key.steps[at];
    let is_out_of_turn = at < subject.key.last_move || is_run_again(subject, row);
    let has_answer = match row.a {
        // A record that is enriched out of turn takes its key's stored answer, if that is for the same input.
        Some(stamp) if is_out_of_turn => subject
            .key
            .step_of(stamp.n)
            .is_some_and(|origin| subject.key.steps[origin].input(Call::A) == step.input(Call::A)),
        Some(stamp) => values::answers(subject, stamp, at, 0),
        None => step.fields().is_none(),
    };
    Guarantee::Sinks.require(has_answer && row.c == step.input(Call::C).map(i64::from), || {
        format!("{row:?} does not fit {step:?}")
    })?;
    let may_be_change = step.is_change
        || step.fields().is_none()
        || subject.job.coalesce
        || subject.job.repeats_may_change()
        || subject.has_uncertain_past(at)
        || (subject.job.previous && at > 1 && subject.has_uncertain_past(at - 1))
        || subject.may_be_renewed(row.at);
    Guarantee::Sinks.require(emit == Emit::All || may_be_change, || format!("{row:?} is no change"))?;
    Ok(at)
}

fn is_run_again(subject: &Subject, row: &Row) -> bool {
    let sent = subject.history.log[row.n - 1].sent;
    subject.history.operations.iter().any(|operation| {
        matches!(operation.kind, OperationKind::Redrive | OperationKind::Replay { .. })
            && operation.asked <= row.at
            && sent <= operation.done
    })
}

/// Whether a record's first delivery may come after that of a newer one.
fn may_follow(subject: &Subject, step: usize, row: &Row, newer: &Row) -> bool {
    // Sinks come before Redis. So if a step is lost, its records are decided again, and one that was superseded or
    // unchanged the first time may now be sent.
    let may_be_decided_otherwise =
        subject.job.coalesce || subject.job.repeats_may_change() || subject.may_be_renewed(row.at);
    let has_lost_work = subject.history.troubles.iter().any(|it| it.loses_work() && it.overlaps(newer.at..row.at));
    step < subject.key.last_move || is_run_again(subject, row) || (may_be_decided_otherwise && has_lost_work)
}
