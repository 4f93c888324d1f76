//! A real Schema Registry, in which Confluent's own serializers have registered their schemas.

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::Child;

use tempfile::NamedTempFile;

use super::*;
use crate::support::redis::free_port;

/// Killed when dropped.
struct Apicurio {
    process: Child,
    url: String,
}

impl Apicurio {
    fn start() -> Self {
        let (port, log) = (free_port(), NamedTempFile::new().unwrap());
        let output = File::create(&log).unwrap();
        let mut command = Command::new("tests/registry/run");
        let process = command.arg(port.to_string()).stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap();
        let mut server = Self { process, url: format!("http://127.0.0.1:{port}/apis/ccompat/v6") };
        eventually("the registry listens", || {
            assert!(server.process.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&log).unwrap());
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        server
    }
}

impl Drop for Apicurio {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// One test, because the registry takes seconds to start.
#[test]
fn avro_protobuf_and_their_references_are_read_with_a_real_registry() {
    let server = Apicurio::start();
    actix::System::new().block_on(settings("avro", json!({"url": server.url})).probe()).unwrap();
    let samples = Samples::from(&server.url);
    let colors = pipeline("avro", &server.url, "message.position.offset");
    for name in ["avro", "protobuf", "json"] {
        publish(&colors, &samples.messages[name]);
    }
    publish(&colors, &Sample { key: None, value: b"\0\0\0\x10\0".into(), headers: Vec::new() });
    let sluicebox = colors.start();
    eventually_eq(|| colors.topic.lag(colors.name()), 0);
    let causes: Vec<_> = sluicebox.dead_letters().iter().map(|letter| letter["cause"].clone()).collect();
    assert_eq!(causes, ["cannot decode the value with schema 4096: the registry does not have it"]);
    let rows = [0, 1, 2].map(|offset| colors.redis.get(&format!("row:{offset}")).unwrap());
    assert_eq!(rows, [AVRO_ORDER, PROTOBUF_ORDER, r#"{"id":9007199254740993,"price":12.30}"#]);
}
