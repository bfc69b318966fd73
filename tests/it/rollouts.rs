//! A canary takes a share of conversations and rolls itself back. Overflow serves what would be refused.

use crate::support::*;

async fn canary(settings: &str) -> (Mock, Mock, Gateway) {
    let [baseline, candidate] = Mock::several();
    let config = format!(
        "{}cache = {{}}\nmodels.m.canary = {{ pool = 'next', {settings} }}",
        pool("next", &[&candidate])
    );
    let gateway = Gateway::start(&[&baseline], &config).await;
    (baseline, candidate, gateway)
}

async fn scorecard(gateway: &Gateway) -> Value {
    gateway.api("/api/canaries").await["canaries"][0].take()
}

/// Starts conversations until the canary is rolled back, and returns the reason.
async fn until_rolled_back(gateway: &Gateway) -> String {
    let mut seed = 0;
    eventually("the rollback", async || {
        seed += 1;
        gateway.send(&Request::stream(&prose(seed, 50))).await;
        scorecard(gateway).await["weight"] == 0.0
    })
    .await;
    scorecard(gateway).await["rolled_back"].as_str().unwrap().into()
}

#[tokio::test]
async fn a_split_follows_its_weight_and_keeps_each_conversation_on_one_side() {
    let (baseline, candidate, gateway) = canary("weight = 0.25").await;
    let mut client = gateway.connect().await;
    for seed in 0..80 {
        let mut messages = vec![
            json!({"role": "system", "content": "Be brief."}),
            json!({"role": "user", "content": prose(seed, 50)}),
        ];
        let first = client.send(&Request::stream("").set("messages", messages.clone())).await.ok();
        messages.extend([
            json!({"role": "assistant", "content": "Hello"}),
            json!({"role": "user", "content": prose(seed + 100, 50)}),
        ]);
        let second = client.send(&Request::stream("").set("messages", messages)).await.ok();
        assert_eq!(first.header("x-hopwise-replica"), second.header("x-hopwise-replica"));
    }
    assert!((8..=32).contains(&(candidate.deliveries() / 2)), "{} of 80", candidate.deliveries() / 2);
    let card = scorecard(&gateway).await;
    for (side, replica) in [("baseline", &baseline), ("candidate", &candidate)] {
        assert_eq!(
            (&card[side]["samples"], &card[side]["error_rate"]),
            (&json!(replica.deliveries()), &json!(0.0))
        );
        assert!(
            ["ttft_ms", "tpot_ms", "total_ms"].iter().all(|time| card[side][time]["p95"].is_number()),
            "{card}"
        );
    }
    assert_eq!(card["weight"], 0.25, "a good candidate is not promoted");
}

#[tokio::test]
async fn a_failing_canary_rolls_back_on_enough_samples_and_only_a_person_restores_it() {
    let (baseline, candidate, gateway) = canary("weight = 0.5, min_samples = 10, max_error_rate = 0.2").await;
    candidate.always(Script::error(500));
    assert!(until_rolled_back(&gateway).await.contains("max_error_rate"));
    let failed = candidate.deliveries();
    assert!((10..=15).contains(&failed), "{failed}");
    let config = "cache = {}\nmodels.m.canary = { pool = 'next', weight = 0.5, min_samples = 10, max_error_rate = 0.2 }";
    gateway.reload(&(pool("main", &[&baseline]) + &pool("next", &[&candidate]) + config)).unwrap();
    for seed in 0..20 {
        gateway.send(&Request::chat(&prose(seed, 50))).await.ok();
    }
    assert_eq!((candidate.deliveries(), gateway.metric("canary_rolled_back", &[]).await), (failed, 1.0));
    candidate.always(Script::completion("fixed", 1, 1));
    gateway.admin(&Request::post("/api/canaries", json!({"model": MODEL, "weight": 1}))).await.ok();
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().content(), "fixed");
}

#[tokio::test]
async fn a_slow_canary_rolls_back() {
    let (_baseline, candidate, gateway) = canary("weight = 0.2, min_samples = 4, max_ttft_ratio = 1.5").await;
    candidate.answer(|seen| Script::new().pause(150).then(seen.answer("Hello", 10, 2)));
    assert!(until_rolled_back(&gateway).await.contains("max_ttft_ratio"));
}

#[tokio::test]
async fn clients_mistakes_do_not_roll_a_canary_back() {
    let (_baseline, candidate, gateway) = canary("weight = 1.0, min_samples = 5, max_error_rate = 0.1").await;
    candidate.always(Script::error(400));
    for seed in 0..20 {
        gateway.send(&Request::chat(&prose(seed, 50))).await.error(400, "mock");
    }
    assert_eq!(scorecard(&gateway).await["weight"], 1.0);
}

#[tokio::test]
async fn a_candidates_cached_answer_is_not_served_after_its_weight_is_gone() {
    let (_baseline, candidate, gateway) = canary("weight = 1.0").await;
    candidate.always(Script::completion("candidate", 1, 1));
    let request = Request::chat("Hi").set("temperature", 0);
    assert_eq!(gateway.send(&request).await.ok().content(), "candidate");
    gateway.admin(&Request::post("/api/canaries", json!({"model": MODEL, "weight": 0}))).await.ok();
    assert_eq!(gateway.send(&request).await.ok().content(), "Hello");
}

