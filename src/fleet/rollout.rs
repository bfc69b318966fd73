//! A canary: a share of one model's conversations on a candidate, scored against the baseline.
//! It can roll itself back. Only a person can raise its weight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use crate::config::Canary;

pub struct Rollout {
    pub model: String,
    pub(super) config: Canary,
    state: Mutex<State>,
}

struct State {
    weight: f64,
    rolled_back: Option<String>,
    /// The latest `WINDOW` requests of the baseline and of the candidate.
    samples: [VecDeque<Sample>; 2],
    unjudged: usize,
}

const WINDOW: usize = 1000;
const DEFAULT_MIN_SAMPLES: usize = 100;

/// A slowdown of less than this is noise, whatever its ratio.
const NOISE_MS: f64 = 5.0;

/// One side of a rollout.
#[derive(Clone)]
pub struct Side {
    rollout: Arc<Rollout>,
    candidate: bool,
}

/// How one request went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub failed: bool,
    /// First token, token gap and total.
    pub times: [Option<Duration>; 3],
}

#[derive(Debug, Serialize)]
pub struct Scorecard {
    pub model: String,
    pub weight: f64,
    /// The breach that set the weight to zero.
    pub rolled_back: Option<String>,
    pub baseline: Score,
    pub candidate: Score,
}

#[derive(Debug, Serialize)]
pub struct Score {
    pub samples: usize,
    pub error_rate: f64,
    pub ttft_ms: Option<Spread>,
    pub tpot_ms: Option<Spread>,
    pub total_ms: Option<Spread>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    pub samples: usize,
    pub p50: f64,
    pub p95: f64,
}

impl Rollout {
    pub(super) fn new(model: &str, config: Canary) -> Self {
        let state =
            State { weight: config.weight, rolled_back: None, samples: Default::default(), unjudged: 0 };
        Self { model: model.into(), config, state: Mutex::new(state) }
    }

    /// Whether a conversation goes to the candidate. Raising the weight moves none back.
    pub(super) fn takes(&self, conversation: u64) -> bool {
        ((conversation >> 32) as f64) < self.state.lock().weight * 2f64.powi(32)
    }

    pub(super) fn side(self: &Arc<Self>, candidate: bool) -> Side {
        Side { rollout: self.clone(), candidate }
    }

    /// A person's decision. After a rollback the candidate starts with a clean score.
    pub fn set_weight(&self, weight: f64) {
        let mut state = self.state.lock();
        state.weight = weight;
        if state.rolled_back.take().is_some() {
            state.samples[1].clear();
        }
    }

    pub fn scorecard(&self) -> Scorecard {
        let state = self.state.lock();
        let [baseline, candidate] = state.samples.each_ref().map(score);
        Scorecard {
            model: self.model.clone(),
            weight: state.weight,
            rolled_back: state.rolled_back.clone(),
            baseline,
            candidate,
        }
    }

    fn min_samples(&self) -> usize {
        self.config.min_samples.map_or(DEFAULT_MIN_SAMPLES, |least| least.get() as usize).min(WINDOW)
    }

    fn breach(&self, samples: &[VecDeque<Sample>; 2]) -> Option<String> {
        let ([baseline, candidate], enough) = (samples.each_ref().map(score), self.min_samples());
        // What the baseline fails as well is the fleet's trouble, not the candidate's.
        let excess = candidate.error_rate - baseline.error_rate;
        if candidate.samples >= enough && self.config.max_error_rate.is_some_and(|most| excess > most) {
            let percent = [candidate.error_rate, baseline.error_rate].map(|rate| rate * 100.0);
            return Some(format!(
                "max_error_rate: {:.1}% against the baseline's {:.1}%",
                percent[0], percent[1]
            ));
        }
        let limits = [
            ("max_ttft_ratio", self.config.max_ttft_ratio, baseline.ttft_ms, candidate.ttft_ms),
            ("max_tpot_ratio", self.config.max_tpot_ratio, baseline.tpot_ms, candidate.tpot_ms),
            ("max_total_ratio", self.config.max_total_ratio, baseline.total_ms, candidate.total_ms),
        ];
        limits.into_iter().find_map(|(name, most, old, new)| {
            let (most, old, new) = (most?, old?, new?);
            let breached =
                old.samples.min(new.samples) >= enough && new.p95 > (old.p95 * most).max(old.p95 + NOISE_MS);
            breached.then(|| {
                format!("{name}: a p95 of {:.0} ms against the baseline's {:.0} ms", new.p95, old.p95)
            })
        })
    }
}

