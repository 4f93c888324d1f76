//! What Ingest tells `/status` and the log.

use std::time::Duration;

use actix::prelude::*;
use tokio::sync::oneshot;

use super::Ingest;
use crate::flow::gate::Gate;
use crate::key::KeyCommand;
use crate::live::ruleset::LiveCall;
use crate::port::{Offsets, Partition, SourceKind};
use crate::state::index::Cause;
use crate::status::view::{PartitionStatus, PendingGroup, PendingStatus};

/// A record that has been unfinished for this long is named.
const SLOW_RECORD: Duration = Duration::from_secs(2);
const OLDEST: &str = "oldest record";
const TIES_LOG_GAP_MS: i64 = 600_000;

#[derive(Default)]
pub(super) struct Reporting {
    /// Where each partition of the topic ends.
    ends: Offsets,
    is_locating: bool,
    /// The sum of the writes' ages in seconds since the last report, and their count.
    freshness: (f64, u64),
    /// The blockers' subjects for the calls that are down.
    ailing: Vec<String>,
    /// Since when records have stayed in the source behind a closed gate, in Unix milliseconds.
    unread_since_ms: Option<i64>,
    /// The ties that have been logged, and when.
    ties: (u64, i64),
}

impl Reporting {
    pub fn add_freshness(&mut self, (seconds, count): (f64, u64)) {
        self.freshness = (self.freshness.0 + seconds, self.freshness.1 + count);
    }

    /// `None` until the source has told.
    pub fn partition_count(&self) -> Option<usize> {
        (!self.ends.is_empty()).then_some(self.ends.len())
    }
}

/// Why records wait for a call: it is down, or some keys fail while it works for others.
fn call_blocker(live: &LiveCall, pending: &PendingStatus, owns: impl Fn(Partition) -> bool) -> Option<String> {
    live.breaker.error().or_else(|| {
        let is_retrying = |group: &&PendingGroup| group.call == live.call.name && group.cause == Cause::Retry.as_str();
        // Any other instance has only errors of other keys to quote, which may be long mended.
        let group = pending.groups.iter().find(is_retrying).filter(|group| group.first_partition.is_some_and(owns))?;
        let key = group.first_key.as_ref();
        let such_as = key.map_or(String::new(), |key| format!(", such as that of key `{key}`"));
        Some(format!("records wait to try again{such_as}. The call's last error: {}", live.breaker.last_error()?))
    })
}

impl Ingest {
    /// The figures that change with every batch.
    pub(super) fn publish(&self) {
        let status = &mut self.services.snapshot.lock().status;
        status.in_flight = self.session.as_ref().map_or(0, |session| session.in_flight.records() as u64);
        status.keys = self.session.as_ref().map_or(0, |session| session.routes.keys() as u64);
    }

    pub(super) fn publish_partitions(&self) {
        let positions = self.session.iter().flat_map(|session| &session.positions);
        let describe = positions.map(|(&partition, position)| PartitionStatus {
            partition,
            offset: position.offset(),
            lag: self.reporting.ends.get(&partition).map(|end| end.since(position.offset())),
            skipped: position.skipped.iter().map(|range| (range.start, range.end)).collect(),
        });
        let mut snapshot = self.services.snapshot.lock();
        snapshot.status.partitions = describe.collect();
        snapshot.partition_count = self.reporting.partition_count();
    }

    /// Once a second.
    pub(super) fn report(&mut self, ctx: &mut Context<Self>) {
        let (sum, count) = std::mem::take(&mut self.reporting.freshness);
        if count > 0 {
            self.services.snapshot.lock().status.freshness_seconds = Some(sum / count as f64);
        }
        self.name_blockers();
        self.name_oldest(ctx);
        self.log_ties();
        self.services.blockers.log();
        self.services.handover.prune();
        self.report_partitions(ctx);
        // Letters may have been discarded through another instance.
        self.pump(ctx);
    }

    pub(super) fn report_partitions(&mut self, ctx: &mut Context<Self>) {
        self.publish_partitions();
        if self.reporting.is_locating || self.session.is_none() || self.services.source.kind() != SourceKind::Log {
            return;
        }
        self.reporting.is_locating = true;
        let source = self.services.source.clone();
        ctx.spawn(async move { source.ends().await }.into_actor(self).map(|ends, ingest, _| {
            let count = ingest.reporting.partition_count();
            (ingest.reporting.is_locating, ingest.reporting.ends) = (false, ends.unwrap_or_default());
            ingest.publish_partitions();
            if ingest.reporting.partition_count() != count {
                ingest.steer();
            }
        }));
    }

