//! What goes into a [`transition`](super::transition), and what comes out.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::Wait;
use super::index::{Cause, IndexEntry};
use super::job::{Attempt, Job};
use super::letter::LetterOp;
use super::write::Write;
use crate::flow::health::{History, Judgement};
use crate::flow::in_flight::RecordId;
use crate::rules::input::{Delivery, Input, Kind};
use crate::rules::message::{KeyName, Offset, Origin, Partition};
use crate::rules::record::Record;
use crate::rules::request::{Request, Response};

#[derive(Debug)]
pub enum Event {
    Record(Arrival, Admission),
    /// Run the saved record again, as a refresh, a renewal or a backfill.
    Rerun(Delivery, Admission),
    /// An operator's erasure.
    Erase(Admission),
    /// An operator gives up on the calls of every record that waits.
    Abandon(Admission),
    /// The same, unless the key has accepted a record after the one at this place.
    AbandonUpTo(Partition, Offset, Admission),
    /// The Scheduler found the key in the index, under this partition.
    Due(Partition, Wait),
    CallFinished(CallResult),
    /// The time in [`Effects::timer_ms`] has come.
    Timer,
    RulesChanged,
    /// More of the stored queue.
    Page(Vec<Job>),
    /// The assignment ends: park whatever waits, so that its answers are kept.
    Drain,
}

#[derive(Debug, Clone)]
pub struct Arrival {
    pub record: Arc<Record>,
    pub kind: Kind,
    pub delivery: Delivery,
}

impl From<Input> for Arrival {
    fn from(Input { record, kind, delivery }: Input) -> Self {
        Self { record: Arc::new(record), kind, delivery }
    }
}

/// What Ingest holds for a record or a repair, until the key gives it back.
#[derive(Debug, Clone, Default)]
pub struct Admission {
    /// Places in the budget. The last is its own, and any others are of records that it replaced.
    pub ids: SmallVec<[RecordId; 2]>,
    /// The entry in the store's queue of repairs.
    pub repair: Option<Arc<str>>,
    /// For a redrive: the key that its dead letter is filed under.
    pub letter_key: Option<Box<KeyName>>,
    /// The position may have passed it, so the key's next save must hold it.
    pub is_released: bool,
    /// Its outcome has been counted.
    pub is_counted: bool,
}

impl Admission {
    pub fn of(id: RecordId) -> Self {
        Self { ids: smallvec::smallvec![id], ..Self::default() }
    }

    /// For a record that Ingest has counted as unchanged.
    pub fn of_repeat() -> Self {
        Self { is_released: true, is_counted: true, ..Self::default() }
    }
}

/// Tells one try of a request from the key's others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

#[derive(Debug, Clone, PartialEq)]
pub struct CallRequest {
    pub id: CallId,
    /// An index into the rules' calls.
    pub call: usize,
    pub input: u128,
    pub request: Request,
    pub idempotency_key: u128,
    pub history: History,
    /// How often it has failed.
    pub failures: u32,
    pub priority: Priority,
    /// It is sent although the call is down, to find out whether it still is.
    pub is_probe: bool,
    pub skips_cache: bool,
}

/// Requests are sent lowest first: live changes before background work, and the oldest of either first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    pub is_background: bool,
    pub since_ms: i64,
}

#[derive(Debug, Clone)]
pub struct CallResult {
    pub id: CallId,
    pub input: u128,
    pub reply: Reply,
}

#[derive(Debug, Clone)]
pub enum Reply {
    Answer(Response),
    Failure(Box<AttemptError>),
    /// The call went down, or its endpoint was held, before the request's turn came.
    NotSent,
}

#[derive(Debug, Clone)]
pub struct AttemptError {
    pub cause: String,
    pub judgement: Judgement,
    /// A `Retry-After` that holds this request alone.
    pub retry_after: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Changed,
    Unchanged,
    Cleared,
    Filtered,
    Late,
    Skipped,
    Dead,
    Superseded,
}

impl Outcome {
    pub const NAMES: [&str; 8] =
        ["changed", "unchanged", "cleared", "filtered", "late", "skipped", "dead", "superseded"];
}

/// Gives a place in the budget back, counts an outcome, or both.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Receipt {
    pub id: Option<RecordId>,
    pub outcome: Option<Outcome>,
    pub settled: Settled,
}

/// Whether Ingest may from now on take a repeat of a record for `unchanged`, without asking its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Settled {
    No,
    /// Only the key's actor can store such a repeat.
    WhileLive,
    /// A repeat can be stored without loading the key.
    WithoutActor,
}

impl Receipt {
    pub fn of(id: RecordId) -> Self {
        Self { id: Some(id), outcome: None, settled: Settled::No }
    }

