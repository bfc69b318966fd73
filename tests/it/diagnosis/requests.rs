//! The record of recent requests.

use super::*;

async fn ids(gateway: &Gateway, query: &str) -> Vec<String> {
    let list = gateway.api(&format!("/api/requests{query}")).await;
    list["requests"]
        .as_array()
        .unwrap()
        .iter()
        .map(|request| request["id"].as_str().unwrap().into())
        .collect()
}

#[tokio::test]
async fn a_request_is_found_by_its_id_with_its_verdict_and_its_alternatives_and_no_prompt() {
    let replicas = Mock::several::<2>();
    for replica in &replicas {
        replica.always(queued_in_the_engine(1500));
    }
    let gateway = Gateway::start(&[&replicas[0], &replicas[1]], "").await;
    let sent = Request::stream("my secret").key("sk-secret").header("x-request-id", "a/b c");
    let response = gateway.send(&sent).await.ok();

    let request = gateway.api("/api/requests/a%2Fb%20c").await;
    assert_blames(&request, "engine-queue");
    assert_eq!(part(&request, "engine-queue")["estimate"], false);
    assert_eq!(request["ttft_ms"], response.timing().millis("ttft"));
    assert_eq!(request["route"]["chosen"]["replica"], response.header("x-hopwise-replica"));
    let others = request["route"]["others"].as_array().unwrap();
    assert!(
        others.len() == 1
            && others[0]["replica"] != request["replica"]
            && others[0]["predicted_ms"].is_number()
    );
    assert!(!request.to_string().contains("secret"));
    assert_eq!(gateway.api(&format!("/api/requests/{}", request["trace"].as_str().unwrap())).await, request);
    assert_eq!(gateway.admin(&Request::get("/api/requests/other")).await.status, 404);
}

#[tokio::test]
async fn lists_are_ordered_and_filtered_and_a_bad_query_is_explained() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "classes.c = { ttft = '1m', objective = 0.5 }").await;
    let named = |id| Request::stream("Hi").header("x-request-id", id);
    replica.next(queued_in_the_engine(1500));
    gateway.send(&named("slow").header("x-hopwise-class", "c")).await.ok();
    gateway.send(&named("quick")).await.ok();
    replica.next(Script::error(500));
    assert_eq!(gateway.send(&named("failed").header("x-hopwise-class", "c")).await.status, 502);
    gateway.send(&Request::get("/v1/models")).await.ok();

    assert_eq!(ids(&gateway, "").await, ["failed", "quick", "slow"]);
    assert_eq!(ids(&gateway, "?view=slowest&limit=1").await, ["slow"]);
    assert_eq!(ids(&gateway, "?view=troubled").await, ["failed"]);
    assert_eq!(ids(&gateway, "?class=c&stream=true").await, ["failed", "slow"]);
    assert_blames(&gateway.api("/api/requests/failed").await, "retry");
    for (query, word) in [("tennant=a", "tenant"), ("view=fastest", "slowest"), ("limit=-1", "limit")] {
        let refused = gateway.admin(&Request::get(&format!("/api/requests?{query}"))).await;
        assert!(refused.status == 400 && refused.json()["error"]["message"].as_str().unwrap().contains(word));
    }

    let phases = gateway.api("/api/phases").await;
    let queue = phases["phases"].as_array().unwrap().iter().find(|phase| phase["name"] == "engine-queue");
    assert!(phases["requests"] == 2 && queue.unwrap()["p99_ms"].as_f64() > Some(1400.0), "{phases}");
    let overview = gateway.api("/api/overview").await;
    let class = &overview["classes"][0];
    assert_eq!([&class["on_time"], &class["budget_left"], &class["burn_rate"]], [0.5, 0.0, 1.0]);
    assert_eq!([&overview["tenants"][0]["requests"], &overview["tenants"][0]["failed"]], [3, 1]);
}

