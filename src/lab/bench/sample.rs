//! What became of one request. Times are in the workload's own time, whatever `--speed` is.

use std::collections::BTreeMap;
use std::time::Duration;

use super::report::Errors;
use crate::lab::workload::Yardstick;

pub(super) struct RequestSample {
    pub arrival: Duration,
    /// How far behind its schedule the generator sent it.
    pub lag: Duration,
    /// The workload's count. Unlike the server's, it is known for failed requests too.
    pub prompt_tokens: u32,
    pub outcome: Result<Served, Failure>,
}

/// A whole answer.
#[derive(Default)]
pub(super) struct Served {
    pub ttft: Duration,
    /// From the first token to the last.
    pub decode: Duration,
    pub total: Duration,
    pub events: u32,
    pub asked_tokens: u32,
    /// These three are the server's counts, where it gave them.
    pub output_tokens: Option<u32>,
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub prediction_error: Option<f64>,
}

#[derive(Debug)]
pub(super) struct Failure {
    /// A status code or one of a few fixed words, so that there is a bounded number of kinds.
    pub kind: String,
    pub message: String,
    /// How long the server asked the client to wait, on the clock.
    pub retry_after: Option<Duration>,
}

impl RequestSample {
    pub fn served(&self) -> Option<&Served> {
        self.outcome.as_ref().ok()
    }

    pub fn on_time(&self, yardstick: &Yardstick) -> bool {
        self.served().is_some_and(|served| {
            yardstick.on_time(self.prompt_tokens, served.ttft, served.tpot().unwrap_or_default())
        })
    }
}

impl Served {
    pub fn tokens(&self) -> u32 {
        self.output_tokens.unwrap_or(self.events)
    }

    /// The mean time per token after the first.
    pub fn tpot(&self) -> Option<Duration> {
        self.decode.checked_div(self.tokens().saturating_sub(1))
    }
}

impl Failure {
    pub fn new(kind: impl Into<String>, message: impl Into<String>) -> Self {
        Self { kind: kind.into(), message: message.into(), retry_after: None }
    }

    /// The first failure of each kind is kept as its example.
    pub fn count_in(&self, errors: &mut BTreeMap<String, Errors>) {
        let first = || Errors { count: 0, example: self.message.clone() };
        errors.entry(self.kind.clone()).or_insert_with(first).count += 1;
    }
}
