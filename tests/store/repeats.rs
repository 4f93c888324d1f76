//! Transactions that only store unchanged records, which do without the script.

use std::sync::OnceLock;

use super::*;
use crate::support::redis::{Redis, relay};

const CHECKPOINT: &str = "sluicebox:t:checkpoint:{sluicebox:t:dead}";

/// New heads for a hundred keys, at version `to`.
fn repeats(from: u64, to: u64) -> Transaction {
    let head = |n| state(StateSwap { expected: Expected::Since(Version(10)), ..swap(&format!("k{n}"), 0, to) });
    let mut transaction = Transaction { owns_every_key: true, ..step(from, to, (0..100).map(head).collect()) };
    transaction.fences[0].position = None;
    transaction
}

async fn at_fence_10(settings: &str) -> RedisStore {
    let store = open(settings);
    commit(&store, &step(0, 10, (0..100).map(|n| key(&format!("k{n}"), 0, 10, Vec::new())).collect())).await;
    store
}

#[tokio::test]
async fn repeats_need_no_script_and_are_fenced_like_any_transaction() {
    let redis = Redis::start();
    let store = at_fence_10(&at(redis.port)).await;
    redis.run(&["CONFIG", "RESETSTAT"]);
    assert_eq!(commit(&store, &repeats(10, 11)).await, APPLIED);
    assert!(!redis.query::<String>(&["INFO", "commandstats"]).contains("cmdstat_eval"));
    assert_eq!(redis.get("sluicebox:t:key:{k99}").unwrap(), "\0\0\0\0\0\0\0\x0bk99@11");

    assert_eq!(commit(&store, &repeats(10, 11)).await, APPLIED, "a retry");
    assert_eq!(commit(&store, &repeats(10, 12)).await, Committed::Fenced);
    assert_eq!(versions(&store, &["k0", "k99"]).await, [11, 11]);
    assert_eq!(commit(&store, &step(11, 13, Vec::new())).await, APPLIED);
}

#[tokio::test]
async fn a_fence_that_is_taken_after_it_was_read_keeps_the_repeats_out() {
    static REDIS_URL: OnceLock<String> = OnceLock::new();
    fn take_the_fence_once_read(reply: &[u8]) -> Vec<u8> {
        if let Some(url) = REDIS_URL.get().filter(|_| reply.ends_with(b"000000000000000a\r\n")) {
            let mut thief = redis::Client::open(url.as_str()).unwrap();
            redis::cmd("HSET").arg(&[CHECKPOINT, "fence:0", "00000000000000ff"]).exec(&mut thief).unwrap();
        }
        reply.to_vec()
    }
    let redis = Redis::start();
    let store = at_fence_10(&at(relay(redis.port, take_the_fence_once_read))).await;
    REDIS_URL.set(redis.url()).unwrap();
    assert_eq!(commit(&store, &repeats(10, 11)).await, Committed::Fenced);
    assert_eq!(versions(&store, &["k0", "k99"]).await, [10, 10]);
}

#[tokio::test]
async fn a_user_who_may_not_make_a_transaction_stores_repeats_through_the_script() {
    for forbidden in ["-multi", "-watch"] {
        let redis = Redis::start();
        redis.run(&["ACL", "SETUSER", "limited", "reset", "on", ">word", "~*", "+@all", forbidden]);
        let store = at_fence_10(&format!("url = 'redis://limited:word@127.0.0.1:{}'", redis.port)).await;
        assert_eq!(commit(&store, &repeats(10, 11)).await, APPLIED, "{forbidden}");
        assert_eq!(versions(&store, &["k0", "k99"]).await, [11, 11]);
    }
}
