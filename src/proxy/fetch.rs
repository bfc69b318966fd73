//! From the queue to a first token: place the call, attempt it, and move on when a replica fails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attempt::{self, Blame, Fault, Upstream};
use super::call::{self, Call};
use super::live::Live;
use super::rank::{self, Rejection};
use super::relay::Reply;
use super::{disaggregate, refusal};
use crate::api::{ApiError, Code};
use crate::cache::Stage;
use crate::fleet::{Assignment, Destination, Replica, Role};
use crate::observe::{FailedAttempt, Phase};
use crate::schedule::{Job, Refusal, RefusalKind};
use crate::tenant::{Permit, TokenUsage};

/// A request that crashes whatever reads it must not take the whole fleet along.
const MAX_DELIVERIES: usize = 3;
const MAX_ATTEMPTS: usize = 8;

/// After this many rejected ranks, a call names none and leaves the choice to the engine.
const MAX_RANK_REJECTIONS: usize = 2;

/// A call's progress through the fleet.
pub(super) struct Journey<'a> {
    pub call: &'a Call,
    pub route: Destination,
    permit: Option<Permit>,
    faults: Vec<Fault>,
    /// What the first-token deadline is counted from.
    start: Instant,
    /// How long it has been held for cache space so far.
    held: Duration,
    reroutes: usize,
}

pub(super) enum Setback {
    Refused(Refusal),
    Failed(Fault),
}

impl From<Fault> for Setback {
    fn from(fault: Fault) -> Self {
        Self::Failed(fault)
    }
}

pub(super) async fn fetch(call: &Call, permit: Option<Permit>) -> Result<Reply, ApiError> {
    let mut journey = Journey {
        call,
        route: call.route.clone(),
        permit,
        faults: Vec::new(),
        start: call.arrived,
        held: Duration::ZERO,
        reroutes: 0,
    };
    journey.route.pool.retries.lock().earn();
    loop {
        let attempted = match journey.route.pool.settings().is_disaggregated() {
            true => Box::pin(disaggregate::attempt(&mut journey)).await,
            false => journey.attempt().await,
        };
        let refusal = match attempted {
            Ok(upstream) => return Ok(journey.arrive(upstream)),
            Err(Setback::Refused(refusal)) => Some(refusal),
            Err(Setback::Failed(fault)) => match journey.retries_after(fault) {
                true => continue,
                false => None,
            },
        };
        journey.charge(0);
        if refusal.is_some_and(|refusal| refusal.kind == RefusalKind::NoReplica) && journey.reroutes() {
            continue;
        }
        if !journey.overflows(refusal) {
            return Err(journey.error(refusal));
        }
    }
}

