//! Responses, Anthropic's Messages and rerank get what chat gets, and errors in their own shapes.

use crate::support::*;

fn typed(data: Value) -> String {
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap())
}

fn messages() -> Request {
    Request::post(
        "/v1/messages",
        json!({"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}),
    )
}

fn responses() -> Request {
    Request::post("/v1/responses", json!({"model": MODEL, "input": "Hi"}))
}

fn response(id: &str) -> Value {
    json!({"id": id, "object": "response", "status": "completed", "error": null, "usage": {"input_tokens": 30, "output_tokens": 5}})
}

/// The events before the first token, that token, and the rest. Each answer uses 30 and 5 tokens.
fn events(request: &Request) -> [String; 3] {
    if String::from_utf8_lossy(&request.head()).contains("/v1/responses") {
        return [
            typed(
                json!({"type": "response.created", "response": {"id": "resp_s", "object": "response", "status": "in_progress"}}),
            ),
            typed(json!({"type": "response.output_text.delta", "delta": "one"})),
            typed(json!({"type": "response.completed", "response": response("resp_s")})),
        ];
    }
    let usage = json!({"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 1});
    [
        typed(json!({"type": "message_start", "message": {"usage": usage, "stop_reason": null}}))
            + &typed(json!({"type": "ping"})),
        typed(json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "one"}})),
        typed(
            json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}}),
        ) + &typed(json!({"type": "message_stop"})),
    ]
}

fn streams() -> [Request; 2] {
    [messages(), responses().set("store", false)].map(|request| request.set("stream", true))
}

#[tokio::test]
async fn typed_streams_pass_through_and_are_timed_charged_and_cached() {
    for request in streams() {
        let (replica, [opening, first, rest]) = (Mock::start(), events(&request));
        replica.always(Script::stream().send(&opening).pause(30).send(&first).send(&rest).end());
        let gateway = Gateway::start(&[&replica], &format!("cache = {{}}\n{}", tenant("a", ""))).await;
        let request = request.set("temperature", 0).header("x-api-key", "sk-key-of-a");
        let (miss, hit) = (gateway.send(&request).await.ok(), gateway.send(&request).await.ok());
        assert_eq!(miss.relayed(), opening + &first + &rest);
        assert!(miss.timing().millis("replica") >= 30.0, "an opening event is not the first token");
        assert!(hit.cache_says("hit") && hit.relayed() == miss.relayed(), "{hit:?}");
        assert_eq!(replica.last().json().get("stream_options"), None);
        assert_eq!(gateway.charged("a").await, (30, 5));
        gateway.assert_idle().await;
    }
}

