//! Restarts, kills, stalls and panics.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, thread};

use async_trait::async_trait;
use sluicebox::config::Config;
use sluicebox::connector::redis::RedisStore;
use sluicebox::connector::wire;
use sluicebox_actors::pipeline::Pipeline;
use sluicebox_actors::port::{PortResult, Refusal, Row, Sink};

use crate::support::api::Answer;
use crate::support::colors::{Colors, math};
use crate::support::proxy::Proxy;
use crate::support::sluicebox::{Launch, Sluicebox};
use crate::support::{eventually, eventually_eq};

#[test]
fn a_restart_makes_no_call_for_a_record_that_did_not_change() {
    let colors = Colors::enabled(2);
    let mut first = colors.start();
    colors.send("red", 3);
    eventually_eq(|| colors.stored("red"), "9 True");
    first.stop();

    colors.send("red", 3);
    let second = colors.start();
    eventually_eq(|| second.count("unchanged"), 1);
    assert_eq!((colors.api.count(), second.count("changed")), (2, 0));
    assert_eq!(second.printed(), first.printed());
}

#[test]
fn sigkill_between_a_call_and_its_commit_loses_nothing() {
    let colors = Colors::enabled(1);
    let mut first = colors.start();
    colors.send("red", 3);
    eventually_eq(|| colors.stored("red"), "9 True");
    colors.api.hold(|call| call.path == "/is_prime");
    colors.send("red", 7);
    eventually_eq(|| colors.api.count(), 4);
    first.kill();
    colors.expire_lease();
    assert_eq!(colors.stored("red"), "9 True");

    colors.api.release();
    let _second = colors.start();
    eventually_eq(|| colors.stored("red"), "49 True");
    let squares = colors.api.calls().into_iter().filter(|call| call.path == "/square");
    let keys: Vec<String> = squares.map(|call| call.headers["idempotency-key"].clone()).collect();
    assert!(keys.len() == 3 && keys[0] != keys[1] && keys[1] == keys[2], "{keys:?}");
}

#[test]
fn redis_refuses_a_former_owners_writes() {
    let mut colors = Colors::enabled(1);
    let direct = colors.config.clone();
    let proxy = Proxy::start(colors.redis.port);
    colors.set("redis.url", format!("redis://127.0.0.1:{}", proxy.port));
    let former = colors.start();
    colors.api.hold(|call| call.body["value"] == 5);
    proxy.hold_next("color:red:square");
    colors.send("blue", 5);
    colors.send("red", 3);
    eventually("red is on its way to Redis, and blue waits for the API", || {
        proxy.has_trapped() && colors.api.count() == 4
    });
    former.signal("STOP");

    colors.api.release();
    colors.send("red", 7);
    colors.send("blue", 4);
    let mut heir = Sluicebox::run(&direct.to_string());
    eventually_eq(|| (colors.stored("red"), heir.count("cleared")), ("49 True".into(), 1));

    former.signal("CONT");
    proxy.release();
    eventually_eq(|| former.status()["role"].clone(), "standby");
    eventually_eq(|| former.status()["in_flight"].clone(), 0);
    assert_eq!([colors.stored("red"), colors.stored("blue")], ["49 True", "- -"]);

    // When its turn comes again, it must have forgotten that red was 3.
    heir.stop();
    colors.send("red", 3);
    eventually_eq(|| colors.stored("red"), "9 True");
}

#[test]
fn a_pending_record_outlives_its_owner_and_an_expired_token_kills_nothing() {
    let mut colors = Colors::enabled(1);
    colors.set("endpoints.math.attempts", 2);
    let mut first = colors.start();
    colors.api.hold(|call| call.body["value"] == 10);
    let values = [("slow", 10), ("a", 11), ("b", 12), ("c", 13)];
    values.iter().for_each(|&(color, value)| colors.send(color, value));
    eventually_eq(|| ["a", "b", "c"].map(|color| colors.stored(color)), ["121 True", "144 False", "169 True"]);
    eventually_eq(|| first.status()["pending"]["keys"].clone(), 1);
    eventually_eq(|| first.status()["partitions"][0]["offset"].clone(), 4);
    first.kill();
    colors.expire_lease();

    colors.api.answer(|_| Answer::status(401));
    colors.api.release();
    let before = colors.api.count();
    let second = colors.start();
    eventually("it has tried more than `attempts` times", || colors.api.count() > before + 6);
    eventually("the cause is named", || second.status()["blocked"].to_string().contains("401"));
    colors.api.answer(math);
    eventually_eq(|| colors.stored("slow"), "100 False");
    assert!(colors.api.calls()[before..].iter().all(|call| call.body["value"] == 10));
    assert_eq!(second.count("dead"), 0);
    eventually_eq(|| second.status()["pending"]["keys"].clone(), 0);
}

#[test]
fn sigterm_finishes_what_it_can_within_its_deadline() {
    let mut colors = Colors::enabled(1);
    colors.set("limits.shutdown", "1h");
    let mut patient = colors.start();
    colors.api.hold(|_| true);
    colors.send("red", 3);
    eventually_eq(|| colors.api.count(), 2);
    patient.signal("TERM");
    eventually_eq(|| patient.call("GET", "/readyz", "").status, 503);
    colors.api.hold(|call| call.body["value"] == 5);
    assert_eq!(patient.exit_status(), Some(0));
    assert_eq!(colors.stored("red"), "9 True");

    colors.set("limits.shutdown", "100ms");
    let mut hasty = colors.start();
    colors.send("stuck", 5);
    eventually_eq(|| colors.api.count(), 4);
    hasty.stop();
    assert_eq!(colors.stored("stuck"), "- -");

    colors.api.release();
    let _last = colors.start();
    eventually_eq(|| colors.stored("stuck"), "25 True");
    assert_eq!(colors.api.count(), 6);
}

