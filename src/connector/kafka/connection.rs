//! How to reach a cluster, and the librdkafka settings of each kind of client.

use std::collections::BTreeMap;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::KafkaError;
use rdkafka::producer::BaseProducer;
use rdkafka::types::RDKafkaConfRes;
use sluicebox_actors::rules::spec::Invalid;
use sluicebox_actors::settings::{OAuth2, Secret};

use super::context::Context;
use super::ffi;
use super::login::Tokens;

/// Properties that are not the user's to set, under every name that librdkafka knows them by.
const RESERVED: &[(&[&str], &str)] = &[
    (&["bootstrap.servers", "metadata.broker.list"], "set `brokers` instead"),
    (&["group.id"], "the pipeline's `name` names the consumer group"),
    (&["auto.offset.reset"], "it would skip records in silence; `start` says where a new pipeline begins"),
    (
        &["enable.auto.commit", "auto.commit.enable", "enable.auto.offset.store", "offset.store.method"],
        "offsets are committed only for finished records",
    ),
    (&["isolation.level"], "records of aborted transactions must have no effect"),
    (&["enable.partition.eof"], "it tells how far a partition has been read"),
    (&["allow.auto.create.topics"], "a mistyped topic must not be created"),
    (&["topic.blacklist"], "it could hide the pipeline's own topics"),
    (&["statistics.interval.ms"], "the statistics steer how much is fetched"),
    (&["fetch.error.backoff.ms"], "it keeps a re-created topic from being read at the old offsets"),
    (
        &[
            "acks",
            "request.required.acks",
            "enable.idempotence",
            "enable.gapless.guarantee",
            "retries",
            "message.send.max.retries",
            "message.timeout.ms",
            "delivery.timeout.ms",
            "delivery.report.only.error",
            "queuing.strategy",
            "partitioner",
            "transactional.id",
        ],
        "every row must be acknowledged by all replicas, in its key's order",
    ),
];

/// Well below the usual limit of a topic, which refuses a batch as a whole. A larger record is a batch of its own.
pub(super) const BATCH_BYTES: usize = 256 << 10;

/// A Kafka cluster.
#[derive(Clone)]
pub struct Connection {
    /// `host:port`, separated by commas.
    pub(super) brokers: Secret,
    /// librdkafka settings, such as `security.protocol`. Those that would break a guarantee are refused.
    pub(super) properties: BTreeMap<String, Secret>,
    pub(super) oauth2: Option<OAuth2>,
    pub(super) tokens: Tokens,
}

