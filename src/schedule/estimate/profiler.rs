//! What a pool's engines spend on a step, for a [hardware profile](crate::schedule::HardwareProfile).
//!
//! Placement needs the time that a job takes now, under today's load. A plan needs what each part of a step
//! costs, to say what another load would take. So this keeps only the samples that show those parts apart.

use std::collections::VecDeque;

use super::prefill::{Equations, TERMS, solve_with};
use crate::schedule::{DecodeProfile, PrefillProfile};

#[derive(Clone, Debug, Default)]
pub(in crate::schedule) struct Profiler {
    /// The normal equations of a decode step, and their latest solution.
    equations: Equations,
    fitted: [f64; TERMS],
    decode_samples: u64,
    largest: Batch,
    /// The latest [`KEPT_PREFILLS`].
    prefills: VecDeque<LonePrefill>,
    /// As many samples of the part of a first token's time that takes nothing from the engine.
    latencies: VecDeque<f64>,
}

/// What a worker is decoding.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::schedule) struct Batch {
    pub sequences: f64,
    pub context_tokens: f64,
}

/// A prefill that had no other before it, beside it or behind it.
#[derive(Clone, Copy, Debug)]
pub(in crate::schedule) struct LonePrefill {
    pub seconds: f64,
    pub beside: Batch,
    pub prompt_tokens: f64,
    pub fresh_tokens: f64,
}

/// A lone prefill of one step that has just ended, until a stream beside it says how long it was held up.
#[derive(Clone, Copy, Debug)]
pub(in crate::schedule) struct Interruption {
    /// When the prefill before it ended.
    pub quiet_from: f64,
    pub sent_at: f64,
    pub ended_at: f64,
}

/// 48 KiB.
const KEPT_PREFILLS: usize = 1024;
/// The median of fewer latencies is mostly noise.
const FEWEST_LATENCIES: usize = 5;
/// In samples, of which a busy worker gives up to ten a second for each stream.
const DECODE_MEMORY: f64 = 200_000.0;
const REFIT_EVERY: u64 = 64;
/// A sample counts for no more than this many times its fitted time, so that a stall does not pass for the rule.
const CLIP: f64 = 3.0;
/// Engines do not state their step's budget. These are tried in turn, and a later one must fit clearly better.
const CHUNKS: [u32; 6] = [2048, 8192, 4096, 16_384, 1024, 512];
/// Few engines take more than one step over so many tokens.
pub(in crate::schedule) const ONE_STEP_TOKENS: f64 = 2048.0;
const CLEARLY_BETTER: f64 = 0.85;
/// These units keep the terms of an equation near one.
const BATCH_UNIT: f64 = 32.0;
const CONTEXT_UNIT: f64 = 1e5;
const PROMPT_UNIT: f64 = 1e3;
const POSITION_UNIT: f64 = 3e4;

impl Batch {
    /// In order of how surely an engine has each cost.
    fn terms(self) -> [f64; TERMS] {
        let sequences = self.sequences.max(1.0);
        [1.0, self.context_tokens / CONTEXT_UNIT, sequences / BATCH_UNIT, sequences.log2() / 4.0, 0.0]
    }
}

impl Profiler {
    /// Takes in a stretch of one stream during which its worker only decoded `batch`.
    pub fn decoded(&mut self, batch: Batch, seconds: f64, tokens: f64) {
        let (terms, mut gap) = (batch.terms(), seconds / tokens);
        if !gap.is_finite() {
            return;
        }
        if self.decode_samples >= REFIT_EVERY {
            gap = gap.min(CLIP * dot(self.fitted, terms).max(1e-3));
        }
        for sum in self.equations.as_flattened_mut() {
            *sum *= 1.0 - 1.0 / DECODE_MEMORY;
        }
        // Every stream of a batch reports the same steps.
        add(&mut self.equations, terms, gap, tokens.min(64.0) / batch.sequences.max(1.0));
        self.largest.sequences = self.largest.sequences.max(batch.sequences);
        self.largest.context_tokens = self.largest.context_tokens.max(batch.context_tokens);
        self.decode_samples += 1;
        if self.decode_samples.is_multiple_of(REFIT_EVERY) {
            self.fitted = self.fit_decode();
        }
    }

    pub fn prefilled(&mut self, sample: LonePrefill) {
        if self.prefills.len() == KEPT_PREFILLS {
            self.prefills.pop_front();
        }
        self.prefills.push_back(sample);
    }

    /// Takes in a stretch of one stream that spans `prefill` and no other.
    ///
    /// A first token's time includes the network and the engine's front end, which serve any number of requests
    /// at once. Only the part by which the streams beside it were held up is the engine's own.
    pub fn interrupted(&mut self, prefill: Interruption, batch: Batch, seconds: f64, tokens: f64) {
        if self.decode_samples < REFIT_EVERY {
            return;
        }
        if self.latencies.len() == KEPT_PREFILLS {
            self.latencies.pop_front();
        }
        let step = dot(self.fitted, batch.terms());
        let stall = seconds - tokens * step;
        // It waited out half a step on average, and its own took as long as any other plus the stall.
        self.latencies.push_back(prefill.ended_at - prefill.sent_at - 1.5 * step - stall);
    }

