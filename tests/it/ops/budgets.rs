//! Budgets: in one gateway, across restarts, and across gateways on a real Valkey.

use tempfile::TempDir;

use super::store::{Valkey, await_store};
use super::*;

/// Every answer is 60 tokens, and costs 0.1.
fn replica() -> Mock {
    let replica = Mock::start();
    replica.answer(|seen| seen.answer("Hello", 50, 10));
    replica
}

fn config(replica: &Mock, state: Option<&TempDir>, budget: &str) -> String {
    let state = state.map(|folder| format!("server.state_dir = {}\n", json!(folder.path())));
    pool("main", &[replica])
        + &state.unwrap_or_default()
        + "models.m.price = { prompt = 1000, output = 5000 }\n"
        + &tenant("a", &format!("budget = {{ {budget}, per = 'month' }}"))
        + &tenant("b", "")
}

fn chat() -> Request {
    Request::chat("Hi").by("a")
}

async fn spent(gateway: &Endpoints) -> Value {
    gateway.api("/api/tenants").await["tenants"][0]["budget"]["spent"].clone()
}

async fn await_spent(gateway: &Endpoints, amount: f64) {
    eventually(&format!("{amount} to be spent"), async || spent(gateway).await == amount).await;
}

#[tokio::test]
async fn a_spent_budget_refuses_before_the_upload_and_says_when_it_resets() {
    let (replica, state) = (replica(), TempDir::new().unwrap());
    let gateway = Gateway::ready(&config(&replica, Some(&state), "cost = 0.3")).await;
    for left in ["0.3", "0.2", "0.1"] {
        let response = gateway.send(&chat()).await.ok();
        assert_eq!(response.header("x-hopwise-budget-limit-cost"), "0.3");
        assert_eq!(response.header("x-hopwise-budget-remaining-cost"), left);
    }
    let mut connection = gateway.connect().await;
    connection.write(&chat().header("expect", "100-continue").head()).await;
    let refused = connection.response().await;
    let resets = refused.header("x-hopwise-budget-reset");
    assert!(resets.ends_with("-01T00:00:00Z") && refused.error(429, "insufficient_quota").contains(resets));
    assert_eq!(refused.header("x-should-retry"), "false");
    assert!((1..=31 * 86_400).contains(&refused.header("retry-after").parse::<u32>().unwrap()));

    let anthropic = gateway.send(&Request::post("/v1/messages", json!({"model": MODEL})).by("a")).await;
    assert_eq!((anthropic.status, &anthropic.json()["error"]["type"]), (429, &json!("rate_limit_error")));
    assert_eq!(replica.deliveries(), 3);
    assert_eq!(gateway.metrics().await.values("tenant_budget_remaining", &[("tenant", "a")]), [0.0]);
    assert!(!gateway.send(&Request::chat("Hi").by("b")).await.ok().has("x-hopwise-budget-reset"));

    gateway.reload(&config(&replica, Some(&state), "cost = 0.4")).unwrap();
    assert_eq!(gateway.send(&chat()).await.ok().header("x-hopwise-budget-remaining-cost"), "0.1");
}

#[tokio::test]
async fn requests_in_flight_hold_their_part_of_a_budget() {
    let (replica, state, gate) = (Mock::start(), TempDir::new().unwrap(), Gate::new());
    replica.always(held(&gate));
    let gateway = Gateway::ready(&config(&replica, Some(&state), "tokens = 1000")).await;
    let request = Request::stream("Hi").set("max_tokens", 600).by("a");
    let streams = [begin(&gateway, &request).await, begin(&gateway, &request).await];
    let refused = gateway.send(&request).await;
    assert!(refused.error(429, "rate_limit_exceeded").contains("budget") && !refused.has("x-should-retry"));
    gate.open();
    for stream in streams {
        assert_ends_whole(stream).await;
    }
    assert_eq!(gateway.api("/api/tenants").await["tenants"][0]["budget"]["reserved"], 0.0);
}

#[tokio::test]
async fn a_model_with_no_price_is_never_free_under_a_budget_in_money() {
    let (replica, state) = (Mock::serving("vllm", &[MODEL, "free"]), TempDir::new().unwrap());
    let gateway = Gateway::ready(&config(&replica, Some(&state), "cost = 5")).await;
    assert!(gateway.send(&chat().set("model", "free")).await.error(403, "not_allowed").contains("no price"));
    gateway.send(&Request::chat("Hi").set("model", "free").by("b")).await.ok();
}

#[tokio::test]
async fn a_cache_hit_needs_no_budget() {
    let (replica, state) = (replica(), TempDir::new().unwrap());
    let gateway = Gateway::ready(&(config(&replica, Some(&state), "tokens = 60") + "cache = {}")).await;
    for _ in 0..3 {
        gateway.send(&chat().set("temperature", 0)).await.ok();
    }
    gateway.send(&chat()).await.error(429, "insufficient_quota");
    assert_eq!(spent(&gateway).await, 60.0);
}

#[tokio::test]
async fn a_budget_outlives_a_restart_and_counts_both_processes_of_an_upgrade() {
    let (replica, state) = (replica(), TempDir::new().unwrap());
    let config = config(&replica, Some(&state), "tokens = 180");
    Gateway::ready(&config).await.send(&chat()).await.ok();
    let old = Gateway::ready(&config).await;
    assert_eq!(spent(&old).await, 60.0);
    let new = Gateway::ready(&config).await;
    for gateway in [&old, &new] {
        gateway.send(&chat()).await.ok();
    }
    await_spent(&new, 180.0).await;
    new.send(&chat()).await.error(429, "insufficient_quota");
}

#[tokio::test]
async fn a_budget_holds_across_gateways_and_is_rebuilt_in_an_empty_store() {
    let (Some(mut valkey), replica) = (Valkey::start().await, replica()) else { return };
    let (states, store) = ([(); 2].map(|()| TempDir::new().unwrap()), valkey.config());
    let start = async |state| {
        let gateway = [Gateway::ready(&(store.clone() + &config(&replica, state, "tokens = 240"))).await];
        await_store(&gateway, true).await;
        let [gateway] = gateway;
        gateway
    };
    let (one, two, diskless) =
        (start(Some(&states[0])).await, start(Some(&states[1])).await, start(None).await);
    for gateway in [&one, &two, &diskless, &one] {
        gateway.send(&chat()).await.ok();
    }
    await_spent(&two, 240.0).await;
    two.send(&chat()).await.error(429, "insufficient_quota");

    // One that stays puts back the shares of those that have gone.
    drop((one, diskless));
    valkey.kill();
    two.await_metric("store_up", &[], 0.0).await;
    two.send(&chat()).await.error(429, "insufficient_quota");
    valkey.revive().await;
    let (one, newcomer) = (start(Some(&states[0])).await, start(None).await);
    await_spent(&newcomer, 240.0).await;
    await_spent(&one, 240.0).await;

    // With nobody left to remember, the ledgers do.
    drop((one, two, newcomer));
    valkey.kill();
    valkey.revive().await;
    let (one, _two) = (start(Some(&states[0])).await, start(Some(&states[1])).await);
    await_spent(&one, 180.0).await;
}
