//! No tenant decides for the others what error budgets, canaries, the history or the retry budget say.

use crate::support::*;

async fn judged(gateway: &Gateway, on_time: &str) -> f64 {
    gateway.metric("target_requests_total", &[("on_time", on_time)]).await
}

fn slow(seen: &Seen) -> Script {
    Script::new().pause(60).then(Script::stream().token("a").pause(10).token("b").then(seen.ending(5, 2)))
}

const IMPOSSIBLE: [(&str, u32); 4] = [
    ("x-hopwise-ttft-ms", 0),
    ("x-hopwise-timeout-ms", 0),
    ("x-hopwise-timeout-ms", 5),
    ("x-hopwise-tpot-ms", 0),
];

#[tokio::test]
async fn a_deadline_that_nobody_could_meet_counts_against_no_objective_and_no_canary() {
    for class in ["classes.default = { ttft = '30s', objective = 0.99 }", ""] {
        let [baseline, candidate] = Mock::several();
        candidate.answer(slow);
        let canary =
            "models.m.canary = { pool = 'next', weight = 1.0, min_samples = 2, max_error_rate = 0.1 }";
        let config = format!("{}{canary}\n{class}", pool("next", &[&candidate]));
        let gateway = Gateway::start(&[&baseline], &config).await;
        for (seed, (header, millis)) in (0..).zip(IMPOSSIBLE.repeat(4)) {
            gateway.send(&Request::stream(&prose(seed, 50)).header(header, millis)).await;
        }
        gateway.await_metric("requests_total", &[], 16.0).await;
        assert!(gateway.metric("requests_total", &[("code", "ok")]).await < 16.0);
        assert_eq!(judged(&gateway, "false").await, 0.0, "{class}");
        assert_eq!(gateway.metric("canary_weight", &[]).await, 1.0);
    }
}

#[tokio::test]
async fn a_class_is_judged_by_its_own_targets_and_a_request_with_no_class_by_its_callers() {
    let replica = Mock::start();
    replica.answer(slow);
    let gateway = Gateway::start(&[&replica], "classes.c.ttft = '30s'\ncache = {}").await;
    let tight = Request::stream("Hi").header("x-hopwise-ttft-ms", 50);
    gateway.send(&tight).await;
    assert_eq!(judged(&gateway, "false").await, 1.0);
    let in_class = Request::stream("Hi").header("x-hopwise-class", "c");
    gateway.send(&in_class.clone().header("x-hopwise-ttft-ms", 50)).await;
    gateway.send(&in_class.clone().header("x-hopwise-timeout-ms", 40)).await;
    gateway.send(&in_class.clone().header("cache-control", "only-if-cached")).await.error(504, "not_cached");
    assert_eq!(judged(&gateway, "false").await, 1.0);
    replica.always(Script::error(500));
    gateway.send(&in_class).await.error(502, "replica_failed");
    assert_eq!(judged(&gateway, "false").await, 2.0);
}

#[tokio::test]
async fn a_floods_refused_excess_spends_no_budget_and_each_tenants_trouble_shows() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.always(Script::held(&gate));
    let limits = "pools.main.max_in_flight = 6\npools.main.max_queue = 0\nclasses.default.ttft = '30s'\n";
    let gateway = Gateway::start(&[&replica], &(tenant("a", "") + &tenant("b", "") + limits)).await;
    let (mut running, mut refused) = (Vec::new(), 0);
    for seed in 0..46 {
        let mut client = gateway.open(&Request::stream(&prose(seed, 50)).by("a")).await;
        refused += u32::from(client.head().await.status == 503);
        running.push(client);
    }
    assert!(refused >= 40, "{refused}");
    assert_eq!(judged(&gateway, "false").await, 0.0);
    let late = [("tenant", "a"), ("on_time", "false")];
    assert_eq!(gateway.metric("tenant_target_requests_total", &late).await, f64::from(refused));
    replica.always(Script::error(500));
    gate.open();
    gateway.await_idle().await;
    gateway.send(&Request::stream("Hi").by("b")).await.error(502, "replica_failed");
    assert_eq!(judged(&gateway, "false").await, 1.0);
}

