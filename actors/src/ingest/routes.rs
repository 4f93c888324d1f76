//! The live Key actors: starting, reaching and evicting them.
//!
//! Most records only repeat their key's last one, and waking an actor on another thread costs more than all the rest
//! of such a record's way. So a route keeps the newest repeat, and sends it on ahead of whatever comes next.

use std::sync::Arc;

use actix::prelude::*;
use dashmap::DashMap;
use slab::Slab;

use crate::flow::in_flight::Finished;
use crate::flow::kept::Kept;
use crate::flow::run::Run;
use crate::key::KeyCommand;
use crate::key::shard::{Shard, ShardCommand, ShardCommands};
use crate::port::KeyName;
use crate::rules::Rules;
use crate::rules::input::Input;
use crate::ruleset::Ruleset;

/// A larger repeat goes to its Key at once: keeping it would double what the key weighs.
const MAX_KEPT_BYTES: usize = 1024;
/// A lane can begin while the rest are being made.
const STEPS_PER_MESSAGE: usize = 1024;

/// Only Ingest changes it. The admin API reads it, and holds no guard across an await.
pub type Directory = DashMap<KeyName, Route, foldhash::fast::RandomState>;

/// Where a Key actor is. Cloning an `Addr` for each record would cost more than handling it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    shard: u32,
    slot: u32,
}

pub struct Route {
    address: Address,
    /// The serial of the key's last record.
    last: u64,
    run: Option<Run>,
    kept: Kept,
    /// It is among [`Routes::unsaved`].
    is_listed: bool,
}

impl Route {
    #[inline]
    fn list(&mut self, name: &KeyName, unsaved: &mut Vec<KeyName>) {
        if !std::mem::replace(&mut self.is_listed, true) {
            unsaved.push(name.clone());
        }
    }

    fn is_durable(&self, durable: &Finished) -> bool {
        !self.is_listed && durable.contains(self.last)
    }
}

/// What becomes of a record of a live key.
pub enum Way {
    To(Address),
    /// It is `unchanged`, and the route has taken it.
    Kept,
}

pub struct Routes {
    directory: Arc<Directory>,
    shards: Shards,
    keys: usize,
    /// The keys that have kept a repeat, or been doubted, since the last checkpoint began.
    unsaved: Vec<KeyName>,
    /// The first serial under the present rules.
    rules_since: u64,
}

struct Shards(Vec<ShardHandle>);

struct ShardHandle {
    shard: Addr<Shard>,
    /// What its next message will hold.
    steps: Vec<ShardCommand>,
    slots: Slab<()>,
    /// Idle actors that have no key.
    spare: Vec<Address>,
}

impl ShardHandle {
    fn send(&mut self) {
        if !self.steps.is_empty() {
            self.shard.do_send(ShardCommands(std::mem::take(&mut self.steps)));
        }
    }
}

impl Shards {
    #[inline]
    fn push(&mut self, to: Address, step: impl FnOnce(usize) -> ShardCommand) {
        let handle = &mut self.0[to.shard as usize];
        handle.steps.push(step(to.slot as usize));
        if handle.steps.len() >= STEPS_PER_MESSAGE {
            handle.send();
        }
    }

    #[inline]
    fn send_kept(&mut self, route: &mut Route) {
        route.kept.send(|record| self.push(route.address, |slot| ShardCommand::Repeat { slot, record }));
    }

    fn start(&mut self, shard: usize, name: Option<KeyName>) -> Address {
        let address = Address { shard: shard as u32, slot: self.0[shard].slots.insert(()) as u32 };
        self.push(address, |slot| ShardCommand::Start { slot, name });
        address
    }
}

impl Drop for Routes {
    fn drop(&mut self) {
        self.directory.clear();
        self.shards.0.iter().for_each(|handle| handle.shard.do_send(ShardCommands(vec![ShardCommand::Close])));
    }
}

impl Routes {
    pub fn new(directory: Arc<Directory>, shards: impl Iterator<Item = Addr<Shard>>) -> Self {
        let handle = |shard| ShardHandle { shard, steps: Vec::new(), slots: Slab::new(), spare: Vec::new() };
        Self { directory, shards: Shards(shards.map(handle).collect()), keys: 0, unsaved: Vec::new(), rules_since: 0 }
    }

    pub fn keys(&self) -> usize {
        self.keys
    }

    pub fn shards(&self) -> usize {
        self.shards.0.len()
    }

