//! Pinned prefixes: the only inference that the gateway sends of its own accord. Each is sent to
//! every rank of every replica of its model when that joins or restarts, and again before it can go cold.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::task::JoinSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::forward::{Call, failover};
use super::gateway::Gateway;
use super::record_guard::SharedRecord;
use super::reply::Reply;
use super::request::body::Body;
use super::request::{Arrival, PreparedRequest, RequestOptions};
use crate::api::{ApiError, Endpoint};
use crate::config::Pin;
use crate::fleet::{self, Destination, Role};
use crate::observe::{Record, TraceContext};
use crate::process::{Held, Resource};
use crate::tenant::Tenant;

const ROUND: Duration = Duration::from_millis(500);
const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
const MAX_AT_ONCE: usize = 4;

/// A prefix in one cache.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Target {
    prefix: u64,
    replica: u64,
    /// Tells the replica's lives apart.
    up_since: Option<Instant>,
    rank: Option<u32>,
}

/// Runs until the gateway is dropped.
pub async fn keep_warm(gateway: Weak<Gateway>) {
    // When each is next due, or `None` while it is being sent. Only what is configured and up stays in it.
    let mut due: HashMap<Target, Option<Instant>> = HashMap::new();
    let mut sending = JoinSet::new();
    while let Some(gateway) =
        gateway.upgrade().filter(|gateway| !gateway.observer.status.draining.load(Relaxed))
    {
        let mut before = std::mem::take(&mut due);
        for tenant in gateway.tenants.with_pins() {
            for pin in &tenant.config.pinned {
                let prefix = xxh3_64_with_seed(pin.text.as_bytes(), tenant.id);
                for route in routes(&gateway, pin) {
                    for target in targets(prefix, &route) {
                        let next = due
                            .entry(target)
                            .or_insert(before.remove(&target).unwrap_or(Some(Instant::now())));
                        if sending.len() < MAX_AT_ONCE
                            && next.take_if(|next| *next <= Instant::now()).is_some()
                        {
                            let sent = send(
                                gateway.clone(),
                                tenant.clone(),
                                pin.clone(),
                                route.clone(),
                                target.rank,
                            );
                            sending.spawn(async move { (target, sent.await) });
                        }
                    }
                }
            }
        }
        drop(gateway);
        tokio::select! {
            Some(Ok((target, rest))) = sending.join_next() => drop(due.insert(target, Some(Instant::now() + rest))),
            () = tokio::time::sleep(ROUND) => (),
        }
    }
}

/// One route to each replica that would prefill this prefix, on either side of a canary.
fn routes(gateway: &Gateway, pin: &Pin) -> Vec<Destination> {
    let mut routes = Vec::new();
    // Conversations are spread by this number, so its extremes and a few small values reach every pool in use.
    for route in
        (0..8).chain([u64::MAX]).filter_map(|conversation| gateway.fleet.route(&pin.model, &|| conversation))
    {
        if routes
            .iter()
            .any(|known: &Destination| Arc::ptr_eq(&known.pool, &route.pool) && known.model == route.model)
        {
            continue;
        }
        let role = if route.pool.settings().is_disaggregated() { Role::Prefill } else { Role::Main };
        let mut replicas = route.pool.replicas();
        replicas.retain(|replica| {
            replica.role == role && replica.is_available() && replica.profile().serves(&route.model)
        });
        routes.extend(replicas.into_iter().map(|replica| Destination {
            only: Some(replica),
            side: None,
            ..route.clone()
        }));
    }
    routes
}

/// One for each cache of the route's replica.
fn targets(prefix: u64, route: &Destination) -> Vec<Target> {
    let Some(replica) = &route.only else { return Vec::new() };
    let ranks = replica.ranks();
    let target = |place| Target {
        prefix: prefix ^ fleet::model_key(&route.model),
        replica: replica.identity,
        up_since: replica.up_since(),
        rank: ranks.address(place),
    };
    (0..ranks.count()).map(target).collect()
}

/// Returns how long to leave it.
async fn send(
    gateway: Arc<Gateway>,
    tenant: Arc<Tenant>,
    pin: Pin,
    route: Destination,
    rank: Option<u32>,
) -> Duration {
    let messages = json!([{"role": "system", "content": pin.text}, {"role": "user", "content": "."}]);
    let bytes = json!({"model": pin.model, "messages": messages, "max_tokens": 1}).to_string().into();
    let body =
        Body { bytes, memory: Held::new(&gateway.observer.status.budget, &tenant.share, Resource::Bodies) };
    // A cache that is full of sessions is tried again later, while other replicas are warmed.
    let patience = Some(Duration::ZERO);
    let options = RequestOptions {
        priority: i32::MIN,
        patience,
        pinned_to: Some(route),
        pinned_rank: rank,
        ..RequestOptions::default()
    };
    let id = format!("pin-{:016x}", fastrand::u64(..));
    let name = tenant.name.clone();
    let arrival = Arrival {
        record: SharedRecord::new(
            Record { id, trace: TraceContext::new(None, 0.0), ..Record::default() },
            None,
        ),
        arrived: Instant::now(),
        path: "/v1/chat/completions".into(),
        endpoint: Endpoint::Chat,
        gateway,
        tenant,
        options,
        body,
    };
    match status_of(arrival).await.unwrap_or_else(|error| error.code.status()) {
        ..300 => pin.every.map_or(DEFAULT_INTERVAL, |every| every.0),
        // The fleet is busy with real work, which comes first.
        503 => AFTER_FAILURE,
        status => {
            tracing::warn!("a pinned prefix of tenant {name} for {} was answered with {status}", pin.model);
            if status < 500 { DEFAULT_INTERVAL } else { AFTER_FAILURE }
        }
    }
}

async fn status_of(arrival: Arrival) -> Result<u16, ApiError> {
    let mut call = Call::new(PreparedRequest::new(arrival)?, None);
    let response = failover::first_output(&mut call).await?;
    Ok(Reply::from_replica(call, response).head.status)
}
