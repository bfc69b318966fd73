//! What the client, the next replica, the bill and the cache see of a break.

use super::*;

#[tokio::test]
async fn the_client_sees_one_answer_and_the_timing_shows_both_replicas() {
    let rest = Script::stream().pause(20).send(token(" three").replace(r#""c""#, r#""other""#));
    let (mocks, gateway) =
        pair([says(&["one", " two"]).close(), rest.then(ending(12, 1))], &tenant("a", "")).await;
    let response = gateway.send(&ask().set("max_tokens", 5).by("a")).await.ok();
    assert_eq!(response.content(), "one two three");
    assert!(response.events().iter().all(|event| event["id"] == "c") && response.text().ends_with(DONE));
    assert_eq!((reported(&response), gateway.charged("a").await), ((10, 3), (10, 3)));
    let (first, second) = in_order(&mocks, &response);
    let (asked, continued) = (first.last().json(), second.last().json());
    assert_eq!(json!([continued["messages"][1]["content"], continued["max_tokens"]]), json!(["one two", 3]));
    assert!(asked["cache_salt"].is_string() && asked["cache_salt"] == continued["cache_salt"]);
    assert_eq!(hops(&response), [format!("{} connection_closed {}", first.name(), second.name())]);
    let timing = response.final_timing().unwrap();
    timing.assert_sums_to_ttft();
    assert!(timing.millis("resume-1") >= 20.0, "{timing:?}");
    assert_eq!(resumes(&gateway, "resumed").await, 1.0);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn usage_that_the_client_did_not_ask_for_is_billed_and_hidden() {
    let (_mocks, gateway) =
        pair([says(&["one"]).close(), says(&[" two"]).then(ending(11, 1))], &tenant("a", "")).await;
    let response = gateway.send(&Request::stream("Hi").by("a")).await.ok();
    assert!(!response.text().contains("usage"), "{response:?}");
    assert_eq!(gateway.charged("a").await, (10, 2));
}

#[tokio::test]
async fn half_an_event_is_written_again() {
    let broken = says(&["one"]).send(&token(" two")[..40]).close();
    let (_mocks, gateway) = pair([broken, says(&[" two"]).then(ending(11, 1))], "").await;
    let response = gateway.send(&ask()).await.ok();
    assert_eq!((&*response.content(), response.text().matches("data:").count()), ("one two", 5));
}

#[tokio::test]
async fn two_breaks_add_up_and_may_return_to_the_first_replica() {
    let scripts =
        [says(&["one"]).close(), says(&[" two", " three"]).close(), says(&[" four"]).then(ending(13, 1))];
    let (mocks, gateway) = pair(scripts, "").await;
    let response = gateway.send(&ask().set("max_tokens", 9)).await.ok();
    assert_eq!((&*response.content(), hops(&response).len()), ("one two three four", 2));
    assert_eq!((reported(&response), gateway.charged("default").await), ((10, 4), (10, 4)));
    let last = in_order(&mocks, &response).0.last().json();
    assert_eq!(json!([last["messages"][1]["content"], last["max_tokens"]]), json!(["one two three", 6]));
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_continuation_that_fails_before_its_output_is_tried_elsewhere() {
    let mocks: [Mock; 3] = Mock::several();
    in_turn(
        &mocks.each_ref(),
        [says(&["one"]).close(), Script::error(500), says(&[" two"]).then(ending(11, 1))],
    );
    let gateway = resuming(&mocks.each_ref(), "").await;
    let response = gateway.send(&ask()).await.ok();
    assert_eq!((&*response.content(), gateway.charged("default").await), ("one two", (10, 2)));
    assert_eq!(mocks.each_ref().map(Mock::deliveries), [1, 1, 1]);
    response.final_timing().unwrap().assert_sums_to_ttft();
}

#[tokio::test]
async fn an_answer_that_has_had_its_tokens_is_ended_by_the_gateway() {
    for (request, more) in [(ask().set("max_tokens", 2), ""), (ask(), "max_output_tokens = 2")] {
        let (mocks, gateway) = pair([says(&["one", " two"]).close()], &tenant("a", more)).await;
        let response = gateway.send(&request.by("a")).await.ok();
        assert_eq!(response.events()[2]["choices"][0]["finish_reason"], "length");
        assert!(response.text().ends_with(DONE));
        assert_eq!((reported(&response).1, gateway.charged("a").await), (2, reported(&response)));
        assert_eq!((deliveries(&mocks), resumes(&gateway, "finished").await), (1, 1.0));
    }
}

#[tokio::test]
async fn a_finished_tool_call_that_lacks_its_terminator_is_ended_and_billed() {
    let (mocks, gateway) =
        pair([Script::stream().send(tool_call().repeat(20) + &finish()).close()], "").await;
    let response = gateway.send(&ask()).await.ok();
    assert!(response.text().ends_with(DONE) && reported(&response).1 >= 20, "{response:?}");
    assert_eq!((deliveries(&mocks), gateway.charged("default").await), (1, reported(&response)));
}

#[tokio::test]
async fn a_resumed_answer_is_shared_and_not_cached() {
    let gate = Gate::new();
    let scripts = [says(&["one"]).wait(&gate).close(), says(&[" two"]).then(ending(11, 1))];
    let (mocks, gateway) = pair(scripts, "cache.ttl = '5m'").await;
    let request = ask().set("temperature", 0);
    let mut clients = [gateway.begin(&request).await, gateway.begin(&request).await];
    gate.open();
    for response in all_ok(&mut clients).await {
        assert_eq!((&*response.content(), reported(&response)), ("one two", (10, 2)));
    }
    assert_eq!((deliveries(&mocks), gateway.charged("default").await), (2, (10, 2)));
    gateway.assert_idle().await;
    assert_eq!(gateway.send(&request).await.ok().content(), "Hello");
    assert!(gateway.send(&request).await.cache_says("hit"), "an unbroken answer is still cached");
}

#[tokio::test]
async fn a_shared_call_is_resumed_after_its_first_client_has_left() {
    let gate = Gate::new();
    let scripts = [says(&["one"]).wait(&gate).close(), says(&[" two"]).then(ending(11, 1))];
    let (_mocks, gateway) = pair(scripts, "cache.ttl = '5m'").await;
    let request = ask().set("temperature", 0);
    let (first, mut joiner) = (gateway.begin(&request).await, gateway.begin(&request).await);
    drop(first);
    gateway.await_metric("requests_in_flight", &[], 1.0).await;
    gate.open();
    assert_eq!(joiner.response().await.ok().content(), "one two");
    gateway.await_idle().await;
}

#[tokio::test]
async fn a_client_that_leaves_in_the_gap_cancels_the_continuation_and_pays_for_what_it_had() {
    let (mocks, gateway) = pair([says(&["one", " two"]).close(), Script::new().hang()], "").await;
    let mut client = gateway.begin(&ask()).await;
    let (_, second) = in_order(&mocks, client.until(" two").await);
    second.await_deliveries(1).await;
    drop(client);
    second.await_abandoned(1).await;
    gateway.await_idle().await;
    assert_eq!(gateway.charged("default").await.1, 2);
}

#[tokio::test]
async fn a_continuation_waits_in_the_queue_for_a_full_sibling() {
    let (dies, busy) = (Gate::new(), Gate::new());
    let scripts =
        [says(&["one"]).wait(&dies).close(), Script::held(&busy), says(&[" two"]).then(ending(11, 1))];
    let (mocks, gateway) = pair(scripts, "pools.main.max_in_flight = 1").await;
    let (mut client, mut other) = (gateway.begin(&ask()).await, gateway.begin(&ask()).await);
    let (first, _) = in_order(&mocks, client.head().await);
    first.kill().await;
    gateway.await_queued(1).await;
    busy.open();
    other.response().await.ok();
    assert_eq!(client.response().await.ok().content(), "one two");
    gateway.assert_idle().await;
}
