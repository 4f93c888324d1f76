//! A **Shard** is the way to the Key actors of one thread, for one assignment.
//!
//! Waking another thread costs more than handling a record. So Ingest sends each shard its records in one message, and
//! the shard sends the Writer its keys' commits in one.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;

use super::context::{Nudge, ShardContext, Shared};
use super::loader::{self, UNREADABLE};
use super::{Key, KeyCommand};
use crate::live::ruleset::Ruleset;
use crate::state::effects::Event;

/// How late a key's timer may fire.
const TICK: Duration = Duration::from_millis(20);

/// Carried out in order.
pub enum ShardCommand {
    /// For the Key actor in this slot, which is started if the slot is the next new one.
    Key(usize, KeyCommand),
    Adopt(Arc<Ruleset>),
    /// Have every key park the records that wait.
    Drain,
    /// Have every dirty key hand over its state, then tell the Writer.
    Save,
    Close,
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct ShardCommands(pub Vec<ShardCommand>);

pub struct Shard(Rc<ShardContext>);

impl Actor for Shard {
    type Context = Context<Self>;
}

impl Shard {
    pub fn new(shared: Arc<Shared>, thread: usize, ruleset: Arc<Ruleset>, ctx: &mut Context<Self>) -> Self {
        Self(Rc::new(ShardContext::new(shared, thread, ruleset, ctx.address().recipient())))
    }

    fn tick(&mut self, ctx: &mut Context<Self>) {
        if self.0.fire_timers() {
            ctx.run_later(TICK, Self::tick);
        }
    }
}

impl Handler<ShardCommands> for Shard {
    type Result = ();

    fn handle(&mut self, ShardCommands(commands): ShardCommands, ctx: &mut Context<Self>) {
        let (context, table) = (&self.0, &self.0.table);
        for command in commands {
            match command {
                ShardCommand::Key(slot, command) => {
                    if slot == table.len() {
                        table.push(Key::new(slot, context.clone()).start());
                    }
                    // Listed here, since a checkpoint's `Save` may follow before the key has run.
                    if matches!(&command, KeyCommand::Event(Event::Record(_, admission), _) if admission.is_released) {
                        table.list_dirty(slot);
                    }
                    table.send(slot, command);
                }
                ShardCommand::Adopt(ruleset) => context.adopt(ruleset),
                ShardCommand::Drain => {
                    table.tell_all(|| KeyCommand::Event(Event::Drain, None));
                    (0..table.len()).for_each(|slot| table.list_dirty(slot));
                }
                ShardCommand::Save => context.save(),
                ShardCommand::Close => {
                    context.shared.services.blockers.clear(UNREADABLE);
                    table.tell_all(|| KeyCommand::Stop);
                    table.clear();
                    return ctx.terminate();
                }
            }
        }
    }
}

impl Handler<Nudge> for Shard {
    type Result = ();

    fn handle(&mut self, nudge: Nudge, ctx: &mut Context<Self>) {
        match nudge {
            Nudge::Flush => self.0.flush(),
            Nudge::Load => drop(ctx.spawn(loader::serve(self.0.clone()).into_actor(self))),
            Nudge::Tick => drop(ctx.run_later(TICK, Self::tick)),
        }
    }
}
