//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use humantime::parse_duration;
use serde_json::{Map, Value};

use super::compare;
use crate::lab::client::parse_header;
use crate::lab::workload::{Arrivals, Builtin, Yardstick, trace};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    pub(super) command: Option<Command>,
    /// The endpoint, such as http://127.0.0.1:8700
    #[arg(required = true)]
    pub(super) url: Option<String>,
    #[command(flatten)]
    pub(super) load: Load,
    #[command(flatten)]
    pub(super) targets: Targets,
    #[command(flatten)]
    pub(super) endpoint: Endpoint,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Check one result against another, and exit with 3 if it is worse than the limits allow
    Compare(compare::Args),
}

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub(super) struct Load {
    /// The kind of traffic
    #[arg(long, value_enum, default_value = "chat", conflicts_with = "trace")]
    pub workload: Builtin,
    /// Replay a trace in Mooncake's format instead
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Tokens that each of the trace's hash_ids stands for
    #[arg(long, value_name = "N", default_value_t = trace::BLOCK_TOKENS, value_parser = clap::value_parser!(u32).range(1..))]
    pub block_tokens: u32,
    /// Requests a second; several make a sweep [default: 2, or a trace's own pace]
    #[arg(long, value_name = "R,...", value_delimiter = ',', value_parser = positive)]
    pub rate: Vec<f64>,
    /// How arrivals are spaced [default: poisson, or recorded for a trace]
    #[arg(long, value_enum)]
    pub arrivals: Option<Arrivals>,
    /// How long each run sends for [default: 30s, or a whole trace]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "requests")]
    pub duration: Option<Duration>,
    /// How many requests each run sends
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub requests: Option<u32>,
    /// Runs at each rate, reported as their median and spread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=100))]
    pub repeats: u32,
    /// Search from --rate for the highest rate that keeps --objective on time
    #[arg(long)]
    pub find_capacity: bool,
    /// Cut longer prompts to this many tokens, for a model with a short context
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_prompt_tokens: Option<u32>,
    /// Cut longer answers to this many tokens
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_output_tokens: Option<u32>,
    /// Decides lengths, sharing and arrivals
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,
    /// Match `hopwise sim --speed`: run this many times faster, and report in simulated time
    #[arg(long, value_name = "F", default_value_t = 1.0, value_parser = positive)]
    pub speed: f64,
}

#[derive(clap::Args)]
#[command(next_help_heading = "On time")]
pub(super) struct Targets {
    /// Deadline for the first token, before the allowance for prefill
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration)]
    ttft: Duration,
    /// Target for the mean time per later token
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = parse_duration)]
    tpot: Duration,
    /// Multiplies the allowance for a cold prefill: 1 suits a 7B model on an H100, 0 allows nothing
    #[arg(long, value_name = "F", default_value_t = 1.0, value_parser = not_negative)]
    prefill_allowance: f64,
    /// Hang up when no token has come by this many times the deadline
    #[arg(long, value_name = "F", default_value_t = Yardstick::default().patience, value_parser = positive)]
    patience: f64,
    /// Hang up on any request after this long
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    pub timeout: Duration,
    /// The share of each run that is sent but not counted
    #[arg(long, value_name = "SHARE", default_value_t = Yardstick::default().warm_up, value_parser = share)]
    warm_up: f64,
    /// The share on time that defines capacity
    #[arg(long, value_name = "SHARE", default_value_t = 0.9, value_parser = share)]
    pub objective: f64,
    /// Do not send the targets as x-hopwise-ttft-ms and x-hopwise-tpot-ms
    #[arg(long)]
    pub no_deadlines: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Endpoint")]
pub(super) struct Endpoint {
    /// [default: the first that the endpoint lists]
    #[arg(long)]
    pub model: Option<String>,
    /// Sent as a bearer token
    #[arg(long, value_name = "KEY", env = "HOPWISE_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// Another request header; may be repeated
    #[arg(short = 'H', long, value_name = "'NAME: VALUE'", value_parser = parse_header)]
    pub header: Vec<(HeaderName, HeaderValue)>,
    /// Fields to add to each request; null removes one
    #[arg(long, value_name = "JSON", value_parser = object)]
    pub extra_body: Option<Map<String, Value>>,
    #[command(flatten)]
    pub tls: crate::lab::client::Tls,
    /// Threads for the generator
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub threads: u16,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Results")]
pub(super) struct Output {
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write a report with plots, as one HTML file
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// What one GPU costs for an hour, in any currency
    #[arg(long, value_name = "PRICE", value_parser = positive)]
    pub gpu_hour_price: Option<f64>,
    /// GPUs behind the endpoint
    #[arg(long, value_name = "N", default_value_t = 1.0, value_parser = positive, requires = "gpu_hour_price")]
    pub gpus: f64,
}

impl Targets {
    pub fn yardstick(&self) -> Yardstick {
        Yardstick {
            ttft: self.ttft,
            tpot: self.tpot,
            patience: self.patience,
            warm_up: self.warm_up,
            ..Yardstick::default().slowed(self.prefill_allowance)
        }
    }
}

/// The range keeps every time that is scaled by one of these from overflowing.
fn positive(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|n| (1e-3..=1e6).contains(n))
        .ok_or("expected a number from 0.001 to 1000000")
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|n| (0.0..=1e6).contains(n)).ok_or("expected a number from 0 to 1000000")
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|n| (0.0..1.0).contains(n))
        .ok_or("expected a share from 0 to below 1, such as 0.9")
}

fn object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object: {error}"))
}
