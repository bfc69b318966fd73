use super::*;

fn assert_predicts(rig: &mut Rig, replica: usize, thousands: usize, expected: Duration) {
    let job = rig.fresh_on(replica, thousands * K);
    let placement = rig.visit(job).1;
    let ratio = placement.chosen.prefill.as_secs_f64() / expected.as_secs_f64();
    assert!(placement.calibrated && (0.85..1.15).contains(&ratio), "{placement:?}, not {expected:?}");
}

#[test]
fn each_replica_has_its_own_speed() {
    let mut rig = Rig::new(2);
    rig.teach(0, ms(2000));
    rig.teach(1, ms(5));
    assert_predicts(&mut rig, 0, 10, ms(20_010));
    assert_predicts(&mut rig, 1, 10, ms(60));
    let job = rig.fresh(10 * K);
    assert_eq!(rig.visit(job).0, 1);
}

#[test]
fn attention_makes_long_prompts_dearer() {
    let mut rig = Rig::new(1);
    let time = |thousands: u64| ms(10 + 30 * thousands + thousands * thousands / 2);
    for thousands in [1, 40, 5, 20, 2, 60, 10, 30].repeat(3) {
        let job = rig.fresh(thousands as usize * K);
        rig.serve(job, time(thousands), DONE);
    }
    assert_predicts(&mut rig, 0, 3, time(3));
    assert_predicts(&mut rig, 0, 100, time(100));
}

#[test]
fn a_slowdown_and_a_recovery_are_followed() {
    let mut rig = Rig::new(1);
    for each in [30, 120, 30] {
        for _ in 0..6 {
            rig.teach(0, ms(each));
        }
        assert_predicts(&mut rig, 0, 10, ms(10 + 10 * each));
    }
}

#[test]
fn a_cold_start_and_a_single_stall_are_not_the_rule() {
    let mut rig = Rig::new(1);
    for _ in 0..2 {
        let job = rig.fresh(K);
        rig.serve(job, ms(8000), DONE);
        for _ in 0..5 {
            rig.teach(0, ms(30));
        }
        assert_predicts(&mut rig, 0, 10, ms(310));
    }
}

#[test]
fn a_replica_that_was_slow_is_tried_again() {
    let mut rig = Rig::new(2);
    rig.teach(0, ms(300));
    for _ in 0..10 {
        rig.teach(1, ms(30));
    }
    rig.pass(ms(20_000));
    let jobs: Vec<_> = (0..20).map(|_| rig.fresh(4 * K)).collect();
    assert!(jobs.into_iter().any(|job| rig.visit(job).0 == 0));
}

#[test]
fn whole_responses_teach_prefill_apart_from_decode() {
    let mut rig = Rig::new(1);
    for (thousands, output) in [(1, 100), (8, 20), (2, 300), (16, 50), (4, 10), (1, 40), (12, 200), (6, 60)] {
        let job = Job { streamed: false, ..rig.fresh(thousands * K) };
        let job = rig.submit(job);
        rig.pass(ms(10 + 30 * thousands as u64 + 8 * u64::from(output)));
        rig.finish(job, Finish { output_tokens: Some(output), events: 0, ..DONE });
    }
    assert_predicts(&mut rig, 0, 10, ms(310));
}

#[test]
fn a_prefill_job_ends_with_its_first_token() {
    let mut rig =
        Rig::with(1, Limits { stage: Stage::Prefill, ..Limits::default() }, ReplicaFacts::default());
    for thousands in [1, 8, 2, 16, 4] {
        let job = Job { streamed: false, ..rig.fresh(thousands * K) };
        let job = rig.submit(job);
        rig.pass(ms(30 * thousands as u64));
        rig.finish(job, DONE);
    }
    assert_predicts(&mut rig, 0, 10, ms(300));
}

#[test]
fn bytes_per_token_are_learned_and_garbage_is_not() {
    let mut rig = Rig::new(1);
    for tokens in [2000, 2000, 2000, 2000, 2000, 0, 1, u32::MAX] {
        let (job, garbage) = (rig.fresh(K), Some(u32::MAX));
        let finish =
            Finish { prompt_tokens: Some(tokens), cached_tokens: garbage, output_tokens: garbage, ..DONE };
        rig.serve(job, ms(40), finish);
    }
    let job = rig.fresh(3000);
    assert!((1450..1550).contains(&rig.visit(job).1.prompt_tokens));
    assert_eq!(rig.snapshot().replicas[0].hit_rate, None);
}

#[test]
fn an_event_may_carry_several_tokens() {
    let mut rig = Rig::new(1);
    for _ in 0..30 {
        let job = rig.submit_fresh(K);
        rig.first_token(job);
        for events in 2..=10 {
            rig.pass(ms(100));
            rig.scheduler.progress(rig.now, job, events);
        }
        rig.finish(job, Finish { output_tokens: Some(37), events: 10, ..DONE });
    }
    assert!((ms(24)..ms(27)).contains(&rig.snapshot().replicas[0].token_gap.unwrap()));
}
