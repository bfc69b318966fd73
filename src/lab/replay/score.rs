//! What happened to each request, and the shares that sum it up.

use std::time::Duration;

use crate::lab::workload::{Request, Yardstick};

/// Times count from the request's arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Outcome {
    pub refused: bool,
    /// When it was sent to a replica, and how much longer the first token was predicted to take.
    pub sent: Option<Duration>,
    pub predicted: Option<Duration>,
    pub first_token: Option<Duration>,
    pub last_token: Option<Duration>,
    pub cached_tokens: u32,
}

/// Shares are from 0 to 1, and leave out the warm-up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Score {
    pub on_time: f64,
    pub tokens_on_time: f64,
    /// Of the requests that were not refused.
    pub served_on_time: f64,
    pub refused: f64,
    pub hit_rate: f64,
    /// Medians over the answered requests, in seconds.
    pub first_token: f64,
    pub token_gap: f64,
    /// The median relative error of the time from dispatch to first token.
    pub prediction_error: Option<f64>,
}

impl Score {
    /// Scores one tenant's requests.
    pub fn new(yardstick: &Yardstick, requests: &[Request], outcomes: &[Outcome], tenant: u32) -> Self {
        let all = requests.iter().zip(outcomes).skip(yardstick.warm_up_count(requests.len()));
        let counted: Vec<_> = all.filter(|(request, _)| request.tenant == tenant).collect();
        let sum = |value: &dyn Fn(&Request, &Outcome) -> u32| -> f64 {
            counted.iter().map(|(request, outcome)| f64::from(value(request, outcome))).sum()
        };
        let median = |value: &dyn Fn(&Request, &Outcome) -> Option<f64>| {
            let mut values: Vec<f64> =
                counted.iter().filter_map(|(request, outcome)| value(request, outcome)).collect();
            values.sort_by(f64::total_cmp);
            values.get(values.len() / 2).copied()
        };
        let on_time = |request: &Request, outcome: &Outcome| {
            let times = outcome.first_token.zip(token_gap(request, outcome));
            u32::from(
                times.is_some_and(|(first, gap)| yardstick.on_time(request.prompt_tokens(), first, gap)),
            )
        };
        let (count, refused) = (sum(&|_, _| 1).max(1.0), sum(&|_, outcome| outcome.refused.into()));
        let answered = sum(&|request, outcome| outcome.first_token.map_or(0, |_| request.prompt_tokens()));
        Self {
            on_time: sum(&on_time) / count,
            tokens_on_time: sum(&|request, outcome| on_time(request, outcome) * request.prompt_tokens())
                / sum(&|request, _| request.prompt_tokens()).max(1.0),
            served_on_time: sum(&on_time) / (count - refused).max(1.0),
            refused: refused / count,
            hit_rate: sum(&|_, outcome| outcome.cached_tokens) / answered.max(1.0),
            first_token: median(&|_, outcome| Some(outcome.first_token?.as_secs_f64())).unwrap_or(0.0),
            token_gap: median(&|request, outcome| Some(token_gap(request, outcome)?.as_secs_f64()))
                .unwrap_or(0.0),
            prediction_error: median(&|_, outcome| {
                let actual = outcome.first_token?.saturating_sub(outcome.sent?).as_secs_f64();
                Some((outcome.predicted?.as_secs_f64() - actual).abs() / actual)
            }),
        }
    }
}

fn token_gap(request: &Request, outcome: &Outcome) -> Option<Duration> {
    Some(
        outcome.last_token?.saturating_sub(outcome.first_token?)
            / request.output_tokens.saturating_sub(1).max(1),
    )
}
