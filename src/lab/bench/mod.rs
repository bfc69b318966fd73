//! `hopwise bench`: an open-loop load test of any OpenAI-style endpoint.

mod answer;
mod args;
mod capacity;
mod compare;
mod measure;
mod metric;
mod page;
mod plan;
mod plot;
mod report;
mod runner;
mod sample;
mod sender;
#[cfg(test)]
mod tests;
mod text;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};

pub use args::Args;
use metric::{Unit, number};
use plan::Plan;
use report::{Capacity, Point, Report, Settings};
use sender::Sender;

use super::client::{Client, printable};
use super::workload::{Request, Segment};

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(args::Command::Compare(args)) = &args.command {
        return compare::run(args);
    }
    // Each open request is a socket. If the limit stays low, the failures say so.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let runtime = match args.endpoint.threads {
        1 => tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        threads => {
            tokio::runtime::Builder::new_multi_thread().worker_threads(threads.into()).enable_all().build()?
        }
    };
    let report = runtime.block_on(bench(&args))?;
    text::print(&text::render(&report));
    ensure!(report.points.iter().any(|point| point.median("ttft_p50").is_some()), "no request succeeded");
    Ok(ExitCode::SUCCESS)
}

async fn bench(args: &Args) -> anyhow::Result<Report> {
    let plan = Plan::new(&args.load)?;
    let rates = plan.rates()?;
    for path in [&args.output.json, &args.output.html].into_iter().flatten() {
        check_writable(path)?;
    }
    let sender = Arc::new(connect(args).await?);
    let mut report = new_report(args, &plan, &sender);
    eprintln!("Sending {} traffic to {} at {}", report.settings.workload, report.model, report.url);
    loop {
        let next = match args.load.find_capacity {
            true => report.capacity.unwrap_or_default().next_rate(rates[0]),
            false => rates.get(report.points.len()).copied(),
        };
        let Some(rate) = next else { return Ok(report) };
        report.add(measure_rate(args, &plan, &sender, rate).await?);
        if args.load.find_capacity || rates.len() > 1 {
            report.capacity = Some(Capacity::of(&report.points, args.targets.objective));
        }
        // After every rate, so that a sweep that is stopped keeps what it had.
        save(args, &report)?;
    }
}

/// Finds the model and tries one small request, so that a wrong key or field fails at once.
async fn connect(args: &Args) -> anyhow::Result<Sender> {
    let Args { endpoint, targets, .. } = args;
    let extra_body = endpoint.extra_body.clone().unwrap_or_default();
    for field in ["messages", "stream"] {
        ensure!(!extra_body.contains_key(field), "--extra-body cannot set {field}");
    }
    let url = args.url.as_deref().unwrap_or_default();
    let client = Client::new(url, endpoint.api_key.as_deref(), &endpoint.header, &endpoint.tls)?;
    let model = match &endpoint.model {
        Some(model) => model.clone(),
        None => client.first_model().await?,
    };
    let sender = Sender {
        client,
        model,
        extra_body,
        yardstick: targets.yardstick(),
        timeout: targets.timeout,
        deadlines: !targets.no_deadlines,
        speed: args.load.speed,
    };
    let prompt = vec![Segment { id: 0, tokens: 8 }];
    let trial = Request { arrival: Duration::ZERO, prompt, output_tokens: 1, tenant: 0 };
    if let Err(failure) = sender.send(&trial, fastrand::u64(..), |_| {}).await {
        let hint = match failure.kind.as_str() {
            "400" | "422" => "\nIf it rejects a field, remove that with --extra-body '{\"ignore_eos\":null}'",
            "401" | "403" => "\nGive a key with --api-key or HOPWISE_API_KEY",
            "404" => "\nCheck the URL and --model",
            "connection" | "405" => "",
            // A busy or failing endpoint is what the run is there to measure.
            _ => return Ok(sender),
        };
        bail!(
            "a trial request to {} failed ({}): {}{hint}",
            sender.client.base(),
            failure.kind,
            failure.message
        );
    }
    Ok(sender)
}

async fn measure_rate(
    args: &Args,
    plan: &Plan<'_>,
    sender: &Arc<Sender>,
    rate: f64,
) -> anyhow::Result<Point> {
    let hourly_price = args.output.gpu_hour_price.map(|price| price * args.output.gpus);
    let mut runs = Vec::new();
    for repeat in 0..args.load.repeats {
        let title = match args.load.repeats {
            1 => format!("{} requests/s", number(rate)),
            repeats => format!("{} requests/s, run {} of {repeats}", number(rate), repeat + 1),
        };
        let recording = runner::run(sender, plan.requests(rate, repeat)?, title.clone()).await?;
        let run = measure::measure(&recording, rate, &sender.yardstick, hourly_price);
        eprintln!(
            "{title}: {} on time",
            Unit::Share.show(run.metrics.get("on_time").copied().unwrap_or(0.0))
        );
        for warning in &run.warnings {
            eprintln!("warning: {warning}");
        }
        runs.push(run);
    }
    Ok(Point::new(rate, runs))
}

fn new_report(args: &Args, plan: &Plan<'_>, sender: &Sender) -> Report {
    let (load, yardstick) = (&args.load, &sender.yardstick);
    Report {
        format: report::FORMAT.to_owned(),
        version: report::VERSION,
        hopwise: env!("CARGO_PKG_VERSION").to_owned(),
        started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        url: sender.client.base().to_owned(),
        model: printable(&sender.model),
        deadlines_sent: sender.deadlines,
        settings: Settings {
            workload: plan.workload_name(),
            arrivals: plan.arrivals_name(),
            requests: load.requests,
            duration_s: load.duration.map(|duration| duration.as_secs_f64()),
            max_prompt_tokens: load.max_prompt_tokens,
            max_output_tokens: load.max_output_tokens,
            speed: load.speed,
            ttft_ms: yardstick.ttft.as_secs_f64() * 1e3,
            tpot_ms: yardstick.tpot.as_secs_f64() * 1e3,
            prefill_us_per_token: yardstick.prefill_per_token * 1e6,
            patience: yardstick.patience,
            warm_up: yardstick.warm_up,
            objective: args.targets.objective,
        },
        capacity: None,
        points: Vec::new(),
    }
}

/// Finds a bad path before the run instead of after it, and leaves the path as it was.
fn check_writable(path: &Path) -> anyhow::Result<()> {
    let existed = path.symlink_metadata().is_ok();
    let opened = std::fs::File::options().append(true).create(true).open(path);
    opened.with_context(|| format!("cannot write {}", path.display()))?;
    if !existed {
        std::fs::remove_file(path)?;
    }
    Ok(())
}

fn save(args: &Args, report: &Report) -> anyhow::Result<()> {
    let write = |path: &Path, text: String| {
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    if let Some(path) = &args.output.json {
        write(path, serde_json::to_string_pretty(report)? + "\n")?;
    }
    args.output.html.as_deref().map_or(Ok(()), |path| write(path, page::render(report)))
}
