//! Taking partitions in the store, and finding where to read them from. Replays move positions the same way.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::sleep;

use crate::flow::position::{OffsetReset, Position};
use crate::pipeline::{Core, Replay};
use crate::port::{
    Committed, Fence, OffsetSpec, Offsets, Partition, PortResult, SourceKind, Token, Transaction, Unavailable,
};
use crate::view::Role;
use crate::writer::PartitionOwnership;

/// A standby takes over this long after the leader was last heard from.
pub const LEASE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(200);
const EMPTIED: &str = "Redis was emptied: this pipeline has run before, and Redis has no position. \
    POST /replay with {\"from\": \"earliest\"} to rebuild it, or {\"from\": \"committed\"} to go on without the past";

type Stored = BTreeMap<Partition, (Token, Option<Position>)>;

/// Waits until this instance may work on `partitions`. Returns its claim, and the count of dead letters.
/// `has_run` says that it has held a claim before.
pub async fn take(core: &Core, topic_id: u64, partitions: &[Partition], has_run: bool) -> (PartitionOwnership, u64) {
    loop {
        let attempt = core.blockers.persist("partitions", || try_take(core, topic_id, partitions, has_run)).await;
        {
            let mut snapshot = core.snapshot.lock();
            snapshot.halted = matches!(attempt, Err(Obstacle::Emptied)).then_some(EMPTIED);
            core.blockers.update("position", snapshot.halted.map(Into::into));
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
    core: &Core,
    topic_id: u64,
    partitions: &[Partition],
    has_run: bool,
) -> PortResult<Result<(PartitionOwnership, u64), Obstacle>> {
    let Core { store, source, .. } = core;
    if core.needs_lease() && !store.lease(core.instance, LEASE).await? {
        return Ok(Err(Obstacle::Leader));
    }
    let mut claim =
        PartitionOwnership { stores_positions: source.kind() == SourceKind::Log, ..PartitionOwnership::default() };
    claim.positions = partitions.iter().map(|&partition| (partition, Position::starting_at(topic_id, 0))).collect();
    if !claim.stores_positions {
        // Instances that share a queue fence no partition: each key's own version keeps them apart.
        let step = seize(if core.needs_lease() { partitions } else { &[] });
        claim.fence = core.needs_lease().then_some(step.token);
        return Ok(applied(store.commit(&step).await?).map(|dead_letters| (claim, dead_letters)));
    }

    let stored = store.positions().await?;
    if stored.values().all(|(_, position)| position.is_none()) {
        // The group gets its first offsets a second after the start, and starting anew could pass records over.
        let would_skip = has_run && core.settings.start != OffsetSpec::Earliest;
        if would_skip || !source.locate(OffsetSpec::Committed).await?.is_empty() {
            // Unless another instance has just begun, and mirrored its start.
            let is_empty = store.positions().await?.values().all(|(_, position)| position.is_none());
            return Ok(Err(if is_empty { Obstacle::Emptied } else { Obstacle::Race }));
        }
        // `start` is settled for all partitions at once. One that appears later is read from its beginning.
        let starts = source.locate(core.settings.start).await?;
        let seeds = starts.into_iter().map(|(partition, start)| (partition, Position::starting_at(topic_id, start)));
        if let Err(race) = applied(store.commit(&replace(&stored, seeds)).await?) {
            return Ok(Err(race));
        }
    }

    // From here on no former owner can move these positions.
    let seized = seize(partitions);
    store.commit(&seized).await?;
    let mut stored = store.positions().await?;
    let (earliest, latest) = (source.locate(OffsetSpec::Earliest).await?, source.locate(OffsetSpec::Latest).await?);
    if stored.values().all(|(_, position)| position.is_none()) {
        return Ok(Err(Obstacle::Race));
    }
    let mut resets = Vec::new();
    for (&partition, position) in &mut claim.positions {
        let held = earliest.get(&partition).zip(latest.get(&partition)).map(|(&from, &to)| from..to);
        let held = held.ok_or_else(|| Unavailable(format!("the topic has no partition {partition}")))?;
        let (fence, found) = stored.entry(partition).or_default();
        *position = found.take().unwrap_or_else(|| Position::starting_at(topic_id, held.start));
        *fence = seized.token;
        resets.extend(position.reconcile(topic_id, held).map(|reset| (partition, reset)));
    }
    let step = replace(&stored, claim.positions.clone());
    claim.fence = Some(step.token);
    let taken = applied(store.commit(&step).await?);
    resets.into_iter().filter(|_| taken.is_ok()).for_each(|(partition, reset)| report(core, partition, reset));
    Ok(taken.map(|dead_letters| (claim, dead_letters)))
}

fn applied(committed: Committed) -> Result<u64, Obstacle> {
    if let Committed::Applied { dead_letters } = committed { Ok(dead_letters) } else { Err(Obstacle::Race) }
}

/// Takes partitions from whoever holds them.
fn seize(partitions: &[Partition]) -> Transaction {
    let fences = partitions.iter().map(|&partition| Fence { partition, expected: None, position: None });
    Transaction { token: Token::fresh(), fences: fences.collect(), ..Transaction::default() }
}

/// Stores positions, if their fences still are as in `stored`.
fn replace(stored: &Stored, positions: impl IntoIterator<Item = (Partition, Position)>) -> Transaction {
    let fence = |(partition, position)| {
        let expected = stored.get(&partition).map_or(Token::ABSENT, |(fence, _)| *fence);
        Fence { partition, expected: Some(expected), position: Some(position) }
    };
    Transaction { token: Token::fresh(), fences: positions.into_iter().map(fence).collect(), ..Transaction::default() }
}

fn report(core: &Core, partition: Partition, reset: OffsetReset) {
    match reset {
        OffsetReset::Recreated => {
            tracing::warn!("partition {partition}: the topic is a new one, and is read from its start")
        }
        OffsetReset::Truncated { from, to } => {
            tracing::warn!("partition {partition} lost its tail: offset {from} went back to {to}")
        }
        OffsetReset::Expired { offsets, lost } => {
            core.metrics.expired_offsets.inc_by(lost);
            tracing::warn!("partition {partition}: a gap: retention removed {lost} unread offsets in {offsets:?}");
        }
    }
}

/// Moves every partition's position back, from any instance. The owners find themselves fenced, and read from there.
pub async fn replay(core: &Core, topic_id: u64, from: Replay) -> PortResult<()> {
    let Core { store, source, .. } = core;
    let earliest = source.locate(OffsetSpec::Earliest).await?;
    let starts = match from {
        Replay::From(spec) => source.locate(spec).await?,
        Replay::Skipped => Offsets::new(),
    };
    // Each round stops the owners, and they are slower to come back than this is to finish.
    for _ in 0..10 {
        store.commit(&seize(&earliest.keys().copied().collect::<Vec<_>>())).await?;
        let stored = store.positions().await?;
        let rewind = |(&partition, &first): (&Partition, &i64)| {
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
