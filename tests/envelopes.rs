//! Text records, Kafka Connect's wrapper and Debezium's other messages, and their dead letters decoded again.

use std::sync::Arc;

use serde_json::{Value, json};
use sluicebox::connector::file::FileSource;
use sluicebox::connector::format::{Decoder, Format, decoded};
use sluicebox_actors::port::{Message, Offset, Offsets, Partition, Source};

use crate::support::colors::Colors;
use crate::support::sluicebox::Launch;
use crate::support::{eventually, eventually_eq};

/// Writes `value` to `row:KEY`.
fn pipeline(setting: &str, choice: &str, value: &str) -> Colors {
    let mut colors = Colors::enabled(1);
    colors.config["source"].as_table_mut().unwrap().remove("key");
    colors.set(setting, choice);
    colors.set("rules", toml::toml! { writes = [{ key = "row:{{key}}", value = value }] });
    colors
}

fn decoding(file: FileSource, settings: Value) -> Arc<dyn Source> {
    let decoder = Decoder::new(&serde_json::from_value(settings).unwrap(), Default::default()).unwrap();
    decoder.into_iter().fold(Arc::new(file), decoded)
}

fn wrapped(payload: Value) -> String {
    let price =
        json!({"field": "price", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}});
    json!({"schema": {"type": "struct", "fields": [price]}, "payload": payload}).to_string()
}

#[test]
fn text_is_a_record_whatever_it_looks_like() {
    let colors = pipeline("source.format", "text", "record.text");
    let texts = ["in stock", "42", "7,bolt,12", "", " {\"a\": \"é\"}\n", "__debezium_unavailable_value"];
    for (key, text) in texts.iter().enumerate() {
        colors.topic.send_keyed(&key.to_string(), Some(text));
    }
    colors
        .topic
        .send_all([rdkafka::producer::FutureRecord::to(&colors.topic.name).key(&b"k"[..]).payload(&b"a\xff"[..])]);
    let sluicebox = colors.start();
    for (key, text) in texts.iter().enumerate() {
        eventually_eq(|| colors.redis.get(&format!("row:{key}")), Some(text.to_string()));
    }
    colors.topic.send_keyed("0", None);
    eventually_eq(|| (colors.redis.get("row:0"), sluicebox.dead_letters().len()), (None, 1));
    assert_eq!(sluicebox.dead_letters()[0]["cause"], "the text is not UTF-8, at byte 1");
}

#[tokio::test]
async fn a_line_of_text_loses_only_its_ending() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}[{ not an array\r\n\r\n\tindented \n").unwrap();
    let source = decoding(FileSource::new(file.path()).in_format(Format::Text), json!({"format": "text"}));
    let (mut batches, mut records) = (source.read(Offsets::new()), Vec::new());
    while let Some(batch) = batches.recv().await {
        records.extend(batch.messages.into_iter().map(|it| String::from_utf8(it.payload.unwrap()).unwrap()));
    }
    assert_eq!(records, [r#"{"text":"[{ not an array"}"#, r#"{"text":"\tindented "}"#]);
}

#[test]
fn connects_wrapper_is_taken_off_values_and_keys() {
    let colors = pipeline("source.envelope", "connect", "record");
    let row = Some(r#"{"id":1,"price":12.30}"#.to_owned());
    let _sluicebox = colors.start();
    for (key, name) in [("1".into(), "row:1"), ("1.50".into(), "row:1.50"), (wrapped(json!("a")), "row:a")] {
        colors.topic.send_keyed(&key, Some(&wrapped(json!({"id": 1, "price": "BM4="}))));
        eventually_eq(|| colors.redis.get(name), row.clone());
        colors.topic.send_keyed(&key, Some(r#"{"schema":null,"payload":null}"#));
        eventually_eq(|| colors.redis.get(name), None);
    }
}

#[test]
fn a_flattened_events_placeholder_keeps_the_previous_value() {
    let config = "name = 'flat'\n[source]\ntype = 'file'\npath = 'in.jsonl'\nkey = 'record.id'\nenvelope = 'connect'\n\
        [[sinks]]\ntype = 'stdout'";
    let row = |n, bio| json!({"id": 1, "n": n, "bio": bio});
    let mark = "__debezium_unavailable_value";
    let input = format!("{}\n{}\n{}\n", row(1, "long"), row(2, mark), wrapped(row(3, mark)));
    let run = Launch::run(config).file("in.jsonl", input).exits(0);
    assert_eq!(run.printed(), [1, 2, 3].map(|n| row(n, "long")));
}

#[test]
fn what_debezium_writes_besides_changes_is_filtered() {
    let mut colors = pipeline("source.envelope", "debezium", "record");
    colors.set("source.key", "message.key.id");
    let message = json!({"prefix": "hb", "content": "eA=="});
    for (key, event) in [
        (json!({"serverName": "s"}), json!({"ts_ms": 1}).to_string()),
        (json!({"databaseName": "shop"}), json!({"source": {}, "ddl": "DROP TABLE t", "tableChanges": []}).to_string()),
        (json!({"id": 1}), json!({"before": null, "after": {"id": 1}, "op": "c"}).to_string()),
        (json!({"prefix": "hb"}), json!({"op": "m", "source": {}, "message": message}).to_string()),
        (json!({"id": 1}), json!({"status": "END", "id": "7", "event_count": 1, "data_collections": []}).to_string()),
        (json!({"serverName": "s"}), wrapped(json!({"ts_ms": 2}))),
    ] {
        colors.topic.send_keyed(&key.to_string(), Some(&event));
    }
    let sluicebox = colors.start();
    eventually("the position has passed them all", || colors.topic.lag(colors.name()) == 0);
    assert_eq!(["filtered", "changed", "dead"].map(|outcome| sluicebox.count(outcome)), [5, 1, 0]);
    assert_eq!(colors.redis.get("row:1").unwrap(), r#"{"id":1}"#);
}

#[tokio::test]
async fn a_dead_letter_is_decoded_under_the_present_settings_and_never_twice() {
    let letter = |payload: &str, fault: Option<&str>| {
        let mut message = Message::new(Partition(0), Offset(0), 0, None, Some(payload.into()));
        message.extra_mut().fault = fault.map(Into::into);
        message
    };
    let (text, debezium) = (json!({"format": "text"}), json!({"envelope": "debezium"}));
    let (row, undecoded) = (r#"{"id":1}"#, Some("not a Debezium change event"));
    for (settings, letter, expected) in [
        (&text, letter("42", None), r#"{"text":"42"}"#),
        (&text, letter(row, undecoded), r#"{"text":"{\"id\":1}"}"#),
        (&debezium, letter(r#"{"op":"c","after":{"id":1}}"#, None), row),
        (&json!({"envelope": "connect"}), letter(&wrapped(json!({"id": 1})), undecoded), row),
        (&json!({"envelope": "connect"}), letter(r#"{"schema":{},"payload":{"t":NaN}}"#, undecoded), r#"{"t":"NaN"}"#),
        (&json!({}), letter(row, undecoded), row),
    ] {
        let source = decoding(FileSource::new("-"), settings.clone());
        let once = source.decode_again(letter).await;
        assert_eq!((once.payload.as_deref(), &once.extra.as_ref().unwrap().fault), (Some(expected.as_bytes()), &None));
        assert_eq!(source.decode_again(once.clone()).await, once, "{settings}");
    }
    for settings in [text, json!({})] {
        let excerpt = letter("the start", Some("line 1 is longer than 16 MiB"));
        assert_eq!(decoding(FileSource::new("-"), settings).decode_again(excerpt.clone()).await, excerpt);
    }
}
