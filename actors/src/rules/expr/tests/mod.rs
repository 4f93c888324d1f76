mod library;

use super::*;
use crate::rules::message::{Message, Offset, Partition};

fn eval(source: &str, record: &str) -> Result<String, String> {
    let mut compiler = Compiler { call_names: vec!["place".into()], ..Compiler::default() };
    let roots = [Root::Record, Root::Previous, Root::Key, Root::Message, Root::Calls];
    let expr = compiler.compile(source, &roots)?;
    let mut message = Message::new(Partition(2), Offset(40), 1_500_000, Some(b"m"), Some(record.into()));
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
fn errors_name_the_field_its_type_and_the_way_out() {
    let record = r#"{"price": null, "attrs": "{\"colour\": 1}", "count": "7", "n": 1, "list": [1], "a-b": {}}"#;
    for (source, expected) in [
        ("record.price > 1.0", "`record.price` is null; guard it with `record.price != null`"),
        ("record.price * 2.0", "`*` does not take null and double: `record.price` is null; guard it"),
        ("record.price.trim()", "`trim` does not take null: `record.price` is null"),
        ("record.price.map(x, x)", "a loop does not take null: `record.price` is null"),
        ("record.price.cents", "`record.price.cents` is missing: `record.price` is null"),
        ("record.attrs.colour", "is a string; if it holds JSON, write `json.decode(record.attrs).colour`"),
        ("record.attrs.all(k, true)", "`record.attrs` is a string; to read the JSON in it, write `json.decode("),
        ("message.key.id", "`message.key` is a string; if it holds JSON, write `json.decode(message.key).id`"),
        ("record.count > 5", "`record.count` is a string; for the number in it, write `double(record.count)`"),
        ("'id:' + record.n", "`record.n` is a number; for its text, write `string(record.n)`"),
        ("record.list[1]", "`record.list` is too short"),
        ("record['a-b'][key]", "the field `record['a-b'].red` is missing"),
        ("json.decode(record.attrs).color", "the field `json.decode(record.attrs).color` is missing"),
        ("json.decode(key)", "`json.decode(key)`: the text is not valid JSON, at byte 0"),
        ("float32le(record.price)", "`float32le` takes a list of numbers: `record.price` is null"),
        ("chunks(key, 5, 5)", "the overlap from 0 to below the size"),
        ("key.chunks(5)", "`chunks` takes a string, a size"),
        ("json.parse(key)", "there is no function `json.parse`"),
        ("[{1: 0, '1': 0}].map(m, m)", "two keys of a map are both `1`"),
    ] {
        let error = eval(source, record).unwrap_err();
        assert!(error.contains(expected), "{source}: {error}");
    }
}

#[test]
fn stored_digests_see_each_path_once_and_in_order() {
    let source = "record.a > 1 && record.b[record.c].trim() == json.decode(record.d).e ? has(record.f.g) : record.a";
    let reads = Compiler::default().compile(source, &[Root::Record]).unwrap().reads;
    let reads: Vec<_> = reads.iter().map(Path::to_string).collect();
    assert_eq!(reads, ["record.a", "record.b", "record.c", "record.d", "record.f.g", "record.a"]);
}

#[test]
fn common_forms_need_no_interpreter() {
    for source in [
        "{'text': item, 'vector': float32le(response.body.data[0].embedding)}",
        "record.a > 1.5 && !(record.b in ['x', 'y']) || size(record.c) == 0",
        "record.a + ' ' + record.b",
        "chunks(record.title + '\\n' + record.body, 1000, 100)",
        "json.decode(response.body.choices[0].message.content).label",
        "record.a.matches('^a') && record.list[index].startsWith(key)",
    ] {
        let roots = [Root::Record, Root::Key, Root::Response, Root::Item, Root::Index];
        let expr = Compiler::default().compile(source, &roots).unwrap();
        assert!(!format!("{expr:?}").contains("Interpreted"), "{source}");
    }
}

#[test]
fn the_longest_chains_fit_the_stack() {
    for (start, link, end) in [
        ("key", " + 'a'", ""),
        ("record.n", " + 1", ""),
        ("record.?n", ".or(record.?n)", ".value()"),
        ("[key].map(s, s", ".replace('x', s)", ")"),
        ("[1]", ".map(x, x)", ""),
    ] {
        let source = format!("{start}{}{end}", link.repeat(90));
        assert_eq!(eval(&source, r#"{"n": 1}"#).err(), None, "{link}");
    }
}

#[test]
fn a_missing_field_is_the_cause_if_the_other_side_does_not_decide() {
    assert_eq!(eval("record.a && record.b", r#"{"b": null}"#).unwrap_err(), "the field `record.a` is missing");
}

#[test]
fn one_step_cannot_outgrow_the_budget() {
    let record = format!(r#"{{"s": "{}"}}"#, "a".repeat(200_000));
    for source in [
        "record.s.replace('a', record.s)".into(),
        "record.s.split('').join(record.s)".into(),
        "regex.replace(record.s, 'a', record.s)".into(),
        "chunks(record.s, 100000, 99000).size() + chunks(record.s, 100000, 99999).size()".into(),
        "lists.range(100).map(n, size(lists.range(1000000)))".into(),
        format!("size([{}])", "record.s,".repeat(400)),
        format!("{}'\"'{}", "json.encode(".repeat(30), ")".repeat(30)),
        format!("cel.bind(s, record.s, {}s{})", "cel.bind(s, s + s, ".repeat(20), ")".repeat(20)),
    ] {
        let source: String = source;
        assert!(eval(&source, &record).is_err_and(|error| error.contains("too much data")), "{source:.60}");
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
