use super::*;
use crate::fuzz::{self, Rng};
use crate::rules::message::{Offset, Partition};

fn parse(payload: &[u8]) -> Result<String, String> {
    let mut record = Record::bare(Message::new(Partition(0), Offset(0), 0, None, Some(payload.into())));
    let outcome = record.parse(&Fields::default()).map(|()| record.json().unwrap().to_owned());
    assert!(outcome.is_ok() || (record.json().is_none() && record.message.payload.as_deref() == Some(payload)));
    outcome
}

#[test]
fn what_python_and_javascript_write_is_read() {
    for (written, read) in [
        (r#"{"t": NaN, "u": [Infinity, -Infinity, -1]}"#, r#"{"t": "NaN", "u": ["Infinity", "-Infinity", -1]}"#),
        ("\u{feff} {\"NaN\": \"a \\\" NaN\", \"t\":NaN}\r\n", r#"{"NaN": "a \" NaN", "t":"NaN"}"#),
        (
            r#"{"cut": "\ud83d\ud83d\ude00 \ude00 \\ud83d \ud83d"}"#,
            r#"{"cut": "\ufffd\ud83d\ude00 \ufffd \\ud83d \ufffd"}"#,
        ),
    ] {
        assert_eq!(parse(written.as_bytes()).as_deref(), Ok(read));
    }
}

#[test]
fn an_error_names_the_likely_format_and_the_way_out() {
    let cases: [(&[u8], &str); 14] = [
        (br#"[{"id": 1}, {"id": 2}]"#, "a list, not a JSON object: send each element as a message"),
        (b"{\"id\":3}\n{\"id\":4}\n", "at byte 9: it holds several JSON values"),
        (b"\x1f\x8b\x08\0\0", "compressed with gzip"),
        (b"\0\0\0\0\x07{\"id\":1}", "schema id 7, so set `schema_registry`"),
        (b"\0\0\0\x01\xff\x02", "schema id 511"),
        (br#""{\"id\":1}""#, "encoded twice"),
        (b"", "empty: to delete a key, send a tombstone"),
        (b"null", "null, not a JSON object: to delete a key, send a tombstone"),
        (b"hello", "`format = \"text\"`"),
        (b"{'a': 1}", "json.dumps"),
        (b"\xff\xfe{\0}\0", "UTF-16"),
        (b"{\"a\": \"\xe9\"}", "another encoding"),
        (br#"{"a":NaN,"b":oops}"#, "at byte 13"),
        (b"{NaN: 1}", "at byte 1"),
    ];
    for (payload, expected) in cases {
        let error = parse(payload).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_damaged_payload_is_refused_or_becomes_json() {
    let make = |rng: &mut Rng| {
        let written = fuzz::object(rng, 2).replace("null", "NaN").replace("-2", "-Infinity");
        fuzz::mutate(rng, written.as_bytes())
    };
    fuzz::run(5000, make, |payload| {
        parse(payload).inspect(|json| assert_eq!(json::scan(json, |_, _| ()), Ok(&**json))).is_ok()
    });
}
