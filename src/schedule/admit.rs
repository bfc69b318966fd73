//! Whether a job runs now, waits or is refused, and every way for a waiter to be refused later.

use std::time::Duration;

use super::dispatch::Hold;
use super::place::Offer;
use super::queue::{Crowd, Ticket};
use super::{Decision, Job, JobId, Refusal, RefusalKind, Scheduler, duration};

#[derive(Debug)]
pub(super) struct Waiter {
    pub job: Job,
    pub ticket: Ticket,
    /// Its entry in the scheduler's timers.
    due: Duration,
    pub hold: Option<Hold>,
}

/// A job ranks as if it had arrived later by this many times its prefill. Cheap work goes first,
/// and costly work is passed for a bounded time.
const AGEING: f64 = 12.0;
/// The share of the predicted queue wait that a refusal may rest on. Some of the jobs ahead will
/// leave or be refused, and a job that is wrongly kept is only refused a little later.
const QUEUE_TRUST: f64 = 0.5;
/// When refusals times the seconds since the last dispatch reach this, one job goes as a probe.
const PROBE_AFTER: f64 = 20.0;
const RETRY_AFTER: (f64, f64) = (0.1, 60.0);

impl Scheduler {
    /// An immediate dispatch comes out of the next [`Scheduler::poll`].
    pub fn submit(&mut self, now: Duration, job: Job) -> Result<JobId, Refusal> {
        let now = self.advance(now);
        // Waiters come first, so any room that is left after this is room that they do not want.
        self.catch_up();
        if self.now >= deadline(&job) {
            return Err(refusal(RefusalKind::Expired, None, 0.0));
        }
        let best = self.choose(now, &job, self.queue.crowd(&job));
        let best = best.ok_or(refusal(RefusalKind::NoReplica, None, 1.0))?;
        let id = JobId(self.next_id());
        let work = self.usual.model.curve.work(self.span(&job, &best.held));
        let rank = self.rank(&job, work);
        let mine = best.open
            && (self.queue.len >= self.limits.max_queue || !self.exchange.outranked(now, &job, rank));
        let now_on = if best.too_late() { self.probe(now) } else { mine.then_some(best) };
        if let Some(offer) = now_on {
            self.queue.enter(&job);
            self.dispatch(now, id, job, &offer);
            return Ok(id);
        }

        let ticket = Ticket { id, rank, work };
        let wait = self.queue_wait(&job, ticket.rank);
        let least = self.least(|offer| offer.least) + QUEUE_TRUST * wait;
        if job.first_token_by.is_some_and(|by| now + least > by.as_secs_f64()) {
            return Err(self.unreachable(now, &job, wait));
        }
        let due = self.last_start(&job);
        if job.avoid.is_empty() && !self.make_room(&job, wait) {
            return Err(refusal(RefusalKind::QueueFull, Some(wait + best.first_token()), wait));
        }
        self.queue.enter(&job);
        self.queue.push(&job, ticket);
        self.timers.insert((due, id));
        self.waiters.insert(id, Waiter { job, ticket, due, hold: None });
        self.review_at = Duration::ZERO;
        Ok(id)
    }

    /// The time at which a job with this much work has aged enough to go before any newcomer.
    pub(super) fn rank(&self, job: &Job, work: f64) -> f64 {
        job.arrived.as_secs_f64()
            + (AGEING * work).min(self.limits.max_wait.unwrap_or(super::Limits::WAIT).as_secs_f64() / 2.0)
    }

    /// Takes a job out of the queue. It still counts towards its tenant.
    pub(super) fn unqueue(&mut self, id: JobId) -> Option<Job> {
        let Waiter { job, ticket, due, .. } = self.waiters.remove(&id)?;
        self.timers.remove(&(due, id));
        self.queue.remove(&job, ticket);
        Some(job)
    }

    pub(super) fn refuse(&mut self, id: JobId, refusal: Refusal) {
        if let Some(job) = self.unqueue(id) {
            self.queue.leave(&job);
            self.decisions.push_back(Decision::Refuse(id, refusal));
        }
    }

    /// Refuses the waiters that have run out of time.
    pub(super) fn expire(&mut self, now: f64) {
        while let Some(&(due, id)) = self.timers.first().filter(|(due, _)| *due <= self.now) {
            self.timers.remove(&(due, id));
            let Some(waiter) = self.waiters.get(&id) else { continue };
            let (job, rank) = (waiter.job.clone(), waiter.ticket.rank);
            self.choose(now, &job, Crowd::default());
            // Its prefix may have arrived somewhere since the timer was set.
            let later = self.last_start(&job);
            if let Some(waiter) = self.waiters.get_mut(&id).filter(|_| later > self.now) {
                waiter.due = later;
                self.timers.insert((later, id));
                continue;
            }
            let wait = self.queue_wait(&job, rank);
            let refusal = if self.now >= self.wait_limit(&job) {
                refusal(RefusalKind::Expired, None, wait)
            } else {
                self.unreachable(now, &job, wait)
            };
            self.refuse(id, refusal);
        }
    }

