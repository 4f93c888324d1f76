//! A backfill's progress, and the listing of its keys.
//!
//! One instance scans the stored keys, and puts each into the index under its partition, never more than a few thousand
//! ahead. From there each key's owner wakes it like any other, and the key's commit takes it out again.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Orders;
use crate::port::{
    DocumentName, IndexEntry, IndexRange, KeyCommit, KeyName, PortResult, Store, Summary, Transaction, Unavailable,
    Version,
};
use crate::rules::Rules;
use crate::services::Services;
use crate::state::KeyState;
use crate::state::index::{Cause, EntryKind, FAILED_GROUP, Group, Lane, parse_member};
use crate::status::view::{BackfillState, BackfillView};

const LISTED_AHEAD: u64 = 20_000;
const KEYS_PER_SCAN: usize = 300;
const BYTES_PER_LOAD: usize = 4 << 20;
const POLL: Duration = Duration::from_millis(500);

/// Its JSON is part of the stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Backfill {
    pub state: BackfillState,
    pub started_at: DateTime<Utc>,
    pub ended_at: Option<DateTime<Utc>>,
    pub rules_version: u64,
    /// The keys that the count found, and those that the listing has passed.
    keys: u64,
    listed: u64,
    /// Counted when it ends.
    failed: u64,
    /// Where the count or the listing goes on. `None` once the listing has ended.
    cursor: Option<String>,
}

impl Backfill {
    pub fn new(rules_version: u64, now: DateTime<Utc>) -> Self {
        let (state, cursor) = (BackfillState::Counting, Some(String::new()));
        Self { state, started_at: now, ended_at: None, rules_version, keys: 0, listed: 0, failed: 0, cursor }
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.state, BackfillState::Counting | BackfillState::Running)
    }

    pub fn end(&mut self, state: BackfillState, summary: &Summary, now: DateTime<Utc>) {
        let view = self.view(summary);
        (self.listed, self.failed) = (view.done, view.failed);
        (self.state, self.ended_at) = (state, Some(now));
    }

    pub fn view(&self, summary: &Summary) -> BackfillView {
        let Self { state, started_at, ended_at, rules_version, .. } = *self;
        let left =
            if self.is_under_way() { count(summary, Cause::Backfill) + count(summary, Cause::Background) } else { 0 };
        let keys = if state == BackfillState::Done { self.listed } else { self.keys.max(self.listed) };
        let failures = summary.groups.iter().filter(|group| group.name == FAILED_GROUP);
        let failed = if self.is_under_way() { failures.map(|group| group.count).sum() } else { self.failed };
        BackfillView {
            state,
            started_at,
            ended_at,
            rules_version,
            keys,
            done: self.listed.saturating_sub(left),
            failed,
        }
    }

    /// The latest backfill, with its version in the store.
    pub async fn read(store: &dyn Store) -> PortResult<(Version, Option<Self>)> {
        let (version, text) = store.document(DocumentName::Backfill, Version::ABSENT).await?;
        let backfill = text.map(|text| serde_json::from_str(&text)).transpose();
        Ok((
            version,
            backfill
                .map_err(|error| Unavailable(format!("the backfill's progress in Redis is unreadable: {error}")))?,
        ))
    }

    /// False if another instance has changed it meanwhile.
    pub async fn write(&self, store: &dyn Store, expected: Version) -> PortResult<bool> {
        store
            .swap_document(DocumentName::Backfill, expected, Version::fresh(), &serde_json::json!(self).to_string())
            .await
    }
}

fn groups(summary: &Summary, cause: Cause) -> impl Iterator<Item = &crate::port::IndexGroup> {
    summary
        .groups
        .iter()
        .filter(move |group| matches!(Group::parse(&group.name), Some(Group::Due(_, lane)) if lane.cause == cause))
}

fn count(summary: &Summary, cause: Cause) -> u64 {
    groups(summary, cause).map(|group| group.count).sum()
}

