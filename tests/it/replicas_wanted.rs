//! `hopwise_replicas_wanted`, as an autoscaler reads it.

use crate::support::*;

const POOL: [(&str, &str); 1] = [("pool", "main")];

#[tokio::test]
async fn the_gauge_follows_a_queue_up_and_an_idle_pool_down_to_zero() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.next(Script::stream().token("one").wait(&gate).finish());
    let settings = "pools.main.max_in_flight = 1\npools.main.replica_startup = '1s'";
    let gateway = Gateway::start(&[&replica], settings).await;
    gateway.await_metric("replicas_wanted", &POOL, 0.0).await;

    let mut clients = vec![gateway.begin(&Request::stream("first")).await];
    gateway.await_metric("replicas_wanted", &POOL, 2.0).await;
    assert!(gateway.api("/api/replicas").await["pools"][0]["replicas_wanted"].as_u64() >= Some(2));
    clients.push(gateway.enqueue(&Request::stream("second"), 1).await);
    eventually("the waiter to count", async || gateway.metric("replicas_wanted", &POOL).await >= 3.0).await;

    gate.release(1);
    all_ok(&mut clients).await;
    gateway.await_metric("replicas_wanted", &POOL, 0.0).await;
}

#[tokio::test]
async fn a_request_that_is_refused_for_want_of_a_replica_asks_for_one() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("replicas");
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    std::fs::write(&file, format!("http://{closed}")).unwrap();
    let gateway = Gateway::from_toml(&format!("pools.main.replicas_file = {file:?}")).await;
    gateway.await_metric("replicas_wanted", &POOL, 0.0).await;
    gateway.send(&Request::stream("Hi")).await.error(503, "no_replica");
    assert_eq!(gateway.metrics().await.values("replicas_wanted", &POOL), [1.0]);
}

#[tokio::test]
async fn a_disaggregated_pool_asks_for_one_replica_of_each_stage() {
    let [prefill, decode] = Mock::several();
    let stages = format!("pools.main.prefill = ['{}']\npools.main.replica_startup = '1s'", prefill.url());
    let gateway = Gateway::start(&[&decode], &stages).await;
    gateway.await_metric("replicas_wanted", &POOL, 0.0).await;
    prefill.answer(|_| Script::new().hang());
    let _waiting = gateway.open(&Request::stream("Hi")).await;
    gateway.await_metric("stage_replicas_wanted", &[("stage", "decode")], 1.0).await;
    assert!(gateway.metric("stage_replicas_wanted", &[("stage", "prefill")]).await >= 1.0);
}
