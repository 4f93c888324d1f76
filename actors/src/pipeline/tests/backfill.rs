//! Bringing every stored key under new rules.

use super::*;
use crate::view::BackfillState;

const TWO_CALLS: &str = "calls.c = { endpoint = 'api', path = '/c', body = 'record.value' }
    calls.same = { endpoint = 'api', path = '/same', body = 'record.value' }
    writes = [{ key = '{{key}}', value = 'calls.c' }, { key = 'same:{{key}}', value = 'calls.same' }]";

/// With `keys` stored, and new rules whose one changed call takes 100 ms.
async fn under_new_rules(keys: i64) -> Rig {
    let rig = Rig::with(TWO_CALLS, endpoint("max_in_flight = 10"));
    rig.publish_keys(0..keys, |n| n);
    rig.within(30.0, |rig| rig.count("changed") == keys as u64).await;
    rig.set_rules(&TWO_CALLS.replacen("'record.value'", "'-record.value'", 1)).await;
    pass(SETTLE_MS).await;
    rig.api.take_bodies();
    rig.api.answer(|asked| reply(100, 200, &asked.body));
    rig
}

#[test]
fn it_makes_only_the_changed_calls_at_the_apis_pace_and_survives_a_crash() {
    run(async {
        let mut rig = under_new_rules(3000).await;
        let estimate = rig.pipeline.estimate_backfill(None, None).await.unwrap();
        assert_eq!((estimate.keys_on_old_rules, estimate.requests["api"], rig.api.count()), (3000, 3000, 0));
        rig.pipeline.start_backfill().await.unwrap();
        assert!(matches!(rig.pipeline.start_backfill().await, Err(Error::Conflict(_))));
        pass(10_000).await;
        assert!((500..1200).contains(&rig.pipeline.backfill().await.unwrap().done));
        rig.crash().await;
        pass(24_000).await;
        assert_eq!(rig.right(0..3000, |n| -n), 3000);
        let view = rig.pipeline.backfill().await.unwrap();
        assert_eq!((view.state, view.keys, view.done), (BackfillState::Done, 3000, 3000));
        assert!(rig.api.count() <= 3000 + 10, "{}", rig.api.count());
        assert_eq!(rig.pipeline.estimate_backfill(None, None).await.unwrap().keys_on_old_rules, 0);
    });
}

#[test]
fn it_names_the_keys_that_it_failed_for_and_keeps_the_items_that_were_paid_for() {
    run(async {
        let rules = ECHO.replace("body = 'record.value'", "for_each = 'record.value', body = 'item'");
        let mut rig = Rig::new(&rules);
        rig.watch(async |rig| {
            ["good", "bad", "gone"]
                .into_iter()
                .zip(["[1]", "[2,13]", "[13]"])
                .for_each(|(key, items)| rig.publish(key, items))
        })
        .await;
        rig.set_rules(&rules.replace("'item'", "'-item'")).await;
        rig.api.answer(failing(400, |body| body == "-13"));
        let backfill = async |rig: &Rig| {
            rig.pipeline.start_backfill().await.unwrap();
        };
        rig.watch(backfill).await;
        assert_eq!(rig.pipeline.backfill().await.unwrap().failed, 2);

        assert!(rig.pipeline.erase("gone").await.unwrap().done);
        rig.restart().await;
        let failed = PendingFilter { cause: Some("failed"), ..PendingFilter::default() };
        assert_eq!(rig.pipeline.pending_keys(failed, "", 10).await.unwrap().keys.len(), 1);
        rig.api.answer(echo);
        rig.watch(backfill).await.is("", "/c -13", "bad=[-2,-13]");
        assert_eq!(
            (rig.pipeline.backfill().await.unwrap().failed, rig.store.summary().await.unwrap().groups.len()),
            (0, 0)
        );

        let avoided = |rig: &Rig| rig.pipeline.ruleset().unwrap().calls[0].metrics.unchanged.get();
        let before = avoided(&rig);
        rig.watch(async |rig| rig.publish("bad", "[2,13,4]")).await.is("changed", "/c -4", "bad=[-2,-13,-4]");
        assert_eq!(avoided(&rig) - before, 2);
    });
}

#[test]
fn it_yields_to_live_changes_and_can_be_cancelled() {
    run(async {
        let rig = under_new_rules(3000).await;
        rig.pipeline.start_backfill().await.unwrap();
        for value in 1..20 {
            pass(330).await;
            rig.publish("live", value);
            rig.within(0.22, |rig| rig.get("live") == Some((-value).to_string())).await;
        }
        assert_eq!(rig.pipeline.cancel_backfill().await.unwrap().state, BackfillState::Cancelled);
        pass(10_000).await;
        rig.watch(async |_| ()).await.is("", "", "");
        assert!(rig.right(0..3000, |n| -n) < 1500 && rig.store.summary().await.unwrap().groups.is_empty());
    });
}

#[test]
fn it_waits_out_an_outage_and_extends_no_ttl() {
    run(async {
        let rules = ECHO.replace("'calls.c'", "'calls.c', ttl = '100s'");
        let rig = Rig::new(&rules);
        rig.publish("expired", 1);
        pass(110_000).await;
        rig.publish_keys(0..100, |n| n);
        pass(SETTLE_MS).await;
        rig.set_rules(&rules.replace("'record.value'", "'-record.value'")).await;
        rig.api.answer(unreachable);
        rig.pipeline.start_backfill().await.unwrap();
        pass(30_000).await;
        assert_eq!(rig.right(0..100, |n| n), 100);
        rig.api.answer(echo);
        rig.within(5.0, |rig| rig.right(0..100, |n| -n) == 100).await;
        assert_eq!(rig.get("expired"), None);
        rig.within(68.0, |rig| rig.values().is_empty()).await;
    });
}

#[test]
fn it_sends_no_row_for_a_key_that_was_cleared_already() {
    run(async {
        let rig = Rig::with(&format!("clear_when = 'record.value == 0'\n{ECHO}"), with_sink);
        assert_eq!(rig.red(r#""value":0"#).await.rows.len(), 1);
        let seen = rig.watch(async |rig| assert!(rig.pipeline.start_backfill().await.is_ok())).await;
        assert_eq!((rig.pipeline.backfill().await.unwrap().done, seen.rows.len()), (1, 0));
    });
}