    /// Refuses the waiters that no available replica serves.
    pub(super) fn refuse_stranded(&mut self) {
        let served = |job: &Job| self.replicas.iter().any(|replica| replica.serves(job));
        let stranded = |id: &JobId| self.waiters.get(id).is_some_and(|waiter| !served(&waiter.job));
        for id in self.queue.iter().filter(stranded).collect::<Vec<_>>() {
            self.refuse(id, refusal(RefusalKind::NoReplica, None, 1.0));
        }
    }

    /// The refusal for a job whose offers, just made, all come too late.
    pub(super) fn unreachable(&mut self, now: f64, job: &Job, queue_wait: f64) -> Refusal {
        self.drought.0 = self.drought.0.saturating_add(1);
        let allowed = job.first_token_by.unwrap_or_default().saturating_sub(job.arrived).as_secs_f64();
        let predicted = queue_wait + self.least(Offer::first_token);
        let hopeless = self.least(|offer| offer.least_prefill) > allowed;
        if !hopeless {
            self.reserve.refused(now, job, self.least(|offer| offer.prefill));
        }
        let waited = now - job.arrived.as_secs_f64();
        Refusal {
            hopeless,
            ..refusal(RefusalKind::DeadlineUnreachable, Some(predicted), waited + predicted - allowed)
        }
    }

    /// Refused jobs teach nothing, so a pessimistic model would never learn better without this.
    fn probe(&mut self, now: f64) -> Option<Offer> {
        let (refusals, dry) = (f64::from(self.drought.0), now - self.drought.1);
        let idle = self.offers.iter().filter(|offer| offer.open && self.replicas[offer.at].in_flight == 0);
        let due = dry >= 1.0 && refusals * dry >= PROBE_AFTER;
        let offer = *idle.filter(|_| due).min_by(|a, b| a.prefill.total_cmp(&b.prefill))?;
        self.replicas[offer.at].model.doubt();
        Some(offer)
    }

    /// Seconds until the replicas on offer have taken the waiters ahead of `job`.
    fn queue_wait(&self, job: &Job, rank: f64) -> f64 {
        let ahead = self.queue.ahead(job, rank);
        let (mut speed, mut turnover, mut all_full) = (0.0, 0.0, true);
        for replica in self.offers.iter().map(|offer| &self.replicas[offer.at]) {
            let trusted = replica.model.calibrated();
            speed +=
                if trusted { self.usual.model.curve.unit() / replica.curve.unit() } else { f64::INFINITY };
            let cap = replica.cap(&self.limits).filter(|_| trusted && replica.hold_time > 0.0);
            turnover += cap.map_or(f64::INFINITY, |cap| f64::from(cap) / replica.hold_time);
            all_full &= self.is_full(replica);
        }
        // The queue is the whole pool's, and only part of it competes for these replicas.
        let available = self.replicas.iter().filter(|replica| replica.available).count();
        let share = self.offers.len() as f64 / available.max(1) as f64;
        let for_slot = (share * ahead.jobs + if all_full { 0.5 } else { 0.0 }) / turnover.max(1e-9);
        for_slot.max(share * ahead.work / speed.max(1e-9))
    }

    /// Pushes out waiters with a weaker claim until `job` fits, if there are any.
    fn make_room(&mut self, job: &Job, wait: f64) -> bool {
        let Some(room) = self.limits.max_queue_bytes.checked_sub(job.body_bytes) else { return false };
        while self.queue.len >= self.limits.max_queue || self.queue.bytes > room {
            let Some(weakest) = self.queue.weakest(job) else { return false };
            self.refuse(weakest, refusal(RefusalKind::QueueFull, None, wait.max(1.0)));
        }
        true
    }

    /// The last moment at which a dispatch could be of use, by the offers just made.
    fn last_start(&self, job: &Job) -> Duration {
        let prefill = duration(self.least(|offer| offer.least_prefill));
        job.first_token_by.map_or(Duration::MAX, |by| by.saturating_sub(prefill)).min(self.wait_limit(job))
    }

    fn wait_limit(&self, job: &Job) -> Duration {
        match job.first_token_by {
            Some(_) => deadline(job),
            None => deadline(job)
                .min(job.arrived.saturating_add(self.limits.max_wait.unwrap_or(super::Limits::WAIT))),
        }
    }

    fn least(&self, measure: impl Fn(&Offer) -> f64) -> f64 {
        self.offers.iter().map(measure).reduce(f64::min).unwrap_or(0.0)
    }
}

fn deadline(job: &Job) -> Duration {
    job.first_token_by.into_iter().chain(job.give_up_at).min().unwrap_or(Duration::MAX)
}

fn refusal(kind: RefusalKind, predicted: Option<f64>, retry_after: f64) -> Refusal {
    let retry_after = duration(retry_after.clamp(RETRY_AFTER.0, RETRY_AFTER.1));
    Refusal { kind, predicted: predicted.map(duration), retry_after, hopeless: false }
}
