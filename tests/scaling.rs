//! Two instances of one pipeline, in each `scale` mode and under both group protocols.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rdkafka::message::{Header, OwnedHeaders};
use serde_json::json;

use crate::support::colors::{Colors, record};
use crate::support::sluicebox::Sluicebox;
use crate::support::topic::{Topic, brokers};
use crate::support::{eventually, eventually_eq};

const KEYS: i64 = 24;

fn pipeline(scale: &str, protocol: &str, partitions: i32) -> Colors {
    let mut colors = Colors::enabled(partitions);
    colors.set("source.scale", scale);
    colors.set("source.properties", toml::toml! { "group.protocol" = protocol });
    if scale == "partitioned" {
        colors.set("source.key", "message.key");
    }
    colors
}

fn owned(sluicebox: &Sluicebox) -> BTreeSet<Option<i64>> {
    sluicebox.partitions("partition").into_iter().collect()
}

#[track_caller]
fn wait_until_shared(one: &Sluicebox, other: &Sluicebox, partitions: usize) {
    eventually("the partitions are shared", || {
        let (one, other) = (owned(one), owned(other));
        one.len() == partitions / 2 && other.len() == partitions / 2 && one.is_disjoint(&other)
    });
}

#[track_caller]
fn wait_until_both_have_worked(one: &Sluicebox, other: &Sluicebox) {
    eventually("both have done records", || one.count("changed") > 0 && other.count("changed") > 0);
}

/// Gives every key this value. Without `keyed`, each value goes to another partition, whatever its key.
fn send_round(colors: &Colors, value: i64, keyed: bool) {
    let records: Vec<_> = (0..KEYS).map(|key| (format!("k{key}"), record(&format!("k{key}"), value))).collect();
    colors.topic.send_all(records.iter().map(|(key, record)| match keyed {
        true => colors.topic.record().key(key).payload(record),
        false => colors.topic.record().partition(value as i32 % 2).payload(record),
    }));
}

#[track_caller]
fn expect_round(colors: &Colors, stored: &str) {
    let all = || (0..KEYS).map(|key| colors.stored(&format!("k{key}"))).collect::<BTreeSet<_>>();
    eventually_eq(all, BTreeSet::from([stored.to_owned()]));
}

/// Prints how long it took from a signal until the other instance had done new records for every key.
#[track_caller]
fn take_over(colors: &Colors, from: &Sluicebox, signal: &str, value: i64, stored: &str) {
    let started = Instant::now();
    from.signal(signal);
    eventually("it takes no more records", || !from.is_serving());
    send_round(colors, value, true);
    expect_round(colors, stored);
    println!("{}: taken over {:.1?} after SIG{signal}", colors.config["source"]["scale"], started.elapsed());
}

fn share_grow_and_take_over(protocol: &str) {
    let mut colors = pipeline("partitioned", protocol, 2);
    let (one, other) = (colors.start(), colors.start());
    wait_until_shared(&one, &other, 2);
    send_round(&colors, 3, true);
    expect_round(&colors, "9 True");
    wait_until_both_have_worked(&one, &other);

    // Keys move to the other instance while the one that had them still remembers them.
    colors.topic.grow(6);
    wait_until_shared(&one, &other, 6);
    send_round(&colors, 3, true);
    send_round(&colors, 7, true);
    expect_round(&colors, "49 True");
    assert_eq!(colors.api.count() as i64, 2 * 2 * KEYS, "a key's state follows it");

    take_over(&colors, &one, "TERM", 6, "36 False");
    let third = colors.start();
    wait_until_shared(&other, &third, 6);
    take_over(&colors, &other, "KILL", 5, "25 True");
    eventually_eq(|| colors.topic.lag(colors.name()), 0);
}

#[test]
fn a_classic_group_shares_partitions() {
    share_grow_and_take_over("classic");
}

#[test]
fn a_kip_848_group_shares_partitions() {
    share_grow_and_take_over("consumer");
}

#[test]
fn a_member_that_gets_no_partition_stands_by() {
    let pipelines = ["classic", "consumer"].map(|protocol| pipeline("partitioned", protocol, 1));
    for instances in pipelines.each_ref().map(|colors| [colors.launch(), colors.launch()]) {
        let roles = || instances.iter().map(|one| one.status()["role"].as_str().unwrap().to_owned()).collect();
        eventually_eq::<BTreeSet<_>, _>(roles, BTreeSet::from(["active", "standby"].map(String::from)));
        instances.iter().for_each(|one| eventually_eq(|| one.status()["blocked"].clone(), json!([])));
    }
}

