//! Positions, the gate, eviction, and the records that Ingest decides by itself.

use super::*;
use crate::ingest::ownership::LEASE;
use crate::port::Offset;
use crate::view::Role;

fn stored_offset(explanation: Result<crate::view::Explanation, Error>) -> i64 {
    explanation.unwrap().position.unwrap().offset.0
}

#[test]
fn evicted_keys_repeat_no_call() {
    run(async {
        let rig = Rig::with(ECHO, |settings| settings.limits.max_keys = 10);
        (0..3).for_each(|_| rig.publish_keys(0..200, |_| 1));
        rig.within(5.0, |rig| rig.count("unchanged") + rig.count("superseded") == 400).await;
        assert!(rig.api.count() == 200 && rig.pipeline.status().keys <= 10);
        rig.within(700.0, |rig| rig.pipeline.status().keys == 0).await;
    });
}

#[test]
fn repeats_of_evicted_keys_wake_no_actor_and_are_stored_all_the_same() {
    run(async {
        let mut rig = Rig::new(ECHO);
        rig.publish_keys(0..100, |_| 1);
        rig.within(700.0, |rig| rig.count("changed") == 100 && rig.pipeline.status().keys == 0).await;
        rig.publish_keys(0..100, |_| 1);
        pass(SETTLE_MS).await;
        assert_eq!((rig.count("unchanged"), rig.pipeline.status().keys), (100, 0));
        rig.crash().await;
        assert_eq!(stored_offset(rig.pipeline.explain("k7").await), 107);
        rig.take(&record("k7", 1)).await.is("unchanged", "", "");
    });
}

#[test]
fn a_successor_repeats_only_what_was_unfinished() {
    run(async {
        let mut rig = Rig::new(ECHO);
        rig.api.answer(hanging(|body| body == "0"));
        [("slow", 0), ("a", 1), ("b", 2)].into_iter().for_each(|(key, value)| rig.publish(key, value));
        rig.take("not JSON").await;
        assert_eq!(rig.source.committed.lock()[&Partition(0)], Offset(4), "the position passes a pending record");
        rig.api.take_bodies();
        rig.api.answer(echo);
        rig.crash().await;
        rig.within(1.0, |rig| rig.get("slow").is_some()).await;
        assert_eq!((rig.api.take_bodies(), rig.causes().await.len()), (vec!["0".into()], 1));
    });
}

#[test]
fn the_gate_holds_or_skips_and_skipped_ranges_replay() {
    run(async {
        let rig = Rig::new(ECHO);
        pass(10).await;
        rig.pipeline.set_gate(Gate::Paused).await.unwrap();
        rig.red(r#""value":1"#).await.is("", "", "");
        assert!(rig.blocker("gate").starts_with("PAUSED") && rig.pipeline.status().staleness_seconds > 0.0);
        rig.watch(async |rig| rig.pipeline.set_gate(Gate::Disabled).await.unwrap()).await.is("skipped", "", "");
        assert_eq!(rig.pipeline.status().partitions[0].skipped, [(Offset(0), Offset(1))]);

        rig.pipeline.set_gate(Gate::Enabled).await.unwrap();
        rig.take(&record("blue", 2)).await.is("changed", "/c 2", "blue=2");
        rig.watch(async |rig| rig.pipeline.replay(Replay::Skipped).await.unwrap()).await.is("changed", "/c 1", "red=1");
    });
}

#[test]
fn a_lost_tail_is_rebuilt_unprompted_and_an_emptied_store_waits_for_a_replay() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.red(r#""value":1"#).await;
        let snapshot = rig.store.snapshot();
        rig.red(r#""value":2"#).await;
        rig.store.restore(snapshot);
        rig.watch(async |_| ()).await.is("changed", "/c 2", "red=2");

        rig.store.restore(Default::default());
        rig.watch(async |_| ()).await.is("", "", "");
        assert!(rig.blocker("position").starts_with("Redis was emptied"));
        assert_eq!(rig.replay().await.changes, "red=2");
        assert!(rig.pipeline.status().blocked.is_empty());
    });
}

