//! The figures that open-loop and closed-loop runs work out in the same way.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;

use super::sample::Served;

const PERCENTILES: [u8; 3] = [50, 95, 99];

/// A run's figures by key. One with nothing to stand on is left out, never given as zero.
#[derive(Default)]
pub(super) struct Figures(BTreeMap<String, f64>);

impl Figures {
    pub fn put(&mut self, key: &str, value: f64) {
        if value.is_finite() {
            self.0.insert(key.to_owned(), value);
        }
    }

    pub fn put_percentiles(&mut self, name: &str, sorted: &[f64]) {
        for percent in PERCENTILES {
            self.put(&format!("{name}_p{percent}"), percentile(sorted, percent));
        }
    }

    /// The pace and the cache hits of the whole answers that came in `seconds`.
    pub fn put_answers(&mut self, served: &[&Served], gaps: &Histogram<u64>, seconds: f64) {
        let tpot = sorted(served.iter().filter_map(|served| served.tpot()).map(millis));
        self.put_percentiles("tpot", &tpot);
        self.put_percentiles("total", &sorted(served.iter().map(|served| millis(served.total))));
        if !gaps.is_empty() {
            for percent in PERCENTILES {
                self.put(&format!("gap_p{percent}"), gaps.value_at_percentile(percent.into()) as f64 / 1e3);
            }
        }
        self.put("user_tokens_per_second", 1e3 / percentile(&tpot, 50));
        self.put("output_tokens_per_second", sum(served.iter().map(|served| served.tokens())) / seconds);
        // Some engines leave the count out when it is zero.
        if served.iter().any(|served| served.cached_tokens.is_some()) {
            let cached = sum(served.iter().filter_map(|served| served.cached_tokens));
            self.put("hit_rate", cached / sum(served.iter().filter_map(|served| served.prompt_tokens)));
        }
        let misses = served.iter().filter_map(|served| served.prediction_error);
        self.put("prediction_error", percentile(&sorted(misses), 50));
    }

    /// `hourly_price` is that of the whole fleet.
    pub fn put_costs(&mut self, hourly_price: Option<f64>, seconds: f64, served: usize, on_time: usize) {
        if let Some(price) = hourly_price {
            self.put("cost_per_success", price * seconds / 3600.0 / served as f64);
            self.put("cost_per_on_time", price * seconds / 3600.0 / on_time as f64);
        }
    }
}

impl From<Figures> for BTreeMap<String, f64> {
    fn from(figures: Figures) -> Self {
        figures.0
    }
}

pub(super) fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

/// By nearest rank. NaN for no values.
pub(super) fn percentile(sorted: &[f64], percent: u8) -> f64 {
    let rank = (sorted.len() * usize::from(percent)).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub(super) fn sum(counts: impl Iterator<Item = u32>) -> f64 {
    counts.map(u64::from).sum::<u64>() as f64
}

pub(super) fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