    pub fn counting(outcome: Outcome) -> Self {
        Self { id: None, outcome: Some(outcome), settled: Settled::No }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    /// [`Origin::id`] is the row's stable id.
    pub origin: Origin,
    pub key: Option<KeyName>,
    /// Compact JSON on one line, or `None` when the key was erased. Sinks without tombstones pass over those.
    pub json: Option<String>,
}

#[derive(Debug, Default)]
pub struct Effects {
    pub start: Vec<CallRequest>,
    pub cancel: Vec<CallId>,
    /// What must be made durable now. `None` if the next checkpoint will do.
    pub commit: Option<Box<Changes>>,
    /// These need no commit.
    pub receipts: SmallVec<[Receipt; 1]>,
    /// When the key wants [`Event::Timer`], in Unix milliseconds.
    pub timer_ms: Option<i64>,
    /// The key has work under way, and must stay in memory.
    pub is_busy: bool,
    /// Roughly the bytes that became pending.
    pub parked_bytes: usize,
    /// For each finished record, a bit for each call whose saved result it used, and for each that `when` ruled out.
    pub avoided: SmallVec<[(u64, u64); 1]>,
    /// Calls that were made for some items, each with the number of those that kept their result.
    pub kept_items: Vec<(usize, u64)>,
    /// A record had the timestamp of its key's latest, in another partition.
    pub is_tied: bool,
    /// A record got through all its expressions.
    pub expressions_worked: bool,
    /// The answers that were cached for the key must go.
    pub forgets_cache: bool,
}

/// What lands together, or not at all.
#[derive(Debug, Default)]
pub struct Changes {
    /// The key's state must be saved with it.
    pub saves_state: bool,
    pub writes: Vec<Write>,
    pub index: Vec<IndexEntry>,
    pub letters: Vec<LetterOp>,
    pub repaired: Vec<String>,
    /// Each with its record, for the dead letter should a sink refuse it.
    pub rows: Vec<(Row, Option<Arc<Record>>)>,
    /// Records that leave no trace in a state, and so are marked as finished in the position.
    pub offsets: Vec<(Partition, Offset)>,
    pub receipts: SmallVec<[Receipt; 1]>,
    /// When each record whose values it writes was published.
    pub published_us: SmallVec<[i64; 1]>,
    /// The requests of the records that it finishes, whose answers are of use again if the store rejects it.
    pub attempts: Vec<Attempt>,
}

/// What a circuit breaker watches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Circuit {
    /// An index into the rules' calls.
    Call(usize),
    Expressions,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Parking {
    Allowed,
    /// `limits.max_pending` is reached, or Redis is nearly full.
    Full,
    /// There is no Scheduler: the source is a file.
    Never,
}

/// How a job stands towards an endpoint's backlog.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// It queues behind the backlog.
    New,
    /// The same, and it is parked, so a closed gate holds it too.
    Parked,
    /// It is parked and its turn has come, so it only needs room in the endpoint's queue.
    Admitted,
    /// Its calls have begun, and the budget still counts it.
    UnderWay,
}

/// The world around a key, as far as a transition depends on it. The defaults are those of a world where nothing
/// fails or waits.
pub trait Conditions {
    /// What keeps a call from being made now: [`Cause::Outage`], [`Cause::Refusals`] or [`Cause::Limit`].
    fn obstacle(&self, _call: usize, _standing: Standing) -> Option<Cause> {
        None
    }

    /// Whether the cache can answer, whatever the obstacle.
    fn is_cached(&self, _call: usize, _request: &Request) -> bool {
        false
    }

    /// Whether it is time to try an open circuit, with a request that has or has not failed before.
    fn is_probe_due(&self, _circuit: Circuit, _has_failed: bool) -> bool {
        false
    }

    /// The same, and if so the turn is taken.
    fn take_probe(&self, _circuit: Circuit, _has_failed: bool) -> bool {
        false
    }

    /// The Unix millisecond of the latest recovery, takeover or change of rules.
    fn recovered_ms(&self, _circuit: Circuit) -> i64 {
        0
    }

    /// Judges a failed expression, which kills its record unless so many fail that the rules are presumed broken.
    fn judge_expression(&self, _history: History, _cause: &str) -> Judgement {
        Judgement::Refused
    }

    /// Whether a record has got through its expressions since this time, by the circuit breaker's clock.
    fn have_expressions_worked_since(&self, _us: i64) -> bool {
        false
    }

    /// Whether any of the key's requests has left its endpoint's queue.
    fn have_calls_begun(&self) -> bool {
        true
    }

    /// Whether a request that has been queued for a second should make room, and wait in the store. If so, the
    /// endpoint has a backlog from now on.
    fn must_withdraw(&self, _call: usize) -> bool {
        false
    }

    /// How many of one key's overlapping requests may be under way.
    fn overlap_window(&self) -> usize {
        0
    }

    fn parking(&self) -> Parking {
        Parking::Never
    }
}

/// The [`Conditions`] of a rehearsal.
pub struct Calm;

impl Conditions for Calm {}
