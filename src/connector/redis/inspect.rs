//! Whether a server is fit to hold a pipeline.

use std::time::Duration;

use redis::{InfoDict, Value, cmd, from_redis_value};
use sluicebox_actors::port::{DataType, PortResult};
use tokio::time::Instant;

use super::RedisStore;
use super::layout::check_format;
use super::link::Link;

const OLDEST_VERSION: [u32; 2] = [6, 2];
const MEMORY_ASKED_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq)]
pub struct ServerFacts {
    /// It is a Cluster, or the settings say that it is sharded.
    pub cluster: bool,
    pub has_vector_sets: bool,
    /// Why the pipeline must not run on this Redis, with what to change.
    pub refusal: Option<String>,
}

impl ServerFacts {
    /// Why rules that make these kinds of write cannot run here.
    pub fn missing_type(&self, kinds: &[DataType]) -> Option<String> {
        let reason = "the rules write a `vset`, and this server has no vector sets; they need Redis 8 or later";
        (kinds.contains(&DataType::Vset) && !self.has_vector_sets).then(|| reason.into())
    }
}

impl RedisStore {
    pub async fn inspect(&self) -> PortResult<ServerFacts> {
        let link = self.links.get().await?;
        let infos = primaries(&link, None).await?.unwrap_or_else(|| {
            tracing::warn!("the Redis user may not run INFO, so the eviction policy is unchecked; grant it +info");
            Vec::new()
        });
        let mut refusal = infos.iter().find_map(|info| self.objection(info));
        for hash in [&self.layout.checkpoint, &self.layout.control] {
            let format: Option<String> = link.query(cmd("HGET").arg(hash).arg("format")).await?;
            refusal = refusal.or(check_format(format.as_deref()).err());
        }
        let has_vector_sets = match link.try_query::<()>(cmd("VCARD").arg(self.layout.named("nothing"))).await {
            Ok(()) => true,
            Err(fault) if fault.is("ERR") || fault.is("NOPERM") => false,
            Err(fault) => return Err(link.unavailable(fault)),
        };
        let refusal = refusal.map(|cause| link.unavailable(cause).0);
        Ok(ServerFacts { cluster: link.is_sharded(), has_vector_sets, refusal })
    }

    /// The share of its memory limit that the fullest primary uses.
    pub(super) async fn memory_used(&self, link: &Link) -> PortResult<f64> {
        let known = *self.memory_used.lock();
        if let Some((_, share)) = known.filter(|(asked, _)| asked.elapsed() < MEMORY_ASKED_EVERY) {
            return Ok(share);
        }
        let share = |info: &InfoDict| {
            let limit = info.get::<f64>("maxmemory").filter(|limit| *limit > 0.0)?;
            Some((info.get::<f64>("used_memory")? - info.get("mem_not_counted_for_evict").unwrap_or(0.0)) / limit)
        };
        let infos = primaries(link, Some("memory")).await?.unwrap_or_default();
        let fullest = infos.iter().filter_map(share).fold(0.0, f64::max).min(1.0);
        *self.memory_used.lock() = Some((Instant::now(), fullest));
        Ok(fullest)
    }

    fn objection(&self, info: &InfoDict) -> Option<String> {
        let version: String = info.get("redis_version").unwrap_or_default();
        let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
        if !numbers.is_empty() && numbers[..] < OLDEST_VERSION[..] {
            return Some(format!("version {version} is too old; Redis 6.2 or later is needed"));
        }
        let policy: String = info.get("maxmemory_policy")?;
        if policy == "noeviction" || info.get::<u64>("maxmemory")? == 0 {
            return None;
        }
        let risk = format!("maxmemory is set and maxmemory-policy is {policy}, so Redis may evict");
        let remedy = "set maxmemory-policy to noeviction";
        if !policy.starts_with("volatile") {
            return Some(format!("{risk} the pipeline's state and results; {remedy}"));
        }
        if self.state_expires {
            return Some(format!("{risk} state that has an expiry; {remedy}, or remove state_ttl"));
        }
        // Managed services start out like this, and state and positions are safe from it.
        tracing::warn!(
            "{risk} values written with a ttl, the order markers of deleted keys and past days' spend; to prevent it, \
             {remedy}"
        );
        None
    }
}

/// The `INFO` of every primary, or `None` if the user may not ask.
pub(super) async fn primaries(link: &Link, section: Option<&str>) -> PortResult<Option<Vec<InfoDict>>> {
    let replies = match link.try_query(cmd("INFO").arg(section)).await {
        Ok(Value::Map(nodes)) => nodes.into_iter().map(|(_, reply)| reply).collect(),
        Ok(reply) => vec![reply],
        Err(fault) if fault.is("NOPERM") || fault.is("ERR") => return Ok(None),
        Err(fault) => return Err(link.unavailable(fault)),
    };
    let infos = replies.into_iter().map(|reply| from_redis_value(reply).map_err(|error| link.unavailable(error)));
    infos.collect::<PortResult<_>>().map(Some)
}
