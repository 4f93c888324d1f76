//! The routes, and what each asks of the pipeline.

mod backfill;
mod keys;
mod letters;
mod query;
mod rules;

use actix_web::http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sluicebox_actors::flow::gate::Gate;
use sluicebox_actors::pipeline::{Pipeline, Replay, metrics_before_start};
use sluicebox_actors::port::OffsetSpec;
use sluicebox_actors::rules::spec::Invalid;
use sluicebox_actors::view::{PipelineStatus, Role, Status};

use super::failure::Failure;
use super::guard::Access;
use super::route::{Accepted, Call, Json, Route, Text};
use super::{dashboard, openapi};
use crate::config::Start;

type Outcome<R> = Result<R, Failure>;

/// The server and `/openapi.json` are both made from this.
pub fn table() -> Vec<Route> {
    use Method as M;
    vec![
        Route::new(M::GET, "/healthz", "The process is alive", alive).open(),
        Route::new(M::GET, "/readyz", "The instance is active, paused or standing by", ready).open(),
        Route::new(M::GET, "/", "The dashboard", dashboard::page).open(),
        Route::new(M::GET, "/assets/{key}", "A file of the dashboard", dashboard::asset).open(),
        Route::new(M::GET, "/assets/vendor/{key}", "A library of the dashboard", dashboard::vendored_asset).open(),
        Route::new(M::GET, "/metrics", "Metrics for Prometheus", metrics),
        Route::new(M::GET, "/openapi.json", "This description", description),
        Route::new(M::GET, "/status", "The gate, what is pending, whatever blocks, and each instance", status),
        Route::new(M::GET, "/control", "The gate", gate),
        Route::new(M::PUT, "/control", "Set the gate on every instance", set_gate),
        Route::new(M::GET, "/rules", "The rules in force, and their history", rules::read),
        Route::new(M::PUT, "/rules", "Replace the rules on every instance", rules::set),
        Route::new(M::POST, "/rules/check", "Check rules, and compare them with those in force", rules::check),
        Route::new(M::GET, "/rules/diff", "Compare two versions of the rules", rules::diff),
        Route::new(M::POST, "/rules/rollback", "Return to earlier rules", rules::roll_back),
        Route::new(M::POST, "/backfill", "Bring every stored key under the rules in force", backfill::start),
        Route::new(M::GET, "/backfill", "The latest backfill's progress", backfill::progress),
        Route::new(M::DELETE, "/backfill", "Cancel the backfill", backfill::cancel),
        Route::new(M::GET, "/spend", "Requests, cost and avoided calls, by call and day", backfill::spend),
        Route::new(M::GET, "/keys", "The stored keys, or the pending ones", keys::list),
        Route::new(M::GET, "/keys/{key}", "Why a key's values are what they are", keys::explain),
        Route::new(M::DELETE, "/keys/{key}", "Erase a key, as a tombstone does", keys::erase),
        Route::new(M::POST, "/keys/{key}/refresh", "Make a key's calls again, from its saved record", keys::refresh),
        Route::new(M::POST, "/keys/{key}/abandon", "Make all of a key's pending records dead", keys::abandon),
        Route::new(M::GET, "/dead-letters", "Dead letters, oldest first", letters::list),
        Route::new(M::DELETE, "/dead-letters", "Discard some dead letters, or all", letters::discard),
        Route::new(M::GET, "/dead-letters/causes", "Dead letters, counted by cause", letters::causes),
        Route::new(M::POST, "/dead-letters/redrive", "Try some dead letters again, or all", letters::redrive),
        Route::new(M::POST, "/replay", "Read the source again", replay),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Acknowledged {
    ok: bool,
}

const OK: Acknowledged = Acknowledged { ok: true };

async fn alive(_: Call) -> Outcome<Json<Acknowledged>> {
    Ok(Json(OK))
}

/// Says no more than the role, since it needs no token.
async fn ready(call: Call) -> Outcome<Json<Acknowledged>> {
    match call.instance.status().role {
        Role::Active | Role::Standby => Ok(Json(OK)),
        Role::Starting => Err(Failure::unavailable("starting: /status says what it waits for")),
        Role::Stopping => Err(Failure::unavailable("stopping")),
    }
}

async fn metrics(call: Call) -> Outcome<Text> {
    let text = call.pipeline().map_or_else(|_| metrics_before_start(&call.instance.status()), Pipeline::metrics);
    Ok(Text("text/plain; version=0.0.4; charset=utf-8", text))
}

async fn description(_: Call) -> Outcome<Json<Value>> {
    Ok(Json(openapi::describe(&table())))
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Status")]
struct StatusReply {
    #[serde(flatten)]
    status: PipelineStatus,
    /// Whether the caller's token allows more than reading.
    can_write: bool,
    /// Whether the source can be read again.
    can_replay: bool,
}

async fn status(call: Call) -> Outcome<Json<StatusReply>> {
    let (can_write, can_replay) =
        (call.granted == Access::Write, call.instance.config.sections.source.topic().is_some());
    Ok(Json(StatusReply { status: call.instance.whole_status(), can_write, can_replay }))
}

#[derive(Serialize, JsonSchema)]
struct GateState {
    state: Gate,
    reason: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct GateCommand {
    /// `ENABLED`, `PAUSED` or `DISABLED`, in any case.
    state: String,
}

impl From<Status> for GateState {
    fn from(status: Status) -> Self {
        Self { state: status.gate, reason: status.gate_reason }
    }
}

async fn gate(call: Call) -> Outcome<Json<GateState>> {
    Ok(Json(call.pipeline()?.status().into()))
}

async fn set_gate(call: Call<Json<GateCommand>>) -> Outcome<Json<GateState>> {
    let unknown = || Invalid::new(&["state"], "expected `ENABLED`, `PAUSED` or `DISABLED`");
    let gate = Gate::from_word(&call.body.0.state).ok_or_else(unknown)?;
    call.pipeline()?.set_gate(gate).await?;
    Ok(Json(call.pipeline()?.status().into()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReplayCommand {
    /// `earliest`, `committed`, an RFC 3339 time, or `skipped` for what was skipped while `DISABLED`.
    from: String,
}

async fn replay(call: Call<Json<ReplayCommand>>) -> Outcome<Accepted<Acknowledged>> {
    let from = match call.body.0.from.trim().to_lowercase().as_str() {
        "committed" => Replay::From(OffsetSpec::Committed),
        "skipped" => Replay::Skipped,
        other => {
            let expected = "expected `earliest`, `committed`, `skipped` or a time such as 2026-01-31T09:00:00Z";
            let start = other.parse::<Start>().ok().filter(|start| start.0 != OffsetSpec::Latest);
            Replay::From(start.ok_or_else(|| Invalid::new(&["from"], expected))?.0)
        }
    };
    call.pipeline()?.replay(from).await?;
    Ok(Accepted(OK))
}
