//! Taking partitions in the store, and finding where to read them from. Replays move positions the same way.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::sleep;

use crate::flow::position::{OffsetReset, Position};
use crate::port::{
    Committed, Epoch, Fence, Offset, OffsetSpec, Offsets, Partition, PortResult, SourceKind, Transaction, Unavailable,
};
use crate::services::Services;
use crate::status::view::Role;
use crate::writer::PartitionOwnership;

/// A standby takes over this long after the leader was last heard from.
pub const LEASE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(200);
const EMPTIED: &str = "Redis was emptied: this pipeline has run before, and Redis has no position. \
    POST /replay with {\"from\": \"earliest\"} to rebuild it, or {\"from\": \"committed\"} to go on without the past";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replay {
    From(OffsetSpec),
    /// The ranges that were skipped while the gate was `DISABLED`.
    Skipped,
}

type Stored = BTreeMap<Partition, (Epoch, Option<Position>)>;

/// Waits until this instance may work on `partitions`.
/// `has_run` says that it has owned partitions before.
pub async fn take(services: &Services, topic_id: u64, partitions: &[Partition], has_run: bool) -> PartitionOwnership {
    loop {
        let attempt =
            services.blockers.persist("partitions", || try_take(services, topic_id, partitions, has_run)).await;
        {
            let mut snapshot = services.snapshot.lock();
            snapshot.halted = matches!(attempt, Err(Obstacle::Emptied)).then_some(EMPTIED);
            services.blockers.update("position", snapshot.halted.map(Into::into));
            match attempt {
                Ok(taken) => return taken,
                Err(Obstacle::Leader) => snapshot.status.role = Role::Standby,
                Err(Obstacle::Emptied) => snapshot.status.role = Role::Active,
                Err(Obstacle::Race) => {}
            }
        }
        sleep(RETRY).await;
    }
}

enum Obstacle {
    Leader,
    Emptied,
    Race,
}

async fn try_take(
    services: &Services,
    topic_id: u64,
    partitions: &[Partition],
    has_run: bool,
) -> PortResult<Result<PartitionOwnership, Obstacle>> {
    let Services { store, source, .. } = services;
    if services.needs_lease() && !store.lease(services.instance, LEASE).await? {
        return Ok(Err(Obstacle::Leader));
    }
    let mut ownership =
        PartitionOwnership { stores_positions: source.kind() == SourceKind::Log, ..PartitionOwnership::default() };
    ownership.positions =
        partitions.iter().map(|&partition| (partition, Position::starting_at(topic_id, Offset::FIRST))).collect();
    if !ownership.stores_positions {
        // Instances that share a queue fence no partition: each key's own version keeps them apart.
        let transaction = seize(if services.needs_lease() { partitions } else { &[] });
        ownership.fence = services.needs_lease().then_some(transaction.epoch);
        return Ok(applied(store.commit(&transaction).await?).map(|()| ownership));
    }

    let stored = store.positions().await?;
    if stored.values().all(|(_, position)| position.is_none()) {
        // The group gets its first offsets a second after the start, and starting anew could pass records over.
        let would_skip = has_run && services.settings.start != OffsetSpec::Earliest;
        if would_skip || !source.locate(OffsetSpec::Committed).await?.is_empty() {
            // Unless another instance has just begun, and mirrored its start.
            let is_empty = store.positions().await?.values().all(|(_, position)| position.is_none());
            return Ok(Err(if is_empty { Obstacle::Emptied } else { Obstacle::Race }));
        }
        // `start` is settled for all partitions at once. One that appears later is read from its beginning.
        let starts = source.locate(services.settings.start).await?;
        let seeds = starts.into_iter().map(|(partition, start)| (partition, Position::starting_at(topic_id, start)));
        if let Err(race) = applied(store.commit(&replace(&stored, seeds)).await?) {
            return Ok(Err(race));
        }
    }

    // From here on no former owner can move these positions.
    let seized = seize(partitions);
    store.commit(&seized).await?;
    let mut stored = store.positions().await?;
    let earliest = source.locate(OffsetSpec::Earliest).await?;
    let mut latest = source.locate(OffsetSpec::Latest).await?;
    let ours = || {
        let positions =
            partitions.iter().filter_map(|partition| Some((*partition, stored.get(partition)?.1.as_ref()?)));
        positions.filter(|(_, position)| position.topic_id == topic_id)
    };
    // A log that was cut and has grown again is trusted only up to the cut.
    let read = ours().filter_map(|(partition, position)| Some((partition, (position.end(), position.leader_epoch?))));
    latest.extend(source.truncations(read.collect()).await?);
    if !has_run {
        warn_if_behind(ours(), &source.locate(OffsetSpec::Committed).await?);
    }
    if stored.values().all(|(_, position)| position.is_none()) {
        return Ok(Err(Obstacle::Race));
    }
    let mut resets = Vec::new();
    for (&partition, position) in &mut ownership.positions {
        let held = earliest.get(&partition).zip(latest.get(&partition)).map(|(&from, &to)| from..to);
        let held = held.ok_or_else(|| Unavailable(format!("the topic has no partition {partition}")))?;
        let (fence, found) = stored.entry(partition).or_default();
        *position = found.take().unwrap_or_else(|| Position::starting_at(topic_id, held.start));
        *fence = seized.epoch;
        resets.extend(position.reconcile(topic_id, held).map(|reset| (partition, reset)));
    }
    let transaction = replace(&stored, ownership.positions.clone());
    ownership.fence = Some(transaction.epoch);
    let taken = applied(store.commit(&transaction).await?);
    resets.into_iter().filter(|_| taken.is_ok()).for_each(|(partition, reset)| report(services, partition, reset));
    Ok(taken.map(|()| ownership))
}

