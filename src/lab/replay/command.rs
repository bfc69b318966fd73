//! `hopwise replay`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::ValueEnum;

use super::score::Score;
use super::{Policy, Setup, world};
use crate::lab::workload::{Arrivals, Builtin, Request, as_tenants, trace};

const MAX_REQUESTS: i64 = 1_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// A built-in workload
    #[arg(long, value_enum, default_value = "chat", conflicts_with = "trace")]
    workload: Builtin,
    /// A trace in Mooncake's format instead
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Requests a second; several, separated by commas, make a sweep
    #[arg(long, required = true, value_delimiter = ',', value_parser = positive)]
    rate: Vec<f64>,
    /// Requests in each run
    #[arg(long, default_value_t = 3000, value_parser = clap::value_parser!(u32).range(1..=MAX_REQUESTS))]
    requests: u32,
    /// A second tenant sends the same kind of traffic at this rate. Only the first is reported
    #[arg(long, value_name = "RATE", value_parser = positive)]
    flood: Option<f64>,
    /// [default: recorded for a trace, otherwise poisson]
    #[arg(long, value_enum)]
    arrivals: Option<Arrivals>,
    /// The policies to compare, separated by commas
    #[arg(long, value_enum, value_delimiter = ',', default_value = "hopwise,least-connections")]
    policy: Vec<Policy>,
    /// Simulated replicas
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=1024))]
    replicas: u16,
    /// How many of them only prefill, leaving the rest to decode
    #[arg(long, default_value_t = 0)]
    prefill: u16,
    /// How many of them are twice as slow
    #[arg(long, default_value_t = 0)]
    slow: u16,
    /// Make every replica, and the deadlines, this many times slower
    #[arg(long, default_value_t = 1.0, value_parser = positive)]
    slowdown: f64,
    /// KV cache of each replica
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1024..=100_000_000))]
    cache_tokens: u32,
    /// Gateways behind a round-robin balancer
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=16))]
    gateways: u8,
    /// The target for the mean time per token, in milliseconds before any slowdown
    #[arg(long, default_value_t = 100.0, value_parser = positive)]
    tpot_ms: f64,
    /// Judge requests by their deadlines, but do not tell the gateway
    #[arg(long)]
    no_deadlines: bool,
    /// Show the gateway only whole responses
    #[arg(long)]
    no_stream: bool,
    /// Engines report no cache size, load or cached tokens
    #[arg(long)]
    no_reports: bool,
    #[arg(long, default_value_t = 1)]
    seed: u32,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(args.prefill < args.replicas, "--prefill must leave at least one replica to decode");
    let (mut setup, requests) = (args.setup(), args.requests(args.requests as usize)?);
    let arrivals =
        args.arrivals.unwrap_or(args.trace.as_ref().map_or(Arrivals::Poisson, |_| Arrivals::Recorded));
    let flood = args.flood_requests(requests.len())?;
    let mut out = std::io::stdout().lock();
    writeln!(out, "Simulated: {} requests on {} replicas.\n", requests.len(), args.replicas)?;
    writeln!(
        out,
        "policy              rate  on time  by tokens  of served  refused  hit rate  p50 first  p50 gap  p50 error"
    )?;
    for &rate in &args.rate {
        let mut own = requests.clone();
        arrivals.apply(&mut own, rate, setup.seed);
        let mut flood = flood[..args.flood_count(own.len(), rate)].to_vec();
        arrivals.apply(&mut flood, args.flood.unwrap_or(rate), setup.seed + 1);
        let requests = as_tenants([own, flood]);
        for &policy in &args.policy {
            setup.policy = policy;
            let score = Score::new(&setup.yardstick, &requests, &world::play(&setup, &requests), 0);
            let percent = |share: f64| format!("{:.1}%", 100.0 * share);
            writeln!(
                out,
                "{:<17} {rate:>6} {:>8} {:>10} {:>10} {:>8} {:>9} {:>7.0} ms {:>5.0} ms {:>10}",
                policy.to_possible_value().unwrap_or_else(|| "".into()).get_name(),
                percent(score.on_time),
                percent(score.tokens_on_time),
                percent(score.served_on_time),
                percent(score.refused),
                percent(score.hit_rate),
                1e3 * score.first_token,
                1e3 * score.token_gap,
                score.prediction_error.map_or("-".into(), percent),
            )?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn setup(&self) -> Setup {
        let mut setup = Setup {
            prefill_replicas: self.prefill.into(),
            gateways: self.gateways.into(),
            deadlines: !self.no_deadlines,
            streamed: !self.no_stream,
            reports: !self.no_reports,
            seed: self.seed.into(),
            ..Setup::default()
        };
        setup.replicas[0].cache_tokens = self.cache_tokens;
        setup.replicas = vec![setup.replicas[0]; self.replicas.into()];
        setup.slow_down(self.replicas.into(), self.slowdown);
        setup.slow_down(self.slow.into(), 2.0);
        setup.yardstick.tpot = std::time::Duration::from_secs_f64(self.tpot_ms / 1e3);
        setup.yardstick = setup.yardstick.slowed(self.slowdown);
        setup
    }

    /// How many requests the flood sends while `own` requests go at `rate`.
    fn flood_count(&self, own: usize, rate: f64) -> usize {
        self.flood.map_or(0, |flood| (own as f64 * flood / rate).ceil() as usize)
    }

    /// Enough for the longest run of the sweep.
    fn flood_requests(&self, own: usize) -> anyhow::Result<Vec<Request>> {
        let count = self.rate.iter().map(|&rate| self.flood_count(own, rate)).max().unwrap_or(0);
        if count == 0 {
            return Ok(Vec::new());
        }
        let flood = self.requests(count.min(MAX_REQUESTS as usize))?;
        let (most, fits) = (flood.len(), own * flood.len() / count);
        ensure!(most == count, "--flood needs {count} requests and can have {most}; try --requests {fits}");
        Ok(flood)
    }

    fn requests(&self, count: usize) -> anyhow::Result<Vec<Request>> {
        let Some(path) = &self.trace else { return Ok(self.workload.requests(count, self.seed.into())) };
        let name = || format!("cannot use the trace {}", path.display());
        let text = std::fs::read_to_string(path).with_context(name)?;
        let mut requests = trace::parse(&text, trace::BLOCK_TOKENS).with_context(name)?;
        ensure!(!requests.is_empty(), "{}: it has no requests", name());
        requests.truncate(count);
        Ok(requests)
    }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.01..=1e5).contains(number));
    number.ok_or("expected a number from 0.01 to 100000")
}
