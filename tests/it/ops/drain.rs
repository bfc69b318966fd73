//! SIGTERM.

use tokio::net::TcpStream;

use super::*;

async fn terminate(gateway: &Served) {
    gateway.process.signal("TERM");
    eventually("/readyz to fail", async || gateway.admin(&Request::get("/readyz")).await.status == 503).await;
}

#[tokio::test]
async fn sigterm_fails_readiness_finishes_all_work_and_exits_at_once() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.always(held(&gate));
    let mut gateway = Served::start(&(pool("main", &[&replica]) + "pools.main.max_in_flight = 1")).await;
    gateway.await_all_up().await;
    let _idle = gateway.connect().await;
    let stream = begin(&gateway, &Request::stream("Hi")).await;
    let queued = gateway.open(&Request::stream("Ho")).await;
    gateway.await_queued(1).await;

    terminate(&gateway).await;
    gateway.admin(&Request::get("/healthz")).await.ok();
    eventually("new connections to be refused", async || TcpStream::connect(gateway.address).await.is_err())
        .await;
    gate.open();
    assert_ends_whole(stream).await;
    assert_ends_whole(queued).await;
    // Long before drain_timeout, which is five minutes.
    assert!(gateway.process.exit().await.success());
    assert_eq!(gateway.process.stdout().lines().count(), 2, "both must be in the access log");
}

#[tokio::test]
async fn new_requests_are_served_during_drain_delay() {
    let replica = Mock::start();
    let gateway = Served::start(&(pool("main", &[&replica]) + "server.drain_delay = '1h'")).await;
    gateway.await_all_up().await;
    terminate(&gateway).await;
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().header("connection"), "close");
}

#[tokio::test]
async fn work_that_outlasts_drain_timeout_ends_with_an_error() {
    let replica = Mock::start();
    replica.next(held(&Gate::new())).next(Script::new().hang());
    let mut gateway = Served::start(&(pool("main", &[&replica]) + "server.drain_timeout = '100ms'")).await;
    gateway.await_all_up().await;
    let mut stream = begin(&gateway, &Request::stream("Hi")).await;
    let mut unanswered = gateway.open(&Request::chat("Ho")).await;
    replica.await_deliveries(2).await;

    gateway.process.signal("TERM");
    assert_eq!(stream.response().await.stream_error()["code"], "shutting_down");
    unanswered.response().await.error(503, "shutting_down");
    assert!(gateway.process.exit().await.success());
}

#[tokio::test]
async fn sigint_cuts_a_drain_short() {
    let replica = Mock::start();
    replica.next(held(&Gate::new()));
    let mut gateway = Served::start(&pool("main", &[&replica])).await;
    gateway.await_all_up().await;
    let mut stream = begin(&gateway, &Request::stream("Hi")).await;
    terminate(&gateway).await;
    gateway.process.signal("INT");
    assert!(!gateway.process.exit().await.success());
    assert!(!stream.response().await.complete, "a cut stream must not look whole");
}