#[tokio::test]
async fn one_tenant_cannot_roll_back_a_candidate_that_serves_another_and_both_together_can() {
    let [baseline, candidate] = Mock::several();
    let fails_for = |word: &'static str| {
        candidate.answer(move |seen| {
            if seen.text().contains(word) { Script::error(500) } else { seen.answer("Hi", 5, 1) }
        });
    };
    fails_for("POISON");
    let canary = "models.m.canary = { pool = 'next', weight = 1.0, min_samples = 5, max_error_rate = 0.2 }";
    let config = pool("next", &[&candidate]) + &tenant("a", "") + &tenant("b", "") + canary;
    let gateway = Gateway::start(&[&baseline], &config).await;
    for seed in 0..12 {
        gateway.send(&Request::chat(&prose(seed, 50)).by("b")).await.ok();
        gateway.send(&Request::chat(&format!("POISON {seed}")).by("a")).await.error(502, "replica_failed");
    }
    assert_eq!(gateway.metric("canary_weight", &[]).await, 1.0);
    fails_for("messages");
    for seed in 100..110 {
        gateway.send(&Request::chat(&prose(seed, 50)).by("b")).await;
    }
    assert_eq!(gateway.metric("canary_weight", &[]).await, 0.0);
}

#[tokio::test]
async fn a_tenant_that_copies_an_id_and_floods_hides_nothing_of_anothers() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &(tenant("a", "") + &tenant("b", ""))).await;
    let bad = Request::chat_body("{").header("x-request-id", "same");
    gateway.send(&bad.clone().by("b")).await.error(400, "invalid_request");
    let (mut client, flood) = (gateway.connect().await, bad.by("a"));
    for _ in 0..4200 {
        client.send(&flood).await;
    }
    let found = gateway.api("/api/requests/same").await;
    assert_eq!([&found["tenant"], &found["also_used_by"]], [&json!("b"), &json!(["a"])]);
    assert_eq!(gateway.api("/api/requests/same?tenant=a").await["tenant"], "a");
    for view in ["recent", "troubled", "slowest"] {
        let list = gateway.api(&format!("/api/requests?tenant=b&view={view}")).await;
        assert_eq!(list["requests"][0]["id"], "same", "{view}");
    }
}

#[tokio::test]
async fn a_tenant_whose_requests_always_fail_leaves_another_its_failover() {
    let replicas = Mock::several::<2>();
    let replicas = replicas.each_ref();
    let gateway = Gateway::start(&replicas, &(tenant("a", "") + &tenant("b", ""))).await;
    for replica in replicas {
        replica.always(Script::error(500));
    }
    let (mut client, delivered) =
        (gateway.connect().await, || replicas.map(Mock::deliveries).iter().sum::<usize>());
    within("the pool's retries to run out", async {
        loop {
            let before = delivered();
            client.send(&Request::chat("POISON").by("a")).await;
            if delivered() == before + 1 && before > 400 {
                break;
            }
        }
    })
    .await;
    in_turn(&replicas, [Script::error(500)]);
    gateway.send(&Request::chat("Hi").by("b")).await.ok();
}

#[tokio::test]
async fn what_a_reload_removes_leaves_no_series_even_if_its_request_ends_later() {
    let (kept, old, gate) = (Mock::start(), Mock::serving("vllm", &["gone-model"]), Gate::new());
    let stays = pool("main", &[&kept]) + &tenant("a", "");
    let goes = pool("gone-pool", &[&old])
        + &tenant("gone-tenant", "")
        + "classes.gone-class.ttft = '30s'\nmodels.gone-alias = { model = 'gone-model', canary = { model = 'm', weight = 0.0 } }";
    let gateway = Gateway::ready(&(stays.clone() + &goes)).await;
    let request = Request::stream("Hi").header("x-hopwise-class", "gone-class");
    for model in ["gone-model", "gone-alias", MODEL] {
        for name in ["a", "gone-tenant"] {
            gateway.send(&request.clone().set("model", model).by(name)).await.ok();
        }
    }
    gateway.send(&Request::stream("Hi").by("a")).await.ok();
    old.always(Script::held(&gate));
    let mut running = gateway.begin(&request.set("model", "gone-alias").by("a")).await;
    assert!(gateway.metrics().await.0.contains("gone-"));
    gateway.reload(&stays).unwrap();
    gate.open();
    running.response().await.ok();
    let metrics = gateway.metrics().await;
    let left: Vec<_> =
        metrics.0.lines().filter(|line| line.contains("gone-") || line.contains(&old.name())).collect();
    assert!(left.is_empty(), "{left:#?}");
    assert_eq!(metrics.sum("requests_total", &[("pool", "main")]), 1.0);
    assert_eq!(metrics.sum("tenant_requests_total", &[("model", MODEL)]), 2.0);
}
