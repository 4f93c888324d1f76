//! The users' values: types, order and claims.

use DataType::{Geo, Hash, Publish, Set, Stream, Vset, Zset};

use super::*;
use sluicebox_actors::port::{Offset, Partition};

pub async fn check_all(fresh: &impl AsyncFn() -> Subject) {
    each_type_is_written_and_deleted(fresh().await).await;
    another_type_is_refused_or_left_alone(fresh().await).await;
    a_name_that_is_emptied_may_change_its_type(fresh().await).await;
    a_refused_commit_stands_in_no_others_way(fresh().await).await;
    vectors_keep_one_dimension(fresh().await).await;
    a_claimed_name_ends_with_its_newest_owner(fresh().await).await;
}

async fn each_type_is_written_and_deleted(it: Subject) {
    let writes = vec![
        set("a:{k}:string", "text"),
        set_field("a:{k}:hash", "f", "1"),
        set_field("a:{k}:hash", "g", "2"),
        write(Set, "a:{k}:set", "m", storing(&[])),
        write(Zset, "a:{k}:zset", "m", storing(&["-1.5"])),
        write(Geo, "a:{k}:geo", "m", storing(&["13.5", "-52.25"])),
        write(Stream, "a:{k}:stream", "", storing(&["10", "key", "k"])),
        write(Publish, "any channel", "", storing(&["k"])),
    ];
    let targets: Vec<_> = writes.iter().map(|write| write.target.clone()).collect();
    it.apply(vec![key("k", 0, 1, writes)]).await;
    let mut values = it.store.read(&targets).await.unwrap();
    let place = String::from_utf8(values.remove(5).unwrap().into()).unwrap();
    let place: Vec<_> = place.split(',').map(|number| format!("{:.4}", number.parse::<f64>().unwrap())).collect();
    assert_eq!(place, ["13.5000", "-52.2500"]);
    let expected = [Some("text"), Some("1"), Some("2"), Some(""), Some("-1.5"), None, None];
    assert_eq!(values, expected.map(|value| value.map(Bytes::from)));

    let deletes = targets.iter().map(|target| Write { target: target.clone(), op: Op::Delete, claim: None });
    it.apply(vec![key("k", 1, 2, deletes.collect())]).await;
    assert_eq!(it.store.read(&targets).await.unwrap(), vec![None; 8]);
}

async fn another_type_is_refused_or_left_alone(it: Subject) {
    let (text, hash, stream) = ("b:{k}:text", "b:{k}:hash", "b:{k}:stream");
    let notice = |name| write(Stream, name, "", storing(&["", "f", "v"]));
    it.apply(vec![key("k", 0, 1, vec![set(text, "kept"), set_field(hash, "f", "kept"), notice(stream)])]).await;
    let misfits = [
        set(hash, "v"),
        set(hash, &"large".repeat(1000)),
        set(stream, "v"),
        set_field(text, "f", "v"),
        write(Set, hash, "f", storing(&[])),
        write(Geo, text, "m", storing(&["1", "1"])),
        notice(text),
    ];
    for misfit in &misfits {
        for commit in [key("k", 1, 2, Vec::new()), keyless(Vec::new())] {
            let writes = vec![set(if commit.state.is_some() { "b:{k}:new" } else { "b:new" }, "1"), misfit.clone()];
            let refused = it.commit(&step(0, 1, vec![KeyCommit { writes, ..commit }])).await;
            assert_eq!(rejections(&refused), [(0, Some(1))], "{:?}", misfit.target);
            assert_says(refused, &format!("WRONGTYPE: `{}` holds a ", misfit.target.name));
        }
    }
    assert_eq!([it.get("b:{k}:new").await, it.get("b:new").await], ["-", "-"]);
    assert_eq!((it.fences().await, versions(&*it.store, &["k"]).await), (vec![], vec![1]));

    let expire = |kind, name| write(kind, name, "", Op::Expire(Some(Duration::ZERO)));
    let mut optional = Vec::from(misfits.map(renewal));
    optional.extend([
        delete(hash),
        write(Hash, text, "f", Op::Delete),
        expire(Hash, text),
        expire(DataType::String, hash),
    ]);
    it.apply(vec![key("k", 1, 2, optional)]).await;
    assert_eq!([it.get(text).await, it.read(Hash, hash, "f").await, it.get(hash).await], ["kept", "kept", "-"]);
}

