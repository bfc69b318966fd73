//! The flags of `hopwise plan`.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::demand::Growth;
use crate::lab::replay::time;
use crate::lab::sim::engine::{EngineArgs, Profile};
use crate::lab::workload::Builtin;

const USUAL_DURATION: Duration = Duration::from_secs(900);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("traffic").required(true).args(["trace", "rate", "users"]))]
pub struct Args {
    /// A trace from `hopwise record`, or one in Mooncake's format
    #[arg(long, help_heading = "Traffic", value_name = "FILE")]
    pub(super) trace: Option<PathBuf>,
    /// The pool to plan for, where a recording has several
    #[arg(long, help_heading = "Traffic", value_name = "NAME", conflicts_with_all = ["rate", "users"])]
    pub pool: Option<String>,
    /// How to play a recording [default: closed if its users mostly wait for answers, as agents do]
    #[arg(long = "loop", help_heading = "Traffic", value_enum, conflicts_with_all = ["rate", "users"])]
    pub(super) play: Option<Loop>,
    /// Requests a second of a built-in workload
    #[arg(long, help_heading = "Traffic", value_parser = number(0.001..=1e5))]
    pub(super) rate: Option<f64>,
    /// The kind of traffic at --rate
    #[arg(long, help_heading = "Traffic", value_enum, default_value = "chat", conflicts_with_all = ["trace", "users"])]
    pub(super) workload: Builtin,
    /// Coding agents that each wait for an answer before their next turn
    #[arg(long, help_heading = "Traffic", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub(super) users: Option<u16>,
    /// Their sessions, as a file or a folder [default: the built-in ones]
    #[arg(long, help_heading = "Traffic", value_name = "PATH", conflicts_with_all = ["trace", "rate"])]
    pub(super) sessions: Option<PathBuf>,
    /// Make their prompts and answers this many times as long
    #[arg(long, help_heading = "Traffic", value_name = "FACTOR", default_value_t = 1.0)]
    #[arg(value_parser = number(0.001..=10.0), conflicts_with_all = ["trace", "rate"])]
    pub(super) length_scale: f64,
    /// Plan for this many times the traffic
    #[arg(long, help_heading = "Traffic", value_name = "FACTOR", default_value_t = 1.0, value_parser = number(0.01..=1000.0))]
    pub(super) growth: f64,
    /// What more traffic is made of
    #[arg(long, help_heading = "Traffic", value_enum, default_value = "users", conflicts_with = "users")]
    pub(super) grow_by: Growth,
    /// The length of each run. A longer trace gives its busiest stretch [default: 15m, or 2m with --rate]
    #[arg(long, help_heading = "Traffic", value_name = "TIME", value_parser = time)]
    pub(super) duration: Option<Duration>,

    /// Deadline for the first token, on top of a cold prefill [default: as recorded, or 2s]
    #[arg(long, help_heading = "On time", value_name = "TIME", value_parser = time)]
    pub(super) ttft: Option<Duration>,
    /// Target for the mean time per later token [default: as recorded, or 100ms]
    #[arg(long, help_heading = "On time", value_name = "TIME", value_parser = time)]
    pub(super) tpot: Option<Duration>,
    /// The share of requests that must be on time
    #[arg(long, help_heading = "On time", value_name = "SHARE", default_value_t = 0.9, value_parser = number(0.01..=1.0))]
    pub(super) objective: f64,

    /// Also find the capacity of this many replicas [default: as many as a learned profile was learned from]
    #[arg(long, help_heading = "Fleet", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub(super) replicas: Option<u32>,
    /// The largest fleet to try
    #[arg(long, help_heading = "Fleet", value_name = "N", default_value_t = 256)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub(super) max_replicas: u32,
    /// What one GPU costs for an hour, in any currency
    #[arg(long, help_heading = "Fleet", value_name = "PRICE", alias = "gpu-hour-price", value_parser = number(0.001..=1e6))]
    pub(super) gpu_price: Option<f64>,
    /// GPUs in each replica
    #[arg(long, help_heading = "Fleet", value_name = "N", default_value_t = 1.0)]
    #[arg(value_parser = number(0.01..=1024.0), requires = "gpu_price")]
    pub(super) gpus_per_replica: f64,
    #[command(flatten)]
    pub(super) engine: EngineArgs,

    /// Only the replicas and their capacity, without the limit and the alternatives
    #[arg(long, help_heading = "Results")]
    pub(super) quick: bool,
    /// How many seeds the ranges cover
    #[arg(long, help_heading = "Results", value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100))]
    pub(super) seeds: u32,
    /// Runs at once [default: one for each core]
    #[arg(long, help_heading = "Results", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub(super) threads: Option<u16>,
    /// Write the plan as JSON
    #[arg(long, help_heading = "Results", value_name = "FILE")]
    pub(super) json: Option<PathBuf>,
    /// Write the plan with plots, as one HTML file
    #[arg(long, help_heading = "Results", value_name = "FILE")]
    pub(super) html: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Loop {
    /// Each request is sent at its recorded time
    Open,
    /// Each turn is sent after the answer to the last one, and its recorded pause
    Closed,
}

impl Args {
    /// Finds a bad path before the work instead of after it.
    pub fn check_outputs(&self) -> anyhow::Result<()> {
        let inputs = [&self.trace, &self.sessions].into_iter().flatten();
        crate::lab::outputs::check([&self.json, &self.html].into_iter().flatten(), inputs)
    }

    /// For a trace or for agents.
    pub fn run_length(&self) -> Duration {
        self.duration.unwrap_or(USUAL_DURATION)
    }

    /// Stands for `--trace` and `--profile`.
    pub fn use_recording(&mut self, trace: PathBuf, profile: &Path) -> anyhow::Result<()> {
        self.trace = Some(trace);
        self.engine.profile = Profile::read(profile)?;
        Ok(())
    }
}

fn number(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}
