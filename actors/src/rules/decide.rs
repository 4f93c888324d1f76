//! The decision for one record: state + record + rules + answers so far → calls to make, or a verdict.

use super::Rules;
use super::derive::{Derivation, Derived};
use super::expr::{EvalError, Scope};
use super::input::{Delivery, Input, Kind};
use super::order::Recency;
use super::record::Record;
use super::request::{Request, Response};
use super::spec::Emit;
use super::state::{CallFailure, Reason, SavedResult, State};
use super::value::Value;
use super::write::{self, OutputState, Write};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Changed,
    Unchanged,
    Cleared,
    Filtered,
    Late,
    Skipped,
    Dead,
}

impl Outcome {
    pub const NAMES: [&str; 7] = ["changed", "unchanged", "cleared", "filtered", "late", "skipped", "dead"];
}

/// A call that a record needs.
#[derive(Debug, Clone, PartialEq)]
pub struct CallRequest {
    /// An index into [`Rules::calls`].
    pub call: usize,
    pub input: u128,
    pub request: Request,
    /// The call is known to fail for this key.
    pub poison: bool,
}

#[derive(Debug, Clone)]
pub struct CallResult {
    /// Stands for the call's definition too, so an answer outlives a change of rules that leaves the call alone.
    pub input: u128,
    pub reply: Result<Response, CallFailure>,
    pub at_ms: i64,
}

#[derive(Debug)]
pub enum Decision {
    /// It was finished before a crash, and is passed over.
    Duplicate,
    /// It repeats what matters of the latest record, and no sink wants it. Apply [`Change::Advance`].
    Unchanged,
    /// Decide again when any of these is answered. They include those asked before and not answered yet.
    CallRequest(Vec<CallRequest>),
    Verdict(Box<Verdict>),
}

#[derive(Debug)]
pub struct Verdict {
    pub outcome: Outcome,
    pub change: Change,
    pub writes: Vec<Write>,
    /// Whether a call ran or a write differs, so that it must be stored at once rather than with a checkpoint.
    pub needs_commit: bool,
    /// What the sinks get: `Some(None)` for an erasure.
    pub row: Option<Option<String>>,
    pub death: Option<Failure>,
    /// A bit for each call whose saved result was used, and for each that its `when` ruled out.
    pub reused: u64,
    pub ruled_out: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Failure {
    pub cause: String,
    /// An expression failed, which may be the rules' fault rather than the record's.
    pub by_expression: bool,
}

impl Failure {
    pub(super) fn in_expression(label: &str, error: &EvalError) -> Self {
        Self { cause: format!("{label}: {error}"), by_expression: true }
    }
}

/// What happens to the key's state.
#[derive(Debug)]
pub enum Change {
    None,
    /// The record becomes the latest.
    Advance,
    /// So it does, with these results and writes.
    Replace {
        calls: Vec<SavedResult>,
        written: Vec<OutputState>,
        settled: bool,
    },
    Erase,
}

impl Verdict {
    pub(super) fn new(outcome: Outcome, change: Change) -> Self {
        Self {
            outcome,
            change,
            writes: Vec::new(),
            needs_commit: false,
            row: None,
            death: None,
            reused: 0,
            ruled_out: 0,
        }
    }

    fn dead(death: Failure) -> Self {
        Self { death: Some(death), ..Self::new(Outcome::Dead, Change::None) }
    }

    fn with_writes(
        mut self,
        old: &[OutputState],
        wanted: Vec<write::Wanted>,
        force: bool,
    ) -> (Self, Vec<OutputState>, bool) {
        let diff = write::diff(old, wanted, force);
        self.needs_commit |= diff.changed || force;
        self.writes = diff.writes;
        (self, diff.written, diff.changed)
    }
}

impl From<Verdict> for Decision {
    fn from(verdict: Verdict) -> Self {
        Self::Verdict(Box::new(verdict))
    }
}

/// What `filter` and `clear_when` make of a record.
enum Screening {
    Passed { clear: Result<bool, Failure> },
    Filtered,
    Dead(Failure),
}

/// What is known before any call.
enum Triage<'a> {
    Decided(Decision),
    /// `clear` is an error when it cannot be told.
    Go {
        scope: Scope<'a>,
        late: bool,
        clear: Result<bool, Failure>,
    },
}

