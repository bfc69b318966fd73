//! `/v1/models`, and which replicas a model name reaches.

use crate::support::*;

async fn listed(gateway: &Gateway, request: &Request) -> Vec<String> {
    let list = gateway.send(request).await.ok().json();
    assert_eq!(list["object"], "list");
    let mut ids: Vec<_> =
        list["data"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap().to_owned()).collect();
    ids.sort();
    ids
}

async fn served_by(gateway: &Gateway, request: &Request) -> String {
    gateway.send(request).await.ok().header("x-hopwise-replica").into()
}

#[tokio::test]
async fn the_list_is_merged_and_survives_a_dead_replica() {
    let [one, other] = [Mock::serving("vllm", &["a", "both"]), Mock::serving("vllm", &["both", "b"])];
    let dead = Mock::start();
    dead.kill().await;
    let gateway = Gateway::from_toml(&(pool("x", &[&dead, &one]) + &pool("y", &[&other]))).await;
    gateway.await_available(&one, true).await;
    gateway.await_available(&other, true).await;
    assert_eq!(listed(&gateway, &Request::get("/v1/models")).await, ["a", "b", "both"]);
    other.kill().await;
    assert!(listed(&gateway, &Request::get("/v1/models")).await.contains(&"both".into()));
    assert_eq!(gateway.send(&Request::get("/v1/models/a")).await.ok().json()["id"], "a");
    gateway.send(&Request::get("/v1/models/nothing")).await.error(404, "model_not_found");
}

#[tokio::test]
async fn a_tenant_sees_only_the_models_that_it_may_use() {
    let replica = Mock::serving("vllm", &["open", "secret-model"]);
    let gateway = Gateway::start(&[&replica], &tenant("a", "models = ['open', 'secret-modem']")).await;
    gateway.send(&Request::get("/v1/models")).await.error(401, "invalid_api_key");
    assert_eq!(listed(&gateway, &Request::get("/v1/models").by("a")).await, ["open"]);
    let typo = gateway.send(&Request::chat("Hi").set("model", "secret-modem").by("a")).await;
    assert!(!typo.error(404, "model_not_found").contains("secret-model"));
}

#[tokio::test]
async fn an_adapter_goes_to_the_replicas_that_have_it() {
    let [plain, tuned] = Mock::several();
    tuned.models(json!([
        {"id": MODEL, "owned_by": "vllm", "root": "/srv/weights"},
        {"id": "legal", "owned_by": "vllm", "parent": MODEL, "root": "/srv/legal"},
    ]));
    let gateway = Gateway::start(&[&plain, &tuned], "").await;
    for seed in 0..8 {
        assert_eq!(
            served_by(&gateway, &Request::chat(&prose(seed, 50)).set("model", "legal")).await,
            tuned.name()
        );
    }
    assert!(
        !gateway.send(&Request::get("/v1/models")).await.text().contains("/srv"),
        "disk paths stay private"
    );
    tuned.always(Script::error(500));
    gateway.send(&Request::chat("Hi").set("model", "legal")).await.error(502, "replica_failed");
    assert_eq!(plain.deliveries(), 0);
}

#[tokio::test]
async fn an_adapter_loaded_later_is_found() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    replica.models(
        json!([{"id": MODEL, "owned_by": "vllm"}, {"id": "new", "owned_by": "vllm", "parent": MODEL}]),
    );
    let request = Request::chat("Hi").set("model", "new");
    eventually("the adapter to be served", async || gateway.send(&request).await.status == 200).await;
}

#[tokio::test]
async fn engines_other_spellings_of_a_model_are_known() {
    let [sglang, ollama] = [Mock::start(), Mock::serving("library", &["tiny:latest"])];
    sglang.models(json!([{"id": "base", "owned_by": "sglang"}, {"id": "legal", "owned_by": "sglang", "parent": "base"}]));
    ollama.page("/api/version", Script::json(200, json!({"version": "0.33.0"})));
    let gateway = Gateway::start(&[&sglang, &ollama], "").await;
    assert_eq!(served_by(&gateway, &Request::chat("Hi").set("model", "base:legal")).await, sglang.name());
    assert_eq!(served_by(&gateway, &Request::chat("Hi").set("model", "tiny")).await, ollama.name());
}

#[tokio::test]
async fn a_long_prompt_goes_where_it_fits() {
    let [short, long] = Mock::several();
    for (replica, context) in [(&short, 2048), (&long, 32_768)] {
        replica.models(json!([{"id": MODEL, "owned_by": "vllm", "max_model_len": context}]));
        replica.answer(|seen| seen.answer("Hello", seen.body.len() as u64 / 4, 2));
    }
    let gateway = Gateway::start(&[&short, &long], "").await;
    for seed in 0..6 {
        assert_eq!(served_by(&gateway, &Request::chat(&prose(seed, 40_000))).await, long.name());
        assert_eq!(served_by(&gateway, &Request::chat("Hi").set("max_tokens", 4000)).await, long.name());
    }
    // What seems to fit nowhere is still for an engine to refuse.
    assert_eq!(served_by(&gateway, &Request::chat(&"x".repeat(400_000))).await, long.name());
}

