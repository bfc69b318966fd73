//! The two questions that a plan asks of replay: how many replicas a load needs, and what load they carry.

use indicatif::ProgressBar;

use super::demand::Demand;
use super::search::least;
use crate::lab::replay::{Trial, TrialScore};

/// Capacity is found to this ratio, in up to this many steps from the planned load: 50 times either way.
const RESOLUTION: f64 = 1.03;
const MOST_STEPS: i32 = 132;

pub(super) struct Planner {
    pub demand: Demand,
    /// The multiple of the present load to plan for.
    pub growth: f64,
    /// The share on time that a fleet must keep.
    pub objective: f64,
    pub max_replicas: u32,
    pub progress: ProgressBar,
}

impl Planner {
    pub fn play(&self, trial: Trial, factor: f64) -> TrialScore {
        let load = self.demand.load_at(factor);
        self.progress.set_message(format!("{load:.1} {} on {} replicas", self.demand.unit(), trial.replicas));
        trial.play(&self.demand.traffic(factor, trial.seed))
    }

    fn meets(&self, trial: Trial, factor: f64) -> bool {
        self.play(trial, factor).on_time >= self.objective
    }

    /// The fewest replicas that keep the objective, looking first near `trial.replicas`.
    pub fn needed(&self, trial: Trial) -> Option<u32> {
        let meets = |replicas: i32| self.meets(Trial { replicas: replicas as u32, ..trial }, self.growth);
        least(1..=self.max_replicas as i32, trial.replicas as i32, 1, meets).map(|replicas| replicas as u32)
    }

    /// The smallest fleet with replicas that only prefill, if one of up to twice `mixed.replicas` will do.
    pub fn needed_when_split(&self, mixed: Trial) -> Option<Trial> {
        let most = (2 * mixed.replicas + 1).min(self.max_replicas);
        let mut best = None;
        least(2..=most as i32, mixed.replicas as i32, 1, |replicas| {
            let replicas = replicas as u32;
            let mut counts = [0.25, 0.5, 0.65, 0.8]
                .map(|share| ((f64::from(replicas) * share).round() as u32).clamp(1, replicas - 1))
                .to_vec();
            counts.dedup();
            let splits = counts.into_iter().map(|prefill| Trial { replicas, prefill, ..mixed });
            let scored = splits.map(|split| (self.play(split, self.growth).on_time, split));
            let good = scored.filter(|(on_time, _)| *on_time >= self.objective);
            let Some((_, split)) = good.max_by(|a, b| a.0.total_cmp(&b.0)) else { return false };
            // The search only ever passes at ever smaller fleets.
            best = Some(split);
            true
        });
        best
    }

    /// The highest multiple of the present load that keeps the objective, looking first near `guess`.
    /// Nothing if it lies outside the search.
    pub fn capacity(&self, trial: Trial, guess: f64) -> Option<f64> {
        let factor = |step: i32| self.growth * RESOLUTION.powi(step);
        let step = |factor: f64| (factor / self.growth).log(RESOLUTION) as i32;
        let last = step(self.demand.most_growth()).min(MOST_STEPS);
        // With few users, neighbouring steps are the same run.
        let mut known: Vec<(f64, bool)> = Vec::new();
        let misses = |step: i32| {
            let load = self.demand.load_at(factor(step));
            let before = known.iter().find(|(tried, _)| *tried == load).map(|(_, missed)| *missed);
            let missed = before.unwrap_or_else(|| !self.meets(trial, factor(step)));
            known.push((load, missed));
            missed
        };
        let missed = least(-MOST_STEPS..=last, step(guess), 8, misses)?;
        (missed > -MOST_STEPS).then(|| factor(missed - 1))
    }
}