async fn a_name_that_is_emptied_may_change_its_type(it: Subject) {
    let name = "c:{k}";
    let without = |field| write(Hash, name, field, Op::Delete);
    it.apply(vec![key("k", 0, 1, vec![set(name, "text")])]).await;
    it.apply(vec![key("k", 1, 2, vec![delete(name), set_field(name, "a", "1"), set_field(name, "b", "2")])]).await;

    let too_early = vec![without("a"), without("absent"), set(name, "again")];
    assert_eq!(rejections(&it.commit(&unfenced(vec![key("k", 2, 3, too_early)])).await), [(0, Some(2))]);
    it.apply(vec![key("k", 2, 3, vec![without("a"), without("b"), set(name, "again")])]).await;
    assert_eq!(it.get(name).await, "again");
}

async fn a_refused_commit_stands_in_no_others_way(it: Subject) {
    let name = "d:{k}";
    let refused = key("k}1", 0, 1, vec![set(name, "text"), set_field(name, "f", "v")]);
    let stale = key("k}2", 5, 6, vec![write(Set, name, "m", storing(&[]))]);
    let fine = key("k}3", 0, 1, vec![set_field(name, "f", "v")]);
    let after_it = key("k}4", 0, 1, vec![set(name, "text"), set(name, "twice")]);
    let mut transaction = step(0, 1, vec![refused, stale, fine.clone(), after_it]);
    let expected = [(0, Some(1)), (1, None), (3, Some(0))];
    assert_eq!(rejections(&it.store.check(&transaction).await.unwrap()), expected);
    assert_eq!(rejections(&it.commit(&transaction).await), expected);

    transaction.keys = vec![fine];
    assert_eq!(it.commit(&transaction).await, APPLIED);
    assert_eq!(versions(&*it.store, &["k}1", "k}2", "k}3", "k}4"]).await, [0, 0, 1, 0]);
}

async fn vectors_keep_one_dimension(it: Subject) {
    let name = "e:{k}";
    let first = vec![
        set("e:{k}:beside", "1"),
        add_vector(name, "a", &[1.0, 2.0], "{}"),
        add_vector(name, "b", &[2.0, 1.0], ""),
    ];
    let committed = it.commit(&unfenced(vec![key("k", 0, 1, first)])).await;
    if !it.has_vector_sets {
        assert_eq!((rejections(&committed), it.get("e:{k}:beside").await), (vec![(0, Some(1))], "-".into()));
        assert_eq!(it.read(Vset, name, "a").await, "-");
        return assert_says(committed, "needs Redis 8");
    }
    assert_eq!((committed, it.read(Vset, name, "a").await), (APPLIED, String::new()));

    let (without, longer) = (|member| write(Vset, name, member, Op::Delete), add_vector(name, "c", &[1.0; 3], ""));
    let refused = it.commit(&unfenced(vec![key("k", 1, 2, vec![without("a"), longer.clone()])])).await;
    assert_eq!((rejections(&refused), it.read(Vset, name, "a").await), (vec![(0, Some(1))], String::new()));
    assert_says(refused, "vectors of 2 numbers, not 3");
    it.apply(vec![key("k", 1, 2, vec![renewal(longer.clone())])]).await;
    assert_eq!(it.read(Vset, name, "c").await, "-");
    it.apply(vec![key("k", 2, 3, vec![without("a"), without("b"), longer])]).await;
    assert_eq!([it.read(Vset, name, "a").await, it.read(Vset, name, "c").await], ["-", ""]);
}

async fn a_claimed_name_ends_with_its_newest_owner(it: Subject) {
    if it.is_sharded {
        return;
    }
    let name = "f:address";
    let claimed = async |write: Write, key, offset, until_ms| {
        let origin = Origin { log: 7, partition: Partition(0), offset: Offset(offset), timestamp_us: 100 - offset };
        it.apply(vec![keyless(vec![Write { claim: Some(Claim { key, origin, until_ms }), ..write }])]).await;
        it.get(name).await
    };
    assert_eq!(claimed(set(name, "a"), 1, 1, None).await, "a");
    assert_eq!(claimed(set(name, "b"), 2, 3, None).await, "b");
    assert_eq!(claimed(delete(name), 1, 4, Some(10)).await, "b", "only its owner deletes it");
    assert_eq!(claimed(set(name, "c"), 3, 2, None).await, "b", "an older record stays out");
    assert_eq!(it.store.prune(99, 9).await.unwrap(), 0);
    assert_eq!(claimed(delete(name), 2, 5, Some(10)).await, "-");
    assert_eq!(claimed(set(name, "c"), 3, 2, None).await, "-", "also after the deletion");
    assert_eq!([it.store.prune(10, 9).await.unwrap(), it.store.prune(11, 9).await.unwrap()], [0, 1]);
    assert_eq!(claimed(set(name, "c"), 3, 2, None).await, "c");
}
