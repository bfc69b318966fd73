//! `k8s://` discovery, against a mock of the API.

use super::*;

const LIST: &str =
    "/apis/discovery.k8s.io/v1/namespaces/ml/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3D";

fn watch_path(version: u32) -> String {
    format!("{LIST}vllm&watch=1&allowWatchBookmarks=true&timeoutSeconds=45&resourceVersion={version}")
}

/// One pod in a slice of its own, because every mock has another port.
fn slice(name: &str, replica: &Mock, uid: &str) -> Value {
    json!({
        "metadata": {"name": name},
        "ports": [{"name": "metrics", "port": replica.address().port(), "protocol": "UDP"},
                  {"name": "http", "port": replica.address().port()}],
        "endpoints": [{
            "addresses": ["127.0.0.1"],
            "nodeName": "node-1",
            "targetRef": {"namespace": "ml", "name": format!("pod-{uid}"), "uid": uid},
        }],
    })
}

fn terminating(mut slice: Value) -> Value {
    slice["endpoints"][0]["conditions"] = json!({"ready": false, "serving": true, "terminating": true});
    slice
}

fn change(kind: &str, object: Value) -> String {
    format!("{}\n", json!({"type": kind, "object": object}))
}

fn list(version: u32, items: Value) -> Script {
    Script::json(200, json!({"metadata": {"resourceVersion": version.to_string()}, "items": items}))
}

/// Lists `items` as `version`, and follows `events` when watched from there.
fn serve(api: &Mock, version: u32, items: Value, events: Script) {
    api.page(&watch_path(version), Script::stream().then(events).hang());
    api.page(&format!("{LIST}vllm"), list(version, items));
}

fn config(api: &Mock) -> String {
    format!("kubernetes.api_url = '{}'\npools.main.replicas = ['k8s://ml/vllm:http']\n", api.url())
}

#[tokio::test]
async fn ready_endpoints_join_and_terminating_ones_drain() {
    let ([api, old, new, doomed], [step, answer]) = (Mock::several(), [Gate::new(), Gate::new()]);
    let added = change("ADDED", slice("b", &new, "2"));
    let events = (Script::new().wait(&step).send(&added[..40]).pause(1).send(&added[40..]))
        .send(change("MODIFIED", terminating(slice("a", &old, "1"))))
        .wait(&step)
        .send(change("DELETED", slice("a", &old, "1")));
    serve(&api, 1, json!([slice("a", &old, "1"), terminating(slice("c", &doomed, "3"))]), events);
    let gateway = Gateway::from_toml(&config(&api)).await;
    await_replicas(&gateway, [old.name()]).await;
    old.next(held(&answer));
    let stream = begin(&gateway, &Request::stream("Hi")).await;

    step.release(1);
    eventually("the drain", async || gateway.replica(&old).await["draining"] == true).await;
    gateway.await_available(&new, true).await;
    gateway.send(&Request::chat("Something else")).await.ok();
    assert_eq!((old.deliveries(), new.deliveries()), (1, 1));

    step.release(1);
    await_replicas(&gateway, [new.name()]).await;
    answer.open();
    assert_ends_whole(stream).await;
    assert!(doomed.probes().is_empty());
}

#[tokio::test]
async fn a_terminating_pod_hands_its_conversations_over() {
    let ([api, old, new], step) = (Mock::several(), Gate::new());
    let events = (Script::new().wait(&step).send(change("ADDED", slice("b", &new, "2"))))
        .send(change("MODIFIED", terminating(slice("a", &old, "1"))));
    serve(&api, 1, json!([slice("a", &old, "1")]), events);
    let gateway = Gateway::from_toml(&(config(&api) + "pools.main.handover = '300d'")).await;
    await_replicas(&gateway, [old.name()]).await;
    let turn = |conversation, turn: usize| Request::chat(&prose(conversation, 40_000 + turn * 100));
    gateway.send(&turn(1, 0)).await.ok();

    step.open();
    eventually("the handover", async || gateway.replica(&old).await["handing_over"] == true).await;
    gateway.await_available(&new, true).await;
    assert_eq!(gateway.send(&turn(1, 1)).await.ok().header("x-hopwise-replica"), old.name());
    assert_eq!(gateway.send(&turn(2, 0)).await.ok().header("x-hopwise-replica"), new.name());
}

#[tokio::test]
async fn saved_prefixes_are_kept_for_the_same_pod_only() {
    let [api, replica] = Mock::several();
    let site = super::upgrade::Site::with(&(config(&api) + "server.state_dir = 'state'"));
    let gateway = site.endpoints();
    for (uid, is_known) in [("1", false), ("1", true), ("2", false)] {
        serve(&api, 1, json!([slice("a", &replica, uid)]), Script::new());
        let mut process = site.serve(&[]).await;
        await_replicas(&gateway, [replica.name()]).await;
        let response = gateway.send(&Request::stream(&prose(1, 8000))).await.ok();
        assert_eq!(response.header("x-hopwise-route").starts_with("prefix"), is_known, "pod {uid}");
        process.signal("TERM");
        assert!(process.exit().await.success());
    }
}

