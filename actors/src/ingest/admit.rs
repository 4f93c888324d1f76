//! The way of a record into a session: to its key's actor, unless it cannot change anything.

use std::sync::Arc;

use super::open_batch::OpenBatch;
use super::session::{Session, Work};
use super::skim;
use crate::flow::in_flight::RecordId;
use crate::flow::repeats::Signature;
use crate::key::KeyCommand;
use crate::key::directory::Follower;
use crate::port::{KeyName, Message, Origin, Partition};
use crate::rules::input::{Delivery, Input, Kind};
use crate::state::Wait;
use crate::state::effects::{Admission, Arrival, Event, Outcome, Receipt, Settled};

impl Session {
    /// Expected replies count from admission, since nothing can hold them back later.
    #[inline]
    pub fn has_budget(&self) -> bool {
        let (limits, records, memory) = (&self.services.settings.limits, self.in_flight.records(), &self.shared.memory);
        let bytes = self.in_flight.bytes() + records * self.ruleset.reply_bytes();
        records < limits.max_records && bytes < memory.limit && memory.commits.get() <= memory.limit / 2
    }

    fn has_room_for(&self, key: &KeyName) -> bool {
        let keys = self.routes.keys();
        let is_crowded = || keys > 0 && self.shared.memory.wants_eviction();
        // The budget bounds keyless records, unless so many are pending that they crowd the keys out.
        let max_keys =
            self.services.settings.limits.max_keys + if key.is_keyless() { self.in_flight.records() } else { 0 };
        (keys < max_keys && !is_crowded()) || self.routes.is_live(key)
    }

    /// Admits what the budget allows of the batch in hand.
    pub fn admit(&mut self) {
        let Some(mut batch) = self.batch.take_if(|batch| !batch.is_looking_up) else { return };
        let ruleset = self.ruleset.clone();
        if let Some((key, input)) = self.stalled.take() {
            self.route(key, input);
        }
        let was_stalled = self.stalled.is_some();
        let can_skim = ruleset.rules.can_skim() && !batch.may_have_placeholder();
        let mut skimmed = std::mem::take(&mut batch.skimmed);
        // A repeat takes nothing of the budget, so that need not be looked at again after one.
        let mut may_go_on = self.stalled.is_none() && self.has_budget();
        while may_go_on {
            if can_skim && skimmed.is_empty() {
                self.skim(&batch, &mut skimmed);
            }
            let Some((mut message, packed)) = batch.pop() else { break };
            let skimmed = skimmed.pop().flatten();
            let Some(delivery) = self.receive(&mut message) else { continue };
            let (source_offset, size_bytes) = ((message.partition, message.offset), packed.map_or(0, <[u8]>::len));
            if let Some((key, signature)) = skimmed.filter(|_| delivery == Delivery::Stream) {
                self.note_message_key(&key, &message);
                if let Some(kept) = self.keep(&key, signature, size_bytes + message.size_bytes()) {
                    skim::overwrite(kept, message, packed);
                    self.in_flight.pass(Some(source_offset));
                    continue;
                }
                if self.routes.is_working_on(&key, &signature) {
                    message.payload = packed.map(<[u8]>::to_vec).or(message.payload);
                    let id = self.in_flight.admit(Some(source_offset), message.size_bytes());
                    self.routes.follow(&key, Follower { id, signature, message });
                    self.note_holder(id, key, Work::Record);
                    may_go_on = self.has_budget();
                    continue;
                }
            }
            message.payload = packed.map(<[u8]>::to_vec).or(message.payload);
            match ruleset.rules.admit(message, delivery) {
                (key, input) if input.kind == Kind::Tombstone && ruleset.rules.looks_up(&input.record.message) => {
                    self.route_tombstone(key, input);
                }
                (key, input) => {
                    self.route(key.unwrap_or_else(|| KeyName::keyless(&input.record.message.origin)), input)
                }
            }
            may_go_on = self.stalled.is_none() && self.has_budget();
        }
        // Only a checkpoint makes room, and a new key should not wait for the next heartbeat.
        self.has_news |= !was_stalled && self.stalled.is_some();
        batch.skimmed = skimmed;
        self.put_back(batch);
        if self.repeats.kept_bytes() > self.shared.memory.limit / 4 {
            self.save_repeats();
        }
        self.routes.send();
        self.count_repeats();
    }

    fn count_repeats(&mut self) {
        let repeats = std::mem::take(&mut self.uncounted);
        self.services.metrics.records[Outcome::Unchanged as usize].inc_by(repeats);
        self.ruleset.count_avoided(repeats, u64::MAX, 0);
        self.has_news |= repeats > 0;
    }

