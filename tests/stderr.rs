//! Standard error and standard output on pipes that are read late, slowly or never.

use std::fs;
use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::process::{Child, Command, Stdio};
use std::thread::{sleep, spawn};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::http::request;
use crate::support::sluicebox::{ADMIN, Launch};
use crate::support::{eventually, wait_for};

const ECHO: &str = "name = 'pipe'\n[source]\ntype = 'file'\npath = '-'\n[[sinks]]\ntype = 'stdout'\n";

/// Echoes its standard input, with logs as JSON. Killed when dropped.
struct Piped {
    process: Child,
    stderr: BufReader<PipeReader>,
    admin: String,
    _dir: TempDir,
}

impl Piped {
    fn start() -> Self {
        let (dir, (reader, writer)) = (TempDir::new().unwrap(), io::pipe().unwrap());
        fs::write(dir.path().join("pipeline.toml"), format!("{ECHO}{ADMIN}[limits]\nshutdown = '1s'")).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_sluicebox"));
        command.args(["run", "pipeline.toml", "--log-format", "json"]).current_dir(&dir).env_remove("RUST_LOG");
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(writer).spawn().unwrap();
        let mut stderr = BufReader::new(reader);
        let address = |line: String| Some(line.split_once("dashboard on http://")?.1.split_once('/')?.0.to_owned());
        let admin = (&mut stderr).lines().map(Result::unwrap).find_map(address).unwrap();
        Self { process, stderr, admin, _dir: dir }
    }

    fn feed(&self, text: &str) {
        self.process.stdin.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// 3 MB of them, which is more than the pipe and the queue hold.
    fn feed_dead_records(&self) -> usize {
        self.feed(&format!("not json {}\n", "x".repeat(10_000)).repeat(300));
        300
    }

    fn status(&self) -> Value {
        request(&self.admin, "GET", "/status", &[], "").unwrap().ok()
    }

    fn terminate(&mut self) -> Option<i32> {
        assert!(Command::new("sh").args(["-c", &format!("kill {}", self.process.id())]).status().unwrap().success());
        wait_for("it exits", || self.process.try_wait().unwrap()).code()
    }

    fn next_row(&mut self) -> String {
        BufReader::new(self.process.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }

    /// Ends its input and reads the rest of its standard error, with a pause after each line.
    fn finish(&mut self, pause: Duration) -> Vec<Value> {
        self.process.stdin = None;
        let lines = (&mut self.stderr).lines().inspect(|_| sleep(pause));
        lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[test]
fn with_nobody_reading_stderr_records_go_on_and_sigterm_works() {
    let mut piped = Piped::start();
    let dead = piped.feed_dead_records();
    eventually("all are dead", || piped.status()["records"]["dead"] == dead);
    piped.feed("{\"id\":1}\n");
    assert_eq!(piped.next_row(), "{\"id\":1}");
    assert_eq!(piped.terminate(), Some(1));
}

#[test]
fn dead_records_wait_for_a_late_reader_and_the_last_line_is_the_verdict() {
    let mut piped = Piped::start();
    let dead = piped.feed_dead_records();
    eventually("all are dead", || piped.status()["records"]["dead"] == dead);
    let lines = piped.finish(Duration::from_millis(1));
    assert_eq!(lines.iter().filter(|line| line["dead"].is_string()).count(), dead);
    assert_eq!(lines.last().unwrap()["message"], format!("dead records: {dead}"));
}

#[test]
fn with_nobody_reading_stdout_the_sink_is_named_and_sigterm_works() {
    let mut piped = Piped::start();
    piped.feed(&format!("{{\"padding\":\"{}\"}}\n", "x".repeat(10_000)).repeat(100));
    eventually("the sink is named", || piped.status()["blocked"].to_string().contains("stdout"));
    assert_eq!(piped.terminate(), Some(0));
}

const FLOOD_LINES: usize = 4000;

/// No input makes the server log megabytes at will, so this test binary does, in a process of its own.
#[test]
fn log_lines_are_dropped_and_counted_only_while_nobody_reads() {
    const FLOOD: &str = "SLUICEBOX_TEST_FLOOD";
    if std::env::var_os(FLOOD).is_some() {
        tracing_subscriber::fmt().with_writer(|| sluicebox::stderr::Log).init();
        (0..FLOOD_LINES).for_each(|_| tracing::info!("flood {}", "x".repeat(1000)));
        io::stdout().write_all(b"\nflooded\n").unwrap();
        sluicebox::stderr::flush(Duration::from_secs(60));
        sluicebox::stderr::exit(0);
    }
    let flood = |reads_at_once: bool| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "stderr::log_lines_are_dropped_and_counted_only_while_nobody_reads"]).env(FLOOD, "1");
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        if !reads_at_once {
            let mut printed = BufReader::new(process.stdout.as_mut().unwrap()).lines();
            assert!(printed.any(|line| line.unwrap() == "flooded"));
        }
        let (mut kept, mut dropped) = (0, 0);
        for line in BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap) {
            match line.split_once(" log lines were dropped") {
                Some((before, _)) => dropped += before.rsplit(' ').next().unwrap().parse::<usize>().unwrap(),
                None => kept += 1,
            }
            // Slower than the flood, so that the queue fills.
            sleep(Duration::from_micros(200));
        }
        assert!(process.wait().unwrap().success());
        (kept, dropped)
    };
    let late = spawn(move || flood(false));
    assert_eq!(flood(true), (FLOOD_LINES, 0));
    let (kept, dropped) = late.join().unwrap();
    assert!(dropped > 0 && kept + dropped == FLOOD_LINES, "{kept} kept, {dropped} dropped");
}

#[test]
fn sighup_is_logged_and_the_pipeline_goes_on() {
    let mut run = Launch::run(&format!("{ECHO}{ADMIN}")).start().ready();
    run.signal("HUP");
    run.wait_for_log("SIGHUP is ignored");
    run.feed("{\"id\":1}");
    assert_eq!((run.wait(), run.printed().len()), (Some(0), 1));
}
