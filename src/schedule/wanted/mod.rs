//! How many replicas the pool should have, for an autoscaler. `docs/scaling.md` describes the policy.
//!
//! The pool is sampled at a steady pace. [`load`] turns the latest samples into the workers that the
//! traffic needs now, and [`forecast`] turns the history of that need into a steady whole number.

mod forecast;
mod load;

use std::collections::VecDeque;
use std::time::Duration;

use self::forecast::Forecast;
use self::load::Sample;
use super::estimate::averages::charge;
use super::session::RollingSum;
use super::tuning::*;
use super::{Job, Refusal, RefusalKind, Scheduler};

#[derive(Debug, Default)]
pub(super) struct Wanted {
    /// What has happened since the last sample was taken.
    open: Sample,
    sampled_at: Option<f64>,
    /// The latest [`LOAD_SAMPLES`].
    samples: VecDeque<Sample>,
    forecast: Forecast,
    /// Of the sessions that keep coming back.
    live_bytes: RollingSum,
    /// When a request last arrived, waited or ran.
    active_at: Option<f64>,
}

impl Scheduler {
    /// The replicas that the pool should have one [`Limits::startup`](super::Limits::startup) from now.
    pub fn replicas_wanted(&mut self, now: Duration) -> u32 {
        let now = self.advance(now);
        let wanted = self.wanted.forecast.replicas().max(u32::from(self.was_active_lately(now)));
        // A gateway that has just started knows too little to have any replica stopped.
        if self.wanted.forecast.is_young() { wanted.max(self.available_replicas()) } else { wanted }
    }

    /// A job's size for comparing what arrives with what is sent. Further tries of a job are no new demand.
    pub(super) fn demand_of(&self, job: &Job) -> f64 {
        if job.retry.is_some() {
            return 0.0;
        }
        let output = self.averages.output_bytes() * f64::from(job.sequences());
        charge(self.limits.stage, job.prompt.bytes() as f64, output)
    }

    /// Counts a job that has arrived, unless it was refused for a reason that more replicas would not cure.
    pub(super) fn note_offered(&mut self, demand: f64, refusal: Option<Refusal>) {
        self.wanted.active_at = Some(self.now.as_secs_f64());
        let is_futile = |refusal: Refusal| refusal.hopeless || refusal.kind == RefusalKind::NoReplica;
        if !refusal.is_some_and(is_futile) {
            self.wanted.open.offered += demand;
        }
    }

    /// Counts a job that has gone to a worker, where its prefill is expected to take `work` seconds.
    pub(super) fn note_sent(&mut self, job: &Job, work: f64) {
        let allowed = job.first_token_by.map(|by| by.saturating_sub(job.arrived).as_secs_f64());
        let slack = allowed.map_or(LONG_WAIT, |allowed| allowed - work).max(MIN_WINDOW);
        self.wanted.open.sent += self.demand_of(job);
        self.wanted.open.own_prefill += work;
        self.wanted.open.blocking += work * (work / slack).min(1.0);
    }

    /// Takes the samples that are due. Nothing has changed since the last call, so one reading serves for all.
    pub(super) fn sample_load(&mut self, now: f64) {
        let interval = (self.limits.startup.as_secs_f64() / STARTUP_SAMPLES as f64).max(MIN_WINDOW);
        let last = *self.wanted.sampled_at.get_or_insert(now);
        if now - last < interval {
            return;
        }
        let due = ((now - last) / interval).floor();
        self.wanted.sampled_at = Some(last + due * interval);
        let mut sample = self.read_load(now, interval);
        let available = self.available_replicas();
        let is_active = self.was_active_lately(now);
        // With no replica or no measured speed, a low reading does not mean that little is needed.
        let is_blind = is_active && (available == 0 || !self.knows_load());
        let ranks: f64 = self.workers.iter().filter(|worker| worker.rank == 0).count() as f64;
        let ranks = (self.workers.len() as f64 / ranks.max(1.0)).max(1.0);
        let wanted = &mut self.wanted;
        for _ in 0..(due as usize).min(LOAD_SAMPLES + TREND_SAMPLES) {
            if wanted.samples.len() == LOAD_SAMPLES {
                wanted.samples.pop_front();
            }
            wanted.samples.push_back(sample);
            sample = sample.without_events();
            let floor = if is_blind { available.max(wanted.forecast.replicas()) } else { 0 };
            wanted.forecast.add(load::workers_needed(&wanted.samples) / ranks, floor);
        }
    }

    fn knows_load(&self) -> bool {
        self.averages.presumed().calibrated()
            || self.workers.iter().any(|worker| worker.pace.last_gap().is_some() || worker.hold_time > 0.0)
    }

    fn was_active_lately(&self, now: f64) -> bool {
        let idle_after = IDLE_STARTUPS * self.limits.startup.as_secs_f64();
        !self.waiters.is_empty()
            || !self.running.is_empty()
            || self.wanted.active_at.is_some_and(|at| now - at < idle_after)
    }

    fn available_replicas(&self) -> u32 {
        self.workers.iter().filter(|worker| worker.is_staying() && worker.rank == 0).count() as u32
    }
}
