//! How fast one replica's streams are moving, against what they asked for.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::schedule::Job;
use crate::schedule::queue::shares::FlowId;
use crate::schedule::tuning::*;

#[derive(Debug, Default)]
pub(in crate::schedule) struct Pace {
    seconds: f64,
    tokens: f64,
    sampled_at: f64,
    /// The shortest mean gap lately, and the shortest with no prefill under way, which is all that
    /// holding work back could achieve. In seconds per event: tokens per event may not be known yet.
    best: Option<f64>,
    rested: Option<f64>,
    tokens_per_event: f64,
    /// One for each target that running jobs have, so at most two for each job.
    guards: Vec<Guard>,
    /// Against the pace at which streams have nearly stopped.
    crawl: Debt,
}

/// The part of a [`Pace`] that is about the engine, and not about the jobs that run now.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::schedule) struct SavedPace {
    seconds: f64,
    tokens: f64,
    best: Option<f64>,
    rested: Option<f64>,
    tokens_per_event: f64,
}

/// What some running jobs have asked for. It never holds back a higher class.
#[derive(Debug)]
struct Guard {
    target: Target,
    jobs: u32,
    debt: Debt,
    /// A caller's own target holds back other tenants of its class only from the pace that its `share`
    /// of the worker's time would give it.
    debt_of_others: Debt,
    share: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Target {
    gap: Option<Duration>,
    priority: i32,
    /// The tenant whose own it is, or `None` if the operator has set it.
    tenant: Option<u64>,
}

/// Seconds by which the mean stream has fallen behind a guarded pace; negative if it is ahead.
/// Holding work back until this is made up keeps the mean gap right, however long a step is.
#[derive(Clone, Copy, Debug)]
struct Debt(f64);

/// What a worker's streams need of one flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::schedule) enum Strain {
    None,
    /// They are behind a target.
    Behind,
    /// They have no target that concerns it, and have nearly stopped.
    Crawling,
}

/// One stream's recent progress.
#[derive(Clone, Copy, Debug)]
pub(in crate::schedule) struct PaceSample {
    pub seconds: f64,
    pub events: f64,
    pub tokens_per_event: f64,
    /// The replica did no prefill meanwhile.
    pub quiet: bool,
}

impl Pace {
    /// Takes in the progress of one of `streams` streams. A thousand tokens of prefill take `unit`.
    pub fn observe(&mut self, now: f64, sample: PaceSample, streams: u32, unit: f64) {
        let PaceSample { seconds, events, tokens_per_event, quiet } = sample;
        let (tokens, streams) = (events * tokens_per_event, f64::from(streams.max(1)));
        if self.gap(now).is_none() {
            self.seconds = 0.0;
            self.tokens = 0.0;
            self.forgive(f64::MAX);
        }
        let share = tokens / (PACE_MEMORY * streams + tokens);
        self.seconds = self.seconds * (1.0 - share) + seconds;
        self.tokens = self.tokens * (1.0 - share) + tokens;
        self.sampled_at = now;
        self.tokens_per_event = tokens_per_event;
        // Both creep up, faster under light load, to follow a replica that has become slower for good.
        let creep = if quiet { 1.0 + share / streams.powi(2) } else { 1.0 };
        let lower =
            |least: Option<f64>, gap: f64| Some(least.map_or(gap, |least| gap.min(least.max(1e-4) * creep)));
        self.best = lower(self.best, tokens_per_event * self.seconds / self.tokens);
        if quiet {
            self.rested = lower(self.rested, seconds / events);
        }
        let crawl = (CRAWL * self.per_token(self.best)).max(CRAWL_UNITS * unit);
        let add = |debt: &mut Debt, guarded: f64| debt.add((seconds - guarded * tokens) / streams, guarded);
        let (mut guarded, mut is_hopeless) = (None, add(&mut self.crawl, crawl));
        let rested = self.per_token(self.rested);
        for guard in &mut self.guards {
            let Some(gap) = guard.reachable(rested) else {
                guard.forgive();
                continue;
            };
            add(&mut guard.debt_of_others, (GUARD * gap).max(rested / guard.share));
            let is_at_most = add(&mut guard.debt, GUARD * gap);
            if guarded.is_none_or(|tightest| GUARD * gap < tightest) {
                guarded = Some(GUARD * gap);
                is_hopeless = is_at_most;
            }
        }
        // Slow with no prefill to blame, and with few streams or for long: the engine or its readers
        // are just that slow, and holding other work back will not help.
        if quiet && seconds > guarded.unwrap_or(crawl) * tokens && (streams <= FEW_STREAMS || is_hopeless) {
            self.best = Some(seconds / events);
            self.rested = self.best;
            self.forgive(seconds / tokens);
        }
    }

    pub fn save(&self) -> SavedPace {
        let Self { seconds, tokens, best, rested, tokens_per_event, .. } = *self;
        SavedPace { seconds, tokens, best, rested, tokens_per_event }
    }

    /// The gap counts as the last one known, and not as that of any stream now.
    pub fn restore(&mut self, saved: SavedPace) {
        if self.last_gap().is_none() {
            let SavedPace { seconds, tokens, best, rested, tokens_per_event } = saved;
            let (sampled_at, rest) = (f64::MIN, std::mem::take(self));
            *self = Self { seconds, tokens, best, rested, tokens_per_event, sampled_at, ..rest };
        }
    }

