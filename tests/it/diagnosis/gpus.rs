//! What DCGM exporters add. The pages are written from the exporter's description.

use super::browser::Browser;
use super::*;

/// GPU 0 is well. GPU 1 has this mask of reasons and this last XID.
fn page(reasons: u32, xid: u32) -> Script {
    let gpu = |index, reasons, xid| {
        let labels = format!("gpu=\"{index}\",UUID=\"GPU-{index}\",modelName=\"NVIDIA H100 80GB HBM3\"");
        format!(
            "# TYPE DCGM_FI_DEV_GPU_TEMP gauge\nDCGM_FI_DEV_GPU_TEMP{{{labels}}} 8{index}\n\
             DCGM_FI_DEV_CLOCKS_EVENT_REASONS{{{labels}}} {reasons}\n\
             DCGM_FI_DEV_XID_ERRORS{{{labels},err_code=\"{xid}\",err_msg=\"one, two\"}} {xid}\n"
        )
    };
    Script::response(200, "", gpu(0, 0, 0) + &gpu(1, reasons, xid))
}

#[tokio::test]
async fn throttling_and_xids_reach_the_verdict_the_metrics_and_the_dashboard_of_the_right_replica() {
    let [well, ill, exporter] = Mock::several();
    exporter.page("/metrics", page(0x40, 79));
    let entry = |replica: &Mock, gpu| {
        format!("{{ url = '{}/metrics', replicas = ['{}'], gpus = [{gpu}] }}", exporter.url(), replica.url())
    };
    let dcgm =
        format!("pools.main.api_key = 'k'\npools.main.dcgm = [{}, {}]", entry(&well, 0), entry(&ill, 1));
    let gateway = Gateway::start(&[&well, &ill], &dcgm).await;
    let (name, other) = (ill.name(), well.name());
    let thermal = [("replica", &*name), ("reason", "thermal")];
    gateway.await_metric("replica_gpu_throttled", &thermal, 1.0).await;
    gateway.await_metric("replica_gpu_temperature_celsius", &[("replica", &other)], 80.0).await;
    assert_eq!(gateway.metric("replica_gpu_xid", &[("replica", &name)]).await, 79.0);
    assert_eq!(gateway.metrics().await.sum("replica_gpu_throttled", &[("replica", &other)]), 0.0);
    assert_eq!(exporter.probes()[0].header("authorization"), None);

    gateway.admin(&Request::post(&format!("/api/replicas/{other}/drain"), "")).await.ok();
    ill.next(queued_in_the_engine(600));
    let answer = gateway.send(&Request::stream("Hi").header("x-request-id", "slow")).await.ok();
    assert!(answer.header("server-timing").contains("replica-gpu;desc=\"thermal xid-79\""));
    gateway.log(1).await;
    let request = gateway.api("/api/requests/slow").await;
    assert_blames(&request, "gpu-throttled");
    assert_blames(&request, "gpu-error");

    if let Some(mut browser) = Browser::open(&format!("http://{}/", gateway.admin_address)).await {
        browser.shows("replicas", "GPU thermal").await;
        browser.shows("replicas", "GPU XID 79").await;
        assert_eq!(browser.errors, Vec::<String>::new());
    }
}

#[tokio::test]
async fn an_exporter_that_fails_or_is_not_named_changes_nothing() {
    let [replica, exporter] = Mock::several();
    exporter.page("/metrics", page(0x20, 0));
    let dcgm = format!("pools.main.dcgm = [{{ port = {} }}]", exporter.address().port());
    let gateway = Gateway::start(&[&replica], &dcgm).await;
    gateway.await_metric("replica_gpu_throttled", &[("reason", "thermal")], 1.0).await;

    exporter.page("/metrics", Script::response(200, "", "<html>"));
    gateway.await_metric("replica_gpu_exporter_up", &[], 0.0).await;
    assert!(gateway.replica(&replica).await["gpus_error"].as_str().unwrap().contains("no DCGM series"));
    assert!(!gateway.send(&Request::chat("Hi")).await.ok().header("server-timing").contains("gpu"));

    gateway.reload(&pool("main", &[&replica])).unwrap();
    eventually("no word of GPUs", async || !gateway.metrics().await.0.contains("replica_gpu")).await;
    assert!(gateway.replica(&replica).await.get("gpus").is_none());
}
