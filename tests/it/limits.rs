//! A tenant's limits on requests, tokens and concurrency, and the account of what it used.
//!
//! A rate of 1 a minute with a larger burst is a bucket that does not refill while a test runs.

use futures_util::future::join_all;

use crate::support::*;

async fn limited(limits: &str) -> (Mock, Gateway) {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &(tenant("a", limits) + &tenant("b", limits))).await;
    (replica, gateway)
}

fn chat() -> Request {
    Request::chat("Hi").by("a")
}

fn stream() -> Request {
    Request::stream("Hi").by("a")
}

fn number(response: &Response, header: &str) -> u64 {
    response.header(header).parse().unwrap()
}

#[track_caller]
fn assert_limited(response: &Response, limit: &str) {
    let message = response.error(429, "rate_limit_exceeded");
    assert!(message.contains(limit), "{message}");
    let (seconds, millis) = (number(response, "retry-after"), number(response, "retry-after-ms"));
    assert!(
        millis > 0 && seconds == millis.div_ceil(1000) && !response.has("x-should-retry"),
        "{response:?}"
    );
}

/// Sends all at once, and returns the clients that were admitted, with their streams still open.
async fn admitted(gateway: &Gateway, requests: impl Iterator<Item = Request>) -> Vec<Connection> {
    let tried = join_all(requests.map(|request| async move {
        let mut client = gateway.open(&request).await;
        if client.head().await.status == 200 {
            return Some(client);
        }
        assert_limited(&client.response().await, "tokens_per_minute");
        None
    }));
    tried.await.into_iter().flatten().collect()
}

#[tokio::test]
async fn a_minutes_worth_of_requests_may_come_at_once() {
    let (_replica, gateway) = limited("requests_per_minute = 3").await;
    for left in [2, 1, 0] {
        let response = gateway.send(&chat()).await.ok();
        assert_eq!(number(&response, "x-ratelimit-limit-requests"), 3);
        assert_eq!(number(&response, "x-ratelimit-remaining-requests"), left);
        assert!(response.header("x-ratelimit-reset-requests").ends_with('s'));
    }
    let refused = gateway.send(&chat()).await;
    assert_limited(&refused, "requests_per_minute");
    assert_eq!(number(&refused, "x-ratelimit-remaining-requests"), 0);
    assert!(number(&refused, "retry-after") <= 20);
    gateway.send(&chat().by("b")).await.ok();
}

#[tokio::test]
async fn waiting_as_long_as_told_is_enough() {
    for limits in
        ["requests_per_minute = 300, request_burst = 1", "tokens_per_minute = 6000, token_burst = 30"]
    {
        let (_replica, gateway) = limited(limits).await;
        let request = chat().set("max_tokens", 15);
        let mut response = gateway.send(&request).await;
        while response.status == 200 {
            response = gateway.send(&request).await;
        }
        pause(number(&response, "retry-after-ms")).await;
        gateway.send(&request).await.ok();
    }
}

