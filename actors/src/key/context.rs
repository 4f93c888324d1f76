//! What the Key actors of one shard share: their addresses, their Enrich actors, their timers, and one outbox.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use actix::prelude::*;

use super::loader::{Load, Loads};
use super::{CallFinished, Key, KeyCommand};
use crate::enrich::{self, Enrich, SharedEndpoint};
use crate::live::gauges::Memory;
use crate::live::ruleset::Ruleset;
use crate::port::Version;
use crate::services::Services;
use crate::state::effects::{Event, Receipt};
use crate::writer::{Commit, Entry, ReadFence, Report};

/// The Writer can begin a checkpoint's states while the rest are being made.
const COMMITS_PER_REPORT: usize = 512;

/// What the keys of all shards share, for one assignment.
pub struct Shared {
    pub services: Arc<Services>,
    pub enrich: Arc<enrich::Session>,
    pub memory: Arc<Memory>,
    pub read_fence: Arc<ReadFence>,
    pub writer: Recipient<Report>,
    pub versions: Versions,
    /// When the assignment began, in Unix milliseconds.
    pub opened_ms: i64,
    /// The gate is not open, so pending records make no calls.
    pub holds_pending: AtomicBool,
    /// How often Ingest has sent the Writer repeats of keys that have no actor.
    pub repeats_sent: AtomicU64,
}

/// Gives the states that one assignment stores their versions, counting on from a random first one.
pub struct Versions {
    pub first: Version,
    count: AtomicU64,
}

impl Default for Versions {
    fn default() -> Self {
        Self { first: Version::fresh(), count: 0.into() }
    }
}

impl Versions {
    #[inline]
    pub fn next(&self) -> Version {
        Version(self.first.0 + self.count.fetch_add(1, Ordering::Relaxed))
    }
}

/// The shard's Key actors, by slot.
#[derive(Default)]
pub(super) struct KeyTable {
    slots: RefCell<Vec<Slot>>,
    /// The slots that the next checkpoint asks to save.
    dirty: RefCell<Vec<usize>>,
}

struct Slot {
    key: Addr<Key>,
    is_listed: bool,
    /// When the key wants [`Event::Timer`].
    timer_ms: Option<i64>,
    /// The time of its entry among the shard's timers, which is no later.
    armed_ms: Option<i64>,
}

impl KeyTable {
    pub fn len(&self) -> usize {
        self.slots.borrow().len()
    }

    pub fn push(&self, key: Addr<Key>) {
        self.slots.borrow_mut().push(Slot { key, is_listed: false, timer_ms: None, armed_ms: None });
    }

    pub fn clear(&self) {
        self.slots.take();
    }

    #[inline]
    pub fn send<M: Message<Result = ()> + Send + 'static>(&self, slot: usize, message: M)
    where
        Key: Handler<M>,
    {
        if let Some(slot) = self.slots.borrow().get(slot) {
            slot.key.do_send(message);
        }
    }

    pub fn tell_all(&self, command: impl Fn() -> KeyCommand) {
        self.slots.borrow().iter().for_each(|slot| slot.key.do_send(command()));
    }

    #[inline]
    pub fn list_dirty(&self, slot: usize) {
        if self.slots.borrow_mut().get_mut(slot).is_some_and(|slot| !std::mem::replace(&mut slot.is_listed, true)) {
            self.dirty.borrow_mut().push(slot);
        }
    }

    /// Asks the dirty keys to save, and tells how many those are.
    fn ask_to_save(&self) -> usize {
        let (mut slots, dirty) = (self.slots.borrow_mut(), self.dirty.take());
        for &slot in &dirty {
            slots[slot].is_listed = false;
            slots[slot].key.do_send(KeyCommand::Save);
        }
        dirty.len()
    }
}

/// Asks the shard for something that only its actor can do.
#[derive(Message)]
#[rtype(result = "()")]
pub enum Nudge {
    /// Send the outbox.
    Flush,
    Load,
    /// Watch the timers.
    Tick,
}

pub(super) struct ShardContext {
    pub shared: Arc<Shared>,
    pub table: Rc<KeyTable>,
    /// By endpoint.
    pub enrichers: Vec<Addr<Enrich>>,
    pub loads: RefCell<Loads>,
    /// When to look at each slot. Most timers are put off or cancelled long before that, which leaves the entry alone.
    timers: RefCell<BinaryHeap<Reverse<(i64, usize)>>>,
    is_ticking: Cell<bool>,
    ruleset: RefCell<Arc<Ruleset>>,
    shard: Recipient<Nudge>,
    outbox: RefCell<Option<Report>>,
    saves_due: Cell<usize>,
}

