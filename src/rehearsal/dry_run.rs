//! A preview of new rules, beside one of those in force, inside a running server.

use std::thread;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sluicebox_actors::pipeline::{self, Error, Pipeline};
use sluicebox_actors::rules::spec::RulesSpec;
use sluicebox_actors::settings::Settings;
use sluicebox_actors::view::Coalescing;
use tokio::sync::{Semaphore, oneshot};
use tracing::subscriber::{NoSubscriber, with_default};

use super::preview::{DEFAULT_RECORDS, Records, Report, preview};
use super::recent;
use crate::config::Sections;

/// Each holds a buffer of records and a core.
static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);

/// The rules are valid, and nothing was changed.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DryRun {
    /// Calls that are new or defined differently. Every key makes them at its next record.
    pub redefined: Vec<String>,
    /// Whether the pipeline would coalesce under the new rules, and why.
    pub coalescing: Coalescing,
    /// The new rules on the topic's recent records. Null for a source that cannot be read twice.
    pub proposed: Option<Report>,
    /// The rules in force, on the same records.
    pub current: Option<Report>,
}

pub async fn dry_run(sections: &Sections, pipeline: &Pipeline, rules: RulesSpec) -> Result<DryRun, Error> {
    let current = Settings { rules: pipeline.rules().rules, ..pipeline.settings().clone() };
    let proposed = Settings { rules, ..current.clone() };
    let (coalescing, coalescing_now) = (pipeline.check_rules(&proposed.rules)?, pipeline.status().coalescing);
    // The rules in force may name an endpoint that this instance lacks.
    let before = pipeline::compile(&current).map(|rules| rules.calls).unwrap_or_default();
    let after = pipeline::compile(&proposed).map_err(Error::Invalid)?.calls.into_iter();
    let redefined =
        after.filter(|new| !before.iter().any(|old| old.name == new.name && old.definition == new.definition));
    let redefined = redefined.map(|call| call.name.clone()).collect();

    let turn = ONE_AT_A_TIME.try_acquire().map_err(|_| Error::Conflict("another dry run is under way".into()))?;
    let sections = sections.clone();
    let compare = async move || {
        let messages = recent(&sections, DEFAULT_RECORDS).await.map_err(|error| Error::Unavailable(error.0))?;
        let Some(messages) = messages else {
            return Ok(DryRun { redefined, coalescing, proposed: None, current: None });
        };
        let coalescing_now = coalescing_now.unwrap_or_else(|| coalescing.clone());
        let current = preview(&current, coalescing_now, Records::Recent(messages.clone())).await.ok();
        let proposed = Some(preview(&proposed, coalescing.clone(), Records::Recent(messages)).await?);
        Ok(DryRun { redefined, coalescing, proposed, current })
    };

    // A thread of its own keeps the admin API prompt, the rehearsal out of the log, and nothing of it alive afterwards.
    let (sender, result) = oneshot::channel();
    thread::spawn(move || {
        let result = with_default(NoSubscriber::default(), || actix::System::new().block_on(compare()));
        drop(turn);
        let _ = sender.send(result);
    });
    result.await.expect("a panic ends the process")
}
