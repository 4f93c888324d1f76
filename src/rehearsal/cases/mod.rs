//! The user's own cases: records in, answers given, time passed, and what is expected of each step.

mod step;
mod stored;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::pipeline;
use sluicebox_actors::port::{Batch, Clock, HttpResponse, Message, Offset, Source};
use sluicebox_actors::rules::request::Request;
use sluicebox_actors::rules::spec::{Invalid, RulesSpec};
use sluicebox_actors::view::Status;
use tokio::time::timeout;

use self::step::Step;
use super::stand_ins::{Answerer, Script, read_all};
use super::time::VirtualTime;
use super::{Rehearsal, Tap};
use crate::config::Config;
use crate::config::document::within;
use crate::connector::format::decoded;
use crate::connector::wire;
use crate::watch::{finished, outcomes_since, until};

/// Stand-ins answer at once, so a record that has no outcome after this long is waiting for something.
const MOMENT: Duration = Duration::from_millis(200);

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
    steps: Vec<Step>,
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
            if steps.iter().all(|step| step.expected(&BTreeMap::new()).is_empty()) {
                return Err(Invalid::new(&["cases", &case], "no step expects anything"));
            }
        }
        Ok(())
    }
}

/// The step being played, and the requests that it has made.
#[derive(Default)]
struct Stage {
    step: Step,
    requests: BTreeMap<String, Vec<Request>>,
    /// Why the step cannot be played as it is written.
    fault: Option<String>,
}

impl Stage {
    fn answer(&mut self, call: &str, request: &Request) -> Result<HttpResponse, String> {
        let requests = self.requests.entry(call.into()).or_default();
        let answer = self.step.answer(call, requests.len());
        requests.push(request.clone());
        answer.map_err(|fault| self.fault.get_or_insert(fault).clone())
    }
}

impl Case {
    /// `config` is from [`Config::load_without_servers`], since cases are in JSON whatever the topic's format is.
    pub async fn play(&self, config: &Config) -> Result<Option<Mismatch>, Invalid> {
        let mut messages = self.messages(config).await?.into_iter();
        let time = VirtualTime::begin();
        let (stage, printed) = (Arc::new(Mutex::new(Stage::default())), Tap::default());
        let answerer: Answerer = {
            let stage = stage.clone();
            Arc::new(move |call, request| stage.lock().answer(call, request))
        };
        let (mut settings, clock) = (config.settings(), Clock::starting_at(Utc::now()));
        // The rehearsal has a sink of its own, which must not change the default.
        settings.rules.coalesce = Some(pipeline::check(&settings)?.coalescing.is_on);
        settings.clock = clock;
        let (source, batches) = Script::open(settings.is_finite);
        let rehearsal = Rehearsal::start(settings, source, answerer, vec![Box::new(printed.clone())])?;
        rehearsal.started().await;

        let (mut mismatch, mut sent) = (None, 0);
        for (index, step) in self.steps.iter().enumerate() {
            *stage.lock() = Stage { step: step.clone(), ..Stage::default() };
            let before = rehearsal.pipeline.status();
            if let Some(mut message) = step.has_message().then(|| messages.next()).flatten() {
                message.origin.timestamp_us = clock.now_us();
                sent += 1;
                let played = async {
                    let _ = batches.send(Batch { messages: vec![message], ..Batch::default() }).await;
                    until(&rehearsal.pipeline, |now| finished(now) >= sent && now.in_flight == 0).await
                };
                let _ = timeout(MOMENT, played).await;
            }
            time.pass(step.wait).await;
            let (expected, actual) = observe(&rehearsal, &stage.lock(), &before, sent, &printed);
            if actual != expected {
                mismatch = Some(Mismatch { step: index, expected: expected.into(), actual: actual.into() });
                break;
            }
        }
        rehearsal.pipeline.stop().await;
        Ok(mismatch)
    }

    /// The steps' messages, out of their envelope. A decoder has a thread of its own, so it cannot run on virtual time.
    async fn messages(&self, config: &Config) -> Result<Vec<Message>, Invalid> {
        let steps = self.steps.iter().filter(|step| step.has_message());
        let script = Script::of(steps.zip(0..).map(|(step, offset)| step.message(Offset(offset))).collect());
        let decoder = wire::decoder(&config.sections.source.format(), &Blockers::default())?;
        let source = decoder.into_iter().fold(script as Arc<dyn Source>, decoded);
        read_all(&*source).await.map_err(|error| Invalid::new(&["source"], error.0))
    }
}

/// What the step expects, and what happened in the same shape. A death that nobody expected, or a fault, is always
/// shown.
fn observe(
    rehearsal: &Rehearsal,
    Stage { step, requests, fault }: &Stage,
    before: &Status,
    sent: u64,
    printed: &Tap,
) -> (Map<String, Value>, Map<String, Value>) {
    let (status, cause) = (rehearsal.pipeline.status(), rehearsal.deaths.take().pop().map(|(cause, _)| cause));
    let pending = sent.saturating_sub(finished(&status));
    let mut outcomes = outcomes_since(before, &status);
    if outcomes.is_empty() && pending > 0 {
        outcomes.push(step::PENDING);
    }
    let expected_cause = step.cause.as_ref().filter(|part| cause.as_ref().is_some_and(|cause| cause.contains(*part)));
    let all = json!({
        "outcome": step::one_or_many(outcomes),
        "pending": pending,
        "cause": expected_cause.or(cause.as_ref()),
        "calls": Vec::from_iter(requests.keys()),
        "requests": step.as_requested(requests),
        "redis": stored::values(&rehearsal.store, step.redis.as_ref()),
        "notices": stored::notices(&rehearsal.store),
        "output": printed.take().map_or(false.into(), |row| json_or_text(&row)),
    });

    let expected = step.expected(&stored::types(&rehearsal.store));
    let mut actual: Map<_, _> = expected.keys().map(|name| (name.clone(), all[name].clone())).collect();
    let surprise = cause.filter(|_| !step.expects_death());
    let has_failed = status.calls.iter().filter(|(_, call)| call.health != "up" && pending > 0 && actual != expected);
    let mut outages = has_failed.filter_map(|(name, call)| {
        Some(format!("call `{name}` is retried, as in an outage: {}", call.last_error.as_ref()?))
    });
    let error = fault.clone().or(surprise).or_else(|| outages.next());
    actual.extend(error.map(|error| ("error".into(), error.into())));
    (expected, actual)
}

/// As it would be sent or stored: text as it is, anything else as JSON.
fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn json_or_text(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}
