//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use humantime::parse_duration;
use serde_json::{Map, Value};

use super::compare;
use super::report::Settings;
use super::runner::MAX_OPEN;
use crate::input::json;
use crate::lab::client::parse_header;
use crate::lab::sim::engine::{NameOrFile, Profile};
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
    pub(super) agents: Agents,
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
    /// Replay a trace from `hopwise record` or in Mooncake's format instead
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
    /// How long each run sends for [default: 30s, a whole trace, or 15m with --users]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "requests")]
    pub duration: Option<Duration>,
    /// How many requests each run sends
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub requests: Option<u32>,
    /// Runs at each rate or number of users, reported as their median and spread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=100))]
    pub repeats: u32,
    /// Search from --rate for the highest rate that keeps --objective on time
    #[arg(long)]
    pub find_capacity: bool,
    /// Cut longer prompts to this many tokens, for a model with a short context; with --users, end the session instead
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
#[command(next_help_heading = "Agents in a closed loop")]
pub(super) struct Agents {
    /// Play coding agents' sessions with this many users, who each wait for an answer before the next turn; several make a sweep
    #[arg(
        long,
        value_name = "N,...",
        value_delimiter = ',',
        value_parser = clap::value_parser!(u32).range(1..=MAX_OPEN as i64),
        conflicts_with_all = ["workload", "trace", "block_tokens", "rate", "arrivals", "requests", "find_capacity", "patience"]
    )]
    pub users: Vec<u32>,
    /// Recorded sessions in kv-cache-tester's format: a file, or a folder of them [default: built-in sessions]
    #[arg(long, value_name = "PATH")]
    pub sessions: Option<PathBuf>,
    /// Shorten every prompt and answer to this share of its length, for a small model [default: 1]
    #[arg(long, value_name = "F", value_parser = scale)]
    pub length_scale: Option<f64>,
    /// Cut longer pauses between turns to this [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub max_pause: Option<Duration>,
    /// Name each turn's session in x-session-id
    #[arg(long)]
    pub session_ids: bool,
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
    /// Allow for a cold prefill on this hardware, as in `hopwise sim --profile`
    #[arg(long, value_name = "NAME|FILE", value_parser = NameOrFile)]
    profile: Option<Profile>,
    /// Multiplies the allowance for a cold prefill: 1 suits --profile, or else a 7B model on an H100; 0 allows nothing
    #[arg(long, value_name = "F", default_value_t = 1.0, value_parser = not_negative)]
    prefill_allowance: f64,
    /// Hang up when no token has come by this many times the deadline
    #[arg(long, value_name = "F", default_value_t = Yardstick::default().patience, value_parser = positive)]
    patience: f64,
    /// Hang up on any request after this long; with --users, this long after its first token
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    pub timeout: Duration,
    /// The share of each run that is sent but not counted [default: 0.2, or a third with --users]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub warm_up: Option<f64>,
    /// The share on time that defines capacity
    #[arg(long, value_name = "SHARE", default_value_t = 0.9, value_parser = share)]
    pub objective: f64,
    /// Do not send the targets as x-hopwise-ttft-ms and x-hopwise-tpot-ms
    #[arg(long)]
    no_deadlines: bool,
    /// Send them even with --users, where the default is not to
    #[arg(long, conflicts_with = "no_deadlines")]
    deadlines: bool,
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

impl Args {
    /// Clap's `requires` would let these pass beside any flag that conflicts with `--users`.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let Agents { users, sessions, length_scale, max_pause, session_ids } = &self.agents;
        for (flag, given) in [
            ("--sessions", sessions.is_some()),
            ("--length-scale", length_scale.is_some()),
            ("--max-pause", max_pause.is_some()),
            ("--session-ids", *session_ids),
        ] {
            anyhow::ensure!(!given || !users.is_empty(), "{flag} needs --users, such as --users 48");
        }
        Ok(())
    }

    pub(super) fn sends_deadlines(&self) -> bool {
        self.targets.deadlines || (self.agents.users.is_empty() && !self.targets.no_deadlines)
    }

    /// The settings that the flags decide by themselves. A plan adds its own.
    pub(super) fn settings(&self) -> Settings {
        let yardstick = self.targets.yardstick();
        Settings {
            requests: self.load.requests,
            duration_s: self.load.duration.map(|duration| duration.as_secs_f64()),
            max_prompt_tokens: self.load.max_prompt_tokens,
            max_output_tokens: self.load.max_output_tokens,
            speed: self.load.speed,
            ttft_ms: yardstick.ttft.as_secs_f64() * 1e3,
            tpot_ms: yardstick.tpot.as_secs_f64() * 1e3,
            prefill_us_per_token: yardstick.prefill_per_token * 1e6,
            profile: self.targets.profile.map(|profile| match profile {
                Profile::Learned(_) => "learned".into(),
                named => name(named),
            }),
            patience: Some(yardstick.patience),
            warm_up: yardstick.warm_up,
            objective: self.targets.objective,
            ..Settings::default()
        }
    }
}

impl Targets {
    pub fn yardstick(&self) -> Yardstick {
        let usual = self.profile.map(Profile::spec).map(Yardstick::for_engine).unwrap_or_default();
        Yardstick {
            ttft: self.ttft,
            tpot: self.tpot,
            patience: self.patience,
            warm_up: self.warm_up.unwrap_or(usual.warm_up),
            ..usual.slowed(self.prefill_allowance)
        }
    }
}

impl Output {
    /// What the whole fleet costs for an hour.
    pub fn hourly_price(&self) -> Option<f64> {
        self.gpu_hour_price.map(|price| price * self.gpus)
    }
}

/// A value as it is written on the command line.
pub(super) fn name(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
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

fn scale(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|n| (1e-4..=1.0).contains(n)).ok_or("expected a number from 0.0001 to 1")
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|n| (0.0..1.0).contains(n))
        .ok_or("expected a share from 0 to below 1, such as 0.9")
}

fn object(text: &str) -> Result<Map<String, Value>, String> {
    json::object(text).map_err(|error| error.problem)
}
