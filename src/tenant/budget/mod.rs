//! Budgets: admission against what is left, and each request's hold on it.

mod keeper;
mod meter;

use std::sync::Arc;
use std::time::Duration;

use super::{QuotaRequest, Tenant, TokenUsage};
use crate::api::{ApiError, Code};
use crate::config::{Budget, BudgetUnit, Price};
use crate::store::{Shares, Tally};
pub use keeper::BudgetKeeper;
pub use meter::BudgetStatus;
pub(super) use meter::Meter;

/// No estimate of one request's tokens is higher.
const LARGEST_REQUEST: f64 = 1e6;

/// The output tokens for which a growing answer takes more at a time.
const GROWTH: u32 = 256;

/// The store keeps a period's count for this many seconds after its end, for gateways whose clocks are behind.
const KEPT_AFTER: i64 = 86_400;

/// What one request has set aside of its tenant's budget. Dropping it gives that back.
pub(super) struct BudgetHold {
    tenant: Arc<Tenant>,
    budget: Budget,
    /// The tokens that `amount` pays for.
    expected: TokenUsage,
    amount: f64,
}

impl Tenant {
    pub fn budget(&self) -> Option<BudgetStatus> {
        self.with_meter(|meter| meter.status())
    }

    /// Whether a model with this price can be charged to it. One with none would be free under a budget in money.
    pub fn can_pay(&self, price: Option<Price>) -> bool {
        price.is_some() || self.config.budget.is_none_or(|budget| budget.unit != BudgetUnit::Cost)
    }

    /// Refuses if the budget is spent, by what this gateway knows.
    pub(super) fn check_budget(&self) -> Result<(), ApiError> {
        self.budget().map_or(Ok(()), |status| self.check_spent(&status))
    }

    /// Sets aside what the request is likely to use. The last request may take more than is left, so that
    /// a budget can be spent to its end.
    pub(super) async fn hold_budget(
        self: &Arc<Self>,
        quota: &QuotaRequest,
    ) -> Result<Option<BudgetHold>, ApiError> {
        if self.config.budget.is_none() || !quota.spends_tokens {
            return Ok(None);
        }
        Box::pin(self.share_budget()).await;
        let likely = self.account.lock().reservation(quota, LARGEST_REQUEST);
        let (prompt, output) = ((likely.total - likely.output) as u32, likely.output as u32);
        let expected = TokenUsage { prompt, output, ..TokenUsage::default() };
        let hold = |meter: &mut Meter| {
            let status = meter.status();
            self.check_spent(&status)?;
            if status.reserved >= status.remaining() {
                return Err(self.all_reserved());
            }
            let amount = measure(meter.budget, expected, quota.price);
            meter.hold(amount);
            Ok(BudgetHold { tenant: self.clone(), budget: meter.budget, expected, amount })
        };
        self.with_meter(hold).transpose()
    }

    /// Counts a request that has ended, and tells the other gateways.
    pub(super) fn charge_budget(&self, used: TokenUsage, price: Price) {
        if used.prompt == 0 && used.output == 0 {
            return;
        }
        self.with_meter(|meter| {
            meter.own += measure(meter.budget, used, price);
            if let Some(store) = &self.store {
                store.raise(self.tally(meter, vec![(store.share_name().to_owned(), meter.own)]));
            }
        });
    }

    /// Writes this gateway's share to the store, reads the others', and puts back any that the store has lost.
    async fn share_budget(&self) -> Option<()> {
        let store = self.store.as_ref()?;
        let me = store.share_name();
        let (tally, asked) = self.with_meter(|meter| {
            let own = (meter.own > 0.0).then(|| (me.to_owned(), meter.own));
            (self.tally(meter, own.into_iter().collect()), meter.status())
        })?;
        let stored = store.tally(tally).await?;
        self.with_meter(|meter| {
            if meter.counts(asked.budget) && meter.window == asked.window {
                let lost = meter.merge(me, stored);
                if !lost.is_empty() {
                    store.raise(self.tally(meter, lost));
                }
            }
        })
    }

    fn tally(&self, meter: &Meter, shares: Shares) -> Tally {
        let Budget { unit, per, .. } = meter.budget;
        let name = format!("budget:{}:{}:{}", unit.name(), per.name(), meter.window.start);
        Tally { tenant: self.name.clone(), name, expires: meter.window.end + KEPT_AFTER, shares }
    }

    fn with_meter<T>(&self, work: impl FnOnce(&mut Meter) -> T) -> Option<T> {
        let mut account = self.account.lock();
        let meter = account.budget.as_mut()?;
        meter.advance(now());
        Some(work(meter))
    }

    fn check_spent(&self, status: &BudgetStatus) -> Result<(), ApiError> {
        if status.remaining() > 0.0 {
            return Ok(());
        }
        let Budget { limit, unit, per } = status.budget;
        let message = format!(
            "Tenant {} has spent its budget of {} = {limit} for the {}. It resets at {}.",
            self.name,
            unit.name(),
            per.name(),
            status.resets()
        );
        let retry_after = Some(Duration::from_secs((status.window.end - now()).max(1).unsigned_abs()));
        Err(ApiError { retry_after, permanent: true, ..Code::InsufficientQuota.because(message) })
    }

    /// Reservations err high, so this is worth a retry, unlike a budget that is spent.
    fn all_reserved(&self) -> ApiError {
        let message = format!(
            "What is left of tenant {}'s budget is set aside for its requests in flight. Try again when one has ended.",
            self.name
        );
        ApiError { retry_after: Some(Duration::from_secs(1)), ..Code::RateLimitExceeded.because(message) }
    }
}

impl BudgetHold {
    /// Sets more aside if the answer has outgrown the hold.
    pub fn grow(&mut self, output: u32, price: Price) {
        if output > self.expected.output {
            self.expected.output = output.saturating_add(GROWTH);
            self.reprice(price);
        }
    }

    /// The output tokens that it pays for.
    pub fn output(&self) -> u32 {
        self.expected.output
    }

    pub fn reprice(&mut self, price: Price) {
        let amount = measure(self.budget, self.expected, price);
        self.with_own_meter(|meter| meter.hold_more(amount - self.amount));
        self.amount = amount;
    }

    /// A reload may have replaced the meter by one in another unit, which holds nothing of this request's.
    fn with_own_meter(&self, work: impl FnOnce(&mut Meter)) {
        self.tenant.with_meter(|meter| {
            if meter.counts(self.budget) {
                work(meter);
            }
        });
    }
}

impl Drop for BudgetHold {
    fn drop(&mut self) {
        self.with_own_meter(|meter| meter.release(self.amount));
    }
}

fn measure(budget: Budget, used: TokenUsage, price: Price) -> f64 {
    match budget.unit {
        BudgetUnit::Cost => used.cost(price),
        BudgetUnit::Tokens => f64::from(used.prompt) + f64::from(used.output),
    }
}

/// Seconds since 1970.
pub(super) fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}
