//! A job's results, from its key's saved results and its answers so far; or else the requests that it needs.

use std::collections::HashMap;

use smallvec::{SmallVec, smallvec};

use super::Body;
use super::effects::{Circuit, Standing};
use super::index::Cause;
use super::job::{Attempt, Job, Status};
use super::results::{CallFailure, FailureKind, Reason, SavedItem, SavedResult, renewal_due_ms};
use super::transition::Context;
use crate::rules::call::Call;
use crate::rules::expr::{EvalError, Scope};
use crate::rules::input::Delivery;
use crate::rules::message::Origin;
use crate::rules::request::Request;
use crate::rules::spec::OnFailure;
use crate::rules::value::{NULL, Value};
use crate::rules::{Rules, any_of, items, json};

/// After this many failures a call's fallback is made.
const FAILURES_BEFORE_FALLBACK: u32 = 2;

pub(super) struct Derivation<'a> {
    pub rules: &'a Rules,
    pub body: &'a Body,
    pub job: &'a Job,
    pub context: &'a Context<'a>,
    pub needs: Needs,
}

#[derive(Default)]
pub(super) struct Needs {
    /// The requests that are neither answered nor under way.
    pub requests: Vec<Need>,
    /// The input of every request that the job has a use for, in any state.
    pub inputs: SmallVec<[u128; 4]>,
}

pub(super) struct Need {
    pub call: usize,
    pub input: u128,
    pub request: Request,
    /// The record that the request was made from.
    pub origin: Origin,
    /// How this call last failed for the key, as far as that bears on this request.
    pub failed_before: Option<FailureKind>,
    /// A call and its fallback are both in trouble, and either will do.
    pub is_optional: bool,
}

#[derive(Default)]
pub(super) struct Derived {
    /// In the order of the rules' calls.
    pub values: Vec<Value<'static>>,
    pub results: Vec<SavedResult>,
    /// The first failure.
    pub failure: Option<Failure>,
    /// Every call that failed has `on_failure = "keep"`.
    pub keeps_values: bool,
    /// A call that was only made again to refresh its result failed, and the old result stays.
    pub refresh_error: Option<String>,
    /// An answer or a failure of this job was used.
    pub has_called: bool,
    /// Some call stands differently than for the record before.
    pub differs: bool,
    /// Some result has another value than before.
    pub changes_results: bool,
    /// A bit for each call whose saved result was used, that `when` ruled out, or that has no result since it or a
    /// call that it reads failed.
    pub reused: u64,
    pub ruled_out: u64,
    pub failed: u64,
    /// Calls that were made for some items, each with the number of those that kept their result.
    pub kept_items: Vec<(usize, u64)>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Failure {
    pub cause: String,
    /// An expression failed, which may be the rules' fault rather than the record's.
    pub is_expression: bool,
}

impl Failure {
    pub fn of_expression(cause: String) -> Self {
        Self { cause, is_expression: true }
    }
}

enum Resolution<'a> {
    RuledOut,
    Saved(&'a SavedResult),
    New(SavedResult),
    /// It needs an answer.
    Open,
}

/// One request of a call, with its item under `for_each`. The request is left out where its input was found without it.
struct Ask<'a> {
    input: u128,
    request: Option<Request>,
    item: Option<(usize, &'a Value<'a>)>,
}

/// What came of all of a call's requests.
struct Answers {
    items: Vec<SavedItem>,
    failure: Option<CallFailure>,
    is_itemised: bool,
}

fn in_call(call: &Call, part: &'static str) -> impl Fn(EvalError) -> String {
    move |error| format!("calls.{}{part}: {error}", call.name)
}

