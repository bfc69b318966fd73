//! Random interleavings of every call.

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

pub fn config(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn every_job_ends_once_and_every_bound_holds(seed: u64) {
        let mut run = Run::new(seed);
        for _ in 0..400 {
            run.act();
            run.check();
        }
        // Every waiter has an end of its own, with no help from outside.
        while let Some(wake) = run.rig.scheduler.next_wake() {
            run.rig.pass(wake - run.rig.now);
            run.check();
        }
        prop_assert!(run.waiting.is_empty());
        for job in std::mem::take(&mut run.running).into_keys() {
            run.rig.finish(job, DONE);
        }
        run.rig.assert_clear();
    }
}

/// The scheduler, and an independent account of what it has been told and has said.
struct Run {
    rig: Rig,
    random: Rng,
    limits: Limits,
    waiting: BTreeMap<JobId, Job>,
    running: BTreeMap<JobId, ReplicaId>,
    /// The replicas that each tenant's text, which is its scope's alone, has been sent to.
    seen: BTreeSet<(u64, ReplicaId)>,
    available: BTreeSet<ReplicaId>,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let limits = Limits {
            max_queue: random.usize(..12),
            max_queue_bytes: random.u64(..8000),
            max_in_flight: random.bool().then(|| random.u32(1..4)),
            index_bytes: random.u64(..40_000),
            stage: [Stage::Mixed, Stage::Mixed, Stage::Prefill, Stage::Decode][random.usize(..4)],
            ..Limits::default()
        };
        let rig = Rig::with(2, limits.clone(), ReplicaFacts::default());
        let available = rig.replicas.iter().copied().collect();
        Self {
            rig,
            random,
            limits,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            seen: BTreeSet::new(),
            available,
        }
    }

    fn act(&mut self) {
        let (now, replica) = (self.rig.now, self.rig.replicas[self.random.usize(..self.rig.replicas.len())]);
        let jobs: Vec<_> = self.waiting.keys().chain(self.running.keys()).copied().collect();
        let job = self.random.choice(jobs).unwrap_or(JobId(u64::MAX));
        let (scheduler, random) = (&mut self.rig.scheduler, &mut self.random);
        match random.u32(..100) {
            0..32 => self.submit(replica),
            32..44 => scheduler.first_token(now, job),
            44..54 => scheduler.progress(now, job, wild(random).unwrap_or(0)),
            54..76 => {
                let finish = Finish {
                    outcome: [
                        Outcome::Completed,
                        Outcome::Completed,
                        Outcome::Interrupted,
                        Outcome::Rejected,
                        Outcome::Overloaded,
                    ][random.usize(..5)],
                    prompt_tokens: wild(random),
                    cached_tokens: wild(random),
                    output_tokens: wild(random),
                    events: wild(random).unwrap_or(0),
                };
                scheduler.finish(now, job, finish);
                self.waiting.remove(&job);
                self.running.remove(&job);
            }
            // A late timer, so that every decision is checked at the time that it was made.
            76..92 => self.rig.now += ms(random.u64(..30).pow(2)),
            92 => scheduler.set_shunned(now, replica, Shunned { all: random.bool(), kinds: Vec::new() }),
            93 => scheduler.expect_replicas(now, random.bool().then(|| now + ms(random.u64(..3000)))),
            94 => {
                let kv_usage = random.choice([0.5, 0.99, f32::NAN, -1.0]);
                let preemptions = wild(random).map(u64::from);
                let load = EngineLoad { waiting: wild(random), running: wild(random), kv_usage, preemptions };
                scheduler.report_load(now, replica, &[load]);
            }
            95 => scheduler.restarted(now, replica),
            96 => {
                let (slots, context_tokens) = (wild(random), wild(random));
                let cache_tokens = wild(random).map(u64::from);
                let at =
                    self.rig.add(ReplicaFacts { slots, context_tokens, cache_tokens, ..Default::default() });
                self.available.insert(self.rig.replicas[at]);
            }
            97 => {
                scheduler.remove_replica(now, replica);
                self.available.remove(&replica);
            }
            98 if !self.running.values().any(|&id| id == replica) => {
                let facts =
                    ReplicaFacts { ranks: random.u32(..4), cache_tokens: Some(4000), ..Default::default() };
                scheduler.update_replica(now, replica, facts);
            }
            _ if scheduler.workers.iter().any(|worker| worker.replica == replica) => {
                let available = !self.available.remove(&replica) && self.available.insert(replica);
                scheduler.set_available(now, replica, available);
            }
            _ => {}
        }
        self.rig.drain();
    }

    fn submit(&mut self, replica: ReplicaId) {
        let (now, random) = (self.rig.now, &mut self.random);
        let tenant = random.u64(..20);
        let job = Job {
            prompt: prompt_in(tenant, &[(1, random.usize(..K)), (random.u64(..3), random.usize(..4 * K))]),
            tenant,
            weight: random.f32() * 4.0 - 1.0,
            priority: random.i32(0..2),
            arrived: now,
            first_token_by: random.bool().then(|| now + ms(random.u64(..3000))),
            give_up_at: random.bool().then(|| now + ms(random.u64(..3000))),
            tpot: random.bool().then(|| ms(random.u64(..200))),
            class_tpot: random.bool().then(|| ms(100)),
            sequences: if random.u8(..8) == 0 { wild(random).unwrap_or(2) } else { 1 },
            streamed: random.bool(),
            max_output: wild(random),
            body_bytes: random.u64(..1000),
            only: (random.u8(..8) == 0).then_some(replica),
            ..Job::default()
        };
        match self.rig.offer(job.clone()) {
            Ok(id) => assert!(self.waiting.insert(id, job).is_none()),
            Err(refusal) => check_refusal(&job, &refusal),
        }
    }

    fn check(&mut self) {
        for (id, refusal) in std::mem::take(&mut self.rig.refused) {
            check_refusal(&self.waiting.remove(&id).expect("refused twice, or after its end"), &refusal);
        }
        for (id, placement) in std::mem::take(&mut self.rig.sent) {
            let job = self.waiting.remove(&id).expect("dispatched twice, or after its end");
            let replica = placement.chosen.replica;
            assert!(self.available.contains(&replica) && job.only.is_none_or(|only| only == replica));
            assert!(job.first_token_by.into_iter().chain(job.give_up_at).all(|by| self.rig.now < by));
            let unseen = self.seen.insert((job.tenant, replica));
            assert!(!unseen || placement.chosen.cached_tokens == 0, "a prefix matched across scopes");
            self.running.insert(id, replica);
        }
        let snapshot = self.rig.snapshot();
        assert_eq!(snapshot.queued, self.waiting.len());
        assert_eq!(snapshot.queued_bytes, self.waiting.values().map(|job| job.body_bytes).sum::<u64>());
        assert!(
            snapshot.queued <= self.limits.max_queue && snapshot.queued_bytes <= self.limits.max_queue_bytes
        );
        assert!(snapshot.index_bytes <= self.limits.index_bytes);
        for replica in snapshot.replicas {
            assert_eq!(
                replica.in_flight as usize,
                self.running.values().filter(|&&id| id == replica.id).count()
            );
            assert!(self.limits.max_in_flight.is_none_or(|cap| replica.in_flight <= cap));
            assert!(replica.prefill_tokens_per_second.is_none_or(f64::is_finite));
        }
    }
}

fn check_refusal(job: &Job, refusal: &Refusal) {
    assert!(refusal.kind != RefusalKind::DeadlineUnreachable || job.first_token_by.is_some());
    assert!(refusal.retry_after > Duration::ZERO);
}

/// A count that may be missing, sensible or absurd.
fn wild(random: &mut Rng) -> Option<u32> {
    [None, None, Some(0), Some(random.u32(..20)), Some(random.u32(..5000)), Some(u32::MAX)][random.usize(..6)]
}
