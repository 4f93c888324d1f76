//! Random transactions on a few keys and names, sent to a store and to the one in memory.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use sluicebox_actors::port::Partition;

const TRANSACTIONS: u64 = 60;
/// The last two share a slot.
const KEYS: [&str; 4] = ["a", "b", "c", "c}d"];
const PARTS: [&str; 2] = ["x", "y"];

struct Generator {
    random: Rng,
    seed: u64,
    kinds: Vec<DataType>,
    is_sharded: bool,
}

pub async fn agrees_with_memory(it: Subject, seed: u64) {
    let model = Subject::in_memory();
    let mut kinds = vec![DataType::String, DataType::String, DataType::Hash, DataType::Set, DataType::Zset];
    kinds.extend(it.has_vector_sets.then_some(DataType::Vset));
    let mut generator = Generator { random: Rng::with_seed(seed), seed, kinds, is_sharded: it.is_sharded };
    for number in 1..=TRANSACTIONS {
        let fence = model.store.fence(Partition(0)).await.unwrap().0;
        let mut transaction = generator.transaction(number, fence, &versions(&*model.store, &KEYS).await);
        // As the engine does, it leaves out what is rejected, and sends the rest again.
        loop {
            let context = || format!("seed {seed}, transaction {number}: {transaction:#?}");
            let expected = model.store.check(&transaction).await.unwrap();
            assert_eq!(persist(async || it.store.check(&transaction).await).await, expected, "{}", context());
            let Committed::Rejected(rejected) = &expected else {
                assert_eq!(it.commit(&transaction).await, model.commit(&transaction).await, "{}", context());
                break;
            };
            // A sharded store would keep the commits of other slots.
            if !it.is_sharded {
                assert_eq!(it.commit(&transaction).await, expected, "{}", context());
            }
            rejected.iter().rev().for_each(|(commit, _)| _ = transaction.keys.remove(*commit));
        }
        if generator.one_in(10) {
            let before_ms = generator.random.i64(0..4);
            assert_eq!(it.store.prune(before_ms, 999).await.unwrap(), model.store.prune(before_ms, 999).await.unwrap());
        }
        let (found, expected) = (generator.contents(&it).await, generator.contents(&model).await);
        assert_eq!(found, expected, "seed {seed}, after transaction {number}: {transaction:#?}");
    }
}

