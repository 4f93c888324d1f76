//! Calls that share a request.

use super::*;

fn batched(batch: &str) -> String {
    ECHO.replace("path =", &format!("batch = {{ {batch} }}, path ="))
}

#[test]
fn batches_close_by_count_bytes_and_wait() {
    run(async {
        let rig = Rig::new(&batched("max_items = 3, max_bytes = '8B', wait = '50ms'"));
        pass(100).await;
        let (began, value) = (Instant::now(), |n: i64| [1, 2, 3, 10_000, 20_000][n as usize]);
        rig.publish_keys(0..5, value);
        rig.within(0.1, |rig| rig.right(0..5, value) == 5).await;
        let describe = |asked: &Asked| format!("{} {}", (asked.at - began).as_millis(), asked.body);
        assert_eq!(
            Vec::from_iter(rig.api.requests.lock().iter().map(describe)),
            ["0 [1,2,3]", "0 [10000]", "50 [20000]"]
        );
    });
}

#[test]
fn a_refused_batch_is_split_to_its_bad_item_and_a_count_mismatch_fails_it_whole() {
    run(async {
        let rig = Rig::new(&batched("max_items = 32"));
        rig.api.answer(failing(400, |body| body.contains("13")));
        rig.publish_keys(0..32, |n| n);
        pass(SETTLE_MS).await;
        assert_eq!((rig.right(0..32, |n| n), rig.count("dead"), rig.api.count()), (31, 1, 11));
        rig.api.answer(|_| reply(1, 200, "[1]"));
        rig.watch(async |rig| rig.publish_keys(98..100, |n| n)).await.is("dead, dead", "/c [98,99]", "");
    });
}

#[test]
fn a_batch_that_is_refused_as_an_outage_begins_kills_only_its_bad_item() {
    run(async {
        let rig = Rig::new(&batched("max_items = 2"));
        rig.api.answer(|asked| if asked.body == "[12,13]" { reply(500, 400, "0") } else { reply(1, 503, "0") });
        rig.publish_keys(12..40, |n| n);
        pass(600).await;
        rig.api.answer(failing(400, |body| body.contains("13")));
        rig.within(60.0, |rig| rig.right(12..40, |n| n) == 27 && rig.count("dead") == 1).await;
    });
}

#[test]
fn a_poison_item_holds_up_no_other_even_on_a_silent_stream() {
    run(async {
        let rig = Rig::new(&batched("max_items = 32"));
        rig.api.answer(failing(500, |body| body.contains("13")));
        rig.publish_keys(0..32, |n| n);
        rig.within(5.0, |rig| rig.right(0..32, |n| n) == 31).await;
    });
}

#[test]
fn answers_in_another_order_are_placed_by_their_index_or_refused() {
    for (setting, right) in [(", index = 'index'", 3), ("", 0)] {
        run(async {
            let rig = Rig::new(&batched(&format!("max_items = 3{setting}")).replace("'calls.c'", "'calls.c.v'"));
            rig.api.answer(|_| reply(1, 200, r#"[{"index":2,"v":2},{"index":0,"v":0},{"index":1,"v":1}]"#));
            let seen = rig.watch(async |rig| rig.publish_keys(0..3, |n| n)).await;
            assert_eq!((rig.right(0..3, |n| n), rig.values().len()), (right, right));
            assert_eq!(seen.cause.contains("index"), right == 0, "{}", seen.cause);
        });
    }
}

#[test]
fn the_items_of_many_keys_share_batches() {
    run(async {
        let rules = batched("max_items = 100")
            .replace("body = 'record.value'", "for_each = '[record.value, -record.value]', body = 'item'");
        let rig = Rig::new(&rules.replace("'calls.c'", "'calls.c[1]'"));
        rig.publish_keys(1..501, |n| n);
        rig.within(1.0, |rig| rig.right(1..501, |n| -n) == 500).await;
        assert_eq!(rig.api.count(), 10);
    });
}
