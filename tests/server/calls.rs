//! How calls behave towards a real HTTP server that is strict, failing or slow.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::json;

use crate::support::api::{Answer, Api};
use crate::support::colors::{Colors, math, piped, record, set};
use crate::support::sluicebox::Sluicebox;
use crate::support::{eventually, eventually_eq};

/// A token server that hands out `token-1`, `token-2` and so on, and a pipeline that uses it.
fn with_oauth2(api: &Api, expires_in: u32) -> (Api, Sluicebox) {
    let issued = AtomicU32::new(0);
    let tokens = Api::start(move |_| {
        let token = format!("token-{}", issued.fetch_add(1, Ordering::Relaxed) + 1);
        Answer::json(json!({"access_token": token, "token_type": "bearer", "expires_in": expires_in}))
    });
    let mut config = piped(&api.url);
    for (setting, value) in [("token_url", tokens.url.as_str()), ("client_id", "id"), ("client_secret", "open:sesame")]
    {
        set(&mut config, &format!("endpoints.math.oauth2.{setting}"), value);
    }
    (tokens, Sluicebox::run(&config.to_string()))
}

#[test]
fn an_oauth2_token_is_shared_and_replaced_once_on_a_401() {
    let valid = Arc::new(AtomicU32::new(1));
    let api = Api::start({
        let valid = valid.clone();
        move |call| match call.headers["authorization"] == format!("Bearer token-{}", valid.load(Ordering::Relaxed)) {
            true => math(call),
            false => Answer::status(401),
        }
    });
    let (tokens, sluicebox) = with_oauth2(&api, 3600);
    for round in 1..=2 {
        valid.store(round, Ordering::Relaxed);
        (0..10).for_each(|key| sluicebox.feed(&record(&format!("key{key}"), 10 + i64::from(round))));
        eventually_eq(|| sluicebox.count("changed"), 10 * u64::from(round));
        assert_eq!(tokens.count(), round as usize);
    }
    assert_eq!(tokens.calls()[0].headers["authorization"], "Basic aWQ6b3BlbiUzQXNlc2FtZQ==");
    assert_eq!(sluicebox.status()["calls"]["square"]["failed"], 0);
}

#[test]
fn an_oauth2_token_is_renewed_ahead_of_its_expiry_and_a_refusal_kills_nothing() {
    let api = Api::start(math);
    let (tokens, sluicebox) = with_oauth2(&api, 1);
    let value = AtomicU32::new(5);
    let feed = || sluicebox.feed(&record("red", value.fetch_add(1, Ordering::Relaxed).into()));
    eventually("another token is used", || {
        feed();
        api.calls().last().is_some_and(|call| call.headers["authorization"] != "Bearer token-1")
    });
    tokens.answer(|_| Answer::status(400));
    eventually("the token server is named", || {
        feed();
        sluicebox.status()["blocked"].to_string().contains("answered 400; check `oauth2`")
    });
    assert_eq!(sluicebox.count("dead"), 0);
    assert!(!(sluicebox.stderr() + &sluicebox.status().to_string()).contains("sesame"));
}

#[test]
fn a_redirect_and_a_reply_too_large_are_dead_at_once() {
    let api = Api::start(|call| match call.body["value"].as_i64() {
        Some(1) => Answer { headers: vec![("location", "/elsewhere".into())], ..Answer::status(307) },
        _ => Answer::text("x".repeat(2000)),
    });
    let mut config = piped(&api.url);
    set(&mut config, "endpoints.math.max_response", "1 KB");
    let sluicebox = Sluicebox::run(&config.to_string());
    sluicebox.feed(&record("red", 1));
    sluicebox.feed(&record("blue", 2));
    sluicebox.wait_for_log("307, a redirect");
    sluicebox.wait_for_log("larger than max_response");
    assert_eq!(api.count(), 4);
}

#[test]
fn one_failing_key_holds_up_no_other_and_one_failing_call_kills_nothing() {
    let mut colors = Colors::enabled(1);
    colors.set("endpoints.math.retry_for", "1s");
    // Red's values are the multiples of five.
    colors
        .api
        .answer(|call| if call.body["value"].as_i64().unwrap() % 5 == 0 { Answer::status(500) } else { math(call) });
    let names = ["red", "a", "b", "c", "d"];
    let send = |values: std::ops::Range<i64>| values.for_each(|value| colors.send(names[value as usize % 5], value));
    send(5..505);
    let sluicebox = colors.start();
    eventually_eq(|| (sluicebox.count("changed"), sluicebox.count("dead")), (400, 100));
    assert_eq!(colors.stored("red"), "- -");

    colors.api.answer(|call| if call.path == "/is_prime" { Answer::status(500) } else { math(call) });
    (0..20).for_each(|key| colors.send(&format!("new{key}"), 3));
    eventually_eq(|| sluicebox.status()["calls"]["is_prime"]["health"].clone(), "down");
    send(506..510);
    eventually("the outage is named", || sluicebox.status()["blocked"].to_string().contains("call is_prime"));
    assert_eq!(sluicebox.status()["calls"]["square"]["health"], "up");
    colors.api.answer(math);
    eventually_eq(|| (sluicebox.count("changed"), sluicebox.count("dead")), (424, 100));
}
