//! Which of a job's requests start now, and what becomes of their results.

use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::Transition;
use crate::flow::health::{History, Judgement};
use crate::rules::input::Delivery;
use crate::state::Wait;
use crate::state::derive::{Need, Needs};
use crate::state::effects::{AttemptError, CallId, CallRequest, CallResult, Circuit, Priority, Reply, Standing};
use crate::state::index::{Cause, Lane};
use crate::state::job::{Action, Attempt, Job, Status};
use crate::state::results::{CallFailure, FailureKind, spread};

/// A debounced call waits at most this many times its `debounce`.
const MAX_DEBOUNCES: i64 = 10;
/// A job with more requests than this is only looked at again once none is under way, so that its work grows no faster
/// than their number.
const FEW_REQUESTS: usize = 64;
/// Each round of a chain or of fallbacks needs a call of its own, so only a fault can take this many more.
const SPARE_ROUNDS: usize = 8;

impl Transition<'_> {
    /// Starts what can start of `needs`, and notes what the rest waits for. False if the job has given up on them
    /// instead, and must be derived again.
    pub(super) fn ask(&mut self, job: &mut Job, mut needs: Needs) -> bool {
        needs.inputs.sort_unstable();
        let is_needed = |attempt: &Attempt| needs.inputs.binary_search(&attempt.input).is_ok();
        job.calls.stop(&mut self.effects.cancel, |attempt| !is_needed(attempt));
        job.calls.attempts.retain(is_needed);
        self.add_attempts(job, &needs.requests);
        job.calls.are_own = true;

        let is_abandoned = job.number < self.state.queue.abandoned_below;
        if is_abandoned || job.calls.rounds > self.rules.calls.len() + SPARE_ROUNDS {
            let why =
                if is_abandoned { "abandoned by an operator" } else { "its request never comes out the same twice" };
            self.give_up(job, why);
            return false;
        }
        self.state.wait = self.debounce(job, &needs.requests).or_else(|| self.start(job, needs.requests));
        if let Some(wait) = self.state.wait.as_mut().filter(|_| job.delivery.is_background()) {
            wait.lane.cause = Cause::Background;
        }
        self.state.skips_backlog &= job.calls.running > 0;
        true
    }

    fn add_attempts(&self, job: &mut Job, needs: &[Need]) {
        let mut new = Vec::new();
        for need in needs {
            match job.calls.find_mut(need.input) {
                Some(attempt) => attempt.call = need.call,
                None => new.push(self.attempt(job, need)),
            }
        }
        if !new.is_empty() {
            job.calls.rounds += 1;
            new.append(&mut job.calls.attempts);
            new.sort_unstable_by_key(|attempt| attempt.input);
            new.dedup_by_key(|attempt| attempt.input);
            job.calls.attempts = new;
        }
    }

    fn attempt(&self, job: &Job, Need { call, input, origin, failed_before, .. }: &Need) -> Attempt {
        // The same on retry and after a crash. A repair or a renewal gets its own, or the API would repeat its answer.
        let parts = [
            origin.log,
            origin.partition.0 as u64,
            origin.offset.0 as u64,
            job.salt,
            *input as u64,
            (input >> 64) as u64,
        ];
        let idempotency_key =
            xxh3_128_with_seed(parts.map(u64::to_le_bytes).as_flattened(), self.rules.context.pipeline);
        let is_poison = *failed_before == Some(FailureKind::Poison);
        Attempt { input: *input, idempotency_key, call: *call, is_poison, status: Status::Idle, retries: None }
    }

    fn give_up(&mut self, job: &mut Job, why: &str) {
        job.calls.stop(&mut self.effects.cancel, |_| true);
        for attempt in job.calls.attempts.iter_mut().filter(|attempt| attempt.status == Status::Idle) {
            let cause =
                attempt.retries.as_ref().map_or(why.into(), |retries| format!("{why}, after: {}", retries.error));
            attempt.status = Status::Failed(CallFailure { cause, kind: FailureKind::Abandoned });
        }
    }

    /// A key's values change together, so none of a record's calls starts before all their inputs have rested.
    fn debounce(&self, job: &Job, needs: &[Need]) -> Option<Wait> {
        let debounced =
            needs.iter().filter(|_| job.delivery == Delivery::Stream && !job.refreshes).filter_map(|need| {
                let call = &self.rules.calls[need.call];
                Some((call, call.debounce?.as_millis() as i64, job.calls.trigger(&call.name)))
            });
        // The time that the key has spent waiting for other calls does not count towards the limit.
        let unserved_ms =
            debounced.clone().map(|(.., trigger)| trigger.map_or(0, |trigger| trigger.unserved_ms)).min()?;
        let rested = debounced.map(|(call, debounce_ms, trigger)| {
            let changed_ms = trigger.map_or(job.accepted_ms, |trigger| trigger.changed_ms);
            ((changed_ms + debounce_ms).min(unserved_ms.max(job.queued_ms) + MAX_DEBOUNCES * debounce_ms), call)
        });
        let (due_ms, call) =
            rested.max_by_key(|(due_ms, _)| *due_ms).filter(|(due_ms, _)| *due_ms > self.context.now_ms)?;
        Some(Wait { lane: Lane::new(Cause::Debounce, &call.name), due_ms })
    }

    /// Returns what the requests that do not start wait for. None starts while one that the record needs cannot.
    fn start(&mut self, job: &mut Job, needs: Vec<Need>) -> Option<Wait> {
        let (conditions, standing) = (self.context.conditions, self.standing(job));
        let (mut ready, mut blocker, mut earliest) = (Vec::with_capacity(needs.len()), None, None::<Wait>);
        let mut known = None;
        for need in needs {
            let (circuit, retries) =
                (Circuit::Call(need.call), job.calls.find(need.input).and_then(|attempt| attempt.retries.as_deref()));
            if known.is_none_or(|(call, _)| call != need.call) {
                known = Some((need.call, conditions.obstacle(need.call, standing)));
            }
            let is_cached = || !skips_cache(job) && conditions.is_cached(need.call, &need.request);
            let obstacle = known.and_then(|(_, obstacle)| obstacle).filter(|_| !is_cached());
            // During an outage the probes set the pace, and not each request's own gaps.
            let due_ms = retries.map_or(0, |retries| match obstacle {
                Some(Cause::Outage) => retries.held_until_ms,
                _ => retries.next_try_ms(conditions.recovered_ms(circuit)),
            });
            // Or a request that hangs could take each probe's turn at the moment when its last one times out.
            let may_probe =
                job.calls.running == 0 && retries.is_none_or(|retries| retries.failed_ms < self.context.now_ms);
            let (cause, due_ms) = match (obstacle, retries) {
                _ if due_ms > self.context.now_ms => (Cause::Retry, due_ms),
                (None, _) => {
                    ready.push(need);
                    continue;
                }
                (Some(Cause::Limit), _) => (Cause::Limit, due_ms.max(job.queued_ms)),
                (Some(_), _) if may_probe && conditions.take_probe(circuit, retries.is_some()) => {
                    self.send(job, need, true);
                    continue;
                }
                (Some(_), Some(retries)) => (Cause::Retry, retries.due_ms),
                // In no order, so that neither the probes nor a recovery work through a long run of bad records first.
                (Some(Cause::Refusals), None) => (Cause::Refusals, (spread(self.context.key_hash, 1) * 1e9) as i64),
                (Some(cause), None) => (cause, job.queued_ms),
            };
            let wait = || Wait { lane: Lane::new(cause, &self.rules.calls[need.call].name), due_ms };
            if obstacle.is_some() && !need.is_optional {
                blocker.get_or_insert_with(wait);
            } else if earliest.as_ref().is_none_or(|earliest| due_ms < earliest.due_ms) {
                earliest = Some(wait());
            }
        }
        let is_probing = self.effects.start.last().is_some_and(|request| request.is_probe);
        if blocker.is_none() && !is_probing {
            ready.into_iter().for_each(|need| self.send(job, need, false));
        }
        blocker.or(earliest)
    }

    fn standing(&self, job: &Job) -> Standing {
        let has_begun = job.calls.have_begun || job.calls.running > 0;
        match self.state.queue.is_parked(job) {
            false if has_begun => Standing::UnderWay,
            true if self.state.skips_backlog || job.calls.running > 0 => Standing::Admitted,
            true => Standing::Parked,
            false => Standing::New,
        }
    }

    fn send(&mut self, job: &mut Job, need: Need, is_probe: bool) {
        let skips_cache = skips_cache(job);
        let Some(attempt) = job.calls.find_mut(need.input).filter(|attempt| attempt.status == Status::Idle) else {
            return;
        };
        self.state.last_call_id += 1;
        let id = CallId(self.state.last_call_id);
        attempt.status = Status::Running(id);
        let retries = attempt.retries.as_deref();
        self.effects.start.push(CallRequest {
            id,
            call: need.call,
            input: need.input,
            request: need.request,
            idempotency_key: attempt.idempotency_key,
            history: History {
                key: self.context.key_hash,
                request: need.input as u64,
                first_failed_us: retries.and_then(|retries| retries.first_failed_us),
                is_suspect: matches!(need.failed_before, Some(FailureKind::Poison | FailureKind::Refused)),
            },
            failures: retries.map_or(0, |retries| retries.failures),
            priority: Priority {
                is_background: job.delivery.is_background(),
                since_ms: retries.map_or(job.queued_ms, |retries| retries.due_ms.min(self.context.now_ms)),
            },
            is_probe,
            skips_cache,
        });
        job.calls.running += 1;
        if !self.state.skips_backlog && !job.calls.have_begun {
            self.state.withdraw_at_ms.get_or_insert(self.context.now_ms + super::park::PATIENCE_MS);
        }
        self.state.skips_backlog = true;
    }

    pub(super) fn take_result(&mut self, CallResult { id, input, reply }: CallResult) {
        let (rules, now_ms, numbers) = (self.rules, self.context.now_ms, self.state.queue.parked());
        let asked = |job: &&mut Job| job.calls.find(input).is_some_and(|attempt| attempt.status == Status::Running(id));
        let Some(job) = self.state.queue.in_memory().find(asked) else { return };
        let Some(attempt) = job.calls.find_mut(input) else { return };
        let (is_answer, was_sent) = (matches!(reply, Reply::Answer(_)), !matches!(reply, Reply::NotSent));
        attempt.status = match reply {
            Reply::Answer(response) => Status::Answered(response, now_ms),
            Reply::NotSent => Status::Idle,
            Reply::Failure(error) => {
                let limits =
                    rules.calls.get(attempt.call).map(|call| (call.attempts, call.retry_for.as_millis() as i64));
                after_failure(attempt, *error, limits.unwrap_or((u32::MAX, 0)), now_ms)
            }
        };
        job.calls.running -= 1;
        job.calls.have_begun |= was_sent;
        job.is_dirty |= was_sent;
        self.state.unsaved.head |= was_sent && numbers.contains(&job.number);
        let can_go_on = !is_answer || rules.is_chained();
        let is_due = job.calls.running == 0 || (can_go_on && job.calls.attempts.len() <= FEW_REQUESTS);
        if is_due && job.number == numbers.start { self.advance() } else { self.look_ahead() }
    }

    /// Starts the overlapping calls that the jobs behind the first will need if all before them succeed. A wrong guess
    /// costs a call or a delay, and never changes a result.
    pub(super) fn look_ahead(&mut self) {
        let (rules, conditions, numbers) = (self.rules, self.context.conditions, self.state.queue.numbers());
        if rules.coalesces || self.state.queue.len() < 2 || !rules.calls.iter().any(|call| call.overlap) {
            return;
        }
        let saved =
            |name: &String| self.state.body.result(name).filter(|saved| saved.outcome.is_ok()).map(|saved| saved.input);
        let fresh = (numbers.start, rules.call_names.iter().map(saved).collect());
        let (mut number, mut inputs) =
            self.state.ahead.take().filter(|ahead| ahead.0 >= numbers.start).unwrap_or(fresh);
        let looked_at = self.state.queue.in_memory().take_while(|job| job.number < number);
        let mut running: usize = looked_at.map(|job| job.calls.running).sum();
        let standing = if self.state.queue.parked().is_empty() { Standing::UnderWay } else { Standing::Admitted };
        let is_free = |index: usize| !rules.calls[index].overlap || conditions.obstacle(index, standing).is_none();
        // One key may fill its endpoints, but must not queue ahead of other keys.
        while running < conditions.overlap_window() && self.state.wait.is_none() && (0..rules.calls.len()).all(is_free)
        {
            let Some(mut job) = self.state.queue.take(number) else { break };
            let needs = self.forecast(&job, &mut inputs);
            if number > numbers.start {
                self.add_attempts(&mut job, &needs);
                needs.into_iter().for_each(|need| self.send(&mut job, need, false));
            }
            running += job.calls.running;
            self.state.queue.put(job);
            number += 1;
        }
        (self.state.ahead, self.state.has_looked_ahead) = (Some((number, inputs)), true);
    }

    /// The overlapping requests of a job whose calls last had `inputs`, which it moves on.
    fn forecast(&self, job: &Job, inputs: &mut [Option<u128>]) -> Vec<Need> {
        if job.is_late || job.action != Action::Update {
            if !job.is_late && matches!(job.action, Action::Clear | Action::Erase) {
                inputs.fill(None);
            }
            return Vec::new();
        }
        let (scope, origin) = (self.scope(&job.record, job.previous.as_deref()), job.record.message.origin);
        let need = |&index: &usize| {
            let call = Some(&self.rules.calls[index]).filter(|call| call.overlap)?;
            call.when.as_ref().is_none_or(|when| when.test(&scope) == Ok(true)).then_some(())?;
            let request = call.request(&scope).ok()?;
            let input = call.watched_input(&scope).unwrap_or_else(|| call.request_input(&request, &scope));
            let is_new = inputs[index].replace(input) != Some(input);
            is_new.then_some(Need { call: index, input, request, origin, failed_before: None, is_optional: false })
        };
        self.rules.call_order.iter().filter_map(need).collect()
    }
}

