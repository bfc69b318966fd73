//! Who gives way at `max_connections`.

use super::*;

#[tokio::test]
async fn idle_connections_give_way_to_a_request_whatever_they_have_sent() {
    let whole = Request::chat("Hi").by("a").bytes();
    for sent in [&b""[..], b"POST /v1/chat/comp", &whole, &Request::chat("No key").head()] {
        let (_replica, gateway) = two_tenants("", "server.max_connections = 4").await;
        let mut idle = Vec::new();
        for count in 1..=4 {
            let mut client = gateway.connect().await;
            client.write(sent).await;
            idle.push(client);
            gateway.await_metric("connections", &[], count.into()).await;
        }
        gateway.await_idle().await;
        gateway.send(&Request::chat("Hi").by("b")).await.ok();
        // One that has been idle for longer than a moment is closed for it.
        eventually("an idle connection to give way", async || {
            gateway.send(&Request::chat("Hi").by("b")).await.ok();
            gateway.metric("evictions_total", &[("cause", "idle")]).await > 0.0
        })
        .await;
        idle[0].closed().await;
    }
}

#[tokio::test]
async fn a_crowd_of_silent_connections_is_bounded_and_keeps_nobody_out() {
    let (_replica, gateway) = two_tenants("", "server.max_connections = 4").await;
    let _silent = futures_util::future::join_all((0..200).map(|_| gateway.connect())).await;
    gateway.send(&Request::chat("Hi").by("b")).await.ok();
    assert!(gateway.metric("connections", &[]).await <= 37.0);
}

#[tokio::test]
async fn a_tenant_that_holds_every_connection_gives_back_down_to_its_weight() {
    let (replica, gateway) = two_tenants("weight = 2", "server.max_connections = 6").await;
    let gate = Gate::new();
    replica.always(Script::held(&gate));
    let mut streams = Vec::new();
    for name in ["a", "a", "a", "a", "a", "a", "b", "b"] {
        streams.push(gateway.begin(&Request::stream("Hi").by(name)).await);
    }
    for name in ["a", "b"] {
        let refused = gateway.send(&Request::stream("Hi").by(name)).await;
        assert!(refused.error(503, "queue_full").contains("max_connections"));
    }
    gate.open();
    for (place, stream) in streams.iter_mut().enumerate() {
        let response = stream.response().await;
        if [4, 5].contains(&place) {
            assert_eq!(response.stream_error()["code"], "queue_full", "the newest of a's give way");
        } else {
            assert_eq!(response.ok().content(), "onetwo");
        }
    }
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_head_over_64_kib_is_refused_even_in_one_write() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let sized = |length: usize| {
        let bare = Request::chat("Hi").header("x-padding", "");
        let padding = "x".repeat(length - bare.head().len());
        bare.header("x-padding", padding)
    };
    for length in [65_537, 66_000, 100_000] {
        assert!(gateway.send(&sized(length)).await.error(400, "invalid_request").contains("64 KiB"));
    }
    gateway.send(&sized(65_536)).await.ok();
}
