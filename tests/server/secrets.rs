//! Secrets stay out of everything that the server says, and can be replaced while it runs.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::endpoints::{connect, pipeline, reply_to};
use crate::support::api::{Answer, Api};
use crate::support::redis::Redis;
use crate::support::sluicebox::Launch;
use crate::support::{ClosedPort, eventually, eventually_eq};

#[test]
fn no_echo_of_a_secret_is_passed_on() {
    let api = Api::start(|call| {
        let (key, cookie) = (&call.headers["x-api-key"], &call.headers["cookie"]);
        let (status, echo) = match call.path.rsplit('/').next().unwrap() {
            "1" => (404, format!("<pre>Cannot POST {}?key={}</pre>", call.path, call.query["key"])),
            "2" => (400, json!({"key": key}).to_string().replace('/', "\\/")),
            "3" => (400, format!("bad cookie {cookie}")),
            "4" => (422, format!("wrong key {}****{}", &key[..9], &key[key.len() - 4..])),
            "5" => (400, BASE64_STANDARD.encode(key)),
            _ => (500, format!("error at {}", call.path)),
        };
        Answer { status, ..Answer::text(echo) }
    });
    let headers = "headers = { X-Api-Key = '${HEADER}', Cookie = 'session=${COOKIE}; lang=en' }";
    let sluicebox = Launch::run(&pipeline(&format!("{}/bot${{IN_PATH}}?key=${{QUERY}}", api.url), headers))
        .env("IN_PATH", "1:hunter2 Pq81")
        .env("QUERY", "Qw92-hunter2-Qe")
        .env("HEADER", "a/hunter2/Hx55/Hy66/Zq7w")
        .env("COOKIE", "Ck37.hunter2.Cj")
        .start()
        .ready();
    (1..=6).for_each(|id| sluicebox.feed(&json!({"id": id}).to_string()));
    eventually_eq(|| sluicebox.stderr().matches(r#"{"dead":"#).count() >= 5, true);
    let said = || {
        let pages = ["/status", "/dead-letters", "/keys/1", "/keys/6", "/metrics"];
        sluicebox.stderr() + &pages.map(|path| sluicebox.call("GET", path, "").text).concat()
    };
    eventually("the failing call is quoted", || said().contains("error at /bot${IN_PATH}/6"));
    let said = said();
    assert!(said.contains("wrong key ${HEADER}****${HEADER}"), "{said}");
    for leak in ["hunter2", "Pq81", "Qw92", "Zq7w", "Ck37", &BASE64_STANDARD.encode("a/hunter2")] {
        assert!(!said.contains(leak), "{leak} in {said}");
    }
}

#[test]
fn an_address_from_a_variable_is_named_by_its_reference() {
    let (closed, redis) = (ClosedPort::new(), ClosedPort::new());
    let source = "{ type = 'kafka', brokers = '${ADDRESS}', topic = 't' }\nredis.url = 'redis://${REDIS}'";
    let config = pipeline("http://${ADDRESS}", "").replace("{ type = 'file', path = '-', key = 'record.id' }", source);
    let said = connect(&config).env("ADDRESS", &closed.address()).env("REDIS", &redis.address()).exits(1).stdout();
    assert!(said.contains("cannot reach ${ADDRESS}") && said.contains("cannot reach Kafka at ${ADDRESS}"), "{said}");
    assert!(!said.contains(&closed.address()) && !said.contains(&redis.address()), "{said}");
}

#[test]
fn a_secrets_file_is_read_again_when_it_changes() {
    let api = Api::start(|call| Answer::text(&call.headers["authorization"]));
    let config = pipeline(&api.url, "headers.Authorization = 'Bearer ${file:key}'");
    let (sluicebox, mut ids) = (Launch::run(&config).file("key", "first\n").start().ready(), 1..);
    let mut used = || reply_to(&sluicebox, ids.next().unwrap());
    assert_eq!(used(), "Bearer first");
    assert_eq!(sluicebox.get("/keys/1")["calls"]["reply"]["result"], "Bearer ${file:key}");
    fs::write(sluicebox.path("key"), "second\n").unwrap();
    eventually_eq(&mut used, "Bearer second");

    // A key that is revoked the moment that it is replaced costs no attempt.
    api.answer(|call| match call.headers["authorization"].as_str() {
        "Bearer third" => Answer::text("welcome"),
        _ => Answer::status(401),
    });
    fs::write(sluicebox.path("key"), "third").unwrap();
    assert_eq!(used(), "welcome");

    fs::write(sluicebox.path("key"), "two\nlines").unwrap();
    eventually("the bad file is named", || used() == "welcome" && sluicebox.stderr().contains("old text stays in use"));
    assert_eq!(sluicebox.status()["calls"]["reply"]["failed"], 0);
}

#[test]
fn redis_and_admin_credentials_rotate_without_a_restart() {
    let (api, redis) = (Api::start(|_| Answer::text("hello")), Redis::start());
    redis.run(&["ACL", "SETUSER", "app", "on", ">first", "~*", "+@all"]);
    let url = redis.url().replace("redis://", "redis://app:${file:password}@");
    let config = pipeline(&api.url, "").replace("[admin]", "[admin]\ntoken = '${file:token}'");
    let config = format!("redis.url = '{url}'\n{config}");
    let sluicebox = Launch::run(&config).file("password", "first").file("token", "old-token").start();
    assert_eq!(reply_to(&sluicebox, 1), "hello");

    fs::write(sluicebox.path("password"), "second").unwrap();
    redis.run(&["ACL", "SETUSER", "app", "resetpass", ">second"]);
    redis.run(&["CLIENT", "KILL", "USER", "app"]);
    assert_eq!(reply_to(&sluicebox, 2), "hello");

    fs::write(sluicebox.path("token"), "new-token").unwrap();
    let status = |token| sluicebox.call_with("GET", "/status", &[("authorization", token)], "").status;
    assert_eq!(["Bearer old-token", "Bearer new-token"].map(status), [401, 200]);
}
