//! Rate limits, as counts in fixed windows.

use std::fmt;
use std::time::Duration;

use chrono::{DateTime, Datelike, Months, NaiveTime, Utc};
use serde::Deserialize;

const UNITS: [(&str, u64); 5] = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400), (MONTH, 100 * 366 * 86_400)];
/// Months differ in length, so each has a counter of its own, whose window never ends.
const MONTH: &str = "mo";
/// A paced limit is spread over this many windows, so that no stretch of one period exceeds it by more than one of them.
const SLICES: u64 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct RateLimit {
    calls: u64,
    /// An index into `UNITS`.
    unit: usize,
}

/// How a limit is enforced: `calls` in each `length`, taken from the store at least `chunk` at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub calls: u64,
    pub length: Duration,
    pub chunk: u64,
}

impl RateLimit {
    /// Limits by the second or minute are paced. Those by the hour, day or month are quotas, which may be spent at once.
    pub fn window(self) -> Window {
        let period_ms = UNITS[self.unit].1 * 1000;
        if self.is_quota() {
            let chunk = (self.calls / 1000).clamp(1, 100);
            return Window { calls: self.calls, length: Duration::from_millis(period_ms), chunk };
        }
        let calls = (self.calls / SLICES).max(1);
        let length = Duration::from_millis((period_ms * calls).div_ceil(self.calls));
        Window { calls, length, chunk: (calls / 5).max(1) }
    }

    pub fn is_quota(self) -> bool {
        UNITS[self.unit].1 > 60
    }

    /// For a monthly limit: the UTC month that `now` lies in, such as `2027-01`, and what is left of it.
    pub fn month(self, now: DateTime<Utc>) -> Option<(String, Duration)> {
        let next = now.date_naive().with_day(1)?.checked_add_months(Months::new(1))?.and_time(NaiveTime::MIN).and_utc();
        (self.unit() == MONTH).then(|| (now.format("%Y-%m").to_string(), (next - now).to_std().unwrap_or_default()))
    }

    pub fn unit(self) -> &'static str {
        UNITS[self.unit].0
    }
}

impl TryFrom<String> for RateLimit {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = || {
            let (calls, unit) = text.split_once('/')?;
            let unit = UNITS.iter().position(|(name, _)| name.eq_ignore_ascii_case(unit.trim()))?;
            Some(Self { calls: calls.trim().parse().ok().filter(|calls| (1..1 << 46).contains(calls))?, unit })
        };
        parse().ok_or_else(|| {
            format!("`{text}` is not a rate: write a count above 0 and s, m, h, d or mo, such as `50/s`")
        })
    }
}

impl fmt::Display for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.calls, self.unit())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(text: &str) -> (u64, u128) {
        let window = RateLimit::try_from(text.to_owned()).unwrap().window();
        (window.calls, window.length.as_millis())
    }

    #[test]
    fn a_month_ends_with_the_calendar() {
        let (limit, now) =
            (RateLimit::try_from("5000000000/mo".to_owned()).unwrap(), "2028-02-28T23:00:00Z".parse().unwrap());
        assert_eq!(limit.month(now), Some(("2028-02".into(), Duration::from_secs(25 * 3600))));
        assert_eq!(RateLimit::try_from("5/m".to_owned()).unwrap().month(now), None);
    }

    #[test]
    fn short_limits_are_paced_and_long_ones_are_quotas() {
        assert_eq!(window("1000/s"), (50, 50));
        assert_eq!(window("7/s"), (1, 143));
        assert_eq!(window("600 / M"), (30, 3000));
        assert_eq!(window("100000/d"), (100_000, 86_400_000));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["0/s", "5", "5/w", "-1/s", "/s"] {
            assert!(RateLimit::try_from(text.to_owned()).unwrap_err().contains("is not a rate"));
        }
    }
}
