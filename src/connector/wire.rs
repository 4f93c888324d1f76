//! From the configuration's sections to the engine's ports.

use std::sync::Arc;

use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::pipeline::Ports;
use sluicebox_actors::port::{ControlFeed, Sink, Source, Store};
use sluicebox_actors::rules::key::KeyRule;
use sluicebox_actors::rules::spec::Invalid;

use super::file::FileSource;
use super::format::{Decoder, FormatSettings, decoded};
#[cfg(feature = "google")]
use super::google::{BigQuerySink, PubSubFeed, PubSubSettings, PubSubSource};
use super::kafka::{Connection, KafkaFeed, KafkaSink, KafkaSource, Scale, SourceOptions};
use super::stdout::StdoutSink;
use crate::config::document::within;
use crate::config::{Config, ControlSection, Sections, SinkSection, SourceSection};

pub fn ports(config: &Config, store: Arc<dyn Store>, blockers: &Blockers) -> Result<Ports, Invalid> {
    Ok(Ports {
        source: source(&config.sections, config.scale, blockers)?,
        control: config.sections.control.as_ref().map(|section| control(section, blockers.clone())),
        store,
        sinks: config.sections.sinks.iter().map(sink).collect(),
        api: None,
        blockers: blockers.clone(),
        on_dead: None,
    })
}

pub fn source(sections: &Sections, scale: Scale, blockers: &Blockers) -> Result<Arc<dyn Source>, Invalid> {
    let decoder = decoder(&sections.source.format(), blockers)?;
    let source: Arc<dyn Source> = match sections.source.clone() {
        SourceSection::Kafka { brokers, topic, properties, oauth2, key, start, .. } => {
            let options = SourceOptions {
                name: sections.name.clone(),
                connection: Connection::new(brokers, properties, oauth2),
                topic,
                scale,
                start: start.0,
                key: KeyRule::compile(key.as_deref())?,
                decoder: decoder.clone(),
            };
            Arc::new(KafkaSource::new(options, blockers.clone()))
        }
        #[cfg(feature = "google")]
        SourceSection::PubSub { project, subscription, endpoint, .. } => {
            let settings = PubSubSettings { project, subscription, endpoint };
            Arc::new(PubSubSource::new(&settings, &sections.limits, blockers.clone()))
        }
        SourceSection::File { path, format, .. } => Arc::new(FileSource::new(path).in_format(format)),
    };
    Ok(decoder.into_iter().fold(source, decoded))
}

/// `None` for plain JSON.
pub fn decoder(format: &FormatSettings, blockers: &Blockers) -> Result<Option<Decoder>, Invalid> {
    Decoder::new(format, blockers.clone()).map_err(|invalid| within(&["source"], invalid))
}

fn control(section: &ControlSection, blockers: Blockers) -> Box<dyn ControlFeed> {
    match section {
        ControlSection::Kafka(topic) => Box::new(KafkaFeed::new(&topic.connection(), &topic.topic, blockers)),
        #[cfg(feature = "google")]
        ControlSection::PubSub(subscription) => Box::new(PubSubFeed::new(&subscription.settings(), blockers)),
    }
}

fn sink(section: &SinkSection) -> Box<dyn Sink> {
    match section {
        SinkSection::Stdout {} => Box::new(StdoutSink::new()),
        SinkSection::Kafka(topic) => Box::new(KafkaSink::new(&topic.connection(), &topic.topic)),
        #[cfg(feature = "google")]
        SinkSection::BigQuery(table) => Box::new(BigQuerySink::new(table)),
    }
}
