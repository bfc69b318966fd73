//! A replica gets the bytes that the client sent, apart from documented edits, and the other way round.

use crate::support::*;

const ODD: &str = r#"{ "model":"m", "cache_salt":"a", "x_new":{"k":[1]}, "top_p":1.00, "seed":12345678901234567890123,
  "messages":[{"role":"user","content":"caf\u00e9 \/ é","x_inner":true}] }"#;

#[tokio::test]
async fn unknown_fields_and_spelling_reach_the_replica_unchanged() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    assert_eq!(gateway.send(&Request::chat_body(ODD)).await.ok().content(), "Hello");
    assert_eq!(replica.last().text(), ODD);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn key_order_is_kept_on_the_path_that_edits_the_body() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("a", "tokens_per_minute = 100000")).await;
    let sent = r#"{"stream":true,"response_format":{"properties":{"z":{}, "a":{}, "m":{}}},"model":"m","messages":[]"#;
    gateway.send(&Request::chat_body(format!("{sent}}}")).by("a")).await.ok();
    let seen = replica.last();
    assert!(seen.text().starts_with(sent), "{}", seen.text());
    let mut added: Vec<_> = seen.json().as_object().unwrap().keys().skip(4).cloned().collect();
    added.sort();
    assert_eq!(added, ["cache_salt", "stream_options"]);
}

#[tokio::test]
async fn the_replica_judges_what_is_valid() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for (field, value) in [
        ("reasoning_effort", json!("xhigh")),
        ("tools", json!([{"type": "function", "function": {"name": "only_a_name"}}])),
        ("messages", json!([{"role": "developer", "content": "x"}, {"role": "assistant", "content": null}])),
        ("messages", json!(7)),
        ("max_tokens", json!(-1)),
        ("max_tokens", json!(1e300)),
        ("n", json!(u64::MAX)),
        ("temperature", json!("hot")),
    ] {
        let request = Request::chat("Hi").set(field, value);
        gateway.send(&request).await.ok();
        assert_eq!(replica.last().text(), String::from_utf8_lossy(&request.body));
    }
}

/// Pingora's own proxy forgets a body that it has read past 64 KiB.
const LENGTHS: [usize; 4] = [65_535, 65_536, 65_537, 2 << 20];

#[tokio::test]
async fn long_bodies_arrive_whole_also_after_a_failover() {
    let [one, other] = Mock::several();
    let gateway = Gateway::start(&[&one, &other], "").await;
    let overhead = Request::chat("").body.len();
    for length in LENGTHS {
        let request = Request::chat(&"x".repeat(length - overhead));
        for request in [request.clone(), request.chunked()] {
            first_gets(&[&one, &other], Script::error(503));
            gateway.send(&request).await.ok();
            assert!(one.last().body == request.body && other.last().body == request.body, "{length} bytes");
        }
    }
    gateway.assert_idle().await;
}

#[tokio::test]
async fn long_bodies_arrive_whole_when_their_warm_replica_refuses_connections() {
    let overhead = Request::chat("").body.len();
    for length in LENGTHS {
        let request = Request::chat(&"x".repeat(length - overhead));
        for request in [request.clone(), request.chunked()] {
            let mut replicas = Mock::several::<2>();
            let gateway = Gateway::start(&replicas.each_ref(), "").await;
            gateway.send(&request).await.ok();
            replicas.sort_by_key(Mock::deliveries);
            replicas[1].kill().await;
            gateway.send(&request).await.ok();
            assert!(replicas.iter().all(|replica| replica.last().body == request.body), "{length} bytes");
        }
    }
}

