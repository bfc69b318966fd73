use futures_util::FutureExt;

use super::single_flight::Lost;
use super::*;
use crate::config::Size;
use crate::process::Limits;

fn cache(max_entry: u64) -> Arc<Cache> {
    let budget = Arc::new(Budget::default());
    budget.configure(Limits { connections: 1, memory: 1 << 30, bodies: 1 << 30 }, []);
    let cache = Cache::new(&budget);
    cache.apply(Some(&config::Cache {
        max_entry: Size(max_entry),
        max_size: Size(1 << 16),
        ..config::Cache::default()
    }));
    cache
}

fn label(key: u8) -> Label {
    Label { tenant: format!("t{key}").into(), models: ["alias".into(), "real".into()] }
}

fn lookup(cache: &Arc<Cache>, key: u8, policy: &JoinPolicy) -> Lookup {
    cache.lookup([key; 32], &label(key), policy, &Held::new(&cache.budget, &Arc::default(), Resource::Memory))
}

fn lead(cache: &Arc<Cache>, key: u8) -> (Leader, Follower) {
    let Lookup::Lead(leader, follower) = lookup(cache, key, &JoinPolicy::default()) else {
        panic!("it did not lead")
    };
    (leader, follower)
}

/// A call that is made whatever is stored or under way, as for `no-cache`.
fn refresh(cache: &Arc<Cache>, key: u8) -> (Leader, Follower) {
    let fresh = JoinPolicy { max_age: Some(Duration::ZERO), ..JoinPolicy::default() };
    let Lookup::Lead(leader, follower) = lookup(cache, key, &fresh) else { panic!("it did not lead") };
    (leader, follower)
}

fn join(cache: &Arc<Cache>, key: u8) -> Follower {
    let Lookup::Join(follower) = lookup(cache, key, &JoinPolicy::default()) else {
        panic!("it did not join")
    };
    follower
}

fn head() -> Option<ReplyHead> {
    Some(ReplyHead { status: 200, headers: Bytes::new(), events: true })
}

fn end(complete: bool) -> Option<ReplyEnd> {
    Some(ReplyEnd { complete, ..ReplyEnd::default() })
}

fn read(follower: &mut Follower) -> Result<(String, bool), Lost> {
    let mut out = Vec::new();
    let end = follower.read(&mut out).now_or_never().unwrap()?;
    Ok((String::from_utf8(out).unwrap(), end.is_some()))
}

fn stored(cache: &Cache, key: u8) -> Option<Bytes> {
    cache.get(&[key; 32], &label(key), &JoinPolicy::default()).map(|entry| entry.body.clone())
}

#[test]
fn a_joiner_gets_the_answer_so_far_and_outlives_the_first_client() {
    let cache = cache(100);
    let (leader, first) = lead(&cache, 1);
    leader.write(head(), b"one ", None);
    let mut second = join(&cache, 1);
    drop(first);
    assert!(leader.deserted().now_or_never().is_none());
    assert_eq!(read(&mut second), Ok(("one ".into(), false)));
    leader.write(None, b"two", end(true));
    assert_eq!(stored(&cache, 1).unwrap(), "one two");
    assert_eq!(read(&mut second), Ok(("two".into(), true)));
    drop(second);
    assert!(leader.deserted().now_or_never().is_some());
}

#[test]
fn a_leader_that_gives_up_frees_its_followers_and_its_key() {
    let cache = cache(100);
    let (leader, _first) = lead(&cache, 1);
    let mut second = join(&cache, 1);
    drop(leader);
    assert!(second.head().now_or_never().unwrap().is_none());
    assert_eq!(cache.stats().unwrap().flights, 0);
}

#[test]
fn a_twin_that_stores_nothing_leaves_the_first_call_to_be_joined_and_stored() {
    let endings: [fn(&Leader); 3] = [
        |_abandoned| (),
        |cut| cut.write(head(), b"cut", end(false)),
        |too_long| too_long.write(head(), &[0; 101], end(true)),
    ];
    for ending in endings {
        let cache = cache(100);
        let (first, _reader) = lead(&cache, 1);
        ending(&refresh(&cache, 1).0);
        let mut joiner = join(&cache, 1);
        first.write(head(), b"first", end(true));
        assert_eq!(read(&mut joiner), Ok(("first".into(), true)));
        assert_eq!(stored(&cache, 1).unwrap(), "first");
        assert_eq!(cache.stats().unwrap().flights, 0);
    }
}

