//! What each active flow asks of a pool, what its share is, and which flows are heavy.

use super::shares::FlowId;
use crate::schedule::session::Owner;
use crate::schedule::tuning::*;
use crate::schedule::worker::Worker;
use crate::schedule::{Job, Limits, blend};

#[derive(Debug, Default)]
pub(super) struct Demand {
    weight: f64,
    began_at: f64,
    pub seen_at: f64,
    /// Lately, as of `seen_at`: the seconds of prefill that it has asked for, the sum of their squares, and
    /// the sequences that have ended.
    work: f64,
    work_squared: f64,
    ended: f64,
    /// Over its jobs that wait or run.
    pub sequences: u64,
    pub bytes: u64,
    /// The sequences of those that run.
    pub running: u64,
    /// About the most sequences that it has lately had at once, as of `seen_at`.
    pub peak: f64,
    /// Seconds that its jobs usually have to spare before their deadline, and the pace that the latest asked for.
    slack: Option<f64>,
    tpot: Option<f64>,
    /// What it may have before it is over its share, and the part of its class's weight that it has.
    share: Amounts,
    pub weight_share: f64,
    /// How many times its share it asked for at the last review.
    pub excess: f64,
    pub is_heavy: bool,
    /// It is heavy for its prompts, and not only for its sequences.
    pub has_heavy_prompts: bool,
}

/// Workers busy with prefill, sequences, and bytes of context.
type Amounts = [f64; 3];

impl Demand {
    pub fn new(now: f64) -> Self {
        Self { began_at: now, seen_at: now, ..Self::default() }
    }

    pub fn arrive(&mut self, now: f64, job: &Job, work: f64) {
        self.advance(now);
        self.work += work;
        self.work_squared += work * work;
        self.peak = self.peak.max(self.sequences as f64 + f64::from(job.sequences()));
        self.weight = Owner::of(job).weight();
        self.tpot = job.tpot.map(|tpot| tpot.as_secs_f64());
        let slack = job.first_token_by.map(|by| by.saturating_sub(job.arrived).as_secs_f64() - work);
        if let Some(slack) = slack.filter(|slack| *slack > 0.0) {
            blend(self.slack.get_or_insert(slack), slack, SCALE_MEMORY);
        }
    }

    pub fn finish(&mut self, now: f64, job: &Job) {
        self.advance(now);
        self.running = self.running.saturating_sub(job.sequences().into());
        self.ended += f64::from(job.sequences());
    }

    /// How many times its share it asks for, of whatever it is furthest over in.
    pub fn excess_now(&self, now: f64) -> f64 {
        self.excesses(now).into_iter().fold(0.0, f64::max)
    }

    fn excesses(&self, now: f64) -> Amounts {
        let amounts = self.amounts(now);
        std::array::from_fn(|resource| amounts[resource] / self.share[resource].max(1e-9))
    }

    pub fn busy_workers(&self, now: f64) -> f64 {
        self.rate(now, self.work)
    }

    /// Sequences that end in a second.
    pub fn turnover(&self, now: f64) -> f64 {
        self.rate(now, self.ended)
    }

    /// The length of the prefill that a worker is likely to be in, when it is in one of this flow's.
    pub fn long_work(&self) -> f64 {
        self.work_squared / self.work.max(1e-9)
    }

    /// Seconds of another's prefill that its jobs can bear to be behind.
    pub fn tolerance(&self, unit: f64) -> f64 {
        let by_deadline = self.slack.map_or(TOLERATED_UNITS * unit, |slack| SLACK_LENT * slack);
        by_deadline.min(self.tpot.map_or(f64::MAX, |tpot| STEPS_LENT * tpot)).max(unit)
    }

    fn advance(&mut self, now: f64) {
        let keep = self.decay(now);
        self.work *= keep;
        self.work_squared *= keep;
        self.ended *= keep;
        self.peak *= keep.powf(DEMAND_MEMORY / TENANT_ACTIVE_FOR);
        self.seen_at = now;
    }

    fn decay(&self, now: f64) -> f64 {
        (-(now - self.seen_at) / DEMAND_MEMORY).exp()
    }

    /// A new flow's sums cover less time.
    fn rate(&self, now: f64, sum: f64) -> f64 {
        let covered = DEMAND_MEMORY * (1.0 - (-(now - self.began_at) / DEMAND_MEMORY).exp());
        sum * self.decay(now) / covered.max(1.0)
    }

