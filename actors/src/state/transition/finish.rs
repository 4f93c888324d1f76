//! From the first job's results to its writes, its row and its key's next state.

use super::Transition;
use crate::flow::health::{History, Judgement};
use crate::rules::expr::Scope;
use crate::rules::input::{Delivery, Screening};
use crate::rules::message::Origin;
use crate::state::Wait;
use crate::state::derive::{Derivation, Derived, Failure, Needs};
use crate::state::effects::{Circuit, Event, Outcome, Row, Settled};
use crate::state::index::{Cause, Lane};
use crate::state::job::{Action, Job, Status};
use crate::state::output::Diff;
use crate::state::results::SavedResult;
use crate::state::write::Write;

/// How a job ends. Nothing of it has happened yet.
pub(super) struct Verdict {
    outcome: Outcome,
    failure: Option<Failure>,
    /// `None` leaves the key's results, or its outputs, as they are.
    results: Option<Vec<SavedResult>>,
    diff: Option<Diff>,
    notices: Vec<Write>,
    /// What the sinks get: `Some(None)` for an erasure.
    row: Option<Option<String>>,
    /// It has used an answer, which must be stored at once.
    has_called: bool,
    refresh_error: Option<String>,
}

impl Verdict {
    fn new(outcome: Outcome) -> Self {
        let (failure, results, diff, row, refresh_error) = Default::default();
        Self { outcome, failure, results, diff, notices: Vec::new(), row, has_called: false, refresh_error }
    }

    fn failed(failure: Failure) -> Self {
        Self { failure: Some(failure), ..Self::new(Outcome::Dead) }
    }

    fn fail_on(&mut self, error: Option<String>) {
        if self.failure.is_none() {
            self.failure = error.map(Failure::of_expression);
        }
    }
}

