//! Whose answers the cache keeps, and who may be given them.

use super::*;

fn fixed() -> Request {
    Request::stream("Hi").set("temperature", 0)
}

/// With no tenants, a replica that says `headers` and, once `gate` lets it, tells each caller its `x-user`.
async fn personal(headers: &'static str, gate: &Gate) -> (Mock, Gateway) {
    let (replica, gate) = (Mock::start(), gate.clone());
    replica.answer(move |seen| {
        let answer = Script::stream_with(headers).token(seen.header("x-user").unwrap_or("nobody")).finish();
        Script::new().wait(&gate).then(answer)
    });
    let gateway = Gateway::start(&[&replica], "cache = {}").await;
    (replica, gateway)
}

#[tokio::test]
async fn a_flood_fills_the_free_cache_and_evicts_only_its_own_answers() {
    let (replica, gateway) = two_tenants("", "cache.max_size = '200KB'").await;
    replica.always(embedding(9_000));
    let hits = async |name, seeds: std::ops::Range<usize>| {
        let mut count = 0;
        for seed in seeds {
            count += usize::from(gateway.send(&embed(seed).by(name)).await.ok().cache_says("hit"));
        }
        count
    };
    hits("a", 0..18).await;
    assert_eq!(hits("a", 0..18).await, 18, "what nobody else wants is usable");
    hits("b", 0..9).await;
    hits("a", 100..160).await;
    assert_eq!(hits("b", 0..9).await, 9);
    assert!(gateway.metric("cache_bytes", &[]).await <= 200_000.0);
}

#[tokio::test]
async fn a_private_answer_is_neither_stored_nor_shared() {
    for headers in [
        "cache-control: private\r\n",
        "Cache-Control: max-age=60\r\nCache-Control: Private=\"x\"\r\n",
        "cache-control: no-cache\r\n",
        "cache-control: No-Store\r\n",
        "cache-control: s-maxage=0\r\n",
        "vary: accept, *\r\n",
    ] {
        let gate = Gate::new();
        let (replica, gateway) = personal(headers, &gate).await;
        let owner = gateway.open(&fixed().header("x-user", "ann")).await;
        replica.await_deliveries(1).await;
        let mut clients = [owner, gateway.open(&fixed()).await];
        gateway.await_metric("tenant_in_flight", &[], 2.0).await;
        gate.open();
        let contents: Vec<_> = all_ok(&mut clients).await.iter().map(Response::content).collect();
        assert_eq!(contents, ["ann", "nobody"], "{headers}");
        assert_eq!(gateway.send(&fixed().header("x-user", "bob")).await.ok().content(), "bob", "{headers}");
        assert_eq!(gateway.metric("cache_entries", &[]).await, 0.0);
    }
}

#[tokio::test]
async fn an_answer_goes_only_to_requests_that_agree_in_what_it_varies_with() {
    let gate = Gate::new();
    let (replica, gateway) = personal("Vary: Accept-Language, X-User\r\n", &gate).await;
    let (ann, nobody) = (fixed().header("x-user", "ann"), fixed());
    let first = gateway.open(&ann).await;
    replica.await_deliveries(1).await;
    let mut clients = [first, gateway.open(&nobody).await, gateway.open(&ann).await];
    gateway.await_metric("tenant_in_flight", &[], 3.0).await;
    gate.open();
    let contents: Vec<_> = all_ok(&mut clients).await.iter().map(Response::content).collect();
    assert_eq!((contents, replica.deliveries()), (["ann", "nobody", "ann"].map(String::from).into(), 2));
    for (request, content, is_hit) in [
        (ann.header("x-other", 1), "ann", true),
        (nobody, "nobody", true),
        (fixed().header("x-user", "bob"), "bob", false),
    ] {
        let response = gateway.send(&request).await.ok();
        assert_eq!((response.content().as_str(), response.cache_says("hit")), (content, is_hit));
    }
}
