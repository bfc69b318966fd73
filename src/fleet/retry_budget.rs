//! The retries that a pool can afford, so that failing replicas do not multiply their own load.

use std::time::Instant;

pub struct RetryBudget {
    saved: f64,
    counted: Instant,
}

const PER_REQUEST: f64 = 0.2;

/// Lets a quiet gateway fail over.
const PER_SECOND: f64 = 10.0;

/// Enough for all that a busy replica holds when it dies.
const MOST: f64 = 200.0;

impl RetryBudget {
    pub(super) fn new(now: Instant) -> Self {
        Self { saved: MOST, counted: now }
    }

    /// Counts a request.
    pub fn earn(&mut self) {
        self.saved = (self.saved + PER_REQUEST).min(MOST);
    }

    /// Takes a retry, if there is one.
    pub fn spend(&mut self, now: Instant) -> bool {
        let saved =
            (self.saved + now.saturating_duration_since(self.counted).as_secs_f64() * PER_SECOND).min(MOST);
        *self = Self { saved: if saved >= 1.0 { saved - 1.0 } else { saved }, counted: now };
        saved >= 1.0
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn once_savings_are_gone_retries_are_a_fifth_of_traffic_plus_ten_a_second() {
        let now = Instant::now();
        let mut budget = RetryBudget::new(now);
        let spend_all =
            |budget: &mut RetryBudget, at| std::iter::from_fn(|| budget.spend(at).then_some(())).count();
        assert_eq!(spend_all(&mut budget, now), 200);
        for _ in 0..101 {
            budget.earn();
        }
        assert_eq!(spend_all(&mut budget, now), 20);
        assert_eq!(spend_all(&mut budget, now + Duration::from_secs(1)), 10);
    }
}
