//! Identical cacheable requests in flight share one call, and no client can spoil it for the others.

use futures_util::future::join_all;

use crate::support::*;

async fn sharing(more: &str) -> (Mock, Gateway, Gate) {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &format!("cache.ttl = '5m'\n{more}")).await;
    (replica, gateway, Gate::new())
}

fn fixed() -> Request {
    Request::stream("Hi").set("temperature", 0)
}

/// Sends a request that has nothing to read yet, and returns once `count` are in the gateway.
async fn join(gateway: &Gateway, request: &Request, count: u32) -> Connection {
    let client = gateway.open(request).await;
    gateway.await_metric("tenant_in_flight", &[], count.into()).await;
    client
}

#[tokio::test]
async fn a_crowd_makes_one_call_and_pays_once() {
    for streamed in [false, true] {
        let (replica, gateway, gate) = sharing("").await;
        let held = gate.clone();
        replica.answer(move |seen| Script::new().wait(&held).then(seen.answer("Hello", 10, 2)));
        let request = fixed().set("stream", streamed);
        let mut clients = join_all((0..20).map(|_| gateway.open(&request))).await;
        gateway.await_metric("tenant_in_flight", &[], 20.0).await;
        gate.open();
        let responses = all_ok(&mut clients).await;
        assert!(responses.iter().all(|response| response.content() == "Hello"));
        assert_eq!(responses.iter().filter(|response| response.cache_says("collapsed")).count(), 19);
        assert_eq!((replica.deliveries(), gateway.charged("default").await), (1, (10, 2)));
        gateway.assert_idle().await;
    }
}

#[tokio::test]
async fn a_late_joiner_gets_the_events_so_far_and_outlives_the_first_client() {
    let (replica, gateway, gate) = sharing("").await;
    replica.always(Script::held(&gate));
    let first = gateway.begin(&fixed()).await;
    let mut joiner = gateway.begin(&fixed()).await;
    drop(first);
    gateway.await_metric("requests_in_flight", &[], 1.0).await;
    gate.open();
    assert_eq!(joiner.response().await.ok().content(), "onetwo");
    gateway.assert_idle().await;
    assert!(gateway.send(&fixed()).await.cache_says("hit"));
    assert_eq!(replica.deliveries(), 1);
}

#[tokio::test]
async fn the_call_is_cancelled_when_its_last_client_leaves() {
    for script in [Script::new().hang(), Script::stream().token("one").hang()] {
        let (replica, gateway, _) = sharing("").await;
        replica.always(script);
        let clients = [join(&gateway, &fixed(), 1).await, join(&gateway, &fixed(), 2).await];
        replica.await_deliveries(1).await;
        drop(clients);
        replica.await_abandoned(1).await;
        gateway.await_idle().await;
    }
}

#[tokio::test]
async fn the_first_clients_error_is_its_own() {
    for (script, status) in [(Script::error(429), 429), (Script::error(500), 502)] {
        let (replica, gateway, gate) = sharing("").await;
        replica.next(Script::new().wait(&gate).then(script));
        let mut first = join(&gateway, &fixed(), 1).await;
        let mut joiners = [join(&gateway, &fixed(), 2).await, join(&gateway, &fixed(), 3).await];
        gate.open();
        assert_eq!(first.response().await.status, status);
        for joiner in &mut joiners {
            assert_eq!(joiner.response().await.ok().content(), "Hello");
        }
        assert_eq!((replica.deliveries(), gateway.charged("default").await), (2, (10, 2)));
        assert_eq!(gateway.metric("tenant_requests_total", &[]).await, 3.0);
        gateway.assert_idle().await;
    }
}

#[tokio::test]
async fn a_no_cache_twin_that_is_refused_does_not_keep_the_first_answer_out_of_the_cache() {
    let replica = Mock::start();
    let config = format!("cache.ttl = '5m'\n{}", tenant("a", "max_concurrent = 1"));
    let (gateway, gate) = (Gateway::start(&[&replica], &config).await, Gate::new());
    replica.next(Script::held(&gate));
    let request = fixed().by("a");
    let mut first = gateway.begin(&request).await;
    let twin = request.clone().header("cache-control", "no-cache");
    gateway.send(&twin).await.error(429, "rate_limit_exceeded");
    gate.open();
    first.response().await.ok();
    gateway.await_idle().await;
    assert!(gateway.send(&request).await.cache_says("hit"));
    assert_eq!(replica.deliveries(), 1);
}

#[tokio::test]
async fn the_first_clients_deadline_is_its_own() {
    for header in ["x-hopwise-ttft-ms", "x-hopwise-timeout-ms"] {
        let (replica, gateway, gate) = sharing("pools.main.max_in_flight = 1").await;
        replica.next(Script::held(&gate));
        let _running = gateway.begin(&Request::stream("other")).await;
        let mut hasty = gateway.open(&fixed().header(header, 150)).await;
        pause(20).await;
        let mut patient = gateway.open(&fixed()).await;
        hasty.response().await.error(503, "deadline_unreachable");
        gate.open();
        assert_eq!(patient.response().await.ok().content(), "Hello");
    }
}

#[tokio::test]
async fn a_failure_after_the_first_token_reaches_every_client_as_an_error() {
    let (replica, gateway, gate) = sharing("").await;
    replica.next(Script::stream().token("one").wait(&gate).close());
    let mut clients = [gateway.begin(&fixed()).await, gateway.begin(&fixed()).await];
    gate.open();
    for client in &mut clients {
        assert_eq!(client.response().await.stream_error()["code"], "replica_failed");
    }
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_up_no_other() {
    let (replica, gateway, gate) = sharing("cache.max_entry = '1MiB'\nserver.write_timeout = '5m'").await;
    let event = token(&"x".repeat(60_000));
    let start = Script::stream().token("one").wait(&gate);
    replica.always((0..200).fold(start, |script, _| script.send(&event)).finish());
    let mut slow = gateway.begin(&fixed()).await;
    let mut quick = gateway.begin(&fixed()).await;
    gate.open();
    let whole = quick.response().await;
    assert!(whole.complete && whole.body.ends_with(DONE.as_bytes()) && whole.body.len() > 200 * event.len());
    // Too far behind to be served from the shared buffer, it must not be shown a gap as if it were whole.
    let late = slow.response().await;
    let tail = String::from_utf8_lossy(&late.body[late.body.len() - 400..]);
    assert!(tail.contains(r#"{"error":"#) || late.body.len() > 200 * event.len(), "{tail}");
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_joiners_deadline_still_counts_while_the_shared_call_is_queued() {
    let (replica, gateway, gate) = sharing("pools.main.max_in_flight = 1").await;
    replica.next(Script::held(&gate));
    let _running = gateway.begin(&Request::stream("other")).await;
    let mut patient = gateway.enqueue(&fixed(), 1).await;
    for header in ["x-hopwise-timeout-ms", "x-hopwise-ttft-ms"] {
        gateway.send(&fixed().header(header, 50)).await.error(503, "deadline_unreachable");
    }
    gate.open();
    patient.response().await.ok();
}
