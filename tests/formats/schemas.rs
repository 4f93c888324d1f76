//! Schemas that registries accept and that a strict reading of the specifications would refuse.

use super::*;

async fn read(kind: &str, schema: &str, data: &[u8]) -> Result<String, String> {
    let api = registry_of(kind, schema);
    decode(&mut session("avro", &api), framed(data)).await.map(|(_, record)| record)
}

fn avro_record(name: &str, namespace: Value, fields: &[(&str, Value)]) -> Value {
    let fields: Vec<_> = fields.iter().map(|(name, kind)| json!({"name": name, "type": kind})).collect();
    json!({"type": "record", "name": name, "namespace": namespace, "fields": fields})
}

#[actix::test]
async fn avro_names_may_hold_anything() {
    let status = json!({"type": "enum", "name": "état", "symbols": ["in-stock", "1"]});
    let plain = avro_record("Plain", json!(""), &[("n", json!("int"))]);
    let fields = [("a-b", status), ("größe", json!("état")), ("p", plain), ("$ \"q\"", json!({"type": "Plain"}))];
    for namespace in [json!("my-server.public.1t"), json!(""), json!(null)] {
        let schema = avro_record("order-line", namespace, &fields).to_string();
        let expected = r#"{"a-b":"in-stock","größe":"1","p":{"n":1},"$ \"q\"":{"n":2}}"#;
        assert_eq!(read("AVRO", &schema, &[0, 2, 2, 4]).await.as_deref(), Ok(expected));
    }
    let fault = read("AVRO", &avro_record("R", json!("x"), &[("a", json!("Lost"))]).to_string(), &[]).await;
    assert!(fault.unwrap_err().contains("the type `x.Lost`"));
}

