//! `config/search.toml` on Kafka and Redis 8, behind an embeddings API of OpenAI's shape.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::examples::Example;
use crate::support::api::{Answer, Api, Call};
use crate::support::colors::set;
use crate::support::redis::Redis;
use crate::support::{eventually, eventually_eq};

const SET: &str = "chunks:v1";

fn inputs(call: &Call) -> Vec<&str> {
    call.body["input"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect()
}

/// Points in a direction of its own for each text.
fn vector(text: &str, dimension: usize) -> Vec<f32> {
    let seed = text.bytes().fold(0_u64, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into()));
    let mut random = fastrand::Rng::with_seed(seed);
    (0..dimension).map(|_| random.f32() - 0.5).collect()
}

/// Answers in reverse, which the real API is free to do. Its larger model has longer vectors.
fn embeddings(call: &Call) -> Answer {
    let (texts, dimension) = (inputs(call), if call.body["model"] == "text-embedding-3-large" { 24 } else { 16 });
    let embed = |(index, text): (usize, &&str)| json!({"index": index, "embedding": vector(text, dimension)});
    let data: Vec<Value> = texts.iter().enumerate().rev().map(embed).collect();
    Answer::json(json!({"data": data, "usage": {"total_tokens": texts.concat().len() / 4}}))
}

fn prose(seed: u64, bytes: usize) -> String {
    let (mut random, mut text) = (fastrand::Rng::with_seed(seed), String::new());
    while text.len() < bytes {
        for _ in 0..random.usize(2..9) {
            text.push(random.lowercase());
        }
        text += match random.u8(..60) {
            0 => ".\n\n",
            1..5 => ". ",
            _ => " ",
        };
    }
    text
}

struct Search(Example);

impl Search {
    fn new(api: impl Fn(&Call) -> Answer + Send + Sync + 'static) -> Self {
        let mut example = Example::on("search", Redis::version_8(), Api::start(api));
        set(&mut example.config, "source.scale", "single");
        Self(example)
    }

    /// Sends a row as Debezium does, with a title by which [`Search::wait_for`] knows it.
    fn put(&self, id: u32, title: &str, body: &str) {
        let event = json!({"op": "u", "after": {"id": id, "title": title, "body": body}});
        self.0.topic.send_keyed(&json!({"id": id}).to_string(), Some(&event.to_string()));
    }

    fn delete(&self, id: u32) {
        let (key, event) = (json!({"id": id}).to_string(), json!({"op": "d", "before": {"id": id}, "after": null}));
        self.0.topic.send_keyed(&key, Some(&event.to_string()));
        self.0.topic.send_keyed(&key, None);
    }

    /// A document's title and vectors change together.
    #[track_caller]
    fn wait_for(&self, id: u32, title: Option<&str>) {
        let stored = || self.0.redis.query::<Option<String>>(&["HGET", &format!("document:{id}"), "title"]);
        eventually_eq(stored, title.map(String::from));
    }

    fn embedded(&self) -> usize {
        self.0.api.calls().iter().map(|call| inputs(call).len()).sum()
    }

    /// The text of each member of a vector set.
    fn chunks(&self, set: &str) -> Vec<(String, String)> {
        let members: Vec<String> = self.0.redis.query(&["VRANDMEMBER", set, "100000"]);
        let mut connection = self.0.redis.connection();
        let mut text_of = |member: &str| {
            let attributes: String = redis::cmd("VGETATTR").arg(set).arg(member).query(&mut connection).unwrap();
            serde_json::from_str::<Value>(&attributes).unwrap()["text"].as_str().unwrap().to_owned()
        };
        members.into_iter().map(|member| (text_of(&member), member)).collect()
    }

    /// The vector set holds this text, once, and nothing else.
    #[track_caller]
    fn assert_holds(&self, set: &str, text: &str) {
        let mut chunks: Vec<String> = self.chunks(set).into_iter().map(|(chunk, _)| chunk).collect();
        chunks.sort_by_cached_key(|chunk| text.find(chunk));
        assert!(chunks.concat() == text, "{} chunks do not make up the {} bytes", chunks.len(), text.len());
    }

    /// Each member's vector is the one of its own text.
    #[track_caller]
    fn assert_vectors_match(&self, set: &str, dimension: usize) {
        for (text, member) in self.chunks(set) {
            let stored: Vec<f32> = self.0.redis.query(&["VEMB", set, &member]);
            let errors = stored.iter().zip(vector(&text, dimension)).map(|(stored, sent)| (stored - sent).abs());
            assert!(stored.len() == dimension && errors.fold(0.0, f32::max) < 0.02, "{member}");
        }
    }

    fn vectors_written(&self) -> u64 {
        let stats: String = self.0.redis.query(&["INFO", "commandstats"]);
        let calls = stats.to_lowercase().split_once("cmdstat_vadd:calls=").map(|(_, rest)| rest.to_owned());
        calls.map_or(0, |rest| rest.split(',').next().unwrap().parse().unwrap())
    }
}

