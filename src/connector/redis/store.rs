//! Each operation of the store, as Redis commands.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use redis::cluster_routing::Slot;
use redis::{Cmd, Value, cmd};
use sluicebox_actors::port::{
    Committed, DeadLetter, Grant, KeyName, Partition, PortResult, Position, Store, Token, Transaction,
};
use sluicebox_actors::rules::spec::Invalid;

use super::commit::Commit;
use super::layout::{FORMAT, Layout, check_format, expiry_ms, parse_token, token_text};
use super::link::{Link, Links};
use super::{RedisSettings, letter, script};

/// Lua counts in floating point, and spells larger numbers with an exponent.
const LARGEST_COUNT: u64 = 1 << 46;

type State = Option<(Token, Vec<u8>)>;

pub struct RedisStore {
    pub(super) links: Links,
    pub(super) layout: Layout,
    pub(super) state_expires: bool,
}

impl RedisStore {
    /// Connects on first use. `name` is the pipeline's, and holds no brace.
    pub fn new(name: &str, settings: &RedisSettings) -> Result<Self, Invalid> {
        let state_expires = settings.state_ttl.is_some();
        Ok(Self { links: Links::new(settings)?, layout: Layout::new(name), state_expires })
    }

    /// The keys must share a slot.
    async fn fetch(&self, link: &Link, keys: impl Iterator<Item = &KeyName> + Clone) -> PortResult<Vec<State>> {
        let bytes: usize = keys.clone().map(|key| self.layout.state_len(key)).sum();
        let mut command = Cmd::with_capacity(keys.size_hint().0 + 1, bytes + 4);
        command.arg("MGET");
        keys.clone().for_each(|key| self.layout.push_state(&mut command, key));
        let values: Vec<Value> = link.query(&command).await?;
        let split = |(value, key)| {
            let Value::BulkString(mut bytes) = value else { return Ok(None) };
            let foreign = || link.unavailable(format!("{} was not written by sluicebox", self.layout.state(key)));
            let version = Token(u64::from_be_bytes(*bytes.first_chunk().ok_or_else(foreign)?));
            bytes.drain(..8);
            Ok(Some((version, bytes)))
        };
        values.into_iter().zip(keys).map(split).collect()
    }

    async fn letters(&self, from: &str, to: &str, limit: usize) -> PortResult<Vec<(String, DeadLetter)>> {
        let link = self.links.get().await?;
        let mut range = cmd("XRANGE");
        range.arg(&self.layout.dead).arg(from).arg(to).arg("COUNT").arg(LARGEST_COUNT.min(limit as u64));
        let entries: Option<Vec<Value>> = link.query(&range).await?;
        let parse = |entry| letter::parse(redis::from_redis_value(entry).map_err(|error| error.to_string())?);
        entries.into_iter().flatten().map(|entry| parse(entry).map_err(|cause| link.unavailable(cause))).collect()
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn load(&self, keys: &[KeyName]) -> PortResult<Vec<State>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let link = self.links.get().await?;
        if !link.is_cluster() {
            return self.fetch(&link, keys.iter()).await;
        }
        let mut slots = HashMap::<_, Vec<_>>::new();
        for (index, key) in keys.iter().enumerate() {
            slots.entry(Slot::for_key(self.layout.state(key))).or_default().push(index);
        }
        let fetches = slots.values().map(|indexes| self.fetch(&link, indexes.iter().map(|&index| &keys[index])));
        let fetched = try_join_all(fetches).await?;
        let mut states = vec![None; keys.len()];
        for (&index, state) in slots.values().flatten().zip(fetched.into_iter().flatten()) {
            states[index] = state;
        }
        Ok(states)
    }

    async fn commit(&self, step: &Transaction) -> PortResult<Committed> {
        let link = self.links.get().await?;
        Commit { link: &link, layout: &self.layout, step }.run().await
    }

