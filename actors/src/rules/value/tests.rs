use super::*;

fn chunk() -> Value<'static> {
    Value::object(&[("vector", Value::Bytes(vec![0, 255].into())), ("text", Value::Text("a".into()))])
}

#[test]
fn bytes_survive_lists_objects_and_storage() {
    let stored = postcard::to_stdvec(&Value::list(vec![Value::json("1"), chunk()])).unwrap();
    let list: Value<'static> = postcard::from_bytes(&stored).unwrap();
    let second = list.elements().unwrap().nth(1).unwrap();
    assert_eq!(second.member("vector"), Some(Value::Bytes(vec![0, 255].into())));
    assert!(list.is_well_formed() && !Value::list(vec![Value::json("[1")]).is_well_formed());
    assert!(chunk().elements().is_none() && Value::json(r#""[1]""#).elements().is_none());
}

#[test]
fn a_list_has_the_text_and_digest_of_its_json() {
    let list = Value::list(vec![Value::json("{ \"a\": 1 }"), chunk(), Value::list(Vec::new())]);
    let json = r#"[{"a":1},{"vector":"AP8=","text":"a"},[]]"#;
    assert_eq!((list.to_json().as_str(), list.digest()), (json, json::digest(json)));
}

#[test]
fn the_stored_form_is_fixed() {
    let values = [Value::json("1"), Value::Text("a".into()), Value::Bytes(vec![7].into())];
    assert_eq!(postcard::to_stdvec(&values).unwrap(), b"\x00\x011\x01\x01a\x02\x01\x07");
}

#[test]
fn a_clone_shares_large_text() {
    let original = Value::Text("a".repeat(1000).into());
    assert_eq!(original.clone().as_str().unwrap().as_ptr(), original.as_str().unwrap().as_ptr());
}
