//! The usage ledger, through the admin API and `hopwise usage`.

use tempfile::TempDir;

use crate::support::*;

const FIGURES: [&str; 5] = ["requests", "prompt_tokens", "cached_tokens", "output_tokens", "cost"];

/// Tenants `a` and `b`, and a ledger in `state`.
fn config(replicas: &[&Mock], state: &TempDir, prompt_price: u32) -> String {
    let price = format!("models.m.price = {{ prompt = {prompt_price}, cached = 100, output = 2000 }}\n");
    let state = format!("server.state_dir = {:?}\nserver.upgrade_dir = 'run'\n", state.path());
    [pool("main", replicas), tenant("a", ""), tenant("b", ""), price, state].concat()
}

async fn serve(config: &str) -> Served {
    let gateway = Served::start(config).await;
    gateway.await_all_up().await;
    gateway
}

/// What `hopwise usage` prints.
async fn report(args: &[&str]) -> String {
    let (ok, process) = Process::run(&[&["usage"], args].concat()).await;
    assert!(ok, "{}", process.stderr());
    process.stdout()
}

async fn requests_on_disk(state: &TempDir) -> Value {
    let text = report(&[state.path().to_str().unwrap(), "--format", "json"]).await;
    serde_json::from_str::<Value>(&text).unwrap()["rows"][0]["requests"].take()
}

#[tokio::test]
async fn the_ledger_the_access_log_and_the_metrics_agree_to_the_token() {
    let ([one, other], state) = (Mock::several(), TempDir::new().unwrap());
    let gateway = Gateway::ready(&(config(&[&one, &other], &state, 1000) + "cache = {}")).await;
    let choices = json!([{"index": 0, "message": {"content": "Hello"}, "finish_reason": "stop"}]);
    let counts =
        json!({"prompt_tokens": 70, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 32}});
    let answer = Script::json(200, json!({"choices": choices, "usage": counts}));
    let hanging = Script::stream().token("one").token("two").hang();
    let broken = Script::stream().token("one").close();
    in_turn(&[&one, &other], [answer.clone(), hanging, Script::error(500), answer, broken]);

    let cacheable = Request::chat("Hi").set("temperature", 0).by("a");
    gateway.send(&cacheable).await.ok();
    assert!(gateway.send(&cacheable).await.cache_says("hit"));
    gateway.open(&Request::stream(&prose(1, 4000)).by("a")).await.until("two").await;
    gateway.send(&Request::chat("Retried").by("b")).await.ok();
    gateway.send(&Request::stream("Broken").by("b")).await.stream_error();
    assert_eq!(gateway.send(&Request::chat("Hi").key("sk-wrong")).await.status, 401);

    let log = gateway.log(6).await;
    assert!(log.iter().any(|line| line["failed_attempts"].is_array()));
    let (rows, metrics) = (gateway.api("/api/usage").await["rows"].take(), gateway.metrics().await);
    assert_eq!(
        json!([rows[0]["requests"], rows[0]["output_tokens"], rows[1]["cached_tokens"]]),
        json!([3, 7, 32])
    );
    assert_eq!(rows.as_array().unwrap().len(), 2);
    for row in rows.as_array().unwrap() {
        let tenant = ("tenant", row["tenant"].as_str().unwrap());
        let lines: Vec<_> = log.iter().filter(|line| line["tenant"] == tenant.1).collect();
        let tokens = |kind| metrics.sum("tenant_tokens_total", &[tenant, ("kind", kind)]);
        let [requests, cost] =
            ["tenant_requests_total", "tenant_cost_total"].map(|name| metrics.sum(name, &[tenant]));
        let scraped = [requests, tokens("prompt"), tokens("cached"), tokens("output"), cost];
        for (figure, scraped) in FIGURES.into_iter().zip(scraped) {
            let logged: f64 = match figure {
                "requests" => lines.len() as f64,
                _ => lines.iter().filter_map(|line| line[figure].as_f64()).sum(),
            };
            let booked = row[figure].as_f64().unwrap();
            assert!(
                (booked - logged).abs() + (booked - scraped).abs() < 1e-9,
                "{figure}: {row} {logged} {scraped}"
            );
        }
    }
}

#[tokio::test]
async fn usage_outlives_a_stop_and_a_kill_at_the_price_of_its_time() {
    let (replica, state) = (Mock::start(), TempDir::new().unwrap());
    replica.always(Script::completion("HUSH-answer", 10, 2));
    let request = Request::chat("HUSH-prompt").by("a");
    let mut stopped = serve(&config(&[&replica], &state, 1000)).await;
    stopped.send(&request).await.ok();
    stopped.process.signal("TERM");
    assert!(stopped.process.exit().await.success());

    let mut killed = serve(&config(&[&replica], &state, 3000)).await;
    killed.send(&request).await.ok();
    eventually("the writer to flush by itself", async || requests_on_disk(&state).await == 2).await;
    killed.process.signal("KILL");
    killed.process.exit().await;

    let gateway = serve(&config(&[&replica], &state, 9000)).await;
    let expected = json!([{"tenant": "a", "model": "m", "pool": "main", "requests": 2, "prompt_tokens": 20,
                           "cached_tokens": 0, "output_tokens": 4, "cost": 0.048}]);
    assert_eq!(gateway.api("/api/usage?since=&until=&by=tenant,model,pool").await["rows"], expected);
    assert_eq!(gateway.api("/api/usage?until=2020-01-01").await["rows"], json!([]));
    assert_eq!(gateway.api("/api/usage?tenant=b").await["rows"], json!([]));
    let file = std::fs::read(state.path().join("usage.db")).unwrap();
    let file = String::from_utf8_lossy(&file);
    assert!(!file.contains("HUSH") && !file.contains("sk-key"));
}