    /// `None` unless the key is live. It is then busy until record `sequence` is finished. A record that is
    /// kept is taken out of `input`.
    #[inline]
    pub fn engage(&mut self, name: &KeyName, sequence: u64, input: &mut Input, rules: &Rules) -> Option<Way> {
        let route = &mut *self.directory.get_mut(name)?;
        let fingerprint = rules.fingerprint_of(input).filter(|_| input.record.size_bytes() <= MAX_KEPT_BYTES);
        let origin = input.record.message.origin;
        route.last = sequence;
        let is_repeat = route.run.as_mut().zip(fingerprint).is_some_and(|(run, fingerprint)| {
            run.extend(fingerprint, origin, self.rules_since)
                && rules.lets_repeat(name.as_str(), &input.record, route.kept.previous())
        });
        if !is_repeat {
            route.run = fingerprint.map(|fingerprint| Run::begin(fingerprint, origin, sequence));
        } else if route.run.is_some_and(|run| run.is_settled()) {
            route.kept.keep(std::mem::take(&mut input.record), rules.reads_previous);
            route.list(name, &mut self.unsaved);
            return Some(Way::Kept);
        }
        self.shards.send_kept(route);
        route.kept.sent(Some(&input.record).filter(|_| rules.reads_previous && route.run.is_some()));
        Some(Way::To(route.address))
    }

    /// Notes that the key has settled on record `sequence`.
    pub fn settle(&mut self, name: &KeyName, sequence: u64) {
        if let Some(run) = self.directory.get_mut(name).as_deref_mut().and_then(|route| route.run.as_mut()) {
            run.settle(sequence);
        }
    }

    /// For a key some of whose writes the store has refused.
    pub fn doubt(&mut self, name: &KeyName) {
        if let Some(mut route) = self.directory.get_mut(name) {
            route.run = None;
            route.list(name, &mut self.unsaved);
        }
        self.tell(name, |slot| ShardCommand::KeyCommand { slot, order: KeyCommand::DoubtWrites });
    }

    /// Starts an actor for `name`, in the lane that has fewest. Without `has_state` it only makes records take turns.
    pub fn start(&mut self, name: &KeyName, has_state: bool, sequence: u64) -> Address {
        let shard = (0..self.shards()).min_by_key(|&shard| self.shards.0[shard].slots.len()).unwrap_or_default();
        let address = self.shards.start(shard, has_state.then(|| name.clone()));
        self.directory.insert(
            name.clone(),
            Route { address, last: sequence, run: None, kept: Kept::default(), is_listed: false },
        );
        self.keys += 1;
        address
    }

    /// An idle actor for one keyless record.
    pub fn borrow(&mut self, shard: usize) -> Address {
        self.shards.0[shard].spare.pop().unwrap_or_else(|| self.shards.start(shard, None))
    }

    pub fn give_back(&mut self, address: Address) {
        self.shards.0[address.shard as usize].spare.push(address);
    }

    /// `step` is made from the actor's slot.
    #[inline]
    pub fn push(&mut self, to: Address, step: impl FnOnce(usize) -> ShardCommand) {
        self.shards.push(to, step);
    }

    /// Reaches a key after all its records so far. Does nothing unless it is live.
    pub fn tell(&mut self, name: &KeyName, step: impl FnOnce(usize) -> ShardCommand) {
        if let Some(mut route) = self.directory.get_mut(name) {
            self.shards.send_kept(&mut route);
            self.shards.push(route.address, step);
        }
        self.send();
    }

    /// Has the keys hand over all that they know, for a checkpoint.
    pub fn save(&mut self) {
        self.broadcast(false, || ShardCommand::Save);
        self.unsaved.clear();
    }

    /// Records from `sequence` on run under `ruleset`, which ends every run.
    pub fn adopt(&mut self, ruleset: &Arc<Ruleset>, sequence: u64) {
        self.rules_since = sequence;
        self.broadcast(true, || ShardCommand::Adopt(ruleset.clone()));
    }

    /// Reaches every lane after all records so far.
    fn broadcast(&mut self, stay_listed: bool, step: impl Fn() -> ShardCommand) {
        for name in &self.unsaved {
            if let Some(mut route) = self.directory.get_mut(name) {
                route.is_listed = stay_listed;
                self.shards.send_kept(&mut route);
            }
        }
        self.shards.0.iter_mut().for_each(|handle| handle.steps.push(step()));
        self.send();
    }

    pub fn send(&mut self) {
        self.shards.0.iter_mut().for_each(ShardHandle::send);
    }

    /// Evicts keys whose last record is among the `durable`: those silent since `idle_before`, and in any case the
    /// `at_least` that were used longest ago. Returns how many.
    pub fn evict(&mut self, durable: &Finished, idle_before: u64, at_least: usize) -> usize {
        let mut before = idle_before;
        if at_least > 0 {
            let mut lasts: Vec<u64> =
                self.directory.iter().filter(|route| route.is_durable(durable)).map(|route| route.last).collect();
            before = before.max(if at_least < lasts.len() { *lasts.select_nth_unstable(at_least).1 } else { u64::MAX });
        }
        let mut evicted = Vec::new();
        self.directory.retain(|_, route| {
            let goes = route.last < before && route.is_durable(durable);
            evicted.extend(goes.then_some(route.address));
            !goes
        });
        // The map's order is random, and a simulation must be able to repeat itself.
        evicted.sort_unstable();
        for &address in &evicted {
            self.shards.0[address.shard as usize].slots.remove(address.slot as usize);
            self.shards.push(address, |slot| ShardCommand::Evict { slot });
        }
        self.keys -= evicted.len();
        self.send();
        evicted.len()
    }
}