    fn name_blockers(&mut self) {
        let (services, blockers) = (&self.services, &self.services.blockers);
        let closed = self.gate.filter(|gate| matches!(gate, Gate::Waiting | Gate::Paused));
        blockers.update("gate", closed.map(|gate| format!("{gate}, so records stay in the source")));
        let (dead_letters, pending, has_lag) = {
            let status = &services.snapshot.lock().status;
            let has_lag = status.partitions.iter().any(|partition| partition.lag > Some(0));
            (status.dead_letters, status.pending.clone(), has_lag)
        };
        let is_full = dead_letters >= services.settings.limits.max_dead_letters;
        let full =
            || format!("{dead_letters} reach limits.max_dead_letters, so intake pauses: redrive or discard them");
        blockers.update("dead letters", is_full.then(full));
        let is_unread = has_lag && (closed.is_some() || is_full);
        self.reporting.unread_since_ms =
            is_unread.then(|| self.reporting.unread_since_ms.unwrap_or(services.clock.now_ms()));
        for endpoint in &services.endpoints {
            blockers.update(&format!("endpoint {}", endpoint.name), endpoint.rate.error());
        }

        // An open circuit blocks only while some record waits.
        let is_waiting = pending.keys > 0 || self.session.as_ref().is_some_and(|session| !session.is_idle());
        let ruleset = self.ruleset.as_ref().filter(|_| is_waiting);
        blockers.update("expressions", ruleset.and_then(|ruleset| ruleset.expressions.error()));
        let count = self.reporting.partition_count().unwrap_or(1);
        let positions = self.session.as_ref().map(|session| &session.positions);
        let owns = |partition: Partition| positions.is_some_and(|owned| owned.contains_key(&partition.within(count)));
        let calls = ruleset.iter().flat_map(|ruleset| &ruleset.calls);
        let ailing: Vec<_> = calls
            .filter_map(|live| Some((format!("call {}", live.call.name), call_blocker(live, &pending, owns)?)))
            .collect();
        let mended = self.reporting.ailing.iter().filter(|subject| ailing.iter().all(|(still, _)| still != *subject));
        mended.for_each(|subject| blockers.clear(subject));
        ailing.iter().for_each(|(subject, cause)| blockers.set(subject, cause));
        self.reporting.ailing = ailing.into_iter().map(|(subject, _)| subject).collect();
    }

    fn log_ties(&mut self) {
        let (ties, now_ms) = (self.services.metrics.ties.get(), self.services.clock.now_ms());
        let (logged, logged_ms) = self.reporting.ties;
        if ties > logged && now_ms - logged_ms >= TIES_LOG_GAP_MS {
            self.reporting.ties = (ties, now_ms);
            tracing::warn!(
                "{} records had the timestamp of their key's latest in another partition, so their order is a guess; \
                set `[source] version` to a field that orders them",
                ties - logged
            );
        }
    }

    fn name_oldest(&mut self, ctx: &mut Context<Self>) {
        let oldest = self.session.as_mut().and_then(|session| session.oldest());
        let admitted_ms =
            oldest.as_ref().map(|(.., since)| self.services.clock.now_ms() - since.elapsed().as_millis() as i64);
        self.services.snapshot.lock().unfinished_since_ms =
            admitted_ms.into_iter().chain(self.reporting.unread_since_ms).min();
        let slow = oldest.filter(|(.., since)| since.elapsed() >= SLOW_RECORD).zip(self.session.as_mut());
        let Some(((entry, key, since), session)) = slow else { return self.services.blockers.clear(OLDEST) };
        let limit = if !session.has_budget() {
            ", and the budget in [limits] is full"
        } else if session.stalled.is_some() {
            ", and every key that [limits] allows is busy"
        } else {
            ""
        };
        let (reply, explanation) = oneshot::channel();
        session.routes.tell(&key, None, KeyCommand::Explain(reply));
        session.routes.send();
        let blockers = self.services.blockers.clone();
        let describe = async move {
            let waiting_for =
                explanation.await.map_or(Some("its state, from Redis".into()), |explanation| explanation.waiting_for);
            let source_offset = entry
                .source_offset
                .map_or("a repair".into(), |(partition, offset)| format!("partition {partition}, offset {offset}"));
            let key = key.public().map_or(String::new(), |key| format!(" (key `{key}`)"));
            let waiting_for = waiting_for.as_deref().unwrap_or("the sinks or Redis");
            blockers.replace(OLDEST, format!("{source_offset}{key} waits for {waiting_for}{limit}"), since);
        };
        ctx.spawn(describe.into_actor(self));
    }
}
