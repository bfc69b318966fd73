//! A model's ordered fallback, private pools, and hosted APIs on mocks that have Azure's and Gemini's forms.

use crate::support::*;

const TO_CLOUD: &str = "models.m.fallback = [{ pool = 'cloud', model = 'small' }]\n";

/// The config of a private pool `cloud`. `provider` holds the keys of its provider's table.
fn hosted(cloud: &Mock, provider: &str) -> String {
    pool("cloud", &[cloud])
        + &format!("pools.cloud.private = true\npools.cloud.provider = {{ {provider} }}\n")
}

fn cloud() -> Mock {
    let cloud = Mock::serving("system", &["small"]);
    cloud.answer(|seen| seen.answer("cloud", 10, 2));
    cloud
}

fn embedding() -> Request {
    Request::post("/v1/embeddings", json!({"model": MODEL, "input": "Hi"}))
}

fn vector() -> Script {
    Script::json(200, json!({"data": [{"embedding": [0.5], "index": 0}], "usage": {"prompt_tokens": 1}}))
}

async fn listed(gateway: &Gateway) -> Vec<Value> {
    let list = gateway.send(&Request::get("/v1/models")).await.ok().json();
    list["data"].as_array().unwrap().iter().map(|entry| entry["id"].clone()).collect()
}

#[tokio::test]
async fn every_failure_before_output_falls_back_and_a_bad_request_does_not() {
    let (main, cloud) = (Mock::start(), cloud());
    let gateway = Gateway::start(&[&main], &(hosted(&cloud, "") + TO_CLOUD)).await;
    for (script, reason) in [
        (Script::error(500), "server_error"),
        (Script::error(503), "overloaded"),
        (Script::error(429), "overloaded"),
        (Script::error(404), "rejected"),
        (Script::stream().close(), "connection_closed"),
        (Script::response(200, "", "<html>"), "invalid_answer"),
    ] {
        main.always(script);
        let before = gateway.metric("fallbacks_total", &[("pool", "main"), ("reason", reason)]).await;
        let response = gateway.send(&Request::stream("Hi")).await.ok();
        assert_eq!((&*response.content(), response.route()), ("cloud", "fallback"), "{reason}");
        gateway.await_metric("fallbacks_total", &[("pool", "main"), ("reason", reason)], before + 1.0).await;
    }
    assert_eq!(gateway.metric("failed_attempts_total", &[("pool", "cloud")]).await, 0.0);
    for status in [400, 403] {
        main.always(Script::error(status));
        assert_eq!(gateway.send(&Request::chat("Hi")).await.status, status);
    }
    main.always(Script::stream().token("one").close());
    assert_eq!(gateway.send(&Request::stream("Hi")).await.content(), "one");
    assert_eq!(cloud.deliveries(), 6);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn fallbacks_are_tried_in_order_and_get_nothing_while_the_first_pool_has_room() {
    let ([main, spare], cloud, gate) = (Mock::several(), cloud(), Gate::new());
    let config = pool("spare", &[&spare])
        + &hosted(&cloud, "")
        + "pools.main.max_in_flight = 1\npools.main.max_queue = 0\n"
        + "models.m.fallback = [{ pool = 'spare' }, { pool = 'cloud', model = 'small' }]";
    let gateway = Gateway::start(&[&main], &config).await;
    for seed in 0..12 {
        gateway.send(&Request::chat(&prose(seed, 40))).await.ok();
    }
    assert_eq!(main.deliveries(), 12);
    main.next(Script::held(&gate));
    let _running = gateway.begin(&Request::stream("Hi")).await;
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().header("x-hopwise-overflow"), "spare");
    spare.always(Script::error(500));
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().header("x-hopwise-overflow"), "cloud");
    assert_eq!(
        gateway.log(14).await[13]["left_pools"],
        json!([["main", "queue_full"], ["spare", "server_error"]])
    );
    cloud.always(Script::error(401));
    gateway.send(&Request::chat("Hi")).await.error(502, "replica_failed");
    assert_eq!((spare.deliveries(), cloud.deliveries()), (3, 2));
}

