//! Every way in which a request can end. Each has one status, code and record, and leaves nothing held.

use futures_util::future::join_all;

use crate::support::*;

/// One replica with one slot, and a tenant with every limit, so that each kind of guard is taken.
struct Scene {
    replica: Mock,
    gateway: Gateway,
}

impl Scene {
    async fn new(more: &str) -> Self {
        let limits = "max_concurrent = 3, requests_per_minute = 1000, tokens_per_minute = 1000000";
        let tenants =
            tenant("a", limits) + &tenant("tight", "requests_per_minute = 1, models = ['m'], classes = []");
        let replica = Mock::start();
        let gateway =
            Gateway::start(&[&replica], &format!("pools.main.max_in_flight = 1\n{tenants}{more}")).await;
        Self { replica, gateway }
    }

    /// Takes the slot until the returned client is dropped.
    async fn occupy(&self) -> Connection {
        self.replica.next(Script::held(&Gate::new()));
        self.gateway.begin(&stream()).await
    }

    /// Checks an error of the gateway's own, and returns it with its message.
    async fn refused(&self, request: &Request, status: u16, code: &str) -> (Response, String) {
        let response = self.gateway.send(request).await;
        let message = response.error(status, code);
        assert_eq!(response.header("content-type"), "application/json");
        assert!(response.header("proxy-status").starts_with("hopwise; error="), "{response:?}");
        assert_eq!(response.has("retry-after"), [429, 503].contains(&status), "{response:?}");
        assert!(response.has("x-request-id") && !response.has("cache-status"));
        (response, message)
    }

    /// Checks that the latest of `count` requests was recorded once with this ending, and holds nothing.
    async fn ended(&self, count: usize, status: u16, code: &str, by: &str) {
        if by == "client" {
            self.gateway.await_idle().await;
        }
        self.gateway.assert_idle().await;
        let labels = [("status", &*status.to_string()), ("code", code)];
        assert_eq!(self.gateway.metric("requests_total", &labels).await, 1.0);
        let log = self.gateway.log(count).await;
        let line = &log[count - 1];
        assert!(
            log.len() == count && line["status"] == status && line["code"] == code && line["ended_by"] == by,
            "{log:?}"
        );
    }

    /// As `ended`, for a request that was turned away while `running` had the slot.
    async fn turned_away(&self, running: Connection, code: &str) {
        assert_eq!(self.gateway.metric("tenant_in_flight", &[]).await, 1.0);
        assert_eq!(self.gateway.metric("requests_total", &[("status", "503"), ("code", code)]).await, 1.0);
        drop(running);
        self.gateway.await_idle().await;
        assert_eq!(self.replica.deliveries(), 1);
    }

    /// The replica sends two tokens, and follows `rest` once the client has them.
    async fn after_two_tokens(&self, request: &Request, rest: Script) -> Response {
        let gate = Gate::new();
        self.replica.next(Script::stream().token("one").token("two").wait(&gate).then(rest));
        let mut client = self.gateway.open(request).await;
        client.until("two").await;
        gate.open();
        client.response().await
    }
}

fn chat() -> Request {
    Request::chat("Hi").by("a")
}

fn stream() -> Request {
    Request::stream("Hi").by("a")
}

#[tokio::test]
async fn a_whole_answer() {
    for request in [chat(), stream()] {
        let scene = Scene::new("").await;
        assert_eq!(scene.gateway.send(&request).await.ok().content(), "Hello");
        scene.ended(1, 200, "ok", "replica").await;
    }
}

#[tokio::test]
async fn refusals_before_the_queue() {
    for (request, status, code) in [
        (Request::chat_body("{").by("a"), 400, "invalid_request"),
        (Request::chat(&prose(1, 2000)).by("a"), 413, "body_too_large"),
        (Request::chat("Hi"), 401, "invalid_api_key"),
        (chat().set("model", "other").by("tight"), 403, "not_allowed"),
        (chat().set("model", "other"), 404, "model_not_found"),
        (Request::get("/v1/nothing").by("a"), 404, "not_found"),
    ] {
        let scene = Scene::new("server.max_body = '1KiB'").await;
        scene.refused(&request, status, code).await;
        scene.ended(1, status, code, "gateway").await;
        assert_eq!(scene.replica.deliveries(), 0);
    }
}

