//! The order of waiting jobs: by priority, then by fair share between tenants, then by rank.
//!
//! Fair share is start-time fair queueing. Each tenant has a tag that advances by the work it is
//! given over its weight, and the lowest tag goes first. A tenant that was idle starts from its
//! class's clock, so idleness earns no credit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::shares::FlowId;
use crate::schedule::session::Owner;
use crate::schedule::tuning::*;
use crate::schedule::{Job, JobId, Mechanism, Mechanisms, Models, ReplicaId, blend, count_down};

/// Holds a class or a flow only while it has a job waiting or running.
#[derive(Debug, Default)]
pub(in crate::schedule) struct Queue {
    classes: BTreeMap<Reverse<i32>, Class>,
    /// How many waiters want each model, or each particular replica.
    wanted: FxHashMap<Want, usize>,
    pub mechanisms: Mechanisms,
    pub len: usize,
    pub bytes: u64,
}

/// A job's place among its tenant's jobs.
#[derive(Clone, Copy, Debug)]
pub(in crate::schedule) struct Ticket {
    pub id: JobId,
    /// Lowest first; never negative.
    pub rank: f64,
    /// Predicted seconds of prefill.
    pub work: f64,
}

/// What would be served before some job.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::schedule) struct Ahead {
    pub jobs: f64,
    pub work: f64,
}

/// Whose jobs fill the queue, as one job sees it.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::schedule) struct Crowd {
    /// Several wait, and its tenant has half or more of an equal share of its class's waiters.
    pub own: bool,
    /// Room that it left would go to another tenant or to a lower class.
    pub others: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Want {
    Model(u64),
    Replica(ReplicaId),
}

#[derive(Debug, Default)]
struct Class {
    clock: f64,
    flows: FxHashMap<u64, Flow>,
    /// The tenants with waiters, by tag and by their weighted share of the queue.
    by_tag: BTreeSet<(u64, u64)>,
    by_size: BTreeSet<(u64, u64)>,
    total: Ahead,
}

/// One tenant's jobs in one class.
#[derive(Debug, Default)]
struct Flow {
    tag: f64,
    weight: f64,
    /// Waiting or running.
    jobs: usize,
    /// The mean charge for a job; zero until one is served.
    usual_work: f64,
    waiting: BTreeMap<(u64, JobId), f64>,
    work: f64,
    bytes: u64,
}

/// Estimates look at this many jobs, and fewer flows. What they miss makes them optimistic.
const LOOK_AHEAD: usize = 64;

impl Queue {
    /// Counts a job towards its tenant until [`Queue::leave`].
    pub fn enter(&mut self, job: &Job) {
        let class = self.classes.entry(Reverse(job.priority)).or_default();
        class.flows.entry(job.tenant).or_default().jobs += 1;
        let (clock, burst) = (class.clock, self.mechanisms.weigh(Mechanism::BurstCredit, BURST));
        class.change(job.tenant, |flow| {
            flow.weight = weight(job);
            if flow.waiting.is_empty() {
                flow.tag = flow.tag.max(clock - burst * flow.usual_work / flow.weight);
            }
        });
    }

    pub fn leave(&mut self, job: &Job) {
        let Some(class) = self.classes.get_mut(&Reverse(job.priority)) else { return };
        match class.flows.get_mut(&job.tenant) {
            Some(flow) if flow.jobs > 1 => flow.jobs -= 1,
            _ => drop(class.flows.remove(&job.tenant)),
        }
        if class.flows.is_empty() {
            self.classes.remove(&Reverse(job.priority));
        }
    }

    pub fn push(&mut self, job: &Job, ticket: Ticket) {
        let Some(class) = self.classes.get_mut(&Reverse(job.priority)) else { return };
        class.change(job.tenant, |flow| {
            flow.waiting.insert((ticket.rank.to_bits(), ticket.id), ticket.work);
            flow.work += ticket.work;
            flow.bytes += job.body_bytes;
        });
        class.total = Ahead { jobs: class.total.jobs + 1.0, work: class.total.work + ticket.work };
        *self.wanted.entry(want(job)).or_default() += 1;
        self.len += 1;
        self.bytes += job.body_bytes;
    }

    pub fn remove(&mut self, job: &Job, ticket: Ticket) {
        let Some(class) = self.classes.get_mut(&Reverse(job.priority)) else { return };
        class.change(job.tenant, |flow| {
            flow.waiting.remove(&(ticket.rank.to_bits(), ticket.id));
            flow.work -= ticket.work;
            flow.bytes -= job.body_bytes;
        });
        class.total = Ahead { jobs: class.total.jobs - 1.0, work: class.total.work - ticket.work };
        count_down(&mut self.wanted, want(job));
        self.len -= 1;
        self.bytes -= job.body_bytes;
    }

    /// Charges a job's expected work as it is dispatched.
    pub fn serve(&mut self, job: &Job, work: f64) {
        if let Some(class) = self.classes.get_mut(&Reverse(job.priority))
            && let Some(flow) = class.flows.get_mut(&job.tenant)
        {
            class.clock = class.clock.max(flow.tag);
            blend(&mut flow.usual_work, work, BURST);
        }
        self.charge(job, work);
    }

    /// Charges more work, or refunds some.
    pub fn charge(&mut self, job: &Job, work: f64) {
        if let Some(class) = self.classes.get_mut(&Reverse(job.priority)) {
            class.change(job.tenant, |flow| flow.tag = (flow.tag + work / flow.weight).max(0.0));
        }
    }

