//! The scheduler's state, and the calls that change its fleet.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::estimate::averages::PoolAverages;
use super::estimate::profiler::Profiler;
use super::estimate::tenants::TenantEstimates;
use super::feedback::Running;
use super::peers::PeerState;
use super::queue::admit::{RefusalStreak, Waiter};
use super::queue::fair::Queue;
use super::queue::hold::Held;
use super::queue::reserve::Reserve;
use super::queue::shares::{Claimant, FlowId, Shares};
use super::session::{RollingSum, Sessions};
use super::wanted::Wanted;
use super::worker::{Worker, WorkerId};
use super::{Decision, EngineLoad, Job, JobId, Limits, Mechanism, ReplicaFacts, ReplicaId, Shunned};

/// Decides when and where the jobs of one pool run.
///
/// `now` is the time since any origin, and never decreases. After every call the driver drains
/// [`Scheduler::poll`] and sets a timer from [`Scheduler::next_wake`]. Unknown ids are ignored.
#[derive(Debug, Default)]
pub struct Scheduler {
    pub(super) limits: Limits,
    /// In order of id. Each replica has one for each of its ranks.
    pub(super) workers: Vec<Worker>,
    /// The jobs that wait for a worker's time.
    pub(super) queue: Queue,
    pub(super) held: Held,
    /// The jobs of both.
    pub(super) waiters: FxHashMap<JobId, Waiter>,
    /// When each waiter runs out of time.
    pub(super) timers: BTreeSet<(Duration, JobId)>,
    pub(super) running: FxHashMap<JobId, Running>,
    pub(super) sessions: Sessions,
    /// Of those that have been active lately.
    pub(super) active_bytes: RollingSum,
    /// A few for each job, until they are polled.
    pub(super) decisions: VecDeque<Decision>,
    /// When the queue next needs a pass; zero after a change that may let a waiter go.
    pub(super) review_at: Duration,
    pub(super) averages: PoolAverages,
    pub(super) profiler: Profiler,
    pub(super) tenants: TenantEstimates,
    pub(super) shares: Shares,
    pub(super) refusals: RefusalStreak,
    pub(super) reserve: Reserve,
    pub(super) peers: PeerState,
    pub(super) wanted: Wanted,
    /// Until when a job that no replica serves may wait for one.
    pub(super) expecting_until: Option<Duration>,
    pub(super) now: Duration,
    last_id: u64,
}