#[tokio::test]
async fn an_upgrade_loses_no_usage() {
    let (replica, state, gate) = (Mock::start(), TempDir::new().unwrap(), Gate::new());
    let mut old = serve(&config(&[&replica], &state, 1000)).await;
    replica.next(Script::held(&gate));
    let mut stream = old.open(&Request::stream("Hi").by("a")).await;
    stream.until("one").await;
    let [address, admin] = [old.address, old.admin_address].map(|address| address.to_string());
    let mut command = hopwise(&["serve", "--config", "hopwise.toml", "--upgrade"]);
    command.args(["--listen", &address, "--admin-listen", &admin]).current_dir(&old.folder);
    let mut new = Process::spawn(&mut command);
    old.process.line("draining").await;
    Endpoints::of(&mut new).await.await_all_up().await;
    old.send(&Request::chat("Hi").by("a")).await.ok();
    gate.open();
    stream.response().await.ok();
    drop(stream);
    assert!(old.process.exit().await.success());
    new.signal("TERM");
    assert!(new.exit().await.success());
    assert_eq!(requests_on_disk(&state).await, 2);
}

#[tokio::test]
async fn a_damaged_file_stops_no_request_is_reported_and_is_not_overwritten() {
    let (replica, state) = (Mock::start(), TempDir::new().unwrap());
    let (path, damaged) = (state.path().join("usage.db"), prose(1, 9000));
    std::fs::write(&path, &damaged).unwrap();
    let mut gateway = serve(&config(&[&replica], &state, 1000)).await;
    gateway.send(&Request::chat("Hi").by("a")).await.ok();
    gateway.process.line("the usage ledger cannot be written").await;
    gateway.await_metric("ledger_unwritten_rows", &[], 1.0).await;
    assert_eq!(gateway.metrics().await.values("ledger_up", &[]), [0.0]);
    assert!(gateway.api("/api/status").await["ledger"]["error"].as_str().unwrap().contains("usage.db"));
    assert_eq!(gateway.admin(&Request::get("/api/usage")).await.status, 503);

    std::fs::rename(&path, path.with_extension("bad")).unwrap();
    gateway.await_metric("ledger_up", &[], 1.0).await;
    assert_eq!(requests_on_disk(&state).await, 1);
    assert_eq!(std::fs::read_to_string(path.with_extension("bad")).unwrap(), damaged);
}

#[tokio::test]
async fn the_command_adds_up_gateways_and_counts_a_shared_ledger_once() {
    let (replica, states) = (Mock::start(), [TempDir::new().unwrap(), TempDir::new().unwrap()]);
    replica.always(Script::completion("Hello", 10, 2));
    let mut sources = Vec::new();
    let mut gateways = Vec::new();
    for state in &states {
        let gateway = Gateway::ready(&config(&[&replica], state, 1000)).await;
        gateway.send(&Request::chat("Hi").by("a")).await.ok();
        gateway.log(1).await;
        sources.push(format!("http://{}/", gateway.admin_address));
        gateways.push(gateway);
    }
    let [one, other, folder] = [&sources[0], &sources[1], states[0].path().to_str().unwrap()];
    assert_eq!(
        report(&[one, other, folder, "--since", "7d", "--by", "tenant,model", "--format", "csv"]).await,
        format!("tenant,model,{}\na,m,2,20,0,4,0.028\n", FIGURES.join(","))
    );
    assert!(report(&[one, "--period", "last-week"]).await.starts_with("No usage is recorded from"));

    let (down, empty) = (Port::reserve(), TempDir::new().unwrap());
    for missing in [&format!("http://{}", down.address), empty.path().to_str().unwrap()] {
        let (ok, process) = Process::run(&["usage", one, missing]).await;
        assert!(!ok && process.stdout().is_empty() && process.stderr().contains(missing));
    }
    assert_eq!(empty.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_bad_query_or_no_ledger_is_a_clear_error() {
    let gateway = Gateway::start(&[&Mock::start()], "").await;
    for (query, status, complaint) in [
        ("", 404, "state_dir"),
        ("by=team", 400, "by takes"),
        ("since=soon", 400, "since takes"),
        ("from=2026-01-01", 400, "from"),
    ] {
        let response = gateway.admin(&Request::get(&format!("/api/usage?{query}"))).await;
        assert!(response.status == status && response.text().contains(complaint), "{}", response.text());
    }
}
