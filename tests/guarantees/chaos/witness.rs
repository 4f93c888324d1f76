//! The two places from which a run is watched: the API, and a reader of Redis. Both write to the history.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use redis::{Client, Commands, Connection, RedisResult};

use crate::guarantees::history::{History, Symptom};
use crate::guarantees::job::api::{self, Incoming};
use crate::guarantees::job::log::Traffic;
use crate::guarantees::job::view::{Place, View};
use crate::support::api::{Answer, Api, Call};
use crate::support::eventually;
use crate::support::redis::RedisSentinel;

/// Each process sends its number in this header.
pub const PROCESS_HEADER: &str = "x-process";

/// The reader stores the number of each read here, in the same transaction. If the number goes back, Redis itself has
/// lost a tail that the reader had seen. Nothing else excuses a value that goes back.
const MARKER: &str = "reader:marker";
/// Gives nil for what is not there, as the other reads do.
const IS_MEMBER: &str = "return redis.call('SISMEMBER', KEYS[1], ARGV[1]) == 1 and ''";
const KEYS_PER_READ: usize = 50;
/// The instances may find a tail lost this long before the reader does, or go on building on it for this long after.
const LOST_TAIL_MARGIN: Duration = Duration::from_secs(15);

pub struct Witness {
    pub api: Api,
    pub history: Arc<Mutex<History>>,
    /// The Unix time at which the history starts.
    pub began: Duration,
    /// How often the reader has read every key.
    rounds: Arc<AtomicU64>,
    is_over: Arc<AtomicBool>,
    reader: Option<JoinHandle<()>>,
}

impl Witness {
    pub fn start(mut history: History, traffic: Traffic, redis: &RedisSentinel) -> Self {
        let began = SystemTime::UNIX_EPOCH.elapsed().unwrap() - history.now();
        let history = Arc::new(Mutex::new(history));
        let shared = history.clone();
        let api = Api::start(move |call| answer(&mut shared.lock(), call));
        let sentinel = redis.sentinel.connection();
        let reader = Reader { sentinel, primary: None, attempts: 0, marked: 0, history: history.clone(), traffic };
        let is_over = Arc::new(AtomicBool::new(false));
        let rounds = Arc::new(AtomicU64::new(0));
        let (flag, counter) = (is_over.clone(), rounds.clone());
        Self { api, history, began, rounds, is_over, reader: Some(thread::spawn(move || reader.run(&flag, &counter))) }
    }

    /// Returns once the history has all that is in Redis now.
    pub fn catch_up(&self) {
        let goal = self.rounds.load(Ordering::Relaxed) + 2;
        eventually("the reader has seen every key", || self.rounds.load(Ordering::Relaxed) >= goal);
    }

    /// Returns once the reader has had a last look at every key.
    pub fn stop(&mut self) {
        self.catch_up();
        self.is_over.store(true, Ordering::Relaxed);
        self.reader.take().unwrap().join().unwrap();
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

fn answer(history: &mut History, call: &Call) -> Answer {
    let incoming = Incoming {
        process: call.headers[PROCESS_HEADER].parse().unwrap(),
        path: &call.path,
        body: &call.body,
        idempotency_key: call.headers.get("idempotency-key").cloned(),
        mishap: None,
    };
    // A few answers are slow, so that a fault finds finished records above an unfinished one.
    let delay = Duration::from_millis(fastrand::u64(..if fastrand::u8(..100) == 0 { 500 } else { 20 }));
    match api::serve(history, incoming) {
        Ok(body) => Answer::json(body).after(delay),
        Err(Symptom::Status(status)) => Answer::status(status).after(delay),
        Err(Symptom::Throttled(wait)) => {
            Answer { headers: vec![("retry-after", wait.as_secs().to_string())], ..Answer::status(429) }
        }
        Err(Symptom::Hang | Symptom::Closed | Symptom::Unreachable) => {
            Answer::status(504).after(Duration::from_secs(60))
        }
    }
}

struct Reader {
    sentinel: Connection,
    primary: Option<(u16, Connection)>,
    attempts: u64,
    /// The marker that Redis is known to have stored.
    marked: u64,
    history: Arc<Mutex<History>>,
    traffic: Traffic,
}

impl Reader {
    fn run(mut self, is_over: &AtomicBool, rounds: &AtomicU64) {
        // The number of a key is also that of an address, and there are more of those.
        let numbers: Vec<usize> = (0..self.traffic.addresses()).collect();
        while !is_over.load(Ordering::Relaxed) {
            let mut is_whole = true;
            for numbers in numbers.chunks(KEYS_PER_READ) {
                // Redis may be down, and the next round tries again.
                is_whole &= self.read(numbers).is_ok();
                thread::sleep(Duration::from_millis(20));
            }
            rounds.fetch_add(is_whole.into(), Ordering::Relaxed);
        }
    }

    fn read(&mut self, numbers: &[usize]) -> RedisResult<()> {
        let mut ask = redis::cmd("SENTINEL");
        let (host, port): (String, u16) =
            ask.arg(&["get-master-addr-by-name", RedisSentinel::NAME]).query(&mut self.sentinel)?;
        let mut primary = match self.primary.take() {
            Some((known, connection)) if known == port => connection,
            _ => Client::open((host, port))?.get_connection()?,
        };

        let marker = primary.get::<_, Option<u64>>(MARKER)?.unwrap_or(0);
        if marker < std::mem::replace(&mut self.marked, marker) {
            let mut history = self.history.lock();
            let since = history.ended.saturating_sub(LOST_TAIL_MARGIN);
            history.tail_lost(since, LOST_TAIL_MARGIN);
        }

        self.attempts += 1;
        let job = self.history.lock().job;
        let mut transaction = redis::pipe();
        transaction.atomic().set(MARKER, self.attempts).ignore();
        for place in numbers.iter().flat_map(|&it| job.places(it).into_iter().chain([job.place_of_address(it)])) {
            match place {
                Place::String(name) => transaction.get(name),
                Place::Field(name, field) => transaction.hget(name, field),
                Place::Member(name, member) => transaction.cmd("EVAL").arg(IS_MEMBER).arg(1).arg(name).arg(member),
                Place::Score(name, member) => transaction.zscore(name, member),
            };
        }
        let values: Vec<Option<String>> = transaction.query(&mut primary)?;
        self.marked = self.attempts;
        self.primary = Some((port, primary));

        let mut history = self.history.lock();
        for (&number, values) in numbers.iter().zip(values.chunks(values.len() / numbers.len())) {
            let (address, values) = values.split_last().unwrap();
            history.saw(number, View::parse(values));
            history.saw_address(number, address.as_deref());
        }
        Ok(())
    }
}
