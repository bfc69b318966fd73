//! Whether a job runs now, waits or is refused, and every way for a waiter to be refused later.

use std::time::Duration;

use super::dispatch::Preference;
use super::fair::Ticket;
use super::hold::{Contest, Hold, HoldState};
use super::stranded::Stranded;
use crate::schedule::estimate::prefix_index::Match;
use crate::schedule::place::{Candidate, Candidates, Space};
use crate::schedule::session::SessionId;
use crate::schedule::tuning::*;
use crate::schedule::{
    Decision, Job, JobId, Limits, Mechanism, Refusal, RefusalKind, Scheduler, count_down, duration,
};

/// A job that has no worker yet.
#[derive(Debug)]
pub(in crate::schedule) struct Waiter {
    pub job: Job,
    pub ticket: Ticket,
    pub session: Option<SessionId>,
    pub preference: Option<Preference>,
    pub hold: Option<Hold>,
    pub stranded: Stranded,
    /// Its entry in the scheduler's timers.
    pub(super) due: Duration,
}

/// Refusals on a prediction since the last dispatch.
#[derive(Debug, Default)]
pub(in crate::schedule) struct RefusalStreak {
    pub count: u32,
    pub since: f64,
}

impl Waiter {
    fn new(job: Job, ticket: Ticket, session: Option<SessionId>) -> Self {
        Self {
            job,
            ticket,
            session,
            preference: None,
            hold: None,
            stranded: Stranded::Never,
            due: Duration::ZERO,
        }
    }

    pub fn is_held(&self) -> bool {
        self.hold.is_some_and(|hold| hold.state == HoldState::Held)
    }

    fn is_released(&self) -> bool {
        self.hold.is_some_and(|hold| hold.state == HoldState::Released)
    }
}

impl Scheduler {
    /// An immediate dispatch comes out of the next [`Scheduler::poll`].
    pub fn submit(&mut self, now: Duration, job: Job) -> Result<JobId, Refusal> {
        let (demand, is_model_unknown) = (self.demand_of(&job), job.is_model_unknown);
        let answer = self.admit(now, job);
        if !is_model_unknown {
            self.note_offered(demand, answer.err());
        }
        answer
    }

    fn admit(&mut self, now: Duration, mut job: Job) -> Result<JobId, Refusal> {
        let now = self.advance(now);
        // Waiters come first, so any room that is left after this is room that they do not want.
        self.catch_up();
        if self.now >= deadline(&job) {
            let hopeless = deadline(&job) <= job.arrived;
            let kind = if hopeless { RefusalKind::DeadlineUnreachable } else { RefusalKind::Expired };
            return Err(Refusal { hopeless, ..refusal(kind, None, 0.0) });
        }
        self.tenants.entry(now, &job, self.averages.bytes_per_token).measure(&mut job.prompt);
        let session = self.sessions.arrive(now, &job.prompt);
        let mut candidates = self.choose(now, &job, &self.applicant(now, &job, session, None));
        let is_outdated = candidates.as_ref().is_some_and(|candidates| {
            self.note_demand(now, &job, candidates) || self.is_unoffered(&candidates.best)
        });
        if is_outdated {
            self.review_at = Duration::ZERO;
            self.catch_up();
            candidates = self.choose(now, &job, &self.applicant(now, &job, session, None));
        }
        let Some(candidates) = candidates else { return self.await_replica(job, session) };
        let id = JobId(self.next_id());
        let ticket = self.ticket(id, &job, session, &candidates.best.held);
        let waiter = Waiter::new(job, ticket, session);
        let (job, best) = (&waiter.job, candidates.best);

        if !candidates.have_space() {
            if job.retry.is_none() && !self.make_room(job, true, 1.0) {
                self.keep_seniority(now, job, session, &candidates);
                return Err(refusal(RefusalKind::QueueFull, None, 1.0));
            }
            self.hold(now, waiter, &candidates);
            return Ok(id);
        }
        let is_mine = self.queue.len >= self.limits.max_queue || !self.outranked(now, job, ticket.rank);
        let at_once = if best.too_late() {
            self.probe(now, &candidates)
        } else {
            Some(best).filter(|_| best.open && is_mine)
        };
        if let Some(candidate) = at_once {
            self.queue.enter(job);
            self.dispatch(now, waiter, &Candidates { best: candidate, ..candidates });
            return Ok(id);
        }

        let wait = self.queue_wait(job, ticket.rank, &candidates);
        let trust = self.limits.mechanisms.weigh(Mechanism::QueueForecast, QUEUE_TRUST);
        let least = candidates.least(|candidate| candidate.least) + trust * wait;
        if job.first_token_by.is_some_and(|by| now + least > by.as_secs_f64()) {
            return Err(self.unreachable(now, job, wait, &candidates));
        }
        if job.retry.is_none() && !self.make_room(job, false, wait) {
            return Err(refusal(RefusalKind::QueueFull, Some(wait + best.first_token()), wait));
        }
        let due = self.last_start(&waiter, &candidates);
        self.enqueue(waiter, due);
        Ok(id)
    }

