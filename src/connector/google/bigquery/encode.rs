//! Spells a row's values as their columns need them. BigQuery reads a JSON number as a double, so digits go as text.

use std::collections::BTreeMap;

use chrono::{DateTime, SecondsFormat};
use serde::Deserialize;
use sluicebox_actors::rules::json::{children, members, unquote};

#[derive(Debug, Default, Deserialize)]
pub struct Schema {
    #[serde(default)]
    pub fields: Vec<Column>,
}

impl Schema {
    fn column(&self, name: &str) -> Option<&Column> {
        self.fields.iter().find(|column| column.name.eq_ignore_ascii_case(name))
    }

    /// `location` is as BigQuery's errors give it, such as `parts[0].n`.
    pub fn has(&self, location: &str) -> bool {
        let mut names = location.split('.').map(|part| part.split_once('[').map_or(part, |(name, _)| name));
        names.try_fold(self, |schema, name| Some(&schema.column(name)?.nested)).is_some()
    }
}

#[derive(Debug, Deserialize)]
pub struct Column {
    name: String,
    #[serde(rename = "type")]
    kind: Kind,
    mode: Option<String>,
    #[serde(flatten)]
    nested: Schema,
}

impl Column {
    fn is_repeated(&self) -> bool {
        self.mode.as_deref() == Some("REPEATED")
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Kind {
    #[serde(alias = "INT64")]
    Integer,
    #[serde(rename = "STRING", alias = "NUMERIC", alias = "BIGNUMERIC", alias = "DECIMAL", alias = "BIGDECIMAL")]
    Digits,
    Json,
    Timestamp,
    #[serde(alias = "STRUCT")]
    Record,
    #[serde(other)]
    Other,
}

/// A value that does not fit its column is passed on as it is, for BigQuery to give the reason.
#[derive(Default)]
pub struct Encoder {
    pub text: Vec<u8>,
    /// The schema may be out of date.
    pub met_unknown_column: bool,
}

impl Encoder {
    /// Adds nothing and returns false unless `json` is an object.
    pub fn object(&mut self, schema: &Schema, json: &str) -> bool {
        if !json.starts_with('{') {
            return false;
        }
        // Of two members with one name the last counts, as in the rules.
        let members: BTreeMap<_, _> = members(json).map(|(name, value)| (unquote(name), value)).collect();
        // A column that is left out gets its default, so null must be sent. Repeated and unknown columns refuse it.
        let takes_null = |name: &str| schema.column(name).is_some_and(|column| !column.is_repeated());
        let sent = members.iter().filter(|(name, value)| **value != "null" || takes_null(name));
        self.join(b"{}", sent, |this, (name, value)| {
            this.quote(name);
            this.text.push(b':');
            match schema.column(name) {
                Some(column) => this.column(column, value),
                None => {
                    this.met_unknown_column = true;
                    this.raw(value);
                }
            }
        });
        true
    }

    fn column(&mut self, column: &Column, json: &str) {
        if column.is_repeated() && json.starts_with('[') {
            self.join(b"[]", children(json), |this, item| this.value(column, item));
        } else if column.is_repeated() || json == "null" {
            self.raw(json);
        } else {
            self.value(column, json);
        }
    }

    fn value(&mut self, column: &Column, json: &str) {
        let is_number = json.starts_with(|first: char| first == '-' || first.is_ascii_digit());
        match column.kind {
            Kind::Integer if is_number => {
                let whole = json.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
                self.quote(whole.map_or(json, |(whole, _)| whole));
            }
            Kind::Digits if is_number => self.quote(json),
            Kind::Json => self.quote(json),
            // BigQuery refuses more than six decimals.
            Kind::Timestamp => match DateTime::parse_from_rfc3339(json.trim_matches('"')) {
                Ok(time) => self.quote(&time.to_utc().to_rfc3339_opts(SecondsFormat::Micros, true)),
                Err(_) => self.raw(json),
            },
            Kind::Record if self.object(&column.nested, json) => {}
            _ => self.raw(json),
        }
    }

    fn join<T>(&mut self, [open, close]: &[u8; 2], items: impl IntoIterator<Item = T>, add: impl Fn(&mut Self, T)) {
        self.text.push(*open);
        for (index, item) in items.into_iter().enumerate() {
            if index > 0 {
                self.text.push(b',');
            }
            add(self, item);
        }
        self.text.push(*close);
    }

    pub fn raw(&mut self, json: &str) {
        self.text.extend_from_slice(json.as_bytes());
    }

    pub fn quote(&mut self, text: &str) {
        serde_json::to_writer(&mut self.text, text).expect("a Vec takes every write");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(column: &str, value: &str) -> (String, bool) {
        let schema = serde_json::from_str(&format!(r#"{{"fields":[{{"name":"C",{column}}}]}}"#)).unwrap();
        let mut encoder = Encoder::default();
        assert!(encoder.object(&schema, &format!(r#"{{"c":{value},"absent":null}}"#)));
        let text = String::from_utf8(encoder.text).unwrap();
        (text.strip_prefix(r#"{"c":"#).unwrap().strip_suffix('}').unwrap().into(), encoder.met_unknown_column)
    }

    #[test]
    fn each_type_gets_its_exact_spelling() {
        for (kind, value, expected) in [
            ("INTEGER", "-9223372036854775807", r#""-9223372036854775807""#),
            ("INT64", "7.00", r#""7""#),
            ("INT64", "7.5", r#""7.5""#),
            ("INT64", "[1]", "[1]"),
            ("NUMERIC", "12345678901234567890.123456789", r#""12345678901234567890.123456789""#),
            ("STRING", "9007199254740993", r#""9007199254740993""#),
            ("STRING", r#""é\n""#, r#""é\n""#),
            ("JSON", r#"{"n":9007199254740993}"#, r#""{\"n\":9007199254740993}""#),
            ("JSON", r#""text""#, r#""\"text\"""#),
            ("TIMESTAMP", r#""2026-01-02T03:04:05.123456789+01:00""#, r#""2026-01-02T02:04:05.123456Z""#),
            ("TIMESTAMP", "1700000000.5", "1700000000.5"),
            ("FLOAT", "0.1", "0.1"),
            ("RECORD", "3", "3"),
        ] {
            assert_eq!(encode(&format!(r#""type":"{kind}""#), value), (expected.into(), false), "{kind} {value}");
        }
    }

    #[test]
    fn null_is_sent_so_that_no_default_takes_its_place() {
        for kind in ["STRING", "INT64", "JSON", "TIMESTAMP", "RECORD"] {
            assert_eq!(encode(&format!(r#""type":"{kind}""#), "null"), ("null".into(), false), "{kind}");
        }
        let column = r#""type":"RECORD","fields":[{"name":"n","type":"INT64","mode":"REQUIRED"}]"#;
        assert_eq!(encode(column, r#"{"n":null,"unknown":null}"#), (r#"{"n":null}"#.into(), false));
    }

    #[test]
    fn nested_and_repeated_columns_are_followed() {
        let column = r#""type":"RECORD","mode":"REPEATED","fields":[{"name":"n","type":"INT64","mode":"REPEATED"}]"#;
        assert_eq!(encode(column, r#"[{"n":[1,2]},{"n":null}]"#), (r#"[{"n":["1","2"]},{}]"#.into(), false));
        assert_eq!(encode(column, r#"[{"new":1}]"#), (r#"[{"new":1}]"#.into(), true));
    }
}
