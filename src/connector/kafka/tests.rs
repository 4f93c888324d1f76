//! The connectors on librdkafka's built-in cluster, which the demo runs on and which can inject faults.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{
    ControlFeed, Message, Offset, OffsetSpec, Offsets, Origin, Partition, Position, Refusal, Row, Sink, Source,
};
use sluicebox_actors::rules::key::KeyRule;
use tokio::time::{sleep, timeout};

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

struct Rig {
    cluster: MockCluster<'static, DefaultProducerContext>,
    connection: Connection,
    sink: KafkaSink,
    blockers: Blockers,
}

impl Rig {
    fn new() -> Self {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("t", 1, 1).unwrap();
        let connection = Connection::at(&cluster.bootstrap_servers());
        Self { sink: KafkaSink::new(&connection, "t"), cluster, connection, blockers: Blockers::default() }
    }

    fn source(&self, scale: Scale) -> KafkaSource {
        let (name, topic, connection) = ("g".into(), "t".into(), self.connection.clone());
        let key = KeyRule::compile(None).unwrap();
        KafkaSource::new(
            SourceOptions { name, connection, topic, scale, start: OffsetSpec::Earliest, key, decoder: None },
            self.blockers.clone(),
        )
    }

    async fn append(&self, rows: &[Row]) -> Vec<Refusal> {
        wait_for(async || self.sink.append(rows).await.ok()).await
    }

    async fn wait_until_blocked_by(&self, cause: &str) {
        wait_for(async || self.blockers.list().into_iter().find(|blocker| blocker.cause.contains(cause))).await;
    }

    async fn everything(&self) -> Vec<Message> {
        let source = self.source(Scale::Single);
        source.assignment().await;
        let mut batches = source.read(at(0));
        let mut messages = Vec::new();
        loop {
            let batch = timeout(PATIENCE, batches.recv()).await.unwrap().unwrap();
            messages.extend(batch.messages);
            if !batch.reached.is_empty() {
                assert_eq!(batch.reached, [(Partition(0), Offset(messages.len() as i64))]);
                return messages;
            }
        }
    }

    async fn payloads(&self) -> Vec<String> {
        self.everything()
            .await
            .into_iter()
            .map(|message| String::from_utf8(message.payload.unwrap()).unwrap())
            .collect()
    }
}

async fn wait_for<T>(mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let attempts = async {
        loop {
            match probe().await {
                Some(found) => return found,
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    };
    timeout(PATIENCE, attempts).await.unwrap()
}

fn at(offset: i64) -> Offsets {
    Offsets::from([(Partition(0), Offset(offset))])
}

async fn wait_until_at(source: &KafkaSource, spec: OffsetSpec, expected: Offsets) {
    wait_for(async || source.locate(spec).await.ok().filter(|found| *found == expected)).await;
}

fn rows(texts: &[&str]) -> Vec<Row> {
    let row = |(offset, &json): (i64, &&str)| Row {
        origin: Origin { log: 10, offset: Offset(offset), ..Origin::default() },
        key: Some("red".into()),
        json: Some(json.into()),
    };
    (0..).zip(texts).map(row).collect()
}

#[tokio::test]
async fn rows_come_back_with_their_key_id_and_tombstones() {
    let rig = Rig::new();
    let mut rows = rows(&["{}", "{}"]);
    rows[1].json = None;
    assert_eq!(rig.append(&rows).await, []);
    let messages = rig.everything().await;
    assert_eq!((messages[0].key.as_deref(), messages[0].payload.as_deref()), (Some(&b"red"[..]), Some(&b"{}"[..])));
    assert_eq!(messages[1].payload, None);
    assert_eq!(messages[1].extra.as_ref().unwrap().headers, [("sluicebox-id".into(), "a-0-1".into())]);
}

#[tokio::test]
async fn only_the_row_that_is_too_large_is_refused() {
    let rig = Rig::new();
    let refusals = rig.append(&rows(&["1", &"x".repeat(2 << 20), "3"])).await;
    assert_eq!(refusals.iter().map(|refusal| refusal.index).collect::<Vec<_>>(), [1]);
    // The broker refuses the batch that holds both of these, and then takes each alone.
    rig.cluster.request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE]);
    assert_eq!(rig.append(&rows(&["4", "5"])).await, []);
    let payloads = rig.payloads().await;
    assert!(payloads.starts_with(&["1".into(), "3".into()]) && payloads.ends_with(&["4".into(), "5".into()]));
}

#[tokio::test]
async fn an_outage_is_named_and_doubles_no_row() {
    let rig = Rig::new();
    let _source = rig.source(Scale::Single);
    rig.cluster.broker_down(1).unwrap();
    let rows = rows(&["1", "2", "3"]);
    for _ in 0..2 {
        assert!(rig.sink.append(&rows).await.unwrap_err().0.contains("check `brokers`"));
    }
    rig.wait_until_blocked_by("cannot reach Kafka at 127.0.0.1:").await;
    rig.cluster.broker_up(1).unwrap();
    rig.append(&rows).await;
    assert_eq!(rig.payloads().await, ["1", "2", "3"]);
}

