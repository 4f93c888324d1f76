//! The decoders against the Avro, Protobuf and JSON libraries, and on damaged messages.

#[path = "../../actors/src/fuzz.rs"]
mod rounds;

use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value as Avro;
use num_bigint::BigInt;
use prost_reflect::prost::encoding::encode_varint;
use prost_reflect::{DescriptorPool, DynamicMessage, Kind, MessageDescriptor, Value as Proto};
use sluicebox_actors::rules::json::{digest, member};

use self::rounds::{Rng, meaning, mutate, pick, run};
use super::*;
use sluicebox_actors::port::{Offset, Partition};

/// Gives the record of each message, or `None` for a fault.
fn decoder(mut session: Session) -> impl FnMut(Message) -> Option<String> {
    let system = actix::System::new();
    move |message| system.block_on(decode(&mut session, message)).ok().map(|(_, record)| record)
}

fn debezium() -> Session {
    let settings = serde_json::from_value(json!({"envelope": "debezium"})).unwrap();
    Decoder::new(&settings, Blockers::default()).unwrap().unwrap().session()
}

fn plain(payload: &[u8]) -> Message {
    Message::new(Partition(0), Offset(0), 0, None, Some(payload.into()))
}

fn tree(json: &str) -> Value {
    serde_json::from_str(json).expect(json)
}

/// By way of text, since an `f32` has fewer digits than its `f64`.
fn float(number: impl serde::Serialize + ToString) -> Value {
    match tree(&serde_json::to_string(&number).unwrap()) {
        Value::Null => number.to_string().replace("inf", "Infinity").into(),
        finite => finite,
    }
}

#[test]
fn damaged_frames_and_data_give_a_fault_or_json_of_a_bounded_size() {
    let api = Api::start(registry);
    let mut decode = decoder(session("avro", &api));
    let make = |rng: &mut Rng| {
        let mut message = message(pick(rng, &["avro", "avro-header", "protobuf", "protobuf-header", "json", "create"]));
        let payload = message.payload.as_mut().unwrap();
        // Each new schema id costs a request, so the frame is damaged less often.
        let spared = if rng.u8(..50) == 0 { 0 } else { 5 };
        *payload = [&payload[..spared], &mutate(rng, &payload[spared..])].concat();
        for (_, id) in message.extra_mut().headers.iter_mut().filter(|_| spared == 0) {
            *id = BASE64_STANDARD.encode(mutate(rng, &BASE64_STANDARD.decode(&id).unwrap()));
        }
        message
    };
    run(3000, make, |message| {
        let Some(record) = decode(message.clone()) else { return false };
        serde_json::from_str::<serde::de::IgnoredAny>(&record).expect(&record);
        assert!(record.len() < 200 * message.size_bytes());
        true
    });
}

fn from_avro(value: Avro) -> Value {
    match value {
        Avro::Float(number) => float(number),
        Avro::Double(number) => float(number),
        Avro::Bytes(bytes) | Avro::Fixed(_, bytes) => BASE64_STANDARD.encode(bytes).into(),
        Avro::Union(_, value) => from_avro(*value),
        Avro::Array(items) => items.into_iter().map(from_avro).collect(),
        Avro::Map(members) => members.into_iter().map(|(name, value)| (name, from_avro(value))).collect(),
        Avro::Record(members) => members.into_iter().map(|(name, value)| (name, from_avro(value))).collect(),
        other => other.try_into().unwrap(),
    }
}

#[test]
fn avro_agrees_with_its_library() {
    const SCHEMA: &str = r#"{"type": "record", "name": "R", "fields": [
        {"name": "a", "type": ["null", "long", "string", "float", "double", "bytes", "boolean"]},
        {"name": "b", "type": [{"type": "enum", "name": "E", "symbols": ["X", "Y", "Z"]}, "int", {"type": "fixed", "name": "F", "size": 2}]},
        {"name": "c", "type": ["null", {"type": "array", "items": ["E", "R"]}, {"type": "map", "values": "long"}]}]}"#;
    apache_avro::util::max_allocation_bytes(1 << 16);
    let (api, schema) = (registry_of("AVRO", SCHEMA), apache_avro::Schema::parse_str(SCHEMA).unwrap());
    let (mut decode, reader) = (decoder(session("avro", &api)), GenericDatumReader::builder(&schema).build().unwrap());
    // As much of a stream of small numbers as the library reads is a datum.
    let make = |rng: &mut Rng| loop {
        let stream: Vec<u8> =
            (0..60).map(|_| pick(rng, &[0, 0, 0, 0, 1, 2, 2, 2, 4, 4, 6, 8, 10, 12, 0x7f, 0xff])).collect();
        let mut rest = &stream[..];
        if reader.read_value(&mut rest).is_ok() && !rest.is_empty() {
            break mutate(rng, &stream[..stream.len() - rest.len()]);
        }
    };
    run(5000, make, |datum| {
        let ours = decode(framed(datum)).map(|record| tree(&record));
        // The byte after the datum shows where the library stopped, which takes the end of the data for a null.
        let mut rest = &[datum, &[0][..]].concat()[..];
        let Some(expected) = reader.read_value(&mut rest).ok().filter(|_| rest.len() == 1).map(from_avro) else {
            return false;
        };
        assert_eq!(ours.as_ref().map(meaning), Some(meaning(&expected)));
        true
    });
}

