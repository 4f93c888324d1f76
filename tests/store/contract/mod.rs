//! What `Store` promises, checked on each implementation. `tests/redis-versions` runs it on other servers.

mod random;
mod shared;
mod states;
mod writes;

use sluicebox_actors::port::memory::MemoryStore;

use super::*;
use crate::support::redis::{Redis, RedisCluster, RedisSentinel, RedisSharded};

/// An empty store.
struct Subject {
    store: Box<dyn Store>,
    /// It may apply a transaction in stages, and keeps no claims.
    is_sharded: bool,
    has_vector_sets: bool,
}

impl Subject {
    fn in_memory() -> Self {
        Self { store: Box::new(MemoryStore::default()), is_sharded: false, has_vector_sets: true }
    }

    /// Its name holds what a pattern would take for a wildcard.
    async fn on_redis(settings: &str) -> Self {
        let store = open_as(&format!("[{}]*", fastrand::u64(..)), settings);
        let facts = persist(async || store.inspect().await).await;
        Self { store: Box::new(store), is_sharded: facts.cluster, has_vector_sets: facts.has_vector_sets }
    }

    async fn commit(&self, transaction: &Transaction) -> Committed {
        commit(&*self.store, transaction).await
    }

    async fn apply(&self, keys: Vec<KeyCommit>) {
        let committed = self.commit(&unfenced(keys)).await;
        assert!(matches!(committed, Committed::Applied { .. }), "{committed:?}");
    }

    /// `-` if it is not there.
    async fn read(&self, kind: DataType, name: &str, part: &str) -> String {
        let value = persist(async || self.store.read(&[Target::new(kind, name, part)]).await).await.remove(0);
        value.map_or("-".into(), |value| String::from_utf8(value.into()).unwrap())
    }

    async fn get(&self, name: &str) -> String {
        self.read(DataType::String, name, "").await
    }

    async fn fences(&self) -> Vec<(i32, u64, Option<i64>)> {
        let positions = self.store.positions().await.unwrap().into_iter();
        positions
            .map(|(partition, (fence, position))| (partition.0, fence.0, position.map(|at| at.offset().0)))
            .collect()
    }

    async fn causes(&self) -> Vec<String> {
        self.store.dead_letters(None, 100).await.unwrap().into_iter().map(|(_, letter)| letter.cause).collect()
    }

    async fn members(&self) -> Vec<String> {
        let all = IndexRange { after: String::new(), before: "\u{7f}".into(), limit: usize::MAX };
        self.store.index(&[all]).await.unwrap().remove(0)
    }
}

#[tokio::test]
async fn holds_in_memory() {
    check_all(async || Subject::in_memory()).await;
}

#[tokio::test]
async fn holds_on_one_server() {
    let redis = Redis::start();
    check_on_redis(&at(redis.port)).await;
}

#[tokio::test]
async fn holds_behind_sentinel() {
    let redis = RedisSentinel::start();
    check_all(async || Subject::on_redis(&redis.settings()).await).await;
}

#[tokio::test]
async fn holds_on_a_cluster() {
    let cluster = RedisCluster::start();
    check_on_redis(&at(cluster.nodes[0].port)).await;
}

#[tokio::test]
async fn holds_on_a_sharded_service() {
    let service = RedisSharded::start();
    check_all(async || Subject::on_redis(&(at(service.port) + "cluster = true")).await).await;
}

async fn check_on_redis(settings: &str) {
    check_all(async || Subject::on_redis(settings).await).await;
    let seeds = std::env::var("SLUICEBOX_STORE_SEEDS").map_or(8, |count| count.parse().unwrap());
    for seed in 0..seeds {
        random::agrees_with_memory(Subject::on_redis(settings).await, seed).await;
    }
}

/// Stores share a server, so each case writes under names of its own.
async fn check_all(fresh: impl AsyncFn() -> Subject) {
    states::check_all(&fresh).await;
    writes::check_all(&fresh).await;
    shared::check_all(&fresh).await;
}
