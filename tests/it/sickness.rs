//! However a replica fails, it loses its traffic, its requests go elsewhere, and it comes back when it is well.

use crate::support::*;

fn role() -> String {
    event(json!({"id": "c", "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}))
}

fn error_event() -> String {
    event(json!({"error": {"message": "engine died", "code": 500}}))
}

fn abort() -> String {
    event(json!({"id": "c", "choices": [{"index": 0, "delta": {}, "finish_reason": "abort"}]}))
}

/// One of `N` replicas follows `script`. The others keep their streams open, so that it looks idle.
async fn one_sick<const N: usize>(script: Script) -> ([Mock; N], Gateway) {
    let replicas = Mock::several::<N>();
    for replica in &replicas {
        replica.always(Script::held(&Gate::new()));
    }
    replicas[0].always(script);
    let gateway = Gateway::start(&replicas.each_ref(), "").await;
    (replicas, gateway)
}

/// Begins a stream for each seed. Returns them, and how many had no text from a sound replica.
async fn begin_streams(
    gateway: &Gateway,
    sick: &Mock,
    seeds: std::ops::Range<u64>,
) -> (Vec<Connection>, usize) {
    let (mut clients, mut spoiled) = (Vec::new(), 0);
    for seed in seeds {
        let mut client = gateway.open(&Request::stream(&prose(seed, 100))).await;
        let head = client.head().await;
        if head.status != 200 || head.header("x-hopwise-replica") == sick.name() {
            spoiled += 1;
            client.response().await;
        }
        clients.push(client);
    }
    (clients, spoiled)
}

#[tokio::test]
async fn a_failure_before_output_costs_no_request_and_the_replica_its_share() {
    for (case, script) in [
        Script::error(404),
        Script::error(403),
        Script::error(405),
        Script::error(500),
        Script::response(301, "location: /elsewhere\r\n", ""),
        Script::response(200, "content-type: text/html\r\n", "<h1>Welcome to nginx</h1>"),
        Script::json(200, json!({})),
        Script::response(200, "", ""),
        Script::stream().send(DONE).end(),
        Script::stream().send(role()).send(error_event()).send(DONE).end(),
        Script::stream().send(role()).send(abort()).send(DONE).end(),
        Script::stream().send(role()).close(),
        Script::new().close(),
    ]
    .into_iter()
    .enumerate()
    {
        let ([sick, _sound @ ..], gateway) = one_sick::<4>(script).await;
        let (_first, spoiled) = begin_streams(&gateway, &sick, 0..20).await;
        let early = sick.deliveries();
        let (_later, spoiled_later) = begin_streams(&gateway, &sick, 20..60).await;
        assert_eq!(spoiled + spoiled_later, 0, "case {case}");
        assert!((1..=5).contains(&early) && sick.deliveries() - early < 10, "case {case}: {early}");
    }
}

#[tokio::test]
async fn a_replica_whose_failures_reach_clients_loses_its_share_too() {
    for (case, script) in [
        Script::error(400),
        Script::error(422),
        Script::stream().token("one").send(error_event()).send(DONE).end(),
        Script::stream().token("one").send(abort()).send(DONE).end(),
        Script::stream().token("one").close(),
    ]
    .into_iter()
    .enumerate()
    {
        let ([sick, _sound @ ..], gateway) = one_sick::<4>(script).await;
        let (_first, spoiled) = begin_streams(&gateway, &sick, 0..20).await;
        let early = sick.deliveries();
        let _later = begin_streams(&gateway, &sick, 20..60).await;
        assert!(
            spoiled <= 5 && sick.deliveries() - early < 10,
            "case {case}: {spoiled} {}",
            sick.deliveries()
        );
    }
}

#[tokio::test]
async fn an_unstreamed_answer_that_was_aborted_fails_over() {
    let replicas = Mock::several::<2>();
    let gateway = Gateway::start(&replicas.each_ref(), "").await;
    let choice =
        json!({"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "abort"});
    first_gets(&replicas.each_ref(), Script::json(200, json!({"choices": [choice]})));
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().content(), "Hello");
}

#[tokio::test]
async fn an_ejected_replica_comes_back_by_itself() {
    let ([sick, _sound], gateway) = one_sick::<2>(Script::error(404)).await;
    let (mut clients, mut seed) = (Vec::new(), 0);
    while gateway.replica(&sick).await["state"] != "ejected" {
        assert!(seed < 200, "it is never ejected");
        clients.push(begin_streams(&gateway, &sick, seed..seed + 1).await);
        seed += 1;
    }
    sick.answer(|seen| seen.answer("Hello", 10, 2));
    let mut answers = 0;
    eventually("it to answer again", async || {
        pause(20).await;
        seed += 1;
        let (client, by_sick) = begin_streams(&gateway, &sick, seed..seed + 1).await;
        clients.push((client, by_sick));
        answers += by_sick;
        answers == 10
    })
    .await;
    assert_eq!(gateway.replica(&sick).await["state"], "up");
}

#[tokio::test]
async fn a_replica_that_has_lost_one_adapter_keeps_its_other_work() {
    let [sick, sound] = [(); 2].map(|()| Mock::serving("vllm", &[MODEL, "lora"]));
    sick.answer(|seen| {
        if seen.json()["model"] == "lora" { Script::error(404) } else { seen.answer("Hello", 10, 2) }
    });
    sound.always(Script::held(&Gate::new()));
    let gateway = Gateway::start(&[&sick, &sound], "").await;
    let mut clients = Vec::new();
    for seed in 0..40 {
        let mut client = gateway.begin(&Request::stream(&prose(seed, 100)).set("model", "lora")).await;
        assert_eq!(client.head().await.header("x-hopwise-replica"), sound.name());
        clients.push(client);
    }
    assert!(sick.deliveries() < 10, "{}", sick.deliveries());
    assert_eq!(gateway.replica(&sick).await["state"], "up");
    assert_eq!(gateway.send(&Request::stream("Hi")).await.ok().header("x-hopwise-replica"), sick.name());
}

#[tokio::test]
async fn a_replica_that_passes_its_probes_and_answers_nothing_soon_gets_no_calls() {
    let [silent, sound] = Mock::several();
    silent.always(Script::new().hang());
    let gateway = Gateway::start(&[&silent, &sound], "").await;
    let mut answered = 0;
    for seed in 0..50 {
        let request = Request::chat(&prose(seed, 100)).header("x-hopwise-timeout-ms", 1500);
        answered += usize::from(gateway.send(&request).await.status == 200);
    }
    assert!(silent.deliveries() <= 6 && answered >= 44, "{} {answered}", silent.deliveries());
}

#[tokio::test]
async fn comments_do_not_keep_a_stalled_stream_going() {
    let replica = Mock::start();
    let pings =
        (0..10_000).fold(Script::stream().token("one"), |script, _| script.pause(20).send(": ping\n\n"));
    replica.always(pings);
    let gateway = Gateway::start(&[&replica], "pools.main.stall_timeout = '300ms'").await;
    assert_eq!(gateway.send(&Request::stream("Hi")).await.stream_error()["code"], "timeout");
}

#[tokio::test]
async fn a_model_that_every_replica_lacks_is_the_clients_404_and_takes_none_out() {
    let replicas = Mock::several::<3>();
    for replica in &replicas {
        replica.always(Script::error(404));
    }
    let gateway = Gateway::start(&replicas.each_ref(), "").await;
    for seed in 0..40 {
        gateway.send(&Request::chat(&prose(seed, 100))).await.error(404, "mock");
    }
    for replica in &replicas {
        assert_eq!(gateway.replica(replica).await["state"], "up");
    }
}

#[tokio::test]
async fn an_abort_before_any_text_fails_over_in_every_api() {
    let typed = |events: Value| {
        let events = events.as_array().unwrap().iter();
        let events =
            events.map(|data| format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap()));
        events.fold(Script::stream(), Script::send).end()
    };
    let message = json!({"type": "message", "content": [{"type": "text", "text": ""}], "stop_reason": null});
    let messages = json!([
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": null}},
        {"type": "message_stop"},
    ]);
    let responses = json!([
        {"type": "response.output_item.added"},
        {"type": "response.content_part.added"},
        {"type": "response.output_text.done", "text": ""},
        {"type": "response.content_part.done"},
        {"type": "response.output_item.done"},
        {"type": "response.completed", "response": {"status": "cancelled"}},
    ]);
    for (path, streamed, script) in [
        ("/v1/messages", false, Script::json(200, message.clone())),
        ("/v1/messages", true, typed(messages)),
        ("/v1/responses", true, typed(responses)),
    ] {
        let replicas = Mock::several::<2>();
        let gateway = Gateway::start(&replicas.each_ref(), "").await;
        first_gets(&replicas.each_ref(), script);
        let response = gateway.send(&Request::post(path, json!({"model": MODEL, "stream": streamed}))).await;
        assert_eq!(response.route(), "retry", "{path} {streamed}");
        assert_eq!(gateway.metric("failed_attempts_total", &[("cause", "aborted")]).await, 1.0);
    }
}
