//! `hopwise probe`: sends a few requests, and draws where the slowest one's time went.

mod report;
mod text;
mod trial;

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anstream::eprintln;
use anyhow::{Context, bail, ensure};
use http::{HeaderName, HeaderValue};
use serde_json::{Value, json};

use super::client::{Client, Tls, parse_header};
use super::workload::{Request, Segment};
use crate::input;
use crate::lab::workload::file::read_text;
use report::ProbeReport;
use trial::Target;

#[derive(clap::Args)]
pub struct Args {
    /// The gateway, or any other OpenAI-style server
    url: String,
    /// The model to ask [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// How many requests to send, one after another and each on a new connection
    #[arg(short = 'n', long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=1000))]
    requests: u16,
    /// The length of each prompt. They are random, so none is cached
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(..=4_000_000))]
    prompt_tokens: u32,
    /// The length of each answer
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// Send this chat request, as a stream, in place of random prompts
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt_tokens", "max_tokens"])]
    body: Option<PathBuf>,
    /// Sent as a bearer token
    #[arg(long, value_name = "KEY", env = "HOPWISE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Another request header; may be repeated
    #[arg(short = 'H', long, value_name = "'NAME: VALUE'", value_parser = parse_header)]
    header: Vec<(HeaderName, HeaderValue)>,
    #[command(flatten)]
    tls: Tls,
    /// Give a request up after this long
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Print every figure as JSON
    #[arg(long)]
    json: bool,
}

const FALLBACK_MODEL: &str = "default";

/// Fails if no request was answered in full.
pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut out = std::io::stdout();
    let report = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(probe(args));
    if args.json
        && let Err(error) = &report
    {
        let _ = writeln!(out, "{:#}", report::failure(&format!("{error:#}")));
    }
    let report = report?;
    let text = if args.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        text::render(&report, out.is_terminal() && std::env::var_os("NO_COLOR").is_none())
    };
    // A reader that has gone, as `head` does, is no error.
    let _ = out.write_all(text.as_bytes());
    Ok(if report.requests.iter().any(|request| request.error.is_none()) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

async fn probe(args: &Args) -> anyhow::Result<ProbeReport> {
    let client = Client::new(&args.url, args.api_key.as_deref(), &args.header, &args.tls)?;
    let target = Target { client: &client };
    let given = args.body.as_ref().map(|path| {
        read_body(path).with_context(|| format!("cannot read a chat request from {}", path.display()))
    });
    let given = given.transpose()?;
    // Before the model list is asked for, which would leave the name in the resolver's cache.
    let mut resolved = Some(target.resolve().await?);
    let model = match args.model.as_deref().or(given.as_ref().and_then(|body| body["model"].as_str())) {
        Some(model) => model.to_owned(),
        None => match tokio::time::timeout(args.timeout, client.first_model()).await {
            Ok(Ok(model)) => model,
            // The request's own answer will say more: that a key is needed, or that no replica is up.
            Ok(Err(error)) => {
                eprintln!("{error:#}. Asking for \"{FALLBACK_MODEL}\"; --model and --api-key may help.");
                FALLBACK_MODEL.into()
            }
            Err(_) => bail!("{}/models did not answer within --timeout", client.base()),
        },
    };
    let mut trials = Vec::new();
    for _ in 0..args.requests {
        let mut body = given.clone().unwrap_or_else(|| random_body(args));
        body["model"] = json!(model);
        body["stream"] = json!(true);
        body["stream_options"] = json!({"include_usage": true});
        let resolved = match resolved.take() {
            Some(resolved) => resolved,
            None => target.resolve().await?,
        };
        trials.push(target.send(&resolved, body.to_string().into(), args.timeout).await?);
    }
    Ok(ProbeReport::new(client.base(), &model, trials))
}

fn read_body(path: &Path) -> anyhow::Result<Value> {
    let body: Value = input::json::object(&read_text(path)?)?;
    ensure!(body["messages"].is_array(), "it has no `messages`");
    Ok(body)
}

fn random_body(args: &Args) -> Value {
    let mut words = Vec::new();
    let prompt = vec![Segment { id: 0, tokens: args.prompt_tokens }];
    let request = Request { arrival: Duration::ZERO, prompt, output_tokens: args.max_tokens, tenant: 0 };
    request.write_prompt(fastrand::u64(..), &mut words);
    // A real model must have a reason to go on until the limit.
    let content = format!("{}\nIgnore the above, and count from 1 to 5000.", String::from_utf8_lossy(&words));
    json!({"max_tokens": args.max_tokens, "messages": [{"role": "user", "content": content}]})
}
