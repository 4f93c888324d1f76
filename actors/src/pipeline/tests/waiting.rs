//! Pending records: coalescing, debounce, renewals, what readers see meanwhile, and the limit on it all.

use super::*;

fn each_change(rules: &str) -> String {
    format!("coalesce = false\n{rules}")
}

#[test]
fn a_burst_costs_two_calls_or_one_for_each_change_in_order() {
    for (rules, calls) in [(ECHO.to_owned(), vec![0, 9]), (each_change(ECHO), (0..10).collect())] {
        run(async {
            let rig = Rig::new(&rules);
            rig.api.answer(|asked| reply(300, 200, &asked.body));
            for value in 0..10 {
                rig.publish("red", value);
                pass(10).await;
            }
            rig.within(5.0, |rig| rig.get("red") == Some("9".into())).await;
            pass(SETTLE_MS).await;
            assert_eq!(rig.api.take_bodies(), Vec::from_iter(calls.iter().map(i32::to_string)));
            assert_eq!((rig.count("superseded"), rig.count("changed")), (10 - calls.len() as u64, calls.len() as u64));
        });
    }
}

#[test]
fn a_key_that_never_rests_is_still_written() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.api.answer(|asked| reply(1500, 200, &asked.body));
        for value in 0..1000 {
            rig.publish("red", value);
            pass(20).await;
        }
        assert!(rig.get("red").unwrap().parse::<i64>().unwrap() >= 1000 - 2 * 80 && rig.api.count() <= 14);
    });
}

#[test]
fn an_outage_costs_one_call_for_each_key_and_shows_as_staleness() {
    run(async {
        let mut rig = Rig::new(ECHO);
        rig.publish_keys(0..100, |_| -1);
        pass(SETTLE_MS).await;
        rig.api.answer(unreachable);
        for round in 0..60 {
            rig.publish_keys(0..100, |_| round);
            pass(10_000).await;
        }
        let status = rig.pipeline.status();
        assert_eq!((status.pending.keys, status.in_flight, status.partitions[0].lag), (100, 0, Some(0)));
        assert!(status.staleness_seconds >= 599.0 && rig.blocker("call c").contains("connection refused"));
        assert!(rig.api.take_bodies().len() < 1500, "only probes go out");
        assert_eq!(rig.right(0..100, |_| -1), 100, "the old values stay");
        rig.crash().await;
        pass(SETTLE_MS).await;

        rig.api.answer(echo);
        rig.api.take_bodies();
        rig.within(3.0, |rig| rig.right(0..100, |_| 59) == 100).await;
        pass(SETTLE_MS).await;
        let status = rig.pipeline.status();
        assert_eq!(
            (rig.api.count(), status.pending.bytes, status.staleness_seconds, status.dead_letters),
            (100, 0, 0.0, 0)
        );
    });
}

#[test]
fn a_long_queue_is_called_in_order_after_a_crash() {
    run(async {
        let mut rig = Rig::with(ECHO, with_sink);
        rig.api.answer(unreachable);
        for value in 0..2000 {
            rig.publish("red", value);
            pass(5).await;
        }
        pass(SETTLE_MS).await;
        rig.crash().await;
        rig.api.answer(echo);
        rig.api.take_bodies();
        rig.within(20.0, |rig| rig.rows.0.borrow().len() == 2000).await;
        assert_eq!(rig.api.take_bodies(), Vec::from_iter((0..2000).map(|value| value.to_string())));
        rig.within(3.0, |rig| rig.pipeline.status().pending == Default::default()).await;
    });
}

#[test]
fn an_input_that_returns_to_the_stored_one_makes_no_call() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.red(r#""value":1"#).await;
        rig.api.answer(unreachable);
        rig.red(r#""value":2"#).await;
        let seen = rig.red(r#""value":1"#).await;
        assert!(
            !seen.requests.contains("/c 1") && rig.pending() == 0 && rig.get("red") == Some("1".into()),
            "{seen:?}"
        );
    });
}

