//! Pools whose prefill and decode run on different replicas, in vLLM's protocol and in SGLang's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hopwise::lab::sim::{self, Options};

use crate::support::*;

async fn split(prefill: &[&Mock], decode: &[&Mock], more: &str) -> Gateway {
    Gateway::start(decode, &(pool("main", prefill).replace(".replicas", ".prefill") + more)).await
}

fn sglang<const N: usize>() -> [Mock; N] {
    std::array::from_fn(|_| Mock::serving("sglang", &[MODEL]))
}

const TRANSFER: &str = r#"{"remote_host":"10.0.0.1", "do_remote_prefill":true,"remote_block_ids":[3,1]}"#;

fn prefilled() -> Script {
    Script::response(
        200,
        "",
        format!(
            r#"{{"choices":[{{"finish_reason":"length"}}],"usage":{{"prompt_tokens":10,"completion_tokens":1}},"kv_transfer_params":{TRANSFER}}}"#
        ),
    )
}

#[track_caller]
fn assert_both_hops(response: &Response, prefill: &Mock, decode: &Mock) {
    let timing = response.timing();
    timing.assert_sums_to_ttft();
    for (hop, replica) in [("prefill-hop", prefill), ("decode-hop", decode)] {
        assert!(timing.0.iter().any(|entry| entry.0 == hop && entry.2 == Some(replica.name())), "{timing:?}");
    }
    assert_eq!(response.header("x-hopwise-replica"), decode.name());
}

#[tokio::test]
async fn vllm_prefills_one_token_and_hands_its_transfer_to_decode() {
    let [prefill, decode] = Mock::several();
    prefill.always(Script::new().pause(30).then(prefilled()));
    let gateway = split(&[&prefill], &[&decode], &tenant("a", "")).await;
    let request = Request::stream("Hi")
        .set("max_completion_tokens", 64)
        .set("stream_options", json!({"include_usage": true}));
    let response =
        gateway.send(&request.set("kv_transfer_params", json!({"remote_host": "mine"})).by("a")).await.ok();
    let (first, second) = (prefill.last().json(), decode.last().json());
    assert_eq!(
        json!([first["stream"], first["max_tokens"], first["max_completion_tokens"]]),
        json!([false, 1, 1])
    );
    assert_eq!(first.get("stream_options"), None);
    assert_eq!(first["kv_transfer_params"], json!({"do_remote_decode": true, "do_remote_prefill": false}));
    assert!(decode.last().text().contains(TRANSFER), "{second}");
    assert_eq!(
        json!([second["stream"], second["max_tokens"], second["max_completion_tokens"]]),
        json!([true, null, 64])
    );
    assert!(first["cache_salt"].is_string() && first["cache_salt"] == second["cache_salt"]);
    assert_eq!(prefill.last().header("x-request-id"), decode.last().header("x-request-id"));
    assert_both_hops(&response, &prefill, &decode);
    assert!(response.content() == "Hello" && response.timing().millis("prefill-hop") >= 30.0);
    assert_eq!(gateway.charged("a").await, (10, 2));
    gateway.assert_idle().await;
}

#[tokio::test]
async fn in_vllms_protocol_a_departure_cancels_whichever_step_is_running() {
    let [prefill, decode] = Mock::several();
    prefill.next(Script::new().hang()).always(prefilled());
    decode.always(Script::new().hang());
    let gateway = split(&[&prefill], &[&decode], "").await;
    for running in [&prefill, &decode] {
        assert_eq!(decode.deliveries(), 0);
        let client = gateway.open(&Request::stream("Hi")).await;
        running.await_deliveries(1).await;
        drop(client);
        running.await_abandoned(1).await;
        gateway.await_idle().await;
    }
}

