//! The keys and arguments of one call of the commit script.
//!
//! The keys are the heads, the bodies and the plain outputs, then all others. Only those that the call uses are
//! declared, since Redis refuses a script that names a missing key while its slot migrates.
//!
//! The first argument is a map of flags, and of the numbers of the shared keys. Named lists follow:
//!
//! | name | holds |
//! |---|---|
//! | `heads`, `bodies`, `outputs`; `head_ttls`, `body_ttls`, `output_ttls` | a value and a ttl for each of those keys |
//! | `writes` | the users' other writes: see [`Writes`] |
//! | `fences` | each one's field, and its expected epoch or `false` |
//! | `letters`, `index_changes` | see `lua/commit/letters.lua` and `lua/index.lua` |
//! | `commands` | what needs no check: a command's name, its key's number and its arguments |

use std::collections::HashSet;
use std::time::Duration;

use redis::Cmd;
use sluicebox_actors::port::{DataType, Expected, IndexEntry, KeyCommit, QueueOp, StateSwap, Version, Write};

use super::writes::Writes;
use super::{Commit, Part, Stage, is_stray};
use crate::connector::redis::layout::{
    StatePart, erasure_field, expiry_ms, fence_field, push_joined, queue_field, token_text,
};
use crate::connector::redis::letter;
use crate::connector::redis::pack::{Item, Joined, List};
use crate::connector::redis::script::COMMIT;

/// Up to this average size, reading whole strings with one MGET costs Redis less than asking about each.
const SMALL_BYTES: usize = 512;

pub(super) struct Call<'a> {
    pub commit: Commit<'a>,
    pub stage: Stage,
    pub parts: Vec<Part<'a>>,
    /// Names that must not be declared. Their writes are left out.
    pub forbidden: HashSet<&'a str>,
    /// Whether plain strings may take the script's short path, which gives up if one cannot be written.
    pub in_bulk: bool,
}

/// Names of Redis keys, each made of pieces.
#[derive(Default)]
pub(super) struct Keys {
    text: String,
    ends: Vec<usize>,
    /// How many of the call's keys come before these.
    offset: usize,
}

impl Keys {
    /// Returns the key's index in Lua's `KEYS`.
    pub fn push(&mut self, pieces: &[&str]) -> usize {
        pieces.iter().for_each(|piece| self.text.push_str(piece));
        self.ends.push(self.text.len());
        self.offset + self.ends.len()
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.ends.iter().scan(0, |start, &end| Some(&self.text[std::mem::replace(start, end)..end]))
    }
}

/// Strings for the script's `set_strings`.
#[derive(Default)]
pub(super) struct Strings {
    keys: Keys,
    values: List,
    /// It ends with the last value that has one.
    ttls: List,
}

impl Strings {
    pub fn push(&mut self, name: &[&str], value: impl Item, ttl: Option<Duration>) {
        if let Some(ttl) = ttl {
            for _ in self.ttls.len()..self.values.len() {
                self.ttls.push(false);
            }
            self.ttls.push(&*expiry_ms(ttl).to_string());
        }
        self.keys.push(name);
        self.values.push(value);
    }
}

/// What is gathered for one call.
#[derive(Default)]
struct Plan {
    flags: List,
    heads: Strings,
    bodies: Strings,
    outputs: Strings,
    other_keys: Keys,
    fences: List,
    letters: List,
    index_changes: List,
    commands: List,
    /// Whether it may use memory. Letters can be discarded when Redis is full.
    grows: bool,
}

impl Plan {
    fn flag(&mut self, name: &str, value: impl Item) {
        self.flags.push(name).push(value);
    }

    fn declare(&mut self, name: &str, key: &str) -> usize {
        let number = self.other_keys.push(&[key]);
        self.flag(name, number);
        number
    }

    fn command(&mut self, name: &str, key: usize, arguments: &[&[u8]]) {
        self.commands.push_list(|command| {
            command.push(name).push(key);
            arguments.iter().for_each(|argument| _ = command.push(*argument));
        });
    }
}

impl<'a> Call<'a> {
    pub fn encode(&self) -> Cmd {
        let Commit { link, applies, .. } = self.commit;
        let mut plan = Plan::default();
        plan.flag("applies", applies);
        self.add_states(&mut plan);

        let mut writes = Writes::new(self.writes(), self.in_bulk, applies, !link.is_sharded());
        let output_bytes = writes.add_plain(&mut plan.outputs);
        plan.flag("outputs_are_small", output_bytes <= SMALL_BYTES * plan.outputs.values.len());
        plan.other_keys.offset = plan.heads.values.len() + plan.bodies.values.len() + plan.outputs.values.len();
        let others = writes.encode_others(&mut plan.other_keys);
        plan.flag("may_change_types", writes.may_change_types);
        plan.grows = plan.other_keys.offset > 0 || !others.is_empty();

        if applies {
            self.states().for_each(|state| self.add_queue(&mut plan, state));
        }
        if self.stage != Stage::Keys {
            self.add_shared(&mut plan, writes.has_claims);
        }
        plan.flag("grows", plan.grows);
        assemble(plan, others)
    }