#[derive(Clone, Copy)]
pub(super) enum Role<'a> {
    /// Asks about a topic, and about the offsets of a group if one is named.
    Scout(Option<&'a str>),
    /// Joins the named group.
    Member(&'a str),
    Reader {
        fetch_bytes: u64,
    },
    Producer,
}

impl Connection {
    pub fn new(brokers: Secret, properties: BTreeMap<String, Secret>, oauth2: Option<OAuth2>) -> Self {
        Self { brokers, properties, oauth2, tokens: Tokens::default() }
    }

    pub fn at(brokers: &str) -> Self {
        Self::new(brokers.into(), BTreeMap::new(), None)
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        let brokers = self.brokers.expose();
        if brokers.split(',').all(|broker| broker.trim().is_empty()) || brokers.contains('\0') {
            return Err(Invalid::new(&["brokers"], "name at least one broker, as `host:port`"));
        }
        self.validate_login()?;
        for (name, value) in &self.properties {
            check_property(name, value.expose()).map_err(|message| Invalid::new(&["properties", name], message))?;
        }
        // With no broker to call, a new client checks how the properties fit together and loads the files they name.
        let offline = Self { brokers: Secret::default(), ..self.clone() };
        // A consumer polls as it closes, which must fetch no token.
        let context = || Context::new(&Self { oauth2: None, ..self.clone() });
        let consumer = |role| offline.config(role).create_with_context::<_, BaseConsumer<_>>(context()).map(drop);
        consumer(Role::Reader { fetch_bytes: 1 << 20 })
            .and_then(|()| consumer(Role::Member("check")))
            .and_then(|()| offline.config(Role::Producer).create::<BaseProducer>().map(drop))
            .map_err(|error| Invalid::new(&["properties"], context().redact(&error.to_string())))
    }

    pub(super) fn property(&self, name: &str) -> Option<&str> {
        self.properties.get(name).map(Secret::expose)
    }

    pub(super) fn fixes_fetch_size(&self) -> bool {
        self.property("fetch.max.bytes").is_some()
    }

    pub(super) fn uses_kip_848(&self) -> bool {
        self.property("group.protocol").is_some_and(|protocol| protocol.eq_ignore_ascii_case("consumer"))
    }

    pub(super) fn config(&self, role: Role<'_>) -> ClientConfig {
        ffi::keep_openssl_at_exit();
        let mut config = ClientConfig::new();
        let debug = self.property("debug").is_some();
        config.set_log_level(if debug { RDKafkaLogLevel::Debug } else { RDKafkaLogLevel::Warning });
        let mut set = |pairs: &[(&str, &str)]| {
            for &(name, value) in pairs {
                config.set(name, value);
            }
        };
        set(&[
            ("bootstrap.servers", self.brokers.expose()),
            ("client.id", "sluicebox"),
            ("allow.auto.create.topics", "false"),
            ("socket.nagle.disable", "true"),
            ("socket.keepalive.enable", "true"),
            ("reconnect.backoff.max.ms", "1000"),
            ("enable.metrics.push", "false"),
        ]);
        if self.property("ssl.ca.pem").is_none() && std::env::var_os("SSL_CERT_FILE").is_none() {
            // A vendored OpenSSL would look for the system's certificates where it was compiled.
            set(&[("ssl.ca.location", "probe")]);
        }
        if self.oauth2.is_some() {
            set(&[("security.protocol", "SASL_SSL"), ("sasl.mechanism", "OAUTHBEARER")]);
        }
        if !matches!(role, Role::Producer) {
            set(&[
                ("enable.auto.commit", "false"),
                ("enable.auto.offset.store", "false"),
                ("isolation.level", "read_committed"),
            ]);
        }
        match role {
            Role::Scout(None) => {}
            Role::Scout(Some(group)) => set(&[("group.id", group), ("group.protocol", "classic")]),
            Role::Member(group) => {
                // The group hands out a new partition once a member has seen it.
                set(&[("group.id", group), ("topic.metadata.refresh.interval.ms", "1000")]);
                // Under KIP-848 these are the broker's to choose.
                if !self.uses_kip_848() {
                    set(&[
                        ("group.protocol", "classic"),
                        ("partition.assignment.strategy", "cooperative-sticky"),
                        ("session.timeout.ms", "6000"),
                        ("heartbeat.interval.ms", "500"),
                    ]);
                }
            }
            Role::Reader { fetch_bytes } => set(&[
                ("auto.offset.reset", "error"),
                ("enable.partition.eof", "true"),
                ("statistics.interval.ms", "1000"),
                // Longer than `topic::TRUSTED_FOR`.
                ("fetch.error.backoff.ms", "1000"),
                ("fetch.max.bytes", &fetch_bytes.to_string()),
                // Enough to keep the engine busy through one back-off and one round trip.
                ("queued.min.messages", "10000"),
                ("queued.max.messages.kbytes", "4096"),
                ("fetch.queue.backoff.ms", "5"),
            ]),
            Role::Producer => set(&[
                ("enable.idempotence", "true"),
                // A message waits out an outage: one that timed out could be overtaken by the next.
                ("message.timeout.ms", "0"),
                ("partitioner", "murmur2_random"),
                // Callers hand over whole batches and wait for them.
                ("linger.ms", "1"),
                ("batch.size", &BATCH_BYTES.to_string()),
                ("queue.buffering.max.kbytes", "32768"),
                // How soon a missing topic is named, and how soon it is used once it exists.
                ("topic.metadata.propagation.max.ms", "1000"),
                ("topic.metadata.refresh.interval.ms", "2000"),
            ]),
        }
        for (name, value) in &self.properties {
            if matches!(role, Role::Member(_)) || !name.starts_with("group.") {
                // Under two names, one setting would take either value, by chance.
                config.set(if name == "queue.buffering.max.ms" { "linger.ms" } else { name }, value.current().expose());
            }
        }
        if let Role::Reader { .. } = role {
            // librdkafka wants `fetch.max.bytes` to be no less. It limits nothing that a consumer receives.
            config.set("message.max.bytes", "1000");
        }
        config
    }
}

fn check_property(name: &str, value: &str) -> Result<(), String> {
    let bare = name.strip_prefix("topic.").unwrap_or(name);
    if let Some((_, reason)) = RESERVED.iter().find(|(names, _)| names.contains(&name) || names.contains(&bare)) {
        return Err(format!("`{name}` cannot be set: {reason}"));
    }
    match ClientConfig::new().set(name, value).create_native_config() {
        Ok(_) => Ok(()),
        Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..)) => {
            Err(format!("`{name}` is not a librdkafka property; its CONFIGURATION.md lists them"))
        }
        // librdkafka's text is worth passing on only where it does not repeat the value.
        Err(KafkaError::ClientConfig(_, reason, ..)) if value.split(',').all(|part| !reason.contains(part.trim())) => {
            Err(reason.trim().into())
        }
        Err(_) => Err(format!("librdkafka does not accept this value for `{name}`")),
    }
}