#[tokio::test]
async fn a_reused_address_is_a_new_replica_and_a_service_can_empty() {
    let ([api, replica], step) = (Mock::several(), Gate::new());
    let events = (Script::new().wait(&step).send(change("MODIFIED", slice("a", &replica, "2"))))
        .wait(&step)
        .send(change("MODIFIED", json!({"metadata": {"name": "a"}, "ports": null, "endpoints": null})));
    serve(&api, 1, json!([slice("a", &replica, "1")]), events);
    let gateway = Gateway::from_toml(&config(&api)).await;
    await_replicas(&gateway, [replica.name()]).await;
    gateway.send(&Request::stream(&prose(1, 8000))).await.ok();
    eventually("its prefix", async || gateway.replica(&replica).await["indexed_tokens"] != 0).await;

    step.release(1);
    eventually("the new pod", async || gateway.replica(&replica).await["pod"] == "pod-2").await;
    assert_eq!(gateway.replica(&replica).await["indexed_tokens"], 0);
    gateway.send(&Request::chat("Hi")).await.ok();

    step.release(1);
    eventually("an empty pool", async || replicas(&gateway).await.is_empty()).await;
}

#[tokio::test]
async fn an_api_outage_keeps_the_last_good_set_and_the_token_is_read_anew() {
    let ([api, old, new], folder) = (Mock::several(), tempfile::TempDir::new().unwrap());
    let token = folder.path().join("token");
    replace(&token, "first\n");
    serve(&api, 1, json!([slice("a", &old, "1")]), Script::new());
    let gateway = Gateway::from_toml(&format!("{}kubernetes.token_file = {token:?}", config(&api))).await;
    await_replicas(&gateway, [old.name()]).await;
    assert_eq!(api.probes()[0].header("authorization"), Some("Bearer first"));

    api.kill().await;
    gateway.await_metric("discovery_up", &[("service", "k8s://ml/vllm:http")], 0.0).await;
    api.page(&format!("{LIST}vllm"), Script::json(200, json!({})));
    api.revive();
    eventually("the bad list", async || {
        let said = gateway.api("/api/replicas").await["pools"][0]["services"][0]["error"].to_string();
        said.contains("no list of EndpointSlices")
    })
    .await;
    assert_eq!(replica_names(&gateway).await, [old.name()]);
    gateway.send(&Request::chat("Hi")).await.ok();

    replace(&token, "second\n");
    serve(&api, 2, json!([slice("b", &new, "2")]), Script::new());
    await_replicas(&gateway, [new.name()]).await;
    gateway.await_metric("discovery_up", &[], 1.0).await;
    assert_eq!(api.probes().last().unwrap().header("authorization"), Some("Bearer second"));
}

#[tokio::test]
async fn a_watch_goes_on_from_its_bookmark_and_lists_again_after_410() {
    let ([api, old, new], step) = (Mock::several(), Gate::new());
    let bookmark = change("BOOKMARK", json!({"metadata": {"resourceVersion": "7"}}));
    let gone = change("ERROR", json!({"kind": "Status", "metadata": {}, "code": 410}));
    serve(&api, 1, json!([slice("a", &old, "1")]), Script::new());
    api.page(&watch_path(1), Script::stream().send(bookmark).end());
    api.page(&watch_path(7), Script::stream().wait(&step).send(gone).hang());
    let gateway = Gateway::from_toml(&config(&api)).await;
    eventually("the second watch", async || api.probes().len() == 3).await;
    assert_eq!(api.probes()[2].path, watch_path(7));

    serve(&api, 9, json!([slice("b", &new, "2")]), Script::new());
    step.open();
    await_replicas(&gateway, [new.name()]).await;
}

#[tokio::test]
async fn a_pod_gets_its_own_gpus_from_the_exporter_on_its_node() {
    let [api, replica, near, far] = Mock::several();
    serve(&api, 1, json!([slice("a", &replica, "1")]), Script::new());
    let mut elsewhere = slice("y", &far, "9");
    elsewhere["endpoints"][0]["nodeName"] = json!("node-2");
    api.page(&format!("{LIST}dcgm"), list(1, json!([elsewhere, slice("x", &near, "8")])));
    let page = "DCGM_FI_DEV_XID_ERRORS{gpu=\"0\",namespace=\"ml\",pod=\"other\"} 79\n\
                DCGM_FI_DEV_XID_ERRORS{gpu=\"1\",namespace=\"ml\",pod=\"pod-1\"} 48\n";
    near.page("/metrics", Script::response(200, "", page));
    let gateway = Gateway::from_toml(&(config(&api) + "pools.main.dcgm = [{ url = 'k8s://ml/dcgm' }]")).await;
    gateway.await_metric("replica_gpu_xid", &[], 48.0).await;
    assert_eq!(replica_names(&gateway).await, [replica.name()]);
    assert!(far.probes().is_empty());
}

#[tokio::test]
async fn check_says_why_a_service_gives_nothing() {
    let ([api, replica], folder) = (Mock::several(), tempfile::TempDir::new().unwrap());
    serve(&api, 1, json!([slice("a", &replica, "1")]), Script::new());
    api.page(&format!("{LIST}typo"), list(1, json!([])));
    let file = folder.path().join("hopwise.toml");
    for (toml, said) in [
        (config(&api), replica.name()),
        (config(&api).replace(":http'", ":web'"), "must name one of its ports".into()),
        (config(&api).replace("vllm", "typo"), "is there such a Service?".into()),
        ("pools.main.replicas = ['k8s://ml/vllm']".into(), "set kubernetes.api_url".into()),
    ] {
        replace(&file, toml);
        let mut command = hopwise(&["check", "--connect", "--config", file.to_str().unwrap()]);
        let mut process = Process::spawn(command.env_remove("KUBERNETES_SERVICE_HOST"));
        process.exit().await;
        assert!(process.stdout().contains(&said), "{}", process.stdout());
    }
}
