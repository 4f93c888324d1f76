//! Ingest with its lanes and Writer, a fake source, and probes for Control and the API.

use super::*;
use crate::memory::MemoryStore;
use crate::pipeline::Replay;
use crate::port::{KeyCommit, OffsetSpec, Store, Write};
use crate::rules::decide::Outcome;
use crate::rules::state::State;
use crate::settings::Settings;
use crate::testing::*;

const RULES: &str =
    "calls.c = { endpoint = 'api', body = 'record.value' }\nwrites = [{ key = '{{key}}', value = 'calls.c' }]";

struct Rig {
    services: Arc<Services>,
    ingest: Addr<Ingest>,
    ruleset: Arc<Ruleset>,
    source: Arc<FakeSource>,
    store: MemoryStore,
    api: Inbox<Call>,
    control: Inbox<CatchUp>,
}

impl Rig {
    fn new(adjust: impl FnOnce(&mut Settings)) -> Self {
        Self::on(&MemoryStore::default(), FakeSource::new(), adjust)
    }

    fn on(store: &MemoryStore, source: Arc<FakeSource>, adjust: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = settings(RULES);
        adjust(&mut settings);
        let (services, api) = core_with_calls(settings, store, source.clone());
        let ruleset = ruleset(&services, &services.settings.rules);
        let (threads, (catch_up, control)) = (vec![Thread(None)], probe());
        let ingest =
            Ingest::new(services.clone(), threads, Outputs::new(&services, Vec::new(), None), catch_up).start();
        let rig = Self { services, ingest, ruleset, source, store: store.clone(), api, control };
        rig.direct(Gate::Enabled);
        rig
    }

    fn direct(&self, gate: Gate) {
        self.ingest.do_send(Directive { gate, ruleset: Some(self.ruleset.clone()), abandon: Vec::new() });
    }

    async fn serve(&mut self) -> Vec<i64> {
        self.serve_for(3000).await
    }

    /// Echoes every call but those for the value 0. Returns the values asked for.
    async fn serve_for(&mut self, ms: u64) -> Vec<i64> {
        let (mut asked, until) = (Vec::new(), Instant::now() + Duration::from_millis(ms));
        while let Ok(call) = tokio::time::timeout_at(until, self.api.next()).await {
            asked.push(call.body.parse().unwrap());
            if asked.last() != Some(&0) {
                echo(call);
            }
        }
        asked
    }

    fn count(&self, outcome: Outcome) -> u64 {
        self.services.metrics.records[outcome as usize].get()
    }

    fn blocker(&self, subject: &str) -> String {
        self.services.blockers.list().into_iter().find(|blocker| blocker.subject == subject).unwrap().cause
    }

    async fn stored(&self, key: &str) -> State {
        let (_, bytes) = self.store.load(&[key.into()]).await.unwrap().remove(0).unwrap();
        State::decode(&bytes).unwrap()
    }

    /// Another instance, which has the same log.
    fn successor(&self, adjust: impl FnOnce(&mut Settings)) -> Self {
        let source = FakeSource::new();
        source.log.send_replace(self.source.log.borrow().clone());
        Self::on(&self.store, source, adjust)
    }
}

#[test]
fn admits_within_the_budget_and_names_what_holds_it() {
    run(async {
        let mut rig = Rig::new(|settings| settings.limits.max_records = 10);
        (0..1000).for_each(|_| rig.source.publish("red", 0));
        rig.serve().await;
        pass(1000).await;
        assert_eq!(rig.services.snapshot.lock().status.in_flight, 10);
        assert_eq!(
            rig.blocker("oldest record"),
            "partition 0, offset 0 (key `red`) waits for call `c`, and the budget in [limits] is full"
        );
    });
}

#[test]
fn evicted_keys_reload_and_repeat_no_call() {
    run(async {
        let mut rig = Rig::new(|settings| settings.limits.max_keys = 10);
        (0..600).for_each(|n| rig.source.publish(&format!("k{}", n % 200), 1));
        assert_eq!(rig.serve().await.len(), 200);
        assert!(rig.count(Outcome::Unchanged) == 400 && (1..=10).contains(&rig.services.directory.len()));
        pass(700_000).await;
        assert_eq!(rig.services.directory.len(), 0, "idle keys go too");
    });
}

