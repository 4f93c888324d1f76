//! The user's own cases: records in, answers given, and what is expected of each record.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{Batch, DataType, HttpResponse, Message, Offset, Source};
use sluicebox_actors::rules::request::Request;
use sluicebox_actors::rules::spec::{Invalid, RulesSpec, suggest};

use super::stand_ins::{Answerer, Script};
use super::{Rehearsal, Tap};
use crate::config::Config;
use crate::config::document::within;
use crate::connector::format::decoded;
use crate::connector::wire;
use crate::watch::{finished, outcome_since, until};

const OUTCOMES: [&str; 5] = ["changed", "unchanged", "cleared", "filtered", "dead"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cases {
    pub cases: Vec<Case>,
}

/// Starts from an empty Redis.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub name: String,
    pub steps: Vec<Step>,
}

/// One record. What is left out of its expectations is not checked.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Step {
    /// A table, or the message's text.
    record: Option<Value>,
    tombstone: bool,
    key: Option<String>,
    headers: BTreeMap<String, String>,
    /// By call: text, or anything else as JSON.
    answers: BTreeMap<String, Value>,
    /// By call. Default: 200.
    statuses: BTreeMap<String, u16>,

    #[serde(deserialize_with = "lower_case")]
    outcome: Option<String>,
    /// A part of a dead record's cause.
    cause: Option<String>,
    calls: Option<BTreeSet<String>>,
    /// By call: any of `method`, `path` and `body`.
    requests: BTreeMap<String, Map<String, Value>>,
    /// All that Redis holds afterwards.
    redis: Option<Map<String, Value>>,
    /// What the sinks get: a table, JSON text, or `false` for nothing.
    output: Option<Value>,
}

fn lower_case<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Ok(Some(String::deserialize(input)?.to_lowercase()))
}

/// The first step of a case that did not go as expected.
pub struct Mismatch {
    pub step: usize,
    pub expected: Value,
    pub actual: Value,
}

impl Cases {
    /// Refuses what could pass without checking anything.
    pub fn validate(&self, rules: &RulesSpec) -> Result<(), Invalid> {
        if self.cases.is_empty() {
            return Err(Invalid::new(&["cases"], "there are none"));
        }
        for (case, Case { steps, .. }) in self.cases.iter().enumerate() {
            let case = case.to_string();
            for (index, step) in steps.iter().enumerate() {
                let path = ["cases", &case, "steps", &index.to_string()];
                step.validate(rules).map_err(|invalid| within(&path, invalid))?;
            }
            if steps.iter().all(|step| step.expected().is_empty()) {
                return Err(Invalid::new(&["cases", &case], "no step expects anything"));
            }
        }
        Ok(())
    }
}

impl Step {
    fn validate(&self, rules: &RulesSpec) -> Result<(), Invalid> {
        if self.record.is_some() == self.tombstone {
            return Err(Invalid::new(&[], "give either `record` or `tombstone = true`"));
        }
        let known = |field, name: &String, valid: &[&str]| match valid.contains(&name.as_str()) {
            true => Ok(()),
            false => Err(Invalid::new(&[field], format!("unknown name `{name}`: {}", suggest(name, valid.to_vec())))),
        };
        let calls: Vec<&str> = rules.calls.keys().map(String::as_str).collect();
        self.outcome.iter().try_for_each(|name| known("outcome", name, &OUTCOMES))?;
        self.answers.keys().try_for_each(|name| known("answers", name, &calls))?;
        self.statuses.keys().try_for_each(|name| known("statuses", name, &calls))?;
        self.calls.iter().flatten().try_for_each(|name| known("calls", name, &calls))?;
        self.requests.keys().try_for_each(|name| known("requests", name, &calls))?;
        let mut parts = self.requests.values().flat_map(Map::keys);
        parts.try_for_each(|name| known("requests", name, &["method", "path", "body"]))
    }

    fn message(&self, offset: Offset) -> Message {
        let payload = self.record.as_ref().map(|record| text_of(record).into_bytes());
        let now = chrono::Utc::now().timestamp_micros();
        let mut message = Message::new(0, offset, now, self.key.as_deref().map(str::as_bytes), payload);
        message.extra_mut().headers = self.headers.clone().into_iter().collect();
        message
    }

    fn answer(&self, call: &str) -> Option<HttpResponse> {
        let (body, status) = (self.answers.get(call), self.statuses.get(call));
        (body.is_some() || status.is_some()).then(|| HttpResponse {
            status: status.copied().unwrap_or(200),
            is_json: body.is_some_and(|body| !body.is_string()),
            retry_after: None,
            body: body.map(text_of).unwrap_or_default().into(),
        })
    }