impl<'a> Derivation<'a> {
    /// Every call's result, or `None` if some are in [`Derivation::needs`] or under way.
    pub fn run(&mut self, scope: &Scope<'_>) -> Option<Derived> {
        let (rules, body) = (self.rules, self.body);
        let mut derived = Derived { values: vec![NULL; rules.calls.len()], keeps_values: true, ..Derived::default() };
        let mut open = 0u64;
        for &index in &rules.call_order {
            let (call, bit) = (&*rules.calls[index], 1 << index);
            let saved = body.result(&call.name);
            if any_of(&call.after, open) {
                // An answer that the job has inherited may still match, once the calls before this one have theirs.
                let is_paid = |attempt: &&Attempt| {
                    attempt.call == index && matches!(attempt.status, Status::Answered(..) | Status::Running(_))
                };
                self.needs.inputs.extend(self.job.calls.attempts.iter().filter(is_paid).map(|attempt| attempt.input));
                open |= bit;
                continue;
            }
            let resolution = match any_of(&call.after, derived.failed) {
                true => None,
                false => Some(self.resolve(index, &Scope { results: &derived.values, ..*scope })),
            };
            let set_aside = || saved.map(|saved| SavedResult { in_use: false, ..saved.clone() });
            let result = match resolution {
                Some(Ok(Resolution::Open)) => {
                    open |= bit;
                    continue;
                }
                Some(Ok(Resolution::RuledOut)) => {
                    derived.ruled_out |= bit;
                    set_aside()
                }
                Some(Ok(Resolution::Saved(saved))) => {
                    derived.reused |= bit;
                    Some(SavedResult { in_use: true, ..saved.clone() })
                }
                Some(Ok(Resolution::New(new))) => {
                    let items = new.items.iter().flat_map(|items| items.iter());
                    let kept = items.filter(|item| self.job.calls.find(item.input).is_none()).count();
                    derived.kept_items.extend((kept > 0).then_some((index, kept as u64)));
                    Some(derived.take_in(call, new, saved))
                }
                Some(Err(cause)) => {
                    derived.fail(call, bit, Failure::of_expression(cause));
                    None
                }
                None => {
                    derived.failed |= bit;
                    set_aside()
                }
            };
            derived.differs |= result.as_ref().is_some_and(|new| new.in_use) != saved.is_some_and(|old| old.in_use);
            let Some(result) = result else { continue };
            match &result.outcome {
                _ if !result.in_use => {}
                Ok(value) => derived.values[index] = value.clone(),
                Err(failure) => {
                    let cause = format!("call `{}`: {}", call.name, failure.cause);
                    derived.fail(call, bit, Failure { cause, is_expression: false });
                }
            }
            // They become the key's state, which should hold no spare room.
            derived.results.reserve_exact(rules.call_order.len() - derived.results.len());
            derived.results.push(result);
        }
        derived.keeps_values &= derived.failure.is_some();
        (open == 0).then_some(derived)
    }

