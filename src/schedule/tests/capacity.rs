//! What is learned of an engine's limits, whatever it says of them.

use super::*;

fn fleet(replicas: usize, cache_tokens: u64) -> Rig {
    Rig::with(
        replicas,
        Limits::default(),
        ReplicaFacts { cache_tokens: Some(cache_tokens), ..Default::default() },
    )
}

/// Plays growing conversations in turn on engines that lose nothing, and whose timing shows nothing.
/// Returns how many turns left home.
fn strays(rig: &mut Rig, chats: u64, mut count: impl FnMut(usize, u32) -> (u8, Option<u32>)) -> usize {
    let (mut homes, mut strays) = (BTreeMap::new(), 0);
    for turn in 0..12 {
        for chat in 0..chats {
            let tokens = 2000 + 100 * turn as u32;
            let (route, cached_tokens) = count(turn, if turn == 0 { 0 } else { tokens - 100 });
            let job = Job { route, ..rig.job(&[(chat, 4 * tokens as usize)]) };
            let finish = Finish { prompt_tokens: Some(tokens), cached_tokens, ..DONE };
            let replica = rig.serve(job, ms(20), finish).chosen.replica;
            strays += usize::from(homes.insert(chat, replica).is_some_and(|home| home != replica));
        }
    }
    strays
}

#[test]
fn conversations_go_home_whatever_the_engine_counts() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut noisy = random.fork();
    type Count<'a> = &'a mut dyn FnMut(usize, u32) -> (u8, Option<u32>);
    let habits: [(&str, Count); 7] = [
        ("absent", &mut |_, _| (0, None)),
        ("always zero", &mut |_, _| (0, Some(0))),
        ("always 16", &mut |_, _| (0, Some(16))),
        ("always 2,000", &mut |_, _| (0, Some(2000))),
        ("zero on one route", &mut |turn, real| if turn < 3 { (0, Some(real)) } else { (1, Some(0)) }),
        ("random", &mut |_, real| (0, Some(random.u32(..=real)))),
        ("a third skip the cache", &mut |_, real| (0, Some(if noisy.u8(..3) == 0 { 0 } else { real }))),
    ];
    for (name, count) in habits {
        // Random counts look like evictions until enough of them have come.
        let allowed = if name == "random" { 4 } else { 0 };
        assert!(strays(&mut fleet(4, 1_000_000), 24, count) <= allowed, "{name}");
    }
}

#[test]
fn a_cache_that_is_larger_than_reported_keeps_its_conversations() {
    for reports in [true, false] {
        let mut rig = fleet(2, 10_000);
        assert_eq!(strays(&mut rig, 24, |_, real| (0, reports.then_some(real))), 0);
        assert!(rig.held.is_empty());
        assert!(!reports || rig.snapshot().replicas[0].capacity_tokens.unwrap() > 30_000);
    }
}

#[test]
fn a_missing_count_is_a_miss_once_counts_have_come() {
    let mut rig = fleet(1, 1_000_000);
    let mut serve = |chat, tokens: u32, cached_tokens| {
        let job = rig.job(&[(chat, 4 * tokens as usize)]);
        rig.serve(job, ms(20), Finish { prompt_tokens: Some(tokens), cached_tokens, ..DONE })
    };
    for (tokens, cached) in [(2000, None), (2100, Some(2000)), (2200, Some(2100)), (2300, Some(2200))] {
        serve(0, tokens, cached);
    }
    let promised: Vec<_> =
        (0..40).map(|turn| serve(1 + turn % 10, 2000, None).chosen.cached_tokens).collect();
    assert_eq!((promised[10], promised[39]), (2000, 0));
    assert!(rig.snapshot().replicas[0].hit_rate.unwrap() < 0.1);
}

#[test]
fn a_slower_tier_is_priced() {
    let mut rig = fleet(1, 100_000);
    for _ in 0..3 {
        rig.teach(0, ms(30));
    }
    let mut predicted = Duration::ZERO;
    for turn in 0..24 {
        let tokens = 64_000 + 10 * turn;
        let (time, cached) = if turn < 4 { (ms(1930), 0) } else { (ms(110), tokens - 40) };
        let job = rig.job(&[(u64::from(turn % 4), 4 * tokens as usize)]);
        let finish = Finish { prompt_tokens: Some(tokens), cached_tokens: Some(cached), ..DONE };
        predicted = rig.serve(job, time, finish).chosen.prefill;
    }
    assert!((ms(90)..ms(130)).contains(&predicted), "{predicted:?}");
    let short = rig.fresh(K);
    assert!(rig.visit(short).1.chosen.prefill < ms(50));
}

/// Plays an engine that runs `cap` streams at once and queues the rest unseen, under more work than that.
fn run_capped(rig: &mut Rig, cap: usize, running: &mut Vec<JobId>, started: &mut usize, rounds: usize) {
    for _ in 0..rounds {
        while rig.snapshot().queued + rig.in_flight()[0] as usize <= 8 {
            rig.submit_fresh(K / 10);
        }
        while running.len() < cap && *started < rig.sent.len() {
            rig.pass(ms(13));
            running.push(rig.sent[*started].0);
            rig.first_token(rig.sent[*started].0);
            *started += 1;
        }
        rig.pass(ms(500));
        rig.finish(running.remove(0), DONE);
    }
}

