//! A rolling deploy from the binary of format 1, under load.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use super::*;

const KEYS: usize = 500;

#[test]
#[ignore = "needs the binary of format 1"]
fn a_rolling_deploy_ends_by_itself_and_repeats_no_call() {
    let mut shop = Shop::new(Servers::One(Redis::start()));
    // Only then does the pipeline spread over two instances.
    shop.config["source"].as_table_mut().unwrap().remove("key");
    let olds = [(); 2].map(|()| start_old(&shop.config));
    let is_over = AtomicBool::new(false);

    let (rounds, _news) = thread::scope(|scope| {
        let producer = scope.spawn(|| produce(&shop, &is_over));
        let news = scope.spawn(|| deploy(&shop, olds)).join();
        is_over.store(true, Ordering::Relaxed);
        (producer.join().unwrap(), news.unwrap())
    });
    let expected = |id: usize| {
        let text = text(id, rounds).to_uppercase();
        format!("{text} {} {rounds} {}", text.len(), rounds - 1)
    };
    (0..KEYS).for_each(|id| eventually_eq(|| shop.stored(&id.to_string()), expected(id)));
    let mut texts = shop.labelled();
    let calls = texts.len();
    texts.dedup();
    println!("{} records, {calls} calls for {} texts", rounds * KEYS, texts.len());
    assert_eq!(calls, texts.len());
}

/// Each key's text changes in every tenth round.
fn text(id: usize, round: usize) -> String {
    format!("text-{id}-{}", (id + round) / 10)
}

/// Returns how many records each key got.
fn produce(shop: &Shop, is_over: &AtomicBool) -> usize {
    let mut round = 0;
    while !is_over.load(Ordering::Relaxed) {
        round += 1;
        let record = |id| json!({"text": text(id, round), "price": round, "email": id, "gone": false}).to_string();
        let records: Vec<_> = (0..KEYS).map(|id| (id.to_string(), record(id))).collect();
        shop.topic.send_all(records.iter().map(|(id, record)| shop.topic.record().key(&**id).payload(&**record)));
        thread::sleep(std::time::Duration::from_millis(500));
    }
    round
}

/// As Kubernetes does: an old instance is stopped once a new one is ready.
fn deploy(shop: &Shop, olds: [Sluicebox; 2]) -> [Sluicebox; 2] {
    let price = || shop.servers.query::<Option<u32>>(&["HGET", "item:{0}", "price"]).unwrap_or(0);
    let goes_on = |rounds| {
        let before = price();
        eventually("the pipeline goes on", || price() >= before + rounds);
    };
    goes_on(4);
    let news = olds.map(|mut old| {
        let new = Sluicebox::run(&shop.config.to_string());
        goes_on(10);
        assert_eq!(new.status()["role"], "standby");
        assert_eq!(shop.servers.query::<String>(&["HGET", &shop.checkpoint(), "format"]), "1");
        old.stop();
        new
    });
    let stopped = Instant::now();
    goes_on(1);
    println!("writes went on {:?} after the last old instance had stopped", stopped.elapsed());
    goes_on(10);
    news
}
