//! Opens connections with the settings' credentials and certificates, to whichever address is asked for.

use std::path::Path;
use std::time::Duration;
use std::{fmt, fs};

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo,
    RedisConnectionInfo, RedisResult, TlsCertificates,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sluicebox_actors::rules::spec::Invalid;
use sluicebox_actors::settings::Secret;

use super::{RedisSettings, SentinelSettings};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':').filter(|_| !text.contains(['/', '@']))?;
        Some(Self { host: host.trim_matches(['[', ']']).into(), port: port.parse().ok()? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[derive(Clone)]
pub struct Dialer {
    /// The address in `url`, then `peers`.
    pub seeds: Vec<Address>,
    info: ConnectionInfo,
    login: Login,
    tls: Option<TlsCertificates>,
}

/// Where the credentials come from. A secret's file is read again for each connection.
#[derive(Clone)]
enum Login {
    Url(Secret),
    Sentinel(SentinelSettings),
}

impl Login {
    /// `None` if a file has made the URL invalid.
    fn current(&self) -> Option<RedisConnectionInfo> {
        let settings = match self {
            Self::Url(url) => {
                return Some(url.current().expose().into_connection_info().ok()?.redis_settings().clone());
            }
            Self::Sentinel(settings) => settings,
        };
        let mut login = RedisConnectionInfo::default();
        if let Some(username) = &settings.username {
            login = login.set_username(username);
        }
        if let Some(password) = &settings.password {
            login = login.set_password(password.current().expose());
        }
        Some(login)
    }
}

impl Dialer {
    pub fn new(settings: &RedisSettings) -> Result<Self, Invalid> {
        let bad_url = |message: &str| Invalid::new(&["url"], message);
        let shape = "expected redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE], or rediss:// for TLS; \
                     percent-encode any of `/ # ? %` in the password";
        let url = redis::parse_redis_url(settings.url.expose()).ok_or_else(|| bad_url(shape))?;
        if url.fragment().is_some() || url.query().is_some() {
            return Err(bad_url(&format!("{shape}. For a certificate that the system does not trust, set `ca`")));
        }
        let info = url.into_connection_info().map_err(|error| bad_url(&format!("{error}: {shape}")))?;
        let (host, port, is_tls) = match info.addr().clone() {
            ConnectionAddr::Tcp(host, port) => (host, port, false),
            ConnectionAddr::TcpTls { host, port, .. } => (host, port, true),
            _ => return Err(bad_url(shape)),
        };
        let mut seeds = vec![Address { host, port }];
        for (index, peer) in settings.peers.iter().enumerate() {
            let invalid = || Invalid::new(&["peers", &index.to_string()], "expected HOST:PORT");
            seeds.push(Address::parse(peer).ok_or_else(invalid)?);
        }
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        Ok(Self { seeds, info, login: Login::Url(settings.url.clone()), tls: certificates(settings, is_tls)? })
    }

    /// The same, with the Sentinels' own credentials.
    pub fn for_sentinels(&self, settings: &SentinelSettings) -> Self {
        Self { login: Login::Sentinel(settings.clone()), ..self.clone() }
    }

    fn info_at(&self, address: &Address) -> ConnectionInfo {
        let Address { host, port } = address.clone();
        let login = self.login.current().unwrap_or_else(|| self.info.redis_settings().clone());
        self.info.clone().set_redis_settings(login).set_addr(match self.tls {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        })
    }

    /// Deadlines for replies are the caller's.
    pub async fn server(&self, address: &Address) -> RedisResult<MultiplexedConnection> {
        let client = match &self.tls {
            Some(tls) => Client::build_with_tls(self.info_at(address), tls.clone())?,
            None => Client::open(self.info_at(address))?,
        };
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(Some(CONNECT_TIMEOUT)).set_response_timeout(None);
        client.get_multiplexed_async_connection_with_config(&config).await
    }

    pub async fn cluster(&self, nodes: &[Address]) -> RedisResult<ClusterConnection> {
        // Enough retries to follow a moved slot. Longer waits are the engine's, which names their cause.
        let mut builder = ClusterClient::builder(nodes.iter().map(|node| self.info_at(node)))
            .tcp_settings(self.info.tcp_settings().clone())
            .connection_timeout(CONNECT_TIMEOUT)
            .retries(3)
            .min_retry_wait(10)
            .max_retry_wait(100);
        if let Some(tls) = &self.tls {
            builder = builder.certs(tls.clone());
        }
        builder.build()?.get_async_connection().await
    }
}

fn certificates(settings: &RedisSettings, is_tls: bool) -> Result<Option<TlsCertificates>, Invalid> {
    let read = |name: &str, path: &Path, holds_one: fn(&[u8]) -> bool| {
        let invalid = |message: String| Invalid::new(&[name], message);
        if !is_tls {
            return Err(invalid("needs a `url` that starts with rediss://".into()));
        }
        let pem = fs::read(path).map_err(|error| invalid(format!("cannot read {}: {error}", path.display())))?;
        let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
        holds_one(pem).then(|| pem.to_vec()).ok_or_else(|| invalid(format!("{} holds no such PEM", path.display())))
    };
    let is_certificate = |pem: &[u8]| CertificateDer::from_pem_slice(pem).is_ok();
    let client_tls = match (&settings.client_cert, &settings.client_key) {
        (Some(certificate), Some(key)) => Some(ClientTlsConfig {
            client_cert: read("client_cert", certificate, is_certificate)?,
            client_key: read("client_key", key, |pem| PrivateKeyDer::from_pem_slice(pem).is_ok())?,
        }),
        (Some(_), None) => return Err(Invalid::new(&["client_cert"], "needs `client_key` too")),
        (None, Some(_)) => return Err(Invalid::new(&["client_key"], "needs `client_cert` too")),
        (None, None) => None,
    };
    let root_cert = settings.ca.as_deref().map(|path| read("ca", path, is_certificate)).transpose()?;
    Ok(is_tls.then_some(TlsCertificates { client_tls, root_cert }))
}