#[tokio::test]
async fn a_model_whose_pool_was_down_at_the_start_is_listed_and_served_until_it_returns() {
    let (main, cloud) = (Mock::start(), cloud());
    main.kill().await;
    let gateway = Gateway::from_toml(&(pool("main", &[&main]) + &hosted(&cloud, "") + TO_CLOUD)).await;
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().content(), "cloud");
    assert_eq!(listed(&gateway).await, [MODEL]);
    main.revive();
    gateway.await_available(&main, true).await;
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().content(), "Hello");
}

#[tokio::test]
async fn a_request_leaves_its_only_replica_when_that_is_past_its_drain_deadline() {
    let (main, cloud) = (Mock::start(), cloud());
    let gateway = Gateway::start(&[&main], &(hosted(&cloud, "") + TO_CLOUD)).await;
    main.always(Script::new().hang());
    let mut waiting = gateway.open(&Request::chat("Hi")).await;
    main.await_deliveries(1).await;
    let drain = Request::post(&format!("/api/replicas/{}/drain?deadline=1ms", main.name()), "");
    gateway.admin(&drain).await.ok();
    assert_eq!(waiting.response().await.ok().content(), "cloud");
}

#[tokio::test]
async fn a_fallback_needs_no_right_is_billed_as_served_and_is_not_cached() {
    let (main, cloud) = (Mock::start(), cloud());
    let config = hosted(&cloud, "")
        + TO_CLOUD
        + &tenant("a", "models = ['m']")
        + "cache = {}\nmodels.m.price.output = 1000000.0\nmodels.small.price.output = 3000000.0";
    let gateway = Gateway::start(&[&main], &config).await;
    main.next(Script::error(500));
    let request = Request::chat("Hi").set("temperature", 0).by("a");
    assert_eq!(gateway.send(&request).await.ok().header("x-hopwise-fallback-model"), "small");
    let line = &gateway.log(1).await[0];
    assert_eq!(
        json!([line["model"], line["fallback_model"], line["pool"], line["cost"]]),
        json!(["m", "small", "cloud", 6.0])
    );
    assert_eq!(gateway.metric("tenant_tokens_total", &[("model", "small"), ("kind", "output")]).await, 2.0);
    assert_eq!(gateway.send(&request).await.ok().content(), "Hello");
}

#[tokio::test]
async fn an_alias_takes_its_models_fallback_and_a_candidate_has_its_own_price() {
    let (main, cloud) = (Mock::start(), cloud());
    let config = hosted(&cloud, "")
        + TO_CLOUD
        + "models.m.price.output = 1000000.0\nmodels.small.price.output = 3000000.0\nmodels.'nick-*'.model = 'm'
           models.trial = { model = 'm', canary = { pool = 'cloud', model = 'small', weight = 1.0 } }";
    let gateway = Gateway::start(&[&main], &config).await;
    main.always(Script::error(500));
    for model in ["nick-1", "trial"] {
        assert_eq!(gateway.send(&Request::chat("Hi").set("model", model)).await.ok().content(), "cloud");
    }
    assert!(gateway.log(2).await.iter().all(|line| line["cost"] == 6.0));
}

#[tokio::test]
async fn a_private_pool_is_reached_only_through_an_alias() {
    let (main, cloud) = (Mock::start(), cloud());
    let config = pool("cloud", &[&cloud])
        + "pools.cloud.private = true\nmodels.small.price.output = 1.0\n"
        + "models.rented = { pool = 'cloud', model = 'small' }";
    let gateway = Gateway::start(&[&main], &config).await;
    let message =
        gateway.send(&Request::chat("Hi").set("model", "small")).await.error(404, "model_not_found");
    assert!(message.ends_with("Use one of: m, rented."), "{message}");
    assert_eq!(listed(&gateway).await, [MODEL, "rented"]);
    let request = Request::chat("Hi").set("model", "rented").key("sk-own").header("x-team", "red");
    assert_eq!(gateway.send(&request).await.ok().content(), "cloud");
    assert_eq!([cloud.last().header("authorization"), cloud.last().header("x-team")], [None; 2]);
    // The engine's probes are the clock.
    let (asked, ticks) = (cloud.probes().len(), main.probes().len());
    eventually("more probes of the engine", async || main.probes().len() > ticks + 5).await;
    assert_eq!(cloud.probes().len(), asked);
}

