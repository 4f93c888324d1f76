//! The Pub/Sub source and feed on their own.

use std::ops::Range;

use sluicebox::connector::google::{ProbeError, PubSubFeed, PubSubSource, probe_subscription};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::port::{Batch, ControlFeed, Message, Offset, Offsets, Origin, Partition, Position, Source};
use sluicebox_actors::settings::Limits;
use tokio::sync::mpsc::Receiver;

use super::fake_pubsub::{FakePubSub, NOT_FOUND, RESOURCE_EXHAUSTED, settings_at};
use super::*;
use crate::support::proxy::Proxy;

fn source(fake: &FakePubSub, max_records: usize) -> PubSubSource {
    PubSubSource::new(&fake.settings(), &Limits { max_records, ..Limits::default() }, Blockers::default())
}

async fn receive(batches: &mut Receiver<Batch>, count: usize) -> Vec<Message> {
    let mut messages = Vec::new();
    while messages.len() < count {
        let batch = tokio::time::timeout(PATIENCE, batches.recv()).await;
        messages.extend(batch.expect("no message came").unwrap().messages);
    }
    messages
}

fn commit(source: &PubSubSource, finished: impl IntoIterator<Item = Range<i64>>) {
    let finished = finished.into_iter().map(|range| Offset(range.start)..Offset(range.end)).collect();
    source.commit(&[(Partition(0), Position { finished, ..Position::default() })].into());
}

#[tokio::test]
async fn a_message_keeps_its_key_attributes_id_and_time() {
    let fake = FakePubSub::start();
    fake.publish("red", "{}");
    fake.publish("", "");
    fake.state().messages[0].message.attributes = [("b".into(), "2".into()), ("a".into(), "1".into())].into();
    fake.state().messages[1].message.id = "not a number".into();
    let source = source(&fake, 10);
    let messages = receive(&mut source.read(Offsets::new()), 2).await;

    let origin = Origin { log: Origin::UNORDERED, partition: Partition(0), offset: Offset(100), timestamp_us: 1 };
    let mut expected = Message { origin, ..Message::new(Partition(0), Offset(0), 0, Some(b"red"), Some(b"{}".into())) };
    expected.extra_mut().headers = vec![("a".into(), "1".into()), ("b".into(), "2".into())];
    assert_eq!(messages[0], expected);
    assert_eq!((messages[1].offset.0, &messages[1].key, &messages[1].payload), (1, &None, &Some(Vec::new())));
    assert!(messages[1].origin.offset > Offset(101));
}

#[tokio::test]
async fn only_what_is_committed_is_acknowledged_and_the_rest_goes_back() {
    let fake = FakePubSub::start();
    (0..4).for_each(|_| fake.publish("", "{}"));
    let source = source(&fake, 10);
    let mut batches = source.read(Offsets::new());
    receive(&mut batches, 4).await;
    commit(&source, [0..1, 2..3]);
    until("two are acknowledged", async || fake.those(|message| message.is_acknowledged) == [0, 2]).await;

    drop(batches);
    let mut batches = source.read(Offsets::new());
    let mut again = receive(&mut batches, 2).await;
    assert_eq!(again.iter().map(|message| message.offset.0).collect::<Vec<_>>(), [0, 1]);
    let first = again.remove(0).origin.offset.0 as usize - 100;
    commit(&source, Some(0..1));
    let closing = Instant::now();
    source.close().await;
    // Closing waits for the acknowledgement, unless that takes seconds.
    assert!(fake.state().messages[first].is_acknowledged || closing.elapsed() >= Duration::from_secs(3));
    let is_back = async || fake.those(|message| !message.is_acknowledged && !message.is_out) == [4 - first];
    until("the other one is back", is_back).await;
}

#[tokio::test]
async fn while_the_engine_takes_nothing_a_window_of_messages_is_held_on_lease() {
    let fake = FakePubSub::start();
    let source = source(&fake, 5);
    let mut batches = source.read(Offsets::new());
    for n in 0..8 {
        fake.publish("", "{}");
        until("it is delivered", async || fake.state().messages[n.min(4)].is_out).await;
    }
    until("the window is on lease", async || fake.those(|message| message.is_extended) == [0, 1, 2, 3, 4]).await;
    assert_eq!(fake.state().messages.iter().map(|message| message.deliveries).sum::<u32>(), 5);

    receive(&mut batches, 5).await;
    commit(&source, Some(0..5));
    assert_eq!(receive(&mut batches, 3).await[2].origin.offset, Offset(107));
}

