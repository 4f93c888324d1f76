//! Fences, versions, and the parts of a key's state.

use super::*;
use sluicebox_actors::port::{Offset, Partition};

pub async fn check_all(fresh: &impl AsyncFn() -> Subject) {
    a_transaction_stores_state_writes_and_position(fresh().await).await;
    any_text_is_a_key(fresh().await).await;
    a_repeated_transaction_changes_nothing(fresh().await).await;
    a_former_owner_is_fenced(fresh().await).await;
    each_expectation_allows_its_versions(fresh().await).await;
    a_key_that_was_applied_is_passed_over(fresh().await).await;
    a_body_stays_until_it_is_replaced_or_deleted(fresh().await).await;
    a_body_expires_with_its_head(fresh().await).await;
    loads_stop_at_their_budget(fresh().await).await;
    a_queue_is_read_up_to_its_first_gap(fresh().await).await;
    a_large_transaction_lands_whole(fresh().await).await;
    a_scan_finds_every_key_with_a_prefix(fresh().await).await;
}

async fn a_transaction_stores_state_writes_and_position(it: Subject) {
    assert_eq!(it.fences().await, []);
    let every_byte: Bytes = (0..=255).collect();
    let binary =
        StateSwap { head: Some(every_byte.clone()), body: Some(every_byte.clone()), ..swap("bin", 0, u64::MAX) };
    let unkeyed = keyless(vec![set("one:x", "1"), set("one:y", ""), set("one:x", "3")]);
    let first = step(0, 1, vec![key("red", 0, 5, vec![set("one:{red}", "9")]), state(binary), unkeyed]);
    assert_eq!(it.store.check(&first).await.unwrap(), APPLIED);
    assert_eq!((it.fences().await, it.get("one:x").await), (vec![], "-".into()));
    assert_eq!(it.commit(&first).await, APPLIED);

    let red = StoredKey { version: Version(5), head: Some("red@5".into()), ..StoredKey::default() };
    let binary =
        StoredKey { version: Version(u64::MAX), head: Some(every_byte.clone()), body: Some(every_byte), erasure: None };
    assert_eq!(load(&*it.store, &["red", "blue", "bin"]).await, [red, StoredKey::default(), binary]);
    assert_eq!(load(&*it.store, &[]).await, []);
    assert_eq!([it.get("one:{red}").await, it.get("one:x").await, it.get("one:y").await], ["9", "3", ""]);
    assert_eq!(
        it.store.positions().await.unwrap()[&Partition(0)],
        (Epoch(1), Some(Position::starting_at(7, Offset(1))))
    );
}

async fn any_text_is_a_key(it: Subject) {
    let names = ["", "a}{ \r\n\0é", "}", "}a", "}b"];
    let whole = |name: &str| StateSwap {
        body: Some(format!("body of {name}").into()),
        queue: vec![QueueOp::Put(0, format!("queue of {name}").into())],
        ..swap(name, 0, 1)
    };
    it.apply(names.map(|name| state(whole(name))).into()).await;
    for name in names {
        assert_eq!(load(&*it.store, &[name]).await[0].body, whole(name).body);
        assert_eq!(it.store.load_queues(&[(name.into(), 0..1)], 99).await.unwrap(), [[format!("queue of {name}")]]);
    }
    assert_eq!(scan(&*it.store, "", 1000).await, names);
}

async fn a_repeated_transaction_changes_nothing(it: Subject) {
    let dead = filing(vec![put(letter(Some("blue"), 3, "broken"))]);
    let mut first = step(0, 1, vec![key("red", 0, 1, vec![set("two:{red}", "9")]), dead]);
    assert_eq!(it.commit(&first).await, with_letters(1));
    let letters = it.store.dead_letters(None, 10).await.unwrap();

    first.keys[0] = key("red", 1, 2, vec![set("two:{red}", "other")]);
    assert_eq!(it.commit(&first).await, with_letters(1));
    assert_eq!(it.get("two:{red}").await, "9");
    assert_eq!(it.store.dead_letters(None, 10).await.unwrap(), letters);
}

async fn a_former_owner_is_fenced(it: Subject) {
    assert_eq!(it.commit(&step(0, 1, vec![])).await, APPLIED);
    let fences =
        [0, 4].map(|partition| Fence { partition: Partition(partition), expected: None, position: None }).into();
    assert_eq!(it.commit(&Transaction { epoch: Epoch(9), fences, keys: vec![], owns_every_key: false }).await, APPLIED);
    assert_eq!(it.fences().await, [(0, 9, Some(1)), (4, 9, None)]);
    assert_eq!(
        [it.store.fence(Partition(4)).await.unwrap(), it.store.fence(Partition(5)).await.unwrap()],
        [Epoch(9), Epoch::ABSENT]
    );

    let dead = filing(vec![put(letter(None, 3, "broken"))]);
    let late = step(1, 2, vec![key("red", 0, 1, vec![set("three:{red}", "9")]), dead]);
    assert_eq!(it.commit(&late).await, Committed::Fenced);
    assert_eq!((it.get("three:{red}").await, it.causes().await), ("-".into(), vec![]));
    assert_eq!(it.fences().await, [(0, 9, Some(1)), (4, 9, None)]);
}

