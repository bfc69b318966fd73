//! Each engine is recognised and spoken to in its own way, and one that talks nonsense still serves.
//!
//! The files in `recorded/` are answers of vLLM 0.32, llama.cpp and Dynamo's mocker. The mocks of SGLang,
//! TensorRT-LLM and Ollama follow the description of their protocols.

use crate::support::*;

fn text(body: impl AsRef<[u8]>) -> Script {
    Script::response(200, "", body)
}

fn recorded(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/it/recorded/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A replica of the model "smol". Where it has the gauges, 3 requests are running and 2 waiting.
fn engine(name: &str) -> Mock {
    let owner = if name == "tensorrt-llm" {
        "tensorrt_llm"
    } else if name == "sglang" {
        name
    } else {
        "library"
    };
    let mock = Mock::serving(owner, &["smol"]);
    match name {
        "vllm" => mock.page("/v1/models", text(recorded("vllm-models.json"))).page(
            "/metrics",
            text(recorded("vllm-metrics.txt").replacen("} 0.0", "} 3.0", 1).replacen("} 0.0", "} 2.0", 3)),
        ),
        "llama.cpp" => mock
            .page("/v1/models", text(recorded("llama-models.json")))
            .page("/props", text(r#"{"total_slots":2}"#))
            .page("/metrics", text(recorded("llama-metrics.txt").replace("processing 0", "processing 3").replace("deferred 0", "deferred 2"))),
        "dynamo" => mock
            .page("/v1/models", text(recorded("dynamo-models.json")))
            .page("/live", text(""))
            .page("/metrics", text("dynamo_frontend_inflight_requests{model=\"smol\"} 3\n")),
        "sglang" => mock.page("/ready", text("")).page(
            "/metrics",
            text("sglang:num_running_reqs{priority=\"\"} 3\nsglang:num_running_reqs{priority=\"1\"} 3\nsglang:num_queue_reqs 2\n"),
        ),
        "tensorrt-llm" => mock.page("/prometheus/metrics", text("trtllm_num_requests_running 3\ntrtllm_num_requests_waiting 2\n")),
        "ollama" => mock.page("/api/version", text(r#"{"version":"0.33.0"}"#)).page("/", text("Ollama is running")),
        _ => &mock,
    };
    mock
}

fn stream() -> Request {
    Request::stream("Hi").set("model", "smol")
}

#[tokio::test]
async fn each_engine_is_recognised_probed_and_scraped_in_its_own_way() {
    for (name, probe, never, load) in [
        ("vllm", "/health", "/props", json!([3, 2])),
        ("sglang", "/ready", "/health", json!([3, 2])),
        ("llama.cpp", "/health", "/ready", json!([3, 2])),
        ("tensorrt-llm", "/health", "/metrics", json!([3, 2])),
        ("dynamo", "/live", "/health", json!([3, null])),
        ("ollama", "/", "/metrics", json!([null, null])),
        ("generic", "/health", "/metrics", json!([null, null])),
    ] {
        let replica = engine(name);
        let gateway = Gateway::start(&[&replica], "").await;
        assert_eq!(gateway.replica(&replica).await["engine"], name);
        eventually(&format!("the load of {name}"), async || {
            let reported = gateway.replica(&replica).await["reported"].take();
            json!([reported["running"], reported["waiting"]]) == load
        })
        .await;
        let paths: Vec<_> = replica.probes().into_iter().map(|seen| seen.path).collect();
        assert!(paths.contains(&probe.into()) && !paths.contains(&never.into()), "{name}: {paths:?}");
        assert_eq!(replica.deliveries(), 0, "the gateway sends no inference of its own");
    }
}

#[tokio::test]
async fn a_salt_is_put_in_the_body_only_where_the_engine_takes_one() {
    for (name, on_chat, on_embeddings) in [
        ("vllm", true, true),
        ("sglang", true, false),
        ("llama.cpp", false, false),
        ("tensorrt-llm", true, false),
        ("dynamo", false, false),
        ("ollama", false, false),
        ("generic", false, false),
    ] {
        let replica = engine(name);
        let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
        let embeddings = Request::post("/v1/embeddings", json!({"model": "smol", "input": "Hi"}));
        for (request, salted) in [(stream().set("stream", false), on_chat), (embeddings, on_embeddings)] {
            gateway.send(&request.clone().by("a")).await.ok();
            let mut seen = replica.last().json();
            assert_eq!(seen.as_object_mut().unwrap().remove("cache_salt").is_some(), salted, "{name}");
            assert_eq!(seen.to_string().as_bytes(), request.body, "{name} is sent nothing else");
        }
    }
}

#[tokio::test]
async fn the_config_overrides_what_a_replica_calls_itself() {
    let replica = Mock::start();
    let gateway =
        Gateway::start(&[&replica], &format!("pools.main.engine = 'ollama'\n{}", tenant("a", ""))).await;
    gateway.send(&Request::chat("Hi").by("a")).await.ok();
    assert_eq!(gateway.replica(&replica).await["engine"], "ollama");
    assert_eq!(replica.last().json().get("cache_salt"), None);
}

#[tokio::test]
async fn recorded_answers_pass_unchanged_and_their_usage_and_times_are_read() {
    for (name, file, tokens, prefill_millis) in [
        ("vllm", "vllm", [[37, 0, 8], [37, 0, 8]], None),
        ("llama.cpp", "llama", [[37, 36, 12], [37, 0, 12]], Some(546.594)),
        ("dynamo", "dynamo", [[37, 0, 12], [31, 0, 2]], Some(18.038)),
    ] {
        let (events, document) =
            (recorded(&format!("{file}-stream.txt")), recorded(&format!("{file}-chat.json")));
        let (replica, streamed) = (engine(name), Script::stream().send(&events).end());
        replica.next(streamed.clone()).next(text(&document)).next(streamed);
        let gateway = Gateway::start(&[&replica], "").await;
        let asked = gateway.send(&stream().set("stream_options", json!({"include_usage": true}))).await.ok();
        let whole = gateway.send(&stream().set("stream", false)).await.ok();
        assert_eq!((asked.relayed(), whole.text()), (events, document));
        assert_eq!(whole.timing().get("engine-prefill"), prefill_millis, "{name}");
        let unasked = gateway.send(&stream()).await.ok().events();
        // What else the usage event says goes back to the chunk before it.
        let mut expected = asked.events();
        let usage = expected.pop().unwrap();
        for key in ["timings", "system_fingerprint"].into_iter().filter(|key| !usage[key].is_null()) {
            expected.last_mut().unwrap()[key] = usage[key].clone();
        }
        assert_eq!(unasked, expected);
        for (line, expected) in gateway.log(3).await.iter().zip([tokens[0], tokens[1], tokens[0]]) {
            assert_eq!(
                json!([line["prompt_tokens"], line["cached_tokens"], line["output_tokens"]]),
                json!(expected)
            );
        }
    }
}

#[tokio::test]
async fn dynamos_refusal_inside_a_200_becomes_its_true_status() {
    let replica = engine("dynamo");
    replica.always(Script::stream().send(recorded("dynamo-error-stream.txt")).end());
    let gateway = Gateway::start(&[&replica], "").await;
    let response = gateway.send(&stream()).await;
    assert!(
        response.status == 400 && response.json()["error"]["type"] == "invalid_request_error",
        "{response:?}"
    );
}

#[tokio::test]
async fn the_error_that_ollama_loses_is_put_back() {
    let replica = engine("ollama");
    replica.always(Script::stream().token("one").token("").end());
    let gateway = Gateway::start(&[&replica], "").await;
    assert_eq!(gateway.send(&stream()).await.stream_error()["code"], "replica_failed");
}

#[tokio::test]
async fn an_engines_slots_cap_what_it_is_sent() {
    let replica = Mock::serving("llamacpp", &["smol"]);
    replica.page("/props", text(r#"{"total_slots":2}"#)).always(Script::held(&Gate::new()));
    let gateway = Gateway::start(&[&replica], "").await;
    let _running = [gateway.begin(&stream()).await, gateway.begin(&stream()).await];
    let _waiting = gateway.enqueue(&stream(), 1).await;
    pause(100).await;
    assert_eq!(replica.deliveries(), 2);
}

#[tokio::test]
async fn garbage_for_metrics_fails_no_request() {
    let gauges = |value: &str| {
        let names =
            ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "num_preemptions_total"];
        let capacity = format!("vllm:cache_config_info{{kv_cache_size_tokens=\"{value}\"}} 1\n");
        text(names.map(|name| format!("vllm:{name} {value}\n")).concat() + &capacity)
    };
    let scripts = ["NaN", "+Inf", "-5", "1e300", "999999", "0.001", "None", "{"].map(gauges);
    let scripts = scripts.into_iter().chain([
        text(b"\xff{}\n}{ \n{\xc3"),
        Script::error(500),
        Script::new().raw("x").close(),
    ]);
    futures_util::future::join_all(scripts.map(|script| async move {
        let replica = Mock::start();
        replica.page("/metrics", script);
        let gateway = Gateway::start(&[&replica], "").await;
        let scrapes = || replica.probes().iter().filter(|seen| seen.path == "/metrics").count();
        eventually("a scrape to be over", async || scrapes() > 1).await;
        gateway.send(&Request::stream("Hi")).await.ok();
        gateway.send(&Request::chat("Hi").header("x-hopwise-ttft-ms", 20_000)).await.ok();
        assert_eq!(gateway.replica(&replica).await["state"], "up");
    }))
    .await;
}

#[tokio::test]
async fn garbage_for_usage_fails_no_request_and_ruins_no_account() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("a", "tokens_per_minute = 100000")).await;
    for value in [json!("many"), json!(-5), json!(1e300), json!(u64::MAX), json!([]), json!(null), json!(0)] {
        let counts = json!({"prompt_tokens": value, "completion_tokens": value, "prompt_tokens_details": {"cached_tokens": value}});
        for usage in [value.clone(), counts] {
            let last = json!({"choices": [{"finish_reason": "stop"}], "usage": usage, "timings": {"prompt_ms": value}});
            replica
                .next(Script::json(200, last.clone()))
                .next(Script::stream().token("x").send(event(last) + DONE).end());
            gateway.send(&Request::chat("Hi").by("a")).await.ok();
            gateway.send(&Request::stream("Hi").by("a")).await.ok();
        }
    }
    let (prompt, output) = gateway.charged("a").await;
    assert!((1..5000).contains(&(prompt + output)), "{prompt} and {output}");
    gateway.assert_idle().await;
}

#[tokio::test]
async fn check_connect_says_what_it_found_what_is_degraded_and_which_flag_would_fix_it() {
    let [vllm, llama, sglang, dead] = ["vllm", "llama.cpp", "sglang", "generic"].map(engine);
    sglang.page("/metrics", Script::error(404));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, pool("main", &[&vllm, &llama, &sglang, &dead]) + &tenant("a", "")).unwrap();
    let command = ["check", "--connect", "--config", file.path().to_str().unwrap()];
    let (passed, process) = Process::run(&command).await;
    let output = process.stdout();
    assert!(passed, "{output}");
    for (replica, expected) in [
        (&vllm, &["vllm", "smol", "2048", "11648", "--sample"][..]),
        (&llama, &["llama.cpp", "2 slots", "degraded", "no cache salt"]),
        (&sglang, &["sglang", "degraded", "--enable-metrics"]),
        (&dead, &["generic", "not recognised"]),
    ] {
        let section =
            output.split("\n\n").find(|section| section.contains(&format!("{}:", replica.name()))).unwrap();
        assert!(expected.iter().all(|text| section.contains(text)), "{section}");
        assert_eq!(replica.deliveries(), 0);
    }
    dead.kill().await;
    let (passed, process) = Process::run(&command).await;
    assert!(
        !passed && process.stdout().contains(&format!("{}: cannot serve", dead.name())),
        "{}",
        process.stdout()
    );
}

#[tokio::test]
async fn garbage_for_models_degrades_to_the_generic_dialect() {
    let deep = "[".repeat(100_000);
    for script in [
        text("<html>hello</html>"),
        text(b"\xff\xfe\x00"),
        text(deep),
        text(r#"{"data":7}"#),
        text(r#"{"data":[null,7,{"id":{}},{"id":""}]}"#),
        Script::error(404),
        Script::error(401),
        Script::error(500),
        text(" ".repeat(9 << 20)),
    ] {
        let replica = Mock::start();
        replica.page("/v1/models", script);
        let gateway = Gateway::from_toml(&pool("main", &[&replica])).await;
        gateway.await_all_up().await;
        assert_eq!(gateway.replica(&replica).await["engine"], "generic");
        assert_eq!(gateway.send(&Request::stream("Hi")).await.ok().content(), "Hello");
    }
}

#[tokio::test]
async fn what_an_engine_has_not_implemented_is_a_refusal_and_not_a_failure() {
    let replicas = ["dynamo"; 2].map(engine);
    replicas.iter().for_each(|replica| _ = replica.always(Script::error(501)));
    let gateway = Gateway::start(&replicas.each_ref(), "").await;
    gateway.send(&stream()).await.error(501, "mock");
    assert_eq!(replicas[0].deliveries() + replicas[1].deliveries(), 1);
}

fn set_awake(replica: &Mock, awake: bool) {
    let gauge = |state, on| {
        format!("vllm:engine_sleep_state{{engine=\"0\",sleep_state=\"{state}\"}} {}.0\n", u8::from(on))
    };
    replica.page(
        "/metrics",
        text(gauge("awake", awake) + &gauge("weights_offloaded", !awake) + &gauge("discard_all", false)),
    );
}

#[tokio::test]
async fn a_sleeping_vllm_gets_nothing_until_it_wakes() {
    let replica = Mock::start();
    set_awake(&replica, false);
    let gateway = Gateway::from_toml(&pool("main", &[&replica])).await;
    for _ in 0..2 {
        gateway.send(&Request::chat("Hi")).await.error(503, "no_replica");
        let shown = gateway.replica(&replica).await;
        assert!(shown["state"] == "asleep" && shown["reason"].is_string(), "{shown}");
        set_awake(&replica, true);
        gateway.await_available(&replica, true).await;
        gateway.send(&Request::chat("Hi")).await.ok();
        set_awake(&replica, false);
        gateway.await_available(&replica, false).await;
    }
}

#[tokio::test]
async fn an_ollama_with_no_models_serves_nothing() {
    let [empty, stocked] = [engine("ollama"), engine("ollama")];
    empty.models(Value::Null);
    let gateway = Gateway::from_toml(&pool("main", &[&empty, &stocked])).await;
    gateway.await_available(&stocked, true).await;
    eventually("the empty one to be up", async || gateway.replica(&empty).await["state"] == "up").await;
    let shown = gateway.replica(&empty).await;
    assert_eq!((&shown["models"], &shown["available"]), (&json!([]), &json!(false)));
    empty.models(json!([{"id": "smol:latest", "owned_by": "library"}]));
    gateway.await_available(&empty, true).await;
}

#[tokio::test]
async fn an_ollama_is_not_mistaken_for_the_owner_of_its_newest_model() {
    let replica = engine("ollama");
    replica.models(json!([{"id": "hf.co/nvidia/smol:latest", "owned_by": "nvidia"}]));
    let gateway = Gateway::start(&[&replica], "").await;
    assert_eq!(gateway.replica(&replica).await["engine"], "ollama");
}