#[test]
fn a_successor_repeats_only_what_was_unfinished() {
    run(async {
        let mut rig = Rig::new(|_| ());
        [("slow", 0), ("a", 1), ("b", 2), ("a", 3)]
            .into_iter()
            .for_each(|(name, value)| rig.source.publish(name, value));
        rig.source.log.send_modify(|log| log.push(message(4, "not JSON")));
        rig.serve().await;
        assert_eq!(rig.source.committed.lock()[&0], 0);
        let (released, release) = oneshot::channel();
        rig.source.assign.send(Assignment { topic_id: 1, partitions: Vec::new(), released: Some(released) }).unwrap();
        release.await.unwrap_err();
        assert_eq!(rig.services.snapshot.lock().status.role, Role::Standby);

        let mut successor = rig.successor(|_| ());
        assert_eq!(successor.serve().await, [0]);
        assert_eq!((successor.count(Outcome::Dead), rig.store.dead_letters(None, 9).await.unwrap().len()), (0, 1));
    });
}

#[test]
fn the_gate_holds_or_skips_and_skipped_ranges_replay() {
    run(async {
        let mut rig = Rig::new(|_| ());
        rig.direct(Gate::Paused);
        rig.source.publish("red", 1);
        assert!(rig.serve().await.is_empty() && rig.blocker("gate").starts_with("PAUSED"));
        rig.direct(Gate::Disabled);
        rig.control.next().await;
        assert!(rig.serve().await.is_empty() && rig.count(Outcome::Skipped) == 1);
        assert_eq!(rig.services.snapshot.lock().status.partitions[0].skipped, [(0, 1)]);

        rig.direct(Gate::Enabled);
        rig.source.publish("blue", 2);
        assert_eq!(rig.serve().await, [2]);
        claim::replay(&rig.services, 1, Replay::Skipped).await.unwrap();
        assert_eq!((rig.serve().await, rig.store.get("red").unwrap()), (vec![1], "1".into()));
    });
}

#[test]
fn a_lost_tail_is_rebuilt_unprompted_and_an_emptied_store_waits_for_a_replay() {
    run(async {
        let mut rig = Rig::new(|_| ());
        rig.source.publish("red", 1);
        rig.serve().await;
        let snapshot = rig.store.snapshot();
        rig.source.publish("red", 2);
        rig.serve().await;
        rig.store.restore(snapshot);
        assert_eq!((rig.serve().await, rig.store.get("red").unwrap()), (vec![2], "2".into()));

        rig.store.restore(Default::default());
        assert!(rig.serve().await.is_empty() && rig.blocker("position").starts_with("Redis was emptied"));
        claim::replay(&rig.services, 1, Replay::From(OffsetSpec::Earliest)).await.unwrap();
        assert_eq!(rig.serve().await, [1, 2]);
        assert!(rig.services.blockers.list().is_empty());
    });
}

#[test]
fn a_store_emptied_before_the_first_checkpoint_does_not_move_a_late_start() {
    run(async {
        let mut rig = Rig::new(|settings| settings.start = OffsetSpec::Latest);
        pass(10).await;
        rig.store.restore(Default::default());
        rig.source.publish("red", 1);
        rig.serve().await;
        assert!(rig.blocker("position").starts_with("Redis was emptied"));
    });
}

#[test]
fn an_evicted_key_does_not_go_on_from_a_state_that_lost_its_tail() {
    run(async {
        let mut rig = Rig::new(|_| ());
        rig.source.publish("red", 1);
        rig.serve().await;
        let snapshot = rig.store.snapshot();
        rig.source.publish("red", 2);
        rig.serve().await;
        pass(700_000).await;
        assert_eq!(rig.services.directory.len(), 0);

        rig.store.restore(snapshot);
        rig.source.publish("red", 2);
        assert_eq!(rig.serve().await, [2], "the lost record calls again, and its repeat does not");
        assert_eq!(rig.count(Outcome::Unchanged), 1);
    });
}

