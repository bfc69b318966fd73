//! Jobs that wait for a replica to be started.

use super::*;

const WAIT: Duration = Duration::from_secs(300);

fn rig(replicas: usize) -> Rig {
    Rig::with(replicas, limits(), ReplicaFacts::default())
}

fn limits() -> Limits {
    Limits { wait_for_replica: WAIT, max_in_flight: Some(1), max_queue: 2, ..Limits::default() }
}

fn willing(rig: &mut Rig) -> Job {
    Job { waits_for_replica: true, ..rig.fresh(K) }
}

fn submit_willing(rig: &mut Rig) -> JobId {
    let job = willing(rig);
    rig.submit(job)
}

#[test]
fn the_wait_for_room_counts_from_when_a_replica_came() {
    let mut rig = rig(0);
    let [first, second] = [(); 2].map(|()| submit_willing(&mut rig));
    let third = willing(&mut rig);
    assert_eq!(rig.offer(third).unwrap_err().kind, RefusalKind::QueueFull);
    rig.pass(WAIT - ms(1000));
    assert_eq!(rig.stranded, [first, second]);
    rig.add(ReplicaFacts::default());
    assert_eq!((rig.replica_of(first), rig.replica_of(second)), (Some(0), None));
    rig.pass(Limits::WAIT - ms(1));
    assert!(rig.refused.is_empty());
    rig.pass(ms(1));
    assert_eq!(rig.refused[&second].kind, RefusalKind::Expired);
    rig.finish(first, DONE);
    rig.assert_clear();
}

#[test]
fn the_wait_ends_at_the_nearest_limit() {
    let (start, minute) = (rig(0).now, ms(60_000));
    for (give_up_at, patience, limit) in [
        (None, None, WAIT),
        (Some(start + minute), None, minute),
        (None, Some(minute), minute.mul_f64(tuning::PATIENCE)),
    ] {
        let mut rig = rig(0);
        let job = Job { give_up_at, patience, ..willing(&mut rig) };
        let id = rig.submit(job);
        rig.pass(limit - ms(1));
        assert!(rig.refused.is_empty());
        rig.pass(ms(1));
        assert_eq!(rig.refused[&id].kind, RefusalKind::NoReplica);
        rig.assert_clear();
    }
}

#[test]
fn a_job_with_a_nearer_deadline_or_another_place_to_go_is_refused_at_once() {
    let mut rig = rig(0);
    let urgent = Job { first_token_by: Some(rig.now + ms(2000)), ..willing(&mut rig) };
    for job in [urgent, rig.fresh(K)] {
        assert_eq!(rig.offer(job).unwrap_err().kind, RefusalKind::NoReplica);
    }
    let relaxed = Job { first_token_by: Some(rig.now + WAIT), ..willing(&mut rig) };
    let id = rig.submit(relaxed);
    assert_eq!(rig.stranded, [id]);
}

#[test]
fn a_queued_job_outlives_the_last_replica_until_the_limit_is_taken_away() {
    let mut rig = rig(1);
    rig.submit_fresh(K);
    let (patient, other) = (submit_willing(&mut rig), rig.submit_fresh(K));
    rig.scheduler.remove_replica(rig.now, rig.replicas[0]);
    rig.drain();
    rig.pass(2 * Limits::WAIT);
    assert_eq!(rig.stranded, [patient]);
    assert_eq!(rig.refused.keys().collect::<Vec<_>>(), [&other]);
    rig.scheduler.set_limits(Limits { wait_for_replica: Duration::ZERO, ..limits() });
    rig.drain();
    assert_eq!(rig.refused[&patient].kind, RefusalKind::NoReplica);
}