#[tokio::test]
async fn typed_streams_fail_over_until_their_first_token_and_then_end_in_their_own_error_event() {
    for request in streams() {
        let (replicas, [opening, first, _]) = (Mock::several::<2>(), events(&request));
        let error = typed(json!({"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}));
        let scripts = [&error, &first].map(|last| Script::stream().send(&opening).send(last).end());
        in_turn(&replicas.each_ref(), scripts);
        let gateway = Gateway::start(&replicas.each_ref(), "").await;
        let response = gateway.send(&request).await;
        assert_eq!((response.route(), &response.stream_error()["code"]), ("retry", &json!("replica_failed")));
        assert!(response.relayed().starts_with(&format!("{opening}{first}event: error\n")), "{response:?}");
        let last = if first.contains("response.") { "response.failed" } else { "error" };
        assert_eq!(response.events().last().unwrap()["type"], last);
    }
}

#[tokio::test]
async fn errors_have_the_shape_of_the_api_that_was_called() {
    let replica = Mock::start();
    replica.always(Script::error(500));
    let tenants = tenant("a", "tokens_per_minute = 100") + &tenant("b", "models = ['other']");
    let gateway = Gateway::start(&[&replica], &format!("server.max_body = '1KB'\n{tenants}")).await;
    type Spoil = fn(Request) -> Request;
    let spoilers: [(Spoil, _, _, _); 8] = [
        (|request| request.header("x-hopwise-ttft-ms", "x"), 400, "invalid_request", "invalid_request_error"),
        (|request| request.key("wrong"), 401, "invalid_api_key", "authentication_error"),
        (|request| request.by("b"), 403, "not_allowed", "permission_error"),
        (|request| request.set("model", "x"), 404, "model_not_found", "not_found_error"),
        (|request| request.set("x", prose(1, 2000)), 413, "body_too_large", "request_too_large"),
        (|request| request.set("system", prose(1, 700)), 429, "rate_limit_exceeded", "rate_limit_error"),
        (|request| request, 502, "replica_failed", "api_error"),
        (|request| request.header("x-hopwise-ttft-ms", 0), 503, "deadline_unreachable", "overloaded_error"),
    ];
    for (spoil, status, code, anthropic_type) in spoilers {
        let openai = gateway.send(&spoil(responses().by("a"))).await;
        openai.error(status, code);
        assert!(openai.json().get("type").is_none() && openai.json()["error"].get("param").is_some());
        let anthropic = gateway.send(&spoil(messages().by("a"))).await;
        anthropic.error(status, code);
        assert_eq!(
            (&anthropic.json()["type"], &anthropic.json()["error"]["type"]),
            (&json!("error"), &json!(anthropic_type))
        );
        assert_eq!(anthropic.header("request-id"), anthropic.header("x-request-id"));
    }
}

#[tokio::test]
async fn rerank_is_routed_retried_charged_and_cached() {
    let replicas = Mock::several::<2>();
    let ranked = json!({"results": [{"index": 0, "relevance_score": 0.5}], "usage": {"total_tokens": 21}});
    replicas.iter().for_each(|replica| _ = replica.always(Script::json(200, ranked.clone())));
    let gateway = Gateway::start(&replicas.each_ref(), "cache = {}").await;
    let body = json!({"model": MODEL, "query": "q", "documents": ["d"]});
    for path in ["/v1/rerank", "/v2/rerank", "/rerank"] {
        assert_eq!(gateway.send(&Request::post(path, &body)).await.ok().json(), ranked);
        assert!(gateway.send(&Request::post(path, &body)).await.cache_says("hit"));
        assert!(replicas.iter().flat_map(Mock::requests).any(|seen| seen.path == path));
    }
    assert_eq!(gateway.charged("default").await, (63, 0));
    first_gets(&replicas.each_ref(), Script::error(500));
    assert_eq!(
        gateway.send(&Request::post("/v1/rerank", &body).set("query", "new")).await.ok().route(),
        "retry"
    );
}

#[tokio::test]
async fn a_stored_response_returns_to_its_replica_and_only_for_its_own_tenant() {
    let replicas = Mock::several::<4>();
    let gateway = Gateway::start(
        &replicas.each_ref(),
        &(tenant("a", "prefix_group = 'g'") + &tenant("b", "prefix_group = 'g'")),
    )
    .await;
    for (id, streamed) in [("resp_w", false), ("resp_s", true)] {
        let script = if streamed {
            Script::stream().send(events(&responses()).concat()).end()
        } else {
            Script::json(200, response(id))
        };
        let path = format!("/v1/responses/{id}");
        replicas.iter().for_each(|replica| _ = replica.page(&path, Script::json(200, response(id))));
        first_gets(&replicas.each_ref(), script);
        let home = gateway
            .send(&responses().set("stream", streamed).by("a"))
            .await
            .ok()
            .header("x-hopwise-replica")
            .to_owned();
        let follow_up = |seed| responses().set("previous_response_id", id).set("input", prose(seed, 2000));
        for seed in 0..6 {
            assert_eq!(gateway.send(&follow_up(seed).by("a")).await.ok().header("x-hopwise-replica"), home);
        }
        assert_eq!(gateway.send(&Request::get(&path).by("a")).await.ok().json(), response(id));

        let reached = || {
            replicas
                .iter()
                .flat_map(|replica| [replica.requests(), replica.probes()].concat())
                .filter(|seen| seen.path.contains("responses"))
                .count()
        };
        let before = reached();
        for request in [
            follow_up(0),
            Request::get(&path),
            Request::new("DELETE", &path),
            Request::post(&format!("{path}/cancel"), ""),
        ] {
            gateway.send(&request.by("b")).await.error(404, "not_found");
        }
        assert_eq!(reached(), before);
    }
    gateway.assert_idle().await;
}

#[tokio::test]
async fn cors_is_off_unless_configured_and_then_only_for_listed_origins() {
    let (replica, origin) = (Mock::start(), "https://app.example");
    // Engines allow every origin by default, which must not speak for the gateway.
    replica.always(Script::response(200, "access-control-allow-origin: *\r\n", "{}"));
    let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
    let preflight = Request::new("OPTIONS", "/v1/chat/completions")
        .header("access-control-request-method", "POST")
        .header("access-control-request-headers", "authorization, x-hopwise-class");
    let requests = [preflight, Request::chat("Hi").by("a"), Request::chat("Hi")];
    let allowed = async |from| {
        let mut found = Vec::new();
        for request in &requests {
            let response = gateway.send(&request.clone().header("origin", from)).await;
            found.extend(
                response
                    .headers
                    .0
                    .into_iter()
                    .filter(|(name, _)| name == "access-control-allow-origin")
                    .map(|(_, value)| value),
            );
        }
        found
    };
    assert_eq!(allowed(origin).await, [""; 0]);
    gateway
        .reload(&format!(
            "{}{}server.cors_origins = ['{origin}']",
            pool("main", &[&replica]),
            tenant("a", "")
        ))
        .unwrap();
    assert_eq!(allowed(origin).await, [origin; 3], "a preflight needs no key, and errors can be read too");
    assert_eq!(allowed("https://app.example.evil.example").await, [""; 0]);
    let answered = gateway.send(&requests[0].clone().header("origin", origin)).await;
    assert!(
        answered.status == 204 && answered.header("access-control-allow-headers").contains("authorization")
    );
    assert_eq!(
        gateway.send(&requests[1].clone().header("origin", origin)).await.header("timing-allow-origin"),
        origin
    );
}
