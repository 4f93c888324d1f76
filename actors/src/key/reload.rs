//! Loading a key's state: when its actor starts, and again after the store has rejected one of its commits.
//!
//! A key makes each commit on top of the one before. So once one is rejected, the Writer sets the later ones aside too.
//! The key gets them all back, loads what the store really holds, and handles their events again. Answers that it has
//! paid for reach it again through the [`Handover`](crate::enrich::handle::Handover).

use std::time::Duration;

use actix::prelude::*;
use tokio::sync::oneshot;

use super::Key;
use super::loader::{Load, Loaded, UNREADABLE};
use crate::flow::in_flight::RecordId;
use crate::port::{StoredKey, Write};
use crate::rules::input::{Delivery, Kind};
use crate::state::KeyState;
use crate::state::effects::{Admission, Arrival, Changes, Event, Receipt};
use crate::state::stored::{Damage, decode_job};
use crate::writer::{Entry, SetAside};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Reload {
    /// What has arrived meanwhile.
    pub inbox: Vec<(Event, Option<RecordId>)>,
    /// A checkpoint waits for it.
    pub owes_save: bool,
    /// The state is in, and the first page of its queue is not.
    has_state: bool,
    was_unreadable: bool,
    rollback: Option<Rollback>,
}

impl Reload {
    /// Whether it holds records that the position may pass, so that a checkpoint must wait for the key.
    pub fn has_released_records(&self) -> bool {
        let is_released =
            |(event, _): &(Event, _)| matches!(event, Event::Record(_, admission) if admission.is_released);
        self.rollback.is_some() || self.inbox.iter().any(is_released)
    }
}

#[derive(Default)]
struct Rollback {
    /// What was handled before, and is not in the store.
    events: Vec<Event>,
    /// The places in the budget that those events held.
    ids: Vec<RecordId>,
    refused: Vec<(Write, String)>,
    waits_for_writer: bool,
}

impl Key {
    pub(super) fn load(&mut self) {
        self.reload.get_or_insert_default().has_state = false;
        (self.generation, self.is_paging) = (self.generation + 1, false);
        self.context.load(Load { slot: self.slot, generation: self.generation, key: self.name.clone(), page: None });
    }

    #[inline]
    pub(super) fn ask_for_page(&mut self) {
        if let Some(page) = self.state.queue.wanted_page().filter(|_| !self.is_paging) {
            self.is_paging = true;
            self.context.load(Load {
                slot: self.slot,
                generation: self.generation,
                key: self.name.clone(),
                page: Some(page),
            });
        }
    }

    /// Drops the state, and keeps its answers for whoever asks for them next. Returns what was not saved of it.
    pub(super) fn give_up_state(&mut self) -> (Vec<Event>, Vec<RecordId>) {
        let (handover, mut ids) = (&self.context.shared.services.handover, Vec::new());
        self.calls.drain(..).for_each(|call| handover.keep_request(call.idempotency_key, call.handle));
        let (events, jobs) = std::mem::take(&mut self.state).unwind();
        for job in jobs {
            ids.extend(job.admission.ids);
            handover.keep_answers(job.calls.attempts);
        }
        (events, ids)
    }

    pub(super) fn roll_back(&mut self, id: Option<RecordId>, ctx: &mut Context<Self>) {
        let (events, ids) = self.give_up_state();
        self.generation += 1;
        self.set_busy(true);
        self.context.set_timer(self.slot, None);
        let rollback = self.reload.get_or_insert_default().rollback.get_or_insert_default();
        rollback.events.extend(events);
        rollback.ids.extend(ids.into_iter().chain(id));
        if std::mem::replace(&mut rollback.waits_for_writer, true) {
            return;
        }
        let (reply, set_aside) = oneshot::channel();
        self.context.report(|report| report.entries.push(Entry::Rollback(self.name.clone(), reply)));
        ctx.spawn(set_aside.into_actor(self).map(|set_aside, key, _| {
            // Without a reply the Writer has stopped, and so will this actor.
            if let Ok(set_aside) = set_aside {
                key.take_back(set_aside);
                key.load();
            }
        }));
    }

