//! What the tests share: scripted replicas, a gateway, a raw client, and readers for what comes back.

mod client;
mod gateway;
mod metrics;
mod mock;
mod process;
mod request;
mod response;
mod script;

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

pub use client::{Connection, all_ok};
pub use gateway::{Endpoints, Gateway, Served, pool, tenant};
pub use metrics::{Family, Metrics};
pub use mock::{Mock, Seen, first_gets, in_turn};
pub use process::{Process, hopwise};
pub use request::Request;
pub use response::{Response, Timing};
pub use script::{DONE, Gate, Script, event, finish, token, usage};
pub use serde_json::{Value, json};

/// The model that mocks serve and requests name, unless told otherwise.
pub const MODEL: &str = "m";

/// How long any wait may take. It only turns a hang into a failure: no passing test comes near it.
const PATIENCE: Duration = Duration::from_secs(30);

/// Awaits `work`, and fails the test with `what` if it hangs.
pub async fn within<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("gave up waiting for: {what}"))
}

/// Polls until `holds` is true.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    within(what, async {
        while !holds().await {
            pause(5).await;
        }
    })
    .await;
}

pub async fn pause(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis)).await;
}

/// Finds an external program. Without it the caller skips, which [`skip`] has then said.
pub fn tool(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    let found = folders.map(|folder| folder.join(name)).find(|file| file.is_file());
    if found.is_none() {
        skip(&format!("{name} is not on PATH"));
    }
    found
}

/// Says that the running test leaves something unchecked, or fails it if `HOPWISE_REQUIRE_TOOLS` is 1.
pub fn skip(reason: &str) {
    let required = std::env::var("HOPWISE_REQUIRE_TOOLS").is_ok_and(|value| value == "1");
    assert!(!required, "{reason}, and HOPWISE_REQUIRE_TOOLS=1");
    let line = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    // The harness captures `eprintln!`, and shows none of it for a test that passes.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// A loopback port that refuses connections, and that the system gives to no other test meanwhile.
/// A server that sets `SO_REUSEADDR` can listen on it.
pub struct Port {
    pub address: SocketAddr,
    _held: Socket,
}

impl Port {
    pub fn reserve() -> Self {
        let held = bind((Ipv4Addr::LOCALHOST, 0).into());
        Self { address: held.local_addr().unwrap().as_socket().unwrap(), _held: held }
    }

    pub fn listen(&self) -> tokio::net::TcpListener {
        let socket = bind(self.address);
        socket.listen(1024).unwrap();
        socket.set_nonblocking(true).unwrap();
        tokio::net::TcpListener::from_std(socket.into()).unwrap()
    }
}

fn bind(address: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.set_reuse_port(true).unwrap();
    socket.bind(&address.into()).unwrap();
    socket
}

/// One piece of a chunked body. An empty one ends it.
pub fn chunk(bytes: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

/// Text of exactly `bytes` bytes that shares no prefix with that of another seed.
pub fn prose(seed: u64, bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..bytes).map(|at| if at % 6 == 5 { ' ' } else { random.lowercase() }).collect()
}

/// Header names in lower case, with their values, in the order sent.
#[derive(Clone, Debug, Default)]
pub struct Headers(pub Vec<(String, String)>);

impl Headers {
    fn of(parsed: &[httparse::Header<'_>]) -> Self {
        let own = |header: &httparse::Header<'_>| {
            (header.name.to_ascii_lowercase(), String::from_utf8_lossy(header.value).into_owned())
        };
        Self(parsed.iter().map(own).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}