#[test]
fn an_engines_own_cap_on_sequences_is_learned_and_unlearned() {
    let mut rig = Rig::taught(1);
    let (mut running, mut started) = (Vec::new(), rig.sent.len());
    run_capped(&mut rig, 2, &mut running, &mut started, 16);
    assert_eq!((rig.snapshot().replicas[0].sequence_cap, rig.in_flight()), (Some(2), vec![2]));

    let urgent = Job { priority: 1, ..rig.fresh(K / 10) };
    let urgent = rig.submit(urgent);
    run_capped(&mut rig, 2, &mut running, &mut started, 1);
    assert_eq!(rig.replica_of(urgent), Some(0));

    run_capped(&mut rig, 100, &mut running, &mut started, 40);
    assert_eq!((rig.snapshot().replicas[0].sequence_cap, rig.snapshot().queued), (None, 0));
}

#[test]
fn an_engine_that_runs_one_request_at_a_time_and_reports_nothing_leaves_the_order_to_the_gateway() {
    let mut rig = Rig::new(1);
    let (mut running, mut started) = (Vec::new(), 0);
    run_capped(&mut rig, 1, &mut running, &mut started, 20);
    assert_eq!(rig.snapshot().replicas[0].sequence_cap, Some(1));
    assert!(rig.in_flight()[0] <= 2 && rig.snapshot().queued >= 6);

    let urgent = Job { priority: 1, ..rig.fresh(K / 10) };
    let urgent = rig.submit(urgent);
    run_capped(&mut rig, 1, &mut running, &mut started, 2);
    assert_eq!(rig.replica_of(urgent), Some(0));
}

#[test]
fn a_cap_on_sequences_shows_in_scrapes_before_any_stream_has_ended() {
    let mut rig = Rig::taught(1);
    let jobs: Vec<_> = (0..6).map(|_| rig.submit_fresh(100)).collect();
    rig.pass(ms(100));
    for job in &jobs[..4] {
        rig.first_token(*job);
    }
    for _ in 0..3 {
        rig.pass(ms(1000));
        let load = EngineLoad { running: Some(4), waiting: Some(2), kv_usage: Some(0.1), preemptions: None };
        rig.scheduler.report_load(rig.now, rig.replicas[0], &[load]);
    }
    assert_eq!(rig.snapshot().replicas[0].sequence_cap, Some(4));
}

#[test]
fn a_cap_on_sequences_shows_in_scrapes_of_calls_that_are_not_streamed() {
    let mut rig = Rig::taught(1);
    for _ in 0..10 {
        let job = Job { streamed: false, ..rig.fresh(100) };
        rig.submit(job);
    }
    for _ in 0..4 {
        rig.pass(ms(1000));
        let load = EngineLoad { running: Some(4), waiting: Some(6), kv_usage: Some(0.1), preemptions: None };
        rig.scheduler.report_load(rig.now, rig.replicas[0], &[load]);
    }
    assert_eq!(rig.snapshot().replicas[0].sequence_cap, Some(4));
}

#[test]
fn one_replicas_misses_speak_only_for_those_like_it() {
    let mut rig = Rig::new(0);
    for model in [1, 2, 1] {
        rig.add(ReplicaFacts { models: vec![model].into(), ..ReplicaFacts::default() });
    }
    for turn in 0..40_u32 {
        let (chat, tokens) = if turn < 4 { (0, 2000 + 100 * turn) } else { (1 + turn % 10, 2000) };
        let job = Job { only: Some(rig.replicas[0]), ..rig.job(&[(chat.into(), 4 * tokens as usize)]) };
        let cached_tokens = Some(if (1..4).contains(&turn) { tokens - 100 } else { 0 });
        rig.serve(job, ms(20), Finish { prompt_tokens: Some(tokens), cached_tokens, ..DONE });
    }
    let capacities: Vec<_> = rig.snapshot().replicas.iter().map(|replica| replica.capacity_tokens).collect();
    assert!(matches!(capacities[..], [Some(..25_000), None, Some(..25_000)]), "{capacities:?}");
}

#[test]
fn a_wait_for_memory_is_no_cap_on_short_requests() {
    for facts in
        [ReplicaFacts::default(), ReplicaFacts { cache_tokens: Some(250), ..ReplicaFacts::default() }]
    {
        let mut rig = Rig::with(1, Limits::default(), facts);
        rig.teach(0, ms(30));
        let (mut running, mut started) = (Vec::new(), rig.sent.len());
        run_capped(&mut rig, 2, &mut running, &mut started, 16);
        for job in
            rig.scheduler.waiters.keys().chain(rig.scheduler.running.keys()).copied().collect::<Vec<_>>()
        {
            rig.finish(job, Finish::default());
        }
        for _ in 0..20 {
            let job = rig.submit_fresh(20);
            rig.pass(ms(11));
            rig.first_token(job);
        }
        assert_eq!(rig.in_flight(), [20]);
    }
}
