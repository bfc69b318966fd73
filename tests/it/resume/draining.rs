//! A drain's deadline moves streams, and one that cannot move loses nothing.

use super::*;

async fn drain(gateway: &Gateway, method: &str, replica: &Mock, query: &str) {
    gateway
        .admin(&Request::new(method, &format!("/api/replicas/{}/drain{query}", replica.name())))
        .await
        .ok();
}

const NOW: &str = "?deadline=1ms";

#[tokio::test]
async fn the_old_stream_is_closed_only_once_the_new_one_has_begun() {
    let gate = Gate::new();
    let rest = Script::new().wait(&gate).then(says(&[" two"])).then(ending(11, 1));
    let (mocks, gateway) = pair([says(&["one"]).hang(), rest], "").await;
    let mut client = gateway.begin(&ask()).await;
    let (old, new) = in_order(&mocks, client.head().await);
    drain(&gateway, "POST", old, NOW).await;
    new.await_deliveries(1).await;
    assert_eq!((old.running(), old.abandoned()), (1, 0));
    gate.open();
    let response = client.response().await.ok();
    assert_eq!((&*response.content(), reported(&response)), ("one two", (10, 2)));
    assert_eq!(hops(&response), [format!("{} drained {}", old.name(), new.name())]);
    assert_eq!(gateway.charged("default").await, (10, 2));
    old.await_abandoned(1).await;
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_stream_whose_move_fails_ends_where_it_was() {
    let gate = Gate::new();
    let stays = says(&["one"]).wait(&gate).token(" two").then(ending(10, 2));
    let (mocks, gateway) = pair([stays, Script::error(500)], "").await;
    let mut client = gateway.begin(&ask()).await;
    let (old, new) = in_order(&mocks, client.head().await);
    drain(&gateway, "POST", old, NOW).await;
    new.await_deliveries(1).await;
    gate.open();
    let response = client.response().await.ok();
    assert_eq!(response.relayed(), token("one") + &token(" two") + &finish() + &usage(10, 2) + DONE);
    assert_eq!(gateway.charged("default").await, (10, 2));
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_move_that_failed_is_tried_again() {
    let scripts = [says(&["one"]).hang(), Script::error(400), says(&[" two"]).then(ending(11, 1))];
    let (mocks, gateway) = pair(scripts, "").await;
    let mut client = gateway.begin(&ask()).await;
    drain(&gateway, "POST", in_order(&mocks, client.head().await).0, NOW).await;
    assert_eq!(client.response().await.ok().content(), "one two");
}

#[tokio::test]
async fn a_rolling_restart_moves_a_stream_there_and_back() {
    let scripts = [says(&["one"]).hang(), says(&[" two"]).hang(), says(&[" three"]).then(ending(12, 1))];
    let (mocks, gateway) = pair(scripts, "").await;
    let mut client = gateway.begin(&ask()).await;
    let (a, b) = in_order(&mocks, client.head().await);
    drain(&gateway, "POST", a, NOW).await;
    client.until(" two").await;
    drain(&gateway, "DELETE", a, "").await;
    drain(&gateway, "POST", b, NOW).await;
    let response = client.response().await.ok();
    assert_eq!((&*response.content(), reported(&response)), ("one two three", (10, 3)));
}

#[tokio::test]
async fn a_tool_call_stays_while_plain_text_moves() {
    let (mocks, gate): ([Mock; 2], _) = (Mock::several(), Gate::new());
    let [old, new] = &mocks;
    old.next(Script::stream().send(tool_call()).wait(&gate).finish()).next(says(&["one"]).hang());
    let gateway = resuming(&[old], "").await;
    let (mut call, mut text) = (gateway.begin(&ask()).await, gateway.begin(&ask()).await);
    gateway.reload(&(pool("main", &[old, new]) + RESUME)).unwrap();
    gateway.await_available(new, true).await;
    drain(&gateway, "POST", old, NOW).await;
    assert_eq!(text.response().await.ok().content(), "oneHello");
    gate.open();
    assert!(hops(&call.response().await.ok()).is_empty() && new.deliveries() == 1);
}
