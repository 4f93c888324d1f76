//! What a rig did to a pipeline, and all that it saw of it from outside. Times count from the start of the run.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::job::log::{Content, Entry};
use super::job::view::{Stamp, View};
use super::job::{Call, Job, key_number};

/// Later than any run ends, and safe to add to.
pub const NEVER: Duration = Duration::from_secs(1 << 40);

pub struct History {
    pub job: Job,
    /// `None` if the run's limits are too tight, or its store too flaky, for any deadline to hold.
    pub pace: Option<Pace>,
    /// The messages that were sent.
    pub log: Vec<Entry>,
    /// For each key, every change of its values that a reader saw.
    pub views: BTreeMap<usize, Vec<(Duration, View)>>,
    /// The same for each email address, whose value is the claim of its holder.
    pub addresses: BTreeMap<usize, Vec<(Duration, Option<u32>)>>,
    /// The same for the dead-letter stream, with the numbers of the records in it.
    pub letters: Vec<(Duration, Vec<usize>)>,
    pub requests: Vec<Request>,
    /// Those of one key are in the order in which the sink got them.
    pub rows: Vec<Row>,
    pub troubles: Vec<Trouble>,
    /// When the reader found that Redis had lost writes.
    pub lost_tails: Vec<Duration>,
    pub operations: Vec<Operation>,
    /// Since when the API answers the inputs that it used to refuse or fail.
    pub mended: Option<Duration>,
    /// The outcomes that the pipeline counted, if one process ran it from start to end.
    pub outcomes: Option<BTreeMap<String, u64>>,
    /// What the pipeline said, if it did not finish.
    pub stuck: Option<String>,
    /// When the reader last looked.
    pub ended: Duration,
    began: Instant,
    latest: Duration,
}

/// How quick a healthy pipeline is in a rig, at worst.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// From sending a record until it is accepted.
    pub intake: Duration,
    /// For all the calls of one record.
    pub calls: Duration,
    /// For everything else, until a reader sees the result.
    pub slack: Duration,
}

/// One request to the API, or one item of a batch.
#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub at: Duration,
    pub process: u64,
    pub call: Call,
    /// `None` where keys share the request.
    pub key: Option<usize>,
    pub input: i32,
    /// Only call `a` says which record it was made from.
    pub n: Option<usize>,
    pub definition: u32,
    pub idempotency_key: Option<String>,
    pub fate: Fate,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Answered,
    /// For good: asking again cannot help.
    Refused,
    Failed,
}

/// How a request fails.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Symptom {
    Status(u16),
    /// 429, with `Retry-After`.
    Throttled(Duration),
    Hang,
    Closed,
    Unreachable,
}

#[derive(Debug, Clone)]
pub struct Row {
    pub at: Duration,
    pub id: String,
    pub key: usize,
    pub n: usize,
    pub a: Option<Stamp>,
    pub c: Option<i64>,
}

/// A fault, with the time that the pipeline may need to get over it.
#[derive(Debug, Clone)]
pub struct Trouble {
    pub during: Range<Duration>,
    pub kind: TroubleKind,
}