    fn resolve(&mut self, index: usize, scope: &Scope<'_>) -> Result<Resolution<'a>, String> {
        let call = &*self.rules.calls[index];
        if !call.when.as_ref().map_or(Ok(true), |when| when.test(scope)).map_err(in_call(call, ".when"))? {
            return Ok(Resolution::RuledOut);
        }
        let watched = self.known_input(index).or_else(|| call.watched_input(scope));
        if let Some(saved) = watched.and_then(|input| self.reusable(call, input)) {
            return Ok(Resolution::Saved(saved));
        }
        let scope = self.basis(call, scope);
        let list = list_of(call, &scope)?;
        let items = list.as_ref().map(items).transpose().map_err(in_call(call, ".for_each"))?;
        let asks = asks(call, items.as_deref(), watched, &scope)?;
        let input = match (watched, &items) {
            (Some(input), _) => input,
            (None, None) => asks[0].input,
            (None, Some(_)) => asks.iter().fold(call.definition, |sum, ask| json::combine(sum, ask.input)),
        };
        if let Some(saved) = self.reusable(call, input) {
            return Ok(Resolution::Saved(saved));
        }

        let saved = self.body.result(&call.name);
        let failed_before = saved.and_then(|saved| {
            let kind = saved.outcome.as_ref().err()?.kind;
            (kind == FailureKind::Poison || saved.input == input).then_some(kind)
        });
        let first_need = self.needs.requests.len();
        let (answers, is_fallback) = match self.answers(index, asks, saved, failed_before, &scope)? {
            Some(answers) => (answers, false),
            None => match self.fall_back(index, first_need, saved, &scope) {
                Some(answers) => (answers, true),
                None => return Ok(Resolution::Open),
            },
        };
        let Answers { mut items, failure, is_itemised } = answers;
        let at_ms = items.iter().map(|item| item.at_ms).min().filter(|_| failure.is_none());
        let outcome = match failure {
            Some(failure) => Err(failure),
            None if is_itemised => Ok(Value::list(items.iter().map(|item| item.result.clone()).collect())),
            None => Ok(items.pop().map_or(NULL, |only| only.result)),
        };
        Ok(Resolution::New(SavedResult {
            name: call.name.as_str().into(),
            definition: call.definition as u64,
            input,
            outcome,
            items: is_itemised.then(|| items.into()),
            in_use: true,
            is_fallback,
            at_ms: at_ms.unwrap_or(self.context.now_ms),
            reason: self.reason(call, input, saved),
        }))
    }

    /// The input of the request that the job has made for this call, if the record alone decides that.
    fn known_input(&self, index: usize) -> Option<u128> {
        let (call, calls) = (&self.rules.calls[index], &self.job.calls);
        let is_known = calls.are_own && call.after.is_empty() && call.for_each.is_none();
        let mut attempts = calls.attempts.iter().take_while(|_| is_known);
        attempts.find(|attempt| attempt.call == index).map(|attempt| attempt.input)
    }

    /// The saved result that stands for this input: a success that is young enough, or a recent refusal.
    fn reusable(&self, call: &Call, input: u128) -> Option<&'a SavedResult> {
        let (body, job) = (self.body, self.job);
        let late = body.late_results.iter().filter(|_| job.is_late);
        let saved = late.chain(&body.results).find(|saved| saved.input == input && saved.name == call.name)?;
        let stands = match &saved.outcome {
            Ok(_) if job.backfills && saved.is_fallback => false,
            Ok(_) => !self.is_stale(call, saved.at_ms),
            Err(_) if job.refreshes => false,
            Err(_) if job.delivery.is_background() => true,
            Err(failure) => {
                let is_recent = self.context.now_ms - saved.at_ms < call.retry_for.as_millis() as i64;
                let is_asked_again =
                    job.delivery == Delivery::Redrive || (job.delivery == Delivery::Replay && !job.is_late);
                failure.kind == FailureKind::Refused && is_recent && !is_asked_again
            }
        };
        stands.then_some(saved)
    }

    /// Whether this job makes the call again, although it has a result from `at_ms` for the same input.
    fn is_stale(&self, call: &Call, at_ms: i64) -> bool {
        let is_old = |max_age| renewal_due_ms(at_ms, max_age, self.context.key_hash) <= self.job.accepted_ms;
        self.job.refreshes || (self.job.delivery == Delivery::Renewal && call.max_age.is_some_and(is_old))
    }

    fn reason(&self, call: &Call, input: u128, saved: Option<&SavedResult>) -> Reason {
        match saved {
            _ if self.job.refreshes => Reason::Refresh,
            None => Reason::NoResult,
            Some(saved) if saved.outcome.is_err() => Reason::FailedBefore,
            Some(saved) if saved.definition != call.definition as u64 => Reason::DefinitionChanged,
            Some(saved) if saved.input != input => Reason::InputChanged,
            Some(_) if self.job.backfills => Reason::Backfill,
            Some(_) => Reason::MaxAge,
        }
    }

