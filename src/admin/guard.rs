//! Who may call a route.

use actix_web::http::StatusCode;
use actix_web::http::header::{self, HeaderMap};
use sluicebox_actors::settings::Secret;
use subtle::ConstantTimeEq;
use url::{Host, Url};

use super::failure::Failure;
use crate::config::AdminSection;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Probes and the dashboard's files, which tell nothing about the data.
    Open,
    Read,
    Write,
}

/// Tells what the caller may do, if that is at least `access`.
pub fn admit(settings: &AdminSection, access: Access, headers: &HeaderMap) -> Result<Access, Failure> {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    match &settings.token {
        _ if access == Access::Open => Ok(Access::Open),
        Some(token) => check_token(token, settings.read_token.as_ref(), access, text(header::AUTHORIZATION.as_str())),
        None => check_site(text).map(|()| Access::Write).map_err(|error| Failure::new(StatusCode::FORBIDDEN, error)),
    }
}

fn check_token(
    token: &Secret,
    read_token: Option<&Secret>,
    access: Access,
    authorization: Option<&str>,
) -> Result<Access, Failure> {
    let given = authorization.and_then(|value| value.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, given)| given.trim());
    let is = |secret: &Secret| {
        given.is_some_and(|given| given.as_bytes().ct_eq(secret.current().expose().as_bytes()).into())
    };
    match (is(token), read_token.is_some_and(is), access) {
        (true, _, _) => Ok(Access::Write),
        (_, true, Access::Read) => Ok(Access::Read),
        (_, true, _) => Err(Failure::new(StatusCode::FORBIDDEN, "this token can only read")),
        _ => Err(Failure::new(StatusCode::UNAUTHORIZED, "send the admin token as `Authorization: Bearer TOKEN`")),
    }
}

/// Without a token the API is on loopback, where only the operator's own browser could bring a stranger's request.
/// A browser says where a request comes from, forms included, and a page cannot make it lie.
fn check_site<'a>(text: impl Fn(&str) -> Option<&'a str>) -> Result<(), &'static str> {
    let own = text("host").and_then(|host| Url::parse(&format!("http://{host}")).ok());
    // Any other name may be a stranger's, pointed at this address after its page has loaded.
    let is_local = |url: &Url| {
        url.host().is_some_and(|host| matches!(host, Host::Domain("localhost") | Host::Ipv4(_) | Host::Ipv6(_)))
    };
    let own = own.filter(is_local).ok_or("without `admin.token`, use `localhost` or an IP address as the host")?;

    let is_own = |url: &str| Url::parse(url).is_ok_and(|url| url.origin() == own.origin());
    let from_here = text("origin").or(text("referer")).is_none_or(is_own)
        && text("sec-fetch-site").is_none_or(|site| matches!(site, "same-origin" | "none"));
    from_here.then_some(()).ok_or("requests from other sites are refused")
}
