//! The checkers. Each is a pure function of a run's history and the model.

mod addresses;
mod bill;
mod expiry;
mod letters;
mod progress;
mod sinks;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use super::history::{History, Operation, OperationKind, Request, Row};
use super::job::Job;
use super::model::{Key, Model};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Guarantee {
    SerialResult,
    ForwardOnly,
    AccountedFor,
    /// No needless call.
    Bill,
    Sinks,
    /// Isolation.
    Progress,
}

#[derive(Debug)]
pub struct Violation {
    pub guarantee: Guarantee,
    pub key: Option<usize>,
    pub message: String,
}

type Checked<T = ()> = Result<T, Violation>;

impl Guarantee {
    fn broken(self, message: String) -> Violation {
        Violation { guarantee: self, key: None, message }
    }

    fn require(self, holds: bool, describe: impl FnOnce() -> String) -> Checked {
        if holds { Ok(()) } else { Err(self.broken(describe())) }
    }
}

/// The first violation of each guarantee.
#[derive(Default)]
pub struct Verdict {
    pub violations: BTreeMap<Guarantee, Violation>,
    /// Answers that were paid for again, which a fault excuses.
    pub repeated_calls: u64,
}

impl Verdict {
    fn note<T>(&mut self, key: Option<usize>, checked: Checked<T>) -> Option<T> {
        let keep = |violation: Violation| {
            self.violations.entry(violation.guarantee).or_insert(Violation { key: violation.key.or(key), ..violation });
        };
        checked.map_err(keep).ok()
    }

    /// The story of each key that a violation names.
    pub fn story(&self, history: &History) -> String {
        let keys: BTreeSet<_> = self.violations.values().filter_map(|violation| violation.key).collect();
        keys.into_iter().map(|key| format!("key {key}:\n{}", history.story(key))).collect()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.violations.values().try_for_each(|Violation { guarantee, key, message }| match key {
            Some(key) => writeln!(f, "{guarantee:?}, key {key}: {message}"),
            None => writeln!(f, "{guarantee:?}: {message}"),
        })
    }
}

/// One key's part of the model and of the history.
struct Subject<'a> {
    number: usize,
    key: &'a Key,
    job: &'a Job,
    history: &'a History,
    requests: Vec<&'a Request>,
    rows: Vec<&'a Row>,
}

impl Subject<'_> {
    fn operations(&self, kind: OperationKind) -> impl Iterator<Item = &Operation> {
        self.history.operations.iter().filter(move |operation| operation.kind == kind)
    }

    fn erasures(&self) -> impl Iterator<Item = &Operation> {
        self.operations(OperationKind::Erase(self.number))
    }

    /// Whether an operator may have erased the key after this step was accepted.
    fn may_be_erased(&self, step: usize) -> bool {
        self.erasures().any(|erasure| self.key.steps[step].sent <= erasure.done)
    }

    /// Whether the key may meet this step in another state than the step before leaves.
    fn has_uncertain_past(&self, step: usize) -> bool {
        step <= self.key.last_move && self.key.has_moved() || self.may_be_erased(step - 1)
    }

    /// Whether anything but a new record may have made the key call or write again by then.
    fn may_be_renewed(&self, at: Duration) -> bool {
        let concerns_key = |operation: &Operation| match operation.kind {
            OperationKind::Erase(key) | OperationKind::Refresh(key) => key == self.number,
            _ => true,
        };
        self.job.max_age.is_some() || self.history.operations.iter().any(|it| it.asked <= at && concerns_key(it))
    }

    /// The newest step that is sure to be accepted by then.
    fn accepted_by(&self, at: Duration) -> usize {
        self.key.steps[1..].partition_point(|step| self.history.accepted_by(step.sent) <= at)
    }
}

pub fn judge(history: &History) -> Verdict {
    let (job, mut verdict) = (&history.job, Verdict::default());
    let model = Model::run(job, &history.log);
    let mut subjects: BTreeMap<usize, Subject> = BTreeMap::new();
    for (&number, key) in &model.keys {
        subjects.insert(number, Subject { number, key, job, history, requests: Vec::new(), rows: Vec::new() });
    }
    for request in &history.requests {
        request.key.inspect(|key| subjects.get_mut(key).unwrap().requests.push(request));
    }
    for row in &history.rows {
        subjects.get_mut(&row.key).unwrap().rows.push(row);
    }

    verdict.note(None, Guarantee::Progress.require(history.stuck.is_none(), || format!("stuck: {:?}", history.stuck)));
    for subject in subjects.values() {
        let key = Some(subject.number);
        verdict.note(key, letters::check(subject));
        verdict.note(key, expiry::check(subject));
        if job.immediate {
            let trail = verdict.note(key, values::follow(subject, values::Group::Immediate));
            trail.map(|trail| verdict.note(key, progress::check_immediate(subject, &trail)));
        }
        let Some(trail) = verdict.note(key, values::follow(subject, values::Group::Committed)) else { continue };
        verdict.note(key, values::check_end(subject, &trail));
        verdict.note(key, progress::check(subject, &trail));
        verdict.note(key, sinks::check(subject, &trail));
        verdict.repeated_calls += verdict.note(key, bill::check(subject, &trail)).unwrap_or(0);
    }
    verdict.note(None, addresses::check(history, &subjects));
    verdict.note(None, letters::check_keyless(history, &model));
    verdict.note(None, letters::check_outcomes(history, &model));
    verdict
}
