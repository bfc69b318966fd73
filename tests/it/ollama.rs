//! Ollama's own API, on mocks. tests/engines runs it against the real program.

use serde_json::{Value, json};

use crate::support::*;

const WORD: &str = "{\"message\":{\"role\":\"assistant\",\"content\":\"Hi\"},\"done\":false}\n";
const LAST: &str =
    "{\"message\":{\"content\":\"\"},\"done\":true,\"prompt_eval_count\":31,\"eval_count\":7}\n";

fn ollama(models: &[&str]) -> Mock {
    let mock = Mock::serving("library", models);
    let entry =
        |name| json!({"name": name, "model": name, "size": 5, "details": {"parent_model": "/disk/blob"}});
    mock.page(
        "/api/tags",
        Script::json(200, json!({"models": models.iter().map(entry).collect::<Vec<_>>()})),
    );
    mock.page("/api/version", Script::json(200, json!({"version": "0.24.0"})));
    mock.page("/", Script::response(200, "", "Ollama is running"));
    mock.always(lines().send(WORD).send(LAST).end());
    mock
}

fn lines() -> Script {
    Script::new()
        .raw("HTTP/1.1 200 OK\r\ncontent-type: application/x-ndjson\r\ntransfer-encoding: chunked\r\n\r\n")
}

fn chat() -> Request {
    Request::post("/api/chat", json!({"model": "smol", "messages": [{"role": "user", "content": "Hello"}]}))
}

