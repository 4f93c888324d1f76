//! Sentinel, Cluster, TLS and ACL users.

use super::*;
use crate::support::redis::{Redis, RedisCluster, RedisSentinel, RedisSharded, RedisTls};
use sluicebox_actors::port::InstanceId;

fn colors(from: u64, to: u64) -> Transaction {
    let color = |name: &str| key(name, from, to, vec![set(&format!("color:{{{name}}}"), &to.to_string())]);
    step(from, to, ["red", "green", "blue", "grey", "pink", "cyan"].map(color).into())
}

#[tokio::test]
async fn sentinel_leads_away_from_a_primary_that_still_takes_writes() {
    let redis = RedisSentinel::start();
    let mut stopped = Redis::start();
    stopped.kill();
    let peers = format!("peers = ['127.0.0.1:{}']\nsentinel.master = 'main'", redis.sentinel.port);
    let store = open(&(at(stopped.port) + &peers));
    assert_eq!(commit(&store, &colors(0, 1)).await, APPLIED);
    until("replicated", async || redis.servers[1].get("color:{red}").is_some()).await;

    // Sentinel cannot demote the old primary.
    redis.servers[0].run(&["ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-client"]);
    redis.fail_over();
    redis.primary().run(&["HSET", "sluicebox:t:control", "version", "02"]);
    let stale = Unavailable("still on the old primary".into());
    persist(async || {
        (store.document(DocumentName::Control, Version(2)).await?.0 == Version(2)).then_some(()).ok_or(stale.clone())
    })
    .await;
    assert_eq!(commit(&store, &colors(1, 2)).await, APPLIED);
    assert_eq!(redis.servers.each_ref().map(|server| server.get("color:{red}").unwrap()), ["1", "2"]);

    for (more, says) in [("", "this is a Sentinel"), ("sentinel.master = 'other'", "`sentinel.master`")] {
        let error = open(&(at(redis.sentinel.port) + more)).probe(&[]).await.unwrap_err().0;
        assert!(error.contains(says), "{error}");
    }
}

#[tokio::test]
async fn a_cluster_refuses_stray_writes_eviction_and_commits_when_full() {
    let cluster = RedisCluster::start();
    let store = open(&at(cluster.nodes[0].port));
    assert!(persist(async || store.probe(&[]).await).await.cluster);

    let stray = step(0, 1, vec![key("red", 0, 1, vec![set("color:{red}", "1"), set("color:red", "1")])]);
    let refused = commit(&store, &stray).await;
    assert_eq!(rejections(&refused), [(0, Some(1))]);
    assert_says(refused, "hash tag");
    let optional = unfenced(vec![key("other", 0, 1, vec![delete("color:red"), renewal(set("color:red", "1"))])]);
    assert_eq!(commit(&store, &optional).await, APPLIED);
    assert_eq!(commit(&store, &colors(0, 1)).await, APPLIED);

    let owner = cluster.nodes.iter().find(|node| node.try_query::<()>(&["GET", "color:{red}"]).is_ok()).unwrap();
    owner.run(&["CONFIG", "SET", "maxmemory", "1"]);
    let clear = step(1, 2, vec![key("red", 1, 2, vec![delete("color:{red}")])]);
    assert!(store.commit(&clear).await.unwrap_err().0.contains("out of memory"));
    assert_eq!(owner.get("color:{red}").unwrap(), "1");

    owner.run(&["CONFIG", "SET", "maxmemory", "1gb"]);
    owner.run(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]);
    assert_eq!(commit(&store, &clear).await, APPLIED);
    assert!(persist(async || store.inspect().await).await.refusal.unwrap().contains("allkeys-lru"));
}

#[tokio::test]
async fn a_cluster_is_followed_when_the_node_in_the_url_dies() {
    let mut cluster = RedisCluster::start();
    let id: String = cluster.nodes[0].query(&["CLUSTER", "MYID"]);
    let replica = cluster.join();
    until("the replica knows its primary", async || replica.try_query::<()>(&["CLUSTER", "REPLICATE", &id]).is_ok())
        .await;
    until("the replica is in step", async || replica.info("master_link_status").as_deref() == Some("up")).await;
    let knows_replica = |node: &Redis| node.query::<String>(&["CLUSTER", "NODES"]).contains("slave");
    until("all know the replica", async || cluster.nodes.iter().all(knows_replica)).await;

    let store = open(&at(cluster.nodes[0].port));
    assert_eq!(commit(&store, &colors(0, 1)).await, APPLIED);
    let size = |node: &Redis| node.query::<u64>(&["DBSIZE"]);
    until("replicated", async || size(&cluster.nodes[0]) > 0 && size(&cluster.nodes[0]) == size(&cluster.nodes[3]))
        .await;
    cluster.nodes[0].kill();

    assert_eq!(commit(&store, &colors(1, 2)).await, APPLIED);
    assert_eq!(versions(&store, &["red", "green", "blue", "grey", "pink", "cyan"]).await, [2; 6]);
}