    pub fn crowd(&self, job: &Job) -> Crowd {
        let owns = |class: &Class| {
            let own = class.flows.get(&job.tenant).map_or(0, |flow| flow.waiting.len());
            (2 * own * class.by_tag.len()) as f64 >= class.total.jobs.max(1.0)
        };
        let own = self.len > 1 && self.classes.get(&Reverse(job.priority)).is_some_and(owns);
        let lower = self.classes.iter().any(|(rank, class)| rank.0 < job.priority && class.total.jobs > 0.0);
        Crowd { own, others: lower || self.len > 1 && !own }
    }

    /// Whether any waiter could use this replica. One that none can is no reason to go through them.
    pub fn wants(&self, replica: ReplicaId, models: &Models) -> bool {
        if self.wanted.len() < models.listed().len() {
            return self.wanted.keys().any(|want| match *want {
                Want::Model(model) => models.takes(model),
                Want::Replica(wanted) => wanted == replica,
            });
        }
        let models = models.listed();
        let mut offered = models.iter().map(|&model| Want::Model(model)).chain([Want::Replica(replica)]);
        models.is_empty() || offered.any(|want| self.wanted.contains_key(&want))
    }

    /// The waiters in order of service, as long as none is served.
    pub fn iter(&self) -> impl Iterator<Item = JobId> {
        self.heads(usize::MAX)
    }

    /// The same, with no more than `most` of each tenant.
    pub fn heads(&self, most: usize) -> impl Iterator<Item = JobId> {
        self.flows().flat_map(move |(_, waiters)| waiters.take(most))
    }

    /// The flows that have waiters, in order, each with its waiters in order.
    pub fn flows(&self) -> impl Iterator<Item = (FlowId, impl Iterator<Item = JobId>)> {
        self.classes.iter().flat_map(|(&Reverse(priority), class)| {
            class.by_tag.iter().filter_map(move |&(_, tenant)| {
                let waiters = class.flows.get(&tenant)?.waiting.keys().map(|&(_, id)| id);
                Some((FlowId { priority, tenant }, waiters))
            })
        })
    }

    pub fn ahead(&self, job: &Job, rank: f64) -> Ahead {
        let mut ahead = Ahead::default();
        let mut add =
            |jobs: f64, work: f64| ahead = Ahead { jobs: ahead.jobs + jobs, work: ahead.work + work };
        for (_, class) in self.classes.range(..Reverse(job.priority)) {
            add(class.total.jobs, class.total.work);
        }
        if let Some(class) = self.classes.get(&Reverse(job.priority)) {
            let own = class.flows.get(&job.tenant).map_or_else(Ahead::default, |flow| flow.before(rank));
            add(own.jobs, own.work);
            // Meanwhile every other tenant is served in proportion to its weight.
            let others = class.by_tag.iter().filter(|(_, tenant)| *tenant != job.tenant && own.jobs > 0.0);
            for flow in others.take(LOOK_AHEAD / 8).filter_map(|(_, tenant)| class.flows.get(tenant)) {
                let share = (own.work * flow.weight / weight(job) / flow.work.max(1e-9)).min(1.0);
                add(share * flow.waiting.len() as f64, share * flow.work);
            }
        }
        ahead
    }

    /// The waiter that should give up its place to `job`: the last of the tenant that holds the most
    /// of the lowest class, unless `job` would then hold more and does not `insist`.
    pub fn weakest(&self, job: &Job, insist: bool) -> Option<JobId> {
        let (priority, class) =
            self.classes.range(Reverse(job.priority)..).rfind(|(_, class)| !class.by_size.is_empty())?;
        let largest = class.flows.get(&class.by_size.last()?.1)?;
        let own = class.flows.get(&job.tenant).map_or(0.0, Flow::size);
        let wanted = own + (1.0 + job.body_bytes as f64 / PLACE_BYTES) / weight(job);
        let yields = insist || priority.0 < job.priority || largest.size() >= wanted + 0.5 / largest.weight;
        largest.waiting.last_key_value().filter(|_| yields).map(|(&(_, id), _)| id)
    }

    #[cfg(test)]
    pub fn is_clear(&self) -> bool {
        self.classes.is_empty() && self.wanted.is_empty() && self.len == 0 && self.bytes == 0
    }
}

impl Class {
    /// Changes a flow and keeps both orders in step. Floats that are not negative sort as their bits do.
    fn change(&mut self, tenant: u64, change: impl FnOnce(&mut Flow)) {
        let Some(flow) = self.flows.get_mut(&tenant) else { return };
        if !flow.waiting.is_empty() {
            self.by_tag.remove(&(flow.tag.to_bits(), tenant));
            self.by_size.remove(&(flow.size().to_bits(), tenant));
        }
        change(flow);
        if !flow.waiting.is_empty() {
            self.by_tag.insert((flow.tag.to_bits(), tenant));
            self.by_size.insert((flow.size().to_bits(), tenant));
        }
    }
}

impl Flow {
    fn size(&self) -> f64 {
        (self.waiting.len() as f64 + self.bytes as f64 / PLACE_BYTES) / self.weight
    }

    fn before(&self, rank: f64) -> Ahead {
        let split = (rank.to_bits(), JobId(u64::MAX));
        let sum =
            |ahead: Ahead, (_, work): (_, &f64)| Ahead { jobs: ahead.jobs + 1.0, work: ahead.work + work };
        let behind = self.waiting.range(split..).take(LOOK_AHEAD).fold(Ahead::default(), sum);
        if behind.jobs < LOOK_AHEAD as f64 {
            Ahead { jobs: self.waiting.len() as f64 - behind.jobs, work: (self.work - behind.work).max(0.0) }
        } else {
            self.waiting.range(..split).take(LOOK_AHEAD).fold(Ahead::default(), sum)
        }
    }
}

fn want(job: &Job) -> Want {
    job.only.map_or(Want::Model(job.model), Want::Replica)
}

fn weight(job: &Job) -> f64 {
    Owner::of(job).weight()
}
