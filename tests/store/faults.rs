//! One server: what it holds, and what happens when it or the network fails.

use std::collections::BTreeMap;

use super::*;
use crate::support::proxy::Proxy;
use crate::support::redis::{Redis, relay};
use sluicebox_actors::port::{InstanceId, Partition};

const CHECKPOINT: &str = "sluicebox:t:checkpoint:{sluicebox:t:dead}";

fn red(from: u64, to: u64) -> Transaction {
    step(from, to, vec![key("red", from, to, vec![set("color:red", &to.to_string())])])
}

fn with_a_letter(mut transaction: Transaction) -> Transaction {
    transaction.keys.push(filing(vec![put(letter(Some("blue"), 3, "broken"))]));
    transaction
}

#[tokio::test]
async fn the_stored_format_is_the_documented_one() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    commit(&store, &with_a_letter(red(0, 10))).await;
    store.swap_document(DocumentName::Control, Version::ABSENT, Version(2), "{}").await.unwrap();

    assert_eq!(redis.get("sluicebox:t:key:{red}").unwrap(), "\0\0\0\0\0\0\0\x0ared@10");
    let hash = |name| redis.query::<BTreeMap<String, String>>(&["HGETALL", name]).into_values().collect::<Vec<_>>();
    let position = r#"{"topic_id":7,"truncations":0,"finished":[[0,10]],"skipped":[],"replay_end":0}"#;
    assert_eq!(hash(CHECKPOINT), ["000000000000000a", "2", position]);
    assert_eq!(hash("sluicebox:t:control"), ["{}", "2", "0000000000000002"]);

    let [(id, fields)]: [(String, Vec<String>); 1] = redis.query(&["XRANGE", "sluicebox:t:dead", "-", "+"]);
    let message = r#"{"partition":0,"offset":3,"origin":{"log":18446744073709551615,"partition":0,"offset":3,"timestamp_us":1},"key":[98,108,117,101],"payload":null,"extra":null}"#;
    assert_eq!(fields, ["key", "blue", "cause", "broken", "position", "0:3", "record", "{}", "message", message]);
    let index: Vec<String> = redis.query(&["ZRANGE", "sluicebox:t:dead-index:{sluicebox:t:dead}", "0", "-1"]);
    assert_eq!(index, [format!("\"blue\" ffffffffffffffff-0-3 {id}")]);

    let queue = vec![QueueOp::Put(10, "waiting".into())];
    let mut whole = state(StateSwap { body: Some("results".into()), queue, ..swap("red", 10, 11) });
    whole.index.push(IndexEntry { until_ms: Some(99), ..entry("pred", &["size|1|red"], 5) });
    commit(&store, &unfenced(vec![whole, state(StateSwap { body: Some("odd".into()), ..swap("}", 0, 1) })])).await;
    assert_eq!(redis.get("sluicebox:t:body:{red}").unwrap(), "results");
    assert_eq!(redis.query::<Vec<String>>(&["KEYS", "sluicebox:t:body.{*}}"]).len(), 1);
    assert_eq!(redis.query::<String>(&["HGET", "sluicebox:t:queue:{red}", "000000000000000a"]), "waiting");
    assert_eq!(redis.query::<u64>(&["HGET", "sluicebox:t:entries:{sluicebox:t:dead}", "#bytes"]), 5);
    assert_eq!(redis.query::<u64>(&["ZSCORE", "sluicebox:t:index:{sluicebox:t:dead}", "size|1|red"]), 0);
    assert_eq!(redis.query::<u64>(&["ZSCORE", "sluicebox:t:expiries:{sluicebox:t:dead}", "ipred"]), 99);
}

#[tokio::test]
async fn an_erased_key_and_a_name_that_it_held_are_nowhere_in_redis() {
    let redis = Redis::with("rdbcompression no");
    let store = open(&at(redis.port));
    let claim = Some(Claim { key: 1, origin: Origin::default(), until_ms: Some(1) });
    let name = "email:ada@example.org";
    commit(&store, &unfenced(vec![key("ada", 0, 1, vec![Write { claim, ..set(name, "1") }])])).await;
    let erasure = state(StateSwap { head: None, erasure: Some("note".into()), ..swap("ada", 1, 2) });
    commit(&store, &unfenced(vec![KeyCommit { writes: vec![Write { claim, ..delete(name) }], ..erasure }])).await;

    let names: Vec<String> = redis.query(&["KEYS", "*"]);
    assert_eq!(names.len(), 4, "the checkpoint, the erasures, the claims and their expiries: {names:?}");
    for name in names {
        let dump = String::from_utf8_lossy(&redis.query::<Vec<u8>>(&["DUMP", &name])).into_owned();
        assert!(!(name + &dump).contains("ada"));
    }
}

