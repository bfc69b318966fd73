//! The scheduler's behaviour, through its public calls and on a virtual clock.

mod admission;
mod capacity;
mod decode;
mod handover;
mod learning;
mod neighbours;
mod order;
mod placement;
mod prefixes;
mod property;
mod ranks;
mod residency;
mod saving;
mod sharing;
mod shunning;
mod stranded;
mod wanted;

use std::collections::{BTreeMap, BTreeSet};

use super::*;

/// A scheduler whose decisions are written down. The tests play the engines.
struct Rig {
    scheduler: Scheduler,
    now: Duration,
    replicas: Vec<ReplicaId>,
    /// In order of dispatch.
    sent: Vec<(JobId, Placement)>,
    refused: BTreeMap<JobId, Refusal>,
    held: BTreeSet<JobId>,
    stranded: Vec<JobId>,
    texts: u64,
}

/// A thousand tokens.
const K: usize = 4000;
const DONE: Finish = Finish {
    outcome: Outcome::Completed,
    prompt_tokens: None,
    cached_tokens: None,
    output_tokens: None,
    events: 1,
};
const REJECTED: Finish = Finish { outcome: Outcome::Rejected, events: 0, ..DONE };

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A prompt of stretches, each with a name and a length in bytes.
fn prompt_in(scope: u64, parts: &[(u64, usize)]) -> Prompt {
    let mut hasher = PromptHasher::new(scope);
    for &(name, bytes) in parts {
        hasher.feed(&name.to_le_bytes().repeat(bytes.div_ceil(8))[..bytes]);
    }
    hasher.finish()
}

impl Rig {
    fn new(replicas: usize) -> Self {
        Self::with(replicas, Limits::default(), ReplicaFacts::default())
    }

    /// One replica that takes one job at a time, and is busy with the job returned.
    fn single_file(limits: Limits) -> (Self, JobId) {
        let mut rig = Self::with(1, Limits { max_in_flight: Some(1), ..limits }, ReplicaFacts::default());
        let job = rig.fresh(K);
        let running = rig.submit(job);
        (rig, running)
    }

    fn with(replicas: usize, limits: Limits, facts: ReplicaFacts) -> Self {
        let (scheduler, sent, refused) = (Scheduler::new(limits), Vec::new(), BTreeMap::new());
        let mut rig = Self {
            scheduler,
            now: ms(1000),
            replicas: Vec::new(),
            sent,
            refused,
            held: BTreeSet::new(),
            stranded: Vec::new(),
            texts: 1 << 32,
        };
        for _ in 0..replicas {
            rig.add(facts.clone());
        }
        rig
    }

    fn add(&mut self, facts: ReplicaFacts) -> usize {
        let facts = ReplicaFacts { identity: self.replicas.len() as u64, ..facts };
        let id = self.scheduler.add_replica(self.now, facts);
        self.scheduler.set_available(self.now, id, true);
        self.replicas.push(id);
        self.drain();
        self.replicas.len() - 1
    }

    fn job(&self, parts: &[(u64, usize)]) -> Job {
        Job { prompt: prompt_in(0, parts), arrived: self.now, streamed: true, ..Job::default() }
    }

    /// A job that shares nothing with any other.
    fn fresh(&mut self, bytes: usize) -> Job {
        self.texts += 1;
        self.job(&[(self.texts, bytes)])
    }

    fn fresh_on(&mut self, replica: usize, bytes: usize) -> Job {
        Job { only: Some(self.replicas[replica]), ..self.fresh(bytes) }
    }

    fn fresh_within(&mut self, deadline: Duration, bytes: usize) -> Job {
        Job { first_token_by: Some(self.now + deadline), ..self.fresh(bytes) }
    }

    fn offer(&mut self, job: Job) -> Result<JobId, Refusal> {
        let result = self.scheduler.submit(self.now, job);
        self.drain();
        result
    }

    fn submit(&mut self, job: Job) -> JobId {
        self.offer(job).unwrap()
    }

    fn submit_fresh(&mut self, bytes: usize) -> JobId {
        let job = self.fresh(bytes);
        self.submit(job)
    }

    #[track_caller]
    fn assert_dispatched(&mut self, job: Job) {
        let answer = self.offer(job);
        assert!(
            answer.is_ok_and(|id| self.placement(id).is_some()),
            "it was not dispatched at once: {answer:?}"
        );
    }

