//! Requests go where their model and their prefix are, without piling up there.

use std::collections::HashSet;

use futures_util::future::join_all;

use crate::support::*;

fn cached_tokens(response: &Response) -> u32 {
    response.parameter("x-hopwise-route", "cached-tokens").unwrap().parse().unwrap()
}

/// Reports a plausible number of prompt tokens, which the scheduler learns from.
fn plausible(seen: &Seen) -> Script {
    seen.answer("Hello", seen.body.len() as u64 / 4, 2)
}

#[tokio::test]
async fn a_shared_system_prompt_does_not_pin_one_replica() {
    let (replicas, gate) = (Mock::several::<4>(), Gate::new());
    replicas.iter().for_each(|replica| _ = replica.always(Script::held(&gate)));
    let gateway = Gateway::start(&replicas.each_ref(), "").await;
    let system = prose(0, 8192);
    let requests: [_; 64] = std::array::from_fn(|user| {
        let messages = json!([{"role": "system", "content": system}, {"role": "user", "content": prose(1 + user as u64, 40)}]);
        Request::stream("").set("messages", messages)
    });
    let _clients = join_all(requests.iter().map(|request| gateway.begin(request))).await;
    let shares = replicas.each_ref().map(Mock::deliveries);
    assert!(
        shares.iter().all(|share| (1..=32).contains(share)),
        "more than twice the mean, or none: {shares:?}"
    );
}

#[tokio::test]
async fn conversations_spread_out_and_each_stays_with_its_replica() {
    let replicas = Mock::several::<4>();
    replicas.iter().for_each(|replica| _ = replica.answer(plausible));
    let gateway = Gateway::start(&replicas.each_ref(), "").await;
    let mut chats = vec![(vec![json!({"role": "system", "content": prose(0, 2000)})], String::new()); 8];
    let mut stayed = 0;
    for turn in 0..5 {
        for ((messages, home), chat) in chats.iter_mut().zip(1..) {
            let length = if turn == 0 { 24_000 } else { 500 };
            messages.push(json!({"role": "user", "content": prose(chat * 10 + turn, length)}));
            let response = gateway.send(&Request::stream("").set("messages", messages.clone())).await.ok();
            messages.push(json!({"role": "assistant", "content": response.content()}));
            stayed +=
                usize::from(response.header("x-hopwise-replica") == home && response.route() == "prefix");
            *home = response.header("x-hopwise-replica").into();
        }
    }
    // Chance would keep 8 of the 32. A busy machine can make one replica look slow enough to leave.
    assert!(stayed >= 24, "{stayed} follow-up turns stayed");
    let homes: HashSet<_> = chats.iter().map(|(_, home)| home).collect();
    assert!(homes.len() > 1, "every conversation is on {homes:?}");
}

#[tokio::test]
async fn every_prompt_shape_is_indexed() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let ids = |seed: u64| (0..2000).map(|at| seed * 10_000 + at).collect::<Vec<_>>();
    let text = |seed| prose(seed, 8000);
    for (path, field, value) in [
        ("/v1/completions", "prompt", json!(text(1))),
        ("/v1/completions", "prompt", json!([text(2), text(3)])),
        ("/v1/completions", "prompt", json!(ids(1))),
        ("/v1/completions", "prompt", json!([ids(2)])),
        (
            "/v1/chat/completions",
            "messages",
            json!([{"role": "user", "content": [{"type": "text", "text": text(4)}]}]),
        ),
        (
            "/v1/chat/completions",
            "tools",
            json!([{"type": "function", "function": {"description": text(5)}}]),
        ),
        ("/v1/responses", "input", json!(text(6))),
        (
            "/v1/responses",
            "input",
            json!([{"role": "user", "content": [{"type": "input_text", "text": text(7)}]}]),
        ),
        ("/v1/messages", "system", json!([{"type": "text", "text": text(8)}])),
    ] {
        let request = Request::post(path, json!({"model": MODEL, field: value}));
        let (cold, warm) = (gateway.send(&request).await.ok(), gateway.send(&request).await.ok());
        assert_eq!((cold.route(), cached_tokens(&cold)), ("least-queue", 0), "{path} {field}");
        assert!(warm.route() == "prefix" && cached_tokens(&warm) > 0, "{path} {field}: {warm:?}");
    }
}

#[tokio::test]
async fn two_spellings_of_one_prompt_match() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let text = format!("é/{}", prose(1, 8000));
    gateway.send(&Request::chat(&text)).await.ok();
    let escaped = text.replace("é/", r"\u00e9\/");
    let body = format!(r#"{{ "messages": [ {{"content": "{escaped}", "role": "user"}} ], "model": "m" }}"#);
    assert_eq!(gateway.send(&Request::chat_body(body)).await.ok().route(), "prefix");
}

#[tokio::test]
async fn the_prefix_index_stays_within_its_bound() {
    let replica = Mock::start();
    replica.answer(plausible);
    let gateway = Gateway::start(&[&replica], "pools.main.max_index_size = '64KiB'").await;
    let filler = prose(0, 16_000);
    let request = |number: u32| Request::chat(&format!("{number} {filler}"));
    let mut client = gateway.connect().await;
    for number in 0..120 {
        client.send(&request(number)).await.ok();
        if number % 20 == 19 {
            assert!((1.0..=65_536.0).contains(&gateway.metric("prefix_index_bytes", &[]).await));
        }
    }
    assert!(cached_tokens(&client.send(&request(119)).await) > 0, "the newest prompt is kept");
    assert_eq!(cached_tokens(&client.send(&request(0)).await), 0, "the oldest made room");
}

#[tokio::test]
async fn a_follow_up_turn_finds_its_prefix_in_a_simulated_engine() {
    use hopwise::lab::sim::{self, Options};
    let fleet = sim::spawn(Options { replicas: 1, model: MODEL.into(), speed: 50.0, ..Options::default() })
        .await
        .unwrap();
    let config =
        format!("pools.main.replicas = {}\n", json!(fleet.urls())) + &tenant("a", "") + &tenant("b", "");
    let gateway = Gateway::ready(&config).await;
    let request = Request::chat(&prose(1, 4000)).set("max_tokens", 2);
    let mut cached = Vec::new();
    for name in ["a", "a", "b"] {
        let usage = gateway.send(&request.clone().by(name)).await.ok().json()["usage"].take();
        cached.push(usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 900);
    }
    assert_eq!(cached, [false, true, false], "the engine's own cache is per tenant");
}
