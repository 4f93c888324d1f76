//! **Key** applies one key's records in order.
//!
//! It owns the key's [`State`] and its queue of unfinished records, which Ingest's budget bounds. It never blocks
//! its mailbox: while the record at the head waits for calls, later ones queue behind it. It fails only by a panic,
//! which ends the process.

pub mod context;
mod finish;
mod hold;
pub mod shard;
#[cfg(test)]
mod tests;
mod work;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use actix::prelude::*;
use tokio::sync::oneshot;

use crate::enrich::Answered;
use crate::flow::in_flight::RecordId;
use crate::port::{KeyName, LetterOp, Token};
use crate::rules::decide::Decision;
use crate::rules::input::{Delivery, Input, Kind};
use crate::rules::record::Record;
use crate::rules::state::State;
use crate::ruleset::Ruleset;
use context::ShardContext;
use work::Work;

/// An admitted record, or a repair.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Process {
    pub id: RecordId,
    pub input: Input,
    pub repair: Option<Box<RepairTask>>,
}

/// What the step that finishes a repair removes.
pub struct RepairTask {
    /// From the store's queue of repairs.
    pub entry: String,
    /// The dead letter that is being redriven.
    pub letter: Option<LetterOp>,
}

/// The newest of the records that Ingest has counted as unchanged. All before it are finished.
#[derive(Message)]
#[rtype(result = "()")]
struct Repeat(Record);

#[derive(Message)]
#[rtype(result = "()")]
struct Loaded(Token, State);

#[derive(Message, Clone, Copy)]
#[rtype(result = "()")]
pub enum KeyCommand {
    /// Hand the state to the Writer, for a checkpoint.
    Save,
    /// Decide again, under new rules.
    Reconsider,
    /// Make the waiting record dead.
    Abandon,
    /// The store refused some of the key's writes.
    DoubtWrites,
    Stop,
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct Inspect(pub oneshot::Sender<Inspection>);

#[derive(Default)]
pub struct Inspection {
    /// `None` until it is loaded.
    pub state: Option<State>,
    pub unfinished: usize,
    pub waiting_for: Option<String>,
}

struct Key {
    /// `None` for an actor that takes keyless records in turn, and has no state.
    name: Option<KeyName>,
    slot: usize,
    context: Rc<ShardContext>,
    /// Replaced in the order of the mailbox, so that a repeat which Ingest has sent is still one when it arrives.
    ruleset: Arc<Ruleset>,
    state: State,
    /// The state's version in the store, once all that was handed to the Writer is stored. `None` until it is loaded.
    version: Option<Token>,
    /// That version has an expiry, which a wait or a run of filtered records can outlast.
    expires: bool,
    /// The state has moved on since it was last handed to the Writer.
    is_dirty: bool,
    /// What it has added to the bytes that all keys remember.
    size_bytes: usize,
    queue: VecDeque<Work>,
    /// The number of the work at the head of the queue.
    head: u64,
    /// For overlapping calls: the state after the queued records that were looked at, and the first that was not.
    ahead: Option<Box<(State, u64)>>,
    calls_out: usize,
}

impl Actor for Key {
    type Context = Context<Self>;
}

impl Drop for Key {
    fn drop(&mut self) {
        self.context.shared.remembered.fetch_sub(self.size_bytes, Ordering::Relaxed);
    }
}

impl Key {
    fn new(name: Option<KeyName>, slot: usize, context: Rc<ShardContext>) -> Self {
        Self {
            version: name.is_none().then_some(Token::ABSENT),
            name,
            slot,
            ruleset: context.ruleset(),
            context,
            state: State::default(),
            expires: false,
            is_dirty: false,
            size_bytes: 0,
            queue: VecDeque::new(),
            head: 0,
            ahead: None,
            calls_out: 0,
        }
    }

    fn name(&self) -> Option<&str> {
        self.name.as_ref().map(KeyName::as_str)
    }

    fn enqueue(&mut self, work: Work) {
        // Thousands of keys each queue a record or two, and a queue left to itself makes room for four.
        if self.queue.len() < 4 {
            self.queue.reserve_exact(1);
        }
        self.queue.push_back(work);
    }

    /// Finishes `work`, which is at the head, or gives it back to wait.
    #[inline]
    fn attempt(&mut self, mut work: Work, ctx: &mut Context<Self>) -> Option<Work> {
        self.ruleset.rules.prepare(&mut self.state, &mut work.job.input);
        loop {
            match self.ruleset.rules.decide(self.name(), &self.state, &work.job.input, &work.answers) {
                Decision::CallRequest(asks) if work.is_abandoned => work.give_up(&asks),
                Decision::CallRequest(asks) => {
                    self.calls_out -= work.keep_only(&asks);
                    self.ask(&mut work, self.head, asks);
                    return Some(work);
                }
                decision => {
                    if self.must_hold(&mut work, &decision, ctx) {
                        return Some(work);
                    }
                    self.calls_out -= work.keep_only(&[]);
                    self.head += 1;
                    self.finish(work.job, decision);
                    return None;
                }
            }
        }
    }

