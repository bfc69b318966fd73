use super::*;

fn with_ranks(limits: Limits) -> Rig {
    Rig::with(2, limits, ReplicaFacts { ranks: 4, cache_tokens: Some(100_000), ..ReplicaFacts::default() })
}

fn visit(rig: &mut Rig, parts: &[(u64, usize)]) -> (usize, Option<u32>) {
    let (replica, placement) = rig.visit(rig.job(parts));
    (replica, placement.chosen.rank)
}

#[test]
fn each_rank_is_a_cache_of_its_own() {
    let mut rig = with_ranks(Limits::default());
    let homes: Vec<_> = (0..8).map(|chat| visit(&mut rig, &[(chat, 4 * K)])).collect();
    assert_eq!(homes.iter().collect::<BTreeSet<_>>().len(), 8);
    for (chat, home) in (0..).zip(homes) {
        assert_eq!(visit(&mut rig, &[(chat, 5 * K)]), home);
    }
    let replicas = rig.snapshot().replicas;
    assert_eq!((replicas.len(), replicas[0].capacity_tokens), (2, Some(400_000)));
}

#[test]
fn a_replica_with_no_ranks_is_sent_none() {
    assert_eq!(visit(&mut Rig::new(1), &[(1, K)]), (0, None));
}

#[test]
fn one_full_rank_does_not_close_its_siblings() {
    let mut rig = with_ranks(Limits::default());
    rig.scheduler.set_available(rig.now, rig.replicas[1], false);
    let load = |usage| EngineLoad { kv_usage: Some(usage), ..EngineLoad::default() };
    rig.scheduler.report_load(rig.now, rig.replicas[0], &[0.99, 0.99, 0.1, 0.99].map(load));
    assert!((0..10).all(|chat| visit(&mut rig, &[(chat, K)]) == (0, Some(2))));
}

#[test]
fn max_in_flight_covers_the_whole_replica() {
    let mut rig = with_ranks(Limits { max_in_flight: Some(3), ..Limits::default() });
    let jobs: Vec<_> = (0..8).map(|_| rig.submit_fresh(K)).collect();
    assert_eq!((rig.in_flight(), rig.snapshot().queued), (vec![3, 3], 2));
    rig.finish(jobs[0], DONE);
    assert_eq!((rig.in_flight(), rig.snapshot().queued), (vec![3, 3], 1));
}

#[test]
fn a_retry_avoids_every_rank_of_the_replica_that_failed() {
    let mut rig = with_ranks(Limits::default());
    for _ in 0..10 {
        let job = Job { avoid: vec![rig.replicas[0]], ..rig.fresh(K) };
        assert_eq!(rig.visit(job).0, 1);
    }
}

#[test]
fn ranks_may_come_and_go_under_running_jobs() {
    let mut rig = Rig::new(1);
    let mut jobs = Vec::new();
    for ranks in [1, 4, 2, 4, 0] {
        rig.scheduler.update_replica(
            rig.now,
            rig.replicas[0],
            ReplicaFacts { ranks, ..ReplicaFacts::default() },
        );
        let sent: Vec<_> = (0..16).map(|_| rig.submit_fresh(100)).collect();
        let highest = sent.iter().map(|&job| rig.placement(job).unwrap().chosen.rank).max().unwrap();
        assert_eq!(highest, (ranks > 1).then(|| ranks - 1));
        jobs.extend(sent);
    }
    for job in jobs {
        rig.finish(job, DONE);
    }
    rig.assert_clear();
}
