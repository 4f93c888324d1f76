//! An endpoint's URL, headers and credentials.

use std::sync::Arc;

use awc::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use bytes::Bytes;
use rustls::ClientConfig;
use url::{Position, Url};

use super::connect::{no_tls, tls_config};
use super::oauth::{self, TokenSource};
use crate::rules::spec::Invalid;
use crate::settings::{Endpoint, Secret};

/// Shorter values are taken for settings rather than secrets, and would blank out too much of a reply.
const SHORTEST_SECRET: usize = 6;

/// An endpoint's settings, checked and ready to send.
pub(super) struct Prepared {
    /// The URL up to its query, with no credentials.
    base: String,
    query: Option<String>,
    /// Host and port, for errors.
    pub address: String,
    pub headers: HeaderMap,
    /// The headers that a call cannot set.
    pub reserved: Vec<String>,
    pub tls: Arc<ClientConfig>,
    pub max_response: usize,
    pub token: Option<TokenSource>,
    secrets: Vec<String>,
}

fn parse_url(url: &Secret) -> Result<Url, String> {
    let url = Url::parse(url.expose()).map_err(|error| format!("not a URL such as http://host:port: {error}"))?;
    if ["http", "https"].contains(&url.scheme()) { Ok(url) } else { Err("must start with http:// or https://".into()) }
}

impl Prepared {
    pub fn new(name: &str, endpoint: &Endpoint) -> Result<Self, Invalid> {
        let invalid = |at: &[&str], message: String| Invalid::new(&[&["endpoints", name], at].concat(), message);
        let url = parse_url(&endpoint.url).map_err(|message| invalid(&["url"], message))?;
        let address = url[Position::BeforeHost..Position::AfterPort].to_owned();
        let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut secrets: Vec<String> = url.query_pairs().map(|(_, value)| value.into_owned()).collect();
        secrets.extend(url.query().iter().flat_map(|query| query.split(['&', '='])).skip(1).step_by(2).map(Into::into));
        secrets.extend(url.password().map(decode));

        let mut pairs =
            vec![("host", address.clone()), ("user-agent", concat!("sluicebox/", env!("CARGO_PKG_VERSION")).into())];
        if !url.username().is_empty() {
            pairs.push((
                "authorization",
                oauth::basic(&decode(url.username()), &decode(url.password().unwrap_or_default())),
            ));
        }
        pairs.extend(endpoint.headers.iter().map(|(name, value)| (name.as_str(), value.expose().to_owned())));
        let mut headers = HeaderMap::new();
        for (text, value) in pairs {
            let name =
                HeaderName::try_from(text).map_err(|_| invalid(&["headers", text], "not a header's name".into()))?;
            let parsed = HeaderValue::try_from(&value);
            let parsed =
                parsed.map_err(|_| invalid(&["headers", text], "holds a line break or control character".into()))?;
            if ![header::HOST, header::USER_AGENT, header::CONTENT_TYPE, header::ACCEPT].contains(&name) {
                secrets.extend(value.split_whitespace().last().map(Into::into));
            }
            headers.insert(name, parsed);
        }
        secrets.retain(|secret| secret.len() >= SHORTEST_SECRET);

        let token_url = endpoint.oauth2.as_ref().map(|oauth| parse_url(&oauth.token_url)).transpose();
        let token_url = token_url.map_err(|message| invalid(&["oauth2", "token_url"], message))?;
        let identity = match (&endpoint.client_cert, &endpoint.client_key) {
            (Some(chain), Some(key)) => Some((chain.as_path(), key.as_path())),
            (None, None) => None,
            _ => return Err(invalid(&[], "`client_cert` and `client_key` go together".into())),
        };
        let tls = match token_url.iter().chain([&url]).any(|url| url.scheme() == "https") {
            true => tls_config(endpoint.ca.as_deref(), identity).map_err(|message| invalid(&[], message))?,
            false => no_tls(),
        };
        Ok(Self {
            base: format!("{}://{address}{}", url.scheme(), url.path()),
            query: url.query().map(Into::into),
            address,
            headers,
            reserved: endpoint.header_names(),
            tls,
            max_response: endpoint.max_response.as_u64() as usize,
            token: endpoint.oauth2.clone().zip(token_url).map(|(oauth, url)| TokenSource::new(oauth, url)),
            secrets,
        })
    }

    pub fn url(&self, target: &str) -> String {
        let base = if target.starts_with('/') { self.base.trim_end_matches('/') } else { &self.base };
        match &self.query {
            None => [base, target].concat(),
            Some(query) => [base, target, if target.contains('?') { "&" } else { "?" }, query].concat(),
        }
    }

    /// Error pages like to quote the request, and their text goes into logs and dead letters.
    pub fn redact(&self, body: Bytes, bearer: Option<&HeaderValue>) -> Bytes {
        let bearer = bearer.and_then(|value| value.to_str().ok()?.split(' ').next_back());
        self.secrets.iter().map(String::as_str).chain(bearer).fold(body, |body, secret| {
            match memchr::memmem::find(&body, secret.as_bytes()) {
                Some(_) => String::from_utf8_lossy(&body).replace(secret, "***").into(),
                None => body,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_stays_under_its_endpoint_and_secrets_stay_out_of_replies() {
        let mut endpoint = Endpoint::at("http://ann:pa%20ssword@example.org:81/v1/?key=s3cret-key");
        endpoint.headers.insert("X-Token".into(), "Token t0ps3cret".into());
        let prepared = Prepared::new("geo", &endpoint).unwrap();
        assert_eq!(prepared.url("/find?q=a"), "http://example.org:81/v1/find?q=a&key=s3cret-key");
        assert_eq!(prepared.url(""), "http://example.org:81/v1/?key=s3cret-key");
        assert_eq!(prepared.headers.get("authorization").unwrap(), "Basic YW5uOnBhIHNzd29yZA==");
        assert_eq!(prepared.redact("no /v1?key=s3cret-key for t0ps3cret".into(), None), "no /v1?key=*** for ***");
    }
}
