//! Bytes from Confluent's own serializers, against a registry that replays what they registered.

mod apicurio;
mod fuzz;
mod schemas;

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::FutureRecord;
use serde::Deserialize;
use serde_json::{Value, json};
use sluicebox::connector::format::{Decoder, FormatSettings, Session};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{Message, Offset, Partition};

use crate::support::api::{Answer, Api, Call};
use crate::support::colors::Colors;
use crate::support::{eventually, eventually_eq};

const AVRO_ORDER: &str = concat!(
    r#"{"id":9007199254740993,"name":"é \"quoted\"\n","paid":false,"ratio":0.1,"nan":"NaN","note":null,"#,
    r#""price":-12345678901234567890.1200,"fee":-0.05,"tip":1.00,"at":"1969-12-31T23:59:59.999999Z","#,
    r#""day":"2024-02-29","time":"01:02:03.004","uid":"00000000-0000-0000-0000-000000000001","blob":"AP8=","#,
    r#""status":"SENT","tags":[0,-1],"attributes":{"a":"NEW","b":null},"address":{"city":"Oslo"},"#,
    r#""next":{"next":{"next":null}}}"#,
);
const PROTOBUF_ORDER: &str = concat!(
    r#"{"id":-9007199254740993,"full_name":"é","paid":false,"status":"SENT","deltas":[0,-1],"notes":{"-1":""},"#,
    r#""price":12.30,"at":"2024-02-29T12:00:00.250Z","count":0,"address":{"city":"Oslo"},"#,
    r#""phone":18446744073709551615,"ratio":0.1,"blob":"AP8=","extra":{"list":[null,true,"x",1.5]},"took":"-1.5s","#,
    r#""day":"2024-02-29","children":[{"id":0,"full_name":"","paid":false,"status":"NEW","deltas":[],"notes":{},"#,
    r#""ratio":0.0,"blob":"","children":[]}]}"#,
);

