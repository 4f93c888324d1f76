//! Moving records from the source into the session, as far as the gate and the budget allow.

use actix::prelude::*;

use super::drain::DRAIN_REBALANCE;
use super::open_batch::OpenBatch;
use super::session::Reading;
use super::tombstones;
use super::{Ingest, TICK};
use crate::control::CatchUp;
use crate::flow::gate::Gate;
use crate::port::Batch;
use crate::state::effects::Outcome;

impl Ingest {
    /// Called whenever there may be new records, or new room.
    pub(super) fn pump(&mut self, ctx: &mut Context<Self>) {
        self.take_records(ctx);
        self.publish();
        let Some(session) = &self.session else { return };
        let is_finished = session.is_caught_up() && session.in_flight.records() == 0;
        match &session.reading {
            Reading::Ended(result) if is_finished && !session.has_news && !session.is_checkpointing() => {
                self.end(result.clone().map_err(|error| error.0));
            }
            Reading::Ended(_) if is_finished => self.checkpoint(false),
            _ if session.is_short_of_room() => self.checkpoint(false),
            _ => {}
        }
    }

    fn take_records(&mut self, ctx: &mut Context<Self>) {
        let has_room_for_letters =
            self.services.snapshot.lock().status.dead_letters < self.services.settings.limits.max_dead_letters;
        let Some(session) = self.session.as_mut().filter(|_| self.drain.is_none()) else { return };
        match self.gate {
            Some(Gate::Enabled) if has_room_for_letters && self.ruleset.is_some() => session.admit(),
            Some(Gate::Disabled) if session.batch.as_ref().is_none_or(|batch| batch.may_skip) => session.skip(),
            Some(Gate::Disabled) => return self.confirm_disabled(ctx),
            _ => return,
        }
        if !session.is_caught_up() {
            return;
        }
        let mut batches = match std::mem::replace(&mut session.reading, Reading::NotYet) {
            Reading::Ready(batches) => batches,
            Reading::NotYet => {
                let starts = session.positions.iter().map(|(&partition, position)| (partition, position.offset()));
                self.services.source.read_packed(starts.collect())
            }
            busy => {
                session.reading = busy;
                return;
            }
        };
        let receive = fut::wrap_future(async move {
            // The Writer and Control share this thread, and must get their turn however long the backlog is.
            tokio::task::yield_now().await;
            (batches.recv().await, batches)
        });
        let id = session.id;
        session.reading =
            Reading::Receiving(ctx.spawn(receive.map(move |(batch, batches), ingest: &mut Self, ctx| {
                let Some(session) = ingest.session.as_mut().filter(|session| session.id == id) else { return };
                let Some(Batch { messages, payloads, reached, filtered, end }) = batch else {
                    // Its position is no longer in the log, or the stream broke. What is finished need not be repeated.
                    session.reading = Reading::Interrupted;
                    session.tasks.push(ctx.run_later(TICK / 4, |ingest, ctx| ingest.begin_drain(DRAIN_REBALANCE, ctx)));
                    return;
                };
                ingest.services.metrics.records[Outcome::Filtered as usize].inc_by(filtered);
                session.reading = end.map_or(Reading::Ready(batches), Reading::Ended);
                session.batch = Some(OpenBatch::new(messages, payloads, reached));
                ingest.look_up_tombstones(ctx);
                ingest.pump(ctx);
            })));
    }

    /// Holds the new batch until the store has said which keys had the message keys of its tombstones.
    fn look_up_tombstones(&mut self, ctx: &mut Context<Self>) {
        let Some(session) = &mut self.session else { return };
        let Some(batch) = session.batch.as_mut().filter(|_| session.ruleset.rules.indexes_message_keys) else { return };
        let tombstones = batch.messages.as_slice().iter().filter(|message| session.ruleset.rules.looks_up(message));
        let message_keys: Vec<_> = tombstones.filter_map(|message| Some(message.key.as_ref()?.to_vec())).collect();
        session.tombstones.begin_lookup(&message_keys);
        if message_keys.is_empty() {
            return;
        }
        batch.is_looking_up = true;
        let (shared, id) = (session.shared.clone(), session.id);
        let look_up = async move {
            let (store, blockers) = (&*shared.services.store, &shared.services.blockers);
            let read = || shared.read_fence.read(store, tombstones::look_up(store, &message_keys));
            (blockers.persist("redis load", read).await, message_keys)
        };
        session.lookup =
            Some(ctx.spawn(fut::wrap_future(look_up).map(move |(found, message_keys), ingest: &mut Self, ctx| {
                let Some(session) = ingest.session.as_mut().filter(|session| session.id == id) else { return };
                session.tombstones.end_lookup(&message_keys, found);
                session.batch.iter_mut().for_each(|batch| batch.is_looking_up = false);
                ingest.pump(ctx);
            })));
    }

    /// A record published just after `ENABLED` can arrive before it. So a batch is skipped only once Control has
    /// caught up with every command given before the batch was read.
    fn confirm_disabled(&mut self, ctx: &mut Context<Self>) {
        let Some(session) = self.session.as_ref().filter(|_| !std::mem::replace(&mut self.is_confirming, true)) else {
            return;
        };
        let confirmed = Confirmed { session: session.id, batch: session.in_flight.next_sequence() };
        let catch_up = self
            .peers
            .control
            .send(CatchUp::with(session.batch.iter().flat_map(|batch| batch.messages.as_slice())))
            .into_actor(self);
        // Through the mailbox, so that it comes after any directive that the catching up caused.
        ctx.spawn(catch_up.map(|_, _, ctx| ctx.address().do_send(confirmed)));
    }
}

#[derive(Message)]
#[rtype(result = "()")]
struct Confirmed {
    session: u64,
    /// If records were admitted meanwhile, the batch in hand may be a later one.
    batch: u64,
}

impl Handler<Confirmed> for Ingest {
    type Result = ();

    fn handle(&mut self, confirmed: Confirmed, ctx: &mut Context<Self>) {
        let Some(session) = self.session.as_mut().filter(|session| session.id == confirmed.session) else { return };
        self.is_confirming = false;
        if let Some(batch) = &mut session.batch {
            batch.may_skip = self.gate == Some(Gate::Disabled) && session.in_flight.next_sequence() == confirmed.batch;
        }
        self.pump(ctx);
    }
}
