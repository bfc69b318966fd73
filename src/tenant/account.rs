//! One tenant's counts: what is in flight, what is left of its limits, and what it has used.

use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;

use super::QuotaRequest;
use super::bucket::Bucket;
use super::budget::{self, Meter};
use super::estimate::{Reservation, TokenEstimate};
use super::request_rate::RequestRate;
use crate::config::{self, Price};

#[derive(Default)]
pub struct TenantAccount {
    pub active: u32,
    pub reserved: u64,
    pub requests: Option<RequestRate>,
    pub tokens: Option<Bucket>,
    pub budget: Option<Meter>,
    /// By model. Models beyond `MAX_MODELS` are added up as `other`.
    pub ledger: Vec<(Arc<str>, Totals)>,
    /// By model. Models beyond `MAX_MODELS` share the last.
    estimates: Vec<(Arc<str>, TokenEstimate)>,
}

const MAX_MODELS: usize = 64;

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
        self.budget = limits.budget.map(|limit| Meter::new(limit, self.budget.take(), budget::now()));
        self.requests = limits.requests_per_minute.map(|rate| {
            let burst = limits.request_burst.unwrap_or(rate);
            RequestRate::new(rate, burst, self.requests.as_ref(), now)
        });
        self.tokens = limits.tokens_per_minute.map(|rate| {
            let burst = limits.token_burst.unwrap_or(rate);
            Bucket::new(rate.get() as f64, burst.get() as f64, self.tokens.as_ref(), now)
        });
    }

    pub fn reservation(&self, quota: &QuotaRequest, burst: f64) -> Reservation {
        let estimate = self.estimate_of(&quota.model).map(|place| self.estimates[place].1);
        estimate.unwrap_or_default().reservation(quota, burst)
    }

    pub fn learn(&mut self, quota: &QuotaRequest, used: TokenUsage) {
        if !used.exact {
            return;
        }
        let place = self.estimate_of(&quota.model).unwrap_or_else(|| {
            self.estimates.push((quota.model.clone(), TokenEstimate::default()));
            self.estimates.len() - 1
        });
        self.estimates[place].1.learn(quota, used);
    }

    fn estimate_of(&self, model: &str) -> Option<usize> {
        let own = self.estimates.iter().position(|(name, _)| **name == *model);
        own.or((self.estimates.len() == MAX_MODELS).then_some(MAX_MODELS - 1))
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