#[test]
fn a_full_dead_letter_stream_pauses_intake() {
    run(async {
        let mut rig = Rig::new(|settings| settings.limits.max_dead_letters = 1);
        rig.source.log.send_modify(|log| log.push(message(0, "not JSON")));
        rig.serve().await;
        rig.source.publish("red", 1);
        assert!(rig.serve().await.is_empty() && rig.blocker("dead letters").contains("max_dead_letters"));
        let letter = rig.store.dead_letters(None, 1).await.unwrap().remove(0).1;
        let letters = vec![crate::port::LetterOp::Remove { key: None, origin: letter.origin() }];
        rig.store.commit(&crate::port::Transaction { letters, ..Default::default() }).await.unwrap();
        assert_eq!(rig.serve().await, [1]);
    });
}

#[test]
fn a_standby_reads_nothing_until_the_leaders_lease_has_run_out() {
    run(async {
        let mut leader = Rig::new(|settings| settings.single = true);
        leader.source.publish("red", 0);
        leader.serve().await;
        let mut standby = leader.successor(|settings| settings.single = true);
        pass(60_000).await;
        assert!(standby.serve().await.is_empty() && standby.services.snapshot.lock().status.role == Role::Standby);
        leader.ingest.send(Stop).await.unwrap();
        pass(claim::LEASE.as_millis() as u64).await;
        assert_eq!(standby.serve().await, [0]);
    });
}

#[test]
fn a_partition_that_comes_back_is_reloaded_and_leaves_nothing_behind() {
    run(async {
        let mut first = Rig::new(|_| ());
        let mut second = first.successor(|_| ());
        let hand_over = async |from: &Rig, to: &Rig| {
            let (released, release) = oneshot::channel();
            from.source
                .assign
                .send(Assignment { topic_id: 1, partitions: Vec::new(), released: Some(released) })
                .unwrap();
            release.await.unwrap_err();
            to.source.assign.send(Assignment { topic_id: 1, partitions: vec![0], released: None }).unwrap();
        };
        hand_over(&second, &first).await;
        for cycle in 0..50 {
            // The first owner's call is still out when it loses the partition, and is answered after its return.
            [&first, &second]
                .iter()
                .for_each(|rig| [3, 7].into_iter().for_each(|value| rig.source.publish("red", value)));
            let late = first.api.next().await;
            hand_over(&first, &second).await;
            assert_eq!(second.serve_for(50).await, [3, 7], "cycle {cycle}");
            hand_over(&second, &first).await;
            [&first, &second].iter().for_each(|rig| rig.source.publish("red", 8));
            echo(late);
            assert_eq!(first.serve_for(50).await, [8], "cycle {cycle}");
        }
        pass(2000).await;
        let status = first.services.snapshot.lock().status.clone();
        assert_eq!(
            (status.in_flight, status.partitions[0].lag, first.store.get("red").unwrap()),
            (0, Some(0), "8".into())
        );
    });
}

#[test]
fn a_small_budget_costs_no_waiting() {
    run(async {
        let mut rig = Rig::new(|settings| (settings.limits.max_records, settings.limits.max_keys) = (4, 4));
        (0..5000).for_each(|n| rig.source.publish(&format!("k{}", n / 1000), 1));
        // Time passes only while something sleeps, so no refill of the budget has waited for a timer.
        rig.serve_for(20).await;
        assert_eq!(rig.count(Outcome::Unchanged), 4995);
    });
}

