//! The search for the highest rate that meets the objective.

use super::report::{Capacity, Point};

/// The search ends when its two rates are this near.
const RESOLUTION: f64 = 1.05;
/// It also ends this far from where it began, since an endpoint may meet every rate or none.
const FARTHEST_UP: f64 = 1024.0;
const FARTHEST_DOWN: f64 = 8.0;

impl Capacity {
    /// The lowest rate that missed, and the highest below it. `points` are by rising rate.
    pub fn of(points: &[Point], objective: f64) -> Self {
        let meeting = points.iter().take_while(|point| point.median("on_time") >= Some(objective));
        let count = meeting.count();
        Self {
            met: points[..count].last().map(|point| point.level.value()),
            missed: points.get(count).map(|point| point.level.value()),
        }
    }

    /// Doubles or halves until there is a rate on each side, then bisects.
    pub fn next_rate(self, start: f64) -> Option<f64> {
        match (self.met, self.missed) {
            (None, None) => Some(start),
            (Some(met), None) => (met < start * FARTHEST_UP).then_some(met * 2.0),
            (None, Some(missed)) => (missed > start / FARTHEST_DOWN).then_some(missed / 2.0),
            (Some(met), Some(missed)) => (missed > met * RESOLUTION).then(|| (met * missed).sqrt()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::report::BenchReport;
    use super::*;

    fn search(start: f64, truth: f64) -> Capacity {
        let mut report = BenchReport::default();
        while let Some(rate) = Capacity::of(&report.points, 0.9).next_rate(start) {
            report.add(Point::of(rate, "on_time", &[if rate <= truth { 0.9 } else { 0.89 }]));
            assert!(report.points.len() <= 12);
        }
        Capacity::of(&report.points, 0.9)
    }

    #[test]
    fn the_search_closes_in_from_either_side() {
        for start in [2.0, 17.0, 50.0] {
            let found = search(start, 17.0);
            let (met, missed) = (found.met.unwrap(), found.missed.unwrap());
            assert!(met <= 17.0 && 17.0 < missed && missed <= met * RESOLUTION, "{found:?}");
        }
    }

    #[test]
    fn the_search_ends_when_every_rate_is_met_or_none_is() {
        assert_eq!(search(2.0, f64::MAX), Capacity { met: Some(2048.0), missed: None });
        assert_eq!(search(2.0, 0.0), Capacity { met: None, missed: Some(0.25) });
    }
}
