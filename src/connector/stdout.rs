//! Rows as JSON Lines on standard output.

use std::io::{self, ErrorKind, Write};

use async_trait::async_trait;
use sluicebox_actors::port::{PortResult, Refusal, Row, Sink, Unavailable};
use tokio::sync::{mpsc, oneshot};

use super::thread;

/// What a shell reports for a program that SIGPIPE ended.
const CLOSED_PIPE_STATUS: i32 = 141;

/// Writes on a thread of its own, since a full pipe blocks.
pub struct StdoutSink {
    jobs: mpsc::Sender<(String, oneshot::Sender<io::Result<()>>)>,
}

impl StdoutSink {
    pub fn new() -> Self {
        let (jobs, mut queue) = mpsc::channel::<(String, oneshot::Sender<_>)>(1);
        thread::spawn("stdout", move || {
            // A write can break off in the middle of a line. When its rows are offered again, it goes on from there.
            let (mut unwritten, mut interrupted) = (Vec::new(), None);
            while let Some((lines, done)) = queue.blocking_recv() {
                if interrupted.as_ref() != Some(&lines) {
                    unwritten.extend_from_slice(lines.as_bytes());
                }
                let result = drain(&mut unwritten);
                interrupted = result.is_err().then_some(lines);
                if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
                    crate::stderr::exit(CLOSED_PIPE_STATUS);
                }
                let _ = done.send(result);
            }
        });
        Self { jobs }
    }
}

/// Leaves in `bytes` what standard output has not taken.
fn drain(bytes: &mut Vec<u8>) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    while !bytes.is_empty() {
        match stdout.write(bytes)? {
            0 => return Err(ErrorKind::WriteZero.into()),
            written => drop(bytes.drain(..written)),
        }
    }
    stdout.flush()
}

impl Default for StdoutSink {
    fn default() -> Self {
        Self::new()
    }
}

#[async_trait(?Send)]
impl Sink for StdoutSink {
    fn name(&self) -> &str {
        "stdout"
    }

    async fn append(&self, rows: &[Row]) -> PortResult<Vec<Refusal>> {
        let lines: String = rows.iter().filter_map(|row| row.json.as_deref()).flat_map(|json| [json, "\n"]).collect();
        if !lines.is_empty() {
            let (done, written) = oneshot::channel();
            // A job that cannot be sent drops `done`, which shows below.
            let _ = self.jobs.send((lines, done)).await;
            let written = written.await.unwrap_or_else(|error| Err(io::Error::other(error)));
            written.map_err(|error| Unavailable(format!("cannot write to standard output: {error}")))?;
        }
        Ok(Vec::new())
    }
}
