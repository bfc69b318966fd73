//! The one settlement of an attempt. However it ends, the scheduler, the replica's health, the tenant's
//! bill and the record are told here, from the same outcome, so they cannot disagree.

use std::time::{Duration, Instant};

use super::bill::Bill;
use super::outcome::{Cause, Outcome};
use super::rank::Rejection;
use crate::api::{EngineTimes, Usage};
use crate::fleet::{Assignment, JobResult, Role};
use crate::observe::FailedAttempt;
use crate::schedule::{self, Finish};
use crate::tenant::TokenUsage;

/// A request's place on a replica. Dropping it settles it with the outcome that it has then.
pub struct Attempt {
    pub assignment: Assignment,
    pub outcome: Outcome,
    /// `None` until the replica's answer has begun.
    pub output: Option<Output>,
    pub basis: Basis,
    pub bill: Bill,
    /// The scheduler's estimate.
    prompt_tokens: u32,
    placed: Instant,
}

/// Work on the same answer that other replicas have done.
#[derive(Clone, Copy, Default)]
pub struct Basis {
    /// The answer so far, if this attempt resumes it.
    pub earlier: Option<Usage>,
    /// What a prefill replica counted. Decode may count all that it was handed as cached.
    pub prefill: Option<Usage>,
}

/// What was seen of an answer.
#[derive(Default)]
pub struct Output {
    /// As the engine counted it.
    pub usage: Usage,
    pub engine: EngineTimes,
    pub events: u32,
    /// For an answer that reports no usage.
    pub estimated_tokens: u32,
    /// From its first event to its last, less the time for which the client held it up.
    pub decode: Duration,
    pub longest_stall: Duration,
}

impl Attempt {
    pub fn new(assignment: Assignment, prompt_tokens: u32, basis: Basis, bill: Bill) -> Self {
        Self {
            assignment,
            outcome: Outcome::Cancelled,
            output: None,
            basis,
            bill,
            prompt_tokens,
            placed: Instant::now(),
        }
    }

    /// Settles it now.
    pub fn end(mut self, outcome: Outcome) {
        self.outcome = outcome;
    }

    fn tell_scheduler(&mut self) {
        let outcome = match self.outcome {
            Outcome::Answered => schedule::Outcome::Completed,
            Outcome::Rejected(429) | Outcome::Failed(Cause::Overloaded) => schedule::Outcome::Overloaded,
            Outcome::Abandoned => schedule::Outcome::Interrupted,
            Outcome::Failed(_) if self.output.is_some() => schedule::Outcome::Interrupted,
            Outcome::Cancelled | Outcome::Rejected(_) | Outcome::Failed(_) => schedule::Outcome::Rejected,
        };
        let usage = self.own_usage();
        self.assignment.job.finish = Finish {
            outcome,
            prompt_tokens: usage.prompt,
            cached_tokens: usage.cached,
            output_tokens: usage.output,
            events: self.output.as_ref().map_or(0, |output| output.events),
        };
    }

    fn tell_health(&mut self) {
        let Assignment { job, replica, .. } = &mut self.assignment;
        job.result = match self.outcome {
            Outcome::Answered => JobResult::Completed,
            Outcome::Abandoned => JobResult::Abandoned,
            Outcome::Rejected(status) if status != 429 => JobResult::Rejected,
            Outcome::Failed(cause) if cause.is_sickness() => JobResult::Failed,
            _ => JobResult::Nothing,
        };
        match self.outcome {
            Outcome::Failed(Cause::ConnectionRefused) => {
                job.pool().update_health(replica, |health| health.refused("connection refused".into()));
            }
            Outcome::Failed(Cause::RankRejected(Rejection::Gone(address))) => {
                job.pool().cut_ranks(replica, address)
            }
            _ => (),
        }
    }

    fn tell_bill(&self) {
        let answer = self.output.as_ref().filter(|_| self.assignment.replica.role == Role::Main);
        let is_free = match self.outcome {
            Outcome::Cancelled => return,
            // What the client had before the break stays charged.
            _ if self.basis.earlier.is_some() && answer.is_none() => return,
            // A client that leaves has cost its prompt.
            Outcome::Abandoned | Outcome::Answered => false,
            Outcome::Failed(_) => answer.is_none(),
            Outcome::Rejected(_) => true,
        };
        if is_free {
            return self.bill.charge(TokenUsage::default(), false);
        }
        let own = self.own_usage();
        let usage = self.whole_usage(Usage {
            prompt: own.prompt.or(Some(self.prompt_tokens)),
            output: answer.map(|answer| own.output.unwrap_or(answer.estimated_tokens)),
            ..own
        });
        let charge = TokenUsage {
            prompt: usage.prompt.unwrap_or(0),
            cached: usage.cached.unwrap_or(0),
            output: usage.output.unwrap_or(0),
            exact: self.outcome == Outcome::Answered && answer.is_some() && own.prompt.is_some(),
        };
        self.bill.charge(charge, own.output.is_none());
    }

    fn tell_record(&self) {
        let replica = &self.assignment.replica;
        let mut record = self.bill.record().lock();
        match (&self.output, self.outcome) {
            (None, Outcome::Failed(cause)) => {
                // The timeline ends with the first token.
                let is_timed = self.basis.earlier.is_none();
                let took = if is_timed { record.timeline.fail_attempt() } else { self.placed.elapsed() };
                record.failed.push(FailedAttempt {
                    replica: replica.name.clone(),
                    cause: cause.name(),
                    took,
                });
            }
            (Some(output), _) if replica.role == Role::Main => {
                record.usage = self.whole_usage(self.own_usage());
                record.events = record.events.saturating_add(output.events);
                if output.events > 1 {
                    *record.decode.get_or_insert_default() += output.decode;
                    record.stall = record.stall.max(Some(output.longest_stall));
                }
                if self.basis.earlier.is_none() {
                    record.engine = output.engine;
                    record.conditions.absorb(replica.conditions());
                }
            }
            _ => (),
        }
    }

    /// What this replica counted.
    fn own_usage(&self) -> Usage {
        let Some(output) = &self.output else { return Usage::default() };
        // A stream that was cut short may have reported only the output that it had at its start.
        let is_current = |tokens: &u32| self.outcome == Outcome::Answered || *tokens >= output.events;
        Usage { output: output.usage.output.filter(is_current), ..output.usage }
    }

    /// With what other replicas did for the same answer.
    fn whole_usage(&self, mut usage: Usage) -> Usage {
        if let Some(prefill) = self.basis.prefill {
            usage.cached = prefill.cached;
        }
        self.basis.earlier.map_or(usage, |earlier| usage.after(earlier))
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.tell_scheduler();
        self.tell_health();
        self.tell_bill();
        self.tell_record();
    }
}
