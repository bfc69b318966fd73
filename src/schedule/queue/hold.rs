//! Turns that wait in the gateway for cache space: how long, in which order, and how they get out.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::admit::Waiter;
use super::fair::Queue;
use crate::schedule::place::Candidates;
use crate::schedule::residency::Applicant;
use crate::schedule::session::{Owner, SessionId};
use crate::schedule::tuning::*;
use crate::schedule::{Decision, Job, JobId, Limits, Scheduler, duration};

/// The jobs that are held. They are apart from those that wait for time, which pass them.
#[derive(Debug, Default)]
pub(in crate::schedule) struct Held {
    pub queue: Queue,
    /// When to look again whether one of them fits.
    pub review_at: Duration,
    /// Jobs that have found space and now wait for time. More would only find the same space.
    pub released: FxHashMap<Contest, usize>,
}

/// The jobs that compete as equals for the same space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::schedule) struct Contest {
    model: u64,
    priority: i32,
    tenant: u64,
}

/// A job's dealings with cache space, once it has been held.
#[derive(Clone, Copy, Debug)]
pub(in crate::schedule) struct Hold {
    /// When this job was first held, and when the turn that it is a retry of was.
    pub began: f64,
    since: f64,
    /// When it goes in whatever it displaces.
    pub overdue_at: f64,
    pub state: HoldState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::schedule) enum HoldState {
    Held,
    /// It waits for time like any other job, and is held again if its space is taken meanwhile.
    Released,
}

/// Bounds the work of one review: the jobs weighed for each tenant, and jobs times workers.
const WEIGHED_OF_TENANT: usize = 16;
const WEIGHED_OFFERS: usize = 512;

impl Contest {
    pub fn of(job: &Job) -> Self {
        Self { model: job.model, priority: job.priority, tenant: job.tenant }
    }
}

