//! States that an earlier release stored, and states that are damaged.

use bytes::Bytes;

use super::*;
use crate::port::{Expected, KeyCommit, KeyName, StateSwap, Transaction, Version};
use crate::state::effects::{Admission, Calm, Event};
use crate::state::stored::decode_job;
use crate::state::{self, KeyState, transition};

const RULES: &str = "watch = ['value']
    calls.c = { endpoint = 'api', path = '/c', body = 'record.value' }
    writes = [{ key = '{{key}}', value = 'calls.c' }, { key = 'h:{{key}}', fields = { f = 'previous.value' }, ttl = '1h' }]";

/// What format 1 stored after `red` was 3 and then 7. It must open, and repeat no call, in every later release.
const FORMAT_1: &str = "AQEBAAQEAQAEAQAEBAAAABl7ImNvbG9yIjoicmVkIiwidmFsdWUiOjd9AQACAQACAgAAABl7ImNvbG9yIjoicmVkIiwidmFsdWUiOjN9x565/JTFzNH3AQEBY+u357aLmou7Qqdc1bfB/wnRrN6aNm9geBkAAAE3AQABAgNyZWQAAvqLisHboLT3BgVoOnJlZAEBZgMBMwEA";

fn format_1() -> Bytes {
    base64::Engine::decode(&base64::prelude::BASE64_STANDARD, FORMAT_1).unwrap().into()
}

async fn put_head(rig: &Rig, head: Option<Bytes>) {
    let held = rig.store.load(&["red".into()], 1).await.unwrap()[0].version;
    let (key, expected, version) = ("red".into(), Expected::Version(held), Version::fresh());
    let state = StateSwap { key, expected, version, head, body: None, queue: Vec::new(), ttl: None, erasure: None };
    rig.store.commit(&Transaction::of(KeyCommit { state: Some(state), ..KeyCommit::default() })).await.unwrap();
}

#[test]
fn a_state_of_format_1_opens_and_repeats_no_call() {
    run(async {
        let mut rig = Rig::new(RULES);
        put_head(&rig, Some(format_1())).await;
        (0..3).for_each(|_| rig.publish("blue", 7));
        pass(SETTLE_MS).await;
        assert_eq!(rig.pipeline.explain("red").await.unwrap().previous.unwrap().get(), record("red", 7));
        rig.red(r#""value":7.0"#).await.is("changed", "", "h:red.f=7");
        rig.crash().await;
        rig.red(r#""value":7"#).await.is("changed", "", "h:red.f=7.0");
    });
}

#[test]
fn a_key_whose_state_cannot_be_read_waits_and_is_never_new() {
    run(async {
        let mut rig = Rig::new(ECHO);
        put_head(&rig, Some(Bytes::from_static(&[99]))).await;
        rig.red(r#""value":1"#).await.is("", "", "");
        assert!(rig.blocker("stored state").contains("has format 99"));
        rig.take(&record("blue", 2)).await.is("changed", "/c 2", "blue=2");
        let began = Instant::now();
        rig.restart().await;
        assert!(began.elapsed().as_secs_f64() < 1.0, "the last checkpoint does not wait for it");
        rig.watch(async |rig| put_head(rig, None).await).await.is("changed", "/c 1", "red=1");
    });
}

#[test]
fn damaged_state_is_refused_or_harmless() {
    run(async {
        let (rig, key) = (Rig::new(RULES), KeyName::from("red"));
        rig.red(r#""value":3"#).await;
        rig.red(r#""value":7"#).await;
        rig.api.answer(unreachable);
        rig.red(r#""value":8"#).await;
        let stored = rig.store.load(std::slice::from_ref(&key), 1).await.unwrap().remove(0);
        let first = rig.pipeline.stored_state(&key).await.unwrap().queue.numbers().start;
        let job = rig.store.load_queues(&[(key.clone(), first..first + 1)], 1).await.unwrap().concat().remove(0);
        let samples = [[stored.head.unwrap(), stored.body.unwrap(), job.clone()], [format_1(), Bytes::new(), job]];

        let (rules, mut rng, mut opened) = (&rig.pipeline.ruleset().unwrap().rules, fastrand::Rng::with_seed(4), 0);
        for _ in 0..10_000 {
            let mut parts = rng.choice(&samples).unwrap().clone().map(Vec::from);
            let damaged = rng.choice(parts.iter_mut().filter(|part| !part.is_empty()).collect::<Vec<_>>()).unwrap();
            let at = rng.usize(..damaged.len());
            if rng.bool() {
                damaged[at] = rng.u8(..)
            } else {
                damaged.truncate(at)
            }
            let [head, body, job] = parts.map(Bytes::from);
            let Ok(mut state) =
                KeyState::decode(&key, Some(head), Some(body).filter(|body| !body.is_empty()), None, rules)
            else {
                continue;
            };
            let Ok(job) = decode_job(first, job, rules) else { continue };
            let at = state::Context::new(&key, rig.now_us() / 1000, &Calm);
            let input = rules.admit(color(9, "red", 7), crate::rules::input::Delivery::Stream).1;
            for event in [Event::Page(vec![job]), Event::Record(input.into(), Admission::default())] {
                transition(rules, &mut state, event, &at);
            }
            state.save(rules, &at, &mut Default::default());
            opened += 1;
        }
        assert!((100..9000).contains(&opened), "{opened}");
    });
}

#[test]
fn a_checkpoint_that_waits_for_a_refused_load_does_not_wait_for_ever() {
    run(async {
        let rig = Rig::new(ECHO);
        rig.red(r#""value":1"#).await;
        rig.within(1000.0, |rig| rig.pipeline.status().keys == 0).await;
        // As a replay does. Loading `red` is then refused, while it holds a repeat that the position may pass.
        let fences = vec![port::Fence { partition: Partition(0), expected: None, position: None }];
        rig.store
            .commit(&Transaction { epoch: port::Epoch::fresh(), fences, keys: Vec::new(), owns_every_key: false })
            .await
            .unwrap();
        rig.publish("red", 1);
        rig.publish("red", 2);
        rig.within(10.0, |rig| rig.get("red").as_deref() == Some("2")).await;
    });
}
