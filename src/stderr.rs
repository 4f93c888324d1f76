//! Standard error, written on a thread of its own, so that a reader that has stopped holds up nothing else.
//!
//! Lines wait in a queue. When it is full, a caller waits for as long as the reader keeps taking lines, so a slow
//! reader loses none. Once the reader has stopped, log lines are dropped and counted.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// The room for each kind of line.
const QUEUE_BYTES: usize = 1 << 20;
/// A reader that has taken nothing for this long has stopped.
const STOPPED_AFTER: Duration = Duration::from_secs(2);
/// A longer line is written in parts, so that its progress shows.
const WRITE_BYTES: usize = 64 << 10;
const RETRY_AFTER: Duration = Duration::from_millis(10);

static QUEUE: LazyLock<Queue> = LazyLock::new(|| {
    let writer = std::thread::Builder::new().name("stderr".into());
    writer.spawn(|| QUEUE.serve()).expect("the system refused a new thread");
    let state = State { lines: VecDeque::new(), bytes: [0; 2], is_idle: true, dropped: 0, progress: Instant::now() };
    Queue { state: Mutex::new(state), changed: Condvar::new() }
});

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Log,
    Result,
}

struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    lines: VecDeque<(Kind, Vec<u8>)>,
    /// What is not yet written, by kind.
    bytes: [usize; 2],
    /// Nothing is queued or being written.
    is_idle: bool,
    /// Lines that were lost and that the log has not mentioned yet.
    dropped: u64,
    /// When the reader last took something, or was first offered something after a pause.
    progress: Instant,
}

/// The log's writer. Each write must be a whole line.
pub struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        QUEUE.push(Kind::Log, line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Prints a line that is part of a command's result. If nobody reads, it is kept in memory and never dropped.
pub fn print(line: impl std::fmt::Display) {
    QUEUE.push(Kind::Result, format!("{line}\n").into());
}

/// Blocks until every line is written, or the reader has taken nothing for `patience`.
pub fn flush(patience: Duration) {
    let mut state = QUEUE.state.lock();
    QUEUE.wait_until(&mut state, Instant::now(), patience, |state| state.is_idle);
}

/// Ends the process, after its last lines.
pub fn exit(status: i32) -> ! {
    flush(STOPPED_AFTER);
    std::process::exit(status)
}

impl Queue {
    fn push(&self, kind: Kind, line: Vec<u8>) {
        let mut state = self.state.lock();
        let since = state.progress;
        let has_room = self.wait_until(&mut state, since, STOPPED_AFTER, |it| it.bytes[kind as usize] < QUEUE_BYTES);
        if !has_room && kind == Kind::Log {
            state.dropped += 1;
            return;
        }
        if std::mem::take(&mut state.is_idle) {
            state.progress = Instant::now();
        }
        state.bytes[kind as usize] += line.len();
        state.lines.push_back((kind, line));
        self.changed.notify_all();
    }

    /// False if the reader took nothing for `patience`, counted from `since` at the earliest.
    fn wait_until(
        &self,
        state: &mut MutexGuard<'_, State>,
        since: Instant,
        patience: Duration,
        holds: impl Fn(&State) -> bool,
    ) -> bool {
        while !holds(state) {
            let deadline = state.progress.max(since) + patience;
            if Instant::now() >= deadline {
                return false;
            }
            self.changed.wait_until(state, deadline);
        }
        true
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            let Some((kind, line)) = state.lines.pop_front() else {
                state.is_idle = true;
                self.changed.notify_all();
                self.changed.wait(&mut state);
                continue;
            };
            let written = MutexGuard::unlocked(&mut state, || self.write(&line));
            state.bytes[kind as usize] -= line.len();
            self.changed.notify_all();
            if written.is_err() {
                state.dropped += 1;
            } else if state.dropped > 0 && state.bytes[Kind::Log as usize] < QUEUE_BYTES / 2 {
                let dropped = std::mem::take(&mut state.dropped);
                // Through the log, so that it has the log's format.
                let report = || tracing::error!("{dropped} log lines were dropped while standard error took none");
                MutexGuard::unlocked(&mut state, report);
            }
        }
    }

    fn write(&self, mut line: &[u8]) -> io::Result<()> {
        while !line.is_empty() {
            match io::stderr().write(&line[..line.len().min(WRITE_BYTES)]) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => {
                    line = &line[written..];
                    self.state.lock().progress = Instant::now();
                }
                // Some parents hand down a pipe that does not block.
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    std::thread::sleep(RETRY_AFTER);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