    /// Counts a job towards its tenant's share, and says whether that has changed what it may have.
    fn note_demand(&mut self, now: f64, job: &Job, candidates: &Candidates) -> bool {
        let before = self.claimant(job);
        let curve = &self.averages.model.curve;
        let mut work = curve.work(self.span(job, &candidates.best.held));
        if job.prompt.media() > 0 && self.tenants.get(job).is_none_or(|own| !own.knows_media) {
            work += UNSEEN_MEDIA_UNITS * curve.unit();
        }
        if !before.is_heavy {
            for candidate in &candidates.all {
                self.workers[candidate.at].wanted_until = now + TENANT_ACTIVE_FOR;
            }
        }
        // It counts while the shares are judged, since one job may have a great many sequences.
        self.shares.arrive(now, job, work);
        self.review_shares(now);
        self.shares.leave(job);
        self.claimant(job) != before
    }

    /// Whether a worker has room that the waiters have not seen. A block may lapse by time alone, with no event.
    fn is_unoffered(&self, candidate: &Candidate) -> bool {
        candidate.open && self.queue.len > 0 && self.workers[candidate.at].open_since.is_none()
    }

    /// Queues a job that no replica serves, if it may wait for one.
    fn await_replica(&mut self, job: Job, session: Option<SessionId>) -> Result<JobId, Refusal> {
        if !self.may_await_replica(&job) {
            return Err(refusal(RefusalKind::NoReplica, None, 1.0));
        }
        if job.retry.is_none() && !self.make_room(&job, false, 1.0) {
            return Err(refusal(RefusalKind::QueueFull, None, 1.0));
        }
        let id = JobId(self.next_id());
        let ticket = self.ticket(id, &job, session, &Match::default());
        let waiter = Waiter::new(job, ticket, session);
        let due = self.wait_limit(&waiter);
        self.enqueue(waiter, due);
        self.strand(id);
        Ok(id)
    }

    /// `held` is the part of the prompt that is expected to be cached.
    pub(in crate::schedule) fn ticket(
        &self,
        id: JobId,
        job: &Job,
        session: Option<SessionId>,
        held: &Match,
    ) -> Ticket {
        let work = self.averages.model.curve.work(self.span(job, held));
        let seniority = job.arrived.as_secs_f64() - self.first_try(job, session);
        Ticket { id, rank: (self.rank(job, work) - seniority).max(0.0), work }
    }

    /// The time at which a job with this much work has aged enough to go before any newcomer.
    pub(in crate::schedule) fn rank(&self, job: &Job, work: f64) -> f64 {
        let longest = self.limits.max_wait.unwrap_or(Limits::WAIT).as_secs_f64() * AGEING_LIMIT;
        let longest = longest.min(AGEING_UNITS * self.averages.model.curve.unit());
        let ageing = self.limits.mechanisms.weigh(Mechanism::CheapFirst, AGEING);
        job.arrived.as_secs_f64() + (ageing * work).min(longest)
    }

    /// Puts a job in the queue that it waits in, until `due`.
    pub(in crate::schedule) fn enqueue(&mut self, waiter: Waiter, due: Duration) {
        let queue = if waiter.is_held() { &mut self.held.queue } else { &mut self.queue };
        queue.enter(&waiter.job);
        queue.push(&waiter.job, waiter.ticket);
        self.shares.enter(&waiter.job);
        if waiter.is_released() {
            *self.held.released.entry(Contest::of(&waiter.job)).or_default() += 1;
        }
        self.sessions.wait_until(waiter.session, f64::MAX);
        self.timers.insert((due, waiter.ticket.id));
        self.waiters.insert(waiter.ticket.id, Waiter { due, ..waiter });
        self.review_at = Duration::ZERO;
    }

