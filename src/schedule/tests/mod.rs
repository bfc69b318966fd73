//! The scheduler's behaviour, through its public calls and on a virtual clock.

use super::*;

#[test]
fn an_idle_fleet_adds_no_wait() {
    let now = Duration::ZERO;
    let mut scheduler = Scheduler::new(Limits::default());
    let replica = scheduler.add_replica(now, ReplicaFacts::default());
    scheduler.set_available(now, replica, true);
    let job = scheduler.submit(now, Job::default()).unwrap();
    assert!(matches!(scheduler.poll(now), Some(Decision::Dispatch(id, _)) if id == job));
    scheduler.finish(now, job, Finish::default());
    assert!(scheduler.queue.is_clear());
}