impl Journey<'_> {
    /// Places the call on a replica that does both prefill and decode, and sends it there.
    pub async fn attempt(&mut self) -> Result<Upstream, Setback> {
        let assignment = self.place(Role::Main, |_| ()).await?;
        let (edits, hide_usage) = self.call.edits_for(&self.route, &assignment);
        Ok(attempt::attempt(self.call, assignment, &edits, hide_usage, &self.call.notes).await?)
    }

    /// Waits in the queue until the scheduler names a replica.
    pub async fn place(&mut self, role: Role, adjust: impl FnOnce(&mut Job)) -> Result<Assignment, Setback> {
        let failed = self.faults.iter().filter(|fault| fault.replica.role == role);
        let mut job =
            self.call.job(&self.route, role, failed.map(|fault| fault.replica.id).collect(), self.start);
        job.retry =
            (!self.faults.is_empty() || !self.held.is_zero()).then(|| crate::fleet::clock(Instant::now()));
        adjust(&mut job);
        let (stage, notes) = (&self.call.stage, &self.call.notes);
        notes.lock().timeline.enter(Phase::Queue);
        // A call that inherits a hold from one that it had joined keeps it.
        if stage.get() == Stage::Dispatched {
            stage.set(Stage::Queued);
        }
        let on_hold = |space| {
            notes.lock().begin_hold(space);
            stage.set(Stage::Held);
        };
        let (mut assignment, mut placed) =
            self.route.pool.place(role, job, on_hold).await.map_err(|refusal| {
                notes.lock().end_hold(None);
                Setback::Refused(refusal)
            })?;
        stage.set(Stage::Dispatched);
        self.held += placed.held.unwrap_or_default();
        if assignment.rank.is_some() {
            self.settle_rank(&mut assignment);
            placed.chosen.rank = assignment.rank;
        }
        // A client that leaves from here on has cost its prompt.
        self.charge(placed.prompt_tokens);
        let mut record = self.call.notes.lock();
        placed.reason = match (record.overflowed, self.faults.is_empty()) {
            (true, _) => "overflow",
            (false, false) => "retry",
            (false, true) => placed.reason,
        };
        record.end_hold(placed.held);
        record.route = Some(placed);
        Ok(assignment)
    }

    /// Keeps the rank that the scheduler chose, unless this call must name another or none.
    fn settle_rank(&self, assignment: &mut Assignment) {
        let rejections = self.faults.iter().filter(|fault| matches!(fault.blame, Blame::Rank(_))).count();
        let may_address =
            rejections < MAX_RANK_REJECTIONS && rank::may_address(self.call, &assignment.replica);
        let rank = self.call.asked.pinned_rank.or(assignment.rank).filter(|_| may_address);
        // Embeddings are never addressed, and their speed must be learned all the same.
        assignment.job.strayed = rank != assignment.rank && self.call.scan.endpoint.generates();
        assignment.rank = rank;
    }

    fn charge(&mut self, prompt: u32) {
        self.permit
            .iter_mut()
            .for_each(|permit| permit.used = TokenUsage { prompt, ..TokenUsage::default() });
    }

    fn arrive(self, upstream: Upstream) -> Reply {
        let (pool, replica) = (&self.route.pool, &upstream.assignment.replica);
        if upstream.head.status < 300 {
            // Only now is it known that the request itself was sound.
            for fault in self.faults.iter().filter(|fault| fault.blame == Blame::IfOthersSucceed) {
                pool.update_health(&fault.replica, |health| health.fault(Instant::now()));
            }
            if let Some(id) =
                upstream.watcher.report.response_id.as_deref().filter(|_| self.call.scan.stores())
            {
                self.call.gateway.fleet.remember(
                    call::owner_key(&self.call.tenant, id),
                    &self.route,
                    replica,
                );
            }
        }
        Live::begin(self.call, upstream, self.permit)
    }

    /// Notes a failed attempt, and says whether to make another.
    fn retries_after(&mut self, fault: Fault) -> bool {
        self.charge(0);
        let (pool, notes) = (&self.route.pool, &self.call.notes);
        let took = notes.lock().timeline.fail_attempt();
        notes.lock().failed.push(FailedAttempt {
            replica: fault.replica.name.clone(),
            cause: fault.cause,
            took,
        });
        match fault.blame {
            Blame::Down => {
                pool.update_health(&fault.replica, |health| health.refused("connection refused".into()))
            }
            Blame::Replica => pool.update_health(&fault.replica, |health| health.fault(Instant::now())),
            Blame::Rank(Rejection::Gone(address)) => pool.cut_ranks(&fault.replica, address),
            Blame::Rank(Rejection::Unclear) | Blame::IfOthersSucceed | Blame::Overload | Blame::Gateway => (),
        }
        // The same replica will do, and `MAX_RANK_REJECTIONS` bounds these.
        if matches!(fault.blame, Blame::Rank(_)) {
            self.faults.push(fault);
            return true;
        }
        let (role, delivered) = (fault.replica.role, fault.delivered);
        // An engine that says that it is full has done nothing. Otherwise it may have stored the
        // answer, or may be minutes into one that another replica would need as long for.
        let repeatable = fault.blame == Blame::Overload
            || !(delivered && (self.call.scan.stores() || (fault.timed_out && !self.call.streamed)));
        let hopeful = repeatable && fault.blame != Blame::Gateway;
        self.faults.push(fault);
        let is_untried = |replica: &Arc<Replica>| {
            replica.role == role
                && replica.is_available()
                && replica.profile().serves(&self.route.model)
                && !self.faults.iter().any(|fault| {
                    Arc::ptr_eq(&fault.replica, replica) && !matches!(fault.blame, Blame::Rank(_))
                })
        };
        hopeful
            && self.route.only.is_none()
            && self.faults.len() < MAX_ATTEMPTS
            && self.faults.iter().filter(|fault| fault.delivered && fault.blame != Blame::Overload).count()
                < MAX_DELIVERIES
            && (pool.is_changing() || pool.replicas().iter().any(is_untried))
            && (!delivered || pool.retries.lock().spend(Instant::now()))
    }

    /// Follows the model to a pool that has taken it over.
    fn reroutes(&mut self) -> bool {
        let mut record = self.call.notes.lock();
        if record.overflowed || self.reroutes == MAX_ATTEMPTS {
            return false;
        }
        let Some(route) = self.call.gateway.fleet.reroute(&self.call.model, &self.route) else {
            return false;
        };
        record.pool = Some(route.pool.name.clone());
        self.route = route;
        self.reroutes += 1;
        self.faults.clear();
        true
    }

    /// Moves to the class's fallback, once, if the pool or its replicas turned the call away.
    fn overflows(&mut self, refusal: Option<Refusal>) -> bool {
        let turned_away = refusal.is_some()
            || self.faults.iter().all(|fault| fault.blame == Blame::Overload || !fault.delivered);
        let mut record = self.call.notes.lock();
        let target = self
            .call
            .asked
            .overflow
            .as_ref()
            .filter(|_| turned_away && !record.overflowed && self.route.only.is_none());
        let Some(route) = target.and_then(|target| self.call.gateway.fleet.overflow(target, &self.route))
        else {
            return false;
        };
        if route.model != self.route.model {
            let name: Arc<str> =
                target.and_then(|target| target.model.as_deref()).map_or(route.model.clone(), Into::into);
            let fleet = &self.call.gateway.fleet;
            if !call::may_use(fleet, &self.call.tenant, &name) {
                return false;
            }
            let price = fleet.price_of(&name);
            self.permit.iter_mut().for_each(|permit| permit.rebook(fleet.names_of(&name)[0].clone(), price));
        }
        (record.overflowed, record.pool) = (true, Some(route.pool.name.clone()));
        self.route = route;
        self.faults.clear();
        // A deadline that has passed cannot be met anywhere, so the fallback gets as long again.
        if refusal.is_some_and(|refusal| refusal.kind == RefusalKind::Expired) {
            self.start = Instant::now();
        }
        true
    }

    fn error(&self, refusal: Option<Refusal>) -> ApiError {
        let refusal =
            refusal.filter(|refusal| refusal.kind != RefusalKind::NoReplica || self.faults.is_empty());
        match (refusal, self.faults.last()) {
            (Some(refusal), _) => {
                self.call.notes.lock().refused_prediction = refusal.predicted;
                refusal::explain(refusal, self.call, &self.route.pool.settings().config)
            }
            (None, Some(last)) if last.blame == Blame::Gateway => {
                Code::QueueFull.because(format!("{}. Try again shortly.", last.detail))
            }
            (None, last) => {
                let code =
                    if last.is_some_and(|last| last.timed_out) { Code::Timeout } else { Code::ReplicaFailed };
                let (count, detail) = (self.faults.len(), last.map_or("", |last| &last.detail));
                let error = code.because(format!("No replica answered ({count} tried). The last: {detail}"));
                // Sent again by an SDK, a stored response could be stored twice.
                ApiError {
                    retry_after: last.and_then(|last| last.retry_after),
                    permanent: self.call.scan.stores()
                        && last.is_some_and(|last| last.delivered && last.blame != Blame::Overload),
                    ..error
                }
            }
        }
    }
}