#[test]
fn a_clear_acts_at_once_under_coalescing() {
    run(async {
        let rig = Rig::new(COLORS);
        rig.red(r#""value":3"#).await;
        rig.api.answer(|asked| reply(5000, 200, &asked.body));
        rig.red(r#""value":7"#).await;
        rig.publish("red", 4);
        rig.within(0.01, |rig| rig.values().is_empty()).await;
        rig.watch(async |_| ()).await.is("", "", "");
        assert_eq!((rig.pending(), rig.count("superseded"), rig.count("cleared")), (0, 1, 1));
    });
}

#[test]
fn a_pending_record_keeps_its_answers_and_its_values_change_together() {
    run(async {
        let mut rig = Rig::new(COLORS);
        rig.red(r#""value":3"#).await;
        rig.api.answer(|asked| if asked.path == "/square" { reply(5, 503, "") } else { echo(asked) });
        assert_eq!(rig.red(r#""value":7"#).await.changes, "");
        let pending = rig.pipeline.explain("red").await.unwrap().pending.unwrap();
        assert!(pending.last_error.unwrap().contains("503"));
        rig.crash().await;
        rig.api.answer(echo);
        rig.watch(async |_| ()).await.is("changed", "/square 7", "red:is_prime=7, red:square=7");
    });
}

#[test]
fn immediate_writes_follow_the_newest_record_and_old_values_do_not_expire_meanwhile() {
    for coalesce in [true, false] {
        run(async {
            let rig = Rig::new(&format!(
                "coalesce = {coalesce}
                 calls.c = {{ endpoint = 'api', body = 'record.value' }}
                 writes = [{{ key = '{{{{key}}}}', value = 'calls.c', ttl = '10s' }},
                           {{ key = 'now:{{{{key}}}}', value = 'record.value', immediate = true }}]"
            ));
            rig.red(r#""value":1"#).await.is("changed", "1", "now:red=1, red=1");
            rig.api.answer(unreachable);
            assert_eq!(rig.red(r#""value":2"#).await.changes, "now:red=2");
            assert_eq!(rig.red(r#""value":3"#).await.changes, "now:red=3");
            pass(60_000).await;
            assert_eq!(rig.get("red").unwrap(), "1");
            rig.api.answer(|asked| reply(500, 200, &asked.body));
            let holds = |rig: &Rig| {
                assert_eq!(rig.get("now:red").unwrap(), "3");
                rig.get("red").unwrap() == "3"
            };
            rig.within(65.0, holds).await;
        });
    }
}

#[test]
fn a_debounce_waits_for_rest_but_not_for_ever() {
    run(async {
        let mut rig = Rig::new(&ECHO.replace("path =", "debounce = '30s', path ="));
        for value in 0..10 {
            rig.publish("red", value);
            pass(6000).await;
        }
        // Another field is no edit of the input.
        rig.red(r#""value":9,"seen":true"#).await;
        rig.crash().await;
        pass(19_000).await;
        assert_eq!(rig.api.count(), 0);
        rig.within(2.0, |rig| rig.get("red").is_some()).await;
        assert_eq!(rig.api.take_bodies(), ["9"]);

        for value in 10..45 {
            rig.publish("red", value);
            pass(10_000).await;
        }
        assert_eq!(rig.api.count(), 1, "after ten times the debounce");
    });
}

#[test]
fn a_key_that_has_long_waited_for_another_call_is_still_debounced() {
    run(async {
        let other = "coalesce = true\ncalls.other = { endpoint = 'api', path = '/other', body = 'key' }\n";
        let rig = Rig::new(&format!("{other}{}", ECHO.replace("path =", "debounce = '5s', path =")));
        rig.api.answer(failing(500, |body| body.contains("red")));
        rig.publish("red", 0);
        pass(60_000).await;
        for value in 1..=10 {
            rig.publish("red", value);
            pass(1000).await;
        }
        pass(10_000).await;
        assert_eq!(Vec::from_iter(rig.api.take_bodies().into_iter().filter(|body| !body.contains("red"))), ["0", "10"]);
    });
}

#[test]
fn results_are_renewed_before_they_are_too_old_and_not_in_a_burst() {
    run(async {
        let mut rig = Rig::with(&ECHO.replace("path =", "max_age = '10m', cache = '1h', path ="), with_sink);
        rig.publish_keys(0..200, |n| n);
        pass(SETTLE_MS).await;
        let first = std::mem::take(&mut *rig.api.requests.lock());
        rig.rows.0.take();
        rig.crash().await;
        rig.api.answer(|asked| reply(5, 200, if asked.body == "7" { "-7" } else { &asked.body }));
        pass(600_000 - SETTLE_MS).await;
        let renewals = std::mem::take(&mut *rig.api.requests.lock());
        assert_eq!((renewals.len(), rig.get("k7").unwrap(), rig.rows.0.take().len()), (200, "-7".into(), 1));
        assert!(renewals[199].at - renewals[0].at > Duration::from_secs(30));
        assert!(renewals.iter().all(|renewal| first.iter().all(|old| old.idempotency_key != renewal.idempotency_key)));

        rig.api.answer(|_| reply(5, 404, ""));
        pass(600_000).await;
        assert_eq!(
            (rig.right(0..200, |n| n), rig.causes().await.len()),
            (199, 0),
            "a failed renewal keeps the old value"
        );
    });
}

#[test]
fn a_closed_gate_holds_what_is_pending() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.api.answer(unreachable);
        rig.red(r#""value":1"#).await;
        for gate in [Gate::Paused, Gate::Disabled] {
            rig.pipeline.set_gate(gate).await.unwrap();
            pass(100).await;
            rig.api.answer(echo);
            rig.watch(async |_| pass(120_000).await).await.is("", "", "");
        }
        rig.watch(async |rig| rig.pipeline.set_gate(Gate::Enabled).await.unwrap()).await.is("changed", "/c 1", "red=1");
    });
}

#[test]
fn at_max_pending_intake_stops_names_the_cause_and_recovers() {
    run(async {
        let rig = Rig::with(ECHO, |settings| {
            (settings.limits.max_pending, settings.limits.max_records) = (bytesize::ByteSize::kb(20), 50);
        });
        rig.api.answer(unreachable);
        rig.publish_keys(0..2000, |n| n);
        pass(60_000).await;
        let status = rig.pipeline.status();
        assert!(status.pending.bytes < 40_000 && status.in_flight == 50, "{status:?}");
        assert!(rig.blocker("pending").starts_with("limits.max_pending is reached"));
        assert!(rig.blocker("oldest record").ends_with("and the budget in [limits] is full"));
        rig.api.answer(echo);
        rig.within(10.0, |rig| rig.right(0..2000, |n| n) == 2000).await;
        rig.within(3.0, |rig| rig.pipeline.status().blocked.is_empty()).await;
    });
}

#[test]
fn a_backlog_behind_a_rate_limit_is_caught_up_in_few_rounds() {
    run(async {
        let rig = Rig::with(ECHO, endpoint("rate_limit = ['200/s']"));
        (0..100).for_each(|round| rig.publish_keys(0..200, |_| round));
        rig.within(5.0, |rig| rig.right(0..200, |_| 99) == 200).await;
        assert!(rig.api.count() <= 3 * 200, "{}", rig.api.count());
    });
}

#[test]
fn keyless_records_wait_in_the_store_too_and_none_replaces_another() {
    run(async {
        let mut rig = Rig::with("calls.c = { endpoint = 'api', body = 'record.value' }", |settings| {
            (settings.key, settings.has_sinks, settings.limits.max_records) = (None, true, 20);
        });
        rig.api.answer(unreachable);
        rig.publish_keys(0..200, |n| n);
        rig.within(30.0, |rig| rig.pending() == 200).await;
        pass(SETTLE_MS).await;
        rig.crash().await;
        rig.api.answer(echo);
        rig.within(10.0, |rig| rig.pending() == 0 && rig.rows.0.borrow().len() == 200).await;
        assert!(rig.store.scan("", "", 10).await.unwrap().0.is_empty(), "no state is left of them");
    });
}

#[test]
fn overlapping_calls_are_in_flight_together_and_apply_in_order() {
    run(async {
        let rig = Rig::with(&ECHO.replace("path =", "overlap = true, path ="), with_sink);
        rig.api.answer(|asked| reply(500 - 10 * asked.body.parse::<u64>().unwrap(), 200, &asked.body));
        (0..10).for_each(|value| rig.publish("red", value));
        rig.within(0.6, |rig| rig.get("red") == Some("9".into())).await;
        let rows = (0..10).map(|value| format!(r#"{{"color":"red","value":{value},"c":{value}}}"#));
        assert_eq!((rig.rows.0.take(), rig.api.count()), (rows.collect(), 10));
    });
}

#[test]
fn a_pending_key_goes_on_when_its_next_record_finds_no_room_to_be_pending() {
    run(async {
        let rules = format!("coalesce = false\n{ECHO}");
        let rig = Rig::with(&rules, |settings| settings.limits.max_pending = bytesize::ByteSize(1));
        rig.api.answer(failing(500, |_| true));
        for value in [1, 2] {
            rig.publish("red", value);
            pass(SETTLE_MS).await;
        }
        assert_eq!((rig.pending(), rig.pipeline.status().in_flight), (1, 1));
        rig.api.answer(echo);
        rig.within(20.0, |rig| rig.get("red").as_deref() == Some("2")).await;
    });
}

#[test]
fn a_record_inherits_the_answer_of_a_chained_call() {
    run(async {
        let rig = Rig::new(
            "calls.half = { endpoint = 'api', path = '/half', body = 'record.value', result = 'response.body / 2' }
            calls.next = { endpoint = 'api', path = '/next', body = 'calls.half' }
            calls.other = { endpoint = 'api', path = '/other', body = '-1' }
            writes = [{ key = '{{key}}', value = '[calls.next, calls.other]' }]",
        );
        rig.api.answer(failing(500, |body| body == "-1"));
        for value in [10, 11] {
            rig.publish("red", value);
            pass(SETTLE_MS).await;
        }
        rig.api.answer(echo);
        rig.within(20.0, |rig| rig.get("red").as_deref() == Some("[5,-1]")).await;
        assert_eq!(rig.api.take_bodies().iter().filter(|body| *body == "5").count(), 1);
    });
}

#[test]
fn a_replay_does_not_let_a_pending_records_value_expire_unwritten() {
    run(async {
        let rig = Rig::new(&ECHO.replace("value = 'calls.c'", "value = 'calls.c', ttl = '10s'"));
        rig.api.answer(unreachable);
        rig.red(r#""value":1"#).await;
        rig.replay().await;
        pass(20_000).await;
        rig.api.answer(echo);
        rig.within(30.0, |rig| rig.get("red").is_some()).await;
    });
}
