//! The bill before it is spent: what rules would do with given records, when nobody knows the answers.

mod coalesced;
mod unanswered;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sluicebox_actors::pipeline::{self, Error};
use sluicebox_actors::port::{HttpResponse, Message, Sink, Source, Store};
use sluicebox_actors::rules::Rules;
use sluicebox_actors::rules::call::Call;
use sluicebox_actors::rules::input::Delivery;
use sluicebox_actors::rules::request::Request;
use sluicebox_actors::rules::spec::RulesSpec;
use sluicebox_actors::settings::Settings;
use sluicebox_actors::state::results::renewal_due_ms;
use sluicebox_actors::view::Coalescing;

use self::coalesced::Made;
use self::unanswered::{has_known_length, without_answers};
use super::stand_ins::{Answerer, Script, read_all};
use super::{Rehearsal, Tap};

pub const DEFAULT_RECORDS: u32 = 10_000;
const SAMPLES: usize = 3;
const SAMPLE_CHARS: usize = 300;
const DAY_MS: f64 = 86_400_000.0;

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
    /// Whether the pipeline coalesces, and why.
    pub coalescing: Coalescing,
    /// Requests for each endpoint without coalescing, with every batch full. `records` and `calls` are counted so too.
    pub endpoints: Requests,
    /// The same with coalescing. Null for a file source, and where records would be held back.
    pub coalesced: Option<Coalesced>,
    pub calls: BTreeMap<String, CallReport>,
    /// The first few causes of dead records, each with its count.
    pub causes: Vec<(String, u64)>,
    /// What held the remaining records back, as it would in a real run.
    pub blocked: Option<String>,
}

/// By endpoint.
pub type Requests = BTreeMap<String, u64>;

/// What coalescing saves depends on how long records wait, so a run lies between these two.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "CoalescedPreview")]
pub struct Coalesced {
    /// At the pace of the records' timestamps, with APIs that keep up: only `debounce` saves calls. Null where that
    /// needs timestamps, and the records have none.
    pub as_published: Option<Requests>,
    /// With all the records waiting at once, as after an outage.
    pub as_backlog: Requests,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "CallPreview")]
pub struct CallReport {
    pub endpoint: String,
    /// Records that need the call, or their items under `for_each`.
    pub made: u64,
    /// Fewer than `made` for a batched call, whose batches are taken to be full.
    pub requests: u64,
    pub avoided: BTreeMap<String, u64>,
    /// The call reads another's result, and is counted as if every answer differed.
    pub at_most: bool,
    /// Its items come from an answer, so it is counted once for each record, and a run makes it for each item.
    pub has_unknown_items: bool,
    /// It is made only when another call fails, which none does here.
    pub is_fallback: bool,
    /// How often `max_age` makes the call again in a day, for the keys of these records.
    pub renewals_a_day: Option<u64>,
    /// Method, path, headers and body; of a batched call, one item. None where they depend on an answer.
    pub samples: Vec<String>,
}

/// `settings` are those of the real pipeline, wherever the records come from.
pub async fn preview(settings: &Settings, coalescing: Coalescing, records: Records) -> Result<Report, Error> {
    let compiled = pipeline::compile(settings).map_err(Error::Invalid)?;
    let unanswered = Settings { rules: without_answers(&settings.rules, &compiled), ..settings.clone() };
    let (may_be_late, period) = match &records {
        Records::Recent(messages) => (overtakable(&compiled, messages), period(messages)),
        Records::Of(_) => (0, None),
    };
    let (source, messages): (Arc<dyn Source>, _) = match records {
        Records::Of(source) if settings.is_finite => (source, None),
        Records::Of(source) => {
            let messages = read_all(&*source).await?;
            (Script::of(messages.clone()), Some(messages))
        }
        Records::Recent(messages) => (Script::of(messages.clone()), Some(messages)),
    };

    let samples = Arc::new(Mutex::new(BTreeMap::<String, Vec<String>>::new()));
    let answerer: Answerer = {
        let samples = samples.clone();
        Arc::new(move |call, request| {
            let mut samples = samples.lock();
            let samples = samples.entry(call.into()).or_default();
            samples.extend((samples.len() < SAMPLES).then(|| sample(request)));
            Ok(distinct_answer(request))
        })
    };
    let sinks: Vec<Box<dyn Sink>> = vec![Box::new(Tap::default())];
    let rehearsal = Rehearsal::start(unanswered.clone(), source, answerer, sinks).map_err(Error::Invalid)?;
    let ended = rehearsal.unless_stuck(rehearsal.pipeline.ended()).await;
    rehearsal.pipeline.stop().await;
    let blocked = ended.clone().err();
    ended.unwrap_or(Ok(())).map_err(Error::Unavailable)?;

    let (status, mut renewals) = (rehearsal.pipeline.status(), renewals_a_day(&rehearsal, &compiled).await?);
    let owned = |counts: &BTreeMap<&str, u64>| counts.iter().map(|(name, count)| (name.to_string(), *count)).collect();
    let mut calls = BTreeMap::new();
    for (call, spec) in compiled.calls.iter().zip(settings.rules.calls.values()) {
        let counted = status.calls.get(&call.name).cloned().unwrap_or_default();
        let at_most = !call.after.is_empty();
        let report = CallReport {
            endpoint: call.endpoint.clone(),
            made: counted.made,
            requests: in_full_batches(call, counted.made),
            avoided: owned(&counted.avoided),
            at_most,
            has_unknown_items: spec.for_each.as_ref().is_some_and(|list| !has_known_length(list, &settings.rules)),
            is_fallback: call.is_fallback,
            renewals_a_day: renewals.remove(&call.name).map(|count| count.round() as u64),
            samples: samples.lock().remove(&call.name).filter(|_| !at_most).unwrap_or_default(),
        };
        calls.insert(call.name.clone(), report);
    }
    let endpoints = requests(&compiled, &calls.iter().map(|(name, call)| (name.clone(), call.made)).collect());
    let (records, causes) = (owned(&status.records), rehearsal.deaths.take());
    let mut report =
        Report { records, may_be_late, period, coalescing, endpoints, coalesced: None, calls, causes, blocked };
    if let Some(messages) = messages.filter(|_| report.blocked.is_none()) {
        report.coalesced = Some(coalesce(unanswered, &settings.rules, &compiled, &messages, &report).await?);
    }
    Ok(report)
}

