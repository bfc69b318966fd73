//! The queue in front of a pool: its bounds, its deadlines and its order.

use futures_util::future::join_all;

use crate::support::*;

/// One replica with one slot, which the returned client holds until the gate opens.
async fn saturated(more: &str, first: Request) -> (Mock, Gateway, Gate, Connection) {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.next(Script::held(&gate));
    let gateway = Gateway::start(&[&replica], &format!("pools.main.max_in_flight = 1\n{more}")).await;
    let running = gateway.begin(&first).await;
    (replica, gateway, gate, running)
}

/// The `user` field of each request after the first, in the order served.
fn order(replica: &Mock) -> Vec<String> {
    replica.requests()[1..].iter().map(|seen| seen.json()["user"].as_str().unwrap().into()).collect()
}

async fn finish(mut clients: Vec<Connection>) {
    all_ok(&mut clients).await;
}

#[tokio::test]
async fn the_cap_on_a_replica_covers_the_whole_stream() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let slow = Script::stream().token("one").wait(&gate).token("two").wait(&gate).token("three").wait(&gate);
    replica.next(slow.finish());
    let gateway = Gateway::start(&[&replica], "pools.main.max_in_flight = 1").await;
    let mut clients = vec![gateway.open(&Request::stream("first")).await];
    for (seen, place) in ["one", "two", "three"].into_iter().zip(1..) {
        clients[0].until(seen).await;
        clients.push(gateway.enqueue(&Request::stream("later"), place).await);
        pause(100).await;
        assert_eq!(replica.deliveries(), 1);
        gate.release(1);
    }
    finish(clients).await;
    assert_eq!((replica.deliveries(), replica.peak()), (4, 1));
    gateway.assert_idle().await;
}

