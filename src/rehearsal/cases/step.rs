//! One step of a case, as users write it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use sluicebox_actors::port::{DataType, HttpResponse, Message, Offset, Partition};
use sluicebox_actors::rules::request::{Encoding, Request};
use sluicebox_actors::rules::spec::{Invalid, RulesSpec, suggest};
use sluicebox_actors::rules::write::MAX_TTL;

use super::{json_or_text, stored, text_of};

/// Stands in for the outcome in a step in which no record ends, and some record waits.
pub const PENDING: &str = "pending";
const OUTCOMES: [&str; 8] = ["changed", "unchanged", "cleared", "filtered", "late", "dead", "superseded", PENDING];
const REQUEST_PARTS: [&str; 5] = ["method", "path", "headers", "body", "form"];

/// A record, a wait, or one after the other. What is left out of its expectations is not checked.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Step {
    /// A table, or the message's text.
    record: Option<Value>,
    tombstone: bool,
    key: Option<String>,
    headers: BTreeMap<String, String>,
    #[serde(with = "humantime_serde")]
    pub wait: Duration,
    /// By call, for all its requests: text, or anything else as JSON.
    answers: BTreeMap<String, Value>,
    /// By call. Default: 200.
    statuses: BTreeMap<String, u16>,
    /// By call, in place of those two: one for each request, in order.
    replies: BTreeMap<String, Vec<Reply>>,

    /// Of the records that end in this step, in any order.
    outcome: Option<OneOrMany<String>>,
    /// How many of the case's records have no outcome yet.
    pending: Option<u64>,
    /// A part of a dead record's cause.
    pub cause: Option<String>,
    calls: Option<BTreeSet<String>>,
    /// By call: some parts of its first request, or of each one.
    requests: BTreeMap<String, OneOrMany<Map<String, Value>>>,
    /// All that Redis holds afterwards.
    pub redis: Option<Map<String, Value>>,
    /// By stream or channel: all that was appended or published.
    notices: Option<BTreeMap<String, Vec<Value>>>,
    /// What the sinks get last: a table, JSON text, or `false` for nothing.
    output: Option<Value>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Reply {
    status: Option<u16>,
    body: Option<Value>,
}

#[derive(Clone, Deserialize, serde::Serialize)]
#[serde(untagged, expecting = "expected one, or a list of them")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

/// A single name as itself, and any other number as a sorted list.
pub fn one_or_many<T: Ord + Into<Value>>(mut names: Vec<T>) -> Value {
    names.sort();
    if names.len() == 1 { names.remove(0).into() } else { names.into() }
}

impl Step {
    pub fn validate(&self, rules: &RulesSpec) -> Result<(), Invalid> {
        if (self.record.is_some() && self.tombstone) || (!self.has_message() && self.wait.is_zero()) {
            return Err(Invalid::new(&[], "give either `record` or `tombstone = true`, or only a `wait`"));
        }
        if self.wait > MAX_TTL {
            return Err(Invalid::new(&["wait"], "must be at most 100 years"));
        }
        let known = |field, name: &String, valid: &[&str]| match valid.contains(&name.as_str()) {
            true => Ok(()),
            false => Err(Invalid::new(&[field], format!("unknown name `{name}`: {}", suggest(name, valid.to_vec())))),
        };
        let calls: Vec<&str> = rules.calls.keys().map(String::as_str).collect();
        self.outcomes().iter().try_for_each(|name| known("outcome", name, &OUTCOMES))?;
        self.answers.keys().try_for_each(|name| known("answers", name, &calls))?;
        self.statuses.keys().try_for_each(|name| known("statuses", name, &calls))?;
        self.replies.keys().try_for_each(|name| known("replies", name, &calls))?;
        self.calls.iter().flatten().try_for_each(|name| known("calls", name, &calls))?;
        self.requests.keys().try_for_each(|name| known("requests", name, &calls))?;
        let is_answered = |call: &&String| self.answers.contains_key(*call) || self.statuses.contains_key(*call);
        if let Some(call) = self.replies.keys().find(is_answered) {
            return Err(Invalid::new(&["replies", call], "this call is under `answers` or `statuses` too"));
        }
        let mut parts = self.requests.values().flat_map(OneOrMany::all).flat_map(Map::keys);
        parts.try_for_each(|name| known("requests", name, &REQUEST_PARTS))
    }

