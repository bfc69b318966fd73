//! Admission against a tenant's limits. A request takes from all of them or from none, and what it
//! took is settled exactly once, when its permit is dropped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::bucket::Balance;
use super::budget::{BudgetHold, BudgetStatus};
use super::estimate::Reservation;
use super::seat::{Seat, SharedLease};
use super::{PromptSize, Tenant, TokenUsage};
use crate::api::{ApiError, Code};
use crate::config::Price;
use crate::store::{Limit, SharedDecision};

/// What a request asks of its tenant's limits.
#[derive(Clone, Debug, Default)]
pub struct QuotaRequest {
    pub model: Arc<str>,
    pub price: Price,
    /// No replica lists the model, so its name may be anything that a client made up.
    pub unlisted: bool,
    /// False if this request was already counted, and only now needs tokens.
    pub counts: bool,
    /// False if the answer comes from the cache or from another request's call.
    pub spends_tokens: bool,
    /// The replica goes on after it has answered, so what it uses is never seen.
    pub background: bool,
    pub prompt: PromptSize,
    pub max_output: Option<u32>,
    pub sequences: u32,
}

/// A request's hold on its tenant's rate limits.
pub struct Permit {
    /// What will be charged. Whoever learns more updates it.
    pub used: TokenUsage,
    tenant: Arc<Tenant>,
    quota: QuotaRequest,
    reserved: f64,
    /// The output that `reserved` covers.
    reserved_output: f64,
    admitted: bool,
    lease: Option<Arc<SharedLease>>,
    /// Given back after the charge is counted, so that there is no moment with neither.
    budget: Option<BudgetHold>,
}

/// What is left of the limits, for `x-ratelimit-*` and `x-hopwise-budget-*`.
#[derive(Clone, Copy, Debug, Default)]
pub struct RateLimitStatus {
    pub requests: Option<Allowance>,
    pub tokens: Option<Allowance>,
    pub budget: Option<BudgetStatus>,
}

#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub limit: u64,
    pub remaining: u64,
    /// How long until it is whole again.
    pub reset: Duration,
}

impl Seat {
    pub async fn admit(&mut self, quota: QuotaRequest) -> (Result<Permit, ApiError>, RateLimitStatus) {
        // What can be given back is taken first. A request, which cannot, is taken last.
        let budget = self.tenant.hold_budget(&quota).await;
        let mut permit = match budget.and_then(|budget| self.tenant.reserve(quota, budget)) {
            Ok(permit) => permit,
            Err(error) => return (Err(error), self.tenant.standing(None)),
        };
        let shared = self.ask_store(u8::from(permit.quota.counts).into(), permit.reserved).await;
        let refused_by_store = shared.and_then(|decision| decision.refused);
        // The store has nothing to refund of a claim that it refused.
        permit.lease = self.lease.clone().filter(|_| refused_by_store.is_none());
        // The local rate is spent as well, so that it is up to date if the store fails.
        let refused = refused_by_store
            .or_else(|| (!permit.spend_request() && shared.is_none()).then_some(Limit::Requests));
        if let Some(limit) = refused {
            let reserved = permit.reserved;
            drop(permit);
            return (Err(self.tenant.refusal(limit, reserved, shared)), self.tenant.standing(shared));
        }
        permit.admitted = true;
        (Ok(permit), self.tenant.standing(shared))
    }
}

impl Tenant {
    fn reserve(
        self: &Arc<Self>,
        quota: QuotaRequest,
        budget: Option<BudgetHold>,
    ) -> Result<Permit, ApiError> {
        let mut account = self.account.lock();
        let (mut reservation, mut refused) = (Reservation::default(), None);
        if let Some(tokens) = account.tokens.filter(|_| quota.spends_tokens) {
            let least = quota.prompt.least_tokens();
            if least as f64 > tokens.burst {
                let message = format!(
                    "This prompt has at least {least} tokens, and tokens_per_minute allows {} at once, so it can \
                     never fit. Shorten it, or raise token_burst.",
                    tokens.burst
                );
                return Err(ApiError { permanent: true, ..Code::RateLimitExceeded.because(message) });
            }
            reservation = account.reservation(&quota, tokens.burst);
            refused = (tokens.level(Instant::now()) < reservation.total).then_some(Limit::Tokens);
        }
        let reserved = reservation.total;
        if let Some(limit) = refused {
            drop(account);
            return Err(self.refusal(limit, reserved, None));
        }
        account.reserved += reserved as u64;
        if let Some(tokens) = &mut account.tokens {
            tokens.take(reserved, Instant::now());
        }
        Ok(Permit {
            used: TokenUsage::default(),
            tenant: self.clone(),
            quota,
            reserved,
            reserved_output: reservation.output,
            admitted: false,
            lease: None,
            budget,
        })
    }