    pub fn skip(&mut self) {
        let Some(mut batch) = self.batch.take_if(|batch| !batch.is_looking_up) else { return };
        let mut count = 0;
        for mut message in
            self.stalled.take().map(|(_, input)| input.record.message).into_iter().chain(&mut batch.messages)
        {
            if self.receive(&mut message).is_some() {
                self.in_flight.skip(message.partition, message.offset);
                count += u64::from(message.is_original());
            }
        }
        self.services.metrics.records[Outcome::Skipped as usize].inc_by(count);
        self.put_back(batch);
    }

    /// Keeps what is left of `batch`, or notes how far it has reached.
    fn put_back(&mut self, batch: OpenBatch) {
        if self.stalled.is_some() || batch.messages.len() > 0 {
            self.batch = Some(batch);
        } else {
            for (partition, next) in batch.reached {
                self.in_flight.reach(partition, next);
            }
            self.has_news = true;
        }
    }

    /// Sets the message's `origin.log`, and tells whether it is a replay. `None` if it is finished already, or not ours.
    #[inline]
    fn receive(&mut self, message: &mut Message) -> Option<Delivery> {
        let (position, matters_below) = self.inherited.get(&message.partition)?;
        if message.origin.log == Origin::HERE {
            message.origin.log = position.log();
        }
        if message.offset >= *matters_below {
            Some(Delivery::Stream)
        } else if position.finished.contains(&message.offset) {
            self.in_flight.reach(message.partition, message.offset.next());
            None
        } else {
            Some(if message.offset < position.replay_end { Delivery::Replay } else { Delivery::Stream })
        }
    }

    /// Lets a tombstone find `key` through this message, which is the next to be admitted.
    #[inline]
    fn note_message_key(&mut self, key: &KeyName, message: &Message) {
        if let Some(message_key) = self.ruleset.rules.indexed_message_key(key, message).filter(|_| !key.is_keyless()) {
            self.tombstones.note(message_key, key, message.partition, self.in_flight.next_sequence());
        }
    }

    /// Keeps a repeat, sends anything else to its key, or stalls if there is no room for an actor.
    #[inline]
    fn route(&mut self, key: KeyName, input: Input) {
        let (message, size_bytes) = (&input.record.message, input.record.size_bytes());
        let source_offset = (message.partition, message.offset);
        self.note_message_key(&key, message);
        let fingerprint = self.ruleset.rules.repeat_fingerprint(&key, &input);
        let signature = fingerprint.and_then(|fingerprint| self.signature(&key, message, fingerprint));
        if let Some(kept) = signature.and_then(|signature| self.keep(&key, signature, size_bytes)) {
            *kept = input.record.into_message();
            self.in_flight.pass(Some(source_offset));
        } else if self.has_room_for(&key) {
            let id = self.in_flight.admit(Some(source_offset), size_bytes);
            self.deliver(
                key,
                id,
                Work::Record,
                signature,
                KeyCommand::Event(Event::Record(input.into(), Admission::of(id)), None),
            );
        } else {
            self.stalled = Some((key, input));
        }
    }

    /// Sends a tombstone to the key that it names, and to those that may have had its message key. After a shuffle each
    /// partition has a copy, which goes to that partition's keys.
    fn route_tombstone(&mut self, named: Option<KeyName>, input: Input) {
        let (message, first) = (&input.record.message, self.in_flight.next_sequence());
        let (source_offset, counts) = (Some((message.partition, message.offset)), message.is_original());
        let copies = message.extra.as_ref().and_then(|extra| extra.copy).map(|copy| copy.partitions);
        let candidates = self.tombstones.candidates(message.key.as_deref().unwrap_or_default());
        let is_here =
            |partition: Partition| copies.is_none_or(|partitions| partition.within(partitions) == message.partition);
        let (here, elsewhere): (Vec<_>, Vec<_>) =
            candidates.into_iter().partition(|(_, partition)| is_here(*partition));
        let mut keys: Vec<KeyName> = here.into_iter().map(|(key, _)| key).collect();
        keys.extend(named.filter(|named| counts && !keys.contains(named)));

        let known = (!elsewhere.is_empty()).then_some(Outcome::Cleared);
        if keys.is_empty() {
            self.in_flight.pass(source_offset);
            self.services.metrics.records[known.unwrap_or(Outcome::Filtered) as usize].inc_by(counts.into());
            return;
        }
        self.tombstones.open(first, keys.len(), known);
        let arrival = Arrival::from(input);
        for key in keys {
            let id = self.in_flight.admit(source_offset, arrival.record.size_bytes());
            let event = Event::Record(arrival.clone(), Admission::of(id));
            self.deliver(key, id, Work::Tombstone(first, counts), None, KeyCommand::Event(event, None));
        }
    }

