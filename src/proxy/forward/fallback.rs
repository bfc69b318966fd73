//! Moves a call that its pool has refused or failed to the next place on its itinerary.

use std::time::Instant;

use super::attempt::StartedResponse;
use super::call::Call;
use super::outcome::{Cause, Failure};
use crate::observe::LeftPool;
use crate::schedule::{Refusal, RefusalKind};

/// Moves the call to the next place that it may use, if there is one.
pub(super) fn advance(call: &mut Call, refusal: Option<Refusal>, failure: Option<&Failure>) -> bool {
    let overflow = || call.itinerary().overflow().filter(|_| call.retries.may_overflow(refusal.is_some()));
    let Some(step) = call.next_fallback().or_else(overflow) else { return false };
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
    call.progress = step.progress;
    call.tight_context = 0;
    call.retries.fall_back();
    // A deadline that has passed cannot be met anywhere, so the fallback gets as long again. So it does of `max_wait`.
    let has_time_left = call.request.options.ttft.is_some_and(|ttft| call.start.elapsed() < ttft);
    if !has_time_left || is_expired(refusal) {
        call.start = Instant::now();
    }
    true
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
    is_pools_fault && call.has_fallback()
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
