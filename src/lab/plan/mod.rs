//! `hopwise plan`: how many replicas a traffic needs, found by replaying it on fleets of several sizes.

mod args;
mod change;
mod crowd;
mod demand;
mod hardware;
mod page;
mod planner;
mod report;
mod search;
mod source;
mod study;
#[cfg(test)]
mod tests;
mod text;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};

pub use args::Args;
use hardware::{Hardware, check_reachable};
use planner::Planner;
use report::{Report, Settings};
use source::Source;
use study::Study;

use super::bench;
use super::replay::Trial;
use super::sim::engine::{EngineArgs, Profile};
use super::workload::Yardstick;

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let report = plan(args)?;
    bench::text::print(&text::render(&report));
    let write = |path: &Path, text: String| {
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    if let Some(path) = &args.json {
        write(path, serde_json::to_string_pretty(&report)? + "\n")?;
    }
    if let Some(path) = &args.html {
        write(path, page::render(&report))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn plan(args: &Args) -> anyhow::Result<Report> {
    study(args, Source::read(args)?, args.engine)?.run()
}

fn study(args: &Args, source: Source, engine: EngineArgs) -> anyhow::Result<Study> {
    let Source { demand, name, deadlines, own_targets, mut warnings } = source;
    ensure!(
        args.growth <= demand.most_growth(),
        "a run can hold {:.2} times this traffic; lower --growth, or shorten --duration",
        demand.most_growth()
    );
    let sample = demand.sample();
    let hardware = Hardware::new(engine, &sample)?;
    warnings.extend(hardware.warnings);
    let usual = match engine.profile {
        Profile::Reference => Yardstick::default(),
        _ => Yardstick::for_engine(hardware.spec),
    };
    let yardstick =
        Yardstick { ttft: args.ttft.unwrap_or(usual.ttft), tpot: args.tpot.unwrap_or(usual.tpot), ..usual };
    let fleet = args.replicas.or(hardware.replicas);
    let base = Trial {
        spec: hardware.spec,
        replicas: fleet.unwrap_or(2),
        ranks: hardware.ranks,
        prefill: 0,
        yardstick,
        slack: 1,
        deadlines,
        seed: 1,
    };
    check_reachable(&base, &sample, args.objective)?;
    let settings = Settings {
        traffic: name,
        profile: hardware.name,
        profile_doubt: hardware.doubt,
        unit: demand.unit(),
        present_load: demand.load(),
        growth: args.growth,
        planned_load: demand.load_at(args.growth),
        recorded_targets: own_targets,
        ttft_ms: yardstick.ttft.as_secs_f64() * 1e3,
        tpot_ms: yardstick.tpot.as_secs_f64() * 1e3,
        objective: args.objective,
        seeds: args.seeds,
        replica_hour_price: args.gpu_price.map(|price| price * args.gpus_per_replica),
    };
    let planner = Planner {
        demand,
        growth: args.growth,
        objective: args.objective,
        max_replicas: args.max_replicas,
        progress: bench::progress_bar(0, "{pos}/{len}", "")?,
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = args.threads.map_or(cores, usize::from);
    Ok(Study { planner, base, settings, fleet, quick: args.quick, threads, warnings })
}
