//! The Writer with a scripted sink, and a probe for Ingest.

use std::cell::RefCell;
use std::rc::Rc;

use async_trait::async_trait;

use super::*;
use crate::memory::MemoryStore;
use crate::port::{
    Committed, DataType, Epoch, Expected, Fence, Op, PortResult, Refusal, Sink, StateSwap, Store, Target, Transaction,
    Unavailable, Version, Write,
};
use crate::rules::input::Delivery;
use crate::services::Services;
use crate::state::effects::Outcome;
use crate::testing::*;

/// Takes 100 ms, refuses rows that say `bad`, and is down while `.0` is `None`.
#[derive(Clone)]
struct SlowSink(Rc<RefCell<Option<Vec<usize>>>>);

#[async_trait(?Send)]
impl Sink for SlowSink {
    fn name(&self) -> &str {
        "the sink"
    }

    async fn append(&self, rows: &[Row]) -> PortResult<Vec<Refusal>> {
        pass(100).await;
        self.0.borrow_mut().as_mut().ok_or(Unavailable("down".into()))?.push(rows.len());
        let bad = rows.iter().enumerate().filter(|(_, row)| row.json.as_deref() == Some("bad"));
        Ok(bad.map(|(index, _)| Refusal { index, reason: "no".into() }).collect())
    }
}

struct Rig {
    writer: Addr<Writer>,
    ingest: Inbox<CommitAck>,
    store: MemoryStore,
    sink: SlowSink,
    services: Arc<Services>,
    memory: Arc<Memory>,
}

async fn seize(store: &MemoryStore) -> Epoch {
    let fences = vec![Fence { partition: Partition(0), expected: None, position: None }];
    let step = Transaction { epoch: Epoch::fresh(), fences, ..Transaction::default() };
    assert!(matches!(store.commit(&step).await, Ok(Committed::Applied { .. })));
    step.epoch
}

impl Rig {
    async fn new() -> Self {
        let (store, sink, (recipient, ingest)) =
            (MemoryStore::default(), SlowSink(Rc::new(Some(Vec::new()).into())), probe());
        let (services, memory) = (services(settings(""), &store), Arc::<Memory>::default());
        let outputs = Rc::new(Outputs::new(services.clone(), vec![Box::new(sink.clone())], None));
        let positions = [(Partition(0), Position::default())].into();
        let ownership = PartitionOwnership { fence: Some(seize(&store).await), positions, stores_positions: true };
        let writer =
            Writer::new(1, Committer::new(outputs, ownership, Arc::default()), memory.clone(), recipient).start();
        Self { writer, ingest, store, sink, services, memory }
    }

    /// Record `n` of `key`, which takes its state from version `n` to the next and writes `n` under its name.
    fn commit_of(key: &str, n: u64, row: &str) -> Commit {
        let (expected, version, head) = (Expected::Version(Version(n)), Version(n + 1), Some("head".into()));
        let state = StateSwap {
            key: key.into(),
            expected,
            version,
            head,
            body: None,
            queue: Vec::new(),
            ttl: None,
            erasure: None,
        };
        let op = Op::Put { arguments: [n.to_string().into()].into_iter().collect(), ttl: None };
        let writes = vec![Write { target: Target::new(DataType::String, key, ""), op, claim: None }];
        let record = compile_with("", |_| ()).unwrap().admit(color(n as i64, key, 0), Delivery::Stream).1.record;
        let row = Row { origin: record.message.origin, key: None, json: Some(row.into()) };
        Commit {
            receipts: [Receipt::counting(Outcome::Changed)].into(),
            rows: vec![(row, Some(Arc::new(record)))],
            ..Commit::new(key.into(), KeyCommit { state: Some(state), writes, ..KeyCommit::default() })
        }
    }

    fn send(&self, entry: Entry) {
        self.writer.do_send(Report { entries: vec![entry], ..Report::default() });
    }

    fn commit(&self, key: &str, n: u64, row: &str) {
        self.send(Entry::commit(Self::commit_of(key, n, row), &self.memory));
    }

    fn checkpoint(&self, finished: std::ops::Range<i64>, shards: usize) {
        let progress = [(
            Partition(0),
            Progress { finished: vec![Offset(finished.start)..Offset(finished.end)], ..Progress::default() },
        )]
        .into();
        self.writer.do_send(Checkpoint { progress, shards });
    }