#[tokio::test]
async fn a_refusal_is_kept_too() {
    let replica = Mock::start();
    let gateway =
        Gateway::start(&[&replica], "tenants.t = { keys = ['sk-t'], requests_per_minute = 1 }").await;
    let request = Request::chat("Hi").key("sk-t").header("x-request-id", "twice");
    gateway.send(&request).await.ok();
    gateway.send(&request).await.error(429, "rate_limit_exceeded");
    assert_blames(&gateway.api("/api/requests/twice").await, "tenant-limit");
}

#[tokio::test]
async fn malformed_timing_and_trace_headers_fail_nothing() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for junk in ["t=", "t=1e999", "\"", "00-zz-0-01", "é;dur=-1,,;", &"9".repeat(2000)] {
        let said = format!("server-timing: {junk}\r\nx-hopwise-timestamps: {junk}\r\n");
        replica.next(Script::stream_with(&said).token("a").finish());
        let names = ["x-request-start", "traceparent", "x-hopwise-timestamps"];
        let request =
            names.into_iter().fold(Request::stream("Hi"), |request, name| request.header(name, junk));
        let response = gateway.send(&request).await.ok();
        response.timing().assert_sums_to_ttft();
        assert_eq!(response.timing().get("inbound"), None);
        assert_eq!(
            gateway.api(&format!("/api/requests/{}", response.header("x-request-id"))).await["code"],
            "ok"
        );
    }
}

#[tokio::test]
async fn the_queue_of_a_gateway_behind_this_one_is_in_the_waterfall() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let inner = Gateway::start(&[&replica], "pools.main.max_in_flight = 1\nserver.name = 'inner'").await;
    let outer = Gateway::ready(&format!("pools.main.replicas = ['{}']", inner.url())).await;
    replica.next(Script::stream().token("a").wait(&gate).finish());
    let mut ahead = inner.open(&Request::stream("First")).await;
    ahead.head().await;
    let mut behind = outer.open(&Request::stream("Second").header("x-request-id", "behind")).await;
    inner.await_queued(1).await;
    pause(1500).await;
    gate.open();
    behind.response().await.ok();
    let request = outer.api("/api/requests/behind").await;
    assert!(part(&request, "up-queue")["ms"].as_f64() >= Some(1500.0));
    assert_blames(&request, "gateway-queue");
}

#[tokio::test]
async fn the_list_filters_by_cause_and_its_pages_stand_still() {
    let replica = Mock::start();
    let gateway =
        Gateway::start(&[&replica], "tenants.t = { keys = ['sk-t'], requests_per_minute = 1 }").await;
    let request = Request::chat("Hi").key("sk-t").header("x-request-id", "same");
    for _ in 0..6 {
        gateway.send(&request).await;
    }
    let first = gateway.api("/api/requests?limit=4").await;
    assert_eq!(first["endings"], json!({"ok": 1, "rate_limit_exceeded": 5}));
    assert!(first["requests"][0]["trouble"][0].as_str().unwrap().contains("requests_per_minute = 1"));
    gateway.send(&request).await;
    let second = gateway.api(&format!("/api/requests?limit=4&offset=4&as_of={}", first["as_of"])).await;
    let answered = &second["requests"][1];
    assert_eq!(
        [&second["total"], &answered["code"], &answered["trouble"]],
        [&json!(6), &json!("ok"), &json!([])]
    );
    for (cause, total) in [("ok", 1), ("rate_limit_exceeded", 6), ("tenant-limit", 6), ("late", 0)] {
        assert_eq!(gateway.api(&format!("/api/requests?cause={cause}")).await["total"], total, "{cause}");
    }
    let linked = format!("/api/requests/same?tenant=t&time={}", answered["time"].as_str().unwrap());
    assert_eq!(gateway.api(&linked).await["code"], "ok");
}

#[tokio::test]
async fn a_request_names_the_target_that_it_missed() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    replica.next(Script::stream().token("a").pause(300).token("b").finish());
    let request = Request::stream("Hi").header("x-request-id", "late").header("x-hopwise-tpot-ms", "10");
    gateway.send(&request).await.ok();
    let trouble = gateway.api("/api/requests?cause=late").await["requests"][0]["trouble"].to_string();
    assert!(trouble.contains("against a tpot target of 10 ms"), "{trouble}");
}
