//! Each operation of the store, as Redis commands.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::{try_join_all, try_join3};
use parking_lot::Mutex;
use redis::{Cmd, Value, cmd};
use sluicebox_actors::port::{
    Committed, DataType, DeadLetter, DocumentName, Epoch, Grant, IndexGroup, IndexRange, InstanceId, KeyName,
    Partition, PortResult, Position, Store, StoredKey, Summary, Target, Transaction, Version,
};
use sluicebox_actors::rules::spec::Invalid;
use sluicebox_actors::state::index::UNLISTED;
use tokio::time::Instant;

use super::commit::Commit;
use super::layout::{
    LARGEST_COUNT, Layout, PENDING_BYTES, check_format, expiry_ms, fence_field, parse_token, token_text,
};
use super::link::{Link, Links, MAX_ARGUMENTS};
use super::load::{Loader, into_bytes};
use super::{RedisSettings, letter, scan, script};

const SPEND_KEPT: Duration = Duration::from_secs(400 * 24 * 3600);
/// What a reply of users' records or values is taken to hold, for its deadline.
const UNKNOWN_REPLY_BYTES: usize = 4 << 20;

pub struct RedisStore {
    pub(super) links: Links,
    pub(super) layout: Layout,
    pub(super) state_expires: bool,
    /// The share of its memory that the fullest server uses, and when that was asked.
    pub(super) memory_used: Mutex<Option<(Instant, f64)>>,
}

impl RedisStore {
    /// Connects on first use. `name` is the pipeline's, and holds no brace.
    pub fn new(name: &str, settings: &RedisSettings) -> Result<Self, Invalid> {
        let (links, state_expires) = (Links::new(settings)?, settings.state_ttl.is_some());
        Ok(Self { links, layout: Layout::new(name), state_expires, memory_used: Mutex::default() })
    }

    pub(super) async fn hold(&self, lease: &str, holder: InstanceId, ttl: Duration) -> PortResult<bool> {
        let mut command = script::LEASE.on(lease);
        command.arg(token_text(holder.0)).arg(ttl_ms(ttl));
        self.links.get().await?.eval(&script::LEASE, &command).await
    }

    async fn letters(&self, from: &str, to: &str, limit: usize) -> PortResult<Vec<(String, DeadLetter)>> {
        let link = self.links.get().await?;
        let mut range = cmd("XRANGE");
        range.arg(&self.layout.dead).arg(from).arg(to).arg("COUNT").arg(LARGEST_COUNT.min(limit as u64));
        let entries: Option<Vec<Value>> = link.fetch(&range, UNKNOWN_REPLY_BYTES).await?;
        let parse = |entry| letter::parse(redis::from_redis_value(entry).map_err(|error| error.to_string())?);
        entries.into_iter().flatten().map(|entry| parse(entry).map_err(|cause| link.unavailable(cause))).collect()
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn load(&self, keys: &[KeyName], max_bytes: usize) -> PortResult<Vec<StoredKey>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let link = self.links.get().await?;
        Loader { link: &link, layout: &self.layout, max_bytes }.states(keys).await
    }

    async fn load_queues(&self, pages: &[(KeyName, Range<u64>)], max_bytes: usize) -> PortResult<Vec<Vec<Bytes>>> {
        let link = self.links.get().await?;
        Loader { link: &link, layout: &self.layout, max_bytes }.queues(pages).await
    }

    async fn commit(&self, transaction: &Transaction) -> PortResult<Committed> {
        let link = self.links.get().await?;
        Commit { link: &link, layout: &self.layout, transaction, applies: true }.run().await
    }

    async fn check(&self, transaction: &Transaction) -> PortResult<Committed> {
        let link = self.links.get().await?;
        Commit { link: &link, layout: &self.layout, transaction, applies: false }.run().await
    }

    async fn positions(&self) -> PortResult<BTreeMap<Partition, (Epoch, Option<Position>)>> {
        let link = self.links.get().await?;
        let mut fields: HashMap<String, String> = link.query(cmd("HGETALL").arg(&self.layout.checkpoint)).await?;
        check_format(fields.remove("format").as_deref()).map_err(|cause| link.unavailable(cause))?;
        fields.remove("upgrade");
        let mut positions = BTreeMap::<_, (Epoch, Option<Position>)>::new();
        for (field, value) in &fields {
            let mut read = || {
                let (kind, partition) = field.split_once(':')?;
                let (fence, position) = positions.entry(Partition(partition.parse().ok()?)).or_default();
                match kind {
                    "fence" => *fence = Epoch(parse_token(value)?),
                    "position" => *position = Some(serde_json::from_str(value).ok()?),
                    _ => return None,
                }
                Some(())
            };
            read().ok_or_else(|| link.unavailable(format!("cannot read {field} of {}", self.layout.checkpoint)))?;
        }
        Ok(positions)
    }

