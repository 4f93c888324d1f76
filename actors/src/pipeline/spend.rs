//! What the calls have cost and saved. Each instance adds its counters' growth to the day's counters in the store.

use std::collections::BTreeMap;

use chrono::{Days, NaiveDate};
use schemars::JsonSchema;
use serde::Serialize;

use super::{Error, Pipeline};
use crate::port::PortResult;
use crate::status::metrics::CallMetrics;

/// How long the store keeps a day's counters.
pub const MAX_SPEND_DAYS: u64 = 400;

/// The counters as far as they are in the store, by their names there: `MEASURE:CALL`.
pub(super) type StoredSpend = BTreeMap<String, f64>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, JsonSchema)]
pub struct Spend {
    /// Today first, and then the earlier days on which anything was counted.
    pub days: Vec<DaySpend>,
    /// Those days together, by call.
    pub total: BTreeMap<String, CallSpend>,
}

#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct DaySpend {
    /// In UTC.
    pub day: NaiveDate,
    pub calls: BTreeMap<String, CallSpend>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, JsonSchema)]
pub struct CallSpend {
    /// HTTP requests sent, retries included, and those of them that failed.
    pub requests: u64,
    pub failed: u64,
    /// By the endpoint's `cost`.
    pub cost: f64,
    /// Calls that needed no request of their own.
    pub avoided: u64,
    /// The same by reason: `unchanged`, `when`, `superseded`, `cache`, `batch`.
    pub avoided_by: BTreeMap<String, u64>,
}

impl CallSpend {
    fn add(&mut self, measure: &str, amount: f64) {
        let count = amount as u64;
        match (measure, measure.strip_prefix("avoided.")) {
            ("requests", _) => self.requests += count,
            ("failed", _) => self.failed += count,
            ("cost", _) => self.cost += amount,
            (_, Some(reason)) => {
                self.avoided += count;
                *self.avoided_by.entry(reason.into()).or_default() += count;
            }
            // It comes from a later release.
            _ => {}
        }
    }
}

fn counters((call, metrics): (String, CallMetrics)) -> impl Iterator<Item = (String, f64)> {
    let failed = metrics.failed.get();
    let sent = [("requests", (metrics.succeeded.get() + failed) as f64), ("failed", failed as f64)];
    let spent = sent.into_iter().chain([("cost", metrics.cost.get())]).map(|(name, amount)| (name.into(), amount));
    let avoided = metrics.avoided().map(|(reason, count)| (format!("avoided.{reason}"), count as f64));
    spent.chain(avoided).map(move |(measure, amount): (String, f64)| (format!("{measure}:{call}"), amount))
}

impl Pipeline {
    /// For all instances, over the last `days` days. The others' last second may be missing.
    pub async fn spend(&self, days: u64) -> Result<Spend, Error> {
        self.store_spend().await?;
        let today = self.services.clock.now().date_naive();
        let days: Vec<_> = (0..days).filter_map(|ago| today.checked_sub_days(Days::new(ago))).collect();
        let names: Vec<_> = days.iter().map(NaiveDate::to_string).collect();
        let mut spend = Spend::default();
        for (day, counters) in days.into_iter().zip(self.services.store.spend(&names).await?) {
            let mut calls = BTreeMap::<String, CallSpend>::new();
            for (name, amount) in counters {
                let Some((measure, call)) = name.split_once(':') else { continue };
                calls.entry(call.into()).or_default().add(measure, amount);
                spend.total.entry(call.into()).or_default().add(measure, amount);
            }
            if day == today || !calls.is_empty() {
                spend.days.push(DaySpend { day, calls });
            }
        }
        Ok(spend)
    }

    /// What cannot be stored now goes with the next attempt.
    pub(super) async fn store_spend(&self) -> PortResult<()> {
        let mut stored = self.shared.spend.lock().await;
        let now: StoredSpend = self.services.metrics.calls().into_iter().flat_map(counters).collect();
        let growth = now.iter().map(|(name, amount)| (name.clone(), amount - stored.get(name).unwrap_or(&0.0)));
        let growth: Vec<_> = growth.filter(|(_, growth)| *growth > 0.0).collect();
        if !growth.is_empty() {
            self.services.store.add_spend(&self.services.clock.now().date_naive().to_string(), &growth).await?;
        }
        *stored = now;
        Ok(())
    }
}