    pub(in crate::schedule) fn dequeue(&mut self, id: JobId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        self.timers.remove(&(waiter.due, id));
        if waiter.is_released() {
            count_down(&mut self.held.released, Contest::of(&waiter.job));
        }
        self.sessions.wait_until(waiter.session, self.now.as_secs_f64());
        let queue = if waiter.is_held() { &mut self.held.queue } else { &mut self.queue };
        queue.remove(&waiter.job, waiter.ticket);
        queue.leave(&waiter.job);
        self.shares.leave(&waiter.job);
        if waiter.job.sequences() > 1 {
            self.review_at = Duration::ZERO;
            for worker in &mut self.workers {
                worker.awaited_by = None;
            }
        }
        Some(waiter)
    }

    pub(in crate::schedule) fn refuse(&mut self, id: JobId, refusal: Refusal) {
        if self.dequeue(id).is_some() {
            self.decisions.push_back(Decision::Refuse(id, refusal));
        }
    }

    /// Deals with the waiters that have run out of time.
    pub(in crate::schedule) fn expire(&mut self, now: f64) {
        if self.expecting_until.take_if(|until| *until <= self.now).is_some() {
            self.review_stranded();
        }
        while let Some(&(due, id)) = self.timers.first().filter(|(due, _)| *due <= self.now) {
            self.timers.remove(&(due, id));
            let Some(waiter) = self.waiters.get(&id) else { continue };
            let applicant = self.applicant(now, &waiter.job, waiter.session, waiter.hold);
            let Some(candidates) = self.candidates(now, &waiter.job, &applicant, false) else {
                self.strand(id);
                continue;
            };
            // Its prefix may have arrived somewhere since the timer was set.
            let later = self.last_start(waiter, &candidates);
            if later > self.now && waiter.is_held() {
                self.release_hold(id, &candidates);
            } else if later > self.now {
                self.set_timer(id, later);
            } else if candidates.space != Space::Everywhere && self.may_wait_longer(waiter) {
                // It would have gone to another worker by now, if that had had space.
                if let Some(waiter) = self.dequeue(id) {
                    self.hold(now, waiter, &candidates);
                }
            } else {
                self.give_up(now, id, &candidates);
            }
        }
    }

    pub(super) fn set_timer(&mut self, id: JobId, due: Duration) {
        if let Some(waiter) = self.waiters.get_mut(&id) {
            self.timers.remove(&(waiter.due, id));
            waiter.due = due;
            self.timers.insert((due, id));
        }
    }

    /// Whether a hold would give a waiter more time than it has had.
    fn may_wait_longer(&self, waiter: &Waiter) -> bool {
        let has_limit = self.limits.max_wait.is_some() || waiter.job.first_token_by.is_some();
        waiter.hold.is_none() && !has_limit && self.now < deadline(&waiter.job)
    }

    fn give_up(&mut self, now: f64, id: JobId, candidates: &Candidates) {
        let Some(waiter) = self.dequeue(id) else { return };
        let job = &waiter.job;
        let wait = self.queue_wait(job, waiter.ticket.rank, candidates);
        let refusal = if self.now >= self.wait_limit(&waiter) {
            if self.sessions.would_go_on(job) {
                self.keep_seniority(now, job, waiter.session, candidates);
            }
            refusal(RefusalKind::Expired, None, wait)
        } else {
            self.unreachable(now, job, wait, candidates)
        };
        self.decisions.push_back(Decision::Refuse(id, refusal));
    }

    /// The refusal for a job whose candidates all come too late.
    pub(in crate::schedule) fn unreachable(
        &mut self,
        now: f64,
        job: &Job,
        queue_wait: f64,
        candidates: &Candidates,
    ) -> Refusal {
        let allowed = job.first_token_by.unwrap_or_default().saturating_sub(job.arrived).as_secs_f64();
        let predicted = queue_wait + candidates.least(Candidate::first_token);
        let hopeless = candidates.least(|candidate| candidate.least_prefill) > allowed;
        if candidates.have_space() {
            self.refusals.count = self.refusals.count.saturating_add(1);
            if !hopeless {
                self.reserve.refused(now, job, candidates.least(|candidate| candidate.prefill));
            }
        }
        let waited = now - job.arrived.as_secs_f64();
        Refusal {
            hopeless,
            ..refusal(RefusalKind::DeadlineUnreachable, Some(predicted), waited + predicted - allowed)
        }
    }

