//! An endpoint's settings, checked and ready to send.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use url::{Position, Url};

use super::dial::Route;
use super::oauth::TokenSource;
use super::proxy::Proxy;
use super::tls::{no_tls, tls_config};
use crate::endpoint::{Endpoint, TRANSPORT_HEADERS};
use crate::rules::spec::Invalid;
use crate::secret::{Redactor, Secret};

/// Headers that hold no credential, unless a `${...}` puts one there.
const PUBLIC_HEADERS: [&str; 6] = ["host", "user-agent", "content-type", "accept", "accept-encoding", "connection"];
/// Shorter values in the file itself are taken for settings, and would blank out too much of a reply.
const SHORTEST_LITERAL_SECRET: usize = 6;

pub(super) struct Prepared {
    pub settings: Endpoint,
    pub route: Route,
    /// The value of `Host`.
    pub host: String,
    /// By their names in lower case.
    pub headers: Vec<(String, String)>,
    /// The headers that a call cannot set.
    pub reserved: Vec<String>,
    pub tokens: Option<TokenSource>,
    path: String,
    query: Option<String>,
}

impl Prepared {
    /// The path of an error starts at the endpoint's table.
    pub fn new(settings: &Endpoint) -> Result<Self, Invalid> {
        let url = parse_url(&settings.url).map_err(|message| Invalid::new(&["url"], message))?;
        if has_hole(&settings.url) {
            let message =
                "`{{...}}` is not filled in here: put what comes from the record in the call's `path` or `query`";
            return Err(Invalid::new(&["url"], message));
        }
        let proxy = Proxy::choose(&settings.proxy, &url).map_err(|message| Invalid::new(&["proxy"], message))?;
        let identity = match (&settings.client_cert, &settings.client_key) {
            (Some(chain), Some(key)) => Some((chain.as_path(), key.as_path())),
            (None, None) => None,
            _ => return Err(Invalid::new(&[], "`client_cert` and `client_key` go together")),
        };
        let token_url = settings.oauth2.as_ref().and_then(|oauth2| parse_url(&oauth2.token_url).ok());
        let tls = match token_url.iter().chain([&url]).any(|url| url.scheme() == "https") {
            true => tls_config(settings.ca.as_deref(), identity).map_err(|message| Invalid::new(&[], message))?,
            false => no_tls(),
        };
        let tokens = settings.oauth2.as_ref().map(|oauth2| TokenSource::new(oauth2, tls.clone(), &settings.proxy));

        let mut headers = headers(settings, &url)?;
        let redactor = redactor(settings, &url, &headers, proxy.as_ref());
        let host = headers.iter().find(|(name, _)| name == "host").map(|(_, host)| host.clone());
        headers.retain(|(name, _)| match name.as_str() {
            "connection" | "proxy-authorization" => true,
            "authorization" => settings.oauth2.is_none(),
            name => !TRANSPORT_HEADERS.contains(&name),
        });
        Ok(Self {
            settings: settings.clone(),
            route: Route::new(&url, &tls, proxy, redactor),
            host: host.unwrap_or_else(|| url[Position::BeforeHost..Position::AfterPort].into()),
            headers,
            reserved: settings.header_names(),
            tokens: tokens.transpose()?,
            path: url.path().into(),
            query: url.query().map(Into::into),
        })
    }

    /// The path and query of a call, in pieces.
    pub fn target<'a>(&'a self, call: &'a str) -> [&'a str; 4] {
        let path = if call.starts_with('/') { self.path.trim_end_matches('/') } else { &self.path };
        match &self.query {
            None => [path, call, "", ""],
            Some(query) => [path, call, if call.contains('?') { "&" } else { "?" }, query],
        }
    }
}

fn headers(settings: &Endpoint, url: &Url) -> Result<Vec<(String, String)>, Invalid> {
    let login = settings.login.as_ref().map(|(user, password)| basic(user.expose(), password.expose())).or(login(url));
    let mut headers = Vec::from_iter(login.map(|login| ("authorization".to_owned(), login)));
    for (name, value) in &settings.headers {
        let invalid = |message| Invalid::new(&["headers", name], message);
        check_header(name, value.expose()).map_err(invalid)?;
        if has_hole(value) {
            return Err(invalid(
                "`{{...}}` is not filled in here: a header that comes from the record belongs in the call's `headers`, \
                 as in headers = { X-Tenant = \"record.tenant\" }",
            ));
        }
        headers.retain(|(earlier, _)| !earlier.eq_ignore_ascii_case(name));
        headers.push((name.to_ascii_lowercase(), value.expose().trim().into()));
    }
    Ok(headers)
}