#[tokio::test]
async fn data_of_a_newer_format_is_left_alone() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    redis.run(&["HSET", CHECKPOINT, "format", "3"]);
    redis.run(&["HSET", "sluicebox:t:control", "format", "3"]);
    let changes = redis.info("rdb_changes_since_last_save");
    for error in [
        persist(async || store.inspect().await).await.refusal.unwrap(),
        store.commit(&red(0, 1)).await.unwrap_err().0,
        store.positions().await.unwrap_err().0,
        store.document(DocumentName::Control, Version::ABSENT).await.unwrap_err().0,
        store.swap_document(DocumentName::Control, Version::ABSENT, Version(1), "{}").await.unwrap_err().0,
    ] {
        assert!(error.contains("stored format 3"), "{error}");
    }
    assert_eq!(redis.info("rdb_changes_since_last_save"), changes);
}

#[tokio::test]
async fn a_check_of_the_fences_writes_nothing() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    commit(&store, &red(0, 1)).await;
    let changes = redis.info("rdb_changes_since_last_save");
    let mut heartbeat = step(1, 1, vec![]);
    heartbeat.fences[0].position = None;
    assert_eq!(commit(&store, &heartbeat).await, APPLIED);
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
    let expiring = |name, ttl| write(DataType::String, name, "", Op::Put { arguments: ["v".into()].into(), ttl });
    let field = |name| set_field(name, "f", "v");
    let expire = |name, ttl| write(DataType::Hash, name, "", Op::Expire(ttl));
    let writes = [
        vec![expiring("string", ttl), expiring("renewed", ttl), set("renewed", "v")],
        vec![expiring("zero", Some(Duration::ZERO)), expiring("endless", Some(Duration::MAX))],
        vec![field("hash"), expire("hash", ttl), expire("foreign", ttl)],
        vec![field("kept"), expire("kept", ttl), expire("kept", None)],
    ];
    let body = Some(Bytes::from("results"));
    let commit_red = async |swap, writes| commit(&store, &unfenced(vec![KeyCommit { writes, ..state(swap) }])).await;
    assert_eq!(commit_red(StateSwap { ttl, body, ..swap("red", 0, 1) }, writes.concat()).await, APPLIED);

    let left = |key| redis.query::<i64>(&["TTL", key]);
    let parts = || ["sluicebox:t:key:{red}", "sluicebox:t:body:{red}"].map(left);
    assert!([["string", "hash"].map(left), parts()].concat().iter().all(|left| (60..=100).contains(left)));
    assert_eq!(["renewed", "kept", "foreign"].map(left), [-1; 3]);

    // A body that is left as it is follows its head.
    let next =
        |from, ttl| StateSwap { expected: Expected::VersionOrExpired(Version(from)), ttl, ..swap("red", 0, from + 1) };
    commit_red(next(1, Some(HOUR)), vec![]).await;
    assert!(parts().iter().all(|left| *left > 100));
    commit_red(next(2, None), vec![]).await;
    assert_eq!(parts(), [-1; 2]);
}

#[tokio::test]
async fn notices_are_sent_once_and_streams_are_trimmed() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    let mut connection = redis.connection();
    let mut subscriber = connection.as_pubsub();
    subscriber.subscribe("changes").unwrap();
    for version in [1, 1, 2, 3] {
        let text = version.to_string();
        let notices = vec![
            write(DataType::Stream, "log", "", storing(&["2", "version", &text])),
            write(DataType::Publish, "changes", "", storing(&[&text])),
        ];
        commit(&store, &unfenced(vec![key("red", version - 1, version, notices)])).await;
    }
    assert_eq!([(); 3].map(|()| subscriber.get_message().unwrap().get_payload::<u64>().unwrap()), [1, 2, 3]);
    let entries: Vec<(String, (String, u64))> = redis.query(&["XRANGE", "log", "-", "+"]);
    assert_eq!(entries.iter().map(|(_, (_, version))| *version).collect::<Vec<_>>(), [2, 3]);
}