fn skips_cache(job: &Job) -> bool {
    job.refreshes || matches!(job.delivery, Delivery::Redrive | Delivery::Renewal)
}

/// A request that may yet succeed fails for good only after the endpoint's `attempts` and `retry_for`, and only on
/// evidence that the fault is its own.
fn after_failure(
    attempt: &mut Attempt,
    error: AttemptError,
    (attempts, retry_for_ms): (u32, i64),
    now_ms: i64,
) -> Status {
    let AttemptError { cause, judgement, retry_after } = error;
    let Judgement::Retry { failed_us, is_strike, is_own_fault } = judgement else {
        return Status::Failed(CallFailure { cause, kind: FailureKind::Refused });
    };
    let retries = attempt.retries.get_or_insert_default();
    retries.strikes += u32::from(is_strike);
    retries.first_failed_us = retries.first_failed_us.or(failed_us);
    let deadline_ms = retries.first_failed_us.map_or(i64::MAX, |first_us| first_us / 1000 + retry_for_ms);
    if is_own_fault && (attempt.is_poison || (retries.strikes >= attempts && now_ms >= deadline_ms)) {
        return Status::Failed(CallFailure { cause, kind: FailureKind::Poison });
    }
    retries.fail(cause, now_ms, attempt.idempotency_key as u64);
    if deadline_ms > now_ms {
        retries.due_ms = retries.due_ms.min(deadline_ms);
    }
    retries.held_until_ms = retry_after.map_or(0, |delay| now_ms + delay.as_millis() as i64);
    Status::Idle
}
