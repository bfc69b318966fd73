//! The replica to plan with, and how far its profile can be trusted.

use anyhow::ensure;
use clap::ValueEnum;

use crate::lab::bench::metric::Unit;
use crate::lab::replay::{Traffic, Trial};
use crate::lab::sim::engine::{EngineArgs, Profile, Spec};
use crate::schedule::HardwareProfile;

/// Each curve has three or four unknowns, and timings over a network are noisy.
const FEWEST_SAMPLES: u64 = 30;
/// The doubt that no number of samples removes, since an engine is not exactly the model.
const LEAST_DOUBT: f64 = 0.05;
/// Doubt is added when prompts are over this many times as long as any that the profile has seen.
const REACH: f64 = 2.0;
const DOUBT_BEYOND_REACH: f64 = 0.15;

pub(super) struct Hardware {
    pub name: String,
    pub spec: Spec,
    pub ranks: u32,
    /// The fleet that it was learned from.
    pub replicas: Option<u32>,
    /// How far its speeds may be off, as a share.
    pub doubt: f64,
    pub warnings: Vec<String>,
}

impl Hardware {
    pub fn new(engine: EngineArgs, sample: &Traffic) -> anyhow::Result<Self> {
        let spec = engine.spec();
        ensure!(
            (1024..=100_000_000).contains(&spec.cache_tokens),
            "--cache-tokens must be from 1024 to 100000000"
        );
        ensure!(spec.chunk_tokens > 0, "--chunk-tokens must be at least 1");
        ensure!(spec.max_sequences > 0, "--max-sequences must be at least 1");
        let named = engine.profile.to_possible_value();
        let name = format!("the {} profile", named.as_ref().map_or("learned", |value| value.get_name()));
        let mut hardware = Self { name, spec, ranks: 1, replicas: None, doubt: 0.0, warnings: Vec::new() };
        if let Profile::Learned(profile) = &engine.profile {
            hardware.weigh(profile, sample)?;
            if profile.cache_tokens.is_none() && engine.cache_tokens.is_none() {
                let tokens = spec.cache_tokens;
                let warning = format!(
                    "the size of the cache is not known, so {tokens} tokens are assumed; give --cache-tokens"
                );
                hardware.warnings.push(warning);
            }
        }
        Ok(hardware)
    }

    fn weigh(&mut self, profile: &HardwareProfile, sample: &Traffic) -> anyhow::Result<()> {
        let (prefills, steps) = (profile.prefill.samples, profile.decode.samples);
        let samples = prefills.min(steps);
        ensure!(
            samples >= FEWEST_SAMPLES,
            "too little to plan from: the profile rests on {prefills} prefill and {steps} decode samples, where {FEWEST_SAMPLES} of each are needed; let the gateway serve more streams"
        );
        self.name += &format!(" ({prefills} prefill and {steps} decode samples)");
        self.ranks = profile.ranks.clamp(1, 64);
        self.replicas = Some(profile.replicas).filter(|replicas| (1..=1024).contains(replicas));
        self.doubt = LEAST_DOUBT + 1.0 / (samples as f64).sqrt();
        let seen = profile.prefill.longest_prompt_tokens;
        let beyond = |tokens: u32| f64::from(tokens) > REACH * f64::from(seen);
        let longer = sample.requests.iter().filter(|request| beyond(request.prompt_tokens())).count();
        if longer > sample.requests.len() / 10 {
            self.doubt += DOUBT_BEYOND_REACH;
            self.warnings.push(format!(
                "many prompts are far longer than the {seen} tokens that the profile has seen"
            ));
        }
        Ok(())
    }
}

/// Fails if too many requests would be late even with a replica each, which no search need find out.
pub(super) fn check_reachable(trial: &Trial, sample: &Traffic, objective: f64) -> anyhow::Result<()> {
    let Spec { cost, cache_tokens, .. } = trial.spec;
    let (mut too_long, mut too_slow) = (0.0, 0.0);
    for (index, request) in sample.requests.iter().enumerate() {
        let tpot = sample.targets.get(index).and_then(|targets| targets.tpot).unwrap_or(trial.yardstick.tpot);
        let prompt = request.prompt_tokens();
        if prompt.saturating_add(request.output_tokens) > cache_tokens {
            too_long += 1.0;
        } else if request.output_tokens > 1 && cost.whole_step(0, 1, cost.decode(prompt)) > tpot.as_secs_f64()
        {
            too_slow += 1.0;
        }
    }
    let count = sample.requests.len().max(1) as f64;
    let share = |requests: f64| Unit::Share.show(requests / count);
    ensure!(
        1.0 - (too_long + too_slow) / count >= objective,
        "no number of replicas keeps the objective: {} of requests do not fit in a cache of {cache_tokens} tokens, and {} miss --tpot on an idle replica",
        share(too_long),
        share(too_slow)
    );
    Ok(())
}
