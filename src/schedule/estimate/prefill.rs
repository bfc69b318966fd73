//! How long one replica takes to reach a first token, learned from the ones it has produced.
//!
//! An engine is taken to be a pipeline: a fixed latency that requests spend side by side, then work
//! that they do one after another. The work grows with the uncached text and, because of attention,
//! with how deep in the prompt that text lies.

use serde::{Deserialize, Serialize};

use crate::schedule::tuning::*;
use crate::schedule::{Mechanism, Mechanisms};

/// The part of a prompt that has to be computed, in the units of a [`Curve`].
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::schedule) struct Span {
    length: f64,
    /// The length times how deep in the prompt it lies.
    area: f64,
    /// The cached text that has to be brought back from a slower tier.
    reload: f64,
}

/// About a thousand tokens.
pub(in crate::schedule) const UNIT_BYTES: f64 = 4096.0;

impl Span {
    pub fn new(cached_bytes: f64, prompt_bytes: f64) -> Self {
        let length = (prompt_bytes - cached_bytes).max(0.0) / UNIT_BYTES;
        Self { length, area: length * (prompt_bytes + cached_bytes) / (64.0 * UNIT_BYTES), reload: 0.0 }
    }

    pub fn with_reload(self, bytes: f64) -> Self {
        Self { reload: bytes / (16.0 * UNIT_BYTES), ..self }
    }

    /// Its length, with a few tokens for a chat template, and a factor for its depth. `None` if a reload blurs them.
    pub fn sizes(self) -> Option<[f64; 2]> {
        let length = self.length.max(0.0) + 64.0 / UNIT_BYTES;
        (self.reload <= 0.0).then(|| [length, 1.0 + self.area.max(0.0) / length])
    }

    pub fn times(self, factor: f64) -> Self {
        Self { length: self.length * factor, area: self.area * factor, reload: self.reload * factor }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            length: self.length + other.length,
            area: self.area + other.area,
            reload: self.reload + other.reload,
        }
    }
}

/// Seconds to a first token.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::schedule) struct Curve {
    pub latency: f64,
    /// The part of the latency that passes while earlier jobs are still being worked on.
    pub overlap: f64,
    linear: f64,
    attention: f64,
    reload: f64,
}

impl Default for Curve {
    fn default() -> Self {
        Self { latency: 0.0, overlap: 0.0, linear: FIRST_UNIT, attention: 0.0, reload: 0.0 }
    }
}

impl Curve {
    pub fn work(&self, span: Span) -> f64 {
        self.linear * span.length + self.attention * span.area + self.reload * span.reload
    }

    /// The work of [`UNIT_BYTES`] a few thousand tokens into a prompt: the measure of this engine's speed.
    pub fn unit(&self) -> f64 {
        self.work(Span::new(4.0 * UNIT_BYTES, 5.0 * UNIT_BYTES))
    }
}

/// One first token, or one whole response.
#[derive(Clone, Copy, Debug)]
pub(in crate::schedule) struct PrefillSample {
    pub span: Span,
    pub seconds: f64,
    /// Timed from dispatch, so it includes the latency. Otherwise timed from the first token before.
    pub from_dispatch: bool,
    /// It was sent to an empty backlog.
    pub alone: bool,
    /// Tokens after the first, if only the end of the response was seen.
    pub output: f64,
    /// Some of the work had a cost that its length does not show.
    pub is_opaque: bool,
}

/// Least squares with a long memory finds the curve's shape. A ratio with a short memory scales it,
/// and so follows a replica that slows down or recovers.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::schedule) struct PrefillModel {
    pub curve: Curve,
    pub samples: u64,
    pub sampled_at: f64,
    /// The normal equations: a row for each term, with its right-hand side.
    equations: [[f64; TERMS + 1]; TERMS],
    /// Sums of the terms over samples that were alone. Only they show the overlap: in any other,
    /// queueing would pass for overlap, which would let more work queue.
    alone: [f64; TERMS + 1],
    recent_actual: f64,
    recent_fitted: f64,
    /// Seconds for each [`OUTPUT_UNIT`] of a whole response.
    decode: f64,
    longest: f64,
    #[serde(skip)]
    pub mechanisms: Mechanisms,
}

/// Output, latency, length, area and reload.
pub(super) const TERMS: usize = 5;
pub(super) type Equations = [[f64; TERMS + 1]; TERMS];
/// Output tokens that weigh as much in a sample as one unit of prompt.
const OUTPUT_UNIT: f64 = 8.0;

impl PrefillModel {
    pub fn calibrated(&self) -> bool {
        self.samples >= TRUSTED_SAMPLES
    }

    /// The share of the predicted work that experience supports. A slope fitted to short prompts is
    /// mostly noise, and no ground for refusing a long one.
    pub fn support(&self, span: Span) -> f64 {
        let within = |times: f64| (times * REACH * self.longest / span.length.max(1e-9)).min(1.0);
        // The linear part holds as much further as the longest prompt's work stood out from the noise.
        let linear = self.curve.linear * span.length / self.curve.work(span).max(1e-9);
        if self.calibrated() { within(1.0).max(linear * within(self.signal())) } else { 0.0 }
    }

    /// Whether its prompts were long enough for the curve's slope to be a measurement.
    pub fn knows_speed(&self) -> bool {
        self.calibrated() && self.signal() >= 1.0
    }

