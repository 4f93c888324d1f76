//! What `Store` promises, checked on each implementation.

use std::collections::BTreeMap;
use std::time::Duration;

use sluicebox_actors::memory::MemoryStore;
use sluicebox_actors::port::{Extra, Origin};

use super::*;
use crate::support::redis::{Redis, RedisCluster};

const HOUR: Duration = Duration::from_secs(3600);

type Reader<'a, T> = Box<dyn Fn(&str) -> T + 'a>;

/// An empty store, and a reader's view of what it wrote.
struct Subject<'a> {
    store: Box<dyn Store>,
    get: Reader<'a, Option<String>>,
    hash: Reader<'a, BTreeMap<String, String>>,
}

impl<'a> Subject<'a> {
    fn on_redis(url: String, query: impl Fn(&[&str]) -> redis::Value + Copy + 'a) -> Self {
        Self {
            store: Box::new(open_as(&fastrand::u64(..).to_string(), &format!("url = '{url}'"))),
            get: Box::new(move |key| redis::from_redis_value(query(&["GET", key])).unwrap()),
            hash: Box::new(move |key| redis::from_redis_value(query(&["HGETALL", key])).unwrap()),
        }
    }

    async fn commit(&self, step: &Transaction) -> Committed {
        commit(&*self.store, step).await
    }

    async fn fences(&self) -> Vec<(i32, u64, Option<i64>)> {
        let positions = self.store.positions().await.unwrap().into_iter();
        positions.map(|(partition, (fence, position))| (partition, fence.0, position.map(|at| at.offset()))).collect()
    }

    async fn causes(&self) -> Vec<String> {
        self.store.dead_letters(None, 100).await.unwrap().into_iter().map(|(_, letter)| letter.cause).collect()
    }
}

#[tokio::test]
async fn holds_on_one_server() {
    let redis = Redis::start();
    check_all(|| Subject::on_redis(redis.url(), |words| redis.query(words))).await;
}

#[tokio::test]
async fn holds_on_a_cluster() {
    let cluster = RedisCluster::start();
    check_all(|| Subject::on_redis(cluster.url(), |words| cluster.query(words))).await;
}

#[tokio::test]
async fn holds_in_memory() {
    check_all(|| {
        let store = MemoryStore::default();
        let (strings, hashes) = (store.clone(), store.clone());
        let text = |bytes: bytes::Bytes| String::from_utf8(bytes.into()).unwrap();
        Subject {
            store: Box::new(store),
            get: Box::new(move |key| strings.get(key).map(text)),
            hash: Box::new(move |key| hashes.hash(key).into_iter().map(|(name, value)| (name, text(value))).collect()),
        }
    })
    .await;
}

/// Stores share a server, so each case writes under names of its own.
async fn check_all<'a>(fresh: impl Fn() -> Subject<'a>) {
    a_step_stores_state_writes_and_position(fresh()).await;
    only_a_state_that_may_have_expired_may_be_missing(fresh()).await;
    a_repeated_step_changes_nothing(fresh()).await;
    a_former_owner_is_fenced(fresh()).await;
    a_key_with_another_version_fences_the_step(fresh()).await;
    a_key_that_was_applied_is_passed_over(fresh()).await;
    writes_apply_in_order(fresh()).await;
    a_field_of_a_string_is_refused(fresh()).await;
    a_large_step_lands_whole(fresh()).await;
    letters_are_identified_by_key_and_origin(fresh()).await;
    letters_come_back_whole_and_in_pages(fresh()).await;
    one_holder_has_the_lease(fresh()).await;
    control_is_swapped_by_version(fresh()).await;
    repairs_are_a_set_for_each_partition(fresh()).await;
    a_window_grants_no_more_than_its_limit(fresh()).await;
}

fn set_field(key: &str, field: &str, value: &str) -> Write {
    Write::SetField { key: key.into(), field: field.into(), value: value.to_owned().into() }
}

fn delete_field(key: &str, field: &str) -> Write {
    Write::DeleteField { key: key.into(), field: field.into() }
}