impl Rules {
    /// `state` and `input` have been through [`Rules::prepare`]. A keyless record has the default state.
    pub fn decide(&self, key: Option<&str>, state: &State, input: &Input, answers: &[CallResult]) -> Decision {
        let (scope, late, clear) = match self.triage(key, state, input) {
            Triage::Decided(decision) => return decision,
            Triage::Go { scope, late, clear } => (scope, late, clear),
        };
        let emits_all = self.emits_all(input);
        let force = input.delivery != Delivery::Stream;
        let mut derived = Derived::default();
        let mut verdict = match clear {
            _ if late && !emits_all => return Verdict::new(Outcome::Late, Change::None).into(),
            Ok(true) | Err(_) if late => {
                Verdict { death: clear.clone().err(), ..Verdict::new(Outcome::Late, Change::None) }
            }
            // When it cannot be told whether the key is cleared, no old value may stay beside the new record.
            Ok(true) | Err(_) => {
                let blanks = self.writes.iter().filter_map(|write| write.blank(&scope)).collect();
                let (verdict, written, _) =
                    Verdict::new(Outcome::Cleared, Change::None).with_writes(&state.written, blanks, force);
                Verdict {
                    change: Change::Replace { calls: Vec::new(), written, settled: false },
                    death: clear.clone().err(),
                    ..verdict
                }
            }
            Ok(false) if !late && !force && self.repeats(state, input) => {
                if !emits_all {
                    return Decision::Unchanged;
                }
                derived = Derived::saved(self, state);
                Verdict { reused: u64::MAX, ..Verdict::new(Outcome::Unchanged, Change::Advance) }
            }
            Ok(false) => {
                let derivation =
                    Derivation { rules: self, state, scope, answers, refresh: input.delivery == Delivery::Refresh };
                derived = match derivation.results() {
                    Ok(derived) => derived,
                    Err(asks) => return Decision::CallRequest(asks),
                };
                self.conclude(state, &scope, &mut derived, late, force)
            }
        };
        let wanted =
            emits_all || (self.setting.has_sinks && matches!(verdict.outcome, Outcome::Changed | Outcome::Cleared));
        if wanted && verdict.death.is_none() {
            match self.row(&Scope { results: &derived.results, ..scope }) {
                Ok(row) => verdict.row = Some(Some(row)),
                Err(error) => verdict.death = Some(Failure::in_expression("output", &error)),
            }
        }
        if verdict.death.is_some() {
            verdict.outcome = Outcome::Dead;
        }
        verdict.into()
    }

    #[inline]
    fn triage<'a>(&'a self, key: Option<&'a str>, state: &'a State, input: &'a Input) -> Triage<'a> {
        let decided = |verdict: Verdict| Triage::Decided(verdict.into());
        let mut scope = Scope { record: Some(&input.record), key, call_names: &self.call_names, ..Scope::default() };
        if input.kind == Kind::Erase {
            return decided(self.erase(state, &scope));
        }
        if input.delivery == Delivery::Refresh && state.latest.is_none() {
            return Triage::Decided(Decision::Duplicate);
        }
        let again = input.delivery != Delivery::Stream;
        let place = state.order.place(&input.record.message.origin, again);
        if !again && matches!(place, Recency::Latest | Recency::Seen) {
            return Triage::Decided(Decision::Duplicate);
        }
        // What an operator erased does not come back with a replay.
        let late = !(place == Recency::Newer || (place == Recency::Latest && state.latest.is_some()));
        match &input.kind {
            Kind::Fault(cause) => {
                return decided(Verdict::dead(Failure { cause: cause.to_string(), by_expression: false }));
            }
            Kind::Tombstone if late => return decided(Verdict::new(Outcome::Late, Change::None)),
            Kind::Tombstone => {
                let message_key = &input.record.message.key;
                let is_ours = state.latest.as_ref().is_some_and(|latest| latest.message.key == *message_key);
                let erases = is_ours || !self.setting.key.reads_record();
                return decided(if erases {
                    self.erase(state, &scope)
                } else {
                    Verdict::new(Outcome::Filtered, Change::None)
                });
            }
            Kind::Record | Kind::Erase => {}
        }
        scope.previous = if place == Recency::Latest { state.before.as_deref() } else { state.latest.as_ref() };
        if self.is_screened_by_fingerprint && self.repeats(state, input) {
            return Triage::Go { scope, late, clear: Ok(false) };
        }
        match self.screen(&scope) {
            Screening::Passed { clear } => Triage::Go { scope, late, clear },
            Screening::Filtered => decided(Verdict::new(Outcome::Filtered, Change::None)),
            Screening::Dead(death) => decided(Verdict::dead(death)),
        }
    }

