//! No needless call: every answer that the API gives is one that the mode allows, or one that a fault made the
//! pipeline lose.
//!
//! The model says what a key needs: one answer for each run of records with the same input. Operators add to that.
//! Each answer is booked against one such need, and an answer that finds none open must have a fault to blame.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::progress::DEBOUNCE_LIMIT;
use super::values::Trail;
use super::{Checked, Guarantee, Subject};
use crate::guarantees::history::{Fate, NEVER, Operation, OperationKind, Request, Trouble, TroubleKind};
use crate::guarantees::job::{Call, Emit, definition};
use crate::guarantees::model::Run;

/// One fault can cost an answer twice: its former owner and its new one may both ask again.
const REPEATS_PER_FAULT: usize = 2;

/// Returns how many answers were paid for again, with a fault to blame.
pub fn check(subject: &Subject, trail: &Trail) -> Checked<u64> {
    check_idempotency_keys(subject)?;
    // While its records lie in two partitions, a key may have two owners, each of which makes its calls.
    if subject.key.has_moved() {
        return Ok(0);
    }
    let mut repeats = 0;
    for call in Call::ALL {
        let mut account = Account::new(subject, trail, call);
        for request in subject.requests.iter().filter(|request| request.call == call && request.fate != Fate::Failed) {
            account.book(request)?;
        }
        repeats += account.excused.values().sum::<usize>() as u64;
    }
    Ok(repeats)
}

/// One key's answers to one call.
struct Account<'a> {
    subject: &'a Subject<'a>,
    trail: &'a Trail,
    runs: Vec<Run>,
    /// Each run that has had its answer, with the call's definition.
    paid: BTreeSet<(usize, u32)>,
    /// An operation for each answer that it may still ask for.
    spare: Vec<&'a Operation>,
    /// The number of repeats, by trouble and run.
    excused: BTreeMap<(usize, usize), usize>,
    booked: Vec<&'a Request>,
}

impl<'a> Account<'a> {
    fn new(subject: &'a Subject, trail: &'a Trail, call: Call) -> Self {
        let operations = subject.history.operations.iter();
        Self {
            subject,
            trail,
            runs: subject.key.runs(call),
            paid: BTreeSet::new(),
            spare: operations.flat_map(|it| std::iter::repeat_n(it, allowance(subject, call, it))).collect(),
            excused: BTreeMap::new(),
            booked: Vec::new(),
        }
    }

    fn book(&mut self, request: &'a Request) -> Checked {
        let key = self.subject.key;
        let fits = |run: &Run| {
            let has_record = |n| key.step_of(n).is_some_and(|step| run.steps.contains(&step));
            run.input == request.input
                && *run.steps.start() <= key.sent_by(request.at)
                && request.n.is_none_or(has_record)
        };
        let runs: Vec<usize> = (0..self.runs.len()).filter(|&run| fits(&self.runs[run])).collect();
        Guarantee::Bill.require(!runs.is_empty(), || format!("no record needs {request:?}"))?;

        let open = runs.iter().copied().find(|&run| self.is_open(run, request));
        let spare = self.spare.iter().position(|operation| self.may_pay(operation, request));
        if let Some(run) = open {
            self.paid.insert((run, request.definition));
            self.check_coalescing(&self.runs[*runs.last().unwrap()], request)?;
            self.check_debounce(run, request)?;
        } else if !self.is_renewal(request) && !self.is_refusal_over(request) {
            match (self.excuse(&runs, request), spare) {
                (Some(excuse), _) => *self.excused.entry(excuse).or_default() += 1,
                (None, Some(spare)) => _ = self.spare.remove(spare),
                (None, None) => return Err(Guarantee::Bill.broken(format!("nothing calls for {request:?}"))),
            }
        }
        self.booked.push(request);
        Ok(())
    }

    fn may_pay(&self, operation: &Operation, request: &Request) -> bool {
        // These cost their calls at the key's next record, long after they are done.
        let is_lasting = matches!(operation.kind, OperationKind::Erase(_) | OperationKind::NewRules { .. });
        // Its own answer may have been booked against a run that this request is for.
        let is_during = |it: &Request| (operation.asked..operation.done).contains(&it.at);
        operation.asked < request.at && (is_lasting || is_during(request) || self.booked.iter().any(|it| is_during(it)))
    }

