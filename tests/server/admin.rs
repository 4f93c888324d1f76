//! Who may call the admin API, and how it takes odd requests.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use crate::support::api::Api;
use crate::support::colors::{math, piped, record, set};
use crate::support::eventually_eq;
use crate::support::sluicebox::{Launch, Sluicebox};

const PAUSE: &str = r#"{"state": "PAUSED"}"#;

fn start() -> (Api, Sluicebox) {
    let api = Api::start(math);
    let sluicebox = Sluicebox::run(&piped(&api.url).to_string());
    (api, sluicebox)
}

#[test]
fn every_route_but_the_probes_and_the_dashboard_wants_its_token() {
    let mut config = piped("http://127.0.0.1:1");
    set(&mut config, "admin.token", "${TOKEN}");
    set(&mut config, "admin.read_token", "${file:reader}");
    let launch = Launch::run(&config.to_string()).env("TOKEN", "hunter2").file("reader", "peek\n");
    let sluicebox = launch.start().ready();
    let call =
        |method: &str, path: &str, token: &str| sluicebox.call_with(method, path, &[("Authorization", token)], "");

    let description = call("GET", "/openapi.json", "Bearer peek").ok();
    let paths = description["paths"].as_object().unwrap();
    assert_eq!(paths.len(), 23);
    for (path, methods) in paths {
        let is_open = ["/healthz", "/readyz", "/"].contains(&path.as_str()) || path.starts_with("/assets/");
        let path = &path.replace("{key}", "main.js");
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let refusal = |token| Some(call(&method, path, token).status).filter(|status| [401, 403].contains(status));
            for wrong in ["", "Bearer ", "Bearer hunter", "Bearer hunter22", "Basic hunter2"] {
                assert_eq!(refusal(wrong), (!is_open).then_some(401), "{method} {path} with {wrong:?}");
            }
            assert_eq!(refusal("Bearer peek"), (method != "GET").then_some(403), "{method} {path}");
            assert_eq!(refusal("bearer hunter2"), None, "{method} {path}");
        }
    }
    assert!(!sluicebox.stderr().contains("hunter2"));
}

