//! Reading the due keys out of the index, oldest first.
//!
//! A key stays in the index until its commit has landed, long after it was woken. So each group has a cursor, which goes
//! on past such keys, and starts over now and then for those that were added behind it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::Orders;
use super::plan::{Pool, Throughput, route};
use crate::flow::health::Condition;
use crate::key::directory::Directory;
use crate::port::{IndexRange, KeyName, Partition, PortResult, Summary};
use crate::services::Services;
use crate::state::Wait;
use crate::state::index::{Cause, Group, Lane, parse_member};
use crate::state::job::LONGEST_GAP_MS;

const START_OVER_AFTER: Duration = Duration::from_millis(500);
/// How many keys at work one read expects to pass over, and how many reads a round makes at most.
const SLACK: usize = 256;
const READS: usize = 8;
/// How many keys that need no endpoint are woken at once.
const FREE_ROOM: usize = 2000;

pub(super) struct Lanes {
    directory: Arc<Directory>,
    /// By endpoint.
    throughputs: Vec<Throughput>,
    session: u64,
    /// How many rounds in a row have woken a backfill's keys, and left the endpoints idle. Each doubles its share.
    idle_rounds: u32,
    /// By group.
    cursors: BTreeMap<String, Cursor>,
}

struct Cursor {
    /// The last member that it has passed.
    after: Option<String>,
    began: Instant,
    /// It has passed all that was due.
    is_at_end: bool,
    /// The latest recovery that it has seen, and whether it is still taking the keys that this made due early.
    recovered_ms: i64,
    is_sweeping: bool,
}

/// A group that has keys to wake.
struct Reading {
    name: String,
    partition: Partition,
    lane: Lane,
    /// The order of its first key, and the highest that may be woken.
    first: i64,
    horizon: i64,
}

type DueKey = (KeyName, Partition, Wait);

impl Lanes {
    pub fn new(directory: Arc<Directory>, endpoints: usize) -> Self {
        let throughputs = std::iter::repeat_with(Throughput::new).take(endpoints).collect();
        Self { directory, throughputs, session: 0, idle_rounds: 0, cursors: BTreeMap::new() }
    }

    /// The keys to wake now, and the Unix millisecond when there may be more.
    pub async fn take_due(
        &mut self,
        services: &Services,
        orders: &Orders,
        summary: &Summary,
        is_backfilling: bool,
    ) -> PortResult<(Vec<DueKey>, i64)> {
        if std::mem::replace(&mut self.session, orders.session) != orders.session {
            self.cursors.clear();
        }
        let (ruleset, mut keys) = (&*orders.ruleset, Vec::new());
        let update = |(index, throughput): (usize, &mut Throughput)| throughput.update(index, ruleset, services);
        let mut rooms: Vec<usize> = self.throughputs.iter_mut().enumerate().map(update).collect();
        let mut backlogs = vec![false; rooms.len()];
        let (pools, next_ms) = self.readings(services, orders, summary);
        if !is_backfilling || !self.is_backfill_idle(services) {
            self.idle_rounds = 0;
        }
        for (pool, mut readings) in pools {
            let spare = |endpoint: usize| if backlogs[endpoint] { 0 } else { rooms[endpoint] };
            let room = match pool {
                Pool::Free => FREE_ROOM.saturating_sub(services.waking.get()),
                Pool::Live(endpoint) => rooms[endpoint],
                Pool::Background(endpoint) => spare(endpoint),
                Pool::Backfill if !is_backfilling => 0,
                // A backfill would turn every key that needs a call which is down into a pending one.
                Pool::Backfill => (ruleset.calls.iter().filter(|live| !live.call.is_fallback))
                    .map(|live| match live.breaker.condition() {
                        Condition::Up if !services.endpoints[live.endpoint].rate.is_held() => spare(live.endpoint),
                        Condition::Up => 0,
                        Condition::Down | Condition::Broken => {
                            live.breaker.is_probe_due(false, services.clock.now_ms()).into()
                        }
                    })
                    .map(|room| (room << self.idle_rounds).min(room.max(FREE_ROOM / 4)))
                    .min()
                    .unwrap_or(FREE_ROOM.saturating_sub(services.waking.get())),
                Pool::Probe(..) => 1,
            };
            readings.sort_by_key(|reading| reading.first);
            let taken = self.read(services, &readings, room, &mut keys).await?;
            if pool == Pool::Backfill && taken > 0 {
                self.idle_rounds = (self.idle_rounds + 1).min(10);
            }
            if let Pool::Live(endpoint) | Pool::Background(endpoint) = pool {
                rooms[endpoint] -= taken;
            }
            if let Pool::Live(endpoint) = pool {
                let is_left =
                    |reading: &Reading| reading.lane.cause != Cause::Answer && !self.cursors[&reading.name].is_at_end;
                backlogs[endpoint] = readings.iter().any(is_left);
            }
        }
        for (endpoint, is_left) in services.endpoints.iter().zip(backlogs) {
            if is_left || !endpoint.load.exceeds(1) {
                endpoint.load.has_backlog.store(is_left, Relaxed);
            }
        }
        Ok((keys, next_ms))
    }

