//! Sentinel, Cluster, TLS and ACL users.

use sluicebox_actors::port::Unavailable;

use super::*;
use crate::support::redis::{Redis, RedisCluster, RedisSentinel, RedisTls};

fn colors(from: u64, to: u64) -> Transaction {
    let color = |name: &str| key(name, from, to, vec![set(&format!("color:{{{name}}}"), &to.to_string())]);
    step(from, to, ["red", "green", "blue", "grey", "pink", "cyan"].map(color).into())
}

async fn until(what: &str, holds: impl Fn() -> bool) {
    persist(async || holds().then_some(()).ok_or(Unavailable(what.into()))).await;
}

#[tokio::test]
async fn sentinel_leads_away_from_a_primary_that_still_takes_writes() {
    let redis = RedisSentinel::start();
    let mut stopped = Redis::start();
    stopped.kill();
    let peers = format!("peers = ['127.0.0.1:{}']\nsentinel.master = 'main'", redis.sentinel.port);
    let store = open(&(at(stopped.port) + &peers));
    assert_eq!(commit(&store, &colors(0, 1)).await, applied(0));
    until("replicated", || redis.servers[1].get("color:{red}").is_some()).await;

    // Sentinel cannot demote the old primary.
    redis.servers[0].run(&["ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-client"]);
    redis.fail_over();
    redis.primary().run(&["HSET", "sluicebox:t:control", "version", "02"]);
    let stale = Unavailable("still on the old primary".into());
    persist(async || (store.control(Token(2)).await?.0 == Token(2)).then_some(()).ok_or(stale.clone())).await;
    assert_eq!(commit(&store, &colors(1, 2)).await, applied(0));
    assert_eq!(redis.servers.each_ref().map(|server| server.get("color:{red}").unwrap()), ["1", "2"]);

    for (more, says) in [("", "this is a Sentinel"), ("sentinel.master = 'other'", "`sentinel.master`")] {
        let error = open(&(at(redis.sentinel.port) + more)).probe().await.unwrap_err().0;
        assert!(error.contains(says), "{error}");
    }
}

#[tokio::test]
async fn a_cluster_refuses_stray_writes_eviction_and_steps_when_full() {
    let cluster = RedisCluster::start();
    let store = open(&at(cluster.nodes[0].port));
    assert!(persist(async || store.probe().await).await.cluster);

    let stray = step(0, 1, vec![key("red", 0, 1, vec![set("color:{red}", "1"), set("color:red", "1")])]);
    let Committed::Refused(refused) = commit(&store, &stray).await else { panic!("not refused") };
    assert!(matches!(&refused[..], [(0, 1, reason)] if reason.contains("hash tag")), "{refused:?}");
    assert_eq!(commit(&store, &colors(0, 1)).await, applied(0));

    let owner = cluster.nodes.iter().find(|node| node.try_query::<()>(&["GET", "color:{red}"]).is_ok()).unwrap();
    owner.run(&["CONFIG", "SET", "maxmemory", "1"]);
    let clear = step(1, 2, vec![key("red", 1, 2, vec![Write::Delete { key: "color:{red}".into() }])]);
    assert!(store.commit(&clear).await.unwrap_err().0.contains("out of memory"));
    assert_eq!(owner.get("color:{red}").unwrap(), "1");

    owner.run(&["CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru"]);
    assert_eq!(commit(&store, &clear).await, applied(0));
    assert!(persist(async || store.inspect().await).await.refusal.unwrap().contains("allkeys-lru"));
}

#[tokio::test]
async fn a_cluster_is_followed_when_the_node_in_the_url_dies() {
    let mut cluster = RedisCluster::start();
    let id: String = cluster.nodes[0].query(&["CLUSTER", "MYID"]);
    let replica = cluster.join();
    until("the replica knows its primary", || replica.try_query::<()>(&["CLUSTER", "REPLICATE", &id]).is_ok()).await;
    until("the replica is in step", || replica.info("master_link_status").as_deref() == Some("up")).await;
    let knows_replica = |node: &Redis| node.query::<String>(&["CLUSTER", "NODES"]).contains("slave");
    until("all know the replica", || cluster.nodes.iter().all(knows_replica)).await;

    let store = open(&at(cluster.nodes[0].port));
    assert_eq!(commit(&store, &colors(0, 1)).await, applied(0));
    let size = |node: &Redis| node.query::<u64>(&["DBSIZE"]);
    until("replicated", || size(&cluster.nodes[0]) > 0 && size(&cluster.nodes[0]) == size(&cluster.nodes[3])).await;
    cluster.nodes[0].kill();

    assert_eq!(commit(&store, &colors(1, 2)).await, applied(0));
    assert_eq!(versions(&store, &["red", "green", "blue", "grey", "pink", "cyan"]).await, [Some(2); 6]);
}

#[tokio::test]
async fn tls_works_with_a_user_limited_to_our_keys() {
    let redis = RedisTls::start("~sluicebox:t:* ~color:* +@all -@dangerous");
    let store = open(&redis.settings());
    assert_eq!(persist(async || store.probe().await).await.refusal, None);
    let first =
        Transaction { letters: vec![put(letter(None, 1, "broken"))], repaired: vec!["x".into()], ..colors(0, 1) };
    assert_eq!(commit(&store, &first).await, applied(1));
    assert!(store.lease(Token(1), Duration::from_secs(5)).await.unwrap());
    assert_eq!(store.take("geo", 1, Duration::from_secs(1), 1).await.unwrap().calls, 1);

    let mut beyond = colors(1, 2);
    beyond.keys[5].writes.push(set("other:1", "v"));
    assert!(store.commit(&beyond).await.unwrap_err().0.contains("the ACL user needs"));
    assert_eq!(redis.server.get("color:{red}").unwrap(), "1");

    let untrusted = open(&format!("url = '{}'", redis.url())).probe().await.unwrap_err().0;
    assert!(untrusted.contains("check `ca`") && !untrusted.contains(RedisTls::PASSWORD), "{untrusted}");
    assert!(open(&at(redis.tls_port)).probe().await.unwrap_err().0.contains("rediss://"));

    redis.server.run(&["CONFIG", "SET", "tls-auth-clients", "yes"]);
    open(&redis.settings()).probe().await.unwrap_err();
    let (certificate, key) = (redis.certificates.file("host.pem"), redis.certificates.file("host.key"));
    let store = open(&format!("{}client_cert = {certificate:?}\nclient_key = {key:?}", redis.settings()));
    persist(async || store.probe().await).await;
}
