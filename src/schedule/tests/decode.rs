//! A decode job is placed first, and keeps its place while its prefill queues and runs.

use super::*;

fn decoder() -> Rig {
    Rig::with(
        1,
        Limits { stage: Stage::Decode, max_in_flight: Some(1), ..Limits::default() },
        ReplicaFacts::default(),
    )
}

#[test]
fn the_time_that_prefill_takes_is_not_learned() {
    let mut rig = decoder();
    for round in 0..40 {
        let job = Job { streamed: round % 2 == 0, ..rig.fresh(8 * K) };
        rig.serve(job, ms(20_000), Finish { output_tokens: Some(10), ..DONE });
    }
    assert_eq!(rig.snapshot().replicas[0].samples, 0);
    let job = rig.fresh_within(ms(50), 8 * K);
    assert_eq!(rig.visit(job).1.chosen.backlog, Duration::ZERO);
}

#[test]
fn a_reservation_takes_a_place_until_it_is_given_back() {
    let mut rig = decoder();
    let reserved = rig.submit_fresh(K);
    let [hurried, patient] = [500, 5000].map(|deadline| {
        let job = rig.fresh_within(ms(deadline), K);
        rig.submit(job)
    });
    rig.pass(ms(490));
    assert!(rig.refused.is_empty());
    rig.pass(ms(20));
    assert_eq!(rig.refused[&hurried].kind, RefusalKind::Expired);
    rig.finish(reserved, REJECTED);
    assert_eq!(rig.replica_of(patient), Some(0));
}
