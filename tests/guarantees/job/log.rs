//! The messages that the job reads, and a generator of them.

use std::time::Duration;

use fastrand::Rng;

use super::{Job, Keying, key_name};

/// The values of `a` that mean something.
pub const CLEARS: i32 = 0;
pub const FILTERED: i32 = -1;
/// The API answers 400, until it is mended.
pub const REFUSED: i32 = 400;
/// The API answers 500, until it is mended.
pub const FAILING: i32 = 500;

/// One message of the log.
#[derive(Debug, Clone, Copy)]
pub struct Entry {
    /// Its number in the whole log, from 1. Timestamps rise with it.
    pub n: usize,
    pub key: usize,
    pub message_key: usize,
    pub partition: usize,
    pub content: Content,
    /// When the rig sent it.
    pub sent: Duration,
    /// The meaning of the oldest rules that any instance had then.
    pub meaning: u32,
}

#[derive(Debug, Clone, Copy)]
pub enum Content {
    Record(Fields),
    Tombstone,
    Malformed,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Fields {
    pub a: i32,
    pub b: i32,
    /// Only ever rises, and no call reads it.
    pub x: i32,
    pub email: u32,
    /// The number of the record with which the key took this address.
    pub claim: u32,
}

impl Fields {
    pub const FIRST: Self = Self { a: 1, b: 1, x: 1, email: 0, claim: 0 };

    pub fn is_fatal(&self) -> bool {
        matches!(self.a, REFUSED | FAILING)
    }
}

impl Entry {
    pub fn new(n: usize, key: usize, content: Content) -> Self {
        Self { n, key, message_key: key, partition: 0, content, sent: Duration::ZERO, meaning: 0 }
    }

    pub fn message_key(&self, job: &Job) -> String {
        match job.keying {
            Keying::MessageKey | Keying::Record => key_name(self.message_key),
            Keying::ForeignMessageKey | Keying::SharedMessageKey => format!(r#"{{"id":{}}}"#, self.message_key),
        }
    }

    pub fn payload(&self, job: &Job) -> Option<String> {
        let (Self { n, key, .. }, padding) = (self, "-".repeat(job.padding));
        match self.content {
            Content::Record(Fields { a, b, x, email, claim }) => Some(format!(
                r#"{{"n":{n},"key":"k{key}","a":{a},"b":{b},"x":{x},"email":{email},"claim":{claim},"p":"{padding}"}}"#
            )),
            Content::Tombstone => None,
            Content::Malformed => Some(format!(r#"{{"n":{n},"#)),
        }
    }
}

/// The number in a payload. A malformed one has it too, so this reads no JSON.
pub fn number_in(payload: &str) -> usize {
    payload.split_once(r#""n":"#).unwrap().1.split_once(',').unwrap().0.parse().unwrap()
}

/// What a generated log is like.
#[derive(Debug, Clone, Copy, Default)]
pub struct Traffic {
    pub keys: usize,
    pub partitions: usize,
    /// The share of messages that are more than a repeat of their key's last record.
    pub eventful: f64,
    /// The share of messages that go to key 0, on top of its own.
    pub hot: f64,
    /// Some keys move to another partition, as they do when a topic gets more.
    pub moves: bool,
}

impl Traffic {
    /// Few enough that keys take each other's.
    pub fn addresses(&self) -> usize {
        self.keys + 2
    }

    pub fn generate(&self, job: &Job, rng: &mut Rng, count: usize) -> Vec<Entry> {
        let producer = |key| Producer { fields: Fields::FIRST, message_key: key, partition: key % self.partitions };
        let mut generator = Generator {
            traffic: self,
            job,
            rng,
            keys: (0..self.keys).map(producer).collect(),
            holders: vec![None; self.addresses()],
        };
        (1..=count).map(|n| generator.entry(n)).collect()
    }
}

/// What a key's next record repeats.
struct Producer {
    fields: Fields,
    message_key: usize,
    partition: usize,
}

struct Generator<'a> {
    traffic: &'a Traffic,
    job: &'a Job,
    rng: &'a mut Rng,
    keys: Vec<Producer>,
    /// The key that holds each email address.
    holders: Vec<Option<usize>>,
}

impl Generator<'_> {
    fn entry(&mut self, n: usize) -> Entry {
        let key = if self.rng.f64() < self.traffic.hot { 0 } else { self.rng.usize(..self.traffic.keys) };
        let Producer { message_key, partition, .. } = &mut self.keys[key];
        if self.traffic.moves && self.rng.u8(..25) == 0 {
            *partition = self.rng.usize(..self.traffic.partitions);
        }
        if self.job.keying == Keying::SharedMessageKey && self.rng.u8(..5) == 0 {
            *message_key = *partition + self.traffic.partitions * self.rng.usize(..2);
        }
        let (message_key, partition) = (*message_key, *partition);
        Entry { message_key, partition, ..Entry::new(n, key, self.content(n, key)) }
    }

    fn content(&mut self, n: usize, key: usize) -> Content {
        let fields = &mut self.keys[key].fields;
        let event = if self.rng.f64() < self.traffic.eventful { self.rng.u8(..100) } else { 100 };
        match event {
            0..3 => {
                self.give_up_address(key);
                return Content::Tombstone;
            }
            3 => return Content::Malformed,
            4..9 => {
                let clear = Fields { a: CLEARS, ..*fields };
                self.give_up_address(key);
                return Content::Record(clear);
            }
            9..12 => return Content::Record(Fields { a: FILTERED, x: fields.x + 1000, ..*fields }),
            12..15 => fields.a = if self.job.retry_for.is_some() && self.rng.bool() { FAILING } else { REFUSED },
            15..55 => fields.a = self.rng.i32(1..5),
            55..75 => fields.b = self.rng.i32(1..9),
            75..100 => fields.x += 1,
            // A run of records that die is short.
            _ if fields.is_fatal() && self.rng.bool() => fields.a = 1,
            _ => {}
        }
        let has_lost_address = self.holders[fields.email as usize] != Some(key);
        if self.job.emails.is_some() && (has_lost_address || (event < 100 && self.rng.u8(..3) == 0)) {
            self.take_address(n, key);
        }
        Content::Record(self.keys[key].fields)
    }

    fn give_up_address(&mut self, key: usize) {
        self.holders[self.keys[key].fields.email as usize].take_if(|holder| *holder == key);
    }

    /// Mostly a free address. A key that loses its own to another takes a new one with its next record.
    fn take_address(&mut self, n: usize, key: usize) {
        self.give_up_address(key);
        let takes_any = self.rng.u8(..5) == 0;
        let choices = (0..self.holders.len()).filter(|&email| takes_any || self.holders[email].is_none());
        let email = self.rng.choice(choices.collect::<Vec<_>>()).unwrap();
        self.holders[email] = Some(key);
        self.keys[key].fields.email = email as u32;
        self.keys[key].fields.claim = n as u32;
    }
}
