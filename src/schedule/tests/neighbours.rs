//! Tenant `A` is the unusual one, and `B` must not feel it.

use super::*;

const A: u64 = 1;
const B: u64 = 2;

impl Rig {
    fn fresh_by(&mut self, tenant: u64, bytes: usize) -> Job {
        Job { tenant, ..self.fresh(bytes) }
    }

    fn image_by(&mut self, tenant: u64) -> Job {
        let mut hasher = PromptHasher::new(tenant);
        self.texts += 1;
        hasher.feed_opaque(&self.texts.to_le_bytes());
        Job { prompt: hasher.finish(), tenant, ..self.job(&[]) }
    }

    /// Whether it is dispatched at once. It ends either way.
    fn lets_in(&mut self, job: Job) -> bool {
        let Ok(id) = self.offer(job) else { return false };
        let is_placed = self.placement(id).is_some();
        self.finish(id, REJECTED);
        is_placed
    }

    fn teach_by(&mut self, tenant: u64, each: Duration) {
        for thousands in [1, 8, 2, 16, 4, 1, 12, 3] {
            let job = self.fresh_by(tenant, thousands * K);
            self.serve(job, ms(10) + each * thousands as u32, DONE);
        }
    }
}

fn capped(replicas: usize, most: u32) -> Rig {
    Rig::with(replicas, Limits { max_in_flight: Some(most), ..Limits::default() }, ReplicaFacts::default())
}

fn counted(prompt: u32) -> Finish {
    Finish { prompt_tokens: Some(prompt), ..DONE }
}

/// A's stream, with a target of 20 ms, has a token each 10 ms at rest and then each `gap` beside prefill.
fn with_slowed_stream(class_tpot: Option<Duration>, gap: Duration) -> Rig {
    let mut rig = Rig::taught(1);
    let light = rig.fresh_by(B, 100);
    rig.visit(light);
    let job = Job { tpot: Some(ms(20)), class_tpot, ..rig.fresh_by(A, K) };
    let stream = rig.submit(job);
    rig.first_token(stream);
    for events in 2..60 {
        let is_rested = events < 30;
        let prefill = Job { priority: 9, ..rig.fresh_by(A, K) };
        let prefill = (!is_rested).then(|| rig.submit(prefill));
        rig.pass(if is_rested { ms(10) } else { gap });
        rig.scheduler.progress(rig.now, stream, events);
        if let Some(prefill) = prefill {
            rig.finish(prefill, Finish::default());
        }
    }
    rig
}

#[test]
fn a_callers_own_pace_costs_only_its_own_share() {
    // Who is let in: A itself, B in a lower class, B in the same class, and B in a higher one.
    for (class_tpot, gap, expected) in [
        (None, ms(18), [false, false, true, true]),
        (None, ms(60), [false, false, false, true]),
        (Some(ms(20)), ms(18), [false, false, false, true]),
    ] {
        let admitted = [(A, 0), (B, -1), (B, 0), (B, 1)].map(|(tenant, priority)| {
            let mut rig = with_slowed_stream(class_tpot, gap);
            let job = Job { priority, ..rig.fresh_by(tenant, 100) };
            rig.lets_in(job)
        });
        assert_eq!(admitted, expected, "{class_tpot:?} {gap:?}");
    }
}

#[test]
fn long_answers_leave_slots_to_an_active_tenant_and_take_them_all_when_it_has_gone() {
    let mut rig = capped(2, 8);
    let job = rig.fresh_by(B, 100);
    rig.visit(job);
    for _ in 0..40 {
        let job = rig.fresh_by(A, 100);
        rig.submit(job);
    }
    assert_eq!(rig.in_flight().iter().sum::<u32>(), 13);
    let job = rig.fresh_by(B, 100);
    assert!(rig.lets_in(job));

    rig.pass(ms(59_000));
    for _ in 0..10 {
        let job = rig.fresh_by(A, 100);
        rig.submit(job);
    }
    rig.pass(ms(2000));
    assert_eq!(rig.in_flight(), [8, 8]);
}

#[test]
fn long_prompts_leave_a_replica_to_an_active_tenant() {
    let mut rig = Rig::taught(4);
    rig.pass(ms(70_000));
    let job = rig.fresh_by(B, K);
    rig.visit(job);
    for _ in 0..12 {
        let job = rig.fresh_by(A, 60 * K);
        rig.submit(job);
    }
    assert_eq!(rig.in_flight(), [0, 1, 1, 1]);
    let job = Job { tenant: B, ..rig.fresh_within(ms(100), K) };
    assert!(rig.lets_in(job));
    let short = rig.fresh_by(A, K);
    assert!(rig.lets_in(short), "what does no harm may still use it");
}

