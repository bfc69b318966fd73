//! HTTP/2 and TLS at the limits.

use super::tls::{Certs, rest};
use super::*;

const HEADERS: u8 = 1;
const DATA: u8 = 0;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// A whole chat request. Its fields are `:method`, `:scheme`, `:path` and `:authority`.
fn chat(stream: u32) -> Vec<u8> {
    let head = b"\x83\x87\x04\x14/v1/chat/completions\x01\x09localhost";
    [frame(HEADERS, 4, stream, head), frame(DATA, 1, stream, &Request::stream("Hi").body)].concat()
}

/// Reads frames until the first stream's data has `text`.
async fn until(socket: &mut (impl tokio::io::AsyncRead + Unpin), text: &str) {
    use tokio::io::AsyncReadExt;
    loop {
        let mut head = [0; 9];
        within("a frame", socket.read_exact(&mut head)).await.unwrap();
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        socket.read_exact(&mut payload).await.unwrap();
        assert_ne!(head[3], GOAWAY, "{payload:?}");
        if head[3..] == [DATA, head[4], 0, 0, 0, 1] && String::from_utf8_lossy(&payload).contains(text) {
            return;
        }
    }
}

#[tokio::test]
async fn a_burst_of_cancelled_streams_ends_no_other_on_its_connection() {
    let (replica, certs) = (Mock::start(), Certs::new("localhost").await);
    let gateway = Gateway::ready(&certs.config(&replica)).await;
    for count in [30, 3000] {
        let gate = Gate::new();
        replica.next(held(&gate));
        let mut client =
            Connection::over(certs.client(None).connect(&gateway, "localhost", "h2").await.unwrap());
        client
            .write([&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, b""), &chat(1)].concat())
            .await;
        until(&mut client.socket, "first").await;
        // The bodies of the first 500 fit in the connection's window, and the rest are cancelled before theirs.
        let cancelled = |place: u32| {
            let (stream, cancel) = (2 * place + 1, 8u32.to_be_bytes());
            let request = chat(stream);
            let sent = if place <= 500 { request.len() } else { 9 + usize::from(request[2]) };
            [&request[..sent], &frame(RESET, 0, stream, &cancel)].concat()
        };
        let mut burst: Vec<u8> = (1..=count).flat_map(cancelled).collect();
        // Once this one has been served, the whole burst has been read.
        burst.extend(chat(2 * count + 3));
        let served = gateway.metric("requests_total", &[("code", "ok")]).await;
        client.write(burst).await;
        eventually("the last stream", async || {
            gateway.metric("requests_total", &[("code", "ok")]).await > served
        })
        .await;
        gate.open();
        until(&mut client.socket, "[DONE]").await;
    }
}

#[tokio::test]
async fn answers_that_wait_in_a_connection_that_is_not_read_count_as_memory() {
    let (replica, certs) = (Mock::start(), Certs::new("localhost").await);
    replica.always(Script::stream().token(&"x".repeat(12_000)).finish());
    let gateway = Gateway::ready(&certs.config(&replica)).await;
    let socket = certs.client(None).connect(&gateway, "localhost", "h2").await.unwrap();
    socket2::SockRef::from(socket.get_ref().0).set_recv_buffer_size(64 << 10).unwrap();
    let window = frame(WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes());
    let mut bytes = [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, b""), &window].concat();
    bytes.extend((0..200).flat_map(|place| chat(2 * place + 1)));
    let mut client = Connection::over(socket);
    client.write(bytes).await;
    gateway.await_metric("requests_total", &[("code", "ok")], 200.0).await;
    gateway.await_metric("connections", &[], 1.0).await;
    eventually("the answers to be counted", async || gateway.metric("memory_bytes", &[]).await > 1e6).await;
    drop(client);
    gateway.await_metric("memory_bytes", &[], 0.0).await;
}

#[tokio::test]
async fn unfinished_handshakes_and_idle_http2_connections_give_way() {
    let (replica, certs) = (Mock::start(), Certs::new("localhost").await);
    let config = certs.config(&replica) + "server = { max_connections = 3, header_timeout = '1h' }";
    let (gateway, client) = (Gateway::ready(&config).await, certs.client(None));
    let mut before_hello = gateway.connect().await;
    let mut before_preface = Connection::over(client.connect(&gateway, "localhost", "h2").await.unwrap());
    let used = client.http2(&gateway).await;
    rest(used.open(&Request::chat("Hi")).await).await.ok();
    // Each of these stays open, and so takes the place of one of those.
    let mut newcomers = Vec::new();
    eventually("three connections to give way", async || {
        pause(50).await;
        newcomers.push(client.http2(&gateway).await);
        rest(newcomers.last().unwrap().open(&Request::chat("Hi")).await).await.ok();
        gateway.metric("evictions_total", &[("cause", "idle")]).await >= 3.0
    })
    .await;
    before_hello.closed().await;
    before_preface.closed().await;
    eventually("the idle connection to close", async || used.is_closed()).await;
}

#[tokio::test]
async fn a_tenant_with_every_stream_loses_one_to_a_newcomer_and_keeps_its_connection() {
    let (replica, gate, certs) = (Mock::start(), Gate::new(), Certs::new("localhost").await);
    replica.always(held(&gate));
    let config =
        certs.config(&replica) + "server.max_connections = 6\n" + &tenant("a", "") + &tenant("b", "");
    let gateway = Gateway::ready(&config).await;
    let (greedy, mut streams) = (certs.client(None).http2(&gateway).await, Vec::new());
    for _ in 0..5 {
        streams.push(greedy.open(&Request::stream("Hi").by("a")).await);
    }
    rest(greedy.open(&Request::stream("Hi").by("a")).await).await.error(503, "queue_full");
    let newcomer = certs.client(None).http2(&gateway).await.open(&Request::stream("Hi").by("b")).await;
    gate.open();
    assert_eq!(rest(newcomer).await.ok().content(), "first last");
    let endings = futures_util::future::join_all(streams.into_iter().map(rest)).await;
    let contents: Vec<_> = endings.iter().map(Response::content).collect();
    assert_eq!(contents, ["first last", "first last", "first last", "first", "first"]);
}