    /// What is left of the request and token limits: the store's figures, if it answered.
    pub(super) fn balances(&self, shared: Option<SharedDecision>) -> [Option<Balance>; 2] {
        let account = self.account.lock();
        let now = Instant::now();
        let mut requests = account.requests.as_ref().map(|rate| rate.balance(now));
        let mut tokens = account.tokens.map(|bucket| bucket.balance(now));
        if let Some(shared) = shared {
            requests = requests.map(|local| Balance { left: shared.requests, ..local });
            tokens = tokens.map(|local| Balance { left: shared.tokens, ..local });
        }
        [requests, tokens]
    }

    pub(super) fn standing(&self, shared: Option<SharedDecision>) -> RateLimitStatus {
        let [requests, tokens] = self.balances(shared).map(|balance| {
            let balance = balance?;
            let reset = balance.wait_for(balance.burst);
            Some(Allowance { limit: balance.per_minute as u64, remaining: balance.left as u64, reset })
        });
        RateLimitStatus { requests, tokens, budget: self.budget() }
    }

    pub(super) fn refusal(
        &self,
        limit: Limit,
        tokens_needed: f64,
        shared: Option<SharedDecision>,
    ) -> ApiError {
        let [requests, tokens] = self.balances(shared);
        let wait = |balance: Balance, amount| (balance.per_minute, balance.wait_for(amount));
        let (name, value_and_wait) = match limit {
            Limit::Requests => ("requests_per_minute", requests.map(|balance| wait(balance, 1.0))),
            Limit::Tokens => ("tokens_per_minute", tokens.map(|balance| wait(balance, tokens_needed))),
            Limit::Concurrency => (
                "max_concurrent",
                self.config.max_concurrent.map(|most| (most.get().into(), Duration::from_secs(1))),
            ),
        };
        let (value, wait) = value_and_wait.unwrap_or_default();
        let message = format!(
            "Tenant {} is at its limit of {name} = {value}. Try again in {:.1} s.",
            self.name,
            wait.as_secs_f64()
        );
        ApiError { retry_after: Some(wait), ..Code::RateLimitExceeded.because(message) }
    }
}

/// The tokens that a growing answer takes at a time.
const GROWTH: f64 = 256.0;

impl Permit {
    /// Takes more from the token limit if `output` has outgrown the reservation, even into debt.
    pub fn grow(&mut self, output: u32) {
        if let Some(budget) = &mut self.budget {
            budget.grow(output, self.quota.price);
        }
        let output = f64::from(output);
        if output <= self.reserved_output || !self.quota.spends_tokens {
            return;
        }
        let covered = (output + GROWTH).min(self.max_output().into());
        let more = (covered - self.reserved_output).ceil();
        let mut account = self.tenant.account.lock();
        let Some(tokens) = account.tokens.as_mut().filter(|_| more > 0.0) else { return };
        tokens.take(more, Instant::now());
        if let Some(lease) = &self.lease {
            lease.spend(tokens.costing(more));
        }
        account.reserved += more as u64;
        self.reserved += more;
        self.reserved_output += more;
    }

    /// Books the request under the model that serves it instead.
    pub fn rebook(&mut self, model: Arc<str>, price: Price) {
        if let Some(budget) = &mut self.budget {
            budget.reprice(price);
        }
        self.quota = QuotaRequest { model, price, unlisted: false, ..self.quota.clone() };
    }

    /// What dropping it now would book, and the cost of that.
    pub fn charge(&self) -> (TokenUsage, f64) {
        let mut used = TokenUsage { cached: self.used.cached.min(self.used.prompt), ..self.used };
        if self.quota.background && !used.exact && used.prompt > 0 {
            let reserved = (self.reserved as u32).saturating_sub(used.prompt);
            let reserved = reserved.max(self.budget.as_ref().map_or(0, BudgetHold::output));
            used.output = used.output.max(self.quota.max_output.map_or(reserved, |_| self.max_output()));
        }
        (used, used.cost(self.quota.price))
    }

    /// The model that dropping it now would book. A name that a client may have made up is `other`.
    pub fn booked_as(&self) -> Arc<str> {
        let made_up = self.quota.unlisted && self.used.prompt == 0;
        if made_up { "other".into() } else { self.quota.model.clone() }
    }

    /// The most output that the request can have had.
    pub fn max_output(&self) -> u32 {
        self.quota.max_output.map_or(u32::MAX, |each| each.saturating_mul(self.quota.sequences))
    }

    fn spend_request(&self) -> bool {
        !self.quota.counts
            || self.tenant.account.lock().requests.as_mut().is_none_or(|rate| rate.spend(Instant::now()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.used = self.charge().0;
        self.tenant.charge_budget(self.used, self.quota.price);
        let beyond_reserved = f64::from(self.used.prompt) + f64::from(self.used.output) - self.reserved;
        let mut account = self.tenant.account.lock();
        account.reserved -= self.reserved as u64;
        if let Some(tokens) = &mut account.tokens {
            tokens.take(beyond_reserved, Instant::now());
        }
        if self.admitted {
            account.learn(&self.quota, self.used);
            account.book(Some(&self.booked_as()), self.quota.counts.into(), self.used, self.quota.price);
        }
        if let Some(lease) = &self.lease {
            *lease.owed.lock() += beyond_reserved;
        }
    }
}
