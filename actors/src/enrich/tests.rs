//! Enrich with a scripted API, and a probe for the keys.

use std::cell::Cell;

use futures_util::future::AbortHandle;
use tokio::time::Instant;

use super::*;
use crate::flow::health::Condition;
use crate::memory::MemoryStore;
use crate::pipeline::Core;
use crate::port::{HttpResponse, TransportError};
use crate::rules::request::Request;
use crate::rules::value::Value;
use crate::testing::*;

struct Rig {
    core: Arc<Core>,
    enrich: Addr<Enrich>,
    call: Arc<LiveCall>,
    traffic: Arc<Traffic>,
    answers: Inbox<Answered>,
}

impl Rig {
    fn new(call: &str, endpoint: &str, api: &Rc<FakeApi>) -> Self {
        Self::sharing(&MemoryStore::default(), call, endpoint, api)
    }

    fn sharing(store: &MemoryStore, call: &str, endpoint: &str, api: &Rc<FakeApi>) -> Self {
        let mut settings = settings(&format!("[calls.c]\nendpoint = 'api'\nbody = '1'\n{call}"));
        settings.endpoints.insert("api".into(), toml::from_str(&format!("url = 'http://unused'\n{endpoint}")).unwrap());
        let core = core(settings, store, FakeSource::new());
        let call = ruleset(&core, &core.settings.rules).calls[0].clone();
        let (traffic, (reply_to, answers)) = (Arc::<Traffic>::default(), probe());
        let reply_to = Box::new(move |_, answered| reply_to.do_send(answered));
        let enrich = Enrich::new(api.clone(), core.endpoints[0].clone(), 0, traffic.clone(), reply_to).start();
        Self { core, enrich, call, traffic, answers }
    }

    fn ask_with(&self, key: u64, body: u64, poison: bool, refresh: bool) -> AbortHandle {
        let request = Request::new("POST", "", Some(Value::json(&body.to_string())));
        let (cancel, cancelled) = AbortHandle::new_pair();
        let (call, asker) = (self.call.clone(), Asker { slot: 0, work: key });
        let ask = CallRequest { call: 0, input: 0, request, poison };
        self.enrich.do_send(StartCall { call, ask, key, idempotency_key: 0, refresh, cancelled, asker });
        cancel
    }

    fn ask(&self, keys: impl IntoIterator<Item = u64>) {
        keys.into_iter().for_each(|key| drop(self.ask_with(key, key, false, false)));
    }

    /// Waits for `count` answers, and returns the keys of the failures among them.
    async fn failures(&mut self, count: usize) -> Vec<u64> {
        let mut failed = Vec::new();
        for _ in 0..count {
            let Answered { work, answer } = self.answers.next().await;
            failed.extend(answer.reply.is_err().then_some(work));
        }
        failed
    }
}

#[test]
fn an_outage_kills_nothing_and_only_probes_go_out() {
    run(async {
        let is_up = Rc::new(Cell::new(false));
        let api = FakeApi::new({
            let is_up = is_up.clone();
            move |_, _| {
                (5, if is_up.get() { reply(200, "1") } else { Err(TransportError::Unreachable("refused".into())) })
            }
        });
        let mut rig = Rig::new("", "", &api);
        rig.ask(0..1000);
        pass(600_000).await;
        assert!(rig.answers.all().await.is_empty() && api.count() < 1100, "{}", api.count());
        assert!(rig.call.breaker.complaint().unwrap().contains("refused"));
        is_up.set(true);
        let recovered = Instant::now();
        assert!(rig.failures(1000).await.is_empty() && recovered.elapsed().as_secs() < 5);
    });
}

#[test]
fn a_poison_record_dies_after_its_attempts_and_its_key_then_fails_fast() {
    run(async {
        let api = FakeApi::new(|body, _| (5, reply(if body == "0" { 500 } else { 200 }, "1")));
        let mut rig = Rig::new("", "attempts = 3", &api);
        rig.ask([0]);
        pass(10).await;
        rig.ask([1]);
        assert_eq!((rig.failures(2).await, api.count()), (vec![0], 4));
        rig.ask_with(0, 0, true, false);
        assert_eq!((rig.failures(1).await, api.count()), (vec![0], 5));
    });
}

