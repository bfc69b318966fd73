//! What a response says about where it went and where its time went.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::support::*;

fn epoch_millis() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64() * 1e3
}

#[tokio::test]
async fn each_delay_shows_in_its_own_phase_and_the_phases_sum_to_ttft() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.next(Script::held(&gate)).next(Script::stream().pause(60).token("x").finish());
    let gateway = Gateway::start(&[&replica], "pools.main.max_in_flight = 1").await;
    let _running = gateway.begin(&Request::stream("Hi")).await;
    let (mut client, request) = (gateway.connect().await, Request::stream("Hi"));
    client.write(request.head()).await;
    gateway.await_metric("requests_in_flight", &[], 2.0).await;
    pause(40).await;
    client.write(&request.body).await;
    gateway.await_queued(1).await;
    pause(50).await;
    gate.open();
    let timing = client.response().await.ok().timing();
    for (phase, least) in [("upload", 40.0), ("queue", 50.0), ("replica", 60.0)] {
        assert!(timing.millis(phase) >= least, "{phase}: {timing:?}");
    }
    timing.assert_sums_to_ttft();
}

#[tokio::test]
async fn a_phase_that_did_not_happen_is_absent() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let first = gateway.send(&Request::chat("Hi")).await.ok().timing();
    assert_eq!(["connect", "tls", "retry"].map(|phase| first.get(phase).is_some()), [true, false, false]);
    first.assert_sums_to_ttft();
    let second = gateway.send(&Request::chat("Hi")).await.ok().timing();
    assert_eq!(second.get("connect").is_none(), replica.last().reused);
    second.assert_sums_to_ttft();
}

#[tokio::test]
async fn timestamps_are_in_order_and_agree_with_the_timing() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "server.name = 'edge'").await;
    let before = epoch_millis().floor();
    for start in [format!("t={:.3}", before / 1e3), format!("{before}"), format!("t={}", before * 1e3)] {
        let response = gateway.send(&Request::stream("Hi").header("x-request-start", &start)).await.ok();
        assert!(response.header("x-hopwise-timestamps").starts_with("edge;"));
        let stamps = ["client", "received", "dispatched", "sent", "first-token"].map(|name| {
            let stamp = response.parameter("x-hopwise-timestamps", name).unwrap();
            assert_eq!(stamp.split_once('.').unwrap().1.len(), 3, "{stamp}");
            stamp.parse::<f64>().unwrap()
        });
        assert!(
            stamps[0] == before && stamps.is_sorted() && stamps[4] <= epoch_millis() + 1.0,
            "{start}: {stamps:?}"
        );
        assert!((stamps[4] - stamps[1] - response.timing().millis("ttft")).abs() < 0.01);
    }
}

#[tokio::test]
async fn two_gateways_in_a_row_each_have_their_say() {
    let replica = Mock::start();
    replica.always(Script::stream_with("server-timing: gpu;dur=1.5\r\n").token("x").finish());
    let inner = Gateway::start(&[&replica], "server.name = 'inner'").await;
    let edge =
        Gateway::ready(&format!("server.name = 'edge'\npools.main.replicas = ['{}']", inner.url())).await;
    let response = edge.send(&Request::stream("Hi")).await.ok();
    let hops: Vec<_> = response
        .header("x-hopwise-timestamps")
        .split(',')
        .map(|hop| hop.trim().split(';').next().unwrap())
        .collect();
    assert_eq!(hops, ["edge", "inner"]);
    let timing = response.timing();
    timing.assert_sums_to_ttft();
    assert!(timing.millis("up-ttft") <= timing.millis("ttft"));
    assert_eq!(timing.get("up-up-gpu"), Some(1.5));
    assert_eq!(replica.last().header("x-request-id"), Some(response.header("x-request-id")));
    assert_eq!(response.headers.0.iter().filter(|(name, _)| name == "x-request-id").count(), 1);
}