#[tokio::test]
async fn positions_are_mirrored_with_or_without_joining_the_group() {
    for scale in [Scale::Single, Scale::Partitioned] {
        let rig = Rig::new();
        rig.append(&rows(&["1", "2", "3"])).await;
        let source = rig.source(scale);
        let assignment = timeout(PATIENCE, source.assignment()).await.unwrap();
        assert_eq!(assignment.partitions, [Partition(0)]);
        wait_until_at(&source, OffsetSpec::Latest, at(3)).await;
        wait_until_at(&source, OffsetSpec::Committed, Offsets::new()).await;
        source.commit(&BTreeMap::from([(Partition(0), Position::starting_at(assignment.topic_id, Offset(2)))]));
        source.close().await;
        wait_until_at(&source, OffsetSpec::Committed, at(2)).await;
    }
}

#[tokio::test]
async fn a_position_that_has_not_moved_is_mirrored_again() {
    let rig = Rig::new();
    let (idle, other) = (rig.source(Scale::Single), rig.source(Scale::Single));
    let topic_id = idle.assignment().await.topic_id;
    for (source, offset) in [(&idle, 2), (&other, 0), (&idle, 2)] {
        source.commit(&BTreeMap::from([(Partition(0), Position::starting_at(topic_id, Offset(offset)))]));
        wait_until_at(source, OffsetSpec::Committed, at(offset)).await;
    }
}

#[tokio::test]
async fn a_group_without_a_coordinator_is_named_and_makes_no_standby() {
    let join = async |protocol: &str| {
        let mut rig = Rig::new();
        rig.connection.properties.insert("group.protocol".into(), protocol.into());
        let errors = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_COORDINATOR_NOT_AVAILABLE; 10_000];
        rig.cluster.request_errors(RDKafkaApiKey::FindCoordinator, &errors);
        let source = rig.source(Scale::Partitioned);
        tokio::select! {
            assignment = source.assignment() => panic!("{protocol}: {assignment:?}"),
            () = rig.wait_until_blocked_by("check that it has a coordinator") => {}
        }
        rig.cluster.clear_request_errors(RDKafkaApiKey::FindCoordinator);
        wait_for(async || (source.assignment().await.partitions == [Partition(0)]).then_some(())).await;
        wait_for(async || rig.blockers.list().is_empty().then_some(())).await;
    };
    tokio::join!(join("classic"), join("consumer"));
}

#[tokio::test]
async fn an_offset_out_of_range_closes_the_channel() {
    let rig = Rig::new();
    let source = rig.source(Scale::Single);
    source.assignment().await;
    assert!(timeout(PATIENCE, source.read(at(99)).recv()).await.unwrap().is_none());
}

#[tokio::test]
async fn the_feed_returns_each_message_once() {
    let rig = Rig::new();
    let mut feed = KafkaFeed::new(&rig.connection, "t", Blockers::default());
    assert!(wait_for(async || feed.catch_up().await.ok()).await.is_empty());
    rig.append(&rows(&["ENABLED", "PAUSED"])).await;
    assert_eq!(wait_for(async || feed.catch_up().await.ok()).await.len(), 2);
    tokio::select! {
        _ = feed.next() => panic!("nothing new was published"),
        () = sleep(Duration::from_millis(20)) => {}
    }
    rig.append(&rows(&["DISABLED"])).await;
    let next = feed.next().await;
    assert_eq!((&next[0].payload[..], next[0].origin.offset.0), (&b"DISABLED"[..], 2));
}

#[tokio::test]
async fn a_reader_that_changes_its_fetch_size_loses_and_repeats_nothing() {
    const MESSAGES: i64 = 40_000;
    let rig = Rig::new();
    rig.append(&rows(&["{}"; MESSAGES as usize])).await;
    let topic = topic::Topic::new(&rig.connection, "t", None, Blockers::default()).watched();
    let mut batches = reader::read(&topic, topic.reshaped(None).await.id, at(0), |_, _, _| {});
    let mut offsets = Vec::new();
    while offsets.last() < Some(&(MESSAGES - 1)) {
        offsets.extend(batches.recv().await.unwrap().messages.iter().map(|message| message.offset.0));
        if topic.fetch_bytes.load(Ordering::Relaxed) == fetch_size::SMALLEST_BYTES {
            // A slow engine, so that the backlog lasts until the first statistics.
            sleep(Duration::from_millis(200)).await;
        }
    }
    assert!(topic.fetch_bytes.load(Ordering::Relaxed) > fetch_size::SMALLEST_BYTES);
    assert!(offsets.into_iter().eq(0..MESSAGES));
}
