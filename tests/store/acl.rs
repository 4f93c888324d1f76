//! A user whose ACL forbids some names, commands or channels.

use super::*;
use crate::support::redis::{IS_REDIS_6, Redis, RedisCluster};

/// The store of a user who has these rules besides the pipeline's keys and `color:*`.
fn limited(servers: &[&Redis], rules: &str) -> RedisStore {
    let rules = format!("ACL SETUSER limited reset on >word ~sluicebox:t:* ~color:* resetchannels +@all {rules}");
    servers.iter().for_each(|server| server.run(&rules.split_whitespace().collect::<Vec<_>>()));
    open(&format!("url = 'redis://limited:word@127.0.0.1:{}'", servers[0].port))
}

#[tokio::test]
async fn a_forbidden_name_refuses_its_commit_alone_or_is_left_out() {
    let (redis, cluster) = (Redis::start(), RedisCluster::start());
    for servers in [vec![&redis], cluster.nodes.iter().collect()] {
        let store = limited(&servers, "");
        let refused = key("a", 0, 1, vec![set("color:{a}", "1"), set("other:{a}", "1")]);
        let optional = vec![delete("other:{b}"), renewal(set("other:{b}", "1")), set("color:{b}", "1")];
        let stale = key("c", 7, 8, vec![set_field("other:{c}", "f", "1")]);
        let mut transaction = step(0, 1, vec![refused, key("b", 0, 1, optional), stale]);
        let committed = commit(&store, &transaction).await;
        assert_eq!(rejections(&committed), [(0, Some(1)), (2, None)]);
        assert_says(committed, "may not read and write `other:{a}`");

        transaction.keys = vec![transaction.keys.remove(1)];
        assert_eq!(commit(&store, &transaction).await, APPLIED);
        let targets = ["color:{a}", "color:{b}", "other:{b}"].map(|name| Target::new(DataType::String, name, ""));
        assert_eq!(store.read(&targets).await.unwrap(), [None, Some("1".into()), None]);
    }
}

#[tokio::test]
async fn a_forbidden_command_or_channel_leaves_nothing_of_its_commit() {
    let redis = Redis::start();
    let store = limited(&[&redis], "-sadd &allowed");
    let publish = |channel| write(DataType::Publish, channel, "", storing(&["a"]));
    for forbidden in [write(DataType::Set, "color:set", "a", storing(&[])), publish("secret")] {
        let writes = vec![set("color:a", "1"), publish("allowed"), forbidden.clone()];
        let committed = commit(&store, &step(0, 1, vec![key("a", 0, 1, writes)])).await;
        assert_eq!(rejections(&committed), [(0, Some(2))]);
        assert_says(committed, &forbidden.target.name);
        assert_eq!((redis.get("color:a"), versions(&store, &["a"]).await), (None, vec![0]));
        assert_eq!(commit(&store, &unfenced(vec![keyless(vec![renewal(forbidden)])])).await, APPLIED);
    }
    assert_says(store.probe(&[DataType::Set]).await.unwrap_err(), "set:{a}");
}

#[tokio::test]
async fn a_user_who_lacks_what_the_store_needs_is_waited_for_and_blames_no_record() {
    let redis = Redis::start();
    for rules in ["resetkeys ~color:*", "-@scripting", "-xadd"] {
        let store = limited(&[&redis], rules);
        let keys = vec![key("a", 0, 1, vec![set("color:a", "1")]), filing(vec![put(letter(None, 1, "broken"))])];
        assert_says(store.commit(&step(0, 1, keys)).await.unwrap_err(), "the ACL user needs");
        // Redis 6 cannot be asked about a command in advance.
        assert_eq!(redis.get("color:a").is_some(), *IS_REDIS_6 && rules == "-xadd");
        assert_says(store.probe(&[]).await.unwrap_err(), "the ACL user needs");
    }
}
