//! The names of a pipeline's keys, and how small values are spelled. `docs/storage.md` describes the same for users.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use redis::cluster_routing::Slot;
use redis::{Cmd, RedisWrite};
use sluicebox_actors::port::{DocumentName, KeyName, Partition, Target};
use xxhash_rust::xxh3::xxh3_128;

/// The version of the stored format. The scripts spell it too.
pub const FORMAT: &str = "2";
/// The format that is upgraded.
pub const OLD_FORMAT: &str = "1";
/// The field of `entries` that holds the sum of their sizes.
pub const PENDING_BYTES: &str = "#bytes";
/// Lua counts in floating point, and spells larger numbers with an exponent.
pub const LARGEST_COUNT: u64 = 1 << 46;

/// For each slot, the smallest number that leads to it as a hash tag.
static SLOT_TAGS: LazyLock<HashMap<Slot, String>> = LazyLock::new(|| {
    let mut tags = HashMap::new();
    for tag in (0u32..).map(|number| number.to_string()) {
        tags.entry(Slot::for_key(&tag)).or_insert(tag);
        if tags.len() == 16_384 {
            break;
        }
    }
    tags
});

/// The parts of a key's state, each a Redis key in the slot of the head.
#[derive(Clone, Copy, PartialEq)]
pub enum StatePart {
    Head,
    Body,
    Queue,
}

pub struct Layout {
    prefix: String,
    pub dead: String,
    pub dead_index: String,
    pub checkpoint: String,
    pub repairs: String,
    pub index: String,
    pub entries: String,
    pub claims: String,
    pub expiries: String,
    pub erasures: String,
    pub control: String,
    pub backfill: String,
    pub lease: String,
    pub upgrade_lease: String,
    pub instances: String,
}

impl Layout {
    pub fn new(name: &str) -> Self {
        Self::under(format!("sluicebox:{name}:"))
    }

    /// The same names again, for a trial that must touch nothing of the pipeline's.
    pub fn scratch(&self) -> Self {
        Self::under(format!("{}probe-{:08x}:", self.prefix, fastrand::u32(..)))
    }

    fn under(prefix: String) -> Self {
        let dead = format!("{prefix}dead");
        // A name without a hash tag is hashed whole, so using it as a tag leads to its slot.
        let beside_dead = |part: &str| format!("{prefix}{part}:{{{dead}}}");
        Self {
            dead_index: beside_dead("dead-index"),
            checkpoint: beside_dead("checkpoint"),
            repairs: beside_dead("repairs"),
            index: beside_dead("index"),
            entries: beside_dead("entries"),
            claims: beside_dead("claims"),
            expiries: beside_dead("expiries"),
            erasures: beside_dead("erasures"),
            control: format!("{prefix}control"),
            backfill: format!("{prefix}backfill"),
            lease: format!("{prefix}lease"),
            upgrade_lease: format!("{prefix}upgrade-lease"),
            instances: format!("{prefix}instances"),
            dead,
            prefix,
        }
    }

    /// The pieces that, joined, name a part of a key's state.
    pub fn pieces<'a>(&'a self, part: StatePart, key: &'a KeyName) -> [&'a str; 6] {
        let (prefix, text) = (self.prefix.as_str(), key.as_str());
        let word = ["key", "body", "queue"][part as usize];
        // Such a key makes no hash tag, so its head's whole name is hashed.
        if part != StatePart::Head && (text.is_empty() || text.starts_with('}')) {
            return [prefix, word, ".{", &SLOT_TAGS[&self.slot(key)], "}", text];
        }
        [prefix, word, ":{", text, "}", ""]
    }

    pub fn state(&self, part: StatePart, key: &KeyName) -> String {
        self.pieces(part, key).concat()
    }

    pub fn push_state(&self, command: &mut Cmd, part: StatePart, key: &KeyName) {
        push_joined(command, self.pieces(part, key));
    }

    pub fn slot(&self, key: &KeyName) -> Slot {
        Slot::for_key(self.state(StatePart::Head, key))
    }

    /// What the name of every head starts with. The key and `}` follow.
    pub fn head_prefix(&self) -> String {
        self.named("key:{")
    }

    pub fn document(&self, name: DocumentName) -> &str {
        match name {
            DocumentName::Control => &self.control,
            DocumentName::Backfill => &self.backfill,
        }
    }

    pub fn rate(&self, counter: &str) -> String {
        self.named(&format!("rate:{counter}"))
    }

    pub fn spend(&self, day: &str) -> String {
        self.named(&format!("spend:{day}"))
    }

    pub fn named(&self, rest: &str) -> String {
        format!("{}{rest}", self.prefix)
    }
}

/// A key's field in `erasures`.
pub fn erasure_field(key: &KeyName) -> [u8; 16] {
    xxh3_128(key.as_str().as_bytes()).to_be_bytes()
}

/// A target's field in `claims`.
pub fn claim_field(Target { kind, name, part }: &Target) -> [u8; 16] {
    xxh3_128(format!("{kind} {} {name}{part}", name.len()).as_bytes()).to_be_bytes()
}

/// An entry's field in its key's queue.
pub fn queue_field(number: u64) -> String {
    format!("{number:016x}")
}

pub fn fence_field(partition: Partition) -> String {
    format!("fence:{partition}")
}

/// Appends one argument, made of these parts.
pub fn push_joined(command: &mut Cmd, parts: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    use bytes::BufMut;
    let mut argument = command.bufmut_for_next_arg(0);
    for part in parts {
        argument.put_slice(part.as_ref());
    }
}

/// An epoch, a version or an instance's id. Empty for 0, which is how the scripts read a missing field.
pub fn token_text(token: u64) -> String {
    if token == 0 { String::new() } else { format!("{token:016x}") }
}

pub fn parse_token(text: &str) -> Option<u64> {
    if text.is_empty() { Some(0) } else { u64::from_str_radix(text, 16).ok() }
}

/// Redis refuses an expiry of zero and one that overflows, and would do so halfway through a script.
pub fn expiry_ms(ttl: Duration) -> u64 {
    ttl.as_millis().clamp(1, 1 << 50) as u64
}

/// Refuses data in a format that this release does not know.
pub fn check_format(stored: Option<&str>) -> Result<(), String> {
    match stored {
        None | Some(FORMAT | OLD_FORMAT) => Ok(()),
        Some(other) => Err(format!(
            "this pipeline's data is in stored format {other}, and this sluicebox knows formats up to {FORMAT}; \
             run a newer sluicebox, or give the pipeline another name"
        )),
    }
}