    fn take_back(&mut self, SetAside { commits, refused, repeat }: SetAside) {
        let Some(rollback) = self.reload.as_mut().and_then(|reload| reload.rollback.as_mut()) else { return };
        // A repeat that Ingest stored by itself is known only by its head.
        let repeat =
            repeat.and_then(|head| KeyState::decode(&self.name, Some(head), None, None, &self.ruleset.rules).ok());
        let repeat = repeat.and_then(|state| state.accepted.latest).map(|record| {
            Event::Record(Arrival { record, kind: Kind::Record, delivery: Delivery::Stream }, Admission::of_repeat())
        });
        let mut events = Vec::from_iter(repeat);
        for commit in commits {
            events.extend(commit.events);
            rollback.ids.extend(commit.receipts.iter().filter_map(|receipt| receipt.id));
            self.context.shared.services.handover.keep_answers(commit.attempts);
        }
        rollback.events.splice(..0, events);
        rollback.refused.extend(refused);
        rollback.waits_for_writer = false;
    }

    fn take_state(&mut self, StoredKey { version, head, body, erasure }: StoredKey) -> Result<(), Damage> {
        self.state = KeyState::decode(&self.name, head, body, erasure, &self.ruleset.rules)?;
        self.version = version;
        self.reload.get_or_insert_default().has_state = true;
        self.resize(self.state.size_bytes());
        self.ask_for_page();
        Ok(())
    }

    fn take_page(&mut self, first: u64, entries: Vec<bytes::Bytes>) -> Result<(), Damage> {
        self.is_paging = false;
        if entries.is_empty() && self.state.queue.parked().contains(&first) {
            return Err(Damage::new("a pending record is missing from its queue"));
        }
        let jobs = (first..).zip(entries).map(|(number, entry)| decode_job(number, entry, &self.ruleset.rules));
        let jobs = jobs.collect::<Result<_, _>>()?;
        match self.reload {
            Some(_) => self.state.queue.load(jobs),
            None => self.apply(Event::Page(jobs)),
        }
        Ok(())
    }

    /// A key is never taken for a new one because its state cannot be read: it waits.
    fn wait_for_mending(&mut self, damage: &Damage, ctx: &mut Context<Self>) {
        let Some(reload) = &mut self.reload else { return self.roll_back(None, ctx) };
        // Another owner may have changed the key between two reads, so only a second failure is worth a word.
        let delay = if std::mem::replace(&mut reload.was_unreadable, true) { RETRY } else { Duration::ZERO };
        if !delay.is_zero() {
            let cause = format!("the state of key `{}` {damage}; upgrade, or delete it from Redis", self.name);
            self.context.shared.services.blockers.set(UNREADABLE, cause);
        }
        let generation = self.generation;
        ctx.run_later(delay, move |key, _| {
            if key.generation == generation {
                key.load();
            }
        });
    }

    fn resume(&mut self) {
        let Some(reload) = self.reload.take_if(|reload| reload.has_state && !self.is_paging) else { return };
        if reload.was_unreadable {
            self.context.shared.services.blockers.clear(UNREADABLE);
        }
        self.state.adopt(&self.ruleset.rules);
        if let Some(Rollback { events, ids, refused, .. }) = reload.rollback {
            self.state.refuse(refused);
            [Event::RulesChanged].into_iter().chain(events).for_each(|event| self.apply(event));
            self.state.end_refusals();
            let receipts = self.state.hold(ids).into_iter().map(Receipt::of).collect();
            let saves_state = self.state.is_dirty() && (!self.name.is_keyless() || self.state.is_or_must_be_stored());
            self.commit(Changes { saves_state, receipts, ..Changes::default() }, true);
        }
        reload.inbox.into_iter().for_each(|(event, id)| self.take_event(event, id));
        if reload.owes_save {
            self.save();
        }
    }
}

impl Handler<Loaded> for Key {
    type Result = ();

    fn handle(&mut self, loaded: Loaded, ctx: &mut Context<Self>) {
        let taken = match loaded {
            Loaded::State(generation, stored) if generation == self.generation => self.take_state(stored),
            Loaded::Page(generation, first, entries) if generation == self.generation => self.take_page(first, entries),
            _ => return,
        };
        match taken {
            Ok(()) => self.resume(),
            Err(damage) => self.wait_for_mending(&damage, ctx),
        }
    }
}
