//! What went wrong with Redis, in words that tell an operator what to check.

use redis::{ErrorKind, RedisError};

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{}", explain(.0))]
    Redis(#[from] RedisError),
    #[error("no answer in time; check the network, and whether the server is stalled or overloaded")]
    Silent(#[from] tokio::time::error::Elapsed),
    #[error("{0}")]
    Unfit(String),
}

impl Fault {
    /// For a connection's first commands.
    pub fn in_greeting(error: RedisError) -> Self {
        if !error.is_connection_dropped() || error.is_connection_refusal() {
            return error.into();
        }
        Self::Unfit(format!("{}. A proxy must pass on HELLO and scripts, which twemproxy does not", explain(&error)))
    }

    /// Whether Redis answered with this error code.
    pub fn is(&self, code: &str) -> bool {
        matches!(self, Self::Redis(error) if says(error, code))
    }

    /// Whether the connection is broken, or leads to the wrong server.
    pub fn needs_reconnect(&self) -> bool {
        let Self::Redis(error) = self else { return true };
        error.code().is_none_or(|code| matches!(code, "MASTERDOWN" | "CLUSTERDOWN" | "MOVED" | "NOAUTH"))
            || says(error, "READONLY")
    }
}

/// Redis 6 wraps an error from inside a script in a plain `ERR`.
fn says(error: &RedisError, code: &str) -> bool {
    error.code() == Some(code) || error.detail().is_some_and(|detail| detail.contains(&format!("-{code} ")))
}

fn explain(error: &RedisError) -> String {
    let text = match (error.code(), error.detail()) {
        (Some(code), Some(detail)) => format!("{code} {}", detail.split(" script: ").next().unwrap_or(detail)),
        _ => error.to_string(),
    };
    let advice = if says(error, "OOM") {
        "Redis is out of memory: raise maxmemory, or free some"
    } else if says(error, "READONLY") {
        "this server has become a replica; looking for the primary again"
    } else if says(error, "NOREPLICAS") {
        "fewer replicas are in step than min-replicas-to-write asks for: bring them back, or lower it"
    } else if says(error, "CROSSSLOT") || text.contains("same slot") {
        "this service is sharded: set `cluster = true` under [redis], and give each write its key as a hash tag"
    } else if says(error, "TRYAGAIN") {
        "a hash slot is moving to another node; this ends when its migration does"
    } else if says(error, "NOPERM") || text.contains("user executing the script") {
        "the ACL user needs the pipeline's `sluicebox:` keys, the keys that the rules write, and scripts"
    } else if says(error, "NOAUTH") || error.kind() == ErrorKind::AuthenticationFailed {
        "check the user and password"
    } else if text.contains("certificate") || text.contains("Certificate") {
        "check `ca`, the host's name, and whether the server wants a `client_cert`"
    } else if error.code().is_none() {
        "check that Redis runs at this address, and whether it wants redis:// or rediss://"
    } else {
        return text;
    };
    format!("{}; {advice}", text.trim_end_matches('.'))
}
