//! One tenant's counts: what is in flight, what is left of its limits, and what it has used.

use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;

use super::QuotaRequest;
use super::bucket::Bucket;
use super::request_rate::RequestRate;
use crate::config::{self, Price};

#[derive(Default)]
pub struct TenantAccount {
    pub active: u32,
    pub reserved: u64,
    pub requests: Option<RequestRate>,
    pub tokens: Option<Bucket>,
    /// By model. Models beyond `MAX_MODELS` are added up as `other`.
    pub ledger: Vec<(Arc<str>, Totals)>,
    /// Running means of this tenant's traffic, by which reservations are sized.
    tokens_per_byte: Option<f64>,
    output_tokens: Option<f64>,
}

const MAX_MODELS: usize = 64;

/// What a chat template adds to even the shortest prompt.
const TEMPLATE_TOKENS: f64 = 8.0;

/// What one request used. `prompt` includes `cached`.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokenUsage {
    pub prompt: u32,
    pub cached: u32,
    pub output: u32,
    /// These are a whole answer's counts from the engine, not estimates.
    pub exact: bool,
}

impl TokenUsage {
    pub fn cost(self, price: Price) -> f64 {
        let cached = self.cached.min(self.prompt);
        let per_million = f64::from(self.prompt - cached) * price.prompt
            + f64::from(cached) * price.cached.unwrap_or(price.prompt)
            + f64::from(self.output) * price.output;
        per_million / 1e6
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Totals {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub cost: f64,
}

impl TenantAccount {
    pub fn configure(&mut self, limits: &config::Tenant, now: Instant) {
        self.requests = limits.requests_per_minute.map(|rate| {
            let burst = limits.request_burst.unwrap_or(rate);
            RequestRate::new(rate, burst, self.requests.as_ref(), now)
        });
        self.tokens = limits.tokens_per_minute.map(|rate| {
            let burst = limits.token_burst.unwrap_or(rate);
            Bucket::new(rate.get() as f64, burst.get() as f64, self.tokens.as_ref(), now)
        });
    }

    /// The tokens to reserve. It errs high, since a refund is safe and an overshoot is not,
    /// but never so high that a request that may fit is kept out for ever.
    pub fn reservation(&self, quota: &QuotaRequest, burst: f64) -> f64 {
        let prompt = quota.prompt_bytes as f64 * self.tokens_per_byte.map_or(1.0 / 3.0, |mean| mean * 1.1)
            + TEMPLATE_TOKENS;
        let output = quota.max_output.map_or(self.output_tokens.unwrap_or(256.0).min(burst / 4.0), f64::from);
        (prompt + output * f64::from(quota.sequences)).ceil().min(burst)
    }

    pub fn learn(&mut self, quota: &QuotaRequest, used: TokenUsage) {
        let follow = |mean: &mut Option<f64>, sample: f64| {
            *mean = Some(mean.map_or(sample, |mean| mean + (sample - mean) / 8.0))
        };
        if used.exact && quota.prompt_bytes > 0 {
            let ratio = (f64::from(used.prompt) - TEMPLATE_TOKENS) / quota.prompt_bytes as f64;
            follow(&mut self.tokens_per_byte, ratio.clamp(0.2, 1.0));
        }
        if used.exact && quota.max_output.is_none() {
            follow(&mut self.output_tokens, f64::from(used.output) / f64::from(quota.sequences.max(1)));
        }
    }

    pub fn book(&mut self, model: Option<&Arc<str>>, requests: u64, used: TokenUsage, price: Price) {
        let place =
            |ledger: &[(Arc<str>, Totals)], model: &str| ledger.iter().position(|(name, _)| **name == *model);
        let found = model.and_then(|model| place(&self.ledger, model)).unwrap_or_else(|| {
            let name =
                model.filter(|_| self.ledger.len() < MAX_MODELS).cloned().unwrap_or_else(|| "other".into());
            place(&self.ledger, &name).unwrap_or_else(|| {
                self.ledger.push((name, Totals::default()));
                self.ledger.len() - 1
            })
        });
        let totals = &mut self.ledger[found].1;
        let cached = used.cached.min(used.prompt);
        totals.requests += requests;
        totals.prompt_tokens += u64::from(used.prompt);
        totals.cached_tokens += u64::from(cached);
        totals.output_tokens += u64::from(used.output);
        totals.cost += used.cost(price);
    }
}
