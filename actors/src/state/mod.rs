//! A key's state, and all that can happen to it. No actix, I/O, clock or randomness.
//!
//! [`transition`] takes a [`KeyState`] and an [`Event`](effects::Event), and gives the [`Effects`](effects::Effects):
//! calls to start, writes, rows and dead letters. [`KeyState::save`] then gives what the store must be told.

mod derive;
pub mod effects;
pub mod index;
pub mod job;
pub mod letter;
pub mod order;
pub mod output;
pub mod queue;
pub mod results;
pub mod save;
pub mod stored;
mod transition;
pub mod write;

use std::sync::Arc;

use effects::Event;
use index::Lane;
use job::{Action, Job};
use order::HighWaterMarks;
use output::Output;
use queue::Queue;
use results::SavedResult;
pub use transition::{Context, transition};
use write::Write;

use crate::flow::in_flight::RecordId;
use crate::rules::message::{Origin, Partition};
use crate::rules::record::Record;

#[derive(Debug, Default)]
pub struct KeyState {
    /// After every record that the key has accepted.
    pub accepted: Cursor,
    /// After those that are finished or parked. Only this one is stored: the source still holds the others.
    durable: Cursor,
    /// That of its newest record. Its owner schedules the key.
    pub partition: Partition,
    /// When its latest record came, from which every `ttl` counts.
    pub touched_ms: i64,
    /// The accepted records that are not finished, oldest first.
    pub queue: Queue,
    /// What the first of those waits for, if it has a call that is not under way.
    pub wait: Option<Wait>,
    pub body: Body,
    /// The latest erasure by an operator.
    erasure: Option<Erasure>,
    stored: StoredFacts,
    unsaved: Unsaved,
    /// The Scheduler has woken the key, or its calls have begun, so it need not queue behind the endpoint's backlog.
    skips_backlog: bool,
    /// When to look whether the calls that it has started are still queued.
    withdraw_at_ms: Option<i64>,
    /// For overlapping calls: the number of the next job to look at, and each call's input after the jobs before it.
    ahead: Option<(u64, Vec<Option<u128>>)>,
    /// Jobs behind the first may have calls under way, even if the present rules would make none.
    has_looked_ahead: bool,
    /// The writes that the store has refused, with its reason, and the first job number that may try them again.
    refused: (Vec<(Write, String)>, u64),
    /// The fingerprint of the record that the immediate writes follow.
    followed: Option<u64>,
    last_call_id: u64,
}

/// Where a key stands in its stream of records.
#[derive(Debug, Clone, Default)]
pub struct Cursor {
    pub marks: HighWaterMarks,
    /// `None` for a new key, and after an erasure.
    pub latest: Option<Arc<Record>>,
    /// What `previous` was for the latest record, if the rules read it: that record may be run again.
    pub before: Option<Arc<Record>>,
    /// The latest record's `[source] version`.
    pub version: Option<i128>,
    /// `clear_when` held for the latest record.
    pub is_cleared: bool,
}