#[test]
fn a_repeat_that_ingest_keeps_is_the_latest_record_to_all_who_ask() {
    run(async {
        let rules = format!("filter = '!has(record.hidden)'\n{RULES}");
        let mut rig = Rig::new(|settings| settings.rules = toml::from_str(&rules).unwrap());
        for _ in 0..5 {
            rig.source.publish("red", 1);
            rig.serve_for(10).await;
        }
        let (reply, inspection) = oneshot::channel();
        rig.ingest.do_send(InspectKey("red".into(), Inspect(reply)));
        assert_eq!(inspection.await.unwrap().state.unwrap().latest.unwrap().message.offset, 4);

        rig.source.publish("red", 1);
        rig.source.log.send_modify(|log| log.push(message(6, r#"{"color":"red","value":1,"hidden":1}"#)));
        assert!(rig.serve().await.is_empty());
        assert_eq!((rig.count(Outcome::Unchanged), rig.count(Outcome::Filtered)), (5, 1));
        assert_eq!((rig.stored("red").await.latest.unwrap().message.offset, rig.source.committed.lock()[&0]), (5, 7));
    });
}

#[test]
fn kept_repeats_follow_rules_that_read_previous() {
    run(async {
        let rules = format!("filter = 'previous == null || record.n > previous.n'\n{RULES}");
        let mut rig = Rig::new(|settings| settings.rules = toml::from_str(&rules).unwrap());
        let (mut rng, mut passed, mut filtered) = (fastrand::Rng::with_seed(3), vec![], 0);
        for offset in 0..2000 {
            let (n, value) = (offset - rng.i64(0..40) / 36 * 3, 1 + offset / 300);
            match passed.last() {
                Some(&(_, last)) if n <= last => filtered += 1,
                _ => passed.push((offset, n)),
            }
            let record = format!(r#"{{"color":"red","value":{value},"n":{n}}}"#);
            rig.source.log.send_modify(|log| log.push(message(offset, &record)));
            if rng.bool() {
                rig.serve_for(20).await;
            }
            if offset % 97 == 0 && offset > 0 {
                rig.serve().await;
                let state = rig.stored("red").await;
                let offsets = [*state.before.unwrap(), state.latest.unwrap()].map(|record| record.message.offset);
                assert!(passed.iter().map(|(offset, _)| *offset).collect::<Vec<_>>().ends_with(&offsets));
                assert_eq!(rig.count(Outcome::Filtered), filtered);
            }
        }
        assert!(filtered > 100);
    });
}

#[test]
fn a_repeat_is_none_under_new_rules_even_when_the_old_ones_come_back() {
    run(async {
        let mut rig = Rig::new(|_| ());
        let (old, new) = (rig.ruleset.clone(), RULES.replace("'record.value'", "'record.value + 10'"));
        rig.source.publish("red", 5);
        rig.serve().await;
        rig.source.publish("red", 1);
        let _waiting = rig.api.next().await;
        rig.ruleset = ruleset(&rig.services, &toml::from_str(&new).unwrap());
        rig.direct(Gate::Enabled);
        assert_eq!(rig.serve().await, [11]);
        rig.ruleset = old;
        rig.direct(Gate::Enabled);
        rig.source.publish("red", 1);
        assert_eq!(rig.serve().await, [1]);
    });
}

#[test]
fn a_live_key_may_outlast_its_stored_state() {
    run(async {
        let rules = format!("filter = 'record.value != 2'\n{}", RULES.replace("'calls.c'", "'calls.c', ttl = '30s'"));
        let mut rig = Rig::new(|settings| {
            (settings.rules, settings.state_ttl) = (toml::from_str(&rules).unwrap(), Some(Duration::from_secs(60)));
        });
        rig.source.publish("red", 1);
        for _ in 0..50 {
            rig.source.publish("red", 2);
            rig.serve().await;
        }
        assert_eq!(rig.store.get("red"), None);
        rig.source.publish("red", 1);
        assert!(rig.serve().await.is_empty() && rig.services.metrics.fenced.get() == 0);
    });
}

#[test]
fn a_key_whose_write_was_refused_is_not_evicted_while_it_is_busy() {
    run(async {
        let rules = RULES.replace("value = 'calls.c'", "fields.f = 'calls.c'");
        let mut rig =
            Rig::new(|settings| (settings.rules, settings.limits.max_keys) = (toml::from_str(&rules).unwrap(), 1));
        let writes = vec![Write::Set { key: "red".into(), value: "not a hash".into(), ttl: None }];
        let keys = vec![KeyCommit { state: None, writes }];
        rig.store.commit(&crate::port::Transaction { keys, ..Default::default() }).await.unwrap();
        [("red", 1), ("red", 0), ("blue", 2)].into_iter().for_each(|(name, value)| rig.source.publish(name, value));
        assert_eq!((rig.serve_for(10_000).await, rig.count(Outcome::Dead)), (vec![1, 0], 1));
    });
}

#[test]
fn large_replies_count_against_the_budget() {
    run(async {
        let mut rig = Rig::new(|settings| settings.limits.max_buffer = bytesize::ByteSize::mb(1));
        for value in 1..200 {
            rig.source.publish("red", value);
            rig.api.next().await.reply.send(format!("\"{}\"", "x".repeat(100_000))).unwrap();
        }
        (0..1000).for_each(|n| rig.source.publish(&format!("k{n}"), 0));
        assert_eq!(rig.serve().await.len(), 11);
    });
}
