//! The Redis store on its own, against real servers.

mod contract;
mod faults;
mod running;
mod topologies;

use std::time::Duration;

use sluicebox::connector::redis::{RedisSettings, RedisStore};
use sluicebox_actors::port::{
    Committed, DeadLetter, Fence, KeyCommit, LetterOp, Message, PortResult, Position, StateSwap, Store, Token,
    Transaction, Write,
};
use tokio::time::{sleep, timeout};

/// `settings` is the text of a `[redis]` section.
fn open(settings: &str) -> RedisStore {
    open_as("t", settings)
}

fn open_as(name: &str, settings: &str) -> RedisStore {
    RedisStore::new(name, &toml::from_str::<RedisSettings>(settings).unwrap()).unwrap()
}

fn at(port: u16) -> String {
    format!("url = 'redis://127.0.0.1:{port}'\n")
}

/// Moves the fence of partition 0 from `from` to `to`, and its position to offset `to`.
fn step(from: u64, to: u64, keys: Vec<KeyCommit>) -> Transaction {
    let position = Some(Position::starting_at(7, to as i64));
    let fences = vec![Fence { partition: 0, expected: Some(Token(from)), position }];
    Transaction { token: Token(to), fences, keys, ..Transaction::default() }
}

fn key(name: &str, from: u64, to: u64, writes: Vec<Write>) -> KeyCommit {
    let bytes = format!("{name}@{to}").into_bytes();
    let state = StateSwap {
        key: name.into(),
        may_have_expired: false,
        expected: Token(from),
        version: Token(to),
        bytes,
        ttl: None,
    };
    KeyCommit { state: Some(state), writes }
}

fn set(key: &str, value: &str) -> Write {
    Write::Set { key: key.into(), value: value.to_owned().into(), ttl: None }
}

fn letter(key: Option<&str>, offset: i64, cause: &str) -> DeadLetter {
    let message = Message::new(0, offset, 1, key.map(str::as_bytes), Some(b"{}".into()));
    DeadLetter { key: key.map(Into::into), cause: cause.into(), message }
}

fn put(letter: DeadLetter) -> LetterOp {
    LetterOp::Put(Box::new(letter))
}

fn applied(dead_letters: u64) -> Committed {
    Committed::Applied { dead_letters }
}

async fn versions(store: &dyn Store, keys: &[&str]) -> Vec<Option<u64>> {
    let keys: Vec<_> = keys.iter().map(|&key| key.into()).collect();
    let states = persist(async || store.load(&keys).await).await;
    states.into_iter().map(|state| state.map(|(version, _)| version.0)).collect()
}

/// A busy machine can miss the store's deadlines, and any step may be repeated.
async fn commit(store: &dyn Store, step: &Transaction) -> Committed {
    persist(async || store.commit(step).await).await
}

/// Tries again as the engine does.
async fn persist<T>(mut operation: impl AsyncFnMut() -> PortResult<T>) -> T {
    let mut last = None;
    let attempts = async {
        loop {
            match operation().await {
                Ok(value) => return value,
                Err(error) => last = Some(error),
            }
            sleep(Duration::from_millis(20)).await;
        }
    };
    let outcome = timeout(Duration::from_secs(60), attempts).await;
    outcome.unwrap_or_else(|_| panic!("never succeeded: {last:?}"))
}