    fn is_open(&self, run: usize, request: &Request) -> bool {
        let steps = &self.runs[run].steps;
        // The request is that of the record which changed the input, unless it is new rules that call for it.
        let is_first = request.n.is_none_or(|n| n == self.subject.key.steps[*steps.start()].n);
        !self.paid.contains(&(run, request.definition))
            && (is_first || request.definition > 0)
            && (self.trail.at(request.at).earliest.step <= *steps.end() || self.may_be_under_way(*steps.end(), request))
    }

    /// A clear acts at once, and a request that was about to leave may still arrive.
    fn may_be_under_way(&self, last_step: usize, request: &Request) -> bool {
        let lag = self.subject.history.pace.map_or(Duration::from_secs(5), |pace| pace.calls);
        self.trail.at(request.at.saturating_sub(lag)).earliest.step <= last_step
    }

    /// A refusal stands for `retry_for`. After that, the next record with the same input asks again.
    fn is_refusal_over(&self, request: &Request) -> bool {
        let retry_for = self.subject.job.retry_for.unwrap_or(NEVER);
        let Some(last) = self.booked.last().filter(|last| last.fate == Fate::Refused && last.n < request.n) else {
            return false;
        };
        // A refresh that is refused as well does not start the time again.
        self.booked.iter().any(|it| it.fate == Fate::Refused && it.n == last.n && it.at + retry_for <= request.at)
    }

    /// `max_age` may renew a result in the second half of its life.
    fn is_renewal(&self, request: &Request) -> bool {
        let Some(max_age) = self.subject.job.max_age.filter(|_| request.call == Call::A) else { return false };
        let stamp = self.trail.at(request.at).view.a;
        let (stored, since) = (stamp.map(|stamp| stamp.answered), stamp.map(|stamp| stamp.n));
        let last = self.booked.iter().rfind(|it| (since..=request.n).contains(&it.n) && it.input == request.input);
        let newest = last.map(|last| last.at).max(stored);
        let has_lost_work =
            |since| self.subject.history.troubles.iter().any(|it| it.loses_work() && it.overlaps(since..request.at));
        stored.is_some_and(|stored| stored + max_age / 2 <= request.at)
            && newest.is_some_and(|newest| newest + max_age / 2 <= request.at || has_lost_work(newest))
    }

    /// A trouble and a run, such that the trouble may have cost the pipeline that run's answer.
    fn excuse(&self, runs: &[usize], request: &Request) -> Option<(usize, usize)> {
        let troubles = self.subject.history.troubles.iter().enumerate();
        let earlier = troubles.filter(|(_, trouble)| trouble.during.start <= request.at);
        earlier.flat_map(|(index, trouble)| runs.iter().map(move |&run| (index, trouble, run))).find_map(
            |(index, trouble, run)| {
                let has_room = self.excused.get(&(index, run)).is_none_or(|count| *count < REPEATS_PER_FAULT);
                (has_room && self.may_have_lost(trouble, &self.runs[run], request)).then_some((index, run))
            },
        )
    }

    fn may_have_lost(&self, trouble: &Trouble, run: &Run, request: &Request) -> bool {
        let (process, partitions) = match &trouble.kind {
            TroubleKind::Interruption { process, partitions } => (process, partitions),
            TroubleKind::LostTail => return self.subject.key.steps[*run.steps.start()].sent <= trouble.during.end,
            _ => return false,
        };
        // The partitions that a process keeps through a rebalance lose nothing.
        if partitions.as_ref().is_some_and(|partitions| !self.subject.key.lies_in(partitions)) {
            return false;
        }
        // A record that has waited a second is stored with the answers that it has, so only recent ones can be lost.
        let unstored_for = self.subject.history.pace.map_or(NEVER, |pace| pace.calls + pace.intake);
        let at_risk = trouble.during.start.saturating_sub(unstored_for)..trouble.during.end;
        let is_hit = |it: &Request| {
            it.input == request.input && process.is_none_or(|process| process == it.process) && at_risk.contains(&it.at)
        };
        // The request itself is hit if it comes from a former owner that has not noticed yet.
        (is_hit(request) || self.booked.iter().any(|earlier| is_hit(earlier)))
            && !self.is_stored(run, request, trouble.during.start)
    }

