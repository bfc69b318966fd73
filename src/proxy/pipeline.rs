//! The path of a request, cached or not:
//!
//! ```text
//! identify → admit → read and scan → cache → reserve → queue → place → attempt → relay → settle
//!                                                        ↑ retry, fall back or resume ↲
//! ```
//!
//! Whatever a step takes is a guard, so leaving at any `?` gives everything back.

use std::sync::Arc;

use http::Method;

use super::abort::Abort;
use super::forward::counting::{self, Count};
use super::forward::{Call, failover};
use super::reply::{Reply, Source};
use super::request::{PreparedRequest, RequestOptions, body};
use super::responder::Responder;
use super::single_flight::{self, Cached};
use super::{metadata_routes, relay, routes};
use crate::api::ApiError;
use crate::process::Resource;
use crate::tenant::{Intent, Permit};

/// Serves one request and publishes its record, however it ends.
pub async fn handle(mut responder: Responder<'_>) {
    // Boxed, so that what it takes to get an answer is freed while the answer streams.
    let last_write = match Box::pin(answer(&mut responder)).await {
        Ok(reply) => relay::relay(&mut responder, reply).await,
        Err(abort) => Err(abort),
    };
    Box::pin(responder.settle(last_write)).await;
}

/// Everything up to the first token.
async fn answer(responder: &mut Responder<'_>) -> Result<Reply, Abort> {
    let head = responder.downstream.request()?;
    let Some((path, endpoint)) =
        routes::inference(head.uri.path(), &responder.config).filter(|_| head.method == Method::POST)
    else {
        return Box::pin(metadata_routes::answer(responder)).await;
    };
    responder.note_endpoint(endpoint);

    // Identify.
    let tenant = responder.identify().await?;
    let options = RequestOptions::read(responder.downstream.request()?, &tenant, &responder.config)?;
    responder.note_targets(&options);

    // Admit, by the limits that need no body.
    let announced = body::Announced::of(&responder.downstream.request()?.headers)?;
    let intent = Intent {
        spends_tokens: !endpoint.only_counts() && !single_flight::may_answer(responder, &tenant, &options),
        has_upload: announced.is_upload(),
    };
    responder.take_seat(&tenant, intent).await?;
    let memory = responder.admit(&tenant).await?.sibling(Resource::Bodies);

    // Read and scan.
    let body = body::read(responder.downstream, announced, memory, &responder.config.server).await?;
    let request = PreparedRequest::prepare(responder.arrival(path, tenant, options, body)).await?;
    responder.note_request(&request);

    // Cache.
    let miss = match single_flight::look_up(responder, &request).await? {
        Cached::Answer(reply) => return Ok(reply),
        Cached::Miss(miss) => miss,
    };

    // Reserve.
    let permit = responder.reserve(miss.quota(&request)).await?;

    if endpoint.only_counts() {
        responder.permit = Some(permit);
        return Box::pin(count(responder, &request)).await;
    }
    let reply = miss.share(responder, request.tenant.anonymous, Box::pin(forward(request, permit)));
    responder.await_first_token(reply).await?
}

/// Has a replica run its tokeniser, with no place in the queue.
async fn count(responder: &mut Responder<'_>, request: &PreparedRequest) -> Result<Reply, Abort> {
    let Count { replica, head, body } = responder.await_first_token(counting::count(request)).await??;
    if !responder.hide_timing {
        responder.add_header("x-hopwise-replica", &replica.name);
    }
    let reply = Reply { source: Source::Replica, ..metadata_routes::reply(head.status, head.passed, body) };
    metadata_routes::counted(reply, request.memory.sibling(Resource::Memory)).await
}

/// Queue, place and attempt, and again for as long as the retry loop allows.
async fn forward(request: Arc<PreparedRequest>, permit: Permit) -> Result<Reply, ApiError> {
    let mut call = Call::new(request, Some(permit));
    let response = failover::first_output(&mut call).await?;
    // A stream takes the call along, so that it can come back to the queue if it breaks.
    Ok(Reply::from_replica(call, response))
}
