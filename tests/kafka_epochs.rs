//! What the Kafka source tells of a log besides its messages: leader epochs, a lost tail, and where it really ends.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use actix::SystemRunner;
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};
use rdkafka::producer::Producer;
use sluicebox::connector::kafka::{Connection, KafkaSource, Scale, SourceOptions};
use sluicebox_actors::port::{Batch, Offset, OffsetSpec, Offsets, Partition, Source};
use sluicebox_actors::rules::key::KeyRule;
use tokio::sync::mpsc::Receiver;

use crate::support::broker::Broker;
use crate::support::colors::Colors;
use crate::support::topic::{Topic, brokers};
use crate::support::{eventually_eq, unique, wait_for};

const PATIENCE: Duration = Duration::from_secs(180);

/// A source that has read partition 0 up to `end`.
fn read(system: &SystemRunner, brokers: &str, topic: &Topic, end: i64) -> (KafkaSource, Receiver<Batch>) {
    let options = SourceOptions {
        name: unique("group"),
        connection: Connection::at(brokers),
        topic: topic.name.clone(),
        scale: Scale::Single,
        start: OffsetSpec::Earliest,
        key: KeyRule::compile(None).unwrap(),
        decoder: None,
    };
    let source = KafkaSource::new(options, Default::default());
    let reading = async {
        source.assignment().await;
        let mut batches = source.read(at(0));
        while !batches.recv().await.unwrap().reached.contains(&(Partition(0), Offset(end))) {}
        batches
    };
    let batches = system.block_on(async { tokio::time::timeout(PATIENCE, reading).await.unwrap() });
    (source, batches)
}

fn at(offset: i64) -> Offsets {
    Offsets::from([(Partition(0), Offset(offset))])
}

fn data_directory(system: &SystemRunner, broker: &Broker) -> PathBuf {
    let admin: AdminClient<_> = ClientConfig::new().set("bootstrap.servers", &broker.address).create().unwrap();
    let described = system.block_on(admin.describe_configs([&ResourceSpecifier::Broker(1)], &AdminOptions::new()));
    described.unwrap().remove(0).unwrap().get("log.dirs").unwrap().value.clone().unwrap().into()
}

#[test]
fn a_log_that_lost_its_tail_and_grew_again_is_found_out() {
    let (system, mut broker) = (actix::System::new(), Broker::start());
    let mut topic = Topic::create_at(&broker.address, "log", 2, &[]);
    let segment = data_directory(&system, &broker).join("log-0/00000000000000000000.log");
    (0..3).for_each(|_| topic.send("kept"));
    let kept_bytes = fs::metadata(&segment).unwrap().len();
    (0..2).for_each(|_| topic.send("lost"));
    let before = read(&system, &broker.address, &topic, 5).0.leader_epoch(Partition(0)).unwrap();

    // As after a power cut, or the election of a replica that was behind.
    broker.kill();
    File::options().write(true).open(&segment).unwrap().set_len(kept_bytes).unwrap();
    broker.restart();
    topic.produce_with(&[]);
    (0..4).for_each(|_| topic.send("new"));

    let (source, _batches) = read(&system, &broker.address, &topic, 7);
    let after = source.leader_epoch(Partition(0)).unwrap();
    assert!(after > before && source.leader_epoch(Partition(1)).is_none());
    let truncations = |offset, epoch| {
        let read = BTreeMap::from([(Partition(0), (Offset(offset), epoch)), (Partition(1), (Offset::FIRST, 0))]);
        wait_for("the leader answers", || system.block_on(source.truncations(read.clone())).ok())
    };
    assert_eq!(truncations(5, before), at(3));
    assert_eq!(truncations(9, before), at(3));
    for (offset, epoch) in [(2, before), (3, before), (5, after), (7, after)] {
        assert_eq!(truncations(offset, epoch), Offsets::new(), "{offset} of {epoch}");
    }
    topic.expire();
    assert_eq!(truncations(2, before), Offsets::new(), "retention is no truncation");
}

#[test]
fn a_pipeline_reads_the_offsets_that_were_reused_while_it_was_down() {
    let (system, mut broker) = (actix::System::new(), Broker::start());
    let mut colors = Colors::waiting_at(&broker.address, 1);
    colors.config.remove("control");
    let segment = data_directory(&system, &broker).join(format!("{}-0/00000000000000000000.log", colors.topic.name));
    colors.send("kept", 3);
    let kept_bytes = fs::metadata(&segment).unwrap().len();
    colors.send("lost", 3);
    let mut before = colors.start();
    eventually_eq(|| before.partitions("offset"), [Some(2)]);
    before.stop();

    broker.kill();
    File::options().write(true).open(&segment).unwrap().set_len(kept_bytes).unwrap();
    broker.restart();
    colors.topic.produce_with(&[]);
    ["reused", "later"].iter().for_each(|color| colors.send(color, 3));
    let after = colors.start();
    after.wait_for_log("lost its tail: offset 2 went back to 1");
    eventually_eq(|| colors.stored("reused"), "9 True");
}

#[test]
fn the_end_for_lag_lies_behind_an_open_transaction() {
    let (system, mut topic) = (actix::System::new(), Topic::create("held", 1));
    topic.send("before");
    let settings = [("transactional.id", &*unique("transaction")), ("transaction.timeout.ms", "600000")];
    let open = topic.produce_with(&settings).clone();
    open.init_transactions(PATIENCE).unwrap();
    open.begin_transaction().unwrap();
    topic.send("held");
    let (source, _batches) = read(&system, &brokers(), &topic, 1);
    eventually_eq(|| system.block_on(source.ends()).ok(), Some(at(2)));
    open.abort_transaction(PATIENCE).unwrap();
}
