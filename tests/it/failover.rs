//! A failure before the first token moves to another replica, unseen. Nothing else is repeated.

use crate::support::*;

async fn two_replicas(more: &str) -> ([Mock; 2], Gateway) {
    let replicas = Mock::several();
    let gateway = Gateway::start(&replicas.each_ref(), more).await;
    (replicas, gateway)
}

fn deliveries(replicas: &[Mock]) -> usize {
    replicas.iter().map(Mock::deliveries).sum()
}

fn assert_retried(response: &Response) {
    assert_eq!((&*response.content(), response.route()), ("Hello", "retry"));
    assert!(response.timing().get("retry").is_some());
    response.timing().assert_sums_to_ttft();
}

#[tokio::test]
async fn each_failure_before_the_first_token_moves_on_and_is_charged_once() {
    let error = json!({"error": {"message": "engine died", "code": 500}});
    for (streamed, failure) in [
        (true, Script::error(500)),
        (true, Script::response(502, "content-type: text/html\r\n", "<h1>Bad Gateway</h1>")),
        (false, Script::error(503)),
        (true, Script::error(529)),
        (true, Script::stream().send(event(error.clone())).send(DONE).end()),
        (false, Script::json(200, error)),
        (true, Script::new().close()),
        (true, Script::new().reset()),
        (true, Script::new().raw("SSH-2.0-nothing\r\n\r\n").close()),
        (true, Script::stream().end()),
        (true, Script::stream().send(": queued\n\n").send("data: {\"cho").close()),
        (false, Script::new().raw("HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{").close()),
    ] {
        let (replicas, gateway) = two_replicas(&tenant("a", "")).await;
        first_gets(&replicas.each_ref(), failure);
        let response = gateway.send(&Request::chat("Hi").set("stream", streamed).by("a")).await.ok();
        assert_retried(&response);
        assert!(!response.text().contains("queued"), "nothing of the failed attempt is seen");
        assert_eq!(replicas.each_ref().map(Mock::deliveries), [1, 1]);
        assert_eq!(gateway.charged("a").await, (10, 2));
        assert_eq!(gateway.metric("failed_attempts_total", &[]).await, 1.0);
        gateway.assert_idle().await;
    }
}

