//! `hopwise replay`.

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::ensure;

use super::args::{Args, MAX_REQUESTS};
use super::score::{AgentScore, Score};
use super::table::{self, Row};
use super::traffic::{Agents, Traffic};
use super::world;
use crate::lab::workload::sessions::{self, Rules, Session};
use crate::lab::workload::{Arrivals, Request, as_tenants, trace};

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
        writeln!(out, "{}", table::heading(!args.users.is_empty(), !args.rate.is_empty()))?;
    }
    for users in each_or_none(&args.users) {
        for rate in each_or_none(&args.rate) {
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
    requests: Vec<Request>,
    flood: Vec<Request>,
    sessions: Arc<[Session]>,
    rules: Rules,
}

impl Sources {
    fn read(args: &Args, seed: u64) -> anyhow::Result<Self> {
        let usual = Rules { scale: args.length_scale, ..Rules::default() };
        let rules = args.duration.map_or(usual, |duration| usual.lasting(duration));
        let mut sources = Self { requests: Vec::new(), flood: Vec::new(), sessions: Arc::new([]), rules };
        if !args.users.is_empty() {
            let recorded = args.sessions.as_deref().map(sessions::read).transpose()?;
            sources.sessions = recorded.unwrap_or_else(|| sessions::builtin(seed)).into();
            rules.check(&sources.sessions)?;
        }
        let Some(own) = args.rate.iter().map(|&rate| sources.count(args, rate)).max() else {
            return Ok(sources);
        };
        let recorded =
            args.trace.as_deref().map(|path| trace::read(path, trace::BLOCK_TOKENS)).transpose()?;
        let first = |count: usize| match &recorded {
            Some(requests) => requests[..count.min(requests.len())].to_vec(),
            None => args.workload.requests(count.min(MAX_REQUESTS as usize), seed),
        };
        sources.requests = first(own);
        let own = sources.requests.len();
        let needed = args.rate.iter().map(|&rate| flood_count(args, own, rate)).max().unwrap_or(0);
        sources.flood = first(needed);
        let most = sources.flood.len();
        ensure!(
            most == needed,
            "--flood needs {needed} requests and can have {most}; try --requests {}",
            own * most / needed
        );
        Ok(sources)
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
