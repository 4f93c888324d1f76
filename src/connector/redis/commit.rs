//! A step as calls of `lua/commit.lua`: one call on a single server, three stages on a Cluster.

use std::collections::HashMap;

use futures_util::future::try_join_all;
use redis::cluster_routing::Slot;
use redis::{Cmd, Value, from_redis_value};
use sluicebox_actors::port::{Committed, Fence, LetterOp, PortResult, StateSwap, Transaction, Write};

use super::layout::{FORMAT, Layout, check_format, expiry_ms, push_joined, token_text};
use super::letter;
use super::link::Link;
use super::script::COMMIT;

type Refusals = Vec<(usize, usize, String)>;

/// The writes of `step.keys[key]` from index `first` on, which land together.
#[derive(Clone, Copy)]
struct Part<'a> {
    key: usize,
    first: usize,
    state: Option<&'a StateSwap>,
    writes: &'a [Write],
}

/// What one call does in the slot of the checkpoint.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Whole,
    /// Checks the fences and applies the letters.
    Open,
    /// Nothing: the call is for another slot.
    Keys,
    /// Checks the fences and moves them, with the positions and repairs.
    Close,
}

enum Reply {
    /// The fences hold the step's token.
    AppliedBefore(u64),
    Now(Committed),
}

impl From<Reply> for Committed {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::AppliedBefore(dead_letters) => Self::Applied { dead_letters },
            Reply::Now(committed) => committed,
        }
    }
}

pub struct Commit<'a> {
    pub link: &'a Link,
    pub layout: &'a Layout,
    pub step: &'a Transaction,
}

impl<'a> Commit<'a> {
    pub async fn run(&self) -> PortResult<Committed> {
        if self.link.is_cluster() && !self.step.keys.is_empty() {
            return self.run_in_stages().await;
        }
        Ok(self.call(Stage::Whole, self.parts().collect()).await?.into())
    }