#[tokio::test]
async fn commits_go_on_while_the_checkpoints_slot_migrates() {
    let cluster = RedisCluster::start();
    let store = open(&at(cluster.nodes[0].port));
    let colors = |from, to| {
        let mut transaction = colors(from, to);
        transaction.keys[0].index.push(entry("pred", &[&format!("due|{to}|red")], 1));
        transaction
    };
    assert_eq!(commit(&store, &colors(0, 1)).await, APPLIED);
    let (_, cursor) = store.scan("", "", 1).await.unwrap();

    let slot = cluster.nodes[0].query::<u16>(&["CLUSTER", "KEYSLOT", "sluicebox:t:dead"]).to_string();
    let owns = |node: &&Redis| node.try_query::<()>(&["XLEN", "sluicebox:t:dead"]).is_ok();
    let (from, to) = (cluster.nodes.iter().find(owns).unwrap(), cluster.nodes.iter().find(|node| !owns(node)).unwrap());
    let id = |node: &Redis| node.query::<String>(&["CLUSTER", "MYID"]);
    to.run(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(from)]);
    from.run(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(to)]);
    let goes_on = async |version| {
        assert_eq!(commit(&store, &colors(version, version + 1)).await, APPLIED);
        assert_eq!(versions(&store, &["red"]).await, [version + 1]);
        persist(async || store.summary().await.and(store.prune(i64::MAX, 9).await)).await;
    };
    goes_on(1).await;
    let (port, names) = (to.port.to_string(), from.query::<Vec<String>>(&["CLUSTER", "GETKEYSINSLOT", &slot, "99"]));
    names.iter().for_each(|name| from.run(&["MIGRATE", "127.0.0.1", &port, name, "0", "9000"]));
    goes_on(2).await;
    for node in [to, from].into_iter().chain(&cluster.nodes) {
        node.run(&["CLUSTER", "SETSLOT", &slot, "NODE", &id(to)]);
    }
    goes_on(3).await;
    let (keys, _) = store.scan(&cursor, "", 1000).await.unwrap();
    assert_eq!(keys.len(), 6, "keys may have moved behind the cursor, so the scan starts again");
}

#[tokio::test]
async fn a_sharded_service_needs_its_setting_and_gets_no_command_beyond_3999_arguments() {
    let service = RedisSharded::start();
    assert_says(open(&at(service.port)).probe(&[DataType::String]).await.unwrap_err(), "`cluster = true`");
    let store = open(&(at(service.port) + "cluster = true"));
    assert!(persist(async || store.probe(&[DataType::String]).await).await.cluster);
    assert_eq!(service.node.query::<u64>(&["DBSIZE"]), 0);

    service.node.run(&["CONFIG", "SET", "slowlog-log-slower-than", "0"]);
    let names: Vec<String> = (0..5000).map(|n| format!("one slot}}{n}")).collect();
    let busy = |(n, name): (i64, &String)| KeyCommit {
        letters: vec![put(letter(Some(name), n, "broken"))],
        index: vec![entry(name, &[&format!("due|0|{name}")], 1)],
        repaired: vec![name.clone()],
        ..key(name, 0, 1, vec![set(&format!("v:{{{name}}}"), "1")])
    };
    store.request_repairs(&names.iter().map(|name| (Partition(0), name.clone())).collect::<Vec<_>>()).await.unwrap();
    assert_eq!(commit(&store, &step(0, 1, (0..).zip(&names).map(busy).collect())).await, with_letters(5000));
    assert_eq!(versions(&store, &names.iter().map(String::as_str).collect::<Vec<_>>()).await, [1; 5000]);

    // The log keeps 31 arguments of a command, and says how many more there were.
    let log = format!("{:?}", service.node.query::<redis::Value>(&["SLOWLOG", "GET", "128"]));
    let more = log.split("... (").filter_map(|rest| rest.split_once(" more arguments")?.0.parse::<usize>().ok());
    assert!((1000..3999 - 31).contains(&more.max().unwrap()));
}

#[tokio::test]
async fn tls_works_with_a_user_limited_to_our_keys() {
    let redis = RedisTls::start("~sluicebox:t:* ~color:* +@all -@dangerous");
    let store = open(&redis.settings());
    assert_eq!(persist(async || store.probe(&[]).await).await.refusal, None);
    let mut first = colors(0, 1);
    first.keys.push(KeyCommit { repaired: vec!["x".into()], ..filing(vec![put(letter(None, 1, "broken"))]) });
    assert_eq!(commit(&store, &first).await, with_letters(1));
    assert_eq!((store.summary().await.unwrap().dead_letters, scan(&store, "", 100).await.len()), (1, 6));
    assert!(store.lease(InstanceId(1), Duration::from_secs(5)).await.unwrap());
    assert_eq!(store.take("geo", 1, Duration::from_secs(1), 1).await.unwrap().calls, 1);

    let untrusted = open(&format!("url = '{}'", redis.url())).probe(&[]).await.unwrap_err().0;
    assert!(untrusted.contains("check `ca`") && !untrusted.contains(RedisTls::PASSWORD), "{untrusted}");
    assert!(open(&at(redis.tls_port)).probe(&[]).await.unwrap_err().0.contains("rediss://"));

    redis.server.run(&["CONFIG", "SET", "tls-auth-clients", "yes"]);
    open(&redis.settings()).probe(&[]).await.unwrap_err();
    let (certificate, key) = (redis.certificates.file("host.pem"), redis.certificates.file("host.key"));
    let store = open(&format!("{}client_cert = {certificate:?}\nclient_key = {key:?}", redis.settings()));
    persist(async || store.probe(&[]).await).await;
}
