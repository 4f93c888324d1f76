//! OAuth 2.0 client credentials: one token for all threads, renewed ahead of its expiry.

use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};
use url::{Position, Url, form_urlencoded};

use super::dial::Route;
use super::endpoint::{add_url_secrets, basic, parse_url};
use super::message::Outgoing;
use super::proxy::Proxy;
use super::{USER_AGENT, one_off, quotable};
use crate::endpoint::{ClientAuth, OAuth2, ProxySetting};
use crate::port::TransportError;
use crate::rules::request::Request;
use crate::rules::spec::Invalid;
use crate::secret::{Redactor, Secret};

/// How long the token server is left alone after it failed, or after a refused token had it asked.
const COOL_DOWN: Duration = Duration::from_secs(1);
/// A token that comes without `expires_in` is taken to last this long.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(300);
const MAX_LIFETIME: Duration = Duration::from_secs(30 * 86_400);
const MAX_FETCH_TIME: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 1 << 20;
const QUOTED_REPLY_CHARS: usize = 300;

pub struct Token {
    /// The value of `Authorization`.
    pub(super) header: String,
    /// False if the server did not say when it expires.
    pub(super) has_stated_lifetime: bool,
    pub(super) redactor: Redactor,
    issued: Instant,
    lifetime: Duration,
}

impl Token {
    pub fn expose(&self) -> &str {
        &self.header["Bearer ".len()..]
    }

    pub fn time_left(&self) -> Duration {
        self.lifetime.saturating_sub(self.issued.elapsed())
    }

    fn is_due(&self) -> bool {
        self.time_left() <= self.lifetime / 5
    }
}

pub struct TokenSource {
    settings: OAuth2,
    tls: Arc<ClientConfig>,
    proxy: ProxySetting,
    token: parking_lot::Mutex<Option<Arc<Token>>>,
    /// Held while the token server is asked.
    cool_down: tokio::sync::Mutex<Option<CoolDown>>,
}

struct CoolDown {
    until: Instant,
    outcome: Result<Arc<Token>, String>,
}

impl TokenSource {
    /// The path of an error starts at the table that has `oauth2`.
    pub fn new(settings: &OAuth2, tls: Arc<ClientConfig>, proxy: &ProxySetting) -> Result<Self, Invalid> {
        let url = parse_url(&settings.token_url).map_err(|message| Invalid::new(&["oauth2", "token_url"], message))?;
        Proxy::choose(proxy, &url).map_err(|message| Invalid::new(&["proxy"], message))?;
        if let Some(name) = ["client_id", "client_secret"].iter().find(|name| settings.parameters.contains_key(**name))
        {
            let message = "to send the credentials in the form, set `client_auth = \"post\"`";
            return Err(Invalid::new(&["oauth2", "parameters", name], message));
        }
        let (token, cool_down) = Default::default();
        Ok(Self { settings: settings.clone(), tls, proxy: proxy.clone(), token, cool_down })
    }

    /// A token, by `deadline`. One that cannot be renewed serves until it expires. It must run in an actix system.
    pub async fn get(&self, deadline: Instant) -> Result<Arc<Token>, String> {
        let known = self.token.lock().clone();
        match known {
            Some(token) if !token.is_due() => Ok(token),
            Some(token) if !token.time_left().is_zero() => {
                if self.cool_down.try_lock().is_err() {
                    return Ok(token);
                }
                // Half of the time is kept for the caller's own request, in case the token server hangs.
                let deadline = deadline - deadline.duration_since(Instant::now()) / 2;
                Ok(Box::pin(self.renew(Some(&token), false, deadline)).await.unwrap_or(token))
            }
            Some(token) if !token.has_stated_lifetime => {
                Ok(Box::pin(self.renew(Some(&token), false, deadline)).await.unwrap_or(token))
            }
            expired => Box::pin(self.renew(expired.as_ref(), false, deadline)).await,
        }
    }

    /// Another token than one that an API has just refused, if there is one to be had.
    pub(super) async fn replace(&self, refused: &Arc<Token>, deadline: Instant) -> Option<Arc<Token>> {
        self.renew(Some(refused), true, deadline).await.ok().filter(|token| token.header != refused.header)
    }

    async fn renew(
        &self,
        old: Option<&Arc<Token>>,
        was_refused: bool,
        deadline: Instant,
    ) -> Result<Arc<Token>, String> {
        let deadline = deadline.min(Instant::now() + MAX_FETCH_TIME);
        let silent = || "the token server does not answer in time; check `oauth2.token_url`".to_owned();
        let mut cool_down = timeout_at(deadline, self.cool_down.lock()).await.map_err(|_| silent())?;
        let latest = self.token.lock().clone();
        if let Some(latest) = latest.filter(|latest| old.is_none_or(|old| !Arc::ptr_eq(old, latest))) {
            return Ok(latest);
        }
        if let Some(CoolDown { until, outcome }) = &*cool_down
            && Instant::now() < *until
            && (was_refused || outcome.is_err())
        {
            return outcome.clone();
        }
        let outcome = timeout_at(deadline, self.fetch(deadline)).await.unwrap_or_else(|_| Err(silent())).map(Arc::new);
        if let Ok(token) = &outcome {
            *self.token.lock() = Some(token.clone());
        }
        if was_refused || outcome.is_err() {
            *cool_down = Some(CoolDown { until: Instant::now() + COOL_DOWN, outcome: outcome.clone() });
        }
        outcome
    }

