//! **Ingest** owns the source. It admits records within one budget, routes them to Key actors, which it alone starts
//! and evicts, and sets the pace of checkpoints.
//!
//! All work belongs to a [`Session`], one for each assignment. When the assignment changes, the session is drained;
//! when the store refuses its fence, it is dropped. Either way the next one starts from the stored position.

pub mod claim;
mod drain;
mod intake;
pub mod repair;
mod report;
pub mod routes;
mod session;
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::blockers::backoff;
use crate::control::{CatchUp, Directive};
use crate::flow::gate::Gate;
use crate::key::shard::ShardCommand;
use crate::key::{Inspect, KeyCommand};
use crate::pipeline::{Core, Thread};
use crate::port::{Assignment, KeyName, Offsets, Partition, SourceKind};
use crate::ruleset::Ruleset;
use crate::view::Role;
use crate::writer::{CommitAck, Outputs};
use drain::{DRAIN_REBALANCE, Drain};
use session::{Reading, Session};

const TICK: Duration = Duration::from_secs(1);
/// A queue's messages are acknowledged at checkpoints, and it sends no more of a key until they are.
const QUEUE_CHECKPOINT: Duration = Duration::from_millis(50);
/// Answered once the session is drained and closed. No other follows it.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Stop;

/// Passes the question on to a live key, behind the records that it has been sent.
#[derive(Message)]
#[rtype(result = "()")]
pub struct InspectKey(pub KeyName, pub Inspect);

pub struct Ingest {
    core: Arc<Core>,
    threads: Vec<Thread>,
    outputs: Rc<Outputs>,
    control: Recipient<CatchUp>,
    /// `None` until Control has read its feed to the end.
    gate: Option<Gate>,
    ruleset: Option<Arc<Ruleset>>,
    assignment: Option<(u64, Vec<Partition>)>,
    opening: Option<SpawnHandle>,
    session: Option<Session>,
    sessions: u64,
    drain: Option<Drain>,
    /// Dropped when the session has closed.
    waiting: Vec<oneshot::Sender<()>>,
    is_stopping: bool,
    is_confirming: bool,
    /// Delays before the next session, which grow while sessions keep being cut short.
    setbacks: Option<Box<dyn Iterator<Item = Duration>>>,
    opened: Instant,
    dead_letters: u64,
    // For `report`.
    ends: Offsets,
    is_locating: bool,
    freshness: (f64, u64),
    ailing: Vec<String>,
}

impl Actor for Ingest {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.await_assignment(ctx);
        ctx.run_interval(TICK, |ingest, ctx| {
            ingest.checkpoint(true);
            ingest.report(ctx);
        });
        if self.core.source.kind() == SourceKind::Queue {
            ctx.run_interval(QUEUE_CHECKPOINT, |ingest, _| ingest.checkpoint(false));
        }
    }
}

impl Ingest {
    pub fn new(core: Arc<Core>, threads: Vec<Thread>, outputs: Outputs, control: Recipient<CatchUp>) -> Self {
        Self {
            core,
            threads,
            outputs: Rc::new(outputs),
            control,
            gate: None,
            ruleset: None,
            assignment: None,
            opening: None,
            session: None,
            sessions: 0,
            drain: None,
            waiting: Vec::new(),
            is_stopping: false,
            is_confirming: false,
            setbacks: None,
            opened: Instant::now(),
            dead_letters: 0,
            ends: Offsets::new(),
            is_locating: false,
            freshness: (0.0, 0),
            ailing: Vec::new(),
        }
    }

    fn await_assignment(&mut self, ctx: &mut Context<Self>) {
        let source = self.core.source.clone();
        ctx.spawn(async move { source.assignment().await }.into_actor(self).map(|assignment, ingest, ctx| {
            let Assignment { topic_id, partitions, released } = assignment;
            ingest.core.snapshot.lock().topic_id = Some(topic_id);
            ingest.assignment = Some((topic_id, partitions));
            ingest.waiting.extend(released);
            ingest.begin_drain(DRAIN_REBALANCE, ctx);
            ingest.await_assignment(ctx);
        }));
    }

    fn set_role(&self, role: Role) {
        self.core.snapshot.lock().status.role = role;
    }

    /// Starts a session after `delay`, if there is none and all that it needs is known.
    fn open(&mut self, delay: Duration, ctx: &mut Context<Self>) {
        let is_free = self.session.is_none() && self.opening.is_none() && !self.is_stopping;
        let Some(((topic_id, partitions), ruleset)) =
            self.assignment.clone().zip(self.ruleset.clone()).filter(|_| is_free)
        else {
            return;
        };
        if partitions.is_empty() {
            return self.set_role(Role::Standby);
        }
        let (core, has_run) = (self.core.clone(), self.sessions > 0);
        let take = async move {
            sleep(delay).await;
            claim::take(&core, topic_id, &partitions, has_run).await
        };
        self.opening = Some(ctx.spawn(take.into_actor(self).map(move |(claim, dead_letters), ingest, ctx| {
            let offsets: Vec<_> = claim
                .positions
                .iter()
                .map(|(partition, position)| format!("{partition}@{}", position.offset()))
                .collect();
            if claim.stores_positions {
                tracing::info!("took partitions, from these offsets: {}", offsets.join(" "));
            }
            ingest.sessions += 1;
            (ingest.opening, ingest.opened, ingest.dead_letters) = (None, Instant::now(), dead_letters);
            let (committer, ruleset) = ((ingest.outputs.clone(), claim), ingest.ruleset.clone().unwrap_or(ruleset));
            let mut session = Session::open(
                ingest.sessions,
                &ingest.core,
                &ingest.threads,
                committer,
                ruleset,
                ctx.address().recipient(),
            );
            session.tasks.extend(ingest.core.needs_lease().then(|| ingest.keep_lease(ctx)));
            ingest.session = Some(session);
            ingest.set_role(Role::Active);
            ingest.publish_partitions();
            ingest.poll_repairs(Duration::ZERO, ctx);
            ingest.pump(ctx);
        })));
    }

