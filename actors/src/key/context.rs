//! What the Key actors of one lane share: their addresses, their Enrich actors, and one outbox for the Writer.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use actix::prelude::*;

use super::{Key, KeyCommand};
use crate::blockers::Blockers;
use crate::enrich::cache::Cache;
use crate::enrich::{Enrich, SharedEndpoint, Traffic};
use crate::flow::in_flight::RecordId;
use crate::pipeline::Core;
use crate::port::{ApiFactory, Store};
use crate::rules::decide::Outcome;
use crate::ruleset::Ruleset;
use crate::writer::{Commit, ReadFence, Receipt, Report};

/// The Writer can begin a checkpoint's states while the rest are being made.
const COMMITS_PER_REPORT: usize = 512;

/// What the keys of all lanes share, for one assignment.
pub struct Shared {
    pub store: Arc<dyn Store>,
    pub read_fence: Arc<ReadFence>,
    pub blockers: Blockers,
    pub writer: Recipient<Report>,
    pub api: ApiFactory,
    pub endpoints: Vec<Arc<SharedEndpoint>>,
    pub cache: Arc<Cache>,
    pub traffic: Arc<Traffic>,
    /// The bytes that idle and busy keys hold as state.
    pub remembered: AtomicUsize,
    pub state_ttl: Option<Duration>,
    /// A hash of the pipeline's name.
    pub pipeline: u64,
}

impl Shared {
    pub fn new(core: &Core, writer: Recipient<Report>, read_fence: Arc<ReadFence>) -> Self {
        Self {
            store: core.store.clone(),
            read_fence,
            blockers: core.blockers.clone(),
            writer,
            api: core.api.clone(),
            endpoints: core.endpoints.clone(),
            cache: core.cache.clone(),
            traffic: Arc::default(),
            remembered: 0.into(),
            state_ttl: core.settings.state_ttl,
            pipeline: xxhash_rust::xxh3::xxh3_64(core.settings.name.as_bytes()),
        }
    }
}

/// The lane's Key actors, by slot.
#[derive(Default)]
pub(super) struct KeyTable {
    table: RefCell<Vec<KeySlot>>,
    /// The slots that the next checkpoint asks to save.
    dirty: RefCell<Vec<usize>>,
}

#[derive(Default)]
struct KeySlot {
    key: Option<Addr<Key>>,
    is_listed: bool,
}

impl KeyTable {
    pub fn put(&self, slot: usize, key: Addr<Key>) {
        let mut table = self.table.borrow_mut();
        if slot >= table.len() {
            table.resize_with(slot + 1, KeySlot::default);
        }
        table[slot].key = Some(key);
    }

    /// With its address gone, a Key stops once it has done what its mailbox holds.
    pub fn vacate(&self, slot: usize) {
        self.table.borrow_mut()[slot].key = None;
    }

    #[inline]
    pub fn send<M: Message<Result = ()> + Send + 'static>(&self, slot: usize, message: M)
    where
        Key: Handler<M>,
    {
        if let Some(key) = &self.table.borrow()[slot].key {
            key.do_send(message);
        }
    }

    pub fn tell_all(&self, order: KeyCommand) {
        self.table.borrow().iter().flat_map(|seat| &seat.key).for_each(|key| key.do_send(order));
    }

    #[inline]
    pub fn list_dirty(&self, slot: usize) {
        if !std::mem::replace(&mut self.table.borrow_mut()[slot].is_listed, true) {
            self.dirty.borrow_mut().push(slot);
        }
    }

    /// Asks the dirty keys to save, and tells how many those are.
    fn ask_to_save(&self) -> usize {
        let (mut table, mut count) = (self.table.borrow_mut(), 0);
        for slot in self.dirty.take() {
            table[slot].is_listed = false;
            if let Some(key) = &table[slot].key {
                key.do_send(KeyCommand::Save);
                count += 1;
            }
        }
        count
    }
}

/// Asks the lane to send the outbox.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Flush;

pub(super) struct ShardContext {
    pub shared: Arc<Shared>,
    pub table: Rc<KeyTable>,
    /// By endpoint.
    pub enrichers: Vec<Addr<Enrich>>,
    ruleset: RefCell<Arc<Ruleset>>,
    shard: Recipient<Flush>,
    outbox: RefCell<Option<Report>>,
    /// Records in the outbox that reused every result.
    unchanged: Cell<u64>,
    saves_due: Cell<usize>,
}

impl ShardContext {
    pub fn new(shared: Arc<Shared>, thread: usize, ruleset: Arc<Ruleset>, shard: Recipient<Flush>) -> Self {
        let table = Rc::<KeyTable>::default();
        let enricher = |endpoint: &Arc<SharedEndpoint>| {
            let (api, table) = ((shared.api)(&endpoint.name), table.clone());
            let answer = Box::new(move |slot, answered| table.send(slot, answered));
            Enrich::new(api, endpoint.clone(), thread, shared.traffic.clone(), answer).start()
        };
        Self {
            enrichers: shared.endpoints.iter().map(enricher).collect(),
            shared,
            table,
            ruleset: RefCell::new(ruleset),
            shard,
            outbox: RefCell::default(),
            unchanged: Cell::default(),
            saves_due: Cell::default(),
        }
    }

    pub fn ruleset(&self) -> Arc<Ruleset> {
        self.ruleset.borrow().clone()
    }

    pub fn adopt(&self, ruleset: Arc<Ruleset>) {
        self.flush();
        self.ruleset.replace(ruleset);
    }

    /// The first entry wakes the lane, which runs after all the keys that are awake already.
    #[inline]
    fn report(&self, add: impl FnOnce(&mut Report)) {
        add(self.outbox.borrow_mut().get_or_insert_with(|| {
            self.shard.do_send(Flush);
            Report::default()
        }));
    }

    #[inline]
    pub fn finished_unchanged(&self, id: RecordId) {
        self.unchanged.set(self.unchanged.get() + 1);
        let receipt = Receipt { id, outcome: Some(Outcome::Unchanged), is_settled: true };
        self.report(|report| report.finished.push(receipt));
    }

    pub fn commit(&self, commit: Commit) {
        self.report(|report| match commit.receipt.filter(|_| commit.is_empty()) {
            Some(receipt) => report.finished.push(receipt),
            None => report.commits.push(commit),
        });
        if self.outbox.borrow().as_ref().is_some_and(|report| report.commits.len() >= COMMITS_PER_REPORT) {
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
        self.ruleset.borrow().count_reused(self.unchanged.take());
        if let Some(report) = self.outbox.take() {
            self.shared.writer.do_send(report);
        }
    }
}
