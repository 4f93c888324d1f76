//! Accounted for: the dead-letter stream holds the records that died, and each record is counted once.

use std::collections::BTreeMap;

use super::{Checked, Guarantee, Subject};
use crate::guarantees::history::{History, NEVER, OperationKind};
use crate::guarantees::job::Call;
use crate::guarantees::job::log::FAILING;
use crate::guarantees::model::{Effect, Model, Step};

pub fn check(subject: &Subject) -> Checked {
    let (key, history) = (subject.key, subject.history);
    let is_own = |n: &usize| key.step_of(*n).is_some() || key.malformed.contains(n);
    for (at, numbers) in &history.letters {
        let own: Vec<_> = numbers.iter().copied().filter(is_own).collect();
        let died = own.iter().filter_map(|&n| key.step_of(n));
        if let Some(step) = died.clone().map(|step| &key.steps[step]).find(|step| !step.dies()) {
            return Err(Guarantee::AccountedFor.broken(format!("at {at:.3?}, a good record is dead: {step:?}")));
        }
        let is_failing = |step: &&Step| step.input(Call::A) == Some(FAILING);
        if died.clone().any(|step| is_failing(&&key.steps[step])) {
            let since = key.steps.iter().find(is_failing).unwrap().sent;
            Guarantee::AccountedFor.require(since + subject.job.retry_for.unwrap_or(NEVER) <= *at, || {
                format!("at {at:.3?}, one of {own:?} is dead before its `retry_for` is over")
            })?;
        }
        Guarantee::AccountedFor.require(own.windows(2).all(|pair| pair[0] < pair[1]), || {
            format!("at {at:.3?}, a record has two letters: {own:?}")
        })?;
        Guarantee::AccountedFor.require(!subject.job.coalesce || died.count() <= 1, || {
            format!("at {at:.3?}, a coalescing key has the letters {own:?}")
        })?;
    }

    let letters = last_letters(history);
    let dying = key.steps.iter().filter(|step| step.dies()).map(|step| step.n);
    for n in dying.chain(key.malformed.iter().copied()) {
        let is_there = letters.contains(&n);
        Guarantee::AccountedFor.require(must_have_letter(subject, n).is_none_or(|due| due == is_there), || {
            format!("record {n} {} a dead letter at the end", if is_there { "still has" } else { "lacks" })
        })?;
    }
    Ok(())
}

/// Whether a record that dies has a letter at the end. `None` if either is right.
fn must_have_letter(subject: &Subject, n: usize) -> Option<bool> {
    let (key, history) = (subject.key, subject.history);
    let is_malformed = key.step_of(n).is_none();
    let later = &key.steps[key.steps.partition_point(|step| step.n <= n)..];
    let sent = history.log[n - 1].sent;
    let is_redriven = history.mended.is_some_and(|mended| {
        subject.operations(OperationKind::Redrive).any(|redrive| mended < redrive.asked && redrive.done < NEVER)
    });

    if is_redriven && !is_malformed {
        Some(false)
    } else if n < key.steps[key.last_move].n || !key.lies_in(&[history.log[n - 1].partition]) {
        // It may have been late, or have come after the tombstone that follows it.
        None
    } else if later.iter().any(|step| step.effect == Effect::Erase)
        || subject.erasures().any(|erasure| erasure.done < NEVER && history.accepted_by(sent) <= erasure.asked)
    {
        Some(false)
    } else if subject.erasures().any(|erasure| sent <= erasure.done) {
        None
    } else if later
        .first()
        .is_some_and(|next| subject.operations(OperationKind::Redrive).any(|it| next.sent <= it.done))
    {
        // Redriven behind a newer record it is late, and dies again only if it is enriched for a sink.
        None
    } else if !subject.job.coalesce {
        Some(true)
    } else if is_malformed {
        // The key's one letter is meant for the records that it accepts. Whether this one counts is left open.
        None
    } else if later.is_empty() {
        // A record that cannot be parsed may have taken its place.
        key.malformed.iter().all(|&malformed| malformed < n).then_some(true)
    } else if key.last().fields().is_some() {
        Some(false)
    } else {
        // Nothing says whether a clear counts as the key's success.
        None
    }
}

fn last_letters(history: &History) -> &[usize] {
    history.letters.last().map_or(&[], |(_, numbers)| numbers)
}

pub fn check_keyless(history: &History, model: &Model) -> Checked {
    let has_key = |n: &usize| {
        let key = &model.keys[&history.log[n - 1].key];
        key.step_of(*n).is_some() || key.malformed.contains(n)
    };
    let keyless: Vec<_> = last_letters(history).iter().copied().filter(|n| !has_key(n)).collect();
    Guarantee::AccountedFor.require(keyless == model.keyless_dead, || {
        format!("the dead letters without a key are {keyless:?}, not {:?}", model.keyless_dead)
    })
}

pub fn check_outcomes(history: &History, model: &Model) -> Checked {
    let Some(counted) = history.outcomes.as_ref() else { return Ok(()) };
    let has_moves = model.keys.values().any(|key| key.has_moved());
    // Outcomes that timing can turn into each other are counted together.
    let merge = |outcomes: &BTreeMap<String, u64>| {
        let mut merged = BTreeMap::new();
        for (outcome, count) in outcomes.iter().filter(|(_, count)| **count > 0) {
            let name = match outcome.as_str() {
                "superseded" if !history.job.coalesce => "superseded",
                _ if has_moves => "any",
                "changed" | "unchanged" | "dead" | "superseded" if history.job.coalesce => "accepted",
                "changed" | "unchanged" if history.job.repeats_may_change() => "written",
                other => other,
            };
            *merged.entry(name.to_owned()).or_insert(0) += count;
        }
        merged
    };
    Guarantee::AccountedFor.require(merge(counted) == merge(&model.outcomes), || {
        format!("it counted {counted:?}, where one at a time gives {:?}", model.outcomes)
    })
}