#[tokio::test]
async fn a_refusal_by_prefill_is_the_answer() {
    let [prefill, decode] = Mock::several();
    prefill.always(Script::error(400));
    let gateway = split(&[&prefill], &[&decode], "").await;
    gateway.send(&Request::stream("Hi")).await.error(400, "mock");
    assert_eq!(decode.deliveries(), 0);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn either_half_fails_over_in_either_protocol() {
    for (engine, failing) in [("vllm", 0), ("vllm", 1), ("sglang", 0), ("sglang", 1)] {
        let halves = [(); 2].map(|()| [(); 2].map(|()| Mock::serving(engine, &[MODEL])));
        let (gate, has_failed) = (Gate::new(), Arc::new(AtomicBool::new(false)));
        for (half, replica) in (0..2).flat_map(|half| halves[half].iter().map(move |replica| (half, replica)))
        {
            let (gate, has_failed) = (gate.clone(), has_failed.clone());
            replica.answer(move |seen| match half {
                _ if half == failing && !has_failed.swap(true, Relaxed) => Script::error(500),
                // Decode has nothing to say until a prefill has succeeded.
                1 => Script::new().wait(&gate).then(seen.answer("Hello", 10, 2)),
                _ => {
                    gate.open();
                    seen.answer("from prefill", 10, 1)
                }
            });
        }
        let gateway = split(&halves[0].each_ref(), &halves[1].each_ref(), "").await;
        assert_eq!(gateway.send(&Request::stream("Hi")).await.ok().content(), "Hello");
        assert_eq!(halves[failing].each_ref().map(Mock::deliveries), [1, 1], "{engine} {failing}");
        assert_eq!(gateway.charged("default").await, (10, 2));
        gateway.assert_idle().await;
    }
}

#[tokio::test]
async fn sglang_gets_one_body_on_both_sides_at_once_with_a_fresh_room() {
    let ([prefill, decode], gate) = (sglang(), Gate::new());
    prefill.always(Script::new().wait(&gate).then(Script::stream().token("from prefill").finish()));
    decode.always(Script::new().wait(&gate).then(Script::stream().token("from decode").finish()));
    let gateway = split(&[&prefill], &[&decode], "").await;
    let mut rooms = Vec::new();
    for count in 1..=2 {
        let mut client =
            gateway.open(&Request::stream("Hi").set("bootstrap_room", 1).set("bootstrap_host", "mine")).await;
        prefill.await_deliveries(count).await;
        decode.await_deliveries(count).await;
        gate.release(2);
        let response = client.response().await.ok();
        assert_eq!(response.content(), "from decode");
        assert_both_hops(&response, &prefill, &decode);
        let body = decode.last().json();
        assert_eq!(prefill.last().json(), body);
        assert_eq!((&body["bootstrap_host"], &body["bootstrap_port"]), (&json!("127.0.0.1"), &json!(8998)));
        rooms.push(body["bootstrap_room"].as_i64().unwrap());
        gateway.assert_idle().await;
    }
    assert_ne!(rooms[0], rooms[1]);
}

#[tokio::test]
async fn in_sglangs_protocol_both_sides_are_cancelled_together() {
    // The client leaves, or one side fails or refuses, while the others wait.
    for (failing, status) in [(None, 0), (Some(0), 500), (Some(1), 500), (Some(0), 400), (Some(1), 400)] {
        let (sides, gate) = (sglang::<2>(), Gate::new());
        sides.iter().for_each(|side| _ = side.always(Script::new().hang()));
        failing
            .inspect(|side| _ = sides[*side].always(Script::new().wait(&gate).then(Script::error(status))));
        let gateway = split(&[&sides[0]], &[&sides[1]], "").await;
        let mut client = gateway.open(&Request::stream("Hi")).await;
        eventually("both sides to have it", async || sides.iter().all(|side| side.deliveries() == 1)).await;
        gate.open();
        if failing.is_some() {
            assert_eq!(client.response().await.status, if status == 500 { 502 } else { 400 });
        }
        drop(client);
        eventually("both sides to be let go", async || sides.iter().all(|side| side.running() == 0)).await;
        gateway.await_idle().await;
    }
}

#[tokio::test]
async fn prefill_is_placed_by_prefix_and_decode_by_load() {
    let (replicas, gate) = (Mock::several::<4>(), Gate::new());
    let all = replicas.each_ref();
    all[2..].iter().for_each(|decode| _ = decode.always(Script::held(&gate)));
    let gateway = split(&all[..2], &all[2..], "").await;
    let (request, mut clients) = (Request::stream(&prose(1, 60_000)), Vec::new());
    for _ in 0..8 {
        clients.push(gateway.begin(&request).await);
    }
    let counts = all.map(Mock::deliveries);
    assert!(counts[2].min(counts[3]) >= 2, "{counts:?}");
    assert_eq!(clients[1].head().await.route(), "prefix");
}

#[tokio::test]
async fn both_protocols_work_against_the_simulator() {
    for (protocol, prefill) in [("vllm", 0), ("sglang", 1)] {
        let fleet = sim::spawn(Options { model: MODEL.into(), speed: 50.0, prefill, ..Options::default() })
            .await
            .unwrap();
        let urls = fleet.urls();
        let config = format!(
            "pools.main = {{ prefill = ['{}'], replicas = ['{}'], protocol = '{protocol}' }}",
            urls[0], urls[1]
        );
        let gateway = Gateway::ready(&config).await;
        for streamed in [true, false] {
            let request = Request::chat(&prose(1, 4000)).set("max_tokens", 4).set("stream", streamed);
            assert!(gateway.send(&request).await.ok().timing().get("prefill-hop").is_some());
        }
        assert_eq!(gateway.charged("default").await.1, 8);
        gateway.assert_idle().await;
    }
}

#[tokio::test]
async fn a_cold_prompt_is_not_booked_as_cached_because_decode_was_handed_it() {
    let [prefill, decode] = Mock::several();
    let answer = |cached: u32| {
        let usage = json!({"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached}});
        let choice = json!({"message": {"content": "Hello"}, "finish_reason": "length"});
        Script::json(200, json!({"choices": [choice], "usage": usage, "kv_transfer_params": {}}))
    };
    prefill.always(answer(16));
    decode.always(answer(99));
    let gateway = split(&[&prefill], &[&decode], "").await;
    gateway.send(&Request::chat("Hi")).await.ok();
    assert_eq!(gateway.log(1).await[0]["cached_tokens"], 16);
    assert_eq!(gateway.metric("tenant_tokens_total", &[("kind", "cached")]).await, 16.0);
}

#[tokio::test]
async fn no_prefill_is_spent_while_decode_is_full() {
    for engine in ["vllm", "sglang"] {
        let ([prefill, decode], gate) = ([(); 2].map(|()| Mock::serving(engine, &[MODEL])), Gate::new());
        prefill.always(prefilled());
        decode.always(Script::held(&gate));
        let gateway = split(&[&prefill], &[&decode], "pools.main.max_in_flight = 1").await;
        let mut clients = vec![gateway.begin(&Request::stream("Hi")).await];
        prefill.await_deliveries(1).await;
        for place in 1..=5 {
            clients.push(gateway.enqueue(&Request::stream("Hi"), place).await);
        }
        assert_eq!(prefill.deliveries(), 1, "{engine}");
        gate.open();
        all_ok(&mut clients).await;
        assert_eq!(decode.deliveries(), 6, "{engine}");
        gateway.await_idle().await;
    }
}

#[tokio::test]
async fn messages_and_responses_take_both_steps() {
    for (protocol, prefill) in [("vllm", 0), ("sglang", 1)] {
        let options = Options { model: MODEL.into(), speed: 50.0, prefill, ..Options::default() };
        let fleet = sim::spawn(options).await.unwrap();
        let urls = fleet.urls();
        let config = format!(
            "pools.main = {{ prefill = ['{}'], replicas = ['{}'], protocol = '{protocol}' }}",
            urls[0], urls[1]
        );
        let gateway = Gateway::ready(&config).await;
        let messages =
            json!({"model": MODEL, "max_tokens": 4, "messages": [{"role": "user", "content": "Hi"}]});
        let responses = json!({"model": MODEL, "max_output_tokens": 4, "input": "Hi"});
        for request in [Request::post("/v1/messages", messages), Request::post("/v1/responses", responses)] {
            for streamed in [true, false] {
                let response = gateway.send(&request.clone().set("stream", streamed)).await.ok();
                assert!(response.timing().get("prefill-hop").is_some(), "{protocol} {response:?}");
            }
        }
        assert_eq!(gateway.charged("default").await.1, 16);
    }
}

#[tokio::test]
async fn a_vllm_that_hands_nothing_over_on_messages_is_soon_not_asked_to() {
    let [prefill, decode] = Mock::several();
    let message =
        json!({"type": "message", "content": [{"type": "text", "text": "Hello"}], "stop_reason": "end_turn"});
    prefill.always(Script::json(200, message.clone()));
    decode.always(Script::json(200, message));
    let gateway = split(&[&prefill], &[&decode], "").await;
    let body = json!({"model": MODEL, "max_tokens": 4, "messages": [{"role": "user", "content": "Hi"}]});
    for _ in 0..10 {
        gateway.send(&Request::post("/v1/messages", &body)).await.ok();
    }
    assert_eq!((prefill.deliveries(), decode.deliveries()), (3, 10));
}
