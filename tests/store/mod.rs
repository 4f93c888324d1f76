//! The Redis store on its own, against real servers.

mod acl;
mod contract;
mod faults;
mod repeats;
mod running;
mod switch;
mod topologies;
mod upgrade;

use std::time::Duration;

use bytes::Bytes;
use sluicebox::connector::redis::{RedisSettings, RedisStore};
use sluicebox_actors::port::{
    Claim, Committed, DataType, DeadLetter, DocumentName, Epoch, Expected, Fence, IndexEntry, IndexRange, KeyCommit,
    KeyName, LetterOp, Message, Offset, Op, Origin, Partition, PortResult, Position, QueueOp, Rejection, StateSwap,
    Store, StoredKey, Target, Transaction, Unavailable, Version, Write,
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

const HOUR: Duration = Duration::from_secs(3600);
const APPLIED: Committed = Committed::Applied { dead_letters: None };

/// Moves the fence of partition 0 from `from` to `to`, and its position to offset `to`.
fn step(from: u64, to: u64, keys: Vec<KeyCommit>) -> Transaction {
    let position = Some(Position::starting_at(7, Offset(to as i64)));
    let fences = vec![Fence { partition: Partition(0), expected: Some(Epoch(from)), position }];
    Transaction { epoch: Epoch(to), fences, keys, owns_every_key: false }
}

fn unfenced(keys: Vec<KeyCommit>) -> Transaction {
    Transaction { keys, ..Transaction::default() }
}

fn swap(name: &str, from: u64, to: u64) -> StateSwap {
    StateSwap {
        key: name.into(),
        expected: Expected::Version(Version(from)),
        version: Version(to),
        head: Some(format!("{name}@{to}").into()),
        body: None,
        queue: Vec::new(),
        ttl: None,
        erasure: None,
    }
}

fn state(state: StateSwap) -> KeyCommit {
    KeyCommit { state: Some(state), ..KeyCommit::default() }
}

fn key(name: &str, from: u64, to: u64, writes: Vec<Write>) -> KeyCommit {
    KeyCommit { writes, ..state(swap(name, from, to)) }
}

fn keyless(writes: Vec<Write>) -> KeyCommit {
    KeyCommit { writes, ..KeyCommit::default() }
}

fn filing(letters: Vec<LetterOp>) -> KeyCommit {
    KeyCommit { letters, ..KeyCommit::default() }
}

fn write(kind: DataType, name: &str, part: &str, op: Op) -> Write {
    Write { target: Target::new(kind, name, part), op, claim: None }
}

fn storing(arguments: &[&str]) -> Op {
    Op::Put { arguments: arguments.iter().map(|text| Bytes::from(text.to_string())).collect(), ttl: None }
}

fn set(name: &str, value: &str) -> Write {
    write(DataType::String, name, "", storing(&[value]))
}

fn delete(name: &str) -> Write {
    write(DataType::String, name, "", Op::Delete)
}

fn set_field(name: &str, field: &str, value: &str) -> Write {
    write(DataType::Hash, name, field, storing(&[value]))
}

fn add_vector(name: &str, member: &str, numbers: &[f32], attributes: &'static str) -> Write {
    let vector = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
    write(DataType::Vset, name, member, Op::Put { arguments: vec![vector, attributes.into()].into(), ttl: None })
}

/// The same write, as one that is not required.
fn renewal(write: Write) -> Write {
    let Op::Put { arguments, ttl } = write.op else { return write };
    Write { op: Op::Renew { arguments, ttl }, ..write }
}

fn entry(id: &str, members: &[&str], size_bytes: u64) -> IndexEntry {
    IndexEntry {
        id: id.into(),
        members: members.iter().map(|&member| member.into()).collect(),
        size_bytes,
        until_ms: None,
    }
}

fn letter(key: Option<&str>, offset: i64, cause: &str) -> DeadLetter {
    let message = Message::new(Partition(0), Offset(offset), 1, key.map(str::as_bytes), Some(b"{}".into()));
    DeadLetter { key: key.map(Into::into), cause: cause.into(), message }
}

fn put(letter: DeadLetter) -> LetterOp {
    LetterOp::Put(Box::new(letter))
}

fn with_letters(dead_letters: u64) -> Committed {
    Committed::Applied { dead_letters: Some(dead_letters) }
}

/// Each rejected commit, with its refused write, or `None` for a conflict.
#[track_caller]
fn rejections(committed: &Committed) -> Vec<(usize, Option<usize>)> {
    let Committed::Rejected(rejected) = committed else { panic!("not rejected: {committed:?}") };
    let write = |rejection: &Rejection| match rejection {
        Rejection::Conflict => None,
        Rejection::Refused { write, .. } => Some(*write),
    };
    rejected.iter().map(|(commit, rejection)| (*commit, write(rejection))).collect()
}

#[track_caller]
fn assert_says(said: impl std::fmt::Debug, words: &str) {
    assert!(format!("{said:?}").contains(words), "{said:?} lacks {words:?}");
}

async fn load(store: &dyn Store, keys: &[&str]) -> Vec<StoredKey> {
    let keys: Vec<_> = keys.iter().map(|&key| key.into()).collect();
    persist(async || store.load(&keys, usize::MAX).await).await
}

async fn versions(store: &dyn Store, keys: &[&str]) -> Vec<u64> {
    load(store, keys).await.iter().map(|state| state.version.0).collect()
}

/// Every key that a scan finds, sorted.
async fn scan(store: &dyn Store, prefix: &str, count: usize) -> Vec<String> {
    let (mut found, mut cursor) = (std::collections::BTreeSet::new(), String::new());
    loop {
        let (keys, next) = persist(async || store.scan(&cursor, prefix, count).await).await;
        found.extend(keys.iter().map(KeyName::to_string));
        if next.is_empty() {
            return found.into_iter().collect();
        }
        cursor = next;
    }
}

async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    persist(async || holds().await.then_some(()).ok_or(Unavailable(what.into()))).await;
}

/// A busy machine can miss the store's deadlines, and any transaction may be repeated.
async fn commit(store: &dyn Store, transaction: &Transaction) -> Committed {
    persist(async || store.commit(transaction).await).await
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
