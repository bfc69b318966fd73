//! `demo`, `serve --replica`, `check` and `keygen`, run as a user would.

use std::process::Command;

use crate::support::*;

/// Runs `hopwise check` on a file called gateway.toml, and returns whether it passed and all that it said.
async fn check(config: impl AsRef<[u8]>) -> (bool, String) {
    let folder = tempfile::TempDir::new().unwrap();
    let file = folder.path().join("gateway.toml");
    std::fs::write(&file, config).unwrap();
    let (passed, process) = Process::run(&["check", "--config", file.to_str().unwrap()]).await;
    (passed, process.stdout() + &process.stderr())
}

const POOL: &str = "[pools.main]\nreplicas = ['http://127.0.0.1:1']\n";

#[tokio::test]
async fn the_demo_makes_its_own_traffic_and_its_curl_line_works() {
    let mut demo = Process::spawn(hopwise(&["demo"]).args(Endpoints::FREE_PORTS));
    let address = |line: String| line.split('/').find_map(|word| word.parse().ok()).unwrap();
    let line = demo.line("curl ").await;
    let gateway =
        Endpoints { address: address(line.clone()), admin_address: address(demo.line("/metrics").await) };
    eventually("the demo's own traffic", async || {
        gateway.metric("first_token_seconds_count", &[]).await > 0.0
    })
    .await;
    if tool("curl").is_some() {
        let mut curl =
            Process::spawn(Command::new("sh").args(["-c", &format!("exec {line}")]).env("no_proxy", "*"));
        assert!(curl.exit().await.success());
        let output = curl.stdout();
        assert!(["200 OK", "server-timing:", DONE].iter().all(|text| output.contains(text)), "{output}");
    }
    demo.signal("INT");
    assert!(demo.exit().await.success());
}

#[tokio::test]
async fn serve_needs_only_its_replicas() {
    let replicas = [Mock::serving("vllm", &["a"]), Mock::serving("llamacpp", &["b"])];
    let mut command =
        hopwise(&["serve", "--replica", &replicas[0].url(), &format!("{}/v1", replicas[1].url())]);
    let mut process = Process::spawn(command.args(Endpoints::FREE_PORTS));
    let gateway = Endpoints::of(&mut process).await;
    gateway.await_all_up().await;
    for (model, replica) in ["a", "b"].into_iter().zip(&replicas) {
        let response = gateway.send(&Request::stream("Hi").set("model", model).key("anything")).await.ok();
        assert_eq!(response.header("x-hopwise-replica"), replica.name());
    }
    let logged: Value = serde_json::from_str(&process.line(r#""model":"b""#).await).unwrap();
    assert_eq!(logged["tenant"], "default");
}

#[tokio::test]
async fn the_log_says_when_an_engine_cannot_keep_tenants_prefixes_apart() {
    let replica = Mock::serving("llamacpp", &[MODEL]);
    let mut gateway = Served::start(&(pool("main", &[&replica]) + &tenant("a", ""))).await;
    assert!(gateway.process.line("no cache salt").await.contains(&replica.name()));
}

#[tokio::test]
async fn check_names_the_file_the_line_the_key_and_the_likely_spelling() {
    for (more, expected) in [
        ("max_queu = 5", &["gateway.toml:3", "max_queu", "`max_queue`"][..]),
        ("engine = 'vlm'", &["gateway.toml:3", "pools.main.engine", "`vllm`"]),
        ("[classes.fast]\nttft = 2", &["gateway.toml:4", "classes.fast.ttft", "unit"]),
        (
            "[classes.fast]\n[tenants.a]\nkeys = ['k']\ndefault_class = 'fsat'",
            &["gateway.toml:6", "default_class", "fast"],
        ),
        ("[tenants.a]\nkeys = ['env:HOPWISE_TEST_UNSET']", &["gateway.toml:4", "HOPWISE_TEST_UNSET"]),
        ("[server", &["gateway.toml:3"]),
    ] {
        let (passed, output) = check(format!("{POOL}{more}\n")).await;
        assert!(!passed && expected.iter().all(|text| output.contains(text)), "{more}: {output}");
    }
}

#[tokio::test]
async fn check_reads_a_bom_and_crlf_the_same() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let plain = check(POOL).await;
    assert!(plain.0 && check(windows(POOL)).await == plain, "{plain:?}");
    assert!(check(windows(&format!("{POOL}max_queu = 5\n"))).await.1.contains("gateway.toml:3"));
}

#[tokio::test]
async fn check_warns_of_an_open_address_and_of_an_engine_with_no_salt() {
    let (passed, output) = check(format!("{POOL}[server]\nlisten = '0.0.0.0:8700'")).await;
    assert!(passed && output.contains("warning") && output.contains("no tenants"), "{output}");
    let (passed, output) = check(format!("{POOL}engine = 'ollama'\n[tenants.a]\nkeys = ['k']")).await;
    assert!(passed && output.contains("no cache salt"), "{output}");
}

#[tokio::test]
async fn keygen_makes_a_fresh_key_and_the_config_that_accepts_it() {
    let output = Process::run(&["keygen", "acme"]).await.1.stdout();
    let (key, table) = (output.lines().next().unwrap(), &output[output.find("[tenants.acme]").unwrap()..]);
    assert!(key.len() >= 32 && !table.contains(key));
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], table).await;
    gateway.send(&Request::chat("Hi").key(key)).await.ok();
    let other = Process::run(&["keygen", "acme"]).await.1.stdout();
    gateway.send(&Request::chat("Hi").key(other.lines().next().unwrap())).await.error(401, "invalid_api_key");
}
