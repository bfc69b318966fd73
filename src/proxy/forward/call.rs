//! A request's way through the fleet, and the step that every attempt begins with: queue and place.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attempt::{self, Sending, StartedResponse};
use super::bill::Bill;
use super::itinerary::{Itinerary, Progress, Step};
use super::outcome::Failure;
use super::retry::{RequestTraits, Retry, RetryLoop};
use super::settle::{Attempt, Basis};
use super::{output_cap, rank};
use crate::api::{Edits, Usage};
use crate::cache::Stage;
use crate::fleet::{self, Assignment, Destination, LongWait, Replica, Role, Subject};
use crate::observe::{Concurrency, Phase, PlacementRecord};
use crate::proxy::request::PreparedRequest;
use crate::schedule::{Job, Refusal, RefusalKind};
use crate::tenant::Permit;

pub struct Call {
    pub request: Arc<PreparedRequest>,
    /// The request's own, until it falls back.
    pub(super) destination: Destination,
    pub(super) progress: Progress,
    pub retries: RetryLoop<Tried>,
    pub(super) bill: Bill,
    /// What the first-token deadline is counted from.
    pub(super) start: Instant,
    /// The answer so far, once it is being resumed.
    pub(super) earlier: Option<Usage>,
    /// The largest context in which the prompt is known to leave less room than the tenant's output cap.
    pub(super) tight_context: u32,
}

/// A replica that has had the request.
#[derive(Clone)]
pub struct Tried {
    pub replica: Arc<Replica>,
    pub subject: Subject,
}

impl Tried {
    pub fn of(assignment: &Assignment) -> Self {
        Self { replica: assignment.replica.clone(), subject: assignment.job.subject }
    }
}

/// Why an attempt gave no output.
pub(super) enum AttemptError {
    Refused(Refusal),
    Failed(Tried, Failure),
}

impl Call {
    pub fn new(request: Arc<PreparedRequest>, permit: Option<Permit>) -> Self {
        let destination = request.destination.clone();
        destination.pool.retries.lock().earn(request.tenant.id, request.arrived);
        if !request.tenant.anonymous {
            let all = request.gateway.observer.status.requests.get() as u32;
            let concurrency = Concurrency { own: request.tenant.in_flight().0, all };
            request.record.lock().concurrency = concurrency;
        }
        let traits =
            RequestTraits { has_side_effect: request.scan.background(), pinned: destination.only.is_some() };
        Self {
            retries: RetryLoop::new(traits),
            bill: Bill::new(permit, request.record.clone()),
            progress: Progress::default(),
            earlier: None,
            tight_context: 0,
            start: request.arrived,
            destination,
            request,
        }
    }

    /// Places the request on a replica that does both prefill and decode, and sends it there.
    pub(super) async fn attempt(&self) -> Result<StartedResponse, AttemptError> {
        let (attempt, placement) = self.place(Role::Main, self.job(Role::Main), || ()).await?;
        self.note_placement(placement);
        let edits = self.edits_for(&attempt.assignment);
        self.send(attempt, &edits, true).await
    }

    /// What the scheduler is asked to place.
    pub(super) fn job(&self, role: Role) -> Job {
        let (request, options) = (&self.request, &self.request.options);
        let is_first_token = self.earlier.is_none();
        let mut avoid: Vec<_> = self.retries.failed_replicas().map(|tried| tried.replica.clone()).collect();
        if !is_first_token || self.needs_listed_model() || request.scan.endpoint.is_ollama() {
            avoid.extend(
                self.destination.pool.replicas().into_iter().filter(|replica| !self.can_use(replica)),
            );
        }
        Job {
            prompt: request.prompt.clone(),
            model: fleet::model_key(&self.destination.model),
            route: request.scan.endpoint as u8,
            tenant: request.tenant.id,
            weight: request.tenant.config.weight.unwrap_or(1.0),
            priority: options.priority,
            arrived: fleet::clock(self.start),
            first_token_by: options
                .ttft
                .filter(|_| is_first_token)
                .map(|ttft| fleet::clock(self.start) + ttft),
            give_up_at: options.timeout.map(|timeout| fleet::clock(request.arrived) + timeout),
            patience: request
                .patience()
                .filter(|_| is_first_token)
                .map(|patience| patience.saturating_sub(self.start - request.arrived)),
            retry: self.retries.is_retry().then(|| fleet::clock(Instant::now())),
            tpot: options.tpot,
            class_tpot: options.class_targets.tpot,
            sequences: if role == Role::Main { request.quota.sequences } else { 1 },
            streamed: request.streamed,
            max_output: request.quota.max_output,
            body_bytes: request.scan.size() as u64,
            is_model_unknown: self.is_model_unknown(),
            waits_for_replica: self.waits_for_replica(),
            only: self
                .destination
                .only
                .as_ref()
                .filter(|replica| replica.role == role)
                .map(|replica| replica.id),
            avoid: avoid.iter().filter(|replica| replica.role == role).map(|replica| replica.id).collect(),
        }
    }

