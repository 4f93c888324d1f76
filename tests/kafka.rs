//! What a Kafka log can do to its reader, and the Kafka sink.

use std::thread::sleep;
use std::time::Duration;

use rdkafka::Message;
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::Producer;
use serde_json::{Value, json};
use sluicebox::connector::kafka::{Connection, KafkaSink};
use sluicebox_actors::port::{Offset, Origin, Row, Sink};

use crate::support::colors::{Colors, record};
use crate::support::topic::{Topic, brokers};
use crate::support::{eventually, eventually_eq, unique, wait_for};

const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn every_codec_is_read() {
    let mut colors = Colors::enabled(1);
    let codecs = ["none", "gzip", "snappy", "lz4", "zstd"];
    for codec in codecs {
        colors.topic.produce_with(&[("compression.type", codec)]);
        // librdkafka sends a batch as it is unless compression makes it smaller.
        colors.topic.send(&json!({"color": codec, "value": 3, "padding": "x".repeat(1000)}).to_string());
    }
    let _sluicebox = colors.start();
    eventually_eq(|| codecs.map(|codec| colors.stored(codec)), ["9 True"; 5]);
}

#[test]
fn control_is_read_to_its_end_before_a_backlog_and_outlives_its_retention() {
    let colors = Colors::waiting(1);
    colors.send("red", 3);
    ["DISABLED", "ENABLED"].into_iter().for_each(|word| colors.control.send(word));
    let mut sluicebox = colors.start();
    eventually_eq(|| colors.stored("red"), "9 True");
    assert_eq!(sluicebox.count("skipped"), 0);
    sluicebox.stop();

    colors.control.expire();
    colors.send("red", 7);
    let _sluicebox = colors.start();
    eventually_eq(|| colors.stored("red"), "49 True");
}

#[test]
fn a_recreated_topic_is_read_from_its_start_whether_shorter_or_longer() {
    let mut colors = Colors::enabled(1);
    let fill = |colors: &Colors, round: &str, count: i64| {
        let records: Vec<_> = (0..count).map(|index| record(&format!("{round}{index}"), 3)).collect();
        colors.topic.send_all(records.iter().map(|record| colors.topic.record().payload(record)));
    };
    let expect = |colors: &Colors, round: &str, count: i64| {
        (0..count).for_each(|index| eventually_eq(|| colors.stored(&format!("{round}{index}")), "9 True"));
    };
    let mut sluicebox = colors.start();
    for (round, count) in [("first", 5), ("longer", 9), ("shorter", 2)] {
        colors.topic.recreate();
        fill(&colors, round, count);
        expect(&colors, round, count);
    }
    eventually_eq(|| sluicebox.count("changed"), 16);
    assert_eq!(sluicebox.count("unchanged") + sluicebox.count("late"), 0, "nothing was read twice");

    colors.control.recreate();
    colors.control.send("PAUSED");
    eventually_eq(|| sluicebox.status()["gate"].clone(), "PAUSED");

    sluicebox.stop();
    colors.topic.recreate();
    colors.control.recreate();
    fill(&colors, "offline", 4);
    colors.control.send("ENABLED");
    let _sluicebox = colors.start();
    expect(&colors, "offline", 4);
}

#[test]
fn records_that_expire_during_a_pause_are_counted() {
    let colors = Colors::enabled(1);
    colors.send("red", 3);
    let sluicebox = colors.start();
    eventually_eq(|| colors.stored("red"), "9 True");
    sluicebox.set_gate("PAUSED");
    // Stopped, so that it cannot fetch them ahead.
    sluicebox.signal("STOP");
    (0..5).for_each(|value| colors.send("lost", value));
    colors.topic.expire();
    colors.send("red", 7);
    sluicebox.signal("CONT");
    sluicebox.set_gate("ENABLED");
    eventually_eq(|| colors.stored("red"), "49 True");
    // A fetch that was waiting at the broker may still have brought some.
    eventually("each of the seven is read or counted as expired", || {
        let expired = 7 - sluicebox.count("changed") - sluicebox.count("cleared");
        sluicebox.call("GET", "/metrics", "").text.contains(&format!("sluicebox_expired_offsets_total {expired}\n"))
    });
    sluicebox.wait_for_log("retention");
}

#[test]
fn a_new_partition_is_read_from_its_start_even_by_a_pipeline_that_began_at_the_end() {
    let mut colors = Colors::enabled(1);
    colors.set("source.start", "latest");
    colors.send("old", 3);
    let sluicebox = colors.start();
    eventually_eq(|| sluicebox.partitions("lag"), [Some(0)]);
    eventually_eq(|| colors.topic.lag(colors.name()), 0);
    colors.topic.grow(2);
    colors.control.grow(2);
    colors.topic.send_all([colors.topic.record().partition(1).payload(&record("new", 7))]);
    eventually_eq(|| colors.stored("new"), "49 True");
    assert_eq!(colors.stored("old"), "- -");
    colors.control.send_all([colors.control.record().partition(1).payload("PAUSED")]);
    eventually_eq(|| sluicebox.status()["gate"].clone(), "PAUSED");
}