    /// Repairs are few, and pass every limit: they may be what frees it.
    pub fn route_repair(
        &mut self,
        key: KeyName,
        entry: Arc<str>,
        bytes: usize,
        event: impl FnOnce(Admission) -> Event,
    ) {
        let id = self.in_flight.admit(None, bytes);
        self.repairs.push(entry.clone());
        let event = event(Admission { repair: Some(entry.clone()), ..Admission::of(id) });
        self.deliver(key, id, Work::Repair(entry), None, KeyCommand::Event(event, None));
    }

    /// A key that finds no room is left to the Scheduler's next round.
    pub fn wake(&mut self, key: KeyName, partition: Partition, wait: Wait) {
        if !self.has_room_for(&key) {
            (self.wants_room, self.has_news) = (true, true);
            return;
        }
        let id = self.in_flight.admit(None, 0);
        self.services.waking.add(1);
        self.deliver(key, id, Work::Wake, None, KeyCommand::Event(Event::Due(partition, wait), Some(id)));
    }

    pub fn roll_back(&mut self, key: KeyName) {
        let id = self.in_flight.admit(None, 0);
        self.deliver(key, id, Work::Rollback, None, KeyCommand::Rollback(id));
    }

    /// Sends a key what was just admitted as `id`, behind all that was held back from it.
    #[inline]
    fn deliver(&mut self, key: KeyName, id: RecordId, work: Work, signature: Option<Signature>, command: KeyCommand) {
        if !self.routes.is_live(&key) {
            // With no call to wait for, one shard keeps keyless records in their order.
            self.routes.start(&key, !key.is_keyless() || !self.ruleset.calls.is_empty());
        }
        self.send_followers(&key);
        self.send_in_turn(&key, id, signature, command);
        self.note_holder(id, key, work);
    }

    /// Sends a live key what holds the place `id`, behind the newest repeat that was kept from it.
    #[inline]
    pub(super) fn send_in_turn(
        &mut self,
        key: &KeyName,
        id: RecordId,
        signature: Option<Signature>,
        command: KeyCommand,
    ) {
        if let Some((_, message)) = self.repeats.unsettle(skim::hash(key)).filter(|(kept, _)| kept == key) {
            self.routes.tell(key, None, KeyCommand::Event(skim::repeat(&self.ruleset.rules, message), None));
        }
        self.routes.deliver(key, self.in_flight.sequence(id), signature, command);
    }

    #[inline]
    fn note_holder(&mut self, id: RecordId, key: KeyName, work: Work) {
        if self.holders.len() <= id.0 {
            self.holders.resize(id.0 + 1, ("".into(), Work::Record));
        }
        self.holders[id.0] = (key, work);
    }

    /// Takes back places in the budget, and counts outcomes.
    pub fn take_receipts(&mut self, activity: &[(KeyName, bool)], receipts: &[Receipt]) {
        for (key, is_busy) in activity {
            self.routes.set_busy(key, *is_busy, self.in_flight.pass(None));
        }
        let mut counts = [0; Outcome::NAMES.len()];
        for receipt in receipts {
            if let Some(outcome) = receipt.id.map_or(receipt.outcome, |id| self.release(id, receipt)) {
                counts[outcome as usize] += 1;
            }
        }
        for (counter, count) in self.services.metrics.records.iter().zip(counts).filter(|(_, count)| *count > 0) {
            counter.inc_by(count);
        }
        self.ruleset.count_superseded(counts[Outcome::Superseded as usize]);
        self.count_repeats();
        self.has_news |= !receipts.is_empty() || !activity.is_empty();
    }

    /// Returns the outcome to count.
    #[inline]
    fn release(&mut self, id: RecordId, receipt: &Receipt) -> Option<Outcome> {
        let (entry, key) = (self.in_flight.finish(id), &self.holders[id.0].0);
        let now = self.in_flight.pass(None);
        let (settled, followers) = self.routes.release(key, entry.sequence, now, receipt.settled != Settled::No);
        if let Some(signature) = settled {
            self.repeats.settle(signature, receipt.settled == Settled::WithoutActor);
        }
        if !followers.is_empty() {
            self.settle_followers(&key.clone(), followers);
        }
        let (key, work) = &self.holders[id.0];
        if receipt.outcome.is_some() && key.is_keyless() {
            self.routes.evict_if_idle(key);
        }
        match work {
            Work::Record | Work::Rollback => {}
            Work::Tombstone(first, counts) => {
                return self.tombstones.close(*first, receipt.outcome).filter(|_| *counts);
            }
            Work::Repair(entry) => self.repairs.retain(|other| !Arc::ptr_eq(other, entry)),
            Work::Wake => self.services.waking.subtract(1),
        }
        receipt.outcome
    }
}