#[test]
fn without_a_token_another_sites_page_can_neither_read_nor_change_anything() {
    let (_api, sluicebox) = start();
    let own = format!("http://{}", sluicebox.admin());
    let foreign: [&[(&str, &str)]; 7] = [
        &[("Origin", "http://other.example"), ("Content-Type", "text/plain")],
        &[("Origin", "null")],
        &[("Origin", "http://127.0.0.1:1")],
        &[("Referer", "http://other.example/form")],
        &[("Sec-Fetch-Site", "cross-site")],
        &[("Host", "rebound.example"), ("Origin", "http://rebound.example")],
        &[("Host", "localhost.rebound.example")],
    ];
    for headers in foreign {
        for (method, path, body) in
            [("PUT", "/control", PAUSE), ("POST", "/rules/rollback", ""), ("GET", "/status", "")]
        {
            let reply = sluicebox.call_with(method, path, headers, body);
            assert!(reply.status == 403 && !reply.head.contains("access-control"), "{headers:?}: {reply:?}");
        }
    }
    assert_eq!(sluicebox.status()["gate"], "ENABLED");
    assert!(sluicebox.call("GET", "/", "").head.contains("frame-ancestors 'none'"));

    let dashboard = [("Origin", own.as_str()), ("Sec-Fetch-Site", "same-origin")];
    assert_eq!(sluicebox.call_with("PUT", "/control", &dashboard, PAUSE).ok()["state"], "PAUSED");
    let curl = [("Host", "localhost:7171"), ("Content-Type", "application/x-www-form-urlencoded")];
    assert_eq!(sluicebox.call_with("PUT", "/control", &curl, r#"{"state":"enabled"}"#).ok()["state"], "ENABLED");
}

#[test]
fn a_wrong_request_gets_a_json_error_and_changes_nothing() {
    let (_api, sluicebox) = start();
    sluicebox.feed("not json");
    eventually_eq(|| sluicebox.dead_letters().len(), 1);
    let huge = " ".repeat((1 << 20) + 1);
    let deep = format!("{}a = 1{}", format!("{}a = {{", "a.".repeat(77)).repeat(78), "}".repeat(78));
    let wide = format!("{} = [{}]", "a".repeat(500_000), "1,".repeat(20_000));
    for (method, path, body, status, says) in [
        ("GET", "/nothing", "", 404, "no such route"),
        ("GET", "/keys/absent", "", 404, "no such key"),
        ("POST", "/control", PAUSE, 405, "GET, PUT"),
        ("PUT", "/control", "PAUSED", 400, "not a JSON object"),
        ("PUT", "/control", r#"{"state": "WAITING"}"#, 422, "`PAUSED`"),
        ("PUT", "/control", r#"{"stat": "PAUSED"}"#, 422, "did you mean `state`?"),
        ("PUT", "/rules", "", 422, "no rules"),
        ("PUT", "/rules", &huge, 413, "1 MiB"),
        ("PUT", "/rules", &deep, 422, "nested"),
        ("PUT", "/rules", &wide, 422, "unknown name"),
        ("PUT", "/rules", r#"{"filter": "1 +"}"#, 422, "filter"),
        ("PUT", "/rules?dryrun", "{}", 400, "dry_run"),
        ("POST", "/rules/rollback", "", 409, ""),
        ("GET", "/dead-letters?limit=0", "", 400, "limit"),
        ("GET", "/dead-letters?after=soon", "", 400, "`after`"),
        ("DELETE", "/dead-letters?id=1-0", "", 400, "`id`"),
        ("DELETE", "/dead-letters", "{}", 422, "`ids` is missing"),
        ("DELETE", "/dead-letters?cause=", "", 422, "every letter"),
        ("DELETE", "/dead-letters?until=now", "", 400, "`until`"),
        ("DELETE", "/dead-letters?key=a", r#"{"key": "b"}"#, 400, "only one"),
        ("DELETE", "/keys/a?key=b", "", 400, "`-`"),
        ("POST", "/keys/a/abandon?offset=1", "", 400, "both"),
        ("GET", "/keys?limit=1001", "", 400, "limit"),
        ("GET", "/spend?days=0", "", 400, "days"),
        ("GET", "/backfill", "", 404, "no backfill"),
        ("POST", "/backfill?dryrun", "", 400, "dry_run"),
        ("GET", "/rules/diff?from=7", "", 404, "version 7"),
        ("POST", "/replay", r#"{"from": "latest"}"#, 422, "`earliest`"),
        ("POST", "/replay", r#"{"from": "earliest"}"#, 409, ""),
    ] {
        let reply = sluicebox.call(method, path, body);
        assert!(reply.status == status && reply.json()["error"].as_str().unwrap().contains(says), "{path}: {reply:?}");
    }
    assert_eq!(sluicebox.call("DELETE", "/dead-letters", r#"{"ids": []}"#).ok()["count"], 0);
    let status = sluicebox.status();
    assert_eq!(
        json!([status["gate"], status["rules_version"], sluicebox.dead_letters().len()]),
        json!(["ENABLED", 1, 1])
    );
}

#[test]
fn a_key_may_hold_any_characters() {
    let (_api, sluicebox) = start();
    for (key, value) in
        ["a/b", "a%2Fb", "100%", "a b+c", "?#&=", "żółć 🎨", "..", "", "a/refresh", "\n\0"].into_iter().zip(5..)
    {
        sluicebox.feed(&record(key, value));
        let path = format!("/keys/{}", utf8_percent_encode(key, NON_ALPHANUMERIC));
        eventually_eq(|| sluicebox.call("GET", &path, "").json()["previous"].to_string(), record(key, value));
        let in_query = path.replace("/keys/", "/keys/-?key=");
        assert_eq!(sluicebox.get(&in_query)["key"], key);
    }
    for path in ["/keys//refresh", "/keys/a%2Frefresh/refresh"] {
        assert_eq!(sluicebox.call("POST", path, "").ok()["count"], 1);
    }
}

#[test]
fn a_page_of_dead_letters_is_bounded_by_its_bytes_too() {
    let api = Api::start(math);
    let mut config = piped(&api.url);
    set(&mut config, "limits.max_buffer", "25 KB");
    let sluicebox = Sluicebox::run(&config.to_string());
    (0..4).for_each(|_| sluicebox.feed(&"x".repeat(10_000)));
    eventually_eq(|| sluicebox.count("dead"), 4);

    let first = sluicebox.get("/dead-letters");
    let second = sluicebox.get(&format!("/dead-letters?after={}", first["next"].as_str().unwrap()));
    assert_eq!([&first, &second].map(|page| page["dead_letters"].as_array().unwrap().len()), [3, 1]);
    assert!(second["next"].is_null());
}

#[test]
fn queries_during_key_churn_on_one_thread_freeze_nothing() {
    let api = Api::start(math);
    let mut config = piped(&api.url);
    set(&mut config, "limits", toml::toml! { threads = 0 max_keys = 10 });
    let sluicebox = Sluicebox::run(&config.to_string());
    std::thread::scope(|scope| {
        scope.spawn(|| (0..800).for_each(|n| sluicebox.feed(&record(&format!("shade-{}", n % 200), 5 + n / 400))));
        let query = || {
            for n in 0..20 {
                assert!([200, 404].contains(&sluicebox.call("GET", &format!("/keys/shade-{}", n * 10), "").status));
            }
            assert!(sluicebox.call("GET", "/metrics", "").text.contains("sluicebox_keys "));
            ["changed", "unchanged"].map(|outcome| sluicebox.count(outcome))
        };
        eventually_eq(query, [400, 400]);
    });
    assert_eq!(api.count(), 800);
}