/// The next page of a scan over all stored keys, with their states, and the cursor of the page after it. A state that
/// cannot be read is left out: it is named when its key gets a record.
pub async fn scan_states(
    store: &dyn Store,
    cursor: &str,
    rules: &Rules,
    mut visit: impl FnMut(KeyName, KeyState),
) -> PortResult<String> {
    let (keys, next) = store.scan(cursor, "", KEYS_PER_SCAN).await?;
    let mut keys = keys.as_slice();
    while !keys.is_empty() {
        let found = store.load(keys, BYTES_PER_LOAD).await?;
        let (loaded, rest) = keys.split_at(found.len());
        for (key, stored) in loaded.iter().zip(found).filter(|(key, _)| !key.is_keyless()) {
            let state = KeyState::decode(key, stored.head, stored.body, stored.erasure, rules).ok();
            state
                .into_iter()
                .filter(|state| state.accepted.latest.is_some())
                .for_each(|state| visit(key.clone(), state));
        }
        keys = rest;
    }
    Ok(next)
}

#[derive(Default)]
pub(super) struct Lister {
    /// Whether a backfill was under way, and when that was seen.
    seen: Option<(bool, Instant)>,
}

impl Lister {
    pub fn is_running(&self) -> bool {
        self.seen.is_some_and(|(is_running, _)| is_running)
    }

    /// Does a little of the listing, if that is this instance's to do. Tells whether it has more to do at once.
    pub async fn step(&mut self, services: &Services, orders: &Orders, summary: &Summary) -> PortResult<bool> {
        let (store, queued) = (&*services.store, count(summary, Cause::Backfill));
        let is_fresh = self.seen.is_some_and(|(_, at)| at.elapsed() < POLL);
        let has_work = orders.leads() && (self.is_running() || queued > 0);
        if !has_work && (is_fresh || (!orders.leads() && queued == 0)) {
            return Ok(false);
        }
        let (version, backfill) = Backfill::read(store).await?;
        let backfill = backfill.filter(Backfill::is_under_way);
        self.seen = Some((backfill.is_some(), Instant::now()));
        let mut backfill = match backfill {
            _ if !orders.leads() => return Ok(false),
            None => return unlist(store, summary).await,
            Some(backfill) => backfill,
        };
        match backfill.cursor.take() {
            Some(cursor) if backfill.state == BackfillState::Counting => {
                let (keys, next) = store.scan(&cursor, "", 20 * KEYS_PER_SCAN).await?;
                backfill.keys += keys.len() as u64;
                backfill.state = if next.is_empty() { BackfillState::Running } else { BackfillState::Counting };
                backfill.cursor = Some(next);
            }
            Some(cursor) if queued < LISTED_AHEAD => {
                let (lane, now_ms, mut index) = (Lane::new(Cause::Backfill, ""), services.clock.now_ms(), Vec::new());
                let list =
                    |key: KeyName, state: KeyState| index.push(IndexEntry::due(&key, state.partition, &lane, now_ms));
                let next = scan_states(store, &cursor, &orders.ruleset.rules, list).await?;
                backfill.listed += index.len() as u64;
                backfill.cursor = (!next.is_empty()).then_some(next);
                store.commit(&Transaction::of(KeyCommit { index, ..KeyCommit::default() })).await?;
            }
            None if queued + count(summary, Cause::Background) == 0 => {
                backfill.end(BackfillState::Done, summary, services.clock.now());
                match (backfill.listed, backfill.failed) {
                    (keys, 0) => tracing::info!("the backfill is done, after {keys} keys"),
                    (keys, failed) => tracing::warn!(
                        "the backfill is done, but failed for {failed} of {keys} keys, which keep their old values \
                        (/keys?cause=failed lists them)"
                    ),
                }
            }
            _ => return Ok(false),
        }
        backfill.write(store, version).await?;
        Ok(true)
    }
}

/// Takes some of a cancelled backfill's keys out of the index, and tells whether there were any.
async fn unlist(store: &dyn Store, summary: &Summary) -> PortResult<bool> {
    let Some(group) = groups(summary, Cause::Backfill).next() else { return Ok(false) };
    let members = store.index(&[IndexRange::group(&group.name, KEYS_PER_SCAN)]).await?.concat();
    let keys = members.iter().filter_map(|member| parse_member(member));
    let index = keys.map(|(_, key)| IndexEntry::new(EntryKind::Backfill, &key, Vec::new())).collect();
    store.commit(&Transaction::of(KeyCommit { index, ..KeyCommit::default() })).await?;
    Ok(true)
}
