//! What librdkafka reports on the side: kept out of the log, and used to explain the next failure.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::client::{Client, OAuthToken};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use sluicebox_actors::port::Unavailable;
use sluicebox_actors::secret::Redactor;

use super::fetch_size::Statistics;
use super::{Connection, ffi};

/// Shorter values, such as `1` or `ssl`, occur in any text.
const SHORTEST_REDACTED: usize = 4;
/// How often a client looks whether its password's file has changed.
const RELOAD_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Context {
    connection: Connection,
    /// The latest failure of a connection. Requests only time out, and do not say why.
    trouble: Arc<Mutex<Option<(Code, String)>>>,
    statistics: Arc<Mutex<Option<Statistics>>>,
    has_logged: Arc<AtomicBool>,
    redactor: Arc<Mutex<Redactor>>,
    login_read_at: Arc<Mutex<Instant>>,
}

impl Context {
    pub fn new(connection: &Connection) -> Self {
        let mut redactor = Redactor::default();
        redactor.add_references(&connection.brokers);
        connection.properties.values().for_each(|value| redactor.add_references(value));
        Self {
            connection: connection.clone(),
            trouble: Arc::default(),
            statistics: Arc::default(),
            has_logged: Arc::default(),
            redactor: Arc::new(Mutex::new(redactor)),
            login_read_at: Arc::new(Mutex::new(Instant::now())),
        }
    }

    /// Hands the client a password whose file has changed, for its next connection. Every client's loop calls this.
    pub fn renew_password(&self, client: &Client<impl ClientContext>) {
        let mut read_at = self.login_read_at.lock();
        if read_at.elapsed() < RELOAD_EVERY {
            return;
        }
        *read_at = Instant::now();
        if let Some([user, password]) = self.connection.rotating_login() {
            self.redactor.lock().add(&password);
            ffi::set_credentials(client, &user, &password);
        }
    }

    /// For a client that is not polled before it is used, and so would not ask for its token in time.
    pub fn give_token(&self, client: &Client<impl ClientContext>) -> Result<(), Unavailable> {
        if self.connection.oauth2.is_none() {
            return Ok(());
        }
        let token = self.connection.token().map_err(Unavailable)?;
        ffi::set_token(client, &token).map_err(|code| Unavailable(format!("librdkafka refuses the token: {code}")))
    }

    pub fn redact(&self, text: &str) -> String {
        // These two are chosen from a fixed list, whose words librdkafka also uses in its advice.
        let chosen = |name: &str| name == "group.protocol" || name == "security.protocol";
        let values =
            self.connection.properties.iter().filter(|(name, _)| !chosen(name)).map(|(_, value)| value.expose());
        values
            .filter(|value| value.len() >= SHORTEST_REDACTED)
            .fold(self.redactor.lock().redact(text), |text, value| text.replace(value, "…"))
    }

    pub fn forget_trouble(&self) {
        self.trouble.lock().take();
    }

    pub fn take_statistics(&self) -> Option<Statistics> {
        self.statistics.lock().take()
    }

    /// What went wrong, and what to check.
    pub fn explain(&self, error: &KafkaError) -> Unavailable {
        match error.rdkafka_error_code() {
            Some(code) => self.explain_code(code),
            None => Unavailable(self.redact(&error.to_string())),
        }
    }

    pub fn explain_code(&self, code: Code) -> Unavailable {
        let brokers = self.connection.brokers.as_written();
        Unavailable(match code {
            Code::UnknownTopic | Code::UnknownTopicOrPartition => {
                format!("the topic does not exist at {brokers}; create it, or check its name")
            }
            Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed | Code::ClusterAuthorizationFailed => {
                format!("Kafka at {brokers} denies access: {code}; check this user's ACLs")
            }
            code if is_connection_trouble(code) => {
                let (code, reason) = self.trouble.lock().clone().unwrap_or((code, "no answer".into()));
                let check = match code {
                    Code::Authentication if self.connection.oauth2.is_some() => {
                        "`oauth2`, and which tokens the brokers accept"
                    }
                    Code::Authentication => "`sasl.mechanism`, `sasl.username` and `sasl.password`",
                    Code::SSL => "`security.protocol`, `ssl.ca.location` and the broker's certificate",
                    _ => "`brokers`, `security.protocol`, and that the brokers run and advertise reachable addresses",
                };
                format!("cannot reach Kafka at {brokers}: {reason}; check {check}")
            }
            code => format!("Kafka at {brokers} reports {code}"),
        })
    }
}

/// Hands the client's queued logs, errors and statistics to its context.
pub fn serve_events(client: &BaseConsumer<Context>) {
    client.context().renew_password(client.client());
    // A poll returns at each error, and otherwise at its deadline, whether or not the queue is empty by then.
    let has_logged = &client.context().has_logged;
    while client.poll(Duration::from_millis(1)).is_some() || has_logged.swap(false, Ordering::Relaxed) {}
}

/// librdkafka mends these by itself, as soon as it can.
pub fn is_connection_trouble(code: Code) -> bool {
    matches!(
        code,
        Code::OperationTimedOut
            | Code::TimedOutQueue
            | Code::BrokerTransportFailure
            | Code::AllBrokersDown
            | Code::Resolve
            | Code::Authentication
            | Code::SSL
            | Code::WaitingForCoordinator
    )
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn Error>> {
        Ok(self.connection.token()?)
    }

    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        self.has_logged.store(true, Ordering::Relaxed);
        tracing::debug!(target: "librdkafka", "{facility}: {}", self.redact(message));
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let reason = self.redact(reason);
        tracing::debug!(target: "librdkafka", "{error}: {reason}");
        // "All brokers down" follows every failure, and would hide its cause.
        if let Some(code) = error.rdkafka_error_code().filter(|&code| code != Code::AllBrokersDown) {
            *self.trouble.lock() = Some((code, reason));
        }
    }

    fn stats_raw(&self, json: &[u8]) {
        *self.statistics.lock() = serde_json::from_slice(json).ok();
    }
}

impl ConsumerContext for Context {}