    #[inline]
    fn screen(&self, scope: &Scope<'_>) -> Screening {
        match self.filter.as_ref().map(|filter| filter.test(scope)) {
            Some(Ok(false)) => return Screening::Filtered,
            Some(Err(error)) => return Screening::Dead(Failure::in_expression("filter", &error)),
            Some(Ok(true)) | None => {}
        }
        let clear = match self.clear_when.as_ref().map(|clear_when| clear_when.test(scope)) {
            None | Some(Err(EvalError::Missing(_))) => Ok(false),
            Some(tested) => tested.map_err(|error| Failure::in_expression("clear_when", &error)),
        };
        Screening::Passed { clear }
    }

    #[inline]
    fn repeats(&self, state: &State, input: &Input) -> bool {
        let settled = state.latest.as_ref().filter(|_| self.is_fingerprinted && state.settled_under == self.digest);
        settled
            .and_then(|latest| latest.fingerprint(&self.fields))
            .is_some_and(|fingerprint| input.record.fingerprint(&self.fields) == Some(fingerprint))
    }

    /// What a record must share with the one before it to repeat it. `None` where that takes the key's state to tell,
    /// or where a repeat still has work to do.
    #[inline]
    pub fn fingerprint_of(&self, input: &Input) -> Option<u64> {
        let is_plain = matches!((&input.kind, input.delivery), (Kind::Record, Delivery::Stream))
            && !input.record.has_unavailable_fields();
        input.record.fingerprint(&self.fields).filter(|_| is_plain && self.has_plain_repeats())
    }

    /// Whether [`Rules::fingerprint_of`] gives any record a fingerprint.
    #[inline]
    pub fn has_plain_repeats(&self) -> bool {
        self.is_fingerprinted && !(self.setting.has_sinks && self.emit == Emit::All)
    }

    /// Whether [`Rules::decide`] says [`Decision::Unchanged`] of a newer record that has the fingerprint of the one on which
    /// its key has settled.
    #[inline]
    pub fn lets_repeat(&self, key: &str, record: &Record, previous: Option<&Record>) -> bool {
        let scope = || Scope { record: Some(record), previous, key: Some(key), ..Scope::default() };
        self.is_screened_by_fingerprint || matches!(self.screen(&scope()), Screening::Passed { clear: Ok(false) })
    }

    fn emits_all(&self, input: &Input) -> bool {
        self.setting.has_sinks && (self.emit == Emit::All || input.delivery == Delivery::Redrive)
    }

    fn erase(&self, state: &State, scope: &Scope<'_>) -> Verdict {
        let blanks = self.writes.iter().filter_map(|write| write.blank(scope)).collect();
        let (verdict, ..) = Verdict::new(Outcome::Cleared, Change::Erase).with_writes(&state.written, blanks, true);
        Verdict { row: self.setting.has_sinks.then_some(None), ..verdict }
    }

    /// The verdict once every call has its result.
    fn conclude(
        &self,
        state: &State,
        scope: &Scope<'_>,
        derived: &mut Derived<'_>,
        late: bool,
        force: bool,
    ) -> Verdict {
        let Derived { reused, ruled_out, called, .. } = *derived;
        let verdict = Verdict { reused, ruled_out, needs_commit: called, ..Verdict::new(Outcome::Late, Change::None) };
        if late {
            return Verdict { death: derived.death.take(), ..verdict };
        }
        let wanted = derived.writes(self, scope);
        let (verdict, written, rewritten) = verdict.with_writes(&state.written, wanted, force);
        let is_new = match (&state.latest, &self.watch) {
            (None, _) => true,
            (Some(_), None) => false,
            _ if rewritten || derived.differs => true,
            (Some(latest), Some(watch)) => {
                watch.digest(scope) != watch.digest(&Scope { record: Some(latest), ..*scope })
            }
        };
        let death = derived.death.take();
        Verdict {
            outcome: if is_new || rewritten || derived.differs { Outcome::Changed } else { Outcome::Unchanged },
            change: Change::Replace { calls: std::mem::take(&mut derived.memos), written, settled: death.is_none() },
            death,
            ..verdict
        }
    }