    async fn fetch(&self, deadline: Instant) -> Result<Token, String> {
        let mut settings = self.settings.clone();
        settings.secrets_mut().for_each(|secret| _ = secret.reload());
        let url = parse_url(&settings.token_url)?;
        let proxy = Proxy::choose(&self.proxy, &url)?;

        let mut redactor = Redactor::default();
        settings.secrets_mut().for_each(|secret| redactor.add_references(secret));
        redactor.add(settings.client_secret.expose());
        redactor.add(&basic_login(&settings)["Basic ".len()..]);
        add_url_secrets(&url, &mut redactor);
        if let ProxySetting::Url(proxy) = &self.proxy {
            redactor.add_references(proxy);
        }
        proxy.iter().for_each(|proxy| proxy.add_secrets(&mut redactor));

        let route = Route::new(&url, &self.tls, proxy, redactor);
        let token = ask(&settings, &url, &route, deadline).await;
        token.map_err(|what| format!("the token server {} {what}", route.show(&route.address)))
    }
}

fn basic_login(settings: &OAuth2) -> String {
    let encode = |text: &Secret| form_urlencoded::byte_serialize(text.expose().as_bytes()).collect::<String>();
    basic(&encode(&settings.client_id), &encode(&settings.client_secret))
}

/// An error completes the sentence "the token server ...".
async fn ask(settings: &OAuth2, url: &Url, route: &Route, deadline: Instant) -> Result<Token, String> {
    let (id, secret) = (settings.client_id.expose(), settings.client_secret.expose());
    let scope = settings.scopes.iter().map(Secret::expose).collect::<Vec<_>>().join(" ");
    let login = basic_login(settings);

    let mut form = vec![("grant_type", "client_credentials")];
    if !scope.is_empty() {
        form.push(("scope", &scope));
    }
    form.retain(|(name, _)| !settings.parameters.contains_key(*name));
    form.extend(settings.parameters.iter().map(|(name, value)| (name.as_str(), value.expose())));
    let mut headers = vec![("user-agent", USER_AGENT), ("accept", "application/json")];
    match settings.client_auth {
        ClientAuth::Basic => headers.push(("authorization", &login)),
        ClientAuth::Post => form.extend([("client_id", id), ("client_secret", secret)]),
    }
    let request = Request::form("POST", "", form);
    headers.push(("content-type", request.encoding.content_type()));
    let outgoing = Outgoing {
        method: request.method,
        host: &url[Position::BeforeHost..Position::AfterPort],
        target: &[&url[Position::BeforePath..Position::AfterQuery]],
        headers: &headers,
        body: request.body.as_ref(),
        max_reply_bytes: MAX_REPLY_BYTES,
    };

    let issued = Instant::now();
    let failed = |error: TransportError| format!("failed: {error}");
    let reply = one_off::exchange(route, &outgoing, deadline).await.map_err(failed)?;
    let body = reply.decode(MAX_REPLY_BYTES).map_err(failed)?;
    let json: Value = serde_json::from_slice(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&body)).unwrap_or_default();
    let is_success = (200..300).contains(&reply.head.status);
    let is_usable = |token: &&str| is_success && !token.is_empty() && !token.contains(char::is_control);
    let Some(token) = json["access_token"].as_str().filter(is_usable) else {
        let reason: String = route.show(refusal(&json, &body, is_success)).chars().take(QUOTED_REPLY_CHARS).collect();
        let reason = if reason.is_empty() { reason } else { format!(" ({reason})") };
        return Err(format!("answered {}{reason}; check `oauth2`", reply.head.status));
    };
    let lifetime = stated_lifetime(&json["expires_in"]);
    let (has_stated_lifetime, lifetime) = (lifetime.is_some(), lifetime.unwrap_or(ASSUMED_LIFETIME));
    let mut redactor = Redactor::default();
    redactor.add(token);
    Ok(Token { header: format!("Bearer {token}"), has_stated_lifetime, redactor, issued, lifetime })
}

/// Why a reply holds no token, in the server's own words if it has any.
fn refusal(json: &Value, body: &[u8], is_success: bool) -> String {
    let stated: Vec<&str> = ["error", "error_description"].iter().filter_map(|name| json[name].as_str()).collect();
    match (stated.is_empty(), is_success) {
        (false, _) => quotable(stated.join(": ").as_bytes()).into(),
        // It is not quoted, since it may hold a token under another name.
        (true, true) => "no usable `access_token`".into(),
        (true, false) => quotable(body).into(),
    }
}

/// Servers send whole numbers, fractions and quoted numbers, and 0 for a token that does not expire.
fn stated_lifetime(expires_in: &Value) -> Option<Duration> {
    let seconds = expires_in.as_f64().or_else(|| expires_in.as_str()?.trim().parse().ok())?;
    (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(MAX_LIFETIME.as_secs_f64())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_lifetime_is_read_as_servers_write_it() {
        for stated in [json!(60), json!(60.0), json!("60"), json!("60.0")] {
            assert_eq!(stated_lifetime(&stated), Some(Duration::from_secs(60)));
        }
        assert_eq!(stated_lifetime(&json!(1e300)), Some(MAX_LIFETIME));
        for unstated in [json!(null), json!(0), json!(-1), json!("NaN"), json!("soon")] {
            assert_eq!(stated_lifetime(&unstated), None);
        }
    }
}