    fn shard_saved(&self) {
        self.writer.do_send(Report { is_saved: true, ..Report::default() });
    }
}

#[test]
fn writes_at_once_when_idle_and_gathers_what_arrives_meanwhile() {
    run(async {
        let mut rig = Rig::new().await;
        (0..10).for_each(|n| rig.commit("red", n, "row"));
        assert_eq!([rig.ingest.next().await.receipts.len(), rig.ingest.next().await.receipts.len()], [1, 9]);
        assert_eq!((rig.sink.0.take().unwrap(), rig.store.get("red").unwrap()), (vec![1, 9], "9".into()));
        assert_eq!(rig.memory.commits.get(), 0);
    });
}

#[test]
fn nothing_is_stored_before_the_sinks_have_acknowledged() {
    run(async {
        let mut rig = Rig::new().await;
        let delivered = rig.sink.0.take();
        rig.commit("red", 0, "row");
        pass(60_000).await;
        assert!(rig.ingest.all().await.is_empty() && rig.store.get("red").is_none());
        assert_eq!(rig.services.blockers.list()[0].subject, "the sink");
        rig.sink.0.replace(delivered);
        rig.ingest.next().await;
        assert!(rig.store.get("red").is_some() && rig.services.blockers.list().is_empty());
    });
}

#[test]
fn a_refused_row_dies_alone() {
    run(async {
        let mut rig = Rig::new().await;
        (0..).zip(["row", "bad", "row"]).for_each(|(n, row)| rig.commit("red", n, row));
        rig.ingest.next().await;
        let outcomes = Vec::from_iter(rig.ingest.next().await.receipts.iter().flat_map(|receipt| receipt.outcome));
        assert_eq!(outcomes, [Outcome::Dead, Outcome::Changed]);
        let letters = rig.store.dead_letters(None, 9).await.unwrap();
        assert_eq!((&*letters[0].1.cause, letters[0].1.message.offset), ("the sink refused it: no", Offset(1)));
    });
}

#[test]
fn a_rejected_key_gets_its_commits_back_and_the_checkpoint_waits_for_it() {
    run(async {
        let mut rig = Rig::new().await;
        [("red", 5), ("blue", 0), ("red", 6)].into_iter().for_each(|(key, n)| rig.commit(key, n, "row"));
        rig.checkpoint(0..3, 1);
        rig.shard_saved();
        pass(1000).await;
        let acks = rig.ingest.all().await;
        assert!(acks[0].rejected == ["red".into()] && acks.iter().all(|ack| ack.positions.is_none()));
        assert_eq!((rig.sink.0.borrow().clone().unwrap(), rig.store.values().len()), (vec![1], 1));

        let (reply, set_aside) = oneshot::channel();
        rig.send(Entry::Rollback("red".into(), reply));
        assert_eq!(set_aside.await.unwrap().commits.len(), 2);
        rig.send(Entry::commit(Commit { ends_rollback: true, ..Rig::commit_of("red", 0, "row") }, &rig.memory));
        pass(1000).await;
        assert_eq!(rig.ingest.all().await.pop().unwrap().positions.unwrap()[&Partition(0)].offset(), Offset(3));
    });
}

#[test]
fn a_position_is_stored_only_after_every_shard_has_saved() {
    run(async {
        let mut rig = Rig::new().await;
        rig.checkpoint(0..5, 2);
        rig.shard_saved();
        assert!(rig.ingest.all().await.is_empty());
        rig.commit("red", 0, "row");
        rig.shard_saved();
        assert!(rig.ingest.next().await.positions.is_none());
        assert_eq!(rig.ingest.next().await.positions.unwrap()[&Partition(0)].offset(), Offset(5));
        assert_eq!(rig.store.positions().await.unwrap()[&Partition(0)].1.as_ref().unwrap().offset(), Offset(5));
    });
}

#[test]
fn a_former_owner_is_refused_even_when_idle_and_writes_no_more() {
    run(async {
        let mut rig = Rig::new().await;
        seize(&rig.store).await;
        rig.checkpoint(0..0, 1);
        rig.shard_saved();
        assert!(rig.ingest.next().await.is_fenced);
        rig.commit("red", 0, "row");
        pass(1000).await;
        assert!(rig.ingest.all().await.is_empty() && rig.store.get("red").is_none());
    });
}
