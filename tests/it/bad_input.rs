//! Bad requests get a quick error that names the cause, reach no replica, and leave the gateway serving.

use crate::support::*;

async fn assert_unharmed(gateway: &Gateway, replica: &Mock) {
    assert_eq!(replica.deliveries(), 0);
    gateway.await_idle().await;
    gateway.send(&Request::chat("Hi")).await.ok();
}

fn nested(depth: usize) -> String {
    format!(r#"{{"model":"m","messages":{}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1))
}

#[tokio::test]
async fn malformed_json_is_called_that() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let mut client = gateway.connect().await;
    for body in [
        &b""[..],
        b"hello",
        b"[]",
        b"null",
        br#"{"model":"m""#,
        br#"{"model":"m",}"#,
        br#"{"model":"m"} x"#,
        br#"{"model":"m","x":01}"#,
        br#"{"model":"m","x":"\q"}"#,
        b"{\"model\":\"m\",\"x\":\"\xff\"}",
        b"{\"model\":\"m\",\"x\":\"\n\"}",
    ] {
        let mut request = Request::chat_body("");
        request.body = body.into();
        let message = client.send(&request).await.error(400, "invalid_request");
        assert!(message.contains("JSON"), "{message}");
    }
    assert_unharmed(&gateway, &replica).await;
}

#[tokio::test]
async fn nesting_is_allowed_up_to_128() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for depth in [129, 200_000] {
        let message = gateway.send(&Request::chat_body(nested(depth))).await.error(400, "invalid_request");
        assert!(message.contains("128"), "{message}");
    }
    assert_unharmed(&gateway, &replica).await;
    gateway.send(&Request::chat_body(nested(128))).await.ok();
}

#[tokio::test]
async fn one_byte_over_the_limit_is_too_large_and_not_bad_json() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "server.max_body = '64KiB'").await;
    let sized = |length: usize| Request::chat(&"x".repeat(length - Request::chat("").body.len()));
    for request in [sized(65_537), sized(65_537).chunked(), sized(4 << 20), sized(4 << 20).chunked()] {
        let message = gateway.send(&request).await.error(413, "body_too_large");
        assert!(message.contains("64 KiB"), "{message}");
    }
    assert_unharmed(&gateway, &replica).await;
    gateway.send(&sized(65_536)).await.ok();
    gateway.send(&sized(65_536).chunked()).await.ok();
}

#[tokio::test]
async fn a_stated_length_over_32_mib_is_refused_before_its_upload() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let mut client = gateway.connect().await;
    let length = (32 << 20) + 1;
    client
        .write(format!("POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n"))
        .await;
    assert!(client.response().await.error(413, "body_too_large").contains("32 MiB"));
    assert_unharmed(&gateway, &replica).await;
}

#[tokio::test]
async fn memory_for_bodies_has_a_global_cap() {
    let replica = Mock::start();
    let config = "server = { max_body = '100KB', max_body_memory = '200KB', body_timeout = '1m' }";
    let gateway = Gateway::start(&[&replica], config).await;
    let request = Request::chat(&prose(1, 90_000));
    let mut holders = [gateway.connect().await, gateway.connect().await];
    for holder in &mut holders {
        holder.write(&request.bytes()[..89_000]).await;
    }
    eventually("both uploads to be held", async || gateway.metric("body_bytes", &[]).await > 170_000.0).await;
    for request in [request.clone(), request.clone().chunked()] {
        assert!(gateway.send(&request).await.error(503, "queue_full").contains("max_body_memory"));
    }
    drop(holders);
    assert_unharmed(&gateway, &replica).await;
    gateway.send(&request).await.ok();
}

