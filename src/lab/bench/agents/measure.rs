//! From a closed-loop run's turns to its figures.

use std::time::Duration;

use super::runner::Recording;
use crate::lab::bench::figures::{Figures, millis, percentile, sorted, sum};
use crate::lab::bench::measure::{doubts, every_percentile, timeline};
use crate::lab::bench::metric::Unit;
use crate::lab::bench::report::Run;
use crate::lab::bench::sample::{RequestSample, Served};
use crate::lab::workload::Yardstick;
use crate::lab::workload::sessions::Rules;

/// A turn counts if its answer ended after the warm-up. One that never ended counts among the waits, and as
/// late once its deadline has passed, so that starving a user improves no figure.
pub(super) fn measure(
    recording: &Recording,
    rules: &Rules,
    yardstick: &Yardstick,
    hourly_price: Option<f64>,
) -> Run {
    let Recording { answered, unfinished, errors, gaps } = recording;
    let counts = |sample: &&RequestSample| {
        sample.served().is_some_and(|served| sample.arrival + served.total >= rules.warm_up)
    };
    let counted: Vec<&RequestSample> = answered.iter().filter(counts).collect();
    let served: Vec<&Served> = counted.iter().filter_map(|sample| sample.served()).collect();
    let on_time: Vec<u32> = counted
        .iter()
        .filter(|sample| sample.on_time(yardstick))
        .map(|sample| sample.prompt_tokens)
        .collect();
    let overdue = unfinished.iter().filter(|turn| turn.wait > yardstick.first_token(turn.prompt_tokens));
    let judged: Vec<u32> = counted
        .iter()
        .map(|sample| sample.prompt_tokens)
        .chain(overdue.map(|turn| turn.prompt_tokens))
        .collect();
    let waits: Vec<Duration> =
        served.iter().map(|served| served.ttft).chain(unfinished.iter().map(|turn| turn.wait)).collect();
    let waits = sorted(waits.into_iter().map(millis));
    let failed_tries = errors.values().map(|errors| errors.count).sum::<usize>() as f64;
    let seconds = rules.counted().as_secs_f64();

    let mut figures = Figures::default();
    figures.put("turns_on_time_per_minute", on_time.len() as f64 * 60.0 / seconds);
    figures.put("turns_per_minute", served.len() as f64 * 60.0 / seconds);
    figures.put("on_time", on_time.len() as f64 / judged.len() as f64);
    figures.put("tokens_on_time", sum(on_time.iter().copied()) / sum(judged.iter().copied()));
    figures.put("failed", failed_tries / (failed_tries + served.len() as f64));
    figures.put_percentiles("ttft", &waits);
    figures.put("ttft_max", percentile(&waits, 100));
    figures.put("still_waiting", unfinished.iter().filter(|turn| !turn.has_token).count() as f64);
    figures.put_answers(&served, gaps, seconds);
    figures.put_costs(hourly_price, seconds, served.len(), on_time.len());
    let lag = percentile(&sorted(counted.iter().map(|sample| millis(sample.lag))), 99);
    figures.put("lag_p99", lag);

    let mut warnings = doubts(&served);
    // A late turn only lengthens a pause, but a generator that is late to send is also late to read.
    let fell_behind = lag > millis(yardstick.ttft) / 4.0;
    if fell_behind {
        warnings.push(format!(
            "the generator could not keep up (1 turn in 100 left {} late or more), so its timings are too \
             long; give it more CPU or --threads, or lower --speed",
            Unit::Millis.show(lag)
        ));
    }
    if errors.contains_key("400") || errors.contains_key("413") {
        warnings.push(
            "the endpoint rejected some turns, and their users got no further; if the prompts are too long for \
             the model, use --max-prompt-tokens or --length-scale"
                .to_owned(),
        );
    }
    Run {
        requests: served.len(),
        events: served.iter().map(|served| u64::from(served.events)).sum(),
        metrics: figures.into(),
        errors: errors.clone(),
        kept_schedule: !fell_behind,
        warnings,
        ttft_percentiles: every_percentile(&waits),
        timeline: timeline(answered, yardstick),
    }
}