/// Around a carry between the halves of a version, and above what a floating-point number holds.
async fn each_expectation_allows_its_versions(it: Subject) {
    let first = 0xfedc_ba98_ffff_fffe;
    let held =
        [0, 7, first - 1, first, first + 1, first + 2, first + 3, first + 5, first + (1 << 32), first ^ (1 << 63)];
    // Large heads are read in another way.
    for (prefix, size) in [("small", 1), ("large", 5000)] {
        let head = Some(Bytes::from(vec![b'x'; size]));
        let swap = |held: u64, to| StateSwap { head: head.clone(), ..swap(&format!("{prefix}{held}"), 0, to) };
        it.apply(held[1..].iter().map(|&held| state(swap(held, held))).collect()).await;
        for expected in
            [Expected::Version, Expected::VersionOrExpired, Expected::Since].map(|kind| kind(Version(first)))
        {
            let next = step(0, 1, held.map(|held| state(StateSwap { expected, ..swap(held, first + 4) })).into());
            let conflicts = (0..held.len()).filter(|&at| !expected.allows(Version(held[at]), Version(first + 4)));
            let conflicts: Vec<_> = conflicts.map(|at| (at, None)).collect();
            assert_eq!(rejections(&it.store.check(&next).await.unwrap()), conflicts, "{expected:?}");
        }
    }
    assert_eq!(
        rejections(&it.commit(&step(0, 1, vec![key("small7", 8, 9, vec![set("four:{small7}", "9")])])).await),
        [(0, None)]
    );
    assert_eq!((it.get("four:{small7}").await, it.fences().await), ("-".into(), vec![]));
}

async fn a_key_that_was_applied_is_passed_over(it: Subject) {
    let write = |name: &str, value| key(name, 0, 1, vec![set(&format!("five:{{{name}}}"), value)]);
    it.apply(vec![write("b", "first")]).await;
    let unkeyed = keyless(vec![set("five:{b}:keyless", "second")]);
    let again = vec![write("a", "second"), unkeyed, write("b", "second"), write("c", "second")];
    assert_eq!(it.commit(&step(0, 1, again)).await, APPLIED);
    for (name, value) in [("{a}", "second"), ("{b}:keyless", "second"), ("{b}", "first"), ("{c}", "second")] {
        assert_eq!(it.get(&format!("five:{name}")).await, value);
    }
}

async fn a_body_stays_until_it_is_replaced_or_deleted(it: Subject) {
    let bodies = [(Some("a"), Some("a")), (None, Some("a")), (Some(""), None), (None, None), (Some("b"), Some("b"))];
    for (version, (sent, stored)) in (0..).zip(bodies) {
        let queue = vec![QueueOp::Put(0, "waiting".into())];
        it.apply(vec![state(StateSwap { body: sent.map(Into::into), queue, ..swap("k", version, version + 1) })]).await;
        assert_eq!(load(&*it.store, &["k"]).await[0].body, stored.map(Bytes::from));
    }
    it.apply(vec![state(StateSwap { head: None, erasure: Some("note".into()), ..swap("k", 5, 6) })]).await;
    let erased = StoredKey { erasure: Some("note".into()), ..StoredKey::default() };
    assert_eq!(load(&*it.store, &["other", "k"]).await, [StoredKey::default(), erased.clone()]);

    it.apply(vec![state(swap("k", 0, 7))]).await;
    assert_eq!(load(&*it.store, &["k"]).await, [StoredKey { version: Version(7), head: Some("k@7".into()), ..erased }]);
    assert!(it.store.load_queues(&[("k".into(), 0..9)], 99).await.unwrap()[0].is_empty());
}

async fn a_body_expires_with_its_head(it: Subject) {
    let next = |name: &str, from, body: Option<&'static str>, ttl| {
        let expected = Expected::VersionOrExpired(Version(from));
        state(StateSwap { expected, body: body.map(Into::into), ttl, ..swap(name, from, from + 1) })
    };
    let brief = Some(Duration::from_millis(1));
    it.apply(vec![next("gone", 0, Some("body"), None)]).await;
    it.apply(vec![next("gone", 1, None, brief)]).await;
    until("it has expired", async || load(&*it.store, &["gone"]).await == [StoredKey::default()]).await;
    it.apply(vec![next("gone", 2, None, None)]).await;
    assert_eq!(load(&*it.store, &["gone"]).await[0].body, None);
}

