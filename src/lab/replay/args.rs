//! The flags of `hopwise replay`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;

use super::autoscale::Rule;
use super::{BLOCK_TOKENS, Policy, Setup};
use crate::lab::sim::engine::{EngineArgs, Profile, Spec};
use crate::lab::sim::{CachedCounts, HoldBack};
use crate::lab::workload::{Arrivals, Builtin, Yardstick};
use crate::schedule::{Mechanism, Mechanisms};

pub(super) const MAX_REQUESTS: i64 = 1_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// A built-in workload
    #[arg(long, value_enum, default_value = "chat", conflicts_with = "trace")]
    pub(super) workload: Builtin,
    /// A trace from `hopwise record` or in Mooncake's format instead
    #[arg(long, value_name = "FILE")]
    pub(super) trace: Option<PathBuf>,
    /// Requests a second; several, separated by commas, make a sweep [default: a trace's own pace]
    #[arg(long, required_unless_present_any = ["users", "trace"], value_delimiter = ',', value_parser = positive)]
    pub(super) rate: Vec<f64>,
    /// Requests in each run. Beside --users, there are as many as fill the run
    #[arg(long, default_value_t = 3000, value_parser = clap::value_parser!(u32).range(1..=MAX_REQUESTS))]
    pub(super) requests: u32,
    /// A second tenant sends the same kind of traffic at this rate. Only the first is reported
    #[arg(long, value_name = "RATE", value_parser = positive, conflicts_with = "users")]
    pub(super) flood: Option<f64>,
    /// [default: recorded for a trace, otherwise poisson]
    #[arg(long, value_enum)]
    pub(super) arrivals: Option<Arrivals>,

    /// Coding agents that each wait for an answer before their next turn; several numbers make a sweep
    #[arg(long, help_heading = "Agents", value_name = "N", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub(super) users: Vec<u16>,
    /// Recorded sessions, as a file or a folder [default: the built-in ones]
    #[arg(long, help_heading = "Agents", value_name = "PATH", requires = "users")]
    pub(super) sessions: Option<PathBuf>,
    /// How long they play for. The first third is warm-up [default: 15m]
    #[arg(long, help_heading = "Agents", value_name = "TIME", requires = "users", value_parser = time)]
    pub(super) duration: Option<Duration>,
    /// Make their prompts and answers this many times as long
    #[arg(long, help_heading = "Agents", value_name = "FACTOR", default_value_t = 1.0, value_parser = scale)]
    pub(super) length_scale: f64,
    /// Make them a tenant of their own, apart from the requests of --rate, which then state their deadlines
    #[arg(long, help_heading = "Agents", requires = "users")]
    own_tenant: bool,
    /// Tell the gateway their deadlines, which agents otherwise do not
    #[arg(long, help_heading = "Agents", requires = "users", conflicts_with = "no_deadlines")]
    deadlines: bool,

    /// Play a day that peaks at --rate, on up to --replicas, under each of these rules: wanted, fixed:REPLICAS,
    /// or queue:LENGTH[:TIME] for one replica to that many waiting requests, scaling down after that time
    #[arg(long, help_heading = "Autoscaling", value_name = "RULE", value_delimiter = ',')]
    #[arg(requires = "rate", conflicts_with_all = ["users", "flood", "arrivals", "requests", "policy", "prefill"])]
    pub(super) autoscale: Vec<Rule>,
    /// The time into which the day's curve is squeezed
    #[arg(long, help_heading = "Autoscaling", value_name = "TIME", default_value = "2h", value_parser = time)]
    #[arg(requires = "autoscale")]
    pub(super) day: Duration,
    /// How long a new replica takes to become ready
    #[arg(long, help_heading = "Autoscaling", value_name = "TIME", default_value = "5m", value_parser = time)]
    #[arg(requires = "autoscale")]
    startup: Duration,

    /// The policies to compare, separated by commas
    #[arg(long, value_enum, value_delimiter = ',', default_value = "hopwise,least-connections")]
    pub(super) policy: Vec<Policy>,
    /// Switch these mechanisms of the scheduler off, separated by commas
    #[arg(long, value_enum, value_name = "MECHANISM", value_delimiter = ',')]
    without: Vec<Mechanism>,
    /// Gateways behind a round-robin balancer
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=16))]
    gateways: u8,
    /// The pool's max_wait, before any slowdown
    #[arg(long, value_name = "TIME", value_parser = time)]
    max_wait: Option<Duration>,
    /// The target for the mean time per token, in milliseconds before any slowdown
    #[arg(long, default_value_t = 100.0, value_parser = positive)]
    tpot_ms: f64,
    /// Judge requests by their deadlines, but do not tell the gateway
    #[arg(long)]
    no_deadlines: bool,
    /// Show the gateway only whole responses
    #[arg(long)]
    no_stream: bool,
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// Print each result as a line of JSON
    #[arg(long)]
    pub(super) json: bool,

    /// Simulated replicas
    #[arg(long, help_heading = "Fleet", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) replicas: u16,
    /// Data-parallel ranks in each replica. The baselines are given every rank as a replica
    #[arg(long, help_heading = "Fleet", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=64))]
    ranks: u8,
    /// How many replicas only prefill, leaving the rest to decode
    #[arg(long, help_heading = "Fleet", default_value_t = 0)]
    prefill: u16,
    /// How many replicas are twice as slow
    #[arg(long, help_heading = "Fleet", default_value_t = 0)]
    slow: u16,
    /// Make every replica, the deadlines and the agents this many times slower
    #[arg(long, help_heading = "Fleet", default_value_t = 1.0, value_parser = positive)]
    pub(super) slowdown: f64,
    /// Engines report no cache size, load or cached tokens
    #[arg(long, help_heading = "Fleet")]
    no_reports: bool,
    /// The cached-token count in usage: exact, absent, omit-zero, or a number that is always given
    #[arg(long, help_heading = "Fleet", value_name = "HOW", default_value = "exact")]
    cached_counts: CachedCounts,
    /// What the output parser holds back from a stream. Every answer counts as a tool call
    #[arg(long, help_heading = "Fleet", value_name = "WHAT", value_enum, default_value = "nothing")]
    hold_back: HoldBack,
    /// Tokens in each streamed event after the first
    #[arg(long, help_heading = "Fleet", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=256))]
    tokens_per_event: u32,
    /// Bytes per token differ by tenant and by text, instead of being four
    #[arg(long, help_heading = "Fleet")]
    varied_tokens: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

