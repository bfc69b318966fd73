//! A `*` in a model's name, under `[models]` and in a tenant's list.

use crate::support::*;

const PATTERNS: &str = "models.'claude-*' = { model = 'big', price = { prompt = 1000, output = 0 } }
    models.'claude-haiku-*'.model = 'small'
    models.'claude-haiku-9'.model = 'big'
    models.'s*'.price = { prompt = 2000, output = 0 }\n";

fn ask(model: &str) -> Request {
    Request::chat("Hi").set("model", model)
}

fn replica() -> Mock {
    Mock::serving("vllm", &["big", "small", "claude-own"])
}

#[tokio::test]
async fn an_exact_name_wins_and_then_the_longest_pattern() {
    let replica = replica();
    let gateway = Gateway::start(&[&replica], PATTERNS).await;
    let cases = [
        ("claude-opus-5", "big", 0.01),
        ("claude-haiku-4", "small", 0.02),
        ("claude-haiku-9", "big", 0.0),
        ("claude-own", "claude-own", 0.0),
        ("small", "small", 0.02),
    ];
    for (place, (asked, served, cost)) in cases.into_iter().enumerate() {
        gateway.send(&ask(asked)).await.ok();
        assert_eq!(replica.last().json()["model"], served);
        let line = &gateway.log(place + 1).await[place];
        assert!((line["cost"].as_f64().unwrap_or(0.0) - cost).abs() < 1e-9, "{asked}: {line}");
    }
    gateway.send(&ask("claude-made-up")).await.ok();
    assert_eq!(gateway.log(6).await[5]["model"], "claude-*");
    gateway.send(&ask("smal")).await.error(404, "model_not_found");
}

#[tokio::test]
async fn a_tenants_list_and_the_model_list_follow_patterns() {
    let replica = replica();
    let tenants = tenant("a", "models = ['claude-*']") + &tenant("b", "models = ['claude-opus-5', 'small']");
    let gateway = Gateway::start(&[&replica], &(tenants + PATTERNS)).await;
    for (name, model, status) in
        [("a", "claude-x", 200), ("a", "big", 403), ("b", "claude-opus-5", 200), ("b", "claude-x", 403)]
    {
        assert_eq!(gateway.send(&ask(model).by(name)).await.status, status, "{name} {model}");
    }
    for (name, expected) in [("a", ["claude-haiku-9", "claude-own"]), ("b", ["claude-opus-5", "small"])] {
        let list = gateway.send(&Request::get("/v1/models").by(name)).await.json();
        let ids: Vec<_> = list["data"].as_array().unwrap().iter().map(|entry| entry["id"].clone()).collect();
        assert_eq!(ids, expected);
    }
    assert_eq!(gateway.send(&Request::get("/v1/models/claude-x").by("a")).await.json()["id"], "claude-x");
}
