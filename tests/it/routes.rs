//! The routes beside generation, and what a request for no route is told.

use crate::support::*;

const COUNTING: [&str; 8] = [
    "/v1/messages/count_tokens",
    "/v1/responses/input_tokens",
    "/v1/chat/completions/input_tokens",
    "/tokenize",
    "/v1/tokenize",
    "/detokenize",
    "/v1/detokenize",
    "/apply-template",
];

fn post(path: &str) -> Request {
    Request::post(path, json!({"model": MODEL, "prompt": prose(1, 4000)}))
}

fn count() -> Script {
    Script::json(200, json!({"input_tokens": 7}))
}

#[tokio::test]
async fn counting_passes_a_full_queue_by_and_spends_no_tokens() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.next(Script::held(&gate)).always(count());
    let more = format!(
        "pools.main.max_in_flight = 1\n{}{}",
        tenant("a", "tokens_per_minute = 100"),
        tenant("b", "")
    );
    let gateway = Gateway::start(&[&replica], &more).await;
    let _running = gateway.begin(&Request::stream("Hi").by("b")).await;
    let _queued = gateway.enqueue(&Request::stream("Hi").by("b"), 1).await;
    for path in COUNTING {
        gateway.send(&post(path)).await.error(401, "invalid_api_key");
        let answer = gateway.send(&post(path).by("a")).await.ok();
        assert_eq!((answer.json(), replica.last().path), (json!({"input_tokens": 7}), path.into()));
        assert_eq!(answer.timing().get("queue"), None);
        answer.timing().assert_sums_to_ttft();
    }
    assert_eq!(gateway.charged("a").await, (0, 0));
    let labels = [("endpoint", "tokenize"), ("status", "200")];
    assert_eq!(gateway.metric("requests_total", &labels).await, 7.0);
}

#[tokio::test]
async fn counting_fails_over_and_finds_the_engine_that_has_the_route() {
    for fault in [Script::new().close(), Script::error(500), Script::error(404)] {
        let [one, other] = Mock::several();
        in_turn(&[&one, &other], [fault, count()]);
        let gateway = Gateway::start(&[&one, &other], "").await;
        assert_eq!(gateway.send(&post("/tokenize")).await.ok().json()["input_tokens"], 7);
        assert_eq!([one.deliveries(), other.deliveries()], [1, 1]);
    }
    let replica = Mock::start();
    replica.next(Script::error(404)).next(Script::error(500));
    let gateway = Gateway::start(&[&replica], "").await;
    gateway.send(&post(COUNTING[0])).await.error(404, "mock");
    let failed = gateway.send(&post(COUNTING[0])).await;
    assert_eq!((failed.status, &failed.json()["type"]), (502, &json!("error")));
}

#[tokio::test]
async fn every_route_is_behind_the_model_list_and_the_request_rate() {
    let replica = Mock::serving("mock", &[MODEL, "other"]);
    replica.always(Script::json(200, json!({"data": [1]})));
    let others = [
        "/score",
        "/v1/classify",
        "/pooling",
        "/v2/embed",
        "/v1/audio/speech",
        "/v1/images/generations",
        "/infill",
    ];
    let tenants = tenant("a", "models = ['m']") + &tenant("b", "requests_per_minute = 1");
    let gateway =
        Gateway::start(&[&replica], &format!("{tenants}[server]\nextra_routes = ['/infill']")).await;
    gateway.send(&post("/tokenize").by("b")).await.ok();
    for path in COUNTING.into_iter().chain(others) {
        gateway.send(&post(path).set("model", "other").by("a")).await.error(403, "not_allowed");
        gateway.send(&post(path).by("b")).await.error(429, "rate_limit_exceeded");
        gateway.send(&post(path).by("a")).await.ok();
        assert_eq!((replica.last().path, replica.last().body), (path.into(), post(path).body));
    }
    gateway.send(&post("/infill").set("n_predict", 5).by("a")).await.ok();
    assert_eq!(replica.last().json()["n_predict"], 5);
}

#[tokio::test]
async fn scored_text_counts_against_the_token_limit() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("a", "tokens_per_minute = 100")).await;
    for (path, field) in [("/score", "text_2"), ("/v1/score", "items"), ("/v2/embed", "texts")] {
        let request = Request::post(path, json!({"model": MODEL, field: [prose(1, 40_000)]}));
        gateway.send(&request.by("a")).await.error(429, "rate_limit_exceeded");
    }
}

#[tokio::test]
async fn a_listed_routes_events_are_charged_as_output() {
    let replica = Mock::start();
    let piece = event(json!({"content": "x"}));
    replica.next(Script::stream().send(&piece).send(&piece).end());
    let gateway = Gateway::start(&[&replica], &(tenant("a", "") + "server.extra_routes = ['/infill']")).await;
    assert_eq!(gateway.send(&post("/infill").set("stream", true).by("a")).await.ok().events().len(), 2);
    assert_eq!(gateway.charged("a").await.1, 2);
}

