//! `hopwise replay`.

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;

use super::args::{Args, MAX_REQUESTS};
use super::score::{AgentScore, Score};
use super::table::{self, Row};
use super::traffic::{Agents, Traffic};
use super::world;
use crate::lab::workload::sessions::{self, Rules, Session};
use crate::lab::workload::{Arrivals, Request, as_tenants, trace};

/// As long as the longest recording. Idle time is simulated too, so years of it would seem to hang.
const LONGEST_TRACE: Duration = Duration::from_secs(7 * 86_400);

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut setup = args.setup()?;
    if !args.autoscale.is_empty() {
        return super::day::run(&args, &setup);
    }
    let sources = Sources::read(&args, setup.seed)?;
    let Rules { max_prompt_tokens, max_output_tokens, scale, .. } = sources.rules;
    let longest = f64::from(max_prompt_tokens + max_output_tokens) * scale;
    let cache = f64::from(setup.engines[0].cache_tokens);
    ensure!(
        args.users.is_empty() || longest <= cache,
        "an agent's turn may have {longest:.0} tokens, and a replica's cache holds {cache}; shorten the turns with --length-scale"
    );
    let mut out = std::io::stdout().lock();
    if !args.json {
        let traffic = match args.users.len() {
            0 => format!("{} requests", sources.requests.len()),
            _ => format!("agents for {} s", sources.rules.duration.as_secs()),
        };
        writeln!(out, "Simulated: {traffic} on {} replicas.\n", args.replicas)?;
        writeln!(out, "{}", table::heading(!args.users.is_empty(), !sources.rates.is_empty()))?;
    }
    for users in each_or_none(&args.users) {
        for rate in each_or_none(&sources.rates) {
            let traffic = sources.traffic(&args, users, rate, setup.seed);
            for &policy in &args.policy {
                setup.policy = policy;
                let outcomes = world::play(&setup, &traffic);
                let row = Row {
                    policy: table::name(policy),
                    users,
                    rate,
                    agents: traffic
                        .agents
                        .as_ref()
                        .map(|agents| AgentScore::new(&setup.yardstick, agents, &outcomes)),
                    requests: rate.map(|_| Score::new(&setup.yardstick, &outcomes, 0)),
                };
                writeln!(out, "{}", if args.json { serde_json::to_string(&row)? } else { row.to_string() })?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// What every run of a sweep draws on.
struct Sources {
    /// Those of `--rate`, or else the trace's own.
    rates: Vec<f64>,
    requests: Vec<Request>,
    flood: Vec<Request>,
    sessions: Arc<[Session]>,
    rules: Rules,
}

impl Sources {
    fn read(args: &Args, seed: u64) -> anyhow::Result<Self> {
        let usual = Rules { scale: args.length_scale, ..Rules::default() };
        let rules = args.duration.map_or(usual, |duration| usual.lasting(duration));
        let mut sources = Self {
            rates: args.rate.clone(),
            requests: Vec::new(),
            flood: Vec::new(),
            sessions: Arc::new([]),
            rules,
        };
        if !args.users.is_empty() {
            let recorded = args.sessions.as_deref().map(sessions::read).transpose()?;
            sources.sessions = recorded.unwrap_or_else(|| sessions::builtin(seed)).into();
            rules.check(&sources.sessions)?;
        }
        let recorded =
            args.trace.as_deref().map(|path| trace::read(path, trace::BLOCK_TOKENS)).transpose()?;
        let mut own = args.rate.iter().map(|&rate| sources.count(args, rate)).max();
        if let Some(recorded) = recorded.as_deref().filter(|_| args.rate.is_empty()) {
            let played = sources.at_own_pace(args, recorded)?;
            sources.rates.push(trace::pace(played)?);
            own = Some(played.len());
        }
        let Some(own) = own else { return Ok(sources) };
        let first = |count: usize| match &recorded {
            Some(requests) => requests[..count.min(requests.len())].to_vec(),
            None => args.workload.requests(count.min(MAX_REQUESTS as usize), seed),
        };
        sources.requests = first(own);
        let own = sources.requests.len();
        let needed = sources.rates.iter().map(|&rate| flood_count(args, own, rate)).max().unwrap_or(0);
        sources.flood = first(needed);
        let most = sources.flood.len();
        ensure!(
            most == needed,
            "--flood needs {needed} requests and can have {most}; try --requests {}",
            own * most / needed
        );
        Ok(sources)
    }

    /// The part of a trace that is played if no rate is given.
    fn at_own_pace<'a>(&self, args: &Args, recorded: &'a [Request]) -> anyhow::Result<&'a [Request]> {
        let end = self.rules.duration.mul_f64(args.slowdown);
        let beside_agents = recorded.partition_point(|request| request.arrival < end);
        let count = if args.users.is_empty() { args.requests as usize } else { beside_agents };
        let played = &recorded[..count.max(2).min(recorded.len())];
        ensure!(
            played.iter().all(|request| request.arrival <= LONGEST_TRACE),
            "at its own pace the trace lasts over a week; give --rate, or fewer --requests"
        );
        Ok(played)
    }

    fn traffic(&self, args: &Args, users: Option<u16>, rate: Option<f64>, seed: u64) -> Traffic {
        let mut traffic = Traffic::default();
        if let Some(rate) = rate {
            let usual = if args.trace.is_some() { Arrivals::Recorded } else { Arrivals::Poisson };
            let arrivals = args.arrivals.unwrap_or(usual);
            let mut own = self.requests[..self.count(args, rate).min(self.requests.len())].to_vec();
            arrivals.apply(&mut own, rate, seed);
            let mut flood = self.flood[..flood_count(args, own.len(), rate)].to_vec();
            arrivals.apply(&mut flood, args.flood.unwrap_or(rate), seed + 1);
            traffic.requests = as_tenants([own, flood]);
        }
        traffic.agents = users.map(|users| Agents {
            sessions: self.sessions.clone(),
            users: users.into(),
            rules: self.rules,
            slowdown: args.slowdown,
        });
        traffic
    }

    fn count(&self, args: &Args, rate: f64) -> usize {
        let beside_agents = (rate * self.rules.duration.as_secs_f64() * args.slowdown).ceil() as usize;
        if args.users.is_empty() { args.requests as usize } else { beside_agents }
    }
}

/// How many requests the flood sends while `own` requests go at `rate`.
fn flood_count(args: &Args, own: usize, rate: f64) -> usize {
    args.flood.map_or(0, |flood| (own as f64 * flood / rate).ceil() as usize)
}

fn each_or_none<T: Copy>(values: &[T]) -> Vec<Option<T>> {
    if values.is_empty() { vec![None] } else { values.iter().copied().map(Some).collect() }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Replay {
        #[command(flatten)]
        args: Args,
    }

    /// When the requests of a trace with these timestamps are sent, in milliseconds.
    fn arrivals(timestamps: &[u64], flags: &str) -> anyhow::Result<Vec<f64>> {
        let file = tempfile::NamedTempFile::new()?;
        let line = |at| format!("{{\"timestamp\":{at},\"input_length\":9,\"output_length\":1}}\n");
        std::fs::write(&file, timestamps.iter().map(line).collect::<String>())?;
        let words =
            ["replay", "--trace", file.path().to_str().unwrap()].into_iter().chain(flags.split_whitespace());
        let args = Replay::try_parse_from(words)?.args;
        let sources = Sources::read(&args, 1)?;
        let traffic = sources.traffic(&args, None, Some(sources.rates[0]), 1);
        Ok(traffic.requests.iter().map(|request| (request.arrival.as_secs_f64() * 1e3).round()).collect())
    }

    #[test]
    fn a_trace_keeps_its_own_pace_unless_a_rate_is_given() {
        let trace = [1000, 1500, 4000, 9000];
        assert_eq!(arrivals(&trace, "").unwrap(), [0.0, 500.0, 3000.0, 8000.0]);
        assert_eq!(arrivals(&trace, "--requests 3").unwrap(), [0.0, 500.0, 3000.0]);
        assert_eq!(arrivals(&trace, "--users 1 --duration 5s").unwrap(), [0.0, 500.0, 3000.0]);
        assert_eq!(arrivals(&trace, "--rate 1").unwrap(), [0.0, 250.0, 1500.0, 4000.0]);
    }

    #[test]
    fn a_rate_is_asked_for_where_the_trace_cannot_give_one() {
        for (trace, flags) in [([5, 5], ""), ([0, 1 << 40], ""), ([0, 5], "--autoscale wanted")] {
            assert!(arrivals(&trace, flags).unwrap_err().to_string().contains("--rate"));
        }
    }
}
