//! What works against an engine works through the gateway: the bytes that it adds, hides and edits break no client.

use crate::support::*;

/// Reads a stream by the rule of openai-go up to 3.42: every blank line ends an event, whose data must be JSON.
fn strict_events(response: &Response) -> Vec<Value> {
    let (mut events, mut data) = (Vec::new(), String::new());
    for line in response.text().lines() {
        if line.is_empty() {
            let data = std::mem::take(&mut data);
            if data != "[DONE]" {
                events
                    .push(serde_json::from_str(&data).unwrap_or_else(|_| panic!("{data:?} in {response:?}")));
            }
        } else if let Some(more) = line.strip_prefix("data: ") {
            data += more;
        }
    }
    events
}

fn responses() -> Request {
    Request::post("/v1/responses", json!({"model": MODEL, "input": "Hi", "stream": true}))
}

fn typed(kind: &str) -> String {
    format!("event: {kind}\n{}", event(json!({"type": kind, "delta": "x", "message": "Out of memory."})))
}

#[tokio::test]
async fn every_silence_is_kept_alive_and_no_block_lacks_data() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.next(Script::stream().wait(&gate).token("one").wait(&gate).token("two").finish());
    let gateway = Gateway::start(&[&replica], "server.keepalive_after = '50ms'").await;
    let mut client = gateway.open(&Request::stream("Hi")).await;
    for comment in [": waiting for the first token\n", ": waiting for the next token\n"] {
        client.until(comment).await;
        gate.release(1);
    }
    let response = client.response().await.ok();
    assert_eq!((strict_events(&response).len(), &*response.content()), (3, "onetwo"));
    assert!(response.final_timing().is_some());
}

#[tokio::test]
async fn the_gap_of_a_resume_is_kept_alive() {
    let (mocks, gate) = (Mock::several::<2>(), Gate::new());
    let rest = Script::stream().wait(&gate).token(" two").finish();
    in_turn(&mocks.each_ref(), [Script::stream().token("one").close(), rest]);
    let config = "pools.main.resume = true\nserver.keepalive_after = '50ms'";
    let gateway = Gateway::start(&mocks.each_ref(), config).await;
    let mut client = gateway.open(&Request::stream("Hi")).await;
    client.until(": waiting for the next token\n").await;
    gate.open();
    let response = client.response().await.ok();
    assert_eq!((strict_events(&response).len(), &*response.content()), (3, "one two"));
}

#[tokio::test]
async fn only_codex_is_kept_alive_by_events() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.always(Script::stream().wait(&gate).send(typed("response.completed")).end());
    let gateway = Gateway::start(&[&replica], "server.keepalive_after = '50ms'").await;
    for (request, first) in
        [(responses(), "response.completed"), (responses().header("originator", "codex_exec"), "keepalive")]
    {
        let mut client = gateway.open(&request).await;
        client.until(": waiting for the first token\n").await;
        gate.release(1);
        assert_eq!(strict_events(&client.response().await.ok())[0]["type"], first);
    }
}

#[tokio::test]
async fn a_responses_stream_that_fails_ends_in_response_failed() {
    let gate = Gate::new();
    let begun = || Script::stream().send(typed("response.output_text.delta")).wait(&gate);
    for (script, code, words) in [
        (begun().close(), "replica_failed", "broke off"),
        (begun().send(typed("error")).end(), "server_error", "Out of memory."),
        (
            Script::new().wait(&gate).then(Script::json(400, json!({"error": "Too long."}))),
            "invalid_prompt",
            "Too long.",
        ),
    ] {
        let replica = Mock::start();
        let gateway = Gateway::start(&[&replica], "server.keepalive_after = '50ms'").await;
        replica.next(script);
        let mut client = gateway.open(&responses()).await;
        client.until(": waiting").await;
        gate.release(1);
        let events = strict_events(&client.response().await);
        let [.., error, failed] = &events[..] else { panic!("{events:?}") };
        assert_eq!(json!([error["type"], failed["type"]]), json!(["error", "response.failed"]));
        let error = &failed["response"]["error"];
        assert!(error["code"] == code && error["message"].as_str().unwrap().contains(words), "{error}");
    }
}

