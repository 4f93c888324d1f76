//! One server: what it holds, and what happens when it or the network fails.

use std::collections::BTreeMap;

use super::*;
use crate::support::proxy::Proxy;
use crate::support::redis::Redis;

const CHECKPOINT: &str = "sluicebox:t:checkpoint:{sluicebox:t:dead}";

fn red(from: u64, to: u64) -> Transaction {
    step(from, to, vec![key("red", from, to, vec![set("color:red", &to.to_string())])])
}

#[tokio::test]
async fn the_stored_format_is_the_documented_one() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    commit(&store, &Transaction { letters: vec![put(letter(Some("blue"), 3, "broken"))], ..red(0, 10) }).await;
    store.swap_control(Token::ABSENT, Token(2), "{}").await.unwrap();

    assert_eq!(redis.get("sluicebox:t:key:{red}").unwrap(), "\0\0\0\0\0\0\0\x0ared@10");
    let hash = |name| redis.query::<BTreeMap<String, String>>(&["HGETALL", name]).into_values().collect::<Vec<_>>();
    let position = r#"{"topic_id":7,"truncations":0,"finished":[[0,10]],"skipped":[],"replay_end":0}"#;
    assert_eq!(hash(CHECKPOINT), ["000000000000000a", "1", position]);
    assert_eq!(hash("sluicebox:t:control"), ["{}", "1", "0000000000000002"]);

    let [(id, fields)]: [(String, Vec<String>); 1] = redis.query(&["XRANGE", "sluicebox:t:dead", "-", "+"]);
    let message = r#"{"partition":0,"offset":3,"origin":{"log":18446744073709551615,"partition":0,"offset":3,"timestamp_us":1},"key":[98,108,117,101],"payload":null,"extra":null}"#;
    assert_eq!(fields, ["key", "blue", "cause", "broken", "position", "0:3", "record", "{}", "message", message]);
    let index: Vec<String> = redis.query(&["ZRANGE", "sluicebox:t:dead-index:{sluicebox:t:dead}", "0", "-1"]);
    assert_eq!(index, [format!("\"blue\" ffffffffffffffff-0-3 {id}")]);
}

#[tokio::test]
async fn data_of_a_newer_format_is_left_alone() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    redis.run(&["HSET", CHECKPOINT, "format", "2"]);
    redis.run(&["HSET", "sluicebox:t:control", "format", "2"]);
    let changes = redis.info("rdb_changes_since_last_save");
    for error in [
        persist(async || store.inspect().await).await.refusal.unwrap(),
        store.commit(&red(0, 1)).await.unwrap_err().0,
        store.positions().await.unwrap_err().0,
        store.control(Token::ABSENT).await.unwrap_err().0,
        store.swap_control(Token::ABSENT, Token(1), "{}").await.unwrap_err().0,
    ] {
        assert!(error.contains("stored format 2"), "{error}");
    }
    assert_eq!(redis.info("rdb_changes_since_last_save"), changes);
}

#[tokio::test]
async fn a_heartbeat_writes_nothing() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    commit(&store, &red(0, 1)).await;
    let changes = redis.info("rdb_changes_since_last_save");
    let mut heartbeat = step(1, 1, vec![]);
    heartbeat.fences[0].position = None;
    assert_eq!(commit(&store, &heartbeat).await, applied(0));
    assert_eq!(redis.info("rdb_changes_since_last_save"), changes);

    redis.run(&["FLUSHALL"]);
    assert_eq!(commit(&store, &heartbeat).await, Committed::Fenced);
}

#[tokio::test]
async fn expiries_are_set_removed_and_kept_within_what_redis_takes() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    redis.run(&["SET", "foreign", "text"]);
    let ttl = Some(Duration::from_secs(100));
    let expiring = |key: &str, ttl| Write::Set { key: key.into(), value: "v".into(), ttl };
    let field = |key: &str| Write::SetField { key: key.into(), field: "f".into(), value: "v".into() };
    let expire = |key: &str, ttl| Write::Expire { key: key.into(), ttl };
    let writes = [
        vec![expiring("string", ttl), expiring("renewed", ttl), set("renewed", "v")],
        vec![expiring("zero", Some(Duration::ZERO)), expiring("endless", Some(Duration::MAX))],
        vec![field("hash"), expire("hash", ttl), expire("foreign", ttl)],
        vec![field("kept"), expire("kept", ttl), expire("kept", None)],
    ];
    let mut expiring = key("red", 0, 1, writes.concat());
    expiring.state.as_mut().unwrap().ttl = ttl;
    assert_eq!(commit(&store, &step(0, 1, vec![expiring])).await, applied(0));

    let left = |key| redis.query::<i64>(&["TTL", key]);
    assert!(["string", "hash", "sluicebox:t:key:{red}"].map(left).iter().all(|left| (60..=100).contains(left)));
    assert_eq!(["renewed", "kept", "foreign"].map(left), [-1; 3]);
}