#[tokio::test]
async fn a_private_pool_of_engines_keeps_tenants_apart() {
    let (main, spare) = (Mock::start(), Mock::serving("vllm", &["small"]));
    let config = pool("cloud", &[&spare]) + "pools.cloud.private = true\n" + TO_CLOUD + &tenant("a", "");
    let gateway = Gateway::start(&[&main], &config).await;
    main.always(Script::error(500));
    gateway.send(&Request::chat("Hi").by("a")).await.ok();
    assert!(spare.last().json()["cache_salt"].is_string());
}

#[tokio::test]
async fn embeddings_change_model_only_if_their_own_fallback_names_one() {
    for (more, served) in [
        ("classes.default.overflow = { pool = 'spare', model = 'small' }", false),
        ("classes.default.overflow = { pool = 'spare' }", false),
        ("classes.default.overflow = { model = 'small' }", false),
        ("models.m.fallback = [{ pool = 'spare' }]", false),
        ("models.m.fallback = [{ model = 'small' }]", true),
    ] {
        let (main, spare) = (Mock::start(), Mock::serving("vllm", &["small"]));
        let gateway = Gateway::start(&[&main], &(pool("spare", &[&spare]) + more)).await;
        main.always(Script::error(503));
        spare.always(vector());
        let rerank = Request::post("/v1/rerank", json!({"model": MODEL, "query": "a", "documents": ["b"]}));
        for request in [embedding(), rerank] {
            assert_eq!(gateway.send(&request).await.status, if served { 200 } else { 503 }, "{more}");
        }
        assert_eq!(spare.deliveries(), if served { 2 } else { 0 }, "{more}");
    }
}

#[tokio::test]
async fn embeddings_overflow_to_a_pool_that_has_their_model() {
    let (main, spare) = (Mock::start(), Mock::serving("vllm", &[MODEL, "small"]));
    let config = pool("spare", &[&spare]) + "classes.default.overflow = { pool = 'spare', model = 'small' }";
    let gateway = Gateway::start(&[&main], &config).await;
    main.always(Script::error(503));
    spare.always(vector());
    gateway.send(&embedding()).await.ok();
    assert_eq!(spare.last().json()["model"], MODEL);
}

#[tokio::test]
async fn azure_gets_its_path_query_and_key_and_nothing_of_the_client() {
    let (main, azure) = (Mock::start(), cloud());
    let provider = "base_path = '/openai/deployments/mini', query = { api-version = '2024-10-21', sig = 'a&b' }, \
        headers.API-Key = 'azure-secret', pass_headers = ['X-Kept'], drop_fields = ['max_tokens']";
    let config = hosted(&azure, provider) + TO_CLOUD + &tenant("a", "max_output_tokens = 50");
    let gateway = Gateway::start(&[&main], &config).await;
    main.always(Script::error(500));
    // Its streams open with the content filter's verdict, in an event with no choices.
    let verdict = event(json!({"id": "", "object": "", "choices": [], "prompt_filter_results": []}));
    let account = "x-ratelimit-remaining-tokens: 9\r\napim-request-id: 1\r\n";
    azure.answer(move |seen| {
        Script::stream_with(account).send(&verdict).token("azure").then(seen.ending(7, 3))
    });
    let body =
        json!({"model": MODEL, "messages": [], "stream": true, "cache_salt": "s", "top_k": 4, "seed": 1});
    let request = Request::post("/v1/chat/completions?api-version=1", body).by("a");
    let response = gateway.send(&request.header("x-kept", 1).header("x-forwarded-for", "a")).await.ok();
    assert_eq!(response.content(), "azure");
    assert!(!response.has("x-ratelimit-remaining-tokens") && !response.has("apim-request-id"));
    assert_eq!(gateway.charged("a").await, (7, 3));

    let seen = azure.last();
    assert_eq!(seen.path, "/openai/deployments/mini/chat/completions?api-version=2024-10-21&sig=a%26b");
    assert_eq!(seen.header("api-key"), Some("azure-secret"));
    let names: Vec<_> = seen.headers.0.iter().map(|(name, _)| name.as_str()).collect();
    assert_eq!(names.join(" "), "host api-key content-type accept-encoding content-length x-kept user-agent");
    let usage = json!({"include_usage": true});
    assert_eq!(
        seen.json(),
        json!({"model": "small", "messages": [], "stream": true, "seed": 1, "max_completion_tokens": 50, "stream_options": usage})
    );
    assert!(azure.probes().is_empty());
    let shown =
        json!([gateway.api("/api/replicas").await, gateway.api("/api/requests").await, gateway.log(1).await]);
    assert!(!shown.to_string().contains("azure-secret") && !shown.to_string().contains("sig="));
}

