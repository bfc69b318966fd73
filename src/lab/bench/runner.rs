//! One open-loop run: every request is sent at its time, whatever has become of the ones before.

use std::sync::Arc;
use std::time::Duration;

use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::sample::{Failure, RequestSample};
use super::sender::Sender;
use crate::lab::workload::Request;

/// Requests open at once, each with a socket and its buffers. One more is not sent, and counts as failed.
pub(super) const MAX_OPEN: usize = 25_000;
const HOUR_IN_MICROS: u64 = 3_600_000_000;

pub(super) struct Recording {
    /// In order of arrival, warm-up included.
    pub samples: Vec<RequestSample>,
    /// Microseconds between events, over the requests after the warm-up.
    pub gaps: Histogram<u64>,
}

pub(super) async fn run(
    sender: &Arc<Sender>,
    requests: Vec<Request>,
    title: &str,
) -> anyhow::Result<Recording> {
    // New text for every run, so that none finds its prompts already cached.
    let salt = fastrand::u64(..);
    let warm_up = sender.yardstick.warm_up_count(requests.len());
    let gaps = Arc::new(Mutex::new(gap_histogram()?));
    let mut progress = Progress::new(requests.len(), title, sender)?;
    let mut open = JoinSet::new();
    let start = Instant::now();
    for (index, request) in requests.into_iter().enumerate() {
        let due = start + sender.real(request.arrival);
        while Instant::now() < due {
            tokio::select! {
                () = sleep_until(due) => {}
                Some(sample) = open.join_next() => progress.add(sample?, open.len()),
            }
        }
        while let Some(sample) = open.try_join_next() {
            progress.add(sample?, open.len());
        }
        let (sender, gaps, full) = (sender.clone(), gaps.clone(), open.len() >= MAX_OPEN);
        open.spawn(async move {
            let lag = due.elapsed().mul_f64(sender.speed);
            let on_gap = |gap: Duration| {
                if index >= warm_up {
                    gaps.lock().saturating_record(gap.as_micros() as u64);
                }
            };
            let outcome = if full {
                Err(Failure::new("not_sent", format!("{MAX_OPEN} requests were open already")))
            } else {
                sender.send(&request, salt, on_gap).await
            };
            RequestSample { arrival: request.arrival, lag, prompt_tokens: request.prompt_tokens(), outcome }
        });
        // Lets the request start before the next is made, even when the generator is behind.
        tokio::task::yield_now().await;
    }
    while let Some(sample) = open.join_next().await {
        progress.add(sample?, open.len());
    }
    let gaps = gaps.lock().clone();
    Ok(Recording { samples: progress.finish(), gaps })
}

pub(super) fn gap_histogram() -> anyhow::Result<Histogram<u64>> {
    Ok(Histogram::new_with_max(HOUR_IN_MICROS, 3)?)
}

/// A bar that shows only when standard error is a terminal. `count` is its template for how far it is.
pub(crate) fn progress_bar(total: u64, count: &str, title: &str) -> anyhow::Result<ProgressBar> {
    let style =
        ProgressStyle::with_template(&format!("{{prefix}} {{bar:20}} {count} {{elapsed}} {{wide_msg}}"))?;
    let bar = ProgressBar::new(total).with_style(style).with_prefix(title.to_owned());
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(250));
    }
    Ok(bar)
}

/// Gathers samples, and shows how far the run is.
struct Progress<'a> {
    bar: ProgressBar,
    sender: &'a Sender,
    samples: Vec<RequestSample>,
    on_time: usize,
    failed: usize,
}

impl<'a> Progress<'a> {
    fn new(total: usize, title: &str, sender: &'a Sender) -> anyhow::Result<Self> {
        let bar = progress_bar(total as u64, "{pos}/{len}", title)?;
        Ok(Self { bar, sender, samples: Vec::with_capacity(total), on_time: 0, failed: 0 })
    }

    fn add(&mut self, sample: RequestSample, open: usize) {
        self.on_time += usize::from(sample.on_time(&self.sender.yardstick));
        self.failed += usize::from(sample.outcome.is_err());
        self.samples.push(sample);
        self.bar.inc(1);
        self.bar.set_message(format!("{} on time, {} failed, {open} open", self.on_time, self.failed));
    }

    fn finish(mut self) -> Vec<RequestSample> {
        self.bar.finish_and_clear();
        self.samples.sort_by_key(|sample| sample.arrival);
        self.samples
    }
}