#[track_caller]
fn message(response: &Response, status: u16, code: &str) -> String {
    assert_eq!((response.status, &response.json()["code"]), (status, &json!(code)), "{response:?}");
    response.json()["error"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_stream_passes_byte_for_byte_however_it_is_cut_and_is_charged_by_its_last_line() {
    let replica = ollama(&["smol:latest"]);
    let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
    let whole = [WORD, WORD, LAST].concat();
    for (round, size) in [1, 7, WORD.len(), whole.len()].into_iter().enumerate() {
        replica.next(whole.as_bytes().chunks(size).fold(lines(), |script, piece| script.send(piece)).end());
        let response = gateway.send(&chat().by("a")).await.ok();
        assert_eq!(response.text(), whole);
        response.timing().assert_sums_to_ttft();
        assert_eq!(gateway.charged("a").await, (31 * (round as u64 + 1), 7 * (round as u64 + 1)));
    }
    assert_eq!(replica.last().json().as_object().unwrap().len(), 2, "nothing is added to the request");
    gateway.assert_idle().await;
}

#[tokio::test]
async fn an_answer_too_long_to_hold_is_still_charged_by_its_counts() {
    let replica = ollama(&["smol:latest"]);
    let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
    let numbers = "1,".repeat(3 << 20);
    let last =
        format!("{{\"done\":true,\"context\":[{numbers}1],\"prompt_eval_count\":31,\"eval_count\":7}}\n");
    replica.next(lines().send(WORD).send(&last).end());
    assert!(gateway.send(&chat().by("a")).await.ok().text() == [WORD, &last].concat());
    replica.next(Script::response(
        200,
        "",
        format!("{{\"embeddings\":[[{numbers}1]],\"prompt_eval_count\":900}}"),
    ));
    gateway.send(&Request::post("/api/embed", json!({"model": "smol", "input": "x"})).by("a")).await.ok();
    assert_eq!(gateway.charged("a").await, (931, 7));
}

#[tokio::test]
async fn a_silence_adds_nothing_to_the_stream() {
    let replica = ollama(&["smol:latest"]);
    replica.always(Script::new().pause(200).then(lines()).send(WORD).pause(200).send(LAST).end());
    let gateway = Gateway::start(&[&replica], "[server]\nkeepalive_after = \"20ms\"\n").await;
    let response = gateway.send(&chat()).await.ok();
    assert_eq!(response.header("content-type"), "application/x-ndjson");
    assert_eq!(response.text(), [WORD, LAST].concat());
}

#[tokio::test]
async fn a_failure_moves_to_another_replica_before_the_first_token_and_is_a_last_line_after_it() {
    let replicas = [ollama(&["smol:latest"]), ollama(&["smol:latest"])];
    let replicas = replicas.each_ref();
    let gateway = Gateway::start(&replicas, "").await;
    let failure = "{\"error\":\"the runner stopped\"}\n";
    in_turn(&replicas, [lines().send(failure).end(), lines().send(WORD).send(LAST).end()]);
    assert_eq!(gateway.send(&chat()).await.ok().text(), [WORD, LAST].concat());

    in_turn(&replicas, [lines().send(WORD).send(failure).end()]);
    assert_eq!(gateway.send(&chat()).await.text(), [WORD, failure].concat());
    for broken in [lines().send(WORD).send("{\"mess").close(), lines().send(WORD).end()] {
        in_turn(&replicas, [broken]);
        let text = gateway.send(&chat()).await.text();
        let last: Value = serde_json::from_str(text.strip_prefix(WORD).unwrap()).unwrap();
        assert!(
            last["error"].is_string() && last["code"] == "replica_failed" && text.ends_with("}\n"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn the_output_cap_holds_however_the_options_are_spelled() {
    let replica = ollama(&["smol:latest"]);
    let gateway = Gateway::start(&[&replica], &tenant("a", "max_output_tokens = 9")).await;
    for (members, options) in [
        (r#""stream":true"#, json!({"num_predict": 9})),
        (r#""options":null"#, json!({"num_predict": 9})),
        (r#""options":{"num_predict":4,"top_k":1}"#, json!({"num_predict": 4, "top_k": 1})),
        (r#""options":{"num_predict":-1}"#, json!({"num_predict": 9})),
        (r#""options":{"num_predict":0.5}"#, json!({"num_predict": 9})),
        (r#""options":{"num_predict":2,"num_pr\u0065dict":1e9}"#, json!({"num_predict": 9})),
        (r#""options":{"num_predict":2},"OPTIONS":{"num_predict":99}"#, json!({"num_predict": 2})),
    ] {
        let body = format!(r#"{{"model":"smol","prompt":"Hi",{members}}}"#);
        gateway.send(&Request::post("/api/generate", body).by("a")).await.ok();
        let seen = replica.last();
        assert_eq!(
            (&seen.json()["options"], seen.text().matches("num_pr").count()),
            (&options, 1),
            "{members}"
        );
    }
}

#[tokio::test]
async fn nothing_steers_or_manages_a_replica_unless_the_operator_allows_it() {
    let replica = ollama(&["smol:latest"]);
    let gateway = Gateway::start(&[&replica], "").await;
    let steering = || chat().set("keep_alive", 0).set("options", json!({"num_ctx": 99999, "seed": 1}));
    let response = gateway.send(&steering()).await.ok();
    assert_eq!(response.header("x-hopwise-removed"), "keep_alive, num_ctx");
    let seen = replica.last().json();
    assert_eq!((seen.get("keep_alive"), &seen["options"]), (None, &json!({"seed": 1})));

    let unload = Request::post("/api/generate", json!({"model": "smol", "prompt": "", "keep_alive": 0}));
    message(&gateway.send(&unload).await, 403, "not_allowed");
    for route in ["pull", "push", "create", "copy", "delete", "blobs/sha256:00", "ps", "me", "signout"] {
        for method in ["GET", "POST", "DELETE"] {
            message(&gateway.send(&Request::new(method, &format!("/api/{route}"))).await, 404, "not_found");
        }
    }
    assert_eq!(replica.deliveries(), 1);

    let gateway =
        Gateway::start(&[&replica], "[server]\nallow_fields = [\"keep_alive\", \"num_ctx\"]\n").await;
    gateway.send(&steering()).await.ok();
    let seen = replica.last().json();
    assert_eq!((&seen["keep_alive"], &seen["options"]["num_ctx"]), (&json!(0), &json!(99999)));
    gateway.send(&unload).await.ok();
}

#[tokio::test]
async fn requests_go_only_to_ollamas_even_when_they_are_the_busier_replicas() {
    let (replica, other) = (ollama(&["smol:latest"]), Mock::serving("vllm", &["smol", "big"]));
    let gate = Gate::new();
    replica.always(lines().send(WORD).wait(&gate).send(LAST).end());
    let mut clients = Vec::new();
    let mut gateways = Vec::new();
    for pools in [pool("main", &[&other, &replica]), pool("one", &[&other]) + &pool("two", &[&replica])] {
        let gateway = Gateway::ready(&pools).await;
        for turn in 0..8 {
            let request = chat().set("messages", json!([{"role": "user", "content": prose(turn, 50)}]));
            let mut client = gateway.open(&request).await;
            client.until(WORD).await;
            clients.push(client);
        }
        let refusal = message(&gateway.send(&chat().set("model", "big")).await, 404, "not_found");
        assert!(refusal.contains("/v1/chat/completions"), "{refusal}");
        gateways.push(gateway);
    }
    gate.open();
    assert_eq!((all_ok(&mut clients).await.len(), other.deliveries()), (16, 0));
}

#[tokio::test]
async fn a_tenant_sees_and_uses_only_its_own_models() {
    let replicas = [ollama(&["smol:latest", "secret:latest"]), ollama(&["other:1b"])];
    let config = tenant("a", "models = [\"smol\", \"nick\"]") + "[models.nick]\nmodel = \"other:1b\"\n";
    let gateway = Gateway::start(&replicas.each_ref(), &config).await;
    let entry = |name| json!({"name": name, "model": name, "size": 5, "details": {"parent_model": ""}});
    let tags = gateway.send(&Request::get("/api/tags").by("a")).await.ok().json();
    assert_eq!(tags, json!({"models": [entry("nick"), entry("smol:latest")]}));

    let show = |body: Value| Request::post("/api/show", body);
    replicas[1].always(Script::json(200, json!({"modelfile": "FROM /disk/blob", "template": "t"})));
    let shown = gateway.send(&show(json!({"model": "", "name": "nick"})).by("a")).await.ok().json();
    assert_eq!((shown, &replicas[1].last().json()["model"]), (json!({"template": "t"}), &json!("other:1b")));

    for request in
        [show(json!({"model": "secret"})), show(json!({"name": "secret"})), chat().set("model", "secret")]
    {
        message(&gateway.send(&request.by("a")).await, 403, "not_allowed");
    }
    for request in
        [chat(), show(json!({"model": "smol"})), Request::get("/api/tags"), Request::get("/api/version")]
    {
        message(&gateway.send(&request).await, 401, "invalid_api_key");
    }
    assert_eq!(replicas[0].deliveries(), 0);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_gateway_with_no_ollama_does_not_pass_for_one() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for path in ["/", "/api/version"] {
        assert_eq!(gateway.send(&Request::get(path)).await.status, 404);
    }
    assert_eq!(gateway.send(&Request::get("/api/tags")).await.ok().json(), json!({"models": []}));
}
