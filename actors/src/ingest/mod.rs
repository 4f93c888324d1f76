//! **Ingest** owns the source. It admits records within one budget, routes them to Key actors, which it alone starts
//! and evicts, and sets the pace of checkpoints.
//!
//! All work belongs to a [`Session`], one for each assignment. When the assignment changes, the session is drained;
//! when the store refuses its fence, it is dropped. Either way the next one starts from the stored position.

mod admit;
mod checkpoint;
mod drain;
mod followers;
mod intake;
mod open_batch;
pub mod ownership;
pub mod repair;
mod report;
mod routes;
mod session;
mod skim;
mod tombstones;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use actix::prelude::*;
use drain::{DRAIN_REBALANCE, Drain};
use report::Reporting;
use session::{Reading, Session, Site};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::control::{Control, Directive, Reconcile};
use crate::flow::gate::Gate;
use crate::key::KeyCommand;
use crate::key::directory::Directory;
use crate::live::ruleset::Ruleset;
use crate::port::{Assignment, KeyName, Partition, SourceKind};
use crate::scheduler::{Orders, Steer, Wake};
use crate::services::Services;
use crate::state::effects::Event;
use crate::status::blockers::backoff;
use crate::status::view::{Explanation, Role};
use crate::writer::{CommitAck, Outputs};

const TICK: Duration = Duration::from_secs(1);
/// A queue's messages are acknowledged at checkpoints, and it sends no more of a key until they are.
const QUEUE_CHECKPOINT: Duration = Duration::from_millis(50);
/// Answered once the session is drained and closed. No other follows it.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Stop;

/// Asks what this instance knows of a key that the store may not.
#[derive(Message)]
#[rtype(result = "LiveKey")]
pub struct InspectKey(pub KeyName);

#[derive(MessageResponse)]
pub enum LiveKey {
    /// Its actor answers, behind the records that it has been sent, unless it is still loading.
    Actor(oneshot::Receiver<Explanation>),
    /// It has no actor, and this brings the newest record that Ingest keeps for it.
    Repeat(Box<Event>),
    Unknown,
}

/// A thread for Key and Enrich actors. `None` is the thread that started the pipeline.
pub struct Thread(pub Option<ArbiterHandle>);

impl Thread {
    fn start<A: Actor<Context = Context<A>>>(
        &self,
        create: impl FnOnce(&mut Context<A>) -> A + Send + 'static,
    ) -> Addr<A> {
        match &self.0 {
            Some(arbiter) => A::start_in_arbiter(arbiter, create),
            None => A::create(create),
        }
    }
}

/// The actors that Ingest talks to besides its own.
pub struct Peers {
    pub control: Addr<Control>,
    pub scheduler: Recipient<Steer>,
}

pub struct Ingest {
    services: Arc<Services>,
    site: Site,
    peers: Peers,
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
    delays: Option<Box<dyn Iterator<Item = Duration>>>,
    /// Why the last session was dropped. Only the next one can tell whether that was a fault.
    cut_short: Option<&'static str>,
    opened: Instant,
    reporting: Reporting,
}

impl Actor for Ingest {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.await_assignment(ctx);
        ctx.run_later(TICK, Self::tick);
        if self.services.source.kind() == SourceKind::Queue {
            ctx.run_interval(QUEUE_CHECKPOINT, |ingest, _| ingest.checkpoint(false));
        }
    }
}

impl Ingest {
    /// Not an interval, which would make up for every tick that it missed while the clock jumped ahead.
    fn tick(&mut self, ctx: &mut Context<Self>) {
        // Not left to the next checkpoint, which may wait for the very key that cannot be loaded.
        if self.drain.is_none() && self.session.as_ref().is_some_and(|session| session.shared.read_fence.has_refused())
        {
            self.services.metrics.fenced.inc();
            self.start_over("Redis refused a read: another owner wrote, or it lost its tail", ctx);
        }
        self.checkpoint(true);
        self.report(ctx);
        ctx.run_later(TICK, Self::tick);
    }

    pub fn new(
        services: Arc<Services>,
        threads: Vec<Thread>,
        outputs: Outputs,
        directory: Arc<Directory>,
        peers: Peers,
    ) -> Self {
        Self {
            site: Site { services: services.clone(), threads, outputs: Rc::new(outputs), directory },
            services,
            peers,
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
            delays: None,
            cut_short: None,
            opened: Instant::now(),
            reporting: Reporting::default(),
        }
    }

