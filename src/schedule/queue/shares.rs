//! Keeping room for the tenants that are inside their share.
//!
//! The order of the queue gives such a tenant the next room that appears. But nothing takes back a long
//! prefill or a long answer, so that room may be minutes away. So while others are active, a *heavy* tenant
//! leaves some slots free, and keeps its long prompts off some workers. With nobody else, it has everything.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::demand::{self, Demand};
use crate::schedule::tuning::*;
use crate::schedule::worker::Worker;
use crate::schedule::{Job, Limits};

#[derive(Debug, Default)]
pub(in crate::schedule) struct Shares {
    /// Those that are active. Any beyond [`MAX_FLOWS`] count as light.
    flows: FxHashMap<FlowId, Demand>,
    review_at: f64,
    /// About the most sequences that the light flows have lately had at once.
    light_peak: f64,
    /// `None` while nothing is kept.
    need: Option<Need>,
    /// Seconds of prefill that a heavy flow may bring to a kept worker, and that it usually brings elsewhere.
    pub tolerance: f64,
    pub heavy_work: f64,
}

/// One tenant's jobs in one class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::schedule) struct FlowId {
    pub priority: i32,
    pub tenant: u64,
}

/// Who asks a worker for room, and for how much.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::schedule) struct Claimant {
    pub flow: FlowId,
    pub is_heavy: bool,
    pub has_heavy_prompts: bool,
    /// It is heavy only for its sequences, and not by much.
    pub is_moderate: bool,
    pub sequences: u32,
}

/// What one worker keeps from heavy flows.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::schedule) struct Kept {
    pub slots: u32,
    /// It takes only their short prompts, and only up to `sequences` in all, or more for a moderate flow.
    pub is_whole: bool,
    pub sequences: u32,
    pub sequences_if_moderate: u32,
}

/// A flow is judged again at once when it has grown by this factor and has this much of its share, which
/// shrinks when it becomes the largest.
const REJUDGED_FROM: f64 = USABLE / 2.0;
const REJUDGED_AT: f64 = 1.1;

/// A review of this many takes about 100 µs.
const MAX_FLOWS: usize = 512;

impl FlowId {
    pub fn of(job: &Job) -> Self {
        Self { priority: job.priority, tenant: job.tenant }
    }
}

impl Shares {
    /// Notes a job's `work`, whatever becomes of the job, and counts the job until [`Shares::leave`].
    pub fn arrive(&mut self, now: f64, job: &Job, work: f64) {
        if self.flows.len() >= MAX_FLOWS && !self.flows.contains_key(&FlowId::of(job)) {
            return;
        }
        let demand = self.flows.entry(FlowId::of(job)).or_insert_with(|| Demand::new(now));
        demand.arrive(now, job, work);
        self.enter(job);
        let Some(demand) = self.flows.get(&FlowId::of(job)) else { return };
        // A new flow has no share yet, so this holds for it too.
        if !demand.has_heavy_prompts
            && demand.excess_now(now) > REJUDGED_FROM.max(REJUDGED_AT * demand.excess)
        {
            self.review_at = 0.0;
        }
    }

    /// Counts a job that begins to wait, until [`Shares::leave`].
    pub fn enter(&mut self, job: &Job) {
        if let Some(demand) = self.flows.get_mut(&FlowId::of(job)) {
            demand.sequences += u64::from(job.sequences());
            demand.bytes += job.prompt.bytes();
        }
    }

    pub fn leave(&mut self, job: &Job) {
        if let Some(demand) = self.flows.get_mut(&FlowId::of(job)) {
            demand.sequences = demand.sequences.saturating_sub(job.sequences().into());
            demand.bytes = demand.bytes.saturating_sub(job.prompt.bytes());
        }
    }

    /// Counts a job that begins to run, until [`Shares::finish`].
    pub fn start(&mut self, job: &Job) {
        self.enter(job);
        let Some(demand) = self.flows.get_mut(&FlowId::of(job)) else { return };
        demand.running += u64::from(job.sequences());
        if let Some(need) = self.need.as_mut().filter(|need| need.includes(job, demand)) {
            need.running += f64::from(job.sequences());
        }
    }

    /// A light flow's slot is kept for its next job.
    pub fn finish(&mut self, now: f64, job: &Job, workers: &mut [Worker], limits: &Limits) {
        self.leave(job);
        let Some(demand) = self.flows.get_mut(&FlowId::of(job)) else { return };
        demand.finish(now, job);
        if let Some(need) = self.need.as_mut().filter(|need| need.includes(job, demand)) {
            need.running -= f64::from(job.sequences());
            need.keep(now, workers, limits);
        }
    }

    pub fn claimant(&self, flow: FlowId, sequences: u32) -> Claimant {
        let demand = self.flows.get(&flow);
        let (is_heavy, has_heavy_prompts) =
            demand.map(|demand| (demand.is_heavy, demand.has_heavy_prompts)).unwrap_or_default();
        let is_moderate =
            is_heavy && !has_heavy_prompts && demand.is_some_and(|demand| demand.excess < MODERATE_EXCESS);
        Claimant { flow, is_heavy, has_heavy_prompts, is_moderate, sequences }
    }