#[test]
fn a_store_emptied_before_the_first_checkpoint_does_not_move_a_late_start() {
    run(async {
        let rig = Rig::with(ECHO, |settings| settings.start = OffsetSpec::Latest);
        pass(10).await;
        rig.store.restore(Default::default());
        rig.red(r#""value":1"#).await;
        assert!(rig.blocker("position").starts_with("Redis was emptied"));
    });
}

#[test]
fn an_evicted_key_does_not_go_on_from_a_state_that_lost_its_tail() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.red(r#""value":1"#).await;
        let snapshot = rig.store.snapshot();
        rig.red(r#""value":2"#).await;
        rig.within(700.0, |rig| rig.pipeline.status().keys == 0).await;
        rig.store.restore(snapshot);
        let seen = rig.red(r#""value":2"#).await;
        assert_eq!(
            (&*seen.requests, &*seen.changes),
            ("/c 2", "red=2"),
            "the lost record calls, and its repeat does not"
        );
    });
}

#[test]
fn a_full_dead_letter_stream_pauses_intake() {
    run(async {
        let rig = Rig::with(ECHO, |settings| settings.limits.max_dead_letters = 1);
        rig.take("not JSON").await;
        rig.red(r#""value":1"#).await.is("", "", "");
        assert!(rig.blocker("dead letters").contains("max_dead_letters"));
        rig.watch(async |rig| assert_eq!(rig.pipeline.discard(None).await.unwrap(), 1))
            .await
            .is("changed", "/c 1", "red=1");
    });
}

#[test]
fn a_standby_reads_nothing_until_the_leader_has_gone() {
    run(async {
        let leader = Rig::with(ECHO, |settings| settings.single = true);
        leader.api.answer(hanging(|_| true));
        leader.red(r#""value":1"#).await;
        let standby = leader.twin();
        pass(60_000).await;
        assert_eq!((leader.api.count(), standby.pipeline.status().role, standby.pending()), (1, Role::Standby, 1));
        leader.api.answer(echo);
        leader.pipeline.stop().await;
        standby.within(LEASE.as_secs_f64(), |rig| rig.get("red").is_some()).await;
    });
}

#[test]
fn a_partition_that_comes_back_is_reloaded_and_leaves_nothing_behind() {
    run(async {
        let first = Rig::new(ECHO);
        let second = first.twin();
        second.source.assign(&[]).await;
        for value in 0..50 {
            let (from, to) = if value % 2 == 0 { (&first, &second) } else { (&second, &first) };
            // Every other call is still out when its partition leaves.
            first.api.answer(move |asked| reply(if value % 4 < 2 { 2500 } else { 5 }, 200, &asked.body));
            first.publish("red", value);
            pass(300).await;
            from.source.assign(&[]).await;
            to.source.assign(&[Partition(0), Partition(1)]).await;
            to.within(5.0, |rig| rig.get("red") == Some(value.to_string())).await;
        }
        pass(SETTLE_MS).await;
        let status = first.pipeline.status();
        assert_eq!((status.in_flight, status.pending.keys, status.partitions[0].lag), (0, 0, Some(0)));
    });
}

#[test]
fn calls_on_partitions_that_stay_are_not_paid_twice_in_a_rebalance() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.api.answer(|asked| reply(8000, 200, &asked.body));
        rig.publish_keys(0..10, |n| n);
        pass(100).await;
        rig.source.assign(&[Partition(0)]).await;
        rig.within(9.0, |rig| rig.right(0..10, |n| n) == 10).await;
        assert_eq!(rig.api.count(), 10);
    });
}

#[test]
fn a_small_budget_costs_no_waiting() {
    run(async {
        let rig = Rig::with(ECHO, |settings| (settings.limits.max_records, settings.limits.max_keys) = (4, 4));
        (0..5000).for_each(|n| rig.publish(&format!("k{}", n / 1000), 1));
        // Time passes only while something sleeps, so no refill of the budget has waited for a timer.
        rig.within(0.05, |rig| rig.pipeline.status().records.values().sum::<u64>() == 5000).await;
        assert_eq!(rig.api.count(), 5);
    });
}

