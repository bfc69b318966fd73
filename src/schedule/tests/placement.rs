use super::*;

#[test]
fn a_burst_on_a_fleet_of_unknown_speed_fills_the_batches() {
    for streamed in [true, false] {
        let mut rig = Rig::new(4);
        for _ in 0..128 {
            let job = Job { streamed, ..rig.fresh(2 * K) };
            rig.submit(job);
        }
        assert!(rig.in_flight().iter().all(|jobs| (30..=34).contains(jobs)), "{:?}", rig.in_flight());
    }
}

#[test]
fn calls_that_are_not_streamed_need_no_first_token_to_make_room() {
    let mut rig = Rig::taught(1);
    for _ in 0..50 {
        let job = Job { streamed: false, ..rig.fresh(K) };
        rig.submit(job);
    }
    rig.pass(ms(1550));
    assert_eq!(rig.in_flight(), [50]);
}

#[test]
fn an_engine_whose_time_is_all_latency_is_not_throttled() {
    let mut rig = Rig::new(1);
    for thousands in [1, 3, 2, 1, 4, 2] {
        let job = rig.fresh(thousands * K);
        rig.serve(job, ms(1000), DONE);
    }
    for _ in 0..5 {
        let jobs: Vec<_> = (0..100).map(|_| rig.submit_fresh(2 * K)).collect();
        rig.pass(ms(200));
        assert_eq!(rig.in_flight(), [100]);
        rig.pass(ms(800));
        for &job in &jobs {
            rig.finish(job, DONE);
        }
    }
}

#[test]
fn jobs_are_bound_late() {
    let mut rig = Rig::taught(2);
    let jobs: Vec<_> = (0..6).map(|_| rig.submit_fresh(10 * K)).collect();
    assert_eq!((rig.in_flight(), rig.snapshot().queued), (vec![1, 1], 4));
    rig.finish(jobs[1], Finish::default());
    assert_eq!(rig.replica_of(jobs[2]), rig.replica_of(jobs[1]));
    // The next ones go shortly before the first tokens are due, so that no engine idles.
    rig.pass(ms(295));
    assert_eq!(rig.in_flight(), [2, 2]);
}

#[test]
fn a_job_waits_for_its_warm_replica_while_others_pass() {
    let mut rig = Rig::taught(2);
    let (warm, _) = rig.visit(rig.job(&[(1, 30 * K)]));
    let busy = rig.fresh_on(warm, 10 * K);
    rig.submit(busy);
    let follow_up = rig.submit(rig.job(&[(1, 30 * K), (2, K)]));
    let other = rig.submit_fresh(K);
    assert_eq!((rig.replica_of(follow_up), rig.replica_of(other)), (None, Some(1 - warm)));
    rig.pass(ms(300));
    assert_eq!(rig.replica_of(follow_up), Some(warm));
}

#[test]
fn a_job_spills_when_its_warm_replica_would_be_late() {
    let mut rig = Rig::taught(2);
    let (warm, _) = rig.visit(rig.job(&[(1, 30 * K)]));
    let busy = rig.fresh_on(warm, 60 * K);
    rig.submit(busy);
    let job = Job { first_token_by: Some(rig.now + ms(1500)), ..rig.job(&[(1, 30 * K), (2, K)]) };
    let (chosen, placement) = rig.visit(job);
    assert_eq!((chosen, placement.reason), (1 - warm, Reason::Spill));
    assert!(placement.others[0].cached_tokens > 29_000 && placement.others[0].backlog > ms(1500));
}

#[test]
fn a_shared_prompt_leaves_at_most_half_of_a_burst_on_one_replica() {
    for (burst, shared) in [(6, 2 * K), (16, 30 * K), (64, 2 * K)] {
        for mut rig in [Rig::new(4), Rig::taught(4)] {
            for question in 0..burst {
                rig.submit(rig.job(&[(1, shared), (100 + question, 100)]));
            }
            rig.pass(ms(3000));
            let loads = rig.in_flight();
            assert_eq!(u64::from(loads.iter().sum::<u32>()), burst);
            assert!(loads.iter().all(|&jobs| u64::from(jobs) <= burst / 2), "{loads:?}");
            assert!(burst < 64 || loads.iter().all(|&jobs| jobs >= 8), "{loads:?}");
        }
    }
}

#[test]
fn conversations_with_one_system_prompt_spread_and_stay() {
    for (system, history) in [(K / 2, 2 * K), (K / 2, K / 2), (2 * K, K / 2)] {
        let mut rig = Rig::taught(4);
        // Long enough for the lessons' own text to be forgotten.
        rig.now += Duration::from_secs(3600);
        let mut homes = Vec::new();
        for turn in 1..=5 {
            for conversation in 0..8 {
                let job = rig.job(&[(1, system), (10 + conversation as u64, history * turn)]);
                let (replica, placement) = rig.visit(job);
                if turn == 1 {
                    homes.push(replica);
                } else {
                    assert_eq!(
                        (replica, placement.reason),
                        (homes[conversation], Reason::Prefix),
                        "{system} {history} {turn}"
                    );
                }
            }
        }
        assert!(
            (0..4).all(|replica| homes.iter().filter(|&&home| home == replica).count() <= 3),
            "{homes:?}"
        );
    }
}

