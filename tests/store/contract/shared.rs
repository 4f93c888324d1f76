//! What belongs to the whole pipeline: the index, dead letters, repairs, documents and counters.

use sluicebox_actors::port::{Extra, InstanceId, Offset, Partition};

use super::*;

pub async fn check_all(fresh: &impl AsyncFn() -> Subject) {
    an_entry_replaces_its_members(fresh().await).await;
    a_rejected_commit_keeps_its_members_until_the_next(fresh().await).await;
    entries_are_pruned_when_they_are_over(fresh().await).await;
    letters_are_identified_by_key_and_origin(fresh().await).await;
    letters_come_back_whole_and_in_pages(fresh().await).await;
    one_holder_has_the_lease(fresh().await).await;
    documents_are_swapped_by_version(fresh().await).await;
    repairs_are_a_set_for_each_partition(fresh().await).await;
    a_window_grants_no_more_than_its_limit(fresh().await).await;
    heartbeats_last_for_their_ttl(fresh().await).await;
    spend_adds_up_by_day(fresh().await).await;
}

fn indexing(name: &str, from: u64, index: Vec<IndexEntry>) -> KeyCommit {
    KeyCommit { index, ..key(name, from, from + 1, Vec::new()) }
}

async fn an_entry_replaces_its_members(it: Subject) {
    let summary = async || {
        let summary = it.store.summary().await.unwrap();
        let groups = summary.groups.iter().map(|group| format!("{} {} {}", group.name, group.count, group.first));
        (groups.collect::<Vec<_>>(), summary.pending_bytes)
    };
    assert_eq!(summary().await, (vec![], 0));
    let a = vec![entry("pa", &["due:1|5|a", "size|9|a"], 100), entry("ma", &["~hash|0|a"], 0)];
    let b = vec![entry("pb", &["due:1|3|b", "due:10|1|b", "size|8|b"], 1 << 40)];
    it.apply(vec![indexing("a", 0, a), indexing("b", 0, b)]).await;
    let groups = ["due:10 1 due:10|1|b", "due:1 2 due:1|3|b", "size 2 size|8|b"].map(String::from);
    assert_eq!(summary().await, (groups.into(), 100 + (1 << 40)));

    let after = IndexRange { after: "due:1|3|b".into(), ..IndexRange::group("due:1", 9) };
    let ranges = [IndexRange::group("due:1", 1), after, IndexRange::group("~hash", 9), IndexRange::group("size", 0)];
    let expected: [&[&str]; 4] = [&["due:1|3|b"], &["due:1|5|a"], &["~hash|0|a"], &[]];
    assert_eq!(it.store.index(&ranges).await.unwrap(), expected);

    let a = vec![entry("pa", &["due:2|7|a", "size|9|a"], 30)];
    it.apply(vec![indexing("a", 1, a), indexing("b", 1, vec![entry("pb", &[], 5)])]).await;
    assert_eq!(it.members().await, ["due:2|7|a", "size|9|a", "~hash|0|a"]);
    assert_eq!(summary().await.1, 30);
}

async fn a_rejected_commit_keeps_its_members_until_the_next(it: Subject) {
    it.apply(vec![indexing("a", 0, vec![entry("pa", &["due|1|a"], 1)])]).await;
    let stale = indexing("a", 7, vec![entry("pa", &["due|2|a"], 2)]);
    assert_eq!(rejections(&it.commit(&unfenced(vec![stale])).await), [(0, None)]);
    assert_eq!(it.members().await[0], "due|1|a");

    it.apply(vec![indexing("a", 1, vec![entry("pa", &[], 0)])]).await;
    assert_eq!((it.members().await, it.store.summary().await.unwrap().pending_bytes), (vec![], 0));
}

