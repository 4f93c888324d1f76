//! Listing the keys that have a state, from one primary after another.
//!
//! A cursor is `SERVERS-PRIMARY-POSITION`. Redis's own cursor means nothing to another process, and keys move with
//! their slots, so a scan starts again when `SERVERS`, a hash of the processes and their slots, has changed.

use std::collections::{BTreeMap, BTreeSet};

use redis::cluster_routing::Slot;
use redis::{Value, cmd, from_redis_value_ref};
use sluicebox_actors::port::{KeyName, PortResult};
use xxhash_rust::xxh3::xxh3_64;

use super::inspect::primaries;
use super::layout::Layout;
use super::link::Link;

/// Most of a database's keys may be others', so a page takes up to this many SCANs.
const ROUNDS: usize = 16;
const MAX_COUNT: usize = 10_000;

pub async fn scan(
    link: &Link,
    layout: &Layout,
    cursor: &str,
    prefix: &str,
    count: usize,
) -> PortResult<(Vec<KeyName>, String)> {
    let (servers, slots) = servers(link).await?;
    let resumed = cursor.strip_prefix(&servers).and_then(|rest| {
        let (primary, position) = rest.strip_prefix('-')?.split_once('-')?;
        Some((primary.parse::<usize>().ok()?, position.parse::<u64>().ok()?))
    });
    let (mut primary, mut position) = resumed.unwrap_or_default();
    let head_prefix = layout.head_prefix();
    let pattern = format!("{}*}}", escape(&format!("{head_prefix}{prefix}")));
    let mut keys = Vec::new();
    for _ in 0..ROUNDS {
        let Some(slot) = slots.get(primary) else { break };
        let mut command = cmd("SCAN");
        command.arg(position).arg("MATCH").arg(&pattern).arg("COUNT").arg(count.clamp(1, MAX_COUNT));
        let (next, names): (u64, Vec<Vec<u8>>) = link.query_at(&command, *slot).await?;
        let key =
            |name: &Vec<u8>| str::from_utf8(name).ok()?.strip_prefix(&head_prefix)?.strip_suffix('}').map(Into::into);
        keys.extend(names.iter().filter_map(key));
        primary += usize::from(next == 0);
        position = next;
        if keys.len() >= count {
            break;
        }
    }
    Ok((keys, if primary < slots.len() { format!("{servers}-{primary}-{position}") } else { String::new() }))
}

/// The cursor's `SERVERS`, and a slot of each primary.
async fn servers(link: &Link) -> PortResult<(String, Vec<Option<Slot>>)> {
    let mut processes = BTreeSet::new();
    // Behind a sharding proxy, INFO may come from any shard.
    if link.is_cluster() || !link.is_sharded() {
        let infos = primaries(link, Some("server")).await?.unwrap_or_default();
        processes.extend(infos.iter().filter_map(|info| info.get::<String>("run_id")));
    }
    let (mut owners, mut slots) = (BTreeMap::new(), vec![None]);
    if link.is_cluster() {
        let ranges: Vec<Vec<Value>> = link.query(cmd("CLUSTER").arg("SLOTS")).await?;
        owners.extend(ranges.iter().filter_map(|range| {
            let [first, last, primary, ..] = &range[..] else { return None };
            let slots = (from_redis_value_ref::<u16>(first).ok()?, from_redis_value_ref::<u16>(last).ok()?);
            Some((slots, from_redis_value_ref::<String>(primary.as_sequence()?.get(2)?).ok()?))
        }));
        let mut seen = BTreeSet::new();
        slots = owners.iter().filter(|(_, id)| seen.insert(*id)).map(|((first, _), _)| Slot::new(*first)).collect();
    }
    Ok((format!("{:x}", xxh3_64(format!("{processes:?}{owners:?}").as_bytes())), slots))
}

/// A pattern that matches only this text.
fn escape(text: &str) -> String {
    text.chars().flat_map(|letter| r"\*?[]".contains(letter).then_some('\\').into_iter().chain([letter])).collect()
}
