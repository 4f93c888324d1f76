//! What a one-at-a-time run of the log does to each key. It follows the documentation, and not the engine.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::job::api::result_of_b;
use super::job::log::{CLEARS, Content, Entry, FILTERED, Fields};
use super::job::{Call, Job, Keying};

#[derive(Default)]
pub struct Model {
    pub keys: BTreeMap<usize, Key>,
    /// The records that cannot be parsed, where that leaves them without a key.
    pub keyless_dead: Vec<usize>,
    pub outcomes: BTreeMap<String, u64>,
}

pub struct Key {
    /// The first stands for the time before any record. Then come the records and tombstones that the key accepts.
    pub steps: Vec<Step>,
    /// The records that have the key as their message key, and cannot be parsed.
    pub malformed: Vec<usize>,
    /// The first step in the key's last partition. Those before it may be `late`, as the partitions interleave.
    pub last_move: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub n: usize,
    pub sent: Duration,
    /// It is decided under rules of at least this meaning.
    pub meaning: u32,
    pub effect: Effect,
    /// The `x` of the previous record.
    pub previous: Option<i32>,
    /// The latest step that cleared or erased the key.
    pub last_reset: usize,
    /// For each call, the step that last changed its input.
    input_changed: [usize; 3],
    /// Whether a call's input or a value differs from the step before.
    pub is_change: bool,
    partition: usize,
    message_key: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Effect {
    Write(Fields),
    Clear { x: i32 },
    Erase,
}

/// Consecutive steps that give a call the same input, and so need one answer between them.
#[derive(Debug, Clone)]
pub struct Run {
    pub input: i32,
    pub steps: RangeInclusive<usize>,
}

impl Step {
    pub fn fields(&self) -> Option<Fields> {
        if let Effect::Write(fields) = self.effect { Some(fields) } else { None }
    }

    pub fn input(&self, call: Call) -> Option<i32> {
        self.fields().map(|fields| match call {
            Call::A => fields.a,
            Call::B => fields.b,
            Call::C => result_of_b(fields.b),
        })
    }

    pub fn input_changed(&self, call: Call) -> usize {
        self.input_changed[call as usize]
    }

    pub fn dies(&self) -> bool {
        self.fields().is_some_and(|fields| fields.is_fatal())
    }

    fn outcome(&self) -> &'static str {
        match self.effect {
            Effect::Clear { .. } | Effect::Erase => "cleared",
            Effect::Write(_) if self.dies() => "dead",
            Effect::Write(_) if self.is_change => "changed",
            Effect::Write(_) => "unchanged",
        }
    }
}

impl Key {
    fn new(first: &Entry) -> Self {
        let nothing = Step {
            n: 0,
            sent: Duration::ZERO,
            meaning: 0,
            effect: Effect::Erase,
            previous: None,
            last_reset: 0,
            input_changed: [0; 3],
            is_change: false,
            partition: first.partition,
            message_key: first.message_key,
        };
        Self { steps: vec![nothing], malformed: Vec::new(), last_move: 0 }
    }

    pub fn last(&self) -> &Step {
        self.steps.last().unwrap()
    }

    pub fn step_of(&self, n: usize) -> Option<usize> {
        self.steps.binary_search_by_key(&n, |step| step.n).ok()
    }

    /// The newest step that was sent by then.
    pub fn sent_by(&self, at: Duration) -> usize {
        self.steps.partition_point(|step| step.sent <= at) - 1
    }

    pub fn has_moved(&self) -> bool {
        self.last_move > 0
    }

    pub fn lies_in(&self, partitions: &[usize]) -> bool {
        partitions.contains(&self.last().partition)
    }

    pub fn runs(&self, call: Call) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for (at, step) in self.steps.iter().enumerate() {
            let Some(input) = step.input(call) else { continue };
            runs.pop_if(|_| step.input_changed(call) < at);
            runs.push(Run { input, steps: step.input_changed(call)..=at });
        }
        runs
    }

    fn accept(&mut self, job: &Job, entry: &Entry, effect: Effect) -> &Step {
        let (at, before) = (self.steps.len(), *self.last());
        let previous = match before.effect {
            Effect::Write(Fields { x, .. }) | Effect::Clear { x } => Some(x),
            Effect::Erase => None,
        };
        let Entry { n, sent, meaning, partition, message_key, .. } = *entry;
        let is_change = effect != before.effect || (job.previous && previous != before.previous);
        let mut step = Step { n, sent, meaning, effect, previous, is_change, partition, message_key, ..before };
        if step.fields().is_none() {
            step.last_reset = at;
        }
        for call in Call::ALL.into_iter() {
            if step.input(call) != before.input(call) {
                step.input_changed[call as usize] = at;
            }
        }
        if partition != before.partition {
            self.last_move = at;
        }
        self.steps.push(step);
        self.last()
    }
}

impl Model {
    pub fn run(job: &Job, log: &[Entry]) -> Self {
        let mut model = Self::default();
        for entry in log {
            let outcome = model.apply(job, entry);
            *model.outcomes.entry(outcome.into()).or_default() += 1;
        }
        model
    }

    fn apply(&mut self, job: &Job, entry: &Entry) -> &'static str {
        let key = self.keys.entry(entry.key).or_insert_with(|| Key::new(entry));
        let is_keyed_by_message = job.keying == Keying::MessageKey;
        match entry.content {
            Content::Malformed => {
                if is_keyed_by_message { &mut key.malformed } else { &mut self.keyless_dead }.push(entry.n);
                "dead"
            }
            Content::Record(Fields { a: FILTERED, .. }) => "filtered",
            Content::Record(Fields { a: CLEARS, x, .. }) => key.accept(job, entry, Effect::Clear { x }).outcome(),
            Content::Record(fields) => key.accept(job, entry, Effect::Write(fields)).outcome(),
            Content::Tombstone if is_keyed_by_message => key.accept(job, entry, Effect::Erase).outcome(),
            // It erases every key whose newest record had its message key.
            Content::Tombstone => {
                let is_meant =
                    |newest: &Step| newest.effect != Effect::Erase && newest.message_key == entry.message_key;
                let erased = self.keys.values_mut().filter(|key| is_meant(key.last()));
                erased.fold("filtered", |_, key| key.accept(job, entry, Effect::Erase).outcome())
            }
        }
    }
}
