//! A lane and its keys, with probes for the API and the Writer.

use std::sync::Arc;

use actix::prelude::*;

use super::context::Shared;
use super::shard::{Shard, ShardCommand, ShardCommands};
use super::*;
use crate::memory::MemoryStore;
use crate::pipeline::Core;
use crate::port::{KeyCommit, StateSwap, Store, Transaction, Write};
use crate::rules::decide::Outcome;
use crate::testing::*;
use crate::writer::{Commit, Report};

struct Rig {
    core: Arc<Core>,
    shard: Addr<Shard>,
    keys: Vec<String>,
    api: Inbox<Call>,
    writer: Inbox<Report>,
    next: usize,
}

impl Rig {
    fn new(rules: &str, store: &MemoryStore) -> Self {
        let (core, api) = core_with_calls(settings(rules), store, FakeSource::new());
        let (reports, writer) = probe();
        let (shared, ruleset) = (Arc::new(Shared::new(&core, reports, Arc::default())), Self::ruleset(&core, rules));
        let shard = Shard::create(|ctx| Shard::new(shared, 0, ruleset, ctx));
        Self { core, shard, keys: Vec::new(), api, writer, next: 0 }
    }

    fn ruleset(core: &Core, rules: &str) -> Arc<Ruleset> {
        ruleset(core, &toml::from_str(rules).unwrap())
    }

    fn deliver(&mut self, name: &str, value: i64) {
        let mut steps = Vec::new();
        let slot = self.keys.iter().position(|known| known == name).unwrap_or_else(|| {
            steps.push(ShardCommand::Start { slot: self.keys.len(), name: Some(name.into()) });
            self.keys.push(name.into());
            self.keys.len() - 1
        });
        let (_, input) =
            Self::ruleset(&self.core, "").rules.admit(color(self.next as i64, name, value), Delivery::Stream);
        steps.push(ShardCommand::Deliver { slot, job: Process { id: RecordId(self.next), input, repair: None } });
        self.shard.do_send(ShardCommands(steps));
        self.next += 1;
    }

    async fn commits(&mut self) -> Vec<Commit> {
        self.writer.all().await.into_iter().flat_map(|report| report.commits).collect()
    }

    async fn outcomes(&mut self) -> Vec<(usize, Outcome)> {
        let receipts = self.commits().await.into_iter().filter_map(|commit| commit.receipt);
        receipts.map(|receipt| (receipt.id.0, receipt.outcome.unwrap())).collect()
    }
}

#[test]
fn records_apply_in_order_and_a_slow_key_delays_no_other() {
    run(async {
        let mut rig = Rig::new(COLORS, &MemoryStore::default());
        [("red", 3), ("red", 7), ("red", 4), ("blue", 5)]
            .into_iter()
            .for_each(|(name, value)| rig.deliver(name, value));
        let mut calls = rig.api.all().await;
        assert_eq!(calls.len(), 4, "both calls of each key's first record, at once");
        calls.split_off(2).into_iter().for_each(echo);
        assert_eq!(rig.outcomes().await, [(3, Outcome::Changed)]);
        calls.into_iter().rev().for_each(echo);
        rig.api.all().await.into_iter().for_each(echo);

        let commits = rig.commits().await;
        let stores: Vec<&KeyCommit> = commits.iter().flat_map(|commit| &commit.store).collect();
        assert!(stores.len() == 3 && stores[2].writes.iter().all(|write| matches!(write, Write::Delete { .. })));
        let swaps: Vec<&StateSwap> = stores.iter().flat_map(|store| &store.state).collect();
        assert_eq!(
            [swaps[0].expected, swaps[1].expected, swaps[2].expected],
            [Token::ABSENT, swaps[0].version, swaps[1].version]
        );
    });
}

#[test]
fn an_unchanged_record_rides_with_the_checkpoint() {
    run(async {
        let mut rig = Rig::new(COLORS, &MemoryStore::default());
        rig.deliver("red", 3);
        rig.api.all().await.into_iter().for_each(echo);
        rig.commits().await;
        (0..3).for_each(|_| rig.deliver("red", 3));
        let reports = rig.writer.all().await;
        assert!(reports.iter().all(|report| report.commits.is_empty()) && rig.api.all().await.is_empty());
        assert_eq!(reports.iter().map(|report| report.finished.len()).sum::<usize>(), 3);

        rig.shard.do_send(ShardCommands(vec![ShardCommand::Save]));
        let report = rig.writer.next().await;
        let saved = State::decode(&report.commits[0].store.as_ref().unwrap().state.as_ref().unwrap().bytes).unwrap();
        assert!(report.is_saved && report.commits.len() == 1 && saved.latest.unwrap().message.offset == 3);
    });
}