impl Scheduler {
    /// A job's claim on cache space, which grows with the time that its turn has waited.
    pub(in crate::schedule) fn applicant<'a>(
        &self,
        now: f64,
        job: &'a Job,
        session: Option<SessionId>,
        hold: Option<Hold>,
    ) -> Applicant<'a> {
        let mut applicant =
            Applicant { prompt: &job.prompt, owner: Owner::of(job), session, courtesy: 1.0, overdue: false };
        let since = self.first_try(job, session);
        // Most jobs have only just arrived.
        if hold.is_some() || now - since > MIN_WINDOW {
            let hold = hold.unwrap_or_else(|| self.new_hold(now, job, since));
            let progress = (now - hold.since) / (hold.overdue_at - hold.since).max(1e-9);
            applicant.courtesy = (1.0 - (progress / LADDER).powi(2)).max(0.0);
            applicant.overdue = now >= hold.overdue_at;
        }
        applicant
    }

    /// When a job's turn first arrived, if that was refused or given up.
    pub(in crate::schedule) fn first_try(&self, job: &Job, session: Option<SessionId>) -> f64 {
        let earlier = session.and_then(|id| self.sessions.get(id)?.waiting_since);
        earlier.unwrap_or(f64::MAX).min(job.arrived.as_secs_f64())
    }

    /// Makes a job that is in no queue wait for cache space. `candidates` are the workers that lack it.
    pub(in crate::schedule) fn hold(&mut self, now: f64, mut waiter: Waiter, candidates: &Candidates) {
        let (id, job) = (waiter.ticket.id, &waiter.job);
        waiter.session = self.keep_seniority(now, job, waiter.session, candidates);
        if waiter.hold.is_none() {
            self.decisions.push_back(Decision::Hold(id));
        }
        let hold =
            waiter.hold.unwrap_or_else(|| self.new_hold(now, job, self.first_try(job, waiter.session)));
        waiter.hold = Some(Hold { state: HoldState::Held, ..hold });
        waiter.ticket.rank = hold.since;
        waiter.preference = None;
        let due =
            self.last_start(&waiter, candidates).min(duration(hold.overdue_at) + Duration::from_micros(1));
        if self.held.queue.len == 0 {
            self.held.review_at = self.now + self.review_interval();
        }
        self.enqueue(waiter, due);
    }

    /// Notes since when a turn has waited, for a later try to go by. Returns its session.
    pub(in crate::schedule) fn keep_seniority(
        &mut self,
        now: f64,
        job: &Job,
        session: Option<SessionId>,
        candidates: &Candidates,
    ) -> Option<SessionId> {
        let arrived = job.arrived.as_secs_f64();
        let known =
            session.or_else(|| self.sessions.find(&job.prompt)).filter(|&id| self.sessions.get(id).is_some());
        let id = known.or_else(|| self.sessions.begin(arrived, &job.prompt, Owner::of(job)))?;
        let session = self.sessions.get_mut(id)?;
        if known.is_none() {
            session.shared = candidates.least(|candidate| candidate.held.bytes);
        }
        session.waiting_since.get_or_insert(arrived);
        self.sessions.wait_until(Some(id), now);
        Some(id)
    }

    /// Moves a held job to the queue for time.
    pub(in crate::schedule) fn release_hold(&mut self, id: JobId, candidates: &Candidates) {
        let Some(waiter) = self.waiters.get(&id) else { return };
        self.held.queue.serve(&waiter.job, waiter.job.prompt.bytes() as f64);
        let Some(mut waiter) = self.dequeue(id) else { return };
        waiter.hold = waiter.hold.map(|hold| Hold { state: HoldState::Released, ..hold });
        waiter.ticket = self.ticket(id, &waiter.job, waiter.session, &candidates.best.held);
        let due = self.last_start(&waiter, candidates);
        self.enqueue(waiter, due);
    }

    /// Releases the first held job that fits somewhere, if it is time to look.
    pub(in crate::schedule) fn review_held(&mut self, now: f64) {
        if self.held.queue.len == 0 || self.held.review_at > self.now {
            return;
        }
        self.held.review_at = self.now + self.review_interval();
        let most = (WEIGHED_OFFERS / self.workers.len().max(1)).max(2);
        let heads: Vec<_> = self.held.queue.heads(WEIGHED_OF_TENANT.min(most / 2)).take(most).collect();
        for id in heads {
            let Some(Waiter { job, session, hold, .. }) = self.waiters.get(&id) else { continue };
            let released = self.held.released.get(&Contest::of(job)).copied().unwrap_or(0);
            if released > self.workers.len() / WORKERS_A_RELEASE {
                continue;
            }
            let applicant = self.applicant(now, job, *session, *hold);
            let candidates = self.candidates(now, job, &applicant, false);
            if let Some(candidates) = candidates.filter(|candidates| candidates.have_space()) {
                return self.release_hold(id, &candidates);
            }
        }
    }

    fn new_hold(&self, now: f64, job: &Job, since: f64) -> Hold {
        let cold = self.cold_prefill();
        let longest = (LONGEST_HOLD * cold)
            .min(self.limits.max_wait.unwrap_or_default().max(Limits::HOLD).as_secs_f64());
        // Letting everyone in within a short limit would evict everyone. Such a job is refused instead,
        // and gets in when its retries have waited for long enough.
        let max_wait = self.limits.max_wait.filter(|_| job.first_token_by.is_none());
        let timeout = job.give_up_at.map(|at| at.saturating_sub(job.arrived));
        let limits = [max_wait, job.patience, timeout].into_iter().flatten().map(|limit| limit.as_secs_f64());
        let end = since + limits.filter(|&limit| limit >= SHORTEST_HOLD * cold).fold(longest, f64::min);
        // The first token is due by then, behind the prefill of others.
        let own = self.averages.model.curve.work(job.prompt.span(0.0));
        let overdue_at = (end - own - PREFILLS_AHEAD * cold).max(since.midpoint(end));
        Hold { began: now, since, overdue_at, state: HoldState::Held }
    }

    /// Seconds to compute the usual resident session again: the time scale of everything here.
    fn cold_prefill(&self) -> f64 {
        let crowded = || self.workers.iter().filter(|worker| worker.is_crowded());
        let sum: f64 = crowded().map(|worker| worker.residents.cold_prefill()).sum();
        sum / crowded().count().max(1) as f64
    }

    fn review_interval(&self) -> Duration {
        duration(
            (self.cold_prefill() / (HOLD_REVIEWS * self.workers.len().max(1) as f64))
                .clamp(MIN_WINDOW, LATEST_REVIEW),
        )
    }
}