    fn is_stored(&self, run: &Run, request: &Request, at: Duration) -> bool {
        let seen = self.trail.at(at);
        let is_asked_again = self.subject.history.operations.iter().any(|operation| {
            let is_under_way = at <= operation.done || matches!(operation.kind, OperationKind::Erase(_));
            allowance(self.subject, request.call, operation) > 0 && operation.asked <= request.at && is_under_way
        });
        let has_definition =
            seen.view.x_and_meaning().is_some_and(|(_, meaning)| definition(meaning) >= request.definition);
        !is_asked_again
            && (seen.earliest.step > *run.steps.end() || (run.steps.contains(&seen.earliest.step) && has_definition))
    }

    /// Under coalescing a key catches up in one round: after an answer, it calls for nothing that had been replaced.
    fn check_coalescing(&self, run: &Run, request: &Request) -> Checked {
        let Some(before) = self.booked.last().filter(|_| self.subject.job.coalesce) else { return Ok(()) };
        let newest = self.subject.accepted_by(before.at);
        let is_disturbed = self.subject.may_be_renewed(request.at)
            || self.subject.history.troubles.iter().any(|it| it.loses_work() && it.overlaps(before.at..request.at));
        Guarantee::Bill.require(*run.steps.end() >= newest || is_disturbed, || {
            format!("record {} had replaced that of {request:?}", self.subject.key.steps[newest].n)
        })
    }

    /// A call waits until its input has rested, unless the input has been changing for too long.
    fn check_debounce(&self, run: usize, request: &Request) -> Checked {
        let Some(debounce) = self.subject.job.debounce.filter(|_| request.call == Call::A) else { return Ok(()) };
        let changed = |run: &Run| self.subject.key.steps[*run.steps.start()].sent;
        let stored = self.trail.at(request.at).earliest.step;
        let unserved = self.runs[..=run].iter().find(|run| *run.steps.start() > stored);
        let may_go = changed(&self.runs[run]) + debounce <= request.at + Duration::from_millis(10)
            || unserved.is_none_or(|run| changed(run) + debounce * DEBOUNCE_LIMIT <= request.at + debounce)
            || self.subject.may_be_renewed(request.at);
        Guarantee::Bill.require(may_go, || format!("{request:?} did not wait for its input to rest"))
    }
}

/// How many answers to this call an operation may cost the key.
fn allowance(subject: &Subject, call: Call, operation: &Operation) -> usize {
    let dead = || subject.key.steps.iter().filter(|step| step.dies() && step.sent <= operation.done).count();
    match operation.kind {
        OperationKind::Erase(key) | OperationKind::Refresh(key) => usize::from(key == subject.number),
        OperationKind::Redrive => dead(),
        // Old records are enriched again for a sink that wants all, with one call for each change.
        OperationKind::Replay { .. } if subject.job.sink == Some(Emit::All) => subject.key.runs(call).len() + dead(),
        // They make only the calls whose input or definition changed, or that have no result.
        OperationKind::Replay { .. } | OperationKind::Backfill { .. } => usize::from(call == Call::A && dead() > 0),
        // A key that changes hands meanwhile may meet the old rules after the new ones, and then the new ones again.
        OperationKind::NewRules { meaning } => {
            let changes_hands = subject
                .history
                .troubles
                .iter()
                .any(|it| it.loses_work() && it.overlaps(operation.asked..operation.done));
            if call == Call::A && meaning >= 2 && changes_hands { 2 } else { 0 }
        }
    }
}

/// An unbatched call carries an `Idempotency-Key`, which is the same on retry and after a crash, and its own.
fn check_idempotency_keys(subject: &Subject) -> Checked {
    let mut by_record = BTreeMap::new();
    let mut by_key = BTreeMap::new();
    for request in subject.requests.iter().filter(|request| !subject.job.batch || request.call == Call::C) {
        let Some(sent) = &request.idempotency_key else {
            return Err(Guarantee::Bill.broken(format!("{request:?} has no idempotency key")));
        };
        let content = (request.call, request.input, request.n, request.definition);
        let first = *by_key.entry(sent).or_insert(content);
        Guarantee::Bill.require(first == content, || format!("{request:?} has the idempotency key of {first:?}"))?;
        if request.n.is_some() && !subject.may_be_renewed(request.at) {
            let first = *by_record.entry(content).or_insert(sent);
            Guarantee::Bill.require(first == sent, || format!("{request:?} was first sent with the key {first}"))?;
        }
    }
    Ok(())
}