/// Knows all that `${...}` gave, and whatever else stands where credentials do.
fn redactor(settings: &Endpoint, url: &Url, headers: &[(String, String)], proxy: Option<&Proxy>) -> Redactor {
    let mut redactor = Redactor::default();
    settings.clone().secrets_mut().for_each(|secret| redactor.add_references(secret));
    add_url_secrets(url, &mut redactor);
    for (_, value) in headers.iter().filter(|(name, _)| !PUBLIC_HEADERS.contains(&name.as_str())) {
        // Without a scheme such as `Bearer`.
        let credentials = value.split_once(' ').filter(|(first, _)| first.chars().all(char::is_alphabetic));
        add_literal(credentials.map_or(value, |(_, rest)| rest), &mut redactor);
    }
    let passwords = settings.login.iter().map(|(_, password)| password);
    let client_secrets = settings.oauth2.iter().map(|oauth2| &oauth2.client_secret);
    passwords.chain(client_secrets).for_each(|secret| redactor.add(secret.expose()));
    proxy.iter().for_each(|proxy| proxy.add_secrets(&mut redactor));
    redactor
}

pub(super) fn add_url_secrets(url: &Url, redactor: &mut Redactor) {
    url.password().iter().for_each(|password| redactor.add(password));
    url.query_pairs().for_each(|(_, value)| add_literal(&value, redactor));
    // Some APIs take their key as the user, with no password.
    add_literal(url.username(), redactor);
}

fn add_literal(value: &str, redactor: &mut Redactor) {
    if value.len() >= SHORTEST_LITERAL_SECRET {
        redactor.add(value);
    }
}

fn has_hole(setting: &Secret) -> bool {
    setting.as_written().split_once("{{").is_some_and(|(_, rest)| rest.contains("}}"))
}

pub(super) fn check_header(name: &str, value: &str) -> Result<(), &'static str> {
    HeaderName::try_from(name).map_err(|_| "not a header's name")?;
    HeaderValue::from_bytes(value.as_bytes()).map(drop).map_err(|_| "holds a line break or control character")
}

pub(super) fn parse_url(url: &Secret) -> Result<Url, String> {
    let url = Url::parse(url.expose()).map_err(|error| format!("not a URL such as http://host:port: {error}"))?;
    if ["http", "https"].contains(&url.scheme()) { Ok(url) } else { Err("must start with http:// or https://".into()) }
}

/// The header for basic authentication.
pub(super) fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// The same, for the user and password in a URL.
pub(super) fn login(url: &Url) -> Option<String> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy();
    (!url.username().is_empty()).then(|| basic(&decode(url.username()), &decode(url.password().unwrap_or_default())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_stays_under_its_endpoint_and_secrets_stay_out_of_replies() {
        let mut endpoint = Endpoint::at("http://ann:pa%20ssword@example.org:81/v1/?key=s3cret-key");
        endpoint.headers.insert("X-Token".into(), "Token t0ps3cret".into());
        let prepared = Prepared::new(&endpoint).unwrap();
        assert_eq!(prepared.target("/find?q=a").concat(), "/v1/find?q=a&key=s3cret-key");
        assert_eq!(prepared.target("").concat(), "/v1/?key=s3cret-key");
        assert_eq!(prepared.headers[0], ("authorization".into(), "Basic YW5uOnBhIHNzd29yZA==".into()));
        let echo = "no /v1?key=s3cret-key for Token t0ps3cret or Basic YW5uOnBhIHNzd29yZA==";
        assert_eq!(prepared.route.show(echo), "no /v1?key=*** for Token *** or Basic ***");
    }

    #[test]
    fn a_template_is_refused_with_the_place_where_it_works() {
        let mut endpoint = Endpoint::at("http://example.org");
        endpoint.headers.insert("X-Tenant".into(), "{{record.tenant}}".into());
        let invalid = Prepared::new(&endpoint).err().unwrap();
        assert!(invalid.path == ["headers", "X-Tenant"] && invalid.message.contains("the call's `headers`"));
        assert!(Prepared::new(&Endpoint::at("http://example.org/{{key}}")).err().unwrap().message.contains("`path`"));
    }
}