    /// A flow's part of the weight of the active tenants of its class.
    pub fn weight_share(&self, flow: FlowId) -> f64 {
        self.flows.get(&flow).map_or(1.0 / MAX_FLOWS as f64, |demand| demand.weight_share)
    }

    /// Decides anew who is heavy and what is kept, if it is time to. `unit` is the pool's.
    pub fn review(&mut self, now: f64, workers: &mut [Worker], limits: &Limits, unit: f64) {
        if now < self.review_at {
            return;
        }
        self.review_at = now + LATEST_REVIEW;
        self.flows.retain(|_, demand| demand.sequences > 0 || now - demand.seen_at < TENANT_ACTIVE_FOR);
        let mut flows: Vec<_> = self.flows.iter_mut().map(|(id, demand)| (*id, demand)).collect();
        flows.sort_unstable_by_key(|(id, _)| Reverse(*id));
        let was_heavy = flows.iter().filter(|(_, demand)| demand.is_heavy).count();
        demand::judge(now, &mut flows, workers, limits, unit);
        self.need = None;
        for worker in workers.iter_mut() {
            worker.kept = Kept::default();
        }

        let (heavy, light): (Vec<_>, Vec<_>) = flows.into_iter().partition(|(_, demand)| demand.is_heavy);
        // No room is kept from a class for lower ones, so the highest class with a heavy flow decides who counts.
        let Some(priority) = heavy.first().map(|(id, _)| id.priority) else { return };
        let is_for_higher_class = light.first().is_some_and(|(id, _)| id.priority > priority);
        let light = light.iter().filter(|(id, _)| id.priority >= priority).map(|(_, demand)| &**demand);
        let heavy = heavy.iter().map(|(_, demand)| &**demand);

        let share =
            if is_for_higher_class { 1.0 } else { light.clone().map(|demand| demand.weight_share).sum() };
        let sequences = light.clone().map(|demand| demand.sequences as f64).sum();
        // A flow that has just become heavy made the old peak.
        let keep = if heavy.len() > was_heavy { 0.0 } else { 1.0 - LATEST_REVIEW / TENANT_ACTIVE_FOR };
        self.light_peak = (self.light_peak * keep).max(sequences);
        self.tolerance = light.clone().map(|demand| demand.tolerance(unit)).fold(f64::MAX, f64::min);
        let peak = light.clone().map(|demand| demand.peak).fold(self.light_peak, f64::max);
        self.heavy_work = heavy
            .clone()
            .filter(|demand| demand.has_heavy_prompts)
            .map(Demand::long_work)
            .fold(0.0, f64::max);
        // Slots that come back soon enough need not stand empty.
        let returning = self.tolerance * heavy.map(|demand| demand.turnover(now)).sum::<f64>();
        let need = Need {
            priority,
            most: share.min(MOST_KEPT),
            slots: HEADROOM * peak + 1.0 - returning,
            running: light.clone().map(|demand| demand.running as f64).sum(),
            workers: HEADROOM * light.map(|demand| demand.busy_workers(now)).sum::<f64>(),
        };
        self.need.insert(need).keep(now, workers, limits);
    }
}

/// What the light flows need together.
#[derive(Debug)]
struct Need {
    /// Of the lowest class that is counted.
    priority: i32,
    /// The part of anything that is theirs.
    most: f64,
    slots: f64,
    /// The slots that they have already. Their waiters have none, so room is still kept for those.
    running: f64,
    workers: f64,
}

impl Need {
    fn includes(&self, job: &Job, demand: &Demand) -> bool {
        !demand.is_heavy && job.priority >= self.priority
    }

    fn keep(&self, now: f64, workers: &mut [Worker], limits: &Limits) {
        let proven = demand::proven_sequences(workers);
        // Workers of models that the light flows do not use are of no help to them.
        let is_wanted = |worker: &&mut Worker| worker.available && worker.is_wanted_by_light(now);
        let mut wanted: Vec<_> = workers.iter_mut().filter(is_wanted).collect();
        let slots: f64 = wanted.iter().filter_map(|worker| worker.cap(limits)).map(f64::from).sum();
        let kept_slots = self.slots.max(LEAST_KEPT * slots).min(self.most * slots);
        let (free, count) = ((kept_slots - self.running).max(0.0) as usize, wanted.len());
        let whole = self.workers.ceil().max(1.0).min(self.most * count as f64) as usize;
        // Where no cap is known, the same is left free of what the kept workers have been seen to run.
        let unused = self.slots.min(self.most * proven * count as f64) - self.running;
        let each = |amount: f64| amount / whole.max(1) as f64;
        // In a quiet pool little has been proven, which must not close a worker to the others.
        let beside_light =
            (proven - each(unused.max(1.0))).max(each(self.running) + PRESUMED_SEQUENCES / 2.0) as u32;
        for (place, worker) in wanted.iter_mut().enumerate() {
            let slots = free / count + usize::from(place < free % count);
            worker.kept = Kept {
                slots: slots as u32,
                is_whole: place < whole,
                sequences_if_moderate: worker.cap(limits).unwrap_or(beside_light),
                sequences: worker.cap(limits).unwrap_or((proven - each(self.slots.max(1.0))) as u32),
            };
        }
    }
}