#[test]
fn a_repeat_that_ingest_keeps_is_the_latest_record_to_all_who_ask() {
    run(async {
        let mut rig = Rig::new(&format!("filter = '!has(record.hidden)'\n{ECHO}"));
        for _ in 0..5 {
            rig.publish("red", 1);
            pass(20).await;
        }
        assert_eq!(stored_offset(rig.pipeline.explain("red").await), 4);
        rig.publish("red", 1);
        rig.red(r#""value":1,"hidden":1"#).await.is("filtered, unchanged", "", "");
        rig.crash().await;
        assert_eq!(
            (stored_offset(rig.pipeline.explain("red").await), rig.source.committed.lock()[&Partition(0)].0),
            (5, 7)
        );
    });
}

#[test]
fn previous_is_the_newest_accepted_record_whether_pending_or_not() {
    run(async {
        let mut rig = Rig::new(&format!("filter = 'previous == null || record.n > previous.n'\n{ECHO}"));
        rig.api.answer(|asked| reply(2500, 200, &asked.body));
        let (mut rng, mut newest, mut expected, mut filtered) = (fastrand::Rng::with_seed(3), (-9, 0), 0, 0);
        for offset in 0..1000 {
            let (n, value) = (offset - rng.i64(0..40) / 36 * 3, offset / 30);
            if n > newest.0 {
                newest = (n, value)
            } else {
                expected += 1
            }
            rig.send(&format!(r#"{{"color":"red","value":{value},"n":{n}}}"#));
            pass(rng.u64(1..40)).await;
            if offset % 97 == 0 {
                filtered += rig.count("filtered");
                rig.restart().await;
            }
        }
        rig.within(10.0, |rig| rig.get("red") == Some(newest.1.to_string())).await;
        assert!(expected > 50 && filtered + rig.count("filtered") == expected);
    });
}

#[test]
fn a_repeat_is_none_under_new_rules_even_when_the_old_ones_come_back() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.api.answer(hanging(|body| body == "1"));
        rig.red(r#""value":5"#).await;
        rig.red(r#""value":1"#).await;
        let new = ECHO.replace("'record.value'", "'record.value + 10'");
        rig.watch(async |rig| rig.set_rules(&new).await).await.is("changed", "/c 11", "red=11");
        rig.api.answer(echo);
        rig.set_rules(ECHO).await;
        rig.red(r#""value":1"#).await.is("changed", "/c 1", "red=1");
    });
}

#[test]
fn a_live_key_may_outlast_its_stored_state() {
    run(async {
        let rules = format!("filter = 'record.value != 2'\n{}", ECHO.replace("'calls.c'", "'calls.c', ttl = '30s'"));
        let mut rig = Rig::with(&rules, |settings| settings.state_ttl = Some(Duration::from_secs(60)));
        rig.publish("red", 1);
        for _ in 0..50 {
            rig.red(r#""value":2"#).await;
        }
        assert_eq!(rig.get("red"), None);
        assert_eq!(rig.red(r#""value":1"#).await.changes, "red=1");
        assert_eq!(rig.pipeline.services.metrics.fenced.get(), 0);
        rig.crash().await;
        rig.red(r#""value":1"#).await.is("unchanged", "", "");
    });
}

#[test]
fn large_replies_count_against_the_budget() {
    run(async {
        let rig = Rig::with(ECHO, |settings| settings.limits.max_buffer = bytesize::ByteSize::mb(1));
        rig.api.answer(|_| reply(100, 200, &format!("\"{}\"", "x".repeat(100_000))));
        for value in 1..100 {
            rig.publish("red", value);
            pass(200).await;
        }
        rig.publish_keys(0..200, |n| n);
        rig.within(60.0, |rig| rig.count("changed") == 299).await;
        assert!(rig.api.requests.lock().iter().all(|asked| asked.in_flight <= 11));
    });
}

#[test]
fn debeziums_placeholder_in_plain_json_keeps_the_real_text_even_in_a_repeat() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.red(r#""value":"long","unread":"text""#).await;
        rig.red(r#""value":"long","unread":"__debezium_unavailable_value""#).await.is("unchanged", "", "");
        rig.red(r#""value":"__debezium_unavailable_value","unread":"__debezium_unavailable_value""#).await.is(
            "unchanged",
            "",
            "",
        );
        let latest = rig.pipeline.explain("red").await.unwrap().previous.unwrap();
        assert_eq!(latest.get(), r#"{"color":"red","value":"long","unread":"text"}"#);
    });
}

#[test]
fn repeats_behind_a_record_at_work_end_as_that_record_does() {
    run(async {
        let rig = Rig::new(&format!("coalesce = false\n{ECHO}"));
        let thrice = |value| rig.watch(async move |rig| (0..3).for_each(|_| rig.publish("red", value)));
        thrice(1).await.is("changed, unchanged, unchanged", "/c 1", "red=1");
        assert_eq!(rig.pipeline.explain("red").await.unwrap().position.unwrap().offset, port::Offset(2));

        rig.api.answer(failing(404, |body| body == "2"));
        thrice(2).await.is("dead, dead, dead", "/c 2", "-red");

        rig.api.answer(hanging(|body| body == "3"));
        thrice(3).await;
        assert_eq!((rig.pipeline.status().in_flight, rig.source.committed.lock()[&Partition(0)].0), (0, 9));
    });
}

#[test]
fn a_stored_position_has_the_leader_epoch_of_its_last_record() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.red(r#""value":1"#).await;
        // It is finished by its own transaction, ahead of any checkpoint.
        rig.send("not json");
        rig.within(0.2, |rig| rig.count("dead") == 1).await;
        let position = rig.store.positions().await.unwrap().remove(&Partition(0)).unwrap().1.unwrap();
        assert_eq!((position.end(), position.leader_epoch), (Offset(2), Some(2)));
    });
}