async fn loads_stop_at_their_budget(it: Subject) {
    let kilobyte = || Bytes::from(vec![0; 1000]);
    let queue = (0..3).map(|number| QueueOp::Put(number, kilobyte())).collect::<Vec<_>>();
    let sized =
        |name| StateSwap { head: Some(kilobyte()), body: Some(kilobyte()), queue: queue.clone(), ..swap(name, 0, 1) };
    it.apply(["a", "b", "c"].map(|name| state(sized(name))).into()).await;
    let keys = ["a", "absent", "b", "c"].map(KeyName::from);
    for (max_bytes, count) in [(0, 1), (2000, 1), (2001, 3), (4001, 4)] {
        assert_eq!(it.store.load(&keys, max_bytes).await.unwrap().len(), count, "{max_bytes}");
    }
    let pages = keys.map(|key| (key, 0..u64::MAX));
    for (max_bytes, counts) in [(0, &[1][..]), (3000, &[3]), (4500, &[3, 0, 2]), (usize::MAX, &[3, 0, 3, 3])] {
        let found = it.store.load_queues(&pages, max_bytes).await.unwrap();
        assert_eq!(found.iter().map(Vec::len).collect::<Vec<_>>(), counts, "{max_bytes}");
    }
}

async fn a_queue_is_read_up_to_its_first_gap(it: Subject) {
    let first = (1 << 60) - 2;
    let put = |at: u64, text: &'static str| QueueOp::Put(first + at, text.into());
    let queue = vec![put(9, "old"), QueueOp::Clear, put(0, "a"), put(1, ""), put(2, "c"), put(3, "d"), put(4, "e")];
    it.apply(vec![state(StateSwap { queue, ..swap("k", 0, 1) })]).await;
    it.apply(vec![state(StateSwap { queue: vec![QueueOp::Remove(first + 3), put(0, "A")], ..swap("k", 1, 2) })]).await;
    let pages = [0..9, 1..2, 3..9, 4..9, 9..10, 2..2].map(|at| ("k".into(), first + at.start..first + at.end));
    let expected: [&[&str]; 6] = [&["A", "", "c"], &[""], &[], &["e"], &[], &[]];
    assert_eq!(it.store.load_queues(&pages, 99).await.unwrap(), expected);
}

async fn a_large_transaction_lands_whole(it: Subject) {
    // One hash tag, so that on a Cluster too they pass the limit of Lua's `unpack`.
    let names: Vec<String> = (0..9000).map(|n| format!("large}}{n}")).chain((0..200).map(|n| n.to_string())).collect();
    let mut keys: Vec<_> =
        names.iter().map(|name| key(name, 0, 1, vec![set(&format!("six:{{{name}}}"), name)])).collect();
    keys[9000].writes.extend((0..5000).map(|n| set_field("six:{0}:hash", &n.to_string(), "v")));
    keys[9000].state.as_mut().unwrap().queue = (0..5000).map(|n| QueueOp::Put(n, n.to_string().into())).collect();
    assert_eq!(it.commit(&step(0, 1, keys)).await, APPLIED);

    let states = load(&*it.store, &names.iter().map(String::as_str).collect::<Vec<_>>()).await;
    assert!(states.into_iter().map(|state| state.head.unwrap()).eq(names.iter().map(|name| format!("{name}@1"))));
    assert_eq!(it.get("six:{large}8999}").await, "large}8999");
    assert_eq!(it.read(DataType::Hash, "six:{0}:hash", "4999").await, "v");
    let queue = persist(async || it.store.load_queues(&[("0".into(), 0..9999)], usize::MAX).await).await.remove(0);
    assert!(queue.into_iter().eq((0..5000).map(|n| n.to_string())));
}

async fn a_scan_finds_every_key_with_a_prefix(it: Subject) {
    let mut names: Vec<String> = (0..50).map(|n| format!("n{n}")).chain(["n*[a]?\\x".into(), "other".into()]).collect();
    names.sort();
    it.apply(names.iter().map(|name| state(StateSwap { body: Some("b".into()), ..swap(name, 0, 1) })).collect()).await;
    assert_eq!(scan(&*it.store, "", 20).await, names);
    assert_eq!(scan(&*it.store, "n4", 1000).await.len(), 11);
    assert_eq!(scan(&*it.store, "n*[a]?\\", 1000).await, ["n*[a]?\\x"]);
}
