use super::*;

#[test]
fn the_queue_bound_is_a_bound_and_a_departed_waiter_frees_its_place() {
    let (mut rig, running) = Rig::single_file(Limits { max_queue: 2, ..Limits::default() });
    let job = rig.fresh(K);
    let answers: Vec<_> = (0..19).map(|_| rig.offer(job.clone())).collect();
    assert!(answers[2..].iter().all(|answer| answer.is_err_and(|no| no.kind == RefusalKind::QueueFull)));
    rig.finish(answers[0].unwrap(), Finish::default());
    let late = rig.submit(job);
    rig.finish(running, DONE);
    rig.turn_over(2);
    assert_eq!(rig.sent.iter().map(|(id, _)| *id).collect::<Vec<_>>(), [running, answers[1].unwrap(), late]);
    rig.assert_clear();
}

#[test]
fn the_queue_is_bounded_in_bytes_but_not_against_retries() {
    let (mut rig, _) = Rig::single_file(Limits { max_queue_bytes: 100, ..Limits::default() });
    let job = Job { body_bytes: 60, ..rig.fresh(K) };
    rig.submit(job.clone());
    assert_eq!(rig.offer(job.clone()).unwrap_err().kind, RefusalKind::QueueFull);
    rig.submit(Job { retry: Some(rig.now), ..job.clone() });
    assert_eq!(
        rig.offer(Job { avoid: rig.replicas.clone(), ..job }).unwrap_err().kind,
        RefusalKind::QueueFull
    );
    assert_eq!(rig.snapshot().queued_bytes, 120);
}

#[test]
fn with_no_queue_a_job_that_can_run_does() {
    let (mut rig, running) = Rig::single_file(Limits { max_queue: 0, ..Limits::default() });
    assert!(rig.placement(running).is_some());
    assert_eq!(rig.offer(rig.job(&[])).unwrap_err().kind, RefusalKind::QueueFull);
}

#[test]
fn the_cap_covers_the_whole_stream() {
    let (mut rig, running) = Rig::single_file(Limits::default());
    rig.first_token(running);
    for pause in [400, 1600, 3000] {
        rig.pass(ms(pause));
        rig.submit_fresh(K);
    }
    assert_eq!((rig.sent.len(), rig.snapshot().oldest_wait), (1, ms(4600)));
    rig.finish(running, DONE);
    assert_eq!(rig.sent.len(), 2);
}

#[test]
fn nothing_expired_is_dispatched() {
    let (mut rig, running) = Rig::single_file(Limits::default());
    let job = rig.fresh_within(ms(0), K);
    assert_eq!(rig.offer(job).unwrap_err().kind, RefusalKind::DeadlineUnreachable);
    for deadline in 1..=5 {
        let job = rig.fresh_within(ms(deadline), K);
        rig.submit(Job { first_token_by: None, give_up_at: job.first_token_by, ..job.clone() });
        rig.submit(job);
    }
    // The timer is late, and the replica frees up first.
    rig.now += ms(5);
    rig.finish(running, DONE);
    assert_eq!((rig.sent.len(), rig.refused.len()), (1, 10));
    assert!(rig.refused.values().all(|refusal| refusal.kind == RefusalKind::Expired));
    rig.assert_clear();
}

#[test]
fn with_no_deadline_a_job_waits_the_full_minute() {
    let (mut rig, _) = Rig::single_file(Limits::default());
    let job = rig.submit_fresh(100 * K);
    rig.pass(ms(59_999));
    assert!(rig.refused.is_empty());
    rig.pass(ms(1));
    assert_eq!(rig.refused[&job].kind, RefusalKind::Expired);
}

#[test]
fn admission_starts_optimistic() {
    let mut rig = Rig::new(1);
    let job = rig.fresh_within(ms(1), 50 * K);
    assert!(!rig.visit(job).1.calibrated);
}

#[test]
fn a_deadline_that_no_idle_replica_could_meet_is_hopeless() {
    let mut rig = Rig::taught(2);
    let job = rig.fresh_within(ms(100), 20 * K);
    let refusal = rig.offer(job).unwrap_err();
    assert!(refusal.kind == RefusalKind::DeadlineUnreachable && refusal.hopeless);
    assert!((ms(550)..ms(670)).contains(&refusal.predicted.unwrap()), "{refusal:?}");
}

#[test]
fn a_backlog_refuses_on_arrival_and_says_when_to_retry() {
    let mut rig = Rig::taught(1);
    rig.submit_fresh(60 * K);
    let job = rig.fresh_within(ms(500), K);
    let refusal = rig.offer(job).unwrap_err();
    assert!(refusal.kind == RefusalKind::DeadlineUnreachable && !refusal.hopeless);
    assert!((ms(1100)..ms(1600)).contains(&refusal.retry_after), "{refusal:?}");
    let patient = rig.fresh_within(ms(5000), K);
    assert!(rig.offer(patient).is_ok());
}

#[test]
fn a_waiter_is_refused_as_soon_as_it_cannot_make_it() {
    let mut rig = Rig::taught(1);
    rig.scheduler.set_limits(Limits { max_in_flight: Some(1), ..Limits::default() });
    let running = rig.submit_fresh(K);
    rig.pass(ms(40));
    rig.first_token(running);
    let job = rig.fresh_within(ms(2000), 33 * K);
    let job = rig.submit(job);
    rig.pass(ms(850));
    assert!(rig.refused.is_empty());
    rig.pass(ms(300));
    assert_eq!(rig.refused[&job].kind, RefusalKind::DeadlineUnreachable);
}

