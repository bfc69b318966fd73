//! Counting tokens and tokenising. That needs no GPU, so it passes the queue by and goes to any replica of the model.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use super::outcome::{Cause, Failure};
use super::retry::{RequestTraits, Retry, RetryLoop};
use super::{attempt, failover, provider, request_head, screen};
use crate::api::{ApiError, Code};
use crate::cache::Stage;
use crate::fleet::{Replica, Role, Settings};
use crate::observe::{FailedAttempt, Phase};
use crate::proxy::request::PreparedRequest;
use crate::upstream::{MAX_ANSWER, UpstreamHead};

pub struct Count {
    pub replica: Arc<Replica>,
    pub head: UpstreamHead,
    pub body: Vec<u8>,
}

/// No tokeniser takes this long, so the replica is given up.
const PATIENCE: Duration = Duration::from_secs(10);

pub async fn count(request: &PreparedRequest) -> Result<Count, ApiError> {
    request.stage.set(Stage::Dispatched);
    let settings = request.destination.pool.settings();
    let limit = settings.config.first_token_timeout.0.min(PATIENCE);
    let mut retries = RetryLoop::new(RequestTraits::default());
    let (mut refusal, mut last_failure) = (None, None);
    let mut replicas = candidates(request);
    while let Some(replica) = replicas.pop() {
        let asked = tokio::time::timeout(limit, ask(request, &replica, &settings)).await;
        let silence = || Cause::FirstTokenTimeout.because(format!("it did not answer within {limit:?}."));
        let failure = match asked.unwrap_or_else(|_| Err(silence())) {
            Ok((head, body)) => {
                let status = head.status;
                let count = Count { replica: replica.clone(), head, body };
                // In a mixed pool, another engine may have the route that this one lacks.
                match screen::doubt(status, true, || status == 501) {
                    Some(cause) if !replicas.is_empty() && retries.after(cause) != Retry::Never => {
                        refusal = Some(count);
                        cause.because("")
                    }
                    _ => return Ok(count),
                }
            }
            Err(failure) => failure,
        };
        let cause = last_failure.insert(failure).cause;
        let mut record = request.record.lock();
        let took = record.timeline.fail_attempt();
        record.failed.push(FailedAttempt { replica: replica.name.clone(), cause: cause.name(), took });
        if retries.after(cause) == Retry::Never {
            replicas.clear();
        }
        retries.note((), cause);
    }
    match (refusal, last_failure) {
        (Some(refusal), _) => Ok(refusal),
        (None, Some(failure)) => Err(failover::no_answer(retries.failures().len(), failure)),
        (None, None) => Err(Code::NoReplica
            .because(format!("No replica that serves {:?} is ready. Try again shortly.", request.model))),
    }
}

/// In random order, with those that are in no doubt last.
fn candidates(request: &PreparedRequest) -> Vec<Arc<Replica>> {
    let destination = &request.destination;
    if let Some(only) = &destination.only {
        return vec![only.clone()];
    }
    // A replica that does not say what it serves may have another model's tokeniser.
    let is_listed = destination.pool.catalog().lists(&destination.model);
    let mut replicas = destination.pool.replicas();
    replicas.retain(|replica| {
        replica.role == Role::Main
            && replica.is_available()
            && replica.profile().serves(&destination.model)
            && (replica.lists_models() || !is_listed)
    });
    fastrand::shuffle(&mut replicas);
    replicas.sort_by_cached_key(|replica| !replica.seems_frozen());
    replicas
}

async fn ask(
    request: &PreparedRequest,
    replica: &Replica,
    settings: &Settings,
) -> Result<(UpstreamHead, Vec<u8>), Failure> {
    let enter = |phase| request.record.lock().timeline.enter(phase);
    let edits = request.edits_for(&request.destination.model, replica.dialect());
    let mut body = edits.apply(&request.scan);
    let provider = settings.provider(replica.dialect());
    if let Some(provider) = provider {
        body = vec![provider::body(provider, request.scan.endpoint, &body.concat()).into()];
    }
    let length = body.iter().map(|piece| piece.len()).sum();
    let mut pooled = replica.connections.checkout();
    let (mut connection, mut head) = loop {
        let mut connection = match pooled.take() {
            Some(connection) => connection,
            None => attempt::connect(replica, settings, enter).await?,
        };
        enter(Phase::Send);
        let head = request_head::write(request, replica, None, settings, length);
        let mut pieces: Vec<_> =
            [&head[..]].into_iter().chain(body.iter().map(|piece| &**piece)).map(IoSlice::new).collect();
        // A replica may answer and close before it has read everything.
        let _ = connection.send(&mut pieces).await;
        enter(Phase::Replica);
        match connection.head().await {
            Ok(head) => break (connection, head),
            Err(_) if connection.may_be_stale() => (),
            Err(error) => return Err(screen::broken(&error)),
        }
    };
    if provider.is_some() {
        provider::trim_answer_head(&mut head);
    }
    let mut answer = Vec::new();
    connection.read_up_to(MAX_ANSWER, &mut answer).await.map_err(|error| screen::broken(&error))?;
    if answer.len() > MAX_ANSWER {
        return Err(Cause::BadResponse.because("its answer is over the 8 MiB allowed for tokenising."));
    }
    replica.connections.release(connection);
    if head.status >= 300 {
        screen::check_status(&head, &answer, request, replica, settings)?;
    }
    Ok((head, answer))
}
