//! `sluicebox ctl`: the admin API from a terminal.

mod action;
mod render;
mod reports;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use serde_json::Value;
use sluicebox_actors::enrich::http::{client, tls_config};
use url::Url;

use self::action::{Action, Request, request};
use super::process::say;
use super::table::printable;

/// Longer than a dry run may take.
const TIMEOUT: Duration = Duration::from_secs(90);
const MAX_REPLY_BYTES: usize = 1 << 30;

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    action: Action,
    /// The instance's admin API
    #[arg(long, global = true, env = "SLUICEBOX_URL", default_value = "http://127.0.0.1:7171", value_parser = http_url)]
    url: Url,
    /// Its token or read token. Other users can see an argument, so prefer the variable
    #[arg(long, global = true, env = "SLUICEBOX_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Print the API's reply as it is
    #[arg(long, global = true)]
    json: bool,
}

fn http_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("expected a URL such as http://127.0.0.1:7171")
}

pub async fn run(options: Options) -> Result<()> {
    let Request { method, path, body, render } = request(options.action)?;
    let origin = options.url.origin().ascii_serialization();
    let client = client(tls_config(None, None).map_err(|cause| anyhow!(cause))?);
    let mut request = client.request(method, format!("{origin}{}{path}", options.url.path().trim_end_matches('/')));
    if let Some(token) = options.token {
        request = request.bearer_auth(token.trim());
    }

    let exchange = async {
        let unreachable = |error| anyhow!("cannot reach {origin}: {error}. Is sluicebox running there? See --url");
        let mut response = request.send_body(body).await.map_err(unreachable)?;
        anyhow::Ok((response.status(), response.body().limit(MAX_REPLY_BYTES).await?))
    };
    let (status, reply) = tokio::time::timeout(TIMEOUT, exchange).await.context("no answer came")??;
    let reply = String::from_utf8_lossy(&reply);
    if !status.is_success() {
        let failure: Value = serde_json::from_str(&reply).unwrap_or_default();
        let hint = if status == 401 { ": set SLUICEBOX_TOKEN" } else { "" };
        bail!("{} ({status}){hint}", printable(failure["error"].as_str().unwrap_or("the request was refused")));
    }
    let render = if options.json { render::verbatim } else { render };
    Ok(say(render(&reply).with_context(|| format!("{origin} does not answer as sluicebox does"))?)?)
}