#[test]
fn of_twins_that_both_answer_the_newer_is_kept_whichever_ends_first() {
    for order in [[0, 1], [1, 0]] {
        let cache = cache(100);
        let (twins, bodies) = ([lead(&cache, 1), refresh(&cache, 1)], ["older", "newer"]);
        twins[order[0]].0.write(head(), bodies[order[0]].as_bytes(), end(true));
        assert_eq!(stored(&cache, 1).unwrap(), bodies[order[0]]);
        twins[order[1]].0.write(head(), bodies[order[1]].as_bytes(), end(true));
        assert_eq!(stored(&cache, 1).unwrap(), "newer");
        assert_eq!(cache.stats().unwrap().flights, 0);
    }
}

#[test]
fn a_purge_covers_every_twin() {
    let cache = cache(100);
    let twins = [lead(&cache, 1), refresh(&cache, 1)];
    cache.purge(&Purge::default());
    for (leader, _) in &twins {
        leader.write(head(), b"whole", end(true));
    }
    assert_eq!(stored(&cache, 1), None);
}

#[test]
fn an_urgent_request_waits_only_on_a_call_that_has_left_the_queue() {
    for urgent in [
        JoinPolicy { priority: 5, ..JoinPolicy::default() },
        JoinPolicy { deadline: Some(Instant::now()), ..JoinPolicy::default() },
    ] {
        for stage in [Stage::Queued, Stage::Held, Stage::Dispatched] {
            let cache = cache(100);
            let policy = JoinPolicy::default();
            policy.stage.set(stage);
            let _batch = lookup(&cache, 1, &policy);
            assert_eq!(matches!(lookup(&cache, 1, &urgent), Lookup::Join(_)), stage == Stage::Dispatched);
        }
    }
}

#[test]
fn a_long_answer_runs_at_its_fastest_reader_in_bounded_memory() {
    let cache = cache(8);
    let (leader, mut fast) = lead(&cache, 1);
    let mut stalled = join(&cache, 1);
    for _ in 0..3 {
        leader.write(head(), b"123456", None);
        assert!(leader.room().now_or_never().is_none());
        assert_eq!(read(&mut fast), Ok(("123456".into(), false)));
        assert!(leader.room().now_or_never().is_some());
    }
    leader.write(None, b"", end(true));
    assert_eq!((read(&mut stalled), stored(&cache, 1)), (Err(Lost), None));
}

#[test]
fn incomplete_answers_and_those_purged_in_flight_are_not_stored() {
    let cache = cache(100);
    lead(&cache, 1).0.write(head(), b"cut", end(false));
    let [(purged, _a), (spared, _b)] = [2, 3].map(|key| lead(&cache, key));
    cache.purge(&Purge { tenant: Some("t2".into()), model: None });
    for leader in [purged, spared] {
        leader.write(head(), b"whole", end(true));
    }
    assert_eq!([1, 2, 3].map(|key| stored(&cache, key).is_some()), [false, false, true]);
    assert_eq!(
        ["other", "real"].map(|model| cache.purge(&Purge { tenant: None, model: Some(model.into()) })),
        [0, 1]
    );
}

#[test]
fn a_purge_covers_answers_that_end_while_it_runs() {
    let cache = cache(100);
    for _ in 0..50 {
        let flights: Vec<_> = (0..64).map(|key| lead(&cache, key)).collect();
        std::thread::scope(|threads| {
            threads.spawn(|| cache.purge(&Purge::default()));
            for (leader, _) in &flights {
                leader.write(head(), b"whole", end(true));
            }
        });
        assert!((0..64).all(|key| stored(&cache, key).is_none()));
    }
}

#[test]
fn the_cache_stays_within_its_size() {
    let cache = cache(4096);
    for key in 0..=255 {
        lead(&cache, key).0.write(head(), &[0; 4000], end(true));
    }
    let stats = cache.stats().unwrap();
    assert!(stats.entries > 0 && stats.bytes <= 1 << 16 && stats.evictions[0].1 > 0);
}