    /// Submits a job that must be dispatched at once, and ends it. The time teaches nothing.
    fn visit(&mut self, job: Job) -> (usize, Placement) {
        let id = self.submit(job);
        self.finish(id, Finish::default());
        (self.replica_of(id).unwrap(), self.placement(id).unwrap().clone())
    }

    /// Runs a job that must be dispatched at once, with its first token after `time`.
    fn serve(&mut self, job: Job, time: Duration, finish: Finish) -> Placement {
        let id = self.submit(job);
        let placement = self.placement(id).unwrap().clone();
        self.pass(time);
        self.first_token(id);
        self.finish(id, finish);
        placement
    }

    /// Shows a replica to take 10 ms, plus `each` for a thousand tokens.
    fn teach(&mut self, replica: usize, each: Duration) {
        for thousands in [1, 8, 2, 16, 4, 1, 12, 3] {
            let job = self.fresh_on(replica, thousands * K);
            self.serve(job, ms(10) + each * thousands as u32, DONE);
        }
    }

    fn taught(replicas: usize) -> Self {
        let mut rig = Self::new(replicas);
        for replica in 0..replicas {
            rig.teach(replica, ms(30));
        }
        rig
    }

    fn first_token(&mut self, job: JobId) {
        self.scheduler.first_token(self.now, job);
        self.drain();
    }

    fn finish(&mut self, job: JobId, finish: Finish) {
        self.scheduler.finish(self.now, job, finish);
        self.drain();
    }

    /// Moves time on, waking the scheduler only when it asks.
    fn pass(&mut self, time: Duration) {
        let until = self.now + time;
        while let Some(wake) = self.scheduler.next_wake().filter(|&wake| wake <= until) {
            self.now = wake;
            self.drain();
            assert!(self.scheduler.next_wake().is_none_or(|next| next > wake), "the timer would spin");
        }
        self.now = until;
    }

    fn drain(&mut self) {
        while let Some(decision) = self.scheduler.poll(self.now) {
            match decision {
                Decision::Dispatch(id, placement) => self.sent.push((id, placement)),
                Decision::Hold(id) => assert!(self.held.insert(id), "a hold is announced once"),
                Decision::AwaitReplica(id) => self.stranded.push(id),
                Decision::Refuse(id, refusal) => assert!(self.refused.insert(id, refusal).is_none()),
            }
        }
    }

    fn placement(&self, job: JobId) -> Option<&Placement> {
        self.sent.iter().rfind(|(id, _)| *id == job).map(|(_, placement)| placement)
    }

    fn replica_of(&self, job: JobId) -> Option<usize> {
        let chosen = self.placement(job)?.chosen.replica;
        self.replicas.iter().position(|&id| id == chosen)
    }

    fn snapshot(&self) -> Snapshot {
        self.scheduler.snapshot(self.now)
    }

    fn in_flight(&self) -> Vec<u32> {
        self.snapshot().replicas.iter().map(|replica| replica.in_flight).collect()
    }

    /// Ends the latest dispatch, `count` times over, and returns the jobs that each end let in.
    fn turn_over(&mut self, count: usize) -> Vec<JobId> {
        let from = self.sent.len();
        for _ in 0..count {
            self.finish(self.sent.last().unwrap().0, Finish::default());
        }
        self.sent[from..].iter().map(|(id, _)| *id).collect()
    }

    fn assert_clear(&self) {
        let Scheduler { queue, held, waiters, timers, running, workers, sessions, .. } = &self.scheduler;
        assert!(queue.is_clear() && waiters.is_empty() && timers.is_empty() && running.is_empty());
        assert_eq!(self.scheduler.next_wake(), None);
        assert!(held.queue.is_clear() && held.released.is_empty());
        assert!(sessions.iter().all(|session| session.turns == 0));
        for worker in workers {
            assert_eq!((worker.in_flight, worker.streams, worker.context_bytes), (0, 0, 0));
            assert_eq!((worker.sequences, worker.slots, worker.oversized), (0, 0, None));
            assert_eq!(worker.index.pinned_bytes(), 0.0);
            assert!(!worker.pace.has_target());
        }
    }
}
