//! Replicas that get some jobs only as a last resort.

use super::*;

const ALL: Shunned = Shunned { all: true, kinds: Vec::new() };

fn shun(rig: &mut Rig, replica: usize, shunned: Shunned) {
    rig.scheduler.set_shunned(rig.now, rig.replicas[replica], shunned);
    rig.drain();
}

#[test]
fn a_busy_replica_is_preferred_to_an_idle_shunned_one_until_that_changes() {
    let mut rig =
        Rig::with(2, Limits { max_in_flight: Some(1), ..Limits::default() }, ReplicaFacts::default());
    shun(&mut rig, 0, ALL);
    let [first, second] = [(); 2].map(|()| rig.submit_fresh(K));
    rig.pass(ms(5000));
    assert_eq!((rig.replica_of(first), rig.replica_of(second)), (Some(1), None));
    shun(&mut rig, 0, Shunned::default());
    assert_eq!(rig.replica_of(second), Some(0));
}

#[test]
fn only_the_named_kinds_are_kept_away() {
    let mut rig = Rig::new(2);
    let job = rig.job(&[(1, 8 * K)]);
    let (warm, _) = rig.visit(job.clone());
    shun(&mut rig, warm, Shunned { all: false, kinds: vec![job.kind()] });
    for unlike in [
        Job { model: 1, ..job.clone() },
        Job { route: 1, ..job.clone() },
        Job { streamed: false, ..job.clone() },
    ] {
        assert_eq!(rig.visit(unlike).0, warm);
    }
    assert_eq!(rig.visit(job).0, 1 - warm);
}

#[test]
fn a_shunned_replica_gets_what_no_other_serves_or_may_be_tried_for() {
    let mut rig =
        Rig::with(1, Limits::default(), ReplicaFacts { models: vec![0].into(), ..ReplicaFacts::default() });
    rig.add(ReplicaFacts { models: vec![0, 7].into(), ..ReplicaFacts::default() });
    shun(&mut rig, 1, ALL);
    let job = rig.fresh(K);
    assert_eq!(rig.visit(job.clone()).0, 0);
    assert_eq!(rig.visit(Job { model: 7, ..job.clone() }).0, 1);
    assert_eq!(rig.visit(Job { avoid: vec![rig.replicas[0]], ..job }).0, 1);
}

#[test]
fn shunning_covers_ranks_that_come_later() {
    let mut rig = Rig::new(2);
    shun(&mut rig, 0, ALL);
    rig.scheduler.update_replica(
        rig.now,
        rig.replicas[0],
        ReplicaFacts { ranks: 4, ..ReplicaFacts::default() },
    );
    for _ in 0..8 {
        rig.submit_fresh(100);
    }
    assert_eq!(rig.in_flight(), [0, 8]);
}
