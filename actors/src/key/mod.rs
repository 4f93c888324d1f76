//! **Key** applies one key's records in order.
//!
//! It owns the key's [`KeyState`], passes each event through [`transition`], and carries the effects out: requests go to
//! Enrich, and commits to the Writer. It never blocks its mailbox, and does not wait for a commit before it makes the
//! next. If the store rejects one, it loads its state again and repeats what was not stored (`reload`). Ingest's budget
//! and `limits.max_buffer` bound what it holds. It fails only by a panic, which ends the process.

mod conditions;
pub mod context;
pub mod directory;
mod loader;
mod reload;
pub mod shard;

use std::rc::Rc;
use std::sync::Arc;

use actix::prelude::*;
use conditions::LiveConditions;
use context::ShardContext;
use reload::Reload;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::enrich::handle::CallHandle;
use crate::enrich::{StartCall, StartCalls};
use crate::flow::in_flight::RecordId;
use crate::live::ruleset::Ruleset;
use crate::port::{Expected, KeyCommit, KeyName, StateSwap, Version};
use crate::state::effects::{CallId, CallRequest, CallResult, Changes, Effects, Event, Receipt, Reply};
use crate::state::{self, KeyState, transition};
use crate::status::explain::explain;
use crate::status::view::Explanation;
use crate::writer::Commit;

/// Smaller changes of a key's size are not worth touching a counter that all threads share.
const SIZE_GRAIN: usize = 512;

#[derive(Message)]
#[rtype(result = "()")]
pub enum KeyCommand {
    /// Become the actor of this key. An actor serves one key after another.
    Assign(KeyName),
    Vacate,
    /// With an id that only keeps the key from being evicted until the event is handled.
    Event(Event, Option<RecordId>),
    /// Hand the state to the Writer, for a checkpoint.
    Save,
    /// Take up the shard's new rules.
    Adopt(Arc<Ruleset>),
    /// The store has rejected a commit.
    Rollback(RecordId),
    /// Not answered while the state is not loaded.
    Explain(oneshot::Sender<Explanation>),
    Stop,
}

struct Key {
    slot: usize,
    context: Rc<ShardContext>,
    /// Replaced in the order of the mailbox, so that a repeat which Ingest has sent is still one when it arrives.
    ruleset: Arc<Ruleset>,
    name: KeyName,
    state: KeyState,
    /// The state's version in the store, once all that was handed to the Writer is stored.
    version: Version,
    /// Set while the state is being loaded.
    reload: Option<Box<Reload>>,
    /// Tells the loads that it waits for from earlier ones.
    generation: u64,
    is_paging: bool,
    /// The requests under way, by id.
    calls: SmallVec<[RunningCall; 2]>,
    /// What Ingest was last told.
    is_busy: bool,
    /// What it has added to the bytes that all keys hold.
    size_bytes: usize,
}

struct RunningCall {
    id: CallId,
    input: u128,
    idempotency_key: u128,
    handle: CallHandle,
}

impl Actor for Key {
    type Context = Context<Self>;
}

impl Key {
    fn new(slot: usize, context: Rc<ShardContext>) -> Self {
        Self {
            slot,
            ruleset: context.ruleset(),
            context,
            name: "".into(),
            state: KeyState::default(),
            version: Version::ABSENT,
            reload: None,
            generation: 0,
            is_paging: false,
            calls: SmallVec::new(),
            is_busy: false,
            size_bytes: 0,
        }
    }

    fn vacate(&mut self) {
        self.context.shared.memory.keys.subtract(self.size_bytes);
        *self = Self {
            generation: self.generation + 1,
            ruleset: self.ruleset.clone(),
            ..Self::new(self.slot, self.context.clone())
        };
    }