#[tokio::test]
async fn gemini_gets_its_path_and_a_bearer_key_and_is_used_again_after_an_outage() {
    let (main, gemini) = (Mock::start(), cloud());
    let provider = "base_path = '/v1beta/openai/', pass_fields = ['min_p']";
    let config = hosted(&gemini, provider) + TO_CLOUD + "pools.cloud.api_key = 'gemini-secret'";
    let gateway = Gateway::start(&[&main], &config).await;
    main.always(Script::error(500));
    let request = Request::chat("Hi").set("min_p", 1).set("repetition_penalty", 1).key("sk-own");
    gateway.send(&request).await.ok();
    let seen = gemini.last();
    assert_eq!(seen.path, "/v1beta/openai/chat/completions");
    assert_eq!(seen.header("authorization"), Some("Bearer gemini-secret"));
    assert_eq!(json!([seen.json()["min_p"], seen.json()["repetition_penalty"]]), json!([1, null]));

    gemini.kill().await;
    assert_eq!(gateway.send(&request).await.status, 503);
    gateway.await_available(&gemini, false).await;
    gemini.revive();
    gateway.await_available(&gemini, true).await;
    assert_eq!(gateway.send(&request).await.ok().content(), "cloud");
    assert!(gemini.probes().is_empty());
}

#[tokio::test]
async fn a_fallback_or_provider_that_cannot_work_is_refused() {
    let main = Mock::start();
    let gateway = Gateway::start(&[&main], "").await;
    for (more, words) in [
        ("models.m.fallback = [{ pool = 'mian' }]".into(), "did you mean `main`"),
        ("models.m.fallback = [{}]".into(), "needs `pool` or `model`"),
        ("models.m.fallback = [{ model = 'a*' }]".into(), "not a pattern"),
        ("pools.main.provider = {}".into(), "set `models`"),
        (hosted(&main, "base_path = '/a?b=c'"), "no query"),
        (hosted(&main, "headers.Content-Length = '1'"), "not a header that can be set"),
        (hosted(&main, r#"headers.a = "1\r\nb: 2""#), "one line"),
        (hosted(&main, "pass_headers = ['Authorization']"), "cannot be taken"),
        (hosted(&main, "drop_fields = ['model']"), "must reach"),
    ] {
        let error = gateway.reload(&(pool("main", &[&main]) + &more)).unwrap_err();
        assert!(format!("{error:#}").contains(words), "{more}: {error:#}");
    }
}

#[tokio::test]
async fn a_gateway_with_no_replica_can_stay_in_its_service() {
    let main = Mock::start();
    main.kill().await;
    let gateway = Gateway::from_toml(&pool("main", &[&main])).await;
    assert_eq!(gateway.admin(&Request::get("/readyz")).await.status, 503);
    assert_eq!(gateway.admin(&Request::get("/readyz?exclude=replicas")).await.status, 200);
    gateway.send(&Request::chat("Hi")).await.error(503, "no_replica");
}
