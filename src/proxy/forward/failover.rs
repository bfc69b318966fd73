//! From the queue to a first token: attempt, and retry or fall back until a replica answers.

use std::sync::Arc;
use std::time::Instant;

use super::attempt::StartedResponse;
use super::call::{AttemptError, Call};
use super::outcome::{Cause, Failure};
use super::retry::Retry;
use super::{prefill_decode, refusal};
use crate::api::{ApiError, Code};
use crate::fleet::Replica;
use crate::proxy::auth;
use crate::proxy::request::routing;
use crate::schedule::{Refusal, RefusalKind};
use crate::tenant::TokenUsage;

pub async fn first_output(call: &mut Call) -> Result<StartedResponse, ApiError> {
    let mut last_failure = None;
    loop {
        let attempted = if call.destination.pool.settings().is_disaggregated() {
            Box::pin(prefill_decode::attempt(call)).await
        } else {
            call.attempt().await
        };
        let refusal = match attempted {
            Ok(response) => {
                accept(call, &response);
                return Ok(response);
            }
            Err(AttemptError::Refused(refusal)) => Some(refusal),
            Err(AttemptError::Failed(replica, failure)) => {
                let cause = last_failure.insert(failure).cause;
                if may_retry(call, replica, cause) {
                    continue;
                }
                None
            }
        };
        // A half that was called off may have charged the prompt.
        call.bill.charge(TokenUsage::default(), false);
        if !reroute(call, refusal) && !fall_back(call, refusal) {
            return Err(error(call, refusal, last_failure));
        }
        last_failure = None;
    }
}

fn accept(call: &Call, response: &StartedResponse) {
    if response.head.status >= 300 {
        return;
    }
    // Only now is it known that the request itself was sound.
    for (replica, _) in call.retries.failures().iter().filter(|(_, cause)| cause.may_be_the_requests()) {
        call.destination.pool.update_health(replica, |health| health.fault(Instant::now()));
    }
    let request = &call.request;
    if let Some(id) = response.watcher.report.response_id.as_deref().filter(|_| request.scan.stores()) {
        let key = routing::owner_key(&request.tenant, id);
        request.gateway.fleet.remember(key, &call.destination, &response.attempt.assignment.replica);
    }
}

fn may_retry(call: &mut Call, replica: Arc<Replica>, cause: Cause) -> bool {
    let role = replica.role;
    match call.retries.after(replica, cause) {
        Retry::Anywhere => true,
        Retry::Elsewhere { spends_budget } => {
            call.has_other_replica(role)
                && (!spends_budget || call.destination.pool.retries.lock().spend(Instant::now()))
        }
        Retry::Never => false,
    }
}

/// Follows the model to a pool that has taken it over.
fn reroute(call: &mut Call, refusal: Option<Refusal>) -> bool {
    if refusal.is_none_or(|refusal| refusal.kind != RefusalKind::NoReplica) || !call.retries.may_reroute() {
        return false;
    }
    let request = &call.request;
    let Some(destination) = request.gateway.fleet.reroute(&request.model, &call.destination) else {
        return false;
    };
    request.record.lock().pool = Some(destination.pool.name.clone());
    call.destination = destination;
    call.retries.reroute();
    true
}

/// Moves to the class's fallback, if it has one that the request may use.
fn fall_back(call: &mut Call, refusal: Option<Refusal>) -> bool {
    let request = &call.request;
    let Some(target) = &request.options.overflow else { return false };
    if !call.retries.may_fall_back(refusal.is_some()) {
        return false;
    }
    let Some(destination) = request.gateway.fleet.overflow(target, &call.destination) else { return false };
    if destination.model != call.destination.model {
        let name: Arc<str> = target.model.as_deref().map_or(destination.model.clone(), Into::into);
        let fleet = &request.gateway.fleet;
        if !auth::may_use(fleet, &request.tenant, &name) {
            return false;
        }
        call.bill.rebook(fleet.names_of(&name)[0].clone(), fleet.price_of(&name));
    }
    let mut record = request.record.lock();
    record.overflowed = true;
    record.pool = Some(destination.pool.name.clone());
    call.destination = destination;
    call.retries.fall_back();
    // A deadline that has passed cannot be met anywhere, so the fallback gets as long again.
    if refusal.is_some_and(|refusal| refusal.kind == RefusalKind::Expired) {
        call.start = Instant::now();
    }
    true
}

fn error(call: &Call, refusal: Option<Refusal>, last_failure: Option<Failure>) -> ApiError {
    if let Some(refusal) = refusal
        && (refusal.kind != RefusalKind::NoReplica || last_failure.is_none())
    {
        call.request.record.lock().refused_prediction = refusal.predicted;
        return refusal::explain(refusal, &call.request, &call.destination.pool.settings().config);
    }
    let Failure { cause, detail, retry_after } =
        last_failure.unwrap_or_else(|| Cause::ServerError.because(""));
    let code = match cause {
        Cause::OutOfSockets => return Code::QueueFull.because(format!("{detail}. Try again shortly.")),
        Cause::FirstTokenTimeout => Code::Timeout,
        _ => Code::ReplicaFailed,
    };
    let tried = call.retries.failures().len();
    let error = code.because(format!("No replica answered ({tried} tried). The last: {detail}"));
    ApiError { retry_after, permanent: call.retries.may_have_had_effect(), ..error }
}
