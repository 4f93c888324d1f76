//! The live Key actors: starting, reaching and evicting them.

use std::sync::Arc;

use actix::prelude::*;
use slab::Slab;

use crate::flow::in_flight::Finished;
use crate::flow::repeats::Signature;
use crate::key::KeyCommand;
use crate::key::directory::{Address, Directory, Follower, Route};
use crate::key::shard::{Shard, ShardCommand, ShardCommands};
use crate::port::KeyName;

/// A shard can begin while the rest are being made.
const COMMANDS_PER_MESSAGE: usize = 1024;

pub struct Routes {
    directory: Arc<Directory>,
    shards: Vec<ShardHandle>,
    keys: usize,
    /// How many keys have work under way that holds no place in the budget.
    busy: usize,
    /// The keys that have had followers since those were last all sent.
    followed: Vec<KeyName>,
}

struct ShardHandle {
    shard: Addr<Shard>,
    /// What its next message will hold.
    commands: Vec<ShardCommand>,
    slots: Slab<()>,
}

impl ShardHandle {
    #[inline]
    fn push(&mut self, slot: u32, command: KeyCommand) {
        self.commands.push(ShardCommand::Key(slot as usize, command));
        if self.commands.len() >= COMMANDS_PER_MESSAGE {
            self.send();
        }
    }

    fn send(&mut self) {
        if !self.commands.is_empty() {
            self.shard.do_send(ShardCommands(std::mem::take(&mut self.commands)));
        }
    }
}

impl Drop for Routes {
    fn drop(&mut self) {
        self.directory.clear();
        self.shards.iter().for_each(|handle| handle.shard.do_send(ShardCommands(vec![ShardCommand::Close])));
    }
}

impl Routes {
    pub fn new(directory: Arc<Directory>, shards: impl Iterator<Item = Addr<Shard>>) -> Self {
        let handle = |shard| ShardHandle { shard, commands: Vec::new(), slots: Slab::new() };
        Self { directory, shards: shards.map(handle).collect(), keys: 0, busy: 0, followed: Vec::new() }
    }

    pub fn keys(&self) -> usize {
        self.keys
    }

    pub fn busy(&self) -> usize {
        self.busy
    }

    pub fn shards(&self) -> usize {
        self.shards.len()
    }

    pub fn is_live(&self, key: &KeyName) -> bool {
        self.directory.contains_key(key)
    }

    /// Gives `key` an actor, in the shard that has fewest or else in the first.
    pub fn start(&mut self, key: &KeyName, spreads: bool) {
        let fewest = (0..self.shards.len()).min_by_key(|&shard| self.shards[shard].slots.len());
        let shard = fewest.filter(|_| spreads).unwrap_or_default();
        let address = Address { shard: shard as u32, slot: self.shards[shard].slots.insert(()) as u32 };
        self.shards[shard].push(address.slot, KeyCommand::Assign(key.clone()));
        self.directory.insert(
            key.clone(),
            Route { address, last: 0, held: 0, is_busy: false, streak: None, followers: Vec::new() },
        );
        self.keys += 1;
    }

    /// Sends a live key something that holds a place in the budget. Anything without a `signature` ends its run.
    #[inline]
    pub fn deliver(&mut self, key: &KeyName, sequence: u64, signature: Option<Signature>, command: KeyCommand) {
        let Some(mut route) = self.directory.get_mut(key) else { return };
        route.streak = signature.map(|signature| match route.streak {
            Some((last, since)) if signature.repeats(&last) => (signature, since),
            _ => (signature, sequence),
        });
        route.last = route.last.max(sequence);
        route.held += 1;
        self.shards[route.address.shard as usize].push(route.address.slot, command);
    }

    /// Whether the last thing that the key was sent is a record which `signature` repeats, and still holds its place.
    #[inline]
    pub fn is_working_on(&self, key: &KeyName, signature: &Signature) -> bool {
        let is_repeated =
            |route: &Route| route.held > 0 && route.streak.is_some_and(|(last, _)| signature.repeats(&last));
        self.directory.get(key).is_some_and(|route| is_repeated(&route))
    }

    pub fn follow(&mut self, key: &KeyName, follower: Follower) {
        if let Some(mut route) = self.directory.get_mut(key) {
            self.followed.extend(route.followers.is_empty().then(|| key.clone()));
            route.followers.push(follower);
        }
    }

    #[inline]
    pub fn take_followers(&mut self, key: &KeyName) -> Vec<Follower> {
        self.directory.get_mut(key).map(|mut route| std::mem::take(&mut route.followers)).unwrap_or_default()
    }

    pub fn take_followed(&mut self) -> Vec<KeyName> {
        std::mem::take(&mut self.followed)
    }