/// Kafka's own rule for names. The path of the error is `topic`.
pub fn validate_topic(name: &str) -> Result<(), Invalid> {
    let legal = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if legal && (1..=249).contains(&name.len()) && name != "." && name != ".." {
        return Ok(());
    }
    Err(Invalid::new(&["topic"], "a topic's name is 1 to 249 letters, digits, `.`, `_` and `-`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn validate(properties: &[(&str, &str)]) -> Result<(), String> {
        let properties = properties.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Connection::new("127.0.0.1:1".into(), properties, None).validate().map_err(|invalid| invalid.to_string())
    }

    #[test]
    fn properties_that_break_a_guarantee_are_refused_under_any_name() {
        for name in ["enable.auto.commit", "topic.auto.offset.reset", "request.required.acks", "group.id"] {
            assert!(validate(&[(name, "1")]).unwrap_err().contains("cannot be set"), "{name}");
        }
    }

    #[test]
    fn security_settings_and_both_group_protocols_are_accepted() {
        let login = [("sasl.mechanism", "SCRAM-SHA-512"), ("sasl.username", "u"), ("sasl.password", "p")];
        assert_eq!(validate(&[&login[..], &[("security.protocol", "SASL_SSL")]].concat()), Ok(()));
        assert_eq!(validate(&[("group.protocol", "consumer")]), Ok(()));
        assert_eq!(validate(&[("group.protocol", "classic"), ("message.max.bytes", "9000000")]), Ok(()));
    }

    #[test]
    fn a_property_replaces_our_default_under_its_other_name_too() {
        let properties = [("queue.buffering.max.ms".into(), "50".into())].into();
        let config = Connection::new("".into(), properties, None).config(Role::Producer);
        assert_eq!((config.get("linger.ms"), config.get("queue.buffering.max.ms")), (Some("50"), None));
    }

    #[test]
    fn a_login_that_could_get_no_token_is_refused() {
        for property in [("sasl.mechanisms", "oauthbearer"), ("sasl.oauthbearer.method", "oidc")] {
            assert!(validate(&[("security.protocol", "SASL_SSL"), property]).unwrap_err().contains("set `oauth2 = "));
        }
    }

    #[test]
    fn mistakes_are_named_without_their_values() {
        assert!(validate(&[("sasl.pasword", "hunter2")]).unwrap_err().contains("not a librdkafka property"));
        for mistake in [
            &[("security.protocol", "hunter2")][..],
            &[("security.protocol", "ssl"), ("ssl.ca.location", "/hunter2")],
            &[("security.protocol", "sasl_ssl"), ("sasl.mechanism", "hunter2")],
        ] {
            let message = validate(mistake).unwrap_err();
            assert!(message.starts_with("properties") && !message.contains("hunter2"), "{message}");
        }
        let clash = validate(&[("group.protocol", "consumer"), ("session.timeout.ms", "9000")]).unwrap_err();
        assert!(clash.contains("session.timeout.ms"), "{clash}");
    }
}