async fn entries_are_pruned_when_they_are_over(it: Subject) {
    let ending = |id: &str, until_ms| IndexEntry { until_ms, ..entry(id, &[&format!("g|0|{id}")], 1) };
    let later = 4_000_000_000_000;
    let entries = [("a", Some(1)), ("b", Some(2)), ("c", Some(3)), ("d", Some(later)), ("e", None)];
    it.apply(vec![indexing("k", 0, entries.map(|(id, until_ms)| ending(id, until_ms)).into())]).await;
    it.apply(vec![indexing("k", 1, vec![ending("c", None)])]).await;
    for pruned in [1, 1, 0] {
        assert_eq!(it.store.prune(later, 1).await.unwrap(), pruned);
    }
    assert_eq!(it.members().await, ["g|0|c", "g|0|d", "g|0|e"]);
    assert_eq!(it.store.summary().await.unwrap().pending_bytes, 3);
}

async fn letters_are_identified_by_key_and_origin(it: Subject) {
    let apply = async |letters| it.commit(&unfenced(vec![filing(letters)])).await;
    let letters = [(Some("a"), 1), (Some("a"), 10), (Some("a b"), 1), (Some("null"), 1), (None, 1), (Some("c"), 1)];
    let puts = letters.map(|(key, offset)| put(letter(key, offset, &format!("{}/{offset}", key.unwrap_or("-")))));
    assert_eq!(apply(puts.into()).await, with_letters(6));
    assert_eq!(apply(vec![put(letter(Some("a"), 1, "again"))]).await, with_letters(6));
    assert_eq!(it.causes().await, ["a/10", "a b/1", "null/1", "-/1", "c/1", "again"]);

    let remove = LetterOp::Remove { key: None, origin: letter(None, 1, "").origin() };
    let removals = vec![remove.clone(), remove, LetterOp::RemoveKey("a".into()), put(letter(Some("a"), 2, "after"))];
    assert_eq!(apply(removals).await, with_letters(4));
    assert_eq!(it.causes().await, ["a b/1", "null/1", "c/1", "after"]);

    let replace = |key: Option<&str>, letter| LetterOp::Replace { key: key.map(Into::into), letter: Box::new(letter) };
    let redriven =
        vec![replace(Some("c"), letter(Some("d"), 1, "died again")), replace(None, letter(None, 1, "discarded"))];
    assert_eq!(apply(redriven).await, with_letters(4));
    assert_eq!(it.causes().await, ["a b/1", "null/1", "after", "died again"]);
    assert_eq!(it.store.summary().await.unwrap().dead_letters, 4);
}

async fn letters_come_back_whole_and_in_pages(it: Subject) {
    let mut full = letter(Some("é\n"), 1, "cause");
    full.message = Message {
        partition: Partition(3),
        offset: Offset(i64::MAX),
        origin: Origin {
            log: u64::MAX - 1,
            partition: Partition(2),
            offset: Offset(-9_007_199_254_740_993),
            timestamp_us: -1,
        },
        key: Some([0xff, 0].as_slice().into()),
        payload: Some(vec![0xfe, 0, b'{']),
        extra: Some(Box::new(Extra {
            headers: vec![("h".into(), "v".into())],
            op: Some("u".into()),
            ..Extra::default()
        })),
    };
    let (mut tombstone, mut empty) = (letter(None, 2, "tombstone"), letter(Some(""), 3, ""));
    (tombstone.message.payload, empty.message.payload) = (None, Some(Vec::new()));
    let letters = [full, tombstone, empty];
    assert_eq!(it.commit(&unfenced(vec![filing(letters.clone().map(put).into())])).await, with_letters(3));

    let mut pages = it.store.dead_letters(None, 2).await.unwrap();
    assert_eq!(pages.len(), 2);
    pages.extend(it.store.dead_letters(Some(&pages[1].0), 2).await.unwrap());
    assert_eq!(pages.iter().map(|(_, letter)| letter.clone()).collect::<Vec<_>>(), letters);
    assert_eq!(it.store.dead_letter(&pages[1].0).await.unwrap().unwrap(), letters[1]);
    assert_eq!(it.store.dead_letters(None, 0).await.unwrap(), []);
    for absent in ["0-99", "-", "+", "nonsense"] {
        assert_eq!(it.store.dead_letter(absent).await.unwrap(), None);
    }
}