#[tokio::test]
async fn an_alias_is_listed_and_reaches_the_replica_as_the_real_name() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "models.friendly.model = 'm'").await;
    assert_eq!(listed(&gateway, &Request::get("/v1/models")).await, ["friendly", "m"]);
    gateway.send(&Request::chat_body(r#"{"z":1, "model": "friendly" ,"messages":[]}"#)).await.ok();
    assert_eq!(replica.last().text(), r#"{"z":1, "model": "m" ,"messages":[]}"#);
}

async fn assert_passing(gateway: &Gateway, model: &str) {
    let response = gateway.send(&Request::chat("Hi").set("model", model)).await;
    response.error(503, "no_replica");
    assert!(response.has("retry-after"));
}

#[tokio::test]
async fn a_model_that_is_no_longer_listed_is_awaited_and_a_typo_is_not() {
    let [replica, other] = [Mock::serving("vllm", &[MODEL, "adapter"]), Mock::serving("vllm", &["b"])];
    let gateway = Gateway::start(&[&replica], &pool("other", &[&other])).await;
    replica.models(json!([{"id": MODEL, "owned_by": "vllm"}]));
    gateway.reload(&pool("main", &[&replica])).unwrap();
    eventually("the adapter to go", async || listed(&gateway, &Request::get("/v1/models")).await == [MODEL])
        .await;
    assert_passing(&gateway, "adapter").await;
    assert_passing(&gateway, "b").await;
    gateway.send(&Request::get("/v1/models/adapter")).await.error(503, "no_replica");
    gateway.send(&Request::chat("Hi").set("model", "adaptor")).await.error(404, "model_not_found");
}

#[tokio::test]
async fn a_name_is_unknown_only_once_no_replica_is_loading_and_the_config_lacks_it() {
    let [replica, loading] = Mock::several();
    loading.page("/v1/models", Script::error(503));
    let gateway =
        Gateway::from_toml(&(pool("main", &[&replica, &loading]) + "models.alias.model = 'absent'")).await;
    gateway.await_available(&replica, true).await;
    assert_passing(&gateway, "late").await;
    loading.models(json!([{"id": "late", "owned_by": "vllm"}]));
    gateway.await_all_up().await;
    gateway.send(&Request::chat("Hi").set("model", "late")).await.ok();
    gateway.send(&Request::chat("Hi").set("model", "typo")).await.error(404, "model_not_found");
    assert_passing(&gateway, "alias").await;
}

#[tokio::test]
async fn every_spelling_is_one_model_whichever_the_config_uses() {
    let [ollama, sglang, llama] =
        [Mock::serving("library", &["smol:latest", "other:latest"]), Mock::start(), Mock::start()];
    ollama.page("/api/version", Script::json(200, json!({"version": "0.33.0"})));
    sglang.models(json!([{"id": "base", "owned_by": "sglang"}, {"id": "legal", "owned_by": "sglang", "parent": "base"}]));
    llama.models(json!([{"id": "big.gguf", "owned_by": "llamacpp", "aliases": ["big"]}, {"id": "other"}]));
    for (replica, names) in [
        (&ollama, ["smol:latest", "smol"]),
        (&sglang, ["legal", "base:legal"]),
        (&llama, ["big.gguf", "big"]),
    ] {
        for configured in names {
            let config = tenant("a", &format!("models = ['{configured}']"))
                + &format!("models.'{configured}'.price = {{ prompt = 1000000, output = 0 }}");
            let gateway = Gateway::start(&[replica], &config).await;
            assert_eq!(listed(&gateway, &Request::get("/v1/models").by("a")).await, [names[0]]);
            for name in names {
                gateway.send(&Request::chat("Hi").set("model", name).by("a")).await.ok();
                assert_eq!(replica.last().json()["model"], name);
                let entry = gateway.send(&Request::get(&format!("/v1/models/{name}")).by("a")).await;
                assert_eq!(entry.ok().json()["id"], names[0]);
            }
            assert_eq!(gateway.metric("tenant_cost_total", &[("model", names[0])]).await, 20.0);
            assert_eq!(gateway.send(&Request::chat("Hi").set("model", "other").by("a")).await.status, 403);
        }
    }
}

#[tokio::test]
async fn a_prefix_is_found_under_another_spelling() {
    let replica = Mock::serving("library", &["smol:latest"]);
    replica.page("/api/version", Script::json(200, json!({"version": "0.33.0"})));
    let gateway = Gateway::start(&[&replica], "").await;
    let request = |name| Request::chat(&prose(1, 20_000)).set("model", name);
    gateway.send(&request("smol")).await.ok();
    assert_eq!(gateway.send(&request("smol:latest")).await.ok().route(), "prefix");
}

#[tokio::test]
async fn a_name_that_leads_to_another_model_too_grants_nothing() {
    let [one, other] = Mock::several();
    one.models(json!([{"id": "open", "owned_by": "llamacpp", "aliases": ["default", "best"]}]));
    other.models(json!([{"id": "secret", "owned_by": "llamacpp", "aliases": ["default"]}]));
    let config = tenant("a", "models = ['open']") + "models.best.model = 'secret'";
    let gateway = Gateway::start(&[&one, &other], &config).await;
    for name in ["default", "best"] {
        assert_eq!(gateway.send(&Request::chat("Hi").set("model", name).by("a")).await.status, 403);
    }
}
