//! **Scheduler** brings pending keys back when they are due and their endpoint has room.
//!
//! It owns its places in the store's index of due keys, and nothing that a crash could lose. Each round it reads the
//! index's summary, gives each endpoint's free room to that endpoint's oldest keys (`plan`, `lanes`), and has Ingest wake
//! them. So what it holds in memory follows the endpoints' pace, never the backlog. It also lists the keys of a backfill,
//! and keeps the pending figures in `/status` fresh, on a standby too. While the store is away it tries again.

pub mod backfill;
mod lanes;
mod plan;
mod report;

use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use lanes::Lanes;
use tokio::time::Instant;

use crate::key::directory::Directory;
use crate::live::ruleset::Ruleset;
use crate::port::{KeyName, Partition, PortResult, SourceKind, Summary};
use crate::services::Services;
use crate::state::Wait;

/// The time between two rounds while anything is due, and the longest between two looks at the store.
const BUSY_GAP: Duration = Duration::from_millis(40);
const IDLE_GAP: Duration = Duration::from_secs(1);
const PRUNE_GAP: Duration = Duration::from_secs(10);
/// A released name's claim is kept for at least this long, against an older record from a partition that lags.
const CLAIMS_KEPT_MS: i64 = 3_600_000;
const PRUNED_AT_ONCE: usize = 2000;

#[derive(Message)]
#[rtype(result = "()")]
pub enum Steer {
    /// `None` while this instance owns nothing.
    Orders(Option<Orders>),
    /// Something may be due sooner than the Scheduler knows.
    IndexChanged,
}

#[derive(Clone)]
pub struct Orders {
    pub session: u64,
    pub opened_ms: i64,
    pub partitions: Vec<Partition>,
    /// Of the whole topic, once that is known.
    pub partition_count: Option<usize>,
    pub ruleset: Arc<Ruleset>,
    /// The gate is `ENABLED`.
    pub is_open: bool,
}

/// For Ingest: keys that are due, each with where the index has it.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Wake {
    pub session: u64,
    pub keys: Vec<(KeyName, Partition, Wait)>,
}

pub struct Scheduler {
    orders: Option<Orders>,
    /// Away during a round.
    rounds: Option<Box<Rounds>>,
    /// The next round, and when it begins.
    next: Option<(SpawnHandle, Instant)>,
    /// Something has happened that the round under way may have missed.
    has_news: bool,
}

/// What one round leaves for the next.
struct Rounds {
    services: Arc<Services>,
    ingest: Recipient<Wake>,
    lanes: Lanes,
    backfill: backfill::Lister,
    pruned: Instant,
}

impl Orders {
    /// A partition that the topic no longer has, as after a change of `scale`, falls to one that it has.
    fn owns(&self, partition: Partition) -> bool {
        self.partitions.contains(&self.partition_count.map_or(partition, |count| partition.within(count)))
    }

    /// One instance does what needs doing once for the whole pipeline.
    fn leads(&self) -> bool {
        self.partitions.contains(&Partition(0))
    }
}

impl Actor for Scheduler {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.begin_round(ctx);
    }
}

impl Scheduler {
    pub fn new(services: Arc<Services>, directory: Arc<Directory>, ingest: Recipient<Wake>) -> Self {
        let lanes = Lanes::new(directory, services.endpoints.len());
        let rounds = Rounds { services, ingest, lanes, backfill: backfill::Lister::default(), pruned: Instant::now() };
        Self { orders: None, rounds: Some(Box::new(rounds)), next: None, has_news: false }
    }

    fn begin_round(&mut self, ctx: &mut Context<Self>) {
        let Some(mut rounds) = self.rounds.take() else { return };
        (self.next, self.has_news) = (None, false);
        let orders = self.orders.clone();
        let round = async move {
            let result = rounds.run(orders).await;
            // Whoever else needs a store that is away names it too, but a standby has nobody else.
            rounds.services.blockers.update("redis index", result.as_ref().err().map(|error| error.0.clone()));
            (result.unwrap_or(IDLE_GAP / 4), rounds)
        };
        ctx.spawn(round.into_actor(self).map(|(gap, rounds), scheduler, ctx| {
            scheduler.rounds = Some(rounds);
            scheduler.plan_round(if scheduler.has_news { gap.min(BUSY_GAP) } else { gap }, ctx);
        }));
    }

    /// Makes sure that a round begins within `gap`.
    fn plan_round(&mut self, gap: Duration, ctx: &mut Context<Self>) {
        let at = Instant::now() + gap;
        if self.next.as_ref().is_none_or(|(_, planned)| at < *planned) {
            self.next.take().map(|(handle, _)| ctx.cancel_future(handle));
            self.next = Some((ctx.run_later(gap, Self::begin_round), at));
        }
    }
}

impl Handler<Steer> for Scheduler {
    type Result = ();

    fn handle(&mut self, steer: Steer, ctx: &mut Context<Self>) {
        if let Steer::Orders(orders) = steer {
            self.orders = orders;
        }
        self.has_news = true;
        if self.rounds.is_some() {
            self.plan_round(BUSY_GAP, ctx);
        }
    }
}

impl Rounds {
    /// Returns how long the next round can wait.
    async fn run(&mut self, orders: Option<Orders>) -> PortResult<Duration> {
        let services = self.services.clone();
        let summary = services.store.summary().await?;
        report::publish(&services, &summary).await?;
        let orders = orders.map(|orders| match services.source.kind() {
            SourceKind::Log => orders,
            SourceKind::Queue | SourceKind::Finite => Orders { partition_count: Some(1), ..orders },
        });
        let Some(orders) = orders else { return Ok(IDLE_GAP) };
        if orders.leads() && self.pruned.elapsed() >= PRUNE_GAP {
            self.prune(&summary).await?;
        }
        if !orders.is_open || services.source.kind() == SourceKind::Finite {
            return Ok(IDLE_GAP);
        }
        let is_listing = self.backfill.step(&services, &orders, &summary).await?;
        let (keys, next_ms) = self.lanes.take_due(&services, &orders, &summary, self.backfill.is_running()).await?;
        // A backfill goes in small steps, since live changes wait behind each.
        let is_backfilling = is_listing || (self.backfill.is_running() && !keys.is_empty());
        if !keys.is_empty() {
            let _ = self.ingest.send(Wake { session: orders.session, keys }).await;
        }
        let until_due = Duration::from_millis((next_ms - services.clock.now_ms()).max(0).unsigned_abs());
        Ok(if is_backfilling { BUSY_GAP / 8 } else { until_due.clamp(BUSY_GAP, IDLE_GAP) })
    }

    /// A pending record may be older than any claim, so none goes that is younger than the oldest of those.
    async fn prune(&mut self, summary: &Summary) -> PortResult<()> {
        let now_ms = self.services.clock.now_ms();
        let before_ms = report::oldest_ms(summary).unwrap_or(now_ms).min(now_ms - CLAIMS_KEPT_MS);
        if self.services.store.prune(before_ms, PRUNED_AT_ONCE).await? < PRUNED_AT_ONCE {
            self.pruned = Instant::now();
        }
        Ok(())
    }
}