    fn parts(&self) -> impl Iterator<Item = Part<'a>> {
        let keys = self.step.keys.iter().enumerate();
        keys.map(|(key, commit)| Part { key, first: 0, state: commit.state.as_ref(), writes: &commit.writes })
    }

    async fn run_in_stages(&self) -> PortResult<Committed> {
        let (slots, mut refused) = self.split_by_slot();
        match self.call(Stage::Open, Vec::new()).await? {
            Reply::Now(Committed::Applied { .. }) => {}
            other => return Ok(other.into()),
        }
        if refused.is_empty() {
            for reply in try_join_all(slots.into_values().map(|parts| self.call(Stage::Keys, parts))).await? {
                match reply.into() {
                    Committed::Applied { .. } => {}
                    Committed::Fenced => return Ok(Committed::Fenced),
                    Committed::Refused(writes) => refused.extend(writes),
                }
            }
        }
        if !refused.is_empty() {
            refused.sort();
            return Ok(Committed::Refused(refused));
        }
        Ok(self.call(Stage::Close, Vec::new()).await?.into())
    }

    /// Also returns the writes that lie outside their key's slot. Those of a keyless record may lie anywhere.
    fn split_by_slot(&self) -> (HashMap<Slot, Vec<Part<'a>>>, Refusals) {
        let mut slots = HashMap::<_, Vec<_>>::new();
        let mut strays = Vec::new();
        for part in self.parts() {
            let home = part.state.map(|state| Slot::for_key(self.layout.state(&state.key)));
            if let Some(home) = home {
                slots.entry(home).or_default().push(part);
            }
            for (index, write) in part.writes.iter().enumerate() {
                let slot = Slot::for_key(write.key());
                if home.is_none() {
                    slots.entry(slot).or_default().push(Part {
                        first: index,
                        writes: &part.writes[index..=index],
                        ..part
                    });
                } else if home != Some(slot) {
                    let reason = format!("on Redis Cluster, `{}` must have its key as its hash tag", write.key());
                    strays.push((part.key, index, reason));
                }
            }
        }
        (slots, strays)
    }

    async fn call(&self, stage: Stage, mut parts: Vec<Part<'a>>) -> PortResult<Reply> {
        loop {
            let (outcome, detail): (String, Value) = self.link.eval(&COMMIT, &self.encode(stage, &parts)).await?;
            let garbled = |error| self.link.unavailable(format!("unexpected reply to a commit: {error}"));
            let committed = match outcome.as_str() {
                "applied" => Committed::Applied { dead_letters: from_redis_value(detail).map_err(garbled)? },
                "applied before" => return Ok(Reply::AppliedBefore(from_redis_value(detail).map_err(garbled)?)),
                "fenced" => Committed::Fenced,
                "refused" => refusals(&parts, from_redis_value(detail).map_err(garbled)?),
                // Leaving these keys out here, in the rare case, spares the script from tracking each write's owner.
                "keys applied before" => {
                    let applied: Vec<usize> = from_redis_value(detail).map_err(garbled)?;
                    let mut states = 0;
                    parts.retain(|part| {
                        states += usize::from(part.state.is_some());
                        part.state.is_none() || applied.binary_search(&states).is_err()
                    });
                    continue;
                }
                _ => {
                    let stored: String = from_redis_value(detail).map_err(garbled)?;
                    return Err(self.link.unavailable(check_format(Some(&stored)).err().unwrap_or(outcome)));
                }
            };
            return Ok(Reply::Now(committed));
        }
    }

    /// In the order that the script's header gives.
    fn encode(&self, stage: Stage, parts: &[Part]) -> Cmd {
        let Self { layout, step, .. } = self;
        let writes = || parts.iter().flat_map(|part| part.writes);
        let states = || parts.iter().filter_map(|part| part.state);
        let shared = [&layout.checkpoint, &layout.dead, &layout.dead_index, &layout.repairs];
        let shared = if stage == Stage::Keys { &[][..] } else { &shared };
        let closes = matches!(stage, Stage::Whole | Stage::Close);
        let fences: &[Fence] = if stage == Stage::Keys { &[] } else { &step.fences };
        let letters: &[LetterOp] = if matches!(stage, Stage::Whole | Stage::Open) { &step.letters } else { &[] };
        let repaired: &[String] = if closes { &step.repaired } else { &[] };

        let keys = shared.len() + writes().count() + states().count();
        let bytes = writes().map(size).sum::<usize>()
            + states().map(|state| layout.state_len(&state.key) + state.bytes.len() + 32).sum::<usize>();
        let mut command = COMMIT.begin(Cmd::with_capacity(3 * (keys + fences.len()) + 16, bytes + 512), keys);

        command.arg(shared);
        for write in writes() {
            command.arg(write.key());
        }
        states().for_each(|state| layout.push_state(&mut command, &state.key));

        let state_codes = states().map(|state| if state.ttl.is_some() { b"t" } else { b"s" });
        push_joined(&mut command, writes().map(code).chain(state_codes));
        push_joined(&mut command, states().map(|state| state.expected.0.to_be_bytes()));
        push_joined(&mut command, states().map(|state| [u8::from(state.may_have_expired)]));
        push_joined(&mut command, states().map(|state| state.version.0.to_be_bytes()));
        command.arg(FORMAT).arg(token_text(step.token)).arg(closes);
        command.arg(fences.len()).arg(repaired.len()).arg(letters.len());
        for fence in fences {
            let position = fence.position.as_ref().filter(|_| closes);
            let position = position.map(|position| serde_json::to_vec(position).expect("a position is plain data"));
            command.arg(fence.partition).arg(fence.expected.map_or("*".into(), token_text));
            command.arg(position.unwrap_or_default());
        }
        command.arg(repaired);
        letters.iter().for_each(|op| letter::push(&mut command, op));
        for write in writes() {
            match write {
                Write::Set { value, ttl, .. } => command.arg(&value[..]).arg(ttl.map(expiry_ms)),
                Write::Delete { .. } => &mut command,
                Write::SetField { field, value, .. } => command.arg(field.as_str()).arg(&value[..]),
                Write::DeleteField { field, .. } => command.arg(field.as_str()),
                Write::Expire { ttl, .. } => command.arg(ttl.map(expiry_ms)),
            };
        }
        for state in states() {
            push_joined(&mut command, [&state.version.0.to_be_bytes()[..], &state.bytes]);
            command.arg(state.ttl.map(expiry_ms));
        }
        command
    }
}

fn code(write: &Write) -> &'static [u8; 1] {
    match write {
        Write::Set { ttl: None, .. } => b"s",
        Write::Set { ttl: Some(_), .. } => b"t",
        Write::Delete { .. } => b"d",
        Write::SetField { .. } => b"h",
        Write::DeleteField { .. } => b"x",
        Write::Expire { ttl: Some(_), .. } => b"e",
        Write::Expire { ttl: None, .. } => b"p",
    }
}

/// About how many bytes it adds to the command.
fn size(write: &Write) -> usize {
    let rest = match write {
        Write::Set { value, .. } => value.len(),
        Write::SetField { field, value, .. } => field.len() + value.len(),
        _ => 0,
    };
    write.key().len() + rest + 12
}

/// `types` maps a write's number in the call, from 1, to the type that stands in its way.
fn refusals(parts: &[Part], types: HashMap<usize, String>) -> Committed {
    let writes = parts.iter().flat_map(|part| (part.first..).zip(part.writes).map(|write| (part.key, write)));
    let refusal = |(number, (key, (index, write))): (usize, (usize, (usize, &Write)))| {
        let found = types.get(&number)?;
        Some((key, index, format!("WRONGTYPE: `{}` holds a {found}, not a hash", write.key())))
    };
    Committed::Refused((1..).zip(writes).filter_map(refusal).collect())
}
