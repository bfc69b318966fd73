//! Releases of one engine differ, and the gateway promises only what the one at hand gives.

use std::collections::HashSet;

use parking_lot::Mutex;

use crate::support::*;

fn versioned(owner: &str, path: &str, version: &str) -> Mock {
    let mock = Mock::serving(owner, &[MODEL]);
    mock.page(path, Script::json(200, json!({"version": version, "build_info": version})));
    mock
}

fn probes_of(replica: &Mock, path: &str) -> usize {
    replica.probes().iter().filter(|seen| seen.path == path).count()
}

#[tokio::test]
async fn a_version_that_ignores_the_salt_shows_in_the_api_and_the_metrics() {
    for (owner, path, version, messages) in [
        ("vllm", "/version", "0.26.0", "shared"),
        ("vllm", "/version", "0.27.1", "unknown"),
        ("vllm", "/version", "0.35.0+cpu", "isolated"),
        ("sglang", "/get_server_info", "0.5.9", "shared"),
        ("sglang", "/server_info", "1.0.1", "isolated"),
        ("llamacpp", "/props", "b9222-9a532ae4b", "shared"),
        ("library", "/api/version", "0.33.0", "shared"),
    ] {
        let replica = versioned(owner, path, version);
        let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
        let shown = gateway.replica(&replica).await;
        assert_eq!(json!([shown["version"], shown["isolation"]["messages"]]), json!([version, messages]));
        let shared = gateway.metric("replica_prefixes_shared", &[("endpoint", "messages")]).await;
        assert_eq!(shared == 1.0, messages == "shared", "{version}");
    }
}

#[tokio::test]
async fn a_replica_that_comes_back_is_asked_for_its_version_again() {
    let replica = versioned("vllm", "/version", "0.26.0");
    let gateway = Gateway::start(&[&replica], "").await;
    replica.kill().await;
    gateway.await_available(&replica, false).await;
    replica.page("/version", Script::json(200, json!({"version": "0.29.0"}))).revive();
    gateway.await_available(&replica, true).await;
    let shown = gateway.replica(&replica).await;
    assert_eq!(json!([shown["version"], shown["isolation"]]), json!(["0.29.0", null]));
}

/// Counts a prompt as cached if it has had it before. The salt is part of the key on all paths but `ignored_on`.
fn caching(version: &str, ignored_on: &'static str) -> Mock {
    let (mock, cache) = (versioned("vllm", "/version", version), Mutex::new(HashSet::new()));
    mock.answer(move |seen| {
        let mut body = seen.json();
        if seen.path == ignored_on {
            body["cache_salt"].take();
        }
        let cached = if cache.lock().insert(body.to_string()) { 0 } else { 688 };
        let usage = match &*seen.path {
            "/v1/embeddings" => return Script::error(400),
            "/v1/messages" => json!({"input_tokens": 700 - cached, "cache_read_input_tokens": cached}),
            "/v1/responses" => {
                json!({"input_tokens": 700, "input_tokens_details": {"cached_tokens": cached}})
            }
            _ => json!({"prompt_tokens": 700, "prompt_tokens_details": {"cached_tokens": cached}}),
        };
        Script::json(200, json!({"usage": usage}))
    });
    mock
}

#[tokio::test]
async fn check_proves_isolation_route_by_route() {
    for (replica, passes, expected) in [
        (
            caching("0.35.0", ""),
            true,
            &[
                "vllm 0.35.0",
                "chat: isolated",
                "responses: isolated",
                "messages: isolated",
                "embeddings: cannot tell: it answered 400",
            ][..],
        ),
        (
            caching("0.26.0", "/v1/messages"),
            false,
            &["ignores it for messages", "chat: isolated", "messages: NOT isolated: 688"],
        ),
        (caching("0.35.0", "/v1/completions"), false, &["completions: NOT isolated", "messages: isolated"]),
        (Mock::start(), true, &["chat: cannot tell", "(it needs --enable-prompt-tokens-details)"]),
        (Mock::serving("llamacpp", &[MODEL]), false, &["chat: NOT isolated: it takes no salt"]),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, pool("main", &[&replica]) + &tenant("a", "")).unwrap();
        let path = file.path().to_str().unwrap();
        let (passed, process) =
            Process::run(&["check", "--connect", "--prove-isolation", "--config", path]).await;
        let output = process.stdout();
        assert!(passed == passes && expected.iter().all(|text| output.contains(text)), "{output}");
    }
}

