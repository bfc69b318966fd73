//! From flags and files to the demand to plan for, unless there is too little of it.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};

use super::args::{Args, Loop};
use super::crowd::Crowd;
use super::demand::{Demand, Growth, MAX_REQUESTS, busiest};
use crate::lab::bench::metric::number;
use crate::lab::client::printable;
use crate::lab::replay::Targets;
use crate::lab::sim::engine::Profile;
use crate::lab::workload::sessions::{self, Rules};
use crate::lab::workload::{Arrivals, Recording, Request, file, trace};
use crate::observe::recording::Line;

/// With fewer, one late request moves the share on time by over half a point.
const FEWEST_REQUESTS: usize = 200;
/// With fewer, seeds disagree by a tenth or so.
const ENOUGH_REQUESTS: usize = 1000;
/// Agents' contexts differ by about their mean, so that of fewer users may be off by over a seventh.
const ENOUGH_USERS: f64 = 50.0;
/// A queue needs several answers' time to show.
const FEWEST_ANSWER_TIMES: f64 = 5.0;
/// A made-up workload is steady, so it needs less.
const WORKLOAD_SECONDS: f64 = 120.0;
/// A recording is a closed loop if this share of its requests follow an answer, and its users spend this
/// share of their time waiting. Then slower answers mean markedly fewer requests.
const CLOSED_FOLLOWING: f64 = 0.8;
const CLOSED_WAITING: f64 = 0.15;

pub(super) struct Source {
    pub demand: Demand,
    pub name: String,
    /// Whether the gateway is told the targets of requests that have none of their own.
    pub deadlines: bool,
    /// Whether any request has targets of its own.
    pub own_targets: bool,
    pub warnings: Vec<String>,
}

impl Source {
    pub fn read(args: &Args) -> anyhow::Result<Self> {
        match (&args.trace, args.rate, args.users) {
            (Some(path), ..) => Self::trace(args, path),
            (_, Some(rate), _) => Self::workload(args, rate),
            (.., Some(users)) => Self::agents(args, users),
            _ => bail!("give --trace, --rate or --users"),
        }
    }

    fn new(demand: Demand, name: String, deadlines: bool) -> Self {
        Self { demand, name, deadlines, own_targets: false, warnings: Vec::new() }
    }

    fn workload(args: &Args, rate: f64) -> anyhow::Result<Self> {
        let usual = (rate * WORKLOAD_SECONDS).max(ENOUGH_REQUESTS as f64);
        let count = args.duration.map_or(usual, |duration| rate * duration.as_secs_f64()).ceil();
        ensure!(
            count <= MAX_REQUESTS,
            "a run would have {count} requests, and can have {MAX_REQUESTS}; shorten --duration"
        );
        let mut requests = args.workload.requests(count as usize, 1);
        Arrivals::Poisson.apply(&mut requests, rate, 1);
        let name = format!("the {:?} workload", args.workload).to_lowercase();
        Self::open_loop(args, without_targets(requests), name, true)
    }

    fn agents(args: &Args, users: u16) -> anyhow::Result<Self> {
        let usual = Rules { scale: args.length_scale, ..Rules::default() };
        let rules = usual.lasting(args.run_length());
        let (sessions, name) = match &args.sessions {
            Some(path) => (sessions::read(path)?, format!("the sessions of {}", file_name(path))),
            None => (sessions::builtin(1), "the built-in sessions".into()),
        };
        rules.check(&sessions)?;
        Ok(Self::new(Demand::Agents { sessions: sessions.into(), users: users.into(), rules }, name, false))
    }

    fn trace(args: &Args, path: &Path) -> anyhow::Result<Self> {
        let failed = || format!("cannot read {}", path.display());
        let text = file::read_text(path).with_context(failed)?;
        if Recording::has_header(&text) {
            let recording = Recording::parse(&text).with_context(failed)?;
            let (stated, found) = (recording.header.requests, recording.lines.len() as u64);
            let mut source = Self::recording(args, recording, file_name(path))?;
            if found < stated {
                source
                    .warnings
                    .push(format!("the recording had {stated} requests, and the file has only {found}"));
            }
            if args.engine.profile == Profile::Reference {
                source
                    .warnings
                    .push("this is for the reference hardware; for your own, give --profile".into());
            }
            return Ok(source);
        }
        ensure!(
            args.pool.is_none() && args.play != Some(Loop::Closed),
            "a trace in Mooncake's format has no pools or sessions; leave out --pool and --loop"
        );
        let requests = without_targets(trace::parse(&text, trace::BLOCK_TOKENS).with_context(failed)?);
        Self::open_loop(args, busiest(requests, args.run_length()), file_name(path), true)
    }

