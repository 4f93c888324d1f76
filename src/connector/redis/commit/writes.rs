//! The users' writes, as the commit script takes them.
//!
//! A plain string goes with all others in bulk. Every other write is a list: its commit's index and its own; its key's
//! number, or a channel; the type that the name must hold; its role; its field or member; its claim; the dimension of
//! its vector; and its command, without the key.

use std::collections::HashMap;

use sluicebox_actors::port::{Claim, DataType, Op, Write};

use super::plan::{Keys, Strings};
use crate::connector::redis::layout::{claim_field, expiry_ms};
use crate::connector::redis::pack::List;

/// The most fields in one HSET.
const MAX_FIELDS: usize = 1_000;

/// A write, after the index of its commit and its own.
type Numbered<'a> = (usize, usize, &'a Write);

pub(super) struct Writes<'a> {
    writes: Vec<Numbered<'a>>,
    /// The names that cannot go in bulk, with their type and, once declared, their key's number.
    names: HashMap<&'a str, (&'static str, Option<usize>)>,
    sends_values: bool,
    keeps_claims: bool,
    pub has_claims: bool,
    /// A name may be emptied and then get another type or dimension, so the script must follow its members.
    pub may_change_types: bool,
}

impl<'a> Writes<'a> {
    pub fn new(writes: Vec<Numbered<'a>>, in_bulk: bool, sends_values: bool, keeps_claims: bool) -> Self {
        let (mut names, mut has_claims, mut may_change_types) = (HashMap::new(), false, false);
        for (_, _, write) in &writes {
            let is_claimed = keeps_claims && write.claim.is_some();
            let is_plain = in_bulk && !is_claimed && write.target.kind == DataType::String && adds(write);
            if !is_plain && write.target.kind != DataType::Publish {
                names.entry(write.target.name.as_str()).or_insert((type_name(write), None));
                has_claims |= is_claimed;
            }
        }
        if !names.is_empty() {
            let differs = |write: &Write| names.get(&*write.target.name).is_some_and(|held| held.0 != type_name(write));
            may_change_types = writes.iter().any(|(_, _, write)| write.target.kind == DataType::Vset || differs(write));
        }
        Self { writes, names, sends_values, keeps_claims, has_claims, may_change_types }
    }

    /// Moves the plain strings to `outputs`, and returns the bytes of their values.
    pub fn add_plain(&mut self, outputs: &mut Strings) -> usize {
        let mut bytes = 0;
        self.writes.retain(|(_, _, write)| {
            let (Op::Put { arguments, ttl } | Op::Renew { arguments, ttl }) = &write.op else { return true };
            if write.target.kind != DataType::String || self.names.contains_key(&*write.target.name) {
                return true;
            }
            let value = arguments.first().map_or(&[][..], |value| value);
            bytes += value.len();
            outputs.push(&[&write.target.name], if self.sends_values { value } else { &[] }, *ttl);
            false
        });
        bytes
    }

    pub fn encode_others(&mut self, keys: &mut Keys) -> List {
        let (mut list, writes) = (List::default(), std::mem::take(&mut self.writes));
        let runs: Vec<_> = writes.chunk_by(|first, next| self.share_a_command(first, next)).collect();
        for run in runs.into_iter().flat_map(|run| run.chunks(MAX_FIELDS)) {
            let (commit, number, write) = run[0];
            let (name, is_channel) = (&*write.target.name, write.target.kind == DataType::Publish);
            let claim = write.claim.filter(|_| self.keeps_claims && !write.target.kind.is_notice());
            let key = self.names.get_mut(name).filter(|_| !is_channel);
            let key = key.map(|(_, key)| *key.get_or_insert_with(|| keys.push(&[name])));
            list.push_list(|item| {
                item.push(commit).push(number);
                match key {
                    Some(key) => item.push(key),
                    None => item.push(name),
                };
                item.push(type_name(write)).push(role(write)).push(&*write.target.part);
                match claim {
                    Some(claim) => item.push_list(|list| {
                        list.push(&claim_field(&write.target)[..]).push(&claim_bytes(claim)[..]).push(claim.until_ms);
                    }),
                    None => item.push(false),
                };
                item.push(dimension(write));
                self.push_command(item, write);
                for (_, _, field) in &run[1..] {
                    item.push(&*field.target.part).push(self.value(field, 0));
                }
            });
        }
        list
    }