    /// Seconds per token, unless no stream has reported lately.
    pub fn gap(&self, now: f64) -> Option<f64> {
        self.last_gap().filter(|gap| now - self.sampled_at < (PACE_LIFE * gap).max(1.0))
    }

    pub fn last_gap(&self) -> Option<f64> {
        (self.tokens > 0.0).then(|| self.seconds / self.tokens)
    }

    /// The share of its time that goes on more than the bare steps of one stream, and the share at which
    /// its streams would fall to their guarded pace. Unlike the gap, that share is in proportion to the load.
    pub fn busy_share(&self, now: f64, unit: f64) -> Option<(f64, f64)> {
        let (gap, best) = (self.gap(now)?, self.per_token(self.best));
        let targets = self.guards.iter().filter_map(|guard| guard.reachable(best));
        let guarded = targets.reduce(f64::min).map(|target| GUARD * target);
        let guarded = guarded.unwrap_or((CRAWL * best).max(CRAWL_UNITS * unit));
        (gap > best).then(|| (1.0 - best / gap, 1.0 - best / guarded))
    }

    pub fn strain(&self, now: f64, flow: FlowId) -> Strain {
        if self.gap(now).is_none() {
            return Strain::None;
        }
        let (mut has_target, mut has_streams, rested) = (false, false, self.per_token(self.rested));
        for guard in self.guards.iter().filter(|guard| guard.target.priority >= flow.priority) {
            has_streams = true;
            if guard.reachable(rested).is_none() {
                continue;
            }
            let Target { priority, tenant, .. } = guard.target;
            let is_binding = priority > flow.priority || tenant.is_none_or(|tenant| tenant == flow.tenant);
            has_target |= is_binding;
            if (if is_binding { guard.debt } else { guard.debt_of_others }).0 > 0.0 {
                return Strain::Behind;
            }
        }
        if has_streams && !has_target && self.crawl.0 > 0.0 { Strain::Crawling } else { Strain::None }
    }

    /// Falls whenever its streams stop holding somebody back.
    pub fn debts(&self) -> usize {
        let debts = self.guards.iter().flat_map(|guard| [guard.debt, guard.debt_of_others]);
        debts.chain([self.crawl]).filter(|debt| debt.0 > 0.0).count()
    }

    #[cfg(test)]
    pub fn has_target(&self) -> bool {
        !self.guards.is_empty()
    }

    pub fn too_slow_for(&self, now: f64, target: f64) -> bool {
        self.gap(now).is_some_and(|gap| gap > GUARD * target)
    }

    /// `share` is that of the job's tenant in its class.
    pub fn add_job(&mut self, job: &Job, share: f64) {
        for target in Target::all_of(job) {
            if let Some(guard) = self.guards.iter_mut().find(|guard| guard.target == target) {
                guard.jobs += 1;
                guard.share = share;
            } else {
                let debt = Debt::default();
                self.guards.push(Guard { target, jobs: 1, debt, debt_of_others: debt, share });
            }
        }
    }

    pub fn remove_job(&mut self, job: &Job) {
        for target in Target::all_of(job) {
            self.guards.retain_mut(|guard| {
                guard.jobs -= u32::from(guard.target == target);
                guard.jobs > 0
            });
        }
    }

    /// Zero until known. Gaps under a millisecond are beyond measuring.
    fn per_token(&self, per_event: Option<f64>) -> f64 {
        per_event.map_or(0.0, |gap| (gap / self.tokens_per_event).max(1e-3))
    }

    /// Clears what is owed to any pace that is quicker than `gap`.
    fn forgive(&mut self, gap: f64) {
        self.crawl = Debt::default();
        for guard in &mut self.guards {
            if guard.target.gap.is_some_and(|target| GUARD * target.as_secs_f64() < gap) {
                guard.forgive();
            }
        }
    }
}

impl Guard {
    /// Its target, if a worker with this `rested` pace can meet it at all.
    fn reachable(&self, rested: f64) -> Option<f64> {
        self.target.gap.map(|gap| gap.as_secs_f64()).filter(|gap| *gap >= REACHABLE * rested)
    }

    fn forgive(&mut self) {
        self.debt = Debt::default();
        self.debt_of_others = Debt::default();
    }
}

impl Target {
    /// The class's target, or the caller's if that is looser, and then any tighter one of the caller's own.
    fn all_of(job: &Job) -> impl Iterator<Item = Self> {
        let class = Self {
            gap: job.class_tpot.and(job.tpot.max(job.class_tpot)),
            priority: job.priority,
            tenant: None,
        };
        let own = Self { gap: job.tpot, priority: job.priority, tenant: Some(job.tenant) };
        [class].into_iter().chain((own.gap.is_some() && own.gap != class.gap).then_some(own))
    }
}

impl Default for Debt {
    fn default() -> Self {
        Self(f64::MIN)
    }
}

impl Debt {
    /// Says whether it is as large as it gets.
    fn add(&mut self, seconds: f64, guarded: f64) -> bool {
        let (least, most) = (-PACE_CREDIT * guarded, PACE_DEBT * guarded.max(1e-3));
        self.0 = (self.0.max(least) + seconds).clamp(least, most);
        self.0 == most
    }
}
