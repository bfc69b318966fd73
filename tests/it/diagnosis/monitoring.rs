//! The metrics' manual, the alert rules and the Grafana dashboard.

use std::collections::BTreeSet;
use std::process::Command;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const ALERTS: &str = "config/prometheus/alerts.yml";
const GRAFANA: &str = "config/grafana/dashboards/hopwise.json";

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

fn documented() -> Vec<Family> {
    Family::listed(&read("docs/metrics.md"))
}

/// A series exists only once it has a value, so this reads the names where they are declared: each is the
/// first argument of one of a few calls.
#[test]
fn the_manual_lists_every_metric_and_no_other() {
    let source: String =
        (read("src/observe/metrics.rs") + &read("src/admin/gauges.rs")).split_whitespace().collect();
    let calls = ["counter(\"", "histogram(\"", "plain(\"", "Opts::new(\"", "put(\""];
    let declared = calls.into_iter().flat_map(|call| source.split(call).skip(1));
    let declared = declared.map(|rest| rest.split('"').next().unwrap().to_owned());
    let listed: BTreeSet<_> = documented().into_iter().map(|family| family.name).collect();
    assert_eq!(declared.collect::<BTreeSet<_>>(), listed);

    for mention in (read(ALERTS) + &read(GRAFANA) + &read("docs/diagnosis.md")).split("hopwise_").skip(1) {
        let name = mention.split(|next: char| !next.is_ascii_lowercase() && next != '_').next().unwrap();
        let family = ["_bucket", "_sum", "_count"].into_iter().find_map(|end| name.strip_suffix(end));
        assert!(name == "burn" || listed.contains(family.unwrap_or(name)), "hopwise_{name} is not a metric");
    }
}

#[tokio::test]
async fn what_is_scraped_has_the_manuals_types_and_labels() {
    let replica = Mock::start();
    let gateway =
        Gateway::start(&[&replica], "cache = {}\nclasses.default = { ttft = '1m', objective = 0.9 }").await;
    gateway.send(&Request::stream("Hi")).await.ok();
    let (families, documented) = (gateway.metrics().await.families(), documented());
    assert!(families.len() > 25);
    for scraped in families {
        assert!(documented.contains(&scraped), "docs/metrics.md lacks {scraped:?}");
    }
}

#[tokio::test]
async fn each_alert_fires_on_what_it_is_for() {
    let Some(promtool) = tool("promtool") else { return };
    let cases = format!("{ROOT}/tests/it/diagnosis/alerts.yml");
    let mut process = Process::spawn(Command::new(promtool).args(["test", "rules", &cases]));
    assert!(process.exit().await.success(), "{}", process.stdout());
}

#[tokio::test]
async fn every_query_and_rule_works_in_a_prometheus_that_scrapes_the_demo() {
    let Some(prometheus) = tool("prometheus") else { return };
    let mut demo = Process::spawn(hopwise(&["demo"]).args(Endpoints::FREE_PORTS));
    let line = demo.line("/metrics").await;
    let admin = line.split('/').nth(2).unwrap();
    let (folder, port) = (tempfile::TempDir::new().unwrap(), Port::reserve());
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [format!("{ROOT}/{ALERTS}")],
        "scrape_configs": [{"job_name": "hopwise", "static_configs": [{"targets": [admin]}]}],
    });
    std::fs::write(folder.path().join("config.yml"), config.to_string()).unwrap();
    let listen = format!("--web.listen-address={}", port.address);
    let flags = ["--config.file=config.yml", "--storage.tsdb.path=data", &listen];
    let mut server = Process::spawn(Command::new(prometheus).args(flags).current_dir(folder.path()));
    server.line("Server is ready to receive web requests").await;
    let ask = async |path: &str| {
        Connection::to(port.address).await.send(&Request::get(path)).await.ok().json()["data"].take()
    };

    let dashboard: Value = serde_json::from_str(&read(GRAFANA)).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array());
    let mut queries: Vec<_> = targets.flatten().map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(queries.len() > 20);
    queries.push("class:hopwise_burn:rate5m and class:hopwise_burn:rate3d");
    for query in queries {
        let query =
            query.replace("$__rate_interval", "1m").replace("$__range", "5m").replace("$job", "hopwise");
        let path = format!("/api/v1/query?query={}", utf8_percent_encode(&query, NON_ALPHANUMERIC));
        // No attempt fails in the demo, and it has no GPUs, so those queries have only to be valid.
        let may_be_empty = query.contains("failed_attempts") || query.contains("replica_gpu");
        eventually(&query, async || {
            let answer = ask(&path).await;
            let has_number =
                answer["result"].as_array().unwrap().iter().any(|series| series["value"][1] != "NaN");
            pause(if has_number { 0 } else { 200 }).await;
            has_number || may_be_empty
        })
        .await;
    }
    eventually("every rule to be evaluated without an error", async || {
        let answer = ask("/api/v1/rules").await;
        let groups = answer["groups"].as_array().unwrap();
        groups.len() == 2
            && groups
                .iter()
                .flat_map(|group| group["rules"].as_array().unwrap())
                .all(|rule| rule["health"] == "ok")
    })
    .await;
}