    /// The work of the longest prompt lately, against the part of a time that no length explains.
    fn signal(&self) -> f64 {
        self.curve.linear * self.longest / (self.curve.latency + TIMING_NOISE)
    }

    /// Whether a sample would move it far.
    pub fn is_surprised_by(&self, sample: &PrefillSample) -> bool {
        let latency = if sample.from_dispatch { self.curve.latency } else { 0.0 };
        let expected = latency + self.curve.work(sample.span) + self.decode * sample.output / OUTPUT_UNIT;
        let (least, most) = (expected.min(sample.seconds), expected.max(sample.seconds));
        self.calibrated() && most > SURPRISE * least + TIMING_NOISE
    }

    /// Lets the next sample outweigh the old scale.
    pub fn doubt(&mut self) {
        self.recent_actual /= 4.0 * SCALE_MEMORY;
        self.recent_fitted /= 4.0 * SCALE_MEMORY;
    }

    pub fn learn(&mut self, now: f64, sample: PrefillSample) {
        let PrefillSample { mut span, mut seconds, from_dispatch, alone, output, .. } = sample;
        span = Span { length: span.length.max(0.0), area: span.area.max(0.0), reload: span.reload.max(0.0) };
        let output = output / OUTPUT_UNIT;
        let expected = self.curve.latency + self.curve.work(span) + self.decode * output;
        if self.calibrated() && (output == 0.0 || self.decode > 0.0) {
            // One stall, or a first token held back by a tool-call parser, must not pass for the rule.
            seconds = seconds.min(CLIP * (expected + self.curve.unit()));
        }
        let terms =
            [output, f64::from(u8::from(from_dispatch)), span.length, span.area, span.reload, seconds];
        // Errors grow with the span, and it is the relative error that matters.
        let weight = 1.0 / (1.0 + (span.length + output) / 2.0);
        // The first samples, from a cold engine, are forgotten soonest.
        let mut keep = 1.0 - 1.0 / (2.0 + self.samples as f64 / 2.0).min(SHAPE_MEMORY);
        if alone && self.samples <= TRUSTED_SAMPLES && expected > CLIP * seconds {
            keep *= (seconds / expected).powi(2);
        }
        for (row, left) in self.equations.iter_mut().zip(terms) {
            for (sum, right) in row.iter_mut().zip(terms) {
                *sum = *sum * keep + weight * weight * left * right;
            }
        }
        let shape = solve(self.equations);
        let fitted: f64 = shape.iter().zip(terms).map(|(factor, term)| factor * term).sum();

        let keep =
            keep.min(1.0 - 1.0 / SCALE_MEMORY) / (1.0 + ((now - self.sampled_at) / SCALE_SECONDS).powi(2));
        self.recent_actual = self.recent_actual * keep + weight * seconds;
        self.recent_fitted = self.recent_fitted * keep + weight * fitted;
        let scale = ((self.recent_actual + 1e-6) / (self.recent_fitted + 1e-6)).clamp(0.01, 100.0);
        let scale = if self.mechanisms.has(Mechanism::RecentSpeed) { scale } else { 1.0 };
        let [decode, latency, linear, attention, reload] = shape.map(|factor| factor * scale);
        if alone {
            for (sum, term) in self.alone.iter_mut().zip(terms) {
                *sum = *sum * (1.0 - 1.0 / SCALE_MEMORY) + weight * weight * term;
            }
        }
        let [output, count, length, area, reloaded, seconds] = self.alone;
        let unexplained = seconds - decode * output - linear * length - attention * area - reload * reloaded;
        let overlap = (unexplained / count.max(1e-9)).clamp(0.0, latency);
        self.curve = Curve { latency, overlap, linear: linear.max(1e-5), attention, reload };
        self.longest = span.length.max(self.longest * (1.0 - 1.0 / SHAPE_MEMORY));
        self.decode = decode;
        self.samples += 1;
        self.sampled_at = now;
    }
}

/// Solves for factors that are not negative. Where the samples cannot tell latency from work, a
/// small penalty on the work picks the optimistic reading.
fn solve(equations: Equations) -> [f64; TERMS] {
    solve_with(equations, [1e-6, 1e-5, 2e-3, 2e-2, 2e-2])
}

pub(super) fn solve_with(mut equations: Equations, penalties: [f64; TERMS]) -> [f64; TERMS] {
    for (at, penalty) in penalties.into_iter().enumerate() {
        equations[at][at] += penalty;
    }
    loop {
        let mut rows = equations;
        for at in 0..TERMS {
            let pivot = rows[at].map(|value| value / rows[at][at]);
            for row in &mut rows {
                let multiple = row[at];
                for (value, by) in row.iter_mut().zip(pivot) {
                    *value -= multiple * by;
                }
            }
            rows[at] = pivot;
        }
        let factors = rows.map(|row| if row[TERMS].is_finite() { row[TERMS] } else { 0.0 });
        let Some(negative) = factors.iter().rposition(|&factor| factor < 0.0) else { return factors };
        // Pinning a factor to zero is final, so this ends in a round for each.
        for row in &mut equations {
            row[negative] = 0.0;
        }
        equations[negative] = [0.0; TERMS + 1];
        equations[negative][negative] = 1.0;
    }
}
