//! Tries the servers that a configuration names, without reading a record or changing anything.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join_all};
use sluicebox_actors::enrich::http::Remote;
use sluicebox_actors::pipeline;
use sluicebox_actors::port::{HttpRequest, PortResult, Unavailable};
use sluicebox_actors::rules::request::Request;
use sluicebox_actors::settings::Settings;
use tokio::time::timeout;

use super::file::FileSource;
#[cfg(feature = "google")]
use super::google::{BigQuerySink, ProbeError, probe_subscription};
use super::kafka;
use super::redis::{RedisSettings, RedisStore};
#[cfg(feature = "google")]
use crate::config::SubscriptionSection;
use crate::config::{Config, ControlSection, SinkSection, SourceSection, TopicSection};

const PATIENCE: Duration = Duration::from_secs(20);

/// What was found, or what to fix.
pub type Finding = PortResult<String>;

/// A finding for each section, all tried at once.
pub async fn everything(config: &Config) -> Vec<(String, Finding)> {
    let sections = &config.sections;
    let mut probes: Vec<(String, LocalBoxFuture<Finding>)> =
        vec![("source".into(), source(&sections.source).boxed_local())];
    let format = sections.source.format();
    if format.schema_registry.is_some() {
        let registry = async move { format.probe().await.map(|()| "it answers".into()) };
        probes.push(("source.schema_registry".into(), registry.boxed_local()));
    }
    probes.extend(sections.control.iter().map(|section| ("control".into(), control(section).boxed_local())));
    probes.extend(sections.redis.iter().map(|section| ("redis".into(), redis(config, section).boxed_local())));
    let endpoints = sections.endpoints.keys();
    probes.extend(endpoints.map(|name| (format!("endpoints.{name}"), endpoint(config, name).boxed_local())));
    let sinks = sections.sinks.iter().enumerate();
    probes.extend(sinks.filter_map(|(index, section)| Some((format!("sinks.{index}"), sink(section)?))));

    let bounded = |(name, probe)| async move {
        let silent = |_| Err(Unavailable("no answer came; check the address and any firewall".into()));
        (name, timeout(PATIENCE, probe).await.unwrap_or_else(silent))
    };
    join_all(probes.into_iter().map(bounded)).await
}

/// Refuses a table that is missing or forbidden. One that cannot be reached shows later, as a wait.
#[cfg(feature = "google")]
pub async fn tables(config: &Config) -> PortResult<()> {
    for section in &config.sections.sinks {
        if let SinkSection::BigQuery(table) = section
            && let Err(ProbeError::Definite(cause)) = BigQuerySink::new(table).probe().await
        {
            return Err(Unavailable(cause));
        }
    }
    Ok(())
}

async fn source(section: &SourceSection) -> Finding {
    match section.clone() {
        SourceSection::Kafka { brokers, topic: name, properties, oauth2, .. } => {
            topic(&TopicSection { topic: name, brokers, properties, oauth2 }).await
        }
        #[cfg(feature = "google")]
        SourceSection::PubSub { project, subscription: name, endpoint, .. } => {
            subscription(&SubscriptionSection { subscription: name, project, endpoint }).await
        }
        SourceSection::File { path, .. } => FileSource::new(path).probe().await.map(|()| "it can be read".into()),
    }
}

async fn control(section: &ControlSection) -> Finding {
    match section {
        ControlSection::Kafka(section) => topic(section).await,
        #[cfg(feature = "google")]
        ControlSection::PubSub(section) => subscription(section).await,
    }
}

fn sink(section: &SinkSection) -> Option<LocalBoxFuture<'_, Finding>> {
    match section {
        SinkSection::Stdout {} => None,
        SinkSection::Kafka(section) => Some(topic(section).boxed_local()),
        #[cfg(feature = "google")]
        SinkSection::BigQuery(table) => Some(Box::pin(async {
            BigQuerySink::new(table).probe().await?;
            Ok(format!("table {} takes rows", table.table))
        })),
    }
}

pub async fn topic(section: &TopicSection) -> Finding {
    let finding = kafka::probe(&section.connection(), &section.topic).await;
    finding.map_err(|fault| Unavailable(format!("topic {}: {fault}", section.topic)))
}

#[cfg(feature = "google")]
async fn subscription(section: &SubscriptionSection) -> Finding {
    probe_subscription(&section.settings()).await?;
    Ok(format!("subscription {} can be read", section.subscription))
}

async fn redis(config: &Config, section: &RedisSettings) -> Finding {
    let mistake = |invalid| Unavailable(config.locate(invalid).0);
    let kinds: Vec<_> =
        sluicebox_actors::pipeline::compile(&config.settings()).map_err(mistake)?.data_types().collect();
    let facts = RedisStore::new(&config.sections.name, section).map_err(mistake)?.probe(&kinds).await?;
    pipeline::check(&Settings { hash_tags: facts.cluster, ..config.settings() }).map_err(mistake)?;
    Ok(format!("the {} runs scripts and will not evict state", if facts.cluster { "Cluster" } else { "server" }))
}

/// A real call may cost money or do something, so this asks only for the headers of the endpoint's own URL. It gets
/// a token and passes the proxy as a call would.
async fn endpoint(config: &Config, name: &str) -> Finding {
    let settings = &config.sections.endpoints[name];
    let remote =
        Remote::new(&["endpoints", name], settings).map_err(|invalid| Unavailable(config.locate(invalid).0))?;
    let request = Request::new("HEAD", "", None);
    let response = remote.client().send(HttpRequest { request: &request, accept: &[], idempotency_key: None }).await;
    let status = response.map_err(|error| Unavailable(error.to_string()))?.status;
    let token = if settings.oauth2.is_some() { "a token was issued, and " } else { "" };
    let through = remote.proxy().map(|proxy| format!(" through the proxy {proxy}")).unwrap_or_default();
    let answer = format!("{token}it answers HEAD with {status}{through}");
    // Over plain HTTP, a proxy's own refusals look like the API's answers.
    let may_be_the_proxys = !through.is_empty() && settings.url.expose().starts_with("http:");
    match status {
        401 if may_be_the_proxys => {
            Err(Unavailable(format!("{answer}; check the proxy's user and password, and `headers` or `oauth2`")))
        }
        401 => Err(Unavailable(format!("{answer}; check `headers` or `oauth2`"))),
        502..=504 => Err(Unavailable(format!("{answer}; check that the API is up"))),
        500 if may_be_the_proxys => Err(Unavailable(format!("{answer}; check that the proxy can reach the API"))),
        301..=303 | 307 | 308 => Ok(format!("{answer}; calls follow no redirect, so check `url`")),
        _ => Ok(format!("{answer}; only a real call can prove a path or a permission")),
    }
}
