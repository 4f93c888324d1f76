//! Reading, checking and changing the rules.

use std::time::Duration;

use actix_web::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use similar::TextDiff;
use sluicebox_actors::pipeline::{self, Error, Pipeline};
use sluicebox_actors::rules::spec::RulesSpec;
use sluicebox_actors::settings::Settings;
use sluicebox_actors::view::{BackfillEstimate, RulesView};

use super::query::Flag;
use super::{Call, Failure, Json, Outcome};
use crate::admin::route::RulesText;
use crate::rehearsal::dry_run::{DryRun, dry_run};

/// For how long a change counts the keys that it leaves on the old rules.
const COUNT_PATIENCE: Duration = Duration::from_millis(500);
const DIFF_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Serialize, JsonSchema)]
pub struct Rules {
    #[serde(flatten)]
    view: RulesView,
    /// The rules in force as a file has them, and as `PUT /rules` takes them.
    toml: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Changed {
    #[serde(flatten)]
    rules: Rules,
    /// What a backfill would now do, as far as a short count got. Null if the keys could not be counted.
    backfill: Option<BackfillEstimate>,
    /// How many keys remain on earlier rules, and how to go on.
    advice: String,
}

fn to_toml(rules: &RulesSpec) -> Outcome<String> {
    let file: Value = json!({"rules": rules});
    toml::to_string(&file).map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

fn with_toml(view: RulesView) -> Outcome<Rules> {
    Ok(Rules { toml: to_toml(&view.rules)?, view })
}

async fn changed(pipeline: &Pipeline, view: RulesView) -> Outcome<Changed> {
    let backfill = pipeline.estimate_backfill(Some(&view.rules), Some(COUNT_PATIENCE)).await.ok();
    Ok(Changed { rules: with_toml(view)?, advice: advice(backfill.as_ref()), backfill })
}

fn advice(estimate: Option<&BackfillEstimate>) -> String {
    let how_many = match estimate.map(|estimate| (estimate.keys_on_old_rules, estimate.is_complete)) {
        Some((0, true)) => return "No key remains on the old rules.".into(),
        Some((1, true)) => "1 key remains".into(),
        Some((keys, true)) => format!("{keys} keys remain"),
        Some((keys @ 2.., false)) => format!("At least {keys} keys remain"),
        _ => "Stored keys may remain".into(),
    };
    format!(
        "{how_many} on the old rules, each until its next record. A backfill brings all under the new ones: \
        `sluicebox ctl backfill --dry-run` counts its requests, and `sluicebox ctl backfill` starts it."
    )
}

pub async fn read(call: Call) -> Outcome<Json<Rules>> {
    Ok(Json(with_toml(call.pipeline()?.rules())?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetQuery {
    /// Changes nothing, and counts the calls that the rules would make on the topic's recent records.
    dry_run: Option<Flag>,
    /// The version that the caller saw. If another is in force, the answer is 409.
    version: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum SetReply {
    InForce(Box<Changed>),
    DryRun(Box<DryRun>),
}

pub async fn set(call: Call<RulesText, SetQuery>) -> Outcome<Json<SetReply>> {
    let (pipeline, rules, locate) = (call.pipeline()?, call.body.rules.clone(), |error| call.body.locate(error));
    if call.query.dry_run == Some(Flag::True) {
        let preview = dry_run(&call.instance.config.sections, pipeline, rules).await.map_err(locate)?;
        return Ok(Json(SetReply::DryRun(Box::new(preview))));
    }
    let view = pipeline.set_rules_if(call.query.version, rules).await.map_err(locate)?;
    Ok(Json(SetReply::InForce(Box::new(changed(pipeline, view).await?))))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackQuery {
    /// The version to return to. Default: the one before the latest change.
    to: Option<u64>,
    /// The version that the caller saw. If another is in force, the answer is 409.
    version: Option<u64>,
}

pub async fn roll_back(call: Call<(), RollbackQuery>) -> Outcome<Json<Changed>> {
    let pipeline = call.pipeline()?;
    Ok(Json(changed(pipeline, pipeline.rollback(call.query.to, call.query.version).await?).await?))
}

#[derive(Serialize, JsonSchema)]
pub struct Diff {
    /// A unified diff of the rules as TOML. Empty if they are the same.
    diff: String,
}

fn compare(old: &RulesSpec, new: &RulesSpec) -> Outcome<Json<Diff>> {
    let (old, new) = (to_toml(old)?, to_toml(new)?);
    Ok(Json(Diff {
        diff: TextDiff::configure().timeout(DIFF_PATIENCE).diff_lines(&old, &new).unified_diff().to_string(),
    }))
}

pub async fn check(call: Call<RulesText>) -> Outcome<Json<Diff>> {
    let pipeline = call.pipeline()?;
    let proposed = Settings { rules: call.body.rules.clone(), ..pipeline.settings().clone() };
    pipeline::compile(&proposed).map_err(|invalid| call.body.locate(invalid.into()))?;
    compare(&pipeline.rules().rules, &proposed.rules)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffQuery {
    from: u64,
    /// Default: the version in force.
    to: Option<u64>,
}

pub async fn diff(call: Call<(), DiffQuery>) -> Outcome<Json<Diff>> {
    let view = call.pipeline()?.rules();
    let find = |version: u64| {
        let found = view.history.iter().find(|kept| kept.version == version);
        found.map(|kept| &kept.rules).ok_or_else(|| Error::NotFound(format!("the history has no version {version}")))
    };
    compare(find(call.query.from)?, find(call.query.to.unwrap_or(view.version))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_ran_out_of_time_is_not_given_as_the_whole() {
        let of = |keys_on_old_rules, is_complete| {
            advice(Some(&BackfillEstimate { keys_on_old_rules, is_complete, ..BackfillEstimate::default() }))
        };
        assert!(of(5, true).starts_with("5 keys remain"));
        assert!(of(5, false).starts_with("At least 5 keys remain"));
        assert!(of(0, false).starts_with("Stored keys may remain"));
    }
}
