//! A transaction as calls of the commit script: one call on a single server, three stages on a sharded one.

mod call;
mod plan;
mod repeats;
mod writes;

use std::collections::HashMap;

use futures_util::future::try_join_all;
use redis::cluster_routing::Slot;
use sluicebox_actors::port::{Committed, DataType, KeyCommit, PortResult, Rejection, StateSwap, Transaction, Write};

use self::call::Outcome;
use super::layout::Layout;
use super::link::{Link, MAX_ARGUMENTS};

/// A commit's state, with its writes from index `first` on. They land together.
#[derive(Clone, Copy)]
struct Part<'a> {
    /// Its index in the transaction's `keys`.
    commit: usize,
    state: Option<&'a StateSwap>,
    first: usize,
    writes: &'a [Write],
}

/// What one call does.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Whole,
    /// Checks the fences, applies the letters and erasures, and adds to the index.
    Open,
    /// Stores the states and writes of one slot.
    Keys,
    /// Checks and moves the fences, with the positions, the index and the repairs.
    Close,
}

#[derive(Clone, Copy)]
pub struct Commit<'a> {
    pub link: &'a Link,
    pub layout: &'a Layout,
    pub transaction: &'a Transaction,
    /// With `false` it only tells what would happen.
    pub applies: bool,
}

/// A transaction's parts by slot, and the commits with a required write outside their key's slot.
struct Split<'a> {
    slots: HashMap<Slot, Vec<Part<'a>>>,
    strays: Vec<(usize, Rejection)>,
    /// A commit without a state has writes in several slots.
    is_spread: bool,
}

impl<'a> Commit<'a> {
    pub async fn run(self) -> PortResult<Committed> {
        if self.store_repeats().await? {
            return Ok(Committed::Applied { dead_letters: None });
        }
        let has_parts = self.parts().any(|part| part.state.is_some() || !part.writes.is_empty());
        let outcome = if self.link.is_sharded() && has_parts {
            self.run_in_stages().await?
        } else {
            self.call(Stage::Whole, self.parts().collect()).await?
        };
        Ok(match outcome {
            Outcome::Applied(count) | Outcome::AppliedBefore(count) => {
                Committed::Applied { dead_letters: self.has_letters().then_some(count) }
            }
            Outcome::Fenced => Committed::Fenced,
            Outcome::Rejected(mut rejected) => {
                let first_write = |rejection: &Rejection| match rejection {
                    Rejection::Conflict => None,
                    Rejection::Refused { write, .. } => Some(*write),
                };
                rejected.sort_by_key(|(commit, rejection)| (*commit, first_write(rejection)));
                rejected.dedup_by_key(|(commit, _)| *commit);
                Committed::Rejected(rejected)
            }
        })
    }

    fn has_letters(&self) -> bool {
        self.transaction.keys.iter().any(|commit| !commit.letters.is_empty())
    }

    fn parts(&self) -> impl Iterator<Item = Part<'a>> + use<'a> {
        let part = |(commit, KeyCommit { state, writes, .. }): (usize, &'a KeyCommit)| Part {
            commit,
            state: state.as_ref(),
            first: 0,
            writes,
        };
        self.transaction.keys.iter().enumerate().map(part)
    }

    async fn run_in_stages(self) -> PortResult<Outcome> {
        let split = self.split_by_slot();
        // A refusal in one slot must not leave the same commit's write in another.
        if split.is_spread || !split.strays.is_empty() || !self.applies {
            match (Self { applies: false, ..self }).open_and_store(&split).await? {
                Outcome::Applied(_) if self.applies => {}
                other => return Ok(other),
            }
        }
        let dead_letters = match self.open_and_store(&split).await? {
            Outcome::Applied(count) => count,
            other => return Ok(other),
        };
        Ok(match self.call(Stage::Close, Vec::new()).await? {
            Outcome::Applied(_) | Outcome::AppliedBefore(_) => Outcome::Applied(dead_letters),
            other => other,
        })
    }

    async fn open_and_store(self, split: &Split<'a>) -> PortResult<Outcome> {
        let opened = self.call(Stage::Open, Vec::new()).await?;
        if !matches!(opened, Outcome::Applied(_)) {
            return Ok(opened);
        }
        let mut rejected = try_join_all(split.slots.values().map(|parts| self.store_slot(parts))).await?.concat();
        rejected.extend(split.strays.iter().cloned());
        Ok(if rejected.is_empty() { opened } else { Outcome::Rejected(rejected) })
    }

    /// Stores one slot's parts in order, in as few calls as the limit on arguments allows.
    async fn store_slot(mut self, mut parts: &[Part<'a>]) -> PortResult<Vec<(usize, Rejection)>> {
        let mut rejected = Vec::new();
        while !parts.is_empty() {
            let mut keys = 0;
            let fit = parts.iter().take_while(|part| {
                keys += 3 + part.writes.len();
                keys <= MAX_ARGUMENTS
            });
            let (call, rest) = parts.split_at(fit.count().max(1));
            if let Outcome::Rejected(more) = self.call(Stage::Keys, call.to_vec()).await? {
                rejected.extend(more);
                self.applies = false;
            }
            parts = rest;
        }
        Ok(rejected)
    }

    /// The writes of a commit that has no state may lie anywhere.
    fn split_by_slot(&self) -> Split<'a> {
        let mut split = Split { slots: HashMap::new(), strays: Vec::new(), is_spread: false };
        for part in self.parts() {
            if let Some(state) = part.state {
                let home = self.layout.slot(&state.key);
                match part.writes.iter().position(|write| write.is_required() && is_stray(write, home)) {
                    None => split.slots.entry(home).or_default().push(part),
                    Some(write) => {
                        let name = &part.writes[write].target.name;
                        let reason = format!("on Redis Cluster, `{name}` must have its key as its hash tag");
                        split.strays.push((part.commit, Rejection::Refused { write, reason }));
                    }
                }
                continue;
            }
            let mut first_slot = None;
            for (first, write) in part.writes.iter().enumerate() {
                let slot = Slot::for_key(&write.target.name);
                split.is_spread |= *first_slot.get_or_insert(slot) != slot;
                split.slots.entry(slot).or_default().push(Part { first, writes: std::slice::from_ref(write), ..part });
            }
        }
        split
    }
}

/// A channel is no key, so a script in any slot may publish to it.
fn is_stray(write: &Write, home: Slot) -> bool {
    write.target.kind != DataType::Publish && Slot::for_key(&write.target.name) != home
}