    async fn fence(&self, partition: Partition) -> PortResult<Epoch> {
        let link = self.links.get().await?;
        let field = fence_field(partition);
        let text: Option<String> = link.query(cmd("HGET").arg(&self.layout.checkpoint).arg(&field)).await?;
        parse_token(&text.unwrap_or_default())
            .map(Epoch)
            .ok_or_else(|| link.unavailable(format!("cannot read {field} of {}", self.layout.checkpoint)))
    }

    async fn summary(&self) -> PortResult<Summary> {
        let link = self.links.get().await?;
        let (firsts, pending_bytes, dead_letters): (Vec<(String, u64)>, Option<u64>, _) = try_join3(
            link.eval(&script::GROUPS, script::GROUPS.on(&self.layout.index).arg(UNLISTED.to_string())),
            link.query(cmd("HGET").arg(&self.layout.entries).arg(PENDING_BYTES)),
            link.query(cmd("XLEN").arg(&self.layout.dead)),
        )
        .await?;
        let group = |(first, count): (String, u64)| IndexGroup {
            name: first.split('|').next().unwrap_or_default().into(),
            count,
            first,
        };
        Ok(Summary {
            groups: firsts.into_iter().map(group).collect(),
            pending_bytes: pending_bytes.unwrap_or(0),
            dead_letters,
            memory_used: self.memory_used(&link).await?,
        })
    }

    async fn index(&self, ranges: &[IndexRange]) -> PortResult<Vec<Vec<String>>> {
        let read = |IndexRange { after, before, limit }: &IndexRange| {
            let mut command = cmd("ZRANGEBYLEX");
            command.arg(&self.layout.index).arg(format!("({after}")).arg(format!("({before}"));
            command.arg("LIMIT").arg(0).arg(LARGEST_COUNT.min(*limit as u64)).take()
        };
        query_all(&*self.links.get().await?, ranges.iter().map(read).collect()).await
    }

    async fn prune(&self, before_ms: i64, limit: usize) -> PortResult<usize> {
        let (link, Layout { expiries, claims, index, entries, .. }) = (self.links.get().await?, &self.layout);
        // The script names keys that may not exist, which would fail while their slot migrates.
        let over: u64 = link.query(cmd("ZCOUNT").arg(expiries).arg("-inf").arg(format!("({before_ms}"))).await?;
        if over == 0 {
            return Ok(0);
        }
        let mut command = script::PRUNE.begin(Cmd::new(), 4);
        command.arg(&[expiries, claims, index, entries]).arg(before_ms).arg(over.min(limit as u64));
        link.eval(&script::PRUNE, &command).await
    }

    async fn scan(&self, cursor: &str, prefix: &str, count: usize) -> PortResult<(Vec<KeyName>, String)> {
        scan::scan(&*self.links.get().await?, &self.layout, cursor, prefix, count).await
    }

    async fn read(&self, targets: &[Target]) -> PortResult<Vec<Option<Bytes>>> {
        let (link, mut reads) = (self.links.get().await?, Vec::new());
        for target in targets {
            reads.push(read(&link, target, UNKNOWN_REPLY_BYTES / targets.len()));
        }
        try_join_all(reads).await
    }

    async fn lease(&self, holder: InstanceId, ttl: Duration) -> PortResult<bool> {
        self.hold(&self.layout.lease, holder, ttl).await
    }

    async fn document(&self, name: DocumentName, known: Version) -> PortResult<(Version, Option<String>)> {
        let link = self.links.get().await?;
        let mut command = cmd("HMGET");
        command.arg(self.layout.document(name)).arg("format").arg("version");
        let version = document_version(&link, link.query(&command).await?)?;
        if version == known || version == Version::ABSENT {
            return Ok((version, None));
        }
        let (format, version, text) = link.query(command.arg("document")).await?;
        let version = document_version(&link, (format, version))?;
        Ok((version, Option::filter(text, |_| version != known)))
    }

    async fn swap_document(
        &self,
        name: DocumentName,
        expected: Version,
        version: Version,
        text: &str,
    ) -> PortResult<bool> {
        let link = self.links.get().await?;
        let mut command = script::SWAP_DOCUMENT.on(self.layout.document(name));
        command.arg(token_text(expected.0)).arg(token_text(version.0)).arg(text);
        Ok(document_version(&link, link.eval(&script::SWAP_DOCUMENT, &command).await?)? == version)
    }

    async fn dead_letters(&self, after: Option<&str>, limit: usize) -> PortResult<Vec<(String, DeadLetter)>> {
        self.letters(&after.map_or("-".into(), |entry| format!("({entry}")), "+", limit).await
    }

    async fn dead_letter(&self, entry: &str) -> PortResult<Option<DeadLetter>> {
        if !letter::is_entry_id(entry) {
            return Ok(None);
        }
        Ok(self.letters(entry, entry, 1).await?.pop().map(|(_, letter)| letter))
    }

