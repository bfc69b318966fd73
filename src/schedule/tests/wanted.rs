//! The number of replicas that a pool asks for.

use super::*;

const STARTUP: Duration = Limits::STARTUP;

fn wanted(rig: &mut Rig) -> u32 {
    rig.scheduler.replicas_wanted(rig.now)
}

/// Keeps one replica's only slot busy for a start-up, while `refused` more jobs come for each that it serves.
fn saturate(refused: usize) -> Rig {
    let limits = Limits { max_in_flight: Some(1), max_queue: 0, ..Limits::default() };
    let mut rig = Rig::with(1, limits, ReplicaFacts::default());
    for _ in 0..STARTUP.as_secs() {
        let running = rig.submit_fresh(K);
        for _ in 0..refused {
            let job = rig.fresh(K);
            assert_eq!(rig.offer(job).unwrap_err().kind, RefusalKind::QueueFull);
        }
        rig.pass(ms(40));
        rig.first_token(running);
        rig.pass(ms(960));
        rig.finish(running, DONE);
    }
    rig
}

#[test]
fn a_new_gateway_keeps_the_fleet_until_it_has_seen_that_nothing_comes() {
    let mut rig = Rig::new(3);
    rig.pass(STARTUP - ms(5000));
    assert_eq!(wanted(&mut rig), 3);
    rig.pass(ms(10_000));
    assert_eq!(wanted(&mut rig), 0);
}

#[test]
fn a_request_that_found_no_replica_asks_for_one_until_it_could_have_started() {
    let mut rig = Rig::new(0);
    assert_eq!(wanted(&mut rig), 0);
    let job = rig.fresh(K);
    assert_eq!(rig.offer(job).unwrap_err().kind, RefusalKind::NoReplica);
    assert_eq!(wanted(&mut rig), 1);
    rig.pass(2 * STARTUP);
    assert_eq!(wanted(&mut rig), 1);
    rig.pass(2 * STARTUP);
    assert_eq!(wanted(&mut rig), 0);
}

#[test]
fn a_request_that_waits_for_a_replica_asks_for_one_for_as_long_as_it_waits() {
    let limits = Limits { max_wait: Some(20 * STARTUP), ..Limits::default() };
    let mut rig = Rig::with(0, limits, ReplicaFacts::default());
    rig.scheduler.expect_replicas(rig.now, Some(20 * STARTUP));
    rig.submit_fresh(K);
    rig.pass(10 * STARTUP);
    assert_eq!((rig.snapshot().queued, wanted(&mut rig)), (1, 1));
}

#[test]
fn a_full_replica_asks_for_another_before_any_refusal_and_refused_work_adds_to_that() {
    // One slot that is always in use would fill three quarters of 1.33.
    assert_eq!([0, 1, 2, 50].map(|refused| wanted(&mut saturate(refused))), [2, 3, 4, 4]);
}

#[test]
fn an_outage_is_not_taken_for_a_fall_in_demand() {
    let mut rig = saturate(1);
    rig.scheduler.set_available(rig.now, rig.replicas[0], false);
    for _ in 0..5 * STARTUP.as_secs() {
        let job = rig.fresh(K);
        rig.offer(job).unwrap_err();
        rig.pass(ms(1000));
    }
    assert_eq!(wanted(&mut rig), 3);
}

#[test]
fn deadlines_that_no_fleet_could_meet_ask_for_nothing() {
    let mut rig = Rig::taught(1);
    for _ in 0..2 * STARTUP.as_secs() {
        let job = rig.fresh(16 * K);
        rig.serve(job, ms(490), DONE);
        for _ in 0..3 {
            let job = rig.fresh_within(ms(100), 16 * K);
            assert!(rig.offer(job).unwrap_err().hopeless);
        }
        rig.pass(ms(1500));
    }
    assert_eq!(wanted(&mut rig), 1);
}

#[test]
fn a_new_gateway_does_not_ask_back_a_replica_that_is_handing_over() {
    let mut rig = Rig::new(3);
    rig.scheduler.set_handover(rig.now, rig.replicas[0], Some(rig.now..rig.now + STARTUP));
    assert_eq!(wanted(&mut rig), 2);
}