impl ShardContext {
    pub fn new(shared: Arc<Shared>, thread: usize, ruleset: Arc<Ruleset>, shard: Recipient<Nudge>) -> Self {
        let table = Rc::<KeyTable>::default();
        let enricher = |endpoint: &Arc<SharedEndpoint>| {
            let (api, table) = ((shared.services.api)(&endpoint.name), table.clone());
            let reply_to_key = Box::new(move |slot, result| table.send(slot, CallFinished(result)));
            Enrich::new(api, endpoint.clone(), shared.enrich.clone(), thread, reply_to_key).start()
        };
        let enrichers = shared.services.endpoints.iter().map(enricher).collect();
        let (loads, timers, is_ticking, outbox, saves_due) = Default::default();
        Self { shared, table, enrichers, loads, timers, is_ticking, ruleset: ruleset.into(), shard, outbox, saves_due }
    }

    pub fn ruleset(&self) -> Arc<Ruleset> {
        self.ruleset.borrow().clone()
    }

    pub fn adopt(&self, ruleset: Arc<Ruleset>) {
        self.table.tell_all(|| KeyCommand::Adopt(ruleset.clone()));
        self.ruleset.replace(ruleset);
    }

    pub fn load(&self, load: Load) {
        let mut loads = self.loads.borrow_mut();
        if load.page.is_some() {
            loads.pages.push_back(load)
        } else {
            loads.states.push_back(load)
        }
        if !std::mem::replace(&mut loads.is_served, true) {
            self.shard.do_send(Nudge::Load);
        }
    }

    #[inline]
    pub fn set_timer(&self, slot: usize, at_ms: Option<i64>) {
        let mut slots = self.table.slots.borrow_mut();
        let Some(held) = slots.get_mut(slot) else { return };
        held.timer_ms = at_ms;
        if let Some(at_ms) = at_ms.filter(|&at_ms| held.armed_ms.is_none_or(|armed_ms| at_ms < armed_ms)) {
            held.armed_ms = Some(at_ms);
            self.timers.borrow_mut().push(Reverse((at_ms, slot)));
            if !self.is_ticking.replace(true) {
                self.shard.do_send(Nudge::Tick);
            }
        }
    }

    /// Wakes the keys whose time has come, and tells whether any timer is left.
    pub fn fire_timers(&self) -> bool {
        let (mut timers, now_ms) = (self.timers.borrow_mut(), self.shared.services.clock.now_ms());
        while let Some(&Reverse((at_ms, slot))) = timers.peek().filter(|first| first.0.0 <= now_ms) {
            timers.pop();
            let held = &mut self.table.slots.borrow_mut()[slot];
            if held.armed_ms != Some(at_ms) {
                continue;
            }
            if held.timer_ms.take_if(|wanted_ms| *wanted_ms <= now_ms).is_some() {
                held.key.do_send(KeyCommand::Event(Event::Timer, None));
            }
            held.armed_ms = held.timer_ms;
            timers.extend(held.timer_ms.map(|wanted_ms| Reverse((wanted_ms, slot))));
        }
        self.is_ticking.set(!timers.is_empty());
        self.is_ticking.get()
    }

    /// The first entry wakes the shard, which runs after all the keys that are awake already.
    #[inline]
    pub fn report(&self, add: impl FnOnce(&mut Report)) {
        add(self.outbox.borrow_mut().get_or_insert_with(|| {
            self.shard.do_send(Nudge::Flush);
            Report::default()
        }));
    }

    #[inline]
    pub fn release(&self, receipts: impl IntoIterator<Item = Receipt>) {
        receipts.into_iter().for_each(|receipt| self.report(|report| report.receipts.push(receipt)));
    }

    pub fn commit(&self, commit: Commit) {
        self.report(|report| report.entries.push(Entry::commit(commit, &self.shared.memory)));
        if self.outbox.borrow().as_ref().is_some_and(|report| report.entries.len() >= COMMITS_PER_REPORT) {
            self.flush();
        }
    }

    pub fn save(&self) {
        self.saves_due.set(self.table.ask_to_save() + 1);
        self.saved();
    }

    pub fn saved(&self) {
        self.saves_due.set(self.saves_due.get() - 1);
        if self.saves_due.get() == 0 {
            self.report(|report| report.is_saved = true);
        }
    }

    pub fn flush(&self) {
        if let Some(report) = self.outbox.take() {
            self.shared.writer.do_send(report);
        }
    }
}