#[tokio::test]
async fn a_dripping_client_is_told_which_timer_ran_out() {
    let replica = Mock::start();
    let request = Request::chat(&prose(1, 4000)).header("x-padding", prose(2, 4000));
    let gateway = Gateway::start(&[&replica], "").await;
    for (timer, at_once) in [("header_timeout", 10), ("body_timeout", request.head().len())] {
        gateway.reload(&format!("{}server.{timer} = '300ms'", pool("main", &[&replica]))).unwrap();
        let (mut client, bytes) = (gateway.connect().await, request.bytes());
        client.write(&bytes[..at_once]).await;
        client.drip(&bytes[at_once..], 20).await;
        let message = client.response().await.error(408, "timeout");
        assert!(message.contains(timer), "{message}");
        client.closed().await;
    }
    gateway.reload(&pool("main", &[&replica])).unwrap();
    assert_unharmed(&gateway, &replica).await;
}

#[tokio::test]
async fn an_unknown_model_is_named_with_the_likely_spelling() {
    let replica = Mock::serving("vllm", &[MODEL, "llama-3-8b"]);
    let gateway = Gateway::start(&[&replica], "").await;
    let message =
        gateway.send(&Request::chat("Hi").set("model", "llama3-8b")).await.error(404, "model_not_found");
    assert!(message.contains("llama3-8b") && message.contains("llama-3-8b"), "{message}");
    for model in [json!(7), json!(null), json!("x".repeat(100_000))] {
        let response = gateway.send(&Request::chat("Hi").set("model", model)).await;
        assert!(response.error(400, "invalid_request").contains("model") && response.body.len() < 1000);
    }
    assert_unharmed(&gateway, &replica).await;
}

#[tokio::test]
async fn a_bad_value_of_our_own_headers_is_named() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for name in [
        "x-hopwise-ttft-ms",
        "x-hopwise-tpot-ms",
        "x-hopwise-timeout-ms",
        "x-hopwise-class",
        "x-hopwise-cache",
    ] {
        for value in ["soon", "-1", "NaN", "inf", "", "2s", "é"] {
            let message =
                gateway.send(&Request::chat("Hi").header(name, value)).await.error(400, "invalid_request");
            assert!(message.contains(name), "{message}");
        }
    }
    assert_unharmed(&gateway, &replica).await;
    // A huge target is no target, and nonsense in others' headers is ignored.
    let request =
        Request::chat("Hi").header("x-hopwise-timeout-ms", "1e300").header("x-hopwise-ttft-ms", u64::MAX);
    let request = request.header("traceparent", "é").header("x-request-start", "t=1e999");
    gateway.send(&request.header("cache-control", "max-age=99999999999999999999999")).await.ok();
}

#[tokio::test]
async fn what_is_not_http_gets_a_400_and_a_closed_connection() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let post = "POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\n";
    for bytes in [
        "\x16\x03\x01\x02\x00\x01".into(),
        "hello there\r\n\r\n".into(),
        format!("{post}no colon\r\n\r\n"),
        format!("{post}content-length: many\r\n\r\n"),
        format!("{post}content-length: 2\r\ncontent-length: 3\r\n\r\n{{}} "),
        format!("{post}transfer-encoding: chunked\r\n\r\nzz\r\n"),
        format!("{post}x-long: {}", "x".repeat(200_000)),
    ] {
        let mut client = gateway.connect().await;
        client.write(&bytes).await;
        client.response().await.error(400, "invalid_request");
        assert_eq!(client.closed().await, b"", "{bytes:.80}");
    }
    assert_unharmed(&gateway, &replica).await;
}

#[tokio::test]
async fn the_body_of_a_refused_request_is_never_taken_for_a_request() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let inner = String::from_utf8(Request::chat("Hi").bytes()).unwrap();
    let mut client =
        gateway.open(&Request::post("/v1/nothing", inner).header("connection", "keep-alive")).await;
    client.response().await.error(404, "not_found");
    client.write(Request::get("/v1/models").bytes()).await;
    assert!(client.try_response().await.is_none_or(|next| next.json()["object"] == "list"));
    assert_unharmed(&gateway, &replica).await;
}