    fn outcomes(&self) -> Vec<String> {
        self.outcome.iter().flat_map(OneOrMany::all).map(|name| name.to_lowercase()).collect()
    }

    pub fn expects_death(&self) -> bool {
        self.cause.is_some() || self.outcomes().iter().any(|outcome| outcome == "dead")
    }

    pub fn has_message(&self) -> bool {
        self.record.is_some() || self.tombstone
    }

    /// It gets its timestamp when it is played.
    pub fn message(&self, offset: Offset) -> Message {
        let payload = self.record.as_ref().map(|record| text_of(record).into_bytes());
        let mut message = Message::new(Partition(0), offset, 0, self.key.as_deref().map(str::as_bytes), payload);
        message.extra_mut().headers = self.headers.clone().into_iter().collect();
        message
    }

    /// The answer to a call that has made `earlier` requests in this step, or why there is none.
    pub fn answer(&self, call: &str, earlier: usize) -> Result<HttpResponse, String> {
        let (status, body) = match (self.replies.get(call), self.statuses.get(call), self.answers.get(call)) {
            (Some(replies), ..) => {
                let too_few = || format!("call `{call}` made more requests than its {} `replies`", replies.len());
                let reply = replies.get(earlier).ok_or_else(too_few)?;
                (reply.status, reply.body.as_ref())
            }
            (None, None, None) => return Err(format!("call `{call}` was made, and the step has no answer for it")),
            (None, status, body) => (status.copied(), body),
        };
        Ok(HttpResponse {
            status: status.unwrap_or(200),
            is_json: body.is_some_and(|body| !body.is_string()),
            retry_after: None,
            body: body.map(text_of).unwrap_or_default().into(),
        })
    }

    /// `types` has the type of each name in Redis, which says how its expected value is read.
    pub fn expected(&self, types: &BTreeMap<String, DataType>) -> Map<String, Value> {
        let value = |(name, value): (&String, &Value)| (name.clone(), stored::expected(value, types.get(name)));
        let notices = |(name, all): (&String, &Vec<Value>)| {
            (name.clone(), all.iter().map(|notice| stored::notice(json_or_text(&text_of(notice)))).collect::<Value>())
        };
        let expectations = [
            ("outcome", self.outcome.is_some().then(|| one_or_many(self.outcomes()))),
            ("pending", self.pending.map(Value::from)),
            ("cause", self.cause.clone().map(Value::from)),
            ("calls", self.calls.as_ref().map(|calls| json!(calls))),
            ("requests", (!self.requests.is_empty()).then(|| json!(self.requests))),
            ("redis", self.redis.as_ref().map(|redis| redis.iter().map(value).collect())),
            ("notices", self.notices.as_ref().map(|all| all.iter().map(notices).collect())),
            ("output", self.output.as_ref().map(|output| json_or_text(&text_of(output)))),
        ];
        expectations.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }

    /// The parts of the requests that were `sent` which the step asks about. A request too many is shown whole.
    pub fn as_requested(&self, sent: &BTreeMap<String, Vec<Request>>) -> Value {
        let of_call = |(call, expected): (&String, &OneOrMany<Map<String, Value>>)| {
            let mut shown = sent.get(call).into_iter().flatten().enumerate().map(|(index, request)| {
                let mut parts = parts_of(request);
                parts.retain(|name, _| expected.all().get(index).is_none_or(|asked| asked.contains_key(name)));
                Value::from(parts)
            });
            let shown = match expected {
                OneOrMany::One(_) => shown.next().unwrap_or_default(),
                OneOrMany::Many(_) => shown.collect(),
            };
            (call.clone(), shown)
        };
        self.requests.iter().map(of_call).collect()
    }
}

fn parts_of(request: &Request) -> Map<String, Value> {
    let body = request.body.as_deref();
    let form = body.filter(|_| request.encoding == Encoding::Form);
    let parts = [
        request.method.into(),
        request.target.as_str().into(),
        request.headers.iter().cloned().collect(),
        body.map(|body| json_or_text(&String::from_utf8_lossy(body))).into(),
        form.map(|form| url::form_urlencoded::parse(form).into_owned().collect::<Value>()).into(),
    ];
    REQUEST_PARTS.into_iter().map(String::from).zip(parts).collect()
}
