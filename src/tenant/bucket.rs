//! Tokens per minute, which need refunds and debt, and a reading of either kind of rate limit.

use std::time::{Duration, Instant};

use crate::store::Rate;

/// A token bucket whose level may fall below zero.
#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    pub per_minute: f64,
    pub burst: f64,
    level: f64,
    at: Instant,
}

impl Bucket {
    /// A bucket that lacks what `before` lacked.
    pub fn new(per_minute: f64, burst: f64, before: Option<&Self>, now: Instant) -> Self {
        let spent = before.map_or(0.0, |before| before.burst - before.level(now));
        Self { per_minute, burst, level: burst - spent, at: now }
    }

    pub fn level(&self, now: Instant) -> f64 {
        let refill = now.saturating_duration_since(self.at).as_secs_f64() * self.per_minute / 60.0;
        (self.level + refill).min(self.burst)
    }

    /// Takes `amount`, or gives it back if it is negative.
    pub fn take(&mut self, amount: f64, now: Instant) {
        self.level = (self.level(now) - amount).min(self.burst);
        self.at = now.max(self.at);
    }

    pub fn balance(&self, now: Instant) -> Balance {
        Balance { per_minute: self.per_minute, burst: self.burst, left: self.level(now) }
    }

    pub fn costing(&self, cost: f64) -> Rate {
        self.balance(self.at).costing(cost)
    }
}

/// A rate limit, and what was left of it at one moment. It is for headers and messages, and decides nothing.
#[derive(Clone, Copy, Debug)]
pub struct Balance {
    pub per_minute: f64,
    pub burst: f64,
    pub left: f64,
}

impl Balance {
    /// How long until it holds `amount`.
    pub fn wait_for(&self, amount: f64) -> Duration {
        Duration::from_secs_f64(((amount - self.left) * 60.0 / self.per_minute).clamp(0.0, 1e8))
    }

    pub fn costing(&self, cost: f64) -> Rate {
        Rate { per_minute: self.per_minute, burst: self.burst, cost }
    }
}