struct Panicking;

#[async_trait(?Send)]
impl Sink for Panicking {
    fn name(&self) -> &str {
        "panicking"
    }

    async fn append(&self, _: &[Row]) -> PortResult<Vec<Refusal>> {
        panic!("a bug in the Writer")
    }
}

/// The binary has no way to be told to panic. So this test runs itself again, as a server with a faulty sink.
#[test]
fn a_panic_in_an_actor_ends_the_process_and_a_restart_loses_nothing() {
    const FAULTY: &str = "SLUICEBOX_TEST_FAULTY_SERVER";
    if let Ok(path) = env::var(FAULTY) {
        sluicebox::command::prepare_process();
        return actix::System::new().block_on(async {
            let config = Config::load(Path::new(&path)).unwrap();
            let store = RedisStore::new(&config.sections.name, config.sections.redis.as_ref().unwrap()).unwrap();
            let mut ports = wire::ports(&config, Arc::new(store), &Default::default()).unwrap();
            ports.sinks = vec![Box::new(Panicking)];
            let _pipeline = Pipeline::start(config.settings(), ports).unwrap();
            std::future::pending().await
        });
    }

    let colors = Colors::enabled(1);
    colors.send("red", 3);
    let mut itself = Command::new(env::current_exe().unwrap());
    itself.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    let faulty = Launch::of(itself).file("job.toml", colors.config.to_string()).env(FAULTY, "job.toml").exits(101);
    assert!(faulty.stderr().contains("a bug in the Writer"));
    colors.expire_lease();

    let sluicebox = colors.start();
    eventually_eq(|| colors.stored("red"), "9 True");
    assert_eq!(sluicebox.printed().len(), 1);
}

/// Answers a connection's first request, and hangs up on its second.
fn answer_once(stream: TcpStream, hang_ups: &AtomicUsize) {
    let mut reader = BufReader::new(&stream);
    let mut length = 0;
    for line in reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        length = line.to_lowercase().strip_prefix("content-length: ").map_or(length, |text| text.parse().unwrap());
    }
    let _ = reader.read_exact(&mut vec![0; length]);
    let _ = (&stream).write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok");
    hang_ups.fetch_add(reader.read(&mut [0]).unwrap_or(0), Ordering::Relaxed);
}

#[test]
fn a_connection_that_is_closed_as_it_is_reused_kills_nothing() {
    let (listener, hang_ups) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let mut colors = Colors::enabled(1);
    colors.set("endpoints.math.url", format!("http://{}", listener.local_addr().unwrap()));
    colors.set("endpoints.math.attempts", 1);
    let counter = hang_ups.clone();
    thread::spawn(move || {
        for (stream, counter) in listener.incoming().flatten().zip(std::iter::repeat(counter)) {
            thread::spawn(move || answer_once(stream, &counter));
        }
    });

    let sluicebox = colors.start();
    for value in 10..50 {
        colors.send(&format!("shade-{}", value % 5), value);
    }
    eventually_eq(|| sluicebox.count("changed") + sluicebox.count("dead"), 40);
    assert_eq!(sluicebox.count("dead"), 0, "{:?}", sluicebox.dead_letters());
    assert!(hang_ups.load(Ordering::Relaxed) > 0);
}

#[test]
fn a_new_process_says_so_when_redis_has_gone_back_and_a_replay_is_no_warning() {
    let mut colors = Colors::enabled(1);
    let mut first = colors.start();
    colors.send("red", 3);
    eventually_eq(|| first.partitions("offset"), [Some(1)]);
    assert_eq!(first.call("POST", "/replay", r#"{"from": "earliest"}"#).status / 100, 2);
    eventually_eq(|| (first.count("unchanged"), first.partitions("offset")), (1, vec![Some(1)]));
    assert!(!first.stderr().contains("WARN"), "{}", first.stderr());
    colors.redis.save();
    colors.send("red", 7);
    eventually_eq(|| colors.stored("red"), "49 True");
    first.stop();

    colors.redis.restart();
    colors.expire_lease();
    let second = colors.start();
    second.wait_for_log("Redis has gone back in time: partition 0 is at offset 1 there, and was at 2");
    eventually_eq(|| colors.stored("red"), "49 True");
}

#[test]
fn a_pause_that_redis_has_lost_holds_all_the_same_and_the_loss_is_named_once() {
    let mut colors = Colors::enabled(1);
    let mut first = colors.start();
    colors.send("red", 3);
    eventually_eq(|| first.partitions("offset"), [Some(1)]);
    colors.redis.save();
    assert_eq!(first.call("DELETE", "/keys/red", "").status / 100, 2);
    first.set_gate("PAUSED");
    first.stop();

    colors.redis.restart();
    colors.expire_lease();
    colors.send("blue", 7);
    let mut second = colors.start();
    second.wait_for_log("has lost the last 2 changes made through the admin API");
    eventually_eq(|| second.partitions("lag"), [Some(1)]);
    assert_eq!((&second.status()["gate"], second.count("changed")), (&"PAUSED".into(), 0));
    second.set_gate("ENABLED");
    eventually_eq(|| colors.stored("blue"), "49 True");
    second.stop();

    let third = colors.start();
    eventually_eq(|| third.partitions("offset"), [Some(2)]);
    assert!(!third.stderr().contains("gone back"), "{}", third.stderr());
}