    /// One HSET sets a run of fields.
    fn share_a_command(&self, (commit, _, first): &Numbered, (next_commit, _, next): &Numbered) -> bool {
        let is_field = |write: &Write| {
            write.target.kind == DataType::Hash && adds(write) && !(self.keeps_claims && write.claim.is_some())
        };
        !self.may_change_types
            && (commit, role(first), &first.target.name) == (next_commit, role(next), &next.target.name)
            && is_field(first)
            && is_field(next)
    }

    fn value<'w>(&self, write: &'w Write, index: usize) -> &'w [u8] {
        write.arguments().get(index).filter(|_| self.sends_values).map_or(&[], |value| value)
    }

    /// Pushes nothing for a write that has no command.
    fn push_command(&self, item: &mut List, write: &Write) {
        let (kind, part) = (write.target.kind, &*write.target.part);
        let value = |index| self.value(write, index);
        match (&write.op, kind) {
            (Op::Claim, _) => item,
            (Op::Delete | Op::Expire(_), DataType::Stream | DataType::Publish) => item,
            (Op::Expire(Some(ttl)), _) => item.push("PEXPIRE").push(&*expiry_ms(*ttl).to_string()),
            (Op::Expire(None), _) => item.push("PERSIST"),
            (Op::Delete, DataType::String) => item.push("DEL"),
            (Op::Delete, DataType::Hash) => item.push("HDEL").push(part),
            (Op::Delete, DataType::Set) => item.push("SREM").push(part),
            (Op::Delete, DataType::Zset | DataType::Geo) => item.push("ZREM").push(part),
            (Op::Delete, DataType::Vset) => item.push("VREM").push(part),
            (Op::Put { ttl: Some(ttl), .. } | Op::Renew { ttl: Some(ttl), .. }, DataType::String) => {
                item.push("SET").push(value(0)).push("PX").push(&*expiry_ms(*ttl).to_string())
            }
            (_, DataType::String) => item.push("SET").push(value(0)),
            (_, DataType::Hash) => item.push("HSET").push(part).push(value(0)),
            (_, DataType::Set) => item.push("SADD").push(part),
            (_, DataType::Zset) => item.push("ZADD").push(value(0)).push(part),
            (_, DataType::Geo) => item.push("GEOADD").push(value(0)).push(value(1)).push(part),
            (_, DataType::Vset) => {
                item.push("VADD").push("FP32").push(value(0)).push(part).push("NOQUANT").push("SETATTR").push(value(1))
            }
            (_, DataType::Publish) => item.push("PUBLISH").push(value(0)),
            (_, DataType::Stream) => {
                item.push("XADD");
                if !value(0).is_empty() {
                    item.push("MAXLEN").push(value(0));
                }
                (1..write.arguments().len()).fold(item.push("*"), |item, index| item.push(value(index)))
            }
        };
    }
}

fn adds(write: &Write) -> bool {
    matches!(write.op, Op::Put { .. } | Op::Renew { .. })
}

/// The script's `PUT`, `RENEW` and `DELETE`, or another number.
fn role(write: &Write) -> usize {
    match write.op {
        Op::Put { .. } => 0,
        Op::Renew { .. } => 1,
        Op::Delete => 2,
        Op::Expire(_) | Op::Claim => 3,
    }
}

/// As Redis's TYPE says it.
fn type_name(write: &Write) -> &'static str {
    match write.target.kind {
        DataType::String => "string",
        DataType::Hash => "hash",
        DataType::Set => "set",
        DataType::Zset | DataType::Geo => "zset",
        DataType::Vset => "vectorset",
        DataType::Stream => "stream",
        DataType::Publish => "channel",
    }
}

/// 0 for a write that has no vector.
pub(super) fn dimension(write: &Write) -> usize {
    match (write.target.kind, write.arguments().first()) {
        (DataType::Vset, Some(vector)) => vector.len() / 4,
        _ => 0,
    }
}

/// Signed numbers have their top bit flipped, so that they sort as their bytes do.
fn claim_bytes(Claim { key, origin, .. }: Claim) -> Vec<u8> {
    let sortable = |number: i64| (number ^ i64::MIN).to_be_bytes();
    let (offset, time) = (sortable(origin.offset.0), sortable(origin.timestamp_us));
    [&key.to_be_bytes()[..], &origin.log.to_be_bytes(), &origin.partition.0.to_be_bytes(), &offset, &time].concat()
}
