//! The dead letters that a finished record adds, replaces or removes.

use super::Transition;
use crate::rules::input::Delivery;
use crate::state::derive::Failure;
use crate::state::job::{Action, Job};
use crate::state::letter::{DeadLetter, LetterOp};

impl Transition<'_> {
    pub(super) fn file_letters(&mut self, job: &Job, failure: Option<Failure>, is_accepted: bool) {
        let (key, origin) = (self.context.key.public().cloned(), job.record.message.origin);
        let mut letters = Vec::new();
        if job.action == Action::Erase {
            self.effects.forgets_cache = true;
            letters.extend(key.clone().map(LetterOp::RemoveKey));
        }
        let is_refresh_failure =
            job.delivery.is_rerun() && self.state.body.settled.is_none() && self.state.body.refresh_error.is_some();
        if is_accepted && !is_refresh_failure {
            // Under coalescing only the key's latest failure is of interest.
            let letter = (failure.is_some() && self.rules.coalesces && key.is_some()).then_some(origin);
            let before = std::mem::replace(&mut self.state.body.letter, letter);
            self.state.unsaved.body |= before != letter;
            letters.extend(
                before
                    .filter(|before| *before != origin || letter.is_none() && failure.is_none())
                    .map(|origin| LetterOp::Remove { key: key.clone(), origin }),
            );
        }
        let is_late_death = job.is_late && job.delivery != Delivery::Redrive && failure.is_some();
        match failure {
            Some(_) if is_late_death && !self.takes_late_letter(job) => {}
            Some(Failure { cause, .. }) => {
                let letter = Box::new(DeadLetter { key, cause, message: job.record.to_message() });
                letters.push(match job.delivery {
                    Delivery::Redrive => {
                        LetterOp::Replace { key: job.admission.letter_key.as_deref().cloned(), letter }
                    }
                    _ => LetterOp::Put(letter),
                });
            }
            None if job.delivery == Delivery::Redrive => self.forget_redriven_letter(job),
            // It may have died the last time.
            None if is_accepted && job.delivery != Delivery::Stream && !is_refresh_failure => {
                letters.push(LetterOp::Remove { key, origin });
            }
            None => {}
        }
        self.commit().letters.append(&mut letters);
    }

    /// Whether a late record that dies gets a letter. A replayed one had its own the first time, which a success or a
    /// tombstone may have removed since. Under coalescing it can only be the key's one letter.
    fn takes_late_letter(&mut self, job: &Job) -> bool {
        let is_limited = self.rules.coalesces && !self.context.key.is_keyless();
        let body = &mut self.state.body;
        if job.delivery == Delivery::Replay || (is_limited && body.letter.is_some()) {
            return false;
        }
        if is_limited {
            body.letter = Some(job.record.message.origin);
            self.state.unsaved.body = true;
        }
        true
    }

    pub(super) fn forget_redriven_letter(&mut self, job: &Job) {
        if job.delivery == Delivery::Redrive {
            let key = job.admission.letter_key.as_deref().cloned();
            self.commit().letters.push(LetterOp::Remove { key, origin: job.record.message.origin });
        }
    }
}
