//! A real HTTP proxy, which wants a user and password.

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::{Child, Command};

use tempfile::TempDir;

use super::eventually;
use super::redis::free_port;

pub const PASSWORD: &str = "hunter2-of-proxy";

/// Killed when dropped.
pub struct Tinyproxy {
    pub address: String,
    process: Child,
    dir: TempDir,
}

impl Tinyproxy {
    /// `settings` are more lines for its configuration file.
    pub fn start(settings: &str) -> Self {
        let (dir, port) = (TempDir::new().unwrap(), free_port());
        let config =
            format!("Listen 127.0.0.1\nPort {port}\nLogLevel Connect\nBasicAuth sluice {PASSWORD}\n{settings}\n");
        fs::write(dir.path().join("config"), config).unwrap();
        let mut command = Command::new("tinyproxy");
        command.args(["-d", "-c", "config"]).current_dir(&dir).stdout(File::create(dir.path().join("log")).unwrap());
        let process = command.spawn().expect("tinyproxy is missing: run tests/servers install");
        let proxy = Self { address: format!("127.0.0.1:{port}"), process, dir };
        eventually("tinyproxy listens", || TcpStream::connect(&proxy.address).is_ok());
        proxy
    }

    pub fn url(&self) -> String {
        format!("http://sluice:{PASSWORD}@{}", self.address)
    }

    /// Whether it has had a request whose first line holds this text.
    pub fn has_seen(&self, text: &str) -> bool {
        fs::read_to_string(self.dir.path().join("log")).unwrap().contains(text)
    }
}

impl Drop for Tinyproxy {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