#[test]
fn a_refusing_api_kills_twenty_keys_and_holds_the_rest_until_one_gets_through() {
    run(async {
        let api = FakeApi::new(|body, _| (5, reply(if body == "999" { 200 } else { 400 }, "1")));
        let mut rig = Rig::new("", "", &api);
        rig.ask(0..60);
        pass(60_000).await;
        assert_eq!((rig.answers.all().await.len(), rig.call.breaker.condition()), (20, Condition::Broken));
        rig.ask([999]);
        assert_eq!(rig.failures(41).await.len(), 40);
    });
}

#[test]
fn retry_after_holds_the_whole_endpoint() {
    run(async {
        let first = Cell::new(true);
        let throttled =
            HttpResponse { status: 429, retry_after: Some(Duration::from_secs(30)), ..HttpResponse::default() };
        let api = FakeApi::new(move |_, _| (0, if first.take() { Ok(throttled.clone()) } else { reply(200, "1") }));
        let mut rig = Rig::new("", "", &api);
        rig.ask([0]);
        pass(1).await;
        rig.ask([1]);
        pass(29_000).await;
        assert_eq!(api.count(), 1);
        assert!(rig.failures(2).await.is_empty());
    });
}

#[test]
fn replies_at_the_deadline_and_cancelled_calls_return_every_permit() {
    run(async {
        let api = FakeApi::new(|_, _| (fastrand::u64(99..=101), reply(200, "1")));
        fastrand::seed(5);
        let mut rig = Rig::new("", "timeout = '100ms'\nmax_in_flight = 8\nattempts = 100", &api);
        let cancels: Vec<_> = (0..300).map(|key| rig.ask_with(key, key, false, false)).collect();
        pass(50).await;
        cancels.iter().step_by(3).for_each(AbortHandle::abort);
        assert!(rig.failures(200).await.is_empty());
        pass(60_000).await;
        assert!(rig.answers.all().await.is_empty() && rig.call.metrics.failed.get() > 0);
        assert!(rig.core.endpoints[0].limiter.load().0 == 0 && rig.traffic.close());
    });
}

#[test]
fn concurrency_backs_off_to_what_the_api_takes() {
    run(async {
        let api = FakeApi::new(|_, in_flight| if in_flight < 50 { (20, reply(200, "1")) } else { (0, reply(429, "")) });
        let (mut rig, began) = (Rig::new("", "max_in_flight = 1000", &api), Instant::now());
        rig.ask(0..10_000);
        assert!(rig.failures(10_000).await.is_empty());
        assert!(api.count() < 10_200 && began.elapsed().as_millis() < 4400, "{} in {:?}", api.count(), began.elapsed());
    });
}

#[test]
fn instances_share_a_rate_limit_and_waiting_for_it_costs_no_attempt() {
    run(async {
        let (api, store) = (FakeApi::new(|_, _| (1, reply(200, "1"))), MemoryStore::default());
        let endpoint = "rate_limit = ['100/s', '5000/d']\ntimeout = '10ms'";
        let (mut rigs, began) = ([(); 3].map(|()| Rig::sharing(&store, "", endpoint, &api)), Instant::now());
        rigs.iter().for_each(|rig| rig.ask(0..300));
        for rig in &mut rigs {
            assert!(rig.failures(300).await.is_empty());
        }
        let times: Vec<_> = api.requests.borrow().iter().map(|(at, _)| *at).collect();
        assert!(times.len() == 900 && times.windows(111).all(|run| run[110] - run[0] >= Duration::from_secs(1)));
        assert!(began.elapsed().as_millis() < 9400, "{:?}", began.elapsed());
    });
}

#[test]
fn a_spent_quota_outlasts_a_restart_and_is_named() {
    run(async {
        let (api, store) = (FakeApi::new(|_, _| (1, reply(200, "1"))), MemoryStore::default());
        let mut before = Rig::sharing(&store, "", "rate_limit = ['3/d']", &api);
        before.ask(0..3);
        before.failures(3).await;
        let after = Rig::sharing(&store, "", "rate_limit = ['3/d']", &api);
        after.ask([3]);
        pass(10).await;
        assert!(api.count() == 3 && after.core.endpoints[0].pace.complaint().unwrap().contains("3/d is spent"));
    });
}