    async fn positions(&self) -> PortResult<BTreeMap<Partition, (Token, Option<Position>)>> {
        let link = self.links.get().await?;
        let mut fields: HashMap<String, String> = link.query(cmd("HGETALL").arg(&self.layout.checkpoint)).await?;
        check_format(fields.remove("format").as_deref()).map_err(|cause| link.unavailable(cause))?;
        let mut positions = BTreeMap::<_, (Token, Option<Position>)>::new();
        for (field, value) in &fields {
            let mut read = || {
                let (kind, partition) = field.split_once(':')?;
                let (fence, position) = positions.entry(partition.parse().ok()?).or_default();
                match kind {
                    "fence" => *fence = parse_token(value)?,
                    "position" => *position = Some(serde_json::from_str(value).ok()?),
                    _ => return None,
                }
                Some(())
            };
            read().ok_or_else(|| link.unavailable(format!("cannot read {field} of {}", self.layout.checkpoint)))?;
        }
        Ok(positions)
    }

    async fn fence(&self, partition: Partition) -> PortResult<Token> {
        let link = self.links.get().await?;
        let field = format!("fence:{partition}");
        let text: Option<String> = link.query(cmd("HGET").arg(&self.layout.checkpoint).arg(&field)).await?;
        parse_token(&text.unwrap_or_default())
            .ok_or_else(|| link.unavailable(format!("cannot read {field} of {}", self.layout.checkpoint)))
    }

    async fn lease(&self, holder: Token, ttl: Duration) -> PortResult<bool> {
        let mut command = script::LEASE.on(&self.layout.lease);
        command.arg(token_text(holder)).arg(if ttl.is_zero() { 0 } else { expiry_ms(ttl) });
        self.links.get().await?.eval(&script::LEASE, &command).await
    }

    async fn control(&self, known: Token) -> PortResult<(Token, Option<String>)> {
        let link = self.links.get().await?;
        let mut command = cmd("HMGET");
        command.arg(&self.layout.control).arg("format").arg("version");
        let version = control_version(&link, link.query(&command).await?)?;
        if version == known || version == Token::ABSENT {
            return Ok((version, None));
        }
        let (format, version, document) = link.query(command.arg("document")).await?;
        let version = control_version(&link, (format, version))?;
        Ok((version, Option::filter(document, |_| version != known)))
    }

    async fn swap_control(&self, expected: Token, version: Token, document: &str) -> PortResult<bool> {
        let link = self.links.get().await?;
        let mut command = script::SWAP_CONTROL.on(&self.layout.control);
        command.arg(FORMAT).arg(token_text(expected)).arg(token_text(version)).arg(document);
        Ok(control_version(&link, link.eval(&script::SWAP_CONTROL, &command).await?)? == version)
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
        if repairs.is_empty() {
            return Ok(());
        }
        self.links.get().await?.query(cmd("ZADD").arg(&self.layout.repairs).arg(repairs)).await
    }

    async fn repairs(&self, partitions: &[Partition], limit: usize) -> PortResult<Vec<String>> {
        let mut command = script::REPAIRS.on(&self.layout.repairs);
        command.arg(LARGEST_COUNT.min(limit as u64)).arg(partitions);
        self.links.get().await?.eval(&script::REPAIRS, &command).await
    }

    async fn take(&self, counter: &str, limit: u64, window: Duration, want: u64) -> PortResult<Grant> {
        let mut command = script::TAKE.on(&self.layout.rate(counter));
        command.arg(limit.min(LARGEST_COUNT)).arg(expiry_ms(window)).arg(want);
        let (calls, left_ms) = self.links.get().await?.eval(&script::TAKE, &command).await?;
        Ok(Grant { calls, window_left: Duration::from_millis(left_ms) })
    }
}

fn control_version(link: &Link, (format, version): (Option<String>, Option<String>)) -> PortResult<Token> {
    check_format(format.as_deref()).map_err(|cause| link.unavailable(cause))?;
    parse_token(&version.unwrap_or_default()).ok_or_else(|| link.unavailable("cannot read the control version"))
}