#[test]
fn a_pessimistic_model_is_probed_until_it_learns_better() {
    let mut rig = Rig::new(1);
    rig.teach(0, ms(1000));
    let mut served = Vec::new();
    for _ in 0..200 {
        let job = rig.fresh_within(ms(500), 2 * K);
        let answer = rig.offer(job);
        rig.pass(ms(50));
        if let Ok(job) = answer {
            rig.finish(job, DONE);
        }
        served.push(answer.is_ok());
    }
    assert!(!served[0] && served[100..].iter().all(|&served| served), "{served:?}");
}

#[test]
fn noise_in_short_prompts_does_not_refuse_a_long_one() {
    let mut rig = Rig::new(1);
    for (bytes, time) in [(40, 2), (400, 30), (40, 1), (400, 25), (80, 3)] {
        let job = rig.fresh(bytes);
        rig.serve(job, ms(time), DONE);
    }
    let job = rig.fresh_within(ms(1000), 100 * K);
    rig.assert_dispatched(job);
}

#[test]
fn waiters_are_refused_when_their_last_replica_goes() {
    let (mut rig, running) = Rig::single_file(Limits::default());
    let waiter = rig.submit_fresh(K);
    rig.scheduler.remove_replica(rig.now, rig.replicas[0]);
    rig.drain();
    assert_eq!(rig.refused[&waiter].kind, RefusalKind::NoReplica);
    assert_eq!(rig.offer(rig.job(&[])).unwrap_err().kind, RefusalKind::NoReplica);
    rig.finish(running, DONE);
    rig.assert_clear();
}

#[test]
fn counts_return_to_zero_whenever_the_client_leaves() {
    let mut rig =
        Rig::with(1, Limits { max_in_flight: Some(100), ..Limits::default() }, ReplicaFacts::default());
    let job = Job { tpot: Some(ms(100)), body_bytes: 9, ..rig.fresh(K) };
    let jobs: Vec<_> = (0..150).map(|_| rig.submit(job.clone())).collect();
    for &job in &jobs[..50] {
        rig.first_token(job);
    }
    assert_eq!((rig.snapshot().queued, rig.snapshot().replicas[0].prefilling), (50, 50));
    for &job in jobs.iter().rev() {
        rig.finish(job, Finish::default());
    }
    assert_eq!(rig.sent.len(), 100);
    rig.assert_clear();
}

#[test]
fn a_retry_keeps_its_rank_and_may_wait_as_long_again() {
    let (mut rig, running) = Rig::single_file(Limits { max_wait: Some(ms(1000)), ..Limits::default() });
    let first_attempt = rig.fresh(K);
    rig.pass(ms(5000));
    let newcomer = rig.submit_fresh(K);
    let retry = rig.submit(Job { retry: Some(rig.now), ..first_attempt.clone() });
    let unlucky = rig.submit(Job { retry: Some(rig.now), ..first_attempt });
    rig.pass(ms(990));
    rig.finish(running, DONE);
    assert!(rig.placement(retry).is_some() && rig.placement(newcomer).is_none() && rig.refused.is_empty());
    rig.pass(ms(20));
    assert_eq!(rig.refused[&unlucky].kind, RefusalKind::Expired);
}

#[test]
fn jobs_wait_for_expected_replicas_in_order_and_within_a_bound() {
    let (mut rig, _) = Rig::single_file(Limits::default());
    let queued = rig.submit_fresh(K);
    rig.scheduler.expect_replicas(rig.now, Some(rig.now + ms(5000)));
    rig.scheduler.remove_replica(rig.now, rig.replicas[0]);
    rig.pass(ms(1000));
    let later = rig.submit_fresh(K);
    let job = Job { model: 7, ..rig.fresh(K) };
    let unserved = rig.submit(job.clone());
    let pinned = rig.fresh_on(0, K);
    assert_eq!(rig.offer(pinned).unwrap_err().kind, RefusalKind::NoReplica);

    rig.add(ReplicaFacts { models: vec![0].into(), ..ReplicaFacts::default() });
    assert_eq!((rig.replica_of(queued), rig.replica_of(later)), (Some(1), None));
    rig.pass(ms(3990));
    assert!(rig.refused.is_empty());
    rig.pass(ms(20));
    assert_eq!(rig.refused.keys().collect::<Vec<_>>(), [&unserved]);
    assert_eq!(rig.offer(job).unwrap_err().kind, RefusalKind::NoReplica);
}

#[test]
fn a_slow_engine_with_few_slots_is_not_feared_to_share_a_step_with_thousands_of_tokens() {
    let mut rig = Rig::with(1, Limits::default(), ReplicaFacts { slots: Some(1), ..ReplicaFacts::default() });
    // Five seconds for a thousand tokens, as on a CPU.
    for bytes in [100, 400, 200, 800].repeat(10) {
        let job = rig.fresh(bytes);
        rig.serve(job, ms(10) + ms(5000) * bytes as u32 / K as u32, DONE);
    }
    let running = rig.submit_fresh(200);
    let waiters = [(); 3].map(|()| {
        let job = rig.fresh_within(ms(4000), 200);
        rig.submit(job)
    });
    rig.pass(ms(300));
    rig.finish(running, DONE);
    assert!(rig.placement(waiters[0]).is_some() && rig.refused.is_empty(), "{:?}", rig.refused);
}