#[test]
fn a_pipeline_can_begin_at_a_time() {
    let mut colors = Colors::enabled(2);
    colors.set("source.start", "2024-01-01T00:00:00Z");
    for (color, partition, timestamp) in [("old", 0, 1_600_000_000_000), ("new", 0, 1_710_000_000_000), ("idle", 1, 1)]
    {
        let record = record(color, 3);
        colors.topic.send_all([colors.topic.record().partition(partition).timestamp(timestamp).payload(&record)]);
    }
    let sluicebox = colors.start();
    eventually_eq(|| colors.topic.lag(colors.name()), 0);
    assert_eq!((colors.stored("new"), sluicebox.count("changed")), ("9 True".into(), 1));
}

fn transact(topic: &mut Topic, commit: bool, payload: &str) {
    let producer = topic.produce_with(&[("transactional.id", &unique("transaction"))]).clone();
    producer.init_transactions(PATIENCE).unwrap();
    producer.begin_transaction().unwrap();
    topic.send(payload);
    if commit { producer.commit_transaction(PATIENCE) } else { producer.abort_transaction(PATIENCE) }.unwrap();
}

#[test]
fn aborted_records_have_no_effect_and_markers_leave_no_lag() {
    let mut colors = Colors::enabled(1);
    transact(&mut colors.control, false, "DISABLED");
    transact(&mut colors.topic, true, &record("red", 3));
    transact(&mut colors.topic, false, &record("red", 7));
    eventually_eq(|| (colors.control.end(), colors.topic.end()), (3, 4));
    let sluicebox = colors.start();
    eventually_eq(|| (sluicebox.partitions("lag"), colors.topic.lag(colors.name())), (vec![Some(0)], 0));
    assert_eq!((colors.stored("red"), colors.api.count()), ("9 True".into(), 2));
    assert_eq!(sluicebox.status()["gate"], "ENABLED");
}

