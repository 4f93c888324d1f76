//! An endpoint's limits on concurrency, rate and cost, and the cache.

use super::*;

#[test]
fn replies_at_the_deadline_and_cancelled_calls_return_every_permit() {
    run(async {
        let rig = Rig::with(
            &format!("clear_when = 'record.value < 0'\n{ECHO}"),
            endpoint("timeout = '100ms'\nmax_in_flight = 8"),
        );
        fastrand::seed(5);
        rig.api.answer(|asked| reply(fastrand::u64(98..=101), 200, &asked.body));
        rig.publish_keys(0..300, |n| n);
        pass(50).await;
        rig.publish_keys(0..100, |_| -1);
        rig.within(120.0, |rig| rig.right(0..300, |n| n) == 200).await;
        let call = &rig.pipeline.status().calls["c"];
        assert!(
            call.failed > 0 && call.in_flight == 0 && rig.api.requests.lock().iter().all(|asked| asked.in_flight < 8)
        );
    });
}

#[test]
fn concurrency_backs_off_to_what_the_api_takes() {
    run(async {
        let rig = Rig::with(ECHO, endpoint("max_in_flight = 1000"));
        rig.api.answer(|asked| if asked.in_flight < 50 { reply(20, 200, &asked.body) } else { reply(0, 429, "") });
        rig.publish_keys(0..10_000, |n| n);
        // The API's own pace is four seconds.
        rig.within(5.0, |rig| rig.count("changed") == 10_000).await;
        assert!(rig.api.count() < 10_300, "{}", rig.api.count());
    });
}

#[test]
fn instances_share_a_rate_limit_and_waiting_for_it_costs_no_attempt() {
    run(async {
        let one = Rig::with(ECHO, endpoint("rate_limit = ['100/s', '5000/d']\ntimeout = '10ms'"));
        let other = one.twin();
        one.source.assign(&[Partition(0)]).await;
        other.source.assign(&[Partition(1)]).await;
        pass(SETTLE_MS).await;
        (0..900).for_each(|n| one.append(Partition(n % 2), one.now_us(), None, Some(&record(&format!("k{n}"), n))));
        one.within(10.0, |rig| rig.right(0..900, |n| n) == 900).await;
        let times: Vec<_> = one.api.requests.lock().iter().map(|asked| asked.at).collect();
        assert!(times.len() == 900 && times.windows(111).all(|run| run[110] - run[0] >= Duration::from_secs(1)));
    });
}

#[test]
fn a_quota_is_spent_only_by_requests_that_arrive_and_outlasts_a_restart() {
    run(async {
        let mut rig = Rig::with(ECHO, endpoint("rate_limit = ['8/mo']"));
        rig.api.answer(unreachable);
        rig.publish_keys(0..10, |n| n);
        pass(60_000).await;
        assert!(rig.api.take_bodies().len() > 8);
        rig.api.answer(echo);
        pass(SETTLE_MS).await;
        rig.restart().await;
        pass(SETTLE_MS).await;
        assert_eq!((rig.api.count(), rig.right(0..10, |n| n), rig.pending()), (8, 8, 2));
        assert!(rig.blocker("endpoint api").contains("8/mo is spent"));
    });
}

#[test]
fn a_cost_limit_paces_the_calls_by_what_their_replies_say() {
    run(async {
        let rig = Rig::with(ECHO, endpoint("cost = 'response.body'\ncost_limit = ['1000/s']"));
        rig.publish_keys(0..200, |_| 50);
        pass(5000).await;
        assert!((80..=125).contains(&rig.api.count()), "{}", rig.api.count());
        rig.within(7.0, |rig| rig.right(0..200, |_| 50) == 200).await;
        assert_eq!(rig.pipeline.status().calls["c"].cost, 10_000.0);
    });
}

#[test]
fn the_cache_joins_equal_requests_and_keeps_no_failure_nor_an_erased_keys_answer() {
    run(async {
        let rig = Rig::new(&ECHO.replace("path =", "cache = '5m', path ="));
        rig.api.answer(failing(400, |body| body == "400"));
        rig.publish_keys(0..1000, |n| n % 10);
        rig.within(1.0, |rig| rig.right(0..1000, |n| n % 10) == 1000).await;
        assert_eq!(rig.api.take_bodies().len(), 10);
        assert_eq!(
            rig.watch(async |rig| assert!(rig.pipeline.refresh("k1").await.unwrap().done)).await.requests,
            "/c 1"
        );

        rig.take(&record("secret", 77)).await;
        rig.take(&record("a", 77)).await.is("changed", "", "a=77");
        rig.pipeline.erase("secret").await.unwrap();
        rig.take(&record("b", 77)).await.is("changed", "/c 77", "b=77");
        for key in ["c", "d"] {
            rig.take(&record(key, 400)).await.is("dead", "/c 400", "");
        }
        pass(300_000).await;
        rig.take(&record("e", 1)).await.is("changed", "/c 1", "e=1");
    });
}

#[test]
fn the_cache_is_bounded_in_bytes() {
    run(async {
        let rules = ECHO.replace("path =", "cache = '5m', path =");
        let rig = Rig::with(&rules, |settings| settings.limits.max_cache = bytesize::ByteSize(25_000));
        rig.api.answer(|_| reply(1, 200, &format!("\"{}\"", "x".repeat(10_000))));
        for (n, value) in [1, 2, 1, 3, 1, 2].into_iter().enumerate() {
            rig.take(&record(&format!("k{n}"), value)).await;
        }
        assert_eq!(rig.api.take_bodies(), ["1", "2", "3", "2"]);
    });
}
