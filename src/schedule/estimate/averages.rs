//! Running means over the whole pool.

use serde::{Deserialize, Serialize};

use super::prefill::{PrefillModel, Span, UNIT_BYTES};
use crate::schedule::tuning::*;
use crate::schedule::{Finish, Job, Outcome, Prompt, Stage, blend};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::schedule) struct PoolAverages {
    pub model: PrefillModel,
    /// From prompts whose cost is not seen. It stands in only until there has been text enough.
    pub opaque_model: PrefillModel,
    /// The prefill in a job.
    pub span: Span,
    pub bytes_per_token: f64,
    pub tokens_per_event: f64,
    output_tokens: f64,
    /// Prompt bytes to the tokens reported for them, and output tokens to their events.
    text: Ratio,
    events: Ratio,
    /// The mean length of a prompt, weighted by that length, since the long ones are what fills a cache.
    contexts: Ratio,
}

/// The ratio of two recent sums.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Ratio {
    above: f64,
    below: f64,
}

/// A report outside these bounds is garbage, or counts something besides the text.
const BYTES_PER_TOKEN: std::ops::RangeInclusive<f64> = 0.5..=16.0;
const MAX_TOKENS_PER_EVENT: u32 = 256;
const MAX_OUTPUT_TOKENS: u32 = 1 << 18;

impl Default for PoolAverages {
    fn default() -> Self {
        Self {
            model: PrefillModel::default(),
            opaque_model: PrefillModel::default(),
            span: Span::new(0.0, UNIT_BYTES),
            bytes_per_token: FIRST_BYTES_PER_TOKEN,
            tokens_per_event: 1.0,
            output_tokens: FIRST_OUTPUT_TOKENS,
            text: Ratio::presuming(TELLING_BYTES, FIRST_BYTES_PER_TOKEN),
            events: Ratio::default(),
            contexts: Ratio::default(),
        }
    }
}

impl PoolAverages {
    /// What a worker that has no samples of its own is presumed to be like.
    pub fn presumed(&self) -> &PrefillModel {
        if self.model.calibrated() { &self.model } else { &self.opaque_model }
    }

    /// The usual prompt and its answer, once there has been one.
    pub fn context_bytes(&self) -> Option<f64> {
        (self.contexts.below > 0.0).then(|| self.contexts.above / self.contexts.below + self.output_bytes())
    }

    pub fn learn_context(&mut self, job: &Job) {
        let bytes = job.prompt.bytes() as f64;
        self.contexts.add(bytes * bytes, bytes);
    }

    pub fn output_bytes(&self) -> f64 {
        self.output_tokens * self.bytes_per_token
    }

    /// Returns the reported prompt tokens if they are believable.
    pub fn learn_text(&mut self, job: &Job, finish: &Finish) -> Option<f64> {
        let (bytes, tokens) = (job.prompt.bytes() as f64, f64::from(finish.prompt_tokens?));
        if !believable_text_tokens(&job.prompt, tokens) {
            return None;
        }
        self.bytes_per_token = self.text.add(bytes, tokens);
        Some(tokens)
    }

    /// Returns the job's output tokens, as reported if that is believable, or else as seen or `expected`.
    pub fn learn_output(&mut self, job: &Job, finish: &Finish, expected: f64) -> f64 {
        let most = match finish.events {
            events if job.streamed => events.max(1).saturating_mul(MAX_TOKENS_PER_EVENT),
            _ => MAX_OUTPUT_TOKENS,
        };
        let completed = finish.outcome == Outcome::Completed;
        let reported = finish.output_tokens.filter(|&tokens| tokens <= most).map(f64::from);
        if let Some(tokens) = reported.filter(|_| job.streamed && completed && finish.events >= 4) {
            // The first event has one token, however many the others have.
            self.tokens_per_event = self.events.add(tokens - 1.0, f64::from(finish.events - 1)).max(0.5);
        }
        let tokens = reported.unwrap_or(match finish.events {
            _ if !job.streamed && finish.outcome.was_accepted() => expected,
            events => f64::from(events) * self.tokens_per_event,
        });
        if completed && tokens > 0.0 {
            blend(&mut self.output_tokens, tokens / f64::from(job.sequences()), USUAL_MEMORY);
        }
        tokens
    }
}

/// A job's work for fair shares, in prompt tokens.
pub(in crate::schedule) fn charge(stage: Stage, fresh_tokens: f64, output_tokens: f64) -> f64 {
    let prompt = if stage == Stage::Decode { 0.0 } else { fresh_tokens };
    let output = if stage == Stage::Prefill { 0.0 } else { OUTPUT_COST * output_tokens };
    REQUEST_COST + prompt + output
}

pub(super) fn believable_text_tokens(prompt: &Prompt, tokens: f64) -> bool {
    prompt.media() == 0 && BYTES_PER_TOKEN.contains(&(prompt.bytes() as f64 / tokens))
}

impl Ratio {
    /// `value`, with the weight of a sample whose upper amount is `above`.
    pub fn presuming(above: f64, value: f64) -> Self {
        Self { above, below: above / value }
    }

    pub fn value(&self) -> f64 {
        self.above / self.below
    }

    pub fn add(&mut self, above: f64, below: f64) -> f64 {
        let keep = 1.0 - 1.0 / USUAL_MEMORY;
        self.above = self.above * keep + above;
        self.below = self.below * keep + below;
        self.value()
    }
}
