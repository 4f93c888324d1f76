//! Each function and correction, both on constants and inside a loop, where the interpreter runs it.

use super::eval;

/// Each source is also tried with `record` as a loop's variable.
fn both_ways(source: &str, record: &str) -> [Result<String, String>; 2] {
    [eval(source, record), eval(&format!("[record].map(record, {source})[0]"), record)]
}

fn check(record: &str, cases: &[(&str, &str)]) {
    for (source, expected) in cases {
        assert_eq!(both_ways(source, record), [Ok(expected.to_string()), Ok(expected.to_string())], "{source}");
    }
}

fn check_true(sources: &[&str]) {
    sources.iter().for_each(|source| check("{}", &[(source, "true")]));
}

#[test]
fn loops_visit_a_map_in_the_order_of_its_keys() {
    check(
        r#"{"tags": {"h": true, "g": true, "f": false, "e": true, "d": true, "c": true, "b": true, "a": true}}"#,
        &[
            ("record.tags.filter(k, record.tags[k]).join()", r#""abcdegh""#),
            ("{5: 0, 3: 0, 9: 0, 1: 0, 10: 0, 7: 0}.map(k, k)", "[1,3,5,7,9,10]"),
            ("json.decode(json.encode(record.tags)).map(k, k).join()", r#""abcdefgh""#),
            ("'%s'.format([{'c': 1, 'a': 2, 'b': 3, 'd': 4}])", r#""{a: 2, b: 3, c: 1, d: 4}""#),
        ],
    );
}

#[test]
fn times_follow_the_specification() {
    check(
        r#"{"t": "2024-01-01T01:15:00+02:30"}"#,
        &[
            ("cel.bind(t, timestamp(record.t), [t.getFullYear(), t.getMonth(), t.getDate()])", "[2023,11,31]"),
            ("cel.bind(t, timestamp(record.t), [t.getDayOfYear(), t.getDayOfMonth(), t.getDayOfWeek()])", "[364,30,0]"),
            ("cel.bind(t, timestamp(record.t), [t.getHours(), t.getMinutes(), t.getHours('Asia/Tokyo')])", "[22,45,7]"),
            ("[duration('1h30m').getMinutes(), duration('-1.5h'), duration('+0')]", r#"[90,"-5400s","0s"]"#),
            ("duration('1000µs') == duration('1ms')", "true"),
            ("type(timestamp(record.t)) == google.protobuf.Timestamp", "true"),
        ],
    );
    for text in ["1h 30m", "1h30", "1day", "1d", "1h-30m", ""] {
        assert!(eval(&format!("duration('{text}')"), "{}").unwrap_err().contains("write it like `1h30m`"), "{text}");
    }
}

#[test]
fn patterns_are_those_of_re2() {
    for (pattern, matching, other) in [
        (r"^\d+$", "12", "١٢"),
        (r"^[\d.]+$", "1.2", "١.٢"),
        (r"^[^\D]\D$", "1١", "١1"),
        (r"^[\w-.]+\W$", "a-b.é", "éé"),
        (r"^\s\S$", " \u{a0}", "\u{a0}a"),
        (r"\bb", "éb", "ab"),
        (r"a\B", "ab", "aé"),
        (r"^\pL\p{Greek}\p{^Greek}\x{e9}\101$", "éαaéA", "éaaéA"),
        (r"^\Qa.b\E{2}$", "a.bb", "axbb"),
        (r"^{a}x{,2}\<$", "{a}x{,2}<", "{a}x<"),
        (r"^[[a&&b~~][]][[:upper:]][+--]$", "&]A,", "c]A,"),
        (r"^\\d$", r"\d", "1"),
    ] {
        let record = serde_json::json!({"pattern": pattern, "yes": matching, "no": other}).to_string();
        let constant = format!("[record.yes.matches(r'{pattern}'), matches(record.no, r'{pattern}')]");
        let computed = "[record.yes.matches(record.pattern), matches(record.no, record.pattern)]";
        check(&record, &[(&constant, "[true,false]"), (computed, "[true,false]")]);
    }
    // A constant pattern is compiled with the rules, though no record reaches it.
    for source in [r"false && key.matches('(')", r"false && regex.extract(key, r'(a)\1').hasValue()"] {
        assert!(eval(source, "{}").unwrap_err().contains("is not a regular expression"), "{source}");
    }
}

#[test]
fn the_extensions_work() {
    check_true(&[
        "math.least(3, 1.5, 2u) == 1.5 && math.greatest([1, 7]) == 7 && math.greatest(1, 2) == 2",
        "optional.of(2).optMap(n, n * 2).value() == 4 && !record.?a.optMap(n, n.b).hasValue()",
        "!optional.of(0).optFlatMap(n, optional.ofNonZeroValue(n)).hasValue()",
        "optional.of(1).orValue(record.absent) == 1 && optional.of(1).or(optional.of(1 / 0)).value() == 1",
        "record.?a.or(record.?b).orValue(1 + 1) == 2 && type(record.?a) == optional_type",
        "[1, 2].first().value() == 1 && [1, 2].last().value() == 2 && ![].last().hasValue()",
        "[{'a': null}, {}, {'a': {'b': 1}}].map(x, has(x.a.b)) == [false, false, true]",
        "cel.bind(key, 2, cel.bind(key, key * key, key + 1)) == 5 && key == 'red'",
        "[3, 1, 2].sort().reverse().slice(0, 2) == [3, 2] && [[1], [[2]]].flatten() == [1, [2]]",
        "[1, 1.0, 1u, 'a', [0], [-0.0], {'a': 1}, {'a': 1.0}].distinct() == [1, 'a', [0], {'a': 1}]",
        "lists.range(3).sortBy(n, -n) == [2, 1, 0] && size(lists.range(100000).distinct()) == 100000",
        r"regex.replace('a1 b2', r'(\w)(\d)', r'\2\\$1\0') == r'1\$1a1 2\$1b2'",
        "regex.replace('aaa', 'a', 'b', 2) == 'bba' && regex.replace('aaa', 'a', 'b', -1) == 'bbb'",
        r"regex.extract('id: 42', r'id: (\d+)').value() == '42' && !regex.extract('a', r'\d').hasValue()",
        r"regex.extractAll('1 22', r'\d+') == ['1', '22'] && regex.extractAll('a1 a', r'a(\d?)') == ['1']",
        "sha256('abc') == 'ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad'",
        "sha256(b'abc') == sha256('abc') && chunks('aa bb', 3) == ['aa ', 'bb']",
        "['a', 'b'].join('-').replace('-', '+', 1) == 'a+b'",
    ]);
}

#[test]
fn json_in_text_is_read_and_written_with_its_digits() {
    check(
        r#"{"text": " {\"z\": [1.10], \"id\": 123456789012345678901234567890} ", "none": null}"#,
        &[
            ("json.decode(record.text).id", "123456789012345678901234567890"),
            ("json.decode(bytes(record.text)).z[0]", "1.10"),
            ("[has(json.decode(record.text).z), has(json.decode(record.text).y.x)]", "[true,false]"),
            ("json.encode(json.decode(record.text))", r#""{\"id\":123456789012345678901234567890,\"z\":[1.10]}""#),
            ("json.encode([b'a', 'é', null])", r#""[\"YQ==\",\"é\",null]""#),
            ("[json.valid(record.text), json.valid('{'), json.valid(record.none)]", "[true,false,false]"),
        ],
    );
}

#[test]
fn the_examples_of_the_manual_hold() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/expressions.md")).unwrap();
    let rows = manual.split_once("## Functions").unwrap().1.lines().filter(|line| line.starts_with("| `"));
    let examples: Vec<_> = rows.filter_map(|row| row.split('|').nth(2)?.trim().split_once("` is `")).collect();
    assert!(examples.len() > 50);
    for (source, expected) in examples {
        let (source, expected) = (source.trim_matches('`'), expected.trim_matches('`'));
        assert_eq!(eval(source, "{}"), Ok(eval(expected, "{}").unwrap()), "{source}");
    }
}