#[tokio::test]
async fn a_tenants_limit() {
    let scene = Scene::new("").await;
    scene.gateway.send(&chat().by("tight")).await.ok();
    scene.refused(&chat().by("tight"), 429, "rate_limit_exceeded").await;
    scene.ended(2, 429, "rate_limit_exceeded", "gateway").await;
}

#[tokio::test]
async fn a_full_queue() {
    let scene = Scene::new("pools.main.max_queue = 0").await;
    let running = scene.occupy().await;
    scene.refused(&stream(), 503, "queue_full").await;
    scene.turned_away(running, "queue_full").await;
}

#[tokio::test]
async fn a_deadline_that_passes_in_the_queue() {
    for (config, request) in [
        ("", stream().header("x-hopwise-ttft-ms", 50)),
        ("", chat().header("x-hopwise-timeout-ms", 50)),
        ("classes.quick.ttft = '50ms'", stream().header("x-hopwise-class", "quick")),
        ("pools.main.max_wait = '50ms'", stream()),
    ] {
        let scene = Scene::new(config).await;
        let running = scene.occupy().await;
        scene.refused(&request, 503, "deadline_unreachable").await;
        scene.turned_away(running, "deadline_unreachable").await;
    }
}

#[tokio::test]
async fn no_replica_also_for_those_that_were_waiting() {
    let scene = Scene::new("").await;
    let _running = scene.occupy().await;
    let mut waiting = scene.gateway.enqueue(&stream(), 1).await;
    scene.replica.page("/health", Script::error(503));
    waiting.response().await.error(503, "no_replica");
    let (response, _) = scene.refused(&stream(), 503, "no_replica").await;
    assert_eq!(response.parameter("proxy-status", "error"), Some("destination_unavailable"));
    assert_eq!(scene.gateway.metric("tenant_in_flight", &[]).await, 1.0);
}

