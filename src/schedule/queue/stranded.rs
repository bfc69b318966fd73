//! Jobs that no available replica serves: which of them wait for one, and for how long.

use std::time::Duration;

use super::admit::{deadline, refusal};
use crate::schedule::tuning::PATIENCE;
use crate::schedule::{Decision, Job, JobId, RefusalKind, Scheduler};

/// A waiter's dealings with [`Limits::wait_for_replica`](crate::schedule::Limits::wait_for_replica).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::schedule) enum Stranded {
    #[default]
    Never,
    Now,
    /// A replica came at this time. Its wait for room counts from then.
    Until(Duration),
}

impl Scheduler {
    /// Whether a job that no replica serves may be queued.
    pub(super) fn may_await_replica(&self, job: &Job) -> bool {
        self.expects_replica(job) || self.replica_wait_limit(job).is_some()
    }

    /// Whether replicas are about to join.
    pub(super) fn expects_replica(&self, job: &Job) -> bool {
        job.only.is_none() && self.expecting_until.is_some_and(|until| self.now < until)
    }

    /// Follows a change of the fleet. Each waiter that has lost its last replica waits for another or is refused.
    pub(in crate::schedule) fn review_stranded(&mut self) {
        for id in self.queue.iter().chain(self.held.queue.iter()).collect::<Vec<_>>() {
            let Some(waiter) = self.waiters.get_mut(&id) else { continue };
            if !self.workers.iter().any(|worker| worker.serves(&waiter.job)) {
                self.strand(id);
            } else if waiter.stranded == Stranded::Now {
                waiter.stranded = Stranded::Until(self.now);
                // Its limits are worked out anew when the timer fires.
                self.set_timer(id, self.now);
            }
        }
    }

    /// Sets the time until which a waiter that no replica serves may stay, or refuses it.
    pub(super) fn strand(&mut self, id: JobId) {
        let Some(waiter) = self.waiters.get(&id) else { return };
        if let Some(limit) = self.replica_wait_limit(&waiter.job) {
            if waiter.stranded != Stranded::Now {
                self.decisions.push_back(Decision::AwaitReplica(id));
            }
            self.waiters.entry(id).and_modify(|waiter| waiter.stranded = Stranded::Now);
            return self.set_timer(id, limit);
        }
        let limit = self.wait_limit(waiter);
        if limit > self.now && self.expects_replica(&waiter.job) {
            let due = if waiter.due > self.now { waiter.due.min(limit) } else { limit };
            self.set_timer(id, due);
        } else {
            self.refuse(id, refusal(RefusalKind::NoReplica, None, 1.0));
        }
    }

    /// Until when a job may wait for a replica to be started, if it still may.
    fn replica_wait_limit(&self, job: &Job) -> Option<Duration> {
        let end = job.arrived.saturating_add(self.limits.wait_for_replica);
        // Nothing says that a replica will come sooner, so a nearer deadline is better answered at once.
        let is_urgent = job.first_token_by.is_some_and(|by| by < end);
        if !job.waits_for_replica || job.only.is_some() || is_urgent || self.limits.wait_for_replica.is_zero()
        {
            return None;
        }
        let patience = job.patience.map(|patience| job.arrived.saturating_add(patience.mul_f64(PATIENCE)));
        Some(end.min(deadline(job)).min(patience.unwrap_or(end))).filter(|limit| self.now < *limit)
    }
}
