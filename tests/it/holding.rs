//! Turns that are held for cache space: how they are kept alive, how they end, and where that shows.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::support::*;

/// The replica's cache has room for four conversations and a half.
const CONVERSATION_BYTES: usize = 20_000;
const RESIDENTS: usize = 4;
const CACHE_TOKENS: usize = 22_500;
const COLD_PREFILL_MS: u64 = 250;

/// The turn with which each resident stays on the replica.
const LAST_TURN: usize = 3;

/// A gateway whose one replica is full of conversations that are in the middle of a turn.
struct Crowded {
    gateway: Gateway,
    replica: Mock,
    /// Lets those turns end.
    gate: Gate,
    residents: Vec<Connection>,
    /// Those of the residents, as they moved in.
    earlier_holds: f64,
}

impl Crowded {
    /// `config` takes effect once it is full.
    async fn start(config: &str) -> Self {
        let (replica, gate) = (Mock::start(), Gate::new());
        // It says that it has memory for more to run, so that nothing but the cache makes a request wait.
        let metrics = format!(
            "vllm:kv_cache_usage_perc 0.5\nvllm:cache_config_info{{kv_cache_size_tokens=\"{CACHE_TOKENS}\"}} 1\n"
        );
        replica.page("/metrics", Script::response(200, "", metrics)).answer(caching(gate.clone()));
        let gateway = Gateway::start(&[&replica], "").await;
        let visit = async |conversation, number| gateway.send(&turn(conversation, number)).await.ok();
        // Hits show that the cache works, and misses show where it ends. None of these comes back twice.
        for (conversation, number) in [(10, 0), (10, 1), (11, 1), (11, 2)] {
            visit(conversation, number).await;
        }
        for conversation in 20..26 {
            visit(conversation, 0).await;
        }
        for conversation in 20..23 {
            visit(conversation, 1).await;
        }
        let mut residents = Vec::new();
        for conversation in 0..RESIDENTS as u64 {
            for number in 0..LAST_TURN {
                visit(conversation, number).await;
            }
            residents.push(gateway.begin(&turn(conversation, LAST_TURN)).await);
        }
        gateway.reload(&(pool("main", &[&replica]) + config)).unwrap();
        let earlier_holds = gateway.metric("held_seconds_count", &[]).await;
        Self { gateway, replica, gate, residents, earlier_holds }
    }

    /// Waits until one request has ended after a hold.
    async fn await_one_hold(&self) {
        self.gateway.await_metric("held_seconds_count", &[("pool", "main")], self.earlier_holds + 1.0).await;
    }

    /// Sends a request, and returns once it is held.
    async fn hold(&self, request: &Request) -> Connection {
        let client = self.gateway.open(request).await;
        self.gateway.await_metric("queue_held_requests", &[], 1.0).await;
        client
    }

    async fn make_space(&mut self) {
        self.gate.open();
        all_ok(&mut self.residents).await;
    }
}

/// An engine that keeps the conversations that it saw last, and takes its time over any other.
fn caching(gate: Gate) -> impl Fn(&Seen) -> Script + Send {
    let cache = Mutex::new(VecDeque::<(Value, usize)>::new());
    move |seen| {
        let messages = seen.json()["messages"].as_array().unwrap().clone();
        let tokens = messages.iter().map(|message| message["content"].as_str().unwrap().len() / 4).sum();
        let mut cache = cache.lock();
        let found = cache.iter().position(|(opening, _)| *opening == messages[0]);
        let cached = found.and_then(|at| cache.remove(at)).map_or(0, |(_, tokens)| tokens);
        cache.push_front((messages[0].clone(), tokens));
        cache.truncate(RESIDENTS);
        let prefill = COLD_PREFILL_MS * (4 * (tokens - cached)) as u64 / CONVERSATION_BYTES as u64;
        let mut script = Script::stream().pause(prefill).token("Hello");
        if messages.len() > 2 * LAST_TURN {
            script = script.wait(&gate);
        }
        let usage = json!({"prompt_tokens": tokens, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached}});
        script.send(finish() + &event(json!({"choices": [], "usage": usage})) + DONE).end()
    }
}

fn turn(conversation: u64, number: usize) -> Request {
    let mut messages = vec![json!({"role": "user", "content": prose(conversation, CONVERSATION_BYTES)})];
    for _ in 0..number {
        messages.push(json!({"role": "assistant", "content": "Hello"}));
        messages.push(json!({"role": "user", "content": prose(99, 200)}));
    }
    Request::stream("").set("messages", messages)
}

fn newcomer() -> Request {
    turn(50, 0).header("x-request-id", "newcomer")
}