#[tokio::test]
async fn response_failed_has_the_engines_own_id_and_code() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let created =
        event(json!({"type": "response.created", "response": {"id": "resp_1", "object": "response"}}));
    let error = event(json!({"type": "error", "code": "context_length_exceeded", "message": "Too long."}));
    let gateway = Gateway::start(&[&replica], "").await;
    for (ending, code) in [(error.as_str(), "context_length_exceeded"), (": gone\n", "replica_failed")] {
        let begun = Script::stream().send(&created).send(typed("response.output_text.delta"));
        replica.next(begun.wait(&gate).send(ending).close());
        let mut client = gateway.open(&responses()).await;
        client.until("delta").await;
        gate.release(1);
        let failed = &strict_events(&client.response().await).pop().unwrap()["response"];
        assert_eq!(json!([failed["id"], failed["error"]["code"]]), json!(["resp_1", code]));
    }
}

#[tokio::test]
async fn hiding_usage_hides_nothing_else() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let gateway = Gateway::start(&[&replica], "").await;
    let usage =
        event(json!({"id": "c", "choices": [], "usage": {"prompt_tokens": 3}, "timings": {"prompt_n": 3}}));
    replica.next(Script::stream().token("one").send(finish() + &usage + DONE).end());
    let events = strict_events(&gateway.send(&Request::stream("Hi")).await.ok());
    let mut expected: Value = serde_json::from_str(&finish()["data: ".len()..]).unwrap();
    expected["timings"] = json!({"prompt_n": 3});
    assert_eq!(events[1..], [expected]);

    // The finish reason does not wait for usage that is late.
    replica.next(Script::stream().token("one").send(finish()).wait(&gate).send(usage + DONE).end());
    let mut client = gateway.begin(&Request::stream("Hi")).await;
    client.until("\"stop\"").await;
    gate.open();
    let events = strict_events(&client.response().await.ok());
    let choices = json!([{"index": 0, "delta": {}, "finish_reason": null}]);
    assert_eq!(events[2..], [json!({"id": "c", "choices": choices, "timings": {"prompt_n": 3}})]);
}

#[tokio::test]
async fn an_output_cap_only_ever_lowers_a_request() {
    let replica = Mock::start();
    replica.models(json!([{"id": MODEL, "owned_by": "vllm", "max_model_len": 1000}]));
    replica.answer(|seen| match seen.json()["max_tokens"].as_u64() {
        Some(901..) => {
            Script::json(400, json!({"error": "This model's maximum context length is 1000 tokens."}))
        }
        _ => seen.answer("Hello", 100, 1),
    });
    let caps = [("whole", 1000), ("most", 950), ("small", 50)];
    let config = caps.map(|(name, cap)| tenant(name, &format!("max_output_tokens = {cap}"))).concat();
    let gateway = Gateway::start(&[&replica], &config).await;
    let completion = || Request::post("/v1/completions", json!({"model": MODEL, "prompt": "Hi"}));
    for (request, sent, deliveries) in [
        (Request::chat("Hi").by("whole"), json!(null), 1),
        (Request::chat("Hi").by("most"), json!(null), 2),
        (Request::chat("Hi").by("small"), json!(50), 1),
        (completion().by("small"), json!(16), 1),
        (completion().set("max_tokens", 0).by("small"), json!(0), 1),
        (completion().set("max_tokens", json!(null)).by("small"), json!(50), 1),
    ] {
        let before = replica.deliveries();
        gateway.send(&request).await.ok();
        assert_eq!(
            (&replica.last().json()["max_tokens"], replica.deliveries() - before),
            (&sent, deliveries)
        );
    }
    let stated = gateway.send(&Request::chat("Hi").set("max_tokens", 2000).by("most")).await;
    assert_eq!((stated.status, &replica.last().json()["max_tokens"]), (400, &json!(950)));
}