fn varint(number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(number, &mut bytes);
    bytes
}

fn wire(rng: &mut Rng, message: &MessageDescriptor, depth: usize) -> Vec<u8> {
    let (fields, mut out) = (Vec::from_iter(message.fields()), Vec::new());
    for _ in 0..rng.usize(..=2 * depth) {
        let field = &fields[rng.usize(..fields.len())];
        let number = pick(rng, &[0, 1, 2, u64::MAX, 1 << 31, 1 << 32, 0x7ff8 << 48]);
        let number = number ^ (rng.u64(..) >> pick(rng, &[0, 60, 63]));
        let (mut value, mut kind) = match field.kind() {
            Kind::Message(inner) => (wire(rng, &inner, depth - 1), 2),
            Kind::String | Kind::Bytes => (pick(rng, &["", "a", "é\"\n"]).into(), 2),
            Kind::Double | Kind::Fixed64 | Kind::Sfixed64 => (number.to_le_bytes().into(), 1),
            Kind::Float | Kind::Fixed32 | Kind::Sfixed32 => (number.to_le_bytes()[..4].into(), 5),
            _ => (varint(number), 0),
        };
        if field.is_list() && kind != 2 && rng.bool() {
            (value, kind) = (value.repeat(rng.usize(..3)), 2);
        }
        out.extend(varint(u64::from(field.number()) << 3 | kind));
        out.extend(if kind == 2 { varint(value.len() as u64) } else { Vec::new() });
        out.extend(value);
    }
    out
}

fn from_proto(value: &Proto, kind: &Kind) -> Value {
    match value {
        Proto::Bool(value) => (*value).into(),
        Proto::I32(number) => (*number).into(),
        Proto::I64(number) => (*number).into(),
        Proto::U32(number) => (*number).into(),
        Proto::U64(number) => (*number).into(),
        Proto::F32(number) => float(number),
        Proto::F64(number) => float(number),
        Proto::String(text) => text.as_str().into(),
        Proto::Bytes(bytes) => BASE64_STANDARD.encode(bytes).into(),
        Proto::EnumNumber(number) => {
            kind.as_enum().unwrap().get_value(*number).map_or(json!(number), |it| it.name().into())
        }
        Proto::List(items) => items.iter().map(|item| from_proto(item, kind)).collect(),
        Proto::Map(entries) => {
            let kind = kind.as_message().unwrap().map_entry_value_field().kind();
            let name = |key: Value| key.as_str().map_or(key.to_string(), Into::into);
            entries
                .iter()
                .map(|(key, value)| (name(from_proto(&key.clone().into(), &kind)), from_proto(value, &kind)))
                .collect()
        }
        Proto::Message(message) => (kind.as_message().unwrap().fields())
            .filter(|field| !field.supports_presence() || message.has_field(field))
            .map(|field| (field.name().to_owned(), from_proto(&message.get_field(&field), &field.kind())))
            .collect(),
    }
}