#[tokio::test]
async fn a_callers_request_id_and_trace_go_on_to_the_replica() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let trace = "0af7651916cd43dd8448eb211c80319c";
    let request = Request::chat("Hi").header("traceparent", format!("00-{trace}-b7ad6b7169203331-01"));
    let response = gateway.send(&request.header("x-request-id", "mine")).await.ok();
    assert_eq!(
        (response.header("x-request-id"), replica.last().header("x-request-id")),
        ("mine", Some("mine"))
    );
    assert!(replica.last().header("traceparent").unwrap().starts_with(&format!("00-{trace}-")));
    let fresh = [gateway.send(&Request::chat("Hi")).await, gateway.send(&Request::chat("Hi")).await];
    assert_ne!(fresh[0].header("x-request-id"), fresh[1].header("x-request-id"));
}

#[tokio::test]
async fn a_streams_full_timing_is_a_comment_just_before_its_terminator() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.always(Script::held(&gate));
    let gateway = Gateway::start(&[&replica], "").await;
    let mut client = gateway.begin(&Request::stream("Hi")).await;
    pause(30).await;
    gate.open();
    let response = client.response().await.ok();
    let text = response.text();
    let last: Vec<_> = text.trim_end().rsplit('\n').take(2).collect();
    assert!(last[0] == "data: [DONE]" && last[1].starts_with(": server-timing "), "{last:?}");
    let timing = response.final_timing().unwrap();
    timing.assert_sums_to_ttft();
    assert_eq!(timing.millis("ttft"), response.timing().millis("ttft"));
    assert!(timing.millis("total") >= timing.millis("ttft") + 30.0);
}

#[tokio::test]
async fn a_stream_that_uses_ids_gets_no_comment() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for text in [
        format!("id: 1\n{}{}{DONE}", token("x"), finish()),
        format!("{}{}id:2\n{DONE}", token("x"), finish()),
    ] {
        replica.next(Script::stream().send(&text).end());
        assert_eq!(gateway.send(&Request::stream("Hi")).await.ok().text(), text);
    }
}

#[tokio::test]
async fn a_long_silent_stream_gets_its_head_early_with_comments() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.next(Script::new().wait(&gate).then(Script::stream().token("late").finish()));
    replica.next(Script::new().wait(&gate).then(Script::error(500)));
    let gateway = Gateway::start(&[&replica], "server.keepalive_after = '30ms'").await;
    let silent = async || {
        let mut client = gateway.open(&Request::stream("Hi")).await;
        let early = client.until("\n:").await;
        assert!(!early.text().contains("\n\n"), "a blank line would end an empty event: {early:?}");
        assert!(early.status == 200 && early.text().starts_with(':') && early.events().is_empty());
        assert_eq!(early.header("content-type"), "text/event-stream");
        assert_eq!(early.header("x-accel-buffering"), "no");
        gate.release(1);
        client.response().await
    };
    let served = silent().await.ok();
    assert_eq!(served.content(), "late");
    served.final_timing().unwrap().assert_sums_to_ttft();
    assert_eq!(silent().await.stream_error()["code"], "replica_failed");
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_queued_or_unstreamed_request_keeps_its_true_status() {
    let replica = Mock::start();
    replica.next(Script::new().pause(150).then(Script::error(500))).next(Script::held(&Gate::new()));
    let gateway =
        Gateway::start(&[&replica], "server.keepalive_after = '30ms'\npools.main.max_in_flight = 1").await;
    gateway.send(&Request::chat("Hi")).await.error(502, "replica_failed");
    let _running = gateway.begin(&Request::stream("Hi")).await;
    let queued = Request::stream("Hi").header("x-hopwise-ttft-ms", 200);
    gateway.send(&queued).await.error(503, "deadline_unreachable");
}

#[tokio::test]
async fn a_tenant_can_be_kept_from_seeing_timing_and_replicas() {
    let replica = Mock::start();
    replica.always(Script::stream_with("server-timing: gpu;dur=1\r\n").token("x").finish());
    let gateway = Gateway::start(&[&replica], &tenant("a", "hide_timing = true")).await;
    let shown = format!("{:?}", gateway.send(&Request::stream("Hi").by("a")).await.ok());
    assert!(
        !["server-timing", "x-hopwise-", &replica.name()].iter().any(|text| shown.contains(text)),
        "{shown}"
    );
}