impl Generator {
    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn some<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.random.usize(..=most)).map(|_| make(self)).collect()
    }

    fn text(&mut self) -> String {
        let repeats = if self.one_in(20) { 2000 } else { 1 };
        self.random.u8(..).to_string().repeat(repeats)
    }

    fn until_ms(&mut self) -> Option<i64> {
        self.one_in(3).then(|| self.random.i64(0..4))
    }

    fn name(&self, key: &str, number: usize) -> String {
        let tag = if self.is_sharded { &key[..1] } else { "shared" };
        format!("random:{}:{{{tag}}}:{number}", self.seed)
    }

    fn transaction(&mut self, number: u64, fence: u64, versions: &[u64]) -> Transaction {
        let mut keys = Vec::new();
        for (key, held) in KEYS.into_iter().zip(versions) {
            if self.one_in(2) {
                let state = (!self.one_in(6)).then(|| self.state(key, *held, number));
                let (writes, index) = (self.some(4, |it| it.write(key)), self.some(2, |it| it.entry(key)));
                // A sharded store may apply these again for a key that it passes over.
                let is_repeat = state.as_ref().is_some_and(|state| state.version.0 == *held);
                let letters = self.some(1, |it| it.letter_op(key));
                let commit = KeyCommit { state, writes, ..KeyCommit::default() };
                keys.push(if is_repeat { commit } else { KeyCommit { index, letters, ..commit } });
            }
        }
        match self.random.u8(..12) {
            0 => unfenced(keys),
            1 => step(fence + 99, number, keys),
            2 if fence > 0 => step(0, fence, keys),
            _ => step(fence, number, keys),
        }
    }

    fn state(&mut self, key: &str, held: u64, number: u64) -> StateSwap {
        let from = Version(if self.one_in(8) { self.random.u64(..=number) } else { held });
        let is_repeat = held > 0 && self.one_in(15);
        let operation = |it: &mut Self| match it.random.u8(..6) {
            0 => QueueOp::Clear,
            1 => QueueOp::Remove(it.random.u64(..3)),
            _ => QueueOp::Put(it.random.u64(..3), it.text().into()),
        };
        StateSwap {
            key: key.into(),
            expected: self.pick(&[Expected::Version, Expected::Version, Expected::VersionOrExpired, Expected::Since])(
                from,
            ),
            version: Version(if is_repeat { held } else { number }),
            head: (!self.one_in(8)).then(|| self.text().into()),
            body: self.one_in(2).then(|| if self.one_in(4) { Bytes::new() } else { self.text().into() }),
            queue: self.some(3, operation),
            ttl: self.one_in(4).then_some(HOUR),
            erasure: (!is_repeat && self.one_in(10)).then(|| self.text().into()),
        }
    }

    fn write(&mut self, key: &str) -> Write {
        let number = self.random.usize(..4);
        // A name mostly has one type, so that not every commit is refused.
        let choice = if self.one_in(3) { self.random.usize(..) } else { number + self.seed as usize };
        let kind = self.kinds[choice % self.kinds.len()];
        let (name, part) = (self.name(key, number), if kind == DataType::String { "" } else { self.pick(&PARTS) });
        let put = match kind {
            DataType::Set => write(kind, &name, part, storing(&[])),
            DataType::Zset => write(kind, &name, part, storing(&[&self.random.i8(..).to_string()])),
            DataType::Vset => add_vector(&name, part, &[1.0, 2.0, 3.0][..self.pick(&[2, 2, 2, 3])], ""),
            _ => write(kind, &name, part, storing(&[&self.text()])),
        };
        let write = match self.random.u8(..12) {
            0..4 => put,
            4 => renewal(put),
            5 => Write { op: Op::Claim, ..put },
            6 => Write { op: Op::Expire(self.one_in(2).then_some(HOUR)), ..put },
            _ => Write { op: Op::Delete, ..put },
        };
        Write { claim: (!self.is_sharded && self.one_in(2)).then(|| self.claim()), ..write }
    }

    fn claim(&mut self) -> Claim {
        let numbers = [i64::MIN, -1, 0, 1 << 32, (1 << 60) + 1, (1 << 60) + 2];
        let origin = Origin {
            log: self.pick(&[Origin::UNORDERED, 7]),
            partition: self.pick(&[Partition(0), Partition(0), Partition(1)]),
            offset: Offset(self.pick(&numbers)),
            timestamp_us: self.pick(&numbers),
        };
        Claim { key: self.pick(&[Claim::KEYLESS, 1, u64::MAX]), origin, until_ms: self.until_ms() }
    }

    fn entry(&mut self, key: &str) -> IndexEntry {
        let id = format!("{}{key}", self.pick(&["p", "m"]));
        let member = |it: &mut Self| format!("{}|{}|{id}", it.pick(&["due", "size", "~x"]), it.random.u8(..3));
        let members = BTreeSet::from_iter(self.some(3, member)).into_iter().collect();
        IndexEntry { id, members, size_bytes: self.random.u64(..3), until_ms: self.until_ms() }
    }

    fn letter_op(&mut self, key: &str) -> LetterOp {
        let letter = letter(self.pick(&[Some(key), None]), self.random.i64(0..3), &self.text());
        let other = self.pick(&[Some(key), None]).map(KeyName::from);
        match self.random.u8(..6) {
            0 => LetterOp::RemoveKey(key.into()),
            1 => LetterOp::Remove { key: other, origin: letter.origin() },
            2 => LetterOp::Replace { key: other, letter: Box::new(letter) },
            _ => put(letter),
        }
    }

    /// All that the port shows.
    async fn contents(&self, it: &Subject) -> Vec<String> {
        let mut targets = BTreeSet::new();
        for (key, number) in KEYS.into_iter().flat_map(|key| (0..4).map(move |number| (key, number))) {
            for &kind in &self.kinds {
                let parts = if kind == DataType::String { &[""][..] } else { &PARTS };
                targets.extend(parts.iter().map(|part| Target::new(kind, &self.name(key, number), part)));
            }
        }
        let targets = Vec::from_iter(targets);
        let values = targets.iter().zip(it.store.read(&targets).await.unwrap()).filter(|(_, value)| value.is_some());
        let pages: Vec<_> = KEYS.iter().flat_map(|&key| (0..3).map(move |first| (key.into(), first..3))).collect();
        let letters = it.store.dead_letters(None, 999).await.unwrap().into_iter().map(|(_, letter)| letter);
        vec![
            format!("{:?}", values.collect::<Vec<_>>()),
            format!("{:?}", load(&*it.store, &KEYS).await),
            format!("{:?}", it.store.load_queues(&pages, usize::MAX).await.unwrap()),
            format!("{:?}", letters.collect::<Vec<_>>()),
            format!("{:?} {:?}", it.store.summary().await.unwrap(), it.members().await),
            format!("{:?}", it.fences().await),
        ]
    }
}
