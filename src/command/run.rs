//! `sluicebox run`.

use std::future::pending;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::memory::MemoryStore;
use sluicebox_actors::pipeline::{self, Pipeline};
use sluicebox_actors::port::{DataType, DeadLetter, Store};
use sluicebox_actors::settings::Settings;
use tokio::time::sleep;

use super::process::{Signals, outlive_hangups};
use super::table::counts;
use crate::admin::{self, Instance};
use crate::config::Config;
use crate::config::document::within;
use crate::connector::redis::RedisStore;
use crate::connector::wire;
use crate::stderr;
use crate::watch::stalled;

const TICK: Duration = Duration::from_secs(1);
/// How long a file run waits for whatever blocks it.
const PATIENCE: Duration = Duration::from_secs(60);

pub async fn run(path: &Path) -> Result<()> {
    let mut signals = Signals::listen()?;
    outlive_hangups()?;
    let config = Config::load(path)?;
    let is_file = config.sections.source.is_file();
    let instance = Arc::new(Instance { config, blockers: Blockers::default(), pipeline: OnceLock::new() });
    if !is_file || instance.config.sections.admin.is_some() {
        admin::serve(instance.clone())?;
    }

    let work = async {
        let pipeline = start(&instance.config, &instance.blockers).await?;
        instance.pipeline.get_or_init(|| pipeline).ended().await.map_err(|cause| anyhow!(cause))
    };
    let patience = async { if is_file { stalled(PATIENCE, || instance.status()).await } else { pending().await } };
    let mut is_asked_to_stop = false;
    let result = tokio::select! {
        result = work => result,
        cause = patience => Err(anyhow!("gave up after a minute without progress: {cause}")),
        () = signals.stop_requested() => {
            tracing::info!("stopping");
            is_asked_to_stop = true;
            Ok(())
        }
    };

    let Some(pipeline) = instance.pipeline.get() else { return result };
    tokio::select! {
        () = pipeline.stop() => {}
        () = signals.interrupted() => bail!("stopped at once; unfinished records stay in the source"),
    }
    let records = pipeline.status().records;
    tracing::info!("records: {}", counts(records.clone()));
    let dead = records.get("dead").copied().unwrap_or(0);
    if is_file && dead > 0 && !is_asked_to_stop {
        // The dead records are part of the run's result, so their reader gets longer than a log's.
        tokio::select! {
            _ = tokio::task::spawn_blocking(|| stderr::flush(PATIENCE)) => {}
            () = signals.stop_requested() => {}
        }
    }
    result?;
    ensure!(!is_file || dead == 0, "dead records: {dead}");
    Ok(())
}

async fn start(config: &Config, blockers: &Blockers) -> Result<Pipeline> {
    let log_blockers = async {
        loop {
            sleep(TICK).await;
            blockers.log();
        }
    };
    // Before the store is opened, since an earlier release cannot go on once that has switched its format.
    #[cfg(feature = "google")]
    crate::connector::probe::tables(config).await.context("refusing to start")?;
    let mut settings = config.settings();
    let store = tokio::select! {
        opened = open_store(config, &mut settings, blockers) => opened?,
        never = log_blockers => never,
    };

    let mut ports = wire::ports(config, store, blockers).map_err(|invalid| config.locate(invalid))?;
    if config.sections.source.is_file() {
        // Nobody is there to empty the stream, and the letters are printed anyway.
        settings.limits.max_dead_letters = u64::MAX;
        ports.on_dead = Some(Box::new(print_dead));
    }
    Ok(Pipeline::start(settings, ports).map_err(|invalid| config.locate(invalid))?)
}

/// Adds to `settings` what the server can do. Waits for as long as Redis is down, or an earlier release is at work on it.
async fn open_store(config: &Config, settings: &mut Settings, blockers: &Blockers) -> Result<Arc<dyn Store>> {
    let Some(section) = &config.sections.redis else { return Ok(Arc::new(MemoryStore::default())) };
    let store = RedisStore::new(&config.sections.name, section);
    let store = store.map_err(|invalid| config.locate(within(&["redis"], invalid)))?;
    let facts = blockers.persist("redis", || store.inspect()).await;
    facts.refusal.map_or(Ok(()), |refusal| Err(anyhow!(refusal))).context("refusing to start")?;
    settings.hash_tags = facts.cluster;
    settings.missing_types.extend((!facts.has_vector_sets).then_some(DataType::Vset));
    // Refused before the switch, which an earlier release could not come back from.
    pipeline::compile(settings).map_err(|invalid| config.locate(invalid))?;
    store.switch_format(blockers, || pipeline::upgrade(settings, &store)).await;
    Ok(Arc::new(store))
}

fn print_dead(letter: &DeadLetter) {
    let record = letter.message.payload.as_deref().map(String::from_utf8_lossy);
    stderr::print(json!({"dead": letter.cause, "line": letter.message.offset, "key": letter.key, "record": record}));
}
