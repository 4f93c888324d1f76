//! The command line.

mod check;
mod ctl;
mod demo;
mod preview;
mod process;
mod run;
mod table;
mod test;

use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

pub use self::process::prepare_process;
use self::process::{LogFormat, say, start_logging};
use crate::config::{ConfigError, Sections};
use crate::stderr;

const FAILURE: i32 = 1;
/// Clap uses the same for a bad command.
const BAD_CONFIGURATION: i32 = 2;

#[derive(Parser)]
#[command(name = "sluicebox", version, about)]
#[command(after_help = "Exit status: 0 on success, 1 on failure, 2 for a bad command or configuration.")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How logs are written to stderr. RUST_LOG sets their level
    #[arg(long, global = true, env = "SLUICEBOX_LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Run a pipeline until SIGTERM, or until its file ends
    Run { config: PathBuf },
    /// Show the colors job at work, with no server installed
    Demo(demo::Options),
    /// Validate a configuration
    Check(check::Options),
    /// Run the cases in the file beside a configuration, with no server
    Test(test::Options),
    /// Count the calls that recent records would make, calling nothing and writing nothing
    Preview(preview::Options),
    /// Inspect and steer a running pipeline, through its admin API
    Ctl(ctl::Options),
    /// Print the configuration's JSON Schema, for editors
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    /// Returns the exit status.
    pub async fn execute(self) -> i32 {
        let is_server = matches!(self.command, Command::Run { .. });
        start_logging(self.log_format, if is_server { LevelFilter::INFO } else { LevelFilter::ERROR });
        let Err(error) = self.command.execute().await else { return 0 };
        match self.log_format {
            LogFormat::Json => tracing::error!("{error:#}"),
            LogFormat::Text => stderr::print(format_args!("error: {error:#}")),
        }
        if error.is::<ConfigError>() { BAD_CONFIGURATION } else { FAILURE }
    }
}

impl Command {
    async fn execute(self) -> Result<()> {
        match self {
            Self::Run { config } => run::run(&config).await,
            Self::Demo(options) => demo::run(options).await,
            Self::Check(options) => check::run(options).await,
            Self::Test(options) => test::run(options).await,
            Self::Preview(options) => preview::run(options).await,
            Self::Ctl(options) => ctl::run(options).await,
            Self::Schema => Ok(say(serde_json::to_string_pretty(&schemars::schema_for!(Sections))?)?),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "sluicebox", &mut script);
                Ok(say(String::from_utf8(script)?)?)
            }
        }
    }
}
