//! A trial of what a run will do, for `check --connect`.

use std::time::Duration;

use bytes::Bytes;
use redis::cmd;
use sluicebox_actors::port::{
    Claim, Committed, DataType, DeadLetter, Epoch, Expected, Fence, IndexEntry, KeyCommit, KeyName, LetterOp, Message,
    Op, Origin, Partition, PortResult, QueueOp, Rejection, StateSwap, Target, Transaction, Unavailable, Version, Write,
};

use super::commit::Commit;
use super::layout::{Layout, StatePart};
use super::link::Link;
use super::load::Loader;
use super::{RedisStore, ServerFacts, scan};

/// Their states lie in different slots, which a sharded service that passes for one server refuses.
const KEYS: [&str; 2] = ["a", "b"];

impl RedisStore {
    /// Commits states, a dead letter and these kinds of write under a prefix within the pipeline's own, reads them
    /// back and removes them. It touches none of the pipeline's data. A `publish` is not tried, since only the rules'
    /// own channel would prove anything.
    pub async fn probe(&self, kinds: &[DataType]) -> PortResult<ServerFacts> {
        let facts = self.inspect().await?;
        let link = self.links.get().await?;
        if let Some(refusal) = facts.refusal.clone().or(facts.missing_type(kinds).map(|why| link.unavailable(why).0)) {
            return Err(Unavailable(refusal));
        }
        let layout = self.layout.scratch();
        let commits = KEYS.iter().map(|key| trial_commit(&layout, &KeyName::from(*key), kinds)).collect();
        let fences = vec![Fence { partition: Partition(0), expected: None, position: None }];
        let transaction = Transaction { epoch: Epoch::fresh(), fences, keys: commits, owns_every_key: false };
        let tried = try_out(&link, &layout, &transaction).await;
        let removed = remove(&link, &layout, &transaction).await;
        tried.and(removed).map(|()| facts)
    }
}

async fn try_out(link: &Link, layout: &Layout, transaction: &Transaction) -> PortResult<()> {
    let committed = Commit { link, layout, transaction, applies: true }.run().await?;
    if let Committed::Rejected(rejected) = &committed
        && let Some((_, Rejection::Refused { reason, .. })) = rejected.first()
    {
        return Err(link.unavailable(reason));
    }
    if !matches!(committed, Committed::Applied { .. }) {
        return Err(link.unavailable(format!("a trial commit ended as {committed:?}")));
    }
    Loader { link, layout, max_bytes: usize::MAX }.states(&KEYS.map(KeyName::from)).await?;
    scan::scan(link, layout, "", "", 1).await.map(drop)
}

async fn remove(link: &Link, layout: &Layout, transaction: &Transaction) -> PortResult<()> {
    let Layout { checkpoint, dead, dead_index, index, entries, claims, .. } = layout;
    let mut names: Vec<_> = [checkpoint, dead, dead_index, index, entries, claims].map(String::clone).into();
    for key in KEYS.map(KeyName::from) {
        names.extend([StatePart::Head, StatePart::Body, StatePart::Queue].map(|part| layout.state(part, &key)));
    }
    names.extend(transaction.keys.iter().flat_map(|commit| &commit.writes).map(|write| write.target.name.to_string()));
    for name in names {
        link.query::<()>(cmd("DEL").arg(name)).await?;
    }
    Ok(())
}

fn trial_commit(layout: &Layout, key: &KeyName, kinds: &[DataType]) -> KeyCommit {
    let one = Bytes::from_static(b"1");
    let state = StateSwap {
        key: key.clone(),
        expected: Expected::Version(Version::ABSENT),
        version: Version::fresh(),
        head: Some(one.clone()),
        body: Some(one.clone()),
        queue: vec![QueueOp::Put(0, one.clone())],
        ttl: Some(Duration::from_secs(60)),
        erasure: None,
    };
    let write = |kind: &DataType| {
        let arguments = match kind {
            DataType::Publish => return None,
            DataType::Set => vec![],
            DataType::String | DataType::Hash | DataType::Zset => vec![one.clone()],
            DataType::Geo => vec![one.clone(); 2],
            DataType::Vset => vec![Bytes::copy_from_slice(&1f32.to_le_bytes()), Bytes::new()],
            DataType::Stream => vec![one.clone(); 3],
        };
        let part = if matches!(kind, DataType::String | DataType::Stream) { "" } else { "1" };
        Some(Write {
            target: Target::new(*kind, &layout.named(&format!("{kind}:{{{key}}}")), part),
            op: Op::Put { arguments: arguments.into(), ttl: None },
            claim: Some(Claim { key: 1, origin: Origin::default(), until_ms: None }),
        })
    };
    let letter = DeadLetter { key: Some(key.clone()), cause: "a trial".into(), message: Message::default() };
    KeyCommit {
        state: Some(state),
        writes: kinds.iter().filter_map(write).collect(),
        index: vec![IndexEntry { id: key.to_string(), members: vec![format!("trial|0|{key}")], ..Default::default() }],
        letters: vec![LetterOp::Put(Box::new(letter))],
        repaired: Vec::new(),
    }
}
