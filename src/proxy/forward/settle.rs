//! The one settlement of an attempt. However it ends, the scheduler, the replica's health, the tenant's
//! bill and the record are told here, from the same outcome, so they cannot disagree.

use std::time::{Duration, Instant};

use super::bill::Bill;
use super::outcome::{Cause, Outcome};
use super::rank::Rejection;
use crate::api::{EngineTimes, Usage};
use crate::fleet::{Assignment, Role};
use crate::observe::FailedAttempt;
use crate::proxy::record_guard::SharedRecord;
use crate::schedule::{self, Finish};
use crate::tenant::TokenUsage;

/// A request's place on a replica. Dropping it settles it with the outcome that it has then.
pub struct Attempt {
    pub assignment: Assignment,
    pub outcome: Outcome,
    /// `None` until the replica's answer has begun.
    pub output: Option<Output>,
    pub record: SharedRecord,
    bill: Bill,
    /// The scheduler's estimate.
    prompt_tokens: u32,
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
    pub fn new(assignment: Assignment, prompt_tokens: u32, bill: Bill, record: SharedRecord) -> Self {
        Self { assignment, outcome: Outcome::Cancelled, output: None, record, bill, prompt_tokens }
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
        let usage = self.usage();
        self.assignment.job.finish = Finish {
            outcome,
            prompt_tokens: usage.prompt,
            cached_tokens: usage.cached,
            output_tokens: usage.output,
            events: self.output.as_ref().map_or(0, |output| output.events),
        };
    }

    fn tell_health(&self) {
        let (pool, replica) = (self.assignment.job.pool(), &self.assignment.replica);
        let fault = || pool.update_health(replica, |health| health.fault(Instant::now()));
        match self.outcome {
            Outcome::Answered => pool.update_health(replica, |health| health.success()),
            Outcome::Failed(Cause::ConnectionRefused) => {
                pool.update_health(replica, |health| health.refused("connection refused".into()));
            }
            Outcome::Failed(Cause::RankRejected(Rejection::Gone(address))) => {
                pool.cut_ranks(replica, address)
            }
            Outcome::Failed(
                Cause::RankRejected(_) | Cause::Overloaded | Cause::OutOfSockets | Cause::Aborted,
            ) => (),
            Outcome::Failed(Cause::ServerError) if self.output.is_some() => (),
            Outcome::Failed(cause) if self.output.is_some() || !cause.may_be_the_requests() => fault(),
            _ => (),
        }
    }

    fn tell_bill(&self) {
        let usage = self.usage();
        let is_charged = match self.outcome {
            Outcome::Cancelled => return,
            // A client that leaves has cost its prompt.
            Outcome::Abandoned | Outcome::Answered => true,
            Outcome::Failed(_) => self.output.is_some(),
            Outcome::Rejected(_) => false,
        };
        let charge = match self.assignment.replica.role {
            _ if !is_charged => TokenUsage::default(),
            Role::Prefill => TokenUsage { prompt: self.prompt_tokens, ..TokenUsage::default() },
            Role::Main => TokenUsage {
                prompt: usage.prompt.unwrap_or(self.prompt_tokens),
                cached: usage.cached.unwrap_or(0),
                output: usage
                    .output
                    .or(self.output.as_ref().map(|output| output.estimated_tokens))
                    .unwrap_or(0),
                exact: self.outcome == Outcome::Answered && usage.prompt.is_some(),
            },
        };
        self.bill.charge(charge, usage.output.is_none());
    }

    fn tell_record(&self) {
        let replica = &self.assignment.replica;
        let mut record = self.record.lock();
        match (&self.output, self.outcome) {
            (None, Outcome::Failed(cause)) => {
                let took = record.timeline.fail_attempt();
                record.failed.push(FailedAttempt {
                    replica: replica.name.clone(),
                    cause: cause.name(),
                    took,
                });
            }
            (Some(output), _) if replica.role == Role::Main => {
                record.usage = self.usage();
                record.engine = output.engine;
                record.events = output.events;
                record.conditions.absorb(replica.conditions());
                if output.events > 1 {
                    record.decode = Some(output.decode);
                    record.stall = Some(output.longest_stall);
                }
            }
            _ => (),
        }
    }

    fn usage(&self) -> Usage {
        let Some(output) = &self.output else { return Usage::default() };
        // A stream that was cut short may have reported only the output that it had at its start.
        let is_current = |tokens: &u32| self.outcome == Outcome::Answered || *tokens >= output.events;
        Usage { output: output.usage.output.filter(is_current), ..output.usage }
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
