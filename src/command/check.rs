//! `sluicebox check`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use sluicebox_actors::pipeline;

use super::process::say;
use super::table::table;
use crate::config::Config;
use crate::connector::probe;

#[derive(clap::Args)]
pub struct Options {
    config: PathBuf,
    /// Also try every server, topic and credential. It reads no record, removes what it writes, and makes none of the calls
    #[arg(long)]
    connect: bool,
}

pub async fn run(options: Options) -> Result<()> {
    let config = Config::load(&options.config)?;
    let scale = format!("{:?}", config.scale).to_lowercase();
    say(format!("{} is valid. Its scale is \"{scale}\".", options.config.display()))?;
    say(format!("For a new pipeline, coalescing is {}.", pipeline::check(&config.settings())?.coalescing))?;
    if !options.connect {
        return Ok(());
    }
    let findings = probe::everything(&config).await;
    say(table(findings.iter().map(|(section, finding)| match finding {
        Ok(fact) => ["ok", section, fact],
        Err(fault) => ["FAILED", section, &fault.0],
    })))?;
    let failed = findings.iter().filter(|(_, finding)| finding.is_err()).count();
    ensure!(failed == 0, "{failed} of {} checks failed", findings.len());
    Ok(())
}