    fn conditions(&self) -> LiveConditions<'_> {
        LiveConditions { shared: &self.context.shared, ruleset: &self.ruleset, calls: &self.calls }
    }

    #[inline]
    fn apply(&mut self, event: Event) {
        // Weighing a state takes time for each of its items, so the common events only add what they bring.
        let brings = match &event {
            Event::CallFinished(CallResult { reply: Reply::Answer(response), .. }) => Some(response.body.size()),
            Event::Record(arrival, _) if arrival.record.size_bytes() < SIZE_GRAIN && self.state.queue.is_empty() => {
                Some(0)
            }
            _ => None,
        };
        let conditions = LiveConditions { shared: &self.context.shared, ruleset: &self.ruleset, calls: &self.calls };
        let context = state::Context::new(&self.name, self.context.shared.services.clock.now_ms(), &conditions);
        let effects = transition(&self.ruleset.rules, &mut self.state, event, &context);
        if effects.forgets_cache {
            self.context.shared.services.cache.forget(context.key_hash);
        }
        let size_bytes = brings.filter(|_| effects.commit.is_none()).map(|bytes| self.size_bytes + bytes);
        self.carry_out(effects);
        self.resize(size_bytes.unwrap_or_else(|| self.state.size_bytes()));
    }

    #[inline]
    fn carry_out(&mut self, effects: Effects) {
        let Effects {
            start, mut cancel, commit, receipts, timer_ms, is_busy, parked_bytes, avoided, kept_items, ..
        } = effects;
        let services = &self.context.shared.services;
        kept_items.into_iter().for_each(|(call, items)| self.ruleset.count_avoided(items, 1 << call, 0));
        avoided.into_iter().for_each(|(reused, ruled_out)| self.ruleset.count_avoided(1, reused, ruled_out));
        if effects.is_tied {
            services.metrics.ties.inc();
        }
        if effects.expressions_worked && self.ruleset.expressions.has_failed() {
            self.ruleset.expressions.succeeded(services.clock.now_us(), services.clock.now_us());
        }
        if parked_bytes > 0 {
            services.pending.unsaved.add(parked_bytes);
        }
        self.start(start);
        if !cancel.is_empty() {
            cancel.sort_unstable();
            self.calls.retain(|call| cancel.binary_search(&call.id).is_err());
        }
        self.ask_for_page();
        // A record in the budget keeps its key in memory by itself.
        self.set_busy(self.is_paging || (is_busy && !self.state.queue.holds_id()));
        self.context.set_timer(self.slot, timer_ms);
        self.context.release(receipts);
        if let Some(changes) = commit {
            self.commit(*changes, false);
        }
        if self.state.is_dirty() && (!self.name.is_keyless() || self.state.is_or_must_be_stored()) {
            self.context.table.list_dirty(self.slot);
        }
    }

    fn set_busy(&mut self, is_busy: bool) {
        if std::mem::replace(&mut self.is_busy, is_busy) != is_busy {
            self.context.report(|report| report.activity.push((self.name.clone(), is_busy)));
        }
    }

    fn start(&mut self, requests: Vec<CallRequest>) {
        let (ruleset, context) = (&self.ruleset, &self.context);
        let mut requests = requests.into_iter().peekable();
        while let Some(endpoint) = requests.peek().map(|first| ruleset.calls[first.call].endpoint) {
            let (shared, mut calls) = (&context.shared.services.endpoints[endpoint], SmallVec::new());
            while let Some(request) = requests.next_if(|next| ruleset.calls[next.call].endpoint == endpoint) {
                let (id, input, idempotency_key) = (request.id, request.input, request.idempotency_key);
                let (call, handle) = StartCall::new(ruleset.calls[request.call].clone(), request, self.slot, shared);
                self.calls.push(RunningCall { id, input, idempotency_key, handle });
                calls.push(call);
            }
            shared.load.note_record(calls.len());
            context.enrichers[endpoint].do_send(StartCalls(calls));
        }
    }

    fn commit(&mut self, mut changes: Changes, ends_rollback: bool) {
        let state = changes.saves_state.then(|| self.swap(&mut changes));
        let Changes { saves_state, writes, index, letters, repaired, rows, offsets, receipts, published_us, attempts } =
            changes;
        self.context.commit(Commit {
            key: self.name.clone(),
            store: KeyCommit { state, writes, index, letters, repaired },
            events: self.state.take_unsaved_events(saves_state),
            rows,
            offsets,
            receipts,
            published_us,
            attempts,
            ends_rollback,
        });
    }

    /// The state, as the store's next version of this key.
    fn swap(&mut self, changes: &mut Changes) -> StateSwap {
        let conditions = LiveConditions { shared: &self.context.shared, ruleset: &self.ruleset, calls: &self.calls };
        let context = state::Context::new(&self.name, self.context.shared.services.clock.now_ms(), &conditions);
        let saved = self.state.save(&self.ruleset.rules, &context, changes);
        let version = self.context.shared.versions.next();
        let held = std::mem::replace(&mut self.version, if saved.head.is_some() { version } else { Version::ABSENT });
        StateSwap {
            key: self.name.clone(),
            expected: if saved.may_have_expired { Expected::VersionOrExpired(held) } else { Expected::Version(held) },
            version,
            head: saved.head,
            body: saved.body,
            queue: saved.queue,
            ttl: saved.ttl,
            erasure: saved.erasure,
        }
    }

    fn save(&mut self) {
        if let Some(reload) = &mut self.reload {
            reload.owes_save = reload.has_released_records();
            if !reload.owes_save {
                self.context.saved();
            }
            return;
        }
        if self.state.is_dirty() && (!self.name.is_keyless() || self.state.is_or_must_be_stored()) {
            self.commit(Changes { saves_state: true, ..Changes::default() }, false);
        }
        if !self.state.queue.is_empty() {
            if self.state.shed() {
                self.context.table.list_dirty(self.slot);
            }
            self.resize(self.state.size_bytes());
        }
        self.context.saved();
    }

    #[inline]
    fn resize(&mut self, size_bytes: usize) {
        if size_bytes.abs_diff(self.size_bytes) >= SIZE_GRAIN {
            // Wraps around for a loss.
            self.context.shared.memory.keys.add(size_bytes.wrapping_sub(self.size_bytes));
            self.size_bytes = size_bytes;
        }
    }

    #[inline]
    fn take_event(&mut self, event: Event, id: Option<RecordId>) {
        if let Some(reload) = &mut self.reload {
            return reload.inbox.push((event, id));
        }
        self.apply(event);
        if let Some(id) = id {
            self.context.release([Receipt::of(id)]);
        }
    }
}