#[tokio::test]
async fn end_to_end_headers_pass_both_ways_and_hop_by_hop_ones_do_not() {
    let replica = Mock::start();
    replica.always(Script::response(200, "x-engine: 1\r\nkeep-alive: timeout=5\r\n", "{}"));
    let gateway = Gateway::start(&[&replica], "").await;
    let request = Request::chat("Hi").header("x-app", "1").header("connection", "x-hop").header("x-hop", "1");
    let response = gateway.send(&request.header("accept-encoding", "gzip")).await.ok();
    assert_eq!((response.header("x-engine"), response.has("keep-alive")), ("1", false));
    let seen = replica.last();
    assert_eq!(seen.header("x-app"), Some("1"));
    assert_eq!(seen.header("host"), Some(&*replica.name()));
    assert_eq!(seen.header("x-hop"), None);
    assert_ne!(seen.header("accept-encoding"), Some("gzip"), "a compressed answer could not be watched");
}

#[tokio::test]
async fn only_listed_paths_reach_a_replica() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let body = json!({"model": MODEL, "prompt": "Hi", "input": "Hi"});
    for path in [
        "/v1/load_lora_adapter",
        "/invocations",
        "/reset_prefix_cache",
        "/v1/chat/completions/control",
        "/v1/chat/completions/../../load_lora_adapter",
        "/v1/messages/batches",
        "/v1/responses/..%2f..%2fsleep/cancel",
        "/v1/models/../../server_info",
        "/metrics",
    ] {
        for request in [Request::post(path, &body), Request::get(path)] {
            assert_eq!(gateway.send(&request).await.status, 404, "{path}");
        }
    }
    assert_eq!(replica.deliveries(), 0);
    assert!(
        replica
            .probes()
            .iter()
            .all(|seen| ["/v1/models", "/health", "/metrics", "/version"].contains(&&*seen.path))
    );
    for path in ["/v1/completions", "/v1/embeddings"] {
        gateway.send(&Request::post(path, &body)).await.ok();
        assert_eq!(replica.last().path, path);
    }
}

#[tokio::test]
async fn a_replica_url_may_end_in_v1_and_its_credentials_stay_out_of_its_name() {
    let replica = Mock::start();
    let gateway =
        Gateway::ready(&format!("pools.main.replicas = ['http://u:p@{}/v1/']", replica.name())).await;
    let response = gateway.send(&Request::chat("Hi")).await.ok();
    assert_eq!(response.header("x-hopwise-replica"), replica.name());
    assert_eq!(replica.last().path, "/v1/chat/completions");
    assert_eq!(replica.last().header("authorization"), Some("Basic dTpw"));
}

#[tokio::test]
async fn pipelined_requests_are_answered_in_order_on_one_connection() {
    let replica = Mock::start();
    replica.answer(|seen| seen.answer(seen.json()["messages"][0]["content"].as_str().unwrap(), 1, 1));
    let gateway = Gateway::start(&[&replica], "").await;
    let mut client = gateway.connect().await;
    let long = prose(1, 300_000);
    let requests =
        [Request::stream("a"), Request::chat(&long), Request::stream("c").chunked(), Request::chat("d")];
    client.write(requests.map(|request| request.bytes()).concat()).await;
    for expected in ["a", &long, "c", "d"] {
        assert_eq!(client.response().await.ok().content(), expected);
    }
}

#[tokio::test]
async fn an_answer_too_long_to_hold_arrives_whole_and_is_charged() {
    let replica = Mock::start();
    let text = "x".repeat(5 << 20);
    let body = format!(r#"{{"data":["{text}"],"usage":{{"prompt_tokens":77,"total_tokens":77}}}}"#);
    replica.always(Script::response(200, "content-type: application/json\r\n", &body));
    let gateway = Gateway::start(&[&replica], "").await;
    let response =
        gateway.send(&Request::post("/v1/embeddings", json!({"model": MODEL, "input": "x"}))).await;
    assert!(response.complete && response.body == body.as_bytes());
    assert_eq!(gateway.charged("default").await, (77, 0));
}

#[tokio::test]
async fn a_client_that_expects_100_continue_is_invited() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let (mut client, request) =
        (gateway.connect().await, Request::chat("Hi").header("expect", "100-continue"));
    client.write(request.head()).await;
    assert_eq!(client.response().await.status, 100);
    client.write(&request.body).await;
    client.response().await.ok();
}
