use super::*;
use crate::rules::message::Message;

fn eval(source: &str, record: &str) -> Result<String, String> {
    let mut compiler = Compiler { call_names: vec!["place".into()], ..Compiler::default() };
    let roots = [Root::Record, Root::Previous, Root::Key, Root::Message, Root::Calls];
    let expr = compiler.compile(source, &roots)?;
    let mut message = Message::new(2, 40, 1_500_000, Some(b"m"), Some(record.into()));
    message.extra_mut().headers.push(("trace".into(), "abc".into()));
    let mut record = Record::bare(message);
    record.parse(&compiler.fields)?;
    let results = [Value::json(r#"{"lat": 1.50}"#)];
    let scope = Scope {
        record: Some(&record),
        key: Some("red"),
        call_names: &compiler.call_names,
        results: &results,
        ..Scope::default()
    };
    expr.eval(&scope).map(|value| value.to_json()).map_err(|error| error.to_string())
}

#[test]
fn expressions_give_what_cel_gives() {
    let record = r#"{"value": 3, "name": " Ann ", "tags": ["a", "b"], "a-b": {"c": null}, "price": 2.5}"#;
    for (source, expected) in [
        ("record.value + 1", "4"),
        ("record.value == 3 && key == 'red'", "true"),
        ("record.value == 3.0", "true"),
        ("record.value != '3'", "true"),
        ("record.value > 2 ? record.tags[1] : 'none'", r#""b""#),
        ("{'z': record.tags, 'a': [record['a-b'].c, 1.5]}", r#"{"z":["a","b"],"a":[null,1.5]}"#),
        ("record.name.trim().lowerAscii()", r#""ann""#),
        ("record.tags.map(key, key + '!').join('-')", r#""a!-b!""#),
        ("record.tags.filter(t, t != 'a').map(t, {t: size(t)})", r#"[{"b":1}]"#),
        ("record.tags.exists(t, math.abs(-1) == 1) && record.name.replace(' ', '') == 'Ann'", "true"),
        (
            "[has(record.nope), has(record.nope.deeper), has(previous.value), has(record['a-b'].c)]",
            "[false,false,false,true]",
        ),
        ("previous == null || previous.value < 1", "true"),
        ("record.nope == 1 || true", "true"),
        ("record.?nope.orValue('x')", r#""x""#),
        ("double(record.value) * record.price", "7.5"),
        ("type(record.value) == int && record.name.matches('^ A') && 'a' in record.tags", "true"),
        ("calls", r#"{"place":{"lat":1.50}}"#),
        ("[message.key, message.headers.trace, message.position.offset]", r#"["m","abc",40]"#),
        ("timestamp(message.timestamp) + duration('1s')", r#""1970-01-01T00:00:02.500Z""#),
        ("base64.encode(float32le([1, -2.0]))", r#""AACAPwAAAMA=""#),
    ] {
        assert_eq!(eval(source, record).as_deref(), Ok(expected), "{source}");
    }
}

#[test]
fn digits_pass_through_unaltered() {
    let record =
        r#"{"big": 123456789012345678901234567890, "near": 123456789012345678901234567891, "list": [1.10, 1e2]}"#;
    for (source, expected) in [
        ("{'n': record.big}", r#"{"n":123456789012345678901234567890}"#),
        ("record.list.map(n, [n, record.big])[0]", "[1.10,123456789012345678901234567890]"),
        ("record.big == record.near || false", "false"),
    ] {
        assert_eq!(eval(source, record).as_deref(), Ok(expected), "{source}");
    }
    assert!(eval("[record.big, record.near].map(n, n)", record).unwrap_err().contains("too long"));
}

#[test]
fn errors_name_the_cause() {
    for (source, expected) in [
        ("record.a.b + 1", "the field `record.a.b` is missing"),
        ("recrod.value", "did you mean `record`?"),
        ("calls.plcae", "did you mean `place`?"),
        ("message.header", "did you mean `headers`?"),
        ("response.body", "`response` is not a variable here"),
        ("record.value.frobnicate()", "there is no function `frobnicate`"),
        ("record.value +", "not a CEL expression"),
        ("record.value * 1.5", "write `double(...)`"),
        ("record.value ? 1 : 2", "expected true or false, and got a number"),
        ("1.0 / 0.0", "has no JSON form"),
    ] {
        let error = eval(source, r#"{"value": 3}"#).unwrap_err();
        assert!(error.contains(expected), "{source}: {error}");
    }
}

#[test]
fn size_and_cost_are_bounded() {
    let ten = "[0,1,2,3,4,5,6,7,8,9]";
    for (source, expected) in [
        (format!("['abc']{}", ".map(x, x + x + x + x)".repeat(30)), "too much data"),
        (format!("[1]{}", ".map(x, [x, x, x, x, x, x, x, x])".repeat(20)), "too much data"),
        (format!("'abc'{}", ".replace('', 'abcdefghijklmnop')".repeat(30)), "too much data"),
        (format!("{}true{}", format!("{ten}.all(x, ").repeat(7), ")".repeat(7)), "iteration budget"),
        (format!("1{}", "+1".repeat(5000)), "expression"),
        (format!("{}1{}", "[".repeat(5000), "]".repeat(5000)), "expression"),
        ("1".repeat(20_000), "longer than"),
    ] {
        let error = eval(&source, "{}").unwrap_err();
        assert!(error.contains(expected), "{:.60}: {error}", source);
    }
}

#[test]
fn bytes_stay_bytes_inside_results_and_items() {
    let mut compiler = Compiler { call_names: vec!["embed".into()], ..Compiler::default() };
    let mut compile = |source| compiler.compile(source, &[Root::Calls, Root::Item, Root::Index]).unwrap();
    let one = Value::Bytes(1f32.to_le_bytes().to_vec().into());
    for source in ["[[1]].map(e, {'vector': float32le(e)})", "[{'text': 'a', 'vector': float32le([1])}]"] {
        let results = [compile(source).eval(&Scope::default()).unwrap().into_owned()];
        let (item, call_names) = (results[0].element(0).unwrap(), ["embed".into()]);
        let scope = Scope { results: &results, call_names: &call_names, item: Some((0, &item)), ..Scope::default() };
        for source in [
            "item.vector",
            "calls.embed[0].vector",
            "calls.embed[index].vector",
            "calls.embed.map(item, item.vector)[0]",
            "[calls].map(index, index.embed[0].vector)[0]",
        ] {
            assert_eq!(compile(source).eval(&scope).as_ref(), Ok(&one), "{source}");
        }
    }
}

#[test]
fn item_and_index_exist_only_where_they_are_offered() {
    assert!(eval("item", "{}").unwrap_err().contains("`item` is not a variable here"));
    assert_eq!(eval("[1].map(item, [2].map(index, item + index))", "{}").as_deref(), Ok("[[3]]"));
}