/// Ranks of one replica beyond this are not used.
const MAX_RANKS: u32 = 1024;

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    /// Jobs that are already waiting keep their places.
    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
        self.fleet_changed();
    }

    /// The replica starts unavailable.
    pub fn add_replica(&mut self, now: Duration, facts: ReplicaFacts) -> ReplicaId {
        self.advance(now);
        let id = ReplicaId(self.next_id());
        self.add_ranks(id, 0, &facts);
        self.fleet_changed();
        id
    }

    pub fn update_replica(&mut self, now: Duration, id: ReplicaId, facts: ReplicaFacts) {
        self.advance(now);
        let Some(first) = self.ranks_of(id).next().filter(|first| first.facts != facts) else { return };
        let had = first.facts.ranks.clamp(1, MAX_RANKS);
        self.remove_ranks(id, facts.ranks.max(1));
        for worker in self.ranks_of(id) {
            // What went to the replica as a whole may be on any of its ranks.
            if had == 1 && facts.ranks > 1 {
                worker.index.clear();
            }
            worker.facts = facts.clone();
        }
        self.add_ranks(id, had, &facts);
        if let Some(at) = self.workers.iter().position(|worker| worker.replica == id) {
            self.count_replica_jobs(at);
        }
        self.fleet_changed();
    }

    /// Running jobs carry on. A cold replica that joins a working fleet warms up gradually.
    pub fn set_available(&mut self, now: Duration, id: ReplicaId, available: bool) {
        let now = self.advance(now);
        let working = self.workers.iter().any(|worker| worker.available && worker.model.calibrated());
        let mut changed = false;
        for worker in self.ranks_of(id).filter(|worker| worker.available != available) {
            worker.available = available;
            if available && working && worker.index.held_bytes() == 0.0 {
                worker.start_warming(now);
            }
            changed = true;
        }
        if changed {
            self.fleet_changed();
        }
    }

    /// The replica gets these jobs only if no other available one serves them, however busy the others
    /// are. [`Job::avoid`](super::Job::avoid) is the stronger of the two.
    pub fn set_shunned(&mut self, now: Duration, id: ReplicaId, shunned: Shunned) {
        self.advance(now);
        if self.ranks_of(id).all(|worker| worker.shunned == shunned) {
            return;
        }
        for worker in self.ranks_of(id) {
            worker.shunned = shunned.clone();
        }
        for waiter in self.waiters.values_mut() {
            waiter.preference = None;
        }
        self.review_at = Duration::ZERO;
        self.held.review_at = Duration::ZERO;
    }

    /// Says that replicas are about to join. Until then, a job that none serves is queued and not refused.
    pub fn expect_replicas(&mut self, now: Duration, until: Option<Duration>) {
        self.advance(now);
        let before = std::mem::replace(&mut self.expecting_until, until.filter(|until| *until > self.now));
        if before.is_some() && self.expecting_until.is_none() {
            self.review_stranded();
        }
    }

    /// Forgets the replica's prefixes, and what was learned of its limits.
    pub fn restarted(&mut self, now: Duration, id: ReplicaId) {
        self.advance(now);
        for worker in self.ranks_of(id) {
            worker.restart();
        }
        self.fleet_changed();
    }

    /// Its running jobs still need [`Scheduler::finish`].
    pub fn remove_replica(&mut self, now: Duration, id: ReplicaId) {
        self.advance(now);
        self.remove_ranks(id, 0);
        self.fleet_changed();
    }

    /// Takes one load for each rank, in order, or a single one from a replica with no ranks.
    pub fn report_load(&mut self, now: Duration, id: ReplicaId, loads: &[EngineLoad]) {
        let now = self.advance(now);
        for at in 0..self.workers.len() {
            let worker = &mut self.workers[at];
            if worker.replica == id {
                let load = loads.get(worker.rank as usize).copied().unwrap_or_default();
                worker.take_report(now, load, self.averages.span);
                self.forget_silent_peers(now, at);
                self.review_at = Duration::ZERO;
            }
        }
    }

    /// How long so many output tokens would take at the slowest pace that any worker last had.
    pub fn decode_time(&self, tokens: u32) -> Duration {
        let gap = self.workers.iter().filter_map(|worker| worker.pace.last_gap()).fold(0.0, f64::max);
        super::duration(gap * f64::from(tokens))
    }

    /// The jobs that wait, for time or for cache space.
    pub fn queued(&self) -> usize {
        self.waiters.len()
    }

    pub(super) fn uses(&self, mechanism: Mechanism) -> bool {
        self.limits.mechanisms.has(mechanism)
    }

    pub(super) fn claimant(&self, job: &Job) -> Claimant {
        self.shares.claimant(FlowId::of(job), job.sequences())
    }

    pub(super) fn review_shares(&mut self, now: f64) {
        if self.uses(Mechanism::Headroom) {
            self.shares.review(now, &mut self.workers, &self.limits, self.averages.model.curve.unit());
        }
    }

    /// Notes the time, and returns it in seconds.
    pub(super) fn advance(&mut self, now: Duration) -> f64 {
        self.now = self.now.max(now);
        self.sample_load(self.now.as_secs_f64());
        self.now.as_secs_f64()
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(super) fn position(&self, id: WorkerId) -> Option<usize> {
        self.workers.binary_search_by_key(&id, |worker| worker.id).ok()
    }

    /// Must follow every change of the jobs on the worker at `at`.
    pub(super) fn count_replica_jobs(&mut self, at: usize) {
        let worker = &mut self.workers[at];
        worker.replica_slots = worker.slots;
        if worker.facts.ranks > 1 {
            let (id, oversized) = (worker.replica, worker.oversized);
            let slots = self.ranks_of(id).map(|worker| worker.slots).sum();
            for worker in self.ranks_of(id) {
                worker.replica_slots = slots;
                worker.oversized = oversized;
            }
        }
    }

    fn ranks_of(&mut self, id: ReplicaId) -> impl Iterator<Item = &mut Worker> {
        self.workers.iter_mut().filter(move |worker| worker.replica == id)
    }

    fn remove_ranks(&mut self, replica: ReplicaId, from: u32) {
        let leaves = |worker: &Worker| worker.replica == replica && worker.rank >= from;
        let has_shrunk = self.workers.iter().any(leaves);
        for at in 0..self.workers.len() {
            if leaves(&self.workers[at]) {
                self.end_peer_turns(at, |_| true);
            }
        }
        self.workers.retain(|worker| !leaves(worker));
        // Its job may have been on a rank that has left, and would then never clear this.
        for worker in self.ranks_of(replica).filter(|_| has_shrunk) {
            worker.oversized = None;
        }
    }

    /// Further ranks of a replica have the standing of its first.
    fn add_ranks(&mut self, replica: ReplicaId, from: u32, facts: &ReplicaFacts) {
        let first = self.ranks_of(replica).next();
        let (available, shunned, handover) = first
            .map(|first| (first.available, first.shunned.clone(), first.handover.clone()))
            .unwrap_or_default();
        for rank in from..facts.ranks.clamp(1, MAX_RANKS) {
            let mut worker = Worker::new(WorkerId(self.next_id()), replica, rank, facts.clone());
            worker.available = available;
            worker.shunned = shunned.clone();
            worker.handover = handover.clone();
            self.workers.push(worker);
        }
    }

    pub(super) fn fleet_changed(&mut self) {
        let budget = self.limits.index_bytes / self.workers.len().max(1) as u64;
        self.queue.mechanisms = self.limits.mechanisms;
        self.averages.model.mechanisms = self.limits.mechanisms;
        for worker in &mut self.workers {
            worker.mechanisms = self.limits.mechanisms;
            worker.model.mechanisms = self.limits.mechanisms;
            worker.presume(self.averages.presumed());
            worker.index.set_budget(budget);
            worker.size_index(&self.averages);
        }
        self.review_stranded();
        self.review_at = Duration::ZERO;
    }
}
