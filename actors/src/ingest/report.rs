//! What Ingest tells `/status` and the log.

use std::time::Duration;

use actix::prelude::*;
use tokio::sync::oneshot;

use super::Ingest;
use crate::flow::gate::Gate;
use crate::key::Inspect;
use crate::key::shard::ShardCommand;
use crate::port::{OffsetSpec, SourceKind};
use crate::view::PartitionStatus;

/// A record that has been unfinished for this long is named.
const SLOW_RECORD: Duration = Duration::from_secs(2);
const OLDEST: &str = "oldest record";

impl Ingest {
    /// The figures that change with every batch.
    pub(super) fn publish(&self) {
        let status = &mut self.core.snapshot.lock().status;
        status.in_flight = self.session.as_ref().map_or(0, |session| session.in_flight.records() as u64);
        status.keys = self.session.as_ref().map_or(0, |session| session.routes.keys() as u64);
        status.dead_letters = self.dead_letters;
    }

    pub(super) fn publish_partitions(&self) {
        let positions = self.session.iter().flat_map(|session| &session.positions);
        let describe = positions.map(|(&partition, position)| PartitionStatus {
            partition,
            offset: position.offset(),
            lag: self.ends.get(&partition).map(|end| (end - position.offset()).max(0)),
            skipped: position.skipped.iter().map(|range| (range.start, range.end)).collect(),
        });
        self.core.snapshot.lock().status.partitions = describe.collect();
    }

    /// Once a second.
    pub(super) fn report(&mut self, ctx: &mut Context<Self>) {
        let (core, limits) = (self.core.clone(), &self.core.settings.limits);
        let blockers = &core.blockers;
        let (sum, count) = std::mem::take(&mut self.freshness);
        if count > 0 {
            core.snapshot.lock().status.freshness_seconds = Some(sum / count as f64);
        }

        let is_closed = matches!(self.gate, Some(Gate::Waiting | Gate::Paused));
        blockers.update(
            "gate",
            self.gate.filter(|_| is_closed).map(|gate| format!("{gate}, so records stay in the source")),
        );
        let is_full = self.dead_letters >= limits.max_dead_letters;
        let full = || {
            format!("{} reach limits.max_dead_letters, so intake pauses: redrive or discard them", self.dead_letters)
        };
        blockers.update("dead letters", is_full.then(full));
        blockers.update("expressions", self.ruleset.as_ref().and_then(|ruleset| ruleset.breaker.complaint()));
        for endpoint in &core.endpoints {
            blockers.update(&format!("endpoint {}", endpoint.name), endpoint.pace.complaint());
        }
        let is_busy = self.session.as_ref().is_some_and(|session| session.in_flight.records() > 0);
        let calls = self.ruleset.iter().flat_map(|ruleset| &ruleset.calls).filter(|_| is_busy);
        let ailing: Vec<_> =
            calls.filter_map(|live| Some((format!("call {}", live.call.name), live.breaker.complaint()?))).collect();
        self.ailing
            .iter()
            .filter(|subject| ailing.iter().all(|(still, _)| still != *subject))
            .for_each(|subject| blockers.clear(subject));
        ailing.iter().for_each(|(subject, cause)| blockers.set(subject, cause));
        self.ailing = ailing.into_iter().map(|(subject, _)| subject).collect();

        self.name_oldest(ctx);
        blockers.log();
        if !self.is_locating && self.session.is_some() && core.source.kind() == SourceKind::Log {
            self.is_locating = true;
            ctx.spawn(async move { core.source.locate(OffsetSpec::Latest).await }.into_actor(self).map(
                |ends, ingest, _| {
                    (ingest.is_locating, ingest.ends) = (false, ends.unwrap_or_default());
                    ingest.publish_partitions();
                },
            ));
        }
    }

    fn name_oldest(&mut self, ctx: &mut Context<Self>) {
        let oldest = self.session.as_mut().and_then(|session| {
            let limit = match () {
                () if !session.has_budget() => ", and the budget in [limits] is full",
                () if session.is_short_of_keys() => ", and every key that [limits] allows is busy",
                () => "",
            };
            Some((session.oldest().filter(|(.., since)| since.elapsed() >= SLOW_RECORD)?, limit))
        });
        let Some(((entry, key, since), limit)) = oldest else { return self.core.blockers.clear(OLDEST) };
        let inquiry = key.as_ref().zip(self.session.as_mut()).map(|(key, session)| {
            let (reply, inspection) = oneshot::channel();
            session.routes.tell(key, |slot| ShardCommand::Inspect { slot, inspect: Inspect(reply) });
            inspection
        });
        let blockers = self.core.blockers.clone();
        let describe = async move {
            let waiting_for = match inquiry {
                Some(inquiry) => inquiry.await.ok().and_then(|inspection| inspection.waiting_for),
                None => Some("its calls, the sinks or Redis".into()),
            };
            let place = entry
                .place
                .map_or("a repair".into(), |(partition, offset)| format!("partition {partition}, offset {offset}"));
            let key = key.map_or(String::new(), |key| format!(" (key `{key}`)"));
            let waiting_for = waiting_for.as_deref().unwrap_or("the sinks or Redis");
            blockers.replace(OLDEST, format!("{place}{key} waits for {waiting_for}{limit}"), since);
        };
        ctx.spawn(describe.into_actor(self));
    }
}