async fn coalesce(
    unanswered: Settings,
    real: &RulesSpec,
    compiled: &Rules,
    messages: &[Message],
    report: &Report,
) -> Result<Coalesced, Error> {
    let as_published = match (real.calls.values().any(|call| call.debounce.is_some()), report.period) {
        (false, _) => Some(report.endpoints.clone()),
        (true, None) => None,
        (true, Some(_)) => {
            let made = coalesced::as_published(unanswered.clone(), real, messages).await.map_err(Error::Invalid)?;
            Some(requests(compiled, &made))
        }
    };
    let made = coalesced::as_backlog(unanswered, messages).await.map_err(Error::Invalid)?;
    Ok(Coalesced { as_published, as_backlog: requests(compiled, &made) })
}

/// Differs whenever the request does.
fn distinct_answer(request: &Request) -> HttpResponse {
    HttpResponse { status: 200, body: format!("{:x}", request.digest()).into(), ..HttpResponse::default() }
}

fn in_full_batches(call: &Call, made: u64) -> u64 {
    made.div_ceil(call.batch.as_ref().map_or(1, |batch| batch.max_items as u64))
}

fn requests(rules: &Rules, made: &Made) -> Requests {
    let mut requests = Requests::new();
    for call in &rules.calls {
        let made = made.get(&call.name).copied().unwrap_or(0);
        *requests.entry(call.endpoint.clone()).or_default() += in_full_batches(call, made);
    }
    requests
}

/// By call that has a `max_age`, for the results that the rehearsal's keys hold at its end.
async fn renewals_a_day(rehearsal: &Rehearsal, rules: &Rules) -> Result<BTreeMap<String, f64>, Error> {
    let mut renewals = BTreeMap::new();
    let renewed: Vec<_> = rules.calls.iter().filter_map(|call| Some((&call.name, call.max_age?))).collect();
    if renewed.is_empty() {
        return Ok(renewals);
    }
    renewals.extend(renewed.iter().map(|(name, _)| (name.to_string(), 0.0)));
    for (key, number) in rehearsal.store.scan("", "", usize::MAX).await?.0.iter().zip(0..) {
        // A key that was erased has nothing to explain.
        let Ok(explanation) = rehearsal.pipeline.explain(key.as_str()).await else { continue };
        for (name, max_age) in &renewed {
            let Some(result) = explanation.calls.get(*name).and_then(|call| call.result.as_ref()) else { continue };
            // A stand-in answers with text, so a list holds the results of a `for_each`.
            let items = serde_json::from_str::<Vec<String>>(result.get()).map_or(1, |items| items.len());
            *renewals.entry(name.to_string()).or_default() +=
                items as f64 * DAY_MS / renewal_due_ms(0, *max_age, number) as f64;
        }
    }
    Ok(renewals)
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

fn period(messages: &[Message]) -> Option<(DateTime<Utc>, DateTime<Utc>)> {
    let times = || messages.iter().filter_map(|message| DateTime::from_timestamp_micros(message.origin.timestamp_us));
    times().min().zip(times().max())
}

fn sample(request: &Request) -> String {
    let body = request.body.as_deref().map(String::from_utf8_lossy).unwrap_or_default();
    let headers: String = request.headers.iter().map(|(name, value)| format!("[{name}: {value}] ")).collect();
    let mut sample = format!("{} {} {headers}{body}", request.method, request.target);
    if let Some((end, _)) = sample.char_indices().nth(SAMPLE_CHARS) {
        sample.replace_range(end.., "…");
    }
    sample.trim_end().into()
}
