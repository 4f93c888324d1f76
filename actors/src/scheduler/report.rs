//! What the Scheduler tells the keys, `/status` and the log about all that is pending.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;

use crate::port::{IndexGroup, IndexRange, Partition, PortResult, Summary};
use crate::services::Services;
use crate::state::index::{EntryKind, Group, Lane, SIZE_GROUP, parse_member, size_of};
use crate::status::view::{PendingGroup, PendingStatus};

/// From this share of Redis's `maxmemory` on, no more records become pending.
const MAX_MEMORY_USED: f64 = 0.8;
/// How many keys and calls a blocker names.
const NAMED: usize = 3;

/// When the oldest pending change was published, in Unix milliseconds.
pub(super) fn oldest_ms(summary: &Summary) -> Option<i64> {
    let since = summary.groups.iter().filter(|group| matches!(Group::parse(&group.name), Some(Group::Since(_))));
    since.filter_map(|group| Some(parse_member(&group.first)?.0)).min()
}

fn pending(summary: &Summary) -> PendingStatus {
    let mut lanes = BTreeMap::<Lane, Vec<(Partition, &IndexGroup)>>::new();
    for group in &summary.groups {
        if let Some(Group::Due(partition, lane)) = Group::parse(&group.name)
            && lane.cause.entry_kind() == EntryKind::Pending
        {
            lanes.entry(lane).or_default().push((partition, group));
        }
    }
    let describe = |(lane, partitions): (Lane, Vec<(Partition, &IndexGroup)>)| {
        let first =
            partitions.iter().filter_map(|(partition, group)| Some((parse_member(&group.first)?, *partition))).min();
        PendingGroup {
            call: lane.call.into(),
            cause: lane.cause.as_str(),
            keys: partitions.iter().map(|(_, group)| group.count).sum(),
            first_partition: first.as_ref().map(|(_, partition)| *partition),
            first_key: first.and_then(|((_, key), _)| key.public().map(ToString::to_string)),
        }
    };
    let mut groups: Vec<_> = lanes.into_iter().map(describe).collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.keys));
    PendingStatus { keys: groups.iter().map(|group| group.keys).sum(), bytes: summary.pending_bytes, groups }
}

pub(super) async fn publish(services: &Services, summary: &Summary) -> PortResult<()> {
    let (pending, is_store_full) = (pending(summary), summary.memory_used >= MAX_MEMORY_USED);
    services.pending.stored.set(summary.pending_bytes as usize);
    services.pending.is_store_full.store(is_store_full, Relaxed);
    let waiting =
        pending.groups.iter().take(NAMED).map(|group| format!("{} for `{}` ({})", group.keys, group.call, group.cause));
    let waiting = waiting.collect::<Vec<_>>().join(", ");
    let has_waiting_records = {
        let mut snapshot = services.snapshot.lock();
        snapshot.pending_since_ms = oldest_ms(summary);
        (snapshot.status.pending, snapshot.status.dead_letters) = (pending, summary.dead_letters);
        snapshot.status.in_flight > 0
    };
    if !services.pending.is_full() || (waiting.is_empty() && !has_waiting_records) {
        services.blockers.clear("pending");
        return Ok(());
    }
    let largest = services.store.index(&[IndexRange::group(SIZE_GROUP, NAMED)]).await?.concat();
    let largest = largest.iter().filter_map(|member| parse_member(member));
    let largest: Vec<_> = largest.map(|(order, key)| format!("`{key}` ({})", ByteSize(size_of(order)))).collect();
    let limit = if is_store_full { "Redis uses 80% of its maxmemory" } else { "limits.max_pending is reached" };
    let cause = format!(
        "{limit}, so records that wait stay in memory. Keys that wait: {waiting}. The largest: {}",
        largest.join(", ")
    );
    services.blockers.set("pending", cause);
    Ok(())
}
