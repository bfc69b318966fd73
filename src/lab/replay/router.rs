//! One gateway's choice of replica for one stage: the real scheduler, or a baseline.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::{Policy, Setup};
use crate::schedule::{Decision, Finish, Job, JobId, Limits, ReplicaFacts, ReplicaId, Scheduler, Stage};

pub(super) struct Router {
    policy: Policy,
    /// Idle under a baseline.
    pub scheduler: Scheduler,
    /// The engines that it routes to, and the scheduler's ids for them.
    pub engines: Range<usize>,
    pub ids: Vec<ReplicaId>,
    requests: BTreeMap<JobId, usize>,
    connections: Vec<usize>,
    turn: usize,
}

pub(super) enum Verdict {
    Queued(JobId),
    /// To this engine, with the predicted time to the first token if the scheduler trusts it.
    Send(usize, Option<Duration>),
    Refused,
}

impl Router {
    pub fn new(setup: &Setup, gateway: usize, stage: Stage, engines: Range<usize>) -> Self {
        let seed = setup.seed + gateway as u64;
        let mut scheduler =
            Scheduler::new(Limits { stage, share: setup.gateways > 1, seed, ..Limits::default() });
        let add = |engine: usize| {
            let cache_tokens = setup.reports.then_some(setup.replicas[engine].cache_tokens.into());
            let facts = ReplicaFacts { identity: engine as u64, cache_tokens, ..ReplicaFacts::default() };
            let id = scheduler.add_replica(Duration::ZERO, facts);
            scheduler.set_available(Duration::ZERO, id, true);
            id
        };
        let ids = engines.clone().map(add).collect();
        let connections = vec![0; engines.len()];
        Self {
            policy: setup.policy,
            scheduler,
            engines,
            ids,
            requests: BTreeMap::new(),
            connections,
            turn: 0,
        }
    }

    pub fn submit(&mut self, now: Duration, request: usize, job: Job) -> Verdict {
        let count = self.connections.len();
        self.turn += 1;
        let mut in_turn = (self.turn..self.turn + count).map(|at| at % count);
        let choice = match self.policy {
            Policy::Hopwise => {
                let Ok(id) = self.scheduler.submit(now, job) else { return Verdict::Refused };
                self.requests.insert(id, request);
                return Verdict::Queued(id);
            }
            Policy::LeastConnections => in_turn.min_by_key(|&at| self.connections[at]),
            Policy::RoundRobin => in_turn.next(),
        };
        choice.map_or(Verdict::Refused, |at| self.send(at, None))
    }

    /// The next request that has left the queue.
    pub fn poll(&mut self, now: Duration) -> Option<(usize, Verdict)> {
        match self.scheduler.poll(now)? {
            Decision::Hold(_) => self.poll(now),
            Decision::Refuse(id, _) => Some((*self.requests.get(&id)?, Verdict::Refused)),
            Decision::Dispatch(id, placement) => {
                let at = self.ids.iter().position(|&id| id == placement.chosen.replica)?;
                let predicted = placement.chosen.backlog + placement.chosen.prefill;
                Some((*self.requests.get(&id)?, self.send(at, placement.calibrated.then_some(predicted))))
            }
        }
    }

    pub fn finish(&mut self, now: Duration, job: Option<JobId>, engine: Option<usize>, finish: Finish) {
        if let Some(engine) = engine {
            self.connections[engine - self.engines.start] -= 1;
        }
        if let Some(job) = job {
            self.requests.remove(&job);
            self.scheduler.finish(now, job, finish);
        }
    }

    fn send(&mut self, at: usize, predicted: Option<Duration>) -> Verdict {
        self.connections[at] += 1;
        Verdict::Send(self.engines.start + at, predicted)
    }
}
