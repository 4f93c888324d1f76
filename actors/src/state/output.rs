//! What a key has written to Redis, and the writes that turn it into what a record wants.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use smallvec::{SmallVec, smallvec};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::write::{Claim, Op, Write};
use crate::rules::message::Origin;
use crate::rules::write::{Arguments, DataType, Target, Wanted};

/// An expiring string or hash up to this size is renewed by writing it again, which also mends it if someone deleted it.
const SMALL_BYTES: usize = 1024;
/// A larger one only gets a new expiry, but is written whole at least this often while its key gets records.
const REWRITE_EVERY: Duration = Duration::from_secs(60);

/// A target that the key's rules name, and what was last written there.
#[derive(Debug, Clone, PartialEq)]
pub struct Output {
    pub target: Target,
    /// A hash of what it holds, or `None` if it holds nothing.
    pub digest: Option<u64>,
    /// Kept if it may have to be written again with no record at hand.
    pub value: Option<Bytes>,
    pub ttl: Option<Duration>,
    /// If the target can pass between keys: the record that made its value.
    pub origin: Option<Origin>,
}

/// Who writes, and when.
#[derive(Clone, Copy)]
pub struct Author {
    /// See [`Claim::key`]. `None` if its writes need no claims.
    pub key: Option<u64>,
    pub origin: Origin,
    /// From when each `ttl` counts.
    pub touched_ms: i64,
    pub now_ms: i64,
}

#[derive(Debug, Default)]
pub struct Diff {
    pub outputs: Vec<Output>,
    pub writes: Vec<Write>,
    /// Something differs from what the key knew, even if only in that a target is now known to be empty.
    pub differs: bool,
    /// A reader can see a difference.
    pub changes_values: bool,
}

impl Author {
    /// What is left of `ttl`. Zero once it has passed.
    pub fn ttl_left(&self, ttl: Duration) -> Duration {
        ttl.saturating_sub(Duration::from_millis((self.now_ms - self.touched_ms).max(0).unsigned_abs()))
    }

    pub fn has_expired(&self, ttl: Option<Duration>) -> bool {
        ttl.is_some_and(|ttl| self.ttl_left(ttl).is_zero())
    }

    pub fn write(&self, output: &Output, op: Op) -> Write {
        let claim = self.key.zip(output.origin).map(|(key, origin)| {
            let until_ms = match output.ttl {
                _ if op == Op::Delete || key == Claim::KEYLESS => Some(self.now_ms),
                Some(ttl) if !output.target.kind.has_members() => Some(self.touched_ms + ttl.as_millis() as i64),
                _ => None,
            };
            Claim { key, origin, until_ms }
        });
        Write { target: output.target.clone(), op, claim }
    }

    fn put(&self, output: &Output, arguments: Arguments) -> Write {
        self.write(output, Op::Put { arguments, ttl: self.string_ttl(output) })
    }

    fn string_ttl(&self, output: &Output) -> Option<Duration> {
        output.ttl.filter(|_| output.target.kind == DataType::String).map(|ttl| self.ttl_left(ttl))
    }

    fn expire(&self, output: &Output) -> Write {
        let op = Op::Expire(output.ttl.map(|ttl| self.ttl_left(ttl)));
        Write { target: Target::new(output.target.kind, &output.target.name, ""), op, claim: None }
    }
}

impl Output {
    pub fn is_present(&self) -> bool {
        self.digest.is_some()
    }

    pub fn size_bytes(&self) -> usize {
        self.target.name.len() + self.target.part.len() + self.value.as_ref().map_or(0, Bytes::len)
    }
}

pub(super) fn digest(arguments: &[Bytes]) -> u64 {
    let first = xxh3_64(arguments.first().map_or(&[], |first| first));
    arguments.iter().skip(1).fold(first, |sum, next| xxh3_64_with_seed(next, sum))
}

