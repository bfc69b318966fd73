//! A gateway on free ports, in this process or as the real binary.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use hopwise::cli::Instance;
use hopwise::config::Config;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Connection, Metrics, Mock, Process, Request, Response, eventually, hopwise};

/// A gateway in this process, on the test's own runtime.
pub struct Gateway {
    pub instance: Instance,
    /// Holds its access log. Relative paths in its config start here.
    pub folder: TempDir,
    endpoints: Endpoints,
}

/// `hopwise serve`, as a child process.
pub struct Served {
    pub process: Process,
    /// Holds its config, `hopwise.toml`.
    pub folder: TempDir,
    endpoints: Endpoints,
}

/// The two ports of any gateway.
#[derive(Clone, Copy, Debug)]
pub struct Endpoints {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
}

/// The line of config that puts `replicas` in a pool. More of its keys can follow in the same dotted form.
pub fn pool(name: &str, replicas: &[&Mock]) -> String {
    format!("pools.{name}.replicas = {}\n", json!(replicas.iter().map(|mock| mock.url()).collect::<Vec<_>>()))
}

/// The line of config for a tenant. `settings` are more keys of its inline table.
pub fn tenant(name: &str, settings: &str) -> String {
    let comma = if settings.is_empty() { "" } else { "," };
    format!("tenants.{name} = {{ keys = ['sk-key-of-{name}']{comma} {settings} }}\n")
}

impl Gateway {
    /// `replicas` as the pool `main`, then `more` config. Returns once all of them are up.
    pub async fn start(replicas: &[&Mock], more: &str) -> Self {
        Self::ready(&(pool("main", replicas) + more)).await
    }

    /// Returns once every replica is up.
    pub async fn ready(toml: &str) -> Self {
        let gateway = Self::from_toml(toml).await;
        gateway.await_all_up().await;
        gateway
    }

    /// Returns once it listens.
    pub async fn from_toml(toml: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let instance = Instance::start(parse(toml, &folder).unwrap()).await.unwrap();
        let endpoints = Endpoints { address: instance.address, admin_address: instance.admin_address };
        Self { instance, folder, endpoints }
    }

    pub fn reload(&self, toml: &str) -> anyhow::Result<()> {
        self.instance.reload(parse(toml, &self.folder))
    }

    /// Waits until the access log has `count` lines, and returns all that it has.
    pub async fn log(&self, count: usize) -> Vec<Value> {
        let read = || std::fs::read_to_string(self.folder.path().join("access.log")).unwrap_or_default();
        eventually("lines in the access log", async || read().matches('\n').count() >= count).await;
        let text = read();
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn parse(toml: &str, folder: &TempDir) -> anyhow::Result<Config> {
    let mut config = Config::parse(toml, &folder.path().join("hopwise.toml"))?;
    let (server, any_port) = (&mut config.server, (Ipv4Addr::LOCALHOST, 0).into());
    (server.listen, server.admin_listen) = (any_port, any_port);
    if server.access_log == "stdout" {
        server.access_log = folder.path().join("access.log").to_str().unwrap().into();
    }
    Ok(config)
}

impl Served {
    /// Returns once it listens.
    pub async fn start(toml: &str) -> Self {
        Self::start_with(toml, |command| command).await
    }

    /// `adjust` may add arguments and environment. The command runs in `folder`.
    pub async fn start_with(toml: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("hopwise.toml"), toml).unwrap();
        let mut command = hopwise(&["serve", "--config", "hopwise.toml"]);
        command.args(Endpoints::FREE_PORTS).current_dir(folder.path());
        let mut process = Process::spawn(adjust(&mut command));
        Self { endpoints: Endpoints::of(&mut process).await, process, folder }
    }

    pub fn config_file(&self) -> PathBuf {
        self.folder.path().join("hopwise.toml")
    }
}

impl Endpoints {
    pub const FREE_PORTS: [&str; 4] = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"];