    async fn request_repairs(&self, repairs: &[(Partition, String)]) -> PortResult<()> {
        let add = |repairs: &[(Partition, String)]| {
            let scored: Vec<_> = repairs.iter().map(|(partition, text)| (partition.0, text)).collect();
            cmd("ZADD").arg(&self.layout.repairs).arg(scored).take()
        };
        let commands = repairs.chunks(MAX_ARGUMENTS / 2).map(add).collect();
        query_all::<()>(&*self.links.get().await?, commands).await.map(drop)
    }

    async fn repairs(&self, partitions: &[Partition], limit: usize) -> PortResult<Vec<String>> {
        let mut command = script::REPAIRS.on(&self.layout.repairs);
        command.arg(LARGEST_COUNT.min(limit as u64)).arg(Vec::from_iter(partitions.iter().map(|it| it.0)));
        self.links.get().await?.eval(&script::REPAIRS, &command).await
    }

    async fn take(&self, counter: &str, limit: u64, window: Duration, want: u64) -> PortResult<Grant> {
        let mut command = script::TAKE.on(&self.layout.rate(counter));
        command.arg(limit.min(LARGEST_COUNT)).arg(expiry_ms(window)).arg(want);
        let (calls, left_ms) = self.links.get().await?.eval(&script::TAKE, &command).await?;
        Ok(Grant { calls, window_left: Duration::from_millis(left_ms) })
    }

    async fn heartbeat(&self, instance: InstanceId, report: &str, ttl: Duration) -> PortResult<()> {
        let mut command = script::HEARTBEATS.on(&self.layout.instances);
        command.arg(token_text(instance.0)).arg(report).arg(ttl_ms(ttl));
        self.links.get().await?.eval(&script::HEARTBEATS, &command).await
    }

    async fn heartbeats(&self) -> PortResult<Vec<String>> {
        let command = script::HEARTBEATS.on(&self.layout.instances);
        let mut reports: Vec<(String, String)> = self.links.get().await?.eval(&script::HEARTBEATS, &command).await?;
        reports.sort();
        Ok(reports.into_iter().map(|(_, report)| report).collect())
    }

    async fn add_spend(&self, day: &str, amounts: &[(String, f64)]) -> PortResult<()> {
        let mut command = script::SPEND.on(&self.layout.spend(day));
        command.arg(SPEND_KEPT.as_secs());
        // Redis would refuse any other halfway through the script.
        for (name, amount) in amounts.iter().filter(|(_, amount)| amount.is_finite()) {
            command.arg(name).arg(amount);
        }
        self.links.get().await?.eval(&script::SPEND, &command).await
    }

    async fn spend(&self, days: &[String]) -> PortResult<Vec<BTreeMap<String, f64>>> {
        let commands = days.iter().map(|day| cmd("HGETALL").arg(self.layout.spend(day)).take()).collect();
        query_all(&*self.links.get().await?, commands).await
    }
}

async fn query_all<T: redis::FromRedisValue>(link: &Link, commands: Vec<Cmd>) -> PortResult<Vec<T>> {
    let mut queries = Vec::new();
    for command in &commands {
        queries.push(link.query(command));
    }
    try_join_all(queries).await
}

/// A name that holds another type, or that the user may not read, holds nothing of ours.
async fn read(link: &Link, Target { kind, name, part }: &Target, reply_bytes: usize) -> PortResult<Option<Bytes>> {
    let mut command = cmd(match kind {
        DataType::String => "GET",
        DataType::Hash => "HGET",
        DataType::Set => "SISMEMBER",
        DataType::Zset => "ZSCORE",
        DataType::Geo => "GEOPOS",
        DataType::Vset => "VISMEMBER",
        DataType::Stream | DataType::Publish => return Ok(None),
    });
    command.arg(name.as_str()).arg((*kind != DataType::String).then_some(part.as_str()));
    Ok(match link.send(&command, reply_bytes, Some(redis::cluster_routing::Slot::for_key(name))).await {
        Ok(Value::Int(1)) => Some(Bytes::new()),
        Ok(Value::Array(places)) => {
            let place = places.into_iter().next().and_then(|place| redis::from_redis_value(place).ok()).flatten();
            place.map(|(longitude, latitude): (f64, f64)| format!("{longitude},{latitude}").into())
        }
        Ok(value) => into_bytes(value),
        // `ERR` is for a command that the server lacks.
        Err(fault) if fault.is("WRONGTYPE") || fault.is("NOPERM") || fault.is("ERR") => None,
        Err(fault) => return Err(link.unavailable(fault)),
    })
}

/// 0 stays 0, which the scripts take for "remove it".
fn ttl_ms(ttl: Duration) -> u64 {
    if ttl.is_zero() { 0 } else { expiry_ms(ttl) }
}

fn document_version(link: &Link, (format, version): (Option<String>, Option<String>)) -> PortResult<Version> {
    check_format(format.as_deref()).map_err(|cause| link.unavailable(cause))?;
    parse_token(&version.unwrap_or_default())
        .map(Version)
        .ok_or_else(|| link.unavailable("cannot read a document's version"))
}
