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
    output_tokens: Option<f64>,
}

/// What a chat template adds to even the shortest prompt.
const TEMPLATE_TOKENS: f64 = 8.0;

/// No tokenizer averages more.
const MOST_BYTES_PER_TOKEN: u64 = 6;

/// Until usage shows better.
const FIRST_MEDIUM_TOKENS: f64 = 1024.0;

impl PromptSize {
    /// The fewest tokens that any engine could make of it.
    pub(super) fn least_tokens(self) -> u64 {
        self.text_bytes.saturating_sub(self.reasoning_bytes) / MOST_BYTES_PER_TOKEN
    }
}

impl TokenEstimate {
    /// The tokens to reserve. It errs high, since a refund is safe and an overshoot is not,
    /// but never so high that a request that may fit is kept out for ever.
    pub fn reservation(&self, quota: &QuotaRequest, burst: f64) -> f64 {
        let text = quota.prompt.text_bytes as f64 * self.tokens_per_byte.map_or(1.0 / 3.0, |mean| mean * 1.1);
        let media = f64::from(quota.prompt.media)
            * self.tokens_per_medium.map_or(FIRST_MEDIUM_TOKENS, |mean| mean * 1.1);
        let output = quota.max_output.map_or(self.output_tokens.unwrap_or(256.0).min(burst / 4.0), f64::from);
        (TEMPLATE_TOKENS + text + media + output * f64::from(quota.sequences)).ceil().min(burst)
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
        if quota.max_output.is_none() {
            follow(&mut self.output_tokens, f64::from(used.output) / f64::from(quota.sequences.max(1)));
        }
    }
}

fn follow(mean: &mut Option<f64>, sample: f64) {
    *mean = Some(mean.map_or(sample, |mean| mean + (sample - mean) / 8.0));
}
