//! The retries that a pool can afford, so that failing replicas do not multiply their own load.
//!
//! Any tenant may spend what the pool has saved. Each also saves an equal part for itself, which it can
//! spend even when another's failures have emptied the pool's savings.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

pub struct RetryBudget {
    common: Savings,
    /// The tenants that have used the pool lately.
    tenants: FxHashMap<u64, Savings>,
    swept: Instant,
}

struct Savings {
    retries: f64,
    counted: Instant,
}

const PER_REQUEST: f64 = 0.2;

/// Lets a quiet gateway fail over.
const PER_SECOND: f64 = 10.0;

/// Enough for all that a busy replica holds when it dies.
const MOST: f64 = 200.0;

/// What a tenant can save however many others there are: enough for one request to try every replica that it may.
const LEAST_PART: f64 = 8.0;

/// A tenant that has been idle for this long has saved all that it can, so it need not be remembered.
const IDLE: Duration = Duration::from_secs(60);

impl RetryBudget {
    pub(super) fn new(now: Instant) -> Self {
        Self { common: Savings { retries: MOST, counted: now }, tenants: FxHashMap::default(), swept: now }
    }

    /// Counts a request.
    pub fn earn(&mut self, tenant: u64, now: Instant) {
        if now > self.swept + IDLE {
            self.swept = now;
            self.tenants.retain(|_, own| now < own.counted + IDLE);
        }
        self.common.retries += PER_REQUEST;
        self.savings_of(tenant, now).retries += PER_REQUEST;
    }

    /// Takes a retry, if there is one.
    pub fn spend(&mut self, tenant: u64, now: Instant) -> bool {
        let own = self.savings_of(tenant, now);
        let has_own = own.retries >= 1.0;
        if has_own {
            own.retries -= 1.0;
        }
        let may_retry = has_own || self.common.retries >= 1.0;
        if may_retry {
            // The pool pays back a debt before it lends again, so the rate over all tenants stays the same.
            self.common.retries = (self.common.retries - 1.0).max(-MOST);
        }
        may_retry
    }

    /// Brings the pool's savings and the tenant's up to date.
    fn savings_of(&mut self, tenant: u64, now: Instant) -> &mut Savings {
        self.common.accrue(1.0, now);
        let part = 1.0 / (self.tenants.len() + usize::from(!self.tenants.contains_key(&tenant))) as f64;
        let own = self.tenants.entry(tenant).or_insert(Savings { retries: MOST, counted: now });
        own.accrue(part, now);
        own
    }
}

impl Savings {
    fn accrue(&mut self, part: f64, now: Instant) {
        let seconds = now.saturating_duration_since(self.counted).as_secs_f64();
        self.retries = (self.retries + seconds * PER_SECOND * part).min((MOST * part).max(LEAST_PART));
        self.counted = self.counted.max(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spend_all(budget: &mut RetryBudget, tenant: u64, at: Instant) -> usize {
        std::iter::from_fn(|| budget.spend(tenant, at).then_some(())).count()
    }

    #[test]
    fn once_savings_are_gone_retries_are_a_fifth_of_traffic_plus_ten_a_second() {
        let now = Instant::now();
        let mut budget = RetryBudget::new(now);
        assert_eq!(spend_all(&mut budget, 1, now), 200);
        for _ in 0..101 {
            budget.earn(1, now);
        }
        assert_eq!(spend_all(&mut budget, 1, now), 20);
        assert_eq!(spend_all(&mut budget, 1, now + Duration::from_secs(1)), 10);
    }

    #[test]
    fn a_tenant_may_spend_what_others_leave_but_not_their_part() {
        let now = Instant::now();
        let mut budget = RetryBudget::new(now);
        budget.earn(2, now);
        assert_eq!([1, 2].map(|tenant| spend_all(&mut budget, tenant, now)), [200, 100]);
        let later = now + Duration::from_secs(2);
        assert_eq!([1, 2].map(|tenant| spend_all(&mut budget, tenant, later)), [10, 10]);
        budget.earn(1, later + 2 * IDLE);
        assert_eq!(budget.tenants.len(), 1);
    }
}
