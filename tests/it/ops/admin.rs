//! Steering replicas through the admin API, and who may.

use super::*;

#[tokio::test]
async fn replicas_are_listed_added_drained_and_removed_without_cutting_a_stream() {
    let ([old, new], gate) = (Mock::several(), Gate::new());
    let gateway = Gateway::start(&[&old], "").await;
    old.next(held(&gate));
    let stream = begin(&gateway, &Request::stream("Hi")).await;

    gateway.admin(&Request::post("/api/replicas", json!({"url": new.url()}))).await.ok();
    await_replicas(&gateway, [old.name(), new.name()]).await;
    let drain = |method, mock: &Mock| Request::new(method, &format!("/api/replicas/{}/drain", mock.name()));
    assert_eq!(gateway.admin(&drain("POST", &old)).await.ok().json()["in_flight"], 1);
    let server =
        async || gateway.send(&Request::chat("Hi")).await.ok().header("x-hopwise-replica").to_owned();
    for _ in 0..5 {
        assert_eq!(server().await, new.name());
    }

    gateway.admin(&drain("DELETE", &old)).await.ok();
    gateway.admin(&drain("POST", &new)).await.ok();
    assert_eq!(server().await, old.name());

    let remove = Request::new("DELETE", &format!("/api/replicas/{}", old.name()));
    gateway.admin(&remove).await.ok();
    assert_eq!(gateway.admin(&remove).await.status, 404);
    gateway.reload(&pool("main", &[&old])).unwrap();
    assert_eq!(replica_names(&gateway).await, [new.name()], "a reload must not undo either change");
    gate.open();
    assert_ends_whole(stream).await;
    gateway.assert_idle().await;
}

#[tokio::test]
async fn a_bad_addition_is_refused() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for body in [json!({"url": "nonsense"}), json!({"url": replica.url(), "pool": "other"}), json!([])] {
        let response = gateway.admin(&Request::post("/api/replicas", &body)).await;
        assert!(response.status == 400 && response.json()["error"]["message"].is_string(), "{response:?}");
    }
    assert_eq!(replica_names(&gateway).await, [replica.name()]);
}

#[tokio::test]
async fn off_loopback_the_admin_port_refuses_to_start_without_a_token() {
    let replica = Mock::start();
    let args =
        ["serve", "--replica", &replica.url(), "--listen", "127.0.0.1:0", "--admin-listen", "0.0.0.0:0"];
    let (started, process) = Process::run(&args).await;
    assert!(!started && process.stderr().contains("admin_token must be set"), "{}", process.stderr());
}

#[tokio::test]
async fn a_token_guards_everything_but_the_probes() {
    let replica = Mock::start();
    let config = |token| pool("main", &[&replica]) + &format!("server.admin_token = '{token}'");
    let gateway = Gateway::from_toml(&config("one")).await;
    let status = async |request: Request| gateway.admin(&request).await.status;
    eventually("readiness", async || status(Request::get("/readyz")).await == 200).await;
    assert_eq!(status(Request::get("/healthz")).await, 200);
    let drain = Request::new("POST", &format!("/api/replicas/{}/drain", replica.name()));
    for request in [Request::get("/metrics"), Request::get("/api/replicas"), drain] {
        assert_eq!(status(request.clone()).await, 401);
        assert_eq!(status(request.clone().key("two")).await, 401);
        assert_eq!(status(request.key("one")).await, 200);
    }
    gateway.reload(&config("two")).unwrap();
    assert_eq!(status(Request::get("/metrics").key("one")).await, 401);
    assert_eq!(status(Request::get("/metrics").key("two")).await, 200);
}

#[tokio::test]
async fn a_page_on_another_origin_cannot_drive_the_admin_api() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "server.cors_origins = ['*']").await;
    let drain = Request::new("POST", &format!("/api/replicas/{}/drain", replica.name()));
    for request in [
        drain.clone().header("origin", "https://other.example"),
        drain.clone().header("origin", "http://localhost:3000"),
        drain.clone().header("origin", "null"),
        // A name that its owner has pointed at 127.0.0.1.
        drain.clone().header("origin", "http://other.example").header("host", "other.example"),
        Request::get("/api/replicas").header("host", "other.example"),
        Request::new("OPTIONS", "/api/replicas").header("origin", "https://other.example"),
    ] {
        let response = gateway.admin(&request).await;
        assert!(response.status == 403 && !response.has("access-control-allow-origin"), "{request:?}");
    }
    assert_eq!(replicas(&gateway).await[0]["draining"], false);
    gateway.admin(&drain.header("origin", "http://localhost")).await.ok();
    assert_eq!(replicas(&gateway).await[0]["draining"], true);
}

#[tokio::test]
async fn idle_connections_cannot_keep_a_health_check_out() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        idle.push(tokio::net::TcpStream::connect(gateway.instance.admin_address).await.unwrap());
    }
    assert_eq!(gateway.api("/api/status").await["ready"], true);
}

#[tokio::test]
async fn a_bad_body_is_refused_with_its_key_and_what_is_wanted() {
    let gateway = Gateway::start(&[&Mock::start()], "").await;
    for (path, body, expected) in [
        ("/api/canaries", r#"{"weight": "half"}"#, "line 1: weight: expected a number, not text in quotes"),
        ("/api/replicas", r#""http://me:hunter2@host""#, "line 1: expected one JSON object"),
        ("/api/recording", r#"{"duraton": "1m"}"#, "unknown key `duraton`; did you mean `duration`?"),
        ("/api/cache/purge", "{“tenant”: “a”}", "a curly quote"),
    ] {
        let answer = gateway.admin(&Request::post(path, body)).await;
        let message = answer.json()["error"]["message"].to_string();
        assert!(
            answer.status == 400 && message.contains(expected) && !message.contains("hunter2"),
            "{message}"
        );
    }
}
