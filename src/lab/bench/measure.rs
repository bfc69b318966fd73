//! From an open-loop run's samples to its figures.

use std::collections::BTreeMap;

use super::figures::{Figures, millis, percentile, sorted, sum};
use super::metric::Unit;
use super::report::{Errors, Run, Slice};
use super::runner::Recording;
use super::sample::{RequestSample, Served};
use crate::lab::workload::Yardstick;

/// A timeline has at most this many slices, and at least five requests in the average one.
const SLICES: usize = 40;

/// `hourly_price` is that of the whole fleet.
pub(super) fn measure(
    recording: &Recording,
    rate: f64,
    yardstick: &Yardstick,
    hourly_price: Option<f64>,
) -> Run {
    let all = &recording.samples;
    let counted = &all[yardstick.warm_up_count(all.len())..];
    let served: Vec<&Served> = counted.iter().filter_map(RequestSample::served).collect();
    let on_time: Vec<&RequestSample> = counted.iter().filter(|sample| sample.on_time(yardstick)).collect();
    let (offered, successes, punctual) = (counted.len() as f64, served.len() as f64, on_time.len() as f64);
    // The time it takes to offer that many, so that shares and rates agree.
    let seconds = offered / rate;

    let mut figures = Figures::default();
    figures.put("on_time", punctual / offered);
    figures.put(
        "tokens_on_time",
        sum(on_time.iter().map(|s| s.prompt_tokens)) / sum(counted.iter().map(|s| s.prompt_tokens)),
    );
    figures.put("served_on_time", punctual / successes);
    figures.put("on_time_per_second", punctual / seconds);
    figures.put("failed", (offered - successes) / offered);
    let ttft = sorted(served.iter().map(|served| millis(served.ttft)));
    figures.put_percentiles("ttft", &ttft);
    figures.put_answers(&served, &recording.gaps, seconds);
    figures.put_costs(hourly_price, seconds, served.len(), on_time.len());
    let lag = percentile(&sorted(counted.iter().map(|sample| millis(sample.lag))), 99);
    figures.put("lag_p99", lag);

    let kept_schedule = lag <= millis(yardstick.ttft) / 20.0;
    let mut warnings = doubts(&served);
    if !kept_schedule {
        warnings.push(format!(
            "the generator could not keep its schedule (1 request in 100 left {} late or more), so the load was \
             not the one asked for; give it more CPU or --threads, or lower --speed",
            Unit::Millis.show(lag)
        ));
    }
    Run {
        requests: counted.len(),
        events: served.iter().map(|served| u64::from(served.events)).sum(),
        metrics: figures.into(),
        errors: errors(counted),
        kept_schedule,
        warnings,
        ttft_percentiles: every_percentile(&ttft),
        timeline: timeline(all, yardstick),
    }
}

/// One value for each percent from 0 to 100, or none for no values.
pub(super) fn every_percentile(sorted: &[f64]) -> Vec<f64> {
    (0..=100).map(|percent| percentile(sorted, percent)).filter(|value| value.is_finite()).collect()
}

/// Reasons to distrust the token figures.
pub(super) fn doubts(served: &[&Served]) -> Vec<String> {
    let mut doubts = Vec::new();
    if served.iter().any(|served| served.output_tokens.is_none()) {
        doubts.push("some answers had no usage, so each of their events was counted as one token".to_owned());
    }
    let with_usage = || served.iter().filter(|served| served.output_tokens.is_some());
    let share = sum(with_usage().map(|s| s.tokens())) / sum(with_usage().map(|s| s.asked_tokens));
    if share < 0.9 {
        doubts.push(format!(
            "answers had {} of the tokens asked for, so the load was lighter than planned; the engine may not \
             support ignore_eos",
            Unit::Share.show(share)
        ));
    }
    doubts
}

fn errors(samples: &[RequestSample]) -> BTreeMap<String, Errors> {
    let mut errors = BTreeMap::new();
    for failure in samples.iter().filter_map(|sample| sample.outcome.as_ref().err()) {
        failure.count_in(&mut errors);
    }
    errors
}

