//! The two kinds of rate limit. Tokens need refunds and debt; requests need neither.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use governor::clock::DefaultClock;
use governor::middleware::StateInformationMiddleware;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};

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
        self.set(self.level(now) - amount, now);
    }

    pub fn set(&mut self, level: f64, now: Instant) {
        (self.level, self.at) = (level.min(self.burst), now.max(self.at));
    }

    /// How long until it holds `amount`.
    pub fn wait_for(&self, amount: f64, now: Instant) -> Duration {
        Duration::from_secs_f64(((amount - self.level(now)) * 60.0 / self.per_minute).clamp(0.0, 1e8))
    }

    pub fn costing(&self, cost: f64) -> Rate {
        Rate { per_minute: self.per_minute, burst: self.burst, cost }
    }
}

/// Requests per minute.
pub struct RequestRate {
    limiter: RateLimiter<NotKeyed, InMemoryState, DefaultClock, StateInformationMiddleware>,
    /// Follows the limiter, which cannot be read without spending, for headers and for reloads.
    pub view: Bucket,
}

impl RequestRate {
    pub fn new(per_minute: NonZeroU32, burst: NonZeroU32, before: Option<&Self>, now: Instant) -> Self {
        let mut view =
            Bucket::new(per_minute.get().into(), burst.get().into(), before.map(|rate| &rate.view), now);
        view.set(view.level(now).max(0.0), now);
        let limiter = RateLimiter::direct(Quota::per_minute(per_minute).allow_burst(burst)).with_middleware();
        if let Some(spent) = NonZeroU32::new((view.burst - view.level(now)).round() as u32) {
            let _ = limiter.check_n(spent);
        }
        Self { limiter, view }
    }

    /// Spends one request, if there is one.
    pub fn spend(&mut self, now: Instant) -> bool {
        let left = match self.limiter.check() {
            Ok(state) => {
                let whole = f64::from(state.remaining_burst_capacity());
                (self.view.level(now) - 1.0).clamp(whole, whole + 0.999)
            }
            Err(until) => {
                let wait = until.wait_time_from(governor::clock::Clock::now(self.limiter.clock()));
                self.view.set(1.0 - wait.as_secs_f64() * self.view.per_minute / 60.0, now);
                return false;
            }
        };
        self.view.set(left, now);
        true
    }
}