/// A main pool of one slot and no queue, and a class that overflows to `target`.
async fn overflowing(target: &str, spare_model: &str, more: &str) -> (Mock, Mock, Gateway) {
    let (main, spare) = (Mock::start(), Mock::serving("vllm", &[spare_model]));
    spare.answer(|seen| seen.answer("spare", 10, 2));
    let config = format!(
        "pools.main.max_in_flight = 1\ncache = {{}}\nclasses.flexible.overflow = {target}\n{}{more}",
        pool("spare", &[&spare])
    );
    let gateway = Gateway::start(&[&main], &config).await;
    (main, spare, gateway)
}

fn flexible() -> Request {
    Request::chat("Hi").set("temperature", 0).header("x-hopwise-class", "flexible")
}

#[tokio::test]
async fn overflow_takes_only_what_would_be_refused_says_so_and_is_not_cached() {
    for (target, model) in [("{ pool = 'spare' }", MODEL), ("{ model = 'small' }", "small")] {
        let ((main, spare, gateway), gate) =
            (overflowing(target, model, "pools.main.max_queue = 0").await, Gate::new());
        main.next(Script::held(&gate));
        let mut running = gateway.begin(&flexible().set("stream", true)).await;
        gateway.send(&Request::chat("Hi")).await.error(503, "queue_full");
        let response = gateway.send(&flexible()).await.ok();
        assert_eq!((&*response.content(), response.route()), ("spare", "overflow"));
        assert_eq!(spare.last().json()["model"], model);
        response.timing().assert_sums_to_ttft();
        gate.open();
        running.response().await.ok();
        assert_eq!(gateway.send(&flexible()).await.ok().content(), "Hello");
        assert_eq!(spare.deliveries(), 1);
        gateway.assert_idle().await;
    }
}

#[tokio::test]
async fn a_passed_deadline_an_overloaded_engine_and_a_dead_pool_overflow_too() {
    let (main, spare, gateway) = overflowing("{ pool = 'spare' }", MODEL, "").await;
    main.next(Script::error(503)).next(Script::held(&Gate::new()));
    assert_eq!(gateway.send(&flexible()).await.ok().route(), "overflow");
    let _running = gateway.begin(&Request::stream("Hi")).await;
    assert_eq!(gateway.send(&flexible().header("x-hopwise-ttft-ms", 300)).await.ok().route(), "overflow");
    main.kill().await;
    assert_eq!(gateway.send(&flexible()).await.ok().route(), "overflow");
    spare.always(Script::error(503));
    assert!(gateway.send(&flexible()).await.status >= 500, "it overflows once");
}

#[tokio::test]
async fn a_pool_that_has_never_been_up_overflows_too() {
    let (main, spare) = (Mock::start(), Mock::serving("vllm", &["small"]));
    main.kill().await;
    let pools = pool("main", &[&main]) + &pool("spare", &[&spare]);
    let gateway = Gateway::from_toml(&(pools + "classes.flexible.overflow.model = 'small'")).await;
    gateway.await_metric("replica_available", &[("pool", "spare")], 1.0).await;
    gateway.send(&Request::chat("Hi")).await.error(503, "no_replica");
    assert_eq!(gateway.send(&flexible()).await.ok().route(), "overflow");
}

#[tokio::test]
async fn a_tenants_limit_does_not_overflow() {
    let (_main, spare, gateway) =
        overflowing("{ pool = 'spare' }", MODEL, &tenant("a", "requests_per_minute = 1")).await;
    gateway.send(&flexible().by("a")).await.ok();
    gateway.send(&flexible().set("seed", 1).by("a")).await.error(429, "rate_limit_exceeded");
    assert_eq!(spare.deliveries(), 0);
}

#[tokio::test]
async fn an_overflow_is_charged_to_the_model_that_served_it() {
    let prices = "models.m.price.output = 1000000.0\nmodels.small.price.output = 500000.0";
    let (main, _spare, gateway) = overflowing("{ model = 'small' }", "small", prices).await;
    main.always(Script::error(503));
    assert_eq!(gateway.send(&flexible()).await.ok().route(), "overflow");
    assert_eq!(gateway.metric("tenant_cost_total", &[]).await, 1.0);
    assert_eq!(gateway.metric("tenant_tokens_total", &[("model", "small"), ("kind", "output")]).await, 2.0);
}

#[tokio::test]
async fn a_tenant_does_not_overflow_to_a_model_that_it_may_not_use() {
    let tenants = tenant("a", "models = ['m']") + &tenant("b", "models = ['m', 'small']");
    let (main, spare, gateway) = overflowing("{ model = 'small' }", "small", &tenants).await;
    main.always(Script::error(503));
    gateway.send(&flexible().by("a")).await.error(503, "replica_failed");
    assert_eq!(spare.deliveries(), 0);
    assert_eq!(gateway.send(&flexible().by("b")).await.ok().route(), "overflow");
}