    fn recording(args: &Args, mut recording: Recording, name: String) -> anyhow::Result<Self> {
        keep_one_pool(&mut recording, args.pool.as_deref())?;
        let length = args.run_length();
        let all = recording.demand().into_iter().map(|demand| (demand.request, demand.line)).collect();
        let peak = busiest(all, length);
        let rate = rate_of(&peak)?;
        let count = peak.len() as f64;
        let answer = peak.iter().map(|(_, line)| line.total_ms.max(0.0) / 1e3).sum::<f64>() / count;
        ensure!(
            count / rate >= FEWEST_ANSWER_TIMES * answer,
            "too little to plan from: the traffic lasts {} s, and one answer takes {} s; record for longer",
            number(count / rate),
            number(answer)
        );
        let pauses: Vec<_> = peak.iter().filter_map(|(_, line)| Some(line.think_ms? / 1e3)).collect();
        let cycle = answer + pauses.iter().sum::<f64>() / pauses.len().max(1) as f64;
        let stated = peak.iter().filter(|(_, line)| targets(args, line) != Targets::default()).count();
        let looks_closed =
            pauses.len() as f64 >= CLOSED_FOLLOWING * count && answer >= CLOSED_WAITING * cycle;
        // Only an open loop keeps each request's own targets.
        let is_closed = looks_closed && args.grow_by == Growth::Users && stated < peak.len() / 2;
        let told = args.ttft.is_some() && peak.iter().any(|(_, line)| line.ttft_target_ms.is_some());
        if !args.play.map_or(is_closed, |play| play == Loop::Closed) {
            let requests = peak.into_iter().map(|(request, line)| (request, targets(args, line))).collect();
            return Ok(Self { own_targets: stated > 0, ..Self::open_loop(args, requests, name, told)? });
        }
        ensure!(
            !pauses.is_empty(),
            "no request of the recording follows an answer, so it has no closed loop"
        );
        let uncut = Rules {
            max_pause: length,
            max_output_tokens: 1 << 24,
            max_prompt_tokens: 1 << 24,
            ..Rules::default()
        };
        // By Little's law, this many users send at the recorded rate.
        let users = (rate * cycle).max(1.0);
        let demand =
            Demand::Agents { sessions: recording.sessions().into(), users, rules: uncut.lasting(length) };
        let mut source = Self::new(demand, format!("the sessions of {name}, in a closed loop"), told);
        source.warnings.extend(few(peak.len()));
        if users < ENOUGH_USERS {
            source.warnings.push(format!(
                "the recording has only about {users:.0} users; another draw of sessions may need {:.0}% more or less, on top of the ranges",
                100.0 / users.sqrt()
            ));
        }
        if stated > 0 {
            let warning = format!(
                "a closed loop judges by --ttft and --tpot, though {stated} requests had targets of their own"
            );
            source.warnings.push(warning);
        }
        Ok(source)
    }

    fn open_loop(
        args: &Args,
        requests: Vec<(Request, Targets)>,
        name: String,
        deadlines: bool,
    ) -> anyhow::Result<Self> {
        let (count, measured) = (requests.len(), rate_of(&requests)?);
        let rate = args.rate.unwrap_or(measured);
        let name = format!("{count} requests of {name} over {} s", number(count as f64 / rate));
        let demand = Demand::Requests { crowd: Crowd::new(requests), rate, growth: args.grow_by };
        Ok(Self { warnings: few(count).into_iter().collect(), ..Self::new(demand, name, deadlines) })
    }
}

/// Requests that were refused before they had a pool are left in only if there is no doubt whose they were.
fn keep_one_pool(recording: &mut Recording, wanted: Option<&str>) -> anyhow::Result<()> {
    let pools: BTreeSet<_> = recording.lines.iter().filter_map(|line| line.pool.as_deref()).collect();
    let names = printable(&Vec::from_iter(pools.iter().copied()).join(", "));
    match wanted {
        Some(pool) => ensure!(pools.contains(pool), "the recording has no pool {pool}; it has: {names}"),
        None => ensure!(pools.len() <= 1, "the recording has several pools; choose one with --pool: {names}"),
    }
    if pools.len() > 1 {
        recording.lines.retain(|line| line.pool.as_deref() == wanted);
    }
    Ok(())
}

/// A flag replaces what was recorded.
fn targets(args: &Args, line: &Line) -> Targets {
    let time = |ms: Option<f64>| Duration::try_from_secs_f64(ms?.min(1e9) / 1e3).ok();
    Targets {
        ttft: time(line.ttft_target_ms).filter(|_| args.ttft.is_none()),
        tpot: time(line.tpot_target_ms).filter(|_| args.tpot.is_none()),
    }
}

fn without_targets(requests: Vec<Request>) -> Vec<(Request, Targets)> {
    requests.into_iter().map(|request| (request, Targets::default())).collect()
}

fn rate_of<T>(requests: &[(Request, T)]) -> anyhow::Result<f64> {
    let count = requests.len();
    ensure!(
        count >= FEWEST_REQUESTS,
        "too little to plan from: {count} requests, where {FEWEST_REQUESTS} are needed; record for longer, or raise --duration"
    );
    let span = requests[count - 1].0.arrival.as_secs_f64();
    ensure!(span > 0.0, "too little to plan from: every request has the same time");
    Ok(count as f64 / span)
}

fn few(count: usize) -> Option<String> {
    (count < ENOUGH_REQUESTS)
        .then(|| format!("the plan rests on only {count} requests, which may not be typical"))
}

fn file_name(path: &Path) -> String {
    printable(&path.file_name().unwrap_or(path.as_os_str()).to_string_lossy())
}