#[tokio::test]
async fn a_refused_connection_moves_on_even_for_a_stored_response() {
    let (replicas, gateway) = two_replicas("").await;
    let request = Request::post("/v1/responses", json!({"model": MODEL, "input": prose(1, 40_000)}));
    let warm = gateway.send(&request).await.ok().header("x-hopwise-replica").to_owned();
    replicas.iter().find(|replica| replica.name() == warm).unwrap().kill().await;
    assert_ne!(gateway.send(&request).await.ok().header("x-hopwise-replica"), warm);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_replica_that_gives_no_token_in_time_is_left_for_another() {
    let (replicas, gateway) = two_replicas("pools.main.first_token_timeout = '700ms'").await;
    first_gets(&replicas.each_ref(), Script::stream().hang());
    assert_retried(&gateway.send(&Request::stream("Hi")).await.ok());
    eventually("the first to be let go", async || replicas.iter().any(|replica| replica.abandoned() == 1))
        .await;
}

#[tokio::test]
async fn nothing_is_retried_after_the_first_token() {
    let (replicas, gateway) = two_replicas("").await;
    first_gets(&replicas.each_ref(), Script::stream().token("one").close());
    let response = gateway.send(&Request::stream("Hi")).await;
    assert_eq!((&*response.content(), &response.stream_error()["code"]), ("one", &json!("replica_failed")));
    assert_eq!(deliveries(&replicas), 1);
}

#[tokio::test]
async fn a_clients_mistake_is_not_retried_even_inside_a_200() {
    let (replicas, gateway) = two_replicas("").await;
    let error = json!({"error": {"message": "too long", "type": "invalid_request_error", "code": 400}});
    for script in
        [Script::json(400, error.clone()), Script::stream().send(event(error.clone())).send(DONE).end()]
    {
        first_gets(&replicas.each_ref(), script);
        let response = gateway.send(&Request::stream("Hi")).await;
        assert_eq!((response.status, response.json()), (400, error.clone()));
    }
    assert_eq!(deliveries(&replicas), 2);
}

#[tokio::test]
async fn a_background_response_is_never_delivered_twice() {
    let (replicas, gateway) = two_replicas("").await;
    let request = Request::post("/v1/responses", json!({"model": MODEL, "input": "Hi"}));
    first_gets(&replicas.each_ref(), Script::new().close());
    let response = gateway.send(&request.clone().set("background", true)).await;
    response.error(502, "replica_failed");
    assert_eq!((deliveries(&replicas), response.header("x-should-retry")), (1, "false"));
    // Nobody has seen the id of one that is only stored.
    first_gets(&replicas.each_ref(), Script::error(500));
    assert_retried(&gateway.send(&request).await.ok());
}

#[tokio::test]
async fn a_retry_may_queue_although_its_first_attempt_outlasted_max_wait() {
    let (replicas, gateway) = two_replicas("pools.main.max_in_flight = 1\npools.main.max_wait = '1s'").await;
    let gate = Gate::new();
    in_turn(&replicas.each_ref(), [Script::held(&gate), Script::new().pause(1100).then(Script::error(500))]);
    let _running = gateway.begin(&Request::stream("Hi")).await;
    let mut retried = gateway.enqueue(&Request::stream("Hi"), 1).await;
    gate.open();
    assert_retried(&retried.response().await.ok());
}

#[tokio::test]
async fn a_request_that_breaks_each_pooled_connection_is_delivered_three_times_at_most() {
    let replicas = Mock::several::<4>();
    let gateway = Gateway::start(&replicas.each_ref(), "").await;
    for seed in 0..12 {
        gateway.send(&Request::chat(&prose(seed, 100))).await.ok();
    }
    for replica in &replicas {
        replica.always(Script::new().close());
    }
    gateway.send(&Request::chat("Hi")).await.error(502, "replica_failed");
    assert_eq!(deliveries(&replicas), 12 + 3);
}

#[tokio::test]
async fn a_request_that_breaks_every_replica_is_not_shown_to_them_all() {
    let replicas = Mock::several::<6>();
    replicas.iter().for_each(|replica| _ = replica.always(Script::new().close()));
    let gateway = Gateway::start(&replicas.each_ref(), "").await;
    gateway.send(&Request::stream("Hi")).await.error(502, "replica_failed");
    assert!(
        (2..6).contains(&deliveries(&replicas)) && replicas.iter().all(|replica| replica.deliveries() <= 1)
    );
}

#[tokio::test]
async fn retries_have_a_budget() {
    let (replicas, gateway) = two_replicas("server.access_log = 'off'").await;
    replicas.iter().for_each(|replica| _ = replica.always(Script::error(500)));
    let (mut client, start) = (gateway.connect().await, std::time::Instant::now());
    for _ in 0..400 {
        client.send(&Request::chat("Hi")).await.error(502, "replica_failed");
    }
    // What was saved up, a fifth of the traffic, and 10 a second.
    let budget = 200.0 + 400.0 / 5.0 + 10.0 * start.elapsed().as_secs_f64();
    let retries = deliveries(&replicas) - 400;
    assert!(retries >= 10 && retries as f64 <= budget + 1.0, "{retries} retries against {budget}");
}

#[tokio::test]
async fn a_retry_stays_within_the_requests_timeout() {
    let (replicas, gateway) = two_replicas("").await;
    replicas.iter().for_each(|replica| _ = replica.always(Script::new().pause(400).then(Script::error(500))));
    let response = gateway.send(&Request::stream("Hi").header("x-hopwise-timeout-ms", 700)).await;
    response.error(504, "timeout");
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_replica_that_closes_idle_connections_fails_no_request() {
    let replica = Mock::start();
    replica.answer(|seen| seen.answer("Hello", 10, 2).pause(4).close());
    let gateway = Gateway::start(&[&replica], "").await;
    for round in 0..32 {
        pause(round % 8).await;
        gateway.send(&Request::chat(&"x".repeat([10, 200_000][round as usize / 8 % 2]))).await.ok();
    }
    assert_eq!((replica.deliveries(), gateway.charged("default").await), (32, (320, 64)));
    assert_eq!(gateway.replica(&replica).await["state"], "up");
}

#[tokio::test]
async fn a_reused_connection_that_swallows_a_request_is_retried_once_and_counted() {
    let replica = Mock::start();
    replica.answer(|seen| if seen.reused { Script::new().close() } else { seen.answer("Hello", 10, 2) });
    let gateway = Gateway::start(&[&replica], "").await;
    for _ in 0..6 {
        gateway.send(&Request::chat("Hi")).await.ok();
    }
    let swallowed = replica.requests().iter().filter(|seen| seen.reused).count();
    assert!((1..6).contains(&swallowed) && replica.deliveries() == 6 + swallowed);
    assert_eq!(gateway.metric("failed_attempts_total", &[]).await, swallowed as f64);
    assert_eq!(gateway.charged("default").await, (60, 12));
    // With a side effect, the doubt must not arise at all.
    gateway
        .send(&Request::post("/v1/responses", json!({"model": MODEL, "input": "Hi", "background": true})))
        .await
        .ok();
    assert_eq!(replica.deliveries(), 7 + swallowed);
}

#[tokio::test]
async fn an_answer_with_no_length_that_stops_short_is_tried_elsewhere() {
    let [one, other] = Mock::several();
    let gateway = Gateway::start(&[&one, &other], "").await;
    first_gets(&[&one, &other], Script::new().raw("HTTP/1.0 200 OK\r\n\r\n{\"choices\":[{\"mess").close());
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().route(), "retry");
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_full_replicas_retry_after_reaches_the_client() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    replica.next(Script::response(503, "retry-after: 7\r\n", "{}"));
    let response = gateway.send(&Request::chat("Hi")).await;
    response.error(503, "replica_failed");
    assert_eq!(response.header("retry-after"), "7");
}
