//! The exact-response cache: what is stored, what it is found by, and when it goes.

use crate::support::*;

/// A replica whose answers all differ, behind a gateway with a cache.
async fn cached(more: &str) -> (Mock, Gateway) {
    let replica = Mock::serving("vllm", &[MODEL, "other"]);
    replica.answer(|seen| seen.answer(seen.header("x-request-id").unwrap(), 10, 2));
    let table = if more.starts_with("cache") { "" } else { "cache = {}\n" };
    let gateway = Gateway::start(&[&replica], &format!("{table}{more}")).await;
    (replica, gateway)
}

fn fixed() -> Request {
    Request::chat("Hi").set("temperature", 0)
}

async fn hits(gateway: &Gateway, request: &Request) -> bool {
    gateway.send(request).await.cache_says("hit")
}

async fn is_cached(gateway: &Gateway, request: &Request) -> bool {
    assert!(!hits(gateway, request).await);
    hits(gateway, request).await
}

async fn purge(gateway: &Gateway, what: Value) -> Value {
    gateway.admin(&Request::post("/api/cache/purge", what)).await.ok().json()["purged"].take()
}

#[tokio::test]
async fn a_hit_equals_the_miss_counts_as_a_request_and_spends_no_tokens() {
    let (replica, gateway) = cached(&tenant("a", "requests_per_minute = 1, request_burst = 2")).await;
    let request = fixed().by("a");
    let (miss, hit) = (gateway.send(&request).await.ok(), gateway.send(&request).await.ok());
    assert_eq!(miss.header("cache-status"), "hopwise; fwd=miss; stored");
    assert!(hit.header("cache-status").starts_with("hopwise; hit") && hit.has("age"));
    assert_eq!((&hit.body, hit.header("content-type")), (&miss.body, "application/json"));
    assert!(
        hit.header("x-request-id") != miss.header("x-request-id") && hit.timing().get("replica").is_none()
    );
    hit.timing().assert_sums_to_ttft();
    gateway.send(&request).await.error(429, "rate_limit_exceeded");
    assert_eq!((replica.deliveries(), gateway.charged("a").await), (1, (10, 2)));
    let metrics = gateway.metrics().await;
    assert_eq!(metrics.sum("tenant_requests_total", &[]), 2.0);
    assert_eq!(metrics.sum("cache_requests_total", &[("result", "hit")]), 1.0);
    assert_eq!(metrics.sum("cache_hit_age_seconds_count", &[]), 1.0);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn only_deterministic_requests_are_cached_unless_asked_and_stateful_ones_never() {
    let tenants =
        tenant("a", "") + &tenant("always", "cache = 'always'") + &tenant("never", "cache = 'never'");
    let (replica, gateway) = cached(&tenants).await;
    replica.always(Script::json(200, json!({"status": "completed", "choices": [{"finish_reason": "stop"}]})));
    let responses = Request::post("/v1/responses", json!({"model": MODEL, "input": "Hi", "temperature": 0}));
    for (name, request, expected) in [
        ("a", fixed(), true),
        ("a", Request::chat("Hi").set("seed", 7), true),
        ("a", Request::post("/v1/embeddings", json!({"model": MODEL, "input": "Hi"})), true),
        ("a", Request::chat("Hi"), false),
        ("a", Request::chat("Hi").set("temperature", 0.01).set("seed", json!(null)), false),
        ("a", Request::chat("Ho").header("x-hopwise-cache", "on"), true),
        ("always", Request::chat("Hi"), true),
        ("never", fixed(), false),
        ("always", responses.clone().header("x-hopwise-cache", "on"), false),
        ("always", responses.clone().set("store", false).set("conversation", "c"), false),
        ("a", responses.set("store", false), true),
    ] {
        let request = request.by(name);
        assert_eq!(
            is_cached(&gateway, &request).await,
            expected,
            "{name}: {}",
            String::from_utf8_lossy(&request.body)
        );
    }
}

#[tokio::test]
async fn without_a_cache_table_nothing_is_cached() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for _ in 0..2 {
        assert!(!gateway.send(&fixed().header("x-hopwise-cache", "on")).await.ok().has("cache-status"));
    }
    assert_eq!(replica.deliveries(), 2);
}

