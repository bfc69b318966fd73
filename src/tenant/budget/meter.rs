//! What a tenant has spent of its budget in the present period. It does no I/O, and is told the time.

use std::collections::BTreeMap;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::config::{Budget, Period};
use crate::store::Shares;

const DAY: i64 = 86_400;

pub struct Meter {
    pub budget: Budget,
    pub window: Window,
    /// Spent through this gateway, and through the earlier processes that had its ledger.
    pub own: f64,
    /// Spent through each other gateway. It is kept whole, to be put back if the store loses it.
    others: BTreeMap<String, f64>,
    /// Set aside for this gateway's requests in flight.
    reserved: f64,
    holds: u32,
    /// The ledger has been read since this budget was configured.
    pub is_loaded: bool,
}

/// One period, in seconds since 1970. It ends just before `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub start: i64,
    pub end: i64,
}

/// A budget at one moment.
#[derive(Clone, Copy, Debug)]
pub struct BudgetStatus {
    pub budget: Budget,
    pub window: Window,
    pub spent: f64,
    pub reserved: f64,
}

impl Window {
    pub fn around(now: i64, period: Period) -> Self {
        let today = now.div_euclid(DAY);
        let (days_gone, days) = match period {
            Period::Day => (0, 1),
            // 1970 began on a Thursday.
            Period::Week => ((today + 3).rem_euclid(7), 7),
            Period::Month => {
                let date = TimeZone::UTC.to_datetime(timestamp(now)).date();
                (i64::from(date.day()) - 1, i64::from(date.days_in_month()))
            }
        };
        let start = (today - days_gone) * DAY;
        Self { start, end: start + days * DAY }
    }
}

impl BudgetStatus {
    pub fn remaining(&self) -> f64 {
        rounded(self.budget.limit - self.spent).max(0.0)
    }

    pub fn since(&self) -> Timestamp {
        timestamp(self.window.start)
    }

    pub fn resets(&self) -> Timestamp {
        timestamp(self.window.end)
    }
}

impl Meter {
    /// Takes over `old`'s count if that is of the same thing, so that only the limit changes.
    pub fn new(budget: Budget, old: Option<Self>, now: i64) -> Self {
        if let Some(old) = old.filter(|old| old.counts(budget)) {
            return Self { budget, ..old };
        }
        Self {
            budget,
            window: Window::around(now, budget.per),
            own: 0.0,
            others: BTreeMap::new(),
            reserved: 0.0,
            holds: 0,
            is_loaded: false,
        }
    }

    /// Whether it has `budget`'s unit and period.
    pub fn counts(&self, budget: Budget) -> bool {
        (self.budget.unit, self.budget.per) == (budget.unit, budget.per)
    }

    /// Begins a new period if it is time. A clock that is set back does not bring an old one back.
    pub fn advance(&mut self, now: i64) {
        if now >= self.window.end {
            self.window = Window::around(now, self.budget.per);
            self.own = 0.0;
            self.others.clear();
        }
    }

    pub fn status(&self) -> BudgetStatus {
        let spent = rounded(self.own + self.others.values().sum::<f64>());
        BudgetStatus { budget: self.budget, window: self.window, spent, reserved: rounded(self.reserved) }
    }

    pub fn hold(&mut self, amount: f64) {
        self.holds += 1;
        self.reserved += amount;
    }

    pub fn hold_more(&mut self, amount: f64) {
        self.reserved += amount;
    }

    pub fn release(&mut self, amount: f64) {
        self.holds = self.holds.saturating_sub(1);
        // Sums of floats do not come back to zero by themselves.
        self.reserved = if self.holds == 0 { 0.0 } else { (self.reserved - amount).max(0.0) };
    }

    /// Takes in the store's shares, of which this gateway's is called `me`. Returns those that the store has lost.
    pub fn merge(&mut self, me: &str, stored: Shares) -> Shares {
        let mut stored: BTreeMap<_, _> =
            stored.into_iter().filter(|(_, amount)| amount.is_finite()).collect();
        self.own = self.own.max(stored.remove(me).unwrap_or(0.0));
        let mut lost = Shares::new();
        for (gateway, known) in &self.others {
            if stored.get(gateway).is_none_or(|amount| amount < known) {
                lost.push((gateway.clone(), *known));
            }
        }
        stored.extend(lost.iter().cloned());
        self.others = stored;
        lost
    }
}

/// Drops the noise that sums of floats gather, so that ten charges of 0.1 spend a budget of 1.
fn rounded(amount: f64) -> f64 {
    (amount * 1e9).round() / 1e9
}

fn timestamp(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::BudgetUnit;

    fn at(time: &str) -> i64 {
        time.parse::<Timestamp>().unwrap().as_second()
    }

    fn meter(now: i64) -> Meter {
        Meter::new(Budget { limit: 1.0, unit: BudgetUnit::Cost, per: Period::Day }, None, now)
    }

    #[test]
    fn periods_follow_the_calendar_in_utc() {
        for (now, period, start, end) in [
            ("2026-12-31T23:59:59Z", Period::Day, "2026-12-31", "2027-01-01"),
            ("2027-01-03T23:59:59Z", Period::Week, "2026-12-28", "2027-01-04"),
            ("2027-01-04T00:00:00Z", Period::Week, "2027-01-04", "2027-01-11"),
            ("2028-02-29T12:00:00Z", Period::Month, "2028-02-01", "2028-03-01"),
            ("2027-01-01T00:30:00+01:00", Period::Month, "2026-12-01", "2027-01-01"),
        ] {
            let [start, end] = [start, end].map(|date| at(&format!("{date}T00:00:00Z")));
            assert_eq!(Window::around(at(now), period), Window { start, end }, "{now}");
        }
    }

    #[test]
    fn a_new_period_starts_at_zero_and_keeps_what_is_in_flight() {
        let mut meter = meter(10);
        for _ in 0..10 {
            meter.own += 0.1;
        }
        meter.hold(0.25);
        meter.advance(DAY - 1);
        assert_eq!(meter.status().remaining(), 0.0);
        meter.advance(DAY);
        meter.advance(DAY - 1);
        let status = meter.status();
        assert_eq!((status.remaining(), status.reserved, status.window.start), (1.0, 0.25, DAY));
    }

    #[test]
    fn shares_are_counted_once_and_never_fall() {
        let (mut meter, shares) = (meter(0), vec![("me".to_owned(), 0.25), ("other".to_owned(), 0.5)]);
        assert_eq!(meter.merge("me", shares.clone()), []);
        assert_eq!(meter.merge("me", shares.clone()), []);
        assert_eq!(meter.merge("me", Shares::new()), shares[1..]);
        assert_eq!(meter.status().spent, 0.75);
    }
}
