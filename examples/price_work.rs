//! Says how long the simulated engine takes over recorded work, for `scripts/fit_profiles.py`.
//!
//! It takes the engine flags of `hopwise sim`, and answers each line of JSON on its input with one
//! on its output. All times are in seconds.

use std::collections::BTreeMap;
use std::io::{Write, stdin, stdout};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Parser;
use hopwise::lab::sim::engine::{Cost, Engine, EngineArgs, Request, Role, Spec, Token};
use serde::{Deserialize, Serialize};

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    engine: EngineArgs,
    /// Engines that share the arrivals, each of which goes to the least loaded
    #[arg(long, default_value_t = 1)]
    ranks: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Work {
    /// Fields of `Cost` that replace the profile's.
    cost: BTreeMap<String, f64>,
    steps: Vec<Step>,
    /// In order of time. No two prompts share a prefix.
    arrivals: Vec<Arrival>,
}

/// Token counts are totals over the step's sequences, which are taken to be alike.
#[derive(Deserialize)]
struct Step {
    prefilling: u32,
    prefill_tokens: u32,
    prefill_context: u32,
    decoding: u32,
    decode_context: u32,
}

#[derive(Deserialize)]
struct Arrival {
    at: f64,
    prompt_tokens: u32,
    output_tokens: u32,
}

#[derive(Serialize)]
struct Times {
    steps: Vec<f64>,
    arrivals: Vec<Timing>,
}

/// Counted from the request's arrival.
#[derive(Clone, Default, Serialize)]
struct Timing {
    started: f64,
    first_token: f64,
    last_token: f64,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    for line in stdin().lines() {
        let work: Work = serde_json::from_str(&line?)?;
        let mut spec = args.engine.spec();
        for (name, seconds) in &work.cost {
            ensure!((0.0..=1e3).contains(seconds), "{name} must be from 0 to 1000 seconds");
            *field(&mut spec.cost, name)? = *seconds;
        }
        let steps = work.steps.iter().map(|step| price(&spec.cost, step)).collect();
        let times = Times { steps, arrivals: play(spec, args.ranks, &work.arrivals)? };
        writeln!(stdout(), "{}", serde_json::to_string(&times)?)?;
    }
    Ok(())
}

fn field<'a>(cost: &'a mut Cost, name: &str) -> anyhow::Result<&'a mut f64> {
    Ok(match name {
        "step" => &mut cost.step,
        "prefill_step" => &mut cost.prefill_step,
        "large_step_floor" => &mut cost.large_step_floor,
        "batch_doubling" => &mut cost.batch_doubling,
        "sequence" => &mut cost.sequence,
        "context_token" => &mut cost.context_token,
        "prefill_token" => &mut cost.prefill_token,
        "prefill_position" => &mut cost.prefill_position,
        _ => bail!("there is no cost called {name}"),
    })
}

fn price(cost: &Cost, step: &Step) -> f64 {
    let (prompts, streams) = (step.prefilling.max(1), step.decoding.max(1));
    let prefill = cost.prefill(step.prefill_context / prompts, step.prefill_tokens / prompts);
    let decode = cost.decode(step.decode_context / streams);
    let shares = prefill * f64::from(step.prefilling) + decode * f64::from(step.decoding);
    cost.whole_step(step.prefill_tokens, step.decoding, shares)
}

fn play(spec: Spec, ranks: usize, arrivals: &[Arrival]) -> anyhow::Result<Vec<Timing>> {
    let mut engines: Vec<Engine> = (0..ranks).map(|_| Engine::new(spec)).collect();
    let mut timings = vec![Timing::default(); arrivals.len()];
    let mut record = |token: Token| {
        let (timing, arrival) = (&mut timings[token.id as usize], &arrivals[token.id as usize]);
        timing.last_token = token.at.as_secs_f64() - arrival.at;
        if let Some(first) = token.first {
            timing.started = first.queued.as_secs_f64();
            timing.first_token = timing.last_token;
        }
    };
    for (id, &Arrival { at, prompt_tokens, output_tokens }) in (0..).zip(arrivals) {
        let now = Duration::try_from_secs_f64(at)?;
        for engine in &mut engines {
            engine.advance(now, &mut record);
        }
        let least_loaded =
            engines.iter_mut().min_by_key(|engine| engine.load().running + engine.load().waiting);
        // Hashes of its own let a preempted sequence find what is left of its blocks.
        let count = prompt_tokens.saturating_add(output_tokens) / spec.block_tokens;
        let blocks = (0..u64::from(count)).map(|block| id << 32 | block).collect();
        let request = Request { id, blocks, prompt_tokens, output_tokens, role: Role::Whole };
        let submitted = least_loaded.context("--ranks must be at least 1")?.submit(now, request);
        ensure!(submitted.is_ok(), "request {id} does not fit in KV memory");
    }
    for engine in &mut engines {
        engine.advance(Duration::MAX, &mut record);
    }
    Ok(timings)
}
