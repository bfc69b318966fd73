//! One gateway's choice of engine for one stage: the real scheduler, or a baseline.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::baseline::Baseline;
use super::{Policy, Setup};
use crate::lab::sim::engine::Engine;
use crate::lab::workload::Request;
use crate::schedule::{Decision, EngineLoad, Finish, Job, JobId, Limits, Mechanism};
use crate::schedule::{ReplicaFacts, ReplicaId, Scheduler, Stage};

pub(super) struct Router {
    /// Idle under a baseline.
    pub scheduler: Scheduler,
    baseline: Option<Baseline>,
    /// The engines that it routes to. Each `ranks` of them are one replica.
    engines: Range<usize>,
    ranks: usize,
    addresses_ranks: bool,
    ids: Vec<ReplicaId>,
    facts: Vec<ReplicaFacts>,
    requests: BTreeMap<JobId, usize>,
}

pub(super) enum Routing {
    Queued(JobId),
    Held,
    /// To this engine, with the predicted time to the first token if the scheduler trusts it.
    Send(usize, Option<Duration>),
    /// With the time after which to try again.
    Refused(Duration),
}

impl Router {
    pub fn new(setup: &Setup, stage: Stage, engines: Range<usize>) -> Self {
        let mut scheduler = Scheduler::new(Limits {
            stage,
            share: setup.gateways > 1,
            max_wait: setup.max_wait,
            startup: setup.startup,
            mechanisms: setup.mechanisms,
            ..Limits::default()
        });
        let addresses_ranks = setup.mechanisms.has(Mechanism::Ranks);
        let add = |engine: usize| {
            let (ranks, caches) = if addresses_ranks { (setup.ranks, 1) } else { (1, setup.ranks) };
            let cache_tokens = u64::from(setup.engines[engine].cache_tokens) * caches as u64;
            let facts = ReplicaFacts {
                identity: engine as u64,
                cache_tokens: setup.reports.then_some(cache_tokens),
                ranks: ranks as u32,
                ..ReplicaFacts::default()
            };
            let id = scheduler.add_replica(Duration::ZERO, facts.clone());
            scheduler.set_available(Duration::ZERO, id, true);
            (id, facts)
        };
        let (ids, facts) = engines.clone().step_by(setup.ranks).map(add).collect();
        let baseline = (setup.policy != Policy::Hopwise).then(|| Baseline::new(setup.policy, engines.len()));
        Self {
            scheduler,
            baseline,
            engines,
            ranks: setup.ranks,
            addresses_ranks,
            ids,
            facts,
            requests: BTreeMap::new(),
        }
    }

    pub fn submit(
        &mut self,
        now: Duration,
        index: usize,
        request: &Request,
        job: Job,
        engines: &[Engine],
    ) -> Routing {
        if let Some(baseline) = &mut self.baseline {
            let at = baseline.choose(index, request, &engines[self.engines.clone()]);
            return Routing::Send(self.engines.start + at, None);
        }
        match self.scheduler.submit(now, job) {
            Ok(id) => {
                self.requests.insert(id, index);
                Routing::Queued(id)
            }
            Err(refusal) => Routing::Refused(refusal.retry_after),
        }
    }

    /// The next request that something has been decided about.
    pub fn poll(&mut self, now: Duration, engines: &[Engine]) -> Option<(usize, Routing)> {
        let (id, routing) = match self.scheduler.poll(now)? {
            Decision::Hold(id) | Decision::AwaitReplica(id) => (id, Routing::Held),
            Decision::Refuse(id, refusal) => (id, Routing::Refused(refusal.retry_after)),
            Decision::Dispatch(id, placement) => {
                let chosen = placement.chosen;
                let first =
                    self.engines.start + self.ranks * self.ids.iter().position(|&id| id == chosen.replica)?;
                // Left to itself, an engine takes its least loaded rank.
                let jobs = |&at: &usize| engines[at].load().running + engines[at].load().waiting;
                let least_loaded = || (first..first + self.ranks).min_by_key(jobs);
                let engine = chosen.rank.map(|rank| first + rank as usize).or_else(least_loaded)?;
                (id, Routing::Send(engine, placement.calibrated.then_some(chosen.backlog + chosen.prefill)))
            }
        };
        Some((*self.requests.get(&id)?, routing))
    }

    pub fn first_token(&mut self, now: Duration, index: usize, job: Option<JobId>) {
        if let Some(baseline) = &mut self.baseline {
            baseline.first_token(index);
        }
        if let Some(job) = job {
            self.scheduler.first_token(now, job);
        }
    }

    pub fn finish(
        &mut self,
        now: Duration,
        index: usize,
        job: Option<JobId>,
        engine: Option<usize>,
        finish: Finish,
    ) {
        if let Some((baseline, engine)) = self.baseline.as_mut().zip(engine) {
            baseline.finish(index, engine - self.engines.start);
        }
        if let Some(job) = job {
            self.requests.remove(&job);
            self.scheduler.finish(now, job, finish);
        }
    }

    pub fn set_available(&mut self, now: Duration, replica: usize, available: bool) {
        self.scheduler.set_available(now, self.ids[replica], available);
    }

    /// Puts a new replica, which is not available yet, in the place of one that has stopped.
    pub fn replace(&mut self, now: Duration, replica: usize) {
        self.scheduler.remove_replica(now, self.ids[replica]);
        self.ids[replica] = self.scheduler.add_replica(now, self.facts[replica].clone());
    }

    /// Tells the scheduler what the engines' metrics say, if they have any.
    pub fn scrape(&mut self, now: Duration, engines: &[Engine]) {
        for (ranks, &id) in engines[self.engines.clone()].chunks(self.ranks).zip(&self.ids) {
            let group = if self.addresses_ranks { 1 } else { self.ranks };
            let loads: Vec<_> = ranks.chunks(group).map(load).collect();
            self.scheduler.report_load(now, id, &loads);
        }
    }
}

fn load(engines: &[Engine]) -> EngineLoad {
    let loads = || engines.iter().map(Engine::load);
    EngineLoad {
        waiting: Some(loads().map(|load| load.waiting as u32).sum()),
        running: Some(loads().map(|load| load.running as u32).sum()),
        kv_usage: loads().map(|load| load.kv_usage as f32).reduce(f32::max),
        preemptions: Some(engines.iter().map(|engine| engine.totals().preemptions).sum()),
    }
}
