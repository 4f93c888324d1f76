//! Control with a scripted feed, and a probe for Ingest.

use async_trait::async_trait;
use tokio::time::Instant;

use super::*;
use crate::memory::MemoryStore;
use crate::port::{ControlMessage, Offset, Partition};
use crate::testing::*;

/// With the moment that counts as time 0. A message may take five seconds to arrive.
struct Feed(mpsc::UnboundedReceiver<ControlMessage>, Instant);

#[async_trait]
impl ControlFeed for Feed {
    async fn next(&mut self) -> Vec<ControlMessage> {
        vec![self.0.recv().await.unwrap()]
    }

    async fn catch_up(&mut self) -> PortResult<Vec<ControlMessage>> {
        Ok(std::iter::from_fn(|| self.0.try_recv().ok()).collect())
    }

    fn stragglers(&self, published_us: i64) -> Duration {
        Duration::from_micros(published_us as u64 + 5_000_000).saturating_sub(self.1.elapsed())
    }
}

struct Instance {
    services: Arc<Services>,
    control: Addr<Control>,
    ingest: Inbox<Directive>,
    feed: mpsc::UnboundedSender<ControlMessage>,
}

impl Instance {
    fn start(store: &MemoryStore, rules: &str, backlog: &[&str]) -> Self {
        Self::on(services(settings(rules), store), backlog)
    }

    fn on(services: Arc<Services>, backlog: &[&str]) -> Self {
        let ((feed, messages), (recipient, ingest)) = (mpsc::unbounded_channel(), probe());
        let instance = Self {
            control: Control::start(services.clone(), Some(Box::new(Feed(messages, Instant::now()))), recipient).0,
            services,
            ingest,
            feed,
        };
        (0..).zip(backlog).for_each(|(offset, text)| instance.publish(1, offset, text));
        instance
    }

    fn publish(&self, log: u64, offset: i64, text: &str) {
        let origin = Origin { log, partition: Partition(0), offset: Offset(offset), timestamp_us: offset };
        self.feed.send(ControlMessage { payload: text.into(), origin, ack: None }).ok().unwrap();
    }

    async fn gates(&mut self) -> Vec<Gate> {
        pass(1000).await;
        self.ingest.all().await.iter().map(|directive| directive.gate).collect()
    }

    async fn ask(&self, request: Request) -> Result<(), Error> {
        pass(1).await;
        self.control.send(request).await.unwrap()
    }

    async fn rules(&self) -> (u64, Option<String>) {
        pass(1000).await;
        let snapshot = self.services.snapshot.lock();
        (snapshot.status.rules_version, snapshot.history[0].rules.filter.clone())
    }
}

fn filter(text: &str) -> Request {
    Request::SetRules {
        rules: Box::new(RulesSpec { filter: Some(text.into()), ..RulesSpec::default() }),
        expected: None,
    }
}

const ROLLBACK: Request = Request::Rollback { to: None, expected: None };

#[test]
fn nothing_is_directed_until_the_backlog_is_read_to_its_end() {
    run(async {
        assert_eq!(Instance::start(&MemoryStore::default(), "", &[]).gates().await, [Gate::Waiting]);
        assert_eq!(
            Instance::start(&MemoryStore::default(), "", &["DISABLED", "ENABLED"]).gates().await,
            [Gate::Enabled]
        );
    });
}

#[test]
fn a_command_applies_once_reaches_every_instance_and_outlives_retention() {
    run(async {
        let store = MemoryStore::default();
        let (first, mut second) =
            (Instance::start(&store, "", &["ENABLED"]), Instance::start(&store, "", &["ENABLED"]));
        first.ask(Request::SetGate(Gate::Paused)).await.unwrap();
        assert_eq!(second.gates().await, [Gate::Enabled, Gate::Paused]);
        assert_eq!(Instance::start(&store, "", &["ENABLED"]).gates().await, [Gate::Paused]);
        assert_eq!(Instance::start(&store, "", &[]).gates().await, [Gate::Paused]);
    });
}

