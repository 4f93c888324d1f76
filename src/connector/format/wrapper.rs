//! The `{"schema", "payload"}` wrapper that Kafka Connect's JSON converter puts around keys and values.

use std::rc::Rc;
use std::str::Utf8Error;

use sluicebox_actors::rules::json;

use super::Fault;
use super::connect::{Decimals, parse, valid};

const REMEMBERED_WRAPPERS: usize = 16;

#[derive(Default)]
pub struct Wrappers {
    /// The text before `payload`'s value, which is most of a wrapped message and repeats exactly, newest first.
    prefixes: Vec<(String, Option<Rc<Decimals>>)>,
}

impl Wrappers {
    /// The key as JSON, unless it is not JSON.
    pub fn key(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        Some(self.value(key).ok()?.unwrap_or_else(|| "null".into()).into())
    }

    /// The payload with its decimals as numbers, or all of a message that has no wrapper. `None` if that is null.
    pub fn value(&mut self, message: &[u8]) -> Result<Option<String>, Fault> {
        let unreadable = |cause: String| format!("not from Kafka Connect's JSON converter: {cause}");
        let (text, decimals) = self.unwrap(message).map_err(|error| unreadable(error.to_string()))?;
        match valid(text) {
            Ok("null") => Ok(None),
            Ok(json) => Decimals::rewrite(decimals.as_deref(), json).map(Some),
            // Programs also write the wrapper by hand, with libraries that write NaN.
            Err(fault) => match str::from_utf8(message).ok().and_then(|whole| json::repair(whole).ok()) {
                Some(repaired) if repaired.as_bytes() != message => self.value(repaired.as_bytes()),
                _ => Err(unreadable(fault)),
            },
        }
    }

    /// The payload and its decimals, or all of `message` if it has no wrapper.
    pub fn unwrap<'a>(&mut self, message: &'a [u8]) -> Result<(&'a str, Option<Rc<Decimals>>), Utf8Error> {
        let message = message.strip_prefix("\u{feff}".as_bytes()).unwrap_or(message);
        for (prefix, decimals) in &self.prefixes {
            let rest = message.strip_prefix(prefix.as_bytes());
            if let Some(payload) = rest.and_then(|rest| rest.trim_ascii_end().strip_suffix(b"}")) {
                return Ok((str::from_utf8(payload)?, decimals.clone()));
            }
        }
        let text = str::from_utf8(message)?;
        // Looking at the first name spares a bare event a second scan.
        let first = text.trim_ascii_start().trim_start_matches('{').trim_ascii_start();
        let mut members = Vec::new();
        let may_be_wrapped = (first.starts_with("\"schema\"") || first.starts_with("\"payload\""))
            && json::scan(text, |name, place| members.push((name, place))).is_ok();
        members.sort_by_key(|(name, _)| *name);
        let (true, [("\"payload\"", payload), ("\"schema\"", schema)]) = (may_be_wrapped, &members[..]) else {
            return Ok((text, None));
        };
        let decimals = parse(&text[schema.clone()]).ok().and_then(|it| Decimals::in_connect_schema(&it)).map(Rc::new);
        if schema.start < payload.start {
            self.prefixes.truncate(REMEMBERED_WRAPPERS - 1);
            self.prefixes.insert(0, (text[..payload.start].into(), decimals.clone()));
        }
        Ok((&text[payload.clone()], decimals))
    }
}