    fn keep_lease(&self, ctx: &mut Context<Self>) -> SpawnHandle {
        let core = self.core.clone();
        let renew = async move {
            sleep(TICK).await;
            // While the store is away nobody else can take it either, and the fence guards what follows.
            while core.store.lease(core.instance, claim::LEASE).await.unwrap_or(true) {
                sleep(TICK).await;
            }
        };
        ctx.spawn(
            renew.into_actor(self).map(|(), ingest, ctx| ingest.start_over("another instance has taken over", ctx)),
        )
    }

    fn close(&mut self, ctx: &mut Context<Self>) {
        let mut tasks: Vec<_> = self.opening.take().into_iter().collect();
        if let Some(mut session) = self.session.take() {
            tasks.append(&mut session.tasks);
            tasks.extend(if let Reading::Receiving(task) = session.reading { Some(task) } else { None });
        }
        for task in tasks {
            ctx.cancel_future(task);
        }
        (self.drain, self.is_confirming) = (None, false);
        self.waiting.clear();
        self.core.snapshot.lock().halted = None;
        self.core.blockers.clear("position");
        self.publish();
        self.publish_partitions();
    }

    /// Drops the session with all its unfinished work, which the source will deliver again.
    fn start_over(&mut self, why: &str, ctx: &mut Context<Self>) {
        self.close(ctx);
        if self.core.source.kind() == SourceKind::Finite {
            return self.end(Err(format!("{why}, and the input cannot be read again")));
        }
        tracing::warn!("{why}; going on from what Redis holds");
        // A former owner needs a moment to learn that it is one, and must not fight the new one meanwhile.
        self.setbacks.take_if(|_| self.opened.elapsed() > 10 * TICK);
        let delay = self.setbacks.get_or_insert_with(|| Box::new(backoff(2 * TICK).skip(1))).next();
        self.open(delay.unwrap_or_default(), ctx);
    }

    fn end(&mut self, result: Result<(), String>) {
        self.is_stopping = true;
        self.core.ended.send_replace(Some(result));
    }

    /// Begins a checkpoint unless one is under way. With no news it is only a `heartbeat`, which checks the fence.
    fn checkpoint(&mut self, heartbeat: bool) {
        let session =
            self.session.as_mut().filter(|session| !session.is_checkpointing() && (heartbeat || session.has_news));
        if let Some(session) = session.filter(|_| self.drain.is_none()) {
            session.begin_checkpoint();
        }
    }
}

impl Handler<Directive> for Ingest {
    type Result = ();

    fn handle(&mut self, Directive { gate, ruleset, abandon }: Directive, ctx: &mut Context<Self>) {
        if let Some(session) = &mut self.session {
            ruleset.iter().for_each(|ruleset| session.adopt(ruleset));
            abandon.iter().for_each(|key| {
                session.routes.tell(key, |slot| ShardCommand::KeyCommand { slot, order: KeyCommand::Abandon })
            });
        }
        (self.gate, self.ruleset) = (Some(gate), ruleset);
        self.open(Duration::ZERO, ctx);
        self.pump(ctx);
    }
}

impl Handler<CommitAck> for Ingest {
    type Result = ();

    fn handle(&mut self, written: CommitAck, ctx: &mut Context<Self>) {
        let Some(session) = self.session.as_mut().filter(|session| session.id == written.session) else { return };
        if written.is_fenced {
            self.core.metrics.fenced.inc();
            return self.start_over(
                "Redis refused a step: it lost its tail, another owner wrote, or a replay was asked for",
                ctx,
            );
        }
        written.doubtful.iter().for_each(|key| session.routes.doubt(key));
        session.finish(&written.finished);
        self.dead_letters = written.dead_letters.unwrap_or(self.dead_letters);
        self.freshness = (self.freshness.0 + written.freshness.0, self.freshness.1 + written.freshness.1);
        if let Some(positions) = written.positions {
            session.end_checkpoint(positions);
            self.publish_partitions();
        }
        self.pump(ctx);
    }
}

impl Handler<InspectKey> for Ingest {
    type Result = ();

    fn handle(&mut self, InspectKey(key, inspect): InspectKey, _: &mut Context<Self>) {
        if let Some(session) = &mut self.session {
            session.routes.tell(&key, |slot| ShardCommand::Inspect { slot, inspect });
        }
    }
}

impl Handler<Stop> for Ingest {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Stop, ctx: &mut Context<Self>) -> Self::Result {
        let (closed, wait) = oneshot::channel();
        self.is_stopping = true;
        self.waiting.push(closed);
        self.set_role(Role::Stopping);
        self.begin_drain(self.core.settings.limits.shutdown, ctx);
        Box::pin(async move { drop(wait.await) })
    }
}