#[test]
fn the_cache_joins_equal_requests_and_keeps_no_failure_nor_an_erased_keys_answer() {
    run(async {
        let api = FakeApi::new(|body, _| (20, reply(if body == "400" { 400 } else { 200 }, body)));
        let mut rig = Rig::new("cache = '1m'", "", &api);
        (0..1000).for_each(|key| drop(rig.ask_with(key, key % 10, false, false)));
        assert!(rig.failures(1000).await.is_empty() && api.count() == 10);
        let mut requests_for = async |key, body, refresh| {
            let before = api.count();
            rig.ask_with(key, body, false, refresh);
            rig.failures(1).await;
            rig.core.cache.forget(2);
            api.count() - before
        };
        assert_eq!(
            [requests_for(50, 1, false).await, requests_for(50, 1, true).await, requests_for(50, 2, false).await],
            [0, 1, 1]
        );
        assert_eq!([requests_for(50, 400, false).await, requests_for(50, 400, false).await], [1, 1]);
        pass(60_000).await;
        assert_eq!(requests_for(50, 1, false).await, 1);
    });
}

#[test]
fn the_cache_is_bounded_in_bytes() {
    run(async {
        let cache = Cache::new(25_000);
        let shared = async |request| {
            let lookup = Lookup { request, asker: 0, max_age: Duration::MAX, refresh: false };
            cache.get_or(lookup, async { Ok(Response::parse(200, false, &[b'x'; 10_000]).unwrap()) }).await.1
        };
        assert_eq!([shared(1).await, shared(2).await, shared(1).await, shared(3).await], [false, false, true, false]);
        assert_eq!([shared(1).await, shared(2).await], [true, false]);
    });
}

#[test]
fn batches_close_by_count_bytes_and_wait() {
    run(async {
        let api = FakeApi::new(|body, _| (1, reply(200, body)));
        let mut rig = Rig::new("batch = { max_items = 3, max_bytes = '8B', wait = '50ms' }", "", &api);
        let began = Instant::now();
        rig.ask([1, 2, 3, 10_000, 20_000]);
        for _ in 0..5 {
            let Answered { work, answer } = rig.answers.next().await;
            assert_eq!(answer.reply.unwrap().body.to_json(), work.to_string());
        }
        let sent: Vec<_> =
            api.requests.borrow().iter().map(|(at, body)| format!("{} {body}", (*at - began).as_millis())).collect();
        assert_eq!(sent, ["0 [1,2,3]", "0 [10000]", "50 [20000]"]);
    });
}

#[test]
fn a_refused_batch_is_split_to_its_bad_item_and_a_count_mismatch_fails_it_whole() {
    run(async {
        let api = FakeApi::new(|body, _| match body {
            _ if body.contains("13") => (1, reply(400, "")),
            _ => (1, reply(200, if body.contains("99") { "[1]" } else { body })),
        });
        let mut rig = Rig::new("batch = { max_items = 32 }", "", &api);
        rig.ask(0..32);
        assert_eq!((rig.failures(32).await, api.count()), (vec![13], 11));
        rig.ask([98, 99]);
        assert_eq!(rig.failures(2).await, [98, 99]);
    });
}

#[test]
fn replies_that_the_rules_cannot_use_are_not_cached_and_break_the_call() {
    for (call, dead) in [
        ("cache = '1h'", 20),
        ("batch = { max_items = 25 }", 25),
        ("batch = { max_items = 25, split = 'response.body.x' }", 25),
    ] {
        run(async {
            let is_good = Rc::new(Cell::new(false));
            let api = FakeApi::new({
                let is_good = is_good.clone();
                move |body, _| (5, reply(200, &body.replace(|c: char| c.is_ascii_digit() && !is_good.get(), "null")))
            });
            let mut rig = Rig::new(&format!("result = 'response.body + 1'\n{call}"), "", &api);
            (0..100).for_each(|key| drop(rig.ask_with(key * 100, key % 9 + 1, false, false)));
            pass(60_000).await;
            assert_eq!(
                (rig.answers.all().await.len(), rig.call.breaker.condition()),
                (dead, Condition::Broken),
                "{call}"
            );
            is_good.set(true);
            if !call.contains("split") {
                assert!(rig.failures(100 - dead).await.is_empty(), "{call}");
            }
        });
    }
}

#[test]
fn a_poison_item_holds_up_no_other_even_on_a_silent_stream() {
    run(async {
        let api = FakeApi::new(|body, _| (1, reply(if body.contains("13") { 500 } else { 200 }, body)));
        let mut rig = Rig::new("batch = { max_items = 32 }", "", &api);
        rig.ask(0..32);
        assert!(rig.failures(31).await.is_empty());
    });
}