#[test]
fn the_cap_counts_sequences_and_a_large_job_is_not_starved_by_small_ones() {
    let mut rig = capped(1, 8);
    let small: Vec<_> = (0..6).map(|_| rig.submit_fresh(100)).collect();
    let job = Job { sequences: 4, ..rig.fresh(100) };
    let large = rig.submit(job);
    let later = rig.submit_fresh(100);
    rig.finish(small[0], DONE);
    assert!(rig.placement(large).is_none() && rig.placement(later).is_none());
    rig.finish(small[1], DONE);
    assert!(rig.placement(large).is_some() && rig.placement(later).is_none());
}

#[test]
fn jobs_with_more_sequences_than_the_cap_run_one_at_a_time_and_shut_nobody_else_out() {
    let mut rig = capped(1, 16);
    let jobs = [(); 8].map(|()| {
        let job = Job { sequences: 64, ..rig.fresh_by(A, 100) };
        rig.submit(job)
    });
    assert_eq!(rig.in_flight(), [1]);
    let (own, others) = (rig.fresh_by(A, 100), rig.fresh_by(B, 100));
    assert_eq!([rig.lets_in(own), rig.lets_in(others)], [false, true]);
    rig.finish(jobs[0], DONE);
    assert!(rig.placement(jobs[1]).is_some() && rig.in_flight() == [1]);
}

#[test]
fn shares_are_of_the_tokens_that_the_engine_counts() {
    let (mut rig, mut running) = Rig::single_file(Limits::default());
    let mut tokens_of = BTreeMap::new();
    for _ in 0..300 {
        let (image, text) = (rig.image_by(A), rig.fresh_by(B, 2 * K));
        tokens_of.insert(rig.submit(image), 10_000);
        tokens_of.insert(rig.submit(text), 2000);
    }
    let mut served = BTreeMap::<u32, u32>::new();
    for _ in 0..240 {
        rig.finish(running, counted(tokens_of.get(&running).copied().unwrap_or(1000)));
        running = rig.sent.last().unwrap().0;
        *served.entry(tokens_of[&running]).or_default() += tokens_of[&running];
    }
    assert!(served[&10_000].abs_diff(served[&2000]) <= 20_000, "{served:?}");
}

#[test]
fn tokens_are_learned_for_each_tenant_and_model() {
    let mut rig = Rig::new(1);
    for _ in 0..20 {
        let (dense, usual, image) = (rig.fresh_by(A, K), rig.fresh_by(B, K), rig.image_by(A));
        let other_model = Job { model: 7, ..rig.fresh_by(A, K) };
        for (job, tokens) in [(dense, 4000), (usual, 1000), (image, 10_000), (other_model, 2000)] {
            rig.serve(job, ms(40), counted(tokens));
        }
    }
    let other_model = Job { model: 7, ..rig.fresh_by(A, K) };
    let jobs = [rig.fresh_by(A, K), rig.fresh_by(B, K), rig.image_by(A), other_model];
    for (job, tokens) in jobs.into_iter().zip([4000, 1000, 10_000, 2000]) {
        let estimate = rig.visit(job).1.prompt_tokens;
        assert!(estimate.abs_diff(tokens) < tokens / 20, "{estimate} for {tokens}");
    }
}

#[test]
fn slow_images_teach_nothing_of_text_even_within_one_tenant() {
    for is_taught in [false, true] {
        let mut rig = if is_taught { Rig::taught(1) } else { Rig::new(1) };
        for _ in 0..12 {
            let job = rig.image_by(0);
            rig.serve(job, ms(1500), counted(300));
        }
        let job = rig.fresh_within(ms(100), 100);
        assert!(rig.lets_in(job));
    }
}

#[test]
fn slow_requests_of_no_known_kind_get_only_their_own_tenant_refused() {
    for is_known in [false, true] {
        let mut rig = Rig::new(1);
        if is_known {
            rig.teach_by(B, ms(30));
        }
        for _ in 0..60 {
            let job = rig.fresh_by(A, K);
            rig.serve(job, ms(1500), DONE);
        }
        let admitted = [A, B].map(|tenant| {
            let job = Job { tenant, ..rig.fresh_within(ms(200), K) };
            rig.lets_in(job)
        });
        assert_eq!(admitted, [false, true], "{is_known}");
    }
}