#[tokio::test]
async fn a_replicas_own_refusal_passes_through() {
    let scene = Scene::new("").await;
    scene.replica.next(Script::response(422, "content-type: application/json\r\n", r#"{"detail":"no"}"#));
    let response = scene.gateway.send(&stream()).await;
    assert_eq!((response.status, &*response.text()), (422, r#"{"detail":"no"}"#));
    scene.ended(1, 422, "replica_rejected", "replica").await;
    assert_eq!(scene.gateway.charged("a").await, (0, 0));
}

#[tokio::test]
async fn every_attempt_fails() {
    let scene = Scene::new("").await;
    scene.replica.always(Script::error(500));
    let (_, message) = scene.refused(&stream(), 502, "replica_failed").await;
    assert!(message.contains("the mock says no"), "{message}");
    scene.ended(1, 502, "replica_failed", "replica").await;
    assert_eq!(scene.gateway.charged("a").await, (0, 0));
}

#[tokio::test]
async fn a_timer_before_the_first_token() {
    for (config, request, timer) in [
        ("pools.main.first_token_timeout = '200ms'", stream(), "first_token_timeout"),
        ("", chat().header("x-hopwise-timeout-ms", 600), "x-hopwise-timeout-ms"),
    ] {
        let scene = Scene::new(config).await;
        scene.replica.always(Script::stream().hang());
        let (_, message) = scene.refused(&request, 504, "timeout").await;
        assert!(message.contains(timer), "{message}");
        scene.ended(1, 504, "timeout", "gateway").await;
        eventually("the replica to be let go", async || scene.replica.running() == 0).await;
    }
}

#[tokio::test]
async fn the_timeout_in_the_middle_of_a_stream() {
    let scene = Scene::new("classes.default.timeout = '700ms'").await;
    let response = scene.after_two_tokens(&stream(), Script::new().hang()).await;
    assert_eq!(response.stream_error()["code"], "timeout");
    scene.ended(1, 200, "timeout", "gateway").await;
    scene.replica.await_abandoned(1).await;
}

#[tokio::test]
async fn a_stream_that_breaks_off_ends_in_an_error_event() {
    for rest in [
        Script::new().reset(),
        Script::new().close(),
        Script::new().end(),
        Script::new().send("data: {\"half").close(),
        Script::new().raw("not a chunk\r\n"),
    ] {
        let scene = Scene::new("").await;
        let response = scene.after_two_tokens(&stream(), rest).await;
        assert_eq!(response.stream_error()["code"], "replica_failed");
        assert!(response.content() == "onetwo" && !response.text().contains("half"), "{response:?}");
        scene.ended(1, 200, "replica_failed", "replica").await;
    }
}

#[tokio::test]
async fn a_replicas_error_event_is_passed_on_and_counts_as_a_failure() {
    let scene = Scene::new("").await;
    let rest = Script::new().send(event(json!({"error": {"message": "out of memory"}}))).send(DONE).end();
    assert_eq!(scene.after_two_tokens(&stream(), rest).await.stream_error()["message"], "out of memory");
    scene.ended(1, 200, "replica_failed", "replica").await;
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_replicas_work() {
    let partial = Script::new().raw("HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{");
    for (request, sent) in
        [(chat(), Script::new()), (chat(), partial), (stream(), Script::new()), (stream(), Script::stream())]
    {
        let scene = Scene::new("").await;
        scene.replica.next(sent.hang());
        let client = scene.gateway.open(&request).await;
        scene.replica.await_deliveries(1).await;
        drop(client);
        scene.replica.await_abandoned(1).await;
        scene.ended(1, 499, "client_left", "client").await;
    }
    let scene = Scene::new("").await;
    drop(scene.occupy().await);
    scene.replica.await_abandoned(1).await;
    scene.ended(1, 200, "client_left", "client").await;
}

#[tokio::test]
async fn a_client_that_leaves_during_its_upload() {
    let scene = Scene::new("").await;
    let mut client = scene.gateway.connect().await;
    client.write([&chat().head()[..], b"{"].concat()).await;
    scene.gateway.await_metric("requests_in_flight", &[], 1.0).await;
    drop(client);
    scene.ended(1, 499, "client_left", "client").await;
    assert_eq!(scene.gateway.log(1).await[0]["ended_in"], "upload");
}

#[tokio::test]
async fn fifty_departures_at_each_stage_leak_nothing() {
    let replica = Mock::start();
    let tenants = tenant("a", "max_concurrent = 50, tokens_per_minute = 1000000");
    let config = |cap| pool("main", &[&replica]) + &format!("pools.main.max_in_flight = {cap}\n{tenants}");
    let gateway = Gateway::ready(&config(1)).await;
    let gate = Gate::new();
    for (cap, script) in [(1, Script::held(&gate)), (50, Script::new().hang()), (50, Script::held(&gate))] {
        gateway.reload(&config(cap)).unwrap();
        replica.always(script);
        let mut clients = Vec::new();
        for _ in 0..50 {
            clients.push(gateway.open(&stream()).await);
        }
        gateway.await_metric("tenant_in_flight", &[], 50.0).await;
        gateway.send(&stream()).await.error(429, "rate_limit_exceeded");
        drop(clients);
        gateway.await_idle().await;
        eventually("the replica to be let go", async || replica.running() == 0).await;
    }
    replica.always(Script::stream().token("one").wait(&gate).reset());
    let request = stream();
    let mut clients = join_all((0..50).map(|_| gateway.begin(&request))).await;
    gate.open();
    for client in &mut clients {
        client.response().await.stream_error();
    }
    gateway.assert_idle().await;
    replica.always(Script::completion("Hello", 1, 1));
    gateway.send(&chat()).await.ok();
}