    fn amounts(&self, now: f64) -> Amounts {
        [self.busy_workers(now), self.sequences as f64, self.bytes as f64]
    }
}

/// Gives each flow its share and says whether it is heavy. `flows` are in order of class, from the highest.
pub(super) fn judge(
    now: f64,
    flows: &mut [(FlowId, &mut Demand)],
    workers: &[Worker],
    limits: &Limits,
    unit: f64,
) {
    let mut left = capacity(workers, limits);
    let (mut lengths, mut least) = (Vec::new(), f64::MAX);
    let (mut least_work, mut least_bytes) = (f64::MAX, f64::MAX);
    for class in flows.chunk_by_mut(|(one, _), (other, _)| one.priority == other.priority) {
        divide(now, class, &mut left);
        lengths.extend(class.iter().map(|(_, demand)| demand.long_work().max(unit)));
        let middle = (lengths.len() - 1) / 2;
        let (_, &mut usual, _) = lengths.select_nth_unstable_by(middle, f64::total_cmp);
        let weigh = |demand: &Demand| demand.excess.max(demand.long_work() / (FAR_LONGER * usual));
        let mut most = 0.0_f64;
        for (_, demand) in class.iter_mut() {
            demand.excess = demand.excess_now(now);
            (least, most) = (least.min(weigh(demand)), most.max(weigh(demand)));
            let [work, _, bytes] = demand.excesses(now);
            (least_work, least_bytes) = (least_work.min(work), least_bytes.min(bytes));
        }
        // A neighbour's load swells what anyone has in flight, so a flow is heavy only beside a much lighter one.
        for (_, demand) in class {
            let is_far_over = |amount: f64, least: f64| amount > 1f64.max(HEAVIER * least);
            let [work, _, bytes] = demand.excesses(now);
            // For the heaviest, it is enough that another has much lighter prompts.
            let has_larger_prompts = is_far_over(work, least_work) || is_far_over(bytes, least_bytes);
            demand.is_heavy =
                is_far_over(weigh(demand), least) || has_larger_prompts && weigh(demand) >= most;
            demand.has_heavy_prompts =
                demand.is_heavy && (work.max(bytes) > 1.0 || demand.long_work() > FAR_LONGER * usual);
        }
    }
}

/// What a worker with no known cap is taken to run at once.
pub(super) fn proven_sequences(workers: &[Worker]) -> f64 {
    workers.iter().map(|worker| f64::from(worker.sequence_cap.peak())).fold(PRESUMED_SEQUENCES, f64::max)
}

fn capacity(workers: &[Worker], limits: &Limits) -> Amounts {
    let (mut sums, proven) = ([0.0; 3], proven_sequences(workers));
    for worker in workers.iter().filter(|worker| worker.available) {
        sums[0] += 1.0;
        sums[1] += worker.cap(limits).map_or(proven, f64::from);
        sums[2] += worker.index.capacity().bytes();
    }
    sums
}

/// Max-min fair shares of what higher classes have `left`: what one flow does not want is divided among the rest.
fn divide(now: f64, class: &mut [(FlowId, &mut Demand)], left: &mut Amounts) {
    let weight: f64 = class.iter().map(|(_, demand)| demand.weight).sum();
    let amounts: Vec<_> = class.iter().map(|(_, demand)| (demand.amounts(now), demand.weight)).collect();
    for (resource, left) in left.iter_mut().enumerate() {
        let mut wants: Vec<_> =
            amounts.iter().map(|(amounts, weight)| (amounts[resource] / weight, *weight)).collect();
        wants.sort_unstable_by(|one, other| one.0.total_cmp(&other.0));
        let (mut level, mut rest, mut rest_weight) = (0.0, *left, weight);
        for &(want, weight) in &wants {
            level = rest / rest_weight.max(weight);
            if want >= level {
                break;
            }
            rest -= want * weight;
            rest_weight -= weight;
        }
        // The one that wants the most is stopped sooner, so that room is left before it runs out.
        let most = wants.last().map_or(0.0, |(want, _)| *want);
        for ((_, demand), (amounts, _)) in class.iter_mut().zip(&amounts) {
            let is_largest = amounts[resource] / demand.weight >= most;
            demand.share[resource] = level * demand.weight * if is_largest { USABLE } else { 1.0 };
            demand.weight_share = demand.weight / weight;
        }
        *left = (*left - wants.iter().map(|(want, weight)| want * weight).sum::<f64>()).max(0.0);
    }
}
