//! The routes, and what each asks of the pipeline.

use actix_web::http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sluicebox_actors::flow::gate::Gate;
use sluicebox_actors::pipeline::{Pipeline, Replay, metrics_before_start};
use sluicebox_actors::port::OffsetSpec;
use sluicebox_actors::rules::spec::{Invalid, RulesSpec};
use sluicebox_actors::view::{DeadLetterPage, Explanation, Queued, Role, RulesView, Status};

use super::failure::Failure;
use super::route::{Accepted, Call, Json, Route, Text};
use super::{dashboard, openapi};
use crate::config::Start;
use crate::rehearsal::dry_run::{DryRun, dry_run};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

type Outcome<R> = Result<R, Failure>;

/// The server and `/openapi.json` are both made from this.
pub fn table() -> Vec<Route> {
    use Method as M;
    vec![
        Route::new(M::GET, "/healthz", "The process is alive", alive).open(),
        Route::new(M::GET, "/readyz", "The instance is active, paused or standing by", ready).open(),
        Route::new(M::GET, "/", "The dashboard", dashboard::page).open(),
        Route::new(M::GET, "/assets/{key}", "A file of the dashboard", dashboard::asset).open(),
        Route::new(M::GET, "/metrics", "Metrics for Prometheus", metrics),
        Route::new(M::GET, "/openapi.json", "This description", description),
        Route::new(M::GET, "/status", "The gate, counts, partitions, calls and whatever blocks", status),
        Route::new(M::GET, "/control", "The gate", gate),
        Route::new(M::PUT, "/control", "Set the gate on every instance", set_gate),
        Route::new(M::GET, "/rules", "The rules in force, and their history", rules),
        Route::new(M::PUT, "/rules", "Replace the rules on every instance", set_rules),
        Route::new(M::POST, "/rules/rollback", "Return to the rules before", rollback),
        Route::new(M::GET, "/keys/{key}", "Why a key's values are what they are", explain),
        Route::new(M::DELETE, "/keys/{key}", "Erase a key, as a tombstone does", erase),
        Route::new(M::POST, "/keys/{key}/refresh", "Make a key's calls again, from its saved record", refresh),
        Route::new(M::POST, "/keys/{key}/abandon", "Make the record that a key waits on dead", abandon),
        Route::new(M::GET, "/dead-letters", "Dead letters, oldest first", dead_letters),
        Route::new(M::DELETE, "/dead-letters", "Discard these dead letters, or with no body all", discard),
        Route::new(M::POST, "/dead-letters/redrive", "Try these dead letters again, or with no body all", redrive),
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

async fn status(call: Call) -> Outcome<Json<Status>> {
    Ok(Json(call.instance.status()))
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

async fn rules(call: Call) -> Outcome<Json<RulesView>> {
    Ok(Json(call.pipeline()?.rules()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RulesQuery {
    /// Changes nothing, and counts the calls that the rules would make on the topic's recent records.
    dry_run: Option<Flag>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum Flag {
    #[serde(alias = "", alias = "1")]
    True,
    #[serde(alias = "0")]
    False,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum RulesReply {
    InForce(RulesView),
    DryRun(DryRun),
}

async fn set_rules(call: Call<RulesSpec, RulesQuery>) -> Outcome<Json<RulesReply>> {
    let (pipeline, rules) = (call.pipeline()?, call.body.clone());
    Ok(Json(match call.query.dry_run {
        Some(Flag::True) => RulesReply::DryRun(dry_run(&call.instance.config.sections, pipeline, rules).await?),
        _ => RulesReply::InForce(pipeline.set_rules(rules).await?),
    }))
}

async fn rollback(call: Call) -> Outcome<Json<RulesView>> {
    Ok(Json(call.pipeline()?.rollback(None, None).await?))
}

async fn explain(call: Call) -> Outcome<Json<Explanation>> {
    Ok(Json(call.pipeline()?.explain(&call.key).await?))
}

async fn erase(call: Call) -> Outcome<Queued> {
    Ok(call.pipeline()?.erase(&call.key).await?)
}

async fn refresh(call: Call) -> Outcome<Queued> {
    Ok(call.pipeline()?.refresh(&call.key).await?)
}

async fn abandon(call: Call) -> Outcome<Accepted<Acknowledged>> {
    call.pipeline()?.abandon(&call.key).await?;
    Ok(Accepted(OK))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Page {
    /// The `next` of the page before.
    after: Option<String>,
    /// From 1 to 1000. Default: 100.
    limit: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Selection {
    /// Ids from `GET /dead-letters`.
    ids: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct Discarded {
    count: u64,
}

type Selected = Call<Option<Json<Selection>>>;

fn ids(call: &Selected) -> Option<&[String]> {
    call.body.as_ref().map(|selection| &selection.0.ids[..])
}

async fn dead_letters(call: Call<(), Page>) -> Outcome<Json<DeadLetterPage>> {
    let limit = call.query.limit.unwrap_or(DEFAULT_PAGE);
    if !(1..=MAX_PAGE).contains(&limit) {
        return Err(Failure::bad_request(format!("`limit` must be from 1 to {MAX_PAGE}")));
    }
    let after = call.query.after.as_deref().filter(|after| !after.is_empty());
    let is_id = |id: &str| id.split_once('-').is_some_and(|(a, b)| a.parse::<u64>().and(b.parse::<u64>()).is_ok());
    if !after.is_none_or(is_id) {
        return Err(Failure::bad_request("`after` must be a dead letter's id, such as the `next` of a page"));
    }
    Ok(Json(call.pipeline()?.dead_letters(after, limit).await?))
}

async fn discard(call: Selected) -> Outcome<Json<Discarded>> {
    Ok(Json(Discarded { count: call.pipeline()?.discard(ids(&call)).await? }))
}

async fn redrive(call: Selected) -> Outcome<Queued> {
    Ok(call.pipeline()?.redrive(ids(&call)).await?)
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