#[tokio::test]
async fn every_part_of_the_request_and_the_models_version_are_in_the_key() {
    let (replica, gateway) = cached("").await;
    let schema =
        |properties| json!({"type": "json_schema", "json_schema": {"schema": {"properties": properties}}});
    for request in [
        fixed(),
        fixed().set("seed", 1),
        fixed().set("seed", 2),
        fixed().set("model", "other"),
        fixed().set("tools", json!([{"type": "function", "function": {"name": "f"}}])),
        fixed().set("response_format", schema(json!({"a": {}, "z": {}}))),
        fixed().set("response_format", schema(json!({"z": {}, "a": {}}))),
        fixed().set("x_invented", true),
        fixed().header("anthropic-beta", "x"),
        Request::post("/v1/completions", String::from_utf8(fixed().body).unwrap()),
    ] {
        assert!(is_cached(&gateway, &request).await);
    }
    gateway.reload(&(pool("main", &[&replica]) + "cache = {}\nmodels.m.version = '2'")).unwrap();
    assert!(is_cached(&gateway, &fixed()).await);
    assert!(hits(&gateway, &fixed().set("model", "other")).await);
}

#[tokio::test]
async fn the_scope_comes_only_from_the_authenticated_identity() {
    let (_replica, gateway) =
        cached(&(tenant("a", "prefix_group = 'g'") + &tenant("b", "prefix_group = 'g'"))).await;
    let request = fixed().set("user", "a");
    assert!(is_cached(&gateway, &request.clone().by("a")).await);
    assert!(
        !hits(&gateway, &request.by("b").header("x-tenant-id", "a").header("x-hopwise-tenant", "a")).await
    );
    assert!(is_cached(&gateway, &fixed().by("a")).await && is_cached(&gateway, &fixed().by("b")).await);

    let (_replica, gateway) = cached("").await;
    for request in [fixed().key("one"), fixed().key("two"), fixed().header("x-api-key", "one"), fixed()] {
        assert!(is_cached(&gateway, &request).await, "with no tenants, the caller's own key is the scope");
    }
}

