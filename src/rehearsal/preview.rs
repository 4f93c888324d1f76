//! The bill before it is spent: what rules would do with given records, when nobody knows the answers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sluicebox_actors::pipeline::{self, Error};
use sluicebox_actors::port::{Batch, HttpResponse, Message, Sink, Source};
use sluicebox_actors::rules::Rules;
use sluicebox_actors::rules::input::Delivery;
use sluicebox_actors::rules::request::Request;
use sluicebox_actors::rules::spec::{CallSpec, RulesSpec, WriteSpec};
use sluicebox_actors::settings::Settings;

use super::stand_ins::{Answerer, Script};
use super::{Rehearsal, Tap};

pub const DEFAULT_RECORDS: u32 = 10_000;
const SAMPLES: usize = 3;
const SAMPLE_CHARS: usize = 300;

pub enum Records {
    /// From [`recent`](super::recent).
    Recent(Vec<Message>),
    /// Any finite source.
    Of(Arc<dyn Source>),
}

/// Starts from an empty state, so each key's first record counts as changed.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Preview")]
pub struct Report {
    /// A count for each outcome.
    pub records: BTreeMap<String, u64>,
    /// Records whose key has a later one in another partition. They are counted in the order of their times, but a
    /// run reads a backlog's partitions in any order, and so may find them `late`.
    pub may_be_late: u64,
    /// When the first and the last record were published.
    pub period: Option<(DateTime<Utc>, DateTime<Utc>)>,
    /// Requests for each endpoint, with every batch full.
    pub endpoints: BTreeMap<String, u64>,
    pub calls: BTreeMap<String, CallReport>,
    /// The first few causes of dead records, each with its count.
    pub causes: Vec<(String, u64)>,
    /// What held the remaining records back, as it would in a real run.
    pub blocked: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "CallPreview")]
pub struct CallReport {
    pub endpoint: String,
    /// Records that need the call.
    pub made: u64,
    /// Fewer than `made` for a batched call, whose batches are taken to be full.
    pub requests: u64,
    pub avoided: BTreeMap<String, u64>,
    /// The call reads another's result, and is counted as if every answer differed.
    pub at_most: bool,
    /// Method, path and body; of a batched call, one item. None where they depend on an answer.
    pub samples: Vec<String>,
}

pub async fn preview(settings: &Settings, records: Records) -> Result<Report, Error> {
    let compiled = pipeline::compile(settings).map_err(Error::Invalid)?;
    let rules = without_answers(&settings.rules, &compiled);
    let samples = Arc::new(Mutex::new(BTreeMap::<String, Vec<String>>::new()));
    let answerer: Answerer = {
        let samples = samples.clone();
        Arc::new(move |call, request| {
            let mut samples = samples.lock();
            let samples = samples.entry(call.into()).or_default();
            samples.extend((samples.len() < SAMPLES).then(|| sample(request)));
            Ok(HttpResponse { status: 200, body: format!("{:x}", request.digest()).into(), ..HttpResponse::default() })
        })
    };
    let may_be_late = if let Records::Recent(messages) = &records { overtakable(&compiled, messages) } else { 0 };
    let (source, period) = open(records);
    let sinks: Vec<Box<dyn Sink>> = vec![Box::new(Tap::default())];
    let rehearsal = Rehearsal::start(Settings { rules, ..settings.clone() }, source, answerer, sinks);
    let rehearsal = rehearsal.map_err(Error::Invalid)?;
    let ended = rehearsal.unless_stuck(rehearsal.pipeline.ended()).await;
    rehearsal.pipeline.stop().await;
    let blocked = ended.clone().err();
    ended.unwrap_or(Ok(())).map_err(Error::Unavailable)?;

    let status = rehearsal.pipeline.status();
    let owned = |counts: &BTreeMap<&str, u64>| counts.iter().map(|(name, count)| (name.to_string(), *count)).collect();
    let (mut endpoints, mut calls) = (BTreeMap::new(), BTreeMap::new());
    for call in &compiled.calls {
        let counted = status.calls.get(&call.name).cloned().unwrap_or_default();
        let at_most = !call.after.is_empty();
        let report = CallReport {
            endpoint: call.endpoint.clone(),
            made: counted.made,
            requests: counted.made.div_ceil(call.batch.as_ref().map_or(1, |batch| batch.max_items as u64)),
            avoided: owned(&counted.avoided),
            at_most,
            samples: samples.lock().remove(&call.name).filter(|_| !at_most).unwrap_or_default(),
        };
        *endpoints.entry(call.endpoint.clone()).or_default() += report.requests;
        calls.insert(call.name.clone(), report);
    }
    let (records, causes) = (owned(&status.records), rehearsal.deaths.take());
    Ok(Report { records, may_be_late, period, endpoints, calls, causes, blocked })
}

