//! Reading states and queues within a budget.
//!
//! A script first tells their sizes, and plain commands then fetch what fits. So no value passes through Lua, the
//! budget holds across slots, and each reply's deadline suits its size.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use futures_util::future::{try_join, try_join_all};
use redis::{Cmd, Value, cmd};
use sluicebox_actors::port::{KeyName, PortResult, StoredKey, Version};

use super::layout::{LARGEST_COUNT, Layout, StatePart, erasure_field, push_joined, queue_field};
use super::link::{Link, MAX_ARGUMENTS};
use super::pack::numbers;
use super::script::{ERASURES, QUEUE_SIZES, STATE_SIZES};

pub struct Loader<'a> {
    pub link: &'a Link,
    pub layout: &'a Layout,
    pub max_bytes: usize,
}

/// The bytes that may still be returned. The item that uses them up is the last.
struct Room(usize);

impl Room {
    fn admits(&mut self, bytes: usize) -> bool {
        let admits = self.0 > 0;
        self.0 = self.0.saturating_sub(bytes);
        admits
    }
}

impl Loader<'_> {
    fn budget(&self) -> usize {
        self.max_bytes.clamp(1, LARGEST_COUNT as usize)
    }

    pub async fn states(&self, keys: &[KeyName]) -> PortResult<Vec<StoredKey>> {
        let (sizes, erasures) = try_join(self.state_sizes(keys), self.erasures(keys)).await?;
        let mut states = vec![StoredKey::default(); sizes.len()];
        let groups = self.groups(keys, (0..sizes.len()).filter(|&index| sizes[index].is_some()));
        let mut fetches = Vec::new();
        for group in &groups {
            let bytes = group.iter().filter_map(|&index| sizes[index]).sum();
            let command = self.with_states(cmd("MGET"), keys, group);
            fetches.push(async move { self.link.fetch::<Vec<Value>>(&command, bytes).await });
        }
        let mut values = try_join_all(fetches).await?.into_iter().flatten().map(into_bytes);
        for &index in groups.iter().flatten() {
            let (Some(mut head), body) = (values.next().flatten(), values.next().flatten()) else { continue };
            // One that is too short for a version comes out empty, which holds up its own key and no other.
            let version = head.first_chunk().map_or(Version::ABSENT, |version| Version(u64::from_be_bytes(*version)));
            states[index] = StoredKey { version, head: Some(head.split_off(head.len().min(8))), body, erasure: None };
        }
        for (index, note) in erasures {
            if let Some(state) = states.get_mut(index) {
                state.erasure = into_bytes(note);
            }
        }
        Ok(states)
    }

    /// The size of each state that fits the budget, or `None` where there is no state.
    async fn state_sizes(&self, keys: &[KeyName]) -> PortResult<Vec<Option<usize>>> {
        let (groups, mut questions) = (self.groups(keys, 0..keys.len()), Vec::new());
        for group in &groups {
            let mut command = self.with_states(STATE_SIZES.begin(Cmd::new(), 2 * group.len()), keys, group);
            command.arg(self.budget());
            questions.push(async move { self.link.eval::<Vec<u8>>(&STATE_SIZES, &command).await });
        }
        let mut sizes = vec![None; keys.len()];
        for (group, answers) in groups.iter().zip(try_join_all(questions).await?) {
            group.iter().zip(numbers(&answers)).for_each(|(&index, size)| sizes[index] = usize::try_from(size).ok());
        }
        // Where a script stopped early, the budget ends no later.
        let mut room = Room(self.budget());
        Ok(sizes.into_iter().take_while(|size| room.admits(size.unwrap_or(0))).collect())
    }

    async fn erasures(&self, keys: &[KeyName]) -> PortResult<Vec<(usize, Value)>> {
        let mut command = ERASURES.on(&self.layout.erasures);
        push_joined(&mut command, keys.iter().map(erasure_field));
        self.link.eval(&ERASURES, &command).await
    }

    /// These indexes of `keys`, in groups that one command can take.
    fn groups(&self, keys: &[KeyName], indexes: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
        let mut slots = HashMap::<_, Vec<_>>::new();
        if self.link.is_sharded() {
            indexes.for_each(|index| slots.entry(Some(self.layout.slot(&keys[index]))).or_default().push(index));
        } else {
            slots.insert(None, indexes.collect());
        }
        slots.values().flat_map(|indexes| indexes.chunks(MAX_ARGUMENTS / 2)).map(<[_]>::to_vec).collect()
    }

    fn with_states(&self, mut command: Cmd, keys: &[KeyName], group: &[usize]) -> Cmd {
        for &index in group {
            self.layout.push_state(&mut command, StatePart::Head, &keys[index]);
            self.layout.push_state(&mut command, StatePart::Body, &keys[index]);
        }
        command
    }

    pub async fn queues(&self, pages: &[(KeyName, Range<u64>)]) -> PortResult<Vec<Vec<Bytes>>> {
        let mut questions = Vec::new();
        for (key, range) in pages {
            let mut command = QUEUE_SIZES.on(&self.layout.state(StatePart::Queue, key));
            let count = range.end.saturating_sub(range.start).min(LARGEST_COUNT);
            command.arg(range.start >> 32).arg(range.start as u32).arg(count).arg(self.budget());
            questions.push(async move { self.link.eval::<Vec<usize>>(&QUEUE_SIZES, &command).await });
        }
        let (mut room, mut fetches) = (Room(self.budget()), Vec::new());
        for ((key, range), sizes) in pages.iter().zip(try_join_all(questions).await?) {
            if room.0 == 0 {
                break;
            }
            let sizes = sizes.into_iter().take_while(|size| room.admits(*size)).collect();
            fetches.push(self.queue_entries(key, range.start, sizes));
        }
        try_join_all(fetches).await
    }

    async fn queue_entries(&self, key: &KeyName, first: u64, sizes: Vec<usize>) -> PortResult<Vec<Bytes>> {
        let mut entries = Vec::new();
        for sizes in sizes.chunks(MAX_ARGUMENTS) {
            let (mut command, done) = (cmd("HMGET"), entries.len());
            self.layout.push_state(&mut command, StatePart::Queue, key);
            (done..done + sizes.len()).for_each(|at| _ = command.arg(queue_field(first + at as u64)));
            let values: Vec<Value> = self.link.fetch(&command, sizes.iter().sum()).await?;
            entries.extend(values.into_iter().map_while(into_bytes));
            if entries.len() < done + sizes.len() {
                break;
            }
        }
        Ok(entries)
    }
}

pub fn into_bytes(value: Value) -> Option<Bytes> {
    match value {
        Value::BulkString(bytes) => Some(bytes.into()),
        _ => None,
    }
}
