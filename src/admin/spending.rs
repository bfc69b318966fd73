//! What tenants have used, and the response cache that spares them some of it.

use axum::Json;
use axum::extract::State;
use bytes::Bytes;
use http::StatusCode;
use serde_json::{Map, Value, json};

use super::{Answer, Problem, Shared, parse};
use crate::store::Purge;
use crate::tenant::BudgetStatus;

pub(super) async fn tenants(State(admin): Shared) -> Answer {
    let describe = move || {
        let tenants = admin.tenants.all().into_iter().map(|tenant| {
            let ((in_flight, reserved_tokens), limits) = (tenant.in_flight(), &tenant.config);
            json!({
                "name": tenant.name,
                "in_flight": in_flight,
                "reserved_tokens": reserved_tokens,
                "requests_per_minute": limits.requests_per_minute,
                "tokens_per_minute": limits.tokens_per_minute,
                "max_concurrent": limits.max_concurrent,
                "budget": tenant.budget().map(budget),
                "usage": tenant.usage().into_iter().map(|(model, totals)| (model.to_string(), json!(totals))).collect::<Map<_, _>>(),
            })
        });
        json!({"tenants": tenants.collect::<Vec<_>>()})
    };
    aside(describe).await.map(Json)
}

fn budget(status: BudgetStatus) -> Value {
    json!({
        "unit": status.budget.unit.name(),
        "per": status.budget.per.name(),
        "limit": status.budget.limit,
        "spent": status.spent,
        "reserved": status.reserved,
        "remaining": status.remaining(),
        "since": status.since(),
        "resets": status.resets(),
    })
}

pub(super) async fn cache(State(admin): Shared) -> Json<Value> {
    Json(admin.cache.stats().map_or(json!({"enabled": false}), |stats| {
        let evictions: Map<_, _> = stats.evictions.into_iter().map(|(cause, count)| (cause.to_owned(), count.into())).collect();
        json!({"enabled": true, "entries": stats.entries, "bytes": stats.bytes, "flights": stats.flights, "evictions": evictions})
    }))
}

pub(super) async fn purge(State(admin): Shared, uri: http::Uri, body: Bytes) -> Answer {
    // Ignoring a query would turn a purge of one tenant into a purge of everything.
    if uri.query().is_some() {
        return Err(Problem(
            StatusCode::BAD_REQUEST,
            r#"Say what to purge in the body: {"tenant": …, "model": …}."#.into(),
        ));
    }
    let purge: Purge = parse(&body)?;
    let (cache, local) = (admin.cache.clone(), purge.clone());
    let purged = aside(move || cache.purge(&local)).await?;
    // A tenant that has just left the config may still have had answers to purge.
    if let Some(name) = purge.tenant.as_deref().filter(|_| purged == 0) {
        let tenants = admin.tenants.all();
        if !tenants.iter().any(|tenant| *tenant.name == *name) {
            let meant = crate::config::closest(name, tenants.iter().map(|tenant| &*tenant.name));
            let hint = meant
                .map_or("GET /api/tenants lists them.".into(), |meant| format!("Did you mean {meant:?}?"));
            return Err(Problem(
                StatusCode::NOT_FOUND,
                format!("No tenant has that name, so nothing was purged. {hint}"),
            ));
        }
    }
    let shared = match &admin.store {
        Some(store) => Some(store.purge(purge).await),
        None => None,
    };
    Ok(Json(json!({"purged": purged, "shared": shared})))
}

/// Runs work that grows with the number of tenants or entries where it holds up no stream.
pub(super) async fn aside<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Problem> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Problem(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}