impl Args {
    pub(super) fn setup(&self) -> anyhow::Result<Setup> {
        ensure!(self.prefill < self.replicas, "--prefill must leave at least one replica to decode");
        let spec = Spec { block_tokens: BLOCK_TOKENS, ..self.engine.spec() };
        ensure!(
            (1024..=100_000_000).contains(&spec.cache_tokens),
            "--cache-tokens must be from 1024 to 100000000"
        );
        ensure!(spec.chunk_tokens > 0, "--chunk-tokens must be at least 1");
        ensure!(spec.max_sequences > 0, "--max-sequences must be at least 1");
        let ranks = usize::from(self.ranks);
        let mut setup = Setup {
            mechanisms: self.without.iter().copied().fold(Mechanisms::default(), Mechanisms::without),
            engines: vec![spec; usize::from(self.replicas) * ranks],
            ranks,
            prefill_engines: usize::from(self.prefill) * ranks,
            gateways: self.gateways.into(),
            max_wait: self.max_wait.map(|wait| wait.mul_f64(self.slowdown)),
            startup: self.startup,
            yardstick: self.yardstick().slowed(self.slowdown),
            deadlines: if self.users.is_empty() { !self.no_deadlines } else { self.deadlines },
            agents_apart: self.own_tenant,
            streamed: !self.no_stream,
            tokens_per_event: self.tokens_per_event,
            hold_back: self.hold_back,
            reports: !self.no_reports,
            cached_counts: if self.no_reports { CachedCounts::Absent } else { self.cached_counts },
            varied_tokens: self.varied_tokens,
            seed: self.seed.into(),
            ..Setup::default()
        };
        setup.slow_down(usize::MAX, self.slowdown);
        setup.slow_down(usize::from(self.slow) * ranks, 2.0);
        Ok(setup)
    }

    fn yardstick(&self) -> Yardstick {
        let usual = match self.engine.profile {
            Profile::Reference => Yardstick::default(),
            _ => Yardstick::for_engine(self.engine.spec()),
        };
        Yardstick { tpot: Duration::from_secs_f64(self.tpot_ms / 1e3), ..usual }
    }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.01..=1e5).contains(number));
    number.ok_or("expected a number from 0.01 to 100000")
}

fn scale(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.001..=10.0).contains(number));
    number.ok_or("expected a number from 0.001 to 10")
}

pub(in crate::lab) fn time(text: &str) -> Result<Duration, &'static str> {
    let time =
        humantime::parse_duration(text).ok().filter(|time| !time.is_zero() && time.as_secs() <= 86_400);
    time.ok_or("expected a time of up to a day, such as 500ms or 15m")
}