impl Side {
    pub(super) fn is_candidate(&self) -> bool {
        self.candidate
    }

    pub fn score(&self, sample: Sample) {
        let rollout = &self.rollout;
        let mut state = rollout.state.lock();
        let samples = &mut state.samples[usize::from(self.candidate)];
        if samples.len() == WINDOW {
            samples.pop_front();
        }
        samples.push_back(sample);
        state.unjudged += 1;
        // Judging sorts the windows, so it is done less often as they fill.
        if state.weight > 0.0 && state.unjudged > (state.samples[0].len() + state.samples[1].len()) / 32 {
            state.unjudged = 0;
            if let Some(breach) = rollout.breach(&state.samples) {
                tracing::warn!("the canary of {} is rolled back: {breach}", rollout.model);
                state.weight = 0.0;
                state.rolled_back = Some(breach);
            }
        }
    }
}

fn score(samples: &VecDeque<Sample>) -> Score {
    let [ttft_ms, tpot_ms, total_ms] = [0, 1, 2].map(|kind| {
        let mut times: Vec<_> =
            samples.iter().filter(|sample| !sample.failed).filter_map(|sample| sample.times[kind]).collect();
        times.sort_unstable();
        let at = |percent: usize| {
            Some(times.get(times.len().checked_sub(1)? * percent / 100)?.as_secs_f64() * 1e3)
        };
        Some(Spread { samples: times.len(), p50: at(50)?, p95: at(95)? })
    });
    let failed = samples.iter().filter(|sample| sample.failed).count();
    Score {
        samples: samples.len(),
        error_rate: failed as f64 / samples.len().max(1) as f64,
        ttft_ms,
        tpot_ms,
        total_ms,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rollout(limits: &str) -> Arc<Rollout> {
        Arc::new(Rollout::new(
            "m",
            toml::from_str(&format!("pool = 'b'\nweight = 0.25\nmin_samples = 20\n{limits}")).unwrap(),
        ))
    }

    fn feed(rollout: &Arc<Rollout>, candidate: bool, count: usize, ms: u64, failed: bool) {
        let sample = Sample { failed, times: [Some(Duration::from_millis(ms)); 3] };
        for _ in 0..count {
            rollout.side(candidate).score(sample);
        }
    }

    #[test]
    fn a_slow_candidate_is_rolled_back_only_on_enough_samples() {
        let rollout = rollout("max_ttft_ratio = 1.5");
        feed(&rollout, false, 40, 100, false);
        feed(&rollout, true, 19, 200, false);
        assert_eq!(rollout.scorecard().weight, 0.25);
        feed(&rollout, true, 4, 200, false);
        assert!(rollout.scorecard().rolled_back.unwrap().starts_with("max_ttft_ratio"));
        assert!(!rollout.takes(0));
        rollout.set_weight(0.5);
        assert_eq!((rollout.scorecard().rolled_back, rollout.scorecard().candidate.samples), (None, 0));
    }

    #[test]
    fn errors_count_only_beyond_the_baselines_and_nothing_promotes() {
        let rollout = rollout("max_error_rate = 0.1");
        for _ in 0..50 {
            for candidate in [false, true] {
                feed(&rollout, candidate, 1, 10, true);
                feed(&rollout, candidate, 1, if candidate { 1 } else { 10 }, false);
            }
        }
        assert_eq!(rollout.scorecard().weight, 0.25);
        feed(&rollout, true, 60, 10, true);
        assert_eq!(rollout.scorecard().weight, 0.0);
    }
}