#[test]
fn bad_messages_are_counted_and_a_mistyped_word_pauses() {
    run(async {
        let backlog = ["ENABLED", "", r#"{"state": "DISABLED", "rules": {"filter": "nope"}}"#];
        let mut instance = Instance::start(&MemoryStore::default(), "", &backlog);
        assert_eq!(instance.gates().await, [Gate::Enabled]);
        instance.publish(1, 3, "DISABELD");
        assert_eq!((instance.gates().await, instance.services.metrics.control_invalid.get()), (vec![Gate::Paused], 3));
    });
}

#[test]
fn a_queue_may_repeat_and_reorder_commands() {
    run(async {
        let mut instance = Instance::start(&MemoryStore::default(), "", &[]);
        instance.gates().await;
        for (time, text) in [(3, "ENABLED"), (1, "DISABLED"), (2, r#"{"rules": {"filter": "true"}}"#), (3, "ENABLED")] {
            instance.publish(Origin::UNORDERED, time, text);
        }
        assert_eq!(instance.gates().await, [Gate::Enabled, Gate::Enabled]);
        assert_eq!(instance.rules().await, (2, Some("true".into())));
    });
}

#[test]
fn catching_up_waits_for_commands_that_a_record_may_have_overtaken_and_obeys_them_meanwhile() {
    run(async {
        let (started, mut instance) = (Instant::now(), Instance::start(&MemoryStore::default(), "", &["DISABLED"]));
        let record = port::Message::new(Partition(0), Offset(0), 2_000_000, None, None);
        let control = instance.control.clone();
        let catch_up = || control.send(CatchUp::with([&record].into_iter()));
        let answer = catch_up();
        assert_eq!(instance.gates().await, [Gate::Disabled]);
        instance.publish(1, 1, "ENABLED");
        assert_eq!(instance.gates().await, [Gate::Enabled]);
        answer.await.unwrap();
        assert_eq!(started.elapsed().as_secs(), 7);
        catch_up().await.unwrap();
        assert_eq!(started.elapsed().as_secs(), 7);
    });
}

#[test]
fn live_rules_stay_until_the_file_changes_and_roll_back() {
    run(async {
        let store = MemoryStore::default();
        let instance = Instance::start(&store, "", &[]);
        assert!(matches!(instance.ask(ROLLBACK).await, Err(Error::Conflict(_))));
        assert!(matches!(instance.ask(filter("1 +")).await, Err(Error::Invalid(_))));
        instance.ask(filter("true")).await.unwrap();
        assert_eq!(Instance::start(&store, "", &[]).rules().await, (2, Some("true".into())));
        assert_eq!(Instance::start(&store, "filter = 'false'", &[]).rules().await, (3, Some("false".into())));
        for expected in [(4, Some("true".into())), (5, None)] {
            instance.ask(ROLLBACK).await.unwrap();
            assert_eq!(instance.rules().await, expected);
        }
        assert!(matches!(instance.ask(ROLLBACK).await, Err(Error::Conflict(_))));
        let history =
            Vec::from_iter(instance.services.snapshot.lock().history.iter().map(|version| version.from.clone()));
        assert_eq!(history, ["rollback to version 1", "rollback to version 2", "file", "api", "file"]);
    });
}

#[test]
fn a_size_in_the_file_does_not_make_it_look_changed() {
    run(async {
        let (store, file) = (
            MemoryStore::default(),
            "coalesce = true\ncalls.a = { endpoint = 'api', body = '1', batch.max_bytes = '1 MB' }",
        );
        Instance::start(&store, file, &[]).ask(filter("true")).await.unwrap();
        assert_eq!(Instance::start(&store, file, &[]).rules().await, (2, Some("true".into())));
    });
}

#[test]
fn an_instance_that_lacks_an_endpoint_holds_and_says_why() {
    run(async {
        let (store, mut bare) = (MemoryStore::default(), settings(""));
        bare.endpoints.clear();
        let mut lacking = Instance::on(services(bare, &store), &[]);
        assert!(lacking.ingest.next().await.ruleset.is_some());
        let _other = Instance::start(&store, COLORS, &[]);
        assert!(lacking.ingest.next().await.ruleset.is_none());
        assert!(lacking.services.blockers.list()[0].cause.contains("there is no endpoint `api`"));
    });
}

#[test]
fn a_store_that_forgot_gets_the_commands_back() {
    run(async {
        let store = MemoryStore::default();
        let mut instance = Instance::start(&store, "", &["ENABLED"]);
        instance.gates().await;
        let enabled = store.snapshot();
        instance.ask(Request::SetGate(Gate::Paused)).await.unwrap();
        for forgotten in [enabled, Default::default()] {
            store.restore(forgotten);
            assert!(instance.gates().await.iter().all(|gate| *gate == Gate::Paused));
            assert!(
                store.document(DocumentName::Control, Version::ABSENT).await.unwrap().1.unwrap().contains("PAUSED")
            );
        }
    });
}

#[test]
fn an_old_instance_that_restarts_does_not_bring_its_file_back() {
    run(async {
        let store = MemoryStore::default();
        for (file, version, in_force) in [("true", 1, "true"), ("false", 2, "false"), ("true", 2, "false")] {
            let instance = Instance::start(&store, &format!("filter = '{file}'"), &[]);
            assert_eq!(instance.rules().await, (version, Some(in_force.into())));
        }
    });
}

#[test]
fn of_two_changes_to_the_version_that_both_saw_one_is_refused() {
    run(async {
        let instance = Instance::start(&MemoryStore::default(), "", &[]);
        for text in ["true", "false"] {
            instance.ask(filter(text)).await.unwrap();
        }
        instance.ask(Request::Rollback { to: Some(2), expected: Some(3) }).await.unwrap();
        assert!(matches!(
            instance.ask(Request::Rollback { to: Some(2), expected: Some(3) }).await,
            Err(Error::Conflict(_))
        ));
        assert_eq!(instance.rules().await, (4, Some("true".into())));
    });
}

#[test]
fn rules_that_would_flip_the_default_of_coalescing_must_say_so() {
    run(async {
        let instance = Instance::start(&MemoryStore::default(), COLORS, &[]);
        let set = |rules: String| Request::SetRules { rules: toml::from_str(&rules).unwrap(), expected: None };
        let flipped = COLORS.replace("path = \"/square\"", "path = \"/square\", method = \"PUT\"");
        assert!(instance.ask(set(flipped.clone())).await.unwrap_err().to_string().contains("coalesce"));
        instance.ask(set(format!("coalesce = false\n{flipped}"))).await.unwrap();
    });
}
