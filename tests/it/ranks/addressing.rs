//! How a request names its rank, and what happens when the engine has no such rank.

use std::collections::BTreeSet;

use super::*;

const HEADER: &str = "x-data-parallel-rank";

/// Every value of the header.
fn named(seen: &Seen) -> Vec<u32> {
    let values = seen.headers.0.iter().filter(|(name, _)| name == HEADER);
    values.map(|(_, value)| value.parse().unwrap()).collect()
}

fn shown(response: &Response) -> Option<u32> {
    response.parameter("x-hopwise-route", "rank").map(|rank| rank.parse().unwrap())
}

/// Opens streams that stay, so that they spread over the ranks. Returns the rank that each shows.
async fn spread(gateway: &Gateway, count: u64) -> Vec<Option<u32>> {
    let (mut clients, mut ranks) = (Vec::new(), Vec::new());
    for seed in 0..count {
        let mut client = gateway.begin(&Request::stream(&prose(seed, 8000))).await;
        assert_eq!(client.head().await.status, 200);
        ranks.push(shown(client.head().await));
        clients.push(client);
    }
    ranks
}

#[tokio::test]
async fn conversations_spread_over_ranks_and_each_returns_to_its_own() {
    let replica = vllm(4..8);
    replica.always(Script::held(&Gate::new()));
    let gateway = Gateway::start(&[&replica], "").await;
    let homes = spread(&gateway, 8).await;
    assert_eq!(homes.iter().flatten().copied().collect::<BTreeSet<_>>(), BTreeSet::from([0, 1, 2, 3]));
    gateway.await_idle().await;
    replica.answer(|seen| seen.answer("Hello", 2000, 2));
    for (seed, home) in (0..8).zip(homes) {
        let turn = Request::stream(&prose(seed, 8400));
        let response = gateway.send(&turn.clone().header("x-request-id", seed)).await.ok();
        assert_eq!((response.route(), shown(&response)), ("prefix", home));
        assert_eq!(named(&replica.last()), [home.unwrap()]);
        assert_eq!(replica.last().json().get("routed_dp_rank"), None);
        let kept = gateway.api(&format!("/api/requests/{seed}")).await;
        assert_eq!(json!([kept["rank"], kept["route"]["chosen"]["rank"]]), json!([home, home]));
        assert_eq!(gateway.log(9 + seed as usize).await.last().unwrap()["rank"], json!(home));
    }
}

#[tokio::test]
async fn a_rank_is_named_on_the_routes_that_generate_and_for_sglang_in_the_body_too() {
    for (replica, in_body) in [(vllm(0..2), false), (sglang(0..2), true)] {
        let gateway = Gateway::start(&[&replica], "").await;
        for (path, is_addressed) in [
            ("/v1/chat/completions", true),
            ("/v1/completions", true),
            ("/v1/responses", true),
            ("/v1/messages", true),
            ("/v1/embeddings", false),
        ] {
            let request =
                Request::post(path, json!({"model": MODEL, "data_parallel_rank": 9})).header(HEADER, 9);
            let rank = shown(&gateway.send(&request).await.ok());
            assert_eq!(
                (rank.is_some(), named(&replica.last())),
                (is_addressed, Vec::from_iter(rank)),
                "{path}"
            );
            let (body, field) = (replica.last().json(), rank.filter(|_| in_body));
            assert_eq!(
                json!([body["routed_dp_rank"], body["data_parallel_rank"]]),
                json!([field, field]),
                "{path}"
            );
        }
    }
}

#[tokio::test]
async fn a_port_with_one_rank_is_sent_none() {
    for replica in [vllm(3..4), sglang(0..1)] {
        let gateway = Gateway::start(&[&replica], "").await;
        let request = Request::chat("Hi");
        assert_eq!(shown(&gateway.send(&request).await.ok()), None);
        assert_eq!((named(&replica.last()), replica.last().body), (vec![], request.body));
    }
}

