//! The guarantees of docs/guarantees.md, each under the name that it has there.

mod admin;
mod budgets;
mod discovery;
mod drain;
mod http2;
mod kube_apiserver;
mod kubernetes;
mod overload;
mod packages;
mod reload;
mod state;
mod store;
mod tls;
mod upgrade;

use std::path::Path;

use crate::support::*;

/// A stream that sends "first", waits for `gate`, and ends with " last".
fn held(gate: &Gate) -> Script {
    Script::stream().token("first").wait(gate).token(" last").finish()
}

/// Sends `request`, which a replica answers with [`held`], and reads as far as the gate.
async fn begin(gateway: &Endpoints, request: &Request) -> Connection {
    let mut stream = gateway.open(request).await;
    stream.until("first").await;
    stream
}

async fn assert_ends_whole(mut stream: Connection) {
    assert_eq!(stream.response().await.ok().content(), "first last");
}

/// Puts a new file in the place of the old, as editors and deployment tools do.
fn replace(path: &Path, text: impl AsRef<[u8]>) {
    std::fs::write(path.with_extension("new"), text).unwrap();
    std::fs::rename(path.with_extension("new"), path).unwrap();
}

/// What the admin API says of each replica of the first pool.
async fn replicas(gateway: &Endpoints) -> Vec<Value> {
    gateway.api("/api/replicas").await["pools"][0]["replicas"].as_array().unwrap().clone()
}

async fn replica_names(gateway: &Endpoints) -> Vec<String> {
    let listed = replicas(gateway).await;
    let mut names: Vec<_> = listed.iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect();
    names.sort();
    names
}

/// Waits until the first pool has just these replicas, and all are up.
async fn await_replicas<const N: usize>(gateway: &Endpoints, mut names: [String; N]) {
    names.sort();
    eventually(&format!("the replicas to be {names:?}"), async || replica_names(gateway).await == names)
        .await;
    gateway.await_all_up().await;
}

/// `unshare`, if this user may make the namespaces that `flags` name. Otherwise as [`tool`].
fn unshare(flags: &[&str]) -> Option<std::process::Command> {
    let program = tool("unshare")?;
    let command = || {
        let mut command = std::process::Command::new(&program);
        command.arg("--map-root-user").args(flags);
        command
    };
    if command().arg("true").status().unwrap().success() {
        return Some(command());
    }
    skip(&format!("unshare {flags:?} is not allowed"));
    None
}