#[tokio::test]
async fn a_server_that_ignores_flow_control_is_bounded_all_the_same() {
    let fake = FakePubSub::start();
    fake.state().ignores_flow_control = true;
    (0..100).for_each(|_| fake.publish("", "{}"));
    let source = source(&fake, 5);
    let mut batches = source.read(Offsets::new());
    until("all are sent", async || fake.state().messages[99].is_out && fake.state().messages[0].is_extended).await;
    assert!(fake.those(|message| message.is_extended).len() <= 20);

    let mut received = 0;
    while received < 100 {
        received += receive(&mut batches, 1).await.len() as i64;
        commit(&source, Some(0..received));
    }
    until("all are acknowledged", async || fake.those(|message| message.is_acknowledged).len() == 100).await;
}

#[tokio::test]
async fn a_dead_endpoint_and_a_deleted_subscription_are_named_until_they_are_back() {
    let fake = FakePubSub::start();
    let proxy = Proxy::start(fake.port);
    proxy.set_down(true);
    let blockers = Blockers::default();
    let blocked_by = |text: &str| blockers.list().iter().any(|blocker| blocker.cause.contains(text));
    let source = PubSubSource::new(&settings_at(proxy.port), &Limits::default(), blockers.clone());
    let mut batches = source.read(Offsets::new());
    until("the endpoint is named", async || blocked_by(&format!("127.0.0.1:{}", proxy.port))).await;
    assert!(matches!(probe_subscription(&settings_at(proxy.port)).await, Err(ProbeError::Unreachable(_))));

    proxy.set_down(false);
    fake.publish("", "{}");
    receive(&mut batches, 1).await;
    assert_eq!(blockers.list(), []);

    fake.state().failure = Some(NOT_FOUND);
    until("the subscription is named", async || blocked_by("projects/p/subscriptions/s does not exist")).await;
    fake.state().failure = None;
    until("nothing blocks", async || blockers.list().is_empty()).await;
    commit(&source, Some(0..1));
    until("the old stream's message is acknowledged", async || fake.state().messages[0].is_acknowledged).await;
}

#[tokio::test]
async fn streams_that_are_refused_for_quota_are_named_until_one_is_accepted() {
    let (fake, blockers) = (FakePubSub::start(), Blockers::default());
    let source = PubSubSource::new(&fake.settings(), &Limits::default(), blockers.clone());
    let mut batches = source.read(Offsets::new());
    for offset in 0..2 {
        fake.state().stream_failure = Some(RESOURCE_EXHAUSTED);
        until("the quota is named", async || blockers.list().iter().any(|it| it.cause.contains("out of quota"))).await;
        fake.state().stream_failure = None;
        until("nothing blocks", async || blockers.list().is_empty()).await;
        fake.publish("", "{}");
        assert_eq!(receive(&mut batches, 1).await[0].offset, Offset(offset));
    }
    assert_eq!(fake.those(|message| message.deliveries == 1), [0, 1]);
}

#[tokio::test]
async fn the_probe_wants_only_the_permission_to_consume() {
    let fake = FakePubSub::start();
    probe_subscription(&fake.settings()).await.unwrap();
    fake.state().may_not_consume = true;
    let error = probe_subscription(&fake.settings()).await.unwrap_err();
    assert!(matches!(&error, ProbeError::Definite(cause) if cause.contains("roles/pubsub.subscriber")), "{error}");
}

#[tokio::test]
async fn the_feed_catches_up_in_publish_order_and_acknowledges_when_told() {
    let fake = FakePubSub::start();
    fake.publish("", "ENABLED");
    fake.publish("", "DISABLED");
    fake.state().messages[0].message.time.seconds = 9;
    fake.state().failure = Some(NOT_FOUND);
    let mut feed = PubSubFeed::new(&fake.settings(), Blockers::default());
    until("it is named", async || feed.catch_up().await.is_err_and(|error| error.0.contains("does not exist"))).await;

    fake.state().failure = None;
    let mut backlog = Vec::new();
    let has_come = async || {
        backlog = feed.catch_up().await.unwrap_or_default();
        !backlog.is_empty()
    };
    until("the backlog has come", has_come).await;
    assert_eq!(backlog.iter().map(|message| &message.payload[..]).collect::<Vec<_>>(), [&b"DISABLED"[..], b"ENABLED"]);
    backlog[0].ack.take().unwrap()();
    until("one is acknowledged", async || fake.those(|message| message.is_acknowledged) == [1]).await;

    fake.publish("", "PAUSED");
    assert_eq!(feed.next().await[0].payload, b"PAUSED");
}

#[tokio::test]
async fn the_feed_expects_stragglers_after_a_young_record_and_on_a_new_stream() {
    let fake = FakePubSub::start();
    let mut feed = PubSubFeed::new(&fake.settings(), Blockers::default());
    let started = Instant::now();
    until("it has caught up", async || feed.catch_up().await.is_ok()).await;
    assert!(feed.stragglers(0) + started.elapsed() >= Duration::from_secs(20));

    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(20)).await;
    assert_eq!((feed.stragglers(0), feed.stragglers(i64::MAX)), (Duration::ZERO, Duration::from_secs(5)));
}