#[test]
fn a_flood_of_surprises_moves_a_replicas_speed_by_no_more_than_its_share() {
    let mut rig = Rig::new(1);
    for _ in 0..3 {
        rig.teach_by(B, ms(30));
    }
    for _ in 0..200 {
        let job = rig.fresh_by(A, K);
        rig.serve(job, ms(250), DONE);
    }
    let job = rig.fresh_by(B, K);
    let predicted = rig.visit(job).1.chosen.prefill;
    assert!(predicted < ms((40 + 250) / 2), "{predicted:?}");

    // A replica that has really slowed down surprises both.
    for _ in 0..40 {
        for tenant in [A, B] {
            let job = rig.fresh_by(tenant, K);
            rig.serve(job, ms(250), DONE);
        }
    }
    let job = rig.fresh_by(B, K);
    assert!(rig.visit(job).1.chosen.prefill > ms(200));
}

#[test]
fn prompts_that_skip_the_cache_do_not_make_it_seem_small() {
    for is_stated in [true, false] {
        let mut rig = Rig::with(
            1,
            Limits::default(),
            ReplicaFacts { cache_tokens: Some(1_000_000), ..ReplicaFacts::default() },
        );
        let turn = |rig: &mut Rig, tenant: u64, text: u64, thousands: u32, cached: u32| {
            let mut job = Job { tenant, ..rig.job(&[(100 * tenant + text, thousands as usize * K)]) };
            if tenant == A && is_stated {
                job.prompt.skip_cache();
            }
            let finish = Finish { cached_tokens: Some(1000 * cached), ..counted(1000 * thousands) };
            rig.serve(job, ms(10) + ms(30) * (thousands - cached), finish).chosen.cached_tokens
        };
        for thousands in [4, 5, 6] {
            turn(&mut rig, B, 0, thousands, if thousands == 4 { 0 } else { thousands - 1 });
        }
        for round in 0..100 {
            turn(&mut rig, A, round % 4, 8, 0);
        }
        assert!(turn(&mut rig, B, 0, 7, 6) > 5000, "{is_stated}");
    }
}

#[test]
fn a_burst_stops_at_its_share_and_takes_no_slot_that_a_light_tenant_waits_for() {
    let mut rig = capped(2, 16);
    let submit = |rig: &mut Rig, tenant: u64, count: usize| -> Vec<_> {
        let each = |_| {
            let job = rig.fresh_by(tenant, 100);
            let id = rig.submit(job);
            rig.pass(ms(1));
            id
        };
        (0..count).map(each).collect()
    };
    let running = |rig: &Rig, jobs: &[JobId]| jobs.iter().filter(|id| rig.placement(**id).is_some()).count();
    let mut light = submit(&mut rig, B, 8);
    let burst = submit(&mut rig, A, 100);
    assert!(running(&rig, &burst) <= 16, "{}", running(&rig, &burst));

    light.extend(submit(&mut rig, B, 12));
    for id in &light[..8] {
        rig.finish(*id, DONE);
    }
    assert!(running(&rig, &burst) <= 16 && running(&rig, &light) == 20);
}

#[test]
fn a_tenants_first_images_leave_a_replica_to_an_active_tenant() {
    let mut rig = Rig::taught(2);
    rig.pass(ms(70_000));
    let job = rig.fresh_by(B, K);
    rig.visit(job);
    for _ in 0..6 {
        let job = rig.image_by(A);
        rig.submit(job);
    }
    assert_eq!(rig.in_flight()[0], 0);
}

#[test]
fn no_slot_is_kept_from_a_class_for_a_lower_one() {
    let in_flight = [false, true].map(|has_lower_class| {
        let mut rig = capped(1, 8);
        for (tenant, priority, count) in [(3, 1, 1), (4, 0, 1), (4, 0, 1), (5, 0, 6), (B, 1, 1)] {
            let jobs: Vec<_> = (0..count).filter(|_| has_lower_class || priority == 1).collect();
            let jobs = jobs.iter().map(|_| Job { priority, ..rig.fresh_by(tenant, 100) }).collect::<Vec<_>>();
            let ids: Vec<_> = jobs.into_iter().map(|job| rig.submit(job)).collect();
            ids.into_iter().for_each(|id| rig.finish(id, DONE));
        }
        for _ in 0..10 {
            let job = Job { priority: 1, ..rig.fresh_by(B, 100) };
            rig.submit(job);
        }
        for _ in 0..10 * usize::from(has_lower_class) {
            let job = rig.fresh_by(5, 100);
            rig.submit(job);
        }
        rig.pass(ms(1000));
        (rig.in_flight()[0], rig.scheduler.workers[0].kept.slots)
    });
    assert_eq!(in_flight[0], in_flight[1]);
}

#[test]
fn a_deadline_of_zero_is_hopeless() {
    let mut rig = Rig::taught(1);
    let job = rig.fresh_within(ms(0), K);
    assert!(rig.offer(job).unwrap_err().hopeless);
}