#[actix::test]
async fn an_avro_decimal_may_have_any_scale() {
    let connect = "org.apache.kafka.connect.data.Decimal";
    for (schema, expected) in [
        (json!({"type": "bytes", "logicalType": "decimal", "precision": 64, "scale": -2}), "100"),
        (json!({"type": "bytes", "logicalType": "decimal", "precision": 2, "scale": 5}), "0.00001"),
        (json!({"type": "bytes", "logicalType": "decimal", "scale": 2}), "0.01"),
        (json!({"type": "bytes", "connect.name": connect, "connect.parameters": {"scale": "-1"}}), "10"),
        (json!({"type": "fixed", "name": "F", "size": 2, "logicalType": "decimal", "scale": -1}), "5130"),
        (json!({"type": "fixed", "name": "F", "size": 2, "logicalType": "uuid"}), r#""AgE=""#),
    ] {
        assert_eq!(read("AVRO", &schema.to_string(), &[2, 1]).await.as_deref(), Ok(expected), "{schema}");
    }
}

#[actix::test]
async fn an_edition_says_which_fields_are_absent_when_unset() {
    const BODY: &str = "
        message M {
            reserved old; extensions 100 to 200;
            int32 plain = 1;
            int32 explicit = 2 [features.field_presence = EXPLICIT, default = 5];
            int32 implicit = 3 [features = { field_presence: IMPLICIT }];
            repeated E list = 4 [features.repeated_field_encoding = EXPANDED];
            map<string, int32> map = 5;
            oneof choice { string text = 6; }
            .M child = 7 [features.message_encoding = DELIMITED];
        }
        local enum E { option features.enum_type = CLOSED; ONE = 1; }";
    // `list`, and an empty `child` between two tags.
    let data = [0, 0x20, 1, 0x3b, 0x3c];
    for (header, unset) in [
        ("edition = '2023';", r#""implicit":0"#),
        ("// é\nedition = \"2024\"; option features.field_presence = IMPLICIT;", r#""plain":0,"implicit":0"#),
    ] {
        let expected = format!(r#"{{{unset},"list":["ONE"],"map":{{}},"child":{{{unset},"list":[],"map":{{}}}}}}"#);
        assert_eq!(read("PROTOBUF", &format!("{header}{BODY}"), &data).await, Ok(expected));
    }
    let api = Api::start(registry);
    let (_, record) = decode(&mut session("protobuf", &api), message("edition")).await.unwrap();
    assert_eq!(record, r#"{"set":0,"implicit":0,"child":{"unset":1,"implicit":0}}"#);
}

#[actix::test]
async fn protobuf_needs_no_file_for_an_option_or_for_a_common_type() {
    let types = "calendar_period color date datetime dayofweek decimal expr fraction interval latlng localized_text money \
        month phone_number postal_address quaternion timeofday";
    let imports: String = types.split(' ').map(|name| format!("import 'google/type/{name}.proto';")).collect();
    let schema = format!(
        "syntax = 'proto3'; {imports} import 'confluent/types/decimal.proto'; import 'confluent/type/variant.proto';
        message M {{
            int32 n = 1 [(confluent.field_meta) = {{ params: [{{ key: 'connect.type', value: 'int16' }}] }}];
            google.type.Month month = 2; google.type.DateTime at = 3; confluent.type.Decimal price = 4;
        }}"
    );
    assert_eq!(read("PROTOBUF", &schema, &[0, 8, 1, 16, 5]).await.as_deref(), Ok(r#"{"n":1,"month":"MAY"}"#));
}

#[actix::test]
async fn a_dead_letter_is_decoded_as_soon_as_its_schema_is_there() {
    let api = Api::start(|_| Answer { status: 404, ..Answer::json(json!({"error_code": 40403})) });
    let (mut session, mut letter) = (session("avro", &api), message("avro-header"));
    session.decode(&mut letter).await;
    assert!(letter.extra_mut().fault.is_some());
    api.answer(registry);
    // The second never met a decoder: it died before the registry was configured.
    for letter in [letter, message("avro")] {
        let mut once = session.decode_again(letter).await;
        assert_eq!((once.extra_mut().fault.take(), once.payload.as_deref()), (None, Some(AVRO_ORDER.as_bytes())));
        assert_eq!(session.decode_again(once.clone()).await, once);
    }
}

#[actix::test]
async fn ciphertext_is_no_data_unless_asked_for() {
    let read = async |kind: &str, rule: Value, keep_ciphertext: bool| {
        let reply = json!({"schema": "\"string\"", "ruleSet": {kind: [rule]}});
        let api = Api::start(move |_| Answer::json(reply.clone()));
        let settings = settings("avro", json!({"url": api.url, "keep_ciphertext": keep_ciphertext}));
        let mut session = Decoder::new(&settings, Blockers::default()).unwrap().unwrap().session();
        decode(&mut session, framed(b"\x02x")).await.map(|(_, record)| record)
    };
    for (kind, name) in [("domainRules", "ENCRYPT"), ("encodingRules", "ENCRYPT_PAYLOAD")] {
        assert!(read(kind, json!({"type": name}), false).await.unwrap_err().contains("`keep_ciphertext = true`"));
    }
    for (rule, keep) in [
        (json!({"type": "ENCRYPT"}), true),
        (json!({"type": "ENCRYPT", "disabled": true}), false),
        (json!({"type": "CEL"}), false),
    ] {
        assert_eq!(read("domainRules", rule, keep).await.as_deref(), Ok("\"x\""));
    }
}

#[test]
fn a_schema_and_its_references_come_from_the_context_of_the_topics_subject() {
    let api = Api::start(|_| Answer::status(503));
    let colors = pipeline("avro", &api.url, "message.position.offset");
    let subject = format!("{}-value", colors.topic.name);
    api.answer(move |call| {
        let record = |name, field| avro_record(name, json!(null), &[(field, json!("int"))]).to_string();
        let references = json!([{"name": "R", "subject": "shared", "version": 1}]);
        Answer::json(match (&*call.path, call.query.get("subject").map(|asked| *asked == subject)) {
            ("/schemas/ids/1", Some(true)) => {
                json!({"schema": "\"R\"", "subject": format!(":.eu:{subject}"), "references": references})
            }
            ("/subjects/%3A.eu%3Ashared/versions/1", _) => json!({"schema": record("R", "eu")}),
            ("/schemas/ids/2", Some(_)) => return Answer::status(403),
            _ => json!({"schema": record("R", "default")}),
        })
    });
    for id in [1, 2] {
        publish(&colors, &Sample { key: None, value: vec![0, 0, 0, 0, id, 2], headers: Vec::new() });
    }
    let _sluicebox = colors.start();
    let rows = || [0, 1].map(|offset| colors.redis.get(&format!("row:{offset}")).unwrap_or_default());
    eventually_eq(rows, [r#"{"eu":1}"#, r#"{"default":1}"#]);
}