#[tokio::test]
async fn a_full_redis_refuses_a_step_whole_and_still_lets_letters_be_discarded() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    commit(&store, &Transaction { letters: vec![put(letter(Some("blue"), 3, "broken"))], ..red(0, 1) }).await;
    assert!(store.lease(Token(1), Duration::from_secs(60)).await.unwrap());
    redis.run(&["CONFIG", "SET", "maxmemory", "1"]);

    let writes = vec![Write::Delete { key: "color:red".into() }, set("color:other", "1")];
    let second =
        Transaction { letters: vec![LetterOp::RemoveKey("blue".into())], ..step(1, 2, vec![key("red", 1, 2, writes)]) };
    let error = store.commit(&second).await.unwrap_err().0;
    assert!(error.contains("out of memory") && error.contains(&redis.port.to_string()), "{error}");
    assert_eq!((redis.get("color:red").unwrap(), redis.query(&["XLEN", "sluicebox:t:dead"])), ("1".into(), 1));
    assert!(store.lease(Token(1), Duration::from_secs(60)).await.unwrap());
    assert_eq!(
        commit(&store, &Transaction { letters: second.letters.clone(), ..Transaction::default() }).await,
        applied(0)
    );

    redis.run(&["CONFIG", "SET", "maxmemory", "0"]);
    assert_eq!(commit(&store, &second).await, applied(0));
    assert_eq!(redis.get("color:red"), None);
}

#[tokio::test]
async fn a_demoted_primary_is_left() {
    let (old, new) = (Redis::start(), Redis::start());
    let proxy = Proxy::start(old.port);
    let (writer, reader) = (open(&at(proxy.port)), open(&at(proxy.port)));
    persist(async || writer.positions().await).await;
    persist(async || reader.positions().await).await;
    // The old primary follows a port that is closed, so its readers would never see a change.
    let nobody = Proxy::start(new.port);
    nobody.set_down(true);
    old.run(&["REPLICAOF", "127.0.0.1", &nobody.port.to_string()]);
    proxy.retarget(new.port);

    assert_eq!(commit(&writer, &red(0, 1)).await, applied(0));
    assert_eq!(new.get("color:red").unwrap(), "1");
    let stale = sluicebox_actors::port::Unavailable("still on the old primary".into());
    persist(async || reader.positions().await?.remove(&0).ok_or(stale.clone())).await;
}

#[tokio::test]
async fn a_step_that_lands_after_its_retry_and_the_next_step_is_refused() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port);
    let store = open(&at(proxy.port));
    commit(&store, &red(0, 1)).await;
    let held = Transaction { letters: vec![put(letter(Some("blue"), 3, "broken"))], ..red(1, 2) };
    proxy.hold_next("color:red");
    store.commit(&held).await.unwrap_err();
    assert_eq!(commit(&store, &held).await, applied(1));
    assert_eq!(commit(&store, &red(2, 3)).await, applied(1));

    let letters = store.dead_letters(None, 10).await.unwrap();
    redis.run(&["CONFIG", "RESETSTAT"]);
    tokio::task::spawn_blocking(move || proxy.release()).await.unwrap();
    assert!(redis.info("cmdstat_evalsha").unwrap().starts_with("calls=1,"));
    assert_eq!(redis.get("color:red").unwrap(), "3");
    assert_eq!(open(&at(redis.port)).dead_letters(None, 10).await.unwrap(), letters);
}

#[tokio::test]
async fn only_a_policy_that_can_evict_state_is_refused() {
    let redis = Redis::start();
    for (maxmemory, policy, more, refused) in [
        ("0", "allkeys-lru", "", false),
        ("1gb", "noeviction", "state_ttl = '1d'", false),
        ("1gb", "allkeys-lfu", "", true),
        ("1gb", "volatile-lru", "", false),
        ("1gb", "volatile-lru", "state_ttl = '1d'", true),
    ] {
        redis.run(&["CONFIG", "SET", "maxmemory", maxmemory]);
        redis.run(&["CONFIG", "SET", "maxmemory-policy", policy]);
        let store = open(&(at(redis.port) + more));
        let facts = persist(async || store.inspect().await).await;
        assert!(!facts.cluster);
        assert_eq!(facts.refusal.is_some_and(|why| why.contains(policy) && why.contains("noeviction")), refused);
        assert_eq!(store.probe().await.is_err(), refused);
    }
}

#[tokio::test]
async fn errors_name_the_server_and_what_to_check() {
    let (locked, mut stopped, primary) = (Redis::with("requirepass right"), Redis::start(), Redis::start());
    let replica = primary.replica();
    stopped.kill();
    for (login, port, says) in [
        (":hunter2@", locked.port, "check the user and password"),
        ("", locked.port, "check the user and password"),
        (":hunter2@", stopped.port, "check that Redis runs"),
        ("", replica.port, "is a replica"),
    ] {
        let error = open(&format!("url = 'redis://{login}127.0.0.1:{port}'")).probe().await.unwrap_err().0;
        assert!(error.contains(&format!("127.0.0.1:{port}")) && error.contains(says), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}