pub(super) fn timeline(samples: &[RequestSample], yardstick: &Yardstick) -> Vec<Slice> {
    let slices = (samples.len() / 5).clamp(1, SLICES);
    let width = samples.last().map_or(0.0, |last| last.arrival.as_secs_f64()) / slices as f64;
    let place = |sample: &RequestSample| ((sample.arrival.as_secs_f64() / width) as usize).min(slices - 1);
    let slice = |samples: &[RequestSample]| {
        let ttft = sorted(samples.iter().filter_map(RequestSample::served).map(|s| millis(s.ttft)));
        Slice {
            second: (place(&samples[0]) as f64 + 0.5) * width,
            requests: samples.len(),
            served: ttft.len(),
            on_time: samples.iter().filter(|sample| sample.on_time(yardstick)).count(),
            ttft_p50: Some(percentile(&ttft, 50)).filter(|value| value.is_finite()),
            ttft_p95: Some(percentile(&ttft, 95)).filter(|value| value.is_finite()),
        }
    };
    samples.chunk_by(|a, b| place(a) == place(b)).map(slice).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hdrhistogram::Histogram;

    use super::super::metric::METRICS;
    use super::super::sample::Failure;
    use super::*;

    fn sample(prompt_tokens: u32, ttft_ms: u64, decode_ms: u64) -> RequestSample {
        let served = Served {
            ttft: Duration::from_millis(ttft_ms),
            decode: Duration::from_millis(decode_ms),
            events: 2,
            asked_tokens: 11,
            output_tokens: Some(11),
            prompt_tokens: Some(prompt_tokens),
            cached_tokens: Some(prompt_tokens / 4),
            prediction_error: Some(0.1),
            ..Served::default()
        };
        RequestSample { arrival: Duration::ZERO, lag: Duration::ZERO, prompt_tokens, outcome: Ok(served) }
    }

    fn refused() -> RequestSample {
        RequestSample { outcome: Err(Failure::new("503", "full")), ..sample(500, 0, 0) }
    }

    fn run(samples: Vec<RequestSample>) -> Run {
        let mut gaps = Histogram::new(3).unwrap();
        gaps.record(1000).unwrap();
        measure(&Recording { samples, gaps }, 2.0, &Yardstick::default(), Some(3600.0))
    }

    #[test]
    fn slow_and_refused_requests_are_late_and_warm_up_is_not_counted() {
        // The first is warm-up. The second keeps its pace only because its two events hold eleven tokens.
        let run = run(vec![
            refused(),
            sample(100, 100, 900),
            sample(200, 3000, 100),
            sample(200, 200, 1100),
            refused(),
        ]);
        for (key, value) in [
            ("on_time", 0.25),
            ("tokens_on_time", 0.1),
            ("served_on_time", 1.0 / 3.0),
            ("on_time_per_second", 0.5),
            ("failed", 0.25),
            ("ttft_p50", 200.0),
            ("ttft_p99", 3000.0),
            ("tpot_p50", 90.0),
            ("hit_rate", 0.25),
            ("prediction_error", 0.1),
            ("cost_per_success", 2.0 / 3.0),
            ("cost_per_on_time", 2.0),
        ] {
            assert!((run.metrics[key] - value).abs() < 1e-9, "{key} is {}", run.metrics[key]);
        }
        assert_eq!((run.errors["503"].count, run.warnings.len()), (1, 0));
        let lacking: Vec<_> =
            METRICS.iter().map(|metric| metric.key).filter(|key| !run.metrics.contains_key(*key)).collect();
        assert_eq!(lacking, ["turns_on_time_per_minute", "turns_per_minute", "ttft_max", "still_waiting"]);
        assert_eq!(run.metrics.len() + lacking.len(), METRICS.len());
    }

    #[test]
    fn a_run_with_no_answers_has_no_latencies() {
        let run = run(vec![refused()]);
        assert_eq!((run.metrics["on_time"], run.metrics["failed"]), (0.0, 1.0));
        assert!(!run.metrics.contains_key("ttft_p50") && !run.metrics.contains_key("cost_per_success"));
    }

    #[test]
    fn a_missed_schedule_is_reported() {
        let run = run(vec![RequestSample { lag: Duration::from_millis(101), ..sample(1, 1, 1) }]);
        assert!(!run.kept_schedule && run.warnings[0].contains("could not keep its schedule"));
    }
}
