//! One unfinished record of a key, with its calls.

use actix::prelude::*;
use futures_util::future::AbortHandle;
use smallvec::SmallVec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::{Key, Process};
use crate::enrich::{Asker, StartCall};
use crate::rules::decide::{CallRequest, CallResult};
use crate::rules::input::{Delivery, Input};
use crate::rules::state::CallFailure;

pub(super) struct Work {
    pub job: Process,
    pub answers: Vec<CallResult>,
    pub asked: SmallVec<[Asked; 2]>,
    pub is_abandoned: bool,
    /// While it waits on broken rules: the wait, and what it would die of.
    pub held: Option<Box<(SpawnHandle, String)>>,
    /// It waited on broken rules until another record got through, so the fault is its own.
    pub is_released: bool,
}

/// A call that is under way. Dropping it cancels the call.
pub(super) struct Asked {
    pub call: usize,
    input: u128,
    /// `None` once it is answered.
    cancel: Option<AbortHandle>,
}

impl Drop for Asked {
    fn drop(&mut self) {
        self.cancel.iter().for_each(AbortHandle::abort);
    }
}

impl Work {
    #[inline]
    pub fn new(job: Process) -> Self {
        Self { job, answers: Vec::new(), asked: SmallVec::new(), is_abandoned: false, held: None, is_released: false }
    }

    /// Cancels the calls that are not among `asks`, and tells how many those were.
    #[inline]
    pub fn keep_only(&mut self, asks: &[CallRequest]) -> usize {
        let before = self.asked.len();
        self.asked.retain_mut(|asked| {
            asks.iter().find(|ask| ask.input == asked.input).map(|ask| asked.call = ask.call).is_some()
        });
        before - self.asked.len()
    }

    /// Tells whether it was the last answer, or `None` if the call had been cancelled.
    pub fn take_answer(&mut self, answer: CallResult) -> Option<bool> {
        self.asked.swap_remove(self.asked.iter().position(|asked| asked.input == answer.input)?).cancel = None;
        self.answers.reserve_exact(self.asked.len() + 1);
        self.answers.push(answer);
        Some(self.asked.is_empty())
    }

    pub fn give_up(&mut self, asks: &[CallRequest]) {
        let failure = CallFailure { cause: "abandoned by an operator".into(), poison: false };
        let at_ms = chrono::Utc::now().timestamp_millis();
        self.answers.extend(asks.iter().map(|ask| CallResult { input: ask.input, reply: Err(failure.clone()), at_ms }));
    }

    /// The same on retry and after a crash. A repair gets its own, or the API would repeat its old answer.
    fn idempotency_key(&self, input: u128, pipeline: u64) -> u128 {
        let origin = &self.job.input.record.message.origin;
        let repair = self.job.repair.as_deref().map_or(0, |repair| xxh3_64(repair.entry.as_bytes()));
        let parts =
            [origin.log, origin.partition as u64, origin.offset as u64, repair, input as u64, (input >> 64) as u64];
        xxh3_128_with_seed(parts.map(u64::to_le_bytes).as_flattened(), pipeline)
    }
}

impl Key {
    /// Stands for the key where only sameness matters. A keyless record is a key of its own.
    pub(super) fn hash(&self, input: &Input) -> u64 {
        match self.name() {
            Some(name) => xxh3_64(name.as_bytes()),
            None => xxh3_64(input.record.message.origin.id().as_bytes()),
        }
    }

    /// Starts those of `asks` that are neither answered nor under way.
    pub(super) fn ask(&mut self, work: &mut Work, number: u64, asks: Vec<CallRequest>) {
        let key = self.hash(&work.job.input);
        for ask in asks {
            let mut known =
                work.asked.iter().map(|asked| asked.input).chain(work.answers.iter().map(|answer| answer.input));
            if known.any(|input| input == ask.input) {
                continue;
            }
            let (call, (cancel, cancelled)) = (self.ruleset.calls[ask.call].clone(), AbortHandle::new_pair());
            work.asked.push(Asked { call: ask.call, input: ask.input, cancel: Some(cancel) });
            self.calls_out += 1;
            self.context.enrichers[call.endpoint].do_send(StartCall {
                key,
                idempotency_key: work.idempotency_key(ask.input, self.context.shared.pipeline),
                refresh: matches!(work.job.input.delivery, Delivery::Refresh | Delivery::Redrive),
                asker: Asker { slot: self.slot, work: number },
                call,
                ask,
                cancelled,
            });
        }
    }
}