impl Transition<'_> {
    /// Works on the first job, which is out of the queue. Tells whether it finished, and otherwise puts it back.
    #[inline]
    pub(super) fn run(&mut self, mut job: Job) -> bool {
        if let Some(mut verdict) = self.decide(&mut job)
            && !self.must_hold(&mut job, &verdict)
        {
            job.calls.stop(&mut self.effects.cancel, |_| true);
            self.state.queue.finish(&job);
            self.refuse_if_told(&job, &mut verdict);
            self.carry_out(job, verdict);
            self.state.withdraw_at_ms = None;
            return true;
        }
        if job.accepted_ms == self.context.now_ms {
            self.touch(&job);
        }
        self.state.queue.put(job);
        false
    }

    /// Ends a record that is dead on arrival, and need not wait for its key's earlier ones.
    pub(super) fn finish_dead(&mut self, mut job: Job) {
        job.number = u64::MAX;
        if let Some(verdict) = self.decide(&mut job) {
            self.carry_out(job, verdict);
        }
    }

    /// `None` if the job waits.
    #[inline]
    fn decide(&mut self, job: &mut Job) -> Option<Verdict> {
        if !self.end_hold(job) {
            return None;
        }
        match &job.action {
            Action::Dead(cause) => Some(Verdict::failed(Failure { cause: cause.clone(), is_expression: false })),
            Action::Erase => Some(Verdict { row: self.rules.context.has_sinks.then_some(None), ..self.clear(job) }),
            Action::Clear => Some(self.with_row(job, self.clear(job), &Derived::default())),
            Action::Screen | Action::Rescreen => self.screen_again(job),
            Action::Update
                if !job.is_late && !job.rewrites && job.delivery == Delivery::Stream && self.repeats(job) =>
            {
                self.count_avoided(job, u64::MAX, 0);
                let verdict = Verdict::new(Outcome::Unchanged);
                Some(if self.emits_all(job) {
                    self.with_row(job, verdict, &Derived::saved(self.rules, &self.state.body))
                } else {
                    verdict
                })
            }
            Action::Update => loop {
                let (rules, body, context) = (self.rules, &self.state.body, self.context);
                let mut derivation = Derivation { rules, body, job, context, needs: Needs::default() };
                match derivation.run(&self.scope(&job.record, job.previous.as_deref())) {
                    Some(derived) => return Some(self.update(job, derived)),
                    None => {
                        let needs = derivation.needs;
                        if self.ask(job, needs) {
                            return None;
                        }
                    }
                }
            },
        }
    }

    fn screen_again(&mut self, job: &mut Job) -> Option<Verdict> {
        let (action, error) = match self.rules.screen(&self.scope(&job.record, job.previous.as_deref())) {
            Screening::Filtered => return Some(Verdict::new(Outcome::Filtered)),
            Screening::FilterFailed(cause) => return Some(Verdict::failed(Failure::of_expression(cause))),
            Screening::Passed => (Action::Update, None),
            Screening::Cleared => (Action::Clear, None),
            Screening::ClearFailed(cause) => (Action::Rescreen, Some(cause)),
        };
        job.is_news |= job.action == Action::Screen;
        job.action = action;
        if !job.is_late && self.state.accepted.marks.is_latest(&job.record.message.origin) {
            self.state.accepted.advance(job, self.rules.reads_previous);
        }
        match error {
            Some(cause) => Some(Verdict { failure: Some(Failure::of_expression(cause)), ..self.clear(job) }),
            None => self.decide(job),
        }
    }

    /// Deletes all that was written for the key, and forgets its results.
    fn clear(&self, job: &Job) -> Verdict {
        if job.is_late {
            return Verdict::new(Outcome::Late);
        }
        let is_erasure = job.action == Action::Erase;
        let scope = self.context.scope(self.rules, (!is_erasure).then_some(&job.record), job.previous.as_deref());
        let diff = self.diff(Some(job), self.blanks(false, &scope), job.rewrites || is_erasure);
        let notices = self.notices(&scope, diff.changes_values, true).0;
        Verdict { results: Some(Vec::new()), diff: Some(diff), notices, ..Verdict::new(Outcome::Cleared) }
    }

    /// Ingest has counted the calls that its repeats avoided, together with their outcomes.
    #[inline]
    fn count_avoided(&mut self, job: &Job, reused: u64, ruled_out: u64) {
        if !job.admission.is_counted {
            self.effects.avoided.push((reused, ruled_out));
        }
    }

    /// The verdict once every call has its result.
    fn update(&mut self, job: &Job, mut derived: Derived) -> Verdict {
        self.count_avoided(job, derived.reused, derived.ruled_out);
        self.effects.kept_items.append(&mut derived.kept_items);
        let mut verdict = Verdict {
            failure: derived.failure.take(),
            results: Some(std::mem::take(&mut derived.results)),
            has_called: derived.has_called,
            refresh_error: derived.refresh_error.take(),
            ..Verdict::new(Outcome::Late)
        };
        if job.is_late {
            return self.with_row(job, verdict, &derived);
        }
        let scope = Scope { results: &derived.values, ..self.scope(&job.record, job.previous.as_deref()) };
        let wants = self.wants(false, &scope, derived.failed);
        verdict.fail_on(wants.error);
        verdict.fail_on(self.wants(true, &scope, 0).error);
        let diff = (!derived.keeps_values).then(|| self.diff(Some(job), wants.wanted, job.rewrites));
        // A parked job's immediate writes were made when it was parked, which `is_news` remembers.
        let changes_immediates = || {
            self.rules.has_immediate_writes()
                && !self.state.queue.is_parked(job)
                && self.immediate_diff(Some(&job.record), job.previous.as_deref(), false).differs
        };
        let differs =
            job.is_news || derived.differs || diff.as_ref().is_some_and(|diff| diff.differs) || changes_immediates();
        let is_changed = if job.delivery.is_background() { derived.changes_results } else { differs };
        let (notices, error) = self.notices(&scope, diff.as_ref().is_some_and(|diff| diff.changes_values), is_changed);
        verdict.fail_on(error);
        let outcome = if is_changed { Outcome::Changed } else { Outcome::Unchanged };
        self.with_row(job, Verdict { outcome, diff, notices, ..verdict }, &derived)
    }

    fn with_row(&self, job: &Job, mut verdict: Verdict, derived: &Derived) -> Verdict {
        let is_change = match verdict.outcome {
            // A backfill finds a key that is cleared already.
            Outcome::Cleared if job.delivery.is_background() => {
                verdict.diff.as_ref().is_some_and(|diff| diff.changes_values)
            }
            outcome => matches!(outcome, Outcome::Changed | Outcome::Cleared),
        };
        if verdict.failure.is_none() && (self.emits_all(job) || (self.rules.context.has_sinks && is_change)) {
            let scope = Scope { results: &derived.values, ..self.scope(&job.record, job.previous.as_deref()) };
            match self.rules.row(&scope) {
                Ok(row) => verdict.row = Some(Some(row)),
                Err(error) => verdict.fail_on(Some(format!("output: {error}"))),
            }
        }
        verdict
    }

    /// A record's writes land all or not at all. So one that the store refuses leaves its key's values as they were.
    #[inline]
    fn refuse_if_told(&mut self, job: &Job, verdict: &mut Verdict) {
        if self.state.refused.0.is_empty() {
            return;
        }
        if job.number >= self.state.refused.1 {
            return self.state.refused.0.clear();
        }
        if job.action != Action::Update {
            return verdict.notices.retain(|notice| self.refusal(notice).is_none());
        }
        let immediate = self.immediate_diff(Some(&job.record), job.previous.as_deref(), false).writes;
        let mut writes = verdict.diff.iter().flat_map(|diff| &diff.writes).chain(&verdict.notices).chain(&immediate);
        if let Some(cause) = writes.find_map(|write| self.refusal(write)).filter(|_| !job.is_late) {
            let failure = Some(Failure { cause, is_expression: false });
            *verdict = Verdict {
                failure,
                results: verdict.results.take(),
                has_called: verdict.has_called,
                ..Verdict::new(Outcome::Dead)
            };
        }
    }

    /// A failed expression kills its record at once, unless so many have failed that the rules are presumed broken.
    #[inline]
    fn must_hold(&mut self, job: &mut Job, verdict: &Verdict) -> bool {
        let Some(failure) = verdict.failure.as_ref().filter(|failure| failure.is_expression) else {
            // A repeat evaluates nothing, and so proves nothing.
            self.effects.expressions_worked |=
                verdict.failure.is_none() && verdict.diff.is_some() && job.action == Action::Update;
            return false;
        };
        // An answer may be what it failed on.
        self.effects.forgets_cache |= !job.calls.attempts.is_empty();
        if job.delivery.is_rerun() || job.number < self.state.queue.abandoned_below {
            return false;
        }
        let (key, first_failed_us) = (self.context.key_hash, job.hold.as_ref().and_then(|hold| hold.first_failed_us));
        // A key whose last record died as well says nothing new about the rules.
        let is_suspect = self.state.body.failed_under == Some(self.rules.digest);
        let history = History { key, request: key, first_failed_us, is_suspect };
        let Judgement::Retry { failed_us, .. } = self.context.conditions.judge_expression(history, &failure.cause)
        else {
            return false;
        };
        let hold = job.hold.get_or_insert_default();
        hold.first_failed_us = first_failed_us.or(failed_us);
        hold.fail(failure.cause.clone(), self.context.now_ms, key);
        self.state.wait = Some(Wait { lane: Lane::new(Cause::Rules, ""), due_ms: hold.due_ms });
        self.state.skips_backlog = false;
        job.is_dirty = true;
        true
    }

    /// Tells whether a job may go on, which a held one may once its gap has passed.
    #[inline]
    fn end_hold(&mut self, job: &mut Job) -> bool {
        let Some(hold) = job.hold.as_mut().filter(|hold| hold.due_ms > 0) else { return true };
        let conditions = self.context.conditions;
        let due_ms = hold.next_try_ms(conditions.recovered_ms(Circuit::Expressions));
        if due_ms > self.context.now_ms && job.number >= self.state.queue.abandoned_below {
            self.state.wait = Some(Wait { lane: Lane::new(Cause::Rules, ""), due_ms });
            return false;
        }
        hold.due_ms = 0;
        // The API may have recovered: one record asks again to find out, and the others once it has.
        let has_worked =
            hold.first_failed_us.is_some_and(|first_us| conditions.have_expressions_worked_since(first_us));
        if has_worked || conditions.take_probe(Circuit::Expressions, true) {
            job.calls.attempts.retain(|attempt| !matches!(attempt.status, Status::Answered(..)));
            job.calls.rounds = 0;
        }
        true
    }

    #[inline]
    fn carry_out(&mut self, mut job: Job, mut verdict: Verdict) {
        let is_rerun = job.delivery.is_rerun();
        if is_rerun && let Some(failure) = verdict.failure.take() {
            if job.backfills && verdict.has_called {
                let results = verdict.results.take().into_iter().flatten();
                self.state.body.late_results = results.filter(|result| result.items.is_some()).collect();
            }
            // A failed refresh keeps the old values, and says so.
            verdict = Verdict { refresh_error: Some(failure.cause), ..Verdict::new(Outcome::Unchanged) };
        }
        let outcome = if verdict.failure.is_some() { Outcome::Dead } else { verdict.outcome };
        let (is_keyless, was_parked) = (self.context.key.is_keyless(), self.state.queue.is_parked(&job));
        let is_accepted = !job.is_late && !matches!(job.action, Action::Dead(_) | Action::Screen);
        let mut writes = self.move_state_on(&job, &mut verdict, is_accepted);
        if is_accepted {
            self.follow_immediates(
                job.rewrites || job.action == Action::Erase,
                verdict.notices.is_empty(),
                &mut writes,
            );
        }
        writes.append(&mut verdict.notices);
        self.end_backfill(job.backfills);

        let is_urgent = !writes.is_empty()
            || verdict.has_called
            || verdict.failure.is_some()
            || job.action == Action::Erase
            || job.delivery != Delivery::Stream && is_accepted
            || was_parked;
        self.state.unsaved.head |= is_accepted || was_parked;
        if is_urgent || verdict.row.is_some() {
            self.file_letters(&job, verdict.failure.take(), is_accepted);
            let is_stateful = self.state.is_dirty() && (!is_keyless || self.state.stored.exists);
            let (key, message) = (self.context.key.public().cloned(), &job.record.message);
            let commit = self.effects.commit.get_or_insert_default();
            commit.saves_state |= is_urgent && is_stateful;
            // A key's state tells a restart what it has accepted. Other work must be noted in the position.
            let is_from_source =
                matches!(job.delivery, Delivery::Stream | Delivery::Replay) && !job.admission.is_released;
            if is_urgent && is_from_source && (is_keyless || !is_accepted) {
                commit.offsets.push((message.partition, message.offset));
            }
            if job.delivery == Delivery::Stream && !writes.is_empty() {
                commit.published_us.push(message.origin.timestamp_us);
            }
            let salt = if job.delivery.is_background() { job.salt } else { 0 };
            let origin = Origin { log: message.origin.log ^ salt, ..message.origin };
            let record = (job.action != Action::Erase && !is_rerun).then(|| job.record.clone());
            commit.rows.extend(verdict.row.take().map(|json| (Row { origin, key, json }, record)));
            commit.writes.append(&mut writes);
            commit.attempts.append(&mut job.calls.attempts);
        } else {
            self.forget_redriven_letter(&job);
        }
        let waits = self.effects.commit.is_some();
        let event = (!job.is_stored && (is_accepted || waits)).then(|| job.to_event());
        let settled = self.settled(&job, outcome);
        self.release(&mut job.admission, (!is_rerun).then_some(outcome), settled, waits);
        if let Some(event) = event {
            self.state.remember(event, is_accepted && !is_urgent, waits);
        }
    }

    /// Makes the verdict the key's state, and returns its writes.
    #[inline]
    fn move_state_on(&mut self, job: &Job, verdict: &mut Verdict, is_accepted: bool) -> Vec<Write> {
        self.touch(job);
        let state = &mut *self.state;
        if !state.queue.has_unparked() {
            state.durable = state.accepted.clone();
        } else if !state.queue.is_parked(job) && job.number != u64::MAX {
            state.durable.advance(job, self.rules.reads_previous);
        }
        let body = &mut state.body;
        if let Some(error) = verdict.refresh_error.take() {
            body.refresh_error = Some((error, self.context.now_ms));
            state.unsaved.body = true;
        } else if is_accepted && (verdict.has_called || job.delivery.is_rerun() || job.action == Action::Clear) {
            state.unsaved.body |= body.refresh_error.take().is_some();
        }
        let Some(results) = verdict.results.take() else { return Vec::new() };
        if !is_accepted {
            if verdict.has_called {
                (body.late_results, state.unsaved.body) = (results, true);
            }
            return Vec::new();
        }
        let has_succeeded = job.action == Action::Update && verdict.failure.is_none();
        let settled = if has_succeeded { self.rules.fingerprint(&job.record) } else { None };
        let failed_under = verdict.failure.as_ref().filter(|failure| failure.is_expression).map(|_| self.rules.digest);
        state.unsaved.body |= verdict.has_called
            || verdict.diff.as_ref().is_some_and(|diff| diff.differs)
            || (body.settled, body.failed_under, body.rules) != (settled, failed_under, self.rules.digest)
            || !body.results.iter().map(|old| old.in_use).eq(results.iter().map(|new| new.in_use));
        (body.results, body.settled, body.failed_under, body.rules) =
            (results, settled, failed_under, self.rules.digest);
        if (job.delivery == Delivery::Stream || job.backfills) && !body.late_results.is_empty() {
            (body.late_results, state.unsaved.body) = (Vec::new(), true);
        }
        let Some(diff) = verdict.diff.take() else { return Vec::new() };
        body.outputs = diff.outputs;
        if job.action == Action::Erase {
            (body.outputs, body.refresh_error) = (Vec::new(), None);
        }
        diff.writes
    }

    #[inline]
    fn settled(&self, job: &Job, outcome: Outcome) -> Settled {
        let state = &*self.state;
        let has_succeeded =
            matches!(outcome, Outcome::Changed | Outcome::Unchanged) && job.delivery == Delivery::Stream;
        if !has_succeeded || !state.queue.is_empty() || state.body.settled.is_none() {
            Settled::No
        } else if self.rules.has_ttl() || state.accepted.marks.len() > 1 {
            Settled::WhileLive
        } else {
            Settled::WithoutActor
        }
    }
}

impl crate::state::KeyState {
    /// Notes what to do again should the next commit be rejected. A repeat is of use only until a newer one comes.
    pub(super) fn remember(&mut self, mut event: Event, is_repeat: bool, waits_for_commit: bool) {
        if let Event::Record(_, admission) = &mut event {
            admission.is_released |= !waits_for_commit;
            admission.is_counted |= !waits_for_commit;
        }
        if is_repeat && self.unsaved.ends_in_repeat {
            self.unsaved.events.pop();
        }
        self.unsaved.events.push(event);
        self.unsaved.ends_in_repeat = is_repeat && !waits_for_commit;
    }
}