    /// Sends a live key something that holds no such place. With a `sequence`, the key is not evicted before a
    /// checkpoint has covered that.
    #[inline]
    pub fn tell(&mut self, key: &KeyName, sequence: Option<u64>, command: KeyCommand) {
        if let Some(mut route) = self.directory.get_mut(key) {
            route.last = sequence.unwrap_or(route.last);
            self.shards[route.address.shard as usize].push(route.address.slot, command);
        }
    }

    /// Notes that a key has given back the place of `sequence`. If it `has_settled` on that record, and all since have
    /// repeated it, this returns the last of those. Its followers come with that, or with its last place.
    ///
    /// The key may have parked the record and not saved it yet. So it stays until a checkpoint has covered the sequence
    /// `now`, even if one has covered all that it was sent after the record.
    #[inline]
    pub fn release(
        &mut self,
        key: &KeyName,
        sequence: u64,
        now: u64,
        has_settled: bool,
    ) -> (Option<Signature>, Vec<Follower>) {
        let Some(mut route) = self.directory.get_mut(key) else { return (None, Vec::new()) };
        route.held -= 1;
        route.last = now;
        let settled = route.streak.take_if(|(_, since)| has_settled && *since <= sequence).map(|(last, _)| last);
        (settled, if route.held == 0 || settled.is_some() { std::mem::take(&mut route.followers) } else { Vec::new() })
    }

    pub fn set_busy(&mut self, key: &KeyName, is_busy: bool, sequence: u64) {
        if let Some(mut route) = self.directory.get_mut(key) {
            self.busy = self.busy + usize::from(is_busy) - usize::from(route.is_busy);
            (route.is_busy, route.last) = (is_busy, sequence);
        }
    }

    /// Frees the actor of a keyless record that has finished, and so has nothing left to save.
    pub fn evict_if_idle(&mut self, key: &KeyName) {
        if let Some((_, route)) = self.directory.remove_if(key, |_, route| !route.is_active()) {
            self.vacate(route.address);
        }
    }

    fn vacate(&mut self, address: Address) {
        let handle = &mut self.shards[address.shard as usize];
        handle.slots.remove(address.slot as usize);
        handle.push(address.slot, KeyCommand::Vacate);
        self.keys -= 1;
    }

    /// Ends every run, for new rules.
    pub fn end_runs(&mut self) {
        self.directory.iter_mut().for_each(|mut route| route.streak = None);
    }

    /// Reaches every shard after all records so far.
    pub fn broadcast(&mut self, command: impl Fn() -> ShardCommand) {
        self.shards.iter_mut().for_each(|handle| handle.commands.push(command()));
        self.send();
    }

    pub fn send(&mut self) {
        self.shards.iter_mut().for_each(ShardHandle::send);
    }

    /// Evicts idle keys whose last record is among the `durable`: those silent since `idle_before`, and in any case the
    /// `at_least` that were used longest ago. `may_go` has the last word on each. Returns how many.
    pub fn evict(
        &mut self,
        durable: &Finished,
        idle_before: u64,
        at_least: usize,
        mut may_go: impl FnMut(&KeyName) -> bool,
    ) -> usize {
        let is_durable = |route: &Route| !route.is_active() && durable.contains(route.last);
        let mut before = idle_before;
        if at_least > 0 {
            let mut lasts: Vec<u64> =
                self.directory.iter().filter(|route| is_durable(route)).map(|route| route.last).collect();
            before = before.max(if at_least < lasts.len() { *lasts.select_nth_unstable(at_least).1 } else { u64::MAX });
        }
        let mut evicted = Vec::new();
        self.directory.retain(|key, route| {
            let goes = route.last < before && is_durable(route) && may_go(key);
            evicted.extend(goes.then_some(route.address));
            !goes
        });
        // The map's order is random, and a simulation must be able to repeat itself.
        evicted.sort_unstable();
        evicted.iter().for_each(|&address| self.vacate(address));
        self.send();
        evicted.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::in_flight::InFlight;

    #[test]
    fn a_key_that_parks_a_record_during_a_checkpoint_stays_until_the_next() {
        let (shard, key) = (Context::<Shard>::new(), KeyName::from("red"));
        let mut routes = Routes::new(Arc::default(), [shard.address()].into_iter());
        let mut in_flight = InFlight::default();
        routes.start(&key, true);
        let record = in_flight.admit(None, 0);
        routes.deliver(&key, in_flight.next_sequence() - 1, None, KeyCommand::Save);
        routes.set_busy(&key, false, in_flight.pass(None));

        let checkpoint = in_flight.finished();
        routes.release(&key, in_flight.finish(record).sequence, in_flight.pass(None), false);
        assert_eq!(routes.evict(&checkpoint, 0, 1, |_| true), 0);
        assert_eq!(routes.evict(&in_flight.finished(), 0, 1, |_| true), 1);
    }
}
