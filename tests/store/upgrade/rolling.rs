//! A rolling deploy from the binary of format 1, under load.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use super::*;

const KEYS: usize = 200;

/// What the old instances left.
struct Handover {
    /// How many calls they made.
    calls: usize,
    /// The texts whose labels they stored.
    texts: BTreeSet<String>,
}

#[test]
#[ignore = "needs the binary of format 1"]
fn a_rolling_deploy_ends_by_itself_and_repeats_no_stored_call() {
    let mut shop = Shop::new(Servers::One(Redis::start()));
    // Only then does the pipeline spread over two instances.
    shop.config["source"].as_table_mut().unwrap().remove("key");
    let olds = [(); 2].map(|()| start_old(&shop.config));
    let is_over = AtomicBool::new(false);

    let (rounds, (handover, _news)) = thread::scope(|scope| {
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

    // A stop or a rebalance may cut calls short, in either release.
    let calls = shop.api.calls();
    let (old, new) = calls.split_at(handover.calls);
    let [old, new, all] = [old, new, &calls].map(|calls| {
        let texts = calls.iter().filter(|call| call.path == "/label").map(|call| call.body["text"].as_str().unwrap());
        (texts.clone().count(), texts.map(String::from).collect::<BTreeSet<_>>())
    });
    println!("{} records; calls for different texts:", rounds * KEYS);
    for (name, (calls, texts)) in [("old", &old), ("new", &new), ("all", &all)] {
        println!("{name}: {calls} for {}", texts.len());
    }
    assert!(handover.texts.len() >= KEYS && new.1.len() >= KEYS);
    assert_eq!(Vec::from_iter(new.1.intersection(&handover.texts)), [""; 0]);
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
fn deploy(shop: &Shop, olds: [Sluicebox; 2]) -> (Handover, [Sluicebox; 2]) {
    let price = || shop.servers.query::<Option<u32>>(&["HGET", "prices", "0"]).unwrap_or(0);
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
    let (stopped, rounds) = (Instant::now(), shop.servers.query::<Vec<(usize, usize)>>(&["HGETALL", "prices"]));
    let texts = rounds.into_iter().flat_map(|(id, rounds)| (1..=rounds).map(move |round| text(id, round))).collect();
    let handover = Handover { calls: shop.api.count(), texts };
    goes_on(1);
    println!("writes went on {:?} after the last old instance had stopped", stopped.elapsed());
    goes_on(10);
    (handover, news)
}
