//! Listing and steering replicas and canaries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use bytes::Bytes;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Admin, Answer, Problem, Shared, millis, parse};
use crate::config::{ReplicaUrl, Time};
use crate::fleet::{Gpus, Pool, Replica, Role, Rollout};
use crate::observe::{COLD_FOR, CacheSpace, Conditions, SLOW_RATIO, Throttle};
use crate::schedule::{EngineLoad, ReplicaSnapshot, Snapshot};

/// A pool at one moment: its queue, and each replica with what the scheduler knows of it.
pub(super) struct PoolView {
    pub pool: Arc<Pool>,
    pub queue: Snapshot,
    pub space: CacheSpace,
    pub replicas: Vec<(Arc<Replica>, ReplicaSnapshot)>,
}

pub(super) fn view(admin: &Admin) -> Vec<PoolView> {
    let view = |pool: Arc<Pool>| {
        let schedulers = [Role::Main, Role::Prefill].map(|role| pool.scheduler(role).snapshot());
        let paired = |replica: Arc<Replica>| {
            let learned =
                schedulers[replica.role as usize].replicas.iter().find(|learned| learned.id == replica.id)?;
            Some((replica, learned.clone()))
        };
        let replicas = pool.replicas().into_iter().filter_map(paired).collect();
        // Prefixes are kept where prefill runs.
        let caching = if pool.settings().is_disaggregated() { Role::Prefill } else { Role::Main };
        let space = pool.scheduler(caching).cache_space(&schedulers[caching as usize]);
        let [main, prefill] = schedulers;
        let queue = Snapshot {
            queued: main.queued + prefill.queued,
            queued_bytes: main.queued_bytes + prefill.queued_bytes,
            oldest_wait: main.oldest_wait.max(prefill.oldest_wait),
            held: main.held + prefill.held,
            index_bytes: main.index_bytes + prefill.index_bytes,
            ..main
        };
        PoolView { pool, queue, space, replicas }
    };
    admin.fleet.pools().into_iter().map(view).collect()
}

pub(super) async fn list(State(admin): Shared) -> Json<Value> {
    let pools = view(&admin).into_iter().map(|PoolView { pool, queue, space, replicas }| {
        let (main, prefill) = pool.replicas_wanted();
        json!({
            "name": pool.name,
            "queued": queue.queued,
            "queued_bytes": queue.queued_bytes,
            "oldest_wait_ms": millis(queue.oldest_wait),
            "held": queue.held,
            "replicas_wanted": main + prefill.unwrap_or(0),
            "services": Value::from_iter(pool.services().into_iter().map(|(name, error)| json!({"name": name, "error": error}))),
            "working_set_tokens": space.working_set_tokens,
            "capacity_tokens": space.capacity_tokens,
            "replicas": replicas.iter().map(|(replica, learned)| describe(&pool, replica, learned)).collect::<Vec<_>>(),
        })
    });
    Json(json!({"pools": pools.collect::<Vec<_>>()}))
}