    /// The last moment at which a dispatch could be of use.
    pub(in crate::schedule) fn last_start(&self, waiter: &Waiter, candidates: &Candidates) -> Duration {
        let prefill = duration(candidates.least(|candidate| candidate.least_prefill));
        let by_deadline = waiter.job.first_token_by.map_or(Duration::MAX, |by| by.saturating_sub(prefill));
        by_deadline.min(self.wait_limit(waiter))
    }

    /// Refused jobs teach nothing, so a pessimistic model would never learn better without this.
    fn probe(&mut self, now: f64, candidates: &Candidates) -> Option<Candidate> {
        let dry = now - self.refusals.since;
        if !self.uses(Mechanism::Probe) || dry < 1.0 || f64::from(self.refusals.count) * dry < PROBE_AFTER {
            return None;
        }
        let idle = candidates
            .all
            .iter()
            .filter(|candidate| candidate.open && self.workers[candidate.at].in_flight == 0);
        let candidate = *idle.min_by(|a, b| a.prefill.total_cmp(&b.prefill))?;
        self.workers[candidate.at].model.doubt();
        Some(candidate)
    }

    /// Seconds until the workers on offer have taken the waiters ahead of `job`.
    fn queue_wait(&self, job: &Job, rank: f64, candidates: &Candidates) -> f64 {
        let (ahead, claimant) = (self.queue.ahead(job, rank), self.claimant(job));
        let (mut speed, mut turnover, mut all_full) = (0.0, 0.0, true);
        for worker in candidates.all.iter().map(|candidate| &self.workers[candidate.at]) {
            let trusted = worker.model.calibrated();
            speed +=
                if trusted { self.averages.model.curve.unit() / worker.curve.unit() } else { f64::INFINITY };
            let cap = worker.cap(&self.limits).filter(|_| trusted && worker.hold_time > 0.0);
            turnover += cap.map_or(f64::INFINITY, |cap| f64::from(cap) / worker.hold_time);
            all_full &= worker.is_full(&self.limits, claimant);
        }
        // The queue is the whole pool's, and only part of it competes for these workers.
        let available = self.workers.iter().filter(|worker| worker.available).count();
        let share = candidates.all.len() as f64 / available.max(1) as f64;
        let for_slot = (share * ahead.jobs + if all_full { 0.5 } else { 0.0 }) / turnover.max(1e-9);
        for_slot.max(share * ahead.work / speed.max(1e-9))
    }

    /// Pushes out waiters with a weaker claim until `job` fits, if there are any.
    fn make_room(&mut self, job: &Job, is_held: bool, wait: f64) -> bool {
        let Some(room) = self.limits.max_queue_bytes.checked_sub(job.body_bytes) else { return false };
        while self.waiters.len() >= self.limits.max_queue || self.queue.bytes + self.held.queue.bytes > room {
            let (queue, held) = (&self.queue, &self.held.queue);
            // Held jobs stay for minutes, so they may keep only half of the queue from those that pass.
            let crowds_out = !is_held && (held.len > queue.len || held.bytes > queue.bytes);
            let weakest = held.weakest(job, crowds_out).or_else(|| queue.weakest(job, false));
            let Some(weakest) = weakest else { return false };
            self.refuse(weakest, refusal(RefusalKind::QueueFull, None, wait.max(1.0)));
        }
        true
    }

    pub(super) fn wait_limit(&self, waiter: &Waiter) -> Duration {
        let job = &waiter.job;
        let usual = if waiter.hold.is_some() { Limits::HOLD } else { Limits::WAIT };
        let mut limit = deadline(job);
        if job.first_token_by.is_none() {
            let since = match waiter.stranded {
                Stranded::Until(served_at) => served_at,
                Stranded::Never | Stranded::Now => job.retry.unwrap_or(job.arrived),
            };
            limit = limit.min(since.saturating_add(self.limits.max_wait.unwrap_or(usual)));
        }
        if let Some(patience) = job.patience.filter(|_| waiter.is_held()) {
            limit = limit.min(job.arrived.saturating_add(patience.mul_f64(PATIENCE)));
        }
        limit
    }
}

pub(super) fn deadline(job: &Job) -> Duration {
    job.first_token_by.into_iter().chain(job.give_up_at).min().unwrap_or(Duration::MAX)
}

pub(super) fn refusal(kind: RefusalKind, predicted: Option<f64>, retry_after: f64) -> Refusal {
    let retry_after = duration(retry_after.clamp(SOONEST_RETRY, LATEST_RETRY));
    Refusal { kind, predicted: predicted.map(duration), retry_after, hopeless: false }
}
