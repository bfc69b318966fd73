//! What tenants share in the gateway itself: memory, connections and the response cache. Tenant `a` is the unusual
//! one, and `b` the innocent one. loadtest/soak.py has the mix at full size.

mod cache;
mod connections;
mod memory;
mod seats;

use crate::support::*;

/// No timer ends a slow client while a test runs.
const PATIENT: &str =
    "server.body_timeout = '1h'\nserver.write_timeout = '1h'\nserver.header_timeout = '1h'\n";

async fn two_tenants(a: &str, more: &str) -> (Mock, Gateway) {
    let replica = Mock::start();
    let config = format!("{PATIENT}{}{}{more}", tenant("a", a), tenant("b", ""));
    let gateway = Gateway::start(&[&replica], &config).await;
    (replica, gateway)
}

/// A chat whose body has about `bytes`, none of them prompt.
fn padded(bytes: usize) -> Request {
    let padding = "x".repeat(bytes);
    Request::chat_body(format!(r#"{{"model":"{MODEL}","messages":[],"padding":"{padding}"}}"#))
}

/// Sends only the head, and asks to be told when to go on. Returns the connection once it is, or else the refusal.
async fn offer(gateway: &Endpoints, request: &Request) -> Result<Connection, Response> {
    let mut client = gateway.connect().await;
    client.write(request.clone().header("expect", "100-continue").head()).await;
    let response = client.response().await;
    if response.status == 100 { Ok(client) } else { Err(response) }
}

fn embed(seed: usize) -> Request {
    Request::post("/v1/embeddings", json!({"model": MODEL, "input": format!("text {seed}")}))
}

fn embedding(bytes: usize) -> Script {
    let (numbers, usage) = ("0.5,".repeat(bytes / 4), r#"{"prompt_tokens":7,"total_tokens":7}"#);
    let body =
        format!(r#"{{"object":"list","data":[{{"index":0,"embedding":[{numbers}1]}}],"usage":{usage}}}"#);
    Script::response(200, "content-type: application/json\r\n", body)
}

/// Reads the head of the answer and no more, into a buffer too small to take the rest.
async fn leave_unread(gateway: &Endpoints, request: &Request) -> (u16, Connection) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(32 << 10).unwrap();
    let mut client = Connection::over(socket.connect(gateway.address).await.unwrap());
    client.write(request.bytes()).await;
    (client.head().await.status, client)
}
