//! What the tests run against: the built binary, real servers, and an API that does as it is told.

// Each test module uses a part of it, and some modules depend on cargo features.
#![allow(dead_code)]

pub mod api;
pub mod broker;
pub mod certificates;
pub mod colors;
pub mod flask;
pub mod http;
pub mod proxy;
pub mod redis;
pub mod sluicebox;
pub mod tinyproxy;
pub mod topic;

use std::fmt::Debug;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tokio::net::TcpSocket;

/// Generous, since it only matters to a test that fails.
const PATIENCE: Duration = Duration::from_secs(180);

/// Waits until `probe` finds something.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    poll(probe).unwrap_or_else(|| panic!("waited in vain until {what}"))
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Waits until `observe` gives `expected`, and fails with what it gave last.
#[track_caller]
pub fn eventually_eq<T: PartialEq<E> + Debug, E: Debug>(mut observe: impl FnMut() -> T, expected: E) {
    if poll(|| (observe() == expected).then_some(())).is_none() {
        assert_eq!(observe(), expected);
    }
}

fn poll<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        if let Some(found) = probe() {
            return Some(found);
        }
        sleep(Duration::from_millis(20));
    }
    None
}

/// A loopback port that refuses connections, and that nobody else can take while this lives.
pub struct ClosedPort(TcpSocket);

impl ClosedPort {
    pub fn new() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    pub fn address(&self) -> String {
        self.0.local_addr().unwrap().to_string()
    }
}

/// A name that no other test, and no earlier run against the same broker, has.
pub fn unique(stem: &str) -> String {
    format!("{stem}-{:08x}", fastrand::u32(..))
}