fn describe(pool: &Pool, replica: &Replica, learned: &ReplicaSnapshot) -> Value {
    let (profile, state, ranks) = (replica.profile(), replica.state(), replica.ranks());
    let mut reported = gauges(ranks.load());
    reported["cache_tokens"] =
        json!(ranks.cache_tokens.map(|each| each.saturating_mul(ranks.count().into())));
    let by_rank = ranks.usable().iter().filter(|_| ranks.count() > 1).map(|rank| {
        let mut reported = gauges(rank.load);
        reported["rank"] = json!(rank.address);
        reported["cache_tokens"] = json!(ranks.cache_tokens);
        reported
    });
    reported["ranks"] = by_rank.collect();
    let Conditions { started_at, slowness, .. } = replica.conditions();
    // Sleep shows only while the replica passes its probes.
    let (state, reason) = if replica.is_asleep() && state.reason().is_none() {
        ("asleep", Some("its engine says that it has been put to sleep"))
    } else {
        (state.name(), state.reason())
    };
    let mut described = json!({
        "name": replica.name,
        "role": if replica.role == Role::Prefill { "prefill" } else { "main" },
        "state": state,
        "reason": reason,
        "frozen": replica.seems_frozen(),
        "ejected_models": pool.ejected_models(replica),
        "available": replica.is_available(),
        "draining": replica.is_draining(),
        "handing_over": replica.is_handing_over(),
        "warming": learned.warming,
        "cold": started_at.is_some_and(|started| started.elapsed() < COLD_FOR),
        "slow": slowness.is_some_and(|ratio| ratio >= SLOW_RATIO),
        "slowness": slowness,
        "up_seconds": replica.up_since().map(|since| since.elapsed().as_secs()),
        "engine": profile.dialect.name,
        "version": profile.version.as_ref().map(ToString::to_string),
        "isolation": pool.settings().has_tenants.then(|| {
            let routes = profile.isolation().into_iter();
            Value::from_iter(routes.map(|(endpoint, isolation)| (endpoint.name(), isolation.name())))
        }),
        "models": profile.models.as_ref().map(|_| profile.names().collect::<Vec<_>>()),
        "context_tokens": profile.context_tokens(),
        "slots": profile.slots,
        "ranks": ranks.count(),
        "in_flight": learned.in_flight,
        "prefilling": learned.prefilling,
        "backlog_ms": millis(learned.backlog),
        "prefill_tokens_per_second": learned.prefill_tokens_per_second,
        "token_gap_ms": learned.token_gap.map(millis),
        "hit_rate": learned.hit_rate,
        "indexed_tokens": learned.indexed_tokens,
        "resident_tokens": learned.resident_tokens,
        "capacity_tokens": learned.capacity_tokens,
        "sequence_cap": learned.sequence_cap,
        "samples": learned.samples,
        "reported": reported,
    });
    if let Some(pod) = replica.pod() {
        described["pod"] = json!(pod);
    }
    if let Some(gpus) = replica.gpus() {
        described["gpus_error"] = json!(gpus.as_ref().err());
        described["gpus"] = describe_gpus(&gpus);
    }
    described
}

fn describe_gpus(gpus: &Gpus) -> Value {
    let each = gpus.iter().flatten().map(|(index, gpu)| {
        json!({
            "index": index,
            "celsius": gpu.celsius,
            "sm_clock_mhz": gpu.sm_clock_mhz,
            "watts": gpu.watts,
            "throttled": gpu.trouble.throttles().map(Throttle::name).collect::<Vec<_>>(),
            "xid": gpu.trouble.xid,
        })
    });
    each.collect()
}

