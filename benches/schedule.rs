//! What the scheduler costs: `cargo bench --bench schedule`.

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::{Duration, Instant};

use hopwise::schedule::{
    Decision, Finish, Job, JobId, Limits, Prompt, PromptHasher, ReplicaFacts, Scheduler,
};

const ROUNDS: usize = 20_000;

fn main() {
    for piece in [48 << 10, 16] {
        println!("{:<66}{:>6.1} GB/s", format!("hash 48 KB, fed {piece} bytes at a time"), hashing(piece));
    }
    println!("\nOne request, from submit to finish{:>38}{:>11}", "mean", "p99");
    let light = Case { replicas: 4, waiters: 0, tenants: 10, bytes: 1 << 10 };
    let heavy = Case { replicas: 256, waiters: 10_000, tenants: 10, bytes: 48 << 10 };
    let cases = [
        light,
        Case { bytes: 48 << 10, ..light },
        Case { tenants: 10_000, ..light },
        Case { waiters: 0, ..heavy },
        heavy,
        Case { tenants: 10_000, ..heavy },
    ];
    for case in cases {
        let mut times = case.run();
        times.sort();
        let Case { replicas, waiters, tenants, bytes } = case;
        let name =
            format!("{replicas} replicas, {waiters} waiters, {tenants} tenants, {} KB prompt", bytes >> 10);
        let mean = times.iter().sum::<Duration>() / times.len() as u32;
        let [mean, p99] = [mean, times[times.len() * 99 / 100]].map(|time| time.as_secs_f64() * 1e6);
        println!("{name:<63}{mean:>6.1} µs{p99:>8.1} µs");
    }
}

fn hashing(piece: usize) -> f64 {
    let text: Vec<u8> = (0..48 << 10).map(|_| fastrand::u8(..)).collect();
    let start = Instant::now();
    for scope in 0..ROUNDS as u64 {
        let mut hasher = PromptHasher::new(scope);
        for piece in black_box(&text).chunks(black_box(piece)) {
            hasher.feed(piece);
        }
        black_box(hasher.finish());
    }
    (ROUNDS * text.len()) as f64 / start.elapsed().as_secs_f64() / 1e9
}

#[derive(Clone, Copy)]
struct Case {
    replicas: usize,
    waiters: usize,
    tenants: u64,
    bytes: usize,
}

impl Case {
    /// In each round one job arrives, one leaves the queue and one ends. Returns the rounds' times.
    fn run(self) -> Vec<Duration> {
        let limits = Limits { max_queue: usize::MAX, max_in_flight: Some(4), ..Limits::default() };
        let (mut scheduler, mut now) = (Scheduler::new(limits), Duration::ZERO);
        for identity in 0..self.replicas as u64 {
            let facts = ReplicaFacts { identity, cache_tokens: Some(1_000_000), ..ReplicaFacts::default() };
            let id = scheduler.add_replica(now, facts);
            scheduler.set_available(now, id, true);
        }
        // The jobs in the system: half of the slots when nothing waits, otherwise all and the waiters.
        let resident = if self.waiters == 0 { 2 * self.replicas } else { 4 * self.replicas + self.waiters };
        let (mut running, mut times) = (VecDeque::new(), Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..resident + 2 * ROUNDS {
            now += Duration::from_millis(1);
            let job = Job {
                prompt: self.prompt(&mut random),
                tenant: random.u64(..self.tenants),
                arrived: now,
                first_token_by: Some(now + Duration::from_secs(3600)),
                tpot: Some(Duration::from_millis(100)),
                streamed: true,
                ..Job::default()
            };
            let start = Instant::now();
            assert!(scheduler.submit(now, job).is_ok());
            drain(&mut scheduler, now, &mut running);
            if round >= resident
                && let Some(job) = running.pop_front()
            {
                let tokens = Some(self.bytes as u32 / 4);
                scheduler.finish(
                    now,
                    job,
                    Finish {
                        outcome: hopwise::schedule::Outcome::Completed,
                        prompt_tokens: tokens,
                        ..Finish::default()
                    },
                );
                drain(&mut scheduler, now, &mut running);
            }
            times.push(start.elapsed());
        }
        assert!(scheduler.snapshot(now).queued.abs_diff(self.waiters) <= self.replicas);
        times.split_off(resident + ROUNDS)
    }

    /// A system prompt that all share, one of many documents, and a question of its own.
    fn prompt(self, random: &mut fastrand::Rng) -> Prompt {
        let mut hasher = PromptHasher::new(0);
        for (name, quarters) in [(0, 1), (random.u64(..64 * self.replicas as u64), 2), (random.u64(..), 1)] {
            hasher.feed(&name.to_le_bytes().repeat(quarters * self.bytes / 32));
        }
        hasher.finish()
    }
}

fn drain(scheduler: &mut Scheduler, now: Duration, running: &mut VecDeque<JobId>) {
    while let Some(decision) = scheduler.poll(now) {
        if let Decision::Dispatch(job, _) = black_box(decision) {
            scheduler.first_token(now, job);
            running.push_back(job);
        }
    }
    black_box(scheduler.next_wake());
}
