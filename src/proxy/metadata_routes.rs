//! The routes that are not inference: health, the model list, stored responses, and CORS preflight.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use super::abort::Abort;
use super::auth;
use super::downstream::response_head::own_lines;
use super::header_lines::{line, text};
use super::ollama_routes;
use super::reply::Reply;
use super::request::{RequestOptions, routing};
use super::responder::Responder;
use super::routes;
use crate::api::{Code, Endpoint, ReplyEnd, ReplyHead};
use crate::fleet::{Pool, Replica};
use crate::observe::Phase;
use crate::process::{self, Held, Resource};
use crate::tenant::{Intent, QuotaRequest, Tenant};
use crate::upstream::MAX_ANSWER;

const PATIENCE: Duration = Duration::from_secs(10);

pub async fn answer(responder: &mut Responder<'_>) -> Result<Reply, Abort> {
    responder.record.lock().timeline.enter(Phase::Gateway);
    let request = responder.downstream.request()?;
    let (method, path) = (request.method.clone(), request.uri.path().to_owned());
    if method == Method::OPTIONS && responder.cors_allowed {
        let mut lines =
            b"access-control-allow-methods: GET, POST, DELETE\r\naccess-control-max-age: 600\r\n".to_vec();
        line(
            &mut lines,
            "access-control-allow-headers",
            request.headers.get("access-control-request-headers").map_or("*", text),
        );
        return Ok(reply(204, lines, Vec::new()));
    }
    if routes::asks_for_websocket(request) {
        return Err(routes::refuse_websocket(responder).into());
    }
    if let Some(reply) = ollama_routes::answer(responder, method.as_str(), &path).await? {
        return Ok(reply);
    }
    match (method.as_str(), routes::segments(&path).as_slice()) {
        ("GET" | "HEAD", ["health"]) => Ok(health(responder)),
        ("GET" | "HEAD", ["models", name @ ..]) => {
            let tenant = responder.identify().await?;
            let memory = responder.admit(&tenant).await?.sibling(Resource::Memory);
            let name = name.join("/");
            let name = percent_encoding::percent_decode_str(&name).decode_utf8_lossy();
            counted(models(responder, &tenant, &name).await?, memory).await
        }
        ("GET" | "DELETE", ["responses", id])
        | ("GET", ["responses", id, "input_items"])
        | ("POST", ["responses", id, "cancel"])
            if routes::is_id(id) && Endpoint::at(&path).is_none() =>
        {
            let tenant = responder.identify().await?;
            let route = responder.gateway.fleet.recall(&routing::owner_key(&tenant, id));
            let (replica, route) = route
                .and_then(|route| Some((route.only.clone()?, route)))
                .ok_or_else(routing::unknown_response)?;
            responder.take_seat(&tenant, Intent::default()).await?;
            let memory = responder.admit(&tenant).await?.sibling(Resource::Memory);
            let quota = QuotaRequest { model: route.model, counts: true, ..QuotaRequest::default() };
            responder.permit = Some(responder.reserve(quota).await?);
            let path = format!("/v1/{}", routes::segments(&path).join("/"));
            counted(ask(responder, &tenant, &route.pool, &replica, method.as_str(), &path).await?, memory)
                .await
        }
        _ => Err(routes::refuse(responder, &path).into()),
    }
}

/// Keeps the reply's body in the tenant's share of memory until the client has taken it.
pub(super) async fn counted(reply: Reply, mut memory: Held) -> Result<Reply, Abort> {
    memory.claim(reply.first.len()).await?;
    Ok(Reply { first: process::attach(reply.first, memory), ..reply })
}

/// What `/readyz` says on the admin port.
fn health(responder: &Responder<'_>) -> Reply {
    let gateway = responder.gateway;
    let (status, text) = match (gateway.observer.status.draining.load(Relaxed), gateway.fleet.is_ready()) {
        (true, _) => (503, "draining\n"),
        (false, false) => (503, "no replica is ready\n"),
        (false, true) => (200, "ready\n"),
    };
    let headers = b"content-type: text/plain; charset=utf-8\r\n".to_vec().into();
    let end = ReplyEnd { failure: (status != 200).then_some("not_ready"), ..ReplyEnd::default() };
    Reply::whole(ReplyHead { status, headers, events: false }, text.into(), end)
}

async fn models(responder: &mut Responder<'_>, tenant: &Tenant, name: &str) -> Result<Reply, Abort> {
    let fleet = &responder.gateway.fleet;
    if tenant.anonymous && name.is_empty() && fleet.model_names(None, 1).is_empty() {
        // Replicas that want a key which the gateway lacks may take the caller's.
        for pool in fleet.pools().into_iter().filter(|pool| !pool.settings().config.private) {
            if let Some(replica) = pool.replicas().iter().find(|replica| replica.is_available()) {
                return ask(responder, tenant, &pool, replica, "GET", "/v1/models").await;
            }
        }
    }
    let allowed = tenant.config.models.as_deref();
    let body: Value = if name.is_empty() {
        let names = fleet.model_names(allowed, usize::MAX);
        json!({"object": "list", "data": names.iter().filter_map(|name| fleet.model_entry(name)).collect::<Vec<_>>()})
    } else {
        let entry = fleet.model_entry(name).filter(|_| auth::may_use(fleet, tenant, name));
        entry.ok_or_else(|| fleet.no_route(name, allowed))?
    };
    Ok(reply(200, own_lines(), body.to_string().into_bytes()))
}

/// Passes a request with no body to one replica.
async fn ask(
    responder: &mut Responder<'_>,
    tenant: &Tenant,
    pool: &Pool,
    replica: &Replica,
    method: &str,
    path: &str,
) -> Result<Reply, Abort> {
    let options = RequestOptions::read(responder.downstream.request()?, tenant, &responder.config)?;
    responder.record.lock().timeline.enter(Phase::Replica);
    let (settings, target) = (pool.settings(), [path, &options.query].concat());
    let answer = pin!(tokio::time::timeout(
        PATIENCE,
        replica.connections.call(method, &target, &settings.client, &options.credentials)
    ));
    match answer.await {
        Ok(Ok((_, body))) if body.len() > MAX_ANSWER => Err(Code::ReplicaFailed
            .because("The replica's answer is over the 8 MiB allowed for a look-up.")
            .into()),
        Ok(Ok((head, body))) => Ok(reply(head.status, head.passed, body)),
        Ok(Err(error)) => {
            Err(Code::ReplicaFailed.because(format!("The replica did not answer: {error}.")).into())
        }
        Err(_) => Err(Code::Timeout
            .because("The replica did not answer within the 10 s allowed for a look-up.")
            .into()),
    }
}

pub(super) fn reply(status: u16, headers: Vec<u8>, body: Vec<u8>) -> Reply {
    let end = ReplyEnd { failure: (status >= 300).then_some("replica_rejected"), ..ReplyEnd::default() };
    Reply::whole(ReplyHead { status, headers: headers.into(), events: false }, body.into(), end)
}
