//! From the queue to a first token: place the call, attempt it, and move on when a replica fails.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::attempt::{self, Blame, Fault, Upstream};
use super::call::{self, Call};
use super::disaggregate;
use super::live::Live;
use super::relay::Reply;
use crate::api::{ApiError, Code};
use crate::fleet::{Grant, Replica, Role, Route};
use crate::observe::{FailedAttempt, Phase};
use crate::schedule::{Job, Refusal, RefusalKind};
use crate::tenant::{Permit, Used};

/// A request that crashes whatever reads it must not take the whole fleet along.
const MAX_DELIVERIES: usize = 3;
const MAX_ATTEMPTS: usize = 8;

/// A call's progress through the fleet.
pub(super) struct Journey<'a> {
    pub call: &'a Call,
    pub route: Route,
    permit: Option<Permit>,
    faults: Vec<Fault>,
    /// What the first-token deadline is counted from.
    start: Instant,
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
    let mut journey =
        Journey { call, route: call.route.clone(), permit, faults: Vec::new(), start: call.arrived };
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
        if !journey.overflows(refusal) {
            return Err(journey.error(refusal));
        }
    }
}

impl Journey<'_> {
    /// Places the call on a replica that does both prefill and decode, and sends it there.
    pub async fn attempt(&mut self) -> Result<Upstream, Setback> {
        let grant = self.place(Role::Main, |_| ()).await?;
        let (edits, hide_usage) = self.call.edits_for(&self.route, &grant.replica);
        Ok(attempt::attempt(self.call, grant, &edits, hide_usage, &self.call.notes).await?)
    }

    /// Waits in the queue until the scheduler names a replica.
    pub async fn place(&mut self, role: Role, adjust: impl FnOnce(&mut Job)) -> Result<Grant, Setback> {
        let failed = self.faults.iter().filter(|fault| fault.replica.role == role);
        let mut job =
            self.call.job(&self.route, role, failed.map(|fault| fault.replica.id).collect(), self.start);
        adjust(&mut job);
        self.call.notes.lock().timeline.enter(Phase::Queue);
        let (grant, mut placed) = self.route.pool.place(role, job).await.map_err(Setback::Refused)?;
        self.call.placed.store(true, Relaxed);
        // A client that leaves from here on has cost its prompt.
        self.charge(placed.prompt_tokens);
        let mut record = self.call.notes.lock();
        placed.reason = match (record.overflowed, self.faults.is_empty()) {
            (true, _) => "overflow",
            (false, false) => "retry",
            (false, true) => placed.reason,
        };
        record.route = Some(placed);
        Ok(grant)
    }

    fn charge(&mut self, prompt: u32) {
        self.permit.iter_mut().for_each(|permit| permit.used = Used { prompt, ..Used::default() });
    }

    fn arrive(self, upstream: Upstream) -> Reply {
        let (pool, replica) = (&self.route.pool, &upstream.grant.replica);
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
            Blame::IfOthersSucceed | Blame::Overload | Blame::Gateway => (),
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
                && !self.faults.iter().any(|fault| Arc::ptr_eq(&fault.replica, replica))
        };
        hopeful
            && self.route.only.is_none()
            && self.faults.len() < MAX_ATTEMPTS
            && self.faults.iter().filter(|fault| fault.delivered && fault.blame != Blame::Overload).count()
                < MAX_DELIVERIES
            && pool.replicas().iter().any(is_untried)
            && (!delivered || pool.retries.lock().spend(Instant::now()))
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
            if !self.call.tenant.may_use_model(&name) {
                return false;
            }
            let price = self.call.gateway.config.load().price(&name);
            self.permit.iter_mut().for_each(|permit| permit.rebook(name.clone(), price));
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
            (Some(refusal), _) => self.refused(refusal),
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

    fn refused(&self, refusal: Refusal) -> ApiError {
        let config = &self.route.pool.settings().config;
        self.call.notes.lock().refused_prediction = refusal.predicted;
        let predicted = refusal
            .predicted
            .map(|wait| format!(" Its first token was predicted to take another {} ms.", wait.as_millis()));
        let (code, why) = match refusal.kind {
            RefusalKind::QueueFull => (
                Code::QueueFull,
                format!(
                    "The queue is full (max_queue {}, max_queue_size {}).",
                    config.max_queue, config.max_queue_size
                ),
            ),
            RefusalKind::NoReplica => {
                (Code::NoReplica, format!("No replica that can serve {:?} is ready.", self.call.need.model))
            }
            RefusalKind::DeadlineUnreachable => {
                (Code::DeadlineUnreachable, "This request cannot meet its deadline.".into())
            }
            RefusalKind::Expired if self.call.asked.ttft.or(self.call.asked.timeout).is_some() => {
                (Code::DeadlineUnreachable, "This request's deadline passed while it was queued.".into())
            }
            RefusalKind::Expired => (
                Code::DeadlineUnreachable,
                format!("No replica had room within max_wait ({}).", config.max_wait),
            ),
        };
        let advice = match refusal.hopeless {
            true => "Even an idle fleet would miss it: allow more time, or shorten the prompt.".into(),
            false => format!("Try again in {:.1} s.", refusal.retry_after.as_secs_f64()),
        };
        let message = format!("{why}{} {advice}", predicted.unwrap_or_default());
        ApiError { code, message, retry_after: Some(refusal.retry_after), permanent: refusal.hopeless }
    }
}
