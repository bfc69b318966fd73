//! The scheduler's state, and the calls that change its fleet.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::admit::Waiter;
use super::feedback::{Running, Usual};
use super::news::Exchange;
use super::place::Offer;
use super::queue::Queue;
use super::replica::Replica;
use super::reserve::Reserve;
use super::{Decision, EngineLoad, JobId, Limits, Prompt, ReplicaFacts, ReplicaId, Snapshot};

/// Decides when and where the jobs of one pool run.
///
/// `now` is the time since any origin, and never decreases. After every call the driver drains
/// [`Scheduler::poll`] and sets a timer from [`Scheduler::next_wake`]. Unknown ids are ignored.
#[derive(Debug)]
pub struct Scheduler {
    pub(super) limits: Limits,
    /// In order of id.
    pub(super) replicas: Vec<Replica>,
    pub(super) queue: Queue,
    pub(super) waiters: FxHashMap<JobId, Waiter>,
    /// When each waiter runs out of time.
    pub(super) timers: BTreeSet<(Duration, JobId)>,
    pub(super) running: FxHashMap<JobId, Running>,
    /// At most one for each job, until it is polled.
    pub(super) decisions: VecDeque<Decision>,
    /// When the queue next needs a pass; zero after a change that may let a waiter go.
    pub(super) review_at: Duration,
    pub(super) usual: Usual,
    /// Refusals on a prediction since the last dispatch, and when that was.
    pub(super) drought: (u32, f64),
    pub(super) reserve: Reserve,
    pub(super) exchange: Exchange,
    /// The working space of [`Scheduler::choose`].
    pub(super) offers: Vec<Offer>,
    pub(super) random: fastrand::Rng,
    pub(super) now: Duration,
    last_id: u64,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            random: fastrand::Rng::with_seed(limits.seed),
            limits,
            replicas: Vec::new(),
            queue: Queue::default(),
            waiters: FxHashMap::default(),
            timers: BTreeSet::new(),
            running: FxHashMap::default(),
            decisions: VecDeque::new(),
            review_at: Duration::ZERO,
            usual: Usual::default(),
            drought: (0, 0.0),
            reserve: Reserve::default(),
            exchange: Exchange::default(),
            offers: Vec::new(),
            now: Duration::ZERO,
            last_id: 0,
        }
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
        self.replicas.push(Replica::new(id, facts));
        self.fleet_changed();
        id
    }

    pub fn update_replica(&mut self, now: Duration, id: ReplicaId, facts: ReplicaFacts) {
        self.advance(now);
        if let Some(replica) = self.replica(id).filter(|replica| replica.facts != facts) {
            replica.facts = facts;
            self.fleet_changed();
        }
    }

    /// Running jobs carry on. A cold replica that joins a working fleet warms up gradually.
    pub fn set_available(&mut self, now: Duration, id: ReplicaId, available: bool) {
        let now = self.advance(now);
        let working = self.replicas.iter().any(|replica| replica.available && replica.model.calibrated());

        let Some(replica) = self.replica(id).filter(|replica| replica.available != available) else { return };
        replica.available = available;
        if available && working && replica.index.held_bytes() == 0.0 {
            replica.joined = Some((now, 0));
        }

        self.fleet_changed();
    }

    /// Forgets the replica's prefixes.
    pub fn restarted(&mut self, now: Duration, id: ReplicaId) {
        self.advance(now);
        if let Some(replica) = self.replica(id) {
            replica.index.clear();
            self.fleet_changed();
        }
    }

    /// Its running jobs still need [`Scheduler::finish`].
    pub fn remove_replica(&mut self, now: Duration, id: ReplicaId) {
        self.advance(now);
        self.replicas.retain(|replica| replica.id != id);
        self.fleet_changed();
    }

    /// Takes one load for each rank, in order, or a single one from a replica with no ranks.
    pub fn report_load(&mut self, now: Duration, id: ReplicaId, loads: &[EngineLoad]) {
        let load = loads.first().copied().unwrap_or_default();
        let (now, usual) = (self.advance(now), self.usual.span);
        if let Some(replica) = self.replica(id) {
            replica.take_report(now, load, usual);
            self.review_at = Duration::ZERO;
        }
    }

    pub fn estimate_tokens(&self, prompt: &Prompt) -> u32 {
        (prompt.bytes() as f64 / self.usual.bytes_per_token).ceil() as u32
    }

    pub fn snapshot(&self, now: Duration) -> Snapshot {
        let oldest = self.waiters.values().map(|waiter| waiter.job.arrived).min();
        let describe = |replica: &Replica| replica.snapshot(now.as_secs_f64(), self.usual.bytes_per_token);
        Snapshot {
            queued: self.queue.len,
            queued_bytes: self.queue.bytes,
            held: 0,
            working_set_tokens: 0,
            oldest_wait: now.saturating_sub(oldest.unwrap_or(now)),
            index_bytes: self.replicas.iter().map(|replica| replica.index.memory()).sum(),
            replicas: self.replicas.iter().map(describe).collect(),
        }
    }

    /// Notes the time, and returns it in seconds.
    pub(super) fn advance(&mut self, now: Duration) -> f64 {
        self.now = self.now.max(now);
        self.now.as_secs_f64()
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(super) fn position(&self, id: ReplicaId) -> Option<usize> {
        self.replicas.binary_search_by_key(&id, |replica| replica.id).ok()
    }

    fn replica(&mut self, id: ReplicaId) -> Option<&mut Replica> {
        self.position(id).map(|at| &mut self.replicas[at])
    }

    fn fleet_changed(&mut self) {
        let budget = self.limits.index_bytes / self.replicas.len().max(1) as u64;
        for replica in &mut self.replicas {
            replica.presume(&self.usual.model);
            replica.index.set_budget(budget);
            replica.size_index(self.usual.bytes_per_token);
        }
        self.refuse_stranded();
        self.review_at = Duration::ZERO;
    }
}
