//! Each API, broken in each way, against the same answer unbroken.

use std::collections::HashSet;

use hopwise::lab::sim::{self, Failure, Fleet, Options, Sickness};

use super::*;

const STALL: &str = "pools.main.stall_timeout = '500ms'\n";

async fn simulated(options: Options, more: &str) -> (Fleet, Gateway) {
    let prefills = options.prefill;
    let fleet = sim::spawn(Options { model: MODEL.into(), speed: 50.0, ..options }).await.unwrap();
    let urls = fleet.urls();
    let (prefill, decode) = (json!(urls[..prefills]), json!(urls[prefills..]));
    let config = format!("pools.main.prefill = {prefill}\npools.main.replicas = {decode}\n{RESUME}{more}");
    (fleet, Gateway::ready(&config).await)
}

fn requests(tokens: u32) -> [Request; 3] {
    let completion = json!({"model": MODEL, "prompt": "Once upon a time", "stream": true, "stream_options": {"include_usage": true}});
    let response = json!({"model": MODEL, "input": "Hi", "stream": true, "max_output_tokens": tokens});
    [
        ask().set("max_tokens", tokens),
        Request::post("/v1/completions", completion).set("max_tokens", tokens),
        Request::post("/v1/responses", response),
    ]
}

fn text(response: &Response) -> String {
    let places = ["/choices/0/delta/content", "/choices/0/text", "/delta/text", "/delta"];
    response.events().iter().filter_map(|it| places.iter().find_map(|at| it.pointer(at)?.as_str())).collect()
}

/// Every replica fails after `tokens`, so only a continuation that is no longer than that can end.
fn sicken(fleet: &Fleet, tokens: u32, failure: Failure) {
    for index in 0..fleet.urls().len() {
        fleet.set_sickness(index, Some(Sickness::After(tokens, failure)));
    }
}

/// For a gateway that has served these two and nothing else.
async fn assert_same(gateway: &Gateway, resumed: &Response, unbroken: &Response, cause: &str) {
    assert_eq!((text(resumed), reported(resumed)), (text(unbroken), reported(unbroken)), "{resumed:?}");
    for at in ["/id", "/response/id", "/item_id"] {
        let ids: HashSet<_> =
            resumed.events().iter().filter_map(|it| Some(it.pointer(at)?.to_string())).collect();
        assert!(ids.len() <= 1, "{resumed:?}");
    }
    let kinds = |response: &Response| {
        let mut kinds: Vec<_> = response.events().iter().map(|event| event["type"].clone()).collect();
        kinds.dedup();
        kinds
    };
    assert_eq!(kinds(resumed), kinds(unbroken));
    let hops = hops(resumed);
    assert!(hops.len() == 1 && hops[0].contains(cause), "{hops:?}");
    let (prompt, output) = reported(unbroken);
    assert_eq!(gateway.charged("default").await, (2 * prompt, 2 * output));
    gateway.assert_idle().await;
}

async fn check_each_api(options: impl Fn() -> Options, more: &str, failure: Failure, cause: &str) {
    for request in requests(10) {
        let (fleet, gateway) = simulated(options(), more).await;
        let unbroken = gateway.send(&request).await.ok();
        sicken(&fleet, 6, failure);
        assert_same(&gateway, &gateway.send(&request).await.ok(), &unbroken, cause).await;
    }
}

#[tokio::test]
async fn a_death_is_resumed() {
    for request in requests(10) {
        let (fleet, gateway) = simulated(Options::default(), "").await;
        let unbroken = gateway.send(&request).await.ok();
        sicken(&fleet, 6, Failure::Stall);
        let mut client = gateway.open(&request).await;
        let name = client
            .until(text(&unbroken).split_whitespace().nth(5).unwrap())
            .await
            .header("x-hopwise-replica");
        let victim = fleet.urls().iter().position(|url| url.ends_with(name)).unwrap();
        fleet.set_sickness(1 - victim, None);
        fleet.kill(victim);
        assert_same(&gateway, &client.response().await.ok(), &unbroken, "connection_closed").await;
    }
}

#[tokio::test]
async fn a_stall_is_resumed() {
    check_each_api(Options::default, STALL, Failure::Stall, "stalled").await;
}