    /// Waits for `hopwise serve` to say where it listens.
    pub async fn of(process: &mut Process) -> Self {
        let line = process.line("with the admin port at").await;
        let mut addresses = line.split(['/', ' ']).filter_map(|word| word.parse().ok());
        Self { address: addresses.next().unwrap(), admin_address: addresses.next().unwrap() }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub async fn connect(&self) -> Connection {
        Connection::to(self.address).await
    }

    /// Sends a request on a new connection, and reads nothing yet.
    pub async fn open(&self, request: &Request) -> Connection {
        let mut connection = self.connect().await;
        connection.write(request.bytes()).await;
        connection
    }

    pub async fn send(&self, request: &Request) -> Response {
        self.open(request).await.response().await
    }

    /// Sends a request and reads its stream as far as the first event.
    pub async fn begin(&self, request: &Request) -> Connection {
        let mut connection = self.open(request).await;
        connection.until("data:").await;
        connection
    }

    /// Sends a request that must wait, and returns once the queue is `place` long.
    pub async fn enqueue(&self, request: &Request, place: u32) -> Connection {
        let connection = self.open(request).await;
        self.await_queued(place).await;
        connection
    }

    /// The prompt and output tokens that a tenant has been charged.
    pub async fn charged(&self, tenant: &str) -> (u64, u64) {
        let metrics = self.metrics().await;
        let tokens = |kind| metrics.sum("tenant_tokens_total", &[("tenant", tenant), ("kind", kind)]) as u64;
        (tokens("prompt"), tokens("output"))
    }

    /// What the admin API says of a replica.
    pub async fn replica(&self, replica: &Mock) -> Value {
        let pools = self.api("/api/replicas").await["pools"].take();
        let mut all = pools.as_array().unwrap().iter().flat_map(|pool| pool["replicas"].as_array().unwrap());
        all.find(|found| found["name"] == replica.name()).expect("the replica is in no pool").clone()
    }

    pub async fn admin(&self, request: &Request) -> Response {
        Connection::to(self.admin_address).await.send(request).await
    }

    /// The JSON at a path of the admin API.
    pub async fn api(&self, path: &str) -> Value {
        self.admin(&Request::get(path)).await.ok().json()
    }

    pub async fn metrics(&self) -> Metrics {
        Metrics(self.admin(&Request::get("/metrics")).await.ok().text())
    }

    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.metrics().await.sum(name, labels)
    }

    pub async fn await_metric(&self, name: &str, labels: &[(&str, &str)], value: f64) {
        let what = format!("{name}{labels:?} to be {value}");
        eventually(&what, async || self.metric(name, labels).await == value).await;
    }

    pub async fn await_queued(&self, count: u32) {
        self.await_metric("queue_requests", &[], count.into()).await;
    }

    pub async fn await_all_up(&self) {
        eventually("every replica to be up", async || {
            let available = self.metrics().await.values("replica_available", &[]);
            !available.is_empty() && available.iter().all(|value| *value == 1.0)
        })
        .await;
    }

    /// Waits until `replica` may get work, or until it may not.
    pub async fn await_available(&self, replica: &Mock, available: bool) {
        self.await_metric("replica_available", &[("replica", &replica.name())], u8::from(available).into())
            .await;
    }

    /// Asserts that every gauge is at zero now, as it must be once each client has seen its response end.
    pub async fn assert_idle(&self) {
        assert_eq!(self.metrics().await.held(), [], "gauges that are not back at zero");
    }

    /// Waits for every gauge to be at zero, after clients have hung up.
    pub async fn await_idle(&self) {
        let mut last = Vec::new();
        eventually("every gauge to be back at zero", async || {
            let held = self.metrics().await.held();
            if held != last {
                eprintln!("still held: {held:?}");
            }
            last = held;
            last.is_empty()
        })
        .await;
    }
}

impl Deref for Gateway {
    type Target = Endpoints;

    fn deref(&self) -> &Endpoints {
        &self.endpoints
    }
}

impl Deref for Served {
    type Target = Endpoints;

    fn deref(&self) -> &Endpoints {
        &self.endpoints
    }
}