#[tokio::test]
async fn dynamo_gets_the_salt_in_a_header_that_no_client_can_choose() {
    let replica = Mock::serving("nvidia", &[MODEL]);
    let config = format!("server.allow_headers = ['x-tenant-id']\n{}{}", tenant("a", ""), tenant("b", ""));
    let gateway = Gateway::start(&[&replica], &config).await;
    let mut salts = Vec::new();
    for name in ["a", "a", "b"] {
        gateway
            .send(&Request::chat("Hi").set("cache_salt", "mine").header("x-tenant-id", "b").by(name))
            .await
            .ok();
        assert_eq!(replica.last().json().get("cache_salt"), None);
        salts.push(replica.last().header("x-tenant-id").unwrap().to_owned());
    }
    assert!(salts[0].len() == 32 && salts[0] == salts[1] && salts[0] != salts[2], "{salts:?}");
}

#[tokio::test]
async fn an_sglang_without_ready_is_judged_by_its_slow_health_path() {
    let replica = Mock::serving("sglang", &[MODEL]);
    let gateway = Gateway::start(&[&replica], "").await;
    assert_eq!(probes_of(&replica, "/ready"), 1);
    replica.page("/health", Script::error(503));
    gateway.await_available(&replica, false).await;
    replica.page("/health", Script::response(200, "", ""));
    gateway.await_available(&replica, true).await;
}

#[tokio::test]
async fn sglangs_further_queues_count_as_waiting() {
    let replica = Mock::serving("sglang", &[MODEL]);
    let page = "sglang:num_queue_reqs 1\nsglang:num_decode_prealloc_queue_reqs 2\nsglang:num_decode_transfer_queue_reqs 4\n";
    replica.page("/metrics", Script::response(200, "", page));
    let gateway = Gateway::start(&[&replica], "").await;
    eventually("its load", async || gateway.replica(&replica).await["reported"]["waiting"] == 7).await;
}

#[tokio::test]
async fn sglangs_failed_responses_are_told_apart_by_their_messages() {
    let failed = |message: &str| {
        let response = json!({"status": "failed", "error": {"code": "server_error", "message": message}});
        Script::stream().send(event(json!({"type": "response.failed", "response": response}))).end()
    };
    let request = Request::post("/v1/responses", json!({"model": MODEL, "input": "Hi", "stream": true}));
    let replicas = [(); 2].map(|()| Mock::serving("sglang", &[MODEL]));
    let gateway = Gateway::start(&replicas.each_ref(), "").await;

    let too_long = "The input (9000 tokens) is longer than the model's context length (8192 tokens).";
    first_gets(&replicas.each_ref(), failed(too_long));
    let response = gateway.send(&request).await;
    assert!(response.status == 400 && response.json()["error"]["message"] == too_long, "{response:?}");
    assert_eq!(replicas[0].deliveries() + replicas[1].deliveries(), 1);

    for replica in &replicas {
        replica.always(failed("The request queue is full."));
    }
    let response = gateway.send(&request).await;
    assert!(matches!(response.status, 429 | 503) && response.has("retry-after"), "{response:?}");
}

#[tokio::test]
async fn a_prefill_that_cannot_parse_its_one_token_as_a_tool_call_leaves_the_request_to_decode() {
    let [prefill, decode] = Mock::several();
    prefill.always(Script::error(400));
    let gateway =
        Gateway::start(&[&decode], &pool("main", &[&prefill]).replace(".replicas", ".prefill")).await;
    let request =
        Request::chat("Hi").set("tools", json!([{"type": "function"}])).set("tool_choice", "required");
    gateway.send(&request).await.ok();
    assert_eq!((prefill.deliveries(), decode.deliveries()), (1, 1));
}