    /// With no results in `scope`, the default is the record alone.
    fn row(&self, scope: &Scope<'_>) -> Result<String, EvalError> {
        if let Some(output) = &self.output {
            return Ok(output.eval(scope)?.to_json());
        }
        let record = scope.record.and_then(|record| record.json()).unwrap_or("{}");
        let results = || self.call_names.iter().zip(scope.results);
        let mut row = String::with_capacity(
            record.len() + results().map(|(name, value)| name.len() + value.size() + 6).sum::<usize>(),
        );
        if results().any(|(name, _)| record.contains(name.as_str())) || record.contains("\\u") {
            // A result replaces a field of the same name.
            row.push('{');
            for (name, value) in super::json::members(record).map(|(name, value)| (super::json::unquote(name), value)) {
                if !results().any(|(result, _)| *result == name) {
                    super::json::push_name(&mut row, &name);
                    Value::json(value).push_json(&mut row);
                }
            }
        } else {
            super::json::push_compact(&mut row, record);
            row.pop();
        }
        for (name, value) in results() {
            super::json::push_name(&mut row, name);
            value.push_json(&mut row);
        }
        Ok(row + "}")
    }

    /// Moves `state` on by a decided input.
    #[inline]
    pub fn apply(&self, state: &mut State, input: Input, change: Change) {
        let mut record = input.record;
        match change {
            Change::None => return,
            Change::Advance => {}
            Change::Replace { calls, written, settled } => {
                (state.calls, state.written) = (calls, written);
                state.settled_under = if settled { self.digest } else { 0 };
            }
            Change::Erase => {
                *state = State { order: std::mem::take(&mut state.order), ..State::default() };
                if input.kind == Kind::Tombstone {
                    state.order.advance(record.message.origin);
                }
                return;
            }
        }
        if let Some(extra) = record.message.extra.as_mut().filter(|_| !self.reads_message) {
            extra.headers = Vec::new();
        }
        state.order.advance(record.message.origin);
        let is_rerun = state.latest.as_ref().is_some_and(|latest| latest.message.origin == record.message.origin);
        let previous = state.latest.replace(record);
        if !is_rerun {
            state.before = previous.filter(|_| self.reads_previous).map(Box::new);
        }
    }

    /// The overlapping calls that a queued record will need if all records before it succeed. `shadow` is the state
    /// that those will leave, and is moved on. A wrong guess costs a call or a delay, and never changes a verdict.
    pub fn forecast(&self, key: Option<&str>, shadow: &mut State, input: &Input) -> Vec<CallRequest> {
        let mut input = input.clone();
        self.prepare(shadow, &mut input);
        let mut asks = Vec::new();
        let change = match self.triage(key, shadow, &input) {
            Triage::Decided(Decision::Verdict(verdict)) => verdict.change,
            Triage::Decided(_) | Triage::Go { late: true, .. } => Change::None,
            Triage::Go { scope, clear, .. } => {
                let mut calls = Vec::new();
                if clear == Ok(false) {
                    let derivation = Derivation { rules: self, state: shadow, scope, answers: &[], refresh: false };
                    asks = derivation.results().err().unwrap_or_default();
                    asks.retain(|ask| self.calls[ask.call].overlap);
                    calls.clone_from(&shadow.calls);
                    for ask in &asks {
                        let call = &self.calls[ask.call];
                        calls.retain(|memo| memo.name != call.name);
                        calls.push(call.memo(ask.input, Ok(super::value::NULL), 0, Reason::InputChanged));
                    }
                }
                Change::Replace { calls, written: Vec::new(), settled: false }
            }
        };
        self.apply(shadow, input, change);
        asks
    }
}