    pub fn decode(&self) -> DecodeProfile {
        let [step, context, sequence, doubling, _] = self.fit_decode();
        DecodeProfile {
            step,
            sequence: sequence / BATCH_UNIT,
            context_token: context / CONTEXT_UNIT,
            batch_doubling: doubling / 4.0,
            samples: self.decode_samples,
            largest_batch: self.largest.sequences as u32,
            largest_context_tokens: self.largest.context_tokens as u64,
        }
    }

    pub fn prefill(&self) -> PrefillProfile {
        let (decode, latency) = (self.fit_decode(), self.latency());
        let mut best = (f64::MAX, CHUNKS[0], [0.0; TERMS]);
        for chunk in CHUNKS {
            let rows: Vec<_> =
                self.prefills.iter().map(|sample| sample.row(chunk, decode, latency)).collect();
            let (factors, error) = fit_robustly(&rows);
            if error < CLEARLY_BETTER * best.0 {
                best = (error, chunk, factors);
            }
        }
        let (_, chunk_tokens, [token, step, position, ..]) = best;
        let longest = self.prefills.iter().map(|sample| sample.prompt_tokens as u32).max();
        PrefillProfile {
            step,
            token: token / PROMPT_UNIT,
            position: position / PROMPT_UNIT / POSITION_UNIT,
            chunk_tokens,
            samples: self.prefills.len() as u64,
            longest_prompt_tokens: longest.unwrap_or(0),
        }
    }

    fn latency(&self) -> f64 {
        if self.latencies.len() < FEWEST_LATENCIES {
            return 0.0;
        }
        let mut sorted = Vec::from(self.latencies.clone());
        sorted.sort_by(f64::total_cmp);
        sorted[sorted.len() / 2].max(0.0)
    }

    /// Where the samples cannot tell the terms apart, the penalties put the time in the earlier ones.
    fn fit_decode(&self) -> [f64; TERMS] {
        let weight = self.equations[0][0].max(1e-9);
        solve_with(self.equations, [1e-9, 1e-5, 2e-5, 2e-4, 1.0].map(|penalty| penalty * weight))
    }
}

impl LonePrefill {
    /// Its terms, and its time less what it spent outside the engine and on other sequences.
    fn row(&self, chunk: u32, decode: [f64; TERMS], latency: f64) -> ([f64; TERMS], f64) {
        let steps = (self.fresh_tokens / f64::from(chunk)).ceil().max(1.0);
        let length = self.fresh_tokens / PROMPT_UNIT;
        let position = (self.prompt_tokens - self.fresh_tokens / 2.0) / POSITION_UNIT;
        let mut seconds = self.seconds - latency;
        if self.beside.sequences > 0.0 {
            // It waited out half a step on average, and then shared each of its own.
            let terms = self.beside.terms();
            seconds -= dot(decode, terms) / 2.0 + steps * (decode[1] * terms[1] + decode[2] * terms[2]);
        }
        ([length, steps, length * position, 0.0, 0.0], seconds.max(0.0))
    }
}

/// Fits by relative error, giving outliers less weight each round. Returns the factors and the mean error.
fn fit_robustly(rows: &[([f64; TERMS], f64)]) -> ([f64; TERMS], f64) {
    const ROUNDS: usize = 5;
    /// Short times are mostly noise, and errors of more than this share are outliers.
    const NOISE_SECONDS: f64 = 0.05;
    const USUAL_ERROR: f64 = 0.05;
    let (mut factors, mut errors) = (None, 0.0);
    for _ in 0..ROUNDS {
        let mut equations = Equations::default();
        errors = 0.0;
        for &(terms, seconds) in rows {
            let fitted = factors.map_or(seconds, |factors| dot(factors, terms));
            let size = fitted + NOISE_SECONDS;
            let error = (seconds - fitted).abs() / size;
            add(&mut equations, terms, seconds, 1.0 / (size * size * (error / USUAL_ERROR).max(1.0)));
            errors += error.min(4.0 * USUAL_ERROR);
        }
        let weight = equations[0][0].max(1e-9);
        factors = Some(solve_with(equations, [1e-9, 1e-6, 1e-5, 1.0, 1.0].map(|penalty| penalty * weight)));
    }
    (factors.unwrap_or_default(), errors / rows.len().max(1) as f64)
}

fn add(equations: &mut Equations, terms: [f64; TERMS], value: f64, weight: f64) {
    for (row, left) in equations.iter_mut().zip(terms) {
        for (sum, right) in row.iter_mut().zip(terms.into_iter().chain([value])) {
            *sum += weight * left * right;
        }
    }
}

fn dot(factors: [f64; TERMS], terms: [f64; TERMS]) -> f64 {
    factors.iter().zip(terms).map(|(factor, term)| factor * term).sum()
}
