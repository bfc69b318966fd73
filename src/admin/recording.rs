//! Recording traffic as a trace, and what a pool has learned of its hardware.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde::Deserialize;
use serde_json::json;

use super::{Admin, Answer, Problem, Shared, parse};
use crate::fleet::{Pool, Role};
use crate::observe::recording::{Bounds, Progress};
use crate::schedule::ProfileFile;

const LONGEST_SECONDS: u64 = 7 * 86_400;
/// The largest is well within what the readers of a trace take.
const SIZES: std::ops::RangeInclusive<u64> = 1 << 10..=256 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    duration: Option<String>,
    max_size: Option<String>,
    pool: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Which {
    pool: Option<String>,
}

pub(super) async fn start(State(admin): Shared, body: Bytes) -> Result<Json<Progress>, Problem> {
    let start: Start = parse(&body)?;
    let bad = |message: &str| Problem(StatusCode::BAD_REQUEST, message.into());
    let duration = humantime::parse_duration(start.duration.as_deref().unwrap_or("10m")).ok();
    let duration = duration.filter(|time| !time.is_zero() && time.as_secs() <= LONGEST_SECONDS);
    let duration =
        duration.ok_or_else(|| bad("The duration must be a time of up to 7 days, such as 10m."))?;
    let size = start.max_size.as_deref().unwrap_or("64MiB").parse::<bytesize::ByteSize>().ok();
    let max_bytes = size.map(|size| size.as_u64()).filter(|bytes| SIZES.contains(bytes));
    let max_bytes = max_bytes.ok_or_else(|| bad("The max_size must be a size from 1KiB to 256MiB."))?;
    if start.pool.is_some() {
        find_pool(&admin, start.pool.as_deref())?;
    }
    // A request that is refused before it is routed belongs to no pool, unless there is only one.
    let pool = start.pool.filter(|_| admin.fleet.pools().len() > 1);
    let started = admin.observer.recorder.start(Bounds { duration, max_bytes: max_bytes as usize, pool });
    let message = "A recording is running already. Stop it with POST /api/recording/stop.";
    started.map(Json).ok_or_else(|| Problem(StatusCode::CONFLICT, message.into()))
}

pub(super) async fn progress(State(admin): Shared) -> Result<Json<Progress>, Problem> {
    admin.observer.recorder.progress().map(Json).ok_or_else(no_recording)
}

pub(super) async fn stop(State(admin): Shared) -> Result<Json<Progress>, Problem> {
    admin.observer.recorder.stop().map(Json).ok_or_else(no_recording)
}

pub(super) async fn discard(State(admin): Shared) -> Answer {
    Ok(Json(json!({"discarded": admin.observer.recorder.discard()})))
}

pub(super) async fn trace(State(admin): Shared) -> Result<Response, Problem> {
    let pieces = admin.observer.recorder.trace().ok_or_else(no_recording)?;
    let body = Body::from_stream(futures_util::stream::iter(pieces.into_iter().map(Ok::<_, Infallible>)));
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}

pub(super) async fn profile(
    State(admin): Shared,
    Query(which): Query<Which>,
) -> Result<Json<ProfileFile>, Problem> {
    let pool = find_pool(&admin, which.pool.as_deref())?;
    let [mut profile, prefill] =
        [Role::Main, Role::Prefill].map(|role| pool.scheduler(role).hardware_profile());
    if prefill.replicas > 0 {
        profile.prefill = prefill.prefill;
        profile.replicas += prefill.replicas;
    }
    Ok(Json(ProfileFile::new(&pool.name, profile)))
}

/// A gateway's only pool needs no name.
fn find_pool(admin: &Admin, name: Option<&str>) -> Result<Arc<Pool>, Problem> {
    let pools = admin.fleet.pools();
    let names = pools.iter().map(|pool| &*pool.name).collect::<Vec<_>>().join(", ");
    match (name, &pools[..]) {
        (None, [only]) => Ok(only.clone()),
        (None, _) => Err(Problem(StatusCode::BAD_REQUEST, format!("Name a pool. The pools are: {names}."))),
        (Some(name), _) => admin.fleet.pool(name).ok_or_else(|| {
            Problem(StatusCode::NOT_FOUND, format!("There is no such pool. The pools are: {names}."))
        }),
    }
}

fn no_recording() -> Problem {
    Problem(StatusCode::NOT_FOUND, "There is no recording. Start one with POST /api/recording.".into())
}
