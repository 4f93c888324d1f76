//! Whose fault a failure is, and that it holds up nobody else.

use super::*;
use crate::port::HttpResponse;

/// Keeps the call in use, so that a failure can be told from an outage.
async fn with_traffic(rig: &Rig, seconds: i64) {
    for _ in 0..seconds {
        rig.publish("healthy", rig.now_us());
        pass(1000).await;
    }
}

#[test]
fn keys_that_always_fail_among_keys_that_repeat_freeze_nothing() {
    for (status, field) in [(404, "value"), (200, "other")] {
        run(async {
            let rig = Rig::with(ECHO, |settings| settings.limits.max_records = 100);
            rig.api.answer(failing(status, |body| body == "-1"));
            for _ in 0..30 {
                rig.publish_keys(25..200, |n| n);
                (0..25).for_each(|n| rig.send(&format!(r#"{{"color":"k{n}","{field}":-1}}"#)));
                pass(1000).await;
            }
            rig.publish("k100", 0);
            rig.within(1.0, |rig| rig.get("k100") == Some("0".into())).await;
            rig.within(65.0, |rig| rig.pending() == 0 && rig.pipeline.status().dead_letters == 25).await;
            assert!(rig.api.count() < 176 + 25 + 60, "{}", rig.api.count());
        });
    }
}

#[test]
fn a_hot_key_that_hangs_delays_no_other_and_can_be_abandoned_whole() {
    for coalesce in [true, false] {
        run(async {
            let rig = Rig::with(&format!("coalesce = {coalesce}\n{ECHO}"), |settings| {
                endpoint("timeout = '10s'")(settings);
                settings.limits.max_records = 100;
            });
            rig.api.answer(hanging(|body| body.starts_with('-')));
            for round in 1..60 {
                (0..20).for_each(|n| rig.publish("hot", -100 * round - n));
                rig.publish_keys(0..10, |_| round);
                rig.within(0.05, |rig| rig.right(0..10, |_| round) == 10).await;
                pass(500).await;
            }
            assert!(rig.pipeline.abandon("hot").await.unwrap().done);
            rig.within(5.0, |rig| rig.pending() == 0).await;
            assert!(rig.causes().await.iter().all(|cause| cause.contains("abandoned by an operator")));
            assert_eq!(rig.causes().await.len(), if coalesce { 1 } else { 59 * 20 });
        });
    }
}

#[test]
fn an_api_that_is_down_holds_only_the_records_that_need_it() {
    run(async {
        let rules = "calls.a = { endpoint = 'api', path = '/a', body = 'record.value' }
            calls.b = { endpoint = 'api', path = '/b', body = 'record.value', when = 'has(record.b)' }
            writes = [{ key = '{{key}}', value = 'calls.a' }, { key = 'b:{{key}}', value = 'calls.b' }]";
        let rig = Rig::with(rules, |settings| settings.limits.max_records = 100);
        rig.api.answer(|asked| if asked.path == "/b" { unreachable(asked) } else { echo(asked) });
        (0..1000).for_each(|n| rig.send(&format!(r#"{{"color":"b{n}","value":{n},"b":1}}"#)));
        rig.publish_keys(0..100, |n| n);
        rig.within(2.0, |rig| rig.right(0..100, |n| n) == 100).await;
        rig.api.answer(echo);
        rig.within(5.0, |rig| rig.values().len() == 2100).await;
        assert_eq!(rig.api.requests.lock().iter().filter(|asked| asked.path == "/a").count(), 1100);
    });
}

#[test]
fn a_brown_out_of_some_keys_kills_nothing() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.publish_keys(0..100, |_| 0);
        pass(SETTLE_MS).await;
        rig.api.answer(failing(503, |body| body.ends_with('7')));
        rig.publish_keys(0..100, |n| n + 100);
        with_traffic(&rig, 60).await;
        assert_eq!((rig.right(0..100, |n| n + 100), rig.right(0..100, |_| 0)), (90, 10));
        rig.api.answer(echo);
        rig.within(61.0, |rig| rig.right(0..100, |n| n + 100) == 100).await;
        assert_eq!(rig.count("dead"), 0);
    });
}

#[test]
fn a_poison_record_dies_after_retry_for_and_its_letter_goes_when_the_key_succeeds() {
    run(async {
        let rig = Rig::with(ECHO, endpoint("retry_for = '2m'"));
        rig.api.answer(failing(500, |body| body.starts_with('-')));
        rig.red(r#""value":1"#).await;
        rig.publish("red", -1);
        with_traffic(&rig, 115).await;
        assert_eq!((rig.get("red").unwrap(), rig.count("dead")), ("1".into(), 0));
        with_traffic(&rig, 10).await;
        assert_eq!((rig.get("red"), rig.count("dead")), (None, 1));
        let tries = rig
            .api
            .requests
            .lock()
            .iter()
            .filter(|asked| asked.body == "-1")
            .map(|asked| asked.idempotency_key)
            .collect::<Vec<_>>();
        assert!((5..15).contains(&tries.len()) && tries.iter().all(|key| *key == tries[0]), "{tries:?}");

        rig.red(r#""value":-2"#).await.is("dead", "/c -2", "");
        assert_eq!(rig.causes().await.len(), 1);
        assert_eq!(rig.red(r#""value":2"#).await.is("changed", "/c 2", "red=2").cause, "");
    });
}

#[test]
fn a_lone_failure_on_a_silent_stream_never_kills() {
    run(async {
        let rig = Rig::with(ECHO, endpoint("retry_for = '1m'"));
        for status in [500, 409, 403] {
            rig.api.answer(failing(status, |_| true));
            rig.publish("red", status);
            pass(300_000).await;
            assert_eq!((rig.count("dead"), rig.pending()), (0, 1));
            assert!(rig.api.take_bodies().len() < 20 && rig.blocker("call c").contains("key `red`"));
        }
    });
}

#[test]
fn a_refusing_api_kills_twenty_keys_and_holds_the_rest_until_one_gets_through() {
    run(async {
        let rig = Rig::with(ECHO, endpoint("max_in_flight = 1"));
        rig.api.answer(failing(400, |body| body != "999"));
        rig.publish_keys(0..60, |n| n);
        pass(20_000).await;
        assert_eq!((rig.count("dead"), rig.pending(), rig.pipeline.status().calls["c"].health), (20, 40, "broken"));
        assert!(rig.api.count() < 20 + 50, "{}", rig.api.count());
        rig.publish("good", 999);
        rig.within(120.0, |rig| rig.get("good").is_some() && rig.count("dead") == 60).await;
    });
}

#[test]
fn after_twenty_failed_expressions_records_wait_for_new_rules() {
    run(async {
        let rig = Rig::new("writes = [{ key = '{{key}}', value = 'record.valeu' }]");
        rig.publish_keys(0..100, |n| n);
        pass(60_000).await;
        assert_eq!((rig.count("dead"), rig.pending()), (20, 80));
        assert!(rig.blocker("expressions").contains("record.valeu"));
        rig.set_rules("writes = [{ key = '{{key}}', value = 'record.value' }]").await;
        rig.within(1.0, |rig| rig.right(0..100, |n| n) == 80).await;
        assert!(rig.pipeline.redrive(None).await.unwrap().done);
        assert_eq!((rig.right(0..100, |n| n), rig.causes().await.len()), (100, 0));
    });
}

#[test]
fn records_that_wait_on_bad_answers_outlive_the_apis_recovery() {
    for call in [
        "result = 'response.body + 1 - 1', cache = '1h',",
        "result = 'response.body + 1 - 1', batch = { max_items = 5 },",
        "",
    ] {
        run(async {
            let rules = ECHO.replace("path =", &format!("{call} path =")).replace("'calls.c'", "'calls.c * 1'");
            let rig = Rig::new(&rules);
            rig.api.answer(|asked| reply(5, 200, &asked.body.replace(|c: char| c.is_ascii_digit(), "null")));
            rig.publish_keys(0..100, |n| n % 9);
            pass(60_000).await;
            assert_eq!((rig.count("dead"), rig.pending()), (20, 80), "{call}");
            rig.api.answer(echo);
            rig.within(65.0, |rig| rig.right(0..100, |n| n % 9) == 80).await;
        });
    }
}

#[test]
fn retry_after_holds_the_endpoint_on_429_and_otherwise_only_its_record() {
    for (status, others) in [(429, 0), (500, 1)] {
        run(async {
            let rig = Rig::new(ECHO);
            rig.api.answer(move |_| {
                (0, Ok(HttpResponse { status, retry_after: Some(Duration::from_secs(30)), ..Default::default() }))
            });
            rig.red(r#""value":1"#).await;
            rig.api.answer(echo);
            rig.publish("blue", 2);
            pass(25_000).await;
            assert_eq!(rig.api.count(), 1 + others, "{status}");
            rig.within(3.0, |rig| rig.values().len() == 2).await;
        });
    }
}

#[test]
fn retry_when_asks_again_and_a_fallback_stands_in() {
    run(async {
        let rig = Rig::new(
            "calls.big = { endpoint = 'api', path = '/big', body = 'record.value', retry_when = 'response.body == 0', fallback = 'small' }
             calls.small = { endpoint = 'api', path = '/small', body = '-record.value' }
             writes = [{ key = '{{key}}', value = 'calls.big' }]",
        );
        rig.red(r#""value":1"#).await.is("changed", "/big 1", "red=1");
        rig.api.answer(|asked| if asked.path == "/big" { reply(5, 200, "0") } else { echo(asked) });
        rig.red(r#""value":2"#).await.is("changed", "/big 2, /big 2, /small -2", "red=-2");
        assert!(rig.pipeline.explain("red").await.unwrap().calls["big"].is_fallback);
        rig.api.answer(echo);
        rig.red(r#""value":2,"other":1"#).await.is("unchanged", "", "");
        let backfill = rig.watch(async |rig| assert!(rig.pipeline.start_backfill().await.is_ok())).await;
        backfill.is("", "/big 2", "red=2");
    });
}

#[test]
fn a_failed_refresh_keeps_the_old_value_and_says_so() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.red(r#""value":1"#).await;
        for status in [404, 500] {
            rig.api.answer(failing(status, |_| true));
            let error = rig.pipeline.refresh("red").await.unwrap_err().to_string();
            assert!(error.contains("the old values stay") && error.contains(&status.to_string()), "{error}");
            assert_eq!((rig.get("red").unwrap(), rig.causes().await.len()), ("1".into(), 0));
        }
    });
}
