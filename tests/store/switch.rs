//! The switch from stored format 1, against a stand-in for an instance of that format.

use std::cell::Cell;
use std::future::pending;

use serde_json::{Value, json};
use sluicebox::connector::redis::STANDING_BY;
use sluicebox_actors::blockers::Blockers;

use super::*;
use crate::support::redis::Redis;

const CONTROL: &str = "sluicebox:t:control";
const CHECKPOINT: &str = "sluicebox:t:checkpoint:{sluicebox:t:dead}";

fn store_document(redis: &Redis, revision: u64) {
    let (version, document) =
        (format!("{:016x}", Version::fresh().0), json!({"revision": revision, "gate": ["PAUSED", "x"]}));
    redis.run(&["HSET", CONTROL, "format", "1", "version", &version, "document", &document.to_string()]);
}

fn document(redis: &Redis) -> Value {
    serde_json::from_str(&redis.query::<String>(&["HGET", CONTROL, "document"])).unwrap()
}

fn formats(redis: &Redis) -> [String; 2] {
    [CONTROL, CHECKPOINT].map(|hash| redis.query(&["HGET", hash, "format"]))
}

fn in_format_1() -> Redis {
    let redis = Redis::start();
    store_document(&redis, 5);
    redis.run(&["HSET", CHECKPOINT, "format", "1"]);
    redis
}

#[tokio::test]
async fn instances_stand_by_for_an_idle_old_one_and_then_one_of_them_upgrades() {
    let redis = in_format_1();
    let (blockers, upgrades, revision) = ([Blockers::default(), Blockers::default()], Cell::new(0), Cell::new(5));
    let new_instance = async |blockers| {
        let upgrade = async || {
            assert_eq!(formats(&redis), ["2", "2"]);
            sleep(Duration::from_millis(600)).await;
            upgrades.set(upgrades.get() + 1);
            Ok(())
        };
        open(&at(redis.port)).switch_format(blockers, &upgrade).await;
        assert_eq!(upgrades.get(), 1, "nobody starts before the upgrade has finished");
    };
    // It goes on for longer than the wait that follows it.
    let old_instance = async {
        while revision.get() < 15 {
            assert_eq!(formats(&redis), ["1", "1"]);
            let stored = document(&redis)["revision"].as_u64().unwrap();
            if stored < revision.get() {
                assert_eq!(stored, revision.get() - 1);
                revision.set(revision.get() + 1);
                store_document(&redis, revision.get());
            }
            sleep(Duration::from_millis(200)).await;
        }
        assert!(blockers.iter().all(|blockers| blockers.list().iter().any(|blocker| blocker.subject == STANDING_BY)));
    };
    tokio::join!(new_instance(&blockers[0]), new_instance(&blockers[1]), old_instance);
    assert_eq!(document(&redis), json!({"revision": 15, "gate": ["PAUSED", "x"]}));
    assert!(blockers.iter().all(|blockers| blockers.list().is_empty()));
}

#[tokio::test]
async fn an_upgrade_that_was_cut_short_is_repeated_and_a_finished_one_is_not() {
    let redis = in_format_1();
    let (store, blockers, attempts) = (open(&at(redis.port)), Blockers::default(), Cell::new(0));
    let upgrade = async || match attempts.replace(attempts.get() + 1) {
        0 => pending().await,
        1 => Err(Unavailable("a hiccup".into())),
        _ => Ok(()),
    };
    tokio::select! {
        () = store.switch_format(&blockers, &upgrade) => panic!("it did not wait for the upgrade"),
        () = until("the upgrade has begun", async || attempts.get() == 1) => {}
    }
    assert_eq!(store.positions().await.unwrap().len(), 0);
    // As if the lease of the instance that crashed had run out.
    redis.run(&["DEL", "sluicebox:t:upgrade-lease"]);
    for _ in 0..2 {
        store.switch_format(&blockers, &upgrade).await;
        assert_eq!(attempts.get(), 3);
    }

    // Redis goes back to a snapshot from before the switch, under a running instance.
    redis.run(&["HSET", CHECKPOINT, "format", "1"]);
    assert_eq!(commit(&store, &step(0, 1, vec![])).await, APPLIED);
    store.switch_format(&blockers, &upgrade).await;
    assert_eq!((attempts.get(), formats(&redis)), (4, ["2".into(), "2".into()]));
}

#[tokio::test]
async fn a_new_pipeline_neither_waits_nor_writes() {
    let redis = Redis::start();
    open(&at(redis.port)).switch_format(&Blockers::default(), async || panic!("there is nothing to upgrade")).await;
    assert_eq!(redis.query::<u64>(&["DBSIZE"]), 0);
}