#[derive(Deserialize)]
struct Samples {
    messages: BTreeMap<String, Sample>,
    replies: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct Sample {
    key: Option<Vec<u8>>,
    value: Vec<u8>,
    headers: Vec<(String, Vec<u8>)>,
}

impl Samples {
    /// Registers their schemas at `url`.
    fn from(url: &str) -> Self {
        let mut python = Command::new("tests/servers");
        let output = python.args(["python", "tests/formats/serialize.py", url]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }
}

static SAMPLES: LazyLock<Samples> = LazyLock::new(|| Samples::from("mock://registry"));

fn registry(call: &Call) -> Answer {
    match SAMPLES.replies.get(&call.path) {
        Some(reply) => Answer::json(reply.clone()),
        None => Answer { status: 404, ..Answer::json(json!({"error_code": 40403})) },
    }
}

/// Has this schema under every id.
fn registry_of(kind: &str, schema: &str) -> Api {
    let reply = json!({"schemaType": kind, "schema": schema});
    Api::start(move |_| Answer::json(reply.clone()))
}

fn framed(data: &[u8]) -> Message {
    Message::new(Partition(0), Offset(0), 0, None, Some([b"\0\0\0\0\x01", data].concat()))
}

/// As the Kafka source delivers it.
fn message(name: &str) -> Message {
    let sample = &SAMPLES.messages[name];
    let mut message = Message::new(Partition(0), Offset(0), 0, sample.key.as_deref(), Some(sample.value.clone()));
    for (name, value) in &sample.headers {
        message.extra_mut().headers.push((name.clone(), BASE64_STANDARD.encode(value)));
    }
    message
}

fn settings(format: &str, registry: Value) -> FormatSettings {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    serde_json::from_value(json!({"format": format, "schema_registry": registry})).unwrap()
}

fn session(format: &str, api: &Api) -> Session {
    Decoder::new(&settings(format, json!({"url": api.url})), Blockers::default()).unwrap().unwrap().session()
}

/// The key and the record, or the fault.
async fn decode(session: &mut Session, mut message: Message) -> Result<(String, String), String> {
    let before = message.payload.clone();
    session.decode(&mut message).await;
    if let Some(fault) = message.extra.and_then(|extra| extra.fault) {
        assert_eq!(message.payload, before, "a dead letter keeps its bytes");
        return Err(fault);
    }
    let text = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap_or_default().into()).unwrap();
    Ok((text(message.key.as_deref()), text(message.payload.as_deref())))
}

#[actix::test]
async fn every_type_comes_out_as_documented() {
    let api = Api::start(registry);
    for (format, name, key, record) in [
        ("avro", "avro", r#""red""#, AVRO_ORDER),
        ("avro", "avro-header", r#""AP8=""#, AVRO_ORDER),
        ("protobuf", "protobuf", r#"{"id":0}"#, PROTOBUF_ORDER),
        ("protobuf", "protobuf-header", "", PROTOBUF_ORDER),
        ("json", "json", "", r#"{"id": 9007199254740993, "price": 12.30}"#),
    ] {
        let (found_key, found) = decode(&mut session(format, &api), message(name)).await.unwrap();
        assert_eq!(
            (&found_key[..], found.replace(", ", ",").replace(": ", ":")),
            (key, record.replace(", ", ",").replace(": ", ":"))
        );
    }
}

#[actix::test]
async fn a_schema_is_fetched_once() {
    let api = Api::start(registry);
    let (mut session, mut requests) = (session("avro", &api), Vec::new());
    for name in ["avro", "create", "avro", "create"] {
        decode(&mut session, message(name)).await.unwrap();
        requests.push(api.count());
    }
    assert_eq!(requests, [3, 5, 5, 5]);
}

#[actix::test]
async fn protobuf_schemas_may_come_as_text_and_fields_in_any_order() {
    let api = Api::start(|call| {
        let mut reply = SAMPLES.replies[&call.path].clone();
        if call.path.starts_with("/schemas") {
            reply["schema"] = include_str!("formats/shop.proto").into();
        }
        Answer::json(reply)
    });
    let mut session = session("protobuf", &api);
    let mut message = message("protobuf");
    assert_eq!(decode(&mut session, message.clone()).await.unwrap().1, PROTOBUF_ORDER);

    // Appended: a later `id`, one more of `deltas`, unpacked and wider than its 32 bits, the other choice of
    // `contact`, and an unknown field.
    message
        .payload
        .as_mut()
        .unwrap()
        .extend([0x08, 5, 0x28, 0x84, 0x80, 0x80, 0x80, 0x10, 0x5a, 1, b'm', 0xf8, 0x07, 1]);
    let merged = PROTOBUF_ORDER.replace("-9007199254740993", "5").replace("[0,-1]", "[0,-1,2]");
    let merged = merged.replace(r#""phone":18446744073709551615"#, r#""mail":"m""#);
    assert_eq!(decode(&mut session, message).await.unwrap().1, merged);
}

#[actix::test]
async fn a_nested_message_is_found_however_its_schema_spells_a_map() {
    const ENTRY: &str = "message TagsEntry { option map_entry = true; string key = 1; string value = 2; }";
    const INNER: &str = "message Inner { string name = 1; }";
    let declared = format!("repeated TagsEntry tags = 1; {ENTRY} {INNER}");
    let implied = format!("map<string, string> tags = 1; {INNER}");
    for (body, path, expected) in [
        (&declared, &[0][..], r#"{"tags":{"":""}}"#),
        (&declared, &[4, 0, 2], r#"{"name":""}"#),
        (&implied, &[4, 0, 0], r#"{"name":""}"#),
        (&implied, &[4, 0, 2], r#"{"name":""}"#),
    ] {
        let api = registry_of("PROTOBUF", &format!("syntax = 'proto3'; message Outer {{ {body} }}"));
        let message = framed(&[path, b"\x0a\0"].concat());
        assert_eq!(decode(&mut session("protobuf", &api), message).await.unwrap().1, expected, "{body} {path:?}");
    }
}

#[actix::test]
async fn a_schema_cannot_pose_as_a_well_known_type() {
    let api = registry_of("PROTOBUF", "syntax = 'proto3'; package google.protobuf; message Struct { Struct a = 1; }");
    assert_eq!(decode(&mut session("protobuf", &api), framed(b"\0")).await.unwrap().1, "{}");
}

#[actix::test]
async fn a_binary_key_that_looks_framed_is_dead_and_names_the_setting() {
    let api = registry_of("JSON", "{}");
    let message = Message::new(Partition(0), Offset(0), 0, Some(&(1_u64 << 24).to_be_bytes()), Some(b"{}".into()));
    assert!(decode(&mut session("json", &api), message).await.unwrap_err().contains("`plain_keys = true`"));
}

#[actix::test]
async fn what_cannot_be_decoded_says_why() {
    let api = Api::start(|call| match call.path.as_str() {
        "/schemas/ids/1" => Answer::json(json!({"schema": r#"{"type":"array","items":"null"}"#})),
        "/schemas/ids/2" => {
            Answer::json(json!({"schema": r#"{"type":"record","name":"R","fields":[{"name":"r","type":"R"}]}"#}))
        }
        _ => registry(call),
    });
    let mut session = session("avro", &api);
    for (payload, cause) in [
        (&b"{}"[..], "has no schema id"),
        (b"\0\0\0\x01\0", "schema 256: the registry does not have it"),
        (b"\0\0\0\0\x01\xfe\xff\xff\xff\xff\x0f", "larger than 16 MiB"),
        (b"\0\x80\0\0\0", "no registry has an id that large"),
        (b"\0\0\0\0\x02", "nested deeper"),
    ] {
        let fault = decode(&mut session, Message::new(Partition(0), Offset(0), 0, None, Some(payload.into())))
            .await
            .unwrap_err();
        assert!(fault.contains(cause), "{fault}");
    }
}

#[actix::test]
async fn the_probe_names_wrong_credentials_and_a_wrong_url() {
    let api = Api::start(|call| match call.headers.get("authorization").map(String::as_str) {
        _ if call.path.starts_with("/elsewhere") => Answer::status(404),
        Some("Basic bWU6cmlnaHQ=") => registry(call),
        _ => Answer::status(401),
    });
    let probe = async |path: &str, password: &str| {
        let settings =
            settings("avro", json!({"url": format!("{}{path}", api.url), "username": "me", "password": password}));
        settings.probe().await.map_err(|error| error.0)
    };
    assert_eq!(probe("/", "right").await, Ok(()));
    assert!(probe("", "wrong").await.unwrap_err().contains("check `username`, `password`"));
    assert!(probe("/elsewhere", "right").await.unwrap_err().contains("check `url`"));
}

fn publish(colors: &Colors, sample: &Sample) {
    let add = |all: OwnedHeaders, (key, value): &(String, Vec<u8>)| all.insert(Header { key, value: Some(value) });
    let record = FutureRecord::to(&colors.topic.name).headers(sample.headers.iter().fold(OwnedHeaders::new(), add));
    colors.topic.send_all([FutureRecord { key: sample.key.as_deref(), ..record.payload(&sample.value[..]) }]);
}

fn pipeline(format: &str, registry: &str, key: &str) -> Colors {
    let mut colors = Colors::enabled(1);
    colors.set("source.format", format);
    colors.set("source.schema_registry.url", registry);
    colors.set("source.key", key);
    colors.set("rules", toml::toml! { writes = [{ key = "row:{{key}}", value = "record" }] });
    colors
}

#[test]
fn a_registry_outage_is_named_and_kills_no_record() {
    let api = Api::start(|_| Answer::status(503));
    let colors = pipeline("protobuf", &api.url, "record.address.city");
    publish(&colors, &SAMPLES.messages["protobuf-header"]);
    let sluicebox = colors.start();
    eventually("the registry is named", || sluicebox.status()["blocked"].to_string().contains("answers 503"));
    api.answer(registry);
    eventually_eq(|| colors.redis.get("row:Oslo"), Some(PROTOBUF_ORDER.into()));
    assert_eq!(sluicebox.count("dead"), 0);
}

#[test]
fn a_debezium_row_is_created_updated_and_erased() {
    let api = Api::start(registry);
    for (key, scale) in [("message.key.id", "partitioned"), ("record.id", "single"), ("record.id", "repartition")] {
        let mut colors = pipeline("avro", &api.url, key);
        colors.set("source.envelope", "debezium");
        colors.set("source.scale", scale);
        colors.set("rules.output", "{'op': message.op}");
        let sluicebox = colors.start();
        for (event, row) in [
            ("create", Some(r#"{"id":7,"price":1.50,"any":-0.1,"bio":"long"}"#)),
            ("update", Some(r#"{"id":7,"price":2.50,"any":-0.1,"bio":"long"}"#)),
            ("delete", None),
        ] {
            publish(&colors, &SAMPLES.messages[event]);
            eventually_eq(|| colors.redis.get("row:7"), row.map(String::from));
        }
        eventually_eq(|| sluicebox.printed(), [json!({"op": "c"}), json!({"op": "u"})]);
    }
}
