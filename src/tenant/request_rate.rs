//! Requests per minute. `governor` decides; its clock and its state are ours, so that time is an
//! argument and what is left can be read without spending any.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use governor::clock::Clock;
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::{NotKeyed, StateStore};
use governor::{Quota, RateLimiter};

use super::bucket::Balance;

pub struct RequestRate {
    limiter: RateLimiter<NotKeyed, WholeAt, GivenClock, NoOpMiddleware<Instant>>,
    /// The limiter's own state, which it has no method to show.
    whole_at: WholeAt,
    start: Instant,
    per_minute: NonZeroU32,
    quota: Quota,
}

/// A burst is cut to what refills in this time, because the limiter counts nanoseconds in 64 bits.
const LONGEST_REFILL: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

impl RequestRate {
    /// A limit that lacks what `before` lacked, up to its whole burst.
    pub fn new(per_minute: NonZeroU32, burst: NonZeroU32, before: Option<&Self>, now: Instant) -> Self {
        let quota = Quota::per_minute(per_minute);
        let interval = quota.replenish_interval();
        let most = NonZeroU32::new(LONGEST_REFILL.div_duration_f64(interval) as u32).unwrap_or(burst);
        let quota = quota.allow_burst(burst.min(most));
        let spent = before.map_or(0.0, |before| before.spent(now)).min(quota.burst_size().get().into());
        let whole_at = WholeAt(Arc::new(AtomicU64::new((spent * interval.as_nanos() as f64) as u64)));
        let limiter = RateLimiter::new(quota, whole_at.clone(), GivenClock(Cell::new(now)));
        Self { limiter, whole_at, start: now, per_minute, quota }
    }

    /// Spends one request, if there is one.
    pub fn spend(&mut self, now: Instant) -> bool {
        self.limiter.clock().0.set(now);
        self.limiter.check().is_ok()
    }

    pub fn balance(&self, now: Instant) -> Balance {
        let burst = f64::from(self.quota.burst_size().get());
        Balance { per_minute: self.per_minute.get().into(), burst, left: burst - self.spent(now) }
    }

    /// The requests that have not been given back yet, with the fraction of the next.
    fn spent(&self, now: Instant) -> f64 {
        let whole_at = Duration::from_nanos(self.whole_at.0.load(Relaxed));
        let until_whole = whole_at.saturating_sub(now.saturating_duration_since(self.start));
        until_whole.div_duration_f64(self.quota.replenish_interval())
    }
}

/// When the whole burst is there again, in nanoseconds from the limiter's start: GCRA's theoretical
/// arrival time. It is written only through `&mut RequestRate`, so a load and a store cannot race.
#[derive(Clone)]
struct WholeAt(Arc<AtomicU64>);

impl StateStore for WholeAt {
    type Key = NotKeyed;

    fn measure_and_replace<T, F, E>(&self, _: &NotKeyed, decide: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        let (outcome, next) = decide(Some(self.0.load(Relaxed).into()))?;
        self.0.store(next.into(), Relaxed);
        Ok(outcome)
    }
}

/// Shows the time that it was last given.
struct GivenClock(Cell<Instant>);

impl Clock for GivenClock {
    type Instant = Instant;

    fn now(&self) -> Instant {
        self.0.get()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::tests::seeded;

    fn rate(per_minute: u32, burst: u32, before: Option<&RequestRate>, now: Instant) -> RequestRate {
        RequestRate::new(per_minute.try_into().unwrap(), burst.try_into().unwrap(), before, now)
    }

    #[test]
    fn it_gives_its_burst_at_once_and_then_refills_at_its_rate() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut limit = rate(6, 3, None, start);
        assert_eq!([0; 4].map(|_| limit.spend(start)), [true, true, true, false]);
        assert_eq!([0, 5, 20, 999].map(|seconds| limit.balance(at(seconds)).left), [0.0, 0.5, 2.0, 3.0]);
        assert_eq!(limit.balance(at(5)).wait_for(1.0), Duration::from_secs(5));
        assert_eq!([9, 10, 10].map(|seconds| limit.spend(at(seconds))), [false, true, false]);
        assert_eq!([0; 4].map(|_| limit.spend(at(999))), [true, true, true, false]);
    }

    #[test]
    fn a_reload_carries_over_what_was_spent_to_the_fraction_and_leaves_no_debt() {
        let start = Instant::now();
        let mut before = rate(6, 3, None, start);
        while before.spend(start) {}
        let now = start + Duration::from_secs(5);
        for (per_minute, burst, left) in [(6, 3, 0.5), (60, 10, 7.5), (1, 2, 0.0)] {
            assert_eq!(rate(per_minute, burst, Some(&before), now).balance(now).left, left);
        }
    }

    #[test]
    fn the_largest_rates_and_bursts_do_not_overflow() {
        let now = Instant::now();
        for per_minute in [1, u32::MAX] {
            assert!(rate(per_minute, u32::MAX, None, now).spend(now));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_request_is_admitted_exactly_when_the_balance_shows_one(
            per_minute in 1..2000u32,
            burst in 1..5u32,
            pauses in prop::collection::vec(0..200u64, 50),
        ) {
            let mut now = Instant::now();
            let mut limit = rate(per_minute, burst, None, now);
            for pause in pauses {
                now += Duration::from_millis(pause);
                prop_assert_eq!(limit.balance(now).left >= 1.0, limit.spend(now));
            }
        }
    }
}
