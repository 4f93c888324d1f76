//! Credentials that change while a client runs: OAuth2 tokens, and passwords that come from files.

use std::path::Path;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use rdkafka::client::OAuthToken;
use sluicebox_actors::endpoint::ProxySetting;
use sluicebox_actors::enrich::http::{TokenSource, tls_config};
use sluicebox_actors::rules::spec::Invalid;
use tokio::time::Instant;

use super::Connection;
use crate::connector::thread;

/// librdkafka asks for a token inside a poll, which is held up for this long at most.
const TOKEN_PATIENCE: Duration = Duration::from_secs(10);

/// One token source for all the clients that are made from a [`Connection`].
#[derive(Clone, Default)]
pub struct Tokens(Arc<OnceLock<Result<Arc<TokenSource>, Invalid>>>);

impl Connection {
    /// Refuses the settings with which no login could succeed.
    pub(super) fn validate_login(&self) -> Result<(), Invalid> {
        let is = |name: &str, value: &str| self.property(name).is_some_and(|set| set.eq_ignore_ascii_case(value));
        let mechanism = ["sasl.mechanism", "sasl.mechanisms"].into_iter().find(|name| self.property(name).is_some());
        let advice =
            "set `oauth2 = { token_url = \"...\", client_id = \"...\", client_secret = \"...\" }` beside `brokers`";
        let refuse = |name, message: String| Err(Invalid::new(&["properties", name], message));
        if is("sasl.oauthbearer.method", "oidc") {
            return refuse("sasl.oauthbearer.method", format!("librdkafka's own OIDC is not built in: {advice}"));
        }
        if self.oauth2.is_none() {
            return match mechanism {
                Some(name) if is(name, "OAUTHBEARER") && !is("enable.sasl.oauthbearer.unsecure.jwt", "true") => {
                    refuse(name, format!("this mechanism needs a token: {advice}"))
                }
                _ => Ok(()),
            };
        }
        if let Some(name) = mechanism.filter(|name| !is(name, "OAUTHBEARER")) {
            return refuse(name, "with `oauth2` it is OAUTHBEARER, so leave it out".into());
        }
        if is("security.protocol", "plaintext") || is("security.protocol", "ssl") {
            return refuse("security.protocol", "`oauth2` needs SASL_SSL, the default, or SASL_PLAINTEXT".into());
        }
        self.token_source().map(drop)
    }

    fn token_source(&self) -> Result<Arc<TokenSource>, Invalid> {
        let build = || {
            let oauth2 = self.oauth2.as_ref().ok_or_else(|| Invalid::new(&["oauth2"], "it is not set"))?;
            // A company's own CA tends to sign for its token server as well as for its brokers.
            let ca = self.property("ssl.ca.location").map(Path::new).filter(|path| path.is_file());
            let tls = tls_config(ca, None).map_err(|message| Invalid::new(&["properties", "ssl.ca.location"], message));
            TokenSource::new(oauth2, tls?, &ProxySetting::Environment).map(Arc::new)
        };
        self.tokens.0.get_or_init(build).clone()
    }

    /// Blocks until there is a token, or a reason why there is none.
    pub(super) fn token(&self) -> Result<OAuthToken, String> {
        let source = self.token_source().map_err(|invalid| invalid.to_string())?;
        let (sender, receiver) = mpsc::channel();
        thread::spawn_local("kafka-token", async move || {
            let _ = sender.send(source.get(Instant::now() + TOKEN_PATIENCE).await);
        });
        let token = receiver.recv().map_err(|error| error.to_string())??;
        Ok(OAuthToken {
            token: token.expose().into(),
            // Only librdkafka's own logs use it. The broker reads the principal from the token.
            principal_name: "sluicebox".into(),
            lifetime_ms: (chrono::Utc::now() + token.time_left()).timestamp_millis(),
        })
    }

    /// The SASL user and password as they are now, if one of them comes from a file.
    pub(super) fn rotating_login(&self) -> Option<[String; 2]> {
        let login = [self.properties.get("sasl.username")?, self.properties.get("sasl.password")?];
        login.iter().any(|secret| secret.has_files()).then(|| login.map(|secret| secret.current().expose().into()))
    }
}
