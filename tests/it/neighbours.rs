//! What one tenant sends does not spoil the scheduling of another's requests. `a` is the unusual tenant.

use crate::support::*;

fn tenants() -> String {
    tenant("a", "default_class = 'low'")
        + &tenant("b", "default_class = 'top'")
        + "classes.low.priority = 0\nclasses.top.priority = 1\n"
}

fn with_image(url: &str) -> Request {
    let content = json!([{"type": "image_url", "image_url": {"url": url}}]);
    Request::stream("").set("messages", json!([{"role": "user", "content": content}]))
}

#[tokio::test]
async fn max_in_flight_counts_every_sequence_and_leaves_room_for_others() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let held = Script::held(&gate);
    replica
        .answer(move |seen| if seen.json()["n"] == 64 { held.clone() } else { seen.answer("Hello", 10, 2) });
    let gateway = Gateway::start(&[&replica], &(tenants() + "pools.main.max_in_flight = 16")).await;
    let many = Request::stream("Hi").set("n", 64).by("a");
    let mut clients = vec![gateway.begin(&many).await];
    for place in 1..8 {
        clients.push(gateway.enqueue(&many, place).await);
    }
    gateway.send(&Request::stream("Hi").by("b")).await.ok();
    assert_eq!(replica.deliveries(), 2);
    gate.open();
    all_ok(&mut clients).await;
    gateway.assert_idle().await;
}

#[tokio::test]
async fn slow_images_get_no_text_refused() {
    let replica = Mock::start();
    replica.answer(|seen| {
        let fetch = if seen.text().contains("image_url") { 600 } else { 0 };
        Script::new().pause(fetch).then(seen.answer("Hello", 300, 2))
    });
    let gateway = Gateway::start(&[&replica], "").await;
    for number in 0..6 {
        gateway.send(&with_image(&format!("https://images.example/{number}"))).await.ok();
    }
    gateway.send(&Request::stream(&prose(1, 2000)).header("x-hopwise-ttft-ms", 500)).await.ok();
}

#[tokio::test]
async fn an_image_in_a_tools_result_is_not_counted_as_text() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("a", "tokens_per_minute = 20000")).await;
    let image =
        json!({"type": "input_image", "image_url": format!("data:image/png;base64,{}", "A".repeat(300_000))});
    let input = json!([{"type": "function_call_output", "call_id": "1", "output": [image]}]);
    gateway.send(&Request::post("/v1/responses", json!({"model": MODEL, "input": input})).by("a")).await.ok();
}

#[tokio::test]
async fn images_are_reserved_at_what_the_engine_has_counted_for_them() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.answer(|seen| seen.answer("Hello", 10_000, 2));
    let gateway = Gateway::start(&[&replica], &tenant("a", "tokens_per_minute = 1000000")).await;
    gateway.send(&with_image("https://images.example/1").by("a")).await.ok();
    replica.always(Script::held(&gate));
    let mut reserved = Vec::new();
    for request in [with_image("https://images.example/2"), Request::stream(&prose(1, 3000))] {
        let client = gateway.begin(&request.by("a")).await;
        reserved.push(gateway.metric("tenant_reserved_tokens", &[]).await);
        drop(client);
        gateway.await_idle().await;
    }
    assert!(reserved[0] >= 10_000.0 && reserved[1] < 1100.0, "{reserved:?}");
}

#[tokio::test]
async fn a_prompt_that_skips_the_cache_is_expected_to_find_nothing() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let request = Request::chat(&prose(1, 8000));
    gateway.send(&request).await.ok();
    for (field, value, route) in [
        ("prompt_logprobs", json!(0), "least-queue"),
        ("cache_prompt", json!(false), "least-queue"),
        ("echo", json!(true), "prefix"),
    ] {
        assert_eq!(gateway.send(&request.clone().set(field, value)).await.ok().route(), route, "{field}");
    }
}
