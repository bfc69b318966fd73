//! `hopwise demo`: the gateway, simulated replicas and some conversations, in one process.

use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anstream::println;
use http::{HeaderMap, HeaderValue};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use super::{Instance, logging, serve};
use crate::config::{Config, Server};
use crate::lab::client::{Client, Tls, read_document};
use crate::lab::sim;

#[derive(clap::Args)]
pub struct Args {
    /// Where to take requests
    #[arg(long, value_name = "ADDRESS", default_value_t = Server::default().listen)]
    listen: SocketAddr,
    /// Where to serve health, metrics and the dashboard
    #[arg(long, value_name = "ADDRESS", default_value_t = Server::default().admin_listen)]
    admin_listen: SocketAddr,
    /// How many simulated users hold conversations
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u16).range(..=2000))]
    users: u16,
}

const CONFIG: &str = r#"
server = { access_log = "off" }
cache = {}
pools.main.resume = true
classes.interactive = { ttft = "1s", tpot = "50ms", priority = 10, objective = 0.99 }
classes.batch = { ttft = "30s", priority = -10, objective = 0.9 }
models.sim.price = { prompt = 0.2, cached = 0.05, output = 0.6 }
"#;

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let _log = logging::start();
    serve::runtime(None)?.block_on(demo(args)).map(|()| ExitCode::SUCCESS)
}

async fn demo(args: &Args) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let options = sim::Options { replicas: 4, slow: 1, per_request_metrics: true, ..sim::Options::default() };
    let model = options.model.clone();
    let replicas = sim::spawn(options).await?;
    let mut config = Config::parse(
        &format!("{CONFIG}pools.main.replicas = {}", json!(replicas.urls())),
        Path::new("demo"),
    )?;
    config.server.listen = args.listen;
    config.server.admin_listen = args.admin_listen;
    let instance = Instance::start(config).await?;
    let (url, admin) = (format!("http://{}", instance.address), instance.admin_address);
    let body = json!({"model": model, "stream": true, "max_tokens": 8, "messages": [{"role": "user", "content": "Hello"}]});
    println!(
        "hopwise is serving 4 simulated replicas, one of them slow, to {} simulated users.\n",
        args.users
    );
    println!(
        "Try it:\n\n  curl -i {url}/v1/chat/completions -H 'content-type: application/json' -d '{body}'\n"
    );
    println!(
        "Base URL:   {url}/v1\nDashboard:  http://{admin}/\nMetrics:    http://{admin}/metrics\n\nCtrl-C stops it."
    );

    let client = Arc::new(Client::new(&url, None, &[], &Tls::default())?);
    let mut users = JoinSet::new();
    for user in 0..args.users {
        users.spawn(converse(client.clone(), model.clone(), user));
    }
    tokio::select! {
        _ = terminate.recv() => (),
        _ = interrupt.recv() => (),
    }
    users.shutdown().await;
    instance.drain().await;
    Ok(())
}

/// One user's conversations: mostly chats that grow turn by turn, and for some, batch work on long documents.
async fn converse(client: Arc<Client>, model: String, user: u16) {
    let is_batch = user % 4 == 3;
    let class = HeaderValue::from_static(if is_batch { "batch" } else { "interactive" });
    let headers = HeaderMap::from_iter([(http::HeaderName::from_static("x-hopwise-class"), class)]);
    let words = |most: usize| -> String {
        (0..fastrand::usize(most / 8..most)).map(|_| format!("w{:02} ", fastrand::u8(..100))).collect()
    };
    loop {
        let mut messages = vec![
            json!({"role": "system", "content": format!("You are assistant {}. ", user % 3).repeat(150)}),
        ];
        for _ in 0..fastrand::u8(2..8) {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(100..2000))).await;
            messages.push(json!({"role": "user", "content": words(if is_batch { 8000 } else { 800 })}));
            let mut body = json!({"model": model, "stream": true, "max_tokens": fastrand::u32(20..200), "messages": messages});
            // Now and then, a question that everybody asks.
            if fastrand::u8(..10) == 0 {
                body = json!({"model": model, "temperature": 0, "messages": [{"role": "user", "content": "What can you do?"}]});
            }
            if let Ok(response) = client.chat(body.to_string().into(), headers.clone()).await {
                read_document(response.into_body()).await;
            }
            messages.push(json!({"role": "assistant", "content": words(200)}));
        }
    }
}
