//! From the queue to a first token: attempt, and retry or fall back until a replica answers.

use super::attempt::StartedResponse;
use super::call::{AttemptError, Call, Tried};
use super::outcome::{Cause, Failure, Outcome};
use super::output_cap;
use super::retry::Retry;
use super::{fallback, prefill_decode, refusal};
use crate::api::{ApiError, Code};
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
            Ok(response) if output_cap::was_too_long(&call.request, &mut call.tight_context, &response) => {
                continue;
            }
            Ok(response) => match second_opinion(call, &response) {
                None => {
                    let doubt = response.doubt();
                    let Some(failure) =
                        doubt.filter(|doubt| fallback::is_better_than(call, &response, doubt.cause))
                    else {
                        return Ok(accept(call, response));
                    };
                    call.retries.note(Tried::of(&response.attempt.assignment), failure.cause);
                    response.attempt.end(Outcome::Failed(failure.cause));
                    last_failure = Some(failure);
                    None
                }
                Some(failure) => {
                    response.attempt.end(Outcome::Failed(failure.cause));
                    last_failure = Some(failure);
                    continue;
                }
            },
            Err(AttemptError::Failed(tried, failure)) => {
                if retry(call, tried, last_failure.insert(failure)) {
                    continue;
                }
                None
            }
            Err(AttemptError::Refused(refusal)) => Some(refusal),
        };
        if call.retries.blamed_replicas().count() > 1 {
            excuse_all(call);
        }
        if call.earlier.is_none() {
            // A half that was called off may have charged the prompt.
            call.bill.charge(TokenUsage::default(), false);
        }
        call.request.record.lock().is_hopeless |= refusal.is_some_and(|refusal| refusal.hopeless);
        if !reroute(call, refusal) && !fallback::advance(call, refusal, last_failure.as_ref()) {
            return Err(error(call, refusal, last_failure));
        }
        last_failure = None;
    }
}

/// Notes a failure, and says whether to try again.
fn retry(call: &mut Call, tried: Tried, failure: &Failure) -> bool {
    if failure.was_stale {
        call.retries.note(tried.clone(), Cause::StaleConnection);
    }
    let may_retry = match call.retries.after(failure.cause) {
        Retry::Anywhere => true,
        Retry::Elsewhere { spends_budget } => {
            call.has_other_replica(&tried) && (!spends_budget || call.spend_retry())
        }
        Retry::Never => false,
    };
    call.retries.note(tried, failure.cause);
    may_retry
}

/// The failure that a doubtful response is taken for, if a better replica is to be asked. Otherwise it is the answer.
fn second_opinion(call: &mut Call, response: &StartedResponse) -> Option<Failure> {
    let failure = response.doubt()?;
    let tried = Tried::of(&response.attempt.assignment);
    if response.was_stale {
        call.retries.note(tried.clone(), Cause::StaleConnection);
    }
    let Retry::Elsewhere { spends_budget } = call.retries.after(failure.cause) else { return None };
    if call.better_replica(&tried).is_none() || (spends_budget && !call.spend_retry()) {
        return None;
    }
    call.retries.note(tried, failure.cause);
    Some(failure)
}

fn accept(call: &Call, response: StartedResponse) -> StartedResponse {
    let request = &call.request;
    if response.head.status >= 300 || !response.is_valid {
        excuse_all(call);
    } else if let Some(id) = response.watcher.report.response_id.as_deref().filter(|_| request.scan.stores())
    {
        let key = routing::owner_key(&request.tenant, id);
        request.gateway.fleet.remember(
            request.tenant.id,
            key,
            &call.destination,
            &response.attempt.assignment.replica,
        );
    }
    response
}

/// A request that is bad everywhere counts against nobody. A stream that has broken was not bad at first.
fn excuse_all(call: &Call) {
    if call.earlier.is_none() {
        for Tried { replica, subject } in call.retries.blamed_replicas() {
            call.destination.pool.excuse(replica.role, *subject);
        }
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

fn error(call: &Call, refusal: Option<Refusal>, last_failure: Option<Failure>) -> ApiError {
    if let Some(refusal) = refusal
        && (refusal.kind != RefusalKind::NoReplica || last_failure.is_none())
    {
        call.request.record.lock().refused_prediction = refusal.predicted;
        return refusal::explain(refusal, &call.request, &call.destination.pool.settings().config);
    }
    let failure = last_failure.unwrap_or_else(|| Cause::ServerError.because(""));
    let permanent = failure.cause != Cause::OutOfSockets && call.retries.may_have_had_effect();
    ApiError { permanent, ..no_answer(call.retries.failures().len(), failure) }
}

/// The error for a request that has failed on `tried` replicas.
pub(super) fn no_answer(tried: usize, last: Failure) -> ApiError {
    let Failure { cause, detail, retry_after, .. } = last;
    let code = match cause {
        Cause::OutOfSockets => return Code::QueueFull.because(format!("{detail}. Try again shortly.")),
        Cause::FirstTokenTimeout | Cause::Stalled => Code::Timeout,
        Cause::Overloaded | Cause::ConnectionRefused | Cause::Drained => Code::ReplicaUnavailable,
        _ => Code::ReplicaFailed,
    };
    let error = code.because(format!("No replica answered ({tried} tried). The last: {detail}"));
    ApiError { retry_after: retry_after.or(error.retry_after), proxy_error: cause.proxy_error(), ..error }
}