fn gauges(load: EngineLoad) -> Value {
    json!({
        "waiting": load.waiting,
        "running": load.running,
        "kv_usage": load.kv_usage,
        "preemptions": load.preemptions,
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Addition {
    url: ReplicaUrl,
    /// May be left out if there is only one.
    pool: Option<String>,
    #[serde(default)]
    prefill: bool,
}

pub(super) async fn add(State(admin): Shared, body: Bytes) -> Answer {
    let Addition { url, pool, prefill } = parse(&body)?;
    let bad = |message: &str| Problem(StatusCode::BAD_REQUEST, message.into());
    let pool = match pool {
        Some(name) => admin.fleet.pool(&name),
        None => <[_; 1]>::try_from(admin.fleet.pools()).ok().map(|[pool]| pool),
    };
    let pool = pool.ok_or_else(|| bad("`pool` must name a pool. GET /api/replicas lists them."))?;
    if prefill && !pool.settings().is_disaggregated() {
        return Err(bad("This pool has no prefill replicas in its config."));
    }
    tracing::info!("the admin API adds {} to pool {}", url.name(), pool.name);
    let added = json!({"pool": pool.name, "name": url.name()});
    pool.add(url, if prefill { Role::Prefill } else { Role::Main })
        .then_some(Json(added))
        .ok_or_else(|| bad("This pool is full."))
}

pub(super) async fn remove(State(admin): Shared, Path(name): Path<String>) -> Answer {
    act(&admin, &name, |pool, replica| pool.remove(&replica.name))
}

#[derive(Deserialize)]
pub(super) struct Drain {
    handover: Option<Time>,
    deadline: Option<Time>,
    wait: Option<Time>,
}

/// Less than the life of a connection to the admin port.
const MAX_WAIT: Duration = Duration::from_secs(300);
const WAIT_INTERVAL: Duration = Duration::from_millis(20);

pub(super) async fn drain(
    State(admin): Shared,
    Path(name): Path<String>,
    query: Result<Query<Drain>, QueryRejection>,
) -> Answer {
    let bad = |message: &str| Problem(StatusCode::BAD_REQUEST, message.into());
    let Query(Drain { handover, deadline, wait }) =
        query.map_err(|_| bad("`handover`, `deadline` and `wait` must be times, such as 30s."))?;
    if wait.is_some_and(|wait| wait.0 > MAX_WAIT) {
        return Err(bad("`wait` may be at most 5m. Ask again to wait longer."));
    }
    let deadline = deadline.and_then(|time| Instant::now().checked_add(time.0));
    let handover = handover.map(|time| time.0);
    let mut answer = act(&admin, &name, |pool, replica| pool.drain(replica, handover, deadline))?;
    let replicas = admin.fleet.pools().into_iter().flat_map(|pool| pool.replicas());
    let replicas: Vec<_> = replicas.filter(|replica| *replica.name == *name).collect();
    if let Some(wait) = wait {
        await_drained(&replicas, wait).await?;
        answer["in_flight"] = json!(0);
    }
    answer["handing_over"] = json!(replicas.iter().any(|replica| replica.is_handing_over()));
    Ok(answer)
}

/// Fails unless they are empty and still draining, so that a script may stop them on success.
async fn await_drained(replicas: &[Arc<Replica>], wait: Time) -> Result<(), Problem> {
    let began = Instant::now();
    loop {
        if !replicas.iter().all(|replica| replica.is_draining()) {
            return Err(Problem(StatusCode::CONFLICT, "The replica was resumed during the wait.".into()));
        }
        // Between two turns, one that is handing over may be empty.
        let gets_work = replicas.iter().any(|replica| replica.is_available());
        let in_flight: u32 = replicas.iter().map(|replica| replica.requests()).sum();
        if in_flight == 0 && !gets_work {
            return Ok(());
        }
        if began.elapsed() >= wait.0 {
            let stage = if gets_work { "handing its conversations over" } else { "draining" };
            let message = format!("After {wait}, the replica is still {stage}, with {in_flight} in flight.");
            return Err(Problem(StatusCode::GATEWAY_TIMEOUT, message));
        }
        tokio::time::sleep(WAIT_INTERVAL).await;
    }
}

pub(super) async fn undrain(State(admin): Shared, Path(name): Path<String>) -> Answer {
    act(&admin, &name, |pool, replica| pool.set_draining(replica, false, None))
}

/// Acts on the replica called `name` in every pool that has it.
fn act(admin: &Admin, name: &str, action: impl Fn(&Arc<Pool>, &Replica)) -> Answer {
    let mut in_flight = None;
    for PoolView { pool, replicas, .. } in view(admin) {
        for (replica, learned) in replicas.iter().filter(|(replica, _)| *replica.name == *name) {
            action(&pool, replica);
            *in_flight.get_or_insert(0) += learned.in_flight;
        }
    }
    let unknown =
        || Problem(StatusCode::NOT_FOUND, "No replica has that name. GET /api/replicas lists them.".into());
    Ok(Json(json!({"name": name, "in_flight": in_flight.ok_or_else(unknown)?})))
}

pub(super) async fn canaries(State(admin): Shared) -> Json<Value> {
    let cards: Vec<_> = admin.fleet.rollouts().iter().map(|rollout| scorecard(&admin, rollout)).collect();
    Json(json!({"canaries": cards}))
}

fn scorecard(admin: &Admin, rollout: &Rollout) -> Value {
    let mut card = json!(rollout.scorecard());
    card["candidate_ready"] = json!(admin.fleet.is_candidate_ready(&rollout.model));
    card
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Weight {
    model: String,
    weight: f64,
}

pub(super) async fn set_weight(State(admin): Shared, body: Bytes) -> Answer {
    let Weight { model, weight } = parse(&body)?;
    if !(0.0..=1.0).contains(&weight) {
        return Err(Problem(StatusCode::BAD_REQUEST, "`weight` must be from 0 to 1.".into()));
    }
    let rollout = admin.fleet.rollouts().into_iter().find(|rollout| rollout.model == model);
    let rollout = rollout.ok_or(Problem(StatusCode::NOT_FOUND, "That model has no canary.".into()))?;
    rollout.set_weight(weight);
    tracing::info!("the canary of {model} is set to a weight of {weight}");
    Ok(Json(scorecard(&admin, &rollout)))
}