#[test]
fn short_questions_about_one_document_stay_with_it() {
    let mut rig = Rig::taught(4);
    let mut ask = |question: u64| {
        let job = rig.job(&[(1, 2 * K), (10 + question, 600)]);
        rig.visit(job).0
    };
    let home = ask(0);
    assert!((1..20).all(|question| ask(question) == home));
}

#[test]
fn a_replica_that_is_full_is_tried_less_and_less() {
    let full = Finish { outcome: Outcome::Overloaded, ..Finish::default() };
    let mut rig = Rig::taught(2);
    let mut failed = 0;
    for _ in 0..500 {
        let job = rig.submit_fresh(K / 10);
        let fails = rig.replica_of(job) == Some(0);
        failed += u32::from(fails);
        rig.now += if fails { ms(1) } else { ms(13) };
        rig.finish(job, if fails { full } else { DONE });
    }
    assert!((3..=9).contains(&failed), "{failed}");
}

#[test]
fn near_ties_are_spread() {
    let mut rig = Rig::new(4);
    for replica in 0..4 {
        rig.teach(replica, ms(30 + replica as u64));
    }
    let mut counts = [0; 4];
    for _ in 0..100 {
        let job = rig.fresh(4 * K);
        counts[rig.visit(job).0] += 1;
    }
    assert!(counts.iter().all(|&count| count >= 15), "{counts:?}");
}

#[test]
fn a_free_slot_is_never_left_idle() {
    let mut rig = Rig::with(2, Limits::default(), ReplicaFacts { slots: Some(2), ..ReplicaFacts::default() });
    for _ in 0..5 {
        rig.submit(rig.job(&[(1, 20 * K)]));
    }
    assert_eq!((rig.in_flight(), rig.snapshot().queued), (vec![2, 2], 1));
}

#[test]
fn models_contexts_and_failed_attempts_narrow_the_choice() {
    let mut rig = Rig::new(0);
    for (models, context) in [(vec![1], 4000), (vec![1, 2], 4000), (vec![1], 32_000)] {
        rig.add(ReplicaFacts {
            models: models.into(),
            context_tokens: Some(context),
            ..ReplicaFacts::default()
        });
    }
    let ids = rig.replicas.clone();
    let mut place = |model, bytes, avoid: &[ReplicaId]| {
        let job = Job { model, avoid: avoid.to_vec(), ..rig.fresh(bytes) };
        rig.visit(job).0
    };
    for _ in 0..10 {
        assert_eq!([place(2, K, &[]), place(2, K, &ids), place(1, K, &ids[1..])], [1, 1, 0]);
        assert_eq!([place(1, 10 * K, &[]), place(1, 50 * K, &[])], [2, 2]);
    }
    assert_eq!(rig.offer(Job { model: 3, ..rig.job(&[]) }).unwrap_err().kind, RefusalKind::NoReplica);
}

/// Moves a stream on by `tokens`, each taking `gap`.
fn stream(rig: &mut Rig, job: JobId, events: &mut u32, tokens: u32, gap: Duration) {
    for _ in 0..tokens {
        rig.pass(gap);
        *events += 1;
        rig.scheduler.progress(rig.now, job, *events);
        rig.drain();
    }
}

fn streaming(tpot: Duration) -> (Rig, JobId) {
    let mut rig = Rig::taught(1);
    let job = Job { tpot: Some(tpot), ..rig.fresh(K) };
    let job = rig.submit(job);
    rig.pass(ms(40));
    rig.first_token(job);
    (rig, job)
}

#[test]
fn new_work_waits_until_slowed_streams_have_caught_up() {
    let ((mut rig, running), mut events) = (streaming(ms(100)), 1);
    stream(&mut rig, running, &mut events, 10, ms(10));
    let long = rig.submit_fresh(33 * K);
    stream(&mut rig, running, &mut events, 5, ms(200));
    rig.first_token(long);
    rig.finish(long, DONE);
    let next = rig.submit_fresh(K);
    stream(&mut rig, running, &mut events, 4, ms(10));
    assert_eq!(rig.replica_of(next), None);
    stream(&mut rig, running, &mut events, 6, ms(10));
    assert_eq!(rig.replica_of(next), Some(0));
}

#[test]
fn a_slow_reader_holds_nobody_back() {
    let ((mut rig, running), mut events) = (streaming(ms(100)), 1);
    stream(&mut rig, running, &mut events, 10, ms(10));
    stream(&mut rig, running, &mut events, 3, ms(900));
    let job = rig.fresh(K);
    rig.assert_dispatched(job);
}

#[test]
fn a_target_that_cannot_be_met_holds_nobody_back() {
    let (mut rig, running) = streaming(ms(1));
    stream(&mut rig, running, &mut 1, 10, ms(20));
    let job = rig.fresh(K);
    rig.assert_dispatched(job);
}