#[test]
fn an_edit_anywhere_embeds_and_writes_at_most_three_chunks_and_a_repeat_none() {
    let (search, mut text) = (Search::new(embeddings), prose(1, 100_000));
    let sluicebox = search.0.start();
    search.put(1, "first", &text);
    search.wait_for(1, Some("first"));
    search.assert_holds(SET, &text);
    search.assert_vectors_match(SET, 16);
    assert!(search.embedded() >= 100 && search.0.api.count() <= 3);

    let (embedded, written) = (search.embedded(), search.vectors_written());
    assert_eq!(written, embedded as u64);
    search.put(1, "first", &text);
    search.put(1, "renamed", &text);
    search.wait_for(1, Some("renamed"));
    eventually_eq(|| sluicebox.count("unchanged"), 1);
    assert_eq!((search.embedded(), search.vectors_written()), (embedded, written));

    for (edit, at) in (0..=99_900).step_by(9_990).enumerate() {
        let (embedded, written) = (search.embedded(), search.vectors_written());
        text.replace_range(at..at + [0, 25, 3][edit % 3], ["a few more words ", "", "other"][edit % 3]);
        search.put(1, &at.to_string(), &text);
        search.wait_for(1, Some(&at.to_string()));
        assert!((1..=3).contains(&(search.embedded() - embedded)), "at {at}: {}", search.embedded() - embedded);
        assert!(search.vectors_written() - written <= 3);
    }
    search.assert_holds(SET, &text);
}

#[test]
fn a_document_that_shrinks_or_is_deleted_leaves_no_chunk_behind_through_crashes() {
    let (search, long) = (Search::new(embeddings), prose(2, 100_000));
    let restart = |mut sluicebox: crate::support::sluicebox::Sluicebox| {
        sluicebox.kill();
        search.0.redis.run(&["DEL", &format!("sluicebox:{}:lease", search.0.topic.name)]);
        search.0.start()
    };
    let mut sluicebox = search.0.start();
    search.put(1, "long", &long);
    search.wait_for(1, Some("long"));
    sluicebox = restart(sluicebox);

    // Killed once with its new chunks on the wire, and once with the record pending.
    let (short, requests) = (long[..30_000].to_owned() + &prose(3, 2000), search.0.api.count());
    search.0.api.hold(|_| true);
    search.put(1, "short", &short);
    eventually("the new chunks are sent", || search.0.api.count() > requests);
    sluicebox = restart(sluicebox);
    eventually_eq(|| sluicebox.status()["pending"]["keys"].clone(), 1);
    search.assert_holds(SET, &long);
    sluicebox = restart(sluicebox);
    search.0.api.release();
    search.wait_for(1, Some("short"));
    search.assert_holds(SET, &short);
    let again: BTreeSet<String> =
        search.0.api.calls()[requests..].iter().flat_map(|call| inputs(call).into_iter().map(Into::into)).collect();
    assert!(again.len() <= 10, "{} chunks were embedded again", again.len());

    search.0.api.hold(|_| true);
    let requests = search.0.api.count();
    search.put(1, "never written", &prose(4, 5000));
    eventually("the new chunks are sent", || search.0.api.count() > requests);
    search.delete(1);
    let _sluicebox = restart(sluicebox);
    search.0.api.release();
    search.put(2, "other", "A later document.");
    search.wait_for(2, Some("other"));
    search.wait_for(1, None);
    search.assert_holds(SET, "A later document.");
}

#[test]
fn a_batch_that_the_api_finds_too_large_is_split() {
    let too_many_tokens = "Request too large for text-embedding-3-small on tokens per min (TPM): Limit 2000";
    for (status, body) in [(413, ""), (429, too_many_tokens)] {
        let search = Search::new(move |call| match inputs(call).concat().len() {
            ..=8000 => embeddings(call),
            _ => Answer { status, ..Answer::json(json!({"error": {"message": body}})) },
        });
        let (sluicebox, text) = (search.0.start(), prose(5, 60_000));
        search.put(1, "first", &text);
        search.wait_for(1, Some("first"));
        search.assert_holds(SET, &text);
        search.assert_vectors_match(SET, 16);
        let refused = || search.0.api.calls().iter().filter(|call| inputs(call).concat().len() > 8000).count();
        assert!((1..=16).contains(&refused()), "{} requests were refused", refused());
        assert_eq!(sluicebox.count("dead"), 0);
    }
}

#[test]
fn a_backfill_moves_every_document_to_a_new_model() {
    let search = Search::new(embeddings);
    let (sluicebox, text) = (search.0.start(), prose(6, 20_000));
    search.put(1, "first", &text);
    search.wait_for(1, Some("first"));

    let rules = sluicebox.get("/rules")["rules"].to_string().replace("3-small", "3-large").replace(SET, "chunks:v2");
    sluicebox.call("PUT", "/rules", &rules).ok();
    search.assert_holds(SET, &text);
    sluicebox.call("POST", "/backfill", "").ok();
    eventually_eq(|| search.0.redis.query::<u64>(&["EXISTS", SET]), 0);
    search.assert_holds("chunks:v2", &text);
    search.assert_vectors_match("chunks:v2", 24);
}
