//! The checks that span sections, and each connector's own. None of them uses the network.

use sluicebox_actors::pipeline::Checked;
use sluicebox_actors::rules::spec::Invalid;

use super::document::within;
use super::sections::{AdminSection, ControlSection, Sections, SinkSection, SourceSection, TopicSection};
use crate::connector::kafka::{Scale, validate_topic};

const MAX_NAME_LENGTH: usize = 100;

pub fn validate(sections: &Sections) -> Result<(), Invalid> {
    validate_name(&sections.name)?;
    validate_source(&sections.source).map_err(|invalid| within(&["source"], invalid))?;
    match &sections.control {
        None => Ok(()),
        Some(ControlSection::Kafka(topic)) => validate_other_topic(topic, &sections.source),
        #[cfg(feature = "google")]
        Some(ControlSection::PubSub(control)) => match sections.source.subscription() {
            Some(source) if (&source.project, &source.subscription) == (&control.project, &control.subscription) => {
                Err(Invalid::new(&["subscription"], "this is the source's own subscription"))
            }
            _ => control.settings().validate(),
        },
    }
    .map_err(|invalid| within(&["control"], invalid))?;
    for (index, sink) in sections.sinks.iter().enumerate() {
        match sink {
            SinkSection::Stdout {} => Ok(()),
            SinkSection::Kafka(topic) => validate_other_topic(topic, &sections.source),
            #[cfg(feature = "google")]
            SinkSection::BigQuery(table) => table.validate(),
        }
        .map_err(|invalid| within(&["sinks", &index.to_string()], invalid))?;
    }
    match &sections.redis {
        Some(redis) => redis.validate().map_err(|invalid| within(&["redis"], invalid))?,
        None if sections.source.is_file() => {}
        None => return Err(Invalid::new(&[], "`[redis]` is missing: only a file source can do without it")),
    }
    sections.admin.iter().try_for_each(validate_admin).map_err(|invalid| within(&["admin"], invalid))
}

/// The name becomes part of Redis keys, a hash tag, a consumer group and a topic.
fn validate_name(name: &str) -> Result<(), Invalid> {
    let is_safe = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    if (1..=MAX_NAME_LENGTH).contains(&name.len()) && name.chars().all(is_safe) {
        return Ok(());
    }
    Err(Invalid::new(&["name"], format!("use 1 to {MAX_NAME_LENGTH} ASCII letters, digits, `-`, `_` and `.`")))
}

fn validate_source(source: &SourceSection) -> Result<(), Invalid> {
    source.topic().iter().try_for_each(validate_kafka)?;
    #[cfg(feature = "google")]
    source.subscription().iter().try_for_each(|subscription| subscription.settings().validate())?;
    source.format().validate()
}

fn validate_kafka(section: &TopicSection) -> Result<(), Invalid> {
    validate_topic(&section.topic)?;
    section.connection().validate()
}

fn validate_other_topic(section: &TopicSection, source: &SourceSection) -> Result<(), Invalid> {
    if source
        .topic()
        .is_some_and(|source| source.brokers.expose() == section.brokers.expose() && source.topic == section.topic)
    {
        return Err(Invalid::new(&["topic"], "this is the source's own topic"));
    }
    validate_kafka(section)
}

fn validate_admin(admin: &AdminSection) -> Result<(), Invalid> {
    for (name, token) in [("token", &admin.token), ("read_token", &admin.read_token)] {
        let is_usable = |token: &str| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        if token.as_ref().is_some_and(|token| !is_usable(token.expose())) {
            return Err(Invalid::new(&[name], "must be printable ASCII without spaces, and not empty"));
        }
    }
    match (&admin.token, &admin.read_token) {
        (None, Some(_)) => Err(Invalid::new(&["read_token"], "it protects nothing without `token`: set that too")),
        (None, None) if !admin.listen.0.ip().is_loopback() => {
            Err(Invalid::new(&["listen"], "others can reach this address, so set `token`, or listen on 127.0.0.1"))
        }
        (Some(token), Some(read_token)) if token == read_token => {
            Err(Invalid::new(&["read_token"], "must differ from `token`, or it could write too"))
        }
        _ => Ok(()),
    }
}

/// The mode that was asked for, unless it would give one key two owners; by default the widest that does not.
pub fn choose_scale(source: &SourceSection, checked: &Checked) -> Result<Scale, Invalid> {
    let refuse = |message| Err(Invalid::new(&["source", "scale"], message));
    match *source {
        SourceSection::File { .. } => Ok(Scale::Single),
        SourceSection::Kafka { scale, .. } => match scale {
            Some(Scale::Partitioned) if !checked.key_from_message => refuse(
                "the key comes from the record, so one key may lie in several partitions: use `single` or \
                 `repartition`, or take the key from `message.key`",
            ),
            Some(scale) => Ok(scale),
            None => Ok(if checked.key_from_message { Scale::Partitioned } else { Scale::Single }),
        },
        #[cfg(feature = "google")]
        SourceSection::PubSub { scale, ref key, .. } => match (scale, checked.needs_key || key.is_some()) {
            (Some(Scale::Repartition), _) => refuse("`repartition` needs a Kafka source"),
            (Some(Scale::Partitioned), true) => {
                refuse("a subscription may give one key's messages to any instance: keys need `single`")
            }
            (Some(scale), _) => Ok(scale),
            (None, is_keyed) => Ok(if is_keyed { Scale::Single } else { Scale::Partitioned }),
        },
    }
}
