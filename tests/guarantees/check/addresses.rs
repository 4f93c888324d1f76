//! Names that pass between keys: an older record never overwrites a newer one's, and each ends as a one-at-a-time run
//! leaves it.

use std::collections::BTreeMap;

use super::{Checked, Guarantee, Subject, Violation};
use crate::guarantees::history::History;

/// A step that writes an address.
struct Claim {
    n: usize,
    key: usize,
    value: u32,
    /// The key still produces the address at the end.
    is_held: bool,
    /// The step may never be committed.
    may_be_dropped: bool,
}

pub fn check(history: &History, subjects: &BTreeMap<usize, Subject>) -> Checked {
    if history.job.emails.is_none() {
        return Ok(());
    }
    let mut claims: BTreeMap<usize, Vec<Claim>> = BTreeMap::new();
    for subject in subjects.values() {
        let has_values =
            history.views.get(&subject.number).and_then(|views| views.last()).is_some_and(|(_, view)| !view.is_empty());
        for (at, step) in subject.key.steps.iter().enumerate() {
            let Some(fields) = step.fields() else { continue };
            let is_held = has_values && step.n == subject.key.last().n;
            let may_be_dropped = history.job.coalesce || at < subject.key.last_move || subject.may_be_erased(at);
            let claim = Claim { n: step.n, key: subject.number, value: fields.claim, is_held, may_be_dropped };
            claims.entry(fields.email as usize).or_default().push(claim);
        }
    }
    for (email, mut claims) in claims {
        let seen = history.addresses.get(&email).map_or(&[][..], Vec::as_slice);
        for pair in seen.windows(2) {
            let [(since, Some(before)), (at, Some(after))] = *pair else { continue };
            let has_lost_tail = history.lost_tails.iter().any(|lost| (since..=at).contains(lost));
            Guarantee::ForwardOnly.require(before < after || has_lost_tail, || {
                format!("at {at:.3?}, address {email} goes back from claim {before} to {after}")
            })?;
        }
        claims.sort_by_key(|claim| std::cmp::Reverse(claim.n));
        let end = seen.last().and_then(|(_, value)| *value);
        if !may_end_as(&claims, end) {
            let Claim { n, key, .. } = claims[0];
            let message =
                format!("address {email} ends as {end:?}. Record {n} wrote it last, and readers saw {seen:.3?}");
            return Err(Violation { key: Some(key), ..Guarantee::SerialResult.broken(message) });
        }
    }
    Ok(())
}

/// `claims` come newest first. The newest that was committed decides: its key holds the address, or has deleted it.
fn may_end_as(claims: &[Claim], end: Option<u32>) -> bool {
    for claim in claims {
        if end == claim.is_held.then_some(claim.value) {
            return true;
        }
        if claim.is_held || !claim.may_be_dropped {
            return false;
        }
    }
    false
}