#[tokio::test]
async fn a_hold_shows_in_the_headers_the_verdict_the_log_and_the_metrics() {
    let mut scene = Crowded::start("").await;
    let mut client = scene.hold(&newcomer().header("x-stainless-timeout", "NOT_GIVEN")).await;
    let (pool, metrics) =
        (scene.gateway.api("/api/replicas").await["pools"][0].take(), scene.gateway.metrics().await);
    assert_eq!(json!([pool["held"], pool["queued"]]), json!([1, 1]));
    assert!(pool["working_set_tokens"].as_u64() > pool["capacity_tokens"].as_u64(), "{pool}");
    for name in
        ["working_set_tokens", "capacity_tokens", "replica_resident_tokens", "replica_capacity_tokens"]
    {
        assert!(metrics.sum(name, &[]) > 15_000.0, "{name} in {metrics:?}");
    }
    let short = scene.gateway.send(&Request::stream("Hi")).await.ok();
    assert_eq!(short.parameter("x-hopwise-route", "held-ms"), None);
    let is_long = async || scene.gateway.metric("queue_age_seconds", &[]).await > 0.5;
    eventually("a hold that outweighs a prefill", is_long).await;

    scene.make_space().await;
    let (response, gateway) = (client.response().await.ok(), &scene.gateway);
    let held: f64 = response.parameter("x-hopwise-route", "held-ms").unwrap().parse().unwrap();
    assert_eq!(
        (response.route(), response.header("x-hopwise-replica")),
        ("least-queue", &*scene.replica.name())
    );
    let timing = response.final_timing().unwrap();
    timing.assert_sums_to_ttft();
    assert!(timing.millis("held").floor() == held && held <= timing.millis("queue"), "{held}: {timing:?}");
    let verdict = gateway.api("/api/requests/newcomer").await["verdict"].take();
    let sentence = verdict["sentence"].as_str().unwrap();
    assert!(verdict["causes"].as_array().unwrap().contains(&json!("held-for-cache-space")), "{verdict}");
    assert!(sentence.contains("held for cache space") && sentence.contains("working set"), "{verdict}");
    let log = gateway.log(scene.replica.deliveries()).await;
    let line = log.iter().find(|line| line["id"] == "newcomer").unwrap();
    assert!(
        line["ms"]["held"] == timing.millis("held") && line["notes"]["working-set"].is_string(),
        "{line}"
    );
    scene.await_one_hold().await;
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_held_stream_and_one_that_joins_it_are_kept_alive_until_they_are_served() {
    let mut scene = Crowded::start("server.keepalive_after = '30ms'\ncache = {}").await;
    let (request, before) = (newcomer().set("temperature", 0), scene.replica.deliveries());
    let mut clients = [scene.hold(&request).await, scene.gateway.open(&request).await];
    for client in &mut clients {
        let early = client.until(": held for cache space\n: held for cache space\n").await;
        assert_eq!((early.status, early.header("x-hopwise-route")), (200, "held"));
        assert!(!early.has("x-hopwise-replica") && !early.text().contains("\n\n"), "{early:?}");
    }
    scene.make_space().await;
    let responses = all_ok(&mut clients).await;
    assert!(responses.iter().all(|response| response.content() == "Hello"));
    assert!(responses[0].final_timing().unwrap().millis("held") > 30.0);
    assert_eq!(scene.replica.deliveries(), before + 1);
    scene.gateway.assert_idle().await;
}

#[tokio::test]
async fn a_hold_that_runs_out_ends_in_an_error_that_says_why() {
    let scene = Crowded::start("server.keepalive_after = '30ms'\npools.main.max_wait = '400ms'").await;
    let says_why =
        |message: &str| message.contains("held for cache space") && message.contains("max_wait (400ms)");

    let whole = scene.gateway.send(&turn(51, 0).set("stream", false)).await;
    assert!(says_why(&whole.error(503, "deadline_unreachable")), "{whole:?}");
    assert!(
        whole.route() == "refused" && whole.parameter("x-hopwise-route", "held-ms").is_some(),
        "{whole:?}"
    );

    let stream = scene.gateway.send(&newcomer()).await;
    let error = stream.stream_error();
    assert!(
        error["code"] == "deadline_unreachable" && says_why(error["message"].as_str().unwrap()),
        "{error}"
    );
    assert!(stream.final_timing().unwrap().millis("held") > 30.0);
    assert_eq!(
        scene.gateway.api("/api/requests/newcomer").await["verdict"]["causes"],
        json!(["held-for-cache-space"])
    );

    let body = String::from_utf8(turn(52, 0).body).unwrap();
    let anthropic = scene.gateway.send(&Request::post("/v1/messages", body)).await;
    assert!(anthropic.text().contains("\nevent: error\n"), "{anthropic:?}");
    assert_eq!(anthropic.stream_error()["type"], "overloaded_error");
}

#[tokio::test]
async fn a_hold_ends_when_its_client_leaves_or_within_its_stated_patience() {
    let mut scene = Crowded::start("").await;
    drop(scene.hold(&newcomer()).await);
    scene.await_one_hold().await;
    assert_eq!(scene.gateway.metric("queue_held_requests", &[]).await, 0.0);

    let response = scene.gateway.send(&turn(51, 0).header("x-stainless-timeout", 1)).await;
    let held: u64 = response.parameter("x-hopwise-route", "held-ms").unwrap().parse().unwrap();
    // With no patience stated, it would be held for many times a cold prefill.
    assert!(
        held < 10 * COLD_PREFILL_MS && response.text().contains("timeout that the client stated"),
        "{response:?}"
    );
    scene.make_space().await;
    scene.gateway.await_idle().await;
}

#[tokio::test]
async fn the_probe_names_a_hold() {
    let scene = Crowded::start("server.keepalive_after = '30ms'\npools.main.max_wait = '400ms'").await;
    let url = scene.gateway.url();
    let (_, probe) = Process::run(&["probe", &url, "-n", "1", "--prompt-tokens", "5000", "--json"]).await;
    let report: Value = serde_json::from_str(&probe.stdout()).unwrap();
    assert_eq!(report["verdict"]["causes"], json!(["held-for-cache-space"]), "{report}");
}
