//! Requests that cost an engine more than their text shows.

use std::time::Instant;

use super::*;

fn asking(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1})
}

fn image(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

#[tokio::test]
async fn an_image_has_its_tokens_wherever_it_stands() {
    let (_fleet, url) = start(Options { image_tokens: Some(1000), ..instant() }).await;
    for (data, expected) in [("data:a", 0), ("data:b", 0), ("data:a", 992)] {
        let answer = post(&url, CHAT, asking(json!([image(data)]))).await;
        assert_eq!((&answer["usage"]["prompt_tokens"], cached(&answer)), (&json!(1001), &json!(expected)));
    }
    let block = json!({"type": "image", "source": {"type": "base64", "data": "abcd"}});
    let result = asking(json!([{"type": "tool_result", "content": [block]}]));
    assert_eq!(post(&url, "/v1/messages/count_tokens", result).await["input_tokens"], 1001);
    let item =
        json!({"type": "function_call_output", "output": [{"type": "input_image", "image_url": "data:c"}]});
    assert_eq!(post(&url, "/v1/responses", json!({"input": [item]})).await["usage"]["input_tokens"], 1001);
    assert_eq!(open(&url, CHAT, &asking(json!(vec![image("data:a"); 200]))).await.status(), 400);
}

#[tokio::test]
async fn an_image_url_waits_outside_the_queue_and_is_not_fetched() {
    let host = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    host.set_nonblocking(true).unwrap();
    let remote = asking(json!([image(&format!("http://{}/cat.png", host.local_addr().unwrap()))]));
    let image_fetch = Duration::from_millis(50);
    let (_fleet, url) = start(Options { image_fetch, ..instant() }).await;
    let began = Instant::now();
    assert_eq!(open(&url, CHAT, &remote).await.status(), 200);
    assert!(began.elapsed() >= image_fetch && host.accept().is_err());

    let (fleet, url) = start(Options { image_fetch: Duration::from_secs(3600), ..instant() }).await;
    assert!(tokio::time::timeout(image_fetch, open(&url, CHAT, &remote)).await.is_err());
    assert_eq!(fleet.totals()[0].prompt_tokens, 0);
    assert_eq!(open(&url, CHAT, &asking(json!([image("data:a")]))).await.status(), 200);
}

#[tokio::test]
async fn prompt_logprobs_fill_the_cache_but_never_read_it() {
    let (_fleet, url) = start(instant()).await;
    for (logprobs, expected) in [(json!(0), 0), (json!(1), 0), (Value::Null, 96)] {
        let answer = post(&url, CHAT, with(chat(100), json!({"prompt_logprobs": logprobs}))).await;
        assert_eq!(cached(&answer), expected);
    }
}

#[tokio::test]
async fn reasoning_in_the_history_is_prompt() {
    let (_fleet, url) = start(instant()).await;
    let thought = "word".repeat(100);
    for message in [
        json!({"role": "assistant", "content": "word", "reasoning": thought}),
        json!({"role": "assistant", "content": "word", "reasoning_content": thought}),
        json!({"role": "assistant", "content": [{"type": "thinking", "thinking": thought}, {"text": "word"}]}),
    ] {
        assert_eq!(post(&url, "/tokenize", json!({"messages": [message]})).await["count"], 102);
    }
}

#[tokio::test]
async fn each_choice_takes_a_sequence() {
    let (fleet, url) = start(stuck()).await;
    let _stream = open(&url, CHAT, &with(chat(4), json!({"n": 64, "stream": true}))).await;
    let load = fleet.loads()[0];
    assert_eq!(load.running + load.waiting, 64);
}

#[tokio::test]
async fn a_byte_outside_ascii_is_a_token() {
    let (_fleet, url) = start(Options { byte_fallback: true, ..instant() }).await;
    assert_eq!(post(&url, "/tokenize", json!({"prompt": "wordᚠᚢword"})).await["count"], 8);
}

#[tokio::test]
async fn poison_fails_only_its_own_request() {
    let (_fleet, url) = start(Options { poison: Some("hemlock".into()), ..instant() }).await;
    assert_eq!(open(&url, CHAT, &asking(json!("some hemlock"))).await.status(), 500);
    assert_eq!(open(&url, CHAT, &asking(json!("some tea"))).await.status(), 200);
}

#[tokio::test]
async fn an_embedding_has_the_dimensions_asked_for_within_a_bound() {
    let (_fleet, url) = start(instant()).await;
    let asked = |dimensions: u32| json!({"input": ["a", "b"], "dimensions": dimensions});
    let answer = post(&url, "/v1/embeddings", asked(100)).await;
    assert_eq!(answer["data"][1]["embedding"].as_array().unwrap().len(), 100);
    assert_eq!(open(&url, "/v1/embeddings", &asked(1 << 20)).await.status(), 400);
}