    fn expected(&self) -> Map<String, Value> {
        let stored = |(key, value): (&String, &Value)| match value {
            Value::Object(fields) => (key.clone(), fields.iter().map(|(name, value)| (name, text_of(value))).collect()),
            _ => (key.clone(), Value::from(text_of(value))),
        };
        let expectations = [
            ("outcome", self.outcome.clone().map(Value::from)),
            ("cause", self.cause.clone().map(Value::from)),
            ("calls", self.calls.as_ref().map(|calls| json!(calls))),
            ("requests", (!self.requests.is_empty()).then(|| json!(self.requests))),
            ("redis", self.redis.as_ref().map(|redis| redis.iter().map(stored).collect())),
            ("output", self.output.as_ref().map(|output| json_or_text(&text_of(output)))),
        ];
        expectations.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}

/// The step being played, and the calls that it has made.
#[derive(Default)]
struct Stage {
    step: Step,
    requests: BTreeMap<String, Request>,
    /// Why the step cannot be played as it is written.
    fault: Option<String>,
}

impl Stage {
    fn answer(&mut self, call: &str, request: &Request) -> Result<HttpResponse, String> {
        let fault = match (self.requests.insert(call.into(), request.clone()), self.step.answer(call)) {
            (None, Some(answer)) => return Ok(answer),
            (_, None) => format!("call `{call}` was made, and the step has no answer for it"),
            (Some(_), _) => format!("call `{call}` was retried: its status means an outage, which no record dies of"),
        };
        Err(self.fault.get_or_insert(fault).clone())
    }
}

impl Case {
    /// `config` is from [`Config::load_without_servers`], since cases are in JSON whatever the topic's format is.
    pub async fn play(&self, config: &Config) -> Result<Option<Mismatch>, Invalid> {
        let (stage, printed) = (Arc::new(Mutex::new(Stage::default())), Tap::default());
        let answerer: Answerer = {
            let stage = stage.clone();
            Arc::new(move |call, request| stage.lock().answer(call, request))
        };
        let format = config.sections.source.format();
        let (script, batches) = Script::open();
        let source = wire::decoder(&format, &Blockers::default())?.into_iter().fold(script as Arc<dyn Source>, decoded);
        let rehearsal = Rehearsal::start(config.settings(), source, answerer, vec![Box::new(printed.clone())])?;

        let mut mismatch = None;
        for (index, step) in self.steps.iter().enumerate() {
            *stage.lock() = Stage { step: step.clone(), ..Stage::default() };
            let before = rehearsal.pipeline.status();
            let played = async {
                let _ = batches.send(Batch { messages: vec![step.message(index as Offset)], ..Batch::default() }).await;
                until(&rehearsal.pipeline, |now| finished(now) > finished(&before) && now.in_flight == 0).await
            };
            let outcome = rehearsal.unless_stuck(played).await.map(|after| outcome_since(&before, &after));
            let expected = step.expected();
            let actual = observe(&rehearsal, &stage.lock(), outcome, &printed, &expected);
            if actual != expected {
                mismatch = Some(Mismatch { step: index, expected: expected.into(), actual: actual.into() });
                break;
            }
        }
        rehearsal.pipeline.stop().await;
        Ok(mismatch)
    }
}

/// What happened, in the shape of `expected`. A death that nobody expected, or a fault, is always shown.
fn observe(
    rehearsal: &Rehearsal,
    Stage { step, requests, fault }: &Stage,
    outcome: Result<&str, String>,
    printed: &Tap,
    expected: &Map<String, Value>,
) -> Map<String, Value> {
    let cause = rehearsal.deaths.take().pop().map(|(cause, _)| cause);
    let sent = |(call, parts): (&String, &Map<String, Value>)| {
        let sent = requests.get(call).map(|request| {
            let body = request.body.as_deref().map(|body| json_or_text(&String::from_utf8_lossy(body)));
            let all = json!({"method": request.method, "path": request.target, "body": body});
            parts.keys().map(|part| (part, all[part].clone())).collect::<Value>()
        });
        (call.clone(), sent)
    };
    let mut redis = json!({});
    for (target, bytes) in rehearsal.store.values() {
        let (key, field) = (target.name.as_str(), (target.kind != DataType::String).then_some(target.part.as_str()));
        let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
        let value = text.map_or_else(|| format!("base64:{}", STANDARD.encode(&bytes)), Into::into);
        *field.iter().fold(&mut redis[key], |hash, field| &mut hash[field]) = value.into();
    }
    let all = json!({
        "outcome": outcome.as_ref().unwrap_or(&"waiting"),
        "cause": step.cause.as_ref().filter(|part| cause.as_ref().is_some_and(|cause| cause.contains(*part))).or(cause.as_ref()),
        "calls": Vec::from_iter(requests.keys()),
        "requests": step.requests.iter().map(sent).collect::<Value>(),
        "redis": redis,
        "output": printed.take().map_or(false.into(), |row| json_or_text(&row)),
    });

    let mut actual: Map<_, _> = expected.keys().map(|name| (name.clone(), all[name].clone())).collect();
    let surprise = cause.filter(|_| step.outcome.as_deref() != Some("dead") && step.cause.is_none());
    actual.extend(fault.clone().or(outcome.err()).or(surprise).map(|error| ("error".into(), error.into())));
    actual
}

/// As it would be sent or stored: text as it is, anything else as JSON.
fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn json_or_text(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}