#[tokio::test]
async fn a_write_that_redis_fails_after_all_is_refused_before_any_state_moves() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    let off_the_map = write(DataType::Geo, "places", "red", storing(&["0", "89"]));
    let refused = commit(&store, &step(0, 1, vec![key("red", 0, 1, vec![set("color:red", "1"), off_the_map])])).await;
    assert_eq!(rejections(&refused), [(0, Some(1))]);
    assert_eq!((redis.get("color:red"), versions(&store, &["red"]).await), (None, vec![0]));
}

#[tokio::test]
async fn large_states_load_over_a_slow_link_without_passing_through_a_script() {
    let redis = Redis::start();
    let body = Some(Bytes::from(vec![7; 1 << 20]));
    let keys: Vec<KeyName> = (0..20).map(|n| n.to_string().as_str().into()).collect();
    let large = |key: &KeyName| state(StateSwap { body: body.clone(), ..swap(key.as_str(), 0, 1) });
    commit(&open(&at(redis.port)), &unfenced(keys.iter().map(large).collect())).await;

    // At 2 MB a second, the reply takes longer than a small one may.
    let slow = relay(redis.port, |reply| {
        std::thread::sleep(Duration::from_micros(reply.len() as u64 / 2));
        reply.to_vec()
    });
    let store = open(&at(slow));
    persist(async || store.positions().await).await;
    redis.run(&["CONFIG", "RESETSTAT"]);
    let states = store.load(&keys, 7 << 20).await.unwrap();
    assert!(states.len() == 7 && states.iter().all(|state| state.body == body));
    assert!(redis.info("cmdstat_strlen").unwrap().starts_with("calls=14,"));
    assert!(redis.info("cmdstat_mget").unwrap().starts_with("calls=1,"));
}

#[tokio::test]
async fn a_full_redis_refuses_a_transaction_whole_and_still_lets_letters_be_discarded() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    commit(&store, &with_a_letter(red(0, 1))).await;
    assert!(store.lease(InstanceId(1), Duration::from_secs(60)).await.unwrap());
    redis.run(&["CONFIG", "SET", "maxmemory", "1"]);

    let writes = vec![delete("color:red"), set("color:other", "1")];
    let discard = filing(vec![LetterOp::RemoveKey("blue".into())]);
    let second = step(1, 2, vec![key("red", 1, 2, writes), discard.clone()]);
    let error = store.commit(&second).await.unwrap_err().0;
    assert!(error.contains("out of memory") && error.contains(&redis.port.to_string()), "{error}");
    assert_eq!((redis.get("color:red").unwrap(), redis.query(&["XLEN", "sluicebox:t:dead"])), ("1".into(), 1));
    assert!(store.lease(InstanceId(1), Duration::from_secs(60)).await.unwrap());
    assert_eq!(commit(&store, &unfenced(vec![discard])).await, with_letters(0));
    assert_eq!(store.summary().await.unwrap().memory_used, 1.0);
    assert_eq!(versions(&store, &["red"]).await, [1]);

    redis.run(&["CONFIG", "SET", "maxmemory", "0"]);
    assert_eq!(commit(&store, &second).await, with_letters(0));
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

    assert_eq!(commit(&writer, &red(0, 1)).await, APPLIED);
    assert_eq!(new.get("color:red").unwrap(), "1");
    let stale = Unavailable("still on the old primary".into());
    persist(async || reader.positions().await?.remove(&Partition(0)).ok_or(stale.clone())).await;
}

#[tokio::test]
async fn a_transaction_that_lands_after_its_retry_and_the_next_one_is_refused() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port);
    let store = open(&at(proxy.port));
    commit(&store, &red(0, 1)).await;
    let held = with_a_letter(red(1, 2));
    proxy.hold_next("color:red");
    store.commit(&held).await.unwrap_err();
    assert_eq!(commit(&store, &held).await, with_letters(1));
    assert_eq!(commit(&store, &red(2, 3)).await, APPLIED);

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
        assert_eq!(store.probe(&[]).await.is_err(), refused);
    }
}

