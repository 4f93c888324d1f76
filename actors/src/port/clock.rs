use std::time::{SystemTime, UNIX_EPOCH};

use chrono::{DateTime, Utc};
use tokio::time::Instant;

/// The time of day, from which stored times are taken. The default is the system's.
#[derive(Debug, Clone, Copy, Default)]
pub struct Clock(Option<(Instant, i64)>);

impl Clock {
    /// A clock that shows `now` at this moment and then follows the runtime's time, which a rehearsal can pause.
    pub fn starting_at(now: DateTime<Utc>) -> Self {
        Self(Some((Instant::now(), now.timestamp_micros())))
    }

    /// In microseconds since the Unix epoch.
    #[inline]
    pub fn now_us(&self) -> i64 {
        match self.0 {
            None => SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64,
            Some((then, then_us)) => then_us + then.elapsed().as_micros() as i64,
        }
    }

    #[inline]
    pub fn now_ms(&self) -> i64 {
        self.now_us() / 1000
    }

    pub fn now(&self) -> DateTime<Utc> {
        DateTime::from_timestamp_micros(self.now_us()).unwrap_or_default()
    }
}