async fn a_step_stores_state_writes_and_position(it: Subject<'_>) {
    assert_eq!(it.fences().await, []);
    let odd = "a}{ \r\n\0é";
    let mut binary = key(odd, 0, u64::MAX, vec![set(&format!("one:{{{odd}}}"), "")]);
    binary.state.as_mut().unwrap().bytes = (0..=255).collect();
    let keyless = KeyCommit { state: None, writes: vec![set("one:x", "1"), set("one:y", "2"), set("one:x", "3")] };
    let first = step(0, 1, vec![key("red", 0, 5, vec![set("one:{red}", "9")]), binary, keyless]);
    assert_eq!(it.commit(&first).await, applied(0));

    let states = it.store.load(&["red".into(), "blue".into(), odd.into()]).await.unwrap();
    assert_eq!(states, [Some((Token(5), b"red@5".into())), None, Some((Token(u64::MAX), (0..=255).collect()))]);
    assert_eq!(it.store.load(&[]).await.unwrap(), []);
    assert_eq!(["one:{red}", "one:x", "one:y"].map(|name| (it.get)(name).unwrap()), ["9", "3", "2"]);
    assert_eq!(it.store.positions().await.unwrap()[&0], (Token(1), Some(Position::starting_at(7, 1))));
}

async fn a_repeated_step_changes_nothing(it: Subject<'_>) {
    let mut first = step(0, 1, vec![key("red", 0, 1, vec![set("two:{red}", "9")])]);
    first.letters.push(put(letter(Some("blue"), 3, "broken")));
    assert_eq!(it.commit(&first).await, applied(1));
    let letters = it.store.dead_letters(None, 10).await.unwrap();

    first.keys[0] = key("red", 1, 2, vec![set("two:{red}", "other")]);
    assert_eq!(it.commit(&first).await, applied(1));
    assert_eq!((it.get)("two:{red}").unwrap(), "9");
    assert_eq!(it.store.dead_letters(None, 10).await.unwrap(), letters);
}

async fn a_former_owner_is_fenced(it: Subject<'_>) {
    assert_eq!(it.commit(&step(0, 1, vec![])).await, applied(0));
    let fences = [0, 4].map(|partition| Fence { partition, expected: None, position: None }).into();
    assert_eq!(it.commit(&Transaction { token: Token(9), fences, ..Transaction::default() }).await, applied(0));
    assert_eq!(it.fences().await, [(0, 9, Some(1)), (4, 9, None)]);
    assert_eq!([it.store.fence(4).await.unwrap(), it.store.fence(5).await.unwrap()], [Token(9), Token::ABSENT]);

    let mut late = step(1, 2, vec![key("red", 0, 1, vec![set("three:{red}", "9")])]);
    late.letters.push(put(letter(None, 3, "broken")));
    assert_eq!(it.commit(&late).await, Committed::Fenced);
    assert_eq!(((it.get)("three:{red}"), it.causes().await), (None, vec![]));
    assert_eq!(it.fences().await, [(0, 9, Some(1)), (4, 9, None)]);
}

async fn a_key_with_another_version_fences_the_step(it: Subject<'_>) {
    assert_eq!(it.commit(&step(0, 1, vec![key("red", 0, 1, vec![])])).await, applied(0));
    for (name, expected) in [("red", 0), ("red", 8), ("lost", 1)] {
        let stale = key(name, expected, 2, vec![set(&format!("four:{{{name}}}"), "9")]);
        assert_eq!(it.commit(&step(1, 2, vec![stale])).await, Committed::Fenced);
        assert_eq!((it.get)(&format!("four:{{{name}}}")), None);
    }
    assert_eq!(it.fences().await, [(0, 1, Some(1))]);
}

async fn a_key_that_was_applied_is_passed_over(it: Subject<'_>) {
    let write = |name: &str, value| key(name, 0, 1, vec![set(&format!("five:{{{name}}}"), value)]);
    assert_eq!(it.commit(&Transaction { keys: vec![write("b", "first")], ..Transaction::default() }).await, applied(0));
    let keyless = KeyCommit { state: None, writes: vec![set("five:{b}:keyless", "second")] };
    let again = vec![write("a", "second"), keyless, write("b", "second"), write("c", "second")];
    assert_eq!(it.commit(&step(0, 1, again)).await, applied(0));
    let values = ["five:{a}", "five:{b}:keyless", "five:{b}", "five:{c}"].map(|name| (it.get)(name).unwrap());
    assert_eq!(values, ["second", "second", "first", "second"]);
}

