//! Where a request goes when its pool has refused it or failed it: its model's `fallback`, then its class's `overflow`.

use std::sync::Arc;
use std::time::Instant;

use super::attempt::StartedResponse;
use super::call::Call;
use super::outcome::{Cause, Failure};
use crate::api::Field;
use crate::config::Target;
use crate::fleet::Destination;
use crate::observe::LeftPool;
use crate::proxy::auth;
use crate::schedule::{Refusal, RefusalKind};

/// How far down its list a call has come.
#[derive(Default)]
pub(super) struct Progress {
    /// The entries of the model's `fallback` that are behind it.
    passed: usize,
    pub has_overflowed: bool,
}

/// A place that the request may go to.
struct Step {
    destination: Destination,
    /// The name under which it is booked and priced there.
    name: Arc<str>,
    progress: Progress,
}

/// Moves the call to the next place that it may use, if there is one.
pub(super) fn advance(call: &mut Call, refusal: Option<Refusal>, failure: Option<&Failure>) -> bool {
    let Some(step) = next_own(call).or_else(|| overflow(call, refusal.is_some())) else { return false };
    let fleet = &call.request.gateway.fleet;
    let name = fleet.names_of(&step.name)[0].clone();
    call.bill.rebook(name.clone(), fleet.price_of(&step.name));
    let mut record = call.request.record.lock();
    let left = LeftPool {
        pool: call.destination.pool.name.clone(),
        reason: reason(refusal, failure),
        failed_attempts: record.failed.len(),
    };
    record.left.push(left);
    record.overflowed = true;
    record.pool = Some(step.destination.pool.name.clone());
    record.fallback_model = Some(name);
    step.destination.pool.retries.lock().earn(call.request.tenant.id, Instant::now());
    call.destination = step.destination;
    call.fallback = step.progress;
    call.tight_context = 0;
    call.retries.fall_back();
    // A deadline that has passed cannot be met anywhere, so the fallback gets as long again. So it does of `max_wait`.
    let has_time_left = call.request.options.ttft.is_some_and(|ttft| call.start.elapsed() < ttft);
    if !has_time_left || is_expired(refusal) {
        call.start = Instant::now();
    }
    true
}

/// Whether the model has a fallback left that could take the request now.
pub(super) fn is_ready(call: &Call) -> bool {
    call.earlier.is_none() && !call.request.scan.background() && own_steps(call).any(|step| is_up(&step))
}

/// Whether a doubtful response says more of the pool than of the request, and a fallback is there to do better.
pub(super) fn is_better_than(call: &Call, response: &StartedResponse, cause: Cause) -> bool {
    let is_pools_fault = match response.head.status {
        _ if cause != Cause::Rejected => true,
        404 | 408 => true,
        // Of the first pool, these may be a verdict on the caller, who must not get around it.
        300..400 | 402 | 403 => call.retries.has_fallen_back(),
        _ => false,
    };
    is_pools_fault && is_ready(call)
}

/// One that is down is passed over, so that the error is that of a place which was really tried.
fn next_own(call: &Call) -> Option<Step> {
    own_steps(call).find(is_up)
}

fn is_up(step: &Step) -> bool {
    let Destination { pool, model, .. } = &step.destination;
    pool.is_changing() || pool.catalog().replicas(model) > 0
}

fn own_steps(call: &Call) -> impl Iterator<Item = Step> {
    let request = &call.request;
    // What a replica has stored is unknown anywhere else.
    let has_state =
        [Field::PreviousResponse, Field::Conversation].iter().any(|f| request.scan.get(*f).is_some());
    let may_leave = call.retries.may_fall_back() && !has_state && !call.fallback.has_overflowed;
    let targets = if may_leave { request.gateway.fleet.fallback_of(&request.model) } else { Vec::new() };
    targets
        .into_iter()
        .zip(1..)
        .skip(call.fallback.passed)
        .filter_map(move |(target, passed)| step(call, &target, Progress { passed, has_overflowed: false }))
}

/// A class's overflow is tried once, for a request that no replica took on.
fn overflow(call: &Call, was_refused: bool) -> Option<Step> {
    let target = call.request.options.overflow.as_ref()?;
    if call.fallback.has_overflowed || !call.retries.may_overflow(was_refused) {
        return None;
    }
    let progress = Progress { has_overflowed: true, ..call.fallback };
    if call.request.scan.endpoint.generates() {
        return step(call, target, progress);
    }
    // Another model's vectors or scores would look right and be wrong, and a class knows nothing of models.
    let same_model = Target { pool: Some(target.pool.clone()?), model: None };
    step(call, &same_model, progress)
        .filter(|Step { destination, .. }| destination.pool.catalog().lists(&destination.model))
}

fn step(call: &Call, target: &Target, progress: Progress) -> Option<Step> {
    let (request, fleet) = (&call.request, &call.request.gateway.fleet);
    let (first, endpoint) = (&request.destination, request.scan.endpoint);
    let destination = fleet.fallback(target, &first.model, &call.destination)?;
    let is_same_model = destination.model == first.model;
    if !is_same_model && !endpoint.generates() && target.model.is_none() {
        return None;
    }
    if endpoint.is_ollama() && destination.ollama_replicas().next().is_none() {
        return None;
    }
    let name: Arc<str> = match &target.model {
        Some(name) => name.as_str().into(),
        None if is_same_model => request.model.clone(),
        None => destination.model.clone(),
    };
    let is_allowed = is_same_model
        || destination.pool.settings().config.private
        || auth::may_use(fleet, &request.tenant, &name);
    is_allowed.then_some(Step { destination, name, progress })
}

fn is_expired(refusal: Option<Refusal>) -> bool {
    refusal.is_some_and(|refusal| refusal.kind == RefusalKind::Expired)
}

/// The name in metrics and logs.
fn reason(refusal: Option<Refusal>, failure: Option<&Failure>) -> &'static str {
    match (refusal.map(|refusal| refusal.kind), failure) {
        (Some(RefusalKind::QueueFull), _) => "queue_full",
        (Some(RefusalKind::DeadlineUnreachable | RefusalKind::Expired), _) => "deadline_unreachable",
        (_, Some(failure)) => failure.cause.name(),
        (_, None) => "no_replica",
    }
}