    /// Whether no request waits anywhere, as when the backfill's keys need few calls.
    fn is_backfill_idle(&self, services: &Services) -> bool {
        services.waking.get() == 0 && services.endpoints.iter().all(|endpoint| endpoint.limiter.load().0 == 0)
    }

    /// The groups that have keys to wake, by pool, and when the next of the others may.
    fn readings(
        &mut self,
        services: &Services,
        orders: &Orders,
        summary: &Summary,
    ) -> (BTreeMap<Pool, Vec<Reading>>, i64) {
        let (now_ms, mut next_ms, mut pools) = (services.clock.now_ms(), i64::MAX, BTreeMap::<_, Vec<_>>::new());
        for group in &summary.groups {
            let Some(Group::Due(partition, lane)) = Group::parse(&group.name) else { continue };
            let Some((first, _)) = parse_member(&group.first).filter(|_| orders.owns(partition)) else { continue };
            let Some(route) = route(&lane, &orders.ruleset, services, now_ms) else {
                // A probe's turn, or the end of a hold, comes unannounced.
                next_ms = next_ms.min(now_ms + 100);
                continue;
            };
            let cursor = self.cursors.entry(group.name.clone()).or_insert_with(|| Cursor::new(0));
            let recovered_ms = route.recovered_ms.max(orders.opened_ms);
            if recovered_ms > cursor.recovered_ms {
                *cursor = Cursor { is_sweeping: true, ..Cursor::new(recovered_ms) };
            } else if !cursor.is_sweeping && cursor.began.elapsed() >= START_OVER_AFTER {
                *cursor = Cursor::new(recovered_ms);
            }
            let is_early = cursor.is_sweeping && !matches!(route.pool, Pool::Probe(..));
            let horizon = match lane.cause {
                _ if route.ignores_time => i64::MAX,
                Cause::Retry | Cause::Rules | Cause::Background if is_early => recovered_ms + LONGEST_GAP_MS,
                // New rules may have another debounce, or none.
                Cause::Debounce if is_early && orders.ruleset.since_ms > orders.opened_ms => i64::MAX,
                _ => now_ms,
            };
            if first > horizon.max(now_ms) {
                (cursor.is_sweeping, next_ms) = (false, next_ms.min(first));
                continue;
            }
            next_ms = now_ms;
            let reading = Reading { name: group.name.clone(), partition, lane, first, horizon: horizon.max(now_ms) };
            pools.entry(route.pool).or_default().push(reading);
        }
        (pools, next_ms)
    }

    /// Adds up to `room` keys that are not at work, in equal shares from each group. Returns how many.
    async fn read(
        &mut self,
        services: &Services,
        readings: &[Reading],
        room: usize,
        keys: &mut Vec<DueKey>,
    ) -> PortResult<usize> {
        let (mut open, mut left): (Vec<&Reading>, _) = (readings.iter().collect(), room);
        for _ in 0..READS {
            if left == 0 || open.is_empty() {
                break;
            }
            let later = open.split_off(left.min(open.len()));
            let share = left / open.len();
            let slack = SLACK.div_ceil(open.len()).max(share);
            let range = |reading: &&Reading| {
                let range = IndexRange::up_to(&reading.name, reading.horizon, share + slack);
                IndexRange { after: self.cursors[&reading.name].after.clone().unwrap_or(range.after), ..range }
            };
            let found = services.store.index(&open.iter().map(range).collect::<Vec<_>>()).await?;
            for (reading, members) in open.iter().zip(found) {
                let Some(cursor) = self.cursors.get_mut(&reading.name) else { continue };
                let (is_last_page, mut members, full) =
                    (members.len() < share + slack, members.into_iter(), keys.len() + share);
                while keys.len() < full
                    && let Some(member) = members.next()
                {
                    let is_idle =
                        |(_, key): &(i64, KeyName)| self.directory.get(key).is_none_or(|route| !route.is_active());
                    // A timer must reach a key that never rests, too.
                    let due =
                        parse_member(&member).filter(|due| matches!(reading.lane.cause, Cause::Expiry) || is_idle(due));
                    keys.extend(
                        due.map(|(due_ms, key)| (key, reading.partition, Wait { lane: reading.lane.clone(), due_ms })),
                    );
                    cursor.after = Some(member);
                }
                left -= share - (full - keys.len());
                cursor.is_at_end = is_last_page && members.len() == 0;
                cursor.is_sweeping &= !cursor.is_at_end;
            }
            open.retain(|reading| !self.cursors[&reading.name].is_at_end);
            open.splice(..0, later);
        }
        Ok(room - left)
    }
}

impl Cursor {
    fn new(recovered_ms: i64) -> Self {
        Self { after: None, began: Instant::now(), is_at_end: false, recovered_ms, is_sweeping: false }
    }
}