#[tokio::test]
async fn the_queue_bound_holds_and_a_departed_waiter_frees_its_place() {
    let (replica, gateway, gate, running) =
        saturated("pools.main.max_queue = 2", Request::stream("Hi")).await;
    let named = |user| Request::stream("Hi").set("user", user);
    let leaves = gateway.enqueue(&named("leaves"), 1).await;
    let stays = gateway.enqueue(&named("stays"), 2).await;
    let extra = named("extra");
    for response in join_all((0..17).map(|_| gateway.send(&extra))).await {
        response.error(503, "queue_full");
    }
    drop(leaves);
    gateway.await_queued(1).await;
    let late = gateway.enqueue(&named("later"), 2).await;
    gate.open();
    finish(vec![running, stays, late]).await;
    assert_eq!(order(&replica), ["stays", "later"]);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn the_queue_is_bounded_in_bytes_too() {
    let (_replica, gateway, ..) =
        &saturated("pools.main.max_queue_size = '10KB'", Request::stream("Hi")).await;
    let _waiting = gateway.enqueue(&Request::chat(&prose(1, 6000)), 1).await;
    gateway.send(&Request::chat(&prose(2, 6000))).await.error(503, "queue_full");
    assert!((6000.0..10_000.0).contains(&gateway.metric("queue_bytes", &[]).await));
}

#[tokio::test]
async fn expired_deadlines_all_end_the_same_way_and_reach_no_replica() {
    let (replica, gateway, gate, mut running) = saturated("", Request::stream("Hi")).await;
    let burst: [_; 24] = std::array::from_fn(|at| {
        let header = ["x-hopwise-ttft-ms", "x-hopwise-timeout-ms"][at % 2];
        Request::chat("Hi").set("stream", at < 12).header(header, at / 2 % 6)
    });
    for response in join_all(burst.iter().map(|request| gateway.send(request))).await {
        response.error(503, "deadline_unreachable");
        assert!(response.has("retry-after"));
    }
    gate.open();
    running.response().await.ok();
    gateway.assert_idle().await;
    assert_eq!(replica.deliveries(), 1);
}

#[tokio::test]
async fn a_deadline_that_an_idle_fleet_would_miss_is_not_to_be_retried() {
    let replica = Mock::start();
    replica.answer(|seen| Script::new().pause(40).then(seen.answer("Hello", 500, 2)));
    let gateway = Gateway::start(&[&replica], "").await;
    let mut seed = 0;
    eventually("the gateway to learn that the replica is too slow", async || {
        seed += 1;
        let before = replica.deliveries();
        let response =
            gateway.send(&Request::stream(&prose(seed, 2000)).header("x-hopwise-ttft-ms", 15)).await;
        if response.has("x-should-retry") {
            assert!(response.error(503, "deadline_unreachable").contains("predicted"));
            assert!(response.header("x-should-retry") == "false" && response.has("retry-after"));
            assert_eq!(replica.deliveries(), before);
        }
        response.has("x-should-retry")
    })
    .await;
}

#[tokio::test]
async fn a_missed_first_token_deadline_never_aborts_work_that_has_begun() {
    let replica = Mock::start();
    replica
        .always(Script::new().pause(700).then(Script::stream().token("one").pause(50).token("two").finish()));
    let gateway = Gateway::start(&[&replica], "").await;
    let request = Request::stream("Hi").header("x-hopwise-ttft-ms", 600).header("x-hopwise-tpot-ms", 1);
    assert_eq!(gateway.send(&request).await.ok().content(), "onetwo");
    assert_eq!(gateway.metric("target_requests_total", &[("on_time", "false")]).await, 1.0);
}

#[tokio::test]
async fn a_higher_class_goes_first() {
    let classes = "classes.urgent.priority = 10\nclasses.batch.priority = -10";
    let (replica, gateway, gate, running) = saturated(classes, Request::stream("Hi")).await;
    let classed = |class| Request::stream("Hi").set("user", class).header("x-hopwise-class", class);
    let batch = gateway.enqueue(&classed("batch"), 1).await;
    let plain = gateway.enqueue(&Request::stream("Hi").set("user", "plain"), 2).await;
    let urgent = gateway.enqueue(&classed("urgent"), 3).await;
    gate.open();
    finish(vec![running, batch, plain, urgent]).await;
    assert_eq!(order(&replica), ["urgent", "plain", "batch"]);
}

/// Queues 24 requests of tenant a, then 24 of b, and returns how many of the first 18 served were b's.
async fn share_of_b(settings_of_b: &str, bytes_of_a: usize) -> usize {
    let tenants = tenant("a", "") + &tenant("b", settings_of_b) + &tenant("c", "");
    let (replica, gateway, gate, running) = saturated(&tenants, Request::stream("Hi").by("c")).await;
    replica.answer(|seen| seen.answer("Hello", seen.body.len() as u64 / 4, 2));
    let mut clients = vec![running];
    for seed in 0..48 {
        let (name, bytes) = if seed < 24 { ("a", bytes_of_a) } else { ("b", 2000) };
        let request = Request::stream(&prose(seed, bytes)).set("max_tokens", 2).set("user", name);
        clients.push(gateway.open(&request.by(name)).await);
    }
    gateway.await_queued(48).await;
    gate.open();
    finish(clients).await;
    order(&replica)[..18].iter().filter(|name| *name == "b").count()
}

#[tokio::test]
async fn tenants_share_a_busy_replica_equally_whoever_came_first() {
    let share = share_of_b("", 2000).await;
    assert!((8..=10).contains(&share), "{share} of 18");
}

#[tokio::test]
async fn twice_the_weight_is_twice_the_share() {
    let share = share_of_b("weight = 2", 2000).await;
    assert!((11..=13).contains(&share), "{share} of 18");
}

#[tokio::test]
async fn the_share_is_of_work_and_not_of_requests() {
    let share = share_of_b("", 10_000).await;
    assert!((14..=16).contains(&share), "{share} of 18");
}

#[tokio::test]
async fn one_tenant_cannot_fill_the_queue_against_another() {
    let config = format!("pools.main.max_queue = 4\n{}{}", tenant("a", ""), tenant("b", ""));
    let (_replica, gateway, gate, _running) = saturated(&config, Request::stream("Hi").by("a")).await;
    let mut flood = Vec::new();
    for place in 1..=4 {
        flood.push(gateway.enqueue(&Request::stream("Hi").by("a"), place).await);
    }
    gateway.send(&Request::stream("Hi").by("a")).await.error(503, "queue_full");
    let mut other = gateway.open(&Request::stream("Hi").by("b")).await;
    gateway.await_metric("requests_total", &[("code", "queue_full")], 2.0).await;
    gate.open();
    other.response().await.ok();
    let flood = join_all(flood.iter_mut().map(Connection::response)).await;
    assert_eq!(flood.iter().filter(|response| response.status == 200).count(), 3);
}
