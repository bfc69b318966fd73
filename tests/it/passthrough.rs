//! A replica gets the bytes that the client sent, apart from documented edits.

use crate::support::*;

const ODD: &str = r#"{ "model":"m", "cache_salt":"a", "x_new":{"k":[1]}, "top_p":1.00, "seed":12345678901234567890123,
  "messages":[{"role":"user","content":"caf\u00e9 \/ é","x_inner":true}] }"#;

#[tokio::test]
async fn unknown_fields_and_spelling_reach_the_replica_unchanged() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let response = gateway.send(&Request::chat_body(ODD)).await.ok();
    assert_eq!(response.content(), "Hello");
    assert_eq!(replica.last().text(), ODD);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn the_binary_streams_an_answer() {
    let replica = Mock::start();
    let gateway = Served::start(&pool("main", &[&replica])).await;
    gateway.await_all_up().await;
    let response = gateway.send(&Request::stream("Hi")).await.ok();
    assert_eq!(response.relayed(), token("Hello") + &finish() + DONE);
    response.timing().assert_sums_to_ttft();
    replica.kill().await;
    gateway.await_available(&replica, false).await;
    replica.revive();
    gateway.await_available(&replica, true).await;
}