#[tokio::test]
async fn a_rank_that_the_client_may_name_is_passed_on_alone() {
    let replica = sglang(0..4);
    let allowed = format!("server.allow_headers = ['{HEADER}']\nserver.allow_fields = ['routed_dp_rank']");
    let gateway = Gateway::start(&[&replica], &allowed).await;
    for (request, header) in [
        (Request::chat("Hi").header(HEADER, 3), vec![3]),
        (Request::chat("Hi").set("routed_dp_rank", 3), vec![]),
    ] {
        assert_eq!(shown(&gateway.send(&request).await.ok()), None);
        assert_eq!((named(&replica.last()), replica.last().body), (header, request.body));
    }
    assert!(shown(&gateway.send(&Request::chat("Hi")).await.ok()).is_some());
}

#[tokio::test]
async fn no_request_is_lost_when_ranks_go_before_the_metrics_show_it() {
    for is_inside_stream in [false, true] {
        let replica = vllm(0..8);
        replica.answer(move |seen| {
            let Some(rank @ 2..) = named(seen).pop() else { return Script::held(&Gate::new()) };
            let message = format!("data_parallel_rank {rank} is out of range [0, 2).");
            let error = json!({"error": {"message": message, "type": "BadRequestError", "code": 400}});
            if is_inside_stream {
                Script::stream().send(event(error)).end()
            } else {
                Script::json(400, error)
            }
        });
        let gateway = Gateway::start(&[&replica], "").await;
        assert!(spread(&gateway, 8).await.iter().all(|rank| matches!(rank, Some(0 | 1))));
        assert_eq!(replica.deliveries(), 9, "one rejection is enough");
        await_scrapes(&replica, 1).await;
        let found = gateway.replica(&replica).await;
        assert_eq!(json!([found["ranks"], found["state"]]), json!([2, "up"]));
        gateway.await_idle().await;
        assert_eq!(gateway.metric("failed_attempts_total", &[("cause", "rank_rejected")]).await, 1.0);
    }
}

#[tokio::test]
async fn an_error_that_only_mentions_ranks_reaches_its_client_and_removes_none() {
    let replica = vllm(0..4);
    let echo = json!({"error": {"message": "Unknown role: data_parallel_rank 1 is out of range [0, 1)."}});
    replica.always(Script::json(400, echo.clone()));
    let gateway = Gateway::start(&[&replica], "").await;
    let response = gateway.send(&Request::chat("Hi")).await;
    assert_eq!((response.status, response.json()), (400, echo));
    assert_eq!(replica.requests().iter().map(|seen| named(seen).len()).collect::<Vec<_>>(), [1, 1, 0]);
    assert_eq!(gateway.replica(&replica).await["ranks"], 4);
}

#[tokio::test]
async fn each_half_of_a_disaggregated_pool_names_its_own_rank() {
    for (prefill, decode, is_sglang) in [(vllm(0..3), vllm(0..2), false), (sglang(0..3), sglang(0..2), true)]
    {
        let prefilling = pool("main", &[&prefill]).replace(".replicas", ".prefill");
        let gateway = Gateway::start(&[&decode], &prefilling).await;
        for seed in 0..6 {
            let response = gateway.send(&Request::stream(&prose(seed, 4000))).await.ok();
            prefill.await_deliveries(seed as usize + 1).await;
            let (first, second) = (named(&prefill.last())[0], named(&decode.last())[0]);
            assert!(
                first < 3 && second < 2 && shown(&response) == Some(second),
                "{first}, {second}: {response:?}"
            );
            for (body, own) in [(prefill.last().json(), first), (decode.last().json(), second)] {
                let implied = body["bootstrap_room"].as_u64().map(|room| room % 3);
                let ranks = json!([body["routed_dp_rank"], body["disagg_prefill_dp_rank"], implied]);
                assert_eq!(
                    ranks,
                    if is_sglang { json!([own, first, first]) } else { json!([null, null, null]) }
                );
                assert_eq!(body.get("data_parallel_rank"), None);
            }
        }
    }
}

#[tokio::test]
async fn a_pinned_prefix_is_loaded_onto_every_rank() {
    let replica = vllm(0..4);
    let pin = format!("pinned = [{{ model = 'm', text = '{}' }}]", prose(1, 8000));
    let _gateway = Gateway::start(&[&replica], &tenant("a", &pin)).await;
    replica.await_deliveries(4).await;
    assert_eq!(
        replica.requests().iter().flat_map(named).collect::<BTreeSet<_>>(),
        BTreeSet::from([0, 1, 2, 3])
    );
}