#[test]
fn protobuf_agrees_with_its_library() {
    const SCHEMA: &str = "syntax = 'proto3'; enum E { X = 0; Y = 1; } message M {
        int32 a = 1; sint32 b = 2; uint32 c = 3; optional sint64 d = 4; bytes e = 5; M f = 6; repeated M g = 7;
        repeated E h = 8; repeated sfixed32 i = 9; repeated double j = 10; float k = 11; fixed64 l = 12;
        oneof choice { M m = 13; string n = 14; bool o = 15; } map<string, M> p = 16; map<int64, uint64> q = 17; }";
    let api = registry_of("PROTOBUF", SCHEMA);
    let mut decode = decoder(session("protobuf", &api));
    let describe = |file| {
        let mut pool = DescriptorPool::new();
        pool.add_file_descriptor_proto(file).unwrap();
        pool.get_message_by_name("M").unwrap()
    };
    let mut file = protox::file::File::from_source("m.proto", SCHEMA).unwrap().file_descriptor_proto().clone();
    let message = describe(file.clone());
    // The library takes any wire type for a map. It does check that of a list of entries.
    file.message_type[0].nested_type.iter_mut().for_each(|entry| entry.options = None);
    let strict = describe(file);
    let make = |rng: &mut Rng| {
        let valid = wire(rng, &message, 4);
        mutate(rng, &valid)
    };
    run(5000, make, |data| {
        let ours = decode(framed(&[&[0], &data[..]].concat())).map(|record| tree(&record));
        let read = |message: &MessageDescriptor| DynamicMessage::decode(message.clone(), &data[..]);
        let Ok(expected) = read(&strict).and_then(|_| read(&message)) else { return false };
        let expected = from_proto(&Proto::Message(expected), &Kind::Message(message.clone()));
        assert_eq!(ours.as_ref().map(meaning), Some(meaning(&expected)));
        true
    });
}

#[test]
fn a_debezium_event_gives_the_row_that_serde_json_finds() {
    let mut decode = decoder(debezium());
    let make = |rng: &mut Rng| {
        let (op, before, after) =
            (pick(rng, &["c", "u", "r", "d", "t"]), rounds::object(rng, 0), rounds::object(rng, 1));
        let event = format!(r#"{{"before":{before},"after":{after},"source":{{"op":1}},"op":"{op}"}}"#);
        let text = match rng.u8(..3) {
            0 => event,
            1 => format!(r#"{{"schema":{{"fields":[]}},"payload":{event}}}"#),
            _ => format!(r#" {{ "payload": {event}, "schema": null }} "#),
        };
        rounds::mutate_text(rng, &text)
    };
    run(5000, make, |text| {
        let ours = decode(plain(text.as_bytes()));
        let whole = match serde_json::from_str::<Value>(text) {
            Err(error) if error.to_string().contains("out of range") => return false,
            parsed => parsed.unwrap_or(json!({})),
        };
        let is_wrapped = whole.as_object().is_some_and(|it| it.len() == 2 && it.contains_key("schema"));
        let event = whole.get("payload").filter(|_| is_wrapped).unwrap_or(&whole);
        match event["op"].as_str() {
            Some("c" | "u" | "r") if event["after"].is_object() => {
                assert_eq!(tree(ours.as_ref().unwrap()), event["after"])
            }
            Some("c" | "u" | "r") if !event["after"].is_null() => {}
            Some("d") if event["before"].is_string() => {}
            Some("d") => assert_eq!(ours.as_deref(), Some("")),
            // Housekeeping is left as it was.
            Some("m") => assert_eq!(ours.as_ref(), Some(text)),
            _ => assert_eq!(ours.as_deref(), event.is_null().then_some("")),
        }
        ours.is_some()
    });
}

#[test]
fn a_decimal_keeps_its_value_and_its_neighbours() {
    let mut decode = decoder(debezium());
    let make = |rng: &mut Rng| {
        let unscaled: Vec<u8> = (0..rng.usize(..24)).map(|_| pick(rng, &[0, 0, 1, 10, 0x7f, 0x80, 0xff])).collect();
        let reach = pick(rng, &[3, 60, 1100, i32::MAX / 2]);
        (unscaled, rng.i32(-reach..reach), rounds::json(rng, 2))
    };
    run(2000, make, |(unscaled, scale, other)| {
        let fixed =
            json!({"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": scale.to_string()}});
        let fields = json!([{"field": "list", "items": fixed}, {"field": "any", "name": "io.debezium.data.VariableScaleDecimal"}]);
        let (schema, value) =
            (json!({"fields": [{"field": "after", "fields": fields}]}), BASE64_STANDARD.encode(unscaled));
        let after =
            format!(r#"{{"list":[null, "{value}"],"other":{other},"any":{{"scale":{scale},"value":"{value}"}}}}"#);
        let event = format!(r#"{{"schema":{schema},"payload":{{"op":"c","after":{after}}}}}"#);
        let record = decode(plain(event.as_bytes())).unwrap();
        serde_json::from_str::<serde::de::IgnoredAny>(&record).unwrap();
        let number = format!("{}e{}", BigInt::from_signed_bytes_be(unscaled), -scale);
        assert_eq!(digest(&record), digest(&format!(r#"{{"list":[null,{number}],"other":{other},"any":{number}}}"#)));
        assert_eq!(member(&record, "other"), Some(&**other));
        true
    });
}