    /// Waits in the queue until the scheduler names a replica.
    pub(super) async fn place(
        &self,
        role: Role,
        job: Job,
        mut on_hold: impl FnMut(),
    ) -> Result<(Attempt, PlacementRecord), AttemptError> {
        let (stage, record) = (&self.request.stage, &self.request.record);
        record.lock().timeline.enter(Phase::Queue);
        // A call that inherits a hold from one that it had joined keeps it.
        if stage.get() == Stage::Dispatched {
            stage.set(Stage::Queued);
        }
        let on_wait = |wait| {
            match wait {
                LongWait::Space(space) => {
                    record.lock().begin_hold(space);
                    stage.set(Stage::Held);
                }
                LongWait::Replica => stage.set(Stage::AwaitingReplica),
            }
            on_hold();
        };
        let placed = self.destination.pool.place(role, job, self.request.fingerprint, on_wait).await;
        record.lock().end_hold(placed.as_ref().ok().and_then(|(_, placement)| placement.held));
        let (mut assignment, mut placement) = placed.map_err(AttemptError::Refused)?;
        stage.set(Stage::Dispatched);
        if assignment.rank.is_some() {
            self.settle_rank(&mut assignment);
            placement.chosen.rank = assignment.rank;
        }
        let basis = Basis { earlier: self.earlier, prefill: None };
        let attempt = Attempt::new(assignment, placement.prompt_tokens, basis, self.bill.clone());
        if !self.can_use(&attempt.assignment.replica) {
            let retry_after = Duration::from_secs(1);
            return Err(AttemptError::Refused(Refusal {
                kind: RefusalKind::NoReplica,
                predicted: None,
                retry_after,
                hopeless: false,
            }));
        }
        Ok((attempt, placement))
    }

    /// The record keeps the placement that gave the first token.
    pub(super) fn note_placement(&self, mut placement: PlacementRecord) {
        if self.earlier.is_some() {
            return;
        }
        if self.retries.has_fallen_back() {
            placement.reason = if self.progress.has_overflowed { "overflow" } else { "fallback" };
        } else if self.retries.is_retry() {
            placement.reason = "retry";
        }
        self.request.record.lock().route = Some(placement);
    }

    pub(super) fn edits_for(&self, assignment: &Assignment) -> Edits {
        let mut edits = self.request.edits_for(&self.destination.model, assignment.replica.dialect());
        output_cap::fit(&self.request, self.tight_context, &assignment.replica, &mut edits);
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
        let tried = Tried::of(&attempt.assignment);
        let may_leave = |cause| {
            self.retries.after(cause) != Retry::Never && self.better_replica(&tried).is_some()
                || self.has_fallback()
        };
        let sending = Sending {
            request: &self.request,
            edits,
            is_timed: is_timed && self.earlier.is_none(),
            may_reuse_connection: self.retries.may_reuse_connection(),
            may_leave: &may_leave,
        };
        let sent = attempt::send(attempt, sending).await;
        sent.map_err(|failure| AttemptError::Failed(tried, failure))
    }

    /// Whether any replica but `failed`, and those that have failed it before, could take the request.
    pub(super) fn has_other_replica(&self, failed: &Tried) -> bool {
        self.destination.pool.is_changing()
            || self.other_replicas(failed).next().is_some()
            // The last replica of a pool that scales to zero may stop before any probe has shown that.
            || !failed.replica.is_available() && self.waits_for_replica()
    }

    /// Whether it would wait for a replica to be started. An answer that has begun is not kept silent for minutes.
    fn waits_for_replica(&self) -> bool {
        if !self.destination.pool.settings().config.scales_to_zero() || self.earlier.is_some() {
            return false;
        }
        let is_served = |step: Step| step.destination.pool.catalog().replicas(&step.destination.model) > 0;
        let can_overflow =
            self.retries.may_overflow(true) && self.itinerary().overflow().is_some_and(is_served);
        !can_overflow && self.next_fallback().is_none() && !self.is_model_unknown()
    }

    fn is_model_unknown(&self) -> bool {
        let Destination { pool, model, .. } = &self.destination;
        pool.settings().config.scales_to_zero() && !pool.catalog().may_come_to_serve(model)
    }

    /// One of those that is in no doubt itself, for a request that could also stay where it is.
    pub(super) fn better_replica(&self, present: &Tried) -> Option<Arc<Replica>> {
        let pool = &self.destination.pool;
        self.other_replicas(present)
            .find(|replica| !replica.seems_frozen() && !pool.is_shunned(replica, present.subject.kind))
    }

    pub(super) fn itinerary(&self) -> Itinerary<'_> {
        Itinerary { request: &self.request, at: &self.destination, progress: self.progress }
    }

    pub(super) fn next_fallback(&self) -> Option<Step> {
        self.retries.may_fall_back().then(|| self.itinerary().next_fallback())?
    }

    /// Whether a fallback could take the request from a replica that has already read it.
    pub(super) fn has_fallback(&self) -> bool {
        self.earlier.is_none() && !self.request.scan.background() && self.next_fallback().is_some()
    }

    pub(super) fn spend_retry(&self) -> bool {
        self.destination.pool.retries.lock().spend(self.request.tenant.id, Instant::now())
    }

    fn other_replicas(&self, tried: &Tried) -> impl Iterator<Item = Arc<Replica>> {
        self.destination.pool.replicas().into_iter().filter(|replica| {
            let mut failed = self.retries.failed_replicas().chain([&*tried]);
            replica.role == tried.replica.role
                && replica.is_available()
                && replica.profile().serves(&self.destination.model)
                && self.can_use(replica)
                && !failed.any(|failed| Arc::ptr_eq(&failed.replica, replica))
        })
    }

    /// An engine that cannot continue an answer would begin it again.
    fn can_use(&self, replica: &Replica) -> bool {
        let can_answer =
            self.earlier.is_none() || replica.dialect().continuation_at(self.request.scan.endpoint).is_some();
        let has_route = replica.is_ollama() || !self.request.scan.endpoint.is_ollama();
        can_answer && has_route && (replica.lists_models() || !self.needs_listed_model())
    }

    /// A replica that does not say what it serves may run any model, whichever it is asked for. So a tenant
    /// that is held to some models is kept from it, if other replicas list the one that it wants.
    fn needs_listed_model(&self) -> bool {
        self.request.tenant.config.models.is_some() && {
            let catalog = self.destination.pool.catalog();
            catalog.takes_any_model() && catalog.lists(&self.destination.model)
        }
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
