//! More connections than the gateway takes. loadtest/soak.py has the floods at full size.

use super::*;

#[tokio::test]
async fn every_connection_over_the_limit_is_told_so_and_open_streams_carry_on() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.next(held(&gate));
    let gateway = Gateway::start(&[&replica], "server.max_connections = 1").await;
    let stream = begin(&gateway, &Request::stream("Hi")).await;
    let refused = gateway.send(&Request::chat("Hi")).await;
    assert!(refused.error(503, "queue_full").contains("max_connections") && refused.has("retry-after"));

    let mut silent = futures_util::future::join_all((0..64).map(|_| gateway.connect())).await;
    for connection in &mut silent {
        connection.response().await.error(503, "queue_full");
    }
    gate.open();
    assert_ends_whole(stream).await;
    gateway.await_metric("connections", &[], 0.0).await;
    gateway.send(&Request::chat("Hi")).await.ok();
}