async fn writes_apply_in_order(it: Subject<'_>) {
    let (text, hash, other) = ("six:{k}:text", "six:{k}:hash", "six:{k}:other");
    let writes = vec![
        set_field(text, "f", "replaced"),
        set(text, "kept"),
        delete_field(text, "f"),
        set(hash, "deleted"),
        Write::Delete { key: hash.into() },
        set_field(hash, "a", "1"),
        set_field(hash, "b", "2"),
        set_field(other, "a", "3"),
        delete_field(hash, "a"),
        Write::Expire { key: hash.into(), ttl: Some(HOUR) },
        Write::Expire { key: hash.into(), ttl: None },
        set_field(hash, "c", "4"),
    ];
    assert_eq!(it.commit(&step(0, 1, vec![key("k", 0, 1, writes)])).await, applied(0));
    assert_eq!((it.get)(text).unwrap(), "kept");
    assert_eq!((it.hash)(hash), [("b".into(), "2".into()), ("c".into(), "4".into())].into());
    assert_eq!((it.hash)(other), [("a".into(), "3".into())].into());
}

async fn only_a_state_that_may_have_expired_may_be_missing(it: Subject<'_>) {
    let expiring = |from, to| {
        let mut commit = key("gone", from, to, Vec::new());
        commit.state.as_mut().unwrap().may_have_expired = true;
        commit
    };
    let lasting = || key("lasting", 0, 1, Vec::new());
    assert_eq!(it.commit(&step(0, 1, vec![key("gone", 5, 6, Vec::new())])).await, Committed::Fenced);
    assert_eq!(it.commit(&step(0, 1, vec![lasting(), expiring(5, 6)])).await, applied(0));
    assert_eq!(it.commit(&step(1, 2, vec![expiring(5, 7)])).await, Committed::Fenced, "another version is there");
}

async fn a_field_of_a_string_is_refused(it: Subject<'_>) {
    assert_eq!(it.commit(&step(0, 1, vec![key("a", 0, 1, vec![set("seven:{a}", "text")])])).await, applied(0));
    let stored = key("a", 1, 2, vec![set("seven:{a}:beside", "1"), set_field("seven:{a}", "f", "v")]);
    let same_step =
        key("b", 0, 2, vec![set("seven:{b}", "1"), set("seven:{b}:2", "1"), set_field("seven:{b}", "f", "v")]);
    let mut second = step(1, 2, vec![key("fine", 0, 2, vec![set("seven:{fine}", "1")]), stored, same_step]);

    let Committed::Refused(refused) = it.commit(&second).await else { panic!("not refused") };
    assert_eq!(refused.iter().map(|(key, write, _)| (*key, *write)).collect::<Vec<_>>(), [(1, 1), (2, 2)]);
    assert!(refused[0].2.contains("WRONGTYPE"), "{refused:?}");
    assert_eq!(((it.get)("seven:{a}:beside"), it.fences().await), (None, vec![(0, 1, Some(1))]));

    second.keys.truncate(1);
    assert_eq!(it.commit(&second).await, applied(0));
    assert_eq!(versions(&*it.store, &["fine", "a", "b"]).await, [Some(2), Some(1), None]);
}

async fn a_large_step_lands_whole(it: Subject<'_>) {
    // One hash tag, so that on a Cluster too a single call passes the limit of Lua's `unpack`.
    let names: Vec<String> = (0..9000).map(|n| format!("large}}{n}")).chain((0..200).map(|n| n.to_string())).collect();
    let keys = names.iter().map(|name| key(name, 0, 1, vec![set(&format!("eight:{{{name}}}"), name)])).collect();
    assert_eq!(it.commit(&step(0, 1, keys)).await, applied(0));
    let keys: Vec<_> = names.iter().map(|name| name.as_str().into()).collect();
    let states = persist(async || it.store.load(&keys).await).await;
    let expected: Vec<_> = names.iter().map(|name| Some((Token(1), format!("{name}@1").into_bytes()))).collect();
    assert!(states == expected);
    assert_eq!((it.get)("eight:{large}8999}").unwrap(), "large}8999");
}