impl Handler<KeyCommand> for Key {
    type Result = ();

    #[inline]
    fn handle(&mut self, command: KeyCommand, ctx: &mut Context<Self>) {
        match command {
            KeyCommand::Assign(name) => {
                self.name = name;
                // A keyless record has a state only while it is pending, and then the Scheduler is the one to ask.
                if !self.name.is_keyless() {
                    self.load();
                }
            }
            KeyCommand::Vacate => self.vacate(),
            KeyCommand::Event(event, id) => {
                if self.name.is_keyless()
                    && matches!(event, Event::Due(..))
                    && self.state.accepted.marks.is_empty()
                    && self.reload.is_none()
                {
                    self.load();
                }
                self.take_event(event, id);
            }
            KeyCommand::Save => self.save(),
            KeyCommand::Adopt(ruleset) => {
                self.ruleset = ruleset;
                if self.reload.is_none() {
                    self.apply(Event::RulesChanged);
                }
            }
            KeyCommand::Rollback(id) => self.roll_back(Some(id), ctx),
            KeyCommand::Explain(reply) if self.reload.is_none() => {
                let conditions = self.conditions();
                let context = state::Context::new(&self.name, self.context.shared.services.clock.now_ms(), &conditions);
                let _ = reply.send(explain(&self.state, &self.ruleset.rules, &context));
            }
            KeyCommand::Explain(_) => {}
            KeyCommand::Stop => {
                self.give_up_state();
                ctx.terminate();
            }
        }
    }
}

#[derive(Message)]
#[rtype(result = "()")]
struct CallFinished(CallResult);

impl Handler<CallFinished> for Key {
    type Result = ();

    fn handle(&mut self, CallFinished(result): CallFinished, _: &mut Context<Self>) {
        let at = self.calls.binary_search_by_key(&result.id, |call| call.id).ok();
        if let Some(at) = at.filter(|&at| self.calls[at].input == result.input) {
            self.calls.remove(at);
            self.apply(Event::CallFinished(result));
        }
    }
}
