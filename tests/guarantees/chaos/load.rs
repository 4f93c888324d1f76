//! Writes the log to its topic, in order and exactly once, also through a restart of the broker.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{BaseProducer, BaseRecord};

use crate::guarantees::history::History;
use crate::guarantees::job::log::Entry;

const TICK: Duration = Duration::from_millis(20);

pub struct Load {
    horizon: mpsc::Sender<Duration>,
    /// The thread ends when this is gone.
    _alive: Arc<()>,
}

impl Load {
    /// Sends nothing until it is told a horizon.
    pub fn start(brokers: &str, topic: &str, log: Vec<Entry>, history: Arc<Mutex<History>>) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", brokers).set("enable.idempotence", "true").set("message.timeout.ms", "0");
        config.set("reconnect.backoff.max.ms", "500").set("delivery.report.only.error", "true");
        let producer: BaseProducer = config.create().unwrap();
        let ((horizon, horizons), alive) = (mpsc::channel::<Duration>(), Arc::new(()));
        let (topic, owner) = (topic.to_owned(), Arc::downgrade(&alive));
        // Timestamps order records across partitions, so each has its own, and all lie in the past.
        let first_ms = chrono::Utc::now().timestamp_millis() - log.len() as i64;
        thread::spawn(move || {
            let (mut horizon, mut next) = (Duration::MAX, 0);
            while owner.strong_count() > 0 {
                horizon = horizons.try_iter().last().unwrap_or(horizon);
                let share = TICK.div_duration_f64(horizon.max(TICK));
                let mut history = history.lock();
                let sent = history.now();
                for entry in log[next..].iter().take(((log.len() - next) as f64 * share).round() as usize) {
                    let (key, payload) = (entry.message_key(&history.job), entry.payload(&history.job));
                    let record = BaseRecord { payload: payload.as_ref(), ..BaseRecord::to(&topic).key(&key) };
                    let record = record.partition(entry.partition as i32).timestamp(first_ms + next as i64);
                    if let Err((error, _)) = producer.send(record) {
                        assert_eq!(error.rdkafka_error_code(), Some(RDKafkaErrorCode::QueueFull));
                        break;
                    }
                    history.log.push(Entry { sent, ..*entry });
                    next += 1;
                }
                drop(history);
                producer.poll(Duration::ZERO);
                thread::sleep(TICK);
            }
        });
        Self { horizon, _alive: alive }
    }

    /// Sends at the rate at which the rest would last this long. That rate falls as the rest shrinks, so the load
    /// never runs dry until the horizon is zero.
    pub fn spread_over(&self, horizon: Duration) {
        self.horizon.send(horizon).unwrap();
    }
}
