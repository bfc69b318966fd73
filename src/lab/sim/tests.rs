//! The simulator through its sockets.

mod continuing;
mod costs;
mod habits;
mod sickness;

use std::time::Duration;

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};

use super::engine::{Cost, Spec};
use super::{Fleet, Options, spawn};

const CHAT: &str = "/v1/chat/completions";

async fn start(options: Options) -> (Fleet, String) {
    let fleet = spawn(options).await.unwrap();
    let url = fleet.urls().remove(0);
    (fleet, url)
}

fn instant() -> Options {
    Options { engine: Spec { cost: Cost::default().slowed(0.0), ..Spec::default() }, ..Options::default() }
}

/// No step ever ends while a test runs.
fn stuck() -> Options {
    let cost = Cost { step: 3600.0, prefill_step: 3600.0, ..Cost::default() };
    Options { engine: Spec { cost, ..Spec::default() }, ..Options::default() }
}

async fn send(request: Request<String>) -> Response<Incoming> {
    Client::builder(TokioExecutor::new()).build_http().request(request).await.unwrap()
}

async fn open(url: &str, path: &str, body: &Value) -> Response<Incoming> {
    send(Request::post(format!("{url}{path}")).body(body.to_string()).unwrap()).await
}

async fn read(response: Response<Incoming>) -> (u16, String) {
    let status = response.status().as_u16();
    (status, String::from_utf8(response.collect().await.unwrap().to_bytes().into()).unwrap())
}

async fn get(url: &str, path: &str) -> (u16, String) {
    read(send(Request::get(format!("{url}{path}")).body(String::new()).unwrap()).await).await
}

async fn post(url: &str, path: &str, body: Value) -> Value {
    serde_json::from_str(&read(open(url, path, &body).await).await.1).unwrap()
}

async fn events(url: &str, path: &str, body: Value) -> Vec<Value> {
    let (status, text) = read(open(url, path, &with(body, json!({"stream": true}))).await).await;
    assert_eq!(status, 200, "{text}");
    let data = text.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|data| *data != "[DONE]");
    data.map(|data| serde_json::from_str(data).unwrap()).collect()
}

fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