#[test]
fn an_admin_route_cannot_be_listed_however_it_is_spelt() {
    let check = |path: &str| {
        let text =
            format!("[server]\nextra_routes = ['{path}']\n[pools.main]\nreplicas = ['http://127.0.0.1:1']");
        hopwise::config::Config::parse(&text, "hopwise.toml".as_ref())
            .map(drop)
            .map_err(|error| error.to_string())
    };
    #[rustfmt::skip]
    let never = [
        "/v1/load_lora_adapter", "/SLEEP", "/sleep/", "//sleep", "/%73leep", "/infill/../sleep", "/v1/%2e%2e/sleep",
        "/sleep?level=1", "/slots/0", "/reset_prefix_cache", "/update_weights_from_disk", "/api/blobs/x", "/v1/loads",
        "/v1/fault_tolerance/apply", "/scale_elastic_ep", "/models/load", "/v1/chat/completions/control", "/metrics",
    ];
    for path in never {
        assert!(check(path).unwrap_err().contains("never be exposed"), "{path}");
    }
    for path in ["infill", "/", "/infill/", "/*", "/%2573leep", "/a/../infill", "/sleep;x", "/sleep."] {
        assert!(check(path).unwrap_err().contains("exact path"), "{path}");
    }
    for path in
        ["/infill", "/generate", "/inference/v1/generate", "/cohere/v2/chat", "/v1/chat/completions/batch"]
    {
        assert_eq!(check(path), Ok(()));
    }
}

#[tokio::test]
async fn v1_may_be_left_out() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for path in ["/chat/completions", "/completions", "/embeddings", "/messages/count_tokens"] {
        gateway.send(&post(path)).await.ok();
        assert_eq!(replica.last().path, format!("/v1{path}"));
    }
    assert_eq!(gateway.send(&Request::get("/models")).await.ok().json()["data"][0]["id"], MODEL);
    assert_eq!(gateway.send(&Request::get("/models/m")).await.ok().json()["id"], MODEL);
}

#[tokio::test]
async fn health_needs_no_key_and_follows_the_replicas() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
    assert_eq!(gateway.send(&Request::get("/health")).await.ok().text(), "ready\n");
    replica.kill().await;
    eventually("a 503", async || gateway.send(&Request::get("/health")).await.status == 503).await;
}

#[tokio::test]
async fn a_wrong_method_is_a_405_and_a_websocket_a_426() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for (request, allow) in [
        (Request::get("/v1/chat/completions"), "POST"),
        (Request::new("PUT", "/tokenize"), "POST"),
        (post("/v1/models"), "GET, HEAD"),
        (post("/health"), "GET, HEAD"),
        (post("/v1/responses/resp_1"), "GET, DELETE"),
    ] {
        let answer = gateway.send(&request).await;
        answer.error(405, "method_not_allowed");
        assert_eq!(answer.header("allow"), allow);
    }
    let upgrade =
        Request::get("/v1/responses").header("connection", "Upgrade").header("upgrade", "websocket");
    gateway.send(&upgrade).await.error(426, "websocket_unsupported");
    assert_eq!(replica.deliveries(), 0);
}

#[tokio::test]
async fn the_query_reaches_the_replica_and_splits_the_cache() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &(tenant("a", "") + "[cache]")).await;
    let send = async |path: &str| gateway.send(&post(path).set("temperature", 0).by("a")).await.ok();
    for path in
        ["/v1/completions", "/v1/completions?beta=true", "/v1/completions?a=%20&b", "/tokenize?beta=true"]
    {
        send(path).await;
        assert_eq!(replica.last().path, path);
    }
    assert!(send("/v1/completions?beta=true").await.cache_says("hit"));
    assert_eq!(send("/v1/audio/transcriptions?x=1&%4Dodel=other").await.header("x-hopwise-removed"), "model");
    assert_eq!(replica.last().path, "/v1/audio/transcriptions?x=1");

    replica.next(Script::json(200, json!({"id": "r1", "object": "response", "status": "completed"})));
    send("/v1/responses").await;
    replica.page("/v1/responses/r1/input_items?after=x", Script::json(200, json!({"page": 2})));
    let page = gateway.send(&Request::get("/responses/r1/input_items?after=x").by("a")).await;
    assert_eq!(page.ok().json()["page"], 2);
}

#[tokio::test]
async fn it_speaks_http_as_a_proxy_must() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for hosts in ["", "host: a\r\nhost: b\r\n"] {
        let mut client = gateway.connect().await;
        client.write(format!("GET /v1/models HTTP/1.1\r\n{hosts}\r\n")).await;
        client.response().await.error(400, "invalid_request");
    }
    let mut old = gateway.connect().await;
    old.write("POST /v1/completions HTTP/1.0\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n{}").await;
    assert!(old.closed().await.starts_with(b"HTTP/1.1 200"));

    assert!(gateway.send(&Request::stream("Hi").header("accept-encoding", "gzip")).await.ok().has("date"));
    let seen = replica.last();
    assert_eq!([seen.header("via"), seen.header("accept-encoding")], [Some("1.1 hopwise"), Some("identity")]);

    let answer = r#"{"choices":[{"finish_reason":"stop"}]}"#;
    replica.next(Script::response(200, "connection: x-a\r\nconnection: x-b\r\nx-b: 1\r\n", answer));
    assert!(!gateway.send(&Request::chat("Hi")).await.ok().has("x-b"));
    for (script, kind) in [
        (Script::new().raw("HTTP/1.1 200 OK\r\ncontent-length: +2\r\n\r\n{}"), "http_protocol_error"),
        (Script::response(200, "content-encoding: gzip\r\n", "x"), "http_protocol_error"),
        (Script::new().close(), "connection_terminated"),
    ] {
        let replica = Mock::start();
        replica.always(script);
        let failed = Gateway::start(&[&replica], "").await.send(&Request::chat("Hi")).await;
        assert_eq!(failed.parameter("proxy-status", "error"), Some(kind));
    }
}
