//! A worker is one cache and one queue: a replica, or one of its data-parallel ranks. This is
//! everything known about one, and whether it has room.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::estimate::averages::PoolAverages;
use super::estimate::backlog::{Backlog, FirstToken};
use super::estimate::capacity::{Capacity, Counts};
use super::estimate::pace::{Pace, Strain};
use super::estimate::prefill::{Curve, PrefillModel, PrefillSample, Span};
use super::estimate::prefix_index::PrefixIndex;
use super::estimate::profiler::Interruption;
use super::estimate::sequence_cap::SequenceCap;
use super::estimate::slowness::RecentWork;
use super::estimate::tenants::Teachers;
use super::peers::PeerLoads;
use super::queue::shares::{Claimant, FlowId, Kept};
use super::residency::Residents;
use super::tuning::*;
use super::{EngineLoad, Job, Limits, Mechanism, Mechanisms, ReplicaFacts, ReplicaId, Shunned, Stage};

/// Never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WorkerId(pub u64);

#[derive(Debug, Default)]
pub(super) struct Worker {
    pub id: WorkerId,
    pub replica: ReplicaId,
    pub rank: u32,
    pub facts: ReplicaFacts,
    pub available: bool,
    pub shunned: Shunned,
    /// The period over which its conversations move away, if it is about to leave.
    pub handover: Option<Range<Duration>>,
    pub mechanisms: Mechanisms,
    pub index: PrefixIndex,
    pub residents: Residents,
    /// By [`Job::route`].
    pub counts: [Counts; ROUTES],
    pub hits: Hits,
    /// The fewest seconds from dispatch to first token lately, for each byte that had to be computed.
    /// Unlike the curve, waits in the engine cannot raise it.
    pub best_rate: Option<f64>,
    pub sequence_cap: SequenceCap,
    pub model: PrefillModel,
    pub recent: RecentWork,
    pub teachers: Teachers,
    /// Its model's once that is calibrated. Until then the pool's if `presumed`, or else a guess.
    pub curve: Curve,
    presumed: bool,
    pub backlog: Backlog,
    /// Seconds of prefill that all gateways have sent it since the load was last sampled.
    pub prefill_sent: f64,
    pub pace: Pace,
    pub interruption: Option<Interruption>,
    pub peers: PeerLoads,
    pub in_flight: u32,
    pub sequences: u32,
    /// What its jobs count for against a cap, and the same over all the ranks of its replica.
    pub slots: u32,
    pub replica_slots: u32,
    /// The flow that has a job on its replica with more sequences than the cap. For others that counts as half the cap.
    pub oversized: Option<FlowId>,
    /// A waiter that needs more slots than are free, which smaller jobs must not take one by one.
    pub awaited_by: Option<Claimant>,
    pub kept: Kept,
    /// Until when a light flow is taken to want it.
    pub wanted_until: f64,
    /// Jobs whose tokens are arriving.
    pub streams: u32,
    /// The events that they have reported so far.
    pub streamed_events: u64,
    /// When a stream last ended, and how many there were until then.
    pub stream_ended_at: f64,
    pub streams_before: u32,
    /// The prompts of the jobs in flight.
    pub context_bytes: u64,
    /// Mean seconds from dispatch to finish; zero until known.
    pub hold_time: f64,
    /// New text lately, as of `written_at`.
    written: f64,
    written_at: f64,
    /// When it joined a fleet that was already working, and the jobs that it has answered since.
    joined_at: Option<f64>,
    pub answers: u32,
    /// Until when it is avoided for turning work away, and how long that lasts.
    avoided_until: f64,
    pub backoff: f64,
    report: LoadReport,
    rest_until: f64,
    /// Since when passes over the queue have found it with room.
    pub open_since: Option<f64>,
    /// Seconds of work that waiters want it for, during one pass over the queue.
    pub claimed: f64,
}

/// Recent sums of what the engine has reported.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Hits {
    pub cached_tokens: f64,
    pub prompt_tokens: f64,
}

