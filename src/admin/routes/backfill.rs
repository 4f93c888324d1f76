//! The backfill, and what the calls have cost.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sluicebox_actors::pipeline::{MAX_SPEND_DAYS, Spend};
use sluicebox_actors::view::{BackfillEstimate, BackfillView};

use super::query::{Flag, bounded};
use super::{Call, Json, Outcome};

/// Shorter than `ctl` waits for a reply.
const ESTIMATE_PATIENCE: Duration = Duration::from_secs(60);
const DEFAULT_SPEND_DAYS: usize = 31;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BackfillQuery {
    /// Starts nothing, and counts the keys and requests, for up to a minute.
    dry_run: Option<Flag>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum BackfillReply {
    Started(BackfillView),
    DryRun(BackfillEstimate),
}

pub async fn start(call: Call<(), BackfillQuery>) -> Outcome<Json<BackfillReply>> {
    let pipeline = call.pipeline()?;
    Ok(Json(match call.query.dry_run {
        Some(Flag::True) => BackfillReply::DryRun(pipeline.estimate_backfill(None, Some(ESTIMATE_PATIENCE)).await?),
        _ => BackfillReply::Started(pipeline.start_backfill().await?),
    }))
}

pub async fn progress(call: Call) -> Outcome<Json<BackfillView>> {
    Ok(Json(call.pipeline()?.backfill().await?))
}

pub async fn cancel(call: Call) -> Outcome<Json<BackfillView>> {
    Ok(Json(call.pipeline()?.cancel_backfill().await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SpendQuery {
    /// How many days, today included: from 1 to 400. Default: 31.
    days: Option<usize>,
}

pub async fn spend(call: Call<(), SpendQuery>) -> Outcome<Json<Spend>> {
    let days = bounded("days", call.query.days.unwrap_or(DEFAULT_SPEND_DAYS), MAX_SPEND_DAYS as usize)?;
    Ok(Json(call.pipeline()?.spend(days as u64).await?))
}
