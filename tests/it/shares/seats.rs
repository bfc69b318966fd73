//! A tenant's limits apply before its upload, and until its answer has left.

use super::*;

#[tokio::test]
async fn an_upload_holds_its_seat_and_the_next_is_refused_before_it_is_sent() {
    let (_replica, gateway) = two_tenants("max_concurrent = 1", "").await;
    let request = padded(100_000).by("a");
    let mut upload = offer(&gateway, &request).await.unwrap();
    for _ in 0..140 {
        let refused = offer(&gateway, &request).await.err().unwrap();
        assert!(refused.error(429, "rate_limit_exceeded").contains("max_concurrent"));
    }
    assert_eq!(gateway.metric("body_bytes", &[]).await, request.body.len() as f64);
    upload.write(&request.body).await;
    upload.response().await.ok();
    gateway.assert_idle().await;
}

#[tokio::test]
async fn an_exhausted_rate_and_a_debt_are_refused_before_the_upload() {
    for (limits, name, header) in [
        ("requests_per_minute = 1", "requests_per_minute", "x-ratelimit-remaining-requests"),
        ("tokens_per_minute = 1, token_burst = 100", "tokens_per_minute", "x-ratelimit-remaining-tokens"),
    ] {
        let (replica, gateway) = two_tenants(limits, "cache = {}").await;
        replica.always(Script::completion("Hello", 500, 1));
        gateway.send(&Request::chat("Hi").by("a")).await.ok();
        let refused = offer(&gateway, &padded(100_000).by("a")).await.err().unwrap();
        assert!(refused.error(429, "rate_limit_exceeded").contains(name));
        assert!(refused.header(header) == "0" && refused.has("retry-after"));
    }
}

#[tokio::test]
async fn a_tenant_in_debt_still_gets_its_cache_hits() {
    let (replica, gateway) = two_tenants("tokens_per_minute = 1, token_burst = 100", "cache = {}").await;
    replica.always(Script::completion("Hello", 500, 1));
    let request = Request::chat("Hi").set("temperature", 0).by("a");
    gateway.send(&request).await.ok();
    assert!(gateway.send(&request).await.ok().cache_says("hit"));
    gateway.send(&request.set("seed", 1)).await.error(429, "rate_limit_exceeded");
}

#[tokio::test]
async fn an_unread_answer_holds_its_seat_whether_it_is_a_call_a_miss_or_a_hit() {
    for (config, seeds) in [("", [1, 2]), ("cache = {}", [1, 2]), ("cache = {}", [0, 0])] {
        let (replica, gateway) = two_tenants("max_concurrent = 2", config).await;
        replica.always(embedding(3_900_000));
        gateway.send(&embed(0).by("a")).await.ok();
        let mut unread = Vec::new();
        for seed in seeds {
            unread.push(leave_unread(&gateway, &embed(seed).by("a")).await.1);
        }
        let refused = gateway.send(&embed(0).by("a")).await;
        assert!(refused.error(429, "rate_limit_exceeded").contains("max_concurrent"));
        assert!(gateway.metric("tenant_memory_bytes", &[("tenant", "a")]).await > 3_900_000.0);
        assert!(unread[0].response().await.complete);
        gateway.send(&embed(0).by("a")).await.ok();
        drop(unread);
        gateway.await_metric("tenant_memory_bytes", &[], 0.0).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cacheable_call_whose_only_client_times_out_is_over_when_that_client_is_told() {
    let (replica, gateway) =
        two_tenants("max_concurrent = 1, tokens_per_minute = 1000000", "cache = {}").await;
    replica.always(Script::new().hang());
    let request = Request::chat("Hi").set("temperature", 0).header("x-hopwise-timeout-ms", 10).by("a");
    let mut client = gateway.connect().await;
    for _ in 0..30 {
        let status = client.send(&request).await.status;
        assert!(status == 503 || status == 504, "{status}");
        gateway.assert_idle().await;
    }
}