#[tokio::test]
async fn errors_name_the_server_and_what_to_check() {
    let (locked, mut stopped, primary) = (Redis::with("requirepass right"), Redis::start(), Redis::start());
    let replica = primary.replica();
    stopped.kill();
    let lonely = Redis::with("min-replicas-to-write 1");
    // As twemproxy does on a command that it does not know.
    let hangs_up = Proxy::start(primary.port);
    hangs_up.set_down(true);
    for (login, port, says) in [
        (":hunter2@", locked.port, "check the user and password"),
        ("", locked.port, "check the user and password"),
        (":hunter2@", stopped.port, "check that Redis runs"),
        ("", replica.port, "is a replica"),
        ("", lonely.port, "min-replicas-to-write"),
        ("", hangs_up.port, "twemproxy"),
    ] {
        let error = open(&format!("url = 'redis://{login}127.0.0.1:{port}'")).probe(&[]).await.unwrap_err().0;
        assert!(error.contains(&format!("127.0.0.1:{port}")) && error.contains(says), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_probe_tries_each_type_and_leaves_redis_as_it_was() {
    let redis = Redis::start();
    redis.run(&["HSET", CHECKPOINT, "format", "1"]);
    let store = open(&at(redis.port));
    let kinds: Vec<_> = DataType::ALL.into_iter().filter(|kind| *kind != DataType::Vset).collect();
    let facts = persist(async || store.probe(&kinds).await).await;
    match store.probe(&[DataType::Vset]).await {
        Ok(_) => assert!(facts.has_vector_sets),
        Err(error) => assert!(!facts.has_vector_sets && error.0.contains("Redis 8"), "{error}"),
    }
    assert!(["sadd", "geoadd", "xadd"].iter().all(|name| redis.info(&format!("cmdstat_{name}")).is_some()));
    assert_eq!(redis.query::<Vec<String>>(&["KEYS", "*"]), [CHECKPOINT]);
    assert_eq!(redis.query::<Vec<String>>(&["HGETALL", CHECKPOINT]), ["format", "1"]);
}

/// Redis 8 takes the second branch: see `tests/redis-versions`.
#[tokio::test]
async fn vectors_are_kept_exactly_with_their_attributes_or_refused_where_the_server_has_none() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    let add = async |write| commit(&store, &unfenced(vec![keyless(vec![set("beside", "1"), write])])).await;
    if !persist(async || store.inspect().await).await.has_vector_sets {
        assert_says(add(add_vector("v", "a", &[1.0], "")).await, "needs Redis 8");
        return assert_eq!(redis.get("beside"), None);
    }
    redis.run(&["VADD", "quantised", "VALUES", "2", "1", "2", "a"]);
    assert_says(add(add_vector("quantised", "b", &[1.0, 2.0], "")).await, "NOQUANT");
    assert_eq!(redis.get("beside"), None);

    for (numbers, attributes) in [([0.001, 1.0], r#"{"n":1}"#), ([1.0, 0.002], r#"{"n":2}"#), ([1.0, 0.003], "")] {
        assert_eq!(add(add_vector("v", "a", &numbers, attributes)).await, APPLIED);
        let stored: [f32; 2] = redis.query(&["VEMB", "v", "a"]);
        assert!(stored.iter().zip(numbers).all(|(stored, sent)| (stored - sent).abs() < 1e-6), "{stored:?}");
        assert_eq!(redis.query::<Option<String>>(&["VGETATTR", "v", "a"]).unwrap_or_default(), attributes);
    }
}

#[tokio::test]
async fn a_head_that_someone_overwrote_keeps_no_other_key_from_loading() {
    let redis = Redis::start();
    let store = open(&at(redis.port));
    commit(&store, &red(0, 10)).await;
    redis.run(&["SET", "sluicebox:t:key:{blue}", "x"]);
    let heads = load(&store, &["blue", "red"]).await.into_iter().map(|state| state.head.unwrap());
    assert_eq!(Vec::from_iter(heads), ["", "red@10"]);
}