    /// A one-at-a-time run makes a call from the record that changed its input, which may be one that the job replaced.
    /// Under a new definition of the call, that is the job's own record.
    fn basis<'s>(&self, call: &Call, scope: &Scope<'s>) -> Scope<'s>
    where
        'a: 's,
    {
        let trigger = self.job.calls.trigger(&call.name).filter(|trigger| trigger.input == call.record_input(scope));
        match trigger.and_then(|trigger| trigger.basis.as_ref()) {
            Some((record, previous)) => Scope { record: Some(record), previous: previous.as_deref(), ..*scope },
            None => *scope,
        }
    }

    /// What came of these requests, or `None` if some have no answer yet.
    fn answers(
        &mut self,
        index: usize,
        asks: SmallVec<[Ask<'_>; 1]>,
        saved: Option<&SavedResult>,
        failed_before: Option<FailureKind>,
        scope: &Scope<'_>,
    ) -> Result<Option<Answers>, String> {
        let (call, job) = (&*self.rules.calls[index], self.job);
        let set_aside = self.body.late_results.iter().filter(|result| job.backfills && result.name == call.name);
        let saved_items = set_aside
            .chain(saved)
            .filter(|_| call.for_each.is_some())
            .flat_map(|saved| saved.items.iter().flat_map(|items| items.iter()));
        let kept: HashMap<u128, &SavedItem, foldhash::fast::FixedState> =
            saved_items.filter(|item| !self.is_stale(call, item.at_ms)).map(|item| (item.input, item)).collect();
        let mut answers =
            Answers { items: Vec::with_capacity(asks.len()), failure: None, is_itemised: call.for_each.is_some() };
        let mut is_open = false;
        for Ask { input, request, item } in asks {
            let scope = Scope { item, ..*scope };
            let (reply, at_ms) = match (kept.get(&input), job.calls.find(input).map(|attempt| &attempt.status)) {
                (Some(SavedItem { reply: Some(reply), at_ms, .. }), _) => (reply, *at_ms),
                (Some(&item), _) => {
                    answers.items.push(item.clone());
                    continue;
                }
                (None, status) => {
                    self.needs.inputs.push(input);
                    match status {
                        Some(Status::Answered(reply, at_ms)) => (reply, *at_ms),
                        Some(Status::Failed(failure)) => {
                            answers.failure.get_or_insert_with(|| failure.clone());
                            continue;
                        }
                        Some(Status::Running(_)) => {
                            is_open = true;
                            continue;
                        }
                        Some(Status::Idle) | None => {
                            let request =
                                request.map_or_else(|| call.request(&scope), Ok).map_err(in_call(call, ""))?;
                            let origin = scope.record.unwrap_or(&job.record).message.origin;
                            self.needs.requests.push(Need {
                                call: index,
                                input,
                                request,
                                origin,
                                failed_before,
                                is_optional: false,
                            });
                            is_open = true;
                            continue;
                        }
                    }
                }
            };
            if !is_open {
                let result = call.result(&scope, reply).map_err(in_call(call, ".result"))?;
                answers.items.push(SavedItem {
                    input,
                    result,
                    reply: call.result_reads_index().then(|| reply.clone()),
                    at_ms,
                });
            }
        }
        Ok((!is_open).then_some(answers))
    }

    /// The answers of the fallback of call `index`, if that call is in trouble and they are all in. The call's own needs
    /// start at `first_need`, and are dropped for as long as the fallback is in no trouble itself.
    fn fall_back(
        &mut self,
        index: usize,
        first_need: usize,
        saved: Option<&SavedResult>,
        scope: &Scope<'_>,
    ) -> Option<Answers> {
        let fallback = self.rules.calls[index].fallback?;
        let call = &*self.rules.calls[fallback];
        let has_begun = self.job.calls.attempts.iter().any(|attempt| attempt.call == fallback);
        if !has_begun && !self.is_in_trouble(first_need, FAILURES_BEFORE_FALLBACK) {
            return None;
        }
        // A fallback that cannot be made, or has failed for good, leaves the record waiting for the call itself.
        call.when.as_ref().map_or(Some(true), |when| when.test(scope).ok())?.then_some(())?;
        let list = list_of(call, scope).ok()?;
        let items = list.as_ref().map(items).transpose().ok()?;
        let asks = asks(call, items.as_deref(), call.watched_input(scope), scope).ok()?;
        let own_needs = first_need..self.needs.requests.len();
        let answers = self.answers(fallback, asks, saved, None, scope).ok()?;
        let answers = answers.or_else(|| self.fall_back(fallback, own_needs.end, saved, scope));
        match answers {
            Some(answers) if answers.failure.is_some() => return None,
            None if self.is_in_trouble(own_needs.end, 1) => {
                self.needs.requests[first_need..].iter_mut().for_each(|need| need.is_optional = true);
            }
            _ => drop(self.needs.requests.drain(own_needs)),
        }
        answers
    }

    /// Whether any need from `first` on has failed this often, or is for a call that is down.
    fn is_in_trouble(&self, first: usize, failures: u32) -> bool {
        let conditions = self.context.conditions;
        self.needs.requests[first..].iter().any(|need| {
            let retries = self.job.calls.find(need.input).and_then(|attempt| attempt.retries.as_ref());
            let is_down =
                matches!(conditions.obstacle(need.call, Standing::UnderWay), Some(Cause::Outage | Cause::Refusals));
            // Somebody has to find out when the call is back.
            let probes = retries.is_none() && conditions.is_probe_due(Circuit::Call(need.call), false);
            retries.is_some_and(|retries| retries.failures >= failures) || (is_down && !probes)
        })
    }
}

