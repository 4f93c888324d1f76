//! The `[redis]` section.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use sluicebox_actors::rules::spec::Invalid;
use sluicebox_actors::settings::Secret;

use super::dial::Dialer;

/// One server, a Sentinel set-up or a Cluster. A Cluster is recognised by itself.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RedisSettings {
    /// `redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE]`, or `rediss://` for TLS. The host is the server, any node of
    /// a Cluster, or a Sentinel; the credentials are always those of the servers that hold the data.
    pub url: Secret,
    /// More Sentinels or Cluster nodes, as `HOST:PORT`, for when the one in `url` is down.
    #[serde(default)]
    pub peers: Vec<String>,
    /// Makes `url` and `peers` name Sentinels.
    pub sentinel: Option<SentinelSettings>,
    /// Keeps each script in one hash slot, as on a Cluster. For a sharded service that looks like one server.
    #[serde(default)]
    pub cluster: bool,
    /// Forgets a key that has been silent this long. Default: never.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<String>")]
    pub state_ttl: Option<Duration>,
    /// A PEM file of certificates to trust in place of the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file with the client's certificate chain.
    pub client_cert: Option<PathBuf>,
    /// A PEM file with the client's private key.
    pub client_key: Option<PathBuf>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SentinelSettings {
    /// The name under which the Sentinels monitor the primary.
    pub master: String,
    /// For the Sentinels themselves.
    pub username: Option<String>,
    /// For the Sentinels themselves.
    pub password: Option<Secret>,
}

impl RedisSettings {
    pub fn validate(&self) -> Result<(), Invalid> {
        if self.state_ttl.is_some_and(|ttl| ttl < Duration::from_secs(1)) {
            return Err(Invalid::new(&["state_ttl"], "must be at least 1s; leave it out to keep state for ever"));
        }
        Dialer::new(self).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn validate(text: &str) -> Result<(), Invalid> {
        toml::from_str::<RedisSettings>(text).unwrap().validate()
    }

    #[test]
    fn accepts_each_topology() {
        validate("url = 'redis://localhost'").unwrap();
        validate("url = 'rediss://me:p%40ss@[::1]:6380/2'\nstate_ttl = '30d'").unwrap();
        validate("url = 'redis://a:26379'\npeers = ['b:26379', '[::1]:26379']\nsentinel.master = 'main'").unwrap();
    }

    #[test]
    fn names_the_faulty_setting_and_never_the_password() {
        for (text, path, says) in [
            ("url = 'localhost:6379'", "url", "redis://"),
            ("url = 'http://me:hunter2@host'", "url", "redis://"),
            ("url = 'redis://me:hunter2#@host'", "url", "percent-encode"),
            ("url = 'redis://:hunter2@host/first'", "url", "database"),
            ("url = 'rediss://:hunter2@host#insecure'", "url", "`ca`"),
            ("url = 'redis://host'\npeers = ['redis://:hunter2@other']", "peers.0", "HOST:PORT"),
            ("url = 'redis://host'\nca = 'Cargo.toml'", "ca", "rediss://"),
            ("url = 'rediss://host'\nca = 'absent.pem'", "ca", "absent.pem"),
            ("url = 'rediss://host'\nca = 'Cargo.toml'", "ca", "PEM"),
            ("url = 'rediss://host'\nclient_key = 'Cargo.toml'", "client_key", "client_cert"),
            ("url = 'redis://host'\nstate_ttl = '0s'", "state_ttl", "at least"),
        ] {
            let invalid = validate(text).unwrap_err();
            assert_eq!(invalid.path.join("."), path, "{text}");
            assert!(invalid.message.contains(says) && !invalid.message.contains("hunter2"), "{}", invalid.message);
        }
    }
}
