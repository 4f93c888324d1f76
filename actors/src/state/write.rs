//! One change to one of the users' values in Redis.

use std::time::Duration;

use bytes::Bytes;

use crate::rules::message::Origin;
use crate::rules::write::{Arguments, Target};

#[derive(Debug, Clone, PartialEq)]
pub struct Write {
    pub target: Target,
    pub op: Op,
    /// Set if the target can pass from one key to another.
    pub claim: Option<Claim>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Op {
    /// Only a string has a `ttl` here, and without one it loses its expiry.
    Put { arguments: Arguments, ttl: Option<Duration> },
    /// The same as `Put`, for a value that is only written again to renew it.
    Renew { arguments: Arguments, ttl: Option<Duration> },
    /// Removes the string, field or member.
    Delete,
    /// Sets the expiry of the whole string or hash, or removes it.
    Expire(Option<Duration>),
    /// Writes nothing, and only records the claim.
    Claim,
}

impl Write {
    /// Whether a store that cannot make this write must refuse its key's commit. It leaves any other write out: a
    /// name that holds another type is not ours to delete or to renew.
    pub fn is_required(&self) -> bool {
        matches!(self.op, Op::Put { .. })
    }

    pub fn arguments(&self) -> &[Bytes] {
        match &self.op {
            Op::Put { arguments, .. } | Op::Renew { arguments, .. } => arguments,
            Op::Delete | Op::Expire(_) | Op::Claim => &[],
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.target.name.len() + self.target.part.len() + self.arguments().iter().map(Bytes::len).sum::<usize>()
    }
}

/// Says whose write it is. The store keeps the claim of the latest write to each target, and so knows its owner.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Claim {
    /// A hash of the key, or [`Claim::KEYLESS`].
    pub key: u64,
    /// The record that made the value.
    pub origin: Origin,
    /// The Unix millisecond from which the target is empty. The store may then prune the claim.
    pub until_ms: Option<i64>,
}

impl Claim {
    /// The `key` of records that have none. They own nothing, and are only kept in order.
    pub const KEYLESS: u64 = 0;

    /// The claim that the store keeps after a write with this one, or `None` if the write is to be left out.
    ///
    /// Only a target's owner deletes it, and an older record never overwrites a newer one's value. A deletion keeps the
    /// origin of the value that it removes, so that an older write which is still on its way stays out.
    pub fn over(self, held: Option<Self>, op: &Op) -> Option<Self> {
        let is_own = self.key != Self::KEYLESS && held.is_none_or(|held| held.key == self.key);
        match held {
            _ if *op == Op::Delete && is_own => {
                Some(Self { origin: held.map_or(self.origin, |held| held.origin), ..self })
            }
            _ if *op == Op::Delete && self.key != Self::KEYLESS => None,
            Some(held) if !is_own && self.is_older_than(&held) => None,
            _ => Some(self),
        }
    }

    /// By offset within a partition, and otherwise by timestamp. Without offsets, `offset` breaks a tie.
    fn is_older_than(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.origin, other.origin);
        if (ours.log, ours.partition) != (theirs.log, theirs.partition) {
            ours.timestamp_us < theirs.timestamp_us
        } else if ours.log == Origin::UNORDERED {
            (ours.timestamp_us, ours.offset) < (theirs.timestamp_us, theirs.offset)
        } else {
            ours.offset < theirs.offset
        }
    }
}