fn list_of<'s>(call: &'s Call, scope: &Scope<'s>) -> Result<Option<Value<'s>>, String> {
    call.for_each.as_ref().map(|list| list.eval(scope)).transpose().map_err(in_call(call, ".for_each"))
}

/// The call's one request, or one for each of `items`.
fn asks<'s>(
    call: &Call,
    items: Option<&'s [Value<'s>]>,
    watched: Option<u128>,
    scope: &Scope<'_>,
) -> Result<SmallVec<[Ask<'s>; 1]>, String> {
    let ask = |item: Option<(usize, &'s Value<'s>)>| {
        let scope = Scope { item, ..*scope };
        let request = call.request(&scope).map_err(in_call(call, ""))?;
        Ok(Ask { input: call.request_input(&request, &scope), request: Some(request), item })
    };
    match (items, watched) {
        (Some(items), _) => items.iter().enumerate().map(|item| ask(Some(item))).collect(),
        (None, Some(input)) => Ok(smallvec![Ask { input, request: None, item: None }]),
        (None, None) => Ok(smallvec![ask(None)?]),
    }
}

impl Derived {
    /// The results as the key's last finished record left them.
    pub fn saved(rules: &Rules, body: &Body) -> Self {
        let value = |name: &String| body.result(name).filter(|saved| saved.in_use)?.outcome.clone().ok();
        Self { values: rules.call_names.iter().map(|name| value(name).unwrap_or(NULL)).collect(), ..Self::default() }
    }

    /// The result to keep, of a new one and the one before.
    fn take_in(&mut self, call: &Call, new: SavedResult, old: Option<&SavedResult>) -> SavedResult {
        self.has_called = true;
        match (&new.outcome, old.map(|old| (old, &old.outcome))) {
            (Err(failure), Some((old, Ok(_)))) if old.input == new.input => {
                self.refresh_error.get_or_insert_with(|| format!("call `{}`: {}", call.name, failure.cause));
                return SavedResult { in_use: true, ..old.clone() };
            }
            (Ok(value), Some((_, Ok(old)))) => self.changes_results |= value != old && !value.equals(old),
            _ => self.changes_results = true,
        }
        self.differs = true;
        new
    }

    fn fail(&mut self, call: &Call, bit: u64, failure: Failure) {
        self.failed |= bit;
        self.keeps_values &= call.on_failure == OnFailure::Keep;
        self.failure.get_or_insert(failure);
    }
}