#[test]
fn a_standby_takes_over() {
    let colors = pipeline("single", "classic", 2);
    let first = colors.start();
    send_round(&colors, 3, false);
    expect_round(&colors, "9 True");
    let second = colors.start();
    assert_eq!(second.status()["role"], "standby");
    take_over(&colors, &first, "TERM", 7, "49 True");
    let third = colors.start();
    assert_eq!(third.status()["role"], "standby");
    take_over(&colors, &second, "KILL", 6, "36 False");
    eventually_eq(|| colors.topic.lag(colors.name()), 0);
}

#[test]
fn a_tombstone_finds_its_keys_in_every_partition_of_the_shuffle() {
    let colors = pipeline("repartition", "classic", 1);
    let (one, other) = (colors.start(), colors.start());
    wait_until_shared(&one, &other, 12);
    let records: Vec<_> = (0..KEYS).map(|key| record(&format!("k{key}"), 3)).collect();
    colors.topic.send_all(records.iter().map(|record| colors.topic.record().key(r#"{"id":1}"#).payload(record)));
    colors.send("bystander", 3);
    expect_round(&colors, "9 True");
    colors.topic.send_all([colors.topic.record().key(r#"{"id":1}"#)]);
    expect_round(&colors, "- -");
    eventually_eq(|| (one.count("cleared") + other.count("cleared"), colors.stored("bystander")), (1, "9 True".into()));
}

#[test]
fn a_repeated_shuffle_changes_nothing() {
    let mut colors = pipeline("repartition", "classic", 2);
    let (mut one, mut other) = (colors.start(), colors.start());
    wait_until_shared(&one, &other, 12);
    for (value, stored) in [(3, "9 True"), (6, "36 False"), (7, "49 True")] {
        send_round(&colors, value, false);
        expect_round(&colors, stored);
    }
    wait_until_both_have_worked(&one, &other);
    colors.topic.send("not JSON");
    eventually_eq(|| one.dead_letters().len(), 1);
    assert_eq!(one.dead_letters()[0]["offset"], KEYS, "a letter names the original position");
    let group = format!("{}-shuffle", colors.name());
    eventually_eq(|| colors.topic.lag(&group), 0);
    one.stop();
    other.stop();

    let calls = colors.api.count();
    colors.topic.rewind(&group);
    let third = colors.start();
    eventually_eq(|| third.partitions("offset").into_iter().sum::<Option<i64>>(), Some(2 * (3 * KEYS + 1)));
    expect_round(&colors, "49 True");
    assert_eq!((colors.api.count(), third.printed().len(), third.dead_letters().len()), (calls, 0, 1));

    colors.topic.grow(3);
    colors.topic.send_all([colors.topic.record().partition(2).payload(&record("k0", 5))]);
    eventually_eq(|| colors.stored("k0"), "25 True");
    let fourth = colors.start();
    wait_until_shared(&third, &fourth, 12);
    take_over(&colors, &third, "TERM", 8, "64 False");
    let fifth = colors.start();
    wait_until_shared(&fourth, &fifth, 12);
    take_over(&colors, &fourth, "KILL", 9, "81 False");

    colors.topic.recreate();
    send_round(&colors, 2, false);
    expect_round(&colors, "4 True");
}

#[test]
fn the_internal_topic_keeps_a_copy_as_long_as_the_source_keeps_the_original() {
    let running = [("delete", "1234567890"), ("compact", "-1")].map(|(policy, kept)| {
        let mut colors = pipeline("repartition", "classic", 1);
        let limit = "1234567890";
        colors.topic.recreate_with(&[("cleanup.policy", policy), ("retention.ms", limit), ("retention.bytes", limit)]);
        (colors.launch(), colors, kept)
    });
    for (sluicebox, colors, kept) in running {
        let (_sluicebox, internal) = (sluicebox.ready(), format!("{}-repartition", colors.name()));
        assert_eq!(["retention.ms", "retention.bytes"].map(|name| colors.topic.setting_of(&internal, name)), [kept; 2]);
    }
}

#[test]
fn a_large_record_waits_in_its_place_for_the_internal_topic_and_a_huge_one_is_dead() {
    let mut colors = pipeline("repartition", "classic", 1);
    colors.topic.recreate_with(&[("max.message.bytes", "16000000")]);
    colors.set("rules.output", "{'value': record.value}");
    let name = format!("{}-repartition", colors.name());
    let internal = Topic::create_at(&brokers(), &name, 1, &[("max.message.bytes", "300000")]);
    let mut random = fastrand::Rng::with_seed(1);
    let incompressible: String = (0..400_000).map(|_| random.alphanumeric()).collect();
    colors.send("red", 3);
    for (value, padding) in [(5, incompressible), (6, "x".repeat(9 << 20))] {
        colors.topic.send(&json!({"color": "red", "value": value, "padding": padding}).to_string());
    }
    let forged = OwnedHeaders::new().insert(Header { key: "sluicebox-origin", value: Some("1 0 0 0 false") });
    colors.topic.send_all([colors.topic.record().payload(&record("red", 7)).headers(forged)]);

    let sluicebox = colors.start();
    sluicebox.wait_for_log("offset 1 of partition 0: too large for the topic's `max.message.bytes`");
    assert_eq!(internal.end(), 1, "nothing overtakes it, and nothing is copied twice");
    internal.configure("max.message.bytes", "8388608");
    eventually_eq(|| sluicebox.printed(), [3, 5, 7].map(|value| json!({"value": value})));
    eventually_eq(|| sluicebox.dead_letters().len(), 1);
    let letter = sluicebox.dead_letters().remove(0);
    assert_eq!((&letter["offset"], &letter["cause"]), (&json!(2), &json!("too large to shuffle: over 7 MiB")));
}

#[test]
fn a_pipeline_that_starts_to_shuffle_goes_on_from_where_it_was() {
    let mut colors = pipeline("single", "classic", 2);
    send_round(&colors, 3, false);
    let mut single = colors.start();
    expect_round(&colors, "9 True");
    eventually_eq(|| colors.topic.lag(colors.name()), 0);
    single.stop();
    send_round(&colors, 6, false);
    colors.set("source.scale", "repartition");
    colors.set("source.start", "latest");
    let shuffling = colors.start();
    expect_round(&colors, "36 False");
    assert_eq!(shuffling.count("unchanged") + shuffling.count("late"), 0);
}

#[test]
fn paused_instances_trade_partitions_and_lose_nothing() {
    let colors = pipeline("partitioned", "classic", 2);
    colors.control.send("PAUSED");
    send_round(&colors, 3, true);
    let one = colors.start();
    let mut other = colors.start();
    wait_until_shared(&one, &other, 2);
    other.stop();
    eventually_eq(|| owned(&one).len(), 2);
    let other = colors.start();
    wait_until_shared(&one, &other, 2);
    assert_eq!(colors.api.count(), 0);
    colors.control.send("ENABLED");
    expect_round(&colors, "9 True");
    eventually_eq(|| colors.topic.lag(colors.name()), 0);
    wait_until_both_have_worked(&one, &other);
}

#[test]
fn an_instance_that_is_held_up_stays_in_the_group() {
    let mut colors = pipeline("partitioned", "classic", 2);
    colors.set("source.properties", toml::toml! { "session.timeout.ms" = "3000" "max.poll.interval.ms" = "3000" });
    colors.set("limits.max_records", 1);
    colors.api.hold(|_| true);
    send_round(&colors, 3, true);
    let sluicebox = colors.start();
    eventually_eq(|| colors.api.count(), 2);
    let members = colors.topic.members(colors.name());
    // What is tested is that nothing happens in this time.
    sleep(Duration::from_millis(4500));
    assert_eq!((members.len(), colors.topic.members(colors.name())), (1, members));
    colors.api.release();
    expect_round(&colors, "9 True");
    assert_eq!((colors.api.count() as i64, sluicebox.count("late")), (2 * KEYS, 0));
}

#[test]
fn sigterm_ends_an_instance_in_a_rebalance_with_a_call_hanging() {
    let mut colors = pipeline("partitioned", "classic", 2);
    colors.set("limits.shutdown", "1s");
    colors.api.hold(|_| true);
    send_round(&colors, 3, true);
    let mut one = colors.start();
    eventually("a call hangs", || colors.api.count() > 0);
    let _other = colors.launch();
    eventually("the rebalance begins", || colors.topic.members(colors.name()).len() == 2);
    one.stop();
    colors.api.release();
    expect_round(&colors, "9 True");
}
