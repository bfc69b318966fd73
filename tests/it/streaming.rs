//! Events leave as they arrive, unchanged, however they are cut up and however slowly they are read.

use std::process::Command;

use crate::support::*;

const EVENTS: [&str; 4] = [
    r#"{"choices":[{"delta":{"content":"é"}}]}"#,
    r#"{"choices":[{"finish_reason":"stop"}]}"#,
    r#"{"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":3}}"#,
    "[DONE]",
];

fn with_usage() -> Request {
    Request::stream("Hi").set("stream_options", json!({"include_usage": true}))
}

fn in_pieces<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Script {
    pieces.into_iter().fold(Script::stream(), |script, piece| script.send(piece).pause(0)).end()
}

#[tokio::test]
async fn a_stream_split_at_any_byte_gives_the_same_output_and_charge() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let text = EVENTS.map(|data| format!("data: {data}\r\n\r\n")).concat();
    let bytes = text.as_bytes();
    let splits = (1..bytes.len()).map(|at| in_pieces([&bytes[..at], &bytes[at..]]));
    let (mut client, mut sent) = (gateway.connect().await, 0);
    for script in splits.chain([in_pieces(bytes.chunks(1)), in_pieces([bytes])]) {
        replica.next(script);
        assert_eq!(client.send(&with_usage()).await.ok().relayed(), text, "split {sent}");
        sent += 1;
    }
    assert_eq!(gateway.charged("default").await, (7 * sent, 3 * sent));
}

#[tokio::test]
async fn every_line_ending_and_spelling_is_counted_alike_and_left_unchanged() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let mut sent = 0;
    for end in ["\n", "\r\n", "\r"] {
        for start in
            ["data: ".to_owned(), "data:".into(), format!(": ping{end}{end}data: "), format!(":{end}data: ")]
        {
            let text = EVENTS.map(|data| format!("{start}{data}{end}{end}")).concat();
            for size in [1, text.len()] {
                replica.next(in_pieces(text.as_bytes().chunks(size)));
                assert_eq!(gateway.send(&with_usage()).await.ok().relayed(), text);
                sent += 1;
            }
        }
    }
    assert_eq!(gateway.charged("default").await, (7 * sent, 3 * sent));
    assert_eq!(gateway.metric("requests_total", &[("code", "ok")]).await, sent as f64);
}

#[tokio::test]
async fn an_endless_event_is_passed_on_instead_of_piling_up() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let start = format!("data: {}mark", "x".repeat(1_200_000));
    replica.always(Script::stream().token("one").send(&start).wait(&gate).send("\n\n").finish());
    let gateway = Gateway::start(&[&replica], "").await;
    let mut client = gateway.begin(&Request::stream("Hi")).await;
    client.until("mark").await;
    gate.open();
    assert!(client.response().await.relayed() == token("one") + &start + "\n\n" + &finish() + DONE);
}

/// The replica withholds each event until the client has the one before.
async fn assert_unbuffered(replica: &Mock, mut client: Connection) -> Response {
    let gate = Gate::new();
    replica.next(Script::stream().token("one").wait(&gate).token("two").wait(&gate).finish());
    client.write(Request::stream("Hi").bytes()).await;
    for text in ["one", "two"] {
        client.until(text).await;
        gate.release(1);
    }
    client.response().await.ok()
}

#[tokio::test]
async fn each_event_leaves_before_the_next_exists() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let response = assert_unbuffered(&replica, gateway.connect().await).await;
    assert_eq!(response.header("x-accel-buffering"), "no");
    assert!(response.header("content-type").starts_with("text/event-stream"));
}

#[tokio::test]
async fn a_default_nginx_in_front_holds_no_token_back() {
    let Some(nginx) = tool("nginx") else { return };
    let (replica, port) = (Mock::start(), Port::reserve());
    let gateway = Gateway::start(&[&replica], "").await;
    let folders =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
         http {{ access_log off; {} server {{ listen {}; location / {{ proxy_pass {}; }} }} }}",
        folders.concat(),
        port.address,
        gateway.url()
    );
    std::fs::write(gateway.folder.path().join("nginx.conf"), config).unwrap();
    let mut command = Command::new(nginx);
    let _nginx =
        Process::spawn(command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(gateway.folder.path()));
    eventually("nginx to listen", async || tokio::net::TcpStream::connect(port.address).await.is_ok()).await;
    let response = assert_unbuffered(&replica, Connection::to(port.address).await).await;
    assert!(response.header("server").starts_with("nginx") && response.relayed().ends_with(DONE));
}

/// A stream far longer than every socket buffer on its way.
fn flood() -> (Script, usize) {
    let event = token(&"x".repeat(60_000));
    ((0..500).fold(Script::stream(), |script, _| script.send(&event)).finish(), 500 * event.len())
}

#[tokio::test]
async fn a_client_that_stops_reading_stops_its_replica_and_is_cut_off() {
    let (replica, (script, length)) = (Mock::start(), flood());
    replica.next(script);
    let gateway = Gateway::start(&[&replica], "server.write_timeout = '300ms'").await;
    let mut client = gateway.open(&Request::stream("Hi")).await;
    replica.await_abandoned(1).await;
    assert!(replica.written() < length, "the gateway took all that the client did not");
    assert!(!client.response().await.complete);
    gateway.await_idle().await;
    assert_eq!(gateway.log(1).await[0]["ended_by"], "client");
    assert_eq!(gateway.replica(&replica).await["state"], "up");
}

#[tokio::test]
async fn the_stall_timer_ends_only_the_stream_that_stalls() {
    let replica = Mock::start();
    replica.answer(|seen| match seen.json()["messages"][0]["content"].as_str().unwrap() {
        "ticks" => (0..26).fold(Script::stream(), |script, _| script.token("x").pause(50)).finish(),
        "stalls" => Script::stream().token("x").hang(),
        _ => Script::new().pause(1300).then(seen.answer("late", 1, 1)),
    });
    let gateway = Gateway::start(&[&replica], "pools.main.stall_timeout = '1s'").await;
    let requests = [Request::stream("ticks"), Request::stream("stalls"), Request::chat("thinks")];
    let mut ticks = gateway.begin(&requests[0]).await;
    let mut stalls = gateway.begin(&requests[1]).await;
    assert_eq!(gateway.send(&requests[2]).await.ok().content(), "late");
    assert_eq!(ticks.response().await.ok().content().len(), 26);
    let error = stalls.response().await.stream_error();
    assert!(
        error["code"] == "timeout" && error["message"].as_str().unwrap().contains("stall_timeout"),
        "{error}"
    );
    replica.await_abandoned(1).await;
    gateway.assert_idle().await;
}

#[tokio::test]
async fn the_usage_event_appears_only_if_the_client_asked() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
    let plain = token("Hello") + &finish();
    for (options, expected) in [
        (json!(null), plain.clone() + DONE),
        (json!({"include_usage": false, "x_other": 1}), plain.clone() + DONE),
        (json!({"include_usage": true}), plain.clone() + &usage(10, 2) + DONE),
    ] {
        let request = Request::stream("Hi").set("stream_options", options.clone()).by("a");
        assert_eq!(gateway.send(&request).await.ok().relayed(), expected);
        assert_eq!(replica.last().json()["stream_options"]["x_other"], options["x_other"]);
    }
    assert_eq!(gateway.charged("a").await, (30, 6), "all three are charged by real usage");
}
