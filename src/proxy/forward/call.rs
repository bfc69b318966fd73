//! A request's way through the fleet, and the step that every attempt begins with: queue and place.

use std::sync::Arc;
use std::time::Instant;

use super::attempt::{self, Sending, StartedResponse};
use super::bill::Bill;
use super::outcome::Failure;
use super::rank;
use super::retry::{RequestTraits, RetryLoop};
use super::settle::Attempt;
use crate::api::Edits;
use crate::cache::Stage;
use crate::fleet::{self, Assignment, Destination, Replica, Role};
use crate::observe::{Phase, PlacementRecord};
use crate::proxy::request::PreparedRequest;
use crate::schedule::{Job, Refusal};
use crate::tenant::Permit;

pub struct Call {
    pub request: Arc<PreparedRequest>,
    /// The request's own, until it falls back.
    pub(super) destination: Destination,
    pub retries: RetryLoop<Arc<Replica>>,
    pub(super) bill: Bill,
    /// What the first-token deadline is counted from.
    pub(super) start: Instant,
}

/// Why an attempt gave no output.
pub(super) enum AttemptError {
    Refused(Refusal),
    Failed(Arc<Replica>, Failure),
}

impl Call {
    pub fn new(request: Arc<PreparedRequest>, permit: Option<Permit>) -> Self {
        let destination = request.destination.clone();
        destination.pool.retries.lock().earn();
        let traits = RequestTraits {
            has_side_effect: request.scan.stores(),
            streamed: request.streamed,
            pinned: destination.only.is_some(),
        };
        Self {
            retries: RetryLoop::new(traits),
            bill: Bill::new(permit),
            start: request.arrived,
            destination,
            request,
        }
    }

    /// Places the request on a replica that does both prefill and decode, and sends it there.
    pub(super) async fn attempt(&self) -> Result<StartedResponse, AttemptError> {
        let (attempt, placement) = self.place(Role::Main, self.job(Role::Main)).await?;
        self.note_placement(placement);
        let edits = self.edits_for(&attempt.assignment);
        self.send(attempt, &edits, true).await
    }

    /// What the scheduler is asked to place.
    pub(super) fn job(&self, role: Role) -> Job {
        let (request, options) = (&self.request, &self.request.options);
        let failed = self.retries.failed_replicas().filter(|replica| replica.role == role);
        Job {
            prompt: request.prompt.clone(),
            model: fleet::model_key(&self.destination.model),
            route: request.scan.endpoint as u8,
            tenant: request.tenant.id,
            weight: request.tenant.config.weight.unwrap_or(1.0),
            priority: options.priority,
            arrived: fleet::clock(self.start),
            first_token_by: options.ttft.map(|ttft| fleet::clock(self.start) + ttft),
            give_up_at: options.timeout.map(|timeout| fleet::clock(request.arrived) + timeout),
            patience: request
                .patience()
                .map(|patience| patience.saturating_sub(self.start - request.arrived)),
            retry: self.retries.is_retry().then(|| fleet::clock(Instant::now())),
            tpot: options.tpot,
            streamed: request.streamed,
            max_output: request.quota.max_output,
            body_bytes: request.scan.body().len() as u64,
            only: self
                .destination
                .only
                .as_ref()
                .filter(|replica| replica.role == role)
                .map(|replica| replica.id),
            avoid: failed.map(|replica| replica.id).collect(),
        }
    }

    /// Waits in the queue until the scheduler names a replica.
    pub(super) async fn place(
        &self,
        role: Role,
        job: Job,
    ) -> Result<(Attempt, PlacementRecord), AttemptError> {
        let (stage, record) = (&self.request.stage, &self.request.record);
        record.lock().timeline.enter(Phase::Queue);
        // A call that inherits a hold from one that it had joined keeps it.
        if stage.get() == Stage::Dispatched {
            stage.set(Stage::Queued);
        }
        let on_hold = |space| {
            record.lock().begin_hold(space);
            stage.set(Stage::Held);
        };
        let placed = self.destination.pool.place(role, job, on_hold).await;
        record.lock().end_hold(placed.as_ref().ok().and_then(|(_, placement)| placement.held));
        let (mut assignment, mut placement) = placed.map_err(AttemptError::Refused)?;
        stage.set(Stage::Dispatched);
        if assignment.rank.is_some() {
            self.settle_rank(&mut assignment);
            placement.chosen.rank = assignment.rank;
        }
        Ok((Attempt::new(assignment, placement.prompt_tokens, self.bill.clone(), record.clone()), placement))
    }

    pub(super) fn note_placement(&self, mut placement: PlacementRecord) {
        if self.retries.has_fallen_back() {
            placement.reason = "overflow";
        } else if self.retries.is_retry() {
            placement.reason = "retry";
        }
        self.request.record.lock().route = Some(placement);
    }

    pub(super) fn edits_for(&self, assignment: &Assignment) -> Edits {
        let mut edits = self.request.edits_for(&self.destination.model, assignment.replica.dialect());
        rank::set_fields(assignment, &mut edits);
        edits
    }

    /// Sends the request and reads up to its first token. The record's timeline follows it if `is_timed`.
    pub(super) async fn send(
        &self,
        attempt: Attempt,
        edits: &Edits,
        is_timed: bool,
    ) -> Result<StartedResponse, AttemptError> {
        let replica = attempt.assignment.replica.clone();
        let sending = Sending {
            request: &self.request,
            edits,
            is_timed,
            may_reuse_connection: self.retries.may_reuse_connection(),
            may_leave_silent_replica: self.retries.may_leave_silent_replica(),
        };
        attempt::send(attempt, sending).await.map_err(|failure| AttemptError::Failed(replica, failure))
    }

    /// Whether a replica that has not failed this request could take it.
    pub(super) fn has_other_replica(&self, role: Role) -> bool {
        let pool = &self.destination.pool;
        pool.is_changing()
            || pool.replicas().iter().any(|replica| {
                replica.role == role
                    && replica.is_available()
                    && replica.profile().serves(&self.destination.model)
                    && !self.retries.failed_replicas().any(|failed| Arc::ptr_eq(failed, replica))
            })
    }

    /// Keeps the rank that the scheduler chose, unless this call must name another or none.
    fn settle_rank(&self, assignment: &mut Assignment) {
        let may_address =
            self.retries.may_name_rank() && rank::may_address(&self.request, &assignment.replica);
        let rank = self.request.options.pinned_rank.or(assignment.rank).filter(|_| may_address);
        // Embeddings are never addressed, and their speed must be learned all the same.
        assignment.job.strayed = rank != assignment.rank && self.request.scan.endpoint.generates();
        assignment.rank = rank;
    }
}
