//! A **Lane** is the doorway to the Key actors of one thread, for one assignment.
//!
//! Waking another thread costs more than handling a record. So Ingest sends each lane its records in one message,
//! and the lane loads its new keys in one request.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;

use super::context::{Flush, ShardContext, Shared};
use super::{Inspect, Key, KeyCommand, Loaded, Process, Repeat};
use crate::port::{KeyName, Token};
use crate::rules::record::Record;
use crate::rules::state::State;
use crate::ruleset::Ruleset;

const KEYS_PER_LOAD: usize = 1000;
const UNREADABLE: &str = "stored state";

/// Carried out in order. A slot is a Key's address within its lane.
pub enum ShardCommand {
    /// With no name, the actor has no state and takes keyless records.
    Start {
        slot: usize,
        name: Option<KeyName>,
    },
    Deliver {
        slot: usize,
        job: Process,
    },
    Repeat {
        slot: usize,
        record: Record,
    },
    KeyCommand {
        slot: usize,
        order: KeyCommand,
    },
    Inspect {
        slot: usize,
        inspect: Inspect,
    },
    Evict {
        slot: usize,
    },
    Adopt(Arc<Ruleset>),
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

impl Handler<ShardCommands> for Shard {
    type Result = ();

    fn handle(&mut self, ShardCommands(steps): ShardCommands, ctx: &mut Context<Self>) {
        let (context, mut loads) = (&self.0, Vec::new());
        let table = &context.table;
        for step in steps {
            match step {
                ShardCommand::Start { slot, name } => {
                    loads.extend(name.clone().map(|name| (name, slot)));
                    table.put(slot, Key::new(name, slot, context.clone()).start());
                }
                ShardCommand::Deliver { slot, job } => table.send(slot, job),
                ShardCommand::Repeat { slot, record } => {
                    // Listed here, since a checkpoint's `Save` may follow before the Key has run.
                    table.list_dirty(slot);
                    table.send(slot, Repeat(record));
                }
                ShardCommand::KeyCommand { slot, order } => {
                    // A doubt, too, must be stored by a `Save` that follows at once.
                    table.list_dirty(slot);
                    table.send(slot, order);
                }
                ShardCommand::Inspect { slot, inspect } => table.send(slot, inspect),
                ShardCommand::Evict { slot } => table.vacate(slot),
                ShardCommand::Adopt(ruleset) => {
                    context.adopt(ruleset);
                    table.tell_all(KeyCommand::Reconsider);
                }
                ShardCommand::Save => context.save(),
                ShardCommand::Close => {
                    context.shared.blockers.clear(UNREADABLE);
                    table.tell_all(KeyCommand::Stop);
                    return ctx.terminate();
                }
            }
        }
        for keys in loads.chunks(KEYS_PER_LOAD) {
            self.load(keys.to_vec(), false, ctx);
        }
    }
}

impl Handler<Flush> for Shard {
    type Result = ();

    fn handle(&mut self, _: Flush, _: &mut Context<Self>) {
        self.0.flush();
    }
}

impl Shard {
    pub fn new(shared: Arc<Shared>, thread: usize, ruleset: Arc<Ruleset>, ctx: &mut Context<Self>) -> Self {
        Self(Rc::new(ShardContext::new(shared, thread, ruleset, ctx.address().recipient())))
    }

    /// A key is never taken for a new one because its state could not be read: it waits.
    fn load(&mut self, keys: Vec<(KeyName, usize)>, is_retry: bool, ctx: &mut Context<Self>) {
        let shared = self.0.shared.clone();
        let fetch = async move {
            let names: Vec<KeyName> = keys.iter().map(|(name, _)| name.clone()).collect();
            let load = || shared.read_fence.load(&*shared.store, &names);
            keys.into_iter().zip(shared.blockers.persist("redis load", load).await)
        };
        ctx.spawn(fetch.into_actor(self).map(move |found, Shard(context), ctx| {
            let (mut unreadable, blockers) = (Vec::new(), &context.shared.blockers);
            for ((name, slot), stored) in found {
                let decode =
                    |(version, bytes): (Token, Vec<u8>)| State::decode(&bytes).map(|state| Loaded(version, state));
                match stored.map_or_else(|| Ok(Loaded(Token::ABSENT, State::default())), decode) {
                    Ok(loaded) => context.table.send(slot, loaded),
                    Err(problem) => {
                        let cause = format!("the state of key `{name}` {problem}; upgrade, or delete it from Redis");
                        blockers.set(UNREADABLE, cause);
                        unreadable.push((name, slot));
                    }
                }
            }
            if !unreadable.is_empty() {
                ctx.run_later(Duration::from_secs(1), |shard, ctx| shard.load(unreadable, true, ctx));
            } else if is_retry {
                blockers.clear(UNREADABLE);
            }
        }));
    }
}