#[tokio::test]
async fn only_complete_successful_answers_are_stored() {
    let (replica, gateway) = cached("").await;
    let (started, plain, streamed) = (Script::stream().token("one"), fixed(), fixed().set("stream", true));
    let ends =
        |index, reason| event(json!({"choices": [{"index": index, "delta": {}, "finish_reason": reason}]}));
    let cases = [
        (plain.clone(), Script::error(400)),
        (plain.clone(), Script::error(429)),
        (plain.clone(), Script::error(503)),
        (plain.clone(), Script::error(200)),
        (plain.clone(), Script::response(200, "", "<html>Please log in</html>")),
        (plain.clone(), Script::json(200, json!({"choices": [{"message": {}, "finish_reason": null}]}))),
        (
            plain,
            Script::response(200, "cache-control: no-store\r\n", r#"{"choices":[{"finish_reason":"stop"}]}"#),
        ),
        (streamed.clone(), started.clone().end()),
        (streamed.clone(), started.clone().send(DONE).end()),
        (streamed.clone(), started.clone().send(finish()).close()),
        (streamed.clone(), started.clone().send(ends(0, "abort")).send(DONE).end()),
        (
            streamed.clone(),
            started.clone().send(finish() + &event(json!({"error": {"message": "x"}})) + DONE).end(),
        ),
        (streamed.clone().set("n", 2), started.clone().finish()),
    ];
    for ((request, script), case) in cases.into_iter().zip(0..) {
        let request = request.set("seed", case);
        replica.next(script);
        gateway.send(&request).await;
        assert!(!hits(&gateway, &request).await, "case {case}");
    }
    replica.next(started.clone().send(ends(1, "length")).finish());
    assert!(is_cached(&gateway, &streamed.clone().set("n", 2)).await);
    replica.next(started.hang());
    drop(gateway.begin(&streamed).await);
    gateway.await_idle().await;
    assert!(!hits(&gateway, &streamed).await, "its client left");
}

#[tokio::test]
async fn a_stream_misses_live_and_replays_with_reasoning_and_tool_calls() {
    let ((replica, gateway), gate) = (cached("").await, Gate::new());
    let delta = |delta| event(json!({"choices": [{"index": 0, "delta": delta}]}));
    let call =
        |index, part| delta(json!({"tool_calls": [{"index": index, "function": {"arguments": part}}]}));
    let (first, rest) = (
        delta(json!({"reasoning_content": "hmm", "x_new": 1})),
        call(0, "{\"a") + &call(1, "{") + &call(0, "\":1}") + &call(1, "}"),
    );
    replica.next(Script::stream().send(&first).wait(&gate).send(&rest).finish());
    let request = fixed().set("stream", true);
    let mut client = gateway.begin(&request).await;
    gate.open();
    let (miss, hit) = (client.response().await.ok(), gateway.send(&request).await.ok());
    assert_eq!(miss.relayed(), first + &rest + &finish() + DONE);
    assert!(hit.cache_says("hit") && hit.relayed() == miss.relayed(), "{hit:?}");
    assert_eq!(
        (hit.header("content-type"), hit.text().matches(": server-timing").count()),
        ("text/event-stream", 1)
    );
    assert_eq!(gateway.send(&fixed()).await.ok().json()["object"], "chat.completion");
}

#[tokio::test]
async fn cache_control_is_obeyed() {
    let (replica, gateway) = cached("").await;
    let with = |directive| fixed().header("cache-control", directive);
    assert_eq!(gateway.send(&with("only-if-cached")).await.status, 504);
    assert_eq!(gateway.send(&with("no-store")).await.ok().parameter("cache-status", "fwd"), Some("bypass"));
    assert!(is_cached(&gateway, &fixed()).await, "no-store stored nothing");
    assert!(hits(&gateway, &with("only-if-cached")).await && hits(&gateway, &with("max-age=600")).await);
    for directive in ["no-cache", "max-age=0"] {
        let fresh = gateway.send(&with(directive)).await.ok();
        assert_eq!(fresh.parameter("cache-status", "fwd"), Some("request"));
        assert_eq!(
            gateway.send(&fixed()).await.content(),
            fresh.content(),
            "the fresh answer replaces the old"
        );
    }
    assert_eq!(replica.deliveries(), 4);
}

#[tokio::test]
async fn answers_expire() {
    let (_replica, gateway) = cached("cache.ttl = '50ms'").await;
    assert!(gateway.send(&fixed()).await.cache_says("stored"));
    pause(60).await;
    assert!(!hits(&gateway, &fixed()).await);
}

#[tokio::test]
async fn the_cache_is_bounded_in_bytes_and_an_answer_too_long_for_it_is_still_served() {
    let (replica, gateway) = cached("cache = { max_size = '100KB', max_entry = '20KB' }").await;
    replica.always(Script::completion(&"x".repeat(10_000), 1, 1));
    for seed in 0..30 {
        gateway.send(&fixed().set("seed", seed)).await.ok();
    }
    let metrics = gateway.metrics().await;
    assert!((1.0..=100_000.0).contains(&metrics.sum("cache_bytes", &[])));
    assert!(metrics.sum("cache_evictions_total", &[("cause", "size")]) >= 20.0);
    let long = (0..100).fold(Script::stream(), |script, _| script.token(&"x".repeat(1000))).finish();
    for (request, script) in
        [(fixed(), Script::completion(&"x".repeat(100_000), 1, 1)), (fixed().set("stream", true), long)]
    {
        replica.always(script);
        assert_eq!(gateway.send(&request).await.ok().content().len(), 100_000);
        assert!(!hits(&gateway, &request).await);
    }
}

#[tokio::test]
async fn a_purge_takes_a_tenant_a_model_or_everything() {
    let (_replica, gateway) = cached(&(tenant("a", "") + &tenant("b", ""))).await;
    let requests = [("a", MODEL), ("a", "other"), ("b", MODEL), ("b", "other")]
        .map(|(name, model)| fixed().set("model", model).by(name));
    for request in &requests {
        gateway.send(request).await.ok();
    }
    for (what, kept) in [
        (json!({"tenant": "a"}), [false, false, true, true]),
        (json!({"model": "other"}), [true, false, true, false]),
        (json!({"tenant": "b", "model": MODEL}), [true, true, false, true]),
        (json!({}), [false; 4]),
    ] {
        assert_eq!(purge(&gateway, what.clone()).await, kept.iter().filter(|kept| !**kept).count());
        for (request, kept) in requests.iter().zip(kept) {
            assert_eq!(hits(&gateway, request).await, kept, "{what}");
        }
    }
    assert_eq!(gateway.admin(&Request::post("/api/cache/purge", json!({"tennant": "a"}))).await.status, 400);
    assert!(hits(&gateway, &requests[0]).await, "a misspelled purge is not a purge of everything");
}

#[tokio::test]
async fn an_answer_in_flight_during_a_purge_is_neither_joined_nor_stored() {
    let ((replica, gateway), gate) = (cached("").await, Gate::new());
    replica.next(Script::held(&gate));
    let request = fixed().set("stream", true);
    let mut stale = gateway.begin(&request).await;
    purge(&gateway, json!({})).await;
    let fresh = gateway.send(&request).await.ok();
    gate.open();
    assert_eq!(stale.response().await.ok().content(), "onetwo");
    assert_eq!(gateway.send(&request).await.content(), fresh.content());
    gateway.assert_idle().await;
}