#[test]
fn a_replica_short_of_memory_gets_no_new_work() {
    let full = EngineLoad { kv_usage: Some(0.98), ..EngineLoad::default() };
    for load in [full, EngineLoad { preemptions: Some(5), ..EngineLoad::default() }] {
        let mut rig = Rig::taught(2);
        let (warm, _) = rig.visit(rig.job(&[(1, 10 * K)]));
        let calm = EngineLoad { preemptions: Some(4), ..EngineLoad::default() };
        rig.scheduler.report_load(rig.now, rig.replicas[warm], &[calm]);
        assert_eq!(rig.visit(rig.job(&[(1, 10 * K)])).0, warm);
        rig.scheduler.report_load(rig.now, rig.replicas[warm], &[load]);
        assert_eq!(rig.visit(rig.job(&[(1, 10 * K)])).0, 1 - warm);
    }
}

#[test]
fn other_peoples_load_counts_until_the_report_is_stale() {
    let mut rig = Rig::taught(2);
    let load = EngineLoad { waiting: Some(20), running: Some(50), ..EngineLoad::default() };
    rig.scheduler.report_load(rig.now, rig.replicas[0], &[load]);
    let visits = |rig: &mut Rig| {
        let jobs: Vec<_> = (0..10).map(|_| rig.fresh(K)).collect();
        jobs.into_iter().filter(|job| rig.visit(job.clone()).0 == 0).count()
    };
    assert_eq!(visits(&mut rig), 0);
    rig.pass(ms(5000));
    assert!(visits(&mut rig) >= 4);
}

#[test]
fn a_stalled_replica_is_avoided() {
    let mut rig = Rig::taught(2);
    let stuck = rig.fresh_on(0, K);
    rig.submit(stuck);
    rig.pass(ms(2000));
    for _ in 0..10 {
        let job = rig.fresh(K);
        assert_eq!(rig.visit(job).0, 1);
    }
}

#[test]
fn silent_requests_do_not_close_the_only_replica() {
    let mut rig = Rig::taught(1);
    for _ in 0..5 {
        rig.submit_fresh(100);
    }
    rig.pass(ms(2000));
    let job = rig.fresh_within(ms(500), K);
    rig.serve(job, ms(40), DONE);
    assert_eq!(rig.snapshot().replicas[0].backlog, Duration::ZERO);
}

#[test]
fn a_new_replica_warms_up_gradually() {
    let mut rig = Rig::taught(2);
    let start = |rig: &mut Rig| {
        let job = rig.submit_fresh(100);
        rig.pass(ms(11));
        rig.first_token(job);
    };
    for _ in 0..40 {
        start(&mut rig);
    }
    let new = rig.add(ReplicaFacts::default());
    for _ in 0..20 {
        start(&mut rig);
    }
    assert!(rig.snapshot().replicas[new].warming && (1..=2).contains(&rig.in_flight()[new]));
    rig.pass(ms(30_000));
    for _ in 0..20 {
        start(&mut rig);
    }
    assert!(!rig.snapshot().replicas[new].warming && rig.in_flight()[new] > 15);
}

#[test]
fn decode_is_placed_by_load_alone() {
    let mut rig = Rig::with(4, Limits { stage: Stage::Decode, ..Limits::default() }, ReplicaFacts::default());
    for _ in 0..40 {
        rig.submit(rig.job(&[(1, 50 * K)]));
    }
    assert_eq!((rig.in_flight(), rig.snapshot().index_bytes), (vec![10; 4], 0));
}

#[test]
fn memory_that_a_job_frees_is_used_before_the_next_scrape() {
    let facts = ReplicaFacts { cache_tokens: Some(10_000), ..ReplicaFacts::default() };
    let mut rig = Rig::with(1, Limits::default(), facts);
    let running = [(); 2].map(|()| rig.submit_fresh(4 * K));
    let load = EngineLoad { kv_usage: Some(0.95), ..EngineLoad::default() };
    rig.scheduler.report_load(rig.now, rig.replicas[0], &[load]);
    let next = rig.submit_fresh(K);
    assert_eq!(rig.replica_of(next), None);
    rig.finish(running[0], DONE);
    assert_eq!(rig.replica_of(next), Some(0));
}

#[test]
fn an_idle_replica_is_never_called_too_busy() {
    let mut rig = Rig::new(3);
    // Sessions that share a long system prompt, each of which ends before the next begins.
    for session in 1..12 {
        let job = rig.job(&[(0, 8 * K), (session, 2 * K)]);
        let id = rig.submit(job);
        rig.now += ms(300);
        rig.scheduler.first_token(rig.now, id);
        rig.scheduler.finish(rig.now, id, DONE);
        rig.now += ms(3000);
        rig.drain();
    }
    let reasons: Vec<_> = rig.sent.iter().map(|(_, placement)| placement.reason).collect();
    assert!(reasons.contains(&Reason::Balance) && !reasons.contains(&Reason::Spill), "{reasons:?}");
}