    /// Finishes what can be finished, in order, and starts the overlapping calls of what is left.
    fn advance(&mut self, ctx: &mut Context<Self>) {
        if self.version.is_none() {
            return;
        }
        while let Some(mut work) = self.queue.pop_front() {
            if let Some(held) = work.held.take() {
                ctx.cancel_future(held.0);
            }
            if let Some(waiting) = self.attempt(work, ctx) {
                self.queue.push_front(waiting);
                return self.look_ahead();
            }
        }
        (self.queue, self.ahead) = (VecDeque::new(), None);
    }

    fn look_ahead(&mut self) {
        let overlapping = self.ruleset.calls.iter().filter(|live| live.call.overlap);
        // One key may fill its endpoints, but must not queue ahead of other keys.
        let window: usize = overlapping.map(|live| self.context.shared.endpoints[live.endpoint].max_in_flight).sum();
        if window == 0 || self.queue.len() < 2 || self.name().is_none() {
            return;
        }
        let fresh = || Box::new((self.state.clone(), self.head));
        let mut ahead = self.ahead.take().filter(|ahead| ahead.1 >= self.head).unwrap_or_else(fresh);
        let mut queue = std::mem::take(&mut self.queue);
        let (shadow, number) = &mut *ahead;
        while let Some(work) = queue.get_mut((*number - self.head) as usize).filter(|_| self.calls_out < window) {
            let asks = self.ruleset.rules.forecast(self.name(), shadow, &work.job.input);
            if work.job.input.delivery != Delivery::Refresh {
                self.ask(work, *number, asks);
            }
            *number += 1;
        }
        (self.queue, self.ahead) = (queue, Some(ahead));
    }

    fn waiting_for(&self) -> Option<String> {
        let work = self.queue.front()?;
        Some(match &work.held {
            _ if self.version.is_none() => "its state, from Redis".into(),
            Some(held) => format!("rules that work, or a record that gets through: {}", held.1),
            None => {
                let calls = work.asked.iter().filter_map(|asked| self.ruleset.calls.get(asked.call));
                let describe = calls.map(|live| match live.breaker.last_error() {
                    Some(error) => format!("call `{}` (its last error: {error})", live.call.name),
                    None => format!("call `{}`", live.call.name),
                });
                describe.collect::<Vec<_>>().join(" and ")
            }
        })
    }
}

impl Handler<Process> for Key {
    type Result = ();

    fn handle(&mut self, job: Process, ctx: &mut Context<Self>) {
        let work = Work::new(job);
        if self.version.is_none() {
            self.enqueue(work);
        } else if !self.queue.is_empty() {
            self.enqueue(work);
            self.look_ahead();
        } else if let Some(waiting) = self.attempt(work, ctx) {
            self.enqueue(waiting);
        }
    }
}

impl Handler<Repeat> for Key {
    type Result = ();

    fn handle(&mut self, Repeat(record): Repeat, _: &mut Context<Self>) {
        debug_assert!(self.queue.is_empty(), "a repeat must not overtake a record");
        self.repeat(Input { record, kind: Kind::Record, delivery: Delivery::Stream });
    }
}

impl Handler<Loaded> for Key {
    type Result = ();

    fn handle(&mut self, Loaded(version, state): Loaded, ctx: &mut Context<Self>) {
        (self.version, self.state) = (Some(version), state);
        self.expires = self.context.shared.state_ttl.is_some() || self.state.latest.is_none();
        self.weigh();
        self.advance(ctx);
    }
}

impl Handler<Answered> for Key {
    type Result = ();

    fn handle(&mut self, Answered { work: number, answer }: Answered, ctx: &mut Context<Self>) {
        let work = number.checked_sub(self.head).and_then(|index| self.queue.get_mut(index as usize));
        let Some(is_complete) = work.and_then(|work| work.take_answer(answer)) else { return };
        self.calls_out -= 1;
        if number == self.head && (is_complete || self.ruleset.rules.is_chained()) {
            self.advance(ctx);
        } else {
            self.look_ahead();
        }
    }
}

impl Handler<KeyCommand> for Key {
    type Result = ();

    fn handle(&mut self, order: KeyCommand, ctx: &mut Context<Self>) {
        match order {
            KeyCommand::Save => self.save(),
            KeyCommand::Reconsider => {
                (self.ruleset, self.ahead) = (self.context.ruleset(), None);
                self.advance(ctx);
            }
            KeyCommand::Abandon => {
                if let Some(work) = self.queue.front_mut() {
                    work.is_abandoned = true;
                    self.advance(ctx);
                }
            }
            KeyCommand::DoubtWrites => {
                self.state.doubt_writes();
                self.mark_dirty();
            }
            KeyCommand::Stop => ctx.terminate(),
        }
    }
}

impl Handler<Inspect> for Key {
    type Result = ();

    fn handle(&mut self, Inspect(reply): Inspect, _: &mut Context<Self>) {
        let state = self.version.map(|_| self.state.clone());
        let _ = reply.send(Inspection { state, unfinished: self.queue.len(), waiting_for: self.waiting_for() });
    }
}
