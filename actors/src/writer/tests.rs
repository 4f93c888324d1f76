//! The Writer with a scripted sink, and a probe for Ingest.

use std::cell::RefCell;
use std::rc::Rc;

use async_trait::async_trait;

use super::*;
use crate::memory::MemoryStore;
use crate::port::{
    Committed, Fence, PortResult, Refusal, Sink, StateSwap, Store, Token, Transaction, Unavailable, Write,
};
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
    outputs: Rc<Outputs>,
}

async fn seize(store: &MemoryStore) -> Token {
    let fences = vec![Fence { partition: 0, expected: None, position: None }];
    let step = Transaction { token: Token::fresh(), fences, ..Transaction::default() };
    assert!(matches!(store.commit(&step).await, Ok(Committed::Applied { .. })));
    step.token
}

impl Rig {
    async fn new() -> Self {
        let (store, sink, (recipient, ingest)) =
            (MemoryStore::default(), SlowSink(Rc::new(Some(Vec::new()).into())), probe());
        let outputs =
            Rc::new(Outputs::new(&core(settings(""), &store, FakeSource::new()), vec![Box::new(sink.clone())], None));
        let claim = PartitionOwnership {
            fence: Some(seize(&store).await),
            positions: [(0, Position::default())].into(),
            stores_positions: true,
        };
        Self {
            writer: Writer::new(
                1,
                Committer { outputs: outputs.clone(), claim, read_fence: Default::default() },
                recipient,
            )
            .start(),
            ingest,
            store,
            sink,
            outputs,
        }
    }

    /// Record `n` of key `red`, which takes its state from version `n` to the next.
    fn commit(&self, n: usize, row: &str, write: Write) {
        let (message, version) = (color(n as i64, "red", 0), n as u64);
        let state = StateSwap {
            key: "red".into(),
            may_have_expired: false,
            expected: Token(version),
            version: Token(version + 1),
            bytes: Vec::new(),
            ttl: None,
        };
        let commit = Commit {
            receipt: Some(Receipt { id: RecordId(n), outcome: Some(Outcome::Changed), is_settled: true }),
            key: Some("red".into()),
            row: Some(Row { origin: message.origin, key: None, json: Some(row.into()) }),
            store: Some(KeyCommit { state: Some(state), writes: vec![write] }),
            message: Some(Box::new(message)),
            ..Commit::default()
        };
        self.writer.do_send(Report { commits: vec![commit], ..Report::default() });
    }

    fn checkpoint(&self, finished: std::ops::Range<i64>, shards: usize) {
        let progress = [(0, Progress { finished: vec![finished], skipped: Vec::new() })].into();
        self.writer.do_send(Checkpoint { progress, shards });
    }

    fn lane_saved(&self) {
        self.writer.do_send(Report { is_saved: true, ..Report::default() });
    }
}

fn set(value: usize) -> Write {
    Write::Set { key: "v".into(), value: value.to_string().into(), ttl: None }
}

#[test]
fn writes_at_once_when_idle_and_gathers_what_arrives_meanwhile() {
    run(async {
        let mut rig = Rig::new().await;
        (0..10).for_each(|n| rig.commit(n, "row", set(n)));
        assert_eq!([rig.ingest.next().await.finished.len(), rig.ingest.next().await.finished.len()], [1, 9]);
        assert_eq!((rig.sink.0.take().unwrap(), rig.store.get("v").unwrap()), (vec![1, 9], "9".into()));
    });
}

#[test]
fn nothing_is_stored_before_the_sinks_have_acknowledged() {
    run(async {
        let mut rig = Rig::new().await;
        let delivered = rig.sink.0.take();
        rig.commit(0, "row", set(0));
        pass(60_000).await;
        assert!(rig.ingest.all().await.is_empty() && rig.store.get("v").is_none());
        assert_eq!(rig.outputs.blockers.list()[0].subject, "the sink");
        rig.sink.0.replace(delivered);
        rig.ingest.next().await;
        assert!(rig.store.get("v").is_some() && rig.outputs.blockers.list().is_empty());
    });
}

#[test]
fn a_refused_row_or_write_dies_alone() {
    run(async {
        let mut rig = Rig::new().await;
        let on_a_string = Write::SetField { key: "v".into(), field: "f".into(), value: "x".into() };
        for (n, (row, write)) in
            [("row", set(0)), ("bad", set(1)), ("row", on_a_string), ("row", set(3))].into_iter().enumerate()
        {
            rig.commit(n, row, write);
        }
        rig.ingest.next().await;
        let written = rig.ingest.next().await;
        let outcomes: Vec<_> = written.finished.iter().flat_map(|receipt| receipt.outcome).collect();
        assert_eq!(
            (outcomes, written.doubtful),
            (vec![Outcome::Dead, Outcome::Dead, Outcome::Changed], vec!["red".into()])
        );
        let letters = rig.store.dead_letters(None, 9).await.unwrap();
        assert_eq!(letters[0].1.cause, "the sink refused it: no");
        assert!(letters[1].1.cause.contains("WRONGTYPE") && letters[1].1.message.offset == 2);
        assert_eq!(rig.store.get("v").unwrap(), "3");
    });
}

#[test]
fn a_position_is_stored_only_after_every_lane_has_saved() {
    run(async {
        let mut rig = Rig::new().await;
        rig.checkpoint(0..5, 2);
        rig.lane_saved();
        assert!(rig.ingest.all().await.is_empty());
        rig.commit(0, "row", set(0));
        rig.lane_saved();
        assert!(rig.ingest.next().await.positions.is_none());
        assert_eq!(rig.ingest.next().await.positions.unwrap()[&0].offset(), 5);
        assert_eq!(rig.store.positions().await.unwrap()[&0].1.as_ref().unwrap().offset(), 5);
    });
}

#[test]
fn a_former_owner_is_refused_even_when_idle_and_writes_no_more() {
    run(async {
        let mut rig = Rig::new().await;
        seize(&rig.store).await;
        rig.checkpoint(0..0, 1);
        rig.lane_saved();
        assert!(rig.ingest.next().await.is_fenced);
        rig.commit(0, "row", set(0));
        pass(1000).await;
        assert!(rig.ingest.all().await.is_empty() && rig.store.get("v").is_none());
    });
}