    fn await_assignment(&mut self, ctx: &mut Context<Self>) {
        let source = self.services.source.clone();
        ctx.spawn(async move { source.assignment().await }.into_actor(self).map(|assignment, ingest, ctx| {
            let Assignment { topic_id, partitions, released } = assignment;
            ingest.services.snapshot.lock().topic_id = Some(topic_id);
            ingest.assignment = Some((topic_id, partitions));
            ingest.waiting.extend(released);
            ingest.begin_drain(DRAIN_REBALANCE, ctx);
            ingest.await_assignment(ctx);
        }));
    }

    fn set_role(&self, role: Role) {
        self.services.snapshot.lock().status.role = role;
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
        let (services, has_run) = (self.services.clone(), self.sessions > 0);
        let control = self.peers.control.clone();
        let take = async move {
            sleep(delay).await;
            if !has_run {
                let reconcile = async || match services.source.command_mark().await? {
                    Some(mark) => control.send(Reconcile(mark)).await.unwrap_or(Ok(())),
                    None => Ok(()),
                };
                services.blockers.persist("partitions", &reconcile).await;
            }
            ownership::take(&services, topic_id, &partitions, has_run).await
        };
        self.opening = Some(ctx.spawn(take.into_actor(self).map(move |ownership, ingest, ctx| {
            let is_replaying = ownership.positions.values().any(|position| position.offset() < position.replay_end);
            if let Some(why) = ingest.cut_short.take().filter(|_| !is_replaying) {
                tracing::warn!("{why}; going on from what Redis holds");
            }
            if ownership.stores_positions {
                let offsets = ownership
                    .positions
                    .iter()
                    .map(|(partition, position)| format!("{partition}@{}", position.offset()));
                tracing::info!("took partitions, from these offsets: {}", offsets.collect::<Vec<_>>().join(" "));
            }
            ingest.sessions += 1;
            (ingest.opening, ingest.opened) = (None, Instant::now());
            let ruleset = ingest.ruleset.clone().unwrap_or(ruleset);
            let mut session =
                Session::open(ingest.sessions, &ingest.site, ownership, ruleset, ctx.address().recipient());
            session.tasks.extend(ingest.services.needs_lease().then(|| ingest.keep_lease(ctx)));
            ingest.session = Some(session);
            ingest.set_role(Role::Active);
            ingest.steer();
            ingest.report_partitions(ctx);
            ingest.poll_repairs(Duration::ZERO, ctx);
            ingest.pump(ctx);
        })));
    }

    /// Tells the Scheduler what it may wake, and the keys whether their pending records may make calls.
    fn steer(&self) {
        let is_open = self.gate == Some(Gate::Enabled) && self.ruleset.is_some();
        let orders = self.session.as_ref().filter(|_| self.drain.is_none()).map(|session| {
            session.shared.holds_pending.store(!is_open, Ordering::Relaxed);
            Orders {
                session: session.id,
                opened_ms: session.shared.opened_ms,
                partitions: session.positions.keys().copied().collect(),
                partition_count: self.reporting.partition_count(),
                ruleset: session.ruleset.clone(),
                is_open,
            }
        });
        self.peers.scheduler.do_send(Steer::Orders(orders));
    }

