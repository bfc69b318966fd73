//! How many ranks a replica has, what each holds, and how loaded each is.

use super::*;

#[tokio::test]
async fn ranks_are_counted_rightly_before_a_replica_gets_work() {
    let [without_metrics, on_two_nodes] = [engine("sglang", Script::error(404)), sglang(0..2)];
    without_metrics.page("/v1/loads", sglang_loads(0..3));
    on_two_nodes.page("/v1/loads", sglang_loads(0..4));
    let slow = engine("vllm", Script::new().pause(50).then(vllm_metrics(0..2, true)));
    for (what, replica, addresses) in [
        ("vLLM", vllm(0..4), json!([0, 1, 2, 3])),
        ("older vLLM", engine("vllm", vllm_metrics(0..8, false)), json!([0, 1, 2, 3, 4, 5, 6, 7])),
        ("vLLM, whose metrics take a moment", slow, json!([0, 1])),
        ("vLLM with a port for each node", vllm(4..6), json!([0, 1])),
        ("vLLM with a port for each rank", vllm(3..4), json!([])),
        ("SGLang", sglang(0..2), json!([0, 1])),
        ("SGLang with one rank", sglang(0..1), json!([])),
        ("SGLang without metrics", without_metrics, json!([0, 1, 2])),
        ("SGLang on two nodes", on_two_nodes, json!([0, 1, 2, 3])),
    ] {
        let gateway = Gateway::start(&[&replica], "").await;
        let found = gateway.replica(&replica).await;
        let (reported, count) = (&found["reported"], addresses.as_array().unwrap().len().max(1) as u64);
        let ranks = reported["ranks"].as_array().unwrap();
        assert_eq!(ranks.iter().map(|rank| rank["rank"].clone()).collect::<Value>(), addresses, "{what}");
        assert!(
            ranks.iter().all(|rank| rank["running"] == 1 && rank["cache_tokens"] == TOKENS),
            "{what}: {found}"
        );
        assert_eq!(
            json!([found["ranks"], reported["running"], reported["cache_tokens"]]),
            json!([count, count, count * TOKENS]),
            "{what}"
        );
        assert_eq!(gateway.metric("replica_ranks", &[]).await, count as f64, "{what}");
    }
}

#[tokio::test]
async fn a_replica_whose_metrics_hang_gets_work_all_the_same() {
    let replica = engine("vllm", Script::new().hang());
    let gateway = Gateway::start(&[&replica], "").await;
    assert_eq!(gateway.send(&Request::stream("Hi")).await.ok().content(), "Hello");
}

#[tokio::test]
async fn too_many_ranks_and_garbage_for_loads_leave_a_replica_whole() {
    let garbage =
        [json!(7), json!([null, {}, {"dp_rank": u64::MAX}]), json!([{"dp_rank": "x", "token_usage": -1}])];
    let garbage = garbage.map(|loads| {
        let replica = engine("sglang", Script::error(404));
        replica.page("/v1/loads", Script::json(200, json!({"loads": loads})));
        replica
    });
    for replica in garbage.into_iter().chain([vllm(0..257)]) {
        let gateway = Gateway::start(&[&replica], "").await;
        gateway.send(&Request::stream("Hi")).await.ok();
        assert_eq!(gateway.replica(&replica).await["ranks"], 1);
        assert_eq!(replica.last().header("x-data-parallel-rank"), None);
    }
}

#[tokio::test]
async fn ranks_outlast_a_failed_or_partial_scrape_and_follow_a_lasting_change() {
    let replica = engine("vllm", vllm_metrics(0..4, false));
    let gateway = Gateway::start(&[&replica], "").await;
    let found = async || {
        let found = gateway.replica(&replica).await;
        json!([found["ranks"], found["reported"]["cache_tokens"]])
    };
    for page in [Script::error(500), vllm_metrics(0..2, false)] {
        replica.page("/metrics", page);
        await_scrapes(&replica, 1).await;
        assert_eq!(found().await, json!([4, 4 * TOKENS]));
    }
    eventually("two ranks", async || found().await == json!([2, 2 * TOKENS])).await;
    replica.page("/metrics", vllm_metrics(0..3, false));
    eventually("three ranks", async || found().await == json!([3, 3 * TOKENS])).await;
}

#[tokio::test]
async fn check_connect_shows_the_ranks_and_what_each_holds() {
    let replica = engine("vllm", vllm_metrics(0..8, false));
    let (passed, process) = Process::run(&["check", "--connect", "--replica", &replica.url()]).await;
    let output = process.stdout();
    assert!(passed && output.contains("8 ranks, KV cache 160000 tokens each, reports load"), "{output}");
}
