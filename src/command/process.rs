//! What belongs to the process as a whole: panics, logs, signals and standard output.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, IsTerminal, Write};

use clap::ValueEnum;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::stderr;

/// What Rust itself exits with after a panic in `main`.
const PANIC_STATUS: i32 = 101;

/// Comes before anything else.
pub fn prepare_process() {
    // A panic would otherwise end one actor, and leave a process that looks healthy and does nothing.
    std::panic::set_hook(Box::new(|panic| {
        stderr::print(format_args!("thread '{}' {panic}", std::thread::current().name().unwrap_or("unnamed")));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            stderr::print(backtrace);
        }
        stderr::exit(PANIC_STATUS);
    }));
    // Fails only if one is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// `level` applies unless `RUST_LOG` is set.
pub fn start_logging(format: LogFormat, level: LevelFilter) {
    let wanted = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty()).and_then(|text| text.parse().ok());
    let filter = wanted.unwrap_or(Targets::new().with_default(level).with_target("actix_server", LevelFilter::ERROR));
    // Its own errors would go to standard error directly, which can block.
    let logs = tracing_subscriber::fmt::layer().with_writer(|| stderr::Log).log_internal_errors(false);
    let subscriber = tracing_subscriber::registry().with(filter);
    match format {
        LogFormat::Text => subscriber.with(logs.with_target(false).with_ansi(io::stderr().is_terminal())).init(),
        LogFormat::Json => subscriber.with(logs.json().flatten_event(true)).init(),
    }
}

/// SIGTERM and Ctrl-C, from the moment this is made.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn stop_requested(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }

    pub async fn interrupted(&mut self) {
        self.interrupt.recv().await;
    }
}

/// SIGHUP would end the process without a word, though whoever sends it to a server wants a reload, not a stop.
pub fn outlive_hangups() -> io::Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            tracing::warn!("SIGHUP is ignored: `sluicebox ctl` changes the rules, and other settings need a restart");
        }
    });
    Ok(())
}

/// Prints a line. A reader that has seen enough, such as `head`, is no error.
pub fn say(line: impl AsRef<str>) -> io::Result<()> {
    match writeln!(io::stdout(), "{}", line.as_ref()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}