#[tokio::test]
async fn the_concurrency_limit_covers_the_whole_stream_and_ends_with_it() {
    let ((replica, gateway), gate) = (limited("max_concurrent = 1").await, Gate::new());
    replica.next(
        Script::stream()
            .token("one")
            .wait(&gate)
            .token("two")
            .wait(&gate)
            .send(finish())
            .wait(&gate)
            .send(DONE)
            .end(),
    );
    let mut running = gateway.open(&stream()).await;
    for seen in ["one", "two", "stop"] {
        running.until(seen).await;
        assert_limited(&gateway.send(&chat()).await, "max_concurrent");
        gate.release(1);
    }
    running.until("[DONE]").await;
    gateway.send(&chat()).await.ok();
    assert_eq!(replica.peak(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_client_that_has_seen_the_end_finds_its_slot_free() {
    let replica = Mock::start();
    let config = format!(
        "cache = {{}}\npools.main.max_in_flight = 1\npools.main.max_queue = 0\n{}",
        tenant("a", "max_concurrent = 1")
    );
    let gateway = Gateway::start(&[&replica], &config).await;
    for round in 0..100 {
        let request = chat().set("stream", round % 2 == 0);
        gateway.send(&if round % 4 < 2 { request } else { request.set("seed", round) }).await.ok();
    }
}

#[tokio::test]
async fn simultaneous_requests_cannot_beat_the_token_limit() {
    for (request, most) in [
        (stream().set("max_tokens", 60), 1),
        (stream().set("max_completion_tokens", 60), 1),
        (stream().set("max_tokens", 15).set("n", 4), 1),
        (
            Request::post(
                "/v1/completions",
                json!({"model": MODEL, "prompt": ["a", "b"], "stream": true, "max_tokens": 30}),
            )
            .by("a"),
            1,
        ),
        (stream(), 4),
    ] {
        let (replica, gateway) = limited("tokens_per_minute = 1, token_burst = 100").await;
        replica.always(Script::held(&Gate::new()));
        let clients = admitted(&gateway, std::iter::repeat_n(request, 10)).await;
        assert!((1..=most).contains(&clients.len()), "{} were admitted", clients.len());
        drop(clients);
        gateway.await_idle().await;
    }
}

#[tokio::test]
async fn two_hundred_streams_overshoot_a_token_limit_by_under_two_percent() {
    let ((replica, gateway), gate) =
        (limited("tokens_per_minute = 1, token_burst = 20000").await, Gate::new());
    let held = gate.clone();
    // Text that is dense in tokens, and answers that use all that they may.
    replica.answer(move |seen| Script::stream().token("one").wait(&held).then(seen.ending(108, 100)));
    let requests = (0..200).map(|seed| Request::stream(&prose(seed, 300)).set("max_tokens", 100).by("a"));
    let mut clients = admitted(&gateway, requests).await;
    gate.open();
    all_ok(&mut clients).await;
    let (prompt, output) = gateway.charged("a").await;
    assert_eq!(prompt + output, 208 * clients.len() as u64);
    assert!((16_000..20_400).contains(&(prompt + output)), "{prompt} + {output} tokens");
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_reservation_is_settled_against_real_usage_with_refund_or_debt() {
    let (replica, gateway) = limited("tokens_per_minute = 1, token_burst = 1000").await;
    let request = chat().set("max_tokens", 900);
    let first = number(&gateway.send(&request).await.ok(), "x-ratelimit-remaining-tokens");
    let second = number(&gateway.send(&request).await.ok(), "x-ratelimit-remaining-tokens");
    assert!(first <= 100 && (11..=13).contains(&(first - second)), "{first}, then {second}");
    replica.next(Script::completion("long", 10, 5000));
    gateway.send(&chat()).await.ok();
    let in_debt = gateway.send(&chat().set("max_tokens", 1)).await;
    assert_limited(&in_debt, "tokens_per_minute");
    assert!(number(&in_debt, "retry-after") > 4000 * 60, "the whole debt is to be paid off");
}

#[tokio::test]
async fn a_stream_that_reports_nothing_or_is_cut_short_is_charged_by_estimate() {
    let (replica, gateway) = limited("tokens_per_minute = 100000").await;
    let tokens = (0..20).fold(Script::stream(), |script, _| script.token("word"));
    replica.next(tokens.clone().finish()).next(tokens.send(finish()).hang());
    gateway.send(&Request::stream(&prose(1, 4000)).by("a")).await.ok();
    gateway.open(&Request::stream(&prose(2, 4000)).by("b")).await.until("stop").await;
    gateway.await_idle().await;
    for name in ["a", "b"] {
        let (prompt, output) = gateway.charged(name).await;
        assert!(
            (700..1400).contains(&prompt) && (20..=25).contains(&output),
            "{name}: {prompt} and {output}"
        );
    }
}

#[tokio::test]
async fn a_request_refused_by_one_limit_spends_nothing_of_another() {
    let limits = "max_concurrent = 1, requests_per_minute = 1, request_burst = 3, tokens_per_minute = 1, token_burst = 1000";
    let ((replica, gateway), gate) = (limited(limits).await, Gate::new());
    replica.next(Script::stream().token("one").wait(&gate).send(finish() + &usage(400, 100) + DONE).end());
    let mut running = gateway.begin(&stream().set("max_tokens", 100)).await;
    for _ in 0..5 {
        assert_limited(&gateway.send(&chat().set("max_tokens", 100)).await, "max_concurrent");
    }
    gate.open();
    running.response().await.ok();
    for _ in 0..5 {
        assert_limited(&gateway.send(&chat().set("max_tokens", 600)).await, "tokens_per_minute");
    }
    gateway.send(&chat().set("max_tokens", 450)).await.ok();
    gateway.send(&chat().set("max_tokens", 450)).await.ok();
    for _ in 0..5 {
        let refused = gateway.send(&chat().set("max_tokens", 100)).await;
        assert_limited(&refused, "requests_per_minute");
        assert!((476..=477).contains(&number(&refused, "x-ratelimit-remaining-tokens")), "{refused:?}");
    }
}

#[tokio::test]
async fn a_request_that_could_never_fit_says_so() {
    let (replica, gateway) = limited("tokens_per_minute = 1000").await;
    let refused = gateway.send(&Request::chat(&prose(1, 20_000)).by("a")).await;
    assert!(refused.error(429, "rate_limit_exceeded").contains("never"));
    assert_eq!((refused.header("x-should-retry"), replica.deliveries()), ("false", 0));
    gateway.send(&chat().set("max_tokens", 1001)).await.ok();
    gateway.send(&chat().set("max_tokens", 300).set("n", 4)).await.ok();
}

#[tokio::test]
async fn a_stream_that_outgrows_its_reservation_keeps_later_requests_out_before_it_ends() {
    let ((replica, gateway), gate) = (limited("tokens_per_minute = 1, token_burst = 800").await, Gate::new());
    let long = Script::stream().token("one").wait(&gate).send(token("word").repeat(900));
    replica.next(long.pause(150).token("last").hang());
    let mut client = gateway.begin(&stream().set("max_tokens", 128_000)).await;
    gateway.send(&chat().set("max_tokens", 128_000)).await.ok();
    gate.open();
    client.until("last").await;
    assert_limited(&gateway.send(&chat().set("max_tokens", 1)).await, "tokens_per_minute");
}

#[tokio::test]
async fn usage_and_cost_are_kept_by_tenant_and_model() {
    let replica = Mock::serving("vllm", &[MODEL, "free"]);
    let usage = json!({"prompt_tokens": 1000, "completion_tokens": 200, "prompt_tokens_details": {"cached_tokens": 600}});
    replica.always(Script::json(200, json!({"choices": [{"finish_reason": "stop"}], "usage": usage})));
    let prices = "models.m.price = { prompt = 1000.0, cached = 500.0, output = 2000.0 }\n";
    let gateway =
        Gateway::start(&[&replica], &(prices.to_owned() + &tenant("a", "") + &tenant("b", ""))).await;
    for request in [chat(), chat(), chat().set("model", "free"), chat().by("b")] {
        gateway.send(&request).await.ok();
    }
    let (metrics, labels) = (gateway.metrics().await, [("tenant", "a"), ("model", MODEL)]);
    let tokens = ["prompt", "cached", "output"]
        .map(|kind| metrics.sum("tenant_tokens_total", &[labels[0], labels[1], ("kind", kind)]));
    assert_eq!((metrics.sum("tenant_requests_total", &labels), tokens), (2.0, [2000.0, 1200.0, 400.0]));
    assert!((metrics.sum("tenant_cost_total", &labels) - 2.0 * (0.4 + 0.3 + 0.4)).abs() < 1e-9);
    let tenants = gateway.api("/api/tenants").await["tenants"].take();
    let free = json!({"requests": 1, "prompt_tokens": 1000, "cached_tokens": 600, "output_tokens": 200, "cost": 0.0});
    assert_eq!((&tenants[0]["usage"]["free"], &tenants[1]["usage"][MODEL]["requests"]), (&free, &json!(1)));
}

#[tokio::test]
async fn made_up_model_names_crowd_no_real_one_out_of_the_account() {
    let replica = Mock::start();
    replica.page("/v1/models", Script::error(404)).always(Script::error(404));
    let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
    for number in 0..80 {
        gateway.send(&chat().set("model", format!("junk-{number}"))).await.error(404, "mock");
    }
    replica.always(Script::completion("Hello", 10, 2));
    gateway.send(&chat()).await.ok();
    let metrics = gateway.metrics().await;
    assert!(!metrics.0.contains("junk"));
    assert_eq!(metrics.sum("tenant_tokens_total", &[("model", MODEL)]), 12.0);
}

#[tokio::test]
async fn a_background_response_is_not_free() {
    let (replica, gateway) = limited("tokens_per_minute = 1, token_burst = 1000").await;
    replica.always(Script::json(
        200,
        json!({"id": "resp_1", "object": "response", "status": "queued", "usage": null}),
    ));
    let body = json!({"model": MODEL, "input": "Hi", "background": true, "max_output_tokens": 400});
    for _ in 0..5 {
        gateway.send(&Request::post("/v1/responses", &body).by("a")).await;
    }
    assert!(replica.deliveries() <= 2, "the engine is to make {} tokens", replica.deliveries() * 400);
}
