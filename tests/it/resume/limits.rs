//! When a broken stream ends with an error event after all.

use super::*;

#[tokio::test]
async fn with_resume_off_a_break_is_an_error_and_no_body_is_kept() {
    let (mocks, gate): ([Mock; 2], _) = (Mock::several(), Gate::new());
    first_gets(&mocks.each_ref(), says(&["one"]).wait(&gate).close());
    let gateway = Gateway::start(&mocks.each_ref(), "").await;
    let mut client = gateway.begin(&ask()).await;
    assert_eq!(gateway.metric("body_bytes", &[]).await, 0.0);
    gate.open();
    assert_eq!(client.response().await.stream_error()["code"], "replica_failed");
    assert_eq!((deliveries(&mocks), gateway.metric("resumes_total", &[]).await), (1, 0.0));
}

#[tokio::test]
async fn an_unbroken_stream_passes_byte_for_byte() {
    let (_mocks, gateway) = pair([says(&["one"]).send(": ping\r\n\r\n").then(ending(10, 1))], "").await;
    let expected = token("one") + ": ping\r\n\r\n" + &finish() + &usage(10, 1) + DONE;
    assert_eq!(gateway.send(&ask()).await.ok().relayed(), expected);
}

#[tokio::test]
async fn what_is_more_than_text_is_not_resumed() {
    for (request, sent, unsound) in [
        (ask(), token("one") + &tool_call(), 1.0),
        (ask(), delta(json!({"reasoning": "Hm"})), 1.0),
        (ask().set("response_format", json!({"type": "json_object"})), token("{"), 1.0),
        (ask().set("n", 2), token("one"), 0.0),
    ] {
        let (mocks, gateway) = pair([Script::stream().send(&sent).close()], "").await;
        assert_eq!(gateway.send(&request).await.stream_error()["code"], "replica_failed");
        assert_eq!((deliveries(&mocks), resumes(&gateway, "unsound").await), (1, unsound), "{sent}");
        gateway.assert_idle().await;
    }
}

#[tokio::test]
async fn a_response_is_not_resumed_if_it_is_to_be_stored() {
    let sent = [
        json!({"type": "response.output_item.added", "item": {"id": "m", "type": "message"}}),
        json!({"type": "response.output_text.delta", "delta": "one"}),
    ];
    for (store, expected) in [(true, 1), (false, 2)] {
        let (mocks, gateway) =
            pair([Script::stream().send(sent.clone().map(event).concat()).close(), Script::error(400)], "")
                .await;
        let body = json!({"model": MODEL, "input": "Hi", "stream": true, "store": store});
        assert!(gateway.send(&Request::post("/v1/responses", body)).await.text().contains("replica_failed"));
        assert_eq!(deliveries(&mocks), expected);
    }
}

#[tokio::test]
async fn a_continuation_that_does_not_follow_is_cut_off() {
    let reasons = Script::stream().send(delta(json!({"reasoning": "Hm"}))).hang();
    let (mocks, gateway) = pair([says(&["one"]).close(), reasons], "").await;
    let response = gateway.send(&ask()).await;
    assert!(response.stream_error()["code"] == "replica_failed" && !response.text().contains("Hm"));
    in_order(&mocks, &response).1.await_abandoned(1).await;
    assert_eq!((resumes(&gateway, "resumed").await, resumes(&gateway, "unsound").await), (0.0, 1.0));
    gateway.assert_idle().await;
}

#[tokio::test]
async fn with_no_sibling_the_error_comes_and_the_output_is_billed() {
    let replica = Mock::start();
    replica.always(says(&["one", " two"]).close());
    let gateway = resuming(&[&replica], "").await;
    assert_eq!(gateway.send(&ask()).await.stream_error()["code"], "replica_failed");
    assert_eq!((replica.deliveries(), resumes(&gateway, "failed").await), (1, 1.0));
    assert_eq!(gateway.charged("default").await.1, 2);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_sibling_that_gives_no_stream_leaves_the_error_and_the_bill_as_they_were() {
    for answer in [Script::error(400), Script::error(500), Script::completion("Hello", 99, 99)] {
        let (_mocks, gateway) = pair([says(&["one", " two"]).close(), answer], "").await;
        let response = gateway.send(&ask()).await;
        assert_eq!(
            (&*response.content(), &response.stream_error()["code"]),
            ("one two", &json!("replica_failed"))
        );
        assert_eq!((resumes(&gateway, "failed").await, gateway.charged("default").await.1), (1.0, 2));
        gateway.assert_idle().await;
    }
}

#[tokio::test]
async fn the_fourth_break_is_the_last() {
    let mocks: [Mock; 5] = Mock::several();
    in_turn(&mocks.each_ref(), ["a", "b", "c", "d"].map(|text| says(&[text]).close()));
    let gateway = resuming(&mocks.each_ref(), "").await;
    let response = gateway.send(&ask()).await;
    response.stream_error();
    assert_eq!((&*response.content(), deliveries(&mocks)), ("abcd", 4));
    assert_eq!((resumes(&gateway, "resumed").await, resumes(&gateway, "failed").await), (3.0, 1.0));
    assert_eq!(gateway.charged("default").await.1, 4);
}

#[tokio::test]
async fn resuming_spends_the_retry_budget() {
    // A replica that is full is not sick, so only the budget can stop these.
    let full = event(json!({"error": {"message": "Full", "code": 503}}));
    let mocks: [Mock; 2] = Mock::several();
    for mock in &mocks {
        mock.always(says(&["one"]).send(&full).end());
    }
    let gateway = resuming(&mocks.each_ref(), "").await;
    let spend_all = async { while hops(&gateway.send(&ask()).await).len() == 3 {} };
    within("a stream with fewer than three resumptions", spend_all).await;
    let resumed = resumes(&gateway, "resumed").await;
    assert!(resumed >= 200.0, "the budget holds 200, and ran out after {resumed}");
    gateway.assert_idle().await;
}

#[tokio::test]
async fn kept_bodies_count_against_body_memory_and_leave_room_for_new_requests() {
    let (kept, unkept) = (Gate::new(), Gate::new());
    let scripts = [&kept, &unkept].map(|gate| says(&["one"]).wait(gate).close());
    let (_mocks, gateway) = pair(scripts, "server = { max_body = '100KB', max_body_memory = '200KB' }").await;
    let request = Request::stream(&prose(1, 80_000));
    let (mut first, mut second) = (gateway.begin(&request).await, gateway.begin(&request).await);
    let held = gateway.metric("body_bytes", &[]).await;
    assert!((80_000.0..100_000.0).contains(&held), "{held}");
    unkept.open();
    second.response().await.stream_error();
    kept.open();
    assert_eq!(first.response().await.ok().content(), "oneHello");
    gateway.assert_idle().await;
}