#[test]
fn a_key_whose_state_cannot_be_read_waits_and_is_never_new() {
    run(async {
        let store = MemoryStore::default();
        let put = |expected, version, bytes| {
            let state = Some(StateSwap {
                key: "red".into(),
                may_have_expired: false,
                expected: Token(expected),
                version: Token(version),
                bytes,
                ttl: None,
            });
            Transaction { keys: vec![KeyCommit { state, writes: Vec::new() }], ..Transaction::default() }
        };
        store.commit(&put(0, 1, vec![9])).await.unwrap();
        let mut rig = Rig::new(COLORS, &store);
        rig.deliver("red", 3);
        pass(60_000).await;
        assert!(rig.api.all().await.is_empty());
        assert!(rig.core.blockers.list()[0].cause.contains("key `red` has format 9"));
        store.commit(&put(1, 2, State::default().encode())).await.unwrap();
        rig.api.next().await;
        assert!(rig.core.blockers.list().is_empty());
    });
}

#[test]
fn overlapping_calls_are_in_flight_together_and_apply_in_order() {
    run(async {
        let rules = "calls.c = { endpoint = 'api', body = 'record.value', overlap = true }";
        let mut rig = Rig::new(rules, &MemoryStore::default());
        (0..100).for_each(|n| rig.deliver("red", n.max(1)));
        let calls = rig.api.all().await;
        assert_eq!(calls.len(), 64, "as many as the endpoint takes");
        calls.into_iter().rev().for_each(echo);
        let calls = rig.api.all().await;
        assert_eq!(calls.len(), 99 - 64, "the second record repeats the first");
        calls.into_iter().rev().for_each(echo);
        assert!(rig.outcomes().await.iter().map(|(id, _)| *id).eq((0..100).filter(|&id| id != 1)));
    });
}

#[test]
fn abandoning_cancels_the_calls_and_lets_the_next_record_go() {
    run(async {
        let mut rig = Rig::new(COLORS, &MemoryStore::default());
        rig.deliver("red", 3);
        rig.deliver("red", 7);
        let calls = rig.api.all().await;
        let (reply, inspection) = oneshot::channel();
        let inspect = ShardCommand::Inspect { slot: 0, inspect: Inspect(reply) };
        rig.shard
            .do_send(ShardCommands(vec![inspect, ShardCommand::KeyCommand { slot: 0, order: KeyCommand::Abandon }]));
        assert!(inspection.await.unwrap().waiting_for.unwrap().contains("call `square`"));
        assert_eq!(rig.outcomes().await, [(0, Outcome::Dead)]);
        assert_eq!(rig.api.all().await.len(), 2);
        assert!(calls.iter().all(|call| call.reply.is_closed()));
    });
}

#[test]
fn after_twenty_failed_keys_records_wait_for_one_that_works_or_for_new_rules() {
    run(async {
        let rules = |value: &str| format!("writes = [{{ key = '{{{{key}}}}', value = '{value}' }}]");
        let mut rig = Rig::new(&rules("1 / record.value"), &MemoryStore::default());
        (0..25).for_each(|n| rig.deliver(&format!("a{n}"), 0));
        assert_eq!(rig.outcomes().await.len(), 20);
        rig.deliver("good", 1);
        assert_eq!(rig.outcomes().await.iter().filter(|(_, outcome)| *outcome == Outcome::Dead).count(), 5);

        (0..25).for_each(|n| rig.deliver(&format!("b{n}"), 0));
        assert_eq!(rig.outcomes().await.len(), 20);
        rig.shard.do_send(ShardCommands(vec![ShardCommand::Adopt(Rig::ruleset(&rig.core, &rules("record.value")))]));
        assert_eq!(rig.outcomes().await.iter().filter(|(_, outcome)| *outcome == Outcome::Changed).count(), 5);
    });
}

#[test]
fn records_that_wait_on_bad_answers_probe_the_api_and_outlive_its_recovery() {
    run(async {
        let rules = "calls.c = { endpoint = 'api', body = 'record.value' }\nwrites = [{ key = '{{key}}', value = '1 / calls.c' }]";
        let mut rig = Rig::new(rules, &MemoryStore::default());
        let spoil = |call| echo(Call { body: "0".into(), ..call });
        rig.deliver("steady", 1);
        rig.api.all().await.into_iter().for_each(echo);
        rig.commits().await;
        for n in 0..30 {
            rig.deliver(&format!("a{n}"), 1);
            rig.deliver("steady", 1);
            rig.api.all().await.into_iter().for_each(spoil);
        }
        assert_eq!(rig.outcomes().await.len(), 20, "repeats do not count as getting through");

        pass(2500).await;
        let probes = rig.api.all().await;
        assert_eq!(probes.len(), 1);
        probes.into_iter().for_each(echo);
        rig.api.all().await.into_iter().for_each(echo);
        assert_eq!(rig.outcomes().await.iter().filter(|(_, outcome)| *outcome == Outcome::Changed).count(), 10);
    });
}