#[tokio::test]
async fn an_error_event_is_resumed() {
    check_each_api(Options::default, "", Failure::Error, "server_error").await;
}

#[tokio::test]
async fn an_abort_is_resumed() {
    check_each_api(Options::default, "", Failure::Abort, "aborted").await;
}

#[tokio::test]
async fn events_of_several_tokens_are_counted_by_a_tokenizer() {
    let options = || Options { tokens_per_event: 3, ..Options::default() };
    check_each_api(options, "", Failure::Error, "server_error").await;
}

#[tokio::test]
async fn a_disaggregated_pool_resumes_in_both_protocols() {
    for protocol in ["vllm", "sglang"] {
        let options = || Options { replicas: 3, prefill: 1, ..Options::default() };
        check_each_api(
            options,
            &format!("pools.main.protocol = '{protocol}'"),
            Failure::Error,
            "server_error",
        )
        .await;
    }
}

#[tokio::test]
async fn a_completion_without_a_limit_keeps_the_engines_default() {
    let (fleet, gateway) = simulated(Options::default(), "").await;
    let [_, request, _] = requests(0);
    let mut body: Value = serde_json::from_slice(&request.body).unwrap();
    body.as_object_mut().unwrap().remove("max_tokens");
    let request = Request::post("/v1/completions", body);
    let unbroken = gateway.send(&request).await.ok();
    sicken(&fleet, 10, Failure::Error);
    assert_same(&gateway, &gateway.send(&request).await.ok(), &unbroken, "server_error").await;
}

fn typed(events: &[Value]) -> String {
    events.iter().map(|data| format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap())).collect()
}

fn message(id: &str, prompt: u32, text: &str) -> Script {
    Script::stream().send(typed(&[
        json!({"type": "message_start", "message": {"id": id, "usage": {"input_tokens": prompt, "output_tokens": 0}}}),
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
        json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}),
    ]))
}

fn ask_messages() -> Request {
    let body = json!({"model": MODEL, "stream": true, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]});
    Request::post("/v1/messages", body)
}

#[tokio::test]
async fn llama_resumes_messages_after_a_death_or_a_stall() {
    let end = typed(&[
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}}),
        json!({"type": "message_stop"}),
    ]);
    for breaks in [Script::close, Script::hang] {
        let mocks = [(); 2].map(|()| Mock::serving("llamacpp", &[MODEL]));
        in_turn(
            &mocks.each_ref(),
            [breaks(message("first", 10, "one")), message("second", 11, " two").send(&end).end()],
        );
        let gateway = resuming(&mocks.each_ref(), STALL).await;
        let response = gateway.send(&ask_messages()).await.ok();
        assert_eq!((&*text(&response), response.events().len()), ("one two", 7), "{response:?}");
        assert_eq!((reported(&response), gateway.charged("default").await), ((10, 2), (10, 2)));
        let sent = in_order(&mocks, &response).1.last().json();
        assert_eq!(
            json!([sent["messages"][1], sent["max_tokens"]]),
            json!([{"role": "assistant", "content": "one"}, 8])
        );
    }
}

#[tokio::test]
async fn an_engine_that_cannot_continue_ends_with_the_error_event() {
    for (engine, request, script) in
        [("vllm", ask_messages(), message("first", 10, "one")), ("someone", ask(), says(&["one"]))]
    {
        let mocks = [(); 2].map(|()| Mock::serving(engine, &[MODEL]));
        first_gets(&mocks.each_ref(), script.close());
        let gateway = resuming(&mocks.each_ref(), "").await;
        gateway.send(&request).await.stream_error();
        assert_eq!(deliveries(&mocks), 1, "{engine}");
    }
}

#[tokio::test]
async fn a_sibling_that_cannot_continue_is_not_asked() {
    let (able, unable) = (Mock::start(), Mock::serving("someone", &[MODEL]));
    let gate = Gate::new();
    able.always(says(&["one"]).wait(&gate).close());
    let gateway = resuming(&[&able], "").await;
    let mut client = gateway.begin(&ask()).await;
    gateway.reload(&(pool("main", &[&able, &unable]) + RESUME)).unwrap();
    gateway.await_available(&unable, true).await;
    gate.open();
    client.response().await.stream_error();
    assert_eq!((unable.deliveries(), resumes(&gateway, "failed").await), (0, 1.0));
}
