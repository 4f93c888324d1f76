//! Whatever holds progress back, by name, for `/status` and the log.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};

use crate::port::PortResult;

/// Hiccups shorter than this stay out of the log.
const LOG_AFTER: Duration = Duration::from_secs(1);
const LOG_EVERY: Duration = Duration::from_secs(60);
/// An operation that has not answered for this long counts as blocking.
const SLOW: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, PartialEq, Serialize, serde::Deserialize, JsonSchema)]
pub struct Blocker {
    /// The server, call, key or limit.
    pub subject: String,
    pub cause: String,
    pub for_seconds: u64,
}

struct Entry {
    cause: String,
    since: Instant,
    logged: Option<Instant>,
    /// The cause is another than the one that was logged.
    is_news: bool,
}

impl Entry {
    /// News waits as long as the blocker had lasted when it was logged, so that a changing cause cannot flood the log.
    fn is_due(&self) -> bool {
        let Some(logged) = self.logged else { return self.since.elapsed() >= LOG_AFTER };
        logged.elapsed() >= if self.is_news { LOG_EVERY.min(logged - self.since) } else { LOG_EVERY }
    }
}

/// Shared by the engine and the connectors. Bounded by the number of subjects, which never come from records.
#[derive(Clone, Default)]
pub struct Blockers(Arc<Mutex<BTreeMap<String, Entry>>>);

impl Blockers {
    pub fn set(&self, subject: &str, cause: impl Into<String>) {
        self.set_since(subject, cause.into(), Instant::now());
    }

    /// For a subject that stands for one thing after another, each with its own age.
    pub(crate) fn replace(&self, subject: &str, cause: String, since: Instant) {
        self.set_since(subject, cause, since);
        self.0.lock().entry(subject.into()).and_modify(|entry| (entry.since, entry.is_news) = (since, false));
    }

    fn set_since(&self, subject: &str, cause: String, since: Instant) {
        let mut entries = self.0.lock();
        let fresh = Entry { cause: String::new(), since, logged: None, is_news: false };
        let entry = entries.entry(subject.into()).or_insert(fresh);
        entry.is_news |= entry.cause != cause;
        entry.cause = cause;
    }

    /// Sets `subject` if there is a cause, and clears it otherwise.
    pub fn update(&self, subject: &str, cause: Option<String>) {
        match cause {
            Some(cause) => self.set(subject, cause),
            None => self.clear(subject),
        }
    }

    pub fn clear(&self, subject: &str) {
        let removed = self.0.lock().remove(subject);
        if let Some(entry) = removed.filter(|entry| entry.logged.is_some()) {
            tracing::info!("{subject}: no longer blocking, after {} s", entry.since.elapsed().as_secs());
        }
    }

    pub fn list(&self) -> Vec<Blocker> {
        let describe = |(subject, entry): (&String, &Entry)| Blocker {
            subject: subject.clone(),
            cause: entry.cause.clone(),
            for_seconds: entry.since.elapsed().as_secs(),
        };
        self.0.lock().iter().map(describe).collect()
    }

    /// Logs each lasting blocker, once a minute, and sooner if its cause changes. The pipeline calls this every second.
    pub fn log(&self) {
        for (subject, entry) in self.0.lock().iter_mut() {
            if entry.is_due() {
                tracing::warn!("{subject}: {} (for {} s)", one_line(&entry.cause), entry.since.elapsed().as_secs());
                (entry.logged, entry.is_news) = (Some(Instant::now()), false);
            }
        }
    }

    /// Repeats `operation` until it succeeds, and names `subject` as blocking while it fails or hangs.
    pub async fn persist<T, F>(&self, subject: &str, mut operation: impl FnMut() -> F) -> T
    where
        F: Future<Output = PortResult<T>>,
    {
        let mut held = None;
        let mut delays = None;
        loop {
            let started = Instant::now();
            let mut attempt = pin!(operation());
            let result = match timeout(SLOW, &mut attempt).await {
                Ok(result) => result,
                Err(_) => {
                    held.get_or_insert_with(|| {
                        self.set_since(subject, "no answer yet".into(), started);
                        Held(self, subject)
                    });
                    attempt.await
                }
            };
            match result {
                Ok(value) => return value,
                Err(error) => self.set_since(subject, error.0, started),
            }
            held.get_or_insert_with(|| Held(self, subject));
            sleep(delays.get_or_insert_with(|| backoff(Duration::from_secs(1))).next().unwrap_or_default()).await;
        }
    }
}

/// Clears its subject when the wait ends, also by being cancelled.
struct Held<'a>(&'a Blockers, &'a str);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.clear(self.1);
    }
}

/// Endless delays that double from 50 ms to `longest`, each stretched at random by up to as much again.
pub fn backoff(longest: Duration) -> impl Iterator<Item = Duration> {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(longest)
        .without_max_times()
        .with_jitter()
        .with_jitter_seed(fastrand::u64(..))
        .build()
}

/// Causes quote records and replies, whose line breaks and escape codes must not reach a log.
pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{pass, run};

    /// The seconds, of the first 200, at which a blocker is logged.
    async fn logged_at(cause: impl Fn(u64) -> u64) -> Vec<u64> {
        let (blockers, mut seconds) = (Blockers::default(), Vec::new());
        for second in 0..200 {
            blockers.set("redis", cause(second).to_string());
            blockers.log();
            seconds.extend((blockers.0.lock()["redis"].logged == Some(Instant::now())).then_some(second));
            pass(1000).await;
        }
        seconds
    }

    #[test]
    fn a_new_cause_is_logged_soon_and_none_floods_the_log() {
        run(async {
            assert_eq!(logged_at(|second| u64::from(second >= 3)).await, [1, 3, 63, 123, 183]);
            assert_eq!(logged_at(|second| second).await, [1, 2, 4, 8, 16, 32, 64, 124, 184]);
        });
    }
}