    fn keep_lease(&self, ctx: &mut Context<Self>) -> SpawnHandle {
        let services = self.services.clone();
        let renew = async move {
            sleep(TICK).await;
            // While the store is away nobody else can take it either, and the fence guards what follows.
            while services.store.lease(services.instance, ownership::LEASE).await.unwrap_or(true) {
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
            tasks.extend(session.lookup);
            tasks.extend(if let Reading::Receiving(task) = session.reading { Some(task) } else { None });
        }
        for task in tasks {
            ctx.cancel_future(task);
        }
        (self.drain, self.is_confirming) = (None, false);
        self.steer();
        self.waiting.clear();
        self.services.snapshot.lock().halted = None;
        self.services.blockers.clear("position");
        self.publish();
        self.publish_partitions();
    }

    /// Drops the session with all its unfinished work, which the source will deliver again.
    fn start_over(&mut self, why: &'static str, ctx: &mut Context<Self>) {
        self.close(ctx);
        if self.services.source.kind() == SourceKind::Finite {
            return self.end(Err(format!("{why}, and the input cannot be read again")));
        }
        self.cut_short = Some(why);
        // A former owner needs a moment to learn that it is one, and must not fight the new one meanwhile.
        self.delays.take_if(|_| self.opened.elapsed() > 10 * TICK);
        let delay = self.delays.get_or_insert_with(|| Box::new(backoff(2 * TICK).skip(1))).next();
        self.open(delay.unwrap_or_default(), ctx);
    }

    fn end(&mut self, result: Result<(), String>) {
        self.is_stopping = true;
        self.services.ended.send_replace(Some(result));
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

    fn handle(&mut self, Directive { gate, ruleset }: Directive, ctx: &mut Context<Self>) {
        if let Some((session, ruleset)) = self.session.as_mut().zip(ruleset.as_ref()) {
            session.adopt(ruleset);
        }
        (self.gate, self.ruleset) = (Some(gate), ruleset);
        self.steer();
        self.open(Duration::ZERO, ctx);
        self.pump(ctx);
    }
}

impl Handler<CommitAck> for Ingest {
    type Result = ();

    fn handle(&mut self, ack: CommitAck, ctx: &mut Context<Self>) {
        let Some(session) = self.session.as_mut().filter(|session| session.id == ack.session) else { return };
        if ack.is_fenced {
            self.services.metrics.fenced.inc();
            let why = "Redis refused a commit: another owner wrote, or it lost its tail";
            return self.start_over(why, ctx);
        }
        ack.rejected.into_iter().for_each(|key| session.roll_back(key));
        session.take_receipts(&ack.activity, &ack.receipts);
        self.reporting.add_freshness(ack.freshness);
        if let Some(dead_letters) = ack.dead_letters {
            self.services.snapshot.lock().status.dead_letters = dead_letters;
        }
        if ack.has_indexed {
            self.peers.scheduler.do_send(Steer::IndexChanged);
        }
        let is_checkpoint = ack.positions.map(|positions| session.end_checkpoint(positions)).is_some();
        session.routes.send();
        if is_checkpoint {
            self.publish_partitions();
        }
        self.pump(ctx);
    }
}

impl Handler<Wake> for Ingest {
    type Result = ();

    fn handle(&mut self, Wake { session, keys }: Wake, ctx: &mut Context<Self>) {
        let is_open = self.gate == Some(Gate::Enabled) && self.drain.is_none();
        let Some(session) = self.session.as_mut().filter(|ours| ours.id == session && is_open) else { return };
        keys.into_iter().for_each(|(key, partition, wait)| session.wake(key, partition, wait));
        session.routes.send();
        self.pump(ctx);
    }
}

impl Handler<InspectKey> for Ingest {
    type Result = LiveKey;

    fn handle(&mut self, InspectKey(key): InspectKey, _: &mut Context<Self>) -> LiveKey {
        let Some(session) = &mut self.session else { return LiveKey::Unknown };
        session.send_followers(&key);
        let kept = session.repeats.newest(skim::hash(&key)).filter(|(kept, _)| *kept == key);
        let repeat = kept.map(|(_, message)| skim::repeat(&session.ruleset.rules, message.clone()));
        if !session.routes.is_live(&key) {
            return repeat.map_or(LiveKey::Unknown, |repeat| LiveKey::Repeat(Box::new(repeat)));
        }
        if let Some(repeat) = repeat {
            session.repeats.take(skim::hash(&key));
            session.routes.tell(&key, Some(session.in_flight.pass(None)), KeyCommand::Event(repeat, None));
        }
        let (reply, explanation) = oneshot::channel();
        session.routes.tell(&key, None, KeyCommand::Explain(reply));
        session.routes.send();
        LiveKey::Actor(explanation)
    }
}

impl Handler<Stop> for Ingest {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Stop, ctx: &mut Context<Self>) -> Self::Result {
        let (closed, wait) = oneshot::channel();
        self.is_stopping = true;
        self.waiting.push(closed);
        self.set_role(Role::Stopping);
        self.begin_drain(self.services.settings.limits.shutdown, ctx);
        Box::pin(async move { drop(wait.await) })
    }
}
