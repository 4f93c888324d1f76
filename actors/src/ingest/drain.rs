//! Ending a session in good order, for a rebalance or a shutdown.

use std::time::Duration;

use actix::prelude::*;
use tokio::time::Instant;

use super::Ingest;
use crate::key::shard::ShardCommand;

/// While draining: for how long new requests may start, how long those on the wire get in a rebalance, and how long
/// the last checkpoint may take.
const DRAIN_GRACE: Duration = Duration::from_millis(500);
pub(super) const DRAIN_REBALANCE: Duration = Duration::from_secs(2);
const DRAIN_COMMIT: Duration = Duration::from_millis(2500);
const DRAIN_POLL: Duration = Duration::from_millis(10);

pub(super) struct Drain {
    began: Instant,
    /// When it stops waiting for records.
    deadline: Instant,
    /// When the last checkpoint was due, and whether it has begun.
    closing: Option<(Instant, bool)>,
}

impl Ingest {
    /// Admits nothing more, lets the work under way finish for at most `patience`, commits, and closes the session.
    pub(super) fn begin_drain(&mut self, patience: Duration, ctx: &mut Context<Self>) {
        let now = Instant::now();
        match &mut self.drain {
            Some(drain) => drain.deadline = drain.deadline.min(now + patience),
            None => {
                self.drain = Some(Drain { began: now, deadline: now + patience, closing: None });
                self.steer();
                self.go_on_draining(ctx);
            }
        }
    }

    fn go_on_draining(&mut self, ctx: &mut Context<Self>) {
        let (Some(drain), now) = (&mut self.drain, Instant::now()) else { return };
        if let Some(session) = &mut self.session {
            // Requests on the wire are paid for, so they are awaited. Those that would only start now are not.
            let is_quiet =
                session.is_idle() || (now >= drain.began + DRAIN_GRACE && session.shared.enrich.traffic.close());
            if drain.closing.is_none() && (is_quiet || now >= drain.deadline) {
                drain.closing = Some((now, false));
            }
            if let Some((_, has_begun @ false)) = &mut drain.closing
                && !session.is_checkpointing()
            {
                *has_begun = true;
                session.send_all_followers();
                session.routes.broadcast(|| ShardCommand::Drain);
                session.begin_checkpoint();
            }
            let is_over = |(due, has_begun): (Instant, bool)| {
                (has_begun && !session.is_checkpointing()) || now >= due + DRAIN_COMMIT
            };
            if !drain.closing.is_some_and(is_over) {
                let task = ctx.run_later(DRAIN_POLL, Self::go_on_draining);
                return session.tasks.push(task);
            }
        }
        self.close(ctx);
        self.open(Duration::ZERO, ctx);
    }
}