    fn states(&self) -> impl Iterator<Item = &'a StateSwap> {
        self.parts.iter().filter_map(|part| part.state)
    }

    /// Each write that is sent, with the index of its commit and its own.
    fn writes(&self) -> Vec<(usize, usize, &'a Write)> {
        let mut writes = Vec::with_capacity(self.parts.iter().map(|part| part.writes.len()).sum());
        for part in &self.parts {
            let state = part.state.filter(|_| self.stage == Stage::Keys);
            for (number, write) in (part.first..).zip(part.writes) {
                let strays = |state: &StateSwap| is_stray(write, self.commit.layout.slot(&state.key));
                let is_left_out = (!write.is_required() && state.is_some_and(strays))
                    || (write.target.kind != DataType::Publish && self.forbidden.contains(write.target.name.as_str()));
                if !is_left_out {
                    writes.push((part.commit, number, write));
                }
            }
        }
        writes
    }

    fn add_states(&self, plan: &mut Plan) {
        let Commit { layout, applies, .. } = self.commit;
        let (mut expectations, mut bytes) = (Vec::with_capacity(17 * self.parts.len()), 0);
        for state in self.states() {
            let (mode, expected) = match state.expected {
                Expected::Version(held) => (0, held),
                Expected::VersionOrExpired(held) => (1, held),
                Expected::Since(first) => (2, first),
            };
            let version = state.version.0.to_be_bytes();
            expectations.push(mode);
            expectations.extend(expected.0.to_be_bytes());
            expectations.extend(version);
            // The new head's size is the best guess at the old one's. Format 1 kept the body in it too.
            bytes += state.head.as_ref().map_or(8 * SMALL_BYTES, |head| head.len());
            bytes += state.body.as_ref().map_or(0, |body| body.len() / 4);

            let name = layout.pieces(StatePart::Head, &state.key);
            match &state.head {
                Some(head) if applies => plan.heads.push(&name, Joined(&[&version, head]), state.ttl),
                _ => plan.heads.push(&name, false, None),
            }
            if applies {
                self.add_body(&mut plan.bodies, state);
            }
        }
        plan.flag("expectations", &expectations[..]);
        plan.flag("heads_are_small", bytes <= SMALL_BYTES * plan.heads.values.len());
    }

    fn add_body(&self, bodies: &mut Strings, state: &StateSwap) {
        let name = || self.commit.layout.pieces(StatePart::Body, &state.key);
        let had_ttl = matches!(state.expected, Expected::VersionOrExpired(_));
        match (&state.head, &state.body) {
            (Some(_), Some(body)) if !body.is_empty() => bodies.push(&name(), &body[..], state.ttl),
            (None, _) | (_, Some(_)) => bodies.push(&name(), false, None),
            // A head that was deleted by hand may have left its body.
            _ if state.expected == Expected::Version(Version::ABSENT) => bodies.push(&name(), false, None),
            _ if state.ttl.is_some() || had_ttl => bodies.push(&name(), true, state.ttl),
            _ => {}
        }
    }

    fn add_queue(&self, plan: &mut Plan, state: &StateSwap) {
        let operations = if state.head.is_some() { &state.queue[..] } else { &[QueueOp::Clear] };
        if operations.is_empty() {
            return;
        }
        let queue = plan.other_keys.push(&self.commit.layout.pieces(StatePart::Queue, &state.key));
        for operation in operations {
            match operation {
                QueueOp::Put(number, bytes) => plan.command("HSET", queue, &[queue_field(*number).as_bytes(), bytes]),
                QueueOp::Remove(number) => plan.command("HDEL", queue, &[queue_field(*number).as_bytes()]),
                QueueOp::Clear => plan.command("DEL", queue, &[]),
            }
        }
    }

    /// What lies in the slot of the checkpoint.
    fn add_shared(&self, plan: &mut Plan, has_claims: bool) {
        let Commit { layout, transaction, applies, .. } = self.commit;
        let (opens, closes) = (self.stage != Stage::Close, self.stage != Stage::Open);
        let checkpoint = plan.declare("checkpoint", &layout.checkpoint);
        let epoch = token_text(transaction.epoch.0);
        plan.flag("epoch", &*epoch);
        for fence in &transaction.fences {
            let expected = fence.expected.map(|expected| token_text(expected.0));
            plan.fences.push_list(|item| _ = item.push(&*fence_field(fence.partition)).push(expected.as_deref()));
        }
        if opens && self.commit.has_letters() {
            plan.declare("dead", &layout.dead);
        }
        if has_claims {
            plan.declare("claims", &layout.claims);
        }
        if !applies {
            return;
        }

        let commits: Vec<&KeyCommit> = match self.stage {
            Stage::Whole => self.parts.iter().map(|part| &transaction.keys[part.commit]).collect(),
            _ => transaction.keys.iter().collect(),
        };
        if opens {
            self.add_letters_and_erasures(plan, &commits);
        }
        let mut may_expire = has_claims;
        for entry in commits.iter().flat_map(|commit| &commit.index) {
            if closes || !entry.members.is_empty() {
                plan.index_changes.push(&*entry.id).push(pack_entry(entry).as_deref());
                plan.grows |= !entry.members.is_empty();
                may_expire |= entry.until_ms.is_some();
            }
        }
        if !plan.index_changes.is_empty() {
            plan.declare("index", &layout.index);
            plan.declare("entries", &layout.entries);
            plan.flag("keeps_old_members", !closes);
        }
        if may_expire {
            plan.declare("expiries", &layout.expiries);
        }
        if !closes {
            return;
        }
        let mut repairs = None;
        for repair in commits.iter().flat_map(|commit| &commit.repaired) {
            let key = *repairs.get_or_insert_with(|| plan.other_keys.push(&[&layout.repairs]));
            plan.command("ZREM", key, &[repair.as_bytes()]);
        }
        for fence in &transaction.fences {
            let (field, position_field) = (fence_field(fence.partition), format!("position:{}", fence.partition));
            let position = fence.position.as_ref().map(|at| serde_json::to_vec(at).expect("a position is plain data"));
            let mut arguments = vec![field.as_bytes(), epoch.as_bytes()];
            arguments.extend(position.iter().flat_map(|position| [position_field.as_bytes(), position]));
            plan.command("HSET", checkpoint, &arguments);
            plan.grows = true;
        }
    }

    fn add_letters_and_erasures(&self, plan: &mut Plan, commits: &[&KeyCommit]) {
        let layout = self.commit.layout;
        for operation in commits.iter().flat_map(|commit| &commit.letters) {
            letter::push(&mut plan.letters, operation);
            plan.grows |= operation.letter().is_some();
        }
        if !plan.letters.is_empty() {
            plan.declare("dead_index", &layout.dead_index);
        }
        let mut erasures = None;
        for state in commits.iter().filter_map(|commit| commit.state.as_ref()) {
            if let Some(note) = &state.erasure {
                let key = *erasures.get_or_insert_with(|| plan.other_keys.push(&[&layout.erasures]));
                plan.command("HSET", key, &[&erasure_field(&state.key), note]);
                plan.grows = true;
            }
        }
    }
}

