//! The admin port: health, metrics, the dashboard, and the API that shows and steers the fleet.

mod dashboard;
mod gauges;
mod guard;
mod overview;
mod recording;
mod replicas;
mod requests;
mod spending;
mod trouble;
mod usage;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use async_trait::async_trait;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use pingora_core::apps::ServerApp;
use pingora_core::protocols::Stream;
use pingora_core::server::ShutdownWatch;
use pingora_core::services::listening::Service;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::cache::Cache;
use crate::config::Config;
use crate::fleet::Fleet;
use crate::input;
use crate::observe::Observer;
use crate::store::Store;
use crate::tenant::Tenants;

/// What the admin port can see.
pub struct Admin {
    pub config: Arc<ArcSwap<Config>>,
    pub fleet: Arc<Fleet>,
    pub tenants: Arc<Tenants>,
    pub cache: Arc<Cache>,
    pub observer: Arc<Observer>,
    pub store: Option<Arc<Store>>,
}

type Shared = State<Arc<Admin>>;

/// One more than this closes the oldest. So the admin port cannot starve the gateway of sockets, and
/// idle connections cannot keep a health check out.
const MAX_CONNECTIONS: usize = 64;

/// How long a connection may sit without a whole request, and how long it may live.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const LIFETIME: Duration = Duration::from_secs(600);

/// The admin port as a Pingora service at `address`, so that its socket too is handed over in an upgrade.
pub fn service(admin: Admin, address: &str) -> Service<App> {
    let admin = Arc::new(admin);
    let router = dashboard::routes()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(gauges::metrics))
        .route("/api/status", get(status))
        .route("/api/overview", get(overview::overview))
        .route("/api/requests", get(requests::list))
        .route("/api/requests/{*id}", get(requests::one))
        .route("/api/phases", get(requests::phases))
        .route("/api/replicas", get(replicas::list).post(replicas::add))
        .route("/api/replicas/{name}", axum::routing::delete(replicas::remove))
        .route("/api/replicas/{name}/drain", post(replicas::drain).delete(replicas::undrain))
        .route("/api/canaries", get(replicas::canaries).post(replicas::set_weight))
        .route("/api/tenants", get(spending::tenants))
        .route("/api/usage", get(usage::usage))
        .route("/api/recording", get(recording::progress).post(recording::start).delete(recording::discard))
        .route("/api/recording/stop", post(recording::stop))
        .route("/api/recording/trace", get(recording::trace))
        .route("/api/profile", get(recording::profile))
        .route("/api/cache", get(spending::cache))
        .route("/api/cache/purge", post(spending::purge))
        .fallback(async || {
            Problem(StatusCode::NOT_FOUND, "There is no such route. This is the admin port.".into())
        })
        .layer(axum::middleware::from_fn_with_state(admin.clone(), guard::guard))
        .with_state(admin);
    let mut service = Service::new("admin".into(), App { router, open: Mutex::default() });
    service.add_tcp(address);
    service
}

pub struct App {
    router: Router,
    /// Newest first. Dropping one closes its connection.
    open: Mutex<VecDeque<oneshot::Sender<()>>>,
}

#[async_trait]
impl ServerApp for App {
    async fn process_new(self: &Arc<Self>, stream: Stream, shutdown: &ShutdownWatch) -> Option<Stream> {
        let (place, displaced) = oneshot::channel();
        {
            let mut open = self.open.lock();
            open.retain(|place| !place.is_closed());
            open.push_front(place);
            open.truncate(MAX_CONNECTIONS);
        }
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        let mut connection =
            builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(self.router.clone()));
        let mut shutdown = shutdown.clone();
        tokio::select! {
            _ = &mut connection => return None,
            _ = displaced => return None,
            _ = tokio::time::timeout(LIFETIME, shutdown.changed()) => std::pin::Pin::new(&mut connection).graceful_shutdown(),
        }
        let _ = tokio::time::timeout(IDLE_TIMEOUT, connection).await;
        None
    }
}

/// Gateways that share their replicas all lose them at once. With `?exclude=replicas` they stay in their balancer
/// then, so that clients get an error that says when to try again.
async fn ready(State(admin): Shared, uri: http::Uri) -> (StatusCode, &'static str) {
    let can_serve = uri.query() == Some("exclude=replicas") || admin.fleet.is_ready();
    match (admin.observer.status.draining.load(Relaxed), can_serve) {
        (true, _) => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        (false, false) => (StatusCode::SERVICE_UNAVAILABLE, "no replica is ready\n"),
        (false, true) => (StatusCode::OK, "ready\n"),
    }
}

async fn status(State(admin): Shared) -> Json<Value> {
    let status = &admin.observer.status;
    Json(json!({
        "name": admin.config.load().server.name,
        "version": env!("CARGO_PKG_VERSION"),
        "pid": std::process::id(),
        "ready": admin.fleet.is_ready(),
        "draining": status.draining.load(Relaxed),
        "requests": status.requests.get(),
        "connections": status.budget.open_connections(),
        "reload_error": *status.reload_error.lock(),
        "identity_error": admin.tenants.provider_status().and_then(|status| status.error),
        "ledger": admin.observer.ledger.as_deref().map(usage::status),
        "store_up": admin.store.as_ref().map(|store| store.is_up()),
    }))
}

/// An error of the admin API.
struct Problem(StatusCode, String);

type Answer = Result<Json<Value>, Problem>;

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self(status, message) = self;
        (status, Json(json!({"error": {"message": message}}))).into_response()
    }
}

/// Reads a JSON body whatever its content type, so that `curl -d` is enough.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problem> {
    let bad = |why: String| Problem(StatusCode::BAD_REQUEST, format!("The body is not as expected: {why}"));
    let text = str::from_utf8(body).map_err(|_| bad("it is not UTF-8 text".into()))?;
    input::json::object(if text.is_empty() { "{}" } else { text }).map_err(|error| bad(error.to_string()))
}

fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