#[test]
fn a_compacted_topic_leaves_no_lag() {
    let mut colors = Colors::enabled(1);
    let compacted = [("cleanup.policy", "compact"), ("segment.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
    colors.topic.recreate_with(&compacted);
    for (color, value) in [("blue", 5), ("red", 2), ("red", 3), ("red", 7), ("green", 6)] {
        colors.send(color, value);
        // A segment is closed by a record that is at least a millisecond younger.
        sleep(Duration::from_millis(5));
    }
    eventually("the broker has compacted it", || colors.topic.read(2)[1].offset() == 3);
    let sluicebox = colors.start();
    eventually_eq(|| (sluicebox.partitions("lag"), colors.topic.lag(colors.name())), (vec![Some(0)], 0));
    assert_eq!((colors.stored("red"), sluicebox.count("changed")), ("49 True".into(), 3));
}

#[cfg(target_os = "linux")]
#[test]
fn records_that_unpack_a_thousandfold_do_not_fill_the_memory() {
    const RECORDS: u64 = 900;
    let mut colors = Colors::enabled(30);
    colors.topic.produce_with(&[("compression.type", "zstd")]);
    let huge = json!({"color": "red", "value": 3, "padding": "x".repeat(900_000)}).to_string();
    for _ in 0..RECORDS / 30 {
        colors.topic.send_all((0..30).map(|partition| colors.topic.record().partition(partition).payload(&huge)));
    }
    colors.set("limits.max_buffer", "16MiB");
    colors.set("limits.max_pending", "4MiB");
    colors.set("rules.coalesce", false);
    colors.config.remove("sinks");
    colors.api.hold(|_| true);
    let sluicebox = colors.start();
    eventually("the budget is full", || sluicebox.status()["blocked"].to_string().contains("[limits] is full"));
    sluicebox.set_gate("PAUSED");
    sluicebox.set_gate("ENABLED");
    colors.api.release();
    eventually("the backlog moves", || {
        ["unchanged", "late"].map(|kind| sluicebox.count(kind)).iter().sum::<u64>() > 60
    });

    let status = std::fs::read_to_string(format!("/proc/{}/status", sluicebox.pid())).unwrap();
    let peak_kib: u64 = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    println!("peak memory: {} MiB, for a backlog of {} MB", peak_kib >> 10, RECORDS * 9 / 10);
    assert!(peak_kib < 250 << 10, "{peak_kib} KiB");
}

#[test]
fn missing_topics_are_named_and_used_once_they_exist() {
    let mut colors = Colors::enabled(1);
    let (name, output) = (unique("later"), unique("output"));
    colors.set("sinks", vec![toml::toml! { type = "kafka" topic = (output.clone()) }]);
    colors.set("source.topic", &*name);
    let sluicebox = colors.launch();
    sluicebox.wait_for_log(&format!("kafka topic {name}: the topic does not exist"));
    colors.topic = Topic::create_at(&brokers(), &name, 1, &[]);
    colors.send("red", 3);
    sluicebox.wait_for_log(&format!("kafka topic {output}: the topic does not exist"));
    let output = Topic::create_at(&brokers(), &output, 1, &[]);
    eventually_eq(|| (colors.stored("red"), output.end()), ("9 True".into(), 1));
    eventually_eq(|| sluicebox.status()["blocked"].clone(), json!([]));
}

#[test]
fn the_sink_keeps_key_order_and_refuses_only_what_is_too_large() {
    let mut colors = Colors::enabled(1);
    let output = Topic::create_at(&brokers(), &unique("output"), 1, &[("max.message.bytes", "2000")]);
    colors.set("sinks", vec![toml::toml! { type = "kafka" topic = (output.name.clone()) }]);
    colors.send("red", 3);
    colors.topic.send(&json!({"color": "blue", "value": 3, "padding": "x".repeat(3000)}).to_string());
    colors.send("red", 7);
    colors.topic.send_keyed("red", None);
    let sluicebox = colors.start();
    eventually_eq(|| colors.topic.lag(colors.name()), 0);

    let mut rows = Vec::new();
    for message in output.read(output.end() as usize) {
        let header = message.headers().unwrap().get(0);
        assert_eq!((message.key(), header.key), (Some(&b"red"[..]), "sluicebox-id"));
        let offset = String::from_utf8_lossy(header.value.unwrap()).rsplit('-').next().unwrap().to_owned();
        let row = message.payload().map_or(Value::Null, |row| serde_json::from_slice(row).unwrap());
        rows.push(json!([offset, row["square"]]));
    }
    assert_eq!(rows, [json!(["0", "9"]), json!(["2", "49"]), json!(["3", null])]);
    let letters = sluicebox.dead_letters();
    assert_eq!((letters.len(), &letters[0]["key"]), (1, &json!("blue")));
    assert!(letters[0]["cause"].to_string().contains("too large"), "{letters:?}");
}

#[test]
fn a_binary_header_keeps_every_byte_through_a_shuffle_and_into_a_sink() {
    for scale in ["single", "repartition"] {
        let mut colors = Colors::enabled(1);
        let output = Topic::create("output", 1);
        colors.set("source.scale", scale);
        colors.set("sinks", vec![toml::toml! { type = "kafka" topic = (output.name.clone()) }]);
        colors.set("rules", toml::toml! { output = "message.headers" });
        let headers = OwnedHeaders::new()
            .insert(Header { key: "trace", value: Some(&b"\xff\x00\x81"[..]) })
            .insert(Header { key: "text", value: Some("é\0") });
        colors.topic.send_all([colors.topic.record().headers(headers).payload(&record("red", 3))]);
        let _sluicebox = colors.start();
        let row: Value = serde_json::from_slice(output.read(1)[0].payload().unwrap()).unwrap();
        assert_eq!(row, json!({"trace": "0xff0081", "text": "é\0"}), "{scale}");
    }
}

#[test]
fn an_open_transaction_is_named_until_it_ends() {
    let mut colors = Colors::enabled(1);
    let settings = [("transactional.id", &*unique("transaction")), ("transaction.timeout.ms", "600000")];
    let open = colors.topic.produce_with(&settings).clone();
    open.init_transactions(PATIENCE).unwrap();
    open.begin_transaction().unwrap();
    colors.send("red", 3);
    colors.topic.produce_with(&[]);
    colors.send("red", 7);
    let sluicebox = colors.start();
    let cause = "open transaction holds partition 0 at offset 0, with 2 offsets behind it";
    eventually("it is named", || sluicebox.status()["blocked"].to_string().contains(cause));
    open.abort_transaction(PATIENCE).unwrap();
    eventually_eq(|| (colors.stored("red"), sluicebox.status()["blocked"].clone()), ("49 True".into(), json!([])));
}

#[test]
fn the_sink_delivers_a_keys_rows_once_and_in_order_whatever_the_topic_refuses() {
    for (setting, value) in [("max.message.bytes", "20000"), ("cleanup.policy", "compact")] {
        let output = Topic::create_at(&brokers(), &unique("output"), 1, &[(setting, value)]);
        // Many batches, of which the last would fit. Every 500th row is one that the topic cannot take.
        let is_refused = |offset| offset % 500 == 250;
        let row = |offset: i64| Row {
            origin: Origin { offset: Offset(offset), ..Origin::default() },
            key: (!is_refused(offset)).then(|| "red".into()),
            json: Some(json!([offset, "x".repeat(if is_refused(offset) { 30_000 } else { 400 })]).to_string()),
        };
        let rows: Vec<_> = (0..1500).map(row).collect();
        let sink = KafkaSink::new(&Connection::at(&brokers()), &output.name);
        let runtime = actix::System::new();
        let refusals = wait_for("the rows are appended", || runtime.block_on(sink.append(&rows)).ok());
        assert_eq!(refusals.iter().map(|refusal| refusal.index).collect::<Vec<_>>(), [250, 750, 1250]);
        let offset = |payload: &[u8]| serde_json::from_slice::<Value>(payload).unwrap()[0].as_i64().unwrap();
        let delivered: Vec<_> =
            output.read(output.end() as usize).iter().map(|it| offset(it.payload().unwrap())).collect();
        assert!(delivered.iter().copied().eq((0..1500).filter(|&it| !is_refused(it))), "{setting}: {delivered:?}");
    }
}