fn chat(tokens: usize) -> Value {
    json!({"model": "sim", "messages": [{"role": "user", "content": "word".repeat(tokens)}], "max_tokens": 9})
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn cached(response: &Value) -> &Value {
    &response["usage"]["prompt_tokens_details"]["cached_tokens"]
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

#[tokio::test]
async fn a_stream_says_what_the_whole_answer_says() {
    let (_fleet, url) = start(Options { tokens_per_event: 3, speed: 10.0, ..Options::default() }).await;
    let whole = post(&url, CHAT, chat(100)).await;
    let stream =
        events(&url, CHAT, with(chat(100), json!({"stream_options": {"include_usage": true}}))).await;
    assert_eq!(joined(&stream, "/choices/0/delta/content"), whole["choices"][0]["message"]["content"]);
    assert_eq!(joined(&stream, "/choices/0/finish_reason"), "length");
    // The role, 1 + 3 + 3 + 2 tokens, the finish and the usage.
    assert_eq!(stream.len(), 7);
    let usage = &stream[6]["usage"];
    assert_eq!((&usage["prompt_tokens"], &usage["completion_tokens"]), (&json!(101), &json!(9)));
    assert_eq!((cached(&whole), cached(&stream[6])), (&json!(0), &json!(96)));
}

#[tokio::test]
async fn the_cache_agrees_with_tokenize_and_is_split_by_salt() {
    let (_fleet, url) = start(instant()).await;
    post(&url, CHAT, chat(100)).await;
    let ids = post(&url, "/tokenize", chat(100)).await["tokens"].take();
    let by_ids = post(&url, "/v1/completions", json!({"prompt": ids})).await;
    assert_eq!((&by_ids["usage"]["prompt_tokens"], cached(&by_ids)), (&json!(101), &json!(96)));
    for (salt, expected) in [("a", 0), ("b", 0), ("a", 96)] {
        assert_eq!(cached(&post(&url, CHAT, with(chat(100), json!({"cache_salt": salt}))).await), expected);
    }
    let (_, metrics) = get(&url, "/metrics").await;
    assert!(metrics.contains("vllm:prefix_cache_hits_total{engine=\"0\",model_name=\"sim\"} 192.0\n"));
}

#[tokio::test]
async fn every_prompt_gets_its_choices() {
    let (_fleet, url) = start(instant()).await;
    let body = json!({"prompt": ["abcd", "efghijkl"], "n": 2, "max_tokens": 5});
    let whole = post(&url, "/v1/completions", body.clone()).await;
    assert_eq!((&whole["usage"]["prompt_tokens"], &whole["usage"]["total_tokens"]), (&json!(3), &json!(23)));
    let mut stream = events(&url, "/v1/completions", body).await;
    stream.retain(|event| event["choices"][0]["index"] == 3);
    assert_eq!(joined(&stream, "/choices/0/text"), whole["choices"][3]["text"]);
}

#[tokio::test]
async fn each_api_streams_a_tool_call_as_valid_json() {
    let (_fleet, url) = start(instant()).await;
    let tool = json!({"name": "look", "parameters": {"properties": {"ci\"ty": {}}}});
    for (path, tools, pointer) in [
        (CHAT, json!([{"function": tool}]), "/choices/0/delta/tool_calls/0/function/arguments"),
        ("/v1/messages", json!([tool]), "/delta/partial_json"),
        ("/v1/responses", json!([tool]), "/delta"),
    ] {
        let body = with(chat(1), json!({"tools": tools, "input": "word", "max_output_tokens": 9}));
        let arguments: Value =
            serde_json::from_str(&joined(&events(&url, path, body).await, pointer)).unwrap();
        assert_eq!(arguments["ci\"ty"].as_str().unwrap().len(), 36, "{path}");
    }
}

#[tokio::test]
async fn a_stored_response_continues_only_on_its_replica() {
    let (fleet, url) = start(instant()).await;
    let stream = events(&url, "/v1/responses", json!({"input": "word".repeat(100)})).await;
    assert!(stream.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    let next = json!({"input": "more", "previous_response_id": stream[0]["response"]["id"]});
    let usage = post(&url, "/v1/responses", next.clone()).await["usage"].take();
    assert_eq!(usage["input_tokens"], 101 + 65 + 2);
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], 96);
    assert_eq!(post(&fleet.urls()[1], "/v1/responses", next).await["error"]["code"], 404);
    let unstored = post(&url, "/v1/responses", json!({"input": "word", "store": false})).await;
    assert_eq!(get(&url, &format!("/v1/responses/{}", unstored["id"].as_str().unwrap())).await.0, 404);
}

#[tokio::test]
async fn embeddings_and_rankings_follow_their_inputs() {
    let (_fleet, url) = start(instant()).await;
    let data = post(&url, "/v1/embeddings", json!({"input": ["one", "two", "one"]})).await["data"].take();
    assert!(data[0]["embedding"] == data[2]["embedding"] && data[0]["embedding"] != data[1]["embedding"]);
    let body = json!({"query": "red fox", "documents": ["owl", "a red fox", "fox"], "top_n": 2});
    let results = post(&url, "/v1/rerank", body).await["results"].take();
    assert_eq!(results.as_array().unwrap().iter().map(|result| &result["index"]).collect::<Vec<_>>(), [1, 2]);
}

#[tokio::test]
async fn bad_requests_name_their_fault() {
    let (_fleet, url) = start(Options { context_tokens: 100, ..instant() }).await;
    for (change, code, param) in [
        (json!({"model": "nope"}), 404, "model"),
        (json!({"messages": null}), 400, "messages"),
        (json!({"max_tokens": 0}), 400, "max_tokens"),
        (json!({"max_tokens": 99}), 400, "input_tokens"),
        (json!({"n": 4_000_000_000_u32}), 400, "n"),
        (json!({"cache_salt": "a/b"}), 400, "cache_salt"),
        (json!({"kv_transfer_params": {"do_remote_prefill": true}}), 400, "kv_transfer_params"),
    ] {
        let error = post(&url, CHAT, with(chat(1), change)).await["error"].take();
        assert_eq!((&error["code"], &error["param"]), (&json!(code), &json!(param)));
    }
    assert_eq!(post(&url, "/v1/messages", json!([])).await["error"]["type"], "invalid_request_error");
}

#[tokio::test]
async fn the_key_guards_the_api_but_not_health() {
    let (_fleet, url) = start(Options { api_key: Some("key".into()), metrics: false, ..instant() }).await;
    for (path, status) in [("/v1/models", 401), ("/health", 200), ("/metrics", 404)] {
        assert_eq!(get(&url, path).await.0, status);
    }
    let request = Request::get(format!("{url}/v1/models")).header("authorization", "Bearer key");
    assert_eq!(send(request.body(String::new()).unwrap()).await.status(), 200);
}

#[tokio::test]
async fn headers_leave_before_queueing_and_a_departure_aborts() {
    let (fleet, url) = start(Options { max_queue: 1, ..stuck() }).await;
    let whole = tokio::spawn({
        let url = url.clone();
        async move { post(&url, CHAT, chat(1)).await }
    });
    until(|| fleet.loads()[0].running == 1).await;
    let stream = open(&url, CHAT, &with(chat(1), json!({"stream": true}))).await;
    assert_eq!((stream.status().as_u16(), fleet.loads()[0].waiting), (200, 1));
    assert_eq!(post(&url, CHAT, chat(1)).await["error"]["code"], 503);
    whole.abort();
    drop(stream);
    until(|| fleet.totals()[0].aborted == 2).await;
    assert_eq!(fleet.loads()[0], Default::default());
}

#[tokio::test]
async fn dropping_the_fleet_cuts_its_streams() {
    let (fleet, url) = start(stuck()).await;
    let stream = open(&url, CHAT, &with(chat(1), json!({"stream": true}))).await;
    drop(fleet);
    assert!(stream.collect().await.is_err());
}

#[tokio::test]
async fn speed_and_slowness_scale_the_reported_times() {
    let (fleet, _) =
        start(Options { speed: 10.0, slow: 1, per_request_metrics: true, ..Options::default() }).await;
    let cold = Spec::default().cold_prefill(1001).as_secs_f64() * 1e3;
    for (url, factor) in fleet.urls().iter().zip([0.1, 0.2]) {
        let reported =
            post(url, CHAT, chat(1000)).await["metrics"]["time_to_first_token_ms"].as_f64().unwrap();
        assert!((reported - cold * factor).abs() < 1e-3, "{reported}");
    }
}

#[tokio::test]
async fn both_disaggregation_protocols_spare_the_decode_replica_its_prefill() {
    let options = Options { speed: 10.0, prefill: 1, per_request_metrics: true, ..Options::default() };
    let (fleet, prefill) = start(options).await;
    let decode = &fleet.urls()[1];

    let step = json!({"kv_transfer_params": {"do_remote_decode": true, "do_remote_prefill": false}});
    let first = post(&prefill, CHAT, with(chat(8000), step)).await;
    let step = json!({"kv_transfer_params": first["kv_transfer_params"]});
    let two_step = (first, post(decode, CHAT, with(chat(8000), step)).await);

    let body = with(chat(8000), json!({"bootstrap_room": 7, "cache_salt": "cold"}));
    let concurrent = tokio::join!(post(&prefill, CHAT, body.clone()), post(decode, CHAT, body));

    for (prefilled, decoded) in [two_step, concurrent] {
        let time = |response: &Value| response["metrics"]["time_to_first_token_ms"].as_f64().unwrap();
        assert_eq!(prefilled["usage"]["completion_tokens"], 1);
        assert_eq!(decoded["usage"]["completion_tokens"], 9);
        assert!(time(&decoded) * 10.0 < time(&prefilled));
    }
}

#[tokio::test]
async fn messages_and_responses_take_both_steps() {
    let (fleet, prefill) = start(instant()).await;
    for path in ["/v1/messages", "/v1/responses"] {
        let body = with(chat(100), json!({"input": "word", "max_output_tokens": 9}));
        let step = json!({"kv_transfer_params": {"do_remote_decode": true}});
        let first = post(&prefill, path, with(body.clone(), step)).await;
        assert_eq!(first["usage"]["output_tokens"], 1, "{path}");
        assert_eq!(first["kv_transfer_params"]["do_remote_prefill"], true, "{path}");
        let step = json!({"kv_transfer_params": first["kv_transfer_params"]});
        let second = post(&fleet.urls()[1], path, with(body, step)).await;
        assert_eq!(second["usage"]["output_tokens"], 9, "{path}");
    }
}

#[tokio::test]
async fn a_decode_fails_when_its_prefill_leaves_the_room() {
    let (fleet, prefill) = start(Options { prefill: 1, ..stuck() }).await;
    let body = with(chat(1), json!({"bootstrap_room": 7}));
    let leave = async {
        tokio::select! {
            response = post(&prefill, CHAT, body.clone()) => panic!("{response}"),
            () = until(|| fleet.loads()[0].running == 1) => {}
        }
    };
    let decode = &fleet.urls()[1];
    let ((), decoded) = tokio::join!(leave, post(decode, CHAT, body.clone()));
    assert_eq!(decoded["error"]["code"], 500);
}