/// What the key's last finished record left. It is stored apart, and an unchanged record does not rewrite it.
#[derive(Debug, Default)]
pub struct Body {
    /// The digest of the rules that it ran under.
    pub rules: u64,
    /// Its fingerprint, if all its calls and writes succeeded. A record that has the same is unchanged.
    pub settled: Option<u64>,
    /// The digest of the rules, if it died of one of their expressions.
    pub failed_under: Option<u64>,
    pub results: Vec<SavedResult>,
    /// The results of the last late record, so that a replay calls once for each change and not for each record. Or
    /// those of a backfill that failed, so that the next one sends only the items that have none.
    pub late_results: Vec<SavedResult>,
    pub outputs: Vec<Output>,
    pub immediate_outputs: Vec<Output>,
    /// Under coalescing: the record of the key's one dead letter.
    pub letter: Option<Origin>,
    /// Why the latest refresh, renewal or backfill failed, and when.
    pub refresh_error: Option<(String, i64)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Wait {
    pub lane: Lane,
    /// Orders the lane. For a retry or a debounce, nothing happens before this Unix millisecond.
    pub due_ms: i64,
}

#[derive(Debug, Clone, Default, PartialEq)]
struct Erasure {
    /// The records up to these were erased, and so were any others from before `at_ms`.
    marks: HighWaterMarks,
    at_ms: i64,
}

/// What the store holds of the key, as far as the next save depends on it.
#[derive(Debug, Clone, Default, PartialEq)]
struct StoredFacts {
    exists: bool,
    expires: bool,
    /// When its expiring values were last written whole.
    rewritten_ms: i64,
    /// The partition that its index entries are under.
    partition: Partition,
    pending: Option<Wait>,
    /// When its oldest pending change was published.
    since_ms: i64,
    renewal: Option<Wait>,
    expiry: Option<Wait>,
    /// It is in the index as a key whose rerun failed.
    has_failed: bool,
    /// A hash of its indexed message key.
    message_key: Option<u64>,
}

/// What has changed since the last save.
#[derive(Debug, Default)]
struct Unsaved {
    head: bool,
    body: bool,
    erasure: bool,
    /// A record has come, so the `ttl` of its values starts again.
    ttl: bool,
    /// The index may not be as [`StoredFacts`] says.
    index: bool,
    /// What to do again, in order, should the store reject the next commit.
    events: Vec<Event>,
    /// The last of those is an unchanged record that is finished.
    ends_in_repeat: bool,
}

impl Cursor {
    /// Moves past `job`, if that is a record which the key has accepted.
    fn advance(&mut self, job: &Job, keeps_before: bool) {
        if job.is_late || job.delivery.is_rerun() || matches!(job.action, Action::Dead(_)) {
            return;
        }
        self.marks.advance(job.record.message.origin, job.accepted_ms * 1000);
        match job.action {
            Action::Screen | Action::Dead(_) => {}
            Action::Erase => *self = Self { marks: std::mem::take(&mut self.marks), ..Self::default() },
            Action::Update | Action::Clear | Action::Rescreen => {
                self.latest = Some(job.record.clone());
                self.before = if keeps_before { job.previous.clone() } else { None };
                self.version = job.version;
                self.is_cleared = job.action == Action::Clear;
            }
        }
    }
}

impl Body {
    pub fn result(&self, call: &str) -> Option<&SavedResult> {
        self.results.iter().find(|saved| saved.name == call)
    }

    pub fn all_outputs(&self) -> impl Iterator<Item = &Output> {
        self.outputs.iter().chain(&self.immediate_outputs)
    }
}

impl KeyState {
    /// Whether a checkpoint must save it before the position can pass its records.
    pub fn is_dirty(&self) -> bool {
        self.unsaved.head || self.unsaved.body || self.unsaved.index
    }

    /// Whether the store has a state for the key, or needs one for a pending record.
    pub fn is_or_must_be_stored(&self) -> bool {
        self.stored.exists || !self.queue.parked().is_empty()
    }

    /// Makes the jobs that it has now fail, rather than send these writes again.
    pub fn refuse(&mut self, writes: Vec<(Write, String)>) {
        self.refused = (writes, u64::MAX);
    }

    /// Lets later records try the refused writes again.
    pub fn end_refusals(&mut self) {
        self.refused.1 = self.queue.numbers().end;
        if self.queue.is_empty() {
            self.refused.0.clear();
        }
    }

    /// Has the newest job keep these places in the budget for as long as it keeps its own. Gives them back if it has none.
    pub fn hold(&mut self, ids: Vec<RecordId>) -> Vec<RecordId> {
        let has_unparked = self.queue.has_unparked();
        let Some(newest) = self.queue.back_mut().filter(|_| has_unparked) else { return ids };
        newest.admission.ids.insert_many(0, ids);
        Vec::new()
    }

    /// Roughly the bytes that it holds in memory.
    pub fn size_bytes(&self) -> usize {
        let records = self.accepted.latest.iter().chain(&self.accepted.before).map(|record| record.size_bytes());
        let results = self.body.results.iter().chain(&self.body.late_results).map(SavedResult::size_bytes);
        records.chain(results).chain(self.body.all_outputs().map(Output::size_bytes)).sum::<usize>()
            + self.queue.size_bytes()
    }
}
