//! Changing a pool's members refuses nothing, and a replica that is going or doubted strands nobody.

use tempfile::TempDir;

use crate::support::*;

/// Keeps a replica from saying what it serves until the gate opens.
fn slow_to_probe(replica: &Mock, model: &str) -> Gate {
    let gate = Gate::new();
    let list = Script::json(200, json!({"object": "list", "data": [{"id": model, "owned_by": "vllm"}]}));
    replica.page("/v1/models", Script::new().wait(&gate).then(list));
    gate
}

fn freeze(replica: &Mock) {
    for path in ["/health", "/v1/models", "/metrics"] {
        replica.page(path, Script::new().hang());
    }
}

/// With one request running on `old` and one queued, `change` puts `new` in its place.
async fn assert_handed_over(gateway: &Gateway, old: &Mock, new: &Mock, change: impl AsyncFnOnce()) {
    let running_gate = Gate::new();
    old.next(Script::held(&running_gate));
    let mut running = gateway.begin(&Request::stream("Hi")).await;
    let mut queued = gateway.enqueue(&Request::chat("Hi"), 1).await;
    let probe_gate = slow_to_probe(new, MODEL);
    change().await;

    let before = gateway.metric("queue_requests", &[]).await as u32;
    let mut later = gateway.enqueue(&Request::chat("Hi"), before + 1).await;
    gateway.admin(&Request::get("/readyz")).await.ok();
    gateway.send(&Request::get(&format!("/v1/models/{MODEL}"))).await.ok();
    probe_gate.open();
    assert_eq!(later.response().await.ok().header("x-hopwise-replica"), new.name());
    running_gate.open();
    queued.response().await.ok();
    assert_eq!(running.response().await.ok().content(), "onetwo");
}

const ONE_AT_A_TIME: &str = "pools.main.max_in_flight = 1\n";

#[tokio::test]
async fn a_reload_that_replaces_every_replica_refuses_nothing() {
    let [old, new, prefill, bystander] =
        [Mock::start(), Mock::start(), Mock::start(), Mock::serving("vllm", &["b"])];
    let others = pool("others", &[&bystander]);
    for config in [
        pool("main", &[&new]),
        pool("renamed", &[&new]),
        pool("main", &[&bystander]) + &pool("successor", &[&new]),
        pool("main", &[&new]) + &format!("pools.main.prefill = ['{}']\n", prefill.url()),
        pool("renamed", &[&new]) + &pool("spare", &[&prefill]) + "classes.c.overflow = { pool = 'spare' }\n",
    ] {
        let gateway = Gateway::start(&[&old], &(others.clone() + ONE_AT_A_TIME)).await;
        assert_handed_over(&gateway, &old, &new, async || {
            gateway.reload(&(config + &others)).unwrap();
            // Every other newcomer is found first.
            eventually("one replica to be starting", async || {
                gateway.api("/api/replicas").await.to_string().matches("starting").count() == 1
            })
            .await;
        })
        .await;
    }
}

#[tokio::test]
async fn new_credentials_under_the_same_name_refuse_nothing() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], ONE_AT_A_TIME).await;
    let config = format!("pools.main.replicas = ['http://user:secret@{}']", replica.address());
    assert_handed_over(&gateway, &replica, &replica, async || gateway.reload(&config).unwrap()).await;
    assert!(replica.last().header("authorization").is_some());
}

#[tokio::test]
async fn a_file_that_replaces_every_replica_refuses_nothing() {
    let ([old, new], folder) = (Mock::several(), TempDir::new().unwrap());
    let file = folder.path().join("replicas");
    std::fs::write(&file, old.url()).unwrap();
    let gateway = Gateway::ready(&format!("{ONE_AT_A_TIME}pools.main.replicas_file = {}", json!(file))).await;
    assert_handed_over(&gateway, &old, &new, async || {
        std::fs::write(&file, new.url()).unwrap();
        eventually("the newcomer to be probed", async || !new.probes().is_empty()).await;
    })
    .await;
}