/// The consumer group's offsets follow those in the store, so they are ahead only if the store has gone back in time.
fn warn_if_behind<'a>(mut positions: impl Iterator<Item = (Partition, &'a Position)>, committed: &Offsets) {
    let is_behind = |(partition, position): &(Partition, &Position)| {
        committed.get(partition).is_some_and(|&offset| offset > position.end().max(position.replay_end))
    };
    if let Some((partition, position)) = positions.find(is_behind) {
        tracing::warn!(
            "Redis has gone back in time: partition {partition} is at offset {} there, and was at {}. The records are read \
            again",
            position.offset(),
            committed[&partition]
        );
    }
}

fn applied(committed: Committed) -> Result<(), Obstacle> {
    if matches!(committed, Committed::Applied { .. }) { Ok(()) } else { Err(Obstacle::Race) }
}

/// Takes partitions from whoever holds them.
fn seize(partitions: &[Partition]) -> Transaction {
    let fences = partitions.iter().map(|&partition| Fence { partition, expected: None, position: None });
    Transaction { epoch: Epoch::fresh(), fences: fences.collect(), ..Transaction::default() }
}

/// Stores positions, if their fences still are as in `stored`.
fn replace(stored: &Stored, positions: impl IntoIterator<Item = (Partition, Position)>) -> Transaction {
    let fence = |(partition, position)| {
        let expected = stored.get(&partition).map_or(Epoch::ABSENT, |(fence, _)| *fence);
        Fence { partition, expected: Some(expected), position: Some(position) }
    };
    Transaction { epoch: Epoch::fresh(), fences: positions.into_iter().map(fence).collect(), ..Transaction::default() }
}

fn report(services: &Services, partition: Partition, reset: OffsetReset) {
    match reset {
        OffsetReset::Recreated => {
            tracing::warn!("partition {partition}: the topic is a new one, and is read from its start")
        }
        OffsetReset::Truncated { from, to } => {
            tracing::warn!("partition {partition} lost its tail: offset {from} went back to {to}")
        }
        OffsetReset::Expired { offsets, lost } => {
            services.metrics.expired_offsets.inc_by(lost);
            tracing::warn!(
                "partition {partition}: a gap: retention removed {lost} unread offsets from {} to {}",
                offsets.start,
                offsets.end
            );
        }
    }
}

/// Moves every partition's position back, from any instance. The owners find themselves fenced, and read from there.
pub async fn replay(services: &Services, topic_id: u64, from: Replay) -> PortResult<()> {
    let Services { store, source, .. } = services;
    let earliest = source.locate(OffsetSpec::Earliest).await?;
    let starts = match from {
        Replay::From(spec) => source.locate(spec).await?,
        Replay::Skipped => Offsets::new(),
    };
    // Each round stops the owners, and they are slower to come back than this is to finish.
    for _ in 0..10 {
        store.commit(&seize(&earliest.keys().copied().collect::<Vec<_>>())).await?;
        let stored = store.positions().await?;
        let rewind = |(&partition, &first): (&Partition, &Offset)| {
            let start = starts.get(&partition).map(|&start| start.max(first));
            let position = match (stored.get(&partition).and_then(|(_, position)| position.clone()), from) {
                (None, Replay::Skipped) => return None,
                (None, Replay::From(_)) => Position::starting_at(topic_id, start.unwrap_or(first)),
                (Some(mut position), _) => {
                    match from {
                        Replay::Skipped => position.replay_skipped(),
                        Replay::From(_) => position.replay_from(start.unwrap_or(position.offset())),
                    }
                    position
                }
            };
            Some((partition, position))
        };
        if applied(store.commit(&replace(&stored, earliest.iter().filter_map(rewind))).await?).is_ok() {
            return Ok(());
        }
    }
    Err(Unavailable("the partitions keep changing hands; try again".into()))
}
