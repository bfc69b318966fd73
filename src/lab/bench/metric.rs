//! The figures that a run reports, and how each is shown.

pub(super) struct Metric {
    /// Its name in JSON and in `--limit`.
    pub key: &'static str,
    pub label: &'static str,
    pub unit: Unit,
    pub better: Better,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unit {
    /// From 0 to 1.
    Share,
    Millis,
    Number,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Better {
    Higher,
    Lower,
}

use Better::{Higher, Lower};
use Unit::{Millis, Number, Share};

const fn metric(key: &'static str, label: &'static str, unit: Unit, better: Better) -> Metric {
    Metric { key, label, unit, better }
}

/// In the order of a report's rows.
pub(super) const METRICS: &[Metric] = &[
    metric("turns_on_time_per_minute", "Turns on time a minute", Number, Higher),
    metric("turns_per_minute", "All turns a minute", Number, Higher),
    metric("on_time", "On time", Share, Higher),
    metric("tokens_on_time", "On time, by prompt tokens", Share, Higher),
    metric("served_on_time", "On time, of those served", Share, Higher),
    metric("on_time_per_second", "Requests on time a second", Number, Higher),
    metric("failed", "Refused or failed", Share, Lower),
    metric("ttft_p50", "First token p50", Millis, Lower),
    metric("ttft_p95", "First token p95", Millis, Lower),
    metric("ttft_p99", "First token p99", Millis, Lower),
    metric("ttft_max", "First token, longest wait", Millis, Lower),
    metric("still_waiting", "Turns still waiting at the end", Number, Lower),
    metric("tpot_p50", "Time per token p50", Millis, Lower),
    metric("tpot_p95", "Time per token p95", Millis, Lower),
    metric("tpot_p99", "Time per token p99", Millis, Lower),
    metric("gap_p50", "Gap between events p50", Millis, Lower),
    metric("gap_p95", "Gap between events p95", Millis, Lower),
    metric("gap_p99", "Gap between events p99", Millis, Lower),
    metric("total_p50", "Whole answer p50", Millis, Lower),
    metric("total_p95", "Whole answer p95", Millis, Lower),
    metric("total_p99", "Whole answer p99", Millis, Lower),
    metric("user_tokens_per_second", "Tokens/s for a user p50", Number, Higher),
    metric("output_tokens_per_second", "Output tokens/s in all", Number, Higher),
    metric("hit_rate", "Prompt tokens cached", Share, Higher),
    metric("prediction_error", "First-token prediction error p50", Share, Lower),
    metric("cost_per_success", "Cost per successful request", Number, Lower),
    metric("cost_per_on_time", "Cost per request on time", Number, Lower),
    metric("lag_p99", "Generator lag p99", Millis, Lower),
];

/// A figure of a whole search, not of one run.
pub(super) const CAPACITY: Metric = metric("capacity", "Capacity", Number, Higher);

impl Unit {
    pub fn show(self, value: f64) -> String {
        match self {
            Share => format!("{:.1}%", value * 100.0),
            Millis if value.abs() >= 1000.0 => format!("{} s", number(value / 1000.0)),
            Millis => format!("{} ms", number(value)),
            Number => number(value),
        }
    }
}

/// Three significant digits, or all of the whole part.
pub(crate) fn number(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0) };
    let text = format!("{value:.*}", decimals as usize);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(
            [0.0, 0.000_123_4, 2.0, 16.04, 100.0, 12_345.6].map(number),
            ["0", "0.000123", "2", "16", "100", "12346"]
        );
        assert_eq!([Millis.show(12.34), Millis.show(2500.0), Share.show(0.9)], ["12.3 ms", "2.5 s", "90.0%"]);
    }
}
