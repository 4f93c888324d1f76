//! A record's results and writes, from its key's saved results and the answers so far.

use super::Rules;
use super::call::Call;
use super::decide::{CallRequest, CallResult, Failure};
use super::expr::{EvalError, Scope};
use super::state::{CallFailure, Reason, SavedResult, State};
use super::value::{NULL, Value};
use super::write::Wanted;

pub(super) struct Derivation<'a> {
    pub rules: &'a Rules,
    pub state: &'a State,
    pub scope: Scope<'a>,
    pub answers: &'a [CallResult],
    /// Saved results do not count.
    pub refresh: bool,
}

#[derive(Default)]
pub(super) struct Derived<'a> {
    /// In the order of the rules' calls.
    pub results: Vec<Value<'a>>,
    pub memos: Vec<SavedResult>,
    /// The first failure.
    pub death: Option<Failure>,
    /// Whether an answer was used.
    pub called: bool,
    /// Whether any call stands differently than for the latest record.
    pub differs: bool,
    pub reused: u64,
    pub ruled_out: u64,
    /// A bit for each call that failed, or reads one that did.
    failed: u64,
}

enum Standing<'a> {
    RuledOut,
    Saved(&'a Value<'static>),
    Answered(SavedResult),
    Unanswered(CallRequest),
}

fn any_of(calls: &[usize], bits: u64) -> bool {
    calls.iter().any(|call| bits & (1 << call) != 0)
}

impl Call {
    pub(super) fn memo(
        &self,
        input: u128,
        outcome: Result<Value<'static>, CallFailure>,
        at_ms: i64,
        reason: Reason,
    ) -> SavedResult {
        let (name, definition) = (self.name.as_str().into(), self.definition as u64);
        SavedResult { name, definition, input: input.to_le_bytes(), outcome, in_use: true, at_ms, reason }
    }
}

impl<'a> Derivation<'a> {
    /// Every call's result, or else the calls that can be made now.
    pub fn results(&self) -> Result<Derived<'a>, Vec<CallRequest>> {
        let mut derived = Derived { results: vec![NULL; self.rules.calls.len()], ..Derived::default() };
        let (mut asks, mut open) = (Vec::new(), 0u64);
        for &index in &self.rules.call_order {
            let (call, bit) = (&self.rules.calls[index], 1 << index);
            let saved = self.state.memo(&call.name);
            if any_of(&call.after, open) {
                open |= bit;
                continue;
            }
            let standing = match any_of(&call.after, derived.failed) {
                true => None,
                false => Some(self.standing(index, saved, &Scope { results: &derived.results, ..self.scope })),
            };
            let keep = |in_use: bool| saved.map(|saved| SavedResult { in_use, ..saved.clone() });
            let memo = match standing {
                Some(Ok(Standing::Unanswered(ask))) => {
                    asks.push(ask);
                    open |= bit;
                    continue;
                }
                Some(Ok(Standing::RuledOut)) => {
                    derived.ruled_out |= bit;
                    keep(false)
                }
                Some(Ok(Standing::Saved(result))) => {
                    derived.reused |= bit;
                    derived.results[index] = result.borrowed();
                    keep(true)
                }
                Some(Ok(Standing::Answered(memo))) => {
                    (derived.called, derived.differs) = (true, true);
                    match &memo.outcome {
                        Ok(result) => derived.results[index] = result.clone(),
                        Err(failure) => {
                            let cause = format!("call `{}`: {}", call.name, failure.cause);
                            derived.fail(bit, Failure { cause, by_expression: false });
                        }
                    }
                    Some(memo)
                }
                Some(Err((part, error))) => {
                    derived.fail(bit, Failure::in_expression(&format!("calls.{}{part}", call.name), &error));
                    None
                }
                None => {
                    derived.failed |= bit;
                    keep(false)
                }
            };
            derived.differs |= memo.as_ref().is_some_and(|memo| memo.in_use) != saved.is_some_and(|memo| memo.in_use);
            if let Some(memo) = memo {
                // They become the key's state, which should hold no spare room.
                derived.memos.reserve_exact(self.rules.calls.len() - derived.memos.len());
                derived.memos.push(memo);
            }
        }
        if asks.is_empty() { Ok(derived) } else { Err(asks) }
    }

    /// An error comes with the part of the call that it is in.
    fn standing(
        &self,
        index: usize,
        saved: Option<&'a SavedResult>,
        scope: &Scope<'_>,
    ) -> Result<Standing<'a>, (&'static str, EvalError)> {
        let call = &self.rules.calls[index];
        if !call.when.as_ref().map_or(Ok(true), |when| when.test(scope)).map_err(|error| (".when", error))? {
            return Ok(Standing::RuledOut);
        }
        let (input, request) = call.input(scope).map_err(|error| ("", error))?;
        let reason = match saved {
            _ if self.refresh => Reason::Refresh,
            None => Reason::NoResult,
            Some(SavedResult { outcome: Err(_), .. }) => Reason::FailedBefore,
            Some(SavedResult { outcome: Ok(result), input: same, .. }) if *same == input.to_le_bytes() => {
                return Ok(Standing::Saved(result));
            }
            Some(memo) if memo.definition != call.definition as u64 => Reason::DefinitionChanged,
            Some(_) => Reason::InputChanged,
        };
        let Some(answer) = self.answers.iter().find(|answer| answer.input == input) else {
            let request = request.map_or_else(|| call.request(scope), Ok).map_err(|error| ("", error))?;
            let poison = matches!(saved, Some(SavedResult { outcome: Err(CallFailure { poison: true, .. }), .. }));
            return Ok(Standing::Unanswered(CallRequest { call: index, input, request, poison }));
        };
        let outcome = match &answer.reply {
            Ok(response) => Ok(call.result(scope, response).map_err(|error| (".result", error))?),
            Err(failure) => Err(failure.clone()),
        };
        Ok(Standing::Answered(call.memo(input, outcome, answer.at_ms, reason)))
    }
}

impl<'a> Derived<'a> {
    /// The results as the latest record left them.
    pub fn saved(rules: &Rules, state: &'a State) -> Self {
        let result = |name: &String| state.memo(name).filter(|memo| memo.in_use)?.outcome.as_ref().ok();
        Self {
            results: rules.call_names.iter().map(|name| result(name).map_or(NULL, Value::borrowed)).collect(),
            ..Self::default()
        }
    }

    fn fail(&mut self, calls: u64, death: Failure) {
        self.failed |= calls;
        self.death.get_or_insert(death);
    }

    /// A write that fails, or reads a call that did, is deleted: Redis never pairs a new record with an old answer.
    pub fn writes(&mut self, rules: &Rules, scope: &Scope<'_>) -> Vec<Wanted> {
        let scope = Scope { results: &self.results, ..*scope };
        let mut wanted = Vec::with_capacity(rules.writes.len());
        for write in &rules.writes {
            wanted.extend(match (!any_of(&write.after, self.failed)).then(|| write.eval(&scope)) {
                Some(Ok(value)) => value,
                Some(Err(error)) => {
                    self.death.get_or_insert_with(|| Failure::in_expression(&write.label, &error));
                    write.blank(&scope)
                }
                None => write.blank(&scope),
            });
        }
        wanted
    }
}