#[tokio::test]
async fn a_move_to_a_file_or_to_dns_waits_for_the_first_reading() {
    let ([old, new], folder) = (Mock::several(), TempDir::new().unwrap());
    let file = folder.path().join("replicas");
    std::fs::write(&file, new.url()).unwrap();
    for config in [
        format!("pools.main.replicas_file = {}", json!(file)),
        format!("pools.main.replicas = ['dns+{}']", new.url()),
    ] {
        let gateway = Gateway::start(&[&old], ONE_AT_A_TIME).await;
        assert_handed_over(&gateway, &old, &new, async || gateway.reload(&config).unwrap()).await;
    }
}

#[tokio::test]
async fn the_admin_api_may_add_and_remove_in_either_order() {
    let [old, new] = Mock::several();
    let add = Request::post("/api/replicas", json!({"url": new.url()}));
    let remove = Request::new("DELETE", &format!("/api/replicas/{}", old.name()));
    for calls in [[&add, &remove], [&remove, &add]] {
        let gateway = Gateway::start(&[&old], ONE_AT_A_TIME).await;
        assert_handed_over(&gateway, &old, &new, async || {
            for call in calls {
                gateway.admin(call).await.ok();
            }
        })
        .await;
    }
}

#[tokio::test]
async fn requests_find_their_model_among_several_new_pools() {
    let [old, one, other] = Mock::several();
    let gateway = Gateway::start(&[&old], "").await;
    let gates = [slow_to_probe(&one, "a"), slow_to_probe(&other, "b")];
    gateway.reload(&(pool("x", &[&one]) + &pool("y", &[&other]))).unwrap();
    let mut clients = Vec::new();
    for place in 1..=12 {
        clients
            .push(gateway.enqueue(&Request::chat(&prose(place.into(), 50)).set("model", "b"), place).await);
    }
    gates[0].open();
    gateway.await_available(&one, true).await;
    gates[1].open();
    for mut client in clients {
        assert_eq!(client.response().await.ok().header("x-hopwise-replica"), other.name());
    }
}

#[tokio::test]
async fn a_newcomer_that_fails_its_first_probe_ends_the_wait() {
    let [old, dead] = Mock::several();
    dead.kill().await;
    let gateway = Gateway::start(&[&old], "").await;
    gateway.reload(&pool("main", &[&dead])).unwrap();
    gateway.send(&Request::chat("Hi")).await.error(503, "no_replica");
    assert_eq!(gateway.admin(&Request::get("/readyz")).await.status, 503);
}

#[tokio::test]
async fn requests_leave_a_replica_that_freezes_after_it_was_removed() {
    let [old, new] = Mock::several();
    old.always(Script::new().hang());
    let gateway = Gateway::start(&[&old], "").await;
    let mut waiting = gateway.open(&Request::stream("Hi")).await;
    old.await_deliveries(1).await;
    gateway.reload(&pool("main", &[&new])).unwrap();
    gateway.await_available(&new, true).await;
    freeze(&old);
    assert_eq!(waiting.response().await.ok().header("x-hopwise-replica"), new.name());
}

#[tokio::test]
async fn a_silent_replica_is_a_last_resort_only_for_what_it_alone_lists() {
    let [silent, sound] = [Mock::serving("vllm", &[MODEL, "own"]), Mock::start()];
    sound.always(Script::held(&Gate::new()));
    let gateway = Gateway::start(&[&silent, &sound], "").await;
    freeze(&silent);
    eventually("it to seem frozen", async || gateway.replica(&silent).await["frozen"] == true).await;
    let mut streams = Vec::new();
    for seed in 0..8 {
        streams.push(gateway.begin(&Request::stream(&prose(seed, 100))).await);
    }
    assert_eq!(silent.deliveries(), 0);
    gateway.send(&Request::chat("Hi").set("model", "own")).await.ok();
}
