//! Answers shared by equal requests, across keys and threads, also while they are in flight.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::rules::call::Call;
use crate::rules::json;
use crate::rules::request::{Request, Response};
use crate::state::effects::Reply;

const ENTRY_OVERHEAD_BYTES: usize = 256;

pub struct Cache {
    max_bytes: usize,
    state: Mutex<State>,
}

struct State {
    entries: LruCache<u128, Entry>,
    /// (key, request) for each entry.
    by_asker: BTreeSet<(u64, u128)>,
    bytes: usize,
    /// Those who wait for each request.
    in_flight: HashMap<u128, Vec<oneshot::Sender<Response>>>,
}

struct Entry {
    response: Response,
    stored: Instant,
    asker: u64,
}

#[derive(Clone, Copy)]
pub struct Lookup {
    pub request: u128,
    /// The key that asks.
    pub asker: u64,
    pub max_age: Duration,
    /// Fetch whatever the cache holds, and replace it.
    pub refresh: bool,
}

impl Lookup {
    pub fn new(call: &Call, request: &Request, asker: u64, refresh: bool) -> Self {
        let request = json::combine(call.definition, request.digest());
        Self { request, asker, max_age: call.cache.unwrap_or_default(), refresh }
    }
}

impl Cache {
    pub fn new(max_bytes: usize) -> Self {
        let state =
            State { entries: LruCache::unbounded(), by_asker: BTreeSet::new(), bytes: 0, in_flight: HashMap::new() };
        Self { max_bytes, state: Mutex::new(state) }
    }

    /// The reply, and whether it was shared. A failure is not: those who waited for it then ask for themselves.
    pub async fn get_or(&self, lookup: Lookup, fetch: impl Future<Output = Reply>) -> (Reply, bool) {
        let mut lead = None;
        while !lookup.refresh && lead.is_none() {
            let answer = {
                let mut state = self.state.lock();
                let fresh = state.entries.get(&lookup.request).filter(|entry| entry.stored.elapsed() < lookup.max_age);
                if let Some(entry) = fresh {
                    return (Reply::Answer(entry.response.clone()), true);
                }
                let Some(followers) = state.in_flight.get_mut(&lookup.request) else {
                    state.in_flight.insert(lookup.request, Vec::new());
                    lead = Some(Lead { cache: self, request: lookup.request, response: None });
                    continue;
                };
                let (follower, answer) = oneshot::channel();
                followers.push(follower);
                answer
            };
            if let Ok(response) = answer.await {
                return (Reply::Answer(response), true);
            }
        }
        let reply = fetch.await;
        if let Reply::Answer(response) = &reply {
            self.insert(&lookup, response.clone());
            lead.iter_mut().for_each(|lead| lead.response = Some(response.clone()));
        }
        (reply, false)
    }

    fn insert(&self, lookup: &Lookup, response: Response) {
        let mut state = self.state.lock();
        state.remove(lookup.request);
        state.bytes += size_bytes(&response);
        state.by_asker.insert((lookup.asker, lookup.request));
        state.entries.put(lookup.request, Entry { response, stored: Instant::now(), asker: lookup.asker });
        while state.bytes > self.max_bytes {
            let Some((&oldest, _)) = state.entries.peek_lru() else { break };
            state.remove(oldest);
        }
    }

    pub fn has(&self, lookup: &Lookup) -> bool {
        self.state.lock().entries.peek(&lookup.request).is_some_and(|entry| entry.stored.elapsed() < lookup.max_age)
    }

    pub fn remove(&self, lookup: &Lookup) {
        self.state.lock().remove(lookup.request);
    }

    /// Drops every answer that was fetched for this key.
    pub fn forget(&self, asker: u64) {
        let mut state = self.state.lock();
        while let Some(&(_, request)) = state.by_asker.range((asker, 0)..=(asker, u128::MAX)).next() {
            state.remove(request);
        }
    }
}

impl State {
    fn remove(&mut self, request: u128) {
        if let Some(entry) = self.entries.pop(&request) {
            self.bytes -= size_bytes(&entry.response);
            self.by_asker.remove(&(entry.asker, request));
        }
    }
}

fn size_bytes(response: &Response) -> usize {
    response.body.size() + ENTRY_OVERHEAD_BYTES
}

/// Held by the one request that others wait for.
struct Lead<'a> {
    cache: &'a Cache,
    request: u128,
    response: Option<Response>,
}

impl Drop for Lead<'_> {
    fn drop(&mut self) {
        let followers = self.cache.state.lock().in_flight.remove(&self.request);
        for (follower, response) in followers.into_iter().flatten().zip(self.response.iter().cycle()) {
            let _ = follower.send(response.clone());
        }
    }
}
