//! Which proxy, if any, a request goes through.

use hyper_util::client::proxy::matcher::Matcher;
use url::{Host, Url};

use super::dial::Address;
use super::endpoint::login;
use crate::endpoint::ProxySetting;
use crate::secret::Redactor;

const SHAPE: &str = "expected http://[USER:PASSWORD@]HOST:PORT, with any of `/ # ? %` in the password percent-encoded";

#[derive(Clone)]
pub(super) struct Proxy {
    pub address: Address,
    /// The value of `Proxy-Authorization`.
    pub authorization: Option<String>,
    url: Url,
}

impl Proxy {
    pub fn choose(setting: &ProxySetting, target: &Url) -> Result<Option<Self>, String> {
        match setting {
            ProxySetting::Off => Ok(None),
            // As from a variable that is set only where there is a proxy.
            ProxySetting::Url(url) if url.expose().is_empty() => Ok(None),
            ProxySetting::Url(url) => Self::parse(url.expose()).map(Some),
            ProxySetting::Environment => Self::from_environment(target, |name| std::env::var(name).ok()),
        }
    }

    fn from_environment(target: &Url, environment: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, String> {
        let variable = |name: &str| {
            [name, &name.to_lowercase()].into_iter().filter_map(&environment).find(|value| !value.trim().is_empty())
        };
        let name = if target.scheme() == "https" { "HTTPS_PROXY" } else { "HTTP_PROXY" };
        match variable(name) {
            Some(url) if !is_loopback(target) && !is_exempt(target, variable("NO_PROXY").unwrap_or_default()) => {
                Self::parse(&url).map(Some).map_err(|message| format!("the variable {name} is unusable: {message}"))
            }
            _ => Ok(None),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let scheme = if text.contains("://") { "" } else { "http://" };
        match Url::parse(&format!("{scheme}{}", text.trim())) {
            Ok(url) if url.scheme() == "http" && url.path() == "/" && url.query().or(url.fragment()).is_none() => {
                Ok(Self { address: Address::of(&url), authorization: login(&url), url })
            }
            _ => Err(SHAPE.into()),
        }
    }

    pub fn add_secrets(&self, redactor: &mut Redactor) {
        let credentials = self.authorization.as_deref().and_then(|header| header.strip_prefix("Basic "));
        self.url.password().into_iter().chain(credentials).for_each(|secret| redactor.add(secret));
    }
}

fn is_loopback(target: &Url) -> bool {
    match target.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        Some(Host::Domain(name)) => name.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        None => false,
    }
}

/// Whether the list in `NO_PROXY` covers the target.
fn is_exempt(target: &Url, no_proxy: String) -> bool {
    let everything_else = Matcher::builder().all("proxy").no(no_proxy).build_lossy();
    target.origin().ascii_serialization().parse().is_ok_and(|origin| everything_else.intercept(&origin).is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(target: &str, variables: &[(&str, &str)]) -> Result<Option<String>, String> {
        let environment = |name: &str| variables.iter().find(|(set, _)| *set == name).map(|(_, it)| it.to_string());
        let proxy = Proxy::from_environment(&target.parse().unwrap(), environment)?;
        Ok(proxy.map(|proxy| proxy.address.to_string()))
    }

    #[test]
    fn the_variables_choose_by_scheme_and_leave_out_loopback_and_the_exempt() {
        let variables =
            [("HTTPS_PROXY", "http://a:1/"), ("http_proxy", "b:2"), ("no_proxy", ".corp.test, 192.0.2.0/24")];
        assert_eq!(chosen("https://api.test", &variables), Ok(Some("a:1".into())));
        assert_eq!(chosen("http://notcorp.test", &variables), Ok(Some("b:2".into())));
        for direct in
            ["https://a.corp.test", "http://192.0.2.7:81", "http://localhost", "https://[::1]", "http://127.1"]
        {
            assert_eq!(chosen(direct, &variables), Ok(None), "{direct}");
        }
        assert_eq!(chosen("https://api.test", &[("HTTPS_PROXY", ""), ("HTTP_PROXY", "b:2")]), Ok(None));
    }

    #[test]
    fn an_unusable_variable_is_named_without_its_value() {
        for url in ["socks5://me:hunter2@host:1080", "http://me:hunter2/@host:1"] {
            let error = chosen("https://api.test", &[("HTTPS_PROXY", url)]).unwrap_err();
            assert!(error.contains("HTTPS_PROXY") && !error.contains("hunter2"), "{error}");
        }
    }
}