#[derive(Debug, Clone, PartialEq)]
pub enum TroubleKind {
    /// A process may lose the work on these partitions that it has not stored. `None` stands for all.
    Interruption { process: Option<u64>, partitions: Option<Vec<usize>> },
    /// Even work that was stored may be lost.
    LostTail,
    /// Records may stay in the source, and no work is lost.
    Hold,
    /// An endpoint fails the requests of these keys, or of all.
    Outage { endpoint: &'static str, keys: Option<Vec<usize>>, symptom: Symptom },
    /// An endpoint's rate limit allows no request.
    SpentQuota { endpoint: &'static str },
}

impl Trouble {
    pub fn holds_the_stream(&self) -> bool {
        matches!(self.kind, TroubleKind::Interruption { .. } | TroubleKind::LostTail | TroubleKind::Hold)
    }

    pub fn loses_work(&self) -> bool {
        matches!(self.kind, TroubleKind::Interruption { .. } | TroubleKind::LostTail)
    }

    pub fn overlaps(&self, span: Range<Duration>) -> bool {
        self.during.start <= span.end && span.start <= self.during.end
    }

    /// Whether it keeps this call from being answered for this key.
    pub fn blocks(&self, call: Call, key: Option<usize>) -> bool {
        match &self.kind {
            TroubleKind::Outage { endpoint, keys, .. } => {
                *endpoint == call.endpoint()
                    && keys.as_ref().is_none_or(|keys| key.is_some_and(|key| keys.contains(&key)))
            }
            TroubleKind::SpentQuota { endpoint } => *endpoint == call.endpoint(),
            _ => false,
        }
    }
}

/// An operator's request. It takes effect at some moment between `asked` and `done`.
#[derive(Debug, Clone, Copy)]
pub struct Operation {
    pub kind: OperationKind,
    pub asked: Duration,
    /// [`NEVER`] if the operator was not told that it is done. It may then take effect at any time, or not at all.
    pub done: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OperationKind {
    Erase(usize),
    Refresh(usize),
    /// Of every dead letter.
    Redrive,
    /// From the start of the log, while every instance has rules of at least this meaning.
    Replay {
        meaning: u32,
    },
    Backfill {
        meaning: u32,
    },
    /// Done once every instance has them.
    NewRules {
        meaning: u32,
    },
}

impl History {
    pub fn new(job: Job, pace: Option<Pace>) -> Self {
        Self {
            job,
            pace,
            log: Vec::new(),
            views: BTreeMap::new(),
            addresses: BTreeMap::new(),
            letters: Vec::new(),
            requests: Vec::new(),
            rows: Vec::new(),
            troubles: Vec::new(),
            lost_tails: Vec::new(),
            operations: Vec::new(),
            mended: None,
            outcomes: None,
            stuck: None,
            ended: Duration::ZERO,
            began: Instant::now(),
            latest: Duration::ZERO,
        }
    }

    /// Never the same twice, so that events keep their order while virtual time stands still.
    pub fn now(&mut self) -> Duration {
        self.latest = self.began.elapsed().max(self.latest + Duration::from_nanos(1));
        self.latest
    }

    pub fn saw(&mut self, key: usize, view: View) {
        self.ended = self.now();
        note_change(self.views.entry(key).or_default(), self.ended, view);
    }

    pub fn saw_address(&mut self, email: usize, claim: Option<&str>) {
        let now = self.now();
        note_change(self.addresses.entry(email).or_default(), now, claim.map(|claim| claim.parse().unwrap()));
    }

    pub fn saw_letters(&mut self, mut numbers: Vec<usize>) {
        numbers.sort_unstable();
        let now = self.now();
        note_change(&mut self.letters, now, numbers);
    }

    pub fn delivered(&mut self, at: Duration, id: &str, row: &Value) {
        self.rows.push(Row {
            at,
            id: id.into(),
            key: key_number(row["key"].as_str().unwrap()),
            n: row["n"].as_u64().unwrap() as usize,
            a: row["a"].as_str().map(Stamp::parse),
            c: row["c"].as_i64(),
        });
    }

    /// Notes a trouble that starts now, and returns its index.
    pub fn trouble(&mut self, kind: TroubleKind, length: Duration) -> usize {
        let now = self.now();
        self.troubles.push(Trouble { during: now..now + length, kind });
        self.troubles.len() - 1
    }

    /// Ends the outages and holds that were to last until further notice.
    pub fn end_troubles(&mut self, which: impl Fn(&Trouble) -> bool) {
        let now = self.now();
        for trouble in self.troubles.iter_mut().filter(|trouble| trouble.during.end >= NEVER && which(trouble)) {
            trouble.during.end = now;
        }
    }

    /// Redis lost writes at some time after `since`. What operators asked for is not in the log, and may be lost too.
    pub fn tail_lost(&mut self, since: Duration, recovery: Duration) {
        let now = self.now();
        self.lost_tails.push(now);
        self.troubles.push(Trouble { during: since..now + recovery, kind: TroubleKind::LostTail });
        self.operations.iter_mut().for_each(|operation| operation.done = NEVER);
    }

    /// Notes a request that an operator is about to make, and returns its index.
    pub fn ask(&mut self, kind: OperationKind) -> usize {
        let asked = self.now();
        self.operations.push(Operation { kind, asked, done: NEVER });
        self.operations.len() - 1
    }

    pub fn confirm(&mut self, operation: usize) {
        if self.lost_tails.last().is_none_or(|lost| *lost < self.operations[operation].asked) {
            self.operations[operation].done = self.now();
        }
    }

    pub fn confirm_last(&mut self) {
        self.confirm(self.operations.len() - 1);
    }

    pub fn mend_api(&mut self) {
        self.mended = Some(self.now());
    }

    /// How a request fails that the API gets at this moment.
    pub fn symptom(&self, call: Call, key: Option<usize>, at: Duration) -> Option<Symptom> {
        self.troubles.iter().find_map(|trouble| match trouble.kind {
            TroubleKind::Outage { symptom, .. } if trouble.during.contains(&at) && trouble.blocks(call, key) => {
                Some(symptom)
            }
            _ => None,
        })
    }

    /// The time by which a record that was sent at `sent` is sure to be accepted.
    pub fn accepted_by(&self, sent: Duration) -> Duration {
        let holds = self.troubles.iter().filter(|trouble| trouble.holds_the_stream());
        self.pace.map_or(NEVER, |pace| end_of_work(sent, pace.intake, holds.map(|trouble| trouble.during.clone())))
    }

    /// All that concerns one key, in order of time, for a failure's message.
    pub fn story(&self, key: usize) -> String {
        let mut events: Vec<(Duration, String)> = Vec::new();
        let message_keys: Vec<_> = self.log.iter().filter(|it| it.key == key).map(|it| it.message_key).collect();
        let entries = self.log.iter().filter(|it| {
            it.key == key || (matches!(it.content, Content::Tombstone) && message_keys.contains(&it.message_key))
        });
        events.extend(entries.map(|it| {
            (it.sent, format!("sent {} to partition {} as {}: {:?}", it.n, it.partition, it.message_key, it.content))
        }));
        events.extend(self.views.get(&key).into_iter().flatten().map(|(at, view)| (*at, format!("{view:?}"))));
        events.extend(self.requests.iter().filter(|it| it.key == Some(key)).map(|it| {
            let Request { process, call, input, n, definition, fate, .. } = it;
            (it.at, format!("process {process} calls {call:?}({input}) for {n:?}, definition {definition}: {fate:?}"))
        }));
        events.extend(self.rows.iter().filter(|it| it.key == key).map(|it| (it.at, format!("{it:?}"))));
        events.extend(self.letters.iter().map(|(at, numbers)| (*at, format!("dead letters {numbers:?}"))));
        events.extend(
            self.troubles.iter().map(|it| (it.during.start, format!("{:?} until {:.3?}", it.kind, it.during.end))),
        );
        events.extend(self.operations.iter().map(|it| (it.asked, format!("{:?}, done at {:.3?}", it.kind, it.done))));
        events.sort();
        events.iter().fold(String::new(), |mut story, (at, event)| {
            writeln!(story, "{:8.3} {event}", at.as_secs_f64()).unwrap();
            story
        })
    }
}

fn note_change<T: Default + PartialEq>(changes: &mut Vec<(Duration, T)>, now: Duration, value: T) {
    if changes.last().map_or(&T::default(), |(_, last)| last) != &value {
        changes.push((now, value));
    }
}

/// When work of this length is over, if it starts at `start` and must start anew after each obstacle that it meets.
pub fn end_of_work(
    mut start: Duration,
    length: Duration,
    obstacles: impl Iterator<Item = Range<Duration>> + Clone,
) -> Duration {
    while let Some(obstacle) = obstacles.clone().find(|it| it.start <= start + length && start < it.end) {
        start = obstacle.end;
    }
    start + length
}
