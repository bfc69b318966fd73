//! A dead replica is taken out and a recovered one comes back. Being busy or being misused is no sickness.

use crate::support::*;

async fn readiness(gateway: &Gateway) -> u16 {
    gateway.admin(&Request::get("/healthz")).await.ok();
    gateway.admin(&Request::get("/readyz")).await.status
}

#[tokio::test]
async fn a_dead_replica_is_taken_out_with_no_traffic_and_comes_back() {
    let [dies, lives] = Mock::several();
    let gateway = Gateway::start(&[&dies, &lives], "").await;
    dies.kill().await;
    gateway.await_available(&dies, false).await;
    for seed in 0..6 {
        assert_ne!(gateway.send(&Request::chat(&prose(seed, 100))).await.ok().route(), "retry");
    }
    lives.kill().await;
    dies.revive();
    gateway.await_available(&dies, true).await;
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().header("x-hopwise-replica"), dies.name());
}

#[tokio::test]
async fn a_replica_that_is_still_loading_joins_when_ready() {
    let replica = Mock::serving("llamacpp", &[MODEL]);
    let loading = Script::json(503, json!({"error": {"message": "Loading model", "code": 503}}));
    replica.page("/v1/models", loading.clone()).page("/health", loading);
    let gateway = Gateway::from_toml(&pool("main", &[&replica])).await;
    assert_eq!(readiness(&gateway).await, 503);
    let early = gateway.send(&Request::chat("Hi")).await;
    early.error(503, "no_replica");
    assert!(early.has("retry-after"));
    replica
        .models(json!([{"id": MODEL, "owned_by": "llamacpp"}]))
        .page("/health", Script::response(200, "", ""));
    eventually("readiness", async || readiness(&gateway).await == 200).await;
    gateway.send(&Request::chat("Hi")).await.ok();
}

#[tokio::test]
async fn a_failing_probe_stops_new_work_and_spares_running_streams() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.always(Script::held(&gate));
    let gateway = Gateway::start(&[&replica], "").await;
    let mut running = gateway.begin(&Request::stream("Hi")).await;
    replica.page("/health", Script::error(503));
    eventually("readiness to fail", async || readiness(&gateway).await == 503).await;
    gateway.send(&Request::chat("Hi")).await.error(503, "no_replica");
    gate.open();
    assert_eq!(running.response().await.ok().content(), "onetwo");
}

#[tokio::test]
async fn of_two_replicas_that_answer_no_probe_only_the_frozen_one_goes() {
    let [busy, frozen, sound] = [Mock::serving("vllm", &[MODEL, "own"]), Mock::start(), Mock::start()];
    let gate = Gate::new();
    let ticks = (0..2000).fold(Script::stream(), |script, _| script.token("x").wait(&gate));
    busy.next(ticks.finish());
    let gateway = Gateway::start(&[&busy, &frozen, &sound], "").await;
    let mut running = gateway.begin(&Request::stream("Hi").set("model", "own")).await;
    for path in ["/health", "/v1/models", "/metrics"] {
        busy.page(path, Script::new().hang());
        frozen.page(path, Script::new().hang());
    }
    let mut rounds_since_out = 0;
    eventually("the frozen replica to be out for a while", async || {
        gate.release(1);
        pause(50).await;
        assert_eq!(gateway.replica(&busy).await["state"], "up");
        rounds_since_out += u32::from(gateway.replica(&frozen).await["available"] == false);
        rounds_since_out > 8
    })
    .await;
    gate.open();
    assert_eq!(running.response().await.ok().content().len(), 2000);
}

#[tokio::test]
async fn when_no_replica_answers_its_probes_requests_are_still_tried() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    replica.page("/health", Script::new().hang()).page("/v1/models", Script::new().hang());
    eventually("the replica to be doubted", async || gateway.replica(&replica).await["state"] != "up").await;
    gateway.send(&Request::chat("Hi")).await.ok();
}

#[tokio::test]
async fn clients_mistakes_count_against_nobody() {
    let replicas = Mock::several::<2>();
    let gateway = Gateway::start(&replicas.each_ref(), "").await;
    // llama.cpp answers some mistakes with a 500, as every replica then does.
    for (status, seen) in [(400, 400), (429, 429), (500, 502)] {
        replicas.iter().for_each(|replica| _ = replica.always(Script::error(status)));
        for _ in 0..if status == 400 { 50 } else { 10 } {
            assert_eq!(gateway.send(&Request::chat("Hi")).await.status, seen);
        }
        for replica in &replicas {
            assert_eq!(gateway.replica(replica).await["state"], "up", "after {status}s");
        }
    }
    replicas.iter().for_each(|replica| _ = replica.always(Script::completion("Hello", 1, 1)));
    gateway.send(&Request::chat("Hi")).await.ok();
}

#[tokio::test]
async fn a_replica_that_fails_its_requests_is_rested_and_400s_between_do_not_save_it() {
    let [sick, sound] = Mock::several();
    (0..100).for_each(|_| _ = sick.next(Script::error(500)).next(Script::error(400)));
    let gate = Gate::new();
    // A loaded neighbour makes the idle, sick replica the first choice.
    sound.always(Script::held(&gate));
    let gateway = Gateway::start(&[&sick, &sound], "").await;
    let mut clients = Vec::new();
    while gateway.replica(&sick).await["state"] == "up" {
        assert!(sick.deliveries() < 20 && clients.len() < 200, "it is never taken out");
        let mut client = gateway.open(&Request::stream(&prose(clients.len() as u64, 100))).await;
        assert!([200, 400].contains(&client.head().await.status));
        clients.push(client);
    }
    assert_eq!(gateway.replica(&sick).await["available"], false);
}

#[tokio::test]
async fn saying_that_it_is_full_is_no_sickness() {
    let [full, other] = Mock::several();
    full.always(Script::error(503));
    other.always(Script::held(&Gate::new()));
    let gateway = Gateway::start(&[&full, &other], "").await;
    let mut clients = Vec::new();
    while full.deliveries() < 6 && clients.len() < 40 {
        clients.push(gateway.begin(&Request::stream(&prose(clients.len() as u64, 100))).await);
        assert_eq!(gateway.replica(&full).await["state"], "up");
    }
    assert!(full.deliveries() > 0);
}
