//! Which record is newer, whose name it is, and what replays, tombstones and erasures do.

use super::*;

const PLAIN: &str = "writes = [{ key = '{{key}}', value = 'record.value' }]";

#[test]
fn a_replay_calls_once_for_each_change_and_moves_no_value_back() {
    run(async {
        let rig = Rig::with(ECHO, with_sink);
        (0..300).for_each(|n| rig.publish("red", n / 100));
        rig.watch(async |_| ()).await;
        assert_eq!((rig.api.take_bodies().len(), rig.get("red").unwrap()), (3, "2".into()));
        let seen = rig.replay().await;
        assert_eq!((&*seen.requests, &*seen.changes, seen.rows.len()), ("/c 0, /c 1", "", 300));
        assert_eq!(seen.rows[0], r#"{"color":"red","value":0,"c":0}"#);
    });
}

#[test]
fn the_latest_record_keeps_its_previous_when_it_runs_again() {
    run(async {
        let mut rig = Rig::new(&ECHO.replace("'calls.c'", "'calls.c - (previous == null ? 0 : previous.value)'"));
        rig.red(r#""value":2"#).await;
        rig.red(r#""value":9"#).await.is("changed", "/c 9", "red=7");
        rig.crash().await;
        rig.replay().await.is("late, unchanged", "", "");
        let refresh = rig.watch(async |rig| assert!(rig.pipeline.refresh("red").await.unwrap().done)).await;
        assert_eq!((&*refresh.requests, &*refresh.changes), ("/c 9", ""));
    });
}

#[test]
fn an_erased_key_stays_erased_through_a_crash_and_a_replay() {
    run(async {
        let mut rig = Rig::with(ECHO, with_sink);
        rig.api.answer(failing(400, |body| body == "13"));
        rig.red(r#""value":13"#).await;
        rig.red(r#""value":1"#).await;
        rig.publish("red", 2);
        pass(100).await;
        assert!(rig.pipeline.erase("red").await.unwrap().done);
        rig.crash().await;
        let seen = rig.replay().await;
        assert_eq!((&*seen.requests, &*seen.cause, seen.rows.len(), rig.get("red")), ("", "", 0, None));
        rig.red(r#""value":3"#).await.is("changed", "/c 3", "red=3");
    });
}

#[test]
fn a_record_that_was_published_before_an_erasure_but_read_after_it_can_be_mended() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.api.answer(failing(400, |body| body == "13"));
        rig.red(r#""value":1"#).await;
        let published_us = rig.now_us();
        pass(1000).await;
        assert!(rig.pipeline.erase("red").await.unwrap().done);
        let append = async |rig: &Rig| rig.append(Partition(0), published_us, None, Some(&record("red", 13)));
        rig.watch(append).await.is("dead", "/c 13", "");
        rig.api.answer(echo);
        assert!(rig.pipeline.redrive(None).await.unwrap().done);
        assert_eq!(rig.get("red").as_deref(), Some("13"));
    });
}

#[test]
fn a_replay_brings_back_no_value_that_has_expired() {
    run(async {
        let rig = Rig::new(&PLAIN.replace(" }]", ", ttl = '10s' }]"));
        rig.red(r#""value":1"#).await.is("changed", "", "red=1");
        pass(20_000).await;
        rig.replay().await;
        assert_eq!(rig.get("red"), None);
    });
}

#[test]
fn a_tombstone_erases_every_key_whose_newest_record_had_its_message_key() {
    for restarts in [false, true] {
        run(async {
            let mut rig = Rig::new(PLAIN);
            for (message_key, key) in
                [("{\"id\":1}", "a"), ("{\"id\":1}", "b"), ("{\"id\":1}", "c"), ("c", "d"), ("other", "c")]
            {
                rig.append(Partition(0), rig.now_us(), Some(message_key), Some(&record(key, 1)));
            }
            if restarts {
                pass(SETTLE_MS).await;
                rig.crash().await;
            }
            rig.append(Partition(0), rig.now_us(), Some("{\"id\":1}"), None);
            pass(SETTLE_MS).await;
            assert_eq!(
                (Vec::from_iter(rig.values().into_keys()), rig.count("cleared")),
                (vec!["c".into(), "d".into()], 1)
            );
            rig.watch(async |rig| rig.append(Partition(0), rig.now_us(), Some("c"), None))
                .await
                .is("cleared", "", "-d");
            rig.watch(async |rig| rig.append(Partition(0), rig.now_us(), Some("c"), None)).await.is("filtered", "", "");
        });
    }
}

#[test]
fn a_name_that_passes_between_keys_ends_with_its_newest_owner() {
    for slow in ["1", "2", "3"] {
        run(async {
            let rig = Rig::new(&format!("coalesce = false\n{}", ECHO.replace("'{{key}}'", "'mail:{{record.mail}}'")));
            rig.api.answer(move |asked| reply(if asked.body == slow { 5000 } else { 5 }, 200, &asked.body));
            for (key, value, mail) in [("a", 1, "x"), ("a", 2, "y"), ("b", 3, "x")] {
                rig.send(&format!(r#"{{"color":"{key}","value":{value},"mail":"{mail}"}}"#));
            }
            pass(10_000).await;
            assert_eq!((rig.get("mail:x"), rig.get("mail:y")), (Some("3".into()), Some("2".into())), "{slow} is slow");
        });
    }
}

#[test]
fn a_timestamp_from_the_future_does_not_freeze_a_key_that_moves() {
    run(async {
        let rig = Rig::new(PLAIN);
        rig.watch(async |rig| rig.append(Partition(0), rig.now_us() + 3_000_000_000, None, Some(&record("red", 1))))
            .await;
        rig.watch(async |rig| rig.append(Partition(1), rig.now_us(), None, Some(&record("red", 2))))
            .await
            .is("changed", "", "red=2");
        let old =
            rig.watch(async |rig| rig.append(Partition(0), rig.now_us() - 60_000_000, None, Some(&record("red", 3))));
        old.await.is("late", "", "");
    });
}

#[test]
fn ties_across_partitions_are_counted_and_a_version_settles_them() {
    for version in [None, Some("record.value")] {
        run(async {
            let rig = Rig::with(PLAIN, |settings| settings.version = version.map(Into::into));
            [(0, 2), (1, 1)].into_iter().for_each(|(partition, value)| {
                rig.append(Partition(partition), rig.now_us(), None, Some(&record("red", value)))
            });
            pass(SETTLE_MS).await;
            assert_eq!(rig.pipeline.services.metrics.ties.get(), u64::from(version.is_none()));
            assert!(version.is_none() || (rig.get("red").unwrap(), rig.count("late")) == ("2".into(), 1));
        });
    }
}

#[test]
fn a_key_that_two_instances_write_is_reloaded_and_stops_no_other() {
    run(async {
        let one = Rig::new(ECHO);
        let other = one.twin();
        one.source.assign(&[Partition(0)]).await;
        other.source.assign(&[Partition(1)]).await;
        pass(SETTLE_MS).await;
        let fenced = || one.pipeline.services.metrics.fenced.get() + other.pipeline.services.metrics.fenced.get();
        let before = fenced();
        for value in 0..10 {
            one.append(Partition(value % 2), one.now_us(), None, Some(&record("red", value)));
            pass(1500).await;
            assert_eq!(one.get("red"), Some(value.to_string()));
        }
        assert_eq!((fenced(), one.api.count()), (before, 10));
    });
}
