use super::*;

#[test]
fn priority_is_strict() {
    let (mut rig, _) = Rig::single_file(Limits::default());
    let low = rig.submit_fresh(K);
    rig.pass(ms(30_000));
    let job = Job { priority: 1, ..rig.fresh(50 * K) };
    let high = [rig.submit(job.clone()), rig.submit(job)];
    assert_eq!(rig.turn_over(3), [high[0], high[1], low]);
}

#[test]
fn cheap_work_goes_first_but_not_for_ever() {
    let (mut rig, _) = Rig::single_file(Limits::default());
    let costly = rig.submit_fresh(20 * K);
    let early = rig.submit_fresh(K);
    rig.pass(ms(10_000));
    let late = rig.submit_fresh(K);
    assert_eq!(rig.turn_over(3), [early, costly, late]);
}

/// How many of the next 60 dispatches go to the first of two tenants.
fn first_tenants_turns(tenants: [(f32, usize); 2]) -> usize {
    let (mut rig, _) = Rig::single_file(Limits::default());
    let mut owners = BTreeMap::new();
    for (tenant, (weight, bytes)) in (1..).zip(tenants) {
        for _ in 0..60 {
            let job = Job { tenant, weight, ..rig.fresh(bytes) };
            owners.insert(rig.submit(job), tenant);
        }
    }
    rig.turn_over(60).iter().filter(|job| owners[job] == 1).count()
}

#[test]
fn tenants_share_by_weight() {
    assert!((39..=41).contains(&first_tenants_turns([(2.0, K), (1.0, K)])));
    assert!((29..=31).contains(&first_tenants_turns([(f32::NAN, K), (-3.0, K)])));
}

#[test]
fn tenants_share_by_work_and_not_by_requests() {
    assert!((48..=51).contains(&first_tenants_turns([(1.0, K), (1.0, 5 * K)])));
}

#[test]
fn idleness_earns_no_credit() {
    let (mut rig, _) = Rig::single_file(Limits::default());
    let submit = |rig: &mut Rig, tenant| {
        let job = Job { tenant, ..rig.fresh(K) };
        rig.submit(job)
    };
    for _ in 0..40 {
        submit(&mut rig, 1);
    }
    rig.turn_over(20);
    let newcomers: Vec<_> = (0..20).map(|_| submit(&mut rig, 2)).collect();
    let turns = rig.turn_over(10).iter().filter(|job| newcomers.contains(job)).count();
    assert!((5..=6).contains(&turns), "{turns}");
}

#[test]
fn one_tenant_cannot_fill_the_queue_against_another() {
    let (mut rig, _) = Rig::single_file(Limits { max_queue: 10, ..Limits::default() });
    let mut admitted = |tenant, priority| {
        let job = Job { tenant, priority, ..rig.fresh(K) };
        (0..20).filter(|_| rig.offer(job.clone()).is_ok()).count()
    };
    assert_eq!([admitted(1, 0), admitted(2, 0), admitted(1, 0), admitted(3, -1)], [10, 5, 0, 0]);
    assert_eq!(admitted(3, 1), 10);
    assert_eq!((rig.snapshot().queued, rig.refused.len()), (10, 15));
    assert!(rig.refused.values().all(|refusal| refusal.kind == RefusalKind::QueueFull));
}

#[test]
fn a_saturated_model_does_not_block_another() {
    let mut rig = Rig::new(0);
    for model in [1, 2] {
        rig.add(ReplicaFacts { models: vec![model].into(), slots: Some(1), ..ReplicaFacts::default() });
    }
    let job = rig.fresh(K);
    for _ in 0..500 {
        rig.submit(Job { model: 1, ..job.clone() });
    }
    let others = [(); 2].map(|()| rig.submit(Job { model: 2, ..job.clone() }));
    assert_eq!(rig.turn_over(1), others[1..]);
}

/// Four busy replicas, of which the first has room in 910 ms, and a tenant whose short prompt was just refused.
fn refusing_short_prompts(tenant: u64) -> Rig {
    let mut rig = Rig::taught(4);
    for replica in 0..4 {
        let job = rig.fresh_on(replica, if replica == 0 { 30 * K } else { 60 * K });
        rig.submit(job);
    }
    let short = Job { tenant, ..rig.fresh_within(ms(300), K) };
    assert!(rig.offer(short).is_err());
    rig
}

#[test]
fn a_long_prompt_leaves_no_replica_to_another_tenant_or_a_lower_class() {
    for (tenant, priority) in [(7, 0), (3, -1)] {
        let mut rig = refusing_short_prompts(3);
        let long = Job { tenant: 3, ..rig.fresh(50 * K) };
        let long = rig.submit(long);
        for _ in 0..8 {
            let job = Job { tenant, priority, ..rig.fresh(20 * K) };
            rig.submit(job);
        }
        rig.pass(ms(910));
        assert_eq!(rig.replica_of(long), Some(0));
    }
}

#[test]
fn the_last_free_replica_is_kept_from_a_long_prompt_while_short_ones_are_refused() {
    let mut rig = refusing_short_prompts(0);
    rig.pass(ms(910));
    rig.first_token(rig.sent[rig.sent.len() - 4].0);

    let long = rig.submit_fresh(50 * K);
    assert_eq!(rig.replica_of(long), None);
    let another_tenants = Job { tenant: 7, ..rig.fresh(50 * K) };
    assert_eq!(rig.visit(another_tenants).0, 0);
    rig.pass(ms(1000));
    assert!(rig.replica_of(long).is_some());
}

#[test]
fn room_that_appears_by_time_alone_goes_to_a_waiter_before_a_newcomer() {
    let mut rig = Rig::new(1);
    rig.submit_fresh(K);
    let load = EngineLoad { kv_usage: Some(0.99), ..EngineLoad::default() };
    rig.scheduler.report_load(rig.now, rig.replicas[0], &[load]);
    rig.pass(duration(tuning::REPORT_LIFE) - ms(10));
    let job = Job { priority: 1, ..rig.fresh(K) };
    let waiter = rig.submit(job);
    rig.pass(ms(20));
    assert_eq!(rig.replica_of(waiter), None);
    let newcomer = rig.submit_fresh(K);
    assert_eq!([rig.sent[1].0, rig.sent[2].0], [waiter, newcomer]);
}
