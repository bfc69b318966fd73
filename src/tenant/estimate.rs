//! The tokens that a tenant's request for one model is likely to use, learned from its earlier ones.

use super::{QuotaRequest, TokenUsage};

#[derive(Clone, Copy, Debug, Default)]
pub struct PromptSize {
    pub text_bytes: u64,
    /// The part of the text that is earlier reasoning, which a chat template may leave out.
    pub reasoning_bytes: u64,
    /// Images, sounds, files and stored conversations.
    pub media: u32,
}

/// Running means.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TokenEstimate {
    tokens_per_byte: Option<f64>,
    tokens_per_medium: Option<f64>,
    /// Of a sequence, over requests with no maximum or a large one.
    output_tokens: Option<f64>,
    /// About the longest such output lately.
    longest_output: f64,
    /// A large maximum that was reached, and for how many more requests any up to it is believed.
    believed_maximum: u32,
    believed_for: u8,
    /// The answers that have fallen short of a large maximum since one was reached.
    short_answers: u8,
}

/// The tokens that a request sets aside.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reservation {
    pub total: f64,
    /// The part of it that is for output.
    pub output: f64,
}

/// What a chat template adds to even the shortest prompt.
const TEMPLATE_TOKENS: f64 = 8.0;

/// No tokenizer averages more.
const MOST_BYTES_PER_TOKEN: u64 = 6;

/// Until usage shows better.
const FIRST_MEDIUM_TOKENS: f64 = 1024.0;

/// A maximum up to this is often reached, so it is reserved whole. A larger one is mostly a formality.
const SMALL_MAXIMUM: u32 = 1024;

/// One up to this is reserved whole until so many answers have fallen short of theirs.
const REACHABLE_MAXIMUM: u32 = 4096;
const SHORT_ANSWERS: u8 = 4;

/// The part of the burst that a large maximum reserves before any answer has been seen.
const FIRST_PART: f64 = 1.0 / 8.0;

/// The requests over which a reached maximum, and a long output, are remembered.
const MEMORY: u8 = 16;

impl PromptSize {
    /// The fewest tokens that any engine could make of it.
    pub(super) fn least_tokens(self) -> u64 {
        self.text_bytes.saturating_sub(self.reasoning_bytes) / MOST_BYTES_PER_TOKEN
    }
}

impl TokenEstimate {
    /// The tokens to reserve. It errs high, since a refund is safe and an overshoot is not,
    /// but never so high that a request that may fit is kept out for ever.
    pub fn reservation(&self, quota: &QuotaRequest, burst: f64) -> Reservation {
        let text = quota.prompt.text_bytes as f64 * self.tokens_per_byte.map_or(1.0 / 3.0, |mean| mean * 1.1);
        let media = f64::from(quota.prompt.media)
            * self.tokens_per_medium.map_or(FIRST_MEDIUM_TOKENS, |mean| mean * 1.1);
        let output = self.output(quota, burst);
        let total = (TEMPLATE_TOKENS + text + media + output).ceil().min(burst);
        Reservation { total, output: output.min(total) }
    }

    /// Over all of its sequences.
    fn output(&self, quota: &QuotaRequest, burst: f64) -> f64 {
        let sequences = f64::from(quota.sequences);
        let Some(maximum) = quota.max_output else {
            return self.output_tokens.unwrap_or(256.0).min(burst / 4.0) * sequences;
        };
        let stated = f64::from(maximum) * sequences;
        let is_believed = self.believed_for > 0 && maximum <= self.believed_maximum;
        let small = if self.short_answers < SHORT_ANSWERS { REACHABLE_MAXIMUM } else { SMALL_MAXIMUM };
        // The end of a background response is never seen, so nothing more could be taken later.
        if maximum <= small && stated <= burst || is_believed || quota.background {
            return stated;
        }
        let likely = self.output_tokens.map(|mean| (mean + self.longest_output) / 2.0 * sequences);
        likely.unwrap_or(FIRST_PART * burst).min(stated)
    }

    /// `used` is the engine's count of a whole answer.
    pub fn learn(&mut self, quota: &QuotaRequest, used: TokenUsage) {
        let (tokens, bytes) = (f64::from(used.prompt) - TEMPLATE_TOKENS, quota.prompt.text_bytes as f64);
        if quota.prompt.media > 0 {
            let beyond_text = tokens - bytes * self.tokens_per_byte.unwrap_or(0.25);
            follow(&mut self.tokens_per_medium, beyond_text.max(0.0) / f64::from(quota.prompt.media));
        } else if bytes > 0.0 {
            follow(&mut self.tokens_per_byte, (tokens / bytes).clamp(0.2, 1.0));
        }
        if quota.max_output.is_none_or(|maximum| maximum > SMALL_MAXIMUM) {
            let output = f64::from(used.output) / f64::from(quota.sequences.max(1));
            follow(&mut self.output_tokens, output);
            self.longest_output = output.max(self.longest_output * (1.0 - 1.0 / f64::from(MEMORY)));
            // Engines differ by a token or two in what they count.
            let is_reached = |maximum: &u32| output >= 0.99 * f64::from(*maximum);
            self.believed_for = self.believed_for.saturating_sub(1);
            if let Some(maximum) = quota.max_output.filter(is_reached) {
                (self.believed_maximum, self.believed_for, self.short_answers) = (maximum, MEMORY, 0);
            } else if quota.max_output.is_some() {
                self.short_answers = self.short_answers.saturating_add(1);
            }
        }
    }
}

fn follow(mean: &mut Option<f64>, sample: f64) {
    *mean = Some(mean.map_or(sample, |mean| mean + (sample - mean) / 8.0));
}