async fn letters_are_identified_by_key_and_origin(it: Subject<'_>) {
    let apply = async |letters| it.commit(&Transaction { letters, ..Transaction::default() }).await;
    let letters = [(Some("a"), 1), (Some("a"), 10), (Some("a b"), 1), (Some("null"), 1), (None, 1), (Some("c"), 1)];
    let puts = letters.map(|(key, offset)| put(letter(key, offset, &format!("{}/{offset}", key.unwrap_or("-")))));
    assert_eq!(apply(puts.into()).await, applied(6));
    assert_eq!(apply(vec![put(letter(Some("a"), 1, "again"))]).await, applied(6));
    assert_eq!(it.causes().await, ["a/10", "a b/1", "null/1", "-/1", "c/1", "again"]);

    let remove = LetterOp::Remove { key: None, origin: letter(None, 1, "").origin() };
    let removals = vec![remove.clone(), remove, LetterOp::RemoveKey("a".into()), put(letter(Some("a"), 2, "after"))];
    assert_eq!(apply(removals).await, applied(4));
    assert_eq!(it.causes().await, ["a b/1", "null/1", "c/1", "after"]);
}

async fn letters_come_back_whole_and_in_pages(it: Subject<'_>) {
    let mut full = letter(Some("é\n"), 1, "cause");
    full.message = Message {
        partition: 3,
        offset: i64::MAX,
        origin: Origin { log: u64::MAX - 1, partition: 2, offset: -9_007_199_254_740_993, timestamp_us: -1 },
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
    assert_eq!(
        it.commit(&Transaction { letters: letters.clone().map(put).into(), ..Transaction::default() }).await,
        applied(3)
    );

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

async fn one_holder_has_the_lease(it: Subject<'_>) {
    let lease = async |holder, ttl| it.store.lease(Token(holder), ttl).await.unwrap();
    assert!(lease(1, HOUR).await && lease(1, HOUR).await);
    assert!(!lease(2, Duration::ZERO).await && !lease(2, HOUR).await);
    lease(1, Duration::ZERO).await;
    assert!(lease(2, Duration::from_millis(30)).await);
    let expiry = async {
        while !lease(1, HOUR).await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(Duration::from_secs(60), expiry).await.unwrap();
}

async fn control_is_swapped_by_version(it: Subject<'_>) {
    let swap = async |from, to, text| it.store.swap_control(Token(from), Token(to), text).await.unwrap();
    assert_eq!(it.store.control(Token(3)).await.unwrap(), (Token::ABSENT, None));
    assert!(!swap(3, 4, "no").await && swap(0, 1, "first").await);
    assert!(swap(0, 1, "first").await && !swap(0, 2, "no").await);
    assert_eq!(it.store.control(Token::ABSENT).await.unwrap(), (Token(1), Some("first".into())));
    assert_eq!(it.store.control(Token(1)).await.unwrap(), (Token(1), None));
    assert!(swap(1, 2, "second").await);
    assert_eq!(it.store.control(Token(1)).await.unwrap(), (Token(2), Some("second".into())));
}

async fn repairs_are_a_set_for_each_partition(it: Subject<'_>) {
    assert!(it.store.repairs(&[0], 10).await.unwrap().is_empty());
    let repairs = [(0, "b"), (0, "a"), (1, "c"), (0, "b"), (2, "d")].map(|(partition, text)| (partition, text.into()));
    it.store.request_repairs(&repairs).await.unwrap();
    assert_eq!(it.store.repairs(&[0, 2], 10).await.unwrap(), ["a", "b", "d"]);
    assert_eq!(it.store.repairs(&[0, 1], 2).await.unwrap(), ["a", "b"]);

    assert_eq!(it.commit(&Transaction { repaired: vec!["b".into()], ..step(5, 6, vec![]) }).await, Committed::Fenced);
    let done = Transaction { repaired: vec!["a".into(), "c".into()], ..step(0, 1, vec![key("k", 0, 1, vec![])]) };
    assert_eq!(it.commit(&done).await, applied(0));
    assert_eq!(it.store.repairs(&[0, 1, 2], 10).await.unwrap(), ["b", "d"]);
}

async fn a_window_grants_no_more_than_its_limit(it: Subject<'_>) {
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