/// How many records are followed by one of their key in another partition.
fn overtakable(rules: &Rules, messages: &[Message]) -> u64 {
    // By key: the one partition of all its later records, or `None` if they have several.
    let mut later = HashMap::new();
    let is_overtakable = |message: &&Message| {
        let (Some(key), _) = rules.admit((*message).clone(), Delivery::Stream) else { return false };
        let only = later.entry(key).or_insert(Some(message.origin.partition));
        only.take_if(|only| *only != message.origin.partition);
        only.is_none()
    };
    messages.iter().rev().filter(is_overtakable).count() as u64
}

type Period = Option<(DateTime<Utc>, DateTime<Utc>)>;

fn open(records: Records) -> (Arc<dyn Source>, Period) {
    match records {
        Records::Of(source) => (source, None),
        Records::Recent(messages) => {
            let times =
                || messages.iter().filter_map(|message| DateTime::from_timestamp_micros(message.origin.timestamp_us));
            let period = times().min().zip(times().max());
            let (script, batches) = Script::open();
            batches.try_send(Batch { messages, end: Some(Ok(())), ..Batch::default() }).expect("the channel is new");
            (script, period)
        }
    }
}

fn sample(request: &Request) -> String {
    let body = request.body.as_deref().map(String::from_utf8_lossy).unwrap_or_default();
    let mut sample = format!("{} {} {body}", request.method, request.target);
    if let Some((end, _)) = sample.char_indices().nth(SAMPLE_CHARS) {
        sample.replace_range(end.., "…");
    }
    sample.trim_end().into()
}

/// The same rules, with whatever looks inside an answer replaced by something that changes at least as often.
fn without_answers(spec: &RulesSpec, compiled: &Rules) -> RulesSpec {
    let mut spec = spec.clone();
    let names: Vec<String> = spec.calls.keys().cloned().collect();
    for (call, compiled) in spec.calls.values_mut().zip(&compiled.calls) {
        if !compiled.after.is_empty() {
            let text = format!("{} {:?} {:?}", call.path, call.query.values(), call.body);
            let results = compiled.after.iter().map(|&read| format!("calls['{}']", names[read]));
            let roots = ["record", "previous", "key", "message"].into_iter().filter(|root| mentions(&text, root));
            let body = format!("[{}]", results.chain(roots.map(Into::into)).collect::<Vec<_>>().join(", "));
            let when = call.when.take().filter(|when| !mentions(when, "calls"));
            *call = CallSpec { body: Some(body), when, watch: call.watch.take(), ..CallSpec::default() };
        }
        (call.result, call.batch) = (None, None);
    }

    // A record whose results change is `changed` already, by its calls.
    spec.output.take_if(|output| mentions(output, "calls"));
    spec.writes.retain_mut(|write| {
        write.fields.retain(|name, value| !mentions(name, "calls") && !mentions(value, "calls"));
        write.value.take_if(|value| mentions(value, "calls"));
        !mentions(&write.key, "calls") && (write.value.is_some() || !write.fields.is_empty())
    });
    if compiled.needs_key {
        // What was taken out may have been the only use of the key, without which no record is compared.
        spec.writes.push(WriteSpec {
            // With the hash tag that a Cluster wants.
            key: "preview:{{{key}}}".into(),
            value: Some("null".into()),
            ..WriteSpec::default()
        });
    }
    spec
}

fn mentions(expression: &str, variable: &str) -> bool {
    let words = expression.split(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | '.'));
    words.filter_map(|path| path.split('.').next()).any(|root| root == variable)
}
