//! From a need that wavers to a number of replicas that rises early and falls late.

use std::collections::VecDeque;

use crate::schedule::tuning::*;

#[derive(Debug, Default)]
pub(super) struct Forecast {
    /// The latest [`TREND_SAMPLES`] needs, in replicas.
    needs: VecDeque<f64>,
    /// What each of the latest [`STARTUP_SAMPLES`] of them foretold.
    foretold: VecDeque<f64>,
    replicas: u32,
}

impl Forecast {
    pub fn replicas(&self) -> u32 {
        self.replicas
    }

    /// Whether it has yet to see as much as a fall must rest on.
    pub fn is_young(&self) -> bool {
        self.foretold.len() < STARTUP_SAMPLES
    }

    /// Takes the next sample's need. The answer is then at least `floor`.
    pub fn add(&mut self, need: f64, floor: u32) {
        push(&mut self.needs, need, TREND_SAMPLES);
        let growth = (self.slope() * STARTUP_SAMPLES as f64).clamp(0.0, MOST_GROWTH * need);
        let ahead = need + growth;
        push(&mut self.foretold, ahead, STARTUP_SAMPLES);
        // A replica that is stopped takes a start-up to get back, so it must have been spare for as long.
        let highest = self.foretold.iter().copied().fold(0.0, f64::max);
        let kept = self.replicas.min((highest * FALL_MARGIN).ceil() as u32);
        self.replicas = kept.max(ahead.ceil() as u32).max(floor);
    }

    /// The least-squares change of the need for each sample. A gateway's first samples only fill the
    /// mean that a need is taken from, so they show no trend.
    fn slope(&self) -> f64 {
        if self.needs.len() < STARTUP_SAMPLES {
            return 0.0;
        }
        let skipped = if self.needs.len() < TREND_SAMPLES { LOAD_SAMPLES } else { 0 };
        let count = (self.needs.len() - skipped) as f64;
        let middle = (count - 1.0) / 2.0;
        let needs = self.needs.iter().skip(skipped).enumerate();
        let moment: f64 = needs.map(|(at, need)| (at as f64 - middle) * need).sum();
        12.0 * moment / (count * (count * count - 1.0))
    }
}

fn push(values: &mut VecDeque<f64>, value: f64, most: usize) {
    if values.len() == most {
        values.pop_front();
    }
    values.push_back(value);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(needs: impl Iterator<Item = f64>) -> Vec<u32> {
        let mut forecast = Forecast::default();
        let answer = |need| {
            forecast.add(need, 0);
            forecast.replicas()
        };
        needs.map(answer).collect()
    }

    #[test]
    fn a_steady_climb_is_met_one_startup_ahead() {
        let need = |at: usize| 4.2 + at as f64 / STARTUP_SAMPLES as f64;
        let answers = follow((0..=4 * STARTUP_SAMPLES).map(need));
        assert_eq!(answers.last(), Some(&10), "8.2 are needed now, and 9.2 after a start-up");
    }

    #[test]
    fn a_need_that_wavers_about_a_whole_number_does_not_flap() {
        let mut answers = follow((0..20 * STARTUP_SAMPLES).map(|at| 4.0 + 0.3 * (at as f64 / 15.0).sin()));
        answers.dedup();
        assert_eq!(answers, [4, 5]);
    }

    #[test]
    fn a_fall_waits_for_a_whole_startup() {
        let answers =
            follow((0..4 * STARTUP_SAMPLES).map(|at| if at < 2 * STARTUP_SAMPLES { 7.5 } else { 1.5 }));
        assert_eq!(answers[3 * STARTUP_SAMPLES - 2..=3 * STARTUP_SAMPLES], [8, 2, 2]);
    }
}