async fn one_holder_has_the_lease(it: Subject) {
    let lease = async |holder, ttl| it.store.lease(InstanceId(holder), ttl).await.unwrap();
    assert!(lease(1, HOUR).await && lease(1, HOUR).await);
    assert!(!lease(2, Duration::ZERO).await && !lease(2, HOUR).await);
    lease(1, Duration::ZERO).await;
    assert!(lease(2, Duration::from_millis(30)).await);
    until("it has expired", async || lease(1, HOUR).await).await;
}

async fn documents_are_swapped_by_version(it: Subject) {
    for name in [DocumentName::Control, DocumentName::Backfill] {
        let swap = async |from, to, text| it.store.swap_document(name, Version(from), Version(to), text).await.unwrap();
        let read = async |known| it.store.document(name, Version(known)).await.unwrap();
        assert_eq!(read(3).await, (Version::ABSENT, None));
        assert!(!swap(3, 4, "no").await && swap(0, 1, "first").await);
        assert!(swap(0, 1, "first").await && !swap(0, 2, "no").await);
        assert_eq!([read(0).await, read(1).await], [(Version(1), Some("first".into())), (Version(1), None)]);
        assert!(swap(1, 2, "second").await);
        assert_eq!(read(1).await, (Version(2), Some("second".into())));
    }
}

async fn repairs_are_a_set_for_each_partition(it: Subject) {
    assert!(it.store.repairs(&[Partition(0)], 10).await.unwrap().is_empty());
    let repairs =
        [(0, "b"), (0, "a"), (1, "c"), (0, "b"), (2, "d")].map(|(partition, text)| (Partition(partition), text.into()));
    it.store.request_repairs(&repairs).await.unwrap();
    assert_eq!(it.store.repairs(&[Partition(0), Partition(2)], 10).await.unwrap(), ["a", "b", "d"]);
    assert_eq!(it.store.repairs(&[Partition(0), Partition(1)], 2).await.unwrap(), ["a", "b"]);

    let done = |repair: &str| KeyCommit { repaired: vec![repair.into()], ..KeyCommit::default() };
    assert_eq!(it.commit(&step(5, 6, vec![done("b")])).await, Committed::Fenced);
    assert_eq!(it.commit(&step(0, 1, vec![done("a"), done("c"), key("k", 0, 1, vec![])])).await, APPLIED);
    assert_eq!(it.store.repairs(&[Partition(0), Partition(1), Partition(2)], 10).await.unwrap(), ["b", "d"]);
}

async fn a_window_grants_no_more_than_its_limit(it: Subject) {
    let window = HOUR * 24 * 365 * 1000;
    let mut calls = Vec::new();
    for counter in ["geo", "geo", "geo", "other"] {
        let grant = it.store.take(counter, 10, window, 6).await.unwrap();
        assert!(!grant.window_left.is_zero() && grant.window_left <= window);
        calls.push(grant.calls);
    }
    assert_eq!(calls, [6, 4, 0, 6]);

    let brief = async || it.store.take("brief", 5, Duration::from_millis(40), 9).await.unwrap();
    sleep(brief().await.window_left + Duration::from_millis(1)).await;
    assert_eq!(brief().await.calls, 5);
}

async fn heartbeats_last_for_their_ttl(it: Subject) {
    let beat = async |instance, report, ttl| it.store.heartbeat(InstanceId(instance), report, ttl).await.unwrap();
    beat(2, "old", HOUR).await;
    beat(2, "two\nlines", HOUR).await;
    beat(1, "1 one", HOUR).await;
    beat(3, "brief", Duration::from_millis(1)).await;
    until("the brief one is over", async || it.store.heartbeats().await.unwrap() == ["1 one", "two\nlines"]).await;
    beat(2, "", Duration::ZERO).await;
    assert_eq!(it.store.heartbeats().await.unwrap(), ["1 one"]);
}

async fn spend_adds_up_by_day(it: Subject) {
    for amounts in [vec![("calls".into(), 2.0), ("cost".into(), 0.25)], vec![("cost".into(), 1e12)], vec![]] {
        it.store.add_spend("2027-01-31", &amounts).await.unwrap();
    }
    let days = it.store.spend(&["2027-01-30".into(), "2027-01-31".into()]).await.unwrap();
    assert_eq!(days, [[].into(), [("calls".into(), 2.0), ("cost".into(), 1e12 + 0.25)].into()]);
}