/// What the last scrape showed that this gateway's own counts do not.
#[derive(Clone, Copy, Debug, Default)]
struct LoadReport {
    valid_until: f64,
    waiting: f64,
    running: f64,
    /// The share of KV memory in use, if the engine says. All of it, if the engine is preempting.
    kv_usage: Option<f64>,
    /// What the gateways' jobs held then.
    used_bytes: f64,
    preemptions: Option<u64>,
}

/// Routes beyond this many share their trust with others.
pub(super) const ROUTES: usize = 32;

impl Worker {
    pub fn new(id: WorkerId, replica: ReplicaId, rank: u32, facts: ReplicaFacts) -> Self {
        Self { id, replica, rank, facts, ..Self::default() }
    }

    /// Equal across gateways.
    pub fn identity(&self) -> u64 {
        self.facts.identity ^ u64::from(self.rank).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// Equal for workers that say the same of their model and their size.
    pub fn kind(&self) -> impl PartialEq + use<> {
        let ReplicaFacts { models, cache_tokens, slots, context_tokens, .. } = &self.facts;
        (models.first(), *cache_tokens, *slots, *context_tokens)
    }

    pub fn addressed_rank(&self) -> Option<u32> {
        (self.facts.ranks > 1).then_some(self.rank)
    }

    /// Whether it is available, and not about to leave.
    pub fn is_staying(&self) -> bool {
        self.available && self.handover.is_none()
    }

    pub fn serves(&self, job: &Job) -> bool {
        self.available
            && match job.only {
                Some(only) => only == self.replica,
                None => self.facts.models.takes(job.model),
            }
    }

    pub fn restart(&mut self) {
        self.index.clear();
        self.index.change_capacity(|capacity| *capacity = Capacity::default());
        self.residents = Residents::default();
        self.sequence_cap = SequenceCap::default();
        self.counts = Default::default();
    }

    /// Takes the pool's curve, unless it has a trusted one of its own.
    pub fn presume(&mut self, pool: &PrefillModel) {
        if !self.model.calibrated() {
            self.presumed = pool.calibrated();
            self.curve = if self.presumed { pool.curve } else { Curve::default() };
            self.backlog.reprice(&self.curve);
        }
    }

    pub fn send(&mut self, now: f64, key: u64, span: Span, first_token: FirstToken) {
        self.backlog.push(now, key, span, first_token, &self.curve);
        self.open_since = self.open_since.filter(|_| self.opens_in(now) == 0.0);
        let work = self.curve.work(span);
        self.prefill_sent += work;
        let limit = now + self.backlog.left(now, &self.curve) + REST_LIMIT * self.curve.unit();
        self.rest_until = (self.rest_until.max(now) + (1.0 + REST) * work).min(limit);
    }

    /// Takes back a [`Worker::send`] whose work was never done.
    pub fn unsend(&mut self, span: Span) {
        self.backlog.uncount(span);
        self.prefill_sent -= self.curve.work(span);
        self.rest_until -= (1.0 + REST) * self.curve.work(span);
    }

    pub fn learn(&mut self, now: f64, sample: PrefillSample) {
        self.model.learn(now, sample);
        self.recent.add(now, &sample, self.in_flight);
        if self.model.calibrated() {
            self.curve = self.model.curve;
            self.backlog.reprice(&self.curve);
        }
    }

    /// Whether more prefill would slow its streams too much. With no target to go by, it gets a
    /// rest that is bounded by the prefill it has done, so that the guard costs little throughput.
    fn strained(&self, now: f64, flow: FlowId) -> bool {
        match self.pace.strain(now, flow) {
            Strain::None => false,
            Strain::Behind => self.mechanisms.has(Mechanism::Pace),
            Strain::Crawling => {
                now < self.rest_until && self.facts.slots.is_none() && self.mechanisms.has(Mechanism::Rest)
            }
        }
    }

    pub fn is_wanted_by_light(&self, now: f64) -> bool {
        now < self.wanted_until
    }

    /// A worker that turns work away looks idle and would get more and more of it.
    pub fn turned_away(&mut self, now: f64) {
        if !self.is_avoided(now) {
            self.backoff = (2.0 * self.backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
            self.avoided_until = now + self.backoff;
        }
    }

    pub fn is_avoided(&self, now: f64) -> bool {
        now < self.avoided_until
    }

    pub fn size_index(&mut self, usual: &PoolAverages) {
        let bytes = |tokens: u64| tokens as f64 * usual.bytes_per_token;
        // A slot keeps one conversation, however short.
        let slot = self.facts.context_tokens.map_or(f64::MAX, |tokens| bytes(tokens.into()));
        let slot = usual.context_bytes().map_or(slot, |context| context.min(slot));
        let in_slots = self.facts.slots.filter(|_| slot < f64::MAX).map(|slots| f64::from(slots) * slot);
        let reported = self.facts.cache_tokens.map(bytes).or(in_slots).filter(|&bytes| bytes > 0.0);
        let guess = UNKNOWN_CACHE_TOKENS * usual.bytes_per_token;
        self.index.change_capacity(|capacity| capacity.report(reported, guess));
    }

    /// The most sequences that it may have at once.
    pub fn cap(&self, limits: &Limits) -> Option<u32> {
        let configured = limits.max_in_flight.map(|most| most.div_ceil(self.facts.ranks.max(1)));
        self.engine_cap().into_iter().chain(configured).min()
    }

    pub fn is_full(&self, limits: &Limits, claimant: Claimant) -> bool {
        let is_heavy = claimant.is_heavy && !self.sequence_cap.is_test_overdue();
        self.has_no_slot(limits, claimant)
            || self
                .engine_cap()
                .is_some_and(|cap| !self.fits(Claimant { is_heavy, ..claimant }, self.slots, cap))
    }

    /// Whether it is at a limit that its engine or its operator has stated.
    pub fn has_no_slot(&self, limits: &Limits, claimant: Claimant) -> bool {
        self.facts.slots.is_some_and(|slots| slots > 0 && !self.fits(claimant, self.slots, slots))
            || limits.max_in_flight.is_some_and(|most| !self.fits(claimant, self.replica_slots, most))
    }

    /// What a job with more sequences than a cap counts for. It would otherwise shut everybody out.
    pub fn oversized_slots(&self, limits: &Limits, sequences: u32) -> Option<u32> {
        let cap = self.engine_cap().into_iter().chain(limits.max_in_flight).min()?;
        (sequences > cap).then(|| cap.div_ceil(2))
    }

    fn fits(&self, claimant: Claimant, used: u32, cap: u32) -> bool {
        let Claimant { flow, is_heavy, sequences, .. } = claimant;
        let must_yield = |waiter: Claimant| waiter.sequences > sequences && (waiter.flow == flow || is_heavy);
        if self.oversized == Some(flow) || self.awaited_by.is_some_and(must_yield) {
            return false;
        }
        if sequences > cap {
            return self.oversized.is_none() && used <= if is_heavy { cap / 2 } else { 0 };
        }
        // What is kept never shuts a heavy flow's largest jobs out of a worker that it may use.
        let is_alone = used == 0 && !self.kept.is_whole;
        let kept = if is_heavy && !is_alone { self.kept.slots } else { 0 };
        used.saturating_add(sequences).saturating_add(kept) <= cap
    }

    /// Sequences from every source: this gateway, its peers, and whoever else the engine reports.
    pub fn load(&self, now: f64) -> f64 {
        let unknown = self.report(now).map_or(0.0, |report| report.running + report.waiting);
        f64::from(self.sequences) + self.peers.in_flight(now) + unknown
    }

    /// The share of its slots or of its KV memory that running jobs hold, whichever is more.
    pub fn occupancy(&self, now: f64, limits: &Limits) -> f64 {
        let slots = self.cap(limits).map_or(0.0, |cap| self.load(now) / f64::from(cap.max(1)));
        // Some engines count cached prefixes as memory in use, so the gateways' own sum is what counts.
        let capacity = self.index.capacity();
        let capacity = capacity.reported().or(capacity.bound()).filter(|_| self.facts.slots.is_none());
        let memory = capacity.map_or(0.0, |bytes| self.used_bytes(now) / bytes.max(1.0));
        slots.max(memory).min(1.0)
    }

    pub fn prefilling(&self) -> u32 {
        (self.in_flight - self.streams).min(self.backlog.len() as u32)
    }

    /// Jobs queued in the engine that no gateway accounts for.
    pub fn unknown_waiting(&self, now: f64) -> f64 {
        self.report(now).map_or(0.0, |report| report.waiting)
    }

    pub fn window(&self) -> f64 {
        (WINDOW * self.curve.unit()).max(MIN_WINDOW)
    }

    /// Whether it can take no job until one of its own ends or speeds up, whatever its backlog.
    pub fn blocked(&self, now: f64, limits: &Limits, claimant: Claimant) -> bool {
        let is_slowed = || limits.stage == Stage::Mixed && self.strained(now, claimant.flow);
        let is_kept = claimant.is_heavy && self.kept.is_whole;
        let most = if claimant.is_moderate { self.kept.sequences_if_moderate } else { self.kept.sequences };
        if is_kept && self.sequences.saturating_add(claimant.sequences) > most {
            return true;
        }
        // The engine has a queue of its own, in which a light flow could not pass these.
        if claimant.is_heavy
            && self.prefilling() >= STUCK_JOBS
            && self.backlog.overdue(now, &self.curve) > 0.0
        {
            return true;
        }
        let is_kept = is_kept && claimant.has_heavy_prompts;
        let is_short = || self.short_of_memory(now, if is_kept { KEPT_FILL } else { MEMORY_FULL });
        let is_busy = || is_kept && self.backlog.wait(now, &self.curve) > self.window();
        // With nothing of ours to wait for, holding back would only yield to other people's traffic.
        self.is_full(limits, claimant) || self.in_flight > 0 && (is_slowed() || is_short() || is_busy())
    }

    /// Whether more than the share `full` of its KV memory is in use.
    pub fn short_of_memory(&self, now: f64, full: f64) -> bool {
        // Slots have their memory set aside.
        if self.facts.slots.is_some() || !self.mechanisms.has(Mechanism::Memory) {
            return false;
        }
        let (capacity, used) = (self.index.capacity(), self.used_bytes(now));
        let capacity = capacity.reported().or(capacity.bound());
        let Some((usage, then)) =
            self.report(now).and_then(|report| Some((report.kv_usage?, report.used_bytes)))
        else {
            return capacity.is_some_and(|bytes| used > full * bytes);
        };
        // Many jobs may end between two scrapes, and waiting for the next would leave their memory idle.
        let freed = (then - used).max(0.0) / capacity.unwrap_or(then).max(1.0);
        usage - freed >= full
    }

    /// Seconds until its backlog is short enough for another job. A worker of unknown speed is fed
    /// as fast as any could go, first tokens or not.
    pub fn opens_in(&self, now: f64) -> f64 {
        if !self.mechanisms.has(Mechanism::LateBinding) {
            0.0
        } else if self.model.calibrated() {
            (self.backlog.wait(now, &self.curve) - self.window()).max(0.0)
        } else {
            let windows = if self.presumed { PRESUMED_WINDOWS } else { UNKNOWN_WINDOWS };
            (self.backlog.left(now, &self.curve) - windows * self.window()).max(0.0)
        }
    }

    pub fn start_warming(&mut self, now: f64) {
        self.joined_at = Some(now);
        self.answers = 0;
    }

    /// The share of a normal load that it should have, from 0 as it joins to 1.
    pub fn warmth(&self, now: f64) -> f64 {
        let by_answers = f64::from(self.answers) / WARM_UP_ANSWERS;
        self.joined_at.map_or(1.0, |at| ((now - at) / WARM_UP_SECONDS).max(by_answers).min(1.0))
    }

    pub fn written(&self, now: f64) -> f64 {
        self.written / (1.0 + (now - self.written_at) / WRITTEN_MEMORY)
    }

    pub fn last_sent(&self) -> f64 {
        self.written_at
    }

    pub fn write(&mut self, now: f64, bytes: f64) {
        self.written = self.written(now) + bytes;
        self.written_at = now;
    }

    pub fn unwrite(&mut self, bytes: f64) {
        self.written = (self.written - bytes).max(0.0);
    }

    /// A scrape is stale, so it only ever adds to the gateway's own exact counts.
    pub fn take_report(&mut self, now: f64, load: EngineLoad, usual: Span) {
        self.backlog.settle(now, &self.curve);
        let count = |count: Option<u32>| f64::from(count.unwrap_or(0).min(100_000));
        let known = f64::from(self.sequences) + self.peers.in_flight(now);
        let unknown = (count(load.running) + count(load.waiting) - known).max(0.0);
        let waiting = (count(load.waiting) - self.backlog.len() as f64).max(0.0);
        // Calls that are not streamed look finished with prefill when they are not, and only this shows it.
        let own = (waiting - unknown)
            .min(f64::from(self.in_flight - self.streams) - self.backlog.len() as f64)
            .max(0.0);
        if own > 0.0 && self.mechanisms.has(Mechanism::ScrapedBacklog) {
            self.backlog.resume(now, usual.times(own), &self.curve);
        }
        let waiting = waiting - own;
        let preempted =
            load.preemptions.zip(self.report.preemptions).is_some_and(|(now, before)| now > before);
        let usage = load.kv_usage.map(f64::from).filter(|usage| (0.0..=1.0).contains(usage));
        if let Some(running) = load.running {
            self.sequence_cap.ran(running);
            let has_memory = usage.is_none_or(|usage| usage < CAP_MEMORY);
            // Streams show it too, when the engine has waiters that are overdue and is prefilling nothing.
            let is_stuck = count(load.waiting) > 0.0
                && running <= self.streams
                && self.backlog.overdue(now, &self.curve) > self.window();
            if (own > 0.0 || is_stuck) && has_memory && !preempted {
                self.note_engine_wait(running);
            }
        }
        self.report = LoadReport {
            valid_until: now + REPORT_LIFE,
            waiting,
            running: (unknown - waiting).max(0.0),
            kv_usage: preempted.then_some(1.0).or(usage),
            used_bytes: self.used_bytes(now),
            preemptions: load.preemptions,
        };
    }

    /// Notes that work waited in the engine while `running` sequences ran.
    pub fn note_engine_wait(&mut self, running: u32) {
        let mean_bytes = self.context_bytes as f64 / f64::from(self.sequences.max(1));
        let has_memory = |capacity: f64| f64::from(running) * mean_bytes < CAP_MEMORY * capacity;
        if self.index.capacity().reported().is_none_or(has_memory) {
            self.sequence_cap.waited(running, mean_bytes);
        }
    }

    fn used_bytes(&self, now: f64) -> f64 {
        // The index counts a shared prefix once, but a pool that only decodes keeps none.
        let pinned = self.index.pinned_bytes();
        if pinned > 0.0 { pinned } else { self.context_bytes as f64 + self.peers.context_bytes(now) }
    }

    fn engine_cap(&self) -> Option<u32> {
        let learned = || {
            self.sequence_cap
                .allowed(self.context_bytes as f64)
                .filter(|_| self.mechanisms.has(Mechanism::SequenceCap))
        };
        self.facts.slots.filter(|&slots| slots > 0).or_else(learned)
    }

    fn report(&self, now: f64) -> Option<&LoadReport> {
        (now < self.report.valid_until).then_some(&self.report)
    }
}
