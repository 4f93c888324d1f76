//! From a decision to the key's next state, and to what the Writer must do.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Key, Process};
use crate::port::{DeadLetter, KeyCommit, LetterOp, Row, StateSwap, Token};
use crate::rules::decide::{Change, Decision, Failure, Outcome, Verdict};
use crate::rules::input::{Delivery, Input, Kind};
use crate::rules::state::State;
use crate::rules::write::{self, Write};
use crate::writer::{Commit, Receipt};

/// How long an erased key's place in the stream is remembered.
const MARKER_TTL: Duration = Duration::from_secs(3600);
/// Smaller changes of a key's weight are not worth touching a counter that all threads share.
const WEIGHT_GRAIN: usize = 512;

impl Key {
    #[inline]
    pub(super) fn finish(&mut self, job: Process, decision: Decision) {
        match decision {
            Decision::Unchanged => {
                self.repeat(job.input);
                self.context.finished_unchanged(job.id);
            }
            Decision::Verdict(verdict) => self.carry_out(job, *verdict),
            Decision::CallRequest(_) => unreachable!("a record that needs a call is not finished"),
            Decision::Duplicate => {
                if self.state.latest.is_none() && self.version != Some(Token::ABSENT) {
                    // A crash may have come before the marker got its expiry.
                    self.mark_dirty();
                }
                self.context.commit(Commit {
                    receipt: Some(Receipt { id: job.id, outcome: None, is_settled: false }),
                    repair: job.repair.map(|task| task.entry),
                    ..Commit::default()
                });
            }
        }
    }

    /// Makes an unchanged record the latest.
    #[inline]
    pub(super) fn repeat(&mut self, input: Input) {
        // The rest of the state is cold, and is weighed only when the record has grown or shrunk by much.
        let grains = |bytes: usize| bytes / WEIGHT_GRAIN;
        let is_resized = self.state.latest.as_ref().map(|latest| grains(latest.size_bytes()))
            != Some(grains(input.record.size_bytes()));
        self.ruleset.rules.apply(&mut self.state, input, Change::Advance);
        if is_resized {
            self.weigh();
        }
        self.mark_dirty();
    }

    fn carry_out(&mut self, Process { id, input, repair }: Process, verdict: Verdict) {
        let Verdict { outcome, change, mut writes, needs_commit, row, death, reused, ruled_out } = verdict;
        self.ruleset.count_avoided(reused, ruled_out);
        let message = &input.record.message;
        let needs_commit = needs_commit || outcome == Outcome::Dead;
        let moves_state = self.name.is_some() && !matches!(change, Change::None);
        let is_settled = moves_state && matches!(change, Change::Advance | Change::Replace { settled: true, .. });
        // An operator's erasure or refresh is no record of the stream, so it has an outcome only if it fails.
        let has_outcome = (input.kind != Kind::Erase && input.delivery != Delivery::Refresh) || death.is_some();
        let is_erasure = matches!(change, Change::Erase);
        let may_be_refused = row.is_some() || (needs_commit && self.ruleset.rules.has_refusable_writes());
        let mut commit = Commit {
            receipt: Some(Receipt { id, outcome: has_outcome.then_some(outcome), is_settled }),
            key: self.name.clone(),
            row: row.map(|json| Row { origin: message.origin, key: self.name.clone(), json }),
            // A key's state tells a restart what it has applied. Other work must be noted in the position.
            place: (needs_commit && repair.is_none() && !moves_state).then_some((message.partition, message.offset)),
            fresh_since_us: (input.delivery == Delivery::Stream && !writes.is_empty())
                .then_some(message.origin.timestamp_us),
            message: (may_be_refused && !is_erasure && death.is_none()).then(|| Box::new(input.record.to_message())),
            ..Commit::default()
        };
        if let Some(task) = repair {
            commit.letters.extend(task.letter);
            commit.repair = Some(task.entry);
        }
        if is_erasure {
            self.context.shared.cache.forget(self.hash(&input));
            commit.letters.extend(self.name.clone().map(LetterOp::RemoveKey));
        } else {
            commit.letters.extend(self.letter(&input, death, moves_state));
        }

        if self.name.is_none() {
            let mut state = State::default();
            self.ruleset.rules.apply(&mut state, input, change);
            write::renew(&state.written, &mut writes);
            commit.store = (!writes.is_empty()).then_some(KeyCommit { state: None, writes });
        } else if moves_state {
            self.ruleset.rules.apply(&mut self.state, input, change);
            self.weigh();
            if needs_commit {
                commit.store = self.hand_over(writes, false);
            }
            // A marker expires only once a checkpoint has passed the records that it stands for.
            if !needs_commit || is_erasure {
                self.mark_dirty();
            }
        }
        self.context.commit(commit);
    }

    fn letter(&self, input: &Input, death: Option<Failure>, moves_state: bool) -> Option<LetterOp> {
        let key = || self.name.clone();
        match death {
            Some(Failure { cause, .. }) => {
                Some(LetterOp::Put(Box::new(DeadLetter { key: key(), cause, message: input.record.to_message() })))
            }
            // It may have died the last time.
            None if moves_state && matches!(input.delivery, Delivery::Replay | Delivery::Refresh) => {
                Some(LetterOp::Remove { key: key(), origin: input.record.message.origin })
            }
            None => None,
        }
    }

    #[inline]
    pub(super) fn mark_dirty(&mut self) {
        self.is_dirty = true;
        self.context.table.list_dirty(self.slot);
    }

    pub(super) fn weigh(&mut self) {
        let size_bytes = self.state.size_bytes();
        if size_bytes.abs_diff(self.size_bytes) >= WEIGHT_GRAIN {
            // Wraps around for a loss of weight.
            self.context.shared.remembered.fetch_add(size_bytes.wrapping_sub(self.size_bytes), Ordering::Relaxed);
            self.size_bytes = size_bytes;
        }
    }

    /// The state and `writes`, as the store's next version of this key.
    fn hand_over(&mut self, mut writes: Vec<Write>, at_checkpoint: bool) -> Option<KeyCommit> {
        let (key, version) = (self.name.clone()?, Token::fresh());
        write::renew(&self.state.written, &mut writes);
        let is_marker = self.state.latest.is_none() && at_checkpoint;
        let ttl = self.context.shared.state_ttl.into_iter().chain(is_marker.then_some(MARKER_TTL)).min();
        self.is_dirty = false;
        let may_have_expired = std::mem::replace(&mut self.expires, ttl.is_some());
        let expected = self.version.replace(version)?;
        let state = StateSwap { key, expected, may_have_expired, version, bytes: self.state.encode(), ttl };
        Some(KeyCommit { state: Some(state), writes })
    }

    pub(super) fn save(&mut self) {
        if self.is_dirty {
            let store = self.hand_over(Vec::new(), true);
            self.context.commit(Commit { key: self.name.clone(), store, ..Commit::default() });
        }
        self.context.saved();
    }
}