/// Finds the last of some items that equals a given one, in time that grows no faster than their number.
enum Lookup<'a, T: ?Sized> {
    Few(SmallVec<[&'a T; 8]>),
    Many(HashMap<&'a T, usize, foldhash::fast::FixedState>),
}

impl<'a, T: ?Sized + Eq + std::hash::Hash> Lookup<'a, T> {
    fn new(items: impl Iterator<Item = &'a T>) -> Self {
        let items: SmallVec<_> = items.collect();
        if items.spilled() { Self::Many(items.into_iter().zip(0..).collect()) } else { Self::Few(items) }
    }

    fn find(&self, item: &T) -> Option<usize> {
        match self {
            Self::Few(items) => items.iter().rposition(|known| *known == item),
            Self::Many(positions) => positions.get(item).copied(),
        }
    }
}

/// One of a key's two groups of outputs: the immediate ones, or the others.
pub struct OutputGroup<'a> {
    pub old: &'a [Output],
    /// The other group, which may have fields in the same hashes.
    pub other: &'a [Output],
    /// Whether the rules have both groups.
    pub is_one_of_two: bool,
}

impl OutputGroup<'_> {
    /// The writes that turn the group into `wanted`. With `rewrites`, also those that seem to be in place.
    pub fn diff(&self, wanted: Vec<Wanted>, rewrites: bool, author: &Author) -> Diff {
        let mut diff = Diff { outputs: Vec::with_capacity(wanted.len()), ..Diff::default() };
        let wanted_at = Lookup::new(wanted.iter().map(|wanted| &wanted.target));
        let old_at = Lookup::new(self.old.iter().map(|old| &old.target));
        let other_at = Lookup::new(self.other.iter().map(|other| &other.target));
        for gone in self.old.iter().filter(|old| old.is_present()) {
            if wanted_at.find(&gone.target).or(other_at.find(&gone.target)).is_none() {
                diff.writes.push(author.write(gone, Op::Delete));
                (diff.differs, diff.changes_values) = (true, true);
            }
        }

        // Where two rules give one target, the later wins.
        let wins: SmallVec<[bool; 16]> =
            (0..wanted.len()).map(|at| wanted_at.find(&wanted[at].target) == Some(at)).collect();
        drop(wanted_at);
        // The fields of hashes, each as its index in the outputs, its value and whether it must be written.
        let mut fields = Vec::new();
        for (wanted, _) in wanted.into_iter().zip(wins).filter(|(_, wins)| *wins) {
            let old = old_at.find(&wanted.target).map(|at| &self.old[at]);
            let arguments = wanted.arguments.filter(|_| !author.has_expired(wanted.ttl));
            let digest = arguments.as_deref().map(digest);
            let differs = old.is_none_or(|old| old.digest != digest || (digest.is_some() && old.ttl != wanted.ttl));
            diff.differs |= differs;
            diff.changes_values |= old.and_then(|old| old.digest) != digest;

            let kind = wanted.target.kind;
            let keeps_value =
                (wanted.ttl.is_some() && !kind.has_members()) || (self.is_one_of_two && kind == DataType::Hash);
            // A value that stays keeps its claim, so that writing it again takes no name back from a newer record.
            let origin =
                old.and_then(|old| old.origin).filter(|_| !differs).or(wanted.is_shared.then_some(author.origin));
            let value = arguments.iter().flatten().next().filter(|_| keeps_value).cloned();
            let output = Output { target: wanted.target, digest, value, ttl: wanted.ttl, origin };
            match arguments {
                Some(arguments) if kind == DataType::Hash => {
                    let had_ttl = old.is_some_and(|old| old.ttl.is_some());
                    fields.push(Field { output: diff.outputs.len(), arguments, is_due: differs || rewrites, had_ttl });
                }
                _ if !differs && !rewrites => {}
                Some(arguments) => diff.writes.push(author.put(&output, arguments)),
                None => diff.writes.push(author.write(&output, Op::Delete)),
            }
            diff.outputs.push(output);
        }
        self.write_hashes(fields, author, &mut diff);
        diff
    }

    /// Someone may have deleted a hash, and one field must not bring it back partial. So a hash that has any field to
    /// write gets all that the key has in it.
    fn write_hashes(&self, fields: Vec<Field>, author: &Author, Diff { outputs, writes, .. }: &mut Diff) {
        if !fields.iter().any(|field| field.is_due) {
            return;
        }
        let name = |field: &Field| outputs[field.output].target.name.as_str();
        let due = Lookup::new(fields.iter().filter(|field| field.is_due).map(name));
        let ours = Lookup::new(outputs.iter().map(|output| &output.target));
        for other in self.other.iter().filter(|other| other.target.kind == DataType::Hash) {
            if let Some(value) = &other.value
                && due.find(&other.target.name).is_some()
                && ours.find(&other.target).is_none()
            {
                writes.push(author.put(other, smallvec![value.clone()]));
            }
        }
        let mut expiries = Vec::new();
        for field in fields.into_iter().filter(|field| due.find(name(field)).is_some()) {
            let output = &outputs[field.output];
            writes.push(author.put(output, field.arguments));
            expiries.extend((output.ttl.is_some() || field.had_ttl).then(|| author.expire(output)));
        }
        expiries.dedup();
        writes.append(&mut expiries);
    }
}

struct Field {
    output: usize,
    arguments: Arguments,
    is_due: bool,
    had_ttl: bool,
}

/// Adds the writes that start the `ttl` of these strings and hashes again, but for those that `writes` puts already.
/// Large values were last written whole at `rewritten_ms`. Tells whether all of them now are.
pub fn renew<'a>(
    outputs: impl Iterator<Item = &'a Output>,
    author: &Author,
    takes_names_back: bool,
    rewritten_ms: i64,
    writes: &mut Vec<Write>,
) -> bool {
    let mut expiring: Vec<_> = outputs.filter(|output| output.ttl.is_some() && output.value.is_some()).collect();
    if expiring.is_empty() {
        return false;
    }
    let written =
        Lookup::new(writes.iter().filter(|write| write.is_required()).map(|write| write.target.name.as_str()));
    expiring.retain(|output| written.find(&output.target.name).is_none() && !author.has_expired(output.ttl));
    drop(written);
    expiring.sort_by_key(|output| &output.target.name);

    let mut is_whole = true;
    for of_name in expiring.chunk_by(|one, other| one.target.name == other.target.name) {
        let first = of_name[0];
        let fresh_for = REWRITE_EVERY.min(first.ttl.unwrap_or_default() / 2).as_millis() as i64;
        let is_large = of_name.iter().map(|output| output.size_bytes()).sum::<usize>() > SMALL_BYTES;
        let only_expires = is_large
            && author.now_ms < rewritten_ms + fresh_for
            && of_name.iter().all(|output| output.origin.is_none());
        is_whole &= !only_expires;
        for output in of_name.iter().filter(|_| !only_expires) {
            let op = Op::Renew { arguments: output.value.iter().cloned().collect(), ttl: author.string_ttl(output) };
            let mut write = author.write(output, op);
            if let Some(claim) = write.claim.as_mut().filter(|_| takes_names_back) {
                claim.origin = author.origin;
            }
            writes.push(write);
        }
        if only_expires || first.target.kind == DataType::Hash {
            writes.push(author.expire(first));
        }
    }
    is_whole
}
