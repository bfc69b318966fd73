//! `hopwise probe`, as a user runs it.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

/// Whether it succeeded, and its report.
async fn probe(url: &str, flags: &[&str]) -> (bool, Value) {
    let (succeeded, process) = Process::run(&[&["probe", url, "--json", "-n", "1"], flags].concat()).await;
    (succeeded, serde_json::from_str(&process.stdout()).unwrap_or_else(|_| panic!("{}", process.stderr())))
}

#[tokio::test]
async fn it_agrees_with_the_admin_api_and_its_waterfall_sums_to_the_total() {
    let replica = Mock::start();
    replica.always(queued_in_the_engine(1500));
    let gateway = Gateway::start(&[&replica], "tenants.t.keys = ['sk-t']").await;
    let (succeeded, report) = probe(&gateway.url(), &["--api-key", "sk-t"]).await;
    assert!(succeeded && report["version"] == 1 && report["gateway"] == true);
    let request = &report["requests"][0];
    assert_blames(&report, "engine-queue");
    let kept = gateway.api(&format!("/api/requests/{}", request["id"].as_str().unwrap())).await;
    assert_eq!(part(request, "engine-queue")["ms"], part(&kept, "engine-queue")["ms"]);
    let number = |value: &Value| value.as_f64().unwrap();
    let sum: f64 = request["waterfall"].as_array().unwrap().iter().map(|part| number(&part["ms"])).sum();
    assert!((sum - number(&request["total_ms"])).abs() < 0.05, "{request}");
    assert!(report["clock"]["offset_ms"].is_number());
}

#[tokio::test]
async fn it_draws_the_clients_phases_against_any_server() {
    let server = Mock::serving("someone", &[MODEL]);
    server.always(Script::stream().pause(300).token("a").finish());
    let (succeeded, process) =
        Process::run(&["probe", &server.url().replace("127.0.0.1", "localhost")]).await;
    let text = process.stdout();
    let has = |start: &str| text.lines().any(|line| line.trim_start().starts_with(start));
    assert!(succeeded && ["dns ", "tcp ", "server ", "Verdict ", "Try "].into_iter().all(has), "{text}");
    assert!(text.contains("not hopwise") && !text.contains('\x1b'), "{text}");
    let prompts: Vec<_> = server.requests().iter().map(|seen| seen.json()["messages"].clone()).collect();
    assert!(prompts.len() == 3 && prompts[0] != prompts[1]);
}

#[tokio::test]
async fn it_notices_a_proxy_that_holds_the_stream() {
    let replica = Mock::start();
    replica.always((0..40).fold(Script::stream(), |script, _| script.token("a").pause(50)).finish());
    let gateway = Gateway::start(&[&replica], "").await;
    let port = Port::reserve();
    let listener = port.listen();
    let hold = async {
        let (mut client, _) = listener.accept().await.unwrap();
        let (mut from_client, mut to_client) = client.split();
        let (mut from_gateway, mut to_gateway) = gateway.connect().await.socket.into_split();
        let mut answer = Vec::new();
        tokio::select! {
            _ = tokio::io::copy(&mut from_client, &mut to_gateway) => (),
            _ = from_gateway.read_to_end(&mut answer) => to_client.write_all(&answer).await.unwrap(),
        }
    };
    let url = format!("http://{}", port.address);
    let ((_, held), ()) = tokio::join!(probe(&url, &["--model", MODEL, "-H", "connection: close"]), hold);
    assert_eq!(held["buffering"], true, "{held}");
    assert_blames(&held, "buffering-proxy");
    assert_eq!(probe(&gateway.url(), &[]).await.1["buffering"], false);
}

#[tokio::test]
async fn it_times_tls_and_trusts_only_what_it_is_told_to() {
    let (replica, folder) = (Mock::start(), tempfile::TempDir::new().unwrap());
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let [cert, key] =
        [("cert", made.cert.pem()), ("key", made.signing_key.serialize_pem())].map(|(name, pem)| {
            std::fs::write(folder.path().join(name), pem).unwrap();
            folder.path().join(name).display().to_string()
        });
    let tls = format!("tls.certificates = [{{ cert = '{cert}', key = '{key}' }}]");
    let gateway = Gateway::start(&[&replica], &tls).await;
    let url = format!("https://{}", gateway.address);
    let (succeeded, report) = probe(&url, &["--ca-cert", &cert]).await;
    assert!(succeeded && part(&report["requests"][0], "handshake")["ms"].as_f64() > Some(0.0));
    let (succeeded, process) = Process::run(&["probe", &url, "--model", MODEL]).await;
    assert!(!succeeded && process.stderr().contains("certificate"), "{}", process.stderr());
}

#[tokio::test]
async fn whatever_goes_wrong_is_said_and_fails_the_command() {
    let server = Mock::start();
    for (script, word) in [
        (Script::json(429, json!({"error": {"code": "slow_down", "message": "a\x1b[2Jb"}})), "slow_down"),
        (Script::stream().token("a").end(), "broke off"),
        (Script::response(200, "", "<html>"), "not a chat completion"),
        (Script::stream().hang(), "--timeout"),
    ] {
        server.next(script);
        let limit = if word == "--timeout" { "200ms" } else { "1m" };
        let (succeeded, process) =
            Process::run(&["probe", &server.url(), "-n", "1", "--timeout", limit]).await;
        let text = process.stdout();
        assert!(!succeeded && text.contains(word) && !text.contains('\x1b'), "{text}");
    }
    let closed = Port::reserve();
    let (succeeded, process) = Process::run(&["probe", &closed.address.to_string(), "--model", MODEL]).await;
    assert!(!succeeded && process.stderr().contains("cannot connect"));
}
