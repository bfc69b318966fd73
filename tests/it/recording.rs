//! Recording traffic, through the admin API and `hopwise record`.

use crate::support::*;

async fn post(gateway: &Gateway, path: &str, body: Value) -> Response {
    gateway.admin(&Request::post(path, body)).await
}

async fn await_requests(gateway: &Gateway, count: u32) {
    eventually("recorded requests", async || gateway.api("/api/recording").await["requests"] == count).await;
}

#[tokio::test]
async fn a_trace_has_conversations_and_refusals_but_no_text() {
    let [replica] = Mock::several();
    let config = [pool("main", &[&replica]), tenant("a", ""), tenant("b", "")].concat();
    let gateway = Gateway::ready(&config).await;
    let opening = format!("zebrafish {}", prose(1, 3000));
    gateway.send(&Request::stream("Before the recording").by("a")).await.ok();
    assert_eq!(gateway.admin(&Request::get("/api/recording/trace")).await.status, 404);
    assert_eq!(post(&gateway, "/api/recording", json!({"duration": "soon"})).await.status, 400);
    assert_eq!(post(&gateway, "/api/recording", json!({"pool": "other"})).await.status, 404);
    assert_eq!(post(&gateway, "/api/recording", json!({})).await.status, 200);
    assert_eq!(post(&gateway, "/api/recording", json!({})).await.status, 409);

    assert_eq!(gateway.send(&Request::stream("Hi").key("sk-wrong")).await.status, 401);
    let longer = format!("{opening} {}", prose(2, 1000));
    for (count, (prompt, tenant)) in (1..).zip([(&opening, "a"), (&longer, "a"), (&opening, "b")]) {
        gateway.send(&Request::stream(prompt).by(tenant)).await.ok();
        await_requests(&gateway, count).await;
    }
    replica.answer(|_| Script::error(503));
    gateway.send(&Request::stream(&prose(3, 1000)).by("a")).await;
    await_requests(&gateway, 4).await;
    post(&gateway, "/api/recording/stop", json!({})).await;
    gateway.send(&Request::stream("After the recording").by("a")).await;

    let text = gateway.admin(&Request::get("/api/recording/trace")).await.text().to_string();
    assert!(!text.contains("zebrafish"));
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let [header, first, second, other, refused] = &lines[..] else { panic!("{text}") };
    assert_eq!(json!([header["version"], header["stopped_by"]]), json!([1, "request"]));
    assert_eq!(json!([first["session"], second["session"], other["session"]]), json!([0, 0, 1]));
    assert!(
        first["prefix"][0][0] == second["prefix"][0][0] && first["prefix"][0][0] != other["prefix"][0][0]
    );
    assert!(second["think_ms"].is_number() && other["tenant"] == "b");
    assert!(
        refused["outcome"] != "ok"
            && refused["input_length"].is_number()
            && refused["output_length"].is_null()
    );
}

#[tokio::test]
async fn a_recording_stops_at_its_size() {
    let [replica] = Mock::several();
    let gateway = Gateway::ready(&pool("main", &[&replica])).await;
    assert_eq!(post(&gateway, "/api/recording", json!({"max_size": "1KiB"})).await.status, 200);
    gateway.send(&Request::stream(&prose(1, 20_000))).await.ok();
    await_requests(&gateway, 1).await;
    gateway.send(&Request::stream("One too many")).await.ok();
    let progress = gateway.api("/api/recording").await;
    assert_eq!(json!([progress["stopped_by"], progress["requests"]]), json!(["size", 1]));
}

#[tokio::test]
async fn the_command_saves_a_trace_that_replay_plays() {
    let ([replica], folder) = (Mock::several(), tempfile::TempDir::new().unwrap());
    let gateway = Gateway::ready(&pool("main", &[&replica])).await;
    let [trace, profile] = ["trace.jsonl.gz", "profile.json"].map(|name| folder.path().join(name));
    let [trace, profile] = [&trace, &profile].map(|path| path.to_str().unwrap());
    let url = format!("http://{}", gateway.admin_address);
    let traffic = async {
        eventually("a recording", async || {
            gateway.admin(&Request::get("/api/recording")).await.status == 200
        })
        .await;
        for seed in 0..3 {
            gateway.send(&Request::stream(&prose(seed, 2000))).await.ok();
        }
        await_requests(&gateway, 3).await;
        post(&gateway, "/api/recording/stop", json!({})).await;
    };
    let command = ["record", &url, "--trace", trace, "--profile", profile];
    let ((ok, record), ()) = tokio::join!(Process::run(&command), traffic);
    assert!(ok && record.stdout().contains("3 requests"), "{}", record.stderr());
    let saved: Value = serde_json::from_slice(&std::fs::read(profile).unwrap()).unwrap();
    assert_eq!(
        json!([saved["format"], saved["pool"], saved["replicas"]]),
        json!(["hopwise-profile", "main", 1])
    );

    let (ok, replay) = Process::run(&["replay", "--trace", trace, "--rate", "1"]).await;
    assert!(ok && replay.stdout().contains("3 requests"), "{}", replay.stderr());
}

#[tokio::test]
async fn plan_records_a_gateway_and_plans_from_that_alone() {
    let ([replica], folder) = (Mock::several(), tempfile::TempDir::new().unwrap());
    let gateway = Gateway::ready(&pool("main", &[&replica])).await;
    let (url, json) = (format!("http://{}", gateway.admin_address), folder.path().join("plan.json"));
    let mut command = hopwise(&["plan", "--gateway", &url, "--quick", "--seeds", "1", "--tpot", "10s"]);
    command.args(["--grow-by", "pace", "--growth", "0.01", "--json"]).arg(&json).env("TMPDIR", folder.path());
    let mut plan = Process::spawn(&mut command);
    eventually("a recording", async || gateway.admin(&Request::get("/api/recording")).await.status == 200)
        .await;

    // Streams report their pace ten times a second.
    replica.answer(|_| (0..8).fold(Script::stream(), |script, _| script.token("a").pause(110)).finish());
    let mut sent = 0;
    while gateway.api("/api/profile").await["decode"]["samples"].as_u64() < Some(30) {
        let mut slow = Vec::new();
        for _ in 0..12 {
            sent += 1;
            slow.push(gateway.begin(&Request::stream(&prose(sent, 400))).await);
        }
        all_ok(&mut slow).await;
    }
    replica.answer(|seen| seen.answer("Hello", 100, 2));
    for seed in sent + 1..=sent + 200 {
        gateway.send(&Request::stream(&prose(seed, 400))).await.ok();
    }
    await_requests(&gateway, sent as u32 + 200).await;
    plan.signal("INT");

    assert!(plan.exit().await.success(), "{}", plan.stderr());
    let plan: Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    assert_eq!(plan["replicas"]["value"], 1.0, "{plan}");
}
