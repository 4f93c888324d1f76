//! Dead letters in groups.

use serde_json::{Value, json};

use crate::support::api::Answer;
use crate::support::colors::{Colors, math};
use crate::support::sluicebox::Sluicebox;
use crate::support::{eventually, eventually_eq};

fn refusal(body: &str) -> Answer {
    Answer { body: body.into(), ..Answer::status(422) }
}

/// Four letters that say `too even`, and three that say `too odd`.
fn with_letters() -> (Colors, Sluicebox) {
    let colors = Colors::enabled(1);
    colors.api.answer(|call| match (&*call.path, call.body["value"].as_i64().unwrap() % 2) {
        ("/square", 0) => refusal("too even"),
        ("/square", _) => refusal("too odd"),
        _ => math(call),
    });
    let instance = colors.start();
    (6..13).for_each(|value| colors.send(&format!("shade-{value}"), value));
    eventually_eq(|| instance.dead_letters().len(), 7);
    (colors, instance)
}

fn counts(instance: &Sluicebox) -> Vec<Value> {
    instance.get("/dead-letters/causes")["causes"].as_array().unwrap().iter().map(|it| it["count"].clone()).collect()
}

#[test]
fn they_are_counted_searched_and_mended_by_cause() {
    let (colors, instance) = with_letters();
    assert_eq!(counts(&instance), [4, 3]);
    let first = instance.get("/dead-letters?cause=too+even&limit=3");
    let second = instance.get(&format!("/dead-letters?cause=too+even&after={}", first["next"].as_str().unwrap()));
    assert_eq!((&first["total"], second["dead_letters"].as_array().unwrap().len()), (&json!(4), 1));
    assert_eq!(instance.get("/dead-letters?cause=too+even&skip=3"), second);
    assert_eq!(instance.get("/dead-letters?skip=6")["dead_letters"][0], instance.dead_letters()[6]);
    assert_eq!(instance.get("/dead-letters?exact_cause=too+even")["total"], 0);
    assert_eq!(instance.get("/dead-letters?key=shade-7")["total"], 1);

    colors.api.answer(math);
    assert_eq!(instance.call("POST", "/dead-letters/redrive?cause=too+odd", "").ok()["count"], 3);
    eventually_eq(|| (counts(&instance), colors.stored("shade-7")), (vec![json!(4)], "49 True".into()));
    assert_eq!(instance.call("DELETE", "/dead-letters", r#"{"key": "shade-6"}"#).ok()["count"], 1);
    let oldest = instance.dead_letters()[0]["id"].as_str().unwrap().to_string();
    assert_eq!(instance.call("DELETE", &format!("/dead-letters?until={oldest}"), "").ok()["count"], 1);
    assert_eq!(counts(&instance), [2]);
}

#[test]
fn a_redrive_that_dies_again_says_so() {
    let (_colors, instance) = with_letters();
    // On a slow machine the reply may come before the records have finished.
    eventually("a redrive is seen to its end", || {
        let reply = instance.call("POST", "/dead-letters/redrive", r#"{"cause": "too odd"}"#).ok();
        assert_eq!(reply["succeeded"], 0);
        reply["died_again"] == 3 && reply["cause"].as_str().unwrap().contains("too odd")
    });
}

#[test]
fn a_discard_cancels_the_redrives_under_way() {
    let (colors, instance) = with_letters();
    colors.api.answer(math);
    colors.api.hold(|_| true);
    let reply = instance.call("POST", "/dead-letters/redrive", "");
    assert_eq!((reply.status, &reply.json()["waiting"]), (202, &json!(7)));
    eventually_eq(|| instance.status()["pending"]["keys"].clone(), 7);

    assert_eq!(instance.call("DELETE", "/dead-letters", "").ok()["count"], 7);
    eventually_eq(|| instance.status()["pending"]["keys"].clone(), 0);
    colors.api.release();
    colors.send("later", 3);
    eventually_eq(|| colors.stored("later"), "9 True");
    assert_eq!((instance.dead_letters().len(), colors.redis.get("color:shade-7:square")), (0, None));
}

#[test]
fn bytes_that_are_not_text_are_spelled_out() {
    let colors = Colors::enabled(1);
    let instance = colors.start();
    colors
        .topic
        .send_all([rdkafka::producer::FutureRecord::<[u8], [u8]>::to(&colors.topic.name).payload(b"a\xff\xfeb")]);
    eventually_eq(|| instance.dead_letters().len(), 1);
    assert_eq!(instance.dead_letters()[0]["escaped_record"], r"a\xff\xfeb");
    assert_eq!(instance.get("/dead-letters/causes")["without_key"], 1);
}
