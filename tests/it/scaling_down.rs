//! Pools that wait for a replica to be started, and replicas that hand their conversations over.

use tempfile::TempDir;

use crate::support::*;

const WAITS: &str = "pools.main.wait_for_replica = '5m'\n";
const NAMES_MODEL: &str = "pools.main.models = ['m']\n";

async fn add(gateway: &Gateway, replica: &Mock) {
    gateway.admin(&Request::post("/api/replicas", json!({"url": replica.url(), "pool": "main"}))).await.ok();
}

async fn listed(gateway: &Gateway) -> Vec<Value> {
    let list = gateway.send(&Request::get("/v1/models")).await.ok().json();
    list["data"].as_array().unwrap().iter().map(|entry| entry["id"].clone()).collect()
}

fn drain(replica: &Mock, query: &str) -> Request {
    Request::post(&format!("/api/replicas/{}/drain?{query}", replica.name()), "")
}

#[tokio::test]
async fn an_empty_pool_is_ready_lists_its_models_and_keeps_requests_until_a_replica_comes() {
    let config = format!("{WAITS}{NAMES_MODEL}server.keepalive_after = '20ms'\n");
    let gateway = Gateway::from_toml(&config).await;
    gateway.admin(&Request::get("/readyz")).await.ok();
    gateway.send(&Request::get("/health")).await.ok();
    assert_eq!(listed(&gateway).await, [MODEL]);
    gateway.send(&Request::chat("Hi").set("model", "misspelt")).await.error(503, "no_replica");
    assert_eq!(gateway.metric("replicas_wanted", &[]).await, 0.0, "a typo must not start a GPU");

    let mut whole = gateway.enqueue(&Request::chat("Hi"), 1).await;
    let mut stream = gateway.enqueue(&Request::stream("Hi"), 2).await;
    stream.until(": waiting for a replica\n").await;
    drop(gateway.enqueue(&Request::chat("Never mind"), 3).await);
    gateway.await_queued(2).await;

    let replica = Mock::start();
    add(&gateway, &replica).await;
    assert_eq!(whole.response().await.ok().header("x-hopwise-replica"), replica.name());
    assert!(stream.response().await.ok().text().contains(DONE));
    assert_eq!(replica.deliveries(), 2);
    gateway.await_idle().await;
}

#[tokio::test]
async fn a_pool_whose_file_is_emptied_keeps_the_models_that_it_last_saw() {
    let ([old, new], folder) = (Mock::several(), TempDir::new().unwrap());
    let (other, file) = (Mock::serving("vllm", &["other"]), folder.path().join("replicas"));
    std::fs::write(&file, old.url()).unwrap();
    let config = format!("{WAITS}pools.main.replicas_file = {}\n", json!(file)) + &pool("others", &[&other]);
    let gateway = Gateway::from_toml(&config).await;
    gateway.await_available(&old, true).await;
    gateway.await_available(&other, true).await;
    std::fs::write(&file, "").unwrap();
    eventually("the replica to leave", async || {
        gateway.api("/api/replicas").await["pools"][0]["replicas"] == json!([])
    })
    .await;
    // Longer than any pool waits for a successor.
    pause(1100).await;
    assert_eq!(listed(&gateway).await, [MODEL, "other"]);
    let mut client = gateway.enqueue(&Request::chat("Hi"), 1).await;
    std::fs::write(&file, new.url()).unwrap();
    assert_eq!(client.response().await.ok().header("x-hopwise-replica"), new.name());
}

#[tokio::test]
async fn a_request_that_finds_the_last_replica_stopped_waits_for_it() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], WAITS).await;
    replica.kill().await;
    let mut client = gateway.enqueue(&Request::chat("Hi"), 1).await;
    gateway.admin(&Request::get("/readyz")).await.ok();
    replica.revive();
    client.response().await.ok();
}

#[tokio::test]
async fn a_deadline_a_fallback_and_an_overflow_do_not_wait() {
    let spare = Mock::start();
    let base = format!("{WAITS}{NAMES_MODEL}{}pools.spare.private = true\n", pool("spare", &[&spare]));
    let gateway = Gateway::ready(&(base.clone() + "classes.c.overflow = { pool = 'spare' }\n")).await;
    gateway.send(&Request::chat("Hi").header("x-hopwise-ttft-ms", 60_000)).await.error(503, "no_replica");
    let overflowed = gateway.send(&Request::chat("Hi").header("x-hopwise-class", "c")).await.ok();
    assert_eq!(overflowed.header("x-hopwise-replica"), spare.name());

    gateway.reload(&(base + "models.m.fallback = [{ pool = 'spare' }]\n")).unwrap();
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().header("x-hopwise-replica"), spare.name());
}

#[tokio::test]
async fn a_wait_that_runs_out_says_so() {
    let config = "pools.main.wait_for_replica = '300ms'\nserver.keepalive_after = '20ms'\n";
    let gateway = Gateway::from_toml(config).await;
    let message = gateway.send(&Request::chat("Hi")).await.error(503, "no_replica");
    assert!(message.contains("wait_for_replica is 300ms"), "{message}");
    gateway.await_idle().await;
}

#[tokio::test]
async fn a_request_that_waits_in_a_pool_which_a_reload_removes_follows_its_model() {
    let gateway = Gateway::from_toml(WAITS).await;
    let mut client = gateway.enqueue(&Request::chat("Hi"), 1).await;
    let replica = Mock::start();
    gateway.reload(&pool("renamed", &[&replica])).unwrap();
    client.response().await.ok();
}

#[tokio::test]
async fn a_replica_that_hands_over_keeps_only_its_conversations_and_then_drains() {
    let [leaver, other] = Mock::several();
    let gateway = Gateway::start(&[&leaver], "pools.main.handover = '300d'\n").await;
    let turn = |conversation, turn: usize| Request::chat(&prose(conversation, 40_000 + turn * 100));
    gateway.send(&turn(1, 0)).await.ok();
    add(&gateway, &other).await;
    gateway.await_available(&other, true).await;
    assert_eq!(gateway.admin(&drain(&leaver, "")).await.ok().json()["handing_over"], true);
    assert_eq!(gateway.replica(&leaver).await["handing_over"], true);

    assert_eq!(gateway.send(&turn(1, 1)).await.ok().header("x-hopwise-replica"), leaver.name());
    for conversation in 2..6 {
        assert_eq!(gateway.send(&turn(conversation, 0)).await.ok().header("x-hopwise-replica"), other.name());
    }
    assert_eq!(gateway.admin(&drain(&leaver, "wait=50ms")).await.status, 504, "it is idle, but not done");

    gateway.admin(&drain(&leaver, "handover=100ms&wait=20s")).await.ok();
    assert_eq!(gateway.replica(&leaver).await["available"], false);
    assert_eq!(gateway.send(&turn(1, 2)).await.ok().header("x-hopwise-replica"), other.name());
}
