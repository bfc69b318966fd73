//! `hopwise bench`: a load test of any OpenAI-style endpoint, in an open or a closed loop.

mod agents;
mod answer;
mod args;
mod capacity;
mod compare;
mod figures;
mod measure;
pub(super) mod metric;
pub(super) mod page;
mod plan;
pub(super) mod plot;
mod report;
mod runner;
mod sample;
mod sender;
#[cfg(test)]
mod tests;
pub(super) mod text;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anstream::eprintln;
use anyhow::{Context, bail, ensure};

pub use args::Args;
use metric::{Unit, number};
use report::{BenchReport, Capacity, Level, Point, Run, Settings};
pub(super) use runner::progress_bar;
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
    ensure!(report.points.iter().any(|point| point.median("total_p50").is_some()), "no request succeeded");
    Ok(ExitCode::SUCCESS)
}

async fn bench(args: &Args) -> anyhow::Result<BenchReport> {
    args.check()?;
    if args.agents.users.is_empty() { sweep_rates(args).await } else { sweep_users(args).await }
}

async fn sweep_rates(args: &Args) -> anyhow::Result<BenchReport> {
    let plan = plan::Plan::new(args)?;
    let rates = plan.rates()?;
    let (sender, mut report) = begin(args, plan.settings()).await?;
    loop {
        let next = if args.load.find_capacity {
            report.capacity.unwrap_or_default().next_rate(rates[0])
        } else {
            rates.get(report.points.len()).copied()
        };
        let Some(rate) = next else { return Ok(report) };
        let run = async |repeat, title: &str| plan.run(&sender, rate, repeat, title).await;
        report.add(repeat(args, Level::Rate(rate), run).await?);
        if args.load.find_capacity || rates.len() > 1 {
            report.capacity = Some(Capacity::of(&report.points, args.targets.objective));
        }
        // After every rate, so that a sweep that is stopped keeps what it had.
        save(args, &report)?;
    }
}

async fn sweep_users(args: &Args) -> anyhow::Result<BenchReport> {
    let plan = agents::Plan::new(args)?;
    let (sender, mut report) = begin(args, plan.settings()).await?;
    for &users in &args.agents.users {
        let run = async |repeat, title: &str| plan.run(&sender, users, repeat, title).await;
        report.add(repeat(args, Level::Users(users), run).await?);
        save(args, &report)?;
    }
    Ok(report)
}

/// Checks what could spoil a run, and starts its report.
async fn begin(args: &Args, settings: Settings) -> anyhow::Result<(Arc<Sender>, BenchReport)> {
    let inputs = [&args.load.trace, &args.agents.sessions].into_iter().flatten();
    super::outputs::check([&args.output.json, &args.output.html].into_iter().flatten(), inputs)?;
    let sender = connect(args).await?;
    let report = BenchReport {
        url: sender.client.base().to_owned(),
        model: printable(&sender.model),
        deadlines_sent: sender.deadlines,
        session_ids_sent: sender.session_ids,
        ..BenchReport::new(settings)
    };
    eprintln!("Sending {} traffic to {} at {}", report.settings.workload, report.model, report.url);
    Ok((Arc::new(sender), report))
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
        deadlines: args.sends_deadlines(),
        session_ids: args.agents.session_ids,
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

/// Makes every run at one level of load. `run` is given the repeat's number and its title.
async fn repeat(
    args: &Args,
    level: Level,
    run: impl AsyncFn(u32, &str) -> anyhow::Result<Run>,
) -> anyhow::Result<Point> {
    let mut runs = Vec::new();
    for repeat in 0..args.load.repeats {
        let title = match args.load.repeats {
            1 => level.to_string(),
            repeats => format!("{level}, run {} of {repeats}", repeat + 1),
        };
        let run = run(repeat, &title).await?;
        let figure = |key| run.metrics.get(key).copied().unwrap_or(0.0);
        match level {
            Level::Rate(_) => eprintln!("{title}: {} on time", Unit::Share.show(figure("on_time"))),
            Level::Users(_) => {
                eprintln!("{title}: {} turns on time a minute", number(figure("turns_on_time_per_minute")));
            }
        }
        for warning in &run.warnings {
            eprintln!("warning: {warning}");
        }
        runs.push(run);
    }
    Ok(Point::new(level, runs))
}

fn save(args: &Args, report: &BenchReport) -> anyhow::Result<()> {
    let write = |path: &Path, text: String| {
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    if let Some(path) = &args.output.json {
        write(path, serde_json::to_string_pretty(report)? + "\n")?;
    }
    args.output.html.as_deref().map_or(Ok(()), |path| write(path, page::render(report)))
}