/// As `lua/index.lua` stores it, or `None` if it is to be removed.
fn pack_entry(entry: &IndexEntry) -> Option<Vec<u8>> {
    if entry.members.is_empty() {
        return None;
    }
    let mut packed = List::default();
    packed.push(entry.size_bytes as usize).push(entry.until_ms);
    entry.members.iter().for_each(|member| _ = packed.push(&**member));
    Some(packed.into_bytes())
}

fn assemble(plan: Plan, writes: List) -> Cmd {
    let Plan { flags, heads, bodies, outputs, other_keys, fences, letters, index_changes, commands, .. } = plan;
    let keys = [&heads.keys, &bodies.keys, &outputs.keys, &other_keys];
    let lists = [
        ("heads", heads.values),
        ("head_ttls", heads.ttls),
        ("bodies", bodies.values),
        ("body_ttls", bodies.ttls),
        ("outputs", outputs.values),
        ("output_ttls", outputs.ttls),
        ("writes", writes),
        ("fences", fences),
        ("letters", letters),
        ("index_changes", index_changes),
        ("commands", commands),
    ];
    let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
    let lists: Vec<_> = lists.map(|(name, list)| (name, list.into_bytes())).collect();
    let flags = flags.into_map();

    let count = keys.iter().map(|keys| keys.ends.len()).sum();
    let bytes = keys.iter().map(|keys| keys.text.len()).chain(lists.iter().map(|(_, list)| list.len())).sum::<usize>();
    let mut command = COMMIT.begin(Cmd::with_capacity(count + 32, bytes + flags.len() + 256), count);
    keys.iter().flat_map(|keys| keys.names()).for_each(|name| push_joined(&mut command, [name]));
    command.arg(flags);
    for (name, list) in lists {
        command.arg(name).arg(list);
    }
    command
}
