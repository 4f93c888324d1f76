//! The users' values in a [`MemoryStore`](super::MemoryStore), with Redis's types.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;

use super::Expiring;
use crate::port::{Claim, DataType, Op, Target, Write};

#[derive(Clone, Default)]
pub(super) struct Values {
    names: HashMap<String, Expiring<Stored>>,
    pub claims: HashMap<Target, Claim>,
    /// What was appended to streams or published, in order.
    pub notices: Vec<Write>,
}

/// A string or a stream has one part, with an empty name. A member's value is as [`Store::read`](crate::port::Store::read) gives
/// it, except that a vector is kept.
#[derive(Clone)]
struct Stored {
    kind: DataType,
    parts: BTreeMap<String, Bytes>,
    /// Those of a vector set's members.
    attributes: BTreeMap<String, Bytes>,
}

/// A type as Redis sees it, and the bytes of each vector.
type Shape = (DataType, usize);

fn shape_of(kind: DataType, first_argument: Option<&Bytes>) -> Shape {
    match kind {
        DataType::Vset => (kind, first_argument.map_or(0, Bytes::len)),
        DataType::Geo => (DataType::Zset, 0),
        other => (other, 0),
    }
}

/// Why `write` cannot be made to a name of this shape.
fn misfit(write: &Write, (held, held_bytes): Shape) -> Option<String> {
    let Target { kind, name, .. } = &write.target;
    let (wanted, bytes) = shape_of(*kind, write.arguments().first());
    if wanted == DataType::Publish {
        None
    } else if held != wanted {
        Some(format!("WRONGTYPE: `{name}` holds a {held}, not a {kind}"))
    } else if bytes != held_bytes && !write.arguments().is_empty() {
        Some(format!("`{name}` holds vectors of {} numbers, not {}", held_bytes / 4, bytes / 4))
    } else {
        None
    }
}

/// Tries a transaction's writes on a copy of the few names whose type or dimension they disagree on.
pub(super) struct Trial<'a> {
    contested: HashSet<&'a str>,
    copy: Values,
}

impl<'a> Trial<'a> {
    pub fn new(values: &Values, writes: impl Iterator<Item = &'a Write> + Clone) -> Self {
        let (mut shapes, mut contested) = (HashMap::new(), HashSet::new());
        for write in writes.clone().filter(|write| write.target.kind != DataType::Publish) {
            let (name, own) = (write.target.name.as_str(), shape_of(write.target.kind, write.arguments().first()));
            if misfit(write, *shapes.entry(name).or_insert_with(|| values.shape(name).unwrap_or(own))).is_some() {
                contested.insert(name);
            }
        }
        let copy = values.copy_for(writes.filter(|write| contested.contains(write.target.name.as_str())));
        Self { contested, copy }
    }

    /// The first of a commit's writes that is required and cannot be made, and why. Without one, they all count as made.
    pub fn refusal(&mut self, writes: &[Write]) -> Option<(usize, String)> {
        let writes = writes.iter().enumerate().filter(|(_, write)| self.contested.contains(write.target.name.as_str()));
        let mut attempt = self.copy.copy_for(writes.clone().map(|(_, write)| write));
        for (at, write) in writes.clone() {
            match attempt.refusal(write) {
                Some(reason) if write.is_required() => return Some((at, reason)),
                _ => attempt.write(write),
            }
        }
        writes.for_each(|(_, write)| self.copy.write(write));
        None
    }
}

impl Values {
    fn get(&self, name: &str) -> Option<&Stored> {
        self.names.get(name)?.get()
    }

    fn shape(&self, name: &str) -> Option<Shape> {
        self.get(name).map(|stored| shape_of(stored.kind, stored.parts.values().next()))
    }

    fn refusal(&self, write: &Write) -> Option<String> {
        misfit(write, self.shape(&write.target.name)?)
    }

    /// The names and claims that these writes touch.
    fn copy_for<'a>(&self, writes: impl Iterator<Item = &'a Write>) -> Self {
        let mut copy = Self::default();
        for Write { target, .. } in writes {
            if let Some((name, stored)) = self.names.get_key_value(target.name.as_str()) {
                copy.names.entry(name.clone()).or_insert_with(|| stored.clone());
            }
            copy.claims.extend(self.claims.get(target).map(|claim| (target.clone(), *claim)));
        }
        copy
    }

    pub fn read(&self, target: &Target) -> Option<Bytes> {
        let stored = self.get(&target.name).filter(|stored| stored.kind == target.kind && !stored.kind.is_notice())?;
        stored.parts.get(target.part.as_str()).cloned()
    }

    pub fn attributes(&self, target: &Target) -> Option<Bytes> {
        self.get(&target.name)?.attributes.get(target.part.as_str()).filter(|json| !json.is_empty()).cloned()
    }

    pub fn all(&self) -> impl Iterator<Item = (Target, Bytes)> {
        let present = self.names.iter().filter_map(|(name, stored)| Some((name, stored.get()?)));
        present.filter(|(_, stored)| !stored.kind.is_notice()).flat_map(|(name, stored)| {
            stored.parts.iter().map(|(part, value)| (Target::new(stored.kind, name, part), value.clone()))
        })
    }

    /// Leaves out a write that cannot be made.
    pub fn write(&mut self, write: &Write) {
        let Target { kind, name, part } = &write.target;
        if self.refusal(write).is_some() {
            return;
        }
        if kind.is_notice() {
            if !matches!(write.op, Op::Put { .. } | Op::Renew { .. }) {
                return;
            }
            self.notices.push(write.clone());
            if *kind == DataType::Publish {
                return;
            }
        } else if let Some(claim) = write.claim {
            let Some(kept) = claim.over(self.claims.get(&write.target).copied(), &write.op) else { return };
            self.claims.insert(write.target.clone(), kept);
        }
        let entry = self.names.remove(name.as_str()).filter(|entry| entry.get().is_some());
        let mut entry = entry
            .unwrap_or(Expiring(Stored { kind: *kind, parts: BTreeMap::new(), attributes: BTreeMap::new() }, None));
        match &write.op {
            Op::Put { arguments, ttl } | Op::Renew { arguments, ttl } => {
                let value = if *kind == DataType::Geo {
                    Some(arguments.join(&b',').into())
                } else {
                    arguments.first().cloned()
                };
                entry.0.parts.insert(part.to_string(), value.unwrap_or_default());
                if *kind == DataType::String {
                    entry = Expiring::new(entry.0, *ttl);
                } else if *kind == DataType::Vset {
                    entry.0.attributes.insert(part.to_string(), arguments.get(1).cloned().unwrap_or_default());
                }
            }
            Op::Delete => {
                entry.0.parts.remove(part.as_str());
                entry.0.attributes.remove(part.as_str());
            }
            Op::Expire(ttl) => entry = Expiring::new(entry.0, *ttl),
            Op::Claim => {}
        }
        if !entry.0.parts.is_empty() {
            self.names.insert(name.to_string(), entry);
        }
    }
}
