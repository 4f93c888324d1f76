//! The handle's lists of keys: those that have a state, and those that are pending.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::Instant;

use super::{Error, Pipeline};
use crate::port::{IndexRange, KeyName};
use crate::state::KeyState;
use crate::state::index::{EntryKind, FAILED_GROUP, Group, parse_member};
use crate::status::explain::position;
use crate::status::view::RecordPosition;

/// A search that has found too little by then gives what it has, and where to go on.
const PATIENCE: Duration = Duration::from_millis(500);
const KEYS_PER_READ: usize = 1000;
const BYTES_PER_LOAD: usize = 4 << 20;

#[derive(Debug, Clone, Default, Serialize, JsonSchema)]
pub struct KeyPage {
    pub keys: Vec<ListedKey>,
    /// Pass this as `after` for the next page. Null on the last one. A page before the last may be short or empty.
    pub next: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, JsonSchema)]
pub struct ListedKey {
    pub key: String,
    /// That of its latest record.
    pub position: Option<RecordPosition>,
    /// How many of its records are pending.
    pub pending: u64,
    /// What the first of those waits for, as in `/status`.
    pub call: Option<String>,
    pub cause: Option<&'static str>,
}

/// Which pending keys to list. An empty prefix and `None` stand for any.
#[derive(Debug, Clone, Copy, Default)]
pub struct PendingFilter<'a> {
    pub prefix: &'a str,
    pub call: Option<&'a str>,
    pub cause: Option<&'a str>,
}

impl Pipeline {
    /// The keys that start with `prefix`, in no order that lasts beyond a page. While keys come and go, one may be
    /// listed twice, and a page may exceed `limit`.
    pub async fn keys(&self, prefix: &str, after: &str, limit: usize) -> Result<KeyPage, Error> {
        // A page may end inside one step of the store's scan. `after` is then the step's cursor, the cursor that followed
        // it, and the last key that was listed.
        let mut parts = after.splitn(3, '~');
        let (mut cursor, mut resumed) = (parts.next().unwrap_or_default().to_string(), parts.next().zip(parts.next()));
        let (mut found, began) = (Vec::new(), Instant::now());
        let next = loop {
            let (mut keys, following) = self.services.store.scan(&cursor, prefix, KEYS_PER_READ).await?;
            keys.retain(|key| !key.is_keyless());
            keys.sort_unstable();
            let mut room = limit - found.len();
            match resumed.take() {
                Some((expected, last)) if expected == following => keys.retain(|key| key.as_str() > last),
                // The step now covers other keys, so none of them can be left out.
                Some(_) => room = keys.len(),
                None => {}
            }
            let is_cut = keys.len() > room;
            found.extend(keys.into_iter().take(room));
            if let Some(last) = found.last().filter(|_| is_cut) {
                break Some(format!("{cursor}~{following}~{last}"));
            }
            cursor = following;
            if cursor.is_empty() || found.len() >= limit || began.elapsed() >= PATIENCE {
                break (!cursor.is_empty()).then_some(cursor);
            }
        };
        found.sort_unstable();
        found.dedup();
        Ok(KeyPage { keys: self.summarize_keys(&found).await?, next })
    }

    /// Partition by partition, and in each by what they wait for, the next one due first.
    pub async fn pending_keys(&self, filter: PendingFilter<'_>, after: &str, limit: usize) -> Result<KeyPage, Error> {
        let store = &self.services.store;
        let is_wanted = |name: &str| match Group::parse(name) {
            Some(Group::Due(_, lane)) => {
                lane.cause.entry_kind() == EntryKind::Pending
                    && filter.call.is_none_or(|call| call == lane.call)
                    && filter.cause.is_none_or(|cause| cause == lane.cause.as_str())
            }
            _ => name == FAILED_GROUP && filter.cause == Some(FAILED_GROUP),
        };
        let groups = store.summary().await?.groups.into_iter().filter(|group| is_wanted(&group.name));
        let mut ranges: Vec<_> = groups.map(|group| IndexRange::group(&group.name, KEYS_PER_READ)).collect();
        ranges.retain(|range| range.before.as_str() > after);
        // The first is taken from the end.
        ranges.sort_by(|a, b| b.after.cmp(&a.after));

        let (mut found, mut last, began) = (Vec::new(), after.to_string(), Instant::now());
        while let Some(range) = ranges.last().filter(|_| found.len() < limit) {
            let range = IndexRange { after: last.clone().max(range.after.clone()), ..range.clone() };
            let mut members = store.index(&[range]).await?.concat().into_iter();
            let is_last_read = members.len() < KEYS_PER_READ;
            while found.len() < limit
                && let Some(member) = members.next()
            {
                let key = parse_member(&member).map(|(_, key)| key);
                found.extend(key.filter(|key| !key.is_keyless() && key.as_str().starts_with(filter.prefix)));
                last = member;
            }
            if is_last_read && members.len() == 0 {
                ranges.pop();
            }
            if began.elapsed() >= PATIENCE {
                break;
            }
        }
        Ok(KeyPage { keys: self.summarize_keys(&found).await?, next: (!ranges.is_empty()).then_some(last) })
    }

    /// Leaves out those that have no record. One whose state cannot be read is listed, and `explain` says why.
    pub(super) async fn summarize_keys(&self, mut keys: &[KeyName]) -> Result<Vec<ListedKey>, Error> {
        let (ruleset, mut listed) = (self.ruleset()?, Vec::new());
        while !keys.is_empty() {
            let stored = self.services.store.load(&keys[..keys.len().min(KEYS_PER_READ)], BYTES_PER_LOAD).await?;
            let (loaded, rest) = keys.split_at(stored.len());
            for (key, stored) in loaded.iter().zip(stored) {
                let mut entry = ListedKey { key: key.to_string(), ..ListedKey::default() };
                if let Ok(state) = KeyState::decode(key, stored.head, stored.body, stored.erasure, &ruleset.rules) {
                    if state.accepted.latest.is_none() && state.queue.is_empty() {
                        continue;
                    }
                    entry.position = state.accepted.latest.as_ref().map(|latest| position(latest.message.origin));
                    entry.pending = state.queue.len();
                    entry.call = state.wait.as_ref().map(|wait| wait.lane.call.to_string());
                    entry.cause = state.wait.as_ref().map(|wait| wait.lane.cause.as_str());
                }
                listed.push(entry);
            }
            keys = rest;
        }
        Ok(listed)
    }
}
